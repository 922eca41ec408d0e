"""Tests that a job's Trainer inherits the outer Trainer's behavior, and has no side effects on it."""

import gc
import signal
import weakref

import pytest
import torch
from torch.utils import data

import lightning_bounds as lb
from lightning_bounds.tuning import _parallel as parallel
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    JobLog,
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    cross_validate_manually,
    fit_with_selection,
    pl,
)

FULL_SUBSET = lb.Subsets(3, always=[0, 1, 2])


class TrainerRecorder(pl.Callback):
    trainers = JobLog()

    def on_train_end(self, trainer, module):
        self.trainers.append(trainer)


@pytest.fixture
def recorded_trainers():
    TrainerRecorder.trainers.clear()
    return TrainerRecorder.trainers


def select_and_record_trainers(*arguments, fold_trainer=None, **options):
    return fit_with_selection(
        FULL_SUBSET,
        *arguments,
        fold_trainer={"callbacks": [TrainerRecorder()], **(fold_trainer or {})},
        **options,
    )


def test_settings_are_inherited_and_overridable(recorded_trainers):
    outer = {"max_epochs": None, "max_steps": 5, "precision": "64-true", "gradient_clip_val": 0.5}
    outer |= {"gradient_clip_algorithm": "value", "accumulate_grad_batches": 2, "limit_train_batches": 2}
    selection = select_and_record_trainers(trainer=outer)
    assert len({id(trainer.lightning_module) for trainer in recorded_trainers} - {id(selection.module)}) == 3
    for trainer in recorded_trainers:
        assert (trainer.global_step, trainer.current_epoch, trainer.precision) == (5, 5, "64-true")
        assert (trainer.gradient_clip_val, trainer.gradient_clip_algorithm) == (0.5, "value")
        assert not trainer.loggers
        assert not trainer.checkpoint_callbacks

    recorded_trainers.clear()
    selection = select_and_record_trainers(fold_trainer={"max_epochs": 1})
    assert [trainer.current_epoch for trainer in [*recorded_trainers, selection.trainer]] == [1, 1, 1, 2]


def test_max_time_and_accumulation_schedule_are_inherited(recorded_trainers):
    schedule = pl.callbacks.GradientAccumulationScheduler({1: 3})
    select_and_record_trainers(trainer={"max_time": {"hours": 1}}, callbacks=[schedule])
    for trainer in recorded_trainers:
        (timer,) = [callback for callback in trainer.callbacks if isinstance(callback, pl.callbacks.Timer)]
        assert timer.time_remaining() + timer.time_elapsed() == pytest.approx(3600, abs=1)
        assert trainer.global_step == 3 + 1
    assert len(recorded_trainers) == 3


def test_fold_early_stopping_replaces_outer_callback(recorded_trainers):
    outer, inner = (pl.callbacks.EarlyStopping("val_loss", 100, patience) for patience in (1, 3))
    settings = {"max_epochs": -1, "val_check_interval": 4}
    fold_settings = {"callbacks": [inner, TrainerRecorder()]}
    selection = select_and_record_trainers(
        None,
        create_loader(),
        create_loader(),
        trainer=settings,
        callbacks=[outer],
        fold_trainer=fold_settings,
    )
    assert [trainer.current_epoch for trainer in [*recorded_trainers, selection.trainer]] == [4, 4, 4, 2]
    assert inner.wait_count == 0


class PlateauRegressor(Regressor):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.999)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


def test_plateau_scheduler_gets_inner_split_and_fresh_state(recorded_trainers):
    select_and_record_trainers(build_seeded(PlateauRegressor), create_loader(60), create_loader())
    for trainer in recorded_trainers:
        assert (len(trainer.train_dataloader.dataset), len(trainer.val_dataloaders.sampler)) == (32, 8)
        assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01)
    assert len(recorded_trainers) == 3


class TwoLoaderRegressor(Regressor):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        super().validation_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.logger.experiment.log_metrics({"from_a_hook": 1})


