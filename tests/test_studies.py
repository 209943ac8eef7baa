"""Declared studies are valid, and running one shards, resumes and validates correctly."""

import math
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import FAST_OPTIONS, make_image
from hypothesis import given
from hypothesis import strategies as st

from uda_nb import UserError
from uda_nb.app import studies, trials
from uda_nb.app.grids import STUDIES, grid, study_trials, sweep
from uda_nb.app.scenarios import TARGET_SUBSETS, select_target_subset
from uda_nb.app.studies import best_on_validation, outcomes, parse_shard, run_study
from uda_nb.data import benchmarks, decoding
from uda_nb.data.digits import printed_digits
from uda_nb.data.images import Preprocessing
from uda_nb.methods.registry import METHODS
from uda_nb.models.backbones import DINOV2_SMALL, UNTRAINED_BACKBONES
from uda_nb.models.loading import make_backbone
from uda_nb.models.tuning import TuningStrategy
from uda_nb.pipeline import fit
from uda_nb.storage.records import append_study_record
from uda_nb.training.trainer import Trainer

DEMO = [("printed", "handwritten")]
CLASSES = ["Mug", "Alarm_Clock", "axe"]
IMAGES_PER_CLASS = 6
# For each data set: its directory of standard splits, its domains as the splits name them, and an image's path.
LAYOUTS = {
    "office31": ("office", ["amazon", "webcam", "dslr"], "{0}/images/{1}/frame_{2:04}.jpg"),
    "office-home": ("office_home", ["Art", "Clipart", "Product", "Real"], "{0}/{1}/{2:05}.jpg"),
    "domainnet": ("multi", ["real", "clipart", "painting", "sketch"], "{0}/{1}/real_001_{2:06}.jpg"),
    "visda": (None, ["train", "validation"], "{0}/{1}/{1}_{2}.jpg"),
    "pacs_small": (None, ["photo", "cartoon", "sketch"], "{0}/{1}/{2}.jpg"),
}
DOMAIN_DIRECTORIES = {"Real": "Real World"}


def write_domain(directory, domain, domain_index, path_pattern):
    """Write the images of one domain, and return their lines for a split file."""
    lines = []
    for number, label in np.ndindex(IMAGES_PER_CLASS, len(CLASSES)):
        path = directory / path_pattern.format(DOMAIN_DIRECTORIES.get(domain, domain), CLASSES[label], number)
        path.parent.mkdir(parents=True, exist_ok=True)
        make_image(label, 10 * domain_index + number).save(path)
        lines.append(f"{path_pattern.format(domain, CLASSES[label], number)} {label}\n")
    return lines


def write_splits(directory, domain, lines):
    splits = {f"labeled_source_images_{domain}": lines, f"validation_target_images_{domain}_3": lines[9:]}
    for shots in (1, 3):
        splits[f"labeled_target_images_{domain}_{shots}"] = lines[: len(CLASSES) * shots]
        splits[f"unlabeled_target_images_{domain}_{shots}"] = lines[len(CLASSES) * shots :]
    directory.mkdir(parents=True, exist_ok=True)
    for name, split_lines in splits.items():
        (directory / f"{name}.txt").write_text("".join(split_lines))


@pytest.fixture(scope="module")
def benchmark_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for dataset, (split_directory, domains, path_pattern) in LAYOUTS.items():
        for domain_index, domain in enumerate(domains):
            lines = write_domain(root / dataset, domain, domain_index, path_pattern)
            if split_directory:
                write_splits(root / "ssda_splits" / split_directory, domain, lines)
    shutil.copytree(root / "domainnet/real/axe", root / "domainnet/real/not_in_the_126")
    return root


@pytest.fixture
def data_root(benchmark_directory, tmp_path, monkeypatch):
    """A data root with a tiny copy of every benchmark, in its published layout."""
    root = shutil.copytree(benchmark_directory, tmp_path / "data")
    monkeypatch.setenv("UDA_NB_DATA", str(root))
    monkeypatch.setattr(benchmarks, "load_digit_split", lambda *_, **__: printed_digits(60))
    return root


