"""The space of an explicit list of candidates."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.reporting._candidate_format import (
    encode_candidate,
    format_candidate,
    format_label,
    is_plain_data,
)
from lightning_bounds.selection.spaces._space import BuiltInSpace, Node


class Candidates(BuiltInSpace):
    """An explicit list of models. Each item is a candidate.

    By default the items are unordered and equally complex, so a tie goes to the first.

    Args:
        items: The models, or any values that describe them.
        nested: Whether each model contains those before it. Its complexity is then its index.
        complexity: `item -> number`, or one number for each item.

    Raises:
        ValueError: If the list is empty, an item is in it twice, or complexity does not grow along it.

    Example:
        >>> import lightning_bounds as lb
        >>> from sklearn import datasets, dummy, linear_model
        >>> models = Candidates([dummy.DummyRegressor(), linear_model.Ridge()])
        >>> lb.select_model(models, None, *datasets.load_diabetes(return_X_y=True)).best
        Ridge()
    """

    def __init__(
        self,
        items: Sequence[Node],
        *,
        nested: bool = False,
        complexity: Sequence[float] | Callable[[Node], float] | None = None,
    ) -> None:
        if isinstance(items, (str, Mapping, set, frozenset)) or not isinstance(items, Iterable):
            raise LightningBoundsError(f"Expected a list of items, got {items!r}.")
        self._items = items.tolist() if hasattr(items, "tolist") else list(items)
        if not self._items:
            raise LightningBoundsError("The list is empty: give at least one item.")
        self.nested = nested

        self._keys = [json.dumps(encode_candidate(item)) for item in self._items]
        key_counts = Counter(self._keys)
        self._index_by_id = {id(item): index for index, item in enumerate(self._items)}
        for index, item in enumerate(self._items):
            if key_counts[self._keys[index]] > 1:
                if is_plain_data(item) or self._index_by_id[id(item)] != index:
                    raise LightningBoundsError(f"{format_candidate(item)} is listed twice: remove one.")
                # Different objects, such as lambdas, may have the same text.
                self._keys[index] += f" #{index}"
        self._index_by_key = {key: index for index, key in enumerate(self._keys)}
        self._ambiguous_indices = {index for index, key in enumerate(self._keys) if key not in key_counts}
        super().__init__(self._resolve_complexity(complexity))

    def __repr__(self) -> str:
        labels = ", ".join(format_candidate(item) + self._get_suffix(item) for item in self._items)
        return self._format_repr(f"[{labels}]", nested=self.nested or None)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._items)

    def is_below(self, lower: Node, upper: Node) -> bool:
        """Return whether the list is `nested` and `lower` comes before `upper`."""
        return self.nested and self.sort_key(lower) < self.sort_key(upper)

    def above(self, node: Node) -> list[Node]:
        """Return the item after `node` in a list, which is empty for the last item or unless `nested`."""
        index = self.sort_key(node)
        return self._items[index + 1 : index + 2] if self.nested else []

    def below(self, node: Node) -> list[Node]:
        """Return the item before `node` in a list, which is empty for the first item or unless `nested`."""
        index = self.sort_key(node)
        return self._items[max(index - 1, 0) : index] if self.nested else []

    def minimal(self) -> Iterator[Node]:
        """Yield the first item if `nested`, and otherwise every item."""
        return iter(self._items[:1] if self.nested else self._items)

    def maximal(self) -> Iterator[Node]:
        """Yield the last item if `nested`, and otherwise every item."""
        return iter(self._items[-1:] if self.nested else self._items)

    def sort_key(self, node: Node) -> int:
        """Return the index of `node` in the list, found by identity or else by its JSON encoding."""
        index = self._index_by_id.get(id(node))
        if index is not None and self._items[index] is node:
            return index
        return self._index_by_key[json.dumps(encode_candidate(node))]

    def key(self, node: Node) -> str:
        """Return `node` as JSON text, followed by `#<index>` if another item has the same text."""
        return self._keys[self.sort_key(node)]

    def label(self, node: Node) -> str:
        """Return the display name of `node`, followed by `#<index>` if another item has the same JSON text."""
        return format_label(node) + self._get_suffix(node)

    def _get_suffix(self, candidate: Node) -> str:
        """Return ` #<index>` if another item has the same JSON text as `candidate`, and otherwise an empty string."""
        index = self.sort_key(candidate)
        return f" #{index}" if index in self._ambiguous_indices else ""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore `state`, and rebuild the index by object id, since copied or unpickled items have new ids."""
        self.__dict__.update(state)
        self._index_by_id = {id(item): index for index, item in enumerate(self._items)}

    def _compute_default_complexity(self, candidate: Node) -> int:
        """Return the index of `candidate` if `nested`, and otherwise 0."""
        return self.sort_key(candidate) if self.nested else 0

    def _resolve_complexity(
        self, complexity: Sequence[float] | Callable[[Node], float] | None
    ) -> Callable[[Node], float] | None:
        """Return `complexity` as a function or None. A sequence is validated and stored for lookup by index."""
        if complexity is None or callable(complexity):
            return complexity
        self._complexities = [float(value) for value in complexity]
        if len(self._complexities) != len(self._items):
            raise LightningBoundsError(
                f"`complexity` has {len(self._complexities)} numbers for {len(self._items)} items."
            )
        return self._look_up_complexity

    def _look_up_complexity(self, candidate: Node) -> float:
        """Return the entry for `candidate` in the sequence that was passed as `complexity`."""
        return self._complexities[self.sort_key(candidate)]
