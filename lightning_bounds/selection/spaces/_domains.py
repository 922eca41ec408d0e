"""The domain of one parameter: a list of choices, a numeric range, or a distribution with a quantile function.

A domain identifies each of its values by a *coordinate*, which is a plain number: the index of a choice, or else the
value itself. Optuna is not imported, so that random search works without it.
"""

import math
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds.reporting._candidate_format import convert_numpy_scalars, format_candidate
from lightning_bounds.selection.spaces._candidates import Candidates

if TYPE_CHECKING:
    from optuna import Trial

#: A value is at the edge of a range if it is within this fraction of the range from one end.
_EDGE_FRACTION = 0.05
#: Quantiles keep this distance from 0 and 1, where an unbounded distribution is infinite.
_QUANTILE_MARGIN = 1e-9
_SHAPE_QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])

ValueComparator = Callable[[Any, Any], bool]


class Domain(ABC):
    """The values that one parameter can take."""

    @property
    def size(self) -> float:
        """The number of coordinates, which is `inf` if they cannot be listed."""
        return math.inf

    def list_coordinates(self) -> Iterable[float]:
        """Return all coordinates in ascending order, if `size` is finite."""
        raise NotImplementedError

    def get_value(self, coordinate: float) -> Any:
        """Return the value at `coordinate`."""
        return coordinate

    def to_trial_value(self, coordinate: float) -> Any:
        """Return the value of the Optuna parameter for which `suggest_coordinate` returns `coordinate`."""
        return self.get_value(coordinate)

    @abstractmethod
    def find_coordinate(self, value: Any, is_same: ValueComparator) -> float | None:
        """Return the coordinate of `value`, or None if the domain lacks it. `is_same` compares listed values."""

    @abstractmethod
    def sample_coordinate(self, rng: random.Random) -> float:
        """Return a random coordinate, drawn with `rng`."""

    @abstractmethod
    def suggest_coordinate(self, trial: "Trial", name: str) -> float:
        """Return the coordinate that `trial` suggests for its parameter `name`."""

    @abstractmethod
    def find_edge(self, value: Any) -> str | None:
        """Return `"lower"` or `"upper"` if `value` is at that end of the domain, and otherwise None."""


class Choices(Domain):
    """A list of `values`, which a sampler treats as unordered."""

    def __init__(self, values: Sequence[Any]) -> None:
        space = Candidates(convert_numpy_scalars(values))
        self.values = list(space)
        are_scalars = all(value is None or isinstance(value, int | float | str) for value in self.values)
        # Optuna accepts only scalars and finds them by equality, under which 1, 1.0 and True are the same.
        are_distinct = are_scalars and len(set(self.values)) == len(self.values)
        self._trial_values = self.values if are_distinct else list(map(space.key, self.values))

    def __repr__(self) -> str:
        return format_candidate(self.values)

    @property
    def size(self) -> int:
        return len(self.values)

    def list_coordinates(self) -> Iterable[float]:
        return range(len(self.values))

    def get_value(self, coordinate: float) -> Any:
        return self.values[int(coordinate)]

    def to_trial_value(self, coordinate: float) -> Any:
        return self._trial_values[int(coordinate)]

    def find_coordinate(self, value: Any, is_same: ValueComparator) -> float | None:
        return next((index for index, choice in enumerate(self.values) if is_same(choice, value)), None)

    def sample_coordinate(self, rng: random.Random) -> float:
        return rng.randrange(len(self.values))

    def suggest_coordinate(self, trial: "Trial", name: str) -> float:
        return self._trial_values.index(trial.suggest_categorical(name, self._trial_values))

    def find_edge(self, value: Any) -> str | None:
        """Return the end at which `value` lies, if there are at least three values and all are numbers."""
        if len(self.values) < 3 or not all(map(is_number, self.values)):
            return None
        return {min(self.values): "lower", max(self.values): "upper"}.get(value)


