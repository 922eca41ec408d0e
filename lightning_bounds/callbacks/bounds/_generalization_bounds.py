"""The GeneralizationBounds callback."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from torch import nn

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng
from lightning_bounds.bounds._class_names import ClassNamesArgument
from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.bounds._settings import BoundSettings
from lightning_bounds.bounds._start_hooks import enter_start_hooks, has_start_hooks
from lightning_bounds.bounds.perturbations._spec import PerturbationsArgument
from lightning_bounds.callbacks.bounds import _validation_plan as budget
from lightning_bounds.callbacks.bounds._batch_observer import BatchObserver
from lightning_bounds.callbacks.bounds._bound_logging import (
    build_logged_key,
    log_report_values,
    log_tables_and_plots,
)
from lightning_bounds.callbacks.bounds._logged_metrics import LoggedMetricCheck
from lightning_bounds.callbacks.bounds._reporter import EvaluationReporter
from lightning_bounds.callbacks.bounds._state import LoaderReports, RunState
from lightning_bounds.callbacks.bounds._trainer_checks import (
    check_model,
    check_monitors,
    check_trainer,
    list_user_callbacks,
    reject_unbounded_monitors,
)
from lightning_bounds.callbacks.bounds._trainer_data import TrainerData, get_ranks
from lightning_bounds.callbacks.bounds._validated_weights import (
    compute_weights_checksum,
    find_best_checkpoint,
    find_monitored_key,
    has_weight_averaging,
    prepare_final_evaluation,
)
from lightning_bounds.callbacks.bounds._validation_plan import DEFAULT_PLANNED_VALIDATIONS
from lightning_bounds.cells._cell_rules import CellsArgument
from lightning_bounds.data._arrays import Array
from lightning_bounds.data._batches import Batch, BatchKey, Data, Loader
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import Callback, get_callbacks, get_datamodule, get_namespace
from lightning_bounds.reporting import _bound_plots as plots
from lightning_bounds.scoring._eval_mode import use_eval_mode
from lightning_bounds.scoring._hooks import HookError
from lightning_bounds.scoring._losses import LossFunction
from lightning_bounds.scoring._scorer import StepFunction

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WEIGHTS_MISMATCH_WARNING = (
    "The checkpoints hold other weights than those that were validated, as when a moving average is swapped in "
    "for validation only, so no bound describes them. Save the average, as Lightning's WeightAveraging does."
)
_NO_TRAINING_SAMPLE_WARNING = (
    "There is no single training DataLoader that can be read again, so only the hold-out keys are logged. "
    "Pass train_data= for the local bounds."
)


class GeneralizationBounds(Callback):
    """Logs bounds on the true risk at every validation, for monitors and loggers.

    If the validation samples are i.i.d., then with probability 1 - ``delta`` every upper bound of every
    validation of the run is true, so the checkpoint selected by ``risk_bound`` still has a valid bound.

    Args:
        loss: ``zero_one``, ``top5``, ``brier``, ``cross_entropy``, ``absolute_error``, ``squared_error``, or
            ``(preds, target) -> one loss per sample``. ``auto`` is ``zero_one`` for a classifier, and the step's
            own loss for regression. The outputs and targets are those that ``validation_step`` uses.
        loss_range: ``(low, high)``; by default that of the named loss. Without a range the mean loss has no bound.
        clip: Whether to bound the loss clipped to its range. Otherwise a loss outside the range is an error.
        binary: Whether a custom loss takes only the two ends of its range, which gives tighter intervals.
        from_logits: Whether the outputs are logits and not probabilities, if that cannot be inferred.
        step: ``(module, batch) -> one loss per sample``, for a module whose step cannot be traced.
        score: In place of ``loss``, a key that ``validation_step`` logs or returns. The bound is on the population
            mean of its value for one sample, whose range is ``loss_range``, and is logged as ``<score>_bound``.
        mode: ``max`` if a larger ``score`` is better, and otherwise ``min``. By default it is inferred from the name.
        inputs: ``batch -> tensor``, the inputs to partition. By default, the first item of the batch.
        groups: Labels of dependent samples, which count as one: a key of the batch, ``batch -> labels``, or a
            label for each validation row.
        natural_repeats: Whether equal inputs arise by chance, and must not be treated as duplicates.
        metrics: Additional metrics to bound, each logged as ``<name>_bound``: ``recall``, ``precision``,
            ``specificity``, ``f1``, ``auroc``, ``balanced_accuracy``, ``macro_f1``, ``ece``, ``dice``, ``iou``,
            ``mae``, ``mse``, ``rmse``, ``r2``, ``perplexity``, ``worst_cell``, the mean loss in the worst part of
            the population such as ``cvar20``, or a quantile of the loss such as ``q90``, which is the default for a
            loss without a range.
        positive: The label of the positive class, by default 1.
        max_targets: The largest number of tokens or pixels that any sample of the population has. ``perplexity``
            needs it, and so do ``dice`` and ``iou`` for masks of several sizes.
        perturbations: A dict from names to callables. Each maps one sample's inputs to perturbed inputs, as
            torchvision's transforms do, or else ``(module, batch)`` to the perturbed inputs or batch, as an attack
            does. It is logged as ``perturbed/<name>/risk_bound`` and ``perturbed/<name>/sensitivity_bound``.
            ``robust_risk_bound`` is the largest of those risk bounds and ``risk_bound``.
        columns: The columns to search for ``report.slices``: names for the inputs' columns, keys of the batch, or a
            data frame with a row for each validation sample. By default, the columns of tabular inputs.
        class_names: The names of the classes in reports: a list in label order, or a dict from label to name. By
            default they come from a torchvision dataset, or from the ``id2label`` of a Hugging Face model.
        delta: The failure probability for the whole run.
        max_validations: The planned number of validations, among which ``delta`` is divided. By default it is
            derived from the Trainer, or is 100 if the Trainer has no planned end.
        cells: A partition, a number of Voronoi cells, or ``auto``.
        train_samples: The size of the training sample: a count, ``all`` or ``auto``. With 0, none is read.
        train_data: A dataset or loader to draw that sample from, instead of the Trainer's training loader.
        uncertainty: The formula for the uncertainty term g: ``g1``, ``g2``, ``g3``, ``kl`` or ``best``.
        bins: The number of histogram bins per cell for a real-valued loss. By default each loss is stored.
        name: A prefix for the keys, as in ``top5_risk_bound``.
        loaders: The indices of the validation loaders to bound; by default all. They share ``delta``.
        num_models: The number of runs that are compared on this validation data, or of models on the test data.
            Further runs of this callback on the same data receive decreasing fractions of ``delta``.
        plots: Whether to send the tables and the plots to TensorBoard, W&B and MLflow at the end of a fit.
        plot_every: Also send the tables and the plots after every ``plot_every`` validations.

    Raises:
        ValueError: Before training, for a module, data or monitor with which a bound could be false.

    Example:
        >>> import lightning as L, torch
        >>> class Sign(L.LightningModule):
        ...     def forward(self, x):
        ...         return x
        ...     def validation_step(self, batch):
        ...         torch.nn.functional.binary_cross_entropy_with_logits(self(batch[0]), batch[1])
        >>> x = torch.linspace(-1, 1, 1000)
        >>> loader = torch.utils.data.DataLoader(list(zip(x, (x > 0.2).float())), batch_size=250)
        >>> bounds = GeneralizationBounds(max_validations=1)
        >>> _ = L.Trainer(callbacks=[bounds], barebones=True).validate(Sign(), loader, verbose=False)
        >>> bounds.report["estimate/val_loss"], round(bounds.report.risk_bound, 3)
        (0.1, 0.12)

    Reference: Than, Phan and Vu, "Gentle Local Robustness implies Generalization".
    """

    def __init__(
        self,
        *,
        loss: str | LossFunction = "auto",
        loss_range: tuple[float, float] | None = None,
        clip: bool = False,
        binary: bool | None = None,
        from_logits: bool | None = None,
        step: StepFunction | None = None,
        score: str | None = None,
        mode: str | None = None,
        inputs: Callable[[Batch], Array] | None = None,
        groups: BatchKey | Array = None,
        natural_repeats: bool = False,
        metrics: Sequence[str] | None = None,
        positive: int | None = None,
        max_targets: int | None = None,
        perturbations: PerturbationsArgument = None,
        columns: Sequence[str] | Array | None = None,
        class_names: ClassNamesArgument = None,
        delta: float = 0.05,
        max_validations: int | None = None,
        cells: CellsArgument = "auto",
        train_samples: int | str = "auto",
        train_data: Data = None,
        uncertainty: str = "best",
        bins: int | None = None,
        name: str | None = None,
        loaders: Sequence[int] | None = None,
        num_models: int = 1,
        plots: bool = True,
        plot_every: int | None = None,
    ) -> None:
        self._settings = BoundSettings.from_arguments(
            loss=loss, loss_range=loss_range, clip=clip, binary=binary, from_logits=from_logits, step=step,
            score=score, mode=mode,
            inputs=inputs, groups=groups, natural_repeats=natural_repeats, delta=delta, cells=cells,
            train_samples=train_samples, uncertainty=uncertainty, bins=bins, metrics=metrics, positive=positive,
            max_targets=max_targets, perturbations=perturbations, columns=columns, class_names=class_names,
        )  # fmt: skip
        if name is not None and not re.fullmatch(r"[\w.-]+", name):
            raise LightningBoundsError(
                f"name is used in file names, so it must consist of letters, digits and '_.-', but got {name!r}."
            )
        if loaders is not None and (not loaders or min(loaders) < 0):
            raise LightningBoundsError(
                f"loaders must list at least one validation loader, from 0, but got {loaders!r}."
            )
        self._prefix = f"{name}_" if name else ""
        self._max_validations = (
            None if max_validations is None else checks.validate_count("max_validations", max_validations)
        )
        self._plots, self._plot_every = (
            plots,
            None if plot_every is None else checks.validate_count("plot_every", plot_every),
        )
        self._data = TrainerData(self._settings, train_data, loaders and sorted(set(loaders)))
        self._reporter = EvaluationReporter(self._data, checks.validate_count("num_models", num_models))
        self._state: RunState | None = None
        self._test_reports: dict[int, BoundReport] = {}
        self._observer: BatchObserver | None = None
        self._issued_warnings: set[str] = set()
        self._logged_metric_check = LoggedMetricCheck(self._settings.metrics)
        self._stage = ""
        # The checksum and step of the latest validated weights, and per step whether a checkpoint has those weights.
        self._validated_checksum_and_step: tuple[int | None, int] = (None, -1)
        self._was_saved_by_step: dict[int, bool] = {}
        self._is_restored = self._had_sanity_check = self._had_dry_run = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_observer": None}

    @property
    def report(self) -> BoundReport | None:
        """The report of the latest validation on the first loader. After a fit it describes the module in memory."""
        return next(iter(self.reports.values()), None)

    @property
    def best_report(self) -> BoundReport | None:
        """The report with the lowest ``risk_bound`` on the first loader, or without one the lowest validation loss.

        If a ModelCheckpoint monitors the bound of one of the ``metrics``, it is the best by that bound.
        """
        return next(iter(self.best_reports.values()), None)

    @property
    def test_report(self) -> BoundReport | None:
        """The report of the latest ``trainer.test`` on the first loader."""
        return next(iter(self.test_reports.values()), None)

    @property
    def reports(self) -> dict[int, BoundReport]:
        """The report of the latest validation, by loader index."""
        return {
            loader_index: replace(loader_reports.latest, history=loader_reports.history)
            for loader_index, loader_reports in self._get_loader_reports().items()
        }

    @property
    def best_reports(self) -> dict[int, BoundReport]:
        """The best report, as defined for :attr:`best_report`, by loader index."""
        return {
            loader_index: replace(loader_reports.best, history=loader_reports.history)
            for loader_index, loader_reports in self._get_loader_reports().items()
        }

    @property
    def test_reports(self) -> dict[int, BoundReport]:
        """The report of the latest ``trainer.test``, by loader index."""
        return dict(self._test_reports)

    @property
    def history(self) -> list[dict[str, float]]:
        """The epoch, the step and the values of each validation, on the first loader."""
        return next(
            (list(loader_reports.history) for loader_reports in self._get_loader_reports().values()), []
        )

    def plot(self) -> "Figure":
        """Plot the bounds of the first loader against the training step."""
        if not self.history:
            raise LightningBoundsError("There is nothing to plot before the first validation.")
        return plots.plot_history(self.history)

    @cached_property
    def state_key(self) -> str:
        return f"GeneralizationBounds(name={self._prefix[:-1]!r}, loss={self._settings.loss.name!r})"

    def state_dict(self) -> dict[str, Any]:
        return self._reporter.save_state(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the run's state, unless the state in memory belongs to the same run and is at least as recent."""
        stored, state, self._is_restored = RunState.from_dict(state_dict), self._state, True
        self._reporter.ledger.restore_budgets(stored.budgets)
        if state is None or state.run != stored.run or len(state.fractions) < len(stored.fractions):
            self._state, self._data.training_hashes.has_unobserved_training = stored, True
        elif self._stage == "fit":
            # Restoring an earlier checkpoint does not reset the delta that was spent after it.
            state.plateau = stored.plateau

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Record the checkpoint's epoch and step, which identify the weights in later reports."""
        self._reporter.loaded_epoch_and_step = [checkpoint.get("epoch"), checkpoint.get("global_step")]

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Record whether a checkpoint at the latest validated step contains the validated weights."""
        self._data.register_weights(trainer)
        if self._stage == "fit" and self._validated_checksum_and_step[1] == trainer.global_step:
            has_validated_weights = (
                has_weight_averaging(trainer)
                or compute_weights_checksum(pl_module) == self._validated_checksum_and_step[0]
            )
            self._was_saved_by_step[trainer.global_step] = (
                has_validated_weights or self._was_saved_by_step.get(trainer.global_step, False)
            )

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Reset the state of the previous Trainer call, and check the Trainer, the module and the monitors."""
        if stage == "predict":
            return
        self._data.release_evaluators()
        self._reporter.loaded_epoch_and_step = [None, None]
        self._stage, self._validated_checksum_and_step, self._was_saved_by_step = stage, (None, -1), {}
        self._is_restored = self._had_sanity_check = self._had_dry_run = False
        if sum(callback._prefix == self._prefix for callback in _find_bounds_callbacks(trainer)) > 1:
            raise LightningBoundsError(
                "Two GeneralizationBounds would log the same keys, which Lightning would average. "
                "Give each its own name=."
            )
        check_trainer(trainer, pl_module, stage)
        if stage == "fit":
            _check_all_monitors(trainer, ignore_loader_suffix=True)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Start a new run unless training resumes, and plan the validations and the plateau scheduler steps."""
        self._test_reports = {}
        if not trainer.enable_validation:
            if not trainer.global_step:
                self._data.start_run()
            return
        state, planned_validations = (
            self._state,
            self._max_validations or budget.count_planned_validations(trainer),
        )
        if state is None or not (self._is_restored or trainer.global_step):
            if state and get_ranks(trainer).run_and_broadcast(
                lambda: state.has_validated(compute_weights_checksum(pl_module))
            ):
                new_state = state.create_continuation(planned_validations)
            else:
                new_state = RunState(planned_validations, is_fit=True)
                self._data.start_run()
            self._state = get_ranks(trainer).run_and_broadcast(lambda: new_state)
        assert self._state is not None
        plateau = self._state.plateau
        plateau.planned_steps = plateau.planned_steps or budget.count_planned_plateau_steps(
            trainer, self._state.planned
        )

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        """Count plateau scheduler steps, hash the training batch, and make a dry run before the first step."""
        self._data.record_train_batch(trainer, batch)
        if self._state is None or not trainer.enable_validation:
            return
        self._state.plateau.update_counts(trainer)
        if not self._had_dry_run:
            self._had_dry_run = True
            self._dry_run(trainer, pl_module)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._data.register_weights(trainer)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Start observing the validation loop. The sanity check only determines what the step scores."""
        if trainer.sanity_checking:
            self._had_sanity_check = True
            check_model(trainer, pl_module)
            loaders = compat.flatten_loaders(trainer.val_dataloaders)
            self._observer = BatchObserver(trainer, loaders, self._data.get_runtimes(trainer, loaders), {})
            return
        if self._state is None:
            self._state = get_ranks(trainer).run_and_broadcast(
                lambda: RunState(self._max_validations or DEFAULT_PLANNED_VALIDATIONS)
            )
        elif self._stage == "fit":
            self._state.plateau.update_counts(trainer)
        self._start_evaluation(trainer, trainer.val_dataloaders, trainer.num_val_batches)

    def on_test_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._start_evaluation(trainer, trainer.test_dataloaders, trainer.num_test_batches)

    def on_validation_batch_start(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._observer:
            self._observer.on_batch_start(batch, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: object,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._observer:
            self._observer.on_batch_end(dataloader_idx)
        if batch_idx == 0 and not trainer.testing:
            self._data.register_weights(trainer)  # averaged weights are swapped in by now

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Finish the evaluation, then record and log a report for each loader."""
        observer, self._observer = self._observer, None
        if observer is None or trainer.sanity_checking:
            return
        observer.finish_loop()
        self._validated_checksum_and_step = (observer.weights_checksum, trainer.global_step)
        epoch = trainer.current_epoch if self._stage == "fit" else None
        for loader_index, report in self._reporter.build_reports(
            trainer, self._state, observer.weights_checksum, epoch
        ).items():
            self._record_and_log_report(trainer, loader_index, report)
        if self._stage == "fit" and self._plot_every and len(self.history) % self._plot_every == 0:
            self._log_tables_and_plots(trainer)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Warn, also in the reports, if the module's own value of a metric is worse than its bound."""
        if trainer.sanity_checking:
            return
        reports = self._test_reports if trainer.testing else self.reports
        for key, message in self._logged_metric_check.add_cautions(trainer, reports, self._data.evaluators):
            self._warn_once(trainer, message, key)

    on_test_end = on_validation_end
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._plots and not (self._plot_every and len(self.history) % self._plot_every == 0):
            self._log_tables_and_plots(trainer)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Evaluate the final weights if they were not validated, and set each best report's checkpoint path."""
        self._data.register_training(trainer, get_ranks(trainer))
        if self._state is None or not self._data.evaluators:
            return
        ranks, latest_report = get_ranks(trainer), self.report
        checksum = ranks.run_and_broadcast(lambda: compute_weights_checksum(pl_module))
        if latest_report is None or self._state.moments.get(f"{checksum:x}") != [
            latest_report.epoch,
            latest_report.step,
        ]:
            try:
                self._bound_final_weights(trainer, checksum)
            except Exception as error:
                if not (has_start_hooks(pl_module) or list_user_callbacks(trainer)):
                    raise
                # A start hook may not be repeatable on a replica. Do not fail a finished fit.
                self._warn_once(
                    trainer,
                    "The final weights have no report; call trainer.validate for one. Until then, `report` is that of "
                    f"the last validated weights. {error!r}",
                )
        for loader_index, loader_reports in self._state.tracks.items():
            key = self._get_monitored_key(trainer, loader_index, loader_reports.best)
            path = find_best_checkpoint(
                trainer, key, build_logged_key(self._prefix, key, loader_index), loader_reports
            )
            if path and key == "risk_bound" and loader_reports.best.cautions:
                self._warn_once(
                    trainer, " ".join(["Of the checkpoint that was kept:", *loader_reports.best.cautions])
                )
            if path and not all(self._was_saved_by_step.values()):
                self._warn_once(trainer, _WEIGHTS_MISMATCH_WARNING)
                continue
            loader_reports.best = replace(loader_reports.best, checkpoint=path)

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        if self._observer:
            self._observer.restore_step()
        self._observer = None
        with suppress(RuntimeError):  # the device may have failed
            self._data.register_training(trainer, RankGroup())
        self._data.release_evaluators()

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Release the evaluators. In a spawned process, send the state and the test reports to the main process."""
        self._data.release_evaluators()
        if compat.runs_in_child_process(trainer) and trainer.is_global_zero:
            test_reports = [
                [loader_index, report.to_dict()] for loader_index, report in self._test_reports.items()
            ]
            state = self._state.to_dict(complete=True) if self._state else {}
            budgets = self._reporter.ledger.to_list(complete=True)
            compat.call_in_main_process(trainer, self, "_receive_from_child", [state, test_reports, budgets])

    def _prepare_evaluators(
        self, trainer: pl.Trainer, loaders: Loader, batch_limits: Sequence[float] | None
    ) -> None:
        """Build the evaluators for `loaders`, and warn if no training sample is available."""
        loaders, names = compat.flatten_loaders(loaders), compat.list_loader_names(loaders)
        self._data.prepare_evaluators(
            trainer, loaders, batch_limits or [math.inf] * len(loaders), self._state, names
        )
        lacks_training_sample = any(
            evaluator.training is None for evaluator in self._data.evaluators.values()
        )
        if lacks_training_sample and self._settings.train_samples != 0:
            self._warn_once(trainer, _NO_TRAINING_SAMPLE_WARNING)

    def _dry_run(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Score one batch per loader before the first training step, so that configuration errors are raised early."""
        check_model(trainer, module)
        if any(map(nn.parameter.is_lazy, module.parameters())):
            return  # a forward pass here would initialize the lazy parameters
        with isolate_rng(0, get_datamodule(trainer)), compat.use_validation_stage(trainer):
            with use_eval_mode([module]):
                if trainer.val_dataloaders is not None:
                    self._prepare_evaluators(trainer, trainer.val_dataloaders, trainer.num_val_batches)
                elif trainer.limit_val_batches == 1.0 and isinstance(trainer.limit_val_batches, float):
                    self._prepare_evaluators(trainer, compat.request_validation_data(trainer), None)
            for evaluator in self._data.evaluators.values():
                # The sanity check has run the hooks, and left the state that they create for the step.
                context = use_eval_mode([module]) if self._had_sanity_check else enter_start_hooks(evaluator)
                try:
                    with context:
                        evaluator.dry_run()
                except HookError:
                    if self._had_sanity_check:
                        raise
                    return  # The first validation runs the hooks itself, and makes the same checks.
        _check_all_monitors(trainer, ignore_loader_suffix=False)

    def _start_evaluation(self, trainer: pl.Trainer, loaders: Loader, batch_limits: Sequence[float]) -> None:
        """Check the model, prepare the evaluators and create the observer for a validation or test loop."""
        check_model(trainer, trainer.lightning_module)
        self._prepare_evaluators(trainer, loaders, batch_limits)
        loaders = compat.flatten_loaders(loaders)
        self._observer = BatchObserver(
            trainer, loaders, self._data.get_runtimes(trainer, loaders), self._data.evaluators
        )
        self._logged_metric_check.start_evaluation(trainer, self._observer.batch_sizes)

    def _bound_final_weights(self, trainer: pl.Trainer, checksum: int) -> None:
        """Evaluate the final weights, which averaging, pruning or further steps changed after the last validation."""
        assert self._state is not None
        with prepare_final_evaluation(trainer, get_ranks(trainer)):
            for evaluator in self._data.evaluators.values():
                runtime = evaluator.runtime
                with enter_start_hooks(evaluator, list_user_callbacks(trainer)):
                    evaluator.reset(use_external_loop=False)
                    evaluator.score_remaining_samples(is_observed=runtime.scorers[0].scoring_spec is not None)
        epoch = max(trainer.current_epoch - 1, 0)
        for loader_index, report in self._reporter.build_reports(
            trainer, self._state, checksum, epoch
        ).items():
            report.cautions.extend(self._logged_metric_check.list_last_cautions(loader_index))
            self._state.record_report(loader_index, report, fitting=False)

    def _record_and_log_report(self, trainer: pl.Trainer, loader_index: int, report: BoundReport) -> None:
        """Store `report` and log its values. At a fit's first validation, reject monitors of infinite bounds."""
        if trainer.testing:
            self._test_reports[loader_index] = report
        elif self._state:
            self._state.record_report(
                loader_index,
                report,
                self._stage == "fit",
                self._get_monitored_key(trainer, loader_index, report),
            )
        if self._stage == "fit" and len(self.history) == 1 and not report.void:
            infinite_keys = {
                build_logged_key(self._prefix, key, loader_index)
                for key, value in report.values.items()
                if value == math.inf
            }
            reject_unbounded_monitors(trainer, infinite_keys, report.cautions)
        if report.void:
            self._warn_once(trainer, f"{report.guarantee} The estimates are still logged.")
        prefix = f"test_{self._prefix}" if trainer.testing else self._prefix
        log_report_values(trainer.lightning_module, report, prefix, loader_index)

    def _get_monitored_key(self, trainer: pl.Trainer, loader_index: int, report: BoundReport) -> str:
        """Return the key of the bound in `report` that a ModelCheckpoint monitors, by default `risk_bound`."""
        keys = [key for key in report.values if key.endswith("_bound")]
        return find_monitored_key(
            trainer, {build_logged_key(self._prefix, key, loader_index): key for key in keys}
        )

    def _log_tables_and_plots(self, trainer: pl.Trainer) -> None:
        for loader_index, report in self.reports.items() if self._data.evaluators else ():
            log_tables_and_plots(trainer, report, self._prefix, loader_index)

    def _warn_once(self, trainer: pl.Trainer, message: str, key: str | None = None) -> None:
        """Warn unless a warning with this `key`, by default the `message` itself, has been issued."""
        if (key := key or message) not in self._issued_warnings:
            self._issued_warnings.add(key)
            get_namespace(trainer).utilities.rank_zero_warn(f"GeneralizationBounds: {message}")

    def _get_loader_reports(self) -> dict[int, LoaderReports]:
        return self._state.tracks if self._state else {}

    def _receive_from_child(self, trainer: pl.Trainer, payload: list[Any]) -> None:
        """Restore the state and the test reports that `teardown` sent from a spawned process."""
        state, test_reports, budgets = payload
        self._reporter.ledger.restore_budgets(budgets)
        self._state = RunState.from_dict(state) if state else None
        self._test_reports = {
            loader_index: BoundReport.from_dict(report) for loader_index, report in test_reports
        }


def _find_bounds_callbacks(trainer: pl.Trainer) -> list[GeneralizationBounds]:
    return [callback for callback in get_callbacks(trainer) if isinstance(callback, GeneralizationBounds)]


def _check_all_monitors(trainer: pl.Trainer, ignore_loader_suffix: bool) -> None:
    """Check the Trainer's monitors against the keys of all its `GeneralizationBounds` callbacks.

    Unless `ignore_loader_suffix`, the check is skipped until every callback has evaluators.
    """
    callbacks = _find_bounds_callbacks(trainer)
    if ignore_loader_suffix or all(callback._data.evaluators for callback in callbacks):
        logged_keys = [
            key for callback in callbacks for key in callback._data.list_logged_keys(callback._prefix)
        ]
        score_modes = {
            f"{callback._prefix}{options.score}_bound": options.mode
            for callback in callbacks
            if (options := callback._settings.options).mode is not None
        }
        check_monitors(
            trainer,
            [callback._prefix for callback in callbacks],
            logged_keys,
            score_modes,
            ignore_loader_suffix,
        )
