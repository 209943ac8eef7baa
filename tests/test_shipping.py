"""What a finished run gives its user: predictions, a report, a verdict and an export."""

import csv
import json
import re
import shutil
import sys
from base64 import b64decode
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from conftest import FAST_OPTIONS, make_image, write_class_directories
from PIL import Image

from uda_nb import UserError, adapt, load
from uda_nb.annotation.active_learning import draw_audit_sample
from uda_nb.annotation.annotations import AnnotationStore, build_annotation_index, write_annotation_files
from uda_nb.data.images import decode
from uda_nb.data.samples import make_file_samples
from uda_nb.data.tasks import build_task
from uda_nb.methods.recipes import Options
from uda_nb.pipeline.adapt import save_model_as_run
from uda_nb.pipeline.fit import resolve_task_config
from uda_nb.reporting import report

ROOT = Path(__file__).parents[1]
FORMAT_2_DIRECTORY = ROOT / "tests/format_2"


def run_exported_graph(path, image_paths):
    """Preprocess images as the export's metadata says. Returns the classes and the probabilities."""
    session = onnxruntime.InferenceSession(path)
    metadata = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    mode, size = metadata["preprocessing"]["mode"], metadata["preprocessing"]["resize"]
    images = np.stack([Image.open(path).convert(mode).resize(size, Image.BICUBIC) for path in image_paths])
    return metadata["classes"], session.run(None, {"images": images})[0]


@pytest.mark.parametrize("tune", ["head", "all"])
def test_moved_run_predicts_and_exports(tune, target, tmp_path, monkeypatch):
    source = write_class_directories(tmp_path / "source")
    run = adapt(source, target, out=tmp_path / "run", tune=tune, precision="float32", **FAST_OPTIONS)
    stored = pd.read_csv(run.folder / "predictions.csv", keep_default_na=False, dtype={"label": str})
    shutil.rmtree(source)
    monkeypatch.setenv("UDA_NB_CACHE", str(tmp_path / "another cache"))
    moved_run = load(run.folder.rename(tmp_path / "moved"), precision="float32")
    assert {path.suffix for path in moved_run.folder.glob("[!.]*")} == {".json", ".csv", ".html", ".safetensors"}
    table = moved_run.predict(target)
    assert list(table.label) == list(stored.label)
    assert np.allclose(table.confidence, stored.confidence, atol=1e-4)

    baseline = tune == "all"
    expected = moved_run.predict(target, baseline=baseline)
    assert np.allclose(expected.confidence, table.confidence, atol=1e-4) != baseline
    export_path = tmp_path / "model.onnx"
    moved_run.export(export_path, baseline=baseline)
    classes, probabilities = run_exported_graph(export_path, table.path)
    assert [classes[index] for index in probabilities.argmax(1)] == list(expected.label)
    assert np.allclose(probabilities[:, :3].max(1), expected.confidence, atol=1e-4)
    assert run_exported_graph(export_path, table.path[:1])[1].shape == (1, 3 if tune == "all" else 4)
    assert b"site-packages" not in export_path.read_bytes()


@pytest.fixture
def int8_run(tmp_path, monkeypatch):
    """A copy of a run that was trained with an explicit `precision="int8"`."""
    monkeypatch.chdir(shutil.copytree(FORMAT_2_DIRECTORY, tmp_path / "project"))
    assert json.loads(Path("int8/inputs.json").read_text())["options"]["precision"] == "int8"
    return load("int8", device="cpu")


