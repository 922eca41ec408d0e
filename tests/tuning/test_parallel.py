"""Tests that jobs distributed over ranks or workers get the same scores as in a single process."""

import os

import joblib
import pytest
import torch

import lightning_bounds as lb
from lightning_bounds.tuning._parallel import get_worker_index
from tests.tuning.candidates.test_axes import SplitDataModule, create_fixed_optimizer_module
from tests.tuning.helpers import processes
from tests.tuning.helpers.models import (
    build_seeded,
    create_loader,
    fit_with_selection,
    get_fold_risks,
    get_job_group,
    pl,
)

DOUBLE_BATCH_SETTINGS = {"accumulate_grad_batches": 2}


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for label in expected:
        assert actual[label] == pytest.approx(expected[label], rel=1e-4)


@pytest.fixture(scope="module")
def ddp_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ddp")
    return directory, processes.run_scenario("run_ddp_scenarios", directory)


@pytest.mark.slow
def test_ranks_split_jobs_and_match_single_process(ddp_run, tmp_path):
    directory, (first, second) = ddp_run
    process_ids = processes.read_process_ids(directory / "started")
    assert sorted(map(process_ids.count, set(process_ids))) == [4, 5]
    single_process = processes.run_distributed_searches(tmp_path, {}, DOUBLE_BATCH_SETTINGS)
    assert first["risks"] == second["risks"]
    for actual, expected in zip(first["risks"], single_process["risks"], strict=True):
        assert_close(actual, expected)
    assert len(list((directory / "j").glob("jobs-*"))) == 9


@pytest.mark.slow
def test_halving_is_independent_of_rank_count(ddp_run):
    for index, module_class in enumerate([processes.Regressor, processes.InputDropoutRegressor]):
        single_process = processes.run_halving_search(module_class, fold_trainer=DOUBLE_BATCH_SETTINGS)
        assert min(trained for trained, _ in single_process.values()) < 1
        for rank in ddp_run[1]:
            assert_close(rank["halving"][index], single_process)


@pytest.mark.slow
def test_every_rank_refits_winner(ddp_run):
    first, second = ddp_run[1]
    for rank in (first, second):
        assert rank["width"][0] == rank["width"][1]
        assert rank["columns"][0] == rank["columns"][1]
        assert rank["refit_rows"] == 19
    assert first["weight"] == second["weight"]


@pytest.mark.slow
def test_every_rank_keeps_winning_baseline(ddp_run):
    best, layer, risk = processes.run_baseline_search(10, fold_trainer=DOUBLE_BATCH_SETTINGS)
    assert "Tanh" in best
    assert [rank["given"] for rank in ddp_run[1]] == [[best, layer, pytest.approx(risk, rel=1e-4)]] * 2


@pytest.mark.slow
def test_idle_rank_survives_collective_timeout(ddp_run):
    assert [rank["idle"] for rank in ddp_run[1]] == [{"width": 2}] * 2


@pytest.mark.slow
def test_errors_propagate_to_every_rank(ddp_run):
    for rank in ddp_run[1]:
        bad_loss, other_data = rank["errors"]
        assert "name a loss" in bad_loss
        assert "The ranks have different training data" in other_data


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot shard on CPUs")
@pytest.mark.slow
def test_sharded_fit_searches_unsharded_modules_and_resumes(tmp_path):
    first, second = processes.run_scenario("run_sharded_scenarios", tmp_path)
    assert first == second
    single_process = fit_with_selection(
        processes.SHARDED_SPACE, None, create_loader(64), fold_trainer=DOUBLE_BATCH_SETTINGS
    )
    assert_close(first["risks"], get_fold_risks(single_process))
    assert len(first["weight"]) == single_process.result.best["width"]
    for actual, weight, new_job_count in first["resumed"]:
        assert (actual, new_job_count) == (first["risks"], 0)
        torch.testing.assert_close(weight, first["weight"])
    assert ["if self.device_mesh is not None" in error for error in first["errors"]] == [True, True]


@pytest.fixture(scope="module")
def launcher_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("launchers")
    return directory, processes.run_scenario("run_launcher_scenarios", directory)


@pytest.mark.slow
def test_main_process_gets_result_and_winner_after_fork_or_spawn(launcher_run):
    for actual, (space, _) in zip(launcher_run[1]["spawn"], processes.SPAWN_CASES, strict=True):
        assert actual["same"]
        assert_close(
            actual["risks"], get_fold_risks(fit_with_selection(space, fold_trainer=DOUBLE_BATCH_SETTINGS))
        )


