"""The construction and training of a stack."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain, groupby
from typing import Any

import lightning.pytorch as pl

from lightning_bounds.data._batches import Loader
from lightning_bounds.integration._namespaces import Callback
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.candidates._cloning import clone_module, disable_metric_sync
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.executors._stopping_callbacks import AbortFitError
from lightning_bounds.tuning.executors._trainer_executor import MonitoredLossCallback
from lightning_bounds.tuning.executors.vectorized._fallback import (
    FallbackError,
    FallbackReason,
    RequiredFeatures,
)
from lightning_bounds.tuning.executors.vectorized._replicas import (
    ModelReplica,
    SharedTrainerProxy,
    StackedJob,
)
from lightning_bounds.tuning.executors.vectorized._stack import Stack
from lightning_bounds.tuning.executors.vectorized._zipped_loaders import ZippedLoaders
from lightning_bounds.tuning.folds._fold_data import FoldData
from lightning_bounds.tuning.folds._fold_trainer import has_setup_hooks
from lightning_bounds.tuning.introspection._object_graph import (
    SHARED_DATA_TYPES,
    flatten_state,
)
from lightning_bounds.tuning.introspection._snapshot import snapshot_shared_state


def get_fold_loaders(data: FoldData, fold: int, features: RequiredFeatures) -> Sequence[Loader]:
    """Return the training loader of ``fold``, followed by its inner validation loader if the jobs validate."""
    return (
        data.create_inner_split_loaders(fold) if features.validation else [data.create_training_loader(fold)]
    )


def train_stack(
    experiment: Experiment,
    jobs: Sequence[Job],
    features: RequiredFeatures,
    *callbacks: Callback,
    **settings: Any,
) -> Stack:
    """Train ``jobs`` as one stack, and return the stack.

    Args:
        experiment: The source of each job's module, data and Trainer settings.
        jobs: The jobs to train. Jobs with the same prototype must be adjacent.
        features: The optional features to enable.
        callbacks: Callbacks for the Trainer that fits the stack.
        settings: Overrides of that Trainer's arguments.
    """
    fold_trainer, data = experiment.fold_trainer, experiment.get_initial_fold_data(jobs[0])
    stacked_jobs = [
        StackedJob(
            replica,
            job.fold,
            experiment.candidates.create_mask(job),
            fold_trainer.create_callbacks(replica.module),
        )
        for _, prototype_jobs in groupby(jobs, experiment.candidates.get_prototype_key)
        for job, replica in _create_replicas(experiment, list(prototype_jobs), features.per_job_modules)
    ]
    if features.monitors_bound:
        for stacked_job in stacked_jobs:
            stacked_job.callbacks.insert(0, MonitoredLossCallback(experiment.scoring))
    loaders_by_fold = {
        fold: get_fold_loaders(data, fold, features) for fold in sorted({job.fold for job in jobs})
    }
    loaders = [
        ZippedLoaders(dict(zip(loaders_by_fold, stage_loaders, strict=True)))
        for stage_loaders in zip(*loaders_by_fold.values(), strict=True)
    ]
    train_proxy, *validation_proxies = (zipped_loaders.create_loader_proxy() for zipped_loaders in loaders)
    datamodule, module = (
        fold_trainer.create_datamodule(
            data, train_proxy, validation_proxies[0] if validation_proxies else []
        ),
        stacked_jobs[0].module,
    )
    for loader in chain(*loaders_by_fold.values()):
        loader.rebind_collate(None, datamodule)
    del loaders_by_fold, loader  # ``ZippedLoaders.close`` must drop the last references to the loaders.
    shared_state = snapshot_shared_state(module, *data.sources, datamodule, closed=(SharedTrainerProxy,))
    stack = Stack(stacked_jobs, features, loaders, shared_state, datamodule, data.training_seed)

    settings = {
        **fold_trainer.compute_batch_limits(len(train_proxy)),
        **settings,
        **({} if validation_proxies else {"limit_val_batches": 0}),
    }
    trainer = fold_trainer.create_trainer(pl, callbacks=list(callbacks), **settings)
    with (
        ExitStack() as exit_stack,
        data.isolate_rng(),
        suppress(AbortFitError),
    ):
        for zipped_loaders in loaders:
            exit_stack.enter_context(closing(zipped_loaders))
        trainer.fit(stack, loaders[0], loaders[1] if validation_proxies else None)
    stack.require_modules_unchanged()
    return stack


def _create_replicas(
    experiment: Experiment, jobs: list[Job], per_job_modules: bool
) -> list[tuple[Job, ModelReplica]]:
    """Pair each of ``jobs``, which have one prototype, with a replica: a shared one unless ``per_job_modules``.

    A replica holds a newly set up module. Decline the stack if the module's state after setup depends on the fold.
    """
    module = experiment.prepare_module(jobs[0])
    if has_setup_hooks(module):
        other_fold_jobs = {job.fold: job for job in jobs if job.fold != jobs[0].fold}.values()
        # ``setup`` may derive state from the fold, such as class weights.
        if not experiment.data.from_module and any(
            flatten_state(experiment.prepare_module(job), SHARED_DATA_TYPES)
            != flatten_state(module, SHARED_DATA_TYPES)
            for job in other_fold_jobs
        ):
            raise FallbackError(FallbackReason.PER_JOB_STATE, "its fold in setup")
    disable_metric_sync(module)
    shared_replica = ModelReplica(module)
    return [
        (job, ModelReplica(clone_module(module)) if per_job_modules and index else shared_replica)
        for index, job in enumerate(jobs)
    ]
