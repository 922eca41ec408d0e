"""Resolution of the ``cells=`` argument into a cell assignment for a specific model and dataset."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import sample_subset
from lightning_bounds.cells._cell_rules import (
    CellsArgument,
    FeatureCells,
    Groups,
    Partition,
    Product,
    check_cell_limit,
    combine_cells,
    count_requested_cells,
    find_class_labels,
    to_cell_indices,
)
from lightning_bounds.cells._features import (
    call_encoder,
    choose_pooling_grid,
    has_meaningful_distances,
    pool_inputs,
    to_feature_vectors,
)
from lightning_bounds.cells._voronoi import Voronoi
from lightning_bounds.data._arrays import Array, as_tensor, get_row_count, select_columns, try_as_tensor
from lightning_bounds.data._batches import (
    Batch,
    get_named_items,
    infer_batch_size,
    iter_arrays,
    move_to_module,
)
from lightning_bounds.data._overlap import SampleSet
from lightning_bounds.data._sources import DataSource, IndexedBatch, StreamSource
from lightning_bounds.scoring._eval_mode import use_eval_mode
from lightning_bounds.scoring._steps import Model

_CENTROID_SEED = 1
# Distances need a float32 copy of the centroids on the device, so larger partitions give none.
_MAX_DISTANCE_CENTROID_VALUES = 2**25


@dataclass(frozen=True)
class BatchView:
    """The parts of one batch that a partition may read."""

    batch: Batch
    inputs: Batch
    size: int
    #: The feature vectors of the model's layers, by layer name.
    layers: Mapping[str, Tensor] = field(default_factory=dict)
    #: Whether these are new inputs from outside the validation data, on which no model has run.
    is_external: bool = False


class AssignmentContext(Protocol):
    """The validation data and the models for which an assignment is built."""

    validation: DataSource
    validation_size: float
    trained_on: SampleSet
    models: list[Model]

    def views(self, ids: np.ndarray, layers: list[str]) -> Iterator[tuple[BatchView, IndexedBatch]]:
        """Yield the validation samples ``ids`` with the features of ``layers``.

        Without ``layers``, two or more samples come in two or more batches, so that varying shapes are detected.
        """


class Assignment:
    """A ``rule`` that maps a ``BatchView`` to cell indices, with the metadata that the report needs."""

    def __init__(
        self, rule: Callable[[BatchView], Any], num_cells: int, names: list[str] | None = None
    ) -> None:
        self.rule, self.num_cells, self.names = rule, num_cells, names
        #: The ids of the validation samples that serve as centroids.
        self.centroid_ids = np.empty(0, np.int64)
        #: The names of the model's layers that the rule reads.
        self.layer_names: list[str] = []
        #: Whether the cells change as the model trains.
        self.depends_on_model = False
        #: Whether the rule reads more of a batch than its inputs.
        self.reads_batch = False
        #: The column names of the inputs, if they are a data frame.
        self.columns: list[str] | None = None

    def __call__(self, view: BatchView) -> Tensor:
        return to_cell_indices(self.rule(view))

    @property
    def reads_only_inputs(self) -> bool:
        """Whether unlabelled inputs can be assigned to cells, without the model."""
        return not (self.depends_on_model or self.reads_batch)

    def is_independent(self) -> bool:
        """Return whether a sample's cell depends on no other validation sample, apart from the centroids."""
        return True

    def update_centroids(self, context: AssignmentContext) -> None:
        """Recompute the centroids with the model's current weights, if they depend on the model."""

    def assign_with_distances(self, view: BatchView) -> tuple[Tensor, list[Tensor]]:
        """Return the cells of ``view``, and each sample's distance to its centroid in each Voronoi partition."""
        return self(view), []

    def build_external_view(self, inputs: Batch) -> BatchView:
        """Return the view of ``inputs``, which come from outside the validation data."""
        inputs = select_columns(inputs, self.columns)
        size = infer_batch_size(inputs) if get_named_items(inputs) else get_row_count(inputs)
        return BatchView(inputs, inputs, size, is_external=True)


def check_cells(cells: CellsArgument) -> None:
    """Raise ``LightningBoundsError`` if ``cells`` is not a valid ``cells=`` argument, or has too many cells."""
    if isinstance(cells, Product):
        for part in cells.parts:
            check_cells(part)
    elif callable(cells) and not isinstance(cells, Partition):
        raise LightningBoundsError(
            "cells= got a function without num_cells. Wrap the function: cells=Cells(function, num_cells)."
        )
    elif not isinstance(cells, Partition | FeatureCells) and not (isinstance(cells, str) and cells == "auto"):
        checks.validate_count("cells", cells, "'auto', a partition, or ")
    check_cell_limit(count_requested_cells(cells))


