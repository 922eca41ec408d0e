"""The delta that the runs of one callback have spent on each set of held-out data.

A run is a fit with the validations that follow it, a series of `trainer.validate`, or a test of one model.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from lightning_bounds import _schema as schema
from lightning_bounds.data._held_out_fingerprints import FINGERPRINTS_SCHEMA, HeldOutFingerprints
from lightning_bounds.theory.budget import (
    MAX_RESERVE,
    compute_reserve,
    compute_run_share,
    is_in_reserve,
    validation_share,
)


class RunShare(NamedTuple):
    """A run's part of a budget. It is stored as a list.

    Attributes:
        factor: The multiplier of the delta that each of the `num_models` first runs receives.
        number: The run's position among the runs on the data, from 1.
        covered_count: The number of runs, up to this one, whose bounds hold together.
    """

    factor: float = 1.0
    number: int = 1
    covered_count: int = 1


class RunShareSchema(schema.Schema):
    """A stored `RunShare`."""

    def validate(self, value: Any, name: str = "") -> None:
        schema.ListOf(length=len(RunShare._fields)).validate(value, name)
        count = schema.Number(1, is_integer=True)
        schemas = {"factor": schema.Number(0, 1), "number": count, "covered_count": count}
        schema.Fields(schemas).validate(RunShare(*value)._asdict(), name)


_MAX_PRELIMINARY_SHARE = MAX_RESERVE / 2
BUDGETS_SCHEMA = schema.ListOf(
    schema.Fields(
        {
            "identifiers": schema.ListOf(schema.Text()),
            "fingerprints": FINGERPRINTS_SCHEMA,
            **dict.fromkeys(["run_count", "covered_count", "validation_count"], schema.COUNT),
            "latest_run": schema.Text(allows_none=True),
            "latest_factor": schema.Number(0, 1),
            "reserve": schema.Number(0, MAX_RESERVE),
            "preliminary_share": schema.Number(0, _MAX_PRELIMINARY_SHARE),
            "is_exhausted": schema.BOOLEAN,
            "test_shares": schema.MappingOf(RunShareSchema()),
        }
    )
)


@dataclass(eq=False)
class SharedBudget:
    """The budget of the runs on one set of held-out data. The field names are stored keys.

    A run's share depends on the number of earlier runs and not on their lengths, which early stopping makes depend on
    the held-out data. Only the latest run can spend more: an earlier one that resumes counts as a new run.
    """

    #: The unique identifier of this budget, and those of the budgets that were merged into it.
    identifiers: list[str] = field(default_factory=lambda: [uuid.uuid4().hex])
    fingerprints: HeldOutFingerprints = field(default_factory=HeldOutFingerprints)
    run_count: int = 0
    covered_count: int = 0
    #: The identifier, the `RunShare.factor` and the number of validations of the latest run.
    latest_run: str | None = None
    latest_factor: float = 1.0
    validation_count: int = 0
    #: The smallest fraction of its delta that one of the first `num_models` runs has left for later runs.
    reserve: float = MAX_RESERVE
    #: The fraction that validations before the first fit have taken from the reserve, so that the fit is the first run.
    preliminary_share: float = 0.0
    #: Whether a test has spent a whole share, so that later runs do not hold together with it.
    is_exhausted: bool = False
    #: The share of each test, by a checksum of its weights and losses.
    test_shares: dict[str, list[Any]] = field(default_factory=dict)

    def allocate_validation(
        self, run: str, planned: int, index: int, declared_count: int, is_fitting: bool
    ) -> RunShare:
        """Return the share for validation `index` of `run`, which plans `planned`. `declared_count` is `num_models`."""
        is_new_run = not self.run_count or run != self.latest_run or index < self.validation_count
        self.latest_run, self.validation_count = run, index + 1
        preliminary_share = self.preliminary_share + validation_share(1, planned, index)
        if not (self.run_count or is_fitting) and preliminary_share <= _MAX_PRELIMINARY_SHARE:
            self.preliminary_share = preliminary_share
            return RunShare()
        if is_new_run:
            self.latest_factor = self._add_run(declared_count)
        factor = self.latest_factor
        if self.run_count <= declared_count:
            self.reserve = min(self.reserve, compute_reserve(planned, index + 1))
            factor *= self._get_reserve_factor() if is_in_reserve(planned, index) else 1
        return RunShare(factor, self.run_count, self.covered_count)

    def allocate_test(self, evaluation_key: str, declared_count: int) -> RunShare:
        """Return the share for a test. A repeated evaluation reuses its earlier share."""
        if evaluation_key not in self.test_shares:
            factor, self.latest_run = self._add_run(declared_count), None
            self.test_shares[evaluation_key] = [factor, self.run_count, self.covered_count]
            self.is_exhausted = self.run_count <= declared_count
        return RunShare(*self.test_shares[evaluation_key])

    def merge(self, other: "SharedBudget") -> None:
        """Add the data and the runs of `other`. Both had a whole delta, so only later runs hold together."""
        self.identifiers += other.identifiers
        self.fingerprints.add(other.fingerprints)
        self.run_count, self.covered_count, self.latest_run = self.run_count + other.run_count, 0, None
        self.reserve = min(self.reserve, other.reserve)
        self.preliminary_share = max(self.preliminary_share, other.preliminary_share)
        self.validation_count = max(self.validation_count, other.validation_count)
        self.is_exhausted |= other.is_exhausted
        self.test_shares |= other.test_shares

    def get_progress(self) -> tuple[int, int, float, int]:
        """Return a key that increases as the budget is spent."""
        return len(self.identifiers), self.run_count, self.preliminary_share, self.validation_count

    def _add_run(self, declared_count: int) -> float:
        """Count a new run, and return its `RunShare.factor`."""
        self.run_count += 1
        if self.is_exhausted and self.run_count > declared_count:
            self.covered_count, self.is_exhausted = 0, False
        self.covered_count += 1
        if self.run_count <= declared_count:
            return 1.0
        reserve = self.reserve * self._get_reserve_factor()
        return declared_count * compute_run_share(1, declared_count, self.run_count, reserve)

    def _get_reserve_factor(self) -> float:
        return 1 - self.preliminary_share / MAX_RESERVE


class BudgetLedger:
    """The budgets of all held-out data that a callback has evaluated."""

    def __init__(self) -> None:
        self._budgets: list[SharedBudget] = []

    def find_budget(
        self, loader_fingerprints: Sequence[HeldOutFingerprints], fitting_run: str | None
    ) -> SharedBudget:
        """Return the budget of the data in `loader_fingerprints`, and add that data to it.

        It is a new budget for new data. If the data overlaps that of several budgets, they are merged. A fit
        keeps its budget when its data is reloaded or it resumes, so that of `fitting_run` always matches.
        """
        matches = [
            budget
            for budget in self._budgets
            if (fitting_run and budget.latest_run == fitting_run)
            or any(map(budget.fingerprints.overlaps_with, loader_fingerprints))
        ]
        if not matches:
            matches = [SharedBudget()]
            self._budgets += matches
        budget, *other_budgets = matches
        for other_budget in other_budgets:
            budget.merge(other_budget)
            self._budgets.remove(other_budget)
        for fingerprints in loader_fingerprints:
            budget.fingerprints.add(fingerprints)
        return budget

    def to_list(self, complete: bool = False) -> list[dict[str, Any]]:
        """Serialize the budgets. Unless `complete`, their fingerprints are truncated."""
        return [
            {
                **vars(budget),
                "identifiers": list(budget.identifiers),
                "fingerprints": budget.fingerprints.to_dict(complete),
                "test_shares": dict(budget.test_shares),
            }
            for budget in self._budgets
        ]

    def restore_budgets(self, documents: Sequence[dict[str, Any]]) -> None:
        """Load the output of `to_list`. A budget in memory is replaced only by a later version of itself."""
        for stored in load_budgets(documents):
            versions = [
                budget for budget in self._budgets if set(budget.identifiers) & set(stored.identifiers)
            ]
            if all(budget.get_progress() < stored.get_progress() for budget in versions):
                self._budgets = [budget for budget in self._budgets if budget not in versions] + [stored]


def load_budgets(documents: Sequence[dict[str, Any]]) -> list[SharedBudget]:
    """Validate and load the output of `BudgetLedger.to_list`."""
    BUDGETS_SCHEMA.validate(documents, "budgets")
    return [
        SharedBudget(
            **{
                **{budget_field.name: document[budget_field.name] for budget_field in fields(SharedBudget)},
                "identifiers": list(document["identifiers"]),
                "fingerprints": HeldOutFingerprints.from_dict(document["fingerprints"]),
                "test_shares": dict(document["test_shares"]),
            }
        )
        for document in documents
    ]
