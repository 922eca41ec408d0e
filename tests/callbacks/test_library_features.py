"""Features of Python, Lightning and torch that ordinary programs use, with both callbacks."""

import copy
import itertools
import pickle
import sys
from datetime import timedelta
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import Subset, TensorDataset, default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

import lightning_bounds as lb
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

LEARNING_RATES = lb.Grid(lr=[1e-6, 0.1])
UNLABELLED = TensorDataset(make_blobs(150, 3).tensors[0])


class CollatingDataModule(L.LightningDataModule):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def collate(self, samples):
        return default_collate(samples)

    def train_dataloader(self):
        return make_loader(TRAIN, collate_fn=self.collate, **self.options)

    def val_dataloader(self):
        return make_loader(VAL, collate_fn=self.collate, **self.options)


@pytest.fixture
def forkserver():
    context = torch.multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lightning_bounds.callbacks._model_selection", "torchvision"])
    return context


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*persistent_workers")
@pytest.mark.parametrize("stacked", [True, False])
def test_loader_workers_can_unpickle_trainer(forkserver, stacked):
    def fit_with_loader_options(**options):
        bounds = lb.GeneralizationBounds(inputs=lambda batch: batch[0])
        selection = lb.ModelSelection(
            LEARNING_RATES, build=lambda values: Net(**values), cv=2, stacked=stacked, max_seconds=1e6
        )
        datamodule = CollatingDataModule(**options)
        make_trainer(selection, bounds, max_epochs=1).fit(Net(), datamodule)
        assert len(list(datamodule.val_dataloader())) == 4
        return selection.result.fold_risks.tolist(), bounds.report

    assert (
        fit_with_loader_options(num_workers=1, multiprocessing_context=forkserver)
        == fit_with_loader_options()
    )


def test_callbacks_can_be_pickled_and_copied_in_any_hook():
    callbacks, clones = [lb.ModelSelection(LEARNING_RATES, cv=2), lb.GeneralizationBounds()], []

    def copy_callbacks(*_):
        clones.extend([pickle.loads(pickle.dumps(callbacks)), copy.deepcopy(callbacks)])

    hooks = ["on_train_batch_end", "on_validation_batch_end", "on_validation_end", "on_fit_end"]
    model = Net()
    probe = LambdaCallback(**dict.fromkeys(hooks, copy_callbacks))
    make_trainer(*callbacks, probe, max_epochs=1).fit(model, make_loader(TRAIN, 100), make_loader(VAL, 60))
    selection, bounds = clones[-2]
    assert (selection.result.best, bounds.report) == ({"lr": 0.1}, callbacks[1].report)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_type_checking_only_annotations_are_supported():
    class Settings:
        def __init__(self, lr: Real = 0.1):  # noqa: F821
            self.lr = lr

    class AnnotatedNet(Net):
        def __init__(self, settings: Configuration):  # noqa: F821
            super().__init__(lr=settings.lr)
            self.settings = settings

        def forward(self, x: Inputs) -> Outputs:  # noqa: F821
            return self.net(x)

    selection = lb.ModelSelection(lb.Grid({"settings.lr": [1e-6, 0.1]}), cv=2, journal="journal")
    bounds, model, _ = fit(model=AnnotatedNet(Settings()), extra_callbacks=[selection])
    assert model.lr == 0.1
    assert bounds.report["estimate/val_loss"] == pytest.approx(compute_errors(model, VAL).mean())

    class KeywordLinear(nn.Linear):
        def forward(self, x: Inputs, labels: Targets = None):  # noqa: F821
            logits = super().forward(x)
            return logits if labels is None else F.cross_entropy(logits, labels)

    network, rows = KeywordLinear(6, 3), [{"x": x, "labels": y} for x, y in VAL]
    report = lb.evaluate(network, None, rows, progress=False)
    assert report["estimate/val_loss"] == pytest.approx(compute_errors(network, VAL).mean())


@pytest.mark.parametrize("every_n_epoch", [1, None])
def test_validation_by_duration(every_n_epoch):
    checkpoint = ModelCheckpoint(monitor="risk_bound")
    stopping = EarlyStopping("val_loss", patience=100, check_on_train_epoch_end=False)
    selection = lb.ModelSelection(LEARNING_RATES, cv=2)
    options = {"val_check_interval": timedelta(microseconds=1), "check_val_every_n_epoch": every_n_epoch}
    bounds, *_ = fit(extra_callbacks=[selection, checkpoint, stopping], **options)
    assert selection.result.best == {"lr": 0.1}
    assert len(bounds.history) == 14
    best = Net.load_from_checkpoint(checkpoint.best_model_path)
    assert bounds.best_report["estimate/val_loss"] == pytest.approx(compute_errors(best, VAL).mean())


