"""Recovery of the constructor call of a module or a data module, to repeat it with some arguments changed."""

import ast
import inspect
import textwrap
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from types import FunctionType, UnionType
from typing import Any, get_args

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng
from lightning_bounds._signatures import get_parameters
from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.candidates._cloning import deep_copy
from lightning_bounds.tuning.candidates.grid._configurations import (
    get_entry,
    iterate_entry_paths,
    remove_entry,
    replace_entry,
)
from lightning_bounds.tuning.candidates.grid._layer_arguments import (
    copy_unfrozen_layers,
    find_overwritten_paths,
)
from lightning_bounds.tuning.introspection._object_graph import (
    SHARED_DATA_TYPES,
    ObjectPath,
    format_path,
    is_setting,
    walk_object_graph,
)

_VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class ConstructorCall:
    """The constructor call that created ``instance``, as far as it can be recovered from the instance.

    An argument comes from the saved hyperparameters, else from the attribute that stores it, else from its default.

    Attributes:
        arguments: The recovered arguments by name.
        assumed_names: The arguments that are not among the saved hyperparameters.
        missing_names: The arguments for which no value was found.
        parameter_names: The names that the constructor accepts, including those of base classes if it has ``**kwargs``.
    """

    def __init__(self, instance: Any) -> None:
        self.instance_class, self._instance = type_before_parametrizations(instance), instance
        parameters = get_parameters(self.instance_class).values()
        defaults = {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.kind not in _VARIADIC_KINDS
        }
        accepts_kwargs = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        saved_arguments = compat.get_saved_arguments(instance, list(defaults))
        attributes = compat.get_module_contents(instance)
        # Some modules save a description of a layer argument instead of the layer itself.
        mapping_names = [name for name in defaults if isinstance(saved_arguments.get(name), Mapping)]
        saved_arguments.update(
            {name: layer for name in mapping_names for layer in self._find_stored_layers(name, attributes)}
        )
        self.arguments = {
            name: value for name, value in saved_arguments.items() if accepts_kwargs or name in defaults
        }
        for parameter in parameters:
            if parameter.kind == parameter.VAR_KEYWORD:
                self.arguments = self._recover_keyword_arguments(parameter.name, attributes) | self.arguments
        self.assumed_names = [name for name in defaults if name not in saved_arguments]
        for name in self.assumed_names:
            stored_values = [
                attributes[key]
                for key in (*self.find_storing_attributes(name), name, f"_{name}")
                if key in attributes
            ]
            # ``self.dropout = nn.Dropout(dropout)`` does not store the argument.
            default = defaults[name]
            has_no_typed_default = default is None or default is inspect.Parameter.empty
            stored_values = [
                value
                for value in stored_values
                if has_no_typed_default or is_setting(value) == is_setting(default)
            ]
            # Nor does ``self.lr = lr * scale``. If the default is None, ``_original_arguments`` detects this.
            stored_values = [
                value
                for value in stored_values
                if default is None
                or not (is_setting(value) and self._is_assigned_from_others(name, defaults))
            ]
            self.arguments[name] = stored_values[0] if stored_values else default
        # An argument such as ``head: nn.Module | bool = True`` may have been the stored object, or its default.
        self._alternatives = {
            parameter.name: attributes[parameter.name]
            for parameter in parameters
            if parameter.name in self.assumed_names
            and self.arguments[parameter.name] is not attributes.get(parameter.name, ...)
            and parameter.name in attributes
            and isinstance(parameter.annotation, UnionType)
            and any(
                isinstance(cls, type) and cls in type(attributes[parameter.name]).__mro__
                for cls in get_args(parameter.annotation)
            )
        }
        self._derived_names = [
            name
            for name in defaults
            if defaults[name] is None and self._is_assigned_from_others(name, defaults)
        ]
        submodules = set(instance.modules()) if isinstance(instance, nn.Module) else ()
        self._layer_argument_names = [
            name
            for name, value in self.arguments.items()
            if isinstance(value, nn.Module) and value in submodules
        ]
        self.missing_names = [
            name for name, value in self.arguments.items() if value is inspect.Parameter.empty
        ]
        self.parameter_names = list(
            dict.fromkeys([*self.arguments, *(self._iterate_inherited_names() if accepts_kwargs else ())])
        )

    def __call__(self, values: Mapping[ObjectPath, object]) -> Any:
        """Return a new instance, built from copies of the recovered arguments with ``values`` substituted by path."""
        return self._construct(deep_copy(self._override_arguments(values)))

    def find_lost_attributes(self, values: Mapping[ObjectPath, object]) -> list[str]:
        """Return the dotted paths in layer arguments, such as a backbone, whose original values ``values`` need.

        The original constructor call overwrote these attributes and tensors, but a call with ``values`` would not.
        """
        unchanged_names = [name for name in self._layer_argument_names if (name,) not in values]
        lost_paths = {path for path in self._overwritten_paths if path.partition(".")[0] in unchanged_names}
        return sorted(
            lost_paths
            and lost_paths
            - find_overwritten_paths(self._override_arguments(values), unchanged_names, self._construct)
        )

    @cached_property
    def _overwritten_paths(self) -> set[str]:
        """The paths of the attributes and tensors of layer arguments that the original call overwrote."""
        return (
            find_overwritten_paths(self._original_arguments, self._layer_argument_names, self._construct)
            if self._layer_argument_names
            else set()
        )

    @cached_property
    def _original_arguments(self) -> dict[str, Any]:
        """The arguments as originally passed, without the defaults and the freezing that the constructor applied."""
        arguments = dict(self.arguments)
        with isolate_rng(0):
            if self._alternatives:
                default_instance = self._construct(deep_copy(arguments))
                arguments |= {
                    name: value
                    for name, value in self._alternatives.items()
                    if _list_settings(value) != _list_settings(getattr(default_instance, name, None))
                }
            for path in self._find_derived_paths():
                with suppress(Exception):  # The constructor may require this value, which is then kept.
                    reduced_arguments = (
                        remove_entry(arguments, path) if path[1:] else {**arguments, str(path[0]): None}
                    )
                    rebuilt_arguments = ConstructorCall(
                        self._construct(deep_copy(reduced_arguments))
                    ).arguments
                    arguments = (
                        reduced_arguments
                        if get_entry(rebuilt_arguments, path) == get_entry(arguments, path)
                        else arguments
                    )
            if self._layer_argument_names:
                arguments |= copy_unfrozen_layers(arguments, self._layer_argument_names, self._construct)
        return arguments

    def _find_derived_paths(self) -> Iterator[ObjectPath]:
        """Yield the paths of arguments and entries that the constructor may have filled in, as with ``setdefault``."""
        assigned_keys = set()
        for ast_node in _parse_method(inspect.getattr_static(self.instance_class, "__init__")):
            if isinstance(ast_node, ast.Call) and getattr(ast_node.func, "attr", None) == "setdefault":
                assigned_keys |= {key.value for key in ast_node.args[:1] if isinstance(key, ast.Constant)}
            elif isinstance(ast_node, ast.Subscript) and isinstance(ast_node.ctx, ast.Store):
                assigned_keys.add(getattr(ast_node.slice, "value", None))
            elif (
                isinstance(ast_node, ast.Attribute)
                and isinstance(ast_node.ctx, ast.Store)
                and not _get_identifier(ast_node)
            ):
                assigned_keys.add(ast_node.attr)
        for path in iterate_entry_paths(self.arguments):
            may_be_derived = path[-1] in assigned_keys if path[1:] else path[0] in self._derived_names
            if may_be_derived and is_setting(value := get_entry(self.arguments, path)) and value is not None:
                yield path

    def _override_arguments(self, values: Mapping[ObjectPath, object]) -> dict[str, Any]:
        """Return the original arguments with ``values`` substituted by path."""
        arguments = self._original_arguments
        for path, value in values.items():
            arguments = replace_entry(arguments, path, value)
        return arguments

    def _construct(self, arguments: dict[str, Any]) -> Any:
        """Return a new instance of the class, built from exactly ``arguments``, which are not copied."""
        return compat.construct_instance(self.instance_class, self._instance, arguments)

    def _is_assigned_from_others(self, name: str, argument_names: Collection[str]) -> bool:
        """Return whether ``__init__`` computes the variable or attribute ``name`` from another argument."""
        other_names = {*argument_names, *(f"_{other_name}" for other_name in argument_names)} - {
            name,
            f"_{name}",
        }
        return any(
            _get_identifier(target) in (name, f"_{name}")
            and any(_get_identifier(operand) in other_names for operand in ast.walk(ast_node.value))
            for ast_node in _parse_method(inspect.getattr_static(self.instance_class, "__init__"))
            if isinstance(ast_node, ast.Assign | ast.AnnAssign | ast.AugAssign) and ast_node.value is not None
            for target in (ast_node.targets if isinstance(ast_node, ast.Assign) else [ast_node.target])
        )

    def locate_axis(self, axis: str) -> ObjectPath | None:
        """Return the path of the argument or entry that ``axis`` names, such as ``"optimizer.lr"`` or ``"lr"``.

        Return None if nothing matches, and raise if several entries do.
        """
        if axis in self.parameter_names:
            return (axis,)
        paths = [
            path
            for path in iterate_entry_paths(self.arguments)
            if f".{format_path(path)}".endswith(f".{axis}")
        ]
        if len(paths) > 1:
            raise LightningBoundsError(
                f"The axis {axis!r} could be any of {list(map(format_path, paths))}. Name one in full."
            )
        return paths[0] if paths else None

    def find_storing_attributes(self, name: str) -> list[str]:
        """Return each attribute ``x`` for which ``__init__`` contains ``self.x = name``."""
        return [
            target.attr
            for ast_node in _parse_method(inspect.getattr_static(self.instance_class, "__init__"))
            if isinstance(ast_node, ast.Assign | ast.AnnAssign) and _is_name(ast_node.value, name)
            for target in (ast_node.targets if isinstance(ast_node, ast.Assign) else [ast_node.target])
            if isinstance(target, ast.Attribute) and _is_name(target.value, "self")
        ]

    def _recover_keyword_arguments(self, name: str, attributes: Mapping[str, object]) -> dict[str, Any]:
        """Return the arguments in ``**name``, if a class stores that dict, with those that base classes store."""
        stored_kwargs = attributes.get(name)
        if not isinstance(stored_kwargs, dict):
            return {}
        own_names = get_parameters(self.instance_class)
        inherited_names = [key for key in self._iterate_inherited_names() if key not in own_names]
        return {key: attributes[key] for key in inherited_names if key in attributes} | stored_kwargs

    def _find_stored_layers(self, name: str, attributes: Mapping[str, object]) -> list[object]:
        """Return the layers that ``__init__`` stored from the argument ``name``, or none if it reassigns that name."""
        ast_nodes = _parse_method(inspect.getattr_static(self.instance_class, "__init__"))
        if any(
            isinstance(ast_node, ast.Name) and ast_node.id == name and isinstance(ast_node.ctx, ast.Store)
            for ast_node in ast_nodes
        ):
            return []
        return [
            attributes[key]
            for key in self.find_storing_attributes(name)
            if isinstance(attributes.get(key), nn.Module)
        ]

    def is_only_stored(self, name: str) -> bool:
        """Return whether the source shows that ``__init__`` stores the argument ``name`` and has no other use of it."""
        attributes, ast_nodes = (
            self.find_storing_attributes(name),
            list(self._walk_reachable_ast("__init__", set())),
        )
        self_accesses = [
            ast_node
            for ast_node in ast_nodes
            if isinstance(ast_node, ast.Attribute) and _is_name(ast_node.value, "self")
        ]
        read_attributes = {ast_node.attr for ast_node in self_accesses if isinstance(ast_node.ctx, ast.Load)}
        return (
            sum(_is_name(ast_node, name) for ast_node in ast_nodes) == len(attributes)
            and bool(attributes or name not in self.assumed_names)
            and bool(ast_nodes)
            and not read_attributes & {*attributes, "hparams", "__dict__"}
            and sum(_is_name(ast_node, "self") for ast_node in ast_nodes) == len(self_accesses)
            and not any(_is_name(ast_node, "locals") for ast_node in ast_nodes)
        )

    def _walk_reachable_ast(self, method: str, visited: set[str]) -> Iterator[ast.AST]:
        """Yield the AST nodes of ``method``, and recursively of the user's methods and properties that it refers to.

        The names of the methods are added to ``visited``, and those already in it are not followed.
        """
        visited.add(method)
        for cls in self._get_user_classes():
            function = vars(cls).get(method, vars(cls).get(f"_{cls.__name__}{method}"))
            for ast_node in _parse_method(getattr(function, "fget", function)):
                yield ast_node
                if isinstance(ast_node, ast.Attribute) and ast_node.attr not in visited:
                    yield from self._walk_reachable_ast(ast_node.attr, visited)

    def _get_user_classes(self) -> list[type]:
        """Return the classes in the instance's MRO, except those of Lightning, torch and builtins."""
        libraries = ("lightning", "pytorch_lightning", "lightning_fabric", "torch", "builtins")
        return [
            cls for cls in self.instance_class.__mro__ if cls.__module__.partition(".")[0] not in libraries
        ]

    def _iterate_inherited_names(self) -> Iterator[str]:
        """Yield the constructor parameter names of the user's base classes."""
        for cls in self._get_user_classes()[1:]:
            yield from (
                parameter.name
                for parameter in get_parameters(cls).values()
                if parameter.kind not in _VARIADIC_KINDS
            )


