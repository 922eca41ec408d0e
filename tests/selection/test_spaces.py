import copy
import os
import random
import subprocess
import sys
from itertools import combinations, islice

import numpy as np
import pandas as pd
import pytest
from jsonargparse import ArgumentParser
from scipy.special import stirling2

from lightning_bounds.selection import Candidates, Grid, Partitions, Space, Subsets, run_selection
from tests.selection.brute_force import list_partitions, list_subsets


def assert_matches_partial_order(space, expected, contains):
    """Check every method of `space` against the list `expected` and the partial order `contains`."""
    candidates = list(space)
    keys = sorted(map(space.key, expected))

    def have_same_keys(first, second):
        return sorted(map(space.key, first)) == sorted(map(space.key, second))

    assert have_same_keys(candidates, expected)
    assert space.size == len(set(keys)) == len(expected)
    assert candidates == sorted(candidates, key=space.sort_key)
    lower = {space.key(b): [a for a in candidates if a != b and contains(a, b)] for b in candidates}
    covers = {k: [a for a in ns if not any(a in lower[space.key(m)] for m in ns)] for k, ns in lower.items()}
    rng = random.Random(0)
    for candidate in candidates:
        assert have_same_keys(
            [a for a in candidates if space.is_below(a, candidate)], lower[space.key(candidate)]
        )
        assert have_same_keys(space.below(candidate), covers[space.key(candidate)])
        assert have_same_keys(
            space.above(candidate), [b for b in candidates if candidate in covers[space.key(b)]]
        )
        assert all(space.complexity(a) < space.complexity(candidate) for a in lower[space.key(candidate)])
        neighbours = set(map(space.key, space.neighbours(candidate)))
        assert (
            neighbours
            == set(map(space.key, space.random_neighbours(candidate, rng)))
            <= set(keys) - {space.key(candidate)}
        )
        assert space.sample(rng) in candidates
    maximal = [a for a in candidates if not any(a in below for below in lower.values())]
    assert have_same_keys(space.maximal(), maximal)
    assert space.num_maximal == len(maximal)
    assert have_same_keys(space.minimal(), [a for a in candidates if not lower[space.key(a)]])


@pytest.mark.parametrize("seed", range(40))
def test_constrained_subsets_match_definition(seed):
    rng = random.Random(seed)
    items = list(range(rng.randint(3, 7)))
    groups = [rng.sample(items, rng.randint(2, 3)) for _ in range(rng.randint(0, 2))]
    always, max_size = rng.sample(items, rng.randint(0, 1)), rng.randint(1, len(items))
    expected = [
        candidate
        for candidate in list_subsets(items)
        if len(candidate) <= max_size
        and set(always) <= set(candidate)
        and all(len({item in candidate for item in group}) == 1 for group in groups)
    ]
    options = {"groups": groups, "always": always, "max_size": max_size}
    if not expected:
        with pytest.raises(ValueError, match="empty"):
            Subsets(len(items), **options)
    else:
        assert_matches_partial_order(Subsets(len(items), **options), expected, lambda a, b: set(a) <= set(b))


@pytest.mark.parametrize("seed", range(60))
def test_constrained_partitions_match_definition(seed):
    rng = random.Random(seed)
    items = list(range(rng.randint(3, 6)))
    together = [rng.sample(items, 2) for _ in range(rng.randint(0, 1))]
    apart = [rng.sample(items, rng.choice([2, 2, 3])) for _ in range(rng.randint(len(items) // 6, 4))]
    min_blocks, max_blocks = rng.choice([1, 1, 2, 3]), rng.randint(2, 6)

    def count_intersecting_blocks(candidate, group):
        return sum(bool(set(block) & set(group)) for block in candidate)

    expected = [
        candidate
        for candidate in list_partitions(items)
        if min_blocks <= len(candidate) <= max_blocks
        and all(count_intersecting_blocks(candidate, group) == 1 for group in together)
        and all(count_intersecting_blocks(candidate, group) == len(group) for group in apart)
    ]
    options = {"together": together, "apart": apart, "min_blocks": min_blocks, "max_blocks": max_blocks}
    if not expected:
        with pytest.raises(ValueError, match="empty|together and apart"):
            Partitions(len(items), **options)
    else:
        space = Partitions(len(items), **options)
        assert_matches_partial_order(
            space, expected, lambda a, b: all(count_intersecting_blocks(a, block) == 1 for block in b)
        )


def test_grid_and_candidates_match_definition():
    expected = [{"width": w, "layers": layers} for w in (8, 16, 32) for layers in ([4], [4, 4])]
    grid = Grid(width=np.array([8, 16, 32]), layers=[[4], [4, 4]])
    assert_matches_partial_order(grid, expected, lambda a, b: all(a[name] <= b[name] for name in a))
    assert_matches_partial_order(Candidates([1, 4, 9], nested=True), [1, 4, 9], lambda a, b: a <= b)
    assert_matches_partial_order(Candidates([{"a": 1}, "b", None]), [{"a": 1}, "b", None], lambda a, b: False)


class DivisorSpace(Space):
    def __init__(self, complexity=float, candidates=(1, 2, 3, 4, 6, 9, 12)):
        self._complexity, self._divisors = complexity, candidates

    def __iter__(self):
        return iter(self._divisors)

    def complexity(self, candidate):
        return self._complexity(candidate)

    def is_below(self, lower, upper):
        return lower != upper and upper % lower == 0


def test_custom_space_needs_only_three_methods():
    assert_matches_partial_order(DivisorSpace(), [1, 2, 3, 4, 6, 9, 12], lambda a, b: b % a == 0)


@pytest.mark.parametrize(
    ("space", "message"),
    [(DivisorSpace(complexity=lambda n: n % 5), "grow"), (DivisorSpace(candidates=()), "empty")],
)
def test_custom_space_is_validated_before_search(space, message):
    with pytest.raises(ValueError, match=message):
        run_selection(space, "exhaustive", lambda candidates: pytest.fail("scored"))


def test_large_spaces_are_not_enumerated():
    bell = [sum(stirling2(n, k, exact=True) for k in range(1, n + 1)) for n in (29, 30)]
    assert Partitions(30).size == bell[1]
    assert Partitions(30, apart=[(3, 17)]).size == bell[1] - bell[0]
    assert Partitions(30, max_blocks=2).num_maximal == 2**29 - 1
    assert len(list(islice(Partitions(30), 100))) == 100
    assert Subsets(1000).size == 2**1000
    assert list(Subsets(1000).maximal()) == [tuple(range(1000))]
    assert Subsets(100, max_size=3).num_maximal == 100 * 99 * 98 // 6
    # That 0 and 1 must be in different blocks follows only from the constraints on the last variables.
    constrained_space = Partitions(30, apart=[(0, 29), (29, 27), (27, 26), (26, 28), (28, 1)], max_blocks=2)
    assert constrained_space.size == 2**24
    first = next(constrained_space.minimal())
    assert 0 in first[0]
    assert 1 in first[1]
    assert Partitions(20, apart=list(combinations(range(20), 2))).size == 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            "{variables: [a, b, c], groups: [[a, b]], always: [c]}",
            Subsets(list("abc"), groups=[["a", "b"]], always=["c"]),
        ),
        ("{variables: 4, apart: [[0, 1]], max_blocks: 3}", Partitions(4, apart=[(0, 1)], max_blocks=3)),
        ("{axes: {width: [8, 16], rate: [0.1]}}", Grid(width=[8, 16], rate=[0.1])),
        ("{items: [small, large], complexity: [1, 5]}", Candidates(["small", "large"], complexity=[1, 5])),
    ],
)
def test_spaces_load_from_yaml(arguments, expected):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--space", type=Space)
    text = f"space: {{class_path: lightning_bounds.{type(expected).__name__}, init_args: {arguments}}}"
    space = parser.instantiate(parser.parse_string(text)).space
    assert (list(space), repr(space)) == (list(expected), repr(expected))