def create_module(run_step):
    return type("Combined", (Net,), dict.fromkeys(["validation_step", "test_step"], run_step))()


def score_labelled(self, batch, batch_idx):
    self(batch["unlabelled"][0])
    inputs, targets = batch["labelled"]
    self.log("val_loss", F.cross_entropy(self(-inputs), targets))


def score_concatenated(self, batch, batch_idx):
    inputs, targets = batch["labelled"]
    F.cross_entropy(self(torch.cat([batch["unlabelled"][0], -inputs]))[-len(inputs) :], targets)


@pytest.mark.parametrize("run_step", [score_labelled, score_concatenated])
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle"])
def test_combined_loader_counts_each_scored_sample_once(run_step, index, mode):
    items = [
        ("labelled", make_loader(VAL)),
        ("unlabelled", make_loader(UNLABELLED, 32 if mode == "max_size_cycle" else 75)),
    ]
    combined = CombinedLoader(dict(items[::-1] if index else items), mode)
    bounds, model, trainer = fit(
        model=create_module(run_step), val=combined, extra_callbacks=[ModelCheckpoint(monitor="risk_bound")]
    )
    negated = TensorDataset(-VAL.tensors[0], VAL.tensors[1])
    assert list(bounds.reports) == [0]
    assert bounds.report.risk_bound == pytest.approx(compute_expected_bound(model, 0.05 / 4, negated))
    assert bounds.report.train_samples > 0
    trainer.test(model, CombinedLoader({**dict(items), "labelled": make_loader(TEST)}, mode), verbose=False)
    assert bounds.test_report.val_samples == len(TEST)


def test_combined_loader_bounds_each_labelled_loader_separately():
    def score_both(self, batch, batch_idx):
        sum(F.cross_entropy(self(inputs), targets) for inputs, targets in batch)

    bounds, model, _ = fit(
        model=create_module(score_both), val=CombinedLoader([make_loader(VAL), make_loader(TEST)])
    )
    actual = [report["estimate/val_loss"] for report in bounds.reports.values()]
    assert actual == pytest.approx([compute_errors(model, dataset).mean() for dataset in (VAL, TEST)])


@pytest.mark.parametrize("step", [None, lambda module, batch: module(batch[0]).argmax(1) != batch[1]])
def test_transfer_hooks_receive_combined_batch(step):
    class NegatingNet(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            if isinstance(batch, dict):
                batch["labelled"][0].neg_()
            return batch

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch["labelled"], batch_idx)

    combined = CombinedLoader({"unlabelled": make_loader(UNLABELLED), "labelled": make_loader(VAL)})
    bounds, model, _ = fit(lb.GeneralizationBounds(step=step), NegatingNet(), val=combined)
    negated = TensorDataset(-VAL.tensors[0], VAL.tensors[1])
    assert bounds.report["estimate/val_loss"] == pytest.approx(compute_errors(model, negated).mean())


def test_step_mixing_combined_loaders_is_rejected():
    def score_centred(self, batch, batch_idx):
        (inputs, targets), (unlabelled_inputs,) = batch
        F.cross_entropy(self(inputs - unlabelled_inputs.mean(0)), targets)

    with pytest.raises(ValueError, match="depends on the batches of another loader.*step="):
        fit(
            model=create_module(score_centred),
            val=CombinedLoader([make_loader(VAL), make_loader(UNLABELLED)]),
        )


@pytest.mark.parametrize("score", ["val_loss", "loss"])
def test_selection_with_combined_validation_loader(score):
    class CombinedBatchNet(Net):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch["labelled"], batch_idx)

    def compute_fold_risks(module, validation, **options):
        selection = lb.ModelSelection(LEARNING_RATES, cv=2, **options)
        make_trainer(selection).fit(module, make_loader(TRAIN), validation)
        return selection.result.fold_risks

    combined = CombinedLoader({"labelled": make_loader(VAL), "unlabelled": make_loader(UNLABELLED)})
    with pytest.raises((RuntimeError, TypeError), match="CombinedLoader.*Pass step="):
        compute_fold_risks(CombinedBatchNet(), combined, score=score)
    actual = compute_fold_risks(
        CombinedBatchNet(), combined, step=lambda module, batch: module(batch[0]).argmax(1) != batch[1]
    )
    np.testing.assert_allclose(actual, compute_fold_risks(Net(), make_loader(VAL)))


class TaggedTensor(torch.Tensor):
    """Redefines tensor methods with narrower arguments, as MONAI's MetaTensor does."""

    def new_empty(self, size):
        return torch.empty(*size).as_subclass(TaggedTensor)

    def __array__(self):
        return self.as_subclass(torch.Tensor).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [None, False])
