"""Jobs, tasks, their results, and the ``Executor`` interface."""

import re
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._storage import encode_non_finite
from lightning_bounds.selection.spaces._space import Node

if TYPE_CHECKING:
    from lightning_bounds.tuning.executors._job_checkpoints import JobCheckpoint

#: Receives the progress of a running task, as an equivalent number of finished jobs.
ProgressCallback = Callable[[int], None]
EarlyScores = list[tuple[float, float | None]]


@dataclass(frozen=True)
class Weights:
    """A trained module's parameters and buffers on the CPU, a digest of its other attributes, and its progress."""

    tensors: dict[str, Tensor]
    attribute_digest: str
    epoch: int
    step: int


class ScoreWithMetrics(float):
    """A score that is one of the logged ``metrics``, all of which belong in the job's result."""

    metrics: dict[str, float]

    def __new__(cls, score: float, metrics: dict[str, float]) -> Self:
        instance = super().__new__(cls, score)
        instance.metrics = metrics
        return instance

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (float(self), self.metrics)


@dataclass(frozen=True)
class DeclineReason:
    """The reason why an executor declines a job.

    ``category`` is a member of the executor's own enum. Its value is a format string, which is filled with ``detail``.
    """

    category: Enum
    detail: str = ""

    def __str__(self) -> str:
        """Return the message of ``category``, filled with ``detail``."""
        return self.category.value.format(self.detail)

    def mark_declined(self, jobs: Sequence["Job"]) -> list["Job"]:
        """Return copies of ``jobs`` that carry this reason."""
        return [replace(job, decline_reason=self) for job in jobs]


class DeclinedError(Exception):
    """Raised by an executor that finds, while running a task, that it cannot complete it."""

    def __init__(self, category: Enum, detail: str = "") -> None:
        self.reason = DeclineReason(category, detail)
        super().__init__(category, detail)

    def __str__(self) -> str:
        return str(self.reason)


class InvalidSearchError(LightningBoundsError):
    """An error in one candidate that invalidates the whole search, and so is not recorded as a failed job."""


@dataclass(frozen=True)
class Job:
    """One candidate to train and score on one fold. ``key`` identifies the candidate across processes."""

    candidate: Node
    key: str
    fold: int = 0
    decline_reason: DeclineReason | None = None
    #: The fraction of training after which the job is scored and paused.
    fraction: float = 1.0
    #: The state from which a paused job may continue.
    checkpoint: "JobCheckpoint | None" = field(default=None, compare=False, repr=False)
    #: Whether the result must include the variable importances.
    needs_importances: bool = False
    #: Whether the result should include the trained weights, or the checkpoint of a paused job.
    keeps_weights: bool = False
    #: The ``time.time()`` at which the job is aborted, which may be infinite. If None, the job is not timed.
    deadline: float | None = None

    @property
    def is_past_deadline(self) -> bool:
        return self.deadline is not None and time.time() > self.deadline


@dataclass(frozen=True)
class Task:
    """A group of jobs that one worker runs together, with the executor named ``executor_name``."""

    executor_name: str
    jobs: list[Job]


@dataclass(frozen=True)
class JobResult:
    """The result of a job: its score in ``risk``, or an ``error``, or neither if it was paused.

    Attributes:
        crashed: Whether the job raised an exception, which may not recur in a later run.
        engine: The name of the executor that ran the job.
        reason: Why that executor ran it.
        early: The training fraction and the score at each pause. The score is None if scoring
            failed.
        metrics: Every logged metric, if the scoring method records them. A value that is not finite is a string.
        weights: The trained weights, if the job asked for them and they may be needed.
        checkpoint: The state of a paused job, if it asked for that and can be continued.
        resumed_fraction: The fraction of training from which the job continued.
        seconds: The training time attributed to the job, if it was timed. The journal does not store it.
    """

    key: str
    fold: int
    risk: float | None
    error: str | None
    crashed: bool
    engine: str
    reason: str
    early: EarlyScores = field(default_factory=list)
    importances: list[float] | None = None
    seconds: float = field(default=0.0, compare=False)
    #: Why an earlier executor declined the job. Fields with ``compare=False`` are not stored in a journal.
    fallback: DeclineReason | None = field(default=None, compare=False)
    metrics: dict[str, float | str] | None = None
    weights: Weights | None = field(default=None, compare=False, repr=False)
    checkpoint: "JobCheckpoint | None" = field(default=None, compare=False, repr=False)
    resumed_fraction: float = field(default=0.0, compare=False)

    @property
    def is_out_of_memory(self) -> bool:
        """Whether the job failed to allocate memory, on a GPU or on the CPU."""
        return self.crashed and bool(re.search("MemoryError|out of memory|allocate memory", self.error or ""))

    @property
    def is_empty(self) -> bool:
        """Whether the job timed out before it had any score."""
        return self.risk is None and self.error is None and not self.early


@dataclass(frozen=True)
class WorkerCounts:
    """The number of processes that run tasks concurrently: in total, and at most on one GPU."""

    total: int
    per_gpu: int


class Executor(ABC):
    """A strategy to train and score jobs. It plans tasks on rank 0, and is pickled to run them in any process."""

    name: str

    @abstractmethod
    def plan_tasks(self, jobs: Sequence[Job]) -> tuple[list[Task], list[Job]]:
        """Group ``jobs`` into tasks. Return them, and the other jobs marked by ``DeclineReason.mark_declined``."""

    @abstractmethod
    def run_task(self, task: Task, on_progress: ProgressCallback | None = None) -> list[JobResult]:
        """Return a result for each job, or raise :class:`DeclinedError` to pass the jobs to the next executor."""

    def create_result(
        self,
        job: Job,
        score: float | str | None,
        reason: str,
        crashed: bool = False,
        weights: Weights | None = None,
        **fields: Any,
    ) -> JobResult:
        """Return the result of ``job``. ``score`` is its score, an error message, or None if the job was stopped.

        ``reason`` is why this executor ran the job. The other arguments are fields of `JobResult`.
        """
        risk, error = (
            (None, score) if isinstance(score, str) else (None if score is None else float(score), None)
        )
        return JobResult(
            job.key,
            job.fold,
            risk,
            error,
            crashed,
            self.name,
            reason,
            fallback=job.decline_reason,
            metrics=encode_non_finite(score.metrics) if isinstance(score, ScoreWithMetrics) else None,
            weights=None if risk is None else weights,
            **fields,
        )


def group_by[T](items: Sequence[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group ``items`` by ``key``, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
