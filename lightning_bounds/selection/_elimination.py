"""Recursive feature elimination for the `Ranked` search: each fold repeatedly drops its least important variables.

A fold computes importances from its training rows alone, so its validation rows give an unbiased estimate of the risk
at each subset size. A *unit* is a variable, or a group of variables that are selected together.
"""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from lightning_bounds._errors import SelectionError
from lightning_bounds.selection._history import History
from lightning_bounds.selection._partial_scoring import CandidateEntry, VariableRanker
from lightning_bounds.selection._selection_rules import MODE_SIGNS, compute_standard_errors
from lightning_bounds.selection.spaces._space import Node
from lightning_bounds.selection.spaces._subsets import Subsets

# A round keeps half of the units while there are more than this, and three quarters afterwards.
_SLOW_ELIMINATION_SIZE = 16


def eliminate_variables(space: Subsets, history: History, ranker: VariableRanker) -> list[Node]:
    """Run recursive feature elimination, and return subsets of the variables that most folds kept, largest first.

    The first has the smallest size whose risk is within one standard error of the best. Also sets
    `history.variable_wins`, adds a note with the held-out risk at that size, and scores the full subset in `history`.
    """
    units = range(len(space.units))
    rankings = {fold: list(units) for fold in range(ranker.num_folds)}
    risks_by_size: dict[int, np.ndarray] = {}
    for size in _iterate_subset_sizes(len(units)):
        start_seconds = history.seconds()
        risks_by_size[size] = _update_rankings(space, ranker, rankings, size)
        round_seconds = history.seconds() - start_seconds
        if (
            size == len(units)
            and space.allows(full_subset := space.node_of(units))
            and full_subset not in history
        ):
            history.finish([CandidateEntry(full_subset)])
        # Stop unless there is time for another round and for scoring its subset.
        if history.max_seconds is not None and history.seconds() + 2 * round_seconds > history.max_seconds:
            break

    def build_consensus_subset(size: int) -> Node:
        """Return the subset of the `size` variables or groups that most folds kept. Ties go to the lowest rank sum."""
        votes = Counter(unit for ranking in rankings.values() for unit in ranking[:size])
        rank_sums = np.sum([np.argsort(ranking) for ranking in rankings.values()], axis=0)
        return space.node_of(sorted(units, key=lambda unit: (-votes[unit], rank_sums[unit]))[:size])

    allowed_sizes = [
        size for size in _iterate_subset_sizes(len(units)) if space.allows(build_consensus_subset(size))
    ]
    valid_risks = {
        size: risks_by_size[size]
        for size in allowed_sizes
        if size in risks_by_size and np.isfinite(risks_by_size[size]).all()
    }
    best_size = _select_subset_size(valid_risks) if valid_risks else allowed_sizes[0]
    fold_counts = Counter(
        name for ranking in rankings.values() for name in space.node_of(ranking[:best_size])
    )
    history.variable_wins = dict(fold_counts.most_common())
    if valid_risks:
        history.notes.append(
            f"Where each fold chose its own {len(build_consensus_subset(best_size))} variables, "
            "the mean on its held-out rows was "
            f"{MODE_SIGNS[history.mode] * risks_by_size[best_size].mean():.4g}. "
            "The table's subsets were chosen with all rows, so they may look better."
        )
    return [build_consensus_subset(size) for size in allowed_sizes if size <= best_size]


def _select_subset_size(risks_by_size: dict[int, np.ndarray]) -> int:
    """Return the smallest size whose mean risk is within one standard error of the best.

    Taking the minimum alone would keep variables that only help by chance.
    """
    best_risks = min(risks_by_size.values(), key=np.mean)
    risk_limit = best_risks.mean() + np.nan_to_num(compute_standard_errors(best_risks))
    return min(size for size in risks_by_size if risks_by_size[size].mean() <= risk_limit)


def _iterate_subset_sizes(size: int) -> Iterator[int]:
    """Yield the number of variables or groups that each round of elimination keeps, from `size` down to 0."""
    while size:
        yield size
        size = size // 2 if size > _SLOW_ELIMINATION_SIZE else min(size - 1, round(size * 0.75))
    yield 0


def _update_rankings(
    space: Subsets, ranker: VariableRanker, rankings: dict[int, list[int]], size: int
) -> np.ndarray:
    """Fit each fold on its top `size` units, and return the validation risks, with `inf` for a failed fit.

    `rankings` maps each fold to indices of units, which are variables or groups of them. The top `size` are reordered
    in place, by decreasing importance. It raises `SelectionError` if a fit with all units fails.
    """
    results = ranker.rank_variables(
        [(space.node_of(ranking[:size]), fold) for fold, ranking in rankings.items()]
    )
    units = space.units
    for ranking, result in zip(rankings.values(), results, strict=True):
        if result.error is not None and size == len(units):
            raise SelectionError(
                f"The variables cannot be ranked, since a fit with all of them failed: {result.error}. "
                'Use search="forward".'
            )
        if result.error is None:
            importances = {
                unit: sum(result.importances[column] for column in units[unit]) for unit in ranking[:size]
            }
            ranking[:size] = sorted(importances, key=importances.__getitem__, reverse=True)
    return np.array([math.inf if result.risk is None else result.risk for result in results])
