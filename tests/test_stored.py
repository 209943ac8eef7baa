"""Stored files are verified, and files that the user wrote are kept."""

import shutil
import sqlite3
from contextlib import closing, redirect_stdout
from pathlib import Path

import pandas as pd
import pytest
from conftest import FAST_OPTIONS, make_image
from test_crashes import CHECKPOINT_EVERY_STEP, assert_same_outputs, interrupt_adapt

from uda_nb import UserError, adapt, load
from uda_nb.app.grids import STUDIES, grid, variant
from uda_nb.data import decoding
from uda_nb.data.decoding import write_predictions, write_unless_edited

FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1")


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def corrupt_float_bytes(path):
    """Zero a byte value that is common in small float32 weights and keeps the file's length."""
    path.write_bytes(path.read_bytes().replace(b"\x3c", b"\0"))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:9])


def overwrite_with_text(path):
    path.write_bytes(b"text" * 500)


def zero_cached_rows(path):
    with closing(sqlite3.connect(path)) as database, database:
        assert database.execute("UPDATE rows SET value = zeroblob(length(value))").rowcount


@pytest.mark.parametrize(("old", "new"), [(b",NA,", b",007,"), (b"\r\n", b",note\r\n")])
def test_edited_predictions_are_not_overwritten(old, new, finished_run, target, tmp_path, run_cli):
    output_path = tmp_path / "labels.csv"
    for images in (target / "NA", target):  # an unedited file may be overwritten
        assert run_cli("predict", finished_run.folder, images, "--out", output_path)[0] == 0
    edited = output_path.read_bytes().replace(old, new)
    output_path.write_bytes(edited)
    status, output = run_cli("predict", finished_run.folder, target, "--out", output_path)
    assert status == 1 and "has been edited" in output
    assert output_path.read_bytes() == edited


@pytest.mark.parametrize("name", ["labels.csv", "model.onnx"])
def test_unedited_output_is_replaced_without_the_cache(name, tmp_path, monkeypatch):
    for directory, content in [("first", b"1"), ("second", b"2")]:
        monkeypatch.setenv("UDA_NB_CACHE", str(tmp_path / directory))
        write_unless_edited(tmp_path / "outputs" / name, content)
    moved_path = (tmp_path / "outputs").rename(tmp_path / "moved") / name
    write_unless_edited(moved_path, b"3")
    assert moved_path.read_bytes() == b"3"
    moved_path.write_bytes(b"edited")
    with pytest.raises(UserError, match="has been edited"):
        write_unless_edited(moved_path, b"4")
    assert moved_path.read_bytes() == b"edited"


@pytest.mark.parametrize("completed_write_count", [0, 1])
def test_output_is_replaceable_after_an_interrupted_write(completed_write_count, tmp_path, monkeypatch):
    output_path = tmp_path / "labels.csv"
    write_unless_edited(output_path, b"1")
    writers = iter([decoding.write_atomically] * completed_write_count)
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(decoding, "write_atomically", lambda *arguments: next(writers)(*arguments))
        write_unless_edited(output_path, b"2")
    write_unless_edited(output_path, b"3")
    assert output_path.read_bytes() == b"3"


def test_predictions_for_other_images_are_not_replaced(tmp_path, monkeypatch):
    def write_labels(labels_by_path):
        write_predictions(Path("out.csv"), pd.DataFrame(labels_by_path.items(), columns=["path", "label"]))

    monkeypatch.chdir(tmp_path)
    write_labels({"é.png": "mug", "corrupt.png": None})
    write_labels({str(tmp_path / "é.png"): "pen", "b.png": "mug"})  # a superset, with another spelling of the path
    expected = Path("out.csv").read_bytes()
    for labels_by_path in ({"é.png": "pen"}, {"é.png": "pen", "c.png": "mug"}, {"é.png": "pen", "b.png": None}):
        with pytest.raises(UserError, match="1 other images, first b.png"):
            write_labels(labels_by_path)
    assert Path("out.csv").read_bytes() == expected
    assert pd.read_csv("out.csv").label.tolist() == ["pen", "mug"]


def test_predict_keeps_predictions_for_other_images(finished_run, target, tmp_path, run_cli):
    output_path = tmp_path / "labels.csv"
    assert run_cli("predict", finished_run.folder, target / "NA", "--out", output_path)[0] == 0
    expected = output_path.read_bytes()
    status, output = run_cli("predict", finished_run.folder, target / "007", "--out", output_path)
    assert status == 1 and "6 other images" in output
    assert output_path.read_bytes() == expected


