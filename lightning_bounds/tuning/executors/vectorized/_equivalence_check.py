"""Comparison of a stack's first steps with those of real Trainers, which also measures memory use and speed."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from lightning_bounds.data._batches import iter_arrays
from lightning_bounds.integration._monitors import get_monitored_keys
from lightning_bounds.integration._namespaces import Callback
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.executors._trainer_executor import StepLimitCallback, train_job
from lightning_bounds.tuning.executors.vectorized._fallback import (
    FallbackError,
    FallbackReason,
    MissingFeatureError,
    RequiredFeatures,
    reraise_recorded_errors,
)
from lightning_bounds.tuning.executors.vectorized._replicas import StackedJob
from lightning_bounds.tuning.executors.vectorized._stack import Stack
from lightning_bounds.tuning.executors.vectorized._stack_training import train_stack
from lightning_bounds.tuning.folds._fold_trainer import normalize_limit
from lightning_bounds.tuning.introspection._descriptions import get_named_tensors

_CHECKED_STEP_COUNT = 3
_LOSS_KEY = "the loss"
_SHORT_FIT_SETTINGS: dict[str, Any] = {"min_epochs": None, "min_steps": None, "limit_val_batches": 2}
# Each weight has a gradient, optimizer moments and a few temporaries; activations have gradients too.
_WEIGHT_COPIES, _ACTIVATION_COPIES = 7, 3
# The tolerated total slowdown: abandoning a stack also costs time, and timings of a few steps are noisy.
_TOLERATED_SECONDS = 0.25


@dataclass
class EquivalenceCheck:
    """The equivalence check of one stack signature, with the features and measurements that it has collected.

    Attributes:
        features: The features that the stack has required so far.
        weight_bytes: The size of one job's parameters and buffers.
        batch_bytes: The size of one job's batch and of the tensors that its step saves for the backward pass.
        max_batch_count: The maximum number of batches on which a job trains.
        trainer_batch_seconds: The time per batch of a Trainer job.
        stack_batch_seconds: The time per batch of a stack, by its number of jobs.
    """

    features: RequiredFeatures
    weight_bytes: int
    batch_bytes: int = 0
    max_batch_count: float = 0
    trainer_batch_seconds: float = math.inf
    stack_batch_seconds: dict[int, float] = field(default_factory=dict)

    @property
    def job_bytes(self) -> int:
        """The estimated memory use of one job in a stack."""
        return _WEIGHT_COPIES * self.weight_bytes + _ACTIVATION_COPIES * self.batch_bytes

    def is_stack_slower(self, job_count: int) -> bool:
        """Return whether a stack of ``job_count`` jobs is slower than real Trainers by over ``_TOLERATED_SECONDS``.

        The time of an unmeasured size is estimated linearly from the smallest and the largest measured sizes.
        """
        if not self.stack_batch_seconds:
            return False
        min_size, max_size = min(self.stack_batch_seconds), max(self.stack_batch_seconds)
        slope = max(self.stack_batch_seconds[max_size] - self.stack_batch_seconds[min_size], 0) / max(
            max_size - min_size, 1
        )
        estimated_seconds = self.stack_batch_seconds.get(
            job_count, self.stack_batch_seconds[min_size] + slope * (job_count - min_size)
        )
        return (
            estimated_seconds - job_count * self.trainer_batch_seconds
        ) * self.max_batch_count > _TOLERATED_SECONDS

    def retry_with_features[T](self, function: Callable[[], T]) -> T:
        """Return ``function()``. After each ``MissingFeatureError``, enable the requested features and call it again.

        Decline the stack if the requested features are already enabled.
        """
        while True:
            try:
                with reraise_recorded_errors():
                    return function()
            except MissingFeatureError as error:
                if self.features | error.features == self.features:
                    raise FallbackError(FallbackReason.METRIC_READ) from error
                self.features |= error.features

    def compare_with_trainers(self, experiment: Experiment, jobs: Sequence[Job]) -> "EquivalenceCheck":
        """Run the check on ``jobs`` and return ``self``, or decline the stack if it differs from real Trainers.

        If the check fails with merged images, it is repeated with ``per_job_images``.
        """
        if not self.features.per_job_images:
            # A step may depend on the memory layout of its images, as ``rand_like`` does.
            with suppress(Exception):
                return self._compare_first_steps(experiment, jobs)
            self.features |= RequiredFeatures(per_job_images=True)
        return self._compare_first_steps(experiment, jobs)

    def _compare_first_steps(self, experiment: Experiment, jobs: Sequence[Job]) -> "EquivalenceCheck":
        """Train ``jobs`` briefly in a stack and in real Trainers, compare the results, and record the measurements.

        Return ``self``, or decline the stack if the results differ.
        """
        # Validate in every epoch, so that a validation follows the first steps.
        short_fit_settings: dict[str, Any] = _SHORT_FIT_SETTINGS | {
            "check_val_every_n_epoch": experiment.fold_trainer.settings["check_val_every_n_epoch"] and 1
        }

        def record_first_steps() -> tuple[Stack, _StepRecorder]:
            """Train ``jobs`` as a stack for a few steps, and return the stack and the recorder of those steps."""
            step_recorder = _StepRecorder()
            return train_stack(
                experiment, jobs, self.features, step_recorder, **short_fit_settings
            ), step_recorder

        stack, recorder = self.retry_with_features(record_first_steps)
        self.stack_batch_seconds = (
            {len(jobs): recorder.batch_seconds} if math.isfinite(recorder.batch_seconds) else {}
        )
        for job, stacked_job in zip(jobs, stack.jobs, strict=True):
            comparator = _StepComparator(list(recorder.steps_by_job[stacked_job]))
            with (
                torch.autograd.graph.saved_tensors_hooks(comparator.count_saved_bytes, lambda tensor: tensor),
            ):
                trainer = train_job(experiment, job, comparator, **short_fit_settings)
            with stack.open_module_views([stacked_job]) as (view,):
                stack_tensors, trainer_tensors = (
                    get_named_tensors(view()),
                    get_named_tensors(trainer.lightning_module),
                )
            monitors = get_monitored_keys([*stacked_job.callbacks, *stacked_job.replica.scheduler_configs])
            logged_pairs = [
                (stacked_job.logs.values.get(key), trainer.callback_metrics.get(key)) for key in monitors
            ]
            final_pairs = [
                *logged_pairs,
                *((stack_tensors[name], trainer_tensors[name]) for name in trainer_tensors),
            ]
            if comparator.expected_steps or not all(
                _is_close(*pair, _get_relative_tolerance(trainer)) for pair in final_pairs
            ):
                raise FallbackError(FallbackReason.MISMATCH)
            self.batch_bytes = max(
                self.batch_bytes, comparator.saved_bytes // len(recorder.steps_by_job[stacked_job])
            )
            self.trainer_batch_seconds = min(self.trainer_batch_seconds, comparator.batch_seconds)
        max_epochs, max_steps = map(
            normalize_limit, (trainer.max_epochs, experiment.fold_trainer.settings["max_steps"])
        )
        self.max_batch_count = min(
            max_epochs * trainer.num_training_batches, max_steps * trainer.accumulate_grad_batches
        )
        return self


def _require_channels_first(layer: nn.Module, inputs: object, output: object) -> None:
    """Decline the stack if a convolution's ``output`` is not contiguous. This is a forward hook.

    Under ``vmap`` the channels come first, so a dropout that starts after the checked steps would draw its mask in a
    different order.
    """
    if isinstance(output, Tensor) and not output.is_contiguous():
        raise FallbackError(FallbackReason.LAYER, "images with their channels last")


def _get_relative_tolerance(trainer: pl.Trainer) -> float:
    """Return the relative tolerance for results that different kernels compute at the precision of ``trainer``."""
    if trainer.precision.startswith("bf16"):
        return 4 * torch.finfo(torch.bfloat16).eps
    # CUDA may multiply in TF32, which has the mantissa of float16.
    if trainer.precision.startswith("16") or trainer.strategy.root_device.type == "cuda":
        return 4 * torch.finfo(torch.float16).eps
    return 1e-4


def _is_close(stack_value: object, trainer_value: Tensor | None, tolerance: float) -> bool:
    """Return whether the tensors are finite at the same positions and within the relative L1 ``tolerance``.

    If either is not a tensor, they must be the same object.
    """
    if not isinstance(stack_value, Tensor) or trainer_value is None:
        return stack_value is trainer_value
    actual, expected = (value.detach().cpu().double() for value in (stack_value, trainer_value))
    return (
        torch.equal(actual.isfinite(), expected.isfinite())
        and _compute_l1_norm(actual - expected)
        <= tolerance * _compute_l1_norm(expected) + 1e-7 * expected.numel()
    )


def _compute_l1_norm(values: Tensor) -> float:
    """Return the L1 norm of ``values``, ignoring non-finite elements."""
    return float(values.detach().nan_to_num(0, 0, 0).double().abs().sum())


class BatchTimer(Callback):
    """A callback that times the first ``_CHECKED_STEP_COUNT`` batches, and passes the minimum to ``on_measured``."""

    def __init__(self, on_measured: Callable[[float], None] = lambda seconds: None) -> None:
        self._on_measured, self._start_time = on_measured, math.inf
        self._durations: list[float] = []

    @property
    def batch_seconds(self) -> float:
        """The minimum time per batch so far, without the first batch, which includes the warm-up."""
        return min(self._durations[1:], default=math.inf)

    def on_train_batch_end(self, trainer: pl.Trainer, *hook_arguments: Any) -> None:
        """Time the batch if it is among the first, call ``on_measured`` after those, and call ``inspect_batch``."""
        if len(self._durations) < _CHECKED_STEP_COUNT:
            hook_arguments[1]["loss"].cpu()  # Synchronize with the device.
            self._durations.append(time.perf_counter() - self._start_time)
            if len(self._durations) == _CHECKED_STEP_COUNT:
                self._on_measured(self.batch_seconds)
        self.inspect_batch(trainer, *hook_arguments)
        self._start_time = time.perf_counter()

    def inspect_batch(self, trainer: pl.Trainer, *hook_arguments: Any) -> None:
        """Inspect a finished batch, outside the timed interval. Subclasses override this."""


class _StepRecorder(BatchTimer):
    """A callback that records each job's loss and tensors after each of a stack's first steps, then stops the fit."""

    def __init__(self) -> None:
        super().__init__()
        self.steps_by_job: dict[StackedJob, list[dict[str, Tensor]]] = defaultdict(list)

    def inspect_batch(self, trainer: pl.Trainer, *hook_arguments: Any) -> None:
        """Record CPU copies of each running job's loss and tensors, and stop the fit after the checked steps."""
        stack = hook_arguments[0]
        tensors = {**stack.tensors, _LOSS_KEY: stack.step_runner.losses / trainer.accumulate_grad_batches}
        for row, job in enumerate(stack.running_jobs):
            job_tensors = {
                name: tensor.detach()[row].to("cpu", copy=True) for name, tensor in tensors.items()
            }
            self.steps_by_job[job].append(job_tensors)
        StepLimitCallback(_CHECKED_STEP_COUNT).on_train_batch_end(trainer)


