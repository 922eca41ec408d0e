"""Scaled dot-product attention for a stack.

``vmap`` would run the fused kernels job by job, and torch's unfused implementation takes only one dropout rate.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.executors.vectorized._dropout import run_dropout
from lightning_bounds.tuning.executors.vectorized._image_layers import TorchFunction
from lightning_bounds.tuning.executors.vectorized._memory_layout import get_memory_order
from lightning_bounds.tuning.executors.vectorized._value_proxies import is_missing

#: The maximum length of a last axis over which a CPU computes softmax without SIMD instructions.
MAX_SHORT_AXIS_LENGTH = 15


def run_attention(
    attention: TorchFunction,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Replace ``attention``, torch's ``scaled_dot_product_attention``, with the same values and memory layout."""
    order = list(range(query.ndim))
    if not is_missing(dropout_p) and not dropout_p:
        order = _probe_output_order(
            partial(attention, is_causal=is_causal, enable_gqa=enable_gqa), query, key, value, attn_mask
        )
    device, dtype = query.device.type, query.dtype
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    # Accumulate 16-bit inputs in float32, as torch's kernels do.
    query, key, value = (
        tensor.to(dtype).to(torch.promote_types(dtype, torch.float32)) for tensor in (query, key, value)
    )
    if enable_gqa:
        key, value = (
            tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value)
        )
    masks = [] if attn_mask is None else [attn_mask]
    if is_causal:
        masks.append(torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril())
    with torch.autocast(device, enabled=False):
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        weights = _compute_masked_softmax(scores, masks) if masks else _compute_softmax(scores)
        output = (run_dropout(F.dropout, weights, dropout_p) @ value).to(dtype)
    return output.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _probe_output_order(
    attention: TorchFunction, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> list[int]:
    """Return the memory order of the output of ``attention``, which depends on the kernel, from a two-token call."""

    def create_probe(tensor: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
        """Return an empty tensor like ``tensor``, but with ``shape`` and the memory order ``order``."""
        return torch.empty_permuted(
            shape,
            list(order),
            dtype=tensor.dtype,
            device=tensor.device,
            requires_grad=compat.requires_grad(tensor),
        )

    probe_inputs = [
        create_probe(tensor, (*tensor.shape[:-2], 2, tensor.shape[-1]), get_memory_order(tensor))
        for tensor in (query, key, value)
    ]
    mask_shape = () if mask is None else (*mask.shape[:-2], 2, 2)
    return get_memory_order(
        attention(
            *probe_inputs, None if mask is None else create_probe(mask, mask_shape, range(len(mask_shape)))
        )
    )


def _compute_masked_softmax(scores: Tensor, masks: list[Tensor]) -> Tensor:
    """Return the softmax of ``scores`` under boolean or additive ``masks``. A fully masked query gets zeros."""
    additive_mask = reduce(
        torch.add, [torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask for mask in masks]
    )
    is_fully_masked = (additive_mask == -math.inf).all(-1, keepdim=True)
    return (
        _compute_softmax(scores + additive_mask.masked_fill(is_fully_masked, 0).to(scores.dtype))
        * ~is_fully_masked
    )


def _compute_softmax(scores: Tensor) -> Tensor:
    """Return the softmax over the last axis of ``scores``. On a CPU, a short axis is moved first for speed."""
    if scores.shape[-1] > MAX_SHORT_AXIS_LENGTH or not scores.is_cpu:
        return scores.softmax(-1)
    return scores.movedim(-1, 0).softmax(0).movedim(0, -1).contiguous()
