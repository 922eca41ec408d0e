"""Bounds on the mean of i.i.d. losses in [0, 1]. Every argument may be an array."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from lightning_bounds.theory import gaffke
from lightning_bounds.theory.gaffke import Histogram

# Gaffke's bound takes a millisecond for each group, so more groups than this get the closed forms.
_MAX_HISTOGRAMS = 16
_LOSSES_PER_CHUNK = 2**20


@dataclass(frozen=True)
class Moments:
    """The count, sum and sum of squares of each group of losses in [0, 1], and optionally each group's histogram."""

    count: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    histograms: tuple[Histogram, ...] | None = None

    @classmethod
    def of(cls, losses: np.ndarray, groups: np.ndarray, num_groups: int, detailed: bool = False) -> "Moments":
        """Return the moments of ``losses`` in each group.

        Args:
            losses: The losses, in [0, 1].
            groups: The group index of each loss.
            num_groups: The number of groups, including empty ones.
            detailed: Whether to keep each group's histogram too. It is ignored with more than 16 groups.
        """
        count, total, squares = np.zeros(num_groups, np.int64), np.zeros(num_groups), np.zeros(num_groups)
        for start in range(0, len(losses), _LOSSES_PER_CHUNK):
            chunk_losses, chunk_groups = (
                values[start : start + _LOSSES_PER_CHUNK] for values in (losses, groups)
            )
            for sums, weights in ((count, None), (total, chunk_losses), (squares, chunk_losses**2)):
                sums += np.bincount(chunk_groups, weights, num_groups)
        if not detailed or num_groups > _MAX_HISTOGRAMS:
            return cls(count, total, squares)
        return cls(
            count, total, squares, tuple(Histogram.of(losses[groups == group]) for group in range(num_groups))
        )

    @classmethod
    def of_histogram(cls, sample: Histogram) -> "Moments":
        """Return the moments of the histogram ``sample`` as a single group."""
        return cls(
            np.array(sample.count), np.array(sample.total), sample.counts @ sample.highest**2, (sample,)
        )

    def pooled(self) -> "Moments":
        """Return the moments of all groups combined, without histograms."""
        return Moments(self.count.sum(), self.total.sum(), self.squares.sum())

    def mirrored(self) -> "Moments":
        """Return the moments of 1 - loss."""
        histograms = self.histograms and tuple(histogram.mirrored() for histogram in self.histograms)
        return Moments(
            self.count, self.count - self.total, self.count - 2 * self.total + self.squares, histograms
        )

    def mean(self, default: ArrayLike = np.nan) -> np.ndarray:
        """Return each group's mean loss, or ``default`` for an empty group."""
        return np.where(self.count > 0, np.clip(self.total / np.maximum(self.count, 1), 0, 1), default)


def upper_bound(sample: Moments, delta: float, binary: bool) -> np.ndarray:
    """Return an upper confidence bound on the true mean, from n losses of mean m and sample variance V.

    For a binary loss it is Clopper and Pearson's, and for a sample with histograms :func:`gaffke.upper_bound`,
    which is the same on zeros and ones. From the moments alone it is the smaller of Hoeffding's bound,
    max{q : n kl(m, q) <= ln(2 / delta)}, and Maurer and Pontil's empirical Bernstein bound,
    m + sqrt(2 V ln(4 / delta) / n) + 7 ln(4 / delta) / (3 (n - 1)).

    Args:
        sample: The moments of the losses.
        delta: The probability that the true mean exceeds the bound.
        binary: Whether every loss is 0 or 1.

    Returns:
        A bound for each group of losses, which is 1 for an empty group.

    Example:
        >>> no_errors = Moments(count=np.array(100), total=np.array(0), squares=np.array(0))
        >>> round(float(upper_bound(no_errors, 0.05, binary=True)), 4)
        0.0295
    """
    count, mean = np.maximum(sample.count, 1), sample.mean(default=1.0)
    if delta < 1e-300:
        return np.ones_like(mean)
    if sample.histograms and not binary and not all(histogram.is_binary() for histogram in sample.histograms):
        return np.reshape(
            [gaffke.upper_bound(histogram, delta) for histogram in sample.histograms], mean.shape
        )
    binary = binary or bool(sample.histograms)
    # scipy's beta quantile loses its accuracy far in the tail, where the entropy bound still holds.
    if binary and delta < 1e-100:
        return entropy_bound(mean, -np.log(delta) / count)
    if binary:
        error_count = np.rint(mean * count)
        return np.where(
            error_count < count, special.betainccinv(error_count + 1, count - error_count, delta), 1.0
        )
    degrees_of_freedom = np.maximum(count - 1, 1)
    variance = np.maximum(sample.squares - count * mean**2, 0) / degrees_of_freedom
    log_term = np.log(4 / delta)
    bernstein = mean + np.sqrt(2 * variance * log_term / count) + 7 * log_term / (3 * degrees_of_freedom)
    return np.minimum(entropy_bound(mean, np.log(2 / delta) / count), bernstein)


