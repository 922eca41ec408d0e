"""Flattening of a call's outputs and targets into elements, and reduction to one value for each sample.

A sample may have many elements, such as tokens, pixels or labels. Its loss is the mean of their losses.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.scoring._calls import OutputSpec, TracedCall
from lightning_bounds.scoring._losses import (
    PASS_LOSS_HINT,
    build_shape_error,
    check_same_shape,
    to_output_and_target_tensors,
)

# The number of values in one chunk, chosen to fit in a CPU's cache and to amortize a GPU's kernel launches.
_CPU_CHUNK_VALUES, _DEVICE_CHUNK_VALUES = 2**20, 2**24


@dataclass(frozen=True)
class ElementBatch:
    """Outputs and targets with one row for each element. ``shape`` is the elements' layout before flattening."""

    outputs: Tensor
    target: Tensor
    shape: tuple[int, ...]
    #: A mask of the elements that count towards the loss, or None if all do.
    valid_mask: Tensor | None

    @classmethod
    def from_call(
        cls, call: TracedCall, output_spec: OutputSpec, sample_count: int, has_classes: bool
    ) -> "ElementBatch":
        """Flatten a ``call`` on ``sample_count`` samples. With ``has_classes``, the outputs may have a class axis."""
        outputs, target = to_output_and_target_tensors(call.outputs, call.target)
        outputs = outputs.long() if output_spec.output_type == "labels" else outputs
        if sample_count == 1 and outputs.shape[:1] != target.shape[:1]:  # squeeze() removed the sample axis.
            outputs, target = (
                tensor if tensor.shape[:1] == (1,) else tensor[None] for tensor in (outputs, target)
            )
        outputs, target = torch.atleast_1d(outputs, target)
        axis = _infer_class_axis(outputs, target, output_spec.class_axis) if has_classes else None
        if axis is None:
            check_same_shape(outputs, target)
            shape = tuple(min(outputs.shape, target.shape, key=len))
            outputs, target = outputs.flatten(), target.flatten()
        else:
            outputs = outputs.movedim(axis, -1)
            shape, is_soft = tuple(outputs.shape[:-1]), target.numel() == outputs.numel()
            outputs = outputs.flatten(0, -2)
            target = target.movedim(axis, -1).flatten(0, -2) if is_soft else target.flatten()
        valid_mask = call.valid_mask
        if output_spec.ignore_index is not None and target.ndim == 1:
            is_scored = target != output_spec.ignore_index
            valid_mask = is_scored if valid_mask is None else valid_mask & is_scored
        if valid_mask is not None and target.ndim == 1:
            target = target.where(valid_mask, 0)
        if call.weight is not None and output_spec.uses_weight and target.ndim == 1:
            weights = (
                call.weight.expand(call.outputs.shape).flatten() if axis is None else call.weight[target]
            )
            valid_mask = weights != 0 if valid_mask is None else valid_mask & (weights != 0)
        return cls(outputs, target, shape, valid_mask)

    def check_sample_alignment(self, sample_count: int) -> None:
        """Raise ``LightningBoundsError`` if the elements cannot be divided evenly among ``sample_count`` samples."""
        if self.shape[0] % sample_count and sample_count not in self.shape[:2]:
            raise LightningBoundsError(
                f"The loss is called on {self.shape[0]:,} rows for {sample_count:,} samples, "
                "so they cannot be told apart. Mark padding with ignore_index and not by indexing, or pass "
                f"step=(module, batch) -> one loss per sample. {DROPPED_SAMPLES_HINT}"
            )

    def average_by_sample(
        self, values: Tensor, sample_count: int, time_first: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Average the per-element ``values`` within each sample.

        Also return a mask of the samples that have a valid element, or None if all do.
        """
        self.check_sample_alignment(sample_count)
        if len(values) == sample_count:
            return values, self.valid_mask
        if self.valid_mask is None:
            return self.group_by_sample(values, sample_count, time_first).mean(1), None
        counts, totals = (
            self.group_by_sample(summands, sample_count, time_first).sum(1)
            for summands in (self.valid_mask, values.where(self.valid_mask, 0))
        )
        return totals / counts.clamp(min=1), counts > 0

    def group_by_sample(self, values: Tensor, sample_count: int, time_first: bool) -> Tensor:
        """Return the per-element ``values`` as a matrix with one row for each sample."""
        if not time_first or len(values) == sample_count:
            return values.reshape(sample_count, -1)
        trailing_shape = self.shape[2:] if self.shape[1:2] == (sample_count,) else self.shape[1:]
        return values.reshape(-1, sample_count, *trailing_shape).transpose(0, 1).reshape(sample_count, -1)

    def project_to_scalars(self) -> Tensor:
        """Project each element to one number that is sensitive to all of its outputs and to its target."""
        projections = []
        # In chunks, since the outputs of a language model can be most of a step's memory.
        chunk_values = _CPU_CHUNK_VALUES if self.outputs.is_cpu else _DEVICE_CHUNK_VALUES
        chunk_size = max(chunk_values // self.outputs[0].numel(), 1)
        for outputs, target in zip(
            self.outputs.split(chunk_size), self.target.split(chunk_size), strict=True
        ):
            columns = torch.column_stack([outputs.float(), target.float()]).nan_to_num_(0, 0, 0)
            # Without asinh, a huge logit that masks a class would dominate the sum.
            projections.append(
                columns.asinh_().mul_(torch.arange(columns.shape[1], device=columns.device).cos()).sum(1)
            )
        return torch.cat(projections)


DROPPED_SAMPLES_HINT = (
    "If the collate function drops samples, leave those rows out of the dataset instead, with Subset."
)


def _infer_class_axis(outputs: Tensor, target: Tensor, declared_axis: int | None) -> int | None:
    """Return the class axis of ``outputs``, or None if each output is a separate prediction.

    ``declared_axis`` is the ``class_axis`` of the output spec, and takes precedence over the shapes.
    """
    if declared_axis is not None:
        return declared_axis or None
    if not outputs.is_floating_point() or outputs.ndim == 1:
        return None
    if outputs.numel() == target.numel():
        return 1 if outputs.ndim == 2 and outputs.shape[1] > 1 else None
    expected_shape = [size for size in target.shape if size != 1]
    axes = {
        axis
        for axis in (1, outputs.ndim - 1)
        if [size for index, size in enumerate(outputs.shape) if size != 1 and index != axis] == expected_shape
    }
    if len(axes) != 1:
        raise build_shape_error(
            outputs, target, f"a classification loss needs one clear axis of classes. {PASS_LOSS_HINT}"
        )
    return axes.pop()
