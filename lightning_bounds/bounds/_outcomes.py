"""One model's loss and prediction for each held-out sample, gathered from all ranks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.bounds._held_out import HeldOutRows
from lightning_bounds.scoring._predictions import ScoreScale
from lightning_bounds.scoring._sample_statistics import mark_worst_outcome

_MAX_EXAMPLES, _CHUNK_ROWS = 8, 2**18


@dataclass(frozen=True)
class ClassPredictions:
    """A classifier's :class:`Predictions`, with each class encoded as its index in `labels`.

    `names` are the classes' display names. They equal `labels`, unless the dataset or the cells name the classes.
    """

    labels: list[Hashable]
    names: list[Hashable]
    true: np.ndarray
    predicted: np.ndarray
    score: np.ndarray | None
    scale: ScoreScale

    def take(self, rows: np.ndarray | slice) -> "ClassPredictions":
        """Return the subset at `rows`, which may be indices, a mask or a slice."""
        score = None if self.score is None else self.score[rows]
        return replace(self, true=self.true[rows], predicted=self.predicted[rows], score=score)

    def compute_confidence(self, rows: np.ndarray) -> np.ndarray:
        """Return values that increase with the model's confidence on `rows`, or zeros if there are no scores."""
        if self.score is None:
            return np.zeros(len(rows))
        score = self.score[rows]
        return np.abs(score - (self.scale == "probability") / 2) if len(self.labels) == 2 else score

    def mark_incorrect(self, mask: np.ndarray) -> "ClassPredictions":
        """Return a copy in which the samples in `mask` have an incorrect prediction and the worst possible score."""
        if not mask.any():
            return self
        worst_scores = np.where(self.true == 1, -np.inf, np.inf)
        score = None if self.score is None else np.where(mask, worst_scores, self.score)
        return replace(self, predicted=np.where(mask, self.true == 0, self.predicted), score=score)

    def with_positive_class(self, label: Hashable) -> "ClassPredictions":
        """Return binary predictions in which the class `label` has index 1, with the scores flipped if necessary."""
        if label not in self.labels:
            raise LightningBoundsError(
                f"positive={label!r} is not one of the classes, which are {self.labels}."
            )
        if label == self.labels[1]:
            return self
        score = None if self.score is None else (self.scale == "probability") - self.score.astype(float)
        return ClassPredictions(
            self.labels[::-1], self.names[::-1], 1 - self.true, 1 - self.predicted, score, self.scale
        )


def encode_classes(
    class_arrays: Sequence[np.ndarray], class_count: int | None, vocabulary: Sequence[Hashable]
) -> tuple[list[Hashable], list[np.ndarray]]:
    """Return the sorted class labels, and `class_arrays` converted to indices into them.

    The values of `class_arrays` are indices below `class_count` if it is known, otherwise indices into `vocabulary` if
    it is not empty, and otherwise the labels themselves.
    """
    if class_count is not None:
        return [*range(class_count)], list(class_arrays)
    if vocabulary:
        order = sorted(
            range(len(vocabulary)), key=lambda index: (isinstance(vocabulary[index], str), vocabulary[index])
        )
        return [vocabulary[index] for index in order], [
            np.argsort(order).astype(np.int32)[classes] for classes in class_arrays
        ]
    unique_labels = np.unique(np.concatenate([np.unique(classes) for classes in class_arrays]))
    unique_labels = np.arange(2) if set(unique_labels.tolist()) <= {0, 1} else unique_labels
    return [int(label) for label in unique_labels], [
        np.searchsorted(unique_labels, classes).astype(np.int32) for classes in class_arrays
    ]


