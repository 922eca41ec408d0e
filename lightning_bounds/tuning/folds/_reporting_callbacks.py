"""Detection of the callbacks that only save or report, which jobs need not run.

A callback of the user's qualifies only if every statement in its source is of a kind that cannot affect training. Any
other callback is run, which always gives the right score.
"""

import ast
import inspect
from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any

from lightning_bounds._signatures import LIGHTNING_PACKAGES
from lightning_bounds._traversal import traverse
from lightning_bounds.integration._namespaces import Callback
from lightning_bounds.tuning.folds._job_outputs import is_from_tracker, is_output
from lightning_bounds.tuning.introspection._object_graph import get_children
from lightning_bounds.tuning.introspection._source_text import find_definitions

# Lightning's callbacks that only save or report. A Timer is inherited as the Trainer's max_time.
_REPORTING_CLASS_NAMES = {
    *("BasePredictionWriter", "Checkpoint", "DeviceStatsMonitor", "LearningRateMonitor", "ModelSummary"),
    *("ProgressBar", "SaveConfigCallback", "ThroughputMonitor", "Timer"),
}
_READING_CALLS = {
    *(
        "abs",
        "all",
        "any",
        "bool",
        "dict",
        "enumerate",
        "float",
        "getattr",
        "hasattr",
        "int",
        "isinstance",
        "len",
    ),
    *("list", "max", "min", "range", "repr", "round", "sorted", "str", "sum", "tuple", "type", "zip"),
    *("copy", "format", "get", "items", "join", "keys", "split", "startswith", "values", "deepcopy", "dumps"),
    *(
        "cpu",
        "clone",
        "detach",
        "item",
        "mean",
        "norm",
        "numel",
        "numpy",
        "tolist",
        "state_dict",
        "parameters",
    ),
    *(
        "named_parameters",
        "get_metrics",
        "time",
        "perf_counter",
        "now",
        "strftime",
        "exists",
        "Path",
        "DataFrame",
        "read_csv",
    ),
}
_OUTPUT_CALLS = {
    *("print", "pprint", "open", "write", "writerow", "writer", "flush", "makedirs", "mkdir", "to_csv"),
    *(
        "debug",
        "info",
        "warning",
        "log_metrics",
        "log_hyperparams",
        "add_scalar",
        "add_scalars",
        "add_histogram",
    ),
    *(
        "add_image",
        "add_text",
        "set_postfix",
        "set_description",
        "figure",
        "plot",
        "savefig",
        "legend",
        "show",
    ),
}
_SAVING_CALLS = {"save", "save_checkpoint", "dump", "write", "to_csv"}
_APPENDING_CALLS = {"append", "extend"}
_UNCALLED_METHODS = {"__init__", "load_state_dict", "state_dict"}


def is_known_reporter(callback: object) -> bool:
    """Return whether ``callback`` is one of this package, or of a class that is known only to save or report."""
    return (
        isinstance(callback, Callback)
        or is_from_tracker(callback)
        or any(
            base.__name__ in _REPORTING_CLASS_NAMES and base.__module__.startswith(LIGHTNING_PACKAGES)
            for base in type(callback).__mro__
        )
    )


def has_only_reporting_code(callback: Any, shared_ids: Collection[int], may_save: bool) -> bool:
    """Return whether the source of ``callback`` shows that it only reads, records and writes out values.

    Args:
        shared_ids: The ids of the objects that the module, the data or another callback can reach.
        may_save: Whether saving a file counts as reporting, because no code loads one.
    """
    if id(callback) in shared_ids:
        return False
    bases = [base for base in type(callback).__mro__[:-1] if not _is_plain_lightning_base(base)]
    members = [item for owner in (*bases, callback) for item in vars(owner).items()]
    functions = [
        inspect.unwrap(value)
        for name, part in members
        if name not in _UNCALLED_METHODS
        and not name.startswith("__")
        and name not in ("log", "log_dict")
        and callable(value := getattr(part, "__func__", part))
        and not is_output(value)
    ]
    allowed_calls = _READING_CALLS | (
        _OUTPUT_CALLS | _SAVING_CALLS if may_save else _OUTPUT_CALLS - _SAVING_CALLS
    )
    method_names = {name for name, _ in members} - _UNCALLED_METHODS - {"log", "log_dict"}
    for function in traverse(functions, _list_called_functions):
        if not isinstance(function, FunctionType) or not (definitions := find_definitions(function.__code__)):
            return False
        checker = _StatementChecker(function, callback, shared_ids, allowed_calls, method_names)
        if not all(checker.is_harmless(node) for definition in definitions for node in ast.walk(definition)):
            return False
    return True


