"""The reference for a sample's value: what the user's step logs when it is given that sample alone."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._batches import Batch, clone_batch, take_samples
from lightning_bounds.scoring._external_effects import ExternalEffect, stop_at_external_effects
from lightning_bounds.scoring._hooks import HookError, call_hook, find_hook
from lightning_bounds.scoring._logit_detection import LogitDetector
from lightning_bounds.scoring._replica import Replica, get_active_replica
from lightning_bounds.scoring._steps import LoggedValues, bind_step
from lightning_bounds.scoring._weight_backup import WeightBackup


class ReferenceStep:
    """A runner of one step of the replica ``module`` to its end, on whole batches or on single samples.

    Attributes:
        ends_epoch: Whether each run is a whole epoch, so that values may come from ``on_validation_epoch_end``.
        logit_detector: What the step's torchmetrics metrics have been found to receive.
        weights: The backup of the weights that the runs have changed.
    """

    def __init__(self, module: nn.Module, step: str, dataloader_idx: int) -> None:
        self.module, self._step = module, step
        self.ends_epoch, self.logit_detector = False, LogitDetector()
        self.weights = WeightBackup(())
        self._metrics = get_active_replica().metrics
        # Steps often save or plot their first batch, so the index is not 0.
        self._run_step = bind_step(module, step, dataloader_idx, batch_idx=1)
        self._named_metrics = {
            name: layer for name, layer in module.named_modules() if isinstance(layer, Metric)
        }

    def run_batches(self, *batches: Batch) -> LoggedValues:
        """Reset the metrics, run the step on each of ``batches``, and return the values of the last run.

        A torchmetrics metric that the step updates is also listed under its attribute name.
        """
        metric_count = len(self._metrics)
        for metric in self._metrics:
            if metric.update_called:
                metric.reset()
        for batch in batches:
            self.logit_detector.call_count = 0
            values = self._run_step(clone_batch(batch))
        if any(metric.update_count > len(batches) for metric in self._metrics[metric_count:]):
            return self.run_batches(
                *batches
            )  # A global metric was copied on first use, with the user's state.
        updated_metrics = {
            name: metric for name, metric in self._named_metrics.items() if metric.update_called
        }
        return LoggedValues(updated_metrics | values)

    def compute_value(self, key: str, *batches: Batch) -> float:
        """Return the value of ``key`` after running the step on ``batches``."""
        values = self.run_batches(*batches)
        return (self.end_epoch(key) if self.ends_epoch else values).get_number(key)

    def compute_sample_values(
        self, key: str, batch: Batch, sample_count: int, indices: Iterable[int], repeat_count: int = 1
    ) -> np.ndarray:
        """Return the value of ``key`` for each of ``indices``, in a batch of ``repeat_count`` copies of that sample."""
        samples = (take_samples(batch, sample_count, np.full(repeat_count, index)) for index in indices)
        return np.array([self.compute_value(key, sample) for sample in samples])

    def end_epoch(self, key: str) -> LoggedValues:
        """Run the hooks that end this epoch and start the next, and return what ``on_validation_epoch_end`` logs.

        Raises:
            HookError: If that hook fails before it logs ``key``.
        """
        values = LoggedValues()
        try:
            if hook := find_hook(self.module, self._step, "epoch_end"):
                call_hook(self.module, hook, values=values)
        except HookError as error:
            if key not in values:
                raise HookError(
                    f"score={key!r} is not logged by {self._step}, and {error} Log the key before that, or in the step."
                ) from error
        if key in values:  # The start hooks may reset a metric object.
            values[key] = values.get_number(key)
        for event in ("end", "start", "epoch_start"):
            # The caller checks that no state of this epoch reaches the next.
            with suppress(HookError):
                if hook := find_hook(self.module, self._step, event):
                    call_hook(self.module, hook)
        return values

    @contextmanager
    def guard(self, guards_weights: bool = True) -> Iterator["ReferenceStep"]:
        """Reject collectives in a block and, with ``guards_weights``, revert its writes to the weights.

        Guarding the weights slows every operation.
        """
        with ExitStack() as stack:
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                stack.enter_context(_reject_collectives(self._step))
            if guards_weights:
                self.weights = WeightBackup(get_active_replica().shared_tensors)
                stack.callback(self.weights.restore_weights)
                stack.enter_context(self.weights.activate(self.module))
            yield self


@contextmanager
def open_reference_step(module: nn.Module, step: str, dataloader_idx: int) -> Iterator[ReferenceStep]:
    """Yield a :class:`ReferenceStep` on a new replica of ``module``, so that its runs affect no other pass."""
    with (
        closing(Replica([module])) as replica,
        replica.activate(),
        ReferenceStep(replica.replicate(module), step, dataloader_idx).guard() as reference,
    ):
        yield reference


@contextmanager
def _reject_collectives(step: str) -> Iterator[None]:
    """Raise if the block calls a collective, which the other ranks would not join."""
    try:
        with stop_at_external_effects(()):
            yield
    except ExternalEffect:
        raise LightningBoundsError(
            f"score= runs {step} once for each sample, so the step must not call all_gather or another collective. "
            "Move that call to on_validation_epoch_end, or pass step=(module, batch) -> one loss per sample."
        ) from None
