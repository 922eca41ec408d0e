"""Fast detection of mutations to the objects that are reachable from a set of roots."""

import inspect
import logging
import math
import operator
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterable, Iterator, MutableMapping
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import lightning.pytorch as pl
import numpy as np
import pytorch_lightning
from torch import Tensor, nn

from lightning_bounds._installations import get_package_name, is_user_code
from lightning_bounds._randomness import GENERATOR_TYPES
from lightning_bounds._traversal import traverse
from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.introspection._object_graph import (
    SHARED_DATA_TYPES,
    get_children,
    get_referenced_names,
    walk_object_graph,
)

# An array of more than _MAX_COMPARED_VALUES is compared by a sample of its values.
_MAX_COMPARED_VALUES, _SAMPLED_VALUES = 4096, 256
#: The value of a name or key that is not defined.
ABSENT = object()
_CONTAINER_TYPES = (dict, list, tuple, deque, set)
_ATOMIC_TYPES = (type(None), int, float, str, bytes, np.generic)
_LEAF_TYPES = (*_ATOMIC_TYPES, logging.Logger, pl.Trainer, pytorch_lightning.Trainer)
_STATE_TYPES = (*_CONTAINER_TYPES, SimpleNamespace, Namespace, MutableMapping, Tensor, np.ndarray, nn.Module)
_CODE_TYPES = (type, ModuleType, FunctionType, MethodType, partial, staticmethod, classmethod, property)


class Snapshot:
    """A record of the state reachable from ``roots``. It compares by identity, which takes microseconds.

    Args:
        closed: The types to exclude.
        skip: The ids of objects to exclude.
        package: The user's package. If set, the class attributes and globals of user code are tracked too.
        user_objects_only: Whether to exclude library objects, wherever they are referenced.
        max_items: A longer container is compared only by its length, and its items are not tracked.

    Attributes:
        objects, tensors, functions: The objects, tensors and user functions that were visited.
        containers: The mutable containers among them, with a `NamedValues` for the variables that code names.
    """

    def __init__(
        self,
        roots: Iterable[object],
        closed: tuple[type, ...] = (),
        skip: Collection[int] = (),
        package: str | None = None,
        user_objects_only: bool = False,
        max_items: int = 1024,
    ) -> None:
        self.tensors: list[Tensor] = []
        self.functions: list[FunctionType] = []
        self.containers: list[Any] = []
        self._arrays: list[np.ndarray] = []
        self._max_items, skipped_ids, excluded_types = max_items, set(skip), (*_LEAF_TYPES, *closed)

        def is_watched(value: object) -> bool:
            """Return whether to track ``value``, given ``closed``, ``skip`` and ``user_objects_only``."""
            if id(value) in skipped_ids or isinstance(value, excluded_types):
                return False
            return not user_objects_only or _is_user_object(value, package or "")

        def watch_value(value: object) -> Iterable[object]:
            """Start tracking ``value``, and return those of its children that are to be tracked too."""
            code_children = () if package is None else self._track_code(value, package)
            return filter(is_watched, chain(self._track_value(value), code_children))

        self.objects = list(traverse(filter(is_watched, roots), watch_value))
        self._views: list[Any] = [
            container.values() if isinstance(container, dict) else container for container in self.containers
        ]
        self._small_views = [view for view in self._views if len(view) <= max_items]
        self.record_state()

    def _track_value(self, value: Any) -> Iterable[object]:
        """Track ``value`` if it is mutable, and return its children."""
        if isinstance(value, Tensor):
            if not value.is_inference():
                self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            self._arrays.append(sample_array(value))
        elif isinstance(value, NamedValues):
            self.containers.append(value)
        elif isinstance(value, _CONTAINER_TYPES):
            if not isinstance(value, tuple):
                self.containers.append(value)
            if len(value) <= self._max_items:
                return list(value.values() if isinstance(value, dict) else value)
        elif not isinstance(value, FunctionType | MethodType | ModuleType) and not is_table(value):
            return [vars(value)] if isinstance(getattr(value, "__dict__", None), dict) else ()
        return ()

    def _track_code(self, value: Any, package: str) -> Iterable[object]:
        """Return the classes, functions, globals and closure cells of user code that ``value`` refers to.

        If ``value`` is a user function, it is also appended to ``functions``.
        """
        if type(value) in _CONTAINER_TYPES:
            return ()
        if isinstance(value, MethodType | partial | staticmethod | classmethod | property):
            return [
                getattr(value, name, None)
                for name in ("__func__", "__self__", "func", "args", "keywords", "fget")
            ]
        if isinstance(value, ModuleType):
            return [NamedValues(vars(value))] if is_user_code(value.__name__, package) else ()
        if isinstance(value, NamedValues):
            return [named_value for named_value in value if _is_user_object(named_value, package)]
        if not isinstance(value, FunctionType | type):
            if not is_user_code(type(value).__module__, package):
                return ()
            slots = [
                name
                for name, _ in inspect.getmembers(type(value), inspect.ismemberdescriptor)
                if name[:2] != "__"
            ]
            return [type(value), NamedValues(value, slots)] if slots else [type(value)]
        if not is_user_code(value.__module__, package):
            return ()
        if isinstance(value, type):
            methods = [part for part in vars(value).values() if isinstance(part, _CODE_TYPES)]
            return [*value.__bases__, *methods, NamedValues(value)]
        self.functions.append(value)
        code, names = value.__code__, get_referenced_names(value.__code__)
        cells = [
            cell
            for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True)
            if name != "__class__"
        ]
        return [
            NamedValues(value.__globals__, [name for name in names if not name.startswith("__")]),
            *(NamedValues(cell, ["cell_contents"]) for cell in cells),
            # Modules that the function imports itself.
            *(sys.modules[name] for name in names if name in sys.modules and name != "__main__"),
            vars(value),
            *get_children(value).values(),
        ]

    def record_state(self) -> None:
        """Record the current state as the reference for later comparisons."""
        self._items = list(chain.from_iterable(self._small_views))
        self._lengths, self._array_versions = list(map(len, self._views)), self._get_array_versions()

    def has_changed(self) -> bool:
        """Return whether any tracked object has changed since :meth:`record_state`."""
        return not (
            self._lengths == list(map(len, self._views))
            and all(map(operator.is_, self._items, chain.from_iterable(self._small_views)))
            and self._array_versions == self._get_array_versions()
        )

    def _get_array_versions(self) -> list[object]:
        """Return the version counter of each tracked tensor, and the bytes of each tracked NumPy array."""
        return [*map(compat.get_tensor_version, self.tensors), *map(np.ndarray.tobytes, self._arrays)]


