"""Tests that `ModelSelection` on CUDA and MPS matches the CPU's scores, with no host synchronization per batch."""

from types import SimpleNamespace
from unittest import mock

import joblib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_bounds as lb
from lightning_bounds.tuning.executors.vectorized._stack import Stack
from lightning_bounds.tuning.folds import _tensor_loaders as tensor_loaders
from tests.tuning.executors.vectorized.test_vectorized_executor import FullFeaturedRegressor
from tests.tuning.helpers import processes
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    fit_with_selection,
    get_job_group,
    pl,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(available but not used|pin_memory)")]

TWO_SUBSETS, RATES = lb.Subsets(3, always=[0, 2]), lb.Grid(lr=[0.01, 0.05])
BOTH_EXECUTORS = pytest.mark.parametrize("stacked", [None, False])


class TokenClassifier(Regressor):
    """Classifier with one label per input column. Some samples have only ignored labels."""

    def __init__(self, lr=0.1):
        super().__init__(lr=lr)
        self.net = nn.Linear(1, 2)

    def training_step(self, batch, batch_idx):
        x = batch[0]
        labels = (x > 0).long().where(x[:, :1] < 1.5, -100)
        return F.cross_entropy(self.net(x[..., None]).flatten(0, 1), labels.flatten())

    validation_step = training_step


def get_trainer_settings(device, **settings):
    return {"accelerator": device.device_type, "devices": 1, **settings}


def record_library_syncs(device, function):
    device.syncs.clear()
    function()
    return {location: count for location, count in device.syncs.items() if "/lightning_bounds/" in location}


SEARCHES = [
    (TWO_SUBSETS, FullFeaturedRegressor, {"trainer": {"gradient_clip_val": 0.1}}),
    (lb.Partitions(3, together=[(0, 1)]), Regressor, {}),
    (RATES, FullFeaturedRegressor, {"loss_range": (0, 1), "clip": True}),
    (lb.Grid(width=[2, 4]), Regressor, {"score": "val_loss"}),
    (RATES, Regressor, {"score": "risk_bound", "loss_range": (0, 1), "clip": True}),
    (RATES, TokenClassifier, {"loss": "auto"}),
    (lb.Grid(lr=[0.0001, 0.001, 0.003, 0.01, 0.03]), Regressor, {"search": "halving"}),
    (lb.Subsets(3), Regressor, {"search": "ranked"}),
]


@BOTH_EXECUTORS
@pytest.mark.parametrize(("space", "module_class", "options"), SEARCHES)
def test_scores_and_refit_match_cpu(device, space, module_class, options, stacked):
    def run_search(**device_settings):
        search_options = {**options, "trainer": {**options.get("trainer", {}), **device_settings}}
        return fit_with_selection(
            space, build_seeded(module_class), create_loader(), cv=2, stacked=stacked, **search_options
        )

    actual, expected = run_search(**get_trainer_settings(device)), run_search()
    assert get_job_group(actual).executor == ("stacked" if stacked is None else "trainer")
    assert not actual.result.errors
    np.testing.assert_allclose(actual.result.fold_risks, expected.result.fold_risks, rtol=1e-4)
    torch.testing.assert_close(actual.module.state_dict(), expected.module.state_dict())
    assert device.calls["linear"] > 20


@BOTH_EXECUTORS
@pytest.mark.parametrize(("space", "module_class", "options"), [SEARCHES[index] for index in (0, 1, 2, 3, 5)])
def test_no_sync_per_batch(device, space, module_class, options, stacked):
    def count_syncs(batch_count, epochs):
        # The folds' last batches differ in size.
        train, trainer = (
            create_loader(16 * batch_count - 3, batch_size=8),
            get_trainer_settings(device, max_epochs=epochs),
        )
        search_options = {**options, "trainer": {**options.get("trainer", {}), **trainer}}
        return record_library_syncs(
            device,
            lambda: fit_with_selection(
                space, build_seeded(module_class), train, cv=2, stacked=stacked, **search_options
            ),
        )

    # The short fits that check a search take two epochs, if the jobs have as many.
    assert count_syncs(7, epochs=3) == count_syncs(4, epochs=2)


def test_no_sync_per_batch_in_inner_split(device):
    def count_syncs(rows):
        fold_settings = {"callbacks": [pl.callbacks.EarlyStopping("risk_bound")]}
        options = {
            "cv": 2,
            "loss": "auto",
            "fold_trainer": fold_settings,
            "trainer": get_trainer_settings(device, max_epochs=1),
        }
        return record_library_syncs(
            device,
            lambda: fit_with_selection(RATES, build_seeded(TokenClassifier), create_loader(rows), **options),
        )

    assert count_syncs(600) == count_syncs(200)


@BOTH_EXECUTORS
def test_scoring_syncs_are_independent_of_parameter_count(device, stacked):
    def count_syncs(depth):
        options = {"cv": 2, "stacked": stacked, "trainer": get_trainer_settings(device)}
        syncs = record_library_syncs(
            device, lambda: fit_with_selection(TWO_SUBSETS, build_seeded(depth=depth), **options)
        )
        return sum(count for location, count in syncs.items() if "_fold_scoring.py" in location)

    assert 0 < count_syncs(4) == count_syncs(1)


