"""Tests of the winner's fold models, out-of-fold predictions and ensemble in `ModelSelection`."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.model_selection import KFold, RepeatedKFold
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, default_collate

import lightning_bounds as lb
from lightning_bounds.tuning.executors._executor import JobResult, Weights
from lightning_bounds.tuning.winner import _module_fits
from lightning_bounds.tuning.winner._weight_cache import WeightCache
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    fit_with_selection,
)

DATA = create_dataset()
X, Y = DATA.tensors
FOLDS = list(KFold(3, shuffle=True, random_state=0).split(X))
GRID = lb.Grid(lr=[1e-4, 0.05, 1e-3])
TRAINING_STEPS = []


@pytest.fixture
def retrained_folds(monkeypatch):
    """Return the list of the folds that are trained again."""
    folds, train_job = [], _module_fits.train_job
    monkeypatch.setattr(
        _module_fits,
        "train_job",
        lambda experiment, job: folds.append(job.fold) or train_job(experiment, job),
    )
    return folds


def train_by_hand(rows, lr=0.05):
    module = build_seeded(lr=lr)
    optimizer = module.configure_optimizers()
    for x, y in [*DataLoader(Subset(DATA, rows), 16)] * 2:
        optimizer.zero_grad()
        F.mse_loss(module(x), y).backward()
        optimizer.step()
    return module


def predict_by_hand():
    predictions = torch.empty(len(X))
    for train, held_out in FOLDS:
        predictions[held_out] = train_by_hand(train)(X[held_out]).detach()
    return predictions


@pytest.mark.parametrize("stacked", [False, True])
def test_kept_models_match_plain_loop(stacked, retrained_folds):
    result = fit_with_selection(GRID, stacked=stacked).result
    np.testing.assert_equal(result.fold_indices, FOLDS)
    for module, (train, _) in zip(result.fold_models, FOLDS, strict=True):
        torch.testing.assert_close(module.state_dict(), train_by_hand(train).state_dict(), atol=1e-4, rtol=0)
        assert (module.hparams.lr, module.training) == (0.05, False)
    torch.testing.assert_close(result.oof_predictions, predict_by_hand(), atol=1e-4, rtol=0)
    assert retrained_folds == []


def test_jobs_from_journal_are_trained_again_on_access(tmp_path, retrained_folds):
    fit_with_selection(GRID, journal=tmp_path, stacked=False)
    result = fit_with_selection(GRID, journal=tmp_path, stacked=False).result
    assert retrained_folds == []
    with torch.inference_mode():
        predictions = result.oof_predictions
    torch.testing.assert_close(predictions, predict_by_hand())
    assert retrained_folds == [0, 1, 2]
    assert torch.equal(pickle.loads(pickle.dumps(result.build_ensemble()))(X), result.build_ensemble()(X))


class OffsetRegressor(Regressor):
    """Learns an attribute that is not a weight, and records its steps in a global list."""

    offset = 0.0

    def forward(self, x):
        return super().forward(x) + self.offset

    def on_train_batch_start(self, batch, batch_idx):
        self.offset = batch[1].mean().item()
        TRAINING_STEPS.append(batch_idx)


def test_state_outside_weights_is_reproduced_without_side_effects(retrained_folds):
    result = fit_with_selection(GRID, build_seeded(OffsetRegressor)).result
    steps, rng_state = list(TRAINING_STEPS), torch.get_rng_state()
    errors = (result.oof_predictions - Y) ** 2
    assert [errors[rows].mean() for _, rows in FOLDS] == pytest.approx(
        result.fold_risks[result.chosen_rows[0]]
    )
    assert retrained_folds == [0, 1, 2]
    assert steps == TRAINING_STEPS
    assert torch.equal(rng_state, torch.get_rng_state())


class ScaledRegressor(Regressor):
    """Its score does not depend on the scale that training sets, and its output depends on the epoch."""

    def __init__(self, lr=0.1, sets_scale=False):
        super().__init__(lr=lr)
        self.sets_scale, self.scale = sets_scale, 1

    def on_train_epoch_end(self):
        self.scale = 100 if self.sets_scale else 1

    def predict_step(self, batch):
        return [self.scale * self.current_epoch] * len(batch[0])


@pytest.mark.parametrize("sets_scale", [False, True])
def test_models_keep_attributes_and_epoch(sets_scale, retrained_folds):
    result = fit_with_selection(GRID, build_seeded(ScaledRegressor, sets_scale=sets_scale)).result
    assert set(result.oof_predictions) == {200 if sets_scale else 2}
    assert [module.current_epoch for module in result.build_ensemble().members] == [2, 2, 2]
    assert len(retrained_folds) == 3 * sets_scale


def collate_sorted(samples):
    return default_collate(sorted(samples, key=lambda sample: sample[1].item()))


def test_predictions_keep_order_if_batches_are_sorted():
    result = fit_with_selection(GRID, None, create_loader(collate_fn=collate_sorted)).result
    torch.testing.assert_close(result.oof_predictions, predict_by_hand(), atol=1e-4, rtol=0)


def test_masked_models_ignore_dropped_variable():
    result = fit_with_selection(lb.Subsets(3, max_size=2)).result
    assert result.best == (0, 2)
    assert all(module.net[0].weight[:, 1].eq(0).all() for module in result.fold_models)


class PredictingRegressor(Regressor):
    def predict_step(self, batch, batch_idx):
        return {"output": self(batch[0]), "target": batch[1]}


def test_predictions_are_in_dataset_order_with_nan_for_unused_rows():
    loader = DataLoader(DATA, 16, sampler=SubsetRandomSampler(range(60, 10, -1)))
    cv = RepeatedKFold(n_splits=2, n_repeats=2, random_state=0)
    result = fit_with_selection(GRID, build_seeded(PredictingRegressor), loader, cv=cv).result
    torch.testing.assert_close(
        result.oof_predictions["target"], Y.where(torch.arange(61) > 10, torch.nan), equal_nan=True
    )
    outputs = [
        module(X[20:21])
        for module, (_, rows) in zip(result.fold_models, result.fold_indices, strict=True)
        if 20 in rows
    ]
    assert result.oof_predictions["output"][20].item() == pytest.approx(sum(outputs).item() / 2, rel=1e-5)


def test_ensemble_is_saved_loaded_and_evaluated(tmp_path):
    result = fit_with_selection(GRID).result
    torch.save(result.build_ensemble().state_dict(), tmp_path / "ensemble.pt")
    ensemble = lb.FoldEnsemble([Regressor(**result.best) for _ in range(3)])
    ensemble.load_state_dict(torch.load(tmp_path / "ensemble.pt"))
    x, y = create_dataset(seed=3).tensors
    expected = F.mse_loss(sum(train_by_hand(train)(x) for train, _ in FOLDS) / 3, y).item()
    report = lb.evaluate(ensemble, None, (x, y), loss="squared_error", progress=False)
    assert report["estimate/val_loss"] == pytest.approx(expected, rel=1e-3)


def test_ensemble_members_get_own_inputs_and_must_return_scores():
    assert lb.FoldEnsemble([nn.ReLU(inplace=True), nn.Identity()])(torch.tensor([-2.0])).item() == -1
    with pytest.raises(ValueError, match=r"returns torch\.int64"):
        lb.FoldEnsemble([nn.Identity()])(torch.tensor([1]))


def test_copied_result_has_no_folds():
    result = fit_with_selection(GRID, None, create_loader()).result
    for other in (
        copy.deepcopy(result),
        pickle.loads(pickle.dumps(result)),
        lb.SelectionResult.from_json(result.to_json()),
    ):
        with pytest.raises(ValueError, match="only in the process that ran them"):
            other.build_ensemble()


@pytest.mark.parametrize("order", ["by candidate", "by fold"])
def test_cache_size_does_not_grow_with_candidates(order):
    risks, cache = np.random.default_rng(0).random(50), WeightCache(3, float)
    jobs = sorted(np.ndindex(50, 3), key=lambda job: job if order == "by candidate" else job[::-1])
    for index, fold in jobs:
        cache.add_results(
            [
                JobResult(
                    str(index),
                    fold,
                    risks[index],
                    None,
                    False,
                    "",
                    "",
                    weights=Weights({"w": torch.ones(1)}, "", 0, 0),
                )
            ]
        )
        assert sum(bool(cache.get_weights(str(key))) for key in range(50)) <= 4
    if order == "by candidate":
        assert list(cache.get_weights(str(risks.argmin()))) == [0, 1, 2]
