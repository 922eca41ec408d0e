"""Detection of sliding windows: samples that are overlapping segments of one series.

Two windows overlap if the end of one equals the start of the other. The first steps of a window are its *anchor*.
In a series, an anchor that occurs elsewhere continues as its window does. A common n-gram, or any other chance match,
often continues differently. Overlap is reported only if continuations of the first kind predominate.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import sample_subset
from lightning_bounds.data._arrays import is_array, select_numeric_values, to_numpy
from lightning_bounds.data._batches import Batch, find_sample_axis, get_children
from lightning_bounds.data._sources import DataSource, IndexedBatch, RowSource
from lightning_bounds.data._vectors import VectorBuffer

_ANCHOR_LENGTHS = (2, 3, 4, 6, 8, 16, 32, 64)
_MIN_WINDOW_LENGTH, _SEED = 3, 7
# The sample sizes on each side of the split. In a random split they give about _EXPECTED_PAIRS overlapping pairs.
_MIN_ROWS, _MAX_ROWS, _MAX_VALUES, _EXPECTED_PAIRS = 512, 16_384, 2**22, 32
_ASSUMED_STREAM_LENGTH = 100_000
# An anchor is used if its estimated probability of occurring by chance in the sample is below 2**-_MARGIN_BITS.
_MARGIN_BITS, _BUCKET_BITS = 5, 20
_MIN_CONSISTENT_RATIO = 4
# An error is raised if the overlapping held-out samples exceed both this fraction and this count.
_MAX_OVERLAP_FRACTION, _MAX_OVERLAP_COUNT = 0.1, 5
_BASE = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class _WindowSample:
    """The ``values`` of some samples, of shape (rows, length, channels), and their ``groups`` if there are any."""

    values: np.ndarray
    groups: np.ndarray | None


def check_no_window_overlap(
    held_out: DataSource,
    held_out_ids: np.ndarray,
    training: DataSource | None,
    transfer_batch: Callable[[Batch], Batch],
    get_groups: Callable[[IndexedBatch, Batch], Tensor | np.ndarray | None],
) -> None:
    """Raise ``LightningBoundsError`` if held-out windows overlap training windows, or those of another group.

    Only a random sample of each source is read. All ranks must call this.

    Args:
        held_out: The source of the held-out samples.
        held_out_ids: The ids of this rank's held-out samples.
        training: The source of the training samples, or None.
        transfer_batch: Prepares a loaded batch as it is prepared for scoring.
        get_groups: Returns the groups of a held-out batch's used samples, or None. It also gets the prepared batch.
    """
    ranks = held_out.ranks
    first_batches = islice(held_out.read_batches(held_out_ids[:2]), 1)
    windows = next((_find_windows(transfer_batch(first.batch), first.size) for first in first_batches), None)
    shape = next(filter(None, ranks.gather(None if windows is None else tuple(windows.shape[1:]))), None)
    if shape is None:
        return
    held_out_count = sum(ranks.gather(len(held_out_ids)))
    training_count = 0 if training is None else max(ranks.gather(len(training.ids))) or _ASSUMED_STREAM_LENGTH
    max_rows = max(2, min(_MAX_ROWS, _MAX_VALUES // math.prod(shape)))

    def limit_row_count(row_count: float) -> int:
        return min(max_rows, max(_MIN_ROWS, math.ceil(row_count)))

    def gather_samples(sample: _WindowSample) -> _WindowSample:
        samples = ranks.gather(sample)
        groups = [part.groups for part in samples if part.groups is not None]
        return _WindowSample(
            np.concatenate([part.values for part in samples]), np.concatenate(groups) if groups else None
        )

    row_count = limit_row_count(math.sqrt(_EXPECTED_PAIRS * (held_out_count + training_count)))
    local_count = math.ceil(row_count / ranks.world_size)
    ids = (
        sample_subset(held_out_ids, local_count, _SEED)
        if isinstance(held_out, RowSource)
        else held_out_ids[:local_count]
    )
    held_out_sample = gather_samples(_read_windows(held_out, ids, shape, transfer_batch, get_groups))
    values, sampled_count = held_out_sample.values, len(held_out_sample.values)
    if training is not None and sampled_count:
        training_ids = training.sample_ids(
            limit_row_count(_EXPECTED_PAIRS * training_count / sampled_count), _SEED
        )
        training_sample = _read_windows(training, training_ids, shape, transfer_batch, lambda *_: None)
        values = np.concatenate([values, gather_samples(training_sample).values])
    if sampled_count <= _MAX_OVERLAP_COUNT:
        return
    # The window axis may precede or follow the channel axis.
    for oriented_values in (values, values.swapaxes(1, 2)):
        if oriented_values.shape[1] >= _MIN_WINDOW_LENGTH:
            for pairs in find_overlapping_pairs(oriented_values):
                _check_pairs(pairs, held_out_sample, len(values), held_out_count, training_count)


def find_overlapping_pairs(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the (2, count) indices of overlapping rows, for each anchor length at which chance does not explain them.

    ``values`` is a float32 array of shape (rows, length, channels). The time is linear in its size.
    """
    steps = _hash_steps(values)
    row_count, length = steps.shape
    segments, information = _SegmentHashes(steps), _compute_prefix_information(steps)
    is_informative = information >= math.log2(steps.size) + _MARGIN_BITS
    anchor_rows = np.flatnonzero(is_informative[:, -1])
    # The positions that match an anchor. Only those that match a shorter anchor can match a longer one.
    rows, starts = np.divmod(np.arange(steps.size), length)
    for anchor_length in (size for size in _ANCHOR_LENGTHS if size < length and len(anchor_rows)):
        anchors, first_indices = np.unique(
            segments.compute_hashes(anchor_rows, 0, anchor_length), return_index=True
        )
        is_inside = starts <= length - anchor_length
        rows, starts = rows[is_inside], starts[is_inside]
        matches, anchor_indices = _find_matches(segments.compute_hashes(rows, starts, anchor_length), anchors)
        rows, starts, owners = rows[matches], starts[matches], anchor_rows[first_indices[anchor_indices]]

        has_anchor = is_informative[:, anchor_length - 1]
        is_used = (rows != owners) & has_anchor[owners]
        # Equal rows, which match at start 0, are repeated content and not windows.
        is_overlap = is_used & (starts > 0)
        is_overlap &= segments.compute_hashes(rows, starts, length - starts) == segments.compute_hashes(
            owners, 0, length - starts
        )
        inconsistent_owners = np.unique(owners[is_used & ~is_overlap])
        is_overlap &= ~np.isin(owners, inconsistent_owners)
        chance_count = row_count * np.exp2(-information[has_anchor, anchor_length - 1]).sum()
        # Two rows with one anchor have one owner, but could have matched at another start in either order.
        chance_count += len(inconsistent_owners) + len(np.unique(owners[is_used & (starts == 0)]))
        if len(np.unique(owners[is_overlap])) > _MIN_CONSISTENT_RATIO * (chance_count + 1):
            yield np.stack([rows[is_overlap], owners[is_overlap]])


