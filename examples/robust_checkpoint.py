"""Train a small CNN on Fashion-MNIST, and select a checkpoint by its bound under noise, blur and an FGSM attack.

The last lines compare that checkpoint with the one that risk_bound selects, on 10,000 further images.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from fashion_data import DATA_DIRECTORY_HELP, load_random_splits
from fashion_mnist import SmallCNN
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import lightning_bounds as lb


def attack_fgsm(module, batch, epsilon=8 / 255):
    """Move each pixel by `epsilon` in the direction that raises the loss (Goodfellow, Shlens and Szegedy)."""
    images, labels = batch
    (gradient,) = torch.autograd.grad(F.cross_entropy(module(images.requires_grad_()), labels), images)
    return (images + epsilon * gradient.sign()).clamp(0, 1)


PERTURBATIONS = {"noise": v2.GaussianNoise(sigma=0.1), "blur": v2.GaussianBlur(5), "fgsm": attack_fgsm}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=DATA_DIRECTORY_HELP)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument(
        "--sizes", type=int, nargs=3, default=[20_000, 5_000, 10_000], help="train, val and test"
    )
    parser.add_argument("--out", default="runs", help="the directory for logs, checkpoints and the page")
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    train, val, test = load_random_splits(options.sizes, options.data)
    bounds = lb.GeneralizationBounds(perturbations=PERTURBATIONS)
    keys = ("robust_risk_bound", "risk_bound")
    checkpoints = [ModelCheckpoint(monitor=key, filename=key) for key in keys]
    logger = TensorBoardLogger(options.out, "robust_checkpoint")
    trainer = L.Trainer(max_epochs=options.epochs, devices=1, logger=logger, callbacks=[bounds, *checkpoints])
    trainer.fit(SmallCNN(), DataLoader(train, 128, shuffle=True), DataLoader(val, 256))
    bounds.best_report.to_html(f"{logger.log_dir}/report.html")
    print(f"\n{bounds.best_report.guarantee}\n\n{bounds.best_report.perturbations}\n")

    for key, checkpoint in zip(keys, checkpoints, strict=True):
        model = SmallCNN.load_from_checkpoint(checkpoint.best_model_path)
        report = lb.evaluate(model, None, test, perturbations=PERTURBATIONS, progress=False)
        epoch = min(bounds.history, key=lambda row: row[key])["epoch"]
        print(
            f"{key:17} picks epoch {epoch}, with the bound {checkpoint.best_model_score:.4f}. Test error: "
            f"{report['estimate/val_loss']:.4f} clean, {max(report.perturbations['risk']):.4f} at worst."
        )
    return bounds


if __name__ == "__main__":
    main()