class _StepComparator(BatchTimer):
    """A callback that declines the stack unless each step of a real Trainer matches the next of ``expected_steps``.

    After each step it loads the stack's weights, since training would quickly amplify rounding differences.
    """

    def __init__(self, expected_steps: list[dict[str, Tensor]]) -> None:
        super().__init__()
        self.expected_steps, self.saved_bytes = expected_steps, 0
        self._previous_tensors: dict[str, Tensor] = {}

    def count_saved_bytes(self, tensor: Tensor) -> Tensor:
        """Add the size of ``tensor`` to ``saved_bytes``, and return it, as the pack hook of ``saved_tensors_hooks``."""
        self.saved_bytes += tensor.nbytes
        return tensor

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Save the initial tensors, and hook the convolutions to decline the stack on a non-contiguous output."""
        for layer in pl_module.modules():
            if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
                layer.register_forward_hook(_require_channels_first)
        self._previous_tensors = {
            name: tensor.detach().to("cpu", copy=True)
            for name, tensor in get_named_tensors(pl_module).items()
        }

    def inspect_batch(self, trainer: pl.Trainer, *hook_arguments: Any) -> None:
        """Decline the stack unless the step's loss and tensors match the next of ``expected_steps``, which is popped.

        Also load the stack's tensors into the module, add the batch's size to ``saved_bytes``, and stop the fit after
        the checked steps.
        """
        module, outputs, batch, _ = hook_arguments
        stack_tensors, tolerance, update_norm, error_norm = (
            self.expected_steps.pop(0),
            _get_relative_tolerance(trainer),
            0.0,
            0.0,
        )
        is_same = _is_close(stack_tensors[_LOSS_KEY], outputs["loss"].reshape(()), tolerance)
        for name, tensor in get_named_tensors(module).items():
            trainer_tensor = tensor.detach().cpu()
            if tensor.grad is None:
                is_same &= _is_close(stack_tensors[name], trainer_tensor, tolerance)
            else:  # Weight by the gradient: where it is only rounding noise, so are Adam's updates.
                update_norm += _compute_l1_norm(
                    tensor.grad.cpu() * (trainer_tensor - self._previous_tensors[name])
                )
                error_norm += _compute_l1_norm(tensor.grad.cpu() * (trainer_tensor - stack_tensors[name]))
            tensor.data.copy_(stack_tensors[name])
        if not is_same or error_norm > max(0.01, 4 * tolerance) * update_norm:
            raise FallbackError(FallbackReason.MISMATCH)
        self._previous_tensors = stack_tensors
        self.saved_bytes += sum(leaf.nbytes for leaf in iter_arrays(batch))
        StepLimitCallback(_CHECKED_STEP_COUNT).on_train_batch_end(trainer)
