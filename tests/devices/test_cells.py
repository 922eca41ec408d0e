"""Tests that cell assignments on CUDA and MPS match the CPU's."""

import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import lightning_bounds as lb
from lightning_bounds.cells import _voronoi as voronoi
from lightning_bounds.cells._features import pool_inputs
from lightning_bounds.cells._integer_matmul import build_float_product
from lightning_bounds.cells._nearest_centroid import IntegerSearch
from tests.callbacks.bounds.helpers import Net, fit, make_loader
from tests.devices.test_bounds import get_library_syncs, get_trainer_settings

pytestmark = pytest.mark.filterwarnings("ignore:.*(available but not used|pin_memory)")
only_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def create_random(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def set_capability(device, capability):
    if not device.is_simulated:
        pytest.skip("a real device has its own capability")
    device.capability = capability


def to_column_major(matrix):
    return matrix.T.contiguous().T


@pytest.mark.parametrize(
    ("shape", "grid", "pool"),
    [
        ((1, 28, 28), (8, 8), F.adaptive_avg_pool2d),
        ((3, 32, 32), (8, 8), F.adaptive_avg_pool2d),
        ((2, 5, 13), (8, 8), F.adaptive_avg_pool2d),
        ((2, 9, 10, 4), (4, 4, 4), F.adaptive_avg_pool3d),
        ((100,), (64,), F.adaptive_avg_pool1d),
    ],
)
def test_pooling_accepts_any_size_without_sync(device, shape, grid, pool):
    inputs = create_random(6, *shape)
    vectors = pool_inputs(inputs.to(device.device), grid)
    assert vectors.device == device.device
    assert not get_library_syncs(device)
    torch.testing.assert_close(vectors.cpu(), pool(inputs, grid).flatten(1))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 28, 28), (1, 6, 7, 9)])
def test_callback_accepts_images_and_volumes(device, shape):
    def compute_cell_counts(**options):
        model = Net(nn.Sequential(nn.Flatten(), nn.LazyLinear(3)))
        train, val = (
            TensorDataset(create_random(96, *shape, seed=seed), torch.arange(96) % 3) for seed in (0, 1)
        )
        bounds, *_ = fit(
            lb.GeneralizationBounds(cells=16), model, make_loader(train), make_loader(val), **options
        )
        return bounds.report.cells["val_count"].tolist()

    assert compute_cell_counts(**get_trainer_settings(device)) == compute_cell_counts()


@pytest.mark.parametrize("layout", [torch.clone, to_column_major])
@pytest.mark.parametrize(("rows", "count", "width"), [(1, 17, 65), (32, 48, 64), (40, 20, 2500), (50, 9, 3)])
def test_any_size_and_layout(device, layout, rows, count, width):
    centroids, points = create_random(count, width), create_random(rows, width, seed=1)
    cells = lb.Voronoi(layout(centroids).to(device.device))(layout(points).to(device.device))
    assert cells.device == device.device
    assert torch.equal(cells.cpu(), lb.Voronoi(centroids)(points))
    if device.device_type == "cuda" and width >= 64:
        assert (device.calls["_int_mm"], device.calls["addmm"], device.calls["matmul"]) == (1, 0, 0)


@only_cuda
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("width", [64, 1025, 5000])
def test_unsupported_int8_matmul_is_tried_once(device, backend, width):
    set_capability(device, (6, 0))
    centroids, points = create_random(20, width), create_random(40, width, seed=1)
    partition = lb.Voronoi(centroids, backend=backend)
    for _ in range(2):
        with torch.autocast("cuda"):
            assert torch.equal(partition(points.cuda()).cpu(), lb.Voronoi(centroids)(points))
    assert device.calls["_int_mm"] == 1


@only_cuda
def test_triton_falls_back_to_torch_before_ampere(device):
    set_capability(device, (7, 5))
    centroids, points = create_random(20, 64), create_random(40, 64, seed=1)
    cells = lb.Voronoi(centroids, backend="triton")(points.cuda())
    assert torch.equal(cells.cpu(), lb.Voronoi(centroids)(points))
    assert device.calls["_int_mm"] == 1


@only_cuda
def test_large_inputs_use_triton_if_installed(device, monkeypatch):
    centroids, points = create_random(20, 64), create_random(40, 64, seed=1)
    expected = lb.Voronoi(centroids)(points)
    monkeypatch.setattr(voronoi, "_MIN_TRITON_PRODUCTS", 40 * 20 * 64)
    with monkeypatch.context() as patch:
        if device.is_simulated:  # The Triton kernel needs a real GPU.
            patch.setattr(voronoi, "_build_fused_search", partial(IntegerSearch, product=build_float_product))
        partition = lb.Voronoi(centroids)
        assert torch.equal(partition(points.cuda()).cpu(), expected)
        assert device.calls["_int_mm"] == 0
        assert torch.equal(partition(points[:39].cuda()).cpu(), expected[:39])
        assert device.calls["_int_mm"] == 1
    monkeypatch.setitem(sys.modules, "triton", None)
    assert torch.equal(lb.Voronoi(centroids)(points.cuda()).cpu(), expected)
    assert device.calls["_int_mm"] == 2
    with pytest.raises(ModuleNotFoundError, match="pip install triton"):
        lb.Voronoi(centroids, backend="triton")(points.cuda())


def test_float64_centroids(device):
    # The float32 spacing at 1e6 is 1/16, too coarse for the quantization offset.
    centroids, points = create_random(40, 64).double() + 1e6, create_random(300, 64, seed=1) + 1e6
    assert torch.equal(lb.Voronoi(centroids)(points.to(device.device)).cpu(), lb.Voronoi(centroids)(points))


@pytest.mark.parametrize("build", ["sample", "kmeans"])
def test_centroids_from_data_on_device(device, build):
    if build == "kmeans":
        pytest.importorskip("faiss")
    points, build = create_random(200, 2, 3), getattr(lb.Voronoi, build)
    centroids = build(points.to(device.device), 4).centroids
    assert centroids.device == device.device
    assert torch.equal(centroids.cpu(), build(points, 4).centroids)


@pytest.mark.parametrize("backend", ["float", "faiss"])
def test_float_backends(device, backend):
    if backend == "faiss":
        pytest.importorskip("faiss")
    centroids, points = create_random(20, 64), create_random(40, 64, seed=1)
    cells = lb.Voronoi(centroids.to(device.device), backend=backend)(points.to(device.device))
    assert cells.device == device.device
    assert torch.equal(cells.cpu(), torch.cdist(points.double(), centroids.double()).argmin(1))
