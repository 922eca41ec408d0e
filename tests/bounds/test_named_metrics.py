"""`metrics=`, thresholds, paired differences and report warnings, compared with scikit-learn and scipy."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import lightning_bounds as lb
from lightning_bounds.theory import order
from tests import reference

BINARY_METRICS = ["recall", "precision", "specificity", "f1", "auroc", "balanced_accuracy"]


def sample_binary_data(size, seed, intercept=-1.5):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, 3)).astype("f")
    return x, (rng.random(size) < special.expit(2 * x[:, 0] + intercept)).astype(int)


TRAIN, (X, Y), POPULATION = (
    sample_binary_data(800, 0),
    sample_binary_data(1500, 1),
    sample_binary_data(200_000, 2),
)
LOGISTIC = LogisticRegression().fit(*TRAIN)
PREDICTED, SCORES = LOGISTIC.predict(X), LOGISTIC.decision_function(X)


def evaluate(model, test=(X, Y), train=None, **options):
    return lb.evaluate(model, train, test, progress=False, **options)


def compute_lower_bound(success_count, trial_count, delta):
    """Return scipy's exact one-sided lower confidence bound on a binomial proportion."""
    return (
        stats.binomtest(int(success_count), int(trial_count), alternative="greater")
        .proportion_ci(1 - delta)
        .low
    )


def make_logistic_module(output_count, *final_layers):
    """Return a torch module with the coefficients of `LOGISTIC` and one or two outputs."""
    layer = nn.Linear(3, output_count)
    signs = torch.tensor([[-0.5], [0.5]] if output_count == 2 else [[1.0]])
    layer.weight.data, layer.bias.data = (
        signs * torch.tensor(LOGISTIC.coef_).float(),
        signs[:, 0] * float(LOGISTIC.intercept_[0]),
    )
    return nn.Sequential(layer, *final_layers)


MODELS = [
    LOGISTIC,
    make_logistic_module(1),
    make_logistic_module(1, nn.Sigmoid()),
    make_logistic_module(2),
    make_logistic_module(2, nn.Softmax(1)),
]


@pytest.mark.parametrize("loss", ["auto", "brier"])
@pytest.mark.parametrize("model", MODELS)
def test_binary_metrics(model, loss):
    report, metric_delta = evaluate(model, metrics=BINARY_METRICS, loss=loss), 0.05 / 6
    tn, fp, fn, tp = metrics.confusion_matrix(Y, PREDICTED).ravel()
    jaccard_bound = compute_lower_bound(tp, tp + fp + fn, metric_delta)
    expected = {
        "recall": (metrics.recall_score(Y, PREDICTED), compute_lower_bound(tp, tp + fn, metric_delta)),
        "precision": (metrics.precision_score(Y, PREDICTED), compute_lower_bound(tp, tp + fp, metric_delta)),
        "specificity": (
            metrics.recall_score(Y, PREDICTED, pos_label=0),
            compute_lower_bound(tn, tn + fp, metric_delta),
        ),
        "f1": (metrics.f1_score(Y, PREDICTED), 2 * jaccard_bound / (1 + jaccard_bound)),
        "auroc": (
            metrics.roc_auc_score(Y, SCORES),
            order.auroc(SCORES[Y == 1], SCORES[Y == 0], metric_delta)[1],
        ),
        "balanced_accuracy": (
            metrics.balanced_accuracy_score(Y, PREDICTED),
            (
                compute_lower_bound(tp, tp + fn, metric_delta / 2)
                + compute_lower_bound(tn, tn + fp, metric_delta / 2)
            )
            / 2,
        ),
    }
    for name, pair in expected.items():
        assert (report[f"estimate/{name}"], report[f"{name}_bound"]) == pytest.approx(pair, abs=1e-5), name
    assert report.risk_bound == evaluate(model, loss=loss).risk_bound
    assert f"the recall is at least {math.floor(1e4 * report['recall_bound']) / 1e4:g}," in report.guarantee
    assert lb.BoundReport.from_json(report.to_json()) == report


