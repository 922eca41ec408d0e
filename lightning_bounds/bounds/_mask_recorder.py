"""The true and predicted masks of a segmentation model's worst held-out samples, recorded while they are scored.

They cannot be computed when the report is read, because the weights may have changed by then.
"""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.data._arrays import to_numpy
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.reporting._mask_plots import IGNORED_CLASS, MaskExamples
from lightning_bounds.scoring._predictions import Predictions
from lightning_bounds.scoring._scorer import ScoredBatch, Scorer

_MAX_EXAMPLES, _MASK_SIZE = 8, 96


class MaskRecorder:
    """Keeps thumbnails of the masks with the highest losses under `scorer`, without synchronizing with the device."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._ids: list[np.ndarray] = []
        self._sample_count = self._class_count = 0
        # The losses, the indices into the concatenated `_ids`, and the masks, with shape (samples, 2, height, width).
        self._worst: list[Tensor] = []

    def add_batch(self, scored: ScoredBatch, ids: np.ndarray) -> None:
        """Record the first `len(ids)` samples of a batch, if each has a class for every pixel of one 2-D grid."""
        elements, spec = scored.elements, self._scorer.scoring_spec
        if elements is None or spec is None or not self._scorer.loss.is_classification or not len(ids):
            return
        grid = [size for size in elements.shape[1:] if size > 1]
        if len(grid) != 2 or elements.shape[0] != len(scored.losses) or spec.time_first:
            return
        losses, indices = scored.losses[: len(ids)].float().topk(min(len(ids), _MAX_EXAMPLES))
        row_stride, column_stride = (math.ceil(size / _MASK_SIZE) for size in grid)

        def subsample(values: Tensor) -> Tensor:
            return values.unflatten(0, (-1, *grid))[:, ::row_stride, ::column_stride][indices]

        target = subsample(elements.target)
        predictions = Predictions.from_outputs(
            subsample(elements.outputs).flatten(0, 2),
            target.flatten(0, 2),
            spec.from_logits,
            spec.output_spec,
        )
        masks = torch.stack([predictions.true, predictions.predicted]).int().view(2, *target.shape[:3])
        if elements.valid_mask is not None:
            masks = masks.masked_fill(~subsample(elements.valid_mask), IGNORED_CLASS)
        for axis in (2, 3):  # The masks of all batches get one size.
            pixels = torch.arange(_MASK_SIZE, device=masks.device) * masks.shape[axis] // _MASK_SIZE
            masks = masks.index_select(axis, pixels)
        candidates = [losses, indices + self._sample_count, masks.transpose(0, 1)]
        if self._worst:
            candidates = [torch.cat(pair) for pair in zip(self._worst, candidates, strict=True)]
        order = candidates[0].argsort(descending=True, stable=True)[:_MAX_EXAMPLES]
        self._worst = [values[order] for values in candidates]
        self._ids.append(ids)
        self._sample_count, self._class_count = self._sample_count + len(ids), predictions.class_count or 0

    def gather_examples(
        self, ranks: RankGroup, name_classes: Callable[[Sequence[Hashable]], list[Hashable]]
    ) -> MaskExamples | None:
        """Return the worst samples of all ranks, or None if none has a positive loss. All ranks must call this."""
        arrays = list(map(to_numpy, self._worst))
        if arrays:
            arrays[1] = np.concatenate(self._ids)[arrays[1]]
        rank_arrays, class_counts = zip(*ranks.gather((arrays, self._class_count)), strict=True)
        if not any(rank_arrays):
            return None
        losses, rows, masks = map(np.concatenate, zip(*filter(None, rank_arrays), strict=True))
        order = np.lexsort((rows, -losses))[: min(_MAX_EXAMPLES, np.count_nonzero(losses > 0))]
        if not len(order):
            return None
        labels: list[Hashable] = [*range(max(class_counts))]
        labels = labels or [label for label in np.unique(masks).tolist() if label != IGNORED_CLASS]
        names = dict(zip(labels, map(str, name_classes(labels)), strict=True))
        return MaskExamples(rows[order], losses[order], masks[order], names)
