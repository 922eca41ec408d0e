"""`LocalBounds`, the streaming torchmetrics metric that computes bounds from per-sample losses."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.bounds import _statistics as statistics
from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.bounds._report_builder import GuaranteeSpec, build_report
from lightning_bounds.data._arrays import Array, as_tensor
from lightning_bounds.scoring._losses import to_loss_vector
from lightning_bounds.scoring._ranges import Range, build_range_error, clamp_to_allowed, parse_loss_range
from lightning_bounds.theory.gaffke import Histogram
from lightning_bounds.theory.local import CellStatistics, bound_values
from lightning_bounds.theory.uncertainty import TERMS

# A number in [0, 1] is summed as two 31-bit digits, which is exact, in any order, for 2^32 samples.
_DIGIT_BITS = 31
_FIXED_POINT_ONE = 1 << 2 * _DIGIT_BITS
# With bins=, all validation losses are also pooled in this many bins, which are narrower at both ends of the range.
_FINE_BIN_COUNT = 2**14


class LocalBounds(Metric):
    """Generalization bounds from a stream of per-sample losses and cells.

    With m validation losses of which k are errors, ``risk_bound`` is the largest p with
    P(Binomial(m, p) <= k) >= ``delta`` / ``num_models``; other losses get :func:`theory.gaffke.upper_bound`.
    The bounds cover one model chosen without the validation samples, or the best of ``num_models``.
    The result does not depend on batching or order. On an accelerator ``update`` never synchronizes with the
    device, so invalid values are raised by ``compute``.

    Args:
        num_cells: K, the number of cells. Cells are numbered from 0.
        loss_range: ``(low, high)``. Without a finite range, only estimates are computed.
        binary: Whether every loss is one of the two ends of the range. The state is then O(K), and
            the cells' intervals are tighter. Otherwise each sample takes 16 bytes, unless ``bins`` is set.
        bins: The number of histogram bins per cell, for O(K x bins) of state. ``local_sen`` then rises by at most
            two bin widths, and the other bounds by at most 0.0002 of the range.
        delta: The probability with which the bounds may fail.
        uncertainty: The formula for the uncertainty term g: ``g1``, ``g2``, ``g3``, ``kl`` or ``best``.
        num_models: The number of models that are compared on these validation samples.
        kwargs: Keyword arguments for :class:`torchmetrics.Metric`.

    Raises:
        ValueError: For a loss that is NaN or out of range, for a cell out of range, and from ``compute`` if
            there are no validation samples.

    Example:
        >>> metric = LocalBounds(num_cells=2, loss_range=(0, 1), binary=True)
        >>> cells = torch.arange(1000) % 2
        >>> metric.update(torch.arange(1000) < 50, cells, train=True)
        >>> metric.update(torch.arange(1000) < 100, cells, train=False)
        >>> round(metric.compute()["risk_bound"].item(), 3)
        0.117

    Reference: Than, Phan and Vu, "Gentle Local Robustness implies Generalization".
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False

    # Every state is int64, so no precision setting casts it. A leading axis of 2 is (validation, training).
    faults: Tensor  # the numbers of non-finite losses, out-of-range losses and out-of-range cells
    histogram: Tensor  # the sample count per cell and bin
    digits: Tensor  # per cell, the high and the low digits of the sums of the losses and of their squares
    lowest: Tensor  # the minimum loss per cell, in fixed point
    highest: Tensor  # the maximum loss per cell, in fixed point
    fine_counts: Tensor  # the validation sample count per fine bin
    fine_extremes: Tensor  # the negated minimum and the maximum loss per fine bin, in fixed point
    loss_bits: list[Tensor]  # each sample's float64 loss, viewed as int64
    groups: list[Tensor]  # each sample's cell, plus num_cells for a training sample

    def __init__(
        self,
        num_cells: int,
        loss_range: Sequence[float] | None = None,
        *,
        binary: bool = False,
        bins: int | None = None,
        delta: float = 0.05,
        uncertainty: str = "best",
        num_models: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_cells = checks.validate_count("num_cells", num_cells)
        self.loss_range = None if loss_range is None else parse_loss_range(loss_range)
        self.binary = binary
        self.bins = None if bins is None or binary else checks.validate_count("bins", bins)
        self.delta = checks.validate_probability("delta", delta)
        self.uncertainty = checks.validate_choice("uncertainty", uncertainty, TERMS)
        self.num_models = checks.validate_count("num_models", num_models)
        if self.loss_range is None and (binary or bins):
            raise LightningBoundsError("binary= and bins= need a finite loss_range=(low, high).")

        # MetricCollection merges metrics whose states are equal, so the settings are a state too.
        settings_hash = hashlib.sha256(repr((self.num_cells, self.loss_range, binary, self.bins)).encode())
        self.add_state("settings", torch.tensor(list(settings_hash.digest()[:8])), "max")
        self.add_state("faults", torch.zeros(3, dtype=torch.int64), "sum")
        shape = (2, self.num_cells)
        if binary or self.bins:
            self.add_state("histogram", torch.zeros(*shape, self.bins or 2, dtype=torch.int64), "sum")
        else:
            self.add_state("loss_bits", [], "cat")
            self.add_state("groups", [], "cat")
        if self.bins:
            self.add_state("digits", torch.zeros(*shape, 4, dtype=torch.int64), "sum")
            self.add_state("lowest", torch.full(shape, _FIXED_POINT_ONE), "min")
            self.add_state("highest", torch.full(shape, 0), "max")
            self.add_state("fine_counts", torch.zeros(_FINE_BIN_COUNT, dtype=torch.int64), "sum")
            self.add_state("fine_extremes", torch.full((2, _FINE_BIN_COUNT), -_FIXED_POINT_ONE), "max")

    def update(self, losses: Array, cells: Array, *, train: bool) -> None:
        """Add a batch of losses.

        Args:
            losses: One loss per sample.
            cells: Each sample's cell, from 0 to ``num_cells - 1``.
            train: True for a batch of the training sample, False for one of the validation sample.
        """
        losses, cells = self._prepare_inputs(losses, cells)
        # Inference mode permits in-place updates of any tensor, including a state that was created in that mode.
        with torch.inference_mode():
            valid_losses = clamp_to_allowed(losses, self.loss_range, self.binary)
            cell_keys = cells.clamp(0, self.num_cells - 1)
            if not (losses.is_cpu and valid_losses.equal(losses) and cell_keys.equal(cells)):
                self._record_faults(losses, valid_losses != losses, cell_keys != cells)
            if train:
                cell_keys += self.num_cells
            if self.binary:
                self._increment_histogram(cell_keys, valid_losses > sum(self._finite_range) / 2)
            elif self.bins:
                self._add_to_bins(cell_keys, valid_losses.double(), self.bins, train)
            else:
                values = (
                    valid_losses.double().clamp_(*self.loss_range)
                    if self.loss_range
                    else valid_losses.double()
                )
                self.loss_bits.append(values.view(torch.int64))
                self.groups.append(cell_keys)

    def forward(self, losses: Array, cells: Array, *, train: bool) -> dict[str, Tensor]:
        """Call :meth:`update`, and return the values of this batch alone, or an empty dict for a training batch."""
        if train:
            self.update(losses, cells, train=True)
            return {}
        return super().forward(*self._prepare_inputs(losses, cells), train=False)

    def compute(self) -> dict[str, Tensor]:
        """Return the bounds and estimates by key, as float64 tensors."""
        allocated_delta = self.delta / self.num_models if self.loss_range else None
        values = bound_values(self._compute_statistics(), allocated_delta, self.binary, self.uncertainty)
        return {
            key: torch.tensor(value, dtype=torch.float64, device=self.device) for key, value in values.items()
        }

    def report(self) -> BoundReport:
        """Return a report with the values and the per-cell table.

        The cells' intervals assume that the cells were not fitted to the validation samples.
        """
        guarantee = GuaranteeSpec.for_models(self.delta, self.num_models)
        return build_report(self.statistics(), guarantee, self.loss_range, self.binary, self.uncertainty)

    def statistics(self) -> CellStatistics:
        """Return the per-cell statistics over all processes."""
        with self.sync_context(dist_sync_fn=self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._compute_statistics()

    def sync(self, *args: Any, **kwargs: Any) -> None:
        """Synchronize the state across processes, including those that have no samples."""
        # For an empty list state torchmetrics would send floats, while the other ranks send integers.
        for state in (getattr(self, name, None) for name in ("loss_bits", "groups")):
            if isinstance(state, list) and not state:
                state.append(self.faults.new_empty(0))
        super().sync(*args, **kwargs)

    def raise_for_faults(self) -> None:
        """Raise for the invalid values that ``update`` counted on an accelerator. This synchronizes with the device."""
        self._raise_for_fault_counts(self.faults)

    @property
    def _finite_range(self) -> Range:
        assert self.loss_range is not None
        return self.loss_range

    def _prepare_inputs(self, losses: Array, cells: Array) -> tuple[Tensor, Tensor]:
        """Validate `losses` and `cells`, return them as vectors, and move the state to the device of `losses`."""
        cells = as_tensor(cells)
        if cells.ndim == 0 or cells.numel() != len(cells) or (cells.is_floating_point() and len(cells)):
            raise LightningBoundsError(
                f"cells must be one integer per sample, but got {cells.dtype} of shape {tuple(cells.shape)}."
            )
        losses = to_loss_vector(losses, len(cells), "losses")
        losses = losses.cpu() if losses.is_mps else losses  # MPS has no float64
        if self.faults.device != losses.device:
            self.to(losses.device)
        return losses, cells.flatten().to(losses.device, torch.int64, non_blocking=not losses.is_cpu)

    def _record_faults(self, losses: Tensor, is_invalid_loss: Tensor, is_invalid_cell: Tensor) -> None:
        """Count invalid losses and cells in `faults`. On the CPU, raise immediately if there are any."""
        is_non_finite = losses.isnan() if self.loss_range else is_invalid_loss
        is_out_of_range = is_invalid_loss & ~is_non_finite
        fault_counts = torch.stack([is_non_finite, is_out_of_range, is_invalid_cell]).count_nonzero(1)
        if fault_counts.is_cpu:
            self._raise_for_fault_counts(fault_counts, losses[is_out_of_range])
        self.faults += fault_counts

    def _raise_for_fault_counts(
        self, fault_counts: Tensor, out_of_range_losses: Tensor | None = None
    ) -> None:
        """Raise `LightningBoundsError` if any of `fault_counts` is nonzero."""
        non_finite_count, out_of_range_count, invalid_cell_count = fault_counts.tolist()
        if non_finite_count:
            raise LightningBoundsError(
                f"{non_finite_count} losses are NaN or infinite. Check whether the model has diverged, whether the "
                "data contains NaN, and whether each target is valid for the loss."
            )
        if invalid_cell_count:
            raise LightningBoundsError(
                f"{invalid_cell_count} cells lie outside 0 to {self.num_cells - 1}. Number the cells from 0, and set "
                "num_cells to their count."
            )
        if out_of_range_count:
            example = None if out_of_range_losses is None else out_of_range_losses[0].item()
            raise build_range_error(out_of_range_count, example, self._finite_range, self.binary)

    def _increment_histogram(self, cell_keys: Tensor, bin_indices: Tensor) -> None:
        flat_indices = cell_keys * self.histogram.shape[2] + bin_indices
        self.histogram.view(-1).index_add_(0, flat_indices, torch.ones_like(flat_indices))

    def _add_to_bins(self, cell_keys: Tensor, losses: Tensor, bin_count: int, train: bool) -> None:
        """Add `losses` to the histograms, the fixed-point sums and the extremes that are kept with `bins=`."""
        low, high = self._finite_range
        unit_losses = ((losses - low) / (high - low)).nan_to_num().clamp(0, 1)
        self._increment_histogram(cell_keys, (unit_losses * bin_count).long().clamp(max=bin_count - 1))
        fixed_point = (
            torch.stack([unit_losses, unit_losses.square()], dim=1) * float(_FIXED_POINT_ONE)
        ).long()
        digits = torch.cat([fixed_point >> _DIGIT_BITS, fixed_point & ((1 << _DIGIT_BITS) - 1)], dim=1)
        self.digits.view(-1, 4).index_add_(0, cell_keys, digits)
        self.lowest.view(-1).scatter_reduce_(0, cell_keys, fixed_point[:, 0], "amin")
        self.highest.view(-1).scatter_reduce_(0, cell_keys, fixed_point[:, 0], "amax")
        if not train:
            fine_bin_indices = (
                (unit_losses.sqrt().asin() * (2 / math.pi * _FINE_BIN_COUNT))
                .long()
                .clamp(max=_FINE_BIN_COUNT - 1)
            )
            self.fine_counts.index_add_(0, fine_bin_indices, torch.ones_like(fine_bin_indices))
            self.fine_extremes.scatter_reduce_(
                1,
                fine_bin_indices.expand(2, -1),
                torch.stack([-fixed_point[:, 0], fixed_point[:, 0]]),
                "amax",
            )

    def _compute_statistics(self) -> CellStatistics:
        """Compute the per-cell statistics from the current state, without synchronizing it across processes."""
        self.raise_for_faults()
        if not (self.binary or self.bins):
            cell_keys = _state_to_numpy(self.groups)
            _require_validation_samples((cell_keys < self.num_cells).any())
            losses = _state_to_numpy(self.loss_bits).view(np.float64)
            return statistics.summarize_losses(losses, cell_keys, self.num_cells, self.loss_range)
        histogram = _state_to_numpy(self.histogram)
        _require_validation_samples(histogram[0].any())
        if self.binary:
            return statistics.summarize_binary_counts(histogram, self._finite_range)
        digits = _state_to_numpy(self.digits) / 2**_DIGIT_BITS
        sums = digits[..., :2] + digits[..., 2:] / 2**_DIGIT_BITS
        lowest, highest = (
            _state_to_numpy(self.lowest) / _FIXED_POINT_ONE,
            _state_to_numpy(self.highest) / _FIXED_POINT_ONE,
        )
        counts, (negated_minima, maxima) = (
            _state_to_numpy(self.fine_counts),
            _state_to_numpy(self.fine_extremes) / _FIXED_POINT_ONE,
        )
        pooled = Histogram(
            counts[counts > 0], -negated_minima[counts > 0], maxima[counts > 0], sums[0, :, 0].sum()
        )
        return statistics.summarize_histograms(
            histogram, sums[..., 0], sums[..., 1], lowest, highest, pooled, self._finite_range
        )


def _state_to_numpy(state: Tensor | list[Tensor]) -> np.ndarray:
    return dim_zero_cat(state).cpu().numpy() if len(state) else np.empty(0, np.int64)


def _require_validation_samples(has_samples: bool | np.bool_) -> None:
    """Raise `LightningBoundsError` unless `has_samples`."""
    if not has_samples:
        raise LightningBoundsError(
            "There are no validation samples, and training losses alone give no valid bound. "
            "Call update(losses, cells, train=False) on held-out samples."
        )
