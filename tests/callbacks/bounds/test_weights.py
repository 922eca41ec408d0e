"""Each report identifies the weights that it describes."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from torch import nn

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import (
    TEST,
    Net,
    compute_errors,
    compute_expected_bound,
    fit,
    make_blobs,
    make_loader,
    make_trainer,
)


@pytest.mark.parametrize("with_norm", [False, True])
def test_report_describes_weights_after_swa(with_norm):
    model = Net(nn.Sequential(nn.BatchNorm1d(6) if with_norm else nn.Identity(), nn.Linear(6, 3)), lr=3)
    val = make_blobs(2000, 5)
    averaging = StochasticWeightAveraging(3.0, swa_epoch_start=1, annealing_epochs=1, device=None)
    bounds, _, _ = fit(model=model, val=make_loader(val, 500), extra_callbacks=[averaging], max_epochs=4)
    report = bounds.report
    assert report.risk_bound == pytest.approx(compute_expected_bound(model, report.share, val))
    assert report["bound/lower"] < compute_errors(model, make_blobs(100_000, 6)).mean() < report.risk_bound
    assert with_norm or report["estimate/val_loss"] != bounds.history[-1]["estimate/val_loss"]
    assert bounds.best_report.risk_bound == min(row["risk_bound"] for row in bounds.history)


@pytest.mark.parametrize(
    ("steps", "validation_count", "delta_fraction"), [(3, 0, 1 / 2), (14, 2, 1 / 4), (17, 2, 1 / 16)]
)
def test_steps_after_last_validation_get_final_report(steps, validation_count, delta_fraction):
    bounds, model, _ = fit(max_epochs=-1, max_steps=steps)
    assert (bounds.report.step, bounds.report.epoch, len(bounds.history)) == (
        steps,
        (steps - 1) // 7,
        validation_count,
    )
    assert bounds.report.risk_bound == pytest.approx(compute_expected_bound(model, 0.05 * delta_fraction))


def test_guarantee_names_epoch_and_checkpoint():
    checkpoint = ModelCheckpoint("saved", monitor="risk_bound", save_top_k=2)
    bounds, model, pl_trainer = fit(extra_callbacks=[checkpoint], max_epochs=9)
    epoch = torch.load(checkpoint.best_model_path)["epoch"]
    expected_prefix = (
        f"For the weights of epoch {epoch} (step {7 * epoch + 7}) in {checkpoint.best_model_path}, with"
    )
    assert epoch < 8
    assert bounds.best_report.guarantee.startswith(expected_prefix)
    pl_trainer.test(model, make_loader(TEST), verbose=False)
    assert bounds.test_report.guarantee.startswith("For the weights of epoch 8 (step 63), with")
    for testing_trainer in (pl_trainer, make_trainer(lb.GeneralizationBounds(train_samples=0, name="new"))):
        testing_trainer.test(model, make_loader(TEST), ckpt_path=checkpoint.best_model_path, verbose=False)
        assert testing_trainer.callbacks[0].test_report.guarantee.startswith(expected_prefix)
    model.net[0].bias.data += 1
    pl_trainer.test(model, make_loader(TEST), verbose=False)
    assert bounds.test_report.guarantee.startswith("With probability")


def test_new_fit_clears_test_report():
    bounds, model, trainer = fit()
    trainer.test(model, make_loader(TEST), verbose=False)
    assert fit(bounds)[0].test_report is None


def test_num_models_divides_delta_in_fit():
    bounds, model, _ = fit(lb.GeneralizationBounds(num_models=30))
    assert bounds.report.risk_bound == pytest.approx(compute_expected_bound(model, 0.05 / 4 / 30))
    assert "30 runs" in bounds.report.guarantee
