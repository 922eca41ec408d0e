"""A running search shows one progress bar, and sends its candidates to real loggers."""

import json
import re
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import yaml
from scipy.stats import loguniform
from tqdm.auto import tqdm

import lightning_bounds as lb
from lightning_bounds.reporting import _progress_bar as progress_bar
from tests.tuning.helpers.models import Regressor, build_seeded, fit_with_selection

pytestmark = pytest.mark.slow

GRID = lb.Grid(lr=[0.001, 0.1, 0.01])
SPACE = lb.SearchSpace(lr=loguniform(1e-3, 0.3))


@pytest.mark.parametrize("options", [{"max_seconds": 1.5}, {"max_nodes": 9}])
def test_bar_fills_once_and_shows_best_candidate(options, monkeypatch, capsys):
    monkeypatch.setattr(progress_bar, "tqdm", partial(tqdm, mininterval=0))
    result = fit_with_selection(SPACE, trainer={"enable_progress_bar": True}, stacked=False, **options).result
    lines = re.findall(r"Model selection: +(\d+)%([^\r\n]*)", capsys.readouterr().err)
    percentages = [int(percentage) for percentage, _ in lines]
    assert len(set(percentages)) > 4
    assert percentages.index(100) == len(lines) - 1
    assert re.search(r"<\d\d:\d\d.*best [\d.]+ on \d/3 folds: lr=", "\n".join(text for _, text in lines))
    assert f"best {result.risk:.4g}: {result.label(result.chosen_rows[0])}]" in lines[-1][1]


def read_tensorboard(directory):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = events.EventAccumulator(str(directory)).Reload()
    return {tag: [(event.step, event.value) for event in run.Scalars(tag)] for tag in run.Tags()["scalars"]}


class EventReadingRegressor(Regressor):
    """Regressor that saves the scalars that are in `directory` while the last candidate is still training."""

    directory = None

    def on_train_end(self):
        path = Path(self.directory, "seen.json")
        if self.hparams.lr == 0.01 and not path.exists() and (scalars := read_tensorboard(self.directory)):
            path.write_text(json.dumps(scalars))


def test_tensorboard_gets_candidates_during_search(tmp_path, monkeypatch):
    logger = pl.loggers.TensorBoardLogger(tmp_path)
    monkeypatch.setattr(EventReadingRegressor, "directory", logger.log_dir)
    settings = {"logger": logger, "log_every_n_steps": 1}
    result = fit_with_selection(
        GRID, build_seeded(EventReadingRegressor), trainer=settings, stacked=False
    ).result
    scalars, risks = read_tensorboard(logger.log_dir), result.fold_risks.mean(axis=1)
    assert scalars["selection/candidates/risk"] == [(i, pytest.approx(risks[i])) for i in range(3)]
    assert scalars["selection/candidates/best_risk"][-1] == (2, pytest.approx(result.risk))
    assert [value for _, value in scalars["selection/candidates/parameters/lr"]] == pytest.approx(
        GRID.axes["lr"]
    )
    assert len(json.loads(Path(logger.log_dir, "seen.json").read_text())["selection/candidates/risk"]) == 2
    assert [step for step, _ in scalars["train_loss"]] == list(range(8))
    assert yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())["lr"] == result.best["lr"]


def test_mlflow_gets_pruned_and_completed_candidates(tmp_path):
    pytest.importorskip("mlflow")
    logger = pl.loggers.MLFlowLogger(
        tracking_uri=f"sqlite:///{tmp_path}/runs.db", artifact_location=str(tmp_path / "artifacts")
    )
    csv_logger = pl.loggers.CSVLogger(tmp_path)
    result = fit_with_selection(SPACE, trainer={"logger": [logger, csv_logger]}, max_nodes=6).result
    read_history = partial(logger.experiment.get_metric_history, logger.run_id)
    rates = [metric.value for metric in read_history("selection/first_fold/parameters/lr")]
    assert sorted(rates[:6]) == sorted(node["lr"] for node in result.nodes)
    fractions = [metric.value for metric in read_history("selection/first_fold/trained_fraction")]
    assert fractions == pytest.approx([1 / 9] * 6 + [1 / 3] * 3 + [1] * (len(rates) - 9))
    risks = [metric.value for metric in read_history("selection/candidates/risk")]
    assert (len(risks), min(risks)) == (6 - len(result.stopped), pytest.approx(result.risk))
    assert logger.experiment.get_run(logger.run_id).data.params["lr"] == str(result.best["lr"])
    assert "selection/candidates" not in Path(csv_logger.log_dir, "metrics.csv").read_text()


def test_wandb_gets_candidates_without_global_step(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    for name, value in (settings | dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], tmp_path)).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    wandb = pytest.importorskip("wandb")
    logger, summaries = pl.loggers.WandbLogger(save_dir=tmp_path, offline=True), []

    class SummaryReader(pl.Callback):
        def on_fit_start(self, trainer, module):
            summaries.append(dict(trainer.logger.experiment.summary))

    space = lb.Candidates([{"lr": 0.001}, {"lr": 0.1, "weight_decay": 0.1}])
    try:
        options = {"callbacks": [SummaryReader()], "exclude_callbacks": [SummaryReader]}
        result = fit_with_selection(space, trainer={"logger": logger}, **options).result
    finally:
        wandb.finish()
        wandb.teardown()
    (summary,) = summaries
    assert (summary["selection/candidates/index"], "trainer/global_step" in summary) == (1, False)
    assert summary["selection/candidates/best_risk"] == pytest.approx(result.risk)
    (table,) = (json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-run-*/**/*.table.json"))
    assert table["columns"][-2:] == ["lr", "weight_decay"]


def test_failing_logger_does_not_end_search(tmp_path):
    class FailingLogger(pl.loggers.TensorBoardLogger):
        def log_metrics(self, metrics, step=None):
            if "selection/candidates/risk" in metrics:
                raise ConnectionError("server is down")

    with pytest.warns(UserWarning, match="stops sending candidates") as warnings:
        assert fit_with_selection(GRID, trainer={"logger": FailingLogger(tmp_path)}).result.exact
    assert sum("server is down" in str(warning.message) for warning in warnings) == 1
