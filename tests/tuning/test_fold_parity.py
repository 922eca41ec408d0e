"""`select_model` and `ModelSelection` split the same data in the same way."""

import numpy as np
import pytest
import torch
from sklearn.model_selection import KFold
from torch.utils.data import DataLoader, TensorDataset

import lightning_bounds as lb
from lightning_bounds.selection import _select_model as _select
from lightning_bounds.tuning import _coordinator
from tests.tuning.helpers.models import Regressor, build_seeded, fit_with_selection

RNG = np.random.default_rng(0)
INPUTS, LABELS = RNG.normal(size=(120, 3)), RNG.integers(2, size=120)
TRIPLED, ONE_DUPLICATE = np.tile(np.arange(40), 3), np.r_[:119, 0]
CATEGORIES = np.c_[RNG.integers(50, size=120), np.zeros((120, 2))]
# Inputs, labels, and for each row the original that it duplicates, or None if the folds must ignore repeats.
DATASETS = {
    "distinct": (INPUTS, LABELS, None),
    "tripled": (INPUTS[TRIPLED], LABELS[TRIPLED], TRIPLED),
    "one duplicate": (INPUTS[ONE_DUPLICATE], LABELS[ONE_DUPLICATE], ONE_DUPLICATE),
    "id column": (np.c_[INPUTS[TRIPLED, :2], np.arange(120)], LABELS[TRIPLED], TRIPLED),
    "categorical": (CATEGORIES, LABELS, None),
}


@pytest.mark.parametrize(
    "cv", [3, 0.3, KFold(3, shuffle=True, random_state=1)], ids=["count", "fraction", "splitter"]
)
@pytest.mark.parametrize("name", DATASETS)
def test_both_interfaces_draw_the_same_folds(name, cv, monkeypatch):
    inputs, labels, originals = DATASETS[name]
    inputs, labels, drawn_folds = inputs.astype("float32"), labels.astype("float32"), []

    def record_folds(*args, folds, **kwargs):
        drawn_folds.append([(training.tolist(), validation.tolist()) for training, validation in folds])
        return lb.selection.run_selection(*args, folds=folds, **kwargs)

    for module in (_select, _coordinator):
        monkeypatch.setattr(module, "run_selection", record_folds)
    lb.select_model(lb.Subsets(3, always=[0, 1, 2]), lb.LeastSquares(), inputs, labels, cv=cv)
    loader = DataLoader(TensorDataset(torch.tensor(inputs), torch.tensor(labels)), 50)
    fit_with_selection(
        lb.Grid(lr=[0.01]), build_seeded(Regressor), loader, cv=cv, stacked=False, trainer={"max_epochs": 1}
    )

    assert drawn_folds[0] == drawn_folds[1]
    if originals is None:
        expected = lb.selection.make_folds(120, cv)
        assert drawn_folds[0] == [
            (training.tolist(), validation.tolist()) for training, validation in expected
        ]
    else:
        for training, validation in drawn_folds[0]:
            assert set(originals[training]).isdisjoint(originals[validation])