def list_paper_trials():
    return [trial for name in STUDIES for trial in study_trials(name, "paper") if trial.seed == 0]


def select_covering_trials(candidates):
    """Select the first trial for each method and backbone, each override of a method, and each value of an option."""
    option_names = ("dataset", "tune", "recipe", "shots", "cut", "precision", "track", "validate")
    covered = set()
    selected = []
    for trial in candidates:
        cases = {(trial.method, trial.get_config().backbone)}
        cases.update((trial.method, name) for name in trial.overrides)
        cases.update((name, getattr(trial, name)) for name in option_names)
        if not cases <= covered:
            covered.update(cases)
            selected.append(trial)
    return selected


def assert_trial_trains(trial, directory):
    """Train `trial` for two steps, and check that its record fits the schema."""
    overrides = dict(trial.overrides, steps=2, source_batch=2, shot_batch=2, target_batch=2)
    if "start_step" in trial.get_config().settings:
        overrides["start_step"] = 1
    record = trials.run_trial(replace(trial, seed=1, overrides=overrides), "cpu")
    assert math.isfinite(record["calibration_error"]), trial
    assert record["settings"]["steps"] == 2, trial
    append_study_record(directory / "study.jsonl", record)


def test_every_paper_scale_trial_has_a_valid_configuration_and_task(data_root):
    paper_trials = list_paper_trials()
    for trial in paper_trials:
        assert isinstance(trial.get_config().build_method(), METHODS[trial.method]), trial
    for arguments in {(trial.dataset, trial.source, trial.target, trial.shots) for trial in paper_trials}:
        task = benchmarks.load_task(*arguments)
        assert len(task.source) and len(task.target), arguments


def test_paper_scale_trial_trains_for_each_method_backbone_and_cut(data_root, tmp_path, monkeypatch):
    def make_small_backbone(name, *_, **__):
        if name in UNTRAINED_BACKBONES:
            return make_backbone(name, None, False)
        small_name = "test_vit" if name == DINOV2_SMALL else FAST_OPTIONS["backbone"]
        return make_backbone(small_name, FAST_OPTIONS["size"], False)

    def encode_class_names(tuning, names):
        return torch.eye(len(names), tuning.backbone.width)

    monkeypatch.setattr(fit, "make_backbone", make_small_backbone)
    monkeypatch.setattr("uda_nb.pipeline.initial_model.make_backbone", make_small_backbone)
    monkeypatch.setattr(TuningStrategy, "encode_class_names", encode_class_names)
    for trial in select_covering_trials(list_paper_trials()):
        assert_trial_trains(trial, tmp_path)


@pytest.mark.parametrize(("backbone", "size"), [("alexnet", 64), ("resnet34.tv_in1k", 32), ("resnet50.tv_in1k", 32)])
def test_paper_scale_trial_fine_tunes_the_real_architecture(backbone, size, data_root, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "make_backbone", lambda name, *_, **__: make_backbone(name, size, False))
    candidates = (trial for trial in list_paper_trials() if trial.method in ("sda-tcl", "cdac"))
    trial = next(trial for trial in candidates if trial.backbone == backbone and trial.recipe == "paper")
    assert_trial_trains(replace(trial, validate=False), tmp_path)


def test_standard_split_is_loaded_and_a_missing_image_is_reported(data_root):
    task = benchmarks.load_task("domainnet", "real", "sketch", shots=1)
    assert (len(task.source), len(task.shots), len(task.target)) == (18, 3, 15)
    task.target.items[0].unlink()
    with pytest.raises(UserError, match="missing"):
        benchmarks.load_task("domainnet", "real", "sketch", shots=1)


