import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    """Run each test in its own temporary directory, with Lightning's info messages disabled."""
    monkeypatch.chdir(tmp_path)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture
def seeded_torch():
    """Seed torch's global generator, so that a test does not depend on those that ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def disable_speed_fallback(monkeypatch):
    """Disable the fallback for slow stacks, so that the executor of a test does not depend on machine load."""
    monkeypatch.setattr(
        "lightning_bounds.tuning.executors.vectorized._equivalence_check._TOLERATED_SECONDS", float("inf")
    )
