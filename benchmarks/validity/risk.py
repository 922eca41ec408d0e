"""Validity of the risk bounds over all validations of a run, using `LocalBounds` and the delta budget.

Inputs lie in [0, 1]. A model is a table of predictions over equal bins, so its true risk and its true mean loss in each
cell are exact sums.
"""

from dataclasses import dataclass

import numpy as np

import lightning_bounds as lb
from benchmarks.validity.settings import DELTA, Setting
from lightning_bounds.theory import budget

BIN_COUNT = 4000


def find_bound_failures(report, risk, cell_risks):
    """Return which bounds in `report` exclude the true `risk` or `cell_risks`."""
    bounds = {key: value for key, value in report.values.items() if "bound" in key}
    return {
        "Any upper bound": any(value < risk for key, value in bounds.items() if "lower" not in key),
        "Any lower bound": any(value > risk for key, value in bounds.items() if "lower" in key),
        "Any cell's interval": (
            (cell_risks < report.cells["lower"]) | (cell_risks > report.cells["upper"])
        ).any(),
    }


@dataclass(frozen=True)
class SimulatedRun:
    """A simulated training run with one validation per checkpoint."""

    validation: int = 300
    training: int = 300
    cells: int = 4
    checkpoints: int = 1
    noise: float = 0.3  # The mean probability that a label is flipped.
    skew: float = 1.0  # Inputs are uniform ** skew, so a high skew makes most cells rare.
    real: bool = False
    bins: int | None = None
    memorises: bool = False
    augments: bool = False
    plateau: bool = False
    uses_budget: bool = True

    def __call__(self, rng):
        """Return whether a bound of any validation failed, and whether a cell interval of the last one did."""
        mass = np.diff(np.linspace(0, 1, BIN_COUNT + 1) ** (1 / self.skew))
        positive_probability = self.noise + min(self.noise, 0.5 - self.noise) * np.linspace(
            -1, 1, BIN_COUNT
        )  # P(label = 1)
        cell_by_bin = np.arange(BIN_COUNT) * self.cells // BIN_COUNT

        def draw_sample(size, weights):
            bins = rng.choice(BIN_COUNT, size, p=weights / weights.sum())
            return bins, rng.random(size) < positive_probability[bins]

        val = draw_sample(self.validation, mass)
        # `augments` simulates augmentation and a weighted sampler: the training sample favours easy cells.
        train = draw_sample(
            self.training, mass * np.linspace(1, 0, BIN_COUNT) ** 6 if self.augments else mass
        )
        model, best_loss, reduction_count, failures = (rng.random(BIN_COUNT) < 0.5) * 1.0, np.inf, 0, []
        for epoch in range(self.checkpoints):
            model = self.draw_next_model(model, reduction_count, rng)
            if self.memorises:
                model[train[0]] = train[1]
            metric = lb.LocalBounds(
                self.cells,
                (0, 1),
                binary=not self.real,
                bins=self.bins,
                delta=self.compute_delta(epoch, reduction_count),
            )
            for (bins, labels), is_train in ((train, True), (val, False)):
                metric.update(np.abs(model[bins] - labels), cell_by_bin[bins], train=is_train)
            report = metric.report()
            local_risk = positive_probability * (1 - model) + (1 - positive_probability) * model
            cell_risks = np.bincount(cell_by_bin, mass * local_risk) / np.bincount(cell_by_bin, mass)
            failures.append(find_bound_failures(report, mass @ local_risk, cell_risks))
            reduction_count += report["estimate/val_loss"] >= best_loss
            best_loss = min(best_loss, report["estimate/val_loss"])
        return failures[-1] | {
            key: any(epoch_failures[key] for epoch_failures in failures)
            for key in failures[-1]
            if "bound" in key
        }

    def draw_next_model(self, model, reduction_count, rng):
        """Return the next checkpoint's prediction in each bin."""
        if self.plateau:  # Each reduction shrinks the updates, so validation results steer the model.
            return np.where(rng.random(BIN_COUNT) < 0.5**reduction_count, rng.random(BIN_COUNT) < 0.5, model)
        if self.real:
            return rng.random(BIN_COUNT) * (1 if self.checkpoints > 1 else self.noise)
        return (rng.random(BIN_COUNT) < (0.5 if self.checkpoints > 1 or self.memorises else 0)) * 1.0

    def compute_delta(self, epoch, reduction_count):
        """Return the failure probability for the validation at `epoch`, after `reduction_count` learning-rate
        reductions.
        """
        if self.checkpoints == 1 or not self.uses_budget:
            return DELTA
        divisor = budget.plateau_charge(epoch, reduction_count, self.checkpoints) if self.plateau else 1
        return budget.validation_share(DELTA, self.checkpoints, epoch) / divisor


MANY_CHECKPOINTS = {"checkpoints": 50, "validation": 500, "noise": 0.5}
SETTINGS = [
    Setting("0-1 loss", SimulatedRun()),
    Setting("Real-valued loss", SimulatedRun(real=True)),
    Setting("Real-valued loss, with `bins=64`", SimulatedRun(real=True, bins=64)),
    Setting("5 validation samples", SimulatedRun(validation=5)),
    Setting("5 validation samples, real-valued", SimulatedRun(validation=5, real=True)),
    Setting("Skewed cells, rare errors", SimulatedRun(skew=6, cells=20, noise=0.02)),
    Setting("Skewed cells, rare large real losses", SimulatedRun(skew=6, cells=20, noise=0.02, real=True)),
    Setting("45% label noise", SimulatedRun(noise=0.45)),
    Setting("A model that memorises its training set", SimulatedRun(memorises=True, cells=40)),
    Setting("Training sample augmented and reweighted", SimulatedRun(augments=True)),
    Setting("Best of 50 checkpoints", SimulatedRun(**MANY_CHECKPOINTS), 1000),
    Setting(
        "Best of 50 checkpoints, real-valued", SimulatedRun(**MANY_CHECKPOINTS, real=True, cells=20), 400
    ),
    Setting("Plateau scheduler, 20 epochs", SimulatedRun(checkpoints=20, noise=0.5, plateau=True), 1000),
    Setting(
        "Control: best of 50 without the budget", SimulatedRun(**MANY_CHECKPOINTS, uses_budget=False), 200
    ),
]
