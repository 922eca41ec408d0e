"""Search strategies, which decide which candidates of a space to score next."""

import math
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import chain, count, islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.reporting._candidate_format import format_count
from lightning_bounds.selection._elimination import eliminate_variables
from lightning_bounds.selection._halving import (
    SuccessiveHalvingScheduler,
    estimate_job_count,
    shuffle_candidates,
)
from lightning_bounds.selection._history import History
from lightning_bounds.selection._partial_scoring import CandidateEntry, FoldResult, VariableRanker
from lightning_bounds.selection._selection_rules import compute_tie_limit
from lightning_bounds.selection.spaces._grid import Grid
from lightning_bounds.selection.spaces._search_space import SearchSpace
from lightning_bounds.selection.spaces._space import Node, SortKey, Space
from lightning_bounds.selection.spaces._subsets import Subsets

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

MAX_EXHAUSTIVE_CANDIDATES = 2**22
_MAX_STEP_SIZE = 2**15
_MAX_STARTS = 256
_MAX_BACKWARD_SUBSET_SIZE = 16
_MAX_SIZE_FOR_DISTANT_STARTS = 2**128

StepFunction = Callable[[Node], Iterable[Node]]


@dataclass(frozen=True, kw_only=True)
class Search(ABC):
    """The base class of search strategies, which holds the budget. A subclass implements `run`.

    Args:
        max_nodes: The maximum number of candidates to score.
        max_seconds: The approximate time limit. At least one candidate is scored.

    Raises:
        ValueError: If a budget is not positive.

    Example:
        >>> from lightning_bounds.selection import Subsets, run_selection
        >>> class Ends(Search):
        ...     def run(self, space, history):
        ...         history.risks([*space.minimal(), *space.maximal()])
        >>> run_selection(Subsets(3), Ends(), lambda nodes: [len(node) for node in nodes]).nodes
        [(), (0, 1, 2)]
    """

    max_nodes: int | None = None
    max_seconds: float | None = None

    # True only if a finished run has scored a global minimum, whatever the shape of the risk.
    finds_minimum: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.max_nodes is not None:
            checks.validate_count("max_nodes", self.max_nodes)
        if self.max_seconds is not None and not 0 < self.max_seconds < np.inf:
            raise LightningBoundsError(f"`max_seconds` must be a positive number, got {self.max_seconds}.")

    @abstractmethod
    def run(self, space: Space, history: History) -> None:
        """Score candidates of `space` by calling `history.risks`, which ends the search if the budget is exhausted."""

    def start_with(self, nodes: Sequence[Node], history: History) -> None:
        """Make `nodes` the first candidates of the search, by default by scoring them on all folds."""
        history.score_first(nodes)

    def planned_nodes(self, space: Space) -> float:
        """Return the maximum number of candidates that this search can score in `space`."""
        return space.size if self.max_nodes is None else min(self.max_nodes, space.size)

    def count_possible_nodes(self, space: Space) -> float:
        """Return the size of a set, fixed before any score is seen, that holds every candidate this search scores."""
        return space.size

    def estimate_job_count(self, space: Space, fold_count: int) -> float:
        """Return the expected or maximum number of fits without a time limit, or `inf` if it is unknown."""
        return self.planned_nodes(space) * fold_count if self.max_nodes else math.inf

    def check(self, space: Space) -> None:  # noqa: B027
        """Raise `ValueError` if this search cannot finish on `space`. It is called before any candidate is scored."""

    def _check_budget(self, space: Space) -> None:
        """Raise if there is no time limit and the search could score more than `MAX_EXHAUSTIVE_CANDIDATES`."""
        if self.max_seconds is None and self.planned_nodes(space) > MAX_EXHAUSTIVE_CANDIDATES:
            raise LightningBoundsError(
                f"{type(self).__name__} could score {format_count(self.planned_nodes(space))} "
                f"nodes, and the limit is {MAX_EXHAUSTIVE_CANDIDATES:,}. Narrow the space, or use "
                'search="descent" with `max_seconds`, or with `max_nodes` within that limit.'
            )


