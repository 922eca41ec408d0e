"""Tests that successive halving stops pruned jobs, and does not affect the scores of the others."""

import math

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    JobLog,
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    cross_validate_manually,
    fit_with_selection,
    get_job_group,
    pl,
)

RATES = lb.Grid(lr=[1e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.02, 0.04, 0.08])
THREE_EPOCHS = {"max_epochs": 3, "min_epochs": 3}


class OneCycleRegressor(Regressor):
    def __init__(self, lr=0.1, inputs=3):
        super().__init__(lr=lr, inputs=inputs)
        self.net.insert(2, nn.BatchNorm1d(8))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class StatefulRegressor(OneCycleRegressor):
    """Regressor whose training would reveal any side effect of an intermediate validation."""

    def __init__(self, lr=0.1):
        super().__init__(lr)
        self.net.insert(3, nn.Dropout(0.2))
        self.fit = torchmetrics.R2Score()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(int(self.training))
        return super().forward(x) * (1 + self.calls / 100)

    def validation_step(self, batch, batch_idx):
        self.fit(self(batch[0]), batch[1])
        self.log("val_r2", self.fit)


class NoisyDataset(Dataset):
    def __init__(self):
        self.rows, self.generator = create_dataset(), np.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        x, y = self.rows[row]
        return x + 0.1 * torch.randn(3) + 0.1 * self.generator.normal(), y


def key_by_label(result, values):
    return {result.label(row): value for row, value in enumerate(values)}


def assert_same_pruning(first, second):
    assert (first.nodes, first.best, first.stopped.keys()) == (
        second.nodes,
        second.best,
        second.stopped.keys(),
    )
    np.testing.assert_allclose(first.fold_risks, second.fold_risks, rtol=1e-3)
    np.testing.assert_allclose(list(first.stopped.values()), list(second.stopped.values()), rtol=1e-3)


def assert_matches_exhaustive_search(halved, exhaustive, rtol):
    expected = key_by_label(exhaustive, exhaustive.fold_risks)
    for label, risks in key_by_label(halved, halved.fold_risks).items():
        np.testing.assert_allclose(risks[np.isfinite(risks)], expected[label][np.isfinite(risks)], rtol=rtol)
    assert min(stop.trained for stop in halved.stopped.values()) < 1
    assert halved.risk == pytest.approx(expected[halved.label(halved.chosen_rows[0])].mean(), rel=rtol)
    assert not halved.exact


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("score", [{}, {"score": "val_r2", "mode": "max", "loss": "auto"}])
def test_intermediate_scoring_does_not_affect_surviving_jobs(score, stacked):
    def run_search(name):
        train = DataLoader(NoisyDataset(), 8, shuffle=True)
        options = {"trainer": THREE_EPOCHS, "search": name, "cv": 2, "stacked": stacked, **score}
        return fit_with_selection(RATES, build_seeded(StatefulRegressor), train, **options).result

    halved = run_search("halving")
    assert_matches_exhaustive_search(halved, run_search("exhaustive"), rtol=1e-3 * stacked)
    assert halved.best["lr"] >= 0.02


@pytest.mark.slow
@pytest.mark.parametrize("space", [RATES, lb.Subsets(4, always=[0])])
def test_stacks_and_trainers_prune_same_jobs(space):
    def run_search(name, stacked):
        trainer = {**THREE_EPOCHS, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
        train = DataLoader(create_dataset(weights=(1.0, 0.0, -1.0, 0.5)), 8, shuffle=True)
        return fit_with_selection(
            space,
            build_seeded(OneCycleRegressor, inputs=4),
            train,
            trainer=trainer,
            search=name,
            stacked=stacked,
        ).result

    halved = run_search("halving", True)
    assert_same_pruning(halved, run_search("halving", False))
    assert_matches_exhaustive_search(halved, run_search("exhaustive", True), rtol=1e-3)


class StepCounter(pl.Callback):
    steps = JobLog()

    def on_train_batch_start(self, *_):
        self.steps.append(None)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"max_epochs": 9, "min_epochs": 9}, {"max_epochs": -1, "max_steps": 18}])
def test_table_reports_training_fraction_and_risk_at_pruning(limit, tmp_path):
    def run_search(search="halving"):
        StepCounter.steps.clear()
        fold_settings = {**limit, "callbacks": [StepCounter()]}
        return fit_with_selection(
            RATES,
            None,
            create_loader(batch_size=21),
            fold_trainer=fold_settings,
            search=search,
            journal=tmp_path,
        )

    result = run_search().result
    # With a callback of the user's, a promoted job restarts: five repeat a ninth, and three also a third.
    assert len(StepCounter.steps) == pytest.approx(18 * (result.table["folds_trained"].sum() + 5 / 9 + 3 / 3))
    pruned = {row: stop for row, stop in result.stopped.items() if stop.trained < 1}
    assert pruned
    for row, stop in pruned.items():
        module = build_seeded(**result.nodes[row])
        expected = cross_validate_manually(
            module, create_dataset(), epochs=round(9 * stop.trained), batch_size=21
        )[0]
        assert stop.risk == pytest.approx(expected, rel=1e-4)

    assert_same_pruning(run_search().result, result)
    assert len(StepCounter.steps) == 0
    # Pruned jobs have no final score, so another search retrains them and reuses only the finished jobs.
    exhaustive = run_search("exhaustive")
    assert exhaustive.result.exact
    assert get_job_group(exhaustive).job_count == np.isnan(result.fold_risks).sum()
    assert len(StepCounter.steps) == 18 * np.isnan(result.fold_risks).sum()


