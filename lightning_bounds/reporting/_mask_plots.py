"""The figure of a segmentation model's worst samples: each image with its true and its predicted mask."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from lightning_bounds._extras import import_optional
from lightning_bounds.reporting._bound_plots import create_thumbnail, shorten_label
from lightning_bounds.reporting._plot_style import BLUE, GREEN, ORANGE, PURPLE, RED, create_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The value of a mask's pixels that do not count towards the loss.
IGNORED_CLASS = -(2**31)
_COLOURS = [
    "#222222",
    ORANGE,
    BLUE,
    GREEN,
    PURPLE,
    RED,
    "#56b4e9",
    "#f0e442",
    "#8c564b",
    "#5e3c99",
    "#b2df8a",
]
_OTHER_COLOUR, _IGNORED_COLOUR = "#999999", "#e6dcc8"
_MAX_NAME_LENGTH = 20
_ROW_LABELS = ("Input", "True", "Predicted", "Errors")


@dataclass(frozen=True)
class MaskExamples:
    """The samples with the highest losses, in descending order.

    Attributes:
        rows: Their indices in the held-out dataset.
        masks: The true and the predicted label of each pixel, with shape (samples, 2, height, width).
        class_names: The display name of each label.
    """

    rows: np.ndarray
    losses: np.ndarray
    masks: np.ndarray
    class_names: Mapping[Hashable, str]


def plot_masks(examples: MaskExamples, images: Sequence[ArrayLike]) -> "Figure":
    """Plot a column for each of `images`, which are the inputs of the first `examples`."""
    masks, to_rgb = examples.masks[: len(images)], import_optional("matplotlib.colors").to_rgb
    labels, counts = np.unique(masks[masks != IGNORED_CLASS], return_counts=True)
    # The most frequent classes get a colour each, and the others share one.
    coloured_labels = np.sort(labels[np.argsort(-counts, kind="stable")[: len(_COLOURS)]]).tolist()
    entries = [
        (examples.class_names.get(label, str(label)), colour, masks == label)
        for label, colour in zip(coloured_labels, _COLOURS, strict=False)
    ]
    entries.append(("other classes", _OTHER_COLOUR, ~np.isin(masks, [*coloured_labels, IGNORED_CLASS])))
    entries.append(("ignored", _IGNORED_COLOUR, masks == IGNORED_CLASS))
    pixels, handles = np.zeros((*masks.shape, 3)), []
    for name, colour, is_class in entries:
        if is_class.any():
            pixels[is_class] = to_rgb(colour)
            label = shorten_label(name, _MAX_NAME_LENGTH)
            handles.append(import_optional("matplotlib.patches").Patch(fc=colour, ec="#777777", label=label))

    figure, axes = create_figure("The highest losses", "", "", height=6.4)
    for column, image in enumerate(images):
        is_wrong = masks[column, 0] != masks[column, 1]
        errors = np.where(is_wrong[..., None], to_rgb("#c00000"), to_rgb("#eeeeee"))
        for row, panel in enumerate([create_thumbnail(image).permute(1, 2, 0), *pixels[column], errors]):
            axes.imshow(
                panel, extent=(column + 0.03, column + 0.97, row + 0.97, row + 0.03), interpolation="nearest"
            )
    captions = [
        f"row {row}\nloss {loss:.3g}" for row, loss in zip(examples.rows, examples.losses, strict=True)
    ]
    axes.set_xticks(np.arange(len(images)) + 0.5, captions[: len(images)], size=9)
    axes.set_yticks(np.arange(len(_ROW_LABELS)) + 0.5, _ROW_LABELS)
    axes.set(frame_on=False, xlim=(0, len(images)), ylim=(len(_ROW_LABELS), 0))
    axes.tick_params(length=0)
    names = [handle.get_label() for handle in handles]
    for text in figure.legend(handles, names, loc="outside lower center", ncols=4, frameon=False).get_texts():
        text.set_parse_math(False)
    return figure
