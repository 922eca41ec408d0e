"""The default search against Optuna, on the same continuous spaces and at several fractions of Optuna's time.

Both start with the module's default values. Each figure is a median over seeds, and each time includes the setup and
the winner's refit. The environment variable `SEEDS` sets the number of seeds, and `PROBLEMS` is a comma-separated list
of the problems to run.
"""

import os
import time
from dataclasses import replace
from statistics import median

import lightning as L
import optuna

import lightning_bounds as lb
from benchmarks.harness import BenchmarkRow, silence_lightning
from benchmarks.held_out_problems import PROBLEMS
from benchmarks.ordinary_modules import format_errors

# The number of trials in Optuna's own Lightning example.
TRIALS = 100
TIME_FRACTIONS = (0.1, 0.25, 0.5, 1)
PRUNERS = (optuna.pruners.MedianPruner, optuna.pruners.HyperbandPruner)


def run_optuna_study(problem, seed, device, pruner):
    """Run an Optuna study. Return, after each trial, its time including a refit, and its best candidate so far."""

    def compute_accuracy(trial):
        def report_accuracy(trainer, module):
            trial.report(trainer.callback_metrics["val_acc"].item(), trainer.current_epoch)
            if trial.should_prune():
                raise optuna.TrialPruned

        pruning = L.pytorch.callbacks.LambdaCallback(on_validation_end=report_accuracy)
        return problem.fit(problem.module(**trial.params), device, pruning).callback_metrics["val_acc"].item()

    refit_seconds = problem.measure_refits(device)[0]
    L.seed_everything(seed)
    # Hyperband assigns its brackets by the study's name.
    study = optuna.create_study(
        study_name=str(seed),
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=pruner(),
    )
    study.enqueue_trial(dict(problem.module().hparams))
    start, history = time.perf_counter(), []
    for _ in range(TRIALS):
        trial = study.ask(problem.space)
        try:
            study.tell(trial, compute_accuracy(trial))
        except optuna.TrialPruned:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        history.append((time.perf_counter() - start + refit_seconds, study.best_params))
    return history


def measure_error_within(problem, device, history, time_limit=float("inf")):
    """Return the test error of the last winner in `history` within `time_limit`, or else that of the first trial."""
    candidates = [history[0][1], *(candidate for seconds, candidate in history if seconds <= time_limit)]
    return problem.measure_refits(device, *sorted(candidates[-1].items()))[1]


def benchmark_against_optuna(name, seeds, device):
    """Yield a row for each Optuna pruner, and one for the default search at each fraction of the better one's time."""
    problem, histories, final_results = PROBLEMS[name], {}, {}
    our_problem = replace(problem, space=lb.SearchSpace(problem.space))
    # The first run warms up the process, and the second shows how much time `max_seconds` does not cover.
    runs = [our_problem.run_model_selection(len(seeds), device, max_seconds=1e-3) for _ in range(2)]
    fixed_seconds = runs[1].seconds - runs[1].result.seconds
    for pruner in PRUNERS:
        histories[pruner] = [run_optuna_study(problem, seed, device, pruner) for seed in seeds]
        errors = [measure_error_within(problem, device, history) for history in histories[pruner]]
        final_results[pruner] = median(errors), median(history[-1][0] for history in histories[pruner])
        note = f"test error {format_errors(errors)}; {problem.measure_refits(device)[1]:.4f} without tuning"
        yield BenchmarkRow(f"{name}: TPE with {pruner.__name__}", final_results[pruner][1], note=note)
    pruner = min(PRUNERS, key=final_results.get)
    optuna_seconds = final_results[pruner][1]
    for fraction in TIME_FRACTIONS:
        budget = fraction * optuna_seconds
        max_seconds = max(budget - fixed_seconds, 1e-3)
        runs = [our_problem.run_model_selection(seed, device, max_seconds=max_seconds) for seed in seeds]
        # Where our search overruns its budget, Optuna gets as much time.
        optuna_errors = [
            measure_error_within(
                problem, device, history, max(budget, run.seconds) if fraction < 1 else float("inf")
            )
            for history, run in zip(histories[pruner], runs, strict=True)
        ]
        note = (
            f"{median(len(run.result.nodes) for run in runs):g} candidates, "
            f"{median(run.result.fold_count for run in runs):g} folds; "
            f"test error {format_errors([run.test_error for run in runs])}; Optuna {format_errors(optuna_errors)}"
        )
        description = f"{name}: the default, given {fraction:.0%} of Optuna's time"
        seconds = median(run.seconds for run in runs)
        yield BenchmarkRow(description, seconds, None, f"TPE with {pruner.__name__}", optuna_seconds, note)


def generate_rows(device):
    silence_lightning()
    seeds = range(int(os.environ.get("SEEDS", "10")))
    for name in os.environ.get("PROBLEMS", ",".join(PROBLEMS)).split(","):
        yield from benchmark_against_optuna(name, seeds, device)
