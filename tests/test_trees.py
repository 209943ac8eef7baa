"""Directory layouts and manifests that occur in real data sets."""

import json
import shutil

import pytest
from conftest import CLASSES, FAST_FLAGS, make_image, write_class_directories

from uda_nb import UserError
from uda_nb.data.inputs import load_samples
from uda_nb.data.tasks import build_task


@pytest.mark.parametrize(
    "directories",
    [
        ("Training", "Testing"),
        ("catalogue", "studio"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("all/a/images", "all/b/images"),
    ],
)
def test_splits_and_domains_are_rejected_as_classes(directories, tmp_path):
    write_class_directories(tmp_path / directories[0], 1)
    write_class_directories(tmp_path / directories[1], 1, classes=CLASSES[:2])
    unlabelled_name = directories[0].replace("all/a", "all/c").replace("seg_train", "seg_pred")
    unlabelled = tmp_path / unlabelled_name / "more"
    unlabelled.mkdir(parents=True)
    make_image(0, 0).save(unlabelled / "1.png")
    with pytest.raises(UserError, match="splits or domains, not classes.*--also-source"):
        load_samples(tmp_path, labelled=True)
    assert len(load_samples(tmp_path)) == 6


def test_split_without_subdirectories_is_not_a_class(tmp_path):
    shutil.copytree(write_class_directories(tmp_path / "Training", 1) / "NA", tmp_path / "test1")
    with pytest.raises(UserError, match="such as Training and test1"):
        load_samples(tmp_path, labelled=True)


def test_classes_may_have_subdirectories(tmp_path):
    for name, subdirectories in {
        "mug": ["red", "other"],
        "pen": ["ball", "other"],
        "hat": ["2024"],
        "cup": ["2024"],
    }.items():
        write_class_directories(tmp_path / name, 1, classes=subdirectories)
    assert set(load_samples(tmp_path, labelled=True).labels) == {"mug", "pen", "hat", "cup"}


def test_several_sources_and_targets_are_matched_by_name(run_cli, source, target, tmp_path):
    extra_source = tmp_path / "extra"
    (extra_source / "na").mkdir(parents=True)
    make_image(1, 50).save(extra_source / "na/1.png")
    task = build_task([source, extra_source], (target / "007", str(target / "NA")))
    assert task.source.labels[-2:] == ["café noir", "na"]
    assert len(task.target) == 12

    flags = ["--also-source", extra_source, "--also-target", target / "NA", "--also-target", target / "007/photo 0.png"]
    assert run_cli("adapt", source, target / "café noir", *flags, "--out", tmp_path / "run", *FAST_FLAGS)[0] == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["read"] == {"source": 19, "target": 13}
    assert len(json.loads((tmp_path / "run/model.json").read_text())["classes"]) == 3


def test_empty_untagged_and_conflicting_entries_are_reported_and_skipped(target, tmp_path):
    root = write_class_directories(tmp_path / "images", 2)
    shutil.copytree(target / "NA", root / "no_label")
    (root / "empty").mkdir()
    shutil.copy(root / "NA/photo 0.png", root / "007/copy.png")
    shutil.copy(root / "NA/photo 1.png", root / "NA/copy.png")
    source = build_task(tmp_path, target).source
    assert sorted(source.labels) == sorted([*CLASSES, *CLASSES])
    assert "contains no image" in source.ignored[str(root / "empty")]
    assert "unlabelled" in source.ignored[str(root / "no_label/photo 0.png")]
    assert {source.ignored[str(root / name)] for name in ("NA/photo 0.png", "007/copy.png")} == {
        "the same image is under '007' and 'NA' (multi-label)"
    }
    shutil.copytree(root / "café noir", root / "twice")
    with pytest.raises(UserError, match="Every image of the class 'café noir'"):
        build_task(root, target)


@pytest.mark.parametrize(
    ("header", "suffix", "directory"),
    [("ImageId,Class", "", "train"), ("id,label", ".png", "train_images"), ("image_id;target", "", "photos")],
)
def test_manifest_of_bare_ids_resolves_image_directory(header, suffix, directory, tmp_path):
    for name in (directory, "test"):
        (tmp_path / name).mkdir()
        for number in range(3 if "train" in directory or name == directory else 1):
            make_image(number, 0).save(tmp_path / name / f"00{number}.png")
    separator = ";" if ";" in header else ","
    rows = [f"00{index}{suffix}{separator}{name}" for index, name in enumerate(CLASSES)]
    manifest_path = tmp_path / "train.csv"
    manifest_path.write_text("\n".join([header, *rows]))
    samples = load_samples(manifest_path, labelled=True)
    assert samples.items == sorted((tmp_path / directory).iterdir())
    assert samples.labels == CLASSES
    shutil.copytree(tmp_path / directory, tmp_path / "copy")
    with pytest.raises(UserError, match="could be those in"):
        load_samples(manifest_path.rename(tmp_path / "labels.csv"), labelled=True)


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archive_error_says_to_unpack(archive_format, source, tmp_path):
    for path in (shutil.make_archive(tmp_path / "photos", archive_format, source), tmp_path):
        with pytest.raises(UserError, match="Unpack"):
            load_samples(path, labelled=True)
