"""Traversal and transformation of batches: nested tuples, lists, mappings and dataclasses of tensors."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import (
    Array,
    as_frame,
    as_tensor,
    get_row_count,
    is_array,
    take_rows,
    to_numpy,
    try_as_tensor,
)

#: Any value that a user's loader yields.
type Batch = Any
#: A dataset, a loader, an array, or a tuple of arrays such as ``(X, y)``.
type Data = Any
#: A DataLoader, or anything else that yields batches.
type Loader = Any
#: A selector of values in a batch: a key, a column name, an index, or a function ``batch -> values``.
type BatchKey = str | int | Callable[[Batch], Array]
#: The usual keys of the targets in a batch that is a mapping.
LABEL_KEYS = ("labels", "label", "target", "targets", "y")


def is_pair(batch: Batch) -> bool:
    return isinstance(batch, tuple | list) and len(batch) == 2


def get_first_item(batch: Batch) -> Batch:
    """Return the first item of a tuple or list, which holds the inputs. Return any other batch unchanged."""
    return batch[0] if isinstance(batch, tuple | list) else batch


def get_named_items(batch: Batch) -> Mapping[Hashable, Batch]:
    """Return the items of a mapping, a dataclass or a named tuple by name, and an empty dict for other types."""
    if is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in fields(batch)}
    return batch if isinstance(batch, Mapping) else getattr(batch, "_asdict", dict)()


def get_children(batch: Batch) -> Iterable[Batch]:
    """Return the direct children of ``batch``, without recursion."""
    return batch if isinstance(batch, tuple | list) else get_named_items(batch).values()


def iter_arrays(batch: Batch) -> Iterator[Tensor | np.ndarray]:
    """Yield every tensor and NumPy array in ``batch``, depth first."""
    if isinstance(batch, Tensor | np.ndarray):
        yield batch
    else:
        for item in get_children(batch):
            yield from iter_arrays(item)


def find_sample_axis(values: Array, sample_count: int) -> int | None:
    """Return the first of the axes 0 and 1 (time-first data) whose length is ``sample_count``, or None."""
    shape = tuple(getattr(values, "shape", ()))[:2]
    return shape.index(sample_count) if sample_count in shape else None


def is_string_list(item: Batch, sample_count: int) -> bool:
    """Return whether ``item`` is a list or tuple of ``sample_count`` strings."""
    return isinstance(item, list | tuple) and len(item) == sample_count and isinstance(item[0], str | bytes)


def take_samples(
    batch: Batch, sample_count: int, rows: np.ndarray, device_rows: Tensor | None = None
) -> Batch:
    """Return a batch of the samples at the indices ``rows``. Items without a sample axis are unchanged.

    ``device_rows`` is a copy of ``rows`` on an accelerator, which indexes the tensors there without a synchronization.
    """

    def is_list(item: Batch) -> bool:
        return item is not batch and type(item) in (list, tuple) and len(item) == sample_count

    def has_unbatched_entries(item: Batch) -> bool:
        return is_list(item) and (
            isinstance(item[0], Mapping)
            or any(find_sample_axis(array, sample_count) != 0 for array in iter_arrays(item))
        )

    # If one field of the batch lists its samples, so do the others, even if 3 images have 3 channels each.
    fields_are_lists = any(map(has_unbatched_entries, get_children(batch)))

    def is_sample_list(item: Batch) -> bool:
        """Return whether ``item`` has one entry for each sample, as texts and the images of a detection batch do."""
        return (
            is_string_list(item, sample_count)
            or has_unbatched_entries(item)
            or (fields_are_lists and is_list(item))
        )

    def take_from_leaf(leaf: Batch) -> Batch:
        if _is_graph_batch(leaf):
            return type(leaf).from_data_list([leaf.get_example(int(row)) for row in rows])
        if is_sample_list(leaf):
            return type(leaf)(leaf[row] for row in rows)
        if isinstance(leaf, Tensor) and (axis := find_sample_axis(leaf, sample_count)) is not None:
            indices = torch.as_tensor(rows)  # MONAI's MetaTensor rejects a NumPy index.
            if device_rows is not None and device_rows.device == leaf.device:
                indices = device_rows
            return restore_subclass(leaf[:, indices] if axis else leaf[indices], leaf)
        return take_rows(leaf, rows) if find_sample_axis(leaf, sample_count) == 0 else leaf

    return map_leaves(
        batch, take_from_leaf, lambda leaf: is_array(leaf) or is_sample_list(leaf) or _is_graph_batch(leaf)
    )


def _is_graph_batch(item: Batch) -> bool:
    """Return whether ``item`` is a batch of PyTorch Geometric, which joins its samples into one disconnected graph."""
    return hasattr(type(item), "from_data_list") and hasattr(type(item), "get_example")


def restore_subclass(subset: Tensor, source: Tensor) -> Tensor:
    """Give ``subset`` the subclass and attributes of ``source``, which indexing drops from tv_tensors."""
    if type(subset) is not type(source) and not isinstance(source, nn.Parameter):
        subset = subset.as_subclass(type(source))
        vars(subset).update(vars(source))
    return subset


def map_leaves(batch: Batch, function: Callable[[Batch], Batch], is_leaf: Callable[[Batch], bool]) -> Batch:
    """Return a copy of ``batch`` with ``function`` applied to each item for which ``is_leaf`` is true."""
    if is_leaf(batch):
        return function(batch)
    if isinstance(batch, tuple | list):
        items = [map_leaves(item, function, is_leaf) for item in batch]
        return getattr(type(batch), "_make", type(batch))(items)
    if not (named_items := get_named_items(batch)):
        return batch
    mapped_items = {name: map_leaves(item, function, is_leaf) for name, item in named_items.items()}
    if isinstance(batch, Mapping) and not isinstance(batch, MutableMapping):
        return mapped_items
    batch_copy = copy.copy(batch)  # Preserves the class without calling its constructor.
    for name, item in mapped_items.items():
        if isinstance(batch_copy, MutableMapping):
            batch_copy[name] = item
        else:
            object.__setattr__(batch_copy, str(name), item)
    return batch_copy


def infer_batch_size(batch: Batch) -> int:
    """Return the number of samples in ``batch``. For an ``(inputs, target)`` pair, the target takes precedence."""
    first_array = next(
        (leaf for leaf in iter_arrays(batch[::-1] if is_pair(batch) else batch) if leaf.ndim), None
    )
    if first_array is not None:
        return len(first_array)
    item = next(iter(get_named_items(batch).values()), batch)
    return get_row_count(item[1] if is_pair(item) and not isinstance(item[1], str | bytes) else item)


def map_tensors(batch: Batch, function: Callable[[Tensor], object]) -> Batch:
    return map_leaves(batch, function, lambda item: isinstance(item, Tensor))


def clone_batch(batch: Batch) -> Batch:
    """Return ``batch`` with cloned tensors, so that in-place changes to one do not affect the other."""
    return map_tensors(batch, Tensor.clone)


def copy_value(value: Batch) -> Batch:
    """Return a clone of a tensor, and a deep copy of any other ``value``."""
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def copy_batch(batch: Batch) -> Batch:
    """Return a copy of ``batch`` that shares no tensor, array or data frame with it."""
    return map_leaves(batch, copy_value, is_array)


def have_equal_values(first: Batch, second: Batch) -> bool:
    """Return whether ``second`` has every array and text of ``first``. NaN equals NaN, and other items are ignored."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.shape, first.device) != (second.shape, second.device):
            return False
        return bool(((first == second) | ((first != first) & (second != second))).all())
    if is_array(first):
        old, new = (
            as_tensor(item).numpy() if hasattr(item, "tocsr") else to_numpy(item) for item in (first, second)
        )
        return np.array_equal(old, new, equal_nan=old.dtype.kind == new.dtype.kind == "f")
    if named_items := get_named_items(first):
        other_items = get_named_items(second)
        return all(
            key in other_items and have_equal_values(item, other_items[key])
            for key, item in named_items.items()
        )
    if isinstance(first, tuple | list):
        is_long_enough = isinstance(second, tuple | list) and len(second) >= len(first)
        return is_long_enough and all(map(have_equal_values, first, second))
    return not isinstance(first, str | bytes) or first == second


