"""Classification on a finite domain by a vote within each block of a partition."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds.data._arrays import Array, as_indexable, to_numpy
from lightning_bounds.scoring._estimator_scores import NamedScorer
from lightning_bounds.scoring._losses import Loss
from lightning_bounds.selection._folds import Folds
from lightning_bounds.selection._result import SelectionResult
from lightning_bounds.selection._selection_data import SelectionDataset, check_no_missing_values
from lightning_bounds.selection.learners._best_partition import MAX_TIES, MAX_UNITS, DynamicProgramme
from lightning_bounds.selection.learners._learner import Learner, SelectionProblem, build_membership_matrix
from lightning_bounds.selection.spaces import Partitions, Space
from lightning_bounds.selection.spaces._space import Node
from lightning_bounds.selection.spaces._variables import Variable


@dataclass(frozen=True)
class MajorityVote(Learner):
    """A classifier that assigns to all points of a block the block's most frequent label.

    `X` holds one point of the domain for each sample, and the space is `Partitions` of that domain.
    A tied or empty vote goes to the label that is most frequent overall, then to the first label.
    Up to 18 points the default search is an exact dynamic programme, which does not enumerate the partitions.

    Args:
        union: Fit the final model on the union of the tied partitions, as the paper does: use the
            one with the fewest errors on the final sample. By default it is `result.best`.

    Example:
        >>> from lightning_bounds.selection import select_model
        >>> x = np.arange(600) % 6
        >>> result = select_model(Partitions(6), MajorityVote(), x, x % 2)
        >>> result.best, result.risk, result.exact
        (((0, 2, 4), (1, 3, 5)), 0.0, True)
    """

    union: bool = False

    def get_default_loss(self, space: Space) -> str:
        """Return `"zero_one"` for any `space`."""
        return "zero_one"

    def get_model_inputs(self, space: Space, X: Array) -> None:
        """Return None, which skips the duplicate check: the points of a finite domain repeat by design."""
        return None

    def build_problem(
        self, space: Space, data: SelectionDataset, folds: Folds, loss: Loss | NamedScorer
    ) -> SelectionProblem:
        """Count each fold's labels, and return the object that scores candidates from those counts.

        It raises unless `space` is a `Partitions` and `loss` is the zero-one loss.
        """
        if not isinstance(space, Partitions):
            raise ArgumentTypeError(
                f"MajorityVote needs Partitions of its domain, got {type(space).__name__}."
            )
        if isinstance(loss, NamedScorer) or not loss.is_named("zero_one") or loss.range != (0, 1):
            raise LightningBoundsError(
                "MajorityVote is scored by the zero-one loss: leave out `loss`, `loss_range` and `score`."
            )
        return _MajorityVoteProblem(self, space, data, folds)


@dataclass(frozen=True, eq=False)
class LookupModel:
    """A fitted lookup table with a label for each point of a finite domain.

    Attributes:
        domain: The points.
        labels: The label of each point.
        partition: The partition within whose blocks the majority was taken.
    """

    domain: tuple[Variable, ...]
    labels: np.ndarray
    partition: Node

    def predict(self, X: Array) -> np.ndarray:
        """Return the label of each point in `X`."""
        return self.labels[_encode_points(self.domain, X)]


class _MajorityVoteProblem(SelectionProblem):
    """A majority-vote problem that scores candidates from each fold's counts of (point, class) pairs."""

    max_exhaustive_size = 2**17
    descent_budget = 2**14

    def __init__(
        self, learner: MajorityVote, space: Partitions, data: SelectionDataset, folds: Folds
    ) -> None:
        self._learner, self._space, self._data, self._folds = learner, space, data, folds
        self._point_indices = _encode_points(space.variables, data.X)
        self._classes, self._class_indices = _encode_classes(data.get_targets())
        # Folds with equal count tables have equal risks, and leave-one-out has few distinct tables.
        table_indices: dict[bytes, int] = {}
        tables = (np.stack([self._count_labels(rows) for rows in pair]).tobytes() for pair in folds)
        self._fold_table_indices = [table_indices.setdefault(table, len(table_indices)) for table in tables]
        self._count_tables = [
            np.frombuffer(table).reshape(2, -1, len(self._classes)) for table in table_indices
        ]
        fold_fractions = np.bincount(self._fold_table_indices) / len(folds)
        if len(space.units) <= MAX_UNITS and space.has_default_complexity:
            self.exact_search = DynamicProgramme(
                block_risks=lambda blocks: self._compute_block_risks(blocks) @ fold_fractions
            )

    def score_candidates(self, candidates: list[Node]) -> np.ndarray:
        """Return the validation error rate of each partition's majority vote, with the shape (candidates, folds)."""
        first_block_indices = np.cumsum([0, *map(len, candidates)])[:-1]
        return np.add.reduceat(
            self._compute_block_risks(self._build_membership(candidates)), first_block_indices
        )[:, self._fold_table_indices]

    def fit_final_model(self, result: SelectionResult) -> LookupModel:
        """Return the lookup table of each block's majority label on the rows for the final fit.

        The partition is `result.best` or, with `union`, the tied one with the fewest errors on those rows. If
        `result.ties` may be truncated, a note is appended to `result.notes`.
        """
        if len(result.nodes) < result.space_size and result.exact and len(result.ties) == MAX_TIES:
            result.notes.append(f"More partitions may tie: `ties` holds the first {MAX_TIES:,}.")
        counts = self._count_labels(self._folds.final_rows)
        candidates = result.ties if self._learner.union else [result.best]
        correct_counts = (
            (self._build_membership(candidates) @ counts).max(axis=1).reshape(len(candidates), -1)
        )
        candidate = candidates[correct_counts.sum(axis=1).argmax()]
        membership = self._build_membership([candidate])
        return LookupModel(
            self._space.variables,
            self._classes[_find_majority_classes(membership, counts)[membership.argmax(axis=0)]],
            candidate,
        )

    def _count_labels(self, rows: np.ndarray) -> np.ndarray:
        """Return the weighted counts of `rows`, with the shape (points, classes)."""
        shape = len(self._space.variables), len(self._classes)
        flat_indices = self._point_indices[rows] * shape[1] + self._class_indices[rows]
        return (
            np.bincount(flat_indices, self._data.get_weights(rows), shape[0] * shape[1])
            .reshape(shape)
            .astype(np.float64)
        )

    def _build_membership(self, candidates: list[Node]) -> np.ndarray:
        """Return the membership matrix, of shape (blocks, points), of the blocks of all `candidates` in order."""
        blocks = list(chain.from_iterable(map(self._space.columns, candidates)))
        return build_membership_matrix(blocks, len(self._space.variables))

    def _compute_block_risks(self, membership: np.ndarray) -> np.ndarray:
        """Return each block's contribution to the validation risk, with the shape (blocks, distinct count tables).

        `membership` is a 0/1 matrix of shape (blocks, points). Folds with equal label counts share one column.
        """
        risks = np.empty((len(membership), len(self._count_tables)))
        for table_index, (training, validation) in enumerate(self._count_tables):
            error_counts = membership @ (validation.sum(axis=1, keepdims=True) - validation)
            risks[:, table_index] = (
                error_counts[np.arange(len(membership)), _find_majority_classes(membership, training)]
                / validation.sum()
            )
        return risks


