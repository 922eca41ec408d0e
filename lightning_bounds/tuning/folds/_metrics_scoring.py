"""Scoring of a fold by every metric that the module logs in validation."""

import math
import re
from collections.abc import Mapping

import lightning.pytorch as pl
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._metric_names import infer_mode
from lightning_bounds.scoring._losses import LossOptions
from lightning_bounds.tuning.executors._executor import ScoreWithMetrics
from lightning_bounds.tuning.folds._fold_scoring import LoggedMetricScoring, ScoringMethod


class AllMetricsScoring(LoggedMetricScoring):
    """Scoring that records every logged metric. The score, by which two runs of a job are compared, is one of them."""

    def __init__(self) -> None:
        super().__init__("each logged metric", "min", LossOptions())

    def copy_for_fit(self, trainer: pl.Trainer) -> ScoringMethod:
        return self

    def _get_logged_score(self, metrics: Mapping[str, Tensor]) -> float:
        """Return the first finite metric, preferring a loss, together with all ``metrics``."""
        # Every validation loader gets the fold's rows, so the keys of further loaders would mislead.
        values = {
            key: float(value)
            for key, value in metrics.items()
            if not re.search(r"/dataloader_idx_[1-9]", key)
        }
        if not values:
            raise LightningBoundsError(
                "CrossValidation reports what the module logs in validation, but it logs nothing. "
                "Call self.log in validation_step or in on_validation_epoch_end."
            )
        key = min(values, key=lambda key: (not math.isfinite(values[key]), infer_mode(key) != "min", key))
        return ScoreWithMetrics(values[key], values)
