"""An upper confidence bound on a weighted mean of cells, for losses in [0, 1]."""

import math

import numpy as np
from scipy import optimize


def upper_bound(weights: np.ndarray, means: np.ndarray, counts: np.ndarray, delta: float) -> float:
    """Return an upper bound on sum_i w_i p_i, where p_i is the true mean of a cell whose m_i losses have mean a_i.

    It is Chernoff's bound: the minimum over l > 0 of the largest sum_i w_i p_i that satisfies
    l sum_i w_i a_i + sum_i m_i ln(1 - p_i (1 - exp(-l w_i / m_i))) >= ln delta. That maximum is taken through its
    dual, so an inexact search only raises the bound. A cell without samples counts as 1.

    Args:
        weights: w_i, which sum to 1 and were fixed without the losses.
        means: a_i, the mean loss of each cell.
        counts: m_i, the number of losses in each cell.
        delta: The probability that the weighted mean exceeds the bound.

    Example:
        >>> cells = np.array([[0.4, 0.3, 0.2, 0.1], [0.1, 0.25, 0, 0.5], [200, 40, 30, 10]])
        >>> round(upper_bound(*cells, 0.05), 6)
        0.244515
    """
    is_observed = (counts > 0) & (weights > 0)
    if not is_observed.any() or delta < 1e-300:
        return 1.0
    empty_cell_weight, w, m = weights[counts == 0].sum(), weights[is_observed], counts[is_observed]
    estimate = w @ means[is_observed]

    def compute_bound(log_rate: float) -> float:
        """Return the largest sum_i w_i p_i that satisfies the constraint at l = exp(``log_rate``)."""
        rate = math.exp(log_rate)
        decay, budget = np.exp(-rate * w / m), rate * estimate - math.log(delta)
        one_minus_decay = -np.expm1(-rate * w / m)

        def evaluate_dual(log_multiplier: float) -> tuple[float, float]:
            """Return the dual objective and the constraint's slack at the multiplier exp(``log_multiplier``)."""
            multiplier = math.exp(log_multiplier)
            # This is 1 - p_i (1 - decay_i), at the optimal p_i.
            mgf = np.clip(multiplier * m * one_minus_decay / w, decay, 1)
            slack = budget + m @ np.log(mgf)
            return w @ ((1 - mgf) / one_minus_decay) + multiplier * slack, slack

        low, high = -log_rate - 60, math.log((w / m / one_minus_decay).max())
        return evaluate_dual(
            low
            if evaluate_dual(low)[1] >= 0
            else optimize.brentq(lambda x: evaluate_dual(x)[1], low, high + 1, xtol=1e-9)
        )[0]

    log_rate_range = (math.log(1e-2), math.log(40 * (m / w).max()))
    # Where the constraint does not bind the function is flat, so the search starts from a grid.
    grid = np.linspace(*log_rate_range, 12)
    best_index = int(np.argmin(list(map(compute_bound, grid))))
    solution = optimize.minimize_scalar(
        compute_bound,
        bounds=(grid[max(best_index - 1, 0)], grid[min(best_index + 1, 11)]),
        options={"xatol": 1e-3},
    )
    return float(min(1.0, empty_cell_weight + solution.fun + 1e-12))


def shifted_risk(
    shares: np.ndarray, samples: int, means: np.ndarray, counts: np.ndarray, delta: float
) -> float:
    """Return an upper bound on the risk of a population with other cell frequencies.

    It is :func:`upper_bound` at delta / 2, plus sqrt(ln(2 / delta) / (2 N)). It assumes that the true mean loss
    within each cell is the same in both populations.

    Args:
        shares: The fraction of the new population's samples in each cell.
        samples: N, the number of samples from which ``shares`` was computed.
        means: The mean held-out loss of each cell.
        counts: The number of held-out losses in each cell.
        delta: The probability that the risk exceeds the bound.
    """
    return min(
        1.0, upper_bound(shares, means, counts, delta / 2) + math.sqrt(math.log(2 / delta) / (2 * samples))
    )
