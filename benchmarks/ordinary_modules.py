"""Three typical Fashion-MNIST classifiers, with dropout, metrics, logging and early stopping."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import mean, median
from typing import NamedTuple

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_bounds as lb
from benchmarks.harness import QUIET_TRAINER_OPTIONS, load_fashion_splits, measure_seconds

REFITS = 3
LEARNING_RATES, DROPOUT_RATES = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03], [0.05, 0.1, 0.2, 0.35, 0.5]


class Classifier(L.LightningModule):
    """The steps, metrics and optimizer that all the benchmark classifiers share."""

    def __init__(self, classes=10):
        super().__init__()
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=classes)
        self.val_accuracy = torchmetrics.Accuracy("multiclass", num_classes=classes)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        loss = F.cross_entropy(logits, y)
        self.train_accuracy(logits, y)
        self.log("train_loss", loss)
        self.log("train_acc", self.train_accuracy, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.val_accuracy(logits, y)
        self.log("val_loss", F.cross_entropy(logits, y))
        self.log("val_acc", self.val_accuracy)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class MLP(Classifier):
    def __init__(self, lr=0.001, width=32, dropout=0.2):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            *(nn.Linear(49, width), nn.ReLU(), nn.Dropout(dropout)),
            *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(dropout)),
            nn.Linear(width, 10),
        )


class CNN(Classifier):
    def __init__(self, lr=0.001, width=8, dropout=0.2):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(width, 2 * width, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(dropout), nn.Linear(8 * width, 10)),
        )


class Transformer(Classifier):
    """A Transformer that reads an image as seven tokens of two pixel rows each."""

    def __init__(self, lr=0.001, width=16, dropout=0.2):
        super().__init__()
        self.save_hyperparameters()
        self.embedding, self.positions = nn.Linear(28, width), nn.Parameter(0.1 * torch.randn(7, width))
        self.encoder = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.encoder(self.embedding(x) + self.positions).mean(1))


class TransformedDataset(Dataset):
    def __init__(self, inputs, labels, transform=None):
        self.inputs, self.labels, self.transform = inputs, labels, transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        inputs = self.inputs[row]
        return inputs if self.transform is None else self.transform(inputs), self.labels[row]


def add_noise(inputs):
    return inputs + 0.05 * torch.randn_like(inputs)


class SelectionRun(NamedTuple):
    seconds: float
    test_error: float
    result: lb.selection.SelectionResult


@dataclass(frozen=True, eq=False)
class TuningProblem:
    """A module class with its search space and training settings.

    `load_splits` returns the inputs and labels of the training, validation and test rows. Without a `patience`, fits do
    not stop early.
    """

    module: type
    space: object
    load_splits: Callable
    epochs: int = 27
    batch_size: int = 64
    patience: int | None = 3

    def fit(self, module, device, *callbacks, transform=None, splits=None):
        """Fit `module` and return the Trainer. `splits` overrides the default data."""
        train, validation = splits or self.load_splits()[:2]
        early_stopping = [EarlyStopping("val_loss", patience=self.patience)] if self.patience else []
        trainer = L.Trainer(
            callbacks=[*callbacks, *early_stopping],
            max_epochs=self.epochs,
            accelerator=device.type,
            num_sanity_val_steps=0,
            **QUIET_TRAINER_OPTIONS,
        )
        trainer.fit(
            module,
            DataLoader(TransformedDataset(*train, transform), self.batch_size, shuffle=True),
            DataLoader(TransformedDataset(*validation), self.batch_size),
        )
        return trainer

    @torch.no_grad()
    def compute_test_error(self, module):
        inputs, labels = self.load_splits()[2]
        return (module.eval()(inputs).argmax(1) != labels).float().mean().item()

    @cache  # noqa: B019
    def measure_refits(self, device, *candidate):
        """Return the mean time and test error of `REFITS` plain fits, because a single fit's error is too noisy.

        `candidate` holds the hyperparameters as `(name, value)` pairs.
        """
        measurements = []
        for seed in range(REFITS):
            L.seed_everything(100 + seed)
            module = self.module(**dict(candidate))
            measurements.append(
                (measure_seconds(partial(self.fit, module, device)), self.compute_test_error(module))
            )
        return tuple(map(mean, zip(*measurements, strict=True)))

    def run_model_selection(self, seed, device, **options):
        """Return the time of a fit with `ModelSelection`, the winner's test error, and the selection result."""
        L.seed_everything(seed)
        module, selection = self.module(), lb.ModelSelection(self.space, seed=seed, **options)
        seconds = measure_seconds(partial(self.fit, module, device, selection))
        result = replace(selection.result, fold_fits=None)
        return SelectionRun(seconds, self.measure_refits(device, *sorted(result.best.items()))[1], result)


@cache
def load_pooled_splits(pooling, shape):
    """Return 1,000 training, 250 validation and 20,000 test images, average-pooled and reshaped to `shape`."""
    splits = (split.tensors for split in load_fashion_splits(1000, 250, 20_000))
    return [(F.avg_pool2d(x.reshape(-1, 1, 28, 28), pooling).reshape(-1, *shape), y) for x, y in splits]


def create_fashion_problem(module, widths, pooling, shape):
    grid = lb.Grid(lr=LEARNING_RATES, width=widths, dropout=DROPOUT_RATES)
    return TuningProblem(module, grid, partial(load_pooled_splits, pooling, shape))


def format_errors(errors):
    """Format `errors` as their median and range."""
    return f"{median(errors):.4f} ({min(errors):.4f} to {max(errors):.4f})"


PROBLEMS = {
    "MLP": create_fashion_problem(MLP, [16, 32, 64], 4, (49,)),
    "CNN": create_fashion_problem(CNN, [4, 8, 16], 2, (1, 14, 14)),
    "Transformer": create_fashion_problem(Transformer, [8, 16, 32], 2, (7, 28)),
}
