"""Inspection of samplers, to find which rows of its dataset a DataLoader draws."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from lightning_bounds._randomness import isolate_rng
from lightning_bounds._traversal import traverse
from lightning_bounds.data._arrays import to_numpy
from lightning_bounds.data._batches import Loader
from lightning_bounds.data._loader_copies import clone_iterable
from lightning_bounds.data._vectors import IntegerMultiset

# Limits of the search for nested samplers: nesting depth, and length of a container.
_MAX_SEARCH_DEPTH, _MAX_CONTAINER_LENGTH = 16, 64


@dataclass(frozen=True)
class SamplerCoverage:
    """The distinct ``rows`` that a loader draws, on all ranks together if its sampler exposes that."""

    rows: np.ndarray
    batch_size: int = 1
    shuffled: bool = False
    #: ``(rank, world_size)`` if the loader is known to yield ``rows[rank::world_size]`` in order, padding last.
    shard: tuple[int, int] | None = None
    #: How the sampler departs from drawing each row once, if it does.
    sampling_bias: str | None = None
    #: Whether the dataset is indexed by lists of rows, as with ``sampler=BatchSampler(...), batch_size=None``.
    has_list_indices: bool = False


def compute_coverage(loader: Loader) -> SamplerCoverage | None:
    """Return the coverage of ``loader``, or None if it has no integer row indices. Random states are preserved."""
    coverage = compute_nested_coverage(loader)
    return None if coverage is None or coverage.has_list_indices else coverage


def find_sampling_bias(loader: Loader, coverage: SamplerCoverage | None) -> str | None:
    """Return how ``loader``, whose nested coverage is ``coverage``, departs from drawing each row once, if it does.

    A nested weighted sampler is found even if it has a fixed seed, or if the indices are not integers.
    """
    nested_samplers = traverse([loader], _get_nested_iterables, _MAX_SEARCH_DEPTH)
    if any(isinstance(sampler, data.WeightedRandomSampler) for sampler in nested_samplers):
        return "reweights rows"
    return None if coverage is None else coverage.sampling_bias


def _get_nested_iterables(owner: object) -> list[object]:
    """Return the iterables in the attributes or items of ``owner``, apart from map-style datasets."""
    if isinstance(owner, list | tuple | dict):
        values = owner.values() if isinstance(owner, dict) else owner
        values = values if len(values) <= _MAX_CONTAINER_LENGTH else ()
    else:
        values = getattr(owner, "__dict__", {}).values()
    return [
        value
        for value in values
        if isinstance(value, data.IterableDataset)
        or (isinstance(value, Iterable) and not isinstance(value, data.Dataset))
    ]


def compute_nested_coverage(loader: Loader) -> SamplerCoverage | None:
    """Return the coverage of ``loader`` as :func:`compute_coverage` does, but also if its indices are lists of rows."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return None
    batch_sampler, dataset_length = (
        loader.batch_sampler,
        len(loader.dataset) if isinstance(loader.dataset, Sized) else 0,
    )
    if batch_sampler is None:
        coverage = _compute_sampler_coverage(loader.sampler, dataset_length)
    elif isinstance(batch_sampler, data.BatchSampler) and inherits_iter(batch_sampler, data.BatchSampler):
        coverage = _compute_sampler_coverage(batch_sampler.sampler, dataset_length)
        coverage = coverage and replace(coverage, batch_size=batch_sampler.batch_size)
    else:
        coverage = _measure_coverage(batch_sampler, dataset_length, batched=True)
    return coverage if coverage is None or loader.in_order else replace(coverage, shard=None)


def inherits_iter(instance: object, base_class: type[Iterable[object]]) -> bool:
    """Return whether the class of ``instance`` uses the ``__iter__`` of ``base_class`` without overriding it."""
    return getattr(type(instance), "__iter__", None) is base_class.__iter__


