"""A classifier's prediction for each sample, from which recall, the AUROC and the confusion matrix are computed."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.data._arrays import Array, to_numpy
from lightning_bounds.scoring._calls import OutputSpec
from lightning_bounds.scoring._estimator_scores import Estimator

#: The source of the scores: one logit, several logits, probabilities, or a margin. A margin, such as that of a
#: support vector machine, has no interpretation as a probability.
ScoreScale = Literal["logit", "logits", "probability", "margin"]


@dataclass(frozen=True)
class Predictions:
    """The true and the predicted class of each sample.

    Attributes:
        score: With two classes, the score of the second. With more, the confidence in the predicted class. None if the
            model returns only labels.
        class_count: The model's number of classes, if it is known.
    """

    true: Tensor
    predicted: Tensor
    score: Tensor | None = None
    scale: ScoreScale = "margin"
    class_count: int | None = None

    @classmethod
    def from_outputs(
        cls, outputs: Tensor, target: Tensor, from_logits: bool, output_spec: OutputSpec
    ) -> "Predictions":
        """Build predictions from validated classifier ``outputs``: labels, one score, or one score per class.

        ``target`` holds labels, or one column per class. ``from_logits`` is whether scores are logits or probabilities.
        ``output_spec`` gives the decision threshold for one score, and the number of classes for labels.
        """
        true_labels = target.argmax(1) if target.ndim == 2 else target
        if not outputs.is_floating_point():
            return cls(true_labels.long(), outputs.long(), class_count=output_spec.class_count)
        outputs = outputs if outputs.dtype == torch.float64 else outputs.float()
        scale: ScoreScale = "probability" if not from_logits else "logit" if outputs.ndim == 1 else "logits"
        if outputs.ndim == 1:
            return cls(
                (true_labels > 0.5).int(),
                apply_threshold(outputs, from_logits, output_spec.threshold).int(),
                outputs,
                scale,
                2,
            )
        score, predicted = outputs.max(1)
        if outputs.shape[1] == 2:
            score = outputs[:, 1] - outputs[:, 0] if from_logits else outputs[:, 1]
        elif from_logits:
            score = score - outputs.logsumexp(1)
        return cls(true_labels.int(), predicted.int(), score, scale, outputs.shape[1])


def apply_threshold(scores: Tensor, from_logits: bool, threshold: float) -> Tensor:
    """Return a mask of the binary ``scores`` whose probability exceeds ``threshold``.

    ``from_logits`` is whether ``scores`` are logits. Otherwise they are probabilities.
    """
    if threshold == 0.5:
        return scores > (0 if from_logits else 0.5)
    return (scores.sigmoid() if from_logits else scores) > threshold


class LabelVocabulary(dict[Hashable, int]):
    """A mapping from labels, such as strings, to consecutive integer codes, extended as new labels occur."""

    def encode_labels(self, labels: Array) -> Tensor:
        """Return the code of each of ``labels``, and add those that are new to the vocabulary."""
        unique_labels, inverse_indices = np.unique(to_numpy(labels).ravel(), return_inverse=True)
        codes = [self.setdefault(label, len(self)) for label in unique_labels.tolist()]
        return torch.from_numpy(np.array(codes, np.int32)[inverse_indices])

    def encode_predictions(self, labels: Array, target: Array) -> Predictions | None:
        """Return the predicted ``labels`` and ``target`` as integer codes, and add new labels to the vocabulary.

        Return None unless each sample has exactly one label in each, and the labels can be sorted.
        """
        if not np.size(labels) == np.size(target) == len(target):
            return None
        try:
            return Predictions(self.encode_labels(target), self.encode_labels(labels))
        except TypeError:
            return None

    def encode_estimator_predictions(
        self, estimator: Estimator, inputs: Array, labels: Array, target: Array, with_scores: bool
    ) -> Predictions | None:
        """Return the ``labels`` that ``estimator`` predicted on ``inputs``, and ``target``, as integer codes.

        The estimator's ``classes_`` and any new labels are added to the vocabulary. Return None unless each sample has
        one sortable label. With ``with_scores``, the scores are included, which calls the estimator's
        ``predict_proba`` or, for two classes, its ``decision_function`` on ``inputs``.
        """
        classes = getattr(estimator, "classes_", ())
        if not isinstance(classes, list):  # A multi-output classifier has a list of class arrays.
            self.encode_labels(classes)
        predictions = self.encode_predictions(labels, target)
        # A binary estimator's score has no meaning once the targets add a third class.
        if predictions is None or not with_scores or not (len(classes) > 2 or len(classes) == len(self) == 2):
            return predictions
        if hasattr(estimator, "predict_proba"):
            is_predicted = to_numpy(labels).reshape(-1, 1) == np.asarray(classes)
            columns = np.argmax(classes) if len(classes) == 2 else is_predicted.argmax(1)
            score = to_numpy(estimator.predict_proba(inputs))[np.arange(len(is_predicted)), columns]
            return Predictions(predictions.true, predictions.predicted, torch.tensor(score), "probability")
        if hasattr(estimator, "decision_function") and len(classes) == 2:
            return Predictions(
                predictions.true,
                predictions.predicted,
                torch.tensor(estimator.decision_function(inputs)).flatten(),
            )
        return predictions
