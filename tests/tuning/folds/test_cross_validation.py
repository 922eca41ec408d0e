"""Tests that fold risks match a reference cross-validation, and use only the training rows."""

import logging
import os

import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from sklearn.model_selection import GroupKFold, StratifiedKFold
from torch import nn
from torch.utils import data

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    InputDropoutRegressor,
    JobLog,
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    cross_validate_manually,
    fit_with_selection,
    get_fold_risks,
    get_job_group,
    pl,
)

BOTH_EXECUTORS = pytest.mark.parametrize("stacked", [True, False])


class RowRecorder(Regressor):
    """Regressor that records the row indices (input column 0) used by each fit for training, validation and scoring."""

    fits = JobLog()
    backward = InputDropoutRegressor.backward  # Forces TrainerExecutor.

    def on_fit_start(self):
        self.row_indices = {"train": [], "validation": [], "score": []}
        self.fits.append(self.row_indices)

    def forward(self, x):
        if hasattr(self, "row_indices"):
            running = self.trainer.state.status == "running"
            stage = "train" if self.training else "validation" if running else "score"
            self.row_indices[stage] += x[:, 0].round().int().tolist()
        return super().forward(x / 100)


@pytest.fixture
def recorded_fits():
    RowRecorder.fits.clear()
    return RowRecorder.fits


def create_indexed_dataset(row_count):
    x = torch.zeros(row_count, 3)
    x[:, 0] = torch.arange(row_count)
    return data.TensorDataset(x, (torch.arange(row_count) % 4 == 0).float())


SINGLE_CANDIDATE = lb.Grid(width=[4])


@BOTH_EXECUTORS
@pytest.mark.slow
def test_subset_matches_module_on_zeroed_inputs(stacked):
    selection = fit_with_selection(lb.Subsets(3), stacked=stacked)
    for candidate, scores in zip(selection.result.nodes, selection.result.fold_risks, strict=True):
        mask = torch.tensor([column in candidate for column in range(3)])
        assert scores == pytest.approx(
            cross_validate_manually(build_seeded(), create_dataset(), transform=mask.mul), rel=1e-4
        )
    assert selection.result.best == (0, 2)
    assert selection.result.exact


@BOTH_EXECUTORS
def test_partition_matches_module_with_one_weight_per_block(stacked):
    tied = build_seeded()
    weight = tied.net[0].weight.detach()
    tied.net[0].weight = nn.Parameter(torch.stack([weight[:, [0, 2]].mean(1), weight[:, 1]], dim=1))
    expected = cross_validate_manually(
        tied, create_dataset(), transform=lambda x: torch.stack([x[:, 0] + x[:, 2], x[:, 1]], dim=1)
    )
    result = fit_with_selection(lb.Partitions(3), stacked=stacked).result
    assert result.fold_risks[result.nodes.index(((0, 2), (1,)))] == pytest.approx(expected, rel=1e-4)


@BOTH_EXECUTORS
@pytest.mark.slow
def test_grid_matches_manually_built_modules(stacked):
    result = fit_with_selection(lb.Grid(width=[2, 5], lr=[0.003, 0.03]), stacked=stacked).result
    for candidate, scores in zip(result.nodes, result.fold_risks, strict=True):
        assert scores == pytest.approx(
            cross_validate_manually(build_seeded(**candidate), create_dataset()), rel=1e-4
        )


def test_candidates_as_modules_or_via_build():
    modules = [build_seeded(lr=0.0), build_seeded(depth=2)]
    before = modules[1].net[0].weight.clone()
    listed = fit_with_selection(lb.Candidates(modules))
    built = fit_with_selection(
        lb.Candidates([{"lr": 0.0}, {"depth": 2}]), build=lambda candidate: build_seeded(**candidate)
    )
    expected = [cross_validate_manually(module, create_dataset()) for module in modules]
    np.testing.assert_allclose(listed.result.fold_risks, expected, rtol=1e-4)
    np.testing.assert_allclose(built.result.fold_risks, expected, rtol=1e-4)
    assert listed.result.best is modules[1]
    assert torch.equal(modules[1].net[0].weight, before)


