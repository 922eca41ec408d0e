"""Job-by-job execution of the user's epoch-end hooks, and of a validation step that ``vmap`` cannot run.

This code may read the job's weights, log, use metrics and change the lists of step outputs. Any other effect declines
the stack.
"""

from collections.abc import Callable
from functools import partial

from lightning_bounds.scoring._steps import override_attributes
from lightning_bounds.tuning.executors.vectorized._attribute_changes import forbid_changes
from lightning_bounds.tuning.executors.vectorized._fallback import FallbackError, FallbackReason
from lightning_bounds.tuning.executors.vectorized._job_logs import LogContext
from lightning_bounds.tuning.executors.vectorized._replicas import StackedJob
from lightning_bounds.tuning.executors.vectorized._side_effects import SideEffectRecorder
from lightning_bounds.tuning.executors.vectorized._stacked_weights import StackedWeights
from lightning_bounds.tuning.executors.vectorized._value_proxies import guard_user_code
from lightning_bounds.tuning.executors.vectorized._zipped_loaders import FoldBatches
from lightning_bounds.tuning.introspection._snapshot import Snapshot


class HookRunner:
    """A runner of user code on each job's own module.

    Args:
        shared_state: The objects that all jobs share, such as the data, which a hook must not mutate.
    """

    def __init__(
        self, weights: StackedWeights, side_effects: SideEffectRecorder, shared_state: Snapshot
    ) -> None:
        self._weights, self._side_effects, self._shared_state = weights, side_effects, shared_state
        self._snapshots: dict[StackedJob, Snapshot] = {}

    def run_for_jobs(
        self, hook: str, function: Callable[[StackedJob], object], batches: FoldBatches | None = None
    ) -> None:
        """Call ``function(job)`` for each running job, as the implementation of ``hook`` on the job's batch, if any.

        The caller loads the jobs' weights into their modules, and checks them afterwards.
        """
        self._side_effects.flush_metrics(self._weights.jobs)
        for job in self._weights.jobs:
            replica = job.replica
            if job not in self._snapshots:
                self._snapshots[job] = replica.state.create_snapshot(
                    replica.optimizer, replica.scheduler_configs
                )
            context = LogContext(
                hook, batches[job.fold] if batches else None, self._side_effects.monitored_keys
            )
            with replica.state.hide_lists():
                self._snapshots[job].record_state()
            with (
                forbid_changes(
                    self._shared_state, FallbackReason.HOOK_EFFECT, f"changes a global or the data, in {hook}"
                ),
                override_attributes(job.module, log=partial(job.logs.log, context)),
                guard_user_code(),
            ):
                function(job)
            with replica.state.hide_lists():
                if self._snapshots[job].has_changed():
                    raise FallbackError(
                        FallbackReason.HOOK_EFFECT, f"changes the module or its optimizer, in {hook}"
                    )
