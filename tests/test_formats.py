"""Runs, checkpoints and study records in earlier formats still open, with the same results.

Commit 477c576 wrote `format_1/`. Its `finished` and `unfinished` runs are of the feature tables in `format_2/`.

Commit f077a91 wrote `format_2/`, from synthetic data and random weights. The only edit was to remove the plots from
each `report.html`. `expected.json` holds what that commit computed. The directory was moved after it was written, so
its absolute paths do not exist.

Commit 8240881 wrote `format_3/`, from the same feature tables. Its report was removed, and its one path replaced.

No directory is ever regenerated: a change that fails these tests needs a migration.
"""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from conftest import make_image, write_class_directories
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from uda_nb import UserError, adapt, load
from uda_nb.app.grids import grid, variant
from uda_nb.app.studies import outcomes, run_study
from uda_nb.data.benchmarks import BENCHMARKS, register_dataset
from uda_nb.methods.registry import METHODS
from uda_nb.training.trainer import Callback

# The settings with which the fixtures were written. If a setting is renamed, rename it here and keep its value.
ANCHOR_SETTINGS = {
    "source_prediction_weight": 0.4,
    "ood_margin": 0.05,
    "propagation_alpha": 0.5,
    "logit_scale": 15.0,
    "neighbors": 3,
    "initial_fraction": 0.7,
}
# Settings that format 2 lacked, with the values that it behaved as.
FORMAT_2_BEHAVIOR = {"anchor": {"required_support": 0}, "self-ensembling": {"balance_weight": 0.005}}
CORRECTED_METHODS = ["mcd", "adr", "tpn", "ape"]  # their losses changed after format 3, with a new version
SDA_TCL_SETTINGS = {
    "centers": "separate",
    "embedding_relu": True,
    "center_lr": 0.02,
    "gap_weight": 0.5,
    "refresh_every": 4,
    "discriminator_width": 8,
}
MCD_SETTINGS = {"generator_steps": 2, "full_lr_top_layers": True}
CDAC_SETTINGS = {"unaugmented_teacher": True, "top_k": 3, "threshold": 0.5}
SHARED_SETTINGS = {"embedding": 8, "source_batch": 8, "shot_batch": 4, "target_batch": 8, "lr": 0.01}
UNFINISHED_SETTINGS = {"steps": 12, "checkpoint_seconds": 0}
UNFINISHED_RUNS = {
    "anchor": ANCHOR_SETTINGS,
    "sda-tcl": SDA_TCL_SETTINGS,
    "mcd": MCD_SETTINGS | {"tune": "all", "size": 16},
}
CHANGED_SETTINGS = [
    ("anchor", {"source_prediction_weight": 0.1}),
    ("anchor", {"source_prediction_weight": 0.25}),  # the default
    ("anchor", {"required_support": 10}),
    ("sda-tcl", {"centers": "shared"}),
    ("sda-tcl", {"embedding_relu": False}),
    ("mcd", {"lr": 0.1}),
]
HARDWARE = {"device": "cpu", "precision": "float32"}

FIXTURE_DIRECTORY = Path(__file__).with_name("format_2")
FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1")
FORMAT_3_DIRECTORY = Path(__file__).with_name("format_3")
FORMAT_1_SETTINGS = {
    "steps": 12,
    "checkpoint_seconds": 0,
    "embedding": 8,
    "source_batch": 8,
    "target_batch": 8,
    "lr": 0.01,
    "source_prediction_weight": 0.4,
    "shrinkage": 0.4,
    "prior_count": 5.0,
    "start_step": 6,
}
FINISHED_RUNS = ["int8", "fine_tuned", "features", "labelled", "refined"]
CHECKPOINT_STEP = 9  # after the warm-up, which takes half of the steps
RECORDED_METHODS = [
    *("source-only", "dann", "cdan-e", "jan", "mcd", "mcc", "ent", "mme", "self-ensembling", "fixmatch", "tpn"),
    *("adr", "ape", "sda-tcl-origin", "sda-tcl", "cdac", "anchor"),
]
STUDIES = ["built_in", "variants", "demo", "directory", "infomax", "subclass"]
PLUGIN_EDITS = {"infomax": ("-weight * information", "weight * information"), "subclass": (".mean()", ".sum()")}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Work in a copy of the fixtures, and undo any registration afterwards."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "project"))
    snapshots = [(registry, dict(registry)) for registry in (METHODS, BENCHMARKS)]
    yield
    for registry, snapshot in snapshots:
        registry.clear()
        registry.update(snapshot)


