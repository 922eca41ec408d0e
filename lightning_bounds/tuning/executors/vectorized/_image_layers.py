"""Image layers that run once for all jobs, on a *merged image* that concatenates the jobs' channels.

The merged image has the channels-last layout, in which a CPU is two to three times as fast as in that of ``vmap``. Each
replacement takes the original torch function as its first argument.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_bounds.data._batches import map_tensors
from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.executors.vectorized._fallback import (
    MissingFeatureError,
    RequiredFeatures,
)
from lightning_bounds.tuning.executors.vectorized._memory_layout import get_memory_order, record_image_merge
from lightning_bounds.tuning.executors.vectorized._value_proxies import (
    count_step_jobs,
    get_batched_replica_index,
)

TorchFunction = Callable[..., Any]


def _can_merge_images(input: Tensor, *operands: Tensor | None) -> bool:
    """Return whether a layer can run once on the jobs' concatenated channels of ``input``, with its ``operands``.

    That needs several jobs, a 4-dimensional ``input``, and plain tensors of which at least one is batched.
    """
    tensors = [tensor for tensor in (input, *operands) if tensor is not None]
    return (
        count_step_jobs() > 1
        and all(type(tensor) is Tensor for tensor in tensors)
        and any(map(compat.is_batched, tensors))
        and input.ndim == 4
    )


def _merge_images(image: Tensor) -> Tensor:
    """Merge the batched ``image`` into one channels-last tensor of shape ``(N, jobs * C, H, W)``.

    The merge is recorded for the step. Raise ``MissingFeatureError`` if ``image`` is not in channels-first order.
    """
    axes = [axis for axis in get_memory_order(image) if image.shape[axis] > 1]
    # A layer would preserve any other memory order, which a merged image cannot represent.
    if axes != sorted(axes):
        raise MissingFeatureError(RequiredFeatures(per_job_images=True))
    record_image_merge()
    pixels = compat.expose_job_axis(image, get_batched_replica_index(), 1).permute(0, 3, 4, 1, 2)
    return pixels.contiguous().flatten(3).permute(0, 3, 1, 2)


def _split_images(image: Tensor) -> Tensor:
    """Split a merged ``image`` into a batched tensor. This is the inverse of :func:`_merge_images`."""
    return compat.wrap_batched(image.unflatten(1, (count_step_jobs(), -1)), get_batched_replica_index(), 1)


def merge_channels(values: Tensor | None) -> Tensor | None:
    """Concatenate the jobs' per-channel ``values``, such as a bias, along the first axis. Return None for None."""
    return (
        None if values is None else compat.expose_job_axis(values, get_batched_replica_index()).flatten(0, 1)
    )


def can_merge_statistics(*statistics: Tensor | None) -> bool:
    """Return whether :func:`merge_channels` gives views of the running ``statistics``, which are updated in place."""
    return all(
        statistic is None
        or (compat.is_batched(statistic) and compat.get_job_stride(statistic) == len(statistic))
        for statistic in statistics
    )


def _run_conv2d(
    convolve: TorchFunction,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: int = 1,
) -> Tensor:
    """Replace ``F.conv2d``: run one grouped convolution on the jobs' concatenated channels, if possible."""
    if not _can_merge_images(input, weight, bias):
        return convolve(input, weight, bias, stride, padding, dilation, groups)
    arguments = (
        merge_channels(weight),
        merge_channels(bias),
        stride,
        padding,
        dilation,
        groups * count_step_jobs(),
    )
    return _split_images(convolve(_merge_images(input), *arguments))


def _run_batch_norm(
    normalize: TorchFunction,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Replace ``F.batch_norm``: normalize the jobs' concatenated channels in one call, if possible."""
    channel_tensors = running_mean, running_var, weight, bias
    if not (_can_merge_images(input, *channel_tensors) and can_merge_statistics(running_mean, running_var)):
        return normalize(input, *channel_tensors, *args, **kwargs)
    return _split_images(
        normalize(_merge_images(input), *map(merge_channels, channel_tensors), *args, **kwargs)
    )


def _run_pooling(pool: TorchFunction, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Replace a 2D pooling function: pool the jobs' concatenated channels in one call, if possible."""
    if not _can_merge_images(input):
        return pool(input, *args, **kwargs)
    return map_tensors(pool(_merge_images(input), *args, **kwargs), _split_images)


IMAGE_LAYER_OVERRIDES: dict[object, TorchFunction] = {
    F.conv2d: _run_conv2d,
    F.batch_norm: _run_batch_norm,
    **dict.fromkeys([F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d], _run_pooling),
}
