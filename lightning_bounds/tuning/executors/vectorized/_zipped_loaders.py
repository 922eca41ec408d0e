"""Simultaneous iteration over the loaders of a stack's folds, so that all candidates share each batch."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from lightning_bounds.data._batches import Batch
from lightning_bounds.tuning.executors.vectorized._fallback import (
    FallbackError,
    FallbackReason,
)


class FoldBatches(dict[int, Batch]):
    """One batch for each fold, keyed by the fold index."""


class ZippedLoaders:
    """An iterable that zips ``loaders``, which are keyed by the fold index and have equal lengths."""

    def __init__(self, loaders: Mapping[int, DataLoader]) -> None:
        first_loader = next(iter(loaders.values()))
        self._loaders, self._length, self.batch_size = (
            dict(loaders),
            len(first_loader),
            first_loader.batch_size,
        )
        self.dataset = _DatasetProxy({len(loader.dataset) for loader in loaders.values()})  # type: ignore[arg-type]

    def __len__(self) -> int:
        """Return the number of batches in an epoch, which is the same for every fold."""
        return self._length

    def __iter__(self) -> Iterator[FoldBatches]:
        """Yield, for each step, one batch from the loader of every retained fold."""
        iterators = {fold: iter(loader) for fold, loader in self._loaders.items()}
        for _ in range(self._length):
            yield FoldBatches({fold: next(iterators[fold]) for fold in self._loaders})

    def get_loader(self, fold: int) -> Any:
        """Return the loader of ``fold``."""
        return self._loaders[fold]

    def retain_folds(self, folds: Collection[int]) -> None:
        """Stop reading the loaders of all folds but ``folds``, also in an iteration that is in progress."""
        self._loaders = {fold: loader for fold, loader in self._loaders.items() if fold in folds}

    def create_loader_proxy(self) -> "ZippedLoaders":
        """Return a proxy for user code, which has the lengths and the batch size but cannot be iterated."""
        return _LoaderProxy(self)

    def close(self) -> None:
        """Drop the loaders to stop their persistent workers. Garbage collection would wait five seconds for each."""
        self._loaders.clear()


class _LoaderProxy(ZippedLoaders):
    """A proxy for ``ZippedLoaders`` that declines the stack if it is iterated."""

    def __init__(self, loaders: ZippedLoaders) -> None:
        vars(self).update(vars(loaders), _loaders={})

    def __iter__(self) -> NoReturn:
        """Decline the stack, because user code iterates over the loader of its fold."""
        raise FallbackError(FallbackReason.PER_JOB_STATE, "the loader of its fold")


class _DatasetProxy:
    """A proxy for the folds' datasets. It supports only ``len``, and only if their ``lengths`` are equal."""

    def __init__(self, lengths: set[int]) -> None:
        self._lengths = lengths

    def __len__(self) -> int:
        """Return the common length of the folds' datasets, or decline the stack if they differ."""
        if len(self._lengths) > 1:
            raise FallbackError(FallbackReason.PER_JOB_STATE, "the length of its fold's dataset")
        return min(self._lengths)

    def __getattr__(self, name: str) -> NoReturn:
        """Decline the stack, or raise ``AttributeError`` for a private ``name``."""
        if name.startswith("_"):
            raise AttributeError(name)
        raise FallbackError(FallbackReason.PER_JOB_STATE, "the dataset of its fold")

    def __getitem__(self, row: object) -> NoReturn:
        """Decline the stack, because user code reads a sample of its fold's dataset."""
        raise FallbackError(FallbackReason.PER_JOB_STATE, "the dataset of its fold")

    def __setattr__(self, name: str, value: object) -> None:
        """Decline the stack if any attribute but ``_lengths`` is set."""
        if name != "_lengths":
            raise FallbackError(FallbackReason.HOOK_EFFECT, "changes the data")
        super().__setattr__(name, value)
