"""Annotation CSVs as manifests, with bare file names, and in Windows-1252."""

from pathlib import Path

import pytest
from conftest import CLASSES, FAST_OPTIONS, make_image

from uda_nb import UserError, adapt
from uda_nb.annotation.annotations import CSV_HEADER, AnnotationStore, is_annotation_csv, read_annotations
from uda_nb.data.decoding import compute_content_hash
from uda_nb.data.inputs import load_samples
from uda_nb.data.manifests import write_csv
from uda_nb.data.tasks import build_task


def write_images(directory, label):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"IMG_{index}.png" for index in range(3)]
    for index, path in enumerate(paths):
        make_image(label, index, dim=True).save(path)
    return paths


def write_download(csv_path, paths, labels, run_id="run"):
    """Write a CSV with bare file names, as the report does."""
    pairs = zip(paths, labels, strict=True)
    write_csv(
        csv_path, CSV_HEADER, [("", path.name, label, compute_content_hash(path), run_id) for path, label in pairs]
    )
    return csv_path


def test_download_is_matched_by_content_hash(source, tmp_path):
    paths = write_images(tmp_path / "photos/day1", 0)
    write_images(tmp_path / "downloads/day2", 1)
    csv_path = write_download(tmp_path / "downloads/labels.csv", paths, ["NA", "", "?"])
    task = build_task(source, tmp_path / "photos", shots=csv_path)
    assert (task.shots.items, task.shots.labels, task.ood.items) == ([paths[0]], ["NA"], [paths[2]])
    with pytest.raises(UserError, match="line 2.*IMG_0.png.*your_labels.csv"):
        load_samples(csv_path, labelled=True)

    directory = paths[0].parent.rename(tmp_path / "downloads/day1")
    assert load_samples(csv_path, labelled=True).items == [directory / "IMG_0.png", directory / "IMG_2.png"]


def test_csv_with_only_blank_labels_is_valid_only_as_a_target(tmp_path):
    paths = write_images(tmp_path, 0)
    csv_path = write_download(tmp_path / "labels.csv", paths, [""] * 3)
    assert load_samples(csv_path).items == paths
    with pytest.raises(UserError, match="no labels yet"):
        load_samples(csv_path, labelled=True)


def test_download_is_accepted_when_a_file_name_is_the_path_of_another_image(source, tmp_path, monkeypatch):
    write_images(tmp_path / "target", 0)
    paths = write_images(tmp_path / "target/sub", 1)
    monkeypatch.chdir(tmp_path / "target")
    store = AnnotationStore(Path(adapt(source, ".", out=tmp_path / "run", **FAST_OPTIONS).folder))
    assert "IMG_0.png" in store.index.keys_by_path
    csv_path = write_download(tmp_path / "labels.csv", paths, CLASSES, store.index.run_id)
    assert list(store.identify_annotations(csv_path)) == list(map(compute_content_hash, paths))


@pytest.mark.parametrize("label", ["élève", "Öl", "ação"])
def test_windows_1252_is_accepted_when_classes_or_paths_verify_it(label, tmp_path):
    write_images(tmp_path, 0)
    csv_path = tmp_path / "labels.csv"
    csv_path.write_bytes(("number,path,label\n" + f"1,IMG_0.png,{label}\n" * 5).encode("cp1252"))
    assert is_annotation_csv(csv_path)
    assert read_annotations(csv_path, ["mug", label])[0].label == 1
    assert load_samples(csv_path, labelled=True, classes=["mug", label]).labels[0] == label
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read_annotations(csv_path, ["mug", "pen"])

    csv_path.write_bytes(("path,label\n" + f"{label}/IMG_0.png,{label}\n" * 5).encode("cp1252"))
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load_samples(csv_path, labelled=True)
    write_images(tmp_path / label, 0)
    assert load_samples(csv_path, labelled=True).labels[0] == label
