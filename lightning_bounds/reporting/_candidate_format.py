"""Conversion of candidates to JSON values, and to text that is identical in every process."""

import copy
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_LONG_FLOAT = re.compile(r"(?<![\w.])\d+\.\d{6,}(e[-+]\d+)?(?![\w.])")


def format_candidate(candidate: object) -> str:
    """Return a one-line description of `candidate`, without memory addresses."""
    if isinstance(candidate, str):
        return candidate
    if isinstance(candidate, Mapping):
        return ", ".join(f"{name}={format_candidate(value)}" for name, value in candidate.items())
    text = candidate.__name__ if hasattr(candidate, "__name__") else repr(candidate)
    return " ".join(_MEMORY_ADDRESS.sub("", text).split())


def format_label(candidate: object) -> str:
    """Return `format_candidate(candidate)` for display, with long floats rounded to six significant digits."""
    if isinstance(candidate, str):
        return candidate
    if isinstance(candidate, Mapping):
        return ", ".join(f"{name}={format_label(value)}" for name, value in candidate.items()) or "{}"
    text = format_candidate(candidate.item() if isinstance(candidate, np.generic) else candidate)
    return _LONG_FLOAT.sub(lambda match: repr(float(f"{float(match[0]):.6g}")), text)


def encode_candidate(candidate: object) -> Any:
    """Return `candidate` as a JSON value. An object that is not plain data is replaced by its description."""
    if isinstance(candidate, np.generic):
        candidate = candidate.item()
    if isinstance(candidate, float) and not np.isfinite(candidate):
        return {"float": repr(candidate)}
    if candidate is None or isinstance(candidate, (bool, int, float, str)):
        return candidate
    if isinstance(candidate, tuple):
        return [encode_candidate(item) for item in candidate]
    if isinstance(candidate, list):
        return {"list": [encode_candidate(item) for item in candidate]}
    if isinstance(candidate, Mapping):
        return {
            "dict": [[encode_candidate(key), encode_candidate(value)] for key, value in candidate.items()]
        }
    return format_candidate(candidate)


def decode_candidate(value: Any) -> Any:
    """Return the candidate that `encode_candidate` encoded as `value`."""
    if isinstance(value, list):
        return tuple(decode_candidate(item) for item in value)
    if not isinstance(value, dict):
        return value
    if "float" in value:
        return float(value["float"])
    if "list" in value:
        return [decode_candidate(item) for item in value["list"]]
    return {decode_candidate(key): decode_candidate(item) for key, item in value["dict"]}


def format_count(count: float) -> str:
    """Format `count` with thousands separators, or as an approximate power of ten from 10^15 on."""
    if count == math.inf:
        return "infinitely many"
    if count < 10**15:
        return f"{count:,}"
    return f"about 10^{round(math.log10(count))}"


def copy_candidate(candidate: Any, convert: Callable[[Any], Any] = lambda value: value) -> Any:
    """Return `candidate` with copies of its dicts and lists, and with `convert` applied to their values."""
    if isinstance(candidate, dict):
        duplicate = copy.copy(candidate)
        for name, value in candidate.items():
            duplicate[name] = copy_candidate(value, convert)
        return duplicate
    if type(candidate) in (list, tuple):
        return type(candidate)(copy_candidate(item, convert) for item in candidate)
    return convert(candidate)


def convert_numpy_scalars(candidate: Any) -> Any:
    """Return `candidate` with Python's scalars for NumPy's, which a `DataLoader` and a checkpoint do not accept."""
    return copy_candidate(candidate, lambda value: value.item() if isinstance(value, np.generic) else value)


def is_plain_data(value: object) -> bool:
    """Return whether `value` consists only of scalars, lists, tuples and mappings, and so survives JSON encoding."""
    if isinstance(value, Mapping):
        return is_plain_data(list(value.items()))
    if isinstance(value, (list, tuple)):
        return all(map(is_plain_data, value))
    return value is None or isinstance(value, (bool, int, float, str, np.generic))