class NamedValues:
    """A live view of the attributes ``names`` of an object, or of those entries of a globals dict.

    If ``names`` is None, it shows all names of a class or globals dict that do not start with two underscores.
    """

    def __init__(self, owner: Any, names: Collection[str] | None = None) -> None:
        self._owner, self._fixed_names = owner, names
        self._namespace = vars(owner) if isinstance(owner, type) else owner if type(owner) is dict else None
        self._names, self._namespace_size = names or (), -1

    def __len__(self) -> int:
        return len(self.keys())

    def __iter__(self) -> Iterator[object]:
        """Iterate over the current values of the names, with ``ABSENT`` for an undefined one."""
        get_value = self._get_attribute if self._namespace is None else self._namespace.get
        return map(get_value, self.keys(), repeat(ABSENT))

    def __setitem__(self, name: str, value: object) -> None:
        (operator.setitem if type(self._owner) is dict else setattr)(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        (operator.delitem if type(self._owner) is dict else delattr)(self._owner, name)

    def keys(self) -> Collection[str]:
        """Return the names in the view."""
        if self._fixed_names is None and self._namespace_size != len(namespace := self._namespace or {}):
            self._names = [name for name in list(namespace) if not name.startswith("__")]
            self._namespace_size = len(namespace)
        return self._names

    def items(self) -> Iterator[tuple[str, object]]:
        """Yield each defined name with its value."""
        return ((name, value) for name, value in zip(self.keys(), self, strict=True) if value is not ABSENT)

    def _get_attribute(self, name: str, default: object) -> object:
        """Return the owner's attribute ``name``, or ``default`` if it is missing or the owner is an empty cell."""
        with suppress(ValueError):  # Reading an empty closure cell raises ValueError.
            return getattr(self._owner, name, default)
        return default


def sample_array[T: (np.ndarray, Tensor)](array: T) -> T:
    """Return ``array`` if it is small, and otherwise a strided view of a few hundred of its values."""
    if math.prod(array.shape) <= _MAX_COMPARED_VALUES:
        return array
    samples_per_axis = int(_SAMPLED_VALUES ** (1 / array.ndim))
    return array[tuple(slice(None, None, math.ceil(size / samples_per_axis)) for size in array.shape)]


def is_table(value: object) -> bool:
    """Return whether ``value`` is a pandas DataFrame or Series, without importing pandas."""
    return hasattr(type(value), "iloc") and hasattr(type(value), "equals")


def _is_user_object(value: object, package: str) -> bool:
    """Return whether ``value`` is a container, an array, code, an accumulator, or an instance of a user class.

    Other library objects, such as experiment trackers, may be mutated by background threads at any time.
    """
    return (
        isinstance(value, (*_STATE_TYPES, *_CODE_TYPES, *SHARED_DATA_TYPES, *GENERATOR_TYPES, NamedValues))
        or is_user_code(type(value).__module__, package)
        or is_table(value)
        or (hasattr(type(value), "reset") and not hasattr(type(value), "close"))
    )


def list_shared_objects(*owners: object) -> list[object]:
    """Return what copies of ``owners`` share with them: their data, their classes and their functions."""
    return [
        value if isinstance(value, (*SHARED_DATA_TYPES, FunctionType, type)) else type(value)
        for _, value, _ in walk_object_graph(owners, (*SHARED_DATA_TYPES, FunctionType))
    ]


def snapshot_shared_state(module: nn.Module, *others: object, closed: tuple[type, ...] = ()) -> Snapshot:
    """Return a snapshot of ``others`` and of what all copies of ``module`` share: data, classes and their globals."""
    shared_objects = [
        value if isinstance(value, SHARED_DATA_TYPES) else type(value)
        for _, value, _ in walk_object_graph(module, SHARED_DATA_TYPES)
    ]
    return Snapshot(
        [*shared_objects, *others],
        closed,
        package=get_package_name(module),
    )
