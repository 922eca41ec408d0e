"""Slow, direct implementations of the formulas, used as references for the library's results."""

import math

import numpy as np
import pytest
from scipy import optimize, stats


def make_samples(binary):
    """Return training losses, training cells, validation losses and validation cells, for 5 cells."""
    i, j = np.arange(600), np.arange(200)
    train = (7 * i % 11) / 10 * (1 + i % 4) / 4
    val = (5 * j % 13) / 12 * (1 + j % 3) / 3
    if binary:
        train, val = (train > 0.61).astype(float), (val > 0.51).astype(float)
    return train, i % 4, val, np.array([0, 1, 2, 4])[j % 4]


def compute_estimates(train, train_cells, val, val_cells):
    """Return the `estimate/*` values, computed from every pair of a training and a validation loss in each cell."""
    average = sensitivity = robustness = max_difference = 0.0
    for cell in set(train_cells.tolist()):
        train_losses = train[train_cells == cell]
        val_losses = val[val_cells == cell] if (val_cells == cell).any() else val
        differences, fraction = (
            np.abs(train_losses[:, None] - val_losses[None, :]),
            len(train_losses) / len(train),
        )
        average += fraction * val_losses.mean()
        sensitivity += fraction * differences.mean()
        robustness += fraction * differences.max()
        max_difference = max(max_difference, differences.max())
    return {
        "estimate/local_avg": average,
        "estimate/local_sen": train.mean() + sensitivity,
        "estimate/local_rob": train.mean() + robustness,
        "estimate/rob": train.mean() + max_difference,
        "estimate/train_loss": train.mean(),
        "estimate/val_loss": val.mean(),
    }


def clopper_pearson(error_count, sample_count, delta):
    return (
        1.0
        if error_count == sample_count
        else stats.beta.isf(delta, error_count + 1, sample_count - error_count)
    )


def gaffke_tail(losses, point):
    """Return the volume fraction of a simplex beyond a hyperplane, by the B-spline recurrence on sorted vertices."""
    corners = np.sort(np.r_[losses, 1.0])
    tails = (corners > point) * 1.0
    for span in range(1, len(corners)):
        low, high = corners[:-span], corners[span:]
        upper = np.clip((high - point) / np.maximum(high - low, 1e-300), 0, 1)
        tails = upper * tails[1:] + (1 - upper) * tails[:-1]
    return tails[0]


def gaffke(losses, delta):
    if np.min(losses) == 1 or gaffke_tail(losses, 1 - 1e-13) > delta:
        return 1.0
    return optimize.brentq(
        lambda point: gaffke_tail(losses, point) ** 0.1 - delta**0.1, 0, 1 - 1e-13, xtol=1e-12
    )


def approx_gaffke(losses, delta, low=0, high=1):
    """Return a `pytest.approx` that matches bounds from Gaffke's exact bound up to 3% more slack."""
    unit_losses = (np.asarray(losses, float) - low) / (high - low)
    exact = gaffke(unit_losses, delta)
    tolerance = 0.015 * (exact - unit_losses.mean())
    return pytest.approx(low + (high - low) * (exact + tolerance), abs=(high - low) * (tolerance + 1e-9))


def weighted_bound(weights, means, counts, delta):
    """Return the Chernoff bound on a weighted mean, computed from its definition with a general-purpose solver."""

    def maximize_risk(rate):
        def compute_slack(p):
            return (
                rate * weights @ means
                + counts @ np.log1p(p * np.expm1(-rate * weights / counts))
                - math.log(delta)
            )

        constraint, limits = {"type": "ineq", "fun": compute_slack}, [(0, 1 - 1e-12)] * len(means)
        return -optimize.minimize(
            lambda p: -weights @ p, means * 0.9, bounds=limits, constraints=constraint, tol=1e-13
        ).fun

    return optimize.minimize_scalar(
        lambda x: maximize_risk(math.exp(x)), bounds=(2, math.log(8 * counts.sum()))
    ).fun


def closed_form_bound(losses, delta):
    """Return the minimum of the KL and empirical Bernstein upper bounds, each at `delta` / 2."""
    count, mean = len(losses), losses.mean()

    def excess(q):
        return stats.entropy([mean, 1 - mean], [q, 1 - q]) - math.log(2 / delta) / count

    max_mean = 1 - 1e-15
    kl_bound = (
        1.0
        if mean >= max_mean or excess(max_mean) < 0
        else optimize.brentq(excess, max(mean, 1e-300), max_mean, xtol=1e-14)
    )
    if count == 1:
        return kl_bound
    log_term = math.log(4 / delta)
    return min(
        kl_bound, mean + math.sqrt(2 * losses.var(ddof=1) * log_term / count) + 7 * log_term / 3 / (count - 1)
    )
