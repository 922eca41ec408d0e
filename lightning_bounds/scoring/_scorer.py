"""The scorer, which computes one loss per sample from a model and a batch."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng
from lightning_bounds._signatures import is_overridden
from lightning_bounds.data._arrays import Array, to_numpy
from lightning_bounds.data._batches import Batch, clone_batch, split_batch
from lightning_bounds.scoring._call_checks import (
    check_label_independence,
    check_logged_accuracy,
    list_accuracy_keys,
)
from lightning_bounds.scoring._call_selection import (
    NotObservableError,
    StepRunner,
    append_error_hint,
    build_not_observable_error,
    choose_call,
    describe_logged_keys,
    find_matching_forward,
)
from lightning_bounds.scoring._call_verifier import CallVerifier
from lightning_bounds.scoring._calls import (
    COMPARISON_CALLS,
    FORWARD_CALL,
    FORWARD_KEY,
    METRIC_CALL,
    LossCallTracer,
    TracedCall,
)
from lightning_bounds.scoring._elements import DROPPED_SAMPLES_HINT, ElementBatch
from lightning_bounds.scoring._estimator_scores import compute_estimator_losses
from lightning_bounds.scoring._evaluation_calls import (
    attach_threshold,
    get_evaluation_calls,
    include_metric_classes,
)
from lightning_bounds.scoring._independence import (
    agrees_with_perturbed_batch,
    depends_on_other_samples,
    run_perturbed_batches,
)
from lightning_bounds.scoring._indexed_calls import find_masking_metric_call, find_unindexed_call
from lightning_bounds.scoring._logged_score import LoggedScore
from lightning_bounds.scoring._losses import (
    PASS_STEP_HINT,
    LossOptions,
    to_loss_vector,
    to_output_and_target_tensors,
)
from lightning_bounds.scoring._output_inference import infer_from_logits
from lightning_bounds.scoring._predictions import LabelVocabulary, Predictions, apply_threshold
from lightning_bounds.scoring._predictors import (
    are_string_labels,
    choose_estimator_loss,
    compute_label_errors,
    is_estimator,
)
from lightning_bounds.scoring._ranges import snap_to_range
from lightning_bounds.scoring._sample_statistics import CLASS_MEAN_STATISTICS, SampleStatistics
from lightning_bounds.scoring._scoring_spec import ScoringSpec, complete_spec, describe_loss, describe_source
from lightning_bounds.scoring._steps import Model

StepFunction = Callable[[Model, Batch], Array]
PredictionDetail = Literal["labels", "scores", "probabilities"]


class ScoredBatch(NamedTuple):
    """The per-sample losses of one batch.

    Attributes:
        valid_mask: A mask of the samples that have a target, or None if all do.
        unclipped: The losses before clipping, or None if they are not clipped.
        predictions: A classifier's predictions, if they were requested and it has one for each sample.
        statistics: Those of the requested :class:`SampleStatistics` that apply, by name, or None.
        elements: The outputs and targets from which a named loss was computed.
    """

    losses: Tensor
    valid_mask: Tensor | None = None
    unclipped: Tensor | None = None
    predictions: Predictions | None = None
    statistics: dict[str, Tensor] | None = None
    elements: ElementBatch | None = None


class Scorer:
    """A callable that computes per-sample losses from the outputs and targets that a model's own step uses.

    Call :meth:`inspect_model` on one batch first. Both calls may run the model's step, so make them in evaluation mode
    and, for a module that the user keeps, on an active :class:`Replica`.

    Args:
        options: The user's loss arguments.
        steps: The step names to try, in order. A step that is undefined or calls no layer is skipped.
        dataloader_idx: The value that the steps receive for this parameter.
        exits_early: Whether to exit a step at the scored call instead of running it to its end.
        prediction_detail: Whether to also return a classifier's predicted ``labels``, or its labels and ``scores``.
            With ``probabilities``, it must also be known whether the scores are logits.
        may_score_logs: Whether ``loss="auto"`` may mean the step's logged loss, if its outputs cannot be scored.
        statistic_names: The :class:`SampleStatistics` to also return for held-out samples.

    Attributes:
        scoring_spec: The result of :meth:`inspect_model`, or None before it is called.
        mixes_samples: Whether it found that a sample's loss depends on the rest of its batch.
    """

    def __init__(
        self,
        options: LossOptions,
        steps: Sequence[str] = ("validation_step", "test_step"),
        dataloader_idx: int = 0,
        exits_early: bool = True,
        prediction_detail: PredictionDetail | None = None,
        may_score_logs: bool = False,
        statistic_names: Sequence[str] = (),
    ) -> None:
        self.options, self._steps, self._statistic_names = options, steps, statistic_names
        self._given_options, self._dataloader_idx, self._may_score_logs = (
            options,
            dataloader_idx,
            may_score_logs,
        )
        self._create_runner = partial(StepRunner, dataloader_idx=dataloader_idx, exits_early=exits_early)
        self.scoring_spec: ScoringSpec | None = None
        self.loss = options.build_loss()
        self.mixes_samples = False
        self.vocabulary = LabelVocabulary()
        self._prediction_detail, self._has_checked_values = prediction_detail, False
        self._logged_score = None if options.score is None else LoggedScore(options.score, dataloader_idx)
        if self._logged_score is not None and not exits_early:
            raise LightningBoundsError(
                "score= runs the step once for each sample, which the ranks of a sharded model cannot do together. "
                "Pass step=(module, batch) -> one loss per sample."
            )

    @property
    def scored_description(self) -> str:
        """A phrase for reports that says where the losses come from."""
        return describe_source(self._required_spec, self.options)

    @property
    def loss_description(self) -> str:
        """A phrase for reports that names the loss."""
        return describe_loss(self._required_spec, self.options, self.loss)

    @property
    def is_exact_match(self) -> bool:
        """Whether a sample has several labels, and is wrong if any of them is."""
        return self._required_spec.is_exact_match

    def set_spec(self, spec: ScoringSpec) -> None:
        """Use ``spec`` for scoring, and build the loss that it implies."""
        if spec.logged_key != (self.scoring_spec or ScoringSpec()).logged_key:
            key, options = spec.logged_key, self._given_options
            self.options = options if key is None else replace(options, score=key, mode="min")
            self._logged_score = None if key is None else LoggedScore(key, self._dataloader_idx)
        self.scoring_spec = spec
        self.loss = self.options.build_loss(
            spec.auto_loss, spec.from_logits, spec.averaged, spec.output_spec.scale
        )

    def create_tracer(self, for_inspection: bool) -> LossCallTracer | None:
        """Return a tracer for the Trainer's next step, or None if its trace would not be used.

        The trace is for :meth:`inspect_model` if ``for_inspection`` is true, and otherwise for scoring.
        """
        spec = self.scoring_spec
        if self.options.step is not None:
            return None
        if self._logged_score is not None:
            return self._logged_score.create_tracer(self._steps[0])
        if spec is None or (for_inspection and spec.call_key[0] == FORWARD_CALL):
            return LossCallTracer().record_logs() if for_inspection else None
        if spec.step not in (None, self._steps[0]):
            return None
        if not for_inspection:
            return LossCallTracer(spec.call_key)
        # Only a full trace shows the decision threshold.
        return LossCallTracer(None if spec.binary_score_count else spec.call_key).record_logs()

    def inspect_model(
        self,
        model: Model,
        batch: Batch,
        sample_count: int,
        trace: LossCallTracer | None = None,
        checks_mixing: bool = True,
    ) -> None:
        """Infer ``scoring_spec`` from ``batch`` or, if it is already set, check that it still applies to ``model``.

        ``trace`` is the trace of the first of the steps on ``batch``. ``checks_mixing=False`` saves three forward
        passes, but leaves ``mixes_samples`` unreliable.
        """
        runner, spec = self._create_runner(model), self.scoring_spec
        if self._logged_score is not None:
            self._logged_score.inspect_module(model, self._list_steps(model), batch, sample_count)
            return self.set_spec(replace(spec or ScoringSpec(), step=self._logged_score.step))
        if self.options.step is None and is_estimator(model):
            has_several_labels = math.prod(getattr(split_batch(batch)[1], "shape", ())[1:]) > 1
            return self.set_spec(
                ScoringSpec(auto_loss=choose_estimator_loss(model), is_exact_match=has_several_labels)
            )
        if self.options.step is not None:
            self.set_spec(ScoringSpec())
        elif spec is None:
            trace = self._infer_spec(runner, batch, sample_count, trace)
            if self._logged_score is not None:
                return None
        elif (
            spec.step
            and spec.call_key[0] == FORWARD_CALL
            and not find_matching_forward(runner, spec.step, batch, trace)
        ):
            raise build_not_observable_error(spec.step)
        elif spec.step and spec.binary_score_count and checks_mixing:
            self._update_threshold(runner, batch, sample_count, trace)
        is_independent = spec is not None and self._confirm_independence(runner, batch, sample_count, trace)
        # The check also infers time_first.
        if not is_independent and (checks_mixing or self._required_spec.averaged):
            self._check_independence(runner, batch, sample_count, may_transpose=spec is None)
        if trace is not None and checks_mixing and not self.mixes_samples:
            self._check_logged_values(runner, batch, sample_count, trace)
        if spec is None and checks_mixing and not self.mixes_samples:
            self._check_label_independence(runner, batch, sample_count)

    def __call__(
        self,
        model: Model,
        batch: Batch,
        sample_count: int,
        trace: LossCallTracer | None = None,
        is_training_data: bool = False,
    ) -> ScoredBatch:
        """Score a ``batch`` of ``sample_count`` samples. The model runs only if ``trace`` lacks the scored call."""
        if self.options.step is not None:
            return self._build_result(
                _to_loss_vector_with_hint(self.options.step(model, batch), sample_count)
            )
        if self._logged_score is not None:
            if not self._logged_score.step:  # This rank has had no held-out batch.
                self.inspect_model(model, batch, sample_count)
            return self._score_logged_values(
                *self._logged_score(model, batch, sample_count, trace, is_training_data)
            )
        statistic_names = () if is_training_data else self._statistic_names
        if is_estimator(model):
            return self._score_estimator(model, *split_batch(batch), sample_count, statistic_names)
        return self._score_call(
            self._get_call(self._create_runner(model), batch, sample_count, trace),
            sample_count,
            statistic_names,
        )

    def needs_model(self, trace: LossCallTracer | None, batch: Batch) -> bool:
        """Return whether scoring ``batch`` runs any of the model's code, given the ``trace`` of the Trainer's step."""
        if self._logged_score is not None or self._required_spec.measures_mask:
            return True
        return self._find_scored_call(trace, batch) is None

    def _find_scored_call(self, trace: LossCallTracer | None, batch: Batch) -> TracedCall | None:
        """Return the scored call from the ``trace`` of the Trainer's step, or None if it is not there."""
        spec = self._required_spec
        if trace is None or spec.step not in (None, self._steps[0]):
            return None
        name, call_count = spec.call_key[0], trace.call_counts[spec.call_key[0]]
        if name == FORWARD_CALL:
            outputs = [call.outputs for call in trace.calls if call.name == FORWARD_CALL]
            return TracedCall(FORWARD_KEY, outputs[0], batch[1]) if call_count == 1 else None
        if name not in (METRIC_CALL, *COMPARISON_CALLS) and call_count > spec.call_count:
            raise build_not_observable_error(self._steps[0], call_count)
        return next((call for call in trace.calls if spec.call_key.matches_call(call.key)), None)

    @property
    def _required_spec(self) -> ScoringSpec:
        assert self.scoring_spec is not None, "inspect_model() must be called first."
        return self.scoring_spec

    def _list_steps(self, model: Model) -> list[str]:
        return [step for step in self._steps if is_overridden(model, step)]

    def _get_call(
        self,
        runner: StepRunner,
        batch: Batch,
        sample_count: int,
        trace: LossCallTracer | None = None,
        measures_mask: bool = True,
    ) -> TracedCall:
        """Return the scored call on ``batch``, with its operands in order and, if requested and needed, its mask."""
        spec = self._required_spec
        needs_mask = measures_mask and spec.measures_mask
        call = self._find_scored_call(trace, batch) or runner.capture_call(
            spec.step, spec.call_key, clone_batch(batch) if needs_mask else batch
        )
        if spec.is_swapped and not call.is_swapped:
            call = call.swap_operands()
        if not needs_mask:
            return call
        return replace(
            call, valid_mask=self._create_verifier(runner, batch, sample_count, call).measure_mask()
        )

    def _create_verifier(
        self, runner: StepRunner, batch: Batch, sample_count: int, call: TracedCall
    ) -> CallVerifier:
        return CallVerifier(
            runner, self._required_spec, self.loss.is_classification, batch, sample_count, call
        )

    def _infer_spec(
        self, runner: StepRunner, batch: Batch, sample_count: int, trace: LossCallTracer | None
    ) -> LossCallTracer:
        """Choose the call to score, infer how to interpret it, set ``scoring_spec``, and return the step's trace."""
        options = self.options
        step, call, trace = choose_call(runner, self._list_steps(runner.model), batch, options, trace)
        spec = ScoringSpec(step, call.key, trace.call_counts[call.name], is_swapped=call.is_swapped)
        if callable(options.loss) or are_string_labels(call.outputs):
            if call.is_masked:
                raise build_not_observable_error(str(step), is_masked=True, trace=trace)
            self.set_spec(spec)
            return trace
        if CLASS_MEAN_STATISTICS.intersection(self._statistic_names) and not self.loss.needs_probabilities:
            call = include_metric_classes(call, trace)
        can_probe = runner.exits_early and step in self._steps
        is_indexed = can_probe and call.is_loss and call.is_selection
        unindexed_call = (
            find_unindexed_call(runner, str(step), batch, sample_count, call) if is_indexed else None
        )
        if unindexed_call is not None:
            with suppress(LightningBoundsError):  # The indexed rows may still belong to one sample each.
                unindexed_spec = replace(spec, call_key=FORWARD_KEY)
                self._complete_spec(runner, batch, sample_count, unindexed_spec, unindexed_call)
                self._check_gradients(runner, batch, sample_count, unindexed_call, trace)
                return trace
        elif is_indexed and (metric_call := find_masking_metric_call(call, trace.calls)):
            call = metric_call
            spec = ScoringSpec(step, call.key, trace.call_counts[call.name], is_swapped=call.is_swapped)
        elif is_indexed and call.target.shape[:1] != (sample_count,):
            raise NotObservableError(
                f"{step} calls {call.name} on a boolean selection that is not module(inputs)[mask] and target[mask], "
                "so its rows cannot be assigned to their samples. Mark padding with ignore_index and not by indexing, "
                "or multiply the losses of reduction='none' by the mask. "
                f"{describe_logged_keys(trace)}{PASS_STEP_HINT}"
            )
        try:
            self._complete_spec(runner, batch, sample_count, spec, call)
        except LightningBoundsError as error:
            if step in self._steps and "score=" not in str(error):
                error.args = (
                    f"{error}\n{describe_logged_keys(trace)}To bound a key that {step} logs, pass it as score=.",
                )
            raise
        # A reduced call of a known loss says by itself which targets count, and that the outputs predict them.
        if can_probe and (call.name == FORWARD_CALL or call.is_unreduced):
            try:
                self._check_gradients(runner, batch, sample_count, call, trace)
            except NotObservableError:
                if not self._try_logged_loss(runner.model, batch, sample_count, trace):
                    raise
                return trace
        elif call.is_masked and call.is_loss:
            raise build_not_observable_error(str(step), is_masked=True, trace=trace)
        self._create_verifier(runner, batch, sample_count, call).check_padding(trace)
        return trace

    def _complete_spec(
        self, runner: StepRunner, batch: Batch, sample_count: int, spec: ScoringSpec, call: TracedCall
    ) -> None:
        """Set ``scoring_spec`` to ``spec``, completed from ``call``. Raise if needed probabilities are ambiguous."""
        self.set_spec(spec := complete_spec(self.options, runner, batch, sample_count, spec, call))
        if self._prediction_detail == "probabilities" and self.loss.is_classification:
            has_scores = to_output_and_target_tensors(call.outputs, call.target)[0].is_floating_point()
            infer_from_logits(call, spec.output_spec, self.options.from_logits, affects_loss=has_scores)

    def _update_threshold(
        self, runner: StepRunner, batch: Batch, sample_count: int, trace: LossCallTracer | None
    ) -> None:
        """Set the decision threshold of ``scoring_spec`` to the one that the step now applies on ``batch``."""
        spec, needs_scores = self._required_spec, self.options.build_loss().needs_probabilities
        if trace is None or trace.call_filter is not None or spec.step != self._steps[0]:
            trace = runner.trace_step(str(spec.step), batch)
        call = next((call for call in trace.calls if spec.call_key.matches_call(call.key)), None)
        if call is None or not isinstance(call.outputs, Tensor):
            return
        if call.name == FORWARD_CALL:
            call = replace(call, target=batch[1])
        if not isinstance(call.target, Tensor):
            return
        call = attach_threshold(call, get_evaluation_calls(trace, needs_scores), trace, needs_scores)
        if call is not None and spec.call_key.matches_call(call.key):
            output_spec = replace(spec.output_spec, threshold=call.output_spec.threshold)
            self.set_spec(replace(spec, output_spec=output_spec))
        elif call is not None:  # The step has started to apply a threshold to one of two columns.
            self._infer_spec(runner, batch, sample_count, trace)

    def _try_logged_loss(self, model: Model, batch: Batch, sample_count: int, trace: LossCallTracer) -> bool:
        """Score the step's only logged loss if it is a mean over the samples, and return whether it is."""
        key, spec = trace.logged_values.find_loss_key(), self._required_spec
        if key is None or not (self._may_score_logs and self.options.is_auto):
            return False
        self.set_spec(ScoringSpec(spec.step, logged_key=key))
        try:
            self(model, batch, sample_count)
        except LightningBoundsError:
            self.set_spec(spec)
            return False
        return True

    def _check_label_independence(self, runner: StepRunner, batch: Batch, sample_count: int) -> None:
        """Raise if the scored outputs of a single-label classifier depend on the label, as margin logits do."""
        spec, loss = self._required_spec, self.loss
        if not runner.exits_early:  # A sharded model's collectives must not be interrupted.
            return
        is_classifier = loss.is_named("zero_one", "top5", "brier") and self.options.step is None
        if (
            is_classifier
            and spec.step in self._steps
            and spec.call_key[0] != FORWARD_CALL
            and not spec.averaged
        ):
            get_call = partial(self._get_call, runner, sample_count=sample_count, measures_mask=False)
            check_label_independence(str(spec.step), get_call, batch, runner.generators)

    def _check_gradients(
        self, runner: StepRunner, batch: Batch, sample_count: int, call: TracedCall, trace: LossCallTracer
    ) -> None:
        """Raise if the step does not treat the outputs as predictions, and set ``measures_mask``."""
        measures_mask = self._create_verifier(runner, batch, sample_count, call).detect_masking(
            trace, self.options.is_auto, lambda: self._score_call(call, sample_count).losses
        )
        self.set_spec(replace(self._required_spec, measures_mask=measures_mask))

    def _check_logged_values(
        self, runner: StepRunner, batch: Batch, sample_count: int, trace: LossCallTracer
    ) -> None:
        """Raise if an accuracy or error in ``trace`` is about other predictions than those of the scored call."""
        spec = self._required_spec
        if not (list_accuracy_keys(trace.logged_values) and runner.exits_early and spec.step in self._steps):
            return
        call = self._get_call(runner, batch, sample_count, trace)
        if (predictions := self._score_call(call, sample_count).predictions) is not None:
            is_wrong = predictions.true != predictions.predicted
            check_logged_accuracy(runner, str(spec.step), batch, trace.logged_values, is_wrong)

    def _score_logged_values(self, values: Tensor, valid_mask: Tensor) -> ScoredBatch:
        """Score each sample by the value that the step logs for it, reflected within the range if it is maximized."""
        losses = snap_to_range(values, self.loss.range)
        if self.options.is_maximized and self.loss.range:
            losses = snap_to_range(sum(self.loss.range) - losses, self.loss.range)
        return self._build_result(losses, valid_mask)

    def _confirm_independence(
        self, runner: StepRunner, batch: Batch, sample_count: int, trace: LossCallTracer | None
    ) -> bool:
        """Return whether one forward pass and ``trace`` show that the samples are still independent."""
        spec = self._required_spec
        call = (
            None if callable(self.options.loss) or spec.time_first else self._find_scored_call(trace, batch)
        )
        if call is None or are_string_labels(call.outputs):
            return False

        def compute_elements(batch: Batch, size: int, trace: LossCallTracer | None = None) -> ElementBatch:
            call = self._get_call(runner, batch, size, trace, measures_mask=False)
            return ElementBatch.from_call(call, spec.output_spec, size, self.loss.is_classification)

        traced = compute_elements(batch, sample_count, trace)
        return agrees_with_perturbed_batch(compute_elements, traced, batch, sample_count)

    def _check_independence(
        self, runner: StepRunner, batch: Batch, sample_count: int, may_transpose: bool
    ) -> None:
        """Set ``mixes_samples`` if a sample's loss depends on other samples of its batch.

        With ``may_transpose``, also try the time-first layout, and keep it if it makes the samples independent.
        """
        spec, step = self._required_spec, self.options.step

        def compute_projections(batch: Batch, probe_size: int) -> tuple[ElementBatch, torch.dtype]:
            """Return one number for each element, so that the outputs can be freed, and the outputs' dtype."""
            elements = compute_elements(batch, probe_size)
            return replace(elements, outputs=elements.project_to_scalars()), elements.outputs.dtype

        def compute_elements(batch: Batch, probe_size: int) -> ElementBatch:
            with isolate_rng(0, *runner.generators):
                if step is None:
                    call = self._get_call(runner, batch, probe_size, measures_mask=False)
                    if not callable(self.options.loss) and not are_string_labels(call.outputs):
                        return ElementBatch.from_call(
                            call, spec.output_spec, probe_size, self.loss.is_classification
                        )
                losses = (
                    self._score_call(call, probe_size).losses
                    if step is None
                    else self(runner.model, batch, probe_size).losses
                )
            return ElementBatch(losses, torch.zeros_like(losses), (probe_size,), None)

        # The losses of step= may be zeros and ones, of which few would change, so it gets the full batch.
        runs = run_perturbed_batches(
            compute_projections, batch, sample_count, use_full_batch=step is not None
        )
        if runs is None:
            # Without the check, flattened rows cannot be assigned to their samples.
            self.mixes_samples = sample_count > 1 and spec.flattened
            return
        probe_count, *results = runs
        layouts = (False, True) if may_transpose and spec.averaged else (spec.time_first,)
        for time_first in layouts:
            # An error means that the rows cannot be divided among the samples in this layout.
            with suppress(ValueError, RuntimeError):
                baseline, perturbed, repeated = (
                    elements.average_by_sample(elements.outputs, probe_count, time_first)[0]
                    for elements, _ in results
                )
                if not depends_on_other_samples(baseline, perturbed, repeated, results[0][1]):
                    return self.set_spec(replace(spec, time_first=time_first))
        self.mixes_samples = True

    def _score_estimator(
        self, model: Model, inputs: Array, target: Array, sample_count: int, statistic_names: Sequence[str]
    ) -> ScoredBatch:
        """Score a scikit-learn estimator on ``sample_count`` samples, with its predictions if they were requested."""
        losses, labels = compute_estimator_losses(replace(self.loss, clip=False), model, inputs, target)
        predictions = None
        if self._prediction_detail and hasattr(model, "classes_"):
            labels = model.predict(inputs) if labels is None else labels
            predictions = self.vocabulary.encode_estimator_predictions(
                model, inputs, labels, target, self._prediction_detail != "labels"
            )
        result = self._build_result(_to_loss_vector_with_hint(losses, sample_count), None, predictions)
        if not statistic_names or labels is None or predictions is not None:
            return result
        is_classifier = self.loss.is_classification or hasattr(model, "classes_")
        statistics = SampleStatistics.from_arrays(
            labels, to_numpy(target), self._required_spec, is_classifier
        )
        return result._replace(
            statistics=statistics.compute_statistics(statistic_names) if statistics else None
        )

    def _score_call(
        self, call: TracedCall, sample_count: int, statistic_names: Sequence[str] = ()
    ) -> ScoredBatch:
        """Compute the losses of ``sample_count`` samples from the outputs and targets of ``call``."""
        spec, loss, target = self._required_spec, replace(self.loss, clip=False), call.target
        if callable(self.options.loss):
            losses = loss(call.outputs, target, check_values=not self._has_checked_values)
            self._has_checked_values = True
            return self._build_result(_to_loss_vector_with_hint(losses, sample_count))
        if are_string_labels(call.outputs):
            labels, target = to_numpy(call.outputs), to_numpy(target)
            return self._build_result(
                compute_label_errors(loss, labels, target),
                None,
                self.vocabulary.encode_predictions(labels, target),
            )
        elements = ElementBatch.from_call(call, spec.output_spec, sample_count, loss.is_classification)
        # Reading values synchronizes an accelerator, so only the first batch is checked there.
        check_values = not self._has_checked_values or elements.target.is_cpu
        self._has_checked_values = True
        outputs, target, threshold = elements.outputs, elements.target, spec.output_spec.threshold
        if loss.function is not None:
            outputs, target = outputs.float(), target.float()
        is_zero_one = loss.is_named("zero_one")
        if is_zero_one and threshold != 0.5 and outputs.ndim == 1 and outputs.is_floating_point():
            outputs = (
                apply_threshold(outputs.float(), spec.from_logits, threshold)
                .long()
                .where(outputs == outputs, -1)
            )
        element_losses = loss(outputs, target, check_values=check_values, logits_assumed=False)
        if self.options.is_auto and is_zero_one and target.ndim == 1 and target.is_floating_point():
            element_losses = _reject_fractional_targets(element_losses, target, check_values)
        predictions, is_classifier = None, loss.is_classification and spec.auto_loss in ("", "zero_one")
        if self._prediction_detail and is_classifier and not spec.averaged:
            predictions = Predictions.from_outputs(
                elements.outputs, target, spec.from_logits, spec.output_spec
            )
        result = self._build_result(
            *elements.average_by_sample(element_losses, sample_count, spec.time_first), predictions
        )
        statistics = SampleStatistics(elements, spec, sample_count, is_classifier)
        return result._replace(statistics=statistics.compute_statistics(statistic_names), elements=elements)

    def _build_result(
        self, losses: Tensor, valid_mask: Tensor | None = None, predictions: Predictions | None = None
    ) -> ScoredBatch:
        """Return a :class:`ScoredBatch`, with ``losses`` clipped if the loss requires that."""
        return ScoredBatch(
            self.loss.clip_losses(losses), valid_mask, losses if self.loss.clip else None, predictions
        )


def _to_loss_vector_with_hint(losses: Array, sample_count: int) -> Tensor:
    with append_error_hint(DROPPED_SAMPLES_HINT):
        return to_loss_vector(losses, sample_count, "The loss or step")


def _reject_fractional_targets(errors: Tensor, target: Tensor, check_values: bool) -> Tensor:
    """Return ``errors`` with NaN for each non-integer target or, with ``check_values``, raise if there is one.

    The model was inferred to be a classifier because the first batch had integer targets.
    """
    is_integer = target == target.round()
    if check_values and not is_integer.all():
        raise LightningBoundsError(
            "The first targets were class labels, but later ones are fractions. Name the loss: "
            "loss='squared_error' for regression, or loss='zero_one' for soft labels."
        )
    return errors.where(is_integer, math.nan)
