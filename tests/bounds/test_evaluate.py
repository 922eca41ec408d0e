import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_bounds as lb
from tests import reference

DIGITS, LABELS = load_digits(return_X_y=True)
X, X_TEST, Y, Y_TEST = DIGITS[::2], DIGITS[1::2], LABELS[::2], LABELS[1::2]
NAIVE_BAYES = GaussianNB().fit(X, Y)


def evaluate(*args, **options):
    return lb.evaluate(*args, progress=False, **options)


def test_data_formats_give_equal_reports():
    model = nn.Sequential(nn.Dropout(), nn.Linear(64, 10))
    converters = [
        lambda x, y: (x, y),
        lambda x, y: [torch.tensor(x).float(), y.tolist()],
        lambda x, y: (pd.DataFrame(x, index=np.arange(len(x))[::-1]), pd.Series(y)),
        lambda x, y: TensorDataset(torch.tensor(x), torch.tensor(y)),
        lambda x, y: Subset(TensorDataset(torch.tensor(x), torch.tensor(y)), range(len(x))),
        lambda x, y: DataLoader(list(zip(x, y, strict=True)), 100, shuffle=True),
        lambda x, y: list(zip(x, y, strict=True)),
    ]
    reports = [evaluate(model, convert(X, Y), convert(X_TEST, Y_TEST)) for convert in converters]
    assert all(report == reports[0] for report in reports)
    assert model.training
    error_count = (model.eval()(torch.tensor(X_TEST).float()).argmax(1).numpy() != Y_TEST).sum()
    assert reports[0].risk_bound == pytest.approx(reference.clopper_pearson(error_count, len(Y_TEST), 0.05))
    batches = DataLoader(list(DataLoader(converters[3](X_TEST, Y_TEST), 100)), batch_size=None)
    assert evaluate(model, None, batches).risk_bound == reports[0].risk_bound


def test_list_is_treated_as_dataset():
    pairs = list(zip(X, X, strict=True))
    assert evaluate(torch.neg, None, pairs, loss="absolute_error").val_samples == len(X)


def test_sparse_matrices_texts_and_extra_arrays():
    texts = ["ink " * int(row[20]) + "edge " * int(row[36]) for row in DIGITS]
    model = make_pipeline(CountVectorizer(), DecisionTreeClassifier(max_depth=4)).fit(
        texts[:900], LABELS[:900]
    )
    error = 1 - model.score(texts[900:], LABELS[900:])
    for estimator, inputs in ((model, texts), (model[-1], model[0].transform(texts))):
        report = evaluate(
            estimator, (inputs[:900], LABELS[:900]), (inputs[900:], LABELS[900:]), natural_repeats=True
        )
        assert (report["estimate/val_loss"], report.num_cells) == (pytest.approx(error), 10)
    extra_array_report = evaluate(None, None, (X, Y, Y > 6), step=lambda model, batch: batch[2])
    assert extra_array_report["estimate/val_loss"] == pytest.approx((Y > 6).mean())


def test_training_mode_is_restored_through_train_method():
    class MergingLinear(nn.Linear):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    model = MergingLinear(64, 10)
    evaluate(model, None, (X, Y))
    assert not model.is_merged


def test_scikit_learn_estimators():
    train, test = (X, Y), (X_TEST, Y_TEST)
    for model in (NAIVE_BAYES, NAIVE_BAYES.predict):
        assert evaluate(model, train, test)["estimate/val_loss"] == pytest.approx(
            1 - NAIVE_BAYES.score(*test)
        )
    smoothed_model = GaussianNB(var_smoothing=1).fit(X, Y + 5)
    report = evaluate(smoothed_model, None, (X_TEST, Y_TEST + 5), loss="cross_entropy")
    assert report["estimate/val_loss"] == pytest.approx(
        log_loss(Y_TEST, smoothed_model.predict_proba(X_TEST))
    )
    regressor = LinearRegression().fit(X, Y)
    report = evaluate(regressor, train, test, loss="squared_error")
    assert report["estimate/train_loss"] == pytest.approx(mean_squared_error(Y, regressor.predict(X)))


def test_pipeline_on_frame_with_text_column():
    frame = pd.DataFrame({"ink": DIGITS[:, 20], "side": np.where(DIGITS[:, 36] > 8, "left", "right")})
    labels = pd.Series(np.where(LABELS > 4, "high", "low"))
    encoder = make_column_transformer((OneHotEncoder(), ["side"]), remainder="passthrough")
    model = make_pipeline(encoder, DecisionTreeClassifier(max_depth=3)).fit(frame[:900], labels[:900])
    side_groups = lb.Groups(["left", "right"], lambda batch: batch[0]["side"])
    report = evaluate(model, (frame[:900], labels[:900]), (frame[900:], labels[900:]), cells=side_groups)
    assert report["estimate/val_loss"] == pytest.approx(1 - model.score(frame[900:], labels[900:]))
    assert report.cells["val_count"][0] == (frame["side"][900:] == "left").sum()


