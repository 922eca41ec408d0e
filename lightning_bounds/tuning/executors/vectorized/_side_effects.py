"""The side effects of a vectorized step: logging, metric updates and appends to lists.

Each call is recorded under ``vmap``, and then replayed on each job's module. A call whose result nothing reads is
skipped.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_bounds.scoring._steps import override_attributes
from lightning_bounds.tuning.executors.vectorized._fallback import (
    FallbackError,
    FallbackReason,
    MissingFeatureError,
    RequiredFeatures,
)
from lightning_bounds.tuning.executors.vectorized._job_logs import LogContext, to_logged_value
from lightning_bounds.tuning.executors.vectorized._replicas import StackedJob, find_output_lists
from lightning_bounds.tuning.executors.vectorized._stale_metrics import mark_metrics_stale
from lightning_bounds.tuning.executors.vectorized._value_proxies import (
    MissingValue,
    PerJobNumber,
    StepContext,
    is_missing,
)
from lightning_bounds.tuning.introspection._descriptions import get_named_tensors
from lightning_bounds.tuning.introspection._object_graph import (
    is_setting,
)


class RecordedCall(NamedTuple):
    """A recorded call, replayed as ``replay(job, *arguments)`` with each tensor replaced by the job's row."""

    replay: Callable[..., object]
    arguments: tuple[Any, ...]


