"""The learner for scikit-learn estimators and user functions, which fits once per candidate and fold."""

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import cast

import joblib
import numpy as np
import torch
from sklearn import get_config
from sklearn.base import clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.parallel import Parallel, delayed

from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError, SelectionError
from lightning_bounds.data._arrays import Array, as_float64, as_indexable, take_columns, to_numpy
from lightning_bounds.reporting._candidate_format import copy_candidate
from lightning_bounds.scoring._estimator_scores import (
    Estimator,
    NamedScorer,
    call_predictor,
    call_score_method,
    predict_for_loss,
    prepare_loss_inputs,
)
from lightning_bounds.scoring._losses import Loss
from lightning_bounds.selection._folds import FoldIndices, Folds
from lightning_bounds.selection._history import Scores
from lightning_bounds.selection._partial_scoring import FoldResult, FoldScorer
from lightning_bounds.selection._result import SelectionResult
from lightning_bounds.selection._selection_data import (
    ColumnSelector,
    SelectionDataset,
    check_no_missing_values,
)
from lightning_bounds.selection.learners._column_specs import (
    drops_every_column,
    find_used_columns,
    has_column_specs,
    restrict_to_columns,
)
from lightning_bounds.selection.learners._learner import (
    Learner,
    SelectionProblem,
    compute_regression_tolerance,
    compute_sample_losses,
)
from lightning_bounds.selection.spaces import Partitions, Space, Subsets
from lightning_bounds.selection.spaces._space import Node

_MISSING_VALUE_PATTERN = re.compile(r"\b(nans?|infs|infinity|missing|NAType)\b", re.IGNORECASE)
_UNDEFINED_SCORE_MESSAGE = (
    "the score is undefined. Folds that are tiny or lack a class do that: try a stratified splitter."
)


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A fitted estimator, with the column transform that it was fitted with.

    Attributes:
        estimator: The scikit-learn estimator, or the predictor that the user's function returned.
        transform: Maps inputs with all columns to the inputs of `estimator`.
    """

    estimator: Estimator
    transform: Callable[[Array], Array]

    def predict(self, X: Array) -> Array:
        """Return the estimator's predictions for inputs with all columns."""
        return call_predictor(self.estimator, self.transform(X))

    def predict_proba(self, X: Array) -> Array:
        """Return a classifier's probabilities for inputs with all columns."""
        return self.estimator.predict_proba(self.transform(X))

    def decision_function(self, X: Array) -> Array:
        """Return a classifier's scores for inputs with all columns."""
        return self.estimator.decision_function(self.transform(X))


#: A user's function `(candidate, X, y) -> predictor`.
FitFunction = Callable[..., Estimator]
CandidateFitter = Callable[[SelectionDataset, np.ndarray], FittedModel]


