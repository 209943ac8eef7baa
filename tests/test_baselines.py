"""Every baseline's gradient, for each layer and under both papers' recipes, against its reference's equations.

Each `derive_*_objectives` function is an independent implementation of one method. For each optimizer step, it yields
the loss that each part of the network minimizes. A part that it omits must get no gradient. The parts are `generator`,
`hidden`, `classifier`, and any module that the method adds.
"""

import math
from functools import partial
from itertools import combinations

import pytest
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import Normalize

from uda_nb.core.hardware import detect_hardware
from uda_nb.data.batches import TrainingData
from uda_nb.methods.recipes import Options, resolve_config
from uda_nb.methods.registry import METHODS
from uda_nb.models.loading import make_backbone
from uda_nb.training.trainer import Trainer

CLASS_COUNT = 3
STEP = 300
SETTINGS = {"steps": 1000, "source_batch": 8, "shot_batch": 3, "target_batch": 8, "cutout": 2}
RAMP = math.tanh(5 * STEP / SETTINGS["steps"])


def embed_inputs(method, inputs):
    return method.head.embed(method.backbone(inputs))


def embed_jointly(method, *inputs):
    return embed_inputs(method, torch.cat(inputs)).split([len(part) for part in inputs])


def compute_probabilities(head, embeddings):
    hidden = head.hidden(embeddings)
    if head.config.classifier == "cosine":
        return (hidden / hidden.norm(dim=1, keepdim=True) @ head.classifier.weight.T / 0.05).softmax(1)
    return (hidden @ head.classifier.weight.T + head.classifier.bias).softmax(1)


def predict_probabilities(method, inputs):
    return compute_probabilities(method.head, embed_inputs(method, inputs))


def compute_cross_entropy(probabilities, labels):
    return -probabilities[range(len(labels)), labels].log().mean()


def compute_head_loss(method, embeddings, batch):
    return compute_cross_entropy(compute_probabilities(method.head, embeddings), batch.labels)


def compute_supervised_loss(method, batch):
    return compute_head_loss(method, embed_inputs(method, batch.labelled), batch)


def compute_entropy(p):
    return -(p * p.log()).sum(1)


def compute_elementwise_kl(target, prediction):
    """PyTorch's `kl_div` with reduction="mean", which the code of ADR, TPN and APE uses: a mean over classes too."""
    return (target * (target / prediction).log()).sum() / target.numel()


def compute_squared_distances(first, second):
    return (first[:, None] - second).square().sum(2)


def compute_squared_mmd(kernel, source_count):
    def average_kernel(rows, columns):
        return torch.stack([kernel[row, column] for row in rows for column in columns]).mean()

    source = range(source_count)
    target = range(source_count, len(kernel))
    return average_kernel(source, source) + average_kernel(target, target) - 2 * average_kernel(source, target)


def find_separating_threshold(values):
    """Return the middle of the widest gap between `values`, so that rounding cannot change which ones exceed it."""
    sorted_values = values.detach().sort().values
    index = sorted_values.diff().argmax()
    return sorted_values[index : index + 2].mean().item()


def assign_to_network(loss, **other_objectives):
    """Give `loss` to the generator, hidden layer and classifier. `other_objectives` add or replace parts."""
    return {"generator": loss, "hidden": loss, "classifier": loss, **other_objectives}


def derive_source_only_objectives(method, batch):
    yield assign_to_network(compute_supervised_loss(method, batch))


def derive_dann_objectives(method, batch, is_conditional=False):
    labelled = embed_inputs(method, batch.labelled)
    inputs = torch.cat([labelled[: batch.source_count], embed_inputs(method, batch.target[0])])
    weights = torch.ones(len(inputs))
    if is_conditional:
        probabilities = compute_probabilities(method.head, inputs).detach()
        inputs = torch.stack([torch.outer(p, z).flatten() for p, z in zip(probabilities, inputs, strict=True)])
        weights = 1 + (-compute_entropy(probabilities)).exp()
    source_probability = method.discriminator(inputs).sigmoid()
    likelihoods = torch.cat([source_probability[: batch.source_count], 1 - source_probability[batch.source_count :]])
    domain_loss = -(weights * likelihoods.log()).sum() / weights.sum()
    yield assign_to_network(compute_head_loss(method, labelled, batch) - RAMP * domain_loss, discriminator=domain_loss)


