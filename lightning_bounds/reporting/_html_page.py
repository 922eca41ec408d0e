"""Rendering of blocks as a self-contained HTML page. All text is escaped, and there are no scripts or external files.

The template `page.html` refers to the block classes and their methods by name.
"""

import base64
import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from importlib.util import find_spec
from typing import TYPE_CHECKING

import jinja2

from lightning_bounds._paths import StoragePath
from lightning_bounds.reporting._table import format_value, is_numeric

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_SHORT_COLUMN_WIDTH = 16


class Heading(str):
    """The title of a section."""


class Paragraph(str):
    """A paragraph of plain text."""


class WarningParagraph(str):
    """A highlighted paragraph."""


class BulletList(list[str]):
    """An unordered list."""


class SummaryTiles(list[tuple[str, str, str]]):
    """A row of tiles with the main results, each as `(name, value, note)`."""


@dataclass(frozen=True)
class TableBlock:
    """A table, as a mapping from column name to values."""

    columns: Mapping[str, Iterable[object]]

    def format_columns(self) -> list[tuple[str, str, list[str]]]:
        """Return each column's name, CSS class and formatted entries."""
        formatted_columns = []
        for name, column in self.columns.items():
            values = list(column)
            entries = list(map(format_value, values))
            css_class = (
                "number"
                if is_numeric(values)
                else "short"
                if max(map(len, entries), default=0) <= _MAX_SHORT_COLUMN_WIDTH
                else "long"
            )
            formatted_columns.append((name, css_class, entries))
        return formatted_columns


@dataclass(frozen=True)
class FigureBlock:
    """A figure, which is replaced by its `description` if matplotlib is not installed."""

    draw: Callable[[], "Figure"]
    description: str

    def encode_png(self) -> str | None:
        """Draw the figure and return it as a base64-encoded PNG, or None if matplotlib is not installed."""
        if find_spec("matplotlib") is None:
            return None
        self.draw().savefig(image := io.BytesIO(), format="png", dpi=130)
        return base64.b64encode(image.getvalue()).decode()


@dataclass(frozen=True)
class CollapsibleSection:
    """A section of blocks that is initially collapsed."""

    title: str
    blocks: Sequence["Block"]


Block = (
    Heading
    | Paragraph
    | WarningParagraph
    | BulletList
    | SummaryTiles
    | TableBlock
    | FigureBlock
    | CollapsibleSection
)


def render_fragment(title: str, blocks: Iterable[Block], is_full_document: bool = False) -> str:
    """Render `blocks` as HTML with scoped styles, for embedding in a notebook.

    If `is_full_document`, the `<html>`, `<head>` and `<body>` elements are included.
    """
    source = resources.files("lightning_bounds.reporting").joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    text = environment.from_string(source).render(
        title=title, blocks=list(blocks), is_full_document=is_full_document
    )
    return text.encode(errors="backslashreplace").decode()  # A file name may contain lone surrogates.


def render_document(title: str, blocks: Iterable[Block], path: str | os.PathLike[str] | None) -> str:
    """Render `blocks` as a complete HTML document, and also write it to `path` unless that is None."""
    text = render_fragment(title, blocks, is_full_document=True)
    if path is not None:
        StoragePath.from_url(path).write_atomically(text)
    return text
