"""Descriptions of the user's classes and functions by their source, with the helpers and constants that they name."""

import ast
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_bounds._installations import is_editable_code
from lightning_bounds.tuning.introspection._descriptions import describe_value
from lightning_bounds.tuning.introspection._object_graph import (
    SHARED_DATA_TYPES,
    get_children,
    get_referenced_names,
    is_setting,
    walk_object_graph,
)
from lightning_bounds.tuning.introspection._source_text import (
    describe_syntax,
    find_definitions,
    iterate_nested_code,
)

#: The target of a write: whether it is an attribute or an item (True) or a variable (False), and its name.
_Write = tuple[bool, object]
_METHOD_TYPES = (FunctionType, classmethod, staticmethod, property, cached_property)


class CodeDescriber:
    """Describer of the code in ``package``, in the user's other files and in editable distributions.

    Attributes:
        has_all_source: Whether every function that was described so far had its source.
    """

    def __init__(self, package: str) -> None:
        self.has_all_source, self._package = True, package

    def describe_code(self, roots: Iterable[object]) -> list[str]:
        """Return descriptions of the classes and functions in ``roots``, and of the helpers and constants they use.

        Installed libraries are described by name only. Variables that the code modifies are omitted.
        """
        descriptions, visited, pending = set(), {}, list(roots)
        referenced_names: set[object] = set()
        written: set[_Write] = set()
        namespaces: list[tuple[str, Any]] = []

        def select_read_entries(owner: str, entries: Mapping[Any, Any]) -> dict[Any, Any]:
            """Return the ``entries`` that the code reads and never writes. ``owner`` is empty for variables."""
            # A collection of which the code names no entry is used whole, as in ``f(**SETTINGS)``.
            is_whole = isinstance(entries, _Collection) and not referenced_names & entries.keys()
            return {
                name: part
                for name, part in entries.items()
                if (is_whole or name in referenced_names)
                and (bool(owner), name) not in written
                and not str(name).startswith("__")
            }

        while pending:
            while pending:
                value = pending.pop()
                if id(value) in visited:
                    continue
                visited[id(value)] = value
                if (wrapped := _unwrap_callable(value)) is not value:
                    pending.append(wrapped)
                elif not isinstance(value, FunctionType | type):
                    pending += [type(value)] if callable(value) else []
                elif not is_editable_code(value.__module__, self._package):
                    descriptions.add((value.__qualname__, "library"))
                elif isinstance(value, type):
                    pending += [*value.__bases__, *self._list_methods(value)]
                    namespaces.append((value.__name__, vars(value)))
                else:
                    code = value.__code__
                    definitions = find_definitions(code)
                    self.has_all_source &= bool(definitions)
                    syntax = describe_syntax(definitions) if definitions else _list_names_and_literals(code)
                    defaults = _describe_contents([value.__defaults__, value.__kwdefaults__], ())
                    descriptions.add((value.__name__, repr([syntax, defaults])))
                    nodes = [node for definition in definitions for node in ast.walk(definition)]
                    read_globals = _find_read_globals(value, nodes)
                    referenced_names.update(
                        get_referenced_names(code), code.co_freevars, map(_get_key, nodes)
                    )
                    written.update(_find_writes(nodes, code))
                    namespaces.append(("", {**read_globals, **get_children(value)}))
            # In a class, a configuration or an imported module, follow only the entries that the code names.
            for owner, entries in namespaces:
                for name, part in select_read_entries(owner, entries).items():
                    if id(part) not in visited and not _is_constant(part):
                        pending.append(part)
                        if (nested_entries := _get_entries(part, self._package)) is not None:
                            namespaces.append((str(name), nested_entries))
        for owner, entries in namespaces:
            for name, part in select_read_entries(owner, entries).items():
                if _is_constant(part) or _is_used_entirely(part):
                    descriptions.add((f"{owner}.{name}", repr(_describe_contents(part, written))))
        return sorted(f"{name}: {text}" for name, text in descriptions)

    def _list_methods(self, cls: type) -> list[object]:
        """Return the methods and callable attributes of ``cls``, except those that Python or a decorator generates."""
        methods = []
        for name, part in vars(cls).items():
            code = getattr(function := _unwrap_callable(part), "__code__", None)
            is_written_here = code is not None and code.co_qualname.endswith(f"{cls.__name__}.{name}")
            if (isinstance(part, _METHOD_TYPES) or callable(part)) and (is_written_here or name[:1] != "_"):
                methods.append(function)
        return methods


