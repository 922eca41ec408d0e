"""Selection of the traced call whose outputs and targets are scored."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property, partial

from torch import Tensor, nn

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import find_generators, isolate_rng
from lightning_bounds._signatures import is_overridden
from lightning_bounds.data._batches import Batch, clone_batch, is_pair, split_batch
from lightning_bounds.scoring._calls import (
    FORWARD_CALL,
    FORWARD_KEY,
    METRIC_CALL,
    CallKey,
    LossCallTracer,
    StopStep,
    TracedCall,
)
from lightning_bounds.scoring._evaluation_calls import (
    attach_threshold,
    choose_consensus_call,
    choose_evaluation_or_forward_call,
    choose_loss_or_evaluation_call,
    get_evaluation_calls,
    have_close_values,
)
from lightning_bounds.scoring._losses import PASS_STEP_HINT, LossOptions, get_main_output
from lightning_bounds.scoring._steps import Model, bind_step, call_with_keywords, takes_keywords

_STEP_HINT = (
    "This happened in the module's step, which is run to see what it scores. If it cannot run on this data, "
    "pass step=(module, batch) -> one loss per sample, or give evaluate the module's forward method."
)
_FORWARD_HINT = (
    "This happened in model(inputs), on the first item of a batch. If the model needs other arguments or "
    "preprocessing, move that into forward(), or pass step=(module, batch) -> one loss per sample."
)
#: A substitute for a step name, for a module that takes the batch as keyword arguments and computes its own loss.
KEYWORD_FORWARD_STEP = "forward(**batch)"


@contextmanager
def append_error_hint(hint: str) -> Iterator[None]:
    """Append ``hint`` to the message of an error raised in the block, keeping the error's type."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        error.args = (f"{error}\n{hint}",)
        raise


class StepRunner:
    """A runner of a model's steps and ``forward`` under a :class:`LossCallTracer`.

    Args:
        model: The model to run.
        dataloader_idx: The value that steps receive for this parameter.
        exits_early: Whether to exit a step at the requested call, and revert its writes to the weights.
    """

    def __init__(self, model: Model, dataloader_idx: int, exits_early: bool = True) -> None:
        self.model, self.dataloader_idx, self.exits_early = model, dataloader_idx, exits_early

    @cached_property
    def generators(self) -> list[object]:
        """The random generators that the model holds."""
        return find_generators(self.model)

    def trace_step(self, step: str, batch: Batch, call_filter: CallKey | None = None) -> LossCallTracer:
        """Run ``step`` on a copy of ``batch``, and return the tracer, whose ``error`` holds any exception raised.

        ``call_filter`` is the key of the only call to record.
        """
        tracer, batch = LossCallTracer(call_filter, self.exits_early), clone_batch(batch)
        try:
            with closing(tracer.start(self.model, batch)), suppress(StopStep):
                if step == KEYWORD_FORWARD_STEP:
                    call_with_keywords(self.model, batch)
                else:
                    bind_step(self.model, step, self.dataloader_idx)(batch, tracer.logged_values)
        except Exception as error:  # After the relevant calls, a step may need a Trainer or a logger.
            tracer.error = error
        return tracer

    def capture_call(self, step: str | None, call_filter: CallKey, batch: Batch) -> TracedCall:
        """Return the call that matches ``call_filter`` on ``batch``, running as little of ``step`` as possible."""
        if step is None or call_filter[0] == FORWARD_CALL:
            inputs, target = split_batch(batch)
            with append_error_hint(_FORWARD_HINT):
                return TracedCall(FORWARD_KEY, self.model(inputs), target)
        trace = self.trace_step(step, batch, call_filter)
        if not trace.calls and call_filter.site:  # The step may make the call in another branch.
            trace = self.trace_step(step, batch, call_filter._replace(site=()))
        if not trace.calls:
            _reraise_step_error(trace)
            raise LightningBoundsError(
                f"{step} calls {call_filter[0]} on some batches and not on others. {PASS_STEP_HINT}"
            )
        return trace.calls[0]

    def trace_forward(self, batch: Batch) -> tuple[TracedCall, LossCallTracer]:
        """Trace ``model(inputs)``, and return that call and the tracer."""
        with closing(LossCallTracer(None, self.exits_early).start(self.model, None)) as tracer:
            call = self.capture_call(None, FORWARD_KEY, clone_batch(batch))
        return tracer.attach_provenance(call), tracer

    def trace_training_loss(self, batch: Batch) -> TracedCall | None:
        """Return the only distinct loss call of ``training_step``, or None.

        Under manual optimization the step is not run, because it would update the weights.
        """
        if not is_overridden(self.model, "training_step") or not getattr(
            self.model, "automatic_optimization", False
        ):
            return None
        calls = _deduplicate_calls(
            call for call in self.trace_step("training_step", batch).calls if call.is_loss
        )
        return calls[0] if len(calls) == 1 else None


