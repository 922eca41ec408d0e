"""Tests of `GeneralizationBounds(perturbations=...)`."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torchvision.transforms import v2

import lightning_bounds as lb
from tests.bounds.test_perturbations import attack_fgsm
from tests.callbacks.bounds.helpers import (
    TEST,
    TRAIN,
    VAL,
    Net,
    count_network_rows,
    fit,
    have_equal_weights,
    make_blobs,
    make_loader,
    make_trainer,
)

PERTURBATIONS = {"noise": v2.GaussianNoise(sigma=1, clip=False), "fgsm": attack_fgsm}


def compute_estimates(model, dataset):
    report = lb.evaluate(model, None, dataset, perturbations=PERTURBATIONS, progress=False)
    return get_estimates(report)


def get_estimates(report):
    return [*report.perturbations["risk"], *report.perturbations["sensitivity"]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_fit_validate_and_test_match_evaluate(shuffle):
    bounds, model, trainer = fit(
        lb.GeneralizationBounds(perturbations=PERTURBATIONS), val=make_loader(VAL, shuffle=shuffle)
    )
    assert get_estimates(bounds.report) == compute_estimates(model, VAL)
    assert {key for key in trainer.progress_bar_metrics if "bound" in key} == {
        "risk_bound",
        "robust_risk_bound",
    }
    for run, dataset, prefix in [(trainer.validate, VAL, ""), (trainer.test, TEST, "test_")]:
        (logged,) = run(model, make_loader(dataset), verbose=False)
        estimates = [logged[f"{prefix}estimate/perturbed/{name}/risk"] for name in PERTURBATIONS]
        assert estimates == pytest.approx(compute_estimates(model, dataset)[:2])


def test_training_is_unchanged():
    def run_fit(*callbacks):
        torch.manual_seed(0)
        model = Net(nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Dropout(), nn.Linear(12, 3)))
        # Each validation falls between two batches whose gradients are accumulated.
        trainer = make_trainer(*callbacks, accumulate_grad_batches=2, val_check_interval=3)
        trainer.fit(model, make_loader(TRAIN, shuffle=True), make_loader(VAL))
        return model, trainer.callback_metrics["val_loss"]

    (expected_model, expected_loss), (model, loss) = (
        run_fit(),
        run_fit(lb.GeneralizationBounds(perturbations=PERTURBATIONS)),
    )
    assert have_equal_weights(model, expected_model)
    assert loss == expected_loss


def test_draws_are_same_at_every_validation():
    bounds, _, _ = fit(lb.GeneralizationBounds(perturbations=PERTURBATIONS), Net(lr=0), max_epochs=3)
    assert len({row["estimate/perturbed/noise/sensitivity"] for row in bounds.history}) == 1


def test_checkpoint_is_chosen_by_robust_bound(tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, monitor="robust_risk_bound")
    bounds = lb.GeneralizationBounds(perturbations=PERTURBATIONS)
    logger = TensorBoardLogger(tmp_path)
    fit(bounds, Net(lr=1.5), extra_callbacks=[checkpoint], max_epochs=6, logger=logger)
    best_row = min(bounds.history, key=lambda row: row["robust_risk_bound"])
    assert checkpoint.best_model_score.item() == pytest.approx(best_row["robust_risk_bound"])
    assert bounds.best_report["robust_risk_bound"] == best_row["robust_risk_bound"]
    model = Net()
    model.load_state_dict(torch.load(checkpoint.best_model_path)["state_dict"])
    assert get_estimates(bounds.best_report) == compute_estimates(model, VAL)
    tags = EventAccumulator(logger.log_dir).Reload().Tags()
    assert "perturbed/fgsm/sensitivity_bound" in tags["scalars"]
    assert "bound_plots/perturbations" in tags["images"]
    assert any(tag.startswith("bound_perturbations") for tag in tags["tensors"])


@pytest.mark.parametrize(
    ("perturbations", "options", "message"),
    [
        (None, {}, "will not be logged"),
        (PERTURBATIONS, {"mode": "max"}, "Use mode='min'"),
        ({"broken": lambda x: x[:2]}, {}, r"perturbations\['broken'\]"),
    ],
)
def test_mistakes_are_raised_before_training(perturbations, options, message, tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, monitor="robust_risk_bound", **options)
    trainer = make_trainer(lb.GeneralizationBounds(perturbations=perturbations), checkpoint)
    with pytest.raises((ValueError, RuntimeError), match=message):
        trainer.fit(Net(), make_loader(TRAIN), make_loader(VAL))
    assert trainer.global_step == 0


def test_void_guarantee_gives_trivial_bounds():
    bounds, _, _ = fit(lb.GeneralizationBounds(perturbations=PERTURBATIONS), fast_dev_run=True)
    assert bounds.report.void
    assert {value for key, value in bounds.report.values.items() if key.endswith("_bound")} == {1}


def test_each_transform_costs_one_pass():
    def count_rows(perturbations):
        get_row_count = count_network_rows((model := Net()).net[0])
        fit(lb.GeneralizationBounds(perturbations=perturbations), model, val=make_loader(make_blobs(640, 3)))
        return get_row_count()

    # Two validations, and one batch before training.
    assert count_rows({"noise": PERTURBATIONS["noise"]}) - count_rows(None) == 2 * 640 + 32


class RescalingNet(Net):
    def on_validation_batch_start(self, batch, batch_idx):
        batch[0] = batch[0] / 10


@pytest.mark.parametrize("run", [lambda model: fit(model=model), lambda model: compute_estimates(model, VAL)])
def test_hook_that_changes_batch_is_rejected(run):
    with pytest.raises(ValueError, match="changes that batch"):
        run(RescalingNet())
