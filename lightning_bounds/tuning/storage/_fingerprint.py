"""The fingerprint of a search: every detectable input of its job scores. A journal must match it to be reused."""

from collections.abc import Collection, Mapping
from itertools import combinations, islice
from typing import Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
from torch import Tensor, nn

from lightning_bounds._installations import get_package_name
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._compat import get_user_attributes
from lightning_bounds.reporting._candidate_format import is_plain_data
from lightning_bounds.selection import Candidates, SearchSpace
from lightning_bounds.selection.spaces._extended_grid import BaselineNode
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning._options import SearchOptions
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.folds._fold_trainer import TRANSFER_HOOKS
from lightning_bounds.tuning.introspection._descriptions import (
    compute_digest,
    describe_structure,
    describe_value,
    get_named_tensors,
    get_tensor_shapes,
)
from lightning_bounds.tuning.introspection._object_graph import SHARED_DATA_TYPES, walk_object_graph
from lightning_bounds.tuning.storage._code_description import CodeDescriber

_MAX_CALLBACK_SUBSETS = 1024


class Fingerprint(NamedTuple):
    """The identity of a search.

    Attributes:
        digests: The digest of each part, by name.
        has_source: Whether the part ``"code"`` covers the source of every function.
        earlier_settings: The digests that the part ``"settings"`` can have in formats 1 and 2, whose jobs inherited
            fewer callbacks.
    """

    digests: Mapping[str, str]
    has_source: bool = True
    earlier_settings: Collection[str] = ()


def compute_fingerprint(
    options: SearchOptions, experiment: Experiment, sampled_jobs: list[Job]
) -> Fingerprint:
    """Return the search's fingerprint. The search strategy and its budget are not included."""
    space, module, rows = options.space, experiment.candidates.template, experiment.data.rows
    listed_modules: list[Any] = (
        [candidate for candidate in space if isinstance(candidate, nn.Module)]
        if isinstance(space, Candidates)
        else []
    )
    built_modules = (
        []
        if options.build is None
        else experiment.map_distinct_modules(sampled_jobs, experiment.candidates.get_prototype)
    )
    describer = CodeDescriber(get_package_name(module))
    callbacks = experiment.fold_trainer.create_callbacks(module)
    loader_settings = (
        rows.clean_loader.batch_size,
        rows.coverage.shuffled,
        rows.loader.drop_last,
        rows.loader.collate_fn,
    )
    sampler_settings = (rows.coverage.sampling_bias, getattr(rows.loader.sampler, "weights", None))
    callback_states = [
        describe_value(
            (
                type(callback),
                {name: value for name, value in vars(callback).items() if name != "on_exception"},
            )
        )
        for callback in callbacks
    ]
    scoring_settings = (experiment.scoring.compute_fingerprint(), options.seed)
    other_settings = describe_value([loader_settings, sampler_settings, scoring_settings])

    def digest_candidate(job: Job) -> dict[str, str]:
        """Return digests of the code, weights and optimizers of the module of ``job``, after its setup."""
        prepared = experiment.prepare_module(job)
        return {
            **_digest_module(prepared, describer),
            "optimizer": compute_digest(_describe_optimizers(prepared)),
        }

    module_digests = [
        *experiment.map_distinct_modules(sampled_jobs, digest_candidate),
        *(_digest_module(listed_module, describer) for listed_module in listed_modules),
    ]
    all_data = [experiment.data, *experiment.data_by_key.values()]
    code_roots = [
        options.scoring.options.loss,
        options.scoring.options.step,
        callbacks,
        rows.loader.collate_fn,
        rows.clean_loader.collate_fn,
    ]
    if isinstance(space, SearchSpace):
        code_roots.append(space.function)
    hooks = [getattr(experiment.data.datamodule, hook, None) for hook in TRANSFER_HOOKS]
    parts = {
        "space": [repr(space), options.build, experiment.candidates.weight],
        "folds": [experiment.data.folds.pairs, experiment.data.groups],
        "hyperparameters": [
            _describe_hyperparameters(candidate_module)
            for candidate_module in [module, *listed_modules, *built_modules]
        ],
        "settings": [experiment.fold_trainer.settings, callback_states, *other_settings],
        "data": rows.compute_fingerprint(),
        "rows": [data.rows.compute_full_digest() for data in all_data],
        "code": [
            [digests["code"] for digests in module_digests],
            _digest_code(code_roots, describer),
            describer.describe_code(hooks),
        ],
        "optimizer": [digests.get("optimizer") for digests in module_digests],
        "starting weights": [digests["weights"] for digests in module_digests],
    }
    subsets = (subset for size in range(len(callbacks) + 1) for subset in combinations(callback_states, size))
    earlier_settings = {
        compute_digest([experiment.fold_trainer.settings, subset, *other_settings])
        for subset in islice(subsets, _MAX_CALLBACK_SUBSETS)
    }
    digests = {part: compute_digest(value) for part, value in parts.items()}
    return Fingerprint(digests, describer.has_all_source, earlier_settings)


