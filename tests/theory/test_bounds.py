import math
from fractions import Fraction

import numpy as np
import pytest
from scipy import optimize, stats

from lightning_bounds.theory import budget, holdout, local, uncertainty
from lightning_bounds.theory.holdout import Moments
from tests import reference


def compute_moments(losses):
    return Moments.of(np.asarray(losses, float), np.zeros(len(losses), int), 1).pooled()


@pytest.mark.parametrize("delta", [0.05, 1e-8, 1e-20, 1e-90])
@pytest.mark.parametrize(("error_count", "sample_count"), [(0, 500), (3, 500), (900, 10_000), (40, 50_000)])
def test_binary_bound_has_binomial_tail_delta(error_count, sample_count, delta):
    bound = holdout.upper_bound(compute_moments(np.arange(sample_count) < error_count), delta, binary=True)
    assert stats.binom.logcdf(error_count, sample_count, bound) == pytest.approx(math.log(delta), abs=1e-5)


def test_binary_bound_is_valid_for_tiny_delta():
    bound = holdout.upper_bound(compute_moments(np.arange(5000) < 50), 1e-200, binary=True)
    assert 0.01 < bound < 0.2
    assert stats.binom.logcdf(50, 5000, bound) <= math.log(1e-200)
    assert holdout.upper_bound(compute_moments([0, 0]), 0.0, binary=True) == 1


@pytest.mark.parametrize("seed", range(30))
def test_continuous_bounds_match_reference(seed):
    rng = np.random.default_rng(seed)
    losses = rng.beta(*10 ** rng.uniform(-1, 2, 2), size=rng.choice([1, 2, 10, 3000]))
    delta = 10 ** rng.uniform(-20, -1)
    assert holdout.upper_bound(compute_moments(losses), delta, False) == pytest.approx(
        reference.closed_form_bound(losses, delta)
    )
    mirrored = 1 - reference.closed_form_bound(1 - losses, delta)
    assert holdout.lower_bound(compute_moments(losses), delta, False) == pytest.approx(mirrored, abs=1e-9)


@pytest.mark.parametrize("binary", [True, False])
def test_bernoulli_failure_probability_is_within_delta(binary):
    error_counts = np.arange(81)
    bounds = holdout.upper_bound(Moments(np.full(81, 80), error_counts, error_counts), 0.05, binary)
    worst_rate = max(
        stats.binom.pmf(error_counts, 80, risk)[bounds < risk].sum()
        for risk in np.linspace(0.001, 0.999, 999)
    )
    assert (0.045 if binary else 0.001) < worst_rate <= 0.05


@pytest.mark.parametrize("seed", range(12))
def test_kl_term_maximises_mean_over_divergence_ball(seed):
    rng = np.random.default_rng(seed)
    counts, means = rng.integers(1, 300, 4) * (np.arange(4) >= seed % 2), rng.random(4)
    fractions, is_observed = counts / counts.sum(), counts > 0
    radius = uncertainty.kl_radius(4, counts.sum(), 0.05)
    constraints = [
        {"type": "eq", "fun": lambda p: p.sum() - 1},
        {
            "type": "ineq",
            "fun": lambda p: (
                radius - fractions[is_observed] @ np.log(fractions[is_observed] / p[is_observed])
            ),
        },
    ]
    start, options = 0.99 * fractions + 0.0025, {"ftol": 1e-12}
    primal = optimize.minimize(
        lambda p: -p @ means, start, bounds=[(1e-12, 1)] * 4, constraints=constraints, options=options
    )
    assert uncertainty.kl(counts, means, 0.05) == pytest.approx(-primal.fun - fractions @ means, abs=1e-6)


def test_kl_term_approaches_normal_approximation():
    counts, means = np.array([10**12, 10**12]), np.array([0.0, 1.0])
    expected = math.sqrt(2 * uncertainty.kl_radius(2, counts.sum(), 0.05) * 0.25)
    assert uncertainty.kl(counts, means, 0.05) == pytest.approx(expected, rel=1e-3)
    assert uncertainty.kl(np.array([50]), np.array([0.3]), 0.05) == 0


@pytest.mark.parametrize("name", uncertainty.TERMS)
def test_uncertainty_terms_cover_cell_probability_error(name):
    rng = np.random.default_rng(0)
    true_probabilities, means = rng.dirichlet(np.ones(3)), np.array([0.0, 0.4, 1.0])
    samples = rng.multinomial(150, true_probabilities, size=400)
    violations = [
        (true_probabilities - counts / 150) @ means > uncertainty.TERMS[name](counts, means, 0.2)
        for counts in samples
    ]
    assert np.mean(violations) <= 0.2


def test_theorem_8_is_zero_when_condition_fails():
    assert local.theorem_8(np.array([2, 0]), np.array([0.1, 1.0]), 0.05) == 0
    assert local.theorem_8(np.array([500]), np.array([0.0]), 0.05) == 0


@pytest.mark.parametrize("planned_count", [1, 3, 50])
def test_validation_deltas_sum_to_delta(planned_count):
    deltas = [
        budget.validation_share(0.05, planned_count, index) for index in range(planned_count * (2**9 - 1))
    ]
    assert deltas[:planned_count] == [0.05 / (2 * planned_count)] * planned_count
    assert deltas[planned_count : 3 * planned_count] == [0.05 / (8 * planned_count)] * 2 * planned_count
    assert sum(deltas) == pytest.approx(0.05 * (1 - 2**-9))


@pytest.mark.parametrize(("step_count", "planned_count"), [(0, 10), (4, 4), (12, 12), (30, 10), (30, 200)])
def test_plateau_charges_cover_every_reduction_pattern(step_count, planned_count):
    total = sum(
        Fraction(math.comb(step_count, j), budget.plateau_charge(step_count, j, planned_count))
        for j in range(step_count + 1)
    )
    assert total <= 1
    assert (
        len(
            {
                budget.plateau_charge(step_count, reduction_count, planned_count)
                for reduction_count in range(6)
            }
        )
        == 1
    )
