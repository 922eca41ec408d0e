"""`select_model`, which cross-validates and fits a model without a Trainer."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from sklearn.metrics import get_scorer_names

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import Array
from lightning_bounds.reporting._progress_bar import SearchProgressBar
from lightning_bounds.scoring._estimator_scores import Estimator, NamedScorer, resolve_score
from lightning_bounds.scoring._losses import Loss, LossFunction, resolve_loss
from lightning_bounds.selection._duplicates import (
    UnhashableRowsError,
    find_duplicates,
    split_without_duplicates,
)
from lightning_bounds.selection._folds import CV, encode_groups, make_folds
from lightning_bounds.selection._history import History
from lightning_bounds.selection._partial_scoring import FoldScorer
from lightning_bounds.selection._result import SelectionResult
from lightning_bounds.selection._run_selection import check_selection, run_selection
from lightning_bounds.selection._searches import Exhaustive, Search, resolve_search
from lightning_bounds.selection._selection_data import SelectionDataset
from lightning_bounds.selection._selection_rules import MODE_SIGNS
from lightning_bounds.selection.learners._estimators import EstimatorLearner, FitFunction
from lightning_bounds.selection.learners._learner import Learner
from lightning_bounds.selection.learners._learner_fits import LearnerFits
from lightning_bounds.selection.spaces import Space

_PROGRESS_DELAY_SECONDS = 2.0
_MAX_RISKS_PER_BATCH = 2**21


def select_model(
    space: Space,
    learner: Learner | Estimator | FitFunction | None,
    X: Array,
    y: Array = None,
    *,
    cv: CV = 5,
    groups: Array = None,
    sample_weight: Array = None,
    natural_repeats: bool = False,
    search: str | Search = "auto",
    max_nodes: int | None = None,
    max_seconds: float | None = None,
    rule: str = "min",
    independent: float | None = None,
    loss: str | LossFunction | None = None,
    loss_range: Sequence[float] | None = None,
    clip: bool = False,
    from_logits: bool = True,
    score: str | Callable[..., float] | None = None,
    delta: float = 0.05,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> SelectionResult:
    """Select the simplest model of least cross-validated risk, and fit it.

    A candidate's estimated risk is R = (1 / k) sum_j L_j, where L_j is the mean `loss` on the validation
    rows of fold j of the k in `cv`, after `learner` was fitted on its training rows. The selected candidate
    has the lowest R in `space`, and among ties the lowest complexity. Names such as `max_nodes` call a
    candidate a *node*.

    This is rule (3.7) of "Distribution-free Deviation Bounds and The Role of Domain Knowledge in
    Learning via Model Selection with Cross-validation Risk Estimation".

    Args:
        space: The candidates: `Subsets`, `Partitions`, `Grid`, `SearchSpace`, `Candidates` or your own `Space`.
        learner: `LeastSquares()`, `MajorityVote()`, a scikit-learn estimator, a function
            `(candidate, X, y) -> predictor`, or None if the candidates are estimators themselves.
        X: The inputs, a row for each sample: an array, a tensor, a data frame, a sparse matrix or a list.
        y: The targets, or None for an estimator that needs none.
        cv: A number of shuffled folds, a hold-out fraction, a scikit-learn splitter, or a list of
            `(training rows, validation rows)`. Every candidate gets the same folds.
        groups: A label for each row. Folds then keep each group on one side.
        sample_weight: A weight for each row, in every fit and in every L_j. There is then no interval.
        natural_repeats: Declares that equal rows arise by chance. Otherwise data with duplicates gets no interval,
            and if there are many and `cv` is a number, equal rows are kept on one side of every split.
        search: `"auto"` is exact where that is affordable, and otherwise descent, or Optuna for a `SearchSpace`.
            The others are `"exhaustive"`, `"halving"`, `"optuna"`, `"ucurve"`, `"descent"`, `"forward"`, `"backward"`,
            or a `Search`.
        max_nodes: The maximum number of candidates to score.
        max_seconds: The time after which the search stops.
        rule: `"min"`, or `"one_se"` for the simplest model within one standard error of the least risk.
        independent: The fraction of the rows to reserve for the final fit. None fits on all rows.
        loss: A name, or `(preds, target) -> one loss per sample`. By default `"squared_error"` for
            a regressor and `"zero_one"` for a classifier. Other estimators use their own `score` method.
        loss_range: `(low, high)`. `result.interval` needs a finite range.
        clip: Whether to clip the loss to its range. Otherwise a loss outside it is an error.
        from_logits: Whether the scores that a function's predictor returns are logits.
        score: Instead of `loss`, a scikit-learn scorer or its name, such as `"roc_auc"`. The largest mean
            score is selected, and there is no interval.
        delta: The probability that `result.interval` is false.
        seed: The seed of the folds and the search.
        n_jobs: The number of joblib workers for an estimator or a function.
        progress: Whether to show a progress bar once the search has run for two seconds.

    Returns:
        A `SelectionResult`: `best`, `risk`, the `table` of all scored candidates, and `predict`.

    Raises:
        TypeError: If `learner` does not support `space`.
        ValueError: If the data, the folds or the loss are not valid, or the search cannot finish.
        RuntimeError: If every fit failed. If only some fail, there is a warning.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> from lightning_bounds.selection import Grid
        >>> X, y = load_iris(return_X_y=True)
        >>> result = select_model(Grid(max_depth=[1, 2]), DecisionTreeClassifier(), X, y)
        >>> result.best, result.exact, result.predict(X[:2])
        ({'max_depth': 2}, True, array([0, 0]))
    """
    check_selection(space, rule, delta)
    build_search = partial(
        resolve_search, search, space, max_nodes=max_nodes, max_seconds=max_seconds, seed=seed
    )
    build_search()  # Reject an infeasible search before the data is read.
    if not isinstance(learner, Learner):
        learner = EstimatorLearner(learner, n_jobs)
    loss_or_score = _choose_loss_or_score(learner, space, loss, score)
    if isinstance(loss_or_score, NamedScorer) and (loss_range is not None or clip):
        raise LightningBoundsError(
            f"`loss_range` and `clip` belong to a loss, and these nodes are scored by {loss_or_score.name}."
        )
    objective = (
        loss_or_score
        if isinstance(loss_or_score, NamedScorer)
        else resolve_loss(loss_or_score, loss_range, clip, from_logits)
    )
    data = SelectionDataset.from_arrays(X, y, sample_weight)
    if isinstance(objective, Loss):
        data.check_targets()
    build_folds = partial(
        make_folds, len(data), cv, X=data.X, y=data.y, independent=independent, seed=seed, keep_order=True
    )
    group_indices = None if groups is None else encode_groups(groups, len(data))
    duplicates = None
    if not natural_repeats and (inputs := learner.get_model_inputs(space, data.X)) is not None:
        with suppress(UnhashableRowsError):
            duplicates = find_duplicates(replace(data, X=inputs).read_batches, group_indices)
    folds, _ = split_without_duplicates(
        lambda labels: build_folds(groups=labels), cv, group_indices, duplicates
    )
    if not all(map(data.sum_weights, folds.validation)):
        raise LightningBoundsError(
            "`sample_weight` is 0 on all validation rows of a fold. Drop the rows of weight 0."
        )
    problem = learner.build_problem(space, data, folds, objective)

    if search == "auto" and problem.exact_search is not None and max_nodes is None:
        search = problem.exact_search
    else:
        search = build_search(exact_nodes=problem.max_exhaustive_size, descent_nodes=problem.descent_budget)
    is_open_ended = search.max_nodes is None and not isinstance(search, Exhaustive)
    total = math.inf if is_open_ended else search.planned_nodes(space)
    progress_bar = SearchProgressBar(total, "node", search.max_seconds, progress, _PROGRESS_DELAY_SECONDS)
    with closing(progress_bar):
        result = run_selection(
            space,
            search,
            problem.score_candidates,
            fold_scorer=problem if isinstance(problem, FoldScorer) else None,
            rule=rule,
            folds=folds,
            loss=objective if isinstance(objective, Loss) else None,
            score=objective.name if isinstance(objective, NamedScorer) else None,
            mode="max" if isinstance(objective, NamedScorer) else "min",
            no_interval=folds.no_interval if data.weights is None else "the rows are weighted",
            delta=delta,
            tolerance=problem.tolerance,
            batch_size=min(problem.batch_size, _MAX_RISKS_PER_BATCH // len(folds) + 1),
            monitor=partial(_show_progress, progress_bar) if progress else None,
        )

    result.model = problem.fit_final_model(result)
    if problem.column_names is not None and problem.column_names != list(getattr(space, "variables", ())):
        result.column_names = problem.column_names
    result.fold_fits = LearnerFits(result, learner, data, folds, objective)
    if result.errors:
        warnings.warn(
            f"{len(result.errors)} fits failed, and their nodes cannot win (see `result.errors`). "
            f"The first: {result.errors[0].message}",
            stacklevel=2,
        )
    return result


def _show_progress(progress_bar: SearchProgressBar, history: History) -> None:
    """Show the number of candidates in `history`, and the best one, on `progress_bar`."""
    sign, fold_count = MODE_SIGNS[history.mode], getattr(history.fold_scorer, "num_folds", 1)
    if math.isfinite(history.best_risk):
        progress_bar.set_best(history.space.label(history.best), sign * history.best_risk)
    elif history.unfinished:
        entry = min(history.unfinished.values(), key=lambda entry: (-entry.trained_folds, entry.risk))
        progress_bar.set_best(
            history.space.label(entry.candidate), sign * entry.risk, len(entry.risks), fold_count
        )
    # Stopped candidates may still be promoted, so the bar stays below 100% while there are any.
    started_count = len(history) + len(history.unfinished)
    progress_bar.set_count(started_count, started_count + bool(history.unfinished))


def _choose_loss_or_score(
    learner: Learner, space: Space, loss: str | LossFunction | None, score: str | Callable[..., float] | None
) -> str | LossFunction | NamedScorer:
    """Return the resolved `score`, the given `loss`, or the learner's default. Raise if both are given."""
    if loss is not None and score is not None:
        raise LightningBoundsError("Give `loss` or `score`, not both: the nodes are ranked by one number.")
    if isinstance(loss, str) and loss in get_scorer_names():
        raise LightningBoundsError(
            f"{loss!r} is one of scikit-learn's scorers, not a loss. Pass it as score={loss!r}."
        )
    if score is not None:
        return resolve_score(score)
    return learner.get_default_loss(space) if loss is None else loss
