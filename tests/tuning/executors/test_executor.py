"""Tests that executors decline jobs with typed reasons, and that the `vectorized` package is optional."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_bounds as lb
from lightning_bounds.tuning.executors._trainer_executor import TrainerExecutor
from lightning_bounds.tuning.executors.vectorized._fallback import FallbackReason
from tests.tuning.helpers import processes
from tests.tuning.helpers.models import (
    InputDropoutRegressor,
    Regressor,
    build_seeded,
    fit_with_selection,
    get_fold_risks,
)


class MisleadingErrorRegressor(Regressor):
    def training_step(self, batch, batch_idx):
        try:
            self.net[0].bias.tolist()
        except RuntimeError:
            raise ValueError("randomness differs within the stack") from None
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("module_class", "expected_reason"),
    [(InputDropoutRegressor, FallbackReason.HOOK), (MisleadingErrorRegressor, FallbackReason.RAISED)],
)
def test_fallback_reason_is_independent_of_error_text(module_class, expected_reason, monkeypatch):
    offered_jobs, plan = [], TrainerExecutor.plan_tasks
    monkeypatch.setattr(
        TrainerExecutor, "plan_tasks", lambda self, jobs: offered_jobs.extend(jobs) or plan(self, jobs)
    )
    fit_with_selection(lb.Grid(lr=[0.1]), build_seeded(module_class))
    assert [job.decline_reason.category for job in offered_jobs] == [expected_reason] * 3


@pytest.mark.slow
def test_search_works_without_vectorized_package(tmp_path):
    ignored = shutil.ignore_patterns("vectorized", "__pycache__")
    shutil.copytree(Path(lb.__file__).parent, tmp_path / "lightning_bounds", ignore=ignored)
    script = f"""
import sys, lightning_bounds as lb
sys.path.append({str(processes.ROOT)!r})
from tests.tuning.helpers.models import fit_with_selection, get_job_group, get_fold_risks
selection = fit_with_selection(lb.Subsets(3))
assert get_job_group(selection).executor == "trainer"
print(get_fold_risks(selection))
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout.strip() == str(get_fold_risks(fit_with_selection(lb.Subsets(3), stacked=False))), (
        process.stderr
    )
