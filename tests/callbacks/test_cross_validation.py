"""Tests of `CrossValidation`."""

import csv
import os
import pickle

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from sklearn.model_selection import KFold
from torch.utils.data import DataLoader, Subset

import lightning_bounds as lb
from tests.callbacks.selection.test_integration import CliDataModule
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    InputDropoutRegressor,
    Regressor,
    build_seeded,
    count_journal_jobs,
    create_dataset,
    create_loader,
    cross_validate_manually,
)

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")


class MetricRegressor(Regressor):
    def __init__(self):
        super().__init__()
        self.r2 = torchmetrics.R2Score()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.r2.update(self(batch[0]), batch[1])
        self.log_dict({"val/r2": self.r2, "undefined": torch.nan})


def create_trainer(*callbacks, **options):
    return pl.Trainer(**{**QUIET_TRAINER, "max_epochs": 2, **options}, callbacks=list(callbacks))


def cross_validate(module_class=MetricRegressor, **settings):
    validation = lb.CrossValidation(3, **settings)
    create_trainer(validation).fit(build_seeded(module_class), create_loader())
    return validation.result


@pytest.mark.parametrize("stacked", [False, True])
def test_metrics_match_loop_of_trainers(stacked):
    data, expected = create_dataset(), []
    for train, held_out in KFold(3, shuffle=True, random_state=0).split(range(61)):
        module, trainer = build_seeded(MetricRegressor), create_trainer()
        trainer.fit(module, DataLoader(Subset(data, train), 16))
        expected += trainer.validate(module, DataLoader(Subset(data, held_out), 16), verbose=False)
    result = cross_validate(stacked=stacked)
    assert result.metrics.keys() == expected[0].keys()
    for key in result.metrics:
        values = [metrics[key] for metrics in expected]
        actual = [*result[key], result.mean[key], result.std[key]]
        assert actual == pytest.approx(
            [*values, np.mean(values), np.std(values, ddof=1)], rel=1e-3, nan_ok=True
        )
    errors = (result.oof_predictions - data.tensors[1]) ** 2
    assert [errors[rows].mean() for _, rows in result.fold_indices] == pytest.approx(result["val_loss"])
    assert "fold_2" in repr(result)


def test_refit_is_same_as_without_callback():
    def fit(*callbacks):
        module = build_seeded(InputDropoutRegressor)
        create_trainer(*callbacks).fit(module, create_loader(shuffle=True), create_loader(seed=1))
        return module.state_dict()

    torch.testing.assert_close(fit(lb.CrossValidation(3)), fit(), rtol=0, atol=0)


@pytest.mark.parametrize("refit", [False, True])
def test_means_are_logged_and_refit_is_optional(refit, tmp_path):
    validation, module, logger = lb.CrossValidation(3, refit=refit), build_seeded(), CSVLogger(tmp_path)
    trainer = create_trainer(validation, logger=logger, log_every_n_steps=1)
    trainer.fit(module, create_loader(), create_loader(seed=1))
    assert (trainer.global_step, trainer.limit_train_batches) == (8 * refit, 1.0)
    assert torch.equal(module.net[0].weight, build_seeded().net[0].weight) != refit
    with open(f"{logger.log_dir}/metrics.csv") as file:
        assert float(next(csv.DictReader(file))["cv/val_loss/mean"]) == validation.result.mean["val_loss"]
    with open(f"{logger.log_dir}/hparams.yaml") as file:
        assert "width: 8" in file.read()


@pytest.mark.slow
def test_workers_give_same_metrics():
    np.testing.assert_allclose(
        cross_validate(n_jobs=2, stacked=False)["val/r2"], cross_validate(stacked=False)["val/r2"]
    )


def test_scheduler_can_read_step_count_without_refit():
    class OneCycleRegressor(Regressor):
        def configure_optimizers(self):
            optimizer, step_count = super().configure_optimizers(), self.trainer.estimated_stepping_batches
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, step_count)]

    assert len(cross_validate(OneCycleRegressor, refit=False)["val_loss"]) == 3


def test_weights_that_were_trained_on_same_rows_are_rejected():
    module = build_seeded()
    create_trainer(lb.CrossValidation(3)).fit(module, create_loader(), create_loader(seed=1))
    with pytest.raises(ValueError, match="Create a new module"):
        create_trainer(lb.CrossValidation(3)).fit(module, create_loader())
    create_trainer(lb.CrossValidation(3)).fit(module, create_loader(seed=2))


def test_module_without_validation_step_reports_its_loss():
    class TrainingOnly(Regressor):
        validation_step = pl.LightningModule.validation_step

    expected = cross_validate_manually(build_seeded(), create_dataset())
    assert cross_validate(TrainingOnly)["squared_error"] == pytest.approx(expected, rel=1e-4)


def test_journal_and_json_keep_every_metric(tmp_path):
    first, second = (cross_validate(journal=tmp_path) for _ in range(2))
    assert count_journal_jobs(second) == 3
    for result in (
        second,
        lb.CrossValidationResult.from_json(first.to_json()),
        pickle.loads(pickle.dumps(first)),
    ):
        np.testing.assert_equal(result.metrics, first.metrics)


def test_resumed_fit_reads_result_from_checkpoint(tmp_path):
    (trainer := create_trainer(first := lb.CrossValidation(3))).fit(build_seeded(), create_loader())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    trainer = create_trainer(second := lb.CrossValidation(3), max_epochs=3)
    trainer.fit(build_seeded(), create_loader(), ckpt_path=tmp_path / "last.ckpt")
    assert second.result.table == first.result.table
    assert trainer.global_step == 12


class SilentRegressor(Regressor):
    def validation_step(self, batch, batch_idx):
        pass


class FailingRegressor(Regressor):
    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self(batch[0]), batch[1])
        return loss * torch.nan if self.current_epoch else loss


@pytest.mark.parametrize(
    ("module_class", "callbacks", "message"),
    [
        (SilentRegressor, [], "it logs nothing"),
        (FailingRegressor, [], "Fold 0 failed: training diverged"),
        (Regressor, [lb.ModelSelection(lb.Grid(lr=[0.1]))], "already cross-validates"),
    ],
)
def test_error_names_cause(module_class, callbacks, message):
    with pytest.raises(lb.LightningBoundsError, match=message):
        create_trainer(lb.CrossValidation(3), *callbacks).fit(module_class(), create_loader())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
def test_lightning_cli(monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr("os.environ", dict(os.environ))  # seed_everything writes to it.
    callbacks = [{"class_path": "lightning_bounds.CrossValidation", "init_args": {"cv": 3, "refit": False}}]
    config = {"seed_everything": 0, "trainer": {**QUIET_TRAINER, "max_epochs": 2, "callbacks": callbacks}}
    cli = LightningCLI(Regressor, CliDataModule, args={"fit": config, "subcommand": "fit"})
    expected = cross_validate_manually(build_seeded(), create_dataset())
    assert cli.trainer.callbacks[0].result["val_loss"] == pytest.approx(expected, rel=1e-4)
