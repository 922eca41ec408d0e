"""The variable names of `Subsets` and `Partitions`, and their indices."""

from collections import Counter
from collections.abc import Iterable
from numbers import Number

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import Array

Variable = int | str


class VariableIndex:
    """A mapping between variable names and indices, built from a list of names or a count d (names 0 to d - 1)."""

    def __init__(self, variables: int | Iterable[Variable]) -> None:
        if isinstance(variables, (Number, str)):
            variables = range(checks.validate_count("variables", variables, "a list of names or "))
        self.names = tuple(
            name.item() if isinstance(name, np.generic) else name for name in _to_name_list(variables)
        )
        self.index_by_name = {name: index for index, name in enumerate(self.names)}
        self.names_are_indices = self.names == tuple(range(len(self.names)))
        if not self.names:
            raise LightningBoundsError("The list of variables is empty: name at least one.")
        if len(self.index_by_name) < len(self.names):
            repeated = [name for name, count in Counter(self.names).items() if count > 1]
            raise LightningBoundsError(f"Each variable needs its own name, but these repeat: {repeated}.")

    def __repr__(self) -> str:
        return repr(len(self.names) if self.names_are_indices else list(self.names))

    def get_indices(self, names: Iterable[Variable], argument: str) -> list[int]:
        """Return the sorted, distinct indices of `names`. An unknown name raises an error that cites `argument`."""
        names = [names] if isinstance(names, (Number, str)) else _to_name_list(names)
        unknown = [name for name in names if name not in self.index_by_name]
        if unknown:
            raise LightningBoundsError(f"`{argument}` names {unknown}, not among the variables {self}.")
        return sorted({self.index_by_name[name] for name in names})

    def get_index_lists(self, name_lists: Iterable[Iterable[Variable]], argument: str) -> list[list[int]]:
        """Return the sorted, distinct indices of each list in `name_lists`, or of its values if it is a dict.

        A flat list or an unknown name raises a `LightningBoundsError` that cites `argument`.
        """
        name_lists = list(name_lists.values() if isinstance(name_lists, dict) else name_lists)
        if any(isinstance(names, (Number, str)) for names in name_lists):
            raise LightningBoundsError(
                f"`{argument}` must be a list of lists of variables, got {name_lists!r}."
            )
        return [self.get_indices(names, argument) for names in name_lists]

    def merge_groups(self, groups: list[list[int]]) -> list[tuple[int, ...]]:
        """Return all variable indices as sorted tuples: each union of overlapping `groups`, and each other index."""
        disjoint_set = DisjointSet(range(len(self.names)))
        for group in groups:
            for index in group[1:]:
                disjoint_set.merge(group[0], index)
        return sorted(tuple(sorted(unit)) for unit in disjoint_set.subsets())

    def get_names(self, indices: Iterable[int]) -> tuple[Variable, ...]:
        """Return the names at `indices`, in the order of the variables."""
        return tuple([self.names[index] for index in sorted(indices)])


def _to_name_list(names: Array) -> list[Variable]:
    """Return `names` as a list, sorted if it is a set."""
    if isinstance(names, (set, frozenset)):
        return sorted(names)  # The order of a set changes from one process to the next.
    return names.tolist() if hasattr(names, "tolist") else list(names)
