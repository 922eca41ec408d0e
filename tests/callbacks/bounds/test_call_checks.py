"""The traced call agrees with what the step computes, or the callback raises."""

from pathlib import Path
from queue import SimpleQueue

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import Accuracy, Recall
from torchmetrics.functional import accuracy
from tqdm import tqdm

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import TRAIN, VAL, Net, fit, make_blobs, make_loader, make_trainer

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*only the hold-out keys"),
    pytest.mark.usefixtures("seeded_torch"),
]
X, Y = VAL.tensors


def make_module(compute_logs, net=None, compute_loss=None):
    """Return a module that logs the dictionary `compute_logs(outputs, target)`."""

    class LoggingNet(Net):
        def training_step(self, batch, batch_idx):
            return (compute_loss or F.cross_entropy)(self(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            self.log_dict(compute_logs(self(batch[0]), batch[1]))

    return LoggingNet(net)


def map_loaders(transform):
    return {
        "train": make_loader(TensorDataset(*transform(*TRAIN.tensors))),
        "val": make_loader(TensorDataset(*transform(X, Y))),
    }


def make_padded_sequences(x, y):
    """Return six tokens for each sample, and their tags 1 or 2, with 0 for trailing padding."""
    return x[:, :, None], (1 + (x > 0.5).long()) * (torch.arange(6) <= x[:, :1].abs() * 2)


def compute_token_losses(logits, tags):
    return F.cross_entropy(logits.transpose(1, 2), tags, reduction="none")


MASKED_LOSSES = {
    "multiply": lambda z, y: (compute_token_losses(z, y) * (y != 0)).sum() / (y != 0).sum(),
    "matmul": lambda z, y: compute_token_losses(z, y).flatten() @ (y != 0).flatten().float(),
    "index losses": lambda z, y: compute_token_losses(z, y)[y != 0].mean().item(),
    "index outputs": lambda z, y: F.cross_entropy(z[y != 0], y[y != 0]),
    "expanded mask": lambda z, y: F.nll_loss(
        z.log_softmax(2).masked_select((y != 0)[..., None].expand_as(z)).view(-1, 3), y[y != 0]
    ),
    "gather": lambda z, y: -(z.log_softmax(2).gather(2, y[..., None])[..., 0] * (y != 0)).mean(),
    "slices": lambda z, y: (
        0.3
        + sum(
            -row[:length].log_softmax(1)[range(length), tags[:length]].sum()
            for row, tags, length in zip(z, y, (y != 0).sum(1).tolist(), strict=True)
        )
    ),
    "beside a diagnostic": lambda z, y: z.softmax(2).amax(2).mean() + MASKED_LOSSES["gather"](z, y),
    "metric": lambda z, y: (
        compute_token_losses(z, y).mean()
        + accuracy(z.transpose(1, 2), y, "multiclass", num_classes=3, ignore_index=0)
    ),
}


@pytest.mark.parametrize("name", MASKED_LOSSES)
def test_padding_is_excluded_however_it_is_masked(name):
    model = make_module(
        lambda logits, tags: {"loss": MASKED_LOSSES[name](logits, tags)},
        nn.Linear(1, 3),
        lambda logits, tags: compute_token_losses(logits, tags).mean(),
    )
    report = fit(model=model, **map_loaders(make_padded_sequences))[0].report
    for key, dataset in [("estimate/val_loss", VAL), ("estimate/train_loss", TRAIN)]:
        tokens, tags = make_padded_sequences(*dataset.tensors)
        errors = ((model(tokens).argmax(2) != tags) & (tags != 0)).sum(1) / (tags != 0).sum(1)
        assert report[key] == pytest.approx(errors.mean().item())
    assert "without the targets that" in str(report)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_mask_is_measured_behind_a_fused_transformer():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(1, 8), nn.Linear(8, 3)
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)

        def forward(self, tokens):
            is_padding = torch.arange(6) > tokens[:, :1, 0].abs() * 2
            outputs = self.encoder(self.embed(tokens), src_key_padding_mask=is_padding)
            return self.head(F.pad(outputs, (0, 0, 0, 6 - outputs.shape[1])))

    model, (tokens, tags) = (
        make_module(lambda z, y: {"loss": MASKED_LOSSES["multiply"](z, y)}, Tagger()),
        make_padded_sequences(X, Y),
    )
    report = lb.evaluate(model, None, (tokens, tags), progress=False)
    errors = ((model.eval()(tokens).argmax(2) != tags) & (tags != 0)).sum(1) / (tags != 0).sum(1)
    assert report["estimate/val_loss"] == pytest.approx(errors.mean().item())


def test_hard_example_mining_is_no_mask():
    def mine_hard_examples(logits, y):
        return {"loss": (-logits.log_softmax(1)[range(len(y)), y]).topk(len(y) // 2 + 1).values.mean()}

    bounds, model, _ = fit(model=make_module(mine_hard_examples))
    assert bounds.report["estimate/val_loss"] == pytest.approx(
        (model(X).argmax(1) != Y).double().mean().item()
    )


@pytest.mark.parametrize("name", ["gather", "multiply"])
def test_checks_write_no_files(name):
    def fit_and_read(*callbacks):
        def write_loss(logits, tags):
            loss = MASKED_LOSSES[name](logits, tags).item()
            with open("losses.txt", "a") as file:
                print(loss, file=file)
            return {"loss": loss}

        torch.manual_seed(0)
        Path("losses.txt").write_text("")
        model = make_module(write_loss, nn.Linear(1, 3), MASKED_LOSSES[name])
        make_trainer(*callbacks).fit(model, *map_loaders(make_padded_sequences).values())
        return Path("losses.txt").read_text()

    assert fit_and_read(lb.GeneralizationBounds()) == fit_and_read() != ""


def compute_masked_error(outputs, y):
    return ((outputs - y).abs() * (y != 0)).sum() / (y != 0).sum()


def compute_without_gradients(outputs, y):
    with torch.no_grad():
        return compute_masked_error(outputs.detach(), y)


def compute_after_progress_bar(outputs, y):
    for _ in tqdm(range(2)):
        print("Validating")
    return compute_masked_error(outputs, y)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    "compute_loss",
    [compute_without_gradients, compute_after_progress_bar, torch.inference_mode()(compute_masked_error)],
)
def test_missing_regression_targets_are_excluded(compute_loss, precision):
    model, ratings = (
        make_module(lambda z, y: {"mae": compute_loss(z, y)}, nn.Linear(6, 6)),
        (X > 0) * (3 + X.round().abs()),
    )
    bounds = lb.GeneralizationBounds(loss="absolute_error")
    make_trainer(bounds, precision=precision).validate(
        model, make_loader(TensorDataset(X, ratings)), verbose=False
    )
    errors = ((model(X) - ratings).abs() * (ratings != 0)).sum(1) / (ratings != 0).sum(1)
    assert bounds.report["estimate/val_loss"] == pytest.approx(errors.nanmean().item(), rel=3e-3)


def test_mask_is_found_if_the_first_batch_has_no_missing_target():
    ratings = (3 + X.abs()) * ((X > 0) | (torch.arange(101) < 32)[:, None] | (torch.arange(6) == 0))
    model = make_module(lambda z, y: {"mae": compute_masked_error(z, y)}, nn.Linear(6, 6), F.l1_loss)
    report = lb.evaluate(model, None, (X, ratings), loss="absolute_error", batch_size=32, progress=False)
    errors = ((model(X) - ratings).abs() * (ratings != 0)).sum(1) / (ratings != 0).sum(1)
    assert report["estimate/val_loss"] == pytest.approx(errors.mean().item())


@pytest.mark.parametrize("batch_size", [1, 32])
def test_images_with_empty_masks_count_under_a_dice_loss(batch_size):
    def compute_dice_loss(logits, masks):
        scores = logits.sigmoid()
        return (1 - 2 * (scores * masks).sum(1) / (scores.sum(1) + masks.sum(1) + 1e-6)).mean()

    masks = (X > 0).float() * (torch.arange(101) % 2)[:, None]
    model = make_module(lambda z, y: {"loss": compute_dice_loss(z, y)}, nn.Linear(6, 6), compute_dice_loss)
    report = lb.evaluate(model, None, (X, masks), batch_size=batch_size, progress=False)
    assert report["estimate/val_loss"] == pytest.approx(((model(X) > 0) != masks).double().mean().item())


def test_probe_passes_no_substitute_to_other_libraries():
    # The state of a library's object, such as a figure, is not restored.
    queue = SimpleQueue()

    def compute_logs(outputs, y):
        loss = (outputs - y).square().mean()
        queue.put(np.asarray(outputs))
        return {"loss": loss}

    model = make_module(compute_logs, nn.Linear(6, 6), F.mse_loss)
    make_trainer(lb.GeneralizationBounds()).validate(
        model, make_loader(TensorDataset(X, X.flip(1))), verbose=False
    )
    recorded = np.concatenate([queue.get() for _ in range(queue.qsize())])
    assert len(recorded) >= 101
    assert torch.cdist(torch.tensor(recorded), model(X)).min(1).values.max() < 1e-2


def test_poisson_rates_are_predictions():
    counts = torch.poisson(torch.full((101, 1), 0.7))
    net = nn.Sequential(nn.Linear(6, 1), nn.Softplus())
    model = make_module(
        lambda z, y: {"loss": F.poisson_nll_loss(z, y, log_input=False)}, net, lambda z, y: z.sum()
    )
    report = lb.evaluate(model, None, (X, counts), progress=False)
    assert report["estimate/val_loss"] == pytest.approx(F.mse_loss(model(X), counts).item())


def test_losses_of_each_column_are_no_mask():
    def compute_logs(outputs, y):
        errors = (outputs - y).abs()
        return {"mae": errors.mean(), **{f"mae_{column}": errors[:, column].mean() for column in range(150)}}

    model, target = make_module(compute_logs, nn.Linear(6, 150)), X[:, :1] * torch.linspace(3, 0, 150)
    report = lb.evaluate(model, None, (X, target), loss="absolute_error", progress=False)
    assert report["estimate/val_loss"] == pytest.approx((model(X) - target).abs().mean().item())


@pytest.mark.parametrize(
    ("compute_logs", "net", "data"),
    [
        (lambda z, y: {"first": (z - y).abs()[:, 0].mean()}, nn.Linear(6, 6), (X, X.flip(1))),
        (
            lambda z, y: {
                "all": (losses := compute_token_losses(z, y)).mean(),
                "masked": losses[y != 0].mean(),
            },
            nn.Linear(1, 3),
            make_padded_sequences(X, Y),
        ),
        (
            lambda z, y: {
                "loss": F.cross_entropy(z.transpose(1, 2), y),
                "acc": (z.argmax(2) == y)[y != 0].float().mean(),
            },
            nn.Linear(1, 3),
            make_padded_sequences(X, Y),
        ),
        (lambda z, y: {"mae": abs(z.numpy() - y.numpy())[y != 0].mean()}, nn.Linear(6, 6), (X, X.relu())),
    ],
    ids=["subgroup", "masked and unmasked", "masked accuracy", "masked in NumPy"],
)
def test_ambiguous_mask_is_rejected(compute_logs, net, data):
    net.reset_parameters()
    with pytest.raises(ValueError, match=r"Cannot see what.*It logs or returns \[.*score="):
        lb.evaluate(make_module(compute_logs, net, lambda z, y: z.sum()), None, data, progress=False)


def test_named_loss_does_not_excuse_a_mask_that_cannot_be_measured():
    model = make_module(
        lambda z, y: {"max": z.numpy().max(), "mae": compute_masked_error(z, y)}, nn.Linear(6, 6)
    )
    with pytest.raises(ValueError, match="some targets may be masked"):
        lb.evaluate(model, None, (X, X.relu()), loss="absolute_error", progress=False)


@pytest.mark.parametrize("metric_class", [Accuracy, Recall])
def test_second_accuracy_beside_a_metric_object_is_accepted(metric_class):
    class TwoHeadNet(Net):
        def validation_step(self, batch, batch_idx):
            self.accuracy.update(logits := self(batch[0]), batch[1])
            self.log_dict(
                {"acc": self.accuracy, "aux_acc": accuracy_score(batch[1], logits.numpy().argmin(1))}
            )

    model = TwoHeadNet()
    model.accuracy = metric_class("multiclass", num_classes=3)
    bounds, _, trainer = fit(model=model)
    assert bounds.report["estimate/val_loss"] == pytest.approx(
        1 - trainer.callback_metrics["acc"].item(), abs=1e-6
    )


def test_final_report_does_not_repeat_hooks():
    class CountingNet(Net):
        def on_validation_start(self):
            with open("starts.txt", "a") as file:
                file.write("start ")

    bounds, _, _ = fit(model=CountingNet(), max_steps=10)
    assert (bounds.report.step, Path("starts.txt").read_text().count("start")) == (10, 2)


def compute_binary_loss(logits, y):
    return F.binary_cross_entropy_with_logits(logits[:, 0], y.float())


def make_binary(x, y):
    return x, (y > 0).long()


@pytest.mark.parametrize(
    ("key", "convert"),
    [
        ("val_acc", lambda value: value),
        ("error", lambda value: 1 - value),
        ("acc%", lambda value: 100 * value),
    ],
)
def test_threshold_applied_in_numpy_is_rejected_and_served_by_score(key, convert):
    def compute_logs(logits, y):
        value = accuracy_score(y, logits[:, 0].sigmoid().numpy() > 0.9)
        return {"loss": compute_binary_loss(logits, y), key: convert(value)}

    model = make_module(compute_logs, nn.Linear(6, 1), compute_binary_loss)
    with pytest.raises(ValueError, match=f"other predictions.*score='{key}'"):
        fit(model=model, **map_loaders(make_binary))
    assert model.trainer.global_step == 0
    bounds = lb.GeneralizationBounds(score=key, loss_range=(0, 100), train_samples=0)
    trainer = fit(bounds, model, **map_loaders(make_binary), max_epochs=1)[2]
    assert bounds.report[f"estimate/{key}"] == pytest.approx(trainer.callback_metrics[key].item())


@pytest.mark.parametrize(
    "compute_accuracy",
    [
        lambda z, y: accuracy_score(y, z.numpy().argmax(1)),
        lambda z, y: (z.numpy().argsort(1)[:, 1:] == y.numpy()[:, None]).any(1).mean(),
        lambda z, y: (z.numpy().argmax(1) == y.numpy())[y.numpy() == 0].mean(),
    ],
    ids=["same predictions", "top 2", "one class"],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_accuracy_about_the_same_predictions_is_accepted(compute_accuracy):
    bounds, model, _ = fit(
        model=make_module(lambda z, y: {"loss": F.cross_entropy(z, y), "acc": compute_accuracy(z, y)})
    )
    assert bounds.report["estimate/val_loss"] == pytest.approx(
        (model(X).argmax(1) != Y).double().mean().item()
    )


def test_swapped_metric_arguments():
    model = make_module(
        lambda logits, y: {"acc": accuracy(y, (logits[:, 0] > 0).long(), "binary")},
        nn.Linear(6, 1),
        compute_binary_loss,
    )
    report = fit(lb.GeneralizationBounds(metrics=["recall", "precision"]), model, **map_loaders(make_binary))[
        0
    ].report
    is_predicted = model(X)[:, 0] > 0
    assert report["estimate/recall"] == pytest.approx(is_predicted[Y > 0].double().mean().item())
    assert report["estimate/precision"] == pytest.approx((Y > 0)[is_predicted].double().mean().item())
    assert report["estimate/recall"] != report["estimate/precision"]


def compute_contrastive_loss(embeddings, y):
    distances = torch.cdist(embeddings, embeddings)
    return torch.where(y[:, None] == y, distances, (1 - distances).relu()).mean()


def test_embeddings_are_rejected():
    model = make_module(
        lambda z, y: {"val_loss": compute_contrastive_loss(z, y)}, nn.Linear(6, 8), compute_contrastive_loss
    )
    with pytest.raises(ValueError, match=r"may be embeddings.*\['val_loss'\].*score="):
        fit(model=model)


#: For each name, the loss of every sample, the number of outputs, and the targets as a function of the data.
UNTRACEABLE_LOSSES = {
    "scaled target": (lambda z, y: (z[:, 0] - (y - 100) / 10).square(), 1, lambda x, y: 100 + 10 * x[:, 0]),
    "log rate": (lambda z, y: z[:, 0].exp() - y * z[:, 0], 1, lambda x, y: 2 + x[:, 0].abs()),
    "cosine": (lambda z, y: 1 - F.cosine_similarity(z, y), 4, lambda x, y: x[:, :4]),
    "spectral": (
        lambda z, y: (torch.fft.rfft(z).abs() - torch.fft.rfft(y).abs()).abs().mean(1),
        6,
        lambda x, y: x,
    ),
    "ordinal": (lambda z, y: (z.softmax(1) @ torch.arange(3.0) - y).square(), 3, lambda x, y: y),
    "last targets": (lambda z, y: (z - y)[:, 4:].abs().mean(1), 6, lambda x, y: x.flip(1)),
    "after item": (lambda z, y: (z.max().item(), (z - y).cosh().log().mean(1))[1], 2, lambda x, y: x[:, :2]),
}


@pytest.mark.parametrize("name", UNTRACEABLE_LOSSES)
def test_logged_loss_is_bounded_if_the_outputs_cannot_be_scored(name):
    compute_losses, width, get_target = UNTRACEABLE_LOSSES[name]
    model = make_module(
        lambda z, y: {"val_loss": compute_losses(z, y).mean()},
        nn.Linear(6, width),
        lambda z, y: compute_losses(z, y).mean(),
    )
    report = fit(model=model, **map_loaders(lambda x, y: (x, get_target(x, y))))[0].report
    for key, (x, y) in [("estimate/val_loss", VAL.tensors), ("estimate/train_loss", TRAIN.tensors)]:
        assert report[key] == pytest.approx(
            compute_losses(model(x), get_target(x, y)).mean().item(), rel=1e-5
        )
    assert report["q90_bound"] >= compute_losses(model(X), get_target(X, Y)).quantile(0.9)
    assert "the val_loss that validation_step logs" in report.scored


def test_logged_loss_with_a_range_has_a_risk_bound():
    model = make_module(
        lambda z, y: {"val_loss": (z - y / 100).abs().tanh().mean()}, nn.Linear(6, 6), F.mse_loss
    )
    report = lb.evaluate(model, None, (X, 100 * X.flip(1)), loss_range=(0, 1), progress=False)
    expected = (model(X) - X.flip(1)).abs().tanh().mean().item()
    assert report["estimate/val_loss"] == pytest.approx(expected)
    assert expected < lb.BoundReport.from_json(report.to_json()).risk_bound < expected + 0.1


@pytest.mark.parametrize("keys", [["val_loss_first"], ["val_mae", "val_mse"]])
def test_logged_loss_must_be_unambiguous(keys):
    def compute_logs(z, y):
        return {key: index + (z - y / 100).square().mean() for index, key in enumerate(keys)}

    with pytest.raises(ValueError, match="Cannot see what.*score="):
        lb.evaluate(
            make_module(compute_logs, nn.Linear(6, 6), F.mse_loss), None, (X, 100 * X.flip(1)), progress=False
        )


def test_loss_of_one_class_is_no_mask_beside_the_logged_error():
    def compute_logs(z, y):
        losses = F.cross_entropy(z, y, reduction="none")
        return {
            "loss": losses.mean(),
            "class0": losses[y == 0].sum(),
            "error": (z.argmax(1) != y).float().mean(),
        }

    bounds, model, _ = fit(model=make_module(compute_logs))
    assert bounds.report["estimate/val_loss"] == pytest.approx(
        (model(X).argmax(1) != Y).double().mean().item()
    )


def compute_margin_loss(logits, y):
    return F.cross_entropy(logits - 2 * F.one_hot(y, 3), y)


def test_margin_logits_are_not_predictions():
    with pytest.raises(ValueError, match="change with the label.*accuracy of the plain logits"):
        fit(model=make_module(lambda z, y: {"loss": compute_margin_loss(z, y)}))
    bounds, model, _ = fit(
        model=make_module(
            lambda z, y: {"loss": compute_margin_loss(z, y), "acc": (z.argmax(1) == y).float().mean()}
        )
    )
    assert bounds.report["estimate/val_loss"] == pytest.approx(
        (model(X).argmax(1) != Y).double().mean().item()
    )


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda z, y: -((1 - z.softmax(1)) ** 2 * z.log_softmax(1))[range(len(y)), y].mean(),
        lambda z, y: F.multi_margin_loss(z, y),
        lambda z, y: z.softmax(1)[range(len(y)), y].mean(),
    ],
    ids=["focal", "hinge", "likelihood"],
)
def test_hand_written_classification_losses_are_accepted(compute_loss):
    bounds, model, _ = fit(model=make_module(lambda z, y: {"val_loss": compute_loss(z, y)}))
    assert bounds.report["estimate/val_loss"] == pytest.approx(
        (model(X).argmax(1) != Y).double().mean().item()
    )


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has no linear_cross_entropy")
def test_linear_cross_entropy():
    class FusedHeadNet(Net):
        def __init__(self):
            super().__init__(nn.Linear(6, 8))
            self.criterion = nn.LinearCrossEntropyLoss(8, 3)

        def training_step(self, batch, batch_idx):
            return self.criterion(self(batch[0]), batch[1])

        validation_step = training_step

    bounds, model, _ = fit(model=FusedHeadNet())
    expected = (model.criterion.linear(model(X)).argmax(1) != Y).double().mean().item()
    assert bounds.report["estimate/val_loss"] == pytest.approx(expected)


def test_custom_loss_on_a_scaled_target():
    def compute_loss(outputs, y):
        return F.l1_loss(outputs[:, 0], (y - 100) / 10)

    model = make_module(lambda z, y: {"loss": compute_loss(z, y)}, nn.Linear(6, 1), compute_loss)
    data = map_loaders(lambda x, y: (x, 100 + 10 * x[:, 0]))
    with pytest.raises(ValueError, match="transforms the batch's target"):
        fit(lb.GeneralizationBounds(loss=lambda preds, y: (preds[:, 0] - y).abs()), model, **data)
    bounds, _, trainer = fit(
        lb.GeneralizationBounds(loss=lambda preds, y: (preds[:, 0] * 10 + 100 - y).abs()), model, **data
    )
    assert bounds.report["estimate/val_loss"] == pytest.approx(
        10 * trainer.callback_metrics["loss"].item(), rel=1e-4
    )


def enable_dropout(module):
    module.net[2].train()


@pytest.mark.parametrize("owner", ["module", "callback"])
def test_final_report_uses_the_modes_of_validation(owner):
    class EnableDropout(L.Callback):
        def on_validation_start(self, trainer, module):
            enable_dropout(module)

    hooks = {} if owner == "callback" else {"on_validation_epoch_start": enable_dropout}
    model = type("DropoutNet", (Net,), hooks)(
        nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Dropout(0.8), nn.Linear(12, 3)), lr=0.5
    )
    val = make_blobs(2000, 1)
    # The fit ends between two validations, so the final weights are evaluated without the Trainer's loop.
    bounds, _, _ = fit(
        model=model,
        val=make_loader(val, 500),
        extra_callbacks=[EnableDropout()] if owner == "callback" else [],
        max_steps=17,
        max_epochs=9,
    )
    report = bounds.report
    assert all(layer.training for layer in model.modules())
    enable_dropout(model.eval())
    expected = (model(val.tensors[0]).argmax(1) != val.tensors[1]).double().mean().item()
    assert report["estimate/val_loss"] == pytest.approx(expected, abs=0.04)
    assert expected > 0.1 + (model.eval()(val.tensors[0]).argmax(1) != val.tensors[1]).double().mean()
    assert "val_loss" in make_trainer().validate(model, make_loader(val), verbose=False)[0]


def test_report_says_what_was_bounded():
    labels = (X[:, :4] > 0).float()
    module = make_module(lambda z, y: {"loss": F.binary_cross_entropy_with_logits(z, y)}, nn.Linear(6, 4))
    report = lb.evaluate(module, None, (X, labels), progress=False)
    for text in (str(report), report.to_html()):
        assert "Hamming" in text
        assert "binary_cross_entropy_with_logits" in text
    estimator = KNeighborsClassifier().fit(TRAIN.tensors[0], TRAIN.tensors[0][:, :4] > 0)
    assert "exact-match" in str(lb.evaluate(estimator, None, (X.numpy(), labels.numpy() > 0), progress=False))
    clipped = lb.evaluate(
        nn.Linear(6, 1),
        None,
        (X, 100 * X[:, :1]),
        loss="absolute_error",
        loss_range=(0, 5),
        clip=True,
        progress=False,
    )
    assert "Mean loss, clipped to [0, 5]" in clipped.to_html()