def build_assignment(cells: CellsArgument, context: AssignmentContext, auto_cell_count: int) -> Assignment:
    """Build the assignment for the argument ``cells``. ``auto_cell_count`` is the Voronoi cell count for ``auto``."""
    if isinstance(cells, Product):
        first, second = (build_assignment(part, context, math.isqrt(auto_cell_count)) for part in cells.parts)
        # Check the count before ``ProductAssignment`` builds a name for each combination.
        _require_enough_samples(first.num_cells * second.num_cells, context.validation_size)
        assignment: Assignment = ProductAssignment(first, second)
    elif isinstance(cells, FeatureCells):
        assignment = _build_feature_assignment(cells, context, auto_cell_count)
    elif isinstance(cells, Voronoi):
        assignment = _UserVoronoiAssignment(cells, context)
    elif not isinstance(cells, int | str | np.integer):
        reads_batch = isinstance(cells, Groups)
        names = getattr(cells, "names", None)
        assignment = Assignment(_PartitionRule(cells, reads_batch), int(cells.num_cells), names)
        assignment.reads_batch = reads_batch
    else:
        assignment = _build_default_assignment(
            auto_cell_count if isinstance(cells, str) else cells, context, is_explicit=cells != "auto"
        )
    _require_enough_samples(assignment.num_cells, context.validation_size)
    return assignment


@dataclass(frozen=True)
class _PartitionRule:
    """A rule that calls ``partition`` on the inputs, or on the whole batch if ``reads_batch``."""

    partition: Callable[[Batch], Array]
    reads_batch: bool = False

    def __call__(self, view: BatchView) -> Any:
        return self.partition(view.batch if self.reads_batch else view.inputs)


class VoronoiAssignment(Assignment):
    """An assignment by ``voronoi``, which must be set before use, in the space of ``embed`` or else of the inputs."""

    voronoi: Voronoi

    def __init__(self, embed: Callable[[BatchView], Tensor] | None, cell_count: int) -> None:
        super().__init__(self._find_nearest_centroids, cell_count)
        self.embed = embed

    def assign_with_distances(self, view: BatchView) -> tuple[Tensor, list[Tensor]]:
        points = self._embed_view(view)
        cells = to_cell_indices(self.voronoi(points))
        # A subclass may transform the points.
        if (
            type(self.voronoi) is not Voronoi
            or self.voronoi.centroids.numel() > _MAX_DISTANCE_CENTROID_VALUES
        ):
            return cells, []
        return cells, [self.voronoi._compute_distances(as_tensor(points), cells)]

    def _embed_view(self, view: BatchView) -> Batch:
        return view.inputs if self.embed is None else self.embed(view)

    def _find_nearest_centroids(self, view: BatchView) -> Tensor:
        return self.voronoi(self._embed_view(view))


class _UserVoronoiAssignment(VoronoiAssignment):
    """An assignment by the user's ``Voronoi``. It is independent if declared so, or built from training samples."""

    def __init__(self, voronoi: Voronoi, context: AssignmentContext) -> None:
        super().__init__(None, voronoi.num_cells)
        self.voronoi = voronoi
        is_independent = voronoi.independent or context.trained_on.contains(voronoi.source_samples)
        self.has_independent_centroids = all(context.validation.ranks.gather(is_independent))

    def is_independent(self) -> bool:
        return self.has_independent_centroids


class _SampledVoronoiAssignment(VoronoiAssignment):
    """An assignment to Voronoi cells around ``cell_count`` random validation samples, in the space of ``embed``."""

    def __init__(
        self,
        embed: Callable[[BatchView], Tensor],
        cell_count: int,
        context: AssignmentContext,
        depends_on_model: bool = False,
    ) -> None:
        super().__init__(embed, cell_count)
        self.depends_on_model = depends_on_model
        self.layer_names = [embed.name] if isinstance(embed, _LayerEmbedding) else []
        self.centroid_ids = _sample_centroid_ids(cell_count, context)
        # A stream has no row indices by which to identify its centroid samples in a later pass.
        self.has_stable_ids = not isinstance(context.validation, StreamSource)
        if not depends_on_model:
            self._build_voronoi(context)

    def is_independent(self) -> bool:
        return self.has_stable_ids and not getattr(self.embed, "is_ragged", False)

    def update_centroids(self, context: AssignmentContext) -> None:
        if self.depends_on_model:
            self._build_voronoi(context)

    def _build_voronoi(self, context: AssignmentContext) -> None:
        """Embed the centroid samples on the leading rank, and build the same ``Voronoi`` on every rank."""

        def embed_centroids() -> Tensor:
            views = context.views(self.centroid_ids, self.layer_names)
            return torch.cat(
                [self._embed_view(view)[numbered_batch.selection].cpu() for view, numbered_batch in views]
            )

        source = context.validation
        self.voronoi = Voronoi(
            source.ranks.run_and_broadcast(embed_centroids, source.leader).nan_to_num(0, 0, 0)
        )