@dataclass(frozen=True)
class SampleOutcomes:
    """The loss and the prediction of each held-out sample that has a target.

    Attributes:
        unit_losses: The losses scaled to [0, 1]. The original losses are `low + width * unit_losses`.
        unclipped_losses: The losses before clipping and scaling.
        predictions: The true and predicted classes, or None if the model is not a classifier.
        binary: Whether the loss is declared to take only the two ends of its range.
        centroid_ids: The indices of the samples that define the `num_cells` cells.
        statistics: Further per-sample statistics by name, from :class:`SampleStatistics`.
        is_squared_error: Whether the loss is the built-in squared error.
    """

    rows: HeldOutRows
    unit_losses: np.ndarray
    unclipped_losses: np.ndarray
    predictions: ClassPredictions | None
    low: float
    width: float
    binary: bool
    num_cells: int
    centroid_ids: np.ndarray
    statistics: dict[str, np.ndarray] = field(default_factory=dict)
    is_squared_error: bool = False

    def take(self, rows: np.ndarray) -> "SampleOutcomes":
        """Return the subset at `rows`, which may be indices or a mask."""
        predictions = self.predictions and self.predictions.take(rows)
        return replace(
            self,
            rows=self.rows.take(rows),
            unit_losses=self.unit_losses[rows],
            unclipped_losses=self.unclipped_losses[rows],
            predictions=predictions,
            statistics={name: values[rows] for name, values in self.statistics.items()},
        )

    def sort_by_loss(self, rows: np.ndarray, by_cell: bool = False) -> np.ndarray:
        """Sort `rows` by descending loss, then by descending confidence. If `by_cell`, sort by cell first."""
        sort_keys = [
            self.rows.ids[rows],
            *([] if self.predictions is None else [-self.predictions.compute_confidence(rows)]),
            -self.unit_losses[rows],
        ]
        return rows[np.lexsort([*sort_keys, self.rows.cells[rows]] if by_cell else sort_keys)]

    def select_examples(self, rows: np.ndarray) -> list[int]:
        """Return the dataset indices of up to `_MAX_EXAMPLES` of `rows`, by descending loss, omitting zero losses."""
        return self.rows.ids[self.sort_by_loss(rows[self.unit_losses[rows] > 0])[:_MAX_EXAMPLES]].tolist()

    def select_examples_by_cell(self) -> list[list[int]]:
        """Return the result of `select_examples` for each cell, computed in chunks to limit memory."""
        top_rows = np.empty(0, np.int64)
        for start in range(0, len(self.unit_losses), _CHUNK_ROWS):
            nonzero_rows = start + np.flatnonzero(self.unit_losses[start : start + _CHUNK_ROWS])
            order = self.sort_by_loss(np.r_[top_rows, nonzero_rows], by_cell=True)
            cells = self.rows.cells[order]
            top_rows = order[np.arange(len(order)) - np.searchsorted(cells, cells) < _MAX_EXAMPLES]
        cell_offsets, ids = (
            np.searchsorted(self.rows.cells[top_rows], np.arange(self.num_cells + 1)),
            self.rows.ids[top_rows].tolist(),
        )
        return [ids[start:end] for start, end in pairwise(cell_offsets.tolist())]

    def count_classes(self) -> int | None:
        """Return the number of classes of a classifier, or of those that its masks' metrics average, or else None."""
        if self.predictions is not None:
            return len(self.predictions.labels)
        counts = self.statistics.get("mask_counts", self.statistics.get("label_outcomes"))
        return counts.shape[1] if counts is not None and counts.shape[1] > 1 else None

    def sort_by_id(self) -> "SampleOutcomes":
        """Return the outcomes in the order of the dataset, so that seeded draws do not depend on the sampler."""
        return self.take(np.argsort(self.rows.ids, kind="stable"))

    def take_one_per_group(self) -> "SampleOutcomes":
        """Return the outcomes of one random sample per group, which are independent of each other."""
        return self if self.rows.groups is None else self.take(self.rows.sample_one_per_group())

    def build_duplicate_variants(self) -> list["SampleOutcomes"]:
        """Return the variants for which a bound must hold: duplicates set to the worst outcome, and duplicates removed.

        If there are no duplicates, the only variant is `self`.
        """
        is_duplicate = self.rows.is_duplicate
        if not is_duplicate.any():
            return [self]
        worst_case = replace(
            self,
            rows=replace(self.rows, is_duplicate=np.zeros_like(is_duplicate)),
            unit_losses=np.where(is_duplicate, 1, self.unit_losses),
            unclipped_losses=np.where(is_duplicate, np.inf, self.unclipped_losses),
            predictions=self.predictions and self.predictions.mark_incorrect(is_duplicate),
            statistics={
                name: mark_worst_outcome(name, values, is_duplicate)
                for name, values in self.statistics.items()
            },
        )
        return [worst_case, self.take(~is_duplicate)]
