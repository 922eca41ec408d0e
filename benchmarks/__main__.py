"""Run the benchmarks and print them as Markdown tables."""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path

BENCHMARK_NAMES = [
    path.stem.removeprefix("bench_") for path in sorted(Path(__file__).parent.glob("bench_*.py"))
]


def run_benchmark(name, device):
    """Print the table of `bench_<name>.py`. An empty `device` selects the GPU if there is one."""
    import torch

    from benchmarks.harness import print_table

    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    print_table(name, importlib.import_module(f"benchmarks.bench_{name}").generate_rows(device))


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARK_NAMES)}; default: all")
parser.add_argument("--device", default="", help="default: the GPU if there is one")
parser.add_argument(
    "--data", help="a directory with Fashion-MNIST's IDX files; default: download with torchvision"
)
arguments = parser.parse_args()
if arguments.data:
    os.environ["FASHION_MNIST"] = arguments.data
if unknown := set(arguments.names) - set(BENCHMARK_NAMES):
    parser.error(f"no benchmark is named {', '.join(unknown)}")
if len(arguments.names) == 1:
    run_benchmark(arguments.names[0], arguments.device)
else:
    print(f"{os.cpu_count()} CPU cores, Python {sys.version.split()[0]}", flush=True)
    for name in arguments.names or BENCHMARK_NAMES:
        subprocess.run([sys.executable, "-m", "benchmarks", name, "--device", arguments.device], check=True)
