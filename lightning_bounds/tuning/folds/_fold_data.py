"""The training data and its split into folds. The outer fit's validation rows are never used in a fold."""

import copy
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import chain, count
from types import MethodType
from typing import Any, cast

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import derive_seed, isolate_rng, sample_subset
from lightning_bounds._signatures import is_overridden
from lightning_bounds.data._arrays import Array, as_tensor, to_numpy
from lightning_bounds.data._batches import Batch, Data, Loader, infer_batch_size, is_pair
from lightning_bounds.data._loaders import choose_scoring_collate, clone_loader, enable_batched_indexing
from lightning_bounds.data._overlap import SampleSet
from lightning_bounds.data._samplers import SamplerCoverage, compute_coverage, inherits_iter
from lightning_bounds.integration._compat import flatten_loaders, is_parallel_loader
from lightning_bounds.selection import Folds, make_folds
from lightning_bounds.tuning.folds._augmentation import is_nondeterministic, remove_augmentation
from lightning_bounds.tuning.folds._fold_dataset import FoldDataset
from lightning_bounds.tuning.folds._list_indexing import convert_list_indexing
from lightning_bounds.tuning.folds._seeded_loaders import BatchCache, SeededLoader
from lightning_bounds.tuning.folds._tensor_loaders import DeviceTensors, TensorLoader, find_tensor_rows
from lightning_bounds.tuning.introspection._descriptions import compute_digest

_INNER_VALIDATION_FRACTION = 0.2
_FINGERPRINT_ROW_COUNT = 64
_CPU = torch.device("cpu")
_AUGMENTATION_CHECK_ROW_COUNT, _MAX_SAMPLE_BATCH_SIZE = 16, 64
_AUGMENTATION_REMOVED_NOTE = (
    "Folds were scored without the training augmentation, as the validation dataset is read."
)
_AUGMENTATION_KEPT_NOTE = (
    "Folds were scored with random augmentation. Pass train_data= the same rows without it."
)


