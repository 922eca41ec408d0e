from collections import Counter

import numpy as np
import pandas as pd
import pytest

from lightning_bounds.selection import MajorityVote, Partitions, Subsets, make_folds, select_model


def compute_reference_risk(partition, x, y, train, validation):
    class_counts = Counter(y[train])
    label = {}
    for block in partition:
        votes = Counter(y[row] for row in train if x[row] in block)
        label |= dict.fromkeys(block, max(sorted(set(y)), key=lambda c: (votes[c], class_counts[c])))
    return np.mean([label[x[row]] != y[row] for row in validation])


def test_risks_match_reference():
    rng = np.random.default_rng(0)
    x, y = rng.integers(5, size=23), rng.integers(3, size=23)
    result = select_model(Partitions(5), MajorityVote(), x, y, cv=3, search="exhaustive")
    expected = [
        [compute_reference_risk(candidate, x, y, *pair) for pair in make_folds(23, 3).pairs]
        for candidate in result.nodes
    ]
    np.testing.assert_allclose(result.fold_risks, expected, atol=1e-14)


@pytest.mark.parametrize("rule", ["min", "one_se"])
@pytest.mark.parametrize(
    "space",
    [
        Partitions(1),
        Partitions(2),
        Partitions(7),
        Partitions(7, min_blocks=2, max_blocks=2),
        Partitions(7, min_blocks=4),
        Partitions(7, together=[[0, 5]], apart=[[1, 2, 3], [0, 4]], max_blocks=4),
    ],
    ids=repr,
)
def test_dynamic_programme_matches_enumeration(space, rule):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        row_count = rng.choice([9, 30, 101])
        x = rng.integers(len(space.variables), size=row_count)
        y = np.where(rng.random(row_count) < 0.5, x % 3, rng.integers(2 + seed % 3, size=row_count))
        actual, expected = (
            select_model(space, MajorityVote(), x, y, rule=rule, search=s) for s in ("auto", "exhaustive")
        )
        assert (actual.search, actual.exact) == ("DynamicProgramme", True)
        assert actual.ties == expected.ties
        for block_count in space.block_counts:
            min_risks = [
                r.table["risk"][r.table["complexity"] == block_count].min() for r in (actual, expected)
            ]
            assert min_risks[0] == pytest.approx(min_risks[1])


def test_sixteen_points_are_exact():
    rng = np.random.default_rng(0)
    x = rng.integers(16, size=4000)
    result = select_model(Partitions(16), MajorityVote(), x, (x % 2) ^ (rng.random(4000) < 0.2))
    assert result.best == (tuple(range(0, 16, 2)), tuple(range(1, 16, 2)))
    assert result.exact
    assert result.interval[0] < 0.2 < result.interval[1]


def test_excess_ties_are_truncated_with_note():
    x = np.arange(40) % 2
    result = select_model(Partitions(13), MajorityVote(), x, x)
    assert len(result.ties) == 1000
    assert "first 1,000" in result.notes[-1]


def test_large_domain_falls_back_to_descent():
    x = np.arange(600) % 24
    result = select_model(Partitions(24), MajorityVote(), x, x % 2, max_nodes=3000)
    assert (result.search, result.exact, result.risk) == ("Descent", False, 0)


def test_named_points_and_labels():
    x = pd.DataFrame({"colour": ["red", "green", "blue"] * 20})
    y = pd.Series(["stop", "go", "go"] * 20, dtype="category")
    result = select_model(Partitions(["red", "green", "blue"]), MajorityVote(), x, y)
    assert result.best == (("red",), ("green", "blue"))
    assert result.predict(["blue", "red"]).tolist() == ["go", "stop"]


def test_union_breaks_ties_on_final_sample():
    x, y = np.array([0, 1, 0, 1, 2, 2, 2]), np.array([0, 1, 0, 1, 0, 0, 0])
    cv = [([0, 1], [2, 3])]  # The folds never see the point 2.
    first, union = (select_model(Partitions(3), MajorityVote(union), x, y, cv=cv) for union in (False, True))
    assert first.ties == union.ties == [((0,), (1, 2)), ((0, 2), (1,))]
    assert first.predict([0, 1, 2]).tolist() == [0, 0, 0]
    assert union.predict([0, 1, 2]).tolist() == [0, 1, 0]


def test_interval_covers_true_risk_despite_selection_bias():
    # Labels are uniformly random, so every fit has the true risk 1/2 and selection fits only noise.
    rng = np.random.default_rng(0)
    options = {"cv": 0.5, "delta": 0.2}
    results = [
        select_model(
            Partitions(8), MajorityVote(), rng.integers(8, size=400), rng.integers(2, size=400), **options
        )
        for _ in range(100)
    ]
    assert results[0].margin == pytest.approx(np.sqrt(np.log(2 * 4140 / 0.2) / (2 * 200)))
    assert np.mean([not low <= 0.5 <= high for low, high in (result.interval for result in results)]) <= 0.2
    assert np.mean([result.risk for result in results]) < 0.47


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": [0, 1, 2, 3] * 3}, "holds 3, which is not in the domain"),
        ({"X": [0, 1, np.nan] * 4}, "NaN"),
        ({"X": np.zeros((12, 3))}, "one point"),
        ({"y": np.linspace(0, 1, 12)}, "continuous"),
        ({"loss": "brier"}, "zero-one"),
        ({"space": Subsets(3)}, "needs Partitions"),
    ],
)
def test_invalid_input_is_rejected(changes, message):
    arguments = {"space": Partitions(3), "learner": MajorityVote(), "X": [0, 1, 2] * 4, "y": [0, 1] * 6}
    with pytest.raises((ValueError, TypeError), match=message):
        select_model(**{**arguments, **changes})
