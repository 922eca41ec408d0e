"""Evaluation of models on a held-out and a training sample, shared by the callback and `evaluate`."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.bounds._class_names import infer_class_names
from lightning_bounds.bounds._held_out import HeldOutRecorder
from lightning_bounds.bounds._leakage_probes import LeakageProbes
from lightning_bounds.bounds._loss_accumulator import LossAccumulator
from lightning_bounds.bounds._mask_recorder import MaskRecorder
from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.bounds._report_builder import GuaranteeSpec
from lightning_bounds.bounds._runtime import ModelRuntime
from lightning_bounds.bounds._sample_reader import SampleReader, find_input_tokenizer
from lightning_bounds.bounds._settings import BoundSettings
from lightning_bounds.bounds.perturbations._runner import PerturbationRunner
from lightning_bounds.cells._assignment import BatchView, build_assignment
from lightning_bounds.cells._features import capture_layer_features
from lightning_bounds.data._arrays import as_tensor, get_column_names
from lightning_bounds.data._batch_queue import BatchQueue
from lightning_bounds.data._batches import Batch, clone_batch, copy_batch, get_first_item, infer_batch_size
from lightning_bounds.data._columns import SliceColumns
from lightning_bounds.data._groups import check_groups_disjoint
from lightning_bounds.data._samples import HeldOutSample, TrainingData, TrainingSample
from lightning_bounds.data._sources import IndexedBatch, RowSource, StreamSource
from lightning_bounds.data._training_hashes import TrainingHashes
from lightning_bounds.data._vectors import IntegerMultiset
from lightning_bounds.scoring._call_selection import append_error_hint
from lightning_bounds.scoring._calls import LossCallTracer
from lightning_bounds.scoring._elements import DROPPED_SAMPLES_HINT
from lightning_bounds.scoring._replica import Replica
from lightning_bounds.scoring._scorer import ScoredBatch

# The random stream of each pass over the data. The n-th batch of an external loop uses _EXTERNAL_STREAM + n.
_SETUP_STREAM, _TRAINING_STREAM, _HELD_OUT_STREAM, _EXTERNAL_STREAM = range(4)
_DRY_RUN_SAMPLES = 32
# Each sample is compared with every centroid, so this limit keeps the cost linear in the number of samples.
_MAX_AUTO_CELLS = 128
_TRAINING_HINT = (
    "This error was raised on the training data, which is collated and scored like the held-out data. "
    "If its format differs, pass a dataset or loader in the held-out format as train_data."
)


class BoundEvaluator:
    """Scores the held-out and the training sample, and assigns each sample to a cell.

    Call `reset`, then `score_remaining_samples`, then `add_external_batch` for each batch that an external loop, such
    as the Trainer's validation loop, reads in order, and then `flush_external_batches`. `accumulators` then has one
    entry per model and, if there are several models, a last entry for their mean loss.

    Args:
        role: A key that identifies the held-out data within the run, such as its first validation loader.
        auto_cells: The number of cells for `cells="auto"`, if the run has already fixed it.
    """

    def __init__(
        self,
        settings: BoundSettings,
        runtime: ModelRuntime,
        training_data: TrainingData,
        samples: tuple[HeldOutSample, TrainingSample | None],
        role: Hashable = "test",
        auto_cells: int | None = None,
    ) -> None:
        held_out, training = self.held_out, self.training = samples
        self.settings, self.runtime, self.training_hashes, self.ranks = (
            settings,
            runtime,
            training_data.training_hashes,
            held_out.source.ranks,
        )
        self.on_progress: Callable[[int], object] = lambda sample_count: None
        #: Called with each held-out batch on the device, before it is scored. It must not modify the batch.
        self.on_held_out_batch: Callable[[IndexedBatch], object] = lambda numbered_batch: None
        self._row_groups = None
        if settings.grouping is not None and settings.grouping.key is None and not held_out.invalid_reason:
            self._row_groups, train_groups = settings.grouping.get_row_labels(
                held_out.source.loader, training_data.loader, role
            )
            check_groups_disjoint(
                self._row_groups[held_out.source.ids], IntegerMultiset.from_arrays(train_groups)
            )
        self._columns: SliceColumns | None = None
        self._column_record = settings.columns.create_collector(held_out.source.loader, role, self.ranks)
        # For `build_assignment`. A debugging run may have fewer samples than cells, so its size is not checked.
        self.validation, self.models, self.trained_on = (
            held_out.source,
            runtime.models,
            training_data.trained_samples,
        )
        self.validation_size = math.inf if held_out.invalid_reason else held_out.size
        cells = "auto" if held_out.invalid_reason and isinstance(settings.cells, int) else settings.cells
        sizes = [held_out.size]
        if training is not None and training.ids is not None:
            row_count = max(self.ranks.gather(len(training.source.ids))) or math.inf  # 0 for a stream
            min_size = int(min(training_data.min_size_for_cells, row_count))
            sizes.append(max(min_size, sum(self.ranks.gather(len(training.ids)))))
        self.auto_cells = min(
            auto_cells or min(max(1, round(math.sqrt(min(sizes)) / 2)), _MAX_AUTO_CELLS), held_out.size
        )
        self._leakage_probes = LeakageProbes(samples, runtime, self.training_hashes)
        with self._isolate_state(_SETUP_STREAM):
            self._leakage_probes.check_windows(self._row_groups)
        with self._isolate_state(_SETUP_STREAM):
            self.assignment = build_assignment(cells, self, self.auto_cells)
        if runtime.is_sharded and self.assignment.depends_on_model:
            raise LightningBoundsError(
                "Cells in the features of a sharded model are not supported. Pass a separate encoder to FeatureCells."
            )
        self._training_cells: list[Tensor] = []
        self._loop_replica: Replica | None = None
        self.external_sample_count = 0
        self.reset(use_external_loop=False)

    def dry_run(self) -> None:
        """Score one held-out and one training batch, so that configuration errors are raised before training."""
        self.reset(use_external_loop=False)
        self._create_accumulators(is_observed=all(scorer.scoring_spec for scorer in self.runtime.scorers))
        with self._isolate_state(_SETUP_STREAM):
            self._score_batches(self._read_first_batch(self.held_out), train=False)
            if self.training is not None:
                with append_error_hint(_TRAINING_HINT):
                    self._score_batches(self._read_first_batch(self.training), train=True)
        self._training_cells = []
        self.accumulators[0].check_losses_and_metrics()
        self._mask_recorders[0].gather_examples(
            self.ranks, self.accumulators[0].name_classes
        )  # Checks class_names.

    def reset(self, use_external_loop: bool) -> None:
        """Start a new evaluation. `use_external_loop` is whether an external loop will supply the held-out batches."""
        self.release_replica()
        external_sample_count = self.held_out.ordered_count if use_external_loop else 0
        # Samples outside the external loop are recorded first, so the cached columns depend on their number.
        if any(self.ranks.gather(external_sample_count != self.external_sample_count)):
            self._columns = None
        self.external_sample_count = external_sample_count
        self.uses_external_loop = any(self.ranks.gather(self.external_sample_count))
        self.accumulators: list[LossAccumulator] = []
        self._mask_recorders = [MaskRecorder(scorer) for scorer in self.runtime.scorers]
        training_hashes = (
            TrainingHashes(None, hashes_content=False)
            if self.held_out.invalid_reason
            else self.training_hashes
        )
        self._recorder = HeldOutRecorder(
            training_hashes,
            self._row_groups,
            self.ranks,
            len(self.held_out.ids),
            checks_leakage=not self.held_out.invalid_reason,
        )
        self._external_position = self._external_batch_count = 0
        self._column_record.clear()
        self._queue = BatchQueue()
        self._perturbations = PerturbationRunner(
            self.settings.perturbations,
            self.runtime,
            self.settings.inputs,
            None if self._has_shared_rows else self.ranks.rank,
        )
        self._queued_trace: LossCallTracer | None = None

    def score_remaining_samples(self, is_observed: bool = False) -> None:
        """Score the training sample, and the held-out samples that the external loop does not supply.

        Further calls do nothing until `reset`. `is_observed` is whether the runtime has just observed a batch of the
        external loop.
        """
        if self.accumulators:
            return
        self._create_accumulators(is_observed)
        if self._leakage_probes.needs_column_probe:
            with self._isolate_state(_SETUP_STREAM):
                self._leakage_probes.probe_columns()
        self._recorder.track_read_columns(self._leakage_probes)
        if len(remaining_ids := self.held_out.ids[self.external_sample_count :]) or self.runtime.is_sharded:
            with self._isolate_state(_HELD_OUT_STREAM):
                self._score_batches(self.validation.read_batches(remaining_ids), train=False)
        if self.training is not None:
            with self._isolate_state(_TRAINING_STREAM), append_error_hint(_TRAINING_HINT):
                self._score_batches(self.training.iter_batches(), train=True)
                if not self.held_out.invalid_reason:
                    self.training_hashes.add_missing_hashes(self.training.source, self.runtime.transfer_batch)

    def add_external_batch(self, batch: Batch, trace: LossCallTracer | None = None) -> None:
        """Score the external loop's next `batch`, which is already on the device.

        `trace` holds the loss calls of the loop's step on that batch, if the step was traced.
        """
        source, start = self.validation, self._external_position
        if isinstance(source, StreamSource):
            size = infer_batch_size(batch)
            ids = np.arange(
                start, min(start + size, self.external_sample_count) if source.is_padded else start + size
            )
        else:
            size = min(source.batch_size, len(source.loader.batch_sampler.sampler) - start)  # type: ignore[union-attr]
            ids = self.held_out.ids[start : min(start + size, self.external_sample_count)]
        self._external_position, self._external_batch_count = start + size, self._external_batch_count + 1
        if len(ids) or self.runtime.is_sharded:
            trace = None if self.assignment.layer_names else trace
            # A new seed for each batch keeps the noise of a random model independent between samples.
            seed, runtime = self._compute_seed(_EXTERNAL_STREAM + self._external_batch_count), self.runtime
            needs_model = bool(self.settings.perturbations) or runtime.scorers[0].needs_model(trace, batch)
            if trace is not None and not needs_model and self._try_queue_batch(batch, size, ids, trace):
                return
            self.flush_external_batches()
            if needs_model:
                self._loop_replica = self._loop_replica or runtime.create_replica()
            with (
                runtime.isolate_state(seed, replica=self._loop_replica)
                if needs_model
                else runtime.isolate_rng(seed)
            ):
                self._score_batch(IndexedBatch(batch, size, ids, slice(len(ids))), False, trace)

    def flush_external_batches(self) -> None:
        """Score the external loop's batches that are still queued."""
        self._score_queued_batches(self._queue.flush())

    def release_replica(self) -> None:
        """Drop the replica on which the external loop's batches are scored. The next batch gets a new one."""
        if self._loop_replica is not None:
            self._loop_replica.close()
        self._loop_replica = None

    def read_first_batch(self) -> Batch:
        """Return a few held-out samples as a batch that is not yet on the device, or None if this rank has none."""
        with self.runtime.isolate_rng(_SETUP_STREAM, self.validation.loader):
            return next((first.batch for first in self._read_first_batch(self.held_out)), None)

    def is_complete(self) -> bool:
        """Return whether the external loop has supplied all expected batches, on every rank."""
        is_stream = isinstance(self.validation, StreamSource)
        return all(self.ranks.gather(is_stream or self._external_position >= self.external_sample_count))

    def build_report(
        self, guarantee: GuaranteeSpec, model_index: int = 0, **report_fields: Any
    ) -> BoundReport:
        """Build the report of the model at `model_index`. `report_fields` are passed to `BoundReport`."""
        # A map-style dataset has the same row order at every validation, so cache its columns. A stream may not.
        source, columns = self.validation, self._columns
        columns = self._column_record.gather_columns() if columns is None else columns
        if isinstance(source, RowSource) and not guarantee.invalid_reason:
            self._columns = columns
        shared_source = source if isinstance(source, RowSource) and self._has_shared_rows else None
        reader = SampleReader(
            shared_source,
            self.settings.inputs,
            self.assignment.columns,
            find_input_tokenizer(source.loader, self.models[model_index]),
            self._mask_recorders[model_index].gather_examples(
                self.ranks, self.accumulators[model_index].name_classes
            ),
        )
        accumulator = self.accumulators[model_index]
        self._perturbations.close()
        report = accumulator.build_report(guarantee, columns, reader=reader, **report_fields)
        return self._perturbations.losses[model_index].add_bounds(
            report, accumulator.outcomes, accumulator.counted_rows, self.ranks
        )

    def views(self, ids: np.ndarray, layers: list[str]) -> Iterator[tuple[BatchView, IndexedBatch]]:
        """Yield a view and the batch for the held-out samples `ids`, with the features of the named `layers`."""
        batch_size = None if layers else min(self._batch_size, math.ceil(len(ids) / 2))
        for numbered_batch in self.validation.read_batches(ids, batch_size):
            view = self._build_view(
                replace(numbered_batch, batch=self.runtime.transfer_batch(numbered_batch.batch))
            )
            if layers:
                with capture_layer_features(self.runtime.replicas[0], layers, view.batch) as features:
                    self.runtime.score_batch(clone_batch(view.batch), numbered_batch.size)
                view = replace(view, layers=features)
            yield view, numbered_batch

    @property
    def recorder(self) -> HeldOutRecorder:
        """The record of the held-out samples of the current evaluation."""
        return self._recorder

    @property
    def _has_shared_rows(self) -> bool:
        """Whether a held-out id is an index into one dataset that all ranks share."""
        return isinstance(self.validation, RowSource) and self.validation.shard[1] == self.ranks.world_size

    @property
    def _batch_size(self) -> int:
        return getattr(self.validation, "batch_size", 1)

    def _try_queue_batch(self, batch: Batch, size: int, ids: np.ndarray, trace: LossCallTracer) -> bool:
        """Queue a small `batch` with the operands of its traced call, and return whether that was possible.

        The user's functions must get the loader's own batches, so nothing is queued if there are any.
        """
        settings, spec = self.settings, self.runtime.scorers[0].scoring_spec
        functions = (settings.inputs, settings.options.loss, settings.grouping and settings.grouping.key)
        if any(map(callable, functions)) or not isinstance(settings.cells, int | str):
            return False
        if spec is None or spec.time_first or self.runtime.is_sharded or trace.call_filter is None:
            return False
        call = trace.calls[0]
        operands = [call.outputs] if call.target is None else [call.outputs, call.target]
        # With more axes, the class axis may be inferred from the batch size.
        if call.weight is not None or not all(
            isinstance(item, Tensor) and item.ndim <= 2 for item in operands
        ):
            return False
        if not BatchQueue.accepts([batch, id_tensor := as_tensor(ids), operands], size):
            return False
        self._queued_trace = trace
        self._score_queued_batches(self._queue.add([batch, id_tensor, clone_batch(operands)], size))
        return True

    def _score_queued_batches(self, due_batches: list[tuple[Batch, int]]) -> None:
        """Score each concatenation of queued batches as one batch, whose trace has the concatenated operands."""
        for (batch, ids, (outputs, *targets)), size in due_batches:
            assert self._queued_trace is not None
            trace = copy.copy(self._queued_trace)
            trace.calls = [replace(trace.calls[0], outputs=outputs, target=next(iter(targets), None))]
            self._score_batch(IndexedBatch(batch, size, ids.numpy(), slice(size)), False, trace)

    def _create_accumulators(self, is_observed: bool) -> None:
        """Determine what each scorer scores, unless `is_observed`, and create an empty accumulator per model."""
        runtime = self.runtime
        runs_user_code = not is_observed or runtime.is_sharded or self.assignment.depends_on_model
        with self._isolate_state(_SETUP_STREAM) if runs_user_code else nullcontext():
            first_batches = (
                [self._padding_batch] if runtime.is_sharded else self._read_first_batch(self.held_out)
            )
            for numbered_batch in () if is_observed else first_batches:
                self.assignment.columns = get_column_names(self._build_view(numbered_batch).inputs)
                runtime.observe_batch(
                    runtime.transfer_batch(clone_batch(numbered_batch.batch)), numbered_batch.size
                )
            runtime.synchronize_scorers(self.ranks)
            self.assignment.update_centroids(self)
        loss_scorer_pairs = [(scorer.loss, scorer) for scorer in runtime.scorers]
        if len(loss_scorer_pairs) > 1:
            loss_scorer_pairs.append(
                (replace(loss_scorer_pairs[0][0], binary=False), loss_scorer_pairs[0][1])
            )
        label_names = infer_class_names(self.settings.cells, self.validation.loader, runtime.models)
        self.accumulators = [
            LossAccumulator(
                self.settings, *pair, self.assignment, self._recorder, runtime.device, label_names
            )
            for pair in loss_scorer_pairs
        ]

    def _read_first_batch(self, sample: HeldOutSample | TrainingSample) -> Iterator[IndexedBatch]:
        """Return a lazy iterator over the first batch of `sample`, limited to `_DRY_RUN_SAMPLES` samples."""
        ids = np.arange(1) if sample.ids is None else sample.ids[:_DRY_RUN_SAMPLES]
        return islice(sample.source.read_batches(ids, self._batch_size), 1)

    @cached_property
    def _padding_batch(self) -> IndexedBatch:
        """A batch that is identical on all ranks and has no counted samples, to keep sharded ranks synchronized."""
        numbered_batch = self.ranks.run_and_broadcast(
            lambda: next(self._read_first_batch(self.held_out)), self.validation.leader
        )
        return replace(numbered_batch, ids=numbered_batch.ids[:0], selection=slice(0))

    def _build_view(self, numbered_batch: IndexedBatch) -> BatchView:
        return BatchView(
            numbered_batch.batch,
            (self.settings.inputs or get_first_item)(numbered_batch.batch),
            numbered_batch.size,
        )

    def _score_batches(self, batches: Iterable[IndexedBatch], train: bool) -> None:
        """Move `batches` to the device and score them. `train` is whether they belong to the training sample."""
        # The cached cells are valid while the training batches are cached and the assignment is fixed.
        can_reuse_cells = (
            train
            and self.training is not None
            and self.training.is_cached
            and not self.assignment.depends_on_model
        )
        cached_cells, batch_cells = self._training_cells if can_reuse_cells else [], []
        if self.runtime.is_sharded:
            batches = self.ranks.iter_synchronized(
                batches, lambda: replace(self._padding_batch, batch=clone_batch(self._padding_batch.batch))
            )
        for index, numbered_batch in enumerate(batches):
            device_batch = replace(numbered_batch, batch=self.runtime.transfer_batch(numbered_batch.batch))
            cells = self._score_batch(
                device_batch, train, cells=cached_cells[index] if cached_cells else None
            )
            batch_cells += (
                [cells] if train and self.training is not None and self.training.is_cacheable else []
            )
            self.on_progress(len(numbered_batch.ids))
        if train:
            self._training_cells = batch_cells

    def _score_batch(
        self,
        numbered_batch: IndexedBatch,
        train: bool,
        trace: LossCallTracer | None = None,
        cells: Tensor | None = None,
    ) -> Tensor:
        """Add the losses of one batch to the accumulators, and return its cells, which are computed if not passed."""
        view, layers = self._build_view(numbered_batch), self.assignment.layer_names
        if not train:
            self._recorder.add_batch(numbered_batch)
            self.on_held_out_batch(numbered_batch)
        if not train and self._columns is None:
            self._column_record.add_batch(numbered_batch, view.inputs, self.assignment.columns)
        if cells is None and not layers:
            # Before scoring, since a model may modify its input in place.
            cells = (
                self.assignment(view)
                if train
                else self._recorder.assign_cells(self.assignment, view, numbered_batch)
            )
        # The clean pass may modify the batch in place.
        unmodified_batch = (
            None
            if train or not self.settings.perturbations
            else replace(numbered_batch, batch=copy_batch(numbered_batch.batch))
        )
        with capture_layer_features(self.runtime.replicas[0], layers, numbered_batch.batch) as features:
            scores = self.runtime.score_batch(
                clone_batch(numbered_batch.batch) if layers else numbered_batch.batch,
                numbered_batch.size,
                trace,
                train,
            )
        cells = self.assignment(replace(view, layers=features)) if cells is None else cells
        if len(cells) != numbered_batch.size:
            raise LightningBoundsError(
                f"The partition gave {len(cells)} cells for {numbered_batch.size} samples. "
                f"Pass inputs=(batch -> a tensor with one row per sample). {DROPPED_SAMPLES_HINT}"
            )
        if unmodified_batch is not None:
            self._perturbations.add_batch(unmodified_batch, scores)
        if len(scores) > 1:
            mean_losses, loss_range = (
                torch.stack([model_scores.losses.cpu().double() for model_scores in scores]).mean(0),
                self.accumulators[0].loss.range,
            )
            scores.append(
                ScoredBatch(
                    mean_losses.clamp(*loss_range) if loss_range else mean_losses, scores[0].valid_mask
                )
            )
        for accumulator, scored in zip(self.accumulators, scores, strict=True):
            accumulator.add_batch(scored, cells, numbered_batch.selection, train)
        if not train:
            self._recorder.add_cells(cells[numbered_batch.selection])
        if not train and isinstance(self.validation, RowSource):
            for mask_recorder, scored in zip(self._mask_recorders, scores, strict=False):
                mask_recorder.add_batch(scored, numbered_batch.ids)
        return cells

    def _compute_seed(self, stream: int) -> int:
        """Return a seed that is unique to the random `stream` and this rank."""
        return stream * self.ranks.world_size + self.ranks.rank

    def _isolate_state(self, stream: int) -> AbstractContextManager[None]:
        """Return a context that seeds `stream`, and runs the models on a new replica."""
        loaders = [sample.source.loader for sample in (self.held_out, self.training) if sample is not None]
        return self.runtime.isolate_state(self._compute_seed(stream), *loaders)
