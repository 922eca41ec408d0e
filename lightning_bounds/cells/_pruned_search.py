"""An exact nearest-centroid search that skips most products of ``IntegerSearch`` on data of low effective rank.

A point's *sketch* is its projection on the centroids' principal directions, followed by the norm of the residual. The
distance between two sketches never exceeds that between their points. So a centroid cannot be the nearest if its sketch
distance exceeds the true distance to another centroid, and only the *survivors* of that test are compared in full.
Sketches are quantized to bytes too, and the test allows for their rounding errors.
"""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.cells._integer_matmul import build_exact_product, estimate_integer_speedup
from lightning_bounds.cells._nearest_centroid import (
    CODE_MIDPOINT,
    IntegerSearch,
    compute_row_argmin,
    compute_squared_norms,
)
from lightning_bounds.cells._quantization import MAX_CODE

# The length of a sketch, and the number of standard deviations that a byte covers on each side of the mean.
_SKETCH_LENGTH, _SKETCH_RANGE_STDS = 112, 3
# A generous bound on the rounding error of a float32 sketch, relative to the point's norm.
_ROUNDING_MARGIN = 1e-3
# Costs in float32 multiplications: of testing one pair, of one feature of a survivor, of all other work on
# one feature of a point, and of the overhead of a call.
_SCAN_COST, _SURVIVOR_COST, _FEATURE_COST, _CALL_COST = 15, 10, 50, 10**7
_MAX_PROBE_COUNT = 128


def compute_survivor_budget(centroid_count: int, feature_count: int, row_count: float = math.inf) -> float:
    """Return the number of survivors per row above which the full integer product is faster than pruning."""
    saving = (
        centroid_count * feature_count - _SKETCH_LENGTH * (centroid_count + feature_count)
    ) / estimate_integer_speedup()
    return (saving - _SCAN_COST * centroid_count - _FEATURE_COST * feature_count - _CALL_COST / row_count) / (
        _SURVIVOR_COST * feature_count
    )