@pytest.fixture(scope="module")
def expected():
    return json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


def read_features(domain):
    table = pd.read_csv(f"features_{domain}.csv")
    return table.drop(columns="label"), table.label


def read_images(directory):
    paths = sorted(Path(directory).glob("*/*.png"))
    return [np.array(Image.open(path)) for path in paths], [path.parent.name for path in paths]


def get_test_data(run_name):
    """Inputs and labels that no run was trained on."""
    return read_features("test") if run_name == "features" else read_images("held_out")


def load_run(run_name):
    return load(run_name, device="cpu", precision=None if run_name == "int8" else "float32")


def get_tolerance(run_name):
    return 0.02 if run_name == "int8" else 1e-4  # another processor may round an activation to the next integer


def make_module():
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.AvgPool2d(2))


def resume_run(method, callbacks=(), **changes):
    """Repeat the call that began an unfinished run. Returns the run and its target."""
    settings = SHARED_SETTINGS | UNFINISHED_SETTINGS | UNFINISHED_RUNS[method] | HARDWARE | changes
    if method == "mcd":
        source, target, backbone = read_images("photos/studio"), read_images("photos/phone")[0], make_module()
        backbone.load_state_dict(load_file("backbones/module.safetensors"))
    else:
        source, target, backbone = read_features("source"), read_features("target")[0], None
    output_directory = f"unfinished/{method}"
    run = adapt(source, target, out=output_directory, method=method, backbone=backbone, callbacks=callbacks, **settings)
    return run, target


def import_plugin(path):
    spec = importlib.util.spec_from_file_location(f"format_2_{Path(path).stem}", Path(path).absolute())
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def make_trials(study, plugin_directory="plugins"):
    register_dataset("shop", {"studio": "photos/studio", "phone": "photos/phone"})
    if study in PLUGIN_EDITS:
        import_plugin(f"{plugin_directory}/{study}.py")
    overrides = SHARED_SETTINGS | {"steps": 4}
    if study == "demo":
        return grid("demo", [("printed", "handwritten")], ["source-only", "sda-tcl"], 2, overrides=overrides)
    rows = {
        "built_in": {method: variant(method, **FORMAT_2_BEHAVIOR.get(method, {})) for method in RECORDED_METHODS},
        "variants": {
            "anchor": variant("anchor", **ANCHOR_SETTINGS, **FORMAT_2_BEHAVIOR["anchor"]),
            "sda-tcl": variant("sda-tcl", **SDA_TCL_SETTINGS),
            "cdac": variant("cdac", **CDAC_SETTINGS),
        },
        "directory": ["source-only"],
        "infomax": {"default": variant("infomax"), "half": variant("infomax", gamma=0.5)},
        "subclass": {"separate": variant("subclass", **SDA_TCL_SETTINGS)},
        "interrupted": {"sda-tcl": variant("sda-tcl", **SDA_TCL_SETTINGS, **UNFINISHED_SETTINGS)},
    }[study]
    dataset = "./photos" if study == "directory" else "shop"
    return grid(dataset, [("studio", "phone")], rows, 1, backbone="test_resnet.r160_in1k", size=16, overrides=overrides)


class StepCounter(Callback):
    step_count = 0

    def after_step(self, trainer, losses):
        self.step_count += 1


@pytest.mark.parametrize("model", ["adapted", "baseline"])
@pytest.mark.parametrize("run_name", FINISHED_RUNS)
def test_run_gives_the_same_predictions_and_scores(run_name, model, expected):
    run, stored, baseline = load_run(run_name), expected["runs"][run_name][model], model == "baseline"
    inputs, labels = get_test_data(run_name)
    probabilities = run.predict_proba(inputs, baseline=baseline)
    assert list(probabilities.columns) == stored["columns"]
    np.testing.assert_allclose(probabilities, stored["probabilities"], atol=get_tolerance(run_name))
    assert run.predict(inputs, baseline=baseline).label.tolist() == stored["labels"]
    assert run.evaluate((inputs, labels), baseline=baseline)["accuracy"] == pytest.approx(stored["accuracy"])


