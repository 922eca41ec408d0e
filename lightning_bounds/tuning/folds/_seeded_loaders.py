"""Loaders that reseed before every batch and every step, so that neither depends on earlier random draws.

All candidates therefore get the same batches on a fold, including augmentation, and the batches can be cached.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from types import MethodType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from lightning_bounds._randomness import derive_seed, find_generators, reseed_generators, seed_generators
from lightning_bounds.data._batches import Batch, clone_batch, get_children
from lightning_bounds.integration._namespaces import is_starting_loader_worker
from lightning_bounds.tuning.introspection._snapshot import Snapshot

_MAX_CACHE_BYTES = 2**29


@dataclass(frozen=True)
class CachedEpoch:
    """The batches of one epoch, and the state of the shuffling generator after it."""

    batches: list[Batch]
    generator_state: Tensor


class BatchCache:
    """A size-limited cache of epochs, without eviction. It pickles empty, and a change to the data disables it."""

    def __init__(self) -> None:
        self.free_bytes = _MAX_CACHE_BYTES
        self._epochs: dict[Hashable, CachedEpoch] = {}
        self._source_snapshots: dict[tuple[int, ...], Snapshot] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a new, empty cache."""
        return BatchCache, ()

    def clear(self) -> None:
        """Free the cached epochs, and cache no further ones."""
        self._epochs, self._source_snapshots, self.free_bytes = {}, {}, 0

    def get_epoch(self, sources: Sequence[object], key: Hashable) -> CachedEpoch | None:
        """Return the cached epoch for ``sources`` and ``key``, or None on a miss.

        ``sources`` are the objects that produce the batches. If they were mutated, the cache is cleared and disabled.
        """
        if (source_ids := tuple(map(id, sources))) not in self._source_snapshots:
            self._source_snapshots[source_ids] = Snapshot([list(sources)], package="")
        if self._source_snapshots[source_ids].has_changed():
            self._epochs, self.free_bytes = {}, 0
        return self._epochs.get((source_ids, key))

    def store_epoch(
        self, sources: Sequence[object], key: Hashable, epoch: CachedEpoch, byte_count: float
    ) -> None:
        """Cache ``epoch``, unless it is already cached or ``byte_count`` exceeds the free space."""
        if self.get_epoch(sources, key) is None and byte_count <= self.free_bytes:
            self._epochs[tuple(map(id, sources)), key] = epoch
            self.free_bytes -= int(byte_count)


class _EpochIterator(Iterator[Batch]):
    """A batch iterator that pickles as empty, because loader workers may unpickle the Trainer that holds it."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches

    def __next__(self) -> Batch:
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty iterator."""
        return iter, ((),)


class SeededLoader(DataLoader):
    """A copy of ``loader`` that reseeds the random generators before and after it reads each batch.

    Args:
        data_seed: The base seed for reading the batches.
        step_seed: The base seed for the step that follows each batch.
        batch_cache: The cache of epochs, or None to read every epoch.
        sources: The user's objects that produce the batches.
    """

    def __init__(
        self,
        loader: DataLoader,
        data_seed: int,
        step_seed: int,
        batch_cache: BatchCache | None = None,
        sources: Sequence[object] = (),
    ) -> None:
        vars(self).update(vars(loader))
        self._data_seed, self._step_seed, self._epoch = data_seed, step_seed, 0
        self._generators = find_generators(self.dataset, self.collate_fn)
        # Persistent workers carry their random state across epochs, so their epochs cannot be cached.
        self._batch_cache, self._sources = None if loader.persistent_workers else batch_cache, sources

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        """Return an iterator over the next epoch's batches, which reseeds the global generators around each."""
        return _EpochIterator(self._iterate_epoch())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as an empty list for a loader worker, because torch cannot send a generator to a new process."""
        return (list, ()) if is_starting_loader_worker() else super().__reduce_ex__(protocol)

    def state_dict(self) -> dict[str, Any]:
        """Return the state between two epochs."""
        return {"epoch": self._epoch, "generator": self.generator and self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue after the epoch at which ``state`` was saved."""
        self._epoch = state["epoch"]
        if self.generator is not None:
            self.generator.set_state(state["generator"])

    def _iterate_epoch(self) -> Iterator[Batch]:
        """Advance the epoch counter and yield that epoch's batches, reseeding the generators before each step."""
        # Incremented lazily, because Lightning creates an unused iterator that must not count as an epoch.
        self._epoch += 1
        epoch = self._epoch
        for index, batch in enumerate(
            self._read_epoch(epoch)
            if self._batch_cache is None
            else self._read_cached_epoch(self._batch_cache, epoch)
        ):
            seed_generators(derive_seed(self._step_seed, epoch, index))
            yield batch

    def rebind_collate(self, module: object, datamodule: object) -> None:
        """Rebind a collate method to the job's ``module`` or ``datamodule``, and if there is one disable caching."""
        for owner in (module, datamodule):
            if isinstance(self.collate_fn, MethodType) and type(self.collate_fn.__self__) is type(owner):
                self.collate_fn, self._batch_cache = MethodType(self.collate_fn.__func__, owner), None

    def _read_epoch(self, epoch: int) -> Iterator[Batch]:
        """Yield the batches of ``epoch`` from the dataset, reseeding before each one."""
        batches = None
        for index in count():
            seed = derive_seed(self._data_seed, epoch, index)
            seed_generators(seed)
            reseed_generators(self._generators, seed)
            # Create the iterator after seeding, because workers start with copies of the dataset's generators.
            batches = super().__iter__() if batches is None else batches
            try:
                yield next(batches)
            except StopIteration:
                return

    def _read_cached_epoch(self, batch_cache: BatchCache, epoch: int) -> Iterator[Batch]:
        """Yield the batches of ``epoch`` from ``batch_cache``. On a miss, read them, and cache them if they fit."""
        key = self._data_seed, epoch, self.batch_size, self.drop_last, len(self.dataset)  # type: ignore[arg-type]
        if (cached_epoch := batch_cache.get_epoch(self._sources, key)) is not None:
            self.generator.set_state(cached_epoch.generator_state)
            yield from map(clone_batch, cached_epoch.batches)
            return
        batches: list[Batch] = []
        byte_count = 0.0
        for batch in self._read_epoch(epoch):
            byte_count += _count_bytes(batch)
            if byte_count * len(self) <= batch_cache.free_bytes * (len(batches) + 1):
                batches.append(clone_batch(batch))
            if len(batches) == len(self):
                batch_cache.store_epoch(
                    self._sources, key, CachedEpoch(batches, self.generator.get_state()), byte_count
                )
            yield batch


def _count_bytes(batch: Batch) -> float:
    """Return the size of ``batch`` in bytes, or infinity if it cannot be copied, is sparse or is not on the CPU."""
    if isinstance(batch, Tensor):
        return batch.nbytes if batch.is_cpu and not batch.is_sparse else float("inf")
    if isinstance(batch, str | int | float | None):
        return 0
    return (
        sum(map(_count_bytes, get_children(batch)))
        if isinstance(batch, list | tuple | dict)
        else float("inf")
    )
