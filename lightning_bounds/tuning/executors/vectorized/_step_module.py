"""The *step module*: the copy of one replica on which ``vmap`` runs the user's steps for all jobs.

A step may read only what is batched or equal for all jobs. Everything else is a placeholder that declines the stack.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import lightning.pytorch as pl
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_bounds._signatures import count_step_arguments
from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.candidates._cloning import clone_module
from lightning_bounds.tuning.executors.vectorized._attribute_changes import (
    OPAQUE_TYPES,
    OPTIMIZER_TYPES,
    ModuleState,
)
from lightning_bounds.tuning.executors.vectorized._fallback import FallbackError, FallbackReason
from lightning_bounds.tuning.executors.vectorized._function_overrides import FunctionOverrides
from lightning_bounds.tuning.executors.vectorized._memory_layout import check_layout_independence
from lightning_bounds.tuning.executors.vectorized._replicas import ModelReplica, SharedTrainerProxy
from lightning_bounds.tuning.executors.vectorized._side_effects import RECORDER_TYPES, SideEffectRecorder
from lightning_bounds.tuning.executors.vectorized._value_proxies import (
    MissingValue,
    PerReplicaFloat,
    guard_user_code,
    is_missing,
)
from lightning_bounds.tuning.introspection._descriptions import get_named_tensors
from lightning_bounds.tuning.introspection._object_graph import (
    SHARED_DATA_TYPES,
    ObjectPath,
    find_differing_paths,
    get_value_at,
    is_assignable,
    set_value_at,
    walk_object_graph,
)


class StepModule:
    """A runner of steps on the step module, with batched tensors as its parameters and buffers.

    Attributes:
        module: The step module.
        differing_paths: The paths of the settings that differ between the ``replicas``.
        state: The state of the step module, which no step may change.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        replicas: Sequence[ModelReplica],
        side_effects: SideEffectRecorder,
        overrides: FunctionOverrides,
    ) -> None:
        self.module = module = clone_module(replicas[0].module)
        self._overrides = overrides
        self._argument_counts = {
            name: count_step_arguments(getattr(module, name)) for name in ("training_step", "validation_step")
        }
        states = [replica.state.initial_values for replica in replicas]
        self.differing_paths = {
            path for state in states[1:] for path in find_differing_paths(states[0], state)
        }
        for path, value, _ in list(walk_object_graph(module, (*OPAQUE_TYPES, *OPTIMIZER_TYPES))):
            if isinstance(
                value, (Metric, MetricCollection, *OPTIMIZER_TYPES)
            ):  # These are compared by identity.
                self.differing_paths.discard(path)
            if isinstance(value, OPTIMIZER_TYPES):
                self._install_placeholder(path, _OptimizerPlaceholder())
        for path in self.differing_paths:
            values = [get_value_at(replica.module, path) for replica in replicas]
            if any(type(value) is not float for value in values):
                raise FallbackError(FallbackReason.SETTING_DIFFERS)
            self._install_placeholder(path, PerReplicaFloat(values))
        side_effects.install_proxies(module)
        optimizer = _OptimizerPlaceholder()
        scheduler_configs = (optimizer,) * len(replicas[0].scheduler_configs)
        module.trainer = SharedTrainerProxy(  # type: ignore[assignment]
            trainer, module, optimizers=(optimizer,), lr_scheduler_configs=scheduler_configs
        )
        vars(module)["optimizers"] = lambda use_pl_optimizer=True: optimizer
        names = {tensor: name for name, tensor in get_named_tensors(module).items()}
        self._slots = [
            (registry, key, tensor, names[tensor])
            for layer in module.modules()
            for registry in compat.get_tensor_registries(layer)
            for key, tensor in registry.items()
            if tensor is not None
        ]
        for (
            tensor
        ) in names:  # A step may have references to them that are not registered, and so not replaced.
            tensor.__class__ = _ForbiddenTensor
        self.state = ModuleState(module, opaque_types=(*RECORDER_TYPES, SharedTrainerProxy, _ForbiddenTensor))

    def _install_placeholder(self, path: ObjectPath, placeholder: MissingValue) -> None:
        """Set ``placeholder`` at ``path``. Decline the stack if that would also affect the replicas."""
        if not is_assignable(self.module, path, SHARED_DATA_TYPES):
            placeholder.raise_fallback()
        set_value_at(self.module, path, placeholder)

    def run_step(
        self, tensors: Mapping[str, Tensor], step_name: str, replica_index: Tensor, *batch_and_index: Any
    ) -> Tensor:
        """Run ``step_name`` with ``tensors`` and return its loss. A validation step returns a dummy tensor."""
        for registry, key, _, name in self._slots:
            registry[key] = tensors[name]
        with guard_user_code(replica_index), check_layout_independence(), self._overrides:
            output = getattr(self.module, step_name)(*batch_and_index[: self._argument_counts[step_name]])
        for registry, key, original, name in self._slots:
            if registry[key] is not tensors[name]:
                raise FallbackError(FallbackReason.SIDE_EFFECT, "replaces a buffer")
            registry[key] = original
        if step_name == "validation_step":
            return replica_index
        loss = output["loss"] if isinstance(output, Mapping) else output
        return loss.raise_fallback() if is_missing(loss) else loss


class _OptimizerPlaceholder(MissingValue):
    """An optimizer, a scheduler or its configuration, of which a step can only log the learning rate."""

    def __init__(self) -> None:
        super().__init__(FallbackReason.PER_JOB_STATE, "its optimizer or scheduler")

    @property
    def scheduler(self) -> MissingValue:
        """The scheduler of a scheduler configuration."""
        return self

    def get_last_lr(self) -> MissingValue:
        """Return the missing learning rates of a scheduler."""
        return self


class _ForbiddenTensor(nn.Parameter):
    """The class of the step module's own weights, on which every torch function declines the stack."""

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        """Decline the stack, because the step uses a weight through an unregistered reference."""
        raise FallbackError(FallbackReason.ALIASED_WEIGHT)
