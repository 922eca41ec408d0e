"""Bounds on ratios: of two means, and of a squared error to a variance. They rest on Gaffke's bound."""

import numpy as np
from scipy import optimize

from lightning_bounds.theory import holdout


def bound_ratio(numerators: np.ndarray, denominators: np.ndarray, delta: float) -> float:
    """Return an upper confidence bound on E[A] / E[B], from i.i.d. pairs with 0 <= A <= B <= 1.

    At the true ratio t, the variable A - tB + t lies in [0, 1] and has mean t. The bound is the least t at which
    Gaffke's bound on that mean is at most t. It equals the 1 - ``delta`` quantile of
    (E_0 + sum_i A_i E_i) / (E_0 + sum_i B_i E_i) for i.i.d. exponential E_i, so every larger t is rejected too.

    Args:
        numerators: A, for each sample.
        denominators: B, for each sample.
        delta: The probability that the true ratio exceeds the bound.

    Example:
        >>> round(bound_ratio(np.linspace(0, 0.2, 1000), np.linspace(0, 0.8, 1000), 0.05), 3)
        0.256
    """
    if numerators.sum() >= denominators.sum():
        return 1.0
    rejected_ratios = [1.0]

    def compute_excess(ratio: float) -> float:
        """Return Gaffke's bound at `ratio` minus `ratio`, and record a ratio for which that is not positive."""
        values = np.clip(numerators + ratio * (1 - denominators), 0, 1)
        if (excess := holdout.mean_upper_bound(values, delta) - ratio) <= 0:
            rejected_ratios.append(ratio)
        return excess

    estimate, highest = numerators.sum() / denominators.sum(), 1 - 1e-6
    if estimate < highest and compute_excess(highest) < 0 < compute_excess(estimate):
        optimize.brentq(compute_excess, estimate, highest, xtol=1e-6)
    return float(min(rejected_ratios))


def bound_variance_below(values: np.ndarray, delta: float) -> float:
    """Return a lower confidence bound on the variance of i.i.d. ``values``, which need no range.

    It is Gaffke's lower bound on the mean of (y - y')^2 / 2 over disjoint pairs, which are drawn with a fixed seed.
    That bound is proportional to the scale of a non-negative variable, so dividing by the largest value is exact.

    Args:
        values: One number or one row for each sample. For rows, the result is for the mean of the columns' variances.
        delta: The probability that the true variance is below the bound.

    Example:
        >>> round(bound_variance_below(np.random.RandomState(1).normal(size=10_000), 0.05), 1)
        1.0
    """
    if (pair_count := len(values) // 2) == 0:
        return 0.0
    pairs = np.random.RandomState(0).permutation(values)[: 2 * pair_count].reshape(2, pair_count, -1)
    half_squares = np.square(pairs[0].astype(float) - pairs[1]).mean(1) / 2
    if not (scale := half_squares.max()) > 0:
        return 0.0
    return float(scale * (1 - holdout.mean_upper_bound(1 - half_squares / scale, delta)))