class PoolingEmbedding:
    """An embedding that average-pools inputs to ``grid``, and flattens them to vectors of length ``width``.

    ``shape`` is the expected shape of one input. ``is_ragged`` records whether a sequence had another shape.
    """

    def __init__(self, shape: tuple[int, ...], grid: tuple[int, ...], width: int) -> None:
        self.shape, self.grid, self.width, self.is_ragged = shape, grid, width, False

    def __call__(self, view: BatchView) -> Tensor:
        inputs = as_tensor(view.inputs)
        shape = tuple(inputs.shape[1:])
        if view.is_external and (len(shape) != len(self.shape) or (len(shape) == 1 and shape != self.shape)):
            raise LightningBoundsError(
                f"Each input needs the shape {self.shape} of a held-out one, but has {shape}."
            )
        # The cell of a sequence that is padded to its batch's length depends on the other samples.
        self.is_ragged |= len(self.shape) < 3 and shape != self.shape
        vectors = pool_inputs(inputs, self.grid)
        # The unpooled axes may vary in size too, such as the frame count of a video.
        return pool_inputs(vectors, (self.width,))


@dataclass(frozen=True)
class _EncoderEmbedding:
    """An embedding that runs the user's ``encoder`` in evaluation mode."""

    encoder: Callable[[Batch], Array]

    def __call__(self, view: BatchView) -> Tensor:
        inputs = view.batch if view.inputs is None else view.inputs
        if isinstance(self.encoder, nn.Module):
            device = next((part.device for part in iter_arrays(inputs) if isinstance(part, Tensor)), None)
            inputs = move_to_module(inputs, self.encoder.to(device))
        with use_eval_mode([self.encoder]):
            return to_feature_vectors(call_encoder(self.encoder, inputs), view.batch)


class ProductAssignment(Assignment):
    """An assignment with one cell for each pair of a cell of ``first`` and a cell of ``second``."""

    def __init__(self, first: Assignment, second: Assignment) -> None:
        self.parts = (first, second)
        labels = [part.names or [f"cell {cell}" for cell in range(part.num_cells)] for part in self.parts]
        super().__init__(
            self._combine_parts, first.num_cells * second.num_cells, list(map(", ".join, product(*labels)))
        )
        self.centroid_ids = np.union1d(first.centroid_ids, second.centroid_ids)
        self.layer_names = sorted({*first.layer_names, *second.layer_names})
        self.depends_on_model = first.depends_on_model or second.depends_on_model
        self.reads_batch = first.reads_batch or second.reads_batch

    def is_independent(self) -> bool:
        return all(part.is_independent() for part in self.parts)

    def update_centroids(self, context: AssignmentContext) -> None:
        for part in self.parts:
            part.update_centroids(context)

    def assign_with_distances(self, view: BatchView) -> tuple[Tensor, list[Tensor]]:
        (first, first_distances), (second, second_distances) = (
            part.assign_with_distances(view) for part in self.parts
        )
        return combine_cells(first, second, self.parts[1].num_cells), first_distances + second_distances

    def _combine_parts(self, view: BatchView) -> Tensor:
        return combine_cells(self.parts[0](view), self.parts[1](view), self.parts[1].num_cells)


@dataclass(frozen=True)
class _LabelRule:
    """A rule that uses the class label as the cell, clamped to the range from 0 to ``max_label``."""

    max_label: int

    def __call__(self, view: BatchView) -> Tensor:
        return to_cell_indices(find_class_labels(view.batch)).clamp(0, self.max_label)


@dataclass(frozen=True)
class _LayerEmbedding:
    """An embedding that returns the features of the model's layer ``name``."""

    name: str

    def __call__(self, view: BatchView) -> Tensor:
        return view.layers[self.name]


