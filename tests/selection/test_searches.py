import random

import numpy as np
import pytest

from lightning_bounds.selection import (
    Candidates,
    Descent,
    Exhaustive,
    Grid,
    Partitions,
    Scores,
    Subsets,
    UCurve,
    resolve_search,
    run_selection,
)
from tests.selection.test_spaces import DivisorSpace

SEARCHES = ["exhaustive", "ucurve", "descent", "forward", "backward"]
SPACES = [
    Subsets(6),
    Subsets(7, groups=[[0, 1], [2, 3, 4]], max_size=4),
    Partitions(5),
    Partitions(5, apart=[(0, 1), (1, 2)], max_blocks=4),
    Grid(a=range(4), b=range(3), c=range(3)),
    Candidates(range(9), nested=True),
    DivisorSpace(),
]


def run_search(space, search, cost, **options):
    """Minimise `cost`, assert that no candidate is scored twice, and return the result and the scorer's calls."""
    calls = []

    def scorer(candidates):
        calls.append(candidates)
        return [cost(candidate) for candidate in candidates]

    result = run_selection(space, search, scorer, **options)
    keys = [space.key(candidate) for candidates in calls for candidate in candidates]
    assert len(keys) == len(set(keys)) == len(result.nodes)
    return result, calls


def get_same_block_pairs(partition):
    return {(a, b) for block in partition for a in block for b in block}


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("seed", range(5))
def test_every_search_minimises_unimodal_cost(search, seed):
    rng = random.Random(seed)
    weights = [rng.uniform(1, 2) for _ in range(10)]
    subset, partition = Subsets(10).sample(rng), Partitions(6).sample(rng)
    point = {"a": rng.randrange(9), "b": rng.randrange(9)}
    problems = [
        (
            Subsets(10),
            subset,
            lambda candidate: sum(weights[index] for index in set(candidate) ^ set(subset)),
        ),
        (
            Grid(a=range(9), b=range(9)),
            point,
            lambda candidate: sum((candidate[k] - point[k]) ** 2 for k in candidate),
        ),
        (
            Partitions(6),
            partition,
            # Splitting a block of the target has a high cost, so every greedy step moves towards the target.
            lambda candidate: (
                100 * len(get_same_block_pairs(partition) - get_same_block_pairs(candidate))
                + (search == "backward")
                * 1e4
                * len(get_same_block_pairs(candidate) - get_same_block_pairs(partition))
                + len(get_same_block_pairs(candidate) - get_same_block_pairs(partition))
            ),
        ),
    ]
    for space, target, cost in problems:
        assert run_search(space, search, cost)[0].best == min(space, key=cost) == target


@pytest.mark.parametrize("space", SPACES, ids=repr)
@pytest.mark.parametrize("seed", range(8))
def test_branch_and_bound_keeps_all_minima_of_u_shaped_cost(space, seed):
    rng = random.Random(seed)
    candidates = list(space)
    rising, falling = ([rng.choice([0, 0, 1, 2]) for _ in candidates] for _ in range(2))
    costs = {
        # The larger of a rising and a falling function is U-shaped on every chain, with plateaus.
        space.key(candidate): max(
            sum(w for w, a in zip(rising, candidates, strict=True) if space.is_below(a, candidate)),
            sum(w for w, b in zip(falling, candidates, strict=True) if space.is_below(candidate, b)),
        )
        for candidate in candidates
    }
    actual, expected = (
        run_search(space, s, lambda n: costs[space.key(n)])[0] for s in ("ucurve", "exhaustive")
    )
    assert actual.ties == expected.ties
    assert actual.risk == min(costs.values())


def test_branch_and_bound_prunes_and_is_not_exact():
    result, _ = run_search(
        Subsets(20), UCurve(max_nodes=10**6), lambda candidate: len(set(candidate) ^ {1, 5, 9})
    )
    assert result.best == (1, 5, 9)
    assert len(result.nodes) < 500
    assert not result.exact


@pytest.mark.parametrize(
    "space", [*SPACES, Partitions(5, min_blocks=2, max_blocks=2), Candidates(["a", "b", "c"])], ids=repr
)
def test_descent_with_enough_budget_scores_everything(space):
    rng = random.Random(0)
    result, _ = run_search(space, Descent(max_nodes=10**4), lambda candidate: rng.random())
    assert len(result.nodes) == space.size
    assert result.exact


