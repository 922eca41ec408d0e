"""Stateful samplers, streams and modules behave exactly as they do without the callback."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler, Subset, TensorDataset, default_collate

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import (
    TRAIN,
    VAL,
    Net,
    StreamDataset,
    compute_errors,
    fit,
    have_equal_weights,
    make_loader,
    make_trainer,
)


class InPlaceShuffleSampler(Sampler):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        random.shuffle(self.items)
        yield from self.items


class ShuffledStream(StreamDataset):
    def __iter__(self):
        random.shuffle(self.rows)
        yield from self.rows


class SinglePassStream(IterableDataset):
    def __init__(self, dataset):
        self.rows = (row for row in list(dataset) * 2)

    def __iter__(self):
        yield from self.rows


class PrivateGeneratorNet(Net):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.log("seen", x.mean())
        return self.net(x + torch.randn(x.shape, generator=self.generator))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_model", "make_train_loader"),
    [
        (Net, lambda: make_loader(TRAIN, sampler=InPlaceShuffleSampler(list(range(200))))),
        (
            Net,
            lambda: DataLoader(
                TRAIN,
                batch_sampler=InPlaceShuffleSampler([list(range(i, i + 20)) for i in range(0, 200, 20)]),
            ),
        ),
        (Net, lambda: make_loader(ShuffledStream(TRAIN))),
        (Net, lambda: make_loader(SinglePassStream(TRAIN))),
        (PrivateGeneratorNet, lambda: make_loader(TRAIN)),
        (
            lambda: Net(nn.Sequential(torch.ao.quantization.FakeQuantize(), nn.Linear(6, 3))),
            lambda: make_loader(TRAIN),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*only the hold-out keys")
def test_training_is_unchanged(make_model, make_train_loader):
    def fit_module(*callbacks):
        random.seed(0), torch.manual_seed(0)
        module, pl_trainer = (
            make_model(),
            make_trainer(*callbacks, val_check_interval=3, limit_train_batches=6),
        )
        pl_trainer.fit(module, make_train_loader(), make_loader(VAL))
        return module, pl_trainer.callback_metrics

    (baseline_model, baseline_metrics), (observed_model, observed_metrics) = (
        fit_module(),
        fit_module(lb.GeneralizationBounds()),
    )
    assert have_equal_weights(baseline_model, observed_model)
    assert baseline_metrics == {key: observed_metrics[key] for key in baseline_metrics}
    assert observed_metrics["risk_bound"] < 1


def test_single_pass_validation_stream_is_rejected():
    with pytest.raises(ValueError, match="inside __iter__"):
        fit(val=make_loader(SinglePassStream(VAL)), num_sanity_val_steps=0)


@pytest.mark.parametrize(
    ("forward", "options"),
    [
        (lambda self, x: self.net(x.view(32, 6)), {"drop_last": True}),
        (lambda self, x: self.net(x).squeeze(), {}),
    ],
)
def test_module_receives_only_batch_sizes_of_its_loaders(forward, options):
    model = type("Picky", (Net,), {"forward": forward})()
    bounds, _, _ = fit(
        lb.GeneralizationBounds(train_samples=65),
        model,
        make_loader(TRAIN, **options),
        make_loader(VAL, **options),
    )
    assert (bounds.report.train_samples, bounds.report.val_samples) == (65, 101)
    assert bounds.report["estimate/val_loss"] == pytest.approx(compute_errors(model.net, VAL).mean())


def test_forward_may_depend_on_validation_hooks():
    class HookDependentNet(Net):
        def on_validation_start(self):
            self.shift = 0

        def forward(self, x):
            return self.net(x if self.training else x + self.shift)

    model = HookDependentNet()
    model.register_buffer("strided", torch.arange(8)[::2])
    assert fit(model=model, num_sanity_val_steps=0)[0].report == fit()[0].report


def test_video_clips_of_different_lengths():
    def make_clips(data, frame_count):
        return TensorDataset(
            data.tensors[0][:, None, :, None, None].repeat(1, frame_count, 1, 2, 2), data.tensors[1]
        )

    report = lb.evaluate(
        lambda x: x.mean((1, 3, 4)), make_clips(TRAIN, 3), make_clips(VAL, 5), progress=False
    )
    assert report.cells["train_count"].sum() == 200


def test_user_code_errors_include_advice():
    with pytest.raises(RuntimeError, match="(?s)cannot be multiplied.*pass step="):
        lb.evaluate(nn.Linear(5, 3), None, VAL, progress=False)
    dropping_loader = make_loader(
        Subset(VAL, range(64)), collate_fn=lambda items: default_collate(items[1:] or items)
    )
    with pytest.raises(ValueError, match="collate function drops samples"):
        lb.evaluate(Net(), None, dropping_loader, cells=1, progress=False)


def test_dry_run_and_train_dataloader_errors_propagate():
    broken_model = type(
        "Broken", (Net,), {"forward": lambda self, x: self.net(x if self.training else self.typo)}
    )()
    with pytest.raises(AttributeError, match="typo"):
        fit(model=broken_model, num_sanity_val_steps=0)
    assert have_equal_weights(broken_model, Net())
    bad_loader_model = type("Misread", (Net,), {"train_dataloader": lambda self: make_loader(TRAIN, -1)})()
    with pytest.raises(ValueError, match="(?s)batch_size.*train_data="):
        make_trainer(lb.GeneralizationBounds()).validate(bad_loader_model, make_loader(VAL))
