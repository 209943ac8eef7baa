"""Data sets and label files from other tools load with the correct labels."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import make_image, write_class_directories
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from uda_nb import DomainAdapter, UserError
from uda_nb.data.decoding import read_item
from uda_nb.data.inputs import load_samples
from uda_nb.data.manifests import parse_manifest, write_csv

NAMES = ["bike", "mug", "pen"]


@pytest.fixture
def root(tmp_path):
    """A directory with one image of each of `NAMES`."""
    return write_class_directories(tmp_path / "images", 1, classes=NAMES)


def load_labels(data, **options):
    return load_samples(data, labelled=True, **options).labels


def write_images(directory, count):
    paths = [directory / f"{index}.png" for index in range(count)]
    for path in paths:
        Image.new("RGB", (2, 2)).save(path)
    return paths


def make_labelled_inputs(directory, labels):
    """The same `labels` as a CSV, a headerless list, a DataFrame, a pair and a list of pairs."""
    paths = write_images(directory, len(labels))
    pairs = list(zip(paths, labels, strict=True))
    write_csv(directory / "list.csv", ["path", "label"], pairs)
    (directory / "list.txt").write_text("".join(f"{path.name} {label}\n" for path, label in pairs))
    table = pd.DataFrame({"path": paths, "label": labels})
    return [directory / "list.csv", directory / "list.txt", table, (paths, labels), pairs]


class InvertingMixin:
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return ImageOps.invert(image), label

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def invert_images(cls):
    return type("Inverting", (InvertingMixin, cls), {})


@pytest.mark.parametrize(
    ("class_to_idx", "expected"),
    [
        ({"pen": 0, "bike": 1, "mug": 2}, NAMES),
        ({"bike": 10, "mug": 20, "pen": 30}, NAMES),
        ({"pen": 0, "mug": 1}, ["mug", "pen"]),
        ({"bike": 0, "mug": 1, "pen": 1}, ["bike", "mug", "mug"]),
    ],
)
def test_class_names_follow_class_to_idx(class_to_idx, expected, root):
    class CustomFolder(ImageFolder):
        def find_classes(self, directory):
            return NAMES, class_to_idx

    assert load_labels(CustomFolder(root)) == expected
    assert load_labels(invert_images(CustomFolder)(root)) == expected


def test_replaced_classes_rename_the_labels(root):
    dataset = ImageFolder(root)
    dataset.classes = ["bicycle", "cup", "biro"]
    assert load_labels(dataset) == dataset.classes


@pytest.mark.parametrize("variant", ["ImageFolder", "subset", "concatenation", "loader"])
def test_modified_dataset_is_read_through_its_own_interface(variant, root):
    def default_loader(path):  # it has the name of torchvision's
        return ImageOps.invert(Image.open(path))

    dataset = {
        "ImageFolder": invert_images(ImageFolder)(root),
        "subset": invert_images(Subset)(ImageFolder(root), [0, 1, 2]),
        "concatenation": invert_images(ConcatDataset)([ImageFolder(root)]),
        "loader": ImageFolder(root, loader=default_loader),
    }[variant]
    samples = load_samples(Subset(dataset, [2, 0]), labelled=True)
    assert samples.labels == ["pen", "bike"]
    assert np.array_equal(read_item(samples.items[0]), ImageOps.invert(make_image(2, 0)))


def test_labels_changed_by_getitem_do_not_use_directory_names(root):
    class BinaryFolder(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, int(label == 0)

    dataset = BinaryFolder(root)
    assert load_labels(dataset) == [1, 0, 0]
    dataset.classes = ["stationery", "vehicle"]
    assert load_labels(dataset) == ["vehicle", "stationery", "stationery"]


def test_dataset_with_its_own_length_keeps_class_names(root):
    class RepeatedFolder(ImageFolder):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return super().__getitem__(index % 3)

    assert load_labels(RepeatedFolder(root)) == NAMES * 2


def test_labels_come_from_getitem_and_not_from_targets_attribute(root):
    dataset = ImageFolder(root, target_transform=lambda label: label + 1)
    dataset.targets = [0, 0, 0]
    assert load_labels(dataset) == [label for _, label in dataset] == [1, 2, 3]


def test_hugging_face_placeholder_and_transform_are_respected():
    table = datasets.Dataset.from_dict({"image": [make_image(0, 0)] * 3, "label": [1, -1, 0]})
    table = table.cast_column("label", datasets.ClassLabel(names=["mug", "pen"]))
    assert load_labels(table) == load_labels(table.with_transform(dict)) == ["pen", "mug"]
    shifted = table.with_transform(lambda batch: {**batch, "label": [label + 5 for label in batch["label"]]})
    assert load_labels(shifted) == [6, 4, 5]


@pytest.mark.parametrize("name", ["_unlabeled", "no_label", "Unlabeled", "unlabelled", "__unlabeled__", "Not labelled"])
def test_placeholder_directory_is_not_a_class(name, root):
    (root / name).mkdir()
    (path,) = write_images(root / name, 1)
    samples = load_samples(root, labelled=True)
    assert samples.labels == load_labels(ImageFolder(root)) == NAMES
    assert "unlabelled" in samples.ignored[str(path)]
    assert len(load_samples(root)) == 4
    assert name in load_labels(root, classes=[*NAMES, name])  # a stored run has this class


@pytest.mark.parametrize(
    ("labels", "kept_indices"),
    [
        ([0, -1, 1, 2], [0, 2, 3]),
        ([0.0, -1.0, 1.0], [0, 2]),
        (["mug", "-1", "pen", "Unlabeled"], [0, 2]),
        ([-1, 1, 2], [0, 1, 2]),
        ([-1, 0, 2], [0, 1, 2]),
        ([-1, 0, 0], [0, 1, 2]),
        ([-1, 1, 1], [0, 1, 2]),
        (["-1", "+1", "-1"], [0, 1, 2]),
        ([-2, -1, 0, 1], [0, 1, 2, 3]),
        (["labeled", "unlabeled", "unknown"], [0, 1, 2]),
    ],
)
def test_placeholder_labels_are_skipped_in_every_input_form(labels, kept_indices, tmp_path):
    for data in make_labelled_inputs(tmp_path, labels):
        samples = load_samples(data, labelled=True)
        assert [int(path.stem) for path in samples.items] == kept_indices
        assert list(map(str, samples.labels)) == [str(labels[index]) for index in kept_indices]
        assert len(samples.ignored) == len(labels) - len(kept_indices)


def test_minus_one_is_skipped_among_features():
    labels = torch.tensor([0, -1, 1])
    samples = load_samples((pd.DataFrame(np.eye(3), columns=NAMES), labels), labelled=True)
    assert (samples.labels, samples.columns, list(samples.index)) == ([0, 1], NAMES, [0, 2])
    assert np.array_equal(samples.items, np.eye(3)[[0, 2]])
    assert load_labels(TensorDataset(torch.eye(3), labels)) == [0, 1]
    assert load_labels((np.eye(3), labels), classes=[-1, 0, 1]) == [0, -1, 1]
    with pytest.raises(UserError, match="All 3 samples are marked as unlabelled"):
        load_labels((np.eye(3), [-1] * 3))


def test_minus_one_is_skipped_with_one_warning_unless_it_is_a_known_class(caplog):
    assert load_labels((np.eye(3), [-1, 2, -1]), classes=[1, 2]) == [2]
    assert caplog.text.count("To keep -1 as a class") == 1


@pytest.mark.parametrize(("labels", "is_ambiguous"), [([-1, 1, 2], True), ([-1, 1, 1], False)])
def test_minus_one_as_one_of_several_classes_gets_a_warning(labels, is_ambiguous, caplog):
    assert load_labels((np.eye(3), labels)) == labels
    assert ("-1 is read as a class" in caplog.text) == is_ambiguous


def test_score_skips_placeholders():
    features = np.repeat(np.eye(2), 4, axis=0)
    adapter = DomainAdapter("source-only", steps=2).fit(features, [0] * 4 + [1] * 4)
    first, second, _ = adapter.predict(features[:3])
    labels = [first, 1 - second, -1]
    assert adapter.score(features[:3], labels) == 0.5
    assert adapter.score(features[:3], labels, sample_weight=[3, 1, 9]) == 0.75


@pytest.mark.parametrize(
    "labels",
    [
        *(["cat", "dog"] * 2 + [f"cat{joiner}dog"] for joiner in [" ", ",", ", ", ";", "; ", "|", "+", "/", " & "]),
        *(["0", "1", "2", f"0{joiner}2"] for joiner in [" ", ",", ";", "|"]),
        ["cat", "dog", "cat|bird"],
        ["cat;dog", "dog;bird", "cat;bird"],
        ["['cat']", "['cat', 'dog']", "['dog']"],
        ["[0]", "[1]", "[0 1]"],
    ],
    ids=str,
)
def test_joined_labels_are_reported_as_multi_label(labels, tmp_path):
    for data in make_labelled_inputs(tmp_path, labels):
        with pytest.raises(UserError, match="multi-label"):
            load_labels(data)
        assert len(load_samples(data)) == len(labels)  # a target's labels are ignored


@pytest.mark.parametrize(
    "labels", [[[0], [0, 1], [1]], [{"cat"}, {"cat", "dog"}, {"dog"}], np.tri(3), torch.ones(3, 2)]
)
def test_label_rows_are_reported_as_multi_label(labels):
    with pytest.raises(UserError, match="multi-label"):
        load_labels(([make_image(0, 0)] * 3, labels))


@pytest.mark.parametrize("text", ["a.png,cat,dog\n", "path,label\na.png,cat,dog\n"])
def test_extra_label_cells_are_reported_as_multi_label(text):
    with pytest.raises(UserError, match="multi-label"):
        parse_manifest(text)


@pytest.mark.parametrize(
    "labels",
    [
        ["café noir", "café", "thé"],
        ["tench, Tinca tinca", "maillot", "maillot, tank suit"],
        ["hot dog", "dog", "cat", "hot pot", "pot"],
        ["red car", "blue car", "red van", "blue van"],
        ["animal|cat", "animal|dog", "plant|oak"],
        ["1,5", "2", "2,5"],
        ["(0, 10]", "(10, 20]", "N/A"],
    ],
    ids=str,
)
def test_class_names_with_separators_are_not_multi_label(labels, tmp_path, caplog):
    for data in make_labelled_inputs(tmp_path, labels):
        assert load_labels(data) == labels
    assert not caplog.records


def test_ambiguous_class_name_is_kept_with_a_warning(caplog):
    labels = ["baseball", "bat", "baseball bat"]
    assert load_labels((np.eye(3), labels)) == labels
    assert "may be multi-label" in caplog.text


def test_one_hot_table_takes_classes_from_its_header(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path, 5)
    text = "filename, mug, Unlabeled, desk lamp\n0.png, 0, 0, 1\n1.png, 0, 1, 0\n2.png, 1, 0, 0\n"
    manifest_path = tmp_path / "_classes.csv"
    manifest_path.write_text(text + "3.png, 0, 0, 0\n")
    for data in (manifest_path, pd.read_csv(manifest_path)):
        samples = load_samples(data, labelled=True)
        assert samples.labels == ["desk lamp", "mug"]
        assert [path.name for path in samples.items] == ["0.png", "2.png"]
    manifest_path.write_text(text + "3.png, 1, 0, 1\n")
    for data in (manifest_path, pd.read_csv(manifest_path)):
        with pytest.raises(UserError, match="multi-label"):
            load_labels(data)
        assert len(load_samples(data)) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,species,is_train,is_valid\n0.png,cat,1,0\n1.png,dog,0,1\n", "'species'.*Name the label column"),
        ("path,decoy,target\n0.png,1,0\n1.png,0,1\n", "'target' is ambiguous"),
        ("path,box,Label,tape\n0.png,1,0,0\n1.png,0,1,0\n", "'Label' is ambiguous"),
    ],
)
def test_ambiguous_one_hot_table_is_refused_unless_it_is_a_target(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path, 2)
    (tmp_path / "list.csv").write_text(text)
    for data in ("list.csv", pd.read_csv("list.csv")):
        with pytest.raises(UserError, match=message):
            load_labels(data)
        assert len(load_samples(data)) == 2


@pytest.mark.parametrize("flags", [(1, 1), (0, 0), (0, 1)])
def test_binary_label_column_beside_a_flag_is_not_one_hot(flags):
    text = "path,label,is_train\n0.png,0,{}\n1.png,1,{}\n".format(*flags)
    assert [label for _, _, label in parse_manifest(text)] == ["0", "1"]


@pytest.mark.parametrize("cell", ["#REF!", "2", "0.5"])
def test_invalid_one_hot_cell_is_an_error_for_its_row(cell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path, 4)
    manifest_path = tmp_path / "_classes.csv"
    manifest_path.write_text(f"filename,mug,pen\n0.png,1e0,0\n1.png,{cell},0\n2.png,0,1\n3.png,1,0\n")
    with pytest.raises(UserError, match="1 of 4 images have no label, first .*1.png"):
        load_labels(manifest_path)
    with pytest.raises(UserError, match="Label 1 is missing"):
        load_labels(pd.read_csv(manifest_path))


@given(st.lists(st.sampled_from(NAMES), min_size=1), st.sampled_from([int, float, bool]), st.sampled_from(",;\t"))
def test_one_hot_csv_round_trips(labels, dtype, separator):
    table = pd.get_dummies(pd.Categorical(labels, NAMES), dtype=dtype).assign(image="a.png")
    assert [label for _, _, label in parse_manifest(table.to_csv(sep=separator))] == labels


@pytest.mark.parametrize("suffix", [".png", ""])
def test_manifest_paths_may_start_at_a_sibling_directory(suffix, root, tmp_path):
    manifest_path = tmp_path / "train.csv"
    write_csv(manifest_path, ["path", "label"], [(f"{name}/photo 0{suffix}", name) for name in NAMES])
    assert load_samples(manifest_path).items == sorted(root.glob("*/*"))

    write_class_directories(tmp_path / "test", 1, classes=NAMES)
    with pytest.raises(UserError, match="could be those in"):
        load_samples(manifest_path)
    train_directory = root.rename(tmp_path / "train")
    assert load_samples(manifest_path).items == sorted(train_directory.glob("*/*"))
    (train_directory / "pen/photo 0.png").unlink()
    with pytest.raises(UserError, match="1 of 3 files are missing"):  # and is not taken from the other split
        load_samples(manifest_path)
