"""Deep copies of a LightningModule that train like the original, and share no state that training changes."""

import copy
import inspect
import weakref
from collections import deque
from collections.abc import Mapping
from functools import partial
from types import CellType, FunctionType, GeneratorType, MappingProxyType, MethodType, ModuleType
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.introspection._object_graph import (
    SHARED_DATA_TYPES,
    format_path,
    get_children,
    is_setting,
    walk_object_graph,
)

# A closure cell or a function, the attribute to set on it, and the original value whose copy is to be assigned.
_PendingAssignment = tuple[object, str, object]


def clone_module(module: pl.LightningModule) -> pl.LightningModule:
    """Return a deep copy of ``module`` that has no Trainer, is not compiled, and shares only the module's data."""
    duplicate = deep_copy(module)
    compat.uncompile_module(duplicate)
    compat.clear_device_mesh(duplicate)
    compat.clear_metric_cache(duplicate)
    compat.rebind_cli_optimizer(duplicate)
    return duplicate


def deep_copy[T](root: T, replacements: Mapping[int, object] = MappingProxyType({})) -> T:
    """Return a deep copy of ``root``, including what ``copy.deepcopy`` would drop, reject or leave aliased.

    That covers closures (also of a local class's methods), weak references, non-leaf tensors, and the attributes, hooks
    and shared storage of parameters. Data, locks and open files are shared with the original. An object whose id
    is in ``replacements`` is not copied, but replaced by that entry.
    """
    reachable = {
        id(value): (path, value)
        for path, value, _ in walk_object_graph(
            root, (*SHARED_DATA_TYPES, FunctionType), lambda value: id(value) in replacements
        )
        if id(value) not in replacements
    }
    copied_ids = {
        key for key, (_, value) in reachable.items() if type(value) is list or not is_setting(value)
    }
    copied_ids -= {
        key
        for key, (_, value) in reachable.items()
        if isinstance(value, (*SHARED_DATA_TYPES, FunctionType, ModuleType))
    }
    memo: dict[int, Any] = dict(replacements)
    pending_assignments: list[_PendingAssignment] = []
    layer_ids = {key for key in copied_ids if isinstance(reachable[key][1], nn.Module | nn.Parameter)}
    methods_by_class = {
        cls: _get_local_methods(cls) for cls in {type(value) for _, value in reachable.values()}
    }
    for function in (
        function for class_methods in methods_by_class.values() for function in class_methods.values()
    ):
        _copy_function(function, layer_ids | replacements.keys(), memo, pending_assignments)
    for key, (path, value) in reachable.items():
        if isinstance(value, GeneratorType):
            raise LightningBoundsError(
                f"Each job trains a copy, but {format_path(path)} is a generator. Make it a list."
            )
        if isinstance(value, FunctionType):
            _reject_global_layers(
                value, {key for key in copied_ids if isinstance(reachable[key][1], nn.Module)}
            )
            _copy_function(value, copied_ids | replacements.keys(), memo, pending_assignments)
        elif type(value) is nn.Parameter:
            memo[key] = nn.Parameter(copy.deepcopy(value.data, memo), value.requires_grad)
        elif isinstance(value, nn.UninitializedBuffer):
            memo[key] = nn.UninitializedBuffer(device=value.device, dtype=value.dtype)  # type: ignore[call-arg]
        elif isinstance(value, Tensor) and not value.is_leaf:
            memo[key] = value.detach().clone().requires_grad_()
        elif isinstance(value, Metric):
            results = (result for result in compat.list_cached_results(value) if isinstance(result, Tensor))
            memo.update({id(result): result.detach().clone() for result in results if not result.is_leaf})
        elif path and (isinstance(value, SHARED_DATA_TYPES) or not _is_copyable(value)):
            memo[key] = value
    duplicate = copy.deepcopy(root, memo)
    for key, (_, value) in reachable.items():
        if type(value) is nn.Parameter:
            vars(memo[key]).update(copy.deepcopy(vars(value), memo))
            for register_method_name, hook in compat.get_gradient_hooks(value):
                _copy_function(hook, copied_ids, memo, pending_assignments)
                getattr(memo[key], register_method_name)(_remap_references(copy.deepcopy(hook, memo), memo))
        elif isinstance(value, nn.Module) and key in memo:
            _remap_references_in_place(vars(memo[key]), memo)
            # A layer with its own __deepcopy__, such as a traced one, may not copy its hooks.
            vars(memo[key]).update(copy.deepcopy(compat.get_hook_dicts(value), memo))
            for weight in memo[key].parameters() if isinstance(value, torch.jit.ScriptModule) else ():
                if not weight.is_leaf:  # TorchScript copies a weight with an operation that autograd records.
                    weight.detach_().requires_grad_()
    for cls, class_methods in methods_by_class.items():
        if overrides := {
            name: memo[id(function)] for name, function in class_methods.items() if id(function) in memo
        }:
            class_attributes = {
                "__module__": cls.__module__,
                "__qualname__": cls.__qualname__,
                "__slots__": (),
            }
            subclass = type(cls.__name__, (cls,), {**class_attributes, **overrides})
            for key in (key for key in copied_ids if type(reachable[key][1]) is cls and key in memo):
                object.__setattr__(memo[key], "__class__", subclass)
    for target, name, value in pending_assignments:
        setattr(target, name, _remap_references(copy.deepcopy(value, memo), memo))
    # copy.deepcopy returns a function without looking in the memo, so the copies still hold the originals.
    for key, value in memo.items() if pending_assignments else ():
        if key not in (id(value), id(memo)) and key not in replacements:
            _remap_references_in_place(value, memo)
    return _remap_references(duplicate, memo)


