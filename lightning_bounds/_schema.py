"""The types and ranges that the values of a stored document must have."""

import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from lightning_bounds._storage import DocumentError, require_keys

# A loss at one end of its range may be rounded past that end, by up to the precision of bfloat16.
_END_TOLERANCE, _WIDTH_TOLERANCE = 2**-7, 1e-6


def reject_value(name: str, expectation: str, value: object) -> NoReturn:
    """Raise ``DocumentError`` because ``value``, at the path ``name``, does not meet ``expectation``."""
    value = value.item() if isinstance(value, np.generic) else value
    raise DocumentError(f"{name} must be {expectation}, but is {reprlib.repr(value)}.")


class Schema(ABC):
    """A constraint on one value of a stored document."""

    @abstractmethod
    def validate(self, value: Any, name: str = "") -> None:
        """Raise a DocumentError unless ``value`` conforms. ``name`` is its path in the document."""


@dataclass(frozen=True)
class Number(Schema):
    """A number from ``low`` to ``high``. With ``allows_missing``, None and NaN conform too."""

    low: float = -math.inf
    high: float = math.inf
    is_integer: bool = False
    allows_missing: bool = False
    allows_rounding: bool = False

    @classmethod
    def for_loss(cls, loss_range: Sequence[float] | None) -> "Number":
        """Return the schema of a loss in ``loss_range``, with a tolerance for rounding."""
        return cls() if loss_range is None else cls(loss_range[0], loss_range[1], allows_rounding=True)

    def validate(self, value: Any, name: str = "") -> None:
        """Raise ``DocumentError`` at the path ``name`` unless ``value`` is a number of the right type in the range.

        With ``allows_missing``, None and NaN pass too.
        """
        if self.allows_missing and (value is None or value != value):
            return
        is_number = isinstance(value, Integral if self.is_integer else Real) and not isinstance(value, bool)
        if not is_number or not self.contains(value):
            noun = "an integer" if self.is_integer else "a number"
            is_bounded = math.isfinite(self.low) or math.isfinite(self.high)
            reject_value(name, f"{noun} from {self.low:g} to {self.high:g}" if is_bounded else noun, value)

    def contains(self, values: Any) -> Any:
        """Return whether a number, or each element of an array, lies in the range."""
        low, high = self.low, self.high
        if self.allows_rounding:
            tolerance = _WIDTH_TOLERANCE * (high - low)
            low, high = (
                low - tolerance - _END_TOLERANCE * abs(low),
                high + tolerance + _END_TOLERANCE * abs(high),
            )
        return (low <= values) & (values <= high)


@dataclass(frozen=True)
class Text(Schema):
    """A string or, with ``allows_none``, None."""

    allows_none: bool = False

    def validate(self, value: Any, name: str = "") -> None:
        """Raise ``DocumentError`` at the path ``name`` unless ``value`` is a string, or None with ``allows_none``."""
        if not isinstance(value, str) and not (self.allows_none and value is None):
            reject_value(name, "a string", value)


@dataclass(frozen=True)
class Choice(Schema):
    """One of the values in ``options``."""

    options: Collection[object]

    def validate(self, value: Any, name: str = "") -> None:
        """Raise ``DocumentError`` at the path ``name`` unless ``value`` is one of ``options``."""
        if value not in list(self.options):
            reject_value(name, " or ".join(map(repr, self.options)), value)


@dataclass(frozen=True)
class ListOf(Schema):
    """A list or an array of exactly ``length`` elements that conform to ``item``. None disables either check."""

    item: Schema | None = None
    length: int | None = None

    def validate(self, value: Any, name: str = "") -> None:
        """Raise ``DocumentError`` at the path ``name`` unless ``value`` is a list of ``length`` valid items."""
        if not isinstance(value, list | tuple | np.ndarray):
            reject_value(name, "a list", value)
        if self.length is not None and len(value) != self.length:
            reject_value(f"The length of {name}", str(self.length), len(value))
        if self.item is not None:
            for index in self._select_indices_to_validate(value):
                self.item.validate(value[index], f"{name}[{index}]")

    def _select_indices_to_validate(self, values: Any) -> Sequence[int]:
        """Return the indices to validate individually. A numeric array is first filtered by a vectorized check."""
        item = self.item
        is_vector = isinstance(values, np.ndarray) and values.ndim == 1
        if (
            isinstance(item, Number)
            and is_vector
            and values.dtype.kind in ("iu" if item.is_integer else "iuf")
        ):
            is_valid = item.contains(values) | (np.isnan(values) & item.allows_missing)
            return np.flatnonzero(~is_valid).tolist()
        return range(len(values))


@dataclass(frozen=True)
class MappingOf(Schema):
    """A mapping with any keys, whose values conform to ``item``."""

    item: Schema

    def validate(self, value: Any, name: str = "") -> None:
        """Raise ``DocumentError`` at the path ``name`` unless ``value`` is a mapping whose values match ``item``."""
        keys = value if isinstance(value, Mapping) else ()
        Fields(dict.fromkeys(keys, self.item)).validate(value, name)


@dataclass(frozen=True)
class Fields(Schema):
    """A mapping that has at least the keys of ``schemas``. Their values are validated in that order."""

    schemas: Mapping[str, Schema]

    def validate(self, value: Any, name: str = "") -> None:
        """Raise ``DocumentError`` at the path ``name`` unless ``value`` is a mapping that matches ``schemas``."""
        if not isinstance(value, Mapping):
            reject_value(name, "a mapping", value)
        for key, item in require_keys(value, self.schemas).items():
            self.schemas[key].validate(item, f"{name}[{key!r}]" if name else key)


class Probability(Schema):
    """A failure probability, which excludes 0 and 1."""

    def validate(self, value: Any, name: str = "") -> None:
        """Raise ``DocumentError`` at the path ``name`` unless ``value`` is a number strictly between 0 and 1."""
        if not isinstance(value, Real) or not 0 < float(value) < 1:
            reject_value(name, "a number strictly between 0 and 1", value)


class LossRange(Schema):
    """None, or a finite ``[low, high]``."""

    def validate(self, value: Any, name: str = "") -> None:
        """Raise ``DocumentError`` at the path ``name`` unless ``value`` is None or two finite, increasing numbers."""
        if value is not None:
            ListOf(Number(), 2).validate(value, name)
            if not 0 < value[1] - value[0] < math.inf:
                reject_value(name, "a finite [low, high] with low < high", value)


BOOLEAN = Choice((True, False))
COUNT = Number(0, is_integer=True)
OPTIONAL_COUNT = Number(0, is_integer=True, allows_missing=True)
OPTIONAL_NUMBER = Number(allows_missing=True)