def choose_call(
    runner: StepRunner, steps: Sequence[str], batch: Batch, options: LossOptions, trace: LossCallTracer | None
) -> tuple[str | None, TracedCall, LossCallTracer]:
    """Return the name of the step that determines what is scored, the chosen call, and the step's trace.

    ``trace`` is the Trainer's run of the first of ``steps`` on this batch, if any. A step that calls no layer is
    skipped. If all are skipped, the name is None and the call is ``model(inputs)``.
    """
    model = runner.model
    for step in [KEYWORD_FORWARD_STEP] if not steps and takes_keywords(model, batch) else steps:
        trace = trace or runner.trace_step(step, batch)
        if trace.last_layer_output is not None or any(call.name != FORWARD_CALL for call in trace.calls):
            return step, _choose_call_in_step(runner, step, batch, options, trace), trace
        _reraise_step_error(trace)
        trace = None
    if isinstance(model, nn.Module) and not has_forward(model):
        raise LightningBoundsError(
            f"{type(model).__name__} has no forward(), and its step calls no layer. {PASS_STEP_HINT}"
        )
    return None, *runner.trace_forward(batch)


def find_matching_forward(
    runner: StepRunner, step: str, batch: Batch, trace: LossCallTracer | None
) -> TracedCall | None:
    """Return the call ``model(inputs)`` if its last layer's output equals that in ``step``, and otherwise None."""
    fix_seed = partial(isolate_rng, 0, *runner.generators)
    with fix_seed():
        call, forward_trace = _try_trace_forward(runner, batch)
    if forward_trace is None:
        return None
    if trace is None or not have_close_values(forward_trace.last_layer_output, trace.last_layer_output):
        with fix_seed():  # A stochastic model must draw the same random numbers in both runs.
            trace = runner.trace_step(step, batch)
    return call if have_close_values(forward_trace.last_layer_output, trace.last_layer_output) else None


class NotObservableError(LightningBoundsError):
    """The outputs and targets to score cannot be determined from a step's trace."""


def build_not_observable_error(
    step: str, loss_count: int = 0, is_masked: bool = False, trace: LossCallTracer | None = None
) -> NotObservableError:
    """Return the error for a ``step`` with no traceable loss, several losses, or a loss that it masks itself."""
    cause = "calls no loss that can be followed"
    if loss_count > 1:
        cause = f"calls {loss_count} losses on different outputs"
    elif is_masked:
        cause = "masks its losses by itself, and not by ignore_index or weight"
    return NotObservableError(
        f"Cannot see what {step} scores: it {cause}, and neither a single (preds, target) of a torchmetrics "
        f"metric nor the unchanged module(inputs) is known to be its predictions. "
        f"{describe_logged_keys(trace)}{PASS_STEP_HINT}"
    )


def describe_logged_keys(trace: LossCallTracer | None) -> str:
    """Return a sentence that lists the keys that the step logged or returned, or "" if there are none."""
    return f"It logs or returns {list(trace.logged_values)}. " if trace and trace.logged_values else ""


def has_forward(model: nn.Module) -> bool:
    """Return whether ``model`` overrides the default ``forward`` of torch or Lightning."""
    name = getattr(inspect.unwrap(model.forward), "__qualname__", "")
    return name not in ("LightningModule.forward", "_forward_unimplemented")