def test_feature_columns_are_matched_by_name(expected):
    reversed_columns = read_features("test")[0].iloc[:, ::-1]
    stored = expected["runs"]["features"]["adapted"]["probabilities"]
    np.testing.assert_allclose(load_run("features").predict_proba(reversed_columns), stored, atol=1e-4)


@pytest.mark.parametrize(("run_name", "settings"), [("fine_tuned", SDA_TCL_SETTINGS), ("refined", ANCHOR_SETTINGS)])
def test_summary_has_the_stored_settings(run_name, settings):
    summary = load_run(run_name).summary
    assert summary["steps"] == 40 and summary["train_seconds"] > 0
    assert {name: summary["settings"][name] for name in settings} == settings


def test_command_line_reproduces_the_stored_int8_predictions(run_cli):
    assert run_cli("predict", "int8", "photos/phone", "--out", "again.csv", "--device", "cpu")[0] == 0
    stored, actual = pd.read_csv("int8/predictions.csv"), pd.read_csv("again.csv")
    assert actual.label.tolist() == stored.label.tolist()
    np.testing.assert_allclose(actual.confidence, stored.confidence, atol=get_tolerance("int8"))


@pytest.mark.parametrize("run_name", ["labelled", "refined"])
def test_stored_labels_give_the_same_verdict(run_name, expected):
    verdict, stored = load_run(run_name).verdict(), expected["verdicts"][run_name]
    assert verdict.outcome == stored["outcome"]
    assert [verdict.gain, verdict.low, verdict.high, *verdict.accuracy] == pytest.approx(stored["estimates"], abs=0.5)


def test_widget_shows_the_stored_images_and_labels():
    widget = load_run("refined").label()
    assert len(widget.labels) == len(pd.read_csv("refined/your_labels.csv"))
    assert len(widget.cards) == sum(len(pd.read_csv(f"refined/{name}.csv")) for name in ("spot_check", "to_label"))


