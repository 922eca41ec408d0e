"""Checks, before any training, that a module uses only the parts of Lightning and torch that a stack supports."""

from collections.abc import Sequence

import lightning.pytorch as pl
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_bounds._signatures import is_overridden
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import Callback
from lightning_bounds.tuning._experiment import EPOCH_END_HOOKS
from lightning_bounds.tuning.executors.vectorized._fallback import FallbackError, FallbackReason
from lightning_bounds.tuning.executors.vectorized._joint_optimizer import (
    JOINT_OPTIMIZER_TYPES,
    PER_JOB_OPTIONS,
)
from lightning_bounds.tuning.folds._fold_data import FoldData
from lightning_bounds.tuning.folds._fold_trainer import TRANSFER_HOOKS, FoldTrainer
from lightning_bounds.tuning.introspection._descriptions import get_named_tensors
from lightning_bounds.tuning.introspection._object_graph import SHARED_DATA_TYPES, walk_object_graph
from lightning_bounds.tuning.introspection._snapshot import Snapshot

_UNSUPPORTED_HOOKS = (
    *(
        name
        for name in vars(pl.core.hooks.ModelHooks)
        if name.startswith("on_") and not name.startswith(("on_test", "on_predict", *EPOCH_END_HOOKS))
    ),
    *("backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step", "teardown"),
    *("configure_gradient_clipping", "clip_gradients", *TRANSFER_HOOKS),
)


def find_epoch_end_hooks(module: pl.LightningModule, validates: bool) -> set[str]:
    """Return the epoch-end hooks that ``module`` overrides. That of the validation counts only if ``validates``."""
    hooks = EPOCH_END_HOOKS if validates else EPOCH_END_HOOKS[:1]
    return {hook for hook in hooks if is_overridden(module, hook)}


def require_supported_trainer(fold_trainer: FoldTrainer, callbacks: Sequence[Callback]) -> None:
    """Decline the stack if it does not support a Trainer setting or one of a job's ``callbacks``."""
    settings = fold_trainer.settings
    for callback in callbacks:
        if type(callback) is not fold_trainer.namespace.callbacks.EarlyStopping:
            raise FallbackError(FallbackReason.CALLBACK, type(callback).__name__)
    interval = settings["val_check_interval"]
    if callbacks and (settings["min_steps"] or not (isinstance(interval, float) and interval == 1)):
        raise FallbackError(FallbackReason.MID_EPOCH)
    if settings.get("max_time"):
        raise FallbackError(FallbackReason.TIME_LIMIT)
    if settings["precision"] in (16, "16", "16-mixed"):
        raise FallbackError(FallbackReason.GRADIENT_SCALING)
    if "16-true" in str(settings["precision"]):  # Rounding decides whether an update changes a weight at all.
        raise FallbackError(FallbackReason.OPTIMIZER, "updates 16-bit weights")


def require_supported_module(module: pl.LightningModule, data: FoldData) -> None:
    """Decline the stack if it does not support a hook, layer or weight of ``module``, or a hook of its ``data``."""
    hooks = [hook for hook in _UNSUPPORTED_HOOKS if is_overridden(module, hook)]
    if data.datamodule is not None:
        hooks += [hook for hook in TRANSFER_HOOKS if is_overridden(data.datamodule, hook)]
    if hooks:
        raise FallbackError(FallbackReason.HOOK, hooks[0])
    if not module.automatic_optimization:
        raise FallbackError(FallbackReason.MANUAL_OPTIMIZATION)
    if data.rows.is_collated_by(module):  # A stack collates each batch once for all the jobs of a fold.
        raise FallbackError(FallbackReason.PER_JOB_STATE, "the module in its collate function")
    if any(map(compat.get_gradient_hooks, module.parameters())):
        raise FallbackError(FallbackReason.GRADIENT_HOOK)
    for layer in module.modules():
        if type(layer).train is not nn.Module.train:
            raise FallbackError(FallbackReason.LAYER, f"a {type(layer).__name__} that overrides train()")
    # Stacking moves the weights, so a view of one would become stale.
    weights = [tensor for tensor in get_named_tensors(module).values() if tensor.numel()]
    tensors = {
        value for _, value, _ in walk_object_graph(module, SHARED_DATA_TYPES) if isinstance(value, Tensor)
    }
    addresses = {tensor.untyped_storage().data_ptr() for tensor in weights}
    if sum(tensor.untyped_storage().data_ptr() in addresses for tensor in {*weights, *tensors}) > len(
        addresses
    ):
        raise FallbackError(FallbackReason.SHARED_MEMORY)


def require_supported_optimizer(
    optimizers: Sequence[Optimizer], scheduler_configs: Sequence[LRSchedulerConfig]
) -> None:
    """Decline the stack unless a ``JointOptimizer`` can reproduce the steps of ``optimizers`` and their schedulers."""
    if len(optimizers) != 1:
        raise FallbackError(FallbackReason.OPTIMIZER, "is missing")
    (optimizer,) = optimizers
    if type(optimizer) not in JOINT_OPTIMIZER_TYPES:
        raise FallbackError(
            FallbackReason.OPTIMIZER, f"is of the unsupported class {type(optimizer).__name__}"
        )
    if compat.has_custom_step(optimizer):
        raise FallbackError(FallbackReason.OPTIMIZER, "has a hook, or a step of its own")
    for group in optimizer.param_groups:
        if group.get("maximize") or not all(isinstance(group[name], int | float) for name in PER_JOB_OPTIONS):
            raise FallbackError(FallbackReason.OPTIMIZER, "has maximize=True, or a tensor as an option")
    for config in scheduler_configs:  # Only a scheduler's changes to the optimizer reach the stack.
        if any(isinstance(value, nn.Module) for value in Snapshot([config.scheduler], (Optimizer,)).objects):
            raise FallbackError(FallbackReason.OPTIMIZER, "has a scheduler that holds a layer")
