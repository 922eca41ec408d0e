"""A two-sample test, within each cell, of whether new inputs are distributed like the held-out inputs.

It compares label-free *statistics* of each input: the means of up to 16 blocks of its values, which are the columns
of a narrow table; the standard deviation of its values; and its distance to the centroid of its cell.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.cells._assignment import Assignment, BatchView
from lightning_bounds.cells._features import pool_inputs
from lightning_bounds.data._arrays import select_numeric_values, to_numpy
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._vectors import VectorBuffer

MAX_BLOCK_COUNT = 16
# The probability that any cell fails although the inputs within every cell are distributed as before.
_FALSE_ALARM_RATE = 0.01
# The number of rows whose statistics are computed; of held-out rows that are kept; and of those for one cell.
_MAX_RECORDED_ROWS, _MAX_REFERENCE_ROWS, _MIN_ROWS_PER_CELL = 2**15, 2**12, 64
# A cell is also tested jointly with others if its own test cannot detect this Kolmogorov-Smirnov distance.
_MIN_DETECTABLE_DISTANCE = 0.5
# Statistics within this relative distance are ties, because devices and batch sizes round differently.
_TOLERANCE, _SEED = 1e-5, 10
_MISSING_VALUE = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class CellReference:
    """The statistics of some held-out inputs.

    Attributes:
        counts: The number of rows of ``statistics`` in each cell.
        statistics: A float32 matrix with a column for each statistic. It is ordered by cell, and each column is sorted
            within each cell, so a row is not a sample.
        block_count: The number of block means. It is 0 if the inputs are not a numeric array.
        has_missing_values: Whether the held-out inputs had NaN or infinite values.
    """

    counts: np.ndarray
    statistics: np.ndarray
    block_count: int
    has_missing_values: bool

    def find_shifted_cells(self, cells: np.ndarray, statistics: np.ndarray) -> np.ndarray:
        """Return a mask of the cells in which new samples, with ``cells`` and ``statistics``, fail the test."""
        new_counts = np.bincount(cells, minlength=len(self.counts))
        # A cell with new samples, but no reference, cannot pass.
        is_shifted = (new_counts > 0) & (self.counts == 0)
        tested_cells = np.flatnonzero((new_counts > 0) & (self.counts > 0))
        level = _FALSE_ALARM_RATE / 2 / statistics.shape[1]
        # By the Kolmogorov-Smirnov test, P(distance > d) is about 2 exp(-2 d^2 nm / (n + m)) at most.
        log_threshold = math.log(2 * max(len(tested_cells), 1) / level)
        statistics = _replace_missing(statistics)[np.argsort(cells, kind="stable")]
        reference_ends, new_ends = self.counts.cumsum(), new_counts.cumsum()
        small_cells, rank_sums, rank_variance = [], np.zeros(statistics.shape[1]), 0.0
        for cell in tested_cells:
            n, m = int(self.counts[cell]), int(new_counts[cell])
            reference = self.statistics[reference_ends[cell] - n : reference_ends[cell]]
            below, at_most = _compute_new_fractions(
                reference, statistics[new_ends[cell] - m : new_ends[cell]]
            )
            ranks = np.arange(n)[:, None]
            distance = max(((ranks + 1) / n - at_most).max(), (below - ranks / n).max())
            max_distance = math.sqrt(log_threshold * (n + m) / (2 * n * m))
            is_shifted[cell] = distance > max_distance
            if max_distance > _MIN_DETECTABLE_DISTANCE and not is_shifted[cell]:
                # Van Elteren's test sums the cells' Mann-Whitney statistics, each divided by n + m + 1.
                small_cells.append(cell)
                rank_sums += m * ((below + at_most - 1) / 2).sum(0) / (n + m + 1)
                rank_variance += n * m / (12 * (n + m + 1))
        if small_cells and np.abs(rank_sums).max() > stats.norm.isf(level / 2) * math.sqrt(rank_variance):
            is_shifted[small_cells] = True
        return is_shifted


class StatisticsRecorder:
    """Assigns batches to cells, and records the statistics of some samples without synchronizing with the device.

    Args:
        assignment: The assignment of the cells.
        expected_count: The number of samples. If it is large, only every k-th is recorded.
        block_count: The number of block means, or None to choose it from the first batch.
    """

    def __init__(
        self, assignment: Assignment, expected_count: int = 0, block_count: int | None = None
    ) -> None:
        self.assignment, self.block_count = assignment, block_count
        self._stride, self._sample_count = max(1, math.ceil(expected_count / _MAX_RECORDED_ROWS)), 0
        self._ids, self._cells, self._statistics = (VectorBuffer() for _ in range(3))
        self._widths: set[int] = set()

    def assign_batch(
        self, view: BatchView, ids: np.ndarray, selection: slice | np.ndarray = slice(None)
    ) -> Tensor:
        """Return the cells of ``view``, and record the samples that ``selection`` indexes, which have ``ids``."""
        cells, distances = self.assignment.assign_with_distances(view)
        rows = slice(-self._sample_count % self._stride, None, self._stride)
        self._sample_count += len(ids)
        if len(cells) != view.size or not len(ids[rows]):
            return cells
        columns = [values[selection][rows, None] for values in distances]
        inputs = None if self.block_count == 0 else select_numeric_values(view.inputs)
        if inputs is not None and inputs.shape[:1] == (view.size,) and inputs.numel():
            vectors = inputs[selection][rows].reshape(len(ids[rows]), -1).float()
            self.block_count = self.block_count or min(vectors.shape[1], MAX_BLOCK_COUNT)
            columns += [pool_inputs(vectors, (self.block_count,)), _compute_row_deviations(vectors)]
        self.block_count = self.block_count or 0
        self._widths.add(sum(column.shape[1] for column in columns))
        if columns:
            self._ids.add(ids[rows])
            self._cells.add(cells[selection][rows])
            self._statistics.add(torch.cat([column.to(columns[0].device) for column in columns], 1).flatten())
        return cells

    def build_reference(self, ranks: RankGroup) -> CellReference | None:
        """Return the reference of all ranks' samples, or None if their inputs have no common statistics."""
        layouts = {
            layout
            for rank_layouts in ranks.gather([(self.block_count, width) for width in self._widths])
            for layout in rank_layouts
        }
        if len(layouts) != 1 or not (layout := layouts.pop())[1]:
            return None
        ids, cells, statistics = (
            vector.gather_values(ranks) for vector in (self._ids, self._cells, self._statistics)
        )
        statistics, cell_count = statistics.reshape(len(ids), -1), self.assignment.num_cells
        # The distance of a centroid sample is 0 by construction.
        rows = np.flatnonzero(
            ~np.isin(ids, self.assignment.centroid_ids) & (cells >= 0) & (cells < cell_count)
        )
        rows = np.random.RandomState(_SEED).permutation(rows[np.argsort(ids[rows], kind="stable")])
        rows = rows[np.argsort(cells[rows], kind="stable")]
        index_in_cell = np.arange(len(rows)) - np.searchsorted(cells[rows], cells[rows])
        rows = rows[index_in_cell < max(_MIN_ROWS_PER_CELL, _MAX_REFERENCE_ROWS // cell_count)]
        values = _replace_missing(statistics[rows])
        order = np.argsort(values, axis=0)
        order = np.take_along_axis(order, np.argsort(cells[rows][order], axis=0, kind="stable"), 0)
        return CellReference(
            np.bincount(cells[rows], minlength=cell_count),
            np.take_along_axis(values, order, 0),
            layout[0] or 0,
            not np.isfinite(statistics).all(),
        )

    def find_shifted_cells(self, reference: CellReference) -> np.ndarray:
        """Return a mask of the cells in which the recorded samples differ from ``reference``."""
        if self._widths != {reference.statistics.shape[1]}:
            raise LightningBoundsError(
                "risk_on cannot compare `inputs` with the held-out inputs, which were a numeric array. "
                "Pass the inputs in the same format."
            )
        cells = to_numpy(self._cells.to_tensor())
        return reference.find_shifted_cells(
            cells, to_numpy(self._statistics.to_tensor()).reshape(len(cells), -1)
        )


def _compute_row_deviations(vectors: Tensor) -> Tensor:
    """Return the standard deviation of each row of ``vectors``, as a column."""
    if not vectors.is_cpu:
        return vectors.std(1, correction=0, keepdim=True)
    # torch's std is not vectorized on a CPU. Subtracting the first value keeps a constant row's result exactly 0.
    shifted = vectors - vectors[:, :1]
    shifted -= shifted.mean(1, keepdim=True)
    return torch.linalg.vector_norm(shifted, dim=1, keepdim=True) / math.sqrt(vectors.shape[1])


def _replace_missing(statistics: np.ndarray) -> np.ndarray:
    """Return ``statistics`` with one large value for NaN and infinity, so that their frequency is compared too."""
    return np.where(np.isfinite(statistics), statistics, np.float32(_MISSING_VALUE))


def _compute_new_fractions(reference: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fractions of each column of ``new`` that are below, and at most, each value of ``reference``."""
    reference, new = reference.astype(float), np.sort(new, 0)
    magnitudes = np.where(reference == _MISSING_VALUE, 0, np.abs(reference))
    tolerance = _TOLERANCE * np.maximum(magnitudes, magnitudes.mean(0))
    below, at_most = np.empty((2, *reference.shape))
    for column, values in enumerate(new.T):
        below[:, column] = np.searchsorted(values, reference[:, column] - tolerance[:, column], "left")
        at_most[:, column] = np.searchsorted(values, reference[:, column] + tolerance[:, column], "right")
    return below / len(new), at_most / len(new)
