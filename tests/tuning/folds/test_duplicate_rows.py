"""Tests that no fold is scored on a duplicate of one of its training rows."""

import numpy as np
import pytest
import torch
from sklearn.model_selection import StratifiedKFold
from torch import nn
from torch.utils import data

import lightning_bounds as lb
from tests.tuning.folds.test_fold_scoring import Classifier
from tests.tuning.helpers.models import build_seeded, fit_with_selection


class MemorizingClassifier(Classifier):
    def __init__(self):
        super().__init__(lr=0.05)
        self.net = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))


def run_search(x, y, **options):
    train = data.DataLoader(data.TensorDataset(x, y), 100)
    options = {"loss": "auto", "trainer": {"max_epochs": 10}, **options}
    return fit_with_selection(
        lb.Grid(weight_decay=[0.0]), build_seeded(MemorizingClassifier), train, **options
    ).result


def create_random_labels(row_count):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(row_count, 30, generator=generator), torch.randint(
        2, (row_count,), generator=generator
    ).float()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cv": 0.3},
        {"cv": StratifiedKFold(5, shuffle=True, random_state=0)},
        {"groups": np.arange(600) // 2},
    ],
)
@pytest.mark.slow
def test_duplicated_random_labels_have_chance_risk(options):
    x, y = create_random_labels(200)
    result = run_search(x.repeat(3, 1), y.repeat(3), **options)
    assert result.risk == pytest.approx(0.5, abs=0.12)
    assert result.interval is None
    assert "400 of the 600 rows duplicate" in result.notes[0]


def test_natural_repeats_disables_duplicate_grouping():
    x, y = create_random_labels(200)
    result = run_search(x.repeat(3, 1), y.repeat(3), natural_repeats=True)
    assert result.risk < 0.2
    assert result.interval is not None


def test_discrete_inputs_keep_interval():
    x, y = create_random_labels(600)
    x = (x > 0).float() * (torch.arange(30) < 4)
    assert run_search(x, y).interval is not None