def test_named_variables_map_to_columns_in_order():
    assert fit_with_selection(lb.Subsets(["z", "noise", "a"])).result.best == ("z", "a")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_scores_are_independent_of_job_order(seed):
    def compute_risks(search):
        shuffled = create_loader(shuffle=True)
        return get_fold_risks(
            fit_with_selection(
                lb.Subsets(3, always=[0]),
                build_seeded(InputDropoutRegressor),
                shuffled,
                search=search,
                seed=seed,
            )
        )

    exhaustive_risks, backward_risks = compute_risks("exhaustive"), compute_risks("backward")
    assert len(backward_risks) >= 3
    assert backward_risks == {label: exhaustive_risks[label] for label in backward_risks}


def test_search_preserves_outer_rng_and_environment(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    reference = build_seeded(InputDropoutRegressor)
    pl.Trainer(**QUIET_TRAINER, max_epochs=2).fit(reference, create_loader(shuffle=True))
    selected = fit_with_selection(
        lb.Subsets(3, always=[0, 1, 2]), build_seeded(InputDropoutRegressor), create_loader(shuffle=True)
    ).module
    assert torch.equal(selected.net[0].weight, reference.net[0].weight)
    assert os.environ["PL_GLOBAL_SEED"] == "7"


def test_folds_use_only_rows_of_training_sampler(recorded_fits):
    all_rows, train_indices = create_indexed_dataset(60), list(range(0, 60, 2))
    train = data.DataLoader(all_rows, 8, sampler=data.SubsetRandomSampler(train_indices))
    fit_with_selection(
        SINGLE_CANDIDATE,
        build_seeded(RowRecorder),
        train,
        data.DataLoader(all_rows, 8, sampler=range(1, 60, 2)),
    )
    *jobs, refit = recorded_fits
    assert sorted(row for job in jobs for row in job["score"]) == train_indices
    for job in jobs:
        assert sorted({*job["train"]}.union(job["score"])) == train_indices
        assert not {*job["train"]} & {*job["score"]}
        assert not job["validation"]
    assert sorted({*refit["train"]}) == train_indices


def test_early_stopping_split_excludes_scored_rows(recorded_fits):
    groups = np.arange(60) // 3
    early_stopping = pl.callbacks.EarlyStopping("val_loss", min_delta=100, patience=2)
    loaders = data.DataLoader(create_indexed_dataset(60), 8), create_loader(seed=1)
    fit_with_selection(
        SINGLE_CANDIDATE,
        build_seeded(RowRecorder),
        *loaders,
        callbacks=[early_stopping],
        trainer={"max_epochs": 50},
        groups=groups,
    )
    assert len(recorded_fits) == 4
    for job in recorded_fits[:-1]:
        train, validation, score = ({*groups[job[stage]]} for stage in ("train", "validation", "score"))
        assert validation
        assert len(train) + len(validation) + len(score) == len(train | validation | score) == 20
        assert len(job["train"]) == 3 * len({*job["train"]}), "each job has its own EarlyStopping state"


def test_independent_refit_excludes_search_rows(recorded_fits):
    fit_with_selection(
        SINGLE_CANDIDATE,
        build_seeded(RowRecorder),
        data.DataLoader(create_indexed_dataset(60), 8, shuffle=True),
        independent=0.25,
    )
    *jobs, refit = recorded_fits
    searched = {row for job in jobs for row in job["train"] + job["score"]}
    assert len(searched) == 45
    assert {*refit["train"]} == {*range(60)} - searched


def test_cv_splitters_and_explicit_index_pairs(recorded_fits):
    rows = create_indexed_dataset(40)
    y, groups = rows.tensors[1].numpy(), np.arange(40) % 5
    for cv, options in [(StratifiedKFold(2), {}), (GroupKFold(2), {"groups": groups})]:
        recorded_fits.clear()
        fit_with_selection(
            SINGLE_CANDIDATE, build_seeded(RowRecorder), data.DataLoader(rows, 8), cv=cv, **options
        )
        expected = [held_out.tolist() for _, held_out in cv.split(y, y, options.get("groups"))]
        assert [job["score"] for job in recorded_fits[:-1]] == expected

    recorded_fits.clear()
    upper_half = data.DataLoader(rows, 8, sampler=range(20, 40))
    fit_with_selection(
        SINGLE_CANDIDATE, build_seeded(RowRecorder), upper_half, cv=iter([(range(20, 30), [35, 36])])
    )
    assert ({*recorded_fits[0]["train"]}, recorded_fits[0]["score"]) == ({*range(20, 30)}, [35, 36])
    with pytest.raises(ValueError, match="row 3 of the dataset, which the training loader never draws"):
        fit_with_selection(SINGLE_CANDIDATE, None, upper_half, cv=[(range(20, 30), [3])])


def test_folds_keep_weighted_sampler_weights(recorded_fits):
    sampler = data.WeightedRandomSampler([100.0] * 10 + [0.01] * 30, 80)
    fit_with_selection(
        SINGLE_CANDIDATE,
        build_seeded(RowRecorder),
        data.DataLoader(create_indexed_dataset(40), 8, sampler=sampler),
        cv=2,
    )
    for job in recorded_fits[:-1]:
        assert len(job["train"]) == 2 * 40
        assert np.mean(np.array(job["train"]) < 10) > 0.95
        assert len(job["score"]) == 20


class ShiftedDataset(data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        x, y = self.rows[row]
        return x + 1000, y


def test_scoring_uses_train_data_and_validation_collate_fn(recorded_fits):
    def collate_with_offset(samples):
        x, y = data.default_collate(samples)
        return x + 500, y

    clean = create_indexed_dataset(30)
    train = data.DataLoader(ShiftedDataset(clean), 8, collate_fn=collate_with_offset)
    fit_with_selection(
        SINGLE_CANDIDATE, build_seeded(RowRecorder), train, create_loader(seed=1), train_data=clean
    )
    assert min(row for job in recorded_fits for row in job["train"]) == 1500
    assert sorted(row for job in recorded_fits[:-1] for row in job["score"]) == list(range(30))
    with pytest.raises(ValueError, match="has 30 rows, but train_data has 29"):
        fit_with_selection(SINGLE_CANDIDATE, None, train, train_data=create_indexed_dataset(29))


def test_fold_trains_with_singleton_or_incomplete_batch():
    module = build_seeded()
    module.net.insert(1, nn.BatchNorm1d(8))
    assert not fit_with_selection(lb.Subsets(3, max_size=1), module, create_loader(34), cv=2).result.errors
    short = fit_with_selection(lb.Subsets(3, always=[0, 1, 2]), None, create_loader(20, drop_last=True))
    assert short.result.fold_risks[0] == pytest.approx(
        cross_validate_manually(build_seeded(), create_dataset(20)), rel=1e-4
    )


class DictBatchRegressor(Regressor):
    def training_step(self, batch, batch_idx):
        return {"loss": F.mse_loss(self(batch["x"]), batch["y"])}


def test_custom_step_scores_dict_batches():
    x, y = create_dataset().tensors
    selection = fit_with_selection(
        lb.Subsets(3),
        build_seeded(DictBatchRegressor),
        data.DataLoader(data.StackDataset(y=y, x=x), 16),
        step=lambda module, batch: (module(batch["x"]) - batch["y"]).square(),
    )
    assert get_job_group(selection).executor == "stacked"
    np.testing.assert_allclose(
        selection.result.fold_risks, fit_with_selection(lb.Subsets(3)).result.fold_risks, rtol=1e-5
    )


class LegacyNamespaceRegressor(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = build_seeded().net

    forward, training_step = Regressor.forward, Regressor.training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


@BOTH_EXECUTORS
@pytest.mark.slow
def test_pytorch_lightning_namespace(stacked):
    selection = lb.ModelSelection(lb.Subsets(3), loss="squared_error", cv=3, stacked=stacked)
    pytorch_lightning.Trainer(**QUIET_TRAINER, max_epochs=2, callbacks=[selection]).fit(
        LegacyNamespaceRegressor(), create_loader()
    )
    assert selection.result.fold_risks[-1] == pytest.approx(
        cross_validate_manually(build_seeded(), create_dataset()), rel=1e-4
    )


def test_loss_range_gives_interval_and_is_enforced():
    clipped = fit_with_selection(lb.Subsets(3), loss_range=(0, 0.5), clip=True).result
    assert clipped.fold_risks.max() <= 0.5
    assert clipped.margin == pytest.approx(0.5 * np.sqrt(np.log(2 * 8 / 0.05) / (2 * 20)))
    with pytest.raises(RuntimeError, match=r"outside loss_range=\(0, 0.001\)"):
        fit_with_selection(lb.Subsets(3), loss_range=(0, 0.001))


class FailingRegressor(Regressor):
    def training_step(self, batch, batch_idx):
        if self.hparams.width == 3:
            raise MemoryError("no room")
        return super().training_step(batch, batch_idx) * (torch.nan if self.hparams.width == 4 else 1)


@pytest.mark.slow
def test_failed_or_diverged_job_is_recorded_and_cannot_win():
    result = fit_with_selection(
        lb.Grid(width=[3, 4, 5]), build_seeded(FailingRegressor), loss=lambda out, y: (out > y).float()
    ).result
    assert result.best == {"width": 5}
    assert not result.exact
    assert {(error.node["width"], error.message) for error in result.errors} == {
        (3, "MemoryError: no room"),
        (4, "training diverged: the weights are NaN"),
    }
    with pytest.raises(RuntimeError, match="All 2 scored nodes failed.*no room"):
        fit_with_selection(lb.Grid(width=[3, 4]), build_seeded(FailingRegressor))


@pytest.mark.slow
def test_default_search_is_limited_to_500_jobs_and_logs_it(caplog, capsys, monkeypatch):
    for name in ("lightning.pytorch", "pytorch_lightning"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [caplog.handler])
        monkeypatch.setattr(logging.getLogger(name), "propagate", False)
        caplog.set_level("INFO", name)
    wide = data.DataLoader(create_dataset(weights=[1.0] + [0.0] * 11), 64)
    selection = fit_with_selection(
        lb.Subsets(12), build_seeded(inputs=12), wide, cv=5, trainer={"enable_progress_bar": True}
    )
    assert selection.result.fold_risks.shape == (100, 5)
    assert not selection.result.exact
    assert "descent search, at most 500 jobs (100 nodes x 5 folds)" in caplog.text
    assert caplog.text.count("GPU available") == 1, "the jobs' Trainers are quiet"
    assert "500/500 [" in capsys.readouterr().err


def test_train_data_from_different_split_is_rejected():
    all_rows, space = create_dataset(90), lb.Subsets(3, always=[0, 1, 2])
    first, second = (data.random_split(all_rows, [60, 30])[0] for _ in range(2))
    train = data.DataLoader(first, 16)
    aligned = fit_with_selection(space, None, train, train_data=data.Subset(all_rows, first.indices))
    assert get_fold_risks(aligned) == get_fold_risks(fit_with_selection(space, None, train))
    with pytest.raises(ValueError, match="in other rows"):
        fit_with_selection(space, None, train, train_data=second)


def test_batch_norm_created_in_setup_drops_singleton_batch():
    class LateBatchNormRegressor(Regressor):
        def setup(self, stage):
            self.net[1] = nn.BatchNorm1d(8)

    # Each fold trains on 17 rows: one batch of 16 and one of a single row.
    result = fit_with_selection(
        lb.Subsets(3, always=[0, 2]), build_seeded(LateBatchNormRegressor), create_loader(34), cv=2
    ).result
    assert np.isfinite(result.fold_risks).all()


def test_missing_forward_error_suggests_step():
    class StepsOnly(Regressor):
        forward = pl.LightningModule.forward

    with pytest.raises(NotImplementedError, match=r"(?s)missing the required .* pass step="):
        fit_with_selection(lb.Subsets(3), StepsOnly())


def test_clipping_tolerates_float32_rounding_of_loss_range():
    result = fit_with_selection(lb.Subsets(3), loss_range=(0, 0.1), clip=True).result
    assert not result.errors
    assert 0 < result.fold_risks.max() <= 0.1


def test_sample_with_strided_single_element_tensor():
    x, y = create_dataset().tensors
    strided = [(x[row], y[row], x[row : row + 1, 0]) for row in range(len(x))]
    selection = fit_with_selection(lb.Grid(lr=[0.1]), None, torch.utils.data.DataLoader(strided, 16))
    assert selection.result.fold_risks[0] == pytest.approx(
        cross_validate_manually(build_seeded(), create_dataset()), rel=1e-4
    )
