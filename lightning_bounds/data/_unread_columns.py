"""Detection of the input columns that a model does not read, and of duplicates that differ only in those.

A *column* is a column of a table in the batch, or any other whole array in it. It is *unread* if the model's outputs
stay the same when it takes its values from other samples.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from lightning_bounds.data._arrays import Array, as_frame, is_array, take_columns, to_numpy, try_as_tensor
from lightning_bounds.data._batches import Batch, get_named_items, is_string_list, map_leaves
from lightning_bounds.data._duplicate_detection import HeldOutHashes, flag_repeats
from lightning_bounds.data._hashes import hash_labels, hash_samples, iter_hash_terms
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._vectors import IntegerMultiset, VectorBuffer

# A wider array is one column. Wide integer tensors are token sequences.
_MAX_TABLE_WIDTH, _MAX_INTEGER_TABLE_WIDTH = 512, 32
# The limits of the probe: calls of the model with changed values, and changed values for each column.
_MAX_PROBE_CALLS, _MAX_TRIALS, _SEED = 8, 128, 8
_TARGET_KEYS = ("labels", "label", "target", "targets", "y")
# Duplicates share their target. Repeats are natural if their targets differ at this fraction of the chance rate.
_MAX_RELATIVE_DISAGREEMENT = 0.1
_MAX_CATEGORY_WORDS = 3
# Inputs and targets are hashed with the same multipliers, so a plain sum would not distinguish them.
_TARGET_MULTIPLIER = 0x2545F4914F6CDD1D


@dataclass(frozen=True)
class ColumnFilter:
    """Removes unread columns. ``unread`` has, for each input array of a batch, a flag for each of its columns."""

    unread: tuple[tuple[bool, ...], ...]

    def select_read_columns(self, batch: Batch, sample_count: int) -> dict[int, Array] | None:
        """Return the input arrays of ``batch`` without the unread columns, or None if its layout is different."""
        arrays = _list_input_arrays(batch, sample_count)
        if list(map(_count_columns, arrays)) != list(map(len, self.unread)):
            return None
        return {
            index: _drop_columns(array, flags) if any(flags) else array
            for index, (array, flags) in enumerate(zip(arrays, self.unread, strict=True))
            if not all(flags)
        }


def has_several_columns(batch: Batch, sample_count: int) -> bool:
    """Return whether the inputs of ``batch`` have two or more columns."""
    return sum(map(_count_columns, _list_input_arrays(batch, sample_count))) > 1


def find_unread_columns(
    batch: Batch,
    sample_count: int,
    other_batch: tuple[Batch, int] | None,
    run_model: Callable[[Batch], np.ndarray],
) -> ColumnFilter | None:
    """Return the filter of the columns that ``run_model`` does not read, or None if it has no effect on the hashes.

    If the outputs never change, the filter removes every column.

    Args:
        batch: A batch of ``sample_count`` held-out samples, which is not modified.
        sample_count: The number of samples in ``batch``.
        other_batch: A training batch and its size. It supplies other values for columns that are constant in ``batch``.
        run_model: Returns a matrix with a row of outputs for each sample. It must be deterministic.
    """
    arrays = _list_input_arrays(batch, sample_count)
    widths = list(map(_count_columns, arrays))
    if sum(widths) < 2:
        return None
    pools = arrays
    if other_batch is not None:
        # The training batch may have another layout or other dtypes, and each library raises its own error then.
        with suppress(Exception):
            pools = [
                _concatenate(*pair) for pair in zip(arrays, _list_input_arrays(*other_batch), strict=True)
            ]
    codes = np.hstack(list(map(_encode_columns, pools)))
    rng, rows = np.random.RandomState(_SEED), np.arange(sample_count)

    def build_batch(sources: np.ndarray) -> Batch:
        parts = np.split(sources, np.cumsum(widths)[:-1], axis=1)
        return _replace_input_arrays(batch, sample_count, list(map(_gather_values, pools, parts)))

    unchanged_sources = np.repeat(rows[:, None], sum(widths), 1)
    is_candidate, trial_counts = (codes != codes[0]).any(0), np.zeros(sum(widths), int)
    if not is_candidate.any():
        return None
    baseline = run_model(build_batch(unchanged_sources))
    for _ in range(
        max(_MAX_PROBE_CALLS, min(4 * _MAX_PROBE_CALLS, math.ceil(2 * sum(widths) / sample_count)))
    ):
        pending = np.flatnonzero(is_candidate & (trial_counts < _MAX_TRIALS))
        if not len(pending):
            break
        # Each sample tests one column, so one call tests as many columns as there are samples.
        columns = rng.permutation(
            np.resize(pending[np.argsort(trial_counts[pending], kind="stable")], sample_count)
        )
        differs = codes[:, columns] != codes[rows, columns]
        sources = unchanged_sources.copy()
        sources[rows, columns] = (differs * (1 + rng.rand(*differs.shape))).argmax(0)
        outputs = run_model(build_batch(sources))
        is_changed = ((outputs != baseline) & ~(np.isnan(outputs) & np.isnan(baseline))).any(1)
        is_candidate[columns[is_changed]] = False
        np.add.at(trial_counts, columns, 1)
    is_unread = is_candidate & (trial_counts > 0)
    if np.array_equal(is_unread, trial_counts > 0):
        return ColumnFilter(tuple((True,) * width for width in widths))
    if not is_unread.any():
        return None
    # The hashes of whole samples already omit some columns, such as a row index next to an image.
    shifted_sources = np.where(is_unread, len(codes) - 1 - unchanged_sources, unchanged_sources)
    hashes, shifted_hashes = (
        hash_samples(build_batch(sources), sample_count) for sources in (unchanged_sources, shifted_sources)
    )
    if hashes is None or shifted_hashes is None or torch.equal(hashes, shifted_hashes):
        return None
    return ColumnFilter(tuple(tuple(flags.tolist()) for flags in np.split(is_unread, np.cumsum(widths)[:-1])))


class ReadColumnHashes:
    """The hashes of the columns that ``column_filter`` keeps, and of the targets, for the samples of one set."""

    def __init__(self, column_filter: ColumnFilter) -> None:
        self.column_filter = column_filter
        self._content, self._inputs, self._targets = HeldOutHashes(), VectorBuffer(), VectorBuffer()
        self._is_complete, self._has_text = True, False

    def add_batch(self, batch: Batch, sample_count: int, selection: slice | np.ndarray) -> None:
        """Record the samples of ``batch`` that ``selection`` indexes."""
        columns = self.column_filter.select_read_columns(batch, sample_count)
        hashes = self._content.add_batch(columns, sample_count, selection) if columns else None
        if columns is None or hashes is None:
            self._is_complete = False
            return
        if not len(self._inputs):
            self._has_text = any(map(_has_text, columns.values()))
        target_terms = [terms.sum(1) for terms in iter_hash_terms({0: _get_target(batch)}, sample_count)]
        self._inputs.add(hashes[selection])
        self._targets.add((target_terms[0] if target_terms else torch.zeros_like(hashes))[selection])

    def gather_counts(self, ranks: RankGroup) -> tuple[IntegerMultiset, IntegerMultiset]:
        """Return the hashes of all ranks' inputs, and those of their inputs and targets together."""
        inputs, samples = self._gather_hashes(ranks)
        return IntegerMultiset.from_arrays(inputs), IntegerMultiset.from_arrays(samples)

    def find_duplicates(
        self,
        training_counts: tuple[IntegerMultiset, IntegerMultiset],
        groups: np.ndarray | None,
        ranks: RankGroup,
    ) -> np.ndarray | None:
        """Return a mask of the held-out samples whose read columns and target repeat, or None if that is natural.

        A model may read so few columns that independent samples agree in them. Such repeats are natural if their
        targets differ, or if chance explains them. ``training_counts`` is from :meth:`gather_counts`.
        """
        if not all(ranks.gather(self._is_complete)):
            return None
        inputs, samples = self._gather_hashes(ranks)
        repeats_inputs, is_duplicate = (
            flag_repeats(hashes, counts, groups)
            for hashes, counts in zip((inputs, samples), training_counts, strict=True)
        )
        if not is_duplicate.any():
            return None
        # Compare pairs of samples, because a frequent input has an equal target somewhere by chance.
        input_pairs, sample_pairs = (
            counts[hashes] + IntegerMultiset.from_arrays(hashes)[hashes] - 1
            for hashes, counts in zip((inputs, samples), training_counts, strict=True)
        )
        disagreement = 1 - (sample_pairs[repeats_inputs] / input_pairs[repeats_inputs]).mean()
        targets = samples - inputs
        chance_disagreement = 1 - IntegerMultiset.from_arrays(targets)[targets[repeats_inputs]].mean() / len(
            targets
        )
        if disagreement > _MAX_RELATIVE_DISAGREEMENT * chance_disagreement:
            return None
        has_text = any(ranks.gather(self._has_text))
        is_natural = self._content.are_partial_repeats_natural(training_counts[0], has_text, ranks)
        return None if is_natural else is_duplicate

    def _gather_hashes(self, ranks: RankGroup) -> tuple[np.ndarray, np.ndarray]:
        inputs = self._inputs.gather_values(ranks)
        return inputs, inputs + self._targets.gather_values(ranks) * _TARGET_MULTIPLIER