def test_image_is_decoded_once_across_splits(data_root, tmp_path, monkeypatch):
    monkeypatch.setenv("UDA_NB_CACHE", str(tmp_path / "cache"))
    original_decode = Preprocessing.decode
    decoded = []

    def decode(preprocessing, content):
        decoded.append(content)
        return original_decode(preprocessing, content)

    monkeypatch.setattr(Preprocessing, "decode", decode)
    for source, target, shots in [("real", "sketch", 1), ("real", "sketch", 3), ("sketch", "real", 3)]:
        task = benchmarks.load_task("domainnet", source, target, shots)
        task.read_inputs(lambda samples: decoding.load_pixels(samples, Preprocessing(8, 8)))
    assert len(decoded) == len(set(decoded)) == 36


@given(st.integers(1, 9), st.integers(0, 30))
def test_shards_partition_the_trials(shard_count, trial_count):
    shards = [parse_shard(f"{index}/{shard_count}") for index in range(1, shard_count + 1)]
    indices = [index for start, stride in shards for index in range(start, trial_count, stride)]
    assert sorted(indices) == list(range(trial_count))


@given(st.lists(st.integers(0, 6), min_size=1, max_size=80), st.sampled_from(TARGET_SUBSETS), st.integers(0, 9))
def test_target_subset_is_a_nonempty_sorted_set_of_indices(labels, cut, seed):
    indices = select_target_subset(np.array(labels), cut, seed).tolist()
    assert indices
    assert indices == sorted(set(indices) & set(range(len(labels))))


def test_unknown_cut_is_rejected_with_a_suggestion():
    with pytest.raises(UserError, match="40-queried"):
        trials.run_trial(trials.Trial("demo", *DEMO[0], "source-only", cut="40-query"))


def test_study_shards_resumes_and_skips_recorded_trials(tmp_path, monkeypatch):
    study = grid("demo", DEMO, ["source-only"], overrides={"steps": 6, "checkpoint_seconds": 0})
    assert run_study("study", study, tmp_path, "1/2") == 1
    assert outcomes(study, tmp_path).accuracy.notna().tolist() == [False, True, False]
    original_train_step = Trainer.train_step
    steps = []

    def interrupt_fourth_step(trainer):
        steps.append(trainer.feed.step)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return original_train_step(trainer)

    monkeypatch.setattr(Trainer, "train_step", interrupt_fourth_step)
    with pytest.raises(KeyboardInterrupt):
        run_study("study", study, tmp_path, "2/2")
    assert run_study("study", study, tmp_path, "2/2") == 2
    assert steps[:6] == [0, 1, 2, 3, 3, 4]
    assert run_study("study", study, tmp_path) == 0


def test_large_study_logs_its_disk_usage_before_the_first_trial(tmp_path, monkeypatch, caplog):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(studies, "execute_trials", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_study("cdac-table4", study_trials("cdac-table4", "paper"), tmp_path)
    assert re.search(r"252 trials will need about 13.0 GB of data .* 28.5 GB of decoded images", caplog.text)


def test_checkpoint_is_selected_by_validation_accuracy(monkeypatch):
    # Each evaluation scores the validation shots, and then the target if their accuracy is the best so far.
    accuracies = iter([50, 1, 80, 2, 80, 3, 70, 70])
    monkeypatch.setattr(trials, "_evaluate_accuracy", lambda *_: next(accuracies))
    record = trials.run_trial(trials.Trial("demo", *DEMO[0], "ent", validate=True, overrides={"steps": 15}))
    assert (record["selected_step"], record["selected_accuracy"], record["validation_accuracy"]) == (10, 3, 70)


def test_sweep_is_decided_by_validation_accuracy(tmp_path):
    study = grid("demo", DEMO, sweep("source-only", lr=[1e-9, 3e-3], steps=[15]), 1, shots=1, validate=True)
    run_study("sweep", study, tmp_path)
    results = outcomes(study, tmp_path)
    negated = results.assign(accuracy=-results.accuracy, selected_accuracy=-results.selected_accuracy)
    assert list(best_on_validation(negated).row) == ["source-only, lr=0.003, steps=15"]
    with pytest.raises(UserError, match="validate=True"):
        best_on_validation(outcomes([replace(trial, validate=False) for trial in study], tmp_path))
