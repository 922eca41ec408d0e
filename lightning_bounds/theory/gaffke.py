"""Gaffke's upper confidence bound on the mean of i.i.d. losses in [0, 1].

Gaffke conjectured that it is valid. Vlassis and Thomas prove it in "An Exact Distribution-Free Test for Means of
Nonnegative Random Variables". Every approximation here raises the bound.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

# Bins per standard deviation near the mean, and the fraction of delta spent on correcting the binning error.
_BINS_PER_DEVIATION, _ROUNDING_DELTA_FRACTION = 400, 0.005
# The logarithm of the integral's target relative error, and the maximum number of terms used to reach it.
_LOG_RELATIVE_ERROR, _MAX_INTEGRAL_TERMS = math.log(1e-5), 2**21
_MAX_QUANTILE = 1 - 1e-12


@dataclass(frozen=True)
class Histogram:
    """Losses in [0, 1] in sorted bins, each with its count, minimum and maximum. ``total`` is the exact sum."""

    counts: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    total: float

    @classmethod
    def of(cls, losses: np.ndarray) -> "Histogram":
        """Return the histogram of ``losses`` with one bin for each distinct value."""
        losses = np.asarray(losses)
        # Binary losses need no sort.
        if len(losses) > (one_count := np.count_nonzero(losses == 1)) == np.count_nonzero(losses) > 0:
            return cls(
                np.array([len(losses) - one_count, one_count]),
                np.arange(2.0),
                np.arange(2.0),
                float(one_count),
            )
        values, counts = np.unique(losses, return_counts=True)
        values = values.astype(float)
        return cls(counts, values, values, float((counts * values).sum()))

    @property
    def count(self) -> int:
        """The number of losses."""
        return int(self.counts.sum())

    def mean(self) -> float:
        """Return the mean loss, clipped to [0, 1], or NaN for an empty histogram."""
        return min(max(self.total / self.count, 0.0), 1.0) if self.count else math.nan

    def is_binary(self) -> bool:
        """Return whether every bin holds only zeros or only ones."""
        return bool(((self.highest == 0) | (self.lowest == 1)).all())

    def mirrored(self) -> "Histogram":
        """Return the histogram of 1 - loss."""
        return Histogram(
            self.counts[::-1], 1 - self.highest[::-1], 1 - self.lowest[::-1], self.count - self.total
        )

    def merged(self, numbers: np.ndarray) -> "Histogram":
        """Return the histogram in which adjacent bins with the same value in ``numbers`` are merged."""
        starts = np.flatnonzero(np.r_[True, numbers[1:] != numbers[:-1]])
        counts, highest = np.add.reduceat(self.counts, starts), np.maximum.reduceat(self.highest, starts)
        return Histogram(counts, self.lowest[starts], highest, self.total)


def upper_bound(sample: Histogram, delta: float) -> float:
    """Return the 1 - ``delta`` quantile of (E_0 + sum_i x_i E_i) / (E_0 + sum_i E_i), for i.i.d. exponential E_i.

    On binary losses it is the Clopper-Pearson bound, and on large samples it approaches the normal approximation.
    The result is never below the exact quantile, and its distance from the mean is within 3% of the exact distance.

    Args:
        sample: The losses x_i.
        delta: The probability that the true mean exceeds the bound. One above 1/e counts as 1/e.

    Returns:
        The bound, which is 1 for an empty sample.

    Example:
        >>> round(upper_bound(Histogram.of(np.linspace(0, 0.5, 1000)), 0.05), 4)
        0.2584
    """
    if not sample.count or sample.lowest[0] >= _MAX_QUANTILE or delta < 1e-300:
        return 1.0
    mean, size = sample.mean(), sample.count + 1
    deviation = math.sqrt((sample.counts @ (sample.highest - mean) ** 2 + (1 - mean) ** 2) / size)
    sample = sample.merged(np.floor(np.arcsinh((sample.highest - mean) / deviation) * _BINS_PER_DEVIATION))
    shift = _compute_rounding_shift(sample, delta * _ROUNDING_DELTA_FRACTION)
    delta = min(delta * (1 - _ROUNDING_DELTA_FRACTION * (shift > 0)), 1 / math.e)
    return _compute_quantile(np.r_[sample.highest, 1.0], np.r_[sample.counts, 1].astype(float), delta) - shift


def _compute_rounding_shift(sample: Histogram, delta: float) -> float:
    """Return a lower bound on the increase in the weighted mean from rounding each loss up to its bin's maximum.

    It is Chernoff's bound on the weighted mean of the rounding errors, whose sum is known, and fails with probability
    at most ``delta``.
    """
    log_term, size = -math.log(delta), sample.count + 1
    error_sum = sample.counts @ sample.highest - sample.total
    squared_width_sum = sample.counts @ (sample.highest - sample.lowest) ** 2
    if size < 4 * log_term or not squared_width_sum:
        return 0.0
    return max(0.0, float(error_sum - 2 * math.sqrt(log_term * squared_width_sum)) / size)


def _compute_quantile(values: np.ndarray, counts: np.ndarray, delta: float) -> float:
    """Return an upper bound on the 1 - ``delta`` quantile of the Dirichlet(``counts``)-weighted mean of ``values``.

    It is the smallest point evaluated by the root finder whose tail probability is at most ``delta``.
    """
    log_delta, valid_points = math.log(delta), [1.0]

    def compute_tail_excess(point: float) -> float:
        """Return the tail probability at ``point`` minus ``delta``, in normal quantiles.

        If the probability is at most ``delta``, also append ``point`` to ``valid_points``.
        """
        log_tail = _compute_log_tail_bound(values - point, counts)
        if log_tail <= log_delta:
            valid_points.append(point)
        return special.ndtri_exp(min(log_tail, -1e-9)) - special.ndtri_exp(log_delta)  # It is nearly linear.

    size = counts.sum()
    mean = counts @ values / size
    step = math.sqrt(-2 * log_delta * (counts @ (values - mean) ** 2)) / size - log_delta * (1 - mean) / size
    # The probability above the mean is at least 1/e, by Gruenbaum's theorem on halving a convex body.
    for end in (min(mean + step, _MAX_QUANTILE), _MAX_QUANTILE):
        if mean < end and compute_tail_excess(end) <= 0:
            optimize.brentq(compute_tail_excess, mean, end, xtol=1e-6 * min(step, 1 - mean))
            break
    return float(min(valid_points))


def _compute_log_tail_bound(gaps: np.ndarray, counts: np.ndarray) -> float:
    """Return an upper bound on ln P(Z > 0), for Z = sum_j gaps_j Gamma(counts_j).

    P(Z > 0) is the integral of M(s) / (2 pi i s) along the line Re s = t, with M the moment generating function of Z.
    The trapezoid rule with step 2 pi / T gives sum_k exp(tkT) P(Z > kT), which is larger, by Poisson's summation.
    """

    def compute_log_mgf(s: float) -> float:
        """Return ln M(s), the logarithm of the moment generating function of Z."""
        return -counts @ np.log1p(-s * gaps)

    pole = 1 / gaps[-1]
    t = pole * optimize.brentq(
        lambda fraction: counts @ (gaps / (1 - fraction * pole * gaps)) - 1 / (fraction * pole),
        1e-15,
        1 - 1e-15,
        rtol=1e-4,
        xtol=1e-18,
    )
    # Relative to its value at the saddle point t, the integrand is the product of (1 - iy rate)^-count.
    rates, counts_of_rates = np.r_[gaps / (1 - t * gaps), -1 / t], np.r_[counts, 1]
    width, log_peak = 1 / math.sqrt(counts_of_rates @ rates**2), compute_log_mgf(t) - math.log(t)
    log_error = log_peak + math.log(width / math.sqrt(2 * math.pi)) + _LOG_RELATIVE_ERROR
    offset = min(0.75 * (pole - t), 5 * width)
    step = 2 * math.pi / max(-log_error / t, (compute_log_mgf(t + offset) - log_error) / offset)
    total, term_count, new_term_count = 0.5, 0, math.ceil(5.5 * width / step)
    while True:
        products = np.outer(step * np.arange(term_count + 1, term_count + new_term_count + 1), rates)
        squares = products**2
        magnitudes = np.exp(np.log1p(squares) @ counts_of_rates / -2)
        total, term_count = (
            total + magnitudes @ np.cos(np.arctan(products) @ counts_of_rates),
            term_count + new_term_count,
        )
        # From here on the magnitudes decay at least as fast as this power of y, which bounds the truncation error.
        power = counts_of_rates @ (squares[-1] / (1 + squares[-1]))
        truncation_bound = magnitudes[-1] * term_count / (power - 1) if power > 1 else math.inf
        if (
            truncation_bound < math.exp(_LOG_RELATIVE_ERROR) * total
            or term_count * len(rates) > _MAX_INTEGRAL_TERMS
        ):
            return log_peak + math.log((total + truncation_bound) * step / math.pi) + 1e-9
        new_term_count = math.ceil(term_count / 2)
