"""Factories that turn the candidates of each type of space into LightningModules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import lightning.pytorch as pl
import numpy as np
from torch import Tensor, nn

from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds._installations import get_package_name
from lightning_bounds._randomness import seed_generators
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import get_datamodule
from lightning_bounds.reporting._candidate_format import convert_numpy_scalars, copy_candidate
from lightning_bounds.selection import Candidates, Grid, Partitions, SearchSpace, Space, Subsets
from lightning_bounds.selection._parameters import is_parameter_dict
from lightning_bounds.selection.spaces._space import Node
from lightning_bounds.tuning._options import BuildFunction, SearchOptions
from lightning_bounds.tuning.candidates._cloning import clone_module
from lightning_bounds.tuning.candidates._masks import WeightMask, find_weight_name
from lightning_bounds.tuning.candidates.grid._axes import AxisTargets, get_values_by_path
from lightning_bounds.tuning.candidates.grid._constructors import ConstructorCall
from lightning_bounds.tuning.candidates.grid._module_builder import ModuleBuilder
from lightning_bounds.tuning.candidates.grid._optimizer_arguments import (
    pop_optimizer_arguments,
    set_optimizer_arguments,
)
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.introspection._descriptions import get_tensor_shapes
from lightning_bounds.tuning.introspection._object_graph import SHARED_DATA_TYPES, walk_object_graph
from lightning_bounds.tuning.introspection._snapshot import (
    Snapshot,
    list_shared_objects,
)

# Prototypes are cached: each is needed several times, and building it can take as long as training it in a stack.
_MAX_CACHE_BYTES, _MODULE_OVERHEAD_BYTES = 2**26, 2**18
_LAZY_TENSOR_TYPES = (nn.UninitializedParameter, nn.UninitializedBuffer)


def _estimate_module_bytes(module: pl.LightningModule) -> int:
    """Estimate the memory of ``module`` from its arrays. A module that holds a dataset counts as the entire cache."""
    values = [value for _, value, _ in walk_object_graph(module, SHARED_DATA_TYPES)]
    arrays = (
        value
        for value in values
        if isinstance(value, Tensor | np.ndarray) and not isinstance(value, _LAZY_TENSOR_TYPES)
    )
    has_data = any(isinstance(value, SHARED_DATA_TYPES) for value in values)
    return (
        _MAX_CACHE_BYTES
        if has_data
        else _MODULE_OVERHEAD_BYTES + sum(array.itemsize * math.prod(array.shape) for array in arrays)
    )


class CandidateModules(ABC):
    """Base class of the factories of candidate modules. ``template`` is a copy of the user's module."""

    space: Space
    template: pl.LightningModule
    weight: str | None = None
    axes: AxisTargets | None = None
    #: The user's objects that hold the training rows.
    data_sources: Sequence[object] = ()
    #: Whether building a module was seen to mutate a global or the data, which then suit only that candidate.
    mutates_shared_state = False

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the snapshot of shared state."""
        return {name: value for name, value in vars(self).items() if name != "_shared_snapshot"}

    def clear_caches(self) -> None:
        """Free everything that is not pickled."""
        self.__dict__ = self.__getstate__()

    @cached_property
    def _shared_snapshot(self) -> Snapshot:
        """A snapshot of the data, classes and globals that all copies of the module share."""
        return Snapshot(
            [*self.list_code_roots(), *self.data_sources], package=get_package_name(self.template)
        )

    @property
    def varies_data(self) -> bool:
        """Whether an axis sets the batch size or an argument of the data module."""
        return self.axes is not None and bool(self.axes.sets_batch_size or self.axes.datamodule_paths)

    @contextmanager
    def track_shared_state(self) -> Iterator[None]:
        """Set ``mutates_shared_state`` if the block changes data, classes or globals that module copies share."""
        self._shared_snapshot.record_state()
        yield
        self.mutates_shared_state |= self._shared_snapshot.has_changed()

    def list_code_roots(self) -> list[object]:
        """Return the classes and functions of the user's that the candidates use, and the data that they hold."""
        return list_shared_objects(self.template)

    @abstractmethod
    def get_prototype(self, job: Job) -> pl.LightningModule:
        """Return the module of which ``job`` trains a copy."""

    @abstractmethod
    def get_prototype_key(self, job: Job) -> str | None:
        """Return a key that is equal for jobs that train copies of the same module, their *prototype*."""

    @abstractmethod
    def install_candidate(self, job: Job, module: pl.LightningModule) -> None:
        """Turn the user's ``module`` into the candidate of ``job``, in place."""

    def create_mask(self, job: Job) -> WeightMask | None:
        """Return the weight mask of ``job``, or None if the candidates are not masked."""
        return None

    def create_module(self, job: Job) -> pl.LightningModule:
        """Return a copy of the prototype of ``job``, not yet set up. Unlike prototypes, copies share no backbone."""
        return clone_module(self.get_prototype(job))


