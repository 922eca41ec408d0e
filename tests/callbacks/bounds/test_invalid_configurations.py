from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ModelPruning
from torch import nn
from torch.utils import data
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import lightning_bounds as lb
from lightning_bounds.callbacks.bounds import _trainer_checks as checks
from tests.callbacks.bounds.helpers import (
    TRAIN,
    VAL,
    Net,
    StreamDataset,
    compute_errors,
    compute_expected_bound,
    fit,
    have_equal_weights,
    make_loader,
    make_trainer,
)

X, Y = TRAIN.tensors


class NoForwardNet(Net):
    forward = L.LightningModule.forward

    def validation_step(self, batch, batch_idx):
        pass


class NoValidationNet(Net):
    validation_step = L.LightningModule.validation_step


def assert_rejected_before_training(message, settings=(), model=None, **options):
    """Assert that the fit raises a `ValueError` that matches `message` before any weight changes."""
    model = model or Net()
    initial_weights = [weight.clone() for weight in model.parameters()]
    with pytest.raises(ValueError, match=message):
        fit(lb.GeneralizationBounds(**dict(settings)), model, **options)
    assert all(map(torch.equal, initial_weights, model.parameters()))


@pytest.mark.parametrize("options", [{}, {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2}])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": F.cross_entropy, "loss_range": (0, 9)}, "reduction='none'"),
        ({"loss": lambda p, t: p[:, :1] - t, "loss_range": (-9, 9)}, "broadcasts"),
        ({"loss": lambda p, t: t * torch.nan, "loss_range": (0, 1)}, "NaN"),
        ({"loss": "cross_entropy", "loss_range": (0, 0.1)}, "clip=True"),
        ({"step": lambda m, b: m(b[0]).sigmoid()[:, 0]}, "give its loss_range"),
        ({"step": lambda m, b: b[1][1:] * 0}, "one loss per sample"),
        ({"cells": 102}, "102 cells but only 101"),
        ({"cells": lb.Cells(lambda x: x.argmax(1), 2)}, "outside 0 to 1"),
        ({"cells": lb.FeatureCells("head")}, "lacks.*'net'"),
        ({"cells": 4, "inputs": lambda batch: batch[1]}, "not tensors of real numbers"),
        ({"loaders": [1]}, "loaders= names"),
        ({"train_data": TensorDataset(X, Y + 5)}, "(?s)from 0 to 2.*on the training data"),
    ],
)
def test_invalid_losses_and_cells_are_rejected(settings, message, options):
    assert_rejected_before_training(message, settings, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"delta": 1.5},
        {"loss": "hinge"},
        {"cells": 0},
        {"cells": torch.sign},
        {"train_samples": 0.5},
        {"name": "a/b"},
    ],
)
def test_invalid_arguments_raise(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        lb.GeneralizationBounds(**settings)


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        (make_loader(TRAIN), make_loader(TRAIN), "200 held-out samples are also in the training data"),
        (make_loader(Subset(TRAIN, range(150))), make_loader(Subset(TRAIN, range(149, 200))), "1 held-out"),
        (
            make_loader(TRAIN, sampler=data.SubsetRandomSampler(range(150))),
            make_loader(TRAIN, sampler=range(140, 200)),
            "10 held",
        ),
        (
            make_loader(TensorDataset(X[:150], Y[:150])),
            make_loader(TensorDataset(X[100:], Y[100:])),
            "50 held-out",
        ),
        (make_loader(TRAIN), [make_loader(VAL), make_loader(TRAIN)], "leave loader 1 out"),
        (make_loader(stream := StreamDataset(TRAIN)), make_loader(stream), "also in the training data"),
        (
            make_loader(TRAIN),
            make_loader(VAL, sampler=data.WeightedRandomSampler(torch.ones(101), 101)),
            "reweights rows",
        ),
        (
            make_loader(TRAIN),
            make_loader(VAL, sampler=data.RandomSampler(VAL, replacement=True)),
            "repeats rows",
        ),
        (make_loader(TRAIN), make_loader(ConcatDataset([VAL, VAL])), "repeats rows"),
        (make_loader(TRAIN), make_loader(StreamDataset(VAL), num_workers=2), "Every worker reads the same"),
    ],
)
def test_overlapping_or_non_iid_data_is_rejected(train, val, message):
    assert_rejected_before_training(message, train=train, val=val, num_sanity_val_steps=0)


def test_unsupported_modules_are_rejected():
    assert_rejected_before_training("no forward", model=NoForwardNet())
    assert_rejected_before_training("no validation_step", model=NoValidationNet())
    assert_rejected_before_training(
        "statistics of each batch", model=Net(nn.BatchNorm1d(6, track_running_stats=False))
    )
    with pytest.raises(ValueError, match="needs validation data"):
        make_trainer(lb.GeneralizationBounds()).fit(Net(), make_loader(TRAIN))
    with pytest.warns(UserWarning, match="turns validation off"):
        assert fit(limit_val_batches=0)[0].report is None


def test_fsdp_strategy_is_rejected():
    class Sharded(L.pytorch.strategies.FSDPStrategy):
        pass

    trainer = L.Trainer(strategy=Sharded(), accelerator="cpu", logger=False)
    with pytest.raises(ValueError, match="does not support Sharded"):
        checks.check_trainer(trainer, Net(), "fit")


