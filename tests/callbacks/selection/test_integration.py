"""Tests of `ModelSelection` combined with `GeneralizationBounds`, loggers and `LightningCLI`."""

import json
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import beta
from torch import nn
from torch.utils import data

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    JobLog,
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    cross_validate_manually,
    fit_with_selection,
    get_job_group,
    pl,
)


class Classifier(Regressor):
    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])


def create_binary_loader(rows, seed):
    x, y = create_dataset(rows, seed).tensors
    return data.DataLoader(data.TensorDataset(x, (y > 0).float()), 30)


class CallbackRecorder(pl.Callback):
    fits = JobLog()

    def on_train_end(self, trainer, module):
        self.fits.append((trainer.current_epoch, [type(callback) for callback in trainer.callbacks]))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("space", [lb.Subsets(3), lb.Grid(width=[1, 4])])
@pytest.mark.slow
def test_bound_describes_refitted_winner_in_either_callback_order(space, order):
    selection, bounds = lb.ModelSelection(space, cv=3, independent=0.5), lb.GeneralizationBounds()
    module, validation = build_seeded(Classifier), create_binary_loader(200, 1)
    trainer = pl.Trainer(**QUIET_TRAINER, max_epochs=3, callbacks=[selection, bounds][::order])
    trainer.fit(module, create_binary_loader(180, 0), validation)
    x, y = validation.dataset.tensors
    errors = int(((module(x) > 0) != y).sum())
    assert get_job_group(selection).executor == "stacked"
    assert len(bounds.history) == 3
    assert bounds.report["risk_bound"] == pytest.approx(beta.isf(0.05 / 6, errors + 1, 200 - errors))
    x, y = trainer.train_dataloader.dataset[:]
    assert len(y) == 90
    assert bounds.report["estimate/train_loss"] == pytest.approx(((module(x) > 0) != y).float().mean().item())


def test_folds_stop_early_on_bound_without_bounds_callback():
    CallbackRecorder.fits.clear()
    callbacks = [lb.GeneralizationBounds(), pl.callbacks.EarlyStopping("risk_bound", min_delta=2, patience=2)]
    selection = fit_with_selection(
        lb.Grid(width=[2]),
        build_seeded(Classifier),
        create_binary_loader(90, 0),
        create_binary_loader(60, 1),
        loss="zero_one",
        trainer={"max_epochs": 30},
        callbacks=callbacks,
        fold_trainer={"callbacks": [CallbackRecorder()]},
    )
    assert not selection.result.errors
    assert [epochs for epochs, _ in CallbackRecorder.fits] == [3, 3, 3]
    assert not any(lb.GeneralizationBounds in callback_types for _, callback_types in CallbackRecorder.fits)


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.slow
def test_bound_as_fold_score(stacked):
    def run_search(**options):
        train = create_binary_loader(90, 0)
        return fit_with_selection(
            lb.Subsets(3, always=[0]),
            build_seeded(Classifier),
            train,
            loss="zero_one",
            stacked=stacked,
            **options,
        ).result

    errors, bounded = np.round(run_search().fold_risks * 30), run_search(score="risk_bound")
    np.testing.assert_allclose(bounded.fold_risks, beta.isf(0.05, errors + 1, 30 - errors))
    assert (bounded.loss, bounded.interval) == ("risk_bound", None)
    local = run_search(score="bound/local_sen", score_arguments={"cells": 2})
    assert (local.fold_risks >= bounded.fold_risks).all()
    assert (local.fold_risks > bounded.fold_risks).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "bound/lower"}, "score must be one of loss, risk_bound"),
        ({"score": "risk_bound", "loss": "squared_error"}, "needs a finite loss_range"),
        ({"score_arguments": {"cells": 3}}, "only apply when score="),
    ],
)
def test_invalid_score_is_rejected_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        lb.ModelSelection(lb.Subsets(3), **options)


def test_no_interval_for_pretrained_or_batch_dependent_module():
    bounded = {"loss_range": (0, 1), "clip": True}
    first = fit_with_selection(lb.Subsets(3), **bounded)
    assert first.result.interval is not None
    with pytest.warns(UserWarning, match="the module was trained before this search"):
        assert fit_with_selection(lb.Subsets(3), first.module, **bounded).result.interval is None
    module = build_seeded()
    module.net.insert(1, nn.BatchNorm1d(8, track_running_stats=False))
    assert fit_with_selection(lb.Subsets(3), module, **bounded).result.interval is None


def test_repeated_indices_require_groups():
    repeated_indices = [*range(30), *range(10)]
    train = data.DataLoader(data.Subset(create_dataset(), repeated_indices), 16)
    with pytest.raises(ValueError, match="holds some samples more than once"):
        fit_with_selection(lb.Subsets(3), None, train)
    assert not fit_with_selection(lb.Subsets(3), None, train, groups=repeated_indices).result.errors


def test_custom_step_overrides_named_loss():
    def step(module, batch):
        return (module(batch[0]) - batch[1]).square()

    result = fit_with_selection(lb.Subsets(3), loss="zero_one", step=step).result
    assert (result.loss, result.loss_range) == ("step", None)
    assert result.fold_risks[-1] == pytest.approx(
        cross_validate_manually(build_seeded(), create_dataset()), rel=1e-4
    )


