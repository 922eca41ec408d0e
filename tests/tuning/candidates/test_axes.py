"""Tests that a `Grid` axis reaches the constructor, a configuration, the optimizer or the data, and has an effect."""

from argparse import Namespace
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn, optim
from torch.utils import data

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    InitialWeightRecorder,
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    cross_validate_manually,
    fit_with_selection,
    get_job_group,
    pl,
)

RATES = [0.001, 0.1]


class MinimalModule(pl.LightningModule):
    forward, training_step = Regressor.forward, Regressor.training_step

    def configure_optimizers(self):
        return optim.Adam(self.parameters(), self.lr)


def create_layers(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))


def check_axis(axis, values, create_module, create_reference=None, create_data=create_loader):
    """Assert that the fold risks and the refit match those of manually built modules, and return the callback."""
    create_reference = create_reference or (lambda value: create_module(**{axis: value}))
    selection = fit_with_selection(lb.Grid({axis: values}), build_seeded(create_module), create_data())
    expected = [
        cross_validate_manually(build_seeded(create_reference, value), create_dataset()) for value in values
    ]
    np.testing.assert_allclose(selection.result.fold_risks, expected, rtol=2e-4)
    reference = build_seeded(create_reference, selection.result.best[axis])
    pl.Trainer(**QUIET_TRAINER, max_epochs=2).fit(reference, create_data())
    torch.testing.assert_close(selection.module.state_dict(), reference.state_dict())
    return selection


class UnsavedArguments(MinimalModule):
    def __init__(self, inputs, width=4, dropout=0.0, lr=0.03):
        super().__init__()
        self.columns = inputs
        self.lr = lr
        self.dropout = nn.Dropout(dropout)
        self.net = nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, 1))


class EncoderWrapper(MinimalModule):
    def __init__(self, body, width=4, lr=0.03):
        super().__init__()
        self.save_hyperparameters(ignore=["body"])
        self.encoder = body
        self.lr = lr
        self.net = nn.Sequential(self.encoder, *create_layers(width))


class DiscardsWidthArgument(MinimalModule):
    def __init__(self, width, lr=0.03):
        super().__init__()
        self.lr = lr
        self.net = create_layers(width)


class DescribesLayerArgument(MinimalModule):
    """Module whose `hparams["body"]` is a description of the `body` argument, not the argument itself."""

    def __init__(self, body, lr=0.03):
        super().__init__()
        self.save_hyperparameters(ignore=["body"])
        self.hparams["body"] = {"width": body[0].out_features}
        self.net, self.lr = body, lr
        self.body = body


class ReassignsArgument(MinimalModule):
    def __init__(self, body, lr=0.03):
        super().__init__()
        self.save_hyperparameters()
        body = create_layers(**body)
        self.net = body
        self.lr = lr


class MetricArgument(MinimalModule):
    """Module whose saved dict Lightning mistakes for `metric`, because `Metric.__eq__` is always truthy."""

    def __init__(self, metric, lr=0.03):
        super().__init__()
        self.save_hyperparameters({"lr": lr})
        self.metric, self.net, self.lr = metric.clone(), create_layers(), self.hparams.lr


@pytest.mark.parametrize(
    ("axis", "values", "create_module"),
    [
        ("lr", RATES, lambda **values: DescribesLayerArgument(create_layers(), **values)),
        ("lr", RATES, partial(ReassignsArgument, {"width": 5})),
        ("lr", RATES, partial(MetricArgument, torchmetrics.MeanSquaredError())),
        ("lr", RATES, partial(UnsavedArguments, 3)),
        ("lr", RATES, partial(UnsavedArguments, 3, width=7)),
        ("width", [2, 6], partial(UnsavedArguments, 3, lr=0.1)),
        ("lr", RATES, lambda **values: EncoderWrapper(nn.Linear(3, 3), **values)),
        ("lr", RATES, partial(DiscardsWidthArgument, 5)),
    ],
)
@pytest.mark.slow
def test_axis_with_unsaved_arguments(axis, values, create_module):
    check_axis(axis, values, create_module)


def test_ignored_layer_keeps_weights_in_wider_candidate():
    def create_module(**values):
        body = nn.Linear(3, 3)
        nn.init.eye_(body.weight)
        return EncoderWrapper(body, **values)

    InitialWeightRecorder.starts.clear()
    fit_with_selection(
        lb.Grid(width=[2, 6]), create_module(), fold_trainer={"callbacks": [InitialWeightRecorder()]}
    )
    assert [start["net.1.weight"][0].shape[0] for start in InitialWeightRecorder.starts] == [2] * 3 + [6] * 3
    assert all(
        torch.equal(start["encoder.weight"][0], torch.eye(3)) for start in InitialWeightRecorder.starts
    )


