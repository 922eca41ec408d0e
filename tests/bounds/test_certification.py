"""`certify_robustness`, compared with linear classifiers, whose certified radius is an input's margin."""

import random
from copy import deepcopy
from queue import SimpleQueue

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_bounds as lb
from tests import reference
from tests.callbacks.bounds.helpers import (
    TRAIN,
    VAL,
    Net,
    StreamDataset,
    count_network_rows,
    fit,
    have_equal_weights,
)

DIRECTION = F.normalize(torch.tensor([3.0, -1.0, 2.0, 0.5]), dim=0)


def make_data(margins, seed=0):
    """Return inputs and labels with the given signed L2 distances from the boundary of `make_linear_model`."""
    generator, margins = torch.Generator().manual_seed(seed), torch.as_tensor(margins).float()
    x = torch.randn(len(margins), 4, generator=generator)
    y = torch.randint(2, (len(margins),), generator=generator)
    return x + (margins * (2 * y - 1) - x @ DIRECTION)[:, None] * DIRECTION, y


def make_linear_model():
    model = nn.Linear(4, 2, bias=False)
    model.weight.data = 7 * torch.stack([-DIRECTION, DIRECTION])
    return model


def certify(model, data, **options):
    defaults = {"sigma": 0.25, "radii": [0.25], "max_draws": 200, "progress": False}
    return lb.certify_robustness(model, data, **{**defaults, **options})


def compute_expected_bound(failure_count, sample_count, delta=0.05):
    return pytest.approx(1 - reference.clopper_pearson(failure_count, sample_count, delta) / 0.99)


# These margins are so far from the radii that the outcome of each test is certain.
X, Y = make_data([3.0] * 80 + [-3.0] * 20)
EXPECTED = compute_expected_bound(20, 100)


def test_bound_is_close_below_certified_accuracy_of_linear_classifier():
    margins, radii = np.linspace(-0.5, 2, 4000), np.array([0.5, 0, 0.25])
    table = certify(make_linear_model(), make_data(margins), radii=radii, max_draws=2000, batch_size=8192)
    slack = (margins[:, None] > radii).mean(0) - table["lower"]
    assert (list(table), table["radius"].tolist()) == (["radius", "lower", "draw_count"], radii.tolist())
    assert slack.min() > 0.015
    assert slack.max() < 0.06


@pytest.mark.parametrize("sigma", [0.25, 2])
def test_margin_just_below_radius_is_not_certified(sigma):
    radii = sigma * np.array([0.5, 1.001])
    table = certify(make_linear_model(), make_data([sigma] * 1000), sigma=sigma, radii=radii, max_draws=500)
    assert table["lower"][0] > 0.95
    assert table["lower"][1] == 0


def test_delta_is_divided_among_radii_and_models():
    table = certify(make_linear_model(), (X, Y), radii=[0.1, 0.25], delta=0.1, num_models=3)
    assert table["lower"].tolist() == [compute_expected_bound(20, 100, 0.1 / 6)] * 2


class LinearModule(Net):
    def __init__(self):
        super().__init__(make_linear_model())


class DictModule(LinearModule):
    def validation_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch["image"]), batch["labels"])


class ProbabilityModule(LinearModule):
    def validation_step(self, batch, batch_idx):
        return F.binary_cross_entropy(self(batch[0]).softmax(1)[:, 1], batch[1].float())


class TimeFirstModule(LinearModule):
    def forward(self, x):
        return self.net(x[..., 0].T)


def predict_from_frame(frame):
    values = frame[["a", "b", "c", "d"]].to_numpy()
    return np.where(values @ DIRECTION.numpy() > 0, "yes", "no")


