"""Choose an MLP's width and depth on Fashion-MNIST, refit the winner, and bound its error on new images."""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from fashion_data import DATA_DIRECTORY_HELP, load_random_splits
from torch import nn
from torch.utils.data import DataLoader

import lightning_bounds as lb


class MLP(L.LightningModule):
    def __init__(self, width=16, depth=1):
        super().__init__()
        self.save_hyperparameters()
        layers = [nn.Flatten()]
        for inputs in [28 * 28] + [width] * (depth - 1):
            layers += [nn.Linear(inputs, width), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(width, 10))

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.002)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=DATA_DIRECTORY_HELP)
    parser.add_argument("--train", type=int, default=30_000, help="training images")
    parser.add_argument("--validation", type=int, default=10_000, help="validation images")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument(
        "--journal", help="a directory that records finished jobs, so that the search can resume"
    )
    arguments = parser.parse_args()
    L.seed_everything(0)

    train, validation = load_random_splits([arguments.train, arguments.validation], arguments.data)
    grid = lb.Grid(width=[16, 64, 256], depth=[1, 2, 3])
    selection, bounds = lb.ModelSelection(grid, cv=3, journal=arguments.journal), lb.GeneralizationBounds()
    trainer = L.Trainer(
        max_epochs=arguments.epochs, callbacks=[selection, bounds], logger=False, enable_checkpointing=False
    )
    model = MLP()
    trainer.fit(
        model, DataLoader(train, batch_size=128, shuffle=True), DataLoader(validation, batch_size=512)
    )
    print(selection.result, bounds.report, sep="\n\n")
    print(f"\n{dict(model.hparams)}: risk_bound {bounds.report['risk_bound']:.4f}")


if __name__ == "__main__":
    main()
