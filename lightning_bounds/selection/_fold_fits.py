"""The fits of one candidate on the folds: their rows, models, out-of-fold predictions and ensemble."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import Array
from lightning_bounds.selection._folds import FoldIndices


class FoldFits(ABC):
    """The source of a candidate's fold models. It refers to the training data, so it is copied and pickled as None.

    Args:
        row_count: The number of rows of the dataset.
    """

    def __init__(self, row_count: int) -> None:
        self._row_count = row_count

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @abstractmethod
    def list_indices(self) -> list[FoldIndices]:
        """Return each fold's training rows and held-out rows, as indices into the dataset."""

    @abstractmethod
    def build_models(self) -> list[Any]:
        """Return each fold's trained model."""

    @abstractmethod
    def predict_folds(self) -> list[Any]:
        """Return the predictions of each of `models` for its held-out rows: arrays, or containers of arrays."""

    @abstractmethod
    def build_ensemble(self) -> Any:
        """Return a model that combines the predictions of `models`."""

    @property
    def predicts_labels(self) -> bool:
        """Whether even floating-point predictions are class labels."""
        return False

    @cached_property
    def models(self) -> list[Any]:
        return self.build_models()

    @cached_property
    def predictions(self) -> Any:
        """The held-out predictions of all folds, in dataset order."""
        held_out_rows = np.concatenate([rows for _, rows in self.list_indices()])
        return tree_map(
            lambda *parts: _sort_by_row(
                concatenate_predictions(parts), held_out_rows, self._row_count, self.predicts_labels
            ),
            *self.predict_folds(),
        )


class FoldAccess:
    """The base class of results that give access to the fold fits of their selected model."""

    fold_fits: FoldFits | None

    @property
    def fold_indices(self) -> list[FoldIndices]:
        """Each fold's `(training rows, held-out rows)`, as indices into the training dataset."""
        return self._get_fold_fits().list_indices()

    @property
    def fold_models(self) -> list[Any]:
        """The model that was trained on each fold. One whose weights were not kept is trained again on first access."""
        return self._get_fold_fits().models

    @property
    def oof_predictions(self) -> Any:
        """Each row's prediction by the fold model that was not trained on it, in dataset order.

        A row that several folds hold out gets their mean, and one that no fold holds out gets NaN.
        """
        return self._get_fold_fits().predictions

    def build_ensemble(self) -> Any:
        """Return a model that averages `fold_models`. Evaluate it only on rows that were not in the training data."""
        return self._get_fold_fits().build_ensemble()

    def _get_fold_fits(self) -> FoldFits:
        if self.fold_fits is None:
            raise LightningBoundsError(
                "The folds and their models exist only in the process that ran them, which is rank 0 under DDP. This "
                "result was loaded, copied or sent from there. Save build_ensemble() in that process, or run again."
            )
        return self.fold_fits


def concatenate_predictions(parts: Sequence[Array]) -> Array:
    """Concatenate tensors or arrays. Raise unless their rows have one shape."""
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise LightningBoundsError(
            f"The predictions of different samples have the shapes {min(shapes)} and {max(shapes)}, so they do not "
            "form one array. Pad them to a fixed size, or predict with fold_models on the rows of fold_indices."
        )
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts)


def _sort_by_row(values: Any, rows: np.ndarray, row_count: int, are_labels: bool) -> Array:
    """Return an array with `row_count` rows from `values`, which are the predictions for `rows`."""
    counts = np.bincount(rows, minlength=row_count)
    if (counts == 1).all():
        return values[np.argsort(rows)]
    array = np.asarray(values)
    if (are_labels or array.dtype.kind != "f") and counts.max() > 1:
        raise LightningBoundsError(
            "The predictions are labels, which cannot be averaged over the folds that hold out one row. "
            "Predict with fold_models on the rows of fold_indices instead."
        )
    shape = (row_count, *array.shape[1:])
    if array.dtype.kind not in "biuf":
        labels = np.full(shape, None, object)
        labels[rows] = array
        return labels
    totals = np.zeros(shape, array.dtype if array.dtype.kind == "f" else float)
    np.add.at(totals, rows, array)
    with np.errstate(invalid="ignore"):
        totals /= counts.reshape(-1, *[1] * (array.ndim - 1))
    return torch.from_numpy(totals) if isinstance(values, Tensor) else totals
