"""The logged values of one job in a stack, reduced as in Lightning, for the callbacks and schedulers that read them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torchmetrics import Metric

from lightning_bounds.data._batches import Batch
from lightning_bounds.tuning.executors.vectorized._value_proxies import MissingValue, is_missing

_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "max": torch.max,
    "min": torch.min,
    "sum": torch.add,
}


class LogEntry(NamedTuple):
    """The options of one ``log`` call, with defaults applied. ``weight`` is its weight in the epoch's mean."""

    name: str
    in_training: bool
    on_step: bool
    on_epoch: bool
    reduction: str
    weight: int


@dataclass(frozen=True)
class LogContext:
    """The context of a ``log`` call: the hook or step, its batch, and the keys to record, or None for all keys."""

    hook: str
    batch: Batch
    monitored_keys: Collection[str] | None

    def is_monitored(self, name: str) -> bool:
        """Return whether ``name`` is monitored, with or without the suffix "_step" or "_epoch"."""
        return self.monitored_keys is None or any(
            name + suffix in self.monitored_keys for suffix in ("", "_step", "_epoch")
        )

    def create_entry(
        self,
        name: str,
        value: object,
        prog_bar: object = None,
        logger: object = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *_: object,
        batch_size: int | None = None,
        **__: object,
    ) -> LogEntry:
        """Return the entry for these arguments of ``LightningModule.log``, with Lightning's defaults applied."""
        in_training = "validation" not in self.hook
        in_training_step = in_training and self.batch is not None
        on_step, on_epoch = (
            in_training_step if on_step is None else on_step,
            not in_training_step if on_epoch is None else on_epoch,
        )
        reduction = getattr(reduce_fx, "__name__", reduce_fx).lower()
        is_weighted = (
            on_epoch and reduction not in _REDUCTIONS and self.batch is not None and self.is_monitored(name)
        )
        weight = batch_size or (extract_batch_size(self.batch) if is_weighted else 1)
        return LogEntry(name, in_training, on_step, on_epoch, reduction, weight)


@dataclass
class JobLogs:
    """The logged values of one job. ``values`` corresponds to ``trainer.callback_metrics`` in a Trainer job."""

    values: dict[str, Any] = field(default_factory=dict)
    _pending_values: dict[tuple[bool, str], list[tuple[LogEntry, Any]]] = field(default_factory=dict)
    _metrics: dict[tuple[bool, int], Metric] = field(default_factory=dict)

    def log(self, context: LogContext, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Implement ``LightningModule.log``: register a metric for resetting, and record ``value`` if monitored."""
        entry = context.create_entry(name, value, *args, **kwargs)
        if not is_missing(value) and isinstance(value, Metric):
            self._metrics[entry.in_training, id(value)] = value
        if context.is_monitored(name):
            self.add_value(entry, to_logged_value(value))

    def add_value(self, entry: LogEntry, value: Any) -> None:
        """Record ``value``, a result of :func:`to_logged_value`, for the current step, the epoch, or both."""
        if entry.on_step and entry.in_training:
            self._store_value(entry, "_step", value if type(value) is Tensor else MissingValue())
        if entry.on_epoch:
            self._pending_values.setdefault((entry.in_training, entry.name), []).append((entry, value))

    def reduce_epoch(self, in_training: bool) -> None:
        """Reduce and remove the pending values of the training or else the validation epoch, into ``values``."""
        for key in [key for key in self._pending_values if key[0] == in_training]:
            entries, values = zip(*self._pending_values.pop(key), strict=True)
            self._store_value(entries[0], "_epoch", _reduce_values(entries, values))

    def reset_metrics(self, in_training: bool) -> None:
        """Reset and unregister the metrics logged in training if ``in_training``, and otherwise in validation."""
        for key in [key for key in self._metrics if key[0] == in_training]:
            self._metrics.pop(key).reset()

    def _store_value(self, entry: LogEntry, suffix: str, value: object) -> None:
        """Store ``value`` under the entry's name, and also with ``suffix`` if it is logged per step and per epoch."""
        self.values[entry.name] = value
        if entry.on_step and entry.on_epoch:
            self.values[entry.name + suffix] = value


def to_logged_value(value: Any) -> Any:
    """Copy a number to a 0-dimensional tensor as Lightning does. Return a metric or a ``MissingValue`` unchanged."""
    if is_missing(value) or isinstance(value, Metric):
        return value
    tensor = torch.as_tensor(value).detach().reshape(())
    is_double = isinstance(value, Tensor) and value.dtype == torch.float64
    return tensor.to(torch.float64 if is_double else torch.get_default_dtype(), copy=True)


def _reduce_values(entries: tuple[LogEntry, ...], values: tuple[Any, ...]) -> object:
    """Return the epoch value of one key: the metric's result, or the reduction of ``values``.

    Return a ``MissingValue`` if any of ``values`` is one.
    """
    if any(is_missing(value) for value in values):
        return MissingValue()
    if isinstance(values[-1], Metric):
        return values[-1].compute()
    if entries[0].reduction in _REDUCTIONS:
        return reduce(_REDUCTIONS[entries[0].reduction], values)
    # Sum in Lightning's order, since rounding can break a tie that decides whether a job has improved.
    total = reduce(torch.add, [value * entry.weight for entry, value in zip(entries, values, strict=True)])
    return total / sum(entry.weight for entry in entries)
