"""Containers for one number per sample: an append-only buffer and a multiset of integers."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.data._arrays import Array, as_tensor, to_numpy
from lightning_bounds.data._ranks import RankGroup


class VectorBuffer:
    """An append-only vector on the device of the first values added, which never synchronizes with that device.

    A list of small tensors that outlive large ones would fragment gigabytes of freed memory. The first allocation has
    space for ``initial_capacity`` values.
    """

    def __init__(self, initial_capacity: int = 0) -> None:
        self.initial_capacity = initial_capacity
        self._buffer: Tensor | None = None
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, values: Array) -> None:
        """Append ``values``, growing the buffer and promoting its dtype if necessary."""
        values = as_tensor(values)
        start, self._size = self._size, self._size + len(values)
        with torch.inference_mode():  # Allows in-place writes to both inference tensors and normal tensors.
            old_buffer = values[:0] if self._buffer is None else self._buffer
            dtype = torch.promote_types(old_buffer.dtype, values.dtype)
            if self._buffer is None or self._size > len(old_buffer) or dtype != old_buffer.dtype:
                capacity = (
                    self.initial_capacity
                    if self._size <= self.initial_capacity
                    else max(2 * self._size, 1024)
                )
                self._buffer = old_buffer.new_empty(capacity, dtype=dtype)
                self._buffer[:start] = old_buffer[:start]
            self._buffer[start : self._size].copy_(values, non_blocking=not self._buffer.is_cpu)

    def to_tensor(self) -> Tensor:
        return torch.empty(0, dtype=torch.int64) if self._buffer is None else self._buffer[: self._size]

    def gather_values(self, ranks: RankGroup) -> np.ndarray:
        """Return the values of all ranks, concatenated in rank order."""
        arrays = ranks.gather(to_numpy(self.to_tensor()))
        arrays = [array for array in arrays if len(array)] or arrays[
            :1
        ]  # An empty array may have another dtype.
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


@dataclass(frozen=True)
class IntegerMultiset:
    """A multiset of integers, stored as a sorted array with repetitions."""

    sorted_values: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def from_arrays(cls, *arrays: np.ndarray) -> "IntegerMultiset":
        values = np.concatenate([np.empty(0, np.int64), *arrays])
        values.sort()
        return cls(values)

    def __add__(self, other: "IntegerMultiset") -> "IntegerMultiset":
        if len(self.sorted_values) and len(other.sorted_values):
            return IntegerMultiset.from_arrays(self.sorted_values, other.sorted_values)
        return self if len(self.sorted_values) else other

    def __getitem__(self, values: np.ndarray) -> np.ndarray:
        """Return the multiplicity of each of ``values``."""
        return np.searchsorted(self.sorted_values, values, "right") - np.searchsorted(
            self.sorted_values, values, "left"
        )

    def merge(self, other: "IntegerMultiset") -> "IntegerMultiset":
        """Return this multiset with the entries of ``other`` whose value does not occur in it."""
        return self + IntegerMultiset(other.sorted_values[self[other.sorted_values] == 0])

    def get_unique_values(self) -> np.ndarray:
        return self.sorted_values[
            np.r_[True, self.sorted_values[1:] != self.sorted_values[:-1]][: len(self.sorted_values)]
        ]

    def has_duplicates(self) -> bool:
        return bool((self.sorted_values[1:] == self.sorted_values[:-1]).any())

    def count_matches(self, other: "IntegerMultiset") -> int:
        """Count the entries of ``other``, with repetitions, whose value occurs in this multiset."""
        match_count = 0
        for start in range(0, len(other.sorted_values) if len(self.sorted_values) else 0, 2**16):
            chunk = other.sorted_values[start : start + 2**16]
            # Searching only the range that this chunk spans improves cache locality.
            low, high = np.searchsorted(self.sorted_values, chunk[[0, -1]])
            search_range = self.sorted_values[min(low, len(self.sorted_values) - 1) : high + 1]
            match_count += int(
                np.count_nonzero(
                    search_range.take(np.searchsorted(search_range, chunk), mode="clip") == chunk
                )
            )
        return match_count
