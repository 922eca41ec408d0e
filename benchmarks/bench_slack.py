"""Slack (distance above the measured loss) and failure rate of `risk_bound`, compared with other upper bounds.

The population is a model's losses on 60,000 unseen Fashion-MNIST images. Samples are drawn from it with replacement, so
its mean is the true risk.
"""

import time
import timeit
from functools import partial

import numpy as np
from mapie.risk_control.methods import compute_hoeffding_bentkus_p_value
from scipy import optimize, stats
from sklearn.linear_model import LogisticRegression, Ridge

import lightning_bounds as lb
from benchmarks.harness import BenchmarkRow, load_fashion_splits

DELTA, SIZES, RUNS, RESAMPLES = 0.05, (500, 2000, 10_000, 50_000), 2000, 1000
RUNS_PER_CHUNK = 200


def generate_populations():
    """Yield `(name, losses)` for a classifier's Brier loss, and for the squared error on the central pixel."""
    (x, y), (new_x, new_y) = (
        (split.tensors[0].flatten(1).double().numpy(), split.tensors[1].numpy())
        for split in load_fashion_splits(10_000, 60_000)
    )
    probabilities = LogisticRegression(C=0.1, max_iter=500).fit(x, y).predict_proba(new_x)
    yield "Brier loss", np.square(probabilities - np.eye(10)[new_y]).sum(1) / 2
    pixel = 28 * 14 + 14
    predictions = Ridge(10).fit(np.delete(x, pixel, 1), x[:, pixel]).predict(np.delete(new_x, pixel, 1))
    yield "Squared error", np.square(predictions.clip(0, 1) - new_x[:, pixel])


def compute_risk_bound(losses):
    metric = lb.LocalBounds(1, (0, 1), delta=DELTA)
    metric.update(losses, np.zeros(len(losses), int), train=False)
    return metric.compute()["risk_bound"].item()


def compute_hoeffding_bentkus_bound(losses):
    """Return the smallest risk that MAPIE's Hoeffding-Bentkus test rejects."""
    mean = losses.mean(keepdims=True)
    return optimize.brentq(
        lambda risk: compute_hoeffding_bentkus_p_value(mean, len(losses), risk).item() - DELTA,
        mean.item(),
        1 - 1e-9,
        xtol=1e-8,
    )


def compute_normal_bound(losses):
    return losses.mean() + stats.norm.isf(DELTA) * losses.std(ddof=1) / np.sqrt(len(losses))


def compute_bootstrap_bound(losses):
    options = {"n_resamples": RESAMPLES, "batch": 100, "method": "percentile", "alternative": "less"}
    return stats.bootstrap((losses,), np.mean, confidence_level=1 - DELTA, **options).confidence_interval.high


def compute_bootstrap_bounds(samples, rng):
    """Return the percentile bootstrap bound of each row of `samples`. All rows share the resampled indices."""
    size = samples.shape[1]
    weights = np.stack([np.bincount(rng.integers(size, size=size), minlength=size) for _ in range(RESAMPLES)])
    return np.quantile(weights / size @ samples.T, 1 - DELTA, axis=0)


BOUNDS = {
    "ours": compute_risk_bound,
    "MAPIE's Hoeffding-Bentkus": compute_hoeffding_bentkus_bound,
    "percentile bootstrap": compute_bootstrap_bound,
    "normal interval": compute_normal_bound,
}


def summarize_bounds(population, size, rng):
    """Return a text for each bound with its mean slack and failure rate on samples of `size` from `population`."""
    means, bounds_by_name = [], {name: [] for name in BOUNDS}
    for _ in range(RUNS // RUNS_PER_CHUNK):
        samples = rng.choice(population, (RUNS_PER_CHUNK, size))
        means.extend(samples.mean(1))
        for name, bound in BOUNDS.items():
            bounds_by_name[name].extend(
                compute_bootstrap_bounds(samples, rng)
                if bound is compute_bootstrap_bound
                else map(bound, samples)
            )
    return {
        name: f"slack {np.mean(bounds) - np.mean(means):.3g}, false in {np.less(bounds, population.mean()).mean():.1%}"
        for name, bounds in bounds_by_name.items()
    }


def measure_cpu_seconds(function):
    return np.median(timeit.repeat(function, timer=time.process_time, repeat=7, number=1))


def generate_rows(device):
    rng = np.random.default_rng(0)
    for loss, population in generate_populations():
        shape = f"mean {population.mean():.3g}, skewness {stats.skew(population):.1f}"
        for size in SIZES:
            notes, sample = summarize_bounds(population, size, rng), rng.choice(population, size)
            our_seconds, *peer_times = (
                measure_cpu_seconds(partial(bound, sample)) for bound in BOUNDS.values()
            )
            for peer, peer_seconds in zip(list(BOUNDS)[1:], peer_times, strict=True):
                note = f"ours: {notes['ours']}; its: {notes[peer]}"
                yield BenchmarkRow(
                    f"{loss} ({shape}), {size:,} samples", our_seconds, None, peer, peer_seconds, note
                )
