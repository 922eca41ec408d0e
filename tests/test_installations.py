"""Tests that library code and user code are distinguished for each kind of pip installation."""

import importlib
import site
import subprocess
import sys

import pytest

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    count_journal_jobs,
    fit_with_selection,
    get_fold_risks,
)

pytestmark = pytest.mark.slow

SPACE = lb.Grid(lr=[0.01, 0.1])
PYPROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "sample-package"
version = "1.0"
"""
SOURCE = """
import uuid

RUN_ID, step_count = {run_id}, 0

def count_step():
    global step_count
    step_count += 1
    return RUN_ID, step_count

def scale_loss(loss):
    return loss * 1.0
"""


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """Return a function that installs ``tmp_path / "project"`` into ``tmp_path / "target"``."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def install(editable, run_id="0"):
        project, target = tmp_path / "project", tmp_path / "target"
        source_file = project / "src" / "sample_package" / "__init__.py"
        source_file.parent.mkdir(parents=True)
        source_file.write_text(SOURCE.format(run_id=run_id))
        (project / "pyproject.toml").write_text(PYPROJECT)
        options = ["--no-index", "--no-deps", "--no-build-isolation", "--target", target]
        requirement = ["--editable", project] if editable else [project]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *requirement], check=True)
        site.addsitedir(str(target))
        return source_file

    yield install
    sys.modules.pop("sample_package", None)


def create_module():
    """Import the package again, as a new process would, and return it with a LightningModule that calls it."""
    sys.modules.pop("sample_package", None)
    package = importlib.import_module("sample_package")

    class Caller(Regressor):
        def training_step(self, batch, batch_idx):
            package.count_step()
            return package.scale_loss(super().training_step(batch, batch_idx))

    return package, build_seeded(Caller)


# Each of 6 jobs trains on 40 or 41 rows, and the final fit on 61, for 2 epochs in batches of 16.
JOB_STEP_COUNT, REPLAYED_STEP_COUNT, FINAL_STEP_COUNT = 6 * 2 * 3, 2 * 4, 2 * 4


@pytest.mark.parametrize("editable", [False, True])
def test_library_state_is_not_rolled_back(install_package, editable):
    install_package(editable)
    package, module = create_module()
    fit_with_selection(SPACE, module, stacked=False)
    assert package.step_count == JOB_STEP_COUNT + REPLAYED_STEP_COUNT + FINAL_STEP_COUNT


@pytest.mark.parametrize("entry_point", ["working_directory", "script"])
def test_state_of_editable_user_project_is_isolated(install_package, entry_point, tmp_path, monkeypatch):
    install_package(editable=True)
    if entry_point == "script":
        sys.path.insert(0, str(tmp_path / "project" / "scripts"))
    else:
        monkeypatch.chdir(tmp_path / "project")
    package, module = create_module()
    fit_with_selection(SPACE, module, stacked=False)
    assert package.step_count == FINAL_STEP_COUNT


def test_journal_ignores_runtime_state_of_target_library(install_package):
    install_package(editable=False, run_id="uuid.uuid4().hex")
    first, second = (
        fit_with_selection(SPACE, create_module()[1], journal="journal", stacked=False) for _ in range(2)
    )
    assert count_journal_jobs(second.result) == 6
    assert get_fold_risks(second) == get_fold_risks(first)


@pytest.mark.parametrize("working_directory", [".", "project"])
def test_journal_detects_change_to_editable_package(install_package, working_directory, monkeypatch):
    source_file = install_package(editable=True)
    monkeypatch.chdir(working_directory)
    options = {"journal": "journal", "stacked": False}
    fit_with_selection(SPACE, create_module()[1], **options)
    assert count_journal_jobs(fit_with_selection(SPACE, create_module()[1], **options).result) == 6
    source_file.write_text(source_file.read_text().replace("loss * 1.0", "loss * -1.0"))
    with pytest.raises(ValueError, match="differs in its code"):
        fit_with_selection(SPACE, create_module()[1], **options)
