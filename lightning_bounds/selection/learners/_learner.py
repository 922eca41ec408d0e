"""The interface between `select_model` and a learner."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch

from lightning_bounds.data._arrays import Array, as_float64, to_numpy
from lightning_bounds.scoring._estimator_scores import NamedScorer
from lightning_bounds.scoring._losses import Loss
from lightning_bounds.scoring._ranges import validate_losses
from lightning_bounds.selection._folds import Folds
from lightning_bounds.selection._history import Scores
from lightning_bounds.selection._result import SelectionResult
from lightning_bounds.selection._searches import Search
from lightning_bounds.selection._selection_data import ColumnSelector, SelectionDataset
from lightning_bounds.selection.spaces import Partitions, Subsets
from lightning_bounds.selection.spaces._space import Node, Space
from lightning_bounds.selection.spaces._variables import Variable


class SelectionProblem(ABC):
    """A learner bound to a space, data, folds and a loss. It scores candidates and makes the final fit.

    Attributes:
        max_exhaustive_size: The largest space to search exhaustively when the user gives no budget.
        descent_budget: The `max_nodes` of a descent when the user gives no budget.
        batch_size: The number of candidates to score in one call.
        tolerance: The absolute rounding error of a risk near zero.
        exact_search: A search that finds the minimum without enumerating the candidates, if there is one.
        column_names: The names of the columns that correspond to the space's variables.
    """

    max_exhaustive_size = 1024
    descent_budget = 256
    batch_size = 4096
    tolerance = 0.0
    exact_search: Search | None = None
    column_names: list[Variable] | None = None

    @abstractmethod
    def score_candidates(self, candidates: list[Node]) -> np.ndarray | Scores:
        """Return the validation risks, with the shape (candidates, folds)."""

    @abstractmethod
    def fit_final_model(self, result: SelectionResult) -> object:
        """Fit the selected candidate, and return a model with `predict`. It may append to `result.notes`."""


class Learner(ABC):
    """The base class of learners, which build a `SelectionProblem` from a space and data."""

    @abstractmethod
    def get_default_loss(self, space: Space) -> str | NamedScorer:
        """Return the loss name or the score to use when the user passes neither `loss` nor `score`."""

    def get_model_inputs(self, space: Space, X: Array) -> Array:
        """Return the columns of `X` that a fit can use, for the duplicate check. None skips that check."""
        return ColumnSelector(space, X).select_columns(X) if isinstance(space, Subsets | Partitions) else X

    @abstractmethod
    def build_problem(
        self, space: Space, data: SelectionDataset, folds: Folds, loss: Loss | NamedScorer
    ) -> SelectionProblem:
        """Validate the arguments, and return a problem with the state that all candidates share precomputed."""


def compute_sample_losses(loss: Loss, preds: Array, target: Array, data: SelectionDataset) -> torch.Tensor:
    """Return the float64 loss of each sample, checked against `loss.range`.

    A custom loss function receives tensors if `data.y` is a tensor, and arrays otherwise.
    """
    if loss.function is not None:
        convert = torch.as_tensor if isinstance(data.y, torch.Tensor) else to_numpy
        preds, target = convert(preds), convert(target)
    return validate_losses(loss(preds, target), loss.range)


def compute_regression_tolerance(loss: Loss | NamedScorer, data: SelectionDataset) -> float:
    """Return the risk that rounding error alone can cause, so that perfect fits tie. It is 0 except for regression."""
    if isinstance(loss, NamedScorer) or not loss.is_regression:
        return 0.0
    y = as_float64("y", data.get_targets(), "cpu").numpy()
    # Use medians, so that an outlier in the targets does not make real differences look like rounding error.
    spread, magnitude = np.median(np.abs(y - np.median(y, axis=0))), np.median(np.abs(y))
    return float(1e-11 * spread + 1e-14 * magnitude) ** (2 if loss.name == "squared_error" else 1)


def build_membership_matrix(blocks: Sequence[Sequence[int]], width: int) -> np.ndarray:
    """Return a 0/1 matrix of shape (blocks, `width`), with ones at the indices in each block."""
    membership = np.zeros((len(blocks), width))
    rows = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
    membership[rows, np.fromiter(chain.from_iterable(blocks), np.int64)] = 1
    return membership
