"""A grid extended by the baseline candidate: the user's own model, when the grid lacks some of its values."""

import json
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from numbers import Real
from typing import Any

from lightning_bounds.reporting._candidate_format import encode_candidate
from lightning_bounds.selection.spaces._grid import Grid
from lightning_bounds.selection.spaces._space import Node, Space


class BaselineNode(dict[str, Any]):
    """The baseline candidate's value for each axis.

    Its type distinguishes it from the grid's candidates, since different values may have the same text.
    """


class ExtendedGrid(Space):
    """The candidates of `grid` and `baseline`, which is neither above nor below any of them.

    `content` is added to the key of `baseline`, to identify state that affects its risk but is not among its values.
    """

    def __init__(self, grid: Grid, baseline: BaselineNode, content: str = "") -> None:
        self.grid, self.baseline, self._content = grid, baseline, content

    def __repr__(self) -> str:
        return f"{self.grid!r} and {self.label(self.baseline)}"

    def __iter__(self) -> Iterator[Node]:
        """Yield the baseline, and then the grid's candidates."""
        return chain([self.baseline], self.grid)

    @property
    def size(self) -> float:
        """The number of the grid's candidates, plus 1 for the baseline."""
        return self.grid.size + 1

    def complexity(self, node: Node) -> float:
        """Return the grid's complexity of `node`. For the baseline, interpolate the indices of its values on the axes.

        A custom function is applied to the baseline too. If that fails, the baseline gets the grid's highest
        complexity.
        """
        if not isinstance(node, BaselineNode):
            return self.grid.complexity(node)
        if self.grid.has_default_complexity:
            return sum(_interpolate_axis_index(node[axis], values) for axis, values in self.grid.axes.items())
        with suppress(Exception):  # The user's function is only required to accept the grid's values.
            if math.isfinite(complexity := self.grid.complexity(node)):
                return complexity
        return self.grid.complexity(next(self.grid.maximal()))

    def is_below(self, lower: Node, upper: Node) -> bool:
        """Return whether `lower` is strictly below `upper` in the grid, and False if either is the baseline."""
        return BaselineNode not in (type(lower), type(upper)) and self.grid.is_below(lower, upper)

    def above(self, node: Node) -> list[Node]:
        """Return the immediate successors of `node` in the grid, or an empty list for the baseline."""
        return [] if isinstance(node, BaselineNode) else self.grid.above(node)

    def below(self, node: Node) -> list[Node]:
        """Return the immediate predecessors of `node` in the grid, or an empty list for the baseline."""
        return [] if isinstance(node, BaselineNode) else self.grid.below(node)

    def sample(self, rng: random.Random) -> Node:
        """Return a random candidate of the grid, never the baseline."""
        return self.grid.sample(rng)

    def sort_key(self, node: Node) -> tuple[int, ...]:
        """Return the index of `node`'s value on each axis, or `()` for the baseline, which therefore sorts first."""
        return () if isinstance(node, BaselineNode) else self.grid.sort_key(node)

    def key(self, node: Node) -> str:
        """Return a string that identifies `node` in every process. The baseline's differs from all of the grid's."""
        if isinstance(node, BaselineNode):
            return json.dumps(["given", encode_candidate(node), self._content])
        return self.grid.key(node)

    def label(self, node: Node) -> str:
        """Return the display name of `node`, followed by "(as given)" for the baseline."""
        return (
            f"{super().label(node)} (as given)" if isinstance(node, BaselineNode) else self.grid.label(node)
        )

    def check(self) -> None:
        """Run the grid's own `check`. The baseline is not validated."""
        self.grid.check()


def extend_with_baseline(space: Space, candidates: Iterable[Node]) -> Space:
    """Return the grid `space` extended by the `BaselineNode` among `candidates`, which is the user's unchanged model.

    `space` is returned unchanged if there is no such candidate or it is not a `Grid`.
    """
    baseline = next((candidate for candidate in candidates if isinstance(candidate, BaselineNode)), None)
    return ExtendedGrid(space, baseline) if baseline is not None and isinstance(space, Grid) else space


def _interpolate_axis_index(value: Any, values: Sequence[Any]) -> float:
    """Return the index of `value` in the axis `values`, or a half-integer if it is not listed.

    An unlisted number goes between its neighbours on a sorted numeric axis. Any other value goes after the last.
    """
    if matching_indices := [index for index, axis_value in enumerate(values) if axis_value is value]:
        return matching_indices[0]
    if all(isinstance(axis_value, Real) for axis_value in (value, *values)):
        for sign in (1, -1):
            if values == sorted(values, key=lambda axis_value: sign * axis_value):
                return sum(sign * axis_value < sign * value for axis_value in values) - 0.5
    return len(values) - 0.5
