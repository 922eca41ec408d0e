import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from lightning_bounds.theory.deviation import KINDS, Bounded, DeviationBounds, Unbounded, measure_errors

C, S, TAU, LARGEST_RISK, BEST_RISK, GAP = 2.0, 3.0, 1.5, 4.0, 1.25, 0.3
HEAVY_TAILED_LOSS = Unbounded(moment=S, tail_ratio=TAU, largest_risk=LARGEST_RISK, best_risk=BEST_RISK)
BOUNDS = DeviationBounds(5, num_maximal=7, cv=4, independent=0.5, gap=GAP, loss=Bounded(C))


def B(e, d, N):
    """Return the VC deviation bound for a bounded loss, with error `e`, VC dimension `d` and `N` samples."""
    return 8 * math.exp(d * (1 + math.log(N / d)) - N * e**2 / (32 * C**2))


def Brel(e, d, N):
    """Return the relative deviation bound for an unbounded loss, with the same arguments as `B`."""
    R = (2 * TAU**S / ((S - 1) * e)) ** (1 / (S - 1))
    return 8 * math.exp(d * (1 + math.log(N / d)) - N * e**2 / (128 * R**2))


def assert_probability_equals(bounds, error_type, error, n, expected):
    assert bounds.log_probability(error_type, error, n) == pytest.approx(math.log(expected), rel=1e-9)


@pytest.mark.parametrize("e", [0.1, 0.4, 0.7])
def test_bounded_losses_match_formulas(e):
    n = 80_000

    def G(t):
        return 4 * 7 * (B(t / 8, 5, 30_000) + B(t / 4, 5, 10_000))

    assert_probability_equals(BOUNDS, "I", e, n, B(e, 5, 40_000))
    assert_probability_equals(BOUNDS, "II", e, n, B(e / 2, 5, 40_000))
    assert_probability_equals(BOUNDS, "III", e, n, G(max(e, GAP)))
    assert_probability_equals(BOUNDS, "IV", e, n, B(e / 4, 5, 40_000) + G(max(e / 2, GAP)))
    assert_probability_equals(replace(BOUNDS, gap=math.inf), "IV", e, n, B(e / 4, 5, 40_000))
    mixed = replace(BOUNDS, selected_vc={2: 0.75, 3: 0.25, 4: 0})
    assert_probability_equals(mixed, "I", e, n, 0.75 * B(e, 2, 40_000) + 0.25 * B(e, 3, 40_000))
    hold_out = replace(BOUNDS, cv=0.25, gap=0, independent=None)
    assert_probability_equals(hold_out, "III", e, n, 7 * (B(e / 8, 5, 60_000) + B(e / 4, 5, 20_000)))


def test_sample_reuse_matches_formulas():
    reuse = replace(BOUNDS, independent=None)
    assert_probability_equals(reuse, "II", 0.4, 80_000, 7 * B(0.2, 5, 80_000))
    with_target_vc = replace(reuse, target_vc=2, miss_probability=0.01)
    assert_probability_equals(with_target_vc, "I", 0.2, 80_000, B(0.2, 2, 80_000) + 0.01)
    assert_probability_equals(with_target_vc, "I", 0.2, 800_000, 7 * B(0.2, 5, 800_000))


@pytest.mark.parametrize("e", [0.1, 0.9, 6.0])
def test_unbounded_losses_match_formulas(e):
    bounds, n = replace(BOUNDS, loss=HEAVY_TAILED_LOSS), 8000

    def H(t):
        u = min(1 / 2, t / (2 * LARGEST_RISK))
        return 2 * 4 * 7 * (Brel(u * (1 - u) / 4, 5, 3000) + Brel(u * (1 - u) / 2, 5, 1000))

    assert_probability_equals(bounds, "I", e / 10, n, Brel(e / 10, 5, 4000))
    assert_probability_equals(bounds, "III", e / BEST_RISK, n, H(max(e, GAP)))
    assert_probability_equals(
        bounds, "IV", e / BEST_RISK, n, Brel(e / (4 * BEST_RISK), 5, 4000) + H(max(e / 2, GAP))
    )


def test_relative_fold_errors_keep_estimate_within_u():
    for u in np.linspace(1e-3, 0.5, 50):
        train, validation = HEAVY_TAILED_LOSS._compute_fold_errors(0.0, gap=2 * LARGEST_RISK * u)
        assert (1 + validation) * (1 + train) / (1 - train) <= 1 + u


def test_truncation_error_is_within_assumed_limit():
    # The worst distribution for truncation at R: a rare large loss, with mean 1 and s-norm tau.
    error = 0.2
    truncation_level = error / math.sqrt(128 * HEAVY_TAILED_LOSS._compute_decay_rate(error))
    large_losses = np.geomspace(truncation_level, 1e4 * truncation_level, 1000)
    assert 0.05 * error < np.max(TAU**S / large_losses**S * (large_losses - truncation_level)) <= error / 2


