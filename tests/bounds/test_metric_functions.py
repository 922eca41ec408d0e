"""The metrics of several classes, labels, masks, regression and tokens, compared with torchmetrics and scikit-learn."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import functional as tm
from torchmetrics.functional.segmentation import dice_score

import lightning_bounds as lb
from lightning_bounds._metric_names import METRICS, is_maximized
from lightning_bounds.theory import betting, holdout, ratio
from tests import reference
from tests.bounds.tasks import (
    PERPLEXITY_OPTIONS,
    SQUARED_ERROR_OPTIONS,
    TASKS,
    StepModule,
    compute_token_loss,
    make_binary_data,
    make_class_data,
    make_regression_data,
    make_sequences,
)


def evaluate(model, test, train=None, **options):
    report = lb.evaluate(model, train, test, **{"progress": False, "cells": 1, "batch_size": 64, **options})
    assert lb.BoundReport.from_json(report.to_json()) == report
    for name in report.metrics:
        assert (report[f"estimate/{name}"] - report[f"{name}_bound"]) * (1 if is_maximized(name) else -1) >= 0
    return report


def mask_randomly(y, ignore_index):
    return y.masked_fill(torch.rand(y.shape, generator=torch.Generator().manual_seed(9)) < 0.2, ignore_index)


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize("loss", ["auto", "brier"])
def test_macro_f1_and_ece_match_torchmetrics(class_count, loss):
    logits, y = make_class_data(2000, class_count)
    y = mask_randomly(y, -100)
    report = evaluate(StepModule(F.cross_entropy), (logits, y), metrics=["macro_f1", "ece"], loss=loss)
    options = {"num_classes": class_count, "ignore_index": -100}
    expected_f1 = tm.f1_score(logits, y, "multiclass", average="macro", **options).item()
    probabilities = logits.softmax(1)
    expected_ece = tm.calibration_error(
        *((probabilities[:, 1], y, "binary") if class_count == 2 else (probabilities, y, "multiclass")),
        **options,
    ).item()
    assert (report["estimate/macro_f1"], report["estimate/ece"]) == pytest.approx(
        (expected_f1, expected_ece), abs=1e-5
    )
    assert report["macro_f1_bound"] > expected_f1 - 0.05
    assert report["ece_bound"] < expected_ece + 0.06
    assert f"the macro-F1 over {class_count} classes is at least" in report.guarantee


def test_macro_f1_bound_is_weighted_bound_after_coin_flips():
    logits, y = make_class_data(900, 4)
    y, predicted = y.numpy(), logits.argmax(1).numpy()
    classes = np.where(np.random.RandomState(7).random_sample(900) < 0.5, y, predicted)
    error_rates = np.array([(y != predicted)[classes == index].mean() for index in range(4)])
    expected = 1 - reference.weighted_bound(np.full(4, 0.25), error_rates, np.bincount(classes), 0.05)
    report = evaluate(nn.Identity(), (logits, y), metrics="macro_f1")
    assert report["macro_f1_bound"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("model", [LogisticRegression(), DecisionTreeClassifier(max_depth=5, random_state=0)])
@pytest.mark.parametrize("class_count", [2, 4])
def test_estimator_with_string_labels_matches_references(model, class_count):
    (x, y), (test_x, test_y) = (
        map(np.asarray, make_class_data(800, class_count, seed=seed)) for seed in (0, 1)
    )
    names = np.array(list("abcd"))
    model.fit(x, names[y])
    report = evaluate(model, (test_x, names[test_y]), metrics=["f1_macro", "ece"])
    probabilities, target = torch.tensor(model.predict_proba(test_x)).float(), torch.tensor(test_y)
    operands = (
        (probabilities[:, 1], target, "binary") if class_count == 2 else (probabilities, target, "multiclass")
    )
    assert report["estimate/ece"] == pytest.approx(
        tm.calibration_error(*operands, num_classes=4).item(), abs=1e-5
    )
    assert report["estimate/f1_macro"] == pytest.approx(
        metrics.f1_score(names[test_y], model.predict(test_x), average="macro")
    )


def test_ece_never_reads_probabilities_as_logits():
    logits, y = make_class_data(500, 3)
    probabilities, expected = (
        logits.softmax(1),
        tm.calibration_error(logits, y, "multiclass", num_classes=3).item(),
    )
    with pytest.raises(ValueError, match="from_logits=True or from_logits=False"):
        evaluate(lambda x: x, (probabilities.numpy(), y), metrics="ece")
    for report in (
        evaluate(lambda x: x, (probabilities.numpy(), y), metrics="ece", from_logits=False),
        evaluate(nn.Softmax(1), (logits, y), metrics="ece"),
    ):
        assert report["estimate/ece"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", ["loss", "metric", "estimator"])
def test_multi_label_f1_averages_clopper_pearson_bounds(kind):
    logits, y = make_binary_data(500, 4)
    model, predicted, is_counted = StepModule(F.binary_cross_entropy_with_logits), logits > 0, y >= 0
    if kind == "metric":
        y = mask_randomly(y.long(), -1)
        model = StepModule(
            lambda outputs, y: tm.f1_score(
                outputs.sigmoid(), y, "multilabel", 0.3, num_labels=4, ignore_index=-1
            )
        )
        predicted, is_counted = logits.sigmoid() > 0.3, y >= 0
    elif kind == "estimator":
        logits, y = logits.numpy(), y.numpy()
        model = DecisionTreeClassifier(max_depth=5).fit(*make_binary_data(500, 4, seed=1))
        predicted = torch.tensor(model.predict(logits)) > 0
    report, y = evaluate(model, (logits, y), metrics="macro_f1"), torch.as_tensor(y).long()
    expected = tm.f1_score(predicted.long(), y, "multilabel", num_labels=4, average="macro", ignore_index=-1)
    assert report["estimate/macro_f1"] == pytest.approx(expected.item())
    overlaps, unions = (
        (mask & is_counted).sum(0).tolist() for mask in (predicted & (y == 1), predicted | (y == 1))
    )
    jaccards = 1 - np.array(
        [
            reference.clopper_pearson(union - overlap, union, 0.05 / 4)
            for overlap, union in zip(overlaps, unions, strict=True)
        ]
    )
    assert report["macro_f1_bound"] == pytest.approx((2 * jaccards / (1 + jaccards)).mean())


def test_model_that_never_predicts_a_label_is_flagged():
    logits, y = make_binary_data(300, 4)
    model = StepModule(F.binary_cross_entropy_with_logits)
    (caution,) = evaluate(model, (logits - 20, y)).cautions
    assert (
        f"never predicting a label, which is {y.mean():.3g}. With rare classes, pass metrics=['macro_f1']"
        in caution
    )
    assert evaluate(model, (logits, y)).cautions == []
    constant_tree = DecisionTreeClassifier(min_samples_split=1000).fit(*make_binary_data(300, 4, seed=1))
    (caution,) = evaluate(constant_tree, (logits.numpy(), y.numpy())).cautions
    assert f"never predicting a label, which is {y.any(1).float().mean():.3g}" in caution


@pytest.mark.parametrize("shape", [(6, 5), (1, 6, 5), (1, 2, 3, 5), (30,)])
def test_binary_mask_metrics_match_scikit_learn(shape):
    logits, y = make_binary_data(200, *shape)
    report = evaluate(StepModule(F.binary_cross_entropy_with_logits), (logits, y), metrics=["dice", "iou"])
    operands = y.flatten(), logits.flatten() > 0
    assert (report["estimate/dice"], report["estimate/iou"]) == pytest.approx(
        (metrics.f1_score(*operands), metrics.jaccard_score(*operands))
    )
    errors, unions = (
        mask.flatten(1).double().mean(1).numpy() for mask in ((logits > 0) != y, (logits > 0) | (y > 0))
    )
    expected = 1 - ratio.bound_ratio(errors, unions, 0.025)
    assert (report["iou_bound"], report["dice_bound"]) == pytest.approx(
        (expected, 2 * expected / (1 + expected)), abs=1e-5
    )


@pytest.mark.parametrize("ignore_index", [255, 0, 2])
@pytest.mark.parametrize(
    "function",
    [
        lambda logits, y, index: F.cross_entropy(logits, y, ignore_index=index),
        lambda logits, y, index: F.cross_entropy(
            logits.movedim(1, -1).flatten(0, 2), y.flatten(), ignore_index=index
        ),
        lambda logits, y, index: tm.jaccard_index(
            logits.argmax(1), y, "multiclass", num_classes=4, ignore_index=index
        ),
    ],
)
def test_multi_class_iou_matches_torchmetrics(function, ignore_index):
    logits, y = make_class_data(130, 4, 6, 5)
    y = mask_randomly(y, ignore_index)
    y[3] = ignore_index
    report = evaluate(
        StepModule(lambda *operands: function(*operands, ignore_index)), (logits, y), metrics="miou"
    )
    expected = tm.jaccard_index(logits, y, "multiclass", num_classes=4, ignore_index=ignore_index).item()
    assert report["estimate/miou"] == pytest.approx(expected)
    assert report["miou_bound"] > expected - 0.15
    assert f"the IoU over {3 + (ignore_index == 255)} classes is at least" in report.guarantee


def test_dice_matches_torchmetrics_for_classes_and_channels():
    logits, y = make_class_data(100, 4, 6, 5)
    expected = dice_score(
        logits.argmax(1), y, 4, average="macro", input_format="index", aggregation_level="global"
    )
    assert evaluate(nn.Identity(), (logits, y), metrics="dice")["estimate/dice"] == pytest.approx(
        expected.item()
    )
    logits, y = make_class_data(100, 2, 6, 5)
    expected = tm.f1_score(logits.argmax(1), y, "binary")
    assert evaluate(nn.Identity(), (logits, y), metrics="dice")["estimate/dice"] == pytest.approx(
        expected.item()
    )
    logits, y = make_binary_data(100, 3, 6, 5)
    y[:, 0] *= y[:, 1]
    expected = tm.f1_score(logits, y.long(), "multilabel", num_labels=3, average="macro")
    report = evaluate(StepModule(F.binary_cross_entropy_with_logits), (logits, y), metrics="dice")
    assert report["estimate/dice"] == pytest.approx(expected.item())


def test_absent_mask_class_counts_as_zero_in_bound_only():
    logits, y = make_class_data(100, 3, 6, 5)
    report = evaluate(nn.Identity(), (F.pad(logits, (0, 0, 0, 0, 0, 1), value=-99), y), metrics="iou")
    expected = evaluate(nn.Identity(), (logits, y), metrics="iou", delta=0.05 * 3 / 4)
    assert report["estimate/iou"] == pytest.approx(expected["estimate/iou"])
    assert report["iou_bound"] == pytest.approx(0.75 * expected["iou_bound"])
    assert "1 of the 4 classes are in no held-out target" in str(report)


def test_masks_of_several_sizes_need_max_targets():
    rows = [
        tuple(part[0] for part in make_binary_data(1, 3 + index % 2, 4, seed=index)) for index in range(40)
    ]
    model, loader = StepModule(F.binary_cross_entropy_with_logits), DataLoader(rows)
    with pytest.raises(ValueError, match="have 12 to 16 pixels. Pass max_targets="):
        evaluate(model, loader, metrics="iou")
    with pytest.raises(ValueError, match="max_targets=15 targets, but one has 16"):
        evaluate(model, loader, metrics="iou", max_targets=15)
    tight, loose = (evaluate(model, loader, metrics="iou", max_targets=size) for size in (16, 160))
    logits, y = (torch.cat(parts).flatten() for parts in zip(*rows, strict=True))
    assert tight["estimate/iou"] == pytest.approx(metrics.jaccard_score(y, logits > 0))
    assert loose["iou_bound"] < tight["iou_bound"]


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
@pytest.mark.parametrize("is_estimator", [False, True])
def test_regression_metrics_match_scikit_learn(shape, is_estimator):
    x, y = make_regression_data(1000, *shape)
    model, predicted = StepModule(F.l1_loss).double(), x
    if is_estimator:
        x, y = x.reshape(1000, -1).numpy(), y.numpy()
        predicted = (model := LinearRegression().fit(x[:50] + 0.1, y[:50])).predict(x)
    report = evaluate(model, (x, y), metrics=["mae", "mse", "rmse", "r2"], **SQUARED_ERROR_OPTIONS)
    expected = {
        "mae": metrics.mean_absolute_error(y, predicted),
        "mse": metrics.mean_squared_error(y, predicted),
        "rmse": metrics.root_mean_squared_error(y.reshape(-1), predicted.reshape(-1)),
        "r2": metrics.r2_score(y, predicted),
    }
    assert {name: report[f"estimate/{name}"] for name in expected} == pytest.approx(expected)
    errors = np.asarray(predicted - y).reshape(1000, -1)
    assert report["mae_bound"] == reference.approx_gaffke(np.abs(errors).mean(1), 0.05 / 4, 0, 5)
    assert report["mse_bound"] == reference.approx_gaffke((errors**2).mean(1), 0.05 / 4, 0, 25)
    assert report["rmse_bound"] ** 2 == pytest.approx(report["mse_bound"])
    output_count, targets = errors.shape[1], np.asarray(y).reshape(1000, -1)
    delta, limit = 0.05 / 8 / output_count, 25 * output_count
    variance_bounds = np.array([ratio.bound_variance_below(column, delta) for column in targets.T])
    error_bounds = np.array(
        [limit * holdout.mean_upper_bound(column**2 / limit, delta) for column in errors.T]
    )
    assert error_bounds[0] == reference.approx_gaffke(errors[:, 0] ** 2, delta, 0, limit)
    assert report["r2_bound"] == pytest.approx(np.mean(1 - error_bounds / variance_bounds), rel=1e-4)


def test_mae_under_absolute_error_equals_risk_bound_and_reports_clipping():
    report = evaluate(
        nn.Identity(), make_regression_data(300), metrics="mae", loss="mae", loss_range=(0, 0.8), clip=True
    )
    assert report["mae_bound"] == pytest.approx(report.risk_bound)
    assert "the MAE, with each sample's loss clipped, is at most" in report.guarantee


def test_mae_of_half_precision_outputs_is_exact():
    x, y = make_regression_data(300)
    x, y = (x - 90).bfloat16(), (y - 90).bfloat16()
    report = evaluate(nn.Identity(), (x / 64, y), metrics="mae", loss="mse", loss_range=(0, 400))
    assert report["estimate/mae"] == pytest.approx((x.double() / 64 - y).abs().mean().item())


def test_r2_may_be_negative_or_unbounded():
    x, y = make_regression_data(300)
    report = evaluate(nn.Identity(), (x + 3, y), metrics="r2", **SQUARED_ERROR_OPTIONS)
    assert report["estimate/r2"] == pytest.approx(metrics.r2_score(y, x + 3))
    report = evaluate(nn.Identity(), (x, 0 * y + 100), metrics="r2", **SQUARED_ERROR_OPTIONS)
    assert (report["estimate/r2"], report["r2_bound"]) == (0, -math.inf)
    assert "R²" not in report.guarantee


@pytest.mark.parametrize(
    "function",
    [
        compute_token_loss,
        lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y),
        lambda logits, y: compute_token_loss(logits.transpose(0, 1), y.T),
    ],
)
def test_perplexity_weights_tokens_as_torchmetrics_does(function):
    logits, y = make_sequences()
    report = evaluate(StepModule(function), (logits, y), **PERPLEXITY_OPTIONS)
    assert report["estimate/perplexity"] == pytest.approx(
        tm.text.perplexity(logits, y, -100).item(), rel=1e-5
    )
    assert report["estimate/perplexity"] < 0.95 * math.exp(report["estimate/val_loss"])
    totals = F.cross_entropy(logits.transpose(1, 2), y, reduction="none").sum(1).double().numpy()
    expected = 9 * ratio.bound_ratio(totals / 9 / 12, (y >= 0).sum(1).numpy() / 12, 0.05)
    assert math.log(report["perplexity_bound"]) == pytest.approx(expected, abs=1e-4)
    assert "the perplexity, with each sample's loss clipped, is at most" in report.guarantee


@pytest.mark.parametrize("name", ["cvar20", "cvar0.5", "cvar100"])
def test_cvar_uses_cells_and_loss_range(name):
    x, y = make_regression_data(2000)
    cells = lb.Cells(lambda x: (x > 100).long() + (x > 101), 3)
    report = evaluate(nn.Identity(), (x, y), metrics=name, cells=cells, loss="mae", loss_range=(0, 2))
    cell_indices = ((x > 100).long() + (x > 101)).numpy()
    expected = betting.bound_cvar((x - y).abs().numpy() / 2, cell_indices, float(name[4:]) / 100, 0.05)
    assert (report[f"estimate/{name}"] / 2, report[f"{name}_bound"] / 2) == pytest.approx(expected)
    assert f"the mean loss in the worst {name[4:]}% of the population" in report.guarantee


@pytest.mark.parametrize(("function", "data", "options"), TASKS.values(), ids=TASKS)
def test_each_group_counts_once(function, data, options):
    model, rows = StepModule(function), np.repeat(np.arange(len(data[0])), 1 + np.arange(len(data[0])) % 3)
    grouped = evaluate(model, tuple(part[rows] for part in data), groups=rows, **options)
    assert grouped.values == pytest.approx(evaluate(model, tuple(data), **options).values, rel=1e-4)


@pytest.mark.parametrize(("function", "data", "options"), TASKS.values(), ids=TASKS)
def test_results_do_not_depend_on_sampler_or_compare(function, data, options):
    model = StepModule(function)
    expected = evaluate(model, tuple(data), delta=0.025, **options)
    loader = DataLoader(TensorDataset(*data), 37, sampler=list(range(len(data[0])))[::-1])
    comparison = lb.compare([model, model], None, loader, cells=1, progress=False, **options)
    assert comparison[1].values == pytest.approx(expected.values, rel=1e-4)
    assert {f"{name}_bound" for name in expected.metrics} <= set(comparison.table())


@pytest.mark.parametrize(("function", "data", "options"), TASKS.values(), ids=TASKS)
def test_duplicates_worsen_bounds_but_not_estimates(function, data, options):
    model, train = StepModule(function), tuple(part[:8].clone() for part in data)
    report, expected = (evaluate(model, tuple(data), rows, **options) for rows in (train, None))
    assert report.copies == 8
    for name in report.metrics:
        assert report[f"estimate/{name}"] == pytest.approx(expected[f"estimate/{name}"])
        assert report.get_sort_key(f"{name}_bound") > expected.get_sort_key(f"{name}_bound"), name


def test_duplicate_and_nan_masks_count_as_entirely_wrong():
    logits, y = make_binary_data(200, 4, 4)
    model, train = StepModule(F.binary_cross_entropy_with_logits), (logits[:8].clone(), y[:8].clone())
    expected = evaluate(model, (torch.cat([1 - 2 * y[:8], logits[8:]]), y), metrics="iou")["iou_bound"]
    assert evaluate(model, (logits, y), train, metrics="iou")["iou_bound"] == pytest.approx(expected)
    logits[-8:], y = math.nan, y.clone()
    expected = evaluate(model, (torch.cat([logits[:-8], 1 - 2 * y[-8:]]), y), metrics="iou")["iou_bound"]
    assert evaluate(model, (logits, y), metrics="iou", natural_repeats=True)["iou_bound"] == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (
            "classes",
            {"metrics": "average_precision"},
            "no useful finite-sample bound on average precision is known",
        ),
        ("classes", {"metrics": "RMSE"}, "Did you mean 'rmse'"),
        ("classes", {"metrics": "cvar0"}, "such as cvar20"),
        ("classes", {"metrics": "cvar20", "loss": "cross_entropy"}, "needs a finite loss_range"),
        ("classes", {"metrics": "dice"}, "use f1 or macro_f1"),
        ("classes", {"metrics": "mae"}, "but the loss is zero_one"),
        ("labels", {"metrics": "ece"}, "one label per sample"),
        ("labels", {"metrics": "f1"}, "For several labels use macro_f1"),
        ("labels", {"metrics": "dice", "positive": 0}, "foreground to be class 1"),
        ("masks", {"metrics": "macro_f1"}, "use dice"),
        ("masks", {"metrics": "iou", "step": lambda model, batch: batch[1][:, 0, 0] > 0}, "with step="),
        ("regression", {"metrics": "rmse"}, r"Pass loss_range=\(0, high\)"),
        ("regression", {"metrics": "r2", "loss": "mae", "loss_range": (0, 5)}, "needs loss='squared_error'"),
        ("regression", {"metrics": "iou"}, "a classification loss on masks"),
        ("tokens", {"metrics": "ppl"}, "max_targets= with the length"),
        ("tokens", {"metrics": "ppl", "max_targets": 12}, "Pass loss='cross_entropy'"),
        ("tokens", {**PERPLEXITY_OPTIONS, "max_targets": 11}, "but one has 12"),
        ("tokens", {**PERPLEXITY_OPTIONS, "max_targets": 0}, "max_targets must be"),
    ],
)
def test_unsuitable_metric_names_cause_and_fix(task, options, message):
    function, data, _ = TASKS[task]
    with pytest.raises(ValueError, match=message):
        evaluate(StepModule(function), tuple(data), **options)


def test_unsuitable_outputs_are_rejected():
    x, y = map(np.asarray, make_class_data(200, 2))
    with pytest.raises(ValueError, match="only margins"):
        evaluate(LinearSVC().fit(x + 1, y), (x, y), metrics="ece")
    with pytest.raises(ValueError, match="Return one score per class"):
        evaluate(lambda x: x.argmax(1), make_class_data(50, 3, 4, 4), metrics="iou")
    with pytest.raises(ValueError, match="at most 64"):
        evaluate(nn.Identity(), make_regression_data(50, 65), metrics="r2", **SQUARED_ERROR_OPTIONS)


@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.name)
def test_every_name_has_direction_and_documentation(metric, request):
    manual = (request.config.rootpath / "docs/which-number.md").read_text()
    for name in (
        metric.name + ("90" if metric.name == "q" else "20" if metric.percentage_pattern else ""),
        *metric.aliases,
    ):
        assert is_maximized(f"test_{name}_bound_loader1") == (metric.mode == "max")
        assert f"`{name}`" in manual
