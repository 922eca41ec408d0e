"""The leakage checks that read samples of their own: for overlapping windows, and for unread columns."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import islice

import numpy as np
from torch import Tensor, nn

from lightning_bounds._randomness import sample_subset
from lightning_bounds.bounds._runtime import ModelRuntime
from lightning_bounds.data._arrays import to_numpy
from lightning_bounds.data._batches import Batch, clone_batch
from lightning_bounds.data._groups import GroupSpec
from lightning_bounds.data._samples import HeldOutSample, TrainingSample
from lightning_bounds.data._sources import DataSource, IndexedBatch, RowSource
from lightning_bounds.data._training_hashes import TrainingHashes, read_all_batches
from lightning_bounds.data._unread_columns import (
    ColumnFilter,
    ReadColumnHashes,
    find_unread_columns,
    has_several_columns,
)
from lightning_bounds.data._vectors import IntegerMultiset
from lightning_bounds.data._window_overlap import check_no_window_overlap
from lightning_bounds.scoring._external_effects import WRITING_CALLS, ExternalEffect, stop_at_external_effects

_MAX_PROBE_ROWS, _SEED = 256, 9


class LeakageProbes:
    """Runs the checks once for a held-out set. Call its methods on all ranks, with the random state isolated.

    Attributes:
        needs_column_probe: Whether to call `probe_columns`: once, and again while the models read no column.
        column_filter: The filter of the columns that the models do not read, or None if there are none.
        training_counts: The hashes of the training samples under `column_filter`, without and with their targets.
    """

    def __init__(
        self,
        samples: tuple[HeldOutSample, TrainingSample | None],
        runtime: ModelRuntime,
        training_hashes: TrainingHashes,
    ) -> None:
        self._held_out, training = samples
        self._training_source = None if training is None else training.source
        self._runtime, self._ranks = runtime, self._held_out.source.ranks
        self._grouping: GroupSpec | None = training_hashes.group_spec
        self._is_enabled = training_hashes.hashes_content and not self._held_out.invalid_reason
        # The ranks of a sharded model must make the same calls, but the probe's calls depend on each rank's data.
        self.needs_column_probe = self._is_enabled and not runtime.is_sharded
        self.column_filter: ColumnFilter | None = None
        self.training_counts = (IntegerMultiset(), IntegerMultiset())

    def check_windows(self, row_groups: np.ndarray | None) -> None:
        """Raise `LightningBoundsError` if the samples are overlapping windows. `row_groups` has a group for each id."""

        def get_groups(indexed_batch: IndexedBatch, batch: Batch) -> Tensor | np.ndarray | None:
            if row_groups is not None:
                return row_groups[indexed_batch.ids]
            if self._grouping is None:
                return None
            return self._grouping.get_batch_labels(batch, indexed_batch.size)[indexed_batch.selection]

        if self._is_enabled:
            held_out = self._held_out
            check_no_window_overlap(
                held_out.source, held_out.ids, self._training_source, self._runtime.transfer_batch, get_groups
            )

    def probe_columns(self) -> None:
        """Set `column_filter` and `training_counts`."""
        training = self._training_source
        training_ids = None if training is None else training.sample_ids(_MAX_PROBE_ROWS, _SEED)
        column_filter = self._ranks.run_and_broadcast(
            lambda: self._find_column_filter(training_ids), self._held_out.source.leader
        )
        self.needs_column_probe = column_filter is not None and all(map(all, column_filter.unread))
        if column_filter is None or self.needs_column_probe:
            return
        self.column_filter, hashes = column_filter, ReadColumnHashes(column_filter)
        for indexed_batch in () if training is None else read_all_batches(training):
            hashes.add_batch(
                self._runtime.transfer_batch(indexed_batch.batch), indexed_batch.size, indexed_batch.selection
            )
        self.training_counts = hashes.gather_counts(self._ranks)

    def _find_column_filter(self, training_ids: np.ndarray | None) -> ColumnFilter | None:
        source, ids = self._held_out.source, self._held_out.ids
        if isinstance(source, RowSource):
            # Two samples show whether there are several columns, which saves reading two batches of images.
            if not any(has_several_columns(*first) for first in self._read_first_batch(source, ids[:2])):
                return None
            ids = sample_subset(ids, min(source.batch_size, _MAX_PROBE_ROWS), _SEED)
        training_batch = None
        if self._training_source is not None and training_ids is not None:
            training_batch = next(self._read_first_batch(self._training_source, training_ids), None)
        for batch, size in self._read_first_batch(source, ids):
            try:
                return find_unread_columns(
                    batch, size, training_batch, partial(self._compute_outputs, size=size)
                )
            except (Exception, ExternalEffect):
                # A model may reject a sample whose columns come from different rows.
                return None
        return None

    def _read_first_batch(self, source: DataSource, ids: np.ndarray) -> Iterator[tuple[Batch, int]]:
        """Yield the first batch of the samples `ids` on the device, and its size, unless `ids` is empty."""
        for indexed_batch in islice(source.read_batches(ids[: getattr(source, "batch_size", 1)]), 1):
            yield self._runtime.transfer_batch(indexed_batch.batch), indexed_batch.size

    def _compute_outputs(self, batch: Batch, size: int) -> np.ndarray:
        """Return a row for each sample with every model's loss and, for a classifier, its prediction and score."""
        # A step must not save its results for these artificial samples.
        has_steps = any(isinstance(model, nn.Module) for model in self._runtime.models)
        with (
            self._runtime.isolate_state(_SEED),
            stop_at_external_effects(WRITING_CALLS) if has_steps else nullcontext(),
        ):
            scored_batches = self._runtime.score_batch(clone_batch(batch), size)
        outputs = []
        for scored in scored_batches:
            outputs += [scored.losses, scored.unclipped]
            if scored.predictions is not None:
                outputs += [scored.predictions.predicted, scored.predictions.score]
        return np.stack([to_numpy(values).astype(float) for values in outputs if values is not None], 1)
