"""Small modules and datasets, and a reference implementation of cross-validation."""

import copy
import functools
import inspect
import traceback
import uuid
import warnings
from collections import UserList

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.model_selection import KFold
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_bounds as lb

QUIET_TRAINER = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Regressor(pl.LightningModule):
    def __init__(self, width=8, depth=1, lr=0.1, inputs=3):
        super().__init__()
        self.save_hyperparameters()
        layers = [nn.Linear(inputs, width), nn.Tanh()]
        for _ in range(depth - 1):
            layers += [nn.Linear(width, width), nn.Tanh()]
        self.net = nn.Sequential(*layers, nn.Linear(width, 1))

    def forward(self, x):
        return self.net(x)[:, 0]

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


class InputDropoutRegressor(Regressor):
    """Regressor that draws random numbers. Its `backward` override forces `TrainerExecutor`."""

    def backward(self, loss):
        loss.backward()

    def forward(self, x):
        return super().forward(x * (torch.rand_like(x) > 0.1) if self.training else x)


def build_seeded(factory=Regressor, *args, **kwargs):
    """Return `factory(*args, **kwargs)`, called after seeding torch with 0."""
    torch.manual_seed(0)
    return factory(*args, **kwargs)


def create_dataset(rows=61, seed=0, weights=(1.0, 0.0, -1.0)):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, len(weights), generator=generator)
    return TensorDataset(x, x @ torch.tensor(weights) + 0.1 * torch.randn(rows, generator=generator))


def create_loader(rows=61, seed=0, batch_size=16, **settings):
    return DataLoader(create_dataset(rows, seed), batch_size, **settings)


def fit_with_selection(space, module=None, *data, trainer=None, callbacks=(), fit=None, **options):
    """Fit `module` with a `ModelSelection`, and return that callback with `module` and `trainer` attributes added."""
    selection = lb.ModelSelection(space, **{"loss": "squared_error", "cv": 3, **options})
    selection.trainer = pl.Trainer(
        **{**QUIET_TRAINER, "max_epochs": 2, **(trainer or {})}, callbacks=[selection, *callbacks]
    )
    selection.module = build_seeded() if module is None else module
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You defined a `validation_step`")
        selection.trainer.fit(selection.module, *(data or [create_loader()]), **(fit or {}))
    return selection


def get_fold_risks(selection):
    """Return the fold risks of each candidate, keyed by its label."""
    result = selection.result
    return {result.label(row): result.fold_risks[row].tolist() for row in range(len(result.nodes))}


def get_job_group(selection):
    """Return the only group of jobs that ran, ignoring jobs that fell back because they were submitted alone."""
    groups = [group for group in selection.result.job_groups if group.executor != "journal"]
    (group,) = [group for group in groups if group.fallback_reason != "single_job"] or groups
    return group


def count_journal_jobs(result):
    return sum(group.job_count for group in result.job_groups if group.executor == "journal")


def cross_validate_manually(module, data, fold_count=3, epochs=2, batch_size=16, transform=lambda x: x):
    """Return the fold risks from a plain PyTorch loop, on the same splits as `ModelSelection(cv=fold_count)`."""
    scores = []
    for train, held_out in KFold(fold_count, shuffle=True, random_state=0).split(np.arange(len(data))):
        trained = copy.deepcopy(module)
        optimizer = trained.configure_optimizers()
        for _ in range(epochs):
            for x, y in DataLoader(Subset(data, train), batch_size):
                optimizer.zero_grad()
                F.mse_loss(trained(transform(x)), y).backward()
                optimizer.step()
        x, y = data[held_out]
        scores.append(F.mse_loss(trained.eval()(transform(x)), y).item())
    return scores


def is_in_short_fit():
    """Return whether the caller runs in one of the short fits with which a search checks its jobs."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals["__name__"].endswith("._first_steps") for frame, _ in frames)


class JobLog(UserList):
    """A list that records across jobs. It is kept where a search does not restore it, and ignores the short fits."""

    def __init__(self, items=()):
        self.key = uuid.uuid4().hex
        self.data.extend(items)

    @property
    def data(self):
        return _get_records(self.key)

    def append(self, item):
        if not is_in_short_fit():
            self.data.append(item)


_get_records = functools.cache(lambda key: [])


class InitialWeightRecorder(pl.Callback):
    starts = JobLog()

    def on_train_start(self, trainer, module):
        self.starts.append(
            {name: (p.detach().clone(), p.requires_grad) for name, p in module.named_parameters()}
        )
