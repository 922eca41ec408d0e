"""The ensemble of five fold models against the refit, for an MLP on 2,000 Fashion-MNIST images.

Each figure is a median over five seeds, with 20,000 test images.
"""

from functools import partial
from statistics import median

import lightning as L
from torch import nn

import lightning_bounds as lb
from benchmarks.harness import BenchmarkRow, load_fashion_splits, measure_seconds, silence_lightning
from benchmarks.ordinary_modules import Classifier, TuningProblem, format_errors


class PixelClassifier(Classifier):
    def __init__(self, lr=0.001):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def generate_rows(device):
    silence_lightning()
    splits = [split.tensors for split in load_fashion_splits(2000, 500, 20_000)]
    problem = TuningProblem(PixelClassifier, None, lambda: splits, epochs=20, patience=None)
    times, ensemble_errors, refit_errors = [], [], []
    for seed in range(5):
        L.seed_everything(seed)
        module, validation = PixelClassifier(), lb.CrossValidation(cv=5, seed=seed)
        times.append(measure_seconds(partial(problem.fit, module, device, validation)))
        ensemble_errors.append(problem.compute_test_error(validation.result.build_ensemble()))
        refit_errors.append(problem.compute_test_error(module))
    note = f"test error {format_errors(ensemble_errors)}; the refit's is {format_errors(refit_errors)}"
    yield BenchmarkRow("Five folds and the refit", median(times), note=note)
