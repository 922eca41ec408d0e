"""Suspension of a function mode inside the layers that make no call of interest to it."""

import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import torch
from torch import nn
from torch.overrides import _get_current_function_mode

from lightning_bounds._traversal import traverse
from lightning_bounds.scoring._function_mode import FUSED_LAYER_TYPES, ExactFunctionMode


class _ThreadState(threading.local):
    """The modes that this thread has suspended, each with the layer that is running, innermost last."""

    def __init__(self) -> None:
        self.suspensions: list[tuple[nn.Module, ExactFunctionMode]] = []


_thread_state = _ThreadState()


def iter_running_layers(frame: FrameType | None) -> Iterator[nn.Module]:
    """Yield each module that has a method running in ``frame`` or in one of its callers."""
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if issubclass(type(owner), nn.Module):
                yield owner  # type: ignore[misc]
        frame = frame.f_back


def find_untraced_layers(model: nn.Module, calling_layer_ids: Collection[int]) -> list[nn.Module]:
    """Return the outermost composite layers of ``model`` whose ids are not in ``calling_layer_ids``."""

    def is_traced(layer: nn.Module) -> bool:
        return (
            layer is model
            or id(layer) in calling_layer_ids
            or isinstance(layer, nn.ModuleList | nn.ModuleDict)
        )

    def accepts_hooks(layer: nn.Module) -> bool:
        # A hook inside a fused layer would disable its fast path.
        return not isinstance(layer, (*FUSED_LAYER_TYPES, torch.jit.ScriptModule))

    return [
        layer
        for layer in traverse(
            [model], lambda layer: layer.children() if is_traced(layer) and accepts_hooks(layer) else ()
        )
        # For a single operator, the hooks would cost more than tracing.
        if not is_traced(layer) and accepts_hooks(layer) and any(True for _ in layer.children())
    ]


@contextmanager
def suspend_mode_in_layers(mode: ExactFunctionMode, layers: Collection[nn.Module]) -> Iterator[None]:
    """For a block, exit ``mode`` during each call of ``layers`` that its ``may_suspend_in`` allows.

    The hooks are plain functions without state, so a step may still copy or pickle a layer.
    """
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(_suspend_mode))
            stack.enter_context(layer.register_forward_hook(_resume_mode, prepend=True, always_call=True))
        try:
            yield
        finally:  # torch skips the second hook after a KeyboardInterrupt.
            _thread_state.suspensions = [entry for entry in _thread_state.suspensions if entry[1] is not mode]


def _suspend_mode(layer: nn.Module, args: object) -> None:
    # Only the innermost mode can be exited. Each tracer has registered a hook, so nested tracers exit in turn.
    mode = None if torch.compiler.is_compiling() else _get_current_function_mode()
    if isinstance(mode, ExactFunctionMode) and mode.may_suspend_in(layer):
        mode.set_enabled(False)
        _thread_state.suspensions.append((layer, mode))


def _resume_mode(layer: nn.Module, args: object, outputs: object) -> None:
    suspensions = [] if torch.compiler.is_compiling() else _thread_state.suspensions
    if suspensions and suspensions[-1][0] is layer:
        suspensions.pop()[1].set_enabled(True)
