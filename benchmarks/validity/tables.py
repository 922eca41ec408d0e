"""The settings of each table, by its name on the command line."""

from benchmarks.validity import (
    certification,
    decisions,
    metrics,
    perturbations,
    risk,
    slices,
    splits,
    task_metrics,
)

TABLES = {
    module.__name__.rpartition(".")[2]: module.SETTINGS
    for module in (risk, splits, metrics, task_metrics, perturbations, certification, decisions, slices)
}
