"""Selection of a binary classifier's decision threshold, with a guaranteed recall or specificity."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.bounds._evaluation import score_models
from lightning_bounds.bounds._metric_functions import compute_accuracy
from lightning_bounds.bounds._metric_requirements import order_binary_classes, require_predictions
from lightning_bounds.bounds._outcomes import ClassPredictions, SampleOutcomes
from lightning_bounds.bounds._settings import BoundSettings
from lightning_bounds.data._batches import Data
from lightning_bounds.reporting._report_text import GROUP_WEIGHTING_NOTE
from lightning_bounds.reporting._rounding import format_confidence, format_lower_bound
from lightning_bounds.scoring._eval_mode import get_owning_module
from lightning_bounds.scoring._steps import Model
from lightning_bounds.theory import order

# The relative error of the user's float32 sigmoid, which must not move tied scores across the threshold.
_ROUNDING_ERROR = 2**-21
_CLASS_INDEX_BY_RATE = {"specificity": 0, "recall": 1}


@dataclass(frozen=True)
class Threshold:
    """A decision threshold: predict the positive class where its probability is at least ``threshold``.

    Attributes:
        threshold: A probability. For an estimator's ``decision_function``, and for a function whose scores are not
            probabilities, it is in the units of the score.
        logit: The logit of that probability, or None if ``threshold`` is not a probability.
        recall, specificity: The rates on the held-out samples at this threshold.
        recall_bound, specificity_bound: Lower bounds on the true rates. Each holds with probability 1 - ``delta``.
        is_grouped: Whether the rates are means over groups of samples.
    """

    threshold: float
    logit: float | None
    recall: float
    recall_bound: float
    specificity: float
    specificity_bound: float
    delta: float
    is_grouped: bool

    def __str__(self) -> str:
        rule = f"the model's own score is at least {self.threshold!r}"
        if self.logit is not None and math.isinf(self.logit):
            return (
                f"So many scores are tied that only {'always' if self.logit < 0 else 'never'} predicting the positive "
                "class gives that guarantee. Ask for less, or use a model with finer scores."
            )
        if self.logit is not None:
            rule = f"its probability is at least {self.threshold!r}, which is a logit of {self.logit:.6g}"
        return (
            f"Predict the positive class where {rule}. The true recall is then at least "
            f"{format_lower_bound(self.recall_bound)} and the specificity at least "
            f"{format_lower_bound(self.specificity_bound)}, each with probability {format_confidence(self.delta)}, "
            f"if the held-out {'groups' if self.is_grouped else 'samples'} are i.i.d. and did not help to choose "
            f"the model.{f' {GROUP_WEIGHTING_NOTE}' * self.is_grouped}"
        )


def choose_threshold(
    model: Model,
    test_data: Data,
    *,
    recall: float | None = None,
    specificity: float | None = None,
    train_data: Data = None,
    num_models: int = 1,
    batch_size: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Threshold:
    """Find a binary classifier's highest threshold that guarantees ``recall``, or its lowest for ``specificity``.

    For a recall r it is the k-th highest of the m positives' scores, for the least k with
    P(Binomial(m, r) >= k) <= ``delta``. The specificity there is bounded from the negatives alone.

    Args:
        model: A classifier that was chosen without ``test_data``, in any form that :func:`evaluate` takes.
        test_data: Its i.i.d. held-out samples.
        recall, specificity: The rate to guarantee, such as 0.9. Pass exactly one of them.
        train_data: The training data, to check the held-out samples for duplicates of it.
        num_models: The number of models among which this one was selected on ``test_data``.
        batch_size, progress, settings: As in :func:`evaluate`, including ``delta``, ``groups`` and ``positive``.

    Returns:
        The threshold, with bounds on both rates.

    Raises:
        ValueError: If the class has too few samples for that guarantee, or the model gives no scores for two classes.

    Example:
        >>> from sklearn.datasets import load_breast_cancer
        >>> from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
        >>> from sklearn.model_selection import train_test_split
        >>> X, X_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
        >>> model = LinearDiscriminantAnalysis().fit(X, y)
        >>> chosen = choose_threshold(model, (X_test, y_test), recall=0.9, progress=False)
        >>> chosen.recall_bound, round(chosen.recall, 3)
        (0.9, 0.956)
    """
    if (recall is None) == (specificity is None):
        raise LightningBoundsError("Pass either recall= or specificity=, the one to guarantee.")
    if settings.get("perturbations"):
        raise LightningBoundsError(
            "A threshold is chosen on clean inputs. Pass perturbations= to evaluate instead."
        )
    rate_name = "recall" if specificity is None else "specificity"
    target_rate = checks.validate_probability(rate_name, recall if specificity is None else specificity)
    model = model.__self__ if getattr(model, "__name__", "") == "predict_proba" else model
    # The Brier loss makes the scorer trace scores, even if the step then converts them to labels.
    loss_argument = {"loss": "brier"} if callable(model) else {}
    bound_settings = BoundSettings.from_arguments(
        **{**loss_argument, "cells": 1, "train_samples": 1, "columns": [], **settings, "metrics": ["auroc"]}
    )
    allocated_delta = bound_settings.delta / checks.validate_count("num_models", num_models)
    evaluator = score_models([model], train_data, test_data, bound_settings, batch_size, progress)
    outcomes = evaluator.accumulators[0].outcomes
    predictions = require_predictions(
        "choose_threshold", outcomes.predictions, needs_two_classes=True, needs_scores=True
    )
    if (
        predictions.scale == "logit"
        and get_owning_module(model) is None
        and bound_settings.options.from_logits is None
    ):
        predictions = replace(
            predictions, scale="margin"
        )  # A plain function's score is not known to be a logit.
    outcomes = replace(
        outcomes,
        predictions=(
            ordered_predictions := order_binary_classes(predictions, bound_settings.metrics.positive)
        ),
    )
    if predictions.scale == "margin" and ordered_predictions.labels != predictions.labels:
        raise LightningBoundsError(
            f"The model's score rises with the class {predictions.labels[1]!r}, so pass that as positive=. "
            "The recall of the other class is its specificity."
        )
    variants, sign = outcomes.build_duplicate_variants(), -1 if rate_name == "recall" else 1
    boundary_score = sign * max(
        _find_signed_threshold(variant, rate_name, sign, target_rate, allocated_delta) for variant in variants
    )
    # The first class's probability is 1 minus the second's, so its rounding error is absolute, not relative.
    margin = (
        _ROUNDING_ERROR * (abs(boundary_score) if ordered_predictions.labels == predictions.labels else 1)
        + 1e-37
    )
    threshold, values = boundary_score + sign * 2 * margin, {}
    for reported_rate, direction in (("recall", 1), ("specificity", -1)):
        conservative_threshold = threshold + direction * margin
        values[reported_rate] = float(_compute_rate(outcomes, reported_rate, conservative_threshold, 0)[0])
        values[f"{reported_rate}_bound"] = (
            target_rate
            if reported_rate == rate_name
            else min(
                _bound_other_rate(variant, reported_rate, conservative_threshold, allocated_delta)
                for variant in variants
            )
        )
    logit = None if predictions.scale == "margin" else float(special.logit(min(max(threshold, 0), 1)))
    return Threshold(
        threshold, logit, delta=bound_settings.delta, is_grouped=outcomes.rows.groups is not None, **values
    )


def _get_classes_and_scores(predictions: ClassPredictions | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the true classes and the scores, with logits converted to probabilities."""
    assert predictions is not None
    assert predictions.score is not None
    scores = predictions.score.astype(float)
    return predictions.true, special.expit(scores) if predictions.scale in ("logit", "logits") else scores


