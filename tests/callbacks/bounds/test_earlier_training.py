"""A new callback knows the rows that the weights were trained on, and the rows that per-row arguments describe."""

import gc
import weakref

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset, random_split

import lightning_bounds as lb
from lightning_bounds.data import _training_registry as registry
from lightning_bounds.data._split_fingerprints import compute_row_ids
from tests import reference
from tests.callbacks.bounds.helpers import (
    TEST,
    TRAIN,
    VAL,
    Net,
    compute_errors,
    compute_expected_bound,
    fit,
    make_blobs,
    make_loader,
    make_trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*only the hold-out keys")
CAUSE = "An earlier fit in this process trained these weights on"
POOL = make_blobs(300, 21)


class AugmentedDataset(Dataset):
    def __init__(self, seed=21):
        self.inputs, self.labels = make_blobs(300, seed).tensors

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.inputs[row] + 0.1 * torch.randn(6), self.labels[row]


def split_dataset(dataset, seed):
    return [
        make_loader(part, 100)
        for part in random_split(dataset, [200, 100], torch.Generator().manual_seed(seed))
    ]


def run_test(model, loader, ckpt_path=None, **settings):
    bounds = lb.GeneralizationBounds(**settings)
    make_trainer(bounds).test(model, loader, ckpt_path=ckpt_path, verbose=False)
    return bounds.test_report


@pytest.mark.parametrize(
    "create_dataset",
    [lambda: POOL, lambda: make_blobs(300, 21), lambda: list(make_blobs(300, 21)), AugmentedDataset],
    ids=["same storage", "rebuilt tensors", "rebuilt list", "rebuilt with augmentation"],
)
def test_new_split_is_rejected_and_same_split_is_accepted(create_dataset):
    fit(None, Net(), *split_dataset(create_dataset(), 0), max_epochs=1)[2].save_checkpoint("last.ckpt")
    model, (train, held_out) = Net.load_from_checkpoint("last.ckpt"), split_dataset(create_dataset(), 1)
    for leaking_call in (
        lambda: run_test(model, held_out),
        lambda: make_trainer(lb.GeneralizationBounds()).validate(model, held_out),
        lambda: lb.evaluate(model.net, None, held_out, progress=False),
        lambda: fit(None, model, train, held_out),
    ):
        with pytest.raises(ValueError, match=CAUSE):
            leaking_call()
    model = Net.load_from_checkpoint("last.ckpt")
    assert run_test(model, split_dataset(create_dataset(), 0)[1]).share == 0.05
    assert fit(None, Net(), train, held_out, max_epochs=1)[0].report.copies == 0


def test_other_dataset_of_same_class_and_length_is_accepted():
    _, model, _ = fit(None, Net(), *split_dataset(AugmentedDataset(), 0), max_epochs=1)
    assert fit(None, model, *split_dataset(AugmentedDataset(22), 1), max_epochs=1)[0].report.risk_bound < 1


def test_training_is_inherited_through_fits_and_a_new_head():
    _, model, _ = fit(max_epochs=1, limit_val_batches=0)
    model.net[2] = nn.Linear(12, 3)
    fit(model=model, train=make_loader(POOL), max_epochs=1)
    with pytest.raises(ValueError, match=f"{CAUSE} 200 of"):
        run_test(model, make_loader(make_blobs(200, 0)))


def test_intermediate_and_interrupted_weights_are_recorded():
    class SaveAndFail(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 3:
                trainer.save_checkpoint("middle.ckpt")
            if trainer.global_step == 5:
                raise InterruptedError

    model = Net()
    with pytest.raises(InterruptedError):
        fit(
            model=model,
            extra_callbacks=[
                SaveAndFail(),
                ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_weights_only=True),
            ],
        )
    for trained_model in (model, *map(Net.load_from_checkpoint, ["middle.ckpt", "step=4.ckpt"])):
        with pytest.raises(ValueError, match=CAUSE):
            run_test(trained_model, make_loader(make_blobs(200, 0)))


def test_frozen_backbone_and_reinitialized_module_are_accepted_on_new_folds():
    class ResettingNet(Net):
        def on_train_start(self):
            self.net[2].reset_parameters()

    model, folds = (
        ResettingNet(),
        [make_loader(Subset(POOL, list(rows))) for rows in (range(150), range(150, 300))],
    )
    model.net[0].requires_grad_(False)
    for train, val in (folds, folds[::-1]):
        report = fit(None, model, train, val, max_epochs=1)[0].report
        assert report.risk_bound == pytest.approx(compute_expected_bound(model, 0.05 / 2, val.dataset))
        bounds = lb.GeneralizationBounds(columns=pd.DataFrame({"label": val.dataset[:][1].numpy()}))
        make_trainer(bounds).validate(model, val, verbose=False)


def test_few_training_duplicates_count_as_errors():
    _, model, _ = fit(max_epochs=1)
    data = TensorDataset(*(torch.cat(pair) for pair in zip(TRAIN[:4], TEST[:], strict=True)))
    expected = reference.clopper_pearson(compute_errors(model, TEST).sum() + 4, 81, 0.05)
    assert run_test(model, make_loader(data)).risk_bound == pytest.approx(expected)


def test_registry_holds_no_data_and_evicts_oldest_records(monkeypatch):
    monkeypatch.setattr(registry, "_MAX_REGISTRY_BYTES", 10_000)
    rows, model = list(make_blobs(200, 30)), Net()
    references = [weakref.ref(rows[0][0]), weakref.ref(model), weakref.ref(model.net[0].weight)]
    fit(model=model, train=make_loader(rows), max_epochs=1)
    del rows, model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    for seed in range(31, 35):
        _, model, _ = fit(train=make_loader(make_blobs(200, seed), 200), max_epochs=1)
    assert 0 < sum(record.count_bytes() for record in registry._records) <= 10_000
    with pytest.raises(ValueError, match=CAUSE):
        run_test(model, make_loader(make_blobs(200, 34)))


def make_noisy_loader(seed):
    """Return 600 samples, of which the first 200 have wrong labels."""
    inputs, labels = make_blobs(600, seed).tensors
    return make_loader(TensorDataset(inputs, (labels + (torch.arange(600) < 200)) % 3), 300)


def has_site_slice(report):
    return any("site" in rule for rule in report.slices["rule"])


@pytest.mark.parametrize("source", ["weights", "checkpoint"])
def test_validation_metadata_is_not_joined_to_other_rows(source):
    metadata = pd.DataFrame({"site": ["A"] * 200 + ["B"] * 400})
    bounds, model, trainer = fit(lb.GeneralizationBounds(columns=metadata), val=make_noisy_loader(1))
    assert has_site_slice(bounds.report)
    trainer.save_checkpoint("last.ckpt")
    ckpt_path = None
    if source == "checkpoint":
        ckpt_path = "last.ckpt"
        registry._records.clear()  # as in a new process
    else:
        assert not has_site_slice(
            lb.evaluate(model, None, make_noisy_loader(2), columns=metadata, progress=False)
        )
    assert not has_site_slice(run_test(model, make_noisy_loader(2), ckpt_path, columns=metadata.copy()))
    assert has_site_slice(run_test(model, make_noisy_loader(1), ckpt_path, columns=metadata))
    assert has_site_slice(
        run_test(model, make_noisy_loader(2), ckpt_path, columns=metadata.replace("B", "C"))
    )


def test_validation_groups_are_rejected_for_other_rows():
    groups, other_rows = np.arange(101) // 3, make_loader(make_blobs(101, 4), 1)
    bounds, model, _ = fit(lb.GeneralizationBounds(groups=groups), max_epochs=1)
    with pytest.raises(ValueError, match="earlier held-out set .*'validation 0'.* 'test 0' has other rows"):
        run_test(model, other_rows, groups=groups)
    with pytest.raises(ValueError, match="has other rows"):
        fit(bounds, val=other_rows)
    rescaled_rows = make_loader(TensorDataset(2 * VAL.tensors[0], VAL.tensors[1]), 7)
    assert fit(bounds, val=rescaled_rows, max_epochs=1)[0].report.groups == 34
    assert fit(lb.GeneralizationBounds(groups=groups), val=other_rows, max_epochs=1)[0].report.groups == 34


@pytest.mark.parametrize("by_id", [False, True])
def test_datasets_that_differ_only_in_a_dict_have_different_row_ids(by_id):
    class DictDataset(torch.utils.data.Dataset):
        def __init__(self, seed):
            inputs = torch.randn(50, 3, generator=torch.Generator().manual_seed(seed))
            self.ids, self.data = list(range(50)), dict(enumerate(inputs)) if by_id else {"inputs": inputs}

        def __len__(self):
            return 50

    first, rebuilt, other = (
        set(
            compute_row_ids(
                torch.utils.data.DataLoader(torch.utils.data.Subset(DictDataset(seed), range(20)))
            )
        )
        for seed in (0, 0, 1)
    )
    assert first == rebuilt
    assert len(first - other) == 20
