"""The errors that end a stack, either to restart it with more features or to pass its jobs to real Trainers."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import astuple, dataclass
from enum import Enum

from lightning_bounds.tuning.executors._executor import DeclinedError

_recorded_errors: ContextVar[list[Exception]] = ContextVar("recorded_errors")


class FallbackReason(Enum):
    """The reasons for which a stack declines a job. Each value is a message template that takes a detail."""

    HOOK = "it has the hook {}"
    HOOK_EFFECT = "a hook {}"
    MANUAL_OPTIMIZATION = "it uses manual optimization"
    CALLBACK = "each fold runs the callback {}"
    TIME_LIMIT = "each fold has a max_time"
    MID_EPOCH = "a job may stop in the middle of an epoch"
    VALIDATION_LOADERS = "it validates on several loaders"
    GRADIENT_SCALING = "under 16-mixed, one job's overflow would skip a step of all the others"
    OPTIMIZER = "its optimizer {}"
    SIDE_EFFECT = "its training step {}"
    METRIC_READ = "it does more with a training metric than log it"
    SETTING_DIFFERS = "its training step needs one value of a setting that differs between the jobs"
    ALIASED_WEIGHT = "its training step reads a weight through a reference of its own, such as a list"
    PER_JOB_STATE = "it reads {}, which is not the same for all jobs"
    SHARED_MEMORY = "one of its weights shares its memory with another tensor"
    GRADIENT_HOOK = "one of its weights has a hook"
    LAYER = "it has {}"
    MISMATCH = "its first steps in a stack differ from a real Trainer's"
    SINGLE_JOB = "no other job has its shape"
    TOO_LARGE = "it is too large for a stack"
    SLOWER = "a stack was measured to be slower"
    RAISED = "in a stack it raised {}"
    PREPARATION_FAILED = "{}"


@dataclass(frozen=True)
class RequiredFeatures:
    """The optional features of a stack. Each one costs time, so a stack starts with as few as possible.

    Attributes:
        validation: The jobs validate on an inner split.
        monitors_bound: A callback or a scheduler monitors a bound, so each job logs its validation loss instead.
        per_job_modules: Each job has a separate module and optimizer, instead of sharing those of its candidate.
        per_job_validation: ``validation_step`` runs job by job, instead of under ``vmap``.
        per_job_images: The jobs' images are not merged, so they keep the memory layout of a Trainer job.
        all_logs: Every logged value is recorded, and not only the monitored ones.
        metrics: The submodule paths of the metrics that are updated. Updates of other metrics are skipped.
    """

    validation: bool = False
    monitors_bound: bool = False
    per_job_modules: bool = False
    per_job_validation: bool = False
    per_job_images: bool = False
    all_logs: bool = False
    metrics: frozenset[str] = frozenset()

    def __or__(self, other: "RequiredFeatures") -> "RequiredFeatures":
        """Return the union of the two sets of features."""
        return RequiredFeatures(*map(operator.or_, astuple(self), astuple(other)))


class FallbackError(DeclinedError):
    """An error that passes a stack's jobs to the next executor, even if user code catches it."""

    def __init__(self, category: FallbackReason, detail: str = "") -> None:
        super().__init__(category, detail)
        record_error(self)


class MissingFeatureError(Exception):
    """An error that restarts the stack with ``features`` enabled, even if user code catches it.

    Every request but one for ``per_job_images`` also enables ``per_job_modules``.
    """

    def __init__(self, features: RequiredFeatures) -> None:
        super().__init__(features)
        self.features = features | RequiredFeatures(per_job_modules=not features.per_job_images)
        record_error(self)


def record_error(error: Exception) -> None:
    """Make the innermost :func:`reraise_recorded_errors` block, if there is one, fail with ``error``."""
    _recorded_errors.get([]).append(error)


@contextmanager
def reraise_recorded_errors() -> Iterator[None]:
    """Raise the first error that was recorded in the block, if the block itself raises none.

    A Trainer job would not have raised that error, so a handler in user code must not change what is trained.
    """
    errors: list[Exception] = []
    token = _recorded_errors.set(errors)
    try:
        yield
    finally:
        _recorded_errors.reset(token)
    if errors:
        raise errors[0]
