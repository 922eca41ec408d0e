"""`ModelSelection` applies sampled and listed arguments as a loop over the same folds does, and resumes."""

import gc

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from optuna.samplers import PartialFixedSampler, RandomSampler
from scipy.stats import loguniform, randint, uniform
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    JobLog,
    Regressor,
    build_seeded,
    count_journal_jobs,
    create_dataset,
    cross_validate_manually,
    fit_with_selection,
)

SPACE = lb.SearchSpace(lr=loguniform(1e-3, 0.3), batch_size=randint(8, 40))
ACTIVATIONS = [nn.Tanh, nn.ReLU]


class ActivatedRegressor(Regressor):
    def __init__(self, lr=0.1, activation=nn.Tanh):
        super().__init__(lr=lr)
        self.save_hyperparameters(ignore="activation")
        self.activation = activation
        self.net[1] = activation()


class ScaledData(pl.LightningDataModule):
    def __init__(self, scale=1.0):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        x, y = create_dataset().tensors
        self.dataset = TensorDataset(x * self.hparams.scale, y)

    def train_dataloader(self):
        return DataLoader(self.dataset, 16)


class MutatingRegressor(Regressor):
    def on_train_start(self):
        self.trainer.datamodule.dataset.tensors[0].mul_(2)


def suggest_parameters(trial):
    parameters = {"lr": trial.suggest_float("lr", 1e-3, 0.3, log=True)}
    if trial.suggest_categorical("has_decay", [False, True]):
        parameters["weight_decay"] = trial.suggest_float("decay", 0.01, 1)
    return parameters | {"activation": ACTIVATIONS[trial.suggest_int("activation", 0, 1)]}


def compute_expected_risks(lr=0.1, weight_decay=0, activation=nn.Tanh, batch_size=16, scale=1.0):
    class ExpectedRegressor(ActivatedRegressor):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=lr, weight_decay=weight_decay)

    module = build_seeded(ExpectedRegressor, activation=activation)
    return np.array(
        cross_validate_manually(
            module, create_dataset(), batch_size=batch_size, transform=lambda x: x * scale
        )
    )


def assert_risks_match_loop(result, scale_factor=1):
    for node, risks in zip(result.nodes, result.fold_risks, strict=True):
        is_scored, node = np.isfinite(risks), {**node, "scale": scale_factor * node.get("scale", 1)}
        np.testing.assert_allclose(risks[is_scored], compute_expected_risks(**node)[is_scored], rtol=1e-3)
    assert not result.errors


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, None])
def test_search_space_matches_loop_and_refits_winner(stacked):
    selection = fit_with_selection(SPACE, max_nodes=6, stacked=stacked)
    result = selection.result
    assert (result.search, len(result.nodes)) == ("Optuna", 6)
    assert_risks_match_loop(result)
    assert selection.trainer.optimizers[0].defaults["lr"] == selection.module.hparams.lr == result.best["lr"]
    assert selection.trainer.train_dataloader.batch_size == result.best["batch_size"]


def test_candidates_of_arguments_need_no_build():
    space = lb.Candidates(
        [{}, {"lr": 0.01}, {"weight_decay": 0.5, "batch_size": 8}, {"scale": 0.5, "lr": 0.02}]
    )
    result = fit_with_selection(space, None, ScaledData(), stacked=False).result
    assert result.exact
    assert_risks_match_loop(result)


@pytest.mark.slow
@pytest.mark.parametrize("n_jobs", [None, 2])
def test_sampled_data_module_is_restored_between_jobs(n_jobs):
    datamodule, space = ScaledData(), lb.SearchSpace(scale=uniform(0.2, 2), lr=[0.01, 0.1])
    module = build_seeded(MutatingRegressor)
    result = fit_with_selection(space, module, datamodule, max_nodes=5, n_jobs=n_jobs).result
    assert_risks_match_loop(result, scale_factor=2)
    assert datamodule.hparams.scale == result.best["scale"]


