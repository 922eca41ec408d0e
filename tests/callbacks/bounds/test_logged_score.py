"""`score=` bounds what the step logs. The expected values come from literal formulas on the whole dataset."""

from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.metrics import accuracy_score
from torch import nn
from torch.utils.data import TensorDataset, default_collate
from torchmetrics.functional import classification

import lightning_bounds as lb
from tests import reference
from tests.callbacks.bounds.helpers import (
    TEST,
    TRAIN,
    VAL,
    Net,
    count_network_rows,
    fit,
    make_blobs,
    make_loader,
    make_trainer,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*only the hold-out keys"),
    pytest.mark.usefixtures("seeded_torch"),
]
X, Y = VAL.tensors
BIAS = torch.tensor([1.5, 0, 0])
GLOBAL_ACCURACY = torchmetrics.Accuracy("multiclass", num_classes=3)


class LoggingNet(Net):
    """A module that logs `compute_value(self, x, y)` as `value`."""

    def __init__(self, compute_value, net=None):
        super().__init__(net)
        self.compute_value = compute_value
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def validation_step(self, batch, batch_idx):
        self.log("value", self.compute_value(self, *batch), batch_size=len(batch[1]))


def update_and_return_metric(self, x, y):
    self.accuracy.update(self(x) + BIAS, y)
    return self.accuracy


ACCURACIES = {
    "torch": lambda self, x, y: ((self(x) + BIAS).argmax(1) == y).float().mean(),
    "scikit-learn": lambda self, x, y: accuracy_score(y, (self(x).numpy() + BIAS.numpy()).argmax(1)),
    "python": lambda self, x, y: (
        sum(int((row + BIAS).argmax() == label) for row, label in zip(self(x), y, strict=True)) / len(y)
    ),
    "functional": lambda self, x, y: classification.accuracy(self(x) + BIAS, y, "multiclass", num_classes=3),
    "metric forward": lambda self, x, y: self.accuracy(self(x) + BIAS, y),
    "metric object": update_and_return_metric,
    "squeeze": lambda self, x, y: ((self(x).squeeze() + BIAS).argmax(1) == y).float().mean(),
    "flattened outputs": lambda self, x, y: (
        ((self.net(x.repeat(2, 1))[len(x) :] + BIAS).argmax(1) == y).float().mean()
    ),
}


def make_bounds(**options):
    return lb.GeneralizationBounds(**{"score": "value", "mode": "max", "loss_range": (0, 1), **options})


def compute_accuracy(model, dataset):
    return ((model(dataset.tensors[0]) + BIAS).argmax(1) == dataset.tensors[1]).double().mean().item()


@pytest.mark.parametrize("name", ACCURACIES)
def test_estimate_equals_the_logged_accuracy(name):
    bounds, model, trainer = fit(make_bounds(train_samples=40), LoggingNet(ACCURACIES[name]), max_epochs=1)
    report, expected = bounds.report, compute_accuracy(model, VAL)
    assert report["estimate/value"] == pytest.approx(expected)
    assert trainer.callback_metrics["value"].item() == pytest.approx(expected)
    assert (
        expected - 0.2
        < report["value_bound"]
        == 1 - report.risk_bound
        < compute_accuracy(model, make_blobs(50_000, 9))
    )
    assert trainer.callback_metrics["value_bound"].item() <= report["value_bound"]
    assert "the true mean of value is at least" in report.guarantee


def test_network_runs_once_per_batch():
    model = LoggingNet(ACCURACIES["scikit-learn"])
    get_row_count = count_network_rows(model.net[0])
    lb.evaluate(
        model,
        None,
        make_blobs(640, 1),
        score="value",
        mode="max",
        loss_range=(0, 1),
        batch_size=32,
        natural_repeats=True,  # This skips the search for unread columns, which runs the network too.
        progress=False,
    )
    assert 640 < get_row_count() < 640 + 3 * 32


@pytest.mark.parametrize("name", ["torch", "scikit-learn", "metric object"])
def test_outputs_of_the_trainer_are_reused(name):
    model, dataset = LoggingNet(ACCURACIES[name]), make_blobs(640, 1)
    get_row_count, bounds = count_network_rows(model.net[0]), make_bounds(natural_repeats=True)
    make_trainer(bounds).validate(model, make_loader(dataset), verbose=False)
    assert 640 < get_row_count() < 640 + 5 * 32
    assert bounds.report["estimate/value"] == pytest.approx(compute_accuracy(model, dataset))