def test_variable_order_is_preserved():
    space = Subsets(pd.Index(["z", "a", "m"]), always="m")
    assert list(space) == [("m",), ("z", "m"), ("a", "m"), ("z", "a", "m")]
    assert space.columns(("z", "m")) == (0, 2)
    tied = Partitions(np.array(["z", "a", "m"]), together=[["m", "z"]])
    assert list(tied) == [(("z", "a", "m"),), (("z", "m"), ("a",))]
    assert tied.columns((("z", "m"), ("a",))) == ((0, 2), (1,))


def test_custom_complexity_overrides_default():
    costs = [5, 1, 1]
    space = Subsets(3, complexity=lambda candidate: sum(costs[index] for index in candidate))
    result = run_selection(
        space, "exhaustive", lambda candidates: [candidate not in [(0,), (1, 2)] for candidate in candidates]
    )
    assert result.best == (1, 2)


def test_objects_with_equal_repr_keep_distinct_keys_after_deepcopy():
    space = Candidates([object(), object(), lambda: 1, lambda: 2])
    clone = copy.deepcopy(space)
    assert len(set(map(space.key, space))) == len(set(map(space.label, space))) == 4
    assert list(map(clone.key, clone)) == list(map(space.key, space))


@pytest.mark.slow
def test_keys_are_stable_across_processes_without_lightning():
    source = "[Subsets({'b', 'a', 'c'}), Grid(f=[object(), len], n=[1.5, None]), Partitions(['x', 'y'])]"
    keys = f"[(repr(space), list(map(space.key, space))) for space in {source}]"
    program = f"from lightning_bounds.selection import *; print({keys})"
    program += "; import sys; assert 'lightning' not in sys.modules"
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, env=environment)
    assert printed.strip() == str(eval(keys))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: Subsets(0), "variables must be"),
        (lambda: Subsets(2.5), "variables must be"),
        (lambda: Subsets([]), "empty"),
        (lambda: Subsets(["a", "a"]), "repeat"),
        (lambda: Subsets(3, always=[3]), r"`always` names \[3\]"),
        (lambda: Subsets(3, groups=[0, 1]), "list of lists"),
        (lambda: Subsets(3, complexity=lambda candidate: -len(candidate)), "grow strictly"),
        (lambda: Subsets(50, complexity=lambda candidate: min(len(candidate), 30)), "grow strictly"),
        (lambda: Partitions(3, together=[[0, 1], [1, 2]], apart=[[0, 2]]), "together and apart"),
        (lambda: Partitions(3, apart=[[0, 0]]), "two different"),
        (lambda: Partitions(5000), "max_blocks"),
        (lambda: Grid(), "empty"),
        (lambda: Grid(width=[]), "'width'.*empty"),
        (lambda: Grid(width=3), "'width'.*list"),
        (lambda: Grid(kind="relu"), "'kind'.*list"),
        (lambda: Grid(width=[1, 1]), "twice"),
        (lambda: Grid(width=[2, 1], complexity=lambda candidate: candidate["width"]), "grow strictly"),
        (lambda: Candidates([1, 2], complexity=[1]), "1 numbers for 2"),
        (lambda: Candidates([1, 2], complexity=[1, float("nan")]), "nan"),
    ],
)
def test_invalid_spaces_are_rejected(factory, message):
    with pytest.raises(ValueError, match=message):
        factory()
