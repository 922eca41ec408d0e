import pickle

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection

import lightning_bounds as lb
from lightning_bounds.theory import local
from tests import reference

STATE_OPTIONS = {"exact": {}, "binary": {"binary": True}, "binned": {"bins": 32}}
parametrize_state = pytest.mark.parametrize("state", STATE_OPTIONS)


def make_metric(samples, num_cells=5, loss_range=(0, 1), **options):
    """Return a `LocalBounds` updated with `samples`: training losses and cells, then validation losses and cells."""
    metric = lb.LocalBounds(num_cells, loss_range, **options)
    metric.update(*samples[:2], train=True)
    metric.update(*samples[2:], train=False)
    return metric


def compute_values(metric):
    return {key: value.item() for key, value in metric.compute().items()}


def make_random_samples(seed, binary=False, low=0, high=1):
    rng = np.random.default_rng(seed)
    cell_count, samples = int(rng.choice([1, 3, 40])), []
    for size in rng.choice([1, 7, 300], 2):
        losses = rng.random(size) ** rng.choice([1, 5])
        losses = losses.round(0 if binary else rng.choice([1, 15]))
        samples += [low + (high - low) * losses, rng.integers(cell_count, size=size)]
    return samples, cell_count


@pytest.mark.parametrize(
    ("binary", "expected", "theorem_8"),
    [
        (False, [0.331389, 0.600891, 1.312417, 0.001123, 0.367581, 0.301182, 0.602014], 0.287327),
        (True, [0.232500, 0.442033, 1.136667, 0.001602, 0.284297, 0.181805, 0.443636], 0.201428),
    ],
)
def test_reference_values(binary, expected, theorem_8):
    metric = make_metric(reference.make_samples(binary), binary=binary)
    keys = [f"estimate/{name}" for name in ("local_avg", "local_sen", "local_rob", "uncertainty")]
    actual = compute_values(metric)
    assert [actual[key] for key in (*keys, "risk_bound", "bound/lower", "bound/local_sen")] == pytest.approx(
        expected, abs=6e-7
    )
    assert actual["bound/local_avg"] == actual["risk_bound"]
    assert actual["bound/local_lower"] == pytest.approx(min(theorem_8, actual["bound/lower"]), abs=6e-7)
    cells = metric.statistics()
    assert local.theorem_8(cells.train_count, cells.cell_means(), 0.05) == pytest.approx(theorem_8, abs=6e-7)


@pytest.mark.parametrize(
    ("name", "g"), [("g1", 0.146759), ("g2", 0.524376), ("g3", 0.198979), ("kl", 0.001075)]
)
def test_reference_uncertainty(name, g):
    metric = make_metric(reference.make_samples(False), uncertainty=name)
    assert compute_values(metric)["estimate/uncertainty"] == pytest.approx(g, abs=6e-7)


@parametrize_state
@pytest.mark.parametrize("seed", range(25))
def test_estimates_match_pairwise_reference_and_lemma_3_1_order(state, seed):
    low, high = [(0, 1), (-900, -100), (2, 7)][seed % 3]
    samples, cell_count = make_random_samples(seed, state == "binary", low, high)
    actual, expected = (
        compute_values(make_metric(samples, cell_count, (low, high), **STATE_OPTIONS[state])),
        reference.compute_estimates(*samples),
    )
    for estimates in (actual, expected):
        ordered = np.array([estimates[f"estimate/{name}"] for name in local.QUANTITIES])
        assert (np.diff(ordered) >= (0 if estimates is actual else -1e-9)).all()
    if state == "binned":
        excess = actual["estimate/local_sen"] - expected.pop("estimate/local_sen")
        assert -1e-9 <= excess <= 2 * (high - low) / 32 + 1e-9
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-8)
    assert actual["risk_bound"] == reference.approx_gaffke(samples[2], 0.05, low, high)
    for name in local.QUANTITIES:
        paper_bound = actual[f"estimate/{name}"] + actual["estimate/uncertainty"]
        assert actual[f"bound/{name}"] == pytest.approx(max(paper_bound, actual["risk_bound"]))


@pytest.mark.parametrize("seed", range(6))
def test_missing_loss_range_gives_only_estimates(seed):
    samples, cell_count = make_random_samples(seed, low=-3, high=1e6)
    assert compute_values(make_metric(samples, cell_count, None)) == pytest.approx(
        reference.compute_estimates(*samples), rel=1e-9, abs=1e-6
    )
    assert (
        "no guarantee"
        in make_metric(samples, cell_count, (0, np.inf) if samples[0].min() >= 0 else None).report().guarantee
    )


@parametrize_state
def test_result_is_independent_of_batching_and_order(state):
    samples = reference.make_samples(state == "binary")
    metric, rng = lb.LocalBounds(5, (0, 1), **STATE_OPTIONS[state]), np.random.default_rng(0)
    batches = [
        (offset, rows)
        for offset in (0, 2)
        for rows in np.array_split(rng.permutation(len(samples[offset])), 37)
    ]
    for batch_index in rng.permutation(len(batches)):
        offset, rows = batches[batch_index]
        metric.update(samples[offset][rows], samples[offset + 1][rows], train=offset == 0)
    metric.update([], [], train=False)
    assert compute_values(metric) == compute_values(make_metric(samples, **STATE_OPTIONS[state]))


