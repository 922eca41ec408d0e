"""The executor that groups jobs into stacks, and trains and scores each stack."""

import gc
import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.integration._namespaces import Callback
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.executors._executor import (
    DeclinedError,
    DeclineReason,
    Executor,
    Job,
    JobResult,
    ProgressCallback,
    Task,
    Weights,
    WorkerCounts,
    group_by,
)
from lightning_bounds.tuning.executors._job_checkpoints import ResumeError
from lightning_bounds.tuning.executors._stopping_callbacks import StoppingCallback
from lightning_bounds.tuning.executors.vectorized._attribute_changes import forbid_changes
from lightning_bounds.tuning.executors.vectorized._equivalence_check import BatchTimer, EquivalenceCheck
from lightning_bounds.tuning.executors.vectorized._fallback import FallbackReason
from lightning_bounds.tuning.executors.vectorized._replicas import SharedTrainerProxy
from lightning_bounds.tuning.executors.vectorized._stack import Stack
from lightning_bounds.tuning.executors.vectorized._stack_signature import (
    StackSignature,
    compute_stack_signature,
)
from lightning_bounds.tuning.executors.vectorized._stack_training import (
    get_fold_loaders,
    train_stack,
)
from lightning_bounds.tuning.introspection._descriptions import format_error
from lightning_bounds.tuning.introspection._object_graph import SHARED_DATA_TYPES
from lightning_bounds.tuning.introspection._snapshot import snapshot_shared_state
from lightning_bounds.tuning.winner._weight_cache import copy_weights, select_leading_keys

_CPU_STACK_BYTES = 2**28
_GPU_MEMORY_FRACTION = 0.5
# The index of the finest key in ``StackSignature.keys``, which differs between candidate prototypes.
_PER_CANDIDATE_LEVEL = 2
# Failures that differences between the jobs can cause, so that a finer grouping may succeed.
_REGROUPING_REASONS = (FallbackReason.SETTING_DIFFERS, FallbackReason.RAISED, FallbackReason.MISMATCH)


@dataclass(frozen=True)
class _StackTask(Task):
    """The jobs of one stack, with the equivalence check that their group has passed."""

    check: EquivalenceCheck