NAMED_SUBSETS = lb.Subsets(["<b>x</b>", "a|b", "z"])
PLOT_TAGS = {"selection/risk_by_complexity", "selection/hasse"}


@pytest.mark.slow
def test_tensorboard_logs_table_and_plots_in_one_run(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = pl.loggers.TensorBoardLogger(tmp_path)
    result = fit_with_selection(NAMED_SUBSETS, trainer={"logger": logger}, stacked=False).result
    assert [path.name for path in (tmp_path / "lightning_logs").iterdir()] == ["version_0"]
    run = events.EventAccumulator(logger.log_dir).Reload()
    assert set(run.Tags()["images"]) == PLOT_TAGS
    assert [event.value for event in run.Scalars("selection/risk")] == [pytest.approx(result.risk)]
    (table,) = run.Tensors("selection/table/text_summary")
    text = table.tensor_proto.string_val[0].decode()
    assert len(text.splitlines()) == 2 + 8
    assert "<b>" not in text


@pytest.mark.slow
def test_wandb_logs_table_and_plots_in_one_run(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    for name, value in (settings | dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], tmp_path)).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    wandb = pytest.importorskip("wandb")
    logger = pl.loggers.WandbLogger(save_dir=tmp_path, offline=True)
    try:
        result = fit_with_selection(NAMED_SUBSETS, trainer={"logger": logger}).result
    finally:
        wandb.finish()
        wandb.teardown()
    (run,) = (tmp_path / "wandb").glob("offline-run-*")
    (table,) = (json.loads(path.read_text()) for path in run.rglob("*.table.json"))
    assert len(table["data"]) == 8
    assert table["data"][0][:3] == ["{<b>x</b>, z}", 2, pytest.approx(result.risk)]
    assert len(list(run.rglob("*.png"))) == len(PLOT_TAGS)


class CliModule(pl.LightningModule):
    """Module whose optimizer is supplied by `LightningCLI`."""

    def __init__(self, activation: nn.Module, width: int = 8):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(3, width), activation, nn.Linear(width, 1))

    forward, training_step = Regressor.forward, Regressor.training_step


class CliDataModule(pl.LightningDataModule):
    def train_dataloader(self):
        return create_loader()


CONFIG = """
seed_everything: 0
model: {{activation: torch.nn.Tanh}}
optimizer: {{class_path: torch.optim.Adam, init_args: {{lr: 0.1}}}}
lr_scheduler: {{class_path: torch.optim.lr_scheduler.StepLR, init_args: {{step_size: 2}}}}
trainer:
  max_epochs: 2
  accelerator: cpu
  logger: false
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_bounds.ModelSelection
      init_args:
        space: {space}
        loss: squared_error
        cv: 3
        search: exhaustive
        loss_range: [0, 100]
        journal: journal
        fold_trainer: {{log_every_n_steps: 1}}
"""


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter", "ignore:Attribute 'activation'")
@pytest.mark.parametrize(
    "space",
    [
        "{class_path: lightning_bounds.Subsets, init_args: {variables: [a, b, c], always: [a]}}",
        "{class_path: lightning_bounds.Grid, init_args: {axes: {width: [1, 8]}}}",
    ],
)
@pytest.mark.slow
def test_lightning_cli_yaml(space, tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", dict(os.environ))  # seed_everything writes to it.
    (tmp_path / "fit.yaml").write_text(CONFIG.format(space=space))
    cli = LightningCLI(CliModule, CliDataModule, args=["fit", "--config", "fit.yaml"])
    result = cli.trainer.callbacks[0].result
    assert result.fold_risks[-1] == pytest.approx(
        cross_validate_manually(build_seeded(), create_dataset()), rel=1e-4
    )
    assert result.best in [("a", "c"), {"width": 8}]
    x, y = create_dataset(seed=2).tensors
    assert F.mse_loss(cli.model(x), y) < 0.5, "the winner was trained"
    loaded = CliModule.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    assert torch.equal(loaded(x), cli.model(x))


@pytest.mark.parametrize("use_build", [False, True])
def test_no_interval_for_pretrained_candidates(use_build):
    modules = [build_seeded(width=2), build_seeded(width=4)]
    pl.Trainer(**QUIET_TRAINER, max_epochs=1, limit_val_batches=0).fit(modules[1], create_loader())
    space, build = (
        (lb.Candidates([0, 1]), modules.__getitem__) if use_build else (lb.Candidates(modules), None)
    )
    with pytest.warns(UserWarning, match="trained before this search"):
        assert fit_with_selection(space, build=build, loss_range=(0, 1), clip=True).result.interval is None


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter", "ignore:Attribute 'activation'")
def test_cli_optimizer_learning_rate_as_axis(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr("os.environ", dict(os.environ))  # seed_everything writes to it.
    space = "{class_path: lightning_bounds.Grid, init_args: {axes: {lr: [0.001, 0.05], width: [8]}}}"
    (tmp_path / "fit.yaml").write_text(CONFIG.format(space=space))
    cli = LightningCLI(CliModule, CliDataModule, args=["fit", "--config", "fit.yaml"])
    expected = [cross_validate_manually(build_seeded(lr=lr), create_dataset()) for lr in (0.001, 0.05)]
    np.testing.assert_allclose(cli.trainer.callbacks[0].result.fold_risks, expected, rtol=1e-4)
    assert cli.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.05 / 10)
