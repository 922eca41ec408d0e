"""`groups=`, tested on patients that have several correlated rows each."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch.utils.data import StackDataset, Subset, TensorDataset

import lightning_bounds as lb
from tests import reference
from tests.callbacks.bounds.helpers import TRAIN, VAL, Net, compute_errors, fit, make_loader

RNG = np.random.default_rng(0)
PATIENTS = RNG.permutation(np.repeat(np.arange(60), np.arange(60) % 5 + 1))
X, Y = RNG.normal(size=(len(PATIENTS), 2)), PATIENTS % 4 == 0
NAMES = np.array([f"patient {number}" for number in PATIENTS])


def predict(inputs):
    return np.asarray(inputs["a"] if hasattr(inputs, "columns") else inputs[:, 0]) > 1


def compute_expected_summary(losses, groups, delta=0.05):
    """Return the expected mean loss, risk bound and group count, with one mean loss for each group."""
    means = pd.Series(losses).groupby(np.asarray(groups)).mean().to_numpy()
    return [pytest.approx(means.mean()), reference.approx_gaffke(means, delta), len(means)]


def summarize_report(report):
    return [report["estimate/val_loss"], report.risk_bound, report.groups]


@pytest.mark.parametrize(
    ("inputs", "groups"),
    [
        (X, PATIENTS),
        (X, NAMES.tolist()),
        (X, pd.Series(NAMES, index=PATIENTS, dtype="category")),
        (X, torch.tensor(PATIENTS / 7)),
        (pd.DataFrame({"a": X[:, 0], "patient": NAMES}), "patient"),
        (pl.DataFrame({"a": X[:, 0], "patient": PATIENTS}), "patient"),
        (np.c_[X, PATIENTS], lambda batch: batch[0][:, 2]),
    ],
)
def test_each_group_counts_once(inputs, groups):
    report = lb.evaluate(predict, None, (inputs, Y), groups=groups, batch_size=50, cells=1, progress=False)
    assert summarize_report(report) == compute_expected_summary(predict(X) != Y, PATIENTS)
    assert (report.val_samples, report.cells["interval_count"].sum()) == (len(Y), 60)
    assert "the 60 held-out groups are i.i.d." in report.guarantee


def test_compare_accepts_groups():
    result = lb.compare([predict, lambda x: ~predict(x)], None, (X, Y), groups=PATIENTS, progress=False)
    assert summarize_report(result[0]) == compute_expected_summary(predict(X) != Y, PATIENTS, 0.025)


@pytest.mark.slow
def test_correlated_rows_need_groups_for_valid_bound():
    """A patient's 10 rows are all correct or, with probability 0.3, all misclassified."""
    violation_counts = np.zeros(2)
    for seed in range(60):
        rng, patients = np.random.default_rng(seed), np.arange(2000) // 10
        data = rng.normal(size=(2000, 1)), (rng.random(200) < 0.3)[patients]
        options = {"cells": 1, "batch_size": 2000, "progress": False}
        reports = [lb.evaluate(lambda x: x > 9, None, data, groups=g, **options) for g in (None, patients)]
        violation_counts += [report.risk_bound < 0.3 for report in reports]
    assert violation_counts[0] >= 10
    assert violation_counts[1] <= 3


def test_equal_rows_within_group_are_not_duplicates():
    rows = np.repeat(np.arange(100), 4)
    assert lb.evaluate(predict, None, (X[rows], Y[rows]), groups=rows, progress=False).copies == 0


class DictBatchNet(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch["x"], batch["y"]), batch_idx)

    def validation_step(self, batch, batch_idx):
        super().validation_step((batch["x"], batch["y"]), batch_idx)


def make_patient_loader(data, first_patient_id, **options):
    """Return a loader of dict batches with three rows for each patient, numbered from `first_patient_id`."""
    patients = [f"p{first_patient_id + row // 3}" for row in range(len(data))]
    return make_loader(StackDataset(x=data.tensors[0], y=data.tensors[1], patient=patients), **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*shuffling enabled")
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("groups", ["patient", np.arange(101) // 3])
def test_callback_accepts_groups(groups, shuffle):
    bounds, model, _ = fit(
        lb.GeneralizationBounds(groups=groups),
        DictBatchNet(),
        make_patient_loader(TRAIN, 0),
        make_patient_loader(VAL, 100, shuffle=shuffle),
    )
    assert summarize_report(bounds.report) == compute_expected_summary(
        compute_errors(model, VAL), np.arange(101) // 3, 0.05 / 4
    )


def test_group_in_both_splits_is_rejected():
    with pytest.raises(ValueError, match="2 groups have samples in both"):
        fit(
            lb.GeneralizationBounds(groups="patient"),
            DictBatchNet(),
            make_patient_loader(TRAIN, 0),
            make_patient_loader(VAL, 65),
        )
    with pytest.raises(ValueError, match="2 groups have samples in both"):
        lb.evaluate(
            DictBatchNet(),
            make_patient_loader(TRAIN, 0),
            make_patient_loader(VAL, 65),
            groups="patient",
            train_samples=5,
            progress=False,
        )
    row_groups = np.arange(200) // 3
    for split_index, is_disjoint in ((150, True), (151, False)):
        datasets = Subset(TRAIN, range(split_index)), Subset(TRAIN, range(split_index, 200))
        if is_disjoint:
            assert lb.evaluate(Net(), *datasets, groups=row_groups, progress=False).groups == 17
        else:
            with pytest.raises(ValueError, match="Split by group"):
                lb.evaluate(Net(), *datasets, groups=row_groups, progress=False)


def test_validation_group_labels_are_not_reused_for_test_data():
    _, model, trainer = fit(lb.GeneralizationBounds(groups=np.arange(101) // 3))
    with pytest.raises(ValueError, match="pass their key"):
        trainer.test(model, make_loader(TensorDataset(-VAL.tensors[0], VAL.tensors[1])))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (PATIENTS[1:], "179 entries"),
        ("site", "no key or column 'site'"),
        ([None, *NAMES[1:]], "missing label"),
        (X, "shape"),
    ],
)
def test_invalid_groups_raise(groups, message):
    with pytest.raises(ValueError, match=message):
        lb.evaluate(predict, None, (X, Y), groups=groups, progress=False)