def _get_local_methods(cls: type) -> dict[str, FunctionType]:
    """Return the methods, except ``__init__``, that ``cls`` gets from classes defined in a function, by name.

    Such methods may close over a module.
    """
    local_classes = [base for base in reversed(cls.__mro__) if "<locals>" in base.__qualname__]
    attributes = {name: inspect.getattr_static(cls, name) for base in local_classes for name in vars(base)}
    return {
        name: value
        for name, value in attributes.items()
        if isinstance(value, FunctionType) and name != "__init__"
    }


def _refers_to(root: object, ids: set[int]) -> bool:
    """Return whether an object with one of ``ids`` is reachable from ``root``, including by a weak reference."""
    return any(
        id(value() if isinstance(value, weakref.ref) else value) in ids
        for _, value, _ in walk_object_graph(root, SHARED_DATA_TYPES)
    )


def _is_copyable(value: object) -> bool:
    """Return whether ``copy.deepcopy`` can copy ``value`` itself, ignoring the objects that it refers to."""
    if (
        isinstance(value, nn.Module | dict | weakref.ref)
        or is_setting(value)
        or hasattr(value, "__deepcopy__")
    ):
        return not isinstance(value, ModuleType)
    try:
        value.__reduce_ex__(4)
    except (TypeError, RuntimeError, NotImplementedError):
        return False
    return True


def _copy_function(
    function: Any, copied_ids: set[int], memo: dict[int, Any], pending_assignments: list[_PendingAssignment]
) -> None:
    """Add a copy of ``function`` to ``memo`` if its closure or defaults refer to any of ``copied_ids``.

    The cells and defaults that must point to copies are appended to ``pending_assignments``, for the caller to fill.
    """
    if not isinstance(function, FunctionType) or id(function) in memo:
        return
    references = get_children(function)
    names_to_copy = [name for name, reference in references.items() if _refers_to(reference, copied_ids)]
    if names_to_copy:
        closure = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        closure.update({name: CellType() for name in names_to_copy if name in closure})
        function_copy = FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            tuple(closure.values()),
        )
        memo[id(function)], function_copy.__kwdefaults__ = function_copy, function.__kwdefaults__
        vars(function_copy).update(vars(function))
        for name in names_to_copy:
            for _, nested_value, _ in walk_object_graph(
                references[name], (*SHARED_DATA_TYPES, FunctionType, nn.Module)
            ):
                _copy_function(nested_value, copied_ids, memo, pending_assignments)
        pending_assignments += [
            (closure[name], "cell_contents", references[name]) for name in names_to_copy if name in closure
        ]
        pending_assignments += [
            (function_copy, name, references[name]) for name in names_to_copy if name not in closure
        ]


def _remap_references(value: Any, memo: dict[int, Any]) -> Any:
    """Return ``value`` with its functions and weak references replaced by their copies in ``memo``.

    This handles the immutable types: functions, methods, weak references, tuples and frozensets.
    """
    if isinstance(value, FunctionType):
        return memo.get(id(value), value)
    if isinstance(value, MethodType) and id(value.__func__) in memo:
        return MethodType(memo[id(value.__func__)], value.__self__)
    if isinstance(value, weakref.ref) and id(value()) in memo:
        return weakref.ref(memo[id(value())])
    if isinstance(value, tuple | frozenset):
        items = [_remap_references(item, memo) for item in value]
        if any(new_item is not old_item for new_item, old_item in zip(items, value, strict=True)):
            return getattr(type(value), "_make", type(value))(items)
    return value


def _remap_references_in_place(container: Any, memo: dict[int, Any]) -> None:
    """Apply :func:`_remap_references` in place to the items and the attributes of ``container``."""
    if isinstance(container, dict | list | deque):
        for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
            if (new_item := _remap_references(item, memo)) is not item:
                container[key] = new_item
    elif isinstance(container, set):
        items = list(container)
        container.clear()
        container.update(_remap_references(item, memo) for item in items)
    elif isinstance(container, partial):
        _remap_references_in_place(container.keywords, memo)
        function, arguments = _remap_references((container.func, container.args), memo)
        container.__setstate__((function, arguments, container.keywords, vars(container)))  # type: ignore[attr-defined]
    elif hasattr(type(container), "__slots__"):
        for name, slot in inspect.getmembers(type(container), inspect.ismemberdescriptor):
            if (new_item := _remap_references(item := getattr(container, name, None), memo)) is not item:
                slot.__set__(container, new_item)
    if type(attributes := getattr(container, "__dict__", None)) is dict and attributes is not container:
        _remap_references_in_place(attributes, memo)


def _reject_global_layers(function: FunctionType, layer_ids: set[int]) -> None:
    """Raise if ``function`` reads a global that is one of the layers in ``layer_ids``."""
    for name in inspect.getclosurevars(function).globals:
        if id(function.__globals__.get(name)) in layer_ids:
            raise LightningBoundsError(
                f"The module holds the function {function.__name__}, which reads the global {name!r}, so each "
                "job's copy would use the original's weights. Make it a method."
            )


def disable_metric_sync(module: nn.Module) -> None:
    """Disable distributed synchronization of metrics. Ranks run different jobs, so it would mix them or deadlock."""
    for layer in module.modules():
        if isinstance(layer, Metric):
            layer.distributed_available_fn = bool
