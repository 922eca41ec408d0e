"""Batches of repeated samples with Gaussian noise on their inputs, for randomized smoothing."""

from collections.abc import Callable

import numpy as np
import torch

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import get_default_generator
from lightning_bounds.data._arrays import Array, as_tensor, try_as_tensor
from lightning_bounds.data._batches import Batch, take_samples
from lightning_bounds.data._model_inputs import convert_like, infer_inputs, replace_inputs


class GaussianNoise:
    """Adds independent noise with the standard deviation `sigma` to the inputs of each batch.

    It seeds the global generator of the inputs' device, so use it inside `isolate_rng`.

    Args:
        sigma: The standard deviation, in the units of the inputs.
        seed: The seed of the first batch. Each further batch gets the next integer, so that the noise does not repeat
            even if the model seeds the generator.
        get_inputs: Returns the array of a batch that gets the noise. If it is None, that array is inferred.
    """

    def __init__(self, sigma: float, seed: int, get_inputs: Callable[[Batch], Array] | None) -> None:
        self._sigma, self._seed, self._get_inputs = sigma, seed, get_inputs or infer_inputs

    def get_input_device(self, batch: Batch) -> torch.device:
        """Return the device of the inputs of `batch`, or raise `LightningBoundsError` if they cannot take noise."""
        inputs = self._get_inputs(batch)
        values = try_as_tensor(inputs)
        if values is None or not values.is_floating_point() or values.layout != torch.strided:
            description = type(inputs).__name__ + ("" if values is None else f" of {values.dtype}")
            raise LightningBoundsError(
                f"Gaussian noise needs dense floating-point inputs, but the model gets a {description}. Token ids and "
                "categories have no L2 radius. Convert pixels and measurements to floats in the dataset."
            )
        return values.device

    def add_to_batch(self, batch: Batch) -> Batch:
        """Return a copy of `batch` with new noise on its inputs, which keep their type and dtype."""
        return replace_inputs(batch, self._get_inputs, self._add_to_array)

    def roll_inputs(self, batch: Batch, size: int) -> Batch:
        """Return a copy of `batch` in which each of the `size` samples has the inputs of the next one."""
        rows = np.roll(np.arange(size), -1)
        return replace_inputs(batch, self._get_inputs, lambda inputs: take_samples(inputs, size, rows))

    def _add_to_array(self, inputs: Array) -> Array:
        values = as_tensor(inputs)
        self._seed = (self._seed + 1) % 2**32
        get_default_generator(values.device).manual_seed(self._seed)
        # Half precision has too few values for the tails of a Gaussian, so only the sum is rounded.
        dtype = torch.promote_types(values.dtype, torch.float32)
        noise = torch.randn(values.shape, dtype=dtype, device=values.device)
        return convert_like(noise.mul_(self._sigma).add_(values).to(values.dtype), inputs)
