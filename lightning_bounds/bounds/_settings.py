"""The arguments that the callback and ``evaluate`` share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import product

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._metric_names import PERTURBED_QUANTITIES, ROBUST_KEY, build_perturbed_keys, infer_mode
from lightning_bounds.bounds._class_names import ClassNamesArgument, parse_class_names
from lightning_bounds.bounds._metric import LocalBounds
from lightning_bounds.bounds._named_metrics import MetricSettings
from lightning_bounds.bounds._report_warnings import BASELINE_STATISTIC
from lightning_bounds.bounds.perturbations._spec import (
    Perturbation,
    PerturbationsArgument,
    parse_perturbations,
)
from lightning_bounds.cells._assignment import check_cells
from lightning_bounds.cells._cell_rules import CellsArgument
from lightning_bounds.data._arrays import Array
from lightning_bounds.data._batches import Batch, BatchKey
from lightning_bounds.data._columns import ColumnSpec
from lightning_bounds.data._groups import GroupSpec
from lightning_bounds.data._row_alignment import RowAligner
from lightning_bounds.data._training_hashes import TrainingHashes
from lightning_bounds.scoring._losses import Loss, LossFunction, LossOptions
from lightning_bounds.scoring._scorer import Scorer, StepFunction
from lightning_bounds.theory.local import logged_keys
from lightning_bounds.theory.uncertainty import TERMS

CLIPPING_KEYS = ("estimate/clipped_share", "estimate/unclipped_loss")


@dataclass(frozen=True)
class BoundSettings:
    """The validated arguments of an evaluation. :class:`~lightning_bounds.GeneralizationBounds` documents them."""

    options: LossOptions
    inputs: Callable[[Batch], Array] | None
    delta: float
    cells: CellsArgument
    train_samples: int | str
    uncertainty: str
    bins: int | None
    grouping: GroupSpec | None
    natural_repeats: bool
    metrics: MetricSettings
    columns: ColumnSpec
    class_names: dict[Hashable, str] | None
    perturbations: tuple[Perturbation, ...]

    @classmethod
    def from_arguments(
        cls,
        *,
        loss: str | LossFunction = "auto",
        loss_range: Sequence[float] | None = None,
        clip: bool = False,
        binary: bool | None = None,
        from_logits: bool | None = None,
        step: StepFunction | None = None,
        score: str | None = None,
        mode: str | None = None,
        inputs: Callable[[Batch], Array] | None = None,
        groups: BatchKey | Array = None,
        natural_repeats: bool = False,
        metrics: Sequence[str] | None = None,
        positive: Hashable = None,
        max_targets: int | None = None,
        perturbations: PerturbationsArgument = None,
        columns: Sequence[str] | Array | None = None,
        class_names: ClassNamesArgument = None,
        delta: float = 0.05,
        cells: CellsArgument = "auto",
        train_samples: int | str = "auto",
        uncertainty: str = "best",
        bins: int | None = None,
    ) -> "BoundSettings":
        """Validate the user's keyword arguments, and return them as settings."""
        options = LossOptions(
            loss, loss_range, clip, from_logits, binary, step, score, _resolve_mode(score, mode)
        )
        check_cells(cells)
        if train_samples not in ("auto", "all", 0):
            checks.validate_count("train_samples", train_samples, "'auto', 'all', 0 or ")
        settings = cls(
            options,
            inputs,
            checks.validate_probability("delta", delta),
            cells,
            train_samples,
            checks.validate_choice("uncertainty", uncertainty, TERMS),
            bins,
            None if groups is None else GroupSpec(groups),
            natural_repeats,
            MetricSettings.from_arguments(metrics, positive, max_targets),
            ColumnSpec(columns),
            parse_class_names(class_names),
            parse_perturbations(perturbations),
        )
        settings.create_metric(
            options.build_loss(), 1
        )  # The metric's constructor validates `bins` and `binary`.
        return settings

    @property
    def loss(self) -> Loss:
        """The loss that the arguments specify, before any model has been observed."""
        return self.options.build_loss()

    def create_metric(self, loss: Loss, num_cells: int, distributed: bool = False) -> LocalBounds:
        return LocalBounds(
            num_cells, loss.range, binary=loss.binary, bins=self.bins, sync_on_compute=distributed
        )

    def list_keys(self, loss: Loss, with_training: bool) -> list[str]:
        """Return the keys of a report's values. `with_training` is whether there is a training sample."""
        has_range = loss.range is not None
        keys = [
            *logged_keys(has_range, with_training),
            *self.metrics.list_keys(has_range),
        ]
        for perturbation, quantity in product(self.perturbations, PERTURBED_QUANTITIES):
            keys += build_perturbed_keys(perturbation.name, quantity)[: 2 if has_range else 1]
        if has_range and self.perturbations:
            keys.append(ROBUST_KEY)
        if loss.clip:
            keys += CLIPPING_KEYS
        if has_range and (score := self.options.score) is not None:
            keys += [f"{score}_bound", f"estimate/{score}"]
        return keys

    def create_scorer(
        self, step_names: Sequence[str], loader_index: int = 0, exits_steps_early: bool = True
    ) -> Scorer:
        """Create a scorer that tries the module's methods `step_names` on batches of loader `loader_index`.

        If `exits_steps_early`, a step is interrupted at the scored call and does not run to its end.
        """
        return Scorer(
            self.options,
            step_names,
            loader_index,
            exits_steps_early,
            self.metrics.prediction_detail,
            may_score_logs=True,
            statistic_names=[*self.metrics.statistic_names, BASELINE_STATISTIC],
        )

    def list_row_aligners(self) -> list[RowAligner]:
        """Return the aligners of `columns` and `grouping`, if they have an entry for each row."""
        specs = (self.columns, self.grouping)
        return [spec.row_aligner for spec in specs if spec is not None and spec.row_aligner.entry_count]

    def create_training_hashes(self) -> TrainingHashes:
        """Create an empty record of the training samples' hashes and groups, for the leakage checks."""
        return TrainingHashes(self.grouping, hashes_content=not self.natural_repeats)


def _resolve_mode(score: str | None, mode: str | None) -> str | None:
    """Validate `score` and `mode`, and return the given or inferred mode, or None without a score."""
    if score is None:
        if mode is not None:
            raise LightningBoundsError(
                f"mode={mode!r} describes score=, which is missing. A loss is always minimized."
            )
        return None
    if not isinstance(score, str) or not score:
        raise LightningBoundsError(
            f"score must be a key that the step logs, such as 'val_dice', but got {score!r}."
        )
    if score in ("risk", "robust_risk", "train_loss") or (score == "val_loss" and mode == "max"):
        raise LightningBoundsError(
            f"score={score!r} would overwrite one of the report's own keys. Log it under another."
        )
    if mode is not None:
        return checks.validate_choice("mode", mode, ["min", "max"])
    if (inferred_mode := infer_mode(score)) is None:
        raise LightningBoundsError(
            f"Cannot infer whether a larger {score} is better. Pass mode='max' if so, and mode='min' if not."
        )
    return inferred_mode
