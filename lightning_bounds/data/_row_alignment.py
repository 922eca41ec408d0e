"""Alignment of per-row arguments, such as ``groups`` and ``columns``, with the rows of a held-out loader."""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from torch.utils.data import Subset

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng, sample_subset
from lightning_bounds.data._arrays import get_row_count, to_numpy
from lightning_bounds.data._batches import Data, Loader, get_children
from lightning_bounds.data._hashes import hash_samples
from lightning_bounds.data._loaders import get_dataset_and_rows
from lightning_bounds.data._overlap import SampleSet
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._sources import RowSource, create_source

_PROBE_ROW_COUNT, _SEED = 64, 7


class SplitMismatchError(LightningBoundsError):
    """A per-row argument belongs to another held-out split."""


@dataclass(frozen=True)
class HeldOutSplit:
    """A held-out loader's ``role``, such as ``"validation 0"``, and a checksum of each item of its batches."""

    role: str
    checksums: tuple[int, ...] = ()

    @classmethod
    def from_loader(cls, role: str, loader: Loader) -> "HeldOutSplit":
        """Read up to ``_PROBE_ROW_COUNT`` fixed rows of ``loader``. A loader without rows has no checksums."""
        source = create_source(loader, RankGroup())
        if not isinstance(source, RowSource):
            return cls(role)
        rows = source.ids[sample_subset(np.arange(len(source.ids)), _PROBE_ROW_COUNT, _SEED)]
        hashes_by_item: dict[int, list[int]] = defaultdict(list)
        with isolate_rng(0, loader):
            for indexed_batch in source.read_batches(rows):
                for index, item in enumerate(get_children(indexed_batch.batch) or [indexed_batch.batch]):
                    if (hashes := hash_samples(item, indexed_batch.size)) is not None:
                        hashes_by_item[index] += hashes[indexed_batch.selection].tolist()
        varying_items = [item_hashes for item_hashes in hashes_by_item.values() if len(set(item_hashes)) > 1]
        return cls(role, tuple(zlib.crc32(repr(item_hashes).encode()) for item_hashes in varying_items))

    def has_same_rows(self, other: "HeldOutSplit") -> bool:
        """Return whether ``other`` has the rows of this split, in the same order.

        In the same role one equal item suffices, such as the labels, because preprocessing may have changed the inputs.
        """
        if self.role != other.role:
            return bool(self.checksums) and self.checksums == other.checksums
        return not (self.checksums and other.checksums and set(self.checksums).isdisjoint(other.checksums))


class RowAligner:
    """A mapping from dataset rows to the ``entry_count`` entries of the argument ``argument_name``.

    The argument has one entry for each held-out row, or one for each row of the dataset before it was split.

    Attributes:
        checksum: A checksum of the argument's ``columns``, which identifies it in another callback.
        bound_split: The split that the entries describe, once known, if they cover only held-out rows.
    """

    def __init__(self, argument_name: str, entry_count: int, columns: Iterable[np.ndarray] = ()) -> None:
        self.argument_name, self.entry_count = argument_name, entry_count
        column_checksums = [
            zlib.crc32(ascii(column.tolist()).encode() if column.dtype == object else column.tobytes())
            for column in columns
        ]
        self.checksum = f"{argument_name} {entry_count} {zlib.crc32(repr(column_checksums).encode()):x}"
        self.bound_split: HeldOutSplit | None = None

    def compute_entry_indices(
        self, loader: Loader, training_loader: Loader | None, split: Hashable
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the entry indices of all rows of ``loader``'s dataset, and of the rows that ``training_loader`` draws.

        Entries that cover only held-out rows are bound to the first ``split``, such as validation, that requests them.
        A split with other rows then raises :class:`SplitMismatchError`.
        """
        dataset, drawn_rows = get_dataset_and_rows(loader)
        if drawn_rows is None:
            raise LightningBoundsError(
                f"A stream has no rows to match. Put the {self.argument_name} in the batch, and pass their key."
            )
        dataset_length = get_row_count(dataset)
        base_dataset, rows = unwrap_subsets(dataset, np.arange(dataset_length))
        if self.entry_count == get_row_count(base_dataset) > len(drawn_rows):
            training_dataset, training_rows = get_dataset_and_rows(training_loader)
            training_base, training_rows = (
                (None, rows[:0]) if training_rows is None else unwrap_subsets(training_dataset, training_rows)
            )
            # The same data is often loaded twice, with and without augmentation.
            is_same_dataset = training_base is base_dataset or SampleSet(training_base).contains(
                SampleSet(base_dataset)
            )
            return rows, training_rows if is_same_dataset else rows[:0]
        split = split if isinstance(split, HeldOutSplit) else HeldOutSplit(str(split))
        if self.bound_split is not None and not self.bound_split.has_same_rows(split):
            raise SplitMismatchError(
                f"{self.argument_name} has an entry for each row of an earlier held-out set (loader "
                f"'{self.bound_split.role}'), but loader '{split.role}' has other rows. For several held-out sets, put "
                f"the {self.argument_name} in the batch and pass their key."
            )
        if self.entry_count not in (dataset_length, len(drawn_rows)):
            raise LightningBoundsError(
                f"{self.argument_name} has {self.entry_count:,} entries, which do not match these "
                f"{len(drawn_rows):,} held-out rows. Give one for each held-out row, or for each row of the dataset "
                f"that was split. For several held-out sets, put the {self.argument_name} in the batch and pass "
                "their key."
            )
        self.bound_split = self.bound_split or split
        entry_indices = np.arange(dataset_length)
        if self.entry_count != dataset_length:
            entry_indices[:] = 0
            entry_indices[drawn_rows] = np.arange(self.entry_count)
        return entry_indices, rows[:0]


def unwrap_subsets(dataset: Data, rows: np.ndarray) -> tuple[Data, np.ndarray]:
    """Return the dataset beneath any nested ``Subset`` wrappers, and ``rows`` translated to its indices."""
    while isinstance(dataset, Subset):
        dataset, rows = dataset.dataset, to_numpy(dataset.indices)[rows]
    return dataset, rows
