"""Select the input variables of a small network, refit the winner, and bound its error on new patients.

The candidates are subsets of the ten mean features of the Wisconsin breast cancer data (Wolberg, Street and
Mangasarian; bundled with scikit-learn).
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_bounds as lb


class Network(L.LightningModule):
    def __init__(self, inputs, width=16):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, x):
        return self.layers(x)[:, 0]

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument(
        "--max-size", type=int, default=4, help="the maximum number of variables in a candidate"
    )
    arguments = parser.parse_args()
    L.seed_everything(0)

    cancer = load_breast_cancer()
    names = [name.removeprefix("mean ") for name in cancer.feature_names[:10]]
    x, y = (torch.tensor(array, dtype=torch.float32) for array in (cancer.data[:, :10], cancer.target))
    # A plain random split, so that the validation rows are an i.i.d. sample.
    x_train, x_val, y_train, y_val = train_test_split(x, y, test_size=0.35, random_state=0)
    mean, std = x_train.mean(0), x_train.std(0)
    train = DataLoader(TensorDataset((x_train - mean) / std, y_train), batch_size=32, shuffle=True)
    validation = DataLoader(TensorDataset((x_val - mean) / std, y_val), batch_size=256)

    # The Brier score separates close candidates better than a count of errors does.
    space = lb.Subsets(names, max_size=arguments.max_size)
    selection = lb.ModelSelection(space, loss="brier", search="exhaustive", rule="one_se")
    bounds = lb.GeneralizationBounds()
    trainer = L.Trainer(
        max_epochs=arguments.epochs,
        check_val_every_n_epoch=arguments.epochs,  # One validation gets the largest fraction of delta.
        callbacks=[selection, bounds],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Network(len(names)), train, validation)
    print(selection.result, bounds.report, sep="\n\n")


if __name__ == "__main__":
    main()
