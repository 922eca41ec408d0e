"""A bound on the deviation of cross-validated risks from true risks, uniform over the models of a space."""

import math

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError


def cross_validation_margin(
    num_models: int, validation_size: int, delta: float = 0.05, loss_width: float = 1.0
) -> float:
    """Return the margin of cross-validated risks: C sqrt(ln(2 J / delta) / (2 n)).

    With probability 1 - delta, for each of J models at once, the mean true risk of its fold fits
    is within this margin of its mean validation risk. Hoeffding's lemma bounds the moment
    generating function of one fold's error, given its training part. By Jensen's inequality the
    mean over folds obeys the same bound, however the folds depend on each other.

    The rows must be i.i.d., and the folds and the space chosen without them.

    Args:
        num_models: J, the size of the whole space, however few models were scored.
        validation_size: n, the number of rows in the smallest validation part.
        delta: The probability of failure.
        loss_width: C, the length of the loss's range.

    Returns:
        The margin, in the units of the loss.

    Raises:
        ValueError: If a size or the width is not positive, or `delta` is not between 0 and 1.

    Example:
        >>> round(cross_validation_margin(num_models=1024, validation_size=2000), 4)
        0.0515
    """
    checks.validate_probability("delta", delta)
    if num_models < 1 or validation_size < 1 or not 0 < loss_width < math.inf:
        raise LightningBoundsError(
            "`num_models`, `validation_size` and `loss_width` must be positive and finite, "
            f"but got {num_models}, {validation_size} and {loss_width}."
        )
    log_term = math.log(2 * num_models) - math.log(delta)
    return loss_width * math.sqrt(log_term / (2 * validation_size))