def _compute_sampler_coverage(sampler: Any, dataset_length: int) -> SamplerCoverage | None:
    """Return the coverage of ``sampler``, from its attributes if it is one of torch's, or else by iterating it."""
    if isinstance(sampler, data.DistributedSampler):
        # Lightning shards any other sampler by wrapping it.
        wrapped_sampler = getattr(sampler.dataset, "_sampler", None)
        if wrapped_sampler is not None or inherits_iter(sampler, data.DistributedSampler):
            global_coverage = _compute_sampler_coverage(
                range(len(sampler.dataset)) if wrapped_sampler is None else wrapped_sampler,  # type: ignore[arg-type]
                dataset_length,
            )
            is_ordered = (
                global_coverage is not None and global_coverage.shard is not None and not sampler.shuffle
            )
            shard = (sampler.rank, sampler.num_replicas) if is_ordered else None
            return global_coverage and replace(
                global_coverage, shard=shard, shuffled=global_coverage.shuffled or sampler.shuffle
            )
    if inherits_iter(sampler, data.SequentialSampler):
        return SamplerCoverage(np.arange(len(sampler)), shard=(0, 1))
    if inherits_iter(sampler, data.RandomSampler):
        row_count = len(sampler.data_source)
        sampling_bias = "repeats rows" if sampler.replacement or len(sampler) > row_count else None
        return SamplerCoverage(np.arange(row_count), shuffled=True, sampling_bias=sampling_bias)
    if inherits_iter(sampler, data.WeightedRandomSampler):
        return SamplerCoverage(
            np.flatnonzero(sampler.weights.cpu().numpy()), shuffled=True, sampling_bias="reweights rows"
        )
    if inherits_iter(sampler, data.SubsetRandomSampler):
        return _compute_index_coverage(sampler.indices, shuffled=True)
    if inherits_iter(sampler, data.BatchSampler):
        coverage = _compute_sampler_coverage(sampler.sampler, dataset_length)
        return coverage and replace(coverage, shard=None, has_list_indices=True)
    if isinstance(sampler, list | tuple | range | np.ndarray | torch.Tensor):
        return _compute_index_coverage(sampler, shard=(0, 1))
    return _measure_coverage(sampler, dataset_length, batched=False)


def _compute_index_coverage(indices: Any, **coverage_fields: Any) -> SamplerCoverage | None:
    """Return the coverage of ``indices`` with the other ``coverage_fields``, or None if they are not integers."""
    if len(indices) and _is_index_list(indices[0]):
        coverage = _compute_index_coverage(_flatten_indices(indices), **coverage_fields)
        return coverage and replace(coverage, shard=None, has_list_indices=True)
    if len(indices) and not hasattr(indices[0], "__index__"):
        return None
    rows = to_numpy(indices).astype(np.int64)
    if (counts := IntegerMultiset.from_arrays(rows)).has_duplicates():
        return SamplerCoverage(
            counts.get_unique_values(),
            shuffled=coverage_fields.get("shuffled", False),
            sampling_bias="repeats rows",
        )
    return SamplerCoverage(rows, **coverage_fields)


def _is_index_list(index: object) -> bool:
    """Return whether ``index`` holds several rows. A tuple does not: it is a compound key, such as (row, size)."""
    return isinstance(index, list | range) or getattr(index, "ndim", 0) > 0


def _flatten_indices(indices: Iterable[Any]) -> list[Any]:
    """Return the items of ``indices``, with lists of rows expanded at any depth."""
    return [
        row for index in indices for row in (_flatten_indices(index) if _is_index_list(index) else [index])
    ]


def _measure_coverage(sampler: Any, dataset_length: int, batched: bool) -> SamplerCoverage | None:
    """Infer the coverage of a custom sampler from two passes over a copy. Return None for an iterator."""
    if isinstance(sampler, Iterator):
        return None
    passes = []
    with isolate_rng(0, sampler):
        sampler_copy = clone_iterable(sampler)
        for _ in range(2):
            passes.append(list(_iterate_sampler_once(sampler_copy, dataset_length, batched)))
    first_pass, second_pass = (
        [index for batch in items for index in batch] if batched else items for items in passes
    )
    coverage = _compute_index_coverage(first_pass)
    if coverage is None:
        return None
    first_pass, second_pass = _flatten_indices(first_pass), _flatten_indices(second_pass)
    coverage = replace(coverage, shuffled=first_pass != second_pass)
    if batched and passes[0]:
        coverage = replace(coverage, batch_size=min(map(len, passes[0][:-1] or passes[0])))
    rows = np.union1d(coverage.rows, np.asarray(second_pass, dtype=np.int64))
    if len(rows) > len(coverage.rows):
        return replace(
            coverage, rows=rows, sampling_bias=coverage.sampling_bias or "draws other rows on each pass"
        )
    return coverage


def _iterate_sampler_once(sampler: Any, dataset_length: int, batched: bool) -> Iterator[Any]:
    """Yield one pass of ``sampler``. Stop an infinite one after ``2 * dataset_length`` rows, which must repeat."""
    drawn_count = 0
    for item in sampler:
        yield item
        drawn_count += len(item) if batched or _is_index_list(item) else 1
        if 0 < 2 * dataset_length <= drawn_count:
            return
