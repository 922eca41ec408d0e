"""Checks of the traced call against the behaviour of the user's step."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_bounds._randomness import isolate_rng
from lightning_bounds.data._batches import Batch, clone_batch, map_tensors
from lightning_bounds.scoring._call_selection import NotObservableError, StepRunner
from lightning_bounds.scoring._calls import OutputSpec, TracedCall
from lightning_bounds.scoring._elements import ElementBatch
from lightning_bounds.scoring._evaluation_calls import have_close_values
from lightning_bounds.scoring._external_effects import WRITING_CALLS, ExternalEffect, stop_at_external_effects
from lightning_bounds.scoring._gradient_probe import GradientProbe
from lightning_bounds.scoring._losses import PASS_STEP_HINT, get_main_output
from lightning_bounds.scoring._reference import open_reference_step
from lightning_bounds.scoring._steps import LoggedValues

_MIN_AGREEMENT, _MAX_REFERENCE_SAMPLES = 0.9, 256
_ACCURACY_KEY, _ERROR_KEY = (
    re.compile(r"acc(?!um)|correct", re.IGNORECASE),
    re.compile(r"err|wrong|incorrect", re.IGNORECASE),
)


class CallProbe:
    """The gradients of the scalars that ``step`` computes on ``batch``, with respect to the outputs of ``call``.

    The outputs are replaced by values for which no usual loss saturates: scores near one half for a classifier, and
    values near the targets for a regression. Different ``seed`` values give different replacements.

    Attributes:
        has_found_outputs: Whether the step computed the outputs again.
        has_finished: Whether it ran to its end.
        has_scalars: Whether it also computed any differentiable scalar of them.
    """

    def __init__(
        self,
        runner: StepRunner,
        step: str,
        batch: Batch,
        sample_count: int,
        output_spec: OutputSpec,
        is_classification: bool,
        seed: int,
        call: TracedCall,
    ) -> None:
        self._is_classification = is_classification
        self._flatten = lambda values: ElementBatch.from_call(
            replace(call, outputs=values), output_spec, sample_count, is_classification
        )
        outputs = get_main_output(call.outputs)
        self._target = self._flatten(outputs).target
        with torch.inference_mode(False), isolate_rng(0, *runner.generators):
            generator = torch.Generator().manual_seed(seed)
            noise = 0.2 * torch.rand(outputs.shape, generator=generator) - 0.1
            # Its size is at least 0.1, so that rounding to bfloat16 keeps its sign.
            self._noise = (noise + 0.1 * noise.sign()).to(outputs.device)
            if is_classification:
                substitute = 0.5 + self._noise
            else:
                target = self._target.float().nan_to_num(0, 0, 0).view(outputs.shape)
                # A rate or a scale must not become negative.
                self._noise = self._noise.where(target != 0, self._noise.abs())
                substitute = target + self._noise * (0.01 + target.abs()) / 2
            with open_reference_step(runner.model, step, runner.dataloader_idx) as reference:
                run_step = partial(reference.run_batches, batch)
                probe = GradientProbe(outputs, substitute)
                gradients = probe.compute_gradients(reference.module, run_step)
        self.has_found_outputs, self.has_finished = probe.has_substituted, probe.has_finished
        self.has_scalars = probe.has_finished and any(gradient.any() for gradient in gradients)
        # Other scalars, such as the mean confidence, say nothing about the targets.
        self._loss_gradients = [
            gradient for gradient in gradients if self._measure_agreement(gradient) >= _MIN_AGREEMENT
        ]

    @property
    def has_loss(self) -> bool:
        """Whether any scalar rewards outputs that are closer to the targets."""
        return any(gradient.any() for gradient in self._loss_gradients)

    def list_loss_masks(self) -> list[Tensor]:
        """Return for each loss a mask of the elements on which it depends."""
        return [
            _flag_nonzero_rows(self._flatten(gradient.nan_to_num(0)).outputs)
            for gradient in self._loss_gradients
        ]

    def compute_valid_mask(self) -> Tensor | None:
        """Return a mask of the elements on which any loss depends, or None if the step computes no loss."""
        return torch.stack(masks).any(0) if (masks := self.list_loss_masks()) else None

    def is_padding(self, valid_mask: Tensor) -> bool:
        """Return whether the targets outside ``valid_mask`` have one value, unlike those of a logged subgroup."""
        excluded = self._target[~valid_mask].float().nan_to_num(0, 0, 0)
        return bool((excluded == excluded[:1]).all())

    def has_constant_target(self) -> bool:
        """Return whether all targets are equal, as in an empty mask, for which a loss may have no gradient."""
        return self._target.numel() > 1 and bool((self._target == self._target.flatten()[0]).all())

    def _measure_agreement(self, gradient: Tensor) -> float:
        """Return how often ``gradient``, or its negative, points towards the target, as a mean over the classes.

        Elements whose gradient is zero do not count, and a gradient of only zeros agrees.
        """
        elements = self._flatten(gradient.nan_to_num(0))
        is_used = _flag_nonzero_rows(elements.outputs)
        slopes, target = elements.outputs[is_used], elements.target[is_used]
        if not len(slopes):
            return 1.0
        if slopes.ndim == 2:
            classes = target.argmax(1) if target.ndim == 2 else target.long()
            matches = [(slopes.argmin(1) == classes), (slopes.argmax(1) == classes)]
        else:
            classes = target > 0.5 if self._is_classification else self._noise.flatten()[is_used] < 0
            matches = [(slopes < 0) == classes, (slopes > 0) == classes]
        _, class_indices, counts = classes.unique(return_inverse=True, return_counts=True)
        return max((match / counts[class_indices]).sum().item() / len(counts) for match in matches)


def _flag_nonzero_rows(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).ne(0).any(1)


def list_accuracy_keys(logged_values: LoggedValues) -> list[str]:
    """Return the keys of the numbers in ``logged_values`` whose names suggest an accuracy or an error."""
    return [
        key for key in logged_values.list_numbers() if _ACCURACY_KEY.search(key) or _ERROR_KEY.search(key)
    ]


def check_logged_accuracy(
    runner: StepRunner, step: str, batch: Batch, logged_values: LoggedValues, is_wrong: Tensor
) -> None:
    """Raise if the step logs an accuracy or an error that counts a sample as wrong which ``is_wrong`` does not.

    ``logged_values`` are the step's values on ``batch``. If one of them is the mean of ``is_wrong`` or of its
    complement, the traced predictions are the user's. Otherwise the reference decides, sample by sample.
    """
    keys, errors = list_accuracy_keys(logged_values), is_wrong.cpu().numpy()
    sample_count = len(errors)
    if any(_reproduces_rate(logged_values.get_number(key), errors) for key in keys):
        return
    indices = np.flatnonzero(~errors)[:_MAX_REFERENCE_SAMPLES]
    for key in keys:
        # A fraction of the samples, as a rate or as a percentage.
        for scale in (1, 100):
            count = logged_values.get_number(key) * sample_count / scale
            if not 0 <= count <= sample_count or abs(count - round(count)) > 0.01:
                continue
            values = _compute_reference_values(runner, step, batch, sample_count, key, indices) / scale
            wrong_count = np.count_nonzero(values == (1 if _ERROR_KEY.search(key) else 0))
            if (
                wrong_count
                and np.isin(values, (0, 1)).all()
                and not _has_matching_metric(runner, step, batch, errors)
            ):
                raise NotObservableError(
                    f"{step} logs {key!r}, which is about other predictions than those that were traced: of "
                    f"{len(indices)} samples that the traced outputs get right, it counts {wrong_count} as wrong. "
                    f"To bound what is logged, pass score={key!r} and loss_range=(0, {scale})."
                )


def _has_matching_metric(runner: StepRunner, step: str, batch: Batch, errors: np.ndarray) -> bool:
    """Return whether a metric object of the module is 1 on exactly the samples without ``errors``.

    The step then reports the traced predictions, and any other accuracy is that of a second model or head.
    """
    indices = np.arange(min(len(errors), _MAX_REFERENCE_SAMPLES))
    return any(
        np.array_equal(
            _compute_reference_values(runner, step, batch, len(errors), name, indices), ~errors[indices]
        )
        for name, layer in runner.model.named_modules()
        if isinstance(layer, Metric)
    )


def _compute_reference_values(
    runner: StepRunner, step: str, batch: Batch, sample_count: int, key: str, indices: np.ndarray
) -> np.ndarray:
    """Return the value of ``key`` for each sample at ``indices``, or NaN if the step has none for single samples."""
    with (
        open_reference_step(runner.model, step, runner.dataloader_idx) as reference,
        reference.logit_detector.intercept_metrics(),
        suppress(ExternalEffect, RuntimeError, ValueError, IndexError, TypeError),
        stop_at_external_effects(WRITING_CALLS),
    ):
        reference.logit_detector.is_recording = True
        reference.run_batches(batch)
        return reference.compute_sample_values(key, batch, sample_count, indices, 2)
    return np.full(len(indices), np.nan)


def check_label_independence(
    step: str, get_call: Callable[[Batch], TracedCall], batch: Batch, generators: list[object]
) -> None:
    """Raise if the outputs of ``get_call(batch)`` change when other classes replace the labels in ``batch``."""

    def run_step(batch: Batch) -> TracedCall:
        with isolate_rng(0, *generators), stop_at_external_effects(WRITING_CALLS):
            return get_call(clone_batch(batch))

    def replace_labels(tensor: Tensor) -> Tensor:
        is_label = not tensor.is_floating_point() and have_close_values(tensor, call.target)
        return (tensor + 1) % call.outputs.shape[1] if is_label else tensor

    try:
        call = run_step(batch)
        if not isinstance(call.outputs, Tensor) or call.outputs.ndim != 2 or call.outputs.shape[1] < 2:
            return
        outputs = run_step(map_tensors(batch, replace_labels)).outputs
        is_unchanged = outputs.shape != call.outputs.shape or have_close_values(outputs, call.outputs)
        if is_unchanged or not have_close_values(run_step(batch).outputs, call.outputs):
            return
    except (
        ExternalEffect,
        Exception,
    ):  # The step has just run on the real batch, so it rejects the other labels.
        return
    raise NotObservableError(
        f"The outputs that {step} gives to {call.name} change with the label, as the margin logits of ArcFace and "
        "CosFace do, so they are not predictions. Also compute the accuracy of the plain logits in the step, with "
        f"torchmetrics or as logits.argmax(1) == target. {PASS_STEP_HINT}"
    )


def reproduces_logged_value(logged_values: LoggedValues, elements: ElementBatch, losses: Tensor) -> bool:
    """Return whether the step logs the mean of ``losses``, its complement, or a usual error of ``elements``."""
    numbers = [logged_values.get_number(key) for key in logged_values.list_numbers()]
    sample_losses = losses.float().cpu().numpy()
    if any(_reproduces_rate(number, sample_losses) for number in numbers):
        return True
    if elements.outputs.shape != elements.target.shape:
        return False
    residuals = (elements.outputs.float() - elements.target.float()).cpu()
    errors = [residuals.abs().mean(), residuals.square().mean(), residuals.square().mean().sqrt()]
    return bool(np.isclose(np.array(numbers)[:, None], errors, rtol=2e-5).any())


def _reproduces_rate(value: float, errors: np.ndarray) -> bool:
    """Return whether ``value`` is the rate, percentage or count of ``errors`` or of their complement."""
    rates = np.array([errors.mean(), 1 - errors.mean()])
    return bool(np.isclose(value, np.outer(rates, [1, 100, len(errors)]), rtol=1e-4, atol=1e-6).any())
