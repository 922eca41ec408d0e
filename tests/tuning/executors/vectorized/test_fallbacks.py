"""Tests that a module that a stack cannot reproduce gets the scores of Trainer jobs, and a note on the reason."""

import contextlib

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn, optim

import lightning_bounds as lb
from tests.tuning.executors.vectorized.test_vectorized_executor import RATES, TWO_SUBSETS, compare_executors
from tests.tuning.helpers import settings
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    create_loader,
    fit_with_selection,
    get_job_group,
    pl,
)

pytestmark = pytest.mark.slow

HISTORY = []


def assert_falls_back(module_class, reason, detail, train=None, **options):
    """Assert that `module_class` gets the scores of `stacked=False`. The check's steps all lie in the first epoch."""
    group = compare_executors(
        RATES, module_class, train or create_loader(batch_size=8), rtol=0, cv=2, **options
    )
    assert (group.executor, group.fallback_reason) == ("trainer", reason)
    assert detail in group.detail


@pytest.mark.parametrize(
    "hook",
    [
        *(
            "on_fit_start",
            "on_train_epoch_start",
            "on_train_batch_end",
            "on_before_optimizer_step",
            "on_train_end",
        ),
        *("on_validation_start", "on_validation_batch_end", "on_validation_end", "on_after_batch_transfer"),
    ],
)
def test_unsupported_hook_falls_back(hook):
    def shrink_weights(self, *arguments):
        if self.training or "transfer" not in hook:
            self.net[2].weight.data.mul_(0.9)
        return arguments[0] if "transfer" in hook else None

    assert_falls_back(type("HookedRegressor", (Regressor,), {hook: shrink_weights}), "hook", hook)


def test_unsupported_hook_is_named_in_note_and_error():
    class StartsEpoch(Regressor):
        def on_train_epoch_start(self):
            self.net.train()

    notes = fit_with_selection(RATES, build_seeded(StartsEpoch), cv=2).result.notes
    assert any("it has the hook on_train_epoch_start" in note for note in notes)
    with pytest.raises(lb.LightningBoundsError, match=r"stacked=True, but.*the hook on_train_epoch_start"):
        fit_with_selection(RATES, build_seeded(StartsEpoch), stacked=True)


def test_datamodule_transfer_hook_falls_back():
    class ScalingDataModule(pl.LightningDataModule):
        def train_dataloader(self):
            return create_loader()

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] * (1.5 if self.trainer.training else 2), batch[1]]

    assert_falls_back(Regressor, "hook", "on_before_batch_transfer", ScalingDataModule())


class StatefulRegressor(Regressor):
    def __init__(self, lr=0.1):
        super().__init__(lr=lr)
        self.scale, self.table, self.outputs = 1.0, np.ones(5000), []
        self.error = torchmetrics.MeanSquaredError()

    def forward(self, x):
        return super().forward(x) * self.scale * float(self.table[1])

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return optimizer


def set_learning_rate(module):
    module.optimizers().param_groups[0]["lr"] = 0.001


#: Effects that a stack supports neither in a step nor in a hook.
EFFECTS = {
    "attribute": lambda module: setattr(module, "scale", 1.5),
    "array element": lambda module: module.table.put(1, 1.5),
    "global": lambda module: setattr(settings, "penalty", module.current_epoch + 0.5),
    "weight data": lambda module: module.net[2].weight.data.mul_(0.5),
    "frozen layer": lambda module: module.net[0].requires_grad_(False),
    "mode": lambda module: module.net.eval(),
    "gradient hook": lambda module: module.net[0].weight.register_hook(torch.neg),
    "learning rate": set_learning_rate,
    "scheduler": lambda module: module.schedule.step(),
    "optimizer state": lambda module: module.optimizers().state.clear(),
}


