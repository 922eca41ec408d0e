"""The Voronoi partition, which assigns each input to its nearest centroid."""

import math
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._extras import import_optional
from lightning_bounds._randomness import isolate_rng, sample_subset
from lightning_bounds.cells._nearest_centroid import (
    CentroidSearch,
    FaissSearch,
    FloatSearch,
    IntegerSearch,
    create_faiss_index,
)
from lightning_bounds.cells._pruned_search import PrunedSearch, compute_survivor_budget
from lightning_bounds.cells._quantization import Codebook
from lightning_bounds.data._arrays import Array, as_tensor, get_float64_device
from lightning_bounds.data._batches import Batch, Data, get_first_item
from lightning_bounds.data._loaders import as_loader, build_sample_set
from lightning_bounds.data._overlap import SampleSet
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._sources import StreamSource, create_source

# The number of elements in one block of work, chosen to fit in a CPU's cache and to saturate a GPU.
_CPU_BLOCK_ELEMENTS, _GPU_BLOCK_ELEMENTS = 2**21, 2**27
# The maximum number of centroid elements for ``PrunedSearch``.
_MAX_PRUNED_ELEMENTS = 2**27
# Triton cannot compile a product of bytes for a GPU before Ampere.
TRITON_CAPABILITY = (8, 0)
# With fewer multiplications in a call, launching the kernel costs more than it saves.
_MIN_TRITON_PRODUCTS = 2**32
_KMEANS_SAMPLES_PER_CELL = 256


