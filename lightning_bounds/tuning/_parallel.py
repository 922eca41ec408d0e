"""Dispatch of tasks to the current process, to joblib's workers, and to the ranks of a distributed run.

Only rank 0 runs the search and reads the journal, so the ranks cannot get out of sync.
"""

import gc
import math
import multiprocessing
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from joblib import Parallel, delayed, effective_n_jobs, wrap_non_picklable_objects
from joblib.parallel import get_active_backend

from lightning_bounds._errors import LightningBoundsError, SelectionError
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.executors._executor import (
    DeclinedError,
    DeclineReason,
    Executor,
    JobResult,
    ProgressCallback,
    Task,
    WorkerCounts,
)
from lightning_bounds.tuning.folds._fold_trainer import suppress_job_output
from lightning_bounds.tuning.independence._independence_check import IndependenceCheck
from lightning_bounds.tuning.introspection._descriptions import format_error
from lightning_bounds.tuning.storage._journal import Journal

#: A task's index in its list, with its job results or the reason why its executor declined it.
IndexedResult = tuple[int, list[JobResult] | DeclineReason]

# An idle rank waits for the slowest rank, which can take far longer than the training process group's timeout.
_IDLE_TIMEOUT = timedelta(days=365)
# Ray's backend returns no result until a whole call is done, so each call submits this many tasks per worker.
_TASKS_PER_WORKER = 4
# Finished Trainers form reference cycles. Garbage collection is limited to this fraction of the run time.
_GC_TIME_FRACTION = 0.01
_FIRST_GC_DELAY_SECONDS = 20
_next_gc_time: float | None = None


@dataclass
class Worker:
    """The executors, experiment and journal that a process needs to run tasks."""

    executors: Mapping[str, Executor]
    experiment: Experiment
    independence_check: IndependenceCheck
    journal: Journal | None

    def run_task(
        self, index: int, task: Task, on_progress: ProgressCallback | None = None, assign_gpu: bool = False
    ) -> IndexedResult:
        """Run ``task``, record its results in the journal, and return ``index`` with the results or a decline reason.

        A task past its deadline has no results. With ``assign_gpu``, the GPU is chosen by the index of the worker
        process.
        """
        if task.jobs[0].is_past_deadline:
            return index, []
        if assign_gpu and self.experiment.fold_trainer.device.type == "cuda":
            gpu_index = get_worker_index() % max(torch.cuda.device_count(), 1)
            self.experiment.fold_trainer.device = torch.device("cuda", gpu_index)
        with suppress_job_output():
            try:
                self.independence_check.check_new_process()
                results = self.executors[task.executor_name].run_task(task, on_progress)
                self.independence_check.check_if_due()
            except DeclinedError as error:
                return index, error.reason
            finally:
                self.experiment.restore_state()
        results = [result for result in results if not result.is_empty]
        self.record_results(results)
        _collect_garbage_if_due()
        if assign_gpu:
            torch.cuda.empty_cache()  # Another worker may need the memory.
        return index, results

    def record_results(self, results: list[JobResult]) -> None:
        """Write ``results`` to the journal, if there is one."""
        if self.journal is not None and results:
            self.journal.record_results(results)


@dataclass
class Dispatcher:
    """Distributor of tasks over the ranks, and over each rank's joblib ``pool`` if there is one."""

    worker: Worker
    ranks: RankGroup
    pool: Parallel | None

    def dispatch(
        self, tasks: list[Task], on_progress: ProgressCallback | None
    ) -> Iterator[tuple[Task, list[JobResult] | DeclineReason]]:
        """On rank 0: run ``tasks`` on all ranks. Yield local results as they finish, and other ranks' results last."""
        _broadcast_message(self.ranks, tasks)
        run_tasks = self._run_on_this_rank if self.ranks.world_size == 1 else self._run_on_all_ranks
        return ((tasks[index], result) for index, result in run_tasks(tasks, on_progress))

    def serve_tasks(self) -> None:
        """On ranks other than 0: run this rank's part of each task list, until rank 0 ends the search."""
        while isinstance(message := _broadcast_message(self.ranks, None), list):
            list(self._run_on_all_ranks(message, None))
        if message is not None:
            raise SelectionError(f"Rank 0 stopped the search. {message}")

    def _run_on_all_ranks(
        self, tasks: list[Task], on_progress: ProgressCallback | None
    ) -> Iterator[IndexedResult]:
        """Run this rank's tasks and gather all ranks' results. An error on any rank is raised on rank 0."""
        local_results, failure = [], None
        try:
            for result in self._run_on_this_rank(tasks, on_progress):
                local_results.append(result)
                yield result
        except Exception as error:  # Deferred until after the gather, so that no rank blocks on this one.
            failure = f"Rank {self.ranks.rank} stopped the search. {format_error(error)}"
        results_by_rank, failures = zip(*self.ranks.gather((local_results, failure)), strict=True)
        yield from chain.from_iterable(results_by_rank[1:])
        if self.ranks.rank == 0 and any(failures):
            raise SelectionError(next(filter(None, failures)))

    def _run_on_this_rank(
        self, tasks: list[Task], on_progress: ProgressCallback | None
    ) -> Iterator[IndexedResult]:
        """Run this rank's round-robin part of ``tasks``, in the pool if there is one."""
        local_tasks = list(enumerate(tasks))[self.ranks.rank :: self.ranks.world_size]
        if self.pool is None:
            yield from (self.worker.run_task(*indexed_task, on_progress) for indexed_task in local_tasks)
            return
        delayed_run = partial(delayed(self.worker.run_task), assign_gpu=self.ranks.world_size == 1)
        worker_count = effective_n_jobs(self.pool.n_jobs)
        chunk_size = (
            max(len(local_tasks), 1) if self.pool.return_generator else _TASKS_PER_WORKER * worker_count
        )
        for start in range(0, len(local_tasks), chunk_size):
            yield from self.pool(
                delayed_run(*indexed_task) for indexed_task in local_tasks[start : start + chunk_size]
            )


