"""Remapping of an estimator's column specifications, such as a ColumnTransformer's, to a subset of the columns."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import Array
from lightning_bounds.scoring._estimator_scores import Estimator
from lightning_bounds.selection._selection_data import get_column_names
from lightning_bounds.selection.spaces._variables import Variable

#: A column specification of a ColumnTransformer: a name, an index, a list of either, a mask, a slice or a callable.
type ColumnTransformerSpec = Any


def has_column_specs(estimator: Estimator) -> bool:
    """Return whether `estimator` contains a ColumnTransformer or a step with a list of `categorical_features`."""
    return next(_find_estimators_with_specs(estimator, True), None) is not None


def restrict_to_columns(
    estimator: Estimator, columns: Sequence[Variable], subset: Sequence[Variable]
) -> Estimator:
    """Return a clone of `estimator`, which was written for data with `columns`, for data with only `subset` of them.

    It remaps the columns of each ColumnTransformer, and each list of `categorical_features`.

    Raises:
        ValueError: If a step selects by index from an earlier step's output, since indices change with the subset.
    """
    estimator = clone(estimator)
    for component, receives_raw_input in _find_estimators_with_specs(estimator, True):
        remap_spec = _remap_input_spec if receives_raw_input else _remap_downstream_spec
        if isinstance(component, ColumnTransformer):
            component.transformers = [
                (name, step, spec if callable(spec) else remap_spec(spec, columns, subset))
                for name, step, spec in component.transformers
            ]
        else:
            component.categorical_features = remap_spec(component.categorical_features, columns, subset)
    return estimator


def drops_every_column(estimator: Estimator, X: Array) -> bool:
    """Return whether `estimator` starts with a ColumnTransformer that drops every column of `X`."""
    return find_used_columns(estimator, X) == []


def find_used_columns(estimator: Estimator, X: Array) -> list[int] | None:
    """Return the indices of the columns of `X` that a leading ColumnTransformer uses, or None if there is none."""
    while isinstance(estimator, Pipeline):
        estimator = _get_first_step(estimator)
    if not isinstance(estimator, ColumnTransformer):
        return None
    columns = get_column_names(X) or range(X.shape[1])
    used_indices, remainder = set(), set(range(len(columns)))
    for _, step, spec in estimator.transformers:
        indices = _resolve_column_indices(spec(X) if callable(spec) else spec, columns)
        if step != "drop":
            used_indices |= set(indices)
        remainder -= set(indices)
    return sorted(used_indices if estimator.remainder == "drop" else used_indices | remainder)


def _find_estimators_with_specs(
    estimator: Estimator, receives_raw_input: bool
) -> Iterator[tuple[Estimator, bool]]:
    """Yield each ColumnTransformer, or step with a list of `categorical_features`, in `estimator` or equal to it.

    Each comes with whether it receives the untransformed input. `receives_raw_input` is that flag for `estimator`.
    """
    if isinstance(estimator, type | FrozenEstimator) or not hasattr(estimator, "get_params"):
        return
    parameters = estimator.get_params()
    is_transformer = isinstance(estimator, ColumnTransformer)
    if is_transformer or np.ndim(parameters.get("categorical_features")) == 1:
        yield estimator, receives_raw_input
    for name, component in parameters.items():
        if "__" not in name:
            follows_transform = is_transformer or name == "final_estimator"
            follows_transform |= isinstance(estimator, Pipeline) and component is not _get_first_step(
                estimator
            )
            yield from _find_estimators_with_specs(component, receives_raw_input and not follows_transform)


def _get_first_step(pipeline: Pipeline) -> Estimator:
    """Return the first step of `pipeline` that is not None or "passthrough", or None if there is none."""
    return next((step for _, step in pipeline.steps if step not in (None, "passthrough")), None)


def _remap_input_spec(
    spec: ColumnTransformerSpec, columns: Sequence[Variable], subset: Sequence[Variable]
) -> ColumnTransformerSpec:
    """Return the indices in `subset` of those `columns` that `spec` selects. A scalar that remains stays scalar."""
    index_by_name = {name: index for index, name in enumerate(subset)}
    indices = [
        index_by_name[columns[index]]
        for index in _resolve_column_indices(spec, columns)
        if columns[index] in index_by_name
    ]
    return indices[0] if indices and np.isscalar(spec) else indices


def _remap_downstream_spec(
    spec: ColumnTransformerSpec, columns: Sequence[Variable], subset: Sequence[Variable]
) -> ColumnTransformerSpec:
    """Return the names in `spec` without the columns that `subset` drops. Raise if `spec` is not a list of names."""
    if isinstance(spec, slice) and spec == slice(None):
        return spec
    names = [spec] if np.isscalar(spec) or isinstance(spec, slice) else list(spec)
    if not all(isinstance(name, str) for name in names):
        raise LightningBoundsError(
            f"A step takes the columns {spec!r} of an earlier step's output, whose indices change with each subset. "
            "Make it the first step, or give names and call set_output(transform='pandas') on the pipeline."
        )
    names = [name for name in names if name in subset or name not in columns]
    return spec if names and np.isscalar(spec) else names


def _resolve_column_indices(spec: ColumnTransformerSpec, columns: Sequence[Variable]) -> list[int]:
    """Return the indices in `columns` that `spec` selects. As in scikit-learn, only a string is treated as a name."""

    def resolve_index(item: ColumnTransformerSpec, offset: int = 0) -> ColumnTransformerSpec:
        """Return the index of the column name `item` plus `offset`, or `item` unchanged if it is not a string."""
        return columns.index(item) + offset if isinstance(item, str) else item

    try:
        if isinstance(spec, slice):  # A slice of names includes its end.
            return list(
                range(len(columns))[resolve_index(spec.start) : resolve_index(spec.stop, 1) : spec.step]
            )
        items = [spec] if np.isscalar(spec) else spec
        return np.arange(len(columns))[[resolve_index(item) for item in items]].tolist()
    except (ValueError, IndexError):
        raise LightningBoundsError(
            f"The estimator takes the columns {spec!r}, but `X` has {list(columns)}."
        ) from None
