"""The winner's fold modules, which are restored from their weights or trained again, and their predictions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._process_state import hold_search_lock
from lightning_bounds._randomness import isolate_rng
from lightning_bounds._signatures import is_overridden
from lightning_bounds.integration import _compat as compat
from lightning_bounds.selection._fold_fits import FoldFits
from lightning_bounds.selection._folds import FoldIndices
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.candidates._cloning import clone_module
from lightning_bounds.tuning.executors._executor import Job, JobResult, Weights
from lightning_bounds.tuning.executors._trainer_executor import train_job
from lightning_bounds.tuning.folds._fold_trainer import suppress_job_output
from lightning_bounds.tuning.folds._fold_validation import ScoringContext
from lightning_bounds.tuning.introspection._descriptions import get_named_tensors
from lightning_bounds.tuning.winner._ensemble import FoldEnsemble
from lightning_bounds.tuning.winner._fold_predictor import FoldPredictor
from lightning_bounds.tuning.winner._weight_cache import digest_attributes

_SCORE_TOLERANCE = 1e-4


class ModuleFits(FoldFits):
    """The fits of the candidate of ``job`` in ``experiment``.

    Args:
        job_results: Its results on the folds on which it was scored.
        weights: Its trained parameters and buffers, for the folds that have them.
    """

    def __init__(
        self,
        experiment: Experiment,
        job: Job,
        job_results: Sequence[JobResult],
        weights: Mapping[int, Weights],
    ) -> None:
        super().__init__(len(experiment.data.rows.loader.dataset))  # type: ignore[arg-type]
        self._experiment, self.job_results, self._weights = experiment, job_results, dict(weights)
        self._jobs = [replace(job, fold=fold) for fold in range(len(experiment.data.folds))]

    def list_indices(self) -> list[FoldIndices]:
        data = self._experiment.data
        return [
            (data.rows.dataset_indices[train], data.rows.dataset_indices[held_out])
            for train, held_out in data.folds
        ]

    def build_models(self) -> list[pl.LightningModule]:
        with self._isolate_state():
            modules = [self._restore_module(job) or self._train_module(job) for job in self._jobs]
        for module in modules:
            module.cpu().eval().trainer.state.stage = None
        self._weights = {}
        return modules

    def predict_folds(self) -> list[Any]:
        if self._experiment.data.rows.clean_loader.batch_size is None:
            raise LightningBoundsError(
                "The dataset's rows are whole batches, so predict with fold_models yourself."
            )
        modules, predictions = self.models, []
        with self._isolate_state(), torch.no_grad():
            for module, job in zip(modules, self._jobs, strict=True):
                context = self._attach_module(
                    clone_module(module), job, module.current_epoch, module.global_step
                )
                predictions.append(
                    context.call_in_validation(context.trainer.lightning_module, self._predict_fold)
                )
        return predictions

    def build_ensemble(self) -> FoldEnsemble:
        if not is_overridden(self.models[0], "forward"):
            raise LightningBoundsError(
                f"An ensemble calls each fold model's forward, which {type(self.models[0]).__name__} does not define."
            )
        return FoldEnsemble(map(self._copy_module, self.models)).eval()

    @staticmethod
    def _copy_module(module: pl.LightningModule) -> pl.LightningModule:
        duplicate = clone_module(module)
        duplicate.trainer = module.trainer
        return duplicate

    @contextmanager
    def _isolate_state(self) -> Iterator[None]:
        """Run jobs in a block, and then restore the shared state and the generators to what they are now."""
        experiment = self._experiment
        with (
            hold_search_lock(),
            suppress_job_output(),
            torch.inference_mode(False),
            torch.enable_grad(),
            isolate_rng(experiment.data.seed, device=experiment.fold_trainer.device),
        ):
            experiment.release_state()
            experiment.restore_state()  # This makes the backup.
            try:
                yield
            finally:
                experiment.restore_state()
                experiment.release_state()

    def _restore_module(self, job: Job) -> pl.LightningModule | None:
        """Return a module with the kept weights of ``job``, or None unless that has the job's attributes and score.

        Training may have changed more than the weights, such as an attribute or the module's structure.
        """
        if (weights := self._weights.get(job.fold)) is None:
            return None
        with suppress(Exception):  # Training again raises any error that is not caused by the restoration.
            self._experiment.restore_state()
            module = self._experiment.prepare_module(job)
            if (tensors := get_named_tensors(module)).keys() != weights.tensors.keys():
                return None
            for name, tensor in tensors.items():
                tensor.data = weights.tensors[name]
            if digest_attributes(module) != weights.attribute_digest:
                return None
            trainer = self._attach_module(clone_module(module), job, weights.epoch, weights.step).trainer
            (score,) = self._experiment.compute_scores(trainer, [lambda: trainer.lightning_module], [job])
            expected_score = next(result.risk for result in self.job_results if result.fold == job.fold)
            assert expected_score is not None
            if not isinstance(score, str) and math.isclose(score, expected_score, rel_tol=_SCORE_TOLERANCE):
                self._attach_module(module, job, weights.epoch, weights.step)
                return module
        return None

    def _train_module(self, job: Job) -> pl.LightningModule:
        module = train_job(self._experiment, job).lightning_module
        for hook in ("prepare_data", "configure_callbacks"):
            vars(module).pop(hook, None)  # The job had disabled it.
        module.zero_grad()
        # The job's own Trainer holds the optimizers' state.
        self._attach_module(module, job, module.current_epoch, module.global_step)
        return module

    def _attach_module(self, module: pl.LightningModule, job: Job, epoch: int, step: int) -> ScoringContext:
        """Attach ``module`` to a new Trainer at ``epoch`` and ``step``, on which its output may depend."""
        data, fold_trainer = self._experiment.get_fold_data(job), self._experiment.fold_trainer
        trainer = fold_trainer.attach_module(module, data)
        compat.set_progress(trainer, epoch, step)
        return ScoringContext(data, job.fold, trainer, fold_trainer)

    def _predict_fold(self, module: pl.LightningModule, context: ScoringContext) -> Any:
        return FoldPredictor(module, context, self._experiment.scoring).predict_held_out_rows()
