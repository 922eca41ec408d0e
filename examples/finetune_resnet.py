"""Fine-tune timm's ResNet-18 on Fashion-MNIST with augmentation, and bound the error of the best checkpoint.

Needs the `examples` extra. The weights come from huggingface.co.
"""

import argparse

import lightning as L
import timm
import torch
import torch.nn.functional as F
from fashion_data import DATA_DIRECTORY_HELP, load_random_splits
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import FashionMNIST
from torchvision.transforms import v2

import lightning_bounds as lb


class TransformedDataset(Dataset):
    def __init__(self, data, *transforms):
        self.data, self.transform = data, v2.Compose(transforms)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        image, label = self.data[index]
        return self.transform(image), label


class FineTuner(L.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=DATA_DIRECTORY_HELP)
    parser.add_argument("--train", type=int, default=2000, help="training images")
    parser.add_argument("--held-out", type=int, default=1000, help="validation images, and also test images")
    parser.add_argument("--side", type=int, default=48, help="images are enlarged to this size")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--out", help="a directory for logs and checkpoints")
    arguments = parser.parse_args(argv)
    L.seed_everything(0)

    network = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=10)
    normalise = [v2.RGB(), v2.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])]
    crop = v2.RandomResizedCrop(arguments.side, scale=(0.7, 1))
    splits = load_random_splits([arguments.train, arguments.held_out, arguments.held_out], arguments.data)
    augmented = TransformedDataset(
        splits[0], crop, v2.RandomHorizontalFlip(), *normalise, v2.RandomErasing(0.25)
    )
    train, validation, test = (
        TransformedDataset(split, v2.Resize(arguments.side), *normalise) for split in splits
    )

    # The bounds also hold without train_data, but the training loss would then be measured on augmented images.
    bounds = lb.GeneralizationBounds(train_data=train, cells=lb.Labels(FashionMNIST.classes))
    trainer = L.Trainer(
        max_epochs=arguments.epochs,
        callbacks=[bounds, ModelCheckpoint(monitor="risk_bound")],
        default_root_dir=arguments.out,
    )
    trainer.fit(FineTuner(network), DataLoader(augmented, 64, shuffle=True), DataLoader(validation, 250))
    trainer.test(dataloaders=DataLoader(test, 250), ckpt_path="best", verbose=False)
    print(bounds.best_report, bounds.best_report.worst(3), sep="\n\n")
    print(f"\nError on the test images: {bounds.test_report['estimate/val_loss']:.4f}")
    return bounds


if __name__ == "__main__":
    main()
