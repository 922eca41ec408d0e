"""Train a digit classifier, and keep the checkpoint with the best guaranteed error. Needs no download."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import lightning_bounds as lb


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self(x), y)

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", F.cross_entropy(self(x), y))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    X, y = load_digits(return_X_y=True)
    train, val = random_split(TensorDataset(torch.tensor(X / 16).float(), torch.tensor(y)), [0.6, 0.4])

    bounds = lb.GeneralizationBounds()
    checkpoint = ModelCheckpoint(monitor="risk_bound")
    trainer = L.Trainer(max_epochs=20, devices=1, log_every_n_steps=10, callbacks=[bounds, checkpoint])
    trainer.fit(Classifier(), DataLoader(train, 64, shuffle=True), DataLoader(val, 256))

    print(f"\n{bounds.best_report}\n\nWhere it is most surely wrong:\n{bounds.best_report.worst(3)}")
    print(f"\nThat checkpoint: {checkpoint.best_model_path}")