@pytest.mark.parametrize("estimator_class", [LogisticRegression, LinearSVC])
@pytest.mark.parametrize(
    ("labels", "positive"),
    [(["legit", "fraud"], "fraud"), ([-1, 1], None), ([2, 1], 1), ([False, True], None)],
)
def test_label_types_give_equal_metrics(estimator_class, labels, positive):
    class_labels, options = np.array(labels), {"metrics": ["recall", "precision", "auroc"]}
    model = estimator_class().fit(TRAIN[0], class_labels[TRAIN[1]])
    expected = evaluate(estimator_class().fit(*TRAIN), **options).values
    assert evaluate(
        model, (X, pd.Series(class_labels[Y])), positive=positive, **options
    ).values == pytest.approx(expected, abs=1e-4)
    function_report = evaluate(
        lambda x: model.predict(x), (X, class_labels[Y]), metrics="recall", positive=positive, delta=0.05 / 3
    )
    assert function_report["recall_bound"] == pytest.approx(expected["recall_bound"])


def test_balanced_accuracy_bound_counts_absent_class_as_wrong():
    y = np.random.default_rng(0).choice(4, 1500, p=[0.6, 0.3, 0.08, 0.02])
    logits = torch.tensor(np.c_[X, X[:, :2] * [1, 0] - [0, 99]] + 2 * np.eye(5)[y])
    predicted = logits.argmax(1).numpy()
    report = evaluate(nn.Identity(), (logits, y), metrics=["balanced_accuracy"])
    errors = 1 - metrics.recall_score(y, predicted, average=None)
    assert report["estimate/balanced_accuracy"] == pytest.approx(1 - errors.mean())
    observed_classes_bound = reference.weighted_bound(np.full(4, 0.25), errors, np.bincount(y), 0.05)
    assert report["balanced_accuracy_bound"] == pytest.approx(0.8 * (1 - observed_classes_bound), abs=1e-5)


@pytest.mark.parametrize("loss", ["zero_one", "brier"])
def test_worst_cell_bound_uses_full_delta(loss):
    report = evaluate(LOGISTIC, metrics=["worst_cell"], cells=lb.Labels(2), loss=loss)
    losses = (PREDICTED != Y if loss == "zero_one" else (special.expit(SCORES) - Y) ** 2)[Y == 1]
    assert report["estimate/worst_cell"] == pytest.approx(losses.mean())
    assert report["worst_cell_bound"] == reference.approx_gaffke(losses, 0.05)
    assert report.cells["upper"][1] == reference.approx_gaffke(losses, 0.05 / 4)


def make_regression_problem():
    """Return a fitted regressor, its test data and its squared errors on that data."""
    y = 10 * X[:, 0] + np.random.default_rng(0).standard_t(3, 1500)
    model = LinearRegression().fit(X[:500], y[:500])
    return model, (X[500:], y[500:]), (model.predict(X[500:]) - y[500:]) ** 2


def test_regression_defaults_to_quantile_bound():
    model, test, losses = make_regression_problem()
    report = evaluate(model, test)
    assert report["q90_bound"] == pytest.approx(
        stats.quantile_test(losses, p=0.9, alternative="less").confidence_interval().high
    )
    assert report["estimate/q90"] == pytest.approx(np.sort(losses)[899])
    assert "on 90% of new samples" in report.guarantee
    small_report = evaluate(model, (test[0][:20], test[1][:20]))
    assert (small_report["q90_bound"], lb.BoundReport.from_json(small_report.to_json())) == (
        math.inf,
        small_report,
    )
    assert "no guarantee" in small_report.guarantee
    assert "needs at least 29 independent" in str(small_report)


