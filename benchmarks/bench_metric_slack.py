"""Slack (distance from the estimate) and failure rate of each metric's bound, compared with the percentile bootstrap.

The populations are those of `make validity`, whose true values are known. Each time covers all metrics of a task, and
ours includes the evaluation of the model.
"""

import time
from collections import defaultdict

import numpy as np
from scipy import stats

import lightning_bounds as lb
from benchmarks.harness import BenchmarkRow
from benchmarks.validity import tasks
from benchmarks.validity.task_metrics import HIGHER_IS_BETTER, is_violated

DELTA, SIZE, RUNS, RESAMPLES = 0.05, 2000, 100, 200
POSITIVE_COUNT, NEGATIVE_COUNT, TRUE_AUROC = 250, 5000, 0.85


def compute_task_bounds(task, rng):
    """Yield our estimates and bounds by metric on a new sample of `task`, and then the bootstrap's."""
    rows = rng.integers(tasks.ROW_COUNT, size=SIZE)
    report = tasks.evaluate_rows(task, 0, rows, DELTA)
    yield {name: (report[f"estimate/{name}"], report[f"{name}_bound"]) for name in report.metrics}
    resampled = [tasks.measure_rows(task, 0, rng.choice(rows, SIZE)) for _ in range(RESAMPLES)]
    yield {
        name: (
            estimate,
            np.quantile(
                [values[name] for values in resampled], DELTA if name in HIGHER_IS_BETTER else 1 - DELTA
            ),
        )
        for name, estimate in tasks.measure_rows(task, 0, rows).items()
    }


def compute_auroc_bounds(task, rng):
    """Yield our estimate and bound of the AUROC of normally distributed scores, and then the stratified bootstrap's."""
    positives = rng.normal(np.sqrt(2) * stats.norm.ppf(TRUE_AUROC), size=POSITIVE_COUNT)
    negatives = rng.normal(size=NEGATIVE_COUNT)
    estimate, bound = lb.theory.order.auroc(positives, negatives, DELTA)
    yield {"auroc": (estimate, bound)}
    resampled = [
        np.searchsorted(
            np.sort(rng.choice(negatives, NEGATIVE_COUNT)), rng.choice(positives, POSITIVE_COUNT)
        ).mean()
        for _ in range(RESAMPLES)
    ]
    yield {"auroc": (estimate, np.quantile(resampled, DELTA) / NEGATIVE_COUNT)}


def summarize_bounds(name, results, true_value):
    """Return a text with the mean slack and the failure rate of `results`, which are pairs of estimate and bound."""
    estimates, bounds = np.transpose(results)
    slack = np.mean(estimates - bounds) * (1 if name in HIGHER_IS_BETTER else -1)
    return f"slack {slack:.3g}, false in {is_violated(name, bounds, true_value).mean():.0%}"


def generate_rows(device):
    rng = np.random.default_rng(0)
    cases = [(task, compute_task_bounds, tasks.compute_true_values(task, 0)) for task in tasks.TASKS]
    for task, compute_bounds, true_values in [
        *cases,
        ("two classes", compute_auroc_bounds, {"auroc": TRUE_AUROC}),
    ]:
        results, seconds = defaultdict(list), np.zeros(2)
        for _ in range(RUNS):
            start = time.process_time()
            for method, values in enumerate(compute_bounds(task, rng)):
                seconds[method] += (time.process_time() - start) / RUNS
                start = time.process_time()
                for name, pair in values.items():
                    results[name, method].append(pair)
        for name, true_value in true_values.items():
            ours, theirs = (summarize_bounds(name, results[name, method], true_value) for method in range(2))
            yield BenchmarkRow(
                f"`{name}` of {task}, truly {true_value:.3g}",
                seconds[0],
                None,
                "percentile bootstrap",
                seconds[1],
                f"ours: {ours}; its: {theirs}",
            )
