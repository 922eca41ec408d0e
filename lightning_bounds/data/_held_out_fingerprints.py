"""Fingerprints of held-out data, which identify it when it is used again in another object or process."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_bounds import _schema as schema
from lightning_bounds import _storage as storage
from lightning_bounds.data._overlap import SampleSet

_MAX_SKETCH_SIZE, _MAX_CHECKPOINT_SKETCH_SIZE = 2**14, 96
_MAX_HASH = 2**63 - 1
#: The overlap, as a fraction of the smaller set, that duplicates in real data may cause.
_TOLERATED_OVERLAP = 0.05
#: Above this repeat rate, windows of consecutive samples are hashed too, because single samples match by chance.
_DISCRETE_REPEAT_RATE, _WINDOW_LENGTH = 0.1, 32
FINGERPRINTS_SCHEMA = schema.MappingOf(
    schema.Fields(
        {
            "hashes": schema.ListOf(schema.Text(), 2),
            "limit": schema.Number(-_MAX_HASH - 1, _MAX_HASH, is_integer=True),
            "repeat_rate": schema.Number(0, 1),
        }
    )
)


@dataclass(frozen=True)
class HashSketch:
    """A bottom-k sketch: the sorted distinct ``hashes`` of a set that are at most ``limit``.

    ``repeat_rate`` is the fraction of the set whose hash is not unique, which estimates the chance that an independent
    sample matches one of the set.
    """

    hashes: np.ndarray
    limit: int
    repeat_rate: float

    @classmethod
    def from_hashes(cls, hashes: np.ndarray) -> "HashSketch":
        distinct_hashes, counts = np.unique(_mix_bits(hashes), return_counts=True)
        return cls(distinct_hashes, _MAX_HASH, float(counts[counts > 1].sum() / len(hashes)))

    def truncate(self, max_size: int) -> "HashSketch":
        """Return the sketch of the ``max_size`` smallest hashes."""
        if len(self.hashes) <= max_size:
            return self
        return HashSketch(self.hashes[:max_size].copy(), int(self.hashes[max_size - 1]), self.repeat_rate)

    def merge(self, other: "HashSketch") -> "HashSketch":
        """Return the sketch of the union of both sets."""
        limit, hashes = min(self.limit, other.limit), np.union1d(self.hashes, other.hashes)
        return HashSketch(hashes[hashes <= limit], limit, max(self.repeat_rate, other.repeat_rate))

    def overlaps_with(self, other: "HashSketch") -> bool:
        """Return whether the sets share more hashes than duplicates and chance explain."""
        first, second = self.hashes[self.hashes <= other.limit], other.hashes[other.hashes <= self.limit]
        threshold = _TOLERATED_OVERLAP + 2 * max(self.repeat_rate, other.repeat_rate)
        match_count = len(np.intersect1d(first, second, assume_unique=True))
        return match_count > threshold * min(len(first), len(second))


@dataclass
class HeldOutFingerprints:
    """The storage locations of held-out ``samples``, and ``sketches`` of their hashes by kind of hash."""

    samples: SampleSet = field(default_factory=SampleSet)
    sketches: dict[str, HashSketch] = field(default_factory=dict)

    @classmethod
    def from_hashes(
        cls, samples: SampleSet, content_hashes: np.ndarray, row_ids: np.ndarray
    ) -> "HeldOutFingerprints":
        """Fingerprint a loader from its ``content_hashes`` in row order and its ``row_ids``. Either may be empty."""
        sketches = {"row_ids": HashSketch.from_hashes(row_ids)} if len(row_ids) else {}
        if len(content_hashes):
            mixed_hashes = _mix_bits(content_hashes)
            sketches["content"] = HashSketch.from_hashes(content_hashes)
            sketches["multiset"] = HashSketch.from_hashes(mixed_hashes.sum(keepdims=True))
            if sketches["content"].repeat_rate > _DISCRETE_REPEAT_RATE and len(mixed_hashes) > _WINDOW_LENGTH:
                windows = np.lib.stride_tricks.sliding_window_view(mixed_hashes, _WINDOW_LENGTH)
                sketches["windows"] = HashSketch.from_hashes(
                    windows @ (_mix_bits(np.arange(1, _WINDOW_LENGTH + 1)) | 1)
                )
        return cls(samples.copy_without_data(), sketches)

    def add(self, other: "HeldOutFingerprints") -> None:
        """Add the samples of ``other``. Each sketch keeps at most ``_MAX_SKETCH_SIZE`` hashes."""
        self.samples.add(other.samples)
        for kind, sketch in other.sketches.items():
            sketch = sketch.truncate(_MAX_SKETCH_SIZE)
            self.sketches[kind] = self.sketches.get(kind, sketch).merge(sketch).truncate(_MAX_SKETCH_SIZE)

    def overlaps_with(self, other: "HeldOutFingerprints") -> bool:
        return bool(self.samples.count_shared(other.samples)) or any(
            sketch.overlaps_with(other.sketches[kind])
            for kind, sketch in self.sketches.items()
            if kind in other.sketches
        )

    def to_dict(self, complete: bool) -> dict[str, Any]:
        """Serialize the sketches. Unless ``complete``, they are truncated so that a checkpoint stays small."""
        max_size = _MAX_SKETCH_SIZE if complete else _MAX_CHECKPOINT_SKETCH_SIZE
        sketches = {kind: sketch.truncate(max_size) for kind, sketch in self.sketches.items()}
        return {
            kind: {**vars(sketch), **storage.compress_columns({"hashes": sketch.hashes})}
            for kind, sketch in sketches.items()
        }

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> "HeldOutFingerprints":
        """Load the output of ``to_dict``, which must conform to ``FINGERPRINTS_SCHEMA``."""
        sketches = {}
        for kind, stored in document.items():
            hashes = storage.decompress_columns({kind: stored["hashes"]})[kind]
            schema.ListOf(schema.Number(high=stored["limit"], is_integer=True)).validate(hashes, "hashes")
            sketches[kind] = HashSketch(
                np.unique(np.asarray(hashes, np.int64)), stored["limit"], stored["repeat_rate"]
            )
        return cls(sketches=sketches)


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 finalizer, so that the smallest results are a uniform sample of ``values``."""
    bits = values.astype(np.int64).view(np.uint64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return bits.view(np.int64)