def test_unrelated_onnx_file_is_not_overwritten(finished_run, tmp_path):
    output_path = tmp_path / "model.onnx"
    output_path.write_bytes(b"another model")
    with pytest.raises(UserError, match="model.onnx"):
        finished_run.export(output_path)
    assert output_path.read_bytes() == b"another model"


@pytest.mark.parametrize(("version", "corrupt"), [(1, zero_second_half), (3, zero_second_half), (3, truncate_file)])
def test_partially_copied_weights_are_refused(version, corrupt, finished_run, target, tmp_path):
    directory = shutil.copytree(FORMAT_1_DIRECTORY if version == 1 else finished_run.folder, tmp_path / "copy")
    corrupt(directory / "model.safetensors")
    with pytest.raises(UserError, match="corrupt or incomplete"):
        load(directory).predict(target)


@pytest.mark.parametrize("corrupt", [zero_second_half, corrupt_float_bytes])
def test_corrupt_checkpoint_is_refused(corrupt, source, target, tmp_path):
    interrupt_adapt(3, source, target, out=tmp_path, **CHECKPOINT_EVERY_STEP)
    corrupt(tmp_path / "checkpoint-0.pt")
    with pytest.raises(UserError, match="checkpoint-0.pt is corrupt. Delete it"):
        adapt(source, target, out=tmp_path, **CHECKPOINT_EVERY_STEP)


@pytest.mark.parametrize("tune", ["head", "all"])
def test_corrupt_cache_is_rebuilt(tune, source, target, tmp_path, monkeypatch):
    monkeypatch.setenv("UDA_NB_CACHE", str(tmp_path / "cache"))
    options = FAST_OPTIONS | {"tune": tune, "steps": 2}
    expected_run = adapt(source, target, out=tmp_path / "expected", **options)
    for corrupt in (zero_cached_rows, zero_second_half, overwrite_with_text):
        corrupt(next(tmp_path.glob("cache/*/*.sqlite")))
        run = adapt(source, target, out=tmp_path / corrupt.__name__, **options)
        assert_same_outputs(run.folder, expected_run.folder)


@pytest.mark.parametrize("has_cache_directory", [True, False])
def test_predict_works_with_a_read_only_cache(has_cache_directory, finished_run, tmp_path, monkeypatch, run_cli):
    connect = sqlite3.connect

    def connect_read_only(path, **options):
        """File permissions do not restrict root, so SQLite's own read-only mode is used."""
        return connect(path if path == ":memory:" else f"file:{path}?mode=ro", uri=True, **options)

    monkeypatch.setattr(sqlite3, "connect", connect_read_only)
    if not has_cache_directory:
        monkeypatch.setenv("UDA_NB_CACHE", str(finished_run.folder / "run.json/cache"))
    make_image(1, 777).save(tmp_path / "new.png")
    assert run_cli("predict", finished_run.folder, tmp_path / "new.png", "--out", tmp_path / "out.csv")[0] == 0
    assert ",NA," in (tmp_path / "out.csv").read_text()


@pytest.mark.parametrize("tune", ["head", "all"])
def test_shots_keep_their_labels_and_training_images_are_not_scored(tune, source, target, tmp_path, caplog):
    shots = [(target / "NA/photo 0.png", "007"), (target / "NA/photo 1.png", "NA")]  # the first is mislabelled
    run = adapt(source, target, shots, tmp_path, tune=tune, shot_batch=0, **FAST_OPTIONS)
    stored = pd.read_csv(tmp_path / "predictions.csv", dtype=str, keep_default_na=False)
    for table in (stored, run.predict(target), run.predict(target, baseline=True)):
        assert list(table.label[6:9]) == ["007", "NA", "NA"]
        assert float(table.confidence[6]) == 1
    assert "NA/photo 0" not in (tmp_path / "spot_check.csv").read_text()
    scores = run.evaluate([source, target])
    assert (scores["images"], len(scores["skipped"])) == (16, 20)
    assert "Left out 20 of the run's own" in caplog.text
    with pytest.raises(UserError, match="trained on all of these"):
        run.evaluate(shutil.copytree(source, tmp_path / "moved"))


def test_study_table_prints_to_a_cp1252_pipe(tmp_path, monkeypatch, run_cli):
    rows = {"猫": variant("source-only", steps=1)}
    monkeypatch.setitem(STUDIES, "mine", lambda scale: grid("demo", [("printed", "handwritten")], rows, 1))
    monkeypatch.chdir(tmp_path)
    with open("stdout.txt", "w", encoding="cp1252") as stdout, redirect_stdout(stdout):
        status, _ = run_cli("study", "mine")
    assert status == 0
    assert b"printed to handwritten" in Path("stdout.txt").read_bytes()
