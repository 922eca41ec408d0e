"""Halving prunes worse candidates early, and selects among the candidates that have the most folds."""

import dataclasses
import math
import time

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score
from sklearn.tree import DecisionTreeClassifier

from lightning_bounds.selection import (
    Candidates,
    Grid,
    Halving,
    LeastSquares,
    Optuna,
    SelectionResult,
    Subsets,
    run_selection,
    select_model,
)
from lightning_bounds.selection._partial_scoring import FoldResult, FoldScorer

X, Y = load_breast_cancer(return_X_y=True)
TREES, FOLDS = Grid(max_depth=[1, 2, 3], max_features=[1, 2, 8]), KFold(5, shuffle=True, random_state=0)


class SimulatedScorer(FoldScorer):
    """A scorer with the learning curves `risk(candidate, fold, fraction)`, whose paused fits continue.

    A full fit takes `setup + cost(candidate)` simulated seconds, and the first takes `startup` seconds more.
    """

    num_folds = 5

    def __init__(self, risk, cost=lambda candidate: 1, setup=0.0, startup=0.0):
        self.risk, self.cost, self.setup, self.startup = risk, cost, setup, startup
        self.elapsed_seconds, self.completed_fits, self.paused_fractions = 0.0, [], {}

    def score_folds(self, fits, fraction=1.0, seconds=None):
        deadline = math.inf if seconds is None else self.elapsed_seconds + seconds
        return [self.fit(candidate, fold, fraction, deadline) for candidate, fold in fits]

    def fit(self, candidate, fold, fraction=1.0, deadline=math.inf):
        start, resumed_fraction = self.elapsed_seconds, self.paused_fractions.get((repr(candidate), fold), 0)
        seconds = (fraction - resumed_fraction) * self.cost(candidate)
        if (end := start + self.startup + self.setup + seconds) > deadline:
            self.elapsed_seconds = max(start, deadline)
            return FoldResult()
        self.elapsed_seconds, self.startup = end, 0
        risk, timing = (
            self.risk(candidate, fold, fraction),
            {"resumed_fraction": resumed_fraction, "seconds": seconds},
        )
        if fraction < 1:
            self.paused_fractions[repr(candidate), fold] = fraction
            return FoldResult(intermediate_risks={fraction: risk}, **timing)
        self.completed_fits.append((candidate, fold))
        return FoldResult(risk, **timing)

    def __call__(self, candidates):
        return [
            [self.fit(candidate, fold).risk for fold in range(self.num_folds)] for candidate in candidates
        ]

    def select(self, search="halving", space=None, **options):
        space = space or Candidates(range(90))
        return run_selection(
            space, search, self, fold_scorer=self, clock=lambda: self.elapsed_seconds, **options
        )


def compute_v_shaped_risk(candidate, fold, fraction):
    return abs(candidate - 60.2) + fold + 1 / fraction


@pytest.mark.parametrize("seed", range(5))
def test_finds_best_of_non_crossing_curves_with_eighth_of_work(seed):
    scorer = SimulatedScorer(compute_v_shaped_risk)
    result = scorer.select(Halving(seed=seed))
    assert (result.best, result.exact) == (60, False)
    assert result.risk == pytest.approx(0.2 + 2 + 1)
    assert sorted(result.nodes) == list(range(90))
    assert len(set(scorer.completed_fits)) == len(scorer.completed_fits)
    assert result.table["folds_trained"].sum() == pytest.approx(scorer.elapsed_seconds)
    # 90 start, 45 reach a third, 23 complete the first fold, 8 the second, and 3 the others.
    assert scorer.elapsed_seconds == pytest.approx(90 / 9 + 45 * 2 / 9 + 23 * 2 / 3 + 8 + 3 * 3)


def test_pruned_candidate_is_never_selected():
    # Every early risk is below every final one, and the first fold is the easiest.
    result = SimulatedScorer(
        lambda candidate, fold, fraction: candidate + 1000 * fraction + 1000 * fold
    ).select()
    table, stopped_count = result.table, len(result.stopped)
    assert (result.best, result.risk) == (0, 3000)
    assert min(stop.risk for stop in result.stopped.values()) < 300
    assert np.isnan(table["risk"][-stopped_count:]).all()
    assert (np.diff(table["folds_trained"]) <= 0).all()
    assert set(table["folds_trained"].round(2)) == {5, 2, 1, 0.33, 0.11}
    assert f"{stopped_count} of 90 nodes were stopped early and cannot win." in result.notes
    assert "folds_trained" in result.summary()
    loaded = SelectionResult.from_json(result.to_json())
    assert (loaded.stopped, loaded.table["node"]) == (result.stopped, table["node"])


