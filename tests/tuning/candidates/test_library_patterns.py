"""Tests of searches over modules and loaders that are written like those of libraries built on Lightning."""

from collections import UserDict

import pytest
import torch
from torch import nn
from torch.utils import data

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    create_dataset,
    cross_validate_manually,
    fit_with_selection,
    pl,
)

RATES = [0.01, 0.1]


def assert_manual_risks(selection, modules, **options):
    for risks, module in zip(selection.result.fold_risks, modules, strict=True):
        assert risks == pytest.approx(cross_validate_manually(module, create_dataset(), **options), rel=1e-4)


class ListIndexedRows(data.Dataset):
    def __init__(self):
        self.rows = create_dataset()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, indices):
        return self.rows[list(indices)]


@pytest.mark.parametrize("stacked", [False, True])
def test_batch_sampler_as_sampler(stacked):
    rows = ListIndexedRows()
    sampler = data.BatchSampler(data.SequentialSampler(rows), 16, drop_last=False)
    train = data.DataLoader(rows, batch_size=None, sampler=sampler)
    selection = fit_with_selection(lb.Grid(lr=RATES), None, train, stacked=stacked)
    assert_manual_risks(selection, [build_seeded(lr=lr) for lr in RATES])


def test_boolean_column_in_rows():
    rows = data.TensorDataset(*create_dataset().tensors, torch.ones(61, dtype=torch.bool))
    selection = fit_with_selection(lb.Grid(lr=RATES), None, data.DataLoader(rows, 16))
    assert_manual_risks(selection, [build_seeded(lr=lr) for lr in RATES])


class CachingConfig(UserDict):
    def __getitem__(self, key):
        self.last_key = key
        return self.data[key]


class ConfiguredBase(pl.LightningModule):
    forward, training_step = Regressor.forward, Regressor.training_step
    validation_step = Regressor.validation_step

    def __init__(self, config, optimizer_class=torch.optim.Adam, **kwargs):
        super().__init__()
        self.save_hyperparameters(config)
        self.optimizer_class, self.kwargs = optimizer_class, kwargs
        width = config["width"]
        self.net = nn.Sequential(nn.Linear(kwargs["shapes"]["inputs"], width), nn.Tanh(), nn.Linear(width, 1))

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), self.hparams["learning_rate"])


class ConfiguredRegressor(ConfiguredBase):
    def __init__(self, config, **kwargs):
        super().__init__(config, **kwargs)


def create_configured_module(**changes):
    config, shapes = {"learning_rate": 0.05, "width": 8, **changes}, CachingConfig(inputs=3, outputs=1)
    module = build_seeded(ConfiguredRegressor, config, optimizer_class=torch.optim.SGD, shapes=shapes)
    assert shapes["outputs"] == 1
    return module


def test_arguments_in_stored_kwargs():
    selection = fit_with_selection(lb.Grid(learning_rate=RATES), create_configured_module())
    assert_manual_risks(selection, [create_configured_module(learning_rate=lr) for lr in RATES])


def test_cache_in_mapping_argument_is_no_edit():
    selection = fit_with_selection(lb.Grid(width=[8, 3]), create_configured_module())
    expected = cross_validate_manually(create_configured_module(), create_dataset())
    assert selection.result.fold_risks[0] == pytest.approx(expected, rel=1e-4)
    assert selection.module.net[0].out_features == selection.result.best["width"]


class Scaler(nn.Module, pl.Callback):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def on_train_epoch_end(self, trainer, module):
        self.log("factor", self.factor)


class ScaledRegressor(Regressor):
    def __init__(self, width=8, scaler: nn.Module | bool = True):
        pl.LightningModule.__init__(self)
        self.save_hyperparameters(ignore=["scaler"])
        self.net = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))
        self.scaler = Scaler(1 / width) if scaler is True else scaler

    def forward(self, x):
        return super().forward(x * self.scaler.factor)

    def configure_callbacks(self):
        return self.scaler

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


@pytest.mark.parametrize("factor", [None, 3.0])
def test_component_that_is_passed_or_created_by_default(factor):
    def create_module(width):
        return build_seeded(ScaledRegressor, width, True if factor is None else Scaler(factor))

    selection = fit_with_selection(lb.Grid(width=[2, 4]), create_module(8), seed=0)
    assert_manual_risks(selection, [create_module(2), create_module(4)])
    assert selection.trainer.callback_metrics["factor"] == (factor or 1 / selection.result.best["width"])


class Registry(type):
    pass


class Registered(metaclass=Registry):
    scale = 1.0


class RegistryRegressor(Regressor):
    def forward(self, x):
        return super().forward(x * Registered.scale)


def test_class_with_metaclass():
    selection = fit_with_selection(lb.Grid(lr=RATES), build_seeded(RegistryRegressor, lr=0.5))
    assert_manual_risks(selection, [build_seeded(lr=lr) for lr in RATES])
