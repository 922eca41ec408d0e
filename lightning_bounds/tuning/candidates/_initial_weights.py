"""Proofs that initial weights are new random draws, and so cannot have been trained on held-out rows.

A weight is new if its values occur in the stream of torch's generator, or if the code that creates it makes other
values under another seed. A tensor that is filled with one value needs no proof.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from lightning_bounds._randomness import seed_generators
from lightning_bounds.tuning.candidates._random_stream import RandomStream
from lightning_bounds.tuning.candidates.grid._constructors import ConstructorCall
from lightning_bounds.tuning.introspection._descriptions import get_named_tensors

#: The fraction of a tensor's values that two seeds can have in common by chance, even in half precision.
_MAX_EQUAL_FRACTION = 0.05
_MIN_STAGED_VALUES = 2**20
# Before the user sets a seed, the generator has a random one.
_IMPORT_RNG_STATE = torch.get_rng_state().numpy().tobytes()


def find_non_random_weight(module: pl.LightningModule, stream: RandomStream) -> str | None:
    """Return the name of a tensor of ``module``, which the user has built, that is not shown to be new, or None.

    ``stream`` is that of torch's generator when the fit began.
    """
    for tensors in _list_search_stages(select_informative(get_named_tensors(module))):
        unproven = _find_unproven_tensors(module, tensors, stream)
        if unproven and (
            unproven := _find_unproven_tensors(module, unproven, RandomStream(_IMPORT_RNG_STATE))
        ):
            return next(iter(unproven))
    return None


def find_non_random_built_weight(build_module: Callable[[], nn.Module], stream: RandomStream) -> str | None:
    """Return the name of a weight that ``build_module`` does not draw anew, or None.

    The function may also set its own seed, or use layers that were drawn from ``stream``.
    """
    first, second = (dict(_build_with_seed(build_module, seed).named_parameters()) for seed in (1, 2))
    sources = (RandomStream.capture(), stream, RandomStream(_IMPORT_RNG_STATE))
    for fixed_weights in _list_search_stages(
        {name: first[name] for name in find_seed_independent(first, second)}
    ):
        for source in sources:
            for name in source.locate_tensors(fixed_weights) if fixed_weights else ():
                del fixed_weights[name]
        if fixed_weights:
            return next(iter(fixed_weights))
    return None


def _list_search_stages(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Return the sets of ``tensors`` to search for in turn. A failed search reads the whole stream for each tensor.

    In a large model a few are therefore tried first, which soon tells a pretrained one.
    """
    if sum(map(Tensor.numel, tensors.values())) < _MIN_STAGED_VALUES:
        return [tensors]
    return [dict(list(tensors.items())[:: len(tensors) // 4 + 1]), tensors]


def find_seed_independent(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the weights that are equal under two seeds, entirely or in a part such as some rows."""
    names = []
    for name, weight in select_informative(first).items():
        if name in second and weight.shape == second[name].shape:
            equal_values = weight[weight == second[name]]
            # Masking and clipping also make values equal, but all of those are 0 or have one magnitude.
            magnitudes = equal_values[equal_values != 0].abs()
            is_large_part = len(magnitudes) > _MAX_EQUAL_FRACTION * weight.numel()
            if len(equal_values) == weight.numel() or (is_large_part and magnitudes.min() < magnitudes.max()):
                names.append(name)
    return names


def select_informative(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the ``tensors`` that could hold learned information: those that have more than one value."""
    initialized = {
        name: tensor.detach().to_dense()
        for name, tensor in tensors.items()
        if not nn.parameter.is_lazy(tensor) and not tensor.is_meta and tensor.numel()
    }
    real = {
        name: torch.view_as_real(tensor) if tensor.is_complex() else tensor
        for name, tensor in initialized.items()
    }
    return {name: tensor for name, tensor in real.items() if (tensor != tensor.flatten()[0]).any()}


def _find_unproven_tensors(
    module: pl.LightningModule, tensors: dict[str, Tensor], stream: RandomStream
) -> dict[str, Tensor]:
    """Return the ``tensors`` that are neither draws from ``stream`` nor made from it by the module's constructor."""
    positions = stream.locate_tensors(tensors)
    unproven = {name: tensor for name, tensor in tensors.items() if name not in positions}
    buffer_names = dict(module.named_buffers()).keys()
    if not unproven:
        return {}
    try:
        construct = partial(ConstructorCall(module), {})
        reference = select_informative(get_named_tensors(_build_with_seed(construct, 1)))
        reference_stream = RandomStream.capture()
        other_reference = select_informative(get_named_tensors(_build_with_seed(construct, 2)))
    except (
        Exception
    ):  # The constructor's arguments were not saved, so nothing tells what its buffers should hold.
        return {name: tensor for name, tensor in unproven.items() if name not in buffer_names}
    # A buffer may be a fixed table, such as a positional encoding.
    fixed_names = set(find_seed_independent(reference, other_reference)) - buffer_names
    # The constructor ran first or last, or a tensor that was located tells when it ran.
    reference_positions = reference_stream.locate_tensors(
        {name: reference[name] for name in positions.keys() & reference}
    )
    start_positions = {0, stream.end_position - reference_stream.end_position}
    start_positions.update(positions[name] - position for name, position in reference_positions.items())
    for position in sorted(start_positions):
        if position >= 0 and unproven.keys() - fixed_names:
            torch.set_rng_state(stream.create_generator(position).get_state())
            with suppress(Exception), torch.no_grad():
                for name, tensor in select_informative(get_named_tensors(construct())).items():
                    if name in unproven.keys() - fixed_names and torch.equal(
                        tensor.to(unproven[name]), unproven[name]
                    ):
                        del unproven[name]
    return unproven


@torch.no_grad()
def _build_with_seed(build_module: Callable[[], nn.Module], seed: int) -> nn.Module:
    """Return ``build_module()`` under ``seed``. Gradients are disabled, so a function that trains the module raises."""
    seed_generators(seed)
    return build_module()
