"""MLflow's SQL store limits the length of a tag, which its file store does not enforce."""

import json

import pandas as pd
import pytest
from lightning.pytorch.loggers import MLFlowLogger

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import fit


@pytest.mark.slow
def test_tables_of_every_validation_reach_sqlite_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    # With this prefix, a tag that lists every table would exceed 8,000 characters within 15 epochs.
    artifact_directory, epoch_count, prefix = tmp_path / "artifacts", 15, "p" * 150
    logger = MLFlowLogger(
        tracking_uri=f"sqlite:///{tmp_path / 'mlflow.db'}", artifact_location=artifact_directory.as_uri()
    )
    bounds, *_ = fit(
        lb.GeneralizationBounds(plot_every=1, name=prefix), logger=logger, max_epochs=epoch_count
    )
    assert len(bounds.history) == epoch_count
    files = {path.name: path for path in artifact_directory.rglob("*bound_cells/*.json")}
    assert files.keys() == {f"step_{row['step']}.json" for row in bounds.history}
    last_file = files[f"step_{bounds.report.step}.json"]
    table = pd.read_json(last_file, orient="split")
    assert table["val_count"].tolist() == bounds.report.cells["val_count"].tolist()
    assert json.loads(last_file.read_text())["columns"] == list(bounds.report.cells)