def test_descent_escapes_local_minimum():
    def cost(candidate):
        return len(candidate) - 5 * ({3, 4} <= set(candidate))

    assert run_search(Subsets(30), "forward", cost)[0].best == ()
    assert run_search(Subsets(30), Descent(max_nodes=3000), cost)[0].best == (3, 4)


@pytest.mark.parametrize("space", [Subsets(300), Partitions(30)], ids=repr)
def test_descent_respects_budget_and_seed(space):
    def cost(candidate):
        return random.Random(space.key(candidate)).random()

    runs = [run_search(space, Descent(max_nodes=150, seed=seed), cost)[0] for seed in (1, 1, 2)]
    assert runs[0].nodes == runs[1].nodes != runs[2].nodes
    assert len(runs[0].nodes) == 150
    assert not runs[0].exact
    assert "budget" in runs[0].notes[0]


def test_max_seconds_is_checked_between_and_within_steps():
    scored_counts = [0]
    result, _ = run_search(
        Subsets(40),
        Descent(max_seconds=100),
        len,
        clock=lambda: scored_counts[-1] * 2.0,
        progress=scored_counts.append,
    )
    assert len(result.nodes) == scored_counts[-1] == 50


def test_descent_with_ample_time_is_exact_in_few_calls():
    result, calls = run_search(Subsets(13), Descent(max_seconds=1), len, clock=lambda: 0.0)
    assert result.exact
    assert len(calls) < 30


def test_candidates_are_scored_in_batches():
    _, calls = run_search(Subsets(10), "exhaustive", len, batch_size=400)
    assert list(map(len, calls)) == [400, 400, 224]


def test_auto_search_is_exhaustive_within_budget():
    assert isinstance(resolve_search("auto", Subsets(8)), Exhaustive)
    assert isinstance(resolve_search("auto", Subsets(9), max_nodes=512), Exhaustive)
    assert resolve_search("auto", Subsets(9), seed=3) == Descent(max_nodes=256, seed=3)
    assert resolve_search("auto", Subsets(8), max_seconds=1) == Descent(max_seconds=1)


@pytest.mark.parametrize(
    ("space", "search", "message"),
    [
        (Partitions(16), "exhaustive", "10,480,142,147.*descent"),
        (Subsets(20000), "exhaustive", r"about 10\^6021"),
        (Subsets(5), Exhaustive(max_nodes=8), "32 nodes"),
        (Subsets(5), "annealing", "search must be one of"),
        (Partitions(18), "forward", "descent"),
    ],
)
def test_infeasible_or_unknown_searches_are_rejected(space, search, message):
    with pytest.raises(ValueError, match=message):
        run_search(space, search, len)


@pytest.mark.parametrize("search", SEARCHES)
def test_failed_candidates_are_recorded_and_not_selected(search):
    def scorer(candidates):
        risks = [
            [len(set(candidate) ^ {0, 1}), {(0, 1): -np.inf, (): np.nan}.get(candidate, 1)]
            for candidate in candidates
        ]
        return Scores(
            risks, {(row, 0): "boom" for row, candidate in enumerate(candidates) if candidate == (0,)}
        )

    result = run_selection(Subsets(3), search, scorer)
    assert result.best in [(1,), (0, 1, 2)]
    assert not result.exact
    assert ((0, 1), 1, "the risk is -inf") in result.errors
    # The backward search stops before it has removed two variables.
    assert (((0,), 0, "boom") in result.errors) == (search != "backward")
    assert np.isnan(result.table["risk"][-1])


def test_all_candidates_failing_raises():
    with pytest.raises(RuntimeError, match="All 4 scored nodes failed"):
        run_search(Subsets(2), "exhaustive", lambda candidate: np.nan)


def test_rounding_error_does_not_break_tie():
    risks = {(0,): 0.1 + 0.2, (2,): 0.3, (1, 2): np.nextafter(0.3, 0)}
    result, _ = run_search(Subsets(3), "exhaustive", lambda candidate: risks.get(candidate, 0.30001))
    assert result.ties == [(0,), (2,)]
    assert result.best == (0,)


def test_one_standard_error_rule():
    # The least risk is 2 with a standard error of 1.
    risks = {"a": [3.1, 3.1], "b": [2.9, 2.9], "c": [2.8, 2.8], "d": [1.0, 3.0]}
    space = Candidates(list(risks), complexity=[1, 2, 2, 3])
    assert run_search(space, "exhaustive", risks.get)[0].best == "d"
    assert run_search(space, "exhaustive", risks.get, rule="one_se")[0].ties == ["c"]
    with pytest.raises(ValueError, match="two folds"):
        run_search(space, "exhaustive", len, rule="one_se")
