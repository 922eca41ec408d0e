"""Cross-validation folds: the training and validation rows that all candidates share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import cast

import numpy as np
from sklearn import model_selection
from sklearn.utils import _safe_indexing

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import Array, as_indexable, to_numpy
from lightning_bounds.selection._selection_data import check_no_missing_values

FoldIndices = tuple[np.ndarray, np.ndarray]
type Splitter = model_selection.BaseCrossValidator | model_selection.BaseShuffleSplit
#: A number of folds, a hold-out fraction, a scikit-learn splitter, or (training rows, validation rows) pairs.
type CV = int | float | Splitter | Iterable[Sequence[Array]]

# Matched by exact type, because a subclass may depend on the data.
_DATA_INDEPENDENT_SPLITTERS = (
    model_selection.KFold,
    model_selection.LeaveOneOut,
    model_selection.LeavePOut,
    model_selection.RepeatedKFold,
    model_selection.ShuffleSplit,
)


@dataclass(frozen=True, eq=False)
class Folds:
    """Cross-validation splits. `folds[k]` is `(training rows, validation rows)`, as indices into the full data.

    Attributes:
        rows: The sorted indices of the rows that were split.
        training: Each fold's training rows. None stands for all other `rows`, to save memory with leave-one-out.
        validation: Each fold's validation rows.
        final_rows: The rows of the final fit: the independent sample, or every row when the data is reused.
        independent: Whether `final_rows` were excluded from every fold.
        no_interval: The reason why these folds support no finite-sample interval, or None if they do.
    """

    rows: np.ndarray
    training: Sequence[np.ndarray | None]
    validation: Sequence[np.ndarray]
    final_rows: np.ndarray
    independent: bool
    no_interval: str | None

    def __len__(self) -> int:
        return len(self.validation)

    def __getitem__(self, fold: int) -> FoldIndices:
        """Return the indices of the training rows and of the validation rows of `fold`."""
        train, validation = self.training[fold], self.validation[fold]
        return np.delete(
            self.rows, self.rows.searchsorted(validation)
        ) if train is None else train, validation

    def __iter__(self) -> Iterator[FoldIndices]:
        return (self[fold] for fold in range(len(self)))

    @cached_property
    def pairs(self) -> list[FoldIndices]:
        """All folds in a list, as scikit-learn's `cv=` takes them."""
        return list(self)

    @property
    def smallest_validation(self) -> int:
        """The number of rows in the smallest validation part."""
        return min(map(len, self.validation))

    @property
    def is_k_fold(self) -> bool:
        """Whether each training part is exactly the other validation parts."""
        every_row_once = np.array_equal(np.sort(np.concatenate(self.validation)), self.rows)
        return every_row_once and all(train is None for train in self.training)


