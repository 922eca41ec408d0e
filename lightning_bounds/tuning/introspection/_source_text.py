"""The syntax tree of a function, and a description of it that ignores comments, formatting and the Python version."""

import __future__

import ast
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

from lightning_bounds._process_state import suppress_warnings

_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "annotation", "returns"}
_SCOPE_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def find_definitions(code: CodeType) -> list[ast.AST]:
    """Return the syntax tree from which ``code`` was compiled, or several if its line has ambiguous lambdas.

    Return an empty list if there is no source, as after ``exec``, or if the file was edited after it was imported.
    """
    try:
        lines, _ = inspect.findsource(code)
        tree, compiled_code = _parse_source(
            "".join(lines), code.co_flags & __future__.annotations.compiler_flag
        )
    except (OSError, SyntaxError, ValueError):
        return []
    if code not in compiled_code:
        return []
    definitions: list[ast.AST] = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]
    positions = set(code.co_positions())
    return [node for node in definitions if _get_body_position(node) in positions] or definitions


def describe_syntax(node: object) -> object:
    """Return the syntax tree ``node`` as nested lists, without positions, docstrings and annotations."""
    if isinstance(node, list):
        return list(map(describe_syntax, node))
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    fields = dict(ast.iter_fields(node))
    if isinstance(node, _SCOPE_TYPES) and ast.get_docstring(node) is not None:
        fields["body"] = node.body[1:]
    elif isinstance(node, ast.JoinedStr):  # Python 3.12 adds empty strings to a format specification.
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    # A field that a later Python adds is empty in code that also runs on an earlier one.
    return [
        type(node).__name__,
        *(
            (name, describe_syntax(value))
            for name, value in fields.items()
            if value and name not in _IGNORED_FIELDS
        ),
    ]


@lru_cache(maxsize=32)
def _parse_source(source: str, flags: int) -> tuple[ast.Module, set[CodeType]]:
    """Return the syntax tree of a file or a notebook cell, and the code objects that compiling it gives."""
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with suppress_warnings():
        tree = ast.parse(source)
        # A notebook compiles each statement separately, which can give other code.
        units = [tree, *(ast.Module([statement], []) for statement in tree.body)]
        roots = [compile(unit, "<source>", "exec", flags, dont_inherit=True) for unit in units]
    return tree, {code for root in roots for code in iterate_nested_code(root)}


def iterate_nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield ``code``, and the code of the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_nested_code(constant)


def _get_body_position(node: ast.AST) -> tuple[int | None, ...]:
    """Return the lines and columns of a lambda's body, as in ``co_positions``, or an empty tuple for another node."""
    if not isinstance(node, ast.Lambda):
        return ()
    return node.body.lineno, node.body.end_lineno, node.body.col_offset, node.body.end_col_offset
