"""Tests that jobs with random layers or data score the same in any stack as in a Trainer job."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_bounds as lb
from lightning_bounds.tuning.folds import _seeded_loaders as seeded_loaders
from tests.tuning.executors.vectorized.test_vectorized_executor import compare_executors
from tests.tuning.helpers.models import (
    JobLog,
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    fit_with_selection,
    get_fold_risks,
    get_job_group,
    pl,
)


class DropoutLayers(Regressor):
    def __init__(self, lr=0.03, p=0.3):
        super().__init__(lr=lr)
        self.save_hyperparameters()
        self.net.insert(2, nn.Dropout(p))
        self.net.insert(1, nn.Dropout(0.2, inplace=True))


class FunctionalDropout(Regressor):
    def forward(self, x):
        # This dropout's input depends on neither a weight nor the batch.
        scale = F.dropout(torch.ones(3), p=0.2, training=self.training)
        return super().forward(F.dropout(x * scale, 0.1, self.training))


class AlwaysOnDropout(Regressor):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.3))


class ChannelDropout(Regressor):
    def __init__(self, lr=0.03):
        super().__init__(lr=lr)
        image = [
            nn.Unflatten(1, (3, 2, 2)),
            nn.Dropout2d(0.3),
            nn.Conv2d(3, 4, 1),
            nn.Flatten(2),
            nn.Dropout1d(0.2),
        ]
        self.net = nn.Sequential(nn.Linear(3, 12), *image, nn.Flatten(), nn.Linear(16, 1))


class TransformerRegressor(Regressor):
    def __init__(self, lr=0.003, p=0.2):
        super().__init__(lr=lr)
        self.save_hyperparameters()
        encoder = nn.TransformerEncoderLayer(4, 2, 8, p, batch_first=True)
        self.net = nn.Sequential(
            nn.Linear(3, 12), nn.Unflatten(1, (3, 4)), encoder, nn.Flatten(), nn.Linear(12, 1)
        )


class MaskedAttention(Regressor):
    """Grouped-query attention with four query heads and two key heads. Some rows are fully masked."""

    def __init__(self, lr=0.01, p=0.2, tokens=3, mask="causal"):
        super().__init__(lr=lr)
        self.save_hyperparameters()
        self.net, self.head = nn.Linear(3, 16 * tokens), nn.Linear(8 * tokens, 1)

    def forward(self, x):
        query, key, value = self.net(x).unflatten(1, (8, -1, 2)).split([4, 2, 2], 1)
        allowed = (x[:, :1] > torch.linspace(-1, 1, self.hparams.tokens))[:, None, None]
        options = {
            "causal": {"is_causal": True, "scale": 0.4},
            "boolean": {"attn_mask": allowed},
            "added": {"attn_mask": (allowed * torch.arange(1.0, self.hparams.tokens + 1)).log()},
        }[self.hparams.mask]
        rate = self.hparams.p if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=rate, enable_gqa=True, **options)
        return self.head(mixed.flatten(1))[:, 0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class LayoutDependentAttention(Regressor):
    """Module that depends on the memory layout of the attention output, but only after the first epoch."""

    def __init__(self, lr=0.01, after="dropout", is_masked=False):
        super().__init__(lr=lr)
        self.save_hyperparameters()
        self.net, self.head = nn.Linear(3, 36), nn.Linear(12, 1)

    def forward(self, x):
        parts = self.net(x).view(-1, 3, 3, 2, 2).permute(2, 0, 3, 1, 4)
        mask = self.head.weight[0, :9].view(3, 3) if self.hparams.is_masked else None
        mixed = F.scaled_dot_product_attention(*parts, mask) + 1
        if self.current_epoch and self.hparams.after == "dropout":
            mixed = F.dropout(mixed, 0.3, self.training)
        elif self.current_epoch:
            mixed.transpose(1, 2).reshape(-1, 3, 4)[:, 0] = 0
        return self.head(mixed.flatten(1))[:, 0]

    configure_optimizers = MaskedAttention.configure_optimizers


class RandomSamplingStep(Regressor):
    def __init__(self, lr=0.03):
        super().__init__(lr=lr)
        self.net.insert(2, nn.AlphaDropout(0.1))

    def training_step(self, batch, batch_idx):
        fraction, order = np.random.beta(2, 2) * random.random(), torch.randperm(len(batch[0]))
        x, y = (fraction * tensor + (1 - fraction) * tensor[order] for tensor in batch)
        outputs = self(x + 0.1 * torch.randn_like(x))
        return F.mse_loss(
            torch.distributions.Normal(outputs, 0.1).rsample() + torch.rand_like(outputs) / 9, y
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "module_class", "search"),
    [
        (lb.Grid(lr=[0.01, 0.05], p=[0.0, 0.5]), DropoutLayers, "exhaustive"),
        (lb.Grid(lr=[0.0001, 0.001, 0.003, 0.01, 0.02, 0.04]), DropoutLayers, "halving"),
        (lb.Subsets(3, always=[0]), FunctionalDropout, "exhaustive"),
        (lb.Grid(lr=[0.01, 0.05]), AlwaysOnDropout, "exhaustive"),
        (lb.Grid(lr=[0.01, 0.05]), ChannelDropout, "exhaustive"),
        (lb.Grid(lr=[0.01, 0.05], p=[0.1, 0.5]), DropoutLayers, "exhaustive"),
        (lb.Grid(lr=[0.001, 0.003]), TransformerRegressor, "exhaustive"),
        (lb.Grid(p=[0.0, 0.1, 0.4]), TransformerRegressor, "exhaustive"),
        (
            lb.Grid(p=[0.1, 0.4], mask=["causal", "boolean", "added"], tokens=[3, 17]),
            MaskedAttention,
            "exhaustive",
        ),
        (
            lb.Grid(after=["dropout", "write"], is_masked=[False, True]),
            LayoutDependentAttention,
            "exhaustive",
        ),
        (lb.Grid(lr=[0.01, 0.05]), RandomSamplingStep, "exhaustive"),
    ],
)
def test_random_layers_match_trainer_jobs(space, module_class, search):
    def run_search(stacked):
        # The folds' last batches differ in size.
        train = create_loader(shuffle=True)
        return fit_with_selection(
            space,
            build_seeded(module_class),
            train,
            trainer={"max_epochs": 4},
            search=search,
            stacked=stacked,
        )

    dropout, stacks = F.dropout, run_search(True)
    assert get_job_group(stacks).executor == "stacked"
    np.testing.assert_allclose(stacks.result.fold_risks, run_search(False).result.fold_risks, rtol=1e-4)
    assert F.dropout is dropout


@pytest.mark.slow
@pytest.mark.parametrize("module_class", [DropoutLayers, TransformerRegressor])
def test_score_is_independent_of_other_jobs_in_stack(module_class):
    def run_search(**axes):
        return get_fold_risks(
            fit_with_selection(
                lb.Grid(**axes), build_seeded(module_class), create_loader(shuffle=True), stacked=True
            )
        )

    ((label, expected),) = run_search(lr=[0.01], p=[0.3]).items()
    assert run_search(lr=[0.05, 0.01], p=[0.1, 0.3, 0.5])[label] == pytest.approx(expected, rel=1e-4)


class NoisyDataset(Dataset):
    """Dataset that draws from the global and from private generators of NumPy, `random` and torch."""

    reads = itertools.count()

    def __init__(self):
        self.rows, self.generators = (
            create_dataset(),
            (np.random.default_rng(0), random.Random(0), torch.Generator()),
        )

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        next(NoisyDataset.reads)
        x, y = self.rows[row]
        private_noise = (
            self.generators[0].normal()
            + self.generators[1].random()
            + torch.rand(3, generator=self.generators[2])
        )
        return x + 0.1 * (torch.randn(3) + np.random.rand() + random.random() + private_noise), y


def create_noisy_loader(batch_size, worker_count):
    # torch cannot send a dataset that holds a torch.Generator to a forkserver worker.
    context = "fork" if worker_count else None
    return DataLoader(
        NoisyDataset(), batch_size, shuffle=True, num_workers=worker_count, multiprocessing_context=context
    )


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [0, 1])
def test_augmented_data_matches_trainer_jobs(worker_count):
    train = create_noisy_loader(16, worker_count)
    assert (
        compare_executors(lb.Grid(lr=[0.01, 0.05], p=[0.1, 0.5]), DropoutLayers, train, cv=2).executor
        == "stacked"
    )


@pytest.mark.parametrize("stacked", [True, False])
def test_fold_is_read_once_for_all_candidates(stacked):
    def count_reads(**axes):
        before = next(NoisyDataset.reads)
        fit_with_selection(
            lb.Grid(**axes),
            None,
            DataLoader(NoisyDataset(), 16),
            train_data=create_dataset(),
            stacked=stacked,
        )
        return next(NoisyDataset.reads) - before

    assert count_reads(lr=[0.01, 0.02]) == count_reads(lr=[0.01, 0.02, 0.03], width=[2, 4])


@pytest.mark.slow
@pytest.mark.parametrize("cache_bytes", [1500, 2**20])
@pytest.mark.parametrize("worker_count", [0, 1])
def test_cached_batches_match_uncached_batches(cache_bytes, worker_count, monkeypatch):
    class ScalesBatchInPlace(DropoutLayers):
        def training_step(self, batch, batch_idx):
            return super().training_step([batch[0].mul_(2), batch[1]], batch_idx)

    def run_search(cache_bytes):
        monkeypatch.setattr(seeded_loaders, "_MAX_CACHE_BYTES", cache_bytes)
        train = create_noisy_loader(10, worker_count)
        options = {"cv": 2, "stacked": False, "trainer": {"max_epochs": 3}}
        return get_fold_risks(
            fit_with_selection(lb.Grid(lr=[0.01, 0.05]), build_seeded(ScalesBatchInPlace), train, **options)
        )

    assert run_search(cache_bytes) == run_search(0)


def test_dataset_mutation_invalidates_batch_cache(monkeypatch):
    class ScaledDataset(NoisyDataset):
        scale = 1.0

        def __getitem__(self, row):
            return self.rows[row][0] * self.scale, self.rows[row][1]

    class MutatesDataset(Regressor):
        def training_step(self, batch, batch_idx):
            if self.trainer.is_last_batch:
                self.data.scale = 1.0 if self.current_epoch else 1 + 10 * self.hparams.lr
            return super().training_step(batch, batch_idx)

    def run_search(**options):
        module = build_seeded(MutatesDataset)
        module.data = ScaledDataset()
        return get_fold_risks(
            fit_with_selection(lb.Grid(lr=[0.01, 0.05]), module, DataLoader(module.data, 16), cv=2, **options)
        )

    actual = run_search()
    monkeypatch.setattr(seeded_loaders, "_MAX_CACHE_BYTES", 0)
    assert actual == run_search(stacked=False)


def test_random_numbers_differ_across_batches_and_steps():
    random_numbers = JobLog()

    class RandomDataset(Dataset):
        __len__ = create_dataset().__len__

        def __getitem__(self, row):
            return torch.rand(3), torch.tensor(np.random.rand(), dtype=torch.float32)

    class RandomNumberRecorder(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            for number in [
                *batch[0][:, 0].tolist(),
                *batch[1].tolist(),
                torch.rand(()).item(),
                random.random(),
            ]:
                random_numbers.append(number)

    fold_settings = {"callbacks": [RandomNumberRecorder()], "max_epochs": 3}
    fit_with_selection(
        lb.Grid(lr=[0.01]), None, DataLoader(RandomDataset(), 8), cv=0.2, fold_trainer=fold_settings
    )
    assert len(set(random_numbers)) == len(random_numbers) > 300
