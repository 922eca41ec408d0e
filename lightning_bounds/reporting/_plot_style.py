"""The colours and the layout that all figures share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lightning_bounds._extras import import_optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, RED, PURPLE, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#777777"


def create_figure(
    title: str,
    x_label: str,
    y_label: str,
    height: float = 4.2,
    width: float = 8,
    height_ratios: Sequence[float] = (1,),
) -> tuple["Figure", "Axes"]:
    """Create a figure with one panel per entry of `height_ratios`, and return it with its top axes.

    The title and the labels are not parsed as mathtext, because they may contain user-defined names.
    """
    figure = import_optional("matplotlib.figure").Figure(figsize=(width, height), layout="constrained")
    panels = figure.subplots(len(height_ratios), sharex=True, squeeze=False, height_ratios=height_ratios)[
        :, 0
    ]
    panels[0].set_title(title, parse_math=False)
    panels[0].set_ylabel(y_label, parse_math=False)
    panels[-1].set_xlabel(x_label, parse_math=False)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels[0]
