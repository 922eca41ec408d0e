"""Dynamic programming for the set partition that minimises a sum of block costs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import ClassVar

import numpy as np

from lightning_bounds.selection._history import History
from lightning_bounds.selection._searches import Search
from lightning_bounds.selection._selection_rules import compute_tie_limit
from lightning_bounds.selection.learners._learner import build_membership_matrix
from lightning_bounds.selection.spaces import Partitions, Space

MAX_UNITS = 18
MAX_TIES = 1000


class PartitionSolver:
    """A solver for the minimum-cost partitions of d items into each number of blocks, in O(d 3^d) steps.

    Args:
        costs: The cost of each of the 2^d blocks, indexed by bitmask: item i is `1 << i`. `inf` forbids a block.
        max_blocks: The maximum number of blocks.
    """

    def __init__(self, costs: np.ndarray, max_blocks: int) -> None:
        self._costs, self._all_items = costs, len(costs) - 1
        num_items = self._all_items.bit_length()
        # _min_costs[s, k] is the minimum cost of the set s in k blocks. The first block always holds item 0,
        # so only sets without it are looked up, and s is a bitmask of the items from 1 on.
        self._min_costs = np.full((len(costs) // 2, max_blocks), np.inf)
        self._min_costs[0, 0] = 0
        for first_item in range(num_items - 1, 0, -1):
            later_item_count = num_items - 1 - first_item
            shape = (*[2] * later_item_count, max_blocks)
            costs_without_first = (
                self._min_costs[:: 1 << first_item]
                .reshape(shape)[..., : min(later_item_count + 1, max_blocks - 1)]
                .copy()
            )
            costs_with_first = np.full_like(costs_without_first, np.inf)
            for other_items, cost in enumerate(costs[1 << first_item :: 2 << first_item]):
                if cost < np.inf:
                    bits = [other_items >> bit & 1 for bit in reversed(range(later_item_count))]
                    superset_costs = costs_with_first[tuple(1 if bit else slice(None) for bit in bits)]
                    np.minimum(
                        superset_costs,
                        costs_without_first[tuple(0 if bit else slice(None) for bit in bits)] + cost,
                        out=superset_costs,
                    )
            self._min_costs[1 << first_item - 1 :: 1 << first_item, 1 : costs_without_first.shape[-1] + 1] = (
                costs_with_first.reshape(1 << later_item_count, -1)
            )

    def compute_min_cost(self, block_count: int) -> float:
        """Return the minimum cost of a partition into `block_count` blocks."""
        return float(self._compute_first_block_costs(self._all_items, block_count)[1].min())

    def iterate_best_partitions(self, block_count: int) -> Iterator[list[list[int]]]:
        """Yield every minimum-cost partition into `block_count` blocks, in lexicographic order."""
        return self._iterate_partitions(
            self._all_items, block_count, compute_tie_limit(self.compute_min_cost(block_count), 0.0)
        )

    def _iterate_partitions(
        self, items: int, block_count: int, cost_limit: float
    ) -> Iterator[list[list[int]]]:
        """Yield each partition of the bitmask `items` into `block_count` blocks that costs at most `cost_limit`."""
        if block_count == 0:
            yield []
            return
        blocks, total_costs = self._compute_first_block_costs(items, block_count)
        for block_items, block in sorted(
            (_decode_bitmask(block), block) for block in blocks[total_costs <= cost_limit].tolist()
        ):
            for other_blocks in self._iterate_partitions(
                items ^ block, block_count - 1, cost_limit - self._costs[block]
            ):
                yield [block_items, *other_blocks]

    def _compute_first_block_costs(self, items: int, block_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each block that holds the first of `items`, and the minimum cost of a partition with that block.

        `items` and the blocks are bitmasks. The partitions are those of `items` into `block_count` blocks.
        """
        first_item, *other_items = _decode_bitmask(items)
        blocks = np.array([1 << first_item])
        for item in other_items:
            blocks = np.concatenate([blocks, blocks | 1 << item])
        return blocks, self._costs[blocks] + self._min_costs[(items ^ blocks) >> 1, block_count - 1]


@dataclass(frozen=True, kw_only=True)
class DynamicProgramme(Search):
    """An exact search that scores the best partition for each number of blocks, and the ties that a rule can select.

    Args:
        block_risks: Maps a membership matrix of shape (blocks, variables) to each block's contribution to the risk.
    """

    block_risks: Callable[[np.ndarray], np.ndarray] = field(repr=False)
    finds_minimum: ClassVar[bool] = True

    def run(self, space: Space, history: History) -> None:
        """Find the best partitions for each number of blocks by dynamic programming, and score them in `history`."""
        assert isinstance(space, Partitions)
        solver = PartitionSolver(self._compute_block_costs(space), space.block_counts[-1])
        costs = {block_count: solver.compute_min_cost(block_count) for block_count in space.block_counts}
        # A rule selects the fewest blocks within a risk limit, so it can only select a count that beats every
        # smaller count. Those counts need all their ties, and the others only one row in the table.
        min_cost = np.inf
        for block_count, cost in costs.items():
            max_ties = MAX_TIES if compute_tie_limit(cost, 0.0) < min_cost else 1
            history.score_new(
                map(space.node_of_units, islice(solver.iterate_best_partitions(block_count), max_ties))
            )
            min_cost = min(min_cost, cost)

    def _compute_block_costs(self, space: Partitions) -> np.ndarray:
        """Return the risk of every set of `space.units` as a block, by bitmask, with `inf` if `apart` forbids it."""
        bitmasks = np.arange(1 << len(space.units))
        unit_membership = build_membership_matrix(space.units, len(space.variables))
        costs = np.concatenate(
            [
                self.block_risks((chunk[:, None] >> np.arange(len(space.units)) & 1) @ unit_membership)
                for chunk in np.array_split(bitmasks, len(bitmasks) // 4096 + 1)
            ]
        )
        for unit, conflicting_units in enumerate(space.conflicts.adjacency):
            for other_unit in conflicting_units:
                costs[(bitmasks >> unit) & (bitmasks >> other_unit) & 1 == 1] = np.inf
        return costs


def _decode_bitmask(bitmask: int) -> list[int]:
    """Return the indices of the set bits of `bitmask`, in increasing order."""
    return [item for item in range(bitmask.bit_length()) if bitmask >> item & 1]
