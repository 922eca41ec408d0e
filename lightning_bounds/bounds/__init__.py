"""Conversion of losses to reports: the streaming metric, the report, and evaluation without a Trainer."""

from lightning_bounds.bounds._certification import certify_robustness
from lightning_bounds.bounds._comparison import Comparison
from lightning_bounds.bounds._evaluation import compare, evaluate
from lightning_bounds.bounds._metric import LocalBounds
from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.bounds._thresholds import choose_threshold

__all__ = [
    "BoundReport",
    "Comparison",
    "LocalBounds",
    "certify_robustness",
    "choose_threshold",
    "compare",
    "evaluate",
]
