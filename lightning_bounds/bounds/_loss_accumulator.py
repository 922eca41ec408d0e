"""Accumulation of one model's losses and predictions during an evaluation."""

import math
import zlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.bounds import _report_warnings as report_warnings
from lightning_bounds.bounds._class_names import resolve_class_names
from lightning_bounds.bounds._error_analysis import ErrorAnalysis, LazyErrorAnalysis
from lightning_bounds.bounds._held_out import HeldOutRecorder
from lightning_bounds.bounds._outcomes import ClassPredictions, SampleOutcomes, encode_classes
from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.bounds._report_builder import GuaranteeSpec, build_report
from lightning_bounds.bounds._settings import CLIPPING_KEYS, BoundSettings
from lightning_bounds.cells._assignment import Assignment
from lightning_bounds.data._columns import SliceColumns
from lightning_bounds.data._vectors import VectorBuffer
from lightning_bounds.scoring._losses import Loss, LossOptions
from lightning_bounds.scoring._predictions import ScoreScale
from lightning_bounds.scoring._scorer import ScoredBatch, Scorer
from lightning_bounds.scoring._scoring_spec import describe_decisions
from lightning_bounds.theory.local import CellStatistics, bound_values

_MAX_CELLS_WITH_EXAMPLES = 20
_MAX_PENDING_SAMPLES = 2**16


