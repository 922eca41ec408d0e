"""Traversal of all objects reachable from a root, flattened by path so that two object graphs can be compared."""

import inspect
import logging
import pickle
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from hashlib import sha256
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
import pytorch_lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_bounds._traversal import traverse
from lightning_bounds.integration import _compat as compat
from lightning_bounds.reporting._candidate_format import format_candidate
from lightning_bounds.tuning.introspection._descriptions import describe_value

#: The attribute names, keys and indices that lead from a root object to a value.
ObjectPath = tuple[Hashable, ...]
_Entry = tuple[ObjectPath, Any, ObjectPath]
FlatState = dict[ObjectPath, Hashable]
#: The last path elements under which a flattened state lists a tensor's values and its ``requires_grad`` flag.
VALUES_KEY, REQUIRES_GRAD_KEY = "<values>", "<requires_grad>"

_ATOMIC_TYPES = (
    type(None),
    int,
    float,
    str,
    bytes,
    np.generic,
    type,
    Enum,
    PurePath,
    torch.dtype,
    torch.device,
)
DATAMODULE_TYPES = (pl.LightningDataModule, pytorch_lightning.LightningDataModule)
#: The types that all copies of a module share. Copying a data module would also copy its Trainer.
SHARED_DATA_TYPES = (Dataset, DataLoader, *DATAMODULE_TYPES)
_LEAF_TYPES = (
    pl.Trainer,
    pytorch_lightning.Trainer,
    Tensor,
    np.ndarray,
    ModuleType,
    logging.Logger,
    BuiltinFunctionType,
)


class SettingEntry(NamedTuple):
    """The entry of a flattened state for a value that :func:`is_setting` accepts, holding its ``repr``."""

    text: str


def is_setting(value: object) -> bool:
    """Return whether ``value`` is atomic, such as a number, a string or a class, or a list or tuple of such values."""
    return isinstance(value, _ATOMIC_TYPES) or (type(value) in (list, tuple) and all(map(is_setting, value)))  # type: ignore[call-overload]


def get_children(value: Any) -> Mapping[Any, Any]:
    """Return the objects that ``value`` refers to directly, by attribute name, key or index."""
    if isinstance(value, (nn.Module, *DATAMODULE_TYPES)):
        return compat.get_module_contents(value)
    if isinstance(value, _LEAF_TYPES) or is_setting(value):
        return {}
    if isinstance(value, dict):
        # An object key, such as a weight, has a different identity in each module, so use indices instead.
        return value if all(map(is_setting, value)) else dict(enumerate(value.items()))
    if isinstance(value, list | tuple | deque | set | frozenset):
        return dict(enumerate(value))
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, MethodType):
        return {"__func__": value.__func__, "__self__": value.__self__}
    if isinstance(value, FunctionType):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        closure_values = {name: cell.cell_contents for name, cell in cells.items() if cell != CellType()}
        return {**closure_values, "__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    slot_values = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return {**slot_values, **getattr(value, "__dict__", {})}


@cache
def get_referenced_names(code: CodeType) -> frozenset[str]:
    """Return the names and string constants in ``code``, any of which may be a global or an attribute that it uses."""
    nested_names = (get_referenced_names(part) for part in code.co_consts if isinstance(part, CodeType))
    constants = (part for part in code.co_consts if isinstance(part, str) and part.isidentifier())
    return frozenset(code.co_names).union(constants, *nested_names)


def walk_object_graph(
    root: object, leaf_types: tuple[type, ...] = (), is_leaf: Callable[[Any], bool] = lambda value: False
) -> Iterator[_Entry]:
    """Yield ``(path, value, first path to the same object)`` breadth first.

    It does not enter instances of ``leaf_types``, or objects that ``is_leaf`` accepts.
    """
    first_paths: dict[int, ObjectPath] = {}

    def make_entry(path: ObjectPath, value: object) -> _Entry:
        """Return ``(path, value, first path to value)``, and record ``path`` if ``value`` is a new object."""
        return path, value, path if is_setting(value) else first_paths.setdefault(id(value), path)

    def get_child_entries(entry: _Entry) -> list[_Entry]:
        """Return the entries of the children of ``entry``, or none for a leaf or an object already visited."""
        path, value, first_path = entry
        if first_path is not path or isinstance(value, leaf_types) or is_leaf(value):
            return []
        return [make_entry((*path, key), part) for key, part in get_children(value).items()]

    return traverse([make_entry((), root)], get_child_entries)


def flatten_state(
    root: object, leaf_types: tuple[type, ...] = (), skip_values: Collection[int] = ()
) -> FlatState:
    """Return a comparable description of each object reachable from ``root`` by path, including which are aliases.

    Instances of ``leaf_types`` are described by identity. The values of tensors whose ids are in ``skip_values`` are
    omitted.
    """
    state: FlatState = {}
    for path, value, first_path in walk_object_graph(root, leaf_types):
        if first_path is not path:
            state[path] = "same as", first_path
        elif is_setting(value):
            state[path] = SettingEntry(repr(value))
        elif isinstance(value, leaf_types):
            state[path] = id(value)
        elif isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            state[path], state[(*path, REQUIRES_GRAD_KEY)] = (value.dtype, value.shape), value.requires_grad
            state[(*path, VALUES_KEY)] = None if id(value) in skip_values else describe_value(value)
        else:
            state[path] = _describe_shallow(value)
    return state


def _describe_shallow(value: Any) -> Hashable:
    """Return a comparable description of ``value`` that excludes its children."""
    if isinstance(value, FunctionType):
        return value.__code__
    if isinstance(value, nn.Module):
        # Include the code, because dynamically created classes may share a name.
        forward = inspect.getattr_static(type(value), "forward")
        code = forward.__code__ if isinstance(forward, FunctionType) else None
        return type(value).__qualname__, code, *(name for name, _ in value.named_children())
    if isinstance(value, dict | Tensor) or get_children(value):
        return type(value).__qualname__
    with suppress(TypeError, AttributeError, RuntimeError, pickle.PicklingError):
        return sha256(pickle.dumps(value)).digest()
    return format_candidate(value)


def find_differing_paths(first: FlatState, second: FlatState) -> list[ObjectPath]:
    """Return the paths whose entries differ between two flattened states, or exist in only one."""
    return [path for path in {**first, **second} if first.get(path, ...) != second.get(path, ...)]


def get_value_at(root: object, path: ObjectPath) -> Any:
    """Return the object at ``path`` from ``root``."""
    for key in path:
        root = get_children(root)[key]
    return root


def is_assignable(root: object, path: ObjectPath, shared_types: tuple[type, ...]) -> bool:
    """Return whether ``path`` can be set in a deep copy of ``root`` without affecting the original."""
    containers = [get_value_at(root, path[:length]) for length in range(len(path))]
    uncopied_types = (FunctionType, MethodType, *shared_types)
    immutable_types = (tuple, set, frozenset, partial)
    return not isinstance(containers[-1], immutable_types) and not any(
        isinstance(container, uncopied_types) for container in containers[1:]
    )


def set_value_at(root: object, path: ObjectPath, value: object) -> None:
    """Set the item or attribute at ``path`` from ``root`` to ``value``, bypassing any custom ``__setattr__``."""
    container, key = get_value_at(root, path[:-1]), path[-1]
    if isinstance(container, dict | list | deque):
        container[key] = value  # type: ignore[index]
    else:
        object.__setattr__(container, str(key), value)


def format_path(path: ObjectPath) -> str:
    """Return ``path`` as a dotted name, without the special keys of tensors."""
    return ".".join(str(key) for key in path if key not in (VALUES_KEY, REQUIRES_GRAD_KEY))
