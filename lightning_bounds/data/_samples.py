"""The two samples of a bound: the held-out sample, on which its validity depends, and the training sample."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng, sample_subset
from lightning_bounds.data._batches import Loader, clone_batch, iter_arrays
from lightning_bounds.data._loaders import (
    build_sample_set,
    choose_scoring_collate,
    try_get_length,
    unwrap_loader,
)
from lightning_bounds.data._overlap import SampleSet
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._samplers import compute_coverage, compute_nested_coverage, find_sampling_bias
from lightning_bounds.data._sources import IndexedBatch, RowSource, StreamSource, create_source
from lightning_bounds.data._training_hashes import TrainingHashes

_TRAINING_SEED, _LIMIT_SEED = 2, 3
_CACHE_BYTES = 512 * 2**20


class HeldOutSample:
    """The validation or test samples on which a bound is computed, and this rank's shard of them.

    Attributes:
        ids: The ids of this rank's samples. The loader itself yields the first ``ordered_count`` of them, in order.
        size: The number of samples on all ranks.
        invalid_reason: Why these samples give no guarantee, or None if they give one.
    """

    def __init__(
        self,
        loader: Loader,
        ranks: RankGroup,
        max_batches: float = math.inf,
        invalid_reason: str | None = None,
    ) -> None:
        self.source = source = create_source(loader, ranks)
        self.samples, self.is_indexable = build_sample_set(loader), isinstance(source, RowSource)
        if isinstance(source, StreamSource):
            source.scan_stream(max_batches)
            self.ids, self.ordered_count, is_prefix = source.ids, len(source.ids), source.is_truncated
        else:
            is_prefix = self._select_rows(source, max_batches)
        sizes, prefix_flags = zip(*ranks.gather((len(self.ids), is_prefix)), strict=True)
        self.size = sum(sizes)
        if not self.size:
            raise LightningBoundsError("The held-out data is empty, and a bound needs held-out samples.")
        prefix_reason = (
            "the batch limit takes only the head of unshuffled data, which need not be a random sample"
        )
        self.invalid_reason = invalid_reason or (prefix_reason if any(prefix_flags) else None)
        coverage = (
            source.coverage
            if isinstance(source, RowSource)
            else compute_nested_coverage(unwrap_loader(loader))
        )
        sampling_bias = find_sampling_bias(loader, coverage) or (
            self.samples.has_duplicates() and "repeats rows"
        )
        if sampling_bias and not invalid_reason:
            raise LightningBoundsError(
                f"The held-out loader {sampling_bias}, so its samples are not i.i.d. and a bound could be false. "
                "Use a sampler that draws each row once, as in DataLoader(dataset, batch_size)."
            )

    def _select_rows(self, source: RowSource, max_batches: float) -> bool:
        """Set ``ids`` and ``ordered_count``, and return whether ``max_batches`` leaves a prefix of unshuffled data."""
        coverage, loader = source.coverage, source.loader
        rows, batch_count = source.ids, try_get_length(loader.batch_sampler) or math.inf
        is_truncated = max_batches < batch_count
        if is_truncated:
            row_limit = int(max_batches) * source.batch_size * source.shard[1]
            rows = sample_subset(rows, row_limit, _LIMIT_SEED) if coverage.shuffled else rows[:row_limit]
        self.ids, self.ordered_count = source.get_local_shard(rows), 0
        if source.has_global_coverage and coverage.shard == source.shard:
            # drop_last, in the loader or in its sampler, omits the last rows, which are read separately.
            drawn_count = len(loader.batch_sampler.sampler)  # type: ignore[union-attr]
            self.ordered_count = int(min(len(self.ids), drawn_count, batch_count * source.batch_size))
        return is_truncated and not coverage.shuffled

    def check_no_overlap(self, training_samples: SampleSet, hint: str = "") -> None:
        """Raise ``LightningBoundsError``, with ``hint`` appended, if a held-out sample is in ``training_samples``."""
        if shared_count := training_samples.count_shared(self.samples):
            is_plural = self.is_indexable and self.size > 1
            subject = f"{shared_count:,} held-out samples are" if is_plural else "The held-out data is"
            if self.is_indexable and shared_count == self.samples.count_ids():
                hint += (
                    " If the steps use different parts of each sample, as with node masks on one graph or the last "
                    "time steps of each series, those parts depend on what was trained on and have no bound. Hold "
                    "out whole graphs or series, and pass them to trainer.test or lightning_bounds.evaluate."
                )
            raise LightningBoundsError(
                f"{subject} also in the training data. The two must not overlap, or the bound would be false. "
                f"Split the data into disjoint parts, for example with random_split.{hint}"
            )


class TrainingSample:
    """A fixed subset of the training data, collated like the held-out data and cached in memory if it is small."""

    def __init__(
        self,
        loader: Loader,
        held_out: HeldOutSample,
        size: float,
        use_training_collate: bool,
        use_cache: bool = True,
    ) -> None:
        self.source = create_source(loader, held_out.source.ranks)
        self.ids = self.source.sample_ids(size, _TRAINING_SEED)
        self.batch_size = getattr(held_out.source, "batch_size", None)
        self.source.collate = choose_scoring_collate(
            loader, [] if use_training_collate else [held_out.source.loader]
        )
        self.source.needs_full_batches = held_out.source.needs_full_batches
        self.is_cacheable = use_cache
        self._cached_batches: list[IndexedBatch] = []

    @property
    def is_cached(self) -> bool:
        return bool(self._cached_batches)

    def iter_batches(self) -> Iterator[IndexedBatch]:
        """Yield this rank's batches, from the cache if an earlier complete pass has filled it."""
        if self.is_cached:
            yield from (
                replace(indexed_batch, batch=clone_batch(indexed_batch.batch))
                for indexed_batch in self._cached_batches
            )
            return
        cached_batches, total_bytes = [], 0
        for indexed_batch in self.source.read_batches(self.ids, self.batch_size):  # type: ignore[arg-type]
            batch_bytes = sum(
                math.prod(leaf.shape) * leaf.itemsize for leaf in iter_arrays(indexed_batch.batch)
            )
            total_bytes += batch_bytes or _CACHE_BYTES  # A batch of unknown size disables the cache.
            self.is_cacheable = self.is_cacheable and total_bytes < _CACHE_BYTES
            if self.is_cacheable:
                cached_batches.append(replace(indexed_batch, batch=clone_batch(indexed_batch.batch)))
            else:
                cached_batches.clear()
            yield indexed_batch
        self._cached_batches = cached_batches


