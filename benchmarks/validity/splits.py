"""Validity of the risk bounds from `evaluate`, on held-out data with groups, duplicates or stratification.

Each `draw_*_split` function returns the training data, the held-out data, its groups and the true risk.
"""

from functools import partial

import numpy as np
from sklearn.model_selection import train_test_split

import lightning_bounds as lb
from benchmarks.validity.risk import find_bound_failures
from benchmarks.validity.settings import DELTA, Setting


def draw_patient_split(rng, unequal=False):
    """Draw 200 patients. Each is hard with probability 0.3, and most rows of a hard patient are misclassified."""
    is_hard = rng.random(200) < 0.3
    groups = np.repeat(np.arange(200), np.where(is_hard, 2, 14) if unequal else 10)
    y = rng.random(len(groups)) < np.where(is_hard, 0.9, 0.05)[groups]
    return None, (rng.random((len(y), 2)), y), groups, 0.3 * 0.9 + 0.7 * 0.05


def draw_duplicate_split(rng):
    """Draw a split in which 80 of the 1,000 held-out rows duplicate training rows."""
    x, y = rng.random((2000, 2)), rng.random(2000) < 0.4
    return (x[:1080], y[:1080]), (x[1000:].copy(), y[1000:]), None, 0.4


def draw_oversampled_split(rng):
    """Draw a split whose rare class was tripled before splitting."""
    x, y = rng.random((3000, 2)), rng.random(3000) < 0.02
    rows = rng.permutation(np.r_[:3000, np.flatnonzero(y), np.flatnonzero(y)])
    return (x[rows[1000:]], y[rows[1000:]]), (x[rows[:1000]], y[rows[:1000]]), None, 0.02


def draw_discrete_split(rng):
    """Draw a split of binary inputs, which repeat by chance."""
    x, y = rng.integers(2, size=(1500, 10)) * 1.0, rng.random(1500) < 0.5
    return (x[:1000], y[:1000]), (x[1000:], y[1000:]), None, 0.5


def draw_stratified_split(rng):
    """Draw a stratified split. The model misclassifies all of one class, so stratification determines the loss."""
    x, y = rng.random((600, 2)), rng.random(600) < 0.3
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.8, stratify=y, random_state=rng.integers(2**31))
    return (x, y), (x_test, y_test), None, 0.3


def simulate(draw_split, rng, declared=True, real=False):
    """Return which bounds failed for a model that memorizes its positive training rows and otherwise predicts negative.

    With `real`, the loss is 0.8 times the error plus 0.2 times a uniform input. Unless `declared`, the groups are not
    passed and the duplicate check is disabled.
    """
    train, test, groups, risk = draw_split(rng)
    memorized_rows = set() if train is None else {row.tobytes() for row in train[0][train[1]]}

    def model(x):
        return np.array([row.tobytes() in memorized_rows for row in x])

    def step(model, batch):
        return 0.8 * (model(batch[0]) != batch[1]) + 0.2 * batch[0][:, 0]

    options = {"groups": groups} if declared else {"natural_repeats": True}
    if real:
        options, risk = options | {"step": step, "loss_range": (0, 1)}, 0.8 * risk + 0.1
    report = lb.evaluate(model, train, test, cells=1, delta=DELTA, batch_size=4096, progress=False, **options)
    return find_bound_failures(report, risk, risk)


SETTINGS = [
    Setting(name, partial(simulate, split, **options), 1000)
    for name, split, options in [
        ("200 patients with 10 similar rows each, with `groups=`", draw_patient_split, {}),
        (
            "Patients of unequal sizes, the large ones easy, with `groups=`",
            partial(draw_patient_split, unequal=True),
            {},
        ),
        ("8% of the held-out rows copy training rows", draw_duplicate_split, {}),
        ("A rare class oversampled before the split", draw_oversampled_split, {}),
        ("Discrete inputs that repeat by nature", draw_discrete_split, {}),
        ("A stratified split", draw_stratified_split, {}),
        ("A stratified split, real-valued", draw_stratified_split, {"real": True}),
        ("Control: the patients without `groups=`", draw_patient_split, {"declared": False}),
        ("Control: the copies declared natural", draw_duplicate_split, {"declared": False}),
    ]
]
