"""Duplicates that differ in a column that the model does not read. Random labels make every true risk 0.5."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_bounds as lb
from tests import reference
from tests.callbacks.bounds.helpers import Net, fit

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(1500, 3)), RNG.integers(2, size=1500)
DISTINCT_ROWS, REPEATED_ROWS = np.arange(1500), np.arange(1500) % 1000
MESSAGE = "Of 500 held-out samples, 500 equal .* every column that the model reads"
EXTRA_COLUMNS = {
    "timestamp": np.datetime64("2020-01-01", "ms") + 1000 * np.arange(1500),
    "float": RNG.random(1500),
    "text": [f"imported by job number {row}" for row in range(1500)],
    "constant in each set": np.repeat([1.0, 2.0], [1000, 500]),
}


def evaluate(model, inputs, labels, **options):
    train, test = (inputs[:1000], labels[:1000]), (inputs[1000:], labels[1000:])
    return lb.evaluate(model, train, test, progress=False, **options)


def evaluate_tree(inputs, labels, columns, **options):
    model = make_pipeline(
        make_column_transformer(("passthrough", columns)), DecisionTreeClassifier(random_state=0)
    )
    return evaluate(model.fit(inputs[:1000], labels[:1000]), inputs, labels, **options), model


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("name", EXTRA_COLUMNS)
def test_unread_frame_column_does_not_hide_duplicates(frame_class, name):
    def evaluate_rows(rows):
        frame = frame_class({"extra": EXTRA_COLUMNS[name], **dict(zip("abc", X[rows].T, strict=True))})
        return evaluate_tree(frame, Y[rows], list("abc"))[0]

    with pytest.raises(ValueError, match=MESSAGE):
        evaluate_rows(REPEATED_ROWS)
    assert evaluate_rows(DISTINCT_ROWS).copies == 0


def test_few_duplicates_count_as_errors():
    rows = np.r_[:1470, :30]
    inputs = np.c_[X[rows], np.arange(1500)]
    report, model = evaluate_tree(inputs, Y[rows], [0, 1, 2])
    error_count = (model.predict(inputs[1000:1470]) != Y[1000:1470]).sum()
    assert report.copies == 30
    assert report.risk_bound == pytest.approx(reference.clopper_pearson(error_count + 30, 500, 0.05))
    assert evaluate_tree(inputs, Y[rows], [0, 1, 2], natural_repeats=True)[0].copies == 0


def test_single_text_column_with_categorical_and_shuffled_index():
    frame = pd.DataFrame(
        {"text": [f"this is review number {row}" for row in REPEATED_ROWS], "at": EXTRA_COLUMNS["timestamp"]}
    )
    frame = frame.assign(site=pd.Categorical(np.arange(1500) % 7)).set_index(np.arange(1500)[::-1])
    with pytest.raises(ValueError, match=MESSAGE):
        evaluate(lambda x: Y[[int(text.split()[-1]) for text in x.text]], frame, Y[REPEATED_ROWS])


class FirstColumns(nn.Module):
    def forward(self, inputs):
        return (inputs["values"] if isinstance(inputs, dict) else inputs)[:, :3]


@pytest.mark.parametrize("is_dict", [False, True])
def test_callback_finds_duplicates_despite_unread_values(is_dict):
    def fit_rows(rows):
        values, extra = torch.tensor(X[rows]).float(), torch.tensor(EXTRA_COLUMNS["float"]).float()[:, None]
        dataset = TensorDataset(torch.cat([values, extra], 1), torch.tensor(Y[rows]))
        samples = [({"values": x[:3], "metadata": x[2:]} if is_dict else x, y) for x, y in dataset]
        model = Net(nn.Sequential(FirstColumns(), nn.Linear(3, 3)))
        return fit(None, model, DataLoader(samples[:1000], 100), DataLoader(samples[1000:], 100))[0].report

    with pytest.raises(ValueError, match=MESSAGE):
        fit_rows(REPEATED_ROWS)
    assert fit_rows(DISTINCT_ROWS).copies == 0


def test_random_module_is_probed_with_fixed_noise():
    def predict(x):
        return torch.as_tensor(x[:, :3]) + 0.1 * torch.randn(len(x), 3)

    with pytest.raises(ValueError, match=MESSAGE):
        evaluate(predict, np.c_[X[REPEATED_ROWS], EXTRA_COLUMNS["float"]], Y[REPEATED_ROWS])


def make_cities(rng):
    cities = rng.normal(size=(600, 3))[rng.integers(600, size=1500)]
    return cities, cities.sum(1) + rng.normal(size=1500) > 0


def make_rounded(rng, column_count):
    inputs = (rng.normal(size=(1500, 1)) + 0.3 * rng.normal(size=(1500, column_count))).round(
        3 - column_count
    )
    return inputs, inputs.sum(1) > 0


@pytest.mark.parametrize(
    "make_data",
    [
        make_cities,
        lambda rng: make_rounded(rng, 1),
        lambda rng: make_rounded(rng, 2),
        lambda rng: make_rounded(rng, 3),
    ],
)
def test_independent_samples_may_agree_in_the_read_columns(make_data):
    inputs, labels = make_data(np.random.default_rng(0))
    report, _ = evaluate_tree(np.c_[inputs, X], labels, list(range(inputs.shape[1])))
    assert report.copies == 0


@pytest.mark.parametrize("seed", range(3))
def test_two_iris_columns_are_not_duplicates(seed):
    x, x_test, y, y_test = train_test_split(*load_iris(return_X_y=True), test_size=0.5, random_state=seed)
    model = make_pipeline(
        make_column_transformer(("passthrough", [2, 3])), DecisionTreeClassifier(random_state=0)
    )
    assert lb.evaluate(model.fit(x, y), (x, y), (x_test, y_test), progress=False).copies <= 1


def test_model_may_reject_recombined_rows():
    def predict(x):
        assert (x[:, 0] < x[:, 1]).all()
        return np.zeros(len(x), int)

    assert evaluate(predict, np.sort(X), Y).copies == 0
