"""Speed of vectorized training for typical modules, and variable recovery of the default search.

Each figure is a median over seeds. The environment variable `SEEDS` sets their number.
"""

import logging
import os
import random
import warnings
from functools import partial
from statistics import median

import lightning as L
import numpy as np
import torch
from sklearn.model_selection import KFold, train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_bounds as lb
from benchmarks.harness import QUIET_TRAINER_OPTIONS, BenchmarkRow, measure_seconds
from benchmarks.ordinary_modules import PROBLEMS, Classifier, add_noise

TIMED_JOB_COUNT = 20


def run_trainer_job(problem, candidate, fold, device):
    """Return the held-out error of one job in a separate Trainer, which stops early on a fifth of the fold's rows."""
    inputs, labels = problem.load_splits()[0]
    rows, held_out = list(KFold(5, shuffle=True, random_state=0).split(labels))[fold]
    inner_splits = [
        (inputs[indices], labels[indices])
        for indices in train_test_split(rows, test_size=0.2, random_state=0)
    ]
    module = problem.module(**candidate)
    problem.fit(module, device, transform=add_noise, splits=inner_splits)
    with torch.no_grad():
        return (module.eval()(inputs[held_out]).argmax(1) != labels[held_out]).float().mean().item()


def benchmark_stacks(device, seeds):
    """Return the row that compares stacks with a loop of Trainers on the MLP's grid."""
    problem, our_times, loop_times = PROBLEMS["MLP"], [], []
    jobs = [(candidate, fold) for candidate in problem.space for fold in range(5)]
    for seed in seeds:
        L.seed_everything(seed)
        selection = lb.ModelSelection(problem.space, seed=seed)
        our_times.append(
            measure_seconds(partial(problem.fit, problem.module(), device, selection, transform=add_noise))
        )
        assert selection.result.job_groups == [("stacked", None, "", len(jobs))], selection.result.notes
        timed_jobs = random.Random(seed).sample(jobs, TIMED_JOB_COUNT)
        loop_times.append(
            sum(measure_seconds(partial(run_trainer_job, problem, *job, device)) for job in timed_jobs)
            / len(timed_jobs)
            * len(jobs)
        )
    description, note = (
        "The MLP with noise in its dataset, 90 nodes x 5 folds",
        f"peer timed on {TIMED_JOB_COUNT} jobs and scaled",
    )
    return BenchmarkRow(description, median(our_times), None, "a loop of Trainers", median(loop_times), note)


class WideClassifier(Classifier):
    def __init__(self, lr=0.003):
        super().__init__(classes=2)
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(200, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))


def fit_sparse_problem(seed, device, *callbacks):
    """Return the time and test error of a fit on 600 rows whose class depends on variables 20, 90 and 160 of 200."""
    L.seed_everything(seed)
    x = torch.randn(5600, 200)
    y = (x[:, 20] - x[:, 90] + 0.7 * x[:, 160] + 0.5 * torch.randn(5600) > 0).long()
    module, trainer = (
        WideClassifier(),
        L.Trainer(max_epochs=20, accelerator=device.type, callbacks=list(callbacks), **QUIET_TRAINER_OPTIONS),
    )
    elapsed = measure_seconds(
        partial(trainer.fit, module, DataLoader(TensorDataset(x[:600], y[:600]), 100, shuffle=True))
    )
    return elapsed, (module.eval()(x[600:]).argmax(1) != y[600:]).float().mean().item()


def benchmark_variable_selection(device, seeds):
    """Return the row that counts the informative (`hits`) and other (`extras`) variables that the search selects."""
    selections = [lb.ModelSelection(lb.Subsets(200), seed=seed) for seed in seeds]
    times, errors = zip(*(fit_sparse_problem(seed, device, selections[seed]) for seed in seeds), strict=True)
    baseline = median(fit_sparse_problem(seed, device)[1] for seed in seeds)
    hits = [int(np.isin(selection.result.best, [20, 90, 160]).sum()) for selection in selections]
    extras = [len(selection.result.best) - count for selection, count in zip(selections, hits, strict=True)]
    note = f"found {hits} of 3, and {extras} others; test error {median(errors):.4f}, and {baseline:.4f} with all"
    return BenchmarkRow("The default on Subsets(200)", median(times), note=note)


def generate_rows(device):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    seeds = range(int(os.environ.get("SEEDS", "5")))
    yield benchmark_variable_selection(device, seeds)
    yield benchmark_stacks(device, seeds)
