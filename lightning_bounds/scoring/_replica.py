"""Replicas of the user's modules, which share their weights and nothing else that a step could change."""

import builtins
import copy
import io
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from functools import cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric

from lightning_bounds._installations import get_package_name, is_user_code
from lightning_bounds._randomness import GENERATOR_TYPES, find_generators
from lightning_bounds._traversal import traverse
from lightning_bounds.scoring._external_effects import NullWriter, is_writer
from lightning_bounds.scoring._weight_backup import get_storage

# A larger array is data or frozen weights, unless it is a metric's state. So are the items of a larger container.
_MAX_ARRAY_ELEMENTS, _MAX_REPLICATED_ITEMS = 2**20, 1024
_GENERATOR_SEARCH_DEPTH = 3
_ATOM_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_SHARED_TYPES = (nn.Parameter, Dataset, DataLoader, Enum, torch.jit.ScriptModule)
_LAYER_INTERNALS = vars(nn.Module()).keys() - {"_parameters"}
_CONTAINER_TYPES = (dict, list, deque, set)
_LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_class_lock = threading.RLock()
_active_replica: ContextVar["Replica"] = ContextVar("active_replica")


class Replica:
    """A mapping from the user's objects to their copies, starting from ``modules``.

    Layers, containers, small arrays, random generators, instances of the user's classes, and library objects that
    have a ``reset`` or ``state_dict`` method, or hold a random generator, are copied. Parameters, data and
    other library objects, such as locks, are shared. Files and experiment trackers are replaced by ones that discard
    their output. A function's copy has its own closure and global variables, so it reaches the replica where the
    original reaches the user's module.

    Args:
        modules: The modules to copy.
        in_place: Whether the layers keep their identity, and hold copies of their attributes while the replica is
            active. FSDP2 needs that, because it exchanges the parameters of the layers that it has wrapped.
        detaches_weights: Whether each parameter is replaced by one with the same storage that requires no gradient,
            so that a backward pass leaves the user's gradients unchanged.

    Attributes:
        shared_tensors: The parameters and the other tensors that were not copied.
        generators: The copies of random generators.
        metrics: The copies of torchmetrics metrics.
        ended_modules: The copies on which the hooks that end an epoch have run.
    """

    def __init__(
        self, modules: Iterable[nn.Module], in_place: bool = False, detaches_weights: bool = False
    ) -> None:
        modules = list(modules)
        self.shared_tensors: list[Tensor] = []
        self.generators: list[object] = []
        self.metrics: list[Metric] = []
        self.ended_modules: set[nn.Module] = set()
        # A LightningModule's own package is the user's code even if it is installed.
        self._package = next((get_package_name(item) for item in modules if hasattr(item, "log_dict")), "")
        self._weight_storages = {get_storage(weight) for item in modules for weight in item.parameters()}
        self._in_place, self._detaches_weights = in_place, detaches_weights
        # Each entry also holds the original, so that its id is not reused.
        self._copies: dict[int, tuple[object, Any]] = {}
        self._class_attributes: dict[type, dict[str, object]] = {}
        self._layer_attributes: list[tuple[nn.Module, dict[str, object]]] = []
        self._user_modules: dict[str | None, bool] = {}
        self._exit_stack: ExitStack | None = None
        for module in modules:
            self.replicate(module)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Redirect the methods and attributes of the user's classes to their copies, in this thread, for a block."""
        with ExitStack() as self._exit_stack:
            self._exit_stack.callback(setattr, self, "_exit_stack", None)
            self._exit_stack.callback(_active_replica.reset, _active_replica.set(self))
            for cls in list(self._class_attributes):
                self._exit_stack.enter_context(self._redirect_class(cls))
            for layer, attributes in self._layer_attributes:
                self._exit_stack.enter_context(_exchange_attributes(layer, attributes))
            yield

    def close(self) -> None:
        """Drop the references to the copies, whose cycles would otherwise keep their tensors until a collection."""
        self._copies.clear()
        self.ended_modules.clear()
        self._class_attributes.clear()

    def replicate(self, value: Any) -> Any:
        """Return the copy of ``value``, which is created on first use, or ``value`` itself if it is shared."""
        if type(value) in _ATOM_TYPES:
            return value
        if (entry := self._copies.get(id(value))) is not None:
            return entry[1]
        return self._register(value, self._create_copy(value))

    def _register[T](self, original: object, duplicate: T) -> T:
        self._copies[id(original)] = original, duplicate
        return duplicate

    def _is_user_code(self, module_name: str | None) -> bool:
        if module_name not in self._user_modules:
            self._user_modules[module_name] = is_user_code(module_name, self._package)
        return self._user_modules[module_name]

    def _create_copy(self, value: Any) -> Any:
        cls = type(value)
        if cls is nn.Parameter and self._detaches_weights:
            return nn.Parameter(value.detach(), requires_grad=False)
        if issubclass(cls, Tensor | np.ndarray):
            return self._copy_array(value, _MAX_ARRAY_ELEMENTS)
        if issubclass(cls, _SHARED_TYPES):
            return value
        if issubclass(cls, nn.Module):
            return self._copy_layer(value)
        if issubclass(cls, (*_CONTAINER_TYPES, tuple)):
            return self._copy_container(value)
        if issubclass(cls, GENERATOR_TYPES):
            with suppress(NotImplementedError):  # SystemRandom has no state.
                self.generators.append(value := copy.deepcopy(value))
            return value
        if issubclass(cls, type):
            self._add_class(value)
            return value
        if cls is FunctionType:
            return self._copy_function(value)
        if cls is ModuleType:
            is_user_module = self._is_user_code(value.__name__)
            return _ModuleView(self._get_namespace(vars(value))) if is_user_module else value
        if cls is _ModuleView:
            return _ModuleView(self._get_namespace(vars(value)))
        if cls in (MethodType, BuiltinMethodType, partial, staticmethod, classmethod, weakref.ref):
            return self._rebind_callable(value)
        if cls in weakref.ProxyTypes:
            with suppress(ReferenceError):
                return self.replicate(value.__repr__.__self__)
            return value
        return self._copy_instance(value)

    def _copy_array(self, array: Any, max_elements: float) -> Any:
        if isinstance(array, np.ndarray):
            return array.copy() if array.size <= max_elements and array.flags.writeable else array
        if (
            type(array) is Tensor
            and array.layout == torch.strided
            and not array.requires_grad
            and array.numel() <= max_elements
            and get_storage(array) not in self._weight_storages
        ):
            with torch.inference_mode(False):  # A normal tensor can be changed in every grad mode.
                return array.clone()
        self.shared_tensors.append(array)
        return array

    def _copy_layer(self, layer: nn.Module) -> nn.Module:
        duplicate = self._register(layer, layer if self._in_place else _create_instance(type(layer)))
        self._add_class(type(layer))
        for state in layer.metric_state.values() if isinstance(layer, Metric) else ():
            if isinstance(state, Tensor):
                self._register(state, self._copy_array(state, state.numel()))
        attributes = vars(layer).copy()
        for name, value in attributes.items():
            if name == "_modules":
                attributes[name] = {key: self.replicate(child) for key, child in value.items()}
            elif name in _LAYER_INTERNALS and not value:  # Most are empty tables of hooks.
                attributes[name] = value if type(value) in _ATOM_TYPES else type(value)()
            elif not (self._in_place and name == "_parameters"):
                attributes[name] = self.replicate(value)
        if isinstance(duplicate, Metric):
            self.metrics.append(duplicate)
            # Ranks run different numbers of steps on their replicas, so a metric must not wait for the others.
            attributes["distributed_available_fn"] = bool
        if not self._in_place:
            vars(duplicate).update(attributes)
        elif self._exit_stack is None:
            self._layer_attributes.append((layer, attributes))
        else:
            self._exit_stack.enter_context(_exchange_attributes(layer, attributes))
        return duplicate

    def _copy_container(self, container: Any) -> Any:
        is_small = len(container) <= _MAX_REPLICATED_ITEMS
        if isinstance(container, tuple):
            items = list(map(self.replicate, container)) if is_small else container
            if all(item is original for item, original in zip(items, container, strict=True)):
                return container
            return tuple.__new__(type(container), items) if hasattr(container, "_make") else tuple(items)
        is_standard = type(container).__module__ in ("builtins", "collections")
        try:
            duplicate = self._register(container, container.copy() if is_standard else copy.copy(container))
            if is_small and isinstance(duplicate, dict):
                for key, item in list(duplicate.items()):
                    if (replicated_item := self.replicate(item)) is not item:
                        duplicate[key] = replicated_item
                # A layer may be a key, and its copy must then find the same item.
                if any(isinstance(key, nn.Module) for key in duplicate):
                    items = [(self.replicate(key), item) for key, item in duplicate.items()]
                    duplicate.clear()
                    duplicate.update(items)
            elif is_small:
                items = list(map(self.replicate, duplicate))
                duplicate.clear()
                (duplicate.update if isinstance(duplicate, set) else duplicate.extend)(items)
        except Exception:  # An immutable subclass refuses in a way of its own.
            if is_standard:
                raise
            return container
        return duplicate

    def _copy_function(self, function: Any) -> Any:
        # A compiled function would compile again for the replica, and use up the user's recompilation limit.
        if (eager_function := vars(function).get("_torchdynamo_orig_callable")) is not None and (
            "_dynamo" in function.__code__.co_filename
        ):
            return self.replicate(eager_function)
        namespace = function.__globals__
        if self._is_user_code(namespace.get("__name__")):
            namespace = self._get_namespace(namespace)
        elif not any(map(self._is_user_object, traverse([function], _list_closure_values))):
            return function
        cells = function.__closure__ or ()
        new_cells = [cell for cell in cells if id(cell) not in self._copies]
        for cell in new_cells:
            self._register(cell, CellType())
        closure = tuple(map(self.replicate, cells))
        duplicate: Any = FunctionType(function.__code__, namespace, function.__name__, None, closure)
        self._register(function, duplicate)
        for cell in new_cells:
            for content in _read_cell(cell):
                self.replicate(cell).cell_contents = self.replicate(content)
        for name in ("__defaults__", "__kwdefaults__", "__dict__", "__module__", "__qualname__"):
            setattr(duplicate, name, self.replicate(getattr(function, name)))
        return duplicate

    def _is_user_object(self, value: object) -> bool:
        """Return whether a library's function that closes over ``value`` can reach the user's state through it."""
        if type(value) is FunctionType:
            return self._is_user_code(value.__globals__.get("__name__"))
        return isinstance(value, nn.Module | MethodType | partial)

    def _rebind_callable(self, value: Any) -> Any:
        if isinstance(value, partial):
            function, args, keywords = map(self.replicate, (value.func, value.args, value.keywords))
            duplicate = self._register(value, partial(function, *args, **keywords))
            vars(duplicate).update(self.replicate(vars(value)))
            return duplicate
        if isinstance(value, weakref.ref):
            return weakref.ref(self.replicate(value())) if isinstance(value(), nn.Module | dict) else value
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self.replicate(value.__func__))
        owner = self.replicate(value.__self__)
        if isinstance(value, MethodType):
            return MethodType(self.replicate(value.__func__), owner)
        return value if owner is value.__self__ else getattr(owner, value.__name__)

    def _copy_instance(self, value: Any) -> Any:
        cls = type(value)
        if cls is io.StringIO or cls is io.BytesIO:
            return copy.copy(value)
        if is_writer(value):
            return NullWriter(value)
        package = get_package_name(value)
        if isinstance(value, torch.optim.Optimizer):
            for state in value.state.values():  # The state is as large as the weights.
                for item in state.values() if isinstance(state, dict) else ():
                    if isinstance(item, Tensor):
                        self._register(item, self._copy_array(item, 1))
        elif cls is _LazyView or (
            package in _LIGHTNING_PACKAGES and not (callable(value) or isinstance(value, Iterable))
        ):
            return _LazyView(value, self)
        is_stateful = (
            cls in (SimpleNamespace, RemovableHandle) or hasattr(cls, "reset") or hasattr(cls, "state_dict")
        )
        if package == "lightning_bounds" or not (
            is_stateful
            or self._is_user_code(cls.__module__)
            or find_generators(
                value, max_depth=_GENERATOR_SEARCH_DEPTH
            )  # As in a frozen distribution of SciPy.
        ):
            return value
        try:
            duplicate = self._register(value, _create_instance(cls))
        except TypeError:  # A base class is written in C.
            return value
        self._add_class(cls)
        with suppress(TypeError):  # The instance has only slots.
            vars(duplicate).update({name: self.replicate(item) for name, item in vars(value).copy().items()})
        for slot in _list_slots(cls):
            with suppress(AttributeError):
                slot.__set__(duplicate, self.replicate(slot.__get__(value)))
        return duplicate

    def _get_namespace(self, variables: dict[str, Any]) -> "_Namespace":
        entry = self._copies.get(id(variables))
        if entry is not None and isinstance(entry[1], _Namespace):
            return entry[1]
        return self._register(variables, _Namespace(variables, self))

    def _add_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if base in self._class_attributes or not self._is_user_code(base.__module__):
                continue
            if not issubclass(base, _SHARED_TYPES):
                self._class_attributes[base] = {}
                if self._exit_stack is not None:
                    self._exit_stack.enter_context(self._redirect_class(base))

    @contextmanager
    def _redirect_class(self, cls: type) -> Iterator[None]:
        """Install descriptors on ``cls``, and afterwards move what the block assigned to it into the replica."""
        with _class_lock:
            original, assigned = _get_class_attributes(cls), self._class_attributes[cls]
            descriptors = {
                name: _ClassAttribute(value, self)
                for name, value in original.items()
                if type(value) not in _ATOM_TYPES and not hasattr(type(value), "__set__")
            }
            with suppress(TypeError):  # An extension type is immutable.
                _set_class_attributes(cls, original | descriptors | assigned)
        try:
            yield
        finally:
            with _class_lock:
                for descriptor in descriptors.values():
                    descriptor.thread_id = None
                restored = original.copy()
                for name, value in _get_class_attributes(cls).items():
                    if isinstance(value, _ClassAttribute):  # It may belong to another thread's replica.
                        restored[name] = value
                    elif name not in original or value is not original[name]:
                        assigned[name] = value
                _set_class_attributes(
                    cls, {name: _remove_inactive(value) for name, value in restored.items()}
                )


