"""Dropout for a stack, with the mask that each job would draw in its own Trainer and at its own rate."""

from typing import Any

import torch
from torch import Tensor

from lightning_bounds._randomness import get_default_generator
from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.executors.vectorized._fallback import FallbackError, FallbackReason
from lightning_bounds.tuning.executors.vectorized._image_layers import TorchFunction
from lightning_bounds.tuning.executors.vectorized._memory_layout import (
    allow_ordered_draws,
    get_memory_order,
    has_merged_images,
)
from lightning_bounds.tuning.executors.vectorized._value_proxies import (
    PerReplicaFloat,
    count_step_jobs,
    get_batched_replica_index,
    is_missing,
)


def _are_masks_in_memory_order() -> bool:
    """Return whether this build of torch fills a CPU dropout mask in memory order, and not in axis order."""
    contiguous, transposed = torch.empty(8, 9, device="cpu"), torch.empty(9, 8, device="cpu").t()
    for tensor in (contiguous, transposed):
        tensor.bernoulli_(0.5, generator=torch.Generator().manual_seed(0))
    return not torch.equal(contiguous, transposed)


_ARE_MASKS_IN_MEMORY_ORDER = _are_masks_in_memory_order()


@allow_ordered_draws()
def run_dropout(
    dropout: TorchFunction, input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Replace a dropout function: apply the mask that each job would draw in a Trainer job, at its own rate ``p``."""
    if not training:
        return input
    # vmap fills a mask in axis order.
    is_spatial = dropout.__name__ != "dropout"
    order = (
        get_memory_order(input) if _ARE_MASKS_IN_MEMORY_ORDER and not is_spatial else list(range(input.ndim))
    )
    is_on_cpu = input.device.type == "cpu"
    if not is_missing(p) and (p == 0 or (is_on_cpu and order == sorted(order) and not has_merged_images())):
        return dropout(input, p, training, inplace)
    replica_rates = p.values if type(p) is PerReplicaFloat else [float(p)]
    rates = list(dict.fromkeys(replica_rates))
    if is_on_cpu:
        unit_input = torch.empty_strided(
            [input.shape[axis] for axis in order], [0] * input.ndim, dtype=input.dtype
        ).fill_(1)
        masks = _draw_dropout_masks(dropout, rates, unit_input).permute(
            0, *(1 + order.index(axis) for axis in range(input.ndim))
        )
    else:  # On an accelerator, torch uses a fused dropout kernel that vmap does not call.
        masks = _UnbatchedCall.apply(
            lambda template: _draw_dropout_masks(dropout, rates, template.clone().fill_(1)),
            input.detach(),
            get_batched_replica_index(),
        )
    mask = _select_job_masks(masks, list(map(rates.index, replica_rates))) if is_missing(p) else masks[0]
    return input.mul_(mask) if inplace else input * mask


def _select_job_masks(masks: Tensor, mask_indices: list[int]) -> Tensor:
    """Return a batched tensor with each job's row of ``masks``. ``mask_indices`` has the row of each replica."""
    if not count_step_jobs():
        raise FallbackError(FallbackReason.SETTING_DIFFERS)
    replica_index = get_batched_replica_index()
    # Index the unwrapped tensor, since vmap would gather element by element.
    rows = torch.as_tensor(mask_indices).to(masks.device, non_blocking=True)[
        compat.unwrap_batched(replica_index)
    ]
    return compat.wrap_batched(masks.index_select(0, rows), replica_index)


def _draw_dropout_masks(dropout: TorchFunction, rates: list[float], unit_input: Tensor) -> Tensor:
    """Return one dropout mask for each of ``rates``, stacked, all drawn from the same RNG state."""
    if len(rates) > 1 and not 0 < min(rates) <= max(rates) < 1:
        # A rate of 0 or 1 draws no random numbers, so all later random numbers would differ.
        raise FallbackError(FallbackReason.SETTING_DIFFERS)
    generator, masks = get_default_generator(unit_input.device), []
    initial_rng_state = generator.get_state()
    for rate in rates:
        generator.set_state(initial_rng_state)
        masks.append(dropout(unit_input, rate))
    return torch.stack(masks)


class _UnbatchedCall(torch.autograd.Function):
    """An autograd function that calls ``function`` outside ``vmap``, on the first job's ``values``.

    The batched argument ``replica_index`` ensures that torch calls the ``vmap`` rule even if ``values`` is unbatched.
    """

    @staticmethod
    def forward(*_: object) -> Tensor:
        """Decline the stack. torch calls this instead of ``vmap`` only inside a nested function transform."""
        raise FallbackError(FallbackReason.LAYER, "dropout inside a nested function transform")

    @staticmethod
    def setup_context(*_: object) -> None:
        """Save nothing. torch requires this method for function transforms."""

    @staticmethod
    def vmap(_: object, in_dims: Any, function: TorchFunction, values: Tensor, replica_index: Tensor) -> Any:
        """Return ``function`` of the first job's ``values``, and None to mark that result as unbatched."""
        return function(values if in_dims[1] is None else values.select(in_dims[1], 0)), None
