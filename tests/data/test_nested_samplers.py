"""Held-out loaders whose samplers are nested. A constant model's risk is the fraction of positive labels."""

import pytest
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, TensorDataset

import lightning_bounds as lb
from lightning_bounds.data._samplers import compute_coverage
from tests import reference

LABELS = (torch.arange(400) % 4 == 0).long()
DATASET = TensorDataset(torch.randn(400, 4, generator=torch.Generator().manual_seed(0)), LABELS)
WEIGHTS = torch.where(LABELS == 1, 0.1, 1.0)


class TensorBatchSampler:
    def __init__(self, sampler):
        self.samplers = {"rows": [sampler]}

    def __iter__(self):
        return iter(torch.tensor(list(self.samplers["rows"][0])).split(50))


class ReseedingBatchSampler(TensorBatchSampler):
    def __iter__(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return super().__iter__()


class MultinomialSampler(data.Sampler):
    def __iter__(self):
        return iter(torch.multinomial(WEIGHTS, 100).tolist())


class LoaderWrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


LOADER_FACTORIES = {
    "batch_size=None": lambda sampler: DataLoader(DATASET, None, sampler=BatchSampler(sampler, 50, False)),
    "batch_sampler": lambda sampler: DataLoader(DATASET, batch_sampler=BatchSampler(sampler, 50, False)),
    "two levels": lambda sampler: DataLoader(
        DATASET,
        batch_sampler=BatchSampler(BatchSampler(sampler, 25, False), 2, False),
        collate_fn=lambda parts: [torch.cat(column) for column in zip(*parts, strict=True)],
    ),
    "custom sampler": lambda sampler: DataLoader(DATASET, None, sampler=TensorBatchSampler(sampler)),
    "custom batch sampler": lambda sampler: DataLoader(DATASET, batch_sampler=TensorBatchSampler(sampler)),
    "wrapped loader": lambda sampler: LoaderWrapper(DataLoader(DATASET, 50, sampler=sampler)),
}


def evaluate(loader, train=None):
    return lb.evaluate(lambda x: torch.zeros(len(x)).long(), train, loader, progress=False)


@pytest.mark.parametrize("name", LOADER_FACTORIES)
@pytest.mark.parametrize(
    ("sampler", "reason"),
    [
        (data.WeightedRandomSampler(WEIGHTS, 100, replacement=False), "reweights rows"),
        (MultinomialSampler(), "draws other rows"),
        (data.RandomSampler(DATASET, replacement=True), "repeats rows"),
    ],
)
def test_biased_sampler_is_rejected_at_any_depth(name, sampler, reason):
    with pytest.raises(ValueError, match=f"{reason}.*sampler"):
        evaluate(LOADER_FACTORIES[name](sampler))


def test_weighted_sampler_inside_a_stream_is_rejected():
    class SampledStream(data.IterableDataset):
        def __init__(self):
            self.sampler = data.WeightedRandomSampler(WEIGHTS, 100, replacement=False)

        def __iter__(self):
            return map(DATASET.__getitem__, self.sampler)

    with pytest.raises(ValueError, match="reweights rows"):
        evaluate(DataLoader(SampledStream(), 50))


def test_weighted_sampler_with_fixed_seed_is_rejected():
    sampler = ReseedingBatchSampler(data.WeightedRandomSampler(WEIGHTS, 100, replacement=False))
    with pytest.raises(ValueError, match="reweights rows"):
        evaluate(DataLoader(DATASET, batch_sampler=sampler))


@pytest.mark.parametrize("name", LOADER_FACTORIES)
@pytest.mark.parametrize("sampler", [data.SequentialSampler(DATASET), data.RandomSampler(DATASET)])
def test_unbiased_nested_sampler_gives_exact_bound(name, sampler):
    report = evaluate(LOADER_FACTORIES[name](sampler))
    assert report.risk_bound == pytest.approx(reference.clopper_pearson(100, 400, 0.05))


def test_overlap_uses_rows_of_nested_samplers():
    create_loader = LOADER_FACTORIES["batch_size=None"]
    assert evaluate(create_loader(range(200, 400)), create_loader(range(200))).val_samples == 200
    with pytest.raises(ValueError, match="also in the training data"):
        evaluate(create_loader(range(150, 400)), create_loader(range(200)))
    assert compute_coverage(create_loader(range(200))) is None  # Its dataset is not indexed by single rows.
