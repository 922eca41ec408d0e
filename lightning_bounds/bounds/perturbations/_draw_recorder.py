"""Detection of the random draws that all samples of a batch share."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_bounds._randomness import build_restore_callback, get_cpu_rng_state, get_default_generator
from lightning_bounds.data._batches import iter_arrays
from lightning_bounds.scoring._replica import get_active_replica


class DrawRecorder(TorchDispatchMode):
    """Observes the random draws of a call on a batch of `sample_count` samples on `device`.

    Attributes:
        has_draw: Whether torch has drawn a random tensor.
        has_shared_draw: Whether there was any draw other than a torch tensor with a row for each sample.
    """

    def __init__(self, sample_count: int, device: torch.device) -> None:
        super().__init__()
        self._sample_count, self._device = sample_count, device
        self.has_draw = self.has_shared_draw = False

    def record_call[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(*arguments)`. A replica must be active."""
        if self._sample_count == 1:
            return function(*arguments)
        generators = [
            item for item in get_active_replica().generators if not isinstance(item, torch.Generator)
        ]

        def describe_host_state() -> tuple[object, ...]:
            return *get_cpu_rng_state()[:2], repr([build_restore_callback(item).args for item in generators])

        state = describe_host_state()
        with self:
            result = function(*arguments)
        self.has_shared_draw |= describe_host_state() != state
        return result

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        # Attention and recurrent layers have the tag even if they have no dropout, so the states are compared.
        generators = [torch.default_generator, get_default_generator(self._device), kwargs.get("generator")]
        states = [(generator, generator.get_state()) for generator in generators if generator is not None]
        result = func(*args, **kwargs)
        if not all(torch.equal(generator.get_state(), state) for generator, state in states):
            self.has_draw = True
            self.has_shared_draw |= next(iter_arrays(result)).shape[:1] != (self._sample_count,)
        return result
