"""Bounds from proven smoothness constants, which need no validation data.

They are Examples 1 and 2 of Than, Phan and Vu, "Gentle Local Robustness implies Generalization".
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.theory.uncertainty import g2

# The samples may contradict a constant by this fraction, which is float32's rounding.
_RELATIVE_TOLERANCE = 1e-6


def lipschitz_bound(
    losses: ArrayLike,
    cells: ArrayLike,
    *,
    num_cells: int,
    lipschitz: ArrayLike,
    diameters: ArrayLike,
    loss_range: Sequence[float],
    delta: float = 0.05,
) -> float:
    """Return an upper bound on the true risk: mean(losses) + sum_i (n_i / n) min(L_i gamma_i, C) + C g2.

    It holds with probability 1 - delta, even for a model fitted to these samples, provided that they are
    i.i.d., the cells were fixed without them, and the constants are true. The constants must hold on the
    whole of each cell, for the loss as a function of the input *and the target*. Slopes or distances measured
    on samples are too small, and give no bound.

    Args:
        losses: The loss of each of the n training samples.
        cells: Their cells, numbered from 0.
        num_cells: K. The cells must cover the population, so count the empty ones too.
        lipschitz: L_i, the loss's Lipschitz constant in each cell, or one for all. It may be infinite.
        diameters: gamma_i, the diameter of each cell in the same metric, or one for all.
        loss_range: ``(low, high)`` over the whole population. C is its width.
        delta: The probability with which the bound may fail.

    Returns:
        The bound, in the units of the loss.

    Raises:
        ValueError: If the shapes disagree, or the samples contradict the range or the constants.

    Example:
        The loss z^2 on [0, 1], whose mean is 1/3, in ten equal cells:

        >>> z = np.random.default_rng(0).random(100_000)
        >>> slopes = 2 * np.arange(1, 11) / 10
        >>> bound = lipschitz_bound(
        ...     z**2, (10 * z).astype(int), num_cells=10, lipschitz=slopes, diameters=0.1, loss_range=(0, 1)
        ... )
        >>> round(bound, 2)
        0.5
    """
    values = np.asarray(losses, float)
    if values.ndim != 1 or not len(values):
        raise LightningBoundsError(
            f"losses must be one number per training sample, but has shape {values.shape}."
        )
    cell_indices = _parse_cell_indices(cells, len(values), num_cells)
    if len(loss_range) != 2 or not -math.inf < loss_range[0] <= loss_range[1] < math.inf:
        raise LightningBoundsError(f"loss_range must be a finite (low, high), but got {loss_range!r}.")
    low, high = loss_range
    if not ((low <= values) & (values <= high)).all():
        raise LightningBoundsError(
            f"Some losses are NaN or outside loss_range={loss_range!r}. Widen the range."
        )

    slopes = _broadcast_to_cells("lipschitz", lipschitz, num_cells)
    widths = _broadcast_to_cells("diameters", diameters, num_cells)
    # A constant loss or a one-point cell allows no change, even where the other factor is infinite.
    max_changes = np.multiply(slopes, widths, out=np.zeros(num_cells), where=(slopes > 0) & (widths > 0))
    _check_loss_spreads(values, cell_indices, max_changes)

    counts = np.bincount(cell_indices, minlength=num_cells)
    robustness = counts @ np.minimum(max_changes, high - low) / len(values)
    uncertainty = g2(counts, np.ones(num_cells), checks.validate_probability("delta", delta))
    return float(values.mean() + robustness + (high - low) * uncertainty)


def pca_bound(
    components: ArrayLike,
    points: ArrayLike,
    cells: ArrayLike,
    *,
    num_cells: int,
    norms: ArrayLike,
    diameters: ArrayLike,
    delta: float = 0.05,
) -> float:
    """Return an upper bound on the true mean of PCA's loss, -|W z|^2, as a case of :func:`lipschitz_bound`.

    Two losses differ by (z - s)' W'W (z + s). For orthonormal components the loss therefore has the
    Lipschitz constant 2 B_i in cell i, where the paper has 2 d B_i for d components, and the range
    [-max B_i^2, 0]. For any other W both grow by its squared spectral norm.

    Args:
        components: W, one component per row, as scikit-learn's ``components_``.
        points: The training samples z, one per row. They are not centred here.
        cells: Their cells, numbered from 0.
        num_cells: K, with the empty cells.
        norms: B_i, the largest norm that any point of each cell can have, or one for all.
        diameters: The Euclidean diameter of each cell, or one for all.
        delta: The probability with which the bound may fail.

    Returns:
        The bound, in the units of the loss.

    Raises:
        ValueError: If the shapes disagree, or the points contradict ``norms`` or ``diameters``.

    Example:
        Points on an arc of the unit circle, in 20 equal cells. The true mean loss is -0.92.

        >>> turn = np.random.default_rng(0).random(100_000)
        >>> points, cells = np.c_[np.cos(turn - 0.5), np.sin(turn - 0.5)], (20 * turn).astype(int)
        >>> round(pca_bound([[1, 0]], points, cells, num_cells=20, norms=1, diameters=1 / 20), 2)
        -0.73
    """
    weights, samples = np.asarray(components, float), np.asarray(points, float)
    if weights.ndim != 2 or samples.ndim != 2 or weights.shape[1] != samples.shape[1]:
        raise LightningBoundsError(
            f"components and points must be matrices with the same columns, but have shapes {weights.shape} "
            f"and {samples.shape}."
        )
    cell_indices = _parse_cell_indices(cells, len(samples), num_cells)
    radii = _broadcast_to_cells("norms", norms, num_cells)
    if not np.isfinite(radii).all():
        raise LightningBoundsError(
            "norms must be finite in every cell: the bound needs a bounded population."
        )
    if not (np.linalg.norm(samples, axis=1) <= radii[cell_indices] * (1 + _RELATIVE_TOLERANCE)).all():
        raise LightningBoundsError(
            "Some points are NaN or longer than norms allows in their cell. Raise norms."
        )
    squared_spectral_norm = float(np.linalg.norm(weights, 2)) ** 2
    low = -squared_spectral_norm * radii.max() ** 2
    return lipschitz_bound(
        np.maximum(-np.square(samples @ weights.T).sum(1), low),
        cell_indices,
        num_cells=num_cells,
        lipschitz=2 * squared_spectral_norm * radii,
        diameters=diameters,
        loss_range=(low, 0),
        delta=delta,
    )


def _parse_cell_indices(cells: ArrayLike, sample_count: int, num_cells: int) -> np.ndarray:
    """Validate that ``cells`` holds one index below ``num_cells`` for each sample, and return it as int64."""
    indices, max_index = np.asarray(cells), checks.validate_count("num_cells", num_cells) - 1
    if indices.shape != (sample_count,) or indices.dtype.kind not in "iub":
        raise LightningBoundsError(
            f"cells must be one integer for each of the {sample_count} samples, but got {indices.dtype} of shape "
            f"{indices.shape}."
        )
    if ((indices < 0) | (indices > max_index)).any():
        raise LightningBoundsError(
            f"Some cells lie outside 0 to {max_index}. Number them from 0, and count all in num_cells."
        )
    return indices.astype(np.int64)


def _broadcast_to_cells(name: str, constants: ArrayLike, num_cells: int) -> np.ndarray:
    """Validate the non-negative ``constants`` of the argument ``name``, and broadcast them to one per cell."""
    values = np.asarray(constants, float)
    if values.shape not in ((), (num_cells,)) or not (values >= 0).all():
        raise LightningBoundsError(
            f"{name} must be a number of at least 0, or one for each of the {num_cells} cells, "
            f"but got {constants!r}."
        )
    return np.broadcast_to(values, num_cells)


def _check_loss_spreads(losses: np.ndarray, cells: np.ndarray, max_changes: np.ndarray) -> None:
    """Raise if two ``losses`` in one cell differ by more than that cell's entry in ``max_changes``."""
    min_losses = np.full(len(max_changes), np.inf)
    np.minimum.at(min_losses, cells, losses)
    spreads = losses - min_losses[cells]
    worst_index = np.argmax(spreads - max_changes[cells])
    if spreads[worst_index] > max_changes[cells[worst_index]] + _RELATIVE_TOLERANCE * np.abs(losses).max():
        raise LightningBoundsError(
            f"Two losses in cell {cells[worst_index]} differ by {spreads[worst_index]:g}, but its Lipschitz "
            f"constant and diameter allow {max_changes[cells[worst_index]]:g}. Increase `lipschitz` or "
            "`diameters`: they must cover the target too."
        )
