"""Tests that a job sees its own mutations of shared data and globals, but not those of other jobs."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    cross_validate_manually,
    fit_with_selection,
    pl,
)

pytestmark = pytest.mark.slow

BOTH_EXECUTORS = pytest.mark.parametrize("stacked", [None, False])
RATES = lb.Grid(lr=[0.01, 0.05])


class Config:
    scale = 1.0


class ScaledDataset(Dataset):
    def __init__(self):
        self.rows, self.scale = create_dataset(), 1.0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        x, y = self.rows[row]
        return x * self.scale * Config.scale, y


@BOTH_EXECUTORS
def test_dataset_mutation_does_not_leak_to_later_jobs_or_refit(stacked):
    class DoublesDatasetScale(Regressor):
        def on_train_end(self):
            self.rows.scale *= 2

    module = build_seeded(DoublesDatasetScale)
    module.rows = ScaledDataset()
    selection = fit_with_selection(
        RATES, module, DataLoader(module.rows, 16), train_data=create_dataset(), stacked=stacked
    )
    expected = [cross_validate_manually(build_seeded(**candidate), create_dataset()) for candidate in RATES]
    np.testing.assert_allclose(selection.result.fold_risks, expected, rtol=1e-4)
    reference = build_seeded(**selection.result.best)
    pl.Trainer(**QUIET_TRAINER, max_epochs=2).fit(reference, create_loader())
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    assert module.rows.scale == 2


class SetsGlobalInInit(Regressor):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = scale
        Config.scale = scale

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1 + self.scale / 100)


class SetsGlobalInSetup(SetsGlobalInInit):
    def __init__(self, scale=1.0):
        Regressor.__init__(self)
        self.scale = scale

    def setup(self, stage):
        Config.scale = self.scale


@BOTH_EXECUTORS
@pytest.mark.parametrize("module_class", [SetsGlobalInInit, SetsGlobalInSetup])
def test_global_set_by_candidate_applies_to_its_data(module_class, stacked, monkeypatch):
    monkeypatch.setattr(Config, "scale", 1.0)
    scales = [1.0, 0.3, 2.0]
    result = fit_with_selection(
        lb.Grid(scale=scales), build_seeded(module_class), DataLoader(ScaledDataset(), 16), stacked=stacked
    ).result
    expected = [
        cross_validate_manually(
            build_seeded(module_class, scale), create_dataset(), transform=torch.tensor(scale).mul
        )
        for scale in scales
    ]
    np.testing.assert_allclose(result.fold_risks, expected, rtol=1e-4)


@BOTH_EXECUTORS
def test_datamodule_collate_fn_sees_epoch_of_its_job(stacked):
    class EpochScalingDataModule(pl.LightningDataModule):
        def collate(self, rows):
            x, y = default_collate(rows)
            return x * (1 + self.trainer.current_epoch), y

        def train_dataloader(self):
            return DataLoader(create_dataset(), 16, collate_fn=self.collate)

    class EpochScalingRegressor(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0] * (1 + self.current_epoch), batch[1]), batch_idx)

    actual = fit_with_selection(RATES, None, EpochScalingDataModule(), stacked=stacked).result
    np.testing.assert_allclose(
        actual.fold_risks,
        fit_with_selection(RATES, build_seeded(EpochScalingRegressor)).result.fold_risks,
        rtol=1e-4,
    )


steps, PROGRESS = 0, {"epochs": 0}


class GlobalCounterWarmup(Regressor):
    validation_step = pl.LightningModule.validation_step  # Makes the setup checks run training_step.

    def training_step(self, batch, batch_idx):
        global steps
        steps += 1
        return min(steps / 20, 1) ** 4 * super().training_step(batch, batch_idx)


class ClassCounterWarmup(Regressor):
    weight = None

    def on_train_batch_start(self, batch, batch_idx):
        type(self).weight = (self.weight or 0) + 1 + PROGRESS["epochs"]

    def on_train_epoch_end(self):
        PROGRESS["epochs"] += 1

    def training_step(self, batch, batch_idx):
        return min(self.weight / 20, 1) ** 4 * super().training_step(batch, batch_idx)


@pytest.mark.parametrize("options", [{}, {"stacked": False}, {"n_jobs": 2}], ids=str)
@pytest.mark.parametrize(("module_class", "per_epoch"), [(GlobalCounterWarmup, 0), (ClassCounterWarmup, 1)])
def test_global_and_class_counters_reset_for_each_job_and_refit(
    module_class, per_epoch, options, monkeypatch
):
    class InstanceCounterWarmup(Regressor):
        count = 0

        def training_step(self, batch, batch_idx):
            self.count += 1 + per_epoch * self.current_epoch
            return min(self.count / 20, 1) ** 4 * super().training_step(batch, batch_idx)

    monkeypatch.setitem(globals(), "steps", 0)
    monkeypatch.setitem(PROGRESS, "epochs", 0)
    monkeypatch.setattr(ClassCounterWarmup, "weight", None)
    actual, expected = (
        fit_with_selection(RATES, build_seeded(module_class), **options),
        fit_with_selection(RATES, build_seeded(InstanceCounterWarmup)),
    )
    np.testing.assert_allclose(actual.result.fold_risks, expected.result.fold_risks, rtol=1e-4)
    torch.testing.assert_close(actual.module.state_dict(), expected.module.state_dict())


@dataclass(slots=True)
class SlottedCounter:
    steps: int = 0


def make_counter():
    count = 0

    def increment_closure():
        nonlocal count
        count += 1
        return count

    return increment_closure


def increment_slot(settings=SlottedCounter()):  # noqa: B008
    settings.steps += 1
    return settings.steps


def increment_function_attribute():
    increment_function_attribute.steps += 1
    return increment_function_attribute.steps


increment_function_attribute.steps = 0


def increment_new_global():
    global new_count
    new_count = globals().get("new_count", 0) + 1
    return new_count


@pytest.mark.parametrize(
    "increment",
    [make_counter(), increment_slot, increment_function_attribute, increment_new_global],
)
def test_counters_reset_in_closures_slots_attributes_and_new_globals(increment):
    class ExternalCounterWarmup(Regressor):
        def training_step(self, batch, batch_idx):
            return min(increment() / 20, 1) ** 4 * super().training_step(batch, batch_idx)

    class GlobalStepWarmup(Regressor):
        def training_step(self, batch, batch_idx):
            return min((self.global_step + 1) / 20, 1) ** 4 * super().training_step(batch, batch_idx)

    actual, expected = (
        fit_with_selection(RATES, build_seeded(module_class))
        for module_class in (ExternalCounterWarmup, GlobalStepWarmup)
    )
    np.testing.assert_allclose(actual.result.fold_risks, expected.result.fold_risks, rtol=1e-4)
    torch.testing.assert_close(actual.module.state_dict(), expected.module.state_dict())


@BOTH_EXECUTORS
def test_flag_guarding_in_place_update_is_not_reset(stacked):
    state = {"is_scaled": False, "calls": 0, "scale": torch.ones(())}

    class ScalesOnce(Regressor):
        def forward(self, x):
            if not state["is_scaled"]:
                state["scale"].data /= 2
                state["is_scaled"] = True
            state["calls"] += 1
            return super().forward(x * state["scale"])

    result = fit_with_selection(RATES, build_seeded(ScalesOnce), stacked=stacked).result
    expected = [
        cross_validate_manually(build_seeded(**candidate), create_dataset(), transform=lambda x: x / 2)
        for candidate in RATES
    ]
    np.testing.assert_allclose(result.fold_risks, expected, rtol=1e-4)


def test_counter_and_list_are_restored_but_one_time_initialization_is_kept():
    state = {"scale": 1.0, "count": 0, "losses": []}
    set_scale = functools.cache(lambda: state.update(scale=0.5))

    class LossRecordingRegressor(Regressor):
        def setup(self, stage):
            set_scale()

        def training_step(self, batch, batch_idx):
            state["count"] += 1
            state["losses"].append(batch_idx)
            return super().training_step(batch, batch_idx)

    fit_with_selection(RATES, build_seeded(LossRecordingRegressor))
    assert (state["count"], state["scale"]) == (len(state["losses"]), 0.5)
    assert state["losses"] == [0, 1, 2, 3] * 2  # The refit's steps alone.


@BOTH_EXECUTORS
@pytest.mark.parametrize(
    "convert", [torch.clone, lambda x: np.tile(x.numpy(), (100, 1))], ids=["tensor", "array"]
)
def test_guarded_in_place_dataset_scaling_runs_once(convert, stacked):
    class UnscaledDataset(Dataset):
        def __init__(self):
            x, self.y = create_dataset().tensors
            self.x, self.is_scaled = convert(x), False

        def __len__(self):
            return len(self.y)

        def __getitem__(self, row):
            return self.x[row], self.y[row]

    class ScalesOnce(Regressor):
        def on_train_start(self):
            if not self.rows.is_scaled:
                self.rows.x /= 2
                self.rows.is_scaled = True

    module = build_seeded(ScalesOnce)
    module.rows = UnscaledDataset()
    result = fit_with_selection(RATES, module, DataLoader(module.rows, 16), stacked=stacked).result
    torch.testing.assert_close(torch.as_tensor(module.rows.x[:61]), create_dataset().tensors[0] / 2)
    expected = [
        cross_validate_manually(build_seeded(**candidate), create_dataset(), transform=lambda x: x / 2)
        for candidate in RATES
    ]
    np.testing.assert_allclose(result.fold_risks, expected, rtol=1e-4)
