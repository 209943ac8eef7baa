"""Compare one update of SDA-TCL and of CDAC with the same update written out from the paper."""

import json
import math
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from uda_nb.components.clustering import compute_pair_labels
from uda_nb.components.schedules import gaussian_ramp
from uda_nb.core.hardware import detect_hardware
from uda_nb.data.batches import TrainingData
from uda_nb.methods.cdac import Cdac, compute_unlabelled_losses
from uda_nb.methods.recipes import Options, resolve_config
from uda_nb.models.loading import make_backbone
from uda_nb.models.model import Head, HeadConfig
from uda_nb.training.trainer import Trainer

CLASS_COUNT = 3
SOURCE_COUNT = 50
TARGET_COUNT = 100
IMAGE_SIZE = 8  # the stored images are one pixel larger, so that the weak view has a random crop


def make_paper_trainer(method, shots=0, **overrides):
    """Return a trainer for `method` under its paper's recipe, on random images with `shots` labelled target images."""
    torch.manual_seed(0)
    shape = (SOURCE_COUNT + TARGET_COUNT, IMAGE_SIZE + 1, IMAGE_SIZE + 1, 3)
    images = torch.randint(256, shape, dtype=torch.uint8).numpy()
    source_images, target_images = np.split(images, [SOURCE_COUNT])
    labels = torch.arange(SOURCE_COUNT) % CLASS_COUNT
    data = TrainingData(list("abc"), source_images, labels, target_images, source_images[:shots], labels[:shots])
    backbone = make_backbone(nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.Tanh()), IMAGE_SIZE)
    config = resolve_config(Options(method, backbone, recipe="paper", settings=overrides), shots > 0)
    return Trainer(config.build_method(), backbone, data, config.training, detect_hardware("cpu", "float32"))


def refresh_at_step(trainer, step):
    trainer.feed.step = step
    with torch.no_grad():
        trainer.method.refresh(trainer.feed)


def compute_reference_distances(embedding, centers):
    """Return the squared distance from `embedding` (D,) to each normalized row of `centers` (C, D), as a list."""
    return [(embedding - center / center.norm()).square().sum() for center in centers]


def compute_reference_center_loss(embedding, label, centers):
    """Return SDA-TCL's Eq. 2 for one `embedding` (D,), with alpha = 0.2 and beta = 1.2."""
    distances = compute_reference_distances(embedding, centers)
    positive_distance = distances.pop(label)
    return (positive_distance - 0.2).relu() + (1.2 - min(distances)).relu()


@torch.no_grad()
def compute_reference_pseudo_labels(embeddings, centers):
    """Return the pseudo-labels (N,) of `embeddings` (N, D) and SDA-TCL's Eq. 5 weights (N,), scaled in each class."""
    distances, classes = torch.tensor([compute_reference_distances(row, centers) for row in embeddings]).sort()
    pseudo_labels = classes[:, 0]
    weights = distances[:, 1] / distances[:, 0] - 1
    for label in pseudo_labels.unique():
        is_member = pseudo_labels == label
        class_weights = weights[is_member]
        if len(class_weights) == 1:
            weights[is_member] = 1.0
        else:
            weights[is_member] = (class_weights - class_weights.min()) / (class_weights.max() - class_weights.min())
    return pseudo_labels, weights


def test_cdac_losses_and_gradients_match_authors_code():
    reference = json.loads(Path(__file__).with_name("cdac_losses.json").read_text())
    expected = {name: torch.tensor(value, dtype=torch.float64) for name, value in reference["expected"].items()}
    view_names = ["features_weak", "features_strong_1", "features_strong_2"]
    views = [torch.tensor(reference[name], dtype=torch.float64, requires_grad=True) for name in view_names]
    method = Cdac()
    method.head = Head(HeadConfig(12, 4, 0, method.classifier, method.temperature)).double()
    method.head.classifier.weight.data = torch.tensor(reference["classifier_weight"], dtype=torch.float64)
    ramp = gaussian_ramp(reference["step"], reference["rampup_steps"])
    pair_labels = compute_pair_labels(views[0], method.top_k)

    actual = compute_unlabelled_losses(method, views, pair_labels, ramp)
    sum(actual.values()).backward()

    for name, view in zip(view_names, views, strict=True):
        actual[f"grad_{name}"] = view.grad
    actual["grad_classifier_weight"] = method.head.classifier.weight.grad
    actual["pair_labels"] = pair_labels
    actual["consistency_weight"] = torch.tensor(method.consistency_weight * ramp, dtype=torch.float64)
    assert_close(actual, expected, atol=1e-9, rtol=0)


