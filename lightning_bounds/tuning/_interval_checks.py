"""Checks of the assumptions behind the confidence interval of a search."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from lightning_bounds._randomness import seed_generators
from lightning_bounds.scoring._eval_mode import check_batch_norm_statistics
from lightning_bounds.selection import Grid
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning._options import SearchOptions
from lightning_bounds.tuning.candidates._initial_weights import (
    find_non_random_built_weight,
    find_non_random_weight,
    find_seed_independent,
    select_informative,
)
from lightning_bounds.tuning.candidates._random_stream import RandomStream
from lightning_bounds.tuning.candidates.grid._axes import get_values_by_path
from lightning_bounds.tuning.candidates.grid._axis_values import list_axis_examples
from lightning_bounds.tuning.candidates.grid._constructors import ConstructorCall
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.folds._fold_trainer import has_setup_hooks, suppress_job_output
from lightning_bounds.tuning.independence._first_steps import ShortFit
from lightning_bounds.tuning.introspection._descriptions import describe_value

_MAX_BUILT_CANDIDATES = 64


def find_no_interval_reason(
    options: SearchOptions, module: pl.LightningModule, experiment: Experiment, jobs: list[Job]
) -> str | None:
    """Return the assumption of the confidence interval that is violated or cannot be verified, or None.

    A loss without a range gives None, as ``SelectionResult`` reports that. A module that was already trained also
    causes a warning.
    """
    prototypes = list(experiment.map_distinct_modules(jobs, experiment.candidates.get_prototype))
    user_modules: list[pl.LightningModule] = []
    if options.build is None:
        user_modules = [module] if options.derives_modules else list(options.space)
    if any(weight.grad is not None for weight in nn.ModuleList(user_modules or prototypes).parameters()):
        reason = "the module was trained before this search, perhaps on the rows that score its folds"
        warnings.warn(f"The estimated risks may be too low: {reason}. Pass a new module.", stacklevel=1)
        return reason
    if (loss := experiment.scoring.loss) is None or loss.range is None:
        return None  # SelectionResult reports these reasons itself.
    if experiment.scoring.mixes_samples:
        return "a row's loss depends on the other rows of its batch, so the losses are not independent"
    try:
        check_batch_norm_statistics(nn.ModuleList(prototypes))
    except ValueError:
        return "a layer normalises with the statistics of each batch, so the losses are not independent"
    with suppress_job_output():
        changes_rows = any(experiment.map_distinct_modules(jobs, partial(_changes_rows, experiment)))
        weight = next(filter(None, _find_non_random_weights(options, experiment, user_modules, jobs)), None)
    experiment.restore_state()
    if changes_rows:
        return "training changes the dataset, so a fold's held-out rows depend on the model that they score"
    return weight and (
        f"{weight} cannot be seen to start from a new random draw. If it was trained on the rows "
        "that score the folds, the risks are too low as well"
    )


def _changes_rows(experiment: Experiment, job: Job) -> bool:
    """Return whether a short fit of ``job`` changes the rows that are read for scoring, as relabeling them does."""
    if not experiment.has_user_hooks(experiment.candidates.get_prototype(job)):
        return False
    context = ShortFit(epoch_count=2, batch_count=1).run(experiment, job).context
    if context is None or not experiment.program_state.find_changes():
        return False
    digest = context.data.rows.compute_full_digest()
    experiment.restore_state()
    experiment.prepare_module(job)  # The data may need what setup creates.
    return digest != context.data.rows.compute_full_digest()


def _find_non_random_weights(
    options: SearchOptions, experiment: Experiment, user_modules: list[pl.LightningModule], jobs: list[Job]
) -> Iterator[str | None]:
    """Yield the result of each check for pretrained weights: the name of a suspect weight, or None."""
    stream = RandomStream(experiment.outer_rng_state[-1])
    for module in user_modules:
        yield find_non_random_weight(module, stream)
    for build_module in _list_build_functions(options, experiment, jobs):
        experiment.restore_state()
        try:
            yield find_non_random_built_weight(build_module, stream)
        except Exception:
            with suppress(Exception):  # A candidate that cannot be built at all cannot win.
                build_module()
                yield "a weight that is built with gradients"
    has_hooks = dict(
        experiment.map_distinct_modules(jobs, lambda job: (job.key, _has_hooks(experiment, job)))
    )
    hooked_jobs = [job for job in jobs if has_hooks.get(job.key)]
    # A step can also load weights, so one job is fitted even if there are no hooks.
    yield from experiment.map_distinct_modules(
        hooked_jobs or [job for job in jobs if job.key in has_hooks][:1],
        partial(_find_weight_loaded_in_fit, experiment),
    )


def _list_build_functions(
    options: SearchOptions, experiment: Experiment, jobs: list[Job]
) -> list[Callable[[], nn.Module]]:
    """Return functions that build the modules of ``jobs``, and of each value of an axis and the first candidates."""
    space, axes = options.space, experiment.candidates.axes
    others = [] if isinstance(space, Grid) else list(islice(space.iterate_examples(), _MAX_BUILT_CANDIDATES))
    if axes is not None:
        others += [candidate for axis in axes.names for candidate in list_axis_examples(space, axis)]
    by_key = {space.key(candidate): candidate for candidate in others} | {
        job.key: job.candidate for job in jobs
    }
    if options.build is not None:
        return [partial(options.build, candidate) for candidate in by_key.values()]
    if axes is None or not axes.module_paths:
        return []
    constructor = ConstructorCall(experiment.candidates.template)
    if constructor.missing_names:  # The candidates then differ only in attributes.
        return []
    return [
        partial(constructor, get_values_by_path(axes.module_paths, candidate))
        for candidate in by_key.values()
    ]


def _has_hooks(experiment: Experiment, job: Job) -> bool:
    """Return whether a fit of ``job`` runs a hook or callback of the user's."""
    module = experiment.candidates.get_prototype(job)
    return has_setup_hooks(module) or experiment.has_user_hooks(module)


