"""Replacements for the torch functions that fail, are slow or differ from a Trainer job under ``vmap``.

Each replacement takes the original function as its first argument. All jobs start a step from the same RNG state, so
with ``randomness="same"`` the other random functions need no replacement.
"""

from types import FunctionType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.executors.vectorized._attention import MAX_SHORT_AXIS_LENGTH, run_attention
from lightning_bounds.tuning.executors.vectorized._dense_layers import run_batch_norm, run_linear
from lightning_bounds.tuning.executors.vectorized._dropout import run_dropout
from lightning_bounds.tuning.executors.vectorized._fallback import FallbackError, FallbackReason, record_error
from lightning_bounds.tuning.executors.vectorized._image_layers import IMAGE_LAYER_OVERRIDES, TorchFunction
from lightning_bounds.tuning.executors.vectorized._memory_layout import track_reshape, view_or_copy
from lightning_bounds.tuning.executors.vectorized._value_proxies import (
    PerJobNumber,
)

# A mode is disabled inside the function that it intercepts. This private copy skips that interception, so that the
# mode sees its projections, attention and dropout.
_multi_head_attention = FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


class FunctionOverrides(TorchFunctionMode):
    """A mode that replaces torch functions during a vectorized step. Like every mode, it affects only its thread.

    It records each error that torch raises, since ``vmap`` rejects operations that succeed in a Trainer job.
    """

    def __init__(self, merges_images: bool) -> None:
        super().__init__()
        self._replacements = {
            **_FUNCTION_OVERRIDES,
            **(IMAGE_LAYER_OVERRIDES if merges_images else {}),
            F.multi_head_attention_forward: self._run_multi_head_attention,
        }

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        """Call the replacement of ``function`` if it has one, and otherwise ``function``."""
        try:
            if replacement := self._replacements.get(function):
                return replacement(function, *args, **(kwargs or {}))
            return function(*args, **(kwargs or {}))
        except Exception as error:
            record_error(error)
            raise

    def _run_multi_head_attention(self, _: TorchFunction, *args: Any, **kwargs: Any) -> Any:
        """Replace ``F.multi_head_attention_forward``: run it with this mode enabled."""
        with self:
            return _multi_head_attention(*args, **kwargs)


def _run_embedding(
    embedding: TorchFunction,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Replace ``F.embedding``: support ``padding_idx`` for every job, and decline the unsupported options."""
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise FallbackError(FallbackReason.LAYER, "an Embedding with max_norm, scale_grad_by_freq or sparse")
    rows = embedding(input, weight)
    # vmap would zero the gradient of the padding row only for the first job.
    return (
        rows
        if padding_idx is None
        else rows.where((input != padding_idx % len(weight))[..., None], rows.detach())
    )


def _run_cross_entropy(
    cross_entropy: TorchFunction, input: Tensor, target: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Replace ``F.cross_entropy``: with few classes, put the samples last, since a short last axis slows softmax."""
    if (input.ndim, target.ndim) != (2, 1) or input.shape[1] > MAX_SHORT_AXIS_LENGTH:
        return cross_entropy(input, target, *args, **kwargs)
    # Flattening makes the gradient contiguous again, without which the previous layer's backward pass is slow.
    losses = cross_entropy(
        input.flatten().view(input.shape).t().contiguous()[None], target[None], *args, **kwargs
    )
    return losses[0] if losses.ndim else losses


def _get_item(item: TorchFunction, tensor: Tensor) -> object:
    """Replace ``Tensor.item``: return a placeholder for a batched ``tensor``."""
    return PerJobNumber(tensor) if compat.is_batched(tensor) else item(tensor)


def _format_tensor(format_tensor: TorchFunction, tensor: Tensor, format_spec: str) -> str:
    """Replace ``Tensor.__format__``: format a batched scalar as its placeholder."""
    is_per_job = compat.is_batched(tensor) and not tensor.ndim
    return format(PerJobNumber(tensor)) if is_per_job else format_tensor(tensor, format_spec)


def _get_common_truth_value(to_bool: TorchFunction, tensor: Tensor) -> bool:
    """Replace ``Tensor.__bool__``: return the truth value if all jobs agree on it, and otherwise decline the stack."""
    if not compat.is_batched(tensor):
        return to_bool(tensor)
    truth_values = compat.unwrap_batched(tensor.reshape(())).bool()
    if truth_values.any() != truth_values.all():
        raise FallbackError(FallbackReason.SIDE_EFFECT, "takes another branch in some jobs than in others")
    return bool(truth_values.all())


def _reject_gradient_access(*_: object, **__: object) -> NoReturn:
    """Decline the stack, because its step freezes a weight or accesses a gradient."""
    raise FallbackError(FallbackReason.SIDE_EFFECT, "freezes a weight, or handles a gradient itself")


# Typed as Any, because the type stubs describe the values of the descriptors and not the descriptors.
_TENSOR: Any = Tensor
_FUNCTION_OVERRIDES: dict[object, TorchFunction] = {
    **dict.fromkeys([F.dropout, F.dropout1d, F.dropout2d, F.dropout3d], run_dropout),
    **dict.fromkeys([torch.flatten, torch.ravel, torch.reshape, Tensor.contiguous], track_reshape),
    **dict.fromkeys([Tensor.flatten, Tensor.ravel, Tensor.reshape, Tensor.reshape_as], track_reshape),
    **dict.fromkeys(
        [Tensor.requires_grad_, Tensor.register_hook, Tensor.retain_grad], _reject_gradient_access
    ),
    **dict.fromkeys([_TENSOR.requires_grad.__set__, _TENSOR.grad_fn.__get__], _reject_gradient_access),
    **dict.fromkeys([_TENSOR.grad.__get__, _TENSOR.grad.__set__], _reject_gradient_access),
    _TENSOR.requires_grad.__get__: lambda _, tensor: compat.requires_grad(tensor),
    F.scaled_dot_product_attention: run_attention,
    F.linear: run_linear,
    F.batch_norm: run_batch_norm,
    F.embedding: _run_embedding,
    F.cross_entropy: _run_cross_entropy,
    Tensor.view: view_or_copy,
    Tensor.item: _get_item,
    Tensor.__format__: _format_tensor,
    Tensor.__bool__: _get_common_truth_value,
}
