"""Support for loaders that index their dataset with a list of rows, as with ``DataLoader(batch_size=None)``."""

from typing import Any

from torch.utils.data import BatchSampler, DataLoader, Dataset

from lightning_bounds.data._batches import Batch, Loader
from lightning_bounds.data._loaders import clone_loader
from lightning_bounds.data._samplers import inherits_iter


class ListIndexedDataset(Dataset[Any]):
    """A view of ``dataset``, which returns a whole batch for a list of indices, that a batching loader can read."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Batch:
        """Return a batch of the one row ``index``."""
        return self.dataset[[index]]

    def __getitems__(self, indices: list[int]) -> Batch:
        """Return the batch of the rows ``indices``."""
        return self.dataset[indices]


def convert_list_indexing(loader: Loader) -> Loader:
    """Return a loader with a ``batch_size`` and the same batches, if the ``sampler`` of ``loader`` is a batch sampler.

    Return any other loader unchanged.
    """
    if not inherits_iter(loader, DataLoader) or loader.batch_sampler is not None:
        return loader
    if not inherits_iter(loader.sampler, BatchSampler):
        return loader
    return clone_loader(
        loader,
        dataset=ListIndexedDataset(loader.dataset),
        sampler=loader.sampler.sampler,
        batch_size=loader.sampler.batch_size,
        drop_last=loader.sampler.drop_last,
        generator=loader.generator,
        persistent_workers=loader.persistent_workers,
    )
