"""The successive halving scheduler.

A *rung* is an amount of training in folds: a fraction of the first fold, or a number of whole folds. Candidates start
in *waves* on the lowest rung, and the best on each rung are promoted to the next. Each promotion is decided from all
results of the rung below, so without `max_seconds` it depends neither on timing nor on the processes that run the fits.
"""

import math
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise

from lightning_bounds.selection._history import BudgetExhaustedError, History
from lightning_bounds.selection._partial_scoring import CandidateEntry
from lightning_bounds.selection._runtime_estimator import RuntimeEstimator
from lightning_bounds.selection._selection_rules import MIN_FOLD_COUNTS
from lightning_bounds.selection.spaces._search_space import SearchSpace
from lightning_bounds.selection.spaces._space import Node, Space

_MAX_SHUFFLE_SIZE = 2**16
_MAX_REPEATED_DRAWS = 1000
_MIN_FINALISTS = 2
#: The size of a sampler's first wave. Each later one doubles the number of candidates.
_FIRST_WAVE_SIZE = 24
#: Under `max_seconds`, the first fold gets this fraction of the time, or the time of this many fits if that is more.
_FIRST_FOLD_TIME_FRACTION, _MIN_FIRST_FOLD_FITS = 0.5, 8
#: The fraction of `max_seconds` by which a search may overrun, so that a nearly complete fit is not discarded.
_GRACE_FRACTION = 0.25
#: This many candidates start however small `max_seconds` is, unless they are slower than the first by this factor.
_MIN_CANDIDATES, _MAX_SLOWDOWN = 6, 8
_MAX_BATCH_GROWTH = 32
#: The fraction of the remaining time that a comparison gets if another on more folds follows.
_INTERMEDIATE_TIME_FRACTION = 1 / 3


def shuffle_candidates(space: Space, rng: random.Random) -> Iterator[Node]:
    """Yield every candidate of `space` once, in random order.

    A large space, or one with distributions, is sampled until `_MAX_REPEATED_DRAWS` consecutive draws are repeats. The
    remaining candidates of a finite space then follow in its order.
    """
    if space.size <= _MAX_SHUFFLE_SIZE and not isinstance(space, SearchSpace):
        yield from rng.sample(list(space), int(space.size))
        return
    yielded_keys, repeat_count = set(), 0
    while repeat_count < _MAX_REPEATED_DRAWS:
        candidate = space.sample(rng)
        repeat_count = repeat_count + 1 if space.sort_key(candidate) in yielded_keys else 0
        if not repeat_count:
            yielded_keys.add(space.sort_key(candidate))
            yield candidate
    if space.size < math.inf:
        yield from (candidate for candidate in space if space.sort_key(candidate) not in yielded_keys)


def list_rungs(fold_count: int, factor: int, check_count: int) -> list[float]:
    """Return the rungs in ascending order: `check_count` fractions of the first fold, and then numbers of folds."""
    fractions = [float(factor) ** -power for power in range(check_count, 0, -1)]
    return [*fractions, *sorted({1, *(math.ceil(fold_count / factor**power) for power in range(3))})]


def count_survivors(
    candidate_count: int, factor: int, lower_rung: float, min_count: int = _MIN_FINALISTS
) -> int:
    """Return how many of the `candidate_count` candidates on `lower_rung` are promoted to the next rung.

    Fewer are pruned during a fit than between folds, because an early score underrates a slow starter.
    """
    divisor = (factor + 1) / 2 if lower_rung < 1 else factor
    return min(max(math.ceil(candidate_count / divisor), min_count), candidate_count)


def estimate_job_count(candidate_count: int, fold_count: int, factor: int, check_count: int) -> int:
    """Return the number of fits that halving starts or continues in one wave, without a time limit."""
    job_count = candidate_count
    for lower_rung, rung in pairwise(list_rungs(fold_count, factor, check_count)):
        candidate_count = count_survivors(candidate_count, factor, lower_rung)
        job_count += candidate_count * math.ceil(rung - lower_rung)
    return job_count