def digest_baseline(experiment: Experiment, baseline: BaselineNode) -> str:
    """Return a digest of the weights and objects of an off-grid baseline, which :func:`compute_fingerprint` omits."""
    module = experiment.prepare_module(Job(baseline, "given"))
    objects = [value for value in baseline.values() if not is_plain_data(value)]
    describer = CodeDescriber(get_package_name(module))
    return compute_digest([_digest_module(module, describer)["weights"], _digest_code(objects, describer)])


def _digest_module(module: pl.LightningModule, describer: CodeDescriber) -> dict[str, str]:
    """Return digests of the code and of the weights of ``module``."""
    tensor_shapes = get_tensor_shapes(module)
    weights = [tensor for name, tensor in get_named_tensors(module).items() if name in tensor_shapes]
    return {"code": _digest_code(module, describer), "weights": compute_digest(weights)}


def _digest_code(root: object, describer: CodeDescriber) -> str:
    """Return a digest of the code and the numeric values reachable from ``root``, except the tensors of layers."""
    values = [
        value
        for _, value, _ in walk_object_graph(root, SHARED_DATA_TYPES)
        if not isinstance(value, SHARED_DATA_TYPES)
    ]
    layer_tensor_ids = {
        id(tensor)
        for value in values
        if isinstance(value, nn.Module)
        for tensor in get_named_tensors(value).values()
    }
    numbers = [
        value
        for value in values
        if isinstance(value, int | float | Tensor | np.ndarray) and id(value) not in layer_tensor_ids
    ]
    code = [value if callable(value) else type(value) for value in values]
    return compute_digest([describer.describe_code(code), numbers])


def _describe_optimizers(module: pl.LightningModule) -> list[object]:
    """Return the settings of the module's optimizers and schedulers, which may come from a configuration or the CLI."""
    optimizers, scheduler_configs = compat.create_optimizers(module)
    names = {weight: name for name, weight in module.named_parameters()}
    groups = [
        (type(optimizer), {**group, "params": list(map(names.get, group["params"]))})
        for optimizer in optimizers
        for group in optimizer.param_groups
    ]
    return [
        *groups,
        *(
            (type(config.scheduler), config.scheduler.state_dict(), config.interval, config.frequency)
            for config in scheduler_configs
        ),
    ]


def _describe_hyperparameters(module: pl.LightningModule) -> list[Any]:
    """Return the hyperparameters, attributes, layer structure and non-trainable tensors of ``module``."""
    tensor_shapes = get_tensor_shapes(module)
    # Non-trainable tensors, such as class weights, input scaling and a frozen backbone, count as hyperparameters.
    frozen_digests = [
        compute_digest(tensor)
        for name, tensor in get_named_tensors(module).items()
        if name in tensor_shapes and not tensor.requires_grad
    ]
    return [
        dict(module.hparams),
        get_user_attributes(module),
        describe_structure(module),
        tensor_shapes,
        *frozen_digests,
    ]