@pytest.mark.parametrize("run_name", ["int8", "fine_tuned"])
def test_exported_graph_gives_the_same_probabilities(run_name, expected):
    load_run(run_name).export("model.onnx")
    (probabilities,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": get_test_data(run_name)[0]})
    np.testing.assert_allclose(probabilities, expected["exported"][run_name], atol=1e-3)


def remove_ood_adjustment(probabilities):
    """Undo the "?" column and the uniform smoothing, since a model that finishes training now gets a new detector."""
    probabilities = np.asarray(probabilities)[:, :3]
    centered = probabilities / probabilities.sum(1, keepdims=True) - 1 / 3
    return centered / centered.max()


def assert_same_classifier(actual, expected, atol):
    np.testing.assert_allclose(remove_ood_adjustment(actual), remove_ood_adjustment(expected), atol=atol)


@pytest.mark.parametrize("out", ["model.onnx", "shipped"])
def test_export_of_an_earlier_detector_warns_about_its_features(out, caplog, monkeypatch):
    monkeypatch.setattr("uda_nb.storage.weights.export_onnx", lambda model, path: None)  # slow, and tested above
    load(FORMAT_3_DIRECTORY / "features").export(out)
    assert f"{out} holds the feature vectors of 30 single images" in caplog.text


def test_model_directory_keeps_an_earlier_detector():
    load(FORMAT_3_DIRECTORY / "features").export("shipped")
    stored = pd.read_csv(FORMAT_3_DIRECTORY / "probabilities.csv")
    np.testing.assert_allclose(load("shipped").predict_proba(read_features("test")[0]), stored, atol=1e-4)


def test_refine_keeps_the_stored_settings_and_labels(expected):
    load_run("refined").refine("refined_again")
    run, inputs = load_run("refined_again"), get_test_data("refined")[0]
    assert {name: run.summary["settings"][name] for name in ANCHOR_SETTINGS} == ANCHOR_SETTINGS
    assert run.summary["settings"]["required_support"] == 0
    # The new detector chooses which images move the class centers, so the classifier is only similar.
    assert_same_classifier(run.predict_proba(inputs), expected["refined_again"], atol=0.08)
    previous = expected["runs"]["refined"]["adapted"]["probabilities"]
    np.testing.assert_allclose(run.predict_proba(inputs, baseline=True), previous, atol=1e-4)


@pytest.mark.parametrize("method", UNFINISHED_RUNS)
def test_checkpoint_resumes_to_the_same_result(method, expected):
    counter = StepCounter()
    run, target = resume_run(method, [counter])
    assert counter.step_count == UNFINISHED_SETTINGS["steps"] - CHECKPOINT_STEP
    if method not in CORRECTED_METHODS:
        assert_same_classifier(run.predict_proba(target), expected["resumed"][method], atol=1e-3)


@pytest.mark.parametrize(("method", "changes"), CHANGED_SETTINGS)
def test_checkpoint_is_refused_with_a_changed_setting(method, changes):
    with pytest.raises(UserError, match=next(iter(changes))):
        resume_run(method, **changes)
    checkpoint = Path("unfinished", method, "checkpoint-0.pt")
    assert checkpoint.read_bytes() == (FIXTURE_DIRECTORY / checkpoint).read_bytes()


@pytest.mark.parametrize("key", ["hedge", "whole_frame", "seed"])
def test_checkpoint_is_refused_if_its_command_lacks_a_key(key):
    path = Path("unfinished/anchor/command.json")
    command = json.loads(path.read_text())
    del command[key]
    path.write_text(json.dumps(command))
    with pytest.raises(UserError, match="different run|lacks the key"):
        resume_run("anchor")


def test_reading_and_resuming_do_not_rewrite_stored_files():
    paths = [*Path("refined").glob("*.json"), Path("refined/model.safetensors"), Path("unfinished/anchor/command.json")]
    run = load_run("refined")
    run.evaluate(get_test_data("refined"))
    assert run.summary["method"] == resume_run("anchor")[0].summary["method"] == "anchor"
    assert [path for path in paths if path.read_bytes() != (FIXTURE_DIRECTORY / path).read_bytes()] == []


def test_format_3_run_gives_the_same_predictions_and_has_the_current_settings(finished_run):
    run = load(FORMAT_3_DIRECTORY / "features", device="cpu", precision="float32")
    stored = pd.read_csv(FORMAT_3_DIRECTORY / "probabilities.csv")
    np.testing.assert_allclose(run.predict_proba(read_features("test")[0]), stored, atol=1e-4)
    assert run.summary.keys() == finished_run.summary.keys()
    assert run.summary["settings"].keys() == finished_run.summary["settings"].keys()


def load_format_1_image_run():
    return load(FORMAT_1_DIRECTORY, backbone=nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.ReLU()), precision="float32")


def resume_format_1_run(callbacks=(), **changes):
    """Repeat the call that began the unfinished run in format 1."""
    features, labels = read_features("source")
    source = (features.to_numpy(np.float32), labels.astype(str).tolist())
    target = read_features("target")[0].to_numpy(np.float32)
    output_directory = shutil.copytree(FORMAT_1_DIRECTORY / "unfinished", "format_1_run")
    return adapt(source, target, out=output_directory, callbacks=callbacks, **FORMAT_1_SETTINGS | HARDWARE | changes)


def assert_same_predictions(table, stored_path):
    stored = pd.read_csv(stored_path, keep_default_na=False, dtype={"label": str})
    assert table.label.astype(str).tolist() == stored.label.tolist()
    np.testing.assert_allclose(table.confidence, stored.confidence, atol=1e-3)


def test_format_1_run_gives_the_same_predictions():
    table = load_format_1_image_run().predict(write_class_directories(Path("images"), 2, dim=True))
    assert_same_predictions(table, FORMAT_1_DIRECTORY / "predictions.csv")