@pytest.mark.slow
def test_function_resumes_from_journal_and_checkpoint(tmp_path):
    def fit(function=suggest_parameters, **options):
        space = lb.SearchSpace.from_function(function)
        return fit_with_selection(space, build_seeded(ActivatedRegressor), **{"max_nodes": 6, **options})

    first = fit(journal=tmp_path / "journal")
    assert_risks_match_loop(first.result)
    assert {len(node) for node in first.result.nodes} == {2, 3}
    second = fit(journal=tmp_path / "journal").result
    assert (second.nodes, len(second.job_groups)) == (first.result.nodes, 1)
    assert count_journal_jobs(second) == sum(group.job_count for group in first.result.job_groups)
    timed = fit(journal=tmp_path / "journal", max_seconds=1e-3).result
    assert timed.nodes[0] == first.result.best

    first.trainer.save_checkpoint(path := tmp_path / "winner.ckpt")
    resumed = fit(fit={"ckpt_path": path}, trainer={"max_epochs": 3})
    assert (resumed.result.best, resumed.result.job_groups) == (first.result.best, [])
    assert isinstance(resumed.module.net[1], first.result.best["activation"])

    def halve_rate(trial):
        return (parameters := suggest_parameters(trial)) | {"lr": parameters["lr"] / 2}

    halve_rate.__name__ = suggest_parameters.__name__
    with pytest.raises(ValueError, match="no longer gives the checkpoint's winner"):
        fit(halve_rate, fit={"ckpt_path": path})
    with pytest.raises(ValueError, match="belongs to another search"):
        fit(halve_rate, journal=tmp_path / "journal")


@pytest.mark.slow
def test_sampled_data_module_resumes_from_checkpoint(tmp_path):
    space = lb.SearchSpace(scale=uniform(0.2, 2))
    first = fit_with_selection(space, None, ScaledData(), max_nodes=2)
    first.trainer.save_checkpoint(path := tmp_path / "winner.ckpt")
    resumed = fit_with_selection(
        space, None, ScaledData(), fit={"ckpt_path": path}, trainer={"max_epochs": 3}
    )
    expected = create_dataset().tensors[0] * first.result.best["scale"]
    assert torch.equal(resumed.trainer.train_dataloader.dataset.tensors[0], expected)


def fit_on_two_ranks(space, directory):
    selection = lb.ModelSelection(space, loss="squared_error", cv=3, max_nodes=3, stacked=False)
    settings = {"devices": 2, "strategy": "ddp_spawn", "max_epochs": 1, "default_root_dir": directory}
    datamodule = ScaledData()
    pl.Trainer(**QUIET_TRAINER, **settings, callbacks=[selection]).fit(build_seeded(), datamodule)
    return selection.result, datamodule


@pytest.mark.slow
def test_two_ranks_search_listed_data_values(tmp_path):
    result, datamodule = fit_on_two_ranks(
        lb.SearchSpace(scale=[0.5, 2.0], lr=loguniform(0.01, 0.1)), tmp_path
    )
    assert (len(result.nodes), result.errors, datamodule.hparams.scale) == (3, [], result.best["scale"])


@pytest.mark.slow
def test_two_ranks_reject_continuous_data_values(tmp_path):
    with pytest.raises(Exception, match=r"values of \['scale'\] cannot be listed"):
        fit_on_two_ranks(lb.SearchSpace(scale=uniform(1, 2)), tmp_path)


def suggest_rare_name(trial):
    return {"lr": 0.1, "depth": 2} if trial.suggest_float("lr", 0.01, 1) == 0.5 else trial.params


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_name_that_examples_missed_is_rejected():
    search = lb.selection.Optuna(sampler=PartialFixedSampler({"lr": 0.5}, RandomSampler(0)))
    with pytest.raises(ValueError, match="returned 'depth'"):
        fit_with_selection(lb.SearchSpace.from_function(suggest_rare_name), search=search)


