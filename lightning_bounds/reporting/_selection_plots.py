"""Figures of a `SelectionResult`. With `mode="max"`, the `risks` arguments are scores, and higher is better."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from lightning_bounds._extras import import_optional
from lightning_bounds.reporting._plot_style import BLUE, GREY, RED, create_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_NAMED_ROWS = 25
_MAX_POINTS = 20_000


def plot_risks_by_name(
    risks: np.ndarray, standard_errors: np.ndarray, labels: Sequence[str], measure: str
) -> "Figure":
    """Plot each candidate's risk and standard error in a labelled row. The first candidate is the selected one.

    `measure` is the label of the risk axis.
    """
    figure, axes = create_figure(f"Selected: {_truncate_text(labels[0], 55)}", measure, "")
    rows = np.arange(len(risks))
    axes.errorbar(risks, rows, xerr=standard_errors, fmt="o", color=BLUE, label="mean and standard error")
    axes.plot(risks[0], 0, "*", color=RED, ms=15, zorder=3, label="selected")
    axes.set_yticks(rows, [_truncate_text(label, 40) for label in labels], parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def plot_risks_by_complexity(
    risks: np.ndarray, complexities: np.ndarray, standard_error: float, label: str, measure: str, mode: str
) -> "Figure":
    """Plot risk against complexity. The first candidate is the selected one, with `standard_error` and `label`.

    `measure` is the label of the risk axis. With `mode="max"`, `risks` holds scores, and higher is better.
    """
    figure, axes = create_figure(f"Selected: {_truncate_text(label, 55)}", "complexity", measure)
    stride = -(-len(risks) // _MAX_POINTS)
    legend_label = "scored nodes" if stride == 1 else f"one scored node in {stride}"
    axes.plot(complexities[::stride], risks[::stride], ".", color=GREY, alpha=0.35, mew=0, label=legend_label)
    levels, level_indices = np.unique(complexities, return_inverse=True)
    best_risks = (ndimage.maximum if mode == "max" else ndimage.minimum)(
        risks, level_indices, np.arange(len(levels))
    )
    axes.plot(levels, best_risks, "-o", color=BLUE, ms=4, label="best at each complexity")
    legend_label = "selected" if np.isnan(standard_error) else "selected, with its standard error"
    axes.errorbar(
        complexities[0],
        risks[0],
        standard_error,
        fmt="*",
        color=RED,
        ms=15,
        capsize=4,
        zorder=3,
        label=legend_label,
    )
    axes.locator_params(axis="x", integer=bool((levels == levels.round()).all()))
    if risks.min() > 0 and risks.max() > 30 * risks.min():
        axes.set_yscale("log")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def plot_hasse_diagram(
    labels: Sequence[str],
    predecessors: Sequence[Sequence[int]],
    risks: Sequence[float | None],
    selected_index: int,
    mode: str,
) -> "Figure":
    """Plot the Hasse diagram of the candidates' partial order from the bottom up, shaded by the rank of the risk.

    `predecessors[i]` lists the candidates directly below candidate i, whose indices must be less than i. A risk is None
    if the candidate was not scored, and NaN if it failed.
    """
    names = [textwrap.fill(_truncate_text(label, 60), 20) for label in labels]
    x, y = _compute_hasse_layout(predecessors)
    max_line_length = max(len(line) for name in names for line in name.split("\n"))
    width = np.bincount(y).max() * (0.075 * max(max_line_length, 8) + 0.3)
    title = f"Estimated {'scores' if mode == 'max' else 'risks'}: darker is better, red is selected"
    figure, axes = create_figure(title, "", "", height=1.1 * y.max() + 2, width=max(width, 6))
    axes.set(xlim=(0, 1), ylim=(-0.5, y.max() + 0.5))
    axes.set_axis_off()
    colormap = import_optional("matplotlib").colormaps["Blues"]
    sorted_risks = sorted(
        {risk for risk in risks if risk is not None and np.isfinite(risk)}, reverse=mode == "max"
    )
    for index, risk in enumerate(risks):
        for predecessor in predecessors[index]:
            axes.plot(x[[predecessor, index]], y[[predecessor, index]], color=GREY, lw=0.5, alpha=0.6)
        caption, shade = "not scored" if risk is None else "failed", "white"
        if risk in sorted_risks:
            caption, shade = (
                f"{risk:.4g}",
                colormap(0.55 - 0.47 * sorted_risks.index(risk) / len(sorted_risks)),
            )
        border_style = (
            {"edgecolor": RED, "linewidth": 2.5} if index == selected_index else {"edgecolor": GREY}
        )
        box_style = {"boxstyle": "round", "facecolor": shade, **border_style}
        text = f"{names[index]}\n{caption}"
        axes.text(
            x[index], y[index], text, ha="center", va="center", size=8, bbox=box_style, parse_math=False
        )
    return figure


def _compute_hasse_layout(predecessors: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y coordinates of each candidate in a Hasse diagram.

    Each level is evenly spaced, and sorted by the mean x of the predecessors to reduce edge crossings.
    """
    x, y = np.zeros(len(predecessors)), np.zeros(len(predecessors), int)
    for index, lower_indices in enumerate(predecessors):
        y[index] = 1 + y[list(lower_indices)].max(initial=-1)
    for height in range(y.max() + 1):
        level_members = sorted(
            np.flatnonzero(y == height).tolist(),
            key=lambda index: np.mean([x[predecessor] for predecessor in predecessors[index]] or 0),
        )
        x[level_members] = (np.arange(len(level_members)) + 0.5) / len(level_members)
    return x, y


def _truncate_text(text: str, max_length: int) -> str:
    """Return `text`, cut to `max_length` characters including a final "..." if it is longer."""
    return text if len(text) <= max_length else text[: max_length - 3] + "..."
