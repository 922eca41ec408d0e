"""Selection and replacement of the model's inputs within a batch, for perturbations and randomized smoothing."""

from collections.abc import Callable

import narwhals.stable.v2 as nw
import numpy as np
from torch import Size, Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import Array, as_frame, is_array, to_numpy, try_as_tensor
from lightning_bounds.data._batches import (
    LABEL_KEYS,
    Batch,
    clone_batch,
    get_first_item,
    get_named_items,
    iter_arrays,
    map_leaves,
    restore_subclass,
)

#: Returns the inputs of a batch, given its number of samples.
InputGetter = Callable[[Batch, int], Batch]

_INPUT_KEYS = ("image", "images", "pixel_values", "input_ids", "input_values", "input", "inputs", "text", "x")
_INPUTS_HINT = (
    "Pass inputs=(batch -> the item of the batch to perturb), such as lambda batch: batch['image']."
)


def infer_inputs(batch: Batch, sample_count: int | None = None) -> Batch:
    """Return the item of ``batch`` that holds the model's inputs.

    It is the first item or, among named items, the one with a usual name, or else the only array with several values
    per sample. A list of ``sample_count`` entries is not a container, but a list of samples.

    Raises:
        LightningBoundsError: If another item is as likely to hold the inputs.
    """
    inputs = batch if get_named_items(batch) else get_first_item(batch)
    if is_array(inputs) or is_sample_list(inputs, sample_count):
        if getattr(inputs, "ndim", 2) > 1 or try_as_tensor(inputs) is None or not _list_matrices(batch):
            return inputs
        raise LightningBoundsError(
            f"The batch's first item has one number per sample, so it may be an index or a label. {_INPUTS_HINT}"
        )
    named_items = {key: item for key, item in get_named_items(inputs).items() if key not in LABEL_KEYS}
    arrays = _list_matrices(list(named_items.values()) or inputs)
    candidates = [named_items[key] for key in _INPUT_KEYS if key in named_items] or arrays
    float_shapes = [
        array.shape for array in map(try_as_tensor, arrays) if array is not None and array.is_floating_point()
    ]
    if len(candidates) != 1 or float_shapes.count(getattr(candidates[0], "shape", Size())) > 1:
        raise LightningBoundsError(
            f"Cannot infer which of the batch's {list(named_items) or 'items'} to perturb. {_INPUTS_HINT}"
        )
    return candidates[0]


def is_sample_list(item: Batch, sample_count: int | None) -> bool:
    """Return whether ``item`` is a list or tuple with an entry for each sample, such as texts or images."""
    return type(item) in (list, tuple) and len(item) == sample_count


def replace_inputs(
    batch: Batch, get_inputs: Callable[[Batch], Batch], function: Callable[[Batch], Batch]
) -> Batch:
    """Return a copy of ``batch`` in which ``function`` has been applied to ``get_inputs(batch)``.

    Raises:
        LightningBoundsError: If those inputs are neither an item of ``batch`` nor a view of one of its tensors.
    """
    inputs, matches = get_inputs(batch), list[Batch]()
    map_leaves(batch, matches.append, lambda leaf: leaf is inputs)
    if matches:
        result = function(inputs)
        return map_leaves(batch, lambda leaf: result, lambda leaf: leaf is inputs)
    view = get_inputs(batch := clone_batch(batch))
    addresses = {item.untyped_storage().data_ptr() for item in iter_arrays(batch) if isinstance(item, Tensor)}
    if not isinstance(view, Tensor) or view.untyped_storage().data_ptr() not in addresses:
        raise LightningBoundsError(
            f"inputs= returned a new array, whose perturbation would not reach the model. {_INPUTS_HINT}"
        )
    view.copy_(function(view))
    return batch


def convert_like(values: Tensor, template: Array) -> Array:
    """Return ``values`` in the container type of ``template``: a tensor of its subclass, a data frame or an array.

    A frame's columns that have not changed keep their dtypes.
    """
    if isinstance(template, Tensor):
        return restore_subclass(values, template)
    if (frame := as_frame(template)) is None:
        return to_numpy(values)
    columns = [
        nw.new_series(name, new, backend=frame.implementation)
        for name, new, old in zip(frame.columns, to_numpy(values).T, to_numpy(template).T, strict=True)
        if not np.array_equal(new, old, equal_nan=True)
    ]
    return frame.with_columns(*columns).to_native()


def _list_matrices(batch: Batch) -> list[Array]:
    return [array for array in iter_arrays(batch) if array.ndim > 1]
