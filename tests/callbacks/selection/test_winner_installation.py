"""Tests that the winner is installed in the user's module, and survives checkpoints and later hooks."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import data

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    fit_with_selection,
    get_fold_risks,
    pl,
)

FIXTURES = Path(__file__).parent / "fixtures"
TIED = lb.Partitions(3, together=[(0, 2)], min_blocks=2)
MASKED = lb.Subsets(3, always=[0, 2], max_size=2)


def test_outer_fit_trains_rebuilt_winner():
    selection = fit_with_selection(lb.Grid(width=[1, 6], depth=[2]))
    assert selection.result.best == {"width": 6, "depth": 2}
    reference = build_seeded(width=6, depth=2)
    pl.Trainer(**QUIET_TRAINER, max_epochs=2).fit(reference, create_loader())
    assert selection.module.hparams == reference.hparams
    torch.testing.assert_close(selection.module.state_dict(), reference.state_dict())


class OtherRegressor(Regressor):
    pass


def test_build_may_return_another_class():
    module = fit_with_selection(lb.Candidates([5]), build=lambda width: OtherRegressor(width)).module
    assert (type(module), module.hparams.width, module.net[0].out_features) == (OtherRegressor, 5, 5)


STANDALONE_SCRIPT = """
import sys, lightning, torch
from torch import nn

sys.modules["lightning_bounds"] = None
{source}
for name in sys.argv[1:]:
    x, expected = torch.load(name + ".pt")
    assert torch.equal(Regressor.load_from_checkpoint(name, weights_only=True)(x), expected), name
