"""The formulas, as pure functions."""

from lightning_bounds.theory import (
    betting,
    budget,
    cross_validation,
    deviation,
    gaffke,
    holdout,
    local,
    order,
    ratio,
    sequential,
    smoothness,
    uncertainty,
    weighted,
)
from lightning_bounds.theory.planning import samples_needed

__all__ = [
    "betting",
    "budget",
    "cross_validation",
    "deviation",
    "gaffke",
    "holdout",
    "local",
    "order",
    "ratio",
    "samples_needed",
    "sequential",
    "smoothness",
    "uncertainty",
    "weighted",
]
