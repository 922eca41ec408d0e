"""Tests that an interval is reported only if the initial weights are independent of the training rows."""

import copy

import pytest
import torch
from torch import nn

import lightning_bounds as lb
from lightning_bounds.tuning.candidates._random_stream import RandomStream
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    fit_with_selection,
    pl,
)

BOUNDED_LOSS = {"loss_range": (0, 1), "clip": True}
SPACES = pytest.mark.parametrize("space", [lb.Subsets(3, always=[0, 2]), lb.Grid(lr=[0.01, 0.1])])


@pytest.fixture
def checkpoint():
    trainer = pl.Trainer(**QUIET_TRAINER, max_epochs=1, limit_val_batches=0)
    trainer.fit(build_seeded(), create_loader())
    trainer.save_checkpoint("trained.ckpt")


def load_trained_weights():
    return torch.load("trained.ckpt", weights_only=True)["state_dict"]


def create_pretrained_module(**options):
    module = Regressor()
    module.load_state_dict(load_trained_weights(), **options)
    return module


class LoadsInConstructor(Regressor):
    def __init__(self, lr=0.1, pretrained=True):
        super().__init__(lr=lr)
        if pretrained:
            self.load_state_dict(load_trained_weights())


class LoadsInSetup(Regressor):
    def setup(self, stage):
        self.load_state_dict(load_trained_weights())


class LoadsAtFitStart(Regressor):
    def on_fit_start(self):
        self.load_state_dict(load_trained_weights())


class LoadsAtTrainStart(Regressor):
    def on_train_start(self):
        self.load_state_dict(load_trained_weights())


class LoadsInCallback(Regressor):
    def configure_callbacks(self):
        return pl.callbacks.LambdaCallback(
            setup=lambda _, module, stage: module.load_state_dict(load_trained_weights())
        )


def copy_through_data(module, rows=slice(None)):
    module.net[0].weight.data[rows] = load_trained_weights()["net.0.weight"][rows]
    return module


class LoadsInSecondEpoch(Regressor):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            copy_through_data(self)


class LoadsSomeRowsInSetup(Regressor):
    def setup(self, stage):
        copy_through_data(self, slice(2))


class LoadsInStep(Regressor):
    def training_step(self, batch, batch_idx):
        if self.global_step == 0:
            copy_through_data(self)
        return super().training_step(batch, batch_idx)


class TrainsInConstructor(Regressor):
    def __init__(self, lr=0.1):
        super().__init__(lr=lr)
        x, y = create_dataset().tensors
        nn.functional.mse_loss(self(x), y).backward()
        self.configure_optimizers().step()
        self.zero_grad()


class OrthogonalInitialization(Regressor):
    def __init__(self, lr=0.1):
        super().__init__(lr=lr)
        self.register_buffer("table", torch.arange(5.0))
        for layer in self.net[::2]:
            nn.init.orthogonal_(layer.weight)
            nn.init.zeros_(layer.bias)


class ClipsWeights(Regressor):
    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].weight.data.clamp_(-0.2, 0.2)


def create_between_draws(create_module):
    torch.randn(300_001)
    module = create_module()
    torch.randperm(100)
    return module


def create_reinitialized_module():
    module = Regressor()
    nn.init.kaiming_normal_(module.net[0].weight.data)
    module.net[2] = nn.Linear(8, 1)
    return module


class ReinitializesAtTrainStart(Regressor):
    def on_train_start(self):
        nn.init.xavier_uniform_(self.net[2].weight)


class CustomInitialization(Regressor):
    def __init__(self, lr=0.1):
        super().__init__(lr=lr)
        self.scale = nn.Parameter(torch.randn(3))
        self.temperature = nn.Parameter(torch.tensor(0.07))
        nn.init.xavier_uniform_(self.net[0].weight)
        nn.init.constant_(self.net[0].bias, 0.01)


class CreatesLayerInSetup(Regressor):
    def setup(self, stage):
        self.net[2] = nn.Linear(8, 1)


