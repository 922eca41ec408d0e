"""Callbacks that stop jobs during training, when they reach their training fraction or pass their deadline."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import lightning.pytorch as pl

from lightning_bounds._randomness import isolate_rng
from lightning_bounds.integration._namespaces import Callback
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.executors._job_checkpoints import CheckpointCallback, JobView
from lightning_bounds.tuning.folds._fold_trainer import normalize_limit

# A fit that may stop early has no known length, so its training fraction is relative to at most this many epochs.
_OPEN_ENDED_FIT_EPOCHS = 27
_FRACTION_TOLERANCE = 1e-9


class AbortFitError(Exception):
    """Raised to end a fit immediately, which ``should_stop`` does not do before ``min_epochs``."""


class EarlyScoringError(Exception):
    """Raised if a fit cannot be scored during training. The fit then runs to completion."""


class StoppingCallback(Callback):
    """Callback that times the fit of ``jobs``, aborts it at their deadline, and scores and pauses it at their fraction.

    All ``jobs`` must have the same deadline and fraction.

    Args:
        score_jobs: ``(module, job indices) -> {job index: score}``. It must not change the jobs' state.
        view_jobs: ``module -> {job index: view}`` for the jobs that are still training.
        list_running_indices: ``module -> indices of those jobs``. Each step's time is divided equally among them.

    Attributes:
        checkpoints: A further callback for the fit, which must precede all others.
        failure_reason: Why the fit could not be scored during training, or None.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        experiment: Experiment,
        score_jobs: Callable[[Any, list[int]], Mapping[int, float | str]],
        view_jobs: Callable[[Any], Mapping[int, JobView]],
        list_running_indices: Callable[[Any], list[int]] = lambda module: [0],
    ) -> None:
        self.checkpoints = CheckpointCallback(jobs, experiment, view_jobs)
        self.failure_reason: str | None = None
        self._first_job, self._experiment = jobs[0], experiment
        self._score_jobs, self._list_running_indices = score_jobs, list_running_indices
        self._seconds, self._last_time = [0.0] * len(jobs), 0.0
        self._early_scores: Mapping[int, float | str] = {}
        self._is_last_epoch = False

    @property
    def is_needed(self) -> bool:
        """Whether the fit must run this callback and ``checkpoints``."""
        job = self._first_job
        return job.deadline is not None or job.fraction < 1 or job.checkpoint is not None

    def is_paused(self, index: int) -> bool:
        """Return whether the job at ``index`` was scored at its fraction, and so must not get a final score."""
        return index in self._early_scores

    def get_result_fields(self, index: int) -> dict[str, Any]:
        """Return the fields of the `JobResult` of the job at ``index`` that this callback determines."""
        fields = {"seconds": self._seconds[index], "resumed_fraction": self.checkpoints.resumed_fraction}
        if not self.is_paused(index):
            return fields
        score = (
            None if isinstance(score_or_error := self._early_scores[index], str) else float(score_or_error)
        )
        early_scores = [(self._first_job.fraction, score)]
        return {**fields, "early": early_scores, "checkpoint": self.checkpoints.get_checkpoint(index)}

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Determine the fit's length in epochs and steps, which the training fraction is relative to."""
        fold_trainer = self._experiment.fold_trainer
        callbacks = fold_trainer.create_callbacks(self._experiment.candidates.get_prototype(self._first_job))
        callback_classes = fold_trainer.namespace.callbacks
        is_open_ended = any(
            isinstance(callback, callback_classes.EarlyStopping | callback_classes.Timer)
            for callback in callbacks
        )
        is_open_ended |= bool(fold_trainer.settings.get("max_time"))
        max_epochs, self._total_steps = (
            normalize_limit(trainer.max_epochs),
            normalize_limit(trainer.max_steps),
        )
        is_open_ended |= math.isinf(min(max_epochs, self._total_steps))
        self._total_epochs = min(max_epochs, _OPEN_ENDED_FIT_EPOCHS) if is_open_ended else max_epochs

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Save the jobs' checkpoints if their pause falls before the end of this epoch."""
        epoch, step = trainer.current_epoch, trainer.global_step
        epoch_steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        end_fraction = self._compute_fraction(epoch + 1, step + epoch_steps)
        self._is_last_epoch = end_fraction > self._first_job.fraction + _FRACTION_TOLERANCE
        if self._is_last_epoch and self._first_job.fraction < 1:
            self.checkpoints.save_checkpoints(trainer, self._compute_fraction(epoch, step))
        if not any(self._seconds):
            self._last_time = time.perf_counter()

    def on_train_batch_end(self, trainer: pl.Trainer, *hook_args: Any) -> None:
        """Time the step, and score the running jobs if that is due. Raise ``AbortFitError`` to end the fit.

        A fit that is scored at the end of an epoch takes one more step, so that its checkpoint includes that epoch.
        """
        pl_module, _, _, batch_index = hook_args
        if not self._early_scores:
            previous_time, self._last_time = self._last_time, time.perf_counter()
            for index in (running_indices := self._list_running_indices(pl_module)):
                self._seconds[index] += (self._last_time - previous_time) / len(running_indices)
            elapsed_epochs = trainer.current_epoch + (batch_index + 1) / trainer.num_training_batches
            fraction = self._compute_fraction(elapsed_epochs, trainer.global_step) + _FRACTION_TOLERANCE
            if self._first_job.fraction <= fraction < 1 and self.failure_reason is None:
                self._score_running_jobs(pl_module, running_indices)
        is_paused = self._early_scores and (self._is_last_epoch or not self.checkpoints.is_enabled)
        if is_paused or self._first_job.is_past_deadline:
            raise AbortFitError

    def _compute_fraction(self, epochs: float, steps: float) -> float:
        return max(epochs / self._total_epochs, steps / self._total_steps)

    def _score_running_jobs(self, module: pl.LightningModule, indices: list[int]) -> None:
        """Record the scores of the jobs at ``indices``, or set ``failure_reason``."""
        # The first context isolates the random numbers that the data lookup draws, the second the data's generators.
        try:
            with isolate_rng(0), self._experiment.get_fold_data(self._first_job).isolate_rng():
                self._early_scores = self._score_jobs(module, indices)
        except EarlyScoringError as error:
            self.failure_reason = str(error)
