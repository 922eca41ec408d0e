"""The estimates equal the module's own logged metrics, or the callback warns or raises."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import R2Score
from torchmetrics import classification as tm

import lightning_bounds as lb
from lightning_bounds._metric_names import is_maximized
from lightning_bounds.callbacks.bounds._logged_metrics import find_named_metric
from tests.bounds.tasks import TASKS, StepModule
from tests.callbacks.bounds.helpers import Net, StreamDataset, make_loader, make_trainer

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*only the hold-out keys"),
    pytest.mark.usefixtures("seeded_torch"),
]
MISMATCH_TEXT = "does not cover the logged"


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.weight


class MetricNet(Net):
    """A module whose outputs equal its inputs, and whose step is `run_step(module, outputs, target, batch_idx)`."""

    def __init__(self, run_step, metric=None):
        super().__init__(Scale(), lr=0)
        self.run_step, self.metric = run_step, metric

    def training_step(self, batch, batch_idx):
        return self(batch[0]).mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.run_step(self, self(batch[0]), batch[1], batch_idx)

    test_step = validation_step

    def log_metric(self, key, outputs, target):
        self.metric.update(outputs, target)
        self.log(key, self.metric)


def validate(module, data, callbacks=(), batch_size=100, **options):
    """Return the report and the logged values of one validation."""
    bounds, loader = lb.GeneralizationBounds(**options), make_loader(TensorDataset(*data), batch_size)
    (logged,) = make_trainer(*callbacks, bounds).validate(module, loader, verbose=False)
    return bounds.report, logged


def make_class_data(size, class_count, *shape):
    y = torch.randint(class_count, (size, *shape))
    return torch.randn(size, class_count, *shape) + 2 * F.one_hot(y, class_count).movedim(-1, 1), y


def make_binary_data(*shape, rate=0.3):
    y = (torch.rand(shape) < rate).float()
    return torch.randn(shape) + 2 * y - 1, y


def list_mismatches(report):
    return [caution for caution in report.cautions if MISMATCH_TEXT in caution]


def test_metric_with_ignore_index_keeps_the_temperature():
    def run_step(module, logits, y, _):
        F.cross_entropy(logits / 3, y)
        module.log_metric("ece", logits / 3, y)

    module = MetricNet(run_step, tm.MulticlassCalibrationError(4, ignore_index=-100))
    report, logged = validate(module, make_class_data(300, 4), metrics=["ece"])
    assert report["estimate/ece"] == pytest.approx(logged["ece"], abs=1e-5)


@pytest.mark.parametrize("scale", [1, 2])
def test_indexed_probabilities_match_the_metric(scale):
    def run_step(module, logits, y, _):
        probabilities = (logits if scale == 1 else scale * logits + 1).sigmoid()
        F.binary_cross_entropy(probabilities[y >= 0], y[y >= 0])
        module.log_metric("val_iou", probabilities, y.int())

    x, y = make_binary_data(200, 1, 4, 4)
    y[::2, :, 0] = -1
    report, logged = validate(
        MetricNet(run_step, tm.BinaryJaccardIndex(ignore_index=-1)), (x, y), metrics=["iou"]
    )
    assert report["estimate/iou"] == pytest.approx(logged["val_iou"])


@pytest.mark.parametrize(
    "transform",
    [lambda z, y: (z.clamp(-9, 9), y), lambda z, y: (10 * z, 10 * y), lambda z, y: (z, y.flip(1))],
)
def test_transformed_operands_are_masked_by_multiplying_and_not_by_indexing(transform):
    def index_operands(module, outputs, y, _):
        outputs, y = transform(outputs, y)
        return F.mse_loss(outputs[y > 0], y[y > 0])

    def multiply_losses(module, outputs, y, _):
        outputs, y = transform(outputs, y)
        return (F.mse_loss(outputs, y, reduction="none") * (y > 0)).mean()

    x, y = torch.rand(2, 200, 8)
    y[:, :2] = 0
    with pytest.raises(ValueError, match="on a boolean selection that is not"):
        validate(MetricNet(index_operands), (x, y))
    report, _ = validate(MetricNet(multiply_losses), (x, y))
    outputs, y = transform(x, y)
    assert report["estimate/val_loss"] == pytest.approx(F.mse_loss(outputs[y > 0], y[y > 0]).item())


@pytest.mark.parametrize("column_count", [1, 2])
def test_threshold_is_read_at_every_validation(column_count):
    thresholds = [0.5, 0.9, 0.7, 0.5]

    def run_step(module, logits, y, _):
        if column_count == 1:
            F.binary_cross_entropy_with_logits(logits[:, 0], y)
        else:
            F.cross_entropy(logits, y.long())
        probabilities = logits[:, 0].sigmoid() if column_count == 1 else logits.softmax(1)[:, 1]
        module.log_metric("val_f1", (probabilities > thresholds[module.current_epoch]).long(), y.long())

    x, y = make_binary_data(400)
    inputs = torch.stack([torch.zeros_like(x), x][-column_count:], 1)
    loaders = [
        make_loader(TensorDataset(inputs[rows], y[rows]), 100) for rows in (slice(100), slice(100, None))
    ]
    bounds = lb.GeneralizationBounds(metrics=["f1"])
    make_trainer(bounds, max_epochs=4).fit(MetricNet(run_step, tm.BinaryF1Score()), *loaders)
    expected = [f1_score(y[100:], x[100:].sigmoid() > threshold) for threshold in thresholds]
    assert [row["estimate/f1"] for row in bounds.history] == pytest.approx(expected)
    assert ("at the decision threshold 0.5 " in bounds.report.guarantee) == (column_count == 1)


@pytest.mark.parametrize("writer", ["callback", "numpy"])
def test_writes_after_the_loss_call_do_not_change_the_estimate(writer):
    class ClampingCallback(L.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, *args):
            for tensor in outputs.values():
                tensor.clamp_(0, 1)

    def run_step(module, outputs, y, _):
        arrays = [outputs.numpy(), y.numpy()] if writer == "numpy" else []
        F.mse_loss(outputs, y)
        for array in arrays:
            array *= 0.1
        return {"outputs": outputs, "target": y}

    x, y = torch.randn(2, 300, 1)
    report, _ = validate(MetricNet(run_step), (x, y), [ClampingCallback()] if writer == "callback" else [])
    assert report["estimate/val_loss"] == pytest.approx(F.mse_loss(x, y).item())


@pytest.mark.parametrize("condition", ["batch_idx", "target"])
def test_metric_call_on_some_batches_does_not_shift_the_scored_call(condition):
    def update_metric(outputs, y):
        tm.MulticlassAccuracy(4).update(outputs, y)

    def run_step(module, logits, y, batch_idx):
        if batch_idx % 2 if condition == "batch_idx" else y[0] == 1:
            update_metric(y, y)
        update_metric(logits, y)

    x, y = make_class_data(400, 4)
    y[::100] = torch.tensor([0, 1, 0, 1])
    report, _ = validate(MetricNet(run_step), (x, y))
    assert report["estimate/val_loss"] == pytest.approx((x.argmax(1) != y).double().mean().item())


@pytest.mark.parametrize("options", [{"ignore_index": 0}, {"weight": torch.tensor([0.0, 1, 1])}])
def test_class_that_only_the_loss_excludes_counts(options):
    def run_step(module, logits, y, _):
        F.cross_entropy(logits, y, **options)
        module.log_metric("val_iou", logits, y)

    module = MetricNet(run_step, tm.MulticlassJaccardIndex(3))
    report, logged = validate(module, make_class_data(200, 3, 4, 4), metrics=["iou"])
    assert report["estimate/iou"] == pytest.approx(logged["val_iou"])


@pytest.mark.parametrize("first_axis", [0, 1, 2])
def test_flattened_channels_are_averaged(first_axis):
    def run_step(module, logits, y, _):
        F.binary_cross_entropy(logits.sigmoid().flatten(first_axis), y.flatten(first_axis))
        module.log_metric("val_iou", logits, y.int())

    data = make_binary_data(200, 3, 4, 4, rate=torch.tensor([0.9, 0.3, 0.05])[:, None, None])
    report, logged = validate(MetricNet(run_step, tm.MultilabelJaccardIndex(3)), data, metrics=["iou"])
    assert report["estimate/iou"] == pytest.approx(logged["val_iou"])


def test_miou_rejects_two_classes():
    module, data = MetricNet(lambda module, z, y, _: F.cross_entropy(z, y)), make_class_data(100, 2, 4, 4)
    with pytest.raises(ValueError, match="miou needs several classes"):
        validate(module, data, metrics=["miou"])
    assert "the IoU of class 1" in validate(module, data, metrics=["iou"])[0].guarantee


def test_r2_is_the_uniform_average_of_torchmetrics():
    y = torch.randn(500, 2) * torch.tensor([5, 0.3])
    module = MetricNet(lambda module, z, y, _: module.log_metric("val_r2", z, y), R2Score())
    report, logged = validate(module, (y + 0.3 * torch.randn(500, 2), y), metrics=["r2"], loss_range=(0, 2))
    assert report["r2_bound"] < report["estimate/r2"] == pytest.approx(logged["val_r2"], abs=1e-4)


def make_numpy_f1_module(threshold):
    def run_step(module, logits, y, _):
        F.binary_cross_entropy_with_logits(logits, y)
        module.log("val_f1", f1_score(y.numpy(), logits.sigmoid().numpy() > threshold, zero_division=0))

    return MetricNet(run_step)


def test_logged_metric_that_contradicts_its_bound_is_warned_about_once():
    bounds = lb.GeneralizationBounds(metrics=["f1"])
    train, val, test = (make_loader(TensorDataset(*make_binary_data(600, 1)), 200) for _ in range(3))
    module, trainer = make_numpy_f1_module(0.9), make_trainer(bounds)
    with pytest.warns(UserWarning, match=f"f1_bound {MISMATCH_TEXT} 'val_f1'") as records:
        trainer.fit(module, train, val)
    assert sum(MISMATCH_TEXT in str(record.message) for record in records) == 1
    trainer.test(module, test, verbose=False)
    for report in (bounds.report, bounds.best_report, bounds.test_report):
        assert len(list_mismatches(report)) == 1


def test_epoch_end_value_is_compared_but_not_that_of_an_earlier_loop():
    class EpochEndNet(MetricNet):
        def on_validation_epoch_end(self):
            self.log("val/mae", 50.0)

    bounds = lb.GeneralizationBounds(metrics=["mae"], loss_range=(0, 1))
    module, trainer = EpochEndNet(lambda module, z, y, _: F.l1_loss(z, y)), make_trainer(bounds)
    trainer.validate(module, make_loader(TensorDataset(*torch.rand(2, 100, 1))), verbose=False)
    trainer.test(module, make_loader(TensorDataset(*torch.rand(2, 100, 1))), verbose=False)
    assert list_mismatches(bounds.report)
    assert not list_mismatches(bounds.test_report)


@pytest.mark.parametrize("wrap_dataset", [lambda dataset: dataset, StreamDataset])
def test_mean_over_batches_is_no_contradiction(wrap_dataset):
    bounds, dataset = lb.GeneralizationBounds(metrics=["f1"]), TensorDataset(*make_binary_data(600, 1))
    loader = make_loader(wrap_dataset(dataset), 3)
    (logged,) = make_trainer(bounds).validate(make_numpy_f1_module(0.5), loader, verbose=False)
    assert logged["val_f1"] < logged["f1_bound"] - 0.05
    assert not list_mismatches(bounds.report)


def test_each_loader_is_compared_with_its_own_key():
    bounds, (x, y) = lb.GeneralizationBounds(metrics=["f1"]), make_binary_data(600, 1)
    loaders = [make_loader(TensorDataset(inputs, y), 200) for inputs in (x, torch.randn(600, 1))]
    make_trainer(bounds).validate(make_numpy_f1_module(0.5), loaders, verbose=False)
    assert not any(map(list_mismatches, bounds.reports.values()))


@pytest.mark.parametrize("task", TASKS)
def test_every_metric_can_be_compared_on_small_batches(task):
    function, data, options = TASKS[task]
    names = [options["metrics"]] if isinstance(options["metrics"], str) else options["metrics"]

    class LoggingModule(StepModule):
        def on_validation_epoch_end(self):
            self.log_dict({f"val_{name}": -1e9 if is_maximized(name) else 1e9 for name in names})

    report, _ = validate(LoggingModule(function), [part[:61] for part in data], batch_size=3, **options)
    assert list_mismatches(report)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("val_f1_epoch", "macro_f1"),
        ("val/MulticlassF1Score/dataloader_idx_1", "macro_f1"),
        ("val/mIoU", "iou"),
        ("MeanIoU", "iou"),
        ("BinaryJaccardIndex", "iou"),
        ("test_MeanAbsoluteError", "mae"),
        ("train_f1", None),
        ("val_f1_class3", None),
        ("val_iou_loss", None),
        ("iou_bound", None),
        ("estimate/iou", None),
    ],
)
def test_key_names_a_metric(key, expected):
    assert find_named_metric(key, ["macro_f1", "iou", "mae"]) == expected
