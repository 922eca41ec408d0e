"""Logging of tables, figures and series to the loggers that support them: TensorBoard, Weights & Biases and MLflow."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import numpy as np

from lightning_bounds._extras import import_optional
from lightning_bounds.integration._namespaces import get_namespace
from lightning_bounds.reporting._table import format_value

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FigureFactory = Callable[[], Mapping[str, "Figure"]]


def get_dashboard_loggers(trainer: pl.Trainer) -> list[Any]:
    """Return the loggers of ``trainer`` that support tables and figures."""
    loggers_module = get_namespace(trainer).loggers
    logger_types = (loggers_module.TensorBoardLogger, loggers_module.WandbLogger, loggers_module.MLFlowLogger)
    return [logger for logger in trainer.loggers if isinstance(logger, logger_types)]


def log_to_dashboards(
    trainer: pl.Trainer,
    tables: Mapping[str, Mapping[str, Iterable[object]]],
    figures: FigureFactory | None = None,
) -> None:
    """Log ``tables`` and matplotlib figures from rank 0. ``figures`` is called only if a logger supports them."""
    loggers = get_dashboard_loggers(trainer)
    if not loggers or not trainer.is_global_zero:
        return
    images = {key: _render_figure(figure) for key, figure in _draw_figures(trainer, figures).items()}
    loggers_module, step = get_namespace(trainer).loggers, trainer.global_step
    for logger in loggers:
        for key, columns in tables.items():
            rows = [list(map(_to_table_value, row)) for row in zip(*columns.values(), strict=True)]
            if isinstance(logger, loggers_module.WandbLogger):
                logger.log_table(key, columns=list(columns), data=rows, step=step)
            elif isinstance(logger, loggers_module.MLFlowLogger):
                # This is the file that log_table writes. That method also lists every file in one run tag,
                # and fails when the tag exceeds the store's length limit.
                table = {"columns": list(columns), "data": rows}
                logger.experiment.log_dict(logger.run_id, table, f"{key}/step_{step}.json")
            else:
                logger.experiment.add_text(key, _format_markdown_table(list(columns), rows), step)
        for key, image in images.items():
            if isinstance(logger, loggers_module.WandbLogger):
                logger.log_image(key, [image], step=step)
            elif isinstance(logger, loggers_module.MLFlowLogger):
                logger.experiment.log_image(logger.run_id, image, f"{key}/step_{step}.png")
            else:
                logger.experiment.add_image(key, image, step, dataformats="HWC")
        logger.save()


def log_series_point(
    trainer: pl.Trainer, logger: Any, series: str, index: int, metrics: Mapping[str, float], label: str
) -> None:
    """Log ``metrics`` and a text ``label`` under the prefix ``series``, at ``index`` instead of the Trainer's step.

    ``logger`` is one of :func:`get_dashboard_loggers`. It is not saved, because a ``TensorBoardLogger`` that is saved
    before it has the hyperparameters never writes them.
    """
    # MLflow accepts only these characters in a name.
    values: dict[str, Any] = {
        f"{series}/{re.sub(r'[^A-Za-z0-9_/.-]', '_', name)}": value
        for name, value in metrics.items()
        if np.isfinite(value)
    }
    loggers_module = get_namespace(trainer).loggers
    if isinstance(logger, loggers_module.WandbLogger):
        # A step would be written to trainer/global_step, the x axis of the user's own metrics.
        values[f"{series}/label"] = label
        logger.experiment.define_metric(f"{series}/index")
        for name in values:
            logger.experiment.define_metric(name, step_metric=f"{series}/index")
        logger.log_metrics({**values, f"{series}/index": index})
        return
    logger.log_metrics(values, step=index)
    if isinstance(logger, loggers_module.MLFlowLogger):
        logger.experiment.log_text(logger.run_id, label, f"{series}/label/{index}.txt")
    else:
        logger.experiment.add_text(f"{series}/label", _escape_markdown(label), index)
        logger.experiment.flush()


def _draw_figures(trainer: pl.Trainer, figures: FigureFactory | None) -> Mapping[str, "Figure"]:
    """Return the result of ``figures()``, or warn and return no figures if a plotting dependency is missing."""
    try:
        return figures() if figures else {}
    except ModuleNotFoundError as error:
        # A missing extra must not end a finished run with a crash.
        get_namespace(trainer).utilities.rank_zero_warn(f"No plots were logged. {error}")
        return {}


def _render_figure(figure: "Figure") -> np.ndarray:
    """Render ``figure`` to an RGB array of shape ``(height, width, 3)``."""
    canvas = import_optional("matplotlib.backends.backend_agg").FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def _to_table_value(value: object) -> object:
    """Convert ``value`` to a table entry that W&B accepts: a number, a string, or None for None, NaN and infinity."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return value if np.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def _escape_markdown(text: str) -> str:
    """Return ``text`` with character references, which keep it from being parsed as Markdown or HTML."""
    return re.sub(r"[^\w .,()-]|_", lambda match: f"&#{ord(match[0])};", text)


def _format_markdown_table(header: list[str], rows: list[list[Any]]) -> str:
    """Format ``header`` and ``rows`` as a Markdown table."""

    def format_row(values: list[Any]) -> str:
        """Format ``values`` as one Markdown table row, with special characters escaped."""
        texts = (_escape_markdown(format_value(value)) for value in values)
        return f"| {' | '.join(texts)} |"

    return "\n".join([format_row(header), "|---" * len(header) + "|", *map(format_row, rows)])
