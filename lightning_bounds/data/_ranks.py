"""Collective operations among the processes of one distributed evaluation."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed


@dataclass(frozen=True)
class RankGroup:
    """This process's ``rank`` in the process ``group``, where None is the default group.

    ``RankGroup()`` is a single rank that never communicates, even in a distributed run.
    """

    rank: int = 0
    world_size: int = 1
    group: Any = None

    def gather[T](self, value: T) -> list[T]:
        """Return the ``value`` of every rank, in rank order. All ranks must call this."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with torch.inference_mode(False):
                torch.distributed.all_gather_object(values, value, self.group)
        return values

    def run_and_broadcast[T](self, function: Callable[[], T], leader: int = 0) -> T:
        """Call ``function`` on the rank ``leader``, and return its result on every rank."""
        return self.gather(function() if self.rank == leader else None)[leader]  # type: ignore[return-value]

    def iter_synchronized[T](self, items: Iterable[T], create_padding: Callable[[], T]) -> Iterator[T]:
        """Yield ``items``, then ``create_padding()`` until all ranks are exhausted, so that all yield equally often."""
        items = iter(items)
        while any(self.gather((item := next(items, None)) is not None)):
            yield create_padding() if item is None else item
