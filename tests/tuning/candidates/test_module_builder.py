"""Tests that each `Grid` candidate equals the module that the user would have built with its values."""

import copy

import pytest
import torch
from torch import nn
from torch.utils import data

import lightning_bounds as lb
from tests.tuning.helpers import module_variants
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    InitialWeightRecorder,
    Regressor,
    build_seeded,
    create_dataset,
    cross_validate_manually,
    fit_with_selection,
    pl,
)


class TransferModule(pl.LightningModule):
    def __init__(self, backbone, width=4, lr=0.03, ignore=()):
        super().__init__()
        self.save_hyperparameters(ignore=list(ignore))
        self.backbone = backbone
        self.net = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 1))

    def forward(self, x):
        return self.net(self.backbone(x))[:, 0]

    training_step, configure_optimizers = Regressor.training_step, Regressor.configure_optimizers


@pytest.mark.filterwarnings("ignore:Attribute 'backbone'")
@pytest.mark.parametrize("source", ["hparams", "build"])
def test_each_job_starts_from_copy_of_pretrained_weights(source):
    backbone = nn.Linear(3, 3)
    module = TransferModule(backbone, ignore=["backbone"] if source == "build" else [])
    nn.init.eye_(backbone.weight)
    backbone.bias.requires_grad_(False)
    build = (lambda candidate: TransferModule(backbone, **candidate)) if source == "build" else None
    InitialWeightRecorder.starts.clear()
    recorder_settings = {"callbacks": [InitialWeightRecorder()]}
    fit_with_selection(
        lb.Grid(width=[2, 5]), module, build=build, fold_trainer=recorder_settings, **recorder_settings
    )
    assert len(InitialWeightRecorder.starts) == 7
    for start in InitialWeightRecorder.starts:
        assert torch.equal(start["backbone.weight"][0], torch.eye(3))
        assert not start["backbone.bias"][1]
    assert not torch.equal(module.backbone.weight, torch.eye(3))


class ScaledRegressor(Regressor):
    def __init__(self, width=8, lr=0.1):
        super().__init__(width, lr=lr)
        self.register_buffer("scale", None)
        self.squash, self.last = nn.LeakyReLU(), nn.Tanh()

    def forward(self, x):
        x = self.squash(x if self.scale is None else x * self.scale)
        return getattr(self, "last", nn.Identity())(super().forward(x))


def create_edited_module(**values):
    module = build_seeded(ScaledRegressor, **values)
    module.net[1] = nn.Softplus()
    module.squash.negative_slope = 0.7
    module.scale = torch.tensor([2.0, 1.0, 0.5])
    module.example_input_array = torch.zeros(1, 3)
    del module.last
    return module


def test_grid_keeps_edits_made_after_construction():
    selection = fit_with_selection(lb.Grid(lr=[0.01, 0.1]), create_edited_module())
    expected = [cross_validate_manually(create_edited_module(lr=lr), create_dataset()) for lr in (0.01, 0.1)]
    assert selection.result.fold_risks.tolist() == [pytest.approx(row, rel=1e-4) for row in expected]
    with pytest.raises(ValueError, match="is not as the constructor makes it.*build="):
        fit_with_selection(lb.Grid(width=[3]), create_edited_module())


def test_edited_layer_changed_by_axis_requires_build():
    module = build_seeded()
    module.net.append(nn.Softplus())
    with pytest.raises(ValueError, match=r"net\.3\S* is not as the constructor makes it.* build="):
        fit_with_selection(lb.Grid(depth=[2]), module)


def test_misspelled_axis_is_rejected_despite_kwargs():
    class Tolerant(Regressor):
        def __init__(self, width=8, **unused):
            super().__init__(width)

    with pytest.raises(ValueError, match=r"'widht', but Tolerant takes \['width'"):
        fit_with_selection(lb.Grid(widht=[2, 16]), Tolerant())


def fit_without_selection(module, rows):
    pl.Trainer(**QUIET_TRAINER, max_epochs=2).fit(module, data.DataLoader(rows, 16))
    return module


def build_and_edit(module_class, edit, seed, **values):
    torch.manual_seed(seed)
    module = module_class(**values)
    edit(module)
    return module


@pytest.mark.slow
@pytest.mark.parametrize("module_class", module_variants.MODULE_CLASSES)
@pytest.mark.parametrize(
    ("axes", "edit", "seed"),
    [
        ({"lr": [0.001, 0.1]}, module_variants.leave_unchanged, 5),
        ({"lr": [0.001, 0.1]}, module_variants.replace_layer, 6),
        ({"lr": [0.001, 0.1]}, module_variants.add_forward_hook, 7),
        ({"width": [2, 5], "lr": [0.1]}, module_variants.leave_unchanged, 0),
        ({"width": [2, 5]}, module_variants.freeze_head_bias, 0),
    ],
)
@pytest.mark.slow
def test_jobs_and_refit_match_manually_built_module(module_class, axes, edit, seed):
    rows, split = create_dataset(), (range(40), range(40, 61))
    selection = fit_with_selection(
        lb.Grid(axes), build_and_edit(module_class, edit, seed), cv=[split, split[::-1]]
    )
    assert not selection.result.errors
    x, y = rows[40:]
    for candidate, scores in zip(selection.result.nodes, selection.result.fold_risks, strict=True):
        trained = fit_without_selection(
            build_and_edit(module_class, edit, seed, **candidate), data.Subset(rows, split[0])
        ).eval()
        assert scores[0] == pytest.approx((trained(x) - y).square().mean().item(), rel=1e-4)
    reference = fit_without_selection(build_and_edit(module_class, edit, seed, **selection.result.best), rows)
    assert selection.module.hparams == reference.hparams == selection.module.hparams_initial
    torch.testing.assert_close(selection.module.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    "module_class",
    [
        module_variants.StoredParameterGroups,
        module_variants.LatePenalty,
        module_variants.ClosureReferences,
        module_variants.AnnotatedWeights,
    ],
)
@pytest.mark.slow
def test_full_mask_matches_unmasked_fit(module_class):
    split, (x, y) = (range(40), range(40, 61)), create_dataset()[40:]
    selection = fit_with_selection(lb.Subsets(3, always=[0, 2]), build_seeded(module_class), cv=[split])
    trained = fit_without_selection(build_seeded(module_class), data.Subset(create_dataset(), split[0]))
    assert selection.result.fold_risks[-1, 0] == pytest.approx(
        (trained(x) - y).square().mean().item(), rel=1e-4
    )


