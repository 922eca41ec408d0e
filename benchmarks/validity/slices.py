"""Validity of a report's slices, classes and confusions.

The population is a table of equally likely rows, with every combination of three columns, a class and a hidden noise
level. A rule's true mean loss is the mean over the rows that pandas selects with the rule's text.
"""

from functools import cache, partial

import lightning as L
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

import lightning_bounds as lb
from benchmarks.validity.checkpoints import fit_checkpoints
from benchmarks.validity.settings import DELTA, Setting

CLASS_COUNT, NOISE_LEVEL_COUNT, CHECKPOINT_COUNT, TOLERANCE = 3, 10, 10, 1e-9
LEVELS = {"age": range(20, 80), "dose": range(8), "site": list("abcd"), "label": range(CLASS_COUNT)}
ROWS = pd.MultiIndex.from_product(
    [*LEVELS.values(), range(NOISE_LEVEL_COUNT)], names=[*LEVELS, "noise_level"]
).to_frame(index=False)
COLUMNS, TRUE_LABELS = ROWS[["age", "dose", "site"]], ROWS.label.to_numpy()
PLANTED_MASK = ((ROWS.age > 60) & (ROWS.site == "a") | (ROWS.dose < 1)).to_numpy()
OPTIONS = {"delta": DELTA, "cells": 1, "natural_repeats": True}


@cache
def draw_noise_levels(model):
    """Return each row's hidden noise level. Every `model` permutes the levels differently within each combination."""
    return (
        np.random.default_rng(model)
        .permuted(ROWS.noise_level.to_numpy().reshape(-1, NOISE_LEVEL_COUNT), axis=1)
        .ravel()
    )


@cache
def predict_labels(planted, model=0):
    """Return each row's predicted class. The error rate is 20%, or 70% in the planted slices if `planted` is true."""
    is_wrong = draw_noise_levels(model) < np.where(PLANTED_MASK & planted, 7, 2)
    return (TRUE_LABELS + is_wrong * (1 + draw_noise_levels(model) % 2)) % CLASS_COUNT


@cache
def evaluate_rule(rule):
    """Return the mask of the population's rows that satisfy `rule`."""
    return ROWS.eval(rule.replace("true class", "label"), engine="python").to_numpy()


def has_failed_interval(table, true_values):
    """Return whether any interval in `table` excludes its value in `true_values`."""
    return any(
        not low - TOLERANCE <= true_value <= high + TOLERANCE
        for low, true_value, high in zip(table["lower"], true_values, table["upper"], strict=True)
    )


def find_slice_failures(report, losses):
    """Return which claims about slices in `report` are false for the population's `losses`."""
    true_values = [losses[evaluate_rule(rule)].mean() for rule in report.slices["rule"]]
    return {
        "A slice that is not worse": any(
            true_value <= losses.mean() + TOLERANCE for true_value in true_values
        ),
        "Any slice's interval": has_failed_interval(report.slices, true_values),
    }


def find_report_failures(report, predictions):
    """Return which claims about slices, classes and confusions in `report` are false for `predictions`."""
    classes, confusions, is_wrong = report.classes, report.confusions, predictions != TRUE_LABELS
    errors = np.array([is_wrong[int(name) == TRUE_LABELS].mean() for name in classes["class"]])
    pairs = zip(confusions["true"], confusions["predicted"], strict=True)
    confusion_rates = [
        (predictions[int(true_class) == TRUE_LABELS] == int(predicted_class)).mean()
        for true_class, predicted_class in pairs
    ]
    return find_slice_failures(report, is_wrong) | {
        "A class that is not worse": any(errors[classes["surely_worse"]] <= is_wrong.mean() + TOLERANCE),
        "Any class's interval": has_failed_interval(classes, errors),
        "Any confusion's interval": has_failed_interval(confusions, confusion_rates),
    }


def build_classifier_report(rng, planted, patients=False, declared=True):
    """Evaluate the classifier on a sample. With `patients`, a group has ten rows if misclassified, else four."""
    predictions, rows, groups = predict_labels(planted), rng.integers(len(ROWS), size=2000), None
    if patients:
        groups = np.repeat(np.arange(len(rows)), np.where((predictions != TRUE_LABELS)[rows], 10, 4))
        rows = rows[groups]
    # With non-tabular inputs, rules may combine the class with a column, so every type of rule is tested.
    data = (np.c_[rows, rng.random(len(rows))][:, None], TRUE_LABELS[rows])
    options = {"columns": COLUMNS.iloc[rows], "groups": groups if declared else None, **OPTIONS}
    return lb.evaluate(
        lambda x: predictions[x[:, 0, 0].astype(int)], None, data, batch_size=10**4, progress=False, **options
    )


def simulate_classifier(rng, planted, **options):
    return find_report_failures(build_classifier_report(rng, planted, **options), predict_labels(planted))


def simulate_real_losses(rng, planted, has_range=True):
    """Return which slice claims failed for a real-valued loss, which is bounded if `has_range` is true."""
    losses = ((draw_noise_levels(0) + 1) / NOISE_LEVEL_COUNT) ** np.where(
        PLANTED_MASK & planted, 0.5, 4
    ) + ROWS.label.to_numpy() / 100
    rows, max_loss = rng.integers(len(ROWS), size=2000), 1.1 if has_range else np.inf
    options = {"step": lambda model, batch: np.asarray(batch[1]), "loss_range": (0, max_loss), **OPTIONS}
    report = lb.evaluate(None, None, (COLUMNS.iloc[rows], losses[rows]), progress=False, **options)
    return find_slice_failures(
        report, losses if has_range else losses > float(report.error_analysis.measure.split()[-1])
    )


class CheckpointSequence(L.LightningModule):
    """A module that loads the next classifier's predictions in each epoch."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.zeros(len(ROWS), CLASS_COUNT))
        self.automatic_optimization = False

    def forward(self, x):
        return self.table[x[:, 0].long()]

    def training_step(self, batch, batch_idx):
        self.table.data.copy_(F.one_hot(torch.tensor(predict_labels(True, self.current_epoch))))
        self.optimizers().step()

    def validation_step(self, batch, batch_idx):
        F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def simulate_fit(rng):
    """Return which claims failed in the best report of a Trainer run."""
    rows = rng.integers(len(ROWS), size=1001)
    samples = list(zip(np.c_[rows, rng.random(len(rows))], TRUE_LABELS[rows], strict=True))
    bounds = lb.GeneralizationBounds(columns=COLUMNS.iloc[rows[1:]], train_samples=0, **OPTIONS)
    fit_checkpoints(CheckpointSequence(), bounds, samples, CHECKPOINT_COUNT)
    return find_report_failures(bounds.best_report, predict_labels(True, bounds.best_report.epoch))


SETTINGS = [
    Setting("Pure noise", partial(simulate_classifier, planted=False), 500),
    Setting("Two planted slices", partial(simulate_classifier, planted=True), 500),
    Setting(
        "The same in patients of unequal sizes, with `groups=`",
        partial(simulate_classifier, planted=True, patients=True),
        500,
    ),
    Setting("A real-valued loss, pure noise", partial(simulate_real_losses, planted=False), 500),
    Setting("A real-valued loss, two planted slices", partial(simulate_real_losses, planted=True), 500),
    Setting("The same without a range", partial(simulate_real_losses, planted=True, has_range=False), 500),
    Setting(f"Best of {CHECKPOINT_COUNT} checkpoints, in a Trainer", simulate_fit, 100),
    Setting(
        "Control: noise in the patients, without `groups=`",
        partial(simulate_classifier, planted=False, patients=True, declared=False),
        100,
    ),
]
