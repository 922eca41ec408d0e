"""Duplicate rows disable the interval and do not favour an overfitting candidate."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch
from sklearn.compose import make_column_transformer
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline
from sklearn.tree import DecisionTreeClassifier

from lightning_bounds.selection import Grid, Subsets, make_folds, select_model

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
Y = (X[:, 0] > 0) ^ (RNG.random(300) < 0.25)  # Every model has an error of at least 0.25.
TRIPLED_ROWS = np.tile(np.arange(300), 3)
SPACE, TREE = Grid(max_depth=[1, None]), DecisionTreeClassifier(random_state=0)


@pytest.mark.parametrize(
    "convert",
    [np.asarray, torch.tensor, pd.DataFrame, pl.DataFrame, scipy.sparse.csr_array, np.ndarray.tolist],
)
@pytest.mark.parametrize("cv", [5, 0.5])
def test_duplicates_stay_in_one_fold(convert, cv):
    result = select_model(SPACE, TREE, convert(X[TRIPLED_ROWS]), Y[TRIPLED_ROWS], cv=cv)
    assert (result.best, result.interval) == ({"max_depth": 1}, None)
    assert result.table["risk"].min() > 0.2
    assert "600 of the 900 rows" in result.notes[0]
    assert "No fold was scored on a duplicate" in result.notes[0]


@pytest.mark.parametrize(
    "inputs",
    [pl.DataFrame({"embedding": X, "first": X[:, 0]}), X.astype(">f8"), X.astype(np.longdouble)],
    ids=["array column", "big-endian", "long double"],
)
def test_duplicates_are_detected_in_unusual_dtypes(inputs):
    def fit_constant(candidate, X, y):
        return lambda X: np.zeros(len(X), bool)

    unique_result, tripled_result = (
        select_model(SPACE, fit_constant, inputs[rows], Y[rows], loss="zero_one")
        for rows in (TRIPLED_ROWS[:300], TRIPLED_ROWS)
    )
    assert (unique_result.interval is None, tripled_result.interval is None) == (False, True)


def test_unique_rows_and_natural_repeats_get_interval():
    assert select_model(SPACE, TREE, X, Y).interval is not None
    result = select_model(SPACE, TREE, X[TRIPLED_ROWS], Y[TRIPLED_ROWS], natural_repeats=True)
    assert result.best == {"max_depth": None}
    assert result.interval is not None


def test_custom_splitter_drops_duplicates_from_training_rows():
    cv = KFold(3, shuffle=True, random_state=0)
    result = select_model(Grid(max_depth=[None]), TREE, X[TRIPLED_ROWS], Y[TRIPLED_ROWS], cv=cv)
    purged_folds = [
        ([row for row in training if TRIPLED_ROWS[row] not in TRIPLED_ROWS[validation]], validation)
        for training, validation in cv.split(TRIPLED_ROWS)
    ]
    assert result.risk == pytest.approx(
        1 - cross_val_score(TREE, X[TRIPLED_ROWS], Y[TRIPLED_ROWS], cv=purged_folds).mean()
    )
    assert result.risk > 0.25
    assert result.interval is None


def test_too_few_distinct_rows_warn_and_keep_their_folds():
    rows = np.tile(np.arange(20), 3)
    with pytest.warns(UserWarning, match="40 of the 60 rows.*too few distinct rows"):
        result = select_model(SPACE, TREE, X[rows], Y[rows])
    expected = select_model(SPACE, TREE, X[rows], Y[rows], natural_repeats=True)
    np.testing.assert_array_equal(result.fold_risks, expected.fold_risks)
    assert result.interval is None


@pytest.mark.filterwarnings("error")
def test_duplicates_within_groups_do_not_warn():
    assert select_model(SPACE, TREE, X[TRIPLED_ROWS], Y[TRIPLED_ROWS], groups=TRIPLED_ROWS).best == {
        "max_depth": 1
    }


def test_column_outside_space_does_not_hide_duplicates():
    frame = pd.DataFrame(X[TRIPLED_ROWS], columns=[*"abc"]).assign(id=range(900))
    result = select_model(Subsets([*"abc"]), KNeighborsClassifier(1), frame, Y[TRIPLED_ROWS])
    assert result.risk > 0.25


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("inputs", "has_interval"),
    [(np.sign(X), True), (X[:, :1].round(), True), (X[:, :1].round(1), False)],
    ids=["binary columns", "few values", "rounded, with labels that differ"],
)
def test_discrete_inputs_and_single_duplicate_keep_folds(inputs, has_interval):
    result = select_model(SPACE, TREE, inputs, Y)
    expected = select_model(SPACE, TREE, inputs, Y, cv=make_folds(300).pairs)
    np.testing.assert_array_equal(result.fold_risks, expected.fold_risks)
    assert (result.interval is not None) == has_interval


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("extra_column", "learner"),
    [
        (np.arange(900), TREE),
        (
            [f"row {row}" for row in range(900)],
            lambda: make_column_transformer(("drop", ["d"]), remainder="passthrough"),
        ),
        (RNG.normal(size=900), lambda: make_column_transformer(("passthrough", ["a", "b", "c"]))),
    ],
    ids=["an id that the model gets", "a text id", "a column that the pipeline drops"],
)
def test_id_or_dropped_column_does_not_hide_duplicates(frame_class, extra_column, learner):
    table = frame_class({**dict(zip("abc", X[TRIPLED_ROWS].T, strict=True)), "d": extra_column})
    learner = Pipeline([("columns", "passthrough" if learner is TREE else learner()), ("tree", TREE)])
    result = select_model(Grid(tree__max_depth=[1, None]), learner, table, Y[TRIPLED_ROWS])
    assert (result.best, result.interval) == ({"tree__max_depth": 1}, None)
    assert result.table["risk"].min() > 0.2
