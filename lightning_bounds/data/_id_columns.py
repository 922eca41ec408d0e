"""Detection of ID columns. A column that only identifies its row would hide every duplicate."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

from lightning_bounds.data._arrays import Array, as_frame, is_array, take_columns, to_numpy
from lightning_bounds.data._batches import Batch, get_first_item

# Longer text is content, such as a review, and not an ID or a name.
_MAX_ID_WORDS = 3


class IdColumnFinder:
    """Finds, over a stream of batches, the input columns whose values are IDs that never repeat."""

    def __init__(self) -> None:
        self._column_count: int | None = None
        self._values_by_column: dict[int, set[Any]] = {}

    def add_batch(self, batch: Batch) -> None:
        """Rule out the columns in which ``batch`` repeats a value, or has a value that is not an ID."""
        inputs = get_first_item(batch)
        column_count = _count_columns(inputs)
        if self._column_count is None:
            self._column_count = column_count
            self._values_by_column = {index: set() for index in range(column_count)}
        if column_count != self._column_count:
            self._values_by_column.clear()
        for index, earlier_values in list(self._values_by_column.items()):
            if not _add_unique_ids(earlier_values, _read_column(inputs, index)):
                del self._values_by_column[index]

    def get_indices(self) -> list[int]:
        """Return the indices of the ID columns, or none if no other column would remain."""
        indices = list(self._values_by_column)
        return [] if len(indices) == self._column_count else indices


def find_id_column_names(held_out: Array, training: Array | None) -> list[str]:
    """Return the ID columns of the data frame ``held_out`` that share no value with the frame ``training``."""
    frame, training_frame = as_frame(held_out), as_frame(training)
    if frame is None:
        return []
    finder = IdColumnFinder()
    finder.add_batch(held_out)
    return [
        name
        for name in (frame.columns[index] for index in finder.get_indices())
        if training_frame is None
        or name not in training_frame.columns
        or set(frame.get_column(name).to_list()).isdisjoint(training_frame.get_column(name).to_list())
    ]


def drop_columns(batch: Batch, indices: list[int]) -> Batch:
    """Return ``batch`` without the input columns at ``indices``."""
    if not indices:
        return batch
    inputs = get_first_item(batch)
    inputs = take_columns(inputs, sorted(set(range(_count_columns(inputs))).difference(indices)))
    return [inputs, *batch[1:]] if isinstance(batch, tuple | list) else inputs


def drop_named_columns(batch: Batch, names: list[str]) -> Batch:
    """Return ``batch`` without the columns ``names``, if its inputs are a data frame."""
    if not names or (frame := as_frame(get_first_item(batch))) is None:
        return batch
    return drop_columns(batch, [index for index, name in enumerate(frame.columns) if name in names])


def _count_columns(inputs: Batch) -> int:
    """Return the width of a dense table, and 0 for any other input."""
    is_dense = is_array(inputs) and not hasattr(inputs, "nnz") and not getattr(inputs, "is_sparse", False)
    shape: tuple[int, ...] = getattr(inputs, "shape", ()) if is_dense else ()
    return shape[1] if len(shape) == 2 else 0


def _read_column(inputs: Array, index: int) -> Iterable[Any]:
    return to_numpy(take_columns(inputs, [index])).flat


def _add_unique_ids(ids: set[Any], values: Iterable[Any]) -> bool:
    """Add ``values`` to ``ids``. Return False at the first value that repeats or is not an ID."""
    for value in values:
        if not _is_id(value) or value in ids:
            return False
        ids.add(value)
    return True


def _is_id(value: object) -> bool:
    if isinstance(value, str):
        return len(value.split()) <= _MAX_ID_WORDS
    return isinstance(value, Real) and float(value).is_integer()
