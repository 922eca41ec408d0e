"""Validity of the bounds under perturbations.

The input is uniform on [0, 1], and its label is whether it exceeds 0.5. Classifier i uses the threshold
`THRESHOLDS[i]`. The perturbation adds an offset that is drawn once per call, so every true value is a finite sum of
lengths of intervals.
"""

import re
from functools import cache, partial

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F

import lightning_bounds as lb
from benchmarks.validity.checkpoints import fit_checkpoints
from benchmarks.validity.settings import DELTA, Setting

OFFSETS, CELL_COUNT, GRID_SIZE = (-0.3, -0.1, 0.05, 0.2), 4, 4000
THRESHOLDS = np.resize([0.4, 0.6, 0.39, 0.61], 10)


def add_offset(x):
    return x + OFFSETS[torch.randint(len(OFFSETS), ())]


def attack(module, batch):
    """Move each input by 0.05 in the direction that raises its loss."""
    x, y = batch
    F.binary_cross_entropy_with_logits(module(x.requires_grad_()), y).backward()
    return x + 0.05 * x.grad.sign()


def build_options(rng):
    """Return the arguments of an evaluation. The offset's name determines its seeds, so each run gets another."""
    return {
        "perturbations": {f"offset{rng.integers(2**31)}": add_offset, "attack": attack},
        "cells": lb.Cells(lambda x: (x[:, 0] * CELL_COUNT).long(), CELL_COUNT),
        "natural_repeats": True,
        "delta": DELTA,
    }


def normalize_keys(mapping):
    return {re.sub(r"offset\d+", "offset", key): value for key, value in mapping.items()}


class ThresholdModule(L.LightningModule):
    """Classifier i after i + 1 training steps."""

    def __init__(self):
        super().__init__()
        self.threshold, self.automatic_optimization = torch.nn.Parameter(torch.tensor(THRESHOLDS[0])), False

    def forward(self, x):
        return x[:, 0] - self.threshold

    def training_step(self, batch, batch_idx):
        self.threshold.data.fill_(THRESHOLDS[self.current_epoch])
        self.optimizers().step()

    def validation_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


@cache
def compute_true_values(model):
    """Return the true value in each cell, by the key of its bound. Every interval ends on the grid, so it is exact."""
    x = (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE

    def compute_errors(offsets):
        return ((x + offsets > THRESHOLDS[model]) != (x > 0.5)) * 1.0

    values = {"risk_bound": compute_errors(0)}
    for name, offsets in {
        "offset": np.c_[list(OFFSETS)],
        "attack": np.where(x > 0.5, -0.05, 0.05)[None],
    }.items():
        values[f"perturbed/{name}/risk_bound"] = compute_errors(offsets).mean(0)
        values[f"perturbed/{name}/sensitivity_bound"] = abs(compute_errors(offsets) - compute_errors(0)).mean(
            0
        )
    return {key: value.reshape(CELL_COUNT, -1).mean(1) for key, value in values.items()}


def find_failures(history):
    """Return whether each bound failed in any row of `history`, where row i holds the values of classifier i."""
    failures = {}
    for model, row in enumerate(map(normalize_keys, history)):
        truth = {key: value.mean() for key, value in compute_true_values(model).items()}
        truth["robust_risk_bound"] = max(value for key, value in truth.items() if key.endswith("risk_bound"))
        del truth["risk_bound"]
        for key, value in truth.items():
            column = f"`{key.removeprefix('perturbed/').removesuffix('_bound')}`"
            failures[column] = failures.get(column, False) or row[key] < value
    return failures


def draw_samples(rng, count, repeats=1):
    x = torch.tensor(rng.random(count)).repeat_interleave(repeats)
    return x[:, None], (x > 0.5).double()


def simulate_evaluate(rng, draws=200, repeats=1, declared=True):
    """Evaluate classifier 0. Each draw is a group of `repeats` equal rows, which are passed if `declared`."""
    options = {"groups": np.arange(draws * repeats) // repeats} if repeats > 1 and declared else {}
    report = lb.evaluate(
        ThresholdModule(),
        None,
        draw_samples(rng, draws, repeats),
        progress=False,
        **build_options(rng),
        **options,
    )
    cells = normalize_keys(report.cells)
    keys = ("perturbed/offset/risk_bound", "perturbed/offset/sensitivity_bound")
    has_failed_cell = any((cells[key] < compute_true_values(0)[key]).any() for key in keys)
    return {**find_failures([report.values]), "Any cell": has_failed_cell}


def simulate_fit(rng):
    """Return which bounds failed at any validation of a Trainer run."""
    bounds = lb.GeneralizationBounds(**build_options(rng), train_samples=0)
    fit_checkpoints(
        ThresholdModule(), bounds, list(zip(*draw_samples(rng, 201), strict=True)), len(THRESHOLDS)
    )
    return find_failures(bounds.history)


SETTINGS = [
    Setting("200 samples", simulate_evaluate, 500),
    Setting("Groups of four, with `groups=`", partial(simulate_evaluate, draws=60, repeats=4), 300),
    Setting(f"Best of {len(THRESHOLDS)} checkpoints, in a Trainer", simulate_fit, 100),
    Setting(
        "Control: the groups without `groups=`",
        partial(simulate_evaluate, draws=20, repeats=12, declared=False),
        200,
    ),
]
