"""The result of `CrossValidation`."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_bounds import _storage as storage
from lightning_bounds._schema import Fields, ListOf, MappingOf, Text
from lightning_bounds.reporting._table import Table
from lightning_bounds.selection._fold_fits import FoldAccess, FoldFits
from lightning_bounds.selection._result import JobGroup

_FORMAT = ("cross_validation", 1)


@dataclass(eq=False, repr=False)
class CrossValidationResult(FoldAccess):
    """The validation metrics of one model on each fold, by key: ``result["val_loss"]``.

    Attributes:
        metrics: For each logged key, an array with its value on each fold. It is NaN where a fold did not log the key.
        notes: Messages about how the folds were trained.
        job_groups: The executors that ran the folds, as in :class:`SelectionResult`. It is not serialized.

    Example:
        >>> result = CrossValidationResult({"val_acc": np.array([0.7, 0.8, 0.9])})
        >>> round(result.mean["val_acc"], 3), round(result.std["val_acc"], 3)
        (0.8, 0.1)
    """

    metrics: dict[str, np.ndarray]
    notes: list[str] = field(default_factory=list)
    job_groups: list[JobGroup] = field(default_factory=list)
    fold_fits: FoldFits | None = None

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self.metrics:
            raise KeyError(f"The folds logged {', '.join(self.metrics)}, but no {key!r}.")
        return self.metrics[key]

    @property
    def mean(self) -> dict[str, float]:
        """Each metric's unweighted mean over the folds."""
        return {key: float(values.mean()) for key, values in self.metrics.items()}

    @property
    def std(self) -> dict[str, float]:
        """Each metric's sample standard deviation over the folds, or NaN for a single fold."""
        return {
            key: float(values.std(ddof=1)) if len(values) > 1 else math.nan
            for key, values in self.metrics.items()
        }

    @property
    def table(self) -> Table:
        """A row for each metric, with its ``mean``, its ``std`` and a column for each fold."""
        columns = {
            "metric": list(self.metrics),
            "mean": list(self.mean.values()),
            "std": list(self.std.values()),
        }
        folds = np.transpose(list(self.metrics.values()))
        return Table(columns | {f"fold_{fold}": values for fold, values in enumerate(folds)})

    def __repr__(self) -> str:
        return repr(self.table)

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics and the notes as a versioned dict of plain containers."""
        metrics = {
            key: list(map(repr, values.tolist())) for key, values in self.metrics.items()
        }  # JSON has no NaN.
        return storage.add_header(*_FORMAT, {"metrics": metrics, "notes": self.notes})

    @classmethod
    @storage.translate_errors()
    def from_dict(cls, document: Mapping[str, Any]) -> "CrossValidationResult":
        """Load a result from the output of :meth:`to_dict`."""
        stored = storage.strip_header(*_FORMAT, document)
        metrics = {key: list(map(float, values)) for key, values in stored["metrics"].items()}
        fold_count = len(next(iter(metrics.values()), ()))
        Fields({"metrics": MappingOf(ListOf(Text(), fold_count)), "notes": ListOf(Text())}).validate(stored)
        return cls({key: np.array(values) for key, values in metrics.items()}, stored["notes"])

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the result as JSON text, and write it to ``path`` if that is given."""
        return storage.dump_json(self.to_dict(), path)

    @classmethod
    def from_json(cls, source: str | os.PathLike[str]) -> "CrossValidationResult":
        """Read a result from ``source``, which is JSON text, a file path or an fsspec URL."""
        return storage.load_json(source, cls.from_dict)