@dataclass(frozen=True, kw_only=True)
class Exhaustive(Search):
    """Exhaustive search, which scores every candidate. It rejects a space of more than 2^22 candidates.

    Example:
        >>> from lightning_bounds.selection import Subsets, run_selection
        >>> result = run_selection(Subsets(9), Exhaustive(), lambda nodes: [len({1, 2} ^ set(n)) for n in nodes])
        >>> result.best, len(result.nodes)
        ((1, 2), 512)
    """

    def check(self, space: Space) -> None:
        """Raise `ValueError` if `space` has more than 2^22 candidates, or more than `max_nodes`."""
        Exhaustive()._check_budget(space)
        if self.max_nodes is not None and self.max_nodes < space.size:
            raise LightningBoundsError(
                f"An exhaustive search needs {space.size:,} nodes, more than "
                f'max_nodes={self.max_nodes}. Raise it, or use search="descent".'
            )

    def run(self, space: Space, history: History) -> None:
        """Score every candidate of `space` that is not yet in `history`."""
        history.score_new(
            (candidate for candidate in space if candidate not in history) if len(history) else space
        )

    def estimate_job_count(self, space: Space, fold_count: int) -> float:
        """Return the number of fits, which is one for each candidate and fold."""
        return space.size * fold_count


@dataclass(frozen=True, kw_only=True)
class Forward(Search):
    """Forward selection: from the simplest candidates, move to the best one above until the risk increases.

    Example:
        >>> from lightning_bounds.selection import Subsets, run_selection
        >>> result = run_selection(Subsets(9), Forward(), lambda nodes: [len({1, 2} ^ set(n)) for n in nodes])
        >>> result.best, len(result.nodes)
        ((1, 2), 25)
    """

    def run(self, space: Space, history: History) -> None:
        """From the best minimal candidate, move to the best successor until the risk rises, scoring in `history`."""
        _walk_greedily(history, space.minimal(), space.above)


@dataclass(frozen=True, kw_only=True)
class Backward(Search):
    """Backward elimination: from the most complex candidates, move to the best one below until the risk increases.

    Example:
        >>> from lightning_bounds.selection import Subsets, run_selection
        >>> result = run_selection(Subsets(9), Backward(), lambda nodes: [len({1, 2} ^ set(n)) for n in nodes])
        >>> result.best, len(result.nodes)
        ((1, 2), 45)
    """

    def run(self, space: Space, history: History) -> None:
        """From the best maximal candidate, move to the best predecessor until the risk rises, scoring in `history`."""
        _walk_greedily(history, space.maximal(), space.below)


@dataclass(frozen=True, kw_only=True)
class UCurve(Search):
    """Branch and bound: where the risk increases along a chain of the order, prune the rest of the chain.

    It finds the minimum when the risk is U-shaped on every chain. Real risks need not be, so its
    result is not `exact` unless it pruned nothing.

    Example:
        >>> from lightning_bounds.selection import Subsets, run_selection
        >>> result = run_selection(Subsets(9), UCurve(), lambda nodes: [len({1, 2} ^ set(n)) for n in nodes])
        >>> result.best, len(result.nodes)
        ((1, 2), 35)
    """

    def check(self, space: Space) -> None:
        """Raise `ValueError` if there is no time limit and the search could score more than 2^22 candidates."""
        self._check_budget(space)

    def run(self, space: Space, history: History) -> None:
        """Run forward selection, then sweep `space` from both ends, pruning beyond each increase in the risk.

        The risks are stored in `history`. The search ends when either sweep does.
        """
        Forward().run(space, history)  # Gives a reasonable result if the budget ends the sweeps early.
        sweeps = [
            _sweep_lattice(history, space.minimal(), space.above, space.below),
            _sweep_lattice(history, space.maximal(), space.below, space.above),
        ]
        # Either sweep alone finds the minimum, so advance the one that has cost less.
        costs = [next(sweep) for sweep in sweeps]
        while all(costs):
            cheaper = costs.index(min(costs))
            costs[cheaper] = next(sweeps[cheaper], 0)


