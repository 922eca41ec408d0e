"""Silent single-device Trainers for jobs, which inherit the training settings of the outer Trainer."""

import copy
import logging
import math
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from importlib import import_module
from types import MethodType, ModuleType
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._process_state import suppress_logging, suppress_warnings
from lightning_bounds._randomness import CpuRngState, set_cpu_rng_state
from lightning_bounds._signatures import is_overridden
from lightning_bounds.data._batches import Loader
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import Callback, get_callbacks, get_namespace
from lightning_bounds.scoring._call_selection import append_error_hint
from lightning_bounds.tuning.candidates._cloning import disable_metric_sync
from lightning_bounds.tuning.executors._executor import InvalidSearchError
from lightning_bounds.tuning.folds._fold_data import FoldData
from lightning_bounds.tuning.folds._job_callbacks import CallbackSelector, JobCallbacks, to_callback_list
from lightning_bounds.tuning.folds._job_outputs import JobCheckpointIO, JobLogger

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_INHERITED_SETTINGS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "precision",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "check_val_every_n_epoch",
)
_PER_RANK_SETTINGS = ("accumulate_grad_batches", "limit_train_batches", "val_check_interval")
_FIXED_SETTINGS = {
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    # As in the validation of a fit, a step may enable gradients.
    "inference_mode": False,
}
_SHARDING_HINT = (
    "A job trains a whole module on one device, where self.device_mesh is None. "
    "In configure_model, shard only `if self.device_mesh is not None`."
)
_LIGHTNING_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


