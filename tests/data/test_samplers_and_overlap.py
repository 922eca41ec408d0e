import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision.datasets import FakeData

from lightning_bounds._randomness import isolate_rng
from lightning_bounds.data._overlap import SampleSet
from lightning_bounds.data._samplers import compute_coverage

TEN_ROWS = TensorDataset(torch.arange(10.0))


class CustomShuffleSampler(data.Sampler):
    def __init__(self, sample_count=10):
        self.rng, self.sample_count = np.random.default_rng(0), sample_count

    def __iter__(self):
        return iter(self.rng.permutation(10)[: self.sample_count].tolist())


class DatasetWrapper(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)


@pytest.mark.parametrize(
    ("options", "rows", "expected_reason"),
    [
        ({}, range(10), None),
        ({"shuffle": True}, range(10), None),
        ({"sampler": [7, 2]}, [7, 2], None),
        ({"sampler": [7, 2, 7]}, [2, 7], "repeats rows"),
        ({"sampler": data.SubsetRandomSampler(torch.tensor([1, 4]))}, [1, 4], None),
        ({"sampler": data.RandomSampler(TEN_ROWS, replacement=True)}, range(10), "repeats rows"),
        ({"sampler": data.WeightedRandomSampler([0, 1, 2], 2)}, [1, 2], "reweights rows"),
        ({"sampler": data.DistributedSampler(TEN_ROWS, 3, 1)}, range(10), None),
        ({"batch_sampler": [[0, 1], [5, 6], [9]]}, [0, 1, 5, 6, 9], None),
    ],
)
def test_covered_rows(options, rows, expected_reason):
    coverage = compute_coverage(DataLoader(TEN_ROWS, **options))
    assert (coverage.rows.tolist(), coverage.sampling_bias) == (list(rows), expected_reason)


def test_custom_sampler_is_inspected_without_advancing():
    sampler = CustomShuffleSampler()
    coverage = compute_coverage(DataLoader(TEN_ROWS, sampler=sampler))
    assert (sorted(coverage.rows), coverage.shuffled, coverage.sampling_bias) == (list(range(10)), True, None)
    assert list(sampler) == list(CustomShuffleSampler())
    assert (
        compute_coverage(DataLoader(TEN_ROWS, sampler=CustomShuffleSampler(sample_count=4))).sampling_bias
        == "draws other rows on each pass"
    )


def test_isolate_rng_is_reproducible_and_restores_state():
    owner = DatasetWrapper({"augment": [np.random.default_rng(0), random.Random(0)]})

    def draw_values():
        owner_values = [rng.random() for rng in owner.inner["augment"]]
        return [random.random(), np.random.rand(), torch.rand(()).item(), *owner_values]

    with isolate_rng(1, owner):
        with isolate_rng(1, owner):
            inner_values = draw_values()
        with isolate_rng(2, owner):
            assert draw_values()[:3] != inner_values[:3]
        assert draw_values() == inner_values


def test_overlap_through_subsets_views_wrappers_and_equal_datasets():
    X, array = torch.zeros(10, 3), np.zeros((10, 3))
    for first, second, expected_count in [
        (Subset(Subset(TEN_ROWS, range(2, 10)), [0, 1]), DatasetWrapper(Subset(TEN_ROWS, [3, -1])), 1),
        (ConcatDataset([Subset(TEN_ROWS, [0]), Subset(TEN_ROWS, [4, 5])]), Subset(TEN_ROWS, [5, 4, 6]), 2),
        (TensorDataset(X[:7]), TensorDataset(X[4:]), 3),
        (TensorDataset(X[:7]), TensorDataset(X[7:]), 0),
        (TensorDataset(X[::2]), TensorDataset(X[1::2]), 0),
        (array[:6], TensorDataset(torch.from_numpy(array[5:])), 1),
        (FakeData(5), Subset(FakeData(5, transform=str), [1, 2]), 2),
        (FakeData(5), FakeData(5, random_offset=5), 0),
    ]:
        assert SampleSet(first).count_shared(SampleSet(second)) == expected_count
    assert SampleSet(ConcatDataset([TEN_ROWS, Subset(TEN_ROWS, [3])])).has_duplicates()


def test_sample_set_ignores_freed_memory():
    X = torch.zeros(10, 3)
    sample_set = SampleSet(X)
    assert sample_set.count_shared(sample_set) == 10
    del X
    assert sample_set.count_shared(sample_set) == 0