def test_pruned_candidate_is_completed_when_finalists_fail():
    result = SimulatedScorer(
        lambda candidate, fold, fraction: math.nan if candidate < 89 and fold == 4 else candidate
    ).select()
    assert (result.best, result.risk) == (89, 89)
    assert {(error.fold, error.message) for error in result.errors} == {(4, "the risk is nan")}
    with pytest.raises(RuntimeError, match="All 90 scored nodes failed"):
        SimulatedScorer(lambda candidate, fold, fraction: math.nan if fold == 4 else candidate).select()


def test_reused_fits_do_not_lower_runtime_estimate():
    class ResumedScorer(SimulatedScorer):
        reused_count = 30

        def fit(self, candidate, fold, fraction, deadline):
            self.reused_count, start_seconds = self.reused_count - 1, self.elapsed_seconds
            fit = super().fit(candidate, fold, fraction, deadline)
            self.elapsed_seconds = start_seconds if self.reused_count >= 0 else self.elapsed_seconds
            return dataclasses.replace(fit, is_reused=self.reused_count >= 0)

    scorer = ResumedScorer(compute_v_shaped_risk)
    assert len(scorer.select(Halving(max_seconds=10), Candidates(range(500))).nodes) > 30
    assert scorer.elapsed_seconds <= 10


def test_remaining_time_completes_pruned_candidates():
    result = SimulatedScorer(compute_v_shaped_risk).select(Halving(max_seconds=1000))
    assert (result.best, result.exact, result.stopped) == (60, True, {})


@pytest.mark.parametrize(
    "budget", [{}, {"max_nodes": 1}, {"max_nodes": 9}, {"max_seconds": 6}, {"max_seconds": 20}]
)
def test_slow_starting_baseline_completes_its_first_fold(budget):
    scorer = SimulatedScorer(
        lambda candidate, fold, fraction: (0 if fraction == 1 else 1000) if candidate == 7 else candidate + 1
    )
    result = scorer.select(Halving(**budget), first=[7])
    assert (result.best, result.risk, result.nodes.count(7)) == (7, 0, 1)
    assert len(result.nodes) <= budget.get("max_nodes", 90)
    assert scorer.elapsed_seconds <= budget.get("max_seconds", 450) + 1e-9


@pytest.mark.parametrize("seconds", [0.01, 1.7, 2, 2.4])
def test_single_affordable_fit_goes_to_leader_with_warning(seconds):
    result = SimulatedScorer(compute_v_shaped_risk).select(Halving(max_seconds=seconds), first=[0])
    assert result.best == min(result.nodes, key=lambda candidate: abs(candidate - 60.2))
    assert result.warnings == [
        "There was no time to complete a fit of 0, so the winner may be worse than it."
    ]


@pytest.mark.parametrize("budget", [{}, {"max_seconds": 20}])
def test_poor_baseline_gets_no_further_fold(budget):
    scorer = SimulatedScorer(compute_v_shaped_risk)
    scorer.select(Halving(**budget), first=[0])
    assert [fold for candidate, fold in scorer.completed_fits if candidate == 0] == [0]


def compute_radial_risk(candidate, fold, fraction):
    return math.hypot(candidate["a"] - 31, candidate["b"] - 8) + fold + 1 / fraction


def test_optuna_tpe_beats_random_sampler():
    optuna, grid = pytest.importorskip("optuna"), Grid(a=range(40), b=range(40))

    def compute_median_distance(sampler_class):
        searches = [Optuna(sampler=sampler_class(seed=seed), max_nodes=50, wave=4) for seed in range(3)]
        results = [
            SimulatedScorer(compute_radial_risk).select(search, grid, first=[{"a": 0, "b": 0}])
            for search in searches
        ]
        assert all(len(set(map(grid.key, result.nodes))) == 50 and result.stopped for result in results)
        assert (
            SimulatedScorer(compute_radial_risk).select(searches[0], grid, first=[{"a": 0, "b": 0}]).nodes
            == results[0].nodes
        )
        return np.median(
            [compute_radial_risk(candidate, 0, 1) - 1 for result in results for candidate in result.nodes]
        )

    assert compute_median_distance(optuna.samplers.TPESampler) < 0.6 * compute_median_distance(
        optuna.samplers.RandomSampler
    )


