"""Checks that a model's outputs, its loss and the cells support a metric."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.bounds._outcomes import ClassPredictions
from lightning_bounds.scoring._losses import Loss
from lightning_bounds.scoring._sample_statistics import MAX_MASK_CLASSES, MAX_REGRESSION_OUTPUTS

PERPLEXITY_HINT = (
    "Pass loss='cross_entropy', loss_range=(0, 12) with clip=True, for a limit of 12 on a sequence's mean token loss, "
    "and max_targets= with the length to which sequences are truncated."
)
_BUILT_IN_LOSS_HINT = "It cannot be computed with step=, score= or a loss function."


@dataclass(frozen=True)
class MetricRequirements:
    """What an evaluation provides, with a method `require_<name>` that raises if it lacks that requirement.

    `subject` names the metric in the error messages.
    """

    subject: str
    predictions: ClassPredictions | None
    statistics: Mapping[str, np.ndarray]
    loss: Loss
    has_independent_cells: bool
    positive: Hashable
    max_targets: int | None

    def require_classes(self) -> None:
        require_predictions(self.subject, self.predictions, needs_two_classes=False, needs_scores=False)

    def require_two_classes(self) -> None:
        require_predictions(self.subject, self.predictions, needs_two_classes=True, needs_scores=False)

    def require_scores(self) -> None:
        require_predictions(self.subject, self.predictions, needs_two_classes=False, needs_scores=True)

    def require_positive_class(self) -> None:
        if self.predictions is not None:
            order_binary_classes(self.predictions, self.positive)

    def require_probabilities(self) -> None:
        if self.predictions is not None and self.predictions.scale == "margin":
            self._raise(
                "probabilities, but the model gives only margins. Calibrate it, as with CalibratedClassifierCV."
            )

    def require_classes_or_labels(self) -> None:
        outcomes = self.statistics.get("label_outcomes")
        if self.predictions is None and (outcomes is None or (outcomes < 0).any()):
            self._raise(
                "a classifier with one label per sample, or with outputs and 0-1 targets of shape (samples, labels). "
                f"For pixels or tokens, use dice, which is their pooled macro-F1. {_BUILT_IN_LOSS_HINT}"
            )

    def require_masks(self) -> None:
        """Require masks with known classes, whose size is constant or at most `max_targets`."""
        if (counts := self.statistics.get("mask_counts")) is None:
            self._raise(
                f"a classification loss on masks of at most {MAX_MASK_CLASSES:,} classes, with several targets per "
                f"sample. For one label per sample, use f1 or macro_f1. {_BUILT_IN_LOSS_HINT}"
            )
        if (counts[..., 1] < 0).any():
            self._raise(
                "to know the classes, but a label is outside them. Return one score per class, and not predicted "
                "labels, or pass the labels to a torchmetrics metric with num_classes= and ignore_index=."
            )
        if counts.shape[1] == 1 and self.positive not in (None, 1):
            self._raise(
                f"the foreground to be class 1, but got positive={self.positive!r}. Invert the masks."
            )
        if self.max_targets is None and len(sizes := np.unique(counts[..., 3])) > 1:
            self._raise(
                f"the largest size of a mask, since the held-out masks have {sizes[0]:,} to {sizes[-1]:,} pixels. "
                "Pass max_targets= with the largest number of pixels that any new mask can have."
            )
        self._require_max_targets(counts[..., 2])

    def require_several_mask_classes(self) -> None:
        if self.statistics["mask_counts"].shape[1] == 1:
            self._raise(
                "several classes to average, but a mask with two classes is scored by class 1 only. Use iou for that "
                "class."
            )

    def require_tokens(self) -> None:
        if (
            not self.loss.is_named("cross_entropy")
            or not self.loss.range
            or "target_count" not in self.statistics
        ):
            self._raise(f"a module's cross-entropy, with a range. {PERPLEXITY_HINT} {_BUILT_IN_LOSS_HINT}")
        self._require_max_targets(self.statistics["target_count"])

    def require_regression(self) -> None:
        if not self.loss.is_regression or "absolute_error" not in self.statistics:
            self._raise(
                f"loss='absolute_error' or loss='squared_error', but the loss is {self.loss.name}. "
                f"{_BUILT_IN_LOSS_HINT}"
            )

    def require_squared_error(self) -> None:
        if not self.loss.is_named("squared_error"):
            self._raise(
                f"loss='squared_error', with the loss_range of the squared errors, but the loss is {self.loss.name}."
            )

    def require_target_values(self) -> None:
        values = self.statistics.get("target_values")
        if values is None or np.isnan(values[..., 0]).any():
            self._raise(
                f"the same number of targets in each sample, at most {MAX_REGRESSION_OUTPUTS} and none masked. Use "
                f"rmse instead. {_BUILT_IN_LOSS_HINT}"
            )

    def require_loss_range(self) -> None:
        if self.loss.range is None:
            self._raise(
                f"a finite range for the {self.loss.name} loss. Pass loss_range=(0, high), chosen without the held-out "
                "data, and clip=True if a loss can exceed it."
            )

    def require_fixed_cells(self) -> None:
        if self.loss.range is None or not self.has_independent_cells:
            self._raise(
                "a finite loss_range, and cells that were fixed without the held-out samples, such as Labels or Groups."
            )

    def _require_max_targets(self, target_counts: np.ndarray) -> None:
        if (
            self.max_targets is not None
            and (largest_count := target_counts.max(initial=0)) > self.max_targets
        ):
            self._raise(
                f"samples of at most max_targets={self.max_targets:,} targets, but one has {largest_count:,}. Pass the "
                "largest number that any new sample can have, or truncate the samples."
            )

    def _raise(self, requirement: str) -> NoReturn:
        raise LightningBoundsError(f"{self.subject} needs {requirement}")


def require_predictions(
    subject: str, predictions: ClassPredictions | None, needs_two_classes: bool, needs_scores: bool
) -> ClassPredictions:
    """Return `predictions`, or raise `LightningBoundsError` if they are None or lack the required classes or scores.

    `subject` names the metric or function in the error message.
    """
    if predictions is None:
        raise LightningBoundsError(
            f"{subject} needs a classifier with one label per sample, and a built-in classification loss. It cannot "
            "be computed for regression, tokens, pixels or several labels, nor with step= or a loss function. "
            "For soft labels, pass loss='zero_one'. For several labels use macro_f1, and for masks dice or iou."
        )
    if needs_two_classes and len(predictions.labels) != 2:
        raise LightningBoundsError(
            f"{subject} is for two classes, but there are {len(predictions.labels)}. Use balanced_accuracy, or "
            "cells=Labels(...) for an interval on each class."
        )
    if needs_scores and predictions.score is None:
        raise LightningBoundsError(
            f"{subject} needs scores, but the scored outputs are predicted labels. If the step also computes scores, "
            "pass loss='brier' to use them."
        )
    return predictions


def order_binary_classes(predictions: ClassPredictions, positive: Hashable) -> ClassPredictions:
    """Reorder two classes so that `positive` has index 1. It defaults to the greater of two numeric labels."""
    if positive is None and isinstance(predictions.labels[1], str):
        raise LightningBoundsError(
            f"The positive class is ambiguous for the labels {predictions.labels}. Pass one of them as positive=."
        )
    return predictions if positive is None else predictions.with_positive_class(positive)
