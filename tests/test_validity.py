import itertools

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import lightning_bounds as lb
from benchmarks.validity import (
    metrics,
    tasks,
    worst_case,
)
from benchmarks.validity.population import (
    Population,
    build_classifier,
    build_scoring_options,
    compute_true_metrics,
)
from benchmarks.validity.tables import TABLES
from lightning_bounds.callbacks.bounds import _state as state
from tests.callbacks.bounds.helpers import fit, make_loader


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        pytest.param(setting, id=f"{table}: {setting.name}")
        for table, settings in TABLES.items()
        for setting in settings
    ],
)
def test_failure_rate_is_within_delta_except_in_controls(setting):
    run_count = setting.runs // (10 if setting.is_control else 50)
    assert setting.is_as_expected(setting.count_failures(run_count), run_count)


@pytest.mark.slow
def test_true_metrics_match_large_sample():
    population = Population(draws=100_000, patients=True)
    x, y, groups = population.sample(np.random.default_rng(0))
    options = {
        **build_scoring_options(groups),
        "metrics": metrics.METRIC_NAMES,
        "natural_repeats": True,
        "progress": False,
    }
    report = lb.evaluate(build_classifier(0), None, (x, y), batch_size=2**16, **options)
    truth = compute_true_metrics(population, 0)
    assert {name: report[f"estimate/{name}"] for name in truth} == pytest.approx(truth, abs=0.01)


@pytest.mark.parametrize("task", tasks.TASKS)
def test_true_task_metrics_match_estimates_on_whole_population(task):
    report, truth = (
        tasks.evaluate_rows(task, 1, np.arange(tasks.ROW_COUNT), 0.05),
        tasks.compute_true_values(task, 1),
    )
    assert {name: report[f"estimate/{name}"] for name in truth} == pytest.approx(truth)


def test_gaffke_worst_case_failure_rate_equals_delta():
    supports = [(0, 0.1, 1), (0, 0.5, 0.9)]
    worst_rate, three_point_rate = worst_case.compute_worst_rates(5, 0.05, supports)
    assert three_point_rate < worst_rate == pytest.approx(0.05, rel=1e-7)
    assert worst_case.compute_worst_rates(5, 0.05, supports, worst_case.compute_student_bound)[1] > 0.3


def test_failure_rates_match_enumeration():
    support = np.array([0, 0.3, 1])
    distributions, rates = worst_case.compute_failure_rates(
        lambda losses, delta: losses.mean() + 0.1, support, 3, 0.05
    )
    samples = np.array(list(itertools.product(range(3), repeat=3)))
    is_violated = support[samples].mean(1) + 0.1 < (distributions @ support)[:, None]
    assert rates == pytest.approx((distributions[:, samples].prod(2) * is_violated).sum(1))


class RandomClassifier(L.LightningModule):
    """A module that draws new random weights in each step. Its true error on uniformly random labels is exactly 0.5."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(200))
        self.automatic_optimization = False

    def forward(self, x):
        return x @ self.weight

    def training_step(self, batch, batch_idx):
        self.weight.data.normal_()
        self.optimizers().step()

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def count_violations(run_count):
    """Return the number of fits, out of `run_count`, whose best bound is below the true error."""
    violations = []
    for seed in range(run_count):
        torch.manual_seed(seed)
        train, val = (TensorDataset(torch.randn(size, 200), torch.randint(2, (size,))) for size in (1, 100))
        bounds, _, _ = fit(
            lb.GeneralizationBounds(delta=0.2),
            RandomClassifier(),
            make_loader(train),
            [make_loader(val, 100)],
            max_epochs=20,
        )
        violations.append(bounds.best_report.risk_bound < 0.5)
    return np.sum(violations)


@pytest.mark.slow
def test_delta_budget_keeps_best_checkpoint_bound_valid(monkeypatch):
    assert count_violations(12) <= 2
    monkeypatch.setattr(state, "validation_share", lambda delta, planned, index: delta)
    assert count_violations(12) >= 9
