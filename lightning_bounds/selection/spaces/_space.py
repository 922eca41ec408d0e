"""The base classes of search spaces."""

import json
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.reporting._candidate_format import encode_candidate, format_candidate, format_label

#: A candidate model, which the public names call a node. Each space defines its representation.
type Node = Any
#: A hashable value that can be sorted.
type SortKey = Any

_MAX_CHECKED_CANDIDATES = 1024
_MAX_CHECKED_PREDECESSORS = 64
_MAX_KEY_LOOKUPS = 2**16


class Space(ABC):
    """A finite, partially ordered set of candidate models, whose complexity increases strictly along the order.

    Parameter names call a candidate a *node*. A subclass implements `__iter__` and `complexity`, and `is_below`
    if its models are nested. The other methods enumerate the space by default; override them if it is too large.

    Example:
        >>> class Degrees(Space):
        ...     def __iter__(self):
        ...         return iter(range(4))
        ...     def complexity(self, node):
        ...         return node + 1
        ...     def is_below(self, lower, upper):
        ...         return lower < upper
        >>> space = Degrees()
        >>> space.size, space.neighbours(1), list(space.maximal())
        (4, [0, 2], [3])
    """

    @abstractmethod
    def __iter__(self) -> Iterator[Node]:
        """Yield every candidate once, always in the same order. That order breaks exact ties."""

    @abstractmethod
    def complexity(self, node: Node) -> float:
        """Return the complexity of `node`. Among candidates of equal risk, the least complex is selected."""

    def is_below(self, lower: Node, upper: Node) -> bool:
        """Return whether the model `lower` is strictly contained in the model `upper`."""
        return False

    @property
    def size(self) -> float:
        """The number of candidates: an integer that may be too large for `len`, or `inf` for a `SearchSpace`."""
        return len(self._all_candidates)

    def above(self, node: Node) -> Iterable[Node]:
        """Return the immediate successors of `node` in the order."""
        larger = [other for other in self._all_candidates if self.is_below(node, other)]
        return [
            candidate for candidate in larger if not any(self.is_below(other, candidate) for other in larger)
        ]

    def below(self, node: Node) -> Iterable[Node]:
        """Return the immediate predecessors of `node` in the order."""
        smaller = [other for other in self._all_candidates if self.is_below(other, node)]
        return [
            candidate
            for candidate in smaller
            if not any(self.is_below(candidate, other) for other in smaller)
        ]

    def neighbours(self, node: Node) -> list[Node]:
        """Return the candidates to which `Descent` may move from `node`."""
        return [*self.below(node), *self.above(node)]

    def random_neighbours(self, node: Node, rng: random.Random) -> Iterator[Node]:
        """Yield the neighbours of `node` in an order drawn from `rng`. Override it to build them lazily."""
        neighbours = self.neighbours(node)
        return iter(rng.sample(neighbours, len(neighbours)))

    def minimal(self) -> Iterator[Node]:
        """Yield the models that contain no other."""
        return (
            candidate
            for candidate in self._all_candidates
            if not any(self.is_below(other, candidate) for other in self._all_candidates)
        )

    def maximal(self) -> Iterator[Node]:
        """Yield the models that no other contains."""
        return (
            candidate
            for candidate in self._all_candidates
            if not any(self.is_below(candidate, other) for other in self._all_candidates)
        )

    @property
    def num_maximal(self) -> int:
        """The number of maximal models, a factor of the deviation bounds."""
        return sum(1 for _ in self.maximal())

    def sample(self, rng: random.Random) -> Node:
        """Return a random candidate drawn with `rng`, not necessarily uniformly."""
        return rng.choice(self._all_candidates)

    def sort_key(self, node: Node) -> SortKey:
        """Return a unique hashable key for `node` that sorts in the order of `__iter__`."""
        return self._candidate_indices[self.key(node)]

    def key(self, node: Node) -> str:
        """Return a string that identifies `node` and is the same in every process."""
        return json.dumps(encode_candidate(node))

    def label(self, node: Node) -> str:
        """Return the display name of `node` in tables and plots."""
        return format_label(node)

    def iterate_examples(self) -> Iterator[Node]:
        """Yield the candidates on which to validate a search before it runs. Only the first few may be used."""
        return iter(self)

    def find_candidates(self, keys: Collection[str]) -> dict[str, Node]:
        """Return the candidates that have one of `keys`, by key. Only the first 2^16 candidates are searched."""
        candidates = islice(self, _MAX_KEY_LOOKUPS if keys else 0)
        return {key: candidate for candidate in candidates if (key := self.key(candidate)) in keys}

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def check(self) -> None:
        """Raise `ValueError` if the space is empty, or its complexity is not finite and increasing along the order.

        Up to 1,024 candidates every step of the order is checked, and beyond that a fixed sample.
        """
        if self.size == 0:
            raise LightningBoundsError(f"{self!r} is empty: a space needs at least one node.")
        checks_all = self.size <= _MAX_CHECKED_CANDIDATES
        rng = random.Random(0)
        for candidate in (
            self if checks_all else (self.sample(rng) for _ in range(_MAX_CHECKED_CANDIDATES // 4))
        ):
            complexity = self.complexity(candidate)
            if not math.isfinite(complexity):
                raise LightningBoundsError(
                    f"The complexity of {self.label(candidate)} is {complexity}, but `complexity` must return a "
                    "finite number."
                )
            for lower in islice(self.below(candidate), None if checks_all else _MAX_CHECKED_PREDECESSORS):
                if not self.complexity(lower) < complexity:
                    raise LightningBoundsError(
                        f"Complexity must grow strictly along the order, but {self.label(lower)} "
                        f"has {self.complexity(lower)} and the larger model {self.label(candidate)} "
                        f"has {complexity}."
                    )

    @cached_property
    def _all_candidates(self) -> list[Node]:
        return list(self)

    @cached_property
    def _candidate_indices(self) -> dict[str, int]:
        """The index of each candidate by its key. Raises if two candidates have the same key."""
        indices = {self.key(candidate): index for index, candidate in enumerate(self._all_candidates)}
        if len(indices) < len(self._all_candidates):
            raise LightningBoundsError(
                f"Two nodes of {self!r} have the same key. Yield each node once, and give nodes "
                "that are objects a `__repr__` that tells them apart."
            )
        return indices


class BuiltInSpace(Space):
    """The base class of the built-in spaces, whose default complexity the user may replace with a function.

    Only a custom complexity is validated, since the default is known to increase along the order.
    """

    _custom_complexity: Callable[[Node], float] | None = None

    def __init__(self, complexity: Callable[[Node], float] | None) -> None:
        """Store the custom `complexity`, if any, and raise unless it is finite and increases along the order."""
        self._custom_complexity = complexity
        if complexity is not None:
            super().check()

    @property
    def has_default_complexity(self) -> bool:
        """Whether the space was created without a custom `complexity`."""
        return self._custom_complexity is None

    def complexity(self, node: Node) -> float:
        """Return the complexity of `node` from the user's function, or else the space's default."""
        if self._custom_complexity is None:
            return self._compute_default_complexity(node)
        return self._custom_complexity(node)

    def check(self) -> None:
        """Do nothing, since the constructor has validated the space."""

    @abstractmethod
    def _compute_default_complexity(self, candidate: Node) -> float:
        """Return the complexity of `candidate` for a space that has no custom `complexity`."""

    def _format_repr(self, first_argument: object, **options: object) -> str:
        """Return a constructor call for `__repr__`, omitting the `options` that are None or an empty list."""
        keyword_arguments = [
            f"{name}={value!r}" for name, value in options.items() if value not in (None, [])
        ]
        if self._custom_complexity is not None:
            keyword_arguments.append(f"complexity={format_candidate(self._custom_complexity)}")
        return f"{type(self).__name__}({', '.join([str(first_argument), *keyword_arguments])})"