class MaskedModules(CandidateModules):
    """Candidates that are the user's module with one weight masked or tied.

    The weight is looked up in ``prepared_module``, a copy of ``template`` whose ``setup`` has run.
    """

    space: Subsets | Partitions
    weight: str

    def __init__(
        self,
        space: Space,
        template: pl.LightningModule,
        prepared_module: pl.LightningModule,
        weight: str | None,
    ) -> None:
        assert isinstance(space, Subsets | Partitions)
        self.space, self.template = space, template
        self.weight = find_weight_name(prepared_module, weight, len(space.variables))

    def get_prototype(self, job: Job) -> pl.LightningModule:
        """Return the copy of the user's module, which all jobs clone and then mask."""
        return self.template

    def get_prototype_key(self, job: Job) -> None:
        """Return None, because all jobs train copies of the same module."""
        return None

    def install_candidate(self, job: Job, module: pl.LightningModule) -> None:
        """Apply the mask of ``job`` to the user's ``module`` in place, unless its weight does not exist yet."""
        if self.weight in get_tensor_shapes(module):
            # Applied early, for callbacks that copy the module in their setup.
            self.create_mask(job).apply(module)

    def create_mask(self, job: Job) -> WeightMask:
        """Return the mask that zeroes (``Subsets``) or ties (``Partitions``) weight columns for ``job``."""
        create_mask = WeightMask.from_subset if isinstance(self.space, Subsets) else WeightMask.from_partition
        return create_mask(self.weight, len(self.space.variables), self.space.columns(job.candidate))  # type: ignore[arg-type]


