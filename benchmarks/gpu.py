"""Run the device tests and the GPU benchmarks, and print the rows for the docs. It may take half an hour.

It downloads nothing. It needs the package's own dependencies, pytest, psutil and transformers, and times Optuna
and flash-kmeans if they are installed.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.harness import print_table, silence_lightning

ROOT = Path(__file__).parents[1]
# Each part runs in a separate process with this timeout in seconds, plus any time that earlier parts did not use.
TIMEOUTS = {"tests": 300, "cells": 100, "stacks": 100, "searches": 600, "callback": 600}


def benchmark_cells(device, tiny):
    from benchmarks import bench_cells

    return bench_cells.generate_gpu_rows(device, [(64, 20, 32)] if tiny else bench_cells.GPU_SIZES)


def benchmark_stacks(device, tiny):
    from benchmarks import bench_model_selection

    yield bench_model_selection.benchmark_gpu_stacks(device, *([1, 1] if tiny else []))


def benchmark_searches(device, tiny):
    from benchmarks import bench_real_searches

    if tiny:
        return bench_real_searches.generate_rows(device, ["MLP"], is_simulated=True)
    return bench_real_searches.generate_rows(device)


def benchmark_callback(device, tiny):
    from benchmarks import bench_real_fits

    return bench_real_fits.generate_gpu_rows(device, tiny)


def run_benchmark(name, simulated):
    """Print the table of benchmark `name`, at tiny sizes on a simulated GPU if `simulated` is true."""
    silence_lightning()
    torch.manual_seed(0)
    generate_rows = {
        "cells": benchmark_cells,
        "stacks": benchmark_stacks,
        "searches": benchmark_searches,
        "callback": benchmark_callback,
    }[name]
    if not simulated:
        return print_table(name, generate_rows(torch.device("cuda"), tiny=False))
    from tests.devices.simulated import simulate_device

    with simulate_device("cuda") as gpu:
        return print_table(
            f"{name} (simulated: these times mean nothing)", generate_rows(gpu.device, tiny=True)
        )


def run_parts(parts, simulated):
    """Run each of `parts` in a subprocess, continuing after failures, and return those that failed or timed out."""
    name = "A simulated GPU" if simulated else torch.cuda.get_device_name()
    print(f"{name}, torch {torch.__version__}, Python {sys.version.split()[0]}", flush=True)
    failed, deadline = [], time.monotonic()
    for part in parts:
        deadline += TIMEOUTS[part]
        if part == "tests":
            command = ["pytest", "-q", "--tb=short", "--disable-warnings", "tests/devices"]
        else:
            command = ["benchmarks.gpu", part, "--in-process", *["--simulated"] * simulated]
        try:
            subprocess.run(
                [sys.executable, "-u", "-m", *command],
                cwd=ROOT,
                check=True,
                timeout=deadline - time.monotonic(),
            )
        except subprocess.CalledProcessError:
            failed.append(part)
        except subprocess.TimeoutExpired:
            failed.append(f"{part} (out of time)")
    return failed


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(TIMEOUTS)}; default: all")
    parser.add_argument("--simulated", action="store_true", help="try it without a GPU, at tiny sizes")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(TIMEOUTS):
        parser.error(f"no part is named {', '.join(unknown)}")
    if arguments.simulated and torch.cuda.is_available():
        parser.error(
            "--simulated requires a machine without a CUDA device, but torch finds one. Omit --simulated"
        )
    if not arguments.simulated and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. To try the command without one, add --simulated")
    if arguments.in_process:
        run_benchmark(*arguments.parts, arguments.simulated)
    elif failed := run_parts(arguments.parts or list(TIMEOUTS), arguments.simulated):
        sys.exit(f"\nFailed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
