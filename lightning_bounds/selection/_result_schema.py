"""Validation of a serialized `SelectionResult`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_bounds._schema import (
    BOOLEAN,
    OPTIONAL_NUMBER,
    Choice,
    Fields,
    ListOf,
    LossRange,
    Number,
    Probability,
    Text,
    reject_value,
)
from lightning_bounds.selection._selection_rules import MODE_SIGNS, SELECTION_RULES

_RISK_TYPES = {float, type(None)}
_FIELDS = Fields(
    {
        "exact": BOOLEAN,
        "search": Text(),
        "space_size": Text(),
        "rule": Choice(SELECTION_RULES),
        "mode": Choice(MODE_SIGNS),
        "loss": Text(allows_none=True),
        "loss_range": LossRange(),
        "delta": Probability(),
        "margin": Number(0, allows_missing=True),
        "seconds": Number(0),
        "notes": ListOf(Text()),
        "warnings": ListOf(Text()),
        "nodes": ListOf(),
        "errors": ListOf(ListOf(length=3)),
        "stopped": ListOf(ListOf(length=3)),
    }
)


def validate_result(content: Mapping[str, Any]) -> None:
    """Raise `DocumentError` if a field of the serialized result `content` is missing or invalid."""
    _FIELDS.validate(content)
    node_count = len(content["nodes"])
    row_index = Number(0, node_count - 1, is_integer=True)
    Fields(
        {
            "labels": ListOf(Text(), node_count),
            "complexities": ListOf(length=node_count),
            "fold_risks": ListOf(length=node_count),
            "chosen_rows": ListOf(row_index),
        }
    ).validate(content)
    if not content["chosen_rows"]:
        reject_value("chosen_rows", "a list with at least one index", content["chosen_rows"])
    ListOf(Number()).validate(np.array(content["complexities"]), "complexities")
    if "given_row" in content:
        row_index.validate(content["given_row"], "given_row")
    for index, (row, trained, _) in enumerate(content["stopped"]):
        row_index.validate(row, f"stopped[{index}][0]")
        Number(0).validate(trained, f"stopped[{index}][1]")
    _validate_risks(content)


def _validate_risks(content: Mapping[str, Any]) -> None:
    """Validate the shape and values of `fold_risks`. The chosen rows must have no missing risk."""
    rows = content["fold_risks"]
    fold_count = max(len(rows[0]), 1)
    # A search may have millions of candidates, so only an irregular table is validated element by element.
    if (
        set(map(len, rows)) != {fold_count}
        or not {type(value) for row in rows for value in row} <= _RISK_TYPES
    ):
        ListOf(ListOf(OPTIONAL_NUMBER, fold_count)).validate(rows, "fold_risks")
    # Only an interval depends on the risks being means of a loss within its range.
    risk = Number.for_loss(None if content["margin"] is None else content["loss_range"])
    for row in content["chosen_rows"]:
        ListOf(risk).validate(rows[row], f"fold_risks[{row}]")
    risks = np.array(rows, dtype=float)
    for row in np.flatnonzero((np.isfinite(risks) & ~risk.contains(risks)).any(axis=1)):
        ListOf(replace(risk, allows_missing=True)).validate(rows[row], f"fold_risks[{row}]")
