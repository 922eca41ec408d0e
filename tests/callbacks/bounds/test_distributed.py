import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lightning_bounds as lb
from tests.callbacks.bounds import repeated_runs, sharded, two_ranks
from tests.callbacks.bounds.helpers import TRAIN, VAL, Net, make_trainer
from tests.devices import two_ranks as simulated

pytestmark = pytest.mark.slow


def run_script(script, *arguments):
    """Run the module `script` in a subprocess and return the results that its ranks wrote.

    Two-process gloo runs may abort at exit, so success is judged by the output files and not by the exit code.
    """
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[3])}
    process = subprocess.run(
        [sys.executable, script.__file__, *arguments], env=env, capture_output=True, timeout=400
    )
    assert Path("rank0.json").exists(), process.stderr.decode()[-4000:]
    return [json.loads(path.read_text()) for path in sorted(Path().glob("rank*.json"))]


def assert_report_matches(document, expected, columns):
    report = lb.BoundReport.from_dict(document)
    assert report.values == pytest.approx(expected.values)
    for column in columns:
        assert report.cells.to_lists()[column] == expected.cells.to_lists()[column]


def assert_fit_matches_one_process(rank_results):
    model = two_ranks.make_batch_norm_net()
    model.load_state_dict(torch.load("weights0.pt"))
    assert rank_results["validations"] == 2
    expected = lb.evaluate(model, TRAIN, VAL, delta=0.05 / 4, progress=False)
    assert_report_matches(
        rank_results["fit"], expected, ["train_count", "val_count", "interval_count", "examples"]
    )


@pytest.mark.filterwarnings("ignore:.*shuffling enabled")
def test_ddp():
    rank_0, rank_1 = run_script(two_ranks, "ddp")
    assert (rank_0.pop("evaluate"), rank_1.pop("evaluate")) == (None, 101)
    assert rank_0 == rank_1
    assert_fit_matches_one_process(rank_0)
    for name in two_ranks.SCENARIOS:
        has_row_indices = "stream" not in name and "own datasets" not in name and name != "whole batches"
        columns = ["train_count", "val_count", "interval_count"] + ["examples"] * has_row_indices
        assert_report_matches(rank_0[name], two_ranks.validate_scenario(name), columns)
    assert rank_0["metric"] == [two_ranks.compute_metric_values(state) for state in two_ranks.STATE_OPTIONS]
    assert rank_0["tasks"] == {
        name: pytest.approx(two_ranks.validate_task(name)) for name in two_ranks.TASK_NAMES
    }
    slices = lb.BoundReport.from_dict(rank_0["slices"]).slices
    assert slices == two_ranks.validate_scenario("slices").slices
    assert "x[5] > " in slices["rule"][0]
    assert "Every rank reads the same" in rank_0["replicated"]
    assert "Seed the split" in rank_0["unseeded"]


def test_ddp_spawn_returns_reports():
    (rank_results,) = run_script(two_ranks, "ddp_spawn")
    assert_fit_matches_one_process(rank_results)
    assert lb.BoundReport.from_dict(rank_results["fit"]).confusions


@pytest.mark.filterwarnings("ignore:.*shuffling enabled")
@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch has no FSDP2 on a CPU")
def test_fsdp2_matches_single_process():
    rank_0, rank_1 = run_script(sharded)
    assert rank_0 == rank_1
    for name, (module_class, settings, make_val_loader) in sharded.SCENARIOS.items():
        assert rank_0[name]["unchanged"]
        best_weights = torch.load(rank_0[name]["best"]["checkpoint"])["state_dict"]
        for report_name, weights in {"best": best_weights, "final": torch.load(f"{name}0.pt")}.items():
            model, document = module_class(), rank_0[name][report_name]
            model.load_state_dict(weights)
            bounds = lb.GeneralizationBounds(
                train_data=TRAIN, delta=2 * document["share"], max_validations=1, **settings
            )
            make_trainer(bounds).validate(model, make_val_loader(), verbose=False)
            assert_report_matches(
                document, bounds.report, ["train_count", "val_count", "interval_count", "examples"]
            )
    for text, advice in zip(
        rank_0["refusals"], ["sync_batchnorm", "tensor_parallel_size=1", "encoder"], strict=True
    ):
        assert advice in text


def test_two_simulated_gpus_with_nccl_device_checks():
    rank_0, rank_1 = run_script(simulated)
    assert min(rank_0.pop("layers on the device"), rank_1.pop("layers on the device")) > 20
    assert rank_0 == rank_1
    model = Net()
    model.load_state_dict(torch.load("weights0.pt"))
    expected = lb.evaluate(model, TRAIN, VAL, delta=0.05 / 4, progress=False)
    assert_report_matches(rank_0["fit"], expected, ["train_count", "val_count", "examples"])
    assert rank_0["logged"] == pytest.approx(expected.risk_bound)
    assert rank_0["metric"] == [
        simulated.compute_metric_bound(state, "cpu", True) for state in simulated.STATES
    ]


def test_ranks_agree_on_earlier_runs():
    rank_0, rank_1 = run_script(repeated_runs, "ddp")
    assert rank_0 == rank_1
    assert rank_0["shares"] == pytest.approx([0.05 / 2, 0.05 / 2 / 8])
    assert "trained these weights on 200 of" in rank_0["errors"][0]
    assert "has other rows" in rank_0["errors"][1]


def test_ddp_spawn_shares_delta_between_fits():
    (rank_results,) = run_script(repeated_runs, "ddp_spawn")
    assert rank_results["shares"] == pytest.approx([0.05 / 2, 0.05 / 2 / 8])
