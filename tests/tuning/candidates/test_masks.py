"""Tests that masked weights stay exactly zero and tied weights exactly equal."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

import lightning_bounds as lb
from lightning_bounds.tuning.candidates._masks import WeightMask
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    fit_with_selection,
    pl,
)

TIED = lb.Partitions(3, together=[(0, 2)], min_blocks=2)
MASKED = lb.Subsets(3, always=[0, 2], max_size=2)


class WeightRecorder(pl.Callback):
    def __init__(self):
        self.weights = []

    def on_train_batch_start(self, trainer, module, *_):
        self.weights.append(module.net[0].weight.detach().clone())

    on_train_batch_end = on_validation_start = on_train_batch_start


class NoisySGD(torch.optim.SGD):
    """Optimizer that updates every weight regardless of its gradient, as Muon's orthogonalization can."""

    def step(self, closure):
        loss = super().step(closure)
        for weight in self.param_groups[0]["params"]:
            weight.data += 0.01 * torch.randn_like(weight)
        return loss


class CustomOptimizerRegressor(Regressor):
    def __init__(self, optimizer_class):
        super().__init__()
        self.optimizer_class = optimizer_class

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=0.01)


class ManualOptimizationRegressor(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(F.mse_loss(self(batch[0]), batch[1]))
        self.optimizers().step()


@pytest.mark.parametrize("space", [MASKED, TIED])
@pytest.mark.parametrize(
    "create_module",
    [
        Regressor,
        ManualOptimizationRegressor,
        lambda: CustomOptimizerRegressor(NoisySGD),
        lambda: CustomOptimizerRegressor(torch.optim.LBFGS),
    ],
    ids=["adam", "manual", "mixing", "lbfgs"],
)
@pytest.mark.slow
def test_masks_and_ties_hold_throughout_refit(space, create_module):
    recorder, module = WeightRecorder(), build_seeded(create_module)
    layer = module.net[0]
    fit_with_selection(space, module, create_loader(32), create_loader(16), callbacks=[recorder], cv=2)
    assert module.net[0] is layer
    assert not torch.equal(recorder.weights[0], recorder.weights[-1])
    for weight in recorder.weights:
        assert not weight[:, 1].any() if space is MASKED else torch.equal(weight[:, 0], weight[:, 2])


@pytest.mark.parametrize("seed", range(20))
def test_projection_matches_reference_and_is_idempotent(seed):
    torch.manual_seed(seed)
    weight = torch.randn(2, 4, 7, *[3] * (seed % 3))
    labels = torch.randint(4, (2, 7))
    blocks = [[(row == label).nonzero()[:, 0].tolist() for label in row.unique()] for row in labels]
    tied = WeightMask.stack([WeightMask.from_partition("w", 7, job_blocks) for job_blocks in blocks]).project(
        weight
    )
    for job, job_blocks in enumerate(blocks):
        assert torch.equal(WeightMask.from_partition("w", 7, job_blocks).project(tied[job]), tied[job])
        for block in job_blocks:
            mean = weight[job][:, block].mean(1, keepdim=True)
            assert torch.allclose(tied[job][:, block], mean, atol=1e-6)
        masked = WeightMask.from_subset("w", 7, job_blocks[0]).project(weight[job])
        assert torch.equal(masked[:, job_blocks[0]], weight[job][:, job_blocks[0]])
        assert masked.count_nonzero() == masked[:, job_blocks[0]].numel()


def test_weight_averaging_keeps_mask_and_requires_callback_order():
    recorder = WeightRecorder()
    module = fit_with_selection(
        MASKED, None, create_loader(), create_loader(), callbacks=[pl.callbacks.WeightAveraging(), recorder]
    ).module
    assert not any(weight[:, 1].any() for weight in [*recorder.weights, module.net[0].weight])
    trainer = pl.Trainer(
        **QUIET_TRAINER, max_epochs=1, callbacks=[pl.callbacks.WeightAveraging(), lb.ModelSelection(MASKED)]
    )
    with pytest.raises(ValueError, match="Put ModelSelection ahead"):
        trainer.fit(build_seeded(), create_loader())


def test_convolution_channels_as_variables():
    module = build_seeded()
    module.net = nn.Sequential(nn.Conv2d(3, 2, 2), nn.Flatten(), nn.Linear(2, 1))
    x, y = create_dataset().tensors
    images = data.TensorDataset(x[:, :, None, None].expand(-1, -1, 2, 2), y)
    selection = fit_with_selection(lb.Subsets(3, max_size=2), module, data.DataLoader(images, 8))
    assert selection.result.best == (0, 2)
    assert not module.net[0].weight[:, 1].any()
