"""The per-cell table of a report."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from lightning_bounds import _storage as storage
from lightning_bounds.reporting._table import Table
from lightning_bounds.theory.holdout import Evidence
from lightning_bounds.theory.local import CellStatistics

#: The columns of every cell table. There is also a `name` column if the cells have names.
CELL_COLUMNS = (
    *("cell", "share", "train_count", "val_count", "train_loss", "val_loss", "sensitivity", "robustness"),
    *("lower", "upper", "interval_count", "interval_loss", "examples"),
)


class CellTable(Table):
    """A table with one row per cell."""

    _row_noun = "cells"
    _hidden_columns = ("train_count", "sensitivity", "robustness", "interval_count", "interval_loss")
    _hidden_prefixes = ("perturbed/", "estimate/perturbed/")

    @cached_property
    def packed(self) -> dict[str, list[str]]:
        """The columns in compressed form, for a checkpoint."""
        return storage.compress_columns(self)

    def get_labels(self) -> list[str]:
        """Return each cell's name, or "cell <index>" if the cells have no names."""
        return self["name"] if "name" in self else [f"cell {cell}" for cell in self["cell"]]


def build_cell_table(
    statistics: CellStatistics,
    evidence: Evidence,
    delta: float | None,
    binary: bool,
    names: Sequence[str] | None,
    examples: Sequence[Sequence[int]] | None,
) -> CellTable:
    """Build the per-cell table from `statistics`.

    The intervals are computed from `evidence`, and hold simultaneously with probability `1 - delta`. They are NaN if
    `delta` is None.
    """
    cell_count, has_train_samples = len(statistics.train_count), statistics.train_count > 0
    lower = upper = np.full(cell_count, np.nan)
    if delta is not None:
        lower = evidence.lower(delta / (2 * cell_count), binary)
        upper = evidence.upper(delta / (2 * cell_count), binary)
    counts = statistics.train_count if has_train_samples.any() else statistics.val.count

    def to_loss_scale(unit_losses: np.ndarray) -> np.ndarray:
        return statistics.low + statistics.width * unit_losses

    return CellTable(
        {
            "cell": np.arange(cell_count),
            **({} if names is None else {"name": list(names)}),
            "share": counts / counts.sum(),
            "train_count": statistics.train_count,
            "val_count": statistics.val.count,
            "train_loss": to_loss_scale(
                statistics.train_total / np.where(has_train_samples, statistics.train_count, np.nan)
            ),
            "val_loss": to_loss_scale(statistics.val.mean()),
            "sensitivity": np.where(has_train_samples, statistics.width * statistics.sensitivity, np.nan),
            "robustness": np.where(has_train_samples, statistics.width * statistics.robustness, np.nan),
            "lower": to_loss_scale(lower),
            "upper": to_loss_scale(upper),
            "interval_count": evidence.worst.count,
            "interval_loss": to_loss_scale(evidence.worst.mean()),
            "examples": examples or [[] for _ in range(cell_count)],
        }
    )
