"""The index, cell, group and duplicate flag of each held-out sample, and their aggregation into `Evidence`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.bounds._leakage_probes import LeakageProbes
from lightning_bounds.cells._assignment import Assignment, BatchView
from lightning_bounds.cells._input_partition import InputPartition
from lightning_bounds.cells._shift_detection import StatisticsRecorder
from lightning_bounds.data._duplicate_detection import HeldOutHashes, has_too_many_duplicates
from lightning_bounds.data._groups import check_groups_disjoint
from lightning_bounds.data._id_columns import drop_named_columns
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._sources import IndexedBatch
from lightning_bounds.data._training_hashes import TrainingHashes
from lightning_bounds.data._training_registry import explain_duplicates
from lightning_bounds.data._unread_columns import ReadColumnHashes
from lightning_bounds.data._vectors import IntegerMultiset, VectorBuffer
from lightning_bounds.theory.gaffke import Histogram
from lightning_bounds.theory.holdout import Evidence, Moments


@dataclass(frozen=True)
class HeldOutRows:
    """Arrays with one entry per held-out sample, over all ranks. `groups` is None if the samples are not grouped."""

    ids: np.ndarray
    cells: np.ndarray
    groups: np.ndarray | None
    is_duplicate: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "HeldOutRows":
        """Return the subset at `rows`, which may be indices, a mask or a slice."""
        groups = None if self.groups is None else self.groups[rows]
        return HeldOutRows(self.ids[rows], self.cells[rows], groups, self.is_duplicate[rows])

    def average_by_group(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of `values` within each group, or `values` itself if there are no groups."""
        if self.groups is None:
            return values
        group_indices = np.unique(self.groups, return_inverse=True)[1]
        return np.bincount(group_indices, values) / np.bincount(group_indices)

    def sample_one_per_group(self) -> np.ndarray:
        """Return a mask of one random row per group, drawn with a fixed seed, or of all rows without groups."""
        if self.groups is None:
            return np.ones(len(self.ids), bool)
        order = self.shuffle_indices(np.ones(len(self.ids), bool), 6)
        return (
            np.bincount(order[np.unique(self.groups[order], return_index=True)[1]], minlength=len(order)) > 0
        )

    def shuffle_indices(self, mask: np.ndarray, seed: int) -> np.ndarray:
        """Return the indices of `mask` in a random order that depends on their `ids`, not on their arrival order."""
        rows = np.flatnonzero(mask)
        return np.random.RandomState(seed).permutation(rows[np.argsort(self.ids[rows], kind="stable")])

    def compute_weights(self) -> np.ndarray:
        """Return a weight for each row, such that the weights of each group sum to 1."""
        if self.groups is None:
            return np.ones(len(self.ids))
        _, group_indices, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        return 1 / sizes[group_indices]

    def compute_overall_evidence(self, losses: np.ndarray) -> Evidence:
        """Aggregate `losses` in [0, 1] for a bound on the risk, which is the mean of the groups' mean losses."""

        def compute_moments(values: np.ndarray, rows: np.ndarray | slice) -> Moments:
            return Moments.of_histogram(Histogram.of(self.take(rows).average_by_group(values[rows])))

        return self._build_evidence(losses, compute_moments, None)

    def compute_cell_evidence(
        self, losses: np.ndarray, num_cells: int, centroid_ids: np.ndarray, binary: bool
    ) -> Evidence:
        """Aggregate the `losses` of the rows of `select_cell_rows` per cell, for the cells' intervals."""

        def compute_moments(values: np.ndarray, rows: np.ndarray | slice) -> Moments:
            return Moments.of(values[rows], self.cells[rows], num_cells, detailed=not binary)

        return self._build_evidence(losses, compute_moments, self.select_cell_rows(centroid_ids))

    def select_cell_rows(self, centroid_ids: np.ndarray) -> np.ndarray:
        """Return a mask of rows that are independent of each other and of the cells.

        One row per group is used. The samples in `centroid_ids`, which define the cells, are excluded together with
        their groups.
        """
        is_used = ~np.isin(self.ids, centroid_ids, kind="table")
        if self.groups is None:
            return is_used
        return self.sample_one_per_group() & ~np.isin(self.groups, self.groups[~is_used])

    def _build_evidence(
        self,
        losses: np.ndarray,
        compute_moments: Callable[[np.ndarray, np.ndarray | slice], Moments],
        is_used: np.ndarray | None,
    ) -> Evidence:
        """Build `Evidence` from the `is_used` rows, with duplicates as observed, at loss 1, at loss 0 and excluded."""
        rows = slice(None) if is_used is None else is_used
        if not self.is_duplicate.any():
            return Evidence.of(compute_moments(losses, rows))
        worst, best = (
            compute_moments(np.where(self.is_duplicate, extreme_loss, losses), rows)
            for extreme_loss in (1.0, 0.0)
        )
        is_unique = ~self.is_duplicate if is_used is None else is_used & ~self.is_duplicate
        return Evidence(compute_moments(losses, rows), worst, best, compute_moments(losses, is_unique))


