import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import model_selection as ms

from lightning_bounds.selection import make_folds


def to_sorted_lists(pairs):
    return [[sorted(rows.tolist()) for rows in pair] for pair in pairs]


def test_k_folds_match_shuffled_kfold():
    expected = ms.KFold(4, shuffle=True, random_state=3).split(np.zeros(22))
    folds = make_folds(22, 4, seed=3)
    assert to_sorted_lists(folds.pairs) == to_sorted_lists(expected)
    assert folds.smallest_validation == 5
    assert folds.final_rows.tolist() == list(range(22))


@pytest.mark.parametrize("cv", [3, 0.3, ms.GroupKFold(3), ms.LeaveOneGroupOut()])
@pytest.mark.parametrize("independent", [None, 0.3])
def test_groups_are_not_split(cv, independent):
    groups = pd.Series(list("abcdefghij") * 4, index=range(100, 140))
    folds = make_folds(40, cv, groups=groups, independent=independent)
    for pair in folds.pairs:
        group_sets = [set(groups.iloc[rows]) for rows in [*pair, *[folds.final_rows] * bool(independent)]]
        assert sum(map(len, group_sets)) == len(set.union(*group_sets)) == 10


def test_independent_sample_is_excluded_from_stratified_folds():
    y = np.arange(200) % 2
    folds = make_folds(200, ms.StratifiedKFold(4), y=y, independent=0.25)
    assert len(folds.final_rows) == 50
    for train, validation in folds.pairs:
        assert sorted([*train, *validation, *folds.final_rows]) == list(range(200))
    assert np.ptp([y[validation].sum() for _, validation in folds.pairs]) <= 1


def test_explicit_pairs_accept_any_container():
    mask = np.arange(4) < 3
    pairs = iter([([0, 1, 2], range(3, 4)), (torch.arange(3), np.array([3], np.uint8)), (mask, ~mask)])
    assert to_sorted_lists(make_folds(4, pairs).pairs) == [[[0, 1, 2], [3]]] * 3


@pytest.mark.parametrize(
    ("cv", "has_interval"),
    [
        (5, True),
        (0.2, True),
        (ms.ShuffleSplit(3), True),
        (ms.RepeatedKFold(n_repeats=2), True),
        (ms.KFold(shuffle=True), True),
        (ms.KFold(), False),
        (ms.StratifiedKFold(shuffle=True), False),
        (ms.StratifiedShuffleSplit(), False),
        (ms.TimeSeriesSplit(), False),
        ([([0], [1])], False),
    ],
)
def test_only_data_independent_folds_support_interval(cv, has_interval):
    assert (make_folds(40, cv, y=np.arange(40) % 2).no_interval is None) == has_interval


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 7}, "Cannot split 6 rows.*n_splits=7"),
        ({"cv": 3, "groups": [0, 0, 0, 1, 1, 1]}, "in 2 groups"),
        ({"cv": 1}, "at least 2"),
        ({"cv": 5.0}, "between 0 and 1"),
        ({"cv": "five"}, "`cv` must be"),
        ({"cv": []}, "no folds"),
        ({"cv": [([0, 1], [1, 2])]}, "rows in both"),
        ({"cv": [([0, 1], [])]}, "empty"),
        ({"cv": [([0], [6])]}, "outside 0 to 5"),
        ({"cv": [([0], [-6])]}, "outside 0 to 5"),
        ({"cv": [([0.5], [1])]}, "integer positions"),
        ({"cv": [([0], [1])], "independent": 0.5}, "given in advance"),
        ({"cv": ms.KFold(2), "groups": range(6)}, "ignores `groups`"),
        ({"cv": [([0], [1])], "groups": [0] * 6}, "groups in both"),
        ({"cv": 2, "groups": [0, 1]}, "6 rows"),
        ({"cv": 2, "groups": ["a", "b", None] * 2}, "missing"),
        ({"cv": 2, "independent": True}, "between 0 and 1"),
    ],
)
def test_invalid_folds_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        make_folds(6, **options)
