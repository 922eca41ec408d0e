"""The held-out sample size that a bound needs."""

from bisect import bisect_left

from scipy import special

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.theory.budget import validation_share

_MAX_SAMPLE_SIZE = 10**15


def samples_needed(
    risk: float, margin: float, *, validations: int | None = None, num_models: int = 1, delta: float = 0.05
) -> int:
    """Return the number of held-out samples that puts ``risk_bound`` within ``margin`` of the measured error.

    It is the least m whose Clopper-Pearson bound on ``risk`` x m errors is at most ``risk + margin``. Another loss
    in [0, 1] varies less, and needs no more. For a recall, pass the false negative rate, and count only the positives.

    Args:
        risk: The error that you expect to measure.
        margin: The maximum distance from ``risk`` to the bound.
        validations: The number of validations in the fit. None is for one ``evaluate`` or ``trainer.test``.
        num_models: The number of models or runs that are compared on these samples.
        delta: The probability that a bound is false.

    Raises:
        ValueError: If ``risk + margin`` is not below 1, or the answer is above 10^15.

    Example:
        >>> samples_needed(risk=0.12, margin=0.01), samples_needed(risk=0.12, margin=0.01, validations=30)
        (3117, 11057)
    """
    if not 0 <= risk < risk + margin < 1:
        raise LightningBoundsError(
            "`risk` and `margin` must be fractions, such as 0.12 and 0.01, with a positive `margin` and a sum below 1, "
            f"but got {risk!r} and {margin!r}."
        )
    bound_delta = checks.validate_probability("delta", delta) / checks.validate_count(
        "num_models", num_models
    )
    if validations is not None:
        bound_delta = validation_share(bound_delta, checks.validate_count("validations", validations), 0)

    def is_sufficient_size(size: int) -> bool:
        return size > 0 and special.betaincc(risk * size + 1, (1 - risk) * size, risk + margin) <= bound_delta

    if not is_sufficient_size(_MAX_SAMPLE_SIZE):
        raise LightningBoundsError(
            f"A margin of {margin:g} needs more than 10^15 samples. Allow a wider one."
        )
    return bisect_left(range(_MAX_SAMPLE_SIZE), True, key=is_sufficient_size)
