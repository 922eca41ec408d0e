"""Tests that state which cannot be restored ends a search if it reaches training, and only then."""

import itertools
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import lightning_bounds as lb
from lightning_bounds.tuning.independence import _program_state
from tests.tuning.helpers import settings
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    create_dataset,
    cross_validate_manually,
    fit_with_selection,
)

pytestmark = pytest.mark.slow

RATES = lb.Grid(lr=[0.01, 0.05])


def create_counting_module():
    counter = itertools.count()

    class DecaysByIterator(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.optimizers[0].param_groups[0]["lr"] = self.hparams.lr * 0.99 ** next(counter)

    return build_seeded(DecaysByIterator)


def test_iterator_that_reaches_training_is_rejected_and_not_journaled(tmp_path):
    with pytest.raises(ValueError, match="Jobs affect one another.*the learning rate in step 1 changed"):
        fit_with_selection(RATES, create_counting_module(), journal=tmp_path)
    assert not list(tmp_path.glob("jobs-*"))


def test_weights_passed_through_a_file_are_rejected(tmp_path):
    class ResumesFromFile(Regressor):
        def on_train_start(self):
            if (tmp_path / "weights.pt").exists():
                self.load_state_dict(torch.load(tmp_path / "weights.pt"))

        def on_train_end(self):
            torch.save(self.state_dict(), tmp_path / "weights.pt")

    with pytest.raises(ValueError, match="Jobs affect one another.*the loss in step 1 changed"):
        fit_with_selection(RATES, build_seeded(ResumesFromFile), trainer={"max_epochs": 10})


def test_iterator_and_file_that_only_record_are_accepted(tmp_path):
    counter = itertools.count()

    class WritesLog(Regressor):
        def on_train_epoch_end(self):
            (tmp_path / f"{next(counter)}.txt").touch()

    result = fit_with_selection(RATES, build_seeded(WritesLog)).result
    expected = [cross_validate_manually(build_seeded(**candidate), create_dataset()) for candidate in RATES]
    np.testing.assert_allclose(result.fold_risks, expected, rtol=1e-4)


def test_unseeded_noise_is_accepted():
    class AddsUnseededNoise(Regressor):
        def training_step(self, batch, batch_idx):
            noise = torch.tensor(np.random.default_rng().normal(0, 0.1, batch[0].shape), dtype=torch.float32)
            return super().training_step((batch[0] + noise, batch[1]), batch_idx)

    result = fit_with_selection(lb.Grid(lr=[1e-6, 0.05]), build_seeded(AddsUnseededNoise)).result
    assert result.best == {"lr": 0.05}


class ScalesByImportedSetting(Regressor):
    def forward(self, x):
        return super().forward(x * getattr(settings, "runtime_scale", 1.0))


def test_worker_that_misses_an_assigned_variable_is_rejected(monkeypatch):
    monkeypatch.setattr(settings, "runtime_scale", 0.5, raising=False)
    with pytest.raises(ValueError, match="trains differently in a worker process"):
        fit_with_selection(RATES, build_seeded(ScalesByImportedSetting), n_jobs=2, stacked=False)


class RelabeledDataset(Dataset):
    def __init__(self, convert):
        self.x, y = create_dataset().tensors
        self.targets = convert(y.tolist())

    def __len__(self):
        return len(self.x)


LABEL_STORES = {
    "frame": (
        lambda y: pd.DataFrame({"y": y}),
        lambda targets, row: targets["y"][row],
        lambda targets: targets.loc.__setitem__((slice(None), "y"), 0.0),
    ),
    "records": (
        lambda y: [{"y": value} for value in y],
        lambda targets, row: targets[row]["y"],
        lambda targets: [record.update(y=0.0) for record in targets],
    ),
    "array": (np.array, np.ndarray.__getitem__, lambda targets: targets.fill(0)),
}


def fit_relabeling_module(store):
    convert, read_target, erase_targets = LABEL_STORES[store]

    class Rows(RelabeledDataset):
        def __getitem__(self, row):
            return self.x[row], torch.tensor(read_target(self.targets, row), dtype=torch.float32)

    class ErasesTargets(Regressor):
        def on_train_end(self):
            erase_targets(dataset.targets)

    dataset = Rows(convert)
    return fit_with_selection(
        RATES, build_seeded(ErasesTargets), DataLoader(dataset, 16), train_data=create_dataset()
    )


@pytest.mark.parametrize("store", LABEL_STORES)
def test_relabeled_dataset_is_restored(store):
    expected = [cross_validate_manually(build_seeded(**candidate), create_dataset()) for candidate in RATES]
    np.testing.assert_allclose(fit_relabeling_module(store).result.fold_risks, expected, rtol=1e-4)


def test_change_to_array_above_copy_limit_is_named(monkeypatch):
    monkeypatch.setattr(_program_state, "_MAX_COPIED_BYTES", 100)
    with pytest.raises(ValueError, match=r"changed the array 'targets' of shape \(61,\) in place"):
        fit_relabeling_module("array")


def test_definition_that_a_late_import_registers_is_kept(tmp_path, monkeypatch):
    (tmp_path / "late_registry.py").write_text("LAYERS = {}")
    (tmp_path / "late_layers.py").write_text(
        "import late_registry, torch\nlate_registry.LAYERS['late'] = lambda: torch.nn.Tanh()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import late_registry

    def build(width):
        module = Regressor(width)
        if width == 5:
            import late_layers  # noqa: F401

            module.net[1] = late_registry.LAYERS["late"]()
        return module

    try:
        result = fit_with_selection(lb.Candidates([2, 5, 3]), build=build, stacked=False).result
        assert not result.errors
        assert "late" in late_registry.LAYERS
    finally:
        del sys.modules["late_registry"], sys.modules["late_layers"]


@pytest.mark.parametrize("relabels", [False, True])
def test_interval_is_withheld_if_training_changes_the_rows(relabels):
    dataset, epochs = create_dataset(), []

    class SelfTraining(Regressor):
        def on_train_epoch_end(self):
            epochs.append(self.current_epoch)
            if relabels:
                dataset.tensors[1].copy_(self(dataset.tensors[0]).detach())

    loader = DataLoader(dataset, 16)
    result = fit_with_selection(
        RATES, build_seeded(SelfTraining), loader, loss_range=(0, 1), clip=True
    ).result
    assert (result.interval is None) == relabels
    assert any("training changes the dataset" in note for note in result.notes) == relabels