def collate_time_first(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x.T[..., None], y


DATASET, COLUMNS = TensorDataset(X, Y), dict(zip("abcd", X.numpy().T, strict=True))
DICT_ROWS = [{"image": x, "labels": y, "path": f"{index}.png"} for index, (x, y) in enumerate(DATASET)]
STRING_LABELS = np.where(Y, "yes", "no")
FORMS = {
    "arrays": lambda: (make_linear_model(), (X.double().numpy(), Y.numpy())),
    "bfloat16": lambda: (make_linear_model().bfloat16(), DATASET),
    "shuffled loader": lambda: (LinearModule(), DataLoader(DATASET, 33, shuffle=True)),
    "stream": lambda: (LinearModule(), DataLoader(StreamDataset(DATASET), 33)),
    "forward": lambda: (LinearModule().forward, DATASET),
    "dict": lambda: (DictModule(), DICT_ROWS),
    "probabilities": lambda: (ProbabilityModule(), DATASET),
    "time first": lambda: (TimeFirstModule(), DataLoader(DATASET, 50, collate_fn=collate_time_first)),
    "in-place function": lambda: (lambda x: x.mul_(DIRECTION).sum(1), (X.clone(), Y)),
    "estimator": lambda: (LogisticRegression().fit(*make_data([3.0] * 500, 1)), (X.numpy(), Y.numpy())),
    "pandas": lambda: (predict_from_frame, (pd.DataFrame(COLUMNS), STRING_LABELS)),
    "polars": lambda: (predict_from_frame, (pl.DataFrame(COLUMNS), STRING_LABELS)),
}


@pytest.mark.parametrize("form", FORMS)
def test_model_and_data_forms(form):
    assert certify(*FORMS[form]())["lower"][0] == EXPECTED


def test_noise_is_added_after_transfer_and_start_hooks():
    class HookedModule(LinearModule):
        sign = -1

        def on_validation_start(self):
            self.sign = 1

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] / 1000, batch[1]

        def forward(self, x):
            return self.sign * self.net(x)

    model, (x, y) = HookedModule(), make_data([3.0] * 80 + [0.1] * 20)
    assert certify(model, ((1000 * x).short(), y))["lower"][0] == EXPECTED
    assert model.sign == -1


def test_inputs_selects_item_that_gets_noise():
    rows = [{"image": x, "labels": y, "other": x + 1} for x, y in zip(*make_data([0.1] * 100), strict=True)]
    with pytest.raises(ValueError, match=r"Cannot infer which of the batch's \['image', 'other'\]"):
        certify(DictModule(), rows)
    with pytest.raises(ValueError, match="returned a new array"):
        certify(DictModule(), rows, inputs=lambda batch: batch["image"] * 1)
    assert certify(DictModule(), rows, inputs=lambda batch: batch["image"])["lower"][0] == 0
    with pytest.raises(ValueError, match="do not depend on the item that gets the noise"):
        certify(DictModule(), rows, inputs=lambda batch: batch["other"])


def test_samples_without_target_are_excluded():
    x, y = make_data([3.0] * 110 + [-3.0] * 20)
    y[:30] = -100
    assert certify(LinearModule(), (x, y))["lower"][0] == EXPECTED


def test_nan_output_counts_as_error():
    def predict_near_data(x):
        return (x @ DIRECTION).where(((x @ DIRECTION).abs() - 3).abs() < 0.01, torch.nan)

    assert certify(predict_near_data, (X, Y))["lower"][0] == 0


def test_group_counts_once_in_shuffled_stream():
    class ShuffledStream(StreamDataset):
        def __iter__(self):
            return iter(random.SystemRandom().sample(self.rows, len(self.rows)))

    x, y = make_data([3.0] * 400 + [-3.0] * 100)
    rows = [{"image": x[index], "labels": y[index], "patient": index // 5} for index in range(500)]
    assert (
        certify(DictModule(), DataLoader(ShuffledStream(rows), 100), groups="patient")["lower"][0] == EXPECTED
    )


def test_duplicate_of_training_sample_counts_as_failure():
    x, y = make_data([3.0] * 1000)
    table = certify(make_linear_model(), (x, y), train_data=(x[:3].clone(), y[:3].clone()))
    assert table["lower"][0] == compute_expected_bound(3, 1000)


def test_result_depends_on_seed_alone_and_state_is_unchanged():
    torch.manual_seed(0)
    model = nn.Sequential(make_linear_model(), nn.BatchNorm1d(2), nn.Dropout()).train()
    data = make_data(np.linspace(0, 1, 200))
    original_model, original_inputs = deepcopy(model), data[0].clone()

    def get_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    states, table = get_states(), certify(model, data)
    assert get_states() == states
    torch.manual_seed(1)
    assert certify(model, data) == table != certify(model, data, seed=1)
    assert have_equal_weights(model, original_model)
    assert all(layer.training for layer in model.modules())
    assert torch.equal(data[0], original_inputs)


def test_noise_is_gaussian_and_never_repeats_even_if_model_seeds_generator():
    seen_inputs = []

    def predict(x):
        torch.manual_seed(0)
        seen_inputs.append(x)
        return torch.ones(len(x), dtype=torch.long)

    data = torch.zeros(100, 2, dtype=torch.float64), torch.ones(100, dtype=torch.long)
    table = certify(predict, data, radii=0.5, max_draws=300, natural_repeats=True, batch_size=50)
    draws = torch.cat(seen_inputs).unique(dim=0)
    assert len(draws) >= table["draw_count"][0] == 100 * 300
    assert stats.kstest(draws.flatten() / 0.25, "norm").pvalue > 0.001


def test_radii_share_draws_in_full_batches():
    model, data = make_linear_model(), make_data(np.linspace(-0.5, 1.5, 512))
    count_rows, calls = count_network_rows(model), SimpleQueue()
    model.register_forward_hook(lambda *arguments: calls.put(1))
    table = certify(model, data, radii=[0.25, 0.4, 0.5], max_draws=1000, batch_size=256)
    row_count = count_rows()
    assert table["draw_count"].max() <= row_count < 0.8 * table["draw_count"].sum()
    assert row_count < 0.5 * 512 * 1000
    assert row_count / calls.qsize() > 0.95 * 256


def test_loader_that_drops_last_batch_keeps_its_batch_size():
    def predict_fixed_size(x):
        return x.view(32, 4) @ DIRECTION

    assert certify(predict_fixed_size, DataLoader(DATASET, 32, drop_last=True))["lower"][0] == EXPECTED


class TrainingBatchNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(True)


class SelfLabellingModule(LinearModule):
    def validation_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), (batch[0][:, 1] > 0).long())


