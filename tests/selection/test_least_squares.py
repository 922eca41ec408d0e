import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn import model_selection as ms
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression

from lightning_bounds.selection import Grid, LeastSquares, Partitions, Subsets, make_folds, select_model
from tests.selection.brute_force import build_design_matrix, compute_regression_risks

SPACES = [Subsets(4), Partitions(4)]


def make_regression_data(rows=60, width=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, width))
    return X, 3 + X[:, 0] - 2 * X[:, 2] + rng.normal(size=rows)


def assert_equals_scikit_learn(space, X, y, cv=3, reference_inputs=None, fit_intercept=True, tol=1e-10):
    result = select_model(space, LeastSquares(fit_intercept), X, y, cv=cv)
    pairs, inputs = make_folds(len(y), cv).pairs, X if reference_inputs is None else reference_inputs
    options = {"fit_intercept": fit_intercept, "tol": tol}
    expected = [
        compute_regression_risks(candidate, inputs, y, pairs, **options) for candidate in result.nodes
    ]
    np.testing.assert_allclose(result.fold_risks, expected, rtol=1e-8)
    best_design = build_design_matrix(result.best, inputs)
    np.testing.assert_allclose(
        result.predict(X), LinearRegression(**options).fit(best_design, y).predict(best_design), atol=1e-6
    )


def test_diabetes():
    X, y = load_diabetes(return_X_y=True)
    result = select_model(Subsets(10), LeastSquares(), X, y, cv=ms.KFold(5))
    assert (result.best, result.exact, len(result.nodes)) == ((1, 2, 3, 4, 5, 7, 8), True, 1024)
    assert result.risk == pytest.approx(2944.8991090861, rel=1e-12)


@pytest.mark.parametrize("space", SPACES, ids=repr)
@pytest.mark.parametrize(
    "cv",
    [
        3,
        0.3,
        ms.TimeSeriesSplit(2),
        ms.ShuffleSplit(2, train_size=20, random_state=0),
        [([0, 1, 1, 2, 3, 5, 8, 9], [4, 4, 7])],
    ],
)
def test_fold_types(space, cv):
    assert_equals_scikit_learn(space, *make_regression_data(), cv=cv)


def test_leave_one_out():
    assert_equals_scikit_learn(Subsets(3), *make_regression_data(rows=12, width=3), cv=ms.LeaveOneOut())


@pytest.mark.parametrize("space", SPACES, ids=repr)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_multiple_targets_with_and_without_intercept(space, fit_intercept):
    X, y = make_regression_data()
    X[:, 3] = 2.0
    assert_equals_scikit_learn(space, X, np.column_stack([y, y**2]), fit_intercept=fit_intercept)


def test_risks_are_invariant_to_column_scale_and_offset():
    X, y = make_regression_data()
    offsets, scales = np.array([0, 1e9, 0, 1e4]), np.array([1e-12, 1, 1e12, 1e-3])
    scaled = (X + offsets) * scales
    result = select_model(Subsets(4), LeastSquares(), scaled, y)
    reference_inputs = (scaled - scaled[0]) / scales
    pairs = make_folds(60).pairs
    np.testing.assert_allclose(
        result.fold_risks,
        [compute_regression_risks(n, reference_inputs, y, pairs) for n in result.nodes],
        rtol=1e-8,
    )


def make_ill_conditioned(defect, X):
    """Return a copy of `X` with the named numerical `defect`."""
    X = X.copy()
    if defect == "copy":
        X[:, 1] = X[:, 0]
    elif defect == "sum":
        X[:, 3] = X[:, 0] + 1e3 * X[:, 1]
    elif defect == "constants":
        X[:, 1], X[:, 3] = 0.1, 0
    elif defect == "one_hot":
        X[:, 1:] = np.eye(3)[np.arange(len(X)) % 3]
    elif defect == "cancelling":
        X[:, 1] = -X[:, 0]
    elif defect == "rare_category":
        X[:, 1], X[:, 3] = np.arange(len(X)) == 7, np.arange(len(X)) != 7
    elif defect == "collinear_but_for_one_row":
        X[:, 1] = 30 * X[:, 0]
        X[5, 1] += 1
    elif defect == "nearly_collinear":
        X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
    elif defect == "outlier":
        X[9, 0] = 1e6
    return X


