"""Warnings for `BoundReport.cautions`, about bounds that are valid but easy to misinterpret."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from lightning_bounds._metric_names import is_maximized
from lightning_bounds.bounds._outcomes import SampleOutcomes
from lightning_bounds.theory.order import samples_for_quantile

# A difference in class frequencies is reported if its p-value is at most this.
_SIGNIFICANCE_LEVEL = 1e-3
#: The per-sample statistic that `build_baseline_warning` reads.
BASELINE_STATISTIC = "positive_fraction"


def build_baseline_warning(
    outcomes: SampleOutcomes, delta: float, metrics: Sequence[str], is_exact_match: bool
) -> str | None:
    """Return a warning if a classifier's error rate is not significantly below that of a constant prediction.

    That is the majority class or, for several binary targets per sample, no label at all. `is_exact_match` is whether
    such a sample is wrong if any label is. The test is paired, at level `delta`. The warning recommends a metric unless
    `metrics` already has a classification metric.
    """
    positive_fractions = outcomes.statistics.get(BASELINE_STATISTIC)
    if (predictions := outcomes.predictions) is not None:
        majority_class = int(np.bincount(predictions.true).argmax())
        errors, baseline_errors = (
            predictions.true != predictions.predicted,
            predictions.true != majority_class,
        )
        baseline = f"always predicting {predictions.names[majority_class]!r}"
        metric = "auroc" if len(predictions.labels) == 2 else "balanced_accuracy"
        advice = f"metrics=[{metric!r}] and monitor {metric}_bound"
    elif positive_fractions is not None and not np.isnan(positive_fractions).any():
        errors = outcomes.unclipped_losses
        baseline_errors = positive_fractions > 0 if is_exact_match else positive_fractions
        baseline, advice = (
            "never predicting a label",
            "metrics=['macro_f1'], or ['dice'] for masks, and monitor its bound",
        )
    else:
        return None
    differences = (errors + np.float32(1) - baseline_errors) / 2
    if outcomes.rows.compute_overall_evidence(differences).upper(delta, False) < 0.5:
        return None
    return (
        f"The model's error is not surely below that of {baseline}, which is "
        f"{outcomes.rows.average_by_group(baseline_errors * 1.0).mean():.3g}."
    ) + ("" if any(map(is_maximized, metrics)) else f" With rare classes, pass {advice} with mode='max'.")


def build_sample_size_warnings(
    outcomes: SampleOutcomes, metrics: Sequence[str], values: Mapping[str, float], delta: float
) -> list[str]:
    """Return warnings for `metrics` that lack samples: infinite quantile bounds, empty cells and absent classes."""
    messages = [
        f"{name} has no bound, since that needs at least "
        f"{samples_for_quantile(float(name[1:]) / 100, delta / len(metrics)):,} independent held-out samples here."
        for name in metrics
        if name.startswith("q") and values[f"{name}_bound"] == math.inf
    ]
    if "worst_cell" in metrics and (
        empty_cell_count := outcomes.num_cells - len(np.unique(outcomes.rows.cells))
    ):
        messages.append(
            f"No held-out sample is in {empty_cell_count:,} of the cells, so worst_cell_bound is the top of the range."
        )
    if (predictions := outcomes.predictions) is not None and any(map(is_maximized, metrics)):
        absent_classes = np.flatnonzero(np.bincount(predictions.true, minlength=len(predictions.labels)) == 0)
        suffix = f" and {len(absent_classes) - 1:,} more classes" if len(absent_classes) > 1 else ""
        messages += [
            f"The held-out data lacks class {predictions.names[class_index]!r}{suffix}, so the metrics say little."
            for class_index in absent_classes[:1]
        ]
    if (mask_counts := outcomes.statistics.get("mask_counts")) is not None:
        is_present = mask_counts[..., 1].any(0)
    else:
        is_present = outcomes.statistics.get("label_outcomes", np.ones((1, 1))).any(0)
    if not is_present.all():
        messages.append(
            f"{(~is_present).sum():,} of the {len(is_present):,} classes are in no held-out target or prediction. "
            "Each counts as 0 in a bound on the mean over the classes."
        )
    return messages


def build_class_shift_warning(outcomes: SampleOutcomes, train_classes: np.ndarray) -> str | None:
    """Return a warning if a chi-squared test finds different class frequencies in training and held-out data.

    `train_classes` holds the class index of each training sample.
    """
    if (predictions := outcomes.predictions) is None or not len(train_classes):
        return None
    counts = np.stack(
        [
            np.bincount(classes, minlength=len(predictions.labels))
            for classes in (predictions.true, train_classes)
        ]
    )
    fractions, is_present = counts / counts.sum(1, keepdims=True), counts.any(0)
    expected = np.outer(counts.sum(1), counts.sum(0)[is_present]) / counts.sum()
    # The samples of a group may all have one class, so scale the statistic by the number of groups per sample.
    groups_per_sample = len(outcomes.rows.average_by_group(outcomes.unit_losses)) / len(outcomes.unit_losses)
    statistic = groups_per_sample * ((counts[:, is_present] - expected) ** 2 / expected).sum()
    if is_present.sum() < 2 or special.chdtrc(is_present.sum() - 1, statistic) > _SIGNIFICANCE_LEVEL:
        return None
    most_shifted = (
        len(predictions.labels) - 1 - int(np.abs(fractions[0] - fractions[1]).round(9)[::-1].argmax())
    )
    return (
        f"Class {predictions.names[most_shifted]!r} is {fractions[0, most_shifted]:.1%} of the held-out data "
        f"and {fractions[1, most_shifted]:.1%} of the training sample. "
        "The bounds are for a population with the held-out shares."
    )


def build_clipping_warning(clipped_fraction: float, unclipped_mean: float) -> str | None:
    """Return a warning that gives the fraction of clipped losses, or None if no loss was clipped."""
    if not clipped_fraction:
        return None
    return (
        f"{100 * clipped_fraction:.3g}% of the held-out losses were clipped. Without clipping their mean is "
        f"{unclipped_mean:.4g}, which the bound does not cover."
    )
