"""Time and memory of `LocalBounds`, its reports and its plots."""

import io

import numpy as np
import torch

import lightning_bounds as lb
from benchmarks.harness import BenchmarkRow, measure_interleaved, measure_peak_megabytes

IMAGENET_SIZES = (1_281_167, 50_000)


def make_samples(sizes, cells, device):
    """Return random `(losses, cell indices)` for each of `sizes`."""
    return [(torch.rand(size, device=device), torch.randint(cells, (size,), device=device)) for size in sizes]


def build_metric(data, cells, batch=2**40, **metric_options):
    """Return a `LocalBounds` updated with the training and validation samples in `data`."""
    metric = lb.LocalBounds(cells, (0, 1), **metric_options)
    for (losses, cell_indices), is_train in zip(data, (True, False), strict=True):
        for chunk in zip(losses.split(batch), cell_indices.split(batch), strict=True):
            metric.update(*chunk, train=is_train)
    return metric


def group_losses_by_cell(losses, cells, cell_count):
    """Return one array of losses for each cell."""
    cells = cells.cpu().numpy()
    return np.split(
        losses.cpu().numpy()[cells.argsort()], np.bincount(cells, minlength=cell_count).cumsum()[:-1]
    )


def compute_pairwise_terms(train, val):
    """Compute the paper's per-cell terms from all pairs of losses, which are already grouped by cell."""
    terms = []
    for train_losses, val_losses in zip(train, val, strict=True):
        if len(train_losses) and len(val_losses):
            gaps = np.abs(train_losses[:, None] - val_losses)
            terms.append((len(train_losses), val_losses.mean(), gaps.mean(), gaps.max()))
    return terms


def benchmark_against_pairwise(cells, device):
    data = make_samples(IMAGENET_SIZES, cells, device)
    groups = [group_losses_by_cell(*split, cells) for split in data]
    our_seconds, peer_seconds = measure_interleaved(
        lambda: build_metric(data, cells).compute(), lambda: compute_pairwise_terms(*groups)
    )
    memory = measure_peak_megabytes(lambda: build_metric(data, cells).compute())
    return BenchmarkRow(
        f"All bounds from 1,281,167 + 50,000 real losses, {cells:,} cells",
        our_seconds,
        memory,
        "pairwise loop",
        peer_seconds,
    )


def benchmark_streaming(sizes, name, metric_options, device):
    data = [
        (losses.round() if "binary" in metric_options else losses, cells)
        for losses, cells in make_samples(sizes, 100, device)
    ]

    def compute_bounds():
        return build_metric(data, 100, batch=256, **metric_options).compute()

    (elapsed,) = measure_interleaved(compute_bounds, repeats=3)
    return BenchmarkRow(
        f"{name} state, {sizes[0]:,} + {sizes[1]:,} losses in batches of 256",
        elapsed,
        measure_peak_megabytes(compute_bounds),
    )


def benchmark_reporting(cells, device):
    metric = build_metric(make_samples((100_000, 50_000), cells, device), cells)
    report = metric.report()
    functions = {
        "report()": metric.report,
        "A report to JSON and back": lambda: lb.BoundReport.from_json(report.to_json()),
        "Both plots as PNG": lambda: [
            report.plot(plot_name).savefig(io.BytesIO()) for plot_name in ("parts", "cells")
        ],
    }
    for name, function in functions.items():
        yield BenchmarkRow(
            f"{name}, {cells:,} cells",
            measure_interleaved(function, repeats=3)[0],
            measure_peak_megabytes(function),
        )


def generate_rows(device):
    torch.manual_seed(0)
    for cells in (100, 10_000):
        yield benchmark_against_pairwise(cells, device)
    for name, metric_options in {"Binary": {"binary": True}, "Exact": {}, "Binned": {"bins": 64}}.items():
        for sizes in ((2000, 1000), (50_000, 10_000), (500_000, 100_000)):
            yield benchmark_streaming(sizes, name, metric_options, device)
    for cells in (50, 1000, 10_000):
        yield from benchmark_reporting(cells, device)
