"""A check that masked or tied input variables cannot reach the output by another path."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._process_state import restrict_to_thread
from lightning_bounds._randomness import seed_generators
from lightning_bounds.data._batches import Batch, clone_batch, iter_arrays, map_tensors
from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.candidates._candidate_modules import MaskedModules
from lightning_bounds.tuning.candidates._masks import WeightMask
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.folds._fold_trainer import suppress_job_output

# Relative to the effect of the same perturbation on the unmasked module. A tie cancels only up to rounding.
_MASK_TOLERANCE = 1e-5
_TIE_TOLERANCE = 1e-2


class MaskLeakCheck:
    """A check that input perturbations which a mask or tie should cancel leave the outputs unchanged.

    Args:
        jobs: The jobs to check on creation.
        is_input_layer: Whether the variables are the model's inputs, rather than those of a layer named by the user.
    """

    def __init__(self, experiment: Experiment, jobs: list[Job], is_input_layer: bool) -> None:
        assert isinstance(experiment.candidates, MaskedModules)
        self._candidates = experiment.candidates
        module, weight_name = experiment.prepare_module(jobs[0]), self._candidates.weight
        self._scoring = experiment.scoring
        # Use full precision, because rounding errors of a lower one would look like a leak.
        precision = "64-true" if module.get_parameter(weight_name).dtype == torch.float64 else "32-true"
        self._trainer = experiment.fold_trainer.attach_module(module, experiment.data, precision=precision)
        self._module, self._batch = module, experiment.data.rows.sample_batch()[0]
        self._weight = module.get_parameter(weight_name)
        self._layer = module.get_submodule(weight_name.rpartition(".")[0])
        seed_generators(0)
        _randomize_constant_tensors(module)
        self._unmasked_weight = self._weight.data.div_(self._measure_output_scale()).clone()
        tensors: list[Tensor] = []
        map_tensors(self._batch, tensors.append)
        self._inputs = next(filter(self._contains_variables, tensors), None)
        if self._inputs is None and is_input_layer:
            self._layer = self._find_input_layer()
        self._unmasked_distance = _compute_distance(
            self._compute_perturbed_outputs(lambda noise: noise),
            self._compute_perturbed_outputs(torch.zeros_like),
        )
        if not self._unmasked_distance > 0:
            raise LightningBoundsError(
                f"Changing the inputs of {weight_name} does not change the module's outputs, or they are NaN, so "
                "a mask or tie there selects nothing. Look for NaN in the data, or pass another weight=."
            )
        self.check_jobs(jobs)

    @suppress_job_output()
    def check_jobs(self, jobs: list[Job]) -> None:
        """Raise if the mask of any of ``jobs`` does not cancel the inputs that it should."""
        for job in {job.key: job for job in jobs}.values():
            self._check_mask(self._candidates.create_mask(job), self._candidates.space.label(job.candidate))

    def _check_mask(self, mask: WeightMask, label: str) -> None:
        """Apply ``mask`` to the weight, and raise if input noise that it should cancel changes the outputs.

        ``label`` names the candidate in the error message.
        """
        with torch.no_grad():
            self._weight.copy_(mask.project(self._unmasked_weight))
        perturbed_outputs = self._compute_perturbed_outputs(lambda noise: noise - mask.project(noise))
        tolerance = _TIE_TOLERANCE if mask.tied else _MASK_TOLERANCE
        if (
            not _compute_distance(perturbed_outputs, self._compute_perturbed_outputs(torch.zeros_like))
            <= tolerance * self._unmasked_distance
        ):
            raise LightningBoundsError(
                f"{'Tying' if mask.tied else 'Masking'} the columns of {mask.weight_name} does not give the "
                f"model {label}: the {'tied' if mask.tied else 'masked'} inputs still reach the output "
                "by another path, such as a preceding normalization or a skip connection. Pass "
                "build=(candidate) -> module, and select or combine the inputs at the start of its forward."
            )

    def _measure_output_scale(self) -> float:
        """Return the mean absolute output of the masked layer on the sample batch, at least 1.

        The weight is divided by it, because unscaled inputs could saturate the next activation and hide a leak.
        """
        layer_outputs: list[Any] = []
        with self._layer.register_forward_hook(lambda _, inputs, output: layer_outputs.append(output)):
            self._run_module(self._batch)
        return max(
            [1.0, *(float(torch.as_tensor(output).abs().mean()) for output in iter_arrays(layer_outputs))]
        )

    def _contains_variables(self, leaf: Tensor) -> bool:
        """Return whether the batch tensor ``leaf`` has one column per variable, and affects the layer's input."""
        if self._view_as_columns(leaf) is None:
            return False
        layer_inputs: list[Tensor] = []
        with self._layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0].clone())):
            self._run_module(self._batch)
            self._run_module(self._replace_in_batch(leaf, leaf + 1))
        # If the weight is used without calling its layer, only the shape can be checked.
        return not layer_inputs or not torch.equal(layer_inputs[0], layer_inputs[len(layer_inputs) // 2])

    def _find_input_layer(self) -> nn.Module:
        """Return the first layer whose input has one column per variable, or else the masked layer.

        If the module assembles its inputs itself, a normalization may precede the masked weight.
        """
        layers = []

        def record_layer(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            """Append ``layer`` to ``layers`` if its first input is a float tensor with one column per variable."""
            first_input = inputs[0] if inputs else None
            if (
                isinstance(first_input, Tensor)
                and first_input.is_floating_point()
                and self._view_as_columns(first_input) is not None
            ):
                layers.append(layer)

        with register_module_forward_pre_hook(restrict_to_thread(record_layer)):
            self._run_module(self._batch)
        return next(iter(layers), self._layer)

    def _view_as_columns(self, values: Tensor) -> Tensor | None:
        """Return a view of ``values`` with the variables on axis 1, as in the weight, or None if no axis matches."""
        width = self._weight.shape[1]
        if values.ndim < 2:
            return None
        if values[0].numel() == width:
            return values.flatten(1)
        axes = (1, -1) if self._weight.ndim > 2 else (-1, 1)
        return next((values.movedim(axis, 1) for axis in axes if values.shape[axis] == width), None)

    def _compute_perturbed_outputs(self, transform_noise: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Return the module's outputs after adding ``transform_noise(noise)`` to the variables, with fixed noise."""

        def add_noise(values: Tensor) -> None:
            """Add ``transform_noise`` of fixed noise, scaled to ``values``, to ``values`` in place."""
            seed_generators(0)
            view = self._view_as_columns(values)
            assert view is not None
            view += transform_noise(torch.rand_like(view) * (view.square().mean().sqrt() + 1e-3))

        if self._inputs is None:
            # The variables are a layer's inputs. Perturb them in place, so that a skip connection is affected too.
            with self._layer.register_forward_pre_hook(lambda _, inputs: add_noise(inputs[0])):
                return self._run_module(self._batch)
        perturbed_inputs = self._inputs.to(self._weight.dtype, copy=True).contiguous()
        add_noise(perturbed_inputs)
        return self._run_module(self._replace_in_batch(self._inputs, perturbed_inputs))

    def _replace_in_batch(self, old_tensor: Tensor, new_tensor: Tensor) -> Batch:
        """Return the sample batch with ``old_tensor`` replaced by ``new_tensor``."""
        return map_tensors(self._batch, lambda leaf: new_tensor if leaf is old_tensor else leaf)

    @torch.no_grad()
    def _run_module(self, batch: Batch) -> list[Tensor]:
        """Return the module's outputs on a copy of ``batch``, with a fixed seed and in the weight's dtype."""
        seed_generators(0)
        device_batch, dtype = compat.prepare_batch(self._trainer, clone_batch(batch)), self._weight.dtype
        batch = map_tensors(device_batch, lambda leaf: leaf.to(dtype) if leaf.is_floating_point() else leaf)
        return self._scoring.compute_sensitive_outputs(self._module, batch)


@torch.no_grad()
def _randomize_constant_tensors(module: nn.Module) -> None:
    """Add noise to constant parameters and running statistics. A zero gate or an identity norm would hide a leak."""
    statistics = [buffer for name, buffer in module.named_buffers() if "running_" in name]
    for tensor in [*module.parameters(), *statistics]:
        if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
            tensor += (1 + torch.rand_like(tensor) * 3) / 8


def _compute_distance(first: list[Tensor], second: list[Tensor]) -> float:
    """Return the sum of the Euclidean distances between corresponding tensors."""
    return sum(float((a - b).norm()) for a, b in zip(first, second, strict=True))
