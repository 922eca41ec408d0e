"""A fold of a dataset of tensors gets the batches that torch's own loader gives, wherever they are gathered."""

import random
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from lightning_bounds.tuning.folds._fold_data import FoldData, TrainingRows
from lightning_bounds.tuning.folds._seeded_loaders import BatchCache
from lightning_bounds.tuning.folds._tensor_loaders import TensorLoader


def create_fold_data(loader):
    rows = TrainingRows.from_loaders(loader, None, None)
    return FoldData(rows, rows.split_into_folds(3, None, None, 0), None, 0, from_module=False)


def read_epochs(loader):
    """Return three epochs, each read up to its length and no further, as a Trainer does."""
    return [[batch for _, batch in zip(range(len(loader)), loader, strict=False)] for _ in range(3)]


def assert_same_batches(loader):
    data = create_fold_data(loader)
    for create_loaders in (
        FoldData.create_inner_split_loaders,
        lambda *args: [FoldData.create_training_loader(*args)],
    ):
        gathering_loaders = create_loaders(replace(data, batch_cache=BatchCache()), 1)
        for actual, expected in zip(gathering_loaders, create_loaders(data, 1), strict=True):
            assert (type(actual) is TensorLoader, type(expected) is TensorLoader) == (True, False)
            torch.testing.assert_close(read_epochs(actual), read_epochs(expected), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(24))
def test_batches_match_those_of_the_loader(seed):
    rng = random.Random(seed)
    dataset = TensorDataset(torch.randn(90, 2, 3), torch.arange(90))
    for row_count in [72, 60][: rng.randrange(3)]:
        dataset = Subset(dataset, rng.sample(range(len(dataset)), row_count))
    sampling = rng.choice(
        [
            {},
            {"shuffle": True},
            {"sampler": WeightedRandomSampler(torch.rand(len(dataset)) + 0.1, len(dataset))},
        ]
    )
    assert_same_batches(
        DataLoader(dataset, rng.choice([4, 7, 100]), drop_last=rng.random() < 0.3, **sampling)
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_batches_match_those_of_a_loader_with_workers():
    dataset = TensorDataset(torch.randn(60, 3), torch.arange(60))
    assert_same_batches(DataLoader(dataset, 4, shuffle=True, num_workers=1, multiprocessing_context="fork"))
