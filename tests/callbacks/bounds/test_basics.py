import csv
import random
import warnings

import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import lightning_bounds as lb
from tests import reference
from tests.callbacks.bounds.helpers import (
    TEST,
    TRAIN,
    VAL,
    Net,
    compute_errors,
    compute_expected_bound,
    fit,
    have_equal_weights,
    make_blobs,
    make_loader,
    make_trainer,
)

LOGGED_KEYS = {"risk_bound", "bound/lower", "bound/local_lower", "estimate/train_loss", "estimate/val_loss"}
LOGGED_KEYS |= {
    f"{prefix}/{name}"
    for prefix in ("bound", "estimate")
    for name in ("local_avg", "local_sen", "local_rob", "rob")
}
LOGGED_KEYS |= {"estimate/uncertainty"}


def test_logged_values_match_reference():
    partition = lb.Voronoi(TRAIN.tensors[0][:7])
    bounds, model, trainer = fit(lb.GeneralizationBounds(cells=partition), max_epochs=3)
    samples = [
        part
        for data in (TRAIN, VAL)
        for part in (compute_errors(model, data) * 1.0, partition(data.tensors[0]).numpy())
    ]
    expected = {
        **reference.compute_estimates(*samples),
        "risk_bound": compute_expected_bound(model, 0.05 / 6),
    }
    assert set(trainer.callback_metrics) == LOGGED_KEYS | {"val_loss"}
    assert {key: bounds.report[key] for key in expected} == pytest.approx(expected)
    assert {key: trainer.callback_metrics[key].item() for key in LOGGED_KEYS} == pytest.approx(
        bounds.report.values
    )
    assert trainer.callback_metrics["risk_bound"].item() >= bounds.report.risk_bound
    assert (bounds.report.epoch, bounds.report.step, len(bounds.history)) == (2, 21, 3)
    assert "95%" in str(bounds.report)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["risk_bound", "bound/local_avg"])
def test_monitors_and_csv_logger(key):
    checkpoint, stopping = ModelCheckpoint("saved", monitor=key), EarlyStopping(key, patience=2)
    bounds, _, trainer = fit(extra_callbacks=[checkpoint, stopping], max_epochs=40, logger=CSVLogger("."))
    series = [row[key] for row in bounds.history]
    with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
        assert [float(row[key]) for row in csv.DictReader(file) if row[key]] == pytest.approx(series)
    assert len(series) == np.argmin(series) + 3 < 40
    assert torch.load(checkpoint.best_model_path, weights_only=True)["epoch"] == np.argmin(series)
    if key == "risk_bound":
        best_model = Net.load_from_checkpoint(checkpoint.best_model_path)
        assert (
            bounds.best_report.risk_bound
            == min(series)
            == pytest.approx(compute_expected_bound(best_model, 0.05 / 80))
        )


class AugmentedDataset(Dataset):
    """A dataset that draws noise from Python's, numpy's and torch's global generators and from a private one."""

    def __init__(self, data):
        self.tensors, self.rng = data.tensors, np.random.default_rng(0)

    def __len__(self):
        return len(self.tensors[0])

    def __getitem__(self, row):
        noise = random.random() + np.random.rand() + torch.rand(()) + self.rng.random()
        return self.tensors[0][row] + noise / 10, self.tensors[1][row]


class GaussianNoise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) / 10


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [0, 1])
def test_training_is_bit_identical(worker_count):
    def train(*callbacks):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        model = Net(
            nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), GaussianNoise(), nn.Linear(8, 3))
        )
        data = make_loader(
            AugmentedDataset(TRAIN),
            shuffle=True,
            num_workers=worker_count,
            persistent_workers=bool(worker_count),
        )
        pl_trainer = make_trainer(*callbacks, max_epochs=3, val_check_interval=3)
        pl_trainer.fit(model, data, make_loader(AugmentedDataset(VAL)))
        return model, pl_trainer.global_step, pl_trainer.callback_metrics["val_loss"]

    baseline, with_bounds = train(), train(lb.GeneralizationBounds())
    assert have_equal_weights(baseline[0], with_bounds[0])
    assert baseline[1:] == with_bounds[1:]


def test_stochastic_step_gets_new_noise_for_each_batch():
    noise = []

    def step(module, batch):
        noise.append(torch.rand(()).item())
        return torch.zeros(len(batch[0]))

    pl_trainer = make_trainer(lb.GeneralizationBounds(step=step))
    with pytest.warns(UserWarning, match="only the hold-out keys"):
        pl_trainer.validate(Net(), make_loader(VAL), verbose=False)
    assert len(set(noise[-4:])) == 4


def test_unbounded_loss_logs_only_quantile_bound():
    bounds, _, trainer = fit(lb.GeneralizationBounds(loss="cross_entropy"))
    assert [key for key in trainer.callback_metrics if "bound" in key] == ["q90_bound"]
    assert "The mean has no bound without a finite loss_range" in bounds.report.guarantee
    assert bounds.report["estimate/val_loss"] == pytest.approx(trainer.callback_metrics["val_loss"].item())


