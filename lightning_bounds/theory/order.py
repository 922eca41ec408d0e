"""Bounds on quantiles and the AUROC, which depend only on the order of the values and so need no range."""

import math
from bisect import bisect_left

import numpy as np
from scipy import special

from lightning_bounds.theory import holdout

# From this ratio of class sizes on, the AUROC's bound uses blocks. Below it, a block would be a single sample.
_MIN_BLOCK_SIZE = 2


def quantile_bound(values: np.ndarray, share: float, delta: float) -> float:
    """Return an upper confidence bound on the population's ``share`` quantile.

    It is the k-th smallest of the m ``values``, for the smallest k with P(Binomial(m, share) >= k) <= ``delta``,
    and infinite if there is no such k up to m.

    Args:
        values: The i.i.d. sample.
        share: The level of the quantile, between 0 and 1.
        delta: The probability that the true quantile exceeds the bound.

    Example:
        >>> quantile_bound(np.arange(1.0, 101), 0.9, 0.05), quantile_bound(np.arange(20.0), 0.9, 0.05)
        (96.0, inf)
    """
    size = len(values)
    rank = bisect_left(range(size), True, key=lambda rank: special.bdtrc(rank, size, share) <= delta)
    return float(np.partition(values, rank)[rank]) if rank < size and delta > 0 else math.inf


def samples_for_quantile(share: float, delta: float) -> int:
    """Return the smallest sample size at which :func:`quantile_bound` is finite for ``share`` and ``delta``."""
    return math.ceil(math.log(delta) / math.log(share))


def auroc(positives: np.ndarray, negatives: np.ndarray, delta: float) -> tuple[float, float]:
    """Return the empirical AUROC, with ties counted as a half, and a lower confidence bound on the true AUROC.

    If one class is at least twice the other, each sample of the smaller gets a block of the larger. The blocks
    are disjoint, of equal size, and drawn with a fixed seed. The fractions of wrongly ordered pairs between a sample
    and its block are then i.i.d. with mean 1 - AUROC, which Gaffke's bound covers. Otherwise, with e the fraction of
    all pairs that are wrongly ordered and n the size of the smaller class, 1 - AUROC is at most
    max{p : n kl(e, p) <= ln(1 / delta)}, by Hoeffding's inequality for U-statistics.

    Args:
        positives: The scores of the positive samples.
        negatives: The scores of the negative samples.
        delta: The probability that the true AUROC is below the bound.

    Example:
        >>> [round(value, 3) for value in auroc(np.arange(50.0, 250), np.arange(200.0), 0.05)]
        [0.719, 0.637]
    """
    minority, majority = (
        (positives, negatives) if len(positives) <= len(negatives) else (-negatives, -positives)
    )
    if not len(minority):
        return 0.5, 0.0
    sorted_majority = np.sort(majority)
    ranks = sum(np.searchsorted(sorted_majority, minority, side).mean() for side in ("left", "right")) / 2
    estimate, block_size = float(ranks / len(majority)), len(majority) // len(minority)
    if delta < 1e-300:
        return estimate, 0.0
    if block_size < _MIN_BLOCK_SIZE:
        radius = np.array(-math.log(delta) / len(minority))
        return estimate, float(1 - holdout.entropy_bound(np.array(1 - estimate), radius))
    blocks = (
        np.random.RandomState(0).permutation(majority)[: block_size * len(minority)].reshape(block_size, -1)
    )
    error_fractions = ((blocks > minority).mean(0) + (blocks >= minority).mean(0)) / 2
    return estimate, min(estimate, 1 - holdout.mean_upper_bound(error_fractions, delta))