def test_optuna_exhausts_small_grid_without_repeats():
    pytest.importorskip("optuna")
    grid, scorer = Grid(a=[30, 31, 32], b=[7, 8, 9]), SimulatedScorer(compute_radial_risk)
    assert scorer.select("optuna", grid).best == {"a": 31, "b": 8}
    assert len({(grid.key(candidate), fold) for candidate, fold in scorer.completed_fits}) == len(
        scorer.completed_fits
    )
    assert run_selection(grid, "optuna", scorer).exact
    with pytest.raises(ValueError, match="axes of a Grid"):
        scorer.select("optuna")


@pytest.mark.parametrize("search_class", [Halving, Optuna])
@pytest.mark.parametrize("seconds", [0.01, 1, 3, 8, 12, 20, 30, 45, 200])
def test_any_time_budget_selects_best_started_candidate(seconds, search_class):
    def risk(candidate, fold, fraction):
        return compute_v_shaped_risk(candidate["a"], fold, fraction)

    scorer = SimulatedScorer(risk)
    result = scorer.select(search_class(max_seconds=seconds), Grid(a=range(900)))
    # Six candidates start and one completes a fold, however small the budget is.
    assert 0.75 * seconds < scorer.elapsed_seconds <= max(seconds, 6 / 9 + 8 / 9) + 1e-9
    assert result.best == min(result.nodes, key=lambda candidate: risk(candidate, 0, 1))
    assert result.risk == pytest.approx(
        np.mean([risk(result.best, fold, 1) for fold in range(result.fold_count)])
    )
    assert len(result.nodes) >= max(seconds / 2, 6)


def test_fold_count_grows_with_time_budget():
    results = [
        SimulatedScorer(compute_v_shaped_risk).select(Halving(max_seconds=seconds))
        for seconds in range(2, 40)
    ]
    fold_counts = [result.fold_count for result in results]
    assert (fold_counts == sorted(fold_counts), set(fold_counts)) == (True, {1, 2, 3, 4, 5})
    for result in results:
        note = f"The best nodes were compared on {result.fold_count} of the 5 folds."
        assert (note in result.notes) == (result.fold_count < 5)
        assert not result.exact
        loaded = SelectionResult.from_json(result.to_json())
        assert (loaded.fold_count, loaded.risk, loaded.stopped) == (
            result.fold_count,
            result.risk,
            result.stopped,
        )
        assert result.to_html()


def test_one_standard_error_rule_gets_two_folds():
    result = SimulatedScorer(compute_v_shaped_risk).select(Halving(max_seconds=0.01), rule="one_se")
    assert (result.fold_count, result.std_error) == (2, pytest.approx(0.5))


@pytest.mark.parametrize("seed", range(200))
def test_winner_has_lowest_mean_of_candidates_with_all_used_folds(seed):
    """Property: noise, failures, uneven costs and timeouts never let an incomplete or a failed candidate win."""
    rng = np.random.default_rng(seed)
    risks, costs = (
        rng.normal(size=(40, 5)) + rng.normal(size=(40, 1)),
        rng.lognormal(0, rng.uniform(0, 1.5), (40, 5)),
    )
    risks[rng.random((40, 5)) < rng.choice([0, 0.1])] = math.nan

    class UnevenScorer(SimulatedScorer):
        def fit(self, candidate, fold, fraction, deadline):
            self.cost = lambda candidate: costs[candidate, fold]
            return super().fit(candidate, fold, fraction, deadline)

    scorer = UnevenScorer(
        lambda candidate, fold, fraction: risks[candidate, fold] if fraction == 1 else rng.normal(),
        setup=0.05,
    )
    search = Halving(max_seconds=10 ** rng.uniform(-1, 2.5), seed=seed, checks=seed % 3, factor=2 + seed % 4)
    result = scorer.select(search, Candidates(range(40)), first=range(seed % 3))
    failed = {candidate for candidate, fold in scorer.completed_fits if np.isnan(risks[candidate, fold])}
    means = {
        candidate: risks[candidate, : result.fold_count].mean()
        for candidate in set(range(40)) - failed
        if all((candidate, fold) in scorer.completed_fits for fold in range(result.fold_count))
    }
    assert (result.best, result.risk) == (min(means, key=means.get), pytest.approx(min(means.values())))
    assert len(set(result.nodes)) == len(result.nodes) == len(means) + len(failed) + len(result.stopped)
    assert len(set(scorer.completed_fits)) == len(scorer.completed_fits)


