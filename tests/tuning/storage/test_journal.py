"""Tests that a journal resumes an interrupted search, and rejects a different search."""

import json
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import data

import lightning_bounds as lb
from lightning_bounds.tuning.executors._executor import JobResult
from lightning_bounds.tuning.storage._fingerprint import Fingerprint
from lightning_bounds.tuning.storage._journal import Journal
from tests.released import program
from tests.tuning.helpers import processes
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    count_journal_jobs,
    create_dataset,
    create_loader,
    fit_with_selection,
    get_fold_risks,
    pl,
)
from tests.tuning.helpers.sources import run_program

TWO_SUBSETS = lb.Subsets(3, always=[0, 2])
JOURNAL_V1_DIRECTORY = Path(__file__).parent / "fixtures" / "journal_v1"


@pytest.fixture(scope="module")
def crash_results(tmp_path_factory):
    return processes.run_scenario("run_crash_scenarios", tmp_path_factory.mktemp("crashes"))


@pytest.mark.slow
def test_interruption_loses_at_most_the_running_job(crash_results, tmp_path):
    rounds, recorded_count = crash_results["stops"]["rounds"], 0
    assert len(rounds) >= 4
    for interruption in rounds:
        assert interruption["recorded"] - recorded_count in (
            interruption["started"] - 1,
            interruption["started"],
        )
        assert interruption["failed"] == 0, "Ctrl-C is no failure of the job"
        recorded_count = interruption["recorded"]
    assert recorded_count == 24
    assert crash_results["stops"]["risks"] == get_fold_risks(processes.run_journaled_search(tmp_path))


@pytest.mark.slow
def test_full_disk_loses_no_job_and_leaves_no_partial_file(crash_results):
    disk = crash_results["disk"]
    assert len(disk["warnings"]) == 1
    assert "Cannot write to the journal" in disk["warnings"][0]
    assert (disk["jobs"], disk["same"]) == (24, True)
    assert [name.split("-")[0] for name in disk["files"]] == ["jobs"] * 24 + ["search.json"]


def test_journal_is_reused_with_larger_budget_or_other_executor(tmp_path):
    partial = fit_with_selection(lb.Subsets(3), journal=tmp_path, max_nodes=3)
    complete = fit_with_selection(lb.Subsets(3), journal=tmp_path, stacked=False)
    assert [note for note in complete.result.notes if " jobs " in note] == [
        "15 jobs ran in real Trainers: stacked=False.",
        "9 jobs were read from the journal.",
    ]
    repeated = fit_with_selection(lb.Subsets(3), journal=tmp_path)
    assert [note for note in repeated.result.notes if " jobs " in note] == [
        "24 jobs were read from the journal."
    ]
    assert get_fold_risks(partial).items() < get_fold_risks(complete).items()


def create_edited_loader():
    rows = create_dataset()
    rows.tensors[0][7, 1] += 1e-3
    return data.DataLoader(rows, 16)


def create_module_with_attribute():
    module = build_seeded()
    module.smoothing = 0.1
    return module


