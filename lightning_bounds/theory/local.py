"""The quantities and bounds of Than, Phan and Vu, "Gentle Local Robustness implies Generalization"."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_bounds.theory import holdout
from lightning_bounds.theory.holdout import Moments
from lightning_bounds.theory.uncertainty import TERMS

QUANTITIES = ("local_avg", "local_sen", "local_rob", "rob")


@dataclass(frozen=True)
class CellStatistics:
    """The per-cell statistics for the bounds, with losses scaled to [0, 1]: a loss is ``low + width * x``.

    ``robustness`` is the largest and ``sensitivity`` the mean of |v - s| over a cell's pairs of a validation
    and a training loss. A cell without validation samples pairs with all of them. ``pooled`` is all of ``val``.
    """

    low: float
    width: float
    train_count: np.ndarray
    train_total: np.ndarray
    val: Moments
    robustness: np.ndarray
    sensitivity: np.ndarray
    pooled: Moments

    def cell_means(self) -> np.ndarray:
        """Return each cell's mean loss a_i, from validation losses alone: training losses would invalidate the bounds.

        A cell without validation samples gets the pooled mean if it has training samples, and 1 otherwise.
        """
        return self.val.mean(default=np.where(self.train_count > 0, self.pooled.mean(), 1.0))


def logged_keys(bounded: bool, with_training: bool) -> list[str]:
    """Return the keys of :func:`bound_values`.

    Args:
        bounded: Whether there are bounds, and not only estimates.
        with_training: Whether there is a training sample.
    """
    keys = ["risk_bound", "bound/lower"] if bounded else []
    if with_training:
        keys += [f"bound/{name}" for name in (*QUANTITIES, "local_lower")] if bounded else []
        keys += [f"estimate/{name}" for name in (*QUANTITIES, "train_loss")]
        keys += ["estimate/uncertainty"] if bounded else []
    return [*keys, "estimate/val_loss"]


def bound_values(
    cells: CellStatistics,
    delta: float | None,
    binary: bool,
    uncertainty: str = "best",
    held_out: holdout.Evidence | None = None,
) -> dict[str, float]:
    """Compute every logged number. Each of the paper's bounds is max(its estimate + g, the hold-out bound).

    The paper takes its estimates of a_i as exact. Raising each bound to the hold-out bound makes it true
    whatever the cells and the training sample are.

    Args:
        cells: The statistics of each cell.
        delta: The probability that a bound is false. With None there are only estimates.
        binary: Whether every loss is one of the two ends of its range.
        uncertainty: The name of the term g, from :mod:`uncertainty`.
        held_out: The losses for the hold-out bounds. By default, the validation losses of all cells.

    Returns:
        The values by key, in the units of the loss.
    """
    evidence, train_sample_count = held_out or holdout.Evidence.of(cells.pooled), cells.train_count.sum()
    values = {"estimate/val_loss": float(evidence.observed.mean())}
    if delta is not None:
        values["risk_bound"] = float(evidence.upper(delta, binary))
        values["bound/lower"] = float(evidence.lower(delta, binary))
    if train_sample_count:
        means, is_occupied = cells.cell_means(), cells.train_count > 0
        cell_fractions, train_loss = (
            cells.train_count[is_occupied] / train_sample_count,
            cells.train_total.sum() / train_sample_count,
        )
        estimates = [
            cell_fractions @ means[is_occupied],
            train_loss + cell_fractions @ cells.sensitivity[is_occupied],
            train_loss + cell_fractions @ cells.robustness[is_occupied],
            train_loss + cells.robustness[is_occupied].max(),
        ]
        values["estimate/train_loss"] = train_loss
        # Lemma 3.1 orders these; where two are equal, rounding must not swap them.
        for name, estimate in zip(QUANTITIES, np.maximum.accumulate(estimates), strict=True):
            values[f"estimate/{name}"] = estimate
        if delta is not None:
            g = values["estimate/uncertainty"] = TERMS[uncertainty](cells.train_count, means, delta)
            for name in QUANTITIES:
                values[f"bound/{name}"] = max(values[f"estimate/{name}"] + g, values["risk_bound"])
            theorem_bound = theorem_8(cells.train_count, means, delta)
            values["bound/local_lower"] = min(theorem_bound, values["bound/lower"])
    return {
        key: float(cells.width * values[key] + (0 if key == "estimate/uncertainty" else cells.low))
        for key in logged_keys(delta is not None, bool(train_sample_count))
    }


def theorem_8(counts: np.ndarray, means: np.ndarray, delta: float) -> float:
    """Return the paper's lower bound, (sqrt(LocalAvg + u) - sqrt(u))^2 with u = max a_i ln(1/delta) / n.

    With a_i averaged over a family of models it is Theorem 7. It is 0 where the theorem does not apply.

    Args:
        counts: The number of training samples in each cell, whose sum is n.
        means: a_i, the mean loss of each cell.
        delta: The probability that the bound is false.
    """
    sample_count, max_mean, log_term = counts.sum(), means.max(), -math.log(delta)
    squares = counts @ means**2
    if squares == 0 or log_term * max_mean**2 > squares:
        return 0.0
    slack = max_mean * log_term / sample_count
    return float((math.sqrt(counts @ means / sample_count + slack) - math.sqrt(slack)) ** 2)