class RandomWeightModule(LinearModule):
    def forward(self, x):
        return F.linear(x, self.net.weight + torch.randn(2, 4))


TOKENS = torch.arange(400).view(100, 4)
INVALID_CASES = {
    "token ids": (lambda: nn.EmbeddingBag(400, 2), (TOKENS, Y), "torch.int64. Token ids"),
    "text": (
        lambda: lambda texts: [1] * len(texts),
        (list(map(str, range(100))), Y),
        "floating-point inputs",
    ),
    "regression": (lambda: nn.Linear(4, 1), (X, X[:, :1] / 3), "one label for each sample.*squared_error"),
    "several labels": (lambda: nn.Linear(4, 4), (X, (X > 0).float()), "one label for each sample.*Hamming"),
    "batch norm": (
        lambda: nn.Sequential(TrainingBatchNorm(4), make_linear_model()),
        (X, Y),
        "BatchNorm in train",
    ),
    "derived targets": (SelfLabellingModule, (X, Y), "targets change with the noise"),
    "random weights": (RandomWeightModule, make_data([0.3] * 100), "differ between calls"),
    "duplicates": (make_linear_model, (X.repeat(2, 1), Y.repeat(2)), "natural_repeats"),
}


@pytest.mark.parametrize("case", INVALID_CASES)
def test_invalid_model_or_data_is_rejected(case):
    create_model, data, message = INVALID_CASES[case]
    with pytest.raises(lb.LightningBoundsError, match=message):
        certify(create_model(), data)


def test_training_rows_are_rejected():
    with pytest.raises(ValueError, match="10 held-out samples are also in the training data"):
        certify(make_linear_model(), Subset(DATASET, range(60)), train_data=Subset(DATASET, range(50, 100)))
    model = fit()[1]
    with pytest.raises(ValueError, match="train"):
        certify(model, TRAIN)
    assert certify(model, VAL)["lower"][0] > 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"sigma": sigma}, "sigma must be a positive") for sigma in (0, -1, np.nan, np.inf, "0.25", None)),
        *(({"radii": radii}, "radii must be") for radii in ([], [-1], [np.nan], [[0.1]], "0.1", None)),
        ({"radii": [0.75]}, "max_draws=200 cannot certify the radius 0.75.*max_draws=3410"),
        ({"radii": [100]}, "Use a smaller radius"),
        ({"max_draws": 0}, "max_draws must be an integer"),
        ({"max_draws": 10**9}, "max_draws must be at most"),
        ({"seed": -1}, "seed must be"),
        ({"delta": 1}, "delta must"),
    ],
)
def test_invalid_argument_is_rejected_before_model_runs(options, message):
    with pytest.raises(lb.LightningBoundsError, match=message):
        certify(lambda x: pytest.fail("The model was called."), (X, Y), **options)
