"""Tests that a mask is rejected if masked inputs can reach the output by another path."""

import pytest
import torch
from torch import nn
from torch.utils import data

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    InitialWeightRecorder,
    Regressor,
    build_seeded,
    create_dataset,
    fit_with_selection,
    pl,
)


class BypassRegressor(Regressor):
    def __init__(self, front=None, skip=False):
        pl.LightningModule.__init__(self)
        self.front, self.net, self.skip = front or nn.Identity(), Regressor().net, skip
        self.gate = nn.Parameter(torch.zeros(()))
        self.hparams.lr = 0.01

    def forward(self, x):
        return self.net(self.front(x))[:, 0] + (self.gate * x[:, 1] if self.skip else 0)


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (lb.Subsets(3), {"front": nn.LayerNorm(3)}),
        (lb.Subsets(3), {"skip": True}),
        (lb.Partitions(3), {"skip": True}),
        (lb.Partitions(3), {"front": nn.BatchNorm1d(3)}),
    ],
)
def test_mask_bypass_is_rejected_before_any_job(space, settings):
    InitialWeightRecorder.starts.clear()
    with pytest.raises(ValueError, match="still reach the output by another path"):
        fit_with_selection(
            space,
            BypassRegressor(**settings),
            fold_trainer={"callbacks": [InitialWeightRecorder()]},
            search="backward",
        )
    assert not InitialWeightRecorder.starts


@pytest.mark.parametrize("space", [lb.Subsets(3), lb.Partitions(3)])
def test_leak_check_handles_unscaled_inputs(space):
    x, y = create_dataset().tensors
    unscaled = data.DataLoader(data.TensorDataset(x * torch.tensor([1e3, 1, 1e-2]) + 1e4, y), 16)
    assert fit_with_selection(space, build_seeded(BypassRegressor), unscaled).result.exact
    with pytest.raises(ValueError, match="still reach the output by another path"):
        fit_with_selection(space, build_seeded(BypassRegressor, skip=True), unscaled)


class SplitInputRegressor(BypassRegressor):
    def forward(self, parts):
        return super().forward(torch.cat([parts["left"], parts["right"]], dim=1))


def test_leak_check_handles_concatenated_inputs():
    x, y = create_dataset().tensors
    parts = data.DataLoader(data.StackDataset(data.StackDataset(left=x[:, :1], right=x[:, 1:]), y), 16)
    assert not fit_with_selection(lb.Subsets(3), SplitInputRegressor(), parts).result.errors
    with pytest.raises(ValueError, match="still reach the output by another path"):
        fit_with_selection(lb.Subsets(3), SplitInputRegressor(front=nn.LayerNorm(3)), parts)


@pytest.mark.slow
def test_non_leaking_paths_are_accepted():
    assert not fit_with_selection(lb.Subsets(3), BypassRegressor(front=nn.BatchNorm1d(3))).result.errors
    assert not fit_with_selection(lb.Subsets(3, always=[1]), BypassRegressor(skip=True)).result.errors
    hidden = fit_with_selection(lb.Subsets(2, max_size=1), build_seeded(width=2), weight="net.2").module
    assert hidden.net[2].weight.count_nonzero() <= 1
