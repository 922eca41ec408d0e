"""Check that the docs run, that public names are documented, and that imports respect the package layers."""

import ast
import inspect
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import lightning_bounds as lb

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "lightning_bounds"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The other packages that each package may import. Any package may import the top-level modules.
ALLOWED_IMPORTS = {
    "theory": set(),
    "data": set(),
    "reporting": {"theory", "data"},
    "scoring": {"data"},
    "cells": {"data", "scoring"},
    "slices": set(),
    "bounds": {"theory", "data", "reporting", "scoring", "cells", "slices"},
    "selection": {"theory", "data", "reporting", "scoring"},
    "integration": {"data", "reporting"},
    "tuning": {"theory", "data", "reporting", "scoring", "bounds", "selection", "integration"},
    "callbacks": {
        "theory",
        "data",
        "reporting",
        "scoring",
        "cells",
        "bounds",
        "selection",
        "integration",
        "tuning",
    },
}
LIGHTNING_PACKAGES = ("integration", "tuning", "callbacks")


def build_readme_namespace():
    """Return the model and loaders that the README's code blocks assume."""
    from tests.callbacks.bounds.helpers import TRAIN, VAL, Net, make_loader

    return {"model": Net(), "train_loader": make_loader(TRAIN, 100), "val_loader": make_loader(VAL)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if PYTHON_BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_code_blocks_run(page):
    namespace = build_readme_namespace() if page.name == "README.md" else {}
    for block in PYTHON_BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PYTHON_BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", PYTHON_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_link_anchors_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", PYTHON_BLOCK.sub("", page.read_text()))
    broken_links = [
        (path, anchor)
        for path, anchor in links
        if anchor not in find_anchors(page.parent / (path or page.name))
    ]
    assert broken_links == []


@pytest.mark.parametrize("name", [name for name in lb.__all__ if not inspect.ismodule(getattr(lb, name))])
def test_public_name_has_example_and_reference_entry(name):
    assert ">>>" in getattr(lb, name).__doc__
    assert f"`{name}" in (ROOT / "docs/reference.md").read_text()


@pytest.mark.slow
def test_quickstart_prints_guarantee(capsys):
    bounds = runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")["bounds"]
    assert bounds.best_report.risk_bound < 0.12
    assert bounds.best_report.guarantee in capsys.readouterr().out


def find_imports(path):
    """Yield each name that `path` imports, as absolute dotted parts, including imports under `TYPE_CHECKING`."""
    package = list(path.relative_to(ROOT).parts[:-1])
    pending = [ast.parse(path.read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from (
                [*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names
            )
        else:
            pending += ast.iter_child_nodes(node)


def test_examples_import_only_public_names():
    imports = [name for path in (ROOT / "examples").glob("*.py") for name in find_imports(path)]
    package_imports = [name for name in imports if name[0] == "lightning_bounds"]
    assert package_imports
    assert [name for name in package_imports if any(part.startswith("_") for part in name)] == []


def test_imports_respect_package_layers():
    violations = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        layer = path.relative_to(PACKAGE).parts[0]
        for name in find_imports(path):
            is_forbidden = name[0] == "lightning_bounds" and name[1] in set(ALLOWED_IMPORTS) - {
                layer,
                *ALLOWED_IMPORTS.get(layer, ()),
            }
            if is_forbidden or (
                name[0] in ("lightning", "pytorch_lightning") and layer not in LIGHTNING_PACKAGES
            ):
                violations.append(f"{path.relative_to(PACKAGE)} imports {'.'.join(name)}")
    assert violations == []


def test_module_names_are_unique_and_private_outside_theory():
    paths = [path for path in PACKAGE.rglob("*.py") if path.name != "__init__.py"]
    assert [
        name for name, count in Counter(path.stem.lstrip("_") for path in paths).items() if count > 1
    ] == []
    assert [path for path in paths if path.name.startswith("_") == (path.parent.name == "theory")] == []


@pytest.mark.slow
def test_imports_are_lazy_and_preserve_lightning_logger():
    script = """
import sys, lightning_bounds as lb
assert "torch" not in sys.modules
lb.evaluate, lb.select_model
assert not {"lightning", "faiss", "wandb", "ray"} & set(sys.modules)
import lightning
from lightning_utilities.core import rank_zero
lb.GeneralizationBounds
assert rank_zero.log.name.startswith("lightning.")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
