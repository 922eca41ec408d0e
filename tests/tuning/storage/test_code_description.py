"""Tests that a description of code changes with its source and constants, and with nothing else."""

import sys
from pathlib import Path

import pytest

from lightning_bounds.tuning.introspection._descriptions import compute_digest
from lightning_bounds.tuning.storage._code_description import CodeDescriber
from tests.tuning.helpers.sources import run_program

PROGRAM = """
VALUES = {{0: 1, -1: 1, 300: 1, None: 1, "key": 1}}

class Counter:
    count = 1

    @classmethod
    def update(cls, value):
        {statement}
        return cls.count, VALUES[0], VALUES[-1], VALUES[300], VALUES[None], VALUES["key"]
"""


def create_namespace(statement):
    return run_program(PROGRAM.format(statement=statement))


def describe_code(roots):
    describer = CodeDescriber("program")
    descriptions = describer.describe_code(roots)
    assert describer.has_all_source
    return descriptions


@pytest.mark.parametrize("operator", ["=", "+="])
@pytest.mark.parametrize(
    "target", ["cls.count", "VALUES[0]", "VALUES[-1]", "VALUES[300]", "VALUES[None]", "VALUES['key']"]
)
def test_counter_update_does_not_change_description(target, operator):
    counter = create_namespace(f"{target} {operator} value")["Counter"]
    expected = describe_code([counter])
    assert counter.update(5) != (1,) * 6
    assert describe_code([counter]) == expected


@pytest.mark.parametrize("key", [0, 300, "key"])
def test_chained_assignment_of_key_does_not_hide_entry(key):
    namespace = create_namespace(f"first = second = {key!r}")
    before = describe_code([namespace["Counter"]])
    namespace["VALUES"][key] = 2
    assert describe_code([namespace["Counter"]]) != before


MODEL = """
import dataclasses, enum, functools, math, typing

LATE_EPOCH = 50

@dataclasses.dataclass(frozen=True)
class Config:
    gain: float = 1.5

class Pair(typing.NamedTuple):
    first: int

class Mode(enum.Enum):
    SUM = 1

@functools.cache
def compute_scale(epoch):
    return math.sqrt(2) if epoch > 7 else 1

class Model:
    def __init__(self):
        super().__init__()
        self.config = Config(), Pair(1), Mode.SUM

    @property
    def name(self) -> str:
        import os
        return f"{self.config!r:>{9}} {os.sep}"

    def step(self, epoch, values):
        return [value * compute_scale(epoch) for value in values if epoch < LATE_EPOCH]

unused, penalty = (lambda x: x + 3), (lambda x: x - 4)
"""


def describe_model(source, origin="file"):
    namespace = run_program(source, origin)
    return describe_code([namespace["Model"], namespace["penalty"]])


@pytest.mark.parametrize("origin", ["file", "notebook"])
def test_description_is_equal_on_every_python(origin):
    assert compute_digest(describe_model(MODEL, origin)) == "c0e28072c3392b6e59604593"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("class Model:", "# A comment.\n\n\nclass Model:"),
        ("values):", 'values: list):\n        "A docstring."'),
        ("math.sqrt(2) if", "math.sqrt(\n        (2),\n    ) if"),
        ("x + 3", "x + 5"),
    ],
)
def test_description_ignores_formatting_and_unused_code(old, new):
    assert old in MODEL
    assert describe_model(MODEL.replace(old, new)) == describe_model(MODEL)


@pytest.mark.parametrize("origin", ["file", "notebook"])
@pytest.mark.parametrize(
    ("old", "new"), [("> 7", "> 0"), ("> 7", ">= 7"), ("= 50", "= 51"), ("x - 4", "x * 4")]
)
def test_description_changes_with_code(old, new, origin):
    assert describe_model(MODEL.replace(old, new), origin) != describe_model(MODEL, origin)


def test_file_edited_after_import_is_not_taken_as_source():
    function = run_program(MODEL)["compute_scale"]
    Path(function.__wrapped__.__code__.co_filename).write_text(MODEL.replace("> 7", "> 9"))
    describer = CodeDescriber("program")
    describer.describe_code([function])
    assert not describer.has_all_source


@pytest.mark.parametrize(
    "mapping", ["types.MappingProxyType", *(["frozendict"] * (sys.version_info >= (3, 15)))]
)
def test_entry_of_immutable_mapping_changes_description(mapping):
    def describe_rate(rate):
        source = f"import types\nVALUES = {mapping}(dict(rate={rate}))\nget_rate = lambda: VALUES['rate']\n"
        return describe_code([run_program(source)["get_rate"]])

    assert describe_rate(0.1) == describe_rate(0.1) != describe_rate(0.2)