@contextmanager
def open_pool(n_jobs: int | None) -> Iterator[Parallel | None]:
    """Yield a joblib pool that lasts for the whole search, or None if the jobs run in this process."""
    backend = get_active_backend()[0]
    return_as = "generator_unordered" if backend.supports_return_generator else "list"
    # Ray can count its workers only after the pool has started it.
    with Parallel(n_jobs, return_as=return_as, batch_size=1, max_nbytes=None) as pool:
        if effective_n_jobs(pool.n_jobs) == 1:
            yield None
        elif getattr(backend, "uses_threads", False):
            raise LightningBoundsError(
                "Jobs seed the global random generators, so they cannot run in threads. "
                "Use joblib's default back end, or Ray's."
            )
        else:
            yield pool


def count_workers(pool: Parallel | None, ranks: RankGroup) -> WorkerCounts:
    """Return the total number of worker processes on all ranks, and the maximum number on one GPU."""
    if pool is None:
        return WorkerCounts(ranks.world_size, 1)
    local_worker_count = effective_n_jobs(pool.n_jobs)
    if gpus_per_worker := (getattr(get_active_backend()[0], "ray_remote_args", None) or {}).get("num_gpus"):
        return WorkerCounts(
            ranks.world_size * local_worker_count, min(math.ceil(1 / gpus_per_worker), local_worker_count)
        )
    # In a distributed run, all workers of a rank use that rank's GPU.
    gpu_count = max(torch.cuda.device_count(), 1) if ranks.world_size == 1 else 1
    return WorkerCounts(ranks.world_size * local_worker_count, math.ceil(local_worker_count / gpu_count))


@contextmanager
def open_dispatcher(worker: Worker, pool: Parallel | None, ranks: RankGroup) -> Iterator[Dispatcher]:
    """Yield a `Dispatcher`. On exit, rank 0 broadcasts the end of the search, or its error, to the other ranks."""
    try:
        yield Dispatcher(worker, ranks, pool)
    except Exception as error:
        if ranks.rank == 0:
            _broadcast_message(ranks, format_error(error))
        raise
    if ranks.rank == 0:
        _broadcast_message(ranks, None)


@contextmanager
def open_ranks(trainer: pl.Trainer) -> Iterator[RankGroup]:
    """Yield the Trainer's ranks, with a temporary Gloo process group if the run is distributed."""
    if trainer.world_size == 1:
        yield RankGroup()
        return
    group = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
    try:
        yield RankGroup(trainer.global_rank, trainer.world_size, group)
    finally:
        dist.destroy_process_group(group)


def _broadcast_message(ranks: RankGroup, message: list[Task] | str | None) -> Any:
    """Return rank 0's ``message`` on every rank. It is cloudpickled, as it may contain lambdas and local classes."""
    wrapped_message = wrap_non_picklable_objects(SimpleNamespace(message=message), keep_wrapper=False)
    return ranks.gather(wrapped_message)[0].message


def get_worker_index() -> int:
    """Return the sequence number in a local worker's process name, or 0. Ray assigns GPUs to its workers itself."""
    name_suffix = multiprocessing.current_process().name.rpartition("-")[2]
    return int(name_suffix) if name_suffix.isdigit() else 0


def release_memory() -> None:
    """Free the Trainers of finished jobs, and return their GPU memory."""
    gc.collect()
    torch.cuda.empty_cache()


def _collect_garbage_if_due() -> None:
    """Run the garbage collector if it is due, and schedule the next run in proportion to the time it took."""
    global _next_gc_time
    start = time.monotonic()
    if _next_gc_time is None:
        _next_gc_time = start + _FIRST_GC_DELAY_SECONDS
    elif start >= _next_gc_time:
        gc.collect()
        _next_gc_time = start + (time.monotonic() - start) / _GC_TIME_FRACTION
