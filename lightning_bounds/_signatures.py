"""The parameters of the user's functions, and which of Lightning's hooks the user overrides."""

import inspect
import sys
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

LIGHTNING_PACKAGES = ("lightning.", "pytorch_lightning.")
_HOOK_CLASSES = {
    "LightningModule",
    "LightningDataModule",
    "ModelHooks",
    "DataHooks",
    "CheckpointHooks",
    "Callback",
}
_SIGNATURE_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):  # The source also runs on Python 3.12, whose annotations are not deferred.
    from annotationlib import Format

    _SIGNATURE_OPTIONS["annotation_format"] = Format.FORWARDREF


def get_parameters(function: Callable[..., object]) -> Mapping[str, Parameter]:
    """Return the parameters of ``function``, also if its annotations name imports under ``TYPE_CHECKING``."""
    return inspect.signature(function, **_SIGNATURE_OPTIONS).parameters


def count_step_arguments(step: Callable[..., object], loader_index: int = 0) -> int:
    """Return how many of ``batch``, ``batch_idx`` and ``dataloader_idx`` to pass to ``step``.

    It is the number of positional parameters of ``step``. The index of the dataloader, ``loader_index``, matters only
    if ``step`` takes ``*args``: the count is then at least 2 for loader 0, and at least 3 for any other.
    """
    kinds = [parameter.kind for parameter in get_parameters(step).values()]
    count = kinds.count(Parameter.POSITIONAL_ONLY) + kinds.count(Parameter.POSITIONAL_OR_KEYWORD)
    if Parameter.VAR_POSITIONAL in kinds:
        return max(count, 3 if loader_index else 2)
    return count


def is_overridden(owner: object, hook: str) -> bool:
    """Return whether ``owner`` has a method ``hook`` other than Lightning's default, without importing Lightning.

    ``owner`` may be any model, data module or callback. A wrapper made by ``functools.wraps`` counts as the
    function that it wraps.
    """
    if not callable(method := getattr(owner, hook, None)):
        return False
    class_name, _, method_name = getattr(method, "__qualname__", "").partition(".")
    is_from_lightning = (getattr(method, "__module__", None) or "").startswith(LIGHTNING_PACKAGES)
    return not (is_from_lightning and class_name in _HOOK_CLASSES and method_name == hook)
