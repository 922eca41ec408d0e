"""Seeding, saving and restoring random generators, to isolate the package's draws from the user's."""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds._traversal import traverse

# Limits of the search for generators in a dataset or sampler: nesting depth, and length of a container.
_MAX_SEARCH_DEPTH, _MAX_CONTAINER_LENGTH = 10, 32
_MAX_PERMUTATION_LENGTH = 2**21
_LEAF_TYPES = (Tensor, np.ndarray, str, type, ModuleType)
GENERATOR_TYPES = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)

CpuRngState = tuple[tuple[Any, ...], tuple[Any, ...], bytes]


def derive_seed(*parts: object) -> int:
    """Return a 32-bit seed that depends only on ``repr(parts)``, and so is equal in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big")


def seed_generators(seed: int, extra_generators: Sequence[object] | None = None) -> None:
    """Seed the global CPU generators, and the torch generators in ``extra_generators`` (by default, the GPU's).

    ``seed_everything`` would overwrite the run's environment variables, and ``torch.manual_seed`` would seed every GPU.
    """
    random.seed(seed)
    np.random.seed(seed)
    for index, generator in enumerate(
        [torch.default_generator, *(extra_generators or _get_device_generators(None))]
    ):
        if isinstance(generator, torch.Generator | _MPSGenerator):
            generator.manual_seed((seed + index * 0x85EBCA6B) % 2**32)


def reseed_generators(generators: Sequence[object], seed: int) -> None:
    """Seed each of ``generators``, from :func:`find_generators`, with a distinct seed derived from ``seed``."""
    for index, generator in enumerate(generators):
        derived_seed = derive_seed(seed, index)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(derived_seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(derived_seed)
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(derived_seed)


@dataclass(frozen=True)
class GlobalRngState:
    """A snapshot of the global CPU generators and of the current device's generator."""

    cpu: CpuRngState
    devices: tuple[bytes, ...]

    @classmethod
    def capture(cls) -> "GlobalRngState":
        """Return the current state of Python's, NumPy's and torch's global generators, including the current GPU's."""
        device_generators: list[Any] = _get_device_generators(None)
        return cls(
            get_cpu_rng_state(),
            tuple(generator.get_state().numpy().tobytes() for generator in device_generators),
        )

    def restore(self) -> None:
        """Set the global CPU generators and the current GPU's generator to this snapshot."""
        set_cpu_rng_state(self.cpu)
        device_generators: list[Any] = _get_device_generators(None)
        for generator, state in zip(device_generators, self.devices, strict=False):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def get_cpu_rng_state() -> CpuRngState:
    """Return the state of the global CPU generators, as a value that can be compared and sent to a worker."""
    algorithm, keys, *remaining_state = np.random.get_state()
    return (
        random.getstate(),
        (algorithm, bytes(keys), *remaining_state),
        torch.get_rng_state().numpy().tobytes(),
    )


def set_cpu_rng_state(state: CpuRngState) -> None:
    """Set the global CPU generators to a ``state`` from :func:`get_cpu_rng_state`."""
    python_state, (algorithm, keys, position, has_gauss, gauss), torch_state = state
    random.setstate(python_state)
    np.random.set_state((algorithm, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))
    torch.set_rng_state(torch.frombuffer(bytearray(torch_state), dtype=torch.uint8))


@contextmanager
def isolate_rng(seed: int, *owners: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators and the torch generators in ``owners`` for a block, then restore their states.

    ``owners`` are objects, such as datasets, whose attributes are searched for generators. Their NumPy and Python
    generators are restored too, but not seeded. ``device`` selects the GPU, by default the current one.
    """
    extra_generators = [*_get_device_generators(device), *find_generators(*owners)]
    restore_callbacks = [
        partial(set_cpu_rng_state, get_cpu_rng_state()),
        *map(build_restore_callback, extra_generators),
    ]
    # The offset separates these streams from those of a user who seeds with a small number.
    seed_generators((seed + 0x9E3779B9) % 2**32, extra_generators)
    try:
        yield
    finally:
        for restore_state in restore_callbacks:
            restore_state()


class _MPSGenerator:
    """An adapter from ``torch.Generator``'s methods to ``torch.mps``, which does not expose its generator."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Return the ``torch.mps`` function for the generator method ``name``: ``get_rng_state`` for ``get_state``."""
        return getattr(torch.mps, name.replace("_state", "_rng_state"))


def _get_device_generators(device: torch.device | None) -> list[object]:
    """Return a list with the default CUDA or MPS generator, or an empty list if neither backend is active.

    For CUDA it is the generator of ``device`` if that is a GPU with an index, and otherwise of the current GPU.
    """
    if torch.cuda.is_initialized():
        index = device.index if device is not None and device.type == "cuda" else None
        return [torch.cuda.default_generators[torch.cuda.current_device() if index is None else index]]
    return [_MPSGenerator()] if torch.backends.mps.is_available() else []


def get_default_generator(device: torch.device) -> Any:
    """Return torch's default generator for ``device``."""
    return torch.default_generator if device.type == "cpu" else _get_device_generators(device)[0]


def sample_subset(items: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return a sorted random subset of at most ``size`` of ``items``.

    The result is the same in every release, because NumPy has frozen the streams of ``RandomState``.
    """
    if len(items) > max(_MAX_PERMUTATION_LENGTH, 8 * size):
        # Take the first ``size`` distinct draws with replacement, in time proportional to ``size``.
        distinct_indices, first_occurrences = np.unique(
            np.random.RandomState(seed).randint(len(items), size=2 * size + 64), return_index=True
        )
        return (items if (items[1:] >= items[:-1]).all() else np.sort(items))[
            np.sort(distinct_indices[np.argsort(first_occurrences)[:size]])
        ]
    return np.sort(np.random.RandomState(seed).permutation(np.sort(items))[:size])


def find_generators(*owners: object, max_depth: int = _MAX_SEARCH_DEPTH) -> list[object]:
    """Return the random generators that are reachable from ``owners`` through attributes and small containers."""
    return [
        value for value in traverse(owners, _get_possible_owners, max_depth) if is_seedable_generator(value)
    ]


def is_seedable_generator(value: object) -> bool:
    """Return whether ``value`` is a random generator whose state can be saved and set."""
    return isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)


def _get_possible_owners(value: object) -> Iterable[object]:
    """Return the attributes or items of ``value`` that may hold a random generator."""
    if isinstance(value, (*_LEAF_TYPES, *GENERATOR_TYPES)):
        return ()
    if not isinstance(value, list | tuple | dict):
        return getattr(value, "__dict__", {}).values()
    if len(value) > _MAX_CONTAINER_LENGTH:
        return ()
    return value.values() if isinstance(value, dict) else value


def build_restore_callback(generator: Any) -> partial[Any]:
    """Return a callback that restores ``generator`` to its current state."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())
