"""Tables 4 and 5 of "Gentle Local Robustness implies Generalization": CNNs as the number of cells varies."""

import tempfile

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from paper1_data import assign_cells, build_data_parser, load_splits
from paper1_quantities import DELTA, ESTIMATES, UNCERTAINTIES, average_quantities, print_table
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models import get_model

import lightning_bounds as lb

PAPER_MODELS = ["resnet18", "resnet34", "resnet50"] + [f"shufflenet_v2_x{x}" for x in ("1_0", "1_5", "2_0")]


def build_small_cnn():
    """Return a network that one CPU core can overfit in a minute. It is not in the paper."""
    layers = []
    for inputs, outputs in [(3, 16), (16, 32)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(7), *head)


class Classifier(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.network = build_small_cnn() if name == "small" else get_model(name, num_classes=10)

    def forward(self, images):
        return self.network(images.expand(-1, 3, -1, -1))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0]).argmax(1) != batch[1]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


def train_classifier(name, splits, epochs):
    """Train model `name`, and return the per-sample errors on each split and the risk bound of its best epoch."""
    L.seed_everything(0, verbose=False)
    model, bounds = Classifier(name), lb.GeneralizationBounds(delta=DELTA)
    loaders = [DataLoader(split, batch_size=512) for split in splits]
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        checkpoint = ModelCheckpoint(checkpoint_directory, monitor="risk_bound")
        trainer = L.Trainer(max_epochs=epochs, devices=1, callbacks=[bounds, checkpoint], logger=False)
        trainer.fit(model, DataLoader(splits[0], batch_size=128, shuffle=True, drop_last=True), loaders[1])
        risk_bound = bounds.best_report.risk_bound
        errors = trainer.predict(model, loaders, ckpt_path="best")
    return [torch.cat(batches) for batches in errors], risk_bound


def main(argv=None):
    parser = build_data_parser(__doc__, cells=[100, 500, 1000, 10_000])
    parser.add_argument("--models", nargs="+", choices=[*PAPER_MODELS, "small"], default=PAPER_MODELS)
    parser.add_argument("--epochs", type=int, default=200)
    arguments = parser.parse_args(argv)
    splits = load_splits(arguments)
    cells = assign_cells(splits, arguments)

    rows = []
    for name in arguments.models:
        (*errors, test_errors), risk_bound = train_classifier(name, splits, arguments.epochs)
        # The callback's bound accounts for the selection of the epoch, so it replaces the bound for a fixed model.
        model_columns = {"model": name, "test": test_errors.float().mean().item(), "risk_bound": risk_bound}
        rows += [
            average_quantities(errors, cell_draws, num_cells) | model_columns
            for num_cells, cell_draws in cells.items()
        ]
    print_table("Table 4", rows, ["model", "K", "train", "valid", "test", *ESTIMATES, "pooled"])
    print_table("Table 5", rows, ["model", "K", *UNCERTAINTIES])
    print_table("Bounds", rows, ["model", "K", "test", "pooled+g3", "least pooled+g3", "(8)", "risk_bound"])
    return rows


if __name__ == "__main__":
    main()
