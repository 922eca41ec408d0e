"""Detection of held-out samples that duplicate a training sample or another held-out sample.

Equal inputs are expected if few inputs are possible: these are *natural repeats*. Otherwise they are duplicates,
whose targets a model may have memorized.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import to_numpy
from lightning_bounds.data._batches import Batch
from lightning_bounds.data._hashes import get_unhashed_scalars, iter_hash_terms, sum_hash_terms
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._vectors import IntegerMultiset, VectorBuffer

# An error is raised if the duplicates exceed both this fraction and this count.
_MAX_DUPLICATE_FRACTION, _MAX_DUPLICATE_COUNT = 0.1, 5
#: The maximum number of held-out rows, and of values in a row, whose hash terms are kept to detect discrete inputs.
_MAX_TERM_ROWS, _MAX_TERM_WIDTH = 2048, 512
_PAIR_COUNT, _MAX_CROSSOVER_POINTS, _SEED = 4096, 64, 5
_MAX_DISTINCT_VALUES, _MIN_REPEATS_PER_VALUE, _MAX_LABEL_COUNT = 256, 10, 100
# Dependent columns repeat more often than near matches predict, by up to this factor.
_MAX_DEPENDENCE_FACTOR = 20


class HeldOutHashes:
    """The hashes of this rank's held-out samples, and the hash terms of the first rows if they are narrow."""

    def __init__(self, expected_count: int = 0) -> None:
        self._hashes = VectorBuffer(expected_count)
        self._terms: list[list[Tensor]] = []
        self._unhashed_scalars: list[list[Tensor]] = []
        self._term_row_count = 0

    def add_batch(
        self, batch: Batch, sample_count: int, selection: slice | np.ndarray = slice(None)
    ) -> Tensor | None:
        """Record the samples of ``batch`` that ``selection`` indexes. Return all its hashes, or None if it has none."""
        terms: list[Tensor] = []
        width = 0

        def keep_narrow_terms(matrix: Tensor) -> Tensor:
            nonlocal width
            if (width := width + matrix.shape[1]) <= _MAX_TERM_WIDTH:
                terms.append(matrix)
            return matrix

        hashes = sum_hash_terms(map(keep_narrow_terms, iter_hash_terms(batch, sample_count)))
        if hashes is None:
            return None
        self._hashes.add(hashes[selection])
        if self._term_row_count < _MAX_TERM_ROWS:
            is_narrow = width <= _MAX_TERM_WIDTH
            if is_narrow:
                self._terms.append([matrix[selection] for matrix in terms])
            self._unhashed_scalars.append(
                [scalars[:_MAX_TERM_ROWS].clone() for scalars in get_unhashed_scalars(batch, sample_count)]
            )
            self._term_row_count += len(self._terms[-1][0]) if is_narrow else _MAX_TERM_ROWS
        return hashes

    def gather_hashes(self, ranks: RankGroup) -> np.ndarray:
        """Return the hashes of the held-out samples of all ranks."""
        return self._hashes.gather_values(ranks)

    @property
    def is_narrow(self) -> bool:
        """Whether a sample has few enough values to be a discrete input."""
        return bool(self._terms)

    def find_duplicates(
        self, training_hashes: IntegerMultiset, groups: np.ndarray | None, ranks: RankGroup
    ) -> np.ndarray | None:
        """Return a mask of the duplicates among the held-out samples of all ranks.

        A duplicate equals a training sample, or an earlier held-out sample of another group. Return None if no input
        could be hashed, if nothing repeats, or if the repeats are natural.
        """
        hashes = self._hashes.gather_values(ranks)
        counts = IntegerMultiset.from_arrays(hashes)
        if not counts.has_duplicates() and not training_hashes.count_matches(counts):
            return None
        is_duplicate = flag_repeats(hashes, training_hashes, groups)
        if not is_duplicate.any():
            return None
        leader = int(np.argmax(ranks.gather(self._term_row_count)))
        is_natural = ranks.run_and_broadcast(
            lambda: (
                not self._has_unhashed_ids()
                and _are_repeats_natural(hashes, self._build_term_matrix(), training_hashes)
            ),
            leader,
        )
        return None if is_natural else is_duplicate

    def are_partial_repeats_natural(
        self, training_hashes: IntegerMultiset, has_text: bool, ranks: RankGroup
    ) -> bool:
        """Return whether chance may explain the repeats, if the hashes cover only some columns of each sample.

        The samples differ in other columns, so this needs stronger evidence of duplicates than ``find_duplicates``.
        ``has_text`` is whether a column holds free text.
        """
        hashes = self._hashes.gather_values(ranks)
        return ranks.run_and_broadcast(
            lambda: _are_partial_repeats_natural(
                hashes, self._build_term_matrix(), training_hashes, has_text
            ),
            int(np.argmax(ranks.gather(self._term_row_count))),
        )

    def check_duplicate_count(
        self, is_duplicate: np.ndarray, training_hashes: IntegerMultiset, ranks: RankGroup
    ) -> None:
        """Raise ``LightningBoundsError`` if ``is_duplicate`` exceeds both the tolerated count and fraction."""
        if not has_too_many_duplicates(is_duplicate):
            return
        training_match_count = int(np.count_nonzero(training_hashes[self._hashes.gather_values(ranks)]))
        held_out_match_count = int(is_duplicate.sum()) - training_match_count
        descriptions = [f"{training_match_count:,} equal a training sample"] if training_match_count else []
        if held_out_match_count:
            descriptions.append(f"{held_out_match_count:,} equal another held-out sample")
        raise LightningBoundsError(
            f"Of {len(is_duplicate):,} held-out samples, {' and '.join(descriptions)}. A model may have memorized a "
            "duplicate, so the bound could be false. Split the data once, with a seed, after removing duplicates and "
            "before any oversampling. If the inputs are discrete, and new data will repeat them as often, pass "
            "natural_repeats=True."
        )

    def _has_unhashed_ids(self) -> bool:
        """Return whether an unhashed scalar input has too many distinct values to be a label.

        The model may read it as an id, so natural repeats of the other inputs do not rule out duplicates.
        """
        columns = (
            np.concatenate(list(map(to_numpy, batch_values)))
            for batch_values in zip(*self._unhashed_scalars, strict=False)
        )
        return any(len(np.unique(column)) > _MAX_LABEL_COUNT for column in columns)

    def _build_term_matrix(self) -> np.ndarray:
        """Concatenate the recorded hash terms into one matrix, zero-padding the batches to a common width."""
        column_blocks = []
        for batch_terms in zip(*self._terms, strict=False):
            width = max(terms.shape[1] for terms in batch_terms)
            column_blocks.append(
                to_numpy(torch.cat([F.pad(terms, (0, width - terms.shape[1])) for terms in batch_terms]))
            )
        return np.hstack(column_blocks)[:_MAX_TERM_ROWS] if column_blocks else np.empty((0, 0), np.int64)


