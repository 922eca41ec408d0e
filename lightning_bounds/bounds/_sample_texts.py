"""Recovery of the text of a tokenized sample, for the examples in a report."""

from collections.abc import Iterable
from numbers import Number
from typing import Any

from lightning_bounds.data._arrays import try_as_tensor
from lightning_bounds.data._batches import LABEL_KEYS, Batch, get_named_items, is_pair


def find_tokenizer(owners: Iterable[object]) -> Any:
    """Return the first attribute of `owners` that has the methods of a Hugging Face tokenizer, or None."""
    attributes = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    return next(
        (
            value
            for value in attributes
            if hasattr(type(value), "decode") and hasattr(type(value), "get_vocab")
        ),
        None,
    )


def get_token_ids(inputs: Batch) -> list[int] | None:
    """Return the token ids in the `inputs` of a batch of one sample, or None if they are not a sequence of integers."""
    values = try_as_tensor(get_named_items(inputs).get("input_ids", inputs))
    if values is None or values.ndim != 2 or values.is_floating_point():
        return None
    return values.flatten().tolist()


def find_raw_text(item: object) -> str:
    """Return the longest string in a dataset's `item` that is not its label, or "" if there is none."""
    if named_items := get_named_items(item):
        parts = [part for key, part in named_items.items() if key not in LABEL_KEYS]
    elif isinstance(item, tuple | list):
        # A pair is (text, label), unless it is (label, text).
        parts = list(item[:1] if is_pair(item) and not isinstance(item[0], Number) else item)
    else:
        return item if isinstance(item, str) else ""
    return max(map(find_raw_text, parts), key=len, default="")