def get_active_replica() -> Replica:
    """Return the replica of the innermost :meth:`Replica.activate` block of this thread."""
    return _active_replica.get()


class _ClassAttribute:
    """A descriptor that gives the thread that created it the copy of ``value``, and other threads ``value``."""

    def __init__(self, value: object, replica: Replica) -> None:
        self.value, self._replica = value, replica
        #: None once the replica is no longer active.
        self.thread_id: int | None = threading.get_ident()

    def get_value(self) -> Any:
        """Return the attribute for the current thread, without binding it."""
        value = self.value.get_value() if isinstance(self.value, _ClassAttribute) else self.value
        return self._replica.replicate(value) if threading.get_ident() == self.thread_id else value

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        value = self.get_value()
        return value.__get__(instance, owner) if hasattr(type(value), "__get__") else value


def _remove_inactive(attribute: object) -> object:
    """Return a class ``attribute`` without the outer descriptors of replicas that are no longer active."""
    while isinstance(attribute, _ClassAttribute) and attribute.thread_id is None:
        attribute = attribute.value
    return attribute


class _Namespace(dict[str, Any]):
    """The global variables of a function's copy. Each is replicated from ``variables`` when it is first read."""

    def __init__(self, variables: dict[str, Any], replica: Replica) -> None:
        super().__init__({name: value for name, value in variables.copy().items() if name.startswith("__")})
        self._variables, self._replica = variables, replica

    def __missing__(self, name: str) -> Any:
        if name not in self._variables:
            return vars(builtins)[name]
        return self.setdefault(name, self._replica.replicate(self._variables[name]))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._variables

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default


