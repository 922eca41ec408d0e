"""Copies of callbacks whose references to the rest of the user's program point to a job's version of it."""

from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

import lightning.pytorch as pl
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import Callback, get_datamodule
from lightning_bounds.tuning.candidates._cloning import deep_copy, disable_metric_sync
from lightning_bounds.tuning.folds._job_outputs import NullObject, is_output, mute_output_variables
from lightning_bounds.tuning.introspection._descriptions import format_error, get_named_tensors
from lightning_bounds.tuning.introspection._object_graph import (
    SHARED_DATA_TYPES,
    is_setting,
    walk_object_graph,
)


class ModuleReference:
    """A proxy for the object at the dotted ``path`` from ``module``, such as its Trainer, which exists only later."""

    def __init__(self, module: pl.LightningModule, path: str) -> None:
        vars(self).update(_module=module, _path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_module", "_path"):
            raise AttributeError(name)
        return getattr(attrgetter(self._path)(self._module), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(attrgetter(self._path)(self._module), name, value)


def match_trainer_parts(trainer: pl.Trainer, module: pl.LightningModule) -> dict[int, object]:
    """Map the ids of ``trainer``, its data module and its checkpoint callback to those of the Trainer of ``module``."""
    parts = {
        "trainer": trainer,
        "trainer.datamodule": get_datamodule(trainer),
        "trainer.checkpoint_callback": trainer.checkpoint_callback,
    }
    return {id(part): ModuleReference(module, path) for path, part in parts.items() if part is not None}


def match_module_parts(
    callbacks: Sequence[Callback],
    source: pl.LightningModule,
    target: pl.LightningModule,
    leaf_ids: Collection[int],
) -> dict[int, object]:
    """Map the id of each part of ``source``, and of each alias of its tensors in ``callbacks``, to that of ``target``.

    Parts correspond by their path. An alias is a tensor that shares its memory, as those of ``state_dict()`` do.
    The objects with ``leaf_ids`` are not searched for aliases.
    """
    leaf_types = (*SHARED_DATA_TYPES, FunctionType)
    source_parts, target_parts = (
        {
            path: part
            for path, part, _ in walk_object_graph(module, leaf_types)
            if type(part) is list or not is_setting(part)
        }
        for module in (source, target)
    )
    replacements = {
        id(part): target_parts[path]
        for path, part in source_parts.items()
        if path in target_parts and not isinstance(part, (*leaf_types, tuple))
    }
    by_memory = {
        _locate_memory(tensor): replacements[id(tensor)]
        for tensor in get_named_tensors(source).values()
        if id(tensor) in replacements and _locate_memory(tensor)
    }
    callback_states = [vars(callback) for callback in callbacks]
    for _, part, _ in walk_object_graph(
        callback_states,
        SHARED_DATA_TYPES,
        lambda part: id(part) in replacements or id(part) in leaf_ids or is_output(part),
    ):
        if id(part) not in replacements and (tensor := by_memory.get(_locate_memory(part))) is not None:
            replacements[id(part)] = tensor.detach()
    return replacements


def _locate_memory(value: object) -> tuple[object, ...] | None:
    """Return the address and layout of a dense tensor, or None for any other ``value``."""
    if type(value) not in (Tensor, nn.Parameter) or not isinstance(value, Tensor) or value.is_sparse:
        return None
    return (value.data_ptr(), value.shape, value.stride()) if value.numel() and not value.is_meta else None


def find_shared_parts(
    callbacks: Sequence[Callback], shared_ids: Collection[int], replacements: Mapping[int, object]
) -> list[object]:
    """Return the objects in ``shared_ids`` that ``callbacks`` refer to, apart from code and ``replacements``."""
    callback_ids = set(map(id, callbacks))

    def is_shared(part: object) -> bool:
        is_code = isinstance(part, FunctionType | type | tuple)
        return id(part) in shared_ids and id(part) not in callback_ids and not is_code

    entries = walk_object_graph(
        callbacks,
        SHARED_DATA_TYPES,
        lambda part: id(part) in replacements or is_shared(part) or is_output(part),
    )
    return [part for _, part, _ in entries if is_shared(part) and id(part) not in replacements]


def copy_callbacks(callbacks: Sequence[Callback], replacements: dict[int, object]) -> list[Callback]:
    """Return copies of ``callbacks`` that refer to ``replacements``, and write to none of the user's outputs."""
    originals, callbacks = callbacks, [compat.detach_callback(callback) for callback in callbacks]
    entries = walk_object_graph(
        callbacks, (*SHARED_DATA_TYPES, ModuleType), lambda part: id(part) in replacements or is_output(part)
    )
    replacements = {id(part): NullObject() for _, part, _ in entries if is_output(part)} | replacements
    # A callback that refers to another must get the same copy of it as the Trainer.
    copies = [object.__new__(type(callback)) for callback in callbacks]
    replacements |= dict(zip(map(id, originals), copies, strict=True))
    try:
        states = deep_copy([vars(callback) for callback in callbacks], replacements)
    except Exception as error:
        raise LightningBoundsError(
            f"Each job runs copies of the callbacks {', '.join(type(callback).__name__ for callback in callbacks)}, "
            f"but copying them raised {format_error(error)}. Name those that do not affect training in "
            "exclude_callbacks=."
        ) from error
    kept_ids = set(map(id, replacements.values()))
    for _, part, _ in walk_object_graph(
        states, (*SHARED_DATA_TYPES, Metric), lambda part: id(part) in kept_ids
    ):
        if isinstance(part, Metric):
            disable_metric_sync(part)
    for callback, state in zip(copies, states, strict=True):
        vars(callback).update(state)
        mute_output_variables(callback)
    return copies
