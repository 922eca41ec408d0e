"""Collection of the columns that slice rules can use: input features, batch keys, or a user's data frame."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import Array, as_frame, select_columns, take_rows, to_numpy
from lightning_bounds.data._batches import Batch, Loader, get_batch_column
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._row_alignment import RowAligner, SplitMismatchError
from lightning_bounds.data._sources import IndexedBatch
from lightning_bounds.data._vectors import VectorBuffer

MAX_COLUMNS = 100
_MAX_CHECKSUM_ROWS = 2**14
#: Consecutive rows of the columns: a data frame, or a dict from column name to array.
RowBlock = Any


@dataclass(frozen=True)
class SliceColumns:
    """The column values of all held-out samples.

    Attributes:
        blocks: The rows of all ranks, in rank order.
        has_tabular_inputs: Whether the model's inputs are tabular, so that the columns equal or resemble them.
    """

    blocks: list[RowBlock]
    has_tabular_inputs: bool

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return one array for each column. Missing values are NaN for numbers, NaT for times, and otherwise None."""
        blocks = self.blocks
        if not blocks or isinstance(blocks[0], dict):
            chunks_by_name = {
                name: [block[name] for block in blocks] for name in (blocks[0] if blocks else ())
            }
            arrays = {
                _format_column_name(name): np.concatenate(chunks) for name, chunks in chunks_by_name.items()
            }
            return {
                name: _infer_dtype(array) if array.dtype == object else array
                for name, array in arrays.items()
            }
        frame = nw.concat([nw.from_native(block, eager_only=True) for block in blocks])
        return {
            _format_column_name(column.name): _series_to_numpy(column)
            for column in frame.iter_columns()
            if not column.dtype.is_nested()
        }


