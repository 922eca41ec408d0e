"""The callback's work is counted, and the shortcuts that reduce it change no result and lose no check."""

import copy
import pickle
from collections import Counter
from queue import SimpleQueue

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils.data import Dataset

import lightning_bounds as lb
from lightning_bounds.data._batch_queue import BatchQueue
from lightning_bounds.scoring._calls import LossCallTracer
from tests.callbacks.bounds.helpers import (
    TRAIN,
    VAL,
    Net,
    compute_errors,
    count_network_rows,
    fit,
    make_blobs,
    make_loader,
)


def test_validation_adds_the_training_sample_and_eight_rows():
    def count_rows(epoch_count):
        model = Net()
        get_row_count = count_network_rows(model.net)
        fit(lb.GeneralizationBounds(train_samples=50), model, max_epochs=epoch_count)
        return get_row_count()

    assert count_rows(3) - count_rows(2) == len(TRAIN) + len(VAL) + 50 + 8


def test_large_model_has_a_smaller_training_sample_and_the_same_risk_bound():
    def compute_report(*callbacks, **settings):
        model = Net()
        model.table = nn.Parameter(torch.zeros(10**7), requires_grad=False)
        loaders = [make_loader(make_blobs(size, seed), 200) for size, seed in ((800, 0), (400, 1))]
        return fit(lb.GeneralizationBounds(**settings), model, *loaders, callbacks)[0].report

    report, full_report = compute_report(), compute_report(train_samples=300)
    assert (report.train_samples, full_report.train_samples) == (40, 300)
    assert report.risk_bound == full_report.risk_bound
    assert report.cells["val_count"].tolist() == full_report.cells["val_count"].tolist()
    assert compute_report(EarlyStopping("bound/local_sen")).values == full_report.values


class CountedImages(Dataset):
    def __init__(self, row_count):
        self.images, self.reads = torch.rand(row_count, 1, 4, 4), SimpleQueue()

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        self.reads.put(index)
        return self.images[index], index % 3


def test_training_sample_is_read_once():
    train, val = CountedImages(640), CountedImages(256)
    model = Net(nn.Sequential(nn.Flatten(), nn.Linear(16, 3)))
    bounds = lb.GeneralizationBounds(train_samples=100)
    fit(bounds, model, make_loader(train, 128), make_loader(val, 128), max_epochs=3, num_sanity_val_steps=0)
    # The dry run reads 32 rows of each set. The centroids, the fingerprints and the leakage probes read the rest.
    assert 100 + 32 <= train.reads.qsize() - 3 * len(train) <= 100 + 32 + 64
    assert 32 <= val.reads.qsize() - 3 * len(val) <= 2 * 32 + 64


def test_only_the_first_batch_is_traced_inside_the_network(monkeypatch):
    names, call_function = Counter(), LossCallTracer.call_function

    def count_call(tracer, function, args, kwargs):
        names[function.__name__] += not tracer.is_dry_run
        return call_function(tracer, function, args, kwargs)

    monkeypatch.setattr(LossCallTracer, "call_function", count_call)
    _, model, _ = fit(max_epochs=3)
    assert (names["relu"], names["cross_entropy"]) == (1 + 3, 1 + 3 * 4)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


class NetworkWithLoss(nn.Module):
    """A network that calls the loss itself, as those of Hugging Face do."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, y=None):
        return self.body(x) if y is None else F.cross_entropy(self.body(x), y)


class InnerLossNet(Net):
    def __init__(self):
        super().__init__()
        self.net = NetworkWithLoss(self.net)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.net(*batch))


class CopyingNet(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(3, 3))

    def validation_step(self, batch, batch_idx):
        self.saved = pickle.dumps(copy.deepcopy(self.head))
        super().validation_step(batch, batch_idx)


class RecoveringNet(Net):
    def validation_step(self, batch, batch_idx):
        with pytest.raises(RuntimeError):
            self.net(batch[0][:, :2])
        super().validation_step(batch, batch_idx)


class OverwritingNet(Net):
    def __init__(self):
        super().__init__()
        self.activation = nn.Sequential(nn.Threshold(1e9, 0, inplace=True))

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.activation(logits)


@pytest.mark.parametrize("module_class", [InnerLossNet, CopyingNet, RecoveringNet, OverwritingNet])
def test_untraced_layers_keep_the_scored_call(module_class):
    def count_rows(epoch_count):
        callbacks = [lb.GeneralizationBounds(name=name, train_samples=0) for name in "ab"]
        model = module_class()
        get_row_count = count_network_rows(list(model.net.modules())[-1])
        fit(callbacks[0], model, extra_callbacks=callbacks[1:], max_epochs=epoch_count)
        row_count = get_row_count()
        for bounds in callbacks:
            assert bounds.report["estimate/val_loss"] == pytest.approx(compute_errors(model, VAL).mean())
        return row_count

    assert count_rows(2) - count_rows(1) == len(TRAIN) + len(VAL) + 2 * 8
    assert not _get_current_function_mode_stack()


def test_mode_of_the_step_stays_active_in_untraced_layers():
    class NegateRelu(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return -func(*args, **kwargs) if func is F.relu else func(*args, **(kwargs or {}))

    class NegatingNet(Net):
        def forward(self, x):
            with NegateRelu():
                return self.net(x)

    bounds, model, _ = fit(model=NegatingNet())
    assert bounds.report["estimate/val_loss"] == pytest.approx(compute_errors(model, VAL).mean())


@pytest.mark.parametrize(
    "compute_context",
    [lambda x: x.mean(0), lambda x: x.roll(1, 0), lambda x: x.flip(0)],
    ids=["mean", "neighbor", "reversed"],
)
def test_mixing_that_only_the_weights_switch_on_is_rejected(compute_context):
    class GatedNet(Net):
        """A module whose operators never change, and whose samples are independent until the third epoch."""

        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.zeros(()), requires_grad=False)

        def forward(self, x):
            return self.net(x + self.gate * compute_context(x))

        def on_train_epoch_start(self):
            self.gate.fill_(0.1 * (self.current_epoch == 2))

    bounds = lb.GeneralizationBounds()
    with pytest.raises(ValueError, match="other samples"):
        fit(bounds, GatedNet(), max_epochs=4)
    assert len(bounds.history) == 2


class ReusedOutputNet(Net):
    """A module that writes the outputs of every batch to one tensor, as a CUDA graph does."""

    def on_validation_start(self):
        self.outputs = torch.empty(32, 3)

    def validation_step(self, batch, batch_idx):
        logits = self.outputs[: len(batch[0])].copy_(self(batch[0]))
        self.log("val_loss", F.cross_entropy(logits, batch[1]))


@pytest.mark.parametrize("module_class", [Net, ReusedOutputNet])
@pytest.mark.parametrize("settings", [{"metrics": ["balanced_accuracy"]}, {"loss": "brier", "cells": 5}])
def test_queued_batches_give_the_report_of_single_batches(monkeypatch, module_class, settings):
    def compute_report():
        val = make_loader(make_blobs(321, 1))  # The last batch has one sample, and is not queued.
        return fit(lb.GeneralizationBounds(**settings), module_class(), val=val)[0].report

    queued = compute_report()
    monkeypatch.setattr(BatchQueue, "accepts", staticmethod(lambda batch, sample_count: False))
    assert queued == compute_report()


def test_user_functions_get_no_concatenated_batch():
    sizes = SimpleQueue()

    def get_inputs(batch):
        sizes.put(len(batch[0]))
        return batch[0]

    fit(lb.GeneralizationBounds(inputs=get_inputs))
    assert max(sizes.get() for _ in range(sizes.qsize())) == 32
