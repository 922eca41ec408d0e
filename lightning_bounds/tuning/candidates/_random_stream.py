"""The numbers that torch's CPU generator has produced since it was seeded, and the location of weights among them."""

import math
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

_CHUNK_LENGTH, _MAX_DRAW_COUNT = 2**18, 2**28
#: The number of leading values by which a tensor is looked up. ``normal_`` pairs draws that are this far apart.
_PREFIX_LENGTH = 8
#: The rounding error of a float32 draw, relative to the largest value of its tensor.
_TOLERANCE = 1e-6


class RandomStream:
    """The stream of a CPU generator, from its seed up to ``state``. A *position* is a count of 32-bit draws."""

    def __init__(self, state: bytes) -> None:
        generator = torch.Generator().set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        self._next_draws = _draw_uniform(generator, _PREFIX_LENGTH)
        #: The generator's state at the start of each chunk that has been reached.
        self._chunk_states = [torch.Generator().manual_seed(generator.initial_seed()).get_state()]

    @classmethod
    def capture(cls) -> "RandomStream":
        """Return the stream of torch's default generator, up to its current state."""
        return cls(torch.get_rng_state().numpy().tobytes())

    @cached_property
    def end_position(self) -> int:
        """The position of the generator, or the limit of the search if it is further."""
        for start in range(0, _MAX_DRAW_COUNT, _CHUNK_LENGTH):
            draws = self._draw_chunk(start, _MAX_DRAW_COUNT)
            for offset in (draws[:_CHUNK_LENGTH] == self._next_draws[0]).nonzero().flatten().tolist():
                if torch.equal(draws[offset : offset + _PREFIX_LENGTH], self._next_draws):
                    return start + offset
        return _MAX_DRAW_COUNT

    def create_generator(self, position: int) -> torch.Generator:
        """Return a new generator at ``position``."""
        index, offset = divmod(position, _CHUNK_LENGTH)
        while len(self._chunk_states) <= index:
            self._draw_chunk((len(self._chunk_states) - 1) * _CHUNK_LENGTH, math.inf)
        generator = torch.Generator().set_state(self._chunk_states[index])
        _draw_uniform(generator, offset)
        return generator

    def locate_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        """Return the position of each tensor that is a multiple of uniform or normal draws with mean 0, by name."""
        positions: dict[str, int] = {}
        # The same seed may have been set again after the tensors were drawn.
        length = self.end_position + 2 * sum(map(Tensor.numel, tensors.values()))
        # A module is usually built just after the seed or just before the fit, so the search starts at both ends.
        for start in sorted(range(0, length, _CHUNK_LENGTH), key=self._rank_chunk):
            draws, generator = self._draw_chunk(start, length), self.create_generator(start)
            radii, angles = (-2 * (1 - draws).log()).sqrt(), 2 * math.pi * draws
            sequences = {False: 2 * draws - 1, True: radii[:-_PREFIX_LENGTH] * angles[_PREFIX_LENGTH:].cos()}
            for name in tensors.keys() - positions.keys():
                values = tensors[name].detach().flatten()
                for is_normal, sequence in sequences.items():
                    offsets = _find_multiples(values[:_PREFIX_LENGTH].cpu().float(), sequence, length - start)
                    for offset in offsets:
                        if _is_drawn_at(values.cpu().float(), generator, offset, is_normal):
                            positions[name] = start + offset
            if len(positions) == len(tensors):
                break
        return positions

    def _rank_chunk(self, start: int) -> tuple[bool, int]:
        """Return a sort key for the chunk at ``start``: its distance from the nearer end, with future draws last."""
        return start > self.end_position, min(start, abs(self.end_position - start))

    def _draw_chunk(self, start: int, length: float) -> Tensor:
        """Return the uniform draws of the chunk at ``start``, below ``length``, followed by the next few draws."""
        generator = self.create_generator(start)
        draws = _draw_uniform(generator, int(min(_CHUNK_LENGTH, length - start)))
        if len(draws) == _CHUNK_LENGTH and len(self._chunk_states) == start // _CHUNK_LENGTH + 1:
            self._chunk_states.append(generator.get_state())
        return torch.cat([draws, _draw_uniform(generator, 2 * _PREFIX_LENGTH)])


def _draw_uniform(generator: torch.Generator, count: int) -> Tensor:
    """Return the next ``count`` draws of ``generator``, as numbers between 0 and 1."""
    return torch.rand(count, generator=generator, dtype=torch.float32, device="cpu")


def _find_multiples(prefix: Tensor, sequence: Tensor, max_offset: int) -> list[int]:
    """Return the offsets below ``max_offset`` at which ``sequence`` is roughly a multiple of ``prefix``."""
    pivot = int(prefix.abs().argmax())
    ratios, count = prefix / prefix[pivot], min(_CHUNK_LENGTH, max_offset)
    first_index, *other_indices = (index for index in range(len(prefix)) if index != pivot)
    errors = sequence[first_index:][:count] - ratios[first_index] * sequence[pivot:][:count]
    offsets = (errors.abs() < 100 * _TOLERANCE).nonzero().flatten()
    for index in other_indices:
        errors = sequence[offsets + index] - ratios[index] * sequence[offsets + pivot]
        offsets = offsets[errors.abs() < 100 * _TOLERANCE]
    return offsets.tolist()


def _is_drawn_at(values: Tensor, generator: torch.Generator, offset: int, is_normal: bool) -> bool:
    """Return whether all ``values`` are one multiple of what ``generator`` would produce after ``offset`` draws."""
    generator = torch.Generator().set_state(generator.get_state())
    _draw_uniform(generator, offset)
    draws = torch.empty_like(values)
    draws = draws.normal_(generator=generator) if is_normal else draws.uniform_(-1, 1, generator=generator)
    pivot = values.abs().argmax()
    errors = values - draws * (values[pivot] / draws[pivot])
    return bool(errors.abs().max() <= _TOLERANCE * values[pivot].abs())
