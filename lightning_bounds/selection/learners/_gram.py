"""Batched least squares for many design matrices on many folds, from one small matrix per fold.

The Gram matrix Z'Z of a set of rows is stored as the triangular factor R of Z = QR. Factors can be merged without the
cancellation error of subtracting a fold from the total, and a design that is too collinear for the normal equations
can be solved from R at full precision.

In shapes, d is the number of input columns, k the number of columns of a design, and t the number of targets.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_EPS = torch.finfo(torch.float64).eps
# A column within this fraction of its norm of the span of other columns has an error of 1e-10 in a Gram matrix.
_MIN_RELATIVE_PIVOT = 1e-3
_MAX_SCALE_RATIO = 1e6


def compute_r_factor(blocks: Iterable[Tensor]) -> Tensor:
    """Return R such that R'R is the Gram matrix of the row-wise concatenated `blocks`, read one at a time."""
    blocks = iter(blocks)
    merged = torch.linalg.qr(next(blocks), mode="r").R
    for block in blocks:
        merged = torch.linalg.qr(torch.cat([merged, block]), mode="r").R
    return merged


def compute_complement_factors(fold_factors: list[Tensor]) -> Tensor:
    """Return, for each fold's QR factor R in `fold_factors`, the R factor of the rows of all the other folds.

    It takes a linear number of merges. The result is padded with rows of zeros. To save memory, it also serves as the
    buffer for the suffix factors.
    """
    width = fold_factors[0].shape[1]
    factors = fold_factors[0].new_zeros(len(fold_factors), min(sum(map(len, fold_factors)), width), width)
    row_count = factors.shape[1]
    for index in range(len(fold_factors) - 1, 0, -1):
        factors[index - 1] = compute_r_factor([torch.cat([fold_factors[index], factors[index]])])[:row_count]
    prefix_factor = fold_factors[0][:0]
    for index, fold_factor in enumerate(fold_factors):
        factors[index] = compute_r_factor([torch.cat([prefix_factor, factors[index]])])[:row_count]
        prefix_factor = compute_r_factor([torch.cat([prefix_factor, fold_factor])])
    return factors


@dataclass(frozen=True)
class SubsetDesigns:
    """A batch of designs that each select k columns. `index` has the shape (designs, k)."""

    index: Tensor

    def reduce_columns(self, per_column: Tensor) -> Tensor:
        """Select each design's rows of `per_column`: (folds, d, m) -> (folds, designs, k, m)."""
        return per_column[:, self.index]

    def reduce_gram(self, gram: Tensor) -> Tensor:
        """Return each design's Gram matrix from the full `gram`: (folds, d, d) -> (folds, designs, k, k)."""
        flat_indices = self.index[:, :, None] * gram.shape[1] + self.index[:, None, :]
        return (
            gram.flatten(1)
            .gather(1, flat_indices.view(1, -1).expand(len(gram), -1))
            .view(len(gram), *flat_indices.shape)
        )

    def expand_coefficients(self, coefficients: Tensor, width: int) -> Tensor:
        """Scatter `coefficients` to all d = `width` columns: (folds, designs, k, t) -> (folds, designs, d, t)."""
        fold_count, design_count, _, target_count = coefficients.shape
        index = self.index[None, :, :, None].expand_as(coefficients)
        return coefficients.new_zeros(fold_count, design_count, width, target_count).scatter_(
            2, index, coefficients
        )

    def take_designs(self, indices: Tensor) -> "SubsetDesigns":
        """Return the batch of the designs at `indices`."""
        return SubsetDesigns(self.index[indices])


@dataclass(frozen=True)
class PartitionDesigns:
    """A batch of designs whose k columns are sums of input columns. `membership` has the shape (designs, k, d)."""

    membership: Tensor

    def reduce_columns(self, per_column: Tensor) -> Tensor:
        """Sum the rows of `per_column` within each block: (folds, d, m) -> (folds, designs, k, m)."""
        return torch.einsum("bkd,fdm->fbkm", self.membership, per_column)

    def reduce_gram(self, gram: Tensor) -> Tensor:
        """Return each design's Gram matrix from the full `gram`: (folds, d, d) -> (folds, designs, k, k)."""
        return torch.einsum("fbkd,bld->fbkl", self.reduce_columns(gram), self.membership)

    def expand_coefficients(self, coefficients: Tensor, width: int) -> Tensor:
        """Copy each block's coefficient to its columns: (folds, designs, k, t) -> (folds, designs, d, t)."""
        return torch.einsum("bkd,fbkt->fbdt", self.membership, coefficients)

    def take_designs(self, indices: Tensor) -> "PartitionDesigns":
        """Return the batch of the designs at `indices`."""
        return PartitionDesigns(self.membership[indices])