def test_clipping_is_reported_and_does_not_affect_quantiles():
    model, test, losses = make_regression_problem()
    report = evaluate(model, test, loss_range=(0, 4), clip=True, metrics=["q90"])
    assert report["estimate/clipped_share"] == pytest.approx((losses > 4).mean())
    assert report["estimate/unclipped_loss"] == pytest.approx(losses.mean())
    assert report["q90_bound"] == evaluate(model, test)["q90_bound"] > 4
    assert f"{losses.mean():.4g}" in str(report)


def test_grouped_recall_averages_groups_with_positives():
    groups = np.arange(1500) // 10
    report = evaluate(LOGISTIC, metrics=["recall"], groups=groups)
    miss_rates = pd.Series(PREDICTED != Y)[Y == 1].groupby(groups[Y == 1]).mean()
    assert report["estimate/recall"] == pytest.approx(1 - miss_rates.mean())
    assert 1 - report["recall_bound"] == reference.approx_gaffke(miss_rates, 0.05)


def test_other_metrics_count_each_group_once():
    rows = np.repeat(np.arange(300), 7)
    options = {"metrics": ["f1", "auroc", "balanced_accuracy", "q50"], "loss": "brier", "cells": 1}
    grouped, ungrouped = (
        evaluate(LOGISTIC, (X[rows], Y[rows]), groups=rows, **options),
        evaluate(LOGISTIC, (X[:300], Y[:300]), **options),
    )
    assert grouped.values == pytest.approx(ungrouped.values)


