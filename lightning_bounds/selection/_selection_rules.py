"""The rules that select a candidate from the estimated risks."""

from collections.abc import Callable

import numpy as np

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.selection.spaces._space import SortKey

#: The number of folds that each rule needs.
MIN_FOLD_COUNTS = {"min": 1, "one_se": 2}
SELECTION_RULES = tuple(MIN_FOLD_COUNTS)
#: For each `mode`, the factor between what a scorer returns and the risk, which is always minimised.
MODE_SIGNS = {"min": 1, "max": -1}

_RELATIVE_TOLERANCE = 1e-10


def compute_tie_limit(risk: float, tolerance: float) -> float:
    """Return the largest risk that ties with `risk`, allowing for rounding error and the absolute `tolerance`."""
    return risk + _RELATIVE_TOLERANCE * abs(risk) + tolerance


def check_rule(rule: str, num_folds: int | None) -> None:
    """Raise if `rule` is unknown, or is `"one_se"` with a single fold."""
    checks.validate_choice("rule", rule, SELECTION_RULES)
    if num_folds is not None and num_folds < MIN_FOLD_COUNTS[rule]:
        raise LightningBoundsError('rule="one_se" needs at least two folds to estimate a standard error.')


def compute_standard_errors(fold_risks: np.ndarray) -> np.ndarray:
    """Return the standard error of each row's mean, or NaN where there is one fold."""
    num_folds = fold_risks.shape[-1]
    if num_folds == 1:
        return np.full(fold_risks.shape[:-1], np.nan)
    return fold_risks.std(axis=-1, ddof=1) / np.sqrt(num_folds)


def select_rows(
    rule: str,
    fold_risks: np.ndarray,
    complexities: np.ndarray,
    get_sort_key: Callable[[int], SortKey],
    tolerance: float,
) -> list[int]:
    """Return the tied rows of `fold_risks` that `rule` selects, sorted by `get_sort_key(row)`.

    `fold_risks` has a row for each candidate. `"min"` selects the lowest mean risk, then the lowest complexity, and
    `"one_se"` the lowest complexity within one standard error of that risk. Risks within `tolerance` are tied.
    """
    check_rule(rule, fold_risks.shape[1])
    risks = fold_risks.mean(axis=1)

    def find_simplest_rows(limit: float) -> list[int]:
        """Return the least complex rows whose risk is at most `limit`, and of those the ones of lowest risk."""
        rows = np.flatnonzero(risks <= compute_tie_limit(limit, tolerance))
        rows = rows[complexities[rows] == complexities[rows].min()]
        return sorted(
            rows[risks[rows] <= compute_tie_limit(risks[rows].min(), tolerance)].tolist(), key=get_sort_key
        )

    best_rows = find_simplest_rows(np.nanmin(risks))
    if rule == "min":
        return best_rows
    return find_simplest_rows(risks[best_rows[0]] + compute_standard_errors(fold_risks[best_rows[0]]))