class IgnoringRegressor(Regressor):
    def __init__(self, lr=0.1, unused=0):
        super().__init__(lr=lr)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (lb.SearchSpace([{"lr": uniform(0, 1)}, {"widht": [4, 8]}]), "The space has 'widht'"),
        (lb.Candidates([{"lr": 0.1}, {"widht": 4}]), "The space has 'widht'"),
        (lb.SearchSpace(unused=uniform(0, 1)), "'unused' changes nothing"),
    ],
)
def test_axis_without_target_or_effect_is_rejected(space, message):
    with pytest.raises(ValueError, match=message):
        fit_with_selection(space, build_seeded(IgnoringRegressor))


class ConfiguredRegressor(Regressor):
    def __init__(self, optimizer):
        super().__init__()
        self.settings = optimizer

    def configure_optimizers(self):
        groups = [{"params": self.parameters(), "weight_decay": 0.0}]
        return getattr(torch.optim, self.settings["name"])(groups, self.settings["lr"])


def test_entry_is_set_after_argument_that_contains_it():
    space = lb.Candidates([{"lr": 0.01}, {"optimizer": {"name": "Adam", "lr": 0.1}, "lr": 0.05}])
    result = fit_with_selection(space, build_seeded(ConfiguredRegressor, {"name": "SGD", "lr": 0.1})).result
    assert result.fold_risks[1] == pytest.approx(
        cross_validate_manually(build_seeded(lr=0.05), create_dataset()), rel=1e-3
    )


def test_conditional_value_without_effect_is_rejected():
    space = lb.Candidates([{"lr": 0.01}, {"lr": 0.1, "weight_decay": 0.5}])
    with pytest.raises(ValueError, match="'weight_decay' changes nothing"):
        fit_with_selection(space, ConfiguredRegressor({"name": "SGD", "lr": 0.1}))
    fit_with_selection(lb.Candidates([{}, {"weight_decay": 0.0}, {"lr": 0.3, "weight_decay": 0}]))


def test_build_may_change_its_candidate():
    space = lb.Candidates([{"lr": 1e-4}, {"lr": 0.05}])
    result = fit_with_selection(space, build=lambda candidate: Regressor(lr=candidate.pop("lr", 1e-4))).result
    assert result.best == {"lr": 0.05}
    assert result.fold_risks[1] == pytest.approx(
        cross_validate_manually(build_seeded(lr=0.05), create_dataset()), rel=1e-3
    )


def test_batch_size_that_build_cannot_apply_is_rejected():
    with pytest.raises(ValueError, match="differ in 'batch_size'"):
        fit_with_selection(
            lb.Candidates([{"batch_size": 5}, {"batch_size": 60}]), build=lambda candidate: Regressor()
        )


def test_numpy_scalars_become_python_scalars():
    candidates = [{"lr": np.float64(0.05), "batch_size": size} for size in np.array([8, 16])]
    selection = fit_with_selection(lb.Candidates(candidates))
    assert selection.result.errors == []
    assert type(selection.module.hparams.lr) is float


def test_float_distribution_for_integer_argument_gets_hint():
    with pytest.raises(TypeError, match="width is an integer in your module"):
        fit_with_selection(lb.SearchSpace(width=loguniform(2, 64)), max_nodes=2)


def test_number_of_live_data_modules_is_bounded():
    class CountedDataset(TensorDataset):
        pass

    class CountedData(ScaledData):
        live_counts = JobLog()

        def setup(self, stage):
            super().setup(stage)
            self.dataset = CountedDataset(*self.dataset.tensors)
            if len(self.live_counts) % 16 == 15:
                self.live_counts.append(count_live_datasets())
            else:
                self.live_counts.append(0)

    def count_live_datasets():
        gc.collect()
        return sum(type(value) is CountedDataset for value in gc.get_objects())

    space = lb.SearchSpace(scale=uniform(0.5, 2))
    selection = fit_with_selection(space, None, CountedData(), search="halving", max_nodes=48, cv=3)
    assert 8 < max(CountedData.live_counts) < 32
    assert count_live_datasets() < 8
    result = selection.result
    assert result.fold_risks[result.chosen_rows[0]] == pytest.approx(
        compute_expected_risks(**result.best), rel=1e-4
    )
    assert len(result.fold_models) == 3
