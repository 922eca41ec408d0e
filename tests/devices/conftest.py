import os

import pytest
import torch

from tests.devices.real import monitor_real_device
from tests.devices.simulated import simulate_device

# Required by cuBLAS in deterministic mode.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(params=["cuda", "mps"])
def device(request):
    """Yield a monitor of each device type, with `device_type`, `device`, and the counters `calls` and `syncs`.

    CUDA is real if it is available. Otherwise the devices are simulated.
    """
    is_real = request.param == "cuda" and torch.cuda.is_available()
    if not is_real and (torch.cuda.is_available() or torch.backends.mps.is_available()):
        pytest.skip("a device cannot be simulated beside a real one")
    with monitor_real_device() if is_real else simulate_device(request.param) as monitor:
        yield monitor
