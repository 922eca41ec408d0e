"""Sliding windows of one series are rejected, and independent samples that resemble them are not."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader, Dataset, random_split

import lightning_bounds as lb
from lightning_bounds.data._window_overlap import find_overlapping_pairs
from tests import reference
from tests.callbacks.bounds.helpers import Net, fit

MESSAGE = "overlapping windows.*by time, with a gap.*groups="
SERIES = np.random.default_rng(0).normal(size=40_000).astype("f")


def evaluate(train, test, **options):
    """Evaluate a model whose loss is 0 on every sample."""
    train, test = (None if x is None else (x, np.zeros(len(x), int)) for x in (train, test))
    return lb.evaluate(lambda x: np.zeros(len(x), int), train, test, progress=False, **options)


def make_tokens(rng, count):
    """Return a text of Zipf-distributed phrases, so that n-grams are common."""
    phrases = rng.integers(1, 2000, size=(500, 5))
    return phrases[(rng.zipf(1.1, count // 5) - 1) % 500].ravel()


def pad_tokens(rng):
    return make_tokens(rng, 60_000).reshape(-1, 30) * (np.arange(30) < rng.integers(15, 30, size=(2000, 1)))


WINDOW_FACTORIES = {
    **{
        f"length {length}, stride {stride}": lambda rng, length=length, stride=stride: sliding_window_view(
            SERIES, length
        )[::stride][:1500]
        for length, stride in [(3, 1), (40, 1), (40, 7), (40, 20), (40, 37)]
    },
    "channels last": lambda rng: torch.tensor(SERIES[:6000]).view(-1, 3).unfold(0, 20, 2).mT,
    "channels first": lambda rng: torch.tensor(SERIES[:6000]).view(-1, 3).unfold(0, 20, 2),
    "frame of lags": lambda rng: pd.DataFrame(
        {f"lag{lag}": pd.Series(SERIES[:900]).shift(lag) for lag in range(6)}
    ),
    "counts": lambda rng: sliding_window_view(rng.poisson(3, 2000), 28),
    "tokens": lambda rng: sliding_window_view(make_tokens(rng, 60_000), 64)[::32],
}
INDEPENDENT_FACTORIES = {
    "disjoint windows": lambda rng: SERIES.cumsum().reshape(-1, 20),
    "images": lambda rng: load_digits().images,
    "flat images": lambda rng: load_digits().data,
    "tokens": lambda rng: make_tokens(rng, 64_000).reshape(-1, 32),
    "right padding": pad_tokens,
    "left padding": lambda rng: pad_tokens(rng)[:, ::-1],
    "one-hot": lambda rng: np.eye(30)[rng.integers(30, size=2000)],
    "sparse": lambda rng: (rng.random((2000, 100)) < 0.05) * 1.0,
    "discrete": lambda rng: rng.integers(5, size=(2000, 12)),
    "constant runs": lambda rng: np.repeat(rng.integers(30, size=(2000, 4)), 10, axis=1),
    "origin and destination": lambda rng: (
        SERIES[:600].reshape(-1, 2)[rng.integers(300, size=(2000, 2))].reshape(-1, 4)
    ),
}


@pytest.mark.parametrize("name", WINDOW_FACTORIES)
def test_random_split_of_windows_is_rejected(name):
    train, test = train_test_split(WINDOW_FACTORIES[name](np.random.default_rng(0)), random_state=0)
    with pytest.raises(ValueError, match=MESSAGE):
        evaluate(train, test)


@pytest.mark.parametrize("name", INDEPENDENT_FACTORIES)
def test_independent_samples_are_accepted(name):
    train, test = train_test_split(INDEPENDENT_FACTORIES[name](np.random.default_rng(0)), random_state=0)
    report = evaluate(train, test)
    assert report.risk_bound == pytest.approx(reference.clopper_pearson(report.copies, len(test), 0.05))


def test_pairs_match_known_window_positions():
    starts = np.random.default_rng(0).choice(5000, 300, replace=False)
    pairs = next(find_overlapping_pairs(sliding_window_view(SERIES, 20)[starts][..., None]))
    shifts = starts - starts[:, None]
    assert set(zip(*pairs, strict=True)) == set(zip(*np.nonzero((shifts > 0) & (shifts <= 18)), strict=True))


def test_split_by_time_needs_disjoint_held_out_windows_or_groups():
    windows = sliding_window_view(SERIES[:12_000], 20)
    train, test = windows[:2000], windows[2020:]
    with pytest.raises(ValueError, match="overlap another held-out sample"):
        evaluate(train, test)
    assert evaluate(train, test[::20]).val_samples == 499
    assert evaluate(train, test, natural_repeats=True).val_samples == len(test)

    blocks, offsets = np.divmod(np.arange(len(test)), 40)
    report = evaluate(train, test[offsets < 20], groups=blocks[offsets < 20])
    assert report.risk_bound == pytest.approx(reference.clopper_pearson(0, report.groups, 0.05), rel=1e-3)
    with pytest.raises(ValueError, match="overlap a held-out sample of another group"):
        evaluate(train, test, groups=blocks)


class WindowDataset(Dataset):
    def __init__(self, series, stride=1):
        self.series, self.stride, self.read_count = torch.tensor(series), stride, 0

    def __len__(self):
        return (len(self.series) - 6) // self.stride

    def __getitem__(self, index):
        self.read_count += 1
        start = index * self.stride
        return self.series[start : start + 6], (self.series[start + 6] > 0).long()


def test_callback_rejects_windows_before_training():
    parts = random_split(WindowDataset(SERIES[:1000]), [0.7, 0.3], torch.Generator().manual_seed(0))
    model = Net()
    with pytest.raises(ValueError, match=MESSAGE):
        fit(lb.GeneralizationBounds(), model, *(DataLoader(part, 64) for part in parts))
    assert model.trainer.global_step == 0


def test_check_reads_only_a_sample():
    dataset = WindowDataset(np.random.default_rng(0).normal(size=600_000).astype("f"), stride=3)
    with pytest.raises(ValueError, match=MESSAGE):
        lb.evaluate(
            Net(), *random_split(dataset, [0.8, 0.2], torch.Generator().manual_seed(0)), progress=False
        )
    assert dataset.read_count < len(dataset) / 30
