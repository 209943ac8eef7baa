"""Every method that trains on a source learns the target, and hidden target labels cannot reach it."""

from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from conftest import make_image
from torch import nn

from uda_nb import DomainAdapter
from uda_nb.core.hardware import detect_hardware
from uda_nb.data.batches import Batch, TrainingData
from uda_nb.data.decoding import CachedImageArray
from uda_nb.data.inputs import load_samples
from uda_nb.data.tasks import Task, encode_labels
from uda_nb.methods import anchor
from uda_nb.methods.recipes import Options
from uda_nb.methods.registry import METHODS
from uda_nb.models.loading import make_backbone
from uda_nb.models.tuning import get_tuning_strategy
from uda_nb.pipeline.fit import resolve_task_config
from uda_nb.training.trainer import Trainer

SOURCE_METHODS = [name for name, method in METHODS.items() if not method.is_source_free]
SMALL_SETTINGS = {
    "steps": 32,
    "lr": 0.01,
    "embedding": 16,
    "source_batch": 12,
    "target_batch": 12,
    "shot_batch": 3,
    "cutout": 2,
}


def make_color_samples(count, dim=False):
    return load_samples([(make_image(index % 3, index, dim), index % 3) for index in range(count)], labelled=True)


def make_color_task(shot_count=0):
    """Make a task with three color classes, whose target and shots are darker than the source."""
    shots = make_color_samples(shot_count, dim=True) if shot_count else None
    return Task(make_color_samples(18), make_color_samples(30, dim=True), shots)


def make_trainer(method, tune, task, hardware, **settings):
    """Return a trainer with a one-layer backbone, and `task` with its images loaded."""
    torch.manual_seed(0)
    backbone = make_backbone(nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU()), 8)
    loading_hardware = detect_hardware("cpu") if hardware.device.type == "meta" else hardware
    tuning = get_tuning_strategy(tune)(backbone, loading_hardware)
    if hasattr(METHODS[method], "discriminator_width"):
        settings["discriminator_width"] = 16
    config = resolve_task_config(task, Options(method, backbone, tune, settings=SMALL_SETTINGS | settings))
    task = task.read_inputs(tuning.read)
    _, trainable_backbone = tuning.create_backbones()
    trainer = Trainer(config.build_method(), trainable_backbone, task.build_training_data(), config.training, hardware)
    return trainer, task


def train_method(method, tune, task, device="cpu", **settings):
    trainer, task = make_trainer(method, tune, task, detect_hardware(device), **settings)
    return trainer.fit(), task


def compute_target_accuracy(trainer, task):
    predictions = trainer.method.head(trainer.feed.features("target")).argmax(1).cpu()
    return (predictions == encode_labels(task.target, trainer.problem.classes)).float().mean()


def shuffle_target_labels(task):
    labels = np.random.default_rng(0).permutation(task.target.labels).tolist()
    return replace(task, target=replace(task.target, labels=labels))


@pytest.mark.parametrize("method", SOURCE_METHODS)
def test_head_tuning_learns_the_target_without_shots(method):
    trainer, task = train_method(method, "head", make_color_task())
    assert compute_target_accuracy(trainer, task) >= 0.9


@pytest.mark.parametrize("method", SOURCE_METHODS)
def test_trained_weights_do_not_depend_on_hidden_labels(method):
    task = make_color_task(shot_count=3)
    trainer, loaded_task = train_method(method, "all", task)
    assert compute_target_accuracy(trainer, loaded_task) >= 0.9

    shuffled_trainer, shuffled_task = train_method(method, "all", shuffle_target_labels(task))
    assert compute_target_accuracy(shuffled_trainer, shuffled_task) < 0.6
    torch.testing.assert_close(shuffled_trainer.method.state_dict(), trainer.method.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("shot_count", [0, 3])
@pytest.mark.parametrize("tune", ["head", "all"])
def test_trainer_inputs_do_not_depend_on_hidden_labels(tune, shot_count):
    """Compare the trainer's inputs, without training, for each `tune` with and without shots."""
    task = make_color_task(shot_count)
    trainer, _ = make_trainer("anchor", tune, task, detect_hardware("cpu"))
    shuffled_trainer, _ = make_trainer("anchor", tune, shuffle_target_labels(task), detect_hardware("cpu"))
    assert shuffled_trainer.settings == trainer.settings
    for field in fields(trainer.problem):
        actual = getattr(shuffled_trainer.problem, field.name)
        expected = getattr(trainer.problem, field.name)
        if isinstance(expected, CachedImageArray):
            actual = actual[np.arange(len(actual))]
            expected = expected[np.arange(len(expected))]
        assert np.array_equal(actual, expected), field.name


def test_method_inputs_have_no_field_for_target_labels():
    field_names = {field.name for cls in (TrainingData, Batch) for field in fields(cls)}
    assert {name for name in field_names if "label" in name} == {"source_labels", "shot_labels", "labelled", "labels"}


@pytest.mark.parametrize("method", SOURCE_METHODS)
def test_adaptation_corrects_a_shift_that_source_only_does_not(method):
    """The target is three clusters, all shifted toward the first class."""
    generator = np.random.default_rng(0)
    labels = np.arange(240) % 3
    centers = np.repeat(np.eye(3), 4, 1)
    source = centers[labels] + generator.normal(0, 0.25, (240, 12))
    target = centers[labels] + 1.1 * centers[0] + generator.normal(0, 0.25, (240, 12))
    adapter = DomainAdapter(method, steps=150, lr=0.01, embedding=16, weak_dropout=0.1, strong_dropout=0.3)
    accuracy = adapter.fit(source, labels, target).score(target, labels)
    if method == "source-only":
        assert accuracy < 0.94
    else:
        assert accuracy > 0.97


def test_anchor_refines_one_chunk_of_shots_with_each_target_chunk(monkeypatch):
    compute_soft_labels = anchor.Anchor.compute_soft_labels
    image_counts = []

    def record_image_count(method, source, features, *arguments):
        image_counts.append(len(features))
        return compute_soft_labels(method, source, features, *arguments)

    monkeypatch.setattr(anchor, "REFINEMENT_CHUNK_SIZE", 10)
    monkeypatch.setattr(anchor.Anchor, "compute_soft_labels", record_image_count)
    trainer, task = train_method("anchor", "head", make_color_task(shot_count=25))
    assert compute_target_accuracy(trainer, task) >= 0.9
    assert image_counts == [20, 20, 20]
