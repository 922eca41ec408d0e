import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn.datasets import load_iris
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from lightning_bounds.selection import (
    Candidates,
    Grid,
    LeastSquares,
    Partitions,
    Subsets,
    make_folds,
    select_model,
)
from tests.selection.test_least_squares import make_regression_data

IRIS_INPUTS, IRIS_LABELS = load_iris(return_X_y=True)
IRIS_NAMES = np.array(["setosa", "versicolor", "virginica"])[IRIS_LABELS]


@pytest.mark.parametrize("space", [Subsets(3), Partitions(3)], ids=repr)
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, pd.DataFrame])
def test_linear_regression_equals_least_squares(space, convert):
    X, y = make_regression_data(width=3)
    expected = select_model(space, LinearRegression(), convert(X), convert(y), cv=3)
    actual = select_model(space, LeastSquares(), X, y, cv=3)
    np.testing.assert_allclose(expected.fold_risks, actual.fold_risks, rtol=1e-9)
    predictions = pickle.loads(pickle.dumps(expected)).predict(convert(X))
    np.testing.assert_allclose(predictions, actual.predict(X).reshape(convert(y).shape))


@pytest.mark.parametrize(
    "y", [IRIS_LABELS, IRIS_NAMES, IRIS_LABELS * 2.0 - 2], ids=["numbers", "text", "floats"]
)
def test_grid_matches_grid_search_cv(y):
    axes = {"n_neighbors": [60, 15, 1]}
    result = select_model(Grid(axes), KNeighborsClassifier(), IRIS_INPUTS, y, cv=3, natural_repeats=True)
    grid_search = GridSearchCV(KNeighborsClassifier(), axes, cv=make_folds(150, 3).pairs).fit(IRIS_INPUTS, y)
    np.testing.assert_allclose(result.fold_risks.mean(axis=1), 1 - grid_search.cv_results_["mean_test_score"])
    assert result.best == grid_search.best_params_
    np.testing.assert_array_equal(result.predict(IRIS_INPUTS), grid_search.predict(IRIS_INPUTS))


def test_cross_entropy_uses_predict_proba():
    result = select_model(
        Subsets(4, always=[0, 1, 2, 3]),
        GaussianNB(),
        IRIS_INPUTS,
        IRIS_NAMES,
        loss="cross_entropy",
        natural_repeats=True,
    )
    expected = -cross_val_score(
        GaussianNB(), IRIS_INPUTS, IRIS_NAMES, cv=make_folds(150).pairs, scoring="neg_log_loss"
    )
    np.testing.assert_allclose(result.fold_risks[0], expected)
    assert result.model.predict_proba(IRIS_INPUTS).shape == (150, 3)


def test_sorted_rows_in_unshuffled_folds_get_no_interval():
    # Each fold validates on a class absent from its training rows, so the estimate far exceeds the true risk.
    result = select_model(
        Candidates([GaussianNB()]),
        None,
        IRIS_INPUTS,
        IRIS_NAMES,
        cv=KFold(3),
        loss="brier",
        natural_repeats=True,
    )
    assert result.risk > 0.9
    assert result.interval is None
    assert "order of the rows" in result.notes[0]


@pytest.mark.slow
def test_estimator_candidates_give_equal_results_in_parallel():
    space = Candidates([Ridge(alpha=1e4), Ridge(alpha=0.1)])
    serial, parallel = (select_model(space, None, *make_regression_data(), n_jobs=n) for n in (None, 2))
    assert serial.best is parallel.best is list(space)[1]
    assert not hasattr(serial.best, "coef_")
    np.testing.assert_allclose(serial.fold_risks, parallel.fold_risks)


def test_function_as_learner():
    x = np.linspace(-1, 1, 80)
    y = x**3 + 0.01 * np.random.default_rng(0).normal(size=80)

    def fit_polynomial(degree, x, y):
        return np.polynomial.Polynomial.fit(x, y, degree)

    result = select_model(
        Candidates(range(8), nested=True), fit_polynomial, x, y, loss="squared_error", rule="one_se"
    )
    assert result.best == 3
    assert result.predict([0.5]) == pytest.approx(0.125, abs=0.01)


def test_function_learner_and_loss_receive_tensors():
    X, y = map(torch.tensor, make_regression_data())

    def fit_least_squares(columns, X, y):
        weights = torch.linalg.lstsq(X[:, columns], y[:, None]).solution
        return lambda X: X[:, columns] @ weights

    space = Subsets(4, always=[0])
    result = select_model(
        space, fit_least_squares, X, y, loss=lambda preds, target: (preds - target).square()
    )
    expected = select_model(space, LeastSquares(fit_intercept=False), X, y)
    np.testing.assert_allclose(result.fold_risks, expected.fold_risks)


