"""Scenarios that run in a subprocess: ``python -m tests.tuning.helpers.processes NAME DIRECTORY``.

Each writes its result to a file, because a gloo run may abort when the interpreter exits.
"""

import importlib.util
import json
import os
import resource
import signal
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torchmetrics
from torch.distributed.fsdp import fully_shard

import lightning_bounds as lb
from tests.devices.simulated import simulate_device
from tests.tuning.candidates.test_axes import SplitDataModule
from tests.tuning.candidates.test_baseline import ActivationRegressor
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    InputDropoutRegressor,
    JobLog,
    Regressor,
    build_seeded,
    create_loader,
    fit_with_selection,
    get_fold_risks,
    is_in_short_fit,
    pl,
)

ROOT = Path(__file__).parents[3]


def run_scenario(name, directory):
    """Run the function `name` of this module in a subprocess, in `directory`, and return its result."""
    command = [sys.executable, "-m", __name__, name, str(directory)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, timeout=300
    )
    assert (directory / "result.json").exists(), process.stderr[-4000:]
    return json.loads((directory / "result.json").read_text())


class ProcessIdRecorder(pl.Callback):
    """Callback that appends the process id to `path` whenever a job starts training."""

    def __init__(self, path):
        self.path = str(path)

    def on_train_start(self, trainer, module):
        if not is_in_short_fit():
            with open(self.path, "a") as file:
                print(os.getpid(), file=file)


class TwoWorkerBarrier(pl.Callback):
    """Callback that blocks each job until two processes have started one, so it needs two concurrent workers."""

    def __init__(self, directory):
        self.path = str(directory / "started")

    def on_train_start(self, trainer, module):
        while not is_in_short_fit() and len(set(read_process_ids(self.path))) < 2:
            assert time.time() - os.path.getmtime(self.path) < 60, "one worker has every task"
            time.sleep(0.01)


def read_process_ids(path):
    return Path(path).read_text().split() if Path(path).exists() else []


def run_journaled_search(directory, *callbacks, **options):
    fold_trainer = {"callbacks": [ProcessIdRecorder(directory / "started"), *callbacks]}
    options = {"journal": directory / "journal", "fold_trainer": fold_trainer, **options}
    return fit_with_selection(
        lb.Subsets(3), build_seeded(InputDropoutRegressor), create_loader(shuffle=True), **options
    )


def interrupt_search_repeatedly(directory):
    """Run the search in forked processes, sending each SIGKILL or SIGINT at a random time, until one completes."""
    import random

    from lightning_bounds.tuning.storage._journal import Journal

    rng, rounds = random.Random(0), []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits SIG_IGN.
    fit_with_selection(
        lb.Subsets(3, max_size=1), build_seeded(InputDropoutRegressor)
    )  # Trigger the lazy imports before forking.
    while not (directory / "risks.json").exists():
        initial_job_count = len(read_process_ids(directory / "started"))
        if (child := os.fork()) == 0:
            try:
                (directory / "risks.tmp").write_text(
                    json.dumps(get_fold_risks(run_journaled_search(directory)))
                )
                (directory / "risks.tmp").rename(directory / "risks.json")
            finally:
                os._exit(0)
        target_job_count = initial_job_count + rng.randint(2, 5)
        while (
            len(read_process_ids(directory / "started")) < target_job_count
            and not (directory / "risks.json").exists()
        ):
            time.sleep(0.001)
        time.sleep(rng.random() * 0.03)
        stop_signal = [signal.SIGKILL, signal.SIGKILL, signal.SIGINT][len(rounds) % 3]
        os.kill(child, stop_signal)
        os.waitpid(child, 0)
        outcomes = Journal(directory / "journal").read_results()
        rounds.append(
            {
                "started": len(read_process_ids(directory / "started")) - initial_job_count,
                "recorded": len(outcomes),
                "failed": sum(outcome.error is not None for outcome in outcomes),
            }
        )
    return {"rounds": rounds, "risks": json.loads((directory / "risks.json").read_text())}


