"""Formatting of bounds and probabilities, rounded in the direction that keeps a guarantee valid."""

import math


def format_confidence(delta: float) -> str:
    """Format `1 - delta` as a percentage that is rounded down, or as "1 - <delta>" if `delta` is below 1e-8."""
    if delta < 1e-8:
        return f"1 - {format_upper_bound(delta, 2)}"
    return f"{100 * (1 - float(format_upper_bound(delta, 2))):.10g}%"


def format_upper_bound(bound: float, digits: int = 4) -> str:
    """Format `bound` with `digits` significant digits, rounded up."""
    if not math.isfinite(bound):
        return str(bound)
    resolution = 10.0 ** (math.floor(math.log10(abs(bound) or 1)) - digits + 1)
    return f"{math.ceil(round(bound / resolution, 9)) * resolution:.{digits}g}"


def format_lower_bound(bound: float, digits: int = 4) -> str:
    """Format `bound` with `digits` significant digits, rounded down."""
    return f"{-float(format_upper_bound(-bound, digits)) + 0.0:.{digits}g}"
