"""The history of a search, which caches each candidate's risks and enforces the budget."""

import math
import time
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.selection._partial_scoring import CandidateEntry, FoldResult, FoldScorer
from lightning_bounds.selection._selection_rules import MODE_SIGNS
from lightning_bounds.selection.spaces._space import Node, SortKey, Space
from lightning_bounds.selection.spaces._variables import Variable

#: The message for each failed `(row, fold)`.
FitErrors = Mapping[tuple[int, int], str]


@dataclass(frozen=True, eq=False)
class Scores:
    """A scorer's return value when some fits failed. Otherwise it may return the array of risks alone.

    Attributes:
        risks: The validation risk of each candidate (rows) on each fold (columns).
        errors: The message for each failed `(row, fold)`.

    Example:
        >>> import lightning_bounds as lb
        >>> scorer = lambda nodes: Scores([[0.2], [np.nan]], errors={(1, 0): "out of memory"})
        >>> lb.selection.run_selection(lb.Candidates(["small", "large"]), "exhaustive", scorer).errors
        [JobError(node='large', fold=0, message='out of memory')]
    """

    risks: ArrayLike
    errors: FitErrors = field(default_factory=dict)


ScoringFunction = Callable[[list[Node]], ArrayLike | Scores]


class BudgetExhaustedError(Exception):
    """Raised to end a search that has reached `max_nodes` or `max_seconds`. `run_selection` catches it."""


