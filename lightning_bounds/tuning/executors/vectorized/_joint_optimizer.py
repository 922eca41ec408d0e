"""One optimizer for all jobs of a stack, with a separate learning rate and weight decay for each job."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor, optim

from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.executors.vectorized._fallback import (
    FallbackError,
    FallbackReason,
)
from lightning_bounds.tuning.executors.vectorized._stacked_weights import StackedWeights
from lightning_bounds.tuning.executors.vectorized._value_proxies import MissingValue
from lightning_bounds.tuning.introspection._descriptions import describe_value

# Optimizers whose update is elementwise and proportional to the learning rate.
JOINT_OPTIMIZER_TYPES = (
    *(optim.SGD, optim.Adadelta, optim.Adagrad, optim.RMSprop),
    *(optim.Adam, optim.Adamax, optim.AdamW, optim.NAdam, optim.RAdam),
)
PER_JOB_OPTIONS = ("lr", "weight_decay")
_SHARED_STATE_KEYS = ("step", "mu_product")


def compute_optimizer_key(
    module: pl.LightningModule, optimizer: optim.Optimizer, scheduler_configs: Sequence[LRSchedulerConfig]
) -> Hashable:
    """Return a key that is equal for modules whose optimizers and schedulers can step together."""
    timing = [
        (config.interval, config.frequency, config.reduce_on_plateau, config.monitor)
        for config in scheduler_configs
    ]
    options = list(map(_create_shared_options_getter(optimizer), optimizer.param_groups))
    return describe_value([type(optimizer), _get_parameter_names(module, optimizer), options, timing])


def _get_parameter_names(module: pl.LightningModule, optimizer: optim.Optimizer) -> list[list[str]]:
    """Return the parameter names of each group of ``optimizer``. Decline the stack if one is not in ``module``."""
    names = {weight: name for name, weight in module.named_parameters()}
    if any(weight not in names for group in optimizer.param_groups for weight in group["params"]):
        raise FallbackError(FallbackReason.OPTIMIZER, "holds a weight that is not the module's")
    return [[names[weight] for weight in group["params"]] for group in optimizer.param_groups]


def _create_shared_options_getter(optimizer: optim.Optimizer) -> "itemgetter[Any]":
    """Return a function that reads from a parameter group the options that must be equal for all jobs."""
    return itemgetter(*(name for name in optimizer.defaults if name not in PER_JOB_OPTIONS))


class JointOptimizer:
    """An optimizer of the stacked weights, which reads the current options of the replicas' optimizers at each step.

    Those optimizers never step, but their schedulers may change their options.
    """

    def __init__(self, weights: StackedWeights) -> None:
        """Copy the first replica's optimizer, and make the ``state`` of every replica's optimizer unavailable."""
        self._weights, first_replica = weights, weights.jobs[0].replica
        self._parameter_names = _get_parameter_names(first_replica.module, first_replica.optimizer)
        self._get_shared_options = _create_shared_options_getter(first_replica.optimizer)
        self._optimizer = copy.copy(first_replica.optimizer)
        self._optimizer.param_groups = [dict(group) for group in first_replica.optimizer.param_groups]
        compat.skip_graph_check(self._optimizer)
        # The fused kernel makes one pass over the memory instead of about ten.
        self._is_fused = (
            type(first_replica.optimizer) in (optim.Adam, optim.AdamW) and not first_replica.optimizer.state
        )
        states = {
            name: self._stack_states(name)
            for names in self._parameter_names
            for name in names
            if first_replica.optimizer.state
        }
        self._bind_tensors(states)
        for replica in weights.replicas:
            replica.optimizer.state = MissingValue(FallbackReason.PER_JOB_STATE, "the state of its optimizer")  # type: ignore[assignment]

    def _stack_states(self, name: str) -> dict[str, Any]:
        """Return the jobs' initial optimizer states for the parameter ``name``, stacked, with a shared ``step``."""
        job_states = [
            job.replica.optimizer.state[job.module.get_parameter(name)] for job in self._weights.jobs
        ]
        return {
            key: value.clone() if key == "step" else torch.stack([state[key] for state in job_states])
            for key, value in job_states[0].items()
        }

    def _bind_tensors(self, states: dict[str, dict[str, Any]]) -> None:
        """Bind the inner optimizer to the current stacked tensors, with ``states`` keyed by parameter name."""
        self._replicas, self._tensors = self._weights.replicas, dict(self._weights.tensors)
        replica_indices = {replica: index for index, replica in enumerate(self._replicas)}
        self._replica_index_by_row = self._weights.to_index_tensor(
            [replica_indices[job.replica] for job in self._weights.jobs]
        )
        self._optimizer.state = defaultdict(
            dict, {self._tensors[name]: state for name, state in states.items()}
        )
        for group, names in zip(self._optimizer.param_groups, self._parameter_names, strict=True):
            group["params"] = [self._tensors[name] for name in names]

    def retain_rows(self, rows: Tensor) -> None:
        """Reduce the optimizer state to ``rows``, after the other rows have been removed from the weights."""
        old_states = {name: self._optimizer.state.get(tensor, {}) for name, tensor in self._tensors.items()}
        self._bind_tensors(
            {
                name: {
                    key: value.index_select(0, rows) if getattr(value, "ndim", 0) else value
                    for key, value in state.items()
                }
                for name, state in old_states.items()
            }
        )

    def get_row_state(self, row: int) -> dict[str, Any]:
        """Return the ``state_dict`` that the optimizer of the job in ``row`` would have in a Trainer."""
        state_dict, groups = (
            self._optimizer.state_dict(),
            self._weights.jobs[row].replica.optimizer.param_groups,
        )
        return {
            "state": {
                index: {
                    key: value[row] if getattr(value, "ndim", 0) else value for key, value in state.items()
                }
                for index, state in state_dict["state"].items()
            },
            "param_groups": [
                {**group, "params": indexed_group["params"]}
                for group, indexed_group in zip(groups, state_dict["param_groups"], strict=True)
            ],
        }

    def load_row_state(self, row: int, state_dict: dict[str, Any]) -> None:
        """Load a ``state_dict`` into the job in ``row``. All jobs must load one, from the same step."""
        groups = self._weights.jobs[row].replica.optimizer.param_groups
        for group, saved_group in zip(groups, state_dict["param_groups"], strict=True):
            group.update(saved_group, params=group["params"])
        tensors = [tensor for group in self._optimizer.param_groups for tensor in group["params"]]
        for index, saved_state in state_dict["state"].items():
            tensor = tensors[index]
            state = self._optimizer.state[tensor]
            for key, value in saved_state.items():
                if key in _SHARED_STATE_KEYS:
                    state[key] = value.to(tensor.device) if self._is_fused else value
                else:
                    if key not in state:
                        state[key] = torch.zeros_like(tensor)
                    state[key][row] = value

    @torch.no_grad()
    def step(self) -> None:
        """Update the stacked weights, with each job's learning rate and weight decay.

        Decline the stack if any other optimizer option differs between the jobs.
        """
        interpolations, original_gradients = [], []
        for group_index, group in enumerate(self._optimizer.param_groups):
            replica_groups = [replica.optimizer.param_groups[group_index] for replica in self._replicas]
            if list(map(self._get_shared_options, replica_groups)).count(
                self._get_shared_options(replica_groups[0])
            ) < len(replica_groups):
                raise FallbackError(FallbackReason.OPTIMIZER, "has settings that diverge between the jobs")
            group.update(
                replica_groups[0],
                params=group["params"],
                **({"fused": True, "foreach": None} if self._is_fused else {}),
            )
            rates, decays = (
                self._expand_to_rows([replica_group[name] for replica_group in replica_groups])
                for name in PER_JOB_OPTIONS
            )
            weights = [weight for weight in group["params"] if weight.grad is not None]
            is_decoupled = group.get("decoupled_weight_decay", type(self._optimizer) is optim.AdamW)
            if rates is not None:  # Step with lr=1, then scale each job's update by its learning rate.
                interpolations += [
                    (weight, weight.clone(), _broadcast_over_rows(rates, weight)) for weight in weights
                ]
                group["lr"] = 1.0
            for weight in weights if decays is not None else ():
                group["weight_decay"] = 0.0
                if is_decoupled:
                    weight.addcmul_(weight, _broadcast_over_rows(decays, weight), value=-group["lr"])
                else:
                    original_gradients.append((weight, weight.grad))
                    weight.grad = weight.grad.addcmul(weight, _broadcast_over_rows(decays, weight))
        self._optimizer.step()
        for weight, old_weight, job_rates in interpolations:
            torch.lerp(old_weight, weight, job_rates, out=weight)
        for weight, gradient in original_gradients:
            weight.grad = gradient

    def _expand_to_rows(self, values: list[float]) -> Any:
        """Expand ``values``, one for each replica, to a tensor with one for each job. Return None if all are equal."""
        if values.count(values[0]) == len(values):
            return None
        parameter = self._optimizer.param_groups[0]["params"][0]
        replica_values = torch.tensor(values, dtype=torch.promote_types(parameter.dtype, torch.float32))
        return replica_values.to(parameter.device, non_blocking=True).index_select(
            0, self._replica_index_by_row
        )

    def clip_gradients(self, limit: float, algorithm: str | None) -> None:
        """Clip each job's gradients to ``limit``: elementwise if ``algorithm`` is ``value``, and otherwise by norm."""
        gradients = [
            parameter.grad
            for group in self._optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        if algorithm == "value":
            for gradient in gradients:
                gradient.clamp_(-limit, limit)
        elif gradients:
            norms = torch.stack(
                [gradient.reshape(len(gradient), -1).norm(dim=1) for gradient in gradients]
            ).norm(dim=0)
            scale = (limit / (norms + 1e-6)).clamp(max=1)
            for gradient in gradients:
                gradient.mul_(_broadcast_over_rows(scale, gradient))


def _broadcast_over_rows(values: Tensor, stacked: Tensor) -> Tensor:
    """Reshape ``values``, one for each job, to broadcast over the rows of ``stacked``, and cast to its dtype."""
    return values.to(stacked.dtype).reshape(-1, *[1] * (stacked.ndim - 1))


class OptimizerRow:
    """The part of a ``JointOptimizer`` for the job in ``row``, with an optimizer's methods for its state."""

    def __init__(self, optimizer: JointOptimizer, row: int) -> None:
        self.state_dict = partial(optimizer.get_row_state, row)
        self.load_state_dict = partial(optimizer.load_row_state, row)


class PlaceholderOptimizer(optim.Optimizer):
    """The placeholder optimizer that Lightning steps for a stack. It runs the closure, and then calls ``step``."""

    def __init__(self, step: Callable[[], None]) -> None:
        super().__init__([torch.zeros(())], {})
        self._step = step

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Run ``closure``, call the constructor's ``step`` function, and return the closure's loss."""
        loss = closure()
        self._step()
        return loss


class PlaceholderScheduler:
    """The placeholder scheduler that Lightning steps for each job's scheduler at ``scheduler_index``."""

    def __init__(self, scheduler_index: int, optimizer: optim.Optimizer) -> None:
        self.scheduler_index, self.optimizer = scheduler_index, optimizer
        self.state_dict, self.load_state_dict = dict, lambda state: None
