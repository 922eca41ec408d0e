"""The baseline candidate: the user's module with its current settings."""

from collections.abc import Iterator
from typing import NamedTuple

import lightning.pytorch as pl

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.integration import _compat as compat
from lightning_bounds.reporting._candidate_format import encode_candidate, format_candidate, is_plain_data
from lightning_bounds.selection import Grid, SearchSpace, Space
from lightning_bounds.selection.spaces._extended_grid import BaselineNode, ExtendedGrid
from lightning_bounds.selection.spaces._space import Node
from lightning_bounds.tuning._experiment import Experiment
from lightning_bounds.tuning.candidates._candidate_modules import CandidateModules, GridModules, MaskedModules
from lightning_bounds.tuning.candidates.grid._configurations import get_entry, iterate_entry_paths
from lightning_bounds.tuning.candidates.grid._constructors import ConstructorCall
from lightning_bounds.tuning.introspection._descriptions import describe_value, format_error
from lightning_bounds.tuning.introspection._object_graph import SHARED_DATA_TYPES, flatten_state
from lightning_bounds.tuning.storage._fingerprint import digest_baseline


class BaselineCandidate(NamedTuple):
    """The result of :func:`find_baseline`.

    Attributes:
        space: The space to search, which may have been extended by the baseline.
        candidates: A list of the baseline candidate, or an empty list if it is not scored.
        notes: Any note on why it is not scored.
    """

    space: Space
    candidates: list[Node]
    notes: list[str]


def find_baseline(experiment: Experiment, may_extend: bool, has_sampler: bool) -> BaselineCandidate:
    """Find the candidate that equals the user's module. With ``may_extend``, add it to a grid that lacks it."""
    candidates, space = experiment.candidates, experiment.candidates.space
    if isinstance(candidates, MaskedModules):
        maximal_candidate = next(iter(space.maximal()))
        return BaselineCandidate(
            space,
            [maximal_candidate] if len(maximal_candidate) == len(candidates.space.variables) else [],
            [],
        )
    if not isinstance(candidates, GridModules) or not isinstance(space, Grid | SearchSpace):
        return BaselineCandidate(space, [], [])
    if isinstance(space, SearchSpace):
        # The user's own sampler may restrict the space.
        values = {} if has_sampler or space.function else _read_current_values(experiment, candidates)
        return BaselineCandidate(space, space.match_values(values, _is_same_value) if values else [], [])

    def skip_baseline(reason: str) -> BaselineCandidate:
        """Return a result without a baseline candidate, with a note that gives ``reason``."""
        return BaselineCandidate(space, [], [f"The module as you gave it was not scored, since {reason}."])

    current_values, candidate, missing_axes = _read_current_values(experiment, candidates), {}, []
    for axis, axis_values in space.axes.items():
        if axis not in current_values:
            return skip_baseline(f"no single value of {axis} can be read from it")
        matching_values = [value for value in axis_values if _is_same_value(current_values[axis], value)]
        candidate[axis] = (matching_values or [current_values[axis]])[0]
        missing_axes += [] if matching_values else [axis]
    if not missing_axes:
        return BaselineCandidate(space, [candidate], [])
    if not may_extend:
        return skip_baseline(
            f'its {missing_axes[0]} is not in the grid. Add that value, or use search="auto"'
        )
    baseline = BaselineNode(candidate)
    try:
        baseline_digest = digest_baseline(experiment, baseline)
    except Exception as error:  # The module's values may be placeholders that only the grid replaces.
        return skip_baseline(f"setting it up raised {format_error(error)}")
    return BaselineCandidate(ExtendedGrid(space, baseline, baseline_digest), [baseline], [])


def restore_baseline_objects(
    baseline: BaselineNode, candidates: CandidateModules, datamodule: pl.LightningDataModule | None
) -> None:
    """Replace the values of a deserialized ``baseline``, in place, with the objects in the user's module.

    Objects are stored as text, and the grid does not contain them. Raise if the module's values have changed.
    """
    assert isinstance(candidates, GridModules)
    for axis, value in _read_constructor_values(candidates, datamodule):
        if encode_candidate(value) != encode_candidate(baseline[axis]):
            raise LightningBoundsError(
                f"The checkpoint's winner is the module as you gave it, "
                f"with {axis}={format_candidate(baseline[axis])}, "
                f"but now it has {axis}={format_candidate(value)}. Give it the old value, or fit without ckpt_path."
            )
        baseline[axis] = value


def _read_current_values(experiment: Experiment, candidates: GridModules) -> dict[str, object]:
    """Return the value in the user's program of each axis that has exactly one.

    An axis may have several targets, such as two optimizers, to all of which a candidate gives the same value.
    """
    pairs = [
        *_read_constructor_values(candidates, experiment.data.datamodule),
        *_read_fit_values(experiment, candidates),
    ]
    values = dict(pairs)
    ambiguous_axes = {axis for axis, value in pairs if not _is_same_value(values[axis], value)}
    return {axis: value for axis, value in values.items() if axis not in ambiguous_axes}


def _read_constructor_values(
    candidates: GridModules, datamodule: pl.LightningDataModule | None
) -> Iterator[tuple[str, object]]:
    """Yield ``(axis, current value)`` for each axis that is a known argument of the data module or the module."""
    axes = candidates.axes
    for owner, paths in [(datamodule, axes.datamodule_paths), (candidates.template, axes.module_paths)]:
        if paths:
            constructor = ConstructorCall(owner)
            known_paths = {
                path
                for path in iterate_entry_paths(constructor.arguments)
                if path[0] not in constructor.missing_names
            }
            for axis, path in paths.items():
                if path in known_paths:
                    yield axis, get_entry(constructor.arguments, path)


def _read_fit_values(experiment: Experiment, candidates: GridModules) -> Iterator[tuple[str, object]]:
    """Yield ``(axis, current value)`` for each axis that sets the loader's batch size or an optimizer argument."""
    axes, data = candidates.axes, experiment.data
    if axes.sets_batch_size:
        yield "batch_size", data.rows.coverage.batch_size
    if axes.optimizer_arguments:
        module = experiment.fold_trainer.set_up_module(candidates.create_baseline_module(), data)
        optimizers, _ = compat.create_optimizers(module)
        for axis, argument in axes.optimizer_arguments.items():
            # A learning rate may be a tensor, which a checkpoint would store as text.
            values = [
                optimizer.defaults[argument] for optimizer in optimizers if argument in optimizer.defaults
            ]
            yield from ((axis, value if is_plain_data(value) else float(value)) for value in values)


def _is_same_value(first: object, second: object) -> bool:
    """Return whether two axis values are equal, comparing objects by their full state."""
    if is_plain_data([first, second]):
        return bool(describe_value(first) == describe_value(second))
    # Not by repr, which cannot distinguish lambdas, or layers with different weights.
    return flatten_state(first, SHARED_DATA_TYPES) == flatten_state(second, SHARED_DATA_TYPES)
