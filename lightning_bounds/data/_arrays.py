"""Conversions between tensors, NumPy arrays, data frames and sparse matrices."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError

#: A tensor, a numpy array, a data frame, a sparse matrix or a list, with one row for each sample.
type Array = Any

_NON_FRAME_TYPES = (Tensor, np.ndarray, list, tuple, dict)


def as_frame(values: object) -> nw.DataFrame[Any] | None:
    """Return a narwhals view of ``values`` if it is a data frame of any library, and otherwise None."""
    view = None if isinstance(values, _NON_FRAME_TYPES) else nw.from_native(values, pass_through=True)
    return view if isinstance(view, nw.DataFrame) else None


def is_array(values: object) -> bool:
    """Return whether ``values`` is a tensor, a NumPy-compatible array, a sparse matrix or a data frame."""
    return hasattr(values, "__array__") or hasattr(values, "tocsr") or as_frame(values) is not None


def get_row_count(values: Array) -> int:
    """Return the number of rows of ``values``. Unlike ``len``, this accepts sparse matrices."""
    return values.shape[0] if hasattr(values, "tocsr") else len(values)


def to_plain_tensor(values: Tensor) -> Tensor:
    """Detach ``values``, and drop a subclass such as MONAI's ``MetaTensor``, which redefines tensor methods."""
    # A subclass with its own dispatch, such as DTensor, has no values without it.
    is_view = type(values) is not Tensor and type(values).__torch_dispatch__ is Tensor.__torch_dispatch__
    return (values.as_subclass(Tensor) if is_view else values).detach()


def to_numpy(values: Array) -> np.ndarray:
    """Convert ``values`` to a NumPy array, without a copy if possible. A missing number becomes NaN."""
    if isinstance(values, Tensor):
        values = to_plain_tensor(values).cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    frame = as_frame(values)
    array = np.asarray(values) if frame is None or hasattr(values, "iloc") else frame.to_numpy()
    if array.dtype != object or isinstance(values, _NON_FRAME_TYPES):
        return array
    # Frames that mix booleans with numbers, and nullable columns, convert to the object dtype.
    view = nw.from_native(values, pass_through=True, allow_series=True)
    columns = [view] if isinstance(view, nw.Series) else [] if frame is None else list(frame.iter_columns())
    if not columns or not all(column.dtype.is_numeric() or column.dtype == nw.Boolean for column in columns):
        return array
    return np.stack([column.cast(nw.Float64).to_numpy() for column in columns], axis=1).reshape(array.shape)


def as_tensor(values: Array) -> Tensor:
    """Convert ``values`` to a tensor, without a copy if possible. Raise if they are not numeric."""
    if isinstance(values, Tensor):
        return to_plain_tensor(values)
    array = values.toarray() if hasattr(values, "tocsr") else to_numpy(values)
    if array.dtype.kind not in "biuf":
        raise LightningBoundsError(
            f"Expected numbers, but got an array of {array.dtype}. Encode it as numbers first."
        )
    # torch supports neither non-native byte order nor long doubles.
    array = array.astype(np.float64 if array.itemsize > 8 else array.dtype.newbyteorder("="), copy=False)
    is_shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if is_shareable else array.copy())


def try_as_tensor(values: object) -> Tensor | None:
    """Convert a dense numeric array to a tensor. Return None for any other value."""
    if isinstance(values, Tensor):
        return to_plain_tensor(values)
    array = to_numpy(values) if is_array(values) and not hasattr(values, "tocsr") else np.array(None)
    return as_tensor(array) if array.dtype.kind in "biuf" else None


def select_numeric_values(values: object) -> Tensor | None:
    """Return a dense real array, or the numeric columns of a data frame, as a tensor. Return None for other values."""
    if (frame := as_frame(values)) is not None:
        indices = [
            index
            for index, dtype in enumerate(frame.schema.dtypes())
            if dtype.is_numeric() or dtype == nw.Boolean
        ]
        if not indices:
            return None
        values = values if len(indices) == frame.shape[1] else take_columns(values, indices)
    tensor = try_as_tensor(values)
    if tensor is None or tensor.layout != torch.strided or tensor.is_nested or tensor.is_complex():
        return None
    return tensor


def get_float64_device(device: torch.device | str) -> torch.device:
    """Return ``device``, or the CPU if it is Apple's MPS, which has no float64."""
    device = torch.device(device)
    return torch.device("cpu") if device.type == "mps" else device


def as_float64(name: str, values: Array, device: torch.device | str) -> Tensor:
    """Convert ``values`` to a float64 tensor on ``device``. ``name`` is the argument's name, for errors."""
    if isinstance(values, Tensor):
        return to_plain_tensor(values).to(device).double()  # In one call, MPS may convert before it moves.
    if hasattr(values, "tocsr"):
        values = values.toarray()
    try:
        values = to_numpy(values)
        if np.iscomplexobj(values):
            raise LightningBoundsError("it is complex")
        return torch.from_numpy(np.require(values, np.float64, ["C", "W"])).to(device)
    except (TypeError, ValueError) as error:
        raise LightningBoundsError(
            f"`{name}` must hold real numbers ({error}). Encode text columns first."
        ) from error


def as_indexable(values: Array) -> Array:
    """Return ``values`` in a container that :func:`take_rows` can index."""
    if hasattr(values, "tocsr"):
        return values.tocsr()
    if isinstance(values, Tensor) or hasattr(values, "iloc") or as_frame(values) is not None:
        return values
    # A NumPy string dtype would pad every string to the length of the longest.
    is_text = isinstance(values, list | tuple) and isinstance(next(iter(values), 0), str)
    try:
        return np.asarray(values, object if is_text else None)
    except ValueError:  # Rows of different lengths, such as lists of tokens.
        return np.fromiter(values, dtype=object)


def take_rows(values: Array, rows: np.ndarray) -> Array:
    """Return the rows of ``values`` at the positions ``rows``, ignoring the index of a data frame."""
    if hasattr(values, "iloc"):
        return values.iloc[rows]
    frame = as_frame(values)
    return values[rows] if frame is None else frame[rows].to_native()


def take_columns(X: Array, indices: list[int] | np.ndarray) -> Array:
    """Return the columns of ``X`` at ``indices``, in the same container type."""
    frame = as_frame(X)
    return X[:, indices] if frame is None else frame[:, indices].to_native()


def get_column_names(inputs: Array) -> list[str] | None:
    """Return the column names of ``inputs``, or None if it is not a data frame."""
    frame = as_frame(inputs)
    return None if frame is None else frame.columns


def select_columns(inputs: Array, names: list[str] | None) -> Array:
    """Return the columns ``names`` of a data frame, in that order, or raise if one is missing.

    ``inputs`` is returned unchanged if it is not a data frame, or if ``names`` is None.
    """
    frame = as_frame(inputs)
    if names is None or frame is None or frame.columns == names:
        return inputs
    if missing_names := [name for name in names if name not in frame.columns]:
        raise LightningBoundsError(f"The frame lacks the columns {missing_names}. It has {frame.columns}.")
    return frame[:, [frame.columns.index(name) for name in names]].to_native()