def test_duplicates_and_nan_outputs_count_as_false_negatives():
    duplicate_indices = np.flatnonzero(TRAIN[1] & LOGISTIC.predict(TRAIN[0]))[:30]
    test = np.r_[X, TRAIN[0][duplicate_indices]], np.r_[Y, TRAIN[1][duplicate_indices]]
    expected = compute_lower_bound((PREDICTED & Y).sum(), Y.sum() + 30, 0.05)
    assert evaluate(LOGISTIC, test, TRAIN, metrics="recall")["recall_bound"] == pytest.approx(expected)
    test[0][1500:] = np.nan
    report = evaluate(make_logistic_module(1), test, metrics="recall", natural_repeats=True, cells=1)
    assert report["recall_bound"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LOGISTIC, {"metrics": ["accuracy"]}, "1 - risk_bound"),
        (LOGISTIC, {"metrics": ["q100"]}, "such as q90"),
        (LOGISTIC, {"metrics": ["recall"], "positive": "yes"}, r"which are \[0, 1\]"),
        (
            LogisticRegression().fit(X, np.where(Y, "a", "b")),
            {"metrics": ["f1"]},
            "two classes, but there are 4",
        ),
        (nn.Linear(3, 3), {"metrics": ["recall"]}, "Use balanced_accuracy"),
        (lambda x: x[:, 0] > 0, {"metrics": ["auroc"]}, "needs scores"),
        (None, {"metrics": ["recall"], "step": lambda model, batch: batch[1]}, "nor with step="),
        (
            LOGISTIC,
            {"metrics": ["worst_cell"], "cells": lb.Voronoi(X[:3].copy())},
            "fixed without the held-out",
        ),
    ],
)
def test_unsupported_metrics_raise(model, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(model, **options)


def test_string_labels_require_positive():
    string_labels = np.where(Y, "fraud", "legit")
    with pytest.raises(ValueError, match="positive="):
        evaluate(LogisticRegression().fit(X, string_labels), (X, string_labels), metrics="recall")


def test_majority_class_predictor_is_flagged():
    train, test = sample_binary_data(2000, 3, -5), sample_binary_data(1000, 4, -5)
    (warning,) = evaluate(LogisticRegression().fit(*train), test, train).cautions
    assert f"always predicting 0, which is {test[1].mean():.3g}" in warning
    assert "auroc_bound" in warning
    assert evaluate(LOGISTIC, train=TRAIN).cautions == []


def test_class_distribution_shift_is_flagged():
    rows = np.r_[np.flatnonzero(Y)[:300], np.flatnonzero(1 - Y)[:300]]
    (warning,) = evaluate(LOGISTIC, (X[rows], Y[rows]), TRAIN).cautions
    assert (
        f"Class 1 is 50.0% of the held-out data and {TRAIN[1].mean():.1%} of the training sample" in warning
    )


@pytest.mark.parametrize(("delta", "text"), [(0.05 / 3, "98.3%"), (0.01, "99%"), (1e-4 / 7, "99.9985%")])
def test_printed_probability_is_rounded_down(delta, text):
    assert f"probability {text} " in evaluate(LOGISTIC, delta=delta).guarantee


def make_predictor(rows):
    """Return a function that misclassifies exactly the rows of `X` that `rows` selects."""
    flipped_rows = {row.tobytes() for row in X[rows]}
    true_labels = {row.tobytes(): label for row, label in zip(X, Y, strict=True)}
    return lambda x: np.array([true_labels[row.tobytes()] ^ (row.tobytes() in flipped_rows) for row in x])


def test_paired_difference_agrees_with_mcnemar_test():
    models = {"old": make_predictor(slice(0, 330)), "new": make_predictor(slice(30, 335))}
    assert stats.binomtest(5, 35).pvalue < 1e-4
    result = lb.compare(models, None, (X, Y), progress=False)
    assert result["new"].risk_bound > result["old"]["estimate/val_loss"]
    difference, differences = result.difference("new", "old"), np.repeat([-1, 1, 0], [30, 5, 1465])
    assert (difference.estimate, difference.verdict) == (pytest.approx(-25 / 1500), "better")
    assert difference.upper == reference.approx_gaffke(differences, 0.025, -1, 1)
    assert -difference.lower == reference.approx_gaffke(-differences, 0.025, -1, 1)
    assert result.difference("old", "new").verdict == "worse"
    assert "new is better than old" in str(result)


def test_identical_models_are_inconclusive_and_pairs_split_delta():
    result = lb.compare([LOGISTIC] * 3, None, (X, Y), progress=False)
    assert result.difference(0, 2).upper == pytest.approx(1 - (0.05 / 6) ** (1 / 1500), rel=1e-3)
    assert "cannot tell" in str(result)
    assert "is better than" not in str(result)
    summary = str(
        lb.compare({"a": LOGISTIC, "b": LOGISTIC, "c": lambda x: x[:, 1] > 0}, None, (X, Y), progress=False)
    )
    assert "95%, a is better than c. We cannot tell whether a is better or worse than b." in summary
    model, test, _ = make_regression_problem()
    assert "needs a finite loss_range" in str(lb.compare([model] * 2, None, test, progress=False))


def predict_scores(model, x):
    """Return the probability of class 1, or the decision function if `model` has no probabilities."""
    if hasattr(model, "predict_proba"):
        return model.predict_proba(x)[:, 1]
    if hasattr(model, "decision_function"):
        return model.decision_function(x)
    outputs = model(torch.tensor(x)).detach()
    outputs = (
        outputs if len(model) > 1 else outputs.sigmoid() if outputs.shape[1] == 1 else outputs.softmax(1)
    )
    return outputs[:, -1].numpy()


@pytest.mark.parametrize(
    "model", [*MODELS, LinearSVC().fit(*TRAIN), DecisionTreeClassifier(max_depth=3).fit(*TRAIN)]
)
@pytest.mark.parametrize("goal", ["recall", "specificity"])
def test_threshold_is_strictest_that_meets_goal(model, goal):
    chosen = lb.choose_threshold(model, (X, Y), progress=False, **{goal: 0.9})
    scores, label = predict_scores(model, X), int(goal == "recall")
    is_correct = (scores >= chosen.threshold) == Y
    rates = {"specificity": is_correct[Y == 0], "recall": is_correct[Y == 1]}
    assert [chosen.specificity, chosen.recall] == pytest.approx([hits.mean() for hits in rates.values()])
    goal_hits, (other_name,) = rates.pop(goal), rates
    hit_scores = scores[(label == Y) & is_correct]
    boundary_count = (hit_scores == (hit_scores.min() if label else hit_scores.max())).sum()
    assert (
        compute_lower_bound(goal_hits.sum(), len(goal_hits), 0.05)
        >= 0.9
        > compute_lower_bound(goal_hits.sum() - boundary_count, len(goal_hits), 0.05)
    )
    assert getattr(chosen, f"{other_name}_bound") == pytest.approx(
        compute_lower_bound(rates[other_name].sum(), len(rates[other_name]), 0.05)
    )
    true_rate = ((predict_scores(model, POPULATION[0]) >= chosen.threshold) == label)[
        POPULATION[1] == label
    ].mean()
    assert true_rate > 0.89
    assert chosen.logit is None or special.expit(chosen.logit) == pytest.approx(chosen.threshold)


def test_threshold_error_states_required_sample_count():
    with pytest.raises(ValueError, match="needs at least 2,995 positive samples"):
        lb.choose_threshold(LOGISTIC, (X, Y), recall=0.999, progress=False)
    with pytest.raises(ValueError, match="either recall= or specificity="):
        lb.choose_threshold(LOGISTIC, (X, Y))


def test_threshold_on_decision_function_keeps_its_units():
    svm = LinearSVC().fit(*TRAIN)
    for model, score in (
        (svm.decision_function,) * 2,
        (LOGISTIC.predict_proba, lambda x: predict_scores(LOGISTIC, x)),
    ):
        chosen = lb.choose_threshold(model, (X, Y), recall=0.9, progress=False)
        assert 0.9 < (score(X) >= chosen.threshold)[Y == 1].mean() == pytest.approx(chosen.recall)
    with pytest.raises(ValueError, match="rises with the class 1"):
        lb.choose_threshold(svm, (X, Y), recall=0.9, positive=0, progress=False)


def test_grouped_threshold_bounds_other_rate_uniformly():
    groups = np.arange(1500) // 3
    chosen = lb.choose_threshold(LOGISTIC, (X, Y), recall=0.8, groups=groups, progress=False)
    slack = math.sqrt(math.log(20) / 2 / len(set(groups[Y == 0])))
    assert chosen.specificity_bound == pytest.approx(chosen.specificity - slack, abs=0.02)
    assert "Each group counts once" in str(chosen)


def test_report_notes_class_count_and_missing_classes():
    assert "over 2 classes" in evaluate(lambda x: x[:, 0] > 0, metrics="balanced_accuracy").guarantee
    assert "lacks class 1" in str(evaluate(LOGISTIC, (X[Y == 0], Y[Y == 0]), metrics="recall"))
    assert "in 1 of the cells" in str(evaluate(LOGISTIC, metrics="worst_cell", cells=lb.Labels(3)))


@pytest.mark.parametrize("goal", ["recall", "specificity"])
@pytest.mark.parametrize("probability", [1e-4, 0.01, 0.3])
def test_threshold_classifies_tied_probabilities_of_class_0(goal, probability):
    class_probabilities = torch.tensor([probability, 1 - probability])
    options = {"positive": 0, "from_logits": False, "progress": False, goal: 0.9}
    chosen = lb.choose_threshold(lambda x: class_probabilities.expand(len(x), 2), (X, Y), **options)
    assert (class_probabilities[0] >= chosen.threshold) == (goal == "recall")


def test_threshold_accepts_two_logit_function_and_flags_trivial_result():
    module = make_logistic_module(2)
    function_threshold = lb.choose_threshold(
        lambda x: module(torch.tensor(x)), (X, Y), recall=0.9, progress=False
    )
    assert function_threshold == lb.choose_threshold(module, (X, Y), recall=0.9, progress=False)
    tree = DecisionTreeClassifier().fit(*TRAIN)
    assert "only always predicting" in str(lb.choose_threshold(tree, (X, Y), recall=0.9, progress=False))