@dataclass(frozen=True)
class EstimatorLearner(Learner):
    """A wrapper of a scikit-learn estimator or a function. `learner` is None if the candidates are estimators."""

    learner: Estimator | FitFunction | None
    n_jobs: int | None

    def __post_init__(self) -> None:
        if isinstance(self.learner, type):
            raise ArgumentTypeError(f"`learner` is a class. Pass an instance: {self.learner.__name__}().")
        if not (self.learner is None or hasattr(self.learner, "fit") or callable(self.learner)):
            raise ArgumentTypeError(
                "`learner` must be LeastSquares(), MajorityVote(), a scikit-learn estimator or a "
                f"function (node, X, y) -> predictor, got {self.learner!r}."
            )

    def get_default_loss(self, space: Space) -> str | NamedScorer:
        """Return `"zero_one"` for a classifier, `"squared_error"` for a regressor, or else the estimator's own score.

        It raises if there is no `score` method, or `space` varies the columns, which makes such scores incomparable.
        """
        estimator = self._get_first_estimator(space)
        if (estimator_type := _get_estimator_type(estimator)) in ("classifier", "regressor"):
            return "zero_one" if estimator_type == "classifier" else "squared_error"
        # A likelihood or an inertia is not comparable between fits on different columns.
        if hasattr(estimator, "score") and not isinstance(space, Subsets | Partitions):
            return NamedScorer("the estimator's own score", call_score_method)
        raise LightningBoundsError(
            'Name the loss for this learner, such as loss="squared_error", or a scorer as score=.'
        )

    def get_model_inputs(self, space: Space, X: Array) -> Array:
        """Return the columns of `X` to compare for duplicates: the space's, minus any that a ColumnTransformer drops.

        For a function or a precomputed kernel it is all of `X`.
        """
        estimator = self._get_first_estimator(space)
        if estimator is None or _is_pairwise(estimator):
            return X
        inputs = as_indexable(super().get_model_inputs(space, X))
        if isinstance(space, Subsets) and has_column_specs(estimator):
            column_selector = ColumnSelector(space, X)
            estimator = _restrict_to_variables(
                estimator, column_selector, range(column_selector.variable_count)
            )
        used_columns = (
            find_used_columns(estimator, inputs)
            if len(inputs.shape) == 2 and not isinstance(space, Partitions)
            else None
        )
        return take_columns(inputs, used_columns) if used_columns else inputs

    def build_problem(
        self, space: Space, data: SelectionDataset, folds: Folds, loss: Loss | NamedScorer
    ) -> SelectionProblem:
        """Validate the estimator against `loss` and `data`, and return the object that fits and scores candidates."""
        estimator = self._get_first_estimator(space)
        if estimator is None:
            return _FunctionProblem(self, space, replace(data, X=as_indexable(data.X)), folds, loss)
        if isinstance(loss, Loss):
            _check_loss_compatibility(estimator, loss, data)
        if isinstance(space, Subsets | Partitions):
            return _ColumnsProblem(self, space, data, folds, loss)
        if _is_pairwise(estimator) and tuple(getattr(data.X, "shape", ())) != (len(data), len(data)):
            raise LightningBoundsError(
                f"{type(estimator).__name__} takes a precomputed kernel or distances, so `X` must be an array "
                f"of shape ({len(data)}, {len(data)})."
            )
        return _EstimatorProblem(self, space, data, folds, loss)

    def _get_first_estimator(self, space: Space) -> Estimator | None:
        """Return the estimator for the first candidate, or None if `learner` is a function.

        An unknown parameter name raises here once, instead of failing every fit.
        """
        first_candidate = next(space.iterate_examples())
        if self.learner is None and not hasattr(first_candidate, "fit"):
            raise ArgumentTypeError(
                "learner=None needs a space whose nodes are estimators: Candidates([Ridge(), ...])."
            )
        if self.learner is not None and not hasattr(self.learner, "fit"):
            return None
        return (
            self.learner
            if isinstance(space, Subsets | Partitions)
            else _build_estimator(self.learner, first_candidate)
        )


