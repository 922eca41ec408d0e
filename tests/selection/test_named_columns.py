"""pandas and polars frames, and estimators that refer to columns by name or index."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor, make_column_selector
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from lightning_bounds.selection import LeastSquares, Partitions, Subsets, select_model

RNG = np.random.default_rng(0)
NUMERIC_COLUMNS = dict(zip("abc", RNG.normal(size=(3, 48)) * [[1], [5], [20]], strict=True))
CATEGORIES = RNG.integers(3, size=48)
MIXED_COLUMNS = {
    "id": np.arange(48.0),
    "kind": CATEGORIES,
    "a": NUMERIC_COLUMNS["a"],
    "text": [f"word{k}" for k in RNG.integers(3, size=48)],
}
Y = 3 * NUMERIC_COLUMNS["a"] + 4 * (CATEGORIES == 1) + 0.1 * RNG.normal(size=48)
CV = KFold(2, shuffle=True, random_state=0)


def assert_matches_manual_estimators(result, build, X):
    """Compare `result` with `build(names)`, the estimator written by hand for each subset, or None if it uses no
    column.
    """
    assert result.exact
    for candidate, risks in zip(result.nodes, result.fold_risks, strict=True):
        names = list(result.named(candidate))
        estimator, inputs = (build(names) if names else None), X[names]
        if estimator is None:
            estimator, inputs = DummyRegressor(), Y[:, None]
        np.testing.assert_allclose(
            risks, -cross_val_score(estimator, inputs, Y, cv=CV, scoring="neg_mean_squared_error"), rtol=1e-6
        )
    best_names = list(result.best_names)
    np.testing.assert_allclose(
        result.predict(X), build(best_names).fit(X[best_names], Y).predict(X[best_names]), rtol=1e-6
    )


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("learner", [LeastSquares(), LinearRegression()], ids=repr)
def test_column_names_resolve_in_pandas_and_polars(frame_class, learner):
    X = frame_class({**NUMERIC_COLUMNS, "text": MIXED_COLUMNS["text"]})
    result = select_model(Subsets(["c", "a"]), learner, X, pl.Series(Y), cv=CV)
    assert_matches_manual_estimators(result, lambda names: LinearRegression(), X)
    assert "a" in result.best
    by_position = select_model(Subsets(3), learner, frame_class(NUMERIC_COLUMNS), 2 * NUMERIC_COLUMNS["b"])
    assert by_position.best_names == ("b",)
    np.testing.assert_allclose(by_position.predict(X[["c", "b", "a"]]), 2 * NUMERIC_COLUMNS["b"])
    tied = select_model(Partitions(["c", "b", "a"]), learner, X, NUMERIC_COLUMNS["a"] + NUMERIC_COLUMNS["c"])
    assert tied.best == (("c", "a"), ("b",))


def make_mixed_transformer(categorical_columns, numeric_columns, text_column, remainder="drop"):
    steps = [
        ("kind", OneHotEncoder(), categorical_columns),
        ("number", StandardScaler(), numeric_columns),
        ("text", CountVectorizer(), text_column),
    ]
    return ColumnTransformer(steps, remainder=remainder, sparse_threshold=0)


@pytest.mark.slow
@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("space", [Subsets(4), Subsets(["text", "a", "kind"])], ids=repr)
@pytest.mark.parametrize(
    "transformer",
    [
        make_mixed_transformer(["kind"], ["a"], "text"),
        make_mixed_transformer([1], [-2], 3, remainder="passthrough"),
        make_mixed_transformer(np.arange(4) == 1, slice("a", "a"), "text"),
    ],
    ids=["names", "positions", "mask and slice"],
)
def test_column_transformer_is_adapted_to_each_subset(frame_class, space, transformer):

    def build(names):
        if names == ["id"] and transformer.remainder == "drop":
            return None
        categorical_columns, numeric_columns = ([name] if name in names else [] for name in ("kind", "a"))
        return make_pipeline(
            make_mixed_transformer(
                categorical_columns, numeric_columns, "text" if "text" in names else [], transformer.remainder
            ),
            Ridge(),
        )

    original_repr = repr(transformer)
    result = select_model(space, make_pipeline(transformer, Ridge()), frame_class(MIXED_COLUMNS), Y, cv=CV)
    assert_matches_manual_estimators(result, build, frame_class(MIXED_COLUMNS))
    assert {"kind", "a"} <= set(result.best_names)
    assert repr(transformer) == original_repr


def make_scaling_transformer(names):
    return ColumnTransformer(
        [("scale", StandardScaler(), [name for name in "ab" if name in names])], remainder="passthrough"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda names: make_pipeline(SimpleImputer(), make_scaling_transformer(names), Ridge(30)).set_output(
            transform="pandas"
        ),
        lambda names: TransformedTargetRegressor(
            make_pipeline(make_union(make_scaling_transformer(names), StandardScaler()), Ridge(30))
        ),
        lambda names: make_pipeline(
            ColumnTransformer([("all", StandardScaler(), make_column_selector("a|b|c"))]), Ridge()
        ),
    ],
    ids=["after a step", "nested", "selector"],
)
def test_nested_column_transformer_is_adapted(build):
    X = pd.DataFrame(NUMERIC_COLUMNS)
    assert_matches_manual_estimators(select_model(Subsets(3), build("abc"), X, Y, cv=CV), build, X)


def test_categorical_features_are_adapted_to_each_subset():
    def build(names):
        return HistGradientBoostingRegressor(
            max_iter=3,
            min_samples_leaf=2,
            max_depth=1,
            categorical_features=[name == "kind" for name in names],
        )

    X = pd.DataFrame({"a": NUMERIC_COLUMNS["a"], "kind": CATEGORIES})
    estimator = build([]).set_params(categorical_features=[1])
    assert_matches_manual_estimators(select_model(Subsets(2), estimator, X, Y, cv=CV), build, X)


@pytest.mark.parametrize("convert", [list, lambda rows: np.array(rows, object)])
def test_column_indices_are_adapted_without_frame(convert):
    frame, pipeline = pd.DataFrame(MIXED_COLUMNS), make_pipeline(make_mixed_transformer([1], [2], 3), Ridge())
    expected = select_model(Subsets(4), pipeline, frame, Y, cv=CV)
    result = select_model(Subsets(list(frame)), pipeline, convert(frame.to_numpy().tolist()), Y, cv=CV)
    np.testing.assert_allclose(result.fold_risks, expected.fold_risks)


@pytest.mark.parametrize(
    ("space", "steps", "message"),
    [
        (
            Subsets(3),
            [SimpleImputer(), ColumnTransformer([("first", "passthrough", [0])])],
            "earlier step's output",
        ),
        (
            Subsets(3),
            [ColumnTransformer([("typo", "passthrough", ["d"])])],
            r"takes the columns \['d'\], but",
        ),
        (Subsets(3), [ColumnTransformer([("beyond", "passthrough", [3])])], r"takes the columns \[3\], but"),
        (Subsets(3), [FunctionTransformer(lambda X: X[["a", "b", "c"]])], "make_column_selector"),
        (Partitions(3), [make_scaling_transformer("abc")], "sums of columns"),
    ],
)
def test_unadaptable_column_references_are_rejected(space, steps, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        select_model(space, make_pipeline(*steps, Ridge()), pd.DataFrame(NUMERIC_COLUMNS), Y, cv=CV)
