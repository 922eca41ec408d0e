"""Linear regression on subsets of the columns, or with tied coefficients."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds.data._arrays import Array, as_float64, get_float64_device, take_rows, to_numpy
from lightning_bounds.scoring._estimator_scores import NamedScorer
from lightning_bounds.scoring._losses import Loss
from lightning_bounds.selection._folds import Folds
from lightning_bounds.selection._result import SelectionResult
from lightning_bounds.selection._selection_data import (
    ColumnSelector,
    SelectionDataset,
    check_no_missing_values,
)
from lightning_bounds.selection.learners import _gram as gram
from lightning_bounds.selection.learners._learner import (
    Learner,
    SelectionProblem,
    build_membership_matrix,
    compute_regression_tolerance,
    compute_sample_losses,
)
from lightning_bounds.selection.spaces import Partitions, Space, Subsets
from lightning_bounds.selection.spaces._space import Node

_VALUES_PER_CHUNK = {"cpu": 2**19, "cuda": 2**25}
_MAX_GRAM_VALUES = 2**27


@dataclass(frozen=True)
class LeastSquares(Learner):
    """Linear regression that reads the data once and solves all candidates in batches.

    It minimises |y - X w - b|^2. On `Subsets`, w is 0 outside the subset. On `Partitions`, w is equal
    within each block. Where columns are collinear it takes the w of minimum norm.

    Args:
        fit_intercept: Whether to fit b. Otherwise it is 0.
        device: The device on which to compute, in double precision. By default, that of `X`. Apple's MPS has no
            double precision, so the CPU is used instead.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> from sklearn.model_selection import KFold
        >>> from lightning_bounds.selection import select_model
        >>> X, y = load_diabetes(return_X_y=True)
        >>> result = select_model(Subsets(10), LeastSquares(), X, y, cv=KFold(5))
        >>> result.best, round(result.risk, 4)
        ((1, 2, 3, 4, 5, 7, 8), 2944.8991)
    """

    fit_intercept: bool = True
    device: torch.device | str | None = None

    def get_default_loss(self, space: Space) -> str:
        """Return `"squared_error"` for any `space`."""
        return "squared_error"

    def build_problem(
        self, space: Space, data: SelectionDataset, folds: Folds, loss: Loss | NamedScorer
    ) -> SelectionProblem:
        """Factorize each fold of `data`, and return the object that solves and scores candidates.

        It raises unless `space` is a `Subsets` or `Partitions`, `loss` is a regression loss or a function, and folds x
        variables^2 is at most 2^27.
        """
        if not isinstance(space, (Subsets, Partitions)):
            raise ArgumentTypeError(
                f"LeastSquares needs Subsets or Partitions, got {type(space).__name__}. "
                "For other spaces pass a scikit-learn estimator or a function."
            )
        if isinstance(loss, NamedScorer):
            raise LightningBoundsError(
                "LeastSquares is scored by a loss. For score=, use scikit-learn's LinearRegression()."
            )
        if loss.function is None and not loss.is_regression:
            raise LightningBoundsError(
                f"LeastSquares is a regressor, so it cannot be scored by loss={loss.name!r}."
            )
        if len(folds) * len(space.variables) ** 2 > _MAX_GRAM_VALUES:
            raise LightningBoundsError(
                f"LeastSquares keeps folds x variables^2 numbers, here {len(folds)} x "
                f"{len(space.variables)}^2, and the limit is 2^27. Use fewer folds or variables."
            )
        return _LeastSquaresProblem(self, space, data, folds, loss)


@dataclass(frozen=True, eq=False)
class LinearModel:
    """A fitted linear function, with a coefficient for every variable of the space.

    Attributes:
        coef_: The shape is (variables,), or (targets, variables) if `y` had columns.
        intercept_: A number, or one for each target.
    """

    coef_: np.ndarray
    intercept_: float | np.ndarray
    columns: ColumnSelector

    def predict(self, X: Array) -> Array:
        """Return the predictions for `X`, as a tensor if `X` is a tensor and as an array otherwise."""
        is_tensor = isinstance(X, Tensor)
        inputs = as_float64(
            "X", self.columns.select_columns(X), get_float64_device(X.device if is_tensor else "cpu")
        )
        # A dropped column may hold missing values.
        used_columns = np.flatnonzero(np.atleast_2d(self.coef_).any(axis=0)).tolist()
        outputs = inputs[:, used_columns] @ inputs.new_tensor(self.coef_.T[used_columns]) + inputs.new_tensor(
            self.intercept_
        )
        if not is_tensor:
            return outputs.numpy()
        if X.is_floating_point():
            return outputs.to(X.dtype).to(X.device)
        return outputs if outputs.device == X.device else outputs.float().to(X.device)


class _LeastSquaresProblem(SelectionProblem):
    """A least-squares problem that scores candidates from the R factors of each fold."""

    batch_size = 2**14

    def __init__(
        self,
        learner: LeastSquares,
        space: Subsets | Partitions,
        data: SelectionDataset,
        folds: Folds,
        loss: Loss,
    ) -> None:
        self._space, self._data, self._folds, self._loss = space, data, folds, loss
        self._fit_intercept = learner.fit_intercept
        self._column_selector = ColumnSelector(space, data.X)
        self._X, self._variable_count = (
            self._column_selector.select_columns(data.X),
            self._column_selector.variable_count,
        )
        self._device = get_float64_device(
            learner.device or (self._X.device if isinstance(self._X, Tensor) else "cpu")
        )
        self._values_per_chunk = _VALUES_PER_CHUNK.get(self._device.type, _VALUES_PER_CHUNK["cpu"])
        y = data.get_targets()
        if y.ndim > 2:
            raise LightningBoundsError(f"`y` needs the shape (rows,) or (rows, targets), got {y.shape}.")
        self._y, self._target_shape = y.reshape(len(y), -1), y.shape[1:]

        # Subtract a median row first, so that a large offset does not reduce the precision.
        # It is computed on the CPU, since CUDA has no median in deterministic mode.
        median_row = self._read_rows(folds[0][0][:101]).cpu().median(dim=0).values.to(self._device)
        self._shift = median_row if self._fit_intercept else torch.zeros_like(median_row)
        self._scores_from_factors = (
            loss.function is None and loss.name == "squared_error" and loss.range is None
        )
        self._factorize_folds()

        self.column_names = self._column_selector.names
        self.tolerance = compute_regression_tolerance(loss, data)
        self.descent_budget = max(4096, 64 * min(self._variable_count, 256))
        self.max_exhaustive_size = self._compute_max_exhaustive_size()

    def score_candidates(self, candidates: list[Node]) -> np.ndarray:
        """Solve each candidate's regression on every fold, and return the validation risks: (candidates, folds)."""
        risks = np.empty((len(candidates), len(self._folds)))
        for rows, designs in self._iterate_design_batches(candidates):
            coefficients = self._equations.solve(designs)
            compute_risks = (
                self._compute_risks_from_factors
                if self._scores_from_factors
                else self._compute_risks_from_rows
            )
            risks[rows] = to_numpy(compute_risks(coefficients)).T
        return risks

    def fit_final_model(self, result: SelectionResult) -> LinearModel:
        """Solve the regression of `result.best` on the rows for the final fit, and return the linear model."""
        equations, means = self._build_equations(
            self._final_factor[None].clone(), [self._data.sum_weights(self._folds.final_rows)]
        )
        [(_, design)] = self._iterate_design_batches([result.best])
        coefficients = equations.solve(design)[0, 0]
        means = means[0] + self._shift
        intercept = to_numpy(means[self._variable_count :] - means[: self._variable_count] @ coefficients)
        if not self._target_shape:
            return LinearModel(to_numpy(coefficients[:, 0]), float(intercept[0]), self._column_selector)
        return LinearModel(to_numpy(coefficients.T), intercept, self._column_selector)

    def _factorize_folds(self) -> None:
        """Store each fold's normal equations, and the QR factor R of its validation rows and the final fit's rows."""
        folds = self._folds
        validation_factors = [self._factorize_rows(rows) for rows in folds.validation]
        validation_weights = np.array([self._data.sum_weights(rows) for rows in folds.validation])
        if folds.is_k_fold:
            training_factors, training_weights = (
                gram.compute_complement_factors(validation_factors),
                validation_weights.sum() - validation_weights,
            )
        else:
            training_factors = pad_sequence(
                [self._factorize_rows(rows) for rows, _ in folds], batch_first=True
            )
            training_weights = np.array([self._data.sum_weights(rows) for rows, _ in folds])
        if np.array_equal(np.sort(np.concatenate(folds[0])), folds.final_rows):
            self._final_factor = gram.compute_r_factor(
                [torch.cat([training_factors[0], validation_factors[0]])]
            )
        else:
            self._final_factor = self._factorize_rows(folds.final_rows)
        self._equations, self._training_means = self._build_equations(
            training_factors, training_weights.tolist()
        )
        padded_factors = pad_sequence(validation_factors, batch_first=True)
        centred = padded_factors[..., 1:] - padded_factors[..., :1] * self._training_means[:, None]
        self._validation_factors = (
            centred / centred.new_tensor(validation_weights * self._y.shape[1]).sqrt()[:, None, None]
        )

    def _build_equations(
        self, factors: Tensor, total_weights: list[float]
    ) -> tuple[gram.NormalEquations, Tensor]:
        """Return the normal equations of `factors`, and the mean shifted row of each, or zeros without an intercept.

        `factors` holds R factors from `_factorize_rows`, and `total_weights` the sum of the row weights of each.
        `factors` is modified in place and then owned by the equations. It raises if a square could overflow or
        underflow.
        """
        max_magnitudes = torch.maximum(factors.amax(dim=(0, 1)), -factors.amin(dim=(0, 1)))
        if not ((max_magnitudes == 0) | (max_magnitudes.log10().abs() < 140)).all():
            raise LightningBoundsError(
                "A column of `X` or `y` has a magnitude beyond 1e140 or 1e-140, so its square could overflow or "
                "underflow. Rescale it."
            )
        rounding_norms = gram.compute_rounding_norms(
            factors[..., 1:], self._shift, factors.new_tensor(total_weights)
        )
        # The first column is all ones, so the first row of R holds the means and the rest is centred.
        means = factors[:, 0, 1:] / factors[:, 0, :1]
        centred = factors[..., 1:]
        (centred[:, 0] if self._fit_intercept else means).zero_()
        return gram.NormalEquations(centred, rounding_norms[:, : self._variable_count]), means

    def _factorize_rows(self, rows: np.ndarray) -> Tensor:
        """Return the R factor of the weighted and shifted `rows` of the matrix [1, inputs, targets]."""

        def read_block(chunk: np.ndarray) -> Tensor:
            """Return the rows `chunk` of [1, inputs, targets], shifted, times the square roots of their weights."""
            values = torch.nn.functional.pad(self._read_rows(chunk) - self._shift, (1, 0), value=1.0)
            weights = self._data.get_weights(chunk)
            return values if weights is None else values * values.new_tensor(weights).sqrt()[:, None]

        return gram.compute_r_factor(map(read_block, self._split_into_chunks(rows, self._variable_count)))

    def _split_into_chunks(self, rows: np.ndarray, values_per_row: int) -> Iterator[np.ndarray]:
        """Split `rows` into consecutive chunks that bound the memory used, at `values_per_row` values for each row."""
        chunk_size = max(self._values_per_chunk // 4 // values_per_row, 4 * self._variable_count)
        return (rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size))

    def _read_rows(self, rows: np.ndarray) -> Tensor:
        """Return `rows` of [inputs, targets] as a float64 tensor, and raise if an input is missing or infinite."""
        inputs = as_float64("X", take_rows(self._X, rows), self._device)
        if not inputs.sum().isfinite():
            check_no_missing_values("X", to_numpy(inputs), rows)
        return torch.cat([inputs, as_float64("y", self._y[rows], self._device)], dim=1)

    def _iterate_design_batches(
        self, candidates: list[Node]
    ) -> Iterator[tuple[list[int], gram.SubsetDesigns | gram.PartitionDesigns]]:
        """Yield `(indices, designs)` for batches of `candidates` that have equally many design columns."""
        rows_by_size = defaultdict(list)
        for row, candidate in enumerate(candidates):
            rows_by_size[len(candidate)].append(row)
        for size, rows in rows_by_size.items():
            values_per_candidate = len(self._folds) * self._variable_count * max(size, self._y.shape[1])
            batch_size = max(self._values_per_chunk // values_per_candidate, 1)
            for start in range(0, len(rows), batch_size):
                chunk = rows[start : start + batch_size]
                yield (
                    chunk,
                    self._build_designs([self._space.columns(candidates[row]) for row in chunk], size),
                )

    def _build_designs(self, columns: list[Node], size: int) -> gram.SubsetDesigns | gram.PartitionDesigns:
        """Return the designs for `columns`, which holds each candidate's `size` column indices or blocks."""
        if isinstance(self._space, Subsets):
            index = np.fromiter(chain.from_iterable(columns), np.int64).reshape(len(columns), size)
            return gram.SubsetDesigns(torch.from_numpy(index).to(self._device))
        membership = build_membership_matrix(list(chain.from_iterable(columns)), self._variable_count)
        return gram.PartitionDesigns(
            as_float64("members", membership, self._device).view(-1, size, self._variable_count)
        )

    def _compute_risks_from_factors(self, coefficients: Tensor) -> Tensor:
        """Return the validation MSE, of shape (folds, designs), from the R factors without reading the data."""
        inputs, targets = (
            self._validation_factors[..., : self._variable_count],
            self._validation_factors[..., self._variable_count :],
        )
        residuals = torch.einsum("frd,fbdt->fbtr", inputs, coefficients) - targets.mT[:, None]
        return residuals.square().sum(dim=(2, 3))

    def _compute_risks_from_rows(self, coefficients: Tensor) -> Tensor:
        """Return the mean validation loss, of shape (folds, designs), by predicting every validation row."""
        risks = coefficients.new_zeros(coefficients.shape[:2])
        design_count, shape = coefficients.shape[1], (-1, *self._target_shape)
        for fold, rows in enumerate(self._folds.validation):
            means = self._training_means[fold] + self._shift
            for chunk in self._split_into_chunks(rows, design_count * self._y.shape[1]):
                block = self._read_rows(chunk)
                preds = (block - means)[:, : self._variable_count] @ coefficients[fold] + means[
                    self._variable_count :
                ]
                targets = block[:, self._variable_count :].expand_as(preds)
                losses = compute_sample_losses(
                    self._loss, preds.reshape(shape), targets.reshape(shape), self._data
                )
                losses, weights = losses.view(design_count, -1), self._data.get_weights(chunk)
                sums = losses.sum(dim=1) if weights is None else losses @ losses.new_tensor(weights)
                risks[fold] += sums.to(risks) / self._data.sum_weights(rows)
        return risks

    def _compute_max_exhaustive_size(self) -> int:
        """Return the largest space to search exhaustively: 2^20 for 5 folds of 20 variables, and less if costlier."""
        cost = (
            len(self._folds)
            * max(self._variable_count / 20, 1)
            * (1 if isinstance(self._space, Subsets) else 4)
        )
        if not self._scores_from_factors:
            cost += sum(map(len, self._folds.validation)) / 100
        return max(min(int(5 * 2**20 / cost), 2**20), self.descent_budget)
