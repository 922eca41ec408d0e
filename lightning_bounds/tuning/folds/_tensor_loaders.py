"""Loaders for a dataset of tensors, which gather each batch where the tensors are: on the GPU, if they fit there."""

import copy
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from lightning_bounds.data._batches import Batch
from lightning_bounds.data._loaders import ArrayDataset
from lightning_bounds.tuning.folds._seeded_loaders import SeededLoader
from lightning_bounds.tuning.introspection._snapshot import Snapshot

# The fraction of a GPU's free memory that a dataset may take.
_MAX_MEMORY_FRACTION = 0.25


class DeviceTensors:
    """A cache of the datasets' tensors on a GPU. It pickles empty, and a change to the data disables it."""

    def __init__(self) -> None:
        self._entries: dict[tuple[object, ...], tuple[Snapshot, Sequence[Tensor]]] = {}
        self._is_enabled = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a new, empty cache."""
        return DeviceTensors, ()

    def get_tensors(self, tensors: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
        """Return copies of ``tensors`` on ``device``, or ``tensors`` themselves if it is no GPU or lacks the memory."""
        key = (device, *map(id, tensors))
        if key in self._entries and self._entries[key][0].has_changed():
            self.disable()
        if not self._is_enabled or device.type != "cuda":
            return tensors
        if key not in self._entries:
            byte_count = sum(tensor.nbytes for tensor in tensors if tensor.device != device)
            has_memory = byte_count <= _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
            copies = [tensor.to(device) for tensor in tensors] if has_memory else tensors
            self._entries[key] = Snapshot(tensors), copies
        return self._entries[key][1]

    def disable(self) -> None:
        """Free the copies, and make no more."""
        self._entries, self._is_enabled = {}, False


class TensorLoader(SeededLoader):
    """A `SeededLoader` whose every epoch is read in full, and whose rows are those of dense tensors.

    It draws an epoch's row order from the loader's own sampler, and starts no workers.

    Args:
        source: The rows of ``loader``, from :func:`find_tensor_rows`.
        device_tensors: The cache that provides their tensors on ``device``.
    """

    def __init__(
        self,
        loader: DataLoader,
        step_seed: int,
        source: tuple[Sequence[Tensor], Tensor],
        device_tensors: DeviceTensors,
        device: torch.device,
    ) -> None:
        super().__init__(loader, 0, step_seed)
        (self._tensors, self._rows), self._device_tensors, self._device = source, device_tensors, device

    def _read_epoch(self, epoch: int) -> Iterator[Batch]:
        """Yield the batches that the loader would, after one transfer of the epoch's row indices."""
        index_loader = copy.copy(self)
        vars(index_loader).update(dataset=range(len(self._rows)), num_workers=0, pin_memory=False)
        # Workers read ahead, and a sampler that is read past its end draws more random numbers.
        positions = list(islice(DataLoader.__iter__(index_loader), None if self.num_workers else len(self)))
        tensors = self._device_tensors.get_tensors(self._tensors, self._device)
        rows = self._rows[[position for batch in positions for position in batch]]
        batch_sizes = list(map(len, positions))
        indices = {
            device: rows.to(device, non_blocking=True).split(batch_sizes)
            for device in {tensor.device for tensor in tensors}
        }
        for index in range(len(positions)):
            yield [tensor.index_select(0, indices[tensor.device][index]) for tensor in tensors]


def find_tensor_rows(loader: DataLoader) -> tuple[Sequence[Tensor], Tensor] | None:
    """Return the tensors that ``loader`` indexes, and the row in them of each of its samples.

    Return None unless it comes from :func:`enable_batched_indexing`, and all its tensors are plain and dense.
    """
    dataset: Any = loader.dataset
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    if type(dataset) is not ArrayDataset or loader.collate_fn is not list or loader.persistent_workers:
        return None
    if not all(
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
        and not tensor.requires_grad
        for tensor in dataset.tensors
    ):
        return None
    rows = torch.arange(len(dataset), device="cpu")
    for indices in reversed(subsets):
        rows = rows[torch.as_tensor(indices, device="cpu")]
    return dataset.tensors, rows
