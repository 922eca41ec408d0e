"""The data passed to `select_model`, and the mapping from its columns to the variables of a space."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np

from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds.data._arrays import (
    Array,
    as_float64,
    as_frame,
    as_indexable,
    get_row_count,
    take_columns,
    take_rows,
    to_numpy,
)
from lightning_bounds.data._batches import Batch
from lightning_bounds.scoring._estimator_scores import to_dense_array
from lightning_bounds.selection.spaces import Partitions, Subsets
from lightning_bounds.selection.spaces._variables import Variable

_VALUES_PER_BATCH = 2**17


@dataclass(frozen=True, eq=False)
class SelectionDataset:
    """The inputs `X` and optional targets `y` in the user's container types, and the sample weights as an array."""

    X: Array
    y: Array
    weights: np.ndarray | None

    @classmethod
    def from_arrays(cls, X: Array, y: Array, sample_weight: Array) -> "SelectionDataset":
        """Validate that the arguments are indexable by row and equally long, and build the dataset."""
        X, y = _as_row_indexable("X", X), None if y is None else _as_row_indexable("y", y)
        if y is not None and get_row_count(y) != get_row_count(X):
            raise LightningBoundsError(
                f"`X` has {get_row_count(X)} rows and `y` has {get_row_count(y)}, "
                "but both need one row for each sample."
            )
        if not get_row_count(X):
            raise LightningBoundsError("The data has no rows.")
        return cls(
            _convert_numeric_list(X),
            _convert_object_targets(y),
            None if sample_weight is None else _parse_sample_weight(sample_weight, get_row_count(X)),
        )

    def __len__(self) -> int:
        return get_row_count(self.X)

    def get_inputs(self, rows: np.ndarray) -> Array:
        """Return `rows` of `X` in the user's container type."""
        return _index_rows(self.X, rows)

    def get_raw_targets(self, rows: np.ndarray) -> Array:
        """Return `rows` of `y` in the user's container type."""
        return _index_rows(self.y, rows)

    def get_targets(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the targets of `rows`, or of all rows, as a dense array."""
        return to_dense_array(as_indexable(self.y if rows is None else self.get_raw_targets(rows)))

    def read_batches(self) -> Iterator[tuple[Batch, int]]:
        """Yield all rows in batches of bounded size, as `([inputs, targets], row count)`. Without `y`, omit targets."""
        X = as_indexable(self.X)
        width = X.nnz // len(self) if hasattr(X, "nnz") else math.prod(X.shape[1:])
        batch_size = _VALUES_PER_BATCH // max(width, 1) + 1
        for start in range(0, len(self), batch_size):
            rows = np.arange(start, min(start + batch_size, len(self)))
            inputs = take_rows(X, rows)
            yield [inputs] if self.y is None else [inputs, self.get_targets(rows)], len(rows)

    def get_weights(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the sample weights of `rows`, or None if the data is unweighted."""
        return None if self.weights is None else self.weights[rows]

    def sum_weights(self, rows: np.ndarray) -> float:
        """Return the sum of the sample weights of `rows`, or their count if the data is unweighted."""
        return len(rows) if self.weights is None else self.weights[rows].sum()

    def check_targets(self) -> None:
        """Raise if `y` is None or has a missing value, since a loss needs a target for every row."""
        if self.y is None:
            raise LightningBoundsError("A loss needs the targets: pass `y`, or a score= that needs none.")
        check_no_missing_values("y", self.y)


class ColumnSelector:
    """A selector of the columns of `X` that are the variables of a space, for both fitting and prediction.

    Named variables are looked up in a data frame. An array is assumed to have the columns of the training frame if it
    has the same width, and otherwise to be in the space's order.

    Attributes:
        variable_count: The number of variables.
        names: Their names, or None if neither the space nor the data has any.
        frame_columns: All columns of the training data, or None if it was not a data frame.
    """

    def __init__(self, space: Subsets | Partitions, X: Array) -> None:
        self.variable_count = len(space.variables)
        self.names: list[Variable] | None = list(space.variables)
        self.frame_columns = get_column_names(X)
        if self.names == list(range(self.variable_count)):
            self.names = self.frame_columns

    def select_columns(self, X: Array) -> Array:
        """Return `X` with one column for each variable, in the space's order. Raise if its columns do not match."""
        original_inputs, X = X, as_indexable(X)
        # NumPy converts the numbers in a list to strings if the list also holds strings.
        if isinstance(original_inputs, list | tuple) and X.dtype.kind == "U":
            X = np.array(original_inputs, object)
        columns = get_column_names(X)
        if columns is None and self.frame_columns and X.shape[1:] == (len(self.frame_columns),):
            columns = self.frame_columns
        if self.names is not None and columns not in (None, self.names):
            index_by_name = {name: index for index, name in enumerate(columns or ())}
            if missing := [name for name in self.names if name not in index_by_name]:
                raise LightningBoundsError(f"`X` lacks the columns {missing}; it has {columns}.")
            X = take_columns(X, [index_by_name[name] for name in self.names])
        if len(X.shape) == 1 and self.variable_count == 1:
            X = to_numpy(X)[:, None]
        if tuple(X.shape[1:]) != (self.variable_count,):
            raise LightningBoundsError(
                f"The space has {self.variable_count} variables, so `X` needs the shape (rows, {self.variable_count}), "
                f"but it has {tuple(X.shape)}."
            )
        return X


def get_column_names(X: Array) -> list[Variable] | None:
    """Return the column names of `X` if it is a data frame of any library, and None otherwise."""
    frame = as_frame(X)
    return None if frame is None else list(frame.columns)


def check_no_missing_values(name: str, values: Array, rows: np.ndarray | None = None) -> None:
    """Raise if `values` has a missing or infinite value, and report its row and column.

    `name` is the argument named in the message. `rows` maps the rows of `values` to the indices to report.
    """
    if hasattr(values, "tocoo"):
        entries = values.tocoo()
        values, rows = entries.data, entries.row
    values = to_numpy(as_indexable(values))
    if values.dtype.kind not in "fO":
        return
    is_invalid = (
        ~np.isfinite(values) if values.dtype.kind == "f" else np.vectorize(_is_missing, otypes=[bool])(values)
    )
    if is_invalid.any():
        row, *column = np.argwhere(is_invalid)[0]
        location = f"row {row if rows is None else rows[row]}" + (f", column {column[0]}" if column else "")
        raise LightningBoundsError(
            f"`{name}` has a NaN, missing or infinite value in {location}. Drop or fill such values."
        )


def _is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN or pandas' NA."""
    # NaN is not equal to itself, and a comparison with pandas' NA returns NA.
    equals_itself = isinstance(value, np.ndarray) or value == value
    return value is None or not (isinstance(equals_itself, (bool, np.bool_)) and equals_itself)


def _as_row_indexable(name: str, values: Array) -> Array:
    """Return `values` in a container that is indexable by row, or raise `TypeError` for the argument `name`."""
    if hasattr(values, "tocsr"):
        return values.tocsr()
    if not hasattr(values, "__getitem__") and hasattr(values, "__array__"):
        return np.asarray(values)
    has_rows = (
        hasattr(values, "__len__") and hasattr(values, "__getitem__") and getattr(values, "ndim", 1) > 0
    )
    if not has_rows or (isinstance(values, str | Mapping) and not hasattr(values, "shape")):
        raise ArgumentTypeError(
            f"`{name}` must be an array, a tensor, a data frame, a sparse matrix or a list, with a row for each "
            f"sample, but it is a {type(values).__name__}."
        )
    return values


def _index_rows(values: Array, rows: np.ndarray) -> Array:
    """Return `rows` of `values`, which is array-like or a plain sequence."""
    return take_rows(values, rows) if hasattr(values, "shape") else [values[row] for row in rows.tolist()]


def _convert_numeric_list(X: Array) -> Array:
    """Return a list of numbers, or of numeric rows, as an array, and any other `X` unchanged."""
    if isinstance(X, list | tuple) and isinstance(X[0], Real | list | tuple):
        array = as_indexable(X)
        return array if array.dtype.kind in "biuf" else X
    return X


def _convert_object_targets(y: Array) -> Array:
    """Return a list, or an object array of only numbers or only strings, as a typed array, and other `y` unchanged.

    Classifiers reject numbers of dtype `object`, and are slow to sort strings of that dtype.
    """
    if y is None or hasattr(y, "tocsr") or str(getattr(y, "dtype", "")) == "category":
        return y
    values = to_numpy(as_indexable(y))
    if values.dtype != object:
        return values if isinstance(y, list | tuple) else y
    value_types = set(map(type, values.flat))
    is_homogeneous = any(
        all(issubclass(value_type, base_type) for value_type in value_types)
        for base_type in (str, Real | np.bool_)
    )
    return np.array(values.tolist()) if is_homogeneous else y


def _parse_sample_weight(sample_weight: Array, num_rows: int) -> np.ndarray:
    """Validate `sample_weight` as one finite, non-negative number per row, and return it as a float64 vector."""
    weights = as_float64("sample_weight", sample_weight, "cpu").numpy()
    if weights.shape not in ((num_rows,), (num_rows, 1)):
        raise LightningBoundsError(
            f"`sample_weight` needs one number for each of the {num_rows} rows, but has shape {weights.shape}."
        )
    check_no_missing_values("sample_weight", weights)
    if weights.min() < 0:
        raise LightningBoundsError(
            f"`sample_weight` cannot be negative, but row {weights.argmin()} has {weights.min():g}."
        )
    return weights.ravel()
