"""Every use of Lightning's private API, and of the torch internals that stacks need, in one file for upgrades."""

import copy
import inspect
import json
import re
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import FrameType, MethodType
from typing import Any, NoReturn

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.load import _METADATA_FILENAME
from lightning.pytorch.core.optimizer import LightningOptimizer, _init_optimizers_and_lr_schedulers
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.parsing import AttributeDict
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn, optim
from torch.utils._pytree import MappingKey, tree_flatten_with_path, tree_leaves, tree_unflatten
from torchmetrics import Metric

from lightning_bounds._errors import SelectionError
from lightning_bounds._signatures import get_parameters
from lightning_bounds.data._batches import Batch, Data, Loader
from lightning_bounds.integration._namespaces import Callback, get_callbacks, get_namespace
from lightning_bounds.reporting._candidate_format import is_plain_data

# The attributes that Lightning and torch maintain on a module.
_FRAMEWORK_ATTRIBUTES = {
    *vars(pl.LightningModule()),
    *("_hparams", "_hparams_initial", "_hparams_name"),
    *("_flat_weights", "_flat_weight_refs"),  # A recurrent layer's list of its own weights.
}


_NON_CONTENT_ATTRIBUTES = {
    *_FRAMEWORK_ATTRIBUTES,
    "trainer",
    "_compile_kwargs",
    "_compiled_call_impl",
    "dynamo_ctx",
}
_HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_CLI_KEYS = ("_instantiator", "_class_path")


def request_train_data(trainer: pl.Trainer) -> Loader:
    """Return the training data passed to ``fit``, or the result of a new ``train_dataloader()`` call, or None."""
    return _request_loaders(trainer.fit_loop._data_source)


def request_validation_data(trainer: pl.Trainer) -> Loader:
    """Return the validation data passed to ``fit``, or the result of a new ``val_dataloader()`` call, or None."""
    return _request_loaders(trainer.fit_loop.epoch_loop.val_loop._data_source)


def list_data_sources(trainer: pl.Trainer) -> list[object]:
    """Return the loaders or the data module that were passed to ``fit``."""
    sources = (trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source)
    return [source.instance for source in sources if source.instance is not trainer.lightning_module]


def has_validation_data(trainer: pl.Trainer) -> bool:
    """Return whether the fit has a source of validation data."""
    return bool(trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined())


def _request_loaders(source: Any) -> Any:
    """Return the loaders of Lightning's data ``source``, or None if it is undefined."""
    return source.dataloader() if source.instance is not None and source.is_defined() else None


def flatten_loaders(data: Data) -> list[Loader]:
    """List the loaders in a collection that a Trainer accepts, in the order of ``dataloader_idx``."""
    if data is None:
        return []
    return list((data if hasattr(data, "flattened") else CombinedLoader(data)).flattened)


def list_loader_names(data: Data) -> list[str | None]:
    """List the key of each loader of :func:`flatten_loaders`, as a path if it is nested, or None outside a dict."""
    combined = data if hasattr(data, "flattened") else CombinedLoader(data)
    names: list[str | None] = [None] * len(combined.flattened)
    for path, index in tree_flatten_with_path(combine_batches(combined, list(range(len(names)))))[0]:
        if any(isinstance(entry, MappingKey) for entry in path):
            names[index] = "/".join(
                str(entry.key) if isinstance(entry, MappingKey) else str(entry).strip("[].") for entry in path
            )
    return names


def is_evaluation_sequential(trainer: pl.Trainer) -> bool:
    """Return whether each batch of the running evaluation comes from one loader, and not from several combined."""
    return bool(_get_evaluation_loop(trainer)._is_sequential)


def get_parallel_loader(trainer: pl.Trainer) -> CombinedLoader | None:
    """Return the evaluation's CombinedLoader if its step gets a batch of every loader at once, or else None."""
    loop = _get_evaluation_loop(trainer)
    combined = _request_loaders(loop._data_source) if loop._combined_loader is None else loop._combined_loader
    return combined if is_parallel_loader(combined) else None


def is_parallel_loader(data: Data) -> bool:
    """Return whether ``data`` is a CombinedLoader that yields a batch of every loader at once."""
    return hasattr(data, "flattened") and data._mode != "sequential"


def combine_batches(combined: CombinedLoader, batches: list[Batch]) -> Batch:
    """Nest one batch of each loader as ``combined`` does."""
    return tree_unflatten(batches, combined._spec)


