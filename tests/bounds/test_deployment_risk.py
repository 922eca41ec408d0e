"""`risk_on` tests whether new inputs resemble the held-out ones, also after a report is stored."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.datasets import load_digits

import lightning_bounds as lb
from lightning_bounds.cells._shift_detection import CellReference
from tests.callbacks.bounds.helpers import TEST, fit
from tests.test_damaged_documents import assert_rejected, set_value

TESTS = Path(__file__).parents[1]
X, NEW_X = np.random.default_rng(0).normal(size=(2, 3000, 6))


def predict(inputs):
    return (np.asarray(inputs)[:, 0] > 0).astype(int)


def evaluate(inputs=X, **options):
    return lb.evaluate(predict, None, (inputs, predict(X)), progress=False, **options)


def reload_report(report):
    return lb.BoundReport.from_json(report.to_json())


@pytest.fixture(scope="module")
def report():
    return evaluate()


@pytest.mark.parametrize("row_count", [60, 3000])
@pytest.mark.parametrize("offset", [100, [1.5, 0, 0, 0, 0, 0]])
def test_bound_holds_for_shifted_inputs(report, offset, row_count):
    """The labels are those of the inputs before the shift, so the true risk is known."""
    true_risk = stats.norm.cdf(np.ravel(offset)[0]) - 0.5
    result = report.risk_on(NEW_X[:row_count] + offset)
    assert result.bound >= true_risk
    assert "count as the worst loss" in str(result)


def test_unshifted_inputs_rarely_fail(report):
    rng = np.random.default_rng(1)
    results = [report.risk_on(rng.normal(size=(size, 6))) for size in [50, 500] * 20]
    assert sum(bool(result.shifted_cells) for result in results) <= 1
    counts = np.bincount(report.partition(NEW_X), minlength=report.num_cells)
    assert report.risk_on(NEW_X).bound == report.risk_on(counts=counts).bound < 0.1
    assert "not compared" in str(report.risk_on(counts=counts))


def test_only_the_shifted_cell_counts_as_worst_loss():
    report = evaluate(cells=lb.Cells(lambda x: x[:, 0] > 1, 2))
    is_shifted = NEW_X[:, 0] > 1
    result = report.risk_on(NEW_X + np.outer(is_shifted, [0, 0, 2, 0, 0, 0]))
    assert (result.shifted_cells, result.estimate) == ((1,), pytest.approx(is_shifted.mean()))
    assert is_shifted.mean() < result.bound < is_shifted.mean() + 0.05
    assert report.risk_on(NEW_X[is_shifted]).shifted_cells == ()


def test_decision_agrees_with_scipy():
    rng = np.random.default_rng(0)
    values = np.sort(rng.normal(size=(400, 1)), 0).astype("f")
    reference, decisions = CellReference(np.array([400]), values, 1, False), []
    for offset in np.linspace(-0.5, 0.5, 41):
        new_values = (rng.normal(size=(300, 1)) + offset).astype("f")
        p_value = stats.ks_2samp(values[:, 0], new_values[:, 0]).pvalue
        decisions.append(reference.find_shifted_cells(np.zeros(300, int), new_values)[0])
        assert 0.003 < p_value < 0.005 or decisions[-1] == (p_value < 0.005)
    assert 10 < sum(decisions) < 31


def test_inverted_images_fail_and_clean_images_pass():
    images = np.random.default_rng(0).permutation(load_digits().images)[:, None] / 16
    test = (images[:900], np.zeros(900, int))
    report = reload_report(lb.evaluate(lambda x: np.zeros(len(x), int), None, test, progress=False))
    assert report.risk_on(images[900:]).shifted_cells == ()
    assert report.risk_on(1 - images[900:]).bound == 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("cells", ["auto", 1, lb.Cells(predict, 2)])
def test_missing_values_are_rejected(value, cells):
    inputs = NEW_X.copy()
    inputs[-1, 3] = value
    with pytest.raises(ValueError, match="NaN or infinite"):
        evaluate(cells=cells).risk_on(inputs)


def test_missing_values_are_compared_if_held_out_inputs_have_them():
    def remove_values(inputs, period):
        inputs = inputs.copy()
        inputs[::period, 3] = np.nan
        return inputs

    report = reload_report(evaluate(remove_values(X, 10), cells=3))
    assert report.risk_on(remove_values(NEW_X, 10)).shifted_cells == ()
    assert report.risk_on(remove_values(NEW_X, 1)).bound == 1


@pytest.mark.parametrize(
    "cells",
    ["auto", 1, lb.Voronoi(np.eye(6), independent=True), lb.Product(3, lb.Voronoi(np.eye(6), "float"))],
)
def test_loaded_report_gives_the_same_risk(cells):
    report = evaluate(pd.DataFrame(X, columns=list("abcdef")), cells=cells)
    loaded = reload_report(report)
    for offset in (0, 0.3):
        frame = pd.DataFrame(NEW_X + offset, columns=list("abcdef"))
        assert loaded.risk_on(frame.iloc[:, ::-1]) == report.risk_on(frame)
    assert loaded.to_json() == report.to_json()


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (lb.Cells(predict, 2), "a function or an encoder"),
        (lb.FeatureCells(torch.as_tensor, 3), "a function or an encoder"),
        (lb.Labels(2), "labels"),
    ],
)
def test_loaded_report_explains_missing_partition(cells, reason):
    loaded = reload_report(reload_report(evaluate(cells=cells)))
    with pytest.raises(ValueError, match=f"{reason}.*pass counts="):
        loaded.risk_on(NEW_X)


@pytest.mark.parametrize("path", ["fixtures/report_v1.json", "released/0.2.0/report.json"])
def test_earlier_versions_migrate(path):
    report = lb.BoundReport.from_json(TESTS / path)
    assert (report.to_dict()["version"], reload_report(report)) == (3, report)
    assert report.risk_on(counts=report.cells["val_count"]).samples == report.val_samples
    with pytest.raises(ValueError, match="earlier release"):
        reload_report(report).risk_on(NEW_X)


def test_callback_report_is_stored_in_json_but_not_in_checkpoints():
    report, inputs = fit()[0].report, TEST.tensors[0]
    assert reload_report(report).risk_on(inputs).shifted_cells == ()
    assert reload_report(report).risk_on(inputs + 100).bound == 1
    with pytest.raises(ValueError, match="checkpoint"):
        lb.BoundReport.from_dict(report.to_state(complete=True)).risk_on(inputs)


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        ((), 3, "partition must be a mapping"),
        (("factors",), [], "The number of cells of partition must be 27, but is 1"),
        (("factors", 0, "backend"), "gpu", "['backend'] must be 'auto' or"),
        (("factors", 0, "centroids", "shape"), [27, 5], "the shape of 162 values"),
        (("factors", 0, "centroids", "values", 0), "O", "The dtype of"),
        (("factors", 0, "centroids", "values", 1), "AAAA", "malformed"),
        (("factors", 0, "pooling", "grid"), [0], "['grid'][0] must be an integer from 1"),
        (("columns",), "abc", "a list of strings or integers"),
        (("reference", "counts", 0), -1, "['counts'][0] must be an integer from 0"),
        (("reference", "block_count"), 2, "The shape of partition['reference']['statistics']"),
        (("reference", "has_missing_values"), "no", "must be True or False"),
    ],
)
def test_invalid_partition_is_rejected(report, keys, value, cause):
    document = set_value(json.loads(report.to_json()), ("partition", *keys), value)
    assert_rejected(lb.BoundReport, json.dumps(document), cause)
