"""Stack signatures, which decide the jobs that can share a stack."""

import re
from collections.abc import Hashable
from dataclasses import dataclass

import lightning.pytorch as pl
from torch import nn

from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._monitors import get_monitored_keys, is_bounds_key, is_plateau_config
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.executors.vectorized._eligibility import (
    find_epoch_end_hooks,
    require_supported_module,
    require_supported_optimizer,
    require_supported_trainer,
)
from lightning_bounds.tuning.executors.vectorized._fallback import (
    FallbackError,
    FallbackReason,
    RequiredFeatures,
)
from lightning_bounds.tuning.executors.vectorized._joint_optimizer import (
    compute_optimizer_key,
)
from lightning_bounds.tuning.introspection._descriptions import describe_value, get_named_tensors
from lightning_bounds.tuning.introspection._object_graph import (
    SHARED_DATA_TYPES,
    ObjectPath,
    flatten_state,
    get_value_at,
    is_assignable,
    walk_object_graph,
)

_OPTIMIZER_SETTING_PATTERN = re.compile("lr|learning|decay|wd", re.IGNORECASE)
_DROPOUT_TYPES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.MultiheadAttention)


@dataclass(frozen=True)
class StackSignature:
    """The properties of a candidate that decide, before any training, how it can be stacked.

    Attributes:
        keys: Grouping keys, from coarsest to finest. If vectorization fails, the jobs are regrouped by the next key.
        features: The features that the stack is known to require.
        weight_bytes: The size of one job's parameters and buffers.
    """

    keys: tuple[Hashable, ...]
    features: RequiredFeatures
    weight_bytes: int


def compute_stack_signature(experiment: Experiment, job: Job, module: pl.LightningModule) -> StackSignature:
    """Return the signature of ``module``, the prepared module of ``job``, or raise ``FallbackError`` if unstackable."""
    fold_trainer, data = experiment.fold_trainer, experiment.get_fold_data(job)
    callbacks = fold_trainer.create_callbacks(module)
    require_supported_trainer(fold_trainer, callbacks)
    require_supported_module(module, data)
    if experiment.features.validation or experiment.features.checkpoints:
        raise FallbackError(FallbackReason.HOOK_EFFECT, "depends on validation or on checkpoints")
    state_keys = _compute_grouping_keys(module)
    optimizers, scheduler_configs = compat.create_optimizers(module)
    require_supported_optimizer(optimizers, scheduler_configs)
    has_plateau = any(map(is_plateau_config, scheduler_configs))
    validates = experiment.can_validate(module, data) and (has_plateau or bool(get_monitored_keys(callbacks)))
    if validates and data.rows.validation_loader_count > 1:
        raise FallbackError(FallbackReason.VALIDATION_LOADERS)
    monitors_bound = validates and any(
        map(is_bounds_key, get_monitored_keys([*callbacks, *scheduler_configs]))
    )
    has_images = any(isinstance(layer, nn.Conv2d) for layer in module.modules())
    features = RequiredFeatures(
        validation=validates,
        monitors_bound=monitors_bound,
        per_job_modules=has_plateau or monitors_bound or bool(find_epoch_end_hooks(module, validates)),
        per_job_validation=monitors_bound,
        per_job_images=not has_images or fold_trainer.device.type != "cpu",
    )
    early_stopping_key = describe_value([list(map(type, callbacks)), get_monitored_keys(callbacks)])
    common_key = (
        experiment.get_data_key(job),
        compute_optimizer_key(module, optimizers[0], scheduler_configs),
        features,
        early_stopping_key,
    )
    grouping_keys = tuple(
        (common_key, key) for key in (*state_keys, experiment.candidates.get_prototype_key(job))
    )
    return StackSignature(
        grouping_keys, features, sum(tensor.nbytes for tensor in get_named_tensors(module).values())
    )


def _compute_grouping_keys(module: pl.LightningModule) -> tuple[Hashable, Hashable]:
    """Return a coarse and a fine grouping key for ``module``.

    Modules have the same coarse key if only their weights and float settings differ. They have the same fine key if the
    differing settings are also named like optimizer arguments, which a step rarely reads.
    """
    state = flatten_state(module, SHARED_DATA_TYPES, set(map(id, get_named_tensors(module).values())))
    float_paths = _find_float_settings(module)
    optimizer_paths = [path for path in float_paths if _OPTIMIZER_SETTING_PATTERN.search(str(path[-1]))]
    return frozenset((state | dict.fromkeys(float_paths)).items()), frozenset(
        (state | dict.fromkeys(optimizer_paths)).items()
    )


def _find_float_settings(module: pl.LightningModule) -> list[ObjectPath]:
    """Return the paths of the dropout rates and of the floats outside the layers, such as hyperparameters."""
    layers, paths = dict(module.named_children()), []
    for path, value, _ in walk_object_graph(module, SHARED_DATA_TYPES):
        if type(value) is float and is_assignable(module, path, SHARED_DATA_TYPES):
            # A rate of 0 or 1 draws no random numbers, so all later random numbers would differ.
            is_dropout_rate = isinstance(get_value_at(module, path[:-1]), _DROPOUT_TYPES) and 0 < value < 1
            if is_dropout_rate or path[0] not in layers:
                paths.append(path)
    return paths
