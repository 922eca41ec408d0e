"""The per-sample statistics that metrics need besides a loss and a predicted class, such as a mask's overlaps.

Each is a tensor with one row for each sample, computed without synchronizing with the device. Its size does not depend
on the number of pixels or tokens.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.data._arrays import Array, try_as_tensor
from lightning_bounds.scoring._elements import ElementBatch
from lightning_bounds.scoring._losses import promote_to_float
from lightning_bounds.scoring._predictions import apply_threshold
from lightning_bounds.scoring._scoring_spec import ScoringSpec

MAX_MASK_CLASSES, MAX_REGRESSION_OUTPUTS = 1024, 64
#: The statistics of the metrics that are means over the classes.
CLASS_MEAN_STATISTICS = frozenset({"mask_counts", "label_outcomes"})
#: The values of `label_outcomes`, which are 2 * target + prediction. An ignored label is 0, like a true negative.
FALSE_POSITIVE, FALSE_NEGATIVE, TRUE_POSITIVE = 1, 2, 3


@dataclass(frozen=True)
class SampleStatistics:
    """The elements of `sample_count` samples, with a method `compute_<name>` for each statistic.

    A method returns None if its statistic does not apply to these outputs and targets.
    """

    elements: ElementBatch
    spec: ScoringSpec
    sample_count: int
    is_classification: bool

    @classmethod
    def from_arrays(
        cls, outputs: Array, target: Array, spec: ScoringSpec, is_classification: bool
    ) -> "SampleStatistics | None":
        """Wrap an estimator's predicted labels or values. Return None unless they match `target` in size and type."""
        predicted, true = try_as_tensor(outputs), try_as_tensor(target)
        if predicted is None or true is None or predicted.numel() != true.numel():
            return None
        if is_classification and (predicted != (predicted := predicted.long())).any():
            return None
        elements = ElementBatch(predicted.flatten(), true.flatten(), tuple(true.shape), None)
        return cls(elements, spec, len(true), is_classification)

    def compute_statistics(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Return those of the statistics `names` that apply."""
        return {name: values for name in names if (values := getattr(self, f"compute_{name}")()) is not None}

    def compute_target_count(self) -> Tensor:
        """Return the number of each sample's targets that count, such as its tokens without the padding."""
        return self._valid_mask.sum(1)

    def compute_absolute_error(self) -> Tensor | None:
        """Return each sample's mean absolute error."""
        if self.is_classification:
            return None
        residuals = promote_to_float(self.elements.outputs) - promote_to_float(self.elements.target)
        return self._average_by_sample(residuals.abs())

    def compute_target_values(self) -> Tensor | None:
        """Return `[sample, output]` rows of the regression target and its squared error, or NaN if it is ignored."""
        if self.is_classification or self._valid_mask.shape[1] > MAX_REGRESSION_OUTPUTS:
            return None
        outputs, target = promote_to_float(self.elements.outputs), promote_to_float(self.elements.target)
        values = torch.stack(
            [self._group_by_sample(target), self._group_by_sample((outputs - target).square())], 2
        )
        return values.where(self._valid_mask[..., None], math.nan)

    def compute_positive_fraction(self) -> Tensor | None:
        """Return the fraction of each sample's binary targets that are 1, or NaN if one is not 0 or 1."""
        if not self._has_binary_elements:
            return None
        target = self.elements.target.float()
        return self._average_by_sample(target.where((target == 0) | (target == 1), math.nan))

    def compute_label_outcomes(self) -> Tensor | None:
        """Return 2 * target + prediction for each sample and label of a multi-label model, or -1 if not binary."""
        if not self._has_binary_elements or len(self.elements.shape) != 2 or self.spec.flattened:
            return None
        true, predicted = self._labels
        outcomes = (2 * true + predicted).where((true | predicted) >> 1 == 0, -1)
        return self._group_by_sample(outcomes).where(self._valid_mask, 0).to(torch.int8)

    def compute_mask_counts(self) -> Tensor | None:
        """Return `[sample, class]` rows of the overlap, the union, the counted pixels and all pixels of masks.

        With two classes only the foreground, class 1, has a row. A union is -1 if a label is outside the classes.
        """
        shape, ignore_index = self.elements.shape, self.spec.output_spec.ignore_index
        class_count = self._class_count or 2
        if not self._has_several_labels or class_count > MAX_MASK_CLASSES:
            return None
        has_channel_axis = len(shape) >= 4 and not self.spec.flattened
        channel_count = shape[1] if has_channel_axis else self.spec.channel_count or 1
        true, predicted, is_valid = (
            values.reshape(self.sample_count, channel_count if self._class_count is None else 1, -1)
            for values in (*map(self._group_by_sample, self._labels), self._valid_mask)
        )

        def count_by_class(labels: Tensor, mask: Tensor) -> Tensor:
            if class_count == 2:
                return ((labels == 1) & mask).sum(2, dtype=torch.int32)
            counts = labels.new_zeros((self.sample_count, class_count), dtype=torch.int32)
            counts.scatter_add_(1, labels[:, 0].clamp(0, class_count - 1), mask[:, 0].int())
            if ignore_index is not None and 0 <= ignore_index < class_count:
                return torch.cat([counts[:, :ignore_index], counts[:, ignore_index + 1 :]], 1)
            return counts

        overlaps = count_by_class(true, is_valid & (true == predicted))
        unions = count_by_class(true, is_valid) + count_by_class(predicted, is_valid) - overlaps
        is_out_of_range = (true.minimum(predicted) < 0) | (true.maximum(predicted) >= class_count)
        unions = unions.masked_fill((is_out_of_range & is_valid).any(2), -1)
        valid_counts = is_valid.sum(2, dtype=torch.int32).expand_as(unions)
        return torch.stack([overlaps, unions, valid_counts, torch.full_like(unions, true.shape[2])], 2)

    @property
    def _class_count(self) -> int | None:
        """The number of mutually exclusive classes, or None if each output is taken to be a binary prediction."""
        outputs = self.elements.outputs
        if outputs.ndim == 2:
            return outputs.shape[1]
        declared_count = self.spec.output_spec.class_count
        return None if outputs.is_floating_point() or declared_count == 1 else declared_count

    @property
    def _has_several_labels(self) -> bool:
        return self.is_classification and len(self.elements.target) > self.sample_count

    @property
    def _has_binary_elements(self) -> bool:
        return self._has_several_labels and self._class_count is None

    @cached_property
    def _labels(self) -> tuple[Tensor, Tensor]:
        """The true and the predicted label of each element. A NaN output predicts a wrong label."""
        outputs, target = self.elements.outputs, self.elements.target
        target = target.argmax(1) if target.ndim == 2 else target
        true = (target.round() if target.is_floating_point() else target).long()
        if not outputs.is_floating_point():
            return true, outputs.long()
        if outputs.ndim == 2:
            outputs, predicted = outputs.max(1)
        else:
            predicted = apply_threshold(
                outputs.float(), self.spec.from_logits, self.spec.output_spec.threshold
            )
        return true, torch.where(outputs.isnan(), true == 0, predicted).long()

    @cached_property
    def _valid_mask(self) -> Tensor:
        """A mask of the elements that count, with one row for each sample."""
        mask, target = self.elements.valid_mask, self.elements.target
        return self._group_by_sample(target.new_ones(len(target), dtype=torch.bool) if mask is None else mask)

    def _group_by_sample(self, values: Tensor) -> Tensor:
        return self.elements.group_by_sample(values, self.sample_count, self.spec.time_first)

    def _average_by_sample(self, values: Tensor) -> Tensor:
        return self.elements.average_by_sample(values, self.sample_count, self.spec.time_first)[0]


def mark_worst_outcome(name: str, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the statistic `name` with the samples in `mask` predicted as badly as possible, and their targets kept."""
    values = values.copy()
    if name == "absolute_error":
        values[mask] = np.inf
    elif name == "target_values":
        values[mask, :, 1] = np.inf
    elif name == "label_outcomes":
        values[mask] = np.where(values[mask] >= FALSE_NEGATIVE, FALSE_NEGATIVE, FALSE_POSITIVE)
    elif name == "mask_counts":
        values[mask, :, 0], values[mask, :, 1] = 0, values[mask, :, 2]
    return values
