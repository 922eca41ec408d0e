"""The values that texts and pages are made from. ``BoundReport`` and ``SelectionResult`` provide them.

The protocols are frozen dataclasses, which makes their attributes read-only for a type checker.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from lightning_bounds.data._batches import Batch
from lightning_bounds.reporting._table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class FindingsData(Protocol):
    slices: Table
    examples: Table
    measure: str | None
    columns: list[str] | None


@dataclass(frozen=True)
class SampleSource(Protocol):
    source: object
    names: Sequence[str] | None

    def read(self, rows: Sequence[int]) -> list[Batch]: ...


@dataclass(frozen=True)
class ReportData(Protocol):
    values: dict[str, float]
    risk_bound: float
    metrics: list[str]
    history: Sequence[Mapping[str, float]]
    guarantee: str
    cautions: list[str]
    delta: float
    spending: dict[str, float]
    scope: str
    void: str | None
    loss: str
    loss_range: tuple[float, float] | None
    clipped: bool
    scored: str | None
    epoch: int | None
    step: int | None
    checkpoint: str | None
    train_samples: int
    val_samples: int
    groups: int | None
    copies: int
    num_cells: int
    num_classes: int | None
    unvalidated_share: float
    slices: Table
    classes: Table
    confusions: Table
    findings: FindingsData
    reader: SampleSource

    def __getitem__(self, key: str) -> float: ...

    def worst(self, k: int) -> Any: ...

    def plot_examples(self) -> "Figure": ...


@dataclass(frozen=True)
class SelectionData(Protocol):
    nodes: list[Any]
    space_size: int
    fold_risks: np.ndarray
    ranking: np.ndarray
    chosen_rows: list[int]
    stopped: Collection[int]
    errors: Sequence[Any]
    score: float
    mode: str
    loss: str | None
    exact: bool
    interval: tuple[float, float] | None
    delta: float
    notes: list[str]
    label: Callable[[int], str]
    plot: Callable[[], "Figure"]
