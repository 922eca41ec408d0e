"""The term g, which bounds sum_i a_i (P(cell i) - n_i / n) for losses in [0, 1].

Each term takes the training ``counts`` n_i and the ``means`` a_i of all K cells, and returns a number that
the sum exceeds with probability at most ``delta``. n is the sum of the counts.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import optimize


def g1(counts: np.ndarray, means: np.ndarray, delta: float) -> float:
    """Return Xu and Mannor's term: sqrt((2K ln 2 - 2 ln delta) / n).

    It bounds sum_i a_i (P(cell i) - n_i / n) with probability 1 - ``delta``, for the sample ``counts`` n_i of K cells,
    whose sum is n. The cells' mean losses ``means`` (a_i) are unused.
    """
    return math.sqrt(2 * (len(counts) * math.log(2) - math.log(delta)) / counts.sum())


def g2(counts: np.ndarray, means: np.ndarray, delta: float) -> float:
    """Return Kawaguchi et al.'s term: (sqrt(2) + 1) sqrt(r) + 2 r.

    Here r = T ln(2K / delta) / n, and T is the number of occupied cells.

    It bounds sum_i a_i (P(cell i) - n_i / n) with probability 1 - ``delta``, for the sample ``counts`` n_i of K cells,
    whose sum is n. The cells' mean losses ``means`` (a_i) are unused.
    """
    rate = np.count_nonzero(counts) * math.log(2 * len(counts) / delta) / counts.sum()
    return float((math.sqrt(2) + 1) * math.sqrt(rate) + 2 * rate)


def g3(counts: np.ndarray, means: np.ndarray, delta: float) -> float:
    """Return Kawaguchi et al.'s sharper term: sum_i (sqrt(L n_i) (a + sqrt(2) a_i) + 2 L (a + a_i)) / n.

    The sum is over the occupied cells, a is the largest a_i of the others, and L = ln(2K / delta).

    It bounds sum_i a_i (P(cell i) - n_i / n) with probability 1 - ``delta``, for the mean losses ``means`` (a_i) and
    the sample ``counts`` n_i of K cells, whose sum is n.
    """
    is_occupied, log_term = counts > 0, math.log(2 * len(counts) / delta)
    occupied_means, max_empty_mean = means[is_occupied], means[~is_occupied].max(initial=0)
    sqrt_term = (
        math.sqrt(log_term) * np.sqrt(counts[is_occupied]) @ (max_empty_mean + math.sqrt(2) * occupied_means)
    )
    return float((sqrt_term + 2 * log_term * (max_empty_mean + occupied_means).sum()) / counts.sum())


def kl(counts: np.ndarray, means: np.ndarray, delta: float) -> float:
    """Return the largest sum_i (p_i - w_i) a_i over all p with KL(w || p) <= r = :func:`kl_radius`.

    With w_i = n_i / n, it is the minimum over nu > max a_i of nu - exp(sum_i w_i ln(nu - a_i) - r), minus
    sum_i w_i a_i. Any nu gives a valid bound, so an inexact minimum is safe.

    It bounds sum_i a_i (P(cell i) - n_i / n) with probability 1 - ``delta``, for the mean losses ``means`` (a_i) and
    the sample ``counts`` n_i of the cells, whose sum is n.
    """
    radius, max_mean = kl_radius(len(counts), int(counts.sum()), delta), means.max()
    if radius == 0 or max_mean == 0:
        return 0.0
    cell_fractions, occupied_means = counts[counts > 0] / counts.sum(), means[counts > 0]

    def compute_dual(log_gap: float) -> float:
        """Return the dual objective at nu = max a_i + exp(``log_gap``)."""
        gap = math.exp(log_gap)
        nu = max_mean + gap
        # log(1 - a / nu), in the form that avoids cancellation error.
        logs = (
            np.log1p(-occupied_means / nu)
            if gap > max_mean
            else np.log((max_mean - occupied_means + gap) / nu)
        )
        return -nu * math.expm1(cell_fractions @ logs - radius)

    def compute_slope_sign(log_gap: float) -> float:
        """Return a continuous value that has the sign of the dual objective's derivative at ``log_gap``."""
        gaps = max_mean - occupied_means + math.exp(log_gap)
        return radius - cell_fractions @ np.log(gaps) - math.log(cell_fractions @ (1 / gaps))

    low, high = -60.0, 25.0
    if compute_slope_sign(low) >= 0:
        best_log_gap = low
    else:
        best_log_gap = (
            high
            if compute_slope_sign(high) <= 0
            else optimize.brentq(compute_slope_sign, low, high, xtol=1e-9)
        )
    return max(0.0, float(compute_dual(best_log_gap) - cell_fractions @ occupied_means))


def kl_radius(num_cells: int, samples: int, delta: float) -> float:
    """Return r such that P(KL(empirical || true) > r) <= ``delta``, for ``samples`` draws over ``num_cells`` cells.

    From Agrawal, "Finite-Sample Concentration of the Multinomial in Relative Entropy".

    >>> round(kl_radius(10_000, 1_281_167, 0.01), 8)
    0.00804388
    """
    degrees_of_freedom, log_term = num_cells - 1, -math.log(delta)
    if degrees_of_freedom == 0:
        return 0.0
    x = optimize.brentq(
        lambda x: degrees_of_freedom * (1 + math.log(x / degrees_of_freedom)) - x + log_term,
        degrees_of_freedom,
        4 * (degrees_of_freedom + log_term),
    )
    return float(x / samples)


def best(counts: np.ndarray, means: np.ndarray, delta: float) -> float:
    """Return the smaller of :func:`g3` and :func:`kl`, each at ``delta`` / 2.

    Both bound sum_i a_i (P(cell i) - n_i / n), for the cells' mean losses ``means`` and sample ``counts``.
    """
    return min(g3(counts, means, delta / 2), kl(counts, means, delta / 2))


TERMS: dict[str, Callable[[np.ndarray, np.ndarray, float], float]] = {
    term.__name__: term for term in (g1, g2, g3, kl, best)
}
