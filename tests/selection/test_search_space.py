"""A `SearchSpace` draws from its distributions, and its searches agree with scikit-learn and Optuna."""

import itertools
import math
import pickle
import random

import numpy as np
import optuna
import pytest
import torch
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from scipy import stats
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV, KFold, ParameterGrid, cross_val_score
from sklearn.svm import SVC

import lightning_bounds as lb
from lightning_bounds.selection import Halving, Optuna, SearchSpace, run_selection

X, Y = load_iris(return_X_y=True)
FOLDS = KFold(3, shuffle=True, random_state=0)
KERNELS = [{"kernel": ["linear"]}, {"kernel": ["rbf"], "gamma": stats.loguniform(1e-3, 10)}]


def suggest_svm(trial):
    trial.suggest_float("C", 0.01, 100, log=True)
    if trial.suggest_categorical("kernel", ["linear", "rbf"]) == "rbf":
        trial.suggest_float("gamma", 1e-3, 10, log=True)
    return trial.params


def select_svm(space, **options):
    return lb.select_model(space, SVC(), X, Y, **{"cv": FOLDS, "natural_repeats": True, **options})


def draw_values(definition, count):
    space, rng = SearchSpace(x=definition), random.Random(0)
    return [space.sample(rng)["x"] for _ in range(count)]


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        (stats.loguniform(1e-4, 1e-1), None),
        (stats.loguniform(1, 100, loc=50), None),
        (stats.uniform(2, 3), None),
        (stats.norm(5, 2), None),
        (stats.beta(0.5, 3), None),
        (stats.Normal(mu=5, sigma=2), stats.norm(5, 2)),
        (FloatDistribution(1e-4, 1e-1, log=True), stats.loguniform(1e-4, 1e-1)),
        (FloatDistribution(-1, 1), stats.uniform(-1, 2)),
    ],
)
def test_continuous_draws_follow_distribution(definition, expected):
    values = draw_values(definition, 500)
    assert {type(value) for value in values} == {float}
    assert stats.kstest(values, (expected or definition).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("definition", "probabilities"),
    [
        (stats.randint(1, 4), dict.fromkeys([1, 2, 3], 1 / 3)),
        (stats.binom(2, 0.5), {0: 0.25, 1: 0.5, 2: 0.25}),
        (IntDistribution(8, 24, step=8), dict.fromkeys([8, 16, 24], 1 / 3)),
        (FloatDistribution(0.1, 0.4, step=0.1), dict.fromkeys([0.1, 0.2, 0.3, 0.4], 1 / 4)),
        (CategoricalDistribution(["a", None]), {"a": 0.5, None: 0.5}),
    ],
)
def test_discrete_draws_follow_distribution(definition, probabilities):
    values = draw_values(definition, 600)
    assert set(map(repr, values)) == set(map(repr, probabilities))
    assert {value: values.count(value) / 600 for value in probabilities} == pytest.approx(
        probabilities, abs=0.06
    )


def test_list_of_finite_spaces_matches_grid_search():
    grids = [{"kernel": ["linear"], "C": [0.01, 1]}, {"kernel": ["rbf"], "C": [0.1, 5], "gamma": [0.01, 3]}]
    result = select_svm(SearchSpace([grids[0], SearchSpace(grids[1])]), score="f1_macro")
    expected = GridSearchCV(SVC(), grids, cv=FOLDS, scoring="f1_macro").fit(X, Y)
    assert (result.exact, result.space_size, result.best) == (True, 6, expected.best_params_)
    scores = [-result.fold_risks[result.nodes.index(node)].mean() for node in ParameterGrid(grids)]
    assert scores == pytest.approx(expected.cv_results_["mean_test_score"])


@pytest.mark.parametrize("search", ["auto", "halving"])
@pytest.mark.parametrize("is_function", [False, True])
def test_conditional_space_has_scores_of_scikit_learn(is_function, search):
    space = (
        SearchSpace.from_function(suggest_svm)
        if is_function
        else SearchSpace(KERNELS, C=stats.loguniform(0.01, 100))
    )
    result = select_svm(space, search=search, max_nodes=14)
    assert len(result.nodes) == 14
    assert {(node["kernel"], "gamma" in node) for node in result.nodes} == {("linear", False), ("rbf", True)}
    for node, risks in zip(result.nodes, result.fold_risks, strict=True):
        expected = 1 - cross_val_score(SVC(**node), X, Y, cv=FOLDS)
        np.testing.assert_allclose(risks[np.isfinite(risks)], expected[np.isfinite(risks)], atol=1e-12)
    assert result.model.estimator.get_params().items() >= result.best.items()
    loaded = lb.SelectionResult.from_json(result.to_json())
    assert (loaded.nodes, loaded.space_size, str(loaded)) == (result.nodes, math.inf, str(result))


def test_proposals_equal_those_of_an_optuna_study():
    def compute_risk(values):
        return math.log(values["C"] / 3) ** 2 + values.get("gamma", 1)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=3))
    study.optimize(lambda trial: compute_risk(suggest_svm(trial)), n_trials=20)
    space = SearchSpace.from_function(suggest_svm)
    result = run_selection(space, Optuna(seed=3, max_nodes=20), lambda nodes: list(map(compute_risk, nodes)))
    assert result.nodes == [trial.params for trial in study.trials]


def test_keys_rebuild_candidates_with_equal_text():
    functions = [lambda: 0, lambda: 1]
    parameters = {"f": functions, "flag": [1, True], "a": stats.norm(), "b": stats.poisson(3)}
    for space in (
        SearchSpace([parameters, {"a": FloatDistribution(0, 1, step=0.1)}]),
        SearchSpace.from_function(lambda trial: {"f": functions[trial.suggest_int("index", 0, 1)]}),
    ):
        candidates = {space.key(node): node for node in itertools.islice(space.iterate_examples(), 20)}
        assert repr(space.find_candidates([*candidates, "[]"])) == repr(candidates)
        assert {node["f"]() for node in candidates.values() if "f" in node} == {0, 1}


