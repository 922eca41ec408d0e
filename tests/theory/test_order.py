import math

import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.metrics import roc_auc_score

import lightning_bounds as lb
from lightning_bounds.theory import order, weighted
from tests import reference


@pytest.mark.parametrize(("size", "level", "delta"), [(29, 0.9, 0.05), (500, 0.5, 0.05), (4000, 0.99, 1e-6)])
def test_quantile_bound_is_smallest_valid_order_statistic(size, level, delta):
    rank = order.quantile_bound(np.random.default_rng(0).permutation(size) + 1.0, level, delta)
    # The k-th smallest uniform value has a beta distribution, and the bound fails if it is below `level`.
    assert (
        stats.beta.cdf(level, rank, size + 1 - rank)
        <= delta
        < stats.beta.cdf(level, rank - 1, size + 2 - rank)
    )
    min_size = order.samples_for_quantile(level, delta)
    assert [order.quantile_bound(np.zeros(n), level, delta) for n in (min_size - 1, min_size)] == [
        math.inf,
        0,
    ]


def compute_kl_bound(mean, radius):
    return optimize.brentq(lambda p: stats.entropy([mean, 1 - mean], [p, 1 - p]) - radius, mean, 1 - 1e-12)


@pytest.mark.parametrize("sizes", [(100, 199), (199, 100), (40, 80), (40, 410), (410, 40)])
def test_auroc_with_ties(sizes):
    rng = np.random.default_rng(0)
    positives, negatives = (
        rng.normal(mean, size=size).round(1) for mean, size in zip((1, 0), sizes, strict=True)
    )
    estimate, bound = order.auroc(positives, negatives, 0.05)
    assert estimate == pytest.approx(roc_auc_score(np.repeat([1, 0], sizes), np.r_[positives, negatives]))
    misranked = (np.sign(negatives - positives[:, None]) + 1) / 2
    expected = compute_kl_bound(misranked.mean(), math.log(20) / 100)
    if min(sizes) == 40:
        by_minority = misranked if sizes[0] == 40 else misranked.T
        blocks = np.random.RandomState(0).permutation(max(sizes))[: max(sizes) // 40 * 40]
        block_errors = [by_minority[index, blocks[index::40]].mean() for index in range(40)]
        expected = max(reference.gaffke(np.array(block_errors), 0.05), misranked.mean())
    assert bound == pytest.approx(1 - expected, abs=3e-4)
    assert bound <= 1 - expected + 1e-9


def test_auroc_blocks_are_valid_and_tight_for_sorted_scores():
    rng, shift = np.random.default_rng(0), math.sqrt(2) * stats.norm.ppf(0.85)
    estimates, bounds = np.transpose(
        [
            order.auroc(np.sort(rng.normal(shift, size=250)), np.sort(rng.normal(size=5000)), 0.05)
            for _ in range(100)
        ]
    )
    assert (bounds > 0.85).sum() <= 10
    assert (estimates - bounds).mean() < 0.027


@pytest.mark.parametrize("seed", range(6))
def test_weighted_bound_matches_chernoff_reference(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(10, 300, 5)
    cells = rng.dirichlet(np.ones(5)), rng.binomial(counts, rng.random(5) ** 3) / counts, counts
    assert weighted.upper_bound(*cells, 0.01) == pytest.approx(
        reference.weighted_bound(*cells, 0.01), abs=1e-5
    )


def test_weighted_bound_edge_cases():
    def compute_bound(means, counts):
        return weighted.upper_bound(
            np.full(len(means), 1 / len(means)), np.array(means), np.array(counts), 0.05
        )

    assert compute_bound([0.0], [100]) == pytest.approx(1 - 0.05**0.01)
    assert compute_bound([0.0, 1.0], [100, 0]) == pytest.approx(0.5 + (1 - 0.05**0.01) / 2)
    assert compute_bound([1.0, 1.0], [5, 5]) == 1
    assert compute_bound([0.2] * 100, [50] * 100) == pytest.approx(compute_kl_bound(0.2, math.log(20) / 5000))


@pytest.mark.parametrize(
    ("options", "delta"), [({}, 0.05), ({"validations": 30, "num_models": 2}, 0.05 / 120)]
)
def test_samples_needed_is_minimal_for_margin(options, delta):
    size = lb.samples_needed(risk=0.12, margin=0.01, **options)
    assert reference.clopper_pearson(0.12 * size, size, delta) <= 0.13
    assert reference.clopper_pearson(0.12 * (size - 1), size - 1, delta) > 0.13
    assert lb.samples_needed(0, 0.01) == 299
    with pytest.raises(ValueError, match="must be fractions"):
        lb.samples_needed(12, 1)
