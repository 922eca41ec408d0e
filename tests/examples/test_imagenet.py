from pathlib import Path

import numpy as np
import paper1_imagenet
import pytest
import torch
from paper1_published import PUBLISHED
from PIL import Image
from torchvision import models

COMMAND = "images --untrained --models resnet18.V1 --cells 4 --runs 2 --side 4 --chunk 5 --workers 0"


class BrightnessClassifier(torch.nn.Module):
    """A model that predicts class 1 for bright images, and raises `KeyboardInterrupt` after `limit` images."""

    image_count, limit = 0, np.inf

    def forward(self, images):
        if self.image_count >= self.limit:
            raise KeyboardInterrupt
        self.image_count += len(images)
        return images.mean((1, 2, 3))[:, None] * torch.tensor([-1, 1])


@pytest.fixture
def model(monkeypatch):
    """Write an image dataset and return a patched-in model that errs on 2 of 16 training and 2 of 8 val images."""
    for split, size in [("train", 8), ("val", 4)]:
        for label in (0, 1):
            directory = Path("images", split, str(label))
            directory.mkdir(parents=True)
            for index in range(size):
                grey = 200 * (label != (index == 0)) + 3 * index
                Image.new("RGB", (9 + index, 8), (grey,) * 3).save(directory / f"{index}.png")
    model = BrightnessClassifier()
    monkeypatch.setattr(models, "get_model", lambda *args, **kwargs: model)
    return model


def run_example(extra_arguments=""):
    return paper1_imagenet.main(f"{COMMAND} {extra_arguments}".split())


def test_reported_errors_match_model(model):
    (row,) = run_example()
    assert (row["train"], row["Acc@1"]) == (2 / 16, 75)


def test_interrupted_run_resumes_without_repeating_work(model, monkeypatch):
    uninterrupted = run_example("--out whole")
    model.image_count, model.limit = 0, 10
    with pytest.raises(KeyboardInterrupt):
        run_example()
    model.limit = np.inf
    monkeypatch.delattr(paper1_imagenet.lb.Voronoi, "sample")
    assert run_example() == uninterrupted
    assert model.image_count == 24


def test_error_cache_depends_on_images_but_not_cells(model):
    assert run_example()[0]["g3(0.01)"] != run_example("--cells 2")[0]["g3(0.01)"]
    assert model.image_count == 24
    Path("images/val/0/0.png").rename("images/val/1/moved.png")
    assert run_example()[0]["Acc@1"] == 87.5


def test_mismatched_classes_are_rejected(model):
    with pytest.raises(SystemExit, match="1,000 classes"):
        paper1_imagenet.main(["images"])
    Path("images/val/1").rename("images/val/2")
    with pytest.raises(SystemExit, match="same subfolders"):
        run_example()


def test_model_names_match_published_accuracies():
    for name, published in PUBLISHED.items():
        builder, version = name.split(".")
        metrics = models.get_model_weights(builder)[f"IMAGENET1K_{version}"].meta["_metrics"]
        assert metrics["ImageNet-1K"]["acc@1"] == published["Acc@1"]
    assert len(PUBLISHED) == 20
