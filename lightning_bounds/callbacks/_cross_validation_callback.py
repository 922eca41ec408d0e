"""The CrossValidation callback."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
import numpy as np
from torch.nn.parameter import is_lazy

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._process_state import hold_search_lock
from lightning_bounds._randomness import get_cpu_rng_state, isolate_rng
from lightning_bounds._signatures import is_overridden
from lightning_bounds.callbacks.bounds._trainer_checks import is_sharded
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._dashboards import log_to_dashboards
from lightning_bounds.integration._namespaces import Callback, get_callbacks
from lightning_bounds.scoring._losses import LossOptions
from lightning_bounds.scoring._steps import override_attributes
from lightning_bounds.selection import Candidates, SelectionResult
from lightning_bounds.tuning._coordinator import run_search
from lightning_bounds.tuning._cross_validation_result import CrossValidationResult
from lightning_bounds.tuning._experiment import create_experiment
from lightning_bounds.tuning._options import SearchOptions
from lightning_bounds.tuning._parallel import open_ranks
from lightning_bounds.tuning._search_checks import check_callback_order
from lightning_bounds.tuning.candidates._cloning import clone_module
from lightning_bounds.tuning.folds._fold_scoring import MeanLossScoring
from lightning_bounds.tuning.folds._metrics_scoring import AllMetricsScoring
from lightning_bounds.tuning.introspection._descriptions import compute_digest
from lightning_bounds.tuning.winner._module_fits import ModuleFits

# The fingerprint of the training rows and the digest of the final weights, for each fit of this process.
_trained_weights: set[tuple[str | None, str]] = set()


class CrossValidation(Callback):
    """Cross-validate the module on the training data, before the current fit trains it on all rows.

    Each fold trains a copy of the module, and validates it on the fold's held-out rows. The validation set is never
    read, and the fit that follows is the same as without this callback.

    Args:
        cv: A number of shuffled folds, a hold-out fraction, a scikit-learn splitter, or a list of
            ``(training rows, validation rows)`` of the training dataset.
        refit: Whether the fit goes on to train the module. With False, it ends after the folds.
        groups: A group label for each training row. No group is on both sides of a split.
        natural_repeats: Whether equal rows are not duplicates, because new data will repeat them as often.
        train_data: The training dataset without augmentation, in the same row order, on which folds are validated.
        fold_trainer: Trainer arguments for the folds, which override inherited ones. ``"callbacks"`` adds callbacks.
        exclude_callbacks: The Trainer's callbacks that folds do not run, as instances, classes or class names.
        stacked: True trains the folds as one vectorized stack, and False in one Trainer each. By default they are
            stacked if that gives the same scores faster.
        n_jobs: The number of joblib workers.
        journal: A directory that records each finished fold, so that a second run repeats none.
        seed: The seed of the folds and of their training.

    Attributes:
        result: The :class:`CrossValidationResult`, or None before a fit.

    Example:
        >>> import lightning as L, lightning_bounds as lb, torch
        >>> class Regressor(L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(3, 1)
        ...     def training_step(self, batch):
        ...         return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
        ...     def validation_step(self, batch):
        ...         self.log("val_loss", self.training_step(batch))
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.2)
        >>> x = torch.randn(200, 3)
        >>> data = torch.utils.data.TensorDataset(x, x[:, :1])
        >>> validation = lb.CrossValidation(cv=4, refit=False)
        >>> trainer = L.Trainer(max_epochs=5, callbacks=[validation], barebones=True)
        >>> trainer.fit(Regressor(), torch.utils.data.DataLoader(data, batch_size=25))
        >>> validation.result["val_loss"].shape, validation.result.mean["val_loss"] < 0.01
        ((4,), True)
    """

    def __init__(
        self,
        cv: Any = 5,
        *,
        refit: bool = True,
        groups: Any = None,
        natural_repeats: bool = False,
        train_data: Any = None,
        fold_trainer: dict[str, Any] | None = None,
        exclude_callbacks: Sequence[Any] = (),
        stacked: bool | None = None,
        n_jobs: int | None = None,
        journal: str | os.PathLike | None = None,
        seed: int = 0,
    ) -> None:
        # The folds are an exhaustive search of one candidate, which is known only in setup.
        self._options = SearchOptions(
            AllMetricsScoring(), Candidates([pl.LightningModule()]), cv=cv, groups=groups,
            natural_repeats=natural_repeats, independent=None, search="exhaustive", max_nodes=None, max_seconds=None,
            rule="min", delta=0.05, build=None, weight=None, train_data=train_data, fold_trainer=fold_trainer or {},
            exclude_callbacks=exclude_callbacks, stacked=stacked, n_jobs=n_jobs, journal=journal, seed=seed,
            selects_winner=False,
        )  # fmt: skip
        self._refit = refit
        self.result: CrossValidationResult | None = None
        self._has_unlogged_result = False
        self._overrides = ExitStack()
        self._rows_fingerprint: str | None = None

    @hold_search_lock()
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Train and validate the folds, unless the fit resumes from a checkpoint that has their result."""
        if stage != "fit":
            return
        if resumed_state := compat.read_resumed_callback_state(trainer, self.state_key):
            self.load_state_dict(resumed_state)
        else:
            self._check_callbacks(trainer)
            self._run_folds(trainer, pl_module)
        if compat.runs_in_child_process(trainer):
            compat.call_in_main_process(trainer, self, "_receive_state", self.state_dict())

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Not in setup: configure_optimizers may read the number of training steps.
        if not self._refit:
            self._overrides.enter_context(
                override_attributes(trainer, limit_train_batches=0, num_sanity_val_steps=0)
            )

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Not in setup: a logger that saves before Lightning passes it the hyperparameters never writes them.
        self._log_result(trainer)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._overrides.close()
        self._record_training(trainer, pl_module)
        if self._log_result(trainer):  # Nothing was trained, and Lightning has already finalized the loggers.
            for logger in trainer.loggers:
                logger.finalize("success")

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._overrides.close()
        self._record_training(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.result is None else self.result.to_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict != self.state_dict():
            self.result = CrossValidationResult.from_dict(state_dict)

    def _receive_state(self, trainer: pl.Trainer, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def _check_callbacks(self, trainer: pl.Trainer) -> None:
        """Raise if the Trainer also selects a model, or if an earlier callback has already changed the module."""
        if any(type(callback).__name__ == "ModelSelection" for callback in get_callbacks(trainer)):
            raise LightningBoundsError(
                "ModelSelection already cross-validates its winner, and folds of the rows that selected it would be "
                "optimistic. Remove CrossValidation, and read the selection's result.fold_models."
            )
        check_callback_order(trainer, self, keeps_module=True)

    def _run_folds(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Set ``result`` on every rank."""
        self.result, rng_state = None, get_cpu_rng_state()
        with (
            isolate_rng(self._options.seed, device=trainer.strategy.root_device),
            open_ranks(trainer) as ranks,
        ):
            options = replace(self._options, space=Candidates([candidate := clone_module(module)]))
            if ranks.world_size > 1:
                candidate.load_state_dict(ranks.run_and_broadcast(candidate.state_dict))
            if not is_overridden(module, "validation_step"):
                options.scoring = MeanLossScoring("loss", None, LossOptions())
            experiment = create_experiment(options, trainer, ranks, rng_state)
            try:
                self._rows_fingerprint = experiment.data.rows.compute_fingerprint()
                self._check_untrained(module)
                selection = run_search(options, trainer, experiment, ranks, on_interrupt=lambda result: None)
            finally:
                experiment.restore_state()
                experiment.release_state()
            result = selection and _convert_result(selection)
            self.load_state_dict(ranks.gather(result and result.to_dict())[0] or {})
        self.result, self._has_unlogged_result = result or self.result, result is not None

    def _record_training(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        # A sharded model's ranks have no whole weights to compare.
        if trainer.global_step and self._rows_fingerprint and not is_sharded(trainer):
            _trained_weights.add((self._rows_fingerprint, _digest_weights(module)))

    def _check_untrained(self, module: pl.LightningModule) -> None:
        """Raise if an earlier fit has trained the weights of ``module`` on these rows, and warn if one may have."""
        if _trained_weights and (self._rows_fingerprint, _digest_weights(module)) in _trained_weights:
            raise LightningBoundsError(
                "An earlier fit has trained these weights on all of these rows, so no fold could hold rows out. "
                "Create a new module."
            )
        if any(weight.grad is not None for weight in module.parameters()):
            warnings.warn(
                "The module has been trained before. If that was on these rows, the folds' metrics are too optimistic.",
                stacklevel=1,
            )

    def _log_result(self, trainer: pl.Trainer) -> bool:
        """Send a new result to the loggers, and return whether there was one."""
        if not self._has_unlogged_result or (result := self.result) is None:
            return False
        self._has_unlogged_result = False
        metrics = {f"cv/{key}/mean": value for key, value in result.mean.items()}
        metrics |= {f"cv/{key}/std": value for key, value in result.std.items()}
        with isolate_rng(0):
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step)
            log_to_dashboards(trainer, {"cv/table": result.table})
        return True


def _digest_weights(module: pl.LightningModule) -> str:
    return compute_digest([weight for weight in module.parameters() if not is_lazy(weight)])


def _convert_result(selection: SelectionResult) -> CrossValidationResult:
    """Return the metrics of the only candidate of ``selection``, which are its losses if it logged none."""
    fits = selection.fold_fits
    assert isinstance(fits, ModuleFits)
    fold_metrics: list[Mapping[str, Any]] = [
        result.metrics or {str(selection.loss): result.risk} for result in fits.job_results
    ]
    keys = dict.fromkeys(key for metrics in fold_metrics for key in metrics)
    return CrossValidationResult(
        {key: np.array([float(metrics.get(key, math.nan)) for metrics in fold_metrics]) for key in keys},
        [note for note in selection.notes if not note.startswith("No interval")],
        selection.job_groups,
        fits,
    )
