"""Rounds of labelling and refining."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from conftest import CLASSES, FAST_OPTIONS, make_image, write_class_directories

from uda_nb import UserError, adapt, load
from uda_nb.annotation.annotations import AnnotationStore
from uda_nb.data.decoding import compute_content_hash

AUDIT_FILE = "spot_check.csv"
QUERY_FILE = "to_label.csv"
IMAGES_PER_CLASS_FOR_TWO_ROUNDS = 50  # enough for a full set of queries in each round


def read_csv(directory, file_name):
    return pd.read_csv(Path(directory, file_name), dtype=str, keep_default_na=False)


def read_with_true_labels(directory, file_name):
    """Read an annotation CSV, and label every row with the name of its image's directory."""
    rows = read_csv(directory, file_name)
    return rows.assign(label=[Path(path).parent.name for path in rows.path])


def label_audit_rows(directory, row_count):
    rows = read_with_true_labels(directory, AUDIT_FILE)[:row_count]
    rows.to_csv(Path(directory, AUDIT_FILE), index=False)


def count_shots_and_ood_examples(run):
    counts = run.summary["read"]
    return counts["shots"], counts["junk"]


def create_run(source, directory, images_per_class):
    """Adapt to a target with duplicates, source images and a corrupt file. Return the run directory."""
    target = write_class_directories(directory / "target", images_per_class, dim=True)
    duplicates = shutil.copytree(target, directory / "duplicates")
    (target / "007/0 corrupt.png").write_bytes(b"no")
    return adapt(source, [target, duplicates, source], out=directory / "first", **FAST_OPTIONS).folder


@pytest.fixture
def run_directory(source, tmp_path):
    return create_run(source, tmp_path, images_per_class=10)


def test_labels_accumulate_and_no_image_is_requested_twice(source, run_cli, tmp_path):
    directory = create_run(source, tmp_path, IMAGES_PER_CLASS_FOR_TWO_ROUNDS)
    _, output = run_cli("refine", directory, "--out", tmp_path / "second")
    assert "no labels yet" in output

    requested_paths = []
    for next_name, expected_baseline in (("second", "the source-only model"), ("third", "the run before")):
        audit_rows = read_with_true_labels(directory, AUDIT_FILE)
        query_rows = read_with_true_labels(directory, QUERY_FILE)
        assert len(query_rows) == 40
        assert list(query_rows.columns) == list(audit_rows.columns)
        requested_paths += [*audit_rows.path, *query_rows.path]
        query_rows.loc[0, "label"] = "?"
        query_rows.to_csv(directory / QUERY_FILE, index=False)
        audit_rows.to_csv(tmp_path / "saved.csv", index=False)

        _, output = run_cli("verdict", directory, "--labels", tmp_path / "saved.csv")
        assert "own accuracy" in output
        previous_run = load(directory)
        assert previous_run.verdict().baseline == expected_baseline

        status, _ = run_cli("refine", directory, "--out", tmp_path / next_name)
        assert status == 0
        directory = tmp_path / next_name
        refined_run = load(directory)
        assert sum(count_shots_and_ood_examples(refined_run)) == len(requested_paths)
        assert refined_run.summary["steps"] == FAST_OPTIONS["steps"]
        assert list(refined_run.predict(list(query_rows.path)).label) == list(query_rows.label)
        assert refined_run.predict(source, baseline=True).equals(previous_run.predict(source))

    content_hashes = [compute_content_hash(Path(path)) for path in [*requested_paths, *source.rglob("*.png")]]
    assert len(set(content_hashes)) == len(content_hashes)


def test_refine_accepts_new_labelled_images_and_rejects_changed_images(run_directory, tmp_path):
    shots = write_class_directories(tmp_path / "shots", 2, dim=True)
    assert load(run_directory).refine(tmp_path / "second", shots).summary["read"]["shots"] == 6
    with pytest.raises(UserError, match="different run"):
        load(run_directory).refine(run_directory, shots)
    shutil.copy(shots / "NA/photo 0.png", tmp_path / "target/007/photo 9.png")
    with pytest.raises(UserError, match="photo 9.png has moved or changed"):
        load(run_directory).refine(tmp_path / "third", shots)