def make_folds(
    num_rows: int,
    cv: CV = 5,
    *,
    X: Array = None,
    y: Array = None,
    groups: Array = None,
    independent: float | None = None,
    seed: int = 0,
    keep_order: bool = False,
) -> Folds:
    """Split the rows into folds, after reserving the independent sample if there is one.

    Args:
        num_rows: The number of rows in the data.
        cv: A number of shuffled folds, a hold-out fraction, a scikit-learn splitter, or a list of
            `(training rows, validation rows)`.
        X: The inputs, for a splitter that reads them.
        y: The targets, for a splitter that stratifies.
        groups: A label for each row. A group is never on both sides of a split made here.
        independent: The fraction of the rows to reserve for the final fit. None reuses all rows.
        seed: The seed of every shuffle made here. A splitter keeps its own `random_state`.
        keep_order: Whether to keep the rows in the order that a splitter yields. Otherwise they are sorted.

    Returns:
        The `Folds`.

    Raises:
        ValueError: If `cv` cannot split the rows, or a fold has a row or a group on both sides.

    Example:
        >>> folds = make_folds(20, cv=0.2, independent=0.5)
        >>> [len(rows) for rows in folds.pairs[0]], len(folds.final_rows)
        ([8, 2], 10)
    """
    seed = checks.validate_seed(seed)
    X = np.empty((num_rows, 0)) if X is None else X
    y = None if y is None else _as_row_aligned_array("y", y, num_rows)
    groups = None if groups is None else encode_groups(groups, num_rows)
    rows = final_rows = np.arange(num_rows)
    split_groups = groups
    splitter = _resolve_splitter(cv, grouped=groups is not None, seed=seed)
    if independent is not None:
        if splitter is None or isinstance(splitter, model_selection.PredefinedSplit):
            raise LightningBoundsError(
                "`independent` cannot set rows aside from folds given in advance. "
                "Give `cv` as a number or a splitter, or drop `independent`."
            )
        checks.validate_probability("independent", independent)
        independent_splitter = _resolve_splitter(independent, groups is not None, seed ^ 1)
        rows, final_rows = next(_split_rows(independent_splitter, rows, X, y, groups))
        X, y, split_groups = (
            values if values is None else _safe_indexing(values, rows) for values in (X, y, groups)
        )

    pairs: Iterator[FoldIndices]
    if splitter is None:
        pairs = (_parse_explicit_fold(pair, num_rows) for pair in cast(Iterable, cv))
    else:
        pairs = _split_rows(splitter, rows, X, y, split_groups, sort=not (keep_order and splitter is cv))
    training, validation = [], []
    for fold, (training_rows, validation_rows) in enumerate(pairs):
        _check_fold(fold, training_rows, validation_rows, num_rows, groups)
        is_complement = len(training_rows) + len(validation_rows) == len(rows) and all(
            map(_is_increasing, (training_rows, validation_rows))
        )
        training.append(None if is_complement else training_rows)
        validation.append(validation_rows)
    if not validation:
        raise LightningBoundsError(
            "`cv` gave no folds. If it is a generator, it is already exhausted: pass a list."
        )
    return Folds(
        rows,
        training,
        validation,
        final_rows,
        independent is not None,
        _get_no_interval_reason(splitter, groups),
    )


def _resolve_splitter(cv: CV, grouped: bool, seed: int) -> Splitter | None:
    """Return the scikit-learn splitter that `cv` specifies, or None if `cv` is a list of index pairs.

    For a number or a fraction, `seed` seeds the shuffle, and `grouped` chooses a splitter that keeps groups whole. It
    raises if `cv` is invalid, or is a splitter such as `KFold` that would ignore the groups.
    """
    if isinstance(cv, Integral):
        if int(cv) < 2:
            raise LightningBoundsError(f"cv={cv} is too few folds: give at least 2, or a fraction like 0.2.")
        splitter_class = model_selection.GroupKFold if grouped else model_selection.KFold
        return splitter_class(int(cv), shuffle=True, random_state=seed)
    if isinstance(cv, Real):
        checks.validate_probability("A hold-out fraction `cv`", cv)
        splitter_class = model_selection.GroupShuffleSplit if grouped else model_selection.ShuffleSplit
        return splitter_class(1, test_size=float(cv), random_state=seed)
    if isinstance(cv, str) or not (hasattr(cv, "split") or hasattr(cv, "__iter__")):
        raise LightningBoundsError(
            "`cv` must be a number of folds, a hold-out fraction, a scikit-learn splitter or a "
            f"list of (training rows, validation rows), got {cv!r}."
        )
    if grouped and type(cv) in _DATA_INDEPENDENT_SPLITTERS:
        raise LightningBoundsError(
            f"{type(cv).__name__} ignores `groups`. Give `cv` as a number, or as GroupKFold."
        )
    return cv if hasattr(cv, "split") else None


