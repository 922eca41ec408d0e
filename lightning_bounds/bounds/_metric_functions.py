"""The estimate and the bound of each metric in the registry, as a function `compute_<name>`.

Each takes the held-out outcomes and :class:`MetricArguments`, and returns the estimate and the pessimistic bound.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from lightning_bounds.bounds._outcomes import ClassPredictions, SampleOutcomes
from lightning_bounds.scoring._sample_statistics import TRUE_POSITIVE
from lightning_bounds.theory import betting, holdout, order, ratio, weighted
from lightning_bounds.theory.holdout import Moments

EstimateAndBound = tuple[float, float]


@dataclass(frozen=True)
class MetricArguments:
    """A metric's failure probability, the percentage in its name as a `fraction`, and the user's `max_targets`."""

    delta: float
    fraction: float
    max_targets: int | None


def compute_accuracy(
    outcomes: SampleOutcomes, is_correct: np.ndarray, mask: np.ndarray, delta: float
) -> tuple[float, float]:
    """Return the estimate and a lower bound of the mean of `is_correct` within `mask`.

    With groups, it is the mean over the groups that have a sample in `mask`.
    """
    group_error_rates = outcomes.rows.take(mask).average_by_group(1.0 - is_correct[mask])
    return 1 - group_error_rates.mean() if len(group_error_rates) else 0.0, 1 - holdout.mean_upper_bound(
        group_error_rates, delta
    )


def compute_recall(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    return _compute_accuracy_within(outcomes, _get_predictions(outcomes).true == 1, arguments.delta)


def compute_specificity(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    return _compute_accuracy_within(outcomes, _get_predictions(outcomes).true == 0, arguments.delta)


def compute_precision(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    return _compute_accuracy_within(outcomes, _get_predictions(outcomes).predicted == 1, arguments.delta)


def compute_f1(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    """Bound F1 through the Jaccard index TP / (TP + FP + FN)."""
    predictions = _get_predictions(outcomes := outcomes.take_one_per_group())
    mask = (predictions.true == 1) | (predictions.predicted == 1)
    return _average_f1(*map(np.array, _compute_accuracy_within(outcomes, mask, arguments.delta)))


def compute_auroc(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    predictions = _get_predictions(outcomes.take_one_per_group().sort_by_id())
    assert predictions.score is not None
    return order.auroc(
        predictions.score[predictions.true == 1], predictions.score[predictions.true == 0], arguments.delta
    )


def compute_balanced_accuracy(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    """Bound the mean per-class recall. An absent class counts as 0 in the bound."""
    predictions = _get_predictions(outcomes.take_one_per_group())
    errors = Moments.of(
        (predictions.true != predictions.predicted) * 1.0, predictions.true, len(predictions.labels)
    )
    estimate = 1 - errors.mean()[errors.count > 0].mean() if errors.count.any() else 0.0
    return estimate, _bound_mean_accuracy(errors, arguments.delta)


def compute_macro_f1(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    """Bound the mean F1 of the classes, or of the labels of a multi-label model.

    A fair coin assigns each error to its true or its predicted class. The accuracy among the samples of a class is then
    TP / (TP + (FP + FN) / 2), which is its F1.
    """
    outcomes = outcomes.take_one_per_group().sort_by_id()
    if (predictions := outcomes.predictions) is None:
        return _compute_multi_label_f1(outcomes.statistics["label_outcomes"], arguments.delta)
    true, predicted, class_count = predictions.true, predictions.predicted, len(predictions.labels)

    def count_errors(classes: np.ndarray) -> Moments:
        is_class = (classes >= 0) & (classes < class_count)  # A predicted label may be none of the classes.
        return Moments.of((true != predicted)[is_class] * 1.0, classes[is_class], class_count)

    by_true, by_predicted = count_errors(true), count_errors(predicted)
    counts, error_counts = by_true.count + by_predicted.count, by_true.total + by_predicted.total
    estimate = 1 - (error_counts[counts > 0] / counts[counts > 0]).mean() if counts.any() else 0.0
    classes = np.where(np.random.RandomState(7).random_sample(len(true)) < 0.5, true, predicted)
    return estimate, _bound_mean_accuracy(count_errors(classes), arguments.delta)


def compute_ece(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    """Bound the calibration error of the positive class's probability or, for more classes, of the top label's."""
    predictions = _get_predictions(outcomes.take_one_per_group())
    assert predictions.score is not None
    score, is_correct = predictions.score.astype(float), predictions.true == predictions.predicted
    is_binary, is_probability = len(predictions.labels) == 2, predictions.scale == "probability"
    confidences = np.clip(
        score if is_probability else special.expit(score) if is_binary else np.exp(score), 0, 1
    )
    # Duplicates and NaN outputs get the largest residual in a bin of their own, where nothing can cancel it.
    is_worst = np.isinf(score) & ~is_correct
    residuals = np.where(is_worst, 1, (predictions.true if is_binary else is_correct) - confidences)
    bins = np.where(is_worst, 0, 1 + betting.compute_calibration_bins(confidences))
    return betting.bound_calibration_error(residuals, bins, arguments.delta)


def compute_iou(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    estimates, bounds = _compute_class_ious(outcomes, arguments)
    return estimates.mean(), bounds.mean()


def compute_dice(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    return _average_f1(*_compute_class_ious(outcomes, arguments))


def compute_mae(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    """Bound the mean absolute error. Under the squared error, its range is the root of that loss's range."""
    if not outcomes.is_squared_error:
        return _compute_mean_loss(outcomes, arguments.delta)
    width = math.sqrt(outcomes.low + outcomes.width)
    unit_errors = np.minimum(outcomes.statistics["absolute_error"].astype(float) / width, 1)
    return _compute_mean_loss(replace(outcomes, unit_losses=unit_errors, low=0, width=width), arguments.delta)


