"""Directories, manifests and in-memory objects as inputs."""

import shutil
import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import CLASSES, FAST_OPTIONS, make_image, write_class_directories
from torch import nn
from torchvision import datasets, transforms

from uda_nb import UserError, adapt, load
from uda_nb.data.inputs import load_samples
from uda_nb.data.manifests import MAX_MANIFEST_BYTES, read_text
from uda_nb.models.loading import make_backbone


def test_classes_match_by_name(finished_run, target, tmp_path):
    shutil.copytree(target / "NA", tmp_path / "na")
    shutil.copytree(target / "café noir", tmp_path / unicodedata.normalize("NFD", "CAFÉ NOIR"))
    assert finished_run.evaluate(tmp_path)["accuracy"] == 100
    shutil.copytree(target / "007", tmp_path / "0007")
    with pytest.raises(UserError, match="'0007'; the nearest is '007'"):
        finished_run.evaluate(tmp_path)


def test_system_files_are_ignored_and_symlinks_are_followed(source, tmp_path):
    shutil.copytree(source / "NA", tmp_path / "猫")
    (tmp_path / "linked").symlink_to(source / "007")
    (tmp_path / "猫/loop").symlink_to(tmp_path)
    for directory in (".ipynb_checkpoints", "__MACOSX", "猫/.ipynb_checkpoints"):
        shutil.copytree(source / "NA", tmp_path / directory)
    for name in (".DS_Store", "._photo 0.png", "Thumbs.db", "notes.txt"):
        (tmp_path / "猫" / name).write_text("not an image")
    samples = load_samples(tmp_path, labelled=True)
    assert samples.labels == ["linked"] * 6 + ["猫"] * 6
    assert list(samples.ignored) == [str(tmp_path / "猫/notes.txt")]


def test_target_directory_names_do_not_affect_training(finished_run, source, target, tmp_path):
    for number, path in enumerate(sorted(target.rglob("*.png"))):
        directory = tmp_path / "target" / ("" if number < 9 else "NA/deeper")
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory / f"{number:02}.png")
    run = adapt(source, tmp_path / "target", out=tmp_path / "run", **FAST_OPTIONS)
    assert (run.folder / "model.safetensors").read_bytes() == (finished_run.folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("tune", "method"), [("head", "anchor"), ("all", "anchor"), ("all", "sda-tcl"), ("head", "cdac")]
)
def test_minimal_source_target_and_shots_train(tune, method, tmp_path):
    source = write_class_directories(tmp_path / "source", count=1)
    shots = tmp_path / "shots"
    (shots / "na").mkdir(parents=True)
    make_image(1, 5).save(shots / "na/shot.png")
    run = adapt(source, [make_image(2, 7)], shots, tmp_path / "run", tune=tune, method=method, **FAST_OPTIONS)
    assert run.summary["read"] == {"source": 3, "target": 1, "shots": 1}
    assert list(run.predict(source).label) == CLASSES


def test_prediction_handles_final_batch_of_one(finished_run):
    images = [make_image(i % 3, i) for i in range(257)]
    assert list(finished_run.predict(images).label) == [CLASSES[i % 3] for i in range(257)]


def test_invalid_inputs_raise_before_run_directory_is_created(source, target, tmp_path):
    single_class = write_class_directories(tmp_path / "one", classes=["mug"])
    (tmp_path / "empty").mkdir()
    for arguments, message in [
        ((single_class, target), "one class"),
        ((target / "NA", source), "swapped"),
        ((source, source / "NA"), "target is the source's class 'NA'"),
        ((source, tmp_path / "empty"), "No images"),
        ((source, tmp_path / "absent"), "does not exist"),
        ((source, target, single_class), "Unknown class 'mug'"),
        ((source, np.ones((3, 4))), "all be images"),
    ]:
        with pytest.raises(UserError, match=message):
            adapt(*arguments, out=tmp_path / "run", **FAST_OPTIONS)
    assert not (tmp_path / "run").exists()


