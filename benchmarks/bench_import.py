"""Import time, in a new process that has already loaded Lightning or torch where a user's program would."""

import statistics
import subprocess
import sys

from benchmarks.harness import BenchmarkRow

SCRIPT = """
{0}
import time
start = time.perf_counter()
import lightning_bounds as lb
{1}
print(time.perf_counter() - start)
"""


def generate_rows(device):
    for preloaded_module, name in [
        ("", ""),
        ("lightning", "GeneralizationBounds"),
        ("lightning", "ModelSelection"),
        ("torch", "select_model"),
    ]:
        script = SCRIPT.format(preloaded_module and f"import {preloaded_module}", name and f"lb.{name}")
        times = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3)]
        yield BenchmarkRow(
            f"lb.{name}, after {preloaded_module}" if name else "import lightning_bounds",
            statistics.median(times),
        )
