"""Tests that `certify_robustness` runs on the model's device, and synchronizes once per stage and not per batch."""

import numpy as np
import torch

from lightning_bounds._randomness import get_default_generator
from tests.bounds.test_certification import (
    DICT_ROWS,
    EXPECTED,
    DictModule,
    certify,
    make_data,
    make_linear_model,
)
from tests.devices.test_bounds import get_library_syncs


def test_bound_matches_cpu_and_device_generator_is_restored(device):
    model, generator = DictModule().to(device.device), get_default_generator(device.device)
    state = generator.get_state()
    assert certify(model, DICT_ROWS)["lower"][0] == EXPECTED
    assert torch.equal(generator.get_state(), state)
    assert device.calls["linear"] > 10


def test_no_sync_per_batch(device):
    model, data = make_linear_model().to(device.device), make_data(np.linspace(0, 1, 64))

    def count_syncs_and_calls(max_draws):
        device.syncs.clear()
        device.calls.clear()
        certify(model, data, radii=0.4, max_draws=max_draws, batch_size=64)
        return np.array([sum(get_library_syncs(device).values()), device.calls["linear"]])

    count_syncs_and_calls(100)  # Warm-up: some lookup tables are uploaded once.
    extra_syncs, extra_calls = count_syncs_and_calls(1000) - count_syncs_and_calls(100)
    assert extra_syncs <= 2 * 6  # At most six further stages, each with an upload and a download.
    assert extra_calls > 60
