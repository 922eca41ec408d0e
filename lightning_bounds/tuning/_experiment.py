"""The state that a worker needs to run any job, copied from the outer fit (the user's ``trainer.fit`` call)."""

import copy
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import lightning.pytorch as pl
import numpy as np

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._installations import get_package_name
from lightning_bounds._randomness import CpuRngState, get_cpu_rng_state, isolate_rng, seed_generators
from lightning_bounds._signatures import is_overridden
from lightning_bounds.data._loaders import build_sample_set
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import get_datamodule
from lightning_bounds.reporting._candidate_format import convert_numpy_scalars
from lightning_bounds.scoring._eval_mode import BATCH_NORMS
from lightning_bounds.selection import Folds, Grid
from lightning_bounds.selection._duplicates import (
    UnhashableRowsError,
    find_duplicates,
    split_without_duplicates,
)
from lightning_bounds.selection.spaces._extended_grid import BaselineNode
from lightning_bounds.tuning._options import SearchOptions
from lightning_bounds.tuning.candidates._candidate_modules import (
    CandidateModules,
    MaskedModules,
    RebuiltModules,
    create_rebuilt_modules,
)
from lightning_bounds.tuning.candidates._cloning import clone_module
from lightning_bounds.tuning.candidates.grid._axes import get_values_by_path
from lightning_bounds.tuning.candidates.grid._datamodules import rebuild_datamodule
from lightning_bounds.tuning.executors._executor import InvalidSearchError, Job
from lightning_bounds.tuning.folds._fold_data import FoldData, TrainingRows, get_training_rows
from lightning_bounds.tuning.folds._fold_scoring import ModuleGetter, ScoringMethod
from lightning_bounds.tuning.folds._fold_trainer import (
    TRANSFER_HOOKS,
    FoldTrainer,
    has_setup_hooks,
    suppress_job_output,
)
from lightning_bounds.tuning.folds._fold_validation import ScoringContext
from lightning_bounds.tuning.folds._importances import compute_column_importances
from lightning_bounds.tuning.folds._seeded_loaders import BatchCache
from lightning_bounds.tuning.independence._program_state import ProgramState
from lightning_bounds.tuning.introspection._object_graph import SHARED_DATA_TYPES, ObjectPath
from lightning_bounds.tuning.introspection._snapshot import list_shared_objects

#: The number of data modules with sampled arguments that are kept, and that one batch of jobs should need.
MAX_DATA_MODULES = 8
#: The only hooks of a fit that a stack runs, and that a job may have to continue from a checkpoint.
EPOCH_END_HOOKS = ("on_train_epoch_end", "on_validation_epoch_end")
_FIT_HOOKS = [
    name for name in vars(pl.core.hooks.ModelHooks) if name.startswith("on_") and "test" not in name
]


@dataclass(frozen=True)
class JobFeatures:
    """The optional features that all jobs of a search have, because short fits showed that they need them.

    Attributes:
        validation: Jobs validate on an inner split, even if no callback or scheduler monitors a metric.
        checkpoints: Jobs run copies of the user's ``ModelCheckpoint`` callbacks, in a temporary directory.
        drops_singleton_batch: A fold drops a last training batch of one row.
        resizes_singleton_batch: A fold is scored with another batch size, if its last batch would have one row.
    """

    validation: bool = False
    checkpoints: bool = False
    drops_singleton_batch: bool = False
    resizes_singleton_batch: bool = False

    def __or__(self, other: "JobFeatures") -> "JobFeatures":
        """Return the union of the two sets of features."""
        return JobFeatures(*map(operator.or_, astuple(self), astuple(other)))


