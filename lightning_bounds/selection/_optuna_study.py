"""An ask-and-tell Optuna study over a `Grid` or a `SearchSpace`. Importing this module imports Optuna."""

import copy
import gc
import logging
import math
import random
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import optuna
from optuna.distributions import IntDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._process_state import suppress_logging
from lightning_bounds._traversal import traverse
from lightning_bounds.selection._halving import shuffle_candidates
from lightning_bounds.selection._history import History
from lightning_bounds.selection._partial_scoring import CandidateEntry, FoldResult
from lightning_bounds.selection.spaces._grid import Grid
from lightning_bounds.selection.spaces._search_space import SearchSpace
from lightning_bounds.selection.spaces._space import Node, SortKey

# A sampler that has converged keeps proposing its best candidate.
_MAX_REPEATS = 8
_LOCK_TYPE = type(threading.Lock())


class _PicklableLock:
    """A lock that is copied and pickled as a new, released lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> bool:
        return self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy this lock as a new, released one."""
        return _PicklableLock, ()


def copy_sampler(sampler: BaseSampler) -> BaseSampler:
    """Return a picklable deep copy of `sampler`, replacing its locks. Optuna's genetic samplers hold one."""
    reachable = traverse([sampler], _get_referents)
    locks = {id(value): _PicklableLock() for value in reachable if isinstance(value, _LOCK_TYPE)}
    return copy.deepcopy(sampler, locks)


def _get_referents(value: Any) -> list[Any]:
    """Return the objects that `value` refers to, or an empty list for a class, a function or a module."""
    return [] if isinstance(value, type | FunctionType | ModuleType) else gc.get_referents(value)


class _AskTellStudy(optuna.Study):
    """A study that accepts `stop()` outside `optimize`, which a sampler calls when it is exhausted."""

    is_stopped = False

    def stop(self) -> None:
        """Set `is_stopped`, instead of raising as `optuna.Study.stop` does outside `optimize`."""
        self.is_stopped = True


def _sample_index(
    sample_independent: Callable[..., Any],
    study: optuna.Study,
    trial: FrozenTrial,
    name: str,
    distribution: IntDistribution,
) -> int:
    """Call a sampler's ``sample_independent``, and raise unless it returns an index into the axis ``name``.

    Optuna would truncate a learning rate in a ``GridSampler`` or a ``PartialFixedSampler`` to the index 0.
    """
    expectation = (
        f"The sampler must propose an index from 0 to {distribution.high} for the axis {name!r}. "
        f"Give it indices instead of values, such as {{{name!r}: range({distribution.high + 1})}} for a GridSampler."
    )
    try:
        index = sample_independent(study, trial, name, distribution)
    except ValueError as error:
        raise LightningBoundsError(f"{expectation} It raised: {error}") from error
    if index not in range(distribution.high + 1):
        raise LightningBoundsError(f"{expectation} It proposed {index!r}.")
    return index


