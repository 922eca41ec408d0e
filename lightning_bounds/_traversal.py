"""Breadth-first traversal of object graphs that may have cycles."""

import math
from collections.abc import Callable, Iterable, Iterator


def traverse[T](
    roots: Iterable[T], get_children: Callable[[T], Iterable[T]], max_depth: float = math.inf
) -> Iterator[T]:
    """Yield each distinct object that is reachable from ``roots`` in fewer than ``max_depth`` references.

    Objects are compared by identity. ``get_children`` is called once for each object, after it is yielded.
    """
    # The values keep temporary objects alive, so that their ids are not reused.
    visited: dict[int, T] = {}
    level, depth = list(roots), 0
    while level and depth < max_depth:
        next_level: list[T] = []
        for value in level:
            if id(value) not in visited:
                visited[id(value)] = value
                yield value
                next_level += get_children(value)
        level, depth = next_level, depth + 1
