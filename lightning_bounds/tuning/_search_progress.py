"""The live view of a search: its progress bar, and the candidates that it sends to the outer fit's loggers."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping

import lightning.pytorch as pl

from lightning_bounds._randomness import isolate_rng
from lightning_bounds.integration._dashboards import get_dashboard_loggers, log_series_point
from lightning_bounds.reporting._progress_bar import SearchProgressBar
from lightning_bounds.selection import Halving, Search, SelectionResult, Space
from lightning_bounds.selection._parameters import is_parameter_dict
from lightning_bounds.selection._partial_scoring import CandidateEntry, FoldResult
from lightning_bounds.selection._selection_rules import MODE_SIGNS
from lightning_bounds.selection.spaces._domains import is_number
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.introspection._descriptions import format_error


class SearchProgress:
    """A recorder of finished jobs, which updates the progress bar and logs each candidate when it has a score.

    Args:
        trainer: The outer fit's Trainer. The bar is shown if it has one.
        space: The candidates.
        search: The strategy, with its budget.
        fold_count: The number of folds.
        mode: ``"max"`` if the risks are negated scores.
        shows_candidates: Whether there are candidates to show and log, as opposed to the folds of one model.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        space: Space,
        search: Search,
        fold_count: int,
        mode: str,
        shows_candidates: bool = True,
    ) -> None:
        self._space, self._fold_count, self._sign = space, fold_count, MODE_SIGNS[mode]
        self._measure, self._prunes = "score" if mode == "max" else "risk", isinstance(search, Halving)
        self._trainer, self._loggers = trainer, get_dashboard_loggers(trainer)
        self.is_shown = trainer.progress_bar_callback is not None
        job_count = search.estimate_job_count(space, fold_count)
        description = "Model selection" if shows_candidates else "Cross-validation"
        self._bar = SearchProgressBar(
            job_count, "job", search.max_seconds, self.is_shown, description=description
        )
        self._shows_candidates = shows_candidates
        self._requested_count = self._finished_count = 0
        self._entries: dict[str, CandidateEntry] = {}
        self._best: CandidateEntry | None = None
        self._point_counts: Counter[str] = Counter()

    def add_jobs(self, job_count: int, cached_count: int) -> None:
        """Register ``job_count`` requested jobs, of which ``cached_count`` already have a result."""
        self._requested_count += job_count
        self._bar.exclude_from_rate(cached_count)
        self.finish_jobs(cached_count)

    def finish_jobs(self, job_count: int) -> None:
        """Advance the bar by ``job_count`` finished jobs, and discard any partial progress."""
        self._finished_count += job_count
        self.update_partial_progress(0)

    def update_partial_progress(self, job_count: int) -> None:
        """Show that the running task has done the equivalent of ``job_count`` jobs."""
        # Halving may request more jobs than it estimated.
        self._bar.set_count(self._finished_count + job_count, self._requested_count + self._prunes)

    def record_result(self, job: Job, result: FoldResult) -> None:
        """Update the best candidate with the ``result`` of ``job``, and log a candidate that has a new score."""
        entry = self._entries.setdefault(job.key, CandidateEntry(job.candidate))
        earlier_fraction = entry.fold_results.get(job.fold, FoldResult()).trained_fraction
        if result.trained_fraction <= earlier_fraction or not self._shows_candidates:
            return
        entry.add_result(job.fold, result)
        # More results can only raise another entry's rank, but the best entry's may fall.
        contenders = self._entries.values() if entry is self._best else filter(None, [self._best, entry])
        self._best = best = min(contenders, key=_rank_entry)
        if math.isfinite(best.risk):
            label = self._space.label(best.candidate)
            self._bar.set_best(label, self._sign * best.risk, len(best.risks), self._fold_count)
        if self._prunes and job.fold == 0:
            self._log_candidate("first_fold", entry, {"trained_fraction": result.trained_fraction})
        if len(entry.risks) == self._fold_count:
            self._log_candidate("candidates", entry, {f"best_{self._measure}": self._sign * best.risk})

    def complete(self, result: SelectionResult) -> None:
        """Fill the bar, show the winner of ``result``, and log its finalists if they were not scored on all folds."""
        if self._shows_candidates:
            for entry in self._entries.values():
                if result.fold_count == len(entry.risks) < self._fold_count:
                    self._log_candidate("candidates", entry, {f"best_{self._measure}": result.score})
            self._bar.set_best(result.label(result.chosen_rows[0]), result.score)
        self.update_partial_progress(0)
        self._bar.complete()

    def close(self) -> None:
        """Close the bar."""
        self._bar.close()

    def _log_candidate(self, series: str, entry: CandidateEntry, metrics: Mapping[str, float]) -> None:
        """Log the score, the numeric parameters and the label of ``entry`` as the next point of ``series``."""
        if not self._loggers or not math.isfinite(entry.risk):
            return
        parameters = entry.candidate if is_parameter_dict(entry.candidate) else {}
        metrics = {self._measure: self._sign * entry.risk, **metrics} | {
            f"parameters/{name}": float(value) for name, value in parameters.items() if is_number(value)
        }
        index, label = self._point_counts[series], self._space.label(entry.candidate)
        self._point_counts[series] += 1
        for logger in list(self._loggers):
            try:
                with isolate_rng(0):
                    log_series_point(self._trainer, logger, f"selection/{series}", index, metrics, label)
            except Exception as error:  # An unreachable tracking server must not end the search.
                self._loggers.remove(logger)
                warnings.warn(
                    f"ModelSelection stops sending candidates to {type(logger).__name__}, which raised "
                    f"{format_error(error)}. The search continues.",
                    stacklevel=1,
                )


def _rank_entry(entry: CandidateEntry) -> tuple[bool, float, float]:
    """Return a key that sorts by most training and then by risk, with entries that have no finite risk last."""
    return not math.isfinite(entry.risk), -entry.trained_folds, entry.risk