def test_unsupervised_loss_with_negative_range():
    def loss(pca, x):
        return -((x @ pca.components_.T) ** 2).sum(1)

    pca, partition = PCA(5).fit(X), lb.Voronoi.sample(X, 9)
    report = evaluate(pca, X, X_TEST, step=loss, loss_range=(-64 * 256, 0), cells=partition)
    expected = reference.compute_estimates(
        loss(pca, X), partition(X).numpy(), loss(pca, X_TEST), partition(X_TEST).numpy()
    )
    assert {key: report[key] for key in expected} == pytest.approx(expected)
    assert report["bound/lower"] < report["estimate/val_loss"] < report.risk_bound < 0


def test_segmentation():
    def pixel_error(logits, mask):
        return (logits.argmax(1) != mask).float().mean((1, 2))

    images, model = torch.tensor(X_TEST).float().view(-1, 1, 8, 8), nn.Conv2d(1, 2, 1)
    report = evaluate(model, None, (images, images[:, 0] > 8), loss=pixel_error, loss_range=(0, 1))
    assert report["estimate/val_loss"] == pytest.approx(
        pixel_error(model(images), images[:, 0] > 8).mean().item()
    )


def test_compare_splits_delta_assigns_cells_once_and_matches_theorem_7():
    models = [DecisionTreeClassifier(max_depth=depth, random_state=0).fit(X, Y) for depth in (2, 9, 4)]
    batch_sizes = []
    cells = lb.Cells(lambda x: batch_sizes.append(len(x)) or x[:, 20] > 5, 2)
    result = lb.compare(models, (X, Y), (X_TEST, Y_TEST), cells=cells, train_samples=60, progress=False)
    assert (sum(batch_sizes), result.best) == (60 + len(X_TEST), 1)
    assert result[2] == evaluate(
        models[2], (X, Y), (X_TEST, Y_TEST), cells=cells, train_samples=60, num_models=3
    )
    losses = np.mean([model.predict(X_TEST) != Y_TEST for model in models], axis=0)
    means = np.array([losses[(X_TEST[:, 20] > 5) == cell].mean() for cell in (0, 1)])
    slack = means.max() * math.log(20) / 60
    expected = (math.sqrt(result[0].cells["share"] @ means + slack) - math.sqrt(slack)) ** 2
    assert result.family_lower_bound == pytest.approx(expected)
    assert expected < 1 - reference.gaffke(1 - losses, 0.05)
    assert "1 is better than every other model" in str(result)


def test_cell_intervals_exclude_centroids_and_use_union_bound():
    report = evaluate(NAIVE_BAYES, (X, Y), (X_TEST, Y_TEST), cells=12)
    cells, is_error = report.partition(X_TEST).numpy(), NAIVE_BAYES.predict(X_TEST) != Y_TEST
    centroids = report.partition.assignment.voronoi.centroids.numpy()
    is_centroid = (X_TEST[:, None] == centroids).all(2).any(1)
    assert is_centroid.sum() == 12
    for cell in range(12):
        cell_errors = is_error[(cells == cell) & ~is_centroid]
        assert report.cells["upper"][cell] == pytest.approx(
            reference.clopper_pearson(cell_errors.sum(), len(cell_errors), 0.05 / 24)
        )
        assert report.cells["lower"][cell] == pytest.approx(
            1 - reference.clopper_pearson((~cell_errors).sum(), len(cell_errors), 0.05 / 24)
        )
        assert report.cells["examples"][cell] == np.flatnonzero(is_error & (cells == cell))[:8].tolist()


@pytest.mark.parametrize(
    ("make_partition", "expected"),
    [
        (lambda train: lb.Voronoi.sample(train, 5), True),
        (lambda train: lb.Voronoi(train[:5]), True),
        (lambda train: lb.Voronoi(np.eye(64)[:5], independent=True), True),
        (lambda train: lb.Voronoi.kmeans(X_TEST, 5), False),
        (lambda train: lb.Product(2, lb.Voronoi(X_TEST[:5].copy())), False),
    ],
)
def test_intervals_hold_only_for_cells_independent_of_test_data(make_partition, expected):
    report = evaluate(NAIVE_BAYES, (X, Y), (X_TEST, Y_TEST), cells=make_partition(X))
    assert report.intervals_hold == expected == (report.risk_on(X).bound is not None)


