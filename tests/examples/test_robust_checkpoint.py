from pathlib import Path

import pytest
import robust_checkpoint


@pytest.mark.slow
def test_example_selects_by_robust_bound(tiny_fashion, capsys):
    bounds = robust_checkpoint.main(["--data", tiny_fashion, "--epochs", "2", "--sizes", "300", "200", "100"])
    best_bound = min(row["robust_risk_bound"] for row in bounds.history)
    assert bounds.best_report["robust_risk_bound"] == best_bound
    assert f"robust_risk_bound picks epoch {bounds.best_report.epoch}" in capsys.readouterr().out
    assert "Under perturbations" in next(Path("runs").rglob("report.html")).read_text("utf-8")
