"""Recovery of slices planted in real tables, compared with sliceline, and search time on large tables.

`python -m benchmarks.bench_slices one.csv two.csv` plants slices in your own tables.
"""

import itertools
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.tree import DecisionTreeRegressor
from sliceline.slicefinder import Slicefinder
from statsmodels.datasets import randhie

import lightning_bounds as lb
from benchmarks.harness import BenchmarkRow, measure_peak_megabytes, print_table

PLANTED_RUNS, TUNING_RUNS, NOISE_RUNS = 20, 4, 20
ERROR_RATE_INSIDE, ERROR_RATE_OUTSIDE = 0.4, 0.1
ALPHAS = (0.8, 0.9, 0.95)


def run_timed(function):
    """Return the result of `function` and the CPU time that it took."""
    start = time.process_time()
    return function(), time.process_time() - start


def is_numeric(column):
    return column.dtype.kind in "iuf"


def plant_slice(table, rng):
    """Return the row mask of a random slice, and 0-1 losses that are higher inside it.

    The slice has one or two conditions and covers 3% to 25% of `table`. Each threshold is a random row's value, so it
    does not favour either method's bins.
    """
    while True:
        inside = np.ones(len(table), bool)
        for name in rng.choice(table.columns, rng.integers(1, 3), replace=False):
            column = table[name]
            value = column.iloc[rng.integers(len(table))]
            compare = rng.choice([column.gt, column.le]) if is_numeric(column) else column.eq
            inside &= compare(value).to_numpy()
        if 0.03 < inside.mean() < 0.25:
            return inside, rng.random(len(table)) < np.where(inside, ERROR_RATE_INSIDE, ERROR_RATE_OUTSIDE)


def build_lazy_report(table, losses):
    """Return a report on `losses` whose lazy slice search has not run yet."""
    options = {"step": lambda model, batch: np.asarray(batch[1]), "cells": 1, "progress": False}
    return lb.evaluate(None, None, (table, losses), loss_range=(0, 1), natural_repeats=True, **options)


def find_first_slice(table, losses):
    """Return the row mask of our first slice (`None` if there is none), and the search's CPU time."""
    report = build_lazy_report(table, losses)
    slices, elapsed = run_timed(lambda: report.slices)
    if not slices:
        return None, elapsed
    return table.eval(
        slices["rule"][0].replace(" is missing", ".isna()"), engine="python"
    ).to_numpy(), elapsed


def compute_quantile_cuts(count, values, losses):
    return np.unique(np.quantile(values, np.arange(1, count) / count))


def compute_tree_cuts(count, values, losses):
    tree = (
        DecisionTreeRegressor(max_leaf_nodes=count, min_samples_leaf=0.02).fit(values[:, None], losses).tree_
    )
    return np.sort(tree.threshold[tree.feature >= 0])


# sliceline only tests for equality, so numeric columns need bins. Tree bins are fitted to the losses.
BINNINGS = {
    "quantile bins": {f"{count} quantile bins": partial(compute_quantile_cuts, count) for count in (3, 5)},
    "tree bins": {f"{count} bins by a tree": partial(compute_tree_cuts, count) for count in (2, 3)},
}


def encode_column(column, losses, compute_cuts):
    """Return integer codes for `column`, binned at `compute_cuts(values, losses)` if numeric. Missing values get -1."""
    if not is_numeric(column):
        return pd.factorize(column)[0]
    values, is_present = column.to_numpy(float), column.notna().to_numpy()
    return np.where(
        is_present, np.searchsorted(compute_cuts(values[is_present], losses[is_present]), values), -1
    )


def find_first_slice_with_sliceline(compute_cuts, alpha, table, losses):
    """Return the row mask of sliceline's first slice (`None` if there is none), and its CPU time including binning."""

    def run_sliceline():
        codes = np.column_stack([encode_column(table[name], losses, compute_cuts) for name in table])
        finder = Slicefinder(alpha=alpha, k=1, max_l=2, min_sup=0.01, verbose=False)
        return codes, finder.fit(codes, losses.astype(float)).top_slices_

    (codes, top_slices), elapsed = run_timed(run_sliceline)
    if not len(top_slices):
        return None, elapsed
    return np.all(
        [codes[:, index] == code for index, code in enumerate(top_slices[0]) if code is not None], 0
    ), elapsed