class FoldTrainer:
    """A factory of job Trainers. It holds no reference to ``outer_trainer``, so it can be pickled to workers.

    Args:
        outer_trainer: The user's Trainer, whose training settings are inherited.
        template: The copy of the user's module.
        overrides: The ``fold_trainer`` argument of ``ModelSelection``.
        excluded_callbacks: Its ``exclude_callbacks`` argument.
        rng_state: The random state in which the ``setup`` of every module copy runs.
    """

    def __init__(
        self,
        outer_trainer: pl.Trainer,
        template: pl.LightningModule,
        overrides: Mapping[str, Any],
        excluded_callbacks: Sequence[CallbackSelector],
        rng_state: CpuRngState,
    ) -> None:
        self._package_name = get_namespace(outer_trainer).__name__
        self.device: torch.device = outer_trainer.strategy.root_device
        self._rng_state = rng_state
        self._setup_trainer: pl.Trainer | None = None
        self._has_mesh = outer_trainer.lightning_module.device_mesh is not None
        self._has_logger = bool(outer_trainer.loggers)

        self.settings = {name: getattr(outer_trainer, name) for name in _INHERITED_SETTINGS}
        # A job's single device processes as many batches as all ranks together.
        for name in _PER_RANK_SETTINGS:
            value = getattr(outer_trainer, name, None)
            self.settings[name] = value * outer_trainer.world_size if isinstance(value, int) else value
        if compat.get_validation_interval(outer_trainer) is None:
            # Time-based validation is not reproducible, so a job validates at the end of an epoch instead.
            self.settings.update(
                val_check_interval=1.0, check_val_every_n_epoch=outer_trainer.check_val_every_n_epoch or 1
            )
        self.settings.update(overrides)
        added_callbacks = to_callback_list(self.settings.pop("callbacks", None))
        self.job_callbacks = JobCallbacks(outer_trainer, template, added_callbacks, excluded_callbacks)
        self._inherit_callback_settings(outer_trainer)
        self._require_stopping_rule()
        self._choose_device()
        assert self._setup_trainer is not None
        # Every Trainer creates the callbacks that installed packages register.
        self.job_callbacks.omit_classes(list(map(type, get_callbacks(self._setup_trainer))))

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the Trainer that is reused for setup hooks."""
        return {**vars(self), "_setup_trainer": None}

    @property
    def namespace(self) -> ModuleType:
        """``lightning.pytorch`` or ``pytorch_lightning``. A Trainer accepts only modules from its own package."""
        return import_module(self._package_name)

    def _inherit_callback_settings(self, outer_trainer: pl.Trainer) -> None:
        """Update ``settings`` for the outer Trainer's timer and its schedule of gradient accumulation."""
        callback_classes = self.namespace.callbacks
        for callback in get_callbacks(outer_trainer):
            if (
                isinstance(callback, callback_classes.Timer)
                and (remaining_seconds := callback.time_remaining()) is not None
            ):
                self.settings.setdefault(
                    "max_time", timedelta(seconds=round(remaining_seconds + callback.time_elapsed(), 1))
                )
            elif isinstance(callback, callback_classes.GradientAccumulationScheduler):
                self.settings["accumulate_grad_batches"] = 1

    def _choose_device(self) -> None:
        """Create a Trainer to validate the user's settings, and set ``device`` from it.

        Raise if the settings request several devices. ``accelerator`` and ``devices`` are removed from ``settings``.
        """
        if "accelerator" in self.settings:
            self.settings.setdefault("devices", 1)
        self._setup_trainer = self.create_trainer()
        if self._setup_trainer.world_size > 1:
            raise LightningBoundsError(
                "A job trains on one device. To use several, pass n_jobs=, or fit under DDP."
            )
        self.device = self._setup_trainer.strategy.root_device
        for name in ("accelerator", "devices"):
            self.settings.pop(name, None)

    def _require_stopping_rule(self) -> None:
        """Raise if no epoch limit, step limit, time limit or callback can end a job."""
        # Any callback but Lightning's own may set should_stop.
        stopping_callbacks = [
            callback
            for callback in self.create_callbacks(self.job_callbacks.template)
            if isinstance(callback, self.namespace.callbacks.EarlyStopping)
            or not type(callback).__module__.startswith(self._package_name)
        ]
        is_unlimited = self.settings["max_epochs"] == -1 and self.settings["max_steps"] == -1
        if is_unlimited and not self.settings.get("max_time") and not stopping_callbacks:
            raise LightningBoundsError(
                "The Trainer has max_epochs=-1 and no other stopping rule, so a fold would never end. "
                "Pass fold_trainer={'max_epochs': ...}."
            )

    def create_trainer(self, namespace: ModuleType | None = None, **settings: Any) -> pl.Trainer:
        """Return a new job Trainer from ``namespace``, by default the outer Trainer's. ``settings`` take precedence."""
        namespace = namespace or self.namespace
        device_index = self.device.index
        root_directory = tempfile.mkdtemp(prefix="lightning_bounds-")
        trainer = namespace.Trainer(
            **{
                **_FIXED_SETTINGS,
                # Hooks that use self.logger need a logger if the outer fit has one.
                "logger": self._has_logger and JobLogger(root_directory),
                "accelerator": self.device.type,
                "devices": 1 if device_index is None else [device_index],
                # Under SLURM, the default environment would handle the requeue signal and load the outer checkpoint.
                "plugins": [
                    import_module(f"{namespace.__name__}.plugins.environments").LightningEnvironment(),
                    JobCheckpointIO(root_directory, self.job_callbacks.loads_files),
                ],
                "default_root_dir": root_directory,
                **self.settings,
                **settings,
            }
        )
        weakref.finalize(trainer, shutil.rmtree, root_directory, ignore_errors=True)
        return trainer

    def attach_module(self, module: pl.LightningModule, data: FoldData, **settings: Any) -> pl.Trainer:
        """Return a new Trainer in the validation stage with ``module`` attached, so its steps can be called.

        ``module`` is moved to the device and put in evaluation mode, and its metrics stop synchronizing across ranks.
        """
        disable_metric_sync(module.to(self.device).eval())
        trainer = self.create_trainer(**settings)
        compat.attach_to_trainer(trainer, module, None, self.create_datamodule(data, [], []))
        trainer.validating = True
        return trainer

    def set_up_module(
        self, module: pl.LightningModule, data: FoldData | None, fold: int = 0, reseed: bool = True
    ) -> pl.LightningModule:
        """Run the ``setup`` and ``configure_model`` hooks of ``module`` without training, and return it.

        The hooks see the training rows of ``fold`` if ``data`` provides them. With ``reseed``, the CPU generators are
        first set to the constructor's ``rng_state``.
        """
        # Creating a Trainer is slower than these hooks, so one is reused.
        self._setup_trainer = self._setup_trainer or self.create_trainer()
        train = None if data is None or data.from_module else data.create_training_loader(fold)
        compat.attach_to_trainer(
            self._setup_trainer,
            module,
            train,
            None if data is None else self.create_datamodule(data, train, []),
        )
        if reseed:
            set_cpu_rng_state(self._rng_state)
        module.setup(stage="fit")
        with append_error_hint(_SHARDING_HINT) if self._has_mesh else nullcontext():
            module.configure_model()
            if self._has_mesh and any(hasattr(weight, "device_mesh") for weight in module.parameters()):
                raise InvalidSearchError("The module's configure_model has sharded a job's weights.")
        return module

    def create_callbacks(self, module: pl.LightningModule) -> list[Callback]:
        """Return new copies of the user's callbacks for a job that trains ``module``."""
        return self.job_callbacks.create_callbacks(module)

    def fit(
        self,
        module: pl.LightningModule,
        data: FoldData,
        train: Loader,
        validation: Loader,
        callbacks: list[Callback],
        **settings: Any,
    ) -> pl.Trainer:
        """Train ``module`` in a new Trainer, and return the Trainer.

        ``validation`` may be None. The module's ``prepare_data`` and ``configure_callbacks`` are disabled permanently.
        """
        settings = {**self.compute_batch_limits(len(train)), **settings}
        if validation is None:
            # Otherwise Lightning would load the module's outer validation set.
            settings["limit_val_batches"] = 0
        if not module.automatic_optimization:
            settings["accumulate_grad_batches"] = 1
        # prepare_data has already run, and running it again would block on a barrier across all ranks.
        self.disable_hooks(module, "prepare_data")
        trainer = self.create_trainer(callbacks=callbacks, **settings)
        datamodule = self.create_datamodule(data, train, validation or [])
        for loader in [train, *compat.flatten_loaders(validation)]:
            loader.rebind_collate(module, datamodule)
        set_cpu_rng_state(self._rng_state)
        if datamodule is None:
            trainer.fit(module, train, validation)
        else:
            trainer.fit(module, datamodule=datamodule)
        return trainer

    def compute_batch_limits(self, batch_count: int) -> dict[str, int]:
        """Return the Trainer arguments to override for a fold of ``batch_count`` batches.

        Lightning rejects an empty epoch, and a validation interval that is longer than an epoch.
        """
        limits, batch_limit = {}, self.settings["limit_train_batches"]
        if isinstance(batch_limit, float) and 0 < batch_limit < 1:
            batch_count = limits["limit_train_batches"] = max(int(batch_count * batch_limit), 1)
        interval = self.settings["val_check_interval"]
        within_epoch = isinstance(interval, int) and self.settings["check_val_every_n_epoch"] is not None
        if within_epoch and interval > batch_count:
            limits["val_check_interval"] = batch_count
        return limits

    def create_datamodule(
        self, data: FoldData, train: Loader, validation: Loader
    ) -> pl.LightningDataModule | None:
        """Return a copy of ``data.datamodule`` that provides ``train`` and ``validation``, or None if there is none.

        Its ``prepare_data``, ``setup`` and ``teardown`` do nothing.
        """
        if data.datamodule is None:
            return None
        datamodule = copy.copy(data.datamodule)
        for hook in ("prepare_data", "setup", "teardown"):
            setattr(
                datamodule, hook, MethodType(getattr(self.namespace.LightningDataModule, hook), datamodule)
            )
        # Not lambdas: loader workers unpickle the data module if their collate function is one of its methods.
        vars(datamodule).update(
            train_dataloader=partial(_return_loader, train),
            val_dataloader=partial(_return_loader, validation),
        )
        return datamodule

    def disable_hooks(self, module: pl.LightningModule, *hooks: str) -> None:
        """Reset ``hooks`` of ``module`` to Lightning's no-op defaults, and disable its ``configure_callbacks``."""
        base = self.namespace.LightningModule
        vars(module).update({hook: MethodType(getattr(base, hook), module) for hook in hooks})
        vars(module)["configure_callbacks"] = list


