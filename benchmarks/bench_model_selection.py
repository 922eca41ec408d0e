"""`ModelSelection` compared with a loop of Trainers and with skorch, on subsets of the diabetes variables.

A job trains a 10-32-1 MLP with Adam for 20 epochs at batch size 32, and scores it. All times include the winner's
refit. Every job costs the same, so the slow peers are timed on a few subsets and extrapolated.
"""

import copy
import logging
import warnings
from functools import partial

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import scale
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_bounds as lb
from benchmarks.harness import (
    QUIET_TRAINER_OPTIONS,
    BenchmarkRow,
    measure_interleaved,
    measure_peak_megabytes,
    measure_seconds,
)

X, Y = (torch.tensor(scale(part), dtype=torch.float32) for part in load_diabetes(return_X_y=True))
DATA = TensorDataset(X, Y)
FOLDS = KFold(5, shuffle=True, random_state=0)
EPOCHS, BATCH_SIZE, LEARNING_RATE = 20, 32, 0.003


class Network(nn.Module):
    def __init__(self, columns=None):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))
        mask = None if columns is None else torch.tensor([column in columns for column in range(10)])
        self.register_buffer("mask", mask)

    def forward(self, x):
        return self.layers(x if self.mask is None else x * self.mask)[:, 0]


class Regressor(L.LightningModule):
    def __init__(self, columns=None):
        super().__init__()
        self.network = Network(columns)

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), LEARNING_RATE)


def build_space(optional_count):
    """Return the space in which the first `optional_count` of ten variables are optional."""
    return lb.Subsets(10, always=range(optional_count, 10))


def fit_module(module, data, device, *callbacks):
    trainer = L.Trainer(
        max_epochs=EPOCHS, accelerator=device.type, callbacks=list(callbacks), **QUIET_TRAINER_OPTIONS
    )
    trainer.fit(module, DataLoader(data, BATCH_SIZE, shuffle=True))
    return module


def run_model_selection(space, device, stacked=None, data=DATA):
    """Search `space` exhaustively, and assert that the executor that `stacked` implies was used."""
    selection = lb.ModelSelection(space, loss="squared_error", search="exhaustive", stacked=stacked)
    fit_module(Regressor(), data, device, selection)
    expected = "trainer" if stacked is False else "stacked"
    assert {group.executor for group in selection.result.job_groups} == {expected}, selection.result.notes


def run_trainer_jobs(candidates, device, data=DATA):
    """Cross-validate `candidates` with one Trainer per job."""
    for candidate in candidates:
        module = Regressor(candidate)
        for train, held_out in FOLDS.split(X):
            trained = fit_module(copy.deepcopy(module), Subset(data, train.tolist()), device)
            with torch.no_grad():
                F.mse_loss(trained.eval()(X[held_out]), Y[held_out]).item()


def run_skorch_jobs(candidates, device):
    """Cross-validate `candidates` with skorch and `GridSearchCV`."""
    import skorch

    network = skorch.NeuralNetRegressor(
        Network,
        optimizer=torch.optim.Adam,
        lr=LEARNING_RATE,
        max_epochs=EPOCHS,
        batch_size=BATCH_SIZE,
        iterator_train__shuffle=True,
        train_split=None,
        callbacks="disable",
        device=device.type,
    )
    grid = {"module__columns": candidates}
    search = GridSearchCV(network, grid, scoring="neg_mean_squared_error", cv=FOLDS, refit=False)
    assert np.isfinite(search.fit(X.numpy(), Y.numpy()).best_score_)


def extrapolate_seconds(run_jobs, space, device, timed_count=4):
    """Return the seconds for all of `space` plus one refit, extrapolated from `timed_count` candidates."""
    candidates = list(space)[-timed_count:]
    run_jobs(candidates[:1], device)
    return measure_seconds(partial(run_jobs, candidates, device)) / (5 * timed_count) * (5 * space.size + 1)


class ItemDataset(torch.utils.data.Dataset):
    """The rows of `DATA` in a dataset that can only be read one item at a time."""

    def __len__(self):
        return len(DATA)

    def __getitem__(self, row):
        return DATA[row]


def benchmark_stacks(space, device, repeats, data=DATA, name=""):
    run_search = partial(run_model_selection, space, device, data=data)
    megabytes = measure_peak_megabytes(run_search)
    (elapsed,) = measure_interleaved(run_search, repeats=repeats, warm_up=False)
    return BenchmarkRow(f"Stacked, {space.size:,} subsets x 5 folds{name}", elapsed, megabytes)


def benchmark_gpu_stacks(device, optional_count=8, timed_count=4):
    """Return the row that compares stacks on `device` with a loop of Trainers on `device` or the CPU, if faster."""
    space = build_space(optional_count)
    loop_seconds = min(
        extrapolate_seconds(run_trainer_jobs, space, loop_device, timed_count)
        for loop_device in (device, torch.device("cpu"))
    )
    row = benchmark_stacks(space, device, min(timed_count, 3))
    peer, note = "a loop of Trainers on the faster device", f"peer timed on {timed_count} subsets and scaled"
    return BenchmarkRow(row.description, row.seconds, row.megabytes, peer, loop_seconds, note)


def generate_rows(device):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    run_model_selection(build_space(1), device)

    space, note = build_space(6), "peer timed on 4 subsets and scaled"
    loop_seconds = extrapolate_seconds(run_trainer_jobs, space, device)
    yield benchmark_stacks(build_space(3), device, 3)
    row = benchmark_stacks(space, device, 5)
    yield BenchmarkRow(row.description, row.seconds, row.megabytes, "a loop of Trainers", loop_seconds, note)
    peer_seconds = extrapolate_seconds(run_skorch_jobs, space, device)
    yield BenchmarkRow(row.description, row.seconds, None, "skorch with GridSearchCV", peer_seconds, note)
    row = benchmark_stacks(space, device, 3, ItemDataset(), ", not a TensorDataset")
    yield BenchmarkRow(row.description, row.seconds, row.megabytes, "a loop of Trainers", loop_seconds, note)
    yield benchmark_stacks(lb.Subsets(10, max_size=5), device, 1)

    def run_trainer_loop():
        run_trainer_jobs(build_space(1), device, ItemDataset())
        fit_module(Regressor(range(10)), ItemDataset(), device)

    run_unstacked_search = partial(
        run_model_selection, build_space(1), device, stacked=False, data=ItemDataset()
    )
    elapsed, peer_seconds = measure_interleaved(
        run_unstacked_search, run_trainer_loop, repeats=7, warm_up=False
    )
    name = "Real Trainers, 2 subsets x 5 folds, not a TensorDataset"
    yield BenchmarkRow(
        name, elapsed, measure_peak_megabytes(run_unstacked_search), "a loop of Trainers", peer_seconds
    )

    if device.type == "cuda":
        yield benchmark_gpu_stacks(device)
