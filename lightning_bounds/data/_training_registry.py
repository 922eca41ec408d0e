"""A process-wide record of the samples that weights were trained on, which outlives the callback that observed it.

Weights are identified by their values, tensor by tensor, so a record also applies to a reloaded checkpoint, a copy,
and a backbone under a new head. A record holds only hashes and weak references.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._batches import Loader
from lightning_bounds.data._loaders import build_sample_set
from lightning_bounds.data._overlap import SampleSet
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._row_alignment import HeldOutSplit, RowAligner
from lightning_bounds.data._split_fingerprints import compute_row_ids
from lightning_bounds.data._training_hashes import TrainingHashes
from lightning_bounds.data._vectors import IntegerMultiset

_VALUES_PER_TENSOR, _TENSORS_PER_SNAPSHOT = 256, 4
_MAX_RECORDS, _MAX_REGISTRY_BYTES = 1024, 128 * 2**20
#: The limits of one record: the entries of each array, and the fingerprints of weights.
_MAX_ARRAY_LENGTH, _MAX_WEIGHT_FINGERPRINTS = 2**22, 2**16
_BYTES_PER_FINGERPRINT = 100
_CAUSE = (
    "An earlier fit in this process trained these weights on {count:,} of the held-out samples, so a bound would be "
    "false. Seed the split, as in random_split(..., generator=...), or start from a newly initialized model. "
    "Calling reset_parameters() on each layer misses some weights, such as those of attention."
)


@dataclass(eq=False)
class TrainingRecord:
    """What some weights have been trained and validated on, in one fit and in those that it continued.

    Attributes:
        samples: The training samples, by storage location.
        row_ids: Their ids from ``compute_row_ids``, which identify them under augmentation.
        content: The hashes of their contents.
        argument_splits: The held-out split that each per-row argument describes, by the argument's checksum.
        weight_fingerprints: The fingerprints of the tensors to which the record applies, as an ordered set.
    """

    samples: SampleSet = field(default_factory=SampleSet)
    row_ids: IntegerMultiset = field(default_factory=IntegerMultiset)
    content: IntegerMultiset = field(default_factory=IntegerMultiset)
    argument_splits: dict[str, HeldOutSplit] = field(default_factory=dict)
    weight_fingerprints: dict[int, None] = field(default_factory=dict)

    def add_record(self, other: "TrainingRecord") -> None:
        """Add everything in ``other`` except its weights."""
        self._add_rows(other.samples, other.row_ids)
        self.add_content(other.content)
        self.argument_splits |= other.argument_splits

    def add_loader(self, loader: Loader) -> None:
        """Add the rows that the training ``loader`` draws."""
        self._add_rows(build_sample_set(loader), IntegerMultiset.from_arrays(compute_row_ids(loader)))

    def add_content(self, hashes: IntegerMultiset) -> None:
        self.content = _truncate(self.content.merge(hashes))

    def add_weights(self, tensors: Iterable[Tensor], excluded: Collection[int] = ()) -> None:
        """Apply the record to the largest ``tensors`` whose fingerprints are not in ``excluded``, and register it."""
        added_count = 0
        for fingerprint in iter_weight_fingerprints(tensors):
            if fingerprint not in excluded:
                self.weight_fingerprints[fingerprint] = None
                if (added_count := added_count + 1) == _TENSORS_PER_SNAPSHOT:
                    break
        while len(self.weight_fingerprints) > _MAX_WEIGHT_FINGERPRINTS:
            del self.weight_fingerprints[next(iter(self.weight_fingerprints))]
        if self.weight_fingerprints:
            _register_record(self)

    def reject_trained_rows(self, held_out_loader: Loader, ranks: RankGroup) -> None:
        """Raise ``LightningBoundsError`` on all ranks if ``held_out_loader`` draws a recorded row on any rank."""
        counts = [0]
        if self.samples.count_ids():
            counts.append(self.samples.count_shared(build_sample_set(held_out_loader)))
        if len(self.row_ids.sorted_values):
            counts.append(int(np.count_nonzero(self.row_ids[compute_row_ids(held_out_loader)])))
        if shared_count := max(ranks.gather(max(counts))):
            raise LightningBoundsError(_CAUSE.format(count=shared_count))

    def count_bytes(self) -> int:
        id_count = (
            self.samples.count_ids() + len(self.row_ids.sorted_values) + len(self.content.sorted_values)
        )
        return 8 * id_count + _BYTES_PER_FINGERPRINT * len(self.weight_fingerprints)

    def _add_rows(self, samples: SampleSet, row_ids: IntegerMultiset) -> None:
        if self.samples.count_ids() + samples.count_ids() <= _MAX_ARRAY_LENGTH:
            self.samples.add(samples.copy_without_data())
        self.row_ids = _truncate(self.row_ids.merge(row_ids))


#: The registered records, from the oldest to the newest.
_records: dict[TrainingRecord, None] = {}


def find_training_record(tensors: Iterable[Tensor]) -> TrainingRecord:
    """Return a new record that merges all registered records of any of ``tensors``."""
    merged_record, fingerprints = TrainingRecord(), set(iter_weight_fingerprints(tensors if _records else ()))
    for record in list(_records):
        if not record.weight_fingerprints.keys().isdisjoint(fingerprints):
            merged_record.add_record(record)
    return merged_record


def check_earlier_training(
    modules: Iterable[nn.Module | None],
    test_loader: Loader,
    training_hashes: TrainingHashes,
    aligners: Sequence[RowAligner],
) -> HeldOutSplit:
    """Apply the records of ``modules`` to an evaluation without a Trainer, and return the split of ``test_loader``.

    The recorded hashes are added to ``training_hashes``, and ``aligners`` are bound to their recorded splits.

    Raises:
        LightningBoundsError: If a module was trained on rows of ``test_loader``.
    """
    record = find_training_record(
        tensor for module in modules if module is not None for tensor in module.parameters()
    )
    record.reject_trained_rows(test_loader, RankGroup())
    training_hashes.earlier_content = record.content
    for aligner in aligners:
        aligner.bound_split = record.argument_splits.get(aligner.checksum)
    is_bound = any(aligner.bound_split for aligner in aligners)
    return HeldOutSplit.from_loader("test", test_loader) if is_bound else HeldOutSplit("test")


def iter_weight_fingerprints(tensors: Iterable[Tensor]) -> Iterator[int]:
    """Yield a 64-bit fingerprint of each floating-point tensor, from the largest to the smallest.

    It covers the size and evenly spaced values, and is the same on every device. A tensor is skipped if those values
    have one magnitude, since unrelated models also contain such tensors.
    """
    local_tensors = [
        tensor.to_local() if hasattr(tensor, "to_local") else tensor
        for tensor in tensors
        if not nn.parameter.is_lazy(tensor) and tensor.is_floating_point() and tensor.layout == torch.strided
    ]
    for tensor in sorted(local_tensors, key=Tensor.numel, reverse=True):
        if tensor.numel() < 2 or tensor.is_meta or type(tensor) not in (Tensor, nn.Parameter):
            continue
        # An odd stride does not select a single column of a matrix whose width is a power of two.
        stride = tensor.numel() // _VALUES_PER_TENSOR | 1
        values = tensor.detach().reshape(-1)[::stride].cpu().float().numpy()
        if np.abs(values).min() < np.abs(values).max():
            digest = hashlib.blake2b(b"%d %b" % (tensor.numel(), values.tobytes()), digest_size=8).digest()
            yield int.from_bytes(digest)


@contextmanager
def explain_duplicates(earlier_content: IntegerMultiset, held_out_hashes: np.ndarray) -> Iterator[None]:
    """Append the cause to a ``LightningBoundsError`` if ``earlier_content`` contains some of ``held_out_hashes``."""
    try:
        yield
    except LightningBoundsError as error:
        match_count = int(np.count_nonzero(earlier_content[held_out_hashes]))
        if not match_count:
            raise
        raise LightningBoundsError(f"{error} {_CAUSE.format(count=match_count)}") from error


def _register_record(record: TrainingRecord) -> None:
    """Add ``record`` to the registry, and evict the oldest records until the registry is within its limits."""
    _records[record], total_bytes = None, 0
    for index, registered in enumerate(reversed(list(_records))):
        total_bytes += registered.count_bytes()
        if index and (index >= _MAX_RECORDS or total_bytes > _MAX_REGISTRY_BYTES):
            _records.pop(registered, None)


def _truncate(values: IntegerMultiset) -> IntegerMultiset:
    is_within_limit = len(values.sorted_values) <= _MAX_ARRAY_LENGTH
    return values if is_within_limit else IntegerMultiset(values.sorted_values[:_MAX_ARRAY_LENGTH].copy())