def split_combined_batch(combined: CombinedLoader, batch: Batch) -> list[Batch]:
    """Split a ``batch`` of ``combined`` into one batch for each loader. This inverts :func:`combine_batches`."""
    return combined._spec.flatten_up_to(batch)


def get_validation_interval(trainer: pl.Trainer) -> float | None:
    """Return ``val_check_interval``, or None for a duration, with which Lightning leaves it unset."""
    return vars(trainer).get("val_check_interval")


def is_evaluation_resumed(trainer: pl.Trainer) -> bool:
    """Return whether the starting evaluation resumes from a checkpoint, so that Lightning will run fewer batches."""
    return bool(_get_evaluation_loop(trainer).batch_progress.current.ready)


def _get_evaluation_loop(trainer: pl.Trainer) -> Any:
    """Return the active loop of ``trainer``, which must be validating or testing."""
    return trainer._active_loop


def prepare_batch(trainer: pl.Trainer, batch: Batch, dataloader_idx: int = 0) -> Batch:
    """Apply to ``batch`` the precision conversion, transfer hooks and device transfer of the evaluation loop."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


@contextmanager
def use_validation_stage(trainer: pl.Trainer) -> Iterator[None]:
    """Set the stage of ``trainer`` to validation in the block. Transfer hooks read it to decide whether to augment."""
    stage, trainer.validating = trainer.state.stage, True
    try:
        yield
    finally:
        trainer.state.stage = stage


def is_compiled(module: pl.LightningModule) -> bool:
    """Return whether ``module`` was compiled, with ``torch.compile(module)`` or with ``module.compile()``."""
    return module._compiler_ctx is not None or module._compiled_call_impl is not None


def runs_in_child_process(trainer: pl.Trainer) -> bool:
    """Return whether this process was spawned or forked for one call of ``trainer``, and exits after it."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def saves_between_validations(checkpoint: pl.callbacks.ModelCheckpoint) -> bool:
    """Return whether ``checkpoint`` saves at an interval of training steps or of time."""
    return bool(checkpoint._every_n_train_steps or checkpoint._train_time_interval)


def get_save_on_train_epoch_end(checkpoint: pl.callbacks.ModelCheckpoint) -> bool | None:
    """Return the ``save_on_train_epoch_end`` argument of ``checkpoint``. None means that Lightning decides."""
    return checkpoint._save_on_train_epoch_end


def set_save_on_validation_end(checkpoint: pl.callbacks.ModelCheckpoint) -> None:
    """Make ``checkpoint`` save at the end of the validation, and not of the training epoch."""
    checkpoint._save_on_train_epoch_end = False


def prunes_at_epoch_end(pruning: pl.callbacks.ModelPruning) -> bool:
    """Return whether ``pruning`` prunes at the end of the training epoch, and not of the validation."""
    return bool(pruning._prune_on_train_epoch_end)


def is_train_data_from_module(trainer: pl.Trainer) -> bool:
    """Return whether the training data comes from the LightningModule's ``train_dataloader()``."""
    source = trainer.fit_loop._data_source
    return source.instance is trainer.lightning_module and source.is_defined()


def replace_train_data(trainer: pl.Trainer, loader: Loader) -> None:
    """Make the fit that is being set up train on ``loader``."""
    trainer.fit_loop._data_source.instance = loader


def attach_to_trainer(
    trainer: pl.Trainer, module: pl.LightningModule, loader: Loader, datamodule: pl.LightningDataModule | None
) -> None:
    """Attach ``module``, ``loader`` and ``datamodule`` to ``trainer`` as ``fit`` does, without running anything."""
    trainer._data_connector.attach_data(module, loader, datamodule=datamodule)
    trainer.strategy.connect(module)
    trainer.fit_loop._combined_loader = None  # Otherwise it keeps the previous loader's batch count.


def set_progress(trainer: pl.Trainer, epoch: int, step: int) -> None:
    """Set the ``current_epoch`` of a new ``trainer`` to ``epoch``, and its ``global_step`` to ``step``."""
    loop: Any = trainer.fit_loop
    loop.epoch_progress.current.completed = loop.epoch_progress.current.processed = epoch
    loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step


