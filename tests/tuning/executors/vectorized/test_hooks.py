"""Tests that epoch-end hooks, early stopping and plateau schedulers run per job in a stack, and match Trainer jobs."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn, optim
from torch.nn.functional import dropout
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional import accuracy

import lightning_bounds as lb
from tests.tuning.executors.test_pruning import assert_same_pruning
from tests.tuning.executors.vectorized.test_vectorized_executor import TWO_SUBSETS, compare_executors
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    create_dataset,
    fit_with_selection,
    pl,
)

pytestmark = pytest.mark.slow

RATES = lb.Grid(lr=[0.003, 0.05, 0.3])
EarlyStopping = pl.callbacks.EarlyStopping


class BinaryDataModule(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        x, y = create_dataset(122).tensors
        self.rows = TensorDataset(
            x, (y + torch.randn(122, generator=torch.Generator().manual_seed(1)) > 0).long()
        )

    def train_dataloader(self):
        return DataLoader(self.rows, 12, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*(tensor[:20] + 0 for tensor in self.rows.tensors)), 12)


class Classifier(pl.LightningModule):
    """Classifier whose outputs depend on the epoch and step, so that the stopping epoch affects the score."""

    def __init__(self, lr=0.05, decay=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(3, 8), nn.BatchNorm1d(8, affine=False), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 2)
        )
        self.net[0].bias = None
        self.train_acc, self.val_acc = (torchmetrics.Accuracy("multiclass", num_classes=2) for _ in range(2))
        self.outputs, self.scale = [], 1.0

    def forward(self, x):
        return self.net(x) * self.scale * (1 + (self.current_epoch + self.global_step / 7) / 50)

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.train_acc(logits, batch[1])
        self.log("train_acc", self.train_acc, on_step=False, on_epoch=True)
        self.log("train_loss", loss, on_epoch=True)
        self.after_step(loss, logits, batch[1])
        return loss

    def after_step(self, loss, logits, target):
        pass

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.val_acc(logits, batch[1])
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "val_acc": self.val_acc})
        self.log("worst", F.cross_entropy(logits, batch[1]), reduce_fx="max")
        self.log("counted", (logits.argmax(1) == batch[1]).sum().item() / len(logits))
        self.log("as_number", F.cross_entropy(logits, batch[1]).item())

    def configure_optimizers(self):
        return optim.AdamW(self.parameters(), self.hparams.lr, weight_decay=self.hparams.decay)


def compare_classifier_executors(module_class, *callbacks, space=RATES, data=None, trainer=None, **options):
    options = {"loss": "cross_entropy", "cv": 2, "trainer": {"max_epochs": 6, **(trainer or {})}, **options}
    return compare_executors(
        space, module_class, data or BinaryDataModule(), rtol=1e-3, callbacks=callbacks, **options
    )


@pytest.mark.parametrize(
    ("monitor", "mode"),
    [
        *[
            (key, "min")
            for key in ("val_loss", "worst", "train_loss", "train_loss_step", "as_number", "risk_bound")
        ],
        *[(key, "max") for key in ("val_acc", "train_acc", "counted")],
    ],
)
def test_early_stopping_is_per_job(monitor, mode):
    fold_settings = {"callbacks": [EarlyStopping(monitor, patience=1, mode=mode)]}
    assert compare_classifier_executors(Classifier, fold_trainer=fold_settings).executor == "stacked"


def test_early_stopping_affects_classifier_scores():
    def run_search(**options):
        common_options = {"loss": "cross_entropy", "cv": 2, "trainer": {"max_epochs": 6}, "stacked": True}
        return fit_with_selection(
            RATES, build_seeded(Classifier), BinaryDataModule(), **common_options, **options
        ).result.fold_risks

    stopped, unstopped = (run_search(callbacks=[EarlyStopping("val_loss", patience=n)]) for n in (1, 9))
    assert 0 < np.isclose(stopped, unstopped, rtol=1e-4).sum() < stopped.size


@pytest.mark.parametrize("seed", range(8))
def test_early_stopping_with_random_settings(seed):
    rng = random.Random(seed)
    trainer = {
        "max_epochs": 9,
        "min_epochs": rng.choice([None, 4]),
        "max_steps": rng.choice([-1, 17]),
        "check_val_every_n_epoch": rng.choice([1, 2]),
        "accumulate_grad_batches": rng.choice([1, 2]),
        "gradient_clip_val": rng.choice([None, 0.2]),
    }
    space = [TWO_SUBSETS, lb.Grid(lr=[0.003, 0.03, 0.1], decay=[0.0, 0.5])][seed % 2]
    early_stopping = EarlyStopping("val_loss", patience=1, min_delta=rng.choice([0, 0.02]))
    search = rng.choice(["exhaustive", "halving"])
    module_class = rng.choice([Classifier, CollectsOutputs])
    assert (
        compare_classifier_executors(
            module_class, early_stopping, space=space, trainer=trainer, seed=seed, search=search
        ).executor
        == "stacked"
    )


def test_classifier_halving_matches_trainer_jobs():
    def run_search(stacked):
        options = {"loss": "auto", "search": "halving", "trainer": {"max_epochs": 9}, "stacked": stacked}
        grid = lb.Grid(lr=[0.0003, 0.001, 0.003, 0.01, 0.03], decay=[0.0, 0.5])
        early_stopping = EarlyStopping("val_loss", patience=2)
        return fit_with_selection(
            grid, build_seeded(Classifier), BinaryDataModule(), callbacks=[early_stopping], **options
        ).result

    stacked = run_search(True)
    assert min(early_stopping.trained for early_stopping in stacked.stopped.values()) < 1
    assert_same_pruning(stacked, run_search(False))


class UsesPlateauScheduler(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.05)
        return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "val_loss"}


class CollectsOutputs(Classifier):
    def after_step(self, loss, logits, target):
        self.outputs.append({"loss": loss.item(), "logits": logits.detach()})

    def on_train_epoch_end(self):
        assert all(isinstance(output["loss"], float) for output in self.outputs)
        mean = np.mean([output["loss"] for output in self.outputs])
        self.log("summary", mean - torch.cat([output["logits"] for output in self.outputs]).std().item() / 9)
        self.outputs = []


class CollectsValidationOutputs(Classifier):
    def validation_step(self, batch, batch_idx):
        self.outputs.append(self(batch[0]).argmax(1) == batch[1])

    def on_validation_epoch_end(self):
        self.log("summary", 1 - torch.cat(self.outputs).numpy().mean())
        self.outputs.clear()


class CallsFunctionalMetric(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("summary", -accuracy(self(batch[0]), batch[1], "multiclass", num_classes=2))


class ComputesMetric(Classifier):
    def on_train_epoch_end(self):
        self.log("summary", -self.train_acc.compute())


class ReadsMetricState(Classifier):
    def on_train_epoch_end(self):
        self.log("summary", -self.train_acc.tp.sum().float())


class ReadsLogs(Classifier):
    def on_train_epoch_end(self):
        self.log("summary", self.trainer.callback_metrics["train_loss_epoch"])
        self.trainer.should_stop = self.trainer.callback_metrics["train_loss_epoch"] < 0.55


class ReadsWeightsAndLearningRate(Classifier):
    def after_step(self, loss, logits, target):
        self.log("lr", self.optimizers().param_groups[0]["lr"])

    def on_train_epoch_end(self):
        self.log("summary", self.net[4].weight.norm() * self.optimizers().param_groups[0]["lr"])


class CatchesInHook(Classifier):
    def on_train_epoch_end(self):
        try:
            value = self.train_acc.compute().item() if self.current_epoch else 0.0
        except Exception:
            value = 0.0
        self.log("summary", -value)


class CatchesInValidation(Classifier):
    def validation_step(self, batch, batch_idx):
        try:
            value = self(batch[0]).numpy().std() if self.current_epoch > 1 else 9.0
        except Exception:
            value = 9.0
        self.log("summary", 1 / value)


@pytest.mark.parametrize(
    "module_class",
    [
        *(
            CollectsOutputs,
            CollectsValidationOutputs,
            CallsFunctionalMetric,
            ComputesMetric,
            ReadsMetricState,
        ),
        *(ReadsLogs, ReadsWeightsAndLearningRate, CatchesInHook, CatchesInValidation),
    ],
)
def test_logged_summary_stops_each_job(module_class):
    is_logged_in_training = "on_train_epoch_end" in vars(module_class)
    early_stopping = EarlyStopping("summary", patience=2, check_on_train_epoch_end=is_logged_in_training)
    group = compare_classifier_executors(module_class, fold_trainer={"callbacks": [early_stopping]})
    assert group.executor == "stacked"


class ChecksAndPrints(Classifier):
    def after_step(self, loss, logits, target):
        if torch.isnan(loss):
            raise ValueError("diverged")
        print(f"{loss.item():.3f}")
        loss += (
            self.current_epoch
            / 50
            * sum(parameter.square().sum() for parameter in self.parameters() if parameter.requires_grad)
        )


class SchedulesByCurrentEpoch(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.6**self.current_epoch)]


class ImportsDropout(Classifier):
    def after_step(self, loss, logits, target):
        loss += dropout(logits.t(), 0.5)[0].square().mean() if self.current_epoch > 1 else 0


@pytest.mark.parametrize(
    "module_class", [UsesPlateauScheduler, ChecksAndPrints, ImportsDropout, SchedulesByCurrentEpoch]
)
def test_behavior_starting_after_equivalence_check_is_vectorized(module_class):
    # The folds' last batches differ in size.
    assert (
        compare_classifier_executors(
            module_class, fold_trainer={"callbacks": [EarlyStopping("val_loss", patience=2)]}, cv=3
        ).executor
        == "stacked"
    )


def test_cached_tensor_is_not_shared_between_jobs():
    class CachesInEvaluation(Regressor):
        table = None

        def forward(self, x):
            if not self.training and self.table is None:
                self.table = self.net[2].weight.detach().sum()
            return super().forward(x) + (0 if self.training else self.table)

    assert compare_executors(TWO_SUBSETS, CachesInEvaluation).executor == "stacked"


@pytest.mark.parametrize("stacked", [True, False])
def test_logged_score_uses_final_epoch_and_step(stacked):
    class ProgressScaledRegressor(Regressor):
        def forward(self, x):
            return super().forward(x) * min(1, (self.current_epoch + self.global_step / 3) / 5)

    logged_risks, loss_risks = (
        fit_with_selection(
            RATES, build_seeded(ProgressScaledRegressor), stacked=stacked, **score
        ).result.fold_risks
        for score in ({"score": "val_loss", "loss": "auto"}, {})
    )
    np.testing.assert_allclose(logged_risks, loss_risks, rtol=1e-4)


def test_logged_scalar_is_rounded_to_float32():
    class SlowlyImprovingClassifier(Classifier):
        def validation_step(self, batch, batch_idx):
            # The decrease per epoch is below float32 resolution.
            self.log("val_loss", 1 + self(batch[0]).mean().item() * 0 - 1e-10 * self.current_epoch)

    assert (
        compare_classifier_executors(
            SlowlyImprovingClassifier, EarlyStopping("val_loss", patience=2)
        ).executor
        == "stacked"
    )


@pytest.mark.parametrize("optimizer_class", [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop])
def test_weight_decay_is_per_job(optimizer_class):
    class CustomOptimizerRegressor(Regressor):
        def configure_optimizers(self):
            return optimizer_class(self.parameters(), self.hparams.lr)

    assert (
        compare_executors(
            lb.Grid(lr=[0.003, 0.02], weight_decay=[0.0, 0.7]), CustomOptimizerRegressor
        ).executor
        == "stacked"
    )
