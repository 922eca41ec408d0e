"""The check that jobs do not affect one another, by replaying first steps that were recorded before any job."""

import math
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import lightning.pytorch as pl
from torch import Tensor

from lightning_bounds.integration._namespaces import get_datamodule
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.executors._executor import InvalidSearchError, Job
from lightning_bounds.tuning.independence._first_steps import (
    LEARNING_RATE_NAME,
    SCORE_NAME,
    record_first_steps,
)
from lightning_bounds.tuning.independence._step_trace import StepTrace
from lightning_bounds.tuning.introspection._object_graph import SHARED_DATA_TYPES
from lightning_bounds.tuning.introspection._snapshot import Snapshot

# A trace that differs is recorded this often, to measure the noise of unseeded random numbers. A difference counts if
# it exceeds the largest one between consecutive replays by _NOISE_FACTOR.
_REPLAY_COUNT, _NOISE_FACTOR = 6, 10
# Replays between tasks are limited to this fraction of the run time, and to one in _MIN_INTERVAL_SECONDS.
_TIME_FRACTION, _MIN_INTERVAL_SECONDS = 0.02, 10
_REMEDY = (
    "ModelSelection restores the globals, class attributes, closures and datasets of your code, but not files, "
    "iterators or the state of libraries. Keep that state on the module or a callback, or reset it in setup()."
)
#: The ``time.monotonic()`` at which this process next replays a search's first steps, by the id of the search.
_next_replay_times: dict[str, float] = {}


class DependentJobsError(InvalidSearchError):
    """Jobs do not all start from the same state, so their scores cannot be compared."""


class IndependenceCheck:
    """The first steps of ``jobs`` in the state in which the search began. It is pickled to the workers.

    Raises:
        InvalidSearchError: If those steps change the module or data module of ``outer_trainer``, and not a job's copy.
    """

    def __init__(self, experiment: Experiment, jobs: Sequence[Job], outer_trainer: pl.Trainer) -> None:
        self._experiment, self._search_id = experiment, uuid.uuid4().hex
        start_time = time.monotonic()
        self._traces = []
        for job in jobs:
            self._traces.append((job, self._record_in_new_process(job)))
            _require_unchanged_originals(experiment, outer_trainer)
        self._schedule_replay(start_time)

    def check_new_process(self) -> None:
        """In a worker that has run no task of this search, raise if the first steps differ from the main process's."""
        if self._search_id not in _next_replay_times:
            if difference := self._find_difference(self._record_in_new_process):
                raise DependentJobsError(
                    f"A job trains differently in a worker process: {difference}. Workers import your modules "
                    "anew, and miss variables that were assigned later. Pass such values to the module's "
                    "constructor, or remove n_jobs=."
                )
            _next_replay_times[self._search_id] = -math.inf

    def check_if_due(self) -> None:
        """Call :meth:`check`, unless that would take more than a small fraction of the run time."""
        if time.monotonic() >= _next_replay_times[self._search_id]:
            self.check()

    def check(self) -> None:
        """Raise if the first steps have changed since the search began."""
        start_time = time.monotonic()
        if difference := self._find_difference(partial(record_first_steps, self._experiment)):
            raise DependentJobsError(
                f"Jobs affect one another, so their scores cannot be compared: when the first steps of a job were "
                f"run again after other jobs, {difference}. {_REMEDY}"
            )
        self._schedule_replay(start_time)

    def _record_in_new_process(self, job: Job) -> StepTrace:
        """Record the first steps of ``job``, and keep what they initialize once for the process."""
        return self._experiment.program_state.keep_initialization(
            partial(record_first_steps, self._experiment, job)
        )

    def _find_difference(self, record_first_replay: Callable[[Job], StepTrace]) -> str | None:
        """Describe the first observation that a replay does not reproduce within its noise, or return None."""
        for job, expected_trace in self._traces:
            replay = partial(record_first_steps, self._experiment, job)
            if difference := find_replay_difference(expected_trace, record_first_replay(job), replay):
                return difference
        return None

    def _schedule_replay(self, start_time: float) -> None:
        """Set the time of the next replay from the duration of the one that began at ``start_time``."""
        interval = max((time.monotonic() - start_time) / _TIME_FRACTION, _MIN_INTERVAL_SECONDS)
        _next_replay_times[self._search_id] = start_time + interval


def find_replay_difference(
    expected_trace: StepTrace, first_replay: StepTrace, record_replay: Callable[[], StepTrace]
) -> str | None:
    """Describe an observation of ``first_replay`` that differs by more than further replays do, or return None."""
    replays = [first_replay]
    while expected_trace.find_difference(replays[-1]):
        if len(replays) == _REPLAY_COUNT:
            return expected_trace.find_difference(first_replay, measure_noise(replays))
        replays.append(record_replay())
    return None


def _require_unchanged_originals(experiment: Experiment, outer_trainer: pl.Trainer) -> None:
    """Raise if the last fit has changed a value in the user's module or data module, which its own copies miss."""
    if not (changes := experiment.program_state.find_changes()):
        return
    originals = Snapshot([outer_trainer.lightning_module], SHARED_DATA_TYPES).objects
    original_ids = {*map(id, originals), id(getattr(get_datamodule(outer_trainer), "__dict__", None))}
    for backup, key in changes:
        is_value = isinstance(backup.owner, dict | Tensor) and key in backup.saved_entries
        if is_value and id(backup.owner) in original_ids:
            experiment.restore_state()
            raise InvalidSearchError(
                f"A job changed {'a tensor' if isinstance(backup.owner, Tensor) else repr(key)} in the module or "
                "data module that was passed to fit, instead of in its own copy. A hook or callback refers to it by a "
                "global variable. Use self, pl_module or trainer.datamodule there."
            )


def measure_noise(traces: Sequence[StepTrace]) -> dict[str, float]:
    """Return, by name, the difference in an observation that the noise among consecutive ``traces`` can explain."""
    margins = {
        name: _NOISE_FACTOR
        * max(
            abs(first.values.get(name, 0) - second.values.get(name, 0)) for first, second in pairwise(traces)
        )
        for name in traces[0].values
        if not name.startswith(LEARNING_RATE_NAME)  # A schedule is not random.
    }
    # A discrete score can be the same in all traces by chance.
    return margins | {SCORE_NAME: math.inf} if any(margins.values()) else margins