@pytest.mark.parametrize(
    ("make_callback", "settings", "options", "message"),
    [
        (lambda: lb.GeneralizationBounds(loss="brier"), {}, {}, "own name="),
        (lambda: ModelCheckpoint(monitor="risk_bound", every_n_train_steps=5), {}, {}, "earlier step"),
        (
            lambda: ModelCheckpoint(monitor="bound/rob", train_time_interval=timedelta(1)),
            {},
            {},
            "earlier step",
        ),
        (
            lambda: ModelCheckpoint(monitor="risk_bound", save_on_train_epoch_end=True),
            {},
            {"val_check_interval": 3},
            "earlier",
        ),
        (lambda: ModelCheckpoint(monitor="risk_bound", mode="max"), {}, {}, "mode='min'"),
        (lambda: EarlyStopping("risk_bound"), {"loss": "cross_entropy"}, {}, "will not be logged"),
        (lambda: EarlyStopping("risk_bound"), {"name": "error"}, {}, "will not be logged"),
        (lambda: EarlyStopping("bound/local"), {}, {}, "will not be logged"),
        (lambda: EarlyStopping("risk_bound_loader1"), {}, {}, "will not be logged"),
    ],
)
def test_misleading_monitors_are_rejected(make_callback, settings, options, message):
    assert_rejected_before_training(message, settings, extra_callbacks=[make_callback()], **options)


def test_checkpoint_is_saved_before_pruning():
    checkpoint = ModelCheckpoint("saved", monitor="risk_bound")
    fit(extra_callbacks=[checkpoint, ModelPruning("l1_unstructured", amount=0.9)], max_epochs=1)
    saved_model = Net.load_from_checkpoint(checkpoint.best_model_path)
    assert checkpoint.best_model_score.item() == pytest.approx(compute_expected_bound(saved_model, 0.05 / 2))
    early_pruning = ModelPruning("l1_unstructured", prune_on_train_epoch_end=False)
    assert_rejected_before_training(
        "ModelPruning would change", extra_callbacks=[ModelCheckpoint(monitor="risk_bound"), early_pruning]
    )


def test_checkpoint_scores_match_weights_when_max_steps_ends_epoch():
    checkpoint = ModelCheckpoint("saved", monitor="risk_bound", save_top_k=-1)
    fit(extra_callbacks=[checkpoint], max_epochs=-1, max_steps=17)
    assert len(checkpoint.best_k_models) == 2
    for path, score in checkpoint.best_k_models.items():
        assert score.item() == pytest.approx(compute_expected_bound(Net.load_from_checkpoint(path), 0.05 / 4))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"fast_dev_run": True}, "fast_dev_run"),
        ({"overfit_batches": 2, "val": make_loader(TRAIN)}, "overfit_batches"),
        ({"limit_val_batches": 1}, "head of unshuffled"),
        ({"limit_val_batches": 1, "val": make_loader(StreamDataset(VAL))}, "head of unshuffled"),
    ],
)
def test_debugging_runs_give_trivial_bounds_and_warn_once(options, reason):
    with pytest.warns(UserWarning, match=reason) as caught:
        bounds, _, _ = fit(
            lb.GeneralizationBounds(cells=50), extra_callbacks=[EarlyStopping("risk_bound")], **options
        )
    assert sum("trivial" in str(warning.message) for warning in caught) == 1
    report = bounds.report
    assert {value for key, value in report.values.items() if "bound" in key and "lower" not in key} == {1}
    assert report["bound/lower"] == report["bound/local_lower"] == 0 < report["estimate/val_loss"] < 1
    assert (report.cells["upper"] == 1).all()


def test_limit_val_batches_on_shuffled_data_gives_bound():
    bounds, _, _ = fit(val=make_loader(VAL, shuffle=True), limit_val_batches=2)
    assert (bounds.report.val_samples, bounds.report.void) == (64, None)
    assert bounds.report.risk_bound < 1


def test_samplers_may_split_one_dataset():
    train, val = (
        make_loader(TRAIN, sampler=data.SubsetRandomSampler(rows)) for rows in (range(130), range(130, 200))
    )
    bounds, model, _ = fit(train=train, val=val)
    is_error = compute_errors(model, TRAIN)
    assert bounds.report["estimate/train_loss"] == pytest.approx(is_error[:130].mean())
    assert bounds.report["estimate/val_loss"] == pytest.approx(is_error[130:].mean())
    assert all(is_error[row] and row >= 130 for rows in bounds.report.cells["examples"] for row in rows)


def test_split_changed_on_reload_is_rejected():
    class ResplittingDataModule(L.LightningDataModule):
        def train_dataloader(self):
            self.parts = data.random_split(TRAIN, [150, 50])
            return make_loader(self.parts[0])

        def val_dataloader(self):
            return make_loader(self.parts[1])

    pl_trainer = make_trainer(
        lb.GeneralizationBounds(), reload_dataloaders_every_n_epochs=1, num_sanity_val_steps=0
    )
    with pytest.raises(ValueError, match="also in the training data"):
        pl_trainer.fit(Net(), ResplittingDataModule())
    assert pl_trainer.current_epoch == 1


def test_lazy_module_initialization_is_unchanged():
    def train(*callbacks):
        model = Net(nn.LazyLinear(3))
        make_trainer(*callbacks, num_sanity_val_steps=0).fit(model, make_loader(TRAIN), make_loader(VAL))
        return model

    assert have_equal_weights(train(), train(lb.GeneralizationBounds()))
