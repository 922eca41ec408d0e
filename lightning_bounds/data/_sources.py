"""Access to samples by stable ids, for loaders over map-style datasets and for streams of batches."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng, sample_subset
from lightning_bounds.data._batches import Batch, Loader, infer_batch_size
from lightning_bounds.data._hashes import hash_samples
from lightning_bounds.data._loader_copies import UnrepeatableStreamError, clone_iterable
from lightning_bounds.data._loaders import ArrayDataset, clone_loader, enable_batched_indexing, try_get_length
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._samplers import SamplerCoverage, compute_coverage, inherits_iter

_PROBE_ROW_COUNT = 16


@dataclass(frozen=True)
class IndexedBatch:
    """A ``batch`` of ``size`` samples. ``selection`` indexes those that are used, and ``ids`` holds their ids."""

    batch: Batch
    size: int
    ids: np.ndarray
    selection: slice | np.ndarray


class _LazyBatchSampler(list[np.ndarray]):
    """A list of index arrays, each of which is converted to Python integers only when it is iterated."""

    def __iter__(self) -> Iterator[Any]:
        return map(np.ndarray.tolist, super().__iter__())


class RowSource:
    """A map-style dataset, whose rows any rank can read in any order. ``ids`` are the rows that its ranks cover."""

    def __init__(self, loader: DataLoader, coverage: SamplerCoverage, ranks: RankGroup) -> None:
        self.loader, self.coverage, self.ranks, self.leader = loader, coverage, ranks, 0
        self.ids, self.batch_size = coverage.rows, coverage.batch_size
        self.collate, self.needs_full_batches = (
            loader.collate_fn,
            getattr(loader.batch_sampler, "drop_last", False),
        )
        #: ``(index, count)`` of this rank among those that share the dataset; ``(0, 1)`` if each has its own.
        self.shard, self.has_global_coverage = (ranks.rank, ranks.world_size), True
        if ranks.world_size == 1:
            return
        if self._differs_between_ranks():
            self.shard, self.leader = (0, 1), int(np.argmax(ranks.gather(len(self.ids))))
        elif len(set(ranks.gather(zlib.crc32(self.ids.tobytes())))) > 1:
            # A custom distributed sampler exposes only the current rank's shard.
            self.ids, self.has_global_coverage = np.unique(np.concatenate(ranks.gather(self.ids))), False

    def get_local_shard(self, ids: np.ndarray) -> np.ndarray:
        """Return this rank's shard of ``ids``."""
        return ids[self.shard[0] :: self.shard[1]]

    def sample_ids(self, size: float, seed: int) -> np.ndarray:
        """Return this rank's shard of a random sample of about ``size`` ids on all ranks together."""
        dataset_sample_size = size * self.shard[1] / self.ranks.world_size
        return self.get_local_shard(
            sample_subset(self.ids, math.ceil(min(dataset_sample_size, len(self.ids))), seed)
        )

    def read_batches(self, ids: np.ndarray, batch_size: int | None = None) -> Iterator[IndexedBatch]:
        """Yield the rows ``ids`` in batches, in order. A last batch that is too short is padded with repeated rows."""
        size = batch_size or self.batch_size
        # The model may not accept a short batch, or a batch of one, if the user's loader never yields one.
        min_batch_size = size if self.needs_full_batches else min(2, size)
        remainder = len(ids) % size
        chunks = [ids[start : start + size] for start in range(0, len(ids), size)]
        if 0 < remainder < min_batch_size:
            chunks[-1] = np.r_[chunks[-1], np.resize(ids, min_batch_size - remainder)]
        loader = enable_batched_indexing(clone_loader(self.loader, batch_size=size, collate_fn=self.collate))
        takes_arrays = isinstance(loader.dataset, ArrayDataset)
        loader = clone_loader(
            loader,
            batch_size=1,
            batch_sampler=chunks if takes_arrays else _LazyBatchSampler(chunks),
            # Starting workers costs more than they save on a few batches.
            num_workers=self.loader.num_workers if len(ids) > 4 * self.batch_size else 0,
            # Ranks with one seed would give different samples the same random augmentation.
            generator=torch.Generator().manual_seed(self.ranks.rank),
        )
        for index, batch in enumerate(loader if len(ids) else ()):
            batch_ids = ids[index * size : (index + 1) * size]
            yield IndexedBatch(batch, len(chunks[index]), batch_ids, slice(len(batch_ids)))

    def _differs_between_ranks(self) -> bool:
        """Return whether the ranks' datasets differ in length, or in a few rows that load deterministically."""
        dataset_length = try_get_length(self.loader.dataset) or 0
        if len(set(self.ranks.gather(dataset_length))) > 1:
            return True
        rows = np.linspace(0, dataset_length - 1, min(dataset_length, _PROBE_ROW_COUNT), dtype=np.int64)
        loader = clone_loader(self.loader, rows, batch_size=_PROBE_ROW_COUNT, num_workers=0)
        with isolate_rng(0, self.loader):
            pass_hashes = [
                hash_samples(batch, len(rows)) for _ in range(2 * bool(dataset_length)) for batch in loader
            ]
        hashes_by_rank = self.ranks.gather(
            [None if hashes is None else hashes.tolist() for hashes in pass_hashes]
        )
        return all(rank_hashes[:1] == rank_hashes[1:] for rank_hashes in hashes_by_rank) and any(
            rank_hashes != hashes_by_rank[0] for rank_hashes in hashes_by_rank
        )