class VectorizedExecutor(Executor):
    """An executor that trains compatible jobs as one model with ``vmap``, and declines the other jobs.

    Args:
        experiment: The source of each job's module, data and Trainer settings.
        forced: Whether to ignore the memory and speed limits, and to raise instead of declining a job.
        workers: The numbers of worker processes, which determine the number and the size of the stacks.
    """

    name = "stacked"

    def __init__(self, experiment: Experiment, forced: bool, workers: WorkerCounts) -> None:
        self._experiment, self._forced, self._workers = experiment, forced, workers
        self._signatures: dict[str | None, StackSignature | DeclineReason] = {}
        self._checks: dict[Hashable, EquivalenceCheck | DeclineReason] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the cached signatures and equivalence checks."""
        return {**vars(self), "_signatures": {}, "_checks": {}}

    def plan_tasks(self, jobs: Sequence[Job]) -> tuple[list[Task], list[Job]]:
        """Split each compatible group of ``jobs`` into stacks that fit in memory, and decline the other jobs.

        This trains each new group for a few steps as an equivalence check. Under ``stacked=True``, declining raises.
        """
        tasks: list[Task] = []
        declined: list[Job] = []
        for group, check in self._group_jobs(list(jobs)):
            if isinstance(check, DeclineReason):
                declined += self._raise_if_forced(check).mark_declined(group)
                continue
            stack_count = max(
                math.ceil(len(group) / max(self._get_memory_budget() // check.job_bytes, 1)),
                self._workers.total,
            )
            stack_size = math.ceil(len(group) / stack_count)
            tasks += [
                _StackTask(self.name, group[start : start + stack_size], check)
                for start in range(0, len(group), stack_size)
            ]
        return tasks, declined

    def run_task(self, task: Task, on_progress: ProgressCallback | None = None) -> list[JobResult]:
        """Train and score the stack of ``task``, or raise ``DeclinedError`` if that fails for any reason.

        Under ``stacked=True``, the error is a ``LightningBoundsError`` instead.
        """
        assert isinstance(task, _StackTask)
        results = _call_or_get_reason(
            lambda: task.check.retry_with_features(lambda: self._train_and_score(task, on_progress))
        )
        if isinstance(results, DeclineReason):
            if results.category is FallbackReason.RAISED:
                gc.collect()  # The error may have been an out-of-memory error.
            raise DeclinedError(self._raise_if_forced(results).category, results.detail)
        return results

    def _train_and_score(self, task: _StackTask, on_progress: ProgressCallback | None) -> list[JobResult]:
        """Train the jobs of ``task`` as one stack, with pauses and timeouts, and return their results."""
        experiment, jobs, check = self._experiment, task.jobs, task.check

        def check_speed(seconds: float | None = None) -> None:
            """Record ``seconds`` per batch, if given, and decline the stack if real Trainers are faster."""
            check.stack_batch_seconds.update({} if seconds is None else {len(jobs): seconds})
            if not self._forced and check.is_stack_slower(len(jobs)):
                raise DeclinedError(FallbackReason.SLOWER)

        check_speed()
        stopping = StoppingCallback(
            jobs,
            experiment,
            lambda stack, indices: self._score_jobs(stack, jobs, indices),
            Stack.view_jobs,
            lambda stack: [index for index, job in enumerate(stack.jobs) if job.final_weights is None],
        )
        callbacks: list[Callback] = [BatchTimer(check_speed)]
        if stopping.is_needed:
            callbacks += [stopping.checkpoints, stopping]
        if on_progress is not None:
            callbacks.append(_StackProgressCallback(on_progress, len(jobs) / jobs[0].fraction))
        try:
            stack = train_stack(experiment, jobs, check.features, *callbacks)
        except ResumeError:
            restarted_jobs = [replace(job, checkpoint=None) for job in jobs]
            return self._train_and_score(replace(task, jobs=restarted_jobs), on_progress)
        finished_indices = [
            index
            for index, job in enumerate(stack.jobs)
            if job.final_progress and not stopping.is_paused(index)
        ]
        scores, importances = self._score_jobs(stack, jobs, finished_indices), {}
        for index in (index for index in finished_indices if jobs[index].needs_importances):
            with stack.open_module_views([stack.jobs[index]]) as (view,):
                importances[index] = experiment.compute_importances(stack.trainer, view, jobs[index])
        weights = self._copy_leading_weights(stack, jobs, scores)
        stack.release_memory()  # The next task needs the device memory before this stack is garbage-collected.
        reason = "stacked=True" if self._forced else "their first steps matched a real Trainer's"
        return [
            self.create_result(
                job,
                scores.get(index),
                reason,
                weights=weights.get(index),
                importances=importances.get(index),
                **stopping.get_result_fields(index),
            )
            for index, job in enumerate(jobs)
        ]

    def _copy_leading_weights(
        self, stack: Stack, jobs: list[Job], scores: dict[int, float | str]
    ) -> dict[int, Weights | None]:
        """Return the final weights of the best candidates of ``stack``, by job index."""
        fold_count, risks = len(self._experiment.data.folds), defaultdict[str, dict[int, float]](dict)
        for index, score in scores.items():
            if jobs[index].keeps_weights and not isinstance(score, str):
                risks[jobs[index].key][jobs[index].fold] = self._experiment.scoring.to_risk(score)
        keys = select_leading_keys(risks, fold_count)
        indices = [index for index in scores if jobs[index].key in keys]
        with stack.open_module_views([stack.jobs[index] for index in indices]) as views:
            return {
                index: copy_weights(view(), fold_count) for index, view in zip(indices, views, strict=True)
            }

    def _score_jobs(self, stack: Stack, jobs: list[Job], indices: list[int]) -> dict[int, float | str]:
        """Return the score or the error message of each job of ``stack`` in ``indices``, by index."""
        scores: dict[int, float | str] = {}
        shared_state = snapshot_shared_state(
            stack.jobs[0].module, closed=(*SHARED_DATA_TYPES, SharedTrainerProxy)
        )
        with (
            stack.open_module_views([stack.jobs[index] for index in indices]) as module_views,
            forbid_changes(
                shared_state, FallbackReason.HOOK_EFFECT, "changes a global while a fold is scored"
            ),
        ):
            views = dict(zip(indices, module_views, strict=True))
            for group in group_by(indices, lambda index: jobs[index].fold):
                group_scores = self._experiment.compute_scores(
                    stack.trainer, [views[index] for index in group], [jobs[index] for index in group]
                )
                scores.update(zip(group, group_scores, strict=True))
        return scores

    def _get_signature(self, job: Job) -> StackSignature | DeclineReason:
        """Return the cached signature of the prototype of ``job``, or the reason why it cannot be stacked."""
        experiment, key = self._experiment, self._experiment.candidates.get_prototype_key(job)
        if key not in self._signatures:
            module = _call_or_get_reason(lambda: experiment.prepare_module(job))
            if isinstance(module, DeclineReason):  # The Trainer job will raise the same error, and record it.
                return DeclineReason(FallbackReason.PREPARATION_FAILED, module.detail)
            self._signatures[key] = _call_or_get_reason(
                lambda: compute_stack_signature(experiment, job, module)
            )
        return self._signatures[key]

    def _group_jobs(
        self, jobs: list[Job], level: int = 0
    ) -> Iterator[tuple[list[Job], EquivalenceCheck | DeclineReason]]:
        """Yield each group of ``jobs`` that can share a stack, with its equivalence check or its fallback reason.

        Jobs are grouped by ``StackSignature.keys[level]`` and by the lengths of their loaders. If the check fails for
        one of the ``_REGROUPING_REASONS``, the group is split by the next key that distinguishes its jobs.
        """
        signatures = {job.key: self._get_signature(job) for job in jobs}

        if self._experiment.candidates.mutates_shared_state:
            level = _PER_CANDIDATE_LEVEL

        def get_group_key(level: int, job: Job) -> Hashable:
            """Return the grouping key of ``job`` at ``level``, or the reason why it cannot be stacked."""
            signature = signatures[job.key]
            return signature if isinstance(signature, DeclineReason) else signature.keys[level]

        for same_key_jobs in group_by(jobs, partial(get_group_key, level)):
            if isinstance(signature := signatures[same_key_jobs[0].key], DeclineReason):
                yield same_key_jobs, signature
                continue
            data = self._experiment.get_fold_data(same_key_jobs[0])
            batch_counts = {
                fold: tuple(map(len, get_fold_loaders(data, fold, signature.features)))
                for fold in {job.fold for job in same_key_jobs}
            }
            for group in group_by(same_key_jobs, lambda job: batch_counts[job.fold]):  # noqa: B023
                # Check two jobs that differ at the coarsest level at which any jobs of the group differ.
                splits = [
                    group_by(group, partial(get_group_key, finer_level))
                    for finer_level in range(level + 1, len(signature.keys))
                ]
                split_offset = next(
                    (offset for offset, subgroups in enumerate(splits) if len(subgroups) > 1), None
                )
                pair = [group[0], group[-1] if split_offset is None else splits[split_offset][-1][-1]]
                check = self._get_equivalence_check(
                    (signature.keys[level], split_offset == 0), signature, pair, len(group)
                )
                if (
                    isinstance(check, DeclineReason)
                    and check.category in _REGROUPING_REASONS
                    and split_offset is not None
                ):
                    yield from self._group_jobs(group, level + 1 + split_offset)
                else:
                    yield group, check

    def _get_equivalence_check(
        self, key: Hashable, signature: StackSignature, pair: list[Job], job_count: int
    ) -> EquivalenceCheck | DeclineReason:
        """Return the equivalence check cached under ``key``, or the fallback reason for ``job_count`` such jobs.

        On a cache miss, the check is run on the two jobs in ``pair``.
        """
        if job_count == 1 and not self._forced:
            return DeclineReason(FallbackReason.SINGLE_JOB)
        check = self._checks.get(key) or EquivalenceCheck(signature.features, signature.weight_bytes)
        if key not in self._checks and not isinstance(check, DeclineReason) and self._fits_in_memory(check):
            check = self._checks[key] = _call_or_get_reason(
                partial(check.compare_with_trainers, self._experiment, pair)
            )
        return check if self._fits_in_memory(check) else DeclineReason(FallbackReason.TOO_LARGE)

    def _fits_in_memory(self, check: EquivalenceCheck | DeclineReason) -> bool:
        """Return False if two jobs of ``check`` exceed the memory budget and stacking is not forced."""
        return (
            isinstance(check, DeclineReason)
            or self._forced
            or 2 * check.job_bytes <= self._get_memory_budget()
        )

    def _raise_if_forced(self, reason: DeclineReason) -> DeclineReason:
        """Return ``reason``, or raise under ``stacked=True`` unless the module would fail in any executor."""
        if self._forced and reason.category is not FallbackReason.PREPARATION_FAILED:
            raise LightningBoundsError(
                f"stacked=True, but a stack cannot train this module: {reason}. Remove the stacked= argument."
            )
        return reason

    def _get_memory_budget(self) -> int:
        """Return the byte limit of one stack.

        On CUDA it is a fraction of the free and cached memory, divided among the GPU's workers. Elsewhere it is
        `_CPU_STACK_BYTES`.
        """
        device = self._experiment.fold_trainer.device
        if device.type != "cuda":
            return _CPU_STACK_BYTES
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(
            (torch.cuda.mem_get_info(device)[0] + cached_bytes) * _GPU_MEMORY_FRACTION / self._workers.per_gpu
        )


class _StackProgressCallback(Callback):
    """A callback that reports a stack's progress as an equivalent number of jobs, since they all finish together."""

    def __init__(self, on_progress: ProgressCallback, job_count: float) -> None:
        self._on_progress, self._job_count = on_progress, job_count

    def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:
        """Call ``on_progress`` with the job count times the completed fraction of the fit's steps."""
        fraction = trainer.global_step / max(trainer.estimated_stepping_batches, 1)
        self._on_progress(int(self._job_count * min(fraction, 1)))


def _call_or_get_reason[T](function: Callable[[], T]) -> T | DeclineReason:
    """Return ``function()``, or the fallback reason if it raises.

    User code can raise any exception under ``vmap``. The reason includes its first sentence, for the result's notes.
    """
    try:
        return function()
    except DeclinedError as error:
        return error.reason
    except Exception as error:
        return DeclineReason(
            FallbackReason.RAISED,
            textwrap.shorten(format_error(error).split(". ")[0], 200, placeholder=" (and more)"),
        )
