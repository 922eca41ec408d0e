"""`run_selection`, which searches a space with a scorer and builds the `SelectionResult`."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError, SelectionError
from lightning_bounds.scoring._losses import Loss
from lightning_bounds.selection._folds import Folds
from lightning_bounds.selection._history import BudgetExhaustedError, History, ScoringFunction
from lightning_bounds.selection._parameters import describe_edges
from lightning_bounds.selection._partial_scoring import FoldScorer
from lightning_bounds.selection._result import JobError, SelectionResult, Stop
from lightning_bounds.selection._searches import Halving, Search, resolve_search
from lightning_bounds.selection._selection_rules import MODE_SIGNS, check_rule, select_rows
from lightning_bounds.selection.spaces._space import Node, Space
from lightning_bounds.theory.cross_validation import cross_validation_margin

_MIN_VALIDATION_ROWS = 100


def run_selection(
    space: Space,
    search: Search | str,
    scorer: ScoringFunction,
    *,
    fold_scorer: FoldScorer | None = None,
    first: Sequence[Node] = (),
    rule: str = "min",
    folds: Folds | None = None,
    loss: Loss | None = None,
    score: str | None = None,
    mode: str = "min",
    delta: float = 0.05,
    no_interval: str | None = None,
    tolerance: float = 0.0,
    batch_size: int = 4096,
    progress: Callable[[int], None] | None = None,
    monitor: Callable[[History], None] | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> SelectionResult:
    """Search a space with any scorer and apply a rule. `select_model` and `ModelSelection` call this.

    Args:
        space: The candidate models.
        search: A `Search`, or its name.
        scorer: `list of candidates -> risks of shape (candidates, folds)`, or `-> Scores` to report errors.
            It never receives a candidate twice. A candidate with a non-finite risk cannot be selected.
        fold_scorer: The same scorer, for one fold at a time. Without it, halving prunes no candidate.
        first: Candidates to start with, such as a baseline model. Halving lets them compete with the others. Any other
            search first scores them on all folds, regardless of `max_seconds`.
        rule: `"min"` selects the lowest risk, then the lowest complexity. `"one_se"` selects the
            lowest complexity within one standard error of the lowest risk.
        folds: The folds that the scorer uses. The interval needs them.
        loss: The loss that the scorer averages. The interval needs its range, and the scorer must
            reject a sample's loss outside that range.
        score: Instead of `loss`, the name of what the scorer returns if that is not a mean loss, such as
            `"roc_auc"`. There is then no interval.
        mode: `"max"` if a larger `score` is better. The risk is then the negated score.
        delta: The probability that the interval is false.
        no_interval: A reason to omit the interval, such as a fit that used its validation rows.
        tolerance: Risks that differ by at most this are tied, as are those that agree to ten digits.
        batch_size: The maximum number of candidates in one call of the scorer. Without `max_seconds` the calls
            depend on the risks alone, so processes that share their scores stay synchronized.
        progress: Called after each call of the scorer, with the number of candidates scored so far.
        monitor: Called at the same times with the `History`, which has the best candidate so far.
        clock: Returns the time in seconds for `max_seconds`. Processes that must stay synchronized share one.

    Returns:
        The `SelectionResult`, without a final fit.

    Raises:
        ValueError: If the search cannot finish on this space, or the scorer returns the wrong shape.
        RuntimeError: If every scored candidate failed.

    Example:
        >>> from lightning_bounds.selection import Grid
        >>> def scorer(nodes):
        ...     return [[abs(node["depth"] - 2) + 0.1] for node in nodes]
        >>> run_selection(Grid(depth=[1, 2, 3, 4]), "forward", scorer).best
        {'depth': 2}
    """
    check_selection(space, rule, delta, folds)
    if checks.validate_choice("mode", mode, MODE_SIGNS) == "max" and score is None:
        raise LightningBoundsError(
            'A loss is always minimised. mode="max" needs the name of a score, as score=.'
        )
    search = resolve_search(search, space)
    budget = search.max_nodes, search.max_seconds

    def report_progress(scored_count: int) -> None:
        """Call `progress` and `monitor`, if they were given."""
        if progress is not None:
            progress(scored_count)
        if monitor is not None:
            monitor(history)

    history: History = History(
        space,
        scorer,
        *budget,
        batch_size,
        tolerance,
        report_progress,
        clock,
        mode,
        fold_scorer,
        rule,
    )
    first = list({space.sort_key(candidate): candidate for candidate in first}.values())[: search.max_nodes]
    start_time, notes = time.perf_counter(), history.notes
    warnings: list[str] = []
    try:
        search.start_with(first, history)
        search.run(space, history)
        found_minimum = search.finds_minimum
    except BudgetExhaustedError:
        notes.append("The search stopped at its budget; raise `max_nodes` or `max_seconds` to go further.")
        found_minimum = False
    is_exhaustive = len(history) == space.size
    history.drop_unused_folds()
    if history.fold_count is not None and fold_scorer is not None:
        notes.append(
            f"The best nodes were compared on {history.fold_count} of the {fold_scorer.num_folds} folds."
        )
        row_count = sum(len(folds[fold][1]) for fold in range(history.fold_count)) if folds else math.inf
        if row_count < _MIN_VALIDATION_ROWS:
            warnings.append(
                f"The winner was chosen on only {row_count} validation rows. Raise `max_seconds`, or use fewer folds."
            )
    if first and any(budget) and len(history) + len(history.unfinished) == 1 < space.size:
        warnings.append("No other node was scored, so the winner is the one that came first.")
    warnings += [
        f"There was no time to complete a fit of {space.label(candidate)}, so the winner may be worse than it."
        for candidate in first
        if (entry := history.unfinished.get(space.sort_key(candidate))) and not entry.risks
    ]

    stopped = list(history.unfinished.values())
    candidates = history.nodes + [entry.candidate for entry in stopped]
    errors = [JobError(history.nodes[row], fold, message) for (row, fold), message in history.errors.items()]
    if errors:
        first_error = f"{space.label(errors[0].node)} on fold {errors[0].fold}: {errors[0].message}"
        if not np.isfinite(history.best_risk):
            raise SelectionError(f"All {len(history)} scored nodes failed. The first was {first_error}")
        failed_count = len({row for row, _ in history.errors})
        warnings.append(
            f"{failed_count} of {len(candidates)} nodes failed and cannot win. "
            f"The first was {first_error.splitlines()[0]}"
        )

    fold_risks = history.fold_risks
    if stopped:
        # Each stopped candidate lacks a fold, so its mean is NaN, which no rule selects.
        partial_risks = [
            [entry.risks.get(fold, np.nan) for fold in range(fold_risks.shape[1])] for entry in stopped
        ]
        fold_risks = np.concatenate([fold_risks, partial_risks])
        notes.append(f"{len(stopped):,} of {len(candidates):,} nodes were stopped early and cannot win.")
    complexities = np.array([space.complexity(candidate) for candidate in candidates])
    chosen_rows = select_rows(
        rule, fold_risks, complexities, lambda row: space.sort_key(candidates[row]), tolerance
    )
    if len(chosen_rows) == 1:
        warnings += describe_edges(space, candidates[chosen_rows[0]])
    margin, possible_count = None, search.count_possible_nodes(space)
    if score is not None:
        notes.append(
            f"No interval: it needs a mean loss with a known range, and the nodes were scored by {score}."
        )
    elif folds is None or loss is None:
        notes.append("No interval: the folds and the loss are not known.")
    elif reason := no_interval or folds.no_interval:
        notes.append(f"No interval: {reason}.")
    elif loss.range is None:
        notes.append(
            "No interval: the loss has no finite range. Give loss_range=(low, high), and perhaps clip=True."
        )
    elif possible_count == math.inf:
        notes.append(
            "No interval: the candidates were not fixed in advance. "
            'search="halving" with `max_nodes` and without `max_seconds` draws a fixed set.'
        )
    else:
        low, high = loss.range
        # The candidates in `first` need not be among those that the search draws.
        possible_count = min(possible_count + len(first), space.size)
        if isinstance(search, Halving) and search.max_seconds and fold_scorer is not None:
            # The number of folds depends on the runtimes, and through them on the data.
            possible_count *= fold_scorer.num_folds
        margin = cross_validation_margin(int(possible_count), folds.smallest_validation, delta, high - low)
    return SelectionResult(
        nodes=candidates,
        stopped={
            row: Stop(entry.trained_folds, entry.risk) for row, entry in enumerate(stopped, len(history))
        },
        fold_risks=fold_risks,
        complexities=complexities,
        chosen_rows=chosen_rows,
        exact=(found_minimum or is_exhaustive) and not errors,
        search=type(search).__name__,
        rule=rule,
        space_size=space.size,
        loss=score or (None if loss is None else ("clipped " if loss.clip else "") + loss.name),
        mode=mode,
        loss_range=None if loss is None else loss.range,
        margin=margin,
        delta=float(delta),
        seconds=time.perf_counter() - start_time,
        errors=errors,
        variable_wins=history.variable_wins,
        notes=[*warnings, *notes],
        warnings=warnings,
        space=space,
    )


def check_selection(space: Space, rule: str, delta: float, folds: Folds | None = None) -> None:
    """Validate the arguments of `run_selection` before any candidate is scored.

    Args:
        space: The candidate models.
        rule: `"min"` or `"one_se"`.
        delta: The probability that the interval is false.
        folds: The folds, if they are known. `"one_se"` needs at least two.

    Raises:
        TypeError: If `space` is not a `Space`.
        ValueError: If `space`, `rule` or `delta` is invalid.
    """
    if not isinstance(space, Space):
        raise ArgumentTypeError(
            f"`space` must be a Space, such as Subsets(10) or Candidates([...]), got a {type(space).__name__}."
            + (
                " Pass parameters, or a list of spaces, to SearchSpace."
                if isinstance(space, dict | list)
                else ""
            )
        )
    checks.validate_probability("delta", delta)
    check_rule(rule, None if folds is None else len(folds))
    space.check()
