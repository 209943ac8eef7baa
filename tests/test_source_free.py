"""SHOT and Distill on synthetic features, and as trials."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import write_class_directories
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from uda_nb.app.grids import grid, variant
from uda_nb.app.trials import run_trial
from uda_nb.core.hardware import detect_hardware
from uda_nb.data.batches import TrainingData
from uda_nb.methods.source_free import Distill, Shot, estimate_name_reliability
from uda_nb.models.backbones import IdentityBackbone
from uda_nb.models.model import Head, HeadConfig
from uda_nb.training.settings import Training
from uda_nb.training.trainer import Trainer

CLASS_COUNT = 6
MEANS = torch.randn(CLASS_COUNT, 48, generator=torch.Generator().manual_seed(0))
TEACHER_MEANS = torch.eye(CLASS_COUNT, 12)
NO_LABELS = torch.zeros(0, dtype=torch.long)


def draw_features(means, labels, noise, seed=1):
    return means[labels] + noise * torch.randn(
        len(labels), means.shape[1], generator=torch.Generator().manual_seed(seed)
    )


def make_data(labels, noise=3.0, names=None, feature_scale=1.0):
    """A nearest-mean model, a noisy target of `labels`, and a teacher in which the classes are far apart."""
    head = Head(HeadConfig(MEANS.shape[1], CLASS_COUNT))
    head.classifier.load_state_dict({"weight": MEANS / 6 / feature_scale, "bias": -MEANS.square().sum(1) / 12})

    def wrap_target(target, **fields):
        target = target.numpy()
        return TrainingData(list(range(CLASS_COUNT)), target[:0], NO_LABELS, target, target[:0], NO_LABELS, **fields)

    teacher = wrap_target(draw_features(TEACHER_MEANS, labels, 0.1, seed=2), read_names=lambda: names)
    return wrap_target(feature_scale * draw_features(MEANS, labels, noise), initial_head=head, teacher=teacher)


def train_method(method, data, steps=60):
    settings = Training(steps=steps, embedding=0, weak_dropout=0, target_batch=64)
    Trainer(method, IdentityBackbone(data.target.shape[1]), data, settings, detect_hardware("cpu")).fit()
    return method


def measure_accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean().item()


@pytest.mark.parametrize("class_sizes", [[30] * 6, [60, 60, 0, 0, 0, 0], [80, 40, 20, 10, 5, 2]])
def test_teacher_corrects_the_model_on_balanced_partial_and_imbalanced_targets(class_sizes):
    labels = torch.arange(CLASS_COUNT).repeat_interleave(torch.tensor(class_sizes))
    data = make_data(labels)
    target = torch.from_numpy(data.target)
    method = train_method(Distill(replay_weight=1), data)
    initial_accuracy = measure_accuracy(data.initial_head(target), labels)
    assert measure_accuracy(train_method(Distill(), data).head(target), labels) >= initial_accuracy
    assert measure_accuracy(method.soft_labels, labels) > initial_accuracy + 0.04
    assert measure_accuracy(method.head(target), labels) > initial_accuracy + 0.02


def test_replay_keeps_the_classes_that_the_target_lacks():
    data = make_data(torch.arange(120) % 2)
    labels = 2 + torch.arange(200) % 4
    source = draw_features(MEANS, labels, noise=2.0, seed=3)
    with_replay, without_replay = (
        measure_accuracy(train_method(Distill(replay_weight=weight), data).head(source), labels) for weight in (1, 0)
    )
    assert with_replay > max(0.85, without_replay + 0.05)


def test_correct_names_help_and_shuffled_names_are_ignored():
    labels = torch.arange(18) % CLASS_COUNT  # too few for the clusters alone
    soft_labels = {
        key: train_method(Distill(), make_data(labels, noise=4.0, names=names), steps=1).soft_labels
        for key, names in {
            "none": None,
            "correct": 20 * TEACHER_MEANS,
            "shuffled": 20 * TEACHER_MEANS.roll(1, 0),
        }.items()
    }
    assert measure_accuracy(soft_labels["none"], labels) < measure_accuracy(soft_labels["correct"], labels) == 1
    torch.testing.assert_close(soft_labels["shuffled"], soft_labels["none"])


@given(st.integers(2, 6), st.integers(1, 30), st.integers(0, 100))
def test_names_that_always_give_one_class_have_no_reliability(class_count, image_count, seed):
    probabilities = torch.rand(image_count, class_count, generator=torch.Generator().manual_seed(seed))
    name_logits = F.one_hot(torch.zeros(image_count, dtype=torch.long), class_count).float()
    assert not estimate_name_reliability(name_logits, probabilities).any()


@pytest.mark.parametrize("method_class", [Distill, Shot])
def test_head_is_the_trained_layer_plus_its_update(method_class):
    data = make_data(torch.arange(60) % CLASS_COUNT)
    target = torch.from_numpy(data.target)
    method = train_method(method_class(), data, steps=10)
    torch.testing.assert_close(method.head(target), method.compute_logits(target), atol=1e-4, rtol=0)
    assert not torch.allclose(method.head(target), data.initial_head(target), atol=0.01)


def test_distill_does_not_depend_on_the_scale_of_the_features():
    logits = []
    for feature_scale in (1.0, 100.0):
        data = make_data(torch.arange(60) % CLASS_COUNT, feature_scale=feature_scale)
        logits.append(train_method(Distill(), data, steps=10).head(torch.from_numpy(data.target)))
    torch.testing.assert_close(*logits, atol=0.05, rtol=0)


def test_shots_override_the_model():
    labels = torch.arange(120) % CLASS_COUNT
    data = make_data(labels, noise=1.0)
    swapped_labels = torch.tensor([1, 0, 2, 3, 4, 5])[labels]
    shot_fields = {"shot_labels": swapped_labels[:60]}
    teacher = replace(data.teacher, shots=data.teacher.target[:60], **shot_fields)
    method = train_method(Distill(), replace(data, shots=data.target[:60], teacher=teacher, **shot_fields))
    assert measure_accuracy(method.head(torch.from_numpy(data.target[:60])), swapped_labels[:60]) > 0.8  # it was 2 / 3


@pytest.mark.parametrize(("cut", "tune"), [("held-out", "head"), ("three-rounds", "head"), ("three-rounds", "last-1")])
def test_trial_scores_held_out_images_and_trains_without_the_source(cut, tune, tmp_path, monkeypatch):
    from uda_nb.app import source_free_trials
    from uda_nb.methods.recipes import RECIPES

    monkeypatch.setitem(RECIPES, "head", {**RECIPES["head"], "steps": 20, "lr": 0.05})
    for domain in "abc":
        write_class_directories(tmp_path / domain, count=5, dim=domain != "a")
    rounds = []
    build_data = source_free_trials.build_model_training_data

    def record_round(*arguments):
        rounds.append(build_data(*arguments))
        return rounds[-1]

    monkeypatch.setattr(source_free_trials, "build_model_training_data", record_round)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 4, 4), torch.nn.ReLU(), torch.nn.Conv2d(4, 4, 1))
    rows = {"distill": variant("distill", steps=2, teacher="none")}
    (trial,) = grid(tmp_path, [("a", "b")], rows, seeds=1, backbone=backbone, size=8, tune=tune, cut=cut)
    record = run_trial(trial, "cpu")
    assert [len(data.target) for data in rounds] == {"held-out": [12], "three-rounds": [8, 7, 15]}[cut]
    assert all(len(data.source) == 0 for data in rounds)
    assert np.isfinite(record["source_accuracy"])
    assert ("held_out_accuracy" in record) == (cut == "held-out")
