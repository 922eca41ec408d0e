"""Short real fits of a job, whose observed values reveal what its training and scoring depend on."""

import math
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor

from lightning_bounds._randomness import sample_subset
from lightning_bounds.data._batches import iter_arrays
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import Callback
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.executors._executor import InvalidSearchError, Job
from lightning_bounds.tuning.executors._trainer_executor import train_job
from lightning_bounds.tuning.folds._fold_data import FoldData
from lightning_bounds.tuning.folds._fold_validation import ScoringContext
from lightning_bounds.tuning.independence._step_trace import StepTrace, compute_norm, get_tolerance

SCORE_NAME, LEARNING_RATE_NAME = "the held-out score", "the learning rate"
_SAMPLED_ROW_COUNT = 128


class ShortFit(Callback):
    """Callback that cuts a fit to ``epoch_count`` epochs of ``batch_count`` batches, and records its steps.

    The optimizers and schedulers are created for the full fit. With ``resets_weights``, every step is undone, so that
    validation metrics reach a plateau at once.

    Attributes:
        context: The fit's Trainer and data, with a fold that is cut to one batch, or None if the fit did not start.
    """

    def __init__(self, epoch_count: int, batch_count: int, resets_weights: bool = False) -> None:
        self.trace = StepTrace()
        self.context: ScoringContext | None = None
        self._epoch_count, self._batch_count, self._resets_weights = epoch_count, batch_count, resets_weights
        self._initial_tensors: list[tuple[Tensor, Tensor]] = []
        self._trainer: pl.Trainer | None = None
        self._step = 0

    def run(
        self, experiment: Experiment, job: Job, batch_size: int | None = None, seed_variant: int = 0
    ) -> "ShortFit":
        """Fit ``job``, with another ``batch_size`` if one is given. An exception is recorded in ``trace``."""
        try:
            data = experiment.get_initial_fold_data(job).create_probe_data(batch_size)
            try:
                train_job(experiment, job, self, data=data, seed_variant=seed_variant, limit_val_batches=1)
            finally:
                if self._trainer is not None:
                    self._trainer.lightning_module.to(self._trainer.strategy.root_device).eval()
                    self.context = ScoringContext(
                        data.truncate_fold(job.fold), 0, self._trainer, experiment.fold_trainer
                    )
        except InvalidSearchError:
            raise
        except Exception as error:
            self.trace.error = type(error).__name__
        return self

    def record_score(self, experiment: Experiment, job: Job) -> "ShortFit":
        """Score the fitted module on one held-out batch, unless the fit has failed."""
        if self.context is None or self.trace.error is not None:
            return self
        module = self.context.trainer.lightning_module
        try:
            (score,) = experiment.compute_scores(
                self.context.trainer, [lambda: module], [replace(job, fold=0)], self.context.data
            )
            self.trace.values[SCORE_NAME] = math.nan if isinstance(score, str) else score
        except InvalidSearchError:
            raise
        except Exception as error:
            self.trace.error = type(error).__name__
        return self

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Start a new trace. A job restarts its fit if it finds that it needs a validation split."""
        self.trace = StepTrace(tolerance=get_tolerance(trainer))
        self._trainer = trainer

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        compat.limit_epoch(trainer, self._batch_count)

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        if self._resets_weights and not self._step:
            self._initial_tensors = [
                (tensor, tensor.detach().clone())
                for tensor in (*pl_module.parameters(), *pl_module.buffers())
                if not torch.nn.parameter.is_lazy(tensor)
            ]
        self._step += 1

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        self._record("the loss", loss.detach().sum().item())

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        self._record(LEARNING_RATE_NAME, sum(float(group.get("lr") or 0) for group in optimizer.param_groups))
        self._record("the gradient norm", compute_norm(weight.grad for weight in pl_module.parameters()))

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        self._record("the weight norm", compute_norm(pl_module.parameters()))
        for tensor, initial_value in self._initial_tensors:
            tensor.data.copy_(initial_value)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.current_epoch + 1 >= self._epoch_count:
            trainer.fit_loop.max_epochs = trainer.current_epoch + 1
        if trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs:
            # Make the last weights differ from those of any earlier checkpoint that a hook may load.
            for tensor, _ in self._initial_tensors:
                if tensor.requires_grad:
                    tensor.data.mul_(1.25)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self.trace.values["the final weight norm"] = compute_norm(pl_module.parameters())

    def _record(self, name: str, value: float) -> None:
        """Record the first ``value`` of ``name`` in this step. Later ones, as in a line search, vary with rounding."""
        self.trace.values.setdefault(f"{name} in step {self._step}", value)


def record_first_steps(experiment: Experiment, job: Job) -> StepTrace:
    """Return the trace of two epochs of two batches of ``job``, of its score on one batch, and of sampled rows."""
    fit = ShortFit(epoch_count=2, batch_count=2).run(experiment, job)
    if fit.context is not None:
        fit.trace.values = _summarize_rows(fit.context.data) | fit.trace.values
    return fit.record_score(experiment, job).trace


def _summarize_rows(data: FoldData) -> dict[str, float]:
    """Return a weighted sum of each numeric part of a fixed sample of the rows, by name."""
    positions = sample_subset(np.arange(len(data.rows.dataset_indices)), _SAMPLED_ROW_COUNT, 0)
    sums: dict[str, float] = {}
    with data.isolate_rng():
        for batch, _ in data.rows.iterate_scoring_batches(positions, seed=0):
            for index, array in enumerate(iter_arrays(batch)):
                if isinstance(array, Tensor) and array.layout == torch.strided and not array.is_nested:
                    values = (
                        (array.abs() if array.is_complex() else array)
                        .detach()
                        .cpu()
                        .flatten()
                        .float()
                        .abs()
                        .nan_to_num(0, 0, 0)
                    )
                    name = f"the checksum of part {index} of the dataset's rows"
                    sums[name] = sums.get(name, 0) + (values @ torch.linspace(1, 2, len(values))).item()
    return sums