def derive_jan_objectives(method, batch):
    labelled, target = embed_jointly(method, batch.labelled, batch.target[0])
    embeddings = torch.cat([labelled[: batch.source_count], target])
    probabilities = compute_probabilities(method.head, embeddings)
    embedding_distances = compute_squared_distances(embeddings, embeddings)
    prediction_distances = compute_squared_distances(probabilities, probabilities)
    bandwidths = [2**exponent * embedding_distances.mean().item() for exponent in range(-2, 3)]
    embedding_kernel = sum((-embedding_distances / bandwidth).exp() for bandwidth in bandwidths)
    prediction_kernel = (-prediction_distances / prediction_distances.mean().item()).exp()
    mmd = compute_squared_mmd(embedding_kernel * prediction_kernel, batch.source_count)
    yield assign_to_network(compute_head_loss(method, labelled, batch) + RAMP * mmd)


def derive_mcc_objectives(method, batch):
    labelled, target = embed_jointly(method, batch.labelled, batch.target[0])
    softened = (compute_probabilities(method.head, target).log() / 2.5).softmax(1)
    weights = torch.diag(1 + (-compute_entropy(softened)).exp()).detach()
    correlation = softened.T @ weights @ softened
    correlation = correlation / correlation.sum(1, keepdim=True)
    confusion = (correlation.sum() - correlation.trace()) / CLASS_COUNT
    yield assign_to_network(compute_head_loss(method, labelled, batch) + confusion)


def derive_entropy_objectives(method, batch, classifier_sign):
    yield assign_to_network(compute_supervised_loss(method, batch))
    entropy_loss = 0.1 * compute_entropy(predict_probabilities(method, batch.target[0])).mean()
    yield assign_to_network(entropy_loss, classifier=classifier_sign * entropy_loss)


def derive_mcd_objectives(method, batch):
    """Transfer-Learning-Library's `mcd.py`."""

    def compute_losses():
        embeddings = embed_inputs(method, torch.cat([batch.labelled, batch.target[0]]))
        labelled_count = len(batch.labels)
        first = compute_probabilities(method.head, embeddings)
        second = method.second(embeddings).softmax(1)
        classifier_loss = 0
        for probabilities in (first, second):
            mean_prediction = probabilities[labelled_count:].mean(0)
            classifier_loss += compute_cross_entropy(probabilities, batch.labels)
            classifier_loss -= 0.01 * mean_prediction.log().sum() / CLASS_COUNT
        return classifier_loss, (first - second)[labelled_count:].abs().sum(1).mean() / CLASS_COUNT

    classifier_loss, _ = compute_losses()
    yield dict.fromkeys(["generator", "hidden", "classifier", "second"], classifier_loss)
    classifier_loss, discrepancy = compute_losses()
    yield dict.fromkeys(["hidden", "classifier", "second"], classifier_loss - discrepancy)
    for _ in range(4):
        _, discrepancy = compute_losses()
        yield {"generator": discrepancy}


def derive_adr_objectives(method, batch):
    """`solver.py` of mil-tokyo/adr_da. The final classifier also learns in the second step, which there it does not."""

    def run_critic(embeddings):
        return method.second(F.dropout(embeddings, 0.5)).softmax(1)

    def compute_discrepancy(target):
        p = run_critic(target)
        q = run_critic(target)
        return (compute_elementwise_kl(q.detach(), p.softmax(1)) + compute_elementwise_kl(p.detach(), q.softmax(1))) / 2

    labelled, _ = embed_jointly(method, batch.labelled, batch.target[0])
    critic_loss = compute_cross_entropy(run_critic(labelled), batch.labels)
    yield assign_to_network(compute_head_loss(method, labelled, batch), generator=critic_loss, second=critic_loss)

    labelled, target = embed_jointly(method, batch.labelled, batch.target[0])
    head_loss = compute_head_loss(method, labelled, batch)
    critic_loss = compute_cross_entropy(run_critic(labelled), batch.labels)
    yield {"second": critic_loss - compute_discrepancy(target), "hidden": head_loss, "classifier": head_loss}
    for _ in range(4):
        yield {"generator": compute_discrepancy(embed_inputs(method, batch.target[0]))}


