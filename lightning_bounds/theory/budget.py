"""The allocation of the failure probability delta among the validations of a run, and among runs."""

import math

_MAX_EQUAL_CHARGE_CUTS = 5
#: The fraction of delta after the first two blocks of ``validation_share``.
MAX_RESERVE = 1 / 4


def validation_share(delta: float, planned: int, index: int) -> float:
    """Return the part of ``delta`` for one validation: delta / (2 P 4^b), with b = floor(log2(i // P + 1)).

    The planned validations split half of delta equally, so that it does not change their ranking. Each later
    block is twice as long as the one before, and splits half as much. An endless run spends ``delta``.

    Args:
        delta: The probability that any bound of the run is false.
        planned: P, the number of validations that the run expects.
        index: i, the number of this validation, from 0.

    Example:
        >>> [validation_share(0.08, 2, index) for index in range(4)]
        [0.02, 0.02, 0.005, 0.005]
    """
    block = (index // planned + 1).bit_length() - 1
    return delta / (2 * planned * 4**block)


def is_in_reserve(planned: int, index: int) -> bool:
    """Return whether the validation ``index``, from 0, follows the first two blocks of ``validation_share``."""
    return index >= 3 * planned


def compute_reserve(planned: int, validation_count: int) -> float:
    """Return the fraction of its delta that a finished run leaves to later runs: 2^-max(B, 2), for B started blocks.

    The first two blocks of ``validation_share``, which hold 3 P validations, count as spent even if the run stopped
    earlier. Otherwise early stopping would make the later runs' shares depend on the validation data.

    Args:
        planned: P, the number of validations that the run expected.
        validation_count: The number of validations that it made.

    Example:
        >>> [compute_reserve(10, count) for count in (1, 30, 31, 71)]
        [0.25, 0.25, 0.125, 0.0625]
    """
    return min(MAX_RESERVE, 0.5 ** ((validation_count - 1) // planned + 1).bit_length())


def compute_run_share(delta: float, declared_count: int, number: int, reserve: float = MAX_RESERVE) -> float:
    """Return the part of ``delta`` for run k on one data set: delta / M if k <= M, or else delta R M / (k (k - 1)).

    The first M runs spend at most (1 - R) delta, and the shares of all later runs telescope to R delta. Each run
    divides its share with ``validation_share``.

    Args:
        delta: The probability that any bound of any run is false.
        declared_count: M, the number of runs that were declared in advance.
        number: k, the number of this run, from 1.
        reserve: R, the smallest ``compute_reserve`` of the first M runs.

    Example:
        >>> [compute_run_share(0.048, 1, number) for number in (1, 2, 3, 4)]
        [0.048, 0.006, 0.002, 0.001]
    """
    if number <= declared_count:
        return delta / declared_count
    return delta * reserve * declared_count / (number * (number - 1))


def plateau_charge(steps: int, cuts: int, planned_steps: int) -> int:
    """Return the divisor of a validation's delta when learning-rate schedulers depend on the validation data.

    Each pattern of cuts leads to another model, and the reciprocals over all patterns sum to at most 1.
    The charge is 2 sum_{c <= 5} C(max(s, P), c) up to five cuts, so that a cut does not change the ranking
    of checkpoints, and 2 (c + 1) (c + 2) C(s, c) after that.

    Args:
        steps: s, the steps that the schedulers have taken.
        cuts: c, how many of them cut the learning rate.
        planned_steps: P, the steps that the run expects.

    Example:
        >>> plateau_charge(steps=3, cuts=1, planned_steps=10)
        1276
    """
    if cuts <= _MAX_EQUAL_CHARGE_CUTS:
        return 2 * sum(
            math.comb(max(steps, planned_steps), count) for count in range(_MAX_EQUAL_CHARGE_CUTS + 1)
        )
    return 2 * (cuts + 1) * (cuts + 2) * math.comb(steps, cuts)
