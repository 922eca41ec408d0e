"""A promoted job continues from its checkpoint only if that gives the score of an uninterrupted fit."""

import itertools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import lightning_bounds as lb
from lightning_bounds.tuning.executors import _checkpoint_cache
from lightning_bounds.tuning.folds._seeded_loaders import SeededLoader
from tests.tuning.executors.test_pruning import NoisyDataset, assert_matches_exhaustive_search
from tests.tuning.helpers import programs
from tests.tuning.helpers.models import (
    JobLog,
    Regressor,
    build_seeded,
    create_dataset,
    cross_validate_manually,
    fit_with_selection,
    pl,
)

pytestmark = pytest.mark.slow

RATES = lb.Grid(lr=[0.001, 0.003, 0.01, 0.02, 0.03])


def count_resumed_jobs(result):
    return sum(
        int(count)
        for note in result.notes
        for count in re.findall(r"(\d+) of \d+ promoted jobs continued", note)
    )


def compare_searches(create_module, space=RATES, dataset=None, trainer=None, rtol=0, **options):
    """Assert that halving gets the scores of uninterrupted fits, and return how many of its jobs continued."""

    def run_search(name, **options):
        train, validation = (
            DataLoader(dataset or create_dataset(), 8, shuffle=True),
            DataLoader(create_dataset(8, 1)),
        )
        settings = {"max_epochs": 9, **(trainer or {})}
        return fit_with_selection(
            space, create_module(), train, validation, trainer=settings, search=name, cv=2, **options
        ).result

    halved = run_search("halving", **options)
    options = {**options, "stacked": False, "n_jobs": None}
    assert_matches_exhaustive_search(halved, run_search("exhaustive", **options), rtol)
    return count_resumed_jobs(halved)


OPTIMIZERS = {
    "one_cycle": lambda weights, lr: (
        optimizer := optim.AdamW(weights, lr),
        {"scheduler": lr_scheduler.OneCycleLR(optimizer, lr, total_steps=72), "interval": "step"},
    ),
    "plateau": lambda weights, lr: (
        optimizer := optim.NAdam(weights, lr),
        {
            "scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=1, threshold=0.5),
            "monitor": "val_loss",
        },
    ),
    "warm_up": lambda weights, lr: (
        optimizer := optim.SGD(weights, lr, momentum=0.9),
        lr_scheduler.SequentialLR(
            optimizer,
            [
                lr_scheduler.LambdaLR(optimizer, lambda epoch: (epoch + 1) / 2),
                lr_scheduler.MultiStepLR(optimizer, [3]),
            ],
            [2],
        ),
    ),
    "initial_state": lambda weights, lr: (
        optimizer := optim.Adagrad(weights, lr, lr_decay=0.01),
        lr_scheduler.CosineAnnealingLR(optimizer, 9),
    ),
}


class ScheduledRegressor(Regressor):
    def __init__(self, optimizer_name="one_cycle", lr=0.1):
        super().__init__(lr=lr)
        self.net.insert(2, nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.2)))
        self.error = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        self.error(outputs := self(batch[0]), batch[1])
        self.log("train_error", self.error, on_step=False, on_epoch=True)
        return F.mse_loss(outputs, batch[1]) * (1 + self.global_step / 20 + self.current_epoch)

    def configure_optimizers(self):
        optimizer, scheduler = OPTIMIZERS[self.hparams.optimizer_name](self.parameters(), self.hparams.lr)
        return [optimizer], [scheduler]


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_continued_job_equals_uninterrupted_job(name, stacked):
    resumed_count = compare_searches(
        lambda: build_seeded(ScheduledRegressor, name),
        dataset=NoisyDataset(),
        stacked=stacked,
        rtol=2e-3 * stacked,
    )
    assert resumed_count == 3 + 2


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    "trainer",
    [
        {"max_epochs": 11, "accumulate_grad_batches": 3, "gradient_clip_val": 0.5},
        {"max_epochs": -1, "max_steps": 47},
        {"max_epochs": 12, "check_val_every_n_epoch": 2},
    ],
    ids=str,
)
def test_job_that_paused_in_mid_epoch_keeps_early_stopping_state(trainer, stacked):
    stopping = pl.callbacks.EarlyStopping("val_loss", min_delta=10, patience=5)
    options = {"callbacks": [stopping], "stacked": stacked, "rtol": 1e-3 * stacked}
    assert compare_searches(build_seeded, trainer=trainer, **options) == 3 + 2