@pytest.mark.parametrize(
    ("change", "component"),
    [
        ({"space": lb.Subsets(3)}, "space"),
        ({"cv": 4}, "folds"),
        ({"module": lambda: build_seeded(lr=0.5)}, "hyperparameters"),
        ({"module": create_module_with_attribute}, "hyperparameters"),
        ({"trainer": {"max_epochs": 3}}, "settings"),
        ({"loss": "absolute_error"}, "settings"),
        ({"callbacks": [pl.callbacks.EarlyStopping("train_loss")]}, "settings"),
        ({"train": lambda: create_loader(batch_size=8)}, "settings"),
        ({"train": create_edited_loader}, "data"),
    ],
)
@pytest.mark.slow
def test_mismatched_journal_is_rejected_and_unchanged(change, component, tmp_path):
    fit_with_selection(TWO_SUBSETS, journal=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    change = dict(change)
    arguments = (
        change.pop("space", TWO_SUBSETS),
        change.pop("module", build_seeded)(),
        change.pop("train", create_loader)(),
    )
    with pytest.raises(ValueError, match=rf"differs in its {component}\."):
        fit_with_selection(*arguments, journal=tmp_path, **change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_journal_compares_hyperparameters_of_listed_modules(tmp_path):
    fit_with_selection(lb.Candidates([build_seeded(lr=0.1), build_seeded(lr=0.2)]), journal=tmp_path)
    with pytest.raises(ValueError, match="differs in its hyperparameters"):
        fit_with_selection(lb.Candidates([build_seeded(lr=0.1), build_seeded(lr=0.3)]), journal=tmp_path)


class FlakyRegressor(Regressor):
    def on_train_start(self):
        if os.path.exists("broken") and self.hparams.width == 3:
            raise MemoryError
        if self.hparams.width == 4:
            torch.nn.init.constant_(self.net[0].weight, torch.nan)


def test_failed_job_is_retried_and_diverged_job_is_not(tmp_path):
    space, fault = lb.Grid(width=[2, 3, 4]), tmp_path / "broken"
    fault.touch()
    assert (
        len(
            fit_with_selection(
                space, build_seeded(FlakyRegressor), journal=tmp_path, stacked=False
            ).result.errors
        )
        == 6
    )
    fault.unlink()
    for read_count in (6, 9):
        result = fit_with_selection(
            space, build_seeded(FlakyRegressor), journal=tmp_path, stacked=False
        ).result
        assert (len(result.errors), count_journal_jobs(result)) == (3, read_count)


def test_journal_v1_loads(tmp_path):
    outcomes = Journal(JOURNAL_V1_DIRECTORY).read_results()
    fresh = fit_with_selection(TWO_SUBSETS, cv=2).result
    assert {(outcome.key, outcome.fold): outcome.risk for outcome in outcomes} == pytest.approx(
        {
            (TWO_SUBSETS.key(candidate), fold): fresh.fold_risks[row, fold]
            for row, candidate in enumerate(TWO_SUBSETS)
            for fold in (0, 1)
        },
        rel=1e-3,
    )
    newer = shutil.copytree(JOURNAL_V1_DIRECTORY, tmp_path / "newer") / "search.json"
    newer.write_text(newer.read_text().replace('"version": 1', '"version": 4'))
    with pytest.raises(ValueError, match="format version 4"):
        fit_with_selection(TWO_SUBSETS, cv=2, journal=newer.parent)
    with pytest.raises(ValueError, match="must name a directory"):
        fit_with_selection(TWO_SUBSETS, journal=newer)


def test_journal_compares_modules_from_build(tmp_path):
    def run_search(lr):
        return fit_with_selection(
            lb.Candidates([2, 4]), build=lambda width: Regressor(width, lr=lr), journal=tmp_path
        )

    run_search(0.1)
    assert count_journal_jobs(run_search(0.1).result) == 6
    with pytest.raises(ValueError, match="differs in its hyperparameters"):
        run_search(0.2)


def test_journal_compares_untrained_tensors(tmp_path):
    def create_module(weight=1.0, frozen=0.5):
        module = build_seeded()
        module.criterion = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(weight))
        module.memory = torch.nn.LSTM(1, 1)
        module.net[2].bias.requires_grad_(False).fill_(frozen)
        return module

    fit_with_selection(TWO_SUBSETS, create_module(), journal=tmp_path)
    assert count_journal_jobs(fit_with_selection(TWO_SUBSETS, create_module(), journal=tmp_path).result) == 6
    for other in (create_module(weight=9.0), create_module(frozen=2.0)):
        with pytest.raises(ValueError, match="differs in its hyperparameters"):
            fit_with_selection(TWO_SUBSETS, other, journal=tmp_path)


PROGRAM = """
import torch, torch.nn.functional as F
from tests.tuning.helpers.models import Regressor

SCALE, CONFIG, CALLS = 1.0, {"power": 2, "folder": "a"}, []

WEIGHTS, PENALTY, EXTRA = torch.tensor([3.0]), torch.nn.HuberLoss(delta=0.25), {"beta": 0.75}

class Settings:
    gain = 1.5

def distance(outputs, target, *, floor=0.125):
    outputs = outputs * WEIGHTS * Settings.gain + floor + PENALTY(outputs, target)
    outputs = outputs + F.softplus(outputs, **EXTRA)
    return (outputs - target).abs() ** CONFIG["power"]

class Squash(torch.nn.Module):
    def forward(self, x):
        return x.tanh()

class Module(Regressor):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.net[1] = Squash()
        self.gain = 7

    def training_step(self, batch, batch_idx):
        CALLS.append(batch_idx)
        return F.mse_loss(self(batch[0]) + self.shift, batch[1]) * SCALE

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

scoring = {"loss": lambda outputs, target: distance(outputs, target)}
"""


def search_with_program(source, directory, origin="file"):
    namespace = run_program(source, origin)
    return fit_with_selection(
        TWO_SUBSETS, build_seeded(namespace["Module"]), journal=directory, **namespace["scoring"]
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("optim.SGD", "optim.RMSprop"),
        ("F.mse_loss", "F.l1_loss"),
        ("x.tanh()", "x.relu()"),
        ("floor=0.125", "floor=0.5"),
        ("[3.0]", "[4.0]"),
        ("delta=0.25", "delta=0.5"),
        ("0.75", "0.5"),
        ("gain = 1.5", "gain = 2.5"),
        ("= 1.0", "= 2.0"),
        ("shift = 0.0", "shift = 0.5"),
        ('"power": 2', '"power": 1'),
        ("(outputs - target)", "(outputs + target)"),
    ],
)
@pytest.mark.parametrize("origin", ["file", "string"])
@pytest.mark.slow
def test_journal_detects_code_change(old, new, origin):
    search_with_program(PROGRAM, "journal", origin)
    with pytest.raises(ValueError, match="differs in its code"):
        search_with_program(PROGRAM.replace(old, new), "journal", origin)


