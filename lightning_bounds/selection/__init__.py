"""Model selection over partially ordered spaces of candidate models. This package does not import Lightning."""

from lightning_bounds.selection._folds import Folds, make_folds
from lightning_bounds.selection._history import History, Scores
from lightning_bounds.selection._result import JobError, JobGroup, SelectionResult
from lightning_bounds.selection._run_selection import check_selection, run_selection
from lightning_bounds.selection._searches import (
    Backward,
    Descent,
    Exhaustive,
    Forward,
    Halving,
    Optuna,
    Ranked,
    Search,
    UCurve,
    resolve_search,
)
from lightning_bounds.selection._select_model import select_model
from lightning_bounds.selection.learners._least_squares import LeastSquares
from lightning_bounds.selection.learners._majority_vote import MajorityVote
from lightning_bounds.selection.spaces import Candidates, Grid, Partitions, SearchSpace, Space, Subsets

__all__ = [
    "Backward",
    "Candidates",
    "Descent",
    "Exhaustive",
    "Folds",
    "Forward",
    "Grid",
    "Halving",
    "History",
    "JobError",
    "JobGroup",
    "LeastSquares",
    "MajorityVote",
    "Optuna",
    "Partitions",
    "Ranked",
    "Scores",
    "Search",
    "SearchSpace",
    "SelectionResult",
    "Space",
    "Subsets",
    "UCurve",
    "check_selection",
    "make_folds",
    "resolve_search",
    "run_selection",
    "select_model",
]
