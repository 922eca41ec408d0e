"""Isolation of the state of modules that must keep their identity during an extra pass."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from torch import nn

from lightning_bounds.scoring._replica import Replica


def preserve_module_state(modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Return a context in which ``modules`` hold copies of their state, apart from their parameters."""
    return Replica(modules, in_place=True).activate()
