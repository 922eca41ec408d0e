"""Validity of the metrics of several classes, labels, masks, regression and tokens."""

from functools import partial

import numpy as np

import lightning_bounds as lb
from benchmarks.validity import tasks
from benchmarks.validity.checkpoints import fit_checkpoints
from benchmarks.validity.settings import DELTA, Setting

HIGHER_IS_BETTER = ("auroc", "macro_f1", "dice", "iou", "r2")
CHECKPOINT_COUNT = 10


def is_violated(name, bound, true_value):
    return bound > true_value if name in HIGHER_IS_BETTER else bound < true_value


def find_failures(task, reports):
    """Return whether each metric's bound failed in any of `reports`, where report i describes model i."""
    return {
        f"`{name}`" + ", multi-label" * (task == "labels"): any(
            is_violated(name, report[f"{name}_bound"], tasks.compute_true_values(task, model)[name])
            for model, report in enumerate(reports)
        )
        for name in tasks.compute_true_values(task, 0)
    }


def simulate_evaluate(rng, draws=500, patients=False, declared=True):
    """Evaluate one model of each task.

    With `patients`, each draw is a group of equal rows, which is larger for an easy row. Unless `declared`, the groups
    are not passed.
    """
    rows, failures = rng.integers(tasks.ROW_COUNT, size=draws), {}
    groups = np.repeat(np.arange(draws), np.where(tasks.DIFFICULTY[rows] < 0.5, 4, 2) if patients else 1)
    options = {"groups": groups} if patients and declared else {}
    for task in tasks.TASKS:
        failures |= find_failures(task, [tasks.evaluate_rows(task, 0, rows[groups], DELTA, **options)])
    return failures


def simulate_fit(rng):
    """Return which bounds failed at any validation of a Trainer run."""
    rows, failures = rng.integers(tasks.ROW_COUNT, size=501), {}
    for task in tasks.TASKS:
        bounds = lb.GeneralizationBounds(**tasks.build_options(task, DELTA), train_samples=0)
        samples = list(zip(*tasks.build_data(task, rows), strict=True))
        fit_checkpoints(tasks.TableModule(task), bounds, samples, CHECKPOINT_COUNT)
        failures |= find_failures(task, bounds.history)
    return failures


SETTINGS = [
    Setting("500 samples", simulate_evaluate, 300),
    Setting("30 samples", partial(simulate_evaluate, draws=30), 100),
    Setting("Patients of unequal sizes, with `groups=`", partial(simulate_evaluate, patients=True), 200),
    Setting(f"Best of {CHECKPOINT_COUNT} checkpoints, in a Trainer", simulate_fit, 50),
    Setting(
        "Control: the patients without `groups=`",
        partial(simulate_evaluate, patients=True, declared=False),
        50,
    ),
]
