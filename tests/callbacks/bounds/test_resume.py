import gc
import json
import math
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import (
    TRAIN,
    VAL,
    Net,
    compute_expected_bound,
    fit,
    have_equal_weights,
    make_blobs,
    make_loader,
    make_trainer,
)

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.filterwarnings("ignore:.*(resuming from a checkpoint|exists and is not empty)")


def make_bounds():
    return lb.GeneralizationBounds(train_samples=90)


class PlateauNet(Net):
    """A module whose plateau scheduler monitors a metric that improves only in the epochs in `improving_epochs`."""

    def __init__(self, improving_epochs=(), patience=0, decay=False):
        super().__init__()
        self.improving_epochs, self.patience, self.decay = improving_epochs, patience, decay

    def on_validation_epoch_end(self):
        self.log("signal", 100.0 - float(sum(epoch <= self.current_epoch for epoch in self.improving_epochs)))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = {
            "scheduler": ReduceLROnPlateau(optimizer, factor=0.9, patience=self.patience),
            "monitor": "signal",
        }
        return [optimizer], [plateau] + [ExponentialLR(optimizer, 0.9)] * self.decay


@pytest.mark.slow
@pytest.mark.parametrize(
    "checkpoint_options",
    [{"every_n_train_steps": 5}, {}, {"monitor": "risk_bound"}],
    ids=["mid-epoch", "epoch", "monitor"],
)
@pytest.mark.parametrize("interval", [1.0, 3])
def test_resumed_run_equals_uninterrupted_run(checkpoint_options, interval):
    # Every batch is the same, since a resumed loader starts its epoch again.
    options = {"train": make_loader(TRAIN, batch_sampler=[range(200)] * 7, batch_size=1), "max_epochs": 3}
    options["val_check_interval"] = interval
    uninterrupted, model, _ = fit(
        make_bounds(),
        extra_callbacks=[ModelCheckpoint("saved", save_top_k=-1, **checkpoint_options)],
        **options,
    )
    for path in sorted(Path("saved").iterdir())[:2]:
        resumed, resumed_model, _ = fit(make_bounds(), ckpt_path=path, **options)
        assert have_equal_weights(model, resumed_model)
        assert resumed.best_report == uninterrupted.best_report
        # Lightning skips a validation that was due at the step of a mid-epoch checkpoint.
        skipped_step = (
            torch.load(path)["global_step"] if "every_n_train_steps" in checkpoint_options else None
        )
        assert resumed.history == [row for row in uninterrupted.history if row["step"] != skipped_step]
        assert resumed.report["estimate/val_loss"] == uninterrupted.report["estimate/val_loss"]
        assert (resumed.report == uninterrupted.report) == (resumed.history == uninterrupted.history)


def test_extra_epochs_use_next_delta_block():
    _, _, trainer = fit(max_epochs=2)
    trainer.save_checkpoint("end.ckpt")
    bounds, model, _ = fit(ckpt_path="end.ckpt", max_epochs=3)
    assert bounds.report.risk_bound == pytest.approx(compute_expected_bound(model, 0.05 / 16))


def test_revalidating_checkpoint_keeps_delta_and_new_weights_spend_more():
    checkpoint = ModelCheckpoint("saved", monitor="risk_bound", save_top_k=-1)
    bounds, model, pl_trainer = fit(extra_callbacks=[checkpoint], max_epochs=3)
    best_report, (path, score) = bounds.best_report, next(iter(checkpoint.best_k_models.items()))
    for validating_trainer in (pl_trainer, make_trainer(lb.GeneralizationBounds())):
        assert (
            validating_trainer.validate(model, make_loader(VAL), ckpt_path=path, verbose=False)[0][
                "risk_bound"
            ]
            == score
        )
    assert bounds.best_report == best_report
    model.net[0].weight.data[0] = 0
    pl_trainer.validate(model, make_loader(VAL), verbose=False)
    assert bounds.report.share == pytest.approx(0.05 / 24)


def test_resuming_earlier_checkpoint_does_not_refund_delta():
    bounds, _, _ = fit(extra_callbacks=[ModelCheckpoint("saved", save_top_k=-1)])
    fit(bounds, train=make_loader(TRAIN, 50), ckpt_path=min(Path("saved").iterdir()))
    assert bounds.report.share == pytest.approx(0.05 / 16)


@pytest.mark.slow
def test_resume_after_sigkill_from_weights_only_checkpoint():
    script = """
import os, signal, lightning as L
from tests.callbacks.bounds.test_resume import *
class Kill(L.Callback):
    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == 17:
            os.kill(os.getpid(), signal.SIGKILL)
fit(make_bounds(), extra_callbacks=[ModelCheckpoint("saved"), Kill()], max_epochs=4)
"""
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r})"
    assert subprocess.run([sys.executable, "-c", prelude + script]).returncode == -signal.SIGKILL
    (path,) = Path("saved").iterdir()
    assert not torch.serialization.get_unsafe_globals_in_checkpoint(path)
    state = torch.load(path, weights_only=True)["callbacks"][make_bounds().state_key]
    assert len(json.dumps(state, allow_nan=False)) < 12_000
    assert (
        fit(make_bounds(), ckpt_path=path, max_epochs=4)[0].history
        == fit(make_bounds(), max_epochs=4)[0].history
    )