class SideEffectRecorder:
    """A recorder of the side effects of a vectorized step, which replays them for each job.

    Attributes:
        monitored_keys: The logged keys to record, or None for all keys.
    """

    def __init__(self, features: RequiredFeatures, monitored_keys: Collection[str] | None) -> None:
        self._features, self.monitored_keys = features, monitored_keys
        self._log_context = LogContext("", None, monitored_keys)
        self._calls: list[RecordedCall] = []
        self._tensors: list[Tensor] = []
        self._skipped_metric_paths: set[str] = set()
        self._pending_metric_logs: dict[tuple[str, str], Callable[[StackedJob], None]] = {}

    def install_proxies(self, step_module: pl.LightningModule) -> None:
        """Replace the metrics, appendable lists, ``log`` and ``log_dict`` of ``step_module`` with recording proxies."""
        replaced_paths: list[str] = []
        layers = dict(step_module.named_modules(remove_duplicate=False))
        for path, layer in layers.items():
            if isinstance(layer, Metric):  # The step may have another reference to it, for example in a list.
                vars(layer).update(update=_raise_declined, compute=_raise_declined)
            is_nested = any(path.startswith(f"{outer_path}.") for outer_path in replaced_paths)
            if (
                isinstance(layer, Metric | MetricCollection)
                and not is_nested
                and not get_named_tensors(layer)
            ):
                parent, _, name = path.rpartition(".")
                replaced_paths.append(path)
                layers[parent].register_module(name, _MetricProxy(path, self._record_metric_call))
        for name in find_output_lists(step_module):
            vars(step_module)[name] = _ListProxy(partial(self._record_list_append, name))
        vars(step_module).update(log=self._record_log, log_dict=self._record_log_dict)

    def start_recording(self, step_name: str, batch: object) -> None:
        """Discard the recorded calls, and start recording ``step_name`` on ``batch``."""
        self._log_context, self._calls = LogContext(step_name, batch, self.monitored_keys), []

    def collect_tensors(self) -> list[Tensor]:
        """Return the tensor arguments of the recorded calls. They can leave ``vmap`` only as its outputs."""
        self._tensors = []
        _map_values([call.arguments for call in self._calls], lambda tensor, _: self._tensors.append(tensor))
        return self._tensors

    def replay_calls(self, jobs: Sequence[StackedJob], outputs: Sequence[Tensor]) -> None:
        """Replay the recorded calls for each of ``jobs``.

        ``outputs`` are the tensors of :meth:`collect_tensors` as ``vmap`` returned them, with one row for each job.
        """
        rows = {
            id(batched): stacked.unbind() for batched, stacked in zip(self._tensors, outputs, strict=True)
        }

        def select_row(row: int, batched: Tensor, is_number: bool) -> object:
            """Return the value of ``batched`` for the job at ``row``."""
            return rows[id(batched)][row].item() if is_number else rows[id(batched)][row]

        for replay, arguments in self._calls:
            for row, job in enumerate(jobs):
                replay(job, *_map_values(arguments, partial(select_row, row)))

    def flush_metrics(self, jobs: Sequence[StackedJob]) -> None:
        """Mark the skipped metrics of ``jobs`` as stale and log the pending metrics. Call it before any is read."""
        if not self._skipped_metric_paths and not self._pending_metric_logs:
            return
        for job in {job.replica: job for job in jobs}.values():
            for path in self._skipped_metric_paths:
                mark_metrics_stale(job.module.get_submodule(path), path)
            for log in self._pending_metric_logs.values():
                log(job)
        self._skipped_metric_paths, self._pending_metric_logs = set(), {}

    def _record_call(self, replay: Callable[..., object], *arguments: object) -> None:
        """Record a call of ``replay``, with detached copies of the tensors in ``arguments``."""
        copies = _map_values(
            arguments,
            lambda tensor, is_number: PerJobNumber(tensor) if is_number else tensor.detach().clone(),
        )
        self._calls.append(RecordedCall(replay, copies))

    def _record_metric_call(
        self, path: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Record a call of ``method`` on the metric at ``path``, or mark the metric as skipped if not required."""

        def replay(job: StackedJob, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            """Call ``method`` on the metric at ``path`` in the module of ``job``."""
            getattr(job.module.get_submodule(path), method)(*args, **kwargs)

        if path in self._features.metrics:
            self._record_call(replay, args, kwargs)
        else:
            self._skipped_metric_paths.add(path)

    def _record_list_append(self, name: str, item: object) -> None:
        """Record that ``item`` was appended to the list attribute ``name``. This requires ``per_job_modules``."""
        if not self._features.per_job_modules:
            raise MissingFeatureError(RequiredFeatures(per_job_modules=True))
        self._record_call(lambda job, job_item: getattr(job.module, name).append(job_item), item)

    def _record_log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Record a call of ``LightningModule.log``, if ``value`` is a metric or ``name`` is monitored."""
        context = self._log_context
        if type(value) is _MetricProxy:
            self._defer_metric_log(
                name, value, lambda module, metric: module.log(name, metric, *args, **kwargs)
            )
        elif context.is_monitored(name):
            entry = context.create_entry(name, value, *args, **kwargs)
            if type(value) is PerJobNumber:
                value = value.tensor.to(torch.get_default_dtype())
            if not is_missing(value):
                self._record_call(
                    lambda job, job_value: job.logs.add_value(entry, job_value), to_logged_value(value)
                )
            elif context.hook == "validation_step":
                value.raise_fallback()
            else:  # The stack is declined only if the value is read.
                self._record_call(lambda job: job.logs.add_value(entry, value))

    def _record_log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        """Record each entry of a ``log_dict`` call, or defer the call until ``flush_metrics`` for a metric proxy.

        A ``MissingValue`` is ignored, but declines the stack if its keys may be monitored.
        """
        if type(dictionary) is _MetricProxy:
            self._defer_metric_log(
                "", dictionary, lambda module, metric: module.log_dict(metric, *args, **kwargs)
            )
        elif not is_missing(dictionary):
            for name, value in dictionary.items():
                self._record_log(name, value, *args, **kwargs)
        elif self.monitored_keys is None or (
            self.monitored_keys and self._log_context.hook == "validation_step"
        ):
            dictionary.raise_fallback()

    def _defer_metric_log(
        self, name: str, proxy: "_MetricProxy", log_metric: Callable[[Any, Any], None]
    ) -> None:
        """Defer ``log_metric(module, metric)`` until :meth:`flush_metrics`, which calls it once for each replica."""
        # A dummy batch: its size does not affect a metric, but its presence selects the defaults of ``log``.
        context = LogContext(self._log_context.hook, torch.empty(1), self.monitored_keys)

        def log_for_job(job: StackedJob) -> None:
            """Call ``log_metric`` on the module and metric of ``job``, with ``log`` redirected to the job's logs."""
            with override_attributes(job.module, log=partial(job.logs.log, context)):
                log_metric(job.module, job.module.get_submodule(proxy.path))

        self._pending_metric_logs[context.hook, name or proxy.path] = log_for_job


def _map_values(value: Any, function: Callable[[Tensor, bool], object]) -> Any:
    """Copy ``value`` with ``function(tensor, is_number)`` in place of each tensor and each ``PerJobNumber``.

    Decline the stack unless the rest of ``value`` consists of lists, tuples, dicts and constants.
    """
    if type(value) is PerJobNumber:
        return function(value.tensor, True)
    if type(value) in (list, tuple):
        return type(value)([_map_values(part, function) for part in value])
    if type(value) is dict:
        return {key: _map_values(part, function) for key, part in value.items()}
    if is_missing(value):
        value.raise_fallback()
    if isinstance(value, Tensor):
        return function(value, False)
    if not is_setting(value):
        raise FallbackError(FallbackReason.SIDE_EFFECT, f"stores a {type(value).__name__}")
    return value


def _raise_declined(*_: object, **__: object) -> NoReturn:
    """Decline the stack, because its step reads a metric's state, or calls it through a reference that has no proxy."""
    raise FallbackError(FallbackReason.METRIC_READ)


class _MetricProxy(nn.Module):
    """A proxy for the metric at ``path``, which passes its calls to ``record`` and computes no values."""

    def __init__(
        self, path: str, record: Callable[[str, str, tuple[Any, ...], dict[str, Any]], None]
    ) -> None:
        super().__init__()
        self.path, self._record = path, lambda *call: record(path, *call)

    def update(self, *args: object, **kwargs: object) -> MissingValue:
        """Record an ``update`` call, and return a ``MissingValue`` instead of the batch's metric value."""
        self._record("update", args, kwargs)
        return MissingValue()

    forward = update

    def __getattr__(self, name: str) -> Any:
        """Decline the stack if user code reads the metric's state."""
        return _raise_declined() if StepContext.in_user_code else super().__getattr__(name)

    def compute(self) -> MissingValue:
        """Return a ``MissingValue``, because the proxy has no metric state."""
        return MissingValue()

    def reset(self) -> None:
        """Record a ``reset`` call, to replay on each job's metric."""
        self._record("reset", (), {})


class _ListProxy(MissingValue):
    """A write-only list, which passes each appended item to ``record``. Reading it declines the stack."""

    def __init__(self, record: Callable[[object], None]) -> None:
        super().__init__(FallbackReason.PER_JOB_STATE, "a list that its steps may append to")
        vars(self)["append"] = record

    def extend(self, items: Iterable[object]) -> None:
        """Record an append of each of ``items``."""
        for item in items:
            self.append(item)

    __getitem__ = MissingValue.raise_fallback


RECORDER_TYPES = (_MetricProxy, SideEffectRecorder)
