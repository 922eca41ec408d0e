"""Outputs, targets and bound arguments for classes, labels, masks, regression and tokens."""

import math

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

PERPLEXITY_OPTIONS = {
    "metrics": "perplexity",
    "loss": "cross_entropy",
    "loss_range": (0, 9),
    "clip": True,
    "max_targets": 12,
}
SQUARED_ERROR_OPTIONS = {"loss": "mse", "loss_range": (0, 25)}


class StepModule(L.LightningModule):
    """A module whose outputs are its inputs, and whose step calls `function(outputs, target)`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.scale * x

    def training_step(self, batch, batch_idx):
        return self.function(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.function(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-5)


def make_class_data(size, class_count, *element_shape, seed=0):
    """Return logits with the classes on axis 1, and labels of unequal frequencies."""
    generator = torch.Generator().manual_seed(seed)
    y = (torch.rand(size, *element_shape, generator=generator) ** 2 * class_count).long()
    signal = 2 * F.one_hot(y, class_count).movedim(-1, 1)
    return signal + torch.randn(signal.shape, generator=generator), y


def make_binary_data(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = (torch.rand(shape, generator=generator) < 0.3).float()
    return 2 * y - 1.2 + torch.randn(shape, generator=generator), y


def make_regression_data(*shape):
    rng = np.random.default_rng(0)
    y = rng.normal(size=shape) * np.arange(1, math.prod(shape[1:]) + 1) + 100
    return torch.tensor(y + rng.uniform(-1, 1, shape)), torch.tensor(y)


def make_sequences(size=150):
    """Return logits `(sequence, token, class)`, and targets that are padded to 12 tokens."""
    logits, y = make_class_data(size, 7, 12)
    lengths = 1 + torch.arange(size) % 12
    logits = logits * (lengths / 6)[:, None, None]
    return logits.transpose(1, 2), y.masked_fill(torch.arange(12) >= lengths[:, None], -100)


def compute_token_loss(logits, y):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


TASKS = {
    "classes": (F.cross_entropy, make_class_data(600, 3), {"metrics": ["macro_f1", "ece", "cvar50"]}),
    "labels": (F.binary_cross_entropy_with_logits, make_binary_data(300, 3), {"metrics": ["macro_f1"]}),
    "masks": (F.cross_entropy, make_class_data(200, 3, 4, 4), {"metrics": ["dice", "iou"]}),
    "regression": (
        F.mse_loss,
        [part.float() for part in make_regression_data(300)],
        {"metrics": ["mae", "mse", "rmse", "r2"], **SQUARED_ERROR_OPTIONS},
    ),
    "tokens": (compute_token_loss, make_sequences(), PERPLEXITY_OPTIONS),
}