@dataclass(frozen=True)
class Range(Domain):
    """The numbers from `low` to `high` inclusive, uniform on a linear or a logarithmic scale.

    With a `step`, only its multiples above `low` are included. The values are integers if `step` is an `int`.
    """

    low: float
    high: float
    is_log: bool = False
    step: float | None = None

    def __repr__(self) -> str:
        step = "" if self.step is None else f", step={self.step!r}"
        return f"{'loguniform' if self.is_log else 'uniform'}({self.low!r} to {self.high!r}{step})"

    @property
    def size(self) -> float:
        if self.step is None:
            return 1 if self.low == self.high else math.inf
        return round((self.high - self.low) / self.step) + 1

    def list_coordinates(self) -> Iterable[float]:
        return (self._round_value(self.low + index * (self.step or 0)) for index in range(int(self.size)))

    def get_value(self, coordinate: float) -> float:
        return int(coordinate) if isinstance(self.step, int) else coordinate

    def find_coordinate(self, value: Any, is_same: ValueComparator) -> float | None:
        if not is_number(value) or not math.isfinite(value) or self._round_value(value) != value:
            return None
        return int(value) if isinstance(self.step, int) else float(value)

    def sample_coordinate(self, rng: random.Random) -> float:
        half_step = (self.step or 0) / 2
        low, high = self.low - half_step, self.high + half_step
        fraction = rng.random()
        return self._round_value(
            low * (high / low) ** fraction if self.is_log else low + (high - low) * fraction
        )

    def suggest_coordinate(self, trial: "Trial", name: str) -> float:
        if isinstance(self.step, int):
            return trial.suggest_int(name, int(self.low), int(self.high), step=self.step, log=self.is_log)
        return self._round_value(
            trial.suggest_float(name, self.low, self.high, step=self.step, log=self.is_log)
        )

    def find_edge(self, value: Any) -> str | None:
        if self.size < 3:
            return None
        low, high, value = (math.log(x) if self.is_log else x for x in (self.low, self.high, value))
        return _find_edge((value - low) / (high - low))

    def _round_value(self, value: float) -> float:
        """Return the value of the range that is nearest to `value`, without the rounding error of its steps."""
        if self.step is not None:
            value = self.low + round((value - self.low) / self.step) * self.step
            value = value if isinstance(self.step, int) else float(f"{value:.15g}")
        return min(max(value, self.low), self.high)


class Quantiles(Domain):
    """Any scipy `distribution` of one variable. A sampler proposes its quantiles, from 0 to 1."""

    def __init__(self, distribution: Any) -> None:
        self._distribution = distribution
        self._is_discrete = hasattr(distribution, "pmf") and distribution.pmf(self.compute_value(0.5)) > 0

    def __repr__(self) -> str:
        """Return the distribution's name and some quantiles, which identify it in every process."""
        name = getattr(
            getattr(self._distribution, "dist", self._distribution), "name", type(self._distribution).__name__
        )
        values = ", ".join(f"{self.compute_value(quantile):.10g}" for quantile in (0.1, 0.5, 0.9))
        return f"{name}(10%, 50% and 90% at {values})"

    def compute_value(self, quantile: float) -> float:
        """Return the value at `quantile`."""
        compute = getattr(self._distribution, "ppf", None) or self._distribution.icdf
        return float(compute(min(max(quantile, _QUANTILE_MARGIN), 1 - _QUANTILE_MARGIN)))

    def get_value(self, coordinate: float) -> Any:
        return int(coordinate) if self._is_discrete and coordinate.is_integer() else coordinate

    def to_trial_value(self, coordinate: float) -> float:
        mass = self._distribution.pmf(coordinate) if self._is_discrete else 0
        return float(self._distribution.cdf(coordinate) - mass / 2)

    def find_coordinate(self, value: Any, is_same: ValueComparator) -> float | None:
        if not is_number(value) or not _QUANTILE_MARGIN < self.to_trial_value(value) < 1 - _QUANTILE_MARGIN:
            return None
        return None if self._is_discrete and not self._distribution.pmf(value) else float(value)

    def sample_coordinate(self, rng: random.Random) -> float:
        return self.compute_value(rng.random())

    def suggest_coordinate(self, trial: "Trial", name: str) -> float:
        return self.compute_value(trial.suggest_float(name, 0, 1))

    def find_edge(self, value: Any) -> str | None:
        return _find_edge(self.to_trial_value(value))


