"""Placeholders for the values that a vectorized step cannot have. Any use that could affect training declines it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor

from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.executors.vectorized._fallback import (
    FallbackError,
    FallbackReason,
    reraise_recorded_errors,
)

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "eq", "ne", "ge", "gt")
_CONVERSIONS = ("bool", "float", "int", "index", "round", "format", "str", "hash", "len", "iter", "contains")


class StepContext:
    """The code that a stack is running. A process runs one search at a time."""

    #: Whether user code is running. Only user code is prevented from inspecting a placeholder.
    in_user_code = False
    #: In a vectorized step, a batched tensor with the index of each job's replica.
    replica_index: Tensor | None = None


@contextmanager
def guard_user_code(replica_index: Tensor | None = None) -> Iterator[None]:
    """Mark the block as user code, and re-raise the errors that it suppresses. A step passes its ``replica_index``."""
    StepContext.in_user_code, StepContext.replica_index = True, replica_index
    try:
        with reraise_recorded_errors():
            yield
    finally:
        StepContext.in_user_code, StepContext.replica_index = False, None


def get_batched_replica_index() -> Tensor:
    """Return ``StepContext.replica_index``. Call this only inside a vectorized step."""
    assert StepContext.replica_index is not None
    return StepContext.replica_index


def count_step_jobs() -> int:
    """Return the number of jobs in the vectorized step, or 0 inside a nested function transform."""
    replica_index = get_batched_replica_index()
    return len(compat.unwrap_batched(replica_index)) if compat.is_innermost_transform(replica_index) else 0


class MissingValue:
    """A value that was not computed, such as a skipped metric. Using it declines the stack for ``reason``.

    It can be logged, as can its attributes, items and arithmetic results, which are missing too.
    """

    def __init__(self, reason: FallbackReason = FallbackReason.METRIC_READ, detail: str = "") -> None:
        vars(self).update(_reason=reason, _detail=detail)

    def raise_fallback(self, /, *_: object, **__: object) -> NoReturn:
        """Decline the stack, because the value is needed."""
        raise FallbackError(self._reason, self._detail)

    def _derive_value(self, *_: object) -> "MissingValue":
        """Return the result of an operation on this value."""
        return MissingValue(self._reason, self._detail)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The placeholder's class. Reading it from user code, as ``isinstance`` does, declines the stack."""
        return self.raise_fallback() if StepContext.in_user_code else type(self)

    def __repr__(self) -> str:
        return self.raise_fallback() if StepContext.in_user_code else type(self).__name__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not StepContext.in_user_code:  # ``copy`` probes for private names.
            raise AttributeError(name)
        if name.startswith("_"):
            self.raise_fallback()
        return self._derive_value()

    def __call__(self, *_: object, **__: object) -> "MissingValue":
        """Return a missing result for a method of a metric's value. Any other call may have side effects."""
        return self if self._reason is FallbackReason.METRIC_READ else self.raise_fallback()

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        """Decline the stack, because a torch function needs a missing value."""
        value: MissingValue = next(filter(is_missing, [*args, *(kwargs or {}).values()]), MissingValue())
        value.raise_fallback()


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_COMPARISONS, "neg", "abs", "getitem"):
    setattr(MissingValue, f"__{_name}__", MissingValue._derive_value)
for _name in (*_CONVERSIONS, *(f"i{name}" for name in _ARITHMETIC), "setitem", "delitem", "setattr"):
    setattr(MissingValue, f"__{_name}__", MissingValue.raise_fallback)


def is_missing(value: object) -> bool:
    """Return whether ``value`` is a ``MissingValue``, without reading its ``__class__`` as ``isinstance`` can."""
    return issubclass(type(value), MissingValue)


class PerJobNumber(MissingValue):
    """The result of ``item()`` on the batched ``tensor``. It can be logged, printed or appended to a list."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(FallbackReason.PER_JOB_STATE, "the result of item()")
        vars(self)["tensor"] = tensor.detach().reshape(()).clone()

    def __format__(self, format_spec: str) -> str:
        return "(one value for each job)"


class PerReplicaFloat(MissingValue):
    """A setting with one of ``values`` for each replica. A step can use it only as a dropout rate."""

    def __init__(self, values: list[float]) -> None:
        super().__init__(FallbackReason.SETTING_DIFFERS)
        vars(self)["values"] = values

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """``float`` in user code, where torch checks the type of a dropout rate."""
        return float if StepContext.in_user_code else PerReplicaFloat
