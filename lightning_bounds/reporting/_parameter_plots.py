"""The figure of a search's scores against each parameter of its candidates."""

import textwrap
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_bounds._extras import import_optional
from lightning_bounds.reporting._candidate_format import format_label
from lightning_bounds.reporting._plot_style import BLUE, GREY, RED

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PANELS, _MAX_COLUMNS, _MAX_CATEGORIES = 24, 3, 12
#: Positive values are drawn on a logarithmic scale if the largest is more than this multiple of the smallest.
_LOG_SCALE_RATIO = 30


def is_log_scaled(values: Sequence[float] | np.ndarray) -> bool:
    """Return whether `values` are positive and span enough orders of magnitude for a logarithmic scale."""
    return bool(0 < _LOG_SCALE_RATIO * min(values) < max(values))


def plot_risks_by_parameter(
    candidates: Sequence[Mapping[str, Any]],
    risks: np.ndarray,
    is_stopped: np.ndarray,
    label: str,
    measure: str,
) -> "Figure":
    """Plot `risks` against each parameter that varies among `candidates`, of which the first is the selected one.

    `is_stopped` marks the risks that are from incomplete training. `label` names the selected candidate, and `measure`
    the risk axis.
    """
    names = list(dict.fromkeys(name for candidate in candidates for name in candidate))
    varying_names = [
        name for name in names if len({format_label(candidate.get(name)) for candidate in candidates}) > 1
    ]
    names = (varying_names or names)[:_MAX_PANELS]
    column_count = max(min(len(names), _MAX_COLUMNS), 1)
    row_count = max(-(-len(names) // column_count), 1)
    figure = import_optional("matplotlib.figure").Figure(
        figsize=(max(8, 3.2 * column_count), 1.2 + 3 * row_count), layout="constrained"
    )
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    for axes, name in zip(panels, names, strict=False):
        rows = np.flatnonzero([name in candidate for candidate in candidates])
        positions = _lay_out_values(axes, [candidates[row][name] for row in rows.tolist()])
        layers: list[tuple[np.ndarray, dict[str, Any]]] = [
            (is_stopped[rows], {"marker": "o", "mfc": "none", "color": GREY, "label": "stopped early"}),
            (~is_stopped[rows], {"marker": "o", "color": BLUE, "label": "scored on all folds"}),
            (rows == 0, {"marker": "*", "color": RED, "ms": 15, "label": "selected"}),
        ]
        for mask, style in layers:
            if mask.any():
                axes.plot(positions[mask], risks[rows[mask]], **{"ls": "", "ms": 4, "alpha": 0.8, **style})
        axes.set_xlabel(name, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels[len(names) :]:
        axes.remove()
    if is_log_scaled(risks):
        panels[0].set_yscale("log")
    figure.suptitle(f"Selected: {textwrap.shorten(label, 80, placeholder='...')}", parse_math=False)
    figure.supylabel(measure, parse_math=False, size="medium")
    handles = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _lay_out_values(axes: "Axes", values: Sequence[Any]) -> np.ndarray:
    """Set the x axis of `axes` to a linear, logarithmic or categorical scale, and return the positions of `values`."""
    if all(isinstance(value, Real) and not isinstance(value, bool) for value in values):
        positions = np.array(values, dtype=float)
        if np.isfinite(positions).all():
            if is_log_scaled(positions):
                axes.set_xscale("log")
            else:
                axes.locator_params(axis="x", nbins=5, integer=bool((positions == positions.round()).all()))
            return positions
    labels = list(map(format_label, values))
    indices = {label: index for index, label in enumerate(sorted(set(labels)))}
    shown_labels = list(indices)[:: -(-len(indices) // _MAX_CATEGORIES)]
    axes.set_xticks(
        [indices[label] for label in shown_labels],
        [label if len(label) <= 20 else label[:17] + "..." for label in shown_labels],
        parse_math=False,
        rotation=30,
        ha="right",
    )
    axes.set_xlim(-0.5, len(indices) - 0.5)
    return np.array([indices[label] for label in labels])
