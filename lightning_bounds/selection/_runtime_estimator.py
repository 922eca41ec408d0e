"""Runtime estimates that decide which fits can complete within `max_seconds`."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from lightning_bounds.selection._partial_scoring import CandidateEntry, FoldResult

#: Where fits run concurrently, the time per fit is proportional to the batch size to the power of minus these. The
#: first is for a smaller batch than was measured and the second for a larger one, so that both err on the slow side.
_SHRINK_EXPONENT, _GROWTH_EXPONENT = 0.5, 0.25
#: Fits ran concurrently if their wall-clock time is below this fraction of their total training time.
_MAX_CONCURRENT_RATIO = 0.75


class _Timing(NamedTuple):
    """The wall-clock `seconds` of the training of one full fit, as measured in a batch of `batch_size` fits."""

    seconds: float
    batch_size: int


class RuntimeEstimator:
    """An estimator of the time of a batch of fits, as a setup time for each fit plus its candidate's training time.

    Attributes:
        is_concurrent: Whether fits were seen to run faster together than one by one, in stacks or in workers.
    """

    def __init__(self) -> None:
        self.is_concurrent = False
        self._timings: dict[CandidateEntry, _Timing] = {}
        self._typical_timing: _Timing | None = None
        self._setup_seconds = math.inf
        self._can_resume = True

    @property
    def is_measured(self) -> bool:
        """Whether any fit has been timed. Until then, every estimate is 0."""
        return self._typical_timing is not None

    def record_batch(
        self, seconds: float, results: Sequence[tuple[CandidateEntry, FoldResult]], is_vectorized: bool
    ) -> None:
        """Update the estimates from `results`, which together took `seconds`. Cached results are ignored."""
        if not (results := [(entry, result) for entry, result in results if result.new_fraction > 0]):
            return
        training_seconds = sum(result.seconds for _, result in results) or seconds
        ratio = min(seconds / training_seconds, 1) if training_seconds else 1
        self.is_concurrent |= is_vectorized or ratio < _MAX_CONCURRENT_RATIO
        # The minimum excludes costs that do not recur, such as starting workers.
        self._setup_seconds = min(self._setup_seconds, max(seconds - training_seconds, 0) / len(results))
        if promoted := [
            result
            for entry, result in results
            if len(entry.fold_results) == 1
            and entry.fold_results[0].intermediate_risks != result.intermediate_risks
        ]:
            self._can_resume = any(result.resumed_fraction for result in promoted)
        fit_seconds: dict[CandidateEntry, list[float]] = {}
        for entry, result in results:
            job_seconds = ratio * result.seconds or training_seconds / len(results)
            fit_seconds.setdefault(entry, []).append(job_seconds / result.new_fraction)
        timings = {
            entry: _Timing(statistics.fmean(times), len(results)) for entry, times in fit_seconds.items()
        }
        self._timings |= timings
        self._typical_timing = _Timing(
            statistics.fmean(seconds for seconds, _ in timings.values()), len(results)
        )

    def estimate_new_seconds(
        self, fit_count: int, fraction: float = 1.0, paused_fraction: float = 0.0
    ) -> float:
        """Estimate the time of `fit_count` fits of typical candidates, from `paused_fraction` to `fraction`."""
        return fit_count * self._estimate_fit_seconds(
            self._typical_timing, fit_count, fraction, paused_fraction
        )

    def estimate_seconds(self, entries: Sequence[CandidateEntry], rung: float) -> float:
        """Estimate the time of the batch that brings `entries` to `rung` folds of training."""
        fits = [(entry, fold) for entry in entries for fold in entry.list_missing_folds(rung)]
        return sum(
            self._estimate_fit_seconds(
                self._timings.get(entry, self._typical_timing),
                len(fits),
                min(rung, 1),
                entry.fold_results[fold].trained_fraction if fold in entry.fold_results and rung <= 1 else 0,
            )
            for entry, fold in fits
        )

    def _estimate_fit_seconds(
        self, timing: _Timing | None, batch_size: int, fraction: float, paused_fraction: float
    ) -> float:
        """Estimate the time per fit in a batch of `batch_size` fits, from `paused_fraction` to `fraction`."""
        if timing is None or not batch_size:
            return 0.0
        exponent = _SHRINK_EXPONENT if batch_size < timing.batch_size else _GROWTH_EXPONENT
        scale = (timing.batch_size / batch_size) ** exponent if self.is_concurrent else 1
        return self._setup_seconds + scale * (fraction - self._can_resume * paused_fraction) * timing.seconds
