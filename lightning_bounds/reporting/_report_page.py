"""The content of a `BoundReport`'s HTML page, written for readers who do not know the library."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import as_frame, try_as_tensor
from lightning_bounds.data._batches import Batch, Data, get_first_item, get_named_items
from lightning_bounds.reporting import _bound_plots as plots
from lightning_bounds.reporting import _report_text as printout
from lightning_bounds.reporting._html_page import (
    Block,
    BulletList,
    CollapsibleSection,
    FigureBlock,
    Heading,
    Paragraph,
    SummaryTiles,
    TableBlock,
    WarningParagraph,
)
from lightning_bounds.reporting._mask_plots import plot_masks
from lightning_bounds.reporting._protocols import ReportData
from lightning_bounds.reporting._rounding import format_confidence, format_lower_bound, format_upper_bound
from lightning_bounds.reporting._table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_MAX_TABLE_ROWS, _MAX_EXAMPLES, _MAX_TEXT_LENGTH = 10, 8, 300
_ERROR_RATE_LOSSES = ("the zero_one loss", "the top5 loss")


def format_title(report: ReportData) -> str:
    """Return the title of the page of `report`, with the name of its loader if it has one."""
    loader = "" if report.loader_name is None else f' on "{report.loader_name}"'
    return f"How wrong can this model be{loader}?"


def build_report_blocks(report: ReportData) -> Iterator[Block]:
    """Yield all blocks of the page of `report`."""
    yield build_summary_tiles(report)
    yield Paragraph(report.guarantee)
    if report.scored:
        yield Paragraph(f"The losses come from {report.scored}.")
    yield from map(WarningParagraph, report.cautions)
    yield from build_assumption_blocks(report)
    if len(report.history) > 1:
        yield Heading("Over training")
        yield FigureBlock(
            partial(plots.plot_history, report.history, simplified=True),
            "The bounds and the measured values at each validation",
        )
    yield from build_perturbation_blocks(report)
    yield from build_error_analysis_blocks(report)
    yield from build_example_blocks(report)
    yield CollapsibleSection(
        "Every value",
        [
            *map(Paragraph, printout.format_delta_allocation(report)),
            TableBlock({"key": report.values, "value": report.values.values()}),
        ],
    )


def build_summary_tiles(report: ReportData) -> SummaryTiles:
    """Return a tile for the risk and for each metric, with its bound and its measured value."""
    entries = []
    clipping = printout.format_clipping(report, ", ")
    if report.loss_range is not None and report.score not in report.metrics:
        name = ("Error rate" if report.loss == _ERROR_RATE_LOSSES[0] else "Mean loss") + clipping
        entries.append(
            (name, f"at most {format_upper_bound(report.risk_bound, 3)}", report["estimate/val_loss"])
        )
    for metric in report.metrics:
        bound, name = report[f"{metric}_bound"], printout.format_metric_name(metric)
        text = (
            f"at least {format_lower_bound(bound, 3)}"
            if report.is_maximized(metric)
            else f"at most {format_upper_bound(bound, 3)}"
        )
        if metric == report.score:
            name = f"Mean {metric}{clipping}"
        else:
            name = f"Loss on {metric[1:]}% of samples" if metric[0] == "q" else name[0].upper() + name[1:]
        entries.append((name, text if bound < math.inf else "no bound", report[f"estimate/{metric}"]))
    return SummaryTiles([(name, text, f"measured {value:.3g}") for name, text, value in entries])


def build_assumption_blocks(report: ReportData) -> Iterator[Block]:
    """Yield the section that lists the assumptions of the guarantee."""
    units = "samples" if report.groups is None else "groups of samples"
    yield Heading("What this assumes")
    yield BulletList(
        [
            f"The model was measured on {report.groups or report.val_samples:,} {units} that it was not trained on. "
            "They must be independent draws from the same population that it will meet in use.",
            "If that population changes, as in a later year or at another site, the guarantee does not follow it.",
            "No other models were tried on these samples than those that the guarantee counts.",
            "A test can be lucky. Such a guarantee is true for at least "
            f"{format_confidence(report.delta)} of all the test sets that could have been drawn.",
        ]
    )


def build_perturbation_blocks(report: ReportData) -> Iterator[Block]:
    """Yield the section with the table and the plot of the perturbations, if there are any."""
    if not (table := report.perturbations):
        return
    yield Heading("Under perturbations")
    text = "The sensitivity is the mean absolute change of a sample's loss when its inputs are perturbed."
    if report.loss_range is not None and report.score is not None and report.is_maximized(report.score):
        text += f" The loss is {sum(report.loss_range):g} minus {report.score}."
    if report.loss_range is not None and not report.void:
        text += f" Each limit holds separately with probability {format_confidence(report.delta)}."
    yield Paragraph(text)
    columns = {"perturbation": table["perturbation"]}
    loss_header = "error rate" if report.loss == _ERROR_RATE_LOSSES[0] else "loss"
    for quantity, header in [("risk", loss_header), ("sensitivity", "sensitivity")]:
        columns[header] = _format_losses(table[quantity])
        if report.loss_range is not None:
            columns[f"true {header}"] = [
                f"at most {format_upper_bound(bound, 3)}" for bound in table[f"{quantity}_bound"]
            ]
    yield TableBlock(columns)
    yield FigureBlock(
        partial(plots.plot_perturbations, table, report.values),
        "The risk and the sensitivity under each perturbation",
    )


def build_error_analysis_blocks(report: ReportData) -> Iterator[Block]:
    """Yield the section with the tables of slices, classes and confusions."""
    yield Heading("Where it is wrong")
    yield Paragraph(printout.format_slices_heading(report))
    if slices := report.slices:
        loss_header = (
            "error rate"
            if report.loss == _ERROR_RATE_LOSSES[0]
            else "share"
            if report.error_analysis.measure
            else "loss"
        )
        yield TableBlock(
            {
                "where": slices["rule"],
                "samples": slices["count"],
                loss_header: _format_losses(slices["loss"]),
                "truly": _format_intervals(slices),
            }
        )
    if classes := report.classes.take(np.arange(min(len(report.classes), _MAX_TABLE_ROWS))):
        yield Paragraph("The classes with the most mistakes:")
        columns = {
            "class": classes["class"],
            "wrong": [
                f"{mistake_count:,} of {sample_count:,}"
                for mistake_count, sample_count in zip(classes["wrong"], classes["count"], strict=True)
            ],
        }
        yield TableBlock(
            {
                **columns,
                "true error rate": _format_intervals(classes),
                "surely worse": classes["surely_worse"],
            }
        )
    if len(classes) > 2:
        confusions = report.confusions.take(np.arange(min(len(report.confusions), _MAX_TABLE_ROWS)))
        yield Paragraph("The commonest confusions:")
        yield TableBlock(
            {
                "class": confusions["true"],
                "taken for": confusions["predicted"],
                "samples": confusions["count"],
                "true share of the class": _format_intervals(confusions),
            }
        )


def has_images(report: ReportData) -> bool:
    """Return whether the report's first example can be read and is an image."""
    samples = report.reader.read_inputs(report.error_analysis.examples["row"][:1])
    return bool(samples) and plots.is_image(_extract_image(samples[0]))


