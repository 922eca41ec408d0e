"""Rejection of grid axes that have no effect, because their best value would be chosen by chance."""

import math
from collections.abc import Hashable, Sequence

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.integration import _compat as compat
from lightning_bounds.selection import Grid, Space
from lightning_bounds.selection.spaces._space import Node
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.candidates.grid._axis_values import (
    create_variations,
    list_axis_examples,
    list_axis_names,
)
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.executors._trainer_executor import StepLimitCallback, train_job
from lightning_bounds.tuning.introspection._descriptions import (
    describe_value,
    get_named_tensors,
    get_tensor_shapes,
)

_SHORT_FIT_STEPS = 3
#: The number of values of each axis that are tried, for a space other than a grid.
_MAX_EXAMPLES = 8


def check_axes_have_effect(experiment: Experiment, space: Space) -> None:
    """Raise if an axis has no effect before training, after a few steps, or after a full job, checked in that order."""
    limit = None if isinstance(space, Grid) else _MAX_EXAMPLES
    examples = {axis: list_axis_examples(space, axis)[:limit] for axis in list_axis_names(space)}
    # One axis may enable another, as the optimizer type does for momentum, so try several base candidates.
    candidates = [*space.minimal(), *space.maximal()] if isinstance(space, Grid) else []
    candidates += [candidate for axis_examples in examples.values() for candidate in axis_examples]
    for axis, axis_examples in examples.items():
        if len(axis_examples) == 1 and any(axis not in candidate for candidate in candidates):
            # A conditional value may equal the user's own, so another value shows whether it is read.
            value = axis_examples[0][axis]
            axis_examples += [{axis: value / 2 or 0.5}] if isinstance(value, float) else []
        if len(axis_examples) < 2:
            continue
        bases = [candidate for candidate in candidates if axis in candidate]
        stages = [(0, bases), (_SHORT_FIT_STEPS, bases), (math.inf, bases[:2])]
        if not any(_has_effect(experiment, space, axis, axis_examples, *stage) for stage in stages):
            raise LightningBoundsError(
                f"The axis {axis!r} changes nothing: all its values train the same weights and get the same "
                "score. The module may never read it, or a scheduler or a parameter group may override it. "
                "Make the module use it, or remove it from the space. If the constructor applies it only once, to a "
                "layer passed as an argument, pass build=(candidate) -> module."
            )


def _has_effect(
    experiment: Experiment,
    space: Space,
    axis: str,
    examples: Sequence[Node],
    step_count: float,
    bases: Sequence[Node],
) -> bool:
    """Return whether varying ``axis`` as in ``examples`` changes any of ``bases`` after ``step_count`` steps.

    With 0 steps, shapes, optimizer settings and batch counts are compared. A candidate that raises counts as a change.
    """
    variations = (create_variations(space, base, axis, examples) for base in bases)
    for jobs in {jobs[0].key: jobs for jobs in variations}.values():
        descriptions = set()
        for job in jobs:
            try:
                experiment.prepare_jobs([job])
                descriptions.add(
                    _describe_after_training(experiment, job, step_count)
                    if step_count
                    else _describe_before_training(experiment, job)
                )
            except Exception:  # The candidate's jobs will raise this error again, and record it.
                return True
            if len(descriptions) > 1:
                return True
    return False


def _describe_before_training(experiment: Experiment, job: Job) -> Hashable:
    """Return a comparable description of the job's tensor shapes, optimizer settings and batch count."""
    module = experiment.prepare_module(job)
    optimizers, _ = compat.create_optimizers(module)
    groups = [
        {**group, "params": len(group["params"])}
        for optimizer in optimizers
        for group in optimizer.param_groups
    ]
    return describe_value(
        [get_tensor_shapes(module), groups, len(experiment.get_fold_data(job).create_training_loader(0))]
    )


def _describe_after_training(experiment: Experiment, job: Job, step_count: float) -> Hashable:
    """Return a comparable description of the job's tensors after ``step_count`` steps, with its score if unlimited."""
    limits = {} if math.isinf(step_count) else {"min_epochs": None, "min_steps": None}
    trainer = train_job(experiment, job, StepLimitCallback(step_count), **limits)  # type: ignore[arg-type]
    module = trainer.lightning_module.to(trainer.strategy.root_device).eval()
    score = experiment.compute_scores(trainer, [lambda: module], [job]) if math.isinf(step_count) else None
    return describe_value([get_named_tensors(module), score])
