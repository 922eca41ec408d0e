"""Brute-force nearest-centroid searches. Each maps a block of rows to int64 cell indices.

The integer searches take the codes of a ``Codebook``. They all give the same result, the lowest index among ties.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_bounds._extras import import_optional
from lightning_bounds.cells._integer_matmul import ProductBuilder, build_exact_product
from lightning_bounds.cells._quantization import MAX_CODE

CentroidSearch = Callable[[Tensor], Tensor]

# Subtracted from the centroids' codes, so that each product is at most 64 * 127 in magnitude.
CODE_MIDPOINT = (MAX_CODE + 1) // 2


def compute_row_argmin(scores: Tensor) -> Tensor:
    """Return the index of the minimum in each row of ``scores``, the lowest among ties."""
    # numpy's argmin is vectorised, and seven times faster than torch's on a CPU.
    return torch.from_numpy(scores.numpy().argmin(1)) if scores.is_cpu else scores.argmin(1)


def compute_squared_norms(codes: Tensor) -> Tensor:
    """Return the squared norm of each row of ``codes``, computed in blocks to bound the memory."""
    return torch.cat([part.int().square_().sum(1) for part in codes.split(max(1, 2**22 // codes.shape[1]))])


class IntegerSearch:
    """An exact nearest-centroid search among the quantized centroids ``codes``.

    For a point x, it finds the centroid c that minimizes ``|c|^2 - 2 x.(c - CODE_MIDPOINT)``. That differs from ``|x -
    c|^2`` by a term that depends only on x.
    """

    def __init__(self, codes: Tensor, product: ProductBuilder = build_exact_product) -> None:
        self.compute_scores = product(codes - CODE_MIDPOINT, compute_squared_norms(codes))

    def __call__(self, codes: Tensor) -> Tensor:
        return compute_row_argmin(self.compute_scores(codes))


class FloatSearch:
    """A nearest-centroid search in centred float64.

    Autocast and TF32 do not affect float64, and it resolves small features next to large ones.
    """

    def __init__(self, centroids: Tensor) -> None:
        self.centre = centroids.mean(0, dtype=torch.float64)
        centred = centroids - self.centre
        self.columns, self.norms = -2 * centred.T, centred.square().sum(1)

    def __call__(self, points: Tensor) -> Tensor:
        centred = (points.to(self.centre.device) - self.centre).nan_to_num_(0, 0, 0)
        return compute_row_argmin(torch.addmm(self.norms, centred, self.columns)).to(points.device)


def create_faiss_index(feature_count: int, device: torch.device) -> Any:
    """Return an empty flat float32 index, on ``device`` if it is a GPU that faiss supports, or else on the CPU."""
    faiss = import_optional("faiss")
    index = faiss.IndexFlatL2(feature_count)
    if device.type == "cuda" and faiss.get_num_gpus():
        return faiss.index_cpu_to_gpus_list(index, gpus=[device.index])
    return index


class FaissSearch:
    """A nearest-centroid search with faiss's flat float32 index, on the device of ``centroids``."""

    def __init__(self, centroids: Tensor) -> None:
        self.centre = centroids.mean(0)
        self.index = create_faiss_index(centroids.shape[1], centroids.device)
        self.index.add(self._to_centred_array(centroids))

    def __call__(self, points: Tensor) -> Tensor:
        return torch.from_numpy(self.index.search(self._to_centred_array(points), 1)[1][:, 0]).to(
            points.device
        )

    def _to_centred_array(self, points: Tensor) -> object:
        """Return ``points`` minus the centroids' mean as a float32 array, with non-finite values set to 0."""
        return (points.to(self.centre.device) - self.centre).nan_to_num_(0, 0, 0).float().cpu().numpy()