class SketchEncoder:
    """A map from codes to sketches, in units of ``step``, whose distances do not exceed those of the points."""

    def __init__(self, codes: Tensor, centre: Tensor) -> None:
        sample = codes[:: -(-len(codes) // 2048)] - centre
        directions = _estimate_principal_directions(sample)
        basis = (directions * (CODE_MIDPOINT / directions.abs().max())).round().double()
        # With this scale, the rounded basis shortens every vector. The squared norm of the residual is then
        # positive, and never so small that float32 would lose it.
        self.scale = -0.5 / (1.005 * float(torch.linalg.matrix_norm(basis, 2)))
        self.project = build_exact_product(basis.T.to(torch.int8), (2 * centre.double() @ basis).long())
        self.step = (
            _SKETCH_RANGE_STDS * max(float((sample @ directions).square().mean().sqrt()), 1) / CODE_MIDPOINT
        )

    def __call__(self, codes: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rounded sketches of ``codes``, whose centred norms are ``norms``, and a bound on each one's error.

        Clipping adds no error, since it only reduces the distances between sketches.
        """
        projections = self.project(codes).float().mul_(self.scale / self.step)
        residuals = (norms / self.step).square() - torch.linalg.vector_norm(projections, dim=1).square()
        sketches = torch.cat([projections.add_(CODE_MIDPOINT), residuals.sqrt_()[:, None]], dim=1).clamp_(
            0, MAX_CODE
        )
        rounded = sketches.round()
        return rounded, torch.linalg.vector_norm(
            sketches.sub_(rounded), dim=1
        ) + _ROUNDING_MARGIN / self.step * norms


class PrunedSearch:
    """A pruned nearest-centroid search for CPUs. It uses the full product where pruning would be slow or inexact."""

    def __init__(self, codes: Tensor) -> None:
        self.full_search = IntegerSearch(codes)
        self.centre = codes.float().mean(0).round()
        self.centroids = (codes - self.centre).contiguous()
        self.centroid_squared_norms = compute_squared_norms(self.centroids).numpy()
        self.sketch_encoder = SketchEncoder(codes, self.centre)
        sketches, errors = self.sketch_encoder(
            codes.float(), torch.from_numpy(self.centroid_squared_norms).float().sqrt()
        )
        self.compute_sketch_scores, self.max_sketch_error = (
            IntegerSearch(sketches.to(torch.int8)).compute_scores,
            float(errors.max()),
        )
        # Estimate the survivors of new points by searching for some centroids' nearest other centroids.
        probe_indices = torch.arange(0, len(codes), -(-len(codes) // _MAX_PROBE_COUNT))
        survivors = self._find_survivors(
            codes[probe_indices].float(), self.centroids[probe_indices], excluded_indices=probe_indices
        )
        self.expected_survivor_count = math.inf if survivors is None else len(survivors) / len(probe_indices)

    def __call__(self, codes: Tensor) -> Tensor:
        max_survivors = compute_survivor_budget(len(self.centroids), codes.shape[1], len(codes))
        cells = (
            self.search_within_budget(codes, max_survivors)
            if self.expected_survivor_count < 0.8 * max_survivors
            else None
        )
        return self.full_search(codes) if cells is None else cells

    def search_within_budget(self, codes: Tensor, max_survivors: float) -> Tensor | None:
        """Return the cells of ``codes``, or None if float32 is inexact or over ``max_survivors`` per row survive."""
        points, centroid_count = codes - self.centre, len(self.centroid_squared_norms)
        survivors = self._find_survivors(codes, points)
        if survivors is None or len(survivors) > max_survivors * len(codes):
            return None
        row_indices = survivors // centroid_count
        centroid_indices, row_starts = (
            survivors - row_indices * centroid_count,
            np.searchsorted(row_indices, np.arange(len(codes))),
        )
        keys = (
            self._compute_pair_scores(points, row_starts, row_indices, centroid_indices) * centroid_count
            + centroid_indices
        )
        return torch.from_numpy(np.minimum.reduceat(keys, row_starts) % centroid_count)

    def _find_survivors(
        self, codes: Tensor, points: Tensor, excluded_indices: Tensor | None = None
    ) -> np.ndarray | None:
        """Return the surviving pairs as flat indices into the rows-by-centroids matrix, or None if float32 is inexact.

        ``points`` are the centred ``codes``. ``excluded_indices`` has one centroid to ignore for each row.
        """
        rows, norms = np.arange(len(points)), torch.linalg.vector_norm(points, dim=1)
        # Below this limit, by Cauchy-Schwarz, every partial sum of x.c is an integer that is exact in float32.
        if float(norms.max()) * math.sqrt(self.centroid_squared_norms.max()) >= 0.99 * 2**24:
            return None
        sketches, errors = self.sketch_encoder(codes, norms)
        scores = self.compute_sketch_scores(sketches)
        if excluded_indices is not None:
            scores[torch.from_numpy(rows), excluded_indices] = torch.inf
        guess_scores = self._compute_pair_scores(points, rows, rows, compute_row_argmin(scores).numpy())
        distances = np.sqrt(guess_scores + (1 + _ROUNDING_MARGIN / 10) * norms.double().square().numpy())
        radii = distances / self.sketch_encoder.step + errors.numpy() + self.max_sketch_error
        # A score is the squared distance of two sketches, minus a term that depends only on the row's sketch.
        score_limits = np.ceil(radii**2 - (sketches * (sketches - 2 * CODE_MIDPOINT)).sum(1).numpy())
        return np.flatnonzero(scores.numpy() <= score_limits.astype(np.float32)[:, None])

    def _compute_pair_scores(
        self, points: Tensor, row_starts: np.ndarray, row_indices: np.ndarray, centroid_indices: np.ndarray
    ) -> np.ndarray:
        """Return ``|c|^2 - 2 x.c`` for each pair of x in ``points[row_indices]`` and c at ``centroid_indices``.

        The pairs are sorted by row, and ``row_starts`` has the index of each row's first pair.
        """
        # This operator computes the dot products of selected pairs of rows without copying the rows.
        dots = torch.ops.aten._embedding_bag_per_sample_weights_backward(
            points,
            self.centroids,
            *(torch.from_numpy(part).long() for part in (centroid_indices, row_starts, row_indices)),
            0,
        )
        return self.centroid_squared_norms[centroid_indices] - 2 * dots.numpy().astype(np.int64)


def _estimate_principal_directions(centred: Tensor) -> Tensor:
    """Return an orthonormal basis near the principal directions of ``centred``, by subspace iteration.

    Any basis gives correct results, and a better one prunes more centroids.
    """
    basis = centred[: _SKETCH_LENGTH - 1].T
    for _ in range(3):
        basis = torch.linalg.qr((centred.T @ (centred @ basis)).double()).Q.float()
    # A random rotation equalizes the variances of the directions, so that one step size suits them all.
    noise = torch.from_numpy(np.random.default_rng(0).standard_normal((basis.shape[1],) * 2, np.float32))
    return basis @ torch.linalg.qr(noise).Q