@parametrize_state
def test_metric_contract(state):
    samples = reference.make_samples(state == "binary")
    expected = compute_values(make_metric(samples, **STATE_OPTIONS[state]))
    metric = lb.LocalBounds(5, (0, 1), **STATE_OPTIONS[state])
    with torch.inference_mode():
        metric.reset()
        assert metric(*samples[:2], train=True) == {}
    metric = pickle.loads(pickle.dumps(metric.clone()))
    torch.nn.ModuleList([metric]).to(torch.bfloat16).half()
    batch_values = metric(samples[2][:50], samples[3][:50], train=False)
    assert batch_values["estimate/val_loss"].item() == pytest.approx(samples[2][:50].mean())
    metric.update(samples[2][50:], samples[3][50:], train=False)
    assert compute_values(metric) == expected == metric.report().values
    metric.reset()
    metric.update(*samples[:2], train=True)
    with pytest.raises(ValueError, match="no validation samples"):
        metric.compute()


@parametrize_state
def test_update_does_not_synchronize_with_device(state):
    # Reading a meta tensor raises wherever reading a CUDA tensor would synchronize.
    metric = lb.LocalBounds(5, (0, 1), **STATE_OPTIONS[state])
    metric.update(
        torch.empty(9, device="meta"), torch.empty(9, dtype=torch.int64, device="meta"), train=False
    )
    assert metric.faults.is_meta


@pytest.mark.parametrize("state", ["binary", "binned"])
def test_histogram_states_do_not_grow(state):
    metric = make_metric(reference.make_samples(True), **STATE_OPTIONS[state])
    initial_size = len(pickle.dumps(metric))
    metric.update(np.ones(50_000), np.zeros(50_000, int), train=True)
    assert len(pickle.dumps(metric)) < initial_size + 200


def test_collection_separates_compute_groups_by_settings():
    collection = MetricCollection(
        {"narrow": lb.LocalBounds(2, (0, 1)), "wide": lb.LocalBounds(2, (0, 1.001))}
    )
    collection.update(torch.ones(4), torch.zeros(4, dtype=torch.int64), train=False)
    assert len(collection.compute_groups) == 2


def test_input_formats_give_equal_values():
    losses, cells = np.array([0, 1, 1, 0]), np.array([0, 1, 1, 1])
    input_pairs = [
        (losses.tolist(), cells.tolist()),
        (torch.tensor(losses).bool(), torch.tensor(cells, dtype=torch.uint8)),
        (torch.tensor(losses).bfloat16()[:, None], torch.tensor(cells, dtype=torch.int32)[:, None]),
        (torch.tensor(losses * 1.0, requires_grad=True), cells),
    ]
    results = [compute_values(make_metric([*pair, *pair], 2)) for pair in input_pairs]
    assert all(result == results[0] for result in results)


def test_float32_loss_at_range_limit_is_accepted():
    metric = lb.LocalBounds(1, (0, 0.1))
    metric.update(torch.ones(3).clamp(max=0.1), [0, 0, 0], train=False)
    assert compute_values(metric)["estimate/val_loss"] == pytest.approx(0.1, abs=1e-15)


def test_num_models_divides_delta():
    metric = make_metric(reference.make_samples(True), binary=True, num_models=8)
    assert compute_values(metric)["risk_bound"] == pytest.approx(reference.clopper_pearson(46, 200, 0.05 / 8))
    assert "one of 8 models" in metric.report().guarantee


@pytest.mark.parametrize(
    ("losses", "cells", "message"),
    [
        (torch.tensor(0.5), [0, 1], "reduction='none'"),
        (torch.zeros(2, 2), [0, 1], "broadcasts"),
        ([0.0, 1.0, 0.0], [0, 1], "one loss per sample"),
        ([0.0, float("nan")], [0, 1], "NaN"),
        ([0.0, 0.5], [0, 1], "such as 0.5, are neither end"),
        ([0.0, 1.0], [0, 2], "outside 0 to 1"),
        ([0.0, 1.0], [-1, 0], "outside 0 to 1"),
        ([0.0, 1.0], [0.5, 1.0], "one integer per sample"),
    ],
)
def test_invalid_batch_raises_and_keeps_state(losses, cells, message):
    metric = make_metric([[0, 1], [0, 1]] * 2, 2, binary=True)
    before = compute_values(metric)
    with pytest.raises(ValueError, match=message):
        metric.update(losses, cells, train=False)
    assert compute_values(metric) == before


def test_compute_raises_faults_counted_on_device():
    metric = make_metric(reference.make_samples(False))
    metric.faults = torch.tensor([0, 3, 0])
    with pytest.raises(ValueError, match="3 losses lie outside"):
        metric.compute()


@pytest.mark.parametrize(
    "options",
    [
        {"delta": 0},
        {"delta": 1},
        {"num_cells": 0},
        {"loss_range": (1, 0)},
        {"uncertainty": "g4"},
        {"bins": 0},
    ],
)
def test_invalid_options_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        lb.LocalBounds(**{"num_cells": 2, "loss_range": (0, 1), **options})
