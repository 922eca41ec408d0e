"""The check that a sample's loss depends on that sample alone, which every bound assumes."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.data._batches import Batch, find_sample_axis, get_first_item, iter_arrays, take_samples
from lightning_bounds.scoring._elements import ElementBatch
from lightning_bounds.scoring._losses import PASS_STEP_HINT

_PROBE_SAMPLE_COUNT = 8
# A fraction of the standard deviation between samples. Rounding error has a separate tolerance.
_RELATIVE_TOLERANCE = 1e-3

MIXES_SAMPLES_MESSAGE = (
    "A sample's loss changes with the other samples of its batch, so the losses are not independent and a bound "
    "could be false. The usual causes are BatchNorm in training mode, sorting inside the step, and negatives taken "
    f"from the batch. {PASS_STEP_HINT} Keep the batch's order, and compute each loss from its own sample."
)


def run_perturbed_batches[T](
    run: Callable[[Batch, int], T], batch: Batch, sample_count: int, use_full_batch: bool
) -> tuple[int, T, T, T] | None:
    """Call ``run`` on some samples of ``batch``, then with every second one replaced, then on the originals again.

    It uses the first few samples, or all of them with ``use_full_batch`` or if the smaller batch fails.

    Returns:
        The number of samples used and the three results, or None if ``batch`` cannot be split into samples.
    """
    if sample_count < 2 or all(
        find_sample_axis(leaf, sample_count) is None for leaf in (get_first_item(batch), *iter_arrays(batch))
    ):
        return None
    # Fall back to the full batch for a model that needs its usual batch size.
    for probe_count in sorted(
        {sample_count if use_full_batch else min(sample_count, _PROBE_SAMPLE_COUNT), sample_count}
    ):
        rows = np.arange(probe_count)
        # The model has just run on the real batch, so an error means only that it rejects the modified one.
        with suppress(Exception):
            baseline, perturbed, repeated = (
                run(take_samples(batch, sample_count, indices), probe_count)
                for indices in (rows, rows // 2 * 2, rows)
            )
            return probe_count, baseline, perturbed, repeated
    return None


def agrees_with_perturbed_batch(
    compute_elements: Callable[[Batch, int], ElementBatch],
    traced: ElementBatch,
    batch: Batch,
    sample_count: int,
) -> bool:
    """Return whether some samples keep their ``traced`` elements when the other samples of ``batch`` are replaced.

    It takes one small forward pass where :func:`run_perturbed_batches` takes three, and has the same tolerance. False
    is inconclusive, because noise or another batch size may also change the outputs. The samples must be on axis 0.
    """
    probe_count = _PROBE_SAMPLE_COUNT

    def project_unchanged_samples(elements: ElementBatch, size: int) -> Tensor:
        """Return one number for each of the samples 0, 2, 4 and so on, up to ``probe_count``."""
        elements.check_sample_alignment(size)

        def select_rows(values: Tensor) -> Tensor:
            return values.unflatten(0, (size, -1))[:probe_count:2].flatten(0, 1)

        outputs, mask = select_rows(elements.outputs), elements.valid_mask
        selected = ElementBatch(
            outputs,
            select_rows(elements.target),
            (len(outputs),),
            None if mask is None else select_rows(mask),
        )
        return selected.average_by_sample(selected.project_to_scalars(), probe_count // 2, time_first=False)[
            0
        ]

    if sample_count < probe_count:
        return False
    try:
        perturbed = compute_elements(
            take_samples(batch, sample_count, np.arange(probe_count) // 2 * 2), probe_count
        )
        values = [
            project_unchanged_samples(traced, sample_count),
            project_unchanged_samples(perturbed, probe_count),
        ]
    except Exception:  # The model rejects the modified batch.
        return False
    baseline, changed = torch.stack(values).cpu().double().nan_to_num(0, 0, 0)
    return bool((changed - baseline).abs().max() <= _compute_tolerance(baseline, traced.outputs.dtype))


def depends_on_other_samples(
    baseline: Tensor, perturbed: Tensor, repeated: Tensor, dtype: torch.dtype
) -> bool:
    """Return whether the values of the unchanged samples differ between ``baseline`` and ``perturbed``.

    Each tensor has one value for each sample, from :func:`run_perturbed_batches`. The result is False if ``repeated``
    also differs from ``baseline``, because unseeded noise makes the test inconclusive.
    """
    baseline, perturbed, repeated = (
        values.cpu().double().nan_to_num(0, 0, 0) for values in (baseline, perturbed, repeated)
    )
    tolerance = _compute_tolerance(baseline, dtype)
    return bool((repeated - baseline).abs().max() <= tolerance < (perturbed - baseline)[::2].abs().max())


def _compute_tolerance(baseline: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the largest change of the per-sample values ``baseline`` that is not attributed to other samples."""
    rounding_tolerance = max(4 * torch.finfo(dtype).eps if dtype.is_floating_point else 0, 1e-5)
    return _RELATIVE_TOLERANCE * baseline.std() + rounding_tolerance * baseline.abs().max()