def create_domain(name: str, definition: Any) -> Domain:
    """Return the domain of the parameter `name`, whose `definition` is a list or a scipy or Optuna distribution."""
    if isinstance(definition, Domain):
        return definition
    distributions = sys.modules.get("optuna.distributions")
    if distributions and isinstance(definition, distributions.CategoricalDistribution):
        definition = list(definition.choices)
    elif distributions and isinstance(definition, distributions.BaseDistribution):
        step = definition.step
        if isinstance(definition, distributions.FloatDistribution):
            step = step and float(step)
        return Range(definition.low, definition.high, definition.log, step)
    elif hasattr(definition, "ppf") or hasattr(definition, "icdf"):
        return _convert_scipy_distribution(name, definition)
    if is_float_pair(definition):
        raise LightningBoundsError(
            f"{name}={definition!r} could be a range or two choices. For a range, pass a distribution such as "
            f"{suggest_distribution(*definition)}. For two choices, pass the list {list(definition)!r}."
        )
    try:
        return Choices(definition)
    except ValueError as error:
        raise ArgumentTypeError(
            f"The parameter {name!r} must be a list, or a distribution of scipy or Optuna. {error}"
        ) from None


def is_number(value: object) -> bool:
    """Return whether `value` is a real number other than a bool."""
    return isinstance(value, Real) and not isinstance(value, bool)


def is_float_pair(values: Any) -> bool:
    """Return whether `values` is a tuple of two ascending numbers with a float, which other tools read as a range."""
    if not (isinstance(values, tuple) and len(values) == 2 and all(map(is_number, values))):
        return False
    return values[0] < values[1] and any(isinstance(value, float) for value in values)


def suggest_distribution(low: float, high: float) -> str:
    """Return the source text of a scipy distribution from `low` to `high`, for a message."""
    if 0 < low <= high / 10:
        return f"scipy.stats.loguniform({low:g}, {high:g})"
    return f"scipy.stats.uniform(loc={low:g}, scale={high - low:g})"


def _convert_scipy_distribution(name: str, distribution: Any) -> Domain:
    """Return a `Range` if `distribution` is uniform on a linear or logarithmic scale, and otherwise `Quantiles`."""
    try:
        domain = Quantiles(distribution)
        values = np.array([domain.compute_value(quantile) for quantile in _SHAPE_QUANTILES])
        low, high = map(float, distribution.support())
    except (TypeError, AttributeError):
        values = np.array([math.nan])
    if callable(distribution) or not np.isfinite(values).all():
        raise LightningBoundsError(
            f"The distribution of {name!r} must be a scipy distribution of one variable with valid arguments, "
            "such as loguniform(1e-4, 1e-1)."
        )
    if getattr(getattr(distribution, "dist", None), "name", None) == "randint":
        return Range(int(low), int(high), step=1)
    if math.isfinite(high - low):
        if np.allclose(values, low + (high - low) * _SHAPE_QUANTILES, rtol=1e-9, atol=0):
            return Range(low, high)
        if low > 0 and np.allclose(values, low * (high / low) ** _SHAPE_QUANTILES, rtol=1e-9, atol=0):
            return Range(low, high, is_log=True)
    return domain


def _find_edge(fraction: float) -> str | None:
    """Return the end that is within `_EDGE_FRACTION` of the position `fraction` in a range, or None."""
    return "lower" if fraction <= _EDGE_FRACTION else "upper" if fraction >= 1 - _EDGE_FRACTION else None
