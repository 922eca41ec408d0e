"""`BoundReport`: the bounds of one evaluation, with their guarantee and the error analysis."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_bounds import _argument_checks as checks
from lightning_bounds import _storage as storage
from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds._metric_names import (
    PERTURBED_QUANTITIES,
    build_perturbed_keys,
    is_maximized,
    list_bounded_metrics,
    list_perturbation_names,
)
from lightning_bounds.bounds import _report_schema as report_schema
from lightning_bounds.bounds._cell_table import CellTable
from lightning_bounds.bounds._error_analysis import ErrorAnalysis, LazyErrorAnalysis
from lightning_bounds.bounds._report_limits import iter_violations
from lightning_bounds.bounds._sample_reader import SampleReader
from lightning_bounds.cells._input_partition import InputPartition, UnstorablePartitionError
from lightning_bounds.data._batches import Data
from lightning_bounds.data._loaders import iter_input_batches
from lightning_bounds.reporting import _bound_plots as plots
from lightning_bounds.reporting import _html_page as page
from lightning_bounds.reporting import _report_page as report_page
from lightning_bounds.reporting import _report_text as printout
from lightning_bounds.reporting._rounding import format_confidence, format_upper_bound
from lightning_bounds.reporting._table import Table
from lightning_bounds.theory import weighted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT_AND_VERSION = ("report", 3)
_CHECKPOINT_REASON = "it was loaded from a checkpoint, which does not store the partition"
_EARLIER_VERSION_REASON = "it was stored by an earlier release, which did not store the partition"
_DEFAULT_REASON = (
    "its cells come from labels, groups, the model's weights or LocalBounds, and not from the inputs alone"
)


@dataclass(frozen=True)
class DeploymentRisk:
    """The risk on another population. ``bound`` is None where the cells' intervals are only estimates.

    ``shifted_cells`` lists the cells whose new inputs differ significantly from their held-out inputs. They count as
    the worst loss, in ``estimate`` too. It is None if the inputs were not compared.
    """

    estimate: float
    bound: float | None
    samples: int
    delta: float
    shifted_cells: tuple[int, ...] | None = None

    def __str__(self) -> str:
        text = f"On the population of these {self.samples:,} samples the risk is about {self.estimate:.4g}"
        if self.bound is not None:
            text += f", and with probability {format_confidence(self.delta)} at most {format_upper_bound(self.bound)}"
        text += ", if the mean loss within each cell is unchanged."
        if self.shifted_cells is None:
            return f"{text} The inputs were not compared with the held-out inputs."
        if self.shifted_cells:
            text += (
                f" The inputs differ from the held-out inputs in {len(self.shifted_cells):,} of the cells, which "
                "count as the worst loss."
            )
        return text


@dataclass(frozen=True, repr=False)
class BoundReport:
    """The bounds and estimates of one evaluation, by key: ``report["risk_bound"]``.

    Attributes:
        values: The logged numbers.
        cells: The per-cell table.
        delta: The failure probability of the whole run or comparison.
        share: The part of ``delta`` that is allocated to this report.
        spending: Maps each reason for dividing ``delta`` to its divisor. Together they give ``share``.
        cautions: Warnings about ways in which the bounds, although valid, could be misinterpreted.
        scored: A description of the outputs and targets from which the losses were computed.
        score, score_mode: The logged key that ``score=`` named and its direction, "min" or "max", or None.
        scope: A description of the models that the guarantee covers.
        void: Why there is no guarantee, or None if there is one.
        intervals_hold: Whether the cells' intervals are guaranteed, and not estimates.
        epoch, step, checkpoint: Identify the evaluated weights. Each is None if it is unknown.
        loader_name: The key of the held-out loader, if the Trainer got a dict of loaders, and otherwise None.
        copies: The number of held-out samples that duplicate a training sample or each other. They count as the
            worst loss.
        groups: The number of held-out groups, if ``groups=`` was passed.
        num_classes: A classifier's number of classes. If it outputs only labels, the number that occurred.
        partition: ``inputs -> cells``, if the cells depend only on the inputs. JSON stores Voronoi cells.
        no_partition_reason: Why a stored report lost its ``partition``, or None if it did not.
        history: The values of each validation of the run. It is not stored.

    Example:
        >>> import lightning_bounds as lb
        >>> metric = lb.LocalBounds(num_cells=2, loss_range=(0, 1), binary=True)
        >>> metric.update([0] * 90 + [1] * 10, [0] * 80 + [1] * 20, train=False)
        >>> report = metric.report()
        >>> report.worst(1)["cell"].tolist(), BoundReport.from_json(report.to_json()) == report
        ([1], True)
    """

    values: dict[str, float]
    cells: CellTable
    delta: float
    share: float
    scope: str
    void: str | None
    loss_range: tuple[float, float] | None
    intervals_hold: bool
    loss: str = "the loss"
    clipped: bool = False
    epoch: int | None = None
    step: int | None = None
    checkpoint: str | None = field(default=None, compare=False)
    copies: int = 0
    groups: int | None = None
    num_classes: int | None = None
    scored: str | None = None
    score: str | None = None
    score_mode: str | None = None
    spending: dict[str, float] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    loader_name: str | None = None
    no_partition_reason: str | None = field(default=None, compare=False)
    partition: InputPartition | None = field(default=None, compare=False, repr=False)
    history: Sequence[Mapping[str, float]] = field(default=(), compare=False, repr=False)
    reader: SampleReader = field(default_factory=SampleReader, compare=False, repr=False)
    lazy_error_analysis: LazyErrorAnalysis = field(
        default_factory=LazyErrorAnalysis, compare=False, repr=False
    )

    def __getitem__(self, key: str) -> float:
        if key not in self.values:
            raise KeyError(f"This report has {', '.join(self.values)}, but no {key!r}.")
        return self.values[key]

    @property
    def risk_bound(self) -> float:
        """The upper bound on the true risk. Reading it raises ``KeyError`` if the loss has no finite range."""
        return self["risk_bound"]

    @property
    def error_analysis(self) -> ErrorAnalysis:
        """The slice, class, confusion and example tables, which are computed on first access."""
        return self.lazy_error_analysis.get()

    @property
    def slices(self) -> Table:
        """Rules on one or two columns under which the loss is significantly above the overall loss.

        They are sorted by the excess loss that they explain. The columns are ``rule``, ``count``, ``share``, ``loss``,
        ``lower``, ``upper`` and ``examples``. With probability 1 - ``delta``, every rule's true loss is above the
        overall one and every interval holds.
        """
        return self.error_analysis.slices

    @property
    def classes(self) -> Table:
        """A classifier's classes with the most mistakes, each with an interval on its error."""
        return self.error_analysis.classes

    @property
    def confusions(self) -> Table:
        """A classifier's most frequent confusions, each with an interval on its ``share`` of the true class."""
        return self.error_analysis.confusions

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that are bounded besides the risk, including ``score``."""
        return list_bounded_metrics(self.values)

    @property
    def perturbations(self) -> Table:
        """A row for each of ``perturbations=``, with its ``risk`` and ``sensitivity`` and an upper bound on each.

        The sensitivity is the mean absolute change of a sample's loss. The bounds are NaN without a finite loss range.
        ``cells`` has the same figures for each cell, in columns that are named like the logged keys.
        """
        names = list_perturbation_names(self.values)
        columns: dict[str, Any] = {"perturbation": names}
        for quantity in PERTURBED_QUANTITIES:
            for index, column in enumerate([quantity, f"{quantity}_bound"]):
                keys = (build_perturbed_keys(name, quantity)[index] for name in names)
                columns[column] = np.array([self.values.get(key, math.nan) for key in keys])
        return Table(columns)

    def is_maximized(self, key: str) -> bool:
        """Return whether a larger value is better under ``key``, a metric's name or the key of its bound."""
        if self.score is not None and key.removesuffix("_bound") == self.score:
            return self.score_mode == "max"
        return is_maximized(key)

    def get_sort_key(self, key: str = "risk_bound") -> tuple[float, float]:
        """Return a key that sorts reports from best to worst by the bound ``key``.

        If ``key`` is ``risk_bound`` and that is missing or tied, the held-out loss decides.
        """
        value = self.values.get(key, -math.inf if self.is_maximized(key) else math.inf)
        return -value if self.is_maximized(key) else value, self[
            "estimate/val_loss"
        ] if key == "risk_bound" else 0

    @property
    def train_samples(self) -> int:
        """The size of the training sample."""
        return int(self.cells["train_count"].sum())

    @property
    def val_samples(self) -> int:
        """The number of held-out samples."""
        return int(self.cells["val_count"].sum())

    @property
    def num_cells(self) -> int:
        return len(self.cells["cell"])

    @property
    def unvalidated_fraction(self) -> float:
        """The fraction of the training sample that lies in cells without a validation sample."""
        return float(self.cells["train_count"] @ (self.cells["val_count"] == 0) / max(self.train_samples, 1))

    @property
    def guarantee(self) -> str:
        """The guarantee and its assumptions, as text."""
        return printout.format_guarantee(self)

    def assert_bounds(
        self,
        limits: Mapping[str, float] | None = None,
        /,
        *,
        allow_clipped: bool = False,
        **named_limits: float,
    ) -> None:
        """Raise ``AssertionError`` unless the report has a guarantee and meets every limit, also under ``python -O``.

        A limit is a minimum if a larger value is better under its key, as for ``recall_bound``, and else a maximum.

        Args:
            limits: The limits by key, for keys that are not identifiers, such as ``bound/local_avg``.
            allow_clipped: Whether to accept a report of a clipped loss.
            named_limits: The limits by key, such as ``risk_bound=0.1``.

        Raises:
            AssertionError: With a line for each violation: a missed limit, NaN, an unknown key, a lower bound on the
                risk, a void guarantee or a clipped loss.
            ValueError: If there is no limit, or a limit is not a number.
        """
        __tracebackhide__ = True  # pytest then shows the caller's line.
        if limits is not None and not isinstance(limits, Mapping):
            raise ArgumentTypeError(
                f"Pass limits by key, as in risk_bound=0.1 or a dict, but got {limits!r}."
            )
        violations = list(
            iter_violations(self, [*(limits or {}).items(), *named_limits.items()], allow_clipped)
        )
        if violations:
            raise AssertionError("\n  ".join(["The report does not meet its limits:", *violations]))

    def worst(self, k: int = 5, by: str = "lower") -> CellTable:
        """Return the worst cells among those that have validation samples.

        Args:
            k: The maximum number of cells.
            by: The numeric column of ``cells`` to sort by, in descending order. The default, the lower bound, does not
                favour small cells whose loss is high by chance.
        """
        sort_values = np.nan_to_num(
            self.cells[checks.validate_choice("by", by, self.cells.list_numeric_columns())], nan=-np.inf
        )
        validated_cells = np.flatnonzero(self.cells["val_count"])
        order = np.lexsort((-self.cells["val_loss"][validated_cells], -sort_values[validated_cells]))
        return self.cells.take(validated_cells[order[: checks.validate_count("k", k)]])

    def risk_on(self, inputs: Data = None, *, counts: Sequence[int] | None = None) -> DeploymentRisk:
        """Estimate and bound the risk on another population, as sum_i q_i a_i over its cell shares q_i.

        This assumes that the mean loss within each cell is unchanged. A cell counts as the worst loss if a two-sample
        test finds that its ``inputs`` differ from its held-out inputs.

        Args:
            inputs: Unlabelled samples of that population, as the model receives them. They must be i.i.d. and
                independent of the validation samples.
            counts: The number of those samples in each cell, as an alternative to ``inputs``. It skips the test.

        Raises:
            ValueError: If the loss has no finite range, the cells cannot be computed from the inputs alone, or
                ``inputs`` has NaN or infinite values although the held-out inputs had none.
        """
        cell_counts, is_shifted = (
            self._count_and_test(inputs) if counts is None else (np.asarray(counts), None)
        )
        if (
            cell_counts.shape != (self.num_cells,)
            or (cell_counts < 0).any()
            or (cell_counts % 1).any()
            or not cell_counts.any()
        ):
            raise LightningBoundsError(
                f"counts must have a non-negative integer for each of the {self.num_cells} cells, not all zero."
            )
        if self.loss_range is None:
            raise LightningBoundsError(
                "risk_on needs a finite loss_range, whose upper end is used for cells without a held-out sample."
            )
        low, width = self.loss_range[0], self.loss_range[1] - self.loss_range[0]
        interval_counts, fractions = self.cells["interval_count"], cell_counts / cell_counts.sum()
        unit_means = np.nan_to_num((self.cells["interval_loss"] - low) / width, nan=1.0)
        sample_count, allocated_delta = int(cell_counts.sum()), max(self.share, 1e-300)
        unit_bound = weighted.shifted_risk(
            fractions, sample_count, unit_means, interval_counts, allocated_delta
        )
        shifted_cells = (
            None if is_shifted is None else np.flatnonzero(is_shifted & (interval_counts > 0)).tolist()
        )
        if shifted_cells:
            interval_counts = interval_counts.copy()
            interval_counts[shifted_cells], unit_means[shifted_cells] = 0, 1.0
            # The test chooses these cells from the data. That needs no delta, because it can only raise the bound.
            unit_bound = max(
                unit_bound,
                weighted.shifted_risk(fractions, sample_count, unit_means, interval_counts, allocated_delta),
            )
        return DeploymentRisk(
            low + width * float(fractions @ unit_means),
            low + width * unit_bound if self.intervals_hold else None,
            sample_count,
            self.delta,
            None if shifted_cells is None else tuple(shifted_cells),
        )

    def plot(self, kind: str = "parts") -> "Figure":
        """Plot the bounds or the cells.

        Args:
            kind: ``parts`` for the terms of each bound, ``cells`` for each cell's loss against its fraction of the
                samples, or ``perturbations`` for the risk and the sensitivity under each perturbation.
        """
        if checks.validate_choice("kind", kind, ("parts", "cells", "perturbations")) == "parts":
            return plots.plot_bound_terms(self.values, self.loss_range)
        if kind == "perturbations":
            return plots.plot_perturbations(self.perturbations, self.values)
        worst_cells = self.worst()
        worst_cells = worst_cells.take(
            np.flatnonzero(
                (worst_cells["lower"] > self.values.get("risk_bound", math.inf)) & self.intervals_hold
            )
        )
        return plots.plot_cells(
            self.cells, worst_cells, worst_cells.get_labels(), self["estimate/val_loss"], self.intervals_hold
        )

    def plot_examples(self, data: Data = None, k: int = 5, by: str | None = None) -> "Figure":
        """Plot the held-out images with the highest loss, or a classifier's most confident mistakes.

        Unless ``by`` is passed, a segmentation model gets its ``k`` worst images, up to 8, with their true and
        predicted masks. A stored report has no masks.

        Args:
            data: The held-out dataset. It is required only for a report that was stored and loaded.
            k: The number of rows of images.
            by: What each row shows: one of the ``classes`` with the most mistakes, of the ``slices``, or of the worst
                ``cells``. The default is ``classes`` for a classifier, and otherwise ``cells``.
        """
        return report_page.plot_example_images(self, data, checks.validate_count("k", k), by)

    def plot_all(self) -> dict[str, "Figure"]:
        """Return all figures that are available for this report, by name."""
        figures = {"history": plots.plot_history(self.history)} if self.history else {}
        figures |= {"parts": self.plot("parts"), "cells": self.plot("cells")}
        figures |= {"perturbations": self.plot("perturbations")} if self.perturbations else {}
        return figures | ({"worst_cells": self.plot_examples()} if report_page.has_images(self) else {})

    def to_dict(self) -> dict[str, Any]:
        """Return the report as a versioned dict of plain Python containers."""
        entries: dict[str, Any] = {"cells": self.cells.to_lists(), "packed": False}
        try:
            entries["partition"] = self.partition and self.partition.to_dict()
        except UnstorablePartitionError as error:
            entries |= {"partition": None, "no_partition_reason": str(error)}
        return self._build_document(entries, include_analysis=True)

    def to_state(self, complete: bool) -> dict[str, Any]:
        """Return the report as a dict for a checkpoint, with the cell table compressed.

        The error analysis is included only if it is already computed or ``complete`` is True. The partition is
        omitted, because its centroids are held-out samples.
        """
        entries: dict[str, Any] = {"cells": self.cells.packed, "packed": True, "partition": None}
        if self.partition is not None:
            entries["no_partition_reason"] = _CHECKPOINT_REASON
        return self._build_document(entries, complete or self.lazy_error_analysis.is_computed)

    @classmethod
    @storage.translate_errors()
    def from_dict(cls, document: Mapping[str, Any]) -> "BoundReport":
        """Load a report from the output of :meth:`to_dict` or :meth:`to_state`, of this or an earlier release."""
        stored = storage.strip_header(*_FORMAT_AND_VERSION, document)
        if document["version"] == 1:
            stored.update(checkpoint=None, copies=0, groups=None, scored=None, spending={}, cautions=[])
            stored.update(num_classes=None, packed=False, findings=ErrorAnalysis.create_empty().to_dict())
        if document["version"] <= 2:
            stored.update(score=None, score_mode=None)
            stored.update(partition=None, no_partition_reason=_EARLIER_VERSION_REASON)
        stored.setdefault("loader_name", None)
        content = {name: stored[name] for name in _list_stored_fields()}
        cells = storage.decompress_columns(content["cells"]) if stored["packed"] else content["cells"]
        analysis = ErrorAnalysis.from_dict(stored["findings"])
        report_schema.validate_report(content, cells, analysis)
        content |= {"values": storage.decode_non_finite(content["values"]), "cells": CellTable(cells)}
        content["loss_range"] = content["loss_range"] and tuple(content["loss_range"])
        if stored["partition"] is not None:
            content["partition"] = InputPartition.from_dict(stored["partition"], len(cells["cell"]))
        return cls(**content, lazy_error_analysis=LazyErrorAnalysis(analysis))

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the report as JSON text. It includes the centroids of Voronoi cells, which may be held-out inputs.

        Args:
            path: A path or fsspec URL to which the text is also written.
        """
        return storage.dump_json(self.to_dict(), path)

    @classmethod
    def from_json(cls, source: str | os.PathLike[str]) -> "BoundReport":
        """Load a report from JSON.

        Args:
            source: JSON text, or the path or fsspec URL of a JSON file.

        Raises:
            ValueError: If the content is truncated, has an invalid value or was written by a later release.
        """
        return storage.load_json(source, cls.from_dict)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the report as a self-contained HTML page.

        The page has the guarantee with its assumptions, the curves over training, the slices and a few held-out
        samples.

        Args:
            path: A path or fsspec URL to which the page is also written.
        """
        return page.render_document(
            report_page.format_title(self), report_page.build_report_blocks(self), path
        )

    def details(self) -> str:
        """Return all values as text, including the paper's quantities, what was scored and how delta was divided."""
        return printout.format_details(self)

    def __repr__(self) -> str:
        return printout.format_summary(self)

    def _repr_html_(self) -> str:
        return page.render_fragment(report_page.format_title(self), report_page.build_report_blocks(self))

    def _build_document(self, entries: Mapping[str, Any], include_analysis: bool) -> dict[str, Any]:
        """Return the versioned document of the stored fields, with `entries` for the cell table and the partition."""
        content = {name: getattr(self, name) for name in _list_stored_fields()}
        content |= {
            "values": storage.encode_non_finite(self.values),
            "loss_range": self.loss_range and list(self.loss_range),
        }
        if self.loader_name is None:
            del content["loader_name"]  # The key is optional.
        analysis = self.error_analysis if include_analysis else ErrorAnalysis.create_empty()
        return storage.add_header(
            *_FORMAT_AND_VERSION, {**content, **entries, "findings": analysis.to_dict()}
        )

    def _count_and_test(self, inputs: Data) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the number of `inputs` in each cell, and a mask of the shifted cells, or None if there is no test."""
        if inputs is None:
            raise LightningBoundsError("risk_on needs unlabelled `inputs`, or else pass counts=.")
        if self.partition is None:
            raise LightningBoundsError(
                f"This report cannot assign inputs to cells, because {self.no_partition_reason or _DEFAULT_REASON}. "
                "Call risk_on on a report that can, or pass counts= with the number of samples in each cell."
            )
        return self.partition.count_and_test(iter_input_batches(inputs))


def _list_stored_fields() -> list[str]:
    """Return the names of the `BoundReport` fields that are serialized, which are those with `repr=True`."""
    return [report_field.name for report_field in fields(BoundReport) if report_field.repr]