@pytest.mark.slow
def test_early_stopped_fit_is_checked_after_three_epochs():
    class StopAfterFourEpochs(pl.callbacks.EarlyStopping):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = trainer.current_epoch == 3

    fold_settings = {"max_epochs": 1000, "callbacks": [StopAfterFourEpochs("val_loss")]}
    result = fit_with_selection(
        RATES, None, create_loader(batch_size=64), fold_trainer=fold_settings, search="halving"
    ).result
    assert {stop.trained for stop in result.stopped.values()} == {1 / 9, 1}


@pytest.mark.slow
def test_uncopyable_module_is_pruned_only_between_folds():
    class GeneratorHoldingRegressor(Regressor):
        def on_train_start(self):
            self.extra = (row for row in create_dataset())

    result = fit_with_selection(RATES, build_seeded(GeneratorHoldingRegressor), search="halving").result
    assert not result.errors
    assert {stop.trained for stop in result.stopped.values()} == {1}
    assert any("could not be scored in mid-fit" in note for note in result.notes)


@pytest.mark.slow
def test_intermediate_scoring_sees_global_step():
    class WarmupRegressor(Regressor):
        def forward(self, x):
            return super().forward(x) * min(1, (self.global_step + self.training) / 2)

    def run_search(stacked):
        return fit_with_selection(
            RATES, build_seeded(WarmupRegressor), trainer=THREE_EPOCHS, search="halving", stacked=stacked
        ).result

    result = run_search(False)
    assert len({stop.risk for stop in result.stopped.values()}) == len(result.stopped)
    assert_same_pruning(result, run_search(True))


@pytest.mark.slow
def test_logged_score_prunes_module_with_training_metrics():
    class TrainingMetricRegressor(StatefulRegressor):
        def training_step(self, batch, batch_idx):
            self.trained(self(batch[0]).detach(), batch[1])
            self.log("train_error", self.trained)
            return super().training_step(batch, batch_idx)

    module = build_seeded(TrainingMetricRegressor)
    module.trained = torchmetrics.MeanAbsoluteError()
    options = {"score": "val_r2", "mode": "max", "loss": "auto", "search": "halving", "cv": 2}
    assert (
        fit_with_selection(RATES, module, trainer=THREE_EPOCHS, **options).result.table["folds_trained"].min()
        < 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"stacked": True}, {"stacked": False}, {"n_jobs": 2}], ids=str)
def test_timed_out_jobs_are_not_journaled_and_finished_jobs_are_timed(options, tmp_path):
    class TimeoutSearch(lb.selection.Search):
        def run(self, space, history):
            fits = [(candidate, fold) for candidate in space for fold in range(3)]
            fold_scores.append(history.fold_scorer.score_folds(fits, seconds=3))
            raise TimeoutError

    class UnlimitedSearch(lb.selection.Search):
        def run(self, space, history):
            fold_scores.append(history.fold_scorer.score_folds([(next(iter(space)), 0)], seconds=math.inf))
            history.risks(list(space))

    fold_scores, space, endless_settings = [], lb.Grid(lr=[0.01, 0.02]), {"max_epochs": 10**9}
    with pytest.raises(TimeoutError):
        fit_with_selection(
            space,
            search=TimeoutSearch(),
            fold_trainer=endless_settings,
            journal=tmp_path / "journal",
            **options,
        )
    assert [fit.trained_fraction for fit in fold_scores[0]] == [0] * 6
    assert not list(tmp_path.glob("journal/jobs-*"))
    result = fit_with_selection(space, search=UnlimitedSearch(), **options).result
    assert (fold_scores[1][0].seconds > 0, fold_scores[1][0].risk) == (True, result.fold_risks[0, 0])


@pytest.mark.slow
def test_best_journaled_candidate_competes_despite_timeout(tmp_path):
    exhaustive = fit_with_selection(RATES, build_seeded(lr=1e-4), journal=tmp_path).result
    timed_out = fit_with_selection(RATES, build_seeded(lr=1e-4), journal=tmp_path, max_seconds=1e-6).result
    assert (timed_out.nodes, timed_out.risk) == ([{"lr": 1e-4}, exhaustive.best], exhaustive.risk)
