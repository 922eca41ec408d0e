"""Generalization bounds and model selection for PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_bounds import selection, theory
    from lightning_bounds._errors import LightningBoundsError
    from lightning_bounds.bounds import (
        BoundReport,
        Comparison,
        LocalBounds,
        certify_robustness,
        choose_threshold,
        compare,
        evaluate,
    )
    from lightning_bounds.callbacks._cross_validation_callback import CrossValidation
    from lightning_bounds.callbacks._model_selection import ModelSelection
    from lightning_bounds.callbacks.bounds._generalization_bounds import GeneralizationBounds
    from lightning_bounds.cells import Cells, FeatureCells, Groups, Labels, Product, Voronoi
    from lightning_bounds.selection import (
        Candidates,
        Grid,
        LeastSquares,
        MajorityVote,
        Partitions,
        SearchSpace,
        SelectionResult,
        Space,
        Subsets,
        select_model,
    )
    from lightning_bounds.theory import samples_needed
    from lightning_bounds.tuning._cross_validation_result import CrossValidationResult
    from lightning_bounds.tuning.winner._ensemble import FoldEnsemble

__all__ = [
    "BoundReport",
    "Candidates",
    "Cells",
    "Comparison",
    "CrossValidation",
    "CrossValidationResult",
    "FeatureCells",
    "FoldEnsemble",
    "GeneralizationBounds",
    "Grid",
    "Groups",
    "Labels",
    "LeastSquares",
    "LightningBoundsError",
    "LocalBounds",
    "MajorityVote",
    "ModelSelection",
    "Partitions",
    "Product",
    "SearchSpace",
    "SelectionResult",
    "Space",
    "Subsets",
    "Voronoi",
    "certify_robustness",
    "choose_threshold",
    "compare",
    "evaluate",
    "samples_needed",
    "select_model",
    "selection",
    "theory",
]

# Public names are imported on first access, so that importing the package loads no unused library.
_EXPORTS_BY_MODULE = {
    "callbacks.bounds._generalization_bounds": "GeneralizationBounds",
    "callbacks._model_selection": "ModelSelection",
    "callbacks._cross_validation_callback": "CrossValidation",
    "tuning._cross_validation_result": "CrossValidationResult",
    "tuning.winner._ensemble": "FoldEnsemble",
    "bounds": "BoundReport Comparison LocalBounds certify_robustness choose_threshold compare evaluate",
    "_errors": "LightningBoundsError",
    "theory": "samples_needed",
    "cells": "Cells FeatureCells Groups Labels Product Voronoi",
    "selection": "Candidates Grid LeastSquares MajorityVote Partitions SearchSpace SelectionResult Space "
    "Subsets select_model",
}


def __getattr__(name: str) -> Any:
    """Import and return the public object or subpackage ``name`` on access."""
    for module_name, names in _EXPORTS_BY_MODULE.items():
        if name in names.split():
            return getattr(import_module(f".{module_name}", __name__), name)
    if name in __all__:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
