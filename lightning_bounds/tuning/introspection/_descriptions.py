"""Conversion of settings, modules and data to comparable values."""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_bounds.integration._compat import get_user_attributes
from lightning_bounds.reporting._candidate_format import format_candidate


def describe_value(value: Any, fallback: Callable[[Any], Any] = format_candidate) -> Any:
    """Return ``value`` as nested tuples of primitives, with arrays hashed. ``fallback`` describes any other object."""
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided:
        # Use a copy, because numpy() permanently marks a tensor's storage as not resizable.
        cpu_copy = value.detach().flatten().to("cpu", copy=True, memory_format=torch.contiguous_format)
        content = cpu_copy.view(torch.uint8).numpy()
        return str(value.dtype), tuple(value.shape), hashlib.sha256(content.data).hexdigest()
    if hasattr(value, "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:
        return str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()
    if isinstance(value, Mapping):
        return tuple((str(key), describe_value(value[key], fallback)) for key in sorted(value, key=str))
    if isinstance(value, set | frozenset):
        return describe_value(sorted(value, key=str), fallback)
    if isinstance(value, tuple | list):
        return tuple(describe_value(item, fallback) for item in value)
    if isinstance(value, MethodType):
        return describe_value(value.__func__, fallback)
    if isinstance(value, partial):
        return describe_value([value.func, value.args, value.keywords], fallback)
    return fallback(value)


def compute_digest(value: Any) -> str:
    """Return a short hash of ``value`` that is the same for equal values in every process."""
    return hashlib.sha256(repr(describe_value(value)).encode()).hexdigest()[:24]


def get_tensor_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the shape of every parameter and buffer by name, except uninitialized lazy ones."""
    return {
        name: tuple(tensor.shape)
        for name, tensor in get_named_tensors(module).items()
        if not nn.parameter.is_lazy(tensor)
    }


def get_named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of ``module`` by name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def describe_structure(module: nn.Module) -> list[Any]:
    """Return the class of ``module``, its layers' types, modes and attributes, and its ``requires_grad`` flags."""
    layers = [
        (name, type(layer), layer.training, None if isinstance(layer, Metric) else get_user_attributes(layer))
        for name, layer in module.named_modules()
        if name
    ]
    return [type(module), layers, [weight.requires_grad for weight in module.parameters()]]


def format_error(error: BaseException) -> str:
    """Return ``error`` and its context on one line, without a final period, for use inside a sentence."""
    text = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".:")
    # Lightning's cleanup after an error may raise too, which would hide the original error.
    context_error = None if error.__suppress_context__ else error.__context__
    cause = "" if context_error is None else format_error(context_error)
    return text if cause in text else f"{text} (while handling {cause})"
