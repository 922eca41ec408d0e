"""The metrics, table and plots that a finished search sends to the outer fit's loggers."""

from typing import Any

import lightning.pytorch as pl
import numpy as np

from lightning_bounds.integration._dashboards import log_to_dashboards
from lightning_bounds.reporting._candidate_format import format_label
from lightning_bounds.selection import SearchSpace, SelectionResult
from lightning_bounds.selection._parameters import is_parameter_dict

_MAX_TABLE_ROWS = 200
_MAX_HASSE_CANDIDATES = 64


def log_selection_result(trainer: pl.Trainer, result: SelectionResult) -> None:
    """Log the winner's score, the candidate count, the result table and its plots to the Trainer's loggers."""
    for logger in trainer.loggers:
        metrics = {f"selection/{result.measure}": result.score, "selection/nodes": len(result.nodes)}
        logger.log_metrics(metrics, step=trainer.global_step)
    # W&B rejects a column of mixed types, so all but the numeric arrays are text.
    table = {
        name: rows
        if isinstance(rows := column[:_MAX_TABLE_ROWS], np.ndarray)
        else list(map(format_label, rows))
        for name, column in result.table.items()
    }
    table["node"] = [result.label(row) for row in result.ranking[:_MAX_TABLE_ROWS]]

    def create_figures() -> dict[str, Any]:
        """Return the plots that apply to the space, by logger key."""
        figures = {}
        if all(map(is_parameter_dict, result.nodes)) and any(result.nodes):
            figures["selection/risk_by_parameter"] = result.plot("parameter")
        if not isinstance(result.space, SearchSpace):
            figures["selection/risk_by_complexity"] = result.plot("complexity")
            if result.space_size <= _MAX_HASSE_CANDIDATES:
                figures["selection/hasse"] = result.plot_hasse()
        return figures

    log_to_dashboards(trainer, {"selection/table": table}, create_figures)
