"""The jobs of a stack, their module replicas, and the proxies that user code gets instead of a Trainer."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import lightning.pytorch as pl
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer

from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import Callback, get_datamodule
from lightning_bounds.tuning.candidates._masks import WeightMask
from lightning_bounds.tuning.executors.vectorized._attribute_changes import ModuleState
from lightning_bounds.tuning.executors.vectorized._fallback import (
    FallbackError,
    FallbackReason,
    MissingFeatureError,
    RequiredFeatures,
)
from lightning_bounds.tuning.executors.vectorized._job_logs import JobLogs
from lightning_bounds.tuning.executors.vectorized._value_proxies import MissingValue

# The Trainer attributes that have the same value in the stack's Trainer as in each Trainer job.
_SHARED_NAMES = """accumulate_grad_batches barebones check_val_every_n_epoch checkpoint_callback ckpt_path current_epoch
default_root_dir enable_validation estimated_stepping_batches evaluating fast_dev_run global_rank global_step
gradient_clip_algorithm gradient_clip_val is_global_zero is_last_batch limit_train_batches local_rank
log_every_n_steps logger loggers max_epochs max_steps min_epochs min_steps num_devices num_nodes
num_training_batches num_val_batches precision precision_plugin predicting profiler progress_bar_callback
sanity_checking state testing training val_check_interval validating world_size""".split()  # noqa: SIM905


@dataclass(eq=False)
class ModelReplica:
    """A module with its optimizer and schedulers. One candidate's jobs share it, unless ``per_job_modules`` is set."""

    module: pl.LightningModule
    optimizer: Optimizer = field(init=False)
    scheduler_configs: list[LRSchedulerConfig] = field(init=False)
    state: ModuleState = field(init=False)

    def configure(self, trainer: pl.Trainer) -> None:
        """Convert the module to the precision and device of ``trainer``, and create its optimizer and schedulers.

        The module's ``trainer`` becomes a ``SharedTrainerProxy``.
        """
        trainer_proxy = SharedTrainerProxy(trainer, self.module)
        self.module.trainer = trainer_proxy  # type: ignore[assignment]
        trainer.precision_plugin.convert_module(self.module).to(trainer.strategy.root_device)
        (self.optimizer,), self.scheduler_configs = compat.create_optimizers(self.module)
        self.state = ModuleState(self.module, find_output_lists(self.module), (SharedTrainerProxy,))


def find_output_lists(module: pl.LightningModule) -> list[str]:
    """Return the names of the empty list attributes of ``module``, to which its steps may append."""
    return [
        name
        for name, value in compat.get_user_attributes(module).items()
        if type(value) is list and not value
    ]


@dataclass(eq=False)
class StackedJob:
    """The training state of one job in a stack."""

    replica: ModelReplica
    fold: int
    mask: WeightMask | None
    callbacks: list[Callback]
    logs: JobLogs = field(default_factory=JobLogs)
    should_stop: bool = False
    #: The final parameters and buffers, once the job has finished. None while it trains.
    final_weights: dict[str, Tensor] | None = None
    #: ``current_epoch`` and ``global_step`` at the end of the fit. Empty unless the job has finished.
    final_progress: dict[str, int] = field(default_factory=dict)

    @property
    def module(self) -> pl.LightningModule:
        return self.replica.module


class SharedTrainerProxy:
    """A Trainer proxy with the attributes that all jobs share, plus ``attributes``. Any other declines the stack."""

    def __init__(self, trainer: pl.Trainer, module: pl.LightningModule, **attributes: object) -> None:
        vars(self).update(attributes, _trainer=trainer, model=module, lightning_module=module)

    def __getattr__(self, name: str) -> Any:
        """Return a loader proxy, the data module or a shared Trainer attribute. Any other declines the stack."""
        if name in ("train_dataloader", "val_dataloaders"):
            return (loaders := getattr(self._trainer, name)) and loaders.create_loader_proxy()
        if name == "datamodule":
            return get_datamodule(self._trainer)
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in _SHARED_NAMES:
            raise FallbackError(FallbackReason.PER_JOB_STATE, f"trainer.{name}")
        return getattr(self._trainer, name)

    def __setattr__(self, name: str, value: object) -> None:
        """Decline the stack, because user code sets a Trainer attribute."""
        raise FallbackError(FallbackReason.SIDE_EFFECT, f"sets trainer.{name}")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a placeholder, so that any use in a DataLoader worker declines the stack."""
        return MissingValue, (FallbackReason.PER_JOB_STATE, "the Trainer in a worker")


class JobTrainerProxy(SharedTrainerProxy):
    """The Trainer proxy of one job, which adds the job's optimizer, callbacks, logged values and ``should_stop``.

    Unless ``has_logs``, some logged values were discarded, so reading ``callback_metrics`` raises
    ``MissingFeatureError``.
    """

    def __init__(self, trainer: pl.Trainer, job: StackedJob, has_logs: bool) -> None:
        replica = job.replica
        attributes = {
            "optimizers": (replica.optimizer,),
            "lr_scheduler_configs": tuple(replica.scheduler_configs),
        }
        super().__init__(
            trainer, job.module, _job=job, _has_logs=has_logs, callbacks=tuple(job.callbacks), **attributes
        )

    def __getattr__(self, name: str) -> Any:
        """Return the job's logged values, strategy proxy, ``should_stop`` or final progress, or a shared attribute."""
        job = self._job
        if name == "callback_metrics":
            if not self._has_logs:
                raise MissingFeatureError(RequiredFeatures(all_logs=True))
            return self._trainer.lightning_module.get_callback_metrics(job)
        if name == "strategy":
            return vars(self).setdefault(name, _StrategyProxy(self._trainer, job.replica.optimizer))
        if name == "should_stop":
            return job.should_stop
        return job.final_progress[name] if name in job.final_progress else super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        """Set the job's ``should_stop``. Setting any other attribute declines the stack."""
        if name != "should_stop":
            raise FallbackError(FallbackReason.HOOK_EFFECT, f"sets trainer.{name}")
        self._job.should_stop = bool(value)


class _StrategyProxy:
    """A strategy proxy with one job's optimizer and the attributes that all jobs share. Others decline the stack."""

    def __init__(self, trainer: pl.Trainer, optimizer: Optimizer) -> None:
        names = ("root_device", "reduce_boolean_decision", "reduce", "all_gather", "barrier", "broadcast")
        vars(self).update({name: getattr(trainer.strategy, name) for name in names})
        vars(self).update(compat.build_strategy_optimizer_attributes(optimizer))

    def _raise_declined(self, name: str, *_: object) -> NoReturn:
        """Decline the stack, because a hook uses the unsupported strategy attribute ``name``."""
        raise FallbackError(FallbackReason.HOOK_EFFECT, f"uses trainer.strategy.{name}")

    __getattr__ = __setattr__ = _raise_declined