def test_step_in_torch_runs_on_all_samples_at_once():
    calls = SimpleQueue()

    def compute_value(self, x, y):
        calls.put(None)
        return self(x).softmax(1).gather(1, y[:, None]).mean()

    model, (x, y) = LoggingNet(compute_value), make_blobs(2000, 1).tensors
    report = lb.evaluate(model, None, (x, y), score="value", mode="max", loss_range=(0, 1), progress=False)
    assert calls.qsize() < 100
    losses = 1 - model(x).softmax(1)[range(2000), y].detach()
    expected = lb.evaluate(
        lambda values: values,
        None,
        (losses, losses),
        loss=lambda values, _: values,
        natural_repeats=True,
        loss_range=(0, 1),
        progress=False,
    )
    assert report.risk_bound == pytest.approx(expected.risk_bound)


def test_value_from_an_inner_hook_is_not_replayed():
    def compute_value(self, x, y):
        self(x)
        return (self.features[:, 0] > 0).float().mean()

    model = LoggingNet(compute_value)
    model.net[0].register_forward_hook(lambda layer, inputs, output: setattr(model, "features", output))
    make_trainer(bounds := make_bounds(max_validations=1)).validate(model, make_loader(VAL), verbose=False)
    error_count = (model.net[0](X)[:, 0] <= 0).sum().item()
    assert bounds.report.risk_bound == pytest.approx(
        reference.clopper_pearson(error_count, 101, 0.025), rel=1e-3
    )


def test_per_image_dice_picks_the_checkpoint():
    def compute_dice(model, x, masks):
        predicted = (model(x) > 0).float()
        return (2 * (predicted * masks).sum(1) + 1) / (predicted.sum(1) + masks.sum(1) + 1)

    class Segmenter(Net):
        def training_step(self, batch, batch_idx):
            return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            self.log_dict({"val/dice": compute_dice(self, *batch).mean()})

        test_step = validation_step

    train, val, test = (
        TensorDataset(data.tensors[0], (data.tensors[0] > 0.5).float()) for data in (TRAIN, VAL, TEST)
    )
    checkpoint = ModelCheckpoint(monitor="val/dice_bound", mode="max")
    bounds = lb.GeneralizationBounds(score="val/dice", loss_range=(0, 1), train_samples=0)
    _, model, trainer = fit(
        bounds, Segmenter(nn.Linear(6, 6)), make_loader(train), make_loader(val), [checkpoint], max_epochs=3
    )
    assert bounds.report["estimate/val/dice"] == pytest.approx(
        compute_dice(model, *val.tensors).mean().item()
    )
    assert bounds.best_report["val/dice_bound"] == max(row["val/dice_bound"] for row in bounds.history)
    assert bounds.best_report.checkpoint == checkpoint.best_model_path
    trainer.test(model, make_loader(test), verbose=False)
    assert trainer.callback_metrics["test_estimate/val/dice"] == pytest.approx(
        compute_dice(model, *test.tensors).mean()
    )
    loaded = lb.BoundReport.from_json(bounds.best_report.to_json())
    assert (loaded, loaded.score_mode) == (bounds.best_report, "max")
    assert "Mean val/dice" in loaded.to_html()
    with pytest.raises(ValueError, match="Use mode='max'"):
        fit(bounds, model, make_loader(train), make_loader(val), [ModelCheckpoint(monitor="val/dice_bound")])


@pytest.mark.parametrize(
    "compute_value",
    [
        lambda self, x, y: classification.auroc(self(x)[:, 0], (y == 0).long(), "binary"),
        lambda self, x, y: classification.f1_score(
            self(x).argmax(1), y, "multiclass", num_classes=3, average="macro"
        ),
        lambda self, x, y: self(x).softmax(1)[:, 0].square().mean().sqrt(),
        lambda self, x, y: self(x).softmax(1)[:, 0].sum() / 100,
        lambda self, x, y: (
            (self(x + 0.01 * torch.randn_like(x)).sigmoid()[:, 0] * (y == 0)).square().mean().sqrt()
        ),
        lambda self, x, y: self(x - x.mean(0)).softmax(1)[:, 0].mean(),
    ],
    ids=["auroc", "macro f1", "root", "sum", "noisy root", "batch statistics"],
)
@pytest.mark.filterwarnings("ignore:No (positive|negative) samples")
def test_value_that_is_no_mean_is_rejected_before_training(compute_value):
    model = LoggingNet(compute_value)
    with pytest.raises(
        ValueError, match=r"not the mean of its values on single samples.*metrics=\['auroc'\]"
    ):
        fit(make_bounds(), model)
    assert model.trainer.global_step == 0