class Voronoi:
    """A partition that assigns each input to its nearest centroid. Inputs are flattened, and may be on any device.

    Inputs with many features are quantized to small integers, whose distances are exact, so a sample's cell never
    depends on its batch, the device or autocast. Inputs with few or badly scaled features use float64. Memory use is
    bounded for any number of inputs.

    Args:
        centroids: One centroid per row, each with the shape of an input.
        backend: ``auto``; ``float`` (float64); ``faiss`` (its flat float32 index); or ``triton``. On a CUDA
            device of compute capability 8.0 or later, ``auto`` uses a fused Triton kernel for calls with at least
            2^32 multiplications, if Triton works there. ``triton`` uses it for any size, and raises if it fails.
        independent: Whether the centroids were chosen without the validation data. Unless this is True or they
            can be traced to the training data, the cells' intervals are reported as estimates.

    Raises:
        ValueError: If a centroid is not finite, or the inputs and the centroids differ in their number of features.

    Example:
        >>> partition = Voronoi(torch.tensor([[0.0, 0.0], [1.0, 1.0]]))
        >>> partition(torch.tensor([[0.9, 0.8], [0.1, 0.3]])), partition.num_cells
        (tensor([1, 0]), 2)
    """

    def __init__(self, centroids: Array, backend: str = "auto", independent: bool = False) -> None:
        self.backend = checks.validate_choice("backend", backend, ("auto", "float", "faiss", "triton"))
        self.independent = independent
        self.source_samples = SampleSet(centroids)
        centroids = as_tensor(centroids)
        if centroids.ndim == 0 or centroids.numel() == 0:
            raise LightningBoundsError(
                f"centroids needs one row per cell, but has shape {tuple(centroids.shape)}."
            )
        self.centroids = centroids.to(
            torch.float64 if centroids.dtype == torch.float64 else torch.float32, copy=True
        )
        self._points = self.centroids.reshape(len(centroids), -1)
        if not all(extreme.isfinite() for extreme in self._points.aminmax()):
            raise LightningBoundsError(
                "centroids holds NaN or infinite values. Fill them in, or drop those rows."
            )
        self._codebook = Codebook.fit(self._points.cpu()) if backend in ("auto", "triton") else None
        self._searches: dict[torch.device, CentroidSearch] = {}
        self._points_by_device: dict[torch.device, Tensor] = {}

    @classmethod
    def sample(cls, data: Data, k: int, seed: int = 0, **options: Any) -> "Voronoi":
        """Return a partition whose centroids are random samples of ``data``.

        Args:
            data: An array, a dataset or a loader.
            k: The number of cells.
            seed: The random seed of the sampling.
            options: Keyword arguments of the constructor, such as ``backend``.
        """
        k = checks.validate_count("k", k)
        partition = cls(_sample_inputs(data, k, k, checks.validate_seed(seed)), **options)
        partition.source_samples = build_sample_set(data)
        return partition

    @classmethod
    def kmeans(cls, data: Data, k: int, seed: int = 0, iterations: int = 20, **options: Any) -> "Voronoi":
        """Return a partition from faiss's k-means on up to 256 random samples per cell. This requires a faiss extra.

        Args:
            data: An array, a dataset or a loader. With faiss-gpu, k-means runs on the GPU that holds it, if any.
            k: The number of cells.
            seed: The random seed of the sampling and of k-means.
            iterations: The number of k-means iterations.
            options: Keyword arguments of the constructor, such as ``backend``.
        """
        faiss = import_optional("faiss")
        k, seed, iterations = (
            checks.validate_count("k", k),
            checks.validate_seed(seed),
            checks.validate_count("iterations", iterations),
        )
        samples = _sample_inputs(data, k, _KMEANS_SAMPLES_PER_CELL * k, seed)
        points = samples.reshape(len(samples), -1).cpu().double()
        centre = points.mean(0)
        clustering = faiss.Clustering(points.shape[1], k)
        # faiss takes a signed 32-bit seed, and reads the clock for a negative one.
        clustering.niter, clustering.seed, clustering.min_points_per_centroid = iterations, seed % 2**31, 1
        clustering.train(
            (points - centre).float().numpy(), create_faiss_index(points.shape[1], samples.device)
        )
        centroids = torch.from_numpy(faiss.vector_to_array(clustering.centroids)).view(k, -1) + centre
        centroids = centroids if samples.dtype == torch.float64 else centroids.float()
        partition = cls(centroids.view(k, *samples.shape[1:]).to(samples.device), **options)
        partition.source_samples = build_sample_set(data)
        return partition

    @property
    def num_cells(self) -> int:
        return len(self.centroids)

    @property
    def uses_integers(self) -> bool:
        """Whether the inputs are quantized to integers, and not compared as floats."""
        return self._codebook is not None

    def __call__(self, inputs: Batch) -> Tensor:
        """Return the index of the nearest centroid for each of ``inputs``, on their device."""
        points, feature_count = as_tensor(inputs), self._points.shape[1]
        if points.ndim == 0 or math.prod(points.shape[1:]) != feature_count:
            raise LightningBoundsError(
                f"The centroids have shape {tuple(self.centroids.shape[1:])}, so the inputs need one row of "
                f"{feature_count} numbers per sample, but they have shape {tuple(points.shape)}."
            )
        device = points.device
        if not len(points):
            return torch.empty(0, dtype=torch.int64, device=device)
        with (
            torch.autocast(device.type, enabled=False)
            if torch.is_autocast_enabled(device.type)
            else nullcontext()
        ):
            if device not in self._searches:
                self._searches[device] = self._build_search(device)
            return self._searches[device](points)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_searches": {}, "_points_by_device": {}}

    def __repr__(self) -> str:
        return f"Voronoi({self.num_cells} centroids of shape {tuple(self.centroids.shape[1:])})"

    def _compute_distances(self, points: Tensor, cells: Tensor) -> Tensor:
        """Return the float32 distance from each of ``points`` to the centroid of its cell in ``cells``."""
        if points.device not in self._points_by_device:
            self._points_by_device[points.device] = self._points.float().to(points.device)
        centroids = self._points_by_device[points.device][cells]
        return torch.linalg.vector_norm(centroids.sub_(points.reshape(centroids.shape).float()), dim=1)

    def _build_search(self, device: torch.device) -> CentroidSearch:
        """Return the search for inputs on ``device``, which takes any number of them in their own shape."""
        block_size = max(
            32,
            (_CPU_BLOCK_ELEMENTS if device.type == "cpu" else _GPU_BLOCK_ELEMENTS) // max(self._points.shape),
        )
        if self._codebook is None:
            points = self._points.to(get_float64_device(device))
            return _split_into_blocks(
                (FaissSearch if self.backend == "faiss" else FloatSearch)(points), block_size
            )
        if self._points.dtype == torch.float64:
            device = get_float64_device(device)
        encode = self._codebook.to(self._points.device).encode
        blocks = self._points.split(max(1, _CPU_BLOCK_ELEMENTS // self._points.shape[1]))
        codes = torch.cat([encode(block).to(device, torch.int8) for block in blocks])
        codebook = self._codebook.to(device)
        search = self._build_integer_search(codes)
        return _split_into_blocks(
            lambda block: search(codebook.encode(block.to(device))).to(block.device), block_size
        )

    def _build_integer_search(self, codes: Tensor) -> CentroidSearch:
        """Return the fastest search among the encoded centroids ``codes``. All give the same cells."""
        if (
            codes.is_cpu
            and codes.numel() <= _MAX_PRUNED_ELEMENTS
            and compute_survivor_budget(*codes.shape) > 8
        ):
            return PrunedSearch(codes)
        if not codes.is_cuda or torch.cuda.get_device_capability(codes.device) < TRITON_CAPABILITY:
            return IntegerSearch(codes)
        return _build_fused_search(codes) if self.backend == "triton" else _CudaSearch(codes)


def _build_fused_search(codes: Tensor) -> CentroidSearch:
    """Import Triton, and return the fused search among the encoded centroids ``codes``."""
    import_optional("triton")
    from lightning_bounds.cells._triton_search import FusedSearch

    return FusedSearch(codes)


class _CudaSearch:
    """A search that uses the Triton kernel for large blocks, and torch for small blocks or if Triton fails."""

    def __init__(self, codes: Tensor) -> None:
        self._products_per_row, self._can_fuse = codes.numel(), True
        self._get_fused_search = cache(partial(_build_fused_search, codes))
        self._get_torch_search = cache(partial(IntegerSearch, codes))

    def __call__(self, block: Tensor) -> Tensor:
        if self._can_fuse and len(block) * self._products_per_row >= _MIN_TRITON_PRODUCTS:
            try:
                return self._get_fused_search()(block)
            except Exception:  # Triton is missing, has no C compiler, or does not support these sizes.
                self._can_fuse = False
        return self._get_torch_search()(block)


def _split_into_blocks(search: CentroidSearch, block_size: int) -> CentroidSearch:
    """Return a search that flattens its inputs, and passes ``search`` at most ``block_size`` at a time."""

    def search_blocks(points: Tensor) -> Tensor:
        if len(points) <= block_size:
            return search(points.reshape(len(points), -1))
        return torch.cat([search_blocks(block) for block in points.split(block_size)])

    return search_blocks


def _sample_inputs(data: Data, min_count: int, max_count: int, seed: int) -> Tensor:
    """Return up to ``max_count`` random inputs from all of ``data``. Raise if it has fewer than ``min_count``."""
    source = create_source(as_loader(data), RankGroup())
    with isolate_rng(seed, data):
        if isinstance(source, StreamSource):
            source.scan_stream(math.inf)
        if len(source.ids) < min_count:
            raise LightningBoundsError(
                f"k={min_count} cells need at least as many samples, but the data has {len(source.ids)}. Lower k."
            )
        ids = sample_subset(source.ids, max_count, seed)
        return torch.cat(
            [
                as_tensor(get_first_item(numbered_batch.batch))[numbered_batch.selection]
                for numbered_batch in source.read_batches(ids)
            ]
        ).nan_to_num(0, 0, 0)
