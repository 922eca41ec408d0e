"""A classifier's tables of per-class errors and of confusions."""

import numpy as np

from lightning_bounds.bounds._outcomes import SampleOutcomes
from lightning_bounds.reporting._table import Table
from lightning_bounds.theory.holdout import Evidence, Moments

CLASS_COLUMNS = ("class", "count", "wrong", "error", "lower", "upper", "surely_worse", "examples")
CONFUSION_COLUMNS = ("true", "predicted", "count", "share", "lower", "upper", "examples")
_MAX_ROWS = 50


def build_class_tables(outcomes: SampleOutcomes, delta: float) -> tuple[Table, Table]:
    """Return the class table and the confusion table, both sorted by descending number of mistakes.

    All intervals hold simultaneously: the classes, the confusions and the overall error each get a third of `delta`.
    Each third is divided according to the number of true classes that occur, which does not depend on the predictions.
    A model may also predict any number of labels that never occur as true classes. Those share one upper bound per true
    class, and their lower bound is 0.
    """
    if (predictions := outcomes.predictions) is None:
        return Table.from_rows(CLASS_COLUMNS, []), Table.from_rows(CONFUSION_COLUMNS, [])
    rows, class_count, true_classes, names = (
        outcomes.rows,
        len(predictions.labels),
        predictions.true,
        list(map(str, predictions.names)),
    )
    is_used, weights, mistake_indices = (
        rows.sample_one_per_group(),
        rows.compute_weights(),
        np.flatnonzero(predictions.true != predictions.predicted),
    )
    overall_upper_bound = (
        rows.take(is_used)
        .compute_overall_evidence((true_classes != predictions.predicted)[is_used] * 1.0)
        .upper(delta / 3, True)
    )
    sample_counts, used_counts, duplicate_counts, class_weights = (
        np.bincount(true_classes, row_weights, class_count)
        for row_weights in (None, is_used, is_used & rows.is_duplicate, weights)
    )

    def summarize_mistakes(label: int, mistakes: np.ndarray, interval_delta: float) -> list[object]:
        """Return the number of `mistakes`, their rate within class `label`, and its lower and upper bound."""
        count, duplicate_count = used_counts[label], duplicate_counts[label]
        unique_mistake_count = np.count_nonzero(is_used[mistakes] & ~rows.is_duplicate[mistakes])
        moments = [
            Moments(*np.array([n, k, k]))
            for n, k in (
                (count, unique_mistake_count + duplicate_count),
                (count, unique_mistake_count),
                (count - duplicate_count, unique_mistake_count),
            )
        ]
        evidence = Evidence(moments[1], *moments)
        rate = weights[mistakes].sum() / class_weights[label]
        return [
            len(mistakes),
            rate,
            float(evidence.lower(interval_delta, True)),
            float(evidence.upper(interval_delta, True)),
        ]

    classes, confusions, present_class_count = [], [], np.count_nonzero(used_counts)
    for label, mistakes in _group_by_frequent_keys(mistake_indices, true_classes[mistake_indices]):
        summary = summarize_mistakes(label, mistakes, delta / 6 / present_class_count)
        classes.append(
            [
                names[label],
                sample_counts[label],
                *summary,
                bool(summary[2] > overall_upper_bound),
                outcomes.select_examples(mistakes),
            ]
        )
    for pair_key, mistakes in _group_by_frequent_keys(
        mistake_indices,
        true_classes[mistake_indices].astype(np.int64) * class_count + predictions.predicted[mistake_indices],
    ):
        label, predicted_label = divmod(pair_key, class_count)
        summary = summarize_mistakes(label, mistakes, delta / 6 / present_class_count**2)
        if not used_counts[predicted_label]:
            unknown_label_mistakes = mistake_indices[
                (true_classes[mistake_indices] == label)
                & (used_counts[predictions.predicted[mistake_indices]] == 0)
            ]
            summary[2:] = (
                0.0,
                summarize_mistakes(label, unknown_label_mistakes, delta / 6 / present_class_count**2)[3],
            )
        confusions.append(
            [names[label], names[predicted_label], *summary, outcomes.select_examples(mistakes)]
        )
    return Table.from_rows(CLASS_COLUMNS, classes), Table.from_rows(CONFUSION_COLUMNS, confusions)


def _group_by_frequent_keys(rows: np.ndarray, keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return `(key, rows with that key)` for the `_MAX_ROWS` most frequent `keys`, most frequent first."""
    unique_keys, counts = np.unique(keys, return_counts=True)
    return [
        (int(key), rows[keys == key]) for key in unique_keys[np.argsort(-counts, kind="stable")[:_MAX_ROWS]]
    ]
