"""Execution of the user's steps under ``vmap``, once for all jobs."""

from collections import defaultdict
from collections.abc import Hashable

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_bounds._randomness import GlobalRngState
from lightning_bounds.data._batches import Batch, get_children, map_tensors
from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.executors.vectorized._attribute_changes import forbid_changes
from lightning_bounds.tuning.executors.vectorized._fallback import FallbackError, FallbackReason
from lightning_bounds.tuning.executors.vectorized._function_overrides import FunctionOverrides
from lightning_bounds.tuning.executors.vectorized._replicas import StackedJob
from lightning_bounds.tuning.executors.vectorized._side_effects import SideEffectRecorder
from lightning_bounds.tuning.executors.vectorized._stacked_weights import StackedWeights
from lightning_bounds.tuning.executors.vectorized._step_module import StepModule
from lightning_bounds.tuning.executors.vectorized._zipped_loaders import FoldBatches
from lightning_bounds.tuning.introspection._object_graph import get_referenced_names
from lightning_bounds.tuning.introspection._snapshot import Snapshot


class StepRunner:
    """A runner of the user's ``training_step`` and ``validation_step`` for all jobs at once.

    Args:
        shared_state: The objects that all jobs share, which a step must not mutate.

    Attributes:
        losses: The loss of each job in the last step.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        weights: StackedWeights,
        side_effects: SideEffectRecorder,
        shared_state: Snapshot,
        merges_images: bool,
    ) -> None:
        self._weights, self._side_effects, self._shared_state = weights, side_effects, shared_state
        self._replica_indices = {replica: index for index, replica in enumerate(weights.replicas)}
        self.step_module = StepModule(
            trainer, weights.replicas, side_effects, FunctionOverrides(merges_images)
        )
        # A placeholder cannot intercept ``type(value)``.
        if self.step_module.differing_paths and any(
            "type" in get_referenced_names(function.__code__) for function in shared_state.functions
        ):
            raise FallbackError(FallbackReason.SETTING_DIFFERS)
        self._module_snapshot = self.step_module.state.create_snapshot()
        self._rows_by_folds: dict[tuple[int, ...], tuple[list[StackedJob], Tensor, Tensor, Tensor]] = {}
        self._gradient_names_by_group: list[set[str]] = []
        self.losses = torch.empty(0)

    def clear_row_cache(self) -> None:
        """Clear the cached row indices, after jobs have been removed from the stack."""
        self._rows_by_folds = {}

    def run_step(self, step_name: str, batches: FoldBatches, batch_index: int) -> Tensor:
        """Run ``step_name``, which is ``training_step`` or ``validation_step``, and return the sum of the losses.

        This sets ``losses``, and applies the step's side effects to each job. The losses of a validation step are
        dummy values.
        """
        # One vmap call takes one batch shape, so group the folds by that.
        groups = defaultdict(list)
        for fold, batch in batches.items():
            groups[_get_batch_layout(batch) or fold].append(fold)
        initial_rng_state = GlobalRngState.capture() if len(groups) > 1 else None
        losses, rows = [], []
        for folds in map(tuple, groups.values()):
            if initial_rng_state:
                initial_rng_state.restore()
            losses.append(self._run_group(step_name, [batches[fold] for fold in folds], folds, batch_index))
            rows.append(self._rows_by_folds[folds][1])
        ordered_losses = losses[0] if len(losses) == 1 else torch.cat(losses)[torch.cat(rows).argsort()]
        self.losses = ordered_losses.detach()
        return ordered_losses.sum()

    def require_same_gradients(self) -> None:
        """Decline the stack unless the last backward pass reached the same parameters in every group of folds.

        An optimizer skips a parameter without a gradient, and it can skip a stacked parameter only for all jobs.

        The recorded parameter names are cleared.
        """
        gradient_names, self._gradient_names_by_group = self._gradient_names_by_group, []
        if any(names != gradient_names[0] for names in gradient_names):
            raise FallbackError(
                FallbackReason.SIDE_EFFECT, "takes another branch in some jobs than in others"
            )

    def _run_group(
        self, step_name: str, batches: list[Batch], folds: tuple[int, ...], batch_index: int
    ) -> Tensor:
        """Run the step in one ``vmap`` call for the running jobs of ``folds``, and return their losses.

        This also writes back their buffers, and replays the step's logging, metric updates and list appends.
        """
        jobs, rows, replica_indices, fold_indices = self._get_group_indices(folds)
        weights, side_effects = self._weights, self._side_effects
        has_all_jobs = len(jobs) == len(weights.jobs)
        tensors = {
            name: tensor if has_all_jobs else tensor.index_select(0, rows)
            for name, tensor in weights.tensors.items()
        }

        if not has_all_jobs and torch.is_grad_enabled():
            self._gradient_names_by_group.append(gradient_names := set())
            for name, tensor in tensors.items():
                if tensor.requires_grad:
                    tensor.register_hook(lambda _, name=name: gradient_names.add(name))

        def run_job_step(
            job_tensors: dict[str, Tensor], batch: Batch, replica_index: Tensor
        ) -> tuple[Tensor, list[Tensor]]:
            """Run the step with one job's tensors. Return its loss and the tensors of its recorded side effects."""
            loss = self.step_module.run_step(job_tensors, step_name, replica_index, batch, batch_index)
            return loss, side_effects.collect_tensors()

        side_effects.start_recording(step_name, batches[0])
        # The jobs of a single fold share its batch, which then has no job axis.
        batch, batch_axis = batches[0], None
        if len(batches) > 1:
            batch, batch_axis = (
                map_tensors(default_collate(batches), lambda part: part.index_select(0, fold_indices)),
                0,
            )
        parameters = [tensor for name, tensor in tensors.items() if name not in weights.buffer_names]
        versions = list(map(compat.get_tensor_version, parameters))
        with (
            forbid_changes(self._shared_state, FallbackReason.SIDE_EFFECT, "changes a global or the data"),
            forbid_changes(
                self._module_snapshot, FallbackReason.SIDE_EFFECT, "changes an attribute of the module"
            ),
        ):
            losses, outputs = torch.func.vmap(run_job_step, (0, batch_axis, 0), randomness="same")(
                tensors, batch, replica_indices
            )
        if versions != list(map(compat.get_tensor_version, parameters)):  # A write to a copy would be lost.
            raise FallbackError(FallbackReason.SIDE_EFFECT, "changes a weight in place")
        for name in () if has_all_jobs else weights.buffer_names:
            weights.tensors[name][rows] = tensors[name]
        side_effects.replay_calls(jobs, outputs)
        return losses.reshape(len(jobs))

    def _get_group_indices(self, folds: tuple[int, ...]) -> tuple[list[StackedJob], Tensor, Tensor, Tensor]:
        """Return the running jobs of ``folds``, their rows, their replica indices and their indices in ``folds``."""
        if folds not in self._rows_by_folds:
            rows, jobs = zip(
                *((row, job) for row, job in enumerate(self._weights.jobs) if job.fold in folds), strict=True
            )
            replica_indices, fold_indices = (
                [self._replica_indices[job.replica] for job in jobs],
                [folds.index(job.fold) for job in jobs],
            )
            to_index_tensor = self._weights.to_index_tensor
            self._rows_by_folds[folds] = (
                list(jobs),
                to_index_tensor(rows),
                to_index_tensor(replica_indices),
                to_index_tensor(fold_indices),
            )
        return self._rows_by_folds[folds]


def _get_batch_layout(batch: Batch) -> Hashable:
    """Return a key that is equal for batches that can be stacked, or None if any part is empty or a non-tensor."""
    if isinstance(batch, Tensor):
        return batch.shape, batch.dtype
    parts = (
        tuple(map(_get_batch_layout, get_children(batch))) if isinstance(batch, list | tuple | dict) else ()
    )
    return parts if parts and all(parts) else None
