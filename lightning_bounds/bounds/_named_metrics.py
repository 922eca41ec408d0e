"""The metrics that `metrics=` names: validation of the names, and computation of their estimates and bounds."""

import difflib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._metric_names import METRICS, MetricSpec, find_metric
from lightning_bounds.bounds import _metric_functions as metric_functions
from lightning_bounds.bounds._metric_requirements import (
    PERPLEXITY_HINT,
    MetricRequirements,
    order_binary_classes,
)
from lightning_bounds.bounds._outcomes import ClassPredictions, SampleOutcomes
from lightning_bounds.scoring._losses import Loss
from lightning_bounds.scoring._scorer import PredictionDetail

_AVERAGE_PRECISION_NAMES = ("average_precision", "ap", "map", "auprc", "aupr", "pr_auc")


@dataclass(frozen=True)
class MetricSettings:
    """The validated `metrics=`, `positive=` and `max_targets=` arguments."""

    names: tuple[str, ...] | None
    positive: Hashable = None
    max_targets: int | None = None

    @classmethod
    def from_arguments(
        cls, names: str | Iterable[str] | None, positive: Hashable, max_targets: int | None
    ) -> "MetricSettings":
        """Validate and deduplicate `names`. Raise `LightningBoundsError` for an unknown metric."""
        name_list = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
        for name in () if names is None else name_list:
            if "tokens" in _resolve_metric(name).requirements and max_targets is None:
                raise LightningBoundsError(
                    f"The metric {name} needs a limit on a sequence's length. {PERPLEXITY_HINT}"
                )
        return cls(
            None if names is None else tuple(dict.fromkeys(map(str, name_list))),
            positive,
            None if max_targets is None else checks.validate_count("max_targets", max_targets),
        )

    @property
    def prediction_detail(self) -> PredictionDetail:
        """What the metrics need of a classifier's predictions."""
        if self._requires("probabilities"):
            return "probabilities"
        return "scores" if self._requires("scores") else "labels"

    @property
    def uses_predicted_classes(self) -> bool:
        """Whether a metric depends on the decision threshold, and on which classes count."""
        return any(map(self._requires, ("positive_class", "classes", "classes_or_labels", "masks")))

    @property
    def statistic_names(self) -> list[str]:
        """The per-sample statistics that the metrics read."""
        return sorted(
            {statistic for name in self.names or () if (statistic := _resolve_metric(name).statistic)}
        )

    def resolve_names(self, has_range: bool) -> tuple[str, ...]:
        """Return the metrics to compute. The default is `q90` for a loss without a range, and otherwise none."""
        return self.names if self.names is not None else () if has_range else ("q90",)

    def list_keys(self, has_range: bool) -> list[str]:
        """Return the report keys of each metric's bound and estimate."""
        return [
            key for name in self.resolve_names(has_range) for key in (f"{name}_bound", f"estimate/{name}")
        ]

    def check_supported(
        self,
        predictions: ClassPredictions | None,
        statistics: Mapping[str, np.ndarray],
        loss: Loss,
        independent_cells: bool,
    ) -> None:
        """Raise `LightningBoundsError` if the predictions, statistics, loss or cells do not support a metric."""
        for name in self.names or ():
            requirements = MetricRequirements(
                f"The metric {name}",
                predictions,
                statistics,
                loss,
                independent_cells,
                self.positive,
                self.max_targets,
            )
            for requirement in _resolve_metric(name).requirements:
                getattr(requirements, f"require_{requirement}")()
            if name == "miou":
                requirements.require_several_mask_classes()

    def compute_values(self, outcomes: SampleOutcomes, has_range: bool, delta: float) -> dict[str, float]:
        """Return each metric's estimate and pessimistic bound. The bounds hold jointly with probability `1 - delta`."""
        names, values = self.resolve_names(has_range), {}
        outcomes = self._order_classes(outcomes)
        variants = outcomes.build_duplicate_variants() if names else []
        for name in names:
            metric = _resolve_metric(name)
            compute_metric = getattr(metric_functions, f"compute_{metric.name}")
            arguments = metric_functions.MetricArguments(
                delta / len(names), float(metric.percentage or 0) / 100, self.max_targets
            )
            estimates, bounds = zip(
                *(compute_metric(variant, arguments) for variant in variants), strict=True
            )
            estimate = (
                estimates[0]
                if len(variants) == 1
                else compute_metric(outcomes, replace(arguments, delta=0))[0]
            )
            values[f"{name}_bound"] = float((min if metric.mode == "max" else max)(*bounds, estimate))
            values[f"estimate/{name}"] = float(estimate)
        return values

    def compute_estimates(self, outcomes: SampleOutcomes) -> list[float]:
        """Return the estimate of each of `names`."""
        outcomes = self._order_classes(outcomes)
        return [
            getattr(metric_functions, f"compute_{metric.name}")(
                outcomes,
                metric_functions.MetricArguments(0, float(metric.percentage or 0) / 100, self.max_targets),
            )[0]
            for metric in map(_resolve_metric, self.names or ())
        ]

    def _order_classes(self, outcomes: SampleOutcomes) -> SampleOutcomes:
        """Return `outcomes` with the positive class at index 1, if a metric has a positive class."""
        if outcomes.predictions is None or not self._requires("positive_class"):
            return outcomes
        return replace(outcomes, predictions=order_binary_classes(outcomes.predictions, self.positive))

    def _requires(self, requirement: str) -> bool:
        return any(requirement in _resolve_metric(name).requirements for name in self.names or ())


def _resolve_metric(name: object) -> MetricSpec:
    """Return the metric with this `name`, or raise `LightningBoundsError` with the names that exist."""
    if isinstance(name, str) and (metric := find_metric(name)):
        return metric
    if str(name).lower() in _AVERAGE_PRECISION_NAMES:
        raise LightningBoundsError(
            f"metrics cannot include {name!r}, because no useful finite-sample bound on average precision is known. "
            "Use auroc, or precision and recall at a threshold from choose_threshold."
        )
    names = [metric.name for metric in METRICS if not metric.percentage_pattern]
    suggestion = "".join(
        f" Did you mean {match!r}?" for match in difflib.get_close_matches(str(name).lower(), names, 1, 0.8)
    )
    raise LightningBoundsError(
        f"metrics takes the names {', '.join(names)}, the mean loss in the worst part of the population such as "
        f"cvar20, and quantiles of the loss such as q90, but got {name!r}.{suggestion} "
        "For accuracy, use 1 - risk_bound."
    )
