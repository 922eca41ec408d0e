"""Tests of the callbacks that jobs run, and of the validation and checkpoints that those callbacks may need."""

import csv
import dataclasses
import logging
import os
import sys
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    JobLog,
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    cross_validate_manually,
    fit_with_selection,
    pl,
)

RATES = lb.Grid(lr=[0.01, 0.05])


class FreezesLayer(pl.Callback):
    def __init__(self, layer=None):
        self.layer = layer

    def on_train_start(self, trainer, module):
        (self.layer or module.net[0]).requires_grad_(False)


def compute_manual_risks(is_frozen):
    modules = [build_seeded(**candidate) for candidate in RATES]
    for module in modules:
        module.net[0].requires_grad_(not is_frozen)
    return [cross_validate_manually(module, create_dataset()) for module in modules]


@pytest.mark.parametrize("reference", ["attribute", "closure"])
def test_reference_to_users_layer_is_redirected_to_job(reference):
    module = build_seeded()
    callback = {
        "attribute": FreezesLayer(module.net[0]),
        "closure": pl.callbacks.LambdaCallback(on_train_start=lambda *_: module.net[0].requires_grad_(False)),
    }[reference]
    result = fit_with_selection(RATES, module, callbacks=[callback]).result
    np.testing.assert_allclose(result.fold_risks, compute_manual_risks(is_frozen=True), rtol=1e-4)


def test_global_reference_to_users_module_is_rejected(monkeypatch):
    class ShrinksGlobalModule(pl.Callback):
        @torch.no_grad()
        def on_train_batch_end(self, *_):
            globals()["global_module"].net[0].weight.mul_(0.5)

    monkeypatch.setitem(globals(), "global_module", module := build_seeded())
    with pytest.raises(ValueError, match="a tensor in the module.*global variable"):
        fit_with_selection(RATES, module, callbacks=[ShrinksGlobalModule()])
    torch.testing.assert_close(module.state_dict(), build_seeded().state_dict())


@pytest.mark.parametrize("select", [lambda callback: callback, type, lambda callback: "FreezesLayer"])
def test_excluded_callback_runs_only_in_refit(select):
    callback = FreezesLayer()
    selection = fit_with_selection(RATES, callbacks=[callback], exclude_callbacks=[select(callback)])
    np.testing.assert_allclose(selection.result.fold_risks, compute_manual_risks(is_frozen=False), rtol=1e-4)
    assert not selection.module.net[0].weight.requires_grad


def test_unknown_excluded_callback_is_rejected():
    with pytest.raises(ValueError, match="exclude_callbacks names FreezeLayer, but .*FreezesLayer"):
        fit_with_selection(RATES, callbacks=[FreezesLayer()], exclude_callbacks="FreezeLayer")


def test_search_names_inherited_callbacks_once(caplog, tmp_path):
    callbacks = [FreezesLayer(), pl.callbacks.LearningRateMonitor(), lb.GeneralizationBounds()]
    logger = logging.getLogger("lightning.pytorch.model_selection")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, logger.name):
            loaders, settings = (
                (create_loader(), create_loader(seed=1)),
                {"logger": pl.loggers.CSVLogger(tmp_path)},
            )
            result = fit_with_selection(RATES, None, *loaders, callbacks=callbacks, trainer=settings).result
    finally:
        logger.removeHandler(caplog.handler)
    note = "Each job runs its own copy of FreezesLayer. Use exclude_callbacks= to omit one."
    assert note in result.notes
    assert len({id(record) for record in caplog.records if note in record.getMessage()}) == 1


