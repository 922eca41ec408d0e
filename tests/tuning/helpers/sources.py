"""Execution of a program's text, in each of the ways in which a user can define code."""

import ast
import linecache
import uuid
from pathlib import Path


def run_program(source, origin="file"):
    """Run `source` from a `"file"`, as a `"notebook"` cell or as a `"string"`, and return its globals."""
    namespace, name = {"__name__": "program"}, f"program_{uuid.uuid4().hex}.py"
    if origin == "file":
        Path(name).write_text(source)
        exec(compile(source, str(Path(name).absolute()), "exec"), namespace)
    elif origin == "notebook":
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        for statement in ast.parse(source).body:
            exec(compile(ast.Module([statement], []), name, "exec"), namespace)
    else:
        exec(source, namespace)
    return namespace
