"""A report's slices, classes, confusions and examples, computed lazily so that they do not slow a validation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_bounds import _storage as storage
from lightning_bounds.bounds._class_tables import CLASS_COLUMNS, CONFUSION_COLUMNS, build_class_tables
from lightning_bounds.bounds._outcomes import SampleOutcomes
from lightning_bounds.bounds._slice_table import SLICE_COLUMNS, find_slices
from lightning_bounds.data._columns import SliceColumns
from lightning_bounds.reporting._table import Table

_EXAMPLE_COLUMNS = ("row", "loss", "true", "predicted")
_TABLE_COLUMNS = {
    "slices": SLICE_COLUMNS,
    "classes": CLASS_COLUMNS,
    "confusions": CONFUSION_COLUMNS,
    "examples": _EXAMPLE_COLUMNS,
}


@dataclass(frozen=True)
class ErrorAnalysis:
    """The tables of a :class:`BoundReport` that show where the loss is high. The field names are stored keys.

    Attributes:
        examples: The loss, and for a classifier the true and predicted class, of the samples that the other tables
            list, by descending loss.
        measure: A description of the slices' `loss` column, or None if it is the mean loss.
        columns: The names of the columns that were searched, or None if no search was run or stored.
    """

    slices: Table
    classes: Table
    confusions: Table
    examples: Table
    measure: str | None = None
    columns: list[str] | None = None

    @classmethod
    def create_empty(cls) -> "ErrorAnalysis":
        return cls(*(Table.from_rows(names, []) for names in _TABLE_COLUMNS.values()))  # type: ignore[arg-type]

    @classmethod
    def from_outcomes(
        cls,
        outcomes: SampleOutcomes,
        slice_columns: SliceColumns,
        counted_rows: np.ndarray | slice,
        has_range: bool,
        delta: float,
        extra_example_ids: Sequence[int],
    ) -> "ErrorAnalysis":
        """Search `slice_columns` for slices, and build the class, confusion and example tables.

        `counted_rows` selects the rows of `slice_columns` that `outcomes` covers. `extra_example_ids` are additional
        samples for the example table.
        """
        column_values = {name: column[counted_rows] for name, column in slice_columns.to_arrays().items()}
        slices, measure = find_slices(
            outcomes, column_values, has_range, delta, class_pairs=not slice_columns.has_tabular_inputs
        )
        classes, confusions = build_class_tables(outcomes, delta)
        ids, predictions = outcomes.rows.ids, outcomes.predictions
        table_example_ids = [
            row for table in (slices, classes, confusions) for rows in table["examples"] for row in rows
        ]
        is_example = np.isin(
            ids, [*table_example_ids, *extra_example_ids, *outcomes.select_examples(np.arange(len(ids)))]
        )
        examples = [
            [ids[index], float(outcomes.low + outcomes.width * outcomes.unit_losses[index])]
            + (
                ["", ""]
                if predictions is None
                else [
                    str(predictions.names[class_indices[index]])
                    for class_indices in (predictions.true, predictions.predicted)
                ]
            )
            for index in outcomes.sort_by_loss(np.flatnonzero(is_example))
        ]
        searched_columns = list(column_values) if predictions is None else [*column_values, "the true class"]
        return cls(
            slices,
            classes,
            confusions,
            Table.from_rows(_EXAMPLE_COLUMNS, examples),
            measure,
            searched_columns,
        )

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), **{name: getattr(self, name).to_lists() for name in _TABLE_COLUMNS}}

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "ErrorAnalysis":
        stored = storage.require_keys(content, [*_TABLE_COLUMNS, "measure", "columns"])
        stored.update(
            {
                name: Table(storage.require_keys(stored[name], column_names))
                for name, column_names in _TABLE_COLUMNS.items()
            }
        )
        return cls(**stored)


class LazyErrorAnalysis:
    """An `ErrorAnalysis`, or a function that computes it on the first call of `get`."""

    def __init__(
        self, analysis: ErrorAnalysis | Callable[[], ErrorAnalysis] = ErrorAnalysis.create_empty
    ) -> None:
        self._analysis = analysis

    @property
    def is_computed(self) -> bool:
        return isinstance(self._analysis, ErrorAnalysis)

    def get(self) -> ErrorAnalysis:
        if not isinstance(self._analysis, ErrorAnalysis):
            self._analysis = self._analysis()
        return self._analysis
