"""Leaks of held-out data into training that no single pair of loaders reveals."""

import lightning as L
import pytest
import torch
from sklearn.model_selection import train_test_split
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import (
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
    random_split,
)
from torchvision.datasets import FakeData

import lightning_bounds as lb
from lightning_bounds.data._overlap import SampleSet
from lightning_bounds.data._split_fingerprints import TrainingFingerprints
from tests import reference
from tests.callbacks.bounds.helpers import (
    TEST,
    TRAIN,
    VAL,
    Net,
    StreamDataset,
    compute_errors,
    fit,
    make_blobs,
    make_loader,
    make_trainer,
)


def split_into_subsets(seed):
    return random_split(list(make_blobs(400, 7)), [240, 80, 80], torch.Generator().manual_seed(seed))


def split_into_tensor_copies(seed):
    x, x_held_out, y, y_held_out = train_test_split(
        *make_blobs(400, 7).tensors, test_size=160, random_state=seed
    )
    return (
        TensorDataset(x, y),
        TensorDataset(x_held_out[:80], y_held_out[:80]),
        TensorDataset(x_held_out[80:], y_held_out[80:]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("split", [split_into_subsets, split_into_tensor_copies])
def test_changed_split_is_rejected(split):
    def fit_with_seed(seed, *args, **options):
        train, val, _ = split(seed)
        return fit(*args, train=make_loader(train), val=make_loader(val), **options)

    bounds, model, pl_trainer = fit_with_seed(0)
    pl_trainer.save_checkpoint("end.ckpt")
    assert len(fit_with_seed(0, ckpt_path="end.ckpt", max_epochs=3)[0].history) == 3
    pl_trainer.test(model, make_loader(split(0)[2]), verbose=False)
    for leaking_call in (
        lambda: fit_with_seed(1, ckpt_path="end.ckpt", max_epochs=3),
        lambda: pl_trainer.test(model, make_loader(split(1)[2])),
        lambda: make_trainer(lb.GeneralizationBounds()).test(
            Net(), make_loader(split(1)[2]), ckpt_path="end.ckpt"
        ),
        lambda: fit_with_seed(1, bounds, model),
    ):
        with pytest.raises(ValueError, match="Seed the split"):
            leaking_call()
    assert fit_with_seed(1, bounds, Net())[0].report.risk_bound < 1


def test_discrete_data_and_equal_lengths_are_not_a_changed_split():
    def binarize(data):
        return TensorDataset((data.tensors[0] > 1).float(), data.tensors[1])

    first, second = (Subset(list(make_blobs(300, seed)), range(100)) for seed in (8, 9))
    for train, val, test in ([*map(binarize, (TRAIN, VAL, TEST))], (first, second, second)):
        bounds, model, trainer = fit(train=make_loader(train), val=make_loader(val))
        trainer.test(model, make_loader(test), verbose=False)
        assert bounds.test_report.risk_bound < 1


def test_natural_repeats_missed_by_tiny_validation_set_are_not_a_changed_split():
    codes = torch.randint(20_000, (25_000, 1), generator=torch.Generator().manual_seed(0))
    train, val, test = (make_loader(TensorDataset(part)) for part in codes.split([20_000, 1, 4999]))
    assert TrainingFingerprints.from_loaders(train, [val]) is None
    assert torch.isin(test.dataset.tensors[0], train.dataset.tensors[0]).float().mean() > 0.5


def test_overlap_is_detected_through_wrappers_and_subclasses():
    class LoaderWrapper:
        def __init__(self, inner):
            self.inner = inner

        def __iter__(self):
            return iter(self.inner)

    with pytest.raises(ValueError, match="also in the training data"):
        fit(train=LoaderWrapper(make_loader(TRAIN)), val=LoaderWrapper(make_loader(TRAIN)))
    dataset_class = type("Own", (FakeData,), {})
    assert SampleSet(dataset_class(9)).count_shared(SampleSet(dataset_class(9, transform=str))) == 9


def test_copy_of_validation_data_is_not_an_independent_test_set():
    bounds, _, pl_trainer = fit()
    pl_trainer.save_checkpoint("end.ckpt")
    new_bounds = lb.GeneralizationBounds(train_data=TRAIN)
    make_trainer(new_bounds).test(
        Net(), make_loader(make_blobs(101, 1), 7), ckpt_path="end.ckpt", verbose=False
    )
    assert new_bounds.test_report.share == bounds.report.share
    make_trainer(new_bounds).test(Net(), make_loader(make_blobs(101, 2)), ckpt_path="end.ckpt", verbose=False)
    assert new_bounds.test_report.share == 0.05


def test_threshold_sweep_spends_delta_and_keeps_best_report():
    bounds, model, trainer = fit()
    best_report = bounds.best_report
    model.forward = lambda x: model.net(x) + torch.tensor([1.0, 0, 0])
    trainer.validate(model, make_loader(VAL), verbose=False)
    assert bounds.report.share == 0.05 / 16
    del model.forward
    trainer.validate(model, make_loader(make_blobs(5000, 3), 5000), verbose=False)
    assert bounds.report.risk_bound < best_report.risk_bound
    assert (bounds.best_report, len(bounds.history)) == (best_report, 2)


def test_wrapped_plateau_scheduler_reduces_delta_in_later_fits():
    class SchedulerWrapper(LRScheduler):
        def __init__(self, optimizer):
            self.optimizer, self.inner = optimizer, ReduceLROnPlateau(optimizer)

        def step(self):
            self.inner.step(1.0)

    class ScheduledNet(Net):
        has_scheduler = True

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [SchedulerWrapper(optimizer)] * self.has_scheduler

    bounds, model, _ = fit(model=ScheduledNet())
    assert bounds.report.share == 0.05 / 4 / 8
    model.has_scheduler = False
    assert fit(bounds, model)[0].report.share == 0.05 / 4 / 2**2 / 8  # the second run on this data


class TextStream(IterableDataset):
    def __init__(self, is_sharded):
        self.is_sharded = is_sharded

    def __iter__(self):
        rows = [(f"text {row}", row // 2 % 10) for row in range(100)]
        return iter(rows[get_worker_info().id :: 2] if self.is_sharded else rows)


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [True, False])
def test_text_stream_must_be_sharded_across_workers(sharded):
    def count_samples():
        data = make_loader(TextStream(sharded), num_workers=2, collate_fn=default_collate)
        return lb.evaluate(
            None, None, data, step=lambda model, batch: batch[1] > 3, progress=False
        ).val_samples

    if sharded:
        assert count_samples() == 100
    else:
        with pytest.raises(ValueError, match="Every worker"):
            count_samples()


@pytest.mark.slow
def test_reloaded_three_way_split_is_rejected():
    class ResplittingDataModule(L.LightningDataModule):
        def train_dataloader(self):
            self.parts = split_into_subsets(self.trainer.current_epoch)
            return make_loader(self.parts[0])

        def val_dataloader(self):
            return make_loader(self.parts[1])

    pl_trainer = make_trainer(
        lb.GeneralizationBounds(), reload_dataloaders_every_n_epochs=1, num_sanity_val_steps=0
    )
    with pytest.raises(ValueError, match="Seed the split"):
        pl_trainer.fit(Net(), ResplittingDataModule())


def collate_blended(items):
    x, y = default_collate(items)
    return (x + x.roll(1, 0)) / 2, y


def make_val_with_duplicates(duplicate_count):
    """Return `VAL` preceded by the first `duplicate_count` samples of `TRAIN`."""
    return TensorDataset(
        *(torch.cat([a[:duplicate_count], b]) for a, b in zip(TRAIN.tensors, VAL.tensors, strict=True))
    )


@pytest.mark.parametrize(
    "make_train_loader",
    [
        lambda: make_loader(TRAIN, shuffle=True),
        lambda: make_loader(list(TRAIN), collate_fn=collate_blended),
        lambda: make_loader(StreamDataset(TRAIN)),
        lambda: {"only": make_loader(TRAIN)},
    ],
)
@pytest.mark.filterwarnings("ignore:.*only the hold-out keys")
def test_training_duplicates_are_counted_or_rejected(make_train_loader):
    class OptionalDictNet(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["only"] if isinstance(batch, dict) else batch, batch_idx)

    bounds, model, trainer = fit(
        model=OptionalDictNet(), train=make_train_loader(), val=make_loader(make_val_with_duplicates(7))
    )
    error_count = compute_errors(model, VAL).sum() + 7
    assert bounds.report.risk_bound == pytest.approx(reference.clopper_pearson(error_count, 108, 0.05 / 4))
    with pytest.raises(ValueError, match="90 equal a training sample"):
        trainer.test(model, make_loader(make_val_with_duplicates(90)))


@pytest.mark.filterwarnings("ignore:.*resuming from a checkpoint")
def test_duplicates_are_detected_after_resume_and_without_fit():
    options = {"val": make_loader(make_val_with_duplicates(7)), "val_check_interval": 2}
    fit(max_steps=5, **options)[2].save_checkpoint("middle.ckpt")
    resumed, model, _ = fit(
        train=make_loader(TRAIN, sampler=range(199, -1, -1)), ckpt_path="middle.ckpt", max_steps=6, **options
    )
    new_bounds = lb.GeneralizationBounds(train_data=TRAIN, train_samples=3)
    make_trainer(new_bounds).test(model, make_loader(make_val_with_duplicates(7)), verbose=False)
    assert resumed.report.copies == new_bounds.test_report.copies == 7


def test_duplicate_detection_does_not_reread_training_data():
    reads = []

    class CountingDataset(TensorDataset):
        def __getitem__(self, row):
            reads.append(row)
            return super().__getitem__(row)

    fit(train=make_loader(CountingDataset(*make_blobs(6000, 3).tensors), 500))
    assert len(reads) < 2 * 6000 + 3000  # Two epochs, and the samples of the leakage checks.


class OpaqueBatch:
    def __init__(self, items):
        self.x, self.y = default_collate(items)


@pytest.mark.parametrize(
    ("collate", "unpack", "duplicate_count"),
    [
        (OpaqueBatch, lambda batch: (batch.x, batch.y), 0),
        (lambda items: tuple(zip(*items, strict=True)), lambda batch: map(torch.stack, batch), 7),
        (
            lambda items: [t.movedim(0, -1) for t in default_collate(items)],
            lambda batch: (batch[0].T, batch[1]),
            7,
        ),
    ],
    ids=["an object", "a list of samples", "samples second"],
)
def test_alternative_batch_layouts(collate, unpack, duplicate_count):
    class UnpackingNet(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(list(unpack(batch)), batch_idx)

        validation_step = training_step

    train, val = (make_loader(data, collate_fn=collate) for data in (TRAIN, make_val_with_duplicates(7)))
    bounds, model, _ = fit(lb.GeneralizationBounds(cells=1), UnpackingNet(), train, val)
    assert bounds.report["estimate/val_loss"] == pytest.approx(
        compute_errors(model, make_val_with_duplicates(7)).mean()
    )
    assert bounds.report.copies == duplicate_count
