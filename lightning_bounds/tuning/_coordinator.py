"""Coordination of a search: create jobs, reuse results from the journal, and dispatch the remaining jobs."""

import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import lightning.pytorch as pl
import numpy as np

from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.reporting._candidate_format import format_count
from lightning_bounds.selection import (
    Descent,
    Exhaustive,
    Halving,
    Ranked,
    Search,
    SelectionResult,
    Space,
    check_selection,
    run_selection,
)
from lightning_bounds.selection._history import History
from lightning_bounds.selection._partial_scoring import CandidateEntry
from lightning_bounds.selection._selection_rules import MIN_FOLD_COUNTS
from lightning_bounds.selection.spaces._space import Node
from lightning_bounds.tuning import _search_checks as checks
from lightning_bounds.tuning._candidate_scorer import CandidateScorer, RankingScorer
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning._interval_checks import find_no_interval_reason
from lightning_bounds.tuning._options import SearchOptions
from lightning_bounds.tuning._parallel import (
    Dispatcher,
    Worker,
    count_workers,
    open_dispatcher,
    open_pool,
)
from lightning_bounds.tuning._search_progress import SearchProgress
from lightning_bounds.tuning.candidates._baseline import BaselineCandidate, find_baseline
from lightning_bounds.tuning.candidates._mask_leaks import MaskLeakCheck
from lightning_bounds.tuning.candidates.grid._axis_checks import check_axes_have_effect
from lightning_bounds.tuning.executors._executor import (
    Executor,
    Job,
    WorkerCounts,
)
from lightning_bounds.tuning.executors._trainer_executor import TrainerExecutor
from lightning_bounds.tuning.folds._fold_trainer import suppress_job_output
from lightning_bounds.tuning.independence._independence_check import DependentJobsError, IndependenceCheck
from lightning_bounds.tuning.storage._fingerprint import compute_fingerprint
from lightning_bounds.tuning.storage._journal import Journal
from lightning_bounds.tuning.storage._replay import JobReplay

# A child of Lightning's logger, so that Lightning's log level and handlers apply.
_logger = logging.getLogger("lightning.pytorch.model_selection")


@dataclass(frozen=True, kw_only=True)
class Interrupted(Search):
    """The ``search`` of a partial result, which only reads the first ``fold_count`` folds of scored candidates."""

    fold_count: int

    def start_with(self, nodes: Sequence[Node], history: History) -> None:
        history.score_folds(list(map(CandidateEntry, nodes)), self.fold_count)
        history.fold_count = self.fold_count if history.unfinished else None

    def run(self, space: Space, history: History) -> None:
        history.notes.append(
            "The search was interrupted, so this is the best of the nodes that had finished."
        )


def run_search(
    options: SearchOptions,
    trainer: pl.Trainer,
    experiment: Experiment,
    ranks: RankGroup,
    on_interrupt: Callable[[SelectionResult], None],
) -> SelectionResult | None:
    """Run the search on all ranks. Return the result on rank 0, and None on the other ranks.

    If the search is interrupted, ``on_interrupt`` gets the result of the candidates that were scored on all folds, or
    under halving on the most folds.
    """
    sampled_jobs = checks.sample_jobs(options.space)
    experiment.prepare_jobs(sampled_jobs)
    with suppress_job_output():
        experiment.program_state.keep_initialization(partial(checks.check_grid, experiment))
        observed_jobs = checks.check_scoring(experiment, sampled_jobs)
        experiment.features = ranks.gather(experiment.features)[0]
        independence_check = IndependenceCheck(experiment, observed_jobs, trainer)
        experiment.restore_state()
    journal = None if options.journal is None else Journal(options.journal)
    with open_pool(options.n_jobs) as pool:
        executors = _create_executors(experiment, options.stacked, count_workers(pool, ranks))
        worker = Worker(
            {executor.name: executor for executor in executors}, experiment, independence_check, journal
        )
        with open_dispatcher(worker, pool, ranks) as dispatcher:
            if ranks.rank == 0:
                return _coordinate_search(
                    options, trainer, experiment, dispatcher, sampled_jobs, on_interrupt
                )
            dispatcher.serve_tasks()
            return None


def _create_executors(
    experiment: Experiment, stacked: bool | None, worker_counts: WorkerCounts
) -> list[Executor]:
    """Return the executors in the order in which a job is offered to them.

    These are ``VectorizedExecutor``, unless ``stacked`` is False, and then ``TrainerExecutor``.
    """
    if stacked is False or not find_spec(f"{__package__}.executors.vectorized"):
        return [TrainerExecutor(experiment)]
    from lightning_bounds.tuning.executors.vectorized._vectorized_executor import VectorizedExecutor

    return [VectorizedExecutor(experiment, bool(stacked), worker_counts), TrainerExecutor(experiment)]


def _describe_budget(strategy: Search, space: Space, fold_count: int) -> str:
    """Return the name of ``strategy`` with the number of jobs that it may run, or else with its time limit."""
    name, candidate_count = type(strategy).__name__.lower(), strategy.planned_nodes(space)
    if candidate_count == np.inf:
        return f"{name} search for {strategy.max_seconds} seconds"
    return (
        f"{name} search, {'' if isinstance(strategy, Exhaustive) else 'at most '}"
        f"{format_count(candidate_count * fold_count)} jobs "
        f"({format_count(candidate_count)} nodes x {fold_count} folds)"
        + (", after the fits that rank the variables" if isinstance(strategy, Ranked) else "")
    )


