"""A 64-bit hash of each sample's content, computed a batch at a time on the batch's own device.

A hash is a sum with one term for each value, so zeros at the end of a sample, such as padding, do not change it.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial, reduce

import numpy as np
import torch
from torch import Tensor, nn

from lightning_bounds.data._arrays import (
    Array,
    as_frame,
    as_tensor,
    get_row_count,
    is_array,
    to_numpy,
    try_as_tensor,
)
from lightning_bounds.data._batches import (
    Batch,
    find_sample_axis,
    get_children,
    get_named_items,
    is_pair,
    is_string_list,
)

_MAX_CHUNK_VALUES, _MAX_DENSIFIED_WIDTH, _MAX_ACTIVE_FLAGS = 2**22, 512, 32


def iter_hash_terms(batch: Batch, sample_count: int) -> Iterator[Tensor]:
    """Yield matrices with a row for each sample. A sample's hash is the sum of its rows in all of them."""
    for index, matrix in enumerate(_select_hashed_values(batch, sample_count)):
        chunk_width = max(1, _MAX_CHUNK_VALUES // sample_count)
        multipliers = _generate_multipliers(index, 1 << (matrix.shape[1] - 1).bit_length(), matrix.device)[
            : matrix.shape[1]
        ]
        for chunk, chunk_multipliers in zip(
            matrix.split(chunk_width, 1), multipliers.split(chunk_width), strict=True
        ):
            bits = _to_integer_bits(chunk)
            # The low bits of a round float are zero. Mixing in the high bits keeps the hash's low bits informative.
            yield (bits >> 16).add_(bits).mul_(chunk_multipliers)


def hash_samples(batch: Batch, sample_count: int) -> Tensor | None:
    """Return a hash of each sample's inputs, without labels and row ids, or None if no input can be hashed."""
    return sum_hash_terms(iter_hash_terms(batch, sample_count))


def sum_hash_terms(matrices: Iterable[Tensor]) -> Tensor | None:
    """Return the hashes for the ``matrices`` of :func:`iter_hash_terms`, or None if there are none."""
    sums = [terms.sum(1) for terms in matrices]
    return reduce(partial(_apply_on_common_device, torch.add), sums) if sums else None


def hash_labels(labels: Array) -> Tensor:
    """Return an int64 hash of each label. Non-numeric labels are hashed by their ``str``."""
    values = try_as_tensor(labels if is_array(labels) else np.asarray(labels))
    if values is None:
        return _hash_strings(to_numpy(labels).ravel() if is_array(labels) else labels)
    if values.is_floating_point():
        values = values.cpu().double()
        return values.long().where(values == values.round(), values.view(torch.int64)).flatten()
    return values.long().flatten()


def get_unhashed_scalars(batch: Batch, sample_count: int) -> list[Tensor]:
    """Return the scalar integer and string inputs that the hashes may omit as possible labels or row ids."""
    vector_inputs, scalar_inputs = _split_inputs_by_width(batch, sample_count)
    return [leaf for leaf in scalar_inputs if vector_inputs and not leaf.is_floating_point()]


def _apply_on_common_device(
    operation: Callable[[Tensor, Tensor], Tensor], first: Tensor, second: Tensor
) -> Tensor:
    """Apply ``operation`` to two tensors after moving a CPU tensor, such as string hashes, to the other's device."""
    device = second.device if first.is_cpu else first.device
    return operation(first.to(device, non_blocking=True), second.to(device, non_blocking=True))


def _select_hashed_values(batch: Batch, sample_count: int) -> list[Tensor]:
    """Return the matrices that identify a sample: its inputs, and non-integer targets, which are not class labels."""
    vector_inputs, scalar_inputs = _split_inputs_by_width(batch, sample_count)
    if vector_inputs and scalar_inputs:
        # A few binary flags, such as a one-hot class, do not identify a sample. Only then are the scalars hashed.
        are_flags = [
            ((leaf == 0) | (leaf == 1)).all(1) & (leaf.count_nonzero(1) <= _MAX_ACTIVE_FLAGS)
            for leaf in vector_inputs
        ]
        needs_scalars = reduce(partial(_apply_on_common_device, torch.mul), are_flags)[:, None]
        scalar_inputs = [
            _apply_on_common_device(torch.mul, leaf.nan_to_num(), needs_scalars) for leaf in scalar_inputs
        ]
    targets = _iter_sample_matrices(batch[1], sample_count) if is_pair(batch) else ()
    non_integer_targets = [
        target.where(target != target.round(), 0) for target in targets if target.is_floating_point()
    ]
    return [*vector_inputs, *non_integer_targets, *scalar_inputs] if vector_inputs or scalar_inputs else []


def _split_inputs_by_width(batch: Batch, sample_count: int) -> tuple[list[Tensor], list[Tensor]]:
    """Return the input matrices with several values for each sample, and those with one value."""
    leaves = list(_iter_sample_matrices(batch[0] if is_pair(batch) else batch, sample_count))
    if (
        isinstance(batch, tuple | list)
        and len(batch) > 2
        and next(_iter_sample_matrices(batch[0], sample_count), None) is None
    ):
        return [], []  # The inputs are opaque, such as graphs, and the other items are targets and weights.
    return [leaf for leaf in leaves if leaf.shape[1] > 1], [leaf for leaf in leaves if leaf.shape[1] == 1]


def _iter_sample_matrices(batch: Batch, sample_count: int, mask: Tensor | None = None) -> Iterator[Tensor]:
    """Yield a numeric matrix with one row for each sample, for every per-sample item nested in ``batch``.

    ``mask`` is the ``attention_mask`` of the enclosing mapping, if it has one.
    """
    values = (
        as_tensor(batch)
        if hasattr(batch, "tocsr") and batch.shape[1] <= _MAX_DENSIFIED_WIDTH
        else try_as_tensor(batch)
    )
    if values is not None:
        if (axis := find_sample_axis(values, sample_count)) is not None and values.numel():
            values = values.to_dense().movedim(axis, 0)
            yield (values if mask is None else _zero_padding(values, mask)).reshape(sample_count, -1)
    elif hasattr(batch, "tocsr"):
        rows = batch.tocsr()
        multipliers = _generate_multipliers(
            0, 1 << (rows.shape[1] - 1).bit_length(), torch.device("cpu")
        ).numpy()
        terms = _to_integer_bits(as_tensor(rows.data)).numpy() * multipliers[rows.indices]
        yield torch.from_numpy(np.diff(np.r_[0, terms.cumsum()][rows.indptr])[:, None])
    elif (frame := as_frame(batch)) is not None:
        columns = [to_numpy(column.to_native()) for column in frame.iter_columns()]
        yield torch.cat([hash_labels(column).reshape(len(frame), -1) for column in columns], dim=1)
    elif is_array(batch) or is_string_list(batch, sample_count):
        if get_row_count(batch) == sample_count:
            texts = to_numpy(batch) if is_array(batch) else np.array(batch, object)
            yield _hash_strings(texts.ravel()).reshape(sample_count, -1)
    elif (
        isinstance(batch, list | tuple)
        and len(batch) == sample_count
        and _are_ragged_rows(batch, sample_count)
    ):
        rows = [as_tensor(row).flatten() for row in batch]
        yield nn.utils.rnn.pad_sequence(rows, batch_first=True)
    else:
        named_items = get_named_items(batch)
        mask = named_items.get("attention_mask")
        for item in [
            named_items[name] for name in sorted(named_items, key=str) if name != "attention_mask"
        ] or get_children(batch):
            yield from _iter_sample_matrices(item, sample_count, mask if isinstance(mask, Tensor) else None)


def _are_ragged_rows(items: Sequence[Batch], sample_count: int) -> bool:
    """Return whether ``items`` has one tensor for each sample, and not one for each column."""
    are_tensors = all(isinstance(row, Tensor) for row in items)
    return are_tensors and any(find_sample_axis(row, sample_count) != 0 for row in items)


def _zero_padding(values: Tensor, mask: Tensor) -> Tensor:
    """Move the unmasked tokens of each sequence to the front, and set the remaining positions to zero."""
    if values.shape != mask.shape or values.ndim != 2:
        return values if values.is_floating_point() else values.clamp(min=0)  # Labels are padded with -100.
    is_padding = (mask == 0).to(values.device)
    return values.masked_fill(is_padding, 0).gather(1, is_padding.int().argsort(dim=1, stable=True))


def _to_integer_bits(values: Tensor) -> Tensor:
    """Return int64 values that are equal for equal numbers, in any floating-point dtype up to float32 precision."""
    return ((values.float() + 0.0).view(torch.int32) if values.is_floating_point() else values).long()


def _hash_strings(texts: Iterable[object]) -> Tensor:
    digests = b"".join(
        hashlib.blake2b(str(text).encode(errors="replace"), digest_size=8).digest() for text in texts
    )
    return torch.from_numpy(np.frombuffer(digests, np.int64).copy())


@lru_cache(maxsize=64)
def _generate_multipliers(seed: int, count: int, device: torch.device) -> Tensor:
    """Return ``count`` odd random integers. For one ``seed``, a shorter result is a prefix of a longer one."""
    numbers = np.random.RandomState(seed).randint(-(2**63), 2**63, count, dtype=np.int64)
    with torch.inference_mode(False):
        return torch.from_numpy(numbers | 1).to(device)
