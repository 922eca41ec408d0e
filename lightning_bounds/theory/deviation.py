"""Distribution-free bounds on the errors of learning by model selection.

The theorems are those of "Distribution-free Deviation Bounds and The Role of Domain Knowledge in
Learning via Model Selection with Cross-validation Risk Estimation", restated with explicit
constants from its proofs and from standard VC theory. docs/deviation-bounds.md derives them.

With M the selected model, h its final fit and h* the best hypothesis, the errors are

    I    the largest |empirical risk - true risk| in M, on the final sample
    II   risk(h) - risk(M)
    III  risk(M) - risk(h*)
    IV   risk(h) - risk(h*)
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError

KINDS = ("I", "II", "III", "IV")

_MAX_SAMPLE_SIZE = 10**100
_MAX_ERROR = 1e100


@dataclass(frozen=True)
class Bounded:
    """A loss whose values lie in an interval of length `width` (C). Errors are absolute.

    Example:
        >>> DeviationBounds(vc_dimension=2, loss=Bounded(10.0)).sample_size("I", error=1.0)
        91305
    """

    width: float = 1.0

    def __post_init__(self) -> None:
        _check_argument(0 < self.width < math.inf, "width", "positive and finite", self.width)

    def _compute_decay_rate(self, error: float) -> float:
        """Return c such that the bound on P(largest |empirical - true risk| > `error`) decays as exp(-c rows)."""
        return (error / self.width) ** 2 / 32

    def _compute_fold_errors(self, excess: float, gap: float) -> tuple[float, float]:
        """Return the deviations of the training and validation risks that keep the selection's excess risk <= `excess`.

        `gap` is the distance from the best model's risk to the next larger one.
        """
        return max(excess, gap) / 8, max(excess, gap) / 4


@dataclass(frozen=True, kw_only=True)
class Unbounded:
    """A loss of at least 1 (add 1 if need be) with a finite moment. Errors are relative.

    Types I, II, III and IV are divided by the true risk of the hypothesis, risk(h), risk(M) and
    risk(h). The assumption is that, for every hypothesis, the s-norm of the loss is at most tau times
    its true risk, in the population and on each sample used. What is bounded is the probability that
    the error is large while the samples obey this.

    Args:
        moment: s, above 1.
        tail_ratio: tau, at least 1.
        largest_risk: At least the largest risk of a model. Types III and IV need it.
        best_risk: At most risk(h*).

    Example:
        >>> loss = Unbounded(moment=4, tail_ratio=1.5, largest_risk=3)
        >>> DeviationBounds(vc_dimension=3, loss=loss).probability("I", error=0.2, n=10**7) < 1e-20
        True
    """

    moment: float
    tail_ratio: float
    largest_risk: float | None = None
    best_risk: float = 1.0

    def __post_init__(self) -> None:
        _check_argument(1 < self.moment < math.inf, "moment", "above 1 and finite", self.moment)
        _check_argument(
            1 <= self.tail_ratio < math.inf, "tail_ratio", "at least 1 and finite", self.tail_ratio
        )
        _check_argument(
            1 <= self.best_risk < math.inf, "best_risk", "at least 1, as the loss is", self.best_risk
        )
        if self.largest_risk is not None:
            is_valid = self.best_risk <= self.largest_risk < math.inf
            _check_argument(is_valid, "largest_risk", "finite and at least `best_risk`", self.largest_risk)

    def _compute_decay_rate(self, error: float) -> float:
        """Return c such that the bound on P(largest relative deviation of a risk > `error`) decays as exp(-c rows)."""
        if error == 0:
            return 0.0
        s = self.moment
        log_cut = (math.log(2 / (s - 1)) + s * math.log(self.tail_ratio) - math.log(error)) / (s - 1)
        return math.exp(min(2 * (math.log(error) - log_cut), 300)) / 128

    def _compute_fold_errors(self, excess: float, gap: float) -> tuple[float, float]:
        """Return the relative deviations of training and validation that keep the selection's excess risk <= `excess`.

        `gap` is the distance from the best model's risk to the next larger one. It raises if `largest_risk` is None.
        """
        if self.largest_risk is None:
            raise LightningBoundsError("A bound on the selection needs Unbounded(largest_risk=...).")
        u = min(0.5, max(excess * self.best_risk, gap) / (2 * self.largest_risk))
        return u * (1 - u) / 4, u * (1 - u) / 2


@dataclass(frozen=True)
class DeviationBounds:
    """Bounds for one plan of selection, with their inverses. With the defaults, for one model.

    Each is built from the bound for one model of VC dimension d on N rows, with C = `loss.width`:

        P(type I > e) <= 8 exp{d (1 + ln(N / d)) - N e^2 / (32 C^2)}

    The rows must be i.i.d., every fit an exact minimiser of the empirical risk, and the selected
    model an exact minimiser of the cross-validated risk. The bounds are vacuous for small samples:
    use them to plan and to compare spaces.

    Args:
        vc_dimension: The largest VC dimension of a model's sets {z: loss(h, z) > b}. It need not
            be the complexity of a candidate.
        num_maximal: The number of maximal models, `space.num_maximal`.
        cv: The number of folds, or a hold-out fraction.
        independent: The fraction of the rows reserved for the final fit. None reuses all rows.
        loss: `Bounded` or `Unbounded`.
        gap: At most e*, the distance from the best model's risk to the next larger one. It is 0 if
            unknown, and `inf` if all models have the same risk.
        selected_vc: With an independent sample, the distribution of the selected model's VC dimension as
            `{dimension: probability}`, or an upper bound on it. For types I and II the
            dimension of the model that was in fact selected is sufficient.
        target_vc: With reuse, the VC dimension of one fixed target model.
        miss_probability: With `target_vc`, at least the probability that any other model is
            selected. This need not vanish as the sample grows, and `wrong_risk` does not bound it.

    Raises:
        ValueError: If an argument is out of its range, or is incompatible with `independent`.

    Example:
        >>> DeviationBounds(vc_dimension=2).sample_size("I", error=0.1, delta=0.05)
        91305
        >>> plan = DeviationBounds(vc_dimension=2, num_maximal=127, cv=4, independent=0.5, gap=0.05)
        >>> round(plan.error("IV", n=10**8), 4)
        0.1011
    """

    vc_dimension: int
    _: KW_ONLY
    num_maximal: int = 1
    cv: int | float = 5
    independent: float | None = None
    loss: Bounded | Unbounded = field(default_factory=Bounded)
    gap: float = 0.0
    selected_vc: int | Mapping[int, float] | None = None
    target_vc: int | None = None
    miss_probability: float | None = None

    def __post_init__(self) -> None:
        _check_argument(
            _is_integer_at_least(self.vc_dimension, 0), "vc_dimension", "a whole number", self.vc_dimension
        )
        checks.validate_count("num_maximal", self.num_maximal)
        _check_argument(
            _is_integer_at_least(self.cv, 2) or 0 < self.cv < 1,
            "cv",
            "at least 2 folds, or a fraction",
            self.cv,
        )
        _check_argument(
            isinstance(self.loss, (Bounded, Unbounded)), "loss", "Bounded or Unbounded", self.loss
        )
        _check_argument(self.gap >= 0, "gap", "at least 0", self.gap)
        distribution = self._get_vc_distribution()
        is_distribution = min(distribution.values(), default=0) >= 0 and math.isclose(
            sum(distribution.values()), 1
        )
        _check_argument(is_distribution, "selected_vc", "probabilities that sum to 1", self.selected_vc)
        for dimension in [*distribution, self.target_vc or 0]:
            is_valid = _is_integer_at_least(dimension, 0) and dimension <= self.vc_dimension
            _check_argument(
                is_valid, "selected_vc` or `target_vc", "whole, and at most `vc_dimension`", dimension
            )
        if (self.target_vc is None) != (self.miss_probability is None):
            raise LightningBoundsError("Give `target_vc` and `miss_probability` together, or neither.")
        if self.miss_probability is not None:
            _check_argument(
                0 <= self.miss_probability <= 1, "miss_probability", "in [0, 1]", self.miss_probability
            )
        if self.independent is None and self.selected_vc is not None:
            raise LightningBoundsError(
                "`selected_vc` needs `independent`: reused rows depend on the selected model."
            )
        if self.independent is not None:
            checks.validate_probability("independent", self.independent)
            _check_argument(
                self.target_vc is None, "target_vc", "left out with `independent`", self.target_vc
            )

    def probability(self, kind: str, error: float, n: int) -> float:
        """Return a bound, at most 1, on the probability that the error of type `kind` exceeds `error` with `n` rows.

        `kind` is `"I"` for the largest |empirical - true risk| in the selected model, `"II"` for the final fit's excess
        risk over that model, `"III"` for that model's over the best hypothesis, and `"IV"` for the sum of II and III.
        """
        return math.exp(min(self.log_probability(kind, error, n), 0.0))

    def log_probability(self, kind: str, error: float, n: int) -> float:
        """Return the logarithm of the bound of `probability`, which is not clipped at 0 and does not underflow."""
        checks.validate_choice("kind", kind, KINDS)
        _check_argument(0 <= error <= _MAX_ERROR, "error", "at least 0 and finite", error)
        _check_argument(1 <= n <= _MAX_SAMPLE_SIZE and n == int(n), "n", "a whole number from 1", n)
        if kind == "IV":
            return _logsumexp(self.log_probability(part, error / 2, n) for part in ("II", "III"))
        if kind == "III":
            return self._compute_log_type_iii_bound(error, int(n))
        return self._compute_log_type_i_bound(error if kind == "I" else error / 2, int(n))

    def wrong_risk(self, n: int) -> float:
        """Return a bound on the probability of selecting a model of suboptimal risk with `n` rows. It needs `gap`."""
        _check_argument(self.gap > 0, "gap", "positive for this bound", self.gap)
        return self.probability("III", 0.0, n)

    def error(self, kind: str, n: int, delta: float = 0.05) -> float:
        """Return the smallest error of type `kind` that is exceeded with probability at most `delta` with `n` rows.

        It is `inf` if there is none. `probability` defines the types `"I"` to `"IV"`.
        """
        checks.validate_probability("delta", delta)

        def is_within_delta(error: float) -> bool:
            """Return whether the bound on the probability of exceeding `error` is at most `delta`."""
            return self.log_probability(kind, error, n) <= math.log(delta)

        if is_within_delta(0.0):
            return 0.0
        if not is_within_delta(_MAX_ERROR):
            return math.inf
        return _bisect(is_within_delta, 1 / _MAX_ERROR, _MAX_ERROR, lambda low, high: math.sqrt(low * high))

    def sample_size(self, kind: str, error: float, delta: float = 0.05) -> int:
        """Return the number of rows with which the error of type `kind` exceeds `error` with probability <= `delta`.

        `probability` defines the types `"I"` to `"IV"`. It raises `ValueError` if 1e100 rows do not suffice.
        """
        checks.validate_probability("delta", delta)

        def is_within_delta(n: int) -> bool:
            """Return whether the bound on the probability of exceeding `error` with `n` rows is at most `delta`."""
            return self.log_probability(kind, error, n) <= math.log(delta)

        if not is_within_delta(_MAX_SAMPLE_SIZE):
            raise LightningBoundsError(
                f"No sample of up to 1e100 rows brings this bound down to delta={delta}."
            )
        return _bisect(is_within_delta, 0, _MAX_SAMPLE_SIZE, lambda low, high: (low + high) // 2)

    def _compute_log_vc_bound(self, error: float, dimension: int, n: int) -> float:
        """Return the log of a bound on P(largest |empirical - true risk| > `error`) in one model, on `n` rows.

        It is 8 S(n) exp(-c n), with Sauer's bound on the growth function S for the VC dimension `dimension`.
        """
        if n <= dimension:
            log_shatter = n * math.log(2)
        else:
            log_shatter = dimension * (1 + math.log(n / dimension)) if dimension else 0.0
        return math.log(8) + log_shatter - n * self.loss._compute_decay_rate(error)

    def _compute_log_type_i_bound(self, error: float, n: int) -> float:
        """Return the log of the bound on P(largest |empirical - true risk| in the selected model > `error`).

        `n` is the total number of rows. These are Theorems 4.5 and 5.5, or without an independent sample 6.1 and 6.3.
        """
        if self.independent is not None:
            final_size = math.ceil(self.independent * n)
            distribution = self._get_vc_distribution().items()
            return _logsumexp(
                _safe_log(probability) + self._compute_log_vc_bound(error, dimension, final_size)
                for dimension, probability in distribution
            )
        union_bound = math.log(self.num_maximal) + self._compute_log_vc_bound(error, self.vc_dimension, n)
        if self.target_vc is None or self.miss_probability is None:
            return union_bound
        target_bound = _logsumexp(
            [self._compute_log_vc_bound(error, self.target_vc, n), _safe_log(self.miss_probability)]
        )
        return min(union_bound, target_bound)

    def _compute_log_type_iii_bound(self, excess: float, n: int) -> float:
        """Return the log of the bound on P(selected model's risk - best risk > `excess`) with `n` rows in total.

        These are Theorems 4.6 and 5.6.
        """
        if self.gap == math.inf:
            return -math.inf
        n -= 0 if self.independent is None else math.ceil(self.independent * n)
        if self.cv < 1:
            validation_size = min(math.ceil(self.cv * n), n)
            fold_count, sizes = 1, (n - validation_size, validation_size)
        else:
            fold_count = int(self.cv)
            # The sizes of the smallest training and validation parts.
            sizes = (n * (fold_count - 1) // fold_count, n // fold_count)
        errors = self.loss._compute_fold_errors(excess, self.gap)
        log_bounds = (
            self._compute_log_vc_bound(error, self.vc_dimension, size)
            for error, size in zip(errors, sizes, strict=True)
        )
        tail_count = 2 if isinstance(self.loss, Unbounded) else 1
        return math.log(tail_count * fold_count * int(self.num_maximal)) + _logsumexp(log_bounds)

    def _get_vc_distribution(self) -> Mapping[int, float]:
        """Return the distribution of the selected model's VC dimension, as `{dimension: probability}`."""
        if isinstance(self.selected_vc, Mapping):
            return self.selected_vc
        return {self.vc_dimension if self.selected_vc is None else self.selected_vc: 1.0}


class EstimationErrors(NamedTuple):
    """The four errors of one run, from `measure_errors`. `type_i` is None if it was not measured."""

    type_i: float | None
    type_ii: float
    type_iii: float
    type_iv: float


def measure_errors(
    *,
    fit_risk: float,
    model_risk: float,
    best_risk: float,
    true_risks: ArrayLike | None = None,
    empirical_risks: ArrayLike | None = None,
    relative: bool = False,
) -> EstimationErrors:
    """Measure the errors of one run where the true risks are known, as in a simulation.

    Args:
        fit_risk: The true risk of the final fit.
        model_risk: The least true risk in the selected model.
        best_risk: The least true risk in any model.
        true_risks: For type I, the true risk of every hypothesis in the selected model.
        empirical_risks: The risks of the same hypotheses on the final sample.
        relative: Whether to divide as `Unbounded` does.

    Returns:
        The errors `type_i` to `type_iv`.

    Raises:
        ValueError: Unless best_risk <= model_risk <= fit_risk.

    Example:
        >>> measure_errors(
        ...     fit_risk=0.5, model_risk=0.375, best_risk=0.25,
        ...     true_risks=[0.375, 0.5], empirical_risks=[0.5, 0.25],
        ... )
        EstimationErrors(type_i=0.25, type_ii=0.125, type_iii=0.125, type_iv=0.25)
    """
    slack = 1e-9 * abs(fit_risk) + 1e-15
    if not best_risk - slack <= model_risk <= fit_risk + slack:
        raise LightningBoundsError(
            f"Expected best_risk <= model_risk <= fit_risk, got {best_risk}, {model_risk}, {fit_risk}."
        )
    _check_argument(not relative or best_risk > 0, "best_risk", "positive for relative errors", best_risk)
    type_i = None
    if true_risks is not None or empirical_risks is not None:
        true, empirical = (np.asarray(risks, dtype=np.float64) for risks in (true_risks, empirical_risks))
        if true.shape != empirical.shape or not true.size or not np.isfinite(true - empirical).all():
            raise LightningBoundsError(
                "`true_risks` and `empirical_risks` each need one finite number per hypothesis."
            )
        type_i = float(np.max(np.abs(true - empirical) / (true if relative else 1)))

    def compute_excess(risk: float, reference_risk: float) -> float:
        """Return the non-negative excess of `risk` over `reference_risk`, divided by `risk` if `relative`."""
        return float(max(risk - reference_risk, 0) / (risk if relative else 1))

    return EstimationErrors(
        type_i,
        compute_excess(fit_risk, model_risk),
        compute_excess(model_risk, best_risk),
        compute_excess(fit_risk, best_risk),
    )


def _bisect[N: (int, float)](
    predicate: Callable[[N], bool], low: N, high: N, get_midpoint: Callable[[N, N], N]
) -> N:
    """Return the smallest tested value in (`low`, `high`] that satisfies `predicate`, which must hold at `high`.

    Returning the upper end means that rounding never makes a bound too tight.
    """
    while low < (midpoint := get_midpoint(low, high)) < high:
        low, high = (low, midpoint) if predicate(midpoint) else (midpoint, high)
    return high


def _logsumexp(logs: Iterable[float]) -> float:
    return float(np.logaddexp.reduce(list(logs)))


def _safe_log(value: float) -> float:
    """Return the natural logarithm of `value`, or `-inf` unless it is positive."""
    return math.log(value) if value > 0 else -math.inf


def _is_integer_at_least(value: object, minimum: int) -> bool:
    return isinstance(value, Integral) and int(value) >= minimum


def _check_argument(condition: bool, name: str, expectation: str, value: object) -> None:
    """Raise unless `condition` is true, with a message that the argument `name` must be `expectation`."""
    if not condition:
        raise LightningBoundsError(f"`{name}` must be {expectation}, got {value!r}.")