def test_explicit_int8_run_refines_without_onnxruntime(int8_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    refined_run = load(int8_run.folder, device="cpu").refine("next", [("photos/phone/cup/0.png", "cup")])
    assert not refined_run.summary["hardware"].endswith("int8")
    assert not (refined_run.folder / "int8").exists()
    assert refined_run.predict("held_out").label.notna().all()


def test_int8_run_reports_a_batch_of_only_unreadable_images(int8_run):
    Path("empty.png").touch()
    assert int8_run.predict(["empty.png"]).problem.all()
    assert list(int8_run.predict_proba(["empty.png"]).columns) == [*int8_run.classes, "?"]


def save_without_baseline(run, output_directory):
    options = Options(device="cpu")
    config = resolve_task_config(build_task((np.eye(2), ["a", "b"]), np.eye(2)), options)
    return save_model_as_run(run.model(), output_directory, options, config)


def test_saved_model_predicts_evaluates_and_exports(int8_run):
    save_without_baseline(int8_run, Path("saved"))
    run = load("saved", device="cpu")
    np.testing.assert_allclose(run.predict_proba("held_out"), int8_run.predict_proba("held_out"), atol=1e-5)
    assert run.evaluate("held_out")["accuracy"] == int8_run.evaluate("held_out")["accuracy"]
    assert run.summary["baseline"] is None and run._repr_html_() is None
    run.export("model.onnx")
    assert run_exported_graph("model.onnx", ["held_out/cup/0.png"])[1].shape == (1, 4)


def test_saved_model_refuses_operations_that_need_a_baseline(finished_run, target, tmp_path):
    run = save_without_baseline(finished_run, tmp_path / "saved")
    for operation in (
        run.label,
        run.verdict,
        lambda: run.refine(tmp_path / "next"),
        lambda: run.predict(target, baseline=True),
        lambda: run.export(tmp_path / "model.onnx", baseline=True),
    ):
        with pytest.raises(UserError, match="has no baseline"):
            operation()
    with pytest.raises(UserError, match="holds other files"):
        save_without_baseline(finished_run, run.folder)


@pytest.fixture
def private_run(source, tmp_path):
    """A run whose target, skipped file, backbone and output all have absolute paths below `secret`."""
    root = tmp_path / "secret"
    target = write_class_directories(root / "target", dim=True)
    (target / "empty.png").touch()
    backbone = shutil.copytree(FORMAT_2_DIRECTORY / "backbones/resnet", root / "resnet")
    return adapt(source, target, out=root / "run", **FAST_OPTIONS | {"backbone": f"local-dir:{backbone}"})


def test_report_holds_no_absolute_path(private_run):
    page = re.sub('base64,[^"]*', "", (private_run.folder / "report.html").read_text())
    assert "empty.png" in page and "photo 0.png" in page
    assert "secret" not in page


def test_exported_directory_predicts_and_holds_no_images_or_paths(private_run, target, run_cli, tmp_path):
    output_directory = tmp_path / "model"
    expected = private_run.predict(target)
    assert run_cli("export", private_run.folder, "--out", output_directory)[0] == 0
    assert "holds other files" in run_cli("export", private_run.folder, "--out", private_run.folder)[1]
    shutil.rmtree(tmp_path / "secret")
    pd.testing.assert_frame_equal(load(output_directory, device="cpu").predict(target), expected, atol=1e-5)
    files = [path for path in output_directory.rglob("[!.]*") if path.is_file() and path.parent.name != "int8"]
    assert {path.name for path in files} == {"model.json", "model.safetensors", "run.json"}
    assert not any(text in path.read_bytes() for path in files for text in (b"secret", b"photo 0", b"image/jpeg"))


def test_report_states_its_limits_for_a_large_target(source, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_THUMBNAILS", 110)
    monkeypatch.setattr(report, "MAX_CARDS", 120)
    target = write_class_directories(tmp_path / "target", 45, dim=True)
    run = adapt(source, target, out=tmp_path / "run", closed_set=True, **FAST_OPTIONS)
    page = (run.folder / "report.html").read_text()
    assert "Only 110 of the 135 images have a thumbnail" in page
    assert (page.count('"csvPrefix"'), page.count("data:image/jpeg")) == (120, 110)


def test_report_embeds_feature_and_loss_figures(report_figures, tmp_path):
    adapt((np.eye(2), ["a", "b"]), np.eye(2)[:1], out=tmp_path, steps=4)
    encoded_figures = re.findall(r'src="data:image/png;base64,([^"]*)', (tmp_path / "report.html").read_text())
    figures = [Image.open(BytesIO(b64decode(text))) for text in encoded_figures]
    assert [figure.width for figure in figures] == [840, 840]
    assert all(figure.convert("L").getextrema() == (0, 255) for figure in figures)


def test_class_and_file_names_are_escaped(report_figures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classes = ["=1+1", "<img src=x>", "$x^$"]
    source = write_class_directories(tmp_path / "source", dim=True, classes=classes)
    write_class_directories(tmp_path / "@photos", classes=classes)
    run = adapt(source, "@photos", closed_set=True, **FAST_OPTIONS)
    page = (run.folder / "report.html").read_text()
    assert "&lt;img src=x&gt;" in page and "<img src=x>" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    rows = list(csv.DictReader((run.folder / "predictions.csv").read_text().splitlines()))
    assert {row["label"] for row in rows} == {"'=1+1", "<img src=x>", "$x^$"}
    assert rows[0]["path"].startswith("'@")
    assert run.evaluate(run.folder / "predictions.csv")["accuracy"] == 100
    assert "<img" not in run._repr_html_()


@pytest.fixture
def label_audit_sample(finished_run, tmp_path):
    """A function that writes labels to the audit CSV of a run in `tmp_path`, and returns the verdict.

    The run has 1,000 images. The adapted model predicts 'café noir' for the first 200, where the baseline predicts
    '007'. The first 40 rows of the CSV are from those 200, and the other 20 from the rest.
    """
    shutil.copytree(finished_run.folder, tmp_path, ignore=shutil.ignore_patterns("*.csv"), dirs_exist_ok=True)
    predicted_labels = np.array([[1, 0]] * 200 + [[0, 0]] * 800)
    indices = np.arange(len(predicted_labels))
    audit_indices = sorted(draw_audit_sample(*predicted_labels.T, indices, 0))
    target = make_file_samples([Path(f"é {index}.jpg") for index in indices])
    target = replace(target, keys=[f"hash{index}" for index in indices])
    index = build_annotation_index("run", target, predicted_labels, indices, audit_indices, [])
    write_annotation_files(tmp_path, index)
    assert len(set(audit_indices)) == 60 and audit_indices[39] < 200 <= audit_indices[40]

    def write_labels(labels, separator=",", encoding="utf-8", title=""):
        rows = [(str(number), f"é {audit_indices[number - 1]}.jpg", label) for number, label in enumerate(labels, 1)]
        table = [("number", "path", "label"), *reversed(rows), ("", "", "")]
        text = title + "\r\n".join(separator.join(row) for row in table)
        (tmp_path / "spot_check.csv").write_bytes(text.encode(encoding))
        return load(tmp_path).verdict()

    return write_labels


def test_audit_csv_reveals_no_prediction(label_audit_sample, tmp_path):
    text = (tmp_path / "spot_check.csv").read_text()
    assert "noir" not in text and "007" not in text
    with pytest.raises(UserError, match="Fill in"):
        load(tmp_path).verdict()


@pytest.mark.parametrize("dialect", [(), (";", "cp1252"), ("\t", "utf-16"), (",", "utf-8-sig", "My check\r\n\r\n")])
def test_verdict_reads_each_csv_dialect(label_audit_sample, dialect):
    verdict = label_audit_sample(["Café Noir"] * 30 + ["007"] * 5 + ["NA"] * 3 + ["?"] * 2, *dialect)
    assert (verdict.outcome, verdict.gain, verdict.checked) == ("helped", 12.5, 40)
    assert label_audit_sample(["7"] * 35 + [""] * 5, *dialect).outcome == "hurt"
    assert label_audit_sample(["007", "café noir"] * 20, *dialect).outcome == "cannot tell"
    with pytest.raises(UserError, match="'cafe'; the nearest is 'café noir'"):
        label_audit_sample(["cafe"], *dialect)


def test_low_accuracy_alarm_is_saved_and_shown(label_audit_sample, tmp_path):
    assert label_audit_sample(["café noir"] * 40).accuracy is None  # no agreement has a label yet
    accurate = label_audit_sample(["café noir"] * 40 + ["007"] * 18 + ["?"] * 2)
    assert (accurate.accuracy[0], accurate.junk[0], accurate.alarm) == (92, 8, False)
    assert accurate.accuracy[1] < 92 < accurate.accuracy[2]
    inaccurate = label_audit_sample(["café noir"] * 10 + ["NA"] * 48 + ["007"] * 2)
    assert inaccurate.outcome == "helped" and inaccurate.alarm and "small-cnn" in str(inaccurate)
    stored = json.loads((tmp_path / "verdict.json").read_text())
    assert stored["accuracy"] == list(inaccurate.accuracy)
    assert stored.keys() >= json.loads((FORMAT_2_DIRECTORY / "labelled/verdict.json").read_text()).keys()
    page = (tmp_path / "report.html").read_text()
    assert page.count("own accuracy is") == 1
    assert page.index("own accuracy is 13%") < page.index("<h2")


@pytest.mark.parametrize(("error_count", "expected_text"), [(32, "accuracy is 97%"), (1, "accuracy is 99%")])
def test_verdict_counts_errors_outside_the_audit_sample(label_audit_sample, error_count, expected_text, tmp_path):
    assert label_audit_sample(["café noir"] * 40 + ["007"] * 20).accuracy[0] == 100
    store = AnnotationStore(tmp_path)
    keys = list(store.index.select_rows("unlabelled"))[:error_count]
    store.save_labels(dict.fromkeys(keys, store.label_names.index("?")))
    verdict = load(tmp_path).verdict()
    assert verdict.known_errors == error_count
    assert verdict.accuracy[0] == verdict.accuracy[2] == pytest.approx(100 - error_count / 10)
    assert verdict.junk[1] == pytest.approx(error_count / 10)
    assert expected_text in str(verdict)


def test_audit_csv_of_another_run_is_refused(label_audit_sample, tmp_path):
    (tmp_path / "spot_check.csv").write_text("number,path,label\n1,other.jpg,NA\n")
    with pytest.raises(UserError, match="not from this run"):
        load(tmp_path).verdict()


def test_labelled_audit_csv_is_not_overwritten(finished_run, source, target, tmp_path, run_cli):
    directory = shutil.copytree(finished_run.folder, tmp_path / "copy")
    audit_path = directory / "spot_check.csv"
    expected = "number,path,label\n1,a.jpg,NA\n"
    audit_path.write_text(expected)
    adapt(source, target, out=directory, **FAST_OPTIONS)
    (directory / "run.json").unlink()  # as after a crash while writing the report
    adapt(source, target, out=directory, **FAST_OPTIONS)
    assert run_cli("predict", directory, target, "--out", audit_path)[0] == 1
    assert run_cli("export", directory, "--out", audit_path)[0] == 1
    assert audit_path.read_text() == expected


def test_documented_onnx_code_matches_predict_on_a_large_jpeg(finished_run, tmp_path, monkeypatch):
    cells = json.loads((ROOT / "nbs/3_guide/05_reference.ipynb").read_text())["cells"]
    (code,) = re.findall(r"```python\n(.*?)```", "".join(line for cell in cells for line in cell["source"]), re.S)
    monkeypatch.chdir(tmp_path)
    make_image(0, 0).resize((1200, 900), Image.NEAREST).save("photo.jpg")
    run = load(finished_run.folder, precision="float32")
    run.export("model.onnx")
    variables = {}
    exec(code, variables)
    assert np.array_equal(variables["pixels"], decode(Path("photo.jpg").read_bytes(), len(variables["pixels"])))
    assert variables["probabilities"].max() == pytest.approx(run.predict("photo.jpg").confidence[0], abs=1e-4)
