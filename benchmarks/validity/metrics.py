"""Validity of the bounds of `metrics=`, from `evaluate` and from a Trainer."""

from functools import partial

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F

import lightning_bounds as lb
from benchmarks.validity.checkpoints import fit_checkpoints
from benchmarks.validity.population import (
    POPULATIONS,
    Population,
    build_classifier,
    build_scoring_options,
    compute_logits,
    compute_true_metrics,
)
from benchmarks.validity.settings import DELTA, Setting

HIGHER_IS_BETTER = ["recall", "specificity", "precision", "f1", "auroc", "balanced_accuracy"]
METRIC_NAMES = [*HIGHER_IS_BETTER, "worst_cell", "q90"]
CHECKPOINT_COUNT = 20
# The metrics divide delta equally, so a single call tests each of them at DELTA.
METRIC_OPTIONS = {"metrics": METRIC_NAMES, "delta": DELTA * len(METRIC_NAMES)}


def find_metric_failures(population, reports):
    """Return whether each metric's bound failed in any of `reports`, where report i describes classifier i.

    The tolerance allows for rounding, because a quantile's bound can equal the true value.
    """
    gaps = {
        name: [
            report[f"{name}_bound"] - compute_true_metrics(population, model)[name]
            for model, report in enumerate(reports)
        ]
        for name in METRIC_NAMES
    }
    return {
        f"`{name}`": (max(gap) if name in HIGHER_IS_BETTER else -min(gap)) > 1e-6
        for name, gap in gaps.items()
    }


def simulate_evaluate(population, rng, models=1, declared=True):
    """Evaluate `models` classifiers separately on one sample. Unless `declared`, its groups are not passed."""
    x, y, groups = population.sample(rng)
    options = {
        **build_scoring_options(groups if declared else None),
        **METRIC_OPTIONS,
        "batch_size": 4096,
        "progress": False,
    }
    return find_metric_failures(
        population, [lb.evaluate(build_classifier(index), None, (x, y), **options) for index in range(models)]
    )


class CheckpointSequence(L.LightningModule):
    """A module that loads the next classifier's logits in each epoch."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.tensor(compute_logits(0)))
        self.automatic_optimization = False

    def forward(self, x):
        return self.table[x[:, 0].long()]

    def training_step(self, batch, batch_idx):
        self.table.data.copy_(torch.tensor(compute_logits(self.current_epoch)))
        self.optimizers().step()

    def validation_step(self, batch, batch_idx):
        F.binary_cross_entropy_with_logits(self(batch[0]), batch[1].double())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def simulate_fit(population, rng):
    """Return which metric bounds failed at any validation of a Trainer run."""
    x, y, _ = population.sample(rng)
    rows = list(zip(x, y, strict=True))
    bounds = lb.GeneralizationBounds(**build_scoring_options(), **METRIC_OPTIONS, train_samples=0)
    fit_checkpoints(CheckpointSequence(), bounds, rows, CHECKPOINT_COUNT)
    return find_metric_failures(population, bounds.history)


def simulate_multiclass(rng):
    """Return whether the balanced accuracy bound failed on ten classes, of which the rarer have lower recall."""
    class_weights, recalls = np.geomspace(10, 1, 10), np.linspace(0.95, 0.6, 10)
    y = rng.choice(10, 2000, p=class_weights / class_weights.sum())
    scores = np.eye(10)[(y + (rng.random(len(y)) > recalls[y])) % 10] + rng.random((len(y), 10)) / 2
    options = {"metrics": ["balanced_accuracy"], "delta": DELTA, "cells": 1, "progress": False}
    report = lb.evaluate(lambda x: x, None, (scores, y), **options)
    return {"`balanced_accuracy`": report["balanced_accuracy_bound"] > recalls.mean()}


SETTINGS = [
    *(
        Setting(name, partial(simulate_evaluate, population), 1000)
        for name, population in POPULATIONS.items()
    ),
    Setting("Ten classes of unequal sizes", simulate_multiclass, 1000),
    Setting(
        f"Best of {CHECKPOINT_COUNT} checkpoints, in a Trainer", partial(simulate_fit, Population()), 200
    ),
    Setting(
        "Control: the patients without `groups=`",
        partial(simulate_evaluate, Population(patients=True), declared=False),
        200,
    ),
    Setting(
        f"Control: best of {CHECKPOINT_COUNT} without the budget",
        partial(simulate_evaluate, Population(), models=CHECKPOINT_COUNT),
        50,
    ),
]
