"""Linear layers and batch normalization of feature vectors, for all jobs with fewer copies than ``vmap`` makes.

Each replacement takes the original torch function as its first argument.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.executors.vectorized._image_layers import (
    TorchFunction,
    can_merge_statistics,
    merge_channels,
)
from lightning_bounds.tuning.executors.vectorized._value_proxies import (
    count_step_jobs,
    get_batched_replica_index,
)

# Below this number of stacked weights, the call of an autograd function costs more than the copy that it avoids.
_MIN_CUSTOM_GRADIENT_SIZE = 2**16


def _are_batched(*operands: Tensor | None) -> bool:
    """Return whether all ``operands`` are plain tensors with the job axis of the vectorized step."""
    return all(type(operand) is Tensor and compat.is_batched(operand) for operand in operands) and bool(
        count_step_jobs()
    )


def run_linear(linear: TorchFunction, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Replace ``F.linear``: use one fused matrix product for all jobs, where ``vmap`` would add the bias separately."""
    if (
        bias is None
        or not _are_batched(input, weight, bias)
        or (weight.ndim, bias.ndim) != (2, 1)
        or torch.is_autocast_enabled(input.device.type)
    ):
        # For a sequence that is not contiguous, vmap would repeat the weights for each token.
        return linear(input.contiguous() if input.ndim > 2 else input, weight, bias)
    replica_index = get_batched_replica_index()
    inputs, weights, biases = (
        compat.expose_job_axis(operand, replica_index) for operand in (input, weight, bias)
    )
    multiply = (
        _StackedLinear.apply if weights.numel() >= _MIN_CUSTOM_GRADIENT_SIZE else _StackedLinear.forward
    )
    outputs = multiply(inputs.reshape(len(inputs), -1, inputs.shape[-1]), weights, biases)
    return compat.wrap_batched(outputs.view(*inputs.shape[:-1], -1), replica_index)


class _StackedLinear(torch.autograd.Function):
    """The linear layers of all jobs. ``baddbmm`` gives its weights a transposed gradient, which autograd copies."""

    generate_vmap_rule = True

    @staticmethod
    def forward(inputs: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
        return torch.baddbmm(biases[:, None], inputs, weights.mT)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        context.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weights = context.saved_tensors
        needs_inputs, needs_weights, needs_biases = context.needs_input_grad
        return (
            gradient.bmm(weights) if needs_inputs else None,
            gradient.mT.bmm(inputs) if needs_weights else None,
            gradient.sum(1) if needs_biases else None,
        )


def run_batch_norm(
    normalize: TorchFunction,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Replace ``F.batch_norm``: normalize and scale the jobs' concatenated features in one call, if possible."""
    channel_tensors = running_mean, running_var, weight, bias
    if not (
        input.ndim == 2
        and _are_batched(input, weight, bias)
        and can_merge_statistics(running_mean, running_var)
    ):
        return normalize(input, *channel_tensors, *args, **kwargs)
    replica_index = get_batched_replica_index()
    inputs = compat.expose_job_axis(input, replica_index, 1)
    outputs = normalize(inputs.flatten(1), *map(merge_channels, channel_tensors), *args, **kwargs)
    return compat.wrap_batched(outputs.view(inputs.shape), replica_index, 1)
