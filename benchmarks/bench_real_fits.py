"""The time that GeneralizationBounds adds to ten-epoch fits of six usual GPU workloads, on random data."""

import importlib.util
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import models

import lightning_bounds as lb
from benchmarks.bench_callback import QUIET_TRAINER_OPTIONS, SmallCNN
from benchmarks.harness import BenchmarkRow, measure_seconds, silence_lightning

EPOCH_COUNT = 10


class NetworkModule(L.LightningModule):
    def __init__(self, network, compute_loss):
        super().__init__()
        self.network, self.compute_loss = network, compute_loss

    def training_step(self, batch, batch_idx):
        return self.compute_loss(self.network, *batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.compute_loss(self.network, *batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


class ByteImages(Dataset):
    """Images that are stored as bytes and converted when they are read, each with a label or a mask."""

    def __init__(self, row_count, side, class_count, has_masks=False):
        self.images = torch.randint(256, (row_count, 3, side, side), dtype=torch.uint8)
        label_shape = (side, side) if has_masks else ()
        self.labels = torch.randint(class_count, (row_count, *label_shape), dtype=torch.int16)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index] / 255, self.labels[index].long()


def create_gray_images(row_count):
    return TensorDataset(torch.rand(row_count, 1, 28, 28), torch.randint(10, (row_count,)))


def create_tokens(row_count, length, has_labels, vocabulary_size=30_000):
    tokens = torch.randint(vocabulary_size, (row_count, length))
    return TensorDataset(tokens, torch.randint(2, (row_count,))) if has_labels else TensorDataset(tokens)


def build_bert(**options):
    from transformers import BertConfig, BertForSequenceClassification

    return BertForSequenceClassification(BertConfig(**options))


def build_gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(**options))


def build_tiny_cnn(class_count):
    return nn.Sequential(
        nn.Conv2d(3, 4, 1),
        nn.BatchNorm2d(4),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, class_count),
    )


def build_tiny_fcn():
    backbone = models._utils.IntermediateLayerGetter(nn.Sequential(nn.Conv2d(3, 8, 2, 2)), {"0": "out"})
    return models.segmentation.FCN(backbone, models.segmentation.fcn.FCNHead(8, 21))


def compute_image_loss(network, images, labels):
    return F.cross_entropy(network(images), labels)


def compute_mask_loss(network, images, masks):
    return F.cross_entropy(network(images)["out"], masks)


def compute_token_loss(network, tokens, labels=None):
    return network(tokens, labels=tokens if labels is None else labels).loss


@dataclass(frozen=True)
class Workload:
    """A network and its data. The two `tiny` fields are substitutes that a CPU trains in seconds."""

    compute_loss: Callable
    build_network: Callable
    create_dataset: Callable
    build_tiny_network: Callable
    create_tiny_dataset: Callable
    row_counts: tuple[int, int]
    batch_size: int
    worker_count: int = 0
    needs_transformers: bool = False
    pins_memory: bool = True

    def shrink(self, **changes):
        """Return this workload with its tiny network and samples, and with `changes` to its other fields."""
        return replace(
            self, build_network=self.build_tiny_network, create_dataset=self.create_tiny_dataset, **changes
        )