class _EstimatorProblem(SelectionProblem, FoldScorer):
    """A problem whose candidates are estimators or parameter dicts. Subclasses override `_prepare_fit`."""

    def __init__(
        self,
        learner: EstimatorLearner,
        space: Space,
        data: SelectionDataset,
        folds: Folds,
        loss: Loss | NamedScorer,
    ) -> None:
        self._learner: Estimator = learner.learner
        self._n_jobs = learner.n_jobs
        self._space, self._data, self._folds, self._loss = space, data, folds, loss
        self.num_folds = len(folds)
        worker_count = joblib.effective_n_jobs(learner.n_jobs)
        self.batch_size = 1 if worker_count == 1 else 8 * worker_count
        self.tolerance = compute_regression_tolerance(loss, data)

    def _prepare_fit(self, candidate: Node) -> tuple[CandidateFitter, SelectionDataset]:
        """Return the function that fits `candidate` on given rows, and the data to pass to it."""
        return partial(_fit_estimator, self._learner, candidate), self._data

    def score_candidates(self, candidates: list[Node]) -> Scores:
        """Fit each candidate on every fold, and return the risks or unnegated scores, with the failed fits' errors."""
        results = self._run_jobs(
            [(candidate, fold) for candidate in candidates for fold in range(self.num_folds)]
        )
        errors = {
            divmod(index, self.num_folds): result.error
            for index, result in enumerate(results)
            if result.error is not None
        }
        risks = [np.nan if result.risk is None else result.risk for result in results]
        return Scores(np.reshape(risks, (len(candidates), -1)), errors)

    def score_folds(
        self,
        fits: Sequence[tuple[Node, int]],
        fraction: float = 1.0,
        seconds: float | None = None,
    ) -> list[FoldResult]:
        """Fit each `(candidate, fold)` of `fits`, and return the results in order, with scores negated.

        `fraction` is ignored. No fit starts after `seconds`, but a running fit is not interrupted.
        """
        sign = -1 if isinstance(self._loss, NamedScorer) else 1
        results = self._run_jobs(fits, math.inf if seconds is None else time.time() + seconds)
        return [
            result if result.risk is None else replace(result, risk=sign * result.risk) for result in results
        ]

    def _run_jobs(self, jobs: Sequence[tuple[Node, int]], deadline: float = math.inf) -> list[FoldResult]:
        """Fit and score each `(candidate, fold)` of `jobs` through joblib, and return the results in order.

        Scores are not negated. Jobs do not start after `deadline`, a `time.time()` value. For a space over columns, it
        raises if a fit failed on a missing value in `X`.
        """
        job_groups = (list(group) for _, group in groupby(jobs, lambda job: id(job[0])))
        prepared_groups = ((self._prepare_fit(group[0][0]), group) for group in job_groups)
        # scikit-learn's Parallel, unlike joblib's, gives the workers the user's `set_config`.
        results = Parallel(n_jobs=self._n_jobs)(
            delayed(_run_timed_fit)(deadline, *fit_arguments, self._folds[fold], self._loss)
            for fit_arguments, group in prepared_groups
            for _, fold in group
        )
        # A column with missing values would fail every candidate that has it and look useless, so raise instead.
        mentions_missing_values = any(
            result.error and _MISSING_VALUE_PATTERN.search(result.error) for result in results
        )
        if mentions_missing_values and isinstance(self._space, Subsets | Partitions):
            check_no_missing_values("X", self._data.X)
        return results

    def fit_final_model(self, result: SelectionResult) -> FittedModel:
        """Fit `result.best` on the rows for the final fit, and return the model.

        It raises `SelectionError` if failed fits left only the empty subset and the full one to compare.
        """
        if result.errors and isinstance(self._space, Subsets):
            successful_subsets = {
                result.nodes[row] for row in np.flatnonzero(np.isfinite(result.fold_risks).all(axis=1))
            }
            first_error = f"The first error: {result.errors[0].message}"
            if successful_subsets == {()}:
                raise SelectionError(f"Every node with a variable failed. {first_error}")
            if successful_subsets <= {(), self._space.variables} and any(
                error.node for error in result.errors
            ):
                raise SelectionError(
                    "The learner failed on every subset but the whole table, so there is nothing to compare. If it "
                    f"names its columns, let sklearn.compose.make_column_selector find them instead. {first_error}"
                )
        fit, data = self._prepare_fit(result.best)
        return fit(data, self._folds.final_rows)


class _FunctionProblem(_EstimatorProblem):
    """A problem whose candidates are fitted by the user's function."""

    def _prepare_fit(self, candidate: Node) -> tuple[CandidateFitter, SelectionDataset]:
        """Return a callable that fits `candidate` on given rows with the user's function, and its data argument."""
        return partial(_fit_with_function, self._learner, candidate), self._data


class _ColumnsProblem(_EstimatorProblem):
    """A problem whose candidates are subsets or partitions of the input columns of one estimator."""

    _space: Subsets | Partitions

    def __init__(
        self,
        learner: EstimatorLearner,
        space: Subsets | Partitions,
        data: SelectionDataset,
        folds: Folds,
        loss: Loss | NamedScorer,
    ) -> None:
        estimator = learner.learner
        if _is_pairwise(estimator):
            raise LightningBoundsError(
                f"{type(estimator).__name__} takes a precomputed kernel or distances, whose columns are samples and "
                "not variables. Pass the variables as `X`, and let the estimator compute the kernel."
            )
        if has_column_specs(estimator) and isinstance(space, Partitions):
            raise LightningBoundsError(
                "Partitions replaces the columns by sums of columns, so the estimator cannot choose among them. "
                "Transform the columns before the selection, or use Subsets."
            )
        self._column_selector = ColumnSelector(space, data.X)
        super().__init__(
            learner, space, replace(data, X=self._column_selector.select_columns(data.X)), folds, loss
        )
        self.column_names, self._has_column_specs = self._column_selector.names, has_column_specs(estimator)

    def _prepare_fit(self, candidate: Node) -> tuple[CandidateFitter, SelectionDataset]:
        """Return the function that fits the estimator on given rows, and the data with only `candidate`'s inputs.

        If no column remains, the function fits a constant predictor instead.
        """
        estimator, column_selector = self._learner, self._column_selector
        X = _build_candidate_inputs(self._space, candidate, self._data.X)
        if self._has_column_specs:
            estimator = _restrict_to_variables(
                estimator, column_selector, cast(Subsets, self._space).columns(candidate)
            )
        if not candidate or drops_every_column(estimator, X):  # Estimators reject an input without columns.
            estimator = (
                DummyClassifier() if _get_estimator_type(estimator) == "classifier" else DummyRegressor()
            )
        return partial(_fit_estimator, None, estimator), replace(self._data, X=X)

    def fit_final_model(self, result: SelectionResult) -> FittedModel:
        """Fit `result.best` on the rows for the final fit, and return a model that takes inputs with all columns."""
        return replace(
            super().fit_final_model(result),
            transform=partial(_transform_raw_inputs, self._column_selector, self._space, result.best),
        )