def test_jobs_write_to_no_logger_file_or_checkpoint(tmp_path):
    class Reporter(FreezesLayer):
        def __init__(self, logger, file):
            super().__init__()
            self.logger, self.file, self.writer, self.epochs = logger, file, csv.writer(file), []

        def on_train_epoch_end(self, trainer, module):
            self.epochs.append(trainer.current_epoch)
            self.writer.writerow([trainer.current_epoch])
            print("printed", file=self.file)
            for logger in (self.logger, trainer.logger):
                logger.log_metrics({"reported": 1.0})
            trainer.save_checkpoint(tmp_path / f"step-{trainer.global_step}.ckpt")
            with open(f"{trainer.log_dir}/epochs.txt", "a") as file:
                file.write("epoch\n")

    logger = pl.loggers.CSVLogger(tmp_path)
    with open(tmp_path / "rows.csv", "w") as file:
        reporter = Reporter(logger, file)
        selection = fit_with_selection(RATES, callbacks=[reporter], trainer={"logger": logger})
    assert not selection.result.errors
    assert reporter.epochs == [0, 1]
    assert (tmp_path / "rows.csv").read_text().split() == ["0", "printed", "1", "printed"]
    assert sorted(path.name for path in tmp_path.glob("*.ckpt")) == ["step-4.ckpt", "step-8.ckpt"]
    assert next(tmp_path.rglob("epochs.txt")).read_text().split() == ["epoch"] * 2
    with open(next(tmp_path.rglob("metrics.csv"))) as file:
        assert sum(bool(row["reported"]) for row in csv.DictReader(file)) == 4


def report_epoch(epoch):
    global_writer.add_scalar("global", epoch, epoch)


global_writer = None


def test_jobs_write_to_no_tracker_in_a_variable(tmp_path, monkeypatch):
    class ReportsAndFreezes(FreezesLayer):
        @pl.utilities.rank_zero_only
        def on_train_epoch_end(self, trainer, module):
            report_epoch(trainer.current_epoch)
            writer.add_scalar("closure", 1, trainer.current_epoch)

    with SummaryWriter(tmp_path) as writer:
        monkeypatch.setitem(globals(), "global_writer", writer)
        callbacks = [
            ReportsAndFreezes(),
            pl.callbacks.LambdaCallback(on_train_end=lambda *_: report_epoch(9)),
        ]
        result = fit_with_selection(RATES, callbacks=callbacks).result
    np.testing.assert_allclose(result.fold_risks, compute_manual_risks(is_frozen=True), rtol=1e-4)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [[event.step for event in events.Scalars(tag)] for tag in ("global", "closure")] == [
        [0, 1, 9],
        [0, 1],
    ]