@dataclass(frozen=True)
class TrainingRows:
    """The rows that the user's training loader draws, and a loader of the same rows for scoring.

    A *position* is an index into ``dataset_indices``.

    Attributes:
        loader: The user's training loader.
        coverage: The rows that its sampler draws, and how it batches them.
        dataset_indices: The indices of those rows, which are valid in the datasets of both loaders.
        clean_loader: A loader of the same dataset without augmentation, as far as that could be removed.
        validation_loader_count: The number of validation loaders in the outer fit.
    """

    loader: DataLoader
    coverage: SamplerCoverage
    dataset_indices: np.ndarray
    clean_loader: DataLoader
    validation_loader_count: int
    #: A note on whether random augmentation was removed, or None if none was detected.
    augmentation_note: str | None = None
    #: Whether ``validation_step`` takes combined batches of several loaders, and so cannot take a training batch.
    has_parallel_validation: bool = False
    #: Whether a scoring loader changes its batch size if its last batch would have one row.
    resizes_singleton_batch: bool = False

    @classmethod
    def from_loaders(cls, train: Loader, validation: Loader, clean_data: Data) -> "TrainingRows":
        """Return the rows of the ``train`` loader.

        They are scored on ``clean_data``, the user's ``train_data``. If that is None, augmentation is removed with the
        transforms of ``validation`` where possible.
        """
        loader, coverage = _require_indexed_loader(convert_list_indexing(train))
        dataset_indices = np.sort(coverage.rows) if coverage.shuffled else coverage.rows
        clean: Any = loader.dataset if clean_data is None else clean_data
        collate_fn = choose_scoring_collate(loader, flatten_loaders(validation))
        if isinstance(clean, tuple) and clean is clean_data:
            clean = TensorDataset(*map(as_tensor, clean))
        if isinstance(clean, DataLoader):
            clean, collate_fn = clean.dataset, clean.collate_fn
        _require_same_rows(clean, loader.dataset, dataset_indices)
        note, sampled_rows = None, sample_subset(dataset_indices, _AUGMENTATION_CHECK_ROW_COUNT, 0).tolist()
        if clean_data is None and is_nondeterministic(clean, sampled_rows):
            validation_datasets = [
                validation_loader.dataset
                for validation_loader in flatten_loaders(validation)
                if compute_coverage(validation_loader) is not None
            ]
            clean_dataset = (
                remove_augmentation(clean, validation_datasets[0], sampled_rows)
                if validation_datasets
                else None
            )
            clean, note = (
                (clean, _AUGMENTATION_KEPT_NOTE)
                if clean_dataset is None
                else (clean_dataset, _AUGMENTATION_REMOVED_NOTE)
            )
        batch_size = None if loader.batch_sampler is None else coverage.batch_size
        clean = clone_loader(loader, dataset=clean, batch_size=batch_size, collate_fn=collate_fn)
        return cls(
            loader,
            coverage,
            dataset_indices,
            clean,
            len(flatten_loaders(validation)),
            note,
            is_parallel_loader(validation),
        )

    def with_batch_size(self, batch_size: int) -> "TrainingRows":
        """Return the same rows, with loaders that use ``batch_size``. Raise unless a ``BatchSampler`` batches them."""
        loader = self.loader
        if not inherits_iter(loader.batch_sampler, BatchSampler):
            raise LightningBoundsError(
                "The grid varies batch_size, but the training loader does not batch by that argument. "
                "Give the data module an argument for it, and make that the axis."
            )
        loader_settings = {name: getattr(loader, name) for name in ("generator", "persistent_workers")}
        batch_sampler: Any = loader.batch_sampler
        loader = clone_loader(
            loader,
            batch_size=batch_size,
            sampler=batch_sampler.sampler,
            drop_last=batch_sampler.drop_last,
            **loader_settings,
        )
        clean_loader, coverage = (
            clone_loader(self.clean_loader, batch_size=batch_size),
            replace(self.coverage, batch_size=batch_size),
        )
        return replace(self, loader=loader, clean_loader=clean_loader, coverage=coverage)

    def without_workers(self) -> "TrainingRows":
        """Return the same rows, read in this process unless the dataset relies on a ``worker_init_fn``."""
        loader, clean_loader = copy.copy(self.loader), copy.copy(self.clean_loader)
        for copied_loader in (loader, clean_loader) if loader.worker_init_fn is None else ():
            vars(copied_loader).update(num_workers=0, persistent_workers=False)
        return replace(self, loader=loader, clean_loader=clean_loader)

    def is_collated_by(self, module: object) -> bool:
        """Return whether a collate function is a method of a module of the same class as ``module``."""
        return any(
            _is_method_of_class(loader.collate_fn, module) for loader in (self.loader, self.clean_loader)
        )

    def bind_collate(self, module: object) -> "TrainingRows":
        """Return the same rows, with each collate function that is a method of its class rebound to ``module``."""
        loaders = {"loader": copy.copy(self.loader), "clean": copy.copy(self.clean_loader)}
        for loader in loaders.values():
            if _is_method_of_class(loader.collate_fn, module):
                loader.collate_fn = MethodType(loader.collate_fn.__func__, module)  # type: ignore[union-attr]
        return replace(self, loader=loaders["loader"], clean_loader=loaders["clean"])

    def create_scoring_loader(self, positions: np.ndarray, batch_multiplier: int = 1) -> DataLoader:
        """Return a loader of the unaugmented rows at ``positions``, with ``batch_multiplier`` times the batch size."""
        batch_size = self.clean_loader.batch_size and self.clean_loader.batch_size * batch_multiplier
        if self.resizes_singleton_batch and batch_size and len(positions) % batch_size == 1:
            sizes = chain(range(batch_size - 1, 1, -1), count(batch_size + 1))
            batch_size = next(size for size in sizes if len(positions) % size != 1 or size > len(positions))
        return clone_loader(
            enable_batched_indexing(self.clean_loader), self.dataset_indices[positions], batch_size=batch_size
        )

    def create_training_loader(
        self,
        positions: np.ndarray,
        generator: torch.Generator | None,
        drop_singleton_batch: bool,
        batched_indexing: bool = False,
    ) -> DataLoader:
        """Return a loader of the rows at ``positions`` that batches, shuffles and weights like the user's.

        Args:
            drop_singleton_batch: Whether to drop a last batch of one row.
            batched_indexing: Whether to read each batch of a ``TensorDataset`` with one indexing operation.
        """
        loader, dataset_indices, batch_size = (
            self.loader,
            self.dataset_indices[positions],
            self.clean_loader.batch_size,
        )
        source = enable_batched_indexing(loader) if batched_indexing else loader
        sampler: Any = None
        if inherits_iter(loader.sampler, WeightedRandomSampler):
            original_sampler: Any = loader.sampler
            sample_count = max(
                1, round(original_sampler.num_samples * len(dataset_indices) / len(self.dataset_indices))
            )
            sampler = WeightedRandomSampler(
                original_sampler.weights[dataset_indices],
                sample_count,
                original_sampler.replacement,
                generator,
            )
        # BatchNorm cannot train on a batch of one row, but dropping must leave at least one batch.
        epoch_size = len(sampler or dataset_indices)
        can_drop_last = batch_size is not None and epoch_size > batch_size
        has_singleton_batch = drop_singleton_batch and can_drop_last and epoch_size % (batch_size or 1) == 1
        return clone_loader(
            source,
            dataset=Subset(source.dataset, dataset_indices.tolist()),
            batch_size=batch_size,
            sampler=sampler,
            shuffle=sampler is None and self.coverage.shuffled,
            drop_last=can_drop_last and (loader.drop_last or has_singleton_batch),
            generator=generator,
            persistent_workers=loader.persistent_workers,
        )

    def repeat_validation_loader(self, loader: DataLoader) -> Loader:
        """Repeat ``loader`` once per validation loader of the outer fit, since logged keys depend on the count.

        With at most one validation loader, return ``loader`` itself instead of a list.
        """
        return [loader] * self.validation_loader_count if self.validation_loader_count > 1 else loader

    def create_refit_loader(self, positions: np.ndarray, drop_singleton_batch: bool) -> DataLoader:
        """Return a training loader for ``positions``, with a ``DistributedSampler`` if the user's has one."""
        loader = self.create_training_loader(positions, self.loader.generator, drop_singleton_batch)
        user_sampler = self.loader.sampler
        if not isinstance(user_sampler, DistributedSampler):
            return loader
        sampler: Any = DistributedSampler(
            loader.dataset,
            user_sampler.num_replicas,
            user_sampler.rank,
            user_sampler.shuffle,
            user_sampler.seed,
        )
        return clone_loader(loader, sampler=sampler, drop_last=loader.drop_last, generator=loader.generator)

    def get_notes(self) -> list[str]:
        """Return notes on how the folds' augmentation and sampling differ from those of the user's loader."""
        notes = [self.augmentation_note] if self.augmentation_note else []
        if self.coverage.sampling_bias and not inherits_iter(self.loader.sampler, WeightedRandomSampler):
            notes.append(
                f"The training sampler {self.coverage.sampling_bias}; a fold draws each of its rows once an epoch."
            )
        return notes

    def get_warnings(self) -> list[str]:
        """Return those of the notes that report a problem, which is all but the removal of augmentation."""
        return [note for note in self.get_notes() if note != _AUGMENTATION_REMOVED_NOTE]

    def iterate_scoring_batches(
        self, positions: np.ndarray, batch_multiplier: int = 1, seed: int | None = None
    ) -> Iterator[tuple[Batch, int]]:
        """Yield each scoring batch of the rows at ``positions``, with its number of samples."""
        loader = self.create_scoring_loader(positions, batch_multiplier)
        for index, batch in enumerate(loader if seed is None else SeededLoader(loader, seed, seed + 1)):
            batch_size = loader.batch_size
            yield (
                batch,
                min(batch_size, len(positions) - index * batch_size)
                if batch_size
                else infer_batch_size(batch),
            )

    def sample_batch(self) -> tuple[Batch, int]:
        """Return one batch of a fixed random sample of the unaugmented rows, and its number of samples."""
        positions = sample_subset(
            np.arange(len(self.dataset_indices)), min(_MAX_SAMPLE_BATCH_SIZE, self.coverage.batch_size), 0
        )
        with isolate_rng(0, self.clean_loader.dataset):
            batch = next(
                iter(
                    clone_loader(
                        enable_batched_indexing(self.clean_loader),
                        self.dataset_indices[positions],
                        num_workers=0,
                    )
                )
            )
        return batch, len(positions) if self.clean_loader.batch_size else infer_batch_size(batch)

    @property
    def is_augmented(self) -> bool:
        """Whether the rows are still read with random augmentation when they are scored."""
        return self.augmentation_note == _AUGMENTATION_KEPT_NOTE

    def compute_fingerprint(self) -> str:
        """Return a digest of the dataset indices, and of a fixed sample of rows as read for training and scoring."""
        positions = sample_subset(np.arange(len(self.dataset_indices)), _FINGERPRINT_ROW_COUNT, 0)
        with isolate_rng(0, self.loader.dataset, self.clean_loader.dataset):
            datasets = (self.loader.dataset, self.clean_loader.dataset)
            return compute_digest(
                [
                    self.dataset_indices,
                    [
                        compute_digest(dataset[int(row)])
                        for dataset in datasets
                        for row in self.dataset_indices[positions]
                    ],
                ]
            )

    def compute_full_digest(self) -> str:
        """Return a digest of every row as read for scoring."""
        loader = clone_loader(enable_batched_indexing(self.clean_loader), self.dataset_indices, num_workers=0)
        with isolate_rng(0, loader.dataset, loader.collate_fn):
            return compute_digest(list(map(compute_digest, loader)))

    def align_values(self, name: str, values: Array) -> np.ndarray:
        """Return ``values`` indexed by position. The input has one value per dataset row, or per row of the sampler.

        ``name`` is the argument's name in error messages.
        """
        values = to_numpy(values)
        if len(values) == len(self.loader.dataset):  # type: ignore[arg-type]
            return values[self.dataset_indices]
        if len(values) != len(self.dataset_indices):
            raise LightningBoundsError(
                f"{name} has {len(values)} values, but there are {len(self.dataset_indices)} training rows."
            )
        return values[np.argsort(self.coverage.rows)] if self.coverage.shuffled else values

    def split_into_folds(
        self, cv: Any, groups: np.ndarray | None, independent: float | None, seed: int
    ) -> Folds:
        """Return the folds that ``cv`` specifies, as positions. Explicit pairs in ``cv`` are dataset indices."""
        if hasattr(cv, "__iter__") and not hasattr(cv, "split"):
            cv = [list(map(self._to_positions, pair)) if isinstance(pair, Iterable) else pair for pair in cv]
        # Reading the targets costs a pass over the data, so only stratified and custom splitters get them.
        from_sklearn = type(cv).__module__.startswith("sklearn")
        needs_targets = hasattr(cv, "split") and ("Stratified" in type(cv).__name__ or not from_sklearn)
        y = self._read_targets() if needs_targets and not isinstance(cv, str) else None
        return make_folds(
            len(self.dataset_indices), cv, y=y, groups=groups, independent=independent, seed=seed
        )

    def _to_positions(self, rows: Array) -> np.ndarray:
        """Convert dataset indices, or a boolean mask of them, to positions. Raise for a row that is never drawn."""
        rows = to_numpy(rows)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        if len(unknown_rows := np.setdiff1d(rows, self.dataset_indices)):
            raise LightningBoundsError(
                f"cv names row {unknown_rows[0]} of the dataset, which the training loader never draws."
            )
        order = np.argsort(self.dataset_indices)
        return order[np.searchsorted(self.dataset_indices, rows, sorter=order)]

    def _read_targets(self) -> np.ndarray | None:
        """Return the target of every row by position. Raise unless the batches are ``(inputs, target)`` pairs."""
        targets = []
        for batch in self.create_scoring_loader(np.arange(len(self.dataset_indices))):
            if not is_pair(batch):
                raise LightningBoundsError(
                    "A splitter that uses the targets needs batches of (inputs, target). "
                    "Split the rows yourself, and pass cv=list(splitter.split(X, y))."
                )
            targets.append(to_numpy(batch[1]))
        return np.concatenate(targets)