def _restrict_to_variables(
    estimator: Estimator, column_selector: ColumnSelector, indices: Sequence[int]
) -> Estimator:
    """Return a clone of `estimator` whose ColumnTransformers and `categorical_features` use only some variables.

    `indices` lists those variables, as indices among the variables of `column_selector`.
    """
    names = (
        column_selector.names
        if column_selector.names and column_selector.frame_columns
        else range(column_selector.variable_count)
    )
    return restrict_to_columns(
        estimator, column_selector.frame_columns or names, [names[index] for index in indices]
    )


def _run_timed_fit(
    deadline: float,
    fit: CandidateFitter,
    data: SelectionDataset,
    fold_indices: FoldIndices,
    loss: Loss | NamedScorer,
) -> FoldResult:
    """Fit one fold with `fit`, and return its risk or score and its runtime, or its error.

    After `deadline`, a `time.time()` value, it does not start the fit and returns an empty result.
    """
    if (start_time := time.time()) > deadline:
        return FoldResult()
    risk_or_error = _fit_and_score(fit, data, fold_indices, loss)
    return (
        FoldResult(error=risk_or_error)
        if isinstance(risk_or_error, str)
        else FoldResult(risk_or_error, seconds=time.time() - start_time)
    )


def _fit_and_score(
    fit: CandidateFitter, data: SelectionDataset, fold_indices: FoldIndices, loss: Loss | NamedScorer
) -> float | str:
    """Return the validation risk or score of one fold, or the error message if the fit or its scorer failed.

    An exception from a `Loss` propagates.
    """
    train, validation = fold_indices
    try:
        model = fit(data, train)
        X = model.transform(data.get_inputs(validation))
        if isinstance(loss, NamedScorer):
            score = float(
                loss.function(
                    model.estimator,
                    X,
                    *_get_target_args(data, validation),
                    **_get_weight_kwargs(data, validation),
                )
            )
            return _UNDEFINED_SCORE_MESSAGE if np.isnan(score) else score
        preds, classes = predict_for_loss(model.estimator, X, loss)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    if preds.dtype.kind == "f" and np.isnan(preds).any():
        return "the predictions hold NaN"
    may_be_logits = loss.is_named("zero_one") and not hasattr(model.estimator, "classes_")
    known_labels = data.get_targets() if may_be_logits else preds
    loss, preds, target = prepare_loss_inputs(
        loss, preds, classes, data.get_targets(validation), known_labels
    )
    if classes is not None and loss.is_named("cross_entropy") and loss.range is None:
        preds = preds.clip(np.finfo(preds.dtype).eps)  # As in scikit-learn's log_loss, no probability is 0.
    losses = compute_sample_losses(loss, preds, target, data).numpy()
    return float(np.average(losses, weights=data.get_weights(validation)))


def _fit_with_function(
    function: FitFunction, candidate: Node, data: SelectionDataset, rows: np.ndarray
) -> FittedModel:
    """Call the user's `function` for `candidate` on `rows`, and wrap the predictor that it returns."""
    y: Array = None if data.y is None else data.get_targets(rows)
    if isinstance(data.y, torch.Tensor):
        y = torch.as_tensor(y, device=data.X.device if isinstance(data.X, torch.Tensor) else "cpu")
    predictor = function(
        copy_candidate(candidate), data.get_inputs(rows), y, **_get_weight_kwargs(data, rows)
    )
    if not (hasattr(predictor, "predict") or hasattr(predictor, "fit") or callable(predictor)):
        raise ArgumentTypeError(
            f"the learner must return a function or an object with `predict`, not {predictor!r}"
        )
    return FittedModel(predictor, as_indexable)