class FullDiskSimulator(pl.Callback):
    """Callback that limits file sizes to 50 bytes during jobs 4 to 9."""

    jobs = JobLog()

    def on_fit_start(self, trainer, module):
        self.jobs.append(None)
        limit = 50 if 4 <= len(self.jobs) <= 9 else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


def search_with_full_disk(directory):
    options = {"journal": directory / "full", "fold_trainer": {"callbacks": [FullDiskSimulator()]}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first = fit_with_selection(lb.Subsets(3), **options)
    second = fit_with_selection(lb.Subsets(3), **options)
    return {
        "warnings": [str(warning.message) for warning in caught if "journal" in str(warning.message)],
        "jobs": len(FullDiskSimulator.jobs),
        "same": get_fold_risks(first) == get_fold_risks(second),
        "files": sorted(path.name for path in (directory / "full").iterdir()),
    }


def run_crash_scenarios(directory):
    return {"stops": interrupt_search_repeatedly(directory), "disk": search_with_full_disk(directory)}


class MetricRegressor(Regressor):
    """Regressor whose metric would deadlock, or mix candidates, if it synchronized across ranks."""

    def __init__(self, width=8):
        super().__init__(width)
        self.save_hyperparameters()
        self.error = torchmetrics.MeanSquaredError()

    def prepare_data(self):
        pass

    def validation_step(self, batch, batch_idx):
        self.error(self(batch[0]), batch[1])
        self.log("val_loss", self.error)


class FixedRateRegressor(Regressor):
    def __init__(self):
        super().__init__(lr=0.5)


class SleepCallback(pl.Callback):
    def on_train_start(self, trainer, module):
        if not is_in_short_fit():
            time.sleep(float(os.environ.get("IDLE_SECONDS", "0")))


def run_distributed_searches(directory, trainer, fold_trainer):
    """Run a grid search and a subset search whose results must not depend on the number of ranks."""
    rank = int(os.environ.get("LOCAL_RANK", "0"))
    early_stopping = pl.callbacks.EarlyStopping("val_loss", patience=1)
    fold_settings = {**fold_trainer, "callbacks": [ProcessIdRecorder(directory / "started"), early_stopping]}
    loaders = create_loader(shuffle=True), create_loader(seed=1)
    grid = lb.Grid(width=[2, 3, 5])
    rebuilt = fit_with_selection(
        grid,
        build_seeded(MetricRegressor),
        *loaders,
        trainer=trainer,
        fold_trainer=fold_settings,
        journal=directory / "j",
    )
    torch.manual_seed(rank)  # The ranks start from different weights.
    masked = fit_with_selection(
        lb.Subsets(3), Regressor(), *loaders, trainer=trainer, fold_trainer=fold_trainer, independent=0.3
    )
    return {
        "risks": [get_fold_risks(rebuilt), get_fold_risks(masked)],
        "width": [rebuilt.result.best["width"], rebuilt.module.net[0].out_features],
        "columns": [list(masked.result.best), masked.module.net[0].weight.any(0).nonzero()[:, 0].tolist()],
        "weight": masked.module.net[0].weight.tolist(),
        "refit_rows": len(masked.trainer.train_dataloader.dataset),
    }


def run_halving_search(module_class, **options):
    """Run successive halving, and return `folds_trained` and `last_risk` for each candidate."""
    space = lb.Grid(lr=[0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03])
    result = fit_with_selection(
        space, build_seeded(module_class), create_loader(64, batch_size=8), search="halving", cv=2, **options
    ).result
    table = result.table
    return {
        str(candidate): [*row]
        for candidate, *row in zip(table["node"], table["folds_trained"], table["last_risk"], strict=True)
    }


def run_baseline_search(batch_size, **options):
    """Run a search that the baseline candidate wins, with an axis value that other ranks receive as text."""
    grid = lb.Grid(activation=[torch.nn.ReLU], lr=[1e-5], scale=[0.01, 0.02])
    selection = fit_with_selection(
        grid,
        build_seeded(ActivationRegressor, torch.nn.Tanh),
        SplitDataModule(batch_size, seed=1),
        max_seconds=600,
        **options,
    )
    return [str(selection.result.best), type(selection.module.net[1]).__name__, selection.result.risk]


def run_ddp_scenarios(directory):
    from datetime import timedelta

    strategy = pl.strategies.DDPStrategy(timeout=timedelta(seconds=60))
    two_rank_settings = {"devices": 2, "strategy": "ddp"}
    pl.Trainer(**QUIET_TRAINER, devices=2, strategy=strategy, max_epochs=1).fit(
        build_seeded(), create_loader()
    )
    results = run_distributed_searches(directory, two_rank_settings, {})

    results["halving"] = [
        run_halving_search(module_class, trainer=two_rank_settings)
        for module_class in (Regressor, InputDropoutRegressor)
    ]
    results["given"] = run_baseline_search(20, trainer=two_rank_settings)

    # Rank 0 runs the only job, and rank 1 waits longer than the timeout of the training process group.
    group = torch.distributed.group.WORLD
    torch.distributed.barrier()
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
    os.environ["IDLE_SECONDS"] = "3"
    idle = fit_with_selection(
        lb.Grid(width=[2]), cv=0.3, trainer=two_rank_settings, fold_trainer={"callbacks": [SleepCallback()]}
    )
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=60), group)
    results["idle"] = idle.result.best

    datamodule = SplitDataModule(seed=1)
    sized = fit_with_selection(
        lb.Grid(size=[60, 6], scale=[2.0]), None, datamodule, trainer=two_rank_settings
    )
    rebatched = fit_with_selection(
        lb.Grid(batch_size=[30, 4]), build_seeded(lr=0.01), trainer=two_rank_settings
    )
    results["batches"] = [datamodule.per_device, sized.trainer.global_step, rebatched.trainer.global_step]

    rank = torch.distributed.get_rank()
    results["errors"] = []
    for train, options in [
        (create_loader(), {"loss": "zero_one", "from_logits": True}),
        (create_loader(seed=rank), {}),
    ]:
        try:
            fit_with_selection(lb.Subsets(3), None, train, trainer=two_rank_settings, **options)
        except (ValueError, RuntimeError) as error:
            results["errors"].append(str(error))
    return gather_results(results)


