import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import lightning_bounds as lb
from lightning_bounds.cells import _integer_matmul as products
from lightning_bounds.cells import _nearest_centroid as searches
from lightning_bounds.cells import _pruned_search as pruning
from lightning_bounds.cells._voronoi import TRITON_CAPABILITY


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def make_random_codes(*shape, seed=0):
    return torch.randint(128, shape, generator=torch.Generator().manual_seed(seed)).float()


def to_column_major(matrix):
    return matrix.T.contiguous().T


def quantize(values):
    return (values * 4 + 64).clamp(0, 127).round()


def find_nearest_brute_force(points, centroids):
    points, centroids = points.double().numpy(), centroids.double().numpy()
    return torch.tensor([int(((centroids - point) ** 2).sum(1).argmin()) for point in points])


def make_low_rank_data(row_count, width, seed=0):
    return randn(row_count, 12, seed=seed) @ randn(12, width, seed=99) + 0.5 * randn(
        row_count, width, seed=seed + 1
    )


PRODUCT_KERNELS = [products.build_float_product, products.build_tensor_core_product]
PRODUCT_KERNELS += [products.build_onednn_product] * (products.estimate_integer_speedup() > 1)


@pytest.mark.parametrize("product", PRODUCT_KERNELS)
@pytest.mark.parametrize(
    ("row_count", "centroid_count", "width"), [(1, 17, 65), (33, 50, 512), (20, 31, 785), (9, 20, 5000)]
)
def test_integer_search_is_exact_and_breaks_ties_by_index(product, row_count, centroid_count, width):
    centroids, points = make_random_codes(centroid_count, width), make_random_codes(row_count, width, seed=1)
    centroids[-1] = centroids[3] = points[0]
    for layout in (torch.clone, to_column_major):
        search = searches.IntegerSearch(layout(centroids).to(torch.int8), product)
        assert torch.equal(search(layout(points)), find_nearest_brute_force(points, centroids))


@pytest.mark.parametrize("product", PRODUCT_KERNELS)
@pytest.mark.parametrize("width", [512, 1024, 1025, 2048, 150_528, 300_000])
def test_extreme_codes_neither_saturate_nor_overflow(product, width):
    centroids = torch.tensor([0.0, 0, 127, 127, 64])[:, None].repeat(1, width)
    centroids[0, -1], centroids[2, -1] = 1, 126  # Each is at distance 1 from the next centroid.
    actual = searches.IntegerSearch(centroids.to(torch.int8), product)(centroids)
    assert actual.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("product", PRODUCT_KERNELS)
@pytest.mark.parametrize("width", [1024, 1025, 4097])
def test_products_are_exact_at_any_matmul_precision(product, width):
    weights, points = make_random_codes(40, width) - 64, make_random_codes(40, width, seed=1)
    weights[0], weights[1], points[0], weights[1, 0] = -64, 64, 127, 63
    offsets = (weights.long() + 64).square().sum(1)
    torch.set_float32_matmul_precision("medium")
    try:
        actual = product(weights.to(torch.int8), offsets)(points)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(actual.long(), offsets - 2 * points.long() @ weights.long().T)


@pytest.mark.parametrize(("seed", "width"), [(0, 700), (1, 700), (2, 130), (3, 1100)])
def test_pruned_search_matches_brute_force(seed, width):
    centroids, points = (quantize(make_low_rank_data(n, width, seed + n)) for n in (600, 200))
    centroids[500:550] = centroids[:50]
    points[:60], points[60:64], points[64], points[65] = centroids[:60], make_random_codes(4, width), 0, 127
    # Midpoints between two centroids expose a pruning bound that is slightly too tight.
    points[100:] = ((centroids[:100] + centroids[100:200]) / 2).round()
    search = pruning.PrunedSearch(to_column_major(centroids).to(torch.int8))
    assert search.expected_survivor_count < 30
    assert torch.equal(
        search.search_within_budget(to_column_major(points), np.inf),
        find_nearest_brute_force(points, centroids),
    )