MANIFEST_TEMPLATES = {
    "csv": "path,label\n{0},{1}\n{2},{3}\n{4},{5}\n",
    "semicolons": "path;label\r\n{0};{1}\r\n;\r\n{2};{3}\r\n{4};{5}\r\n;\r\n",
    "excel hint": "sep=;\nLabel;File name\n{1};{0}\n{3};{2}\n{5};{4}",
    "title": "Photos, March,\n,\npath,label\n{0},{1}\n{2},{3}\n{4},{5}\n",
    "tabs": '"path"\t"label"\r"{0}"\t"{1}"\r"{2}"\t"{3}"\r"{4}"\t"{5}"\r',
    "spaces": "{0} {1}\r\n\r\n{2}  {3} \r\n{4} {5}",
    "spaces with a header": "path label\n{0} {1}\n{2} {3}\n{4} {5}\n",
    "dated title": "Exported 12/05/2024 10:30\n{0} {1}\n{2} {3}\n{4} {5}\n",
    "no header": '{0},{1}\n"{2}",{3},\n{4},"{5}"\n',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("dialect", MANIFEST_TEMPLATES)
def test_manifest_is_read_in_any_dialect_and_encoding(dialect, encoding, tmp_path):
    write_class_directories(tmp_path, count=1)
    cells = [cell for name in CLASSES for cell in (f"{name}\\photo 0.png", name)]
    (tmp_path / "list.txt").write_bytes(MANIFEST_TEMPLATES[dialect].format(*cells).encode(encoding))
    samples = load_samples(tmp_path / "list.txt", labelled=True)
    assert samples.labels == CLASSES
    assert samples.items == [tmp_path / name / "photo 0.png" for name in CLASSES]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\nNA/photo 0.png,a\nNA/missing.png,a\n", "'NA/missing.png' on line 3"),
        (b"path,label\nNA/photo 0.png,\n", "no label"),
        (b'path,label\nNA/photo 0.png,"a\n007/photo 0.png,b\n', "unclosed quote"),
        (b"list.csv a\nNA/photo 0.png b\n", "Line 1"),
        (b"path,label\nNA/photo 0.png,a,b\n", "more cells than the header"),
        (b"PK\x03\x04\x00\x00\xff\x81\x8d", "not a text file"),
    ],
)
def test_invalid_manifest_error_names_cause(content, message, tmp_path):
    write_class_directories(tmp_path, count=1)
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_samples(tmp_path / "list.csv", labelled=True)


@pytest.mark.parametrize("repeat_count", [1, 30])
@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("shift_jis", ["猫", "犬"]),
        ("shift_jis", ["ネジ", "ポンプ"]),
        ("shift_jis", ["傷", "正常"]),
        ("gbk", ["合格", "不合格"]),
        ("gbk", ["狗", "cat"]),
        ("big5", ["蘋果", "香蕉"]),
        ("euc_kr", ["정상", "불량"]),
    ],
)
def test_multibyte_manifest_error_asks_for_utf8(encoding, labels, repeat_count, tmp_path):
    rows = [f"images/{index}.jpg,{label}\r\n" for index, label in enumerate(labels * repeat_count)]
    (tmp_path / "list.csv").write_bytes("".join(["path,label\r\n", *rows]).encode(encoding))
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load_samples(tmp_path / "list.csv", labelled=True)


@pytest.mark.parametrize("label", ["café noir", "Größe", "école", "men’s", "coração"])
def test_windows_1252_manifest_is_read_with_warning(label, tmp_path, caplog):
    text = f"path;label\r\n1.jpg;{label}\r\n"
    (tmp_path / "list.csv").write_bytes(text.encode("cp1252"))
    assert read_text(tmp_path / "list.csv") == text
    assert "Windows-1252" in caplog.text


def test_manifest_accepts_other_unicode_form_and_class_named_file(tmp_path):
    image_path = tmp_path / unicodedata.normalize("NFD", "é.png")
    make_image(0, 0).save(image_path)
    (tmp_path / "list.csv").write_text("é.png,file\né.png,pen\n")
    samples = load_samples(tmp_path / "list.csv", labelled=True)
    assert samples.items == [image_path] * 2
    assert samples.labels == ["file", "pen"]


