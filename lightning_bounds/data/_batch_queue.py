"""Concatenation of small batches, so that work on each sample launches its kernels once for many batches."""

import torch
from torch import Tensor

from lightning_bounds.data._batches import Batch, iter_arrays, map_tensors

# The number of values in a concatenated batch, chosen to fit in a CPU's cache and to amortize a GPU's kernel launches.
_MAX_CPU_VALUES, _MAX_DEVICE_VALUES = 2**19, 2**22


class BatchQueue:
    """Holds batches of one layout until they are concatenated. Each method returns the (batch, size) that are due."""

    def __init__(self) -> None:
        self._batches: list[Batch] = []
        self._layout: object = None
        self.sample_count = 0

    @staticmethod
    def accepts(batch: Batch, sample_count: int) -> bool:
        """Return whether ``batch`` can be concatenated, and is small enough for the queue to hold two such batches."""
        return (
            sample_count > 1
            and _describe_layout(batch, sample_count) is not None
            and 2 * sample_count <= _compute_capacity(batch)
        )

    def add(self, batch: Batch, sample_count: int) -> list[tuple[Batch, int]]:
        """Queue a ``batch`` that :meth:`accepts` has accepted. Its tensors must not be modified afterwards."""
        layout = _describe_layout(batch, sample_count)
        fits = layout == self._layout and self.sample_count + sample_count <= _compute_capacity(batch)
        due_batches = [] if fits else self.flush()
        self._batches.append(batch)
        self._layout, self.sample_count = layout, self.sample_count + sample_count
        return due_batches

    def flush(self) -> list[tuple[Batch, int]]:
        """Empty the queue, and return the concatenation of its batches if it had any."""
        batches, sample_count = self._batches, self.sample_count
        self._batches, self.sample_count = [], 0
        if not batches:
            return []
        columns = zip(*map(iter_arrays, batches), strict=True)
        return [(map_tensors(batches[0], lambda _: _concatenate(next(columns))), sample_count)]


def _concatenate(tensors: tuple[Batch, ...]) -> Tensor:
    """Concatenate ``tensors``. With ``out=``, autocast does not reject a half-precision dtype other than its own."""
    first = tensors[0]
    return torch.cat(tensors, out=first.new_empty((sum(map(len, tensors)), *first.shape[1:])))


def _describe_layout(batch: Batch, sample_count: int) -> object:
    """Return the structure, shapes and dtypes of ``batch``, or None unless it nests tensors with a row per sample."""
    if type(batch) is Tensor:
        is_dense = batch.layout == torch.strided and not (batch.is_nested or batch.is_quantized)
        has_rows = is_dense and not batch.requires_grad and batch.shape[:1] == (sample_count,)
        return (batch.shape[1:], batch.dtype, batch.device) if has_rows else None
    if type(batch) not in (list, tuple, dict):
        return None
    items = batch if type(batch) is dict else dict(enumerate(batch))
    layouts = tuple(_describe_layout(item, sample_count) for item in items.values())
    return None if not layouts or None in layouts else (type(batch), tuple(items), layouts)


def _compute_capacity(batch: Batch) -> int:
    """Return the number of samples of ``batch``'s layout that a queue holds."""
    tensors: list[Batch] = list(iter_arrays(batch))
    max_values = _MAX_CPU_VALUES if all(tensor.is_cpu for tensor in tensors) else _MAX_DEVICE_VALUES
    return max_values // max(1, sum(tensor.shape[1:].numel() for tensor in tensors))