class LossAccumulator:
    """Feeds one model's losses to a `LocalBounds`, and keeps its loss and prediction for each held-out sample.

    `loss` is `scorer.loss`, except in the accumulator for the mean loss of several models.
    """

    def __init__(
        self,
        settings: BoundSettings,
        loss: Loss,
        scorer: Scorer,
        assignment: Assignment,
        recorder: HeldOutRecorder,
        device: torch.device,
        label_names: Sequence[str] | None,
    ) -> None:
        self.settings, self.loss, self.scorer = settings, loss, scorer
        self.assignment, self._class_names = assignment, label_names
        self._recorder, self.ranks = recorder, recorder.ranks
        self.metric = settings.create_metric(
            loss, assignment.num_cells, distributed=self.ranks.world_size > 1
        )
        if device.type != "mps":
            self.metric.to(device)  # a rank without samples must still sync from its device
        # The losses, counted flags and cells that are not yet in the metric, keyed by `train`.
        self._pending = {train: _create_pending_vectors() for train in (True, False)}
        self._sample_values: dict[str, VectorBuffer] = defaultdict(VectorBuffer)
        # For each statistic in `_sample_values`, which is flattened there, the shapes that one sample's row has had.
        self._statistic_shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        self._class_count_and_scale: tuple[int | None, ScoreScale] | None = None

    def add_batch(
        self, scored: ScoredBatch, cells: Tensor, selected_rows: slice | np.ndarray, train: bool
    ) -> None:
        """Buffer the losses, cells and predictions of the `selected_rows` of a batch."""
        losses, counted, unclipped, predictions, statistics = scored[:5]
        counted = torch.ones_like(losses, dtype=torch.bool) if counted is None else counted
        for vector, values in zip(self._pending[train], (losses, counted, cells), strict=True):
            vector.add(values[selected_rows])
        sample_values = {} if train else {"unclipped": unclipped}
        if predictions is not None:
            self._class_count_and_scale = predictions.class_count, predictions.scale
            prediction_values = {
                "true": predictions.true,
                "predicted": predictions.predicted,
                "score": predictions.score,
            }
            sample_values |= {"train true": predictions.true} if train else prediction_values
        for name, tensor in sample_values.items():
            if tensor is not None:
                self._sample_values[name].add(tensor[selected_rows])
        for name, tensor in ({} if train else statistics or {}).items():
            self._statistic_shapes[name].add(tuple(tensor.shape[1:]))
            self._sample_values[name].add(tensor[selected_rows].flatten())
        if len(self._pending[train][0]) > _MAX_PENDING_SAMPLES:
            self.flush_pending()

    def flush_pending(self) -> None:
        """Pass the buffered losses to the metric.

        Dropping the samples without a target synchronizes with the device, so this is not done for every batch.
        """
        for train, vectors in self._pending.items():
            if len(vectors[0]):
                losses, counted, cells = (vector.to_tensor().to(self.metric.device) for vector in vectors)
                self.metric.update(losses[counted], cells[counted], train=train)
                self._pending[train] = _create_pending_vectors()
                self._sample_values["train counted" if train else "counted"].add(counted)
                if not train:
                    self._sample_values["losses"].add(losses)

    def check_losses_and_metrics(self) -> None:
        """Raise `LightningBoundsError` if the samples so far have invalid losses or cannot support a metric."""
        self.flush_pending()
        self.metric.raise_for_faults()
        self.settings.metrics.check_supported(
            self._predictions_and_train_classes[0],
            self._sample_statistics,
            self.loss,
            self._has_independent_cells,
        )

    @cached_property
    def outcomes(self) -> SampleOutcomes:
        """The losses and predictions of the held-out samples that have a target, gathered from all ranks."""
        rows, counted_rows, statistics = self._recorder.rows, self.counted_rows, self._statistics
        losses, unclipped = (
            self._gathered_values["losses"][counted_rows],
            self._gathered_values.get("unclipped"),
        )
        unit_losses = losses.astype(float)
        unit_losses -= statistics.low
        unit_losses /= statistics.width
        return SampleOutcomes(
            rows.take(counted_rows),
            unit_losses.round(out=unit_losses)
            if self.loss.binary
            else unit_losses.clip(0, 1, out=unit_losses),
            losses if unclipped is None else unclipped[counted_rows],
            self._predictions_and_train_classes[0],
            statistics.low,
            statistics.width,
            self.loss.binary,
            self.assignment.num_cells,
            self.assignment.centroid_ids,
            self._sample_statistics,
            self.loss.is_named("squared_error"),
        )

    def build_report(
        self, guarantee: GuaranteeSpec, columns: SliceColumns, **report_fields: Any
    ) -> BoundReport:
        """Build the model's report, with a lazy search of `columns` for slices. `report_fields` go to `BoundReport`."""
        outcomes, assignment, loss = self.outcomes, self.assignment, self.loss
        self.check_losses_and_metrics()
        rows, unit_losses, allocated_delta = (
            outcomes.rows,
            outcomes.unit_losses,
            0.0 if guarantee.invalid_reason else guarantee.allocated_delta,
        )
        metric_names = self.settings.metrics.resolve_names(loss.range is not None)
        values = self.settings.metrics.compute_values(outcomes, loss.range is not None, allocated_delta)
        messages = [
            report_warnings.build_baseline_warning(
                outcomes, allocated_delta, metric_names, self.scorer.is_exact_match
            )
            if allocated_delta and loss.is_named("zero_one")
            else None
        ]
        messages.append(
            report_warnings.build_class_shift_warning(outcomes, self._predictions_and_train_classes[1])
        )
        messages += (
            report_warnings.build_sample_size_warnings(outcomes, metric_names, values, allocated_delta)
            if allocated_delta
            else []
        )
        if loss.clip:
            is_clipped = outcomes.unclipped_losses != self._gathered_values["losses"][self.counted_rows]
            clipping_estimates = [
                float(rows.average_by_group(sample_values.astype(float)).mean())
                for sample_values in (is_clipped, outcomes.unclipped_losses)
            ]
            values |= dict(zip(CLIPPING_KEYS, clipping_estimates, strict=True))
            messages.append(report_warnings.build_clipping_warning(*clipping_estimates))
        report = build_report(
            self._statistics,
            guarantee,
            loss.range,
            loss.binary,
            self.settings.uncertainty,
            overall=rows.compute_overall_evidence(unit_losses),
            by_cell=rows.compute_cell_evidence(
                unit_losses, assignment.num_cells, assignment.centroid_ids, loss.binary or not loss.range
            ),
            independent_cells=self._has_independent_cells,
            names=assignment.names,
            examples=outcomes.select_examples_by_cell(),
            extra_values=values,
            cautions=list(filter(None, messages)),
            loss=self._describe_loss(),
            num_classes=outcomes.count_classes(),
            scored=self.scorer.scored_description,
            clipped=loss.clip,
            copies=int(rows.is_duplicate.sum()),
            groups=None if rows.groups is None else len(np.unique(rows.groups)),
            partition=self._recorder.build_partition(assignment),
            **report_fields,
        )
        report = _add_score(report, self.settings.options)
        if not allocated_delta:
            return report
        cell_example_ids = [
            row for example_ids in report.worst(_MAX_CELLS_WITH_EXAMPLES)["examples"] for row in example_ids
        ]
        compute_analysis = partial(
            ErrorAnalysis.from_outcomes,
            outcomes,
            columns,
            self.counted_rows,
            loss.range is not None,
            allocated_delta,
            cell_example_ids,
        )
        return replace(report, lazy_error_analysis=LazyErrorAnalysis(compute_analysis))

    def name_classes(self, labels: Sequence[Hashable]) -> list[Hashable]:
        """Return the display name of each of `labels`, which are all the model's classes."""
        return resolve_class_names(labels, self.settings.class_names, self._class_names)

    def compute_lower_bound(self, delta: float) -> float | None:
        """Return `bound/local_lower`, or `bound/lower` if there is no training sample, or None without a loss range."""
        if self.loss.range is None:
            return None
        outcomes = self.outcomes
        values = bound_values(
            self._statistics,
            delta,
            False,
            self.settings.uncertainty,
            outcomes.rows.compute_overall_evidence(outcomes.unit_losses),
        )
        return values.get("bound/local_lower", values["bound/lower"])

    def compute_checksum(self) -> str:
        """Return a checksum of the held-out losses that tolerates rounding, to identify a repeated evaluation."""
        rows, losses = self._recorder.rows, self._gathered_values["losses"].astype(float)
        high_loss_ids = np.sort(rows.ids[losses > losses.mean()])
        return f"{len(losses)}:{losses.mean():.4g}:{zlib.crc32(high_loss_ids.tobytes()):x}"

    def _describe_loss(self) -> str:
        """Return the loss's name, with the decision threshold and the targets if the loss or a metric uses them."""
        spec, has_class_metrics = self.scorer.scoring_spec, self.settings.metrics.uses_predicted_classes
        if spec is None or not (has_class_metrics or self.loss.is_named("zero_one")):
            return self.scorer.loss_description
        return self.scorer.loss_description + describe_decisions(spec, has_class_metrics)

    @cached_property
    def _gathered_values(self) -> dict[str, np.ndarray]:
        """The arrays of `_sample_values`, concatenated over all ranks."""
        self.flush_pending()
        names = sorted(
            {name for rank_names in self.ranks.gather(list(self._sample_values)) for name in rank_names}
        )
        return {name: self._sample_values[name].gather_values(self.ranks) for name in names}

    @cached_property
    def _sample_statistics(self) -> dict[str, np.ndarray]:
        """The statistics that every held-out sample has in one shape, for the samples that have a target."""
        values, shapes_by_rank = self._gathered_values, self.ranks.gather(dict(self._statistic_shapes))
        sample_count, statistics = len(values["losses"]), {}
        for name in set().union(*shapes_by_rank):
            shape, *other_shapes = {shape for shapes in shapes_by_rank for shape in shapes.get(name, ())}
            if not other_shapes and len(values[name]) == sample_count * math.prod(shape):
                statistics[name] = values[name].reshape(sample_count, *shape)[self.counted_rows]
        return statistics

    @cached_property
    def _has_independent_cells(self) -> bool:
        return all(self.ranks.gather(self.assignment.is_independent()))

    @cached_property
    def counted_rows(self) -> np.ndarray | slice:
        """A mask of the held-out samples that have a target, or a full slice if all have one."""
        counted = self._gathered_values["counted"]
        return slice(None) if counted.all() else counted.astype(bool)

    @cached_property
    def _statistics(self) -> CellStatistics:
        self.flush_pending()
        return self.metric.statistics()

    @cached_property
    def _predictions_and_train_classes(self) -> tuple[ClassPredictions | None, np.ndarray]:
        """The held-out predictions, or None if the model is not a classifier, and the training sample's classes."""
        values, empty = self._gathered_values, np.empty(0, np.int32)
        class_count_and_scale = next(filter(None, self.ranks.gather(self._class_count_and_scale)), None)
        if class_count_and_scale is None or len(values.get("true", empty)) != len(values["losses"]):
            return None, empty
        train_classes, is_counted = (
            values.get("train true", empty),
            values.get("train counted", empty).astype(bool),
        )
        class_arrays = [values["true"][self.counted_rows], values["predicted"][self.counted_rows]]
        class_arrays.append(train_classes[is_counted] if len(train_classes) == len(is_counted) else empty)
        labels, (true, predicted, train_classes) = encode_classes(
            class_arrays, class_count_and_scale[0], list(self.scorer.vocabulary)
        )
        score = (
            values["score"][self.counted_rows]
            if len(values.get("score", empty)) == len(values["losses"])
            else None
        )
        predictions = ClassPredictions(
            labels,
            self.name_classes(labels),
            true,
            predicted,
            score,
            class_count_and_scale[1],
        )
        return predictions if score is None else predictions.mark_incorrect(np.isnan(score)), train_classes


def _create_pending_vectors() -> list[VectorBuffer]:
    """Return three empty vectors: for the losses, the counted flags and the cells."""
    return [VectorBuffer() for _ in range(3)]


def _add_score(report: BoundReport, options: LossOptions) -> BoundReport:
    """Return `report` with the risk's bound and estimate also stated in terms of `options.score`, if there is one."""
    if (score := options.score) is None:
        return report
    values = dict(report.values)
    if report.loss_range is not None:
        low, high = report.loss_range
        for key, risk_key in [(f"{score}_bound", "risk_bound"), (f"estimate/{score}", "estimate/val_loss")]:
            values[key] = (
                min(max(low + high - values[risk_key], low), high)
                if options.is_maximized
                else values[risk_key]
            )
    return replace(report, values=values, score=score, score_mode=options.mode)
