"""The progress bar of a search, which shows the remaining time and the best candidate so far."""

import math
import textwrap
import time

from tqdm.auto import tqdm

_MAX_LABEL_LENGTH = 70
_TIMED_FORMAT = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"
#: The fraction of a time limit that is shown until the search ends, since a search can overrun.
_MAX_TIME_FRACTION = 0.99


class SearchProgressBar:
    """A bar that fills once. It measures time if the search has a time limit, and otherwise counts `unit`s.

    Args:
        total: The expected number of units, or `inf` if it is unknown.
        unit: The name of what is counted, such as `"job"`.
        max_seconds: The time limit of the search.
        is_shown: Whether to display the bar.
        delay_seconds: The time until the bar appears. A delayed bar is also removed at the end.
    """

    def __init__(
        self,
        total: float,
        unit: str,
        max_seconds: float | None,
        is_shown: bool,
        delay_seconds: float = 0,
        description: str = "Model selection",
    ) -> None:
        self._total, self._unit, self._max_seconds = total, unit, max_seconds
        self._start_time, self._best_text = time.monotonic(), ""
        self._bar = tqdm(
            desc=description,
            total=max_seconds or (None if total == math.inf else total),
            unit=unit,
            bar_format=_TIMED_FORMAT if max_seconds else None,
            smoothing=0,
            miniters=0,
            delay=delay_seconds,
            leave=not delay_seconds,
            disable=not is_shown,
        )

    def set_best(self, label: str, score: float, scored_folds: int = 0, fold_count: int = 0) -> None:
        """Show the best candidate from the next update on. Its `score` is from `scored_folds` of `fold_count` folds."""
        folds = f" on {scored_folds}/{fold_count} folds" if scored_folds < fold_count else ""
        self._best_text = (
            f"best {score:.4g}{folds}: {textwrap.shorten(label, _MAX_LABEL_LENGTH, placeholder='...')}"
        )

    def set_count(self, count: int, min_total: int = 0) -> None:
        """Show that `count` units are done. The expected total is raised to `min_total` if it is lower."""
        bar, texts, total = self._bar, [self._best_text], max(self._total, min_total, count)
        position: float = count
        if self._max_seconds:
            fraction = max((time.monotonic() - self._start_time) / self._max_seconds, count / total)
            position = min(fraction, _MAX_TIME_FRACTION) * self._max_seconds
            texts.insert(0, f"{count:,} {self._unit}s")
        elif bar.total is not None:
            bar.total = total
        bar.set_postfix_str(", ".join(filter(None, texts)), refresh=False)
        bar.update(position - bar.n)

    def exclude_from_rate(self, count: int) -> None:
        """Exclude `count` units that took no time from the rate, which would underestimate the remaining time."""
        if not self._max_seconds:
            self._bar.initial = getattr(self._bar, "initial", 0) + count

    def complete(self) -> None:
        """Fill the bar when it closes, since the search may have ended before its expected total."""
        self._bar.total = self._bar.n

    def close(self) -> None:
        """Draw the bar for the last time."""
        self._bar.close()