class NormalEquations:
    """The normal equations of the training rows of several folds.

    Args:
        factors: The R factors of the centred inputs and targets, with the shape (folds, rows, d + t). They are stored
            and modified in place, because a copy is large with many folds.
        rounding_norms: The norm that rounding error alone could give each column, with the shape (folds, d).
    """

    def __init__(self, factors: Tensor, rounding_norms: Tensor) -> None:
        self.width = rounding_norms.shape[1]
        inputs, self._targets = factors[..., : self.width], factors[..., self.width :]
        is_constant = inputs.norm(dim=1) <= rounding_norms
        self._columns = inputs.mT.masked_fill_(is_constant[..., None], 0)
        self._rounding_norms = rounding_norms.masked_fill(is_constant, 0)[..., None]
        self._column_norms = self._columns.norm(dim=2, keepdim=True)
        self._min_pivots = _MIN_RELATIVE_PIVOT * self._column_norms + 100 * self._rounding_norms
        self._gram = self._columns @ self._columns.mT
        self._moments = self._columns @ self._targets
        # A constant column alone then gets the coefficient 0 without leaving the fast path.
        self._subset_gram = (
            self._gram + torch.diag_embed(is_constant.to(self._gram)) if is_constant.any() else self._gram
        )

    def solve(self, designs: SubsetDesigns | PartitionDesigns) -> Tensor:
        """Return the least-squares coefficients of each of `designs` on every fold: (folds, designs, inputs, targets).

        It uses a Cholesky factorization, and falls back to an SVD for collinear designs.
        """
        gram = designs.reduce_gram(self._subset_gram if isinstance(designs, SubsetDesigns) else self._gram)
        cholesky_factor, error_codes = torch.linalg.cholesky_ex(gram)
        coefficients = torch.cholesky_solve(designs.reduce_columns(self._moments), cholesky_factor)
        is_stable = (
            cholesky_factor.diagonal(dim1=2, dim2=3) > designs.reduce_columns(self._min_pivots)[..., 0]
        )
        collinear_indices = (~is_stable.all(dim=2) | (error_codes > 0)).any(dim=0).nonzero()[:, 0]
        if len(collinear_indices):
            coefficients[:, collinear_indices] = self._solve_collinear(
                designs.take_designs(collinear_indices)
            )
        return designs.expand_coefficients(coefficients, self.width)

    def _solve_collinear(self, designs: SubsetDesigns | PartitionDesigns) -> Tensor:
        """Return the minimum-norm solution by SVD. The numerical rank does not depend on the scale of the columns."""
        columns, rounding_norms = (
            designs.reduce_columns(self._columns),
            designs.reduce_columns(self._rounding_norms),
        )
        norms = columns.norm(dim=3, keepdim=True)
        is_constant = norms <= rounding_norms
        norms = norms.masked_fill(is_constant, torch.inf)  # Dividing by it removes the column.
        right_vectors, singular_values, left_vectors = torch.linalg.svd(columns / norms, full_matrices=False)
        singular_values = singular_values[..., None]
        in_rank = singular_values > right_vectors.abs().mT @ (rounding_norms / norms) + 64 * _EPS
        coordinates = torch.where(in_rank, left_vectors @ self._targets[:, None] / singular_values, 0)
        right_vectors = right_vectors * in_rank.mT

        # Among equal fits take the minimum norm in the original scale, as scikit-learn does. The choice
        # matters where columns are collinear in the training rows alone.
        max_norms = norms.masked_fill(is_constant, 0).amax(dim=2, keepdim=True)
        scales = (norms / max_norms).clamp(1 / _MAX_SCALE_RATIO, 1)
        solution = scales * (torch.linalg.pinv((scales * right_vectors).mT, rtol=1e-12) @ coordinates)
        # Correct the previous line's rounding error.
        solution += right_vectors @ (coordinates - right_vectors.mT @ solution)
        return solution / norms


def compute_rounding_norms(shifted: Tensor, shift: Tensor, num_rows: Tensor) -> Tensor:
    """Return an upper bound on the norm of each column's rounding error, from the data and from QR.

    `shifted` holds each fold's R factor of the rows minus `shift`, and `num_rows` each fold's total row weight. The
    result has the shape (folds, columns).
    """
    return _EPS * (128 * shifted.norm(dim=1) + 4 * num_rows.sqrt()[:, None] * shift.abs())
