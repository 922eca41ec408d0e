"""`select_model` compared with mlxtend and scikit-learn, and its scaling with rows and candidates."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from mlxtend.feature_selection import ExhaustiveFeatureSelector
from sklearn.datasets import load_diabetes
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, LeaveOneOut, cross_val_score

import lightning_bounds as lb
from benchmarks.harness import BenchmarkRow, measure_interleaved, measure_peak_megabytes, measure_seconds

PEER_OPTIONS = {"cv": KFold(5), "scoring": "neg_mean_squared_error"}
run_select_model = partial(lb.select_model, cv=KFold(5), progress=False)


def make_regression(num_rows, width):
    """Return a regression problem `(X, y)` with correlated inputs, about a third of which are informative."""
    rng = np.random.default_rng(0)
    correlation = 0.7 ** np.abs(np.subtract.outer(range(width), range(width)))
    X = rng.normal(size=(num_rows, width)) @ np.linalg.cholesky(correlation).T
    return X, X @ (rng.normal(size=width) * (rng.random(width) < 0.35)) + 2 * rng.normal(size=num_rows)


def benchmark_once(name, function):
    """Return a row with the time and memory of a single call, for a `function` that is too slow to repeat."""
    times = []
    megabytes = measure_peak_megabytes(lambda: times.append(measure_seconds(function)))
    return BenchmarkRow(name, times[0], megabytes)


def benchmark_diabetes_subsets(learner):
    X, y = load_diabetes(return_X_y=True)
    run_search = partial(run_select_model, lb.Subsets(10), learner, X, y)
    peer = ExhaustiveFeatureSelector(LinearRegression(), 1, 10, print_progress=False, **PEER_OPTIONS)
    [our_time], peer_time = (
        measure_interleaved(run_search, repeats=21),
        measure_seconds(partial(peer.fit, X, y)),
    )
    note = "same subset" if run_search().best == peer.best_idx_ else "DIFFERENT subsets"
    name = "LeastSquares: all 1,024 subsets of the diabetes data, 5 folds"
    return BenchmarkRow(
        name,
        our_time,
        measure_peak_megabytes(run_search),
        "mlxtend ExhaustiveFeatureSelector",
        peer_time,
        note,
    )


def benchmark_descent(learner):
    X, y = make_regression(500, 40)
    run_search = partial(run_select_model, lb.Subsets(40), learner, X, y)
    peer = SequentialFeatureSelector(LinearRegression(), tol=1e-9, **PEER_OPTIONS)
    [our_time], peer_time = measure_interleaved(run_search), measure_seconds(partial(peer.fit, X, y))
    peer_risk = -cross_val_score(LinearRegression(), peer.transform(X), y, **PEER_OPTIONS).mean()
    note = f"risk {run_search().risk:.4f}, beside {peer_risk:.4f}"
    name = "LeastSquares: descent on 40 variables, 500 rows"
    return BenchmarkRow(
        name,
        our_time,
        measure_peak_megabytes(run_search),
        "scikit-learn SequentialFeatureSelector",
        peer_time,
        note,
    )


def benchmark_ridge_grid():
    X, y = load_diabetes(return_X_y=True)
    axes = {"alpha": np.geomspace(10, 1e-3, 30)}
    run_search = partial(run_select_model, lb.Grid(axes), Ridge(), X, y)
    our_time, peer_time = measure_interleaved(
        run_search, partial(GridSearchCV(Ridge(), axes, **PEER_OPTIONS).fit, X, y), repeats=3
    )
    return BenchmarkRow(
        "Ridge: a grid of 30, 5 folds",
        our_time,
        measure_peak_megabytes(run_search),
        "GridSearchCV",
        peer_time,
    )


def benchmark_classifier_grid():
    X, y = make_regression(50_000, 20)
    X, y = pd.DataFrame(X), pd.Series(np.where(y > 0, "high", "low"))
    axes = {"C": [1e-4, 1e-2, 1]}
    run_search = partial(run_select_model, lb.Grid(axes), LogisticRegression(), X, y, score="roc_auc")
    peer = GridSearchCV(LogisticRegression(), axes, cv=KFold(5), scoring="roc_auc")
    our_time, peer_time = measure_interleaved(run_search, partial(peer.fit, X, y), repeats=3)
    name = "LogisticRegression: a grid of 3 by roc_auc, a frame of 50,000 rows"
    return BenchmarkRow(name, our_time, measure_peak_megabytes(run_search), "GridSearchCV", peer_time)


def benchmark_majority_vote(point_count):
    rng = np.random.default_rng(0)
    x = rng.integers(point_count, size=2000)
    space, y = lb.Partitions(point_count), (x % 2) ^ (rng.random(2000) < 0.3)
    name = f"MajorityVote: the best of all {space.size:,} partitions of {point_count} points"
    return benchmark_once(name, partial(run_select_model, space, lb.MajorityVote(), x, y))


def generate_rows(device: torch.device) -> Iterator[BenchmarkRow]:
    learner = lb.LeastSquares(device=device)
    yield benchmark_diabetes_subsets(learner)
    yield benchmark_descent(learner)
    yield benchmark_ridge_grid()
    yield benchmark_classifier_grid()
    function = partial(
        run_select_model, lb.Subsets(5), learner, *make_regression(30_000, 5), cv=LeaveOneOut()
    )
    yield benchmark_once("LeastSquares: 32 subsets, leave-one-out on 30,000 rows", function)
    for num_rows in (1_000, 100_000, 1_000_000):
        function = partial(run_select_model, lb.Subsets(10), learner, *make_regression(num_rows, 10))
        yield benchmark_once(f"LeastSquares: 1,024 subsets, {num_rows:,} rows", function)
    for space in (lb.Partitions(10), lb.Subsets(17), lb.Subsets(20)):
        function = partial(run_select_model, space, learner, *make_regression(1000, len(space.variables)))
        yield benchmark_once(f"LeastSquares: all {space.size:,} nodes of {space}, 5 folds", function)
    for point_count in (8, 14, 16):
        yield benchmark_majority_vote(point_count)
