"""The space of a Cartesian product of ordered hyperparameter values."""

import json
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.reporting._candidate_format import format_candidate
from lightning_bounds.selection.spaces._candidates import Candidates
from lightning_bounds.selection.spaces._domains import is_float_pair, suggest_distribution
from lightning_bounds.selection.spaces._space import BuiltInSpace, Node


class Grid(BuiltInSpace):
    """All combinations of hyperparameter values, with each axis listed from simplest to most complex.

    A candidate is a dict. One candidate is below another if none of its values comes later on its axis,
    and its complexity is the sum of its values' indices.

    Args:
        axes: The values by axis name, for YAML and for names that cannot be keyword arguments.
        complexity: `candidate -> number`, such as a count of parameters. It must increase along the order.
        **named_axes: The values of each axis, as keyword arguments.

    Raises:
        ValueError: If there is no axis, or an axis is empty or repeats a value.

    Example:
        >>> list(Grid(width=[16, 64], depth=[2]))
        [{'width': 16, 'depth': 2}, {'width': 64, 'depth': 2}]
    """

    def __init__(
        self,
        axes: Mapping[str, Sequence[Any]] | None = None,
        *,
        complexity: Callable[[Node], float] | None = None,
        **named_axes: Sequence[Any],
    ) -> None:
        all_axes = {**(axes or {}), **named_axes}
        if not all_axes:
            raise LightningBoundsError("The grid is empty: give it an axis, as in Grid(width=[16, 64]).")
        self._axis_spaces = {}
        for name, values in all_axes.items():
            if is_float_pair(values):
                warnings.warn(
                    f"The axis {name}={values!r} has only these two values. For the range between them, use "
                    f"SearchSpace({name}={suggest_distribution(*values)}). For two values, pass a list.",
                    stacklevel=2,
                )
            try:
                self._axis_spaces[name] = Candidates(values)
            except ValueError as error:
                hint = "" if isinstance(values, Iterable) else " For a distribution, use SearchSpace."
                raise LightningBoundsError(
                    f"The axis {name!r} of the grid is not valid. {error}{hint}"
                ) from None
        self.axes = {name: list(axis_space) for name, axis_space in self._axis_spaces.items()}
        super().__init__(complexity)

    def __repr__(self) -> str:
        return self._format_repr(format_candidate(self.axes))

    def __iter__(self) -> Iterator[Node]:
        return map(self._build_candidate, product(*(range(len(values)) for values in self.axes.values())))

    @property
    def size(self) -> int:
        """The number of candidates, which is the product of the axes' lengths."""
        return math.prod(map(len, self.axes.values()))

    def is_below(self, lower: Node, upper: Node) -> bool:
        """Return whether `lower` differs from `upper`, and none of its values comes later on its axis."""
        low, high = self.sort_key(lower), self.sort_key(upper)
        return low != high and all(a <= b for a, b in zip(low, high, strict=True))

    def above(self, node: Node) -> list[Node]:
        """Return each candidate that has the next value on one axis, and otherwise equals `node`."""
        return self._get_axis_neighbours(node, +1)

    def below(self, node: Node) -> list[Node]:
        """Return each candidate that has the previous value on one axis, and otherwise equals `node`."""
        return self._get_axis_neighbours(node, -1)

    def minimal(self) -> Iterator[Node]:
        """Yield the one candidate that has the first value of every axis."""
        yield self._build_candidate([0] * len(self.axes))

    def maximal(self) -> Iterator[Node]:
        """Yield the one candidate that has the last value of every axis."""
        yield self._build_candidate([-1] * len(self.axes))

    def sample(self, rng: random.Random) -> Node:
        """Return a uniformly random candidate, drawn with `rng`."""
        return {name: rng.choice(values) for name, values in self.axes.items()}

    def sort_key(self, node: Node) -> tuple[int, ...]:
        """Return the index of `node`'s value on each axis."""
        return tuple(axis_space.sort_key(node[name]) for name, axis_space in self._axis_spaces.items())

    def key(self, node: Node) -> str:
        """Return JSON-like text of the axis names and values of `node`, which identifies it in every process."""
        values = (
            f"{json.dumps(name)}: {axis_space.key(node[name])}"
            for name, axis_space in self._axis_spaces.items()
        )
        return "{" + ", ".join(values) + "}"

    def _compute_default_complexity(self, candidate: Node) -> int:
        """Return the sum of the indices of `candidate`'s values on their axes."""
        return sum(self.sort_key(candidate))

    def _build_candidate(self, indices: Iterable[int]) -> Node:
        """Return the candidate that has the value at `indices[i]` on axis i."""
        return {name: self.axes[name][index] for name, index in zip(self.axes, indices, strict=True)}

    def _get_axis_neighbours(self, candidate: Node, offset: int) -> list[Node]:
        """Return each candidate that differs from `candidate` by `offset` indices on exactly one axis."""
        return [
            {**candidate, name: values[index + offset]}
            for (name, values), index in zip(self.axes.items(), self.sort_key(candidate), strict=True)
            if 0 <= index + offset < len(values)
        ]