WORKLOADS = {
    "Small CNN": Workload(
        compute_image_loss,
        lambda: SmallCNN().net,
        create_gray_images,
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10)),
        create_gray_images,
        (25_000, 5000),
        128,
    ),
    "ResNet-18": Workload(
        compute_image_loss,
        partial(models.resnet18, num_classes=10),
        partial(ByteImages, side=32, class_count=10),
        partial(build_tiny_cnn, 10),
        partial(ByteImages, side=14, class_count=10),
        (50_000, 10_000),
        256,
        worker_count=8,
    ),
    "ResNet-50": Workload(
        compute_image_loss,
        models.resnet50,
        partial(ByteImages, side=224, class_count=1000),
        partial(build_tiny_cnn, 1000),
        partial(ByteImages, side=14, class_count=1000),
        (6400, 1280),
        128,
        worker_count=8,
    ),
    "BERT-base": Workload(
        compute_token_loss,
        build_bert,
        partial(create_tokens, length=128, has_labels=True),
        partial(build_bert, vocab_size=99, hidden_size=12, num_hidden_layers=1, intermediate_size=8),
        partial(create_tokens, length=12, has_labels=True, vocabulary_size=99),
        (4000, 800),
        64,
        needs_transformers=True,
    ),
    "GPT-2 with 6 layers": Workload(
        compute_token_loss,
        partial(build_gpt2, n_layer=6),
        partial(create_tokens, length=1024, has_labels=False),
        partial(build_gpt2, vocab_size=99, n_embd=12, n_layer=1, bos_token_id=0, eos_token_id=0),
        partial(create_tokens, length=40, has_labels=False, vocabulary_size=99),
        (640, 128),
        16,
        needs_transformers=True,
    ),
    "FCN-ResNet-50": Workload(
        compute_mask_loss,
        partial(models.segmentation.fcn_resnet50, weights_backbone=None, num_classes=21),
        partial(ByteImages, side=256, class_count=21, has_masks=True),
        build_tiny_fcn,
        partial(ByteImages, side=14, class_count=21, has_masks=True),
        (1600, 320),
        32,
        worker_count=8,
    ),
}


def time_fit(workload, datasets, device, *callbacks, **limits):
    """Return the seconds of one fit of a new module, in bfloat16 on a GPU."""
    on_gpu, worker_count = device.type == "cuda", min(workload.worker_count, os.cpu_count())
    options = {"num_workers": worker_count, "pin_memory": on_gpu and workload.pins_memory}
    loaders = [
        DataLoader(dataset, workload.batch_size, shuffle=dataset is datasets[0], **options)
        for dataset in datasets
    ]
    module = NetworkModule(workload.build_network(), workload.compute_loss)
    trainer = L.Trainer(
        accelerator=device.type,
        devices=1,
        precision="bf16-mixed" if on_gpu else "32-true",
        callbacks=list(callbacks),
        **QUIET_TRAINER_OPTIONS,
        **limits,
    )
    return measure_seconds(lambda: trainer.fit(module, *loaders))


def benchmark_workload(name, workload, device, epoch_count, repeat_count):
    """Return the row that compares the median times of alternating fits without and with the callback."""
    datasets = [workload.create_dataset(row_count) for row_count in workload.row_counts]
    run_fit = partial(time_fit, workload, datasets, device)
    # The first use of a kernel loads it, and selects an algorithm for each shape.
    run_fit(lb.GeneralizationBounds(), max_epochs=1, limit_train_batches=3)
    timings = [
        (run_fit(max_epochs=epoch_count), run_fit(lb.GeneralizationBounds(), max_epochs=epoch_count))
        for _ in range(repeat_count)
    ]
    plain_seconds, elapsed = map(statistics.median, zip(*timings, strict=True))
    description = "{}, {:,} + {:,} samples, {} epochs".format(name, *workload.row_counts, epoch_count)
    note = f"the callback adds {elapsed / plain_seconds - 1:.1%}"
    return BenchmarkRow(description, elapsed, None, "no callback", plain_seconds, note)


def generate_gpu_rows(device, tiny=False, names=tuple(WORKLOADS), repeat_count=1):
    """Yield a row for each workload in `names`. With `tiny`, a tiny network trains on two batches for two epochs."""
    for name in names:
        workload = WORKLOADS[name]
        if workload.needs_transformers and importlib.util.find_spec("transformers") is None:
            yield BenchmarkRow(name, 0.0, note="skipped: transformers is not installed")
        elif tiny:
            workload = workload.shrink(row_counts=(32, 24), batch_size=16, worker_count=0, pins_memory=False)
            yield benchmark_workload(name, workload, device, 2, repeat_count)
        else:
            yield benchmark_workload(name, workload, device, EPOCH_COUNT, repeat_count)


def generate_rows(device):
    """Yield the rows of all workloads on a GPU. On a CPU, the others would take hours, so only the small CNN runs."""
    silence_lightning()
    names = ["Small CNN"] if device.type == "cpu" else list(WORKLOADS)
    return generate_gpu_rows(device, names=names, repeat_count=3)
