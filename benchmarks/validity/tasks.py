"""Finite populations for classes, labels, masks, regression and tokens, with models and their true metrics.

An input is the index of one of `ROW_COUNT` equally likely rows, and a model is a table of outputs for them. A true
value is therefore the metric of the whole table. The rows are in order of increasing difficulty.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from scipy import special

import lightning_bounds as lb

ROW_COUNT, CELL_COUNT, MAX_TOKENS = 20_000, 10, 12
DIFFICULTY = np.linspace(0, 1, ROW_COUNT)
CELL_BY_ROW = np.arange(ROW_COUNT) * CELL_COUNT // ROW_COUNT


@dataclass(frozen=True)
class Task:
    """A kind of prediction problem.

    `generate(rng)` returns the outputs of a random model and the targets. `measure(outputs, targets, rows)` returns
    each metric on `rows` by its literal formula. `options` are the arguments for the bounds.
    """

    generate: Callable
    loss: Callable
    measure: Callable
    options: dict


def generate_classes(rng, class_count, element_count=None, is_padded=False):
    """Return logits with the classes on axis 1, and labels of unequal frequencies."""
    shape = (ROW_COUNT,) if element_count is None else (ROW_COUNT, element_count)
    difficulty = DIFFICULTY.reshape(-1, *[1] * (len(shape) - 1))
    targets = (np.random.default_rng(0).random(shape) ** 2 * class_count).astype(int)
    signal = np.moveaxis(np.eye(class_count)[targets] * (3.5 - 2.5 * difficulty)[..., None], -1, 1)
    if is_padded:  # The difficult sequences are longer.
        targets[np.arange(element_count) > difficulty * element_count] = -100
    return signal + rng.normal(size=signal.shape), targets


def generate_labels(rng, shape, frequencies):
    """Return one logit for each label or pixel, and 0-1 targets that are 1 with the probabilities `frequencies`."""
    targets = np.random.default_rng(0).random((ROW_COUNT, *shape)) < frequencies
    noise = rng.normal(size=targets.shape) * (0.5 + DIFFICULTY.reshape(-1, *[1] * len(shape)))
    return 2.0 * targets - 1.2 + noise, targets * 1.0


def generate_values(rng):
    """Return predictions with errors below 1, and skewed targets that have no range."""
    targets = np.random.default_rng(0).gamma(4, 0.5, ROW_COUNT)
    return targets + rng.uniform(-1, 1, ROW_COUNT) * (0.3 + 0.7 * DIFFICULTY), targets


def compute_jaccard(predicted, true, axis=None):
    return (predicted & true).sum(axis) / np.maximum((predicted | true).sum(axis), 1)


def compute_f1(predicted, true, axis=None):
    return np.mean(2 * (predicted & true).sum(axis) / np.maximum(predicted.sum(axis) + true.sum(axis), 1))


def measure_classes(logits, targets, rows):
    predicted, confidences = logits.argmax(1), special.softmax(logits, 1).max(1)
    residuals, cells, classes = (
        (predicted == targets) - confidences,
        CELL_BY_ROW[rows],
        np.arange(logits.shape[1]),
    )
    cell_errors = np.bincount(cells, predicted != targets) / np.maximum(np.bincount(cells), 1)
    return {
        "macro_f1": compute_f1(predicted[:, None] == classes, targets[:, None] == classes, 0),
        "ece": np.abs(np.bincount((15 * confidences).astype(int), residuals)).sum() / len(rows),
        "cvar20": np.sort(cell_errors[cells])[-(len(rows) // 5) :].mean(),
    }


def measure_labels(logits, targets, rows):
    return {"macro_f1": compute_f1(logits > 0, targets > 0, 0)}


def measure_binary_masks(logits, targets, rows):
    return {"dice": compute_f1(logits > 0, targets > 0)}


def measure_masks(logits, targets, rows):
    predicted = logits.argmax(1)
    return {"iou": np.mean([compute_jaccard(predicted == index, targets == index) for index in range(3)])}


def measure_values(predictions, targets, rows):
    errors = predictions - targets
    mse = np.mean(errors**2)
    return {"mae": np.abs(errors).mean(), "rmse": np.sqrt(mse), "r2": 1 - mse / targets.var()}


def measure_tokens(logits, targets, rows):
    losses = -np.take_along_axis(special.log_softmax(logits, 1), targets.clip(0)[:, None], 1)[:, 0]
    return {"perplexity": np.exp(losses[targets >= 0].mean())}


TASKS = {
    "classes": Task(
        partial(generate_classes, class_count=10),
        F.cross_entropy,
        measure_classes,
        {"cells": lb.Cells(lambda x: CELL_BY_ROW[np.asarray(x[:, 0])], CELL_COUNT)},
    ),
    "labels": Task(
        partial(generate_labels, shape=(4,), frequencies=np.array([0.5, 0.3, 0.2, 0.1])),
        F.binary_cross_entropy_with_logits,
        measure_labels,
        {},
    ),
    "binary masks": Task(
        partial(generate_labels, shape=(4, 4), frequencies=0.6 - 0.5 * DIFFICULTY[:, None, None]),
        F.binary_cross_entropy_with_logits,
        measure_binary_masks,
        {},
    ),
    "masks": Task(
        partial(generate_classes, class_count=3, element_count=16), F.cross_entropy, measure_masks, {}
    ),
    "regression": Task(generate_values, F.mse_loss, measure_values, {"loss_range": (0, 1)}),
    "tokens": Task(
        partial(generate_classes, class_count=5, element_count=MAX_TOKENS, is_padded=True),
        F.cross_entropy,
        measure_tokens,
        {"loss": "cross_entropy", "loss_range": (0, 6), "max_targets": MAX_TOKENS},
    ),
}


@cache
def generate_table(task, model):
    """Return the outputs of model number `model` and the targets, for every row of `task`."""
    return TASKS[task].generate(np.random.default_rng([model, 1]))


def measure_rows(task, model, rows):
    """Return the metrics of model number `model` on `rows`."""
    return TASKS[task].measure(*(values[rows] for values in generate_table(task, model)), rows)


@cache
def compute_true_values(task, model):
    return measure_rows(task, model, np.arange(ROW_COUNT))


def build_options(task, delta):
    """Return the arguments that bound each metric of `task` at `delta`. Rows are drawn with replacement."""
    names = list(compute_true_values(task, 0))
    return {
        "metrics": names,
        "delta": delta * len(names),
        "cells": 1,
        "natural_repeats": True,
        **TASKS[task].options,
    }


def build_data(task, rows):
    """Return the inputs and the targets of `rows`."""
    return torch.tensor(rows)[:, None], torch.tensor(generate_table(task, 0)[1][rows])


class TableModule(L.LightningModule):
    """A module with the outputs of model number `model`, which loads the next model's in each epoch of a fit."""

    def __init__(self, task, model=0):
        super().__init__()
        self.task, self.automatic_optimization = task, False
        self.table = torch.nn.Parameter(torch.tensor(generate_table(task, model)[0]))

    def forward(self, x):
        return self.table[x[:, 0]]

    def training_step(self, batch, batch_idx):
        self.table.data.copy_(torch.tensor(generate_table(self.task, self.current_epoch)[0]))
        self.optimizers().step()

    def validation_step(self, batch, batch_idx):
        TASKS[self.task].loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def evaluate_rows(task, model, rows, delta, **options):
    """Return the report of model number `model` on `rows`, with each metric of `task` at `delta`."""
    options = {**build_options(task, delta), "batch_size": len(rows), "progress": False, **options}
    return lb.evaluate(TableModule(task, model), None, build_data(task, rows), **options)
