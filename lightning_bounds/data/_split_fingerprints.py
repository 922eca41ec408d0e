"""Process-independent fingerprints of a few training samples, which detect a changed train/held-out split.

An unseeded random split differs on each rank, and whenever the data is set up again. If the fingerprinted samples
occur in held-out data, the data has been split again.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from lightning_bounds._randomness import sample_subset
from lightning_bounds.data._arrays import as_frame, as_tensor, is_array, take_rows
from lightning_bounds.data._batches import Data, Loader
from lightning_bounds.data._loaders import get_dataset_and_rows
from lightning_bounds.data._overlap import iter_base_datasets

_FINGERPRINT_COUNT, _SEED = 256, 4
_VALUES_PER_ROW, _CHUNK_ROW_COUNT, _DESCRIBED_ROW_COUNT = 128, 8192, 32
# Real data has some duplicates, but after a new split most held-out samples are former training samples.
_MAX_CHANCE_OVERLAP, _RESPLIT_OVERLAP_THRESHOLD = 0.05, 0.25


@dataclass(frozen=True)
class TrainingFingerprints:
    """The fingerprints of a random subset of the training samples. The field names are checkpoint keys."""

    #: One fingerprint for each sample of the subset.
    marks: list[int]
    #: The number of training samples that each fingerprint represents.
    weight: float

    @classmethod
    def from_loaders(
        cls, training_loader: Loader, held_out_loaders: list[Loader]
    ) -> "TrainingFingerprints | None":
        """Fingerprint ``training_loader``, or return None if that cannot distinguish it from ``held_out_loaders``.

        That is the case for discrete data and for streams.
        """
        dataset, rows = get_dataset_and_rows(training_loader)
        if rows is None or not len(rows):
            return None
        probe_fingerprints = _compute_fingerprints(
            dataset, sample_subset(rows, _CHUNK_ROW_COUNT, _SEED), len(rows)
        )
        # Estimate the probability that a new sample has the fingerprint of some training sample.
        if (
            2 * (len(probe_fingerprints) - len(np.unique(probe_fingerprints))) * len(rows)
            >= _MAX_CHANCE_OVERLAP * len(probe_fingerprints) ** 2
        ):
            return None
        sampled_rows = sample_subset(rows, _FINGERPRINT_COUNT, _SEED)
        fingerprints = cls(
            _compute_fingerprints(dataset, sampled_rows, len(rows)).tolist(), len(rows) / len(sampled_rows)
        )
        return (
            fingerprints
            if all(
                fingerprints._estimate_overlap_fraction(loader) < _MAX_CHANCE_OVERLAP
                for loader in held_out_loaders
            )
            else None
        )

    def overlaps_with(self, held_out_loader: Loader) -> bool:
        """Return whether so many samples of ``held_out_loader`` were trained on that the split must have changed."""
        return self._estimate_overlap_fraction(held_out_loader, min_matches=3) > _RESPLIT_OVERLAP_THRESHOLD

    def _estimate_overlap_fraction(self, held_out_loader: Loader, min_matches: int = 1) -> float:
        """Estimate the fraction of ``held_out_loader`` that was trained on, or return 0 below ``min_matches``."""
        dataset, rows = get_dataset_and_rows(held_out_loader)
        if rows is None or not len(rows):
            return 0.0
        match_count = np.isin(self.marks, _compute_fingerprints(dataset, rows, len(rows))).sum()
        return match_count * self.weight / len(rows) if match_count >= min_matches else 0.0


def compute_row_ids(loader: Loader) -> np.ndarray:
    """Return ids of the rows that ``loader`` draws from part of a dataset object, which are equal if it is rebuilt.

    An id is the row's index plus a checksum of the dataset's attributes, so it does not depend on transforms. A dataset
    without per-row attributes, such as file names or labels, has no ids, since its length does not identify it.
    """
    dataset, rows = get_dataset_and_rows(loader)
    row_ids = [np.empty(0, np.int64)]
    for base, base_rows in () if rows is None else iter_base_datasets(dataset, rows):
        is_part = hasattr(base, "__len__") and not is_array(base) and len(base_rows) < len(base)
        if is_part and (description := _describe_dataset(base)):
            digest = hashlib.blake2b(description.encode(errors="replace"), digest_size=7).digest()
            row_ids.append(int.from_bytes(digest) + base_rows)
    return np.concatenate(row_ids)


def compute_fallback_hashes(loader: Loader, sample_count: int, is_test: bool) -> np.ndarray:
    """Return a hash of each of the ``sample_count`` samples of ``loader``, for batches whose content is not hashed.

    Only tensors are read. Other data is identified by ``is_test``, its length and the row index, so distinct datasets
    of one length match.
    """
    dataset, rows = get_dataset_and_rows(loader)
    hashes = np.empty(0, np.int64) if rows is None else _compute_fingerprints(dataset, rows, 0)
    if len(hashes) and all(isinstance(base, torch.Tensor) for base, _ in iter_base_datasets(dataset, rows)):
        return hashes
    return (hashes if len(hashes) else (sample_count << 32) + np.arange(sample_count)) ^ (is_test << 62)


def _describe_dataset(dataset: Data) -> str | None:
    """Return the class, the scalars and a sample of the per-row attributes of ``dataset``, or None without the last."""
    row_count, scalars, sampled_rows = len(dataset), {}, {}
    rows = sample_subset(np.arange(row_count), _DESCRIBED_ROW_COUNT, _SEED)
    attributes = dict(getattr(dataset, "__dict__", {}))
    for name, mapping in list(attributes.items()):
        if isinstance(mapping, dict) and len(mapping) == row_count:  # Rows by id.
            attributes[name] = list(mapping.values())
        elif isinstance(mapping, dict):  # Columns by name.
            attributes |= {(name, key): column for key, column in mapping.items() if is_array(column)}
    for name, value in attributes.items():
        is_dense = isinstance(value, np.ndarray) or (
            isinstance(value, torch.Tensor) and value.layout == torch.strided
        )
        # A flag may only enable augmentation.
        if isinstance(value, str | Path | int) and not isinstance(value, bool):
            scalars[name] = str(value)
        elif isinstance(value, list | tuple) and len(value) == row_count:
            sampled_rows[name] = [value[row] for row in rows]
        elif (is_dense or as_frame(value) is not None) and value.shape[:1] == (row_count,):
            sampled_rows[name] = take_rows(value, rows)
    return repr((type(dataset).__name__, row_count, scalars, sampled_rows)) if sampled_rows else None


def _compute_fingerprints(dataset: Data, rows: np.ndarray, drawn_count: int) -> np.ndarray:
    """Return fingerprints of ``rows``: checksums for a strided tensor, or else the dataset's length and row index.

    The latter are omitted unless the loader's ``drawn_count`` rows are fewer than the underlying dataset's.
    """
    fingerprints = [np.empty(0, np.int64)]
    for base, base_rows in iter_base_datasets(dataset, rows):
        if isinstance(base, torch.Tensor) and base.layout == torch.strided:
            fingerprints += [
                _compute_row_checksums(base, chunk)
                for chunk in torch.from_numpy(base_rows).split(_CHUNK_ROW_COUNT)
                if len(chunk)
            ]
        elif hasattr(base, "__len__") and drawn_count < len(base):
            fingerprints.append((len(base) << 32) + base_rows)
    return np.concatenate(fingerprints)


def _compute_row_checksums(values: torch.Tensor, rows: torch.Tensor) -> np.ndarray:
    """Return a checksum of each of the ``rows`` of ``values``, from a fixed random subset of its elements."""
    shape = values.shape[1:] or (1,)
    element_indices = np.unravel_index(
        sample_subset(np.arange(np.prod(shape)), _VALUES_PER_ROW, _SEED), shape
    )
    sampled_values = as_tensor(values).reshape(-1, *shape)[
        (rows[:, None], *map(torch.from_numpy, element_indices))
    ]
    bits = sampled_values.float().cpu().numpy().view(np.int32).astype(np.int64)
    return bits @ np.random.RandomState(_SEED).randint(2**62, size=bits.shape[1], dtype=np.int64)