def _find_signed_threshold(
    outcomes: SampleOutcomes, rate_name: str, sign: int, target_rate: float, delta: float
) -> float:
    """Return `sign` times the score at which the rate is at least `target_rate`, with probability `1 - delta`.

    Raises:
        LightningBoundsError: If the class has too few samples, or too many duplicates.
    """
    scores = _get_classes_and_scores(
        outcomes.take(_get_classes_and_scores(outcomes.predictions)[0] == _CLASS_INDEX_BY_RATE[rate_name])
        .take_one_per_group()
        .predictions
    )[1]
    signed_threshold = order.quantile_bound(sign * scores, target_rate, delta)
    if math.isinf(signed_threshold):
        sample_description = "positive" if rate_name == "recall" else "negative"
        sample_description += " samples" if outcomes.rows.groups is None else " groups"
        required_count = order.samples_for_quantile(target_rate, delta)
        reason = (
            f"there are {len(scores):,}" if len(scores) < required_count else "too many of them are copies"
        )
        raise LightningBoundsError(
            f"A {rate_name} of {target_rate:g} needs at least {required_count:,} {sample_description}, but {reason}. "
            f"Lower {rate_name}, or hold out more samples."
        )
    return signed_threshold


def _compute_rate(
    outcomes: SampleOutcomes, rate_name: str, threshold: float, delta: float
) -> tuple[float, float]:
    """Return the estimate and a lower bound of the recall or the specificity at `threshold`."""
    true_classes, scores = _get_classes_and_scores(outcomes.predictions)
    is_correct = (scores >= threshold) == (rate_name == "recall")
    return compute_accuracy(outcomes, is_correct, true_classes == _CLASS_INDEX_BY_RATE[rate_name], delta)


def _bound_other_rate(outcomes: SampleOutcomes, rate_name: str, threshold: float, delta: float) -> float:
    """Return a lower bound at `threshold` on the rate that was not used to choose it.

    A group may contain both classes, and so may have influenced the threshold. With groups, the bound therefore holds
    uniformly over all thresholds, by the Dvoretzky-Kiefer-Wolfowitz inequality with Massart's constant.
    """
    if outcomes.rows.groups is None:
        return _compute_rate(outcomes, rate_name, threshold, delta)[1]
    class_outcomes = outcomes.take(
        _get_classes_and_scores(outcomes.predictions)[0] == _CLASS_INDEX_BY_RATE[rate_name]
    ).take_one_per_group()
    slack = math.sqrt(-math.log(min(delta, 0.5)) / (2 * max(len(class_outcomes.unit_losses), 1)))
    return max(float(_compute_rate(class_outcomes, rate_name, threshold, 0)[0]) - slack, 0.0)