def _get_target(batch: Batch) -> Batch:
    """Return the second item of a tuple or list, or the item with a conventional key, or None."""
    if isinstance(batch, tuple | list):
        return batch[1] if len(batch) > 1 else None
    named_items = get_named_items(batch)
    return next((named_items[key] for key in _TARGET_KEYS if key in named_items), None)


def _map_input_arrays(batch: Batch, sample_count: int, function: Callable[[Array], Array]) -> Batch:
    """Return ``batch`` with ``function`` applied to each dense input that has one row for each sample."""
    target = _get_target(batch)
    # An autoencoder's target is its input.
    target = None if isinstance(batch, tuple | list) and target is batch[0] else target

    def is_leaf(item: Batch) -> bool:
        return item is target or is_array(item) or is_string_list(item, sample_count)

    def map_leaf(item: Batch) -> Batch:
        is_dense = isinstance(item, np.ndarray) or getattr(item, "layout", None) == torch.strided
        has_rows = (is_dense and item.shape[:1] == (sample_count,)) or as_frame(item) is not None
        return function(item) if item is not target and (has_rows or isinstance(item, list | tuple)) else item

    return map_leaves(batch, map_leaf, is_leaf)


def _list_input_arrays(batch: Batch, sample_count: int) -> list[Array]:
    arrays: list[Array] = []
    _map_input_arrays(batch, sample_count, arrays.append)
    return arrays


