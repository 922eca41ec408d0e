"""Folds that are not scored on duplicates of their training rows, since those favour a candidate that memorizes."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import to_numpy
from lightning_bounds.data._batches import Batch, is_pair
from lightning_bounds.data._duplicate_detection import HeldOutHashes
from lightning_bounds.data._hashes import hash_samples
from lightning_bounds.data._id_columns import IdColumnFinder, drop_columns
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._vectors import IntegerMultiset
from lightning_bounds.selection._folds import CV, Folds

#: Starts a pass over all rows, and yields each batch with its number of rows.
type BatchReader = Callable[[], Iterable[tuple[Batch, int]]]

# Inputs with fewer distinct values than this, or whose duplicates agree on the label less often, are discrete.
_MIN_DISTINCT_ROWS, _MIN_LABEL_AGREEMENT = 32, 0.9


class UnhashableRowsError(Exception):
    """A batch has no tensors, arrays or texts, so its rows cannot be compared."""


@dataclass(frozen=True, eq=False)
class DuplicateRows:
    """The duplicate rows of a dataset.

    Attributes:
        count: The number of rows that equal an earlier row of another group.
        hashes: For each row, a value that equal rows share.
        is_discrete: Whether the equal rows look like separate observations of a discrete input. Holding out
            whole values of such an input would make it look useless, so the folds stay as they are.
        labels_agree: Whether equal rows nearly always have equal labels, so that memorizing them pays.
        id_columns: The indices of the columns that were ignored in the comparison.
    """

    count: int
    hashes: np.ndarray
    is_discrete: bool
    labels_agree: bool
    id_columns: tuple[int, ...] = ()

    def __str__(self) -> str:
        text = f"{self.count:,} of the {len(self.hashes):,} rows duplicate an earlier row"
        if self.id_columns:
            text += f", apart from the columns at {list(self.id_columns)}, whose values look like IDs"
        return text


def find_duplicates(read_batches: BatchReader, groups: np.ndarray | None) -> DuplicateRows | None:
    """Return the duplicate rows, or None if there are none or chance explains them.

    Equal rows with the same label in ``groups`` are not duplicates. If whole rows have no duplicates, a second pass
    compares them without their ID columns, whose integers or short strings never repeat.

    Raises:
        UnhashableRowsError: If the rows cannot be compared.
    """
    finder = IdColumnFinder()

    def read_and_find_ids() -> Iterable[tuple[Batch, int]]:
        """Yield each batch with its row count, and also pass it to ``finder``, which detects the ID columns."""
        for batch, size in read_batches():
            finder.add_batch(batch)
            yield batch, size

    duplicates = _find_equal_rows(read_and_find_ids(), groups)
    if duplicates is None and (indices := finder.get_indices()):
        duplicates = _find_equal_rows(
            ((drop_columns(batch, indices), size) for batch, size in read_batches()), groups
        )
        return duplicates and replace(duplicates, id_columns=tuple(indices))
    return duplicates


def split_without_duplicates(
    split: Callable[[np.ndarray | None], Folds],
    cv: CV,
    groups: np.ndarray | None,
    duplicates: DuplicateRows | None,
) -> tuple[Folds, np.ndarray | None]:
    """Return folds of which none is scored on a duplicate of a row that it trains on, and the groups used.

    If ``cv`` is a number and there are no ``groups``, equal rows form a group. Otherwise each fold keeps its
    validation rows, and drops their duplicates from its training rows. ``split`` draws folds for given groups.

    Duplicates of a discrete input stay in their folds, with a warning if their labels agree. Any ``duplicates`` set the
    folds' ``no_interval``. It raises if a fold has no training rows left.
    """
    if duplicates is None:
        return split(groups), groups
    advice = "Remove them, or pass natural_repeats=True if new data will repeat as often"
    if duplicates.is_discrete:
        if duplicates.labels_agree:
            warnings.warn(
                f"Duplicates in different folds favour a model that memorizes, and {duplicates}. There are too few "
                f"distinct rows to hold out whole groups of them. {advice}.",
                stacklevel=3,
            )
        return replace(split(groups), no_interval=f"{duplicates}. {advice}"), groups
    no_interval = (
        f"{duplicates}. No fold was scored on a duplicate of one of its training rows, "
        f"so each risk is that on new rows. {advice}"
    )
    if groups is None and isinstance(cv, Real):
        return replace(split(duplicates.hashes), no_interval=no_interval), duplicates.hashes
    folds = split(groups)
    training = _PurgedTrainingRows(folds, duplicates.hashes)
    if any(rows is not None and not len(rows) for rows in training):
        raise LightningBoundsError(
            f"A fold of `cv` would train only on duplicates of its validation rows, since {duplicates}. {advice}."
        )
    return replace(folds, training=training, no_interval=no_interval), groups


class _PurgedTrainingRows(Sequence[np.ndarray | None]):
    """``Folds.training`` without the duplicates of each fold's validation rows.

    It is computed on access, since leave-one-out folds would need memory that is quadratic in the row count.
    """

    def __init__(self, folds: Folds, hashes: np.ndarray) -> None:
        self._folds, self._hashes = folds, hashes

    def __len__(self) -> int:
        return len(self._folds)

    def __getitem__(self, fold: Any) -> Any:
        """Return the training rows of ``fold`` that equal no validation row, or None for all non-validation rows."""
        training, validation = self._folds[fold]
        is_duplicate = np.isin(self._hashes[training], self._hashes[validation])
        return training[~is_duplicate] if is_duplicate.any() else self._folds.training[fold]


def _find_equal_rows(batches: Iterable[tuple[Batch, int]], groups: np.ndarray | None) -> DuplicateRows | None:
    """Hash the ``(batch, row count)`` pairs, and return the rows that equal an earlier row of another group.

    Return None if there are none or chance explains them. Raise ``UnhashableRowsError`` if a batch has no hashes.
    """
    content, hash_parts, label_parts = HeldOutHashes(), [], []
    for batch, size in batches:
        if (batch_hashes := content.add_batch(batch, size)) is None:
            raise UnhashableRowsError
        hash_parts.append(to_numpy(batch_hashes))
        labels = hash_samples(batch[1], size) if is_pair(batch) else None
        label_parts.append(np.zeros(size, np.int64) if labels is None else to_numpy(labels))
    group_indices = None if groups is None else np.unique(groups, return_inverse=True)[1].ravel()
    if (is_duplicate := content.find_duplicates(IntegerMultiset(), group_indices, RankGroup())) is None:
        return None
    hashes, targets = np.concatenate(hash_parts), np.concatenate(label_parts)
    _, first_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    labels_agree = bool(
        np.mean((targets == targets[first_rows[inverse]])[is_duplicate]) > _MIN_LABEL_AGREEMENT
    )
    is_discrete = content.is_narrow and (len(first_rows) < _MIN_DISTINCT_ROWS or not labels_agree)
    return DuplicateRows(int(is_duplicate.sum()), hashes, is_discrete, labels_agree)
