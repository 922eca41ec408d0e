"""The betting bounds, compared with their literal formulas and with known true values."""

import itertools
import math

import numpy as np
import pytest
from scipy import optimize

from lightning_bounds.theory import betting


def solve_literal_bound(bets, cells, delta):
    """Return the root of the docstrings' inequality. A bet is a rate and the two variables that a cell can choose."""

    def compute_excess(mean):
        products = [
            math.prod(
                min(np.prod(1 + rate * (mean - values[cells == cell])) for values in choices)
                for cell in set(cells)
            )
            for rate, choices in bets
        ]
        return np.mean(products) - 1 / delta

    return optimize.brentq(compute_excess, 0, 1)


@pytest.mark.parametrize("seed", range(3))
def test_calibration_bound_matches_literal_formula(seed):
    rng = np.random.default_rng(seed)
    confidences = rng.random(400)
    residuals, bins = (rng.random(400) < confidences**2) - confidences, (confidences * 15).astype(int)
    assert (betting.compute_calibration_bins(confidences) == bins).all()
    rates = np.minimum(math.sqrt(2 * math.log(20) / 400) * np.array([1, 2, 4, 8, 16]), 0.9)
    expected = solve_literal_bound([(rate, (residuals, -residuals)) for rate in rates], bins, 0.05)
    assert expected <= betting.bound_calibration_error(residuals, bins, 0.05)[1] < expected + 3e-4


@pytest.mark.parametrize("alpha", [0.1, 0.35, 1.0])
def test_cvar_matches_literal_formula_and_linear_program(alpha):
    rng = np.random.default_rng(0)
    cells = rng.choice([0, 1, 2, 4], 600)
    losses = rng.beta(1 + cells / 2, 8)
    estimate, bound = betting.bound_cvar(losses, cells, alpha, 0.05)
    program = optimize.linprog(
        [-losses[cells == cell].mean() for cell in set(cells)],
        A_eq=np.ones((1, 4)),
        b_eq=[1],
        bounds=[(0, (cells == cell).mean() / alpha) for cell in set(cells)],
    )
    assert estimate == pytest.approx(-program.fun)
    rates = alpha * np.minimum(math.sqrt(2 * math.log(20) / (600 * alpha)) * np.array([1, 2, 4, 8]), 0.9)
    bets = [
        (rate, (np.full(600, threshold), threshold + (losses - threshold) / alpha))
        for rate, threshold in itertools.product(rates, (np.arange(32) / 32) ** 2)
    ]
    expected = solve_literal_bound(bets, cells, 0.05)
    assert expected <= bound < expected + 2e-3


def test_bounds_cover_true_values_at_large_delta():
    rng, means = np.random.default_rng(0), np.linspace(0.05, 0.5, 10)
    cvar_bounds, calibration_bounds = [], []
    for _ in range(60):
        cells = rng.integers(10, size=1000)
        errors = rng.random(1000) < means[cells]
        cvar_bounds.append(betting.bound_cvar(errors, cells, 0.2, 0.3)[1])
        calibration_bounds.append(betting.bound_calibration_error(errors - 0.2, cells, 0.3)[1])
    for bounds, truth in [(cvar_bounds, means[-2:].mean()), (calibration_bounds, np.abs(means - 0.2).mean())]:
        assert np.less(bounds, truth).mean() <= 0.3
        assert truth < np.mean(bounds) < truth + 0.15


@pytest.mark.parametrize("size", [0, 1, 7, 300])
@pytest.mark.parametrize("delta", [0, 1e-200, 0.05, 0.9])
def test_bounds_lie_between_estimate_and_one(size, delta):
    rng = np.random.default_rng(size)
    values, cells = rng.choice([0, 0.3, 1], size), rng.integers(5, size=size)
    for estimate, bound in [
        betting.bound_cvar(values, cells, 0.005, delta),
        betting.bound_calibration_error(2 * values - 1, cells, delta),
    ]:
        assert estimate - 1e-12 <= bound <= 1
        assert bound == 1 or (delta and size)