def _unwrap_callable(value: Any) -> object:
    """Return the function inside a method, a property, a ``partial`` or a decorator, or else ``value``."""
    if isinstance(value, MethodType | classmethod | staticmethod):
        return _unwrap_callable(value.__func__)
    if isinstance(value, property):
        return _unwrap_callable(value.fget)
    if isinstance(value, partial | cached_property):
        return _unwrap_callable(value.func)
    is_wrapper = (
        callable(value) and not isinstance(value, type) and "__wrapped__" in getattr(value, "__dict__", ())
    )
    return inspect.unwrap(value) if is_wrapper else value


def _list_names_and_literals(code: CodeType) -> list[object]:
    """Return what can be told of ``code`` without its source. It lacks the operators, and may lack small integers."""
    return [(part.co_names, list(filter(is_setting, part.co_consts))) for part in iterate_nested_code(code)]


def _find_read_globals(function: FunctionType, nodes: list[ast.AST]) -> dict[str, object]:
    """Return the globals that ``function`` names, by name. ``nodes`` are those of its syntax tree, if it has one."""
    code = function.__code__
    names = {name for part in iterate_nested_code(code) for name in part.co_names} - _get_local_names(code)
    if nodes:
        names &= {node.id for node in nodes if isinstance(node, ast.Name)} - set(code.co_freevars)
    return {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}


def _find_writes(nodes: list[ast.AST], code: CodeType) -> Iterator[_Write]:
    """Yield the non-local variables and entries that the syntax tree ``nodes`` assign, increment or append to."""
    local_names = (_get_local_names(code) | {"self"}) - {"cls"}
    for node in nodes:
        if isinstance(node, ast.Global | ast.Nonlocal):
            assigned_names = {
                other.id
                for other in nodes
                if isinstance(other, ast.Name) and isinstance(other.ctx, ast.Store)
            }
            yield from ((False, name) for name in assigned_names.intersection(node.names))
        elif (
            isinstance(node, ast.Attribute | ast.Subscript)
            and getattr(node.value, "id", None) not in local_names
        ):
            if isinstance(node.ctx, ast.Store):
                yield True, _get_key(node)
            elif _get_key(node) in ("append", "extend", "add"):
                is_variable = isinstance(node.value, ast.Name)
                yield not is_variable, getattr(node.value, "id", _get_key(node.value))


def _get_key(node: ast.AST) -> object:
    """Return the name in ``x.name``, the literal in ``x[literal]``, a literal's value, or else ``...``."""
    if isinstance(node, ast.Attribute):
        return node.attr
    node = node.slice if isinstance(node, ast.Subscript) else node
    if (
        isinstance(node, ast.UnaryOp)
        and isinstance(node.op, ast.USub)
        and isinstance(key := _get_key(node.operand), int)
    ):
        return -key
    return node.value if isinstance(node, ast.Constant) else ...


def _get_local_names(code: CodeType) -> set[str]:
    """Return the names of the parameters and local variables of ``code``."""
    return {*code.co_varnames, *code.co_cellvars}


def _is_constant(value: object) -> bool:
    """Return whether ``value`` is a setting, such as a number, a string or a list of them, other than a class."""
    return is_setting(value) and not isinstance(value, type)


def _is_used_entirely(value: object) -> bool:
    """Return whether code uses all contents of ``value`` without naming them, as with a tensor or a loss module."""
    is_code = isinstance(value, FunctionType | MethodType | type | classmethod | staticmethod)
    is_code |= "__wrapped__" in getattr(value, "__dict__", ())
    return isinstance(value, Tensor | np.ndarray) or (callable(value) and not is_code)


def _describe_contents(value: object, written: Collection[_Write]) -> list[object]:
    """Return the constants and arrays reachable from ``value`` by path, except those under a ``written`` entry."""
    return [
        (path, part if is_setting(part) else describe_value(part))
        for path, part, _ in walk_object_graph(value, (*SHARED_DATA_TYPES, FunctionType, Metric))
        if (_is_constant(part) or isinstance(part, Tensor | np.ndarray))
        and not any((True, key) in written for key in path)
    ]


class _Collection(dict[Any, Any]):
    """The items of a dict, a list or a tuple."""


def _get_entries(value: object, package: str) -> Any:
    """Return the entries of ``value`` that code can access by name or index.

    Return None for a callable, a layer or an installed library's module, which are not traversed.
    """
    if (
        isinstance(value, Mapping) and type(value).__module__ == "builtins"
    ):  # Also frozendict and mappingproxy.
        value = dict(value)
    if isinstance(value, dict | list | tuple):
        return _Collection(get_children(value))
    if isinstance(value, ModuleType):
        return vars(value) if is_editable_code(value.__name__, package) else None
    return None if callable(value) or isinstance(value, nn.Module) else get_children(value)
