"""Bounds for a ``CombinedLoader`` that is not sequential, whose step gets one batch of every loader at once.

Lightning cycles or truncates such loaders, so each bounded loader is read on its own. Its batches are put into the
step's argument beside one fixed batch of each other loader.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from itertools import islice
from typing import Any

import numpy as np
import torch

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng
from lightning_bounds.bounds._runtime import ModelRuntime
from lightning_bounds.data._arrays import as_tensor
from lightning_bounds.data._batches import Batch, clone_batch, infer_batch_size, iter_arrays, take_samples
from lightning_bounds.data._loader_copies import clone_iterable
from lightning_bounds.data._loaders import count_first_batch_samples
from lightning_bounds.integration import _compat as compat
from lightning_bounds.scoring._call_selection import StepRunner
from lightning_bounds.scoring._steps import Model, override_attributes


def adapt_runtimes(
    combined_loader: Any,
    step_name: str,
    indices: Sequence[int],
    create_runtime: Callable[[int], ModelRuntime],
) -> tuple[dict[int, ModelRuntime], dict[int, Exception]]:
    """Return a runtime for each loader in `indices` that the step scores independently, and an error for each other."""
    first_batches, other_batches = zip(*map(_read_two_batches, combined_loader.flattened), strict=True)
    runtimes, errors = {}, {}
    for index in indices:
        adapt = partial(_adapt_runtime, create_runtime(index), combined_loader, step_name, index)
        runtime, batch = adapt(first_batches), first_batches[index]
        try:
            with torch.no_grad():
                runtime.observe_batch(
                    runtime.transfer_batch(clone_batch(batch)),
                    count_first_batch_samples(combined_loader.flattened[index], batch),
                )
                expected, actual = (
                    _get_scored_values(adapted_runtime, batch)
                    for adapted_runtime in (runtime, adapt(other_batches))
                )
            if not _are_close(expected, actual):
                raise LightningBoundsError(
                    f"what {step_name} scores depends on the batches of another loader"
                )
        except Exception as error:  # The step may fail in any way for a loader that it does not score.
            errors[index] = error
        else:
            runtimes[index] = runtime
    return runtimes, errors


def _read_two_batches(loader: Any) -> tuple[Batch, Batch]:
    """Return a loader's first batch and a different one, without disturbing the loader."""
    with isolate_rng(0, loader):
        first_batch, *later_batches = islice(clone_iterable(loader), 2)
    if later_batches:
        return first_batch, later_batches[0]
    size = infer_batch_size(first_batch)
    return first_batch, take_samples(first_batch, size, np.arange(size) // 2)


def _adapt_runtime(
    runtime: ModelRuntime, combined_loader: Any, step_name: str, index: int, fixed_batches: Sequence[Batch]
) -> ModelRuntime:
    """Return a runtime whose step takes a batch of loader ``index``, with ``fixed_batches`` for the others."""
    placed_batches: list[Batch] = []

    def insert_batch(batch: Batch, batches: Sequence[Batch]) -> Batch:
        """Return the combined batch of ``batch`` at ``index`` and copies of the other ``batches``."""
        parts = [batch if position == index else clone_batch(other) for position, other in enumerate(batches)]
        return compat.combine_batches(combined_loader, parts)

    def transfer_batch(batch: Batch) -> Batch:
        """Transfer the combined batch, store its parts in `placed_batches`, and return the part at `index`."""
        placed = runtime.transfer_batch(insert_batch(batch, fixed_batches))
        placed_batches[:] = compat.split_combined_batch(combined_loader, placed)
        return placed_batches[index]

    @contextmanager
    def adapt_step(replicas: list[Model]) -> Iterator[None]:
        """Override the module's step with one that takes a batch of loader `index` alone."""
        (module,) = replicas
        step = getattr(module, step_name)

        @wraps(step)
        def run_combined_step(batch: Batch, *arguments: object) -> object:
            # Lightning passes no dataloader_idx to a step that takes a combined batch.
            return step(insert_batch(batch, placed_batches), *arguments[:1])

        with runtime.context(replicas), override_attributes(module, **{step_name: run_combined_step}):
            yield

    return replace(runtime, prepare_batch=transfer_batch, context=adapt_step)


def _get_scored_values(runtime: ModelRuntime, batch: Batch) -> list[torch.Tensor]:
    """Return the outputs and the targets that ``runtime`` scores on ``batch``, or the losses of ``step=``."""
    scoring_spec, batch = runtime.scorers[0].scoring_spec, runtime.transfer_batch(clone_batch(batch))
    assert scoring_spec is not None
    with runtime.isolate_state(0), runtime.context(models := runtime.replicas):
        if (step := runtime.scorers[0].options.step) is not None:
            return [as_tensor(step(models[0], batch)).float()]
        if runtime.scorers[0].options.score is not None:
            return [runtime.scorers[0](models[0], batch, infer_batch_size(batch)).losses.float()]
        call = StepRunner(models[0], 0, not runtime.is_sharded).capture_call(
            scoring_spec.step, scoring_spec.call_key, batch
        )
    return [as_tensor(leaf).float() for leaf in iter_arrays([call.outputs, call.target])]


def _are_close(expected: list[torch.Tensor], actual: list[torch.Tensor]) -> bool:
    return all(
        left.shape == right.shape and torch.allclose(left, right, rtol=1e-3, atol=1e-5, equal_nan=True)
        for left, right in zip(expected, actual, strict=True)
    )
