"""Validity of `certify_robustness`, on a linear classifier, whose certified radius is an input's margin."""

from functools import partial

import numpy as np

import lightning_bounds as lb
from benchmarks.validity.settings import DELTA, Setting

SIGMA, RADII, SAMPLE_COUNT, GROUP_SIZE, MODEL_COUNT = 0.5, np.array([0.25, 0.5]), 200, 10, 20
# Each population is a distribution on margins. A margin just below a radius passes its test falsely most often.
SPREAD_MARGINS = np.linspace(-0.295, 1.495, 180)
BORDERLINE_MARGINS = np.repeat([0.2499, 0.4999, 3], [1, 1, 2])
SEPARATED_MARGINS = np.repeat([-3, 3], [1, 2])


def find_failures(model, x, truths, rng, **options):
    """Return whether a bound exceeds its truth for `model`, whose first output is the margin of the positive class."""
    table = lb.certify_robustness(
        model, (x, np.ones(len(x), bool)), sigma=SIGMA, radii=RADII, max_draws=500, delta=DELTA,
        seed=int(rng.integers(2**32)), batch_size=2**15, from_logits=True, progress=False, **options,
    )  # fmt: skip
    return {"Any radius": (table["lower"] > truths).any()}


def compute_truths(margins):
    return (margins[:, None] > RADII).mean(0)


def simulate(margins, rng, sample_count=SAMPLE_COUNT):
    x = np.c_[rng.choice(margins, sample_count), rng.normal(size=sample_count)]
    return find_failures(lambda x: x[:, 0], x, compute_truths(margins), rng)


def simulate_groups(rng, declared=True):
    """Return the failures on groups whose samples share one margin."""
    groups = np.arange(SAMPLE_COUNT * 5) // GROUP_SIZE
    x = np.c_[rng.choice(SEPARATED_MARGINS, groups[-1] + 1)[groups], rng.normal(size=len(groups))]
    truths = compute_truths(SEPARATED_MARGINS)
    return find_failures(lambda x: x[:, 0], x, truths, rng, groups=groups if declared else None)


def simulate_selection(rng, uses_budget=True):
    """Return the failures of the best-looking of several equally good models, each of which reads its own column."""
    x = rng.choice(SEPARATED_MARGINS, (SAMPLE_COUNT, MODEL_COUNT)) + rng.random((SAMPLE_COUNT, MODEL_COUNT))
    best, truths = (x > 0).sum(0).argmax(), compute_truths(SEPARATED_MARGINS)
    return find_failures(lambda x: x[:, best], x, truths, rng, num_models=MODEL_COUNT if uses_budget else 1)


SETTINGS = [
    Setting("Margins spread over the radii", partial(simulate, SPREAD_MARGINS), 1000),
    Setting("Half of the margins just below a radius", partial(simulate, BORDERLINE_MARGINS), 1000),
    Setting(
        "Every margin just below a radius", partial(simulate, np.array([0.2499]), sample_count=1000), 500
    ),
    Setting("Margins far from the radii", partial(simulate, SEPARATED_MARGINS), 1000),
    Setting("100 groups with `groups=`", simulate_groups, 1000),
    Setting(f"Best of {MODEL_COUNT} models", simulate_selection, 1000),
    Setting("Control: the groups without `groups=`", partial(simulate_groups, declared=False), 1000),
    Setting(
        f"Control: best of {MODEL_COUNT} without the budget",
        partial(simulate_selection, uses_budget=False),
        1000,
    ),
]
