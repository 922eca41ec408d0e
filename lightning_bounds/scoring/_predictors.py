"""Models that are not modules: scikit-learn estimators, and functions that return labels."""

import numpy as np
import torch
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import is_array, try_as_tensor
from lightning_bounds.data._batches import Batch
from lightning_bounds.scoring._losses import Loss
from lightning_bounds.scoring._steps import Model


def is_estimator(model: Model) -> bool:
    """Return whether ``model`` is treated as a scikit-learn estimator, as every non-callable model is."""
    return not callable(model)


def choose_estimator_loss(estimator: Model) -> str:
    """Return the loss name for ``loss="auto"``: ``squared_error`` for a regressor, and otherwise ``zero_one``."""
    estimator_type = (
        estimator.__sklearn_tags__().estimator_type if hasattr(estimator, "__sklearn_tags__") else None
    )
    if estimator_type == "regressor":
        return "squared_error"
    return "zero_one"


def are_string_labels(outputs: Batch) -> bool:
    """Return whether a model's ``outputs`` are non-numeric labels, such as strings."""
    is_string_sequence = isinstance(outputs, list | tuple) and isinstance(outputs[0], str)
    return is_string_sequence or (
        is_array(outputs) and not isinstance(outputs, Tensor) and try_as_tensor(outputs) is None
    )


def compute_label_errors(loss: Loss, labels: np.ndarray, target: np.ndarray) -> Tensor:
    """Return the zero-one loss of each sample's predicted ``labels``, or raise if ``loss`` is another loss."""
    if not loss.is_named("zero_one"):
        raise LightningBoundsError(
            f"The model gives labels, on which loss={loss.name!r} cannot be computed. Use 'zero_one'."
        )
    return torch.from_numpy(
        (labels.reshape(len(target), -1) != target.reshape(len(target), -1)).any(1)
    ).float()