def flag_repeats(
    hashes: np.ndarray, training_hashes: IntegerMultiset, groups: np.ndarray | None
) -> np.ndarray:
    """Return a mask of the ``hashes`` that are in ``training_hashes``, or that first occur in another group or row."""
    _, first_indices, inverse_indices = np.unique(hashes, return_index=True, return_inverse=True)
    group_ids = np.arange(len(hashes)) if groups is None else groups
    return (training_hashes[hashes] > 0) | (group_ids != group_ids[first_indices[inverse_indices]])


def has_too_many_duplicates(is_duplicate: np.ndarray) -> bool:
    """Return whether the mask ``is_duplicate`` exceeds both the tolerated count and the tolerated fraction."""
    return bool(is_duplicate.sum() > max(_MAX_DUPLICATE_COUNT, _MAX_DUPLICATE_FRACTION * len(is_duplicate)))


def _are_partial_repeats_natural(
    hashes: np.ndarray, terms: np.ndarray, training_hashes: IntegerMultiset, has_text: bool
) -> bool:
    """Return whether chance may explain the repeats in ``hashes``. ``terms`` are the hash terms of some rows."""
    counts = IntegerMultiset.from_arrays(hashes) + training_hashes
    if _has_few_values(counts):
        return True
    if len(terms) < 2:  # The rows are too wide to be discrete.
        return False
    # One number repeats by rounding alone, and no other column can show otherwise.
    if np.count_nonzero((terms != terms[0]).any(0)) <= 1:
        return not has_text
    observed_rate = (counts[hashes] - 1).mean() / (len(counts.sorted_values) - 1)
    if _MAX_DEPENDENCE_FACTOR * _estimate_repeat_rate(terms) >= observed_rate:
        return True
    return _does_crossover_explain_repeats(terms, counts)


def _estimate_repeat_rate(terms: np.ndarray) -> float:
    """Estimate the probability that two independent rows are equal, from the pairs that differ in one column only.

    Each such pair would have been equal with the odds that two distinct rows agree in that column.
    """
    row_hashes, first_indices = np.unique(terms.sum(1), return_index=True)

    def compute_match_rate(values: np.ndarray) -> float:
        return float(IntegerMultiset.from_arrays(values)[values].mean() - 1) / max(len(values) - 1, 1)

    rates = [
        (compute_match_rate(row_hashes - column), compute_match_rate(column))
        for column in terms[first_indices].T
    ]
    return max(near_rate * column_rate / max(1 - column_rate, 1e-9) for near_rate, column_rate in rates)


