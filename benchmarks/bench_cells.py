"""Cell assignment, compared with other nearest-centroid searches."""

import importlib.util
import sys
import time

import torch
from sklearn.metrics import pairwise_distances_argmin

import lightning_bounds as lb
from benchmarks.harness import BenchmarkRow, load_fashion_splits, measure_interleaved, measure_peak_megabytes

# (features, centroids, batch)
IMAGE_SIZES = [
    (784, 1000, 32),
    (784, 1000, 500),
    (784, 1000, 16_384),
    (784, 3001, 500),
    (784, 4096, 512),
    (784, 10_000, 4096),
]
NOISE_SIZES = [
    (64, 32, 32),
    (64, 32, 16_384),
    (64, 10_000, 512),
    (192, 3001, 500),
    (784, 32, 512),
    (784, 1000, 512),
    (3072, 10_000, 512),
]
GPU_SIZES = [(width, 10_000, batch_size) for width in (512, 3072, 150_528) for batch_size in (256, 16_384)]


def measure_isolated(function, repeats=7):
    """Return the median time of `function` without interleaving, because each library's threads spin after a call."""
    time.sleep(0.2)
    return measure_interleaved(function, repeats=repeats)[0]


def benchmark_on_cpu(dataset, centroids, points):
    """Return the row that compares `Voronoi` with the fastest CPU peer on `points`."""
    import faiss

    index = faiss.IndexFlatL2(centroids.shape[1])
    index.add(centroids.numpy())
    partition = lb.Voronoi(centroids)
    peers = {
        "faiss-cpu": lambda: index.search(points.numpy(), 1)[1][:, 0],
        "scikit-learn": lambda: pairwise_distances_argmin(points.numpy(), centroids.numpy()),
        "torch.cdist": lambda: torch.cdist(points, centroids).argmin(1),
    }
    repeats = 3 if points.numel() * len(centroids) > 1e10 else 15
    times = {name: measure_isolated(search, repeats) for name, search in peers.items()}
    fastest_peer, our_seconds = (
        min(times, key=times.get),
        measure_isolated(lambda: partition(points), repeats),
    )
    agreement = (partition(points).numpy() == peers["faiss-cpu"]()).mean()
    note = f"{times['faiss-cpu'] / our_seconds:.1f}x faiss-cpu, with {agreement:.1%} of its cells"
    description = (
        f"{dataset}: {points.shape[1]:,} features, {len(centroids):,} centroids, batch of {len(points):,}"
    )
    return BenchmarkRow(
        description,
        our_seconds,
        measure_peak_megabytes(lambda: partition(points)),
        fastest_peer,
        times[fastest_peer],
        note,
    )


def benchmark_on_gpu(width, centroid_count, batch_size, device):
    """Yield a row for each GPU peer, on random data of the given shape."""
    centroids, points = (
        torch.rand(centroid_count, width, device=device),
        torch.rand(batch_size, width, device=device),
    )
    norms = centroids.norm(dim=1).square()
    peers = {"float32 product": lambda: torch.addmm(norms, points, centroids.T, alpha=-2).argmin(1)}
    if importlib.util.find_spec("flash_kmeans"):
        from flash_kmeans.assign_euclid_triton import euclid_assign_triton

        def assign_with_flash_kmeans(half_centroids=centroids.half()[None]):  # noqa: B008
            rows = points.half()[None]
            return euclid_assign_triton(rows, half_centroids, rows.float().square().sum(-1))

        peers["flash-kmeans fp16"] = assign_with_flash_kmeans
    repeats = 5 if points.numel() * centroid_count > 1e11 else 101
    times = {name: measure_isolated(search, repeats) for name, search in peers.items()}
    # The bare int8 matrix product, with the centroid count rounded to a size that cuBLAS accepts.
    left, right = (
        (127 * values).to(torch.int8) for values in (points, centroids[: centroid_count - centroid_count % 8])
    )
    product_seconds = measure_isolated(lambda: torch._int_mm(left, right.T), repeats)
    partition = lb.Voronoi(centroids)
    our_seconds, memory = (
        measure_isolated(lambda: partition(points), repeats),
        measure_peak_megabytes(lambda: partition(points)),
    )
    description = f"{width:,} features, {centroid_count:,} centroids, batch of {batch_size:,}"
    for name, peer_seconds in times.items():
        yield BenchmarkRow(
            description,
            our_seconds,
            memory,
            name,
            peer_seconds,
            f"{product_seconds / our_seconds:.0%} of the int8 matrix rate",
        )


def generate_gpu_rows(device, sizes=GPU_SIZES):
    """Yield the GPU rows for each of `sizes` that fits in free memory."""
    for width, centroid_count, batch_size in sizes:
        torch.cuda.empty_cache()
        # The inputs and the peers' copies of them take up to four times their size in float32.
        if 16 * width * (centroid_count + batch_size) > torch.cuda.mem_get_info(device)[0]:
            print(f"Too large for this GPU: {width:,} features, batch of {batch_size:,}", file=sys.stderr)
        else:
            yield from benchmark_on_gpu(width, centroid_count, batch_size, device)


def benchmark_other_partitions(images, labels, device):
    """Yield the times of `evaluate` with other partitions, and of building Voronoi partitions."""
    encoder = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 64), torch.nn.ReLU()).to(device)
    product_partition = lb.Product(lb.Cells(lambda x: x.mean((1, 2, 3)) > 0.3, 2), lb.Voronoi(images[:20]))
    partitions = {
        "Labels": lb.Labels(10),
        "Product of Cells and Voronoi": product_partition,
        "FeatureCells": lb.FeatureCells("2", 30),
    }
    for size in (500, 5000, 50_000):
        data = (images[:size], labels[:size])
        for name, cells in partitions.items():
            (elapsed,) = measure_interleaved(
                lambda d=data, c=cells: lb.evaluate(encoder, None, d, cells=c, progress=False)
            )
            yield BenchmarkRow(f"evaluate a linear model with {name}, {size:,} images", elapsed)
    for k in (10, 100, 1000):
        for build in (lb.Voronoi.sample, lb.Voronoi.kmeans)[: 1 + bool(importlib.util.find_spec("faiss"))]:
            (elapsed,) = measure_interleaved(
                lambda b=build, k=k: b(images[:10_000], k), repeats=1, warm_up=False
            )
            yield BenchmarkRow(f"Voronoi.{build.__name__}, {k:,} cells from 10,000 images", elapsed)


def generate_rows(device):
    torch.manual_seed(0)
    images, labels = load_fashion_splits(50_000)[0].tensors
    if device.type == "cpu":
        for _, centroid_count, batch_size in IMAGE_SIZES:
            yield benchmark_on_cpu(
                "Fashion-MNIST", images[:centroid_count].flatten(1), images[-batch_size:].flatten(1)
            )
        for width, centroid_count, batch_size in NOISE_SIZES:
            yield benchmark_on_cpu(
                "Gaussian noise", torch.randn(centroid_count, width), torch.randn(batch_size, width)
            )
    else:
        yield from generate_gpu_rows(device)
    yield from benchmark_other_partitions(images.to(device), labels.to(device), device)
