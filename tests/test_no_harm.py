"""Anchor's fallback: refined pseudo-labels count only as far as the source means support them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from uda_nb import DomainAdapter
from uda_nb.components.pseudo_label_refinement import ClassStatistics
from uda_nb.methods.anchor import Anchor, classify_by_source_means, compute_class_support

CLASS_COUNT = 3
FEATURE_DIM = 32
NO_SHOTS = torch.zeros(0, dtype=torch.long)


def make_clusters(class_sizes, seed):
    """Return features around one basis vector for each class, and their labels."""
    labels = torch.arange(CLASS_COUNT).repeat_interleave(torch.tensor(class_sizes))
    noise = torch.randn(len(labels), FEATURE_DIM, generator=torch.Generator().manual_seed(seed))
    return torch.eye(FEATURE_DIM)[labels] + 0.05 * noise, labels


SOURCE = ClassStatistics.fit(*make_clusters([40, 40, 40], seed=0), CLASS_COUNT)


def compute_soft_labels(class_sizes, assigned_classes, shot_labels=NO_SHOTS, **settings):
    """Return Anchor's soft labels and the anchor, if refinement gives cluster c the class `assigned_classes[c]`."""
    features, labels = make_clusters(class_sizes, seed=1)
    anchor_log_probs = F.one_hot(labels, CLASS_COUNT).float().log_softmax(1)
    method = Anchor(**settings)
    method.refine_pseudo_labels = lambda *_: F.one_hot(torch.tensor(assigned_classes)[labels], CLASS_COUNT).float()
    return method.compute_soft_labels(SOURCE, features, anchor_log_probs, shot_labels, None), anchor_log_probs.exp()


def test_cluster_captured_by_an_absent_class_falls_back_to_the_anchor():
    without_fallback, _ = compute_soft_labels([30, 30, 0], [2, 1, 0], required_support=0)
    soft_labels, anchor = compute_soft_labels([30, 30, 0], [2, 1, 0])
    assert (without_fallback[:30].argmax(1) == 2).all()
    torch.testing.assert_close(soft_labels[:30], anchor[:30])
    torch.testing.assert_close(soft_labels[30:], without_fallback[30:])


def test_small_cluster_falls_back_in_proportion_to_its_size():
    without_fallback, _ = compute_soft_labels([4, 30, 30], [0, 1, 2], required_support=0)
    soft_labels, anchor = compute_soft_labels([4, 30, 30], [0, 1, 2], required_support=10)
    torch.testing.assert_close(soft_labels[:4], 0.6 * anchor[:4] + 0.4 * without_fallback[:4])


def test_class_with_a_shot_does_not_fall_back():
    soft_labels, _ = compute_soft_labels([30, 30, 0], [2, 1, 0], shot_labels=torch.tensor([2]))
    assert (soft_labels[:30].argmax(1) == 2).all()


def test_votes_are_unchanged_by_a_domain_gap_toward_one_class():
    features, labels = make_clusters([30, 30, 30], seed=1)
    shifted = features + 1.2 * torch.eye(FEATURE_DIM)[0]
    assert ((F.normalize(shifted) @ SOURCE.means.T).argmax(1) == 0).float().mean() > 0.9
    assert torch.equal(classify_by_source_means(SOURCE, shifted, shrinkage=0.3), labels)


@given(st.lists(st.tuples(st.integers(0, CLASS_COUNT - 1), st.integers(0, CLASS_COUNT - 1)), min_size=1))
def test_support_is_the_lead_in_the_vote_of_the_cluster(pairs):
    clusters, votes = torch.tensor(pairs).T
    support = compute_class_support(F.one_hot(clusters, CLASS_COUNT).float(), votes)
    for label in range(CLASS_COUNT):
        counts = [pairs.count((label, vote)) for vote in range(CLASS_COUNT)]
        matching_count = counts.pop(label)
        assert support[label] == max(0, matching_count - max(counts))


@pytest.mark.parametrize("class_sizes", [[1, 0, 0], [2, 1, 0], [20, 3, 1]])
def test_soft_labels_of_a_tiny_target_are_probabilities(class_sizes):
    features, labels = make_clusters(class_sizes, seed=1)
    anchor_log_probs = F.one_hot(labels, CLASS_COUNT).float().log_softmax(1)
    soft_labels = Anchor().compute_soft_labels(SOURCE, features, anchor_log_probs, NO_SHOTS, None)
    assert (soft_labels >= 0).all()
    torch.testing.assert_close(soft_labels.sum(1), torch.ones(len(labels)))


@pytest.mark.parametrize("cluster_size", [15, 40])
def test_cluster_that_resembles_a_class_is_not_rejected(cluster_size):
    source, source_labels = make_clusters([40, 40, 40], seed=0)
    target, _ = make_clusters([20, 20, 20], seed=1)
    cluster, _ = make_clusters([cluster_size, 0, 0], seed=2)
    cluster[:, -1] += 0.95  # along a direction that no source class has
    adapter = DomainAdapter(steps=60, standardise=False)
    adapter.fit(source.numpy(), source_labels.numpy(), target=torch.cat([target, cluster]).numpy())
    assert adapter.predict(cluster.numpy()).tolist() == [0] * cluster_size