def _choose_call_in_step(
    runner: StepRunner, step: str, batch: Batch, options: LossOptions, trace: LossCallTracer
) -> TracedCall:
    """Choose among the losses, evaluation calls and ``model(inputs)`` in ``trace``, or raise if that is ambiguous."""
    get_forward_call = cache(lambda: find_matching_forward(runner, step, batch, trace))
    # A custom loss function receives the module's outputs unchanged.
    if callable(options.loss) and (call := get_forward_call()):
        _check_custom_loss_target(step, call, trace, options)
        return call
    needs_scores = options.build_loss().needs_probabilities
    loss_calls = _deduplicate_calls(call for call in trace.calls if call.is_loss and not call.is_masked)
    masked_calls = _deduplicate_calls(call for call in trace.calls if call.is_loss and call.is_masked)
    evaluation_calls = get_evaluation_calls(trace, needs_scores)
    loss_call = loss_calls[0] if len(loss_calls) == 1 else None
    if (
        loss_call is None
        and choose_consensus_call([call for call in evaluation_calls if call.name == METRIC_CALL]) is None
    ):
        loss_call = _find_loss_on_forward(runner, batch, loss_calls)
        if not loss_calls and len(masked_calls) == 1:  # The scorer measures the mask.
            loss_call = masked_calls[0]
    if loss_call is not None:
        call = choose_loss_or_evaluation_call(
            loss_call, evaluation_calls, partial(_trace_forward_parameter_ids, runner, batch)
        )
    else:
        call = choose_evaluation_or_forward_call(trace, evaluation_calls, get_forward_call)
    # The provenance of module(inputs) belongs to another trace.
    if call is not None and call.name != FORWARD_CALL:
        call = attach_threshold(call, evaluation_calls, trace, needs_scores)
    if call is not None:
        return call
    _reraise_step_error(trace)
    if loss_call is not None:
        raise NotObservableError(
            f"Cannot see what {step} scores: its loss and its metrics are about different predictions, or about a "
            f"threshold that cannot be followed. {describe_logged_keys(trace)}{PASS_STEP_HINT}"
        )
    raise build_not_observable_error(
        step, len(loss_calls), any(call.is_masked for call in trace.calls), trace
    )


def _check_custom_loss_target(
    step: str, forward_call: TracedCall, trace: LossCallTracer, options: LossOptions
) -> None:
    """Raise if ``step`` transforms the batch's target, and the user's loss function fits that transformed target."""
    loss, outputs, target = options.build_loss(), forward_call.outputs, forward_call.target
    for call in trace.calls:
        if (
            call.is_loss
            and isinstance(target, Tensor)
            and target.is_floating_point()
            and call.target.numel() == target.numel()
            and call.target_provenance
            and not call.target_provenance.parameter_ids
            and have_close_values(call.outputs, outputs)
            and not have_close_values(call.target, target)
            and call.output_spec.output_type == "values"
        ):
            unclipped_loss = partial(replace(loss, clip=False), outputs, check_values=False)
            if unclipped_loss(call.target.view_as(target)).mean() < unclipped_loss(target).mean():
                raise NotObservableError(
                    f"{step} transforms the batch's target before it calls {call.name}, but the loss= function would "
                    f"get the untransformed target. Name a built-in loss, which uses the step's target. "
                    f"{PASS_STEP_HINT}"
                )


def _trace_forward_parameter_ids(runner: StepRunner, batch: Batch) -> frozenset[int] | None:
    """Return the ids of the parameters that ``model(inputs)`` depends on, or None if they are unknown."""
    call, _ = _try_trace_forward(runner, batch)
    return call.output_provenance.parameter_ids if call and call.output_provenance else None


def _try_trace_forward(
    runner: StepRunner, batch: Batch
) -> tuple[TracedCall, LossCallTracer] | tuple[None, None]:
    """Trace ``model(inputs)``, or return ``(None, None)`` if the model cannot be called that way."""
    if is_pair(batch) and has_forward(runner.model):
        # The step may call the model with other arguments.
        with suppress(RuntimeError, ValueError, TypeError, IndexError):
            return runner.trace_forward(batch)
    return None, None


def _find_loss_on_forward(
    runner: StepRunner, batch: Batch, loss_calls: list[TracedCall]
) -> TracedCall | None:
    """Return the loss call on the outputs of ``model(inputs)``, as opposed to those of an auxiliary head, or None."""
    try:
        outputs = (
            get_main_output(call.outputs)
            if loss_calls and (call := _try_trace_forward(runner, batch)[0])
            else None
        )
    except ValueError:
        return None
    matches = [call for call in loss_calls if have_close_values(call.outputs, outputs)]
    return min(matches, key=lambda call: not have_close_values(call.target, batch[1]), default=None)


def _deduplicate_calls(calls: Iterable[TracedCall]) -> list[TracedCall]:
    """Return ``calls`` without those whose outputs and targets equal those of an earlier one."""
    unique_calls: list[TracedCall] = []
    for call in calls:
        if not any(
            have_close_values(call.outputs, other.outputs) and have_close_values(call.target, other.target)
            for other in unique_calls
        ):
            unique_calls.append(call)
    return unique_calls


def _reraise_step_error(trace: LossCallTracer) -> None:
    if trace.error is not None:
        with append_error_hint(_STEP_HINT):
            raise trace.error
