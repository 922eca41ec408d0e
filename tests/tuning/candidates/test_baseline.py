"""Tests that the default search scores the baseline candidate (the user's module), even if it is not in the grid."""

import json
import math

import joblib
import numpy as np
import pytest
import torch
from torch import nn

import lightning_bounds as lb
from tests.tuning.candidates.test_axes import (
    EncoderWrapper,
    MinimalModule,
    SplitDataModule,
    create_fixed_optimizer_module,
    create_layers,
)
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    InputDropoutRegressor,
    Regressor,
    build_seeded,
    count_journal_jobs,
    create_dataset,
    create_loader,
    cross_validate_manually,
    fit_with_selection,
    get_fold_risks,
    pl,
)

POOR_GRID = lb.Grid(width=[2, 4, 16], lr=[1e-5, 1e-4])
BASELINE = {"width": 8, "lr": 0.1}


class ActivationRegressor(MinimalModule):
    def __init__(self, activation, lr=0.1):
        super().__init__()
        self.lr = lr
        self.net = Regressor().net
        self.activation = activation
        self.net[1] = activation()


def fit_without_selection(module, data, epochs=2):
    pl.Trainer(**QUIET_TRAINER, max_epochs=epochs).fit(module, data)
    return module.state_dict()


def is_baseline_skipped(result):
    return any("as you gave it was not scored" in note for note in result.notes)


@pytest.mark.parametrize("stacked", [None, False])
def test_baseline_beats_poor_grid_and_is_refitted_unchanged(stacked):
    selection = fit_with_selection(POOR_GRID, max_nodes=4, stacked=stacked)
    result = selection.result
    assert (result.best, len(result.nodes), result.space_size) == (BASELINE, 4, 7)
    assert result.fold_risks[0] == pytest.approx(
        cross_validate_manually(build_seeded(), create_dataset()), rel=1e-4
    )
    torch.testing.assert_close(
        selection.module.state_dict(), fit_without_selection(build_seeded(), create_loader())
    )
    assert not is_baseline_skipped(result)


def test_losing_baseline_counts_in_interval():
    grid = lb.Grid(lr=[0.05, 0.1])
    selection = fit_with_selection(grid, build_seeded(lr=1e-5), max_seconds=600, loss_range=(0, 50))
    result = selection.result
    assert (result.table["node"][-1], len(result.nodes), result.exact) == ({"lr": 1e-5}, 3, True)
    assert result.best in list(grid)
    torch.testing.assert_close(
        selection.module.state_dict(), fit_without_selection(build_seeded(**result.best), create_loader())
    )
    # The union is over three candidates and three possible numbers of folds.
    assert result.margin == pytest.approx(50 * math.sqrt(math.log(2 * 3 * 3 / 0.05) / (2 * 20)))


def test_baseline_appears_in_table_html_and_plots_after_json_round_trip():
    result = fit_with_selection(POOR_GRID, max_nodes=3).result
    stored = lb.SelectionResult.from_dict(json.loads(json.dumps(result.to_dict())))
    for variant in (result, stored):
        assert variant.table["node"][0] == variant.best == BASELINE
        assert "Selected: width=8, lr=0.1 (as given)" in variant.to_html()
        assert "(as given)" in variant.plot().get_suptitle()
        assert "(as given)" in variant.plot("complexity").axes[0].get_title()
        boxes = [text.get_text().replace("\n", " ") for text in variant.plot_hasse(POOR_GRID).axes[0].texts]
        assert len(boxes) == 7
        assert f"width=8, lr=0.1 (as given) {result.risk:.4g}" in boxes


@pytest.mark.parametrize(
    ("grid", "complexity"),
    [
        (lb.Grid(width=[2, 4, 16], lr=[0.01, 0.1]), 1.5 + 1),
        (lb.Grid(width=[16, 32]), -0.5),
        (lb.Grid(lr=[1.0, 0.5, 0.2, 0.01]), 2.5),
        (lb.Grid(lr=[0.5, 0.01, 0.2]), 2.5),
        (lb.Grid(width=[2, 4], complexity=lambda candidate: 5 * candidate["width"]), 40),
        (lb.Grid(width=[2, 4], complexity=lambda candidate: {2: 10, 4: 30}[candidate["width"]]), 30),
    ],
)
def test_baseline_complexity_interpolates_axis_values(grid, complexity):
    assert fit_with_selection(grid, max_nodes=1).result.complexities.tolist() == [complexity]