def get_loop_progress(trainer: pl.Trainer) -> dict[str, Any]:
    """Return a copy of the counters of epochs, batches and steps of the running fit."""
    counters = {name: progress.state_dict() for name, progress in _get_progress_trackers(trainer).items()}
    return {**counters, "stepped": trainer.fit_loop.epoch_loop._batches_that_stepped}


def load_loop_progress(trainer: pl.Trainer, counters: Mapping[str, Any]) -> None:
    """Set the ``counters`` from :func:`get_loop_progress`, in the hook in which they were read.

    Unlike a loop's ``load_state_dict``, this does not make Lightning skip any hook.
    """
    for name, progress in _get_progress_trackers(trainer).items():
        progress.load_state_dict(counters[name])
    trainer.fit_loop.epoch_loop._batches_that_stepped = counters["stepped"]


def get_trainer_configuration(trainer: pl.Trainer) -> list[object]:
    """Return the public attributes of ``trainer``, its strategy, its precision plugin and its loops.

    The counters, the callbacks and the other objects that training itself changes are omitted.
    """
    parts = [
        trainer,
        trainer.strategy,
        trainer.precision_plugin,
        trainer.fit_loop,
        trainer.fit_loop.epoch_loop,
    ]
    attributes = [
        {
            name: value
            for name, value in vars(part).items()
            if not re.fullmatch(r"_.*|.*_(progress|loop|optimization)|callbacks|profiler|scaler", name)
        }
        for part in parts
    ]
    return [attributes, trainer.optimizers]


def _get_progress_trackers(trainer: pl.Trainer) -> dict[str, Any]:
    epoch_loop = trainer.fit_loop.epoch_loop
    return {
        "epochs": trainer.fit_loop.epoch_progress,
        "batches": epoch_loop.batch_progress,
        "schedulers": epoch_loop.scheduler_progress,
        "automatic_steps": epoch_loop.automatic_optimization.optim_progress,
        "manual_steps": epoch_loop.manual_optimization.optim_step_progress,
    }


def limit_epoch(trainer: pl.Trainer, batch_count: int) -> None:
    """Make the epochs of the running fit end, and validate, after at most ``batch_count`` batches."""
    trainer.fit_loop.max_batches = trainer.val_check_batch = min(trainer.fit_loop.max_batches, batch_count)


def stop_run(trainer: pl.Trainer) -> NoReturn:
    """End the run of ``trainer`` from inside a hook or step, without reporting an exception."""
    raise import_module(f"{get_namespace(trainer).__name__}.utilities.exceptions")._TunerExitException


def create_optimizers(
    module: pl.LightningModule,
) -> tuple[list[optim.Optimizer], list[LRSchedulerConfig]]:
    """Call ``module.configure_optimizers``, and return its optimizers and scheduler configurations as lists."""
    return _init_optimizers_and_lr_schedulers(module)


def build_strategy_optimizer_attributes(optimizer: optim.Optimizer) -> dict[str, object]:
    """Return the strategy attributes that make ``LightningModule.optimizers()`` return ``optimizer``."""
    return {"_lightning_optimizers": [LightningOptimizer(optimizer)]}


def get_user_attributes(layer: nn.Module) -> dict[str, Any]:
    """Return the attributes of ``layer``, without submodules, weights and other state of Lightning and torch."""
    return {name: value for name, value in vars(layer).items() if name not in _FRAMEWORK_ATTRIBUTES}


def get_module_contents(owner: object) -> dict[str, Any]:
    """Return the submodules, tensors, attributes, hooks and hyperparameters of a module or a data module, by name."""
    state = vars(owner)
    contents = {name: value for name, value in state.items() if name not in _NON_CONTENT_ATTRIBUTES}
    for registry_name in ("_parameters", "_buffers", "_modules"):
        contents.update(state.get(registry_name, {}))
    contents.update({name: tuple(state[name].values()) for name in _HOOK_ATTRIBUTES if state.get(name)})
    contents.update({name: state[name] for name in ("training", "_automatic_optimization") if name in state})
    if hasattr(type(owner), "hparams_initial"):
        contents["hparams"] = owner.hparams  # type: ignore[attr-defined]
    if isinstance(owner, Metric):
        for name in ("update", "compute", "_update_signature", "_computed", "_forward_cache"):
            contents.pop(name, None)
    if _find_cli_partial(owner) is not None:
        del contents["configure_optimizers"]
    return contents