def test_sda_tcl_update_matches_paper_equations():
    trainer = make_paper_trainer(
        "sda-tcl", steps=100, start_step=10, embedding=6, discriminator_width=8, look_ahead=False
    )
    reference = deepcopy(nn.ModuleDict(dict(trainer.method.named_children())))
    centers = reference["head"].classifier.weight
    refresh_at_step(trainer, 10)
    batch = trainer.feed.batch(trainer.method.target_views)
    batch_size = 32

    def embed_images(images):
        return F.normalize(reference["head"].embed(reference["backbone"](images)))

    reference.eval()
    target_images = torch.from_numpy(trainer.problem.target[:, :IMAGE_SIZE, :IMAGE_SIZE]).permute(0, 3, 1, 2)
    pseudo_labels, weights = compute_reference_pseudo_labels(embed_images(target_images), centers)

    reference.train()
    embeddings = embed_images(torch.cat([batch.labelled, batch.target[0]]))
    source_embeddings, target_embeddings = embeddings.split(batch_size)
    source_loss = 0
    for embedding, label in zip(source_embeddings, batch.labels, strict=True):
        source_loss += compute_reference_center_loss(embedding, label, centers) / batch_size
    target_loss = 0
    for embedding, index in zip(target_embeddings, batch.target_indices, strict=True):
        target_loss += (
            weights[index] * compute_reference_center_loss(embedding, pseudo_labels[index], centers) / batch_size
        )
    source_outputs, target_outputs = reference["discriminator"](embeddings).sigmoid().split(batch_size)
    domain_loss = -source_outputs.log().mean() - (1 - target_outputs).log().mean()
    lambda_d = 2 / (1 + math.exp(-10 * 0.1)) - 1  # at step 10 of 100
    generator_loss = source_loss + 5 * lambda_d * target_loss - lambda_d * domain_loss

    trainer.learn(batch)

    initial_parameters = dict(reference.named_parameters())
    for name, updated in trainer.method.named_parameters():
        initial = initial_parameters[name]
        loss = domain_loss if "discriminator" in name else generator_loss
        (gradient,) = torch.autograd.grad(loss, initial, retain_graph=True)
        assert_close(updated.grad, gradient, atol=1e-5, rtol=1e-3)

        if initial is centers:
            learning_rate = 1e-2
        elif "backbone" in name:
            learning_rate = 1e-5
        else:
            learning_rate = 1e-4
        # Adam's first step is the learning rate times the gradient's sign, where the gradient is well above epsilon.
        is_large = gradient.abs() > 1e-5
        expected_change = -learning_rate * gradient.sign()
        assert_close((updated - initial)[is_large], expected_change[is_large], atol=learning_rate / 50, rtol=0)