def test_failing_callback_is_named_with_remedy():
    class ReadsBound(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = trainer.callback_metrics["risk_bound"] < 0.1

    with pytest.raises(RuntimeError, match=r"in the callback ReadsBound.*exclude_callbacks=\[ReadsBound\]"):
        fit_with_selection(RATES, callbacks=[ReadsBound()])


class FitRecorder(pl.Callback):
    fits = JobLog()

    def on_train_end(self, trainer, module):
        learning_rate = trainer.optimizers[0].param_groups[0]["lr"]
        self.fits.append((len(trainer.train_dataloader.dataset), trainer.current_epoch, learning_rate))


def record_jobs(module, *callbacks, **settings):
    """Return the training row count, epoch count and last learning rate of each of the three jobs of one candidate."""
    FitRecorder.fits.clear()
    selection = fit_with_selection(
        lb.Grid(lr=[0.1]),
        module,
        create_loader(60),
        create_loader(seed=1),
        callbacks=[*callbacks, FitRecorder()],
        trainer={"max_epochs": 8, **settings},
    )
    assert not selection.result.errors
    return FitRecorder.fits.data[:3]


class HandWrittenEarlyStopping(pl.Callback):
    best_loss, bad_epoch_count = float("inf"), 0

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            loss = trainer.callback_metrics["val_loss"]
            self.bad_epoch_count += bool(loss > self.best_loss - 100)
            self.best_loss = min(self.best_loss, loss)
            trainer.should_stop = self.bad_epoch_count >= 4


class HalvesRateOnPlateau(Regressor):
    def on_validation_epoch_end(self):
        if self.trainer.state.fn == "fit" and self.current_epoch >= 6:
            self.trainer.optimizers[0].param_groups[0]["lr"] /= 2


class WritesValidationLoss(pl.Callback):
    def on_validation_end(self, trainer, module):
        sys.stdout.writelines([str(trainer.callback_metrics["val_loss"])])


def test_jobs_validate_only_if_training_depends_on_it():
    assert record_jobs(build_seeded(), HandWrittenEarlyStopping()) == [(32, 5, 0.1)] * 3
    assert record_jobs(build_seeded(HalvesRateOnPlateau)) == [(32, 8, 0.025)] * 3
    assert record_jobs(build_seeded(), WritesValidationLoss()) == [(40, 8, 0.1)] * 3


class LoadsBestWeights(pl.Callback):
    checkpoint = None

    def on_train_end(self, trainer, module):
        if checkpoint := self.checkpoint or trainer.checkpoint_callback:
            module.load_state_dict(torch.load(checkpoint.best_model_path)["state_dict"])


class LoadingCheckpoint(pl.callbacks.ModelCheckpoint):
    def on_train_end(self, trainer, module):
        module.load_state_dict(torch.load(self.best_model_path)["state_dict"])


@pytest.mark.parametrize("form", ["trainer", "reference", "subclass"])
def test_job_can_load_its_own_best_checkpoint(form, tmp_path):
    # The best checkpoint is the first.
    checkpoint_class = LoadingCheckpoint if form == "subclass" else pl.callbacks.ModelCheckpoint
    checkpoint, loader = checkpoint_class(tmp_path, monitor="step", mode="min"), LoadsBestWeights()
    loader.checkpoint = checkpoint if form == "reference" else None
    callbacks = [checkpoint] if form == "subclass" else [checkpoint, loader]
    result = fit_with_selection(
        RATES,
        None,
        create_loader(),
        create_loader(seed=1),
        callbacks=callbacks,
        trainer={"enable_checkpointing": True},
    ).result
    expected = [
        cross_validate_manually(build_seeded(**candidate), create_dataset(), epochs=1) for candidate in RATES
    ]
    np.testing.assert_allclose(result.fold_risks, expected, rtol=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["epoch=0-step=4.ckpt"]


def test_score_logged_by_callback():
    class LogsError(pl.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            module.log("callback_error", F.mse_loss(module(batch[0]), batch[1]))

    result = fit_with_selection(RATES, callbacks=[LogsError()], score="callback_error").result
    np.testing.assert_allclose(result.fold_risks, compute_manual_risks(is_frozen=False), rtol=1e-4)


@pytest.mark.parametrize("stacked", [None, False])
def test_logged_score_may_take_gradients(stacked):
    class TakesInputGradient(Regressor):
        def validation_step(self, batch, batch_idx):
            with torch.enable_grad():
                x = batch[0].clone().requires_grad_()
                (gradient,) = torch.autograd.grad(self(x).sum(), x)
            super().validation_step((batch[0] + 0 * gradient, batch[1]), batch_idx)

    result = fit_with_selection(
        RATES, build_seeded(TakesInputGradient), score="val_loss", stacked=stacked
    ).result
    np.testing.assert_allclose(result.fold_risks, compute_manual_risks(is_frozen=False), rtol=1e-4)


class SqueezingClassifier(Regressor):
    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self.net(batch[0]).squeeze(), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


@pytest.mark.parametrize("score", ["loss", "val_loss"])
@pytest.mark.parametrize("batch_size", [33, 16, 2], ids=["training", "scoring", "both"])
def test_folds_add_no_batch_of_one_row_that_the_step_cannot_take(batch_size, score):
    x, y = create_dataset(51 if batch_size > 2 else 52).tensors  # A fold trains on 34 or 35 rows.
    loader = DataLoader(TensorDataset(x, (y > 0).float()), batch_size)
    space = lb.Grid(lr=[1e-6, 0.05])
    result = fit_with_selection(
        space, build_seeded(SqueezingClassifier), loader, loss="auto", score=score
    ).result
    assert not result.errors
    assert result.best == {"lr": 0.05}


def test_job_loads_the_checkpoint_that_it_saved_by_path(tmp_path):
    class ReturnsToFirstEpoch(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 0:
                trainer.save_checkpoint(tmp_path / "first.ckpt")

        def on_train_end(self, trainer, module):
            module.load_state_dict(torch.load(tmp_path / "first.ckpt")["state_dict"])

    torch.save({"state_dict": build_seeded().state_dict()}, tmp_path / "first.ckpt")
    result = fit_with_selection(RATES, callbacks=[ReturnsToFirstEpoch()]).result
    expected = [
        cross_validate_manually(build_seeded(**candidate), create_dataset(), epochs=1) for candidate in RATES
    ]
    np.testing.assert_allclose(result.fold_risks, expected, rtol=1e-4)


class TypicalReporter(pl.Callback):
    def __init__(self, directory):
        self.directory, self.history, self.epoch_count = directory, [], 0

    def on_train_start(self, trainer, module):
        os.makedirs(self.directory)
        self.start_time = time.time()

    def on_train_epoch_end(self, trainer, module):
        self.epoch_count += 1
        self.history.append({key: trainer.callback_metrics[key].item() for key in ("val_loss", "train_loss")})
        torch.save(module.state_dict(), os.path.join(self.directory, f"{trainer.global_step}.pt"))
        self._append_line(f"{time.time() - self.start_time:.1f}")

    def _append_line(self, line):
        with open(self.directory / "log.txt", "a") as file:
            print(line, file=file)


def test_callback_that_only_reports_is_not_run_by_jobs(tmp_path):
    reporter = TypicalReporter(tmp_path / "out")
    selection = fit_with_selection(
        RATES, None, create_loader(), create_loader(seed=1), callbacks=[reporter], stacked=True
    )
    np.testing.assert_allclose(selection.result.fold_risks, compute_manual_risks(is_frozen=False), rtol=1e-4)
    assert sorted(os.listdir(tmp_path / "out")) == ["4.pt", "8.pt", "log.txt"]
    assert len((tmp_path / "out/log.txt").read_text().split()) == len(reporter.history) == 2


@dataclasses.dataclass
class Settings:
    scale: float = 1.0


SETTINGS, SCALES, SCALE = Settings(), [1.0], 1.0


class ScaledRegressor(Regressor):
    def __init__(self, lr=0.1):
        super().__init__(lr=lr)
        self.settings = Settings()

    def forward(self, x):
        datamodule_scale = getattr(self.trainer.datamodule, "scale", 1.0) if self._trainer else 1.0
        return super().forward(
            x * SETTINGS.scale * SCALES[-1] * SCALE * self.settings.scale * datamodule_scale
        )


class ScaledDataModule(pl.LightningDataModule):
    scale = 1.0

    def train_dataloader(self):
        return create_loader()


class SetsHeldScale(pl.Callback):
    def __init__(self, owner):
        self.owner = owner

    def on_train_start(self, trainer, module):
        self.owner.scale = 0.5


class AppendsScale(pl.Callback):
    def on_train_start(self, trainer, module):
        SCALES.append(0.5)


class AssignsAndReportsScale(pl.Callback):
    def on_train_start(self, trainer, module):
        global SCALE
        SCALE = 0.5
        global_writer.info("The scale is set.")


@pytest.mark.parametrize("form", ["global", "module", "datamodule", "list", "assignment"])
def test_callback_changes_the_object_that_the_job_reads(form, monkeypatch):
    for name, value in {"SETTINGS": Settings(), "SCALES": [1.0], "SCALE": 1.0}.items():
        monkeypatch.setitem(globals(), name, value)
    monkeypatch.setitem(globals(), "global_writer", logging.getLogger(__name__))
    module, datamodule = build_seeded(ScaledRegressor), ScaledDataModule()
    callback = {
        "global": SetsHeldScale(SETTINGS),
        "module": SetsHeldScale(module.settings),
        "datamodule": SetsHeldScale(datamodule),
        "list": AppendsScale(),
        "assignment": AssignsAndReportsScale(),
    }[form]
    result = fit_with_selection(RATES, module, datamodule, callbacks=[callback]).result
    expected = [
        cross_validate_manually(build_seeded(**candidate), create_dataset(), transform=lambda x: x / 2)
        for candidate in RATES
    ]
    np.testing.assert_allclose(result.fold_risks, expected, rtol=1e-4)


def test_validation_hook_sees_training_metrics():
    class LogsGap(Regressor):
        def on_validation_epoch_end(self):
            self.log(
                "gap", self.trainer.callback_metrics["val_loss"] - self.trainer.callback_metrics["train_loss"]
            )

    result = fit_with_selection(RATES, build_seeded(LogsGap), score="val_loss", stacked=False).result
    np.testing.assert_allclose(result.fold_risks, compute_manual_risks(is_frozen=False), rtol=1e-4)
    with pytest.raises(ValueError, match="score='train_loss' is not logged in validation"):
        fit_with_selection(RATES, build_seeded(LogsGap), score="train_loss")


def test_validation_step_sees_the_optimizer():
    class LogsLearningRate(Regressor):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("lr", self.optimizers().param_groups[0]["lr"])

    result = fit_with_selection(RATES, build_seeded(LogsLearningRate), score="val_loss").result
    np.testing.assert_allclose(result.fold_risks, compute_manual_risks(is_frozen=False), rtol=1e-4)