def lower_bound(sample: Moments, delta: float, binary: bool) -> np.ndarray:
    """Return a lower confidence bound on the true mean: 1 minus the :func:`upper_bound` of 1 - loss."""
    return 1 - upper_bound(sample.mirrored(), delta, binary)


@dataclass(frozen=True)
class Evidence:
    """Held-out losses, some of which may belong to duplicates of training samples.

    A duplicate gives no information about new data, and dropping it may leave only the easy samples, as after
    oversampling a rare class. So it counts as the highest loss in an upper bound, and as the lowest in a lower one.

    Attributes:
        observed: The unmodified losses.
        worst, best: The losses with each duplicate set to 1, and to 0.
        unseen: The losses without the duplicates, or None if there are no duplicates.

    Example:
        >>> sample = Evidence.of(Moments(count=np.array(100), total=np.array(0), squares=np.array(0)))
        >>> round(float(sample.upper(0.05, binary=True)), 4)
        0.0295
    """

    observed: Moments
    worst: Moments
    best: Moments
    unseen: Moments | None = None

    @classmethod
    def of(cls, sample: Moments) -> "Evidence":
        """Return the evidence for a ``sample`` that has no duplicates."""
        return cls(sample, sample, sample)

    def upper(self, delta: float, binary: bool) -> np.ndarray:
        """Return an upper confidence bound on the true mean, which is false with probability at most ``delta``.

        It is the larger :func:`upper_bound` of the losses with duplicates set to 1, and with duplicates removed.
        ``binary`` is whether every loss is 0 or 1.
        """
        bound = upper_bound(self.worst, delta, binary)
        return bound if self.unseen is None else np.maximum(bound, upper_bound(self.unseen, delta, binary))

    def lower(self, delta: float, binary: bool) -> np.ndarray:
        """Return a lower confidence bound on the true mean, which is false with probability at most ``delta``.

        It is the smaller :func:`lower_bound` of the losses with duplicates set to 0, and with duplicates removed.
        ``binary`` is whether every loss is 0 or 1.
        """
        bound = lower_bound(self.best, delta, binary)
        return bound if self.unseen is None else np.minimum(bound, lower_bound(self.unseen, delta, binary))


def mean_upper_bound(losses: np.ndarray, delta: float) -> float:
    """Return the :func:`upper_bound` of one sample of ``losses`` in [0, 1], at the failure probability ``delta``."""
    return float(upper_bound(Moments.of_histogram(Histogram.of(losses)), delta, binary=False))


def entropy_bound(mean: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Return max{q : kl(``mean``, q) <= ``radius``}, as the upper end of a bisection so that it is never too low.

    kl(p, q) is the Kullback-Leibler divergence between the Bernoulli distributions with means p and q.
    """
    low, high = mean, np.ones_like(mean)
    for _ in range(44):
        middle = (low + high) / 2
        is_within_radius = special.rel_entr(mean, middle) + special.rel_entr(1 - mean, 1 - middle) <= radius
        low, high = np.where(is_within_radius, middle, low), np.where(is_within_radius, high, middle)
    return high
