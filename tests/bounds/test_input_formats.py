"""Common model and data formats give the same result as plain arrays, or an error that names the cause."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn
from torch.utils.data import StackDataset

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import TRAIN, VAL, Net, compute_errors, fit, make_blobs

# Copies, because the loader workers of other tests move the tensors to shared memory.
(X, Y), (X_TEST, Y_TEST) = ([t.numpy().copy() for t in data.tensors] for data in (TRAIN, VAL))
COLUMNS, CLASS_NAMES = list("abcdef"), np.array(["cat", "dog", "eel"])


def evaluate(*arguments, **options):
    return lb.evaluate(*arguments, progress=False, **options)


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x), lambda m: lambda x: m.forward(x)]
)
def test_module_is_scored_in_eval_mode_and_restored(wrap):
    torch.manual_seed(0)  # The bounds may fail for 5% of random models.
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3))
    model[0].running_mean += 2
    report = evaluate(wrap(model), TRAIN, VAL)
    assert all(layer.training for layer in model.modules())
    assert model[0].num_batches_tracked == 0
    assert report["estimate/val_loss"] == pytest.approx(compute_errors(model, VAL).mean())
    assert report["bound/lower"] < compute_errors(model, make_blobs(100_000, 4)).mean() < report.risk_bound


def test_batch_dependent_function_is_rejected():
    for options in ({}, {"step": lambda model, batch: model(batch[0])[:, 0].sigmoid(), "loss_range": (0, 1)}):
        with pytest.raises(ValueError, match="other samples of its batch"):
            evaluate(lambda x: F.batch_norm(x, None, None, training=True)[:, :3], None, VAL, **options)


def test_lightning_module_is_scored_through_step_and_hooks():
    class TransformingNet(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 1, batch[1]

        def validation_step(self, batch, batch_idx):
            self.log("loss", F.cross_entropy(self(-batch[0]), batch[1]))
            self.logger.experiment.add_text("needs", "a logger")

    model = TransformingNet()
    is_error = model(-torch.tensor(X_TEST) - 1).argmax(1).numpy() != Y_TEST
    assert evaluate(model, None, VAL)["estimate/val_loss"] == pytest.approx(is_error.mean())


def test_module_with_keyword_inputs_and_internal_loss():
    class KeywordLinear(nn.Linear):
        def forward(self, pixel_values, labels=None):
            logits = super().forward(pixel_values)
            return SimpleNamespace(loss=F.cross_entropy(logits.view(-1, 3), labels.view(-1)), logits=logits)

    model, data = KeywordLinear(6, 3), StackDataset(pixel_values=X_TEST, labels=Y_TEST, unused=Y_TEST)
    is_error = F.linear(VAL.tensors[0], model.weight, model.bias).argmax(1).numpy() != Y_TEST
    assert evaluate(model, None, data)["estimate/val_loss"] == pytest.approx(is_error.mean())


def test_regressors_default_to_squared_error():
    x, y = X_TEST, 1 / (1 + np.exp(-X_TEST[:, 0]))
    regressor, layer = LinearRegression().fit(x[:9], y[:9]), nn.Linear(6, 1)
    outputs = (
        regressor.predict(x),
        regressor.predict(x),
        regressor.predict(x),
        layer(torch.tensor(x)).detach().numpy()[:, 0],
    )
    for model, predicted in zip(
        (regressor, regressor.predict, lambda x: regressor.predict(x), layer), outputs, strict=True
    ):
        assert evaluate(model, None, (x, y))["estimate/val_loss"] == pytest.approx(
            np.mean((predicted - y) ** 2), rel=1e-5
        )


def test_final_sigmoid_is_detected():
    model = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())
    is_error = (model(VAL.tensors[0])[:, 0] > 0.5).numpy() != (Y_TEST > 0)
    assert evaluate(model, None, (X_TEST, Y_TEST > 0))["estimate/val_loss"] == pytest.approx(is_error.mean())


@pytest.mark.parametrize("output_count", [1, 3])
def test_squeezed_output_with_batch_size_one(output_count):
    model = Net(nn.Linear(6, output_count)).net
    data = X_TEST, Y_TEST if output_count == 3 else Y_TEST > 0
    squeezed_report = evaluate(lambda x: model(torch.tensor(x)).squeeze(), None, data, batch_size=1)
    assert squeezed_report == evaluate(model, None, data, batch_size=100)


def make_table_variants(x):
    """Return four numeric and two dummy columns as an array, two pandas frames and a polars frame."""
    table = pd.DataFrame(x[:, :4], columns=COLUMNS[:4]).assign(e=np.where(x[:, 4] > 0, "up", "down"))
    dummies = pd.get_dummies(table)
    return [dummies.to_numpy(float), dummies, dummies.convert_dtypes(), pl.DataFrame(dummies.to_dict("list"))]


def test_frames_with_dummy_and_nullable_columns():
    model = Net().net
    reports = [
        evaluate(model, (x, Y), (test, pl.Series(Y_TEST)))
        for x, test in zip(make_table_variants(X), make_table_variants(X_TEST), strict=True)
    ]
    assert all(report == reports[0] for report in reports)
    assert reports[0] == evaluate(
        model, (make_table_variants(X)[1], Y), (make_table_variants(X_TEST)[1].iloc[:, ::-1], Y_TEST)
    )


def test_risk_on_accepts_lists_and_reordered_frames_and_checks_columns():
    report, new_inputs = (
        evaluate(Net(), None, (pd.DataFrame(X_TEST, columns=COLUMNS), Y_TEST)),
        X[X[:, 0] > 1],
    )
    frame = pd.DataFrame(new_inputs, columns=COLUMNS)
    for equivalent_inputs in (
        new_inputs.tolist(),
        list(new_inputs),
        frame,
        frame[COLUMNS[::-1]],
        pl.DataFrame(frame[COLUMNS[::-1]].to_dict("list")),
    ):
        assert report.risk_on(equivalent_inputs) == report.risk_on(new_inputs)
    for invalid_inputs, message in (
        (new_inputs[:, :5], r"shape \(6,\)"),
        (frame.drop(columns="c"), r"lacks the columns \['c'\]"),
    ):
        with pytest.raises(ValueError, match=message):
            report.risk_on(invalid_inputs)


def test_groups_accept_numeric_names_and_column_key():
    frame = pd.DataFrame({"site": Y_TEST * 10, "x": X_TEST[:, 0]})
    cells = lb.Groups([20, 0, 10], key="site")
    table = evaluate(lambda frame: frame["x"].to_numpy() > 0, None, (frame, Y_TEST > 0), cells=cells).cells
    assert (
        dict(zip(table["name"], table["val_count"], strict=True))
        == frame["site"].astype(str).value_counts().to_dict()
    )
    assert lb.Groups([2, 0, 1], key=0)([torch.tensor([0, 2])]).tolist() == [1, 0]
    with pytest.raises(ValueError, match=r"\['5'\].*List every name"):
        lb.Groups([2, 0, 1], key=0)([torch.tensor([5])])


@pytest.mark.parametrize("loss", ["auto", "brier"])
def test_string_labels_with_class_absent_from_training(loss):
    model, cells = LogisticRegression().fit(X[Y < 2], CLASS_NAMES[Y[Y < 2]]), lb.Labels(["eel", "cat", "dog"])
    report = evaluate(model, None, (X_TEST, CLASS_NAMES[Y_TEST].tolist()), cells=cells, loss=loss)
    probabilities = np.pad(model.predict_proba(X_TEST), ((0, 0), (0, 1)))
    losses = (
        probabilities.argmax(1) != Y_TEST
        if loss == "auto"
        else ((probabilities - np.eye(3)[Y_TEST]) ** 2).sum(1) / 2
    )
    assert report.cells["val_loss"] == pytest.approx([losses[label == Y_TEST].mean() for label in (2, 0, 1)])
    if loss == "auto":
        assert report == evaluate(
            lambda x: model.predict(x), None, (X_TEST, pd.Series(CLASS_NAMES[Y_TEST])), cells=cells
        )


def test_labels_not_starting_at_zero():
    for y in (Y_TEST + 1, np.where(Y_TEST > 0, 1.0, -1.0)):
        model = LogisticRegression().fit(X_TEST[:40], y[:40])
        assert evaluate(model, None, (X_TEST, y))["estimate/val_loss"] == pytest.approx(
            1 - model.score(X_TEST, y)
        )
    with pytest.raises(ValueError, match="Subtract 1 from labels that start at 1"):
        evaluate(Net().net, None, (X_TEST, Y_TEST + 1))
    with pytest.raises(ValueError, match="Turn labels such as -1 and"):
        evaluate(nn.Linear(6, 1), None, (X_TEST, y))


def test_integer_regression_targets_do_not_define_cells():
    tokens, prices = np.random.default_rng(0).integers(200_000, size=(2, 300_000))
    report = evaluate(
        lambda x: x * 1.0,
        None,
        (tokens, prices // 2 * 2 + 1),
        loss="absolute_error",
        natural_repeats=True,
        batch_size=10**5,
    )
    assert report.num_cells == 1


def iter_with_key_removed(document):
    """Yield variants of `document` that each lack one required key, including nested keys."""
    for key, value in document.items():
        if key != "mode":  # Results of the first release have no "mode".
            yield {name: item for name, item in document.items() if name != key}
        if key in ("cells", "plateau", "latest"):
            yield from ({**document, key: part} for part in iter_with_key_removed(value))
        elif key in ("tracks", "witnesses"):
            yield from ({**document, key: [part]} for part in iter_with_key_removed(value[0]))


def test_stored_document_with_missing_key_raises():
    bounds = fit()[0]
    result = lb.select_model(lb.Subsets(6, max_size=1), lb.LeastSquares(), X, Y)
    documents_and_loaders = [
        (json.loads(bounds.report.to_json()), lb.BoundReport.from_dict),
        (bounds.state_dict(), bounds.load_state_dict),
        (result.to_dict(), lb.SelectionResult.from_dict),
    ]
    for document, load in documents_and_loaders:
        for damaged in iter_with_key_removed(document):
            with pytest.raises(ValueError, match="lacks|'format'"):
                load(damaged)
