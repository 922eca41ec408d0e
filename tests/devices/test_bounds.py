"""Tests that bounds on CUDA and MPS match the CPU's, with no host synchronization per batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset, TensorDataset

import lightning_bounds as lb
from benchmarks import bench_real_fits
from tests.bounds.tasks import TASKS, StepModule
from tests.bounds.test_perturbations import attack_fgsm
from tests.callbacks.bounds.helpers import TEST, TRAIN, VAL, Net, fit, make_blobs, make_loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*(available but not used|pin_memory)")


def get_trainer_settings(device):
    return {"accelerator": device.device_type, "devices": 1}


def get_library_syncs(device):
    library_syncs = {
        location: count for location, count in device.syncs.items() if "/lightning_bounds/" in location
    }
    return {
        location: count
        for location, count in library_syncs.items()
        if device.device_type == "cuda" or "_nearest_centroid.py" not in location
    }


class TokenClassifier(Net):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(1, 2)

    def training_step(self, batch, batch_idx):
        x = batch[0]
        return F.cross_entropy(
            self.net(x[..., None]).flatten(0, 1), (x > 0).long().where(x < 2, -100).flatten()
        )

    validation_step = test_step = training_step


SETTINGS = [
    (Net, {}),
    (Net, {"loss": "brier", "cells": lb.Labels(3), "metrics": ["balanced_accuracy", "worst_cell", "q50"]}),
    (
        Net,
        {
            "loss": "cross_entropy",
            "loss_range": (0, 2),
            "clip": True,
            "bins": 8,
            "cells": lb.FeatureCells("net.1", 3),
        },
    ),
    (Net, {"groups": lambda batch: (batch[0][:, 0] * 1e6).long(), "cells": lb.Labels([2, 0, 1])}),
    (TokenClassifier, {}),
    (Net, {"perturbations": {"flip": lambda x: x.flip(0), "fgsm": attack_fgsm}}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("module_class", "settings"), SETTINGS)
def test_callback_matches_cpu(device, module_class, settings):
    def compute_bounds(**options):
        bounds, model, trainer = fit(
            lb.GeneralizationBounds(**settings), module_class(), max_steps=10, **options
        )
        trainer.test(model, make_loader(TEST), verbose=False)
        return [report.values for report in (bounds.best_report, bounds.report, bounds.test_report)]

    assert compute_bounds(**get_trainer_settings(device)) == [
        pytest.approx(values) for values in compute_bounds()
    ]
    assert device.calls["linear"] > 20


@pytest.mark.slow
@pytest.mark.parametrize(("module_class", "settings"), SETTINGS)
def test_no_sync_per_batch(device, module_class, settings):
    def count_syncs(batch_count):
        device.syncs.clear()
        data = {
            "train": make_loader(make_blobs(32 * batch_count, 0)),
            "val": make_loader(make_blobs(32 * batch_count, 1)),
        }
        fit(
            lb.GeneralizationBounds(**{"cells": 3, **settings}, train_samples="all"),
            module_class(),
            **data,
            **get_trainer_settings(device),
        )
        return get_library_syncs(device)

    count_syncs(1)  # Warm-up: some lookup tables are uploaded once.
    assert count_syncs(12) == count_syncs(4)


@pytest.mark.slow
def test_small_batches_are_hashed_and_scored_together(device):
    def count_calls(batch_count, *callbacks):
        device.calls.clear()
        loaders = [make_loader(make_blobs(32 * batch_count, seed)) for seed in (0, 1)]
        make_trainer(*callbacks, **get_trainer_settings(device)).fit(Net(), *loaders)
        return device.calls.copy()

    def count_added_calls(batch_count):
        bounds = lb.GeneralizationBounds(cells=3, train_samples=32)
        return count_calls(batch_count, bounds) - count_calls(batch_count)

    count_added_calls(4)  # Warm-up: some lookup tables are created once.
    growth = count_added_calls(40) - count_added_calls(20)
    # Each further batch is only copied: its two tensors in the first epoch, and four in each of two validations.
    assert growth["clone"] == 20 * (2 + 2 * 4)
    assert {name for name, count in growth.items() if count >= 20} <= {"clone", "__len__", "__hash__"}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_benchmark_runs_every_workload(device):
    rows = list(bench_real_fits.generate_gpu_rows(device.device, tiny=True))
    assert [row.description.split(",")[0] for row in rows] == list(bench_real_fits.WORKLOADS)
    assert all("adds" in row.note or "transformers" in row.note for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize(("function", "data", "settings"), TASKS.values(), ids=TASKS)
def test_task_metrics_match_cpu_without_sync_per_batch(device, function, data, settings):
    def compute_values(batch_count, **options):
        device.syncs.clear()
        train, val = (TensorDataset(*(part[rows] for part in data)) for rows in (slice(10), slice(10, 130)))
        bounds, loader = lb.GeneralizationBounds(**settings, cells=1), make_loader(val, 120 // batch_count)
        fit(bounds, StepModule(function), make_loader(train), loader, max_epochs=1, **options)
        return bounds.report.values, get_library_syncs(device)

    _, (_, expected_syncs), (values, syncs) = (
        compute_values(batch_count, **get_trainer_settings(device)) for batch_count in (1, 3, 12)
    )
    assert syncs == expected_syncs
    assert values == pytest.approx(compute_values(12)[0], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "convert_targets", [lambda y: y.numpy(), lambda y: y.double().numpy(), lambda y: y.tolist()]
)
def test_evaluate_accepts_numpy_data(device, convert_targets):
    train, test = (
        (data.tensors[0].double().numpy(), convert_targets(data.tensors[1])) for data in (TRAIN, VAL)
    )
    expected = lb.evaluate(Net(), train, test, progress=False)
    assert lb.evaluate(Net().to(device.device), train, test, progress=False) == expected
    assert (
        lb.compare([Net().to(device.device)] * 2, train, test, progress=False)[0].cells["val_count"].sum()
        == 101
    )


def test_data_on_device(device):
    x, y = (tensor.to(device.device) for tensor in TRAIN.tensors)
    model, rows = Net().to(device.device), torch.arange(200, device=device.device)
    all_rows = TensorDataset(x, y)
    assert (
        lb.evaluate(
            model, Subset(all_rows, rows[:120]), Subset(all_rows, rows[120:]), progress=False
        ).val_samples
        == 80
    )
    with pytest.raises(ValueError, match="20 held-out samples are also in the training data"):
        lb.evaluate(model, (x[:120], y[:120]), (x[100:], y[100:]), progress=False)