def test_margin_covers_every_possible_fold_count():
    tree = DecisionTreeClassifier(random_state=0)
    result = select_model(TREES, tree, X, Y, cv=FOLDS, search="halving", max_seconds=1e-9)
    assert result.margin == pytest.approx(math.sqrt(math.log(2 * 9 * 5 / 0.05) / (2 * 113)))
    accuracies = cross_val_score(tree.set_params(**result.best), X, Y, cv=FOLDS)
    assert (result.fold_count, result.risk) == (1, pytest.approx(1 - accuracies[0]))
    assert np.array_equal(result.oof_predictions, cross_val_predict(tree, X, Y, cv=FOLDS))


@pytest.mark.parametrize("seed", range(5))
def test_slow_starter_in_top_quartile_is_completed(seed):
    def risk(candidate, fold, fraction):
        return 0 if (candidate, fraction) == (21, 1) else 1 + candidate

    assert SimulatedScorer(risk).select(Halving(seed=seed)).best == 21


def test_setup_time_is_excluded_from_runtime_estimate():
    scorer = SimulatedScorer(compute_v_shaped_risk, setup=0.3)
    scorer.select(Halving(max_seconds=30), first=[0])
    # If setup counted as training time, only two candidates would be fitted completely.
    assert len({candidate for candidate, _ in scorer.completed_fits}) >= 5
    assert scorer.elapsed_seconds <= 30 * 1.25


def test_worker_startup_is_excluded_from_runtime_estimate():
    result = SimulatedScorer(compute_v_shaped_risk, startup=25).select(Halving(max_seconds=45), first=[0])
    assert abs(result.best - 60) < 9


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("first", [[], [0]])
def test_candidate_exceeding_budget_is_replaced_by_best_feasible(first, seed):
    scorer = SimulatedScorer(
        lambda candidate, *_: -candidate, cost=lambda candidate: 30 if candidate >= 9 else 1
    )
    result = scorer.select(Halving(max_seconds=40, seed=seed), Candidates(range(12)), first=first)
    assert result.best == max(candidate for candidate in result.nodes if candidate < 9) > 4
    assert scorer.elapsed_seconds <= 40 * 1.25


@pytest.mark.parametrize("slow_fold", [1, 2, 4])
def test_timeout_reduces_fold_count(slow_fold):
    class SlowFoldScorer(SimulatedScorer):
        def fit(self, candidate, fold, fraction, deadline):
            self.cost = lambda candidate: 1000 if fold == slow_fold else 1
            return super().fit(candidate, fold, fraction, deadline)

    scorer = SlowFoldScorer(compute_v_shaped_risk)
    result = scorer.select(Halving(max_seconds=40))
    assert scorer.elapsed_seconds == pytest.approx(40 * 1.25)
    assert result.fold_count <= slow_fold
    assert result.best == min(result.nodes, key=lambda candidate: abs(candidate - 60.2))


@pytest.mark.parametrize(("seconds", "should_start"), [(-1, False), (math.inf, True)])
def test_select_model_times_fits_and_respects_deadline(seconds, should_start):
    class SlowTree(DecisionTreeClassifier):
        def fit(self, X, y):
            time.sleep(0.05)
            return super().fit(X, y)

    class ProbingHalving(Halving):
        def run(self, space, history):
            fit_results.extend(history.fold_scorer.score_folds([({"max_depth": 1}, 0)], seconds=seconds))
            super().run(space, history)

    fit_results = []
    select_model(Grid(max_depth=[1]), SlowTree(), X, Y, cv=2, search=ProbingHalving())
    assert [(fit.seconds >= 0.05, fit.risk is not None) for fit in fit_results] == [
        (should_start, should_start)
    ]


