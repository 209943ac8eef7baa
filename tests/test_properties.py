"""Properties of the project's own mathematics and parsers."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import hypergeom
from torch.nn import functional as F
from torch.testing import assert_close

from uda_nb.annotation.verdict import estimate_stratified_mean
from uda_nb.components.center_loss import compute_center_distances, compute_center_loss
from uda_nb.components.clustering import compute_aac_loss, compute_pair_labels
from uda_nb.components.ood_detection import append_ood_probability
from uda_nb.components.pseudo_label_refinement import (
    ClassStatistics,
    PseudoLabelRefiner,
    select_most_confident_per_class,
)
from uda_nb.components.weight_scaling import PseudoLabelBank
from uda_nb.components.zero_shot import fuse_zero_shot_logits
from uda_nb.data.batches import Sampler
from uda_nb.data.manifests import parse_manifest, read_text, write_csv
from uda_nb.storage.annotation_files import make_directory_name

seeds = st.integers(0, 10**6)
sizes = st.integers(2, 12)
names = st.text(st.sampled_from("aB0 7-=+@'\",;|é猫ß.#"), min_size=1, max_size=8).filter(lambda s: s == s.strip())


def sample_normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(seeds, sizes, sizes, st.floats(0.01, 100))
def test_center_distances_are_euclidean_on_the_sphere(seed, count, class_count, scale):
    points = sample_normal(seed, count, 5)
    centers = sample_normal(seed + 1, class_count, 5)
    distances = compute_center_distances(scale * points, centers)
    assert_close(distances, torch.cdist(F.normalize(points), F.normalize(centers)) ** 2, atol=1e-5, rtol=0)
    nearest = compute_center_loss(distances, distances.argmin(1))
    assert (nearest >= 0).all()
    assert (nearest <= compute_center_loss(distances, distances.argmax(1))).all()


@given(seeds, sizes, sizes)
def test_scaled_weights_are_non_negative_and_reach_one_in_each_class(seed, count, class_count):
    bank = PseudoLabelBank(count, class_count)
    indices = torch.arange(count)
    bank.update(indices, sample_normal(seed, count, class_count).abs().round(decimals=1))  # with zeros and ties
    labels, weights = bank(indices)
    assert weights.min() >= 0
    assert all(weights[labels == label].max() == 1 for label in labels)


@given(seeds, sizes, st.integers(1, 5))
def test_pair_labels_are_equivalence_relation_and_loss_is_finite(seed, count, k):
    pairs = compute_pair_labels(sample_normal(seed, count, 4), k)
    assert torch.equal(pairs, pairs.T)
    assert torch.equal((pairs @ pairs > 0).float(), pairs)
    assert pairs.diagonal().all()
    probabilities = (30 * sample_normal(seed, count, 3)).softmax(1)
    assert compute_aac_loss(probabilities, probabilities, pairs).isfinite()


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 9), st.integers(1, 5))
def test_sampler_lookahead_matches_batches_and_is_uniform(count, size, step, steps):
    sampler = Sampler(count, size, (1,))
    all_indices = torch.cat([sampler.get_indices(i) for i in range(step + steps)])
    assert torch.equal(sampler.get_indices(step, steps), all_indices[step * size :])
    assert np.ptp(all_indices.bincount(minlength=count).numpy()) <= 1


@given(seeds, st.integers(1, 30), st.integers(2, 4), st.integers(1, 3))
def test_refinement_returns_probabilities_and_keeps_shot_labels(seed, count, class_count, samples_per_class):
    source = ClassStatistics.fit(
        sample_normal(seed, samples_per_class * class_count, 6),
        torch.arange(samples_per_class * class_count) % class_count,
        class_count,
    )
    log_probabilities = sample_normal(seed, count, class_count).log_softmax(1)
    shot_labels = torch.ones(count // 4, dtype=torch.long)
    soft_labels = PseudoLabelRefiner().refine_pseudo_labels(
        source, sample_normal(seed + 1, count, 6), log_probabilities, shot_labels
    )
    assert_close(soft_labels.sum(1), torch.ones(count))
    assert (soft_labels[: len(shot_labels), 1] == 1).all()


@given(seeds, sizes, st.floats(0.1, 1))
def test_most_confident_samples_are_selected_in_every_class(seed, count, fraction):
    soft_labels = sample_normal(seed, count, 3).softmax(1)
    is_selected = select_most_confident_per_class(soft_labels, fraction)
    confidence, labels = soft_labels.max(1)
    for members in (labels == label for label in labels.unique()):
        assert abs((is_selected & members).sum() - fraction * members.sum()) < 1
        assert (confidence[members & ~is_selected] <= confidence[members & is_selected].min()).all()


@given(st.lists(st.tuples(names, names), min_size=1, max_size=5))
def test_csv_round_trips_and_contains_no_formula(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    write_csv(path, ["path", "label"], rows)
    assert [entry[1:] for entry in parse_manifest(read_text(path))] == rows
    assert not any(cell[0] in "=+-@" for row in csv.reader(io.StringIO(read_text(path))) for cell in row)


@given(
    st.lists(st.tuples(names, names), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_parsing_is_independent_of_csv_dialect(rows, separator, line_end):
    rows = [(f"x{path}", f"x{label}") for path, label in rows]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_end)
    writer.writerows([["A title"], [], ["Path", "Label"], *rows])
    assert [entry[1:] for entry in parse_manifest(text.getvalue())] == rows


@pytest.mark.parametrize(
    "population",
    [(50, 50, 0), (30, 30, 40), (500, 20, 30), (2, 1, 97), (10, 300, 90), (25, 15, 5), (3000, 2000, 0), (990, 10, 0)],
)
def test_confidence_interval_covers_true_gain(population):
    samples = np.random.default_rng(0).multivariate_hypergeometric(population, 40, 2000)
    distinct, counts = np.unique(samples, axis=0, return_counts=True)
    strata = [(np.repeat([1, -1, 0], row).tolist(), sum(population)) for row in distinct]
    intervals = np.array([estimate_stratified_mean([stratum], -1, 10_000)[1:] for stratum in strata])
    expected = 100 * (population[0] - population[1]) / 10_000
    assert counts @ ((intervals[:, 0] <= expected) & (expected <= intervals[:, 1])) / 2000 >= 0.95
    assert counts @ np.ptp(intervals, axis=1) / 2000 < 0.7 * sum(population) / 100  # and is narrow


@pytest.mark.parametrize("sizes", [(45, 100), (150, 850), (3000, 3000)])
@pytest.mark.parametrize("accuracies", [(0.02, 0.0), (0.15, 0.15), (0.5, 0.5), (0.6, 0.9), (0.3, 0.98), (0.95, 1.0)])
def test_confidence_interval_covers_true_accuracy(sizes, accuracies):
    """Sum the exact probabilities of all samples of 40 and 20 whose probability exceeds 0.001."""
    correct_counts = [round(size * fraction) for size, fraction in zip(sizes, accuracies, strict=True)]
    probabilities = np.outer(
        *(hypergeom.pmf(range(n + 1), sizes[i], correct_counts[i], n) for i, n in enumerate((40, 20)))
    )
    expected = 100 * sum(correct_counts) / sum(sizes)
    coverage = 0
    for first, second in np.argwhere(probabilities > 1e-3).tolist():
        groups = [([1] * first + [0] * (40 - first), sizes[0]), ([1] * second + [0] * (20 - second), sizes[1])]
        _, low, high = estimate_stratified_mean(groups, 0, sum(sizes))
        coverage += probabilities[first, second] * (low <= expected <= high)
    assert coverage / probabilities[probabilities > 1e-3].sum() >= 0.95
    assert high - low < 40


@given(seeds, sizes, st.floats(-3, 3))
def test_ood_is_predicted_exactly_when_margin_is_negative(seed, class_count, margin):
    before = sample_normal(seed, 5, class_count).softmax(1)
    after = append_ood_probability(before, torch.full((5,), margin))
    assert_close(after.sum(1), torch.ones(5))
    assert torch.equal(after[:, :-1].argmax(1), before.argmax(1))
    assert abs(margin) < 1e-3 or ((after.argmax(1) == class_count) == (margin < 0)).all()


@given(seeds, sizes)
def test_zero_shot_fusion_preserves_probability_of_zero_weight_class(seed, class_count):
    before = sample_normal(seed, 5, class_count).log_softmax(1)
    class_weights = sample_normal(seed + 1, class_count).clamp(0, 1)
    after = fuse_zero_shot_logits(before, 30 * sample_normal(seed + 2, 5, class_count), class_weights)
    assert_close(after.exp().sum(1), torch.ones(5))
    assert_close(after[:, class_weights == 0], before[:, class_weights == 0])


@given(st.lists(st.text(min_size=1, max_size=80), min_size=2, max_size=2, unique=True))
def test_distinct_labels_get_distinct_valid_directory_names(labels):
    first, second = map(make_directory_name, labels)
    assert first != second
    assert Path("out", first).parent == Path("out")
    assert not re.search(r'[<>:"\\|?*\0]|^\.', first)
