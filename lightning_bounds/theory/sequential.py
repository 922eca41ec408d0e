"""Exact group-sequential tests of an error probability, and the bound on a population that they give."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

#: The probability that an input passes although its error probability is at least the limit.
FALSE_PASS_RATE = 0.01
_FIRST_STAGE_DRAWS, _STAGE_GROWTH, _SPENDING_EXPONENT = 8, 1.5, 0.5
# The level of the test that stops sampling an input that is unlikely to pass. Validity does not depend on it.
_FUTILITY_LEVEL = 0.03
_ROUNDING_MARGIN = 1e-9


def compute_error_limit(radius: ArrayLike, sigma: float) -> np.ndarray:
    """Return 1 - Phi(``radius`` / ``sigma``), the limit on the error probability under Gaussian noise.

    If a classifier's error probability at x + N(0, sigma^2 I) is below it, its most probable class under that noise is
    correct at every point within the L2 distance ``radius`` of x (Cohen, Rosenfeld and Kolter, Theorem 1).
    """
    return special.ndtr(-np.asarray(radius) / sigma)


def count_required_draws(error_limit: float) -> float:
    """Return the least ``max_draws`` with which an input without errors passes the test of ``error_limit``."""
    log_rate = math.log(FALSE_PASS_RATE - 2 * _ROUNDING_MARGIN)
    return math.ceil(log_rate / math.log1p(-error_limit)) if error_limit > 1e-300 else math.inf


@dataclass(frozen=True)
class SequentialTests:
    """One test for each of several limits on an input's error probability, all on the same draws.

    Attributes:
        draw_counts: The cumulative number of draws after each stage.
        pass_counts: For each stage and limit, the largest cumulative number of errors that passes, or -1.
        stop_counts: For each stage and limit, the least cumulative number of errors at which the input fails.

    Example:
        >>> tests = SequentialTests.from_limits([0.5], max_draws=27)
        >>> tests.draw_counts.tolist(), tests.pass_counts[:, 0].tolist()
        ([8, 12, 18, 27], [0, 1, 2, 6])
    """

    draw_counts: np.ndarray
    pass_counts: np.ndarray
    stop_counts: np.ndarray

    @classmethod
    def from_limits(cls, error_limits: ArrayLike, max_draws: int) -> "SequentialTests":
        """Return tests that an input passes with probability at most ``FALSE_PASS_RATE`` unless it is below the limit.

        Args:
            error_limits: The limits on the error probability, each in (0, 1).
            max_draws: The number of draws after which an input that has not passed fails.
        """
        stage_count = 1 + max(int(math.log(max_draws / _FIRST_STAGE_DRAWS, _STAGE_GROWTH) + 1e-9), 0)
        draw_counts = np.rint(max_draws / _STAGE_GROWTH ** np.arange(stage_count)[::-1]).astype(np.int64)
        pass_counts = np.column_stack(
            [_compute_pass_counts(limit, draw_counts) for limit in np.atleast_1d(error_limits)]
        )
        stop_counts = np.column_stack([_compute_stop_counts(count, draw_counts) for count in pass_counts[-1]])
        return cls(draw_counts, pass_counts, stop_counts)


def bound_passing_fraction(failure_bound: ArrayLike) -> np.ndarray:
    """Return a lower bound on the fraction of a population whose error probability is below the tested limit.

    An input at or above the limit fails with probability at least 1 - ``FALSE_PASS_RATE``, so such inputs are at most
    ``failure_bound / (1 - FALSE_PASS_RATE)`` of the population. There is no union over the inputs.

    Args:
        failure_bound: An upper confidence bound on the probability that a random input fails its test.
    """
    return np.maximum(1 - np.asarray(failure_bound) / (1 - FALSE_PASS_RATE), 0)


def _compute_pass_counts(error_limit: float, draw_counts: np.ndarray) -> np.ndarray:
    """Return the largest passing error count of each stage, by the error spending of Lan and DeMets.

    At the error probability ``error_limit``, the probability of passing within t of T draws is at most
    ``FALSE_PASS_RATE * (t / T) ** _SPENDING_EXPONENT``. A higher error probability only adds errors, so it passes less.
    """
    budgets = FALSE_PASS_RATE * (draw_counts / draw_counts[-1]) ** _SPENDING_EXPONENT - _ROUNDING_MARGIN
    # probabilities[k] is the probability of k errors so far, without a pass at an earlier stage.
    probabilities, pass_probability, pass_counts = np.ones(1), 0.0, []
    for draw_count, new_draws, budget in zip(
        draw_counts, np.diff(draw_counts, prepend=0), budgets, strict=True
    ):
        # Convolve with Binomial(new_draws, error_limit), through its characteristic function.
        length = int(draw_count) + 1
        single_draw = 1 - error_limit + error_limit * np.exp(-2j * np.pi * np.fft.rfftfreq(length))
        probabilities = np.fft.irfft(np.fft.rfft(probabilities, length) * single_draw**new_draws, length)
        first_failing_count = int(np.argmax(pass_probability + probabilities.cumsum() > budget))
        pass_probability += probabilities[:first_failing_count].sum()
        probabilities[:first_failing_count] = 0
        pass_counts.append(first_failing_count - 1)
    return np.array(pass_counts)


def _compute_stop_counts(last_pass_count: int, draw_counts: np.ndarray) -> np.ndarray:
    """Return the least error count of each stage that is significantly above the rate that passes the last stage."""
    counts, rate = np.arange(last_pass_count + 1), max(last_pass_count, 0) / draw_counts[-1]
    return np.array(
        [
            min(
                1 + (special.bdtrc(counts[:draw_count], draw_count, rate) > _FUTILITY_LEVEL).sum(),
                len(counts),
            )
            for draw_count in draw_counts
        ]
    )