def test_running_average_is_rejected():
    def update_running_average(self, x, y):
        self.average = 0.9 * self.average + 0.1 * self(x).softmax(1)[:, 0].mean()
        return self.average

    model = LoggingNet(update_running_average)
    model.average = 0
    with pytest.raises(ValueError, match="depends on earlier steps"):
        fit(make_bounds(), model)


def test_pooled_metric_is_rejected_with_one_sample_per_batch():
    def update_rmse(self, x, y):
        self.rmse.update(self(x).softmax(1)[:, 0], (y == 0).float())
        return self.rmse

    model = LoggingNet(update_rmse)
    model.rmse = torchmetrics.MeanSquaredError(squared=False)
    with pytest.raises(ValueError, match="not the mean"):
        make_trainer(make_bounds(mode="min")).validate(model, make_loader(VAL, 1), verbose=False)


def test_metric_attribute_and_returned_loss_are_keys():
    class EpochEndNet(LoggingNet):
        def validation_step(self, batch, batch_idx):
            update_and_return_metric(self, *batch)
            return F.cross_entropy(self(batch[0]), batch[1])

    model = EpochEndNet(None)
    report = lb.evaluate(model, None, VAL, score="accuracy", loss_range=(0, 1), progress=False)
    assert report["estimate/accuracy"] == pytest.approx(compute_accuracy(model, VAL))
    report = lb.evaluate(model, None, VAL, score="loss", loss_range=(0, 5), progress=False)
    assert report["estimate/loss"] == pytest.approx(F.cross_entropy(model(X), Y).item())
    assert report["loss_bound"] == report.risk_bound
    assert not model.accuracy.update_called
    with pytest.raises(ValueError, match=r"It has \['accuracy', 'loss'\]"):
        lb.evaluate(model, None, VAL, score="val_loss", progress=False)


def test_samples_that_the_step_excludes_do_not_count():
    model = LoggingNet(lambda self, x, y: (self(x).argmax(1) == y)[y > 0].float().mean())
    report = lb.evaluate(model, None, VAL, score="value", mode="max", loss_range=(0, 1), progress=False)
    assert report.val_samples == (Y > 0).sum()
    assert report["estimate/value"] == pytest.approx((model(X).argmax(1) == Y)[Y > 0].double().mean().item())


def test_stochastic_step_draws_noise_for_each_sample():
    model = LoggingNet(lambda self, x, y: (self(x)[:, 0] * 0 + torch.rand(len(x))).mean())
    report = lb.evaluate(
        model, None, make_blobs(1000, 1), score="value", mode="min", loss_range=(0, 1), progress=False
    )
    assert report["estimate/value"] == pytest.approx(0.5, abs=0.03)
    assert 0.5 < report["value_bound"] < 0.55


