"""Checks that reject an invalid search before any job is trained."""

import random
from contextlib import nullcontext
from functools import partial
from itertools import islice, takewhile

import lightning.pytorch as pl
from torch import nn

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.integration._namespaces import Callback, get_callbacks, get_namespace
from lightning_bounds.scoring._call_selection import append_error_hint
from lightning_bounds.selection import Space
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning._options import SearchOptions
from lightning_bounds.tuning.candidates._candidate_modules import GridModules, MaskedModules
from lightning_bounds.tuning.candidates.grid._axis_values import list_axis_examples
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.folds._fold_scoring import LoggedMetricScoring
from lightning_bounds.tuning.folds._fold_validation import ScoringContext
from lightning_bounds.tuning.independence._first_steps import ShortFit
from lightning_bounds.tuning.independence._job_features import enable_batch_features, enable_fit_features
from lightning_bounds.tuning.introspection._descriptions import (
    get_tensor_shapes,
)

_SAMPLED_CANDIDATE_COUNT = 4
_CALLBACKS_USING_MODULE_IN_SETUP = (
    "WeightAveraging",
    "StochasticWeightAveraging",
    "BaseFinetuning",
    "ModelPruning",
)


def check_trainer(trainer: pl.Trainer, selection: Callback, options: SearchOptions) -> None:
    """Raise if a callback uses the module before the winner is installed, or the strategy shards a masked weight."""
    # Masks and grids preserve frozen parameters.
    check_callback_order(trainer, selection, keeps_module=options.derives_modules)
    strategies = get_namespace(trainer).strategies
    sharded_strategies = (
        strategies.FSDPStrategy,
        strategies.DeepSpeedStrategy,
        strategies.ModelParallelStrategy,
    )
    if isinstance(trainer.strategy, sharded_strategies) and options.uses_masks:
        raise LightningBoundsError(
            f"{type(trainer.strategy).__name__} shards the weight that a mask or tie acts on. "
            "Use strategy='ddp', or pass build=."
        )


def check_callback_order(trainer: pl.Trainer, selection: Callback, keeps_module: bool) -> None:
    """Raise if a callback ahead of ``selection`` uses the module. With ``keeps_module``, it may freeze parameters."""
    api = get_namespace(trainer)
    conflicting_classes = tuple(
        getattr(api.callbacks, name)
        for name in _CALLBACKS_USING_MODULE_IN_SETUP
        if hasattr(api.callbacks, name)
    )
    for callback in takewhile(lambda other_callback: other_callback is not selection, get_callbacks(trainer)):
        if isinstance(callback, conflicting_classes) and not (
            keeps_module and isinstance(callback, api.callbacks.BaseFinetuning)
        ):
            raise LightningBoundsError(
                f"{type(callback).__name__}.setup() uses the module before the folds are trained. "
                f"Put {type(selection).__name__} ahead of it in Trainer(callbacks=...)."
            )


def sample_jobs(space: Space) -> list[Job]:
    """Return jobs for the first few candidates of ``space`` and a few random ones, without duplicates."""
    rng = random.Random(0)
    candidates = [
        *islice(space.iterate_examples(), _SAMPLED_CANDIDATE_COUNT),
        *(space.sample(rng) for _ in range(_SAMPLED_CANDIDATE_COUNT)),
    ]
    return [
        Job(candidate, key)
        for key, candidate in {space.key(candidate): candidate for candidate in candidates}.items()
    ]


def check_grid(experiment: Experiment) -> None:
    """Build the first candidate and one variation of it per axis, so that a grid that needs ``build=`` fails early."""
    if isinstance(modules := experiment.candidates, GridModules):
        space = modules.space
        candidates = [
            next(space.iterate_examples()),
            *(list_axis_examples(space, axis)[-1] for axis in modules.axes.names),
        ]
        jobs = [Job(candidate, space.key(candidate)) for candidate in candidates]
        hints = [
            f"{name} is an integer in your module, but the space gives it the float {value:.6g}. If it must be an "
            "integer, use scipy.stats.randint or optuna.distributions.IntDistribution."
            for name, value in candidates[0].items()
            if isinstance(value, float) and type(getattr(modules.template.hparams, name, None)) is int
        ]
        with append_error_hint("\n".join(hints)) if hints else nullcontext():
            list(experiment.map_distinct_modules(jobs, modules.get_prototype))


def check_scoring(experiment: Experiment, jobs: list[Job]) -> list[Job]:
    """Initialize and validate the scoring method on the first and the last of ``jobs`` that do not fail.

    Enable the features that their fits need, and return one of them for each class of module.
    """

    def observe_job(job: Job) -> Job:
        """Call the scoring method's ``observe_module`` on a new module of ``job``, and return ``job``."""
        enable_fit_features(experiment, job)
        context = None
        prototype = experiment.candidates.get_prototype(job)
        is_lazy = any(map(nn.parameter.is_lazy, prototype.parameters()))
        if (
            is_lazy
            or experiment.has_user_hooks(prototype)
            or isinstance(experiment.scoring, LoggedMetricScoring)
        ):
            # Validation may need what a fit creates, such as its optimizer.
            context = ShortFit(1, 1, resets_weights=True).run(experiment, job).context
        if context is None:
            experiment.restore_state()
            data = experiment.get_fold_data(job)
            module = experiment.prepare_module(job)
            callbacks = experiment.fold_trainer.create_callbacks(module)
            trainer = experiment.fold_trainer.attach_module(module, data, callbacks=callbacks)
            trainer.precision_plugin.convert_module(module)
            context = ScoringContext(data, 0, trainer, experiment.fold_trainer)
        experiment.scoring.observe_module(context.trainer.lightning_module, context)
        return job

    def initialize_and_observe(job: Job) -> Job:
        return experiment.program_state.keep_initialization(partial(observe_job, job))

    if isinstance(experiment.candidates, MaskedModules):
        # The largest candidate masks the fewest inputs, so it shows the most of the module's behavior.
        space = experiment.candidates.space
        jobs = [Job(candidate := next(iter(space.maximal())), space.key(candidate))]
    observed_jobs = [next(experiment.map_distinct_modules(jobs, initialize_and_observe))]
    if jobs[-1] is not observed_jobs[0]:
        observed_jobs.append(next(experiment.map_distinct_modules(jobs[::-1], initialize_and_observe)))
    for job in observed_jobs:
        enable_batch_features(experiment, job)
    return list({type(experiment.candidates.get_prototype(job)): job for job in observed_jobs}.values())


def check_candidates_differ_after_setup(experiment: Experiment, jobs: list[Job]) -> None:
    """Raise if the candidates' shapes differ as built, but are equal after ``setup`` and ``configure_model``."""

    def describe_shapes(job: Job) -> list[str]:
        """Return the tensor shapes of the module of ``job`` as two strings: before and after its setup hooks."""
        return [
            repr(get_tensor_shapes(get_module(job)))
            for get_module in (experiment.candidates.get_prototype, experiment.prepare_module)
        ]

    built_shapes, prepared_shapes = set(), set()
    for before, after in experiment.map_distinct_modules(jobs, describe_shapes):
        built_shapes.add(before)
        prepared_shapes.add(after)
        if len(prepared_shapes) > 1:
            return
    if len(built_shapes) > 1:
        raise LightningBoundsError(
            "The module's setup or configure_model replaces the layers in which the candidates differ, so "
            "they would all be the same model. Build those layers from self.hparams, or only if missing."
        )