def _fit_estimator(
    template: Estimator | None, candidate: Node, data: SelectionDataset, rows: np.ndarray
) -> FittedModel:
    """Fit a clone of `template` with the parameters `candidate` on `rows`, or of `candidate` if `template` is None."""
    estimator = _build_estimator(template, candidate)
    # The columns of a precomputed kernel are samples too, so a fit may use only those of its training rows.
    transform = partial(_take_kernel_columns, rows) if _is_pairwise(estimator) else _to_estimator_input
    prefix, last_step = "", estimator
    while isinstance(last_step, Pipeline) and not get_config()["enable_metadata_routing"]:
        name, last_step = last_step.steps[-1]  # A pipeline's weights go to its last step.
        prefix += f"{name}__"
    estimator.fit(
        transform(data.get_inputs(rows)),
        *_get_target_args(data, rows),
        **_get_weight_kwargs(data, rows, prefix),
    )
    return FittedModel(estimator, transform)


def _get_target_args(data: SelectionDataset, rows: np.ndarray) -> list[Array]:
    """Return the positional `y` argument for `rows` in a list, which is empty if there are no targets."""
    return [] if data.y is None else [_to_estimator_input(data.get_raw_targets(rows))]


def _get_weight_kwargs(data: SelectionDataset, rows: np.ndarray, prefix: str = "") -> dict[str, np.ndarray]:
    """Return the `sample_weight` keyword argument for `rows`, named with `prefix`, or {} if there are no weights."""
    return {} if data.weights is None else {f"{prefix}sample_weight": data.weights[rows]}


def _build_estimator(estimator: Estimator | None, candidate: Node) -> Estimator:
    """Return a clone of `estimator` with the parameters `candidate`, or of `candidate` if `estimator` is None."""
    if estimator is None:
        return clone(candidate)
    if not isinstance(candidate, Mapping):
        raise ArgumentTypeError(
            f"An estimator needs nodes that are dicts of its parameters, got {candidate!r}. "
            "Use Grid, or pass a function (node, X, y) -> predictor as the learner."
        )
    return clone(estimator).set_params(**clone(dict(candidate), safe=False))


def _check_loss_compatibility(estimator: Estimator, loss: Loss, data: SelectionDataset) -> None:
    """Raise if `loss` is for classification and `estimator` is a regressor.

    Also raise if `loss` needs a classifier's probabilities and `y` has several columns.
    """
    if loss.function is None and not loss.is_regression and _get_estimator_type(estimator) == "regressor":
        raise LightningBoundsError(f"loss={loss.name!r} needs a classifier, got {type(estimator).__name__}.")
    is_multi_output = data.get_targets(np.arange(1)).size > 1
    if is_multi_output and loss.needs_probabilities and _get_estimator_type(estimator) == "classifier":
        raise LightningBoundsError(
            f"loss={loss.name!r} needs one class for each sample, but `y` has several columns. "
            'Leave out `loss` to count the rows with any mistake, or give a scorer such as score="f1_macro".'
        )


def _to_estimator_input(values: Array) -> Array:
    """Return a tensor as a CPU tensor that NumPy can read, and any other `values` unchanged.

    It is not converted to an array, since scikit-learn fits a float32 tensor in float64 but an array in float32.
    """
    return torch.from_numpy(to_numpy(values)) if isinstance(values, torch.Tensor) else values


def _take_kernel_columns(rows: np.ndarray, X: Array) -> Array:
    """Return the columns of the precomputed kernel `X` that correspond to the training `rows`."""
    return take_columns(_to_estimator_input(as_indexable(X)), rows)


def _build_candidate_inputs(space: Subsets | Partitions, candidate: Node, X: Array) -> Array:
    """Return a subset's columns of `X`, or the sum over each block of a partition. `X` has one column per variable."""
    if isinstance(space, Partitions):
        inputs = as_float64("X", X, "cpu").numpy()
        return np.stack([inputs[:, list(block)].sum(axis=1) for block in space.columns(candidate)], axis=1)
    return (
        take_columns(_to_estimator_input(X), list(space.columns(candidate)))
        if candidate
        else np.empty((X.shape[0], 0))
    )


def _transform_raw_inputs(
    column_selector: ColumnSelector, space: Subsets | Partitions, candidate: Node, X: Array
) -> Array:
    """Return the inputs of `candidate` from an `X` that has all of the user's columns."""
    return _build_candidate_inputs(space, candidate, column_selector.select_columns(X))


def _get_estimator_type(estimator: Estimator) -> str | None:
    """Return scikit-learn's `estimator_type` tag, such as "classifier", or None if `estimator` has no tags."""
    return get_tags(estimator).estimator_type if hasattr(estimator, "__sklearn_tags__") else None


def _is_pairwise(estimator: Estimator) -> bool:
    """Return whether `estimator` takes a precomputed kernel or distance matrix."""
    return hasattr(estimator, "__sklearn_tags__") and get_tags(estimator).input_tags.pairwise
