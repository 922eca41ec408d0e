"""Counting and feasibility of set partitions in which some pairs of items must be in different blocks."""

from collections import Counter
from collections.abc import Collection

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components, depth_first_order

from lightning_bounds._errors import LightningBoundsError

_MAX_STATES = 100_000


class ConflictGraph:
    """A graph on the items 0 to `num_items - 1`, whose edges `pairs` join items that cannot be in the same block."""

    def __init__(self, num_items: int, pairs: Collection[tuple[int, int]]) -> None:
        self.num_items = num_items
        self.num_pairs = len(pairs)
        self.adjacency: list[set[int]] = [set() for _ in range(num_items)]
        for first, second in pairs:
            self.adjacency[first].add(second)
            self.adjacency[second].add(first)
        edges = np.array(list(pairs), int).reshape(-1, 2).T
        graph = csr_matrix((np.ones(len(pairs)), tuple(edges)), shape=(num_items, num_items))
        graph += graph.T
        component_roots = np.unique(connected_components(graph)[1], return_index=True)[1]
        # Depth-first order keeps the number of states in `count_partitions` small.
        self._components = [
            depth_first_order(graph, root)[0].tolist() for root in component_roots if self.adjacency[root]
        ]

    def can_join(self, items: Collection[int], block: Collection[int]) -> bool:
        """Return whether no item of `items` conflicts with an item of `block`."""
        return not self.num_pairs or all(self.adjacency[item].isdisjoint(block) for item in items)

    def count_partitions(self, max_blocks: int) -> list[int]:
        """Return the number of valid partitions with each number of blocks from 0 to `max_blocks`.

        Items are assigned one at a time. A state holds, for each block so far, a bitmask of the unassigned items that
        conflict with it, so partial partitions with the same completions are counted together.
        """
        states: Counter[tuple[int, ...]] = Counter({(): 1})
        unassigned = set(range(self.num_items))
        for item in (item for component in self._components for item in component):
            unassigned.remove(item)
            conflict_mask = sum(1 << other for other in self.adjacency[item] & unassigned)
            next_states: Counter[tuple[int, ...]] = Counter()
            for state, partition_count in states.items():
                block_masks = [block_mask & ~(1 << item) for block_mask in state]
                for index, block_mask in enumerate(state):
                    if not block_mask >> item & 1:
                        new_state = [
                            *block_masks[:index],
                            block_masks[index] | conflict_mask,
                            *block_masks[index + 1 :],
                        ]
                        next_states[tuple(sorted(new_state))] += partition_count
                if len(state) < max_blocks:
                    next_states[tuple(sorted([*block_masks, conflict_mask]))] += partition_count
            states = next_states
            if len(states) > _MAX_STATES:
                raise LightningBoundsError(
                    f"Counting the partitions under the pairs in `apart` needs more than {_MAX_STATES:,} states. "
                    "Give fewer pairs, or a smaller `max_blocks`."
                )
        counts = [states[(0,) * block_count] for block_count in range(max_blocks + 1)]
        for _ in unassigned:  # Items without conflicts follow the recurrence of the Stirling numbers.
            counts = [0] + [k * counts[k] + counts[k - 1] for k in range(1, max_blocks + 1)]
        return counts

    def is_feasible(
        self, block: Collection[int], excluded: Collection[int], items: Collection[int], block_count: int
    ) -> bool:
        """Return whether `items` have a conflict-free assignment to at most `block_count` blocks.

        The first block must contain all of `block` and none of `excluded`.
        """
        if not self.num_pairs:
            return True

        def can_assign(order: list[int], assignment: dict[int, int]) -> bool:
            """Return whether backtracking can extend `assignment` (item -> block) to all items of `order`."""
            if len(assignment) == len(order):
                return True
            item = order[len(assignment)]
            conflicting_blocks = {assignment.get(other) for other in self.adjacency[item]}
            used_block_count = max(assignment.values(), default=0) + 1
            block_indices = range(
                item in excluded, 1 if item in block else min(used_block_count + 1, block_count)
            )
            return any(
                can_assign(order, {**assignment, item: index})
                for index in block_indices
                if index not in conflicting_blocks
            )

        return all(
            can_assign([item for item in component if item in items], {}) for component in self._components
        )