def test_worst_ranks_significant_cells_before_small_cells():
    metric = lb.LocalBounds(4, (0, 1), binary=True)
    metric.update([1] + [1, 0] * 100 + [0] * 200, [0] + [1] * 200 + [2] * 200, train=False)
    report = metric.report()
    assert report.worst(9)["cell"].tolist() == [1, 0, 2]
    assert report.worst(1, by="val_loss")["cell"].tolist() == [0]
    assert (report.cells["lower"][3], report.cells["upper"][3]) == (0, 1)
    assert pd.DataFrame(dict(report.cells)).shape[0] == 4
    shifted_risk = report.risk_on(counts=[0, 6000, 3000, 1000])
    observed_cells_bound = 0.9 * reference.weighted_bound(
        np.array([2, 1]) / 3, np.array([0.5, 0]), np.array([200, 200]), 0.025
    )
    assert (shifted_risk.estimate, shifted_risk.bound) == pytest.approx(
        (0.4, 0.1 + observed_cells_bound + math.sqrt(math.log(40) / 20_000)), abs=1e-5
    )
    assert "within each cell is unchanged" in str(shifted_risk)
    with pytest.raises(ValueError, match="pass counts="):
        report.risk_on(X)


def test_risk_on_tracks_covariate_shift():
    rng = np.random.default_rng(0)
    x = rng.random((20_000, 1))
    report = evaluate(lambda x: np.zeros(len(x), int), None, (x, rng.random(20_000) < x[:, 0]))
    shifted = report.risk_on(DataLoader(torch.tensor(rng.uniform(0.6, 1, (5000, 1))), 999))
    assert report.risk_bound < 0.6
    assert shifted.estimate == pytest.approx(0.8, abs=0.02)
    assert 0.8 < shifted.bound < 0.86


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"loss": "squared_error"}])
@pytest.mark.parametrize("train", [None, (X, Y)])
def test_report_prints_plots_and_round_trips_json(train, settings):
    report = evaluate(NAIVE_BAYES, train, (X_TEST, Y_TEST), cells=40, **settings)
    report.to_json("out/report.json")
    assert lb.BoundReport.from_json("out/report.json") == report == lb.BoundReport.from_json(report.to_json())
    assert str(report).startswith(report.guarantee)
    assert "10 more cells" in str(report.cells)
    axes = report.plot("parts").axes[0]
    bar_ends = {round(bar.get_x() + bar.get_width(), 9) for bar in axes.patches}
    assert {round(report[label.get_text()], 9) for label in axes.get_yticklabels()} <= bar_ends
    points = report.plot("cells").axes[0].lines[0].get_ydata()
    assert list(points) == list(report.cells["val_loss"])
    assert len(report.plot_examples(X_TEST.reshape(-1, 8, 8), k=3).axes[0].get_yticks()) == 3


def test_failed_write_keeps_existing_report():
    resource = pytest.importorskip("resource")
    small, large = (evaluate(NAIVE_BAYES, None, (X_TEST, Y_TEST), cells=cells) for cells in (1, 200))
    small.to_json("report.json")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            large.to_json("report.json")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert lb.BoundReport.from_json("report.json") == small
    assert [path.name for path in Path().iterdir()] == ["report.json"]


def test_printed_bound_is_rounded_up():
    metric = lb.LocalBounds(1, (0, 1), binary=True)
    metric.update([0] * 100, [0] * 100, train=False)
    assert 0.02951 < metric.report().risk_bound < 0.029515
    assert "at most 0.02952," in metric.report().guarantee


def test_version_1_report_loads():
    report = lb.BoundReport.from_json(Path(__file__).parents[1] / "fixtures/report_v1.json")
    assert report.risk_bound == pytest.approx(0.426565, abs=1e-6)
    assert (report.train_samples, report.val_samples, report.unvalidated_fraction) == (600, 200, 0.25)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((NAIVE_BAYES, (X, Y), (X, Y)), "also in the training data"),
        ((NAIVE_BAYES, None, (X, Y[:5])), "899, 5"),
        ((NAIVE_BAYES, None, iter([(X, Y)])), "only once"),
        ((NAIVE_BAYES, None, (X[:0], Y[:0])), "empty"),
        ((NAIVE_BAYES, None, X), "Pass step="),
        ((PCA(), None, (X, Y)), "no predict"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate(*arguments)


def test_numpy_with_int32_default(monkeypatch):
    """Simulate numpy 1.26 on Windows, whose default integer has 32 bits."""
    options = {"loss": "brier", "cells": 5}
    expected, arange = evaluate(NAIVE_BAYES, (X, Y), (X_TEST, Y_TEST), **options), np.arange

    def arange_int32(*arguments, **settings):
        values = arange(*arguments, **settings)
        return values.astype(np.int32) if values.dtype == np.int64 and not settings else values

    monkeypatch.setattr(np, "arange", arange_int32)
    assert evaluate(NAIVE_BAYES, (X, Y), (X_TEST, Y_TEST), **options) == expected
    with pytest.raises(ValueError, match="also in the training data"):
        evaluate(NAIVE_BAYES, (X, Y), (X[5:], Y[5:]))
