"""A few seeded training steps of every built-in method, compared with `golden_losses.json`.

Study records are keyed by a method's `version`, so a change of behavior needs a new version. After raising it,
`python tests/test_golden.py METHOD` rewrites the method's entry. To rename a loss, edit its key in the JSON file.
"""

import json
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from uda_nb import DomainAdapter
from uda_nb.core.hardware import use_seed
from uda_nb.data.tasks import build_task
from uda_nb.methods.recipes import Options
from uda_nb.methods.registry import METHODS
from uda_nb.models.backbones import IdentityBackbone
from uda_nb.models.classifiers import load_classifier
from uda_nb.models.model import Head, HeadConfig, Model, initialize_from_class_means
from uda_nb.pipeline.fit import create_tuning_strategy, fit, resolve_task_config
from uda_nb.pipeline.initial_model import build_model_training_data
from uda_nb.training.trainer import Callback

GOLDEN_PATH = Path(__file__).with_name("golden_losses.json")
BUILT_IN_METHODS = [name for name, method_class in METHODS.items() if method_class.__module__.startswith("uda_nb.")]
TOLERANCE = {"rel": 2e-3, "abs": 1e-6}

# A warm-up takes at most half of the steps, so the last two steps have every loss term.
SHARED_SETTINGS = {"steps": 4, "source_batch": 8, "shot_batch": 4, "target_batch": 8}
# Adam is nearly invariant to the scale of a gradient, so the images use SGD, which is not.
IMAGE_SETTINGS = {"tune": "all", "size": 16, "embedding": 16, "optimiser": "sgd", "lr": 0.02, "backbone_lr_scale": 0.5}
# Thresholds that a barely trained network passes. Anchor's fallback has a case of its own.
METHOD_SETTINGS = {
    "self-ensembling": {"threshold": 0.35, "balance_weight": 0.005},
    "fixmatch": {"threshold": 0.35},
    "tpn": {"threshold": 0.35},
    "sda-tcl-origin": {"threshold": 0.35},
    "cdac": {"threshold": 0.35, "top_k": 2},
    "ape": {"entropy_limit": 1.05},
    "anchor": {"required_support": 0},
    "distill": {"teacher": "none", "replay_weight": 1},
}
# Each case is a key of DATA_FACTORIES and its settings.
SHARED_CASES = {"features": ("features", {"embedding": 16}), "images": ("images", IMAGE_SETTINGS)}
METHOD_CASES = {
    "mcd": {"features": ("features", {"embedding": 16, "embedding_relu": True})},
    "sda-tcl": {
        # With beta=2.5, the margin to the closest negative center is active.
        "separate": ("features", {"embedding": 16, "centers": "separate", "gap_weight": 0.5, "beta": 2.5}),
        "pull-only": ("features", {"embedding": 16, "push_target": False, "beta": 2.5}),
        "full-refresh": ("features", {"embedding": 16, "look_ahead": False, "refresh_every": 1}),
        "paper": ("images", {"recipe": "sda-tcl-paper", "size": 16, "discriminator_width": 32}),
    },
    "cdac": {
        "unaugmented-teacher": ("images", IMAGE_SETTINGS | {"unaugmented_teacher": True}),
        "paper": ("images", {"recipe": "cdac-paper", "size": 16}),
    },
    "anchor": {
        # The classes have 16 rows, so each has only part of this support.
        "fallback": ("features", {"embedding": 16, "required_support": 25}),
        "closed-set": ("features", {"embedding": 16, "closed_set": True}),
        "many-classes": ("many classes", {}),
    },
    "distill": {"images": ("images", IMAGE_SETTINGS | {"update_lr_scale": 0.02})},  # the default rate suits Adam
    "source-only": {"many-classes": ("many classes", {})},
    "tpn": {"images": ("images", IMAGE_SETTINGS | {"temperature": 1.0})},  # at the default, the loss underflows
}
OUTLIER_COUNT = 4


