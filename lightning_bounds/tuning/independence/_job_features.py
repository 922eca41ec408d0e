"""Measurement of the features that the jobs of a search need, by short fits with and without them."""

from dataclasses import replace
from itertools import product

from lightning_bounds.tuning._experiment import Experiment, JobFeatures
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.folds._fold_trainer import normalize_limit
from lightning_bounds.tuning.independence._first_steps import ShortFit
from lightning_bounds.tuning.independence._independence_check import measure_noise
from lightning_bounds.tuning.independence._step_trace import StepTrace

# The length of a fit in which a reaction to a plateau of the validation metrics is looked for.
_MAX_PLATEAU_EPOCHS = 25
_NOISE_REPLAY_COUNT = 5


def enable_fit_features(experiment: Experiment, job: Job) -> None:
    """Give jobs an inner validation split or checkpoints, if the hooks of ``job`` train differently without them.

    The user's own fit has these, but they cost a job time and training rows. They are compared on a fit whose metrics
    never improve, which triggers hand-written early stopping and learning rate reductions.
    """
    module = experiment.candidates.get_prototype(job)
    job_callbacks = experiment.fold_trainer.job_callbacks
    if not experiment.has_user_hooks(module) and not job_callbacks.loads_files:
        return
    can_validate = experiment.can_validate(module, experiment.data)
    has_checkpoints = bool(job_callbacks.checkpoints)
    options = [
        experiment.features | JobFeatures(validation=validation, checkpoints=checkpoints)
        for validation, checkpoints in product({False, can_validate}, {False, has_checkpoints})
    ]
    if len(options := list(dict.fromkeys(options))) == 1:
        return
    epoch_count = int(
        min(normalize_limit(experiment.fold_trainer.settings["max_epochs"]), _MAX_PLATEAU_EPOCHS)
    )

    def record_plateau(features: JobFeatures) -> StepTrace:
        experiment.features = features
        return ShortFit(epoch_count, batch_count=1, resets_weights=True).run(experiment, job).trace

    # The most complete option that does not fail is the reference. Cutting the epochs can make a hook fail.
    traces = {}
    for features in reversed(options):
        traces[features] = reference = record_plateau(features)
        if reference.error is None:
            break
    else:
        experiment.features = options[0]
        return
    reference_features, margins = features, None
    for features in options:
        trace = traces[features] if features in traces else record_plateau(features)
        if margins is None and trace.error is None and reference.find_difference(trace):
            replays = [record_plateau(reference_features)]
            if reference.find_difference(replays[0]):
                replays += [record_plateau(reference_features) for _ in range(_NOISE_REPLAY_COUNT - 1)]
            margins = measure_noise([reference, *replays])
        if not reference.find_difference(trace, margins):
            experiment.features = features
            return


def enable_batch_features(experiment: Experiment, job: Job) -> None:
    """Keep batches of one row out of the folds, if ``job`` fails on those only, as a step with ``squeeze()`` may."""

    def has_error(batch_size: int | None, scored_row_count: int | None) -> bool:
        """Return whether one step fails, or scoring ``scored_row_count`` rows does. None is the user's batch size."""
        fit = ShortFit(epoch_count=1, batch_count=1).run(experiment, job, batch_size)
        if fit.context is not None and scored_row_count:
            fit.context = replace(fit.context, data=fit.context.data.truncate_fold(0, scored_row_count))
            fit.record_score(experiment, job)
        return fit.trace.error is not None

    has_fixed_loaders = not (experiment.data_depends_on_module or experiment.candidates.varies_data)
    if has_fixed_loaders and not experiment.data.may_have_singleton_batch():
        return
    if has_error(1, 1) and not has_error(None, 2):
        experiment.features |= JobFeatures(
            drops_singleton_batch=has_error(1, None), resizes_singleton_batch=has_error(None, 1)
        )
