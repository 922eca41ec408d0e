"""Quantization of points to 7-bit *codes*, whose distances are exact for any batch, device or autocast mode."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Only 7 bits: AVX2 sums pairs of byte products in 16 bits, which would saturate with 8-bit codes.
MAX_CODE = 127
_MIN_FEATURES, _MIN_CENTROIDS = 64, 16
_MAX_RELATIVE_ERROR = 0.05
_MAX_PROBE_COUNT = 128


@dataclass(frozen=True)
class Codebook:
    """An affine quantizer, with an ``origin`` for each feature and one ``scale`` for all, to preserve distances."""

    origin: Tensor
    scale: float

    @classmethod
    def fit(cls, centroids: Tensor) -> "Codebook | None":
        """Return a codebook for ``centroids``, or None if quantization would distort their distances.

        That is the case with few features or centroids, or with features of very different scales.
        """
        centroid_count, feature_count = centroids.shape
        if feature_count < _MIN_FEATURES or centroid_count < _MIN_CENTROIDS:
            return None
        low, high = centroids.amin(0).double(), centroids.amax(0).double()
        span = float((high - low).max())
        if not 1e-30 < span < 1e30:
            return None
        codebook = cls((low + high - span).div(2).to(centroids.dtype), MAX_CODE / span)
        probes = centroids[:: -(-centroid_count // _MAX_PROBE_COUNT)]
        unrounded = (probes - codebook.origin).double() * codebook.scale
        errors = (unrounded - codebook.encode(probes)).norm(dim=1)
        distances = torch.cdist(unrounded, unrounded)
        neighbor_distances = distances.where(distances > 0.01, torch.inf).amin(1)
        return codebook if errors.median() <= _MAX_RELATIVE_ERROR * neighbor_distances.median() else None

    def to(self, device: torch.device) -> "Codebook":
        return Codebook(self.origin.to(device), self.scale)

    def encode(self, points: Tensor) -> Tensor:
        """Quantize ``points`` to integers from 0 to ``MAX_CODE``, stored as float32.

        Each step is a single IEEE operation, so all devices give the same codes.
        """
        return (points - self.origin).mul_(self.scale).clamp_(0, MAX_CODE).nan_to_num_(0).round_().float()