print("same")
"""


@pytest.mark.slow
def test_checkpoints_load_without_this_package(tmp_path):
    names, x = [], torch.randn(5, 3)
    for index, space in enumerate([lb.Subsets(3), lb.Partitions(3), lb.Grid(width=[3, 5], depth=[2, 3])]):
        selection = fit_with_selection(space)
        names.append(str(tmp_path / f"{index}.ckpt"))
        selection.trainer.save_checkpoint(names[-1])
        torch.save((x, selection.module(x).detach()), names[-1] + ".pt")
    script = STANDALONE_SCRIPT.format(source=inspect.getsource(Regressor).replace("pl.", "lightning."))
    process = subprocess.run(
        [sys.executable, "-c", script, *names], capture_output=True, text=True, cwd=tmp_path
    )
    assert process.stdout == "same\n", process.stderr


class FitCountingRegressor(Regressor):
    count = 0

    def on_fit_start(self):
        FitCountingRegressor.count += 1


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (lb.Subsets(3, always=[0]), {"independent": 0.5}),
        (lb.Grid(width=[1, 6]), {}),
        (
            lb.Candidates([nn.Identity, nn.Tanh]),
            {"build": lambda layer_class: build_seeded(FitCountingRegressor, len(layer_class.__name__))},
        ),
    ],
)
@pytest.mark.slow
def test_resume_restores_winner_without_searching(space, options, tmp_path):
    uninterrupted = fit_with_selection(
        space,
        build_seeded(FitCountingRegressor),
        trainer={"max_epochs": 4},
        fold_trainer={"max_epochs": 2},
        **options,
    )
    first = fit_with_selection(space, build_seeded(FitCountingRegressor), **options)
    first.trainer.save_checkpoint(tmp_path / "half.ckpt")
    FitCountingRegressor.count = 0
    resume = {"ckpt_path": tmp_path / "half.ckpt"}
    torch.load(resume["ckpt_path"], weights_only=True)  # The callback's state must allow weights_only.
    second = fit_with_selection(
        space, FitCountingRegressor(), trainer={"max_epochs": 4}, fit=resume, **options
    )
    assert FitCountingRegressor.count == 1
    assert second.result.best == first.result.best
    assert get_fold_risks(second) == get_fold_risks(first)
    torch.testing.assert_close(second.module.state_dict(), uninterrupted.module.state_dict())


def test_validate_restores_winner_architecture(tmp_path):
    space = lb.Grid(width=[1, 6])
    first = fit_with_selection(space)
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    selection, module = lb.ModelSelection(space), Regressor()
    pl.Trainer(**QUIET_TRAINER, callbacks=[selection]).validate(
        module, create_loader(), ckpt_path=tmp_path / "a.ckpt"
    )
    assert selection.result.best == {"width": 6}
    torch.testing.assert_close(module.state_dict(), first.module.state_dict())


def test_resume_rejects_different_space(tmp_path):
    fit_with_selection(MASKED).trainer.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(ValueError, match="holds the winner of Subsets"):
        fit_with_selection(TIED, fit={"ckpt_path": tmp_path / "a.ckpt"})


def test_callback_state_v1_loads():
    selection = lb.ModelSelection(lb.Subsets(3))
    state = json.loads((FIXTURES / "callback_state_v1.json").read_text())
    selection.load_state_dict(state)
    assert (selection.result.best, selection.result.fold_risks.shape) == ((0, 2), (8, 3))
    with pytest.raises(ValueError, match="format version 99"):
        selection.load_state_dict({**state, "version": 99})


@pytest.mark.parametrize("space", [lb.Subsets(3, always=[0]), lb.Grid(width=[1, 6])])
@pytest.mark.slow
def test_fit_after_lr_find_reuses_search_and_learning_rate(space, tmp_path):
    selection, module = (
        lb.ModelSelection(space, loss="squared_error", cv=2),
        build_seeded(FitCountingRegressor),
    )
    trainer = pl.Trainer(**QUIET_TRAINER, max_epochs=2, callbacks=[selection], default_root_dir=tmp_path)
    finder = pl.tuner.Tuner(trainer).lr_find(
        module, create_loader(batch_size=4), num_training=30, early_stop_threshold=None
    )
    first_result, FitCountingRegressor.count = selection.result, 0
    trainer.fit(module, create_loader())
    assert (FitCountingRegressor.count, selection.result) == (1, first_result)
    assert trainer.optimizers[0].param_groups[0]["lr"] == finder.suggestion()
    if isinstance(space, lb.Subsets):
        assert module.net[0].weight.any(0).tolist() == [column in first_result.best for column in range(3)]


def test_different_module_triggers_new_search():
    selection = fit_with_selection(lb.Grid(width=[2, 4]))
    first = selection.result
    pl.Trainer(**QUIET_TRAINER, max_epochs=1, callbacks=[selection]).fit(
        build_seeded(depth=2), create_loader()
    )
    assert get_fold_risks(selection) != {first.label(row): first.fold_risks[row].tolist() for row in range(2)}


class ConfigureModelRegressor(pl.LightningModule):
    """Regressor that creates its layers in `configure_model`."""

    def __init__(self, width=8, lr=0.1):
        super().__init__()
        self.save_hyperparameters()

    def configure_model(self):
        self.net = Regressor(self.hparams.width).net

    forward, training_step = Regressor.forward, Regressor.training_step
    configure_optimizers = Regressor.configure_optimizers


class LayerOverwritingRegressor(Regressor):
    def configure_model(self):
        self.net = Regressor().net


class LayerReplacingCallback(pl.Callback):
    def setup(self, trainer, module, stage):
        module.net = Regressor(width=9).net


def test_configure_model_gets_winner_and_replaced_layers_raise():
    assert (
        fit_with_selection(lb.Grid(width=[1, 6]), ConfigureModelRegressor()).module.net[0].out_features == 6
    )
    assert not fit_with_selection(MASKED, ConfigureModelRegressor()).module.net[0].weight[:, 1].any()
    with pytest.raises(ValueError, match="replaces the layers in which the candidates differ"):
        fit_with_selection(lb.Grid(width=[1, 6]), LayerOverwritingRegressor())
    with pytest.raises(RuntimeError, match="net.0.weight was replaced after the winner was installed"):
        fit_with_selection(lb.Grid(width=[1, 6]), callbacks=[LayerReplacingCallback()])


@pytest.mark.parametrize("space", [MASKED, lb.Grid(width=[1, 6])])
@pytest.mark.slow
def test_compiled_module_is_searched_eagerly_and_refitted_compiled(space):
    graphs, module = [], build_seeded()
    compiled = torch.compile(module, backend=lambda graph, inputs: graphs.append(graph) or graph)
    torch.compiler.reset()
    selection, eager = fit_with_selection(space, compiled), fit_with_selection(space)
    assert graphs
    assert get_fold_risks(selection) == get_fold_risks(eager)
    torch.testing.assert_close(module.state_dict(), eager.module.state_dict())


def test_global_reference_to_module_is_rejected():
    module = build_seeded()
    module.predict = eval("lambda x: model.net(x)", {"model": module})
    with pytest.raises(ValueError, match="reads the global 'model'"):
        fit_with_selection(MASKED, module)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (lb.Subsets(8), {}, r"has 8 variables, but net.0.weight has the shape \(8, 3\).*'net.2.weight'"),
        (lb.Subsets(3), {"weight": "first"}, "no plain parameter named 'first'"),
        (lb.Grid(lr=[0.1]), {"weight": "net.0"}, "only applies to Subsets and Partitions"),
        (lb.Candidates([1, 2]), {}, "Pass build="),
        (lb.Subsets(3), {"loss": "zero_one", "from_logits": True}, "name a loss"),
        (lb.Subsets(3), {"cv": 100}, "Cannot split 61 rows"),
        (lb.Subsets(3), {"groups": [1, 2]}, "groups has 2 values, but there are 61"),
        (lb.Subsets(3), {"rule": "one_se", "cv": 0.2}, "at least two folds"),
        (lb.Subsets(30), {"search": "exhaustive"}, "1,073,741,824 nodes"),
        (lb.Subsets(3), {"trainer": {"max_epochs": -1}}, "would never end"),
        (lb.Subsets(3), {"seed": None}, "seed must be an integer"),
        (lb.Subsets(3), {"cv": [1, 2]}, "must be a pair"),
        (lb.Subsets(3), {"stacked": "yes"}, "True, False or None"),
    ],
)
def test_invalid_arguments_are_rejected(space, options, message):
    with pytest.raises(ValueError, match=message):
        fit_with_selection(space, **options)


def test_unindexable_training_data_is_rejected():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(create_dataset())

    for train, description in [
        (data.DataLoader(Stream()), "DataLoader over a Stream"),
        ({"a": create_loader(), "b": create_loader()}, "dict"),
    ]:
        with pytest.raises(ValueError, match=f"the training data is a {description}"):
            fit_with_selection(MASKED, None, train)


def test_losing_outer_module_keeps_its_label():
    candidates = [build_seeded(width=1, lr=1e-4), build_seeded(width=16)]
    selection = fit_with_selection(lb.Candidates(candidates), candidates[0])
    assert selection.module.hparams.width == 16
    assert "out_features=16" not in selection.result.label(0)


@pytest.mark.slow
def test_renamed_lightning_locals_allow_fit_but_not_resume(tmp_path, monkeypatch):
    space, run = lb.Grid(width=[1, 6]), pl.Trainer._run
    expected = get_fold_risks(fit_with_selection(space))
    names = tuple(name.replace("ckpt_path", "source") for name in run.__code__.co_varnames)
    monkeypatch.setattr(run, "__code__", run.__code__.replace(co_varnames=names))
    monkeypatch.setattr(
        pl.Trainer, "_run", lambda self, model, ckpt_path, **kwargs: run(self, model, ckpt_path, **kwargs)
    )
    first = fit_with_selection(space)
    assert get_fold_risks(first) == expected
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(RuntimeError, match="cannot see the checkpoint in time"):
        fit_with_selection(space, fit={"ckpt_path": tmp_path / "a.ckpt"})
