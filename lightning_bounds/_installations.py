"""Classify a Python module as user code or library code, from the metadata that package installers write."""

import json
import os
import sys
from enum import Enum, auto
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "torchmetrics", "lightning_bounds")
_LIBRARY_NAMES = {*_FRAMEWORKS, *sys.stdlib_module_names} - {"__main__"}
# System package managers install into these directories without a RECORD file.
_SITE_DIRECTORIES = {"site-packages", "dist-packages"}


class _Origin(Enum):
    USER = auto()
    EDITABLE_LIBRARY = auto()
    INSTALLED_LIBRARY = auto()


def get_package_name(instance: object) -> str:
    """Return the top-level package that defines the class of ``instance``."""
    return type(instance).__module__.partition(".")[0]


def is_user_code(module_name: str | None, package: str) -> bool:
    """Return whether the module's global state belongs to the user's program, so that jobs must isolate it.

    ``package`` is the top-level package of the LightningModule. An editable distribution is user code only if its
    project directory contains ``package``, the script or the working directory.
    """
    return _get_origin(module_name or "", package) is _Origin.USER


def is_editable_code(module_name: str | None, package: str) -> bool:
    """Return whether the module can change without a reinstallation: user code, or any editable distribution."""
    return _get_origin(module_name or "", package) is not _Origin.INSTALLED_LIBRARY


def _get_origin(module_name: str, package: str) -> _Origin:
    """Classify the Python module ``module_name`` as user code, an editable library or an installed library.

    ``package`` is the top-level package of the LightningModule.
    """
    top_level_name = module_name.partition(".")[0]
    if top_level_name in _LIBRARY_NAMES:
        return _Origin.INSTALLED_LIBRARY
    if top_level_name == package or not (path := _get_module_path(module_name)):
        return _Origin.USER
    if _is_installed(path, module_name):
        return _Origin.INSTALLED_LIBRARY
    search_path = tuple(sys.path)
    project = _find_editable_project(path, search_path)
    # sys.path[0] is the script's directory, also in joblib's workers, whose __main__ is not the script.
    entry_paths = filter(None, (_get_module_path(package), *sys.path[:1], os.getcwd()))
    if project is None or any(_find_editable_project(entry, search_path) == project for entry in entry_paths):
        return _Origin.USER
    return _Origin.EDITABLE_LIBRARY


def _get_module_path(module_name: str) -> str | None:
    """Return the file of the Python module ``module_name``, or None if it is not imported or has no file."""
    return getattr(sys.modules.get(module_name), "__file__", None)


@cache
def _is_installed(path: str, module_name: str) -> bool:
    """Return whether an installer copied the file at ``path``, into any directory."""
    file = Path(path)
    if _SITE_DIRECTORIES.intersection(file.parts):
        return True
    import_roots = file.parents[: module_name.count(".") + 2]
    return any(file.relative_to(root).as_posix() in _read_installed_files(root) for root in import_roots)


@cache
def _read_installed_files(directory: Path) -> frozenset[str]:
    """Return the relative paths in the RECORD files of ``directory``.

    ``Distribution.files`` would also list the SOURCES.txt that setuptools leaves in a user's own checkout.
    """
    records = (
        distribution.read_text("RECORD") or "" for distribution in distributions(path=[str(directory)])
    )
    return frozenset(line.partition(",")[0] for record in records for line in record.splitlines())


@cache
def _find_editable_project(path: str, search_path: tuple[str, ...]) -> Path | None:
    """Return the innermost project directory of an editable distribution that contains ``path``, or None."""
    resolved, projects = Path(path).resolve(), _read_editable_projects(search_path)
    return next((directory for directory in (resolved, *resolved.parents) if directory in projects), None)


@cache
def _read_editable_projects(search_path: tuple[str, ...]) -> frozenset[Path]:
    """Return the project directories of the editable distributions, from their direct_url.json (PEP 610)."""
    direct_url_files = (
        distribution.read_text("direct_url.json") for distribution in distributions(path=[*search_path])
    )
    return frozenset(
        Path(url2pathname(urlsplit(origin["url"]).path)).resolve()
        for origin in map(json.loads, filter(None, direct_url_files))
        if origin.get("dir_info", {}).get("editable")
    )
