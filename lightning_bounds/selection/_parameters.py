"""The named parameters of candidates that are dicts: their columns in a table, and the edges of their ranges."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_bounds.reporting._candidate_format import format_label
from lightning_bounds.selection.spaces._domains import Choices, Domain, is_number
from lightning_bounds.selection.spaces._extended_grid import BaselineNode, ExtendedGrid
from lightning_bounds.selection.spaces._grid import Grid
from lightning_bounds.selection.spaces._search_space import SampledCandidate, SearchSpace
from lightning_bounds.selection.spaces._space import Node, Space


def is_parameter_dict(candidate: Node) -> bool:
    """Return whether `candidate` is a mapping from names to values."""
    return isinstance(candidate, Mapping) and all(isinstance(name, str) for name in candidate)


def build_parameter_columns(candidates: Sequence[Node]) -> dict[str, np.ndarray | list[Any]]:
    """Return the values of each parameter, or no columns unless all `candidates` are dicts.

    Numbers form an array, with NaN where a candidate lacks the parameter. Other values form a list, with None there.
    """
    if not all(map(is_parameter_dict, candidates)):
        return {}
    columns: dict[str, np.ndarray | list[Any]] = {}
    for name in dict.fromkeys(name for candidate in candidates for name in candidate):
        if all(is_number(candidate.get(name, 0)) for candidate in candidates):
            columns[name] = np.array([candidate.get(name, np.nan) for candidate in candidates])
        else:
            columns[name] = [candidate.get(name) for candidate in candidates]
    return columns


def describe_edges(space: Space, winner: Node) -> list[str]:
    """Return a message for each numeric parameter of `winner` that lies at an end of its range.

    A range that starts at 0, or at the integer 1, usually cannot be extended, so that end is not reported.
    """
    messages = []
    for name, (domain, value) in _get_sampled_values(space, winner).items():
        edge = domain.find_edge(value)
        lowest = min(domain.values) if edge and isinstance(domain, Choices) else getattr(domain, "low", None)
        is_natural_limit = lowest == 0 or (lowest == 1 and isinstance(lowest, int))
        if edge == "upper" or (edge == "lower" and not is_natural_limit):
            messages.append(
                f"The winner's {name}={format_label(value)} is at the {edge} edge of its range, so a "
                f"{'smaller' if edge == 'lower' else 'larger'} value may be better. Extend the range if you can."
            )
    return messages


def _get_sampled_values(space: Space, candidate: Node) -> dict[str, tuple[Domain, Any]]:
    """Return the domain and the value of each parameter of `candidate`, if `space` declares domains."""
    space = space.grid if isinstance(space, ExtendedGrid) else space
    if isinstance(space, Grid) and not isinstance(candidate, BaselineNode):
        return {name: (Choices(values), candidate[name]) for name, values in space.axes.items()}
    if isinstance(space, SearchSpace) and isinstance(candidate, SampledCandidate):
        return {
            name: (domain, domain.get_value(candidate.coordinates[name]))
            for name, domain in space.get_domains(candidate).items()
        }
    return {}