def _replace_input_arrays(batch: Batch, sample_count: int, arrays: Iterable[Array]) -> Batch:
    replacements = iter(arrays)
    return _map_input_arrays(batch, sample_count, lambda _: next(replacements))


def _is_table(array: Array) -> bool:
    if as_frame(array) is not None:
        return True
    has_integers = isinstance(array, Tensor) and not array.is_floating_point()
    max_width = _MAX_INTEGER_TABLE_WIDTH if has_integers else _MAX_TABLE_WIDTH
    return getattr(array, "ndim", 1) == 2 and 0 < array.shape[1] <= max_width


def _count_columns(array: Array) -> int:
    return array.shape[1] if _is_table(array) else 1


def _drop_columns(table: Array, flags: tuple[bool, ...]) -> Array:
    """Return ``table`` without the flagged columns. A tensor is sliced, since indices would synchronize its device."""
    indices = [index for index, is_dropped in enumerate(flags) if not is_dropped]
    if isinstance(table, Tensor) and not table.is_cpu:
        return torch.stack([table[:, index] for index in indices], 1)
    return take_columns(table, indices)


def _concatenate(first: Array, second: Array) -> Array:
    """Return the rows of ``first`` and then those of ``second``, in the container and the dtypes of ``first``."""
    if (frame := as_frame(first)) is not None:
        rows = nw.concat([frame, nw.from_native(second)])
        if rows.schema != frame.schema:
            raise TypeError(f"Expected the schema {frame.schema}, but got {rows.schema}.")
        return rows.to_native()
    if isinstance(first, Tensor):
        return torch.cat([first, second.to(first.dtype)])
    return (
        np.concatenate([first, second], dtype=first.dtype)
        if isinstance(first, np.ndarray)
        else first + second
    )


def _encode_columns(array: Array) -> np.ndarray:
    """Return an integer matrix with a column for each column of ``array``, in which equal values are equal."""
    if (frame := as_frame(array)) is not None:
        return np.stack(
            [to_numpy(hash_labels(to_numpy(column.to_native()))) for column in frame.iter_columns()], 1
        )
    if _is_table(array):
        return to_numpy(hash_labels(array)).reshape(array.shape)
    hashes = hash_samples({0: array}, len(array))
    return np.zeros((len(array), 1), np.int64) if hashes is None else to_numpy(hashes)[:, None]


def _gather_values(pool: Array, sources: np.ndarray) -> Array:
    """Return a new array whose value at (row, column) is that of ``pool`` at (``sources[row, column]``, column)."""
    if hasattr(pool, "iloc"):
        table = pool.iloc[: len(sources)].copy()
        for index, rows in enumerate(sources.T):
            table.isetitem(index, pool.iloc[rows, index].set_axis(table.index))
        return table
    if (frame := as_frame(pool)) is not None:
        columns = [column[rows] for column, rows in zip(frame.iter_columns(), sources.T, strict=True)]
        return frame.head(len(sources)).with_columns(columns).to_native()
    if isinstance(pool, list | tuple):
        return type(pool)(pool[row] for row in sources[:, 0])
    return pool[sources, np.arange(pool.shape[1])] if _is_table(pool) else pool[sources[:, 0]]


def _has_text(array: Array) -> bool:
    """Return whether ``array`` has a string that is too long to be a category."""
    values = np.asarray(to_numpy(array), object).flat if try_as_tensor(array) is None else ()
    return any(isinstance(value, str) and len(value.split()) > _MAX_CATEGORY_WORDS for value in values)
