"""A program that follows the manual of release 0.1.0, with which each release wrote its directory here.

``python -m tests.released.program FOLDER`` writes the same files with the code that is installed.
"""

import json
import sys
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_bounds as lb

SPACES = {"subsets": lb.Subsets(4, always=[0]), "grid": lb.Grid(width=[1, 6], lr=[0.001, 0.3])}


class Network(L.LightningModule):
    fits = 0

    def __init__(self, width=4, lr=0.3):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))

    def forward(self, x):
        return self.layers(x)

    def on_fit_start(self):
        Network.fits += 1

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def loaders(seed=0):
    # RandomState's streams are frozen, so these rows are the same on every machine.
    noise = torch.from_numpy(np.random.RandomState(seed).uniform(-1, 1, (300, 5))).float()
    x, y = noise[:, :4].clone(), (noise[:, 0] - noise[:, 2] + noise[:, 4] / 2 > 0).long()
    return [DataLoader(TensorDataset(x[part], y[part]), 30) for part in (slice(180), slice(180, None))]


def fit(name, *others, data=None, ckpt_path=None, **options):
    torch.manual_seed(0)
    model, bounds = Network(), lb.GeneralizationBounds()
    selection = lb.ModelSelection(SPACES[name], cv=2, **options)
    trainer = L.Trainer(
        max_epochs=4,
        callbacks=[selection, bounds, *others],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    Network.fits = 0
    trainer.fit(model, *(data or loaders()), ckpt_path=ckpt_path)
    return model, selection, bounds


def write(name, folder):
    """The checkpoint from half-way through a run, that run's findings, and the journal of half its search."""

    def save(trainer, module):
        if trainer.current_epoch == 1:
            trainer.save_checkpoint(folder / f"{name}.ckpt")

    model, selection, bounds = fit(name, LambdaCallback(on_train_epoch_end=save))
    found = {
        "selection": selection.result.to_dict(),
        "history": bounds.history,
        "weights": {key: value.tolist() for key, value in model.state_dict().items()},
    }
    (folder / f"{name}.json").write_text(json.dumps(found))
    fit(name, journal=folder / f"{name}_journal", max_nodes=2)


def write_report(output_directory):
    """Write the best report of the ``grid`` run as JSON and as text."""
    report = fit("grid")[2].best_report
    report.to_json(output_directory / "report.json")
    (output_directory / "report.txt").write_text(str(report))


if __name__ == "__main__":
    for space in SPACES:
        write(space, Path(sys.argv[1]))
    write_report(Path(sys.argv[1]))