@dataclass(frozen=True)
class FoldData:
    """The loaders of each fold. All candidates get the same batches on a fold, so that their scores are comparable."""

    rows: TrainingRows
    folds: Folds
    groups: np.ndarray | None
    seed: int
    from_module: bool
    clean_data: Data = None
    drop_singleton_batch: bool = False
    #: The data module that a job's module sees as ``trainer.datamodule``. It is attached to no Trainer.
    datamodule: pl.LightningDataModule | None = None
    #: Mixed into the training seed, so that another value gives the jobs other random numbers.
    seed_variant: int = 0
    #: The cache through which jobs share batches, or None if a job could change the data.
    batch_cache: BatchCache | None = None
    #: The device on which the batches of a dataset of tensors are gathered, and the cache of its tensors there.
    batch_device: torch.device = _CPU
    device_tensors: DeviceTensors = field(default_factory=DeviceTensors)
    #: Whether the data is for a short fit, which trains on the same rows with and without an inner split.
    is_probe: bool = False

    @property
    def training_seed(self) -> int:
        """The seed for training, which is the same for all candidates and folds."""
        return derive_seed(self.seed, "training", self.seed_variant)

    @property
    def sources(self) -> list[object]:
        """The user's objects that produce the batches: datasets, collate function and data module."""
        return [
            self.rows.loader.dataset,
            self.rows.loader.collate_fn,
            self.rows.clean_loader.dataset,
            self.datamodule,
        ]

    def isolate_rng(self) -> AbstractContextManager[None]:
        """Return a context that isolates the global and the dataset's generators, so that no job affects the next."""
        return isolate_rng(self.seed, self.rows.loader.dataset, self.rows.loader.collate_fn)

    def create_training_loader(self, fold: int) -> DataLoader:
        """Return a seeded loader of all training rows of ``fold``."""
        return self._create_training_loader(fold, self.folds[fold][0])

    def create_inner_split_loaders(self, fold: int) -> tuple[DataLoader, Loader]:
        """Return training and validation loaders from the training rows of ``fold``, not its held-out rows."""
        train, validation = self._split_training_rows(fold)
        seed = derive_seed(self.seed, "inner", fold)
        validation_loader = self._create_seeded_loader(
            self.rows.create_scoring_loader(validation),
            self.rows.clean_loader,
            seed,
            self.training_seed + 1,
        )
        return self._create_training_loader(
            fold, self.folds[fold][0] if self.is_probe else train
        ), self.rows.repeat_validation_loader(validation_loader)

    def _split_training_rows(self, fold: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the training and validation positions of the inner split of ``fold``."""
        positions, seed = self.folds[fold][0], derive_seed(self.seed, "inner", fold)
        groups = None if self.groups is None else self.groups[positions]
        train, validation = make_folds(len(positions), _INNER_VALIDATION_FRACTION, groups=groups, seed=seed)[
            0
        ]
        return positions[train], positions[validation]

    def may_have_singleton_batch(self) -> bool:
        """Return whether a loader of some fold may end with a batch of one row."""
        if self.groups is not None or self.rows.coverage.sampling_bias:
            return True
        fold_sizes = {tuple(map(len, parts)): fold for fold, parts in enumerate(self.folds)}
        row_counts = [size for sizes in fold_sizes for size in sizes]
        for (training_row_count, _), fold in fold_sizes.items():
            row_counts += map(len, self._split_training_rows(fold)) if training_row_count > 1 else ()
        return any(row_count % self.rows.coverage.batch_size == 1 for row_count in row_counts)

    def create_scoring_loader(self, fold: int, batch_multiplier: int = 1) -> DataLoader:
        """Return a loader of the held-out rows of ``fold``."""
        return self.rows.create_scoring_loader(self.folds[fold][1], batch_multiplier)

    def create_refit_loader(self) -> DataLoader:
        """Return a loader of the rows on which the winner is refitted."""
        return self.rows.create_refit_loader(self.folds.final_rows, self.drop_singleton_batch)

    def create_probe_data(self, batch_size: int | None = None) -> "FoldData":
        """Return the data for a short fit, which starts no loader workers. ``batch_size`` replaces the user's."""
        rows = self.rows.without_workers()
        rows = rows if batch_size is None else rows.with_batch_size(batch_size)
        return replace(self, rows=rows, batch_cache=None, is_probe=True)

    def truncate_fold(self, fold: int, row_count: int | None = None) -> "FoldData":
        """Return data whose only fold has the first ``row_count`` rows of each part of ``fold``, or one batch."""
        training, validation = (
            part[: row_count or self.rows.coverage.batch_size] for part in self.folds[fold]
        )
        folds = replace(self.folds, training=[training], validation=[validation])
        return replace(self, rows=self.rows.without_workers(), folds=folds)

    def with_rows(self, rows: TrainingRows) -> "FoldData":
        """Return the same folds over another candidate's ``rows``. Raise if their dataset indices differ."""
        if not np.array_equal(rows.dataset_indices, self.rows.dataset_indices):
            raise LightningBoundsError(
                f"Two candidates train on different rows "
                f"({len(rows.dataset_indices)} and {len(self.rows.dataset_indices)} rows), so they "
                "cannot share folds. Search only over arguments that do not affect which rows are used."
            )
        return replace(self, rows=rows)

    def _create_training_loader(self, fold: int, positions: np.ndarray) -> DataLoader:
        """Return a seeded training loader of the rows at ``positions``, in an order that ``fold`` determines."""
        seed = derive_seed(self.seed, "order", fold)
        generator = torch.Generator().manual_seed(seed)
        loader = self.rows.create_training_loader(
            positions, generator, self.drop_singleton_batch, batched_indexing=True
        )
        seeded_loader = self._create_seeded_loader(loader, self.rows.loader, seed, self.training_seed)
        vars(seeded_loader)["dataset"] = FoldDataset(cast(Subset, loader.dataset))
        return seeded_loader

    def _create_seeded_loader(
        self, loader: DataLoader, source: DataLoader, data_seed: int, step_seed: int
    ) -> DataLoader:
        """Wrap ``loader``, a part of ``source``, in a `SeededLoader` that shares its data with other jobs if it can."""
        is_slow = enable_batched_indexing(source) is source
        if self.batch_cache is not None and not is_slow and (tensor_rows := find_tensor_rows(loader)):
            return TensorLoader(loader, step_seed, tensor_rows, self.device_tensors, self.batch_device)
        return SeededLoader(
            loader,
            data_seed,
            step_seed,
            self.batch_cache if is_slow else None,
            [source.dataset, source.collate_fn],
        )


def _is_method_of_class(function: object, instance: object) -> bool:
    """Return whether ``function`` is a method bound to an object of a class that ``instance`` also belongs to."""
    return isinstance(function, MethodType) and isinstance(instance, type(function.__self__))


def get_training_rows(
    owner: pl.LightningModule | pl.LightningDataModule, clean_data: Data = None
) -> TrainingRows:
    """Return the training rows from the loader hooks of ``owner``, whose ``setup`` must have run."""
    validation = owner.val_dataloader() if is_overridden(owner, "val_dataloader") else None
    return TrainingRows.from_loaders(owner.train_dataloader(), validation, clean_data)


def _require_indexed_loader(train: Loader) -> tuple[DataLoader, SamplerCoverage]:
    """Return ``train`` and the rows that it draws. Raise unless it is one DataLoader over a map-style dataset."""
    coverage = compute_coverage(train)
    if coverage is None or not inherits_iter(train, DataLoader):
        description = "missing" if train is None else f"a {type(train).__name__}"
        if isinstance(train, DataLoader):
            description += f" over a {type(train.dataset).__name__} with a {type(train.sampler).__name__}"
        raise LightningBoundsError(
            f"Cross-validation needs numbered rows, but the training data is {description}. Train on one torch "
            "DataLoader over a map-style dataset, whose sampler draws one row number at a time."
        )
    return train, coverage


def _require_same_rows(clean_dataset: Data, dataset: Data, dataset_indices: np.ndarray) -> None:
    """Raise unless ``clean_dataset`` has the length of ``dataset`` and, where that can be checked, its row order."""
    if clean_dataset is dataset:
        return
    row_count = len(clean_dataset) if isinstance(clean_dataset, Sized) else None
    if row_count != len(dataset):
        raise LightningBoundsError(
            "train_data must be the training dataset, row for row, without augmentation: that has "
            f"{len(dataset)} rows, but train_data has {row_count or 'no numbered'} rows."
        )
    # If both datasets trace back to one source, each sample must have the same index in both.
    sampled_indices = sample_subset(dataset_indices, len(dataset_indices) // 2, 0)
    scored_samples = SampleSet(clean_dataset, sampled_indices)
    if SampleSet(dataset).count_shared(scored_samples) > SampleSet(dataset, sampled_indices).count_shared(
        scored_samples
    ):
        raise LightningBoundsError(
            "train_data holds training samples in other rows than the training dataset does, so a fold would "
            "be scored on samples that it trained on. Make both from the same indices, not from two splits."
        )
