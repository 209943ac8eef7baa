"""A researcher's methods, data sets and studies, from the command line."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import FAST_FLAGS, FAST_OPTIONS, make_image, write_class_directories
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from uda_nb.app.grids import STUDIES
from uda_nb.data.benchmarks import BENCHMARKS
from uda_nb.methods.registry import METHODS

PLUGIN_SOURCE = f"""
from __future__ import annotations
from dataclasses import dataclass
from uda_nb.app.grids import grid, register_study
from uda_nb.data.benchmarks import register_dataset
from uda_nb.methods.adversarial import entropy
from uda_nb.methods.registry import register
from uda_nb.training.method import Method


@dataclass(eq=False)
class MinEntropy(Method):
    gamma: float = 0.1

    def losses(self, batch):
        target_entropy = entropy(self.head.classify(self.embed(batch.target[0]))).mean()
        return self.labelled_losses(batch) | dict(entropy=self.gamma * target_entropy)


register("min-entropy", MinEntropy)
register_dataset("shop", dict(studio="photos/studio", phone="photos/phone"))
shared = dict(backbone="{FAST_OPTIONS["backbone"]}", size=32, shots=1, overrides=dict(steps=3))
register_study("by-name", grid("shop", [("studio", "phone")], ["min-entropy"], 1, **shared))
register_study("by-directory", grid("./photos", [("phone", "studio")], ["source-only"], 1, **shared))
"""


@pytest.fixture(autouse=True)
def plugin_directory(tmp_path, monkeypatch):
    """Work in a directory that has a plug-in and two domains, and undo the plug-in's registrations afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_class_directories(tmp_path / "photos/studio")
    write_class_directories(tmp_path / "photos/phone", dim=True)
    (tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
    snapshots = [(registry, dict(registry)) for registry in (METHODS, BENCHMARKS, STUDIES)]
    yield
    for registry, snapshot in snapshots:
        registry.clear()
        registry.update(snapshot)


def read_scalars(log_directory, tag):
    """Return a TensorBoard curve as a dict from step to value."""
    events = EventAccumulator(str(log_directory)).Reload().Scalars(tag)
    return {event.step: event.value for event in events}


def read_settings(run_directory):
    return json.loads(Path(run_directory, "run.json").read_text())["settings"]


def test_plugin_method_gets_the_cdac_recipe_and_logs_its_losses(run_cli):
    command = ["run", "shop", "studio", "phone", "--shots", 1, "--recipe", "paper", "--plugin", "plugin.py"]
    command += [*FAST_FLAGS, "--steps", 4]
    plugin_flags = ["--method", "min-entropy", "--set", "gamma=-0.5", "--log", "tensorboard"]
    assert run_cli(*command, "--method", "cdac", "--out", "cdac")[0] == 0
    assert run_cli(*command, *plugin_flags, "--out", "plugin")[0] == 0

    cdac_settings = read_settings("cdac")
    plugin_settings = read_settings("plugin")
    assert {name for name, value in plugin_settings.items() if value != cdac_settings.get(name)} == {"gamma", "hidden"}
    assert plugin_settings["optimiser"] == "sgd"

    history = pd.read_csv("plugin/history.csv").query("model == 'adapted'").set_index("step")
    assert len(history) == 4
    assert read_scalars("plugin/logs/min-entropy", "entropy") == pytest.approx(history.entropy.to_dict())
    assert len(read_scalars("plugin/logs/source-only", "labelled")) == 4


@pytest.mark.parametrize("study", ["by-name", "by-directory"])
def test_plugin_study_reruns_only_when_its_images_change(study, run_cli, tmp_path):
    def run_and_count_records():
        status, output = run_cli(
            "study", study, "--plugin", "plugin.py", "--results", "results", "--log", "tensorboard"
        )
        assert status == 0
        assert "(1)" in output
        return len((tmp_path / f"results/{study}.jsonl").read_text().splitlines())

    assert run_and_count_records() == 1
    assert run_and_count_records() == 1
    assert list(read_scalars(next(tmp_path.glob("results/logs/*")), "labelled")) == [1, 2, 3]
    make_image(0, 99).save(tmp_path / "photos/phone/007/photo 0.png")
    assert run_and_count_records() == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--plugin", "absent.py"], "not a Python file"),
        (["--plugin", "obsolete.py"], "Rename it to 'embedding_relu'"),
        (["--log", "csv"], "Unknown tracker"),
    ],
)
def test_invalid_flag_fails_before_the_run_directory_is_created(flags, message, run_cli, tmp_path):
    (tmp_path / "obsolete.py").write_text(PLUGIN_SOURCE.replace("gamma: float = 0.1", "rectified: bool = True"))
    status, output = run_cli("adapt", "photos/studio", "photos/phone", "--out", "run", *flags)
    assert status == 1
    assert message in output
    assert not (tmp_path / "run").exists()