class SuccessiveHalvingScheduler:
    """The state of one `Halving` search: it starts candidates, and promotes the best from rung to rung.

    Args:
        history: Runs the fits, records their results and holds the budget.
        factor: The reduction factor: each rung has `factor` times the training of the one below.
        check_count: The number of times that a fit is scored before it finishes.
        candidates: The candidates to start after `history.first_nodes`.
        after_wave: Receives the entries of each wave when it has left the first fold. Without it, a wave takes as many
            candidates as the budget allows.
        max_wave_size: The maximum size of a wave with `after_wave`. By default waves grow geometrically.
    """

    def __init__(
        self,
        history: History,
        factor: int,
        check_count: int,
        candidates: Iterator[Node],
        after_wave: Callable[[list[CandidateEntry]], None] | None = None,
        max_wave_size: int | None = None,
    ) -> None:
        assert history.fold_scorer is not None
        self._history, self._scorer, self._factor = history, history.fold_scorer, factor
        self._after_wave, self._max_wave_size = after_wave, max_wave_size
        self._rungs = list_rungs(self._scorer.num_folds, factor, check_count)
        self._first_fold_rungs = [rung for rung in self._rungs if rung <= 1]
        self._first_entries = list(map(CandidateEntry, history.first_nodes))
        self._pending = chain(self._first_entries, map(CandidateEntry, candidates))
        self._max_entry_count = int(min(history.space.size, history.max_nodes or 2**62)) - len(history)
        self._entries: list[CandidateEntry] = []
        self._is_exhausted = False
        self._estimator = RuntimeEstimator()
        self._is_timed = history.max_seconds is not None
        self._deadline = history.max_seconds or math.inf
        # The number of folds that a candidate needs to win.
        self._fold_count = MIN_FOLD_COUNTS[history.rule] if self._is_timed else self._scorer.num_folds

    def run(self) -> None:
        """Evaluate as many candidates as the budget allows, and store the results in the history.

        Raises:
            BudgetExhaustedError: If the budget left some candidates unstarted.
        """
        history = self._history
        if self._is_timed:
            # The best candidate of an earlier run must not be displaced on fewer folds than it has.
            history.score_folds(self._first_entries, self._scorer.num_folds, until=-math.inf)
            self._fold_count = max([self._fold_count, *(e.complete_fold_count for e in self._first_entries)])
        while self._run_bracket() and self._is_timed:
            pass
        if self._fold_count < self._scorer.num_folds and self._has_winner():
            history.fold_count = self._fold_count
        if not self._is_exhausted and len(history) + len(history.unfinished) < history.space.size:
            raise BudgetExhaustedError

    def _run_bracket(self) -> bool:
        """Start waves on the first fold, and compare the best on more folds. Return whether any candidate started."""
        start_seconds, entry_count = self._history.seconds(), len(self._entries)
        while wave := self._start_wave(start_seconds):
            for lower_rung, rung in pairwise(self._first_fold_rungs):
                self._promote(lower_rung, rung)
            if self._after_wave is not None:
                self._after_wave(wave)
        if self._is_timed:
            self._require_winner()
            self._add_folds()
            self._complete_pruned_candidates()
        else:
            for lower_rung, rung in pairwise(self._rungs[len(self._first_fold_rungs) - 1 :]):
                self._promote(lower_rung, rung)
        self._require_winner()
        return len(self._entries) > entry_count

    def _start_wave(self, bracket_start_seconds: float) -> list[CandidateEntry]:
        """Fit new candidates up to the lowest rung, in batches that refine the runtime estimate, and return them."""
        wave: list[CandidateEntry] = []
        max_size = self._max_entry_count - len(self._entries)
        if self._after_wave is not None:
            size = self._max_wave_size or max(_FIRST_WAVE_SIZE, len(self._entries))
            # The fits of a wave may be vectorized, so a small last wave is merged into the previous one.
            max_size = min(max_size, size) if self._max_wave_size or max_size > 1.5 * size else max_size
        while size := self._compute_batch_size(len(wave), max_size, bracket_start_seconds):
            start_seconds = self._history.seconds()  # A sampler's time counts too.
            batch = list(islice(self._pending, size))
            self._is_exhausted = len(batch) < size
            self._fit(batch, self._rungs[0], self._compute_batch_deadline(size), start_seconds)
            started = [entry for entry in batch if 0 in entry.fold_results]
            # Requeue the candidates that have no result, except the first, which may have caused the timeout.
            if requeued := [entry for entry in batch if 0 not in entry.fold_results][1:]:
                self._pending = chain(requeued, self._pending)
            self._entries += started
            wave += started
            if not started:
                break
        return wave

    def _compute_batch_size(self, wave_size: int, max_wave_size: int, bracket_start_seconds: float) -> int:
        """Return the number of candidates to add to a wave that has `wave_size`, or 0 to end it."""
        max_size, estimator = max_wave_size - wave_size, self._estimator
        if not self._is_timed:
            return max_size
        now = self._history.seconds()
        if not estimator.is_measured:
            return min(
                max_size, int(now < self._deadline or len(self._entries) < max(len(self._first_entries), 1))
            )
        bracket_seconds = self._deadline - bracket_start_seconds
        first_fold_seconds = min(
            max(
                _FIRST_FOLD_TIME_FRACTION * bracket_seconds,
                estimator.estimate_new_seconds(_MIN_FIRST_FOLD_FITS),
            ),
            bracket_seconds - estimator.estimate_new_seconds(self._fold_count - 1),
        )

        def estimate_wave_seconds(size: int) -> float:
            """Estimate the time to start `size` more candidates, and to promote the best of the wave."""
            seconds, count = estimator.estimate_new_seconds(size, self._rungs[0]), wave_size + size
            for lower_rung, rung in pairwise(self._first_fold_rungs):
                count = count_survivors(count, self._factor, lower_rung, min_count=1)
                seconds += estimator.estimate_new_seconds(count, rung, lower_rung)
            return seconds

        # Batches grow gradually, since the first ones may have been unusually fast.
        sizes = range(1, min(max_size, _MAX_BATCH_GROWTH * len(self._entries)) + 1)
        size = bisect_right(
            sizes, bracket_start_seconds + first_fold_seconds - now, key=estimate_wave_seconds
        )
        min_size = _MIN_CANDIDATES - len(self._entries)
        # A small batch has too much overhead.
        return min(max(size if size >= wave_size / 4 else 0, min_size, 0), max_size)

    def _compute_batch_deadline(self, size: int) -> float:
        """Return the time at which a batch of `size` new candidates is aborted, so that the promotions have time."""
        if not self._entries:
            return math.inf
        now = self._history.seconds()
        is_required = len(self._entries) + size <= _MIN_CANDIDATES
        expected_seconds = self._estimator.estimate_new_seconds(size, self._rungs[0]) if is_required else 0
        return now + max(self._get_remaining_seconds() / 2, _MAX_SLOWDOWN * expected_seconds)

    def _promote(self, lower_rung: float, rung: float) -> None:
        """Train the best candidates of `lower_rung` up to `rung`, as far as there is time."""
        ranked = self._rank_entries(lower_rung)
        # If there was no time for `lower_rung`, the best candidate skips it.
        reached_count = max(sum(not entry.list_missing_folds(lower_rung) for entry in ranked), 1)
        ranked = self._filter_feasible(ranked[:reached_count])
        survivors = ranked[: count_survivors(reached_count, self._factor, lower_rung)]
        promoted = list(dict.fromkeys(survivors + self._list_simpler_entries(ranked)))
        if rung == 1:  # A baseline's settings were chosen for a full fit, and may be slow to start.
            baselines = [entry for entry in self._first_entries if 0 in entry.fold_results]
            promoted = list(dict.fromkeys([*promoted[:1], *baselines, *promoted]))
        if self._is_timed:
            reserved_seconds = (
                self._estimator.estimate_seconds(promoted[:1], self._fold_count) if rung < 1 else 0
            )
            promoted = self._select_affordable(
                promoted, rung, self._get_remaining_seconds() - reserved_seconds
            )
        if rung >= 1:
            self._fit(promoted, rung, self._get_hard_deadline() if self._has_winner() else math.inf)
        elif len(promoted) > 1:  # A check of a single candidate decides nothing.
            self._fit(promoted, rung, self._get_hard_deadline())

    def _list_simpler_entries(self, ranked: list[CandidateEntry]) -> list[CandidateEntry]:
        """Return the entries that are simpler than all better ones, if the selection rule may prefer them."""
        if self._history.rule == "min":
            return []
        complexities = [self._history.space.complexity(entry.candidate) for entry in ranked]
        minima = pairwise(accumulate(complexities, min))
        return [entry for entry, (before, after) in zip(ranked[1:], minima, strict=True) if after < before]

    def _add_folds(self) -> None:
        """Compare the best candidates on as many folds as the remaining time allows."""
        while rungs := [int(rung) for rung in self._rungs if rung > self._fold_count]:
            ranked, seconds = self._rank_entries(self._fold_count), self._get_remaining_seconds()
            finalists = ranked[:_MIN_FINALISTS]
            fold_counts = range(self._fold_count + 1, rungs[0] + 1)
            index = bisect_right(
                fold_counts, seconds, key=lambda n: self._estimator.estimate_seconds(finalists, n)
            )
            if not index or not finalists:
                return
            rung = fold_counts[index - 1]
            contenders = list(dict.fromkeys(finalists + self._list_simpler_entries(ranked) + ranked))
            promoted = self._select_affordable(
                contenders, rung, seconds * (_INTERMEDIATE_TIME_FRACTION if rungs[1:] else 1)
            )
            self._fit(list(dict.fromkeys(finalists + promoted)), rung, self._get_hard_deadline())
            # After a timeout, only the folds that both finalists completed can be compared.
            fold_counts_reached = [entry.complete_fold_count for entry in finalists if not entry.has_failed]
            self._fold_count = max(self._fold_count, min(fold_counts_reached, default=0))
            if any(entry.list_missing_folds(rung) for entry in finalists):
                return

    def _complete_pruned_candidates(self) -> None:
        """Give the best pruned candidates the folds of the finalists, until none fits in the remaining time."""
        while (seconds := self._get_remaining_seconds()) > 0:
            pruned = [
                e for e in self._rank_entries(self._fold_count) if e.list_missing_folds(self._fold_count)
            ]
            affordable = self._select_affordable(pruned, self._fold_count, seconds)
            # Use small batches, since these fits may be slower than those behind the runtime estimate.
            batch = affordable[: max(math.ceil(len(affordable) / self._factor), self._factor)]
            if not self._fit(batch, self._fold_count, self._get_hard_deadline()):
                return

    def _require_winner(self) -> None:
        """Complete candidates in the order of their rank, regardless of the time, until one has not failed."""
        while not self._has_winner() and (
            ranked := self._filter_feasible(self._rank_entries(self._fold_count))
        ):
            self._fit(ranked[:1], self._fold_count, math.inf)

    def _has_winner(self) -> bool:
        """Return whether a candidate has completed the folds that it needs to win."""
        return math.isfinite(self._history.best_risk) or any(
            not entry.has_failed and entry.complete_fold_count >= self._fold_count for entry in self._entries
        )

    def _get_remaining_seconds(self) -> float:
        return self._deadline - self._history.seconds()

    def _get_hard_deadline(self) -> float:
        return (1 + _GRACE_FRACTION) * self._deadline

    def _filter_feasible(self, entries: list[CandidateEntry]) -> list[CandidateEntry]:
        """Return the `entries` that may complete the folds that a winner needs in time, or else the fastest ones."""
        if not self._is_timed:
            return entries
        estimates = [self._estimator.estimate_seconds([entry], self._fold_count) for entry in entries]
        limit = self._get_hard_deadline() - self._history.seconds()
        if not self._has_winner():
            limit = max(limit, 2 * min(estimates, default=0))
        return [entry for entry, seconds in zip(entries, estimates, strict=True) if seconds <= max(limit, 0)]

    def _select_affordable(
        self, ranked: list[CandidateEntry], rung: float, seconds: float
    ) -> list[CandidateEntry]:
        """Return the longest prefix of `ranked` that reaches `rung` in `seconds`, omitting those too slow alone."""
        estimate_seconds = self._estimator.estimate_seconds
        ranked = [entry for entry in ranked if estimate_seconds([entry], rung) <= max(seconds, 0)]
        sizes = range(1, len(ranked) + 1)
        return ranked[
            : bisect_right(sizes, max(seconds, 0), key=lambda n: estimate_seconds(ranked[:n], rung))
        ]

    def _rank_entries(self, rung: float) -> list[CandidateEntry]:
        """Return the entries that have not failed, by their highest rung up to `rung`, and by their risk on it."""
        space = self._history.space
        rungs = [rung, *(lower_rung for lower_rung in reversed(self._rungs) if lower_rung < rung)]

        def get_rank_key(entry: CandidateEntry) -> tuple[object, ...]:
            reached = next(rung for rung in rungs if not entry.list_missing_folds(rung))
            candidate = entry.candidate
            return (
                -reached,
                entry.get_rung_risk(reached),
                space.complexity(candidate),
                space.sort_key(candidate),
            )

        return sorted((entry for entry in self._entries if not entry.has_failed), key=get_rank_key)

    def _fit(
        self, entries: Sequence[CandidateEntry], rung: float, until: float, start_seconds: float | None = None
    ) -> bool:
        """Train `entries` up to `rung` or the time `until`, update the estimator, and return whether any advanced."""
        history = self._history
        start_seconds = history.seconds() if start_seconds is None else start_seconds
        results = history.score_folds(entries, rung, until)
        if self._is_timed:
            self._estimator.record_batch(
                history.seconds() - start_seconds, results, self._scorer.has_batch_speedup
            )
        return bool(results)
