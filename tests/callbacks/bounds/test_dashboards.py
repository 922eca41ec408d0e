import html
import json
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from torch import nn
from torch.utils.data import TensorDataset

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import TRAIN, VAL, Net, fit, make_blobs, make_loader

MARKUP_NAMES = ["<b>bold</b> | *x*", "$\\nope$", "[a](b)", "unused"]
PLOT_TAGS = {f"bound_plots/{name}" for name in ("history", "parts", "cells", "worst_cells")}


def fit_images(logger, **settings):
    train, val = (
        make_loader(TensorDataset(d.tensors[0].view(-1, 1, 2, 3), d.tensors[1])) for d in (TRAIN, VAL)
    )
    bounds = lb.GeneralizationBounds(cells=lb.Labels(MARKUP_NAMES), **settings)
    return fit(
        bounds, Net(nn.Sequential(nn.Flatten(), nn.Linear(6, 3))), train, val, logger=logger, max_epochs=3
    )[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "steps"), [({}, [21]), ({"plot_every": 2}, [14, 21]), ({"plots": False}, [])]
)
def test_tensorboard(settings, steps):
    logger = TensorBoardLogger(".")
    bounds = fit_images(logger, **settings)
    events = EventAccumulator(logger.log_dir).Reload()
    logged = [event.value for event in events.Scalars("risk_bound")]
    assert logged == pytest.approx([row["risk_bound"] for row in bounds.history])
    assert set(events.Tags()["images"]) == (PLOT_TAGS if steps else set())
    if steps:
        tables = events.Tensors("bound_cells/text_summary")
        assert [table.step for table in tables] == steps
        page = markdown_to_safe_html(tables[-1].tensor_proto.string_val[0].decode())
        assert page.count("<tr>") == 5
        assert not any(tag in page for tag in ("<b>", "<em>", "<a "))


@pytest.mark.slow
def test_wandb_offline(monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logger = WandbLogger(offline=True, save_dir=".")
    bounds = fit_images(logger)
    assert logger.experiment.summary["risk_bound"] == pytest.approx(bounds.report.risk_bound)
    media = Path(logger.experiment.dir) / "media"
    logger.experiment.finish()
    assert len(list(media.rglob("*.png"))) == len(PLOT_TAGS)
    table = json.loads(next(media.rglob("bound_cells*.table.json")).read_text())
    columns = dict(zip(table["columns"], zip(*table["data"], strict=True), strict=True))
    assert (list(columns["name"]), columns["val_loss"][-1]) == (MARKUP_NAMES, None)


@pytest.mark.slow
def test_slices_are_logged_to_tensorboard_wandb_and_mlflow(monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    tensorboard, wandb = TensorBoardLogger("."), WandbLogger(offline=True, save_dir=".")
    mlflow = MLFlowLogger(tracking_uri=Path("mlruns").absolute().as_uri())
    x, y = make_blobs(2000, 5).tensors
    val = make_loader(TensorDataset(x, y.where(x[:, 5] < 1, 0)), 500)
    (rule,) = fit(val=val, logger=[tensorboard, wandb, mlflow])[0].report.slices["rule"][:1]
    assert "x[5] > " in rule
    (text,) = EventAccumulator(tensorboard.log_dir).Reload().Tensors("bound_slices/text_summary")
    assert rule in html.unescape(markdown_to_safe_html(text.tensor_proto.string_val[0].decode()))
    media = Path(wandb.experiment.dir) / "media"
    wandb.experiment.finish()
    for path in (
        next(media.rglob("bound_slices*.table.json")),
        next(Path("mlruns").rglob("bound_slices/*.json")),
    ):
        assert json.loads(path.read_text())["data"][0][0] == rule
    assert {path.parent.name for path in Path("mlruns").rglob("bound_plots/*/*.png")} == {
        "history",
        "parts",
        "cells",
    }


def test_missing_extra_error_gives_install_command():
    script = "import sys; sys.modules['faiss'] = None; import lightning_bounds._extras as e; e.import_optional('faiss')"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install faiss-cpu" in process.stderr
