"""Tests of the default search on spaces too large to score exhaustively."""

import pytest
from scipy.stats import gamma, loguniform, randint, uniform
from torch.utils.data import DataLoader, TensorDataset

import lightning_bounds as lb
from lightning_bounds.selection import Ranked
from tests.tuning.candidates.test_axes import SplitDataModule, create_fixed_optimizer_module
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    create_dataset,
    cross_validate_manually,
    fit_with_selection,
)

WEIGHTS = [{3: 1.0, 11: -1.0, 17: 0.7}.get(column, 0.0) for column in range(24)]


def select_variables(space=None, rows=None, **options):
    train = DataLoader(rows or create_dataset(180, weights=WEIGHTS), 60)
    module = build_seeded(inputs=24, lr=0.05)
    return fit_with_selection(space or lb.Subsets(24), module, train, trainer={"max_epochs": 12}, **options)


@pytest.mark.slow
def test_ranked_search_finds_informative_variables_and_reuses_journal(tmp_path):
    result = select_variables(journal=tmp_path).result
    assert (result.search, result.best, result.exact) == ("Ranked", (3, 11, 17), False)
    assert result.variable_wins == {3: 3, 11: 3, 17: 3}
    assert lb.SelectionResult.from_json(result.to_json()).variable_wins == result.variable_wins
    all_variable_risks = cross_validate_manually(
        build_seeded(inputs=24, lr=0.05), create_dataset(180, weights=WEIGHTS), epochs=12, batch_size=60
    )
    assert result.fold_risks[result.nodes.index(tuple(range(24)))] == pytest.approx(
        all_variable_risks, rel=1e-3
    )
    assert not any("journal" in note for note in result.notes)
    files = set(tmp_path.iterdir())
    assert select_variables(journal=tmp_path).result.nodes == result.nodes
    assert set(tmp_path.iterdir()) == files


@pytest.mark.slow
def test_ranked_search_with_constraints_trainer_jobs_and_logged_score():
    space = lb.Subsets(24, groups=[[3, 4]], always=[0], max_size=4)
    result = select_variables(space, stacked=False, cv=2, score="val_loss").result
    assert result.best == (0, 3, 4, 11)
    assert max(map(len, result.nodes)) == 4


@pytest.mark.slow
def test_ranking_excludes_held_out_rows():
    x, y = (tensor.clone() for tensor in create_dataset(180, weights=WEIGHTS).tensors)
    y[120:] += 3 * x[120:, 5]  # Variable 5 is the most informative one, but only in the held-out rows.
    result = select_variables(rows=TensorDataset(x, y), cv=[(range(120), range(120, 180))]).result
    assert all(5 not in candidate for candidate in result.nodes if len(candidate) <= 3)
    assert 5 in result.nodes[0]


@pytest.mark.slow
def test_immediate_timeout_selects_all_variables():
    assert select_variables(max_seconds=1e-3).result.nodes == [tuple(range(24))]


def test_ranked_search_requires_masked_subsets():
    with pytest.raises(ValueError, match="ranks the variables of Subsets"):
        lb.ModelSelection(lb.Grid(lr=[0.1]), search="ranked")
    with pytest.raises(ValueError, match="needs a ModelSelection that masks"):
        lb.select_model(lb.Subsets(3), lb.LeastSquares(), *create_dataset().tensors, search=Ranked())


@pytest.mark.slow
@pytest.mark.parametrize("budget", [{"max_seconds": 1e-3}, {"max_nodes": 1}])
def test_baseline_starts_first(budget):
    space = lb.Grid(width=[2, 8], lr=[0.01, 0.1, 1], batch_size=[4, 16], weight_decay=[0.1, 0])
    assert {"width": 8, "lr": 0.1, "batch_size": 16, "weight_decay": 0} in fit_with_selection(
        space, **budget
    ).result.nodes
    result = fit_with_selection(space, max_nodes=1).result
    assert (result.search, result.nodes) == (
        "Halving",
        [{"width": 8, "lr": 0.1, "batch_size": 16, "weight_decay": 0}],
    )
    assert result.fold_risks[0] == pytest.approx(
        cross_validate_manually(build_seeded(Regressor), create_dataset()), rel=1e-4
    )
    assert fit_with_selection(lb.Partitions(3), **budget).result.nodes == [((0,), (1,), (2,))]


def test_baseline_uses_datamodule_arguments():
    result = fit_with_selection(
        lb.Grid(scale=[3.0, 2.0, 1.0]),
        build_seeded(create_fixed_optimizer_module),
        SplitDataModule(seed=1, scale=2.0),
        max_nodes=1,
    ).result
    assert result.nodes == [{"scale": 2.0}]


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (lb.SearchSpace(lr=loguniform(0.01, 1), width=[2, 8]), {"lr": 0.1, "width": 8}),
        (lb.SearchSpace(lr=gamma(1), width=randint(2, 40)), {"lr": 0.1, "width": 8}),
        (lb.SearchSpace([{"width": [2]}, {"weight_decay": uniform(0, 1)}]), {"weight_decay": 0.0}),
        (lb.SearchSpace(lr=loguniform(0.2, 1), width=[2, 8]), None),
        (lb.SearchSpace(lr=loguniform(0.01, 1), width=[2, 4]), None),
    ],
)
def test_baseline_starts_first_in_search_space_that_contains_it(space, expected):
    result = fit_with_selection(space, max_nodes=1).result
    if expected is None:
        assert result.best["lr"] != 0.1
    else:
        assert result.nodes == [expected]
        risks = cross_validate_manually(build_seeded(Regressor), create_dataset())
        assert result.fold_risks[0] == pytest.approx(risks, rel=1e-4)


def test_short_budget_uses_one_fold_and_trains_other_fold_models_on_demand():
    result = fit_with_selection(lb.Grid(lr=[0.001, 0.01, 0.1]), max_seconds=1e-6, loss_range=(0, 50)).result
    risks = cross_validate_manually(build_seeded(**result.best), create_dataset())
    assert (result.fold_count, result.risk) == (1, pytest.approx(risks[0], rel=1e-4))
    errors = (result.oof_predictions - create_dataset().tensors[1]) ** 2
    assert [errors[rows].mean() for _, rows in result.fold_indices] == pytest.approx(risks, rel=1e-4)