@pytest.mark.parametrize("batch_size", [2, 3, 8])
def test_batches_of_lists_as_in_detection(batch_size):
    class Detector(Net):
        def validation_step(self, batch, batch_idx):
            images, targets = batch
            hits = [
                self(image.mean(0)).argmax() == target["labels"][0]
                for image, target in zip(images, targets, strict=True)
            ]
            self.log("acc", torch.stack(hits).float().mean(), batch_size=len(hits))

    rows = [(x.repeat(3, 1), {"labels": y.repeat(index % 2 + 1)}) for index, (x, y) in enumerate(VAL)]
    model, bounds = Detector(), lb.GeneralizationBounds(score="acc", loss_range=(0, 1), cells=1)
    loader = make_loader(rows, batch_size, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    make_trainer(bounds).validate(model, loader, verbose=False)
    assert bounds.report["estimate/acc"] == pytest.approx((model(X).argmax(1) == Y).double().mean().item())


def test_batch_that_cannot_be_divided_is_rejected():
    class GraphBatch:
        def __init__(self, rows):
            self.x, self.y = default_collate(rows)

    class GraphNet(Net):
        def validation_step(self, batch, batch_idx):
            self.log("acc", (self(batch.x).argmax(1) == batch.y).float().mean(), batch_size=len(batch.y))

    bounds = lb.GeneralizationBounds(score="acc", loss_range=(0, 1), cells=1, inputs=lambda batch: batch.x)
    with pytest.raises(ValueError, match="GraphBatch cannot be divided"):
        make_trainer(bounds).validate(GraphNet(), make_loader(VAL, collate_fn=GraphBatch), verbose=False)


@pytest.mark.parametrize("kind", ["functional", "metric object", "noisy"])
def test_binary_metric_reads_single_logits_as_logits(kind):
    def compute_value(self, x, y):
        logits = x[:, 0] + (1e-3 * torch.rand(len(x)) if kind == "noisy" else 0)
        if kind != "metric object":
            return classification.binary_accuracy(logits, y)
        self.accuracy.update(logits, y)
        return self.accuracy

    # As a probability, a logit of 0.2 would predict the other class.
    logits = torch.full((256,), 3.0).index_fill(0, torch.arange(0, 256, 8), 0.2) + torch.arange(256) / 1e4
    model = LoggingNet(compute_value)
    model.accuracy = torchmetrics.Accuracy("binary")
    data = (logits[:, None], (logits > 1).long())
    report = lb.evaluate(
        model, None, data, score="value", mode="max", loss_range=(0, 1), batch_size=32, progress=False
    )
    assert report["estimate/value"] == 7 / 8


class CollectingNet(Net):
    """A module that collects its step's outputs, and logs `compute_value(predicted, y)` at the end of the epoch."""

    def __init__(self, compute_value, clearing_hook="on_validation_epoch_end"):
        super().__init__()
        self.compute_value, self.clearing_hook, self.outputs = compute_value, clearing_hook, []

    def on_validation_start(self):
        if self.clearing_hook == "on_validation_start":
            self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append(((self(batch[0]) + BIAS).argmax(1), batch[1]))

    def on_validation_epoch_end(self):
        predicted, y = map(torch.cat, zip(*self.outputs, strict=True))
        if self.clearing_hook == "on_validation_epoch_end":
            self.outputs.clear()
        if not self.trainer.sanity_checking:
            np.savetxt("predictions.txt", predicted)
            self.log("value", self.compute_value(predicted, y))


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize("clearing_hook", ["on_validation_epoch_end", "on_validation_start"])
def test_key_from_collected_outputs(clearing_hook, batch_size):
    model = CollectingNet(lambda predicted, y: (predicted.numpy() == y.numpy()).mean(), clearing_hook)
    bounds, _, trainer = fit(
        make_bounds(train_samples=20), model, val=make_loader(VAL, batch_size), max_epochs=1
    )
    expected = compute_accuracy(model, VAL)
    assert bounds.report["estimate/value"] == pytest.approx(expected)
    assert trainer.callback_metrics["value"].item() == pytest.approx(expected)
    report = lb.evaluate(model, None, TEST, score="value", mode="max", loss_range=(0, 1), progress=False)
    assert report["estimate/value"] == pytest.approx(compute_accuracy(model, TEST))
    assert len(Path("predictions.txt").read_text().split()) == 101


@pytest.mark.parametrize("logs_object", [False, True])
def test_key_from_a_metric_at_the_end_of_the_epoch(logs_object):
    class MetricNet(LoggingNet):
        def validation_step(self, batch, batch_idx):
            update_and_return_metric(self, *batch)

        def on_validation_epoch_start(self):
            self.accuracy.reset()

        def on_validation_epoch_end(self):
            self.log("value", self.accuracy if logs_object else self.accuracy.compute())

    bounds, model, _ = fit(make_bounds(train_samples=20), MetricNet(None), max_epochs=1)
    assert bounds.report["estimate/value"] == pytest.approx(compute_accuracy(model, VAL))


@pytest.mark.parametrize(
    ("compute_value", "clearing_hook", "batch_size", "message"),
    [
        (lambda p, y: (p == y).float().mean().sqrt(), "on_validation_epoch_end", 32, "not the mean"),
        (lambda p, y: (p == y).float().mean().sqrt(), "on_validation_epoch_end", 1, "not the mean"),
        (lambda p, y: (p == y).float().mean(), None, 32, "depends on earlier steps"),
        (lambda p, y: Path("predictions.txt").unlink() or 0.5, "on_validation_epoch_end", 32, "calls unlink"),
    ],
    ids=["root", "root of single samples", "never cleared", "deletes a file"],
)
def test_invalid_key_at_the_end_of_the_epoch_is_rejected(compute_value, clearing_hook, batch_size, message):
    with pytest.raises(ValueError, match=message):
        fit(make_bounds(), CollectingNet(compute_value, clearing_hook), val=make_loader(VAL, batch_size))


def test_global_metric_is_read_without_the_earlier_batches():
    model = LoggingNet(
        lambda self, x, y: (GLOBAL_ACCURACY.update(self(x) + BIAS, y), GLOBAL_ACCURACY.compute())[1]
    )
    GLOBAL_ACCURACY.reset()
    make_trainer(bounds := make_bounds()).validate(model, make_loader(VAL), verbose=False)
    assert bounds.report["estimate/value"] == pytest.approx(compute_accuracy(model, VAL))
    assert GLOBAL_ACCURACY.update_count == 4


def test_noisy_root_is_rejected_once_the_errors_differ():
    def compute_value(self, x, y):
        noise = 0.01 * torch.rand(len(x))
        return (0.5 + noise - 0.5 * (y > 0) * (self.current_epoch > 0)).square().mean().sqrt()

    with pytest.raises(ValueError, match="not the mean"):
        fit(make_bounds(), LoggingNet(compute_value))


def test_batch_of_graphs_is_divided():
    class GraphBatch:
        """The part of PyTorch Geometric's `Batch` that joins and separates graphs."""

        def __init__(self, graphs):
            self.graphs, self.y = graphs, torch.stack([y for _, y in graphs])
            self.nodes = torch.cat([nodes for nodes, _ in graphs])

        from_data_list = classmethod(lambda cls, graphs: cls(graphs))

        def get_example(self, index):
            return self.graphs[index]

    class GraphNet(Net):
        def validation_step(self, batch, batch_idx):
            parts = self(batch.nodes).split([len(nodes) for nodes, _ in batch.graphs])
            logits = torch.stack([part.mean(0) for part in parts])
            self.log("value", ((logits + BIAS).argmax(1) == batch.y).float().mean(), batch_size=len(batch.y))

    graphs = [(x.repeat(1 + index % 3, 1), y) for index, (x, y) in enumerate(VAL)]
    model, bounds = GraphNet(), make_bounds(cells=1, max_validations=1)
    make_trainer(bounds).validate(model, make_loader(graphs, collate_fn=GraphBatch), verbose=False)
    error_count = round(101 * (1 - compute_accuracy(model, VAL)))
    assert bounds.report.risk_bound == pytest.approx(
        reference.clopper_pearson(error_count, 101, 0.025), rel=1e-3
    )


def test_masks_on_one_graph_are_rejected_with_the_reason():
    loader = make_loader([(X, Y)], 1, collate_fn=lambda rows: rows[0])
    with pytest.raises(ValueError, match="node masks on one graph.*whole graphs or series"):
        fit(train=loader, val=loader, num_sanity_val_steps=0)


def test_compare_ranks_by_a_maximized_score():
    trained = fit(model=Net())[1].net
    models = {
        "untrained": LoggingNet(ACCURACIES["torch"]),
        "trained": LoggingNet(ACCURACIES["torch"], trained),
    }
    comparison = lb.compare(models, None, VAL, score="value", mode="max", loss_range=(0, 1), progress=False)
    assert comparison.best == "trained"
    np.testing.assert_allclose(
        [comparison[name]["estimate/value"] for name in models],
        [compute_accuracy(model, VAL) for model in models.values()],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "value"}, "Pass mode='max'"),
        ({"score": "val_acc"}, "finite loss_range"),
        ({"score": "val_loss", "loss": "brier"}, "only one"),
        ({"score": "risk", "mode": "min"}, "own keys"),
        ({"mode": "max"}, "score=, which is missing"),
        ({"score": 3}, "must be a key"),
    ],
)
def test_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        lb.GeneralizationBounds(**options)