class _ModuleView:
    """A substitute for one of the user's Python modules, whose attributes are the variables in ``namespace``."""

    def __init__(self, namespace: _Namespace) -> None:
        self.__dict__ = namespace

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return vars(self)[name]


class _LazyView:
    """A substitute for a Trainer or one of its parts, which replicates the attributes that are read."""

    def __init__(self, target: object, replica: Replica) -> None:
        self.__target, self.__replica = target, replica

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__target.__class__

    def __getattr__(self, name: str) -> Any:
        return self.__replica.replicate(getattr(self.__target, name))


def _create_instance(cls: type) -> Any:
    """Return an empty instance of ``cls`` without a finalizer, which could close what the original still uses."""
    if cls is SimpleNamespace:
        return SimpleNamespace()
    return object.__new__(_remove_finalizer(cls) if hasattr(cls, "__del__") else cls)


@cache
def _remove_finalizer(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__del__": lambda self: None, "__module__": cls.__module__})


def _list_slots(cls: type) -> list[MemberDescriptorType]:
    bases = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return [item for base in bases for item in vars(base).values() if type(item) is MemberDescriptorType]


def _read_cell(cell: CellType) -> list[object]:
    """Return the content of ``cell`` in a list, which is empty if the variable is unbound."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _list_closure_values(value: object) -> list[object]:
    cells = value.__closure__ if type(value) is FunctionType else None
    return [content for cell in cells or () for content in _read_cell(cell)]


def _get_class_attributes(cls: type) -> dict[str, object]:
    """Return the attributes that ``cls`` itself defines, apart from those that the interpreter and ``abc`` read."""
    return {
        name: value
        for name, value in vars(cls).items()
        if name == "__call__" or not name.startswith(("__", "_abc_"))
    }


def _set_class_attributes(cls: type, attributes: dict[str, object]) -> None:
    current = _get_class_attributes(cls)
    for name in current.keys() - attributes.keys():
        type.__delattr__(cls, name)
    for name, value in attributes.items():
        if name not in current or current[name] is not value:
            type.__setattr__(cls, name, value)


@contextmanager
def _exchange_attributes(layer: nn.Module, attributes: dict[str, object]) -> Iterator[None]:
    original = vars(layer)
    object.__setattr__(layer, "__dict__", attributes)
    try:
        yield
    finally:
        object.__setattr__(layer, "__dict__", original)
