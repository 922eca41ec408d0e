"""The scripts for Tables 3, 4, 5 and 7, on tiny data."""

import math
from types import SimpleNamespace

import numpy as np
import paper1_classical
import paper1_cnns
import paper1_data
import paper1_pca
import pytest
import torch
from paper1_quantities import KEYS, compute_quantities
from PIL import Image

from tests import reference


@pytest.fixture
def options(tiny_fashion):
    return ["--data", tiny_fashion, "--train", "300", "--validation", "100", "--test", "300", "--runs", "1"]


@pytest.mark.parametrize("binary", [True, False])
def test_row_matches_reference_formulas(binary):
    train, train_cells, val, val_cells = samples = reference.make_samples(binary)
    row = compute_quantities((3 * train - 2, 3 * val - 2), (train_cells, val_cells), 5, (-2, 1), binary)
    for name, key in KEYS.items():
        assert row[name] == pytest.approx(3 * reference.compute_estimates(*samples)[f"estimate/{key}"] - 2)

    # Cells 0 to 3 have 150 training samples each. Cell 3 has no validation samples, and cell 4 has only those.
    unseen_cell_mean, log_term = val[val_cells == 4].mean(), math.log(10 / 0.01)

    def g3(means):
        sqrt_term = sum(math.sqrt(150 * log_term) * (unseen_cell_mean + math.sqrt(2) * a) for a in means)
        return (sqrt_term + 2 * log_term * (4 * unseen_cell_mean + sum(means))) / 600

    means = [val[val_cells == cell].mean() for cell in range(3)] + [val.mean()]
    pooled = [np.r_[train[train_cells == cell], val[val_cells == cell]].mean() for cell in range(4)]
    assert row["(8)"] == pytest.approx(3 * (np.mean(means) + g3(means)) - 2)
    assert row["pooled+g3"] == pytest.approx(3 * (np.mean(pooled) + g3(pooled)) - 2)


def test_pooled_bound_is_invalid_for_overfitted_model():
    rng, risk = np.random.default_rng(0), 0.3
    losses = np.zeros(50_000), rng.random(10_000) < risk
    row = compute_quantities(losses, [rng.integers(100, size=len(part)) for part in losses], 100)
    assert row["pooled+g3"] < risk < row["risk_bound"] <= row["bound/local_avg"]


def test_pca_loss_is_negative_projection_energy(options, tiny_fashion):
    low_rank_row, high_rank_row = paper1_pca.main([*options, "--cells", "20", "--components", "2", "50"])
    sizes = {"train": 300, "validation": 100, "test": 300, "cells": [20]}
    splits = paper1_data.load_splits(SimpleNamespace(dataset="fashion", data=tiny_fashion, **sizes))
    train, val = (split.tensors[0].flatten(1).double().numpy() for split in splits[:2])
    components = np.linalg.svd(train - train.mean(0), full_matrices=False)[2][:2]
    assert low_rank_row["valid"] == pytest.approx(-np.square(val @ components.T).sum(1).mean(), rel=1e-3)
    assert high_rank_row["valid"] < low_rank_row["valid"]


@pytest.mark.slow
def test_cnn_learns_and_bound_covers_test_error(options):
    coarse, fine = paper1_cnns.main([*options, "--cells", "2", "100", "--models", "small", "--epochs", "12"])
    assert coarse["test"] < 0.5
    assert coarse["test"] < coarse["risk_bound"] < 0.7
    assert fine["LocalRob"] < coarse["LocalRob"]
    assert fine["g3(0.01)"] > coarse["g3(0.01)"] > coarse["g3(0.1)"]


@pytest.mark.parametrize("name", ["resnet18", "shufflenet_v2_x1_0", "small"])
def test_networks_accept_grey_and_colour_images(name):
    model = paper1_cnns.Classifier(name).eval()
    assert model(torch.rand(2, 1, 28, 28)).shape == model(torch.rand(2, 3, 32, 32)).shape == (2, 10)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Liblinear failed to converge")
def test_classical_models_produce_one_row_each(options, monkeypatch):
    reduced_families = {
        family: dict(list(models.items())[:1]) for family, models in paper1_classical.FAMILIES.items()
    }
    monkeypatch.setattr(paper1_classical, "FAMILIES", reduced_families)
    boost, svm = paper1_classical.main([*options, "--cells", "1"])
    for row in (boost, svm):
        assert row["pooled"] == pytest.approx((300 * row["train"] + 100 * row["valid"]) / 400)
        assert row["train"] < row["test"] < row["risk_bound"] < 0.6


@pytest.mark.parametrize(("name", "order"), [("CIFAR10", (0, 2, 3, 1)), ("SVHN", (0, 1, 2, 3))])
def test_colour_images_are_channels_first(name, order, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32), dtype=np.uint8)
    stored = SimpleNamespace(data=pixels.transpose(order), targets=[4, 7], labels=np.array([4, 7]))
    monkeypatch.setattr(paper1_data, name, lambda *args, **kwargs: stored)
    images, labels = paper1_data.DATASETS[name.lower()](None, True)
    assert np.allclose(images.numpy(), pixels / 255)
    assert labels.tolist() == [4, 7]


def test_image_files_are_read_by_split_and_class(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(3, 4, 5, 3), dtype=np.uint8)
    for image, directory in zip(pixels, ["train/cat", "train/dog", "test/cat"], strict=True):
        (tmp_path / directory).mkdir(parents=True)
        Image.fromarray(image).save(tmp_path / directory / "0.png")
    images, labels = paper1_data.DATASETS["files"](tmp_path, True)
    assert np.allclose(images.numpy(), pixels[:2].transpose(0, 3, 1, 2) / 255)
    assert labels.tolist() == [0, 1]
    assert len(paper1_data.DATASETS["files"](tmp_path, False)[0]) == 1


@pytest.mark.parametrize(
    ("extra_arguments", "message"),
    [(["--cells", "101"], "lower --cells"), (["--cells", "5", "--test", "301"], "700")],
)
def test_invalid_sizes_are_rejected(options, extra_arguments, message):
    with pytest.raises(SystemExit, match=message):
        paper1_pca.main(options + extra_arguments)
