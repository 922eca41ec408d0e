"""Access by path to nested configurations: mappings, namespaces, dataclasses, partials and plain objects."""

import copy
import dataclasses
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from lightning_bounds._signatures import get_parameters
from lightning_bounds.tuning.introspection._object_graph import (
    SHARED_DATA_TYPES,
    ObjectPath,
    flatten_state,
    is_setting,
)


def iterate_entry_paths(value: object) -> Iterator[ObjectPath]:
    """Yield the path of every entry of the configuration ``value``, at any depth."""
    for key, entry in _get_entries(value).items():
        yield (key,)
        yield from ((key, *path) for path in iterate_entry_paths(entry))


def replace_entry(config: Any, path: ObjectPath, value: object) -> Any:
    """Return a copy of ``config`` with ``value`` at ``path``, and with the attributes derived from it recomputed."""
    key = path[0]
    changes: Any = {key: replace_entry(_get_entries(config)[key], path[1:], value) if path[1:] else value}
    if isinstance(config, partial):
        return partial(config, **changes)
    if isinstance(config, Mapping):
        config = copy.copy(config)
        config.update(changes)
        return config
    return _replace_attributes(config, changes)


def get_entry(config: Any, path: ObjectPath) -> Any:
    """Return the entry of ``config`` at ``path``."""
    return get_entry(_get_entries(config)[path[0]], path[1:]) if path else config


def remove_entry(config: Any, path: ObjectPath) -> Any:
    """Return a copy of ``config`` without the entry at ``path``. An entry outside a mapping is set to None instead."""
    key = path[0]
    if path[1:]:
        return replace_entry(config, (key,), remove_entry(_get_entries(config)[key], path[1:]))
    if not isinstance(config, Mapping):
        return replace_entry(config, path, None)
    config = copy.copy(config)
    del config[key]
    return config


def _get_entries(value: Any) -> Mapping[Any, Any]:
    """Return the direct entries of ``value`` by name, or an empty mapping if it is not a configuration."""
    if isinstance(value, partial):
        return value.keywords
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    if isinstance(value, Mapping):
        return value
    if (
        callable(value)
        or is_setting(value)
        or isinstance(value, SHARED_DATA_TYPES)
        or not hasattr(value, "__dict__")
    ):
        return {}
    attributes = {key: attribute for cls in type(value).__mro__[::-1] for key, attribute in vars(cls).items()}
    return {
        name: attribute
        for name, attribute in {**attributes, **vars(value)}.items()
        if is_setting(attribute) and not name.startswith("_")
    }


def _replace_attributes(config: Any, changes: dict[str, Any]) -> Any:
    """Return a copy of ``config`` with ``changes`` applied, and with the attributes derived from them updated.

    If the constructor accepts ``changes``, it is called with and without them, and each attribute that differs is
    copied.
    """
    cls, result = type(config), copy.copy(config)
    parameters = {} if cls is SimpleNamespace else get_parameters(cls)
    named_parameters = {
        name: parameter
        for name, parameter in parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    arguments = {name: getattr(config, name) for name in named_parameters if hasattr(config, name)}
    if changes.keys() <= named_parameters.keys():
        for name, value in arguments.items():
            # Detect a derived default, such as ``min_lr=None`` that stands for a tenth of ``lr``.
            if named_parameters[name].default is None and value is not None and name not in changes:
                with suppress(Exception):  # None may be allowed only with other arguments.
                    derived = getattr(cls(**{**arguments, name: None}), name)
                    arguments[name] = (
                        None
                        if flatten_state(derived, SHARED_DATA_TYPES)
                        == flatten_state(value, SHARED_DATA_TYPES)
                        else value
                    )
        old_config, new_config = cls(**arguments), cls(**{**arguments, **changes})
        names = {*arguments, *getattr(new_config, "__dict__", ())}
        changed_names = [
            name
            for name in names
            if flatten_state(getattr(old_config, name, None), SHARED_DATA_TYPES)
            != flatten_state(getattr(new_config, name), SHARED_DATA_TYPES)
        ]
        changes = {name: getattr(new_config, name) for name in [*changed_names, *changes]}
    for name, value in changes.items():
        object.__setattr__(result, name, value)  # A dataclass may be frozen.
    return result
