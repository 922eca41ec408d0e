"""The table of slices: rules under which the loss is significantly above the overall loss."""

from collections.abc import Mapping

import numpy as np

from lightning_bounds.bounds._outcomes import SampleOutcomes
from lightning_bounds.reporting._rounding import format_upper_bound
from lightning_bounds.reporting._table import Table
from lightning_bounds.slices._conditions import bin_by_category, bin_column
from lightning_bounds.slices._slice_search import SliceRule, search_slices

SLICE_COLUMNS = ("rule", "count", "share", "loss", "lower", "upper", "examples")
_TRUE_CLASS_COLUMN, _MAX_TOTAL_LEVELS = "true class", 2048
_SEED = 7


def find_slices(
    outcomes: SampleOutcomes,
    column_values: Mapping[str, np.ndarray],
    has_range: bool,
    delta: float,
    class_pairs: bool,
) -> tuple[Table, str | None]:
    """Return the slice table, and a description of its `loss` column, or None if that is the mean loss.

    A rule is reported if its lower bound exceeds the overall upper bound. The overall bound gets half of `delta`, and
    each end of the rules' intervals a quarter. Unless `class_pairs` is True, the true class is not combined with
    another column: combined with the model's inputs, it would only find where the model predicts another class.
    """
    rows, predictions = outcomes.rows, outcomes.predictions
    is_used = rows.sample_one_per_group()
    shuffled_rows = rows.shuffle_indices(is_used, _SEED)
    quantile_rows = shuffled_rows[: min(len(shuffled_rows) // 10, max(300, len(shuffled_rows) // 50))]
    max_levels = _MAX_TOTAL_LEVELS // (len(column_values) + 1)
    columns = [
        bin_column(name, column, quantile_rows, is_used, max_levels) for name, column in column_values.items()
    ]
    if predictions is not None:
        # Skip columns that repeat the labels. Combined with an input, they would only trace the decision boundary.
        columns = [
            column.drop_conditions() if column.is_relabeling_of(predictions.true) else column
            for column in columns
        ]
        columns.append(
            bin_by_category(
                _TRUE_CLASS_COLUMN, predictions.true, is_used, max_levels, class_names=predictions.names
            )
        )
    if not has_range or any(column.uses_reserved_rows for column in columns):
        is_used[quantile_rows] = False
    losses, low, width, measure = outcomes.unit_losses, outcomes.low, outcomes.width, None
    if not has_range and len(quantile_rows):
        loss_threshold = float(
            format_upper_bound(np.quantile(outcomes.unclipped_losses[quantile_rows].astype(float), 0.8), 3)
        )
        losses, low, width, measure = (
            (outcomes.unclipped_losses > loss_threshold) * 1.0,
            0,
            1,
            f"the share of losses above {loss_threshold:g}",
        )
    if not any(column.texts for column in columns) or not (has_range or measure):
        return Table.from_rows(SLICE_COLUMNS, []), measure

    overall_upper_bound = float(
        rows.take(is_used).compute_overall_evidence(losses[is_used]).upper(delta / 2, False)
    )
    intervals = {}

    def is_significant(rule: SliceRule) -> bool:
        """Store the interval of `rule`, and return whether its lower bound exceeds the overall upper bound."""
        slice_rows = np.flatnonzero(rule.row_mask & is_used)
        evidence, rule_delta = (
            rows.take(slice_rows).compute_overall_evidence(losses[slice_rows]),
            delta / 4 * rule.weight,
        )
        intervals[rule] = float(evidence.lower(rule_delta, False)), float(evidence.upper(rule_delta, False))
        return intervals[rule][0] > overall_upper_bound

    weights, table_rows = rows.compute_weights(), []
    mean_loss = np.average(losses, weights=weights)
    for rule in (
        search_slices(
            columns,
            np.where(rows.is_duplicate, 0, losses),
            is_used,
            overall_upper_bound,
            delta / 4,
            is_significant,
            class_pairs,
        )
        if overall_upper_bound < 1
        else ()
    ):
        slice_rows = np.flatnonzero(rule.row_mask)
        fraction, slice_loss = (
            weights[slice_rows].sum() / weights.sum(),
            np.average(losses[slice_rows], weights=weights[slice_rows]),
        )
        loss_and_interval = [low + width * value for value in (slice_loss, *intervals[rule])]
        table_rows.append(
            (
                fraction * (mean_loss - slice_loss),
                rule.text,
                len(slice_rows),
                fraction,
                *loss_and_interval,
                outcomes.select_examples(slice_rows),
            )
        )
    return Table.from_rows(SLICE_COLUMNS, [row[1:] for row in sorted(table_rows)]), measure
