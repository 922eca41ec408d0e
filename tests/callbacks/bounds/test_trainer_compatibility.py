import importlib.metadata
import json
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, default_collate
from torchvision.transforms import v2

import lightning_bounds as lb
from lightning_bounds.data import _samples as samples
from tests.callbacks.bounds.helpers import (
    QUIET_TRAINER_OPTIONS,
    TEST,
    TRAIN,
    VAL,
    Net,
    StreamDataset,
    compute_errors,
    compute_expected_bound,
    fit,
    make_loader,
    make_trainer,
)


def has_expected_estimates(bounds, model, train=TRAIN, val=VAL):
    """Return whether the report has the error rates of `model` and the sizes of `train` and `val`."""
    report = bounds.report
    expected = [compute_errors(model, train).mean(), compute_errors(model, val).mean(), len(train), len(val)]
    actual = [
        report["estimate/train_loss"],
        report["estimate/val_loss"],
        report.train_samples,
        report.val_samples,
    ]
    return actual == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["64-true", "bf16-true", "bf16-mixed", "16-true"])
def test_precision(precision):
    class ErrorCountingNet(Net):
        def on_validation_start(self):
            self.error_count = 0

        def validation_step(self, batch, batch_idx):
            self.error_count += (self.net(batch[0]).argmax(1) != batch[1]).sum().item()

    bounds, model, trainer = fit(model=ErrorCountingNet(), precision=precision)
    assert bounds.report["estimate/val_loss"] == pytest.approx(model.error_count / 101, abs=1e-12)
    assert trainer.callback_metrics["risk_bound"].item() == pytest.approx(bounds.report.risk_bound, rel=1e-6)
    assert np.abs(bounds.report.cells["val_count"] - fit()[0].report.cells["val_count"]).sum() <= 4


@pytest.mark.slow
@pytest.mark.parametrize("cells", ["auto", lb.FeatureCells("net.1", 4)])
def test_compiled_module(cells):
    model = Net()
    compiled, _, _ = fit(lb.GeneralizationBounds(cells=cells), torch.compile(model, backend="eager"))
    assert compiled.report == fit(lb.GeneralizationBounds(cells=cells))[0].report


@pytest.mark.parametrize("bounds_first", [True, False])
def test_weight_averaging_bounds_averaged_weights(bounds_first):
    bounds, model = lb.GeneralizationBounds(), Net()
    callbacks = [bounds, L.pytorch.callbacks.WeightAveraging()]
    make_trainer(*callbacks[:: 1 if bounds_first else -1]).fit(model, make_loader(TRAIN), make_loader(VAL))
    assert has_expected_estimates(bounds, model)
    assert bounds.report != fit()[0].report


@pytest.mark.filterwarnings("ignore:.*eval mode")
def test_frozen_batch_norm_stays_frozen():
    model = Net(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)))
    model.net[0].eval()
    fit(model=model)
    assert model.net[0].num_batches_tracked == 0
    assert model.net[1].training


class BlobsDataModule(L.LightningDataModule):
    def setup(self, stage):
        if stage == "fit":
            self.train = TRAIN

    def train_dataloader(self):
        return make_loader(self.train)

    def val_dataloader(self):
        return make_loader(VAL)

    def test_dataloader(self):
        return make_loader(TEST)


def test_transfer_hooks_run_once_without_training_augmentation():
    class HookedDataModule(BlobsDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [batch[0].mul_(-1), batch[1]]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0].mul_(-1), F.one_hot(batch[1], 3) * 0.5 if self.trainer.training else batch[1]]

    bounds, model = lb.GeneralizationBounds(), Net()
    make_trainer(bounds, max_epochs=3).fit(model, HookedDataModule())
    assert has_expected_estimates(bounds, model)


def collate_mixup(items):
    x, y = default_collate(items)
    return (x + x.roll(1, 0)) / 2, (F.one_hot(y, 3) + F.one_hot(y.roll(1), 3)) / 2


class NegatingLoader(DataLoader):
    def __iter__(self):
        return ([-x, y] for x, y in super().__iter__())