def move_to_module(inputs: Batch, module: nn.Module, cast: bool = True) -> Batch:
    """Convert the numeric arrays in ``inputs`` to tensors on the device of ``module``.

    With ``cast``, floating-point values also get the dtype of its parameters.
    """
    weight = next((weight for weight in module.parameters() if weight.is_floating_point()), None)

    def move_array(values: Array) -> Array:
        tensor = as_tensor(values) if hasattr(values, "tocsr") else try_as_tensor(values)
        if tensor is None:
            return values
        tensor = values.detach() if isinstance(values, Tensor) else tensor.clone()  # Keeps the subclass.
        if weight is None:
            return tensor
        must_cast = cast or (weight.is_mps and tensor.dtype == torch.float64)  # MPS has no float64.
        return tensor.to(weight.device, weight.dtype if must_cast and tensor.is_floating_point() else None)

    return map_leaves(inputs, move_array, is_array)


def split_batch(batch: Batch) -> tuple[Batch, Array]:
    """Return ``(inputs, target)``, or raise ``LightningBoundsError`` if ``batch`` is not a pair."""
    if is_pair(batch):
        return batch[0], batch[1]
    description = f"a {type(batch).__name__}"
    if named_items := get_named_items(batch):
        description += f" with the keys {list(named_items)}"
    elif isinstance(batch, tuple | list):
        description += f" of {len(batch)} items"
    raise LightningBoundsError(
        f"Expected a batch of the form (inputs, target), but got {description}. "
        "Pass step=(module, batch) -> one loss per sample."
    )


def get_batch_column(batch: Batch, key: BatchKey) -> Array:
    """Return the values that ``key`` selects from ``batch`` or from one of its direct children."""
    if callable(key):
        return key(batch)
    if isinstance(key, int) and isinstance(batch, tuple | list):
        return batch[key]
    for container in (batch, *get_children(batch)):
        frame = as_frame(container)
        if frame is not None and key in frame.columns:
            return frame.get_column(key).to_native()
        if key in get_named_items(container):
            return get_named_items(container)[key]
    raise LightningBoundsError(
        f"The batch has no key or column {key!r}. Pass an existing key, or a function batch -> labels."
    )
