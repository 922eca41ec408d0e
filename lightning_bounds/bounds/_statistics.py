"""Per-cell statistics from stored losses or from histograms, computed without enumerating pairs of samples.

In an array with a leading axis of length 2, index 0 is the validation sample and index 1 the training sample.
"""

import math

import numpy as np

from lightning_bounds.scoring._ranges import Range
from lightning_bounds.theory.gaffke import Histogram
from lightning_bounds.theory.holdout import Moments
from lightning_bounds.theory.local import CellStatistics


def summarize_losses(
    losses: np.ndarray, cell_keys: np.ndarray, num_cells: int, loss_range: Range | None
) -> CellStatistics:
    """Compute per-cell statistics from `losses`. `cell_keys` is the cell, plus `num_cells` for a training sample."""
    min_loss, span = float(losses.min()), float(losses.max() - losses.min())
    low, width = (loss_range[0], loss_range[1] - loss_range[0]) if loss_range else (min_loss, span or 1.0)

    # Sorting integers that pack the cell key above the quantized loss is several times faster than an argsort.
    loss_bit_count = min(52, 63 - (2 * num_cells).bit_length())
    resolution = math.ldexp(1.0, max(math.frexp(span)[1] + 1 - loss_bit_count, -1000))
    packed_keys = np.rint((losses - min_loss) / resolution).astype(np.int64)
    packed_keys |= cell_keys << loss_bit_count
    packed_keys.sort()
    unit_losses = (packed_keys & ((1 << loss_bit_count) - 1)) * (resolution / width)
    unit_losses += (min_loss - low) / width

    cell_offsets = np.searchsorted(
        packed_keys, np.arange(2 * num_cells + 1, dtype=np.int64) << loss_bit_count
    )
    counts = np.diff(cell_offsets).reshape(2, num_cells)
    is_nonempty, starts, ends = counts > 0, cell_offsets[:-1].reshape(2, -1), cell_offsets[1:].reshape(2, -1)
    totals, lowest, highest = (np.full(counts.shape, fill_value) for fill_value in (0.0, np.inf, -np.inf))
    totals[is_nonempty] = np.add.reduceat(unit_losses, starts[is_nonempty])
    lowest[is_nonempty], highest[is_nonempty] = (
        unit_losses[starts[is_nonempty]],
        unit_losses[ends[is_nonempty] - 1],
    )

    val_count = cell_offsets[num_cells]
    val_losses, val_cells = unit_losses[:val_count], packed_keys[:val_count] >> loss_bit_count
    insertion_indices = np.searchsorted(packed_keys, packed_keys[:val_count] + (num_cells << loss_bit_count))
    distance_sums = _sum_distances(
        val_losses, unit_losses, starts[1, val_cells], insertion_indices, ends[1, val_cells]
    )
    sensitivity = np.bincount(val_cells, distance_sums, num_cells) / np.maximum(counts[0], 1)
    if (is_train_only := is_nonempty[1] & ~is_nonempty[0]).any():
        train_losses, sorted_val_losses = (
            unit_losses[val_count:][np.repeat(is_train_only, counts[1])],
            np.sort(val_losses),
        )
        distance_sums = _sum_distances(
            train_losses,
            sorted_val_losses,
            0,
            np.searchsorted(sorted_val_losses, train_losses),
            int(val_count),
        )
        sensitivity[is_train_only] = (
            np.add.reduceat(distance_sums, np.cumsum(counts[1, is_train_only]) - counts[1, is_train_only])
            / val_count
        )
    sensitivity /= np.maximum(counts[1], 1)

    val_losses = val_losses.clip(0, 1)
    moments = Moments.of(val_losses, val_cells, num_cells, detailed=loss_range is not None)
    robustness, pooled = _compute_robustness(lowest, highest), Moments.of_histogram(Histogram.of(val_losses))
    return CellStatistics(low, width, counts[1], totals[1], moments, robustness, sensitivity, pooled)


def summarize_binary_counts(histogram: np.ndarray, loss_range: Range) -> CellStatistics:
    """Compute per-cell statistics of a binary loss. `histogram[sample, cell]` counts its low and its high values."""
    low_counts, high_counts = histogram[..., 0], histogram[..., 1]
    lowest = np.select([low_counts > 0, high_counts > 0], [0.0, 1.0], np.inf)
    highest = np.select([high_counts > 0, low_counts > 0], [1.0, 0.0], -np.inf)
    moments = Moments(low_counts[0] + high_counts[0], high_counts[0], high_counts[0])
    return CellStatistics(
        loss_range[0], loss_range[1] - loss_range[0], low_counts[1] + high_counts[1], high_counts[1], moments,
        _compute_robustness(lowest, highest), _compute_mean_bin_distance(histogram), moments.pooled(),
    )  # fmt: skip


def summarize_histograms(
    histogram: np.ndarray,
    totals: np.ndarray,
    squares: np.ndarray,
    lowest: np.ndarray,
    highest: np.ndarray,
    pooled: Histogram,
    loss_range: Range,
) -> CellStatistics:
    """Compute per-cell statistics from histograms, with exact sums and extremes.

    The sensitivity is an upper bound: each pair of losses counts with the largest distance that its two bins allow.
    """
    counts = histogram.sum(2)
    robustness = _compute_robustness(
        np.where(counts > 0, lowest, np.inf), np.where(counts > 0, highest, -np.inf)
    )
    sensitivity = np.minimum((_compute_mean_bin_distance(histogram) + 1) / histogram.shape[2], robustness)
    moments = Moments(counts[0], totals[0], squares[0])
    return CellStatistics(
        loss_range[0],
        loss_range[1] - loss_range[0],
        counts[1],
        totals[1],
        moments,
        robustness,
        sensitivity,
        Moments.of_histogram(pooled),
    )


def _sum_distances(
    points: np.ndarray,
    sorted_values: np.ndarray,
    start: np.ndarray | int,
    index: np.ndarray,
    end: np.ndarray | int,
) -> np.ndarray:
    """Return each point's summed absolute distance to `sorted_values[start:end]`.

    `index` is each point's insertion index in `sorted_values`.
    """
    prefix_sums = np.zeros(len(sorted_values) + 1)
    np.cumsum(sorted_values, out=prefix_sums[1:])
    sum_above, sum_below = prefix_sums[end] - prefix_sums[index], prefix_sums[index] - prefix_sums[start]
    return np.maximum(sum_above - sum_below + points * (2 * index - start - end), 0)


def _compute_robustness(lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Return each cell's largest gap between a validation and a training loss, from the per-cell extremes.

    A cell without validation samples uses all validation losses.
    """
    has_val_samples = np.isfinite(lowest[0])
    val_min, val_max = (
        np.where(has_val_samples, lowest[0], lowest[0].min()),
        np.where(has_val_samples, highest[0], highest[0].max()),
    )
    return np.maximum(np.maximum(val_max - lowest[1], highest[1] - val_min), 0)


def _compute_mean_bin_distance(histogram: np.ndarray) -> np.ndarray:
    """Return each cell's mean of |i - j| over all pairs of a validation bin i and a training bin j.

    It is computed as the expected number of bin edges between them. A cell without validation samples uses all of them.
    """
    val_counts = np.where(histogram[0].any(1, keepdims=True), histogram[0], histogram[0].sum(0))
    val_cdf, train_cdf = (
        counts.cumsum(1)[:, :-1] / np.maximum(counts.sum(1, keepdims=True), 1)
        for counts in (val_counts, histogram[1])
    )
    return (val_cdf * (1 - train_cdf) + train_cdf * (1 - val_cdf)).sum(1)
