"""Groups of dependent samples, such as those of one patient, which count as one sample in a bound."""

from collections.abc import Hashable

import numpy as np
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import Array, to_numpy
from lightning_bounds.data._batches import Batch, BatchKey, Loader, get_batch_column
from lightning_bounds.data._hashes import hash_labels
from lightning_bounds.data._row_alignment import RowAligner
from lightning_bounds.data._vectors import IntegerMultiset


class GroupSpec:
    """The parsed ``groups=`` argument: the ``key`` of the group labels in a batch, or each row's ``labels``."""

    def __init__(self, groups: BatchKey | Array) -> None:
        self.key: BatchKey | None = groups if callable(groups) or isinstance(groups, str | int) else None
        self.labels = np.empty(0, np.int64)
        if self.key is None:
            values = to_numpy(groups)
            if values.ndim == 0 or values.size != len(values):
                raise LightningBoundsError(
                    "groups must be a key of the batch, a function of the batch, or one label for each held-out "
                    f"row, but got {type(groups).__name__} of shape {values.shape}."
                )
            if values.dtype.kind in "fO" and any(
                str(label) in ("nan", "None", "<NA>") for label in values.flat
            ):
                raise LightningBoundsError(
                    "groups has a missing label. Give each row without a group a unique label."
                )
            self.labels = hash_labels(values).numpy()
        self.row_aligner = RowAligner("groups", len(self.labels), [self.labels])

    def get_batch_labels(self, batch: Batch, sample_count: int) -> Tensor:
        """Return the hashed group label of each sample in ``batch``. ``key`` must be set."""
        assert self.key is not None
        labels = hash_labels(get_batch_column(batch, self.key))
        if len(labels) != sample_count:
            raise LightningBoundsError(
                f"groups= gave {len(labels)} labels for a batch of {sample_count} samples."
            )
        return labels

    def get_training_batch_labels(self, batch: Batch, sample_count: int) -> Tensor | None:
        """Return the hashed group labels of a training batch, or None if it has none, which is allowed."""
        try:
            return None if self.key is None else self.get_batch_labels(batch, sample_count)
        except (LookupError, ValueError):
            return None

    def get_row_labels(
        self, loader: Loader, training_loader: Loader | None, split: Hashable
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels of all rows of ``loader``'s dataset, and of the rows that ``training_loader`` draws."""
        held_out_indices, training_indices = self.row_aligner.compute_entry_indices(
            loader, training_loader, split
        )
        return self.labels[held_out_indices], self.labels[training_indices]


def check_groups_disjoint(held_out_groups: np.ndarray, training_groups: IntegerMultiset) -> None:
    """Raise ``LightningBoundsError`` if one of ``held_out_groups`` occurs in ``training_groups``."""
    if shared_count := np.count_nonzero(training_groups[np.unique(held_out_groups)]):
        raise LightningBoundsError(
            f"{shared_count:,} groups have samples in both the training and the held-out data, so the bound would be "
            "false for new groups. Split by group, for example with scikit-learn's GroupShuffleSplit."
        )
