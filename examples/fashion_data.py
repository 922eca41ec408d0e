"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence) as tensors, for the examples."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset
from torchvision.datasets import FashionMNIST

DATA_DIRECTORY_HELP = (
    "a directory with the four gzipped IDX files; default: download to ./data with torchvision"
)


def load_fashion_mnist(directory=None, train=True):
    """Return the training or test set, with images in [0, 1] of shape (N, 1, 28, 28).

    It is read from the IDX files in `directory`, or downloaded if that is `None`.
    """
    if directory is None:
        data = FashionMNIST("data", train=train, download=True)
        images, labels = data.data, data.targets
    else:
        prefix = "train" if train else "t10k"
        images = read_idx(Path(directory) / f"{prefix}-images-idx3-ubyte.gz", header=16)
        labels = read_idx(Path(directory) / f"{prefix}-labels-idx1-ubyte.gz", header=8)
    return TensorDataset(images.view(-1, 1, 28, 28) / 255, labels.long())


def read_idx(path, header):
    """Return the bytes of a gzipped IDX file after its `header` bytes, as a flat tensor."""
    return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header))


def load_random_splits(sizes, directory=None, seed=0):
    """Return disjoint random datasets of `sizes` from all 70,000 images, so that all sample the same population."""
    official_splits = (load_fashion_mnist(directory, train).tensors for train in (True, False))
    images, labels = map(torch.cat, zip(*official_splits, strict=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    return [TensorDataset(images[rows], labels[rows]) for rows in order[: sum(sizes)].split(list(sizes))]
