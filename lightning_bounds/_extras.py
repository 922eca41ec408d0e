"""Lazy imports of the optional dependencies."""

from importlib import import_module
from typing import Any


def import_optional(module_name: str) -> Any:
    """Import ``module_name``, or raise ``ModuleNotFoundError`` with the command that installs its package."""
    package = module_name.partition(".")[0]
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        install_target = "faiss-cpu` (or faiss-gpu)" if package == "faiss" else f"{package}`"
        raise ModuleNotFoundError(
            f"This feature needs {package}. Install it with `pip install {install_target}.", name=package
        ) from None