class ColumnSpec:
    """The parsed ``columns=`` argument: None, column ``names``, or a ``frame`` with a row for each held-out sample."""

    def __init__(self, columns: Sequence[str] | Array | None) -> None:
        self.frame = as_frame(columns)
        self.names: list[Any] | None = None
        if self.frame is None and columns is not None:
            is_sequence = isinstance(columns, Iterable) and not isinstance(columns, str | Mapping)
            self.names = list(columns) if is_sequence else [columns]
            if not all(isinstance(name, str | int) for name in self.names) or len(set(self.names)) < len(
                self.names
            ):
                raise LightningBoundsError(
                    "columns must be distinct names, or a data frame with a row for each held-out sample, "
                    f"but got a {type(columns).__name__}."
                )
        if (
            column_count := len(self.names or ()) if self.frame is None else len(self.frame.columns)
        ) > MAX_COLUMNS:
            raise LightningBoundsError(
                f"Slices take at most {MAX_COLUMNS} columns, but columns has {column_count:,}. Pass fewer."
            )
        self.row_aligner = RowAligner("columns", 0)
        if self.frame is not None:
            row_count, self.frame = len(self.frame), self.frame.to_native()
            block = take_rows(self.frame, np.arange(0, row_count, row_count // _MAX_CHECKSUM_ROWS + 1))
            self.row_aligner = RowAligner(
                "columns", row_count, SliceColumns([block], False).to_arrays().values()
            )

    def create_collector(self, loader: Loader, split: Hashable, ranks: RankGroup) -> "ColumnCollector":
        """Return a collector for the held-out ``loader`` of ``split``, such as validation or test.

        ``frame`` is ignored if it belongs to another split.
        """
        if self.frame is not None:
            with suppress(SplitMismatchError):
                return ColumnCollector(
                    None, ranks, self.frame, self.row_aligner.compute_entry_indices(loader, None, split)[0]
                )
        return ColumnCollector(self.names, ranks)


class ColumnCollector:
    """A collector of this rank's column values, batch by batch and without device synchronization.

    With ``frame``, it records only sample ids. ``frame_indices`` maps each id to its row in ``frame``.
    """

    def __init__(
        self,
        names: list[Any] | None,
        ranks: RankGroup,
        frame: Array = None,
        frame_indices: np.ndarray | None = None,
    ) -> None:
        self._names, self._ranks, self._frame, self._frame_indices = names, ranks, frame, frame_indices
        self.clear()

    def clear(self) -> None:
        self._blocks: list[RowBlock] = []
        self._ids, self._matrix = VectorBuffer(), VectorBuffer()
        self._matrix_names: list[Any] = []
        self._is_disabled, self._has_tabular_inputs = self._names == [], False

    def add_batch(
        self, indexed_batch: IndexedBatch, inputs: Batch, input_names: Sequence[Hashable] | None
    ) -> None:
        """Record the column values of a batch, or disable the collector if the batch has no usable columns.

        ``input_names`` are the column names of the data frame from which ``inputs`` was converted, if any.
        """
        self._has_tabular_inputs = _is_tabular(inputs) or as_frame(inputs) is not None
        if self._frame_indices is not None:
            return self._ids.add(indexed_batch.ids)
        if self._is_disabled:
            return
        frame, shape = as_frame(inputs), tuple(getattr(inputs, "shape", ()))
        available_names = frame.columns if frame is not None else input_names
        if (
            frame is not None
            and len(self._names or available_names or ()) <= MAX_COLUMNS
            and set(self._names or ()) <= set(frame.columns)
        ):
            selected_frame = select_columns(inputs, self._names)
            self._blocks.append(
                take_rows(selected_frame, np.arange(indexed_batch.size)[indexed_batch.selection])
            )
        elif self._names and available_names and set(self._names) <= set(available_names):
            self._add_matrix(
                inputs[indexed_batch.selection][
                    :, [list(available_names).index(name) for name in self._names]
                ],
                self._names,
            )
        elif self._names and (block := _extract_block_by_keys(indexed_batch, self._names)) is not None:
            self._blocks.append(block)
        elif self._names:
            if len(shape) != 2 or shape[1] != len(self._names) or frame is not None:
                raise LightningBoundsError(
                    f"columns={self._names} are neither keys or columns of the batch, nor one name for each column of "
                    f"its inputs, whose shape is {shape}. For other columns, pass a frame with a row for each sample."
                )
            self._add_matrix(
                inputs.toarray() if hasattr(inputs, "toarray") else inputs,
                self._names,
                indexed_batch.selection,
            )
        elif _is_tabular(inputs) and len(self._matrix_names) in (0, shape[1]):
            self._add_matrix(
                inputs,
                available_names if available_names and len(available_names) == shape[1] else range(shape[1]),
                indexed_batch.selection,
            )
        else:
            self.clear()
            self._is_disabled = True

    def gather_columns(self) -> SliceColumns:
        """Return the rows of all ranks in rank order, or no rows if the collector is disabled on any rank."""
        local_blocks = [
            {name: to_numpy(values) for name, values in block.items()} if isinstance(block, dict) else block
            for block in self._blocks
        ]
        if self._frame_indices is not None:
            local_blocks = [take_rows(self._frame, self._frame_indices[to_numpy(self._ids.to_tensor())])]
        elif self._matrix_names:
            local_blocks = [
                dict(
                    zip(
                        self._matrix_names,
                        to_numpy(self._matrix.to_tensor()).reshape(-1, len(self._matrix_names)).T,
                        strict=True,
                    )
                )
            ]
        blocks_by_rank, disabled_flags, tabular_flags = zip(
            *self._ranks.gather((local_blocks, self._is_disabled, self._has_tabular_inputs)), strict=True
        )
        return SliceColumns(
            [] if any(disabled_flags) else [block for rank_blocks in blocks_by_rank for block in rank_blocks],
            any(tabular_flags),
        )

    def _add_matrix(
        self, values: Array, names: Sequence[Hashable], selection: slice | np.ndarray = slice(None)
    ) -> None:
        """Record the ``selection`` of rows of the matrix ``values``, whose columns are ``names``."""
        if isinstance(values, np.ndarray) and values.dtype.kind not in "biuf":
            self._blocks.append(dict(zip(names, values[selection].T, strict=True)))
        else:
            self._matrix_names = list(names)
            self._matrix.add(values[selection].reshape(-1))


def _format_column_name(name: Hashable) -> str:
    """Return ``name`` as a string. An integer becomes ``x[i]``, so that a rule does not show it as a value."""
    return f"x[{name}]" if isinstance(name, int | np.integer) else str(name)


def _series_to_numpy(column: nw.Series[Any]) -> np.ndarray:
    """Convert ``column`` to an array of numbers, booleans, naive times or objects."""
    dtype = column.dtype
    if dtype.is_numeric():
        fits_integer_dtype = (
            dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128) and not column.null_count()
        )
        return (column if fits_integer_dtype or dtype == nw.Float32 else column.cast(nw.Float64)).to_numpy()
    if isinstance(dtype, nw.Datetime) and dtype.time_zone is not None:
        column = column.dt.replace_time_zone(None)
    values = column.to_numpy()
    if values.dtype.kind in "Mmb":
        return values
    return _infer_dtype(values.astype(object, copy=False), are_categories=dtype in (nw.Categorical, nw.Enum))


def _infer_dtype(values: np.ndarray, are_categories: bool = False) -> np.ndarray:
    """Convert an object array to floats, timedeltas or datetimes if all its non-missing entries have that type.

    Otherwise, or with ``are_categories``, return comparable objects: strings, numbers, and None for missing values.
    """
    entries = values.tolist()
    if set(map(type, entries)) <= {str, type(None)}:
        return values
    entries = [entry if type(entry) is str or not _is_missing(entry) else None for entry in entries]
    entry_types = set(map(type, entries)) - {type(None)}
    if entry_types and not are_categories and bool not in entry_types:
        if all(
            issubclass(entry_type, int | float | np.integer | np.floating | Decimal)
            for entry_type in entry_types
        ):
            return np.array(entries, float)
        if all(issubclass(entry_type, timedelta) for entry_type in entry_types):
            return np.array(entries, "m8[us]")
        if all(issubclass(entry_type, date) for entry_type in entry_types):
            naive_times = [
                entry.replace(tzinfo=None) if isinstance(entry, datetime) else entry for entry in entries
            ]
            return np.array(naive_times, "M8[us]")
    if unsupported_types := {
        entry_type
        for entry_type in entry_types
        if not issubclass(entry_type, str | int | float | np.number | np.bool_)
    }:
        entries = [str(entry) if type(entry) in unsupported_types else entry for entry in entries]
    return np.fromiter(entries, object, len(entries))


def _is_missing(value: object) -> bool:
    """Return whether ``value`` is NaN or NaT, which differ from themselves, or pandas' NA, which compares as NA."""
    differs = not hasattr(value, "__len__") and value != value
    return (
        differs is True
        or differs is np.True_
        or (differs is value and not isinstance(value, bool | np.bool_))
    )


def _extract_block_by_keys(indexed_batch: IndexedBatch, names: Sequence[Hashable]) -> RowBlock | None:
    """Return the batch's selected rows under the keys ``names``, or None if a key is missing."""
    block = {}
    for name in names:
        try:
            values = get_batch_column(indexed_batch.batch, str(name))
        except ValueError:
            return None
        values = values.clone() if isinstance(values, Tensor) else to_numpy(values)
        if np.prod(values.shape) != indexed_batch.size:
            raise LightningBoundsError(
                f"The column {name!r} needs one value for each sample, but has the shape {tuple(values.shape)}."
            )
        block[name] = values.reshape(-1)[indexed_batch.selection]
    return block


def _is_tabular(inputs: Batch) -> bool:
    """Return whether ``inputs`` is a dense matrix with at most ``MAX_COLUMNS`` columns.

    An integer tensor is excluded, because it usually holds token ids and not features.
    """
    is_dense = isinstance(inputs, np.ndarray) or (
        isinstance(inputs, Tensor) and inputs.is_floating_point() and not inputs.is_sparse
    )
    return is_dense and inputs.ndim == 2 and 0 < inputs.shape[1] <= MAX_COLUMNS
