"""`select_model` matches the scores, best parameters and predictions of `GridSearchCV`."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch
from sklearn import config_context
from sklearn import model_selection as ms
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, SGDRegressor
from sklearn.metrics import f1_score, make_scorer
from sklearn.mixture import GaussianMixture
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KernelDensity, KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import all_estimators, get_tags

from lightning_bounds.selection import (
    Candidates,
    Grid,
    LeastSquares,
    MajorityVote,
    Partitions,
    Subsets,
    make_folds,
    select_model,
)

RNG = np.random.default_rng(0)
X = RNG.random((60, 3))
Y = 1 + X @ [3, 1, 0] + 0.3 * RNG.random(60)
LABELS = (X[:, 0] + 0.5 * RNG.random(60) > 0.75).astype(int)
MULTILABEL_TARGETS = np.c_[LABELS, X[:, 1] > 0.5, X[:, 2] > 0.5]
WEIGHTS = RNG.random(60) * 3
COLOURS = np.array(["red", "green", "blue"])[(3 * X[:, 0]).astype(int)]
TEXTS = [
    f"{colour} {'good' if value > 0.5 else 'bad'}" for colour, value in zip(COLOURS, X[:, 1], strict=True)
]
X_WITH_NANS = np.where(RNG.random(X.shape) < 0.1, np.nan, X)
DISTANCES = np.linalg.norm(X[:, None] - X, axis=2)
CV = ms.KFold(3, shuffle=True, random_state=0)
MSE = "neg_mean_squared_error"


def assert_equals_grid_search(
    estimator, axes, X, y, scoring=None, cv=CV, weight_parameter="sample_weight", **options
):
    weights = {weight_parameter: options["sample_weight"]} if "sample_weight" in options else {}
    grid_search = ms.GridSearchCV(
        estimator, axes, scoring=scoring or options.get("score"), cv=cv, error_score="raise"
    )
    grid_search.fit(X, y, **weights)
    result = select_model(Candidates(grid_search.cv_results_["params"]), estimator, X, y, cv=cv, **options)
    scores = np.column_stack(
        [grid_search.cv_results_[f"split{fold}_test_score"] for fold in range(grid_search.n_splits_)]
    )
    expected = 1 - scores if result.loss == "zero_one" else -scores
    np.testing.assert_allclose(result.fold_risks, expected, rtol=1e-6, atol=1e-12)
    assert result.best == grid_search.best_params_
    if hasattr(grid_search, "predict"):
        actual_predictions, expected_predictions = (
            p.toarray() if scipy.sparse.issparse(p) else np.asarray(p)
            for p in (result.predict(X), grid_search.predict(X))
        )
        (
            np.testing.assert_allclose
            if expected_predictions.dtype.kind == "f"
            else np.testing.assert_array_equal
        )(actual_predictions, expected_predictions)
        assert actual_predictions.shape == expected_predictions.shape
    return result


def iter_sklearn_estimators():
    """Yield each scikit-learn classifier and regressor that can be constructed without arguments."""
    for name, estimator_class in all_estimators(["classifier", "regressor"]):
        try:
            estimator = estimator_class()
            get_tags(estimator)
        except (TypeError, AttributeError):
            continue
        # IsotonicRegression accepts only one column, and the *CV estimators run their own search.
        if name != "IsotonicRegression" and not name.endswith("CV"):
            fast_params = {"random_state": 0, "n_estimators": 3, "n_components": 1, "max_subpopulation": 50}
            fast_params |= {"max_iter": 5} if name.startswith(("MLP", "Hist")) else {}
            yield pytest.param(
                estimator.set_params(
                    **{k: fast_params[k] for k in fast_params.keys() & estimator.get_params()}
                ),
                id=name,
            )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", list(iter_sklearn_estimators()))
def test_every_estimator_on_supported_data(estimator):
    tags = get_tags(estimator)
    is_classifier = tags.estimator_type == "classifier"
    y, multi_output_targets = (LABELS, MULTILABEL_TARGETS) if is_classifier else (Y, np.c_[Y, X[:, 1]])
    default_targets = y if tags.target_tags.single_output else multi_output_targets
    cases = [
        (X, default_targets),
        (
            pl.DataFrame(X),
            pd.DataFrame(default_targets) if default_targets.ndim > 1 else pl.Series(default_targets),
        ),
    ]
    cases += [(X, y[:, None])]
    cases += [(scipy.sparse.coo_array(X), default_targets)] * tags.input_tags.sparse
    cases += [(X_WITH_NANS, default_targets)] * tags.input_tags.allow_nan
    cases += [(X, multi_output_targets)] * tags.target_tags.multi_output
    for inputs, targets in cases:
        assert_equals_grid_search(estimator, {}, inputs, targets, "accuracy" if is_classifier else MSE)


class ColumnTargetRegressor(RegressorMixin, BaseEstimator):
    """A gradient-descent regressor that needs targets of shape (n, 1). Flat targets broadcast to a wrong result."""

    def __init__(self, rate=0.1):
        self.rate = rate

    def fit(self, X, y):
        self.weight_ = X[:1].T * 0
        for _ in range(30):
            self.weight_ = self.weight_ - self.rate * (X.T @ (X @ self.weight_ - y)).mean(1)[:, None] / len(X)
        return self

    def predict(self, X):
        return X @ self.weight_


class TensorOnlyRegressor(ColumnTargetRegressor):
    def fit(self, X, y):
        return super().fit(X.double(), y.double())


class FirstColumnSplitter:
    def split(self, X, y=None, groups=None):
        order = np.argsort(X[:, 0])
        yield order[:40], order[40:]

    def get_n_splits(self, X=None, y=None, groups=None):
        return 1


C_GRID, ALPHA_GRID, DEPTH_GRID, NEIGHBOURS_GRID = (
    {"C": [0.01, 10]},
    {"alpha": [10, 0.01]},
    {"max_depth": [1, 4]},
    {"n_neighbors": [9, 3]},
)
TREE = DecisionTreeClassifier(random_state=0)
LOGISTIC_GRID = {"logisticregression__C": [0.01, 10]}
MIXED_TRANSFORMER = make_column_transformer((OneHotEncoder(), [0]), (StandardScaler(), [1]))
MIXED_ROWS = [[str(colour), float(value)] for colour, value in zip(COLOURS, X[:, 1], strict=True)]
CASES = {
    "a column of targets": (ColumnTargetRegressor(), {"rate": [0.001, 0.5]}, X, Y[:, None], MSE),
    "tensors": (
        TensorOnlyRegressor(),
        {"rate": [0.001, 0.5]},
        torch.tensor(X),
        torch.tensor(Y[:, None]),
        MSE,
    ),
    "a kernel": (SVC(kernel="precomputed"), C_GRID, X @ X.T, LABELS),
    "a kernel in some nodes": (KernelRidge(), {"kernel": ["rbf", "precomputed"]}, X @ X.T, Y, MSE),
    "sparse distances": (
        KNeighborsClassifier(metric="precomputed"),
        NEIGHBOURS_GRID,
        scipy.sparse.csr_array(DISTANCES + 1),
        LABELS,
    ),
    "a kernel in a pipeline": (
        make_pipeline(SVC(kernel="precomputed")),
        {"svc__C": [0.01, 10]},
        X @ X.T,
        LABELS,
    ),
    "texts": (make_pipeline(TfidfVectorizer(), LogisticRegression()), LOGISTIC_GRID, TEXTS, LABELS.tolist()),
    "a series of texts": (
        make_pipeline(TfidfVectorizer(), LogisticRegression()),
        LOGISTIC_GRID,
        pl.Series(TEXTS),
        LABELS,
    ),
    "dicts": (
        make_pipeline(DictVectorizer(), LogisticRegression()),
        LOGISTIC_GRID,
        [dict(zip("ab", row, strict=True)) for row in MIXED_ROWS],
        LABELS,
    ),
    "lists of text and numbers": (
        make_pipeline(MIXED_TRANSFORMER, LogisticRegression()),
        LOGISTIC_GRID,
        MIXED_ROWS,
        LABELS,
    ),
    "images": (
        make_pipeline(FunctionTransformer(lambda X: X[:, 0]), LogisticRegression()),
        LOGISTIC_GRID,
        X[:, None],
        LABELS,
    ),
    "text labels": (TREE, DEPTH_GRID, X, COLOURS.tolist()),
    "categories": (TREE, DEPTH_GRID, X, pd.Series(COLOURS, dtype="category", index=range(60, 0, -1))),
    "polars labels": (TREE, DEPTH_GRID, pl.DataFrame(X), pl.Series(COLOURS, dtype=pl.Categorical)),
    "truth values": (TREE, DEPTH_GRID, X, LABELS > 0),
    "a frame of labels": (TREE, DEPTH_GRID, pd.DataFrame(X), pd.DataFrame({"colour": COLOURS})),
    "several labels": (TREE, DEPTH_GRID, X, MULTILABEL_TARGETS.astype(float)),
    "sparse labels": (
        OneVsRestClassifier(LogisticRegression()),
        {"estimator__C": [0.01, 10]},
        X,
        scipy.sparse.csr_matrix(MULTILABEL_TARGETS),
    ),
    "several classifications": (
        MultiOutputClassifier(TREE),
        {"estimator__max_depth": [1, 4]},
        X,
        np.c_[COLOURS, LABELS.astype(str)],
    ),
    "estimators as values": (
        Pipeline([("last", "passthrough")]),
        {"last": [GaussianNB(), TREE]},
        X,
        LABELS,
        "accuracy",
    ),
    "clusters": (KMeans(n_init=1, random_state=0), {"n_clusters": [1, 3]}, X, None),
    "a mixture, given targets": (GaussianMixture(random_state=0), {"n_components": [4, 1]}, X, LABELS),
    "a density": (KernelDensity(), {"bandwidth": [3, 0.2]}, X, None),
    "a search in a search": (ms.GridSearchCV(TREE, DEPTH_GRID), {"cv": [2, 3]}, X, LABELS),
}


@pytest.mark.filterwarnings("ignore:Precomputed sparse input")
@pytest.mark.parametrize("case", CASES)
def test_estimator_input_and_target_types(case):
    assert_equals_grid_search(*CASES[case])


@pytest.mark.parametrize(
    "cv",
    [ms.ShuffleSplit(2, random_state=0), ms.StratifiedKFold(3), ms.TimeSeriesSplit(2), FirstColumnSplitter()],
)
def test_splitter_receives_data_and_sets_row_order(cv):
    assert_equals_grid_search(SGDRegressor(random_state=0), ALPHA_GRID, X, LABELS, MSE, cv)


@pytest.mark.parametrize("weights", [{}, {"sample_weight": WEIGHTS}], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    "score", ["roc_auc", "average_precision", "neg_log_loss", make_scorer(f1_score, pos_label=0)], ids=str
)
def test_scorers(score, weights):
    result = assert_equals_grid_search(LogisticRegression(), C_GRID, X, LABELS, score=score, **weights)
    assert result.interval is None
    assert result.table["score"][0] == result.score == -result.risk


def test_scorer_gives_chance_level_for_empty_subset():
    result = select_model(Subsets(3), SVC(), X, LABELS, cv=CV, score="roc_auc")
    best_score = ms.cross_val_score(SVC(), X[:, result.best], LABELS, cv=CV, scoring="roc_auc").mean()
    assert (result.score, -result.fold_risks[0].mean()) == pytest.approx((best_score, 0.5))
    expected = SVC().fit(X[:, result.best], LABELS).decision_function(X[:, result.best])
    np.testing.assert_allclose(result.model.decision_function(X), expected)


def test_zero_probability_loss_matches_scikit_learn_unless_clipped():
    options = {"loss": "cross_entropy"}
    assert_equals_grid_search(
        KNeighborsClassifier(), {"n_neighbors": [1, 3]}, X, LABELS, "neg_log_loss", **options
    )
    clipped = select_model(
        Grid(n_neighbors=[1]),
        KNeighborsClassifier(),
        X,
        LABELS,
        cv=CV,
        loss_range=(0, 100),
        clip=True,
        **options,
    )
    assert clipped.risk == pytest.approx(
        100 * (1 - ms.cross_val_score(KNeighborsClassifier(1), X, LABELS, cv=CV).mean())
    )


def test_estimator_without_nan_support_is_not_selected():
    space = Candidates([Ridge(), HistGradientBoostingRegressor(max_iter=3)])
    with pytest.warns(UserWarning, match="NaN"):
        assert select_model(space, None, X_WITH_NANS, Y, cv=2).best is list(space)[1]


def test_precomputed_kernel_with_independent_sample():
    kernel_result, linear_result = (
        select_model(Grid(ALPHA_GRID), KernelRidge(kernel=kernel), inputs, Y, independent=0.5)
        for kernel, inputs in [("precomputed", X @ X.T), ("linear", X)]
    )
    np.testing.assert_allclose(kernel_result.predict(X[:5] @ X.T), linear_result.predict(X[:5]))


@pytest.mark.slow
def test_workers_inherit_scikit_learn_config():
    pipeline = make_pipeline(StandardScaler(), make_column_transformer(("passthrough", ["a"])), Ridge())
    with config_context(transform_output="pandas"):
        assert_equals_grid_search(
            pipeline, {"ridge__alpha": [10, 1]}, pd.DataFrame(X, columns=[*"abc"]), Y, MSE, n_jobs=2
        )


def test_sample_weight_applies_to_fit_and_loss():
    result = assert_equals_grid_search(
        TREE, DEPTH_GRID, X, LABELS, "accuracy", sample_weight=pd.Series(WEIGHTS)
    )
    assert (result.interval, result.notes) == (None, ["No interval: the rows are weighted."])
    assert_equals_grid_search(Ridge(), ALPHA_GRID, X, np.c_[Y, Y**2], MSE, sample_weight=WEIGHTS.tolist())


@pytest.mark.parametrize("routing", [False, True])
def test_sample_weight_is_passed_to_last_pipeline_step(routing):
    expected = select_model(Grid(alpha=[1]), Ridge(), X, Y, sample_weight=WEIGHTS)
    with config_context(enable_metadata_routing=routing):
        ridge = Ridge().set_fit_request(sample_weight=True) if routing else Ridge()
        pipeline = make_pipeline(FunctionTransformer(), make_pipeline(ridge))
        result = select_model(Candidates([pipeline]), None, X, Y, sample_weight=WEIGHTS)
    np.testing.assert_allclose(result.fold_risks, expected.fold_risks)


@pytest.mark.parametrize("space", [Subsets(3), Partitions(3)], ids=repr)
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
@pytest.mark.parametrize("options", [{}, {"cv": 0.3, "independent": 0.3}])
def test_weighted_least_squares(space, loss, options):
    weights = np.where(np.arange(60) % 7, WEIGHTS, 0)
    actual, expected = (
        select_model(space, learner, X, Y, sample_weight=weights, loss=loss, **options)
        for learner in (LeastSquares(), LinearRegression())
    )
    np.testing.assert_allclose(actual.fold_risks, expected.fold_risks)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X))


def test_weighted_majority_vote_matches_function_learner():
    def fit_vote(candidate, x, y, sample_weight):
        label = {
            point: np.bincount(y, sample_weight * np.isin(x, block), 2).argmax()
            for block in candidate
            for point in block
        }
        return lambda x: [label[point] for point in x]

    points = np.arange(60) % 4
    actual, expected = (
        select_model(
            Partitions(4), learner, points, LABELS, sample_weight=WEIGHTS, loss="zero_one", search=search
        )
        for learner, search in [(MajorityVote(), "auto"), (fit_vote, "exhaustive")]
    )
    assert (actual.best, actual.risk) == (expected.best, pytest.approx(expected.risk))


def test_leave_one_out_equals_grid_search():
    assert_equals_grid_search(Ridge(), ALPHA_GRID, X[:15], Y[:15], MSE, ms.LeaveOneOut())


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [LeastSquares(), MajorityVote(), lambda candidate, x, y: np.zeros_like],
    ids=["squares", "vote", "function"],
)
def test_leave_one_out_does_not_store_training_indices(learner):
    # Storing the training indices of all folds would take 32 MB.
    x, loss = np.arange(2000) % 2, None if isinstance(learner, LeastSquares | MajorityVote) else "zero_one"
    space = Partitions(2 if isinstance(learner, MajorityVote) else 1)
    tracemalloc.start()
    result = select_model(space, learner, x, 0 * x, cv=ms.LeaveOneOut(), loss=loss)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.risk, result.fold_risks.shape[1]) == (0, 2000)
    assert peak < 4e6


def test_folds_stored_as_complement_round_trip():
    for cv in (ms.LeaveOneOut(), ms.LeavePOut(2), [([0, 1, 2], [3, 3]), ([0, 1], [3, 3]), ([0, 0, 1], [3])]):
        expected = cv if isinstance(cv, list) else cv.split(range(4))
        for actual_pair, expected_pair in zip(make_folds(4, cv), expected, strict=True):
            assert [list(rows) for rows in actual_pair] == [list(rows) for rows in expected_pair]


@pytest.mark.filterwarnings("ignore:Only one class")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"score": "rocauc"}, "Did you mean 'roc_auc'"),
        ({"score": ["f1", "recall"]}, "one name"),
        ({"score": f1_score}, "make_scorer"),
        ({"loss": "roc_auc"}, "score='roc_auc'"),
        ({"loss": "brier", "score": "f1"}, "not both"),
        ({"score": "f1", "loss_range": (0, 1)}, "belong to a loss"),
        ({"score": "roc_auc", "y": np.arange(60) == 0, "learner": GaussianNB()}, "stratified"),
        ({"score": "r2", "learner": LeastSquares()}, "LinearRegression"),
        ({"y": None}, "needs the targets"),
        ({"y": MULTILABEL_TARGETS, "loss": "brier"}, "several columns"),
        ({"X": pl.DataFrame(X).lazy()}, "LazyFrame"),
        ({"X": iter(X)}, "a row for each sample"),
        ({"sample_weight": WEIGHTS[1:]}, "each of the 60 rows"),
        ({"sample_weight": -WEIGHTS}, "negative"),
        ({"sample_weight": X_WITH_NANS[:, 0]}, "`sample_weight` has a NaN"),
        ({"sample_weight": np.arange(60) == 0}, "weight 0"),
        ({"sample_weight": WEIGHTS, "learner": KNeighborsClassifier()}, "sample_weight"),
        ({"learner": SVC(kernel="precomputed")}, "columns are samples"),
        ({"learner": SVC(kernel="precomputed"), "space": Grid(C_GRID)}, r"shape \(60, 60\)"),
        ({"learner": KMeans(2), "y": None}, "score="),
    ],
)
def test_invalid_input_is_rejected(changes, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        select_model(**{"space": Subsets(3), "learner": TREE, "X": X, "y": LABELS, "cv": CV, **changes})
