"""Validity of the paired difference of `compare`, both modes of `choose_threshold`, and `risk_on`."""

from functools import partial

import numpy as np
from scipy import special

import lightning_bounds as lb
from benchmarks.validity.population import (
    POPULATIONS,
    Population,
    build_classifier,
    build_scoring_options,
    compute_cell_risks,
    compute_logits,
    get_bins,
)
from benchmarks.validity.settings import DELTA, Setting
from benchmarks.validity.splits import draw_patient_split

TARGET_RATE, MODEL_COUNT = 0.8, 20
COMMON_OPTIONS = {"delta": DELTA, "batch_size": 4096, "progress": False}
# The deployment population's cell frequencies. Its sample is so large that only the bound on cell losses is tested.
CELL_FREQUENCIES, UNLABELLED_COUNT = np.array([0.05, 0.15, 0.3, 0.5]), 10**7


def find_comparison_failures(population, sample, models, uses_budget, rng):
    """Return whether a difference from the best-looking model, or that model's `risk_on` bound, failed.

    Without `uses_budget`, `compare` sees only the best-looking and worst-looking models, which hides the selection.
    """
    x, y, groups = sample
    ranked = sorted(
        range(max(models, 2)), key=lambda index: ((special.expit(build_classifier(index)(x)) - y) ** 2).mean()
    )
    best, *others = compared_models = ranked if uses_budget else [ranked[0], ranked[-1]]
    comparison = lb.compare(
        {index: build_classifier(index) for index in compared_models},
        None,
        (x, y),
        **build_scoring_options(groups),
        **COMMON_OPTIONS,
    )
    risks = {index: compute_cell_risks(population, index) for index in compared_models}
    differences = [comparison.difference(best, other) for other in others]
    reweighted_risk = comparison[best].risk_on(counts=rng.multinomial(UNLABELLED_COUNT, CELL_FREQUENCIES))
    return {
        "Either end of a difference": any(
            not difference.lower <= (risks[best] - risks[difference.second]).mean() <= difference.upper
            for difference in differences
        ),
        "`risk_on`": reweighted_risk.bound < CELL_FREQUENCIES @ risks[best],
    }


def find_threshold_failures(population, sample, models, uses_budget, rate_name):
    """Return which bounds of `choose_threshold` failed for `rate_name`, which is "recall" or "specificity".

    The model whose threshold looks strictest is used, because it is the most likely to miss `TARGET_RATE`.
    """
    x, y, groups = sample
    label, sign, other_rate_name = (1, -1, "specificity") if rate_name == "recall" else (0, 1, "recall")
    model = min(
        range(models),
        key=lambda index: np.quantile(sign * compute_logits(index)[get_bins(x[y == label])], TARGET_RATE),
    )
    options = {
        rate_name: TARGET_RATE,
        "num_models": models if uses_budget else 1,
        "groups": groups,
        "from_logits": True,
    }
    threshold_choice = lb.choose_threshold(build_classifier(model), (x, y), **options, **COMMON_OPTIONS)
    true_rates = population.compute_rates(special.expit(compute_logits(model)) >= threshold_choice.threshold)
    return {
        f"A threshold's {rate_name}": true_rates[rate_name] < TARGET_RATE,
        f"Its {other_rate_name}": true_rates[other_rate_name]
        < getattr(threshold_choice, f"{other_rate_name}_bound"),
    }


def simulate(population, rng, models=1, uses_budget=True, declared=True):
    """Return which bounds failed on one sample. Unless `declared`, its groups are not passed to the library."""
    x, y, groups = population.sample(rng)
    case = population, (x, y, groups if declared else None), models, uses_budget
    return (
        find_comparison_failures(*case, rng)
        | find_threshold_failures(*case, "recall")
        | find_threshold_failures(*case, "specificity")
    )


def simulate_dependent_groups(rng, size=1000, low_fraction=0.18):
    """Return whether the specificity bound failed when the choice of threshold depends on the negatives.

    Each group has a positive and a negative. Either threshold is chosen on samples that overestimate its specificity.
    """
    is_low = rng.random(size) < low_fraction
    scores = np.r_[np.where(is_low, 0.3, 0.7), np.where(is_low, rng.choice([0.1, 0.9], size), 0.5)]
    data = np.c_[scores, rng.random(2 * size)], np.repeat([1, 0], size)
    options = {"recall": TARGET_RATE, "groups": np.tile(np.arange(size), 2), "from_logits": False}
    threshold_choice = lb.choose_threshold(lambda x: x[:, 0], data, **options, **COMMON_OPTIONS)
    specificity = low_fraction / 2 if threshold_choice.threshold < 0.5 else 1 - low_fraction / 2
    return {"Its specificity": specificity < threshold_choice.specificity_bound}


def simulate_reweighted_error(rng, declared=True):
    """Return whether `risk_on` failed for a 0-1 loss, where it is tightest. All cells have the same risk."""
    _, data, groups, risk = draw_patient_split(rng)
    options = {
        "cells": lb.Cells(lambda x: (4 * x[:, 0]).astype(int), 4),
        "groups": groups if declared else None,
    }
    report = lb.evaluate(lambda x: np.zeros(len(x), bool), None, data, **options, **COMMON_OPTIONS)
    return {
        "`risk_on`": report.risk_on(counts=rng.multinomial(UNLABELLED_COUNT, CELL_FREQUENCIES)).bound < risk
    }


SETTINGS = [
    *(Setting(name, partial(simulate, population), 1000) for name, population in POPULATIONS.items()),
    Setting("Groups whose negatives move with their positives", simulate_dependent_groups, 1000),
    Setting("0-1 loss, 200 patients with `groups=`", simulate_reweighted_error, 1000),
    Setting(f"Best of {MODEL_COUNT} models", partial(simulate, Population(), models=MODEL_COUNT), 200),
    Setting(
        "Control: the patients without `groups=`",
        partial(simulate, Population(patients=True), declared=False),
        200,
    ),
    Setting(
        f"Control: best of {MODEL_COUNT} without the budget",
        partial(simulate, Population(), models=MODEL_COUNT, uses_budget=False),
        200,
    ),
    Setting(
        "Control: 0-1 loss, the 200 patients without `groups=`",
        partial(simulate_reweighted_error, declared=False),
        1000,
    ),
]
