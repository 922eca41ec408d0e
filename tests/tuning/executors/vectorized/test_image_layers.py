"""Tests that stacks, which merge the image tensors of their jobs, match Trainer jobs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_bounds as lb
from lightning_bounds.tuning.executors.vectorized import _vectorized_executor as vectorized_executor
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    create_loader,
    fit_with_selection,
    get_job_group,
)


def flatten_view(self, x):
    return x.view(len(x), -1)


def apply_dropout(self, x):
    return flatten_view(self, F.dropout(x, self.hparams.p, self.training))


def apply_token_dropout(self, x):
    return F.dropout(x.flatten(2).transpose(1, 2), self.hparams.p, self.training).flatten(1)


def apply_channel_dropout(self, x):
    return F.dropout2d(x, self.hparams.p, self.training, inplace=False).flatten(1)


def apply_pooling(self, x):
    maxima, indices = F.max_pool2d(x, 2, return_indices=True)
    return (F.max_unpool2d(maxima, indices, 2) + F.adaptive_avg_pool2d(x, 1)).flatten(1)


def apply_fixed_filter(self, x):
    return flatten_view(
        self, F.conv2d(x, torch.ones(4, 1, 3, 3, dtype=x.dtype) / 9, padding="same", groups=4)
    )


def add_noise_late(self, x):
    return flatten_view(self, x + torch.randn_like(x) if self.training and self.current_epoch else x)


def write_in_place_late(self, x):
    if self.current_epoch:
        x = x + 1
        x.view(len(x), -1)[:, :20] = 0
    return x.flatten(1)


def create_in_place_writer(reshape):
    def write_in_place(self, x):
        x = x + 1
        reshape(x).mul_(0.5 if self.current_epoch else 1)
        return x.flatten(1)

    return write_in_place


def write_to_temporary(self, x):
    tokens = (x + 1).flatten(2).transpose(1, 2)
    tokens += 1
    return F.relu(tokens.reshape(len(x), -1), inplace=True)


def apply_channels_last_dropout(self, x):
    rate = 0.3 * bool(self.current_epoch)
    channels_last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return F.dropout(F.avg_pool2d(channels_last, 1), rate, self.training).flatten(1)


class ImageRegressor(Regressor):
    def __init__(self, postprocess=flatten_view, lr=0.02, p=0.3):
        super().__init__(lr=lr)
        self.save_hyperparameters()
        self.net = nn.Sequential(
            *(nn.Linear(3, 200), nn.Dropout(p), nn.Unflatten(1, (2, 10, 10)), nn.Conv2d(2, 6, 3, bias=False)),
            *(nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 4, 3, padding=1, groups=2, padding_mode="reflect"), nn.AvgPool2d(3, 1, 1)),
        )
        self.head, self.postprocess = nn.Linear(64, 1), postprocess

    def forward(self, x):
        return self.head(self.postprocess(self, self.net(x)))[:, 0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("postprocess", "stays_merged"),
    [
        (function, True)
        for function in (
            flatten_view,
            apply_dropout,
            apply_token_dropout,
            apply_channel_dropout,
            apply_pooling,
            apply_fixed_filter,
            write_to_temporary,
        )
    ]
    + [(function, False) for function in (add_noise_late, write_in_place_late, apply_channels_last_dropout)],
)
def test_image_layers_match_trainer_jobs(postprocess, stays_merged, monkeypatch):
    required_features, train_stack = [], vectorized_executor.train_stack
    monkeypatch.setattr(
        vectorized_executor, "train_stack", lambda *a: required_features.append(a[2]) or train_stack(*a)
    )

    def search_with_dropout_axis(stacked):
        space, train = lb.Grid(lr=[0.01, 0.03], p=[0.1, 0.4]), create_loader(shuffle=True)
        settings = {"max_epochs": 3, "precision": "64-true"}
        return fit_with_selection(
            space, build_seeded(ImageRegressor, postprocess), train, trainer=settings, stacked=stacked
        )

    stacks = search_with_dropout_axis(True)
    assert get_job_group(stacks).executor == "stacked"
    np.testing.assert_allclose(
        stacks.result.fold_risks, search_with_dropout_axis(False).result.fold_risks, rtol=1e-6
    )
    assert required_features[-1].per_job_images != stays_merged


def run_search(module, stacked):
    space, settings = lb.Grid(lr=[0.01, 0.03]), {"max_epochs": 3, "precision": "64-true"}
    return fit_with_selection(space, module, create_loader(shuffle=True), trainer=settings, stacked=stacked)


@pytest.mark.slow
@pytest.mark.parametrize(
    "reshape",
    [
        lambda x: x.flatten(1)[:, 9:],
        lambda x: torch.reshape(x, (len(x), -1)),
        lambda x: x.contiguous(),
        lambda x: x.reshape(-1, 16),
        lambda x: x.permute(0, 2, 3, 1).reshape(-1, 4),  # A copy in a Trainer job, but a view in a stack.
    ],
)
def test_late_in_place_write_matches_trainer_jobs(reshape):
    actual, expected = (
        run_search(build_seeded(ImageRegressor, create_in_place_writer(reshape)), function)
        for function in (None, False)
    )
    np.testing.assert_allclose(actual.result.fold_risks, expected.result.fold_risks, rtol=1e-6)


@pytest.mark.slow
def test_late_channels_last_dropout_matches_trainer_jobs():
    def apply_dropout_late(self, x):
        return F.dropout(x, 0.3 * bool(self.current_epoch), self.training).flatten(1)

    class ChannelsLast(ImageRegressor):
        def configure_model(self):
            self.to(memory_format=torch.channels_last)

    actual, expected = (
        run_search(build_seeded(ChannelsLast, apply_dropout_late), function) for function in (None, False)
    )
    assert get_job_group(actual)[:3] == ("trainer", "layer", "images with their channels last")
    np.testing.assert_allclose(actual.result.fold_risks, expected.result.fold_risks, rtol=1e-6)


@pytest.mark.parametrize("width", [8, 160], ids=["baddbmm", "custom gradient"])
@pytest.mark.parametrize("options", [{}, {"affine": False}, {"momentum": 0.5, "eps": 0.1}], ids=str)
def test_linear_and_feature_normalization_match_trainers(width, options):
    class NormalizedRegressor(Regressor):
        def __init__(self, lr=0.1):
            super().__init__(lr=lr)
            hidden_layers = [
                nn.Linear(3, width),
                nn.Tanh(),
                nn.Linear(width, width),
                nn.BatchNorm1d(width, **options),
            ]
            self.net = nn.Sequential(*hidden_layers, nn.Dropout(0.2), nn.Linear(width, 1))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.lr)

    stacked, separate = (
        fit_with_selection(
            lb.Grid(lr=[0.002, 0.004]), build_seeded(NormalizedRegressor), stacked=stacked
        ).result
        for stacked in (True, False)
    )
    np.testing.assert_allclose(stacked.fold_risks, separate.fold_risks, rtol=1e-4)