def test_format_1_run_keeps_its_preprocessing(finished_run):
    old_run = load_format_1_image_run()
    pixels = np.asarray(make_image(0, 0).convert("L")).astype(np.uint16)
    twelve_bit_image = Image.fromarray(pixels * 16)
    dark_image = Image.fromarray(np.rint(pixels * 16 / 257).astype(np.uint8))  # 16-bit values scaled to 8 bits
    assert np.array_equal(*old_run.features([twelve_bit_image, dark_image]).inputs)
    assert not np.allclose(*finished_run.features([twelve_bit_image, dark_image]).inputs)
    assert old_run.model().backbone.preprocessing.resize == 9


def test_format_1_summary_has_the_current_keys_and_settings(finished_run):
    summary = load(FORMAT_1_DIRECTORY / "finished").summary
    assert summary.keys() == finished_run.summary.keys()
    assert summary["settings"].keys() == finished_run.summary["settings"].keys()
    expected = FORMAT_1_SETTINGS | {"standardise": False, "closed_set": True, "discount_gap": False}
    assert {name: summary["settings"][name] for name in expected} == expected


def test_format_1_run_gives_a_verdict_but_cannot_be_refined():
    directory = Path(shutil.copytree(FORMAT_1_DIRECTORY / "finished", "format_1_run"))
    audit_sample = pd.read_csv(directory / "spot_check.csv")
    predictions = pd.read_csv(directory / "predictions.csv")
    audit_sample["label"] = predictions.label[audit_sample.path].tolist()
    audit_sample.to_csv(directory / "spot_check.csv", index=False)
    verdict = load(directory).verdict()
    assert verdict.gain == pytest.approx(100 / len(predictions))  # the models disagree on one sample
    assert verdict.baseline == "the source-only model"
    with pytest.raises(UserError, match="has no inputs.json"):
        load(directory).refine("refined_format_1")


def test_format_1_checkpoint_resumes_to_the_same_result():
    counter = StepCounter()
    run = resume_format_1_run([counter])
    assert counter.step_count == FORMAT_1_SETTINGS["steps"] - CHECKPOINT_STEP
    assert_same_predictions(
        pd.read_csv(run.folder / "predictions.csv"), FORMAT_1_DIRECTORY / "finished/predictions.csv"
    )


def test_format_1_checkpoint_is_refused_with_a_setting_that_it_lacked():
    with pytest.raises(UserError, match="discount_gap=False; got discount_gap=True"):
        resume_format_1_run(discount_gap=True)


@pytest.mark.parametrize("study", STUDIES)
def test_records_are_found_and_only_corrected_methods_are_rerun(study, expected):
    trials = make_trials(study)
    table = outcomes(trials, "results")
    is_stale = np.array([trial.method in CORRECTED_METHODS for trial in trials])
    for column, values in expected["studies"][study].items():  # train_seconds identifies each record
        assert table[column][~is_stale].tolist() == pytest.approx(np.array(values)[~is_stale].tolist())
    assert table.accuracy[is_stale].isna().all()
    assert run_study(study, trials, "results", **HARDWARE) == is_stale.sum()


@pytest.mark.parametrize("study", PLUGIN_EDITS)
def test_edited_plugin_is_rerun(study):
    Path("edited").mkdir()
    Path(f"edited/{study}.py").write_text(Path(f"plugins/{study}.py").read_text().replace(*PLUGIN_EDITS[study]))
    trials = make_trials(study, "edited")
    assert outcomes(trials, "results").accuracy.isna().all()
    assert run_study(study, trials, "results", **HARDWARE) == len(trials)


def test_records_do_not_match_changed_images():
    shutil.copy("held_out/mug/0.png", "photos/phone/mug/0.png")
    assert outcomes(make_trials("variants"), "results").accuracy.isna().all()


def test_study_resumes_from_its_checkpoint(caplog):
    caplog.set_level("INFO", "uda_nb")
    trials = make_trials("interrupted")
    assert len(list(Path("results").glob("checkpoint-*.pt"))) == 1
    assert run_study("interrupted", trials, "results", **HARDWARE) == 1
    assert not list(Path("results").glob("checkpoint-*.pt"))
    assert f"step {CHECKPOINT_STEP}" in caplog.text