def _split_rows(
    splitter: Splitter, rows: np.ndarray, X: Array, y: Array, groups: Array, sort: bool = True
) -> Iterator[FoldIndices]:
    """Yield the folds of `splitter` as values of `rows`. `X`, `y` and `groups` are aligned with `rows`."""
    try:
        for pair in splitter.split(X, y, groups):
            train, validation = (rows[indices] for indices in pair)
            yield (np.sort(train), np.sort(validation)) if sort else (train, validation)
    except ValueError as error:
        group_text = "" if groups is None else f" in {len(np.unique(groups))} groups"
        raise LightningBoundsError(
            f"Cannot split {len(rows)} rows{group_text} into these folds: {error}"
        ) from error


def _is_increasing(rows: np.ndarray) -> bool:
    """Return whether `rows` is strictly increasing."""
    return bool((rows[1:] > rows[:-1]).all())


def _parse_explicit_fold(pair: Sequence[Array], num_rows: int) -> FoldIndices:
    """Validate one item of an explicit `cv` list, and convert its indices or masks to int64 index arrays."""
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise LightningBoundsError("Each item of `cv` must be a pair (training rows, validation rows).")
    index_arrays = []
    for rows in map(to_numpy, pair):
        if rows.dtype == bool and rows.shape == (num_rows,):
            rows = np.flatnonzero(rows)
        if rows.ndim != 1 or (len(rows) and rows.dtype.kind not in "iu"):
            raise LightningBoundsError(
                "The rows in `cv` must be lists of integer positions, or masks, "
                f"but got dtype {rows.dtype} and shape {rows.shape}."
            )
        if len(rows) and not 0 <= rows.min() <= rows.max() < num_rows:
            raise LightningBoundsError(
                f"`cv` names rows outside 0 to {num_rows - 1}: its indices range from {rows.min()} to {rows.max()}."
            )
        index_arrays.append(rows.astype(np.int64))
    return index_arrays[0], index_arrays[1]


def _check_fold(
    fold: int, train: np.ndarray, validation: np.ndarray, num_rows: int, groups: np.ndarray | None
) -> None:
    """Raise if `train` or `validation` is empty, or if they have a row or a group in common."""
    if not len(train) or not len(validation):
        raise LightningBoundsError(f"Fold {fold} has an empty training or validation part.")
    if groups is not None:
        train, validation = groups[train], groups[validation]
    is_held_out = np.zeros(num_rows, dtype=bool)
    is_held_out[validation] = True
    if is_held_out[train].any():
        raise LightningBoundsError(
            f"Fold {fold} has {'rows' if groups is None else 'groups'} in both its training and its validation "
            "part, which would make every risk look too small."
        )


def _get_no_interval_reason(splitter: Splitter | None, groups: np.ndarray | None) -> str | None:
    """Return why the folds may depend on the data, which rules out an interval, or None if they cannot."""
    if groups is not None:
        return "rows of one group are not independent"
    if splitter is None:
        return "folds given in advance may depend on the data"
    if type(splitter) not in _DATA_INDEPENDENT_SPLITTERS:
        return f"{type(splitter).__name__} may depend on the data or on its order"
    if type(splitter) is model_selection.KFold and not splitter.shuffle:
        return "unshuffled folds depend on the order of the rows"
    return None


def _as_row_aligned_array(name: str, values: Array, num_rows: int) -> Array:
    """Return the argument `name`'s `values` as an array or a CSR matrix, and raise unless it has `num_rows` rows."""
    values = values.tocsr() if hasattr(values, "tocsr") else to_numpy(as_indexable(values))
    if values.shape[:1] != (num_rows,):
        raise LightningBoundsError(f"`{name}` has shape {values.shape}, but the data has {num_rows} rows.")
    return values


def encode_groups(groups: Array, num_rows: int) -> np.ndarray:
    """Validate the labels in `groups`, and return each row's group as an integer from 0."""
    groups = _as_row_aligned_array("groups", groups, num_rows)
    if groups.size != num_rows:
        raise LightningBoundsError(f"`groups` needs one label for each row, got shape {groups.shape}.")
    check_no_missing_values("groups", groups)
    return np.unique(groups.ravel(), return_inverse=True)[1]