@pytest.mark.parametrize(
    ("convert", "collate"),
    [
        (lambda tensor: tensor.as_subclass(TaggedTensor), None),
        (tv_tensors.Mask, lambda samples: [tv_tensors.Mask(part) for part in default_collate(samples)]),
    ],
)
def test_tensor_subclasses_match_plain_tensors(convert, collate, stacked):
    def compute_results(convert, collate):
        def create_loader(dataset):
            return make_loader(
                [(convert(x.view(1, 2, 3)), convert(y.view(1, 1))) for x, y in dataset], collate_fn=collate
            )

        bounds = lb.GeneralizationBounds(metrics=["balanced_accuracy"])
        selection = lb.ModelSelection(LEARNING_RATES, cv=2, stacked=stacked, journal=f"journal_{id(convert)}")
        torch.manual_seed(0)
        model = TargetFlatteningNet(nn.Sequential(nn.Flatten(), nn.Linear(6, 3)))
        fit(bounds, model, create_loader(TRAIN), create_loader(VAL), [selection])
        report = lb.evaluate(model, create_loader(TRAIN), create_loader(TEST), loss="brier", progress=False)
        bounds.report.to_html("report.html")
        return [*selection.result.fold_risks.ravel(), *bounds.report.values.values(), *report.values.values()]

    assert compute_results(convert, collate) == pytest.approx(compute_results(torch.clone, None), rel=1e-5)


class TargetFlatteningNet(Net):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1].flatten())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


def test_step_may_transform_tv_tensors():
    class CroppingNet(Net):
        def training_step(self, batch, batch_idx):
            images, masks = v2.CenterCrop(2)(*batch)
            return F.cross_entropy(self(images), masks)

        def validation_step(self, batch, batch_idx):
            images, masks = v2.CenterCrop(2)(*batch)
            self.log("error", (self(images).argmax(1) != masks).float().mean())
            self.training_step(batch, batch_idx)

    def collate(samples):
        (images,) = default_collate(samples)
        return tv_tensors.Image(images), tv_tensors.Mask((images[:, 0] > 0).long())

    images = torch.randn(2, 40, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    train, validation = (make_loader(TensorDataset(part), 20, collate_fn=collate) for part in images)
    bounds, _, trainer = fit(model=CroppingNet(nn.Conv2d(3, 2, 1)), train=train, val=validation)
    assert bounds.report["estimate/val_loss"] == pytest.approx(trainer.callback_metrics["error"].item())


class CollateScalingNet(Net):
    def __init__(self, scale=0.1):
        super().__init__(nn.Linear(6, 3, bias=False))
        nn.init.zeros_(self.net.weight)
        self.scale = scale

    def collate(self, samples):
        inputs, targets = default_collate(samples)
        return self.scale * inputs, targets


@pytest.mark.parametrize("stacked", [None, False])
def test_collate_method_is_rebound_to_each_candidate(stacked):
    scales, rows = [0.3, 2.0], np.arange(len(TRAIN))
    folds, expected = [(rows[:100], rows[100:]), (rows[100:], rows[:100])], []
    for scale, (train_rows, test_rows) in itertools.product(scales, folds):
        model = CollateScalingNet(scale)
        make_trainer().fit(model, make_loader(Subset(TRAIN, train_rows), collate_fn=model.collate))
        expected.append(model.training_step(model.collate([TRAIN[row] for row in test_rows]), 0).item())
    model, space = CollateScalingNet(), lb.Grid(scale=scales)
    selection = lb.ModelSelection(space, cv=folds, loss="cross_entropy", stacked=stacked, search="exhaustive")
    make_trainer(selection).fit(
        model, *(make_loader(dataset, collate_fn=model.collate) for dataset in (TRAIN, VAL))
    )
    np.testing.assert_allclose(selection.result.fold_risks.ravel(), expected, rtol=1e-4)
    assert model.scale == 2.0


class HyperparameterNet(Net):
    def __init__(self, lr=0.5):
        super().__init__(lr=lr)
        self.save_hyperparameters()


@pytest.mark.parametrize("logger_class", [TensorBoardLogger, CSVLogger])
def test_hparams_yaml_contains_selected_values(logger_class):
    logger = logger_class("logs")
    make_trainer(lb.ModelSelection(LEARNING_RATES, cv=2), logger=logger).fit(
        HyperparameterNet(), make_loader(TRAIN), make_loader(VAL)
    )
    assert yaml.safe_load((Path(logger.log_dir) / "hparams.yaml").read_text()) == {"lr": 0.1}
