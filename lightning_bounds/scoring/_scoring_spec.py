"""The record of how a model is scored: its inference from a traced call, and its description in reports."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

from lightning_bounds.data._batches import Batch
from lightning_bounds.scoring._call_selection import (
    StepRunner,
)
from lightning_bounds.scoring._calls import (
    COMPARISON_CALLS,
    FORWARD_CALL,
    FORWARD_KEY,
    CallKey,
    OutputSpec,
    TracedCall,
)
from lightning_bounds.scoring._elements import ElementBatch
from lightning_bounds.scoring._losses import Loss, LossOptions
from lightning_bounds.scoring._output_inference import (
    choose_default_loss,
    infer_from_logits,
    infer_output_spec,
)


@dataclass(frozen=True)
class ScoringSpec:
    """How to score a model, as inferred from one batch. It holds no tensors, so that ranks can exchange it.

    Attributes:
        step: The name of the step that makes the scored call, or None for ``model(inputs)``.
        call_key: The identity of the scored call.
        call_count: The number of times that the step calls that function.
        auto_loss: The loss name for ``loss="auto"``.
        averaged: Whether a sample has several targets, whose losses are averaged.
        flattened: Whether the first axis of the call's outputs is not the sample axis.
        time_first: Whether the targets are ordered by time step first, and then by sample.
        is_swapped: Whether the step passes the targets before the outputs.
        measures_mask: Whether the step masks targets by its own code, so that each batch needs a :class:`CallProbe`.
        is_exact_match: Whether a sample has several labels, and is wrong if any of them is.
        binary_score_count: The number of scores, 1 or 2, for each element of a binary classifier, and otherwise 0.
        channel_count: The size of axis 1 of image outputs before the step flattened them, if that is known.
        logged_key: The key of the step's loss, if that is scored because no traced call can be.
    """

    step: str | None = None
    call_key: CallKey = FORWARD_KEY
    call_count: int = 1
    output_spec: OutputSpec = field(default_factory=OutputSpec)
    auto_loss: str = "zero_one"
    from_logits: bool = True
    averaged: bool = False
    flattened: bool = False
    time_first: bool = False
    is_swapped: bool = False
    measures_mask: bool = False
    is_exact_match: bool = False
    binary_score_count: int = 0
    channel_count: int | None = None
    logged_key: str | None = None


def complete_spec(
    options: LossOptions,
    runner: StepRunner,
    batch: Batch,
    sample_count: int,
    spec: ScoringSpec,
    call: TracedCall,
) -> ScoringSpec:
    """Return ``spec`` with the loss, the meaning of the outputs and the layout of the targets of ``call``."""
    output_spec = infer_output_spec(call, partial(runner.trace_training_loss, batch))
    auto_loss, output_spec = choose_default_loss(call, output_spec) if options.is_auto else ("", output_spec)
    loss = options.build_loss(auto_loss)
    elements = ElementBatch.from_call(call, output_spec, sample_count, loss.is_classification)
    is_float, has_single_output = elements.outputs.is_floating_point(), elements.outputs.ndim == 1
    logits_affect_loss = (
        loss.is_classification and is_float and (has_single_output or not loss.is_named("zero_one", "top5"))
    )
    from_logits = infer_from_logits(call, output_spec, options.from_logits, logits_affect_loss)
    elements.check_sample_alignment(sample_count)
    score_count = elements.outputs.shape[1:].numel() if loss.is_classification and is_float else 0
    return replace(
        spec,
        output_spec=output_spec,
        auto_loss=auto_loss,
        from_logits=from_logits,
        averaged=len(elements.target) != sample_count,
        flattened=elements.shape[0] != sample_count,
        binary_score_count=score_count if score_count <= 2 else 0,
        channel_count=_find_channel_count(call, elements, sample_count),
    )


def _find_channel_count(call: TracedCall, elements: ElementBatch, sample_count: int) -> int | None:
    """Return the number of channels of the images that the step reshaped into ``elements``, or None."""
    shape = call.output_provenance.image_shape if call.output_provenance else None
    if shape is None or shape[0] != sample_count or math.prod(shape) != len(elements.target):
        return None
    return shape[1]


def describe_source(spec: ScoringSpec, options: LossOptions) -> str:
    """Return a phrase for reports that says where the losses come from, and which targets count."""
    if options.step is not None:
        return "what step= returns"
    if options.score is not None:
        return f"the {options.score} that {spec.step} logs for each sample alone"
    name = spec.call_key[0]
    if spec.step is None or name == FORWARD_CALL:
        parts = ["the model's outputs on the batch's inputs"]
    elif name in COMPARISON_CALLS:
        parts = [f"the labels that {spec.step} compares"]
    else:
        parts = [f"what {spec.step} gives to {name}"]
    if spec.measures_mask:
        parts.append("without the targets that the step masks")
    elif spec.output_spec.ignore_index not in (None, -100):
        parts.append(f"without the targets that equal {spec.output_spec.ignore_index}")
    if spec.averaged:
        parts.append("averaged within each sample so that every sample counts equally")
    return ", ".join(parts)


def describe_decisions(spec: ScoringSpec, names_defaults: bool) -> str:
    """Return a suffix for the loss's name with a classifier's decision threshold and excluded target, or "".

    Unless ``names_defaults``, only a threshold other than 0.5 is named.
    """
    output_spec, parts = spec.output_spec, []
    if spec.binary_score_count == 1 and (names_defaults or output_spec.threshold != 0.5):
        parts.append(f" at the decision threshold {output_spec.threshold:.4g}")
    if names_defaults and output_spec.ignore_index not in (None, -100):
        parts.append(f" on the targets other than {output_spec.ignore_index}")
    return "".join(parts)


def describe_loss(spec: ScoringSpec, options: LossOptions, loss: Loss) -> str:
    """Return a phrase for reports that names the loss."""
    if options.step is not None or callable(options.loss):
        return "step's loss" if options.step else "the loss"
    if options.score is not None:
        return loss.name
    if loss.is_named("zero_one") and spec.averaged:
        return "a sample's fraction of wrong labels (the Hamming loss)"
    if loss.is_named("zero_one") and spec.is_exact_match:
        return "the exact-match loss (1 if any of a sample's labels is wrong)"
    return f"the {loss.name} loss"