@pytest.mark.slow
@pytest.mark.parametrize(("values", "best"), [([0.1001, 0.1002], 0.1), ([0.0998, 0.0999], 0.0998)])
def test_one_se_rule_selects_baseline_only_if_simplest(values, best):
    assert fit_with_selection(lb.Grid(lr=values), max_seconds=600, rule="one_se").result.best == {"lr": best}


@pytest.mark.slow
@pytest.mark.parametrize("search", ["halving", "optuna"])
def test_explicit_search_excludes_baseline(search):
    result = fit_with_selection(POOR_GRID, search=search, max_nodes=3).result
    assert all(candidate in list(POOR_GRID) for candidate in result.nodes)
    assert (result.space_size, is_baseline_skipped(result)) == (6, True)


def test_exhaustive_search_excludes_baseline():
    assert fit_with_selection(POOR_GRID).result.nodes == list(POOR_GRID)


def test_baseline_uses_original_optimizer_and_batch_size():
    grid = lb.Grid(lr=[1e-5, 1e-4], batch_size=[32, 64])
    selection = fit_with_selection(grid, build_seeded(create_fixed_optimizer_module), max_nodes=2)
    assert selection.result.best == {"lr": 0.03, "batch_size": 16}
    assert selection.result.fold_risks[0] == pytest.approx(
        cross_validate_manually(build_seeded(create_fixed_optimizer_module), create_dataset()), rel=1e-4
    )
    torch.testing.assert_close(
        selection.module.state_dict(),
        fit_without_selection(build_seeded(create_fixed_optimizer_module), create_loader()),
    )


@pytest.mark.filterwarnings("ignore:The estimated risks may be too low")
def test_baseline_uses_learning_rate_installed_by_earlier_search():
    module = fit_with_selection(lb.Grid(lr=[0.2]), build_seeded(create_fixed_optimizer_module)).module
    assert fit_with_selection(lb.Grid(lr=[0.03, 0.5]), module, max_nodes=1).result.best == {"lr": 0.2}


def test_baseline_distinguishes_functions_with_same_name():
    grid = lb.Grid(activation=[lambda: nn.ReLU(), nn.Sigmoid])
    result = fit_with_selection(
        grid, build_seeded(ActivationRegressor, lambda: nn.Tanh()), max_nodes=1
    ).result
    assert result.fold_risks[0] == pytest.approx(
        cross_validate_manually(build_seeded(), create_dataset()), rel=1e-4
    )


@pytest.mark.slow
def test_baseline_keeps_weights_of_layer_argument():
    def create_module():
        body = nn.Linear(3, 3)
        nn.init.eye_(body.weight)
        return EncoderWrapper(body)

    grid = lb.Grid(body=[nn.Linear(3, 3), nn.Linear(3, 3, bias=False)])
    selection = fit_with_selection(grid, build_seeded(create_module), max_nodes=1)
    assert selection.result.fold_risks[0] == pytest.approx(
        cross_validate_manually(build_seeded(create_module), create_dataset()), rel=1e-4
    )
    torch.testing.assert_close(
        selection.module.state_dict(), fit_without_selection(build_seeded(create_module), create_loader())
    )


def test_placeholder_arguments_do_not_abort_search():
    class PlaceholderModule(MinimalModule):
        def __init__(self, width=None, lr=None):
            super().__init__()
            self.width, self.lr = width, lr

        def setup(self, stage):
            self.net = create_layers(self.width)

    result = fit_with_selection(lb.Grid(width=[2, 4], lr=[0.1]), PlaceholderModule(), max_seconds=600).result
    assert (len(result.nodes), is_baseline_skipped(result)) == (2, True)
    result = fit_with_selection(lb.Grid(lr=[0.05, 0.1]), PlaceholderModule(width=4), max_seconds=600).result
    assert [error.node for error in result.errors] == [{"lr": None}]
    assert result.best["lr"] in (0.05, 0.1)


def test_ambiguous_baseline_value_adds_note():
    class BatchSizeRegressor(Regressor):
        def __init__(self, batch_size=4):
            super().__init__()
            self.save_hyperparameters()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    result = fit_with_selection(
        lb.Grid(batch_size=[8, 32]),
        build_seeded(BatchSizeRegressor),
        create_loader(batch_size=16),
        max_nodes=1,
    ).result
    assert (result.space_size, is_baseline_skipped(result)) == (2, True)