@pytest.mark.parametrize("space", SPACES, ids=repr)
@pytest.mark.parametrize(
    "defect",
    [
        "copy",
        "sum",
        "constants",
        "one_hot",
        "cancelling",
        "rare_category",
        "collinear_but_for_one_row",
        "nearly_collinear",
        "outlier",
    ],
)
def test_ill_conditioned_columns(space, defect):
    X, y = make_regression_data()
    X = make_ill_conditioned(defect, X)
    # Centring a constant 0.1 leaves rounding errors, which scikit-learn would fit.
    reference_inputs = np.where(np.ptp(X, axis=0) == 0, 0, X)
    assert_equals_scikit_learn(space, X, y, reference_inputs=reference_inputs)


def test_collinear_columns_of_very_different_scales():
    X, y = make_regression_data()
    X = make_ill_conditioned("copy", X)
    assert_equals_scikit_learn(Subsets(4), X * [1e9, 1e-9, 1e-7, 1], y, reference_inputs=X)


def test_more_variables_than_rows():
    X, y = make_regression_data(rows=6, width=6)
    assert_equals_scikit_learn(Subsets(6), X * [1, 10, 100, 1, 0.1, 1], y, cv=2)


def test_rows_are_streamed_in_chunks(tmp_path):
    X, y = make_regression_data(rows=150_000, width=3)
    np.save(tmp_path / "X.npy", X)
    on_disk = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_equals_scikit_learn(Subsets(3, always=[0, 2]), on_disk, y, cv=2)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("offset", [0, 1e6])
def test_noise_free_target_selects_smallest_exact_model(seed, offset):
    X, _ = make_regression_data(width=6, seed=seed)
    y = offset + X[:, 1] + X[:, 4]
    assert select_model(Subsets(6), LeastSquares(), X, y).ties == [(1, 4)]
    assert select_model(Partitions(6), LeastSquares(), X, y).ties == [((0, 2, 3, 5), (1, 4))]
    assert select_model(Subsets(6), LeastSquares(), X, np.full(60, offset + 0.1)).best == ()


@pytest.mark.slow
def test_one_se_rule_rarely_selects_irrelevant_variable():
    samples = np.random.default_rng(0).normal(size=(200, 2, 200))
    selection_rates = {
        rule: np.mean(
            [len(select_model(Subsets(1), LeastSquares(), x, y, rule=rule).best) for x, y in samples]
        )
        for rule in ("min", "one_se")
    }
    assert 0.12 < selection_rates["min"] < 0.28
    assert selection_rates["one_se"] < 0.03


def test_duplicate_columns_tie():
    X, y = make_regression_data(rows=300)
    result = select_model(Subsets(4), LeastSquares(), make_ill_conditioned("copy", X), y, rule="one_se")
    assert result.ties == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"loss": "absolute_error"}, np.abs),
        ({"loss_range": (0, 2), "clip": True}, lambda e: np.minimum(e**2, 2)),
        ({"loss": lambda preds, target: np.log1p(np.abs(preds - target))}, lambda e: np.log1p(np.abs(e))),
    ],
)
def test_other_losses(options, loss):
    X, y = make_regression_data()
    result = select_model(Subsets(4), LeastSquares(), X, y, cv=2, **options)
    pairs = make_folds(60, 2).pairs
    np.testing.assert_allclose(
        result.fold_risks, [compute_regression_risks(n, X, y, pairs, loss) for n in result.nodes]
    )
    assert (result.interval is not None) == ("clip" in options)


def test_final_fit_uses_only_independent_sample():
    X, y = make_regression_data()
    rows = make_folds(60, independent=0.4).final_rows
    result = select_model(Subsets(4), LeastSquares(), X, y, independent=0.4)
    expected = LinearRegression().fit(X[rows][:, result.best], y[rows])
    np.testing.assert_allclose(result.model.coef_[list(result.best)], expected.coef_)
    y[rows] += 100 * X[rows, 3]
    changed = select_model(Subsets(4), LeastSquares(), X, y, independent=0.4)
    np.testing.assert_array_equal(changed.fold_risks, result.fold_risks)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda a: a.astype(np.int8),
        lambda a: a.astype(object),
        lambda a: a[::-1].copy()[::-1],
        lambda a: torch.tensor(a, dtype=torch.bfloat16, requires_grad=True),
        lambda a: pd.DataFrame(a, index=range(len(a), 0, -1)).astype("Int64"),
        lambda a: a if a.ndim == 1 else scipy.sparse.coo_matrix(a),
    ],
)
def test_container_types_give_equal_results(convert):
    X, y = (np.round(5 * values) for values in make_regression_data())
    expected = select_model(Subsets(4), LeastSquares(), X, y)
    result = select_model(Subsets(4), LeastSquares(), convert(X), convert(y))
    np.testing.assert_allclose(result.fold_risks, expected.fold_risks, rtol=1e-12)
    np.testing.assert_allclose(np.ravel(result.predict(X)), expected.predict(X), rtol=1e-12)