@dataclass(eq=False, repr=False)
class History:
    """The candidates scored so far, with their risks on each fold. A search calls the scorer through this class.

    A candidate that failed on any fold, or whose risk is not finite, has the risk `inf`. The arguments are
    those of `run_selection` and `Search`. A candidate that `score_folds` has started is in `unfinished`, and
    is added to `nodes` only when it has a risk on every fold, or has failed.

    Attributes:
        fold_count: The number of folds on which the winner is selected, if a search had no time for all of them.
        first_nodes: The candidates that the search must start first, such as a baseline model.

    Example:
        >>> from lightning_bounds.selection import Subsets
        >>> history = History(Subsets(2), lambda nodes: [[len(node)] for node in nodes])
        >>> history.risks([(0,), (0, 1), (0,)]), len(history)
        (array([1., 2., 1.]), 2)
    """

    space: Space
    scorer: ScoringFunction
    max_nodes: int | None = None
    max_seconds: float | None = None
    batch_size: int = 4096
    tolerance: float = 0.0
    progress: Callable[[int], None] | None = None
    clock: Callable[[], float] = time.monotonic
    mode: str = "min"
    fold_scorer: FoldScorer | None = None
    rule: str = "min"

    def __post_init__(self) -> None:
        self.fold_count: int | None = None
        self.first_nodes: list[Node] = []
        self.nodes: list[Node] = []
        self.errors: dict[tuple[int, int], str] = {}
        self.unfinished: dict[SortKey, CandidateEntry] = {}
        self.notes: list[str] = []
        self.variable_wins: dict[Variable, int] = {}
        self.best: Node = None
        self.best_risk = np.inf
        self._start_time = 0.0 if self.max_seconds is None else self.clock()
        self._risk_batches: list[np.ndarray] = []
        self._mean_risks = array("d")
        self._risk_cache: dict[SortKey, float] = {}

    def __len__(self) -> int:
        """Return the number of candidates that have failed or completed all folds."""
        return len(self.nodes)

    def __contains__(self, node: Node) -> bool:
        """Return whether `node` has failed or completed all folds."""
        return self.space.sort_key(node) in self._get_risk_cache()

    @property
    def fold_risks(self) -> np.ndarray:
        """The risks, with a row for each of `nodes` and a column for each fold. A failed fit is NaN."""
        # Each batch is freed as it is copied, because with leave-one-out they take most of the memory.
        all_risks, end = np.empty((len(self), self._risk_batches[0].shape[1])), len(self)
        while self._risk_batches:
            batch = self._risk_batches.pop()
            all_risks[end - len(batch) : end], end = batch, end - len(batch)
        self._risk_batches = [all_risks]
        return all_risks

    def risks(self, nodes: Sequence[Node]) -> np.ndarray:
        """Return the mean risk of each of `nodes`, scoring the uncached ones in batches.

        If the budget is exhausted, this raises an exception that ends the search.
        """
        keys = [self.space.sort_key(candidate) for candidate in nodes]
        cache = self._get_risk_cache()
        uncached = {key: candidate for key, candidate in zip(keys, nodes, strict=True) if key not in cache}
        self.score_new(uncached.values())
        cache.update(zip(uncached, self._mean_risks[len(cache) :], strict=True))
        return np.array([cache[key] for key in keys])

    def score_first(self, nodes: Sequence[Node]) -> None:
        """Score `nodes` on all folds before the search starts, regardless of `max_seconds`."""
        if nodes := list(nodes):
            self._record_risks(nodes, *self._parse_scores(len(nodes), self.scorer(nodes)))

    def score_new(self, nodes: Iterable[Node]) -> None:
        """Score `nodes` in batches without a cache lookup. None of them may have been scored before."""
        nodes = iter(nodes)
        for first_candidate in nodes:
            batch = [first_candidate, *islice(nodes, self._compute_batch_size() - 1)]
            self._record_risks(batch, *self._parse_scores(len(batch), self.scorer(batch)))

    def score_folds(
        self, entries: Sequence[CandidateEntry], rung: float, until: float = np.inf
    ) -> list[tuple[CandidateEntry, FoldResult]]:
        """Train candidates on their missing folds. Store the new results in their entries, and return them.

        Args:
            entries: The candidates. Those that have failed are skipped.
            rung: The amount of training to reach: a number of folds, or a fraction of the first fold.
            until: The deadline, in seconds since the search started. It applies only with `max_seconds`. After it,
                only results that the scorer has cached are returned.
        """
        assert self.fold_scorer is not None
        new_results = []
        batch_size = self.batch_size * self.fold_scorer.num_folds // math.ceil(rung)
        for start in range(0, len(entries), batch_size):
            batch = entries[start : start + batch_size]
            if not (fits := [(entry, fold) for entry in batch for fold in entry.list_missing_folds(rung)]):
                continue
            results = self.fold_scorer.score_folds(
                [(entry.candidate, fold) for entry, fold in fits],
                min(rung, 1.0),
                None if self.max_seconds is None else until - self.seconds(),
            )
            for (entry, fold), result in zip(fits, results, strict=True):
                if result.risk is not None and not np.isfinite(result.risk):
                    result = replace(
                        result,
                        risk=None,
                        error=self._format_non_finite_error(MODE_SIGNS[self.mode] * result.risk),
                    )
                if result.trained_fraction:
                    entry.add_result(fold, result)
                    new_results.append((entry, result))
            for entry in dict.fromkeys(entry for entry, _ in fits if entry.fold_results):
                self._record_entry(entry, self.fold_scorer.num_folds)
            if self.progress is not None:
                self.progress(len(self) + len(self.unfinished))
        return new_results

    def finish(self, entries: Sequence[CandidateEntry]) -> None:
        """Fit `entries` on all their remaining folds. The caller is responsible for the budget."""
        assert self.fold_scorer is not None
        self.score_folds(entries, self.fold_scorer.num_folds)

    def drop_unused_folds(self) -> None:
        """End the search on the first `fold_count` folds, and add the candidates that completed those to `nodes`."""
        if (fold_count := self.fold_count) is None:
            return
        if self.nodes:
            risks = self.fold_risks
            # A candidate that failed on a dropped fold still cannot win.
            risks[[row for row, fold in self.errors if fold >= fold_count], fold_count - 1] = np.nan
            self._risk_batches = [risks[:, :fold_count]]
        for key, entry in list(self.unfinished.items()):
            if entry.complete_fold_count >= fold_count:
                del self.unfinished[key]
                self._record_risks(
                    [entry.candidate], np.array([[*map(entry.risks.get, range(fold_count))]]), {}
                )

    def _record_entry(self, entry: CandidateEntry, fold_count: int) -> None:
        """Store `entry` in `unfinished`, or move it to `nodes` if it has failed or completed all folds."""
        key, risks = self.space.sort_key(entry.candidate), entry.risks
        self.unfinished[key] = entry
        if entry.has_failed or len(risks) == fold_count:
            del self.unfinished[key]
            errors = {
                (0, fold): result.error
                for fold, result in entry.fold_results.items()
                if result.error is not None
            }
            self._record_risks(
                [entry.candidate], np.array([[risks.get(fold, np.nan) for fold in range(fold_count)]]), errors
            )

    def _get_risk_cache(self) -> dict[SortKey, float]:
        """Return the mean risk of each scored candidate by sort key. The mapping is updated lazily."""
        for row in range(len(self._risk_cache), len(self.nodes)):
            self._risk_cache[self.space.sort_key(self.nodes[row])] = self._mean_risks[row]
        return self._risk_cache

    def seconds(self) -> float:
        """Return the seconds since the search started. Without `max_seconds`, return 0 and do not read the clock."""
        return 0.0 if self.max_seconds is None else self.clock() - self._start_time

    def affordable(self) -> float:
        """Return the number of additional candidates that the budget allows, at the mean runtime so far."""
        remaining_count = np.inf if self.max_nodes is None else self.max_nodes - len(self)
        if self.max_seconds is not None and self.nodes:
            spent_seconds = max(self.seconds(), 1e-9)
            remaining_count = min(
                remaining_count, (self.max_seconds - spent_seconds) / spent_seconds * len(self)
            )
        return remaining_count

    def _compute_batch_size(self) -> int:
        """Return the size of the scorer's next batch, or raise `BudgetExhaustedError` if the budget allows none."""
        batch_size = int(min(self.batch_size, self.affordable()))
        if self.max_seconds is not None:  # A call cannot be interrupted, so calls start small.
            batch_size = min(batch_size, 4 * len(self) or 1)
        if batch_size < 1:
            raise BudgetExhaustedError
        return batch_size

    def _format_non_finite_error(self, score: float) -> str:
        """Return the error message for a risk or score that is NaN or infinite."""
        return f"the {'risk' if self.mode == 'min' else 'score'} is {score}"

    def _parse_scores(self, candidate_count: int, scores: ArrayLike | Scores) -> tuple[np.ndarray, FitErrors]:
        """Validate the shape of a scorer's output, and return `(risks, errors)`.

        `risks` has the shape (`candidate_count`, folds), and a maximised score is negated. `errors` maps each failed
        `(row, fold)` to a message, and includes every non-finite value.
        """
        scores = scores if isinstance(scores, Scores) else Scores(scores)
        risks = np.array(scores.risks, dtype=np.float64)
        risks = risks[:, None] if risks.ndim == 1 else risks
        if risks.ndim != 2 or len(risks) != candidate_count:
            raise LightningBoundsError(
                f"The scorer must return one row of fold risks for each of {candidate_count} nodes, "
                f"got shape {risks.shape}."
            )
        errors = {
            (int(row), int(fold)): self._format_non_finite_error(risks[row, fold])
            for row, fold in np.argwhere(~np.isfinite(risks))
        }
        risks *= MODE_SIGNS[self.mode]
        return risks, {**errors, **scores.errors}

    def _record_risks(self, candidates: list[Node], risks: np.ndarray, errors: FitErrors) -> None:
        """Append `candidates` with their fold risks and errors, update the best candidate, and report progress."""
        for (row, fold), message in errors.items():
            risks[row, fold] = np.nan
            self.errors[len(self) + row, fold] = message
        means = risks.mean(axis=1)
        means[np.isnan(means)] = np.inf
        if not self.nodes or means.min() < self.best_risk:
            self.best, self.best_risk = candidates[int(means.argmin())], means.min()
        self.nodes += candidates
        self._mean_risks.extend(means.tolist())
        self._risk_batches.append(risks)
        if self.progress is not None:
            self.progress(len(self) + len(self.unfinished))
