"""A binary population, classifiers for it, and their true metrics.

An input is one of `BIN_COUNT` equally likely bins, and a classifier is a table of logits over the bins. Each true value
is therefore a weighted sum over all (bin, label) pairs, which scikit-learn computes.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special
from sklearn import metrics
from sklearn.model_selection import train_test_split

import lightning_bounds as lb

BIN_COUNT, CELL_COUNT, QUANTILE = 4000, 4, 0.9
BIN_POSITIONS = np.linspace(-1, 1, BIN_COUNT)
CELL_BY_BIN = np.arange(BIN_COUNT) * CELL_COUNT // BIN_COUNT


def get_bins(x):
    return np.asarray(x[:, 0]).astype(int)


@cache
def compute_logits(model):
    """Return the logit of classifier number `model` in each bin. The classifiers have similar risks but different
    errors.
    """
    return 2 * BIN_POSITIONS - 1 + 1.5 * np.random.default_rng([model, 1]).normal(size=BIN_COUNT)


def build_classifier(model):
    """Return classifier number `model` as a function from inputs to logits."""
    return lambda x: compute_logits(model)[get_bins(x)]


@dataclass(frozen=True)
class Population:
    """A distribution of inputs and binary labels.

    With `patients`, each draw is a group of rows in one bin, and groups are larger in the low-risk bins.
    """

    draws: int = 500
    offset: float = -1.0  # Added to the logit of a positive label.
    stratified: bool = False
    patients: bool = False

    @property
    def positive_probability(self):
        return special.expit(3 * BIN_POSITIONS + self.offset)

    @property
    def group_sizes(self):
        return np.where(BIN_POSITIONS < 0, 8, 3) if self.patients else np.ones(BIN_COUNT, int)

    def sample(self, rng):
        """Return inputs, labels and groups. A random second column keeps rows of one bin from being duplicates."""
        bins = rng.integers(BIN_COUNT, size=self.draws * (4 if self.stratified else 1))
        groups = np.repeat(np.arange(len(bins)), self.group_sizes[bins])
        x = np.c_[bins[groups], rng.random(len(groups))]
        y = (rng.random(len(x)) < self.positive_probability[bins[groups]]) * 1
        if self.stratified:
            _, x, _, y = train_test_split(
                x, y, test_size=self.draws, stratify=y, random_state=rng.integers(2**31)
            )
        return x, y, groups if self.patients else None

    def compute_rates(self, predictions):
        """Return the true recall and specificity of per-bin `predictions`, over the groups that contain that class."""
        return {
            "recall": np.average(
                predictions, weights=1 - (1 - self.positive_probability) ** self.group_sizes
            ),
            "specificity": np.average(~predictions, weights=1 - self.positive_probability**self.group_sizes),
        }


def build_scoring_options(groups=None):
    """Return evaluation arguments for the Brier loss, with cells that are fixed in advance."""
    cells = lb.Cells(lambda x: CELL_BY_BIN[get_bins(x)], CELL_COUNT)
    return {"loss": "brier", "from_logits": True, "cells": cells, "groups": groups}


@cache
def compute_cell_risks(population, model):
    """Return the true mean Brier loss of classifier number `model` in each cell."""
    probability, prediction = population.positive_probability, special.expit(compute_logits(model))
    return (
        (probability * (1 - prediction) ** 2 + (1 - probability) * prediction**2)
        .reshape(CELL_COUNT, -1)
        .mean(1)
    )


@cache
def compute_true_metrics(population, model):
    """Return the true value of each metric for classifier number `model`."""
    y, score = np.repeat([1, 0], BIN_COUNT), np.tile(compute_logits(model), 2)
    mass, losses = (
        np.r_[population.positive_probability, 1 - population.positive_probability] / BIN_COUNT,
        (special.expit(score) - y) ** 2,
    )
    order = losses.argsort()
    return {
        **population.compute_rates(compute_logits(model) > 0),
        "precision": metrics.precision_score(y, score > 0, sample_weight=mass),
        "f1": metrics.f1_score(y, score > 0, sample_weight=mass),
        "auroc": metrics.roc_auc_score(y, score, sample_weight=mass),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, score > 0, sample_weight=mass),
        "worst_cell": compute_cell_risks(population, model).max(),
        "q90": losses[order[np.searchsorted(mass[order].cumsum(), QUANTILE)]],
    }


POPULATIONS = {
    "35% positives": Population(),
    "5% positives": Population(draws=2000, offset=-4),
    "5% positives, a stratified split": Population(draws=2000, offset=-4, stratified=True),
    "Patients of unequal sizes, with `groups=`": Population(patients=True),
}