def negate_inputs(dataset):
    return TensorDataset(-dataset.tensors[0], dataset.tensors[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        {"train": make_loader(TRAIN, collate_fn=collate_mixup)},
        {
            "train": make_loader(StreamDataset(TRAIN), collate_fn=collate_mixup),
            "val": make_loader(StreamDataset(VAL)),
        },
        {"train": make_loader(TRAIN, sampler=WeightedRandomSampler(torch.arange(1, 201), 200))},
        {"train": make_loader(TRAIN, drop_last=True), "val": make_loader(VAL, drop_last=True)},
        {"val": make_loader(VAL, shuffle=True)},
        {"val": make_loader(VAL, 1)},
        {"val": make_loader(VAL, 100, num_workers=1, persistent_workers=True)},
        {"val": DataLoader(VAL, batch_sampler=[list(range(60)), list(range(60, 101))])},
        {"val": DataLoader(list(make_loader(VAL)), batch_size=None)},
        {"val": NegatingLoader(negate_inputs(VAL), 32)},
    ],
)
@pytest.mark.filterwarnings("ignore:.*shuffling enabled")
def test_loaders(data):
    assert has_expected_estimates(*fit(**data)[:2])


def test_training_sample_exceeding_cache_is_reread(monkeypatch):
    expected = fit(max_epochs=3)[0].report
    monkeypatch.setattr(samples, "_CACHE_BYTES", 2000)
    assert fit(max_epochs=3)[0].report == expected


def test_combined_loaders():
    class MultiLoaderNet(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["a"], batch_idx)

        def validation_step(self, batch, batch_idx):
            pass

    val = CombinedLoader([make_loader(VAL), make_loader(TEST)], "max_size_cycle")
    with pytest.warns(UserWarning, match="only the hold-out keys"):
        bounds, model, _ = fit(
            model=MultiLoaderNet(), train={"a": make_loader(TRAIN), "b": make_loader(TRAIN)}, val=val
        )
    assert bounds.reports[1].risk_bound == pytest.approx(compute_expected_bound(model, 0.05 / 8, TEST))
    assert list(bounds.report.values) == ["risk_bound", "bound/lower", "estimate/val_loss"]


def test_training_crops_of_different_size():
    def to_images(dataset):
        return dataset.tensors[0][:, :3, None, None].repeat(1, 1, 20, 20), dataset.tensors[1]

    crop = v2.RandomCrop(12)
    train = [(crop(image), label) for image, label in zip(*to_images(TRAIN), strict=True)]
    val = TensorDataset(*to_images(VAL))
    model = Net(nn.Sequential(nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    bounds, _, _ = fit(model=model, train=make_loader(train), val=make_loader(val))
    assert has_expected_estimates(bounds, model, train, val)
    uncropped_report = lb.evaluate(model, TensorDataset(*to_images(TRAIN)), val, progress=False)
    assert (bounds.report.cells["train_count"] == uncropped_report.cells["train_count"]).all()
    assert bounds.report.intervals_hold


class TextNet(Net):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Embedding(9, 3)))

    def compute_logits(self, batch):
        mask = batch["attention_mask"][..., None]
        return (self.net(batch["input_ids"]) * mask).sum(1) / mask.sum(1)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.compute_logits(batch), batch["labels"])

    def validation_step(self, batch, batch_idx):
        pass


def collate_padded(items):
    ids = nn.utils.rnn.pad_sequence(
        [(x[: 2 + int(x[5] * 9) % 4].abs() * 2).long().clamp(max=7) + 1 for x, _ in items], True
    )
    sites = ["east" if x[5] > 0 else "west" for x, _ in items]
    return {
        "input_ids": ids,
        "attention_mask": ids > 0,
        "labels": torch.stack([y for _, y in items]),
        "site": sites,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "counts"),
    [
        ("auto", VAL.tensors[1].bincount().tolist()),
        (lb.Groups(["west", "east"], "site"), (VAL.tensors[0][:, 5] > 0).long().bincount().tolist()),
        (
            lb.Product(lb.Labels(3), lb.Groups(["west", "east"], "site")),
            (2 * VAL.tensors[1] + (VAL.tensors[0][:, 5] > 0)).bincount().tolist(),
        ),
        (lb.FeatureCells("net", 4), None),
    ],
)
def test_dict_batches_with_padding(cells, counts):
    def fit_report(batch_size):
        bounds = lb.GeneralizationBounds(
            step=lambda m, b: m.compute_logits(b).argmax(1) != b["labels"], cells=cells
        )
        fit(
            bounds,
            TextNet(),
            make_loader(TRAIN, collate_fn=collate_padded),
            make_loader(VAL, batch_size, collate_fn=collate_padded),
        )
        return bounds.report

    report = fit_report(32)
    assert report.cells["val_count"].tolist() == (counts or fit_report(3).cells["val_count"].tolist())
    assert report.intervals_hold


