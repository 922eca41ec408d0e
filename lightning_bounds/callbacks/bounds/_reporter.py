"""Allocation of delta to a finished evaluation, and construction of its reports."""

from dataclasses import replace
from typing import Any

import lightning.pytorch as pl

from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.bounds._report_builder import GuaranteeSpec
from lightning_bounds.callbacks.bounds._budget_ledger import BudgetLedger, RunShare
from lightning_bounds.callbacks.bounds._state import RunState
from lightning_bounds.callbacks.bounds._trainer_data import TrainerData, get_ranks

_RUN_SCOPE_TEMPLATE = "were used only to validate; that covers every validation of {} at once"
_TEST_SCOPE_TEMPLATE = "each model was chosen without them; that covers {} at once"


class EvaluationReporter:
    """Builds the reports of the evaluators in `data`. `run_count` is the number of runs that share delta."""

    def __init__(self, data: TrainerData, run_count: int) -> None:
        self._data, self._run_count = data, run_count
        #: The budgets of the held-out data. Only rank 0, which writes the checkpoints, updates them.
        self.ledger = BudgetLedger()
        #: The epoch and the step of the checkpoint that was loaded.
        self.loaded_epoch_and_step: list[int | None] = [None, None]

    def build_reports(
        self, trainer: pl.Trainer, state: RunState | None, weights_checksum: int | None, epoch: int | None
    ) -> dict[int, BoundReport]:
        """Allocate delta to the finished evaluation, and return a report for each loader index.

        `compute_weights_checksum` identifies the evaluated weights. `epoch` is None outside a fit.
        """
        evaluators = self._data.evaluators
        loss_checksums = [evaluator.accumulators[0].compute_checksum() for evaluator in evaluators.values()]
        weights_key, evaluation_key = get_ranks(trainer).run_and_broadcast(
            lambda: (f"{weights_checksum:x}", " ".join([f"{weights_checksum:x}", *loss_checksums]))
        )
        guarantee, epoch_and_step_by_weights = (
            self._allocate_delta(trainer, state, evaluation_key),
            state.moments if state else {},
        )
        if epoch is not None:
            epoch_and_step_by_weights[weights_key] = [epoch, trainer.global_step]
        checkpoint_path = None if epoch is not None or trainer.ckpt_path is None else str(trainer.ckpt_path)
        weights_epoch, weights_step = epoch_and_step_by_weights.get(weights_key, self.loaded_epoch_and_step)
        reports = {}
        for loader_index, evaluator in evaluators.items():
            incomplete_reason = (
                None if evaluator.is_complete() else "the evaluation loop stopped before its last batch"
            )
            loader_guarantee = replace(
                guarantee, invalid_reason=evaluator.held_out.invalid_reason or incomplete_reason
            )
            reports[loader_index] = evaluator.build_report(
                loader_guarantee,
                epoch=weights_epoch,
                step=weights_step,
                checkpoint=checkpoint_path,
                loader_name=self._data.loader_names[loader_index],
            )
        return reports

    def save_state(self, state: RunState | None) -> dict[str, Any]:
        """Serialize `state` with the current budgets. Without a state, return an empty dict."""
        return replace(state, budgets=self.ledger.to_list()).to_dict() if state else {}

    def _allocate_delta(
        self, trainer: pl.Trainer, state: RunState | None, evaluation_key: str
    ) -> GuaranteeSpec:
        """Return the guarantee of an evaluation, from its run's share of the budget of the held-out data."""
        delta, loader_count, run_count = (
            self._data.settings.delta,
            len(self._data.evaluators),
            self._run_count,
        )
        is_validation, share = get_ranks(trainer).run_and_broadcast(
            lambda: self._allocate_run_share(trainer, state, evaluation_key)
        )
        if state is None or not is_validation:
            guarantee = GuaranteeSpec.for_models(delta, run_count, loader_count)
            scope_template = _TEST_SCOPE_TEMPLATE
        else:
            if share != RunShare():
                state.run_shares[evaluation_key] = list(share)
            allocated_delta = delta * state.allocate_fraction(evaluation_key) / run_count / loader_count
            scope_template = _RUN_SCOPE_TEMPLATE
            scope = scope_template.format("this run" if run_count == 1 else f"{run_count} runs")
            spending = {"the runs compared": run_count, "the validation loaders": loader_count}
            guarantee = GuaranteeSpec(
                delta, allocated_delta, scope, {**state.get_delta_divisors(evaluation_key), **spending}
            )
        if share.number > run_count:
            runs = (
                "this run" if share.covered_count == 1 else f"the latest {share.covered_count:,} runs on them"
            )
            guarantee = replace(guarantee, scope=scope_template.format(runs))
        return replace(
            guarantee,
            allocated_delta=guarantee.allocated_delta * share.factor,
            spending={
                **guarantee.spending,
                f"run {share.number:,} on these samples": 1 / max(share.factor, 1e-300),
            },
        )

    def _allocate_run_share(
        self, trainer: pl.Trainer, state: RunState | None, evaluation_key: str
    ) -> tuple[bool, RunShare]:
        """Return whether the evaluation counts as a validation of the run of `state`, and its `RunShare`."""
        if state and evaluation_key in state.fractions:
            return True, RunShare(*state.run_shares.get(evaluation_key, ()))
        budget, is_fitting = self._data.shared_budget, trainer.state.fn == "fit"
        if budget is None:
            loader_fingerprints = self._data.compute_held_out_fingerprints(trainer.testing)
            if not loader_fingerprints:  # trivial bounds cannot be false
                return not trainer.testing, RunShare()
            fitting_run = state.run if state and is_fitting else None
            budget = self._data.shared_budget = self.ledger.find_budget(loader_fingerprints, fitting_run)
        # Test data that a run has validated on has influenced model selection, so it counts as validation data.
        if state is None or (trainer.testing and not budget.validation_count):
            return False, budget.allocate_test(evaluation_key, self._run_count)
        return True, budget.allocate_validation(
            state.run, state.planned, len(state.fractions), self._run_count, is_fitting
        )
