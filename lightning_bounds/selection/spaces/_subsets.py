"""The Boolean lattice of variable selection."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, combinations

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.selection.spaces._space import BuiltInSpace, Node
from lightning_bounds.selection.spaces._variables import Variable, VariableIndex


class Subsets(BuiltInSpace):
    """Subsets of the variables, ordered by inclusion.

    A candidate is a tuple of variables in their given order, and its complexity is its length. The
    empty tuple is the model with no variable.

    Args:
        variables: The number of variables, or their names.
        groups: Lists of variables that are selected together, such as one-hot columns.
        always: Variables that every candidate includes.
        max_size: The maximum number of variables in a candidate, including those in `always`.
        complexity: `candidate -> number`, instead of the length. It must increase along the order.

    Raises:
        ValueError: If a name is unknown or repeated, or no candidate meets the constraints.

    Example:
        >>> Subsets(40).size
        1099511627776
        >>> list(Subsets(["age", "red", "blue"], groups=[["red", "blue"]], always=["age"]))
        [('age',), ('age', 'red', 'blue')]
    """

    def __init__(
        self,
        variables: int | Sequence[Variable],
        *,
        groups: Sequence[Sequence[Variable]] = (),
        always: Sequence[Variable] = (),
        max_size: int | None = None,
        complexity: Callable[[Node], float] | None = None,
    ) -> None:
        self._variables = VariableIndex(variables)
        self.variables: tuple[Variable, ...] = self._variables.names
        required = set(self._variables.get_indices(always, "always"))
        units = self._variables.merge_groups(self._variables.get_index_lists(groups, "groups"))
        self._always = sorted(chain(*(unit for unit in units if required.intersection(unit))))
        self._units = [unit for unit in units if not required.intersection(unit)]
        self._unit_index_by_first_name = {
            self.variables[unit[0]]: index for index, unit in enumerate(self._units)
        }

        self.max_size = None if max_size is None else checks.validate_count("max_size", max_size)
        limit = len(self.variables) if max_size is None else min(max_size, len(self.variables))
        self._capacity = limit - len(self._always)
        if self._capacity < 0:
            raise LightningBoundsError(
                f"The space is empty: `always` and its groups hold {len(self._always)} variables, "
                f"more than max_size={max_size}. Raise `max_size` or shorten `always`."
            )
        super().__init__(complexity)

    def __repr__(self) -> str:
        get_names = self._variables.get_names
        return self._format_repr(
            self._variables,
            groups=[list(get_names(unit)) for unit in self._units if len(unit) > 1],
            always=list(get_names(self._always)),
            max_size=self.max_size,
        )

    def columns(self, node: Node) -> tuple[int, ...]:
        """Return the indices of the variables of `node`."""
        if self._variables.names_are_indices:
            return tuple(node)
        return tuple([self._variables.index_by_name[name] for name in node])

    @property
    def units(self) -> list[list[int]]:
        """The variable indices of each selectable unit, which is a group or a single variable not in `always`."""
        return [list(unit) for unit in self._units]

    def node_of(self, units: Iterable[int]) -> Node:
        """Return the subset of `always` and the entries of `self.units` at the indices `units`, ignoring `max_size`."""
        return self._variables.get_names(chain(self._always, *[self._units[unit] for unit in units]))

    def allows(self, node: Node) -> bool:
        """Return whether the subset `node` is within `max_size`."""
        return self.max_size is None or len(node) <= self.max_size

    def __iter__(self) -> Iterator[Node]:
        """Yield every subset within `max_size`, by increasing number of selected variables or groups."""
        unit_counts = range(min(self._capacity, len(self._units)) + 1)
        if len(self._units) == len(self.variables):
            return chain.from_iterable(combinations(self.variables, unit_count) for unit_count in unit_counts)
        return (
            self.node_of(units)
            for unit_count in unit_counts
            for units in self._iterate_unit_combinations(unit_count, self._capacity)
        )

    @cached_property
    def size(self) -> int:
        """The number of subsets that meet the constraints, counted without enumerating them."""
        return sum(_count_subset_sums([len(unit) for unit in self._units], self._capacity))

    def is_below(self, lower: Node, upper: Node) -> bool:
        """Return whether `lower` is a proper subset of `upper`."""
        return set(lower) < set(upper)

    def above(self, node: Node) -> list[Node]:
        """Return each subset that adds one variable or group to `node` without exceeding `max_size`."""
        selected = self._get_selected_units(node)
        return [self.node_of([*selected, unit]) for unit in self._get_addable_units(selected)]

    def below(self, node: Node) -> list[Node]:
        """Return each subset that removes one variable or group, other than those in `always`, from `node`."""
        selected = self._get_selected_units(node)
        return [self.node_of(selected[:index] + selected[index + 1 :]) for index in range(len(selected))]

    def random_neighbours(self, node: Node, rng: random.Random) -> Iterator[Node]:
        """Lazily yield each subset that adds or removes one variable or group, in an order drawn from `rng`."""
        selected = self._get_selected_units(node)
        togglable_units = selected + self._get_addable_units(selected)
        return (
            self.node_of(set(selected) ^ {unit}) for unit in rng.sample(togglable_units, len(togglable_units))
        )

    def minimal(self) -> Iterator[Node]:
        """Yield the one smallest subset, which holds only `always` and its groups."""
        yield self.node_of([])

    def maximal(self) -> Iterator[Node]:
        """Yield the subsets to which no variable or group can be added without exceeding `max_size`."""
        if sum(map(len, self._units)) <= self._capacity:
            yield self.variables
            return
        descending_sizes = sorted(map(len, self._units), reverse=True)
        for unit_count in range(min(self._capacity, len(self._units)), -1, -1):
            if sum(descending_sizes[: unit_count + 1]) <= self._capacity:
                return  # Every combination of this many units can be extended, so none is maximal.
            for units in self._iterate_unit_combinations(unit_count, self._capacity):
                if not self._get_addable_units(units):
                    yield self.node_of(units)

    @cached_property
    def num_maximal(self) -> int:
        """The number of subsets that `maximal` yields, counted without enumerating them."""
        sizes = sorted(map(len, self._units))
        if sum(sizes) <= self._capacity:
            return 1
        count, capacity = 0, self._capacity
        for index, smallest_excluded_size in enumerate(sizes):
            if capacity < 0:
                break
            count += sum(_count_subset_sums(sizes[index + 1 :], capacity)[::-1][:smallest_excluded_size])
            capacity -= smallest_excluded_size
        return count

    def sample(self, rng: random.Random) -> Node:
        """Draw a size limit uniformly with `rng`, and return a subset of random variables or groups within it."""
        capacity = rng.randint(0, self._capacity)
        selected = []
        for unit in rng.sample(range(len(self._units)), len(self._units)):
            if len(self._units[unit]) <= capacity:
                selected.append(unit)
                capacity -= len(self._units[unit])
        return self.node_of(selected)

    def sort_key(self, node: Node) -> tuple[int, ...]:
        """Return the number of variables or groups that `node` selects, followed by their indices into `units`."""
        selected = self._get_selected_units(node)
        return (len(selected), *selected)

    def label(self, node: Node) -> str:
        """Return `node` as text, such as `{age, bmi}`."""
        return "{" + ", ".join(map(str, node)) + "}"

    def _compute_default_complexity(self, candidate: Node) -> int:
        """Return the number of variables in `candidate`."""
        return len(candidate)

    def _get_selected_units(self, candidate: Node) -> list[int]:
        """Return the indices into `units` of the variables and groups in `candidate`, except those in `always`."""
        return [
            self._unit_index_by_first_name[name]
            for name in candidate
            if name in self._unit_index_by_first_name
        ]

    def _get_addable_units(self, selected: Sequence[int]) -> list[int]:
        """Return the indices into `units` that can each be added to the indices `selected` within `max_size`."""
        capacity = self._capacity - sum(len(self._units[unit]) for unit in selected)
        selected_set = set(selected)
        return [
            index
            for index, unit in enumerate(self._units)
            if index not in selected_set and len(unit) <= capacity
        ]

    def _iterate_unit_combinations(self, unit_count: int, capacity: int) -> Iterator[tuple[int, ...]]:
        """Yield, in order, each combination of `unit_count` unit indices that has at most `capacity` variables."""
        pending: list[tuple[tuple[int, ...], int]] = [((), capacity)]
        while pending:
            selected, remaining_capacity = pending.pop()
            missing_count = unit_count - len(selected)
            if missing_count == 0:
                yield selected
                continue
            start = selected[-1] + 1 if selected else 0
            if sum(sorted(map(len, self._units[start:]))[:missing_count]) <= remaining_capacity:
                for unit in range(len(self._units) - missing_count, start - 1, -1):
                    if len(self._units[unit]) <= remaining_capacity:
                        pending.append(((*selected, unit), remaining_capacity - len(self._units[unit])))


def _count_subset_sums(sizes: list[int], capacity: int) -> list[int]:
    """Return the number of subsets of `sizes` with each sum from 0 to `capacity`."""
    singleton_count, subset_counts = sizes.count(1), [1]
    for total in range(capacity):  # Single variables give a row of Pascal's triangle.
        subset_counts.append(subset_counts[-1] * (singleton_count - total) // (total + 1))
    for size in (size for size in sizes if size > 1):
        for total in range(capacity, size - 1, -1):
            subset_counts[total] += subset_counts[total - size]
    return subset_counts