def plot_example_images(report: ReportData, data: Data, row_count: int, by: str | None) -> "Figure":
    """Plot up to `row_count` rows of example images, one row per class, slice or cell according to `by`.

    The images are read from the dataset `data`, or through `report.reader` if it is None. Without `by`, a
    segmentation model gets that many of its worst samples, with their masks.
    """
    if by is None and (masks := report.reader.masks) is not None:
        return plot_masks(masks, _read_images(report, data, masks.rows[:row_count].tolist()))
    by = checks.validate_choice(
        "by", by or ("classes" if report.classes else "cells"), ("classes", "slices", "cells")
    )
    table = report.worst(row_count) if by == "cells" else getattr(report, by)
    table = table.take(np.arange(min(len(table), row_count)))
    if by == "classes":
        labels = [
            f"{name}\n{mistake_count:,} of {sample_count:,} wrong"
            for name, mistake_count, sample_count in zip(
                table["class"], table["wrong"], table["count"], strict=True
            )
        ]
    else:
        label_columns = (
            (table.get_labels(), table["val_loss"], table["val_count"])
            if by == "cells"
            else (table["rule"], table["loss"], table["count"])
        )
        labels = [
            f"{textwrap.fill(name, 24)}\nloss {loss:.3g} on {sample_count:,}"
            for name, loss, sample_count in zip(*label_columns, strict=True)
        ]
    example_table = report.error_analysis.examples
    captions = {
        row: f"{true}\nas {predicted}" if true else f"loss {loss:.3g}"
        for row, loss, true, predicted in zip(*example_table.values(), strict=True)
    }
    image_rows = [_read_images(report, data, ids) for ids in table["examples"]]
    return plots.plot_image_grid(
        _get_examples_title(report),
        labels,
        image_rows,
        [[captions.get(row, "") for row in ids] for ids in table["examples"]],
    )


