"""The fold models of `select_model`'s winner, which are fitted on first use, and their ensemble."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng, sample_subset
from lightning_bounds.data._arrays import Array, as_frame, to_numpy
from lightning_bounds.data._batches import copy_batch, have_equal_values
from lightning_bounds.scoring._estimator_scores import NamedScorer
from lightning_bounds.scoring._losses import Loss
from lightning_bounds.selection._fold_fits import FoldFits
from lightning_bounds.selection._folds import FoldIndices, Folds
from lightning_bounds.selection._result import SelectionResult
from lightning_bounds.selection._selection_data import SelectionDataset
from lightning_bounds.selection.learners._estimators import EstimatorLearner
from lightning_bounds.selection.learners._learner import Learner

_CHECKED_ROW_COUNT = 64


class LearnerFits(FoldFits):
    """The fits of `result.best` on the `folds` of `data`, by the `learner` as it is now.

    Copying the data would double the memory, so later changes to its arrays are detected on a sample of the rows.
    """

    def __init__(
        self,
        result: SelectionResult,
        learner: Learner,
        data: SelectionDataset,
        folds: Folds,
        loss: Loss | NamedScorer,
    ) -> None:
        super().__init__(len(data))
        # Without ties, a final fit cannot choose another candidate.
        self._result = replace(result, chosen_rows=result.chosen_rows[:1], errors=[], notes=[])
        self._folds, self._loss, self._learner = folds, loss, learner
        if isinstance(learner, EstimatorLearner) and hasattr(learner.learner, "get_params"):
            self._learner = replace(learner, learner=clone(learner.learner))
        # A frame's shallow copy does not get the columns that are added later.
        X, y = (
            item if as_frame(item) is None and not hasattr(item, "iloc") else copy.copy(item)
            for item in (data.X, data.y)
        )
        self._data = replace(data, X=X, y=y)
        self._expected_rows = copy_batch(self._read_checked_rows())

    def list_indices(self) -> list[FoldIndices]:
        return list(self._folds)

    def build_models(self) -> list[Any]:
        self._check_data()
        assert self._result.space is not None
        with isolate_rng(0):
            return [
                self._learner.build_problem(
                    self._result.space,
                    self._data,
                    replace(self._folds, training=[train], validation=[held_out], final_rows=train),
                    self._loss,
                ).fit_final_model(self._result)
                for train, held_out in self._folds
            ]

    def predict_folds(self) -> list[np.ndarray]:
        self._check_data()
        pairs = zip(self.models, self._folds.validation, strict=True)
        return [to_numpy(model.predict(self._data.get_inputs(rows))) for model, rows in pairs]

    @property
    def predicts_labels(self) -> bool:
        return hasattr(getattr(self.models[0], "estimator", None), "classes_") or hasattr(
            self.models[0], "labels"
        )

    def build_ensemble(self) -> "MeanEnsemble | VotingEnsemble":
        predictions = to_numpy(self.models[0].predict(self._data.get_inputs(self._folds.validation[0][:2])))
        if predictions.dtype.kind == "f" and not self.predicts_labels:
            return MeanEnsemble(self.models)
        if self._data.y is None:
            raise LightningBoundsError(
                "Without y, each fold numbers its labels differently, so they cannot be combined."
            )
        return VotingEnsemble(self.models, np.unique(self._data.get_targets()))

    def _read_checked_rows(self) -> list[Array]:
        rows = sample_subset(np.arange(len(self._data)), _CHECKED_ROW_COUNT, 0)
        parts = [self._data.get_inputs(rows), None if self._data.y is None else self._data.get_targets(rows)]
        return [part for part in parts if isinstance(part, np.ndarray | Tensor) and part.dtype != object]

    def _check_data(self) -> None:
        if not have_equal_values(self._expected_rows, self._read_checked_rows()):
            raise LightningBoundsError(
                "X or y was changed in place after select_model, which fits the fold models on first access. "
                "Read oof_predictions or fold_models before the change, or change a copy."
            )


class MeanEnsemble(RegressorMixin, BaseEstimator):
    """An estimator that predicts the mean of the predictions of the fitted `models`."""

    def __init__(self, models: Sequence[Any]) -> None:
        self.models = models

    def predict(self, X: Array) -> np.ndarray:
        return np.mean([to_numpy(model.predict(X)) for model in self.models], 0)


class VotingEnsemble(ClassifierMixin, BaseEstimator):
    """A classifier that averages the probabilities of the fitted `models` or, if they have none, their votes."""

    def __init__(self, models: Sequence[Any], classes: np.ndarray) -> None:
        self.models, self.classes = models, classes

    @property
    def classes_(self) -> np.ndarray:
        return self.classes

    def predict_proba(self, X: Array) -> np.ndarray:
        """Return a column for each of `classes_`. A class that a fold did not train on gets 0 from its model."""
        return np.mean([self._compute_votes(model, X) for model in self.models], 0)

    def predict(self, X: Array) -> np.ndarray:
        return self.classes[self.predict_proba(X).argmax(-1)]

    def _compute_votes(self, model: Any, X: Array) -> np.ndarray:
        estimator = getattr(model, "estimator", None)
        known_classes = getattr(estimator, "classes_", None)
        labels = to_numpy(model.predict(X))
        if labels.ndim == 1 and known_classes is not None and hasattr(estimator, "predict_proba"):
            return to_numpy(model.predict_proba(X)) @ (np.asarray(known_classes)[:, None] == self.classes)
        return labels[..., None] == self.classes