def _find_weight_loaded_in_fit(experiment: Experiment, job: Job) -> str | None:
    """Return the name of a weight that is the same at some step of two short fits from different weights, or None."""
    first_fit, second_fit = _PerturbedFit(1), _PerturbedFit(2)
    prototype_weights = _copy_weights(experiment.candidates.get_prototype(job))
    for fit in (first_fit, second_fit):
        fit.run(experiment, job, seed_variant=fit.seed).record_score(experiment, job)
    # The user's callbacks are set up before the weights are perturbed.
    known_values = set(map(describe_value, prototype_weights.values()))
    names = [
        name
        for name, weight in first_fit.initial_weights.items()
        if describe_value(weight) not in known_values
    ]
    for first_weights, second_weights in zip(first_fit.snapshots, second_fit.snapshots, strict=False):
        names += find_seed_independent(first_weights, second_weights)
    return next(iter(names), None)


class _PerturbedFit(ShortFit):
    """A short fit under ``seed``, which adds noise to all weights at its start and in each step.

    Attributes:
        initial_weights: Samples of the weights before any noise.
        snapshots: Samples of the weights before each backward pass and validation batch, and after the fit.
    """

    def __init__(self, seed: int) -> None:
        super().__init__(epoch_count=2, batch_count=1)
        self.seed = seed
        self.initial_weights: dict[str, Tensor] = {}
        self.snapshots: list[dict[str, Tensor]] = []

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self.initial_weights, self.snapshots = _copy_weights(pl_module), []
            seed_generators(self.seed)
            _perturb_weights(pl_module)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        self.snapshots.append(_copy_weights(pl_module))
        _perturb_weights(pl_module)

    def on_validation_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        self.snapshots.append(_copy_weights(pl_module))

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.snapshots.append(_copy_weights(pl_module))


def _copy_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a few thousand evenly spaced values of each informative parameter of ``module``, on the CPU."""
    return {
        name: weight.flatten()[:: weight.numel() // 4096 | 1].to("cpu", copy=True)
        for name, weight in select_informative(dict(module.named_parameters())).items()
    }


def _perturb_weights(module: nn.Module) -> None:
    """Add noise to the parameters of ``module`` in place."""
    for weight in module.parameters():
        if not nn.parameter.is_lazy(weight) and (weight.is_floating_point() or weight.is_complex()):
            weight.data.mul_(0.5 + torch.rand_like(weight)).add_(0.01 * torch.randn_like(weight))
