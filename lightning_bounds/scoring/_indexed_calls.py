"""Replacement of a loss call on a boolean selection, such as ``outputs[mask]``, by a call on all elements."""

from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng
from lightning_bounds.data._batches import Batch
from lightning_bounds.scoring._call_selection import StepRunner, find_matching_forward
from lightning_bounds.scoring._calls import FORWARD_CALL, METRIC_CALL, TracedCall
from lightning_bounds.scoring._elements import ElementBatch
from lightning_bounds.scoring._evaluation_calls import have_close_values


def find_unindexed_call(
    runner: StepRunner, step: str, batch: Batch, sample_count: int, call: TracedCall
) -> TracedCall | None:
    """Return ``module(inputs)`` as a masked call if ``call`` got ``module(inputs)[mask]`` and ``target[mask]``.

    The step may also apply a sigmoid or ``log_softmax``. After any other change of the operands, return None.
    """
    with isolate_rng(0, *runner.generators):  # find_matching_forward uses the same seed.
        trace = runner.trace_step(step, batch)
    indexed_call = next((other for other in trace.calls if other.key == call.key), None)
    if indexed_call is None or indexed_call.output_provenance is None:
        return None
    origin = indexed_call.output_provenance.origin_hash
    # Equal values do not exclude a clamp or a temperature that has no effect on this batch.
    forward_origins = {
        other.output_provenance.origin_hash
        for other in trace.calls
        if other.name == FORWARD_CALL and isinstance(other.outputs, Tensor) and other.output_provenance
    }
    if forward_origins and origin not in forward_origins:
        return None
    if (forward_call := find_matching_forward(runner, step, batch, trace)) is None:
        return None
    # The selection has moved the class axis.
    spec = replace(
        call.output_spec, class_axis=None if call.output_spec.class_axis else call.output_spec.class_axis
    )
    has_classes = spec.output_type != "values"
    with suppress(LightningBoundsError):  # The outputs and the batch's target have incompatible shapes.
        selected = ElementBatch.from_call(indexed_call, call.output_spec, sample_count, has_classes)
        elements = ElementBatch.from_call(forward_call, spec, sample_count, has_classes)
        for mask in trace.selection_masks.get(origin, ()):
            if mask.numel() == elements.outputs.numel() and elements.outputs.ndim == 2:
                mask = mask.reshape(elements.outputs.shape)[:, 0]  # It was expanded along the class axis.
            if not mask.numel() or len(elements.target) % mask.numel():
                continue
            rows = mask.flatten().repeat_interleave(len(elements.target) // mask.numel())
            if not have_close_values(elements.target[rows], selected.target):
                continue
            if have_close_values(outputs := elements.outputs[rows], selected.outputs):
                return replace(forward_call, output_spec=spec, is_masked=True)
            activations = outputs.log_softmax(1) if outputs.ndim == 2 else outputs.sigmoid()
            expected_type = "logits" if outputs.ndim == 2 else "probabilities"
            if spec.output_type == expected_type and have_close_values(activations, selected.outputs):
                return replace(forward_call, output_spec=replace(spec, output_type="logits"), is_masked=True)
    return None


def find_masking_metric_call(call: TracedCall, calls: list[TracedCall]) -> TracedCall | None:
    """Return the first metric call in ``calls`` with an ``ignore_index`` and the outputs that ``call`` indexes."""
    return next(
        (
            other
            for other in calls
            if other.name == METRIC_CALL
            and other.output_spec.ignore_index is not None
            and other.has_scores
            and not other.is_selection
            and other.output_provenance
            and call.output_provenance
            and other.output_provenance.origin_hash == call.output_provenance.origin_hash
        ),
        None,
    )
