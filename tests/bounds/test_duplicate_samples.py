"""Duplicates among held-out samples. Labels are uniformly random, so the true error of any model is 0.5."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from PIL import Image
from scipy import sparse
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import lightning_bounds as lb
from lightning_bounds.data._batches import infer_batch_size
from lightning_bounds.data._hashes import hash_samples
from tests import reference

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(3000, 5)), RNG.integers(2, size=3000)
TREE = DecisionTreeClassifier(random_state=0).fit(X[:2000], Y[:2000])


def evaluate(model, train, test, **options):
    return lb.evaluate(model, train, test, progress=False, **options)


def evaluate_overfitted_tree(x, y, x_test, y_test, **options):
    return evaluate(DecisionTreeClassifier(random_state=0).fit(x, y), (x, y), (x_test, y_test), **options)


def add_text_column(x):
    return pd.DataFrame(x).rename(columns=str).assign(word=[f"w{value:.1f}" for value in x[:, 0]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "convert",
    [
        np.copy,
        np.ndarray.tolist,
        pd.DataFrame,
        pl.DataFrame,
        add_text_column,
        lambda x: (
            sparse.csr_matrix(np.tile(x * (x > 0), 200)) + sparse.csr_matrix(np.pad(x, ((0, 0), (0, 995))))
        ),
        lambda x: [" ".join(map(str, row)) for row in x],
        lambda x: torch.tensor(x).repeat(1, 400).view(-1, 5, 20, 20),
    ],
)
def test_training_duplicates_are_rejected_in_every_input_format(convert):
    def evaluate_held_out_rows(rows):
        step = lambda model, batch: torch.as_tensor(batch[1]) > 0  # noqa: E731
        return evaluate(None, (convert(X[:2000]), Y[:2000]), (convert(X[rows]), Y[rows]), step=step)

    with pytest.raises(ValueError, match="Of 500 held-out samples, 500 equal a training sample"):
        evaluate_held_out_rows(slice(500))
    assert evaluate_held_out_rows(slice(2000, None)).copies == 0


def test_training_duplicates_are_detected_across_dtypes():
    frame = pd.DataFrame(X[:2000])
    with pytest.raises(ValueError, match="500 equal a training sample"):
        evaluate(TREE, (frame, Y[:2000]), (frame.iloc[:500].astype("float32"), Y[:500]))


@pytest.mark.parametrize("transform", [v2.Identity(), v2.GaussianNoise()])
def test_overlap_is_detected_between_relative_and_absolute_image_paths(tmp_path, transform):
    for row in range(40):
        (tmp_path / "images" / str(row % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(RNG.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(f"images/{row % 2}/{row}.png")
    to_tensor = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    train, test = (
        ImageFolder("./images/", v2.Compose([*to_tensor, transform])),
        ImageFolder(tmp_path / "images", v2.Compose(to_tensor)),
    )
    with pytest.raises(ValueError, match="40 held-out samples are also in the training data"):
        evaluate(nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), train, test)


@pytest.mark.parametrize("features", [X, (X[:, [0, 1, 2, 3, 4, 0, 1, 2]] * [3, 3, 3, 3, 3, 0, 0, 0]).round()])
def test_oversampling_before_split_is_rejected(features):
    rows = np.r_[:3000, np.tile(np.flatnonzero(Y)[:300], 8)]
    x, x_test, y, y_test = train_test_split(features[rows], Y[rows], random_state=0)
    with pytest.raises(ValueError, match="before any oversampling"):
        evaluate_overfitted_tree(x, y, x_test, y_test)


def test_bound_stays_valid_under_slight_oversampling():
    """One row in 50 is positive and independent of the inputs, so every model has an error of at least 2%."""
    x, y = RNG.normal(size=(20_000, 5)), np.arange(20_000) % 50 == 0
    rows = np.r_[:20_000, np.tile(np.flatnonzero(y), 2)]
    x, x_test, y, y_test = train_test_split(x[rows], y[rows], random_state=0)
    training_positives = {row.tobytes() for row in x[y]}
    report = evaluate(
        lambda x: np.array([row.tobytes() in training_positives for row in x]), (x, y), (x_test, y_test)
    )
    assert report["estimate/val_loss"] < 0.01 < 0.02 < report.risk_bound


def test_few_duplicates_are_reported_and_counted_as_errors():
    rows = np.r_[:30, 2000:3000, 2000:2010]
    report = evaluate(TREE, (X[:2000], Y[:2000]), (X[rows], Y[rows]))
    error_count = (TREE.predict(X[2000:]) != Y[2000:]).sum()
    assert report.risk_bound == pytest.approx(reference.clopper_pearson(error_count + 40, 1040, 0.05))
    assert report["bound/lower"] == pytest.approx(
        1 - reference.clopper_pearson(1040 - error_count, 1040, 0.05)
    )
    assert report["estimate/val_loss"] == pytest.approx(1 - TREE.score(X[rows], Y[rows]))
    assert (report.copies, report.val_samples) == (40, 1040)
    assert "40 of the samples are copies" in report.guarantee
    assert lb.BoundReport.from_json(report.to_json()).copies == 40


DISCRETE_INPUT_FACTORIES = {
    "4 bits": lambda rng, n: rng.integers(2, size=(n, 4)),
    "12 bits": lambda rng, n: rng.integers(2, size=(n, 12)).astype("f"),
    "16 bits": lambda rng, n: rng.integers(2, size=(n, 16)),
    "rare flags": lambda rng, n: rng.random((n, 30)) < 0.05,
    "one variable": lambda rng, n: rng.integers(20, size=(n, 1)),
    "one one-hot variable": lambda rng, n: np.eye(20)[rng.integers(20, size=n)],
    "scaled ratings": lambda rng, n: (rng.integers(5, size=(n, 4)) - 2) / 1.41,
    "dummies": lambda rng, n: pd.get_dummies(
        pd.DataFrame(rng.integers(6, size=(n, 4))).astype(str)
    ).to_numpy(),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", DISCRETE_INPUT_FACTORIES)
def test_discrete_inputs_keep_tight_bound(name, seed):
    x = DISCRETE_INPUT_FACTORIES[name](np.random.default_rng(seed), 3000)
    for train in ((x[:2000], Y[:2000]), None):
        report = evaluate(lambda x: np.zeros(len(x), int), train, (x[2000:], Y[2000:]))
        assert report.risk_bound == pytest.approx(reference.clopper_pearson(Y[2000:].sum(), 1000, 0.05))


@pytest.mark.parametrize("name", ["12 bits", "16 bits", "rare flags", "scaled ratings", "dummies"])
def test_discrete_training_duplicates_are_rejected(name):
    x = DISCRETE_INPUT_FACTORIES[name](np.random.default_rng(0), 2000)
    with pytest.raises(ValueError, match="natural_repeats=True"):
        evaluate_overfitted_tree(x, Y[:2000], x[:1000].copy(), Y[:1000].copy())


def test_natural_repeats_allows_ambiguous_duplicates():
    words = [f"word {number}" for number in RNG.integers(900, size=3000)]
    datasets = (words[:2000], Y[:2000]), (words[2000:], Y[2000:])
    with pytest.raises(ValueError, match="natural_repeats=True"):
        evaluate(lambda x: np.zeros(len(x), int), *datasets)
    assert evaluate(lambda x: np.zeros(len(x), int), *datasets, natural_repeats=True).risk_bound < 0.56


def test_hash_ignores_padding_labels_and_row_ids():
    def make_batch(width, padding_side, number):
        mask = (torch.arange(width) < torch.tensor([[3], [5]])).long()
        ids = torch.arange(2, width + 2).where(mask.bool(), 1)
        shifts = [(width - length) * (padding_side == "left") for length in (3, 5)]
        ids, mask = (
            torch.stack([row.roll(shift) for row, shift in zip(t, shifts, strict=True)]) for t in (ids, mask)
        )
        return {
            "input_ids": ids,
            "attention_mask": mask,
            "labels": torch.arange(2) + number,
            "id": [str(number)] * 2,
        }

    hashes = [
        hash_samples(make_batch(*layout), 2).tolist()
        for layout in ((5, "right", 0), (9, "right", 1), (7, "left", 2))
    ]
    assert hashes[0] == hashes[1] == hashes[2]
    assert len(set(hashes[0])) == 2


@pytest.mark.slow
def test_distinct_rows_get_distinct_hashes():
    signs = torch.tensor(np.unique(RNG.choice([-1.0, 1.0], size=(300_000, 24)), axis=0))
    assert len(hash_samples(signs, len(signs)).unique()) == len(signs)


FLAGS, IDS = (
    torch.tensor(RNG.random((3000, 4)) < 0.5).float(),
    torch.tensor(RNG.integers(9999, size=(2, 3000))),
)
SAMPLE_FACTORIES = {
    "a text with several labels": lambda row, is_training: {"text": f"text {row}", "labels": FLAGS[row]},
    "ids with flags": lambda row, is_training: {
        "user": IDS[0, row],
        "item": IDS[1, row],
        "genre": FLAGS[row],
        "y": 0.0,
    },
    "weights in training": lambda row, is_training: (X[row], Y[row], *[0.3 + Y[row]] * is_training),
    "other weights": lambda row, is_training: (X[row], Y[row], 0.3 + Y[row] if is_training else 1.0),
}


def evaluate_rows(make_sample, rows):
    """Evaluate on the samples with the indices `rows`, with samples 0 to 1999 as the training data."""
    train, test = [make_sample(row, True) for row in range(2000)], [make_sample(row, False) for row in rows]
    step = lambda model, batch: torch.zeros(infer_batch_size(batch))  # noqa: E731
    return evaluate(None, train, test, step=step)


@pytest.mark.parametrize("name", SAMPLE_FACTORIES)
def test_duplicates_are_detected_despite_extra_batch_fields(name):
    with pytest.raises(ValueError, match="500 equal a training sample"):
        evaluate_rows(SAMPLE_FACTORIES[name], range(500))
    assert evaluate_rows(SAMPLE_FACTORIES[name], range(2000, 3000)).copies == 0


def test_discrete_inputs_with_ids_are_treated_as_duplicates():
    with pytest.raises(ValueError, match="natural_repeats=True"):
        evaluate_rows(lambda row, is_training: {"user": IDS[0, row], "ratings": FLAGS[row] + 2}, range(500))
    assert (
        evaluate_rows(
            lambda row, is_training: {"y": Y[row], "ratings": FLAGS[row] + 2}, range(2000, 3000)
        ).copies
        == 0
    )


def test_targets_of_opaque_inputs_are_not_duplicates():
    batches = [(object(), torch.ones(50, 3), torch.ones(50)) for _ in range(4)]
    loaders = [DataLoader(part, None, collate_fn=lambda batch: batch) for part in (batches[:2], batches[2:])]
    assert evaluate(None, *loaders, step=lambda model, batch: batch[2]).copies == 0


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("ids", [np.arange(3000), [f"row{number}" for number in range(3000)]])
def test_id_column_does_not_hide_duplicates(frame_class, ids):
    def evaluate_table(rows):
        table = frame_class({"id": ids, "a": X[rows, 0], "b": X[rows, 1]})
        return evaluate(lambda x: np.zeros(len(x), int), (table[:2000], Y[:2000]), (table[2000:], Y[2000:]))

    with pytest.raises(ValueError, match="1,000 equal a training sample"):
        evaluate_table(np.arange(3000) % 2000)
    assert evaluate_table(np.arange(3000)).copies == 0