@pytest.mark.slow
def test_data_and_optimizer_axes_reach_every_process(ddp_run, launcher_run):
    # 60 rows in batches of 3 on each of two ranks, and 61 rows in batches of 4.
    assert [rank["batches"] for rank in ddp_run[1]] == [[3, 2 * 10, 2 * 8]] * 2
    assert launcher_run[1]["axes"] == [0.05, 2.0, 0.05]


class DeviceRecorder(pl.Callback):
    def __init__(self, directory):
        self.directory = directory

    def on_train_start(self, trainer, module):
        (self.directory / f"{os.getpid()}-{module.device.index}").touch()


@pytest.fixture(scope="module")
def _stop_workers():
    yield
    joblib.externals.loky.get_reusable_executor().shutdown()


@pytest.mark.usefixtures("_stop_workers")
@pytest.mark.slow
def test_joblib_workers(tmp_path):
    parallel_selection = processes.run_journaled_search(
        tmp_path, processes.TwoWorkerBarrier(tmp_path), n_jobs=2
    )
    process_ids = processes.read_process_ids(tmp_path / "started")
    assert len(process_ids) == 24
    assert str(os.getpid()) not in process_ids
    assert get_fold_risks(parallel_selection) == get_fold_risks(
        processes.run_journaled_search(tmp_path, journal=None)
    )

    stacks = fit_with_selection(lb.Grid(lr=[0.01, 0.1]), n_jobs=2)
    assert get_job_group(stacks) == ("stacked", None, "", 6)
    assert_close(get_fold_risks(stacks), get_fold_risks(fit_with_selection(lb.Grid(lr=[0.01, 0.1]))))

    for module_class in (processes.Regressor, processes.InputDropoutRegressor):
        assert_close(
            processes.run_halving_search(module_class, n_jobs=2), processes.run_halving_search(module_class)
        )

    def run_search(**options):
        space = lb.Grid(lr=[0.01, 0.1], scale=[1.0, 2.0])
        return get_fold_risks(
            fit_with_selection(
                space, build_seeded(create_fixed_optimizer_module), SplitDataModule(seed=1), **options
            )
        )

    assert_close(run_search(n_jobs=2), run_search())

    def get_worker_identity():
        return os.getpid(), get_worker_index() % 2

    worker_indices = dict(
        joblib.Parallel(2, batch_size=1, max_nbytes=None)(
            joblib.delayed(get_worker_identity)() for _ in range(200)
        )
    )
    assert len(set(worker_indices.values())) == len(worker_indices), "each worker would have a GPU of its own"


@pytest.mark.usefixtures("_stop_workers")
@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.slow
def test_joblib_workers_can_start_dataloader_workers(stacked):
    def run_search(**options):
        return fit_with_selection(
            lb.Grid(lr=[0.01, 0.1]), None, create_loader(num_workers=1), cv=2, stacked=stacked, **options
        )

    assert_close(get_fold_risks(run_search(n_jobs=2)), get_fold_risks(run_search()))


def test_threading_backend_is_rejected():
    with (
        joblib.parallel_config(backend="threading"),
        pytest.raises(ValueError, match="cannot run in threads"),
    ):
        fit_with_selection(lb.Subsets(3), n_jobs=2)


@pytest.mark.slow
def test_local_ray_uses_all_workers(launcher_run, tmp_path):
    if (actual := launcher_run[1]["ray"]) is None:
        pytest.skip("needs ray")
    process_ids = processes.read_process_ids(launcher_run[0] / "started")
    assert (len(process_ids), len(set(process_ids))) == (24, 2)
    assert actual["driver"] not in process_ids
    assert actual["risks"] == get_fold_risks(processes.run_journaled_search(tmp_path, journal=None))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.usefixtures("_stop_workers")
def test_each_worker_uses_distinct_gpu(tmp_path):
    fold_settings = {"callbacks": [DeviceRecorder(tmp_path)]}
    fit_with_selection(
        lb.Subsets(3), n_jobs=2, trainer={"accelerator": "cuda", "devices": 1}, fold_trainer=fold_settings
    )
    assert sorted(path.name.split("-")[1] for path in tmp_path.iterdir()) == ["0", "1"]
