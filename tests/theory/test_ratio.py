"""The ratio and variance bounds, compared with Monte Carlo quantiles and with Clopper-Pearson."""

import numpy as np
import pytest

from lightning_bounds.theory import ratio
from tests import reference


@pytest.mark.parametrize("scale", [1, 0.02])
def test_ratio_bound_is_quantile_of_exponentially_weighted_ratio(scale):
    rng = np.random.default_rng(0)
    denominators = scale * rng.random(60)
    numerators, weights = denominators * rng.beta(1, 3, 60), rng.exponential(size=(50_000, 61))
    expected = np.quantile(weights @ np.r_[1, numerators] / (weights @ np.r_[1, denominators]), 0.95)
    assert ratio.bound_ratio(numerators, denominators, 0.05) == pytest.approx(expected, abs=4e-3)


@pytest.mark.parametrize("error_count", [0, 7, 49])
@pytest.mark.parametrize("delta", [0.05, 1e-8])
def test_ratio_of_indicators_equals_conditional_clopper_pearson(error_count, delta):
    numerators, denominators = ((np.arange(400) < count) * 1.0 for count in (error_count, 50))
    expected = reference.clopper_pearson(error_count, 50, delta)
    assert expected - 1e-9 <= ratio.bound_ratio(numerators, denominators, delta) < expected + 2e-3


def test_ratio_bound_is_trivial_without_evidence():
    values = np.linspace(0, 1, 20)
    cases = [
        (values[:0], values[:0], 0.05),
        (0 * values, 0 * values, 0.05),
        (values, values, 0.05),
        (values / 2, values, 0),
    ]
    assert [ratio.bound_ratio(*case) for case in cases] == [1, 1, 1, 1]


def test_variance_bound_covers_heavy_tails_and_scales():
    rng = np.random.default_rng(0)
    samples = rng.lognormal(size=(100, 200))
    bounds = np.array([ratio.bound_variance_below(np.sort(sample), 0.2) for sample in samples])
    true_variance = np.e * (np.e - 1)
    assert (bounds > true_variance).mean() <= 0.25
    assert np.median(bounds) > true_variance / 2
    assert ratio.bound_variance_below(1000 * np.sort(samples[0]) + 5, 0.2) == pytest.approx(1e6 * bounds[0])
    assert [ratio.bound_variance_below(np.ones(size), 0.05) for size in (0, 1, 10)] == [0, 0, 0]