class StudyAdapter:
    """An adapter that gets candidates from an Optuna sampler. A grid's axis is a parameter of its values' indices."""

    def __init__(
        self, space: Grid | SearchSpace, history: History, sampler: BaseSampler | None, seed: int
    ) -> None:
        self._space, self._history, self._seed = space, history, seed
        self._trials: dict[SortKey, optuna.Trial] = {}
        self._fold_results: dict[SortKey, FoldResult] = {}
        # The user's sampler may restrict a SearchSpace, as PartialFixedSampler does.
        self._may_draw_randomly = sampler is None or isinstance(space, Grid)
        # Copy the sampler, so that a second search with the same sampler proposes the same candidates.
        sampler = copy_sampler(sampler or TPESampler(seed=seed))
        if isinstance(space, Grid):
            vars(sampler)["sample_independent"] = partial(_sample_index, sampler.sample_independent)
        storage = optuna.storages.InMemoryStorage()
        with suppress_logging("optuna", below=logging.WARNING):
            study_name = optuna.create_study(storage=storage, sampler=sampler).study_name
        self._study = _AskTellStudy(study_name, storage, sampler)
        for candidate in history.first_nodes:
            self._start_fixed_trial(candidate)

    def propose_candidates(self) -> Iterator[Node]:
        """Report the candidates in `history` to the sampler, and then yield each unscored candidate once.

        A random candidate is used after `_MAX_REPEATS` consecutive repeats, and once the sampler has stopped the study.
        With the user's sampler for a `SearchSpace`, the search ends there instead.
        """
        for row, candidate in enumerate(list(self._history.nodes)):
            self._start_fixed_trial(candidate)
            risk = self._history.fold_risks[row].mean()
            self.report_results([CandidateEntry(candidate, {0: FoldResult(risk)})])
        random_candidates = (
            candidate
            for candidate in shuffle_candidates(self._space, random.Random(self._seed))
            if not self._has_trial(candidate)
        )
        repeat_count = _MAX_REPEATS if self._may_draw_randomly else _MAX_REPEATS**2
        while len(self._trials) < self._space.size:
            proposals = (self._start_trial() for _ in range(repeat_count) if not self._study.is_stopped)
            candidate = next((proposal for proposal in proposals if proposal is not None), None)
            if candidate is None and not self._may_draw_randomly:
                self._history.notes.append(
                    "The search ended because the sampler proposed no further candidate."
                )
                return
            if candidate is None:
                # A function may have finitely many candidates, although its size is not known.
                if (candidate := next(random_candidates, None)) is None:
                    return
                self._start_fixed_trial(candidate)
            yield candidate

    def report_results(self, entries: list[CandidateEntry]) -> None:
        """Finish the Optuna trial of each of `entries` with its first-fold result, and cache that for repeats."""
        for entry in entries:
            key = self._space.sort_key(entry.candidate)
            self._fold_results[key] = entry.fold_results[0]
            self._finish_trial(self._trials[key], entry.fold_results[0])

    def _has_trial(self, candidate: Node) -> bool:
        return self._space.sort_key(candidate) in self._trials

    def _start_fixed_trial(self, candidate: Node) -> None:
        """Start a trial with the parameters of `candidate`."""
        space = self._space
        self._study.enqueue_trial(
            dict(zip(space.axes, space.sort_key(candidate), strict=True))
            if isinstance(space, Grid)
            else space.get_trial_parameters(candidate)
        )
        self._suggest_candidate(trial := self._study.ask())
        self._trials[space.sort_key(candidate)] = trial

    def _suggest_candidate(self, trial: optuna.Trial) -> Node:
        """Return the candidate that `trial` suggests."""
        if isinstance(self._space, SearchSpace):
            return self._space.suggest_candidate(trial)
        return {
            name: values[trial.suggest_int(name, 0, len(values) - 1)]
            for name, values in self._space.axes.items()
        }

    def _start_trial(self) -> Node:
        """Start a trial and return its candidate, or None if the space rejects the trial.

        If an earlier trial had the same candidate, finish the new trial with that result and return None.
        """
        trial = self._study.ask()
        try:
            candidate = self._suggest_candidate(trial)
        except optuna.TrialPruned:
            self._study.tell(trial, state=TrialState.PRUNED)
            return None
        key = self._space.sort_key(candidate)
        if self._trials.setdefault(key, trial) is trial:
            return candidate
        self._finish_trial(trial, self._fold_results.get(key, FoldResult(error="it is still running")))
        return None

    def _finish_trial(self, trial: optuna.Trial, result: FoldResult) -> None:
        """Finish `trial` as pruned, failed or complete, according to `result`."""
        if result.is_stopped:
            for step, risk in enumerate(result.intermediate_risks.values()):
                trial.report(risk, step)
            self._study.tell(trial, state=TrialState.PRUNED)
        elif result.risk is None or not math.isfinite(result.risk):
            self._study.tell(trial, state=TrialState.FAIL)
        else:
            self._study.tell(trial, result.risk)
