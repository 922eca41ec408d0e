"""The ways to define a `SearchSpace`, each of which maps coordinates to the values of a candidate."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.selection.spaces._domains import Domain, ValueComparator, create_domain

if TYPE_CHECKING:
    from optuna import Trial

#: The coordinate of each sampled parameter, by name.
Coordinates = dict[str, float]


class Point(NamedTuple):
    """The `values` of a candidate, with the `coordinates` and the `domains` of the parameters that were sampled."""

    values: dict[str, Any]
    coordinates: Coordinates
    domains: Mapping[str, Domain]


class Definition(ABC):
    """One alternative of a `SearchSpace`."""

    @property
    def size(self) -> float:
        """The number of points, which is `inf` if they cannot be listed."""
        return math.inf

    def iterate_points(self) -> Iterator[Point]:
        """Yield every point, if `size` is finite."""
        raise NotImplementedError

    def find_point(self, values: Mapping[str, Any], is_same: ValueComparator) -> Point | None:
        """Return a point whose every value is the one in `values`, or None if none is known."""
        return None

    @abstractmethod
    def build_point(self, coordinates: Coordinates) -> Point:
        """Return the point at `coordinates`."""

    @abstractmethod
    def sample_point(self, rng: random.Random) -> Point:
        """Return a random point, drawn with `rng`."""

    @abstractmethod
    def suggest_point(self, trial: "Trial", prefix: str) -> Point:
        """Return the point that `trial` suggests. The names of its parameters start with `prefix`."""

    @abstractmethod
    def iterate_examples(self, rng: random.Random) -> Iterable[Point]:
        """Return a finite number of points that together show every parameter and every listed value."""


class ProductDefinition(Definition):
    """Independent `parameters`, each given by a list or a distribution."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        if not all(isinstance(name, str) for name in parameters):
            raise LightningBoundsError(f"The parameter names must be strings, but got {list(parameters)}.")
        self.domains = {name: create_domain(name, definition) for name, definition in parameters.items()}

    def __repr__(self) -> str:
        return ", ".join(f"{name}={domain!r}" for name, domain in self.domains.items())

    @property
    def size(self) -> float:
        return math.prod(domain.size for domain in self.domains.values())

    def iterate_points(self) -> Iterator[Point]:
        for coordinates in product(*(domain.list_coordinates() for domain in self.domains.values())):
            yield self.build_point(dict(zip(self.domains, coordinates, strict=True)))

    def find_point(self, values: Mapping[str, Any], is_same: ValueComparator) -> Point | None:
        coordinates = {
            name: coordinate
            for name, domain in self.domains.items()
            if name in values and (coordinate := domain.find_coordinate(values[name], is_same)) is not None
        }
        return self.build_point(coordinates) if len(coordinates) == len(self.domains) else None

    def build_point(self, coordinates: Coordinates) -> Point:
        values = {name: domain.get_value(coordinates[name]) for name, domain in self.domains.items()}
        return Point(values, coordinates, self.domains)

    def sample_point(self, rng: random.Random) -> Point:
        return self.build_point(
            {name: domain.sample_coordinate(rng) for name, domain in self.domains.items()}
        )

    def suggest_point(self, trial: "Trial", prefix: str) -> Point:
        return self.build_point(
            {name: domain.suggest_coordinate(trial, prefix + name) for name, domain in self.domains.items()}
        )

    def iterate_examples(self, rng: random.Random) -> Iterator[Point]:
        """Yield 16 random points, and then one for each listed value."""
        yield from (self.sample_point(rng) for _ in range(16))
        for name, domain in self.domains.items():
            for index in range(len(getattr(domain, "values", ()))):
                yield self.build_point({**self.sample_point(rng).coordinates, name: index})
