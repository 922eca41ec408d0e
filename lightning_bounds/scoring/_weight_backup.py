"""Reverting the in-place writes that a dry run of a step makes to a model's weights, such as for a moving average."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.scoring._function_mode import ExactFunctionMode

_IN_PLACE_OPERATIONS = {
    "__set__",
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__ipow__",
    "__iand__",
    "__ior__",
}


class WeightBackup(ExactFunctionMode):
    """A copy-on-write backup of the tensors ``weights``. It is truthy once one has been saved.

    Activate it as a mode, or call :meth:`save_before_write` from another mode.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights, self._indexed_count = weights, 0
        self._weights_by_storage: dict[object, list[Tensor]] = {}
        self._restore_callbacks: dict[int, Callable[[], None]] = {}

    def __bool__(self) -> bool:
        return bool(self._restore_callbacks)

    def call_function(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.save_before_write(getattr(function, "__name__", ""), args, kwargs)
        return function(*args, **kwargs)

    def save_before_write(self, name: str, args: Sequence[object], kwargs: dict[str, Any]) -> None:
        """Save each weight that the operation ``name`` is about to change in place, unless it is already saved."""
        for tensor in list_written_tensors(name, args, kwargs):
            if (storage := get_storage(tensor)) is not None:
                self._save_weights(storage)

    def save_tensor_subclasses(self) -> None:
        """Save now each weight, such as a sharded one, whose writes cannot be recognized by its storage."""
        self._save_weights(None)

    def restore_weights(self) -> None:
        for restore_weight in self._restore_callbacks.values():
            restore_weight()

    def _save_weights(self, storage: object) -> None:
        # A replica adds to its list of shared tensors while the user's code runs.
        for weight in islice(self._weights, self._indexed_count, None):
            self._weights_by_storage.setdefault(get_storage(weight), []).append(weight)
            self._indexed_count += 1
        for weight in self._weights_by_storage.get(storage, ()):
            if id(weight) not in self._restore_callbacks:
                self._restore_callbacks[id(weight)] = partial(
                    _restore_weight, weight, weight.data, weight.detach().clone(), weight.requires_grad
                )


def list_written_tensors(name: str, args: Sequence[object], kwargs: dict[str, Any]) -> Sequence[object]:
    """Return the arguments that the torch operation ``name`` changes in place."""
    is_in_place = (
        name in _IN_PLACE_OPERATIONS
        or (name.endswith("_") and not name.endswith("__"))
        or kwargs.get("inplace")
    )
    written = args[0] if is_in_place and args else kwargs.get("out")
    return () if written is None else written if isinstance(written, list | tuple) else [written]


def get_storage(tensor: object) -> object:
    """Return the storage that ``tensor`` shares with its views, or None unless it is a plain strided tensor."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided  # type: ignore[attr-defined]
    return tensor.untyped_storage() if is_plain else None  # type: ignore[attr-defined]


def _restore_weight(weight: Tensor, original_data: Tensor, saved_values: Tensor, requires_grad: bool) -> None:
    """Write ``saved_values`` to ``original_data``, and make that the data of ``weight`` again."""
    with torch.inference_mode():  # Allows in-place writes to both inference tensors and normal tensors.
        original_data.copy_(saved_values)
    weight.data = original_data
    if weight.requires_grad != requires_grad:
        weight.requires_grad_(requires_grad)