def test_hooks_see_logger_and_outer_validation_loader_count(tmp_path):
    early_stopping, logger = (
        pl.callbacks.EarlyStopping("val_loss/dataloader_idx_1"),
        pl.loggers.CSVLogger(tmp_path),
    )
    loaders = create_loader(), [create_loader(seed=1), create_loader(seed=2)]
    selection = fit_with_selection(
        FULL_SUBSET,
        build_seeded(TwoLoaderRegressor),
        *loaders,
        callbacks=[early_stopping],
        trainer={"logger": logger},
    )
    assert not selection.result.errors
    assert len(list(tmp_path.rglob("metrics.csv"))) == 1


def test_fold_trainer_rejects_multiple_devices_and_unknown_arguments():
    assert not fit_with_selection(FULL_SUBSET, fold_trainer={"accelerator": "cpu"}).result.errors
    with pytest.raises(ValueError, match="A job trains on one device"):
        fit_with_selection(FULL_SUBSET, fold_trainer={"devices": 2})
    with pytest.raises(TypeError, match="epochs"):
        fit_with_selection(FULL_SUBSET, fold_trainer={"epochs": 2})


class RecordingDataModule(pl.LightningDataModule):
    calls = JobLog()

    def prepare_data(self):
        self.calls.append("prepare_data")

    def setup(self, stage):
        self.calls.append("setup")
        self.rows, self.scale = create_dataset(), 1.0

    def teardown(self, stage):
        self.calls.append("teardown")

    def train_dataloader(self):
        return data.DataLoader(self.rows, 16)

    def val_dataloader(self):
        return create_loader(seed=1)


