"""In-memory checkpoints from which a paused job continues, in either executor.

Continuing is a fast path, whose reference is a fit from the start. A job gets a checkpoint only if that holds all the
state that its training has changed, and the continued fit must reproduce the step that followed the checkpoint.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_bounds._randomness import find_generators
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import Callback, get_callbacks, get_datamodule
from lightning_bounds.tuning._experiment import EPOCH_END_HOOKS, Experiment
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.folds._seeded_loaders import SeededLoader
from lightning_bounds.tuning.independence._step_trace import StepTrace, compute_norm, get_tolerance
from lightning_bounds.tuning.introspection._descriptions import compute_digest, get_named_tensors
from lightning_bounds.tuning.introspection._object_graph import (
    SHARED_DATA_TYPES,
    FlatState,
    flatten_state,
    is_setting,
    walk_object_graph,
)


class ResumeError(Exception):
    """Raised if a job that continued from its checkpoint differs from the paused job."""


@dataclass
class JobCheckpoint:
    """The state of a job at the start of an epoch, on the CPU.

    Attributes:
        fraction: The fraction of training before that epoch.
        progress: The Trainer's counters of epochs, batches and steps.
        tensors: The module's parameters and buffers.
        gradients: The gradients that the previous epoch left, if the job may use them.
        states: The ``state_dict`` of each of ``JobView.components``.
        logged_values: The Trainer's ``callback_metrics``.
        scheduler_digest: A digest of the schedulers, including state that their ``state_dict`` omits.
        first_step: The observations of the step that followed.
    """

    fraction: float
    progress: dict[str, Any]
    tensors: dict[str, Tensor]
    gradients: dict[str, Tensor]
    states: list[Any]
    logged_values: dict[str, Tensor]
    scheduler_digest: str
    first_step: StepTrace | None = None

    @property
    def byte_count(self) -> int:
        leaves = tree_leaves([self.tensors, self.gradients, self.states])
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))


@dataclass
class JobView:
    """Access to the state of one running job, which may be a row of a stack.

    Attributes:
        tensors: The parameters and buffers, as views that can be written.
        gradients: The gradients that exist, by name.
        logged_values: The mutable ``callback_metrics``.
        optimizers: Objects with the ``state_dict`` and ``load_state_dict`` of the job's optimizers.
        plugins: Further objects with a ``state_dict``.
        get_trainer_state: Returns what user code could change in the Trainer. A stack allows no such change.
        accumulates_gradients: Whether an epoch may use the gradients of the one before, which a stack never does.
    """

    module: pl.LightningModule
    tensors: Mapping[str, Tensor]
    gradients: Mapping[str, Tensor]
    logged_values: dict[str, Any]
    optimizers: Sequence[Any]
    schedulers: Sequence[Any]
    callbacks: Sequence[Any]
    loaders: Sequence[SeededLoader]
    should_stop: bool
    plugins: Sequence[Any] = ()
    get_trainer_state: Callable[[], object] = list
    accumulates_gradients: bool = False

    @property
    def components(self) -> list[Any]:
        stateful_callbacks = [callback for callback in self.callbacks if callback.state_dict()]
        return [*self.schedulers, *self.optimizers, *stateful_callbacks, *self.loaders, *self.plugins]


def view_trainer_job(module: pl.LightningModule) -> dict[int, JobView]:
    """Return ``{0: view}`` for a job that trains ``module`` in its own Trainer."""
    trainer, tensors = module.trainer, get_named_tensors(module)
    validation = compat.request_validation_data(trainer) if trainer.enable_validation else None
    loaders: list[Any] = [trainer.train_dataloader, *compat.flatten_loaders(validation)]
    view = JobView(
        module,
        {name: tensor.data for name, tensor in tensors.items()},
        {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None},
        trainer.callback_metrics,
        trainer.optimizers,
        [config.scheduler for config in trainer.lr_scheduler_configs],
        get_callbacks(trainer),
        loaders,
        trainer.should_stop,
        [trainer.precision_plugin] if trainer.precision_plugin.state_dict() else [],
        partial(_get_trainer_state, trainer, loaders),
        accumulates_gradients=True,
    )
    return {0: view}


class CheckpointCallback(Callback):
    """Callback that continues ``jobs`` from their checkpoints, and saves new ones. It must precede other callbacks.

    Jobs that train together continue only if their checkpoints are from the same step.

    Args:
        view_jobs: ``module -> {job index: view}`` for the jobs that are still training.

    Attributes:
        resumed_fraction: The fraction of training from which the jobs continue.
        is_enabled: Whether checkpoints are requested, and the jobs run no code that would make them incomplete.
    """

    def __init__(
        self, jobs: Sequence[Job], experiment: Experiment, view_jobs: Callable[[Any], Mapping[int, JobView]]
    ) -> None:
        self._experiment, self._view_jobs, self._first_job = experiment, view_jobs, jobs[0]
        checkpoints = [job.checkpoint for job in jobs if job.checkpoint is not None]
        can_resume = len(checkpoints) == len(jobs) and all(
            checkpoint.progress == checkpoints[0].progress for checkpoint in checkpoints
        )
        self._loaded = dict(enumerate(checkpoints)) if can_resume else {}
        self._saved: dict[int, JobCheckpoint] = {}
        self._initial_states: dict[int, FlatState] = {}
        self.resumed_fraction = checkpoints[0].fraction if can_resume else 0.0
        self.is_enabled = jobs[0].keeps_weights and jobs[0].fraction < 1

    def get_checkpoint(self, index: int) -> JobCheckpoint | None:
        """Return the new checkpoint of the job at ``index``, or None if it has none."""
        checkpoint = self._saved.get(index)
        return checkpoint if checkpoint and checkpoint.first_step else None

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Before the first epoch, record the state that checkpoints omit, and load the jobs' checkpoints."""
        if trainer.current_epoch or not (self.is_enabled or self._loaded):
            return
        views = self._view_jobs(pl_module)
        if self.is_enabled and self._is_supported(views[0].module):
            with suppress(Exception):  # A job whose state cannot be read only lacks a checkpoint.
                self._initial_states = _describe_omitted_states(views)
        self.is_enabled = bool(self._initial_states)
        try:
            for index, checkpoint in self._loaded.items():
                _load_checkpoint(views[index], checkpoint, trainer.strategy.root_device)
        except Exception as error:  # A scheduler's load_state_dict is the user's code.
            raise ResumeError from error
        if self._loaded:
            compat.load_loop_progress(trainer, self._loaded[0].progress)

    def save_checkpoints(self, trainer: pl.Trainer, fraction: float) -> None:
        """Save the running jobs at the start of an epoch, except those that have changed state which that omits."""
        self._saved = {}
        if not (self.is_enabled and trainer.current_epoch) or self._has_changed_shared_state():
            return
        views, progress = self._view_jobs(trainer.lightning_module), compat.get_loop_progress(trainer)
        with suppress(Exception):
            self._saved = {
                index: _create_checkpoint(views[index], fraction, progress)
                for index, state in _describe_omitted_states(views).items()
                if state == self._initial_states[index] and not views[index].should_stop
            }

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        """Record the step after a save. Raise ``ResumeError`` if the step after a load is not the recorded one."""
        unrecorded = {index: saved for index, saved in self._saved.items() if saved.first_step is None}
        if not (unrecorded or self._loaded):
            return
        for index, view in self._view_jobs(pl_module).items():
            if checkpoint := unrecorded.get(index):
                checkpoint.first_step = _trace_step(trainer, view, checkpoint)
            if checkpoint := self._loaded.get(index):
                assert checkpoint.first_step is not None
                if difference := checkpoint.first_step.find_difference(
                    _trace_step(trainer, view, checkpoint)
                ):
                    raise ResumeError(difference)
        self._loaded = {}

    def _has_changed_shared_state(self) -> bool:
        """Return whether training has changed a global or the data, or used a generator that no loader reseeds."""
        state, loader = self._experiment.program_state, self._experiment.data.rows.loader
        reseeded_generators = find_generators(loader.dataset, loader.collate_fn)
        return bool(state.find_changes()) or any(
            generator not in reseeded_generators for generator in state.list_used_generators()
        )

    def _is_supported(self, module: pl.LightningModule) -> bool:
        """Return whether the job that trains ``module`` runs only hooks, callbacks and optimizers of known state.

        Hooks other than ``EPOCH_END_HOOKS`` often depend on files that earlier epochs wrote.
        """
        experiment = self._experiment
        return (
            not experiment.has_user_hooks(
                experiment.candidates.get_prototype(self._first_job), EPOCH_END_HOOKS
            )
            and not (experiment.features.validation or experiment.features.checkpoints)
            and all(
                type(optimizer).__module__.startswith("torch.optim") and not compat.has_custom_step(optimizer)
                for optimizer in module.trainer.optimizers
            )
        )


