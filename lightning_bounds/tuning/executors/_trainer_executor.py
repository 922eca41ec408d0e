"""The executor that trains each job in its own Trainer."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import lightning.pytorch as pl

from lightning_bounds._metric_names import is_maximized
from lightning_bounds._randomness import seed_generators
from lightning_bounds.data._batches import Batch, infer_batch_size
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._monitors import get_monitored_keys, is_bounds_key, is_plateau_config
from lightning_bounds.integration._namespaces import Callback, get_callbacks
from lightning_bounds.scoring._module_state import preserve_module_state
from lightning_bounds.scoring._scorer import ScoredBatch, Scorer
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.candidates._cloning import clone_module, disable_metric_sync
from lightning_bounds.tuning.candidates._masks import JobMaskCallback, WeightMask
from lightning_bounds.tuning.executors._executor import (
    Executor,
    InvalidSearchError,
    Job,
    JobResult,
    ProgressCallback,
    Task,
)
from lightning_bounds.tuning.executors._job_checkpoints import view_trainer_job
from lightning_bounds.tuning.executors._stopping_callbacks import (
    AbortFitError,
    EarlyScoringError,
    StoppingCallback,
)
from lightning_bounds.tuning.folds._fold_data import FoldData
from lightning_bounds.tuning.folds._fold_scoring import ScoringMethod, concatenate_counted_losses
from lightning_bounds.tuning.folds._fold_trainer import require_optimized_parameters
from lightning_bounds.tuning.introspection._descriptions import format_error
from lightning_bounds.tuning.winner._weight_cache import copy_weights


class TrainerExecutor(Executor):
    """Executor that trains each job in its own Trainer. It declines no job, so it is the last fallback."""

    name = "trainer"

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment

    def plan_tasks(self, jobs: Sequence[Job]) -> tuple[list[Task], list[Job]]:
        """Return one task for each of ``jobs``, and no declined jobs."""
        return [Task(self.name, [job]) for job in jobs], []

    def run_task(self, task: Task, on_progress: ProgressCallback | None = None) -> list[JobResult]:
        """Train and score the single job of ``task``, and return its result in a list.

        An exception becomes the result's error, unless it is an ``InvalidSearchError``. ``on_progress`` is not called.
        """
        experiment, (job,) = self._experiment, task.jobs
        reason = str(job.decline_reason or "stacked=False")
        stopping = StoppingCallback(
            [job], experiment, partial(_compute_early_score, experiment, job), view_trainer_job
        )
        score: float | str | None = None
        importances = weights = None
        try:
            data = experiment.get_initial_fold_data(job)
            trainer = train_job(experiment, job, data=data, stopping=stopping)
            if not stopping.is_paused(0):
                module, device = trainer.lightning_module, trainer.strategy.root_device
                # Before scoring, whose validation hooks may exchange the weights.
                weights = copy_weights(module, len(data.folds)) if job.keeps_weights else None
                module.to(device).eval()
                score = experiment.compute_scores(trainer, [lambda: module], [job], data)[0]
                importances = experiment.compute_importances(trainer, lambda: module.to(device).eval(), job)
                module.cpu()
        except AbortFitError:
            pass
        except InvalidSearchError:
            raise
        except Exception as error:  # Recorded in the result. Ctrl-C raises SystemExit, which ends the search.
            if job.checkpoint is not None:
                return self.run_task(Task(self.name, [replace(job, checkpoint=None)]))
            message = format_error(error)
            if name := experiment.fold_trainer.job_callbacks.find_raising_callback(error):
                message += f", in the callback {name}. If it only reports, pass exclude_callbacks=[{name}]"
            return [self.create_result(job, message, reason, crashed=True)]
        if stopping.failure_reason is not None:
            reason += (
                f". They could not be scored in mid-fit, and so were not stopped: {stopping.failure_reason}"
            )
        fields = stopping.get_result_fields(0)
        return [self.create_result(job, score, reason, weights=weights, importances=importances, **fields)]


def _compute_early_score(
    experiment: Experiment, job: Job, module: pl.LightningModule, indices: list[int]
) -> dict[int, float | str]:
    """Return ``{0: score}`` for a module during its fit. A copy is scored, so the fit is not affected.

    Raise ``EarlyScoringError`` if the module cannot be copied or scored.
    """
    running_trainer, fold_trainer, data = (
        module.trainer,
        experiment.fold_trainer,
        experiment.get_fold_data(job),
    )
    try:
        module_copy = clone_module(module)
        callbacks = fold_trainer.job_callbacks.copy_running_callbacks(running_trainer, module_copy)
        trainer = fold_trainer.attach_module(module_copy, data, callbacks=callbacks)
        # Its forward may depend on the current epoch or step.
        compat.set_progress(trainer, running_trainer.current_epoch, running_trainer.global_step)
        module_copy.trainer = running_trainer
        with compat.use_validation_stage(running_trainer):
            return {0: experiment.compute_scores(trainer, [lambda: module_copy], [job], data)[0]}
    except InvalidSearchError:
        raise
    except Exception as error:  # The module may be uncopyable during the fit, and still finish normally.
        raise EarlyScoringError(format_error(error)) from error


def train_job(
    experiment: Experiment,
    job: Job,
    *extra_callbacks: Callback,
    data: FoldData | None = None,
    has_plateau_scheduler: bool = False,
    seed_variant: int = 0,
    stopping: StoppingCallback | None = None,
    **settings: Any,
) -> pl.Trainer:
    """Train the module of ``job`` from the state in which the search began, and return its Trainer.

    Args:
        extra_callbacks: Callbacks to add after the job's own.
        data: The job's fold data, if the caller has just got it from ``get_initial_fold_data``.
        has_plateau_scheduler: Whether the module is known to have a scheduler that needs an inner validation split.
        seed_variant: A value other than 0 gives the job different random numbers during training.
        stopping: The callback that continues, times and pauses the job.
        settings: Trainer arguments that override those of the experiment.
    """
    data = data or experiment.get_initial_fold_data(job)
    data, fold_trainer = replace(data, seed_variant=seed_variant), experiment.fold_trainer
    module = experiment.candidates.create_module(job)
    callbacks = fold_trainer.create_callbacks(module)
    can_validate = experiment.can_validate(module, data)
    uses_validation = can_validate and (
        experiment.features.validation or has_plateau_scheduler or bool(get_monitored_keys(callbacks))
    )
    if experiment.features.checkpoints:
        callbacks += copy.deepcopy(fold_trainer.job_callbacks.checkpoints)
        settings["enable_checkpointing"] = True
    start_callback = _JobStartCallback(
        experiment.candidates.create_mask(job), data.training_seed, can_validate and not uses_validation
    )
    internal_callbacks = (
        [start_callback, MonitoredLossCallback(experiment.scoring)] if uses_validation else [start_callback]
    )
    callbacks = [*internal_callbacks, *callbacks, *extra_callbacks]
    if stopping is not None and stopping.is_needed:
        callbacks = [stopping.checkpoints, *callbacks, stopping]
    train_loader, validation_loader = (
        data.create_inner_split_loaders(job.fold)
        if uses_validation
        else (data.create_training_loader(job.fold), None)
    )
    with suppress(_NeedsValidationError), data.isolate_rng():
        return fold_trainer.fit(
            module,
            data,
            train_loader,
            validation_loader,
            callbacks,
            **settings,
        )
    experiment.restore_state()
    return train_job(
        experiment,
        job,
        *extra_callbacks,
        data=data,
        has_plateau_scheduler=True,
        seed_variant=seed_variant,
        stopping=stopping,
        **settings,
    )


class _NeedsValidationError(Exception):
    """Raised when a plateau scheduler is found, to restart the job with an inner validation split."""


class _JobStartCallback(JobMaskCallback):
    """Callback that validates, masks and seeds a job, after its module has created its layers and optimizers."""

    def __init__(self, mask: WeightMask | None, seed: int, can_enable_validation: bool) -> None:
        super().__init__(mask)
        self._seed, self._can_enable_validation = seed, can_enable_validation

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Check the optimizers, disable metric synchronization, apply the mask and seed the generators.

        Raise ``_NeedsValidationError`` if a plateau scheduler needs a validation split that can still be enabled.
        """
        if self._can_enable_validation and any(map(is_plateau_config, trainer.lr_scheduler_configs)):
            raise _NeedsValidationError
        require_optimized_parameters(trainer, pl_module)
        disable_metric_sync(pl_module)
        super().on_fit_start(trainer, pl_module)
        seed_generators(self._seed)


