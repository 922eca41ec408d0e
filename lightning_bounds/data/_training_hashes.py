"""Hashes of the contents and group labels of all samples that a model has been trained on."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch.utils.data import TensorDataset

from lightning_bounds.data._arrays import Array, to_numpy
from lightning_bounds.data._batch_queue import BatchQueue
from lightning_bounds.data._batches import Batch, clone_batch, take_samples
from lightning_bounds.data._groups import GroupSpec
from lightning_bounds.data._hashes import hash_samples
from lightning_bounds.data._id_columns import drop_named_columns
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._sources import DataSource, IndexedBatch, StreamSource
from lightning_bounds.data._vectors import IntegerMultiset, VectorBuffer

_MAX_PENDING_HASHES, _PROBE_SAMPLE_COUNT, _QUICK_PROBE_SAMPLE_COUNT = 2**20, 128, 4
#: The maximum number of samples that are hashed during training, and that are reread from a stream.
_MAX_ONLINE_HASHES, _MAX_REREAD_SAMPLES = 2**24, 100_000
_ARRAY_BATCH_VALUES = 2**16


class _HashCounter:
    """A multiset of hashes. New hashes are buffered on their device, so that training steps do not synchronize."""

    def __init__(self) -> None:
        self.local_counts, self.global_counts = IntegerMultiset(), IntegerMultiset()
        self._first_pass, self._later_passes = VectorBuffer(), VectorBuffer()
        self._queues = {is_first_pass: BatchQueue() for is_first_pass in (True, False)}
        self._is_gathered = True

    def __len__(self) -> int:
        return len(self.local_counts.sorted_values) + len(self._first_pass) + self._queues[True].sample_count

    def add_samples(self, batch: Batch, sample_count: int, is_first_pass: bool) -> None:
        """Add the hashes of the samples of ``batch``. Small batches are copied, and hashed together later."""
        due_batches, self._is_gathered = [(batch, sample_count)], False
        if BatchQueue.accepts(batch, sample_count):
            due_batches = self._queues[is_first_pass].add(clone_batch(batch), sample_count)
        for due_batch in due_batches:
            self.add(hash_samples(*due_batch), is_first_pass)

    def add(self, hashes: Array | None, is_first_pass: bool = True) -> None:
        """Buffer ``hashes``. Unless ``is_first_pass``, only values not yet present are counted, once each."""
        if hashes is not None:
            (self._first_pass if is_first_pass else self._later_passes).add(hashes)
            self._is_gathered = False
        # A flush threshold that grows with the counter keeps the total work linear.
        if len(self._later_passes) > max(_MAX_PENDING_HASHES, len(self)):
            self.flush_pending()

    def flush_pending(self) -> IntegerMultiset:
        """Move the buffered hashes into ``local_counts``, and return it."""
        for is_first_pass, queue in self._queues.items():
            for due_batch in queue.flush():
                self.add(hash_samples(*due_batch), is_first_pass)
        self.local_counts += IntegerMultiset.from_arrays(to_numpy(self._first_pass.to_tensor()))
        later_hashes = IntegerMultiset.from_arrays(
            to_numpy(self._later_passes.to_tensor())
        ).get_unique_values()
        self.local_counts += IntegerMultiset(later_hashes[self.local_counts[later_hashes] == 0])
        self._first_pass, self._later_passes = VectorBuffer(), VectorBuffer()
        return self.local_counts

    def gather_counts(self, ranks: RankGroup) -> IntegerMultiset:
        """Return the counts of all ranks, which are gathered again only if a rank has new hashes."""
        if not all(ranks.gather(self._is_gathered)):
            self.global_counts, self._is_gathered = (
                sum(ranks.gather(self.flush_pending()), IntegerMultiset()),
                True,
            )
        return self.global_counts


class TrainingHashes:
    """The hashes of the training samples, taken from batches during training, or else read from the loader.

    Attributes:
        content: The hashes of the samples' inputs, if ``hashes_content`` is set.
        groups: The hashed group labels, if ``group_spec`` selects them from the batch.
        has_unobserved_training: Whether some training batches were not hashed, such as those before a checkpoint.
        earlier_content: The content hashes of the samples that earlier fits trained the weights on.
        id_columns: The columns of a data frame that are excluded from the hashes.
    """

    def __init__(self, group_spec: GroupSpec | None, hashes_content: bool) -> None:
        self.group_spec, self.hashes_content = group_spec, hashes_content
        self.content, self.groups = _HashCounter(), _HashCounter()
        self.earlier_content = IntegerMultiset()
        self.id_columns: list[str] = []
        self.has_unobserved_training, self.observed_count, self._is_verified = True, 0, False

    def add_batch(
        self, batch: Batch, sample_count: int, is_first_pass: bool = True, is_online: bool = True
    ) -> None:
        """Hash a training batch. ``_MAX_ONLINE_HASHES`` applies only with ``is_online``, as during training."""
        self.observed_count += sample_count
        if self.hashes_content and (len(self.content) < _MAX_ONLINE_HASHES or not is_online):
            self.content.add_samples(drop_named_columns(batch, self.id_columns), sample_count, is_first_pass)
        if self.group_spec is not None:
            self.groups.add(
                self.group_spec.get_training_batch_labels(batch, sample_count), is_first_pass=False
            )

    def needs_more_batches(self, row_count: float) -> bool:
        """Return whether data with ``row_count`` rows may still have unhashed samples. This synchronizes the device."""
        return len(self.content.flush_pending().get_unique_values()) < min(row_count, _MAX_ONLINE_HASHES)

    def add_missing_hashes(self, source: DataSource, transfer_batch: Callable[[Batch], Batch]) -> None:
        """Hash ``source`` in one pass, unless its samples were hashed during training in the form that is scored.

        The model is not run. ``transfer_batch`` prepares each loaded batch as it is prepared for scoring.
        """
        ranks = source.ranks
        if not (self.hashes_content or (self.group_spec and self.group_spec.key is not None)):
            return
        observed_count, row_count = sum(ranks.gather(self.observed_count)), max(ranks.gather(len(source.ids)))
        has_unobserved_training = (
            any(ranks.gather(self.has_unobserved_training)) and not 0 < row_count <= observed_count
        )
        if not has_unobserved_training and (self._is_verified or not self.hashes_content):
            return
        probe_ids: Any = source.sample_ids(_PROBE_SAMPLE_COUNT, 0)

        def has_match(hashes: np.ndarray) -> bool:
            return any(ranks.gather(self.content.gather_counts(ranks)[hashes].any()))

        if not has_unobserved_training:
            self._is_verified = _PROBE_SAMPLE_COUNT * observed_count >= 20 * row_count
            quick_batches = source.read_batches(probe_ids[:_QUICK_PROBE_SAMPLE_COUNT])
            if not self._is_verified or has_match(_hash_batches(quick_batches, transfer_batch)):
                return
        first_hashes = _hash_batches(source.read_batches(probe_ids), transfer_batch)
        # No hash matches if training blends or alters its batches after they are loaded.
        if not has_unobserved_training and has_match(first_hashes):
            return
        self.has_unobserved_training, self._is_verified = False, True
        # If every pass gives other values, as under most augmentation, duplicates cannot be detected.
        second_hashes = _hash_batches(source.read_batches(probe_ids), transfer_batch)
        if any(ranks.gather(np.isin(first_hashes, second_hashes).any())) or (
            has_unobserved_training and self.group_spec is not None
        ):
            self._hash_source(source, transfer_batch)

    def _hash_source(self, source: DataSource, transfer_batch: Callable[[Batch], Batch]) -> None:
        """Rebuild the content hashes from ``source``, and keep the earlier hashes that it does not contain."""
        previous_hashes, self.content = self.content, _HashCounter()
        for indexed_batch in read_all_batches(source):
            batch = transfer_batch(indexed_batch.batch)
            if len(indexed_batch.ids) < indexed_batch.size:
                batch = take_samples(
                    batch, indexed_batch.size, np.arange(indexed_batch.size)[indexed_batch.selection]
                )
            self.add_batch(batch, len(indexed_batch.ids), is_online=False)
        # The earlier hashes are mostly of the same samples, which must not count twice.
        self.content.add(previous_hashes.flush_pending().sorted_values, is_first_pass=False)


def read_all_batches(source: DataSource) -> Iterable[IndexedBatch]:
    """Return the batches of this rank's shard of ``source``, or of the first ``_MAX_REREAD_SAMPLES`` of a stream."""
    if isinstance(source, StreamSource):
        return source.read_batches(np.arange(_MAX_REREAD_SAMPLES))
    dataset, batch_size = source.loader.dataset, None
    if isinstance(dataset, TensorDataset) and not source.needs_full_batches:
        width = sum(math.prod(column.shape[1:]) for column in dataset.tensors)
        batch_size = max(source.batch_size, _ARRAY_BATCH_VALUES // width)
    return source.read_batches(source.get_local_shard(source.ids), batch_size)


def _hash_batches(
    indexed_batches: Iterable[IndexedBatch], transfer_batch: Callable[[Batch], Batch]
) -> np.ndarray:
    batch_hashes = [
        hash_samples(transfer_batch(indexed_batch.batch), indexed_batch.size)
        for indexed_batch in indexed_batches
    ]
    return np.concatenate(
        [np.empty(0, np.int64), *(to_numpy(hashes) for hashes in batch_hashes if hashes is not None)]
    )
