"""Select a checkpoint and a threshold for a classifier of a rare class, each with a guarantee.

The input is a CSV file with a 0-1 target column and one row per independent sample. For fedesoriano's
"Stroke Prediction Dataset" on Kaggle:

    python examples/rare_class.py healthcare-dataset-stroke-data.csv --target stroke --drop id
"""

import argparse

import lightning as L
import pandas as pd
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_bounds as lb


class Detector(L.LightningModule):
    def __init__(self, inputs):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, x):
        return self.net(x)[:, 0]

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def split_table(table, target):
    """Return standardized datasets for training (half), checkpoint selection and threshold calibration (a quarter
    each).
    """
    x, y = pd.get_dummies(table.drop(columns=target)).astype("float32"), table[target].astype("float32")
    train, held_out = train_test_split(table.index, test_size=0.5, stratify=y, random_state=0)
    splits = train, *train_test_split(held_out, test_size=0.5, stratify=y[held_out], random_state=0)
    x = ((x - x.loc[train].mean()) / x.loc[train].std().replace(0, 1)).fillna(0)
    return [TensorDataset(torch.tensor(x.loc[rows].values), torch.tensor(y[rows].values)) for rows in splits]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("csv")
    parser.add_argument("--target", required=True, help="the column that is 1 for the rare class")
    parser.add_argument(
        "--drop", nargs="+", default=[], help="columns to exclude from the inputs, such as ids"
    )
    parser.add_argument(
        "--recall", type=float, default=0.8, help="the recall to guarantee for the rare class"
    )
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args(argv)
    L.seed_everything(0)
    train, validation, calibration = split_table(
        pd.read_csv(arguments.csv).drop(columns=arguments.drop), arguments.target
    )

    # The error rate would reward always predicting the majority class. The AUROC covers all thresholds.
    bounds = lb.GeneralizationBounds(metrics=["auroc"])
    checkpoint = ModelCheckpoint(monitor="auroc_bound", mode="max")
    trainer = L.Trainer(max_epochs=arguments.epochs, devices=1, logger=False, callbacks=[bounds, checkpoint])
    model = Detector(train.tensors[0].shape[1])
    trainer.fit(model, DataLoader(train, 64, shuffle=True), DataLoader(validation, 256))
    print(f"\n{bounds.best_report.guarantee}")

    # The validation set selected this checkpoint, so the threshold needs independent data.
    model = Detector.load_from_checkpoint(checkpoint.best_model_path)
    choice = lb.choose_threshold(model, calibration, recall=arguments.recall, train_data=train)
    print(
        f"\n{choice}\nOn these rows the recall is {choice.recall:.3f} and the specificity {choice.specificity:.3f}."
    )
    return model, bounds, choice


if __name__ == "__main__":
    main()