def test_fine_tuned_run_can_be_refined(source, target, tmp_path):
    run = adapt(source, target, out=tmp_path / "first", tune="all", **FAST_OPTIONS | {"steps": 4})
    label_audit_rows(run.folder, row_count=5)
    refined_run = load(run.folder).refine(tmp_path / "second")
    assert refined_run.summary["tune"] == "all"
    assert refined_run.predict(source, baseline=True).equals(run.predict(source))


def test_newer_label_replaces_older_label(run_directory, tmp_path):
    image_path = tmp_path / "target/007/photo 3.png"
    second_run = load(run_directory).refine(tmp_path / "second", ([image_path], ["?"]))
    (tmp_path / "target/NA/photo 5.png").unlink()  # deleting an unlabelled image must not prevent refining
    corrections = write_class_directories(tmp_path / "corrections", 1, classes=["_no_class"])
    (corrections / "NA").mkdir()
    shutil.copy(image_path, corrections / "NA")
    third_run = load(second_run.folder).refine(tmp_path / "third", corrections)
    assert second_run.predict(image_path).label[0] == "?"
    assert third_run.predict(image_path).label[0] == "NA"
    assert count_shots_and_ood_examples(third_run) == (1, 1)


@pytest.mark.parametrize(
    "options", [{"recipe": "paper", **FAST_OPTIONS}, {"backbone": "small-cnn", "domain_weight": 0.5}]
)
def test_first_shots_do_not_change_the_default_method(options, source, target, tmp_path):
    run = adapt(source, target, out=tmp_path / "first", **options | {"steps": 2})
    refined_run = load(run.folder).refine(tmp_path / "second", target)
    assert refined_run.summary["method"] == "sda-tcl"
    assert refined_run.predict(source, baseline=True).equals(run.predict(source))


def test_refine_works_after_the_project_directory_moves(source, tmp_path, monkeypatch):
    project = tmp_path / "old"
    shutil.copytree(source, project / "source")
    target = write_class_directories(project / "target", 8, dim=True)
    (target / "notes.txt").write_text("not an image")
    monkeypatch.chdir(project)
    adapt("source", "target", out="first", **FAST_OPTIONS)
    label_audit_rows("first", row_count=5)

    monkeypatch.chdir(project.rename(tmp_path / "new"))
    summary = load("first").refine("second").summary
    assert summary["read"]["shots"] == 5
    assert summary["skipped"]["target"] == 1
    assert read_csv("second", "predictions.csv").path.equals(read_csv("first", "predictions.csv").path)


def test_missing_labelled_image_is_an_error_unless_it_is_ood(run_directory, tmp_path):
    rows = read_with_true_labels(run_directory, AUDIT_FILE).head(3)
    rows.loc[0, "label"] = "?"
    rows.to_csv(run_directory / AUDIT_FILE, index=False)
    ood_path, moved_path, unchanged_path = map(Path, rows.path)
    second_run = load(run_directory).refine(tmp_path / "second")

    ood_path.unlink()
    assert load(run_directory).refine(tmp_path / "without_ood").summary["read"]["shots"] == 2

    moved_path.rename(tmp_path / "renamed.png")
    with pytest.raises(UserError, match="1 of the images that you labelled cannot be found"):
        load(run_directory).refine(tmp_path / "third")
    with pytest.raises(UserError, match="has moved or changed"):
        second_run.refine(tmp_path / "third", ([unchanged_path], ["NA"]))


def test_csv_with_one_column_sorted_is_rejected(run_directory, run_cli, tmp_path):
    labels_path = tmp_path / "saved.csv"
    rows = read_with_true_labels(run_directory, AUDIT_FILE)
    rows.assign(path=list(rows.path)[::-1]).to_csv(labels_path, index=False)
    _, output = run_cli("refine", run_directory, "--labels", labels_path, "--out", tmp_path / "second")
    assert "one column sorted" in output


def read_label_names(directory):
    """Read a run's labels as {path: class name}."""
    store = AnnotationStore(Path(directory))
    return {store.index.rows[key].path: store.label_names[label] for key, label in store.read_labels().items()}


