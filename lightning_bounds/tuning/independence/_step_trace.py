"""Observations of training steps, and their comparison within rounding error."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import lightning.pytorch as pl
import torch
from torch import Tensor

_FULL_PRECISION_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 5e-2
_ABSOLUTE_TOLERANCE = 1e-12


@dataclass
class StepTrace:
    """The values that were observed in a short fit.

    Attributes:
        values: The observations by name, such as ``"the loss in step 1"``, in the order in which they were made.
        error: The class name of the exception that ended the fit, or None.
        tolerance: The relative difference that rounding can cause.
    """

    values: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    tolerance: float = _FULL_PRECISION_TOLERANCE

    def find_difference(self, other: "StepTrace", margins: Mapping[str, float] | None = None) -> str | None:
        """Describe the first observation that differs in ``other``, or return None.

        ``margins`` are absolute differences that are tolerated, by name.
        """
        for name, value in self.values.items():
            if (other_value := other.values.get(name)) is None:
                break
            margin = max((margins or {}).get(name, 0), _ABSOLUTE_TOLERANCE)
            is_close = math.isclose(value, other_value, rel_tol=self.tolerance, abs_tol=margin)
            if not is_close and not (math.isnan(value) and math.isnan(other_value)):
                return f"{name} changed from {value:.4g} to {other_value:.4g}"
        if self.error != other.error:
            return f"the fit's error changed from {self.error} to {other.error}"
        return None if self.values.keys() == other.values.keys() else "the number of steps changed"


def get_tolerance(trainer: pl.Trainer) -> float:
    """Return the relative difference that rounding can cause at the precision of ``trainer``."""
    return _HALF_PRECISION_TOLERANCE if "16" in str(trainer.precision) else _FULL_PRECISION_TOLERANCE


def compute_norm(tensors: Iterable[Tensor | None]) -> float:
    """Return the Euclidean norm of all initialized ``tensors`` together."""
    norms = [
        (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().norm().float()
        for tensor in tensors
        if tensor is not None and not torch.nn.parameter.is_lazy(tensor) and tensor.is_floating_point()
    ]
    return torch.stack([norm.to(norms[0].device) for norm in norms]).norm().item() if norms else 0.0
