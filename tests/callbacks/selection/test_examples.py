"""Smoke tests of the two model selection examples, at a small size."""

import gzip
import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr("os.environ", dict(os.environ))  # seed_everything writes to it.
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        output = capsys.readouterr().out
        return output, float(re.search(r"loss is at most ([\d.]+)", output)[1])

    return run


def test_select_variables(run_example):
    output, bound = run_example("select_variables.py", "--max-size", 1, "--epochs", 3)
    assert "Scored 11 of 11 nodes" in output
    assert bound < 0.25


@pytest.mark.slow
def test_select_architecture_on_synthetic_images(run_example, tmp_path):
    labels = np.random.default_rng(0).integers(10, size=400, dtype=np.uint8)
    for seed, split in enumerate(("train", "t10k")):
        images = np.random.default_rng(seed).integers(9, size=(400, 28, 28), dtype=np.uint8)
        images[np.arange(400), labels] = 255
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    output, bound = run_example(
        "select_architecture.py", "--data", tmp_path, "--train", 500, "--validation", 300
    )
    assert "Scored 9 of 9 nodes" in output
    assert bound < 0.1
