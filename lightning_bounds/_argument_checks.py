"""Validation of the arguments that several public functions and classes share."""

from collections.abc import Collection
from numbers import Integral, Real

from lightning_bounds._errors import LightningBoundsError


def validate_count(name: str, value: object, alternatives: str = "") -> int:
    """Return ``value`` as an int, or raise unless it is an integer of at least 1.

    ``name`` is the argument's name. ``alternatives`` describes its other accepted values in the error message.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise LightningBoundsError(
            f"{name} must be {alternatives}an integer of at least 1, but got {value!r}."
        )
    return int(value)


def validate_probability(name: str, value: object) -> float:
    """Return ``value`` as a float, or raise unless it is strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise LightningBoundsError(
            f"{name} must lie strictly between 0 and 1, such as 0.05, but got {value!r}."
        )
    return float(value)


def validate_seed(value: object) -> int:
    """Return ``value`` as an int, or raise unless it is an unsigned 32-bit integer."""
    if not isinstance(value, Integral) or not 0 <= int(value) < 2**32:
        raise LightningBoundsError(f"seed must be an integer from 0 to 2^32 - 1, but got {value!r}.")
    return int(value)


def validate_choice(name: str, value: object, options: Collection[str]) -> str:
    """Return ``value``, or raise unless it is one of the strings in ``options``."""
    if not isinstance(value, str) or value not in options:
        raise LightningBoundsError(f"{name} must be one of {', '.join(options)}, but got {value!r}.")
    return value