@dataclass
class Experiment:
    """The candidates, folds, Trainer settings and scoring method of one search. It is pickled to the workers."""

    candidates: CandidateModules
    data: FoldData
    fold_trainer: FoldTrainer
    scoring: ScoringMethod
    #: The state of the generators when the outer fit began.
    outer_rng_state: CpuRngState
    #: The fold data for each combination of values of a grid's data axes.
    data_by_key: dict[Hashable, FoldData] = field(default_factory=dict)
    #: Builds the fold data of a job that ``data_by_key`` lacks. Only the main process of a single-rank fit has it.
    build_fold_data: Callable[[Job], FoldData] | None = None
    features: JobFeatures = field(default_factory=JobFeatures)
    _batch_cache: BatchCache = field(default_factory=BatchCache, init=False)
    _pinned_data_keys: set[Hashable] = field(default_factory=set, init=False)
    _data_overrides: dict[str | None, dict[str, Any]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        """Give the candidates the data sources, so that they can detect mutations of the data."""
        self.candidates.data_sources = self.data.sources

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the backup of this process's shared state."""
        state = {name: value for name, value in vars(self).items() if name != "program_state"}
        return {**state, "build_fold_data": None}

    @property
    def data_depends_on_module(self) -> bool:
        """Whether each candidate's module creates or collates its own batches, which may then differ by candidate."""
        uses_module = self.data.from_module or self.data.rows.is_collated_by(self.candidates.template)
        return uses_module and isinstance(self.candidates, RebuiltModules)

    def get_data_key(self, job: Job) -> Hashable:
        """Return a key that is equal for jobs whose candidates have the same loaders."""
        axes = self.candidates.axes
        return job.key if self.data_depends_on_module else axes and axes.get_data_key(job)

    def prepare_jobs(self, jobs: Sequence[Job]) -> None:
        """Validate the names in the candidates of ``jobs``, and build the data modules that they still lack.

        The first call's data modules are kept for the checks. Of the others, those that ``jobs`` do not need are freed
        once there are more than ``MAX_DATA_MODULES``.
        """
        if (axes := self.candidates.axes) is None:
            return
        for job in jobs:
            axes.check_names(job.candidate)
        if not axes.datamodule_paths or self.build_fold_data is None:
            return
        jobs_by_key = {axes.get_data_key(job): job for job in jobs}
        new_jobs = {key: job for key, job in jobs_by_key.items() if key not in self.data_by_key}
        self._pinned_data_keys = self._pinned_data_keys or set(new_jobs)
        if new_jobs and len({*self.data_by_key, *new_jobs} - self._pinned_data_keys) > MAX_DATA_MODULES:
            self.restore_state()
            self.retain_data({*self._pinned_data_keys, *jobs_by_key})
        for key, job in new_jobs.items():
            self.restore_state()
            with suppress_job_output(), isolate_rng(self.data.seed):
                self.data_by_key[key] = self.build_fold_data(job)
        if new_jobs:
            self.restore_state()
            del self.program_state  # The next backup includes the new datasets.
            self.restore_state()

    def retain_data(self, keys: Collection[Hashable]) -> None:
        """Free the data modules whose key is not in ``keys``, and the caches that may refer to them."""
        self.data_by_key = {key: data for key, data in self.data_by_key.items() if key in keys}
        self._batch_cache.clear()
        self.data.device_tensors.disable()

    def can_validate(self, module: pl.LightningModule, data: FoldData) -> bool:
        """Return whether a job can validate on an inner split, if a callback or scheduler monitors a metric."""
        has_loader = data.rows.validation_loader_count > 0 or bool(self.fold_trainer.job_callbacks.added)
        return has_loader and is_overridden(module, "validation_step")

    def prepare_module(self, job: Job, data: FoldData | None = None) -> pl.LightningModule:
        """Return a new module for ``job``, after its ``setup`` and ``configure_model`` hooks have run.

        This reseeds the global generators. ``data`` overrides the fold data that the hooks see.
        """
        data = data or (self.data if self.data.from_module else self.get_fold_data(job))
        seed_generators(self.data.seed)
        module = self.candidates.create_module(job)
        with self.candidates.track_shared_state():
            return self.fold_trainer.set_up_module(module, data, job.fold)

    @cached_property
    def program_state(self) -> ProgramState:
        """The backup of the state that jobs share, which is made on first use in each process."""
        sources = [source for data in (self.data, *self.data_by_key.values()) for source in data.sources]
        job_callbacks = self.fold_trainer.job_callbacks
        code_roots = [
            *list_shared_objects(job_callbacks.inherited, job_callbacks.added),
            *self.candidates.list_code_roots(),
            self.scoring.options.loss,
            self.scoring.options.step,
        ]
        # The datasets that the module holds are shared by all jobs too, as are some parts of callbacks.
        sources += job_callbacks.shared_parts
        sources += [root for root in code_roots if isinstance(root, SHARED_DATA_TYPES)]
        return ProgramState(code_roots, sources, get_package_name(self.candidates.template))

    def restore_state(self) -> None:
        """Undo all changes that the user's code has made to shared state since the search began."""
        self.program_state.restore()

    def release_state(self) -> None:
        """Free the cached data and modules, and the backup of the shared state. Its next use makes a new backup."""
        vars(self).pop("program_state", None)
        self._batch_cache.clear()
        self.data.device_tensors.disable()
        self.candidates.clear_caches()

    def get_initial_fold_data(self, job: Job) -> FoldData:
        """Return the fold data for ``job``, and leave the shared state as it was when the search began."""
        self.restore_state()
        runs_user_code = (
            self.data_depends_on_module or self.candidates.get_prototype_key(job) not in self._data_overrides
        )
        data = self.get_fold_data(job)
        if runs_user_code:
            self.restore_state()
        return data

    def get_fold_data(self, job: Job) -> FoldData:
        """Return the fold data for ``job``, with the data module, batch size and collate function of its candidate."""
        axes, data = self.candidates.axes, self.data
        if self.data_depends_on_module and data.from_module:
            data = data.with_rows(get_training_rows(self.prepare_module(job), data.clean_data))
        elif axes is not None and axes.datamodule_paths and not isinstance(job.candidate, BaselineNode):
            data = self.data_by_key[axes.get_data_key(job)]
        if self.data_depends_on_module and not data.from_module:
            data = data.with_rows(data.rows.bind_collate(self.prepare_module(job, data)))
        if axes is not None and axes.sets_batch_size and "batch_size" in job.candidate:
            data = data.with_rows(
                data.rows.with_batch_size(convert_numpy_scalars(job.candidate["batch_size"]))
            )
        key = self.candidates.get_prototype_key(job)
        if key not in self._data_overrides:
            module = self.candidates.get_prototype(job)
            if has_setup_hooks(module):
                module = self.prepare_module(job, data)
            self._data_overrides[key] = {
                "drop_singleton_batch": any(isinstance(layer, BATCH_NORMS) for layer in module.modules()),
                "batch_cache": self._batch_cache if self._can_cache_batches(module) else None,
                # A transfer hook expects batches on the CPU.
                "gathers_on_device": not any(
                    is_overridden(owner, hook)
                    for owner in (module, data.datamodule)
                    for hook in TRANSFER_HOOKS
                ),
            }
        overrides = dict(self._data_overrides[key])
        if overrides.pop("gathers_on_device"):
            overrides["batch_device"] = self.fold_trainer.device
        data = replace(data, **overrides)
        if self.features.resizes_singleton_batch:
            data = replace(data, rows=replace(data.rows, resizes_singleton_batch=True))
        return replace(data, drop_singleton_batch=True) if self.features.drops_singleton_batch else data

    def get_notes(self) -> list[str]:
        """Return notes on the callbacks that jobs run, and on an inner split that no monitored metric explains."""
        callbacks = self.fold_trainer.create_callbacks(self.candidates.template)
        names = ", ".join(dict.fromkeys(type(callback).__name__ for callback in callbacks))
        notes = (
            [f"Each job runs its own copy of {names}. Use exclude_callbacks= to omit one."] if names else []
        )
        if self.features.validation:
            notes.append(
                "A hook or callback needs validation, so each job validates on a fifth of its training rows."
            )
        return notes

    def has_user_hooks(self, module: pl.LightningModule, ignored_hooks: Sequence[str] = ()) -> bool:
        """Return whether a fit of ``module`` runs a hook not in ``ignored_hooks``, or a callback.

        ``EarlyStopping`` does not count.
        """
        early_stopping_class = self.fold_trainer.namespace.callbacks.EarlyStopping
        return any(is_overridden(module, hook) for hook in _FIT_HOOKS if hook not in ignored_hooks) or any(
            type(callback) is not early_stopping_class
            for callback in self.fold_trainer.create_callbacks(module)
        )

    def _can_cache_batches(self, module: pl.LightningModule) -> bool:
        """Return whether every epoch is read in full, and no hook or callback can change the data between epochs."""
        batch_limit = self.fold_trainer.settings["limit_train_batches"]
        is_unlimited = (type(batch_limit), batch_limit) == (float, 1.0)
        return is_unlimited and not self.data_depends_on_module and not self.has_user_hooks(module)

    def compute_scores(
        self,
        trainer: pl.Trainer,
        module_getters: Sequence[ModuleGetter],
        jobs: Sequence[Job],
        data: FoldData | None = None,
    ) -> list[float | str]:
        """Return a score or an error message for each trained module. The ``jobs`` must share a fold and its data.

        ``data`` replaces their fold data.
        """
        context = ScoringContext(
            data or self.get_fold_data(jobs[0]), jobs[0].fold, trainer, self.fold_trainer
        )
        return self.scoring.compute_scores(
            module_getters, list(map(self.candidates.get_prototype_key, jobs)), context
        )

    def compute_importances(
        self, trainer: pl.Trainer, get_module: ModuleGetter, job: Job
    ) -> list[float] | None:
        """Return the importance of each input variable, or None if ``job`` requests none or has no mask."""
        if not job.needs_importances or (mask := self.candidates.create_mask(job)) is None:
            return None
        context = ScoringContext(self.get_fold_data(job), job.fold, trainer, self.fold_trainer)
        return compute_column_importances(get_module, mask, self.scoring, context)

    def map_distinct_modules[T](self, jobs: Sequence[Job], function: Callable[[Job], T]) -> Iterator[T]:
        """Yield ``function(job)`` for one of ``jobs`` per distinct prototype, the module of which a job trains a copy.

        An error is suppressed, because the job will record it later. It is raised if all calls fail, or if it is an
        `InvalidSearchError`.
        """
        distinct_jobs, errors = {self.candidates.get_prototype_key(job): job for job in jobs}, []
        for job in distinct_jobs.values():
            try:
                yield function(job)
            except InvalidSearchError:
                raise
            except Exception as error:
                errors.append(error)
        if len(errors) == len(distinct_jobs):
            raise errors[0]


@suppress_job_output()
def create_experiment(
    options: SearchOptions, trainer: pl.Trainer, ranks: RankGroup, outer_rng_state: CpuRngState
) -> Experiment:
    """Copy the state that jobs need from a Trainer that is about to fit, and create the folds."""
    space, from_module = options.space, compat.is_train_data_from_module(trainer)
    scoring = options.scoring.copy_for_fit(trainer)
    seed_generators(options.seed)
    # A module that splits its data in setup must get the same split in each copy as in the outer fit.
    rng_state = outer_rng_state if from_module else get_cpu_rng_state()
    template = clone_module(trainer.lightning_module)
    if ranks.world_size > 1:
        # Unseeded ranks have different initial weights until DDP broadcasts those of rank 0.
        template.load_state_dict(ranks.run_and_broadcast(template.state_dict))
    fold_trainer = FoldTrainer(trainer, template, options.fold_trainer, options.exclude_callbacks, rng_state)
    if from_module:
        with _set_up_temporarily(fold_trainer, template, None) as module:
            data = _create_fold_data(
                options, get_training_rows(module, options.train_data), ranks, from_module
            )
    else:
        loaders = compat.request_train_data(trainer), compat.request_validation_data(trainer)
        data = _create_fold_data(
            options, TrainingRows.from_loaders(*loaders, options.train_data), ranks, from_module
        )
    data = replace(data, datamodule=_copy_without_trainer(get_datamodule(trainer)))
    if options.uses_masks:
        # The module may create the masked weight in its setup.
        with _set_up_temporarily(fold_trainer, template, data) as module:
            return Experiment(
                MaskedModules(space, template, module, options.weight),
                data,
                fold_trainer,
                scoring,
                outer_rng_state,
            )
    experiment = Experiment(
        create_rebuilt_modules(options, trainer, template), data, fold_trainer, scoring, outer_rng_state
    )
    if (
        (axes := experiment.candidates.axes)
        and axes.datamodule_paths
        and (datamodule := get_datamodule(trainer))
    ):
        build_fold_data = partial(_build_fold_data, data, datamodule, axes.datamodule_paths, trainer)
        if ranks.world_size == 1 and not isinstance(space, Grid):
            experiment.build_fold_data = build_fold_data
        elif (jobs := axes.list_data_jobs()) is not None:
            experiment.data_by_key = {axes.get_data_key(job): build_fold_data(job) for job in jobs}
        else:
            raise LightningBoundsError(
                f"All ranks must build each data module before the search, but the values of {axes.data_axes} cannot "
                "be listed. Give them as short lists of numbers or strings in a SearchSpace without a function, or "
                "search on one rank with n_jobs=."
            )
    return experiment


def _build_fold_data(
    data: FoldData,
    datamodule: pl.LightningDataModule,
    paths: Mapping[str, ObjectPath],
    trainer: pl.Trainer,
    job: Job,
) -> FoldData:
    """Return ``data`` with the rows of ``datamodule`` as rebuilt with the values of ``job`` at ``paths``."""
    rebuilt = rebuild_datamodule(datamodule, get_values_by_path(paths, job.candidate), trainer, "fit")
    return replace(
        data.with_rows(get_training_rows(rebuilt, data.clean_data)), datamodule=_copy_without_trainer(rebuilt)
    )


@contextmanager
def _set_up_temporarily(
    fold_trainer: FoldTrainer, template: pl.LightningModule, data: FoldData | None
) -> Iterator[pl.LightningModule]:
    """Yield a copy of ``template`` whose setup hooks have run. Undo their changes to shared state afterwards.

    Other changes in the block remain, such as the entries that a dataset adds to its cache.
    """
    if not has_setup_hooks(template):
        yield fold_trainer.set_up_module(clone_module(template), data)
        return
    state = ProgramState(
        list_shared_objects(template), data.sources if data else [], get_package_name(template)
    )
    module = state.keep_initialization(lambda: fold_trainer.set_up_module(clone_module(template), data))
    changes = state.find_changes()
    try:
        yield module
    finally:
        state.restore(changes)


def _copy_without_trainer(datamodule: pl.LightningDataModule | None) -> pl.LightningDataModule | None:
    """Return a shallow copy of ``datamodule`` that is attached to no Trainer, or None if it is None."""
    if (datamodule := copy.copy(datamodule)) is not None:
        datamodule.trainer = None
    return datamodule


def _create_fold_data(
    options: SearchOptions, rows: TrainingRows, ranks: RankGroup, from_module: bool
) -> FoldData:
    """Split ``rows`` into folds shared by all ranks. Raise if the ranks' data differs, or if it repeats samples."""
    if ranks.world_size > 1 and len(set(ranks.gather(rows.compute_fingerprint()))) > 1:
        raise LightningBoundsError(
            "The ranks have different training data, so they cannot share folds. "
            "Seed any random split, and leave the sharding to a DistributedSampler."
        )
    groups = None if options.groups is None else rows.align_values("groups", options.groups)
    if groups is None and build_sample_set(rows.loader).has_duplicates():
        raise LightningBoundsError(
            "The training dataset holds some samples more than once, so a fold would be scored on samples "
            "that it trained on. Oversample with a WeightedRandomSampler, or give duplicates one label in groups=."
        )
    folds, groups = ranks.gather(_split_rows(rows, options, groups))[0]
    return FoldData(rows, folds, groups, options.seed, from_module, options.train_data)


def _split_rows(
    rows: TrainingRows, options: SearchOptions, groups: np.ndarray | None
) -> tuple[Folds, np.ndarray | None]:
    """Return folds that avoid scoring on duplicates of their training rows, and the group labels used, or None.

    Duplicates are ignored under ``natural_repeats``. If they cannot be detected, the folds' ``no_interval`` says why.
    """

    def split(labels: np.ndarray | None) -> Folds:
        """Split ``rows`` into folds, with ``labels`` as the group of each row."""
        return rows.split_into_folds(options.cv, labels, options.independent, options.seed)

    if options.natural_repeats:
        return split(groups), groups
    if not rows.is_augmented and rows.clean_loader.batch_size is not None:
        with suppress(UnhashableRowsError):
            duplicates = find_duplicates(
                lambda: rows.iterate_scoring_batches(np.arange(len(rows.dataset_indices))), groups
            )
            return split_without_duplicates(split, options.cv, groups, duplicates)
    cause = (
        "are read with random augmentation"
        if rows.is_augmented
        else "do not come in batches of tensors, arrays or texts"
    )
    no_interval = (
        f"the rows {cause}, so duplicates among them cannot be detected. "
        "If there are none, pass natural_repeats=True"
    )
    return replace(split(groups), no_interval=no_interval), groups
