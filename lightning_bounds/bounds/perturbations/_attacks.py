"""Execution of a perturbation that takes the model and a batch, such as a gradient-based attack."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.bounds._runtime import ModelRuntime
from lightning_bounds.bounds.perturbations._draw_recorder import DrawRecorder
from lightning_bounds.bounds.perturbations._transforms import call_seeded, cast_like
from lightning_bounds.data._arrays import as_tensor, is_array, try_as_tensor
from lightning_bounds.data._batches import (
    Batch,
    copy_batch,
    find_sample_axis,
    have_equal_values,
    map_leaves,
    map_tensors,
    take_samples,
)
from lightning_bounds.data._model_inputs import InputGetter, replace_inputs
from lightning_bounds.scoring._call_selection import append_error_hint

# A prime number, so that another axis of a random tensor is unlikely to have this length.
_PROBE_SAMPLE_COUNT = 7
# Fractions of the perturbation's norm. On a GPU, rounding may flip the signs of a few gradients between equal runs.
_DEPENDENCE_TOLERANCE, _REPETITION_TOLERANCE = 1e-3, 0.25
_MAX_NORM_RATIO = 2
_SINGLE_SAMPLE_HINT = (
    "It is called with batches of one sample, because it does not keep a batch's samples independent."
)


class Attack:
    """Runs `function(model, batch)` with gradients enabled, on a replica whose weights are detached.

    Args:
        function: Returns the perturbed inputs, or the whole perturbed batch.
        runtime: The runtime of the one model to attack.
        get_inputs: Returns the inputs of a batch, given its number of samples.

    Attributes:
        mixes_samples: Whether a sample's result was seen to depend on the other samples of its batch.
        has_returned_batch: Whether the function has returned a whole batch, whose targets it may have changed.
    """

    def __init__(self, function: Callable[..., Any], runtime: ModelRuntime, get_inputs: InputGetter) -> None:
        self._function, self._runtime, self._get_inputs = function, runtime, get_inputs
        self._is_batchable: bool | None = None
        self.mixes_samples = self.has_returned_batch = False

    def perturb_batch(self, batch: Batch, seeds: Sequence[int]) -> list[tuple[Batch, int]]:
        """Return perturbed batches with their sizes, which together hold the samples of `batch` in order.

        The function gets the whole batch only while it is seen to keep the samples independent.
        """
        size = len(seeds)
        if self._is_batchable is None and size > 1:
            self._is_batchable = self._probe_independence(batch, size, seeds[0])
        if self._is_batchable or size == 1:
            result, recorder = self._run(batch, size, seeds[0])
            if size == 1 or not recorder.has_shared_draw:
                return [(result, size)]
            self._is_batchable = False
        return [(result, 1) for result in self._run_separately(batch, seeds)]

    def _run_separately(self, batch: Batch, seeds: Sequence[int]) -> list[Batch]:
        with append_error_hint(_SINGLE_SAMPLE_HINT):
            return [
                self._run(take_samples(batch, len(seeds), np.array([row])), 1, seed)[0]
                for row, seed in enumerate(seeds)
            ]

    def _run(self, batch: Batch, size: int, seed: int) -> tuple[Batch, DrawRecorder]:
        """Return a perturbed copy of `batch`, and the record of the function's random draws."""
        runtime, recorder = self._runtime, DrawRecorder(size, self._runtime.device)
        with (
            torch.inference_mode(False),
            closing(runtime.create_replica(detaches_weights=True)) as replica,
            runtime.use_replica(replica),
            runtime.context(runtime.replicas),
            torch.enable_grad(),
        ):
            function, model = runtime.replicate(self._function), runtime.replicate(runtime.models[0])
            result = call_seeded(lambda: recorder.record_call(function, model, copy_batch(batch)), seed)
        return self._build_batch(map_tensors(result, Tensor.detach), batch, size), recorder

    def _build_batch(self, result: Any, batch: Batch, size: int) -> Batch:
        """Return the perturbed batch for the function's `result`, which is that batch or the inputs of `batch`."""
        if _has_structure(result, batch):
            # Comparing values synchronizes with the device, so only the first result is checked.
            pairs = zip(batch[1:], result[1:], strict=True) if isinstance(batch, tuple | list) else ()
            if not self.has_returned_batch and any(
                getattr(old, "ndim", 0) == 1 and not have_equal_values(old, new) for old, new in pairs
            ):
                raise LightningBoundsError(
                    "It returned a batch with other labels, such as (inputs, predictions). Return only the inputs."
                )
            self.has_returned_batch = True
            return result

        def convert_result(inputs: Batch) -> Batch:
            is_list = isinstance(result, list | tuple) and isinstance(inputs, list | tuple)
            if not (is_list or (is_array(result) and is_array(inputs))) or _get_shape(result) != _get_shape(
                inputs
            ):
                raise LightningBoundsError(
                    f"It must return the perturbed inputs, a {type(inputs).__name__} of shape {_get_shape(inputs)}, or "
                    f"a whole batch, but returned a {type(result).__name__} of shape {_get_shape(result)}."
                )
            if not isinstance(inputs, Tensor):
                return result
            return cast_like(result if isinstance(result, Tensor) else as_tensor(result), inputs)

        return replace_inputs(copy_batch(batch), lambda batch: self._get_inputs(batch, size), convert_result)

    def _probe_independence(self, batch: Batch, size: int, seed: int) -> bool:
        """Return whether each sample gets its own random draws, and a result that depends on no other sample.

        Raises:
            LightningBoundsError: If the function perturbs a single sample much more or less than a sample of a batch.
        """
        count = _PROBE_SAMPLE_COUNT
        rows = np.arange(count) % size
        # In `pairs`, each odd sample is replaced by its predecessor.
        probe, pairs = (
            take_samples(batch, size, indices) for indices in (rows, rows[np.arange(count) // 2 * 2])
        )
        results, recorders = zip(
            *(self._run(item, count, seed) for item in (probe, pairs, probe)), strict=True
        )
        clean, first, paired, repeated = (_flatten_samples(item, count) for item in (probe, *results))
        if not first.numel() or not first.shape == paired.shape == repeated.shape:
            return False
        norm = (first - clean if first.shape == clean.shape else first).norm().item()
        noise, difference = (repeated - first).norm().item(), (paired - first)[::2].norm().item()
        if not noise <= _REPETITION_TOLERANCE * norm:  # It has a generator that cannot be seeded.
            return False
        self.mixes_samples = difference > 2 * noise + _DEPENDENCE_TOLERANCE * norm
        has_equal_pairs = torch.equal(paired[0:-1:2], paired[1::2])
        has_shared_draw = any(
            item.has_shared_draw or (item.has_draw and has_equal_pairs) for item in recorders
        )
        # A shared draw, such as whether to flip, may by itself make the norm of a whole batch small or large.
        if first.shape == clean.shape and (self.mixes_samples or not has_shared_draw):
            self._check_single_samples(probe, clean, norm, seed)
        return not (self.mixes_samples or has_shared_draw)

    def _check_single_samples(self, probe: Batch, clean: Tensor, batch_norm: float, seed: int) -> None:
        """Raise unless perturbing each sample of `probe` alone changes its `clean` values by about `batch_norm`."""
        results = self._run_separately(probe, [(seed + row) % 2**32 for row in range(len(clean))])
        values = torch.cat([_flatten_samples(result, 1) for result in results])
        norm = (values - clean).norm().item() if values.shape == clean.shape else batch_norm
        if not batch_norm / _MAX_NORM_RATIO <= norm <= batch_norm * _MAX_NORM_RATIO:
            raise LightningBoundsError(
                f"It changes {len(clean)} samples by a norm of {batch_norm:.3g} in one batch, but by {norm:.3g} one at "
                "a time. A bound needs a perturbation of each sample by itself. Compute statistics such as x.std(0) "
                "in advance, do not mix samples, and use reduction='sum' for a gradient that is not normalized."
            )


def _has_structure(result: Batch, batch: Batch) -> bool:
    """Return whether `result` is a whole batch of the same kind as `batch`."""
    if isinstance(batch, Mapping):
        return isinstance(result, Mapping)
    if isinstance(batch, tuple | list):
        return (
            isinstance(result, tuple | list)
            and len(result) == len(batch)
            and all(is_array(new) == is_array(old) for new, old in zip(result, batch, strict=True))
        )
    return type(result) is type(batch)


def _get_shape(values: Any) -> tuple[int, ...]:
    return (len(values),) if isinstance(values, list | tuple) else tuple(getattr(values, "shape", ()))


def _flatten_samples(batch: Batch, size: int) -> Tensor:
    """Return the values of the numeric arrays of `batch` that have a sample axis, with one row per sample."""
    tensors: list[Tensor | None] = []
    map_leaves(batch, lambda item: tensors.append(try_as_tensor(item)), is_array)
    parts = [
        tensor.movedim(axis, 0).reshape(size, -1).cpu().double()
        for tensor in tensors
        if tensor is not None and (axis := find_sample_axis(tensor, size)) is not None
    ]
    # A NaN is far from every number, and equal to another NaN.
    return torch.cat([torch.empty(size, 0), *parts], 1).nan_to_num(1e100, 1e100, -1e100)
