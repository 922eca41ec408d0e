"""The scorer of a search, which reuses the results of finished jobs and dispatches the other jobs."""

import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from lightning_bounds._errors import SelectionError
from lightning_bounds.selection import (
    Scores,
    Space,
)
from lightning_bounds.selection._partial_scoring import (
    CandidateEntry,
    FoldResult,
    FoldScorer,
    VariableRanker,
)
from lightning_bounds.selection._result import JobGroup
from lightning_bounds.selection.spaces._space import Node
from lightning_bounds.tuning._experiment import MAX_DATA_MODULES, Experiment
from lightning_bounds.tuning._parallel import (
    Dispatcher,
    count_workers,
    release_memory,
)
from lightning_bounds.tuning._search_progress import SearchProgress
from lightning_bounds.tuning.candidates._mask_leaks import MaskLeakCheck
from lightning_bounds.tuning.executors._checkpoint_cache import CheckpointCache
from lightning_bounds.tuning.executors._executor import (
    DeclineReason,
    Executor,
    Job,
    JobResult,
    Task,
    group_by,
)
from lightning_bounds.tuning.folds._fold_trainer import suppress_job_output
from lightning_bounds.tuning.winner._module_fits import ModuleFits
from lightning_bounds.tuning.winner._weight_cache import WeightCache

_MAX_FAILURE_WARNINGS = 10
_EXECUTOR_LABELS = {"stacked": "in stacks", "trainer": "in real Trainers"}