@pytest.mark.parametrize("origin", ["file", "notebook", "string"])
def test_journal_detects_change_after_first_steps(origin):
    source = PROGRAM.replace("* SCALE", "* (SCALE if self.global_step < 4 else 2)")
    search_with_program(source, "journal", origin)
    with pytest.raises(ValueError, match="differs in its code"):
        search_with_program(source.replace("else 2", "else 0"), "journal", origin)


class ReadsScale(Regressor):
    def training_step(self, batch, batch_idx):
        from scale_helper import SCALE

        offset = float(Path("offset.txt").read_text())
        return super().training_step((batch[0] + offset, batch[1]), batch_idx) * SCALE


@pytest.mark.parametrize(("name", "text"), [("offset.txt", "0.5"), ("scale_helper.py", "SCALE = -1.0")])
def test_journal_detects_changed_file_or_lazy_import(name, text, tmp_path, monkeypatch):
    def run_search():
        try:
            return fit_with_selection(TWO_SUBSETS, build_seeded(ReadsScale), journal="journal").result
        finally:
            sys.modules.pop("scale_helper", None)

    Path("offset.txt").write_text("0")
    Path("scale_helper.py").write_text("SCALE = 1")
    monkeypatch.syspath_prepend(Path.cwd())
    run_search()
    assert count_journal_jobs(run_search()) == 6
    Path(name).write_text(text)
    with pytest.raises(ValueError, match="imports or reads. For example, the loss in step 1 changed"):
        run_search()


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["file", "string"])
def test_journal_resumes_with_unseeded_noise(origin):
    noise = "torch.tensor(np.random.default_rng().normal(size=3)).float()"
    source = "import numpy as np" + PROGRAM.replace("self(batch[0])", f"self(batch[0] + {noise})")
    expected = get_fold_risks(search_with_program(source, "journal", origin))
    assert get_fold_risks(search_with_program(source, "journal", origin)) == expected
    with pytest.raises(ValueError, match="differs in its code"):
        search_with_program(source.replace("0.1)", "0.09)"), "journal", origin)


def test_discard_new_results_keeps_earlier_jobs():
    first, second = (JobResult(key, 0, 0.5, None, False, "trainer", "") for key in "ab")
    journal = Journal("journal")
    journal.open(Fingerprint({"space": "0"}), 3, None)
    journal.record_results([first])
    journal.open(Fingerprint({"space": "0"}), 3, None)
    Journal("journal").record_results([second])
    assert len(journal.read_results()) == 2
    journal.discard_new_results()
    assert Journal("journal").open(Fingerprint({"space": "0"}), 3, None) == [first]


def test_discard_new_results_frees_new_journal():
    journal = Journal("journal")
    journal.open(Fingerprint({"space": "0"}), 3, None)
    journal.record_results([JobResult("a", 0, 0.5, None, False, "trainer", "")])
    journal.discard_new_results()
    assert Journal("journal").open(Fingerprint({"space": "1"}), 3, None) == []


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_released_journal_is_rejected_only_if_inherited_callback_changes_scores(release):
    def halve_weights(trainer, module):
        module.layers[0].weight.data *= 0.5

    directory = shutil.copytree(Path(program.__file__).parent / release / "subsets_journal", "journal")
    with pytest.raises(ValueError, match="was run again on fold"):
        program.fit(
            "subsets", pl.callbacks.LambdaCallback(on_train_epoch_end=halve_weights), journal=directory
        )
    assert json.loads(Path(directory, "search.json").read_text())["version"] < 3
    harmless_callback = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: None)
    assert count_journal_jobs(program.fit("subsets", harmless_callback, journal=directory)[1].result) == 4
    assert json.loads(Path(directory, "search.json").read_text())["version"] == 3