class TransferHookDataModule(RecordingDataModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 2, batch[1] + (0 if self.trainer.training else 1)


class UsesDataModule(Regressor):
    def forward(self, x):
        return super().forward(x * self.trainer.datamodule.scale)


@pytest.mark.parametrize("stacked", [True, False])
def test_jobs_get_copy_of_datamodule(stacked):
    datamodule = RecordingDataModule()
    datamodule.calls.clear()
    selection = fit_with_selection(FULL_SUBSET, build_seeded(UsesDataModule), datamodule, stacked=stacked)
    assert selection.result.fold_risks[0] == pytest.approx(
        cross_validate_manually(build_seeded(), create_dataset()), rel=1e-4
    )
    assert datamodule.calls == ["prepare_data", "setup", "teardown"]
    assert datamodule.trainer is selection.module.trainer is selection.trainer


def test_transfer_hooks_run_in_training_and_scoring():
    selection = fit_with_selection(
        FULL_SUBSET, None, TransferHookDataModule(), loss=lambda outputs, y: (outputs - (y - 1)).square()
    )
    expected = cross_validate_manually(build_seeded(), create_dataset(), transform=lambda x: 2 * x)
    assert selection.result.fold_risks[0] == pytest.approx(expected, rel=1e-4)


class ModuleWithLoaders(Regressor):
    splits = JobLog()

    def __init__(self, batch_size=16, lr=0.1, fresh_entropy=False):
        super().__init__(lr=lr)
        self.save_hyperparameters()

    def setup(self, stage):
        generator = torch.Generator().manual_seed(len(self.splits)) if self.hparams.fresh_entropy else None
        self.train_set, self.val_set = data.random_split(
            create_dataset(), [48, 13], generator or torch.default_generator
        )
        self.splits.append(self.val_set.indices)

    def train_dataloader(self):
        return data.DataLoader(self.train_set, self.hparams.batch_size)

    def val_dataloader(self):
        return data.DataLoader(self.val_set, 16)

    def validation_step(self, batch, batch_idx):
        is_outer = any(isinstance(callback, lb.ModelSelection) for callback in self.trainer.callbacks)
        assert is_outer or self.trainer.val_dataloaders is None, "no job reads the validation set"


def fit_without_loaders(module, space, **options):
    selection = lb.ModelSelection(space, loss="squared_error", cv=3, **options)
    pl.Trainer(**QUIET_TRAINER, max_epochs=2, callbacks=[selection]).fit(module)
    return selection.result


def test_split_in_setup_is_identical_for_every_job():
    ModuleWithLoaders.splits.clear()
    module = build_seeded(ModuleWithLoaders)
    result = fit_without_loaders(module, FULL_SUBSET, stacked=False)
    assert len(ModuleWithLoaders.splits) > 4
    assert all(split == module.val_set.indices for split in ModuleWithLoaders.splits)
    rows = data.TensorDataset(*create_dataset()[module.train_set.indices])
    assert result.fold_risks[0] == pytest.approx(cross_validate_manually(build_seeded(), rows), rel=1e-4)


def test_unreproducible_split_is_rejected():
    with pytest.raises(RuntimeError, match="Give its random split a seeded generator"):
        fit_without_loaders(build_seeded(ModuleWithLoaders, fresh_entropy=True), FULL_SUBSET)


def test_batch_size_axis_reaches_module_loader():
    module = build_seeded(ModuleWithLoaders)
    result = fit_without_loaders(module, lb.Grid(batch_size=[4, 32]))
    rows = data.TensorDataset(*create_dataset()[module.train_set.indices])
    for candidate, scores in zip(result.nodes, result.fold_risks, strict=True):
        assert scores == pytest.approx(cross_validate_manually(build_seeded(), rows, **candidate), rel=1e-4)


class ModuleWithCallbacks(Regressor):
    def configure_callbacks(self):
        selection = lb.ModelSelection(FULL_SUBSET, loss="squared_error", cv=3)
        return [selection, TrainerRecorder(), pl.callbacks.ModelCheckpoint(save_top_k=0)]


def test_selection_from_configure_callbacks(recorded_trainers):
    outer = pl.Trainer(**QUIET_TRAINER, max_epochs=1)
    outer.fit(build_seeded(ModuleWithCallbacks), create_loader())
    assert [len(trainer.checkpoint_callbacks) for trainer in recorded_trainers] == [0, 0, 0, 1]


class SignalRecorder(pl.Callback):
    records = JobLog()

    def on_train_start(self, trainer, module):
        self.records.append((signal.getsignal(signal.SIGUSR1), trainer.ckpt_path, trainer.global_step))


def test_slurm_jobs_ignore_requeue_signal_and_outer_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    earlier = pl.Trainer(**QUIET_TRAINER, max_epochs=1)
    earlier.fit(build_seeded(), create_loader())
    earlier.save_checkpoint("hpc_ckpt_1.ckpt")
    for name, value in {"NTASKS": 1, "JOB_NAME": "job", "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    before = signal.getsignal(signal.SIGUSR1)
    SignalRecorder.records.clear()
    fit_with_selection(
        FULL_SUBSET, callbacks=[SignalRecorder()], fold_trainer={"callbacks": [SignalRecorder()]}
    )
    *jobs, outer = SignalRecorder.records
    assert jobs == [(before, None, 0)] * 3
    assert outer[0] != before
    assert outer[2] == 4


class LiveModuleCounter(pl.Callback):
    modules = JobLog()
    live_counts = JobLog()

    def on_train_start(self, trainer, module):
        self.modules.append(weakref.ref(module))
        self.live_counts.append(sum(reference() is not None for reference in self.modules))


@pytest.mark.slow
def test_finished_jobs_are_freed_with_gc_disabled(monkeypatch):
    # An infinite time fraction triggers a garbage collection after every job.
    monkeypatch.setattr(parallel, "_GC_TIME_FRACTION", float("inf"))
    monkeypatch.setattr(parallel, "_next_gc_time", 0.0)
    gc.disable()
    try:
        fit_with_selection(FULL_SUBSET, cv=4, fold_trainer={"callbacks": [LiveModuleCounter()]})
    finally:
        gc.enable()
    assert LiveModuleCounter.live_counts == [1, 1, 1, 1]


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.slow
def test_fractional_limit_train_batches_keeps_at_least_one_batch(stacked):
    fractional = fit_with_selection(FULL_SUBSET, trainer={"limit_train_batches": 0.25}, stacked=stacked)
    single_batch = fit_with_selection(FULL_SUBSET, trainer={"limit_train_batches": 1}, stacked=False)
    assert fractional.result.risk == pytest.approx(single_batch.result.risk, rel=1e-4)


def test_error_masked_by_lightning_cleanup_is_reported():
    class FailingCallback(pl.Callback):
        def on_fit_start(self, trainer, module):
            raise OSError("the disk is gone")

        def on_exception(self, trainer, module, exception):
            raise RuntimeError("nothing to close")

    with pytest.raises(RuntimeError, match=r"nothing to close \(while handling OSError: the disk is gone\)"):
        fit_with_selection(lb.Grid(lr=[0.1]), fold_trainer={"callbacks": [FailingCallback()]})
