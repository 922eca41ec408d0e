"""The parameters and buffers of a stack's running jobs, stacked along a leading job axis."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.candidates._masks import WeightMask
from lightning_bounds.tuning.executors.vectorized._fallback import (
    FallbackError,
    FallbackReason,
)
from lightning_bounds.tuning.executors.vectorized._replicas import ModelReplica, StackedJob
from lightning_bounds.tuning.introspection._descriptions import get_named_tensors


class StackedWeights:
    """The stacked parameters and buffers of ``jobs``, with one row for each job.

    Attributes:
        jobs: The running jobs, in row order.
        tensors: The stacked tensors by name.
    """

    def __init__(self, jobs: Sequence[StackedJob]) -> None:
        self.jobs = list(jobs)
        self._replica_tensors = {replica: get_named_tensors(replica.module) for replica in self.replicas}
        self.buffer_names = [name for name, _ in jobs[0].module.named_buffers()]
        self.tensors = {
            name: torch.stack([self._replica_tensors[job.replica][name].data for job in jobs]).requires_grad_(
                first_tensor.requires_grad
            )
            for name, first_tensor in self._replica_tensors[jobs[0].replica].items()
        }
        self._rebuild_rows()

    @property
    def replicas(self) -> list[ModelReplica]:
        """The distinct replicas of the running jobs, in row order."""
        return list(dict.fromkeys(job.replica for job in self.jobs))

    def _rebuild_rows(self) -> None:
        """Rebuild the row indices and the mask projection for the current stacked tensors."""
        self._row_indices = {job: index for index, job in enumerate(self.jobs)}
        self._mask_projection: tuple[Tensor, Callable[[Tensor], Tensor]] | None = None
        if masks := [job.mask for job in self.jobs if job.mask is not None]:
            weight = self.tensors[masks[0].weight_name]
            self._mask_projection = weight, WeightMask.stack(masks).create_projection(weight)

    def copy_job_weights(self, job: StackedJob) -> dict[str, Tensor]:
        """Return copies of the current parameters and buffers of ``job``, by name."""
        return {name: tensor.data[self._row_indices[job]].clone() for name, tensor in self.tensors.items()}

    def load_job_modules(self) -> None:
        """Copy each job's weights and gradients into its module. This requires ``per_job_modules``."""
        for row, job in enumerate(self.jobs):
            module_tensors = self._replica_tensors[job.replica]
            set_tensor_data(module_tensors, self.copy_job_weights(job))
            for name, tensor in self.tensors.items():
                module_tensors[name].grad = None if tensor.grad is None else tensor.grad[row].clone()

    def require_job_modules_unchanged(self) -> None:
        """Decline the stack if a job's module has been written to, frozen or hooked since :meth:`load_job_modules`."""
        for name, tensor in self.tensors.items():
            rows = [self._replica_tensors[job.replica][name] for job in self.jobs]
            if any(
                row.requires_grad != tensor.requires_grad or compat.get_gradient_hooks(row) for row in rows
            ) or not torch.allclose(
                torch.stack([row.data for row in rows]), tensor.data, 0, 0, equal_nan=True
            ):
                raise FallbackError(FallbackReason.HOOK_EFFECT, f"changes {name}")

    def remove_jobs(self, removed_jobs: Sequence[StackedJob]) -> Tensor:
        """Remove ``removed_jobs`` and set their ``final_weights``. Return the old indices of the remaining rows."""
        for job in removed_jobs:
            job.final_weights = self.copy_job_weights(job)
        remaining_indices = [index for index, job in enumerate(self.jobs) if job.final_weights is None]
        self.jobs, rows = (
            [self.jobs[index] for index in remaining_indices],
            self.to_index_tensor(remaining_indices),
        )
        for name, old_tensor in self.tensors.items():
            new_tensor = self.tensors[name] = old_tensor.data.index_select(0, rows).requires_grad_(
                old_tensor.requires_grad
            )
            new_tensor.grad = None if old_tensor.grad is None else old_tensor.grad.index_select(0, rows)
        self._rebuild_rows()
        return rows

    def to_index_tensor(self, indices: Sequence[int]) -> Tensor:
        """Return ``indices`` as an int64 tensor on the device of the weights."""
        return torch.tensor(indices, dtype=torch.long).to(
            next(iter(self.tensors.values())).device, non_blocking=True
        )

    def apply_masks(self, to_gradient: bool = False) -> None:
        """Apply the jobs' masks in place to the masked weight, or to its gradient if ``to_gradient``."""
        if self._mask_projection is not None:
            weight, project = self._mask_projection
            if (values := weight.grad if to_gradient else weight.data) is not None:
                project(values)

    def zero_grad(self) -> None:
        """Set the stacked gradients to None."""
        for tensor in self.tensors.values():
            tensor.grad = None


def set_tensor_data(tensors: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    """Set ``tensors[name].data`` to ``values[name]`` for each name in ``values``, without copying."""
    for name, value in values.items():
        tensors[name].data = value
