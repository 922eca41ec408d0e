"""The partition lattice."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, combinations, product

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.selection.spaces._conflicts import ConflictGraph
from lightning_bounds.selection.spaces._space import BuiltInSpace, Node
from lightning_bounds.selection.spaces._variables import Variable, VariableIndex

_MAX_COUNTING_STEPS = 2**21

# In this module a block is a sorted tuple of unit indices. A unit is a set of variables that `together` joins.
Block = tuple[int, ...]
# (units to move, source block index, target block index). A target one past the last block creates a new block.
UnitMove = tuple[Block, int, int]


class Partitions(BuiltInSpace):
    """Partitions of the variables, from one block at the bottom to single variables at the top.

    The variables of a block share one parameter. A candidate is a sorted tuple of sorted tuples, and
    its complexity is its number of blocks.

    Args:
        variables: The number of variables (or points of a finite domain), or their names.
        together: Lists of variables that always share a block.
        apart: Lists of variables of which no two share a block.
        min_blocks: The minimum number of blocks in a candidate.
        max_blocks: The maximum number of blocks in a candidate.
        complexity: `candidate -> number`, instead of the number of blocks. It must increase along the order.

    Raises:
        ValueError: If a name is unknown or repeated, or no candidate meets the constraints.

    Example:
        >>> Partitions(16).size
        10480142147
        >>> list(Partitions(["a", "b", "c"], apart=[("a", "c")], max_blocks=2))
        [(('a',), ('b', 'c')), (('a', 'b'), ('c',))]
    """

    def __init__(
        self,
        variables: int | Sequence[Variable],
        *,
        together: Sequence[Sequence[Variable]] = (),
        apart: Sequence[Sequence[Variable]] = (),
        min_blocks: int | None = None,
        max_blocks: int | None = None,
        complexity: Callable[[Node], float] | None = None,
    ) -> None:
        self._variables = VariableIndex(variables)
        self.variables: tuple[Variable, ...] = self._variables.names
        self.units = self._variables.merge_groups(self._variables.get_index_lists(together, "together"))
        self._all_units = tuple(range(len(self.units)))
        self._unit_index_by_name = {
            self.variables[index]: unit_index for unit_index, unit in enumerate(self.units) for index in unit
        }
        self._apart = [
            list(self._variables.get_names(indices))
            for indices in self._variables.get_index_lists(apart, "apart")
        ]
        self.conflicts = ConflictGraph(len(self.units), self._find_conflicting_units())

        self.min_blocks, self.max_blocks = min_blocks, max_blocks
        min_block_count = 1 if min_blocks is None else checks.validate_count("min_blocks", min_blocks)
        max_block_count = len(self.units)
        if max_blocks is not None:
            max_block_count = min(max_block_count, checks.validate_count("max_blocks", max_blocks))
        if len(self.units) * max_block_count > _MAX_COUNTING_STEPS:
            raise LightningBoundsError(
                f"Partitions of {len(self.units):,} variables into up to {max_block_count:,} blocks are too many to "
                "count: variables x blocks may be at most 2^21. Give `max_blocks` or `together`."
            )
        self._partition_counts = self.conflicts.count_partitions(max_block_count)
        self.block_counts = [
            block_count
            for block_count in range(min_block_count, max_block_count + 1)
            if self._partition_counts[block_count]
        ]
        if not self.block_counts:
            raise LightningBoundsError(f"{self!r} is empty: no partition meets all of its constraints.")
        super().__init__(complexity)

    def __repr__(self) -> str:
        return self._format_repr(
            self._variables,
            together=[list(self._variables.get_names(unit)) for unit in self.units if len(unit) > 1],
            apart=self._apart,
            min_blocks=self.min_blocks,
            max_blocks=self.max_blocks,
        )

    def columns(self, node: Node) -> tuple[tuple[int, ...], ...]:
        """Return the indices of the variables in each block of `node`."""
        if self._variables.names_are_indices:
            return tuple(node)
        return tuple(tuple(self._variables.index_by_name[name] for name in block) for block in node)

    def node_of_units(self, blocks: Iterable[Iterable[int]]) -> Node:
        """Return the candidate for `blocks`, each of which holds indices into `units`."""
        variable_indices = [
            sorted([index for unit in block for index in self.units[unit]]) for block in blocks
        ]
        return tuple([self._variables.get_names(block) for block in sorted(variable_indices)])

    def __iter__(self) -> Iterator[Node]:
        """Yield every valid partition, by increasing number of blocks."""
        return chain.from_iterable(map(self._iterate_with_block_count, self.block_counts))

    @property
    def size(self) -> int:
        """The number of partitions that meet the constraints, counted without enumerating them."""
        return sum(self._partition_counts[block_count] for block_count in self.block_counts)

    def is_below(self, lower: Node, upper: Node) -> bool:
        """Return whether `upper` strictly refines `lower`, so that each of its blocks lies within one of `lower`."""
        block_index_by_name = {name: index for index, block in enumerate(lower) for name in block}
        return len(lower) < len(upper) and all(
            len({block_index_by_name[name] for name in block}) == 1 for block in upper
        )

    def above(self, node: Node) -> Iterator[Node]:
        """Yield each split of one block of `node` in two. A block of m variables has 2^(m-1) - 1 splits."""
        blocks = self._get_unit_blocks(node)
        if len(blocks) < self.block_counts[-1]:
            for index, block in enumerate(blocks):
                for halves in self._partition_units(block, 2):
                    yield self.node_of_units([*blocks[:index], *halves, *blocks[index + 1 :]])

    def below(self, node: Node) -> Iterator[Node]:
        """Yield each partition that merges two blocks of `node`."""
        blocks = self._get_unit_blocks(node)
        return (
            self.node_of_units(self._apply_move(blocks, *merge)) for merge in self._iterate_merges(blocks)
        )

    def neighbours(self, node: Node) -> list[Node]:
        """Return each partition that merges two blocks of `node`, or moves one variable to another or a new block.

        Unlike the splits, these are polynomially many, and they connect candidates of equal complexity.
        """
        blocks = self._get_unit_blocks(node)
        return list(
            dict.fromkeys(
                self.node_of_units(self._apply_move(blocks, *move)) for move in self._iterate_moves(blocks)
            )
        )

    def random_neighbours(self, node: Node, rng: random.Random) -> Iterator[Node]:
        """Lazily yield the `neighbours` of `node`, possibly with repeats, in an order drawn from `rng`."""
        blocks = self._get_unit_blocks(node)
        moves = list(self._iterate_moves(blocks))
        return (self.node_of_units(self._apply_move(blocks, *move)) for move in rng.sample(moves, len(moves)))

    def minimal(self) -> Iterator[Node]:
        """Yield the partitions in which no two blocks can be merged without violating `min_blocks` or `apart`."""
        yield from self._iterate_with_block_count(self.block_counts[0])
        for block_count in self.block_counts[1:]:
            # With this many conflicts, every merge of two blocks could be forbidden.
            if block_count * (block_count - 1) // 2 <= self.conflicts.num_pairs:
                yield from (
                    candidate
                    for candidate in self._iterate_with_block_count(block_count)
                    if not any(self.below(candidate))
                )

    def maximal(self) -> Iterator[Node]:
        """Yield the partitions with the largest allowed number of blocks."""
        return self._iterate_with_block_count(self.block_counts[-1])

    @property
    def num_maximal(self) -> int:
        """The number of partitions with the largest allowed number of blocks."""
        return self._partition_counts[self.block_counts[-1]]

    def sample(self, rng: random.Random) -> Node:
        """Return a partition with a random number of blocks and randomly moved variables. It is not uniform."""
        blocks = list(next(self._partition_units(self._all_units, rng.choice(self.block_counts))))
        for unit in rng.sample(self._all_units, len(self.units)):
            source = next(index for index, block in enumerate(blocks) if unit in block)
            target = rng.randrange(len(blocks))
            if len(blocks[source]) > 1 and self.conflicts.can_join([unit], blocks[target]):
                blocks = self._apply_move(blocks, (unit,), source, target)
        return self.node_of_units(blocks)

    def sort_key(self, node: Node) -> tuple[int, tuple[Block, ...]]:
        """Return the number of blocks of `node`, and its blocks as tuples of indices into `units`."""
        return len(node), tuple(self._get_unit_blocks(node))

    def label(self, node: Node) -> str:
        """Return `node` as text, such as `a, b | c`."""
        return " | ".join(", ".join(map(str, block)) for block in node)

    def _compute_default_complexity(self, candidate: Node) -> int:
        """Return the number of blocks of `candidate`."""
        return len(candidate)

    def _find_conflicting_units(self) -> set[tuple[int, int]]:
        """Return the pairs of unit indices that `apart` separates. Raise if `apart` contradicts `together`."""
        pairs = set()
        for names in self._apart:
            if len(names) < 2:
                raise LightningBoundsError(f"Each list in `apart` needs two different variables: {names}.")
            for first, second in combinations(names, 2):
                first_unit, second_unit = self._unit_index_by_name[first], self._unit_index_by_name[second]
                if first_unit == second_unit:
                    raise LightningBoundsError(
                        f"{first!r} and {second!r} are kept both together and apart: "
                        "drop one of the two constraints."
                    )
                pairs.add((min(first_unit, second_unit), max(first_unit, second_unit)))
        return pairs

    def _get_unit_blocks(self, candidate: Node) -> list[Block]:
        """Return the blocks of `candidate` as sorted tuples of indices into `units`, the variables or their groups."""
        return [tuple(sorted({self._unit_index_by_name[name] for name in block})) for block in candidate]

    def _iterate_with_block_count(self, block_count: int) -> Iterator[Node]:
        """Yield, in order, each candidate with exactly `block_count` blocks."""
        partitions = self._partition_units(self._all_units, block_count)
        units_are_names = self._variables.names_are_indices and len(self.units) == len(self.variables)
        return partitions if units_are_names else map(self.node_of_units, partitions)

    def _iterate_merges(self, blocks: list[Block]) -> Iterator[UnitMove]:
        """Yield each move that merges two of `blocks` without violating `apart` or `min_blocks`.

        A move is `(units to move, source block index, target block index)`.
        """
        if len(blocks) > self.block_counts[0]:
            for target, source in combinations(range(len(blocks)), 2):
                if self.conflicts.can_join(blocks[source], blocks[target]):
                    yield blocks[source], source, target

    def _iterate_moves(self, blocks: list[Block]) -> Iterator[UnitMove]:
        """Yield each valid merge, and each valid move of one unit to another block or a new one.

        A unit is a variable, or a group that `together` joins. A move is `(units, source block index, target block
        index)`, where the target `len(blocks)` is a new block.
        """
        yield from self._iterate_merges(blocks)
        targets = [*blocks, ()] if len(blocks) < self.block_counts[-1] else blocks
        for source, block in enumerate(blocks):
            if len(block) > 1:  # Moving a block's only unit is a merge.
                for unit, target in product(block, range(len(targets))):
                    if target != source and self.conflicts.can_join([unit], targets[target]):
                        yield (unit,), source, target

    @staticmethod
    def _apply_move(blocks: list[Block], units: Block, source: int, target: int) -> list[Block]:
        """Return `blocks` with `units` moved from the block `source` to the block `target`, without empty blocks.

        `source` and `target` are indices into `blocks`, and the target `len(blocks)` creates a new block.
        """
        moved = [*blocks, ()]
        moved[source] = tuple([unit for unit in blocks[source] if unit not in units])
        moved[target] += units
        return [block for block in moved if block]

    def _partition_units(self, units: Block, block_count: int) -> Iterator[tuple[Block, ...]]:
        """Yield, in order, each valid partition of `units` into `block_count` blocks."""
        if block_count == 1:
            yield (units,)
        elif block_count == len(units):
            yield tuple((unit,) for unit in units)
        elif block_count < len(units):
            for first_block, remaining_units in self._iterate_first_blocks(units, block_count):
                for other_blocks in self._partition_units(remaining_units, block_count - 1):
                    yield first_block, *other_blocks

    def _iterate_first_blocks(self, units: Block, block_count: int) -> Iterator[tuple[Block, Block]]:
        """Yield, in order, `(block, remaining units)` for each possible first block of a partition of `units`.

        The block holds `units[0]`, and the remaining units have a valid partition into `block_count - 1` blocks.
        """
        pending: list[tuple[Block, Block, Block]] = [(units[:1], (), units[1:])]
        while pending:
            block, skipped, undecided = pending.pop()
            remaining_units = skipped + undecided
            if self.conflicts.is_feasible(block, remaining_units, units, block_count):
                yield block, remaining_units
            if len(remaining_units) >= block_count and self.conflicts.is_feasible(
                block, skipped, units, block_count
            ):
                for index in reversed(range(len(undecided))):
                    extended_block = (*block, undecided[index])
                    pending.append((extended_block, skipped + undecided[:index], undecided[index + 1 :]))