def test_pruning_accounts_for_sketch_rounding():
    # These centroids are nearer to each other than to their rounded sketches.
    centroids = quantize(make_low_rank_data(20, 300)).repeat(30, 1) + (randn(600, 300) > 2)
    points = (centroids[:200] - (randn(200, 300, seed=1) > 2).float()).clamp(0, 127)
    centroids = centroids.clamp(0, 127)
    actual = pruning.PrunedSearch(centroids.to(torch.int8)).search_within_budget(points, np.inf)
    assert torch.equal(actual, find_nearest_brute_force(points, centroids))


def test_pruning_handles_nearly_identical_centroids():
    centroids = torch.zeros(3000, 200)
    centroids[1], points = 127, make_random_codes(9, 200)
    actual = pruning.PrunedSearch(centroids.to(torch.int8)).search_within_budget(points, np.inf)
    assert torch.equal(actual, find_nearest_brute_force(points, centroids))


def test_pruning_falls_back_on_unstructured_data():
    centroids, points = make_random_codes(1500, 700), make_random_codes(40, 700, seed=1)
    search = pruning.PrunedSearch(centroids.to(torch.int8))
    assert search.expected_survivor_count > 1000
    assert search.search_within_budget(points, 1000) is None
    assert torch.equal(search(points), find_nearest_brute_force(points, centroids))


