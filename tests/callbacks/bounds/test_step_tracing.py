"""The bound describes the predictions of the user's step, on problems whose true risk is known."""

import copy
import csv
import dataclasses

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import StackDataset, TensorDataset, default_collate

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import (
    TEST,
    TRAIN,
    VAL,
    Net,
    compute_errors,
    count_network_rows,
    fit,
    have_equal_weights,
    make_blobs,
    make_loader,
    make_trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*only the hold-out keys")
POPULATION = make_blobs(100_000, 9)
X, Y = VAL.tensors


def make_module(step, net=None, *, validation=None, **attributes):
    """Return a module that trains with `step(self, x, y)` and validates with `validation`, which defaults to `step`."""

    def training_step(self, batch, batch_idx):
        return step(self, *batch)

    def validation_step(self, batch, batch_idx):
        (validation or step)(self, *batch)

    steps = {"training_step": training_step, "validation_step": validation_step}
    return type("Own", (Net,), {**steps, **attributes})(net)


def make_mapped_loaders(transform):
    """Return the training and validation loaders, with `transform(x, y)` applied to their data."""
    return {
        "train": make_loader(TensorDataset(*transform(*TRAIN.tensors))),
        "val": make_loader(TensorDataset(*transform(X, Y))),
    }


def assert_report_matches(bounds, compute_losses):
    """Assert that the estimates equal the means of `compute_losses(x, y)` and that the bounds contain the true risk."""
    with torch.no_grad():
        report, true_risk = bounds.report, compute_losses(*POPULATION.tensors).double().mean().item()
        assert report["estimate/val_loss"] == pytest.approx(compute_losses(X, Y).double().mean().item())
        assert report["estimate/train_loss"] == pytest.approx(
            compute_losses(*TRAIN.tensors).double().mean().item()
        )
    assert report["bound/lower"] <= true_risk <= report.risk_bound < true_risk + 0.35


def accuracy_step(self, x, y):
    torchmetrics.functional.accuracy(self.net(x / 100 - 3).argmax(1), y, "multiclass", num_classes=3)


@pytest.mark.parametrize("options", [{}, {"num_sanity_val_steps": 0}, {"precision": "64-true"}])
@pytest.mark.parametrize("validation", [None, accuracy_step])
def test_input_scaling_in_steps(validation, options):
    model = make_module(lambda self, x, y: cross_entropy(self.net(x / 100 - 3), y), validation=validation)
    bounds, _, _ = fit(model=model, **make_mapped_loaders(lambda x, y: ((x + 3) * 100, y)), **options)
    assert_report_matches(bounds, lambda x, y: model.float().net(x).argmax(1) != y)


def test_forward_returning_embedding():
    model = make_module(
        lambda self, x, y: self.criterion(self.net[2](self(x)), y), forward=lambda self, x: self.net[:2](x)
    )
    model.criterion = nn.CrossEntropyLoss()
    assert_report_matches(fit(model=model)[0], lambda x, y: model.net(x).argmax(1) != y)


def weighted_bce_step(self, x, y):
    return F.binary_cross_entropy(self(x)[:, 0], y, weight=1 + 8 * y)


@pytest.mark.parametrize(
    "validation", [None, lambda self, x, y: None, lambda self, x, y: (self(x) > 0.5).sum()]
)
def test_forward_ending_in_sigmoid(validation):
    model = make_module(
        weighted_bce_step, nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()), validation=validation
    )
    bounds, _, _ = fit(model=model, **make_mapped_loaders(lambda x, y: (x, (y > 0).float())))
    assert_report_matches(bounds, lambda x, y: (model(x)[:, 0] > 0.5) != (y > 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (F.mse_loss, "squared_error"),
        (F.l1_loss, "absolute_error"),
        (nn.HuberLoss(delta=0.1), "huber"),
        (nn.SmoothL1Loss(beta=0.2), "smooth_l1"),
        (F.binary_cross_entropy_with_logits, "cross_entropy"),
    ],
)
def test_regression_on_unit_interval_uses_traced_loss(loss, name):
    data = make_mapped_loaders(lambda x, y: (x, x[:, :2].sigmoid() / 3))
    model = make_module(lambda self, x, y: loss(self(x), y), nn.Linear(6, 2))
    bounds, _, _ = fit(lb.GeneralizationBounds(loss_range=(0, 9), clip=True), model, **data)
    assert bounds.report.loss == f"the {name} loss"
    assert bounds.report["estimate/val_loss"] == pytest.approx(
        loss(model(X), X[:, :2].sigmoid() / 3).item(), rel=1e-5
    )
    assert "risk_bound" not in fit(model=model, **data)[0].report.values
    with pytest.raises(ValueError, match="regression loss lacks"):
        fit(model=model, extra_callbacks=[ModelCheckpoint(monitor="risk_bound")], **data)


