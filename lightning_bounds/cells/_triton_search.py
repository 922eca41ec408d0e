"""A Triton kernel that fuses the integer product with the argmin, so that the score matrix is never stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.cells._integer_matmul import MAX_INT32_TERMS
from lightning_bounds.cells._nearest_centroid import CODE_MIDPOINT, compute_squared_norms

# A key is score * 2^24 + centroid index, so the minimum key identifies the first of the nearest centroids.
_INDEX_BITS = 24
TILES = {"ROWS": 128, "CENTROIDS": 128, "FEATURES": 128, "INDEX_BITS": _INDEX_BITS}


@triton.jit
def _least_keys(  # type: ignore[no-untyped-def]
    codes, weights, norms, keys, rows, count, width: tl.constexpr,
    ROWS: tl.constexpr, CENTROIDS: tl.constexpr, FEATURES: tl.constexpr, INDEX_BITS: tl.constexpr,
):  # fmt: skip
    """Lower each row's entry of ``keys`` atomically to its minimum key over one tile of centroids."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    centroid = (tl.program_id(1) * CENTROIDS + tl.arange(0, CENTROIDS)).to(tl.int64)
    dots = tl.zeros((ROWS, CENTROIDS), dtype=tl.int32)
    for start in range(0, width, FEATURES):
        feature = start + tl.arange(0, FEATURES)
        x_mask = (row[:, None] < rows) & (feature[None, :] < width)
        w_mask = (centroid[None, :] < count) & (feature[:, None] < width)
        x = tl.load(codes + row[:, None] * width + feature[None, :], mask=x_mask, other=0)
        w = tl.load(weights + centroid[None, :] * width + feature[:, None], mask=w_mask, other=0)
        dots += tl.dot(x, w, out_dtype=tl.int32)
    norm = tl.load(norms + centroid, mask=centroid < count, other=1 << 36)
    key = ((norm[None, :] - 2 * dots.to(tl.int64)) << INDEX_BITS) + centroid[None, :]
    tl.atomic_min(keys + row, tl.min(key, axis=1), mask=row < rows)


class FusedSearch:
    """A nearest-centroid search on CUDA that runs the fused kernel, and returns the same cells as ``IntegerSearch``."""

    def __init__(self, codes: Tensor) -> None:
        if codes.shape[1] > MAX_INT32_TERMS or len(codes) > 2**22:
            raise LightningBoundsError(
                f"backend='triton' takes up to {MAX_INT32_TERMS:,} features and {2**22:,} centroids. "
                "Use backend='auto'."
            )
        self.weights, self.norms = (codes - CODE_MIDPOINT).contiguous(), compute_squared_norms(codes)

    def __call__(self, codes: Tensor) -> Tensor:
        row_count, (centroid_count, feature_count) = len(codes), self.weights.shape
        keys = torch.full((row_count,), torch.iinfo(torch.int64).max, device=codes.device)
        with torch.cuda.device_of(codes):
            _least_keys[
                triton.cdiv(row_count, TILES["ROWS"]), triton.cdiv(centroid_count, TILES["CENTROIDS"])
            ](
                codes.to(torch.int8).contiguous(),
                self.weights,
                self.norms,
                keys,
                row_count,
                centroid_count,
                feature_count,
                **TILES,
            )
        return keys & (2**_INDEX_BITS - 1)
