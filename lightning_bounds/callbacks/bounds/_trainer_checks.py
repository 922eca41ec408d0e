"""Checks of the Trainer, the module and the monitors, which the bounds callback makes before training."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import lightning.pytorch as pl

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._metric_names import is_maximized
from lightning_bounds._signatures import is_overridden
from lightning_bounds.bounds._start_hooks import START_EVENTS
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._monitors import find_plateau_scheduler, is_bounds_key
from lightning_bounds.integration._namespaces import get_callbacks, get_namespace
from lightning_bounds.scoring._eval_mode import check_batch_norm_statistics

_FRAMEWORK_PREFIXES = ("lightning.", "pytorch_lightning.", "lightning_bounds.")


def check_trainer(trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
    """Raise `LightningBoundsError` for an unsupported strategy, or a fit without a validation step or data."""
    lightning = get_namespace(trainer)
    strategies, strategy = lightning.strategies, trainer.strategy
    supported = (strategies.SingleDeviceStrategy, strategies.DDPStrategy, strategies.ModelParallelStrategy)
    unsupported = (strategies.DeepSpeedStrategy, strategies.SingleDeviceXLAStrategy, strategies.XLAStrategy)
    if not isinstance(strategy, supported) or isinstance(strategy, unsupported):
        raise LightningBoundsError(
            f"GeneralizationBounds does not support {type(strategy).__name__}. Use one device, DDP, or FSDP2 through "
            "ModelParallelStrategy, or call lightning_bounds.evaluate on the trained model."
        )
    if (
        isinstance(strategy, strategies.ModelParallelStrategy)
        and strategy.device_mesh["tensor_parallel"].size() > 1
    ):
        raise LightningBoundsError(
            "GeneralizationBounds supports FSDP2 but not tensor parallelism. Pass tensor_parallel_size=1 to the "
            "strategy, or call lightning_bounds.evaluate on the trained model."
        )
    if stage != "fit":
        return
    if not is_overridden(module, "validation_step"):
        raise LightningBoundsError(
            f"GeneralizationBounds works during validation, but {type(module).__name__} has no validation_step, "
            "so Lightning would never validate. Define validation_step, which may be empty."
        )
    if not compat.has_validation_data(trainer) and not vars(trainer)["overfit_batches"]:
        raise LightningBoundsError(
            "GeneralizationBounds needs validation data: the training data alone gives no valid bound. "
            "Pass a validation loader to fit, or define val_dataloader()."
        )
    if trainer.limit_val_batches == 0:
        lightning.utilities.rank_zero_warn(
            "limit_val_batches=0 turns validation off, so no bounds are logged."
        )


def is_sharded(trainer: pl.Trainer) -> bool:
    """Return whether the Trainer shards the weights, which means that it uses `ModelParallelStrategy`."""
    return isinstance(trainer.strategy, get_namespace(trainer).strategies.ModelParallelStrategy)


def check_model(trainer: pl.Trainer, module: pl.LightningModule) -> None:
    """Raise `LightningBoundsError` if normalization uses batch statistics, or running statistics that differ by rank.

    Call it after the module is configured and wrapped by the strategy.
    """
    check_batch_norm_statistics(module)
    has_unsynced_statistics = any(
        hasattr(layer, "running_mean") and "Sync" not in type(layer).__name__ for layer in module.modules()
    )
    broadcasts_buffers = getattr(trainer.model, "broadcast_buffers", not is_sharded(trainer))
    if has_unsynced_statistics and trainer.world_size > 1 and not broadcasts_buffers:
        raise LightningBoundsError(
            "With broadcast_buffers=False, or under FSDP2, each rank validates a model with its own normalisation "
            "statistics, so a bound would not describe the saved one. Use sync_batchnorm=True."
        )


def check_monitors(
    trainer: pl.Trainer,
    prefixes: Collection[str],
    logged_keys: Collection[str],
    score_modes: Mapping[str, str],
    ignore_loader_suffix: bool,
) -> None:
    """Raise `LightningBoundsError` if a monitored bound is not logged, has the wrong `mode`, or would be stale.

    `score_modes` maps the logged key of each bound on a `score=` to its mode.
    `ignore_loader_suffix` is for the check in `setup`, when neither the loaders nor the schedulers are known.
    """
    callbacks = get_namespace(trainer).callbacks
    monitors: list[tuple[str | None, Any]] = [
        (callback.monitor, callback)
        for callback in get_callbacks(trainer)
        if isinstance(callback, callbacks.ModelCheckpoint | callbacks.EarlyStopping)
    ]
    # In setup, the schedulers are still those of an earlier fit.
    monitors += [
        (config.monitor, find_plateau_scheduler(config))
        for config in trainer.lr_scheduler_configs
        if not ignore_loader_suffix
    ]
    for key, monitor in monitors:
        if key is None or monitor is None:
            continue
        key_without_loader = re.sub(r"_loader\d+$", "", key)
        if not is_bounds_key(key, prefixes) and key_without_loader not in score_modes:
            continue
        class_name = type(monitor).__name__
        if (key_without_loader if ignore_loader_suffix else key) not in logged_keys:
            raise LightningBoundsError(
                f"{class_name} monitors {key!r}, which will not be logged. The keys are {', '.join(logged_keys)}. "
                "risk_bound needs a finite loss_range, which a regression loss lacks, a metric must be named in "
                "metrics=, and the local keys need training data."
            )
        expected_mode = score_modes.get(key_without_loader, "max" if is_maximized(key) else "min")
        if monitor.mode != expected_mode:
            raise LightningBoundsError(
                f"{class_name} {monitor.mode}imises {key!r}, which would prefer the worst model. "
                f"Use mode={expected_mode!r}."
            )
        if isinstance(monitor, callbacks.ModelCheckpoint):
            _align_checkpoint_with_validation(trainer, monitor)


def reject_unbounded_monitors(
    trainer: pl.Trainer, infinite_keys: Collection[str], reasons: Iterable[str]
) -> None:
    """Raise `LightningBoundsError` if a callback monitors one of `infinite_keys`.

    Such a bound is infinite at every validation, so the first checkpoint would remain the best.
    """
    for callback in get_callbacks(trainer):
        if (key := getattr(callback, "monitor", None)) in infinite_keys:
            raise LightningBoundsError(
                " ".join(
                    [
                        f"{type(callback).__name__} cannot monitor {key!r}, which is infinite.",
                        *reasons,
                        "Hold out more samples, or monitor a lower quantile.",
                    ]
                )
            )


def _align_checkpoint_with_validation(trainer: pl.Trainer, checkpoint: pl.callbacks.ModelCheckpoint) -> None:
    """Make `checkpoint` save at the end of validation, unless it is explicitly configured otherwise.

    Raises:
        LightningBoundsError: If its settings or a `ModelPruning` would make it save weights other than the validated
            ones.
    """
    saves_at_epoch_end = compat.get_save_on_train_epoch_end(checkpoint)
    validates_every_epoch_end = (
        compat.get_validation_interval(trainer) == 1
        and trainer.check_val_every_n_epoch == 1
        and trainer.max_steps == -1
    )
    if compat.saves_between_validations(checkpoint) or (saves_at_epoch_end and not validates_every_epoch_end):
        raise LightningBoundsError(
            f"ModelCheckpoint would rank weights by the {checkpoint.monitor!r} of an earlier step. Remove its "
            "every_n_train_steps, train_time_interval and save_on_train_epoch_end, and set the Trainer's "
            "val_check_interval; or save those checkpoints with a second ModelCheckpoint that has no monitor."
        )
    pruning_callbacks = [
        callback
        for callback in get_callbacks(trainer)
        if isinstance(callback, get_namespace(trainer).callbacks.ModelPruning)
    ]
    if any(saves_at_epoch_end or not compat.prunes_at_epoch_end(callback) for callback in pruning_callbacks):
        raise LightningBoundsError(
            f"ModelPruning would change the weights after {checkpoint.monitor!r} is computed and before they are "
            "saved. Leave prune_on_train_epoch_end and save_on_train_epoch_end at their defaults."
        )
    if saves_at_epoch_end is None:
        # By the end of the epoch, max_steps, pruning or averaging may have changed the validated weights.
        compat.set_save_on_validation_end(checkpoint)


def list_user_callbacks(trainer: pl.Trainer, events: tuple[str, ...] = START_EVENTS) -> list[object]:
    """Return the callbacks with a hook from outside Lightning for one of `events`, by default those before a step."""
    callbacks = get_namespace(trainer).callbacks
    hook_names = [f"on_{loop}_{event}" for loop in ("validation", "test") for event in events]
    return [
        callback
        for callback in get_callbacks(trainer)
        if not isinstance(callback, callbacks.ProgressBar)
        and any(
            not (getattr(hook, "__module__", None) or "").startswith(_FRAMEWORK_PREFIXES)
            for name in hook_names
            if (hook := getattr(callback, name, None))
        )
    ]
