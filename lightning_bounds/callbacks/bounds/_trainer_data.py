"""Construction of evaluators from a Trainer's loaders, with checks for data that would invalidate the guarantee."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import lightning.pytorch as pl
import numpy as np
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng
from lightning_bounds._signatures import is_overridden
from lightning_bounds.bounds._evaluator import BoundEvaluator
from lightning_bounds.bounds._runtime import ModelRuntime
from lightning_bounds.bounds._settings import BoundSettings
from lightning_bounds.callbacks.bounds._batch_observer import create_trainer_runtime
from lightning_bounds.callbacks.bounds._bound_logging import build_logged_key
from lightning_bounds.callbacks.bounds._budget_ledger import SharedBudget
from lightning_bounds.callbacks.bounds._combined_loaders import adapt_runtimes
from lightning_bounds.callbacks.bounds._state import RunState
from lightning_bounds.callbacks.bounds._validation_plan import count_samples_between_validations
from lightning_bounds.callbacks.bounds._weight_tracker import WeightTracker
from lightning_bounds.data._batches import Batch, Data, Loader, get_children
from lightning_bounds.data._held_out_fingerprints import HeldOutFingerprints
from lightning_bounds.data._loader_copies import clone_iterable
from lightning_bounds.data._loaders import as_loader, build_sample_set, count_batch_samples
from lightning_bounds.data._overlap import SampleSet
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._row_alignment import HeldOutSplit
from lightning_bounds.data._samples import (
    TrainingData,
    count_loader_rows,
    resolve_training_sample_size,
)
from lightning_bounds.data._sources import can_reread
from lightning_bounds.data._split_fingerprints import (
    TrainingFingerprints,
    compute_fallback_hashes,
    compute_row_ids,
)
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._monitors import get_monitored_keys
from lightning_bounds.integration._namespaces import get_callbacks, get_datamodule
from lightning_bounds.scoring._call_selection import append_error_hint

# Scoring the training sample is most of what the callback costs, and the guarantee does not depend on it.
_TRAINING_FRACTION, _MIN_TRAINING_SAMPLES = 0.05, 300
# A large model trains on few samples between validations, so the usual minimum could add 15% to its fit.
_LARGE_MODEL_PARAMETERS, _MIN_LARGE_MODEL_SAMPLES = 10**7, 32
_TRAINING_LOADER_HINT = (
    "GeneralizationBounds called train_dataloader() to draw its training sample. To avoid that call, pass "
    "train_data= or train_samples=0."
)


class TrainerData:
    """Builds one evaluator per held-out loader, and rebuilds them whenever the Trainer reloads its data."""

    def __init__(
        self, settings: BoundSettings, train_data: Data, loader_indices: Sequence[int] | None
    ) -> None:
        self.settings, self.train_data, self.loader_indices = settings, train_data, loader_indices
        #: All samples that this run has trained on.
        self.trained_on = SampleSet()
        self._weight_tracker: WeightTracker | None = None
        self.training_hashes = settings.create_training_hashes()
        self.evaluators: dict[int, BoundEvaluator] = {}
        #: The key of each evaluator's loader, if the Trainer has a dict of loaders.
        self.loader_names: list[str | None] = []
        #: The budget of the evaluators' held-out data, which the reporter caches here.
        self.shared_budget: SharedBudget | None = None
        self._runtimes: dict[int, ModelRuntime] = {}
        self._combined_loader: Loader = None
        # The latest epoch for which `_is_hashing` was set, whether batches are hashed, and the run's first epoch.
        self._hashing_epoch, self._is_hashing, self._first_epoch = -1, False, -1
        self._prepared_loaders: list[Loader] = []
        self._recorded_train_loaders: list[Loader] = []
        # Kept because Lightning drops the training loader when testing starts.
        self._last_train_loader: DataLoader | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "evaluators": {},
            "_weight_tracker": None,
            "_runtimes": {},
            "_combined_loader": None,
            "_prepared_loaders": [],
            "_recorded_train_loaders": [],
            "_last_train_loader": None,
        }

    def list_logged_keys(self, prefix: str) -> list[str]:
        """Return the keys that a fit will log. Before the evaluators exist, return all possible keys of loader 0."""
        settings = self.settings
        keys_by_loader = {
            loader_index: settings.list_keys(
                evaluator.runtime.scorers[0].loss, evaluator.training is not None
            )
            for loader_index, evaluator in self.evaluators.items()
        }
        if not keys_by_loader:  # Before the model is observed, its loss may still turn out to have no range.
            keys_by_loader = {
                0: [*settings.list_keys(settings.loss, True), *settings.metrics.list_keys(False)]
            }
        return [
            build_logged_key(prefix, key, loader_index)
            for loader_index, keys in keys_by_loader.items()
            for key in dict.fromkeys(keys)
        ]

    def release_evaluators(self) -> None:
        """Drop the evaluators, the runtimes and the references to the Trainer's current loaders."""
        self.evaluators, self._runtimes, self._prepared_loaders, self._recorded_train_loaders = {}, {}, [], []
        self._weight_tracker = self.shared_budget = None

    def start_run(self) -> None:
        """Clear the records of the samples that earlier runs trained on."""
        self.trained_on, self._last_train_loader = SampleSet(), None
        self.training_hashes, self._first_epoch = self.settings.create_training_hashes(), 0
        self.training_hashes.has_unobserved_training = False

    def _start_tracking(self, trainer: pl.Trainer) -> WeightTracker:
        """Look up the earlier training of the module's weights, once per Trainer call. All ranks must call this."""
        if self._weight_tracker is None:
            self._weight_tracker = WeightTracker(trainer, get_ranks(trainer))
        return self._weight_tracker

    def register_weights(self, trainer: pl.Trainer) -> None:
        """Record that the module's current weights result from this Trainer call. It is not a collective operation."""
        if self._weight_tracker is not None:
            self._weight_tracker.register_weights(trainer)

    def register_training(self, trainer: pl.Trainer, ranks: RankGroup) -> None:
        """At the end of a fit, register the weights and the hashes of the samples that `ranks` trained on."""
        if self._weight_tracker is not None and trainer.state.fn == "fit":
            content = self.training_hashes.content
            self._weight_tracker.current.add_content(
                content.gather_counts(ranks) if ranks.world_size > 1 else content.flush_pending()
            )
            self.register_weights(trainer)

    def compute_held_out_fingerprints(self, is_test: bool) -> list[HeldOutFingerprints]:
        """Return the fingerprints of each loader that has just been evaluated and has a guarantee."""
        loader_fingerprints = []
        for evaluator in self.evaluators.values():
            held_out, recorder = evaluator.held_out, evaluator.recorder
            if held_out.invalid_reason:
                continue
            loader, hashes = held_out.source.loader, recorder.content_hashes
            if len(hashes) == len(recorder.rows.ids):
                hashes = hashes[np.argsort(recorder.rows.ids, kind="stable")]
            elif not len(hashes):
                hashes = compute_fallback_hashes(loader, held_out.size, is_test)
            loader_fingerprints.append(
                HeldOutFingerprints.from_hashes(held_out.samples, hashes, compute_row_ids(loader))
            )
        return loader_fingerprints

    def get_runtimes(self, trainer: pl.Trainer, loaders: list[Loader]) -> dict[int, ModelRuntime]:
        """Return a runtime for each bounded loader, by index. Runtimes are cached for the whole Trainer call."""
        indices = (
            range(len(loaders)) if self.loader_indices is None or trainer.testing else self.loader_indices
        )
        if invalid_indices := [index for index in indices if index >= len(loaders)]:
            raise LightningBoundsError(
                f"loaders= names {invalid_indices}, but the validation loaders are 0 to {len(loaders) - 1}."
            )
        if not self._runtimes:
            self._combined_loader = compat.get_parallel_loader(trainer)
        if self._combined_loader is not None:
            return {} if trainer.sanity_checking else self._adapt_runtimes(trainer, indices)
        for index in set(indices) - set(self._runtimes):
            self._runtimes[index] = create_trainer_runtime(trainer, self.settings, index)
        return {index: self._runtimes[index] for index in indices}

    def _adapt_runtimes(self, trainer: pl.Trainer, indices: Sequence[int]) -> dict[int, ModelRuntime]:
        """Return the runtimes for a non-sequential `CombinedLoader`: one per loader that the step scores on its own."""
        if not self._runtimes:
            step_name = "test_step" if trainer.testing else "validation_step"
            create_runtime = partial(create_trainer_runtime, trainer, self.settings)
            runtimes, errors = adapt_runtimes(self._combined_loader, step_name, indices, create_runtime)
            if errors and (not runtimes or indices is self.loader_indices):
                causes = " ".join(
                    f"Loader {index}: {str(error).rstrip('.')}." for index, error in errors.items()
                )
                raise LightningBoundsError(
                    f"{step_name} gets a batch of every loader of a CombinedLoader, and a bound needs a loader that "
                    f"it scores on its own. {causes} Use the mode 'sequential', or pass loaders=[index] and "
                    "step=(module, that loader's batch) -> one loss per sample."
                ) from next(iter(errors.values()))
            if len(set(get_ranks(trainer).gather(tuple(runtimes)))) > 1:
                raise LightningBoundsError(
                    "The ranks score different loaders of the CombinedLoader. Pass loaders=[index]."
                )
            self._runtimes = runtimes
        return self._runtimes

    def record_train_batch(self, trainer: pl.Trainer, batch: Batch) -> None:
        """Hash a training `batch`, unless earlier epochs have already covered the samples of the training loaders."""
        # The weights are looked up here, because the module's `on_train_start` may reinitialize them.
        self._start_tracking(trainer).register_saved_weights(trainer)
        recorded_loaders, epoch = self._recorded_train_loaders, trainer.current_epoch
        loaders = (
            recorded_loaders
            if recorded_loaders and epoch == self._hashing_epoch
            else self.record_train_loaders(trainer)
        )
        if not _are_same_objects(loaders, recorded_loaders):
            self._hashing_epoch, self._is_hashing = epoch, True
        elif epoch != self._hashing_epoch:
            row_count = (
                sum(count_loader_rows(loader) or math.inf for loader in loaders) if self._is_hashing else 0
            )
            self._hashing_epoch, self._is_hashing = (
                epoch,
                self._is_hashing and self.training_hashes.needs_more_batches(row_count),
            )
        if self._is_hashing:
            is_combined = isinstance(trainer.train_dataloader, Mapping | list | tuple)
            for loader, loader_batch in zip(
                loaders, get_children(batch) if is_combined else [batch], strict=False
            ):
                if size := count_batch_samples(loader, loader_batch):
                    self.training_hashes.add_batch(
                        loader_batch, size, is_first_pass=epoch == self._first_epoch
                    )

    def record_train_loaders(self, trainer: pl.Trainer) -> list[Loader]:
        """Add the rows of the Trainer's current training loaders to `trained_on`, and return those loaders."""
        loaders = compat.flatten_loaders(trainer.train_dataloader)
        if not _are_same_objects(loaders, self._recorded_train_loaders):
            self._recorded_train_loaders = loaders
            for loader in loaders:
                self.trained_on.add(build_sample_set(loader))
            if self._weight_tracker is not None:
                self._weight_tracker.add_loaders(loaders)
        return loaders

    def prepare_evaluators(
        self,
        trainer: pl.Trainer,
        loaders: list[Loader],
        batch_limits: Sequence[float],
        state: RunState | None,
        loader_names: list[str | None],
    ) -> None:
        """Build an evaluator for each bounded loader, unless the loaders are the same as in the previous call.

        Raises:
            LightningBoundsError: If the held-out data overlaps the training data.
        """
        tracker = self._start_tracking(trainer)
        self.training_hashes.earlier_content = tracker.earlier.content
        train_loaders = self.record_train_loaders(trainer)
        if _are_same_objects([*loaders, *train_loaders], self._prepared_loaders):
            return
        runtimes, all_loaders = self.get_runtimes(trainer, loaders), [*loaders, *train_loaders]
        if self._combined_loader is not None and (self.loader_indices is None or trainer.testing):
            # The step gets no dataloader_idx, so the first loader that it scores gets the keys without a suffix.
            loaders, batch_limits = (
                [loaders[index] for index in runtimes],
                [batch_limits[index] for index in runtimes],
            )
            loader_names = [loader_names[index] for index in runtimes]
            runtimes = dict(enumerate(runtimes.values()))
        self.loader_names = loader_names
        run_state = None if trainer.testing else state  # all validations of a run use the same sample sizes
        sample_loader = self._find_train_loader(trainer, train_loaders)
        if not _are_same_objects([sample_loader], train_loaders):
            self.trained_on.add(build_sample_set(sample_loader))
        train_sample_size = self._compute_train_sample_size(trainer, sample_loader, run_state)
        ranks = get_ranks(trainer)
        debug_flag = next(
            (flag for flag in ("fast_dev_run", "overfit_batches") if getattr(trainer, flag)), None
        )
        self.evaluators, self.shared_budget = {}, None
        training_data = TrainingData(
            self.trained_on,
            self.training_hashes,
            sample_loader,
            train_sample_size,
            isinstance(self.train_data, DataLoader),
            min_size_for_cells=_MIN_TRAINING_SAMPLES if self.settings.train_samples == "auto" else 0,
        )
        self._restore_argument_splits(trainer, tracker, state)
        for index, runtime in runtimes.items():
            remedy = (
                f" Or leave loader {index} out with loaders=[...]." if run_state and len(loaders) > 1 else ""
            )
            invalid_reason = debug_flag and f"{debug_flag} is on"
            samples = training_data.build_samples(
                loaders[index], ranks, batch_limits[index], invalid_reason, remedy
            )
            auto_cells = run_state.auto_cells.get(str(index)) if run_state else None
            split = self._identify_split(trainer, index, loaders[index])
            evaluator = BoundEvaluator(self.settings, runtime, training_data, samples, split, auto_cells)
            self.evaluators[index] = evaluator
            if run_state:
                run_state.auto_cells[str(index)] = evaluator.auto_cells
        if state and not debug_flag:
            _reject_changed_split(state, ranks, train_loaders, [loaders[index] for index in runtimes])
        for index in () if debug_flag else runtimes:
            tracker.earlier.reject_trained_rows(loaders[index], ranks)
        if run_state:
            self._store_argument_splits(tracker, run_state)
        self._prepared_loaders = all_loaders

    def _identify_split(self, trainer: pl.Trainer, index: int, loader: Loader) -> HeldOutSplit:
        """Return the split of the held-out `loader` at `index`. Its rows are read only for a per-row argument."""
        role = f"{'test' if trainer.testing else 'validation'} {index}"
        if not self.settings.list_row_aligners():
            return HeldOutSplit(role)
        return get_ranks(trainer).gather(HeldOutSplit.from_loader(role, loader))[0]

    def _restore_argument_splits(
        self, trainer: pl.Trainer, tracker: WeightTracker, state: RunState | None
    ) -> None:
        """Bind each per-row argument to the split for which the checkpoint's run, or these weights, used it."""
        splits = {} if trainer.state.fn == "fit" else dict(tracker.earlier.argument_splits)
        for checksum, stored in state.argument_splits.items() if state else ():
            splits[checksum] = HeldOutSplit(stored["role"], tuple(stored["checksums"]))
        for aligner in self.settings.list_row_aligners():
            aligner.bound_split = aligner.bound_split or splits.get(aligner.checksum)

    def _store_argument_splits(self, tracker: WeightTracker, state: RunState) -> None:
        """Record the split of each bound per-row argument, in `state` and for the weights."""
        for aligner in self.settings.list_row_aligners():
            if split := aligner.bound_split:
                tracker.current.argument_splits[aligner.checksum] = split
                state.argument_splits[aligner.checksum] = {
                    "role": split.role,
                    "checksums": list(split.checksums),
                }

    def _find_train_loader(self, trainer: pl.Trainer, train_loaders: list[Loader]) -> Loader | None:
        """Return the loader to draw the training sample from, or None if there is no single re-readable loader."""
        if self.settings.train_samples == 0:
            return None
        if self.train_data is not None:
            return as_loader(self.train_data)
        if not train_loaders:
            owner = get_datamodule(trainer) or trainer.lightning_module
            if not is_overridden(owner, "train_dataloader"):
                return self._last_train_loader
            try:
                with isolate_rng(0, owner), append_error_hint(_TRAINING_LOADER_HINT):
                    hook_result = owner.train_dataloader()
            except (
                AttributeError,
                TypeError,
            ):  # Its dataset is missing or None, since only a fit sets it up.
                return self._last_train_loader
            train_loaders = compat.flatten_loaders(hook_result)
        if (
            len(train_loaders) != 1
            or not isinstance(train_loaders[0], DataLoader)
            or not can_reread(train_loaders[0])
        ):
            return None
        self._last_train_loader = clone_iterable(train_loaders[0])
        return train_loaders[0]

    def _compute_train_sample_size(
        self, trainer: pl.Trainer, sample_loader: Loader, state: RunState | None
    ) -> float:
        """Return the size of the training sample. An automatic size is stored in `state` and then reused."""
        if trainer.state.fn == "fit" and len(self._recorded_train_loaders) == 1:
            (loader,) = self._recorded_train_loaders
            trained_sample_count = count_samples_between_validations(
                trainer, loader, count_loader_rows(loader)
            )
        else:
            trained_sample_count = count_loader_rows(sample_loader)
        auto_size = max(_choose_min_sample_size(trainer), _TRAINING_FRACTION * trained_sample_count)
        size = resolve_training_sample_size(self.settings.train_samples, auto_size)
        if state and self.settings.train_samples == "auto" and math.isfinite(size):
            size = state.train_samples = state.train_samples or int(size)
        return size


