"""Interfaces and records for scoring a candidate on individual folds, or on a part of its training."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from lightning_bounds.selection.spaces._space import Node


@dataclass(frozen=True)
class FoldResult:
    """The result of fitting one candidate on one fold.

    It has a `risk` or an `error`, or neither if the fit was paused or timed out.

    Attributes:
        intermediate_risks: The risk at each fraction of training at which the fit was paused.
        importances: The importance of each variable. Only a `VariableRanker` sets it.
        is_reused: Whether the result was cached, and so must not be used to estimate runtimes.
        resumed_fraction: The fraction of training from which the fit continued, which `seconds` does not include.
        seconds: The training time, or 0 if it is unknown. Vectorized fits divide their total time among them.
    """

    risk: float | None = None
    error: str | None = None
    intermediate_risks: dict[float, float] = field(default_factory=dict)
    importances: Sequence[float] = ()
    is_reused: bool = False
    resumed_fraction: float = 0.0
    seconds: float = 0.0

    @property
    def is_stopped(self) -> bool:
        """Whether the fit was paused or timed out."""
        return self.risk is None and self.error is None

    @property
    def trained_fraction(self) -> float:
        """The fraction of training up to the last check that a stopped fit reached, and 1 for any other fit."""
        return max(self.intermediate_risks, default=0.0) if self.is_stopped else 1.0

    @property
    def new_fraction(self) -> float:
        """The fraction of training that ran to produce this result."""
        return 0.0 if self.is_reused else self.trained_fraction - self.resumed_fraction


class FoldScorer(ABC):
    """A scorer that can fit a candidate on a single fold, which lets a search prune candidates.

    Attributes:
        has_batch_speedup: Whether fits have been measured to run faster together than sequentially.
    """

    num_folds: int
    has_batch_speedup = False

    @abstractmethod
    def score_folds(
        self,
        fits: Sequence[tuple[Node, int]],
        fraction: float = 1.0,
        seconds: float | None = None,
    ) -> list[FoldResult]:
        """Fit each `(candidate, fold)` of `fits`, and return the results in order. A maximised score is negated.

        A fit is paused and scored after `fraction` of its training, and a later call may continue it. An
        implementation may complete it instead. If `seconds` is given, which may be infinite, it must time the fits
        and stop those that have not completed by then.
        """


class VariableRanker(FoldScorer):
    """A scorer of subsets that can also compute the importance of each variable in a fit."""

    @abstractmethod
    def rank_variables(self, fits: Sequence[tuple[Node, int]]) -> list[FoldResult]:
        """Fit each `(subset, fold)`, and return results with `importances` computed from the training rows alone."""


@dataclass(eq=False)
class CandidateEntry:
    """A candidate and its results so far, by fold."""

    candidate: Node
    fold_results: dict[int, FoldResult] = field(default_factory=dict)

    @property
    def has_failed(self) -> bool:
        """Whether the fit on any fold has an error. A paused fit has not failed."""
        return any(result.error is not None for result in self.fold_results.values())

    @property
    def risks(self) -> dict[int, float]:
        """The risk on each completed fold."""
        return {fold: result.risk for fold, result in self.fold_results.items() if result.risk is not None}

    @property
    def trained_folds(self) -> float:
        """The amount of training in folds, where a stopped fit counts as its trained fraction."""
        return sum(result.trained_fraction for result in self.fold_results.values())

    @property
    def complete_fold_count(self) -> int:
        """The number of consecutive completed folds, from the first."""
        risks = self.risks
        return next(fold for fold in count() if fold not in risks)

    @property
    def risk(self) -> float:
        """The mean risk so far, which is comparable only between candidates with equal `trained_folds`.

        Without a completed fold it is the mean of the last intermediate risks. After a failure it is `inf`.
        """
        if self.has_failed:
            return math.inf
        risks = list(self.risks.values()) or [
            result.intermediate_risks[result.trained_fraction] for result in self.fold_results.values()
        ]
        return sum(risks) / len(risks)

    def add_result(self, fold: int, result: FoldResult) -> None:
        """Store the `result` on `fold`, and keep the intermediate risks of the earlier one."""
        earlier_risks = self.fold_results.get(fold, result).intermediate_risks
        self.fold_results[fold] = replace(
            result, intermediate_risks=earlier_risks | result.intermediate_risks
        )

    def list_missing_folds(self, rung: float) -> list[int]:
        """Return the folds that need training to reach `rung`, a number of folds or a fraction of the first."""
        results = self.fold_results
        return [
            fold
            for fold in range(0 if self.has_failed else math.ceil(rung))
            if fold not in results or results[fold].trained_fraction < min(rung, 1)
        ]

    def get_rung_risk(self, rung: float) -> float:
        """Return the risk at `rung`, which must have been reached. A fit that never paused there has its last risk."""
        if rung > 1:
            return sum(map(self.risks.__getitem__, range(int(rung)))) / rung
        result = self.fold_results[0]
        return result.intermediate_risks.get(rung, self.risk if result.risk is None else result.risk)
