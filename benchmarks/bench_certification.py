"""`certify_robustness` beside the procedure of Cohen, Rosenfeld and Kolter, on one Fashion-MNIST network.

Slack is the certified accuracy of the 10,000 test images minus the bound. Both methods hold for all radii together at
95%. Cohen's procedure certifies 500 images with 100,000 draws each. Its result depends mostly on which images those
are, so its slack is a mean over 1,000 random subsets, with binomial counts from each image's reference error rate.
"""

from queue import SimpleQueue

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import lightning_bounds as lb
from benchmarks.harness import BenchmarkRow, load_fashion_splits, measure_seconds

SIGMA, DELTA, REFERENCE_DRAWS, BATCH_SIZE = 0.25, 0.05, 20_000, 1000
COHEN_IMAGES, COHEN_DRAWS, COHEN_ALPHA, TIMED_IMAGES = 500, 100_000, 0.001, 5


def train_model(images, labels, epochs=5):
    """Return a network with one hidden layer, trained on noisy images."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)).to(images.device)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(128):
            optimizer.zero_grad()
            F.cross_entropy(
                model(images[rows] + SIGMA * torch.randn_like(images[rows])), labels[rows]
            ).backward()
            optimizer.step()
    return model.eval().requires_grad_(False)


def estimate_error_probabilities(model, images, labels):
    """Return each image's error rate under the noise, which passes through the linear first layer only once."""
    noise = SIGMA * torch.randn(REFERENCE_DRAWS, 784, device=images.device) @ model[1].weight.T
    weight, bias, noise = model[3].weight, model[3].bias[:, None], noise.T.contiguous()
    rates = []
    for hidden, label in zip(model[:2](images), labels.tolist(), strict=True):
        logits = torch.addmm(bias, weight, (noise + hidden[:, None]).relu_())
        rates.append((logits[label] < logits.amax(0)).float().mean())
    return torch.stack(rates).cpu().double().numpy()


def simulate_cohen_bounds(error_probabilities, radii, subset_count=1000):
    """Return the mean lower bound at each radius, from the fraction of images that Cohen's procedure certifies."""
    rng = np.random.default_rng(0)
    correct = rng.binomial(COHEN_DRAWS, 1 - rng.choice(error_probabilities, (subset_count, COHEN_IMAGES)))
    counts, inverse = np.unique(correct, return_inverse=True)
    certified_radii = SIGMA * stats.norm.ppf(stats.beta.ppf(COHEN_ALPHA, counts, COHEN_DRAWS - counts + 1))
    failed = COHEN_IMAGES - (certified_radii[inverse][..., None] > radii).sum(1)
    failure_bounds = stats.beta.isf(DELTA / len(radii), failed + 1, COHEN_IMAGES - failed)
    return 1 - failure_bounds.mean(0) / (1 - COHEN_ALPHA)


def count_cohen_votes(model, images):
    """Return the class counts of each image under the noise, which is all but a negligible part of that procedure."""
    votes = torch.zeros(len(images), 10, dtype=torch.long, device=images.device)
    for image, image_votes in zip(images, votes, strict=True):
        for _ in range(COHEN_DRAWS // BATCH_SIZE):
            noisy_images = torch.randn(BATCH_SIZE, *image.shape, device=image.device).mul_(SIGMA).add_(image)
            image_votes += F.one_hot(model(noisy_images).argmax(1), 10).sum(0)
    return votes


def benchmark_radii(model, test, error_probabilities, radii):
    batch_sizes, tables = SimpleQueue(), []  # A replica would get its own copy of a list.
    with model[3].register_forward_hook(lambda layer, inputs, output: batch_sizes.put(len(output))):
        options = {"sigma": SIGMA, "radii": radii, "batch_size": BATCH_SIZE, "progress": False}
        seconds = measure_seconds(lambda: tables.append(lb.certify_robustness(model, test, **options)))
    sizes = [batch_sizes.get() for _ in range(batch_sizes.qsize())]
    truths = (error_probabilities[:, None] < stats.norm.sf(np.array(radii) / SIGMA)).mean(0)
    slacks = [
        f"at {radius}, truth {truth:.3f}, slack {truth - lower:.3f} against {truth - cohen_lower:.3f}"
        for radius, truth, lower, cohen_lower in zip(
            radii, truths, tables[0]["lower"], simulate_cohen_bounds(error_probabilities, radii), strict=True
        )
    ]
    return BenchmarkRow(
        f"Certify {len(test[1]):,} images at the radii {radii}",
        seconds,
        peer=f"Cohen's procedure on {COHEN_IMAGES} (timed on {TIMED_IMAGES})",
        peer_seconds=measure_seconds(lambda: count_cohen_votes(model, test[0][:TIMED_IMAGES]))
        * (COHEN_IMAGES / TIMED_IMAGES),
        note=f"{sum(sizes) / 1e6:.2f}M forward passes against {COHEN_IMAGES * COHEN_DRAWS / 1e6:.0f}M, "
        f"batches {np.mean(sizes) / BATCH_SIZE:.0%} full; {'; '.join(slacks)}",
    )


def generate_rows(device):
    train, test = (
        tuple(tensor.to(device) for tensor in split.tensors) for split in load_fashion_splits(50_000, 10_000)
    )
    model = train_model(*train)
    error_probabilities = estimate_error_probabilities(model, *test)
    for radii in ([0.25], [0.25, 0.5]):
        yield benchmark_radii(model, test, error_probabilities, radii)
