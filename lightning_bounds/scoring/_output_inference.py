"""Inference of the output spec and the default loss where a traced call does not determine them."""

from collections.abc import Callable
from dataclasses import replace

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.scoring._calls import OutputSpec, TracedCall
from lightning_bounds.scoring._evaluation_calls import have_close_values
from lightning_bounds.scoring._losses import to_output_and_target_tensors

_AMBIGUOUS_OUTPUTS_MESSAGE = (
    "Nothing shows whether these outputs are logits or probabilities, and the loss depends on it. "
    "Pass from_logits=True or from_logits=False."
)


def infer_output_spec(call: TracedCall, get_training_call: Callable[[], TracedCall | None]) -> OutputSpec:
    """Return how to interpret the outputs of the traced loss or metric ``call``, such as logits or labels.

    If ``call`` is ambiguous, this calls ``get_training_call`` for the training step's loss call, and completes the spec
    from it where their outputs match. That function returns None if there is no such call.
    """
    output_spec = call.output_spec
    outputs, target = to_output_and_target_tensors(call.outputs, call.target)
    # A classifier may also report its squared error, so binary targets leave "values" ambiguous.
    is_unambiguous = output_spec.output_type is not None and not (
        output_spec.output_type == "values" and ((target == 0) | (target == 1)).all()
    )
    if is_unambiguous or not outputs.is_floating_point() or (training_call := get_training_call()) is None:
        return output_spec
    training_spec = training_call.output_spec
    if training_call.outputs.numel() != outputs.numel() or (
        training_spec.output_type == "values" and output_spec.loss_name is not None
    ):
        return output_spec
    if training_spec.output_type != "values" and not have_close_values(training_call.outputs, outputs):
        return (
            replace(output_spec, output_type=None, loss_name="cross_entropy", class_axis=0)
            if training_spec.class_axis == 0
            else output_spec
        )
    # The training step may have flattened outputs that have several axes here.
    has_same_axes = training_call.outputs.ndim == outputs.ndim or target.numel() == outputs.numel()
    ignore_index = (
        training_spec.ignore_index if output_spec.ignore_index is None else output_spec.ignore_index
    )
    axis = training_spec.class_axis if has_same_axes else None
    return replace(training_spec, class_axis=axis, ignore_index=ignore_index, threshold=output_spec.threshold)


def choose_default_loss(call: TracedCall, output_spec: OutputSpec) -> tuple[str, OutputSpec]:
    """Return the loss name for ``loss="auto"``, and a spec, from the outputs and targets of the traced ``call``.

    The loss is ``zero_one`` for a classifier, and otherwise the step's own loss or ``squared_error``. The spec is
    ``output_spec``, with ``class_axis=0`` if each output is a separate binary prediction.
    """
    outputs, target = to_output_and_target_tensors(call.outputs, call.target)
    if output_spec.output_type == "values":
        return output_spec.loss_name or "squared_error", output_spec
    if output_spec.output_type == "labels":
        return "zero_one", output_spec
    if output_spec.class_axis == 1 or outputs.numel() != target.numel() or not outputs.is_floating_point():
        return "zero_one", output_spec
    if output_spec.ignore_index is not None:
        target = target[target != output_spec.ignore_index]
    has_class_columns = output_spec.class_axis is None and target.ndim == 2 and target.shape[1] > 1
    if has_class_columns and (target >= 0).all() and ((target.sum(1) - 1).abs() < 0.02).all():
        return "zero_one", output_spec
    target_values = set(target.unique()[:3].tolist())
    # Labels such as -1 and +1 must raise the error for invalid class labels, and not be scored as a regression.
    if target_values <= {0, 1} or target_values in ({-1, 1}, {1, 2}):
        return "zero_one", replace(output_spec, class_axis=0)
    # Targets strictly between 0 and 1 are not class labels, even under a cross-entropy.
    return output_spec.loss_name or "squared_error", output_spec


def infer_from_logits(
    call: TracedCall, output_spec: OutputSpec, from_logits: bool | None, affects_loss: bool
) -> bool:
    """Return whether the outputs of ``call`` are logits, from the trace or else from the user's ``from_logits``.

    ``output_spec`` is the spec from :func:`infer_output_spec`, which is used next. If nothing determines the answer and
    the loss does not depend on it (``affects_loss`` is false), it is True.

    Raises:
        LightningBoundsError: If nothing determines it, and ``affects_loss`` is true.
    """
    if call.output_spec.output_type == "probabilities" or (
        call.output_scale == "probability" and not from_logits
    ):
        return False
    if call.output_spec.output_type == "logits":
        return True
    if from_logits is not None:
        return from_logits
    if output_spec.output_type in ("logits", "probabilities"):
        return output_spec.output_type == "logits"
    outputs = to_output_and_target_tensors(call.outputs, call.target)[0]
    # A model that was regressed on the values 0 and 1 does not have a logit's decision threshold.
    if not affects_loss or (
        output_spec.output_type is None
        and (call.output_scale in ("linear", "log") or ((outputs < 0) | (outputs > 1)).any())
    ):
        return True
    raise LightningBoundsError(_AMBIGUOUS_OUTPUTS_MESSAGE)
