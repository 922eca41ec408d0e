"""Classifiers of 28 x 28 images at the sizes that people tune on a GPU, written the usual way."""

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
import torchvision
from torch import nn
from torch.utils.data import TensorDataset

CLASS_COUNT = 10


def create_images(row_count, seed=0):
    """Return noisy copies of ten random images. The times do not depend on what the images show."""
    generator = torch.Generator().manual_seed(seed)
    templates = torch.randn(CLASS_COUNT, 1, 28, 28, generator=generator)
    labels = torch.randint(CLASS_COUNT, (row_count,), generator=generator)
    return TensorDataset(
        0.1 * templates[labels] + torch.randn(row_count, 1, 28, 28, generator=generator), labels
    )


def build_mlp(dropout):
    layers = [nn.Flatten()]
    for input_size in (784, 256):
        layers += [nn.Linear(input_size, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(256, CLASS_COUNT))


def build_cnn(dropout):
    layers = []
    for channels in ((1, 16), (16, 32)):
        layers += [
            nn.Conv2d(*channels, 3, padding=1),
            nn.BatchNorm2d(channels[1]),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), nn.Linear(32 * 7 * 7, CLASS_COUNT))


class RowSequenceNetwork(nn.Module):
    """Reads an image as a sequence of 28 rows, with an ``encoder`` of width 64."""

    def __init__(self, encoder, dropout):
        super().__init__()
        self.embedding, self.positions = nn.Linear(28, 64), nn.Parameter(torch.randn(28, 64) / 50)
        self.encoder, self.head = encoder, nn.Sequential(nn.Dropout(dropout), nn.Linear(64, CLASS_COUNT))

    def forward(self, images):
        hidden = self.encoder(self.embedding(images.squeeze(1)) + self.positions)
        if isinstance(self.encoder, nn.LSTM):
            hidden = hidden[0]
        return self.head(hidden.mean(1))


def build_transformer(dropout):
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout, batch_first=True)
    return RowSequenceNetwork(nn.TransformerEncoder(layer, 2), dropout)


def build_lstm(dropout):
    return RowSequenceNetwork(nn.LSTM(64, 64, batch_first=True), dropout)


def build_resnet18(dropout):
    network = torchvision.models.resnet18()
    network.conv1 = nn.Conv2d(1, 64, 3, padding=1, bias=False)
    network.fc = nn.Sequential(nn.Dropout(dropout), nn.Linear(512, CLASS_COUNT))
    return network


NETWORKS = {
    "MLP": build_mlp,
    "CNN": build_cnn,
    "Transformer": build_transformer,
    "LSTM": build_lstm,
    "ResNet-18": build_resnet18,
}


class ImageClassifier(L.LightningModule):
    def __init__(self, network_name, lr=1e-3, dropout=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.network = NETWORKS[network_name](dropout)
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASS_COUNT)
        self.val_accuracy = self.train_accuracy.clone()

    def forward(self, images):
        return self.network(images)

    def run_step(self, batch, stage, accuracy):
        images, labels = batch
        logits = self(images)
        loss = F.cross_entropy(logits, labels)
        accuracy(logits, labels)
        self.log(f"{stage}_loss", loss)
        self.log(f"{stage}_accuracy", accuracy, on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.run_step(batch, "train", self.train_accuracy)

    def validation_step(self, batch, batch_idx):
        self.run_step(batch, "val", self.val_accuracy)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)