def gather_results(results):
    rank_results, rank = [None, None], torch.distributed.get_rank()
    torch.distributed.all_gather_object(rank_results, results)
    torch.distributed.destroy_process_group()
    return rank_results if rank == 0 else None


class SimulatedDDP(pl.strategies.DDPStrategy):
    """DDP over gloo. The simulated device rejects CPU tensors in its collectives, as NCCL does."""

    def __init__(self):
        super().__init__(process_group_backend="gloo")

    def determine_ddp_device_ids(self):
        return None


def run_simulated_gpu_scenario(directory):
    def barrier(group=None, **_):  # torch.distributed.barrier requires a real device.
        torch.distributed.monitored_barrier(group)

    with simulate_device("cuda") as device, mock.patch("torch.distributed.barrier", barrier):
        pl.strategies.StrategyRegistry.register("simulated_ddp", SimulatedDDP)
        two_rank_settings = {"accelerator": "cuda", "devices": 2, "strategy": "simulated_ddp"}
        results = run_distributed_searches(directory, two_rank_settings, {})
    return gather_results({**results, "on_device": min(device.calls["linear"], 100)})


class ShardedRegressor(Regressor):
    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class AlwaysShardedRegressor(Regressor):
    def configure_model(self):
        fully_shard(self.net)


class MeshRequiredRegressor(Regressor):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


SHARDED_SPACE = lb.Grid(width=[1, 6])


