"""The per-sample values of a key that the user's step logs: the reference, its fast paths and their checks."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng
from lightning_bounds.data._batches import Batch, clone_batch, take_samples
from lightning_bounds.scoring._calls import LossCallTracer
from lightning_bounds.scoring._external_effects import WRITING_CALLS, ExternalEffect, stop_at_external_effects
from lightning_bounds.scoring._logit_detection import LogitDetector
from lightning_bounds.scoring._output_replay import OutputReplay, OutputTracer
from lightning_bounds.scoring._reference import ReferenceStep, open_reference_step
from lightning_bounds.scoring._replica import get_active_replica

_PROBE_SAMPLE_COUNT, _MAX_POOLING_CHECKS, _NOISE_RUN_COUNT, _NOISE_ATTEMPT_COUNT = 4, 8, 12, 3
# The relative difference between two runs on equal inputs, which only nondeterministic kernels cause.
_REPETITION_TOLERANCE = 1e-5
_NOT_A_MEAN_HINT = (
    "Only a mean over samples can be bounded with score=. For AUROC, F1, recall, precision or balanced accuracy, "
    "leave score= out and pass metrics=['auroc'], ['f1'], ['recall'], ['precision'] or ['balanced_accuracy']. For a "
    "sum, a root or a mean over all tokens or pixels, log the mean of one value per sample as well. For BatchNorm in "
    "training mode or negatives from the batch, there is no value per sample."
)


class LoggedScore:
    """A callable that returns each sample's value of the ``key`` that a step or its epoch's last hook logs.

    The reference runs the step on each sample. One fast path replays the network's outputs on the batch, and another
    also runs the step on all samples at once under ``vmap``. Each is used only while it agrees with the reference on a
    few samples. On every batch, the values must average to what the step logs for the batch.

    Attributes:
        step: The name of the step that logs the key, or "" before :meth:`inspect_module`.
    """

    def __init__(self, key: str, dataloader_idx: int) -> None:
        self.step, self._key, self._dataloader_idx = "", key, dataloader_idx
        self._repeat_count = 1
        self._has_sample_outputs = self._can_replay = self._can_vectorize = False
        self._is_stochastic = self._ends_epoch = self._writes_weights = False
        self._detects_logits = False
        self._logit_detector = LogitDetector()
        self._previous_sample: Batch = None
        self._pooling_check_count = 0
        self._compared_count, self._net_changed_count = 0, 0.0

    def create_tracer(self, step: str) -> OutputTracer | None:
        """Return a tracer for the Trainer's next call of ``step``, or None if its outputs would not be replayed."""
        return OutputTracer() if self._can_replay and step == self.step else None

    def inspect_module(self, module: nn.Module, steps: list[str], batch: Batch, sample_count: int) -> None:
        """Find the first of ``steps`` that logs the key, and how it can be run on single samples.

        Raises:
            LightningBoundsError: If no step logs the key.
        """
        logged_keys: dict[str, object] = {}
        for self.step in steps:
            with open_reference_step(module, self.step, self._dataloader_idx) as step:
                with isolate_rng(0, step.module):
                    state = torch.get_rng_state()
                    logged_keys |= step.run_batches(batch)
                    self._is_stochastic = not torch.equal(state, torch.get_rng_state())
                    self._ends_epoch = self._key not in logged_keys
                    if self._ends_epoch:
                        logged_keys |= step.end_epoch(self._key)
                    if self._key not in logged_keys:
                        continue
                    self._writes_weights = bool(step.weights)
                    self._inspect_step(step, batch, sample_count)
                return
        raise LightningBoundsError(
            f"score={self._key!r} must be a key that {' or '.join(steps) or 'validation_step'} logs or returns, a key "
            "that the module logs at the end of the epoch, or the attribute name of a torchmetrics metric that the "
            f"step updates. It has {list(logged_keys)}."
        )

    def __call__(
        self,
        module: nn.Module,
        batch: Batch,
        sample_count: int,
        trace: LossCallTracer | None,
        is_training_data: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the value of each of the ``sample_count`` samples of ``batch``, and a mask of those that have one.

        ``module`` must belong to the active replica. ``trace`` may hold the outputs of the Trainer's step on ``batch``.

        Raises:
            LightningBoundsError: If their mean is not the value that the step logs for the batch.
        """
        step, tolerance = ReferenceStep(module, self.step, self._dataloader_idx), _get_tolerance(module)
        with step.guard(self._writes_weights), self._configure_step(step, sample_count):
            if self._ends_epoch and module not in (ended_modules := get_active_replica().ended_modules):
                # The replica still holds the outputs that the user's own steps have collected.
                step.compute_value(self._key, batch)
                ended_modules.add(module)
            if self._can_replay and sample_count > 1:
                # The user's code may fail in any way on outputs that have no sample axis.
                with suppress(Exception):
                    batch_value, values = self._replay_batch(step, batch, sample_count, trace)
                    if _is_mean(batch_value, values, tolerance):
                        return _build_result(batch_value, values)
                if self._ends_epoch:
                    step.compute_value(self._key, batch)
            batch_value = step.compute_value(self._key, batch)
            if sample_count == 1:
                # A training item may hold several crops, which the epoch's hook does not weight equally.
                if not (is_training_data and self._ends_epoch):
                    self._check_pooling(step, batch, batch_value)
                values = np.array([batch_value])
            else:
                values = self._compute_values(step, batch, sample_count, range(sample_count))
                self._check_mean(batch_value, values, tolerance)
            if self._ends_epoch and not self._is_stochastic:
                self._check_repetition(batch_value, step.compute_value(self._key, batch))
            return _build_result(batch_value, values)

    @contextmanager
    def _configure_step(self, step: ReferenceStep, sample_count: int) -> Iterator[None]:
        """Apply to ``step`` what the inspection has found, for runs on a batch of ``sample_count`` samples."""
        step.ends_epoch, step.logit_detector = self._ends_epoch, self._logit_detector
        # In batches of one sample, the user's own metric reads each score by itself.
        self._logit_detector.is_recording = sample_count > 1
        with self._logit_detector.intercept_metrics() if self._detects_logits else nullcontext():
            yield

    def _compute_values(
        self, step: ReferenceStep, batch: Batch, sample_count: int, indices: range | list[int]
    ) -> np.ndarray:
        return step.compute_sample_values(self._key, batch, sample_count, indices, self._repeat_count)

    def _inspect_step(self, step: ReferenceStep, batch: Batch, sample_count: int) -> None:
        """Check that the key has a value for each sample, and choose the fast paths that agree with the reference."""
        step.ends_epoch = self._ends_epoch
        with step.logit_detector.intercept_metrics():
            with (replay := OutputReplay()).intercept_layers(step.module):
                step.compute_value(self._key, batch)
            call_count = step.logit_detector.call_count
            self._choose_repeat_count(step, batch, sample_count)
            # A step that calls a metric once for each sample treats a single sample the same.
            self._detects_logits = 0 < call_count == step.logit_detector.call_count
        with self._configure_step(step, sample_count):
            if self._detects_logits:
                step.compute_value(self._key, batch)
            self._check_repeatability(step, batch, sample_count)
            self._choose_fast_paths(step, replay, batch, sample_count)
            if self._is_stochastic:
                self._check_mean_under_noise(step, batch, sample_count)

    def _choose_repeat_count(self, step: ReferenceStep, batch: Batch, sample_count: int) -> None:
        """Give a sample to the step twice if it fails on a batch of one, as it does after ``squeeze()``."""
        self._repeat_count = 1
        try:
            step.compute_sample_values(self._key, batch, sample_count, [0])
        except (RuntimeError, ValueError, IndexError, TypeError):
            self._repeat_count = 2

    def _check_repeatability(self, step: ReferenceStep, batch: Batch, sample_count: int) -> None:
        """Raise if the value depends on earlier steps, and set ``_is_stochastic`` if it depends on the seed."""

        def compute_value(index: int, seed: int) -> float:
            with isolate_rng(seed, step.module):
                return self._compute_values(step, batch, sample_count, [index])[0]

        first, _, repeated = compute_value(0, 0), compute_value(sample_count - 1, 0), compute_value(0, 0)
        tolerance = _REPETITION_TOLERANCE if self._ends_epoch else _get_tolerance(step.module)
        self._check_repetition(first, repeated, tolerance)
        self._is_stochastic |= not _are_close(first, compute_value(0, 1), 1e-6)

    def _check_repetition(
        self, first: float, repeated: float, tolerance: float = _REPETITION_TOLERANCE
    ) -> None:
        if not _are_close(first, repeated, tolerance):
            raise LightningBoundsError(
                f"score={self._key!r} is {first:.6g} and then {repeated:.6g} for the same samples and seed, so it "
                "depends on earlier steps, as a running average does. Log the value of the batch itself, or clear "
                "the collected outputs in on_validation_epoch_start."
            )

    def _choose_fast_paths(
        self, step: ReferenceStep, replay: OutputReplay, batch: Batch, sample_count: int
    ) -> None:
        """Enable each fast path that gives the reference's values, from the outputs that ``replay`` has recorded."""
        self._has_sample_outputs = self._matches_sample_outputs(step, replay, batch, sample_count)
        self._can_replay = self._can_vectorize = False
        if not self._has_sample_outputs or self._is_stochastic:
            return
        indices, tolerance = range(min(sample_count, _PROBE_SAMPLE_COUNT)), 4 * _get_tolerance(step.module)
        expected = self._compute_values(step, batch, sample_count, indices)
        with replay.intercept_layers(step.module), suppress(Exception, ExternalEffect):
            replay_rows = partial(self._replay_rows, step, replay, batch, sample_count)
            self._can_replay = _are_close(self._iterate_samples(replay_rows, indices), expected, tolerance)
            if self._can_replay and not self._ends_epoch:
                with warnings.catch_warnings(), stop_at_external_effects(WRITING_CALLS):
                    warnings.simplefilter(
                        "error"
                    )  # vmap would warn on every batch about an operation that it lacks.
                    # The second run fails if the first has left a batched tensor in state that the step reads.
                    runs = [
                        self._vectorize_samples(step, replay, batch, sample_count, len(indices))
                        for _ in range(2)
                    ]
                self._can_vectorize = _are_close(np.array(runs), expected, tolerance)

    def _matches_sample_outputs(
        self, step: ReferenceStep, replay: OutputReplay, batch: Batch, sample_count: int
    ) -> bool:
        """Return whether the layers' outputs on a few single samples are their rows of the outputs in ``replay``.

        For a stochastic step, only their shapes are compared.
        """
        tolerance = math.inf if self._is_stochastic else _get_tolerance(step.module)
        if sample_count == 1:
            return False
        for index in range(min(sample_count, _PROBE_SAMPLE_COUNT)):
            rows = np.full(self._repeat_count, index)
            with (sample_replay := OutputReplay()).intercept_layers(step.module):
                self._compute_values(step, batch, sample_count, [index])
            if len(rows) != sample_count and sample_replay.has_same_shapes(replay):
                raise LightningBoundsError(
                    f"score= needs single samples, but a batch of type {type(batch).__name__} cannot be divided into "
                    "them: the layers still get the whole batch. Use tensors, lists, dicts or dataclasses in the "
                    "batch, or pass step=(module, batch) -> one loss per sample."
                )
            if not replay.matches_rows(sample_replay, sample_count, rows, tolerance):
                return False
        return True

    def _check_mean_under_noise(self, step: ReferenceStep, batch: Batch, sample_count: int) -> None:
        """Raise if the mean of the samples' values lies far outside the spread of repeated runs on ``batch``."""
        # This runs at every validation, so an outlier of heavy-tailed noise must recur before it ends the fit.
        for _ in range(_NOISE_ATTEMPT_COUNT):
            batch_values = np.array([step.compute_value(self._key, batch) for _ in range(_NOISE_RUN_COUNT)])
            values = self._compute_values(step, batch, sample_count, range(sample_count))
            # A count may be the same in every run by chance.
            noise = batch_values.std() + (0.3 / sample_count if np.isin(values, (0, 1)).all() else 0)
            if _is_mean(batch_values.mean(), values, _get_tolerance(step.module), 8 * noise):
                return
        raise self._build_mean_error(batch_values.mean(), values)

    def _replay_batch(
        self, step: ReferenceStep, batch: Batch, sample_count: int, trace: LossCallTracer | None
    ) -> tuple[float, np.ndarray]:
        """Return the values of ``batch`` and of its samples. The network runs only if ``trace`` lacks its outputs."""
        replay = trace.replay if isinstance(trace, OutputTracer) else OutputReplay()
        replay_rows = partial(self._replay_rows, step, replay, batch, sample_count)
        with replay.intercept_layers(step.module):
            batch_value = (
                replay_rows(None) if isinstance(trace, OutputTracer) else step.compute_value(self._key, batch)
            )
            if self._can_vectorize:
                with suppress(RuntimeError):  # This batch may take a branch that reads a tensor's value.
                    return batch_value, self._vectorize_samples(
                        step, replay, batch, sample_count, sample_count
                    )
            values = self._iterate_samples(replay_rows, range(sample_count))
            if self._ends_epoch:
                self._check_repetition(batch_value, replay_rows(None))
        return batch_value, values

    def _replay_rows(
        self,
        step: ReferenceStep,
        replay: OutputReplay,
        batch: Batch,
        sample_count: int,
        rows: np.ndarray | None,
    ) -> float:
        """Return the value of ``rows`` of ``batch``, or of all of it, while ``replay`` intercepts the layers."""
        replay.select_rows(sample_count, rows)
        return step.compute_value(
            self._key, batch if rows is None else take_samples(batch, sample_count, rows)
        )

    def _iterate_samples(self, replay_rows: Callable[[np.ndarray], float], indices: range) -> np.ndarray:
        return np.array([replay_rows(np.full(self._repeat_count, index)) for index in indices])

    def _vectorize_samples(
        self, step: ReferenceStep, replay: OutputReplay, batch: Batch, sample_count: int, row_count: int
    ) -> np.ndarray:
        """Return the values of the first ``row_count`` samples, from one run of the step under ``vmap``."""

        def compute_value(rows: Any) -> Tensor:
            replay.select_rows(sample_count, rows)
            return step.run_batches(take_samples(batch, sample_count, rows))[self._key].reshape(())

        all_rows = torch.arange(row_count)[:, None].repeat(1, self._repeat_count)
        return torch.func.vmap(compute_value)(all_rows).detach().cpu().double().numpy()

    def _check_pooling(self, step: ReferenceStep, sample: Batch, value: float) -> None:
        """Check that a value of the whole epoch averages over batches, which a batch of one sample cannot show."""
        if self._pooling_check_count < _MAX_POOLING_CHECKS:
            previous_sample = self._previous_sample if self._pooling_check_count else sample
            self._previous_sample = clone_batch(sample)
            self._pooling_check_count += 1
            if self._ends_epoch or isinstance(step.run_batches(sample)[self._key], Metric):
                values = np.array([step.compute_value(self._key, previous_sample), value])
                pooled_value = step.compute_value(self._key, previous_sample, sample)
                self._check_mean(pooled_value, values, _get_tolerance(step.module))

    def _check_mean(self, batch_value: float, values: np.ndarray, tolerance: float) -> None:
        """Raise unless the reference ``values`` average to ``batch_value``, up to rounding and the step's noise."""
        count, noise = len(values), 0.0
        self._compared_count += count
        if self._is_stochastic and len(finite := values[np.isfinite(values)]):
            noise = 6 * (finite.std() * math.sqrt(2 / count) + max(np.ptp(finite), 1) / count)
        if _is_mean(batch_value, values, tolerance, noise):
            return
        # Rounding depends on the batch size, so a nearly tied prediction may change, as often one way as the other.
        if np.isin(values, (0, 1)).all() and not self._has_sample_outputs and math.isfinite(batch_value):
            changed_count = values.sum() - batch_value * count
            self._net_changed_count += changed_count
            is_rare = abs(self._net_changed_count) <= 1.5 + 2 * tolerance * self._compared_count
            if is_rare and abs(changed_count - round(changed_count)) < 1e-3:
                return
        raise self._build_mean_error(batch_value, values)

    def _build_mean_error(self, batch_value: float, values: np.ndarray) -> LightningBoundsError:
        return LightningBoundsError(
            f"score={self._key!r} is {batch_value:.4g} on a batch of {len(values)} samples, which is not the mean "
            f"of its values on single samples, {values.mean():.4g}. {_NOT_A_MEAN_HINT}"
        )


def _is_mean(batch_value: float, values: np.ndarray, tolerance: float, noise: float = 0.0) -> bool:
    """Return whether the ``values`` other than NaN average to ``batch_value``, within ``tolerance`` plus ``noise``."""
    values = values[~np.isnan(values)]
    if not math.isfinite(batch_value) or not len(values):
        return not math.isfinite(batch_value)
    return bool(abs(values.mean() - batch_value) <= tolerance * np.abs(values).mean() + noise + 1e-7)


def _build_result(batch_value: float, values: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return ``values`` and a mask of those that count. A NaN that the batch's value leaves out has no target."""
    is_ignored = np.isnan(values) & math.isfinite(batch_value)
    if not math.isfinite(batch_value) and np.isfinite(values).all():
        values = np.full_like(values, batch_value)
    return torch.from_numpy(values), torch.from_numpy(~is_ignored)


def _get_tolerance(module: nn.Module) -> float:
    """Return the relative difference that rounding can cause between runs of ``module`` on different batches."""
    weight = next((weight for weight in module.parameters() if weight.is_floating_point()), torch.empty(0))
    return 1e-2 if weight.element_size() < 4 or torch.is_autocast_enabled(weight.device.type) else 1e-3


def _are_close(first: np.ndarray | float, second: np.ndarray | float, tolerance: float) -> bool:
    return np.allclose(first, second, rtol=tolerance, atol=1e-7, equal_nan=True)
