"""The parameters of a result in its table, plot, page and Optuna study."""

import io
import math

import numpy as np
import optuna
import pandas as pd
import pytest
from scipy import stats

from lightning_bounds.selection import (
    Grid,
    Halving,
    Scores,
    SearchSpace,
    SelectionResult,
    Subsets,
    run_selection,
)
from tests.selection.test_halving import SimulatedScorer

COMPLETE = optuna.trial.TrialState.COMPLETE
SPACE = SearchSpace(
    [{"optimizer": ["adam"]}, {"optimizer": [r"$\sgd{$"], "momentum": stats.uniform(0, 1)}],
    lr=stats.loguniform(1e-5, 1),
    risk=[1, 2],
    layers=[(8,), (8, 8)],
)


def compute_risk(candidate, fold=0, fraction=1):
    return abs(math.log10(candidate["lr"]) + 2) + 0.01 * candidate.get("momentum", 0) + fold + 1 / fraction


@pytest.fixture(scope="module")
def result():
    return SimulatedScorer(compute_risk).select(Halving(max_nodes=40), SPACE)


def test_table_has_column_for_each_parameter(result):
    for variant in (result, SelectionResult.from_json(result.to_json())):
        table = pd.DataFrame(variant.table)
        expected = pd.DataFrame(list(table["node"])).rename(columns={"risk": "param_risk"})
        pd.testing.assert_frame_equal(table[expected.columns], expected)
        assert table["risk"][0] == result.risk


def test_plot_shows_risk_against_each_parameter(result):
    figure, table = result.plot(), pd.DataFrame(result.table)
    panels = {axes.get_xlabel(): axes for axes in figure.axes}
    assert set(panels) == {"optimizer", "momentum", "lr", "risk", "layers"}
    assert (panels["lr"].get_xscale(), panels["momentum"].get_xscale()) == ("log", "linear")
    stopped, completed, selected = panels["lr"].lines
    assert len(stopped.get_xdata()) == len(result.stopped)
    np.testing.assert_array_equal(completed.get_xydata(), table[["lr", "risk"]].dropna())
    assert selected.get_xydata().tolist() == [[result.best["lr"], result.risk]]
    figure.savefig(io.BytesIO(), dpi=20)  # Mathtext would raise here.


def test_study_has_trial_for_each_candidate(result, tmp_path):
    url = f"sqlite:///{tmp_path}/study.db"
    SelectionResult.from_json(result.to_json()).to_optuna_study(url, "search")
    study = optuna.load_study(study_name="search", storage=url)
    assert study.best_value == pytest.approx(result.risk)
    assert study.best_params == {**result.best, "layers": str(result.best["layers"])}
    assert [trial.params["lr"] for trial in study.trials] == [node["lr"] for node in result.nodes]
    assert [trial.number for trial in study.trials if trial.state.name == "PRUNED"] == list(result.stopped)
    values = [
        trial.value for trial in result.to_optuna_study(stopped="complete").get_trials(states=[COMPLETE])
    ]
    assert sorted(values) == pytest.approx(sorted(result.table["last_risk"]))


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_study_gives_importances_and_plots_of_maximized_score():
    def score_candidates(nodes):
        return Scores([[-compute_risk(node)] for node in nodes], {(0, 0): "failed"})

    result = run_selection(SPACE, Halving(max_nodes=40), score_candidates, score="accuracy", mode="max")
    study = result.to_optuna_study()
    assert (study.best_value, study.trials[0].state.name) == (result.score, "FAIL")
    assert next(iter(optuna.importance.get_param_importances(study))) == "lr"
    assert optuna.visualization.matplotlib.plot_slice(study, ["lr"]).get_xscale() == "log"


def test_study_of_subsets_names_candidates():
    result = run_selection(Subsets(["a", "b"]), "exhaustive", lambda nodes: [-len(node) for node in nodes])
    assert result.to_optuna_study().best_params == {"candidate": "{a, b}"}


@pytest.mark.parametrize(
    ("space", "optimum", "edge"),
    [
        (SearchSpace(x=stats.loguniform(1e-4, 1)), 0, "lower"),
        (SearchSpace(x=stats.loguniform(1e-4, 1)), 0.01, None),
        (SearchSpace(x=stats.uniform(0, 1)), 0, None),
        (SearchSpace(x=stats.norm()), 9, "upper"),
        (SearchSpace.from_function(lambda trial: {"x": trial.suggest_int("n", 2, 6)}), 9, "upper"),
        (Grid(x=[64, 32, 16]), 99, "upper"),
        (Grid(x=[64, 32, 16]), 30, None),
        (Grid(x=[1, 2, 3]), 0, None),
        (Grid(x=[16, 32]), 0, None),
    ],
)
def test_winner_at_edge_is_reported(space, optimum, edge, monkeypatch):
    monkeypatch.setattr("lightning_bounds.selection._halving._MAX_REPEATED_DRAWS", 50)
    result = run_selection(
        space, Halving(max_nodes=100), lambda nodes: [abs(n["x"] - optimum) for n in nodes]
    )
    assert [f"the {edge} edge" in warning for warning in result.warnings] == ([True] if edge else [])


def test_page_rounds_numbers_and_highlights_only_problems():
    space = Grid(lr=np.logspace(-5, -3, 3).tolist(), decay=[np.float64(0.1) + 0.2])
    assert repr(space.axes["lr"][0]) in repr(space), "checkpoints and journals compare this text"
    result = run_selection(space, "exhaustive", lambda nodes: [node["lr"] for node in nodes])
    for variant in (result, SelectionResult.from_json(result.to_json())):
        page = variant.to_html()
        assert "Selected: lr=1e-05, decay=0.3<" in page
        assert "No interval" in page
        (warning,) = [line for line in page.splitlines() if 'class="caution"' in line]
        assert "lr=1e-05 is at the lower edge" in warning


def test_study_has_sampled_ranges(result):
    distributions = next(
        trial.distributions for trial in result.to_optuna_study().trials if "momentum" in trial.params
    )
    assert distributions["lr"] == optuna.distributions.FloatDistribution(1e-5, 1, log=True)
    assert distributions["momentum"] == optuna.distributions.FloatDistribution(0, 1)


def test_candidate_without_parameters_has_label():
    result = run_selection(SearchSpace([{}, {"a": [1]}]), "exhaustive", lambda nodes: list(map(len, nodes)))
    assert result.summary().startswith("Selected {}\n")