def compute_mse(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    return _compute_mean_loss(outcomes, arguments.delta)


def compute_rmse(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    estimate, bound = _compute_mean_loss(outcomes, arguments.delta)
    return math.sqrt(max(estimate, 0)), math.sqrt(max(bound, 0))


def compute_r2(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    """Bound the mean of the outputs' 1 - MSE / variance. The outputs share delta equally.

    A sample's loss is the mean of its squared errors, so the limit of each is the loss's limit times their number.
    """
    values = outcomes.statistics["target_values"].astype(float)
    output_count, results = values.shape[1], []
    for targets, errors in values.transpose(1, 2, 0):
        output_outcomes = replace(outcomes, statistics={"targets": targets})
        if output_count > 1:
            width = output_count * (outcomes.low + outcomes.width)
            output_outcomes = replace(
                output_outcomes, unit_losses=np.fmin(errors / width, 1), low=0, width=width
            )
        results.append(_compute_output_r2(output_outcomes, arguments.delta / output_count))
    estimate, bound = np.mean(results, 0)
    return estimate, bound


def compute_perplexity(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    """Bound the exponential of the mean loss over all tokens, in which a sequence counts by its length."""
    assert arguments.max_targets is not None
    weights = outcomes.statistics["target_count"] / arguments.max_targets
    unit_values = _compute_ratio(outcomes, outcomes.unit_losses * weights, weights, arguments.delta)
    with np.errstate(over="ignore"):
        estimate, bound = np.exp(_scale_to_loss_range(outcomes, *unit_values))
    return estimate, bound


def compute_worst_cell(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    """Bound the highest mean loss of any cell.

    Only the bound of the cell with the highest true loss has to hold, so delta is not divided among the cells.
    """
    evidence = outcomes.rows.compute_cell_evidence(
        outcomes.unit_losses, outcomes.num_cells, outcomes.centroid_ids, outcomes.binary
    )
    return _scale_to_loss_range(
        outcomes, evidence.observed.mean(0.0).max(), evidence.upper(arguments.delta, outcomes.binary).max()
    )


def compute_cvar(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    """Bound the mean loss of the worst fraction of the population, taken cell by cell."""
    is_used = outcomes.rows.select_cell_rows(outcomes.centroid_ids)
    losses, cells = outcomes.unit_losses[is_used], outcomes.rows.cells[is_used]
    return _scale_to_loss_range(
        outcomes, *betting.bound_cvar(losses, cells, arguments.fraction, arguments.delta)
    )


def compute_q(outcomes: SampleOutcomes, arguments: MetricArguments) -> EstimateAndBound:
    """Bound a quantile of the unclipped losses."""
    losses = outcomes.take_one_per_group().unclipped_losses
    estimate = np.quantile(losses, arguments.fraction, method="inverted_cdf") if len(losses) else math.inf
    return float(estimate), order.quantile_bound(losses, arguments.fraction, arguments.delta)


def _compute_output_r2(outcomes: SampleOutcomes, delta: float) -> EstimateAndBound:
    """Bound 1 - MSE / variance of one output, whose statistic is `targets`, with half of `delta` for each."""
    error, error_bound = _compute_mean_loss(outcomes, delta / 2)
    targets, weights = outcomes.statistics["targets"], outcomes.rows.compute_weights()
    if (targets == targets[:1]).all():
        return float(error <= 0), -math.inf
    variance = np.average((targets - np.average(targets, 0, weights)) ** 2, 0, weights)
    independent_targets = outcomes.take_one_per_group().sort_by_id().statistics["targets"]
    variance_bound = ratio.bound_variance_below(independent_targets, delta / 2)
    return 1 - error / variance, 1 - error_bound / variance_bound if variance_bound > 0 else -math.inf


def _get_predictions(outcomes: SampleOutcomes) -> ClassPredictions:
    assert outcomes.predictions is not None
    return outcomes.predictions


def _compute_accuracy_within(outcomes: SampleOutcomes, mask: np.ndarray, delta: float) -> EstimateAndBound:
    predictions = _get_predictions(outcomes)
    return compute_accuracy(outcomes, predictions.true == predictions.predicted, mask, delta)


def _bound_mean_accuracy(errors: Moments, delta: float) -> float:
    """Return a lower bound on the unweighted mean of the classes' accuracies, from each class's 0-1 `errors`."""
    if (class_count := len(errors.count)) <= 2:
        return 1 - float(holdout.upper_bound(errors, delta / class_count, binary=True).mean())
    return 1 - weighted.upper_bound(
        np.full(class_count, 1 / class_count), errors.mean(1.0), errors.count, delta
    )


def _compute_multi_label_f1(label_outcomes: np.ndarray, delta: float) -> EstimateAndBound:
    """Return the mean of the labels' F1 estimates, and the mean of their bounds, which share `delta` equally."""
    unions = np.count_nonzero(label_outcomes, 0)
    error_counts = unions - np.count_nonzero(label_outcomes == TRUE_POSITIVE, 0)
    errors = Moments(unions, error_counts, error_counts)
    return _average_f1(
        1 - errors.mean(1.0), 1 - holdout.upper_bound(errors, delta / len(unions), binary=True)
    )


def _average_f1(jaccard_estimates: np.ndarray, jaccard_bounds: np.ndarray) -> EstimateAndBound:
    """Return the means of F1 = 2J / (1 + J) over the estimates, and over the bounds, of Jaccard indices J."""
    estimate, bound = (
        float(np.mean(2 * values / (1 + values))) for values in (jaccard_estimates, jaccard_bounds)
    )
    return estimate, bound


def _compute_class_ious(
    outcomes: SampleOutcomes, arguments: MetricArguments
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pooled IoU of each class that occurs, and a lower bound for every class. They share delta equally."""
    overlaps, unions, _, sizes = outcomes.statistics["mask_counts"].transpose(2, 1, 0)
    limits = arguments.max_targets or sizes
    estimates, bounds = 1 - np.transpose(
        [
            _compute_ratio(outcomes, errors, weights, arguments.delta / len(unions))
            for errors, weights in zip((unions - overlaps) / limits, unions / limits, strict=True)
        ]
    )
    return estimates[unions.any(1)] if unions.any() else estimates, bounds


def _compute_ratio(
    outcomes: SampleOutcomes, numerators: np.ndarray, denominators: np.ndarray, delta: float
) -> EstimateAndBound:
    """Return the estimate and an upper bound of a ratio of means in [0, 1], in which each group counts once."""
    numerators, denominators = map(outcomes.rows.average_by_group, (numerators, denominators))
    estimate = numerators.sum() / denominators.sum() if denominators.any() else 1.0
    return estimate, ratio.bound_ratio(numerators, denominators, delta)


def _compute_mean_loss(outcomes: SampleOutcomes, delta: float) -> EstimateAndBound:
    """Return the estimate and an upper bound of the mean loss, in which each group counts once."""
    losses = outcomes.rows.average_by_group(outcomes.unit_losses)
    return _scale_to_loss_range(
        outcomes, losses.mean() if len(losses) else 1.0, holdout.mean_upper_bound(losses, delta)
    )


def _scale_to_loss_range(outcomes: SampleOutcomes, estimate: float, bound: float) -> EstimateAndBound:
    return outcomes.low + outcomes.width * estimate, outcomes.low + outcomes.width * bound
