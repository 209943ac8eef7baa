"""Calibration through `refine`, and in everything that a refined run predicts with."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import FAST_OPTIONS, write_class_directories

from uda_nb import adapt, load
from uda_nb.components.calibration import compute_error_bound
from uda_nb.data.samples import OOD_LABEL
from uda_nb.models.backends import create_onnx_session
from uda_nb.storage.run_directory import RunDirectory

AUDIT_FILE = "spot_check.csv"
QUERY_FILE = "to_label.csv"
FEATURE_DIM = 32


def make_features(count, seed):
    """Three well-separated classes, in which row i has the class i % 3."""
    labels = np.arange(count) % 3
    noise = np.random.default_rng(seed).normal(size=(count, FEATURE_DIM))
    return (noise + 4 * np.eye(3, FEATURE_DIM).repeat(8, 1)[labels, :FEATURE_DIM]).astype(np.float32), labels


TARGET, _ = make_features(150, seed=1)


def get_true_label(path):
    return str(int(path) % 3)


def write_labels(run, file_name=AUDIT_FILE, get_label=get_true_label, row_count=None):
    """Label the first `row_count` rows of an annotation CSV of `run`, and return their number."""
    rows = pd.read_csv(run.folder / file_name, dtype=str, keep_default_na=False)[:row_count]
    rows.assign(label=rows.path.map(get_label)).to_csv(run.folder / file_name, index=False)
    return len(rows)


@pytest.fixture
def feature_run(tmp_path):
    return adapt(make_features(60, seed=0), TARGET, out=tmp_path / "first", method="source-only", steps=20)


def test_calibration_changes_confidence_and_no_label(feature_run, tmp_path):
    assert feature_run.summary["calibration"] is None
    assert write_labels(feature_run) == 20
    write_labels(feature_run, QUERY_FILE)
    run = load(feature_run.refine(tmp_path / "second").folder)

    calibration = run.summary["calibration"]
    assert calibration["labels"] == 20
    assert calibration["error_bound"] == pytest.approx(compute_error_bound(0, 20))
    table = run.predict(TARGET)
    stored_table = pd.read_csv(run.folder / "predictions.csv")
    np.testing.assert_allclose(table.confidence, stored_table.confidence, atol=1e-5)
    assert run.summary["accepted"] == (table.confidence >= calibration["threshold"]).sum() - 60

    samples = run.features(np.concatenate([TARGET, -TARGET]))
    calibrated = run.model().build_predictions(samples).to_table()
    uncalibrated = replace(run.model(), calibration=None).build_predictions(samples).to_table()
    assert OOD_LABEL in calibrated.label.tolist()
    assert calibrated[["label", "nearest"]].equals(uncalibrated[["label", "nearest"]])
    assert not np.allclose(calibrated.confidence, uncalibrated.confidence, atol=1e-3)


def test_exports_are_calibrated(feature_run, tmp_path):
    write_labels(feature_run)
    run = feature_run.refine(tmp_path / "second")
    assert run.model().calibration.temperature != 1
    features, _ = make_features(9, seed=2)
    run.export(tmp_path / "model.onnx")
    run.export(tmp_path / "model")
    (probabilities,) = create_onnx_session((tmp_path / "model.onnx").read_bytes()).run(None, {"features": features})
    np.testing.assert_allclose(probabilities, run.predict_proba(features), atol=1e-5)
    assert load(tmp_path / "model").predict_proba(features).equals(run.predict_proba(features))


def test_next_round_keeps_baseline_calibration_and_needs_new_audit_labels(feature_run, tmp_path):
    write_labels(feature_run)
    second_run = feature_run.refine(tmp_path / "second")
    write_labels(second_run, QUERY_FILE)
    third_run = second_run.refine(tmp_path / "third")
    assert third_run.summary["calibration"] is None
    assert third_run.model(baseline=True).calibration == second_run.model().calibration
    features, _ = make_features(9, seed=2)
    assert third_run.predict_proba(features, baseline=True).equals(second_run.predict_proba(features))


def test_too_few_audit_labels_leave_model_uncalibrated(feature_run, tmp_path, caplog):
    write_labels(feature_run, row_count=19)
    with caplog.at_level(logging.INFO, "uda_nb"):
        run = feature_run.refine(tmp_path / "second")
    assert run.model().calibration is None
    assert "the audit sample has 19 labels" in caplog.text


def test_ood_labels_count_as_errors(feature_run, tmp_path):
    write_labels(feature_run, get_label=lambda _: OOD_LABEL)
    run = feature_run.refine(tmp_path / "second")
    assert run.summary["calibration"]["temperature"] > 1
    assert (run.summary["calibration"]["threshold"], run.summary["accepted"]) == (None, 0)
    assert "not enough evidence" in (run.folder / "report.html").read_text(encoding="utf-8")


def test_refine_command_states_threshold_of_int8_run(source, run_cli, tmp_path):
    target = write_class_directories(tmp_path / "target", 12, dim=True)
    (target / "007/0 corrupt.png").write_bytes(b"no")  # shifts the indices of the readable images
    first_run = adapt(source, target, out=tmp_path / "first", **{**FAST_OPTIONS, "backbone": "test_vit.r160_in1k"})
    write_labels(first_run, get_label=lambda path: Path(path).parent.name)
    _, output = run_cli("refine", first_run.folder, "--out", tmp_path / "second")

    run = load(tmp_path / "second")
    assert run.summary["hardware"].endswith("int8")
    calibration = run.summary["calibration"]
    assert calibration["temperature"] != 1
    assert calibration["error_bound"] < 0.2
    statement = f"confidence of at least {calibration['threshold']}: {run.summary['accepted']} unlabelled images"
    assert statement in output
    assert statement in (run.folder / "report.html").read_text(encoding="utf-8")
    stored_table = pd.read_csv(run.folder / "predictions.csv")
    np.testing.assert_allclose(run.predict(target).confidence, stored_table.confidence, atol=1e-5)


def test_changed_method_is_not_calibrated(feature_run, tmp_path):
    write_labels(feature_run)
    summary_path = feature_run.folder / "run.json"
    summary_path.write_text(json.dumps({**json.loads(summary_path.read_text()), "method": "sda-tcl"}))
    assert feature_run.refine(tmp_path / "second").summary["calibration"] is None


@pytest.mark.parametrize("directory", ["format_1/finished", "format_2/refined"])
def test_released_formats_have_no_calibration(directory):
    run_directory = RunDirectory(Path(__file__).parent / directory)
    metadata = run_directory.read_metadata()
    assert metadata.calibration is metadata.baseline_calibration is run_directory.read_summary()["calibration"] is None