def test_unrecoverable_argument_is_rejected():
    class DerivesFromArguments(MinimalModule):
        def __init__(self, width, lr=0.03):
            super().__init__()
            self.lr = lr
            self.build(width)

        def build(self, width):
            self.net, self.floor = create_layers(width), self.lr / 10

    with pytest.raises(ValueError, match=r"does not keep its arguments \['width'\].*save_hyperparameters"):
        fit_with_selection(lb.Grid(lr=RATES), DerivesFromArguments(4))
    with pytest.raises(ValueError, match=r"dropout.p is not as .* unsaved arguments .*'dropout'.* build="):
        fit_with_selection(lb.Grid(width=[2, 6]), UnsavedArguments(3, dropout=0.3))


@dataclass(frozen=True)
class FrozenConfig:
    width: int
    lr: float


class ConfigAttribute(MinimalModule):
    def __init__(self, config):
        super().__init__()
        self.config = config
        get = config.get if isinstance(config, dict) else partial(getattr, config)
        self.net, self.lr = create_layers(get("width")), get("lr")


class ConfigAsHyperparameters(MinimalModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.net, self.lr = create_layers(self.hparams.width), self.hparams.lr


@pytest.mark.parametrize(("axis", "values"), [("lr", RATES), ("config.width", [2, 6])])
@pytest.mark.parametrize(
    ("module_class", "config_class"),
    [
        (ConfigAttribute, dict),
        (ConfigAttribute, Namespace),
        (ConfigAttribute, FrozenConfig),
        (ConfigAsHyperparameters, dict),
        (ConfigAsHyperparameters, Namespace),
    ],
)
@pytest.mark.slow
def test_axis_targets_config_entry(axis, values, module_class, config_class):
    config, name = config_class(width=4, lr=0.03), axis.rpartition(".")[2]
    check_axis(
        axis,
        values,
        partial(module_class, config),
        lambda value: module_class(config_class(**{"width": 4, "lr": 0.03, name: value})),
    )
    assert config == config_class(width=4, lr=0.03), "the user's configuration is not mutated"


class InjectedOptimizer(MinimalModule):
    def __init__(self, optimizer, critic=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = create_layers()

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters())


def test_axis_targets_partial_keyword_and_rejects_ambiguous_name():
    def create_module(lr=0.03, **kwargs):
        return InjectedOptimizer(partial(optim.Adam, lr=lr), **kwargs)

    assert check_axis("lr", RATES, create_module).module.hparams.optimizer.keywords == {"lr": 0.1}
    with pytest.raises(ValueError, match=r"could be any of \['optimizer.lr', 'critic.lr'\]"):
        fit_with_selection(lb.Grid(lr=RATES), create_module(critic={"lr": 1.0}))


def create_fixed_optimizer_module(lr=0.03, weight_decay=0.0, scheduled=False):
    class FixedOptimizerModule(MinimalModule):
        def __init__(self, width):
            super().__init__()
            self.net = create_layers(width)

        def configure_optimizers(self):
            groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters(), "lr": 0.01}]
            optimizer = optim.AdamW(groups, lr=lr, weight_decay=weight_decay)
            return (
                ([optimizer], [optim.lr_scheduler.CosineAnnealingLR(optimizer, 2, 5e-4)])
                if scheduled
                else optimizer
            )

    return FixedOptimizerModule(4)


@pytest.mark.parametrize(("axis", "values"), [("lr", RATES), ("weight_decay", [0.0, 3.0])])
def test_axis_targets_optimizer_argument(axis, values):
    assert get_job_group(check_axis(axis, values, create_fixed_optimizer_module)) == ("stacked", None, "", 6)


def test_scheduler_uses_candidate_learning_rate_and_second_search_keeps_it():
    module = fit_with_selection(
        lb.Grid(learning_rate=RATES), build_seeded(create_fixed_optimizer_module, scheduled=True)
    ).module
    reference = build_seeded(create_fixed_optimizer_module, 0.1, scheduled=True)
    pl.Trainer(**QUIET_TRAINER, max_epochs=2).fit(reference, create_loader())
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    module.zero_grad()
    (optimizer,) = fit_with_selection(lb.Grid(weight_decay=[0.5]), module).trainer.optimizers
    assert (optimizer.defaults["lr"], optimizer.defaults["weight_decay"]) == (0.1, 0.5)


def test_learning_rate_alias_error_names_constructor_argument():
    with pytest.raises(ValueError, match="'learning_rate', which Regressor calls 'lr'"):
        fit_with_selection(lb.Grid(learning_rate=RATES))


