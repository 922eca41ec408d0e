"""The counts that determine a validation's fraction of delta: planned validations and plateau scheduler steps.

An incorrect estimate of the plan makes a bound looser, but never invalid.
"""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import lightning.pytorch as pl
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_bounds.data._batches import Loader
from lightning_bounds.data._loaders import try_get_length
from lightning_bounds.integration._monitors import find_plateau_scheduler
from lightning_bounds.theory.budget import plateau_charge

DEFAULT_PLANNED_VALIDATIONS = 100


@dataclass
class PlateauCounter:
    """Counts the steps of `ReduceLROnPlateau` schedulers, and the `cuts` among them that reduced the learning rate.

    It is updated before each training batch and each validation, so it observes every step. The field names are stored
    keys.
    """

    planned_steps: int = 0
    steps: int = 0
    cuts: int = 0
    #: Steps that were not observed individually, as before the callback was added. Each may have been a cut.
    unseen: int = 0
    snapshots: list[dict[str, Any]] = field(default_factory=list)

    def update_counts(self, trainer: pl.Trainer) -> None:
        """Add the steps and cuts that the Trainer's plateau schedulers have made since the previous call."""
        schedulers = filter(None, map(find_plateau_scheduler, trainer.lr_scheduler_configs))
        snapshots = [_snapshot_scheduler(scheduler) for scheduler in schedulers]
        for index, current in enumerate(snapshots):
            previous = self.snapshots[index] if index < len(self.snapshots) else None
            new_step_count = current["steps"] - (
                previous["steps"] if previous and previous["steps"] <= current["steps"] else 0
            )
            if previous and new_step_count == 1:
                self.steps += 1
                # A changed learning rate is not sufficient, since another scheduler could have changed it.
                self.cuts += (
                    previous["is_due"]
                    and current["best"] == previous["best"]
                    and current["rates"] != previous["rates"]
                )
            else:
                self.unseen += new_step_count
        self.snapshots = snapshots or self.snapshots

    def compute_delta_factor(self) -> float:
        """Return the factor, at most 1, by which the schedulers reduce a validation's fraction of delta."""
        if not self.snapshots:
            return 0.5**self.unseen
        return float(Fraction(1, plateau_charge(self.steps, self.cuts, self.planned_steps) << self.unseen))


def _snapshot_scheduler(scheduler: ReduceLROnPlateau) -> dict[str, Any]:
    """Return the scheduler state from which a later cut can be detected, as JSON-serializable values."""
    return {
        "steps": scheduler.last_epoch,
        "best": repr(float(scheduler.best)),  # initially infinite, which JSON cannot represent
        "is_due": not scheduler.in_cooldown and scheduler.num_bad_epochs >= scheduler.patience,
        "rates": [float(group["lr"]) for group in scheduler.optimizer.param_groups],
    }


def count_planned_validations(trainer: pl.Trainer) -> int:
    """Return the number of validations in the Trainer's plan, or `DEFAULT_PLANNED_VALIDATIONS` if it is unknown."""
    batch_interval, epoch_interval, batches_per_epoch = (
        trainer.val_check_batch,
        trainer.check_val_every_n_epoch,
        trainer.num_training_batches,
    )
    epochs = _count_planned_epochs(trainer)
    if batch_interval is None:  # val_check_interval is a duration
        return DEFAULT_PLANNED_VALIDATIONS
    if math.isinf(batch_interval):
        count = epochs / (epoch_interval or 1)
    elif epoch_interval is None:
        count = _count_planned_batches(trainer) / batch_interval
    elif math.isinf(batches_per_epoch):
        count = _count_planned_batches(trainer) / batch_interval / epoch_interval
    else:
        count = epochs / epoch_interval * (batches_per_epoch // batch_interval)
    return max(1, math.floor(count + 1e-9)) if math.isfinite(count) else DEFAULT_PLANNED_VALIDATIONS


def count_planned_plateau_steps(trainer: pl.Trainer, validation_count: int) -> int:
    """Return the planned number of steps of all plateau schedulers, with `validation_count` each if it is unbounded."""
    total = 0
    for config in filter(find_plateau_scheduler, trainer.lr_scheduler_configs):
        interval_count = (
            _count_planned_epochs(trainer) if config.interval == "epoch" else _count_planned_batches(trainer)
        )
        total += (
            int(interval_count // config.frequency) if math.isfinite(interval_count) else validation_count
        )
    return total


def count_samples_between_validations(trainer: pl.Trainer, loader: Loader, row_count: int) -> float:
    """Return the number of samples trained on between validations, over all ranks, or 0 if it is unknown."""
    batch_interval, batches_per_epoch, epoch_interval = (
        trainer.val_check_batch,
        trainer.num_training_batches,
        trainer.check_val_every_n_epoch or 1,
    )
    if batch_interval is None or math.isinf(batch_interval):
        return row_count
    if not row_count or math.isinf(batches_per_epoch):
        return batch_interval * (getattr(loader, "batch_size", None) or 0) * trainer.world_size
    return (
        row_count
        * batch_interval
        / (try_get_length(loader) or batches_per_epoch)
        * (epoch_interval if batch_interval == batches_per_epoch else 1)
    )


def _count_planned_epochs(trainer: pl.Trainer) -> float:
    """Return the number of epochs that `max_epochs` and `max_steps` allow, which may be fractional or infinite."""
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
    if trainer.max_steps == -1 or math.isinf(trainer.num_training_batches):
        return epochs
    return min(
        epochs, trainer.max_steps / math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    )


def _count_planned_batches(trainer: pl.Trainer) -> float:
    """Return the number of training batches that `max_epochs` and `max_steps` allow, which may be infinite."""
    batches_at_max_steps = (
        math.inf if trainer.max_steps == -1 else trainer.max_steps * trainer.accumulate_grad_batches
    )
    return min(batches_at_max_steps, _count_planned_epochs(trainer) * trainer.num_training_batches)