def run_sharded_scenarios(directory):
    def fit(module_class, epochs, distributed_checkpoint=True, **options):
        strategy = pl.strategies.ModelParallelStrategy(
            2, 1, save_distributed_checkpoint=distributed_checkpoint
        )
        trainer = {"devices": 2, "strategy": strategy, "max_epochs": epochs}
        fold_settings = {"callbacks": [ProcessIdRecorder(directory / "started")], "max_epochs": 2}
        return fit_with_selection(
            SHARDED_SPACE,
            build_seeded(module_class),
            create_loader(64),
            trainer=trainer,
            fold_trainer=fold_settings,
            **options,
        )

    def gather_weight(selection):
        return selection.module.net[0].weight.full_tensor().tolist()

    uninterrupted = fit(ShardedRegressor, 2)
    results = {
        "risks": get_fold_risks(uninterrupted),
        "weight": gather_weight(uninterrupted),
        "resumed": [],
        "errors": [],
    }
    for distributed_checkpoint in (True, False):
        path = directory / f"{distributed_checkpoint}.ckpt"
        fit(ShardedRegressor, 1, distributed_checkpoint).trainer.save_checkpoint(path)
        initial_job_count = len(read_process_ids(directory / "started"))
        resumed = fit(ShardedRegressor, 2, distributed_checkpoint, fit={"ckpt_path": path})
        results["resumed"].append(
            [
                get_fold_risks(resumed),
                gather_weight(resumed),
                len(read_process_ids(directory / "started")) - initial_job_count,
            ]
        )
    for module_class in (AlwaysShardedRegressor, MeshRequiredRegressor):
        try:
            fit(module_class, 1)
        except (ValueError, TypeError) as error:
            results["errors"].append(str(error))
    return gather_results(results)


# The result of the first case exceeds the capacity of a pipe buffer.
SPAWN_CASES = [
    (lb.Subsets([letter * 5000 for letter in "abc"]), "ddp_fork"),
    (lb.Grid(width=[1, 6]), "ddp_spawn"),
]


def run_spawn_searches(directory):
    results = []
    for space, strategy in SPAWN_CASES:
        checkpoint = pl.callbacks.ModelCheckpoint(directory / strategy)
        settings = {"devices": 2, "strategy": strategy, "enable_checkpointing": True}
        selection = fit_with_selection(space, trainer=settings, callbacks=[checkpoint])
        saved = Regressor.load_from_checkpoint(checkpoint.best_model_path)
        x = torch.randn(4, 3)
        results.append(
            {"risks": get_fold_risks(selection), "same": torch.equal(saved(x), selection.module(x))}
        )
    return results


def run_spawn_search_with_data_axis():
    datamodule, two_rank_settings = SplitDataModule(seed=1), {"devices": 2, "strategy": "ddp_spawn"}
    selection = fit_with_selection(
        lb.Grid(lr=[1e-4, 0.05], scale=[2.0]),
        build_seeded(FixedRateRegressor),
        datamodule,
        trainer=two_rank_settings,
    )
    return [
        selection.result.best["lr"],
        datamodule.scale,
        selection.module.configure_optimizers().defaults["lr"],
    ]


def run_ray_search(directory):
    # Loopback only. Without this cluster file in HOME, Ray queries cloud metadata servers.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(directory), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import joblib
    import ray
    from ray.util.joblib import register_ray

    # Ray's joblib backend calls ray.init itself.
    ray.init = partial(
        ray.init,
        address="local",
        num_cpus=2,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=10**8,
    )
    register_ray()
    try:
        with joblib.parallel_config(backend="ray"):
            selection = run_journaled_search(directory, TwoWorkerBarrier(directory), n_jobs=-1)
    finally:
        ray.shutdown()
    return {"risks": get_fold_risks(selection), "driver": str(os.getpid())}


def run_launcher_scenarios(directory):
    has_ray = importlib.util.find_spec("ray") is not None
    return {
        "spawn": run_spawn_searches(directory),
        "axes": run_spawn_search_with_data_axis(),
        "ray": run_ray_search(directory) if has_ray else None,
    }


if __name__ == "__main__":
    # Import this module by name, so that other processes can unpickle its classes.
    from tests.tuning.helpers import processes

    output_directory = Path(sys.argv[2])
    if (scenario_result := getattr(processes, sys.argv[1])(output_directory)) is not None:
        (output_directory / "result.json").write_text(json.dumps(scenario_result))
