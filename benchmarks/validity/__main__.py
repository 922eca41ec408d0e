"""Count failed bounds in simulations with known true values, and print the rates as Markdown tables."""

import argparse
import math

from joblib import Parallel, delayed

from benchmarks.validity import worst_case
from benchmarks.validity.tables import TABLES

TABLE_NAMES = [*TABLES, "worst_case"]


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*columns):
    print_row(*columns)
    print("|" + "---|" * len(columns))


def run_simulations(settings, runs, workers):
    """Print the failure rates of `settings`, and yield the names of those with an unexpected rate."""
    columns = []
    for setting in settings:
        run_count = runs or setting.runs
        failures = setting.count_failures(run_count, workers)
        if not columns:
            print_header("Setting", "Runs", *(columns := list(failures)))
        rates = (f"{failures[column] / run_count:.1%}" if column in failures else "" for column in columns)
        print_row(setting.name, f"{run_count:,}", *rates)
        if not setting.is_as_expected(failures, run_count):
            yield setting.name


def run_worst_case_search(workers):
    """Print the worst-case failure rates of Gaffke's bound, and yield a description of each that exceeds delta."""
    print_header(
        "Samples", "delta", "The worst law", "The worst with 5% on each point", "Control: Student's t"
    )
    cases = [(size, delta) for delta in worst_case.DELTAS for size in worst_case.SIZES]
    worst_rates = Parallel(workers)(delayed(worst_case.compute_worst_rates)(*case) for case in cases)
    for (size, delta), (worst_rate, worst_three_point_rate) in zip(cases, worst_rates, strict=True):
        control_rate = worst_case.compute_worst_rates(size, delta, bound=worst_case.compute_student_bound)[1]
        print_row(
            str(size),
            f"{delta:.1%}",
            f"{worst_rate:.4%}",
            f"{worst_three_point_rate:.4%}",
            f"{control_rate:.1%}",
        )
        if worst_rate > delta and not math.isclose(worst_rate, delta, rel_tol=1e-7):
            yield f"a law on three points, with {size} samples"


parser = argparse.ArgumentParser(prog="python -m benchmarks.validity", description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {', '.join(TABLE_NAMES)}; default: all")
parser.add_argument("--runs", type=int, help="for each setting; default: its own number")
parser.add_argument("--workers", type=int, default=-1, help="default: one for each core")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(TABLE_NAMES):
    parser.error(f"no table is named {', '.join(unknown)}")
unexpected_settings = []
for name in arguments.names or TABLE_NAMES:
    print(f"\n### {name}\n")
    workers = arguments.workers
    unexpected_settings += (
        run_simulations(TABLES[name], arguments.runs, workers)
        if name in TABLES
        else run_worst_case_search(workers)
    )
raise SystemExit(f"Unexpected failure rates: {unexpected_settings}" if unexpected_settings else 0)
