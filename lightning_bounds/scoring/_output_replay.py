"""Recording the outputs of a network on a batch, so that the step can run on its samples without the network."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from torchmetrics import Metric

from lightning_bounds.data._arrays import Array, as_tensor
from lightning_bounds.data._batches import Batch, clone_batch, iter_arrays, take_samples
from lightning_bounds.scoring._calls import LossCallTracer
from lightning_bounds.scoring._steps import Model, wrap_forward


class OutputReplay:
    """The outputs of a module's outermost layers on one batch, which a replica of it can return for some rows."""

    def __init__(self) -> None:
        self._outputs: list[tuple[str, Batch]] = []
        self._pending_outputs: Iterator[tuple[str, Batch]] | None = None
        self._is_inside_layer = False

    @contextmanager
    def intercept_layers(self, module: nn.Module) -> Iterator[None]:
        """Record the outermost calls of the layers that have parameters, or replay them after :meth:`select_rows`."""
        with ExitStack() as stack:
            for name, layer in module.named_modules():
                if next(layer.parameters(), None) is not None and not isinstance(layer, Metric):
                    stack.enter_context(wrap_forward(layer, partial(self._call_layer, name)))
            yield

    def select_rows(self, sample_count: int, rows: Array | None) -> None:
        """Replay the outputs at ``rows`` of the ``sample_count`` recorded ones, or all of them, in the next step."""
        self._pending_outputs = (
            (name, clone_batch(outputs) if rows is None else take_samples(outputs, sample_count, rows))
            for name, outputs in self._outputs
        )

    def has_same_shapes(self, other: "OutputReplay") -> bool:
        """Return whether both recorded arrays other than scalars, and all of those have the same shapes."""
        first, second = (
            [array.shape for array in iter_arrays(replay._outputs) if array.ndim] for replay in (self, other)
        )
        return bool(first) and first == second

    def matches_rows(
        self, other: "OutputReplay", sample_count: int, rows: np.ndarray, tolerance: float
    ) -> bool:
        """Return whether ``other`` recorded the outputs at ``rows``, within ``tolerance`` of their largest value."""
        expected = list(iter_arrays(other._outputs))
        actual = list(
            iter_arrays([take_samples(outputs, sample_count, rows) for _, outputs in self._outputs])
        )
        if not expected or [array.shape for array in actual] != [array.shape for array in expected]:
            return False
        pairs = [
            [as_tensor(array).float().nan_to_num(0, 0, 0) for array in pair]
            for pair in zip(actual, expected, strict=True)
        ]
        return all(
            not first.numel() or (first - second).abs().max() <= 4 * tolerance * (second.abs().max() + 1e-7)
            for first, second in pairs
        )

    def _call_layer(self, name: str, forward: Callable[..., Batch], /, *args: Any, **kwargs: Any) -> Batch:
        if self._is_inside_layer:
            return forward(*args, **kwargs)
        if self._pending_outputs is not None:
            recorded_name, outputs = next(self._pending_outputs, (None, None))
            if recorded_name != name:
                raise LookupError("The step calls other layers on a sample than on its batch.")
            return outputs
        self._is_inside_layer = True
        try:
            outputs = forward(*args, **kwargs)
        finally:
            self._is_inside_layer = False
        self._outputs.append((name, clone_batch(outputs)))
        return outputs


class OutputTracer(LossCallTracer):
    """A tracer of the Trainer's step that records only the network's outputs, in ``replay``."""

    def __init__(self) -> None:
        super().__init__()
        self.replay = OutputReplay()

    def start(self, model: Model, batch: Batch) -> "OutputTracer":
        self._exit_stack.enter_context(self.replay.intercept_layers(model))
        return self