def test_job_continues_in_another_executor():
    """The best candidate is the only promoted one of its width, so it leaves its stack."""
    space = lb.Candidates(
        [{"width": width, "lr": lr} for width, lr in [(8, 0.05), (8, 1e-5), (4, 0.05), (4, 1e-5)]]
    )
    assert compare_searches(build_seeded, space, rtol=1e-3) == 2 + 2


def test_masked_jobs_continue_in_one_stack():
    assert compare_searches(lambda: build_seeded(lr=0.02), lb.Subsets(3), stacked=True, rtol=1e-3) >= 4 + 2


def test_job_continues_in_another_process():
    assert compare_searches(build_seeded, stacked=False, n_jobs=2) == 3 + 2


def test_evicted_checkpoint_restarts_job(monkeypatch):
    monkeypatch.setattr(_checkpoint_cache, "_MAX_COUNT", 1)
    assert compare_searches(build_seeded, stacked=False) == 1 + 1


def test_continued_jobs_repeat_one_step():
    class CountingRegressor(Regressor):
        steps = JobLog()

        def training_step(self, batch, batch_idx):
            self.steps.append(None)
            return super().training_step(batch, batch_idx)

    def count_steps(search):
        CountingRegressor.steps.clear()
        options = {"trainer": {"max_epochs": 9}, "search": search, "stacked": False}
        result = fit_with_selection(RATES, build_seeded(CountingRegressor), **options).result
        return len(CountingRegressor.steps), result

    # A job has 27 steps. The checks and the refit take the same number in both searches.
    other_step_count = count_steps("exhaustive")[0] - 5 * 3 * 27
    step_count, result = count_steps("halving")
    assert step_count - other_step_count == pytest.approx(27 * result.table["folds_trained"].sum() + 5 + 3)
    expected = cross_validate_manually(build_seeded(**result.best), create_dataset(), epochs=9)
    assert result.fold_risks[result.chosen_rows[0]] == pytest.approx(expected, rel=1e-4)


def create_latent_state_module(kind, tmp_path):
    """Return a module with state that no checkpoint holds, and that first affects training in its sixth epoch."""
    rng, epochs = np.random.default_rng(0), []

    class LatentStateRegressor(Regressor):
        def __init__(self, lr=0.1):
            super().__init__(lr=lr)
            self.epoch_count, self.mean_loss = 0, torchmetrics.MeanMetric()

        def on_train_epoch_end(self):
            weight = 0
            if kind == "attribute":
                weight = self.epoch_count = self.epoch_count + 1
            elif kind == "closure":
                epochs.append(None)
                weight = len(epochs)
            elif kind == "generator":
                weight = rng.random()
            elif kind == "metric":
                self.mean_loss.update(float(self.current_epoch))
                weight = self.mean_loss.compute()
            elif kind == "trainer" and self.current_epoch == 0:
                self.trainer.fit_loop.max_epochs = 7
            elif kind == "gradient_hook" and self.current_epoch == 0:
                self.net[0].bias.register_hook(lambda gradient: gradient * (self.current_epoch < 5))
            elif kind == "sampler" and self.current_epoch == 0:
                self.trainer.train_dataloader.sampler.hard_rows = [1]
            elif kind == "scheduler_config" and self.current_epoch == 0:
                self.trainer.lr_scheduler_configs[0].frequency = 2
            if self.current_epoch == 5:
                self.net[0].bias.data += weight / 10

        def configure_optimizers(self):
            calls = [0]

            def get_factor(_):
                calls[0] += kind == "scheduler"
                return 1 if calls[0] < 6 else 0.1

            return [optimizer := super().configure_optimizers()], [
                lr_scheduler.LambdaLR(optimizer, get_factor)
            ]

    class FileRegressor(Regressor):
        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                torch.save(self.net[0].bias.data, tmp_path / "bias.pt")

        def on_train_end(self):
            self.net[0].bias.data = torch.load(tmp_path / "bias.pt")

    return build_seeded(FileRegressor if kind == "file" else LatentStateRegressor)