@dataclass(frozen=True, kw_only=True)
class Descent(Search):
    """Stochastic lattice descent: move to the best of a sample of unscored neighbours, even if it is worse.

    Walks start at a minimal candidate, at a maximal one, and then at random ones, half of them near the best.
    After each walk the search restarts from the best candidate, until all of its neighbours are scored.
    Once the budget covers all remaining candidates it scores them, and the result is exact.

    Args:
        neighbours: The number of neighbours to sample per step. By default `max_nodes / 16`, from 4 to 64.
        patience: The number of consecutive steps without improvement that end a walk.
        seed: The seed of the samples and the restarts.

    Example:
        >>> from lightning_bounds.selection import Subsets, run_selection
        >>> scorer = lambda nodes: [len({1, 2} ^ set(node)) for node in nodes]
        >>> run_selection(Subsets(40), Descent(max_nodes=500), scorer).best
        (1, 2)
    """

    neighbours: int | None = None
    patience: int = 3
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.validate_count("patience", self.patience)
        if self.neighbours is not None:
            checks.validate_count("neighbours", self.neighbours)

    def check(self, space: Space) -> None:
        """Raise `ValueError` if there is no time limit and the search could score more than 2^22 candidates."""
        self._check_budget(space)

    def run(self, space: Space, history: History) -> None:
        """Run local searches with restarts, scoring in `history`, until the budget ends or all of `space` is scored."""
        rng = random.Random(int(self.seed))
        for start in _generate_walk_starts(space, history, rng):
            self._run_walk(start, history, rng)
            while self._run_walk(history.best, history, rng):
                pass
            if space.size - len(history) <= min(history.affordable(), MAX_EXHAUSTIVE_CANDIDATES):
                history.score_new(candidate for candidate in space if candidate not in history)
                return

    def _run_walk(self, candidate: Node, history: History, rng: random.Random) -> bool:
        """From `candidate`, repeatedly move to the best of a sample of unscored neighbours, scoring them in `history`.

        The walk ends after `patience` consecutive steps without improvement, or where no neighbour is unscored. Return
        whether it took any step.
        """
        sample_size = self.neighbours or min(max((self.max_nodes or 1024) // 16, 4), 64)
        best_risk, steps_without_improvement = history.risks([candidate])[0], 0
        for step in count():
            all_neighbours = history.space.random_neighbours(candidate, rng)
            neighbours = list(
                islice((neighbour for neighbour in all_neighbours if neighbour not in history), sample_size)
            )
            if not neighbours:
                return step > 0
            risks = history.risks(neighbours)
            candidate = neighbours[risks.argmin()]
            steps_without_improvement = 0 if risks.min() < best_risk else steps_without_improvement + 1
            best_risk = min(best_risk, risks.min())
            if steps_without_improvement == self.patience:
                break
        return True


@dataclass(frozen=True, kw_only=True)
class Halving(Search):
    """Successive halving: start many candidates, and prune the worse ones early.

    Candidates start in random order, on the first fold. With the defaults, an iterative fit is paused and scored after
    a ninth and after a third of its training, and each time the better half continues. The best third of those are
    promoted to a third of the folds, and the best third again to all folds. Only these can be selected.

    Under `max_seconds`, the first fold gets half of the time, or all of it if that is only a few fits. The rest goes to
    as many further folds and finalists as it allows, and `SelectionResult.fold_count` reports how many folds that was.

    Args:
        factor: The reduction factor. A promoted candidate gets `factor` times the training. One candidate in `factor`
            is promoted to more folds, and one in `(factor + 1) / 2` during a fit, where slow starters are underrated.
        checks: The number of times that a fit is scored before it finishes. With 0, pruning is only between folds.
        seed: The seed of the order of the candidates.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.neighbors import KNeighborsClassifier
        >>> from lightning_bounds.selection import Grid, select_model
        >>> space = Grid(n_neighbors=range(1, 109, 4))
        >>> result = select_model(space, KNeighborsClassifier(), *load_iris(return_X_y=True), search=Halving())
        >>> len(result.nodes), len(result.stopped), result.exact
        (27, 24, False)
    """

    factor: int = 3
    checks: int = 2
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if checks.validate_count("factor", self.factor) < 2:
            raise LightningBoundsError("`factor` must be at least 2, or no node would ever be stopped.")
        if self.checks != 0:
            checks.validate_count("checks", self.checks)

    def check(self, space: Space) -> None:
        """Raise `ValueError` if there is no time limit and the search could score more than 2^22 candidates."""
        self._check_budget(space)

    def start_with(self, nodes: Sequence[Node], history: History) -> None:
        """Queue `nodes` for the first wave, or score them on all folds if nothing can be pruned."""
        if history.fold_scorer is None:
            history.score_first(nodes)
        else:
            history.first_nodes = list(nodes)

    def count_possible_nodes(self, space: Space) -> float:
        """Return `max_nodes` for an infinite space without a time limit, since `seed` then fixes the candidates."""
        is_fixed = type(self).run is Halving.run and self.max_seconds is None
        return self.planned_nodes(space) if is_fixed and space.size == math.inf else space.size

    def estimate_job_count(self, space: Space, fold_count: int) -> float:
        """Return the number of fits if they can be pruned during training, or `inf` without `max_nodes`."""
        if self.max_nodes is None:
            return math.inf
        return estimate_job_count(int(self.planned_nodes(space)), fold_count, self.factor, self.checks)

    def run(self, space: Space, history: History) -> None:
        """Run successive halving on the unscored candidates in random order, and store the results in `history`.

        Without `history.fold_scorer` nothing is pruned, so this is a random search.
        """
        first_keys = set(map(space.sort_key, history.first_nodes))
        candidates = (
            candidate
            for candidate in shuffle_candidates(space, random.Random(int(self.seed)))
            if candidate not in history and space.sort_key(candidate) not in first_keys
        )
        if history.fold_scorer is None:
            history.score_new(candidates)
        else:
            SuccessiveHalvingScheduler(history, self.factor, self.checks, candidates).run()


@dataclass(frozen=True, kw_only=True)
class Optuna(Halving):
    """Successive halving with candidates proposed by an Optuna sampler. It needs the `optuna` extra.

    The space is a `SearchSpace` or a `Grid`. The sampler sees each axis of a `Grid` as the indices 0, 1, ... of its
    values, so a `GridSampler` or a `PartialFixedSampler` takes those indices. It receives each candidate's risk on
    the first fold, and a candidate that was stopped before the end of that fold is a pruned trial.

    Args:
        sampler: By default a `TPESampler` with `seed`.
        wave: The maximum number of candidates that start before the sampler receives their results. By default
            it grows with the search, so that stacks and workers have enough jobs.

    Example:
        >>> import optuna
        >>> from lightning_bounds.selection import Grid, run_selection
        >>> search = Optuna(sampler=optuna.samplers.TPESampler(seed=0), max_nodes=40)
        >>> run_selection(Grid(depth=range(200)), search, lambda nodes: [abs(n["depth"] - 70) // 4 for n in nodes]).risk
        0.0
    """

    sampler: "BaseSampler | None" = None
    wave: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.wave is not None:
            checks.validate_count("wave", self.wave)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, with a copy of `sampler` whose locks are picklable.

        Optuna's genetic samplers hold a lock, and worker processes pickle the Trainer's callbacks.
        """
        if self.sampler is None:
            return vars(self)
        from lightning_bounds.selection._optuna_study import copy_sampler

        return {**vars(self), "sampler": copy_sampler(self.sampler)}

    def check(self, space: Space) -> None:
        """Raise if `space` has no parameters, the search could score too many candidates, or Optuna is missing."""
        super().check(space)
        if not isinstance(space, Grid | SearchSpace):
            raise LightningBoundsError(
                f'search="optuna" samples the axes of a Grid or a SearchSpace, not {space!r}. Use "auto".'
            )
        if find_spec("optuna") is None:
            raise ImportError(
                'search="optuna" needs Optuna: pip install "lightning-bounds[optuna]". '
                'Without it, search="halving" draws the candidates at random.'
            )

    def run(self, space: Space, history: History) -> None:
        """Run successive halving on the sampler's proposals, and report the results to it and to `history`.

        Without `history.fold_scorer` nothing is pruned, and the sampler receives the mean risk over all folds.
        """
        from lightning_bounds.selection._optuna_study import StudyAdapter

        assert isinstance(space, Grid | SearchSpace)
        study = StudyAdapter(space, history, self.sampler, int(self.seed))
        if history.fold_scorer is None:
            for candidate in study.propose_candidates():
                study.report_results(
                    [CandidateEntry(candidate, {0: FoldResult(history.risks([candidate])[0])})]
                )
        else:
            SuccessiveHalvingScheduler(
                history, self.factor, self.checks, study.propose_candidates(), study.report_results, self.wave
            ).run()


@dataclass(frozen=True, kw_only=True)
class Ranked(Search):
    """Recursive feature elimination, for `ModelSelection` on `Subsets` of many variables.

    Each fold fits the model with all variables, drops the least important, and refits, until none is left.
    The validation rows determine how many to keep. The variables that the most folds kept form a subset, from
    which backward elimination continues until the risk increases. `max_nodes` does not count the ranking's fits.

    Example:
        >>> import lightning_bounds as lb
        >>> selection = lb.ModelSelection(lb.Subsets(200), search=Ranked(max_seconds=600))
    """

    def estimate_job_count(self, space: Space, fold_count: int) -> float:
        """Return `inf`, since the number of fits depends on the ranking."""
        return math.inf

    def check(self, space: Space) -> None:
        """Raise `ValueError` unless `space` is a `Subsets`."""
        if not isinstance(space, Subsets):
            raise LightningBoundsError(
                f'search="ranked" ranks the variables of Subsets, not {space!r}. Use "halving".'
            )

    def run(self, space: Space, history: History) -> None:
        """Run recursive feature elimination, and score the resulting subsets in `history`.

        Backward elimination continues from the best if it has at most 16 variables. It raises `ValueError` unless
        `history.fold_scorer` can rank variables.
        """
        assert isinstance(space, Subsets)
        if not isinstance(ranker := history.fold_scorer, VariableRanker):
            raise LightningBoundsError(
                'search="ranked" needs a ModelSelection that masks the variables, with no build=. Use "forward".'
            )
        best_subset, *smaller_subsets = eliminate_variables(space, history, ranker)
        if best_subset not in history and len(history) != self.max_nodes:
            # The elimination reserved time for these fits.
            history.finish([CandidateEntry(best_subset)])
        start = [best_subset, *smaller_subsets][history.risks([best_subset, *smaller_subsets]).argmin()]
        if len(start) <= _MAX_BACKWARD_SUBSET_SIZE:
            _walk_greedily(history, [start], space.below)


SEARCHES: dict[str, type[Search]] = {
    "exhaustive": Exhaustive,
    "halving": Halving,
    "optuna": Optuna,
    "ranked": Ranked,
    "ucurve": UCurve,
    "descent": Descent,
    "forward": Forward,
    "backward": Backward,
}


def resolve_search(
    search: str | Search,
    space: Space,
    *,
    max_nodes: int | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
    exact_nodes: int = 256,
    descent_nodes: int = 256,
    halving_nodes: int | None = None,
    inexact: str = "descent",
) -> Search:
    """Return the `Search` that the arguments specify, validated against `space`.

    Args:
        search: `"auto"`, the name of a search, or a `Search`. `"auto"` is exhaustive if the budget
            covers the space, and otherwise `inexact`, or `"optuna"` for a `SearchSpace`.
        space: The space to search.
        max_nodes: The maximum number of candidates to score. It overrides that of `search`.
        max_seconds: The time limit. It overrides that of `search`.
        seed: The seed of a descent or a halving given by name.
        exact_nodes: The largest space that `"auto"` searches exhaustively without a budget.
        descent_nodes: The default `max_nodes` of `Descent`, `Optuna` and `Ranked`.
        halving_nodes: The default `max_nodes` of `Halving`. None means `exact_nodes`.
        inexact: The name of the search for a space that the budget does not cover.

    Returns:
        A `Search` with its budget.

    Raises:
        ValueError: If the name is unknown, or the search cannot finish on this space.

    Example:
        >>> from lightning_bounds.selection import Subsets
        >>> resolve_search("auto", Subsets(40))
        Descent(max_nodes=256, max_seconds=None, neighbours=None, patience=3, seed=0)
    """
    if search == "auto":
        inexact = "optuna" if isinstance(space, SearchSpace) else inexact
        # An exhaustive search that timed out would have scored only the simplest candidates.
        max_exhaustive_size = min(max_nodes or exact_nodes, MAX_EXHAUSTIVE_CANDIDATES)
        search = "exhaustive" if max_seconds is None and space.size <= max_exhaustive_size else inexact
    if not isinstance(search, Search):
        checks.validate_choice("search", search, ["auto", *SEARCHES])
        search = SEARCHES[search]()
        search = replace(search, seed=seed) if isinstance(search, Descent | Halving) else search
    max_nodes = search.max_nodes if max_nodes is None else max_nodes
    max_seconds = search.max_seconds if max_seconds is None else max_seconds
    if max_nodes is None and max_seconds is None:
        default_budgets = {
            Descent: descent_nodes,
            Optuna: descent_nodes,
            Ranked: descent_nodes,
            UCurve: exact_nodes,
            Halving: halving_nodes or exact_nodes,
        }
        max_nodes = next(
            (budget for search_class, budget in default_budgets.items() if isinstance(search, search_class)),
            None,
        )
    search = replace(search, max_nodes=max_nodes, max_seconds=max_seconds)
    is_sampled = isinstance(search, Halving) or (isinstance(search, Exhaustive) and space.size < math.inf)
    if isinstance(space, SearchSpace) and type(search) in SEARCHES.values() and not is_sampled:
        raise LightningBoundsError(
            f'{type(search).__name__} cannot search {space!r}. Use search="optuna", or "halving" for random draws.'
        )
    search.check(space)
    return search


def _is_risk_increase(before: float, after: float, history: History) -> bool:
    """Return whether the risk `after` exceeds `before` by more than the tolerance for ties."""
    return after > compute_tie_limit(before, history.tolerance)


def _list_step_candidates(candidates: Iterable[Node]) -> list[Node]:
    """Return the `candidates` of one search step as a list, and raise if there are more than `_MAX_STEP_SIZE`."""
    candidate_list = list(islice(candidates, _MAX_STEP_SIZE + 1))
    if len(candidate_list) > _MAX_STEP_SIZE:
        raise LightningBoundsError(
            f"One step of this search has more than {_MAX_STEP_SIZE:,} nodes. "
            'Use search="descent", which samples its steps.'
        )
    return candidate_list


def _walk_greedily(history: History, starts: Iterable[Node], step: StepFunction) -> None:
    """From the best of `starts`, move to the best candidate that `step` returns, until the risk increases.

    The risks are stored in `history`. Only the first `_MAX_STARTS` of `starts` are scored.
    """
    candidates, risk = list(islice(starts, _MAX_STARTS)), np.inf
    while candidates:
        risks = history.risks(candidates)
        if _is_risk_increase(risk, risks.min(), history):
            return
        risk, candidates = risks.min(), _list_step_candidates(step(candidates[risks.argmin()]))


def _sweep_lattice(
    history: History, starts: Iterable[Node], get_successors: StepFunction, get_predecessors: StepFunction
) -> Iterator[int]:
    """Score the lattice level by level from `starts`, pruning everything beyond an increase in the risk.

    A candidate is scored only if all its predecessors were scored and none was pruned. Before each level, yield the
    cumulative number of candidates, including that level.
    """
    get_sort_key = history.space.sort_key
    level, cost = _list_step_candidates(starts), 0
    visit_counts: Counter[SortKey] = Counter()
    predecessor_counts: dict[SortKey, int] = {}
    min_predecessor_risks: dict[SortKey, float] = {}
    while level:
        cost += len(level)
        yield cost
        next_level = []
        for candidate, risk in zip(level, history.risks(level), strict=True):
            # A failed candidate gives no information about the shape of the risk.
            if np.isfinite(risk) and _is_risk_increase(
                min_predecessor_risks.get(get_sort_key(candidate), np.inf), risk, history
            ):
                continue
            for successor in _list_step_candidates(get_successors(candidate)):
                successor_key = get_sort_key(successor)
                if successor_key not in predecessor_counts:
                    predecessor_counts[successor_key] = len(
                        _list_step_candidates(get_predecessors(successor))
                    )
                visit_counts[successor_key] += 1
                min_predecessor_risks[successor_key] = min(
                    min_predecessor_risks.get(successor_key, np.inf), risk
                )
                if visit_counts[successor_key] == predecessor_counts[successor_key]:
                    next_level.append(successor)
        level = next_level


def _generate_walk_starts(space: Space, history: History, rng: random.Random) -> Iterator[Node]:
    """Yield the starting candidate of each `Descent` walk, until every candidate is scored."""

    def sample_near_best() -> Node:
        """Return the end of a random walk of 2 to 8 steps from the best candidate."""
        candidate = history.best
        for _ in range(rng.randint(2, 8)):
            candidate = next(space.random_neighbours(candidate, rng), candidate)
        return candidate

    # In a very large space, a walk from a distant candidate would exhaust the budget before reaching a good one.
    allows_distant_starts = space.size <= _MAX_SIZE_FOR_DISTANT_STARTS
    yield next(iter(space.minimal()))
    if allows_distant_starts:
        yield next(iter(space.maximal()))
    unscored = (candidate for candidate in space if candidate not in history)
    while len(history) < space.size:
        proposals = (
            space.sample(rng) if allows_distant_starts and rng.random() < 0.5 else sample_near_best()
            for _ in range(20)
        )
        yield next(chain((candidate for candidate in proposals if candidate not in history), unscored))