@pytest.mark.slow
def test_checkpoint_restores_baseline_module_and_datamodule(tmp_path):
    grid, path = lb.Grid(width=[2, 4], lr=[1e-5], scale=[0.01, 0.02]), tmp_path / "last.ckpt"
    first = fit_with_selection(grid, build_seeded(), SplitDataModule(seed=1, scale=2.0), max_nodes=2)
    assert first.result.best == {**BASELINE, "scale": 2.0}
    rows = first.trainer.datamodule.train
    train_dataset = torch.utils.data.TensorDataset(*rows[list(range(len(rows)))])
    assert first.result.fold_risks[0] == pytest.approx(
        cross_validate_manually(build_seeded(), train_dataset), rel=1e-4
    )
    first.trainer.save_checkpoint(path)

    options = {"max_nodes": 2, "trainer": {"max_epochs": 3}, "fit": {"ckpt_path": path}}
    resumed = fit_with_selection(grid, build_seeded(width=3, lr=0.5), SplitDataModule(seed=1), **options)
    assert (resumed.result.best, get_fold_risks(resumed)) == (first.result.best, get_fold_risks(first))
    torch.testing.assert_close(
        resumed.module.state_dict(),
        fit_without_selection(build_seeded(), SplitDataModule(seed=1, scale=2.0), 3),
    )

    trainer = pl.Trainer(**QUIET_TRAINER, callbacks=[lb.ModelSelection(grid)])
    metrics = trainer.validate(Regressor(width=3), SplitDataModule(seed=1), ckpt_path=path, verbose=False)
    assert metrics == pl.Trainer(**QUIET_TRAINER).validate(
        first.module, SplitDataModule(seed=1, scale=2.0), verbose=False
    )


@pytest.mark.slow
def test_unserializable_baseline_value_is_read_from_module(tmp_path):
    grid, path = lb.Grid(activation=[nn.ReLU, nn.Sigmoid], lr=[1e-5]), tmp_path / "last.ckpt"
    fit_with_selection(
        grid, build_seeded(ActivationRegressor, nn.Tanh), max_seconds=600
    ).trainer.save_checkpoint(path)
    options = {"max_seconds": 600, "trainer": {"max_epochs": 3}, "fit": {"ckpt_path": path}}
    with pytest.raises(ValueError, match="activation=Tanh, but now it has activation=GELU"):
        fit_with_selection(grid, build_seeded(ActivationRegressor, nn.GELU), **options)
    resumed = fit_with_selection(grid, build_seeded(ActivationRegressor, nn.Tanh), **options)
    assert resumed.result.best == {"activation": nn.Tanh, "lr": 0.1}
    torch.testing.assert_close(
        resumed.module.state_dict(), fit_without_selection(build_seeded(), create_loader(), 3)
    )


@pytest.mark.slow
def test_journal_adds_baseline_and_tracks_its_weights(tmp_path):
    def run_search(module, **options):
        return fit_with_selection(lb.Grid(width=[2, 4]), module, journal=tmp_path, **options).result

    run_search(build_seeded())
    first = run_search(build_seeded(), max_seconds=600)
    assert count_journal_jobs(first) == 6
    second = run_search(build_seeded(), max_seconds=600)
    assert count_journal_jobs(second) == 9
    np.testing.assert_array_equal(*(result.fold_risks[result.ranking] for result in (first, second)))
    # No grid candidate inherits this layer's weights, so the journal stays valid.
    other = build_seeded()
    nn.init.zeros_(other.net[0].weight)
    expected = cross_validate_manually(other, create_dataset())
    result = run_search(other, max_seconds=600)
    assert result.fold_risks[result.nodes.index({"width": 8})] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_workers_score_baseline_like_single_process():
    def run_search(**options):
        return fit_with_selection(
            POOR_GRID, build_seeded(InputDropoutRegressor), max_nodes=2, **options
        ).result

    with joblib.parallel_config("loky"):
        parallel_result = run_search(n_jobs=2)
    assert parallel_result.best == BASELINE
    np.testing.assert_allclose(parallel_result.fold_risks, run_search().fold_risks, rtol=1e-4)
