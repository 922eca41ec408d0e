"""A search for a three-point distribution under which Gaffke's bound fails more often than delta.

The failure probability is an exact sum over all samples. The smallest point is 0, because the bound is equivariant
under x -> a + (1 - a) x. The probability jumps where the true mean crosses a sample's bound, so the search tries
distributions with those means.
"""

from itertools import combinations

import numpy as np
from scipy import special, stats

from lightning_bounds.theory.holdout import mean_upper_bound

SUPPORTS = [(0, *pair) for pair in combinations([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 1], 2)]
SIZES, DELTAS = (2, 5, 10, 20), (0.05, 0.001)
# A distribution counts as having three points if each has at least this probability.
MIN_POINT_MASS = 0.05


def compute_student_bound(losses, delta):
    return losses.mean() + stats.t.isf(delta, len(losses) - 1) * stats.sem(losses)


def build_distributions_with_mean(support, mean, steps=101):
    """Return `steps` distributions on `support` with this `mean`, from zero to maximal mass on the middle point."""
    _, middle, top = support
    middle_mass = np.linspace(0, min(mean / middle, (top - mean) / (top - middle)), steps)
    top_mass = (mean - middle_mass * middle) / top
    return np.c_[1 - middle_mass - top_mass, middle_mass, top_mass].clip(0, 1)


def compute_failure_rates(bound, support, size, delta):
    """Return the distributions tried, and the probability under each that `bound` is below its mean."""
    counts = np.array(
        [(size - high - mid, mid, high) for high in range(size + 1) for mid in range(size - high + 1)]
    )
    bounds = np.array(
        [bound(np.repeat(support, point_counts).astype(float), delta) for point_counts in counts]
    )
    log_multinomials = special.gammaln(size + 1) - special.gammaln(counts + 1).sum(1)
    distributions, rates = [np.empty((0, 3))], [np.empty(0)]
    for mean in np.unique(bounds[bounds < support[-1] - 1e-9]) + 1e-12:
        distributions.append(build_distributions_with_mean(support, mean))
        is_false = bounds < mean
        log_probabilities = log_multinomials[is_false] + special.xlogy(
            counts[is_false], distributions[-1][:, None]
        ).sum(2)
        rates.append(np.exp(log_probabilities).sum(1))
    return np.concatenate(distributions), np.concatenate(rates)


def compute_worst_rates(size, delta, supports=SUPPORTS, bound=mean_upper_bound):
    """Return the highest failure probability over all distributions tried, and over those with three points."""
    results = [compute_failure_rates(bound, support, size, delta) for support in supports]
    distributions, rates = map(np.concatenate, zip(*results, strict=True))
    return rates.max(initial=0), rates[distributions.min(1) >= MIN_POINT_MASS].max(initial=0)
