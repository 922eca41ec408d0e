"""Resolution of each grid axis to its targets: the module, the data module, the loader or the optimizer."""

import math
from collections.abc import Hashable, Mapping
from itertools import product

import lightning.pytorch as pl

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.reporting._candidate_format import is_plain_data
from lightning_bounds.selection import Grid, SearchSpace, Space
from lightning_bounds.selection.spaces._extended_grid import BaselineNode
from lightning_bounds.tuning.candidates.grid._axis_values import encode_value, list_axis_names
from lightning_bounds.tuning.candidates.grid._constructors import ConstructorCall
from lightning_bounds.tuning.candidates.grid._optimizer_arguments import OPTIMIZER_AXES
from lightning_bounds.tuning.executors._executor import InvalidSearchError, Job
from lightning_bounds.tuning.introspection._object_graph import ObjectPath

_MAX_DATA_COMBINATIONS = 256


class AxisTargets:
    """The targets of each axis of ``space``. An axis applies to every constructor that accepts it.

    Where a candidate lacks an axis, the targets keep the user's values.

    Args:
        module_constructor: The constructor of the user's module, or None if ``build=`` creates the modules.
        module_creates_data: Whether the module creates its own training loader.
        strict: Whether to raise for an axis that has no target.

    Attributes:
        names: The names of the axes.
        module_paths: The path of each axis among the module's constructor arguments.
        datamodule_paths: The path of each axis among the data module's constructor arguments.
        optimizer_arguments: The optimizer argument for each axis that no constructor accepts.
        sets_batch_size: Whether the training loader is rebuilt with the candidate's ``batch_size``.
    """

    def __init__(
        self,
        space: Space,
        module_constructor: ConstructorCall | None,
        datamodule: pl.LightningDataModule | None,
        module_creates_data: bool,
        strict: bool,
    ) -> None:
        data_constructor = None if datamodule is None else ConstructorCall(datamodule)
        self._space, self.names = space, list_axis_names(space)
        self._accepts_any_name = module_constructor is None and datamodule is None
        noun = "grid" if isinstance(space, Grid) else "space"
        self.module_paths, self.datamodule_paths = (
            _locate_axes(self.names, module_constructor, "model."),
            _locate_axes(self.names, data_constructor, "data."),
        )
        if data_constructor is not None and data_constructor.missing_names:
            self.datamodule_paths.pop("batch_size", None)
        module_sets_batch_size = module_creates_data and (
            module_constructor is None or "batch_size" in self.module_paths
        )
        self.sets_batch_size = (
            "batch_size" in set(self.names) - self.datamodule_paths.keys() and not module_sets_batch_size
        )
        self.optimizer_arguments: dict[str, str] = {}
        if module_constructor is None:
            return
        for axis in self.names:
            if axis in (*self.module_paths, *self.datamodule_paths, "batch_size"):
                continue
            # Outside a fit, the data module that an axis targets may be absent.
            if (argument := OPTIMIZER_AXES.get(axis)) is None and not strict:
                continue
            synonyms = [
                name
                for name in module_constructor.parameter_names
                if argument and OPTIMIZER_AXES.get(name) == argument
            ]
            if synonyms:
                raise LightningBoundsError(
                    f"The {noun} has {axis!r}, which {module_constructor.instance_class.__name__} "
                    f"calls {synonyms[0]!r}. Rename the axis."
                )
            if argument is None:
                accepted_names = ", and ".join(
                    f"{constructor.instance_class.__name__} takes {constructor.parameter_names}"
                    for constructor in (module_constructor, data_constructor)
                    if constructor
                )
                raise LightningBoundsError(
                    f"The {noun} has {axis!r}, but {accepted_names}. An axis may also be an entry that one of those "
                    "already has, batch_size, lr or weight_decay. Correct the name, or pass "
                    "build=(candidate) -> module."
                )
            self.optimizer_arguments[axis] = argument

    @property
    def data_axes(self) -> list[str]:
        """The names of the axes that change the data."""
        return [*self.datamodule_paths, *(["batch_size"] if self.sets_batch_size else [])]

    def check_names(self, candidate: Mapping[str, object]) -> None:
        """Raise if ``candidate`` has a name that is no axis, which would otherwise be ignored."""
        for name in candidate.keys() - set(self.names):
            if name == "batch_size" or not self._accepts_any_name:
                raise InvalidSearchError(
                    f"{self._space!r} returned {name!r}, which did not occur in the random trials that found its "
                    "parameters. Return that name in every branch of the function, with its default where unused."
                )

    def list_data_jobs(self) -> list[Job] | None:
        """Return a job for each combination of values of the data axes, or None if they cannot be listed."""
        space, axes = self._space, self.data_axes
        if isinstance(space, Grid):
            first_candidate = next(iter(space))
            candidates = [
                {**first_candidate, **dict(zip(axes, values, strict=True))}
                for values in product(*(space.axes[axis] for axis in axes))
            ]
            return [Job(candidate, space.key(candidate)) for candidate in candidates]
        if not isinstance(space, SearchSpace) or space.size <= _MAX_DATA_COMBINATIONS:
            return [Job(candidate, space.key(candidate)) for candidate in space]
        if space.function is not None:
            return None
        jobs = []
        for example in {candidate.alternative: candidate for candidate in space.iterate_examples()}.values():
            domains = {name: domain for name, domain in space.get_domains(example).items() if name in axes}
            if math.prod(domain.size for domain in domains.values()) > _MAX_DATA_COMBINATIONS:
                return None
            columns = [list(map(domain.get_value, domain.list_coordinates())) for domain in domains.values()]
            if not is_plain_data(columns):
                return None
            # The data key of plain values does not depend on the job's key.
            jobs += [Job(dict(zip(domains, values, strict=True)), "") for values in product(*columns)]
        return jobs

    def get_data_key(self, job: Job) -> Hashable:
        """Return a key that is equal only for jobs with the same values on the data axes, in every process."""
        candidate, space = job.candidate, self._space
        if isinstance(candidate, BaselineNode):
            return (-1,) * len(self.data_axes)
        if isinstance(space, Grid):
            value_indices = dict(zip(space.axes, space.sort_key(candidate), strict=True))
            return tuple(value_indices[axis] for axis in self.data_axes)
        values = {axis: candidate[axis] for axis in self.data_axes if axis in candidate}
        # Different objects may have the same text, so jobs share their data only if its values are plain.
        return ("values", encode_value(values)) if is_plain_data(values) else ("job", job.key)


def get_values_by_path(
    paths: Mapping[str, ObjectPath], candidate: Mapping[str, object]
) -> dict[ObjectPath, object]:
    """Return the value of ``candidate`` on each axis of ``paths`` that it has, keyed by the argument's path."""
    # An entry must be set after the argument that contains it.
    items = sorted(paths.items(), key=lambda item: len(item[1]))
    return {path: candidate[axis] for axis, path in items if axis in candidate}


def _locate_axes(names: list[str], constructor: ConstructorCall | None, prefix: str) -> dict[str, ObjectPath]:
    """Return the argument path of each axis that ``constructor`` accepts, with or without ``prefix``."""
    if constructor is None:
        return {}
    paths = {
        axis: constructor.locate_axis(axis) or constructor.locate_axis(axis.removeprefix(prefix))
        for axis in names
    }
    return {axis: path for axis, path in paths.items() if path is not None}