class MonitoredLossCallback(Callback):
    """Callback that logs the inner validation loss under each monitored bound key, because jobs compute no bounds.

    For a key that is maximized, it logs the negated loss.
    """

    def __init__(self, scoring: ScoringMethod) -> None:
        self._scoring = scoring
        self._scorer: Scorer | None = None
        self._monitored_keys: set[str] = set()
        self._scored_batches: list[ScoredBatch] = []

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Find the keys of ``GeneralizationBounds`` that a callback or a scheduler monitors."""
        self._monitored_keys = set(
            filter(
                is_bounds_key, get_monitored_keys([*get_callbacks(trainer), *trainer.lr_scheduler_configs])
            )
        )

    def on_validation_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: object, batch: Batch, *_: int
    ) -> None:
        """Compute and store the per-sample losses of ``batch``, if a bound key is monitored."""
        if self._monitored_keys:
            batch_size = infer_batch_size(batch)
            self._scorer = self._scorer or self._scoring.create_scorer(pl_module, batch, batch_size, trainer)
            with preserve_module_state([pl_module]), trainer.precision_plugin.val_step_context():
                self._scored_batches.append(self._scorer(pl_module, batch, batch_size))

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Log the mean loss under each monitored bound key, negated if it is maximized, and clear the losses."""
        for key in self._monitored_keys:
            loss = concatenate_counted_losses(self._scored_batches).float().mean().item()
            pl_module.log(key, -loss if is_maximized(key) else loss)
        self._scored_batches.clear()


class StepLimitCallback(Callback):
    """Callback that ends a fit after ``max_steps`` steps. Schedulers still see the length of the full fit."""

    def __init__(self, max_steps: float) -> None:
        self._max_steps = max_steps

    def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:
        """Stop the fit if it has reached ``max_steps``."""
        if trainer.global_step >= self._max_steps:
            # Also lower max_steps, because a hook may reset should_stop.
            trainer.should_stop, trainer.fit_loop.epoch_loop.max_steps = True, trainer.global_step