def get_ranks(trainer: pl.Trainer) -> RankGroup:
    return RankGroup(trainer.global_rank, trainer.world_size)


def _choose_min_sample_size(trainer: pl.Trainer) -> int:
    """Return the minimum size of an automatic training sample, which is lower in the fit of a large model.

    It is not lowered if a monitored key may depend on the sample.
    """
    monitored_keys = get_monitored_keys([*get_callbacks(trainer), *trainer.lr_scheduler_configs])
    if trainer.state.fn != "fit" or any("bound/" in key or "estimate/" in key for key in monitored_keys):
        return _MIN_TRAINING_SAMPLES
    weights = trainer.lightning_module.parameters()
    parameter_count = sum(weight.numel() for weight in weights if not is_lazy(weight))
    return _MIN_LARGE_MODEL_SAMPLES if parameter_count > _LARGE_MODEL_PARAMETERS else _MIN_TRAINING_SAMPLES


def _reject_changed_split(
    state: RunState, ranks: RankGroup, train_loaders: list[Loader], held_out_loaders: list[Loader]
) -> None:
    """Raise `LightningBoundsError` if a held-out loader contains rows that were trained on earlier or on another rank.

    The first call with `train_loaders` stores their fingerprints in `state`.
    """
    if state.witnesses is None and train_loaders:
        all_fingerprints = [
            fingerprints
            for rank_fingerprints in ranks.gather(
                [
                    TrainingFingerprints.from_loaders(train_loader, held_out_loaders)
                    for train_loader in train_loaders
                ]
            )
            for fingerprints in rank_fingerprints
        ]
        state.witnesses = [
            fingerprints
            for index, fingerprints in enumerate(all_fingerprints)
            if fingerprints and fingerprints not in all_fingerprints[:index]
        ]
    if any(
        ranks.gather(
            any(
                fingerprints.overlaps_with(loader)
                for fingerprints in state.witnesses or ()
                for loader in held_out_loaders
            )
        )
    ):
        raise LightningBoundsError(
            "The model has trained on much of this held-out data, on another rank or earlier in the run: the data "
            "has been split differently. Seed the split, as in random_split(..., generator=...)."
        )


def _are_same_objects(first: list[Any], second: list[Any]) -> bool:
    """Return whether two lists contain the same objects, by identity, in the same order."""
    return list(map(id, first)) == list(map(id, second))