class StreamSource:
    """Batches that can only be read from the start. ``ids`` are positions in this rank's stream."""

    def __init__(self, loader: Loader, ranks: RankGroup) -> None:
        if isinstance(loader, Iterator):
            raise LightningBoundsError(
                f"The data is a {type(loader).__name__}, which can be read only once. "
                "Pass a dataset or a DataLoader; for a list of batches, DataLoader(batches, batch_size=None)."
            )
        self.loader, self.ranks, self.leader = loader, ranks, 0
        self.ids = np.empty(0, np.int64)
        self.collate = getattr(loader, "collate_fn", None)
        self.is_truncated = self.needs_full_batches = False
        # A DistributedSampler pads with repeats: of samples, or of batches if the dataset holds whole ones.
        self.is_padded = isinstance(getattr(loader, "sampler", None), DistributedSampler)

    def scan_stream(self, max_batches: float) -> None:
        """Set ``ids`` from at most ``max_batches`` batches, and raise if ranks or workers read the same samples."""
        worker_count = max(1, getattr(self.loader, "num_workers", 1))
        local_hashes: list[int] = []
        sample_count, unpadded_count = 0, None
        if self.is_padded:
            sampler = self.loader.sampler
            unpadded_count = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        holds_batches = self.is_padded and self.loader.batch_sampler is None
        for index, batch in enumerate(
            islice(self._iter_batches(), unpadded_count if holds_batches else None)
        ):
            if index >= max_batches:
                self.is_truncated = True
                break
            sample_count += infer_batch_size(batch)
            if worker_count * self.ranks.world_size > 1:
                hashes = hash_samples(batch, infer_batch_size(batch))
                local_hashes += [] if hashes is None else hashes.tolist()
        self.ids = np.arange(sample_count)[: None if holds_batches else unpadded_count]
        sample_count = len(self.ids)
        sizes, truncated_flags, hashes_by_rank = zip(
            *self.ranks.gather((sample_count, self.is_truncated, local_hashes)), strict=True
        )
        self.leader, self.is_truncated = int(np.argmax(sizes)), any(truncated_flags)
        occurrence_counts = np.array(
            list(
                Counter(sample_hash for rank_hashes in hashes_by_rank for sample_hash in rank_hashes).values()
            )
        )
        for reader_count, reader_name in ((self.ranks.world_size, "rank"), (worker_count, "worker")):
            # Discrete data also repeats, but not consistently in multiples of the reader count.
            if (
                reader_count > 1
                and len(occurrence_counts) > 8
                and not self.is_truncated
                and np.mean(occurrence_counts % reader_count == 0) > 0.95
            ):
                raise LightningBoundsError(
                    f"Every {reader_name} reads the same held-out samples, so they would count {reader_count} times "
                    f"and the bound would be false. Give each {reader_name} its own part of the iterable dataset."
                )

    def sample_ids(self, size: float, seed: int) -> np.ndarray | None:
        """Return this rank's part of the streams' first ``size`` positions, or None if ``size`` is infinite."""
        return (
            None
            if math.isinf(size)
            else np.arange(len(range(self.ranks.rank, int(size), self.ranks.world_size)))
        )

    def read_batches(self, ids: np.ndarray | None, batch_size: int | None = None) -> Iterator[IndexedBatch]:
        """Yield the batches that contain the sorted positions ``ids``, or all batches if ``ids`` is None."""
        start = 0
        for batch in self._iter_batches() if ids is None or len(ids) else ():
            end = start + infer_batch_size(batch)
            batch_ids = (
                np.arange(start, end) if ids is None else ids[slice(*np.searchsorted(ids, [start, end]))]
            )
            if len(batch_ids):
                yield IndexedBatch(batch, end - start, batch_ids, batch_ids - start)
            if ids is not None and end > ids[-1]:
                return
            start = end

    def _iter_batches(self) -> Iterator[Any]:
        """Return a new iterator over a copy of the stream, which does not advance the user's loader."""
        if inherits_iter(self.loader, DataLoader) and isinstance(self.loader.dataset, IterableDataset):
            overrides = {"dataset": clone_iterable(self.loader.dataset), "collate_fn": self.collate}
            return iter(clone_loader(self.loader, drop_last=self.loader.drop_last, **overrides))
        return iter(clone_iterable(self.loader))


DataSource = RowSource | StreamSource


def create_source(loader: Loader, ranks: RankGroup) -> DataSource:
    """Return a :class:`RowSource` if ``loader`` can be read by row index, and otherwise a :class:`StreamSource`."""
    coverage = compute_coverage(loader)
    if coverage is not None and loader.batch_sampler is not None and inherits_iter(loader, DataLoader):
        return RowSource(loader, coverage, ranks)
    return StreamSource(loader, ranks)


def can_reread(loader: Loader) -> bool:
    """Return whether ``loader`` can be iterated without consuming samples that the user's loop needs."""
    source = create_source(loader, RankGroup())
    try:
        with isolate_rng(0, loader):
            if isinstance(source, StreamSource):
                next(source.read_batches(np.arange(1)), None)
    except UnrepeatableStreamError:
        return False
    return True
