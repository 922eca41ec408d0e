"""A monitor of a real CUDA device, with the same interface as `SimulatedDevice`."""

import warnings
from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.devices.simulated import get_caller_location

_SYNC_WARNING = "called a synchronizing CUDA operation"


class RealDevice(TorchFunctionMode):
    device_type, device, is_simulated = "cuda", torch.device("cuda", 0), False

    def __init__(self):
        super().__init__()
        self.syncs, self.calls = Counter(), Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in tree_leaves(args)):
            self.calls[getattr(func, "__name__", "")] += 1
        enable_sync_warnings()
        return func(*args, **(kwargs or {}))


def enable_sync_warnings():
    """Put the filter for torch's synchronization warning first, because a search suppresses its jobs' warnings."""
    action, message, *_ = warnings.filters[0] if warnings.filters else (None, None)
    if action != "always" or message is None or _SYNC_WARNING not in message.pattern:
        warnings.filterwarnings("always", f".*{_SYNC_WARNING}")


@contextmanager
def monitor_real_device():
    mode, show_warning = RealDevice(), warnings.showwarning

    def record_sync(message, *args, **kwargs):
        if _SYNC_WARNING in str(message):
            mode.syncs[get_caller_location(__file__, warnings.simplefilter.__code__.co_filename)] += 1
        else:
            show_warning(message, *args, **kwargs)

    with warnings.catch_warnings(), mode:
        warnings.showwarning = record_sync
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield mode
        finally:
            torch.cuda.set_sync_debug_mode("default")
