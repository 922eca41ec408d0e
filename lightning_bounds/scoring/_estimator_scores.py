"""Losses and scores of scikit-learn estimators and other predictors, whose classes may be any labels."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn import metrics
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import Array, to_numpy
from lightning_bounds.scoring._losses import Loss

#: A scikit-learn estimator, or any object or function that predicts. These have no common base class.
type Estimator = Any


@dataclass(frozen=True)
class NamedScorer:
    """A scikit-learn scorer ``(estimator, X, y) -> number``, for which larger is better, and its name."""

    name: str
    function: Callable[..., float]


def resolve_score(score: str | Callable[..., float]) -> NamedScorer:
    """Return the scorer for ``score``, which is a scikit-learn scorer name or a function."""
    if callable(score):
        return NamedScorer(getattr(score, "__name__", repr(score)), metrics.check_scoring(scoring=score))
    if score not in (names := metrics.get_scorer_names()):
        suggestion = "".join(
            f" Did you mean {name!r}?" for name in difflib.get_close_matches(str(score), names, 1)
        )
        raise LightningBoundsError(
            "score must be one name from sklearn.metrics.get_scorer_names(), or a function "
            f"(estimator, X, y) -> number, but got {score!r}.{suggestion}"
        )
    return NamedScorer(score, metrics.get_scorer(score))


def call_score_method(estimator: Estimator, *data: Array, **options: Array) -> float:
    """Return ``estimator.score(*data, **options)``."""
    return estimator.score(*data, **options)


def to_dense_array(values: Array) -> np.ndarray:
    """Convert ``values``, which may be a sparse matrix, to a dense NumPy array."""
    return values.toarray() if hasattr(values, "toarray") else to_numpy(values)


def call_predictor(predictor: Estimator, inputs: Array) -> Array:
    """Return the predictions of an estimator or of a function."""
    is_function = callable(predictor) and not hasattr(predictor, "predict")
    return predictor(inputs) if is_function else predictor.predict(inputs)


def predict_for_loss(estimator: Estimator, inputs: Array, loss: Loss) -> tuple[np.ndarray, np.ndarray | None]:
    """Return ``(probabilities, classes)`` if ``loss`` needs probabilities, or else ``(predictions, None)``.

    An ``estimator`` without ``classes_`` always gives ``(predictions, None)``.
    """
    if loss.needs_probabilities and hasattr(estimator, "classes_"):
        return to_numpy(estimator.predict_proba(inputs)), np.asarray(estimator.classes_)
    return to_dense_array(call_predictor(estimator, inputs)), None


def prepare_loss_inputs(
    loss: Loss, preds: np.ndarray, classes: np.ndarray | None, target: np.ndarray, known_classes: Array = ()
) -> tuple[Loss, np.ndarray, np.ndarray]:
    """Convert the result of :func:`predict_for_loss` and ``target`` to the ``(loss, preds, target)`` to evaluate.

    With ``classes``, ``preds`` holds their probabilities, and ``target`` becomes column indices. For the zero-one loss,
    predicted labels become error indicators with a target of 0. Floating-point ``preds`` count as predicted labels only
    if all are in ``known_classes``.
    """
    if classes is not None:
        is_class = target.reshape(-1, 1) == classes
        # A class that was absent from the training data has probability 0.
        if len(classes) == 1 or not is_class.any(1).all():
            is_class, preds = np.c_[is_class, ~is_class.any(1)], np.pad(preds, ((0, 0), (0, 1)))
        return replace(loss, from_logits=False), preds.clip(0, 1), is_class.argmax(1)
    if loss.is_regression:
        return loss, preds.astype(np.float64), target.astype(np.float64)
    if preds.size != target.size:
        return loss, preds, target
    if loss.is_named("zero_one") and (preds.dtype.kind != "f" or np.isin(preds, known_classes).all()):
        is_wrong = (preds.reshape(len(target), -1) != target.reshape(len(target), -1)).any(1)
        return loss, is_wrong.astype(np.int64), np.zeros(len(target), np.int64)
    return loss, preds.reshape(target.shape) if preds.size == len(target) else preds, target


def compute_estimator_losses(
    loss: Loss, estimator: Estimator, inputs: Array, target: Array
) -> tuple[Tensor, np.ndarray | None]:
    """Predict ``inputs`` with ``estimator``, and return ``(one loss per sample, predictions)``.

    The predictions are None if ``loss`` used probabilities instead. It raises if ``estimator`` has no ``predict``.
    """
    if not hasattr(estimator, "predict"):
        raise LightningBoundsError(
            f"A {type(estimator).__name__} is not callable and has no predict(). "
            "Pass step=(model, batch) -> one loss per sample."
        )
    raw_predictions, classes = predict_for_loss(estimator, inputs, loss)
    loss, preds, target = prepare_loss_inputs(
        loss, raw_predictions, classes, to_numpy(target), getattr(estimator, "classes_", ())
    )
    return loss(preds, target), raw_predictions if classes is None else None