def derive_fixmatch_objectives(method, batch):
    embeddings = embed_jointly(method, batch.labelled, *batch.target)
    labelled, weak, strong = (compute_probabilities(method.head, part) for part in embeddings)
    method.threshold = find_separating_threshold(weak.max(1).values)
    image_losses = [-q[p.argmax()].log() for p, q in zip(weak, strong, strict=True) if p.max() > method.threshold]
    yield assign_to_network(compute_cross_entropy(labelled, batch.labels) + sum(image_losses) / len(weak))


def derive_self_ensembling_objectives(method, batch):
    teacher_backbone, teacher_head = method.teacher
    student = predict_probabilities(method, batch.target[0])
    teacher = compute_probabilities(teacher_head, teacher_head.embed(teacher_backbone(batch.target[1])))
    method.threshold = find_separating_threshold(teacher.max(1).values)
    is_confident = (teacher.max(1).values > method.threshold).double()
    uniform = torch.full((CLASS_COUNT,), 1 / CLASS_COUNT)
    balance_loss = F.binary_cross_entropy(student.mean(0), uniform, reduction="sum") * is_confident.mean()
    consistency_loss = ((student - teacher).square().mean(1) * is_confident).mean()
    yield assign_to_network(compute_supervised_loss(method, batch) + 3 * (consistency_loss + 0.005 * balance_loss))


def derive_tpn_objectives(method, batch):
    """The sample-level loss is that of `tpn_task.py` in Panda-Peter/visda2019-multisource."""
    labelled, target = map(F.normalize, embed_jointly(method, batch.labelled, batch.target[0]))
    embeddings = torch.cat([labelled, target])
    previous = method.prototypes.normal_().clone()

    def update_prototypes(prototypes, points, labels):
        updated = [
            0.7 * prototype + 0.3 * points[labels == label].mean(0) if label in labels else prototype
            for label, prototype in enumerate(prototypes)
        ]
        return torch.stack(updated)

    def classify_embeddings(prototypes):
        return (20 * embeddings @ F.normalize(prototypes).T).softmax(1)

    source_prototypes = update_prototypes(previous[0], labelled, batch.labels)
    confidence, pseudo_labels = classify_embeddings(source_prototypes)[len(labelled) :].max(1)
    method.threshold = find_separating_threshold(confidence)
    pseudo_labels[confidence < method.threshold] = -1
    target_prototypes = update_prototypes(previous[1], target, pseudo_labels)
    joint_prototypes = update_prototypes(previous[2], embeddings, torch.cat([batch.labels, pseudo_labels]))

    loss = compute_cross_entropy(classify_embeddings(source_prototypes), batch.labels)
    for first, second in combinations([source_prototypes, target_prototypes, joint_prototypes], 2):
        loss = loss + (first - second).square().sum() / CLASS_COUNT
        p = classify_embeddings(first)
        q = classify_embeddings(second)
        loss = loss + (compute_elementwise_kl(p, q) + compute_elementwise_kl(q, p)) / 2 / 3
    yield {"generator": loss}


def derive_ape_objectives(method, batch):
    """`main.py` and `perturb.py` of TKKim93/APE, with the two departures that the notebook states."""
    labelled = embed_inputs(method, batch.labelled)
    target = embed_inputs(method, batch.target[0])
    points = F.normalize(method.head.hidden(torch.cat([labelled, target])))
    kernel = sum((-compute_squared_distances(points, points) / (2 * sigma**2)).exp() for sigma in (1, 2, 5, 10))
    attract_loss = 10 * compute_squared_mmd(kernel, len(labelled))
    probabilities = compute_probabilities(method.head, target)
    entropy = compute_entropy(probabilities)
    method.entropy_limit = find_separating_threshold(entropy)
    explore_loss = -probabilities[entropy < method.entropy_limit].max(1).values.log().mean()
    yield assign_to_network(compute_head_loss(method, labelled, batch) + attract_loss + explore_loss)

    def predict_normalized(images):
        features = method.backbone.body(images).flatten(1)
        return compute_probabilities(method.head, method.head.embed(features))

    pixels = torch.cat([batch.labelled[batch.source_count :], batch.target[0]])
    images = Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)(pixels / 255).requires_grad_()
    original = predict_normalized(images)
    (gradient,) = torch.autograd.grad(compute_entropy(original).sum(), images)
    perturbation = 0.064 * gradient / gradient.square().mean((1, 2, 3), keepdim=True).sqrt()
    perturbed = predict_normalized((images + perturbation).detach())
    yield assign_to_network(10 * compute_elementwise_kl(original.detach(), perturbed))