def _return_loader(loader: Loader) -> Loader:
    """Return ``loader`` unchanged. A ``partial`` of this is a loader hook that, unlike a lambda, can be pickled."""
    return loader


def has_setup_hooks(module: pl.LightningModule) -> bool:
    """Return whether ``module`` overrides a hook that :meth:`FoldTrainer.set_up_module` runs."""
    return is_overridden(module, "setup") or is_overridden(module, "configure_model")


def normalize_limit(count: int | None) -> float:
    """Return a ``max_epochs`` or ``max_steps`` value as a number, with infinity for None, 0 and -1."""
    return count if count and count > 0 else math.inf


def require_optimized_parameters(trainer: pl.Trainer, module: pl.LightningModule) -> None:
    """Raise if the Trainer's optimizers hold parameters, but none of ``module``."""
    parameter_ids = {id(weight) for weight in module.parameters()}
    optimized_parameters = [
        parameter
        for optimizer in trainer.optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    ]
    if optimized_parameters and not any(id(weight) in parameter_ids for weight in optimized_parameters):
        raise LightningBoundsError(
            "The optimizer holds none of this module's parameters, so the module would never be trained. "
            "Create the optimizer in configure_optimizers, from self.parameters()."
        )


@contextmanager
def suppress_job_output() -> Iterator[None]:
    """Suppress the warnings and log messages that every job's Trainer would repeat. The outer fit emits them once."""
    with suppress_warnings(), suppress_logging(*_LIGHTNING_LOGGERS, below=logging.ERROR):
        yield
