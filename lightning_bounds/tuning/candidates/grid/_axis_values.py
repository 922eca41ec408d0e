"""The axes of a space whose candidates are dicts, and the candidates on which each axis is validated."""

import json
from collections.abc import Sequence
from typing import Any

from lightning_bounds.reporting._candidate_format import encode_candidate, is_plain_data
from lightning_bounds.selection import Grid, SearchSpace, Space
from lightning_bounds.selection.spaces._domains import is_number
from lightning_bounds.selection.spaces._space import Node
from lightning_bounds.tuning.executors._executor import Job

#: An axis with more numbers than this is represented by the smallest and the largest.
_MAX_NUMBER_COUNT = 8


def list_axis_names(space: Space) -> list[str]:
    """Return the names that occur in the candidates of ``space``. A candidate may lack some, except in a grid."""
    if isinstance(space, Grid):
        return list(space.axes)
    return list(dict.fromkeys(name for candidate in space.iterate_examples() for name in candidate))


def list_axis_examples(space: Space, axis: str) -> list[Node]:
    """Return one candidate of ``space`` for each representative value of ``axis``."""
    if isinstance(space, Grid):
        first_candidate = next(space.minimal())
        return [{**first_candidate, axis: value} for value in space.axes[axis]]
    # A function creates new objects in each trial, so only their text can show that they are equal.
    creates_objects = isinstance(space, SearchSpace) and space.function is not None
    by_value: dict[object, Node] = {}
    for candidate in space.iterate_examples():
        if axis in candidate:
            value = float(candidate[axis]) if is_number(candidate[axis]) else candidate[axis]
            is_compared_as_text = creates_objects or is_plain_data(value)
            by_value.setdefault(encode_value(value) if is_compared_as_text else id(value), candidate)
    candidates = list(by_value.values())
    if len(candidates) > _MAX_NUMBER_COUNT and all(is_number(candidate[axis]) for candidate in candidates):
        return [select(candidates, key=lambda candidate: candidate[axis]) for select in (min, max)]
    return candidates


def create_variations(space: Space, base: Node, axis: str, examples: Sequence[Node]) -> list[Job]:
    """Return a job for ``base`` with the value of each of ``examples`` on ``axis``. They may lie outside ``space``."""
    candidates = [{**base, axis: example[axis]} for example in examples]
    if isinstance(space, Grid):
        return [Job(candidate, space.key(candidate)) for candidate in candidates]
    return [
        Job(candidate, json.dumps([space.key(base), axis, index]))
        for index, candidate in enumerate(candidates)
    ]


def encode_value(value: Any) -> str:
    """Return ``value`` as JSON text."""
    return json.dumps(encode_candidate(value))
