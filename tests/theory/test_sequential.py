"""The group-sequential tests, compared with exact rational arithmetic and with a direct convolution."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from lightning_bounds.theory import sequential
from lightning_bounds.theory.sequential import FALSE_PASS_RATE, SequentialTests


def compute_pass_probability(tests, error_probability, uses_stop_counts=False):
    """Return the probability of a pass in the first of `tests`, by direct convolution."""
    probabilities, total = np.ones(1), 0.0
    for new_draws, pass_count, stop_count in zip(
        np.diff(tests.draw_counts, prepend=0), tests.pass_counts[:, 0], tests.stop_counts[:, 0], strict=True
    ):
        increments = stats.binom.pmf(np.arange(new_draws + 1), new_draws, error_probability)
        probabilities = np.convolve(probabilities, increments)
        total += probabilities[: pass_count + 1].sum()
        probabilities[: pass_count + 1] = 0
        probabilities = probabilities[: stop_count if uses_stop_counts else None]
    return total


@pytest.mark.parametrize("max_draws", [1, 7, 100, 5000, 30_011])
@pytest.mark.parametrize("limit", [0.5, 0.1587, 0.0228, 0.00135])
def test_false_pass_rate_is_within_budget(limit, max_draws):
    tests = SequentialTests.from_limits([limit], max_draws)
    rates = [compute_pass_probability(tests, limit * factor) for factor in (1, 1.01, 1.5)]
    assert tests.draw_counts[-1] == max_draws
    assert FALSE_PASS_RATE >= rates[0] >= rates[1] >= rates[2]
    if limit * max_draws > 100:
        assert rates[0] > 0.85 * FALSE_PASS_RATE


def test_last_pass_count_is_maximal_in_exact_arithmetic():
    tests, limit = SequentialTests.from_limits([0.25], 60), Fraction(1, 4)

    def compute_exact_rate(pass_counts):
        pass_count_by_draw = dict(zip(tests.draw_counts.tolist(), pass_counts, strict=True))
        probabilities = [Fraction(1)]
        for draw in range(1, 61):
            pairs = enumerate(zip([*probabilities, 0], [0, *probabilities], strict=True))
            probabilities = [
                (same * (1 - limit) + fewer * limit) * (errors > pass_count_by_draw.get(draw, -1))
                for errors, (same, fewer) in pairs
            ]
        return 1 - sum(probabilities)

    *earlier, last = tests.pass_counts[:, 0].tolist()
    assert compute_exact_rate([*earlier, last]) <= Fraction(1, 100) < compute_exact_rate([*earlier, last + 1])


@pytest.mark.parametrize("limit", [0.5, 0.1587, 0.0228])
def test_input_at_half_the_limit_usually_passes_despite_early_stopping(limit):
    assert compute_pass_probability(SequentialTests.from_limits([limit], 5000), limit / 2, True) > 0.8


@pytest.mark.parametrize("limit", [0.5, 0.0228, 0.00135, 3.2e-5])
def test_required_draws_is_least_count_that_can_pass(limit):
    count = sequential.count_required_draws(limit)
    assert [
        SequentialTests.from_limits([limit], draws).pass_counts.max() for draws in (count - 1, count)
    ] == [-1, 0]


def test_error_limit_is_error_rate_of_linear_classifier_at_that_margin():
    noise = np.random.default_rng(0).normal(0, 0.25, 10**6)
    assert sequential.compute_error_limit(0.4, 0.25) == pytest.approx((0.4 + noise < 0).mean(), abs=1e-3)
