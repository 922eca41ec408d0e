"""Construction of a `BoundReport` from per-cell statistics and the terms of its guarantee."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_bounds.bounds._cell_table import build_cell_table
from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.reporting._rounding import format_upper_bound
from lightning_bounds.theory.holdout import Evidence
from lightning_bounds.theory.local import CellStatistics, bound_values

PLATEAU_SPENDING_KEY = "the plateau scheduler"
_PLATEAU_WARNING = (
    "The plateau scheduler makes training depend on the validation data, which divides the share of delta by "
    "{:,.6g}. The same losses on independent data would give {}, so trainer.test gives a tighter bound."
)


@dataclass(frozen=True)
class GuaranteeSpec:
    """The terms of a report's guarantee.

    Attributes:
        delta: The failure probability of the whole run or comparison.
        allocated_delta: The part of `delta` that is allocated to this report.
        scope: The clause of the guarantee's text that says which models it covers.
        spending: Maps each reason for dividing `delta` to its divisor.
        invalid_reason: Why there is no guarantee, or None if there is one.
    """

    delta: float
    allocated_delta: float
    scope: str
    spending: Mapping[str, float]
    invalid_reason: str | None = None

    @classmethod
    def for_models(cls, delta: float, num_models: int, dataset_count: int = 1) -> "GuaranteeSpec":
        """Split `delta` equally among `num_models` models and `dataset_count` held-out sets that none has used."""
        subject = "this one model was" if num_models == 1 else f"this is one of {num_models} models, all"
        spending = {"the models compared": num_models, "the held-out sets": dataset_count}
        return cls(delta, delta / num_models / dataset_count, f"{subject} chosen without them", spending)


def build_report(
    statistics: CellStatistics,
    guarantee: GuaranteeSpec,
    loss_range: tuple[float, float] | None,
    binary: bool,
    uncertainty: str,
    *,
    overall: Evidence | None = None,
    by_cell: Evidence | None = None,
    independent_cells: bool = True,
    names: Sequence[str] | None = None,
    examples: Sequence[Sequence[int]] | None = None,
    extra_values: Mapping[str, float] | None = None,
    cautions: Sequence[str] = (),
    **report_fields: Any,
) -> BoundReport:
    """Build a report from `statistics`. If the guarantee is invalid, its bounds are the ends of `loss_range`.

    The risk bounds use `overall`, and the cells' intervals use `by_cell`. Both default to all validation samples.
    `extra_values` are added to the report's values, and `report_fields` are passed to `BoundReport`.
    """
    allocated_delta = max(guarantee.allocated_delta, 1e-300)
    is_binary = binary and not report_fields.get("groups")
    values = bound_values(
        statistics, allocated_delta if loss_range else None, is_binary, uncertainty, overall
    )
    invalid_reason = guarantee.invalid_reason or (
        "this validation's share of delta is below 1e-300"
        if allocated_delta > guarantee.allocated_delta
        else None
    )
    if loss_range and invalid_reason:
        values |= {key: loss_range[not key.endswith("lower")] for key in values if "bound" in key}
    cell_evidence = by_cell or Evidence.of(statistics.val)
    table = build_cell_table(
        statistics,
        cell_evidence,
        (0.0 if invalid_reason else allocated_delta) if loss_range else None,
        binary,
        names,
        examples,
    )
    intervals_hold = bool(loss_range) and independent_cells and not invalid_reason
    spending = {
        reason: float(min(divisor, 1e300))
        for reason, divisor in guarantee.spending.items()
        if divisor > 1 + 1e-9
    }
    if PLATEAU_SPENDING_KEY in spending and overall is not None and loss_range and not invalid_reason:
        bound_without_plateau = statistics.low + statistics.width * float(
            overall.upper(allocated_delta * spending[PLATEAU_SPENDING_KEY], is_binary)
        )
        cautions = [
            *cautions,
            _PLATEAU_WARNING.format(
                spending[PLATEAU_SPENDING_KEY], format_upper_bound(bound_without_plateau)
            ),
        ]
    values |= extra_values or {}
    return BoundReport(
        values, table, guarantee.delta, guarantee.allocated_delta, guarantee.scope, invalid_reason,
        loss_range, intervals_hold,
        spending=spending, cautions=list(cautions), **report_fields,
    )  # fmt: skip