@pytest.mark.parametrize("interval", [1.0, 3])
def test_validation_resumed_midway_reads_all_samples(interval):
    class SaveDuringValidation(L.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 1 and trainer.global_step in (6, 7):
                trainer.save_checkpoint("inside.ckpt")

    fit(extra_callbacks=[SaveDuringValidation()], val_check_interval=interval)
    bounds, _, _ = fit(ckpt_path="inside.ckpt", val_check_interval=interval)
    assert max(row["risk_bound"] for row in bounds.history) < 1
    assert bounds.report.val_samples == bounds.best_report.val_samples == 101


@pytest.mark.slow
@pytest.mark.parametrize("decay", [False, True])
def test_plateau_scheduler_reduces_delta_from_first_validation(decay):
    bounds, model, _ = fit(model=PlateauNet(improving_epochs=[0, 2, 3], decay=decay), max_epochs=11)
    default_divisor = 2 * sum(math.comb(11, reduction_count) for reduction_count in range(6))
    assert bounds.history[0]["risk_bound"] > fit(max_epochs=11)[0].history[0]["risk_bound"]
    # Ten scheduler steps precede the last validation, and seven of them reduce the learning rate.
    assert bounds.report.risk_bound == pytest.approx(
        compute_expected_bound(model, 0.05 / 22 / (2 * 8 * 9 * math.comb(10, 7)))
    )
    high_patience_bounds, _, _ = fit(model=PlateauNet(patience=2, decay=decay), max_epochs=11)
    assert high_patience_bounds.report.share == pytest.approx(0.05 / 22 / default_divisor)


@pytest.mark.slow
def test_plateau_state_survives_resume_and_unobserved_steps_count_fully():
    checkpoint = ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)
    uninterrupted, _, _ = fit(model=PlateauNet(), extra_callbacks=[checkpoint], max_epochs=9)
    assert uninterrupted.report.share == pytest.approx(0.05 / 18 / (2 * 8 * 9 * 8))
    resumed, _, trainer = fit(model=PlateauNet(), ckpt_path="saved/epoch=4.ckpt", max_epochs=9)
    # Lightning skips the scheduler step that followed the checkpoint, so read the count from the scheduler.
    step_count = trainer.lr_scheduler_configs[0].scheduler.last_epoch - 1
    assert resumed.report.share == pytest.approx(0.05 / 18 / (2 * step_count * (step_count + 1) * step_count))
    added_on_resume, _, _ = fit(
        lb.GeneralizationBounds(name="late"), PlateauNet(), ckpt_path="saved/epoch=4.ckpt", max_epochs=9
    )
    assert (
        added_on_resume.report.share
        <= 0.05 / 18 / (2 * sum(math.comb(9, reduction_count) for reduction_count in range(6))) / 2**4
    )


def test_state_size_is_independent_of_sample_count():
    def measure_state_size(sample_count):
        bounds, _, _ = fit(
            lb.GeneralizationBounds(cells=10),
            val=make_loader(make_blobs(sample_count, 5), 5000),
            max_epochs=1,
        )
        return len(json.dumps(bounds.state_dict()))

    assert measure_state_size(20_000) < 1.3 * measure_state_size(1000)


@pytest.mark.slow
def test_memory_is_constant_over_200_epochs():
    memory_by_epoch = {}

    class MemoryProbe(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 20:
                tracemalloc.start()
            if trainer.current_epoch in (50, 199):
                gc.collect()
                tensor_count = sum(type(instance) is torch.Tensor for instance in gc.get_objects())
                memory_by_epoch[trainer.current_epoch] = (tracemalloc.get_traced_memory()[0], tensor_count)

    try:
        fit(
            train=make_loader(TRAIN, 200),
            val=make_loader(VAL, 101),
            extra_callbacks=[MemoryProbe()],
            max_epochs=200,
        )
    finally:
        tracemalloc.stop()
    # Only the history grows, by one row of numbers for each validation.
    assert (memory_by_epoch[199][0] - memory_by_epoch[50][0]) / 149 < 4000
    assert memory_by_epoch[199][1] == memory_by_epoch[50][1]


def test_version_1_state_loads():
    bounds = lb.GeneralizationBounds()
    state = json.loads((ROOT / "tests/fixtures/bounds_state_v1.json").read_text())
    bounds.load_state_dict(state)
    assert (len(bounds.history), bounds.report.val_samples) == (2, 101)
    stored = bounds.state_dict()
    assert all(stored[key] == state[key] for key in state if key not in ("version", "tracks"))
    bounds.load_state_dict({**stored, "run": "another"})
    for key, report in {"latest": bounds.report, "best": bounds.best_report}.items():
        assert {**state["tracks"][0][key], "version": 3}.items() < report.to_dict().items()
    with pytest.raises(ValueError, match="Upgrade lightning_bounds"):
        bounds.load_state_dict({**state, "version": 99})