def test_soft_targets_after_hard_labels_are_rejected():
    model = make_module(
        lambda self, x, y: F.binary_cross_entropy_with_logits(self(x)[:, 0], y), nn.Linear(6, 1)
    )
    dataset = TensorDataset(X, (torch.arange(101) > 50) * 0.3)
    with pytest.raises(ValueError, match="later ones are fractions"):
        make_trainer(lb.GeneralizationBounds()).validate(model, make_loader(dataset))


def make_tagged_sequences(x, y):
    """Return six tokens for each sample and their tags, with -100 for trailing padding. Some rows are all padding."""
    tags = (x > 0.5).long().masked_fill(torch.arange(6) > (x[:, :1] * 3 + 3), -100)
    return x[:, :, None], tags


def compute_token_errors(model, x, y):
    x, tags = make_tagged_sequences(x, y)
    is_tagged = tags != -100
    return (((model.net(x).argmax(2) != tags) & is_tagged).sum(1) / is_tagged.sum(1))[is_tagged.any(1)]


TAGGING_STEPS = {
    "classes second": lambda self, x, y: F.cross_entropy(self.net(x).transpose(1, 2), y),
    "flat": lambda self, x, y: F.nll_loss(self.net(x).log_softmax(2).view(-1, 2), y.view(-1)),
    "time first": lambda self, x, y: F.cross_entropy(
        self.net(x.transpose(0, 1)).flatten(0, 1), y.T.flatten()
    ),
    "time first, not flat": lambda self, x, y: F.cross_entropy(self.net(x).permute(1, 2, 0), y.T),
    "pixels": lambda self, x, y: F.cross_entropy(
        self.net(x).transpose(1, 2).unflatten(2, (2, 3)), y.view(-1, 2, 3)
    ),
    "a zero weight": lambda self, x, y: F.binary_cross_entropy_with_logits(
        self.net(x).diff(dim=2)[..., 0], y.clamp(min=0).float(), weight=(y >= 0).float()
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TAGGING_STEPS)
def test_token_and_pixel_losses_are_averaged_per_sample_without_ignored(name):
    model = make_module(TAGGING_STEPS[name], nn.Linear(1, 2), forward=L.LightningModule.forward)
    # These 90 samples have a higher error than 99.6% of such draws, so a bound at the default delta may fail.
    bounds, _, _ = fit(
        lb.GeneralizationBounds(delta=0.001), model, **make_mapped_loaders(make_tagged_sequences)
    )
    assert bounds.report.val_samples == len(compute_token_errors(model, X, Y)) < 101
    assert_report_matches(bounds, lambda x, y: compute_token_errors(model, x, y))


def sorting_step(self, x, y):
    order = x[:, 0].argsort()
    return F.cross_entropy(self(x[order]), y[order])


def weight_negating_step(self, x, y):
    self.net[2].weight.neg_()
    self(x)
    self.net[2].weight.neg_()


def contrastive_step(self, x, y):
    views = self(torch.cat([x, x + 0.1]))
    similar = (views @ views.T).masked_fill(torch.eye(len(views), dtype=bool), -9e15)
    return F.cross_entropy(similar, torch.arange(len(views)).roll(len(x)))


def cross_entropy_step(self, x, y):
    return F.cross_entropy(self(x), y)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: make_module(sorting_step), "other samples of its batch"),
        (
            lambda: make_module(lambda self, x, y: cross_entropy_step(self, x - x.mean(0), y)),
            "other samples of its batch",
        ),
        (
            lambda: make_module(
                lambda self, x, y: F.cross_entropy(self(x) @ self(-x).T, torch.arange(len(x)))
            ),
            "other samples",
        ),
        (lambda: make_module(contrastive_step), "other samples"),
        (
            lambda: make_module(
                cross_entropy_step, nn.BatchNorm1d(6), on_validation_model_eval=lambda self: None
            ),
            "other samples",
        ),
        (
            lambda: make_module(
                cross_entropy_step, validation=lambda self, x, y: self(x / 255).argmax(1) - y
            ),
            "Cannot see what",
        ),
        (
            lambda: make_module(cross_entropy_step, validation=lambda self, x, y: self(x.mul_(-1))),
            "Cannot see what",
        ),
        (lambda: make_module(cross_entropy_step, validation=weight_negating_step), "Cannot see what"),
        (
            lambda: make_module(
                cross_entropy_step,
                validation=lambda self, x, y: (
                    cross_entropy_step(self, x / 2, y) + cross_entropy_step(self, -x, y)
                ),
            ),
            "2 losses",
        ),
    ],
)
def test_untraceable_step_is_rejected_before_training(factory, message):
    model = factory()
    data = make_mapped_loaders(make_tagged_sequences) if isinstance(model.net, nn.Linear) else {}
    with pytest.raises(ValueError, match=f"(?s){message}.*step="):
        fit(model=model, **data)
    assert model.trainer.global_step == 0


