"""The LightningModule that trains many jobs at once.

A real Trainer fits it, so Lightning itself handles epochs, gradient accumulation, precision and the order of hooks.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_bounds._randomness import GlobalRngState, seed_generators
from lightning_bounds._signatures import count_step_arguments
from lightning_bounds.data._batches import clone_batch
from lightning_bounds.integration._monitors import get_monitored_keys
from lightning_bounds.tuning.candidates._cloning import clone_module
from lightning_bounds.tuning.executors._job_checkpoints import JobView
from lightning_bounds.tuning.executors._stopping_callbacks import AbortFitError
from lightning_bounds.tuning.executors.vectorized._attribute_changes import OPAQUE_TYPES, OPTIMIZER_TYPES
from lightning_bounds.tuning.executors.vectorized._eligibility import find_epoch_end_hooks
from lightning_bounds.tuning.executors.vectorized._fallback import (
    FallbackError,
    FallbackReason,
    MissingFeatureError,
    RequiredFeatures,
    reraise_recorded_errors,
)
from lightning_bounds.tuning.executors.vectorized._hook_runner import HookRunner
from lightning_bounds.tuning.executors.vectorized._joint_optimizer import (
    JointOptimizer,
    OptimizerRow,
    PlaceholderOptimizer,
    PlaceholderScheduler,
)
from lightning_bounds.tuning.executors.vectorized._replicas import (
    JobTrainerProxy,
    SharedTrainerProxy,
    StackedJob,
)
from lightning_bounds.tuning.executors.vectorized._side_effects import SideEffectRecorder
from lightning_bounds.tuning.executors.vectorized._stacked_weights import StackedWeights, set_tensor_data
from lightning_bounds.tuning.executors.vectorized._step_runner import StepRunner
from lightning_bounds.tuning.executors.vectorized._zipped_loaders import FoldBatches, ZippedLoaders
from lightning_bounds.tuning.folds._fold_scoring import ModuleGetter
from lightning_bounds.tuning.introspection._descriptions import get_named_tensors
from lightning_bounds.tuning.introspection._object_graph import SHARED_DATA_TYPES
from lightning_bounds.tuning.introspection._snapshot import Snapshot

# A dummy metric key: Lightning steps a plateau scheduler only if its monitored key has a value.
_DUMMY_MONITOR = "each job's own"


class Stack(pl.LightningModule):
    """A LightningModule that runs each step once for all ``jobs`` under ``vmap``, and ends each epoch job by job.

    Args:
        jobs: The jobs to train.
        features: The optional features to enable.
        loaders: The training loaders of all folds, followed by the validation loaders if the jobs validate.
        shared_state: The objects that all jobs share, which user code must not mutate.
        datamodule: The data module that user code gets as ``trainer.datamodule``.
        seed: The random seed of every job before its first batch.
    """

    def __init__(
        self,
        jobs: Sequence[StackedJob],
        features: RequiredFeatures,
        loaders: Sequence[ZippedLoaders],
        shared_state: Snapshot,
        datamodule: pl.LightningDataModule | None,
        seed: int,
    ) -> None:
        super().__init__()
        self.jobs, self._features, self._loaders = list(jobs), features, loaders
        self._shared_state, self._datamodule, self._seed = shared_state, datamodule, seed
        self._user_hooks = find_epoch_end_hooks(jobs[0].module, features.validation)
        # True while a training epoch ends, False while a validation epoch ends, and otherwise None.
        self._is_ending_training_epoch: bool | None = None

    @property
    def running_jobs(self) -> list[StackedJob]:
        """The jobs that are still training, in row order."""
        return self._weights.jobs

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The stacked parameters and buffers by name, with one row for each running job."""
        return self._weights.tensors

    def view_jobs(self) -> dict[int, JobView]:
        """Return a view of each running job, by its index in ``jobs``."""
        indices = {job: index for index, job in enumerate(self.jobs)}
        return {
            indices[job]: JobView(
                job.module,
                {name: tensor.data[row] for name, tensor in self.tensors.items()},
                {name: tensor.grad[row] for name, tensor in self.tensors.items() if tensor.grad is not None},
                job.logs.values,
                [OptimizerRow(self._joint_optimizer, row)],
                [config.scheduler for config in job.replica.scheduler_configs],
                job.callbacks,
                [loaders.get_loader(job.fold) for loaders in self._loaders],
                job.should_stop,
            )
            for row, job in enumerate(self.running_jobs)
        }

    # Setup

    def setup(self, stage: str) -> None:
        """Attach the jobs' data module to the Trainer."""
        vars(self.trainer)["datamodule"] = self._datamodule

    def configure_optimizers(self) -> Any:
        """Configure every replica, stack the weights, and return placeholders for the optimizer and schedulers.

        This also creates the joint optimizer, the runners, and the modules' Trainer proxies.
        """
        trainer, features, first_job = self.trainer, self._features, self.jobs[0]
        for replica, job in {job.replica: job for job in self.jobs}.items():
            replica.configure(trainer)
            # A shared module gets a dummy job, since it keeps training after one of its jobs has finished.
            owner = job if features.per_job_modules else StackedJob(replica, job.fold, None, [])
            replica.module.trainer = JobTrainerProxy(trainer, owner, features.all_logs)  # type: ignore[assignment]
        self._callback_trainers = {job: JobTrainerProxy(trainer, job, has_logs=True) for job in self.jobs}
        monitored_keys = get_monitored_keys([*first_job.callbacks, *first_job.replica.scheduler_configs])
        self._side_effects = SideEffectRecorder(features, None if features.all_logs else monitored_keys)
        self._weights = StackedWeights(self.jobs)
        self.step_runner = StepRunner(
            trainer, self._weights, self._side_effects, self._shared_state, not features.per_job_images
        )
        self._hook_runner = HookRunner(self._weights, self._side_effects, self._shared_state)
        self._joint_optimizer = JointOptimizer(self._weights)
        step_module = self.step_runner.step_module.module
        modules = [step_module]
        if self._user_hooks or features.per_job_validation:
            modules += [job.module for job in self.jobs]
        self._training_modes = [(layer, layer.training) for module in modules for layer in module.modules()]
        if self._datamodule is not None:
            self._datamodule.trainer = step_module.trainer
        self._datamodule_snapshot = Snapshot(
            [getattr(self._datamodule, "__dict__", None)], (*SHARED_DATA_TYPES, SharedTrainerProxy)
        )
        placeholder_optimizer = PlaceholderOptimizer(self._step_optimizer)
        return [placeholder_optimizer], [
            {"scheduler": PlaceholderScheduler(index, placeholder_optimizer), "monitor": _DUMMY_MONITOR}
            | {name: getattr(config, name) for name in ("interval", "frequency", "reduce_on_plateau")}
            for index, config in enumerate(first_job.replica.scheduler_configs)
        ]

    def on_fit_start(self) -> None:
        """Set up the jobs' callbacks, apply the masks and seed the generators."""
        self.trainer.callback_metrics[_DUMMY_MONITOR] = torch.zeros(())
        for job in self.jobs:
            self._call_callbacks(job, "setup", "fit")
            self._call_callbacks(job, "on_fit_start")
        self._weights.apply_masks()
        seed_generators(self._seed)

    def _call_callbacks(self, job: StackedJob, hook: str, *arguments: object) -> None:
        """Call ``hook`` on the callbacks of ``job``, which are ``EarlyStopping`` or ``MonitoredLossCallback``."""
        for callback in job.callbacks:
            getattr(callback, hook)(self._callback_trainers[job], job.module, *arguments)

    def _run_epoch_end_hook(self, hook: str) -> None:
        """Run ``hook`` on each running job's module if it is overridden. It may neither write weights nor sample."""
        if hook in self._user_hooks:
            rng_state = GlobalRngState.capture()
            self._weights.load_job_modules()
            self._hook_runner.run_for_jobs(hook, lambda job: getattr(job.module, hook)())
            self._weights.require_job_modules_unchanged()
            if GlobalRngState.capture() != rng_state:
                raise FallbackError(FallbackReason.HOOK_EFFECT, f"draws random numbers, in {hook}")

    def _finish_epoch(self, callback_hook: str) -> None:
        """Reduce each running job's logged values, call ``callback_hook``, and reset the logged metrics."""
        self._side_effects.flush_metrics(self.running_jobs)
        for job in self.running_jobs:
            self.get_callback_metrics(job)
            self._call_callbacks(job, callback_hook)
            job.logs.reset_metrics(bool(self._is_ending_training_epoch))
        self._is_ending_training_epoch = None

    def get_callback_metrics(self, job: StackedJob) -> dict[str, Any]:
        """Return the ``callback_metrics`` of ``job``, including the epoch's reduced values if an epoch is ending."""
        if self._is_ending_training_epoch is not None:
            job.logs.reduce_epoch(self._is_ending_training_epoch)
        return job.logs.values

    # Training

    def on_train_epoch_start(self) -> None:
        """Finish the jobs that have set ``should_stop``. Raise ``AbortFitError`` if no job remains."""
        trainer, stopped_jobs = self.trainer, [job for job in self.running_jobs if job.should_stop]
        if stopped_jobs and trainer.current_epoch >= (trainer.min_epochs or 0):
            if trainer.global_step < (trainer.min_steps or 0):
                raise FallbackError(FallbackReason.MID_EPOCH)
            self._finish_jobs(stopped_jobs)
            if not self.running_jobs:
                raise AbortFitError

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Move the folds' batches to ``device``. Lists of tensors that are there skip Lightning's slow traversal."""
        is_on_device = isinstance(batch, FoldBatches) and all(
            type(part) is Tensor and part.device == device
            for fold_batch in batch.values()
            for part in (fold_batch if type(fold_batch) is list else [None])
        )
        return batch if is_on_device else super().transfer_batch_to_device(batch, device, dataloader_idx)

    def training_step(self, batches: FoldBatches, index: int) -> Tensor:
        """Return the sum of the jobs' losses."""
        return self.step_runner.run_step("training_step", batches, index)

    def optimizer_zero_grad(self, *_: object) -> None:
        """Set the gradients of the stacked weights to None."""
        self._weights.zero_grad()

    def on_after_backward(self) -> None:
        """Check that the same parameters have gradients in all jobs, and mask the gradients."""
        self.step_runner.require_same_gradients()
        self._weights.apply_masks(to_gradient=True)

    def configure_gradient_clipping(self, *_: object, **__: object) -> None:
        """Clip each job's gradients as the Trainer specifies."""
        if limit := self.trainer.gradient_clip_val:
            self._joint_optimizer.clip_gradients(limit, self.trainer.gradient_clip_algorithm)

    def _step_optimizer(self) -> None:
        """Step the joint optimizer, and reapply the masks."""
        self._joint_optimizer.step()
        self._weights.apply_masks()

    def lr_scheduler_step(self, placeholder: Any, _: object) -> None:
        """Step the scheduler at ``placeholder.scheduler_index`` once for each replica.

        A plateau scheduler is skipped while its monitored value is missing, or declines the stack if it is strict.
        """
        self._side_effects.flush_metrics(self.running_jobs)
        for replica, job in {job.replica: job for job in self.running_jobs}.items():
            config = replica.scheduler_configs[placeholder.scheduler_index]
            metric = job.logs.values.get(config.monitor or "") if config.reduce_on_plateau else None
            if metric is not None or not config.reduce_on_plateau:
                job.module.lr_scheduler_step(config.scheduler, metric)
            elif config.strict:
                raise FallbackError(FallbackReason.PER_JOB_STATE, f"{config.monitor} before it is logged")

    def on_train_epoch_end(self) -> None:
        """End the epoch for each job. Decline the stack if the data module has changed."""
        if self._datamodule_snapshot.has_changed():  # Its state would depend on the batches of all folds.
            raise FallbackError(FallbackReason.HOOK_EFFECT, "or a collate function changes the data module")
        self._is_ending_training_epoch = True
        self._run_epoch_end_hook("on_train_epoch_end")
        self._finish_epoch("on_train_epoch_end")

    # Validation

    def on_validation_model_zero_grad(self) -> None:
        """Set the gradients of the stacked weights to None."""
        self._weights.zero_grad()

    def on_validation_model_eval(self) -> None:
        """Put the modules that run user code in evaluation mode, with current weights if they validate job by job."""
        for layer, _ in self._training_modes:
            vars(layer)["training"] = False
        if self._features.per_job_validation:
            self._weights.load_job_modules()

    def on_validation_model_train(self) -> None:
        """Restore the ``training`` flags that the layers had before the validation."""
        for layer, is_training in self._training_modes:
            vars(layer)["training"] = is_training

    def validation_step(self, batches: FoldBatches, index: int) -> None:
        """Run the user's ``validation_step`` under ``vmap``, or job by job with ``per_job_validation``.

        A failure under ``vmap`` raises ``MissingFeatureError``, to restart the stack with that feature.
        """
        if not self._features.per_job_validation:
            try:
                with reraise_recorded_errors():
                    self.step_runner.run_step("validation_step", batches, index)
            except MissingFeatureError:
                raise
            except Exception as error:  # Validation steps often use operations that vmap does not support.
                raise MissingFeatureError(RequiredFeatures(per_job_validation=True)) from error
            return
        argument_count = count_step_arguments(self.running_jobs[0].module.validation_step)
        rng_state = GlobalRngState.capture()

        def validate_job(job: StackedJob) -> None:
            """Run the ``validation_step`` of ``job`` on a copy of its fold's batch."""
            rng_state.restore()
            batch = clone_batch(batches[job.fold])
            outputs = job.module.validation_step(*(batch, index)[:argument_count])
            self._call_callbacks(job, "on_validation_batch_end", outputs, batch, index)

        self._hook_runner.run_for_jobs("validation_step", validate_job, batches)

    def on_validation_epoch_end(self) -> None:
        """Reduce each running job's logged validation values, and then run this hook for each job."""
        hook, self._is_ending_training_epoch = "on_validation_epoch_end", False
        self._side_effects.flush_metrics(self.running_jobs)
        for job in self.running_jobs:  # Lightning reduces the logs before the hook, which may reset a metric.
            self.get_callback_metrics(job)
        if self._features.per_job_validation:
            self._weights.require_job_modules_unchanged()
            self._hook_runner.run_for_jobs(hook, lambda job: self._call_callbacks(job, hook))
        self._run_epoch_end_hook(hook)

    def on_validation_end(self) -> None:
        """End the validation for each job. Decline the stack if a job stops in mid-epoch."""
        self._finish_epoch("on_validation_end")
        is_last = self.trainer.is_last_batch or self.trainer.should_stop
        if not is_last and any(job.should_stop for job in self.running_jobs):
            raise FallbackError(FallbackReason.MID_EPOCH)

    # Teardown and scoring

    def on_train_end(self) -> None:
        """Finish the remaining jobs."""
        self._finish_jobs(list(self.running_jobs))

    def _finish_jobs(self, jobs: Sequence[StackedJob]) -> None:
        """Remove ``jobs`` from the stack, and record the epoch and the step at which they ended."""
        self.remove_jobs(jobs)
        for job in jobs:
            job.final_progress = {"current_epoch": self.current_epoch, "global_step": self.global_step}

    def require_modules_unchanged(self) -> None:
        """Decline the stack if the fit has changed the step module or a replica in a way that the snapshots miss."""
        self.step_runner.step_module.state.require_initial_values()
        for replica in {job.replica for job in self.jobs}:
            replica.state.require_initial_values()

    def remove_jobs(self, jobs: Sequence[StackedJob]) -> None:
        """Stop training ``jobs``, and set their ``final_weights``."""
        if not jobs:
            return
        self._side_effects.flush_metrics(self.running_jobs)
        remaining_rows = self._weights.remove_jobs(jobs)
        self.step_runner.clear_row_cache()
        self._joint_optimizer.retain_rows(remaining_rows)
        for loaders in self._loaders:
            loaders.retain_folds({job.fold for job in self.running_jobs})

    def release_memory(self) -> None:
        """Free the weights, gradients and optimizer states of all jobs. The stack is unusable afterwards."""
        for replica in {job.replica for job in self.jobs}:
            for tensor in get_named_tensors(replica.module).values():
                tensor.data, tensor.grad = tensor.new_empty(0), None
        for job in self.jobs:
            job.final_weights = None
        del self._weights, self._joint_optimizer, self._hook_runner, self.step_runner, self._training_modes

    @contextmanager
    def open_module_views(self, jobs: Sequence[StackedJob]) -> Iterator[list[ModuleGetter]]:
        """Yield one function for each of ``jobs``, which returns a module in evaluation mode with the job's weights.

        While the stack trains, the modules are copies, so that scoring does not affect the training.

        On exit, raise ``MissingFeatureError`` if the block mutated a module that several jobs share.
        """
        self._side_effects.flush_metrics(self.running_jobs)
        modules = {
            replica: (clone_module(job.module) if self.running_jobs else job.module).eval()
            for replica, job in {job.replica: job for job in jobs}.items()
        }
        tensors = {replica: get_named_tensors(module) for replica, module in modules.items()}

        def load_job_module(job: StackedJob, weights: dict[str, Tensor], trainer: Any) -> pl.LightningModule:
            """Load ``weights`` into the module of ``job``, attach ``trainer``, and return the module."""
            set_tensor_data(tensors[job.replica], weights)
            modules[job.replica].trainer = trainer
            return modules[job.replica]

        # Scoring must not leave state, such as a cache, in a module that several jobs share.
        shared_modules = [] if self._features.per_job_modules else list(modules.values())
        weight_ids = {
            id(tensor) for replica_tensors in tensors.values() for tensor in replica_tensors.values()
        }
        for module in shared_modules:
            module.trainer = self.trainer
        snapshot = Snapshot(shared_modules, (*OPAQUE_TYPES, *OPTIMIZER_TYPES), weight_ids)
        yield [
            partial(
                load_job_module,
                job,
                job.final_weights or self._weights.copy_job_weights(job),
                JobTrainerProxy(self.trainer, job, self._features.all_logs),
            )
            for job in jobs
        ]
        for module in shared_modules:
            module.trainer = self.trainer
        if snapshot.has_changed():
            raise MissingFeatureError(RequiredFeatures(per_job_modules=True))