class PretrainedModule(module_variants.BaseModule):
    def __init__(self, width=4, gain=1.0, teacher=False, lr=0.05):
        super().__init__(width, lr)
        self.save_hyperparameters()
        self.after = nn.Linear(3, 3)  # Its initial weights depend on the RNG state, and so on `width`.
        nn.init.normal_(self.after.bias, std=gain)
        self.teacher = copy.deepcopy(self.after) if teacher else None

    def forward(self, x):
        return super().forward(self.after(x))


def test_loaded_weights_are_kept_unless_shape_or_initialization_changes():
    def get_initial_weights(**candidate):
        module = PretrainedModule()
        module.after.load_state_dict({"weight": torch.eye(3), "bias": torch.full((3,), 9.0)})
        module.example_input_array, module.classes = torch.zeros(1, 3), ["a"]
        InitialWeightRecorder.starts.clear()
        fit_with_selection(
            lb.Grid({name: [value] for name, value in candidate.items()}),
            module,
            callbacks=[InitialWeightRecorder()],
        )
        assert (module.example_input_array.shape, module.classes) == ((1, 3), ["a"])
        return {name: value for name, (value, _) in InitialWeightRecorder.starts[0].items()}

    wider = get_initial_weights(width=7)
    assert torch.equal(wider["after.weight"], torch.eye(3))
    assert wider["after.bias"].tolist() == [9.0] * 3
    smaller = get_initial_weights(gain=0.01)
    assert torch.equal(smaller["after.weight"], torch.eye(3))
    assert smaller["after.bias"].abs().max() < 0.1
    assert torch.equal(get_initial_weights(teacher=True)["teacher.weight"], torch.eye(3))


def test_settings_only_candidate_keeps_original_layers():
    module = build_seeded()
    layer = module.net[0]
    assert fit_with_selection(lb.Grid(lr=[0.001, 0.05]), module).module.net[0] is layer


def test_untransferable_edits_are_rejected_before_any_job():
    frozen, overridden = build_seeded(), build_seeded(module_variants.DerivedAttributes)
    frozen.net[0].requires_grad_(False)
    overridden.floor = 0.5
    InitialWeightRecorder.starts.clear()
    for space, module, name in [
        (lb.Grid(depth=[1, 2]), frozen, "net.0"),
        (lb.Grid(lr=[0.05, 0.1]), overridden, "floor"),
    ]:
        with pytest.raises(ValueError, match=f"{name}.* is not as the constructor makes it.*build="):
            fit_with_selection(space, module, fold_trainer={"callbacks": [InitialWeightRecorder()]})
    assert not InitialWeightRecorder.starts


class UnfreezeCallback(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_finetuning_callback_applies_to_folds_in_either_order(order):
    class FinetunedModule(module_variants.BaseModule):
        def get_parameter_groups(self):
            return [weight for weight in self.parameters() if weight.requires_grad]

    def fit(module, rows, *callbacks):
        pl.Trainer(**QUIET_TRAINER, max_epochs=2, callbacks=list(callbacks)).fit(
            module, data.DataLoader(rows, 16)
        )
        return module

    selection = lb.ModelSelection(
        lb.Grid(lr=[0.001, 0.1]), loss="squared_error", cv=[(range(40), range(40, 61))]
    )
    module, (x, y) = (
        fit(build_seeded(FinetunedModule), create_dataset(), *[selection, UnfreezeCallback()][::order]),
        create_dataset()[40:],
    )
    in_fold = fit(
        build_seeded(FinetunedModule, **selection.result.best),
        data.Subset(create_dataset(), range(40)),
        UnfreezeCallback(),
    )
    assert selection.result.risk == pytest.approx((in_fold(x) - y).square().mean().item(), rel=1e-4)
    torch.testing.assert_close(
        module.state_dict(),
        fit(
            build_seeded(FinetunedModule, **selection.result.best), create_dataset(), UnfreezeCallback()
        ).state_dict(),
    )


def test_lazy_layers_before_and_after_materialization():
    class LazyModule(module_variants.BaseModule):
        def customize(self):
            self.body.insert(1, nn.LazyBatchNorm1d())

    assert not fit_with_selection(lb.Grid(lr=[0.01, 0.1]), build_seeded(LazyModule)).result.errors
    materialized = build_seeded(LazyModule)
    materialized(torch.randn(2, 3))
    for module in (build_seeded(LazyModule), materialized):
        selection = fit_with_selection(lb.Grid(width=[6]), module)
        assert selection.result.fold_risks[0] == pytest.approx(
            cross_validate_manually(create_materialized_module(), create_dataset()), rel=1e-4
        )


def create_materialized_module():
    module = build_seeded(module_variants.BaseModule, 6)
    module.body.insert(1, nn.BatchNorm1d(6))
    return module
