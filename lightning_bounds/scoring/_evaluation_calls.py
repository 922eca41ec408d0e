"""Rules for choosing between a step's loss call and its *evaluation calls*: its metrics and label comparisons.

The loss may apply to an auxiliary head, to adjusted logits, or to a teacher's targets. An evaluation call may
instead apply to a baseline model, or to coarser classes.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lightning_bounds.scoring._calls import FORWARD_CALL, METRIC_CALL, LossCallTracer, TracedCall


def get_evaluation_calls(trace: LossCallTracer, needs_scores: bool) -> list[TracedCall]:
    """Return the metric calls in ``trace``, then its comparisons. ``needs_scores`` excludes calls on labels."""
    calls = [call for call in trace.calls if not call.is_loss and call.name != FORWARD_CALL]
    return sorted(
        (call for call in calls if call.has_scores or not needs_scores),
        key=lambda call: call.name != METRIC_CALL,
    )


def choose_loss_or_evaluation_call(
    loss_call: TracedCall,
    evaluation_calls: list[TracedCall],
    get_forward_parameter_ids: Callable[[], frozenset[int] | None],
) -> TracedCall | None:
    """Return ``loss_call`` or the evaluation call that overrides it, or None if the choice is ambiguous."""
    if matching_calls := [call for call in evaluation_calls if _have_same_operands(loss_call, call)]:
        # The targets that every metric ignores are padding, even if the loss counts them.
        ignored = {call.output_spec.ignore_index for call in matching_calls if call.name == METRIC_CALL}
        if len(ignored) != 1 or None in ignored or loss_call.output_spec.ignore_index not in (None, -100):
            return loss_call
        return replace(loss_call, output_spec=replace(loss_call.output_spec, ignore_index=ignored.pop()))
    assert loss_call.target_provenance is not None
    # Targets that the step has derived, such as coarser classes, do not override those of the loss.
    evaluation_calls = [
        call
        for call in evaluation_calls
        if loss_call.target_provenance.parameter_ids
        or (call.target_provenance and call.target_provenance.is_step_input)
        or not _have_different_targets(loss_call, call)
    ]
    model_calls = [
        call for call in evaluation_calls if _get_parameter_ids(call) >= _get_parameter_ids(loss_call)
    ]
    if (
        evaluation_calls and not model_calls
    ):  # Of two networks or heads, prefer the one that ``module(inputs)`` runs.
        if (forward_parameter_ids := get_forward_parameter_ids()) == _get_parameter_ids(loss_call):
            return loss_call
        model_calls = [call for call in evaluation_calls if _get_parameter_ids(call) == forward_parameter_ids]
    if not evaluation_calls or (call := choose_consensus_call(model_calls)) is None:
        return None if evaluation_calls else loss_call
    ignore_index = (
        loss_call.output_spec.ignore_index
        if call.output_spec.ignore_index is None
        else call.output_spec.ignore_index
    )
    return replace(call, output_spec=replace(call.output_spec, ignore_index=ignore_index))


def include_metric_classes(call: TracedCall, trace: LossCallTracer) -> TracedCall:
    """Return the loss ``call`` without its exclusion of classes, if all metrics of its operands count every class."""
    output_spec = call.output_spec
    metric_calls = [
        other for other in trace.calls if other.name == METRIC_CALL and _have_same_operands(call, other)
    ]
    if not (call.is_loss and output_spec.class_axis == 1 and metric_calls) or any(
        other.output_spec.ignore_index is not None
        or other.output_spec.class_count != call.outputs.shape[1]
        or other.is_selection
        or other.target.numel() != call.target.numel()
        for other in metric_calls
    ):
        return call
    is_class = output_spec.ignore_index in range(call.outputs.shape[1])
    ignore_index = None if is_class else output_spec.ignore_index
    return replace(call, output_spec=replace(output_spec, ignore_index=ignore_index, uses_weight=False))


def choose_evaluation_or_forward_call(
    trace: LossCallTracer,
    evaluation_calls: list[TracedCall],
    get_forward_call: Callable[[], TracedCall | None],
) -> TracedCall | None:
    """Return the call to score in a step without a usable loss call, or None if it is ambiguous.

    ``get_forward_call`` returns the call ``module(inputs)`` if the step computed that, and otherwise None.
    """
    if any(call.is_masked for call in trace.calls):
        return choose_consensus_call([call for call in evaluation_calls if call.name == METRIC_CALL])
    forward_calls = [call for call in trace.calls if call.name == FORWARD_CALL]
    if forward_calls:  # Other networks that the step runs beside the module are baselines.
        evaluation_calls = [
            call
            for call in evaluation_calls
            if not _get_parameter_ids(call)
            or _get_parameter_ids(call) >= _get_parameter_ids(forward_calls[0])
        ]
    origins = {
        provenance.origin_hash
        for provenance in (trace.last_layer_provenance, *(call.output_provenance for call in forward_calls))
        if provenance
    }
    uses_raw_outputs = all(
        call.output_provenance and call.output_provenance.origin_hash in origins for call in evaluation_calls
    )
    uses_raw_outputs = uses_raw_outputs and not any(
        trace.provenance.thresholds[origin] - {0.5} for origin in origins
    )
    # A comparison has only labels, whereas the module's outputs give the same decisions with their scores.
    if (
        uses_raw_outputs
        and not any(call.name == METRIC_CALL for call in evaluation_calls)
        and (call := get_forward_call())
    ):
        return call
    return choose_consensus_call(evaluation_calls) or (get_forward_call() if uses_raw_outputs else None)


def attach_threshold(
    call: TracedCall, evaluation_calls: list[TracedCall], trace: LossCallTracer, needs_scores: bool
) -> TracedCall | None:
    """Return ``call`` with the decision threshold that the step applies to its scores, if there is exactly one.

    For scores in two columns, return the evaluation call that applies the threshold, or None if there is none.
    """
    if call.output_provenance is None or not call.has_scores or call.output_spec.output_type == "values":
        return call
    matching_calls = [other for other in evaluation_calls if _have_same_operands(call, other)]
    thresholds = trace.provenance.thresholds[call.output_provenance.origin_hash] | (
        {other.output_spec.threshold for other in matching_calls} - {0.5}
    )
    if len(thresholds) != 1 or thresholds == {
        0.5
    }:  # A step that tries several thresholds has not chosen one.
        return call
    if call.outputs.numel() == call.target.numel():
        return replace(call, output_spec=replace(call.output_spec, threshold=thresholds.pop()))
    # With more than two classes, a threshold measures confidence and does not choose the class.
    if needs_scores or call.outputs.numel() != 2 * call.target.numel():
        return call
    return next(
        (
            other
            for other in matching_calls
            if other.output_provenance and other.output_provenance.threshold in thresholds
        ),
        None,
    )


def choose_consensus_call(calls: list[TracedCall]) -> TracedCall | None:
    """Return one of ``calls``, preferably with scores, if all share their predictions and targets, or else None."""
    if not calls or not all(_have_same_operands(calls[0], call) for call in calls[1:]):
        return None
    return max(calls, key=lambda call: call.has_scores)


def have_close_values(first: object, second: object) -> bool:
    """Return whether two tensors have close values when flattened. Other objects are compared by identity."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return first is second
    if first.numel() != second.numel():
        return False
    first, second = first.flatten().float(), second.flatten().float().to(first.device)
    return torch.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True)


def _get_parameter_ids(call: TracedCall) -> frozenset[int]:
    return call.output_provenance.parameter_ids if call.output_provenance else frozenset()


def _have_same_operands(first: TracedCall, second: TracedCall) -> bool:
    """Return whether the outputs of two calls have the same origin, and their targets are not known to differ."""
    if first.output_provenance is None or second.output_provenance is None:
        return False
    return (
        first.output_provenance.origin_hash == second.output_provenance.origin_hash
        and not _have_different_targets(first, second)
    )


def _have_different_targets(first: TracedCall, second: TracedCall) -> bool:
    """Return whether the targets of two calls are known to differ."""
    first_provenance, second_provenance = first.target_provenance, second.target_provenance
    if (
        first_provenance is None
        or second_provenance is None
        or first_provenance.origin_hash == second_provenance.origin_hash
    ):
        return False
    if bool(first_provenance.parameter_ids) != bool(second_provenance.parameter_ids):
        return True
    # Targets of different sizes have been shifted, masked or one-hot encoded, and cannot be compared.
    sorted_targets = [call.target.flatten().float().sort().values for call in (first, second)]
    return len(sorted_targets[0]) == len(sorted_targets[1]) and not have_close_values(*sorted_targets)
