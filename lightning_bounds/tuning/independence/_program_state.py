"""A backup of the user's state that all jobs share: globals, class attributes, closures and datasets."""

import math
import operator
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from lightning_bounds._randomness import build_restore_callback, is_seedable_generator
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import Callback
from lightning_bounds.tuning.executors._executor import InvalidSearchError
from lightning_bounds.tuning.introspection._descriptions import describe_value
from lightning_bounds.tuning.introspection._snapshot import (
    ABSENT,
    NamedValues,
    Snapshot,
    is_table,
    sample_array,
)

# Arrays are copied, smallest first, up to this total. A change to any other array is an error.
_MAX_COPIED_BYTES = 2**29
# The items of a longer container are restored, but not searched for further state.
_MAX_SEARCHED_ITEMS = 2**16
_INTEGER_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Backup(ABC):
    """The saved entries of one mutable object, ``owner``. An entry is the unit in which changes are tracked."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.saved_entries = self.read_entries()

    @abstractmethod
    def read_entries(self) -> dict[Hashable, Any]:
        """Return the current entries, which later changes to ``owner`` do not affect."""

    @abstractmethod
    def find_changed_keys(self) -> Collection[Hashable]:
        """Return the keys of the entries that differ from the saved ones."""

    @abstractmethod
    def write_entry(self, key: Any, value: Any) -> None:
        """Set the entry ``key`` of ``owner`` to ``value``."""


#: An entry of an object's backup.
Location = tuple[_Backup, Hashable]


class _MappingBackup(_Backup):
    """The backup of a dict or a namespace, with an entry for each key."""

    def read_entries(self) -> dict[Hashable, Any]:
        return dict(self.owner.items())

    def find_changed_keys(self) -> Collection[Hashable]:
        saved, current = self.saved_entries, self.read_entries()
        return [key for key in saved | current if saved.get(key, ABSENT) is not current.get(key, ABSENT)]

    def write_entry(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del self.owner[key]
        else:
            self.owner[key] = value


class _CollectionBackup(_Backup):
    """The backup of a list, deque or set."""

    def read_entries(self) -> dict[Hashable, Any]:
        return {"items": set(self.owner) if isinstance(self.owner, set) else list(self.owner)}

    def find_changed_keys(self) -> Collection[Hashable]:
        saved, current = self.saved_entries["items"], self.owner
        if isinstance(current, set):
            return () if saved == current else ["items"]
        return () if len(saved) == len(current) and all(map(operator.is_, saved, current)) else ["items"]

    def write_entry(self, key: Any, value: Any) -> None:
        self.owner.clear()
        (self.owner.extend if isinstance(self.owner, list | deque) else self.owner.update)(value)


class _TableBackup(_Backup):
    """The backup of a pandas DataFrame or Series."""

    def read_entries(self) -> dict[Hashable, Any]:
        return {"table": self.owner.copy()}

    def find_changed_keys(self) -> Collection[Hashable]:
        return () if self.owner.equals(self.saved_entries["table"]) else ["table"]

    def write_entry(self, key: Any, value: Any) -> None:
        self.owner.__setstate__(value.copy().__getstate__())


class _ArrayBackup(_Backup):
    """The backup of the values of a tensor or NumPy array, and of a tensor's storage and autograd state."""

    def read_entries(self) -> dict[Hashable, Any]:
        array = self.owner
        if isinstance(array, np.ndarray):
            return {"values": array.copy()}
        autograd_state: dict[Hashable, Any] = (
            {"requires_grad": array.requires_grad, "grad": array.grad} if array.is_leaf else {}
        )
        return {"values": (array.data, array.detach().clone()), **autograd_state}

    def find_changed_keys(self) -> Collection[Hashable]:
        array, saved = self.owner, self.saved_entries
        if isinstance(array, np.ndarray):
            return () if _has_same_bits(array, saved["values"]) else ["values"]
        storage, values = saved["values"]
        is_unchanged = array.data_ptr() == storage.data_ptr() and _has_same_bits(array.detach(), values)
        keys = [
            key for key in ("requires_grad", "grad") if key in saved and getattr(array, key) is not saved[key]
        ]
        return keys if is_unchanged else ["values", *keys]

    def write_entry(self, key: Any, value: Any) -> None:
        if key != "values":
            setattr(self.owner, key, value)
        elif isinstance(self.owner, np.ndarray):
            np.copyto(self.owner, value)
        else:
            storage, values = value
            self.owner.data = storage if _has_same_bits(storage, values) else storage.copy_(values)