@pytest.mark.parametrize("hook", ["training_step", "on_train_epoch_end"])
@pytest.mark.parametrize("effect", EFFECTS.values(), ids=list(EFFECTS))
def test_late_effect_falls_back_even_if_errors_are_caught(hook, effect, monkeypatch):
    def run_hook(self, *arguments):
        if self.current_epoch == 1:
            with contextlib.suppress(Exception):
                effect(self)
        return getattr(Regressor, hook)(self, *arguments)

    monkeypatch.setattr(settings, "penalty", 0.0)
    module_class = type("LateEffectRegressor", (StatefulRegressor,), {hook: run_hook})
    options = {"rtol": 0, "cv": 2, "trainer": {"max_epochs": 3}}
    assert (
        compare_executors(RATES, module_class, create_loader(batch_size=8), **options).executor == "trainer"
    )


@pytest.mark.parametrize(
    ("compute_penalty", "reason", "detail"),
    [
        (lambda module, outputs: outputs[outputs > 0].sum(), "raised", "vmap"),
        (lambda module, outputs: outputs.sum() * outputs.mean().item(), "per_job_state", "item()"),
        (lambda module, outputs: outputs.sum() * module.hparams.lr, "setting_differs", ""),
        (lambda module, outputs: outputs.sum() * len(module.outputs), "per_job_state", "a list"),
        (lambda module, outputs: outputs.sum() + module.error.total, "metric_read", ""),
        (lambda module, outputs: outputs.sum() * bool(outputs[0] > 0), "side_effect", "another branch"),
    ],
)
def test_late_caught_error_falls_back(compute_penalty, reason, detail):
    class CatchesInStep(StatefulRegressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            try:
                return loss + compute_penalty(self, self(batch[0])) / 50 if self.current_epoch else loss
            except Exception:
                return loss

    assert_falls_back(CatchesInStep, reason, detail)


def test_hook_drawing_random_numbers_falls_back():
    class SamplesInHook(Regressor):
        def on_train_epoch_end(self):
            self.log("sample", self(torch.randn(4, 3)).mean())

    assert_falls_back(SamplesInHook, "hook_effect", "draws random numbers")


@pytest.mark.parametrize("optimizer_class", [optim.ASGD, optim.Adafactor])
def test_unsupported_optimizer_falls_back(optimizer_class):
    class WithOptimizer(Regressor):
        def configure_optimizers(self):
            return optimizer_class(self.parameters(), lr=self.hparams.lr)

    assert_falls_back(WithOptimizer, "optimizer", optimizer_class.__name__)


def test_16_bit_weights_fall_back():
    assert_falls_back(Regressor, "optimizer", "16-bit", trainer={"precision": "bf16-true"})


def test_global_list_receives_no_placeholders():
    class AppendsToGlobal(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            HISTORY.append(loss.item())
            return loss

    assert_falls_back(AppendsToGlobal, "side_effect", "changes a global or the data")
    assert {type(loss) for loss in HISTORY} == {float}


def test_weight_used_by_only_some_folds_falls_back():
    class SkipsWeight(Regressor):
        def __init__(self, lr=0.1):
            super().__init__(lr=lr)
            self.extra = nn.Parameter(torch.ones(()))

        def forward(self, x):
            is_skipped = self.training and self.current_epoch and len(x) % 2
            return super().forward(x) * (1 if is_skipped else self.extra)

    assert compare_executors(RATES, SkipsWeight)[:3] == (
        "trainer",
        "side_effect",
        "takes another branch in some jobs than in others",
    )


def test_unsupported_callback_falls_back():
    fold_settings = {"callbacks": [pl.callbacks.LambdaCallback()]}
    assert get_job_group(
        fit_with_selection(TWO_SUBSETS, None, create_loader(), create_loader(), fold_trainer=fold_settings)
    )[:3] == ("trainer", "callback", "LambdaCallback")


def test_scoring_that_changes_a_global_falls_back():
    losses = []

    class AveragesSharedList(Regressor):
        def validation_step(self, batch, batch_idx):
            losses.append(self.training_step(batch, batch_idx))

        def on_validation_epoch_end(self):
            self.log("mean_loss", torch.stack(losses).mean())

    assert_falls_back(AveragesSharedList, "hook_effect", "while a fold is scored", score="mean_loss")
