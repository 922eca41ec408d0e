"""The comparison of a report's values with the limits of `BoundReport.assert_bounds`."""

from collections.abc import Iterator, Sequence
from numbers import Real

from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds.reporting._protocols import ReportData
from lightning_bounds.reporting._report_text import format_clipping
from lightning_bounds.reporting._rounding import format_lower_bound, format_upper_bound


def iter_violations(
    report: ReportData, limits: Sequence[tuple[str, float]], allow_clipped: bool
) -> Iterator[str]:
    """Yield a sentence for each reason why `report` does not guarantee `limits`, which are pairs of a key and a limit.

    Raises:
        LightningBoundsError: If there is no limit, or a limit is not a number.
    """
    if not limits:
        raise LightningBoundsError("assert_bounds needs at least one limit, such as risk_bound=0.1.")
    if report.void:
        yield f"There is no guarantee, because {report.void}."
    if report.clipped and not allow_clipped:
        yield (
            f"The loss is {format_clipping(report, '')}, so its bounds do not cover the unclipped loss. "
            "Pass allow_clipped=True to accept that."
        )
    for key, limit in limits:
        if isinstance(limit, bool) or not isinstance(limit, Real):
            raise ArgumentTypeError(f"The limit of {key} must be a number, but got {limit!r}.")
        if key not in report.values:
            yield f"{key} is not in this report, which has {', '.join(report.values)}."
        elif key.startswith("bound/") and key.endswith("lower"):
            yield f"{key} bounds the risk from below, so it cannot show that the model is good. Use risk_bound."
        # Both comparisons are false for NaN.
        elif report.is_maximized(key.removeprefix("estimate/")):
            if not report[key] >= limit:
                yield f"{key} is {format_lower_bound(report[key])}, but must be at least {limit}."
        elif not report[key] <= limit:
            yield f"{key} is {format_upper_bound(report[key])}, but must be at most {limit}."