def make_features(class_count, rows_per_class):
    """Gaussian clusters, as the arguments of `fit`. The target is shifted, and its last rows belong to no class."""
    generator = np.random.RandomState(0)
    means = generator.randn(class_count, 32)
    shift = 0.5 * generator.randn(32)
    labels = np.tile(np.arange(class_count), rows_per_class)
    source = means[labels] + 0.8 * generator.randn(len(labels), 32)
    target = means[labels] + 0.8 * generator.randn(len(labels), 32) + shift
    target[-OUTLIER_COUNT:] = 1.5 * generator.randn(OUTLIER_COUNT, 32)
    return {"X": source.astype(np.float32), "y": labels, "target": target.astype(np.float32)}


def make_images():
    """Noise around a color for each class, as the arguments of `fit`. The target and the shots are darker."""
    generator = np.random.RandomState(0)
    labels = np.tile(np.arange(3), 6)
    colors = np.array([np.roll([160, 90, 90], label) for label in labels])[:, None, None]
    source, target, shots = (
        list((colors - offset + generator.randint(-60, 60, (len(labels), 16, 16, 3))).astype(np.uint8))
        for offset in (0, 25, 25)
    )
    return {"X": source, "y": labels, "target": target, "shots": (shots[:3], labels[:3])}


DATA_FACTORIES = {
    "features": partial(make_features, class_count=3, rows_per_class=16),
    "many classes": partial(make_features, class_count=101, rows_per_class=3),
    "images": make_images,
}


def make_backbone():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 4, 4, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.AvgPool2d(2))


class LossRecorder(Callback):
    def before_fit(self, trainer):
        self.losses = []

    def after_step(self, trainer, losses):
        self.losses.append({name: value.item() for name, value in losses.items()})


def get_cases(method):
    return SHARED_CASES | METHOD_CASES.get(method, {})


@use_seed(0)
def make_trained_model(data_name, data):
    if data_name == "images":
        return load_classifier(nn.Sequential(make_backbone(), nn.Flatten(), nn.Linear(16, 3)), range(3), size=16)
    head = Head(HeadConfig(32, 3))
    initialize_from_class_means(head, 4 * torch.from_numpy(data["X"]), torch.from_numpy(data["y"]))  # unconfident
    return Model([0, 1, 2], IdentityBackbone(32), head)


def run_source_free_case(method, data_name, data, settings):
    """Adapt a trained model with no source. On features, the source class means stand in for the class names."""
    model = make_trained_model(data_name, data)
    task = build_task(None, data["target"], data.get("shots"), model.classes)
    options = Options.from_keywords(method=method, device="cpu", precision="float32", **settings | {"embedding": 0})
    config = resolve_task_config(task, options)
    tuning = create_tuning_strategy(config, options, task, on_disk=False, initial_backbone=model.backbone)
    training_data = build_model_training_data(task.read_inputs(tuning.read), model, config, tuning.hardware)
    if data_name == "features":
        name_vectors = torch.from_numpy(data["X"].reshape(-1, 3, 32).mean(0))
        training_data = replace(training_data, teacher=replace(training_data, read_names=lambda: name_vectors))
    recorder = LossRecorder()
    adapted = fit(training_data, tuning, config, [recorder])
    probabilities = tuning.compute_probabilities(adapted, training_data.target[np.array([0, 1, -2, -1])])
    return {
        "losses": recorder.losses,
        "probabilities": probabilities.ravel().tolist(),
        "confidence": probabilities.amax(1).tolist(),
    }


def run_case(method, case):
    """Train, and return the losses of each step and the final predictions for the first two and last two rows."""
    data_name, case_settings = get_cases(method)[case]
    settings = {**SHARED_SETTINGS, **METHOD_SETTINGS.get(method, {}), **case_settings}
    data = DATA_FACTORIES[data_name]()
    if METHODS[method].is_source_free:
        return run_source_free_case(method, data_name, data, settings)
    backbone = make_backbone() if data_name == "images" else None
    recorder = LossRecorder()
    adapter = DomainAdapter(method=method, backbone=backbone, device="cpu", precision="float32", **settings)
    adapter.fit(**data, callbacks=[recorder])
    rows = np.asarray(data["target"])[[0, 1, -2, -1]]
    rows = list(rows) if data_name == "images" else rows
    return {
        "losses": recorder.losses,
        "probabilities": adapter.predict_proba(rows)[:, :3].ravel().tolist(),
        "confidence": adapter.predict_table(rows).confidence.tolist(),  # includes the open-set score
    }


