"""Comparison of each metric's bound with the value that the user's code logs under that metric's name."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import lightning.pytorch as pl
import numpy as np
from torch import Tensor

from lightning_bounds._metric_names import MetricSpec, find_metric
from lightning_bounds.bounds._evaluator import BoundEvaluator
from lightning_bounds.bounds._named_metrics import MetricSettings
from lightning_bounds.bounds._outcomes import SampleOutcomes
from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.bounds._settings import CLIPPING_KEYS
from lightning_bounds.callbacks.bounds._trainer_data import get_ranks

# Words that do not change which metric a key names, as in `val/mean_iou` or `val_BinaryF1Score`.
_NEUTRAL_WORDS = {
    *("val", "valid", "validation", "eval", "test", "epoch", "metric", "metrics"),
    *("binary", "multiclass", "multilabel", "mean", "avg", "score", "index"),
}
_WORD_PATTERN = re.compile(r"IoU|mIoU|[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+")
_LOADER_SUFFIX = re.compile(r"/dataloader_idx_(\d+)$")
_RELATIVE_TOLERANCE, _MAX_BATCHES = 0.01, 100


class LoggedMetricCheck:
    """Adds a caution to a report if a value that was logged during its evaluation contradicts a metric's bound."""

    def __init__(self, settings: MetricSettings) -> None:
        self._settings = settings
        self._earlier_values: dict[str, Tensor] = {}
        self._batch_sizes: Mapping[int, int] = {}
        self._cautions: dict[int, list[str]] = {}

    def start_evaluation(self, trainer: pl.Trainer, batch_sizes: Mapping[int, int]) -> None:
        """Record the values that training and earlier evaluations have left in `trainer.callback_metrics`.

        `batch_sizes` has each loader's batch size by the end of the evaluation.
        """
        self._batch_sizes = batch_sizes
        self._earlier_values, self._cautions = self._get_named_values(trainer), {}

    def add_cautions(
        self,
        trainer: pl.Trainer,
        reports: Mapping[int, BoundReport],
        evaluators: Mapping[int, BoundEvaluator],
    ) -> list[tuple[str, str]]:
        """Extend the `cautions` of `reports` in place, and return the logged key and the text of each new one."""
        if not self._settings.names:
            return []
        earlier_values, self._earlier_values = self._earlier_values, {}
        values = {
            key: value
            for key, value in self._get_named_values(trainer).items()
            if value is not earlier_values.get(key)
        }
        loader_count = len(trainer.num_test_batches if trainer.testing else trainer.num_val_batches)

        def list_warnings(loader_index: int) -> list[tuple[str, str]]:
            # With several loaders, a key without a suffix may describe any of them.
            suffix = f"/dataloader_idx_{loader_index}" if loader_count > 1 else ""
            loader_values = {key: value for key, value in values.items() if key.endswith(suffix)}
            evaluator = evaluators[loader_index]
            outcomes, batch_size = (
                evaluator.accumulators[0].outcomes,
                self._batch_sizes.get(loader_index, getattr(evaluator.validation, "batch_size", 1)),
            )
            return list(
                _iter_warnings(loader_values, reports[loader_index], self._settings, outcomes, batch_size)
            )

        # The ranks' values differ unless they are logged with sync_dist=True.
        warnings_by_loader = get_ranks(trainer).run_and_broadcast(
            lambda: {index: list_warnings(index) for index in evaluators if index in reports}
        )
        for loader_index, warnings in warnings_by_loader.items():
            self._cautions[loader_index] = [message for _, message in warnings]
            reports[loader_index].cautions.extend(self._cautions[loader_index])
        return [warning for warnings in warnings_by_loader.values() for warning in warnings]

    def list_last_cautions(self, loader_index: int) -> list[str]:
        """Return the latest validation's cautions, for a report on weights for which the module logs nothing."""
        return [f"At the last validation, {message}" for message in self._cautions.get(loader_index, ())]

    def _get_named_values(self, trainer: pl.Trainer) -> dict[str, Tensor]:
        if not (names := self._settings.names):
            return {}
        return {
            key: value for key, value in trainer.callback_metrics.items() if find_named_metric(key, names)
        }


