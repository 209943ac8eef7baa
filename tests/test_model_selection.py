"""Scores that use no target label, and the choice of a sweep's row."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy

from uda_nb import UserError
from uda_nb.app import trials as trials_module
from uda_nb.app.grids import grid, select_best_rows
from uda_nb.app.studies import outcomes, run_study
from uda_nb.app.trials import Trial, run_trial
from uda_nb.components import model_selection
from uda_nb.components.model_selection import compute_snd, split_source
from uda_nb.data.inputs import load_samples
from uda_nb.data.tasks import Task

SCORES = ["reverse_accuracy", "snd"]
ARGUMENTS = {"backbone": "test_resnet.r160_in1k", "tune": "head", "validate": "unsupervised"}


def make_clusters(classes, seed):
    """Twenty feature vectors for each of `classes`, around the axis with its index."""
    labels = np.repeat(classes, 20)
    features = 8 * np.eye(4)[labels] + np.random.default_rng(seed).normal(size=(len(labels), 4))
    return load_samples((features, labels), labelled=True)


@pytest.fixture
def run_on_target(monkeypatch):
    """Run a trial from three clusters to the given target."""

    def run(target, method="sda-tcl", **overrides):
        monkeypatch.setattr(trials_module, "_task_cache", {})
        monkeypatch.setattr(trials_module, "load_task", lambda *_: Task(make_clusters([0, 1, 2], seed=0), target))
        return run_trial(Trial("office31", "dslr", "amazon", method, overrides={"steps": 20, **overrides}, **ARGUMENTS))

    return run


@given(st.lists(st.integers(0, 5), min_size=1, max_size=80), st.integers(0, 9))
def test_source_split_is_a_stratified_partition_that_keeps_every_class(values, seed):
    labels = torch.tensor(values)
    train_indices, held_out_indices = split_source(labels, seed)
    assert sorted([*train_indices.tolist(), *held_out_indices.tolist()]) == list(range(len(labels)))
    assert set(labels[train_indices].tolist()) == set(values)
    held_out_counts = labels[held_out_indices].bincount(minlength=6)
    assert (held_out_counts - labels.bincount(minlength=6) / 10).abs().max() <= 1


@given(st.integers(2, 12), st.integers(1, 13))
def test_snd_equals_its_formula_for_any_batch_size(count, batch_size):
    probabilities = np.random.default_rng(count).dirichlet(np.ones(3), count)
    similarities = 1 - cdist(probabilities, probabilities, "cosine")
    expected = np.mean([entropy(softmax(np.delete(row, index) / 0.05)) for index, row in enumerate(similarities)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_selection, "SND_BATCH_SIZE", batch_size)
        assert compute_snd(torch.tensor(probabilities)) == pytest.approx(expected)


@pytest.mark.parametrize("method", ["sda-tcl", "anchor"])
def test_scores_do_not_depend_on_hidden_labels(run_on_target, method):
    target = make_clusters([0, 1, 2], seed=1)
    record = run_on_target(target, method)
    relabelled_record = run_on_target(replace(target, labels=np.roll(target.labels, 20).tolist()), method)
    assert record["accuracy"] > 90 > 10 > relabelled_record["accuracy"]
    assert [relabelled_record[score] for score in SCORES] == [record[score] for score in SCORES]


def test_reverse_model_adapts_from_pseudo_labels_to_the_source_without_its_held_out_tenth(run_on_target, monkeypatch):
    datasets = []
    fit = trials_module.fit
    monkeypatch.setattr(trials_module, "fit", lambda data, *arguments: datasets.append(data) or fit(data, *arguments))
    record = run_on_target(make_clusters([2, 0, 1], seed=1), "anchor")
    forward, reverse = datasets
    assert len(forward.source) == 54
    assert reverse.source is forward.target and reverse.target is forward.source
    assert reverse.source_labels.tolist() == [2] * 20 + [0] * 20 + [1] * 20
    assert record["reverse_accuracy"] == 100


@pytest.mark.parametrize("classes", [[2], [1, 2]])
def test_class_with_no_pseudo_label_counts_as_wrong(run_on_target, classes):
    record = run_on_target(make_clusters(classes, seed=1), "source-only", embedding=0, class_mean_init=True)
    assert record["reverse_accuracy"] == pytest.approx(100 * len(classes) / 3)


def test_scores_are_recorded_for_a_trained_backbone_under_their_own_identity(tmp_path):
    overrides = {"steps": 2, "source_batch": 4, "target_batch": 4}
    trials = grid("demo", [("printed", "handwritten[1,2]")], ["dann"], 1, validate="unsupervised", overrides=overrides)
    assert run_study("study", trials, tmp_path) == 1
    assert outcomes(trials, tmp_path)[SCORES].notna().all(axis=None)
    assert outcomes([replace(trials[0], validate=value) for value in (False, True)], tmp_path).accuracy.isna().all()


def test_unknown_validation_is_rejected():
    with pytest.raises(UserError, match="validate='reverse'"):
        Trial("demo", "printed", "handwritten", "dann", validate="reverse")


def test_each_task_gets_the_row_with_the_best_mean_score():
    results = pd.DataFrame({"task": list("aaaabbbb"), "row": list("xxyyxxyy"), "snd": [9, 0, 5, 5, 2, 2, 1, 3]})
    results = results.assign(dataset="demo", shots=0, accuracy=-results.snd)
    assert select_best_rows(results, "snd").index.tolist() == [2, 3, 4, 5]
    with pytest.raises(UserError, match="reverse_accuracy.*validate='unsupervised'"):
        select_best_rows(results, "reverse_accuracy")
    with pytest.raises(UserError, match="'accuracy'"):
        select_best_rows(results, "accuracy")
