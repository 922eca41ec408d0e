"""Train a small CNN on Fashion-MNIST, log its bounds to TensorBoard, and test the checkpoints that they select.

The 70,000 images are split at random into 50,000 for training, 10,000 for validation and 10,000 for testing.
--label-noise redraws that fraction of all labels at random. The last table compares three monitored keys.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from fashion_data import DATA_DIRECTORY_HELP, load_random_splits
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

import lightning_bounds as lb


class SmallCNN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
        )

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self(x), y)

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", F.cross_entropy(self(x), y))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=DATA_DIRECTORY_HELP)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--train-size", type=int, default=50_000)
    parser.add_argument("--label-noise", type=float, default=0.0)
    parser.add_argument("--out", default="runs", help="the directory for logs, checkpoints and the plot")
    options = parser.parse_args()

    L.seed_everything(0)
    val, test, train = load_random_splits([10_000, 10_000, options.train_size], options.data)
    for _, labels in (split.tensors for split in (train, val, test)):
        is_noisy = torch.rand(len(labels)) < options.label_noise
        labels[is_noisy] = torch.randint_like(labels[is_noisy], 10)

    bounds = lb.GeneralizationBounds()
    keys = ("risk_bound", "bound/local_avg", "bound/local_sen")
    checkpoints = [ModelCheckpoint(monitor=key, filename=key.split("/")[-1]) for key in keys]
    logger = TensorBoardLogger(options.out, "fashion_mnist")
    trainer = L.Trainer(max_epochs=options.epochs, devices=1, logger=logger, callbacks=[bounds, *checkpoints])
    trainer.fit(SmallCNN(), DataLoader(train, 128, shuffle=True), DataLoader(val, 256))
    bounds.plot().savefig(f"{logger.log_dir}/bounds.png")

    print(f"\n{bounds.best_report}\n\n{bounds.best_report.worst()}\n")
    for key, checkpoint in zip(keys, checkpoints, strict=True):
        model = SmallCNN.load_from_checkpoint(checkpoint.best_model_path)
        error = lb.evaluate(model, None, test, progress=False)["estimate/val_loss"]
        epoch = min(bounds.history, key=lambda row: row[key])["epoch"]
        print(
            f"{key:16} picks epoch {epoch:2}: bound {checkpoint.best_model_score:.4f}, held-back error {error:.4f}"
        )
    print(f"\ntensorboard --logdir {options.out}")


if __name__ == "__main__":
    main()