def test_ambiguous_outputs_require_from_logits():
    def make_model():
        forward = lambda self, x: 1 / (1 + (-self.net(x)[:, 0]).exp())  # noqa: E731
        return make_module(lambda self, x, y: (self(x) - y).square().mean(), nn.Linear(6, 1), forward=forward)

    data = make_mapped_loaders(lambda x, y: (x, (y > 0).float()))
    with pytest.raises(ValueError, match="from_logits=False"):
        fit(model=make_model(), **data)
    bounds, model, _ = fit(lb.GeneralizationBounds(from_logits=False), make_model(), **data)
    assert_report_matches(bounds, lambda x, y: (model(x) > 0.5) != (y > 0))


def test_loss_on_module_output_is_preferred():
    model = make_module(
        lambda self, x, y: F.mse_loss(self.net[0](x), x.repeat(1, 2)) + cross_entropy_step(self, x, y)
    )
    assert_report_matches(fit(model=model)[0], lambda x, y: model(x).argmax(1) != y)


@dataclasses.dataclass(frozen=True)
class DataclassBatch:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize("batch_type", [dict, DataclassBatch])
def test_dict_and_dataclass_batches(batch_type):
    class NamedFieldsNet(Net):
        def training_step(self, batch):
            batch = batch if batch_type is dict else vars(batch)
            return F.cross_entropy(self.net(batch["x"]), batch["y"])

        validation_step = training_step

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

    train, val = (
        make_loader(
            StackDataset(x=d.tensors[0], y=d.tensors[1]),
            collate_fn=lambda rows: batch_type(**default_collate(rows)),
        )
        for d in (TRAIN, VAL)
    )
    bounds, model, _ = fit(model=NamedFieldsNet(), train=train, val=val)
    assert_report_matches(bounds, lambda x, y: model(x).argmax(1) != y)
    assert bounds.report.cells["val_count"].tolist() == Y.bincount().tolist()


class Meter:
    total = 0