class RebuiltModules(CandidateModules):
    """Candidates that are separate modules: returned by ``build``, or listed in the space itself."""

    def __init__(
        self, space: Space, template: pl.LightningModule, build: BuildFunction | None, seed: int
    ) -> None:
        self.space, self.template, self._build, self._seed = space, template, build, seed
        self._prototype_cache: dict[str, tuple[pl.LightningModule, int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the snapshot of shared state and the cached prototypes."""
        return {**super().__getstate__(), "_prototype_cache": {}}

    def get_prototype(self, job: Job) -> pl.LightningModule:
        """Return the module of the candidate of ``job``. On a cache miss, reseed the generators and build it.

        The cache is limited in size, and is cleared on every call once ``mutates_shared_state`` is set.
        """
        if self.mutates_shared_state:
            self._prototype_cache = {}
        if job.key not in self._prototype_cache:
            seed_generators(self._seed)
            with self.track_shared_state():
                module = self._build_module(job.candidate)
            if not hasattr(module, "training_step"):
                raise ArgumentTypeError(
                    f"A candidate must be a LightningModule, but got a {type(module).__name__}."
                )
            self._prototype_cache[job.key] = module, _estimate_module_bytes(module)
            while (
                len(self._prototype_cache) > 1
                and sum(byte_count for _, byte_count in self._prototype_cache.values()) > _MAX_CACHE_BYTES
            ):
                del self._prototype_cache[next(iter(self._prototype_cache))]
        return self._prototype_cache[job.key][0]

    def list_code_roots(self) -> list[object]:
        """Return what ``template`` and the space's values share with their copies, and ``build``."""
        space = self.space
        values: object = ()
        if isinstance(space, Grid):
            values = space.axes
        elif isinstance(space, Candidates | SearchSpace):
            values = list(space.iterate_examples())
        return [self._build, *list_shared_objects(self.template, values)]

    def _build_module(self, candidate: Node) -> pl.LightningModule:
        """Return ``build(candidate)``, or without a ``build`` function ``candidate`` itself, which is a module."""
        return candidate if self._build is None else self._build(copy_candidate(candidate))

    def get_prototype_key(self, job: Job) -> str:
        """Return the key of the job's candidate, because each candidate has a separate module."""
        return job.key

    def install_candidate(self, job: Job, module: pl.LightningModule) -> None:
        """Replace the class and state of the user's ``module`` with those of a new module for ``job``."""
        compat.replace_module(module, self.create_module(job))


class GridModules(RebuiltModules):
    """Candidates that are the user's module with other constructor or optimizer arguments."""

    axes: AxisTargets

    def __init__(
        self,
        space: Space,
        template: pl.LightningModule,
        constructor: ConstructorCall,
        axes: AxisTargets,
        seed: int,
    ) -> None:
        super().__init__(space, template, None, seed)
        self.axes, self._previous_optimizer_arguments = axes, pop_optimizer_arguments(template)
        self._builder = ModuleBuilder(template, constructor, seed)

    def _build_module(
        self, candidate: Node, user_module: pl.LightningModule | None = None
    ) -> pl.LightningModule:
        """Return the module of ``candidate``. If setting attributes suffices, modify ``user_module`` in place."""
        # A grid keeps NumPy's scalars, because they are part of the fingerprints in existing journals.
        candidate = candidate if isinstance(self.space, Grid) else convert_numpy_scalars(candidate)
        module = self._builder.build_module(
            get_values_by_path(self.axes.module_paths, candidate), user_module
        )
        arguments = {
            argument: candidate[axis]
            for axis, argument in self.axes.optimizer_arguments.items()
            if axis in candidate
        }
        set_optimizer_arguments(module, {**self._previous_optimizer_arguments, **arguments})
        return module

    def create_baseline_module(self) -> pl.LightningModule:
        """Return a copy of the user's module, including the optimizer arguments that an earlier search set."""
        module = clone_module(self.template)
        set_optimizer_arguments(module, self._previous_optimizer_arguments)
        return module

    def install_candidate(self, job: Job, module: pl.LightningModule) -> None:
        """Give the user's ``module`` the arguments of ``job`` in place: by setting attributes, or by rebuilding it."""
        if (candidate_module := self._build_module(job.candidate, module)) is not module:
            compat.replace_module(module, candidate_module)


def create_rebuilt_modules(
    options: SearchOptions, trainer: pl.Trainer, template: pl.LightningModule, strict: bool = True
) -> RebuiltModules:
    """Return the module factory for a search without masks. With ``strict``, raise for an axis that has no target."""
    space, build, seed = options.space, options.build, options.seed
    if not options.has_axes:
        if isinstance(space, Candidates) and all(map(is_parameter_dict, space)):
            _reject_data_axes(space, trainer)
        return RebuiltModules(space, template, build, seed)
    constructor = ConstructorCall(template) if build is None else None
    axes = AxisTargets(
        space, constructor, get_datamodule(trainer), compat.is_train_data_from_module(trainer), strict
    )
    if constructor is not None:
        return GridModules(space, template, constructor, axes, seed)
    modules = RebuiltModules(space, template, build, seed)
    modules.axes = axes
    return modules


def _reject_data_axes(space: Candidates, trainer: pl.Trainer) -> None:
    """Raise if the dicts in ``space`` differ in an argument of the data, which ``build`` cannot apply."""
    axes = AxisTargets(
        space, None, get_datamodule(trainer), compat.is_train_data_from_module(trainer), strict=False
    )
    for axis in axes.data_axes:
        if len({repr(candidate.get(axis)) for candidate in space}) > 1:
            raise LightningBoundsError(
                f"The candidates differ in {axis!r}, an argument of the data, but build= creates only the module. "
                "List them as the alternatives of a SearchSpace, or rename that key if it is not meant for the data."
            )