def build_example_blocks(report: ReportData) -> Iterator[Block]:
    """Yield the section with the highest-loss samples, as a figure for images and otherwise as a table."""
    examples = report.error_analysis.examples.take(
        np.arange(min(len(report.error_analysis.examples), _MAX_EXAMPLES))
    )
    if not examples:
        return
    yield Heading("Examples")
    try:
        samples = report.reader.read_inputs(examples["row"])
        texts = [
            report.reader.read_text(row, inputs) or _format_sample(inputs, report.reader.column_names)
            for row, inputs in zip(examples["row"], samples, strict=False)
        ]
    except Exception as error:  # The user's dataset may read files that no longer exist.
        samples, texts = [], []
        yield WarningParagraph(f"The samples could not be read again, because of a {type(error).__name__}.")
    if samples and plots.is_image(_extract_image(samples[0])):
        yield FigureBlock(report.plot_examples, "Held-out images on which the model does worst")
        return
    columns = {
        name: examples[name] for name in (("row", "true", "predicted") if report.classes else ("row", "loss"))
    }
    texts = [text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}..." for text in texts]
    yield Paragraph(f"{_get_examples_title(report)}:")
    yield TableBlock({**columns, "input": texts} if any(texts) else columns)


def _get_examples_title(report: ReportData) -> str:
    """Return a title that describes how the report's examples were selected."""
    if not report.classes or report.loss not in _ERROR_RATE_LOSSES:
        return "The highest losses"
    # A model that outputs only labels has no confidence, so its mistakes are sorted by row index.
    return (
        "Some mistakes"
        if (np.diff(report.error_analysis.examples["row"]) > 0).all()
        else "The most confident mistakes"
    )


def _read_images(report: ReportData, data: Data, rows: Sequence[int]) -> list[Any]:
    """Return the images of `rows` from the dataset `data`, or through `report.reader` if it is None."""
    if data is not None:
        return [get_first_item(data[row]) for row in rows]
    if report.reader.source is None:
        raise LightningBoundsError("This report cannot read its samples again. Pass the held-out dataset.")
    return list(map(_extract_image, report.reader.read_inputs(rows)))


def _extract_image(inputs: Batch) -> Any:
    """Return the image in a batch of one sample, or None if the batch has no 4-dimensional part."""
    parts = [*get_named_items(inputs).values(), inputs]
    return next((part[0] for part in parts if getattr(part, "ndim", 0) == 4), None)


def _format_sample(inputs: Batch, column_names: Sequence[str] | None) -> str:
    """Format a batch of one text or one table row. Return "" for other inputs."""
    values, pairs = try_as_tensor(inputs), []
    if (frame := as_frame(inputs)) is not None:
        pairs = list(zip(frame.columns, frame.row(0), strict=True))
    elif values is not None and values.ndim == 2 and values.is_floating_point():
        pairs = list(
            zip(
                column_names or [f"x[{index}]" for index in range(values.shape[1])],
                values[0].tolist(),
                strict=False,
            )
        )
    text = ", ".join(
        f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}" for name, value in pairs
    )
    for part in () if text else [inputs, *get_named_items(inputs).values()]:
        if isinstance(part, list | tuple | np.ndarray) and len(part) and isinstance(part[0], str):
            text = max(text, part[0], key=len)
    return text


def _format_losses(values: np.ndarray) -> list[str]:
    return [f"{value:.3g}" for value in values]


def _format_intervals(table: Table) -> list[str]:
    """Format each row's `lower` and `upper` as "<lower> to <upper>", rounded outwards."""
    return [
        f"{format_lower_bound(low, 3)} to {format_upper_bound(high, 3)}"
        for low, high in zip(table["lower"], table["upper"], strict=True)
    ]