def test_failed_fit_warns_and_is_not_selected():
    with pytest.warns(UserWarning, match="5 fits failed"):
        result = select_model(Grid(n_neighbors=[500, 5]), KNeighborsClassifier(), IRIS_INPUTS, IRIS_LABELS)
    assert (result.best, result.exact) == ({"n_neighbors": 5}, False)
    assert "n_neighbors" in result.errors[0].message
    with pytest.raises(RuntimeError, match="Every node with a variable failed"):
        select_model(Subsets(2), KNeighborsClassifier(500), IRIS_INPUTS[:, :2], IRIS_LABELS)


def test_nan_inputs_raise_unless_estimator_supports_them():
    X, y = make_regression_data(width=3)
    X[4, 1] = np.nan
    assert select_model(Subsets(3), make_pipeline(SimpleImputer(), Ridge()), X, y, cv=2).exact
    with pytest.raises(ValueError, match="row 4, column 1"):
        select_model(Subsets(3), Ridge(), X, y)
    with pytest.raises(ValueError, match="row 4"):
        select_model(Subsets(3), Ridge(), scipy.sparse.csc_matrix(X), y)
    with pytest.warns(UserWarning, match="alpha"):
        select_model(Grid(ridge__alpha=[1, -1]), make_pipeline(SimpleImputer(), Ridge()), X, y, cv=2)


def test_long_search_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr("lightning_bounds.selection._select_model._PROGRESS_DELAY_SECONDS", 0)
    for progress in (True, False):
        select_model(Subsets(4), LeastSquares(), *make_regression_data(), progress=progress)
        assert ("/16" in capsys.readouterr().err) == progress


@pytest.mark.parametrize(
    ("space", "learner", "options", "message"),
    [
        (Grid(alpah=[1]), Ridge(), {}, "Invalid parameter 'alpah'"),
        (Candidates([1, 2]), Ridge(), {}, "dicts of its parameters"),
        (Candidates([1, 2]), None, {}, "nodes are estimators"),
        (Candidates([1, 2]), lambda candidate, X, y: None, {}, "Name the loss"),
        (
            Candidates([1, 2]),
            lambda candidate, X, y: None,
            {"loss": "squared_error"},
            "must return a function",
        ),
        (Subsets(4), "ridge", {}, "`learner` must be"),
        (Subsets(4), Ridge(), {"loss": "brier"}, "needs a classifier"),
        (Subsets(4), Ridge(), {"loss": "zero_one"}, "needs a classifier"),
        (Subsets(4), Ridge(), {"loss": lambda p, t: np.mean(p - t)}, "one loss per sample"),
    ],
)
def test_invalid_learners_are_rejected(space, learner, options, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        select_model(space, learner, *make_regression_data(), **options)


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize("learner", [LeastSquares(), LinearRegression()])
def test_predict_accepts_frame_or_array(learner):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=["a", "b", "c"])
    y = frame["a"] + 3 * frame["c"]
    frame_result = select_model(Subsets(["c", "b", "a"]), learner, frame, y)
    np.testing.assert_allclose(frame_result.predict(frame.to_numpy()), y)
    array_result = select_model(Subsets(["a", "b", "c"]), learner, frame.to_numpy(), y)
    np.testing.assert_allclose(array_result.predict(frame[["c", "b", "a"]]), y)


def test_function_learner_may_predict_float_classes():
    X, y = load_iris(return_X_y=True)
    cv = KFold(3, shuffle=True, random_state=0)

    def fit_neighbours(k, X, y):
        return KNeighborsClassifier(k).fit(X, y).predict

    result = select_model(Candidates([5]), fit_neighbours, X, y - 1.0, cv=cv, loss="zero_one")
    assert result.risk == pytest.approx(1 - cross_val_score(KNeighborsClassifier(5), X, y, cv=cv).mean())


def test_rows_may_have_different_lengths():
    rows = [[0] * (1 + row % 4) for row in range(20)]

    def fit_scaled_length(factor, X, y):
        return lambda X: [factor * len(row) for row in X]

    y = [2 * len(row) for row in rows]
    result = select_model(
        Candidates([1, 2, 3]), fit_scaled_length, rows, y, loss="squared_error", natural_repeats=True
    )
    assert (result.best, result.risk) == (2, 0)


@pytest.mark.parametrize("space", [Subsets(4), Grid(alpha=[1, 2])], ids=repr)
def test_bfloat16_tensors_with_grad_are_converted(space):
    X, y = (np.round(5 * values) for values in make_regression_data())
    tensors = (torch.tensor(values, dtype=torch.bfloat16, requires_grad=True) for values in (X, y))
    expected = select_model(space, Ridge(), X, y).fold_risks
    np.testing.assert_allclose(select_model(space, Ridge(), *tensors).fold_risks, expected, rtol=1e-4)


def test_object_dtype_labels_are_treated_as_numbers():
    results = [
        select_model(Subsets(4), GaussianNB(), IRIS_INPUTS, y)
        for y in (IRIS_LABELS, IRIS_LABELS.astype(object))
    ]
    np.testing.assert_array_equal(*(result.fold_risks for result in results))
