"""Accumulation of one model's losses on perturbed inputs, and the bounds that follow from them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_bounds._metric_names import PERTURBED_QUANTITIES, ROBUST_KEY, build_perturbed_keys
from lightning_bounds.bounds._cell_table import CellTable
from lightning_bounds.bounds._outcomes import SampleOutcomes
from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._vectors import VectorBuffer
from lightning_bounds.scoring._call_selection import append_error_hint
from lightning_bounds.scoring._ranges import validate_losses


class PerturbedLosses:
    """Keeps each held-out sample's loss under each of the perturbations `names`, on the device.

    Attributes:
        effective_names: The perturbations that have changed the inputs, and an output or a loss.
        mixing_names: The perturbations whose result for a sample depends on the other samples of a batch.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._buffers = {name: VectorBuffer() for name in names}
        self.effective_names: set[str] = set()
        self.mixing_names: set[str] = set()

    def add_batch(self, name: str, losses: Tensor) -> None:
        """Append the `losses` of the next held-out samples under the perturbation `name`."""
        self._buffers[name].add(losses)

    def add_bounds(
        self,
        report: BoundReport,
        outcomes: SampleOutcomes,
        counted_rows: np.ndarray | slice,
        ranks: RankGroup,
    ) -> BoundReport:
        """Return `report` with the estimates and bounds of each perturbation, in its values and in its cell table.

        `outcomes` holds the clean losses of the samples at `counted_rows`. Each overall bound uses the report's whole
        share of delta, and so do a perturbation's bounds of all cells together.
        """
        if not self._buffers:
            return report
        values, columns, cautions = dict(report.values), dict(report.cells), list(report.cautions)
        rows, width, has_range = outcomes.rows, outcomes.width, report.loss_range is not None
        effective_names, mixing_names = (
            set().union(*ranks.gather(names)) for names in (self.effective_names, self.mixing_names)
        )
        for name, buffer in self._buffers.items():
            with append_error_hint(f"These are the losses under perturbations[{name!r}]."):
                losses = torch.from_numpy(buffer.gather_values(ranks)[counted_rows])
                unit_losses = (validate_losses(losses, report.loss_range).numpy() - outcomes.low) / width
            if has_range and (nan_count := int(np.isnan(unit_losses).sum())):
                cautions.append(f"{nan_count:,} losses under {name} are NaN, and count as the worst loss.")
            if has_range:
                unit_losses = np.nan_to_num(unit_losses, nan=1.0).clip(0, 1)
                clean_losses = outcomes.unit_losses
            else:
                clean_losses = (outcomes.unclipped_losses - outcomes.low) / width
            if name in mixing_names:
                cautions.append(
                    f"{name} depends on the other samples of a batch, so it was applied to each sample alone."
                )
            if name not in effective_names:
                cautions.append(
                    f"{name} changed no loss or observed output. Check that it applies to the inputs that the model "
                    "reads, which inputs= can select."
                )
            samples = (unit_losses, np.abs(unit_losses - clean_losses))
            for quantity, unit_values, low in zip(
                PERTURBED_QUANTITIES, samples, (outcomes.low, 0.0), strict=True
            ):
                estimate_key, bound_key = build_perturbed_keys(name, quantity)
                values[estimate_key] = low + width * float(rows.average_by_group(unit_values).mean())
                with np.errstate(invalid="ignore"):  # The mean of an empty cell is NaN.
                    totals = np.bincount(rows.cells, unit_values, outcomes.num_cells)
                    columns[estimate_key] = low + width * totals / np.bincount(
                        rows.cells, minlength=len(totals)
                    )
                if has_range:
                    overall, by_cell = _compute_unit_bounds(
                        unit_values, outcomes, 0 if report.void else report.share
                    )
                    values[bound_key], columns[bound_key] = low + width * overall, low + width * by_cell
        if has_range:
            # The worst perturbation does not depend on the samples, so the maximum needs no union bound.
            risk_keys = ["risk_bound", *(build_perturbed_keys(name, "risk")[1] for name in self._buffers)]
            values[ROBUST_KEY] = max(values[key] for key in risk_keys)
        return replace(report, values=values, cells=CellTable(columns), cautions=cautions)


def _compute_unit_bounds(
    values: np.ndarray, outcomes: SampleOutcomes, delta: float
) -> tuple[float, np.ndarray]:
    """Return upper bounds on the mean of `values` in [0, 1], overall and in each cell."""
    rows, cell_count, is_binary = outcomes.rows, outcomes.num_cells, outcomes.binary
    if not delta:
        return 1.0, np.ones(cell_count)
    overall = rows.compute_overall_evidence(values).upper(delta, is_binary and rows.groups is None)
    by_cell = rows.compute_cell_evidence(values, cell_count, outcomes.centroid_ids, is_binary)
    return float(overall), by_cell.upper(delta / (len(PERTURBED_QUANTITIES) * cell_count), is_binary)