class _SegmentHashes:
    """Polynomial hashes modulo 2**64 of any segment of a row of ``steps``, each in constant time."""

    def __init__(self, steps: np.ndarray) -> None:
        powers, self._inverse_powers = (
            np.cumprod(np.full(steps.shape[1], base, np.uint64)) for base in (_BASE, pow(_BASE, -1, 2**64))
        )
        self._prefix_sums = np.pad((steps * powers).cumsum(1), ((0, 0), (1, 0)))

    def compute_hashes(
        self, rows: np.ndarray, starts: np.ndarray | int, lengths: np.ndarray | int
    ) -> np.ndarray:
        sums = self._prefix_sums[rows, starts + lengths] - self._prefix_sums[rows, starts]
        return sums * self._inverse_powers[starts]


def _hash_steps(values: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of the channels at each row and step of ``values``."""
    multipliers = np.random.RandomState(_SEED).randint(
        2**64, size=values.shape[2], dtype=np.uint64
    ) | np.uint64(1)
    hashes = np.einsum("rsc,c->rs", values.view(np.uint32), multipliers)
    return (hashes ^ (hashes >> np.uint64(32))) * np.uint64(_BASE)


def _to_buckets(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - _BUCKET_BITS)).view(np.int64)


def _compute_prefix_information(steps: np.ndarray) -> np.ndarray:
    """Return the bits of information in each short prefix of each row, from the frequencies of ``steps``.

    A step that repeats the previous one adds nothing, so padding and constant runs have no information.
    """
    buckets = _to_buckets(steps)
    prefixes = buckets[:, : _ANCHOR_LENGTHS[-1]]
    bits = np.log2(steps.size / np.bincount(buckets.ravel())[prefixes])
    bits[:, 1:] *= prefixes[:, 1:] != prefixes[:, :-1]
    return bits.cumsum(1)


def _find_matches(hashes: np.ndarray, sorted_anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the ``hashes`` that are in ``sorted_anchors``, and their indices in it."""
    has_anchor = np.zeros(2**_BUCKET_BITS, bool)
    has_anchor[_to_buckets(sorted_anchors)] = True
    candidates = np.flatnonzero(has_anchor[_to_buckets(hashes)])
    anchor_indices = np.searchsorted(sorted_anchors, hashes[candidates]).clip(max=len(sorted_anchors) - 1)
    is_match = sorted_anchors[anchor_indices] == hashes[candidates]
    return candidates[is_match], anchor_indices[is_match]


def _check_pairs(
    pairs: np.ndarray, held_out: _WindowSample, row_count: int, held_out_count: int, training_count: int
) -> None:
    """Raise ``LightningBoundsError`` if ``pairs`` imply too many overlapping held-out samples.

    ``pairs`` index ``row_count`` sampled rows, of which those of ``held_out`` come first. The two other counts are the
    sizes of the whole sets.
    """
    sampled_count = len(held_out.values)
    first, second = np.sort(pairs, 0)
    is_internal = second < sampled_count
    internal_pairs = np.stack([first[is_internal], second[is_internal]])
    if held_out.groups is not None:
        internal_pairs = internal_pairs[:, np.not_equal(*held_out.groups[internal_pairs])]
    training_matches = np.unique(first[(first < sampled_count) & ~is_internal])
    for subject, match_count, sampling_rate in (
        ("a training sample", len(training_matches), (row_count - sampled_count) / max(training_count, 1)),
        (
            "another held-out sample" if held_out.groups is None else "a held-out sample of another group",
            len(np.unique(internal_pairs)),
            sampled_count / held_out_count,
        ),
    ):
        if match_count > max(_MAX_OVERLAP_COUNT, _MAX_OVERLAP_FRACTION * sampled_count * sampling_rate):
            raise LightningBoundsError(
                f"The samples are overlapping windows of a series: of {sampled_count:,} held-out samples that were "
                f"checked, at least {match_count:,} overlap {subject}. They are not independent, so the bound could "
                "be false. Split the series by time, with a gap of at least one window. Then use held-out windows "
                "that do not overlap, or pass groups= with the series or the separated time block of each window. "
                "If new data will overlap as often, pass natural_repeats=True."
            )


def _read_windows(
    source: DataSource,
    ids: np.ndarray | None,
    shape: tuple[int, ...],
    transfer_batch: Callable[[Batch], Batch],
    get_groups: Callable[[IndexedBatch, Batch], Tensor | np.ndarray | None],
) -> _WindowSample:
    """Read the samples ``ids`` whose windows have ``shape``. They leave the device once, after the last batch."""
    values, groups = VectorBuffer(), VectorBuffer()
    for indexed_batch in source.read_batches(ids):  # type: ignore[arg-type]
        batch = transfer_batch(indexed_batch.batch)
        windows = _find_windows(batch, indexed_batch.size)
        if windows is not None and windows.shape[1:] == shape:
            values.add(windows[indexed_batch.selection].float().flatten())
            if (batch_groups := get_groups(indexed_batch, batch)) is not None:
                groups.add(batch_groups)
    return _WindowSample(
        to_numpy(values.to_tensor().float()).reshape(-1, *shape),
        to_numpy(groups.to_tensor()) if len(groups) else None,
    )


def _find_windows(batch: Batch, sample_count: int) -> Tensor | None:
    """Return the first input of ``batch`` that may hold windows, as (samples, length, channels) or its transpose."""

    def iter_windows(item: Batch) -> Iterator[Tensor]:
        if not is_array(item):
            for child in get_children(item):
                yield from iter_windows(child)
        elif (values := select_numeric_values(item)) is not None and values.ndim in (2, 3):
            axis = find_sample_axis(values, sample_count)
            if axis is not None and values.dtype != torch.bool:
                values = torch.atleast_3d(values.movedim(axis, 0))
                if values.numel() and max(values.shape[1:]) >= _MIN_WINDOW_LENGTH:
                    yield values

    is_sequence = isinstance(batch, tuple | list) and len(batch) > 0
    return next(iter_windows(batch[0] if is_sequence else batch), None)
