"""The checkpointed state of a run: the delta that it has spent, and the reports of its validations."""

import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from lightning_bounds import _schema as schema
from lightning_bounds import _storage as storage
from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.bounds._report_builder import PLATEAU_SPENDING_KEY
from lightning_bounds.callbacks.bounds._budget_ledger import RunShareSchema, load_budgets
from lightning_bounds.callbacks.bounds._validation_plan import DEFAULT_PLANNED_VALIDATIONS, PlateauCounter
from lightning_bounds.data._split_fingerprints import TrainingFingerprints
from lightning_bounds.theory.budget import validation_share

_FORMAT_AND_VERSION = ("bounds_state", 3)
#: The fields that decide the fraction of delta for the next validation, and the rows of per-row arguments.
_BUDGET_FIELDS = {
    "planned": schema.Number(1),
    "fractions": schema.MappingOf(schema.Number(0, 1)),
    "plateau": schema.Fields(dict.fromkeys(["planned_steps", "steps", "cuts", "unseen"], schema.COUNT)),
    "run_shares": schema.MappingOf(RunShareSchema()),
    "argument_splits": schema.MappingOf(
        schema.Fields({"role": schema.Text(), "checksums": schema.ListOf(schema.COUNT)})
    ),
}


@dataclass
class LoaderReports:
    """The latest report, the best report and the history of values of one validation loader."""

    latest: BoundReport
    best: BoundReport
    history: list[dict[str, float]]

    def add_report(self, report: BoundReport, monitored_key: str) -> None:
        """Append the values of `report` to `history`, and update `best` according to `monitored_key`."""
        self.best = min(
            self.best, report, key=lambda compared_report: compared_report.get_sort_key(monitored_key)
        )
        self.history.append({"epoch": report.epoch or 0, "step": report.step or 0, **report.values})


@dataclass
class RunState:
    """The callback's state. It is stored in plain containers, so it loads with `weights_only=True`.

    The field names are stored keys.
    """

    #: The planned number of validations.
    planned: int = DEFAULT_PLANNED_VALIDATIONS
    #: A unique identifier of the run.
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: The fraction of delta given to each evaluation so far, by a checksum of its weights and losses.
    fractions: dict[str, float] = field(default_factory=dict)
    plateau: PlateauCounter = field(default_factory=PlateauCounter)
    #: Both samples are seeded, so these sizes reproduce the training sample and the centroids.
    train_samples: int | None = None
    auto_cells: dict[str, int] = field(default_factory=dict)
    #: Fingerprints of training samples from each rank, to detect a changed split.
    witnesses: list[TrainingFingerprints] | None = None
    #: Whether the run is a fit, and not a series of ``trainer.validate``.
    is_fit: bool = False
    #: The reports, by loader index.
    tracks: dict[int, LoaderReports] = field(default_factory=dict)
    #: The epoch and the step of the weights that a fit validated, by their checksum.
    moments: dict[str, list[int]] = field(default_factory=dict)
    #: The `RunShare` of each evaluation in `fractions` for which it is not the default.
    run_shares: dict[str, list[Any]] = field(default_factory=dict)
    #: The fields of the `HeldOutSplit` that each per-row argument describes, by the argument's checksum.
    argument_splits: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: The serialized `BudgetLedger` of the callback. It is set only for saving, and by loading.
    budgets: list[dict[str, Any]] = field(default_factory=list)

    def allocate_fraction(self, evaluation_key: str) -> float:
        """Return the fraction of delta for an evaluation. A repeated evaluation reuses its earlier fraction."""
        if evaluation_key not in self.fractions:
            self.fractions[evaluation_key] = (
                validation_share(1, self.planned, len(self.fractions)) * self.plateau.compute_delta_factor()
            )
        return self.fractions[evaluation_key]

    def get_delta_divisors(self, evaluation_key: str) -> dict[str, float]:
        """Return the divisors of delta for an evaluation, by reason: the planned validations and plateau schedulers."""
        validation_fraction = validation_share(1, self.planned, list(self.fractions).index(evaluation_key))
        return {
            f"a run of {self.planned:,} planned validations": 1 / validation_fraction,
            PLATEAU_SPENDING_KEY: validation_fraction / max(self.fractions[evaluation_key], 1e-300),
        }

    def record_report(
        self, loader_index: int, report: BoundReport, fitting: bool, monitored_key: str = "risk_bound"
    ) -> None:
        """Store `report` as the loader's latest. Unless a fit has ended, also update its history and best report."""
        loader_reports = self.tracks.setdefault(loader_index, LoaderReports(report, report, []))
        loader_reports.latest = report
        # After a fit, the best report must continue to describe the best checkpoint.
        if fitting or not self.is_fit:
            loader_reports.add_report(report, monitored_key)

    def has_validated(self, weights_checksum: int) -> bool:
        """Return whether this run has evaluated the weights with `compute_weights_checksum`."""
        return any(evaluation_key.startswith(f"{weights_checksum:x} ") for evaluation_key in self.fractions)

    def create_continuation(self, planned_validations: int) -> "RunState":
        """Return the state of a new run that continues to train the same weights.

        It keeps the training fingerprints and the charge for plateau scheduler steps, because the weights still depend
        on that data.
        """
        plateau = PlateauCounter(unseen=self.plateau.steps + self.plateau.unseen)
        return RunState(planned_validations, plateau=plateau, witnesses=self.witnesses, is_fit=True)

    def to_dict(self, complete: bool = False) -> dict[str, Any]:
        """Serialize the state. Unless `complete`, it includes only the error analyses that are already computed."""
        tracks = [
            {
                "loader": loader_index,
                "latest": reports.latest.to_state(complete),
                "best": None if reports.best is reports.latest else reports.best.to_state(complete),
                "history": list(map(storage.encode_non_finite, reports.history)),
            }
            for loader_index, reports in self.tracks.items()
        ]
        return storage.add_header(
            *_FORMAT_AND_VERSION, {**asdict(replace(self, tracks={})), "tracks": tracks}
        )

    @classmethod
    @storage.translate_errors()
    def from_dict(cls, document: Mapping[str, Any]) -> "RunState":
        """Validate and load the output of `to_dict`, of this or an earlier release."""
        stored = storage.strip_header(*_FORMAT_AND_VERSION, document)
        stored.update({"moments": {}} if document["version"] == 1 else {})
        if document["version"] < 3:
            # Such a run was the first on its data, and its next validation creates the budget.
            stored.update(run_shares={}, argument_splits={}, budgets=[])
        content = {state_field.name: stored[state_field.name] for state_field in fields(cls)}
        schema.Fields(_BUDGET_FIELDS).validate(content)
        load_budgets(content["budgets"])
        tracks = {}
        for stored_reports in content["tracks"]:
            loader_index, latest, best, history = storage.require_keys(
                stored_reports, ["loader", "latest", "best", "history"]
            ).values()
            tracks[loader_index] = LoaderReports(
                BoundReport.from_dict(latest),
                BoundReport.from_dict(best or latest),
                list(map(storage.decode_non_finite, history)),
            )
        plateau = PlateauCounter(**storage.require_keys(content["plateau"], asdict(PlateauCounter())))
        training_fingerprints = content["witnesses"] and [
            TrainingFingerprints(**storage.require_keys(stored_fingerprints, ["marks", "weight"]))
            for stored_fingerprints in content["witnesses"]
        ]
        return cls(**{**content, "plateau": plateau, "witnesses": training_fingerprints, "tracks": tracks})