def test_encoder_receives_dict_batch_as_keywords():
    class Encoder(nn.Embedding):
        def forward(self, input_ids, attention_mask=None):
            return {"last_hidden_state": super().forward(input_ids)}

    encoder, options = Encoder(9, 5), {"step": lambda m, b: b["labels"] > 0, "progress": False}
    keyword_report, explicit_report = (
        lb.evaluate(
            None,
            None,
            make_loader(VAL, collate_fn=collate_padded),
            cells=lb.FeatureCells(features, 4),
            **options,
        )
        for features in (encoder, lambda batch: encoder(batch["input_ids"]))
    )
    assert keyword_report == explicit_report


def test_feature_cells_use_current_weights():
    bounds, model, _ = fit(lb.GeneralizationBounds(cells=lb.FeatureCells("net.1", 6)))
    expected = lb.evaluate(model, TRAIN, VAL, cells=lb.FeatureCells(model.net[:2], 6), progress=False)
    for column in ("train_count", "val_count", "interval_count"):
        assert (bounds.report.cells[column] == expected.cells[column]).all()


def test_validate_and_test_use_available_training_data():
    bounds, model, data = lb.GeneralizationBounds(num_models=4), Net(), BlobsDataModule()
    with pytest.warns(UserWarning, match="only the hold-out keys"):
        (logged,) = make_trainer(bounds).validate(model, data, verbose=False)
    assert "bound/local_avg" not in logged
    assert logged["risk_bound"] == pytest.approx(compute_expected_bound(model, 0.05 / 200 / 4))
    make_trainer(bounds).fit(model, data)
    (logged,) = make_trainer(bounds).test(model, data, verbose=False)
    assert logged["test_risk_bound"] == pytest.approx(compute_expected_bound(model, 0.05 / 4, TEST))
    assert logged["test_estimate/train_loss"] == pytest.approx(compute_errors(model, TRAIN).mean())
    assert "one of 4 models" in bounds.test_report.guarantee
    assert bounds.report.val_samples == 101


def test_testing_on_validation_data_keeps_selection_correction():
    bounds, model, trainer = fit()
    trainer.test(model, make_loader(VAL), verbose=False)
    assert bounds.test_report.values == bounds.report.values
    with pytest.raises(ValueError, match="also in the training data"):
        trainer.test(model, make_loader(TRAIN))


@pytest.mark.slow
def test_lightning_cli(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    cells = {
        "class_path": "lightning_bounds.FeatureCells",
        "init_args": {"features": "net.1", "num_cells": 4},
    }
    callbacks = [
        {"class_path": "lightning_bounds.GeneralizationBounds", "init_args": arguments}
        for arguments in (
            {"delta": 0.01, "cells": 7},
            {"name": "ce", "loss": "cross_entropy", "loss_range": [0, 3], "clip": True, "cells": cells},
            {
                "name": "label",
                "cells": {"class_path": "lightning_bounds.Labels", "init_args": {"classes": 3}},
            },
        )
    ]
    Path("run.yaml").write_text(
        json.dumps({"trainer": {**QUIET_TRAINER_OPTIONS, "max_epochs": 1, "callbacks": callbacks}})
    )
    cli = LightningCLI(
        Net, BlobsDataModule, args=["fit", "--config", "run.yaml"], seed_everything_default=False
    )
    assert [callback.report.num_cells for callback in cli.trainer.callbacks[:3]] == [7, 4, 3]
    assert cli.trainer.callback_metrics["risk_bound"].item() == pytest.approx(
        compute_expected_bound(cli.model, 0.01 / 2)
    )


def test_package_registers_no_entry_points():
    assert not importlib.metadata.distribution("lightning-bounds").entry_points