def _find_majority_classes(membership: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each block's majority class index. A tie goes to the most frequent class overall, then to the first.

    `membership` is a 0/1 matrix of shape (blocks, points), and `counts` has the shape (points, classes).
    """
    classes_by_frequency = np.argsort(-counts.sum(axis=0), kind="stable")
    return classes_by_frequency[(membership @ counts[:, classes_by_frequency]).argmax(axis=1)]


def _encode_classes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes of `y` and each sample's class index. Raise if `y` is not one label per sample."""
    if y.size != len(y) or (y.dtype.kind == "f" and (y != y.round()).any()):
        raise LightningBoundsError(
            "MajorityVote needs one class label for each sample, but `y` has several columns or continuous "
            "values. For regression use LeastSquares() or a regressor."
        )
    return np.unique(y.ravel(), return_inverse=True)


def _encode_points(domain: tuple[Variable, ...], X: Array) -> np.ndarray:
    """Return the index in `domain` of each point of `X`, and raise if one is not in `domain`."""
    points = to_numpy(as_indexable(X))
    if points.ndim == 0 or points.size != len(points):
        raise LightningBoundsError(
            f"MajorityVote needs one point of the domain for each sample, but `X` has shape {points.shape}."
        )
    check_no_missing_values("X", points)
    index_by_point = {point: index for index, point in enumerate(domain)}
    try:
        return np.fromiter(map(index_by_point.__getitem__, points.ravel().tolist()), np.int64)
    except KeyError as error:
        raise LightningBoundsError(
            f"`X` holds {error.args[0]!r}, which is not in the domain {list(domain)}. "
            "Give Partitions the list of all values that `X` can take."
        ) from None
