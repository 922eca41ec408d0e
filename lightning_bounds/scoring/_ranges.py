"""Validation of a loss range, and of losses against it."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError

Range = tuple[float, float]


def parse_loss_range(loss_range: Sequence[float]) -> Range | None:
    """Return ``loss_range`` as two floats, or None if an endpoint is infinite. Raise unless ``low < high``."""
    try:
        low, high = map(float, loss_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise LightningBoundsError(f"loss_range must be (low, high) with low < high, but got {loss_range!r}.")
    return (low, high) if math.isfinite(high - low) else None


def build_range_error(
    count: int, example: float | None, loss_range: Range, binary: bool = False
) -> ValueError:
    """Return the error for ``count`` losses, such as ``example``, that violate ``loss_range`` or ``binary``."""
    subject = f"{count} losses" + ("" if example is None else f", such as {example:g},")
    range_text = "({:g}, {:g})".format(*loss_range)
    return LightningBoundsError(
        f"{subject} are neither end of {range_text}, but the loss is declared binary. For any other loss give its "
        "loss_range=(low, high), without binary=True."
        if binary
        else f"{subject} lie outside loss_range={range_text}. Widen the range, or pass clip=True for the clipped loss."
    )


def clamp_to_allowed(losses: Tensor, loss_range: Range | None, binary: bool = False) -> Tensor:
    """Return a copy of ``losses`` in which exactly the invalid values differ, without device synchronization.

    A valid loss is finite and in ``loss_range``. With ``binary``, it is one of the two endpoints.
    """
    if loss_range is None:
        return losses.nan_to_num()
    low, high = _round_range_to_dtype(loss_range, losses.dtype)
    if binary:
        return torch.full_like(losses, low).masked_fill_(losses == high, high)
    return losses.clamp(low, high)


def validate_losses(losses: Tensor, loss_range: Range | None) -> Tensor:
    """Return ``losses`` as float64 on the CPU, or raise if one is outside ``loss_range``. NaN is allowed."""
    if loss_range is None:
        return losses.cpu().double()
    if len(invalid_losses := losses[(clamp_to_allowed(losses, loss_range) != losses) & ~losses.isnan()]):
        raise build_range_error(len(invalid_losses), invalid_losses[0].item(), loss_range)
    return losses.cpu().double().clamp(*loss_range)


@cache
def _round_range_to_dtype(loss_range: Range, dtype: torch.dtype) -> list[float]:
    """Return ``loss_range`` rounded to ``dtype``, because 0.1 in float32 is greater than 0.1 in float64."""
    return torch.tensor(loss_range, dtype=dtype, device="cpu").tolist()


def snap_to_range(values: Tensor, loss_range: Range | None) -> Tensor:
    """Return ``values`` with each one that rounding has put just outside ``loss_range`` moved to its end."""
    if loss_range is None:
        return values
    clamped = values.clamp(*loss_range)
    return clamped.where((values - clamped).abs() <= 1e-6 * (loss_range[1] - loss_range[0]), values)
