"""The time that a perturbation adds to a validation beside its own transform, in plain validation passes."""

from functools import partial

import lightning as L
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import lightning_bounds as lb
from benchmarks.harness import QUIET_TRAINER_OPTIONS, BenchmarkRow, measure_interleaved, silence_lightning
from benchmarks.tuned_modules import ImageClassifier, create_images

ROW_COUNTS = {"MLP": 5120, "CNN": 5120, "ResNet-18": 512}


def attack_fgsm(module, batch):
    images = batch[0].requires_grad_()
    loss = torch.nn.functional.cross_entropy(module(images), batch[1])
    return images + 0.03 * torch.autograd.grad(loss, images)[0].sign()


def benchmark_network(name, device):
    module, transform = ImageClassifier(name).eval(), v2.GaussianNoise(clip=False)
    loader = DataLoader(create_images(ROW_COUNTS[name]), 256)
    batches = [[tensor.to(device) for tensor in batch] for batch in loader]

    def validate(perturbations):
        callbacks = [] if perturbations is None else [lb.GeneralizationBounds(perturbations=perturbations)]
        L.Trainer(accelerator=device.type, callbacks=callbacks, **QUIET_TRAINER_OPTIONS).validate(
            module, loader, verbose=False
        )

    def apply_transform():
        for images, _ in batches:
            list(map(transform, images))

    def apply_attack():
        for images, labels in batches:
            attack_fgsm(module.to(device), [images.clone(), labels])

    validations = (
        partial(validate, item) for item in (None, {}, {"noise": transform}, {"fgsm": attack_fgsm})
    )
    plain, clean, noisy, attacked, *own_seconds = measure_interleaved(
        *validations, apply_transform, apply_attack, repeats=3
    )
    for label, total, own in zip(("noise", "FGSM"), (noisy, attacked), own_seconds, strict=True):
        note = f"{(total - clean - own) / plain:.2f} passes, and {own / plain:.2f} in the perturbation itself"
        yield BenchmarkRow(f"{name}, {label}", total - clean - own, None, "a validation pass", plain, note)


def generate_rows(device):
    silence_lightning()
    for name in ROW_COUNTS:
        yield from benchmark_network(name, device)