def _build_feature_assignment(
    cells: FeatureCells, context: AssignmentContext, auto_cell_count: int
) -> Assignment:
    """Build the assignment for ``FeatureCells``. It depends on the model if it uses a layer or shares a parameter."""
    cell_count = auto_cell_count if isinstance(cells.num_cells, str) else cells.num_cells
    if isinstance(cells.features, str):
        return _SampledVoronoiAssignment(
            _LayerEmbedding(cells.features), cell_count, context, depends_on_model=True
        )
    model_parameter_ids = {id(weight) for model in context.models for weight in _list_parameters(model)}
    is_trained = any(id(weight) in model_parameter_ids for weight in _list_parameters(cells.features))
    return _SampledVoronoiAssignment(
        _EncoderEmbedding(cells.features), cell_count, context, depends_on_model=is_trained
    )


def _list_parameters(model: object) -> list[Tensor]:
    return list(model.parameters()) if isinstance(model, nn.Module) else []


def _build_default_assignment(cell_count: int, context: AssignmentContext, is_explicit: bool) -> Assignment:
    """Build ``cell_count`` Voronoi cells in the pooled inputs.

    If the inputs have no meaningful distances, raise if ``is_explicit``. Otherwise fall back to one cell for each
    class, or to a single cell.
    """
    if cell_count == 1:
        return Assignment(assign_single_cell, 1)
    source = context.validation
    ids = _sample_centroid_ids(cell_count, context)
    pooling = source.ranks.run_and_broadcast(
        lambda: _infer_pooling(view for view, _ in context.views(ids, [])), source.leader
    )
    if pooling is not None:
        return _SampledVoronoiAssignment(pooling, cell_count, context)
    if is_explicit:
        raise LightningBoundsError(
            f"cells={cell_count} asks for Voronoi cells, but the inputs are not tensors of real numbers of one shape. "
            "Select the data to partition with inputs=, or use FeatureCells, Labels or cells='auto'."
        )
    class_count = source.ranks.run_and_broadcast(lambda: _count_classes(context), source.leader)
    if not 1 < class_count <= context.validation_size:
        return Assignment(assign_single_cell, 1)
    assignment = Assignment(
        _LabelRule(class_count - 1), class_count, [f"label {label}" for label in range(class_count)]
    )
    assignment.reads_batch = True
    return assignment


def assign_single_cell(view: BatchView) -> Tensor:
    """Assign every sample to cell 0."""
    return torch.zeros(view.size, dtype=torch.int64)


def _infer_pooling(views: Iterable[BatchView]) -> PoolingEmbedding | None:
    """Return a pooling for the inputs of ``views``, or None if they lack distances or are ragged sequences."""
    batches: list[Any] = [try_as_tensor(view.inputs) for view in views]
    if not all(map(has_meaningful_distances, batches)):
        return None
    shapes = {tuple(inputs.shape[1:]) for inputs in batches}
    if len(shapes) > 1 and batches[0].ndim < 4:
        return None
    grid = choose_pooling_grid(batches[0])
    return PoolingEmbedding(tuple(batches[0].shape[1:]), grid, pool_inputs(batches[0], grid).shape[1])


def _count_classes(context: AssignmentContext) -> int:
    """Return the number of classes, or 0 unless the targets look like labels that cover half of ``0..max``."""
    label_batches = []
    for view, _ in context.views(context.validation.ids, []):
        if not isinstance(labels := find_class_labels(view.batch), Tensor):
            return 0
        label_batches.append(to_cell_indices(labels).cpu())
    labels = torch.cat(label_batches)
    class_count = int(labels.max()) + 1
    # Integer regression targets, unlike labels, are mostly distinct or far apart.
    return (
        class_count
        if labels.min() >= 0 and class_count <= 2 * len(labels.unique()) <= max(len(labels), 4)
        else 0
    )


def _sample_centroid_ids(cell_count: int, context: AssignmentContext) -> np.ndarray:
    """Return the ids of ``cell_count`` random validation samples, which are the same on every rank."""
    source = context.validation
    ids = source.ranks.run_and_broadcast(
        lambda: sample_subset(source.ids, cell_count, _CENTROID_SEED), source.leader
    )
    _require_enough_samples(cell_count, len(ids))
    return ids


def _require_enough_samples(cell_count: int, sample_count: float) -> None:
    """Raise ``LightningBoundsError`` if ``cell_count`` exceeds ``MAX_CELLS`` or ``sample_count``."""
    check_cell_limit(cell_count)
    if cell_count > sample_count:
        raise LightningBoundsError(
            f"There are {cell_count:,} cells but only {sample_count:,} held-out samples. "
            "Use fewer cells, or cells='auto'."
        )
