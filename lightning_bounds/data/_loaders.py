"""Construction and inspection of loaders for arrays, datasets and DataLoaders, without mutating the user's."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from multiprocessing.context import BaseContext
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import (
    Array,
    as_indexable,
    get_row_count,
    is_array,
    take_rows,
    try_as_tensor,
)
from lightning_bounds.data._batches import (
    Batch,
    Data,
    Loader,
    find_sample_axis,
    get_first_item,
    infer_batch_size,
    is_pair,
    iter_arrays,
)
from lightning_bounds.data._overlap import SampleSet
from lightning_bounds.data._samplers import compute_nested_coverage, inherits_iter

DEFAULT_BATCH_SIZE = 256


def build_sample_set(data: Data) -> SampleSet:
    """Return the set of samples that a loader draws, or that a dataset or an array contains."""
    return SampleSet(*get_dataset_and_rows(data))


def get_dataset_and_rows(data: Data) -> tuple[Any, np.ndarray | None]:
    """Return the dataset underlying ``data``, and the indices that its sampler draws, or None if they are unknown."""
    data = unwrap_loader(data)
    if not isinstance(data, DataLoader):
        return data[0] if _is_array_tuple(data) else data, None
    coverage = compute_nested_coverage(data)
    return data.dataset, coverage.rows if coverage else None


def unwrap_loader(data: Data) -> Data:
    """Return the DataLoader in the attributes of ``data`` if there is exactly one, and otherwise ``data``."""
    inner_loaders = [
        attribute for attribute in getattr(data, "__dict__", {}).values() if isinstance(attribute, DataLoader)
    ]
    return inner_loaders[0] if len(inner_loaders) == 1 else data


def as_loader(data: Data, batch_size: int = DEFAULT_BATCH_SIZE) -> Loader:
    """Return a loader for an array, a tuple of arrays such as ``(X, y)``, or a dataset.

    Any other list is treated as a dataset. Any other iterable is returned unchanged.
    """
    if is_array(data):
        return DataLoader(ArrayDataset(data), batch_size, collate_fn=get_first_item)
    if _is_array_tuple(data) or type(data) is TensorDataset:
        arrays = data.tensors if isinstance(data, TensorDataset) else data
        return DataLoader(ArrayDataset(*arrays), batch_size, collate_fn=list)
    if isinstance(data, Dataset) or (isinstance(data, Sized) and hasattr(data, "__getitem__")):
        return DataLoader(data, batch_size)  # type: ignore[arg-type]
    if not isinstance(data, Iterable):
        raise LightningBoundsError(
            f"Expected a dataset, a loader or arrays (X, y), but got a {type(data).__name__}."
        )
    return data


def choose_batch_size(data: Data) -> int:
    """Return a default batch size, which is larger for a narrow floating-point table to amortize Python's overhead."""
    table = data.tensors[0] if type(data) is TensorDataset else data[0] if _is_array_tuple(data) else data
    first_row = (
        try_as_tensor(take_rows(table, np.arange(1)))
        if len(getattr(table, "shape", ())) == 2 and get_row_count(table) and not hasattr(table, "tocsr")
        else None
    )
    if first_row is None or not first_row.is_floating_point():
        return DEFAULT_BATCH_SIZE
    return min(max(DEFAULT_BATCH_SIZE, 2**15 // max(first_row.numel(), 1)), 4096)


def iter_input_batches(data: Data) -> Iterator[Batch]:
    """Return an iterator over the input batches of labelled or unlabelled ``data``. A list of rows is an array."""
    if (
        isinstance(data, list)
        and data
        and isinstance(data[0], list | Real)
        and not is_array(get_first_item(data[0]))
    ):
        data = np.asarray(data)
    return map(get_first_item, as_loader(data, 4096 if is_array(data) else DEFAULT_BATCH_SIZE))


def count_batch_samples(loader: Loader, batch: Batch) -> int:
    """Return the number of samples in any ``batch`` of ``loader``, or 0 if the batch is an opaque object."""
    batch_size, inputs = getattr(loader, "batch_size", None), get_first_item(batch)
    arrays = [leaf for leaf in iter_arrays(batch) if leaf.ndim]
    is_sample_list = isinstance(inputs, list | tuple) and len(inputs) == batch_size
    if batch_size and (
        is_sample_list or (arrays and all(find_sample_axis(leaf, batch_size) is not None for leaf in arrays))
    ):
        return batch_size
    return infer_batch_size(batch) if arrays or isinstance(batch, list | tuple | Mapping) else 0


def count_first_batch_samples(loader: Loader, batch: Batch) -> int:
    """Return the number of samples in the first ``batch`` of ``loader``.

    The loader's settings take precedence over the batch's shape, whose first axis may be time.
    """
    batch_size = getattr(loader, "batch_size", None) if inherits_iter(loader, DataLoader) else None
    row_count = (
        batch_size and not isinstance(loader.dataset, IterableDataset) and try_get_length(loader.sampler)
    )
    return min(batch_size, row_count) if batch_size and row_count else infer_batch_size(batch)


def try_get_length(data: Data) -> int | None:
    """Return ``len(data)``, or None if ``data`` has no length."""
    try:
        return len(data)
    except TypeError:  # A DataLoader defines __len__ even if its sampler or dataset does not.
        return None


class ArrayDataset(TensorDataset):
    """A dataset of tensors, arrays or data frames that fetches a batch by one indexing operation, keeping its type."""

    def __init__(self, *arrays: Array) -> None:
        self.tensors = tuple(map(as_indexable, arrays))
        if len(set(lengths := list(map(get_row_count, self.tensors)))) > 1:
            raise LightningBoundsError(
                f"The inputs and the targets need one row per sample, but they have {lengths} rows."
            )

    def __len__(self) -> int:
        return get_row_count(self.tensors[0])

    def __getitems__(self, rows: list[int]) -> list[Any]:
        index = np.asarray(rows)
        return [take_rows(array, index) for array in self.tensors]


def _is_array_tuple(data: Data) -> bool:
    """Return whether ``data`` is a tuple or pair of arrays, such as ``(X, y)``, and not a list of samples."""
    if isinstance(data, tuple):
        return bool(data) and all(is_array(item) or isinstance(item, list) for item in data)
    return is_pair(data) and is_array(data[0])


def clone_loader(
    loader: DataLoader, rows: Sequence[int] | np.ndarray | None = None, **overrides: Any
) -> DataLoader:
    """Return a sequential loader with the settings of ``loader``, which shares no iterator or generator with it.

    It reads ``rows`` in order, or all rows if that is None. ``overrides`` are arguments of ``DataLoader``.
    """
    settings = {
        "dataset": loader.dataset,
        "batch_size": loader.batch_size,
        "sampler": None if rows is None else np.asarray(rows, np.int64).tolist(),
        "collate_fn": loader.collate_fn,
        "num_workers": loader.num_workers,
        "worker_init_fn": loader.worker_init_fn,
        "pin_memory": loader.pin_memory,
        "generator": torch.Generator().manual_seed(0),
        **overrides,
    }
    if settings["num_workers"]:
        settings.setdefault(
            "multiprocessing_context", loader.multiprocessing_context or _get_multiprocessing_context()
        )
    return DataLoader(**settings)


def _get_multiprocessing_context() -> BaseContext | None:
    """Return the explicit context that a loader needs to start workers inside a joblib worker, or None elsewhere."""
    if multiprocessing.get_start_method(allow_none=True) != "loky":
        return None
    # Unlike spawn, loky can pickle a dataset whose class is defined in the user's script.
    return multiprocessing.get_context(
        "fork" if multiprocessing.get_all_start_methods()[0] == "fork" else "loky"
    )


def choose_scoring_collate(
    training_loader: Loader, held_out_loaders: Iterable[Loader]
) -> Callable[..., Batch] | None:
    """Return the collate function with which to score training rows.

    A held-out loader's is preferred, because that of ``training_loader`` may blend samples, as MixUp does.
    """
    collating_loaders = filter(
        _collates_samples, held_out_loaders if _collates_samples(training_loader) else ()
    )
    return getattr(next(collating_loaders, training_loader), "collate_fn", None)


def _collates_samples(loader: Loader) -> bool:
    """Return whether ``loader`` builds each batch by collating individual samples."""
    is_batched = isinstance(loader, DataLoader) and loader.batch_sampler is not None
    return is_batched and not isinstance(loader.dataset, ArrayDataset)


def enable_batched_indexing(loader: DataLoader) -> DataLoader:
    """Return a sequential loader that fetches each batch of a ``TensorDataset`` by one indexing operation.

    ``loader`` is returned unchanged if it has another dataset, a custom collate function or no batch size.
    """
    dataset, subset_indices = loader.dataset, []
    while type(dataset) is Subset:
        subset_indices.append(
            dataset.indices.tolist() if isinstance(dataset.indices, Tensor) else dataset.indices
        )
        dataset = dataset.dataset
    if (
        type(dataset) is not TensorDataset
        or loader.collate_fn is not default_collate
        or not loader.batch_size
    ):
        return loader
    dataset = ArrayDataset(*dataset.tensors)
    for indices in reversed(subset_indices):
        dataset = Subset(dataset, indices)
    return clone_loader(loader, dataset=dataset, collate_fn=list)