class StatefulNet(Net):
    """A module that updates metrics, buffers, counters and lists, both before and after its loss call."""

    shared: list = []

    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.logit_sums, self.by_name, self.steps, self.meter = [], {"losses": []}, 0, Meter()
        self.register_buffer("rows", torch.zeros(()))

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0] * 2)
        self.steps += 1
        self.rows += len(logits)
        self.meter.total += len(logits)
        self.logit_sums.append(logits.sum().item())
        self.shared.append(batch_idx)
        self.log("accuracy", self.accuracy(logits, batch[1]))
        self.logger.log_metrics({"direct": 1})
        self.by_name["losses"].append(F.cross_entropy(logits, batch[1]).item())


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_tracing_leaves_module_state_unchanged(sanity_steps):
    def fit_and_get_state(*callbacks):
        model, logger = StatefulNet(), CSVLogger(".")
        model.shared.clear()
        pl_trainer = make_trainer(*callbacks, num_sanity_val_steps=sanity_steps, logger=logger)
        pl_trainer.fit(model, make_loader(TRAIN), make_loader(VAL, shuffle=False))
        with open(f"{logger.log_dir}/metrics.csv") as file:
            direct_log_count = sum(row.get("direct") == "1" for row in csv.DictReader(file))
        state = [
            model.steps,
            model.rows.item(),
            model.meter.total,
            model.logit_sums,
            model.by_name,
            list(model.shared),
            direct_log_count,
        ]
        return [*state, model.accuracy.compute(), pl_trainer.callback_metrics["accuracy"], set(vars(model))]

    assert fit_and_get_state() == fit_and_get_state(
        lb.GeneralizationBounds(), lb.GeneralizationBounds(name="b", loss="brier")
    )