def evaluate_finders(finders, table, problems):
    """Return each finder's mean Jaccard overlap and median time on `problems`. The calls are interleaved."""
    results = [[] for _ in finders]
    for (inside, losses), (finder, finder_results) in itertools.product(
        problems, zip(finders, results, strict=True)
    ):
        mask, elapsed = finder(table, losses)
        finder_results.append((0 if mask is None else (mask & inside).sum() / (mask | inside).sum(), elapsed))
    return [
        (
            np.mean([result[0] for result in finder_results]),
            statistics.median(result[1] for result in finder_results),
        )
        for finder_results in results
    ]


def tune_sliceline(binnings, table, problems):
    """Return the name and finder of the sliceline configuration with the highest overlap on `problems`."""
    settings = {
        f"{name}, alpha {alpha}": partial(find_first_slice_with_sliceline, compute_cuts, alpha)
        for name, compute_cuts in binnings.items()
        for alpha in ALPHAS
    }
    overlaps = [overlap for overlap, _ in evaluate_finders(list(settings.values()), table, problems)]
    return list(settings.items())[np.argmax(overlaps)]


def benchmark_against_sliceline(name, table):
    """Yield a row for each binning method. sliceline is tuned on other slices planted in the same `table`."""
    table, rng = (
        table.set_axis([f"c{index}" for index in range(table.shape[1])], axis=1),
        np.random.default_rng(0),
    )
    tuning_problems, problems = (
        [plant_slice(table, rng) for _ in range(count)] for count in (TUNING_RUNS, PLANTED_RUNS)
    )
    peers = dict(tune_sliceline(binnings, table, tuning_problems) for binnings in BINNINGS.values())
    finders = [find_first_slice, *peers.values()]
    results, noise = (
        evaluate_finders(finders, table, problems),
        rng.random((NOISE_RUNS, len(table))) < ERROR_RATE_OUTSIDE,
    )
    false_alarm_counts = [sum(finder(table, losses)[0] is not None for losses in noise) for finder in finders]
    for index, setting in enumerate(peers, 1):
        yield BenchmarkRow(
            f"{name}, {len(table):,} x {table.shape[1]}",
            results[0][1],
            peer=f"sliceline, {setting}",
            peer_seconds=results[index][1],
            note=f"overlap {results[0][0]:.2f} to its {results[index][0]:.2f}; "
            f"false alarms {false_alarm_counts[0]} to its {false_alarm_counts[index]}, of {NOISE_RUNS}",
        )


def benchmark_scaling(size, width, is_real=False):
    """Return the row for the slice search on a Gaussian table of `size` rows and `width` columns."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(size, width)))
    error_probability = np.where((table[0] > 0.5) & (table[1] < 0), ERROR_RATE_INSIDE, ERROR_RATE_OUTSIDE)
    losses = (
        rng.beta(error_probability, 1 - error_probability)
        if is_real
        else rng.random(size) < error_probability
    )
    reports = [build_lazy_report(table, losses) for _ in range(4)]
    elapsed = statistics.median(run_timed(lambda: reports.pop().slices)[1] for _ in range(3))
    return BenchmarkRow(
        f"Normal columns, {size:,} x {width}" + ", a real loss" * is_real,
        elapsed,
        measure_peak_megabytes(lambda: reports.pop().slices),
        note=f"{elapsed / size * 1e6:.2f} µs a row",
    )


def generate_rows(device):
    yield from benchmark_against_sliceline("RAND health insurance", randhie.load_pandas().data)
    yield from benchmark_against_sliceline("Digits", load_digits(as_frame=True).data)
    for shape in ((10_000, 10), (100_000, 10), (1_000_000, 10), (10_000, 100), (100_000, 100)):
        yield benchmark_scaling(*shape)
    yield benchmark_scaling(1_000_000, 10, is_real=True)


if __name__ == "__main__":
    row_groups = (benchmark_against_sliceline(Path(path).stem, pd.read_csv(path)) for path in sys.argv[1:])
    print_table("slices", itertools.chain.from_iterable(row_groups))
