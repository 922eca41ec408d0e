"""The registry of the metrics that ``metrics=`` accepts, and whether a larger value is better under a logged key."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

#: The key of the largest risk bound, among the clean inputs and the perturbations.
ROBUST_KEY = "robust_risk_bound"
#: What is bounded for each perturbation.
PERTURBED_QUANTITIES = ("risk", "sensitivity")
_PERCENTAGE_PATTERN = r"(?:[1-9]\d?(?:\.\d*[1-9])?|0\.\d*[1-9])"


@dataclass(frozen=True)
class MetricSpec:
    """One metric. `compute_<name>` in `bounds/_metric_functions.py` gives its estimate and its bound.

    Attributes:
        label: Its name in a sentence. "{}" stands for the percentage.
        mode: "max" if a larger value is better, and otherwise "min".
        requirements: What it needs. `require_<requirement>` in `bounds/_metric_requirements.py` checks each.
        statistic: The per-sample statistic that it reads, from `scoring/_sample_statistics.py`.
        aliases: Its other names.
        percentage_pattern: A regular expression for the percentage that follows its name, if it takes one.
        averages_classes: Whether it is a mean over the classes.
        percentage: The percentage in the name from which `find_metric` created this entry.
    """

    name: str
    label: str
    mode: str
    requirements: tuple[str, ...] = ()
    statistic: str | None = None
    aliases: tuple[str, ...] = ()
    percentage_pattern: str = ""
    averages_classes: bool = False
    percentage: str = ""

    @property
    def pattern(self) -> str:
        """A regular expression for the names of this metric."""
        return "|".join([self.name + self.percentage_pattern, *self.aliases])


_POSITIVE_CLASS, _SQUARED_ERROR = ("two_classes", "positive_class"), ("squared_error", "loss_range")
METRICS = (
    MetricSpec("recall", "recall", "max", _POSITIVE_CLASS),
    MetricSpec("precision", "precision", "max", _POSITIVE_CLASS),
    MetricSpec("specificity", "specificity", "max", _POSITIVE_CLASS),
    MetricSpec("f1", "F1", "max", _POSITIVE_CLASS, aliases=("f1_score",)),
    MetricSpec("auroc", "AUROC", "max", ("two_classes", "scores"), aliases=("roc_auc", "auc")),
    MetricSpec("balanced_accuracy", "balanced accuracy", "max", ("classes",), averages_classes=True),
    MetricSpec(
        "macro_f1",
        "macro-F1",
        "max",
        ("classes_or_labels",),
        "label_outcomes",
        ("f1_macro",),
        averages_classes=True,
    ),
    MetricSpec(
        "ece", "calibration error", "min", ("scores", "probabilities"), aliases=("calibration_error",)
    ),
    MetricSpec(
        "dice", "Dice score", "max", ("masks",), "mask_counts", ("dice_score",), averages_classes=True
    ),
    MetricSpec("iou", "IoU", "max", ("masks",), "mask_counts", ("miou", "jaccard"), averages_classes=True),
    MetricSpec("mae", "MAE", "min", ("regression", "loss_range"), "absolute_error", ("mean_absolute_error",)),
    MetricSpec("mse", "MSE", "min", _SQUARED_ERROR, aliases=("mean_squared_error",)),
    MetricSpec("rmse", "RMSE", "min", _SQUARED_ERROR, aliases=("root_mean_squared_error",)),
    MetricSpec("r2", "R²", "max", (*_SQUARED_ERROR, "target_values"), "target_values", ("r2_score",)),
    MetricSpec("perplexity", "perplexity", "min", ("tokens", "loss_range"), "target_count", ("ppl",)),
    MetricSpec("worst_cell", "worst cell", "min", ("fixed_cells",)),
    MetricSpec(
        "cvar",
        "mean loss in the worst {}%",
        "min",
        ("fixed_cells", "loss_range"),
        percentage_pattern=f"(?:100|{_PERCENTAGE_PATTERN})",
    ),
    MetricSpec("q", "q{}", "min", percentage_pattern=_PERCENTAGE_PATTERN),
)
#: A regular expression for the name of any metric.
METRIC_PATTERN = "|".join(metric.pattern for metric in METRICS)
_MAXIMIZED_PATTERN = "|".join(metric.pattern for metric in METRICS if metric.mode == "max")
_LOSS_WORDS = {
    "loss",
    "error",
    "err",
    "mse",
    "rmse",
    "mae",
    "mape",
    "smape",
    "nll",
    "perplexity",
    "ppl",
    "bpd",
}
_GAIN_WORDS = {
    "acc",
    "accuracy",
    "dice",
    "iou",
    "miou",
    "ssim",
    "psnr",
    "auroc",
    "auc",
    "recall",
    "precision",
    "specificity",
    "f1",
}


def find_metric(name: str) -> MetricSpec | None:
    """Return the metric with this ``name`` or alias, with its ``percentage`` set, or None if there is none."""
    metric = next((metric for metric in METRICS if re.fullmatch(metric.pattern, name)), None)
    if metric is None or not metric.percentage_pattern:
        return metric
    return replace(metric, percentage=name.removeprefix(metric.name))


def build_perturbed_keys(name: str, quantity: str) -> tuple[str, str]:
    """Return the keys of the estimate and of the bound of ``quantity`` under the perturbation ``name``."""
    return f"estimate/perturbed/{name}/{quantity}", f"perturbed/{name}/{quantity}_bound"


def list_perturbation_names(keys: Iterable[str]) -> list[str]:
    """Return the names of the perturbations that occur in the ``keys`` of a report."""
    return [match[1] for key in keys if (match := re.fullmatch(r"estimate/perturbed/(.+)/risk", key))]


def list_bounded_metrics(keys: Iterable[str]) -> list[str]:
    """Return the names of the metrics and of the score that have a bound among the ``keys`` of a report."""
    return [
        key.removesuffix("_bound")
        for key in keys
        if key.endswith("_bound")
        and key not in ("risk_bound", ROBUST_KEY)
        and not key.startswith("perturbed/")
    ]


def is_maximized(key: str) -> bool:
    """Return whether a larger value is better under a logged ``key``, with any prefix and loader suffix."""
    return bool(re.search(rf"(^|_|/)({_MAXIMIZED_PATTERN})(_bound)?(_loader\d+)?$", key))


def infer_mode(key: str) -> str | None:
    """Return "min" or "max" if the words of a logged ``key`` say which is better, and otherwise None."""
    words = set(re.findall(r"f1|[a-z]+", key.lower()))
    if words & {"neg", "negative"}:
        return None
    if words & _LOSS_WORDS:  # As in dice_loss.
        return "min"
    return "max" if words & _GAIN_WORDS else None
