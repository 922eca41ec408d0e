"""Derivatives of a step's results with respect to the network's outputs.

They show which targets count, however the step masks the others, and whether the outputs are predictions of the
targets at all.
"""

import inspect
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_bounds.data._batches import iter_arrays, map_tensors
from lightning_bounds.scoring._evaluation_calls import have_close_values
from lightning_bounds.scoring._external_effects import OPENING_CALLS, ExternalEffect, stop_at_external_effects
from lightning_bounds.scoring._function_mode import ExactFunctionMode
from lightning_bounds.scoring._steps import Model
from lightning_bounds.scoring._weight_backup import list_written_tensors

# Each scalar costs a backward pass through the loss. Of more, the first and the last are kept, where totals are.
_MAX_SCALARS = 128
_HOST_READS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__format__", "__repr__"}


class GradientProbe(ExactFunctionMode):
    """A mode that replaces the first result that equals ``outputs`` by ``substitute``, and collects scalars of it.

    Gradients flow from ``substitute`` whatever the step's grad mode, and through ``detach``. The network itself
    records no graph. The step is stopped before it opens a file, and before any value that depends on ``substitute``
    leaves torch, so that no false value reaches the user's files, figures or tables.

    Attributes:
        has_substituted: Whether the step computed ``outputs``.
        has_finished: Whether the step ran to its end.
    """

    def __init__(self, outputs: Tensor, substitute: Tensor) -> None:
        self._outputs, self._leaf = outputs, substitute.clone().requires_grad_()
        self._dependents = WeakIdKeyDictionary()
        self._scalars: list[Tensor] = []
        self.has_substituted = self.has_finished = False

    def compute_gradients(self, model: Model, run_step: Callable[[], object]) -> list[Tensor]:
        """Run the step, and return the gradient of each differentiable scalar that it computes from the outputs."""
        with (
            suppress(ExternalEffect, Exception),
            torch.no_grad(),
            self.activate(model),
            stop_at_external_effects(OPENING_CALLS),
        ):
            run_step()
            self.has_finished = True
        del self._scalars[_MAX_SCALARS // 2 : -_MAX_SCALARS // 2]
        gradients: list[Tensor] = []
        for scalar in self._scalars:
            with suppress(RuntimeError):  # The step changed an intermediate result in place.
                gradients += torch.autograd.grad(scalar, self._leaf, retain_graph=True)
        return gradients

    def call_function(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        written = list_written_tensors(name, args, kwargs)
        if any(isinstance(tensor, Tensor) and tensor.is_inference() for tensor in written):
            with torch.inference_mode():  # The tensor is the user's state from an earlier step.
                return function(*args, **kwargs)
        operands = iter_arrays([*args, *kwargs.values()])
        if any(isinstance(operand, Tensor) and operand in self._dependents for operand in operands):
            if name in _HOST_READS and not _is_called_by_metric():
                raise ExternalEffect
            result = self._call_with_gradients(name, function, args, kwargs)
        else:
            result = function(*args, **kwargs)
            if self.has_substituted or not self._equals_outputs(result):
                return result
            self.has_substituted = True
            result = self._call_with_gradients("to", Tensor.to, [self._leaf, result.dtype], {"copy": True})
        for tensor in iter_arrays([result, *written]):
            if isinstance(tensor, Tensor):
                self._dependents[tensor] = None
                if tensor.ndim == 0 and tensor.requires_grad and tensor is result:
                    self._scalars.append(tensor)
        return result

    @staticmethod
    def _call_with_gradients(
        name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Call ``function`` so that autograd records it, unless it converts a tensor to an array."""
        if name in ("numpy", "__array__"):
            return function(args[0].detach(), *args[1:], **kwargs)
        if name == "detach":
            return args[0]
        with torch.inference_mode(False), torch.enable_grad():
            args, kwargs = map_tensors(
                (args, kwargs), lambda tensor: tensor.clone() if tensor.is_inference() else tensor
            )
            return function(*args, **kwargs)

    def _equals_outputs(self, result: object) -> bool:
        return (
            isinstance(result, Tensor)
            and (result.shape, result.device) == (self._outputs.shape, self._outputs.device)
            and result.is_floating_point()
            and have_close_values(result, self._outputs)
        )


def _is_called_by_metric() -> bool:
    """Return whether torchmetrics, which reads its inputs only to validate them, is on the call stack."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__", "").startswith("torchmetrics.") for frame, _ in frames)
