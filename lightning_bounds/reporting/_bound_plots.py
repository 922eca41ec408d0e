"""Figures of bound reports."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._metric_names import ROBUST_KEY, list_bounded_metrics
from lightning_bounds.data._arrays import to_plain_tensor
from lightning_bounds.reporting._plot_style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, create_figure
from lightning_bounds.reporting._rounding import format_upper_bound
from lightning_bounds.theory.local import QUANTITIES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ColumnArrays = Mapping[str, np.ndarray]

_THUMBNAIL_SIZE, _MAX_CAPTION_LENGTH = 96, 14
_MAX_CELLS_WITH_BARS = 200


def plot_history(rows: Sequence[Mapping[str, float]], simplified: bool = False) -> "Figure":
    """Plot the bounds against the training step, with an extra panel per metric. `rows` has one entry per validation.

    If `simplified`, the local bounds are omitted and the legend has descriptions instead of keys.
    """
    series = {key: np.array([row.get(key, np.nan) for row in rows]) for key in rows[-1]}
    metrics = list_bounded_metrics(series)
    figure, axes = create_figure(
        "Bounds over training",
        "step",
        "loss",
        3.8 + 1.5 * len(metrics),
        height_ratios=[2.4] + [1] * len(metrics),
    )
    steps, has_risk_bound, marker = series["step"], "risk_bound" in series, "." if len(rows) < 40 else ""
    key_prefix = "bound" if has_risk_bound else "estimate"
    for key, description, colour, style in [
        *(
            []
            if simplified
            else [(f"{key_prefix}/local_sen", "", PURPLE, "-"), (f"{key_prefix}/local_avg", "", ORANGE, "-")]
        ),
        (ROBUST_KEY, "guaranteed under every perturbation", RED, "-"),
        ("risk_bound", "guaranteed", BLUE, "-"),
        ("estimate/val_loss", "measured on held-out data", GREY, "--"),
        ("estimate/train_loss", "measured on training data", GREEN, ":"),
    ]:
        if key in series:
            axes.plot(
                steps,
                series[key],
                style,
                color=colour,
                label=description if simplified else key,
                marker=marker,
            )
    if has_risk_bound:
        lower, upper = series["bound/lower"], series["risk_bound"]
        axes.fill_between(steps, lower, upper, color=BLUE, alpha=0.12, lw=0, label="where the true risk lies")
        best_index = np.nanargmin(upper)
        axes.plot(
            steps[best_index],
            upper[best_index],
            "*",
            color=RED,
            ms=13,
            label=f"least bound, {format_upper_bound(upper[best_index])}",
        )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    for panel, name in zip(figure.axes[1:], metrics, strict=True):
        panel.plot(steps, series[f"{name}_bound"], color=BLUE, marker=marker)
        panel.plot(steps, series[f"estimate/{name}"], "--", color=GREY, marker=marker)
        panel.set_ylabel(name.replace("_", "\n"))
    axes.locator_params(axis="x", integer=True)
    return figure


def plot_bound_terms(values: Mapping[str, float], loss_range: tuple[float, float] | None) -> "Figure":
    """Plot each upper bound as a stacked bar of its terms, or each estimate if there are no bounds.

    `values` holds a report's logged values by key. The bars start at the lower end of `loss_range`, or at 0.
    """
    has_risk_bound = "risk_bound" in values
    figure, axes = create_figure(
        f"What each {'bound' if has_risk_bound else 'estimate'} is made of", "loss", ""
    )
    held_out_term, sampling_error_term = ("held-out loss", BLUE), ("sampling error of the held-out loss", RED)
    # Each bar maps the (label, colour) of a term to the position at which the term ends.
    bars = {
        "risk_bound" if has_risk_bound else "estimate/val_loss": {held_out_term: values["estimate/val_loss"]}
    }
    for name in QUANTITIES if "estimate/train_loss" in values else ():
        estimate = values[f"estimate/{name}"]
        term_ends = {
            ("training loss", GREEN): values["estimate/train_loss"],
            ("robustness term", PURPLE): estimate,
        }
        term_ends = {held_out_term: estimate} if name == "local_avg" else term_ends
        if has_risk_bound:
            term_ends["uncertainty g", ORANGE] = estimate + values["estimate/uncertainty"]
        bars[f"{'bound' if has_risk_bound else 'estimate'}/{name}"] = term_ends
    origin = loss_range[0] if loss_range else 0.0
    legend_handles = {}
    for key, term_ends in bars.items():
        start = origin
        for (label, colour), end in {**term_ends, sampling_error_term: values[key]}.items():
            end = min(end, values[key])
            if abs(end - start) > 1e-12:
                legend_handles[label] = axes.barh(key, end - start, left=start, color=colour)[0]
            start = end
        axes.barh(key, 0, left=start)
        axes.annotate(f" {values[key]:.4g}", (values[key], key), va="center")
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.margins(x=0.12)
    axes.set_xlim(left=min(origin, *values.values()))
    figure.legend(legend_handles.values(), legend_handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def plot_cells(
    table: ColumnArrays,
    worst_cells: ColumnArrays,
    labels: Sequence[str],
    mean_loss: float,
    intervals_hold: bool,
) -> "Figure":
    """Plot each cell's held-out loss and interval against its fraction of the samples, with a line at `mean_loss`.

    `table` has one row per cell, a region of the inputs. `worst_cells` are highlighted with `labels` as significantly
    worse than overall. `intervals_hold` is whether the intervals are guaranteed.
    """
    interval_status = "hold for all cells at once" if intervals_hold else "are estimates"
    has_val_samples = table["val_count"] > 0
    with_bars = np.isfinite(table["upper"]).any() and has_val_samples.sum() <= _MAX_CELLS_WITH_BARS
    title = f"Cells (the intervals {interval_status})" if with_bars else "Cells"
    figure, axes = create_figure(title, "share of the samples", "held-out loss")
    if with_bars:
        axes.vlines(
            table["share"][has_val_samples],
            table["lower"][has_val_samples],
            table["upper"][has_val_samples],
            color=BLUE,
            alpha=0.25,
        )
    axes.plot(
        table["share"][has_val_samples],
        table["val_loss"][has_val_samples],
        "o",
        color=BLUE,
        ms=4 if with_bars else 1.5,
    )
    if labels:
        axes.plot(
            worst_cells["share"], worst_cells["val_loss"], "o", color=RED, label="surely worse than overall"
        )
    for label, x, y in zip(labels, worst_cells["share"], worst_cells["val_loss"], strict=True):
        axes.annotate(
            label, (x, y), xytext=(2, 5), textcoords="offset points", parse_math=False, size=9, rotation=50
        )
    axes.axhline(mean_loss, color=GREY, ls="--", label="all held-out samples")
    axes.legend(frameon=False)
    return figure


def plot_perturbations(table: ColumnArrays, values: Mapping[str, float]) -> "Figure":
    """Plot the estimates and upper bounds in `table`, below those of the clean inputs in the report's `values`."""
    if not len(table["perturbation"]):
        raise LightningBoundsError("This report has no perturbations. Pass perturbations= to bound some.")
    names = ["clean inputs", *(textwrap.fill(name, 30) for name in table["perturbation"])]
    figure, axes = create_figure("Under perturbations", "loss", "", height=1.9 + 0.5 * len(names))
    clean_values = (values["estimate/val_loss"], values.get("risk_bound", np.nan))
    for quantity, (clean_estimate, clean_bound), offset, colour in [
        ("risk", clean_values, -0.19, BLUE),
        ("sensitivity", (np.nan, np.nan), 0.19, ORANGE),
    ]:
        estimates, bounds = (
            np.r_[clean_estimate, table[quantity]],
            np.r_[clean_bound, table[f"{quantity}_bound"]],
        )
        rows = np.arange(len(names)) + offset
        axes.barh(rows, estimates, 0.34, color=colour, label=f"{quantity}, measured")
        if np.isfinite(bounds).any():
            axes.barh(
                rows,
                bounds - estimates,
                0.34,
                estimates,
                color=colour,
                alpha=0.35,
                label=f"{quantity}, at most",
            )
        for row, bound in zip(rows[np.isfinite(bounds)], bounds[np.isfinite(bounds)], strict=True):
            axes.annotate(f" {format_upper_bound(bound, 3)}", (bound, row), va="center", size=9)
    axes.set_yticks(np.arange(len(names)), names, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.margins(x=0.12)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def plot_differences(names: Sequence[str], intervals: np.ndarray, best: str) -> "Figure":
    """Plot each model's risk minus that of model `best`. Each row of `intervals` is (lower, estimate, upper)."""
    figure, axes = create_figure("", f"risk, less that of {best}", "", height=1.1 + 0.4 * len(names))
    rows, colours = np.arange(len(names)), [RED if lower > 0 else BLUE for lower in intervals[:, 0]]
    axes.hlines(rows, intervals[:, 0], intervals[:, 2], colours, lw=3)
    axes.scatter(intervals[:, 1], rows, c=colours, zorder=3)
    axes.axvline(0, color=GREY, ls="--")
    axes.set_yticks(rows, [textwrap.fill(name, 30) for name in names], parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    return figure


def plot_image_grid(
    title: str,
    labels: Sequence[str],
    images: Sequence[Sequence[ArrayLike]],
    captions: Sequence[Sequence[str]],
) -> "Figure":
    """Plot a labelled row for each list in `images`, with a caption under each image."""
    column_count = max(map(len, images), default=0)
    if not column_count:
        raise LightningBoundsError(
            "This report has no examples to plot. Reports of the callback and of evaluate list the model's mistakes."
        )
    figure, axes = create_figure(
        title, "", "", height=0.5 + 1.2 * len(images), width=1.8 + 0.85 * max(column_count, 3)
    )
    for row, captioned_images in enumerate(map(zip, images, captions)):
        for column, (image, caption) in enumerate(captioned_images):
            top = 1.45 * row
            axes.imshow(
                create_thumbnail(image).permute(1, 2, 0),
                extent=(column + 0.03, column + 0.97, top + 0.94, top),
            )
            lines = [shorten_label(line, _MAX_CAPTION_LENGTH) for line in caption.splitlines()]
            axes.text(
                column + 0.5, top + 0.98, "\n".join(lines), ha="center", va="top", size=7.5, parse_math=False
            )
    axes.set_yticks(1.45 * np.arange(len(images)) + 0.5, labels, parse_math=False, size=9)
    axes.set(xticks=[], frame_on=False, xlim=(0, max(column_count, 3)), ylim=(1.45 * len(images), 0))
    axes.tick_params(length=0)
    return figure


def shorten_label(label: str, max_length: int) -> str:
    """Return `label`, with an ellipsis for its end if it is longer than `max_length`."""
    return label if len(label) <= max_length else f"{label[: max_length - 1]}\u2026"


def is_image(item: object) -> bool:
    """Return whether `item` has three axes, of which the first or the last has 1 or 3 channels."""
    shape = tuple(getattr(item, "shape", ()))
    return len(shape) == 3 and (shape[0] in (1, 3) or shape[2] in (1, 3))


def create_thumbnail(item: ArrayLike) -> torch.Tensor:
    """Convert an image to a square RGB tensor with channels first and values in [0, 1]."""
    if isinstance(item, Mapping | str):
        raise LightningBoundsError(
            "Only images can be drawn. For other data, look up the rows that the tables list as examples."
        )
    image = (
        to_plain_tensor(item).float().cpu()
        if isinstance(item, torch.Tensor)
        else torch.tensor(np.array(item, "f"))
    )
    image = image[None] if image.ndim == 2 else image
    if not is_image(image):
        raise LightningBoundsError(
            f"Expected images with 1 or 3 channels, but a sample has shape {tuple(image.shape)}."
        )
    image = image if image.shape[0] in (1, 3) else image.permute(2, 0, 1)
    image = F.interpolate(image[None], size=(_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), mode="area")[0]
    # Min-max scaling each image removes any normalization that was applied to it.
    return ((image - image.min()) / (image.max() - image.min()).clamp(min=1e-12)).expand(3, -1, -1)
