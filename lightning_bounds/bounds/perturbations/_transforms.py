"""Application of a transform to each sample of a batch, with a seed for each sample."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import reseed_generators, seed_generators
from lightning_bounds.bounds._runtime import ModelRuntime
from lightning_bounds.data._arrays import as_tensor, to_numpy, try_as_tensor
from lightning_bounds.data._batches import Batch, copy_batch, copy_value, find_sample_axis, restore_subclass
from lightning_bounds.data._model_inputs import InputGetter, convert_like, is_sample_list, replace_inputs
from lightning_bounds.scoring._replica import Replica, get_active_replica


def seed_replica(seed: int) -> None:
    """Seed the global generators and those of the active replica."""
    seed_generators(seed)
    reseed_generators(get_active_replica().generators, seed)


def call_seeded[T](function: Callable[[], T], seed: int) -> T:
    """Call `function` after `seed_replica(seed)`.

    The replica copies a global variable when it is first read, so the call is repeated if it reached a new generator.
    """
    generators, seeded_count = get_active_replica().generators, -1
    while seeded_count < len(generators):
        seeded_count = len(generators)
        seed_replica(seed)
        result = function()
    return result


class Transform:
    """Applies `function` to each sample separately, so that it may draw its parameters once per call.

    It runs on a replica of its own with detached weights, in case it uses the model and calls `backward`.
    """

    def __init__(
        self, function: Callable[[Any], Any], runtime: ModelRuntime, get_inputs: InputGetter
    ) -> None:
        self._function, self._runtime, self._get_inputs = function, runtime, get_inputs
        self._replica = Replica([], detaches_weights=True)
        self._sample_axis: int | None = None

    def perturb_batch(self, batch: Batch, seeds: Sequence[int]) -> Batch:
        """Return a copy of `batch` whose inputs are perturbed, each sample's with its entry of `seeds`."""

        def transform_inputs(inputs: Batch) -> Batch:
            # In a batch with as many samples as time steps, the earlier batches show which axis is which.
            if self._sample_axis is None or tuple(getattr(inputs, "shape", ()))[:2] != (len(seeds),) * 2:
                self._sample_axis = find_sample_axis(inputs, len(seeds))
            return _transform_samples(
                self._runtime.replicate(self._function), seeds, inputs, self._sample_axis
            )

        with self._runtime.use_replica(self._replica):
            return replace_inputs(
                copy_batch(batch), lambda batch: self._get_inputs(batch, len(seeds)), transform_inputs
            )

    def close(self) -> None:
        """Drop the replica's references to the weights."""
        self._replica.close()


def _transform_samples(
    transform: Callable[[Any], Any], seeds: Sequence[int], inputs: Batch, axis: int | None
) -> Batch:
    """Return `inputs` with `transform` applied to each sample along `axis`."""

    def map_samples(samples: Sequence[Any]) -> list[Any]:
        return [
            call_seeded(lambda: transform(copy_value(sample)), seed)  # noqa: B023
            for sample, seed in zip(samples, seeds, strict=True)
        ]

    if is_sample_list(inputs, len(seeds)):
        return type(inputs)(map_samples(inputs))
    values = try_as_tensor(inputs)
    if values is None and (isinstance(inputs, np.ndarray) or getattr(inputs, "ndim", 0) == 1):
        return np.array(map_samples(list(inputs)), dtype=object)
    if values is None or axis is None:
        raise LightningBoundsError(
            f"The inputs, a {type(inputs).__name__}, are not a numeric array or a list with an entry for each of the "
            f"{len(seeds)} samples. Select them with inputs=, or use a perturbation (module, batch) -> batch."
        )
    # torchvision's transforms return a NumPy array unchanged, so a module always gets tensors.
    if isinstance(inputs, Tensor):
        samples: list[Any] = [restore_subclass(sample, inputs) for sample in values.unbind(axis)]
    else:
        samples = list(
            values.unbind(axis) if isinstance(transform, nn.Module) else to_numpy(values).swapaxes(0, axis)
        )
    return convert_like(cast_like(_stack_samples(map_samples(samples), axis), values), inputs)


def _stack_samples(samples: Sequence[Any], axis: int) -> Tensor:
    """Stack the results of a transform on the new `axis`."""
    if invalid_types := {type(sample).__name__ for sample in samples if not hasattr(sample, "shape")}:
        raise LightningBoundsError(f"It must return a tensor or an array, but returned {min(invalid_types)}.")
    tensors = [sample if type(sample) is Tensor else as_tensor(sample) for sample in samples]
    if len(shapes := {tuple(tensor.shape) for tensor in tensors}) > 1:
        raise LightningBoundsError(
            f"It returned samples of the shapes {min(shapes)} and {max(shapes)}, which cannot form a batch. "
            "End it with a resize or a padding."
        )
    return torch.stack(tensors, axis).detach()


def cast_like(values: Tensor, template: Tensor) -> Tensor:
    """Return `values` with the device and dtype of `template`. Raise unless both or neither are floating-point."""
    if values.is_floating_point() != template.is_floating_point():
        raise LightningBoundsError(
            f"It returned {values.dtype} for inputs of {template.dtype}, which may have another scale. "
            "End it with a conversion to the dtype of the inputs."
        )
    return values.to(template.device, template.dtype)