@pytest.mark.parametrize(
    "kind",
    [
        "attribute",
        "closure",
        "generator",
        "metric",
        "trainer",
        "scheduler",
        "file",
        "gradient_hook",
        "sampler",
        "scheduler_config",
    ],
)
def test_latent_state_restarts_job(kind, tmp_path):
    assert compare_searches(lambda: create_latent_state_module(kind, tmp_path), stacked=False) == 0


def test_gradients_carry_over_into_continued_epoch():
    class AccumulatingRegressor(Regressor):
        def __init__(self, lr=0.1):
            super().__init__(lr=lr)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(F.mse_loss(self(batch[0]), batch[1]))
            if batch_idx % 2 == 0:
                nn.utils.clip_grad_norm_(self.parameters(), 0.01)
                self.optimizers().step()
                self.optimizers().zero_grad()

    assert compare_searches(lambda: build_seeded(AccumulatingRegressor), stacked=False) == 3 + 2


@pytest.mark.parametrize("stacked", [False, True])
def test_job_with_data_module_continues(stacked):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(create_dataset(), 8, shuffle=True)

    options = {"trainer": {"max_epochs": 9}, "search": "halving", "stacked": stacked}
    assert count_resumed_jobs(fit_with_selection(RATES, None, Data(), **options).result) == 3 + 2


def test_module_without_latent_state_continues(tmp_path):
    assert compare_searches(lambda: create_latent_state_module(None, tmp_path), stacked=False) == 3 + 2


@pytest.mark.parametrize("stacked", [False, True])
def test_loader_state_that_is_not_restored_fails_comparison_of_first_step(stacked, monkeypatch):
    monkeypatch.setattr(SeededLoader, "load_state_dict", lambda loader, state: None)
    assert compare_searches(build_seeded, stacked=stacked, rtol=1e-3 * stacked) == 0


def test_scheduler_with_iterator_restarts_job():
    class IteratingRegressor(Regressor):
        def configure_optimizers(self):
            optimizer, counter = super().configure_optimizers(), itertools.count()
            schedule = lr_scheduler.LambdaLR(optimizer, lambda _: 1 / (1 + next(counter)))
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    assert compare_searches(lambda: build_seeded(IteratingRegressor), stacked=False) == 0


@pytest.mark.parametrize(
    "feature",
    [
        programs.add_logging_hook,
        programs.add_shared_tensor_and_generator,
        programs.add_shared_metric,
        programs.add_relabeling_hook,
        programs.add_weight_averaging,
    ],
)
def test_each_feature_gets_scores_of_uninterrupted_fits(feature):
    def run_search(name):
        program = programs.create_program([feature])
        module, loader = build_seeded(program.module_class), DataLoader(program.dataset, 16)
        options = {"callbacks": program.callbacks, "trainer": {"max_epochs": 3}, "cv": 2}
        return fit_with_selection(
            lb.Grid(lr=[0.001, 0.02, 0.06]), module, loader, search=name, **options
        ).result

    halved, exhaustive = run_search(lb.selection.Halving(checks=1)), run_search("exhaustive")
    expected = exhaustive.fold_risks[exhaustive.nodes.index(halved.best)]
    np.testing.assert_allclose(halved.fold_risks[halved.chosen_rows[0]], expected, rtol=2e-4)
