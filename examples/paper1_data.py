"""Random splits and cell assignments of the smaller datasets of paper 1."""

import argparse
from pathlib import Path

import fashion_data
import torch
from torch.utils.data import TensorDataset
from torchvision.datasets import CIFAR10, SVHN, ImageFolder
from torchvision.transforms.functional import to_tensor

import lightning_bounds as lb


def load_fashion(directory, train):
    return fashion_data.load_fashion_mnist(directory, train).tensors


def load_cifar10(directory, train):
    data = CIFAR10(directory or "data", train=train, download=True)
    return torch.tensor(data.data).permute(0, 3, 1, 2) / 255, torch.tensor(data.targets)


def load_svhn(directory, train):
    data = SVHN(directory or "data", split="train" if train else "test", download=True)
    return torch.tensor(data.data) / 255, torch.tensor(data.labels)


def load_image_files(directory, train):
    """Load equally sized images from `train/` or `test/`, each with a subdirectory per class."""
    data = ImageFolder(Path(directory or "data") / ("train" if train else "test"), to_tensor)
    return torch.stack([image for image, _ in data]), torch.tensor(data.targets)


DATASETS = {"fashion": load_fashion, "cifar10": load_cifar10, "svhn": load_svhn, "files": load_image_files}


def build_data_parser(description, cells):
    """Return a parser for the dataset options, with `cells` as the default of `--cells`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dataset", choices=DATASETS, default="fashion")
    parser.add_argument(
        "--data",
        help=f"torchvision's root, the image directory, or for Fashion-MNIST {fashion_data.DATA_DIRECTORY_HELP}",
    )
    parser.add_argument("--train", type=int, default=40_000, help="training images")
    parser.add_argument("--validation", type=int, default=10_000, help="validation images")
    parser.add_argument("--test", type=int, default=10_000, help="images that no bound or model sees")
    parser.add_argument("--cells", type=int, nargs="+", default=cells, help="the values of K")
    parser.add_argument("--runs", type=int, default=5, help="draws of the centroids")
    return parser


def load_splits(arguments):
    """Return disjoint random training, validation and test sets of the whole dataset, with images in [0, 1]."""
    sizes = [arguments.train, arguments.validation, arguments.test]
    if max(arguments.cells) > arguments.validation:
        raise SystemExit("The centroids are validation images: lower --cells or raise --validation.")
    official_splits = (DATASETS[arguments.dataset](arguments.data, train) for train in (True, False))
    images, labels = map(torch.cat, zip(*official_splits, strict=True))
    if sum(sizes) > len(labels) or min(sizes) < 1:
        raise SystemExit(
            f"--train, --validation and --test must be positive, and {len(labels):,} at most in total."
        )
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    print("{}: {:,} training, {:,} validation and {:,} test images".format(arguments.dataset, *sizes))
    return [TensorDataset(images[rows], labels[rows]) for rows in order[: sum(sizes)].split(sizes)]


def assign_cells(splits, arguments):
    """Return, for each K, one (training cells, validation cells) pair per run, with random validation centroids."""
    train, validation = (split.tensors[0] for split in splits[:2])

    def draw_cells(num_cells, seed):
        partition = lb.Voronoi.sample(validation, num_cells, seed=seed)
        return partition(train), partition(validation)

    return {k: [draw_cells(k, seed) for seed in range(arguments.runs)] for k in arguments.cells}