class SplitDataModule(pl.LightningDataModule):
    def __init__(self, size=16, scale=1.0, seed=None):
        super().__init__()
        self.size, self.scale, self.seed = size, scale, seed

    def setup(self, stage):
        x, y = create_dataset(80).tensors
        generator = torch.default_generator if self.seed is None else torch.Generator().manual_seed(self.seed)
        self.train, self.held_out = data.random_split(
            data.TensorDataset(x * self.scale, y), [60, 20], generator
        )
        self.per_device = self.size // self.trainer.world_size

    def train_dataloader(self):
        return data.DataLoader(self.train, self.per_device)

    def val_dataloader(self):
        return data.DataLoader(self.held_out, 20)


@pytest.mark.parametrize(
    ("axis", "values", "seed"),
    [("size", [4, 32], None), ("data.size", [4, 32], 1), ("scale", [0.01, 2.0], 1)],
)
@pytest.mark.slow
def test_axis_targets_datamodule_argument(axis, values, seed):
    def fit_without_selection(value):
        module, reference_datamodule = (
            build_seeded(),
            SplitDataModule(seed=seed, **{axis.removeprefix("data."): value}),
        )
        pl.Trainer(**QUIET_TRAINER, max_epochs=2).fit(module, reference_datamodule)
        return module, reference_datamodule

    datamodule = SplitDataModule(seed=seed)
    selection = fit_with_selection(lb.Grid({axis: values}), build_seeded(), datamodule)
    for value, scores in zip(values, selection.result.fold_risks, strict=True):
        reference_datamodule = fit_without_selection(value)[1]
        expected = cross_validate_manually(
            build_seeded(),
            data.TensorDataset(*reference_datamodule.train[:]),
            batch_size=reference_datamodule.size,
        )
        assert scores == pytest.approx(expected, rel=2e-4)
    module, reference_datamodule = fit_without_selection(selection.result.best[axis])
    torch.testing.assert_close(selection.module.state_dict(), module.state_dict())
    assert (datamodule.size, datamodule.scale, datamodule.held_out.indices) == (
        reference_datamodule.size,
        reference_datamodule.scale,
        reference_datamodule.held_out.indices,
    )


def test_datamodule_axis_requires_seeded_split():
    with pytest.raises(ValueError, match="another training set than yours. Give its random split a seeded"):
        fit_with_selection(lb.Grid(scale=[0.01, 2.0]), None, SplitDataModule())


def test_checkpoint_restores_datamodule_argument(tmp_path):
    space = lb.Grid(scale=[0.01, 2.0])
    first = fit_with_selection(space, None, SplitDataModule(seed=1))
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    trainer = pl.Trainer(**QUIET_TRAINER, callbacks=[lb.ModelSelection(space)])
    (metrics,) = trainer.validate(
        Regressor(), SplitDataModule(seed=1), ckpt_path=tmp_path / "a.ckpt", verbose=False
    )
    assert metrics["val_loss"] == pytest.approx(first.trainer.callback_metrics["val_loss"].item())


@pytest.mark.parametrize(
    "create_data",
    [create_loader, lambda: pl.LightningDataModule.from_datasets(create_dataset(), batch_size=16)],
)
def test_batch_size_axis_applies_to_any_loader(create_data):
    selection = fit_with_selection(lb.Grid(batch_size=[61, 5]), build_seeded(lr=0.01), create_data())
    assert selection.result.best == {"batch_size": 5}
    assert selection.trainer.global_step == 2 * 13
    if create_data is create_loader:
        expected = [
            cross_validate_manually(build_seeded(lr=0.01), create_dataset(), batch_size=size)
            for size in (61, 5)
        ]
        np.testing.assert_allclose(selection.result.fold_risks, expected, rtol=2e-4)


class ConditionalArguments(Regressor):
    def __init__(self, unused=0, late=0.0, kind="adam", momentum=0.0, cycle=False, lr=0.1):
        super().__init__(lr=lr)
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        late = self.hparams.late * self.current_epoch * self.net[0].weight.norm()
        return super().training_step(batch, batch_idx) * torch.rand(()) + late

    def configure_optimizers(self):
        if self.hparams.kind == "sgd":
            return optim.SGD(self.parameters(), 0.1, self.hparams.momentum)
        optimizer = super().configure_optimizers()
        return [optimizer], [optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)] * self.hparams.cycle


@pytest.mark.slow
@pytest.mark.parametrize(
    "axes", [{"unused": [0, 1], "lr": RATES}, {"lr": RATES, "cycle": [True]}, {"momentum": [0, 0.9]}]
)
def test_axis_without_effect_is_rejected(axes):
    with pytest.raises(ValueError, match=f"The axis '{next(iter(axes))}' changes nothing"):
        fit_with_selection(lb.Grid(axes), ConditionalArguments())


@pytest.mark.parametrize("axes", [{"late": [0.0, 1.0]}, {"momentum": [0, 0.9], "kind": ["adam", "sgd"]}])
@pytest.mark.slow
def test_axis_with_delayed_or_conditional_effect_is_accepted(axes):
    assert fit_with_selection(lb.Grid(axes), ConditionalArguments()).result.exact