def test_wrapper_directory_is_not_a_class(tmp_path):
    write_class_directories(tmp_path / "train", count=1)
    make_image(0, 0).save(tmp_path / "cover.png")
    assert load_samples(tmp_path, labelled=True).labels == CLASSES
    write_class_directories(tmp_path / "val", count=1)
    with pytest.raises(UserError, match="not classes"):
        load_samples(tmp_path, labelled=True)


def test_iterators_and_pandas_objects_are_accepted(target):
    assert len(load_samples(target.rglob("*.png"))) == len(load_samples(pd.Series(list(target.rglob("*.png"))))) == 18
    assert load_samples((pd.DataFrame(np.eye(2)), pd.Series(["a", "b"])), labelled=True).contains_features


def test_edited_module_changes_fingerprint():
    class PoolingBackbone(nn.Module):
        def forward(self, images):
            return images.mean((2, 3))

    before = make_backbone(PoolingBackbone(), 16).compute_fingerprint()
    assert make_backbone(PoolingBackbone(), 16).compute_fingerprint() == before
    PoolingBackbone.forward = lambda self, images: images.amax((2, 3))
    assert make_backbone(PoolingBackbone(), 16).compute_fingerprint() != before


def test_oversized_manifest_is_rejected(tmp_path):
    with (tmp_path / "list.csv").open("wb") as file:
        file.truncate(MAX_MANIFEST_BYTES + 1)
    with pytest.raises(UserError, match="over the limit"):
        load_samples(tmp_path / "list.csv")


def test_manifest_gives_same_predictions_as_directory(finished_run, source, tmp_path):
    manifest_path = tmp_path / "source.txt"
    manifest_path.write_text("".join(f"{path} {path.parent.name}\n" for path in sorted(source.rglob("*.png"))))
    run = adapt(manifest_path, finished_run.folder / "predictions.csv", out=tmp_path / "run", **FAST_OPTIONS)
    assert (run.folder / "predictions.csv").read_bytes() == (finished_run.folder / "predictions.csv").read_bytes()
    assert run.evaluate(finished_run.folder / "predictions.csv")["accuracy"] == 100


def test_feature_arrays_train_and_predict(tmp_path):
    labels = np.arange(60) % 3
    features = np.eye(3, 8)[labels] + np.random.default_rng(0).normal(0, 0.1, (60, 8))
    adapt((features, np.array(CLASSES)[labels]), features + 0.1, out=tmp_path, steps=100)
    assert load(tmp_path).evaluate((torch.tensor(features + 0.1), np.array(CLASSES)[labels]))["accuracy"] == 100
    with pytest.raises(UserError, match=r"array \(N, 8\)"):
        load(tmp_path).predict(features[:, :5])


def test_custom_module_trains_on_torch_datasets(source, target, tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU())
    before = module[0].weight.clone()
    tensors = datasets.ImageFolder(target, transforms.ToTensor())
    run = adapt(datasets.ImageFolder(source), tensors, out=tmp_path, backbone=module, tune="all", size=16, steps=30)
    assert torch.equal(module[0].weight, before)
    assert run.evaluate(tensors)["accuracy"] == 100
    reopened = load(tmp_path, nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU()))
    pd.testing.assert_frame_equal(reopened.predict(target), run.predict(target))
    with pytest.raises(UserError, match="your own module"):
        load(tmp_path).predict(target)


def test_corrupt_first_image_of_torchvision_dataset_is_skipped(target, tmp_path):
    (write_class_directories(tmp_path / "source") / "007/photo 0.png").write_bytes(b"not a PNG")
    run = adapt(datasets.ImageFolder(tmp_path / "source"), target, out=tmp_path / "run", **FAST_OPTIONS)
    assert (run.summary["read"]["source"], run.summary["skipped"]["source"]) == (17, 1)