def test_journal_detects_step_change(tmp_path):
    fit_with_selection(
        TWO_SUBSETS, journal=tmp_path, step=lambda module, batch: (module(batch[0]) - batch[1]).abs()
    )
    with pytest.raises(ValueError, match="differs in its code"):
        fit_with_selection(
            TWO_SUBSETS, journal=tmp_path, step=lambda module, batch: (module(batch[0]) - batch[1]).square()
        )


@pytest.mark.parametrize("origin", ["file", "string"])
def test_journal_ignores_comments_and_unread_values(origin):
    search_with_program(PROGRAM, "journal", origin)
    edited_program = PROGRAM.replace("    shift =", "    # A comment.\n\n    shift =").replace(
        '"a"}, []', '"b"}, [3]'
    )
    assert count_journal_jobs(search_with_program(edited_program, "journal", origin).result) == 6


def test_journal_detects_changed_initial_weights_and_rows(tmp_path):
    rows = create_dataset(2000)
    fit_with_selection(TWO_SUBSETS, None, data.DataLoader(rows, 1000), journal=tmp_path)
    with pytest.raises(ValueError, match="differs in its starting weights.*Seed before"):
        fit_with_selection(TWO_SUBSETS, Regressor(), data.DataLoader(rows, 1000), journal=tmp_path)
    for row in (0, 777, 1999):
        x, y = (tensor.clone() for tensor in rows.tensors)
        y[row] += 1
        with pytest.raises(ValueError, match=r"differs in its (data|rows)\."):
            fit_with_selection(
                TWO_SUBSETS, None, data.DataLoader(data.TensorDataset(x, y), 1000), journal=tmp_path
            )


def claim_directories(directories, search_index, barrier, accepted):
    for directory in directories:
        barrier.wait()
        try:
            Journal(directory).open(Fingerprint({"space": str(search_index)}), 3, None)
            accepted.put(directory.name)
        except ValueError as error:
            assert "belongs to another search" in str(error)  # noqa: PT017


@pytest.mark.slow
def test_exactly_one_concurrent_search_claims_directory(tmp_path):
    context, directories = multiprocessing.get_context("fork"), [tmp_path / str(index) for index in range(40)]
    barrier, accepted = context.Barrier(3), context.SimpleQueue()
    searches = [
        context.Process(target=claim_directories, args=(directories, index, barrier, accepted))
        for index in range(3)
    ]
    for process in searches:
        process.start()
    for process in searches:
        process.join(60)
    assert [process.exitcode for process in searches] == [0] * 3
    names = []
    while not accepted.empty():
        names.append(accepted.get())
    assert sorted(names) == sorted(directory.name for directory in directories)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"risk": -0.5}, "-0.5 is not a possible risk"),
        ({"risk": float("nan")}, "nan is not a possible risk"),
        ({"risk": "0.1"}, "'0.1' is not a possible risk"),
        ({"risk": None}, "neither a risk nor an error"),
        ({"fold": 3}, "no fold 3"),
        ({"extra": 1}, "one too many"),
        ({"risk": 0.001}, "it has been edited"),
    ],
)
@pytest.mark.slow
def test_corrupt_job_file_is_rejected_until_deleted(change, message, tmp_path):
    options = {"journal": tmp_path, "loss_range": (0, 1), "clip": True}
    expected = get_fold_risks(fit_with_selection(TWO_SUBSETS, **options))
    (path,) = tmp_path.glob("jobs-*")
    document = json.loads(path.read_text())
    document["jobs"][0].update(change)
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=f"{message}.* Delete that file"):
        fit_with_selection(TWO_SUBSETS, **options)
    path.unlink()
    assert get_fold_risks(fit_with_selection(TWO_SUBSETS, **options)) == expected


def copy_released_journal():
    return shutil.copytree(Path(program.__file__).parent / "0.1.0" / "grid_journal", "journal")


@pytest.mark.slow
def test_journal_v1_tracks_code_after_next_run(monkeypatch):
    directory = copy_released_journal()
    assert count_journal_jobs(program.fit("grid", journal=directory)[1].result) == 4
    assert count_journal_jobs(program.fit("grid", journal=directory)[1].result) == 8
    monkeypatch.setattr(
        program.Network, "configure_optimizers", lambda self: torch.optim.RMSprop(self.parameters())
    )
    with pytest.raises(ValueError, match="differs in its code"):
        program.fit("grid", journal=directory)


def test_journal_v1_with_different_scored_function_is_rejected(monkeypatch):
    def normalizing_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self(batch[0] * 3 + 1), batch[1])

    monkeypatch.setattr(program.Network, "validation_step", normalizing_step)
    with pytest.raises(ValueError, match="differs in its settings"):
        program.fit("grid", journal=copy_released_journal())