@SPACES
@pytest.mark.usefixtures("checkpoint")
@pytest.mark.parametrize(
    "create_module",
    [
        lambda: Regressor.load_from_checkpoint("trained.ckpt"),
        create_pretrained_module,
        lambda: create_pretrained_module(assign=True),
        lambda: copy.deepcopy(create_pretrained_module()),
        LoadsInConstructor,
        LoadsInSetup,
        LoadsAtFitStart,
        LoadsAtTrainStart,
        LoadsInCallback,
        lambda: copy_through_data(Regressor()),
        lambda: copy_through_data(Regressor(), slice(7, 8)),
        LoadsInSecondEpoch,
        LoadsSomeRowsInSetup,
        LoadsInStep,
        TrainsInConstructor,
    ],
)
@pytest.mark.slow
def test_no_interval_for_loaded_weights(space, create_module):
    result = fit_with_selection(space, create_module(), **BOUNDED_LOSS).result
    assert result.interval is None
    assert "net.0.weight cannot be seen to start from a new random draw" in " ".join(result.notes)


@pytest.mark.usefixtures("checkpoint")
def test_no_interval_for_weights_loaded_by_build_or_axis():
    built = fit_with_selection(
        lb.Candidates([0, 1]),
        build=lambda index: [Regressor, create_pretrained_module][index](),
        **BOUNDED_LOSS,
    )
    by_axis = fit_with_selection(
        lb.Grid(pretrained=[False, True]), LoadsInConstructor(pretrained=False), **BOUNDED_LOSS
    )
    assert built.result.interval is by_axis.result.interval is None


def test_interval_for_new_grid_layers():
    assert fit_with_selection(lb.Grid(width=[2, 6]), **BOUNDED_LOSS).result.interval is not None


@SPACES
@pytest.mark.parametrize(
    "create_module",
    [
        Regressor,
        CustomInitialization,
        CreatesLayerInSetup,
        ReinitializesAtTrainStart,
        lambda: Regressor().float(),
        lambda: copy.deepcopy(Regressor()),
        lambda: create_between_draws(Regressor),
        lambda: create_between_draws(CustomInitialization),
        OrthogonalInitialization,
        ClipsWeights,
        create_reinitialized_module,
    ],
)
@pytest.mark.slow
def test_interval_for_random_initial_weights(space, create_module):
    # An odd number of small normal draws leaves one cached in the generator, which a replay does not have.
    torch.manual_seed(1)
    assert fit_with_selection(space, create_module(), **BOUNDED_LOSS).result.interval is not None


@pytest.mark.parametrize("build", [Regressor, lambda width: build_seeded(width=width), None])
def test_interval_for_built_and_listed_modules(build):
    space = lb.Candidates([2, 6] if build else [build_seeded(width=6), build_seeded(width=2)])
    assert fit_with_selection(space, Regressor(), build=build, **BOUNDED_LOSS).result.interval is not None


@pytest.mark.usefixtures("checkpoint")
def test_no_interval_for_one_loaded_candidate_among_many():
    def build(index):
        return copy_through_data(Regressor()) if index == 17 else Regressor()

    assert fit_with_selection(lb.Candidates(range(20)), build=build, **BOUNDED_LOSS).result.interval is None


def test_no_interval_for_buffer_fitted_to_rows():
    module = OrthogonalInitialization()
    module.table.data.copy_(create_dataset().tensors[1][:5])
    result = fit_with_selection(lb.Grid(lr=[0.01, 0.1]), module, **BOUNDED_LOSS).result
    assert "table cannot be seen to start from a new random draw" in " ".join(result.notes)


def test_no_interval_for_memorized_labels():
    """The labels are noise, so no model has a risk below 1, although these weights score 0 on every fold."""
    x, y = torch.eye(600), torch.randn(600).sign()
    module = Regressor(inputs=600, lr=0.0)
    module.net = nn.Sequential(nn.Linear(600, 1, bias=False))
    module.net[0].weight.data.copy_(y)
    train = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 100)
    result = fit_with_selection(
        lb.Grid(lr=[0.0, 1e-6]), module, train, natural_repeats=True, **BOUNDED_LOSS
    ).result
    assert (result.score, result.interval) == (0, None)


@pytest.mark.parametrize("skipped_count", [0, 5, 2**18 - 3, 2**19 + 1])
@pytest.mark.parametrize("initialize", [nn.init.xavier_uniform_, nn.init.kaiming_normal_])
def test_stream_locates_only_exact_draws(skipped_count, initialize):
    torch.manual_seed(7)
    torch.rand(skipped_count)
    weight = initialize(torch.empty(16, 10))
    stream, edited = RandomStream.capture(), weight.clone()
    edited[-1, -1] += 1e-4
    assert stream.end_position == skipped_count + 160
    assert stream.locate_tensors({"weight": weight, "edited": edited}) == {"weight": skipped_count}