@dataclass(frozen=True)
class TrainingData:
    """The record of the training data, and the settings with which to draw a training sample.

    Attributes:
        trained_samples: All samples that the model was trained on, by storage location.
        training_hashes: The hashes of their contents and of their groups.
        loader: The loader from which to draw ``size`` samples, or None to draw none.
        use_training_collate: Whether to use the collate function of ``loader`` instead of the held-out loader's.
        use_cache: Whether the sample may be cached in memory.
        min_size_for_cells: The number of samples that ``cells="auto"`` assumes if ``size`` is smaller.
    """

    trained_samples: SampleSet
    training_hashes: TrainingHashes
    loader: Loader | None
    size: float
    use_training_collate: bool
    use_cache: bool = True
    min_size_for_cells: int = 0

    def build_samples(
        self,
        loader: Loader,
        ranks: RankGroup,
        max_batches: float = math.inf,
        invalid_reason: str | None = None,
        hint: str = "",
    ) -> tuple[HeldOutSample, TrainingSample | None]:
        """Return the held-out sample of ``loader`` and the matching training sample, after checking for overlap.

        ``invalid_reason`` marks a debugging run, which skips the check. ``hint`` is appended to the check's error.
        """
        with isolate_rng(ranks.rank, loader):
            held_out = HeldOutSample(loader, ranks, max_batches, invalid_reason)
        if not invalid_reason:
            held_out.check_no_overlap(self.trained_samples, hint)
        if self.loader is None:
            return held_out, None
        size = min(self.size, held_out.size) if invalid_reason else self.size
        return held_out, TrainingSample(
            self.loader, held_out, size, self.use_training_collate, self.use_cache
        )


def resolve_training_sample_size(train_samples: int | str, auto_size: float) -> float:
    """Convert the ``train_samples`` argument to a count: ``"auto"`` gives ``auto_size``, and ``"all"`` infinity."""
    return (
        math.ceil(auto_size)
        if train_samples == "auto"
        else math.inf
        if train_samples == "all"
        else int(train_samples)
    )


def count_loader_rows(loader: Loader) -> int:
    """Return the number of distinct samples in ``loader``, or 0 if it is unknown."""
    coverage = compute_coverage(loader)
    return len(coverage.rows) if coverage else try_get_length(getattr(loader, "dataset", None)) or 0
