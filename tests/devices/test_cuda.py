"""Tests of large inputs, the fused kernel and low precision on CUDA. They are most useful on a real device."""

import pytest
import torch

import lightning_bounds as lb
from lightning_bounds.tuning.folds._fold_trainer import suppress_job_output
from tests import reference
from tests.callbacks.bounds.helpers import TRAIN, VAL, Net, fit
from tests.devices.test_bounds import get_library_syncs, get_trainer_settings

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def test_sync_is_recorded_with_its_location(device):
    total = torch.ones(3, device=device.device).sum()
    assert not device.syncs
    with suppress_job_output():
        assert total.item() == 3
    assert [__file__ in location for location in device.syncs] == [True]


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize(
    ("rows", "count", "width"), [(1, 17, 65), (16, 50, 192), (700, 4099, 785), (40, 33, 150_528), (50, 9, 3)]
)
def test_cells_match_cpu(device, backend, rows, count, width):
    if device.is_simulated and (backend == "triton" or rows * count * width > 10**6):
        pytest.skip("needs a real device")
    torch.manual_seed(0)
    centroids, points = torch.rand(count, width), torch.rand(rows, width)
    with torch.autocast("cuda"):
        cells = lb.Voronoi(centroids.cuda(), backend=backend)(points.cuda())
    assert cells.is_cuda
    assert torch.equal(cells.cpu(), lb.Voronoi(centroids)(points))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64])
def test_triton_matches_cpu_for_any_dtype_and_layout(device, dtype):
    if device.is_simulated:
        pytest.skip("needs a real device")
    torch.manual_seed(0)
    centroids, points = 200 * torch.rand(300, 100), (250 * torch.rand(100, 1500)).T.to(dtype)
    if dtype.is_floating_point:
        points[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    cells = lb.Voronoi(centroids, backend="triton")(points.cuda())
    assert torch.equal(cells.cpu(), lb.Voronoi(centroids)(points))


@pytest.mark.parametrize("state", [{}, {"binary": True}, {"bins": 16}])
def test_update_matches_cpu_without_sync(device, state):
    samples = [torch.tensor(values) for values in reference.make_samples(True)]
    on_gpu = [values.cuda() for values in samples]
    partition, points = lb.Voronoi(torch.rand(32, 64)), torch.rand(8, 64).cuda()
    metrics = [lb.LocalBounds(5, (0, 1), **state).to(device_type) for device_type in ("cpu", "cuda")]
    partition(points)
    device.syncs.clear()
    partition(points)
    for metric, tensors in zip(metrics, (samples, on_gpu), strict=True):
        metric.update(*tensors[:2], train=True)
        metric.update(*tensors[2:], train=False)
    assert not get_library_syncs(device)
    assert metrics[0].report() == metrics[1].report()
    metrics[1].update(on_gpu[0] + 2, on_gpu[1], train=True)
    with pytest.raises(ValueError, match="600 losses"):
        metrics[1].compute()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_callback_matches_evaluate_in_each_precision(device, precision):
    bounds, model, _ = fit(model=Net(), precision=precision, **get_trainer_settings(device))
    expected = lb.evaluate(model.cuda(), TRAIN, VAL, delta=0.05 / 4, progress=False)
    assert bounds.report.values == pytest.approx(expected.values, abs=0.03)
    assert (bounds.report.cells["val_count"] == expected.cells["val_count"]).all()