REFERENCE_IMPLEMENTATIONS = {
    "source-only": derive_source_only_objectives,
    "dann": derive_dann_objectives,
    "cdan-e": partial(derive_dann_objectives, is_conditional=True),
    "jan": derive_jan_objectives,
    "mcd": derive_mcd_objectives,
    "mcc": derive_mcc_objectives,
    "ent": partial(derive_entropy_objectives, classifier_sign=1),
    "mme": partial(derive_entropy_objectives, classifier_sign=-1),
    "self-ensembling": derive_self_ensembling_objectives,
    "fixmatch": derive_fixmatch_objectives,
    "tpn": derive_tpn_objectives,
    "adr": derive_adr_objectives,
    "ape": derive_ape_objectives,
}
# test_updates.py checks sda-tcl and cdac. sda-tcl-origin and anchor have no published equations to compare with.
TESTED_ELSEWHERE = ("sda-tcl", "sda-tcl-origin", "cdac", "anchor", "shot", "distill")
BASELINES = [name for name in METHODS if name not in TESTED_ELSEWHERE]


def get_network_part(parameter_name):
    module_name = parameter_name.removeprefix("head.").split(".")[0]
    return "generator" if module_name in ("backbone", "embed") else module_name


def make_method_and_batch(method_name, recipe):
    torch.manual_seed(0)
    images = torch.randint(256, (60, 9, 9, 3), dtype=torch.uint8).numpy()
    labels = torch.arange(30) % CLASS_COUNT
    data = TrainingData(list("abc"), images[:30], labels, target=images[30:], shots=images[:3], shot_labels=labels[:3])
    backbone = make_backbone(nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.Tanh()), 8)
    config = resolve_config(Options(method_name, backbone, recipe=recipe, settings=SETTINGS), has_shots=True)
    trainer = Trainer(config.build_method(), backbone, data, config.training, detect_hardware("cpu", "float32"))
    trainer.feed.step = STEP
    return trainer.method, trainer.feed.batch(trainer.method.target_views)


@pytest.mark.parametrize("recipe", ["sda-tcl-paper", "cdac-paper"])
@pytest.mark.parametrize("method_name", BASELINES)
def test_gradients_match_reference_implementation(method_name, recipe):
    method, batch = make_method_and_batch(method_name, recipe)
    reference = REFERENCE_IMPLEMENTATIONS[method_name](method, batch)
    for update in method.updates():
        torch.manual_seed(1)  # both implementations get the same dropout masks
        objectives = next(reference)
        torch.manual_seed(1)
        method.zero_grad()
        sum(update(batch).values()).backward()

        for name, parameter in method.named_parameters():
            part = get_network_part(name)
            if part in objectives:
                (expected,) = torch.autograd.grad(objectives[part], parameter, retain_graph=True)
                assert (parameter.grad - expected).norm() <= 2e-3 * expected.norm() + 1e-5, name
            else:
                assert parameter.grad is None, name
    assert next(reference, None) is None


def test_ape_perturbation_has_norm_25_on_a_normalized_224_px_image():
    method, _ = make_method_and_batch("ape", "cdac-paper")
    method.backbone.body.insert(0, nn.AdaptiveAvgPool2d(8))
    low_contrast_images = 120 + torch.rand(2, 3, 224, 224)
    perturbed, _ = method.perturb_inputs(low_contrast_images)
    normalize = Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    perturbation = normalize(perturbed / 255) - normalize(low_contrast_images / 255)
    assert perturbation.flatten(1).norm(dim=1).tolist() == pytest.approx([25, 25], rel=0.01)


def test_ape_updates_running_statistics_only_on_perturbed_images():
    method, batch = make_method_and_batch("ape", "sda-tcl-paper")
    batch_norm = method.head.embed[1]
    method.perturb_inputs(batch.target[0])
    assert not batch_norm.running_mean.any()
    method.compute_perturbation_loss(batch)
    assert batch_norm.running_mean.any()
    assert batch_norm.num_batches_tracked == 1
