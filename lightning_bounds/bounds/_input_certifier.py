"""The sequential tests of randomized smoothing, run on the samples of one held-out batch at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng
from lightning_bounds.bounds._evaluator import BoundEvaluator
from lightning_bounds.bounds._noisy_batches import GaussianNoise
from lightning_bounds.data._batches import Batch, clone_batch, have_equal_values, take_samples
from lightning_bounds.data._sources import IndexedBatch
from lightning_bounds.scoring._predictions import Predictions
from lightning_bounds.theory.sequential import SequentialTests

_PROBE_COUNT = 8
# Rounding may depend on a sample's index in its batch, so a few predictions may differ in a deterministic model.
_MAX_CHANGED_FRACTION, _SCORE_TOLERANCE = 0.1, 0.01


class InputCertifier:
    """Tests each held-out sample of `evaluator` at every radius, on shared draws of `noise`.

    In each stage, the draws of all undecided samples are packed into full batches, and the host reads their error
    counts once.

    Attributes:
        draw_counts: For each radius, the total number of draws that its tests have used.
    """

    def __init__(self, evaluator: BoundEvaluator, tests: SequentialTests, noise: GaussianNoise) -> None:
        self._runtime, self._source = evaluator.runtime, evaluator.validation
        self._tests, self._noise = tests, noise
        self.draw_counts = np.zeros(tests.pass_counts.shape[1], np.int64)
        self._ids: list[np.ndarray] = []
        self._pass_masks: list[np.ndarray] = []

    def add_batch(self, numbered_batch: IndexedBatch) -> None:
        """Run the tests of the samples in `numbered_batch`. The runtime's replica must be active."""
        device = self._noise.get_input_device(numbered_batch.batch)
        with isolate_rng(0, device=device):
            if not self._ids:
                self._check_model(numbered_batch.batch, numbered_batch.size)
            self._pass_masks.append(self._run_tests(numbered_batch, device))
        self._ids.append(numbered_batch.ids)

    def get_failures(self, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the failed tests, with a row for each of the samples `ids` and a column for each radius."""
        tested_ids = np.concatenate(self._ids)
        order = np.argsort(tested_ids)
        return ~np.concatenate(self._pass_masks)[order[np.searchsorted(tested_ids, ids, sorter=order)]]

    def _run_tests(self, numbered_batch: IndexedBatch, device: torch.device) -> np.ndarray:
        """Return a mask of the passed tests, with a row for each selected sample and a column for each radius."""
        tests, rows = self._tests, np.arange(numbered_batch.size)[numbered_batch.selection]
        error_counts = np.zeros((len(rows), 1), np.int64)
        has_passed = np.zeros((len(rows), len(self.draw_counts)), bool)
        is_undecided = ~has_passed
        for stage, new_draws in enumerate(np.diff(tests.draw_counts, prepend=0).tolist()):
            if not (is_active := is_undecided.any(1)).any():
                break
            errors = torch.cat(list(self._iter_errors(numbered_batch, rows[is_active], new_draws, device)))
            error_counts[is_active, 0] += errors.view(-1, new_draws).sum(1).cpu().numpy()
            self.draw_counts += new_draws * is_undecided.sum(0)
            has_passed |= is_undecided & (error_counts <= tests.pass_counts[stage])
            is_undecided &= ~has_passed & (error_counts < tests.stop_counts[stage])
        return has_passed

    def _iter_errors(
        self, numbered_batch: IndexedBatch, rows: np.ndarray, draw_count: int, device: torch.device
    ) -> Iterator[Tensor]:
        """Yield, batch by batch, a mask of the errors on `draw_count` consecutive draws for each of `rows`."""
        batch_size = getattr(self._source, "batch_size", numbered_batch.size)
        min_batch_size = batch_size if self._source.needs_full_batches else min(2, batch_size)
        total_count, device_rows = len(rows) * draw_count, torch.from_numpy(rows).to(device)
        for start in range(0, total_count, batch_size):
            used_count = min(batch_size, total_count - start)
            stop = start + max(used_count, min_batch_size)
            batch = take_samples(
                numbered_batch.batch,
                numbered_batch.size,
                rows[np.arange(start, stop) // draw_count % len(rows)],
                device_rows[torch.arange(start, stop, device=device) // draw_count % len(rows)],
            )
            (scored,) = self._runtime.score_batch(self._noise.add_to_batch(batch), stop - start)
            is_error = scored.losses != 0
            yield (is_error if scored.valid_mask is None else is_error | ~scored.valid_mask)[:used_count]

    def _check_model(self, batch: Batch, size: int) -> None:
        """Raise unless the noise leaves the targets unchanged, and a prediction depends on its own input alone."""
        noisy_batch = self._noise.add_to_batch(batch)
        clean, expected = (self._predict(clone_batch(probe), size) for probe in (batch, noisy_batch))
        if not torch.equal(clean.true, expected.true):
            raise LightningBoundsError(
                "The targets change with the noise, so the certificate would not be about the true labels. Put the "
                "targets in the batch, and pass inputs=(batch -> the tensor that gets the noise) if necessary."
            )
        # If the predictions vary, giving each sample the inputs of the next one must change some of them.
        rolled = self._predict(clone_batch(self._noise.roll_inputs(batch, size)), size)
        varies = any(
            values is not None and (values != values[0]).any() for values in (clean.predicted, clean.score)
        )
        if varies and have_equal_values([clean.predicted, clean.score], [rolled.predicted, rolled.score]):
            raise LightningBoundsError(
                "The model's predictions do not depend on the item that gets the noise, so the certificate would be "
                "false. Pass inputs=(batch -> the tensor that the model reads)."
            )
        for shift in range(1, _PROBE_COUNT + 1):
            actual = self._predict(take_samples(noisy_batch, size, np.roll(np.arange(size), -shift)), size)
            is_changed = actual.predicted.roll(shift) != expected.predicted
            if actual.score is not None and expected.score is not None:
                is_changed |= ~actual.score.roll(shift).isclose(expected.score, _SCORE_TOLERANCE, 1e-5, True)
            if is_changed.float().mean() > _MAX_CHANGED_FRACTION:
                raise LightningBoundsError(
                    "The model's predictions on the same inputs differ between calls, so the draws of a batch may be "
                    "dependent and the bound could be false. Turn off sampling and dropout in evaluation mode. If the "
                    "step adds noise itself, pass a method that does not, such as the module's forward."
                )

    def _predict(self, batch: Batch, size: int) -> Predictions:
        predictions = self._runtime.score_batch(batch, size)[0].predictions
        assert predictions is not None
        return predictions