@pytest.mark.slow
def test_triton_kernel_in_interpreter():
    pytest.importorskip("triton")
    script = """
import torch
from lightning_bounds.cells._triton_search import FusedSearch
torch.manual_seed(0)
for rows, count, width in [(1, 20, 64), (130, 131, 200), (5, 16, 3000)]:
    centroids, points = torch.randint(128, (count, width)), torch.randint(128, (rows, width))
    centroids[-1] = centroids[2] = points[0]
    expected = (points[:, None] - centroids).square().sum(2).argmin(1)
    assert torch.equal(FusedSearch(centroids.to(torch.int8))(points.float()), expected)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env={**os.environ, "TRITON_INTERPRET": "1"})


@pytest.mark.slow
@pytest.mark.parametrize("capability", [TRITON_CAPABILITY, (8, 6), (9, 0)])
def test_triton_kernel_compiles_for_supported_gpus(capability):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from lightning_bounds.cells import _triton_search as fused

    sizes = {"width": 784, **fused.TILES}
    types = {"codes": "*i8", "weights": "*i8", "norms": "*i64", "keys": "*i64", "rows": "i32", "count": "i32"}
    source = triton.compiler.ASTSource(fused._least_keys, types | dict.fromkeys(sizes, "constexpr"), sizes)
    kernel = triton.compile(source, target=GPUTarget("cuda", 10 * capability[0] + capability[1], 32))
    assert "mma" in kernel.asm["ptx"]
    assert kernel.metadata.shared <= 99 * 1024  # The lowest per-block limit among these GPUs.


def test_triton_backend_accepts_cpu_inputs():
    centroids, points = randn(20, 64), randn(9, 64, seed=1)
    assert torch.equal(lb.Voronoi(centroids, backend="triton")(points), lb.Voronoi(centroids)(points))


def test_integer_cells_match_faiss_on_digits():
    faiss = pytest.importorskip("faiss")
    images = torch.tensor(load_digits().images).float()
    partition, index = lb.Voronoi(images[:300]), faiss.IndexFlatL2(64)
    index.add(images[:300].flatten(1).numpy())
    expected = index.search(images[300:].flatten(1).numpy(), 1)[1][:, 0]
    assert partition.uses_integers
    assert (partition(images[300:]).numpy() == expected).mean() > 0.98


@pytest.mark.slow
@pytest.mark.parametrize(("centroid_count", "width"), [(40, 5), (40, 100), (2000, 800)])
def test_assignment_is_independent_of_batching_autocast_and_copying(centroid_count, width):
    centroids, points = (
        make_low_rank_data(centroid_count, width) + 1000,
        make_low_rank_data(300, width, seed=5) + 1000,
    )
    partition = lb.Voronoi(centroids)
    cells = partition(points)
    assert cells.dtype == torch.int64
    assert (cells == find_nearest_brute_force(points, centroids)).float().mean() > 0.95
    assert torch.equal(torch.cat([partition(part) for part in points.split(7)]), cells)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert torch.equal(lb.Voronoi(centroids)(points), cells)
    for clone in (copy.deepcopy(partition), pickle.loads(pickle.dumps(partition))):
        assert torch.equal(clone(points.numpy()), cells)


@pytest.mark.parametrize("width", [3, 200])
def test_low_dimensional_or_badly_scaled_inputs_use_floats(width):
    centroids, points = randn(100, width), randn(200, width, seed=1)
    for rows in (centroids, points):
        rows[:, 0] = (rows[:, 0] > 0) * 1e5
    partition = lb.Voronoi(centroids)
    assert not partition.uses_integers
    assert torch.equal(partition(points), find_nearest_brute_force(points, centroids))


@pytest.mark.parametrize("backend", ["float", "faiss"])
def test_float_backends(backend):
    if backend == "faiss":
        pytest.importorskip("faiss")
    centroids, points = randn(50, 100) + 500, randn(200, 100, seed=1) + 500
    assert torch.equal(
        lb.Voronoi(centroids, backend=backend)(points), find_nearest_brute_force(points, centroids)
    )


@pytest.mark.parametrize("side", [2, 10])
def test_input_formats_give_equal_cells(side):
    images = make_random_codes(60, 1, side, side)
    partition = lb.Voronoi(images[:20].byte())
    expected = partition(images)
    for inputs in (
        images.byte(),
        images.half(),
        images.double(),
        images.flatten(1),
        images.tolist(),
        images.numpy(),
    ):
        assert torch.equal(partition(inputs), expected)
    assert partition(images[:0]).shape == (0,)
    assert 0 <= partition(torch.full((1, side * side), torch.nan)).item() < 20


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        TensorDataset,
        lambda x: DataLoader(TensorDataset(x), 16),
        lambda x: DataLoader(x.split(9), None),
    ],
)
def test_sampled_centroids_cover_sorted_data(wrap):
    data = torch.arange(1000.0)[:, None]
    rng_state = torch.get_rng_state()
    centroids = lb.Voronoi.sample(wrap(data), 100).centroids
    assert len(centroids.unique()) == 100
    assert len((centroids // 100).unique()) == 10
    assert torch.equal(rng_state, torch.get_rng_state())


def test_kmeans_finds_separate_clusters():
    pytest.importorskip("faiss")
    clusters = torch.arange(600) % 2
    points = randn(600, 4) + 1e4 + 30 * clusters[:, None]
    cells = lb.Voronoi.kmeans(points, 2)(points)
    assert torch.equal(cells == cells[0], clusters == 0)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: lb.Voronoi(randn(3, 4))(randn(2, 5)), "one row of 4 numbers"),
        (lambda: lb.Voronoi(torch.full((3, 4), torch.nan)), "NaN"),
        (lambda: lb.Voronoi(torch.empty(0, 4)), "one row per cell"),
        (lambda: lb.Voronoi.sample(randn(3, 4), 5), "Lower k"),
        (lambda: lb.Voronoi(randn(3, 4), backend="gpu"), "backend must be"),
    ],
)
def test_invalid_arguments_raise(action, message):
    with pytest.raises(ValueError, match=message):
        action()


@pytest.mark.parametrize("seed", [np.int64(3), np.uint32(2**31 + 3), 2**32 - 1])
def test_kmeans_is_reproducible_for_any_seed_and_integer_type(seed):
    means = torch.tensor([[0.0, 0.0], [50.0, 0.0]])
    points = means.repeat(100, 1) + randn(200, 2)
    centroids = lb.Voronoi.kmeans(points, np.int64(2), seed=seed, iterations=np.int32(20)).centroids
    expected = torch.stack([points[0::2].mean(0), points[1::2].mean(0)])
    torch.testing.assert_close(centroids[centroids[:, 0].argsort()], expected, atol=1e-4, rtol=0)
    first, second = (lb.Voronoi.kmeans(points, 9, seed=value).centroids for value in (seed, int(seed)))
    assert torch.equal(first, second)


@pytest.mark.parametrize("options", [{"seed": -1}, {"seed": 2**32}, {"seed": 0.5}, {"iterations": 0}])
def test_kmeans_rejects_invalid_argument(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        lb.Voronoi.kmeans(randn(20, 2), 2, **options)
