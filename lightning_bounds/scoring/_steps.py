"""Calling a module's step outside the Trainer, and reading what it logs."""

import math
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._metric_names import infer_mode
from lightning_bounds._signatures import count_step_arguments, get_parameters
from lightning_bounds.data._batches import Batch

#: A module, a scikit-learn estimator or any callable.
type Model = Any

_MISSING = object()
_PLAIN_KEY = re.compile(
    r"((val|valid|validation|eval|test)[\W_])?[a-z]+([\W_](val|valid|validation|eval|test))?", re.IGNORECASE
)


class LoggedValues(dict[str, Any]):
    """The values that one run of a step logs or returns, by key. A returned tensor has the key ``loss``."""

    def log(self, name: str, value: object, *args: object, **kwargs: object) -> None:
        """Record a call of ``LightningModule.log``."""
        self[name] = value

    def log_dict(self, dictionary: Mapping[str, object], *args: object, **kwargs: object) -> None:
        """Record a call of ``LightningModule.log_dict``."""
        self.update(dictionary.items())

    def add_returned(self, outputs: object) -> None:
        """Record the scalars that the step returned, unless it logged their keys."""
        for key, value in (outputs if isinstance(outputs, Mapping) else {"loss": outputs}).items():
            if isinstance(key, str) and _is_scalar(value):
                self.setdefault(key, value)

    def list_numbers(self) -> list[str]:
        """Return the keys of the numbers, as opposed to those of metric objects."""
        return [key for key, value in self.items() if _is_scalar(value)]

    def find_loss_key(self) -> str | None:
        """Return the key of the only value that is named plainly a loss or else an error, such as ``val/mae``, or None.

        A key with further words, such as ``val_loss_class0``, may describe a part of the data or of the loss.
        """
        keys = [key for key in self if _PLAIN_KEY.fullmatch(key) and infer_mode(key) == "min"]
        keys = [key for key in keys if "loss" in key.lower()] or keys
        values = {self.get_number(key) if _is_scalar(self[key]) else key for key in keys}
        return keys[0] if len(values) == 1 else None

    def get_number(self, key: str) -> float:
        """Return the value of ``key``, computing it if it is a metric object."""
        value: Any = self.get(key)
        value = value.compute() if isinstance(value, Metric) else value
        if not _is_scalar(value):
            raise LightningBoundsError(
                f"score={key!r} must be one number on every batch, but got {reprlib.repr(value)}. "
                "Log a number that is a mean over the samples, and pass its key."
            )
        return float(value.item() if isinstance(value, Tensor | np.ndarray) else value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1)


def bind_step(
    model: Model, name: str, dataloader_idx: int = 0, batch_idx: int = 0
) -> Callable[..., LoggedValues]:
    """Return a function ``(batch, values=None) -> values`` that calls the step ``name`` as Lightning does.

    What the step logs or returns does not reach the Trainer. It is added to ``values``, by default a new object.
    """
    step = getattr(model, name)
    takes_iterator, argument_count = (
        "dataloader_iter" in get_parameters(step),
        count_step_arguments(step, dataloader_idx),
    )

    def run_step(batch: Batch, values: LoggedValues | None = None) -> LoggedValues:
        values = LoggedValues() if values is None else values
        if takes_iterator:
            batch = iter([(batch, batch_idx, dataloader_idx)])
        with override_attributes(model, log=values.log, log_dict=values.log_dict):
            values.add_returned(step(*(batch, batch_idx, dataloader_idx)[:argument_count]))
        return values

    return run_step


def call_with_keywords(module: nn.Module, batch: Mapping[str, Batch], excluded_key: str = "") -> Batch:
    """Call ``module`` with the entries of ``batch`` that its ``forward`` names, except for ``excluded_key``.

    This is the calling convention of Hugging Face models.
    """
    parameters = get_parameters(module.forward)
    return module(**{name: batch[name] for name in parameters if name in batch and name != excluded_key})


def takes_keywords(module: object, batch: Batch) -> bool:
    """Return whether the first parameter of ``module.forward`` is a key of ``batch``."""
    if not isinstance(module, nn.Module) or not isinstance(batch, Mapping):
        return False
    return next(iter(get_parameters(module.forward)), None) in batch


def disable_module_logging(module: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which ``module.log`` and ``module.log_dict`` do nothing."""
    return override_attributes(module, log=_do_nothing, log_dict=_do_nothing)


def wrap_forward(layer: nn.Module, wrapper: Callable[..., Batch]) -> AbstractContextManager[None]:
    """Return a context in which ``layer.forward(...)`` calls ``wrapper(forward, ...)``.

    A hook would miss direct calls of ``self.forward(x)``, and would disable the layer's fused fast path.
    """
    return override_attributes(layer, forward=wraps(layer.forward)(partial(wrapper, layer.forward)))


@contextmanager
def override_attributes(owner: object, /, **attributes: object) -> Iterator[None]:
    """Set the instance ``attributes`` of ``owner`` for a block, bypassing ``__setattr__``, and then restore them."""
    original_values = {name: vars(owner).get(name, _MISSING) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(original_values)
        for name, value in original_values.items():
            if value is _MISSING:
                del vars(owner)[name]


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass
