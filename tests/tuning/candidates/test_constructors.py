"""Tests that a candidate is built from the original constructor arguments, even if the constructor mutates them."""

import dataclasses

import pytest
import torch
from torch import nn

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    create_dataset,
    cross_validate_manually,
    fit_with_selection,
    pl,
)


class BaseModule(pl.LightningModule):
    forward, training_step = Regressor.forward, Regressor.training_step
    rates = (0.1, 0.1)

    def __init__(self, net=None):
        super().__init__()
        self.net = create_network() if net is None else net

    def configure_optimizers(self):
        layers = zip(self.net[::2], self.rates, strict=True)
        return torch.optim.Adam([{"params": layer.parameters(), "lr": rate} for layer, rate in layers])


def create_network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


@dataclasses.dataclass(frozen=True)
class DataclassConfig:
    lr: float
    head: float | None = None

    def __post_init__(self):
        object.__setattr__(self, "head", self.head or self.lr / 10)


class PlainConfig:
    def __init__(self, lr):
        self.lr, self.head = lr, lr / 10


class ConfigAttribute(BaseModule):
    def __init__(self, config):
        super().__init__()
        self.config = config

    @property
    def rates(self):
        return self.config.lr, self.config.head


class FillsConfigDefaults(BaseModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()
        config.setdefault("head", config["lr"] / 10)
        self.rates = config["lr"], config["head"]


class DerivesDefaultArgument(BaseModule):
    def __init__(self, lr, head=None):
        super().__init__()
        if head is None:
            head = lr / 10
        self.save_hyperparameters()
        self.rates = lr, head


class RenamesSelf(BaseModule):
    def __init__(this, model, lr):
        super().__init__()
        this.net = model
        this.lr = lr
        this.rates = lr, lr


class FreezesArgument(BaseModule):
    def __init__(self, net, frozen):
        super().__init__(net)
        self.save_hyperparameters(ignore=["net"])
        net[:frozen].requires_grad_(False)


class ScalesArgument(BaseModule):
    def __init__(self, lr=0.01, devices=1):
        super().__init__()
        self.lr = lr * devices
        self.rates = self.lr, self.lr


class ReplacesArgumentLayer(BaseModule):
    def __init__(self, net, linear):
        super().__init__(net)
        self.save_hyperparameters(ignore=["net"])
        if linear:
            net[1] = nn.Identity()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_module", "axis", "values"),
    [
        (lambda lr: ConfigAttribute(DataclassConfig(lr)), "lr", [0.001, 0.1]),
        (lambda lr: ConfigAttribute(DataclassConfig(lr, head=0.3)), "lr", [0.001, 0.1]),
        (lambda lr: ConfigAttribute(PlainConfig(lr)), "lr", [0.001, 0.1]),
        (lambda lr: FillsConfigDefaults({"lr": lr}), "lr", [0.001, 0.1]),
        (lambda lr: FillsConfigDefaults({"lr": lr, "head": 0.3}), "lr", [0.001, 0.1]),
        (DerivesDefaultArgument, "lr", [0.001, 0.1]),
        (lambda lr: DerivesDefaultArgument(lr, 0.3), "lr", [0.001, 0.1]),
        (lambda lr: RenamesSelf(create_network(), lr), "lr", [0.001, 0.1]),
        (lambda frozen: FreezesArgument(create_network(), frozen), "frozen", [1, 0]),
        (lambda linear: ReplacesArgumentLayer(create_network(), linear), "linear", [False, True]),
    ],
)
def test_candidates_match_manually_built_modules(create_module, axis, values):
    result = fit_with_selection(
        lb.Grid({axis: values}), build_seeded(create_module, values[0]), stacked=False
    ).result
    expected = [
        cross_validate_manually(build_seeded(create_module, value), create_dataset()) for value in values
    ]
    assert result.fold_risks.tolist() == [pytest.approx(row, rel=1e-4) for row in expected]


def test_unrecoverable_arguments_are_rejected():
    with pytest.raises(ValueError, match=r"unsaved arguments \['lr', 'devices'\]"):
        fit_with_selection(lb.Grid(lr=[0.01, 0.1]), ScalesArgument(0.01, devices=8))
    with pytest.raises(ValueError, match=r"has overwritten net\.1 .*build="):
        fit_with_selection(lb.Grid(linear=[False, True]), ReplacesArgumentLayer(create_network(), True))