def _has_few_values(counts: IntegerMultiset) -> bool:
    """Return whether ``counts`` has as few distinct values as one discrete variable."""
    return len(counts.get_unique_values()) <= min(
        _MAX_DISTINCT_VALUES, len(counts.sorted_values) / _MIN_REPEATS_PER_VALUE
    )


def _are_repeats_natural(hashes: np.ndarray, terms: np.ndarray, training_hashes: IntegerMultiset) -> bool:
    """Return whether chance explains the repeats in ``hashes``. ``terms`` are the hash terms of some of their rows."""
    held_out_counts = IntegerMultiset.from_arrays(hashes)
    combined_counts = held_out_counts + training_hashes
    if len(terms) < 2 or _is_resampled_from_training(held_out_counts, combined_counts):
        return False
    return _does_crossover_explain_repeats(terms, combined_counts)


def _does_crossover_explain_repeats(terms: np.ndarray, combined_counts: IntegerMultiset) -> bool:
    """Return whether rows that are recombined from ``terms`` occur in ``combined_counts`` as often as real rows."""
    left, right = np.random.RandomState(_SEED).randint(len(terms), size=(2, _PAIR_COUNT))
    differs = terms[left] != terms[right]
    varying_columns = np.flatnonzero(differs.any(0))
    is_one_hot = (
        all(len(np.unique(terms[:, column])) == 2 for column in varying_columns) and differs.sum(1).max() <= 2
    )
    if len(varying_columns) <= 1 or is_one_hot:
        return _has_few_values(combined_counts)
    cumulative_terms, cumulative_differences = terms.cumsum(1), differs.cumsum(1)
    crossover_points = varying_columns[:-1][:: -(-len(varying_columns) // _MAX_CROSSOVER_POINTS)]
    for crossover_point in crossover_points.tolist():
        is_usable_pair = (cumulative_differences[:, crossover_point] > 0) & (
            cumulative_differences[:, crossover_point] < cumulative_differences[:, -1]
        )
        if is_usable_pair.mean() > 0.1 and _crossover_rows_repeat(
            cumulative_terms[left[is_usable_pair]],
            cumulative_terms[right[is_usable_pair]],
            crossover_point,
            combined_counts,
            len(terms),
        ):
            return True
    return False


def _crossover_rows_repeat(
    first: np.ndarray, second: np.ndarray, crossover_point: int, hash_counts: IntegerMultiset, row_count: int
) -> bool:
    """Return whether synthetic rows occur in ``hash_counts`` about as often as real rows repeat.

    ``first`` and ``second`` are the cumulative hash terms of pairs of rows, drawn from ``row_count`` rows. Swapping the
    columns up to ``crossover_point`` within each pair gives the synthetic rows. The two rates agree if the columns on
    either side are independent and no row was duplicated.
    """
    real_hashes, hash_offsets = (
        np.concatenate([first[:, -1], second[:, -1]]),
        second[:, crossover_point] - first[:, crossover_point],
    )
    observed_rate, chance_rate = (
        (hash_counts[real_hashes] > 1).mean(),
        (hash_counts[real_hashes + np.concatenate([hash_offsets, -hash_offsets])] > 0).mean(),
    )
    pooled_rate = (observed_rate + chance_rate) / 2
    standard_error = math.sqrt(2 * pooled_rate * (1 - pooled_rate) / min(row_count, len(first)))
    return bool(chance_rate >= max(observed_rate - 3 * standard_error, observed_rate / 2))


def _is_resampled_from_training(held_out_counts: IntegerMultiset, combined_counts: IntegerMultiset) -> bool:
    """Return whether the held-out and training counts agree too closely for independent samples (chi-squared test).

    This detects rows taken from the training set even if every possible input occurs in both sets.
    """
    held_out_fraction, repeated_hashes = (
        len(held_out_counts.sorted_values) / len(combined_counts.sorted_values),
        combined_counts.get_unique_values(),
    )
    repeated_hashes = repeated_hashes[combined_counts[repeated_hashes] > 1]
    if held_out_fraction == 1 or not len(repeated_hashes):
        return False
    totals, variance = combined_counts[repeated_hashes], held_out_fraction * (1 - held_out_fraction)
    squared_residuals = (held_out_counts[repeated_hashes] - totals * held_out_fraction) ** 2 / (
        totals * variance
    )
    return bool(
        (squared_residuals - 1).sum() < -3.5 * math.sqrt((2 + (1 - 6 * variance) / (totals * variance)).sum())
    )
