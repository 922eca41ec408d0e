import numpy as np
import pytest
from scipy import stats

from lightning_bounds.theory.budget import compute_reserve, compute_run_share, validation_share


@pytest.mark.parametrize("declared_count", [1, 3])
@pytest.mark.parametrize(
    ("planned", "validation_count"), [(1, 3), (1, 4), (5, 15), (5, 16), (5, 35), (2, 300)]
)
def test_all_runs_spend_at_most_delta(declared_count, planned, validation_count):
    reserve = compute_reserve(planned, validation_count)
    declared_total = sum(validation_share(1, planned, index) for index in range(validation_count))
    later_total = sum(
        compute_run_share(1, declared_count, number, reserve) for number in range(declared_count + 1, 20_000)
    )
    assert later_total == pytest.approx(reserve, rel=1e-3)
    assert 0.75 < declared_total + later_total <= 1


def test_early_stopping_does_not_change_the_reserve():
    assert {compute_reserve(10, count) for count in range(1, 31)} == {0.25}


def test_best_of_40_runs_is_false_with_probability_below_delta():
    """The probability is exact for independent models with a risk of 0.5 on 200 samples."""

    def compute_failure_probability(run_shares):
        shares = np.repeat([validation_share(share, 5, 0) for share in run_shares], 5)
        error_counts = np.arange(200)[:, None]
        is_false = stats.beta.isf(shares, error_counts + 1, 200 - error_counts) < 0.5
        return 1 - np.prod(1 - (stats.binom.pmf(error_counts, 200, 0.5) * is_false).sum(0))

    assert compute_failure_probability([compute_run_share(0.05, 1, number) for number in range(1, 41)]) < 0.05
    assert compute_failure_probability([0.05] * 40) > 0.5
