"""``Trainer.validate`` on a fold, so that scores are computed inside the validation hooks of the user's code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_bounds._randomness import derive_seed
from lightning_bounds._signatures import is_overridden
from lightning_bounds.data._batches import Batch, Loader
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import Callback, get_callbacks
from lightning_bounds.tuning.candidates._cloning import clone_module, disable_metric_sync
from lightning_bounds.tuning.folds._fold_data import FoldData
from lightning_bounds.tuning.folds._fold_trainer import FoldTrainer

#: The hooks that ``Trainer.validate`` calls before its first step.
START_HOOKS = (
    "on_validation_model_zero_grad",
    "on_validation_model_eval",
    "on_validation_start",
    "on_validation_epoch_start",
)
BATCH_HOOKS = ("on_validation_batch_start", "on_validation_batch_end")


class _EarlierMetricsCallback(Callback):
    """Callback that gives validation hooks the ``metrics`` of the fit, which they see in the user's own validation."""

    def __init__(self, metrics: Mapping[str, Tensor]) -> None:
        self._metrics = metrics

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        trainer.callback_metrics.update(self._metrics)


@dataclass(frozen=True)
class ScoringContext:
    """The fold to score on, its data, and the Trainer to which the scored modules are attached."""

    data: FoldData
    fold: int
    trainer: pl.Trainer
    fold_trainer: FoldTrainer

    @property
    def seed(self) -> int:
        """The seed for scoring on this fold, which is the same for all candidates."""
        return derive_seed(self.data.seed, "scoring", self.fold)

    def has_hooks(self, module: pl.LightningModule, *hooks: str) -> bool:
        """Return whether ``module`` can be validated, and it or a callback of the user's overrides one of ``hooks``."""
        timer_class = self.fold_trainer.namespace.callbacks.Timer
        callbacks = [
            callback
            for callback in get_callbacks(self.trainer)
            if not isinstance(callback, (Callback, timer_class))
        ]
        return is_overridden(module, "validation_step") and any(
            is_overridden(owner, hook) for owner in (module, *callbacks) for hook in hooks
        )

    def isolate_module(self, module: pl.LightningModule) -> "ScoringContext":
        """Return a context in whose Trainer ``module`` can be validated.

        That is this context, unless ``module`` is shared by the jobs of a stack. Then it is copied to a new Trainer.
        """
        if module is self.trainer.lightning_module:
            return self
        trainer = self.fold_trainer.attach_module(clone_module(module), self.data)
        compat.set_progress(trainer, module.current_epoch, module.global_step)
        return replace(self, trainer=trainer)

    def validate(
        self, loader: Loader, before_step: Callable[[Batch, int], None] = lambda batch, loader_index: None
    ) -> Mapping[str, Tensor]:
        """Validate the Trainer's module on ``loader``, and return the logged metrics.

        ``before_step`` gets each batch as ``validation_step`` does, with the index of its loader. The module's setup,
        teardown and ``on_validation_end`` hooks, and its metrics' synchronization, are disabled permanently.
        """
        trainer, module, fold_trainer = self.trainer, self.trainer.lightning_module, self.fold_trainer
        # on_validation_end cannot log metrics, and modules use it to save samples and figures.
        fold_trainer.disable_hooks(
            module, "prepare_data", "setup", "configure_model", "teardown", "on_validation_end"
        )
        disable_metric_sync(module)
        strategy: Any = trainer.strategy

        def run_step(batch: Batch, *indices: int) -> object:
            before_step(batch, indices[1] if len(indices) > 1 else 0)
            return type(strategy).validation_step(strategy, batch, *indices)

        strategy.validation_step, trainer.limit_val_batches = run_step, 1.0
        trainer.state.stage = None  # Otherwise callback_metrics looks for a running loop.
        earlier_metrics = dict(trainer.callback_metrics)
        get_callbacks(trainer).insert(0, _EarlierMetricsCallback(earlier_metrics))
        loaders = self.data.rows.repeat_validation_loader(loader)
        if (datamodule := fold_trainer.create_datamodule(self.data, self.data.rows.loader, loaders)) is None:
            trainer.validate(module, loaders, verbose=False)
        else:
            trainer.validate(module, datamodule=datamodule, verbose=False)
        metrics = trainer.callback_metrics
        return {key: value for key, value in metrics.items() if value is not earlier_metrics.get(key)}

    def call_in_validation[T](
        self, module: pl.LightningModule, function: Callable[[pl.LightningModule, "ScoringContext"], T]
    ) -> T:
        """Return ``function(module, context)``, called in place of the first step if validation has start hooks.

        Those may replace the weights, as for a moving average. The validation is then abandoned, so this is possible
        once for each module.
        """
        if not self.has_hooks(module, *START_HOOKS):
            return function(module, self)
        context, results = self.isolate_module(module), []

        def call_function(batch: Batch, loader_index: int) -> None:
            results.append(function(context.trainer.lightning_module, context))
            compat.stop_run(context.trainer)

        context.validate(self.data.truncate_fold(self.fold).create_scoring_loader(0), call_function)
        return results[0]