@pytest.mark.parametrize(
    ("error_type", "loss", "independent"), [*product(KINDS, [Bounded(C), HEAVY_TAILED_LOSS], [None, 0.3])]
)
def test_sample_size_and_error_invert_probability(error_type, loss, independent):
    bounds = replace(BOUNDS, loss=loss, independent=independent, gap=0.01)
    n = bounds.sample_size(error_type, 0.2, delta=1e-20)
    assert (
        bounds.log_probability(error_type, 0.2, n)
        <= math.log(1e-20)
        < bounds.log_probability(error_type, 0.2, n - 1)
    )
    assert bounds.error(error_type, n, delta=1e-20) == pytest.approx(0.2, rel=1e-4)
    assert bounds.error(error_type, n, delta=1e-20) <= 0.2


def test_limits():
    assert DeviationBounds(2).sample_size("I", 0.1) == pytest.approx(91_000, rel=0.01)
    assert BOUNDS.probability("IV", 0.1, 3) == 1
    assert DeviationBounds(50).log_probability("I", 0, 10) == pytest.approx(math.log(8 * 2**10))
    assert BOUNDS.error("III", 10**9) == 0
    assert BOUNDS.wrong_risk(10**7 * 2) == BOUNDS.probability("III", GAP, 10**7 * 2) < 1
    assert replace(BOUNDS, loss=HEAVY_TAILED_LOSS).error("III", 1000) == math.inf
    assert replace(BOUNDS, num_maximal=2**5000).sample_size("III", 0.1) > BOUNDS.sample_size("III", 0.1)
    with pytest.raises(ValueError, match="No sample"):
        DeviationBounds(2, loss=Unbounded(moment=1.001, tail_ratio=2)).sample_size("I", 0.1)


def test_simulated_errors_stay_within_bounds():
    # Two points; the models are the constant classifiers and all four. The best has the risk 0.4.
    rng, n = np.random.default_rng(0), 4 * 10**7
    population = np.array([[0.3, 0.2], [0.2, 0.3]])
    hypotheses = np.array([[0, 0], [1, 1], [0, 1], [1, 0]])
    bounds = DeviationBounds(2, cv=0.5, independent=0.5, gap=0.1)

    def compute_risks(fractions):
        return fractions[[0, 1], 1 - hypotheses].sum(axis=1) / fractions.sum()

    true_risks, runs = compute_risks(population), []
    for _ in range(50):
        sizes = (n // 4, n // 4, n // 2)
        train, validation, final = (
            compute_risks(rng.multinomial(m, population.ravel()).reshape(2, 2)) for m in sizes
        )
        size = min((2, 4), key=lambda size: validation[train[:size].argmin()])
        runs.append(
            measure_errors(
                fit_risk=true_risks[final[:size].argmin()],
                model_risk=true_risks[:size].min(),
                best_risk=true_risks.min(),
                true_risks=true_risks[:size],
                empirical_risks=final[:size],
            )
        )
    for error_type, max_error in zip(KINDS, np.max(runs, axis=0), strict=True):
        assert max_error <= bounds.error(error_type, n) < 0.2


def test_relative_errors():
    errors = measure_errors(
        fit_risk=5, model_risk=4, best_risk=2, true_risks=[4, 10], empirical_risks=[5, 8], relative=True
    )
    assert errors == (0.25, 0.2, 0.5, 0.6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DeviationBounds(-1), "vc_dimension"),
        (lambda: DeviationBounds(2, cv=1), "cv"),
        (lambda: DeviationBounds(2, selected_vc=1), "needs `independent`"),
        (lambda: DeviationBounds(2, target_vc=1), "together"),
        (lambda: replace(BOUNDS, selected_vc={1: 0.5}), "sum to 1"),
        (lambda: replace(BOUNDS, selected_vc=6), "at most `vc_dimension`"),
        (lambda: replace(BOUNDS, gap=0).wrong_risk(100), "gap"),
        (lambda: BOUNDS.probability("V", 0.1, 10), "kind"),
        (lambda: BOUNDS.probability("I", math.nan, 10), "error"),
        (lambda: BOUNDS.error("I", 0), "`n`"),
        (lambda: BOUNDS.sample_size("I", 0.1, delta=0), "delta"),
        (lambda: Unbounded(moment=1, tail_ratio=2), "moment"),
        (lambda: replace(BOUNDS, loss=Unbounded(moment=2, tail_ratio=2)).error("IV", 10), "largest_risk"),
        (lambda: measure_errors(fit_risk=0.1, model_risk=0.2, best_risk=0), "best_risk <= model_risk"),
        (lambda: measure_errors(fit_risk=1, model_risk=1, best_risk=0, true_risks=[1]), "empirical_risks"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