class CandidateScorer(FoldScorer):
    """The scorer for :func:`run_selection`: maps candidates to their risks on each fold, running jobs as needed.

    ``recorded_results`` are the job results from the journal, which are reused. Unless ``tolerates_failures``, a
    failed job raises ``SelectionError``.
    """

    def __init__(
        self,
        space: Space,
        experiment: Experiment,
        dispatcher: Dispatcher,
        leak_check: MaskLeakCheck | None,
        recorded_results: Iterable[JobResult],
        progress: SearchProgress,
        tolerates_failures: bool = True,
    ) -> None:
        self._tolerates_failures = tolerates_failures
        self._space, self._experiment, self._dispatcher = space, experiment, dispatcher
        self._leak_check, self._progress = leak_check, progress
        self.num_folds = len(experiment.data.folds)
        self._cached_results: dict[tuple[str, int], JobResult] = {}
        for result in recorded_results:
            if not result.crashed:
                self._cache_result(result)
        self._used_results: dict[tuple[str, int], JobResult] = {}
        self._paused_keys: set[tuple[str, int]] = set()
        self._executed_keys: set[tuple[str, int]] = set()
        self._candidates: dict[str, Node] = {}
        self._failed_keys: set[str] = set()
        self._weight_cache = WeightCache(self.num_folds, experiment.scoring.to_risk)
        self._checkpoint_cache = CheckpointCache()
        self._promotion_count = self._resumed_count = 0
        # Other ranks send their results all at once, so the weights of many candidates would accumulate there.
        self._keeps_weights = dispatcher.ranks.world_size == 1 or space.size == 1

    def __call__(self, candidates: list[Node]) -> Scores:
        """Return the score or the error of each of ``candidates`` on every fold, running the uncached jobs."""
        results = self._run_jobs(
            self._create_jobs(
                [(candidate, fold) for candidate in candidates for fold in range(self.num_folds)]
            )
        )
        errors = {
            divmod(index, self.num_folds): result.error
            for index, result in enumerate(results)
            if result.error is not None
        }
        return Scores(
            np.array([result.risk for result in results], dtype=float).reshape(len(candidates), -1), errors
        )

    def score_folds(
        self,
        fits: Sequence[tuple[Node, int]],
        fraction: float = 1.0,
        seconds: float | None = None,
    ) -> list[FoldResult]:
        """Return a result for each ``(candidate, fold)`` in ``fits``, running the uncached jobs. Lower is better.

        A job is paused after ``fraction`` of its training. After ``seconds``, unfinished jobs are aborted,
        and their results are empty.
        """
        deadline = None if seconds is None else time.time() + seconds
        jobs = [replace(job, fraction=fraction, deadline=deadline) for job in self._create_jobs(fits)]
        cached_keys = {(job.key, job.fold) for job in jobs if self._get_cached_result(job)}
        self._run_jobs(jobs)
        return [
            replace(self._to_fold_risk(result), is_reused=(job.key, job.fold) in cached_keys)
            if (result := self._get_cached_result(job))
            else FoldResult()
            for job in jobs
        ]

    def find_best_cached(self, min_fold_count: int) -> list[Node]:
        """Return a list of the best cached candidate of those with the most folds, at least ``min_fold_count``."""
        ranks = {
            key: (-fold_count, entry.get_rung_risk(fold_count))
            for key, entry in self._build_cached_entries().items()
            if (fold_count := entry.complete_fold_count) >= min_fold_count
        }
        candidates = self._space.find_candidates(ranks)
        return [candidates[key] for key in sorted(candidates, key=ranks.__getitem__)[:1]]

    def create_fold_fits(self, candidate: Node) -> ModuleFits:
        """Return the fits of ``candidate`` on all folds, including any that the search had no time for."""
        key = self._space.key(candidate)
        results = [self._get_cached_result(Job(candidate, key, fold)) for fold in range(self.num_folds)]
        return ModuleFits(
            self._experiment,
            Job(candidate, key),
            [result for result in results if result],
            self._weight_cache.get_weights(key),
        )

    def _create_jobs(self, fits: Sequence[tuple[Node, int]]) -> list[Job]:
        """Return a job for each ``(candidate, fold)`` in ``fits``."""
        return [
            Job(candidate, self._space.key(candidate), fold, keeps_weights=self._keeps_weights)
            for candidate, fold in fits
        ]

    def _to_fold_risk(self, result: JobResult) -> FoldResult:
        """Convert a job result to a `FoldResult`, with its scores signed so that lower is better."""
        to_risk = self._experiment.scoring.to_risk
        early_risks = {fraction: to_risk(score) for fraction, score in result.early}
        return FoldResult(
            None if result.risk is None else to_risk(result.risk),
            result.error,
            early_risks,
            result.importances or (),
            resumed_fraction=result.resumed_fraction,
            seconds=result.seconds,
        )

    def _cache_result(self, result: JobResult) -> None:
        """Merge ``result`` into the cache, which keeps a job's most complete result and its score at each pause."""
        result = replace(result, weights=None, checkpoint=None)
        earlier = self._cached_results.get((result.key, result.fold), result)
        best = max(
            (result, earlier),
            key=lambda item: (self._to_fold_risk(item).trained_fraction, item.importances is not None),
        )
        early_scores = sorted((dict(earlier.early) | dict(result.early)).items())
        self._cached_results[result.key, result.fold] = replace(best, early=early_scores)

    def _get_cached_result(self, job: Job) -> JobResult | None:
        """Return the result that running ``job`` would give, if it is cached.

        A job that was paused at ``job.fraction`` appears as it was then, so that a resumed search decides the same.
        """
        if (result := self._cached_results.get((job.key, job.fold))) is None:
            return None
        if job.fraction in (early_scores := dict(result.early)):
            return replace(result, risk=None, error=None, early=[(job.fraction, early_scores[job.fraction])])
        has_value = result.importances is not None if job.needs_importances else result.risk is not None
        return result if has_value or result.error is not None else None

    def _run_jobs(self, jobs: list[Job]) -> list[JobResult]:
        """Run the ``jobs`` that are not cached, and return all results. A job that times out has no result.

        The jobs' masks are first checked for leaks. The results count as used, for ``count_job_groups`` and
        ``get_notes``.
        """
        self._candidates.update((job.key, job.candidate) for job in jobs)
        cached_jobs = list(filter(self._get_cached_result, jobs))
        pending = [
            replace(job, checkpoint=self._checkpoint_cache.pop_checkpoint((job.key, job.fold)))
            for job in jobs
            if not (self._get_cached_result(job) or job.is_past_deadline)
        ]
        self._report_results(cached_jobs)
        self._progress.add_jobs(len(cached_jobs) + len(pending), len(cached_jobs))
        for batch in self._split_by_data(pending):
            self._experiment.prepare_jobs(batch)
            if self._leak_check is not None:
                self._leak_check.check_jobs(batch)
            for executor in self._dispatcher.worker.executors.values():
                batch = self._run_on_executor(executor, batch)
        results = list(filter(None, map(self._get_cached_result, jobs)))
        self._used_results.update({(result.key, result.fold): result for result in results})
        self._check_failures(results)
        return results

    def _split_by_data(self, jobs: list[Job]) -> Iterator[list[Job]]:
        """Split ``jobs`` into batches that each need few data modules, if those are built on demand."""
        if (axes := self._experiment.candidates.axes) is None or self._experiment.build_fold_data is None:
            yield jobs
            return
        worker_count = count_workers(self._dispatcher.pool, self._dispatcher.ranks).total
        groups, batch_size = group_by(jobs, axes.get_data_key), max(MAX_DATA_MODULES, worker_count)
        for start in range(0, len(groups), batch_size):
            if not groups[start][0].is_past_deadline:
                yield list(chain(*groups[start : start + batch_size]))

    def _run_on_executor(self, executor: Executor, jobs: list[Job]) -> list[Job]:
        """Run the ``jobs`` that ``executor`` accepts, cache and journal their results, and return the declined jobs."""
        with suppress_job_output():
            tasks, declined = executor.plan_tasks(jobs)
        self._experiment.restore_state()  # Workers receive this process's state.
        on_progress = self._progress.update_partial_progress if self._progress.is_shown else None
        retried_tasks = []
        for task, task_result in self._dispatcher.dispatch(tasks, on_progress):
            if isinstance(task_result, DeclineReason):
                declined += task_result.mark_declined(task.jobs)
            elif any(result.is_out_of_memory for result in task_result):
                retried_tasks.append(task)
            else:
                self._accept_results(task, task_result)
        # Other workers, or the uncollected Trainers of earlier jobs, may have held the memory.
        for task in retried_tasks:
            self._experiment.data.device_tensors.disable()
            release_memory()
            for _, task_result in self._dispatcher.dispatch([task], on_progress):
                assert not isinstance(task_result, DeclineReason)
                self._accept_results(task, task_result)
        return declined

    def _accept_results(self, task: Task, results: list[JobResult]) -> None:
        """Cache and journal the ``results`` of ``task``, and warn about the first failure of each candidate."""
        self._weight_cache.add_results(results)
        for result in results:
            self._promotion_count += (result.key, result.fold) in self._paused_keys
            if result.early:
                self._paused_keys.add((result.key, result.fold))
            self._cache_result(result)
            self._resumed_count += result.resumed_fraction > 0
            if result.checkpoint is not None:
                risk = self._experiment.scoring.to_risk(result.early[-1][1])
                self._checkpoint_cache.add_checkpoint((result.key, result.fold), result.checkpoint, risk)
        self.has_batch_speedup |= len(results) > 1
        self._executed_keys.update((result.key, result.fold) for result in results)
        # The process that ran the task may not share this file system.
        self._dispatcher.worker.record_results(results)
        self._report_results(task.jobs)
        self._check_failures(results)
        self._progress.finish_jobs(len(task.jobs))
        for result in results:
            if result.error is not None and result.key not in self._failed_keys:
                self._failed_keys.add(result.key)
                self._warn_of_failure(result)

    def _report_results(self, jobs: Iterable[Job]) -> None:
        """Pass the cached results of ``jobs`` to the progress bar and the loggers."""
        for job in jobs:
            if result := self._get_cached_result(job):
                self._progress.record_result(job, self._to_fold_risk(result))

    def _check_failures(self, results: list[JobResult]) -> None:
        for result in () if self._tolerates_failures else results:
            if result.error is not None:
                raise SelectionError(f"Fold {result.fold} failed: {result.error}.")

    def _warn_of_failure(self, result: JobResult) -> None:
        """Warn that the candidate of ``result`` has failed, unless too many have failed before."""
        if (failure_count := len(self._failed_keys)) <= _MAX_FAILURE_WARNINGS:
            warnings.warn(
                f"ModelSelection: {self._space.label(self._candidates[result.key])} failed on fold {result.fold} and "
                f"cannot win: {result.error}."
                + (
                    " Further failures are only in result.errors."
                    if failure_count == _MAX_FAILURE_WARNINGS
                    else ""
                ),
                stacklevel=1,
            )

    def list_scored_candidates(self) -> tuple[list[Node], int]:
        """Return the requested candidates that have completed the most folds, and that number of folds."""
        entries = self._build_cached_entries()
        counts = {key: entries[key].complete_fold_count for key in self._candidates if key in entries}
        fold_count = max(counts.values(), default=0)
        return [self._candidates[key] for key in counts if counts[key] == fold_count], fold_count

    def _build_cached_entries(self) -> dict[str, CandidateEntry]:
        """Return the cached results of each candidate that has not failed, by its key."""
        entries: dict[str, CandidateEntry] = defaultdict(lambda: CandidateEntry(None))
        for result in self._cached_results.values():
            entries[result.key].add_result(result.fold, self._to_fold_risk(result))
        return {key: entry for key, entry in entries.items() if not entry.has_failed}

    def count_job_groups(self) -> list[JobGroup]:
        """Count the jobs that the search used, by executor and fallback reason, largest group first."""
        counts = Counter(
            (result.engine, result.fallback) if key in self._executed_keys else ("journal", None)
            for key, result in self._used_results.items()
        )
        return [
            JobGroup(executor, None, "", count)
            if reason is None
            else JobGroup(executor, reason.category.name.lower(), reason.detail, count)
            for (executor, reason), count in counts.most_common()
        ]

    def get_notes(self) -> list[str]:
        """Return notes on the number of jobs that each executor ran, with reasons, and that came from the journal."""
        counts = Counter(
            (result.engine, result.reason)
            for job_key, result in self._used_results.items()
            if job_key in self._executed_keys
        )
        notes = [
            f"{count:,} {'jobs' if count > 1 else 'job'} ran {_EXECUTOR_LABELS[executor_name]}: {reason}."
            for (executor_name, reason), count in counts.most_common()
        ]
        if self._promotion_count:
            notes.append(
                f"{self._resumed_count:,} of {self._promotion_count:,} promoted jobs continued from their weights."
            )
        reused_count = len(self._used_results.keys() - self._executed_keys)
        return notes + (
            [f"{reused_count:,} {'jobs were' if reused_count > 1 else 'job was'} read from the journal."]
            if reused_count
            else []
        )


class RankingScorer(CandidateScorer, VariableRanker):
    """A scorer for candidates that mask input variables, which can also compute the variables' importances."""

    def rank_variables(self, fits: Sequence[tuple[Node, int]]) -> list[FoldResult]:
        """Return a result with variable importances for each ``(candidate, fold)`` in ``fits``, training if needed."""
        jobs = [replace(job, needs_importances=True) for job in self._create_jobs(fits)]
        return list(map(self._to_fold_risk, self._run_jobs(jobs)))