@pytest.mark.parametrize("bins", [None, 64])
def test_guarantee_mentions_clipping(bins):
    bounds, model, _ = fit(
        lb.GeneralizationBounds(loss="cross_entropy", loss_range=(0, 2), clip=True, bins=bins)
    )
    losses = (
        F.cross_entropy(model(VAL.tensors[0]), VAL.tensors[1], reduction="none")
        .clamp(max=2)
        .detach()
        .double()
    )
    assert bounds.report.risk_bound == reference.approx_gaffke(losses.numpy(), 0.05 / 4, 0, 2)
    assert "clipped to [0, 2]" in bounds.report.guarantee


def test_named_callbacks_and_multiple_loaders_have_distinct_keys():
    brier_bounds = lb.GeneralizationBounds(name="brier", loss="brier", loaders=[1])
    monitor = ModelCheckpoint("saved", monitor="brier_risk_bound_loader1")
    bounds, model, trainer = fit(
        val=[make_loader(VAL), make_loader(TEST)], extra_callbacks=[brier_bounds, monitor]
    )
    assert trainer.callback_metrics["risk_bound"].item() == pytest.approx(
        compute_expected_bound(model, 0.05 / 8)
    )
    assert trainer.callback_metrics["risk_bound_loader1"].item() == pytest.approx(
        compute_expected_bound(model, 0.05 / 8, TEST)
    )
    assert "brier_risk_bound" not in trainer.callback_metrics
    assert monitor.best_model_score.item() == pytest.approx(brier_bounds.best_report.risk_bound)
    assert bounds.state_key != brier_bounds.state_key


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "planned_count"),
    [
        ({"max_epochs": 3}, 3),
        ({"max_epochs": 5, "check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}, 2),
        ({"val_check_interval": 0.5}, 4),
        ({"val_check_interval": 2, "accumulate_grad_batches": 3}, 6),
        ({"val_check_interval": 4, "check_val_every_n_epoch": None}, 3),
        ({"max_epochs": -1, "max_steps": 8, "accumulate_grad_batches": 2}, 2),
        ({"limit_train_batches": 4, "val_check_interval": 2}, 4),
    ],
)
def test_validation_count_is_planned_from_trainer(options, planned_count):
    bounds, _, _ = fit(**options)
    assert len(bounds.history) == planned_count
    assert bounds.best_report.share == pytest.approx(0.05 / (2 * planned_count))


@pytest.mark.parametrize(
    ("max_validations", "expected_delta"), [(None, 0.05 / 200), (7, 0.05 / 14), (1, 0.05 / 8)]
)
def test_delta_allocation_with_unlimited_epochs(max_validations, expected_delta):
    stopping = EarlyStopping("risk_bound", min_delta=1, patience=1)
    bounds, model, _ = fit(
        lb.GeneralizationBounds(max_validations=max_validations), extra_callbacks=[stopping], max_epochs=-1
    )
    assert bounds.report.risk_bound == pytest.approx(compute_expected_bound(model, expected_delta))


def test_second_trainer_resets_history_but_not_delta():
    bounds, _, _ = fit(max_epochs=3)
    fit(bounds, max_epochs=1)
    assert (len(bounds.history), bounds.best_report.share) == (1, 0.05 / 8 / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train_samples", "expected_size", "expected_cell_count"),
    [("auto", 1250, 18), ("all", 25_000, 32), (100, 100, 5)],
)
def test_training_sample_size_and_cell_count(train_samples, expected_size, expected_cell_count):
    data = {"train": make_loader(make_blobs(25_000, 3), 5000), "val": make_loader(make_blobs(4100, 4), 2000)}
    bounds, _, _ = fit(lb.GeneralizationBounds(train_samples=train_samples), **data, max_epochs=1)
    assert (bounds.report.train_samples, bounds.report.num_cells) == (expected_size, expected_cell_count)


def test_legacy_namespace():
    methods = {
        name: vars(Net)[name]
        for name in ("forward", "training_step", "validation_step", "configure_optimizers")
    }
    model = type("Legacy", (pytorch_lightning.LightningModule,), methods)()
    model.net, model.lr = Net().net, 0.1
    checkpoint = pytorch_lightning.callbacks.ModelCheckpoint("saved", monitor="risk_bound")
    bounds, _, _ = fit(model=model, extra_callbacks=[checkpoint], namespace=pytorch_lightning)
    assert bounds.report == fit()[0].report
    assert checkpoint.best_model_score.item() == pytest.approx(bounds.best_report.risk_bound)


def test_default_fit_emits_no_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit()
    assert not [w.message for w in caught if "lightning_bounds" in w.filename or "Bounds" in str(w.message)]


def test_regression():
    class Regressor(Net):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self(batch[0])[:, 0], batch[1])

        def validation_step(self, batch, batch_idx):
            pass

    train, val = (
        make_loader(TensorDataset(data.tensors[0], data.tensors[0].sum(1))) for data in (TRAIN, VAL)
    )
    with pytest.raises(ValueError, match="name a loss"):
        fit(
            lb.GeneralizationBounds(loss="zero_one", from_logits=True), Regressor(nn.Linear(6, 1)), train, val
        )
    bounds = lb.GeneralizationBounds(loss="absolute_error", loss_range=(0, 10))
    _, model, _ = fit(bounds, Regressor(nn.Linear(6, 1)), train, val)
    x, y = val.dataset.tensors
    assert bounds.report["estimate/val_loss"] == pytest.approx(F.l1_loss(model(x)[:, 0], y).item(), rel=1e-5)
