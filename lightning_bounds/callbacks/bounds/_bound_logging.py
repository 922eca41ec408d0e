"""Logging of a report's values, tables and plots."""

from typing import TYPE_CHECKING

import lightning.pytorch as pl
import numpy as np

from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.integration import _dashboards as dashboards

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_TABLE_ROWS = 1000
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def build_logged_key(prefix: str, key: str, loader_index: int) -> str:
    """Return `key` with `prefix`, and with the suffix `_loader<index>` for every loader but the first."""
    return f"{prefix}{key}_loader{loader_index}" if loader_index else prefix + key


def log_report_values(
    module: pl.LightningModule, report: BoundReport, prefix: str, loader_index: int
) -> None:
    """Log each of the report's values through `module.log`. The main bounds also go to the progress bar."""
    for key, value in report.values.items():
        module.log(
            build_logged_key(prefix, key, loader_index),
            round_for_logging(report, key, value),
            prog_bar=key.endswith("_bound") and not key.startswith("perturbed/"),
            add_dataloader_idx=False,
            reduce_fx="max",  # every rank has the same value, which a mean could round
            sync_dist=True,
        )


def round_for_logging(report: BoundReport, key: str, value: float) -> float:
    """Round `value` to float32, which Lightning logs, in the direction that keeps the bound `key` of `report` valid."""
    value = max(min(value, _FLOAT32_MAX), -_FLOAT32_MAX)  # An infinite value would stop EarlyStopping.
    rounded = np.float32(value)
    direction = (
        0
        if "bound" not in key or key.startswith("estimate/")
        else -1
        if key.endswith("lower") or report.is_maximized(key)
        else 1
    )
    if direction * (value - float(rounded)) > 0:
        rounded = np.nextafter(rounded, np.float32(direction * np.inf))
    return float(rounded)


def log_tables_and_plots(trainer: pl.Trainer, report: BoundReport, prefix: str, loader_index: int) -> None:
    """On rank 0, send the report's tables and plots to the loggers that can display them."""
    if not dashboards.get_dashboard_loggers(trainer) or not trainer.is_global_zero:
        return

    def create_figures() -> dict[str, "Figure"]:
        return {
            build_logged_key(prefix, f"bound_plots/{name}", loader_index): figure
            for name, figure in report.plot_all().items()
        }

    tables = {"cells": report.cells if report.num_cells <= _MAX_TABLE_ROWS else report.worst(_MAX_TABLE_ROWS)}
    tables |= {
        name: table
        for name in ("slices", "classes", "confusions", "perturbations")
        if (table := getattr(report, name))
    }
    dashboards.log_to_dashboards(
        trainer,
        {build_logged_key(prefix, f"bound_{name}", loader_index): table for name, table in tables.items()},
        create_figures,
    )
