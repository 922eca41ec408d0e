"""Overhead of the bounds callback in a fit, and of `evaluate` over a plain evaluation loop."""

import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.profilers import Profiler
from torch.utils.data import DataLoader

import lightning_bounds as lb
from benchmarks.harness import (
    BenchmarkRow,
    load_fashion_splits,
    measure_interleaved,
    measure_peak_megabytes,
    silence_lightning,
)

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from fashion_mnist import SmallCNN

QUIET_TRAINER_OPTIONS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class PreprocessingCNN(SmallCNN):
    """A `SmallCNN` whose steps normalize the inputs instead of calling `forward`."""

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net((batch[0] - 0.29) / 0.35), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


class AccuracyCNN(SmallCNN):
    """A `SmallCNN` whose step logs an accuracy in torch, which `score=` computes for all samples under `vmap`."""

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())


class NumpyAccuracyCNN(SmallCNN):
    """A `SmallCNN` whose step logs an accuracy in NumPy, which `score=` computes sample by sample."""

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", (self(batch[0]).cpu().numpy().argmax(1) == batch[1].cpu().numpy()).mean())


class TotalTimeProfiler(Profiler):
    """Sums the time of each action by `clock`."""

    def __init__(self, clock):
        super().__init__()
        self.clock, self.seconds = clock, Counter()

    def start(self, action_name):
        self.seconds[action_name] -= self.clock()

    def stop(self, action_name):
        self.seconds[action_name] += self.clock()


def profile_fit(module_class, train, val, epochs, device, *callbacks):
    """Fit a new `module_class`, and return the seconds in total, in the callback's hooks and in `validation_step`."""
    L.seed_everything(0, verbose=False)
    # Other processes on the machine change a fit's CPU time less than its wall time.
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    profiler = TotalTimeProfiler(clock)
    options = {"accelerator": device.type, "devices": 1, "profiler": profiler, **QUIET_TRAINER_OPTIONS}
    trainer = L.Trainer(max_epochs=epochs, callbacks=list(callbacks), **options)
    start = clock()
    trainer.fit(module_class(), DataLoader(train, 128, shuffle=True), DataLoader(val, 256))
    return (
        clock() - start,
        sum(seconds for hook, seconds in profiler.seconds.items() if "GeneralizationBounds" in hook),
        sum(seconds for hook, seconds in profiler.seconds.items() if hook.endswith("validation_step")),
    )


def benchmark_callback_overhead(name, module_class, train, val, epochs, device, **options):
    """Return the row that compares fits with and without `GeneralizationBounds(**options)`."""

    def fit_with_callback(epochs=epochs):
        return profile_fit(module_class, train, val, epochs, device, lb.GeneralizationBounds(**options))

    def fit_without_callback(epochs=epochs):
        return profile_fit(module_class, train, val, epochs, device)

    # Memory sampling slows a fit, so memory is measured in separate runs.
    memory = max(
        0,
        measure_peak_megabytes(lambda: fit_with_callback(1))
        - measure_peak_megabytes(lambda: fit_without_callback(1)),
    )
    timings = [(*fit_without_callback(), *fit_with_callback()) for _ in range(3)]
    baseline_seconds, _, step_seconds, elapsed, callback_seconds, traced_step_seconds = map(
        statistics.median, zip(*timings, strict=True)
    )
    callback_seconds += max(0, traced_step_seconds - step_seconds)
    # Times vary by a few percent between fits, so the overhead is taken from the profiler.
    note = f"the callback adds {callback_seconds / (elapsed - callback_seconds):.1%}"
    description = f"Small CNN, {len(train):,} + {len(val):,} images, {epochs} epochs, {name}"
    return BenchmarkRow(description, elapsed, memory, "no callback", baseline_seconds, note)


def benchmark_evaluate_cnn(test, device):
    """Return the row that compares `evaluate` with a plain loop, for the small CNN on `test`."""
    model = SmallCNN().to(device).eval()

    @torch.no_grad()
    def run_plain_loop():
        return sum((model(x.to(device)).argmax(1) != y.to(device)).sum() for x, y in DataLoader(test, 256))

    def run_evaluate():
        return lb.evaluate(model, None, test, progress=False)

    elapsed, peer_seconds = measure_interleaved(
        run_evaluate, run_plain_loop, repeats=3 if len(test) < 10_000 else 1, warm_up=len(test) < 10_000
    )
    return BenchmarkRow(
        f"evaluate, small CNN, {len(test):,} images", elapsed, None, "a loop that counts errors", peer_seconds
    )


def benchmark_evaluate_table(size, with_training, device):
    """Return the row that compares `evaluate` with a plain loop, for a tiny MLP on `size` rows."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2)).to(device)
    train, test = ((torch.randn(size, 8), torch.randint(2, (size,))) for _ in range(2))

    @torch.no_grad()
    def run_plain_loop():
        batches = zip(*(part.split(256) for part in test), strict=True)
        return sum((model(x.to(device)).argmax(1) != y.to(device)).sum() for x, y in batches)

    def run_evaluate():
        return lb.evaluate(model, train if with_training else None, test, progress=False)

    memory = measure_peak_megabytes(run_evaluate)
    elapsed, peer_seconds = measure_interleaved(run_evaluate, run_plain_loop, repeats=3, warm_up=False)
    description = f"evaluate, an 8-32-2 MLP, {size:,} rows" + ", and as many training rows" * with_training
    return BenchmarkRow(description, elapsed, memory, "a loop over slices of 256", peer_seconds)


def generate_rows(device):
    silence_lightning()
    profile_fit(SmallCNN, *load_fashion_splits(500, 100), 1, device, lb.GeneralizationBounds())
    for sizes in ((500, 100), (5000, 1000)):
        yield benchmark_callback_overhead("a plain step", SmallCNN, *load_fashion_splits(*sizes), 10, device)
    full_splits = load_fashion_splits(50_000, 10_000)
    yield benchmark_callback_overhead("a plain step", SmallCNN, *full_splits, 2, device)
    yield benchmark_callback_overhead("a step that preprocesses", PreprocessingCNN, *full_splits, 2, device)
    for name, module_class in (("score= in torch", AccuracyCNN), ("score= in NumPy", NumpyAccuracyCNN)):
        splits = load_fashion_splits(5000, 1000)
        yield benchmark_callback_overhead(
            name, module_class, *splits, 2, device, score="val_acc", loss_range=(0, 1)
        )
    for size in (500, 5000, 50_000):
        yield benchmark_evaluate_cnn(*load_fashion_splits(size), device)
    for size in (1_000_000, 3_000_000, 10_000_000):
        yield from (benchmark_evaluate_table(size, with_training, device) for with_training in (False, True))
