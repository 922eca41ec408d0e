"""A column-oriented table, and its formatting as plain text."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

MAX_LINE_WIDTH, _MIN_COLUMN_WIDTH, _MAX_PRINTED_ROWS = 100, 16, 30


def format_value(value: object) -> str:
    """Format a table entry on one line. None and NaN become "-"."""
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Real) and not isinstance(value, Integral):
        return f"{value:.4f}" if value == 0 or 1e-3 <= abs(float(value)) < 1e6 else f"{value:.3e}"
    return " ".join(str(value).split())


def format_table(columns: Mapping[str, Iterable[object]]) -> str:
    """Format `columns` as a text table with a header.

    Numbers are right-aligned. The widest text columns are wrapped so that each line fits in `MAX_LINE_WIDTH`.
    """
    values = {name: list(column) for name, column in columns.items()}
    entries = {name: [name, *map(format_value, column)] for name, column in values.items()}
    widths = {name: max(map(len, column)) for name, column in entries.items()}
    text_columns = [name for name in values if not is_numeric(values[name])]
    while text_columns and sum(widths.values()) + 2 * (len(widths) - 1) > MAX_LINE_WIDTH:
        if widths[widest_column := max(text_columns, key=widths.__getitem__)] <= _MIN_COLUMN_WIDTH:
            break
        widths[widest_column] -= 1
    lines = []
    for row in zip(*entries.values(), strict=True):
        wrapped = [
            textwrap.wrap(entry, width, subsequent_indent=" ") or [""]
            for entry, width in zip(row, widths.values(), strict=True)
        ]
        for parts in zip_longest(*wrapped, fillvalue=""):
            aligned = (
                part.ljust(widths[name]) if name in text_columns else part.rjust(widths[name])
                for name, part in zip(widths, parts, strict=True)
            )
            lines.append("  ".join(aligned).rstrip())
    return "\n".join(lines)


def is_numeric(column: Iterable[object]) -> bool:
    """Return whether every value of `column` is None or a real number other than a bool."""
    return all(value is None or (isinstance(value, Real) and not isinstance(value, bool)) for value in column)


class Table(Mapping[str, Any]):
    """A mapping from column name to a numeric array or a list. ``pandas.DataFrame(dict(table))`` converts it.

    As with a data frame, its length is its number of rows.
    """

    _hidden_columns: tuple[str, ...] = ()
    _hidden_prefixes: tuple[str, ...] = ()
    _row_noun = "rows"

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = {name: _to_column(column) for name, column in columns.items()}

    @classmethod
    def from_rows(cls, names: Sequence[str], rows: Sequence[Sequence[object]]) -> "Table":
        """Create a table from `rows`, each of which has one value per column in `names`."""
        return cls({name: [row[index] for row in rows] for index, name in enumerate(names)})

    def __getitem__(self, name: str) -> Any:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        """Return the number of rows, although iteration yields the column names."""
        return len(next(iter(self._columns.values()), ()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self.to_lists() == other.to_lists()

    def __repr__(self) -> str:
        """Format the first 30 rows as a text table, without the hidden columns."""
        printed_columns = {
            name: map(_abbreviate_list, self[name][:_MAX_PRINTED_ROWS])
            for name in self
            if name not in self._hidden_columns and not name.startswith(self._hidden_prefixes)
        }
        omitted_row_count = len(self) - _MAX_PRINTED_ROWS
        return format_table(printed_columns) + f"\n... and {omitted_row_count:,} more {self._row_noun}" * (
            omitted_row_count > 0
        )

    def list_numeric_columns(self) -> list[str]:
        """Return the names of the columns that are stored as NumPy arrays."""
        return [name for name in self if isinstance(self[name], np.ndarray)]

    def take(self, rows: Sequence[int] | np.ndarray) -> Self:
        """Return a table of the same type with only the rows at the indices `rows`."""
        rows = np.asarray(rows, int)
        return type(self)(
            {
                name: column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]
                for name, column in self.items()
            }
        )

    def to_lists(self) -> dict[str, list[Any]]:
        """Return the columns as plain lists, with None for NaN."""
        return {
            name: np.where(np.isnan(column), np.array(None), column).tolist()
            if isinstance(column, np.ndarray)
            else column
            for name, column in self.items()
        }


def _abbreviate_list(value: object) -> object:
    """Return a list of more than three items as "[a, b, c, ...]", and any other value unchanged."""
    return f"{str(value[:3])[:-1]}, ...]" if isinstance(value, list) and len(value) > 3 else value


def _to_column(values: Any) -> np.ndarray | list[Any]:
    """Return `values` as an array if they are numeric, with NaN for None, and otherwise as a list."""
    if isinstance(values, np.ndarray):
        return values
    if not len(values) or not is_numeric(values[:1]):
        return list(values)
    return np.array(values, float if None in values else None)
