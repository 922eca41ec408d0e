"""The partitions other than ``Voronoi``: custom rules, groups, labels, feature cells and products."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import Array, as_tensor, is_array, to_numpy, try_as_tensor
from lightning_bounds.data._batches import (
    LABEL_KEYS,
    Batch,
    BatchKey,
    get_batch_column,
    get_named_items,
    is_pair,
    is_string_list,
)

# Each cell has a name and a row in every report, and needs held-out samples of its own.
MAX_CELLS = 1_000_000


@runtime_checkable
class Partition(Protocol):
    """A callable that maps a batch of inputs to cell indices from 0 to ``num_cells - 1``."""

    @property
    def num_cells(self) -> int: ...

    def __call__(self, inputs: Batch) -> Tensor: ...


class Cells:
    """A partition by a custom rule, which must be chosen without the validation data.

    Args:
        rule: A function that maps a batch's inputs to one cell index for each sample, starting at 0.
        cells: The number of cells, or their names.

    Example:
        >>> sign = Cells(lambda x: x[:, 0] > 0, ["negative", "positive"])
        >>> sign(torch.tensor([[2.0], [-1.0]])), sign.num_cells
        (tensor([1, 0]), 2)
    """

    def __init__(self, rule: Callable[[Batch], Array], cells: int | Sequence[str]) -> None:
        self.rule = rule
        self.num_cells, self.names = _parse_count_or_names("cells", cells)

    def __call__(self, inputs: Batch) -> Tensor:
        return to_cell_indices(self.rule(inputs))


class Groups:
    """A partition with one cell for each group, such as a site or a device, that is stored in the batch.

    Args:
        groups: The number of groups, or their names, which may be numbers. If the names are strings, the batch may
            contain either the names or their indices.
        key: The location of the groups in the batch: a key, a column, an index, or a function ``batch -> groups``.

    Raises:
        ValueError: If a batch contains a name that is not in ``groups``.

    Example:
        >>> Groups(["north", "south"], key="site")({"site": ["south", "south", "north"]})
        tensor([1, 1, 0])
    """

    def __init__(self, groups: int | Sequence[str | int], key: BatchKey) -> None:
        self.key = key
        self.num_cells, self.names = _parse_count_or_names("groups", groups)
        self._index_by_name = {name: index for index, name in enumerate(self.names or ())}
        self._numeric_names = try_as_tensor(np.array(list(groups))) if isinstance(groups, Iterable) else None

    def __call__(self, batch: Batch) -> Tensor:
        groups = get_batch_column(batch, self.key)
        numeric_groups = try_as_tensor(groups if is_array(groups) else np.asarray(groups))
        if numeric_groups is not None and self._numeric_names is None:
            return to_cell_indices(numeric_groups)
        if numeric_groups is not None and self._numeric_names is not None:
            if self._numeric_names.device != numeric_groups.device:
                self._numeric_names = self._numeric_names.to(numeric_groups.device)
            matches = numeric_groups.reshape(-1, 1) == self._numeric_names
            if not numeric_groups.is_cpu or matches.any(1).all():
                return matches.int().argmax(1).where(matches.any(1), -1)
        batch_names = list(map(str, to_numpy(groups).ravel()))
        if unknown_names := sorted(set(batch_names) - set(self._index_by_name)):
            raise LightningBoundsError(
                f"The batch contains the names {unknown_names[:10]}, which were not passed to {type(self).__name__}. "
                "List every name."
            )
        return torch.tensor([self._index_by_name[name] for name in batch_names])


class Labels(Groups):
    """A partition with one cell for each class, read from the target of ``(inputs, target)`` or a dict's ``labels``.

    Args:
        classes: The number of classes, or their names.

    Example:
        >>> Labels(["cat", "dog"])((torch.zeros(3, 8), torch.tensor([1, 0, 1])))
        tensor([1, 0, 1])
    """

    def __init__(self, classes: int | Sequence[str | int]) -> None:
        super().__init__(classes, key=_require_class_labels)
        #: The names of the labels 0, 1 and so on, or None if the names are numbers or were not passed.
        self.class_names = self.names if self._numeric_names is None else None


class FeatureCells:
    """Voronoi cells in a learned feature space, around random validation samples. Suited to text and large images.

    The callback and ``evaluate`` sample the centroids. A sequence of features is averaged over its tokens
    (with the batch's ``attention_mask``, if it has one), and a feature map over its positions.

    Args:
        features: An encoder, ``inputs -> features``; or the name of a layer of the model, as in
            ``named_modules()``. With a layer, each cell keeps its centroid sample while the features change.
        num_cells: The number of cells, or ``auto``.

    Example:
        >>> import lightning_bounds as lb
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
        >>> test = (torch.randn(200, 4), torch.randint(2, (200,)))
        >>> lb.evaluate(model, None, test, cells=FeatureCells("1", 5), progress=False).num_cells
        5
    """

    def __init__(self, features: str | Callable[[Batch], Array], num_cells: int | str = "auto") -> None:
        self.features = features
        self.num_cells = (
            num_cells if num_cells == "auto" else checks.validate_count("num_cells", num_cells, "'auto' or ")
        )


class Product:
    """A partition with one cell for each pair of a cell of ``first`` and a cell of ``second``.

    Args:
        first, second: Any valid ``cells=`` arguments. Their cells i and j give the cell ``i * second.num_cells + j``.

    Raises:
        ValueError: If the product has more than 1,000,000 cells.

    Example:
        >>> both = Product(Cells(lambda x: x[:, 0] > 0, 2), Cells(lambda x: x[:, 1] > 0, 2))
        >>> both(torch.tensor([[1.0, -1.0], [1.0, 1.0]])), both.num_cells
        (tensor([2, 3]), 4)
    """

    def __init__(self, first: "CellsArgument", second: "CellsArgument") -> None:
        self.parts: tuple[Any, Any] = (first, second)
        check_cell_limit(count_requested_cells(self))

    @property
    def num_cells(self) -> int:
        return math.prod(part.num_cells for part in self.parts)

    def __call__(self, inputs: Batch) -> Tensor:
        first, second = self.parts
        return combine_cells(
            to_cell_indices(first(inputs)), to_cell_indices(second(inputs)), second.num_cells
        )


CellsArgument = int | str | FeatureCells | Groups | Cells | Product | Partition


def count_requested_cells(cells: object) -> int:
    """Return the number of cells that the argument ``cells`` requests. A data-dependent number counts as 1."""
    if isinstance(cells, Product):
        return math.prod(map(count_requested_cells, cells.parts))
    count = getattr(cells, "num_cells", cells)
    return int(count) if isinstance(count, int | np.integer) else 1


def check_cell_limit(cell_count: int) -> None:
    """Raise ``LightningBoundsError`` if ``cell_count`` exceeds ``MAX_CELLS``."""
    if cell_count > MAX_CELLS:
        raise LightningBoundsError(
            f"The partition has {cell_count:,} cells, and the limit is {MAX_CELLS:,}. Use fewer cells."
        )


def combine_cells(first: Tensor, second: Tensor, second_cell_count: int) -> Tensor:
    """Return the product cells ``first * second_cell_count + second``, or -1 where ``second`` is out of range."""
    device = second.device if first.is_cpu else first.device
    first, second = first.to(device), second.to(device)
    return (first * second_cell_count + second).where((second >= 0) & (second < second_cell_count), -1)


def to_cell_indices(values: Array) -> Tensor:
    """Convert ``values`` to int64 cell indices. A non-integer becomes -1, which is later rejected as out of range."""
    cells = as_tensor(values)
    if cells.ndim == 0 or cells.numel() != len(cells):
        raise LightningBoundsError(
            f"A partition must give one cell per sample, but gave shape {tuple(cells.shape)}."
        )
    integers = cells.flatten().long()
    return integers.where(integers == cells.flatten(), -1) if cells.is_floating_point() else integers


def find_class_labels(batch: Batch) -> Array | None:
    """Return the class labels of ``batch``, with the argmax of soft labels, or None if it has no such target."""
    parts = get_named_items(batch)
    raw_target = (
        batch[1] if is_pair(batch) else next((parts[key] for key in LABEL_KEYS if key in parts), None)
    )
    target = try_as_tensor(raw_target)
    if target is None:
        return (
            raw_target
            if is_array(raw_target)
            or (isinstance(raw_target, list | tuple) and is_string_list(raw_target, len(raw_target)))
            else None
        )
    if target.ndim not in (1, 2):
        return None
    if target.numel() == len(target):
        return target.flatten()
    return target.argmax(1) if target.is_floating_point() else None


def _require_class_labels(batch: Batch) -> Array:
    """Return the class labels of ``batch``, or raise ``LightningBoundsError`` if it has none."""
    labels = find_class_labels(batch)
    if labels is None:
        raise LightningBoundsError(
            "Labels found no class labels in the batch. Use Groups(classes, key=...) to specify their location."
        )
    return labels


def _parse_count_or_names(
    argument_name: str, cells: int | Sequence[str | int]
) -> tuple[int, list[str] | None]:
    """Return the cell count and the names, or None for them, from ``cells``: a count or a sequence of names."""
    if hasattr(cells, "__len__") and not isinstance(cells, str):
        names = list(map(str, cells.tolist() if hasattr(cells, "tolist") else cells))  # type: ignore[arg-type]
        return checks.validate_count(f"The number of {argument_name}", len(names)), names
    return checks.validate_count(argument_name, cells, "a list of names or "), None
