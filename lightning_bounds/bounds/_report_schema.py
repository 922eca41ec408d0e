"""Validation of the values in a stored report."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning_bounds import _storage as storage
from lightning_bounds._metric_names import is_maximized
from lightning_bounds._schema import (
    BOOLEAN,
    COUNT,
    OPTIONAL_COUNT,
    OPTIONAL_NUMBER,
    Fields,
    ListOf,
    LossRange,
    MappingOf,
    Number,
    Probability,
    Schema,
    Text,
    reject_value,
)
from lightning_bounds.bounds._cell_table import CELL_COLUMNS
from lightning_bounds.bounds._error_analysis import ErrorAnalysis

_REPORT_SCHEMA = Fields(
    {
        "delta": Probability(),
        "loss_range": LossRange(),
        **dict.fromkeys(["scope", "loss"], Text()),
        **dict.fromkeys(
            ["void", "scored", "score", "score_mode", "loader_name", "no_partition_reason"],
            Text(allows_none=True),
        ),
        "intervals_hold": BOOLEAN,
        "copies": COUNT,
        **dict.fromkeys(["epoch", "step", "groups", "num_classes"], OPTIONAL_COUNT),
        "spending": MappingOf(Number(1)),
        "cautions": ListOf(Text()),
    }
)
_RATE_SCHEMA = Number(0, 1, allows_missing=True, allows_rounding=True)


def validate_report(content: Mapping[str, Any], cells: Mapping[str, Any], analysis: ErrorAnalysis) -> None:
    """Raise `DocumentError` if a report's `content`, unpacked `cells` or error `analysis` has an invalid value."""
    _REPORT_SCHEMA.validate(content)
    Number(0, content["delta"]).validate(content["share"], "share")
    loss_range = content["loss_range"]
    _validate_values(storage.decode_non_finite(content["values"]), loss_range, content["score"])
    if content["score_mode"] not in ([None] if content["score"] is None else ["min", "max"]):
        reject_value(
            "score_mode", "'min' or 'max' in a report with a score, and otherwise null", content["score_mode"]
        )

    optional_loss = replace(Number.for_loss(loss_range), allows_missing=True)
    cell_columns = {
        **dict.fromkeys(CELL_COLUMNS, OPTIONAL_NUMBER),
        **dict.fromkeys(["cell", "train_count", "val_count"], COUNT),
        **dict.fromkeys(["train_loss", "val_loss", "interval_loss", "lower", "upper"], optional_loss),
        "share": _RATE_SCHEMA,
        "interval_count": Number(0),
        "examples": None,
    }
    _validate_table(cells, "cells", cell_columns)
    # If `measure` is set, a slice's loss is the fraction of its samples that exceed a threshold.
    slice_loss = optional_loss if analysis.measure is None else _RATE_SCHEMA
    for name, table, schema in [
        ("slices", analysis.slices, slice_loss),
        ("classes", analysis.classes, _RATE_SCHEMA),
        ("confusions", analysis.confusions, _RATE_SCHEMA),
    ]:
        _validate_table(table, f"findings[{name!r}]", {"count": COUNT, "lower": schema, "upper": schema})
    _validate_table(analysis.examples, "findings['examples']", {"loss": OPTIONAL_NUMBER})


def _validate_values(
    values: Mapping[str, Any], loss_range: Sequence[float] | None, score: str | None
) -> None:
    """Validate a report's `values`. Rates must lie in [0, 1], and the hold-out values within `loss_range`."""
    loss_schema = Number.for_loss(loss_range)
    score_keys = [] if score is None else [f"{score}_bound"]
    schemas: dict[str, Schema] = {
        key: _RATE_SCHEMA if is_maximized(key) else OPTIONAL_NUMBER for key in values
    }
    # R² has no lower limit.
    schemas |= {key: OPTIONAL_NUMBER for key in values if re.search(r"(^|[_/])r2(_|$)", key)}
    for key in ["estimate/val_loss", *(values.keys() & {f"estimate/{score}"})]:
        schemas[key] = replace(loss_schema, allows_missing=True)
    if loss_range is not None:
        loss_keys = {"bound/lower", "worst_cell_bound", *score_keys} | {
            key for key in values if key.endswith("risk_bound")
        }
        schemas |= dict.fromkeys(loss_keys & values.keys(), loss_schema)
        schemas |= {key: Number(0) for key in values if key.endswith("/sensitivity_bound")}
        schemas["risk_bound"] = loss_schema
    elif "risk_bound" in values:
        reject_value("loss_range", "finite in a report with a risk_bound", loss_range)
    Fields(schemas).validate(values, "values")


def _validate_table(table: Mapping[str, Any], name: str, column_schemas: Mapping[str, Schema | None]) -> None:
    """Require that `table` has the columns of `column_schemas` with valid elements, and columns of equal length."""
    row_count = len(next(iter(storage.require_keys(table, column_schemas).values())))
    Fields({column: ListOf(column_schemas.get(column), row_count) for column in table}).validate(table, name)
