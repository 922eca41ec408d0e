"""Tests of the fold models, out-of-fold predictions and ensembles of `select_model`."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import RepeatedKFold, cross_val_predict, cross_validate
from sklearn.svm import SVC

import lightning_bounds as lb

X, Y = load_diabetes(return_X_y=True)


@pytest.mark.parametrize(
    "learner", [lb.LeastSquares(), LinearRegression()], ids=["least squares", "estimator"]
)
def test_regression_matches_scikit_learn(learner):
    result = lb.select_model(lb.Subsets(4), learner, X[:400, :4], Y[:400], cv=3)
    inputs, cv = X[:, list(result.best)], result.fold_indices
    assert result.oof_predictions == pytest.approx(
        cross_val_predict(LinearRegression(), inputs[:400], Y[:400], cv=cv)
    )
    models = cross_validate(LinearRegression(), inputs[:400], Y[:400], cv=cv, return_estimator=True)[
        "estimator"
    ]
    expected = np.mean([model.predict(inputs[400:]) for model in models], 0)
    report = lb.evaluate(result.build_ensemble(), None, (X[400:, :4], Y[400:]), progress=False)
    assert report["estimate/val_loss"] == pytest.approx(np.mean((expected - Y[400:]) ** 2))


@pytest.mark.parametrize(
    "estimator", [LogisticRegression(max_iter=500), SVC()], ids=["probabilities", "votes"]
)
def test_classification_matches_scikit_learn(estimator):
    inputs, labels = load_iris(return_X_y=True)
    labels = np.array(["a", "b", "c"])[labels]
    result = lb.select_model(lb.Grid(C=[0.01, 1]), estimator, inputs, labels, cv=3, natural_repeats=True)
    estimator, cv = estimator.set_params(**result.best), result.fold_indices
    assert result.oof_predictions.tolist() == cross_val_predict(estimator, inputs, labels, cv=cv).tolist()
    models = cross_validate(estimator, inputs, labels, cv=cv, return_estimator=True)["estimator"]
    votes = [
        model.predict_proba(inputs)
        if hasattr(model, "predict_proba")
        else model.predict(inputs)[:, None] == model.classes_
        for model in models
    ]
    ensemble = pickle.loads(pickle.dumps(result.build_ensemble()))
    assert ensemble.predict_proba(inputs) == pytest.approx(np.mean(votes, 0))
    assert ensemble.score(inputs, labels) > 0.9


def test_majority_vote_ensemble_predicts_labels():
    points = np.arange(60) % 3
    result = lb.select_model(lb.Partitions([0, 1, 2]), lb.MajorityVote(), points, (points > 0) * 1.0, cv=3)
    assert result.build_ensemble().predict([0, 1, 2]).tolist() == [0, 1, 1]
    assert result.oof_predictions.tolist() == (points > 0).tolist()


def test_later_changes_do_not_reach_fold_models():
    frame, estimator = pd.DataFrame(X, columns=list("abcdefghij")), Ridge()
    result = lb.select_model(lb.Grid(alpha=[1]), estimator, frame, Y)
    frame["target"], estimator.fit_intercept = Y, False
    assert result.oof_predictions == pytest.approx(cross_val_predict(Ridge(), X, Y, cv=result.fold_indices))
    result = lb.select_model(lb.Grid(alpha=[1]), Ridge(), inputs := X.copy(), Y)
    inputs[:, 0] = Y
    with pytest.raises(ValueError, match="changed in place"):
        result.build_ensemble()


def test_rows_without_one_prediction():
    result = lb.select_model(lb.Grid(alpha=[1]), Ridge(), X, Y, cv=0.25)
    assert np.flatnonzero(np.isnan(result.oof_predictions)).tolist() == sorted(result.fold_indices[0][0])
    assert len(pickle.dumps(result)) < X.nbytes
    select = partial(lb.select_model, lb.Grid(C=[1]), LogisticRegression(), X)
    assert set(select(np.where(Y > 140, "a", "b"), cv=0.25).oof_predictions) == {"a", "b", None}
    with pytest.raises(ValueError, match="cannot be averaged"):
        _ = select((Y > 140) * 1.0, cv=RepeatedKFold(n_repeats=2)).oof_predictions