def _coordinate_search(
    options: SearchOptions,
    trainer: pl.Trainer,
    experiment: Experiment,
    dispatcher: Dispatcher,
    sampled_jobs: list[Job],
    on_interrupt: Callable[[SelectionResult], None],
) -> SelectionResult:
    """On rank 0: validate the setup, open the journal, run the search strategy and return its result."""
    space, folds, journal = options.space, experiment.data.folds, dispatcher.worker.journal
    scoring = experiment.scoring
    check_selection(space, options.rule, options.delta, folds)
    strategy = options.create_search(len(folds))
    with suppress_job_output():
        checks.check_candidates_differ_after_setup(experiment, sampled_jobs)
        leak_check = (
            MaskLeakCheck(experiment, sampled_jobs, is_input_layer=options.weight is None)
            if options.uses_masks
            else None
        )
    # A ranked search scores the unmasked module first anyway.
    includes_baseline = isinstance(strategy, Halving) or (
        options.search == "auto" and isinstance(strategy, Descent)
    )
    with suppress_job_output():
        # An explicitly named search must select from the user's space, so only "auto" may extend the grid.
        baseline = (
            find_baseline(
                experiment, options.search == "auto", getattr(strategy, "sampler", None) is not None
            )
            if includes_baseline
            else BaselineCandidate(space, [], [])
        )
    extra_jobs = (
        []
        if baseline.space is space
        else [Job(candidate, baseline.space.key(candidate)) for candidate in baseline.candidates]
    )
    no_interval_reason = find_no_interval_reason(
        options, trainer.lightning_module, experiment, sampled_jobs + extra_jobs
    )
    recorded_results = []
    if journal is not None:
        with suppress_job_output():
            fingerprint = compute_fingerprint(options, experiment, sampled_jobs)
        replay = JobReplay(experiment, baseline.space, sampled_jobs)
        recorded_results = journal.open(
            fingerprint, len(folds), scoring.loss.range if scoring.loss else None, replay
        )
    if options.has_axes and not recorded_results:
        with suppress_job_output():
            check_axes_have_effect(experiment, space)

    space = baseline.space
    name = "ModelSelection" if options.selects_winner else "CrossValidation"
    _logger.info(
        f"{name}: "
        + (_describe_budget(strategy, space, len(folds)) if options.selects_winner else f"{len(folds)} folds")
    )
    setup_notes = experiment.get_notes()
    for note in setup_notes:
        _logger.info(f"{name}: {note}")
    with closing(
        SearchProgress(trainer, space, strategy, len(folds), scoring.mode or "min", options.selects_winner)
    ) as progress:
        scorer_class = RankingScorer if options.uses_masks else CandidateScorer
        scorer = scorer_class(
            space, experiment, dispatcher, leak_check, recorded_results, progress, options.selects_winner
        )
        # Within max_seconds, this run may not reach the best candidate of an earlier run.
        min_fold_count = 1 if isinstance(strategy, Halving) else len(folds)
        previous_best = (
            scorer.find_best_cached(min_fold_count) if includes_baseline and strategy.max_seconds else []
        )
        select = partial(
            run_selection,
            space,
            scorer=scorer,
            fold_scorer=scorer,
            rule=options.rule,
            folds=folds,
            loss=scoring.loss,
            score=None if scoring.loss else scoring.key,
            mode=scoring.mode or "min",
            delta=options.delta,
        )
        try:
            result = select(
                strategy, first=[*baseline.candidates, *previous_best], no_interval=no_interval_reason
            )
            with suppress_job_output():
                dispatcher.worker.independence_check.check()
            progress.complete(result)
        except DependentJobsError:
            if journal is not None:
                journal.discard_new_results()
            raise
        except (KeyboardInterrupt, SystemExit):  # A job's Trainer turns Ctrl-C into SystemExit.
            candidates, fold_count = scorer.list_scored_candidates()
            if fold_count >= max(min_fold_count, MIN_FOLD_COUNTS[options.rule]):
                result = select(
                    Interrupted(fold_count=fold_count),
                    first=candidates,
                    no_interval="the search was interrupted",
                )
                on_interrupt(replace(result, exact=False, job_groups=scorer.count_job_groups()))
            raise
    if options.selects_winner:
        _logger.info(
            f"{name}: selected {space.label(result.best)}, estimated {result.measure} {result.score:.4g}"
        )
    for warning in result.warnings:
        _logger.info(f"{name}: {warning}")
    risks = np.delete(result.fold_risks.mean(axis=1), list(result.stopped))
    # Halving also prunes tied candidates, so a difference on the first fold shows that the data did discriminate.
    first_fold_risks = result.fold_risks[:, 0]
    if len(risks) > 1 and np.ptp(risks) == 0 and not (result.stopped and np.ptp(first_fold_risks) != 0):
        result.warnings.append(
            f"All {len(result.nodes):,} nodes have the same {result.measure}, so the data did not choose the winner. "
            "Train the folds for longer, or use a continuous score, such as loss='cross_entropy' for a classifier."
        )
        result.notes.insert(0, result.warnings[-1])
        warnings.warn(result.warnings[-1], stacklevel=1)
    return replace(
        result,
        warnings=[*result.warnings, *experiment.data.rows.get_warnings()],
        notes=[
            *result.notes,
            *baseline.notes,
            *setup_notes,
            *experiment.data.rows.get_notes(),
            *scorer.get_notes(),
        ],
        job_groups=scorer.count_job_groups(),
        fold_fits=scorer.create_fold_fits(result.best),
    )
