"""Hook detection and step arity, compared with Lightning's own."""

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from lightning_utilities.core import overrides

from lightning_bounds._signatures import count_step_arguments, is_overridden

NAMESPACES = [lightning.pytorch, pytorch_lightning]


@pytest.mark.parametrize("namespace", NAMESPACES)
@pytest.mark.parametrize("class_name", ["LightningModule", "LightningDataModule", "Callback"])
def test_is_overridden_matches_lightning_for_every_hook(namespace, class_name):
    base = getattr(namespace, class_name)
    hooks = [
        name
        for name in dir(base)
        if name.startswith(("on_", "configure_")) or name.endswith(("_step", "loader"))
    ]
    hooks = [name for name in hooks if callable(getattr(base, name))]
    assert len(hooks) > 5
    for overridden_hook in hooks:

        def method(self):
            pass

        # Users also give their own class the name of its base class.
        method.__qualname__ = f"{class_name}.{overridden_hook}"
        owner = type(class_name, (base,), {overridden_hook: method})()
        assert [hook for hook in hooks if is_overridden(owner, hook)] == [overridden_hook]
        assert overrides.is_overridden(overridden_hook, owner, base)


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_is_overridden_detects_loaders_of_from_datasets(namespace):
    datamodule = namespace.LightningDataModule.from_datasets([1, 2])
    assert is_overridden(datamodule, "train_dataloader")
    assert not is_overridden(datamodule, "val_dataloader")


def test_is_overridden_accepts_plain_modules():
    module = torch.nn.Identity()
    assert not is_overridden(module, "validation_step")
    module.validation_step = print
    assert is_overridden(module, "validation_step")


@pytest.mark.parametrize(
    ("step", "loader_index", "expected"),
    [
        (lambda batch: None, 0, 1),
        (lambda batch, *, verbose=False: None, 0, 1),
        (lambda batch, batch_idx, **options: None, 0, 2),
        (lambda batch, batch_idx, dataloader_idx: None, 0, 3),
        (lambda *args: None, 0, 2),
        (lambda *args: None, 1, 3),
    ],
)
def test_count_step_arguments(step, loader_index, expected):
    assert count_step_arguments(step, loader_index) == expected
