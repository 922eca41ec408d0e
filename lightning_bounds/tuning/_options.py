"""The validated arguments of ``ModelSelection``."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl
from torch import nn

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds.data._arrays import Array
from lightning_bounds.data._batches import Data
from lightning_bounds.selection import (
    Candidates,
    Grid,
    Partitions,
    Search,
    SearchSpace,
    Space,
    Subsets,
    check_selection,
    resolve_search,
)
from lightning_bounds.selection._parameters import is_parameter_dict
from lightning_bounds.selection.spaces._space import Node
from lightning_bounds.tuning.folds._fold_scoring import ScoringMethod
from lightning_bounds.tuning.folds._job_callbacks import CallbackSelector, to_callback_list

BuildFunction = Callable[[Node], pl.LightningModule]

DEFAULT_MAX_JOBS = 500
_MAX_DESCENT_VARIABLES = 16


@dataclass
class SearchOptions:
    """The arguments of ``ModelSelection``, validated on creation. ``scoring`` combines the loss and score arguments."""

    scoring: ScoringMethod
    space: Space
    cv: Any
    groups: Array
    natural_repeats: bool
    independent: float | None
    search: str | Search
    max_nodes: int | None
    max_seconds: float | None
    rule: str
    delta: float
    build: BuildFunction | None
    weight: str | None
    train_data: Data
    fold_trainer: Mapping[str, Any]
    exclude_callbacks: Sequence[CallbackSelector]
    stacked: bool | None
    n_jobs: int | None
    journal: str | os.PathLike[str] | None
    seed: int
    #: False for ``CrossValidation``, whose only candidate is the user's module.
    selects_winner: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        """Normalize ``cv``, ``fold_trainer`` and ``seed``, and raise for an invalid or conflicting argument."""
        self.cv = list(self.cv) if isinstance(self.cv, Iterator) else self.cv
        self.fold_trainer, self.seed = self.fold_trainer or {}, checks.validate_seed(self.seed)
        self.exclude_callbacks = to_callback_list(self.exclude_callbacks)
        check_selection(self.space, self.rule, self.delta)
        if self.build is not None and not callable(self.build):
            raise ArgumentTypeError(
                f"build must be a function (candidate) -> module, but got a {type(self.build).__name__}."
            )
        if self.weight is not None and not self.uses_masks:
            raise LightningBoundsError(
                "weight= only applies to Subsets and Partitions without build=. Remove the argument."
            )
        if (
            self.build is None
            and not self.derives_modules
            and not isinstance(next(iter(self.space)), nn.Module)
        ):
            raise LightningBoundsError(
                f"The candidates of {self.space!r} are not modules, or dicts of constructor arguments. "
                "Pass build=(candidate) -> module."
            )
        self.create_search(fold_count=1)
        if not isinstance(self.fold_trainer, Mapping):
            raise ArgumentTypeError(
                "fold_trainer must be a dict of Trainer arguments, such as {'max_epochs': 5}."
            )
        if self.stacked not in (None, True, False):
            raise LightningBoundsError(
                f"stacked must be True, False or None (automatic), but got {self.stacked!r}."
            )

    @property
    def uses_masks(self) -> bool:
        """Whether each candidate masks or ties one weight of the user's module, instead of being a separate module."""
        return self.build is None and isinstance(self.space, Subsets | Partitions)

    @property
    def has_axes(self) -> bool:
        """Whether each candidate is a dict whose entries set arguments of the module, the data or the optimizer."""
        if isinstance(self.space, Candidates):
            # With build=, the items mean whatever that function makes of them.
            return self.build is None and all(map(is_parameter_dict, self.space))
        return isinstance(self.space, Grid | SearchSpace)

    @property
    def derives_modules(self) -> bool:
        """Whether the candidates are derived from the user's module, and so keep its loaded and frozen weights."""
        return self.uses_masks or (self.build is None and self.has_axes)

    def create_search(self, fold_count: int) -> Search:
        """Return the `Search` that ``search`` specifies, with the default budget for ``fold_count`` folds."""
        max_candidates = max(DEFAULT_MAX_JOBS // fold_count, 2)
        budget: dict[str, Any] = {"max_nodes": self.max_nodes, "max_seconds": self.max_seconds}
        budget |= {
            "exact_nodes": max_candidates,
            "descent_nodes": max_candidates,
            "halving_nodes": DEFAULT_MAX_JOBS,
        }
        return resolve_search(
            self.search, self.space, seed=self.seed, inexact=self._fallback_search_name, **budget
        )

    @property
    def _fallback_search_name(self) -> str:
        """The name of the search that ``"auto"`` selects if the budget does not cover the space."""
        if isinstance(self.space, Grid | Candidates):
            return "halving"
        has_many_variables = (
            isinstance(self.space, Subsets) and len(self.space.units) > _MAX_DESCENT_VARIABLES
        )
        # In a lattice, good candidates are adjacent, and too rare for random sampling to find.
        return "ranked" if has_many_variables and self.uses_masks else "descent"