def _create_checkpoint(view: JobView, fraction: float, progress: dict[str, Any]) -> JobCheckpoint:
    """Copy the state of the job of ``view``. Raise ``TypeError`` if that is more than tensors and plain values."""
    return JobCheckpoint(
        fraction,
        progress,
        _copy_to_cpu(dict(view.tensors)),
        _copy_to_cpu(dict(view.gradients)) if view.accumulates_gradients else {},
        _copy_to_cpu([component.state_dict() for component in view.components]),
        _copy_to_cpu({key: value for key, value in view.logged_values.items() if type(value) is Tensor}),
        _digest_schedulers(view),
    )


def _load_checkpoint(view: JobView, checkpoint: JobCheckpoint, device: torch.device) -> None:
    """Write ``checkpoint`` into the job of ``view``. Raise ``ResumeError`` if a scheduler has further state."""
    for name, tensor in view.tensors.items():
        tensor.copy_(checkpoint.tensors[name])
    for name, gradient in checkpoint.gradients.items() if view.accumulates_gradients else ():
        view.module.get_parameter(name).grad = gradient.to(view.tensors[name].device, copy=True)
    # A stack's task may run again, and an optimizer would update the checkpoint's tensors in place.
    for component, state in zip(view.components, _copy_to_cpu(checkpoint.states), strict=True):
        component.load_state_dict(state)
    view.logged_values.update({key: value.to(device) for key, value in checkpoint.logged_values.items()})
    if _digest_schedulers(view) != checkpoint.scheduler_digest:
        raise ResumeError("a scheduler's state_dict is incomplete")


