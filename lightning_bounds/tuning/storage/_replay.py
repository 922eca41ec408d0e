"""Checks by behaviour that the results in a journal are those that the program would give now."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from lightning_bounds.selection import Space
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.executors._executor import Job, JobResult, Task
from lightning_bounds.tuning.executors._trainer_executor import TrainerExecutor
from lightning_bounds.tuning.folds._fold_trainer import suppress_job_output
from lightning_bounds.tuning.independence._first_steps import record_first_steps
from lightning_bounds.tuning.independence._independence_check import find_replay_difference
from lightning_bounds.tuning.independence._step_trace import StepTrace

_SCORE_NAME, _SCORE_TOLERANCE = "the score", 1e-4


class JobReplay:
    """Runner of the first steps of ``sampled_jobs``, and of recorded jobs of the candidates in ``space``."""

    def __init__(self, experiment: Experiment, space: Space, sampled_jobs: Sequence[Job]) -> None:
        self._experiment, self._space = experiment, space
        self._jobs = list(
            {experiment.candidates.get_prototype_key(job): job for job in sampled_jobs}.values()
        )
        self._traces = {job.key: self._record_steps(job) for job in self._jobs}

    def encode_steps(self) -> dict[str, dict[str, str]]:
        """Return the observations of each candidate's first steps. They are strings, because JSON has no NaN."""
        return {
            key: {name: repr(float(value)) for name, value in trace.values.items()}
            for key, trace in self._traces.items()
            if trace.error is None  # The cause may be gone in the next run, as with a lack of memory.
        }

    def find_step_difference(self, steps: Mapping[str, Mapping[str, str]]) -> str | None:
        """Describe the first observation in ``steps``, from :meth:`encode_steps`, that has changed, or return None."""
        for job in self._jobs:
            if job.key in steps:
                trace = self._traces[job.key]
                expected_trace = replace(
                    trace, values={name: float(text) for name, text in steps[job.key].items()}, error=None
                )
                if difference := find_replay_difference(
                    expected_trace, trace, partial(self._record_steps, job)
                ):
                    return difference
        return None

    def find_score_difference(self, results: list[JobResult], allows_noise: bool) -> str | None:
        """Run the jobs of the best, median and worst candidates in ``results``, and describe a score that has changed.

        One job is not enough, because an error rate often stays the same after a change to the code. With
        ``allows_noise``, a score may differ as much as unseeded random numbers explain.
        """
        risks: dict[str, dict[int, float]] = defaultdict(dict)
        for result in results:
            if result.risk is not None:
                risks[result.key][result.fold] = result.risk
        candidates = self._space.find_candidates(risks)
        keys = sorted(candidates, key=lambda key: statistics.mean(risks[key].values()))
        if not keys:
            return "none of its jobs has a score that can be checked" if results else None
        for key in dict.fromkeys([keys[0], keys[len(keys) // 2], keys[-1]]):
            for fold, risk in risks[key].items():
                run_job = partial(self._record_score, Job(candidates[key], key, fold))
                expected_trace, trace = StepTrace({_SCORE_NAME: risk}, tolerance=_SCORE_TOLERANCE), run_job()
                difference = (
                    find_replay_difference(expected_trace, trace, run_job)
                    if allows_noise
                    else expected_trace.find_difference(trace)
                )
                if difference:
                    return f"when {self._space.label(candidates[key])} was run again on fold {fold}, {difference}"
        return None

    @suppress_job_output()
    def _record_steps(self, job: Job) -> StepTrace:
        """Return the trace of the first steps of ``job``."""
        return record_first_steps(self._experiment, job)

    @suppress_job_output()
    def _record_score(self, job: Job) -> StepTrace:
        """Run ``job`` in full, and return a trace of its score alone."""
        self._experiment.prepare_jobs([job])
        executor = TrainerExecutor(self._experiment)
        (result,) = executor.run_task(Task(executor.name, [job]))
        return StepTrace({} if result.risk is None else {_SCORE_NAME: result.risk}, result.error)
