"""Checks that a step does not depend on memory layout, which can differ between a stack and a Trainer job.

Two things depend on it: the order in which random numbers fill a tensor, and whether a reshape returns a view or a
copy.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.executors.vectorized._fallback import (
    FallbackError,
    FallbackReason,
    MissingFeatureError,
    RequiredFeatures,
)


class _ReshapeRecord(NamedTuple):
    """A reshape in the current step, with the version counters of ``source`` and ``result`` at that time."""

    source: Tensor
    result: Tensor
    versions: tuple[int, ...]
    is_contiguous_call: bool

    def has_aliasing_mismatch(self) -> bool:
        """Return whether either tensor was written to, and they share storage only in the stack or only outside it."""
        source, result = self.source, self.result
        if _get_versions(source, result) == self.versions:
            return False
        job_source = torch.empty_permuted(source.shape, get_memory_order(source), device="meta")
        job_result = job_source.contiguous() if self.is_contiguous_call else job_source.reshape(result.shape)
        stack_storages = [compat.unwrap_batched(tensor).untyped_storage() for tensor in (source, result)]
        return (job_result.untyped_storage() is job_source.untyped_storage()) != (
            stack_storages[0] is stack_storages[1]
        )


class _LayoutState:
    """The layout state of the current vectorized step."""

    #: The CPU RNG state at the step's first image merge or latest layout-aware draw. None before any merge.
    rng_state: Tensor | None = None
    reshapes: ClassVar[list[_ReshapeRecord]] = []


def record_image_merge() -> None:
    """Record that the current step has merged images, and save the RNG state on the first call."""
    _LayoutState.rng_state = _LayoutState.rng_state if has_merged_images() else torch.get_rng_state()


def has_merged_images() -> bool:
    """Return whether the current step has merged the jobs' images."""
    return _LayoutState.rng_state is not None


@contextmanager
def check_layout_independence() -> Iterator[None]:
    """Raise after the enclosed step if the stack's memory layout may have changed its result.

    The error is ``MissingFeatureError`` if the step merged images, and otherwise ``FallbackError``.
    """
    try:
        yield
        has_aliasing_mismatch = any(record.has_aliasing_mismatch() for record in _LayoutState.reshapes)
        if _has_unordered_draws() or (has_aliasing_mismatch and has_merged_images()):
            raise MissingFeatureError(RequiredFeatures(per_job_images=True))
        if has_aliasing_mismatch:
            raise FallbackError(
                FallbackReason.SIDE_EFFECT, "writes in place to a tensor that it has reshaped"
            )
    finally:
        _LayoutState.rng_state = None
        _LayoutState.reshapes.clear()


@contextmanager
def allow_ordered_draws() -> Iterator[None]:
    """Permit random draws in the block, which must follow :func:`get_memory_order`.

    Any other draw after an image merge, such as ``rand_like``, may depend on the layout, and requires
    ``per_job_images``.
    """
    if _has_unordered_draws():
        raise MissingFeatureError(RequiredFeatures(per_job_images=True))
    yield
    _LayoutState.rng_state = torch.get_rng_state() if has_merged_images() else None


def _has_unordered_draws() -> bool:
    """Return whether random numbers were drawn after an image merge, outside :func:`allow_ordered_draws`."""
    return _LayoutState.rng_state is not None and not torch.equal(
        _LayoutState.rng_state, torch.get_rng_state()
    )


def get_memory_order(tensor: Tensor) -> list[int]:
    """Return the axes of ``tensor``, outermost first, in the memory order that it would have in a Trainer job."""
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    if not (has_merged_images() and compat.is_batched(tensor)):
        return order
    # A merged image is ordered (samples, pixels, jobs, channels), and a job's own (samples, channels, pixels).
    job_stride = compat.get_job_stride(tensor)
    outer_axes = [axis for axis in order if tensor.stride()[axis] > job_stride and tensor.shape[axis] > 1]
    sample_axes = outer_axes[: bool(outer_axes) and len(tensor) > 1]
    return [
        *sample_axes,
        *(axis for axis in order if axis not in outer_axes),
        *outer_axes[len(sample_axes) :],
    ]


def track_reshape(reshape: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Call ``reshape``, which returns a view or a copy, and record the call if that may differ from a Trainer job."""
    result = reshape(input, *args, **kwargs)
    # If the job axis is outermost, each job's values have the same layout as in a Trainer job.
    if compat.is_batched(input) and compat.get_job_stride(input) < max(input.stride(), default=0):
        _LayoutState.reshapes.append(
            _ReshapeRecord(input, result, _get_versions(input, result), reshape is Tensor.contiguous)
        )
    return result


def view_or_copy(view: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Replace ``Tensor.view``: fall back to a tracked copy if the layout of a merged image allows no view."""
    try:
        return view(tensor, *args, **kwargs)
    except RuntimeError:
        if not has_merged_images():
            raise
    return track_reshape(lambda source: view(source.flatten().view(source.shape), *args, **kwargs), tensor)


def _get_versions(*tensors: Tensor) -> tuple[int, ...]:
    """Return the version counter of the tensor that each of the batched ``tensors`` wraps."""
    return tuple(compat.get_tensor_version(compat.unwrap_batched(tensor)) for tensor in tensors)