def get_hook_dicts(layer: nn.Module) -> dict[str, Any]:
    """Return the non-empty dicts in which ``layer`` stores its forward and backward hooks, by attribute name."""
    return {name: table for name, table in vars(layer).items() if name.startswith(_HOOK_ATTRIBUTES) and table}


def get_tensor_registries(layer: nn.Module) -> tuple[Any, Any]:
    """Return the mappings in which ``layer`` stores its own parameters and its own buffers."""
    return layer._parameters, layer._buffers


def has_custom_step(optimizer: optim.Optimizer) -> bool:
    """Return whether ``optimizer`` has step hooks or a replaced ``step``. A scheduler's wrapper does not count."""
    step = vars(optimizer).get("step")
    is_replaced = step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step
    return is_replaced or bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def get_gradient_hooks(weight: Any) -> list[tuple[str, Callable[..., Any]]]:
    """Return the gradient hooks of ``weight``, each with the name of the method that registers it."""
    hooks_by_method = {
        "register_hook": weight._backward_hooks,
        "register_post_accumulate_grad_hook": weight._post_accumulate_grad_hooks,
    }
    return [
        (method_name, hook)
        for method_name, hooks in hooks_by_method.items()
        for hook in (hooks or {}).values()
    ]


def skip_graph_check(optimizer: optim.Optimizer) -> None:
    """Disable the CUDA graph check of ``optimizer``, which searches for a driver at every step if there is none."""
    vars(optimizer)["_accelerator_graph_capture_health_check"] = lambda: None


def is_batched(tensor: torch.Tensor) -> bool:
    """Return whether ``tensor`` is a batched tensor of ``vmap``, which wraps one value for each job."""
    return torch._C._functorch.is_batchedtensor(tensor)


