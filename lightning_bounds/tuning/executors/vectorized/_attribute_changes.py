"""Detection of changes to a module's attributes, which a stack cannot apply to each of its jobs."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

import lightning.pytorch as pl
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric, MetricCollection

from lightning_bounds.scoring._steps import override_attributes
from lightning_bounds.tuning.executors.vectorized._fallback import FallbackError, FallbackReason
from lightning_bounds.tuning.executors.vectorized._value_proxies import MissingValue
from lightning_bounds.tuning.introspection._descriptions import get_named_tensors
from lightning_bounds.tuning.introspection._object_graph import (
    SHARED_DATA_TYPES,
    FlatState,
    find_differing_paths,
    flatten_state,
    format_path,
)
from lightning_bounds.tuning.introspection._snapshot import Snapshot

OPTIMIZER_TYPES = (Optimizer, LRScheduler)
#: The types whose contents are not part of a module's state, because other checks cover them.
OPAQUE_TYPES = (*SHARED_DATA_TYPES, Metric, MetricCollection, MissingValue)


@contextmanager
def forbid_changes(snapshot: Snapshot, reason: FallbackReason, detail: str) -> Iterator[None]:
    """Decline the stack with ``reason`` and ``detail`` if the block changes an object that ``snapshot`` tracks."""
    snapshot.record_state()
    yield
    if snapshot.has_changed():
        raise FallbackError(reason, detail)


class ModuleState:
    """The state of ``module`` apart from its metrics, its modes and the values of its weights.

    Args:
        list_names: The attributes that hold lists of step outputs, which are excluded too.
        opaque_types: Further types whose instances are not traversed.
    """

    def __init__(
        self,
        module: pl.LightningModule,
        list_names: Collection[str] = (),
        opaque_types: tuple[type, ...] = (),
    ) -> None:
        self._module, self._list_names = module, list_names
        self._opaque_types = (*OPAQUE_TYPES, *opaque_types)
        self._weight_ids = set(map(id, get_named_tensors(module).values()))
        self.initial_values = self._flatten_values()

    def hide_lists(self) -> AbstractContextManager[object]:
        """Return a context in which the module's lists of step outputs are None."""
        return override_attributes(self._module, **dict.fromkeys(self._list_names))

    def create_snapshot(self, *other_roots: object) -> Snapshot:
        """Return a snapshot of the state and of ``other_roots``, which is fast enough to compare after every step."""
        with self.hide_lists():
            return Snapshot([self._module, *other_roots], self._opaque_types, self._weight_ids)

    def _flatten_values(self) -> FlatState:
        """Return a comparable description of each value by path."""
        with self.hide_lists():
            state = flatten_state(self._module, (*self._opaque_types, *OPTIMIZER_TYPES), self._weight_ids)
        return {path: value for path, value in state.items() if path[-1:] != ("training",)}

    def require_initial_values(self) -> None:
        """Decline the stack if a value has changed. This also finds changes inside large arrays, but is slow."""
        if paths := find_differing_paths(self.initial_values, self._flatten_values()):
            raise FallbackError(FallbackReason.SIDE_EFFECT, f"or a hook changes {format_path(paths[0])}")