@BOTH_EXECUTORS
@pytest.mark.parametrize("on_device", ["indices", "rows", "both", "items"])
def test_data_on_device(device, on_device, stacked):
    def run_search(target_device):
        all_rows, indices = create_dataset(80), torch.arange(19, 80)
        if on_device != "indices":
            all_rows = TensorDataset(*(tensor.to(target_device) for tensor in all_rows.tensors))
        indices = indices if on_device == "rows" else indices.to(target_device)
        train = DataLoader(Subset(list(all_rows) if on_device == "items" else all_rows, indices), 16)
        return fit_with_selection(
            TWO_SUBSETS,
            None,
            train,
            cv=2,
            stacked=stacked,
            journal=str(target_device),
            trainer=get_trainer_settings(device),
        ).result

    assert run_search(device.device).fold_risks.tolist() == run_search("cpu").fold_risks.tolist()


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_low_precision_on_gpu(device):
    def run_search(precision, **options):
        return fit_with_selection(
            TWO_SUBSETS, cv=2, trainer=get_trainer_settings(device, precision=precision), **options
        )

    mixed = run_search("bf16-mixed")
    assert get_job_group(mixed).executor == "stacked"
    np.testing.assert_allclose(
        mixed.result.fold_risks, run_search("bf16-mixed", stacked=False).result.fold_risks, 0.05
    )


class SequentialBackend(joblib.parallel.ParallelBackendBase):
    """Backend that reports `n_jobs` workers, but runs their tasks in this process, where the device is simulated."""

    def effective_n_jobs(self, n_jobs):
        return n_jobs

    def submit(self, func, callback=None):
        result = func()
        callback(result)
        return SimpleNamespace(get=lambda: result)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_workers_on_one_gpu_split_its_memory_budget(device, monkeypatch):
    sizes = []
    monkeypatch.setattr(Stack, "prepare_data", lambda self: sizes.append(len(self.jobs)))
    one_small_gpu = {"device_count": lambda: 1, "mem_get_info": lambda _: (100_000, 100_000)}
    # Blocks that earlier tests left in a real device's cache would count as free memory.
    one_small_gpu |= dict.fromkeys(["memory_reserved", "memory_allocated"], lambda *_: 0)

    def measure_largest_stack(worker_count):
        sizes.clear()
        with (
            joblib.parallel_config(backend=SequentialBackend()),
            mock.patch.multiple(torch.cuda, **one_small_gpu),
        ):
            fit_with_selection(
                lb.Subsets(3),
                stacked=True,
                n_jobs=worker_count,
                trainer=get_trainer_settings(device, max_epochs=1),
            )
        return max(sizes)

    assert 3 < 2 * measure_largest_stack(2) <= measure_largest_stack(1) + 1 < 24


@pytest.mark.skipif(torch.cuda.is_available(), reason="cannot simulate CUDA beside a real GPU")
def test_two_ranks_use_no_cpu_tensors_in_collectives(tmp_path):
    first, second = processes.run_scenario("run_simulated_gpu_scenario", tmp_path)
    single_process = processes.run_distributed_searches(tmp_path, {}, {"accumulate_grad_batches": 2})
    assert first == second
    assert first["on_device"] > 20
    for actual, expected in zip(first["risks"], single_process["risks"], strict=True):
        assert actual == {label: pytest.approx(values, rel=1e-4) for label, values in expected.items()}


class UploadCounter(TorchFunctionMode):
    """A mode that counts the rows of inputs that are moved from the CPU to a device."""

    row_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.to and args[0].shape[1:] == (3,) and args[0].is_cpu and not result.is_cpu:
            self.row_count += len(result)
        return result


@BOTH_EXECUTORS
def test_dataset_of_tensors_is_uploaded_once(device, stacked, monkeypatch):
    def run_search(epoch_count):
        options = {"trainer": get_trainer_settings(device), "fold_trainer": {"max_epochs": epoch_count}}
        with UploadCounter() as counter:
            selection = fit_with_selection(
                RATES, None, create_loader(shuffle=True), stacked=stacked, **options
            )
        assert get_job_group(selection).executor == ("stacked" if stacked is None else "trainer")
        return selection.result.fold_risks, counter.row_count

    if device.device.type != "cuda":
        pytest.skip("only CUDA reports its free memory")
    (_, short_count), (risks, long_count) = run_search(3), run_search(6)
    assert 0 < short_count == long_count

    monkeypatch.setattr(tensor_loaders, "_MAX_MEMORY_FRACTION", 0)
    streamed_risks, streamed_count = run_search(6)
    assert streamed_count > long_count
    np.testing.assert_allclose(risks, streamed_risks, rtol=1e-5)


def test_transfer_hook_gets_batches_on_the_cpu(device):
    class ChecksDevice(Regressor):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert batch[0].device.type == "cpu"
            return batch

    selection = fit_with_selection(RATES, build_seeded(ChecksDevice), trainer=get_trainer_settings(device))
    assert not selection.result.errors


@BOTH_EXECUTORS
def test_promoted_jobs_continue_and_match_cpu(device, stacked):
    space = lb.Candidates([{"width": width, "lr": lr} for width in (4, 8) for lr in (1e-5, 0.02)])

    def run_search(**device_settings):
        options = {"trainer": {"max_epochs": 9, **device_settings}, "search": "halving", "stacked": stacked}
        return fit_with_selection(space, None, create_loader(), cv=2, **options).result

    actual = run_search(**get_trainer_settings(device))
    assert "4 of 4 promoted jobs continued from their weights." in actual.notes
    assert actual.fold_risks == pytest.approx(run_search().fold_risks, rel=1e-2, nan_ok=True)