class MeanPooledTransformer(nn.Module):
    """A transformer whose mean pooling includes the padded positions, which the encoder's fused path sets to zero."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 8), nn.Linear(8, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)

    def forward(self, x):
        padding = (torch.arange(6) > 3).expand(len(x), -1)
        return self.head(self.encoder(self.embed(x[:, :, None]), src_key_padding_mask=padding).mean(1))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_transformer_keeps_fused_path():
    def fit_transformer(*callbacks):
        torch.manual_seed(0)
        model, pl_trainer = Net(MeanPooledTransformer()), make_trainer(*callbacks)
        pl_trainer.fit(model, make_loader(TRAIN), make_loader(VAL))
        return model, pl_trainer.callback_metrics["val_loss"]

    bounds = lb.GeneralizationBounds(loss="cross_entropy")
    (model, logged), (_, expected) = fit_transformer(bounds), fit_transformer()
    assert logged == expected
    with torch.no_grad():
        train_loss = F.cross_entropy(model.eval()(TRAIN.tensors[0]), TRAIN.tensors[1])
    assert bounds.report["estimate/train_loss"] == pytest.approx(train_loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    "validation",
    [
        lambda s, x, y: cross_entropy_step(s, x * 2, y),
        lambda s, x, y: s.forward(x).neg_(),
        lambda s, x, y: accuracy_step(s, x, y),
    ],
)
def test_forward_pass_of_step_is_reused(validation):
    model = make_module(cross_entropy_step, validation=validation)
    get_row_count = count_network_rows(model.net)
    make_trainer(lb.GeneralizationBounds()).validate(model, make_loader(make_blobs(3200, 1)), verbose=False)
    assert 3200 < get_row_count() < 3200 + 150 + 9 * 32  # The column probe runs up to 9 batches.
    assert "forward" not in vars(model)


def test_empty_test_step_falls_back_to_validation_step():
    model = make_module(
        lambda self, x, y: cross_entropy_step(self, -x, y), test_step=lambda self, batch: None
    )
    bounds, _, trainer = fit(model=model)
    trainer.test(model, make_loader(TEST), verbose=False)
    is_error = compute_errors(model, TensorDataset(-TEST.tensors[0], TEST.tensors[1]))
    assert bounds.test_report["estimate/val_loss"] == pytest.approx(is_error.mean())


def test_batch_norm_frozen_by_finetuning_is_supported():
    model = Net(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)))
    L.pytorch.callbacks.BaseFinetuning.freeze_module(model.net[0])
    assert_report_matches(fit(model=model)[0], lambda x, y: model.eval()(x).argmax(1) != y)


LOGIT_BIAS = torch.tensor([3.0, 0, 0])


def compute_torchmetrics_accuracy(preds, target):
    return torchmetrics.functional.accuracy(preds, target, "multiclass", num_classes=3)


def compute_manual_accuracy(preds, target):
    return (preds.argmax(1) == target).float().mean()


def count_correct_target_first(preds, target):
    return target.eq(preds.softmax(1).max(1)[1]).sum()


AUXILIARY_LOSS_STEPS = {
    "adjusted logits": lambda self, x, y: F.cross_entropy(self(x) + LOGIT_BIAS, y),
    "an auxiliary head": lambda self, x, y: F.cross_entropy(self.net[0](x), (x[:, 5] > 0).long()),
    "a teacher's targets": lambda self, x, y: F.cross_entropy(self(x), self(-x).softmax(1)),
    "other labels": lambda self, x, y: F.cross_entropy(self(x), y.clamp(max=1)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "metric", [compute_torchmetrics_accuracy, compute_manual_accuracy, count_correct_target_first]
)
@pytest.mark.parametrize("name", AUXILIARY_LOSS_STEPS)
def test_reported_metric_overrides_auxiliary_loss(name, metric):
    model = make_module(
        cross_entropy_step,
        validation=lambda self, x, y: (AUXILIARY_LOSS_STEPS[name](self, x, y), metric(self(x), y)),
    )
    assert_report_matches(fit(model=model)[0], lambda x, y: model(x).argmax(1) != y)


@pytest.mark.parametrize("metric", [compute_torchmetrics_accuracy, compute_manual_accuracy])
def test_moving_average_is_distinguished_from_equal_model(metric):
    def validation(self, x, y):
        outputs = self(x)
        return student_step(self, x, y), metric(outputs, y)

    def student_step(self, x, y):
        return F.cross_entropy(self.net(x), y)

    model = make_module(student_step, validation=validation, forward=lambda self, x: self.average(x))
    model.average = copy.deepcopy(model.net).requires_grad_(False)
    assert_report_matches(fit(model=model)[0], lambda x, y: model.average(x).argmax(1) != y)


@pytest.mark.parametrize(
    "metric", [compute_torchmetrics_accuracy, compute_manual_accuracy, count_correct_target_first]
)
@pytest.mark.parametrize("with_loss", [False, True])
def test_postprocessing_of_logits_is_scored(metric, with_loss):
    def validation(self, x, y):
        logits = self(x)
        return with_loss and F.cross_entropy(logits, y), metric(logits + LOGIT_BIAS, y)

    model = make_module(cross_entropy_step, validation=validation)
    assert_report_matches(fit(model=model)[0], lambda x, y: (model(x) + LOGIT_BIAS).argmax(1) != y)


@pytest.mark.parametrize(
    "metric",
    [
        compute_torchmetrics_accuracy,
        compute_manual_accuracy,
        lambda preds, y: compute_torchmetrics_accuracy(preds.argmax(-1), y.long()),
    ],
)
def test_metric_on_same_predictions_keeps_probabilities(metric):
    model = make_module(
        cross_entropy_step,
        validation=lambda self, x, y: (cross_entropy_step(self, x * 2, y), metric(self(x * 2), y)),
    )
    bounds = fit(lb.GeneralizationBounds(loss="brier"), model)[0]
    assert_report_matches(bounds, lambda x, y: (model(x * 2).softmax(1) - F.one_hot(y)).square().sum(1) / 2)


@pytest.mark.parametrize(
    "metric",
    [
        lambda logits, y: torchmetrics.Accuracy("binary", threshold=0.9)(logits.sigmoid(), y),
        lambda logits, y: torchmetrics.functional.recall(logits, y, "binary", threshold=0.9),
        lambda logits, y: (
            torchmetrics.AUROC("binary")(logits, y.long()),
            (logits.sigmoid() > 0.9).float() == y,
        ),
    ],
)
def test_custom_decision_threshold_is_used(metric):
    def step(self, x, y):
        return F.binary_cross_entropy_with_logits(self(x)[:, 0], y)

    model = make_module(
        step, nn.Linear(6, 1), validation=lambda s, x, y: (step(s, x, y), metric(s(x)[:, 0], y))
    )
    bounds = fit(model=model, **make_mapped_loaders(lambda x, y: (x, (y > 0).float())))[0]
    assert_report_matches(bounds, lambda x, y: (model(x)[:, 0].sigmoid() > 0.9) != (y > 0))


def test_regression_is_bounded_in_metric_units():
    def step(self, x, y):
        return F.mse_loss(self(x)[:, 0], (y - 200) / 50)

    def validation(self, x, y):
        return step(self, x, y), torchmetrics.functional.mean_absolute_error(self(x)[:, 0] * 50 + 200, y)

    bounds = lb.GeneralizationBounds(loss="absolute_error", loss_range=(0, 500))
    model = make_module(step, nn.Linear(6, 1), validation=validation)
    fit(bounds, model, **make_mapped_loaders(lambda x, y: (x, 200 + 50 * x[:, 0].sin())))
    expected = (model(X)[:, 0] * 50 - 50 * X[:, 0].sin()).abs().mean()
    assert bounds.report["estimate/val_loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_batch_dependent_step_is_rejected():
    def score_in_batch(model, batch):
        return (model(batch[0]) @ model(batch[0] + 0.1).T).argmax(1) != torch.arange(len(batch[0]))

    with pytest.raises(ValueError, match="other samples"):
        fit(lb.GeneralizationBounds(step=score_in_batch))


class MovingAverageNet(Net):
    """A module that updates a moving average of its weights in training and swaps it in for each validation step."""

    def __init__(self, exchange):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(6, 12_000), nn.Linear(12_000, 3)), lr=0.001)
        self.average, self.exchange = copy.deepcopy(self.net).requires_grad_(False), exchange

    def training_step(self, batch, batch_idx):
        torch._foreach_lerp_(
            list(self.average.parameters()), [p.detach() for p in self.net.parameters()], 0.3
        )
        return cross_entropy_step(self, *batch)

    def swap(self):
        for parameter, average in zip(self.net.parameters(), self.average.parameters(), strict=True):
            self.exchange(parameter, average)

    def validation_step(self, batch, batch_idx):
        self.swap()
        cross_entropy_step(self, *batch)
        self.swap()


def swap_by_copy(first, second):
    original = first.data.clone()
    first.data.copy_(second)
    second.data.copy_(original)


def swap_by_assignment(first, second):
    first.data, second.data = second.data, first.data


@pytest.mark.slow
@pytest.mark.parametrize("exchange", [swap_by_copy, swap_by_assignment])
def test_weight_swapping_step_is_scored_without_changing_training(exchange):
    bounds, model, _ = fit(model=MovingAverageNet(exchange))
    make_trainer().fit(baseline_model := MovingAverageNet(exchange), make_loader(TRAIN), make_loader(VAL))
    lb.evaluate(model, TRAIN, VAL, progress=False)
    assert have_equal_weights(model, baseline_model)
    assert_report_matches(
        bounds, lambda x, y: torch.cat([model.average(part) for part in x.split(999)]).argmax(1) != y
    )


def test_tracing_training_step_does_not_update_weights():
    model = MovingAverageNet(swap_by_copy)
    model.validation_step = lambda batch: compute_torchmetrics_accuracy(model.average(batch[0]), batch[1])
    model.net[0].weight.data += 1
    initial_average = copy.deepcopy(model.average)
    lb.evaluate(model, None, VAL, progress=False)
    assert have_equal_weights(model.average, initial_average)


def test_checkpoint_with_other_weights_is_not_referenced():
    class HookSwappingNet(MovingAverageNet):
        on_validation_epoch_start = on_validation_epoch_end = MovingAverageNet.swap
        validation_step = Net.validation_step

    with pytest.warns(UserWarning, match="other weights than those that were validated"):
        bounds = fit(
            model=HookSwappingNet(swap_by_copy), extra_callbacks=[ModelCheckpoint(monitor="risk_bound")]
        )[0]
    assert bounds.best_report.checkpoint is None


def logit_mutating_step(self, x, y):
    loss = F.cross_entropy(logits := self(x), y)
    logits[:, 0] += 3
    return loss, compute_manual_accuracy(logits, y)


@pytest.mark.parametrize(
    ("validation", "bias"),
    [
        (lambda s, x, y: (cross_entropy_step(s, x, y), compute_manual_accuracy(s.baseline(x), y)), 0),
        (lambda s, x, y: (cross_entropy_step(s, x, y), compute_torchmetrics_accuracy(s.baseline(x), y)), 0),
        (lambda s, x, y: (compute_manual_accuracy(s.baseline(x), y), compute_manual_accuracy(s(x), y)), 0),
        (lambda s, x, y: (cross_entropy_step(s, x, y), s(x).argmax(1) // 2 == y // 2), 0),
        (
            lambda s, x, y: (
                cross_entropy_step(s, x, y),
                [p == t for p, t in zip(s(x).argmax(1).split(4), y.split(4), strict=True)],
            ),
            0,
        ),
        (
            lambda s, x, y: (
                cross_entropy_step(s, x, y),
                compute_manual_accuracy(s(x), y),
                y[s(x).softmax(1).max(1)[0] > 0.9],
            ),
            0,
        ),
        (logit_mutating_step, LOGIT_BIAS),
    ],
)
def test_baseline_and_coarse_class_metrics_are_ignored(validation, bias):
    model = make_module(cross_entropy_step, validation=validation)
    model.baseline = nn.Linear(6, 3).requires_grad_(False)
    assert_report_matches(fit(model=model)[0], lambda x, y: (model(x) + bias).argmax(1) != y)


def test_two_networks_without_forward_are_rejected():
    def step(self, x, y):
        return F.cross_entropy(self.net(x), y) + 0 * compute_manual_accuracy(self.baseline(x), y)

    model = make_module(step, forward=L.LightningModule.forward)
    model.baseline = nn.Linear(6, 3)
    with pytest.raises(ValueError, match="different predictions.*step="):
        fit(model=model)


@pytest.mark.parametrize(
    "metric", [lambda p, y: (p.masked_fill(y < 0, -100) == y).all(1), lambda p, y: ((p + 0) == y) & (y >= 0)]
)
def test_padding_is_excluded_when_metric_overrides_loss(metric):
    model = make_module(
        TAGGING_STEPS["flat"],
        nn.Linear(1, 2),
        validation=lambda s, x, y: (TAGGING_STEPS["flat"](s, x, y), metric(s.net(x).argmax(2), y)),
    )
    bounds = fit(model=model, **make_mapped_loaders(make_tagged_sequences))[0]
    assert bounds.report["estimate/val_loss"] == pytest.approx(
        compute_token_errors(model, X, Y).mean().item()
    )


@pytest.mark.parametrize(
    "metric",
    [
        lambda p, y: ((p == 1) & (y == 1)).sum(),
        lambda p, y: (p & y.bool()).sum(),
        lambda p, y: p.float() == y,
    ],
)
@pytest.mark.parametrize("loss", ["auto", "brier"])
def test_custom_threshold_keeps_scores_for_auroc(metric, loss):
    def step(self, x, y):
        return F.binary_cross_entropy_with_logits(self(x)[:, 0], y)

    model = make_module(
        step,
        nn.Linear(6, 1),
        validation=lambda s, x, y: (step(s, x, y), metric(s(x)[:, 0].sigmoid() > 0.9, y)),
    )
    bounds = lb.GeneralizationBounds(metrics=["auroc", "recall"], loss=loss)
    fit(bounds, model, **make_mapped_loaders(lambda x, y: (x, (y > 0).float())))
    scores = model(X)[:, 0].detach().sigmoid()
    assert bounds.report["estimate/recall"] == pytest.approx((scores[Y > 0] > 0.9).float().mean().item())
    assert bounds.report["estimate/auroc"] == pytest.approx(roc_auc_score(Y > 0, scores))
