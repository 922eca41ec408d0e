"""Greedy search for high-loss slices, from the row counts and loss sums of every pair of bins."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from lightning_bounds.slices._conditions import BinnedColumn

_MAX_SLICES, _MAX_RULES_PER_ROUND = 10, 8
_MAX_CHUNK_VALUES = 2**18
# An exact test can pass when the Chernoff exponent is up to this much below ln(1 / delta).
_EXPONENT_SLACK = 3.0


@dataclass(frozen=True)
class SliceRule:
    """A conjunction of one or two conditions, each given as a column and a condition index.

    ``weight`` is the fraction of delta that this rule gets.
    """

    conditions: tuple[tuple[BinnedColumn, int], ...]
    weight: float

    @cached_property
    def row_mask(self) -> np.ndarray:
        """A mask of the rows that satisfy the rule."""
        return np.logical_and.reduce(
            [column.compute_row_mask(condition_index) for column, condition_index in self.conditions]
        )

    @property
    def text(self) -> str:
        """The rule as text. Two bounds on one column are written as ``low < name <= high``."""
        texts = [column.texts[condition_index] for column, condition_index in self.conditions]
        names = [column.name for column, _ in self.conditions]
        if len(texts) == 2 and names[0] == names[1] and texts[0].startswith(f"{names[0]} <= "):
            return f"{texts[1].rpartition(' > ')[2]} < {texts[0]}"
        return " and ".join(texts)


def search_slices(
    columns: Sequence[BinnedColumn],
    losses: np.ndarray,
    row_mask: np.ndarray,
    loss_threshold: float,
    delta: float,
    is_significant: Callable[[SliceRule], bool],
    allow_class_pairs: bool,
) -> Iterator[SliceRule]:
    """Yield the rules with a high mean loss that ``is_significant`` confirms.

    Each rule's loss must also be high on the rows that no earlier rule covers, which excludes near-duplicates. The
    search only proposes rules, so it need not be exact.

    Args:
        columns: The binned columns. That of the true classes, if any, is last.
        losses: The loss of each row, in [0, 1].
        row_mask: A mask of the rows to search.
        loss_threshold: The value that a slice's mean loss must exceed.
        delta: The failure probability, of which each rule gets the fraction ``weight``.
        is_significant: The exact test of a proposed rule.
        allow_class_pairs: Whether the true class may be paired with another column.
    """
    sums, row_mask = _compute_pair_sums(columns, losses, np.flatnonzero(row_mask)), row_mask.copy()
    reported_classes: list[int] = []
    earlier_masks: list[np.ndarray] = []
    for _ in range(_MAX_SLICES):
        rule = next(
            filter(
                is_significant,
                _rank_rules(columns, sums, loss_threshold, delta, reported_classes, allow_class_pairs),
            ),
            None,
        )
        if rule is None:
            return
        refined_rule = _refine_thresholds(rule, losses, row_mask, loss_threshold)
        rule = refined_rule if refined_rule is not rule and is_significant(refined_rule) else rule
        rule_mask = rule.row_mask
        # Skip a rule that mostly overlaps an earlier one, as when it only moves that rule's threshold.
        if all(
            2 * np.count_nonzero(rule_mask & earlier_mask) < np.count_nonzero(rule_mask | earlier_mask)
            for earlier_mask in earlier_masks
        ):
            earlier_masks.append(rule_mask)
            yield rule
        if rule.conditions[0][0].is_true_class:
            # A rare class may contain every error. Its rows stay in the search, so that input slices are still found.
            reported_classes.append(rule.conditions[0][1])
            continue
        covered_rows = np.flatnonzero(rule_mask & row_mask)
        sums = [
            total_sums - covered_sums
            for total_sums, covered_sums in zip(
                sums, _compute_pair_sums(columns, losses, covered_rows), strict=True
            )
        ]
        row_mask[covered_rows] = False


def _refine_thresholds(
    rule: SliceRule, losses: np.ndarray, row_mask: np.ndarray, loss_threshold: float
) -> SliceRule:
    """Move each threshold of ``rule`` to a finer cut if the added evidence outweighs the smaller fraction of delta.

    The evidence is that the mean of ``losses``, in the rule's rows within ``row_mask``, exceeds ``loss_threshold``.
    Return a new rule, or ``rule`` itself if no threshold moves.
    """
    for rule_index, (column, condition_index) in enumerate(rule.conditions):
        # The conditions are ordered: "<=" each cut, ">" each cut, and then "is missing".
        if column.refine is None or condition_index == len(column.texts) - 1:
            continue
        fine_column, before, after = (
            column.refine(),
            rule.conditions[:rule_index],
            rule.conditions[rule_index + 1 :],
        )
        eligible_rows = np.flatnonzero(
            np.logical_and.reduce(
                [
                    row_mask,
                    *(
                        other_column.compute_row_mask(other_index)
                        for other_column, other_index in before + after
                    ),
                ]
            )
        )
        same_side_conditions = np.arange(len(fine_column.texts) - 1).reshape(2, -1)[
            condition_index // (len(column.texts) // 2)
        ]
        eligible_losses, is_selected = (
            losses[eligible_rows],
            column.compute_row_mask(condition_index)[eligible_rows],
        )
        sums = [
            np.bincount(fine_column.codes[eligible_rows], weights, fine_column.bin_masks.shape[1])
            for weights in (None, eligible_losses, eligible_losses**2)
        ]
        current_sums = [is_selected.sum(), eligible_losses @ is_selected, eligible_losses**2 @ is_selected]
        counts, totals, squares = np.c_[sums @ fine_column.bin_masks[same_side_conditions].T, current_sums]
        scores = np.where(
            totals > loss_threshold * counts,
            _compute_evidence(np.maximum(counts, 1), totals, squares, loss_threshold),
            0,
        )
        best_index, weight_ratio = scores[:-1].argmax(), column.weight / fine_column.weight
        if scores[best_index] > scores[-1] + math.log(weight_ratio):
            rule = SliceRule(
                (*before, (fine_column, int(same_side_conditions[best_index])), *after),
                rule.weight / weight_ratio,
            )
    return rule


def _compute_pair_sums(
    columns: Sequence[BinnedColumn], losses: np.ndarray, rows: np.ndarray
) -> list[np.ndarray]:
    """Return the row count, loss sum and squared-loss sum over ``rows`` for every pair of bins.

    The array for column ``i`` has the shape (3, bins of column ``i``, bins of column ``i`` and all later columns).
    """
    bin_counts = [column.bin_masks.shape[1] for column in columns]
    starts = np.cumsum([0, *bin_counts])
    sums = [
        np.zeros((3, bin_count, starts[-1] - start))
        for bin_count, start in zip(bin_counts, starts, strict=False)
    ]
    is_binary, chunk_size = bool(((losses == 0) | (losses == 1)).all()), _MAX_CHUNK_VALUES // len(columns)
    for chunk_start in range(0, len(rows), chunk_size):
        chunk_rows = rows[chunk_start : chunk_start + chunk_size]
        chunk_losses, codes = (
            losses[chunk_rows],
            np.stack([column.codes[chunk_rows] for column in columns]) + starts[:-1, None],
        )
        for column_index, table in enumerate(sums):
            # A binary loss selects one of two tables, so that one bincount gives all three sums.
            offsets = (
                (codes[column_index] - starts[column_index]) * table.shape[2]
                - starts[column_index]
                + (chunk_losses * table[0].size).astype(int) * is_binary
            )
            flat_indices = (codes[column_index:] + offsets).ravel()
            if is_binary:
                correct_counts, error_counts = np.bincount(flat_indices, minlength=2 * table[0].size).reshape(
                    2, *table[0].shape
                )
                table += error_counts
                table[0] += correct_counts
            else:
                for power, weights in enumerate(
                    (
                        None,
                        *(
                            np.tile(values, len(columns) - column_index)
                            for values in (chunk_losses, chunk_losses**2)
                        ),
                    )
                ):
                    table[power] += np.bincount(flat_indices, weights, table[0].size).reshape(table[0].shape)
    return sums


def _rank_rules(
    columns: Sequence[BinnedColumn],
    sums: list[np.ndarray],
    loss_threshold: float,
    delta: float,
    reported_classes: list[int],
    allow_class_pairs: bool,
) -> list[SliceRule]:
    """Return the rules whose evidence most exceeds what their fraction of ``delta`` requires, best first.

    Half of ``delta`` goes to single conditions and half to pairs, equally to each column or pair of columns. A rule's
    fraction then depends only on its own columns, so their categories may be chosen from the same rows.

    The evidence is that a rule's mean loss exceeds ``loss_threshold``, from the ``sums`` of ``_compute_pair_sums``. The
    true-class conditions at the indices ``reported_classes`` are skipped, and the others are paired with another column
    only if ``allow_class_pairs``. At most ``_MAX_RULES_PER_ROUND`` rules are returned.
    """
    condition_weights, column_count = np.array([column.weight for column in columns]), len(columns)
    bin_masks = [column.bin_masks.T.astype(float) for column in columns]
    starts = np.cumsum([0, *map(len, bin_masks)]).tolist()
    column_by_condition = np.repeat(np.arange(column_count), [len(column.texts) for column in columns])
    condition_offsets = np.searchsorted(column_by_condition, np.arange(column_count))
    scored_rules: list[tuple[float, SliceRule]] = []
    for column_index, (column, table) in enumerate(zip(columns, sums, strict=True)):
        flat_table, bin_offsets = (
            table.reshape(-1, table.shape[2]),
            [start - starts[column_index] for start in starts[column_index:]],
        )
        blocks = [
            flat_table[:, offset : offset + len(masks)] @ masks
            for offset, masks in zip(bin_offsets, bin_masks[column_index:], strict=False)
        ]
        pair_sums = bin_masks[column_index].T @ np.hstack(blocks).reshape(3, table.shape[1], -1)
        counts, totals, squares = pair_sums
        # A rule can be significant only if its mean is more than one standard error above the threshold.
        excess = totals - loss_threshold * counts
        is_high = (excess > 0.5) & (excess**2 * counts > squares * counts - totals**2)
        if columns[-1].is_true_class and (class_count := len(columns[-1].texts)):
            is_high[:, -class_count:][:, reported_classes] = False
            if not column.is_true_class:
                is_high[:, -class_count:] &= allow_class_pairs and ~_find_prediction_artifacts(
                    pair_sums, sums[-1]
                )
        first_indices, second_indices = np.nonzero(is_high)
        is_single, second_columns = (
            first_indices == second_indices,
            column_by_condition[condition_offsets[column_index] + second_indices],
        )
        weights = (
            np.where(
                is_single,
                1 / (2 * column_count),
                condition_weights[second_columns] / (column_count * (column_count + 1)),
            )
            * condition_weights[column_index]
        )
        scores = _compute_evidence(
            counts[first_indices, second_indices],
            totals[first_indices, second_indices],
            squares[first_indices, second_indices],
            loss_threshold,
        ) + np.log(delta * weights)
        # Each pair of conditions on one column occurs twice.
        scores[first_indices > second_indices] = -math.inf
        top_indices = (
            np.argpartition(-scores, _MAX_RULES_PER_ROUND)[:_MAX_RULES_PER_ROUND]
            if len(scores) > _MAX_RULES_PER_ROUND
            else np.arange(len(scores))
        )
        for index in top_indices[scores[top_indices] > -_EXPONENT_SLACK]:
            condition_index = int(
                condition_offsets[column_index]
                + second_indices[index]
                - condition_offsets[second_columns[index]]
            )
            pair = (column, int(first_indices[index])), (columns[second_columns[index]], condition_index)
            scored_rules.append(
                (scores[index], SliceRule(pair[: 2 - is_single[index]], float(weights[index])))
            )
    return [
        rule
        for _, rule in sorted(scored_rules, key=lambda scored_rule: -scored_rule[0])[:_MAX_RULES_PER_ROUND]
    ]


def _find_prediction_artifacts(pair_sums: np.ndarray, class_pair_sums: np.ndarray) -> np.ndarray:
    """Return a mask of the (condition, class) pairs under whose condition the other classes have a clearly lower loss.

    In a region where a model predicts one class, every other class is always wrong. Such a rule is true, but
    uninformative.

    Both arguments hold row counts, loss sums and squared-loss sums on their first axis: ``pair_sums`` for one column's
    conditions paired with those of it and all later columns, and ``class_pair_sums`` for pairs of class bins.
    """
    sums_by_class = class_pair_sums.diagonal(axis1=1, axis2=2)
    count, total, squares = sums_by_class.sum(1, keepdims=True) - sums_by_class[:, :-1]
    inside_count, inside_total, _ = (
        pair_sums.diagonal(axis1=1, axis2=2)[..., None] - pair_sums[..., -len(count) :]
    )
    mean = total / np.maximum(count, 1)
    variance = inside_count * (squares - total * mean) * (count - inside_count) / np.maximum(count, 1) ** 2
    return mean * inside_count - inside_total > 2 * np.sqrt(np.maximum(variance, 1e-9))


def _compute_evidence(
    counts: np.ndarray, totals: np.ndarray, squares: np.ndarray, loss_threshold: float
) -> np.ndarray:
    """Approximate ``-ln`` of the probability of a mean loss this high if the true mean is ``loss_threshold``.

    It is the Chernoff exponent, divided by the ratio of the losses' variance to that of a Bernoulli variable.

    ``counts``, ``totals`` and ``squares`` are each slice's row count, loss sum and squared-loss sum.
    """
    means = np.minimum(totals / counts, 1)
    exponent = counts * (
        special.rel_entr(means, loss_threshold) + special.rel_entr(1 - means, 1 - loss_threshold)
    )
    squared_deviations = np.maximum(squares - totals * means, 0) + means**2
    return exponent / np.minimum(squared_deviations / np.maximum(totals * (1 - means), 1e-12), 1).clip(1e-12)
