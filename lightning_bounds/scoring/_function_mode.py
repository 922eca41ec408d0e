"""A ``TorchFunctionMode`` that does not change the results of the code that runs under it."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_bounds.data._batches import Batch
from lightning_bounds.scoring._steps import Model, wrap_forward

FUSED_LAYER_TYPES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class ExactFunctionMode(TorchFunctionMode):
    """A base class that avoids the two ways in which a mode changes results.

    torch drops some arguments when it dispatches to a mode, such as the ``weight`` of ``F.l1_loss``, and its attention
    layers leave their fused path. Use :meth:`activate` instead of entering the mode directly.
    """

    _is_enabled = False

    @contextmanager
    def activate(self, model: Model) -> Iterator[None]:
        """Enter this mode for a block, except inside the fused layers of ``model``."""
        with ExitStack() as stack:
            for layer in model.modules() if isinstance(model, nn.Module) else ():
                if isinstance(layer, FUSED_LAYER_TYPES):
                    stack.enter_context(wrap_forward(layer, self._call_untraced))
            stack.callback(self.set_enabled, False)
            self.set_enabled(True)
            yield

    @abstractmethod
    def call_function(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Handle one call of ``function``, and return its result."""

    def may_suspend_in(self, layer: nn.Module) -> bool:
        """Return whether this mode need not see the call of ``layer`` that is about to start."""
        return False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if type(func) is FunctionType:
            code = func.__code__
            parameters = code.co_varnames[len(args) : code.co_argcount + code.co_kwonlyargcount]
            # A function written in Python calls handle_torch_function, which calls this method.
            if not kwargs.keys() >= set(parameters) and (frame := sys._getframe(2)).f_code is code:
                kwargs = {name: frame.f_locals[name] for name in parameters} | kwargs
        return self.call_function(func, args, kwargs)

    def _call_untraced(self, function: Callable[..., Batch], *args: Any, **kwargs: Any) -> Batch:
        was_enabled = self.set_enabled(False)
        try:
            return function(*args, **kwargs)
        finally:
            self.set_enabled(was_enabled)

    def set_enabled(self, enabled: bool) -> bool:
        """Enter or exit the ``TorchFunctionMode``, and return whether it was enabled before."""
        was_enabled, self._is_enabled = self._is_enabled, enabled
        if enabled and not was_enabled:
            self.__enter__()
        elif was_enabled and not enabled:
            self.__exit__(None, None, None)
        return was_enabled
