"""Temperature scaling and the acceptance threshold."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from torch.testing import assert_close

from uda_nb.components.calibration import (
    BOUND_QUANTILE,
    CANDIDATE_TEMPERATURES,
    apply_temperature,
    compute_error_bound,
    compute_stratum_weights,
    fit_temperature,
    select_threshold,
)
from uda_nb.components.ood_detection import append_ood_probability

seeds = st.integers(0, 10**6)
temperatures = st.sampled_from(CANDIDATE_TEMPERATURES)


def sample_probabilities(generator, row_count, class_count):
    return (3 * torch.randn(row_count, class_count, generator=generator)).softmax(1)


@given(seeds, st.integers(2, 100), temperatures)
def test_temperature_preserves_label_and_nearest_class(seed, class_count, temperature):
    generator = torch.Generator().manual_seed(seed)
    margins = 3 * torch.randn(50, generator=generator)
    probabilities = append_ood_probability(sample_probabilities(generator, 50, class_count), margins)
    calibrated = apply_temperature(probabilities, temperature)
    assert_close(calibrated.sum(1), torch.ones(50))
    assert torch.equal(calibrated.argmax(1), probabilities.argmax(1))
    assert torch.equal(calibrated[:, :-1].argmax(1), probabilities[:, :-1].argmax(1))


@pytest.mark.parametrize("temperature", [0.5, 1, 2.5])
def test_fit_temperature_recovers_true_temperature(temperature):
    generator = torch.Generator().manual_seed(0)
    probabilities = sample_probabilities(generator, 3000, 5)
    labels = torch.multinomial(apply_temperature(probabilities, temperature), 1, generator=generator)[:, 0]
    assert fit_temperature(probabilities, labels) == pytest.approx(temperature, rel=0.15)


def test_label_without_column_counts_as_error():
    probabilities = torch.tensor([[0.9, 0.1], [1, 0]]).repeat(15, 1)
    assert fit_temperature(probabilities, torch.full((30,), 0)) < 1
    assert fit_temperature(probabilities, torch.full((30,), 2)) > 1


@given(st.integers(0, 30), st.integers(1, 60))
def test_error_bound_inverts_binomial_test(error_count, correct_count):
    bound = compute_error_bound(error_count, correct_count)
    assert binom.cdf(error_count, error_count + correct_count, bound) == pytest.approx(1 - BOUND_QUANTILE)


@given(st.integers(1, 40), st.integers(1, 20), st.integers(40, 5000), st.integers(20, 5000))
def test_stratum_weights_are_proportional_to_stratum_sizes(first_count, second_count, first_size, second_size):
    strata = torch.tensor([0] * first_count + [1] * second_count)
    weights = compute_stratum_weights(strata, torch.tensor([first_size, second_size]))
    assert weights.max() == 1
    assert weights[:first_count].sum() / weights.sum() == pytest.approx(first_size / (first_size + second_size), 1e-4)


def test_threshold_excludes_unconfident_errors():
    confidence = torch.tensor([0.9996] * 10 + [0.8768] * 10 + [0.6] * 10)
    threshold, bound = select_threshold(confidence, confidence > 0.7, torch.ones(30))
    assert threshold == 0.876
    assert bound == compute_error_bound(0, 20)


@pytest.mark.parametrize("is_correct", [[], [True] * 3, [False] * 60, [True, False] * 30])
def test_nothing_is_accepted_without_evidence(is_correct):
    count = len(is_correct)
    assert select_threshold(torch.linspace(0.3, 1, count), torch.tensor(is_correct).bool(), torch.ones(count)) is None


@pytest.mark.parametrize(
    ("stratum_sizes", "error_rates"),
    [((1000, 2000), (0.3, 0.3)), ((2900, 100), (0.3, 0.3)), ((2700, 300), (0.35, 0.02)), ((2400, 600), (0.15, 0.6))],
)
def test_stated_bound_holds_when_confidence_is_uninformative(stratum_sizes, error_rates):
    strata = torch.tensor([0] * 20 + [1] * 40)
    weights = compute_stratum_weights(strata, torch.tensor(stratum_sizes))
    true_rate = np.average(error_rates, weights=stratum_sizes)
    generator = torch.Generator().manual_seed(0)
    bounds = []
    for _ in range(300):
        is_correct = torch.rand(60, generator=generator) >= torch.tensor(error_rates)[strata]
        selection = select_threshold(torch.rand(60, generator=generator), is_correct, weights)
        if selection:
            bounds.append(selection[1])
    assert len(bounds) > 50
    assert (np.array(bounds) < true_rate).sum() <= 0.1 * 300