def _describe_omitted_states(views: Mapping[int, JobView]) -> dict[int, FlatState]:
    """Describe, for each job, all that is reachable from its module and its Trainer, except what a checkpoint holds."""
    states = {}
    for view in {view.module: view for view in views.values()}.values():
        tensors = get_named_tensors(view.module).values()
        roots = [view.module, list(map(compat.get_gradient_hooks, tensors)), view.get_trainer_state()]
        leaf_types = (*SHARED_DATA_TYPES, Optimizer, torch.Generator, *map(type, view.schedulers))
        states[view.module] = flatten_state(roots, leaf_types, set(map(id, tensors)))
    return {index: states[view.module] for index, view in views.items()}


def _get_trainer_state(trainer: pl.Trainer, loaders: Sequence[SeededLoader]) -> list[object]:
    """Return the parts of a job's own ``trainer`` that user code can change, and that training itself does not."""
    callbacks = [
        {name: value for name, value in vars(callback).items() if name not in callback.state_dict()}
        for callback in get_callbacks(trainer)
        if not type(callback).__module__.startswith("lightning_bounds.")
    ]
    return [
        compat.get_trainer_configuration(trainer),
        callbacks,
        list(map(compat.has_custom_step, trainer.optimizers)),
        [{name: value for name, value in vars(loader).items() if name[0] != "_"} for loader in loaders],
        dict(vars(get_datamodule(trainer) or SimpleNamespace())),
    ]


def _digest_schedulers(view: JobView) -> str:
    """Return a digest of the values that the schedulers of ``view`` refer to, also through closures.

    Raise ``TypeError`` if one is an iterator, whose position cannot be read.
    """
    schedulers, leaf_types = list(view.schedulers), (Optimizer, nn.Module, *SHARED_DATA_TYPES)
    if any(isinstance(value, Iterator) for _, value, _ in walk_object_graph(schedulers, leaf_types)):
        raise TypeError("Iterator")
    # The other entries are identities and code, which differ between processes.
    return compute_digest(
        {
            path: entry
            for path, entry in flatten_state(schedulers, leaf_types).items()
            if isinstance(entry, tuple | bytes)
        }
    )


def _trace_step(trainer: pl.Trainer, view: JobView, checkpoint: JobCheckpoint) -> StepTrace:
    """Return the norms of the gradient and of the update in the step that has just followed ``checkpoint``."""
    updates = (
        tensor.cpu() - checkpoint.tensors[name]
        for name, tensor in view.tensors.items()
        if tensor.is_floating_point()
    )
    values = {
        "the gradient norm": compute_norm(view.gradients.values()),
        "the update norm": compute_norm(updates),
    }
    return StepTrace(values, tolerance=get_tolerance(trainer))


def _copy_to_cpu(value: Any) -> Any:
    """Return a deep copy of containers of tensors and plain values. Raise ``TypeError`` for any other object."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        duplicate = copy.copy(value)
        for key, item in value.items():
            duplicate[key] = _copy_to_cpu(item)
        return duplicate
    if type(value) in (list, tuple):
        return type(value)(map(_copy_to_cpu, value))
    if not is_setting(value):
        raise TypeError(type(value).__name__)
    return value