def test_early_stopped_poor_fits_do_not_displace_pruned_better_ones():
    class EarlyStoppingScorer(SimulatedScorer):
        def fit(self, candidate, fold, fraction, deadline):
            if 0 < abs(candidate - 60) < 9 and fraction > 0.2:
                self.elapsed_seconds += 0.2
                return FoldResult(50.0)
            return super().fit(candidate, fold, fraction, deadline)

    scorer = EarlyStoppingScorer(compute_v_shaped_risk)
    assert scorer.select(Halving(max_seconds=28), Candidates(range(50, 70))).best == 60
    assert scorer.completed_fits[0] == (60, 0)


@pytest.mark.parametrize("first", [[], [0]])
@pytest.mark.parametrize("seconds", [12, 20, 40, 100])
def test_scorer_without_pruning_respects_time_budget(seconds, first):
    class NonPruningScorer(SimulatedScorer):
        def fit(self, candidate, fold, fraction, deadline):
            return super().fit(candidate, fold, 1.0, deadline)

    scorer = NonPruningScorer(compute_v_shaped_risk)
    scorer.select(Halving(max_seconds=seconds), first=first)
    assert scorer.elapsed_seconds <= seconds


def test_max_nodes_samples_large_space():
    result = SimulatedScorer(lambda candidate, *_: len(candidate)).select(Halving(max_nodes=20), Subsets(100))
    assert len(set(result.nodes)) == 20
    assert result.best == min(result.nodes, key=len)
    assert "stopped at its budget" in result.notes[0]


@pytest.mark.parametrize(("options", "offset"), [({}, 1), ({"score": "accuracy"}, 0)])
def test_select_model_halving_matches_cross_val_score(options, offset):
    tree = DecisionTreeClassifier(random_state=0)
    result = select_model(TREES, tree, X, Y, cv=FOLDS, search="halving", **options)
    accuracies = np.array(
        [cross_val_score(tree.set_params(**candidate), X, Y, cv=FOLDS) for candidate in result.nodes]
    )
    is_scored = np.isfinite(result.fold_risks)
    assert sorted(is_scored.sum(axis=1)) == [1] * 6 + [2] + [5] * 2
    assert result.fold_risks[is_scored] == pytest.approx(offset - accuracies[is_scored])
    assert accuracies[is_scored[:, 1], 0].min() >= accuracies[~is_scored[:, 1], 0].max()
    assert result.risk == pytest.approx(offset - accuracies[is_scored.all(axis=1)].mean(axis=1).max())
    assert not result.exact
    if offset:  # The margin covers the whole space, since any candidate could have been promoted.
        assert result.margin == pytest.approx(math.sqrt(math.log(2 * 9 / 0.05) / (2 * 113)))
        assert result.plot().axes
        assert result.plot_hasse().axes


def test_result_is_exact_when_nothing_can_be_pruned():
    assert select_model(Subsets(4), LeastSquares(), X[:, :4], Y, search="halving").exact
    assert select_model(TREES, DecisionTreeClassifier(), X, Y, cv=0.3, search="halving").exact


@pytest.mark.parametrize("arguments", [{"factor": 1}, {"factor": 2.5}, {"checks": -1}])
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Halving(**arguments)


@pytest.mark.parametrize("budget", [{}, {"max_seconds": 150}])
def test_one_standard_error_rule_selects_as_exhaustive_search_does(budget):
    def risk(candidate, fold, fraction):
        return abs(candidate["size"] - 30) / 30 + fold + 1 / fraction

    space = Grid(size=range(40))
    expected = SimulatedScorer(risk).select("exhaustive", space, rule="one_se").best
    assert (
        SimulatedScorer(risk).select(Halving(**budget), space, rule="one_se").best == expected == {"size": 9}
    )


def test_few_validation_rows_give_warning():
    tree = DecisionTreeClassifier(random_state=0)
    result = select_model(TREES, tree, X, Y, cv=50, search="halving", max_seconds=1e-9)
    assert any("chosen on only 12 validation rows" in warning for warning in result.warnings)