def _list_settings(root: object) -> set[tuple[ObjectPath, str]]:
    """Return the numbers, strings and classes that are reachable from ``root``, each with its path."""
    return {
        (path, repr(value) if is_setting(value) else type(value).__qualname__)
        for path, value, _ in walk_object_graph(root, SHARED_DATA_TYPES)
    }


def _parse_method(function: object) -> list[ast.AST]:
    """Return the AST nodes of a method, with its first parameter renamed to ``self``, or none without its source."""
    if not isinstance(function, FunctionType):
        return []
    try:
        ast_nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, SyntaxError):
        return []
    self_name = next(iter(get_parameters(function)), "self")
    for ast_node in ast_nodes:
        if isinstance(ast_node, ast.Name) and ast_node.id == self_name:
            ast_node.id = "self"
    return ast_nodes


def _get_identifier(ast_node: ast.AST) -> str | None:
    """Return the name of ``ast_node`` if it is a variable or an attribute of ``self``, and otherwise None."""
    if isinstance(ast_node, ast.Attribute) and _is_name(ast_node.value, "self"):
        return ast_node.attr
    return ast_node.id if isinstance(ast_node, ast.Name) else None


def _is_name(ast_node: ast.AST | None, name: str) -> bool:
    """Return whether ``ast_node`` is a reference to the variable ``name``."""
    return isinstance(ast_node, ast.Name) and ast_node.id == name
