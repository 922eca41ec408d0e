"""Copies of samplers and streams that can be iterated while the user's loop iterates the originals."""

import copy
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Sampler

from lightning_bounds._errors import LightningBoundsError

_MAX_COPY_DEPTH = 6
# A longer vector is assumed to be data, such as a corpus of tokens, and not indices that may be shuffled.
_MAX_INDICES = 2**25


class UnrepeatableStreamError(LightningBoundsError):
    """A second pass over the stream would consume samples that the user's loop needs."""


class _IteratorPlaceholder:
    """A placeholder for an open file or a running iterator, which cannot be copied. Any use of it raises."""

    def __getattr__(self, name: str = "") -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UnrepeatableStreamError(
            "The data holds an open file or a running iterator, so it cannot be read a second time. "
            "Open the file, or make the iterator, inside __iter__."
        )

    def __iter__(self) -> NoReturn:
        self.__getattr__()

    __next__ = __iter__


def clone_iterable(source: Any) -> Any:
    """Return a copy of ``source`` that shares its samples, but not its cursors or its index lists.

    Iteration may shuffle those lists in place.
    """
    if not hasattr(source, "__dict__"):
        return source
    return _copy_object(source, _MAX_COPY_DEPTH)


def _copy_object(source: Any, depth: int) -> Any:
    """Return a shallow copy of ``source`` whose attributes are copied up to ``depth`` levels."""
    clone = copy.copy(source)
    state = {name: _copy_attribute(value, depth - 1) for name, value in vars(clone).items()}
    # Persistent workers belong to the user's loop.
    clone.__dict__ = {**state, "_iterator": None} if isinstance(clone, DataLoader) else state
    return clone


def _copy_attribute(value: Any, depth: int) -> Any:
    """Copy ``value`` if iteration may mutate it, or replace it with a placeholder if it is an iterator."""
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim != 1 or len(value) > _MAX_INDICES:
            return value
        return value.clone() if isinstance(value, Tensor) else value.copy()
    if depth and isinstance(value, Sampler | IterableDataset | DataLoader):
        return _copy_object(value, depth)
    if isinstance(value, Iterator):
        return _IteratorPlaceholder()
    if depth and type(value) is list:
        return [_copy_attribute(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        clone = copy.copy(value)
        for key, item in value.items():
            clone[key] = _copy_attribute(item, depth - 1)
        return clone
    return value