def test_column_names_are_preserved():
    X, y = make_regression_data(rows=300)
    frame = pd.DataFrame(X, columns=["age", "bmi", "dose", "noise"])
    by_position = select_model(Subsets(4), LeastSquares(), frame, y, rule="one_se")
    assert (by_position.best, by_position.best_names) == ((0, 2), ("age", "dose"))
    assert by_position.table["names"][0] == ("age", "dose")
    assert "{age, dose}" in str(by_position)
    by_name = select_model(
        Subsets(["dose", "noise", "age"]), LeastSquares(), frame.assign(id="x"), y, rule="one_se"
    )
    assert by_name.best == by_name.best_names == ("dose", "age")
    for result in (by_position, by_name):
        np.testing.assert_allclose(result.predict(frame.iloc[:, ::-1]), by_position.predict(X))
    with pytest.raises(ValueError, match=r"lacks the columns \['age'\]"):
        by_name.predict(frame.drop(columns="age"))


def test_descent_is_no_worse_than_greedy_search_on_forty_variables():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 40)) + rng.normal(size=(300, 1))
    y = X[:, ::4] @ rng.normal(size=10) + rng.normal(size=300)
    descent, *greedy = (
        select_model(Subsets(40), LeastSquares(), X, y, search=s) for s in ("auto", "forward", "backward")
    )
    assert (descent.search, descent.exact) == ("Descent", False)
    assert descent.risk <= min(result.risk for result in greedy) + 1e-12


def replace_value(values, index, value):
    values = values.copy()
    values[index] = value
    return values


X, Y = make_regression_data()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": replace_value(X, (41, 2), np.nan)}, "`X` has a NaN.*row 41, column 2"),
        ({"X": pd.DataFrame(replace_value(X, (3, 0), np.nan)).astype("Float64")}, "row 3, column 0"),
        ({"y": replace_value(Y, 5, np.inf)}, "`y` has a NaN.*row 5"),
        ({"X": X * [1e170, 1, 1, 1]}, "Rescale"),
        ({"X": X * [1e-170, 1, 1, 1]}, "Rescale"),
        ({"seed": None}, "seed must"),
        ({"y": Y[1:]}, "one row for each sample"),
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
        ({"X": X[:, :3]}, r"4 variables.*\(60, 3\)"),
        ({"X": pd.DataFrame(X).assign(city="Oslo").iloc[:, 1:]}, "real numbers"),
        ({"y": ["a"] * 60}, "real numbers"),
        ({"loss": "zero_one"}, "regressor"),
        ({"loss_range": (0, 1)}, "outside loss_range.*clip=True"),
        ({"space": Grid(a=[1])}, "needs Subsets or Partitions"),
        ({"space": 4}, "must be a Space"),
        ({"rule": "best"}, "rule must be"),
        ({"delta": 5}, "delta must"),
        ({"max_nodes": 0}, "max_nodes must"),
        ({"learner": LeastSquares}, r"LeastSquares\(\)"),
    ],
)
def test_invalid_input_is_rejected(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        select_model(**{"space": Subsets(4), "learner": LeastSquares(), "X": X, "y": Y, **changes})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("space", SPACES, ids=repr)
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_gpu_matches_cpu(space, loss):
    inputs = make_ill_conditioned("copy", X)
    expected = select_model(space, LeastSquares(), inputs, Y, loss=loss)
    on_gpu = torch.tensor(inputs, device="cuda")
    for learner, learner_inputs in [(LeastSquares(), on_gpu), (LeastSquares(device="cuda"), inputs)]:
        result = select_model(space, learner, learner_inputs, Y, loss=loss)
        np.testing.assert_allclose(result.fold_risks, expected.fold_risks, rtol=1e-8)
        assert result.predict(on_gpu).is_cuda
