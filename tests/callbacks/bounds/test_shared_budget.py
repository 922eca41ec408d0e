"""The runs of one callback on the same held-out data share one delta."""

import json

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import lightning_bounds as lb
from tests import reference
from tests.callbacks.bounds.helpers import (
    TEST,
    TRAIN,
    VAL,
    Net,
    StreamDataset,
    compute_expected_bound,
    fit,
    make_blobs,
    make_loader,
    make_trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(resuming from a checkpoint|only the hold-out keys)")


def make_net(seed):
    torch.manual_seed(seed)
    return Net(nn.Linear(6, 3))


def copy_rows(dataset, rows=slice(None)):
    return TensorDataset(*(tensor.clone() for tensor in dataset[rows]))


def binarize(dataset):
    return TensorDataset((dataset.tensors[0] > 1).float(), dataset.tensors[1])


def fit_and_get_divisor(bounds, val=VAL, seed=0, train=TRAIN, **options):
    """Fit for one epoch, and return the run's divisor of delta. Its one validation gets half of the run's share."""
    fit(
        bounds, make_net(seed), make_loader(train, 200), make_loader(val, 200), **{"max_epochs": 1, **options}
    )
    return pytest.approx(0.05 / 2 / bounds.report.share)


def run_test(bounds, seed, data=TEST):
    make_trainer(bounds).test(make_net(seed), make_loader(data), verbose=False)
    return bounds.test_report


@pytest.mark.slow
def test_best_of_40_fits_bounds_a_known_risk():
    generator = torch.Generator().manual_seed(0)
    train, val = (  # The labels are independent of the inputs, so every risk is 2/3.
        TensorDataset(
            torch.randn(size, 6, generator=generator), torch.randint(3, (size,), generator=generator)
        )
        for size in (20, 200)
    )
    bounds, reports = lb.GeneralizationBounds(delta=0.3, train_samples=0), []
    for seed in range(40):
        fit(bounds, make_net(seed), make_loader(train), make_loader(val, 200), max_epochs=1)
        reports.append(bounds.best_report)
    error_count = round(200 * min(report["estimate/val_loss"] for report in reports))
    assert reference.clopper_pearson(error_count, 200, 0.3 / 2) < 2 / 3  # as if each fit had its own delta
    assert min(report.risk_bound for report in reports) >= 2 / 3
    assert sum(report.share for report in reports) < 0.3
    assert reports[-1].risk_bound < reports[-1]["estimate/val_loss"] + 0.15


def test_later_fit_has_its_own_history_and_states_its_share():
    bounds, model, _ = fit()
    assert bounds.report.risk_bound == pytest.approx(compute_expected_bound(model, 0.05 / 4))
    _, model, _ = fit(bounds, make_net(1), max_epochs=3)
    assert bounds.report.risk_bound == pytest.approx(compute_expected_bound(model, 0.05 / 8 / 6))
    assert [row["epoch"] for row in bounds.history] == [0, 1, 2]
    assert bounds.best_report.risk_bound == min(row["risk_bound"] for row in bounds.history)
    assert "every validation of the latest 2 runs on them" in bounds.report.guarantee
    assert bounds.report.spending == {"a run of 3 planned validations": 6, "run 2 on these samples": 8}


POOL = make_blobs(400, 11)
DISCRETE_POOL = binarize(POOL)


@pytest.mark.parametrize(
    ("first", "second", "divisor"),
    [
        (VAL, copy_rows(VAL, torch.arange(100, -1, -1)), 8),
        (StreamDataset(VAL), StreamDataset(copy_rows(VAL)), 8),
        (copy_rows(POOL, slice(200)), copy_rows(POOL, slice(170, 400)), 8),
        (copy_rows(POOL), copy_rows(POOL, slice(10)), 8),
        (Subset(POOL, range(200)), Subset(POOL, range(199, 400)), 8),
        (Subset(POOL, range(200)), Subset(POOL, range(200, 400)), 1),
        (DISCRETE_POOL, copy_rows(DISCRETE_POOL, torch.arange(399, -1, -1)), 8),
        (copy_rows(DISCRETE_POOL, slice(250)), copy_rows(DISCRETE_POOL, slice(150, 400)), 8),
        (copy_rows(DISCRETE_POOL, slice(200)), copy_rows(DISCRETE_POOL, slice(200, 400)), 1),
    ],
    ids=[
        "reordered copy",
        "stream",
        "overlapping copies",
        "small part",
        "one shared row",
        "disjoint folds",
        "reordered discrete copy",
        "overlapping discrete copies",
        "disjoint discrete copies",
    ],
)
@pytest.mark.parametrize("natural_repeats", [False, True])
def test_budget_is_shared_if_data_overlaps(first, second, divisor, natural_repeats):
    bounds = lb.GeneralizationBounds(natural_repeats=natural_repeats)
    assert fit_and_get_divisor(bounds, first) == 1
    assert fit_and_get_divisor(bounds, second, seed=1) == divisor


def test_each_fold_keeps_its_budget_until_their_union_is_used():
    bounds, folds = lb.GeneralizationBounds(), [copy_rows(POOL, slice(200)), copy_rows(POOL, slice(200, 400))]
    assert [fit_and_get_divisor(bounds, fold) for fold in folds * 2] == [1, 1, 8, 8]
    assert fit_and_get_divisor(bounds, POOL) == 4 * 5 * 4
    assert "every validation of this run" in bounds.report.guarantee


def test_runs_beyond_num_models_share_the_reserve():
    bounds = lb.GeneralizationBounds(num_models=2)
    assert [fit_and_get_divisor(bounds, seed=seed) for seed in range(4)] == [2, 2, 12, 24]


def test_long_first_fit_reduces_the_reserve():
    bounds = lb.GeneralizationBounds(max_validations=1)
    fit(bounds, max_epochs=4)
    assert fit_and_get_divisor(bounds) == 16


def test_validation_and_debugging_before_first_fit_keep_its_share():
    bounds = lb.GeneralizationBounds()
    with pytest.warns(UserWarning, match="trivial"):
        fit(bounds, fast_dev_run=True)
    assert fit_and_get_divisor(bounds) == 1
    bounds = lb.GeneralizationBounds()
    make_trainer(bounds).validate(make_net(0), make_loader(VAL), verbose=False)
    assert bounds.report.share == 0.05 / 200
    assert [fit_and_get_divisor(bounds, seed=seed) for seed in range(2)] == [1, 2 / (1 / 4 - 1 / 200)]


def test_tests_of_other_models_spend_less():
    bounds = lb.GeneralizationBounds()
    reports = [run_test(bounds, seed, copy_rows(TEST)) for seed in (0, 1, 0, 2)]
    assert [0.05 / report.share for report in reports] == pytest.approx([1, 8, 1, 24])
    assert reports[3].risk_bound == pytest.approx(compute_expected_bound(make_net(2), 0.05 / 24, TEST))
    assert "the latest 2 runs" in reports[3].guarantee
    assert run_test(bounds, 3, VAL).share == 0.05


def test_test_on_data_of_an_earlier_fit_counts_as_validation():
    bounds = lb.GeneralizationBounds()
    assert [fit_and_get_divisor(bounds, val) for val in (VAL, POOL)] == [1, 1]
    assert run_test(bounds, 1, copy_rows(VAL)).share == pytest.approx(0.05 / 8 / 8)


def test_independent_discrete_test_set_gets_all_of_delta():
    bounds = lb.GeneralizationBounds()
    fit_and_get_divisor(bounds, binarize(VAL), train=binarize(TRAIN))
    assert run_test(bounds, 1, binarize(make_blobs(101, 3))).share == 0.05


def test_budget_resumes_and_is_not_refunded():
    bounds = lb.GeneralizationBounds(max_validations=2)
    for seed in range(2):
        fit(bounds, make_net(seed), max_epochs=1)[2].save_checkpoint(f"{seed}.ckpt")
    json.dumps(torch.load("1.ckpt", weights_only=True)["callbacks"][bounds.state_key], allow_nan=False)
    resumed = fit(
        lb.GeneralizationBounds(), make_net(0), val=make_loader(copy_rows(VAL)), ckpt_path="1.ckpt"
    )[0]
    assert resumed.report.share == pytest.approx(0.05 / 8 / 4)
    assert fit_and_get_divisor(resumed) == 24
    make_trainer(bounds).validate(make_net(0), make_loader(VAL), ckpt_path="0.ckpt", verbose=False)
    assert bounds.report.share == 0.05 / 4
    assert fit(bounds, make_net(0), ckpt_path="0.ckpt")[0].report.share == pytest.approx(0.05 / 24 / 4)


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_state_version_resumes_as_first_run(version):
    bounds, _, trainer = fit(max_epochs=1)
    trainer.save_checkpoint("old.ckpt")
    checkpoint = torch.load("old.ckpt")
    state = checkpoint["callbacks"][bounds.state_key]
    assert state["version"] == 3
    for key in ["run_shares", "argument_splits", "budgets", "moments"][: 5 - version]:
        del state[key]
    state["version"] = version
    torch.save(checkpoint, "old.ckpt")
    resumed = fit(ckpt_path="old.ckpt")[0]
    assert (resumed.report.share, len(resumed.history)) == (0.05 / 8, 2)
    assert fit_and_get_divisor(resumed) == 8