def unwrap_batched(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor that the batched ``tensor`` wraps, which includes the job axis."""
    return torch._C._functorch.get_unwrapped(tensor)


def requires_grad(tensor: torch.Tensor) -> bool:
    """Return whether ``tensor`` requires a gradient. A batched tensor's own flag is always False."""
    return (unwrap_batched(tensor) if is_batched(tensor) else tensor).requires_grad


def get_job_stride(tensor: torch.Tensor) -> int:
    """Return the stride of the job axis of the batched ``tensor``."""
    return unwrap_batched(tensor).stride(torch._C._functorch.maybe_get_bdim(tensor))


def is_innermost_transform(batched: torch.Tensor) -> bool:
    """Return whether the ``vmap`` of the tensor ``batched`` is the innermost active function transform."""
    return torch._C._functorch.maybe_get_level(batched) == torch._C._functorch.maybe_current_level()


def expose_job_axis(tensor: torch.Tensor, reference: torch.Tensor, axis: int = 0) -> torch.Tensor:
    """Return an unbatched view of ``tensor`` with the job axis of the ``vmap`` of ``reference`` at ``axis``.

    An unbatched ``tensor`` is expanded along that axis.
    """
    functorch = torch._C._functorch
    return functorch._remove_batch_dim(
        tensor, functorch.maybe_get_level(reference), len(unwrap_batched(reference)), axis
    )


def wrap_batched(tensor: torch.Tensor, reference: torch.Tensor, axis: int = 0) -> torch.Tensor:
    """Wrap ``tensor``, whose jobs lie along ``axis``, for the ``vmap`` of ``reference``.

    This inverts :func:`expose_job_axis`.
    """
    return torch._C._functorch._add_batch_dim(tensor, axis, torch._C._functorch.maybe_get_level(reference))


def get_tensor_version(tensor: torch.Tensor) -> int:
    """Return the version counter of ``tensor``, which counts in-place operations except those through ``.data``."""
    return tensor._version


def construct_instance(cls: type, template: Any, arguments: dict[str, Any]) -> Any:
    """Return ``cls(**arguments)``, through the instantiator of ``template`` if LightningCLI created that.

    LightningCLI saves hyperparameters in their YAML form, and ``_instantiator`` names the function that parses it.
    """
    if "_instantiator" not in template.hparams:
        return cls(**arguments)
    module_name, _, function_name = template.hparams["_instantiator"].rpartition(".")
    cli_arguments = {key: value for key, value in template.hparams.items() if key == "_class_path"}
    instance = getattr(import_module(module_name), function_name)(cls, {**arguments, **cli_arguments})
    instance.hparams.update({key: arguments.get(key, value) for key, value in template.hparams.items()})
    return instance


def get_saved_arguments(owner: Any, parameter_names: list[str]) -> dict[str, Any]:
    """Return the constructor arguments saved in ``owner.hparams``, with layers as they were initially passed.

    ``parameter_names`` are the names of the constructor's parameters.
    """
    hparams, initial_hparams = owner.hparams, getattr(owner, "_hparams_initial", {})
    # save_hyperparameters(config) saves the entries of one argument.
    config_name = getattr(owner, "_hparams_name", None)
    # Lightning identifies that argument with ==, which is truthy for a Metric and any other value.
    if (
        config_name in parameter_names
        and config_name not in hparams
        and not isinstance(getattr(owner, config_name, None), nn.Module)
    ):
        return {config_name: hparams}
    if (
        len(parameter_names) == 1
        and parameter_names[0] not in {*hparams, *vars(owner)}
        and hparams
        and config_name is None
    ):
        return {parameter_names[0]: hparams}
    layers = {key: value for key, value in initial_hparams.items() if isinstance(value, nn.Module)}
    return {key: value for key, value in {**hparams, **layers}.items() if key not in _CLI_KEYS}


def save_arguments(owner: Any, constructed: Any, values: Mapping[str, object]) -> None:
    """Record the plain data in ``values``, a candidate's arguments, in the saved hyperparameters of ``owner``.

    ``constructed`` is the instance that was constructed with ``values``, or None if they were assigned to ``owner``.
    """
    plain_values = {name: value for name, value in values.items() if is_plain_data(value)}
    if constructed is None:
        owner.hparams.update(plain_values)
    elif getattr(owner, "_hparams_name", None) in (None, "kwargs"):
        owner.hparams.update(
            {name: value for name, value in plain_values.items() if name not in owner.hparams}
        )
    if values or constructed is not None:
        initial_hparams = copy.copy(getattr(constructed or owner, "_hparams_initial", AttributeDict()))
        initial_hparams.update({name: value for name, value in plain_values.items() if name in owner.hparams})
        owner._hparams_initial = initial_hparams


def copy_datamodule(datamodule: pl.LightningDataModule) -> pl.LightningDataModule:
    """Return a shallow copy of ``datamodule`` with a separate copy of its hyperparameters."""
    duplicate = copy.copy(datamodule)
    duplicate._hparams = copy.copy(datamodule.hparams)
    return duplicate


def copy_external_settings(module: pl.LightningModule, template: pl.LightningModule) -> None:
    """Copy the settings made outside the constructor from ``template`` to the newly constructed ``module``.

    These are ``example_input_array`` and the optimizer of LightningCLI.
    """
    if module.example_input_array is None:
        module.example_input_array = template.example_input_array
    if (configure := _find_cli_partial(template)) is not None:
        vars(module)["configure_optimizers"] = MethodType(configure, module)
        rebind_cli_optimizer(module)


def _find_cli_partial(module: object) -> partial[Any] | None:
    """Return the partial that LightningCLI installed as ``module.configure_optimizers``, or None."""
    configure = getattr(vars(module).get("configure_optimizers"), "__func__", None)
    return configure if isinstance(configure, partial) and "optimizer" in configure.keywords else None


def rebind_cli_optimizer(module: pl.LightningModule, **arguments: float) -> bool:
    """Recreate LightningCLI's optimizer and scheduler for the parameters of ``module``.

    ``arguments``, such as ``lr``, override the optimizer's options. Return whether ``module`` has such an optimizer.
    """
    if (configure := _find_cli_partial(module)) is None:
        return False
    old_optimizer: optim.Optimizer = configure.keywords["optimizer"]
    accepted_parameters = get_parameters(type(old_optimizer))
    new_optimizer = type(old_optimizer)(
        module.parameters(),
        **{name: value for name, value in old_optimizer.defaults.items() if name in accepted_parameters},
    )
    if configure.keywords.get("lr_scheduler") is not None:
        # Mark the optimizer as scheduled, or the copied scheduler warns.
        optim.lr_scheduler.StepLR(new_optimizer, 1)
    new_optimizer.param_groups[0].update(
        {key: value for key, value in old_optimizer.param_groups[0].items() if key != "params"}
    )
    keywords = copy.deepcopy(configure.keywords, {id(old_optimizer): new_optimizer})
    group, scheduler = new_optimizer.param_groups[0], keywords["lr_scheduler"]
    if "lr" in arguments and hasattr(scheduler, "base_lrs") and "max_lr" not in group:
        lr_fraction, scheduler.base_lrs = group["lr"] / group["initial_lr"], [arguments["lr"]]
        arguments = {**arguments, "lr": arguments["lr"] * lr_fraction, "initial_lr": arguments["lr"]}
    group.update({name: value for name, value in arguments.items() if name != "lr" or "max_lr" not in group})
    rebound = copy.copy(configure)
    rebound.__setstate__((configure.func, configure.args, keywords, vars(configure)))  # type: ignore[attr-defined]
    vars(module)["configure_optimizers"] = MethodType(rebound, module)
    return True


def detach_callback(callback: Callback) -> Callback:
    """Return a shallow copy of ``callback`` without its logging methods, or Lightning's state from an earlier fit."""
    callback = copy.copy(callback)
    state = vars(callback)
    for method_name in ("log", "log_dict"):
        state.pop(method_name, None)
    if any(base.__name__ == "EarlyStopping" for base in type(callback).__mro__) and "wait_count" in state:
        worst_score = torch.tensor(torch.inf if state["mode"] == "min" else -torch.inf)
        state.update(wait_count=0, verbose=False, best_score=worst_score)
    if "_internal_optimizer_metadata" in state:
        state.update(_internal_optimizer_metadata={}, _restarting=False)
    return callback


def reset_checkpoint(checkpoint: Any, keeps_class: bool) -> Callback:
    """Return a ``ModelCheckpoint`` with the settings of ``checkpoint``, but no directory and no saved files.

    Unless ``keeps_class``, it is of Lightning's own class.
    """
    base = next(base for base in reversed(type(checkpoint).__mro__) if base.__name__ == "ModelCheckpoint")
    duplicate = detach_callback(checkpoint) if keeps_class else object.__new__(base)
    vars(duplicate).update({name: vars(checkpoint).get(name, value) for name, value in vars(base()).items()})
    unused = vars(base(mode=checkpoint.mode))
    vars(duplicate).update(
        {name: value for name, value in unused.items() if re.search("path|best|_last_|current_score", name)}
    )
    return duplicate


def set_callbacks(trainer: pl.Trainer, callbacks: list[Callback]) -> None:
    """Give the running ``trainer`` a new list of ``callbacks``, ordered and bound to its module as in ``fit``."""
    vars(trainer)["callbacks"] = trainer._callback_connector._reorder_callbacks(callbacks)
    trainer._callback_connector._attach_model_logging_functions()


def uncompile_module(module: pl.LightningModule) -> None:
    """Undo ``torch.compile`` on ``module``, a deep copy whose compiled methods are still bound to the original."""
    for name in _list_compiled_methods(module):
        del vars(module)[name]
    module._compiler_ctx = None


def clear_device_mesh(module: pl.LightningModule) -> None:
    """Set the ``device_mesh`` of ``module`` to None, as in a fit on one device."""
    module._device_mesh = None


def list_cached_results(metric: Metric) -> list[Any]:
    """Return the leaves of the last results that ``metric`` has cached, which :func:`get_module_contents` omits."""
    return tree_leaves([metric._forward_cache, metric._computed])


def clear_metric_cache(module: pl.LightningModule) -> None:
    """Clear Lightning's cache of the metrics of ``module``, which in a copy is keyed by the original's object ids."""
    module._metric_attributes = None


def replace_module(module: Any, replacement: pl.LightningModule) -> None:
    """Give ``module`` the class and state of ``replacement`` in place. It keeps its Trainer and stays compiled."""
    trainer, compiler_context, method_names = (
        module._trainer,
        module._compiler_ctx,
        _list_compiled_methods(module),
    )
    replacement._device, replacement._device_mesh = module._device, module._device_mesh
    # Share one ``__dict__``, so that methods bound to ``replacement`` keep working.
    object.__setattr__(module, "__dict__", vars(replacement))
    module.__class__, module.trainer, module._compiler_ctx = type(replacement), trainer, compiler_context
    for name in method_names:
        compiler_context[f"original_{name}"] = getattr(module, name)
        setattr(module, name, compiler_context["dynamo_ctx"](getattr(module, name)))


def _list_compiled_methods(module: pl.LightningModule) -> list[str]:
    """Return the names of the methods of ``module`` that ``torch.compile`` has replaced."""
    return [
        key.removeprefix("original_") for key in module._compiler_ctx or () if key.startswith("original_")
    ]


def read_resumed_callback_state(trainer: pl.Trainer, state_key: str) -> dict[str, Any] | None:
    """Return the callback state under ``state_key`` in the checkpoint that this run will restore, or None.

    Call this in ``setup``. It reads the path from the ``Trainer._run`` frame, since ``trainer.ckpt_path`` is set only
    later, when the weights must already have the right shapes.
    """
    run_locals = next((frame.f_locals for frame in _walk_call_stack() if frame.f_code.co_name == "_run"), {})
    if "ckpt_path" not in run_locals:
        # The path is unavailable, which matters only if the run loads a checkpoint.
        vars(trainer.strategy)["load_checkpoint"] = _raise_resume_error
        return None
    if not run_locals["ckpt_path"]:
        return None
    return (
        _read_checkpoint(trainer, run_locals["ckpt_path"], run_locals["weights_only"])
        .get("callbacks", {})
        .get(state_key)
    )


def _read_checkpoint(trainer: pl.Trainer, path: str, weights_only: bool | None) -> dict[str, Any]:
    """Return the checkpoint at ``path``, without loading any weights into the module."""
    strategy, strategies = trainer.strategy, get_namespace(trainer).strategies
    if not isinstance(strategy, strategies.FSDPStrategy | strategies.ModelParallelStrategy):
        return strategy.load_checkpoint(path, weights_only=weights_only)
    # These strategies would also load the weights, into a module that is not sharded yet.
    file = Path(strategy.broadcast(path))
    file = file / _METADATA_FILENAME if file.is_dir() else file
    return torch.load(file, "cpu", weights_only=weights_only, mmap=True)


def _raise_resume_error(*_: object, **__: object) -> NoReturn:
    """Replace ``Strategy.load_checkpoint``: raise, as the checkpoint's path was unavailable in ``setup``."""
    raise SelectionError(
        f"ModelSelection cannot see the checkpoint in time under Lightning {pl.__version__}, so it cannot "
        "restore the winner. Upgrade lightning_bounds, or use Lightning 2.6 to load this checkpoint."
    )


def call_in_main_process(trainer: pl.Trainer, callback: Callback, method: str, argument: Any) -> None:
    """From a spawned fit, schedule ``callback.method(trainer, argument)`` on the objects of the main process.

    No hook runs in that process, so the call is sent with the launcher's results. It runs when they are unpickled,
    before the trained weights are loaded. ``argument`` must be JSON-serializable.
    """
    launcher: Any = trainer.strategy.launcher
    get_extra_results = launcher.get_extra_results

    def collect_with_call(trainer: pl.Trainer) -> dict[str, Any]:
        """Return the launcher's extra results plus the call, and write ``argument`` to a temporary file."""
        # Use a file: the launcher reads its pipe only after this process exits, so a full pipe would deadlock.
        with tempfile.NamedTemporaryFile("w", suffix=".json", delete=False) as file:
            json.dump(argument, file)
        return {
            **get_extra_results(trainer),
            callback.state_key: _MainProcessCall(callback.state_key, method, file.name),
        }

    launcher.get_extra_results = collect_with_call


class _MainProcessCall:
    """An object that calls :func:`_run_main_process_call` with its arguments when it is unpickled."""

    def __init__(self, *arguments: str) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a call of :func:`_run_main_process_call`, which runs on unpickling."""
        return _run_main_process_call, self._arguments


def _run_main_process_call(state_key: str, method: str, path: str) -> None:
    """Call ``method`` of the callback ``state_key`` with the JSON value in the file ``path``, and delete the file.

    The Trainer and the data module are taken from the locals of the calling frames.
    """
    argument = json.loads(Path(path).read_text())
    Path(path).unlink()
    frame_locals = [value for frame in _walk_call_stack() for value in frame.f_locals.values()]
    trainer = next(value for value in frame_locals if isinstance(value, get_namespace(value).Trainer))
    # Only the child process has attached the data module that was passed to the Trainer's method.
    datamodules = (
        value for value in frame_locals if isinstance(value, get_namespace(trainer).LightningDataModule)
    )
    vars(trainer)["datamodule"] = next(datamodules, None)
    callback = next(callback for callback in get_callbacks(trainer) if callback.state_key == state_key)
    getattr(callback, method)(trainer, argument)


def _walk_call_stack() -> Iterator[FrameType]:
    """Return the frames of the current call stack, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
