"""`metrics=` in a Trainer: logged keys, monitors and the allocation of `delta`."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset

import lightning_bounds as lb
from tests import reference
from tests.bounds.tasks import TASKS, StepModule
from tests.callbacks.bounds.helpers import VAL, Net, compute_errors, fit, make_loader


def make_imbalanced_dataset(size, seed):
    x = torch.randn(size, 7, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x[:, :6].clone(), (x[:, 0] + 2 * x[:, 6] > 3.6).long())


IMBALANCED_LOADERS = {
    "train": make_loader(make_imbalanced_dataset(600, 0)),
    "val": make_loader(make_imbalanced_dataset(1000, 1), 200),
}


def make_binary_net():
    torch.manual_seed(1)
    return Net(nn.Linear(6, 2))


def test_best_report_follows_monitored_metric():
    checkpoint = ModelCheckpoint(monitor="rare_auroc_bound", mode="max")
    bounds = lb.GeneralizationBounds(metrics=["auroc", "recall"], name="rare")
    callbacks = [checkpoint, EarlyStopping("rare_auroc_bound", mode="max")]
    _, model, trainer = fit(
        bounds, make_binary_net(), extra_callbacks=callbacks, max_epochs=5, **IMBALANCED_LOADERS
    )
    best_report = bounds.best_report
    assert (
        best_report["auroc_bound"]
        == max(row["auroc_bound"] for row in bounds.history)
        > bounds.history[0]["auroc_bound"]
    )
    assert best_report.checkpoint == checkpoint.best_model_path
    assert (
        checkpoint.best_model_score.item()
        <= best_report["auroc_bound"]
        == pytest.approx(checkpoint.best_model_score.item())
    )
    model.load_state_dict(torch.load(best_report.checkpoint)["state_dict"])
    x, y = IMBALANCED_LOADERS["val"].dataset.tensors
    assert best_report["estimate/auroc"] == pytest.approx(metrics.roc_auc_score(y, model(x).diff().detach()))
    assert trainer.callback_metrics["rare_estimate/recall"] == bounds.report["estimate/recall"]


@pytest.mark.parametrize(
    ("task", "name", "mode"),
    [
        ("classes", "ece", "min"),
        ("classes", "cvar50", "min"),
        ("labels", "macro_f1", "max"),
        ("masks", "dice", "max"),
        ("regression", "r2", "max"),
        ("regression", "rmse", "min"),
        ("tokens", "perplexity", "min"),
    ],
)
def test_task_metric_selects_checkpoint_in_its_direction(task, name, mode):
    function, data, options = TASKS[task]
    train, val = (
        make_loader(TensorDataset(*(part[rows] for part in data))) for rows in (slice(40), slice(40, None))
    )

    def fit_task(checkpoint):
        return fit(
            lb.GeneralizationBounds(**options, cells=2), StepModule(function), train, val, [checkpoint]
        )

    with pytest.raises(ValueError, match=f"Use mode='{mode}'"):
        fit_task(ModelCheckpoint(monitor=f"{name}_bound", mode="min" if mode == "max" else "max"))
    bounds, model, _ = fit_task(checkpoint := ModelCheckpoint(monitor=f"{name}_bound", mode=mode))
    best_bound = {"min": min, "max": max}[mode](row[f"{name}_bound"] for row in bounds.history)
    assert (
        bounds.best_report[f"{name}_bound"] == best_bound == pytest.approx(checkpoint.best_model_score.item())
    )
    expected = lb.evaluate(model, train, val, **options, cells=2, delta=0.05 / 4, progress=False)
    assert bounds.report[f"{name}_bound"] == pytest.approx(expected[f"{name}_bound"])


def test_monitoring_error_of_imbalanced_data_warns():
    with pytest.warns(UserWarning, match="not surely below that of always predicting 0.*auroc_bound"):
        fit(
            model=make_binary_net(),
            extra_callbacks=[ModelCheckpoint(monitor="risk_bound")],
            **IMBALANCED_LOADERS,
        )


class PlateauNet(Net):
    monitor = "val_loss"

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = {
            "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer),
            "monitor": self.monitor,
        }
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


@pytest.mark.parametrize(
    ("make_callback", "message"),
    [
        (lambda: ModelCheckpoint(monitor="balanced_accuracy_bound"), "Use mode='max'"),
        (lambda: EarlyStopping("estimate/balanced_accuracy"), "Use mode='max'"),
        (lambda: EarlyStopping("q50_bound", mode="max"), "Use mode='min'"),
        (lambda: ModelCheckpoint(monitor="bound/lower", mode="max"), "Use mode='min'"),
        (lambda: ModelCheckpoint(monitor="recall_bound", mode="max"), "must be named in metrics="),
        (lambda: ModelCheckpoint(monitor="q90_bound"), "must be named in metrics="),
        (None, "ReduceLROnPlateau minimises 'balanced_accuracy_bound'"),
    ],
)
def test_invalid_monitor_is_rejected_before_training(make_callback, message):
    model = PlateauNet()
    model.monitor = "val_loss" if make_callback else "balanced_accuracy_bound"
    with pytest.raises(ValueError, match=message):
        fit(
            lb.GeneralizationBounds(metrics=["balanced_accuracy", "q50"]),
            model,
            extra_callbacks=[make_callback()] if make_callback else [],
        )
    assert model.trainer.global_step == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [("recall", "for two classes"), ("dice", "on masks"), ("rmse", "loss='squared_error'")],
)
def test_unsupported_metric_is_rejected_before_training(name, message):
    with pytest.raises(ValueError, match=message):
        fit(lb.GeneralizationBounds(metrics=[name]), model := Net())
    assert model.trainer.global_step == 0


class RegressionNet(Net):
    def training_step(self, batch, batch_idx):
        return F.l1_loss(self(batch[0])[:, 0], batch[0][:, 0])

    validation_step = training_step


def test_regression_quantile_is_monitorable_by_default():
    x = VAL.tensors[0]
    bounds, model, trainer = fit(
        model=RegressionNet(),
        extra_callbacks=[ModelCheckpoint(monitor="q90_bound"), EarlyStopping("q90_bound")],
    )
    errors = (model(x)[:, 0] - x[:, 0]).abs().sort().values
    # Of 101 samples, 98 or more lie below the 90% quantile with a probability under 0.05 / 4.
    assert (bounds.report["q90_bound"], trainer.current_epoch) == (pytest.approx(errors[97].item()), 2)


def test_quantile_bound_of_small_sample_is_infinite_and_unmonitorable():
    small_loader = make_loader(TensorDataset(*VAL[:20]))
    trainer = fit(model=RegressionNet(), val=small_loader)[2]
    trainer.save_checkpoint("last.ckpt")
    assert fit(model=RegressionNet(), val=small_loader, ckpt_path="last.ckpt")[0].history[0][
        "q90_bound"
    ] == float("inf")
    with pytest.raises(ValueError, match="needs at least 42 independent"):
        fit(model=RegressionNet(), val=small_loader, extra_callbacks=[EarlyStopping("q90_bound")])


def test_class_count_is_read_from_traced_metric():
    class AccuracyNet(Net):
        def validation_step(self, batch, batch_idx):
            torchmetrics.functional.accuracy(self(batch[0]).argmax(1), batch[1], "multiclass", num_classes=6)

    report = fit(lb.GeneralizationBounds(metrics=["balanced_accuracy"]), AccuracyNet())[0].report
    assert report["balanced_accuracy_bound"] < 0.5 < report["estimate/balanced_accuracy"]


def test_report_lists_delta_allocation():
    bounds, model, _ = fit(lb.GeneralizationBounds(num_models=3), PlateauNet(), max_epochs=4)
    report = bounds.report
    assert report.spending == pytest.approx(
        {"a run of 4 planned validations": 8, "the plateau scheduler": 32, "the runs compared": 3}
    )
    assert report.share == pytest.approx(0.05 / 8 / 32 / 3)
    bound_without_scheduler = reference.clopper_pearson(compute_errors(model, VAL).sum(), 101, 0.05 / 8 / 3)
    assert (
        f"by 32. The same losses on independent data would give {bound_without_scheduler + 5e-5:.4g}"
        in str(report)
    )