def _is_plain_lightning_base(base: type) -> bool:
    """Return whether ``base`` is one of Lightning's callback classes that have no behavior of their own."""
    return base.__name__ in ("Callback", "LambdaCallback") and base.__module__.startswith(LIGHTNING_PACKAGES)


def _get_variables(function: FunctionType) -> dict[str, Any]:
    """Return the global and closure variables of ``function`` that no local variable hides, by name."""
    local_names = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    variables = function.__globals__ | dict(get_children(function))
    return {name: value for name, value in variables.items() if name not in local_names}


def _list_called_functions(function: Any) -> Iterator[FunctionType]:
    """Yield the functions of the same file that ``function`` names as variables."""
    variables, code = _get_variables(function), function.__code__
    for name in (*code.co_names, *code.co_freevars):
        if (
            isinstance(value := variables.get(name), FunctionType)
            and value.__globals__ is function.__globals__
        ):
            yield value


class _StatementChecker:
    """Checker of the syntax nodes of ``function``, which ``callback`` runs. See `has_only_reporting_code`."""

    def __init__(
        self,
        function: FunctionType,
        callback: object,
        shared_ids: Collection[int],
        allowed_calls: Collection[str],
        method_names: Collection[str],
    ) -> None:
        self._shared_ids, self._allowed_calls, self._method_names = shared_ids, allowed_calls, method_names
        self._callback, self._variables = callback, _get_variables(function)
        self._helpers = list(_list_called_functions(function))
        if any(
            inspect.unwrap(member) is function
            for base in type(callback).__mro__
            for member in vars(base).values()
        ):
            self._variables[function.__code__.co_varnames[0]] = callback

    def is_harmless(self, node: ast.AST) -> bool:
        """Return whether ``node`` itself cannot change what is trained or scored."""
        if isinstance(node, ast.Global | ast.Nonlocal | ast.Raise | ast.Assert):
            return False
        if isinstance(node, ast.AugAssign):  # On a tensor, it works in place.
            is_count = isinstance(node.op, ast.Add) and type(getattr(node.value, "value", None)) is int
            return is_count and isinstance(node.target, ast.Attribute)
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return isinstance(node, ast.Attribute) and self._resolve(node.value) is self._callback
        return not isinstance(node, ast.Call) or self._is_harmless_call(node.func)

    def _is_harmless_call(self, function: ast.expr) -> bool:
        """Return whether calling the expression ``function`` only reads, records or writes out values."""
        if isinstance(function, ast.Name):
            value = self._resolve(function)
            return function.id in self._allowed_calls or any(value is helper for helper in self._helpers)
        if not isinstance(function, ast.Attribute):
            return False
        owner = self._resolve(function.value)
        if function.attr in _APPENDING_CALLS:
            return type(owner) is list and id(owner) not in self._shared_ids
        if owner is self._callback:
            return function.attr in self._method_names
        return function.attr in self._allowed_calls or (is_output(owner) and not hasattr(owner, "fit_loop"))

    def _resolve(self, node: ast.expr) -> object:
        """Return the current value of a variable, or of its attribute or constant item, or None if it is unknown."""
        if isinstance(node, ast.Attribute):
            return getattr(self._resolve(node.value), "__dict__", {}).get(node.attr)
        if isinstance(node, ast.Subscript) and isinstance(owner := self._resolve(node.value), dict):
            return owner.get(getattr(node.slice, "value", None))
        return self._variables.get(node.id) if isinstance(node, ast.Name) else None
