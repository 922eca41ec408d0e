"""Upper bounds on the calibration error and on the risk of the worst subpopulation, by betting.

Both quantities are at most the mean of a variable v that depends on an unknown choice in each cell, such as a sign. If
t is at most that mean, the product of 1 + l (t - v_j) over the samples has expectation at most 1, and by Markov's
inequality it reaches 1 / delta with probability at most delta. Taking each cell's least favorable choice can only lower
the product, so there is no union bound over the cells.
"""

import math

import numpy as np
from scipy import sparse, special

CALIBRATION_BIN_COUNT = 15
# The number of levels to which values are rounded, against the model, so that the search does not visit each sample.
_RESIDUAL_LEVELS, _LOSS_LEVELS = 4096, 1024
_CVAR_THRESHOLDS = np.linspace(0, 1, 32, endpoint=False) ** 2
_MAX_RATE, _BISECTION_STEPS = 0.9, 22


def compute_calibration_bins(confidences: np.ndarray) -> np.ndarray:
    """Return the index of each of ``confidences`` among 15 equal bins. As in torchmetrics, exactly 1 has its own."""
    return np.searchsorted(np.linspace(0, 1, CALIBRATION_BIN_COUNT + 1), confidences, "right") - 1


def bound_calibration_error(residuals: np.ndarray, bins: np.ndarray, delta: float) -> tuple[float, float]:
    """Return the empirical expected calibration error, sum_b abs(mean of r 1[bin = b]), and an upper bound on it.

    The bound is the least t for which the mean over l of prod_b min_{s = -1, 1} prod_{j in b} (1 + l (t - s r_j)) is at
    least 1 / delta. For n samples, l is sqrt(2 ln(1 / delta) / n) times 1, 2, 4, 8 and 16, and at most 0.9.

    Args:
        residuals: r_j, each sample's outcome (0 or 1) minus its predicted probability.
        bins: Each sample's bin index. The bins must be fixed without the samples.
        delta: The probability that the true calibration error exceeds the bound.

    Example:
        >>> residuals = np.repeat([0.2, -0.8], [8000, 2000])
        >>> [round(value, 3) for value in bound_calibration_error(residuals, np.zeros(10_000, int), 0.05)]
        [0.0, 0.012]
    """
    if not len(residuals):
        return 1.0, 1.0
    estimate = float(np.abs(np.bincount(bins, residuals)).sum() / len(residuals))
    if delta < 1e-300:
        return estimate, 1.0
    levels, counts = _count_levels(np.ceil(residuals * _RESIDUAL_LEVELS), bins)
    choices = np.minimum(np.stack([levels, 1 - levels]) / _RESIDUAL_LEVELS, 1)
    rates = _choose_rates(len(residuals), delta, 5)
    return estimate, _find_least_rejected_mean(counts, choices[..., None], rates, delta)


def bound_cvar(losses: np.ndarray, cells: np.ndarray, alpha: float, delta: float) -> tuple[float, float]:
    """Return the empirical mean loss of the worst fraction ``alpha`` of the population, by cells, and an upper bound.

    With cell probabilities p_c and mean losses a_c, it is the minimum over e of e + sum_c p_c max(a_c - e, 0) / alpha.
    The bound is the least t for which the mean over (e, l) of
    prod_c min_{w = 0, 1} prod_{j in c} (1 + l (t - e - w (x_j - e) / alpha)) is at least 1 / delta. For n samples,
    l / alpha is sqrt(2 ln(1 / delta) / (n alpha)) times 1, 2, 4 and 8, and at most 0.9. The values of e are (k / 32)^2
    for k from 0 to 31, of which the first bounds risk / alpha.

    Args:
        losses: x_j, the i.i.d. losses in [0, 1].
        cells: Each sample's cell index. The cells must be fixed without the samples.
        alpha: The fraction of the population, above 0 and at most 1.
        delta: The probability that the true value exceeds the bound.

    Example:
        >>> cells = np.arange(10_000) % 10
        >>> losses = np.arange(10_000) < 300 * (cells + 1)
        >>> [round(value, 3) for value in bound_cvar(losses, cells, 0.2, 0.05)]
        [0.285, 0.325]
    """
    if not len(losses):
        return 1.0, 1.0
    losses, sizes = np.asarray(losses, float), np.bincount(cells)
    means = np.bincount(cells, losses) / np.maximum(sizes, 1)
    order = np.argsort(-means)
    weights = np.diff(np.minimum(sizes[order].cumsum() / (alpha * len(losses)), 1), prepend=0)
    estimate = float(weights @ means[order])
    if delta < 1e-300:
        return estimate, 1.0
    levels, counts = _count_levels(np.ceil(np.sqrt(losses) * _LOSS_LEVELS), cells)
    thresholds, rates = (
        grid.ravel()
        for grid in np.meshgrid(_CVAR_THRESHOLDS, alpha * _choose_rates(alpha * len(losses), delta, 4))
    )
    excesses = ((levels[:, None] / _LOSS_LEVELS) ** 2 - thresholds) / alpha
    choices = thresholds + np.stack([np.zeros_like(excesses), excesses])
    return estimate, _find_least_rejected_mean(counts, choices, rates, delta)


def _choose_rates(sample_count: float, delta: float, rate_count: int) -> np.ndarray:
    """Return `rate_count` doubling rates, from the one that is optimal for a variable of variance 1."""
    return np.minimum(math.sqrt(-2 * math.log(delta) / sample_count) * 2 ** np.arange(rate_count), _MAX_RATE)


def _count_levels(values: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the distinct `values`, and a matrix with the number of samples for each cell and distinct value."""
    levels, level_indices = np.unique(values, return_inverse=True)
    return levels, sparse.csr_array((np.ones(len(values)), (cells, level_indices)))


def _find_least_rejected_mean(
    counts: sparse.csr_array, choices: np.ndarray, rates: np.ndarray, delta: float
) -> float:
    """Return the least t in [0, 1] at which the mean of the bets' products reaches 1 / `delta`, rounded up, or 1.

    `choices[choice, level, bet]` is v, `rates[bet]` is l, and `counts[cell, level]` is the number of samples.
    """
    low, high = 0.0, 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        log_products = np.minimum(*(counts @ np.log1p(rates * (middle - values)) for values in choices)).sum(
            0
        )
        is_rejected = special.logsumexp(log_products) >= math.log(len(rates)) - math.log(delta)
        low, high = (low, middle) if is_rejected else (middle, high)
    return high