class ProgramState:
    """A backup of the state that is reachable from ``data_sources``, and from the user's code in ``code_roots``.

    It does not enter most library objects, and cannot restore files or iterators. `IndependenceCheck` detects when
    such state affects training.

    Args:
        code_roots: The classes, functions and other objects that jobs share.
        data_sources: The objects that produce the batches. Library objects in them, such as transforms, are entered.
        package: The top-level package of the user's module.
    """

    def __init__(self, code_roots: Sequence[object], data_sources: Sequence[object], package: str) -> None:
        self._code_roots, self._data_sources, self._package = code_roots, data_sources, package
        self._save_state()

    def _save_state(self) -> None:
        """Find the reachable objects, and back them up."""
        data = Snapshot(self._data_sources, (Callback,), max_items=_MAX_SEARCHED_ITEMS)
        code = Snapshot(
            [*self._code_roots, *data.objects],
            (Callback,),
            package=self._package,
            user_objects_only=True,
            max_items=_MAX_SEARCHED_ITEMS,
        )
        self._imported_modules = set(sys.modules)
        self._backups: list[_Backup] = [
            (_MappingBackup if isinstance(container, dict | NamedValues) else _CollectionBackup)(container)
            for container in code.containers
        ]
        self._backups += [_TableBackup(value) for value in code.objects if is_table(value)]
        self._generators = list(filter(is_seedable_generator, code.objects))
        self._restore_generators = list(map(build_restore_callback, self._generators))
        self._uncopied_arrays: list[tuple[Any, object]] = []
        free_bytes: float = _MAX_COPIED_BYTES
        for array in sorted(filter(_is_writable_array, code.objects), key=_count_bytes):
            free_bytes -= _count_bytes(array)
            if free_bytes >= 0:
                self._backups.append(_ArrayBackup(array))
            else:
                self._uncopied_arrays.append((array, _sample_state(array)))
        # The snapshot compares all small containers at once, which is many times faster.
        self._snapshot = code
        self._unwatched_backups = [
            backup
            for backup in self._backups
            if isinstance(backup, _ArrayBackup | _TableBackup) or len(backup.owner) > _MAX_SEARCHED_ITEMS
        ]

    def find_changes(self) -> list[Location]:
        """Return the entries that differ from the backup. Raise if an array changed that was too large to copy."""
        for array, state in self._uncopied_arrays:
            if _sample_state(array) != state:
                raise InvalidSearchError(
                    f"A job changed the array {self._find_name(array)!r} of shape {tuple(array.shape)} in place, and "
                    "later jobs and the refit would see that change. ModelSelection restores at most "
                    f"{_MAX_COPIED_BYTES >> 20} MiB of arrays. Make the change before fit, or to a copy."
                )
        return [
            (backup, key)
            for backup in (self._backups if self._snapshot.has_changed() else self._unwatched_backups)
            for key in backup.find_changed_keys()
            if not self._is_new_definition(backup, key)
        ]

    def list_used_generators(self) -> list[object]:
        """Return the random generators whose state differs from the backup."""
        return [
            generator
            for generator, restore_generator in zip(self._generators, self._restore_generators, strict=True)
            if describe_value(build_restore_callback(generator).args)
            != describe_value(restore_generator.args)
        ]

    def restore(self, locations: Iterable[Location] | None = None) -> None:
        """Restore the random generators and the entries at ``locations``, by default all that have changed."""
        changes = self.find_changes() if locations is None else locations
        for backup, key in changes:
            backup.write_entry(key, backup.saved_entries.get(key, ABSENT))
        if locations is None and changes:
            self._snapshot.record_state()
        for restore_generator in self._restore_generators:
            restore_generator()

    def keep_initialization[T](self, action: Callable[[], T]) -> T:
        """Add to the backup the changes that ``action`` makes only once per process, and return its last result.

        Such an initialization is guarded by state that cannot be restored, such as a ``functools.cache``, so it would
        not be repeated after a restore. If ``action`` changes anything, it runs again. Its changes are left in place.
        """
        self.restore()
        result = action()
        if not (first_changes := self.find_changes()):
            return result
        entries = {backup: backup.read_entries() for backup in {backup for backup, _ in first_changes}}
        self.restore(first_changes)
        result = action()
        second_changes = self.find_changes()
        if not (initialized_locations := set(first_changes).difference(second_changes)):
            return result
        self.restore(second_changes)
        for backup, key in initialized_locations:
            backup.write_entry(key, entries[backup].get(key, ABSENT))
        self._save_state()
        return action()

    def _is_new_definition(self, backup: _Backup, key: Any) -> bool:
        """Return whether an import added the entry ``key``, as to a registry. No later import would add it again."""
        if key in backup.saved_entries:
            return False
        value = backup.read_entries()[key] if isinstance(backup.owner, NamedValues) else backup.owner[key]
        if isinstance(value, ModuleType):
            return True
        return isinstance(value, type | FunctionType) and value.__module__ not in self._imported_modules

    def _find_name(self, value: object) -> str:
        """Return the name of a variable or attribute that holds ``value``, or ``"?"`` if there is none."""
        entries = (item for backup in self._backups for item in backup.saved_entries.items())
        return next((str(name) for name, entry in entries if entry is value), "?")


def _is_writable_array(value: object) -> TypeGuard[Tensor | np.ndarray]:
    """Return whether ``value`` is a dense tensor or a writable NumPy array."""
    if isinstance(value, np.ndarray):
        return value.flags.writeable
    return (
        type(value) in (Tensor, nn.Parameter)
        and isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized or value.is_inference())
    )


def _count_bytes(array: Tensor | np.ndarray) -> float:
    """Return the size of a copy of ``array``, or infinity for a memory-mapped file, which must not be loaded."""
    return math.inf if isinstance(array, np.memmap) else array.nbytes


def _sample_state(array: Tensor | np.ndarray) -> object:
    """Return a sample of the values of ``array``, with the version counter of a tensor."""
    if isinstance(array, np.ndarray):
        return sample_array(array).tobytes()
    return compat.get_tensor_version(array), repr(sample_array(array.detach()).tolist())


def _has_same_bits(first: Any, second: Any) -> bool:
    """Return whether two tensors, or two NumPy arrays, are identical. Unlike with ``==``, NaN equals NaN."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if isinstance(first, Tensor):
        dtype = _INTEGER_TYPES.get(first.itemsize, first.dtype)
        return torch.equal(first.view(dtype), second.view(dtype))
    if first.dtype.kind in "biuf" and first.itemsize in _INTEGER_TYPES:
        return np.array_equal(first.view(f"u{first.itemsize}"), second.view(f"u{first.itemsize}"))
    return bool(first.tobytes() == second.tobytes())