@pytest.mark.parametrize("columns", [["number", "path", "label"], ["number", "path", "label", "content_hash", "run"]])
def test_csv_of_another_run_is_matched_by_content(columns, source, tmp_path, monkeypatch):
    """The file names differ only in non-ASCII letters, and the two runs number them differently."""
    monkeypatch.chdir(tmp_path)
    Path("target").mkdir()
    for index in range(18):
        make_image(index % 3, index, dim=True).save(f"target/{chr(ord('写') + index)}.png")
    first_run = adapt(source, "target", out="first", **FAST_OPTIONS)
    rows = read_csv("first", AUDIT_FILE)
    rows["label"] = [CLASSES[(ord(Path(path).stem) - ord("写")) % 3] for path in rows.path]
    rows[columns].to_csv("first/your_labels.csv", index=False)
    adapt(source, "target", out="other", seed=1, **FAST_OPTIONS)
    assert not read_csv("other", AUDIT_FILE).path.equals(rows.path)

    monkeypatch.chdir(source)  # where the paths in the CSV do not exist
    refined_run = load(tmp_path / "other").refine(tmp_path / "second", tmp_path / first_run.folder / "your_labels.csv")
    assert read_label_names(tmp_path / "other") == dict(zip(rows.path, rows.label, strict=True))
    assert refined_run.summary["read"]["shots"] == len(rows)


def test_labels_are_not_applied_to_other_images_with_the_same_paths(source, tmp_path, monkeypatch):
    for project, is_dim in (("old", True), ("new", False)):
        (tmp_path / project / "target").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / project)
        for index in range(6):
            make_image(index % 3, 100 + index, is_dim).save(f"target/{index}.png")
        adapt(source, "target", out="run", **FAST_OPTIONS)
    labels_path = tmp_path / "old/run/your_labels.csv"
    read_csv(labels_path.parent, AUDIT_FILE).assign(label="NA").to_csv(labels_path, index=False)

    refined_run = load("run").refine("second", labels_path)
    assert read_label_names("run") == {}
    assert set(refined_run.model().shots) == set(map(compute_content_hash, tmp_path.glob("old/target/*")))
    with pytest.raises(UserError, match="is not from this run"):
        load("run").refine("third", shutil.copy(labels_path, tmp_path))


def test_csv_in_a_legacy_encoding_is_refused(tmp_path):
    source = write_class_directories(tmp_path / "source", classes=["猫", "犬", "鳥類"])
    target = write_class_directories(tmp_path / "target", 2, dim=True, classes=["a", "b", "c"])
    run = adapt(source, target, out=tmp_path / "run", **FAST_OPTIONS)
    labels_path = tmp_path / "labels.csv"
    rows = read_csv(run.folder, AUDIT_FILE)
    rows.assign(label="猫").to_csv(labels_path, index=False)
    run.verdict(labels_path)
    for label in ("猫", "鳥類"):
        rows.assign(label=label).to_csv(labels_path, index=False, encoding="cp1252", errors="replace")
        with pytest.raises(UserError, match="legacy encoding"):
            run.verdict(labels_path)
        assert set(read_label_names(run.folder).values()) == {"猫"}

    rows.assign(label="_no_class").to_csv(labels_path, index=False)
    run.verdict(labels_path)
    assert set(read_label_names(run.folder).values()) == {"?"}


def test_previous_rounds_csv_is_reported_and_reverts_nothing(run_directory, tmp_path, caplog):
    caplog.set_level("INFO", "uda_nb")
    labels_path = tmp_path / "first round.txt"
    rows = read_with_true_labels(run_directory, AUDIT_FILE).head(5)
    rows.to_csv(labels_path, index=False)
    second_run = load(run_directory).refine(tmp_path / "second", labels_path)
    assert "5 new labels, 0 changed" in caplog.text
    with pytest.raises(UserError, match="no labels yet"):
        second_run.refine(tmp_path / "third", labels_path)
    assert "0 new and 0 changed" in caplog.text

    store = AnnotationStore(second_run.folder)
    store.save_labels({rows.content_hash[0]: store.label_names.index("?")})
    third_run = second_run.refine(tmp_path / "third", labels_path)
    assert "Ignored 1 labels from another run" in caplog.text
    assert "0 new labels, 1 changed" in caplog.text
    assert third_run.predict(rows.path[0]).label[0] == "?"
