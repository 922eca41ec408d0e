"""The decision, from a step's gradients, whether a traced call may be scored and which of its targets count."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lightning_bounds._randomness import isolate_rng
from lightning_bounds.data._batches import Batch, clone_batch
from lightning_bounds.scoring._call_checks import CallProbe, reproduces_logged_value
from lightning_bounds.scoring._call_selection import (
    NotObservableError,
    StepRunner,
    build_not_observable_error,
    describe_logged_keys,
)
from lightning_bounds.scoring._calls import FORWARD_CALL, LossCallTracer, TracedCall
from lightning_bounds.scoring._elements import ElementBatch
from lightning_bounds.scoring._losses import PASS_STEP_HINT, get_main_output
from lightning_bounds.scoring._scoring_spec import ScoringSpec


@dataclass(frozen=True)
class CallVerifier:
    """Checks of ``call``, which the step of ``spec`` made on ``batch``, against what that step computes from it."""

    runner: StepRunner
    spec: ScoringSpec
    is_classification: bool
    batch: Batch
    sample_count: int
    call: TracedCall

    def measure_mask(self) -> Tensor:
        """Return a mask of the elements on which the step's losses depend, or raise if it computes none."""
        if (valid_mask := self._run_probe().compute_valid_mask()) is None:
            raise build_not_observable_error(str(self.spec.step), is_masked=True)
        return valid_mask

    def detect_masking(
        self, trace: LossCallTracer, is_auto: bool, compute_losses: Callable[[], Tensor]
    ) -> bool:
        """Return whether the step masks targets by its own code, so that each batch needs :meth:`measure_mask`.

        Args:
            trace: The full trace of the step.
            is_auto: Whether the loss is inferred. A named loss says that the outputs are predictions.
            compute_losses: Returns the per-sample losses of ``call`` without a mask.

        Raises:
            NotObservableError: If the step does not treat the outputs as predictions, or its mask is ambiguous.
        """
        call, outputs = self.call, get_main_output(self.call.outputs)
        if not (isinstance(outputs, Tensor) and outputs.is_floating_point()):
            return False
        if not (probe := self._run_probe()).has_loss:
            self._check_without_loss(probe, trace, is_auto, compute_losses)
            return False
        masks = torch.stack(probe.list_loss_masks())
        if (valid_mask := masks.any(0)).all():
            if call.is_masked and not masks.all():
                # A logged error over all samples shows that the other losses are those of subgroups.
                if not self.spec.averaged and reproduces_logged_value(
                    trace.logged_values, self._flatten_call(), compute_losses()
                ):
                    return False
                raise self._build_ambiguous_mask_error(trace)
            return call.is_masked or self._masks_zeros()  # This batch may have nothing to mask.
        # A selection that depends on the outputs, such as of the hardest examples, is not a mask of the targets.
        other_mask = self._run_probe(seed=1).compute_valid_mask()
        if other_mask is not None and not torch.equal(valid_mask, other_mask) and not call.is_masked:
            return False
        if not probe.is_padding(valid_mask):
            raise self._build_ambiguous_mask_error(trace)
        return not self._has_vanishing_gradient(valid_mask)

    def check_padding(self, trace: LossCallTracer) -> None:
        """Raise if ``call`` counts every token or pixel, while another call in ``trace`` masks padding."""
        if (
            self.spec.averaged
            and not self.spec.measures_mask
            and any(other.masks_padding for other in trace.calls)
        ):
            valid_mask = self._flatten_call().valid_mask
            if valid_mask is None or valid_mask.all():
                raise self._build_ambiguous_mask_error(trace)

    def _run_probe(self, seed: int = 0) -> CallProbe:
        """Differentiate the step's results with respect to the outputs of ``call``."""
        runner, spec = self.runner, self.spec
        create_probe = partial(
            CallProbe,
            runner,
            str(spec.step),
            self.batch,
            self.sample_count,
            spec.output_spec,
            self.is_classification,
            seed,
        )
        if (probe := create_probe(self.call)).has_found_outputs:
            return probe
        with isolate_rng(0, *runner.generators):  # A stochastic model must draw the probe's random numbers.
            return create_probe(runner.capture_call(spec.step, spec.call_key, clone_batch(self.batch)))

    def _check_without_loss(
        self, probe: CallProbe, trace: LossCallTracer, is_auto: bool, compute_losses: Callable[[], Tensor]
    ) -> None:
        """Raise unless ``call`` reproduces a logged number, or the step gives no sign of measuring anything else."""
        if self.call.is_masked:
            raise build_not_observable_error(str(self.spec.step), is_masked=True, trace=trace)
        compares_labels = any(other.name != FORWARD_CALL for other in trace.calls)
        if compares_labels or (not is_auto and probe.has_finished) or probe.has_constant_target():
            return
        if reproduces_logged_value(trace.logged_values, self._flatten_call(), compute_losses()):
            return
        # The labels of a single-label classifier have no padding, and check_logged_accuracy covers its threshold.
        is_single_label = self.is_classification and not self.spec.averaged
        if probe.has_scalars or (not is_single_label and trace.logged_values.list_numbers()):
            raise NotObservableError(
                f"Cannot see what {self.spec.step} scores: nothing that it computes before it calls item() or numpy() "
                "improves as module(inputs) approaches the batch's target. Those outputs may be embeddings or "
                "parameters of a distribution, or some targets may be masked. "
                f"{describe_logged_keys(trace)}{PASS_STEP_HINT}"
            )

    def _masks_zeros(self) -> bool:
        """Return whether the step would ignore targets of 0, the only usual placeholder that looks like data."""
        target = self.call.target
        if self.call.name != FORWARD_CALL or not isinstance(target, Tensor) or (target == 0).any():
            return False
        is_replaced = torch.arange(target.numel(), device=target.device) % 2 == 1
        valid_mask = self._measure_mask_with_targets(is_replaced, 0)
        return valid_mask is not None and torch.equal(valid_mask, ~is_replaced)

    def _has_vanishing_gradient(self, valid_mask: Tensor) -> bool:
        """Return whether the elements outside ``valid_mask`` count after all once other targets change.

        A Dice loss has no gradient on an image without positives, although the false positives in it count.
        """
        target = self.call.target
        if (
            self.call.name != FORWARD_CALL
            or not isinstance(target, Tensor)
            or target.numel() != len(valid_mask)
        ):
            return False
        target = target.flatten()
        if torch.equal(valid_mask, target != (excluded_value := target[~valid_mask][0])):
            return False
        is_replaced = ~valid_mask & (torch.arange(len(target), device=target.device) % 2 == 1)
        new_mask = self._measure_mask_with_targets(is_replaced, int(excluded_value == 0))
        return new_mask is not None and bool(new_mask[~valid_mask & ~is_replaced].any())

    def _measure_mask_with_targets(self, is_replaced: Tensor, value: int) -> Tensor | None:
        """Return the mask of ``module(inputs)`` after setting the flattened targets at ``is_replaced`` to ``value``."""
        target = self.call.target.masked_fill(is_replaced.view(self.call.target.shape), value)
        verifier = replace(self, batch=[self.batch[0], target], call=replace(self.call, target=target))
        return verifier._run_probe().compute_valid_mask()

    def _flatten_call(self) -> ElementBatch:
        return ElementBatch.from_call(
            self.call, self.spec.output_spec, self.sample_count, self.is_classification
        )

    def _build_ambiguous_mask_error(self, trace: LossCallTracer) -> NotObservableError:
        return NotObservableError(
            f"Cannot see what {self.spec.step} scores: it measures something on some targets, and it is "
            f"not clear whether the others are padding or count too. {describe_logged_keys(trace)}{PASS_STEP_HINT}"
        )