def test_cdac_update_matches_paper_equations():
    step = 12_000
    threshold = 0.8
    batch_size = 48
    trainer = make_paper_trainer("cdac", shots=6, threshold=threshold)
    trainer.feed.step = step
    batch = trainer.feed.batch(trainer.method.target_views)
    assert len(batch.labelled) == len(batch.target[0]) == batch_size

    backbone = deepcopy(trainer.backbone)
    prototypes = trainer.method.head.classifier.weight.detach().clone().requires_grad_()
    parameters = [*backbone.parameters(), prototypes]
    velocities = [torch.zeros_like(parameter) for parameter in parameters]

    def compute_probabilities(images):
        return (F.normalize(backbone(images)) @ prototypes.T / 0.05).softmax(1)  # Eq. 1

    def take_nesterov_step(backbone_loss, classifier_loss):
        """Update `parameters` by SGD with Nesterov momentum 0.9, weight decay 5e-4 and the inverse decay."""
        gradients = torch.autograd.grad(backbone_loss, list(backbone.parameters()), retain_graph=True)
        gradients += torch.autograd.grad(classifier_loss, prototypes)
        for parameter, gradient, velocity in zip(parameters, gradients, velocities, strict=True):
            initial_lr = 0.01 if parameter is prototypes else 0.001
            learning_rate = initial_lr * (1 + 1e-4 * step) ** -0.75
            gradient = gradient + 5e-4 * parameter.data
            velocity.mul_(0.9).add_(gradient)
            parameter.data -= learning_rate * (gradient + 0.9 * velocity)

    labelled_loss = -compute_probabilities(batch.labelled)[range(batch_size), batch.labels].log().mean()  # Eq. 2
    take_nesterov_step(labelled_loss, labelled_loss)

    weak, strong_1, strong_2 = (compute_probabilities(view) for view in batch.target)
    top_index_sets = [set(row.argsort()[-5:].tolist()) for row in backbone(batch.target[0])]  # Eq. 3
    pair_likelihoods = []
    for i, j in np.ndindex(batch_size, batch_size):
        same_class_probability = weak[i] @ strong_1[j]
        is_positive = top_index_sets[i] == top_index_sets[j]
        pair_likelihoods.append(same_class_probability if is_positive else 1 - same_class_probability)
    aac_loss = -(torch.stack(pair_likelihoods) + 1e-7).log().mean()  # Eq. 4

    confident_indices = [i for i in range(batch_size) if weak[i].max() >= threshold]
    assert 0 < len(confident_indices) < batch_size
    pseudo_label_loss = sum(-strong_2[i, weak[i].argmax()].log() for i in confident_indices) / batch_size  # Eq. 6

    consistency_weight = 30 * math.exp(-5 * (1 - step / 20_000) ** 2)
    consistency_loss = consistency_weight * (strong_1 - strong_2).square().sum() / (batch_size * CLASS_COUNT)  # Eq. 8
    shared_loss = pseudo_label_loss + consistency_loss
    take_nesterov_step(shared_loss + aac_loss, shared_loss - aac_loss)  # Eq. 7

    trainer.learn(batch)
    assert_close(list(trainer.method.parameters()), parameters, atol=1e-6, rtol=0)


def test_modules_are_in_training_mode_from_first_step():
    trainer = make_paper_trainer("source-only")
    trainer.train_step()
    assert all(module.training for module in trainer.method.modules())


@pytest.mark.parametrize("step", [0, 3])
def test_look_ahead_refresh_matches_full_refresh(step):
    settings = {"start_step": 0, "refresh_every": 3, "target_batch": 8}
    banks = []
    for look_ahead in (True, False):
        trainer = make_paper_trainer("sda-tcl", look_ahead=look_ahead, **settings)
        refresh_at_step(trainer, step)
        banks.append(trainer.method.bank)
    look_ahead_bank, full_bank = banks

    batch_indices = []
    for upcoming_step in range(step, step + settings["refresh_every"]):
        trainer.feed.step = upcoming_step
        batch_indices.append(trainer.feed.batch(trainer.method.target_views).target_indices)
    indices = torch.cat(batch_indices)

    # An image that has no pseudo-label yet has the label CLASS_COUNT.
    assert (look_ahead_bank.labels < CLASS_COUNT).sum() == settings["refresh_every"] * settings["target_batch"]
    assert (full_bank.labels < CLASS_COUNT).all()
    assert len(full_bank.labels[indices].unique()) > 1
    assert torch.equal(look_ahead_bank.labels[indices], full_bank.labels[indices])
    assert_close(look_ahead_bank.weights[indices], full_bank.weights[indices])
