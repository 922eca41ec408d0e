"""Time and memory measurement for the benchmarks.

Each `bench_*.py` defines `generate_rows(device: torch.device) -> Iterator[BenchmarkRow]`.
`python -m benchmarks [name ...]` runs each file in a separate process and prints one table per file.
"""

import ctypes
import logging
import os
import platform
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import psutil
import torch

from examples.fashion_data import load_random_splits

QUIET_TRAINER_OPTIONS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "devices": 1,
}


@dataclass
class BenchmarkRow:
    """One row of a benchmark table: our time and peak memory, and optionally a peer's name and time."""

    description: str
    seconds: float
    megabytes: float | None = None
    peer: str = ""
    peer_seconds: float | None = None
    note: str = ""


def silence_lightning() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def print_table(name: str, rows: Iterable[BenchmarkRow]) -> None:
    """Print `rows` as a Markdown table under the heading `name`."""
    print(f"\n### {name}\n\n| Work | Time | Peak MB | Beside | Its time | Speed-up | Note |\n|{'---|' * 7}")
    for row in rows:
        memory = "" if row.megabytes is None else f"{row.megabytes:.0f}"
        ratio = "" if row.peer_seconds is None else f"{row.peer_seconds / row.seconds:,.2f}x"
        cells = [
            row.description,
            _format_duration(row.seconds),
            memory,
            row.peer,
            _format_duration(row.peer_seconds),
            ratio,
            row.note,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of one call of `function`, synchronizing the GPU before and after it."""
    _synchronize_gpu()
    start = time.perf_counter()
    function()
    _synchronize_gpu()
    return time.perf_counter() - start


def measure_interleaved(
    *functions: Callable[[], object], repeats: int = 5, warm_up: bool = True
) -> list[float]:
    """Return the median time of each of `functions`. The calls are interleaved, so that drift affects all equally."""
    if warm_up:
        for function in functions:
            function()
    rounds = [[measure_seconds(function) for function in functions] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def measure_peak_megabytes(function: Callable[[], object]) -> float:
    """Return the peak increase in resident memory (sampled every millisecond) plus GPU memory during one call."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise reuse of previously freed memory would not be measured.
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def poll_memory() -> None:
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, process.memory_info().rss)

    on_gpu = torch.cuda.is_initialized()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before += torch.cuda.memory_allocated()
    polling_thread = threading.Thread(target=poll_memory)
    polling_thread.start()
    try:
        function()
    finally:
        done.set()
        polling_thread.join()
    return (peak + (torch.cuda.max_memory_allocated() if on_gpu else 0) - before) / 2**20


def load_fashion_splits(*sizes: int) -> list[torch.utils.data.TensorDataset]:
    """Return disjoint random Fashion-MNIST datasets of `sizes`, read from `$FASHION_MNIST` or downloaded."""
    return load_random_splits(sizes, os.environ.get("FASHION_MNIST"))


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def _synchronize_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
