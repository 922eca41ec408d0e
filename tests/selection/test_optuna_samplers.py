"""Optuna's samplers drive a search to the known minimum."""

import copy
import pickle

import pytest
from optuna import samplers

from lightning_bounds.selection import Grid, Optuna, run_selection
from tests.selection.test_halving import SimulatedScorer
from tests.tuning.helpers.models import fit_with_selection

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

GRID = Grid(depth=[30, 31, 32, 33], rate=[0.1, 0.2, 0.3], activation=["relu"])
MINIMUM = {"depth": 32, "rate": 0.2, "activation": "relu"}
SAMPLER_FACTORIES = {
    "brute_force": lambda: samplers.BruteForceSampler(seed=0),
    "gaussian_process": lambda: samplers.GPSampler(seed=0),
    "grid": lambda: samplers.GridSampler({"depth": range(4), "rate": range(3)}),
    "subgrid": lambda: samplers.GridSampler({"depth": [0, 1], "rate": [0]}),
    "nsga2": lambda: samplers.NSGAIISampler(population_size=3, seed=0),
    "nsga3": lambda: samplers.NSGAIIISampler(population_size=3, seed=0),
    "partially_fixed": lambda: samplers.PartialFixedSampler({"depth": 1}, samplers.NSGAIISampler(seed=0)),
    "quasi_monte_carlo": lambda: samplers.QMCSampler(seed=0),
    "random": lambda: samplers.RandomSampler(seed=0),
    "tpe": lambda: samplers.TPESampler(seed=0),
}


def compute_risk(candidate, fold=0, fraction=1):
    return abs(candidate["depth"] - 32) + abs(candidate["rate"] - 0.2) + fold + 1 / fraction


def score_candidates(candidates):
    return [compute_risk(candidate) for candidate in candidates]


@pytest.mark.parametrize("name", SAMPLER_FACTORIES)
@pytest.mark.parametrize("first", [[], [{**MINIMUM, "depth": 30}]])
def test_sampler_scores_each_candidate_once_and_reproducibly(name, first):
    search = Optuna(sampler=SAMPLER_FACTORIES[name]())
    for run_search in (
        lambda: run_selection(GRID, search, score_candidates, first=first),
        lambda: SimulatedScorer(compute_risk).select(search, GRID, first=first),
    ):
        result = run_search()
        assert result.best == MINIMUM
        assert sorted(map(GRID.key, result.nodes)) == sorted(map(GRID.key, GRID))
        assert run_search().nodes == result.nodes


def test_subgrid_is_scored_first():
    result = run_selection(
        GRID, Optuna(sampler=SAMPLER_FACTORIES["subgrid"](), max_nodes=2), score_candidates
    )
    assert sorted((candidate["depth"], candidate["rate"]) for candidate in result.nodes) == [
        (30, 0.1),
        (31, 0.1),
    ]


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda search: pickle.loads(pickle.dumps(search))]
)
def test_search_with_genetic_sampler_can_be_copied(duplicate):
    search = Optuna(sampler=SAMPLER_FACTORIES["nsga2"]())
    expected = run_selection(GRID, search, score_candidates).nodes
    assert run_selection(GRID, duplicate(search), score_candidates).nodes == expected


@pytest.mark.filterwarnings("ignore:.*out of range")
@pytest.mark.parametrize(
    ("sampler", "axis"),
    [
        (samplers.GridSampler({"depth": [30, 31], "rate": [0]}), "depth"),
        (samplers.GridSampler({"depth": [0], "rate": [0.1, 0.2]}), "rate"),
        (samplers.GridSampler({"depth": ["deep"], "rate": [0]}), "depth"),
        (samplers.GridSampler({"depth": [-1], "rate": [0]}), "depth"),
        (samplers.GridSampler({"depth": [0]}), "rate"),
    ],
)
def test_values_instead_of_indices_are_rejected(sampler, axis):
    with pytest.raises(ValueError, match=f"an index from 0 to . for the axis '{axis}'"):
        run_selection(GRID, Optuna(sampler=sampler), score_candidates)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nsga2", "brute_force"])
def test_model_selection_accepts_sampler(name):
    search = Optuna(sampler=SAMPLER_FACTORIES[name]())
    assert fit_with_selection(Grid(lr=[1e-6, 0.1]), search=search, stacked=False).result.best == {"lr": 0.1}
