"""Detection of samples shared by two datasets, by resolving subsets and wrappers to the underlying storage."""

import math
import os
import weakref
import zlib
from collections.abc import Hashable, Iterator, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data

from lightning_bounds.data._arrays import get_row_count, to_numpy
from lightning_bounds.data._batches import Data
from lightning_bounds.data._vectors import IntegerMultiset

_MEMORY_NAMESPACE = "memory"


@dataclass(frozen=True)
class _SampleIds:
    """Sample ``ids`` in a ``namespace``. Addresses and object ids become invalid when ``owner`` is collected."""

    namespace: Hashable
    ids: np.ndarray
    owner: Any = None

    @property
    def is_alive(self) -> bool:
        return not isinstance(self.owner, weakref.ref) or self.owner() is not None


class SampleSet:
    """A set of samples, identified by storage location, that references their data weakly where possible.

    It is empty after unpickling, because addresses are specific to a process.
    """

    def __init__(self, dataset: Data = None, rows: np.ndarray | None = None) -> None:
        self._id_blocks = (
            []
            if dataset is None
            else [_identify_samples(*leaf) for leaf in iter_base_datasets(dataset, rows)]
        )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SampleSet, ()

    def add(self, other: "SampleSet") -> None:
        """Add the samples of ``other``, unless this set already contains all of them."""
        if not self.contains(other):
            self._id_blocks = [block for block in self._id_blocks if block.is_alive] + other._id_blocks

    def copy_without_data(self) -> "SampleSet":
        """Return a copy without the samples of datasets, such as lists, that can only be referenced strongly."""
        copy = SampleSet()
        copy._id_blocks = [
            block for block in self._id_blocks if block.owner is None or isinstance(block.owner, weakref.ref)
        ]
        return copy

    def count_ids(self) -> int:
        """Count the stored ids, including repeated ones and those of collected data."""
        return sum(len(block.ids) for block in self._id_blocks)

    def count_shared(self, other: "SampleSet") -> int:
        """Count the samples of ``other`` that are in this set."""
        counts_by_namespace = self._count_ids_by_namespace()
        return sum(
            counts_by_namespace[namespace].count_matches(ids)
            for namespace, ids in other._count_ids_by_namespace().items()
            if namespace in counts_by_namespace
        )

    def contains(self, other: "SampleSet") -> bool:
        """Return whether ``other`` is a non-empty subset of this set."""
        return 0 < self.count_shared(other) == other.count_ids()

    def has_duplicates(self) -> bool:
        """Return whether a storage location occurs more than once. Sample values are not compared."""
        return any(ids.has_duplicates() for ids in self._count_ids_by_namespace().values())

    def _count_ids_by_namespace(self) -> dict[Hashable, IntegerMultiset]:
        ids_by_namespace: dict[Hashable, list[np.ndarray]] = {}
        for block in self._id_blocks:
            if block.is_alive:
                ids_by_namespace.setdefault(block.namespace, []).append(block.ids)
        return {namespace: IntegerMultiset.from_arrays(*ids) for namespace, ids in ids_by_namespace.items()}


def iter_base_datasets(dataset: Data, rows: np.ndarray | None) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield each dataset or array underlying ``dataset``, with ``rows`` translated to its indices.

    ``rows=None`` means all rows. A stream counts as one row.
    """
    if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
        yield dataset, np.zeros(1, np.int64) if rows is None else rows
        return
    rows = np.arange(get_row_count(dataset), dtype=np.int64) if rows is None else rows.astype(np.int64)
    if isinstance(dataset, data.Subset):
        yield from iter_base_datasets(
            dataset.dataset, to_numpy(dataset.indices).astype(np.int64)[rows] % get_row_count(dataset.dataset)
        )
    elif isinstance(dataset, data.ConcatDataset):
        for child, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = end - get_row_count(child)
            yield from iter_base_datasets(child, rows[(rows >= start) & (rows < end)] - start)
    elif isinstance(dataset, data.TensorDataset):
        # The largest tensor is taken as the inputs. Disjoint datasets may share a tensor of labels.
        yield max(dataset.tensors, key=lambda tensor: math.prod(tensor.shape)), rows
    elif (wrapped_dataset := _find_wrapped_dataset(dataset)) is not None:
        yield from iter_base_datasets(wrapped_dataset, rows)
    else:
        yield dataset, rows


def _identify_samples(base: Data, rows: np.ndarray) -> _SampleIds:
    """Identify ``rows`` of ``base`` by address for an array, by checksum for torchvision, or else by object id."""
    if isinstance(base, torch.Tensor) and base.layout == torch.strided and base.stride(0):
        storage, byte_offsets = (
            base.untyped_storage(),
            (base.storage_offset() + rows * base.stride(0)) * base.element_size(),
        )
        # data_ptr() is certain to be an address only on the CPU, where a NumPy array may share it.
        namespace, start = (_MEMORY_NAMESPACE, storage.data_ptr()) if base.is_cpu else (id(storage), 0)
        return _SampleIds(namespace, start + byte_offsets, weakref.ref(storage))
    if isinstance(base, np.ndarray) and base.strides[0]:
        owner = base.base if isinstance(base.base, np.ndarray) else base
        return _SampleIds(_MEMORY_NAMESPACE, base.ctypes.data + rows * base.strides[0], weakref.ref(owner))
    for base_class in type(base).__mro__:
        if (
            base_class.__module__.startswith("torchvision.datasets")
            and base_class.__name__ != "VisionDataset"
        ):
            return _SampleIds((base_class.__name__, _compute_dataset_checksum(base)), rows)
    return _SampleIds(id(base), rows, weakref.ref(base) if hasattr(base, "__weakref__") else base)


def _compute_dataset_checksum(dataset: Data) -> int:
    """Return a checksum of a torchvision dataset's attributes.

    Transforms are excluded, because one dataset is often built both with and without augmentation.
    """
    attributes: list[Any] = [len(dataset)]
    for name, value in sorted(vars(dataset).items()):
        if isinstance(value, str | int | Path):
            attributes.append((name, _normalize_paths(value)))
        # Users also split such a dataset by overwriting its lists of files or labels.
        elif isinstance(value, list | np.ndarray | torch.Tensor) and getattr(value, "ndim", 1) == 1:
            subsample = value[:: max(1, len(value) // 256)]
            attributes.append(
                (name, _normalize_paths(subsample) if isinstance(subsample, list) else subsample.tolist())
            )
    return zlib.crc32(repr(attributes).encode())


def _normalize_paths(value: object) -> object:
    """Convert ``value``, or each item of a list, to a string, and resolve it if it is an existing path."""
    if isinstance(value, list | tuple):
        return list(map(_normalize_paths, value))
    return os.path.realpath(value) if isinstance(value, str | Path) and os.path.exists(value) else str(value)


def _find_wrapped_dataset(dataset: Data) -> Any:
    """Return the only dataset among the attributes of ``dataset`` if their lengths are equal, and otherwise None."""
    inner_datasets = [
        attribute
        for attribute in getattr(dataset, "__dict__", {}).values()
        if isinstance(attribute, data.Dataset)
    ]
    return (
        inner_datasets[0]
        if len(inner_datasets) == 1
        and isinstance(inner_datasets[0], Sized)
        and len(inner_datasets[0]) == len(dataset)
        else None
    )
