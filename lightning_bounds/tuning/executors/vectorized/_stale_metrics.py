"""Guards on the metrics whose updates a stack has skipped. Reading one restarts the stack with its updates enabled."""

from functools import cache, partial
from typing import Any

from torch import nn
from torchmetrics import Metric

from lightning_bounds.tuning.executors.vectorized._fallback import MissingFeatureError, RequiredFeatures
from lightning_bounds.tuning.executors.vectorized._value_proxies import StepContext


def mark_metrics_stale(container: nn.Module, path: str) -> None:
    """Mark every metric in ``container``, the submodule at ``path``, as having missed updates."""
    for metric in container.modules():
        if isinstance(metric, Metric) and "is_stale" not in vars(type(metric)):
            # Replace the class and not the methods, since a copy of a metric rebinds its methods.
            metric.__class__ = _create_stale_metric_type(type(metric), path, frozenset(metric.metric_state))


@cache
def _create_stale_metric_type(metric_type: Any, path: str, state_names: frozenset[str]) -> type:
    """Return a subclass of ``metric_type`` for a metric that has missed updates.

    Calling ``compute``, or reading one of ``state_names`` from user code, raises ``MissingFeatureError`` for the metric
    at ``path``. ``reset`` restores the original class.
    """

    def compute(metric: Metric) -> object:
        """Raise ``MissingFeatureError`` if ``metric`` is still stale, and otherwise return its value."""
        if type(metric) is StaleMetric:
            raise MissingFeatureError(RequiredFeatures(metrics=frozenset([path])))
        return metric_type.compute(metric)

    class StaleMetric(metric_type):
        is_stale = True

        def __getattribute__(self: Any, name: str) -> Any:
            """Return the attribute, with ``compute`` and user code's reads of the state guarded against staleness."""
            if name == "compute":
                return partial(compute, self)
            return (
                compute(self)
                if name in state_names and StepContext.in_user_code
                else super().__getattribute__(name)
            )

        def forward(self: Any, *args: object, **kwargs: object) -> object:
            """Run the original class's ``forward`` and return the batch's value. The metric stays stale."""
            # The value for one batch does not depend on earlier updates.
            self.__class__ = metric_type
            try:
                return self.forward(*args, **kwargs)
            finally:
                self.__class__ = StaleMetric

        def reset(self: Any) -> None:
            """Restore the metric's original class, and reset its state."""
            self.__class__ = metric_type
            self.reset()

    return StaleMetric
