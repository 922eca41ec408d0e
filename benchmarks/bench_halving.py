"""Successive halving against exhaustive search, on a grid for each of three typical modules.

Each figure is a median over seeds, and each time includes the winner's refit. The environment variable `SEEDS` sets the
number of seeds, and `PROBLEMS` is a comma-separated list of the modules to run.
"""

import os
from statistics import median

from benchmarks.harness import BenchmarkRow, silence_lightning
from benchmarks.ordinary_modules import PROBLEMS, format_errors


def benchmark_halving(name, seeds, device):
    pairs = [
        [
            PROBLEMS[name].run_model_selection(seed, device, search=search)
            for search in ("halving", "exhaustive")
        ]
        for seed in seeds
    ]
    halving_runs, exhaustive_runs = zip(*pairs, strict=True)
    fraction = median(
        run.result.table["folds_trained"].sum() / run.result.fold_risks.size for run in halving_runs
    )
    note = (
        f"1/{1 / fraction:.1f} of the training; test error {format_errors([run.test_error for run in halving_runs])}, "
        f"beside {format_errors([run.test_error for run in exhaustive_runs])}; "
        f"lost {format_errors([halving.test_error - exhaustive.test_error for halving, exhaustive in pairs])}"
    )
    times = [median(run.seconds for run in runs) for runs in (halving_runs, exhaustive_runs)]
    return BenchmarkRow(f"{name}: halving, 90 nodes x 5 folds", times[0], None, "exhaustive", times[1], note)


def generate_rows(device):
    silence_lightning()
    seeds = range(int(os.environ.get("SEEDS", "5")))
    for name in os.environ.get("PROBLEMS", ",".join(PROBLEMS)).split(","):
        yield benchmark_halving(name, seeds, device)