class HeldOutRecorder:
    """Records this rank's held-out samples batch by batch, without synchronizing with the device."""

    def __init__(
        self,
        training_hashes: TrainingHashes,
        row_groups: np.ndarray | None,
        ranks: RankGroup,
        capacity: int,
        checks_leakage: bool,
    ) -> None:
        self.training_hashes, self.row_groups, self.ranks, self.checks_leakage = (
            training_hashes,
            row_groups,
            ranks,
            checks_leakage,
        )
        self._ids, self._cells, self._groups = (VectorBuffer(capacity) for _ in range(3))
        self._content = HeldOutHashes(capacity)
        #: The hashes of the samples of all ranks, once `rows` has been read. It is empty if they are not hashed.
        self.content_hashes = np.empty(0, np.int64)
        self._read_columns: ReadColumnHashes | None = None
        self._read_column_counts = (IntegerMultiset(), IntegerMultiset())
        self._capacity = capacity
        self._statistics: StatisticsRecorder | None = None
        self._partition: InputPartition | None = None

    def track_read_columns(self, probes: LeakageProbes) -> None:
        """Also find duplicates that differ only in columns that the models do not read. Call it before `add_batch`."""
        if probes.column_filter is not None:
            self._read_columns = ReadColumnHashes(probes.column_filter)
            self._read_column_counts = probes.training_counts

    def add_batch(self, numbered_batch: IndexedBatch) -> None:
        """Record a batch's indices, groups and content. Call it before a model can modify the batch in place."""
        grouping = self.training_hashes.group_spec
        self._ids.add(numbered_batch.ids)
        if self.row_groups is not None:
            self._groups.add(self.row_groups[numbered_batch.ids])
        elif grouping is not None:
            self._groups.add(
                grouping.get_batch_labels(numbered_batch.batch, numbered_batch.size)[numbered_batch.selection]
            )
        if self.training_hashes.hashes_content:
            self._content.add_batch(
                drop_named_columns(numbered_batch.batch, self.training_hashes.id_columns),
                numbered_batch.size,
                numbered_batch.selection,
            )
        if self._read_columns is not None:
            self._read_columns.add_batch(numbered_batch.batch, numbered_batch.size, numbered_batch.selection)

    def assign_cells(self, assignment: Assignment, view: BatchView, numbered_batch: IndexedBatch) -> Tensor:
        """Return the cells of a held-out batch, and record the statistics with which `risk_on` compares new inputs."""
        if not assignment.reads_only_inputs:
            return assignment(view)
        self._statistics = self._statistics or StatisticsRecorder(assignment, self._capacity)
        return self._statistics.assign_batch(view, numbered_batch.ids, numbered_batch.selection)

    def build_partition(self, assignment: Assignment) -> InputPartition | None:
        """Return the partition of new inputs, or None if the cells need more than inputs. All ranks must call this."""
        if self._partition is None and assignment.reads_only_inputs:
            statistics, self._statistics = self._statistics or StatisticsRecorder(assignment), None
            self._partition = InputPartition(assignment, statistics.build_reference(self.ranks))
        return self._partition

    def add_cells(self, cells: Tensor) -> None:
        self._cells.add(cells.int())

    @cached_property
    def rows(self) -> HeldOutRows:
        """The samples of all ranks. Read it only after all batches are recorded.

        If `checks_leakage`, it flags duplicates, and raises `LightningBoundsError` if there are too many or if a group
        is also in the training data.
        """
        ids, cells, groups = (
            vector.gather_values(self.ranks) for vector in (self._ids, self._cells, self._groups)
        )
        group_ids = None if self.training_hashes.group_spec is None else groups
        is_duplicate = np.zeros(len(ids), bool)
        if self.checks_leakage and group_ids is not None:
            check_groups_disjoint(group_ids, self.training_hashes.groups.gather_counts(self.ranks))
        if self.checks_leakage and self.training_hashes.hashes_content:
            self.content_hashes = self._content.gather_hashes(self.ranks)
            earlier_counts = self.training_hashes.earlier_content
            training_counts = self.training_hashes.content.gather_counts(self.ranks).merge(earlier_counts)
            if (
                duplicate_mask := self._content.find_duplicates(training_counts, group_ids, self.ranks)
            ) is not None:
                is_duplicate = duplicate_mask
                with explain_duplicates(earlier_counts, self.content_hashes):
                    self._content.check_duplicate_count(is_duplicate, training_counts, self.ranks)
        is_duplicate = self._add_partial_duplicates(is_duplicate, group_ids)
        # Free the memory before the report is built.
        self._content, self._read_columns = HeldOutHashes(), None
        return HeldOutRows(ids, cells, group_ids, is_duplicate)

    def _add_partial_duplicates(self, is_duplicate: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """Return `is_duplicate` with the duplicates that differ only in unread columns. Raise if there are too many."""
        if self._read_columns is None:
            return is_duplicate
        mask = self._read_columns.find_duplicates(self._read_column_counts, groups, self.ranks)
        if mask is None:
            return is_duplicate
        is_duplicate = is_duplicate | mask
        if has_too_many_duplicates(is_duplicate):
            raise LightningBoundsError(
                f"Of {len(mask):,} held-out samples, {is_duplicate.sum():,} equal a training sample or another "
                "held-out sample in the target and in every column that the model reads. A model may have memorized "
                "a duplicate, so the bound could be false. Remove duplicates before splitting, ignoring columns such "
                "as ids and timestamps. If new data will repeat those values as often, pass natural_repeats=True."
            )
        return is_duplicate
