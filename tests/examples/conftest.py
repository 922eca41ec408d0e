import gzip
import sys
from pathlib import Path

import numpy as np
import pytest

# The examples import each other by name, as they do when they are run.
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))


@pytest.fixture
def tiny_fashion(tmp_path):
    """Return a directory of 700 noise images in Fashion-MNIST's format, whose bright row usually encodes the label."""
    rng = np.random.default_rng(0)
    for split, size in [("train", 600), ("t10k", 100)]:
        labels = rng.integers(3, size=size, dtype=np.uint8)
        images = rng.integers(100, size=(size, 28, 28), dtype=np.uint8)
        images[np.arange(size), 9 * np.where(rng.random(size) < 0.3, rng.permutation(labels), labels)] = 255
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16) + images.tobytes(), 1)
        )
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(bytes(8) + labels.tobytes(), 1)
        )
    return str(tmp_path)
