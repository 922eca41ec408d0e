"""A report's partition of new inputs, and its stored form, which holds only numbers and strings."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds import _storage as storage
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._schema import BOOLEAN, COUNT, Choice, Fields, ListOf, Number, Text, reject_value
from lightning_bounds.cells._assignment import (
    Assignment,
    PoolingEmbedding,
    ProductAssignment,
    VoronoiAssignment,
    assign_single_cell,
)
from lightning_bounds.cells._shift_detection import MAX_BLOCK_COUNT, CellReference, StatisticsRecorder
from lightning_bounds.cells._voronoi import Voronoi
from lightning_bounds.data._arrays import is_array, select_numeric_values, to_numpy
from lightning_bounds.data._batches import Batch, get_children

_MAX_STORED_CENTROID_VALUES = 2**22
_SIZE_SCHEMA = Number(1, is_integer=True)


class UnstorablePartitionError(Exception):
    """A partition has no stored form. The message is the reason."""


@dataclass(frozen=True, eq=False)
class InputPartition:
    """Maps inputs to cells by ``assignment``. ``reference`` describes the held-out inputs, if they have statistics."""

    assignment: Assignment
    reference: CellReference | None

    def __call__(self, inputs: Batch) -> Tensor:
        return self.assignment(self.assignment.build_external_view(inputs))

    def count_and_test(self, batches: Iterable[Batch]) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the number of new inputs in each cell, and a mask of the cells that fail the two-sample test.

        The mask is None if there is no ``reference`` or no input.

        Raises:
            LightningBoundsError: If an input is NaN or infinite, although no held-out input was.
        """
        reference, cell_count = self.reference, self.assignment.num_cells
        recorder = StatisticsRecorder(self.assignment, block_count=reference.block_count if reference else 0)
        counts = np.zeros(cell_count, np.int64)
        for inputs in batches:
            view = self.assignment.build_external_view(inputs)
            if not (reference and reference.has_missing_values) and _has_missing_values(view.inputs):
                raise LightningBoundsError(
                    "The `inputs` of risk_on have NaN or infinite values, so the held-out losses do not describe "
                    "them. Impute the values as for the held-out data, or drop those rows."
                )
            cells = to_numpy(recorder.assign_batch(view, np.arange(view.size)))
            if ((cells < 0) | (cells >= cell_count)).any():
                raise LightningBoundsError(
                    f"The partition must give cells from 0 to {cell_count - 1}, but got {cells.min()} to {cells.max()}."
                )
            counts += np.bincount(cells, minlength=cell_count)
        return counts, recorder.find_shifted_cells(reference) if reference and counts.any() else None

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, or raise ``UnstorablePartitionError``."""
        columns, reference = self.assignment.columns, self.reference
        if not all(isinstance(name, str | int) for name in columns or ()):
            raise UnstorablePartitionError(
                "its column names are neither strings nor integers, and were not stored"
            )
        return {
            "factors": _encode_factors(self.assignment),
            "columns": columns,
            "reference": reference
            and {
                "counts": reference.counts.tolist(),
                "statistics": _encode_array(reference.statistics),
                "block_count": reference.block_count,
                "has_missing_values": reference.has_missing_values,
            },
        }

    @classmethod
    def from_dict(cls, document: Mapping[str, Any], cell_count: int) -> "InputPartition":
        """Invert :meth:`to_dict` for a report with ``cell_count`` cells. Raise ``DocumentError`` if it is invalid."""
        Fields({"factors": ListOf()}).validate(document, "partition")
        content = storage.require_keys(document, ["factors", "columns", "reference"])
        factors = [
            _decode_factor(factor, f"partition['factors'][{index}]")
            for index, factor in enumerate(content["factors"])
        ]
        if (stored_count := math.prod(factor.num_cells for factor in factors)) != cell_count:
            reject_value("The number of cells of partition", str(cell_count), stored_count)
        assignment = reduce(ProductAssignment, factors, Assignment(assign_single_cell, 1))
        if (columns := content["columns"]) is not None:
            if not isinstance(columns, list) or not all(isinstance(name, str | int) for name in columns):
                reject_value("partition['columns']", "a list of strings or integers", columns)
            assignment.columns = columns
        reference = content["reference"]
        return cls(
            assignment, None if reference is None else _decode_reference(reference, cell_count, len(factors))
        )


def _has_missing_values(inputs: Batch) -> bool:
    if not is_array(inputs):
        return any(map(_has_missing_values, get_children(inputs)))
    values = select_numeric_values(inputs.tocsr().data if hasattr(inputs, "tocsr") else inputs)
    return values is not None and not values.isfinite().all()


def _encode_factors(assignment: Assignment) -> list[dict[str, Any]]:
    """Return the Voronoi partitions whose product is ``assignment``. A single cell is the empty product."""
    if isinstance(assignment, ProductAssignment):
        return [factor for part in assignment.parts for factor in _encode_factors(part)]
    if assignment.rule is assign_single_cell:
        return []
    if (
        not isinstance(assignment, VoronoiAssignment)
        or type(assignment.voronoi) is not Voronoi
        or not isinstance(embedding := assignment.embed, PoolingEmbedding | None)
    ):
        raise UnstorablePartitionError(
            "its cells come from a function or an encoder, which JSON cannot store"
        )
    centroids = assignment.voronoi.centroids
    if centroids.numel() > _MAX_STORED_CENTROID_VALUES:
        raise UnstorablePartitionError(
            f"its centroids have {centroids.numel():,} values, and at most {_MAX_STORED_CENTROID_VALUES:,} are stored"
        )
    pooling = embedding and {"shape": list(embedding.shape), "grid": list(embedding.grid)}
    return [
        {
            "centroids": _encode_array(to_numpy(centroids)),
            "backend": assignment.voronoi.backend,
            "pooling": pooling,
        }
    ]


def _decode_factor(factor: Any, name: str) -> Assignment:
    Fields({"backend": Choice(("auto", "float", "faiss", "triton"))}).validate(factor, name)
    content = storage.require_keys(factor, ["centroids", "backend", "pooling"])
    centroids, embedding = _decode_array(content["centroids"], f"{name}['centroids']"), None
    if (pooling := content["pooling"]) is not None:
        Fields(dict.fromkeys(["shape", "grid"], ListOf(_SIZE_SCHEMA))).validate(pooling, f"{name}['pooling']")
        Number(1, 3).validate(len(pooling["grid"]), f"The length of {name}['pooling']['grid']")
        embedding = PoolingEmbedding(
            tuple(pooling["shape"]), tuple(pooling["grid"]), math.prod(centroids.shape[1:])
        )
    # The default backend gives the same cells as Triton, which the reader may lack.
    backend = "auto" if content["backend"] == "triton" else content["backend"]
    assignment = VoronoiAssignment(embedding, len(centroids))
    assignment.voronoi = Voronoi(torch.from_numpy(centroids), backend)
    return assignment


def _decode_reference(document: Any, cell_count: int, distance_count: int) -> CellReference:
    name = "partition['reference']"
    Fields(
        {
            "counts": ListOf(COUNT, cell_count),
            "block_count": Number(0, MAX_BLOCK_COUNT, is_integer=True),
            "has_missing_values": BOOLEAN,
            "statistics": Fields({}),
        }
    ).validate(document, name)
    counts, block_count = np.array(document["counts"], np.int64), document["block_count"]
    statistics = _decode_array(document["statistics"], f"{name}['statistics']")
    shape = (int(counts.sum()), distance_count + (block_count + 1 if block_count else 0))
    if statistics.shape != shape or not shape[1]:
        reject_value(f"The shape of {name}['statistics']", str(shape), statistics.shape)
    cells = np.repeat(np.arange(cell_count), counts)
    if (statistics[1:] < statistics[:-1])[cells[1:] == cells[:-1]].any():
        reject_value(f"{name}['statistics']", "sorted within each cell", statistics)
    return CellReference(counts, statistics, block_count, document["has_missing_values"])


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    return {"shape": list(array.shape), **storage.compress_columns({"values": array})}


def _decode_array(document: Any, name: str) -> np.ndarray:
    """Invert :func:`_encode_array` for finite floating-point values."""
    Fields({"shape": ListOf(COUNT), "values": ListOf(Text(), 2)}).validate(document, name)
    Choice(("<f4", "<f8", ">f4", ">f8")).validate(document["values"][0], f"The dtype of {name}")
    values = storage.decompress_columns({"values": document["values"]})["values"]
    if not document["shape"] or len(values) != math.prod(document["shape"]):
        reject_value(f"{name}['shape']", f"the shape of {len(values)} values", document["shape"])
    if not np.isfinite(values).all():
        reject_value(name, "finite", values[~np.isfinite(values)][0])
    return values.astype(values.dtype.newbyteorder("=")).reshape(document["shape"])