def _iter_warnings(
    logged_values: Mapping[str, Tensor],
    report: BoundReport,
    settings: MetricSettings,
    outcomes: SampleOutcomes,
    batch_size: int,
) -> Iterator[tuple[str, str]]:
    """Yield the key and a warning for each of `logged_values` that names a metric and is worse than its bound.

    A value is accepted if it is that metric of `outcomes` without groups, or its mean over batches or single masks.
    """
    for key, tensor in logged_values.items():
        name = find_named_metric(key, settings.names or ())
        if name is None or (metric := find_metric(name)) is None or tensor.numel() != 1 or report.void:
            continue
        if "loss_range" in metric.requirements and report.values.get(CLIPPING_KEYS[0]):
            continue  # The report already warns that the bound is on clipped losses.
        value, bound = float(tensor), report[f"{name}_bound"]
        is_percentage = value > 1 and (metric.mode == "max" or metric.name == "ece")
        fraction = value / 100 if is_percentage else value
        excess = bound - fraction if metric.mode == "max" else fraction - bound
        if not excess > _RELATIVE_TOLERANCE * abs(bound):
            continue
        sizes = [len(outcomes.unit_losses), batch_size, *([1] if "masks" in metric.requirements else [])]
        metric_settings = replace(settings, names=(name,))
        if not any(_equals_batch_mean(fraction, metric_settings, outcomes, size) for size in sizes):
            yield key, _format_warning(key, value, name, metric, report)


def find_named_metric(key: str, names: Sequence[str]) -> str | None:
    """Return the one of the metric `names` that the words of a logged `key` name, or None.

    A key with further words, such as `val_f1_class3` or `teacher_f1`, names no metric.
    """
    names_by_spelling = {
        _normalize_key(spelling): name
        for name in names
        if (metric := find_metric(name)) is not None
        for spelling in (name, *metric.aliases, *([] if metric.percentage else [metric.name]))
    }
    if "macrof1" in names_by_spelling:  # The F1 of several classes is their mean by default.
        names_by_spelling.setdefault("f1", names_by_spelling["macrof1"])
    return names_by_spelling.get(_normalize_key(_LOADER_SUFFIX.sub("", key)))


def _normalize_key(key: str) -> str:
    return "".join(word for word in map(str.lower, _WORD_PATTERN.findall(key)) if word not in _NEUTRAL_WORDS)


def _equals_batch_mean(
    value: float, settings: MetricSettings, outcomes: SampleOutcomes, batch_size: int
) -> bool:
    """Return whether `value` is within sampling error of the mean of one metric over batches of `batch_size`."""
    outcomes = replace(outcomes, rows=replace(outcomes.rows, groups=None))
    indices = np.arange(len(outcomes.unit_losses))
    starts = indices[::batch_size]
    batches = [indices[start : start + batch_size] for start in starts[:: -(-len(starts) // _MAX_BATCHES)]]
    with np.errstate(all="ignore"):
        estimates = [settings.compute_estimates(outcomes.take(batch))[0] for batch in batches]
        mean = np.average(estimates, weights=list(map(len, batches)))
        standard_error = np.std(estimates) / np.sqrt(len(estimates))
        return bool(abs(value - mean) <= 2 * standard_error + _RELATIVE_TOLERANCE * abs(mean))


def _format_warning(key: str, value: float, name: str, metric: MetricSpec, report: BoundReport) -> str:
    has_units = "loss_range" in metric.requirements
    causes = "other units or targets" if has_units else "another threshold, other classes or another average"
    return (
        f"{name}_bound does not cover the logged {key!r}, which is {value:.4g}: the bound is "
        f"{report[f'{name}_bound']:.4g}, from an estimate of {report[f'estimate/{name}']:.4g}. The logged value may "
        f"use {causes}. Compute its predictions and targets with torch in the step, and pass them to all "
        "of the step's torchmetrics metrics. Or, if it is a mean "
        f"over the samples, pass score={_LOADER_SUFFIX.sub('', key)!r}."
    )
