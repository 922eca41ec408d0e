"""Checkpoints and journals written by a release resume with the results of that release."""

import json
import shutil
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_bounds as lb
from lightning_bounds.tuning.executors._trainer_executor import TrainerExecutor
from tests.released.program import SPACES, Network, fit, loaders
from tests.tuning.helpers.models import count_journal_jobs

RELEASES_DIRECTORY = Path(__file__).parent
NAMES = """BoundReport Candidates Cells Comparison FeatureCells GeneralizationBounds Grid Groups Labels
LeastSquares LocalBounds MajorityVote ModelSelection Partitions Product SelectionResult Space Subsets Voronoi
compare evaluate select_model selection.Descent selection.Search selection.make_folds selection.run_selection
theory.budget theory.cross_validation theory.holdout theory.local theory.uncertainty"""


@pytest.fixture(params=["0.1.0", "0.2.0"])
def release_directory(request):
    return RELEASES_DIRECTORY / request.param


def load_release_results(release_directory, name):
    document = json.loads((release_directory / f"{name}.json").read_text())
    return document, lb.SelectionResult.from_dict(document["selection"])


@pytest.mark.parametrize("name", SPACES)
def test_checkpoint_of_both_callbacks_resumes(release_directory, name):
    document, result = load_release_results(release_directory, name)
    model, selection, bounds = fit(name, ckpt_path=release_directory / f"{name}.ckpt")
    assert (Network.fits, selection.result.best) == (1, result.best)
    assert bounds.history == [pytest.approx(row) for row in document["history"]]
    weights = {key: torch.tensor(value) for key, value in document["weights"].items()}
    torch.testing.assert_close(dict(model.state_dict()), weights)


def test_checkpoint_detects_changed_split(release_directory):
    with pytest.raises(ValueError, match="Seed the split"):
        fit("grid", ckpt_path=release_directory / "grid.ckpt", data=loaders()[::-1])


def copy_journal(release_directory, name):
    return shutil.copytree(release_directory / f"{name}_journal", Path("journal"))


@pytest.mark.slow
def test_journal_is_rejected_if_scores_change(monkeypatch):
    journal = copy_journal(RELEASES_DIRECTORY / "0.2.0", "grid")
    header = (journal / "search.json").read_text()
    monkeypatch.setattr(Network, "forward", lambda self, x: -self.layers(x))
    with pytest.raises(ValueError, match="differs in its code"):
        fit("grid", journal=journal)
    assert (journal / "search.json").read_text() == header


@pytest.mark.slow
@pytest.mark.parametrize("name", SPACES)
def test_journal_resumes(release_directory, name, monkeypatch):
    _, result = load_release_results(release_directory, name)
    journal = copy_journal(release_directory, name)
    _, selection, _ = fit(name, journal=journal, stacked=False)
    # In this journal, 2 of the 4 jobs train the baseline candidate, which an exhaustive search omits.
    read_count = 2 if (release_directory.name, name) == ("0.2.0", "grid") else 4
    assert count_journal_jobs(selection.result) == read_count
    assert selection.result.best == result.best
    np.testing.assert_allclose(selection.result.fold_risks, result.fold_risks)
    # The header was upgraded, so no job runs again, not even to check it.
    monkeypatch.setattr(TrainerExecutor, "run_task", None)
    assert count_journal_jobs(fit(name, journal=journal, stacked=False)[1].result) == result.fold_risks.size


def assert_contains(actual, expected):
    """Assert that ``actual`` has every entry of ``expected``. A later format may add keys and raise ``version``."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"version"}:
            assert_contains(actual[key], expected[key])
    else:
        assert actual == expected


@pytest.mark.parametrize("name", SPACES)
def test_selection_result_keeps_every_stored_field(name):
    document, result = load_release_results(RELEASES_DIRECTORY / "0.2.0", name)
    assert_contains(json.loads(result.to_json()), document["selection"])


def test_report_keeps_every_stored_field():
    path = RELEASES_DIRECTORY / "0.2.0" / "report.json"
    report = lb.BoundReport.from_json(path)
    assert_contains(json.loads(report.to_json()), json.loads(path.read_text()))
    # The printout now also says what was scored.
    assert str(report).replace(f", from {report.scored}", "") == path.with_suffix(".txt").read_text()


def test_documented_names_exist():
    assert all(attrgetter(*NAMES.split())(lb))
    assert import_module("lightning_bounds.theory.deviation").Unbounded
    assert import_module("lightning_bounds.theory.smoothness").pca_bound