def test_first_candidates_reach_the_sampler():
    space = SearchSpace([{"a": stats.norm(), "b": [(1, 2), (3,)]}, {"a": stats.poisson(3)}])
    first = [pickle.loads(pickle.dumps(node)) for node in space.iterate_examples()][14:20]
    result = run_selection(space, Optuna(max_nodes=12), lambda nodes: [n["a"] for n in nodes], first=first)
    assert len(set(map(space.key, result.nodes))) == 12


@pytest.mark.parametrize("search", [Optuna(max_nodes=50), Halving(max_nodes=50)])
def test_finite_function_ends_and_skips_rejected_trials(search, monkeypatch):
    monkeypatch.setattr("lightning_bounds.selection._halving._MAX_REPEATED_DRAWS", 50)

    def suggest_odd(trial):
        if trial.suggest_int("a", 0, 5) % 2 == 0:
            raise optuna.TrialPruned
        return trial.params

    result = run_selection(SearchSpace.from_function(suggest_odd), search, lambda nodes: [0] * len(nodes))
    assert sorted(node["a"] for node in result.nodes) == [1, 3, 5]


def test_function_leaves_global_generator_unchanged():
    state = torch.get_rng_state()
    SearchSpace.from_function(lambda trial: {"layer": torch.nn.Linear(trial.suggest_int("n", 1, 9), 1)})
    assert torch.equal(torch.get_rng_state(), state)


def test_interval_needs_candidates_fixed_in_advance():
    space = SearchSpace(C=stats.loguniform(0.01, 100))
    for options in ({"max_nodes": 6}, {"search": "halving", "max_nodes": 6, "max_seconds": 5}):
        result = select_svm(space, cv=3, **options)
        assert result.interval is None
        assert "not fixed in advance" in str(result)
    fixed = select_svm(space, cv=3, search="halving", max_nodes=6)
    assert fixed.margin == pytest.approx(math.sqrt(math.log(2 * 6 / 0.05) / (2 * 50)))
    other_data = lb.select_model(space, SVC(), X, Y[::-1] % 2, search="halving", max_nodes=6)
    assert sorted(map(space.key, other_data.nodes)) == sorted(map(space.key, fixed.nodes))
    # A sampler may reach any candidate of a finite space, so the union bound covers them all.
    finite = select_svm(SearchSpace(C=stats.randint(1, 1001)), cv=3, max_nodes=6)
    assert finite.margin == pytest.approx(math.sqrt(math.log(2 * 1000 / 0.05) / (2 * 50)))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (SearchSpace, "is empty"),
        (lambda: SearchSpace(lr=(1e-4, 0.1)), r"loguniform\(0.0001, 0.1\)"),
        (lambda: SearchSpace(lr=0.1), "'lr' must be a list"),
        (lambda: SearchSpace(lr=stats.loguniform), "valid arguments"),
        (lambda: SearchSpace(lr=stats.norm), "valid arguments"),
        (lambda: SearchSpace(lr=stats.loguniform(0, 1)), "valid arguments"),
        (lambda: SearchSpace(lr=stats.norm([0, 1])), "one variable"),
        (lambda: SearchSpace([{"a": [1]}], a=[2]), "given twice"),
        (lambda: SearchSpace(suggest_svm), "from_function"),
        (
            lambda: SearchSpace.from_function(lambda trial: trial.suggest_float("a", 0, 1)),
            "must return a dict",
        ),
        (lambda: SearchSpace.from_function(lambda trial: {"a": 1}), "has no parameter"),
        (
            lambda: SearchSpace.from_function(
                lambda trial, counter=itertools.count(): suggest_svm(trial) | {"run": next(counter)}  # noqa: B008
            ),
            "different values",
        ),
        (lambda: list(SearchSpace(a=stats.norm())), "cannot be listed"),
        (lambda: select_svm(SearchSpace(C=stats.expon()), search="exhaustive"), "cannot search"),
        (lambda: select_svm(SearchSpace(C=[1, 2]), search="descent"), "cannot search"),
        (lambda: select_svm(KERNELS), "to SearchSpace"),
        (lambda: lb.Grid(C=stats.expon()), "use SearchSpace"),
    ],
)
def test_invalid_space_is_rejected(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_grid_warns_about_tuple_of_two_floats(recwarn):
    lb.Grid(lr=[1e-4, 0.1], width=(8, 16), dropout=(0.0, 0.1, 0.2))
    assert not recwarn
    with pytest.warns(UserWarning, match=r"SearchSpace\(dropout=scipy.stats.uniform\(loc=0.1, scale=0.4\)\)"):
        assert lb.Grid(dropout=(0.1, 0.5)).size == 2


def test_search_stays_within_restricted_sampler():
    search = Optuna(sampler=optuna.samplers.GridSampler({"C": [0.1, 1, 10]}, seed=0))
    result = lb.select_model(
        SearchSpace(C=stats.loguniform(0.1, 10)), SVC(), X, Y, cv=FOLDS, search=search, max_nodes=9
    )
    assert sorted(candidate["C"] for candidate in result.nodes) == [0.1, 1, 10]


def test_learner_may_change_its_candidate():
    def fit_model(candidate, inputs, targets):
        return SVC(kernel=candidate.pop("kernel", "rbf")).fit(inputs, targets)

    result = lb.select_model(
        lb.Grid(kernel=["sigmoid", "linear"]), fit_model, X, Y, cv=FOLDS, loss="zero_one"
    )
    assert result.model.estimator.kernel == result.best["kernel"] == "linear"