def rewrite_entry(method, path=GOLDEN_PATH):
    """Store the results of `method` in `path`. At an unchanged version, only cases without a result are added."""
    golden = json.loads(path.read_text())
    entry = golden.get(method)
    version = METHODS[method].version
    results = entry["cases"] if entry and entry["version"] >= version else {}
    missing_cases = [case for case in get_cases(method) if case not in results]
    if not missing_cases:
        raise SystemExit(f"{path.name} has {method} at version={entry['version']}. Raise `version` in its class first.")
    for case in missing_cases:
        results[case] = run_case(method, case)
    golden[method] = {"version": version, "cases": results}
    path.write_text(format_golden_results(golden))


def format_golden_results(golden):
    """Serialize `golden` as JSON with six significant digits, and each innermost container on one line."""
    rounded = json.loads(json.dumps(golden), parse_float=lambda text: float(f"{float(text):.6g}"))
    innermost_container = r"[\[{][^\[\]{}]*[\]}]"
    text = re.sub(innermost_container, lambda match: json.dumps(json.loads(match[0])), json.dumps(rounded, indent=1))
    return text + "\n"


@pytest.mark.parametrize(("method", "case"), [(name, case) for name in BUILT_IN_METHODS for case in get_cases(name)])
def test_method_matches_golden_results(method, case):
    entry = json.loads(GOLDEN_PATH.read_text()).get(method)
    version = METHODS[method].version
    command = f"`python tests/test_golden.py {method}`"
    assert entry and case in entry["cases"], f"No result is stored for {method}, case={case}. Run {command}."
    assert entry["version"] == version, f"{method} has version={version}, not {entry['version']}. Run {command}."
    expected = entry["cases"][case]
    actual = run_case(method, case)
    message = (
        f"{method} behaves differently at version={version}. If that is intended, "
        f"raise `version` in {METHODS[method].__name__}, then run {command}."
    )
    assert actual["losses"] == [pytest.approx(losses, **TOLERANCE) for losses in expected["losses"]], message
    assert actual["probabilities"] == pytest.approx(expected["probabilities"], **TOLERANCE), message
    assert actual["confidence"] == pytest.approx(expected["confidence"], **TOLERANCE), message


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_tolerance_detects_any_loss_term_scaled_by_ten_percent(method):
    cases = json.loads(GOLDEN_PATH.read_text())[method]["cases"]
    for case in SHARED_CASES:
        for name in cases[case]["losses"][-1]:
            values = np.array([losses.get(name, 0) for losses in cases[case]["losses"]])
            assert 1.1 * values != pytest.approx(values, **TOLERANCE), f"The loss {name} is inactive in case={case}."


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_method_declares_its_own_version(method):
    """An inherited version would invalidate this method's records whenever its base class changes."""
    assert "version" in vars(METHODS[method])


def test_entry_is_rewritten_only_at_a_higher_version(tmp_path, monkeypatch):
    path = tmp_path / "golden.json"
    version = METHODS["mcc"].version
    original = json.dumps({"mcc": {"version": version, "cases": dict.fromkeys(get_cases("mcc"))}})
    path.write_text(original)
    with pytest.raises(SystemExit, match="Raise `version`"):
        rewrite_entry("mcc", path)
    assert path.read_text() == original
    monkeypatch.setattr(METHODS["mcc"], "version", version + 1)
    rewrite_entry("mcc", path)
    entry = json.loads(path.read_text())["mcc"]
    assert entry["version"] == version + 1
    assert len(entry["cases"]["features"]["losses"]) == SHARED_SETTINGS["steps"]


if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= set(BUILT_IN_METHODS):
        raise SystemExit(f"Usage: python tests/test_golden.py METHOD..., from {', '.join(BUILT_IN_METHODS)}")
    for method_name in sys.argv[1:]:
        rewrite_entry(method_name)
