import math

import numpy as np
import pytest
from scipy import stats

from lightning_bounds.theory import gaffke
from lightning_bounds.theory.gaffke import Histogram
from tests import reference

DISTRIBUTIONS = {
    "uniform": lambda rng, size: rng.random(size),
    "a classifier's Brier loss": lambda rng, size: rng.beta(0.05, 1, size),
    "tiny": lambda rng, size: rng.random(size) * 1e-4,
    "narrow": lambda rng, size: 0.5 + rng.normal(size=size) * 1e-3,
    "heavy-tailed": lambda rng, size: np.minimum(rng.lognormal(-6, 2, size), 1),
    "near the top, but one": lambda rng, size: np.r_[0, 1 - rng.random(size - 1) * 1e-4],
    "three values": lambda rng, size: rng.choice([0, 0.5, 1], size, p=[0.1, 0.85, 0.05]),
}


def compute_bound(losses, delta):
    return gaffke.upper_bound(Histogram.of(losses), delta)


def test_reference_values():
    losses = reference.make_samples(False)[2]
    assert [compute_bound(losses, 0.05), compute_bound(losses, 1e-6)] == pytest.approx(
        [0.367581, 0.433278], abs=6e-7
    )


def test_reference_formula_matches_dirichlet_quantile():
    rng = np.random.default_rng(0)
    losses = rng.beta(0.5, 2, 30)
    means = rng.dirichlet(np.ones(31), 200_000) @ np.r_[losses, 1]
    assert reference.gaffke(losses, 0.05) == pytest.approx(np.quantile(means, 0.95), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("size", "delta"), [(1, 0.05), (2, 1e-6), (9, 0.3), (120, 0.05), (120, 1e-20), (700, 0.01)]
)
def test_bound_is_conservative_within_3_percent_of_slack(distribution, size, delta):
    losses = DISTRIBUTIONS[distribution](np.random.default_rng(size), size)
    assert compute_bound(losses, delta) == reference.approx_gaffke(losses, delta)


@pytest.mark.slow
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_binning_50_000_losses_adds_under_3_percent_slack(distribution, monkeypatch):
    losses = DISTRIBUTIONS[distribution](np.random.default_rng(0), 50_000)
    actual, (values, counts) = compute_bound(losses, 0.05), np.unique(np.r_[losses, 1], return_counts=True)
    monkeypatch.setattr(gaffke, "_MAX_INTEGRAL_TERMS", 2**25)
    points = actual, actual - 0.03 * (actual - losses.mean())
    above, below = (gaffke._compute_log_tail_bound(values - point, counts * 1.0) for point in points)
    assert above <= math.log(0.05) < below


@pytest.mark.parametrize("delta", [0.3, 0.05, 1e-6, 1e-20, 1e-90])
@pytest.mark.parametrize(
    ("error_count", "size"), [(0, 1), (0, 50), (4, 5), (1, 10**5), (10**6, 10**7), (999, 1000)]
)
def test_binary_losses_match_clopper_pearson(error_count, size, delta):
    endpoints = np.array([0.0, 1.0])
    actual = gaffke.upper_bound(
        Histogram(np.array([size - error_count, error_count]), endpoints, endpoints, error_count), delta
    )
    exact = reference.clopper_pearson(error_count, size, delta)
    assert -1e-15 <= actual - exact <= 1e-3 * (exact - error_count / size)


def test_large_sample_approaches_normal_interval():
    losses = np.random.default_rng(0).beta(0.3, 2, 200_000)
    normal = stats.norm.isf(0.05) * losses.std() / math.sqrt(len(losses))
    assert 1 < (compute_bound(losses, 0.05) - losses.mean()) / normal < 1.04


def test_uninformative_samples_give_trivial_bound():
    assert [
        compute_bound([], 0.05),
        compute_bound([1.0] * 9, 0.05),
        compute_bound([0.2], 0.0),
        compute_bound([0.2], 1e-200),
    ] == [1, 1, 1, 1]
