"""Tests that `VectorizedExecutor` either matches the scores of Trainer jobs or falls back to them."""

import inspect
import multiprocessing
import random
import time
from functools import partial, wraps
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn, optim
from torch.utils import data
from tqdm import tqdm

import lightning_bounds as lb
from lightning_bounds.reporting import _progress_bar as progress_bar
from lightning_bounds.tuning.executors.vectorized import _equivalence_check as equivalence_check
from lightning_bounds.tuning.executors.vectorized import _vectorized_executor as vectorized_executor
from lightning_bounds.tuning.executors.vectorized._equivalence_check import EquivalenceCheck
from lightning_bounds.tuning.executors.vectorized._fallback import FallbackReason, RequiredFeatures
from lightning_bounds.tuning.executors.vectorized._joint_optimizer import JOINT_OPTIMIZER_TYPES
from lightning_bounds.tuning.executors.vectorized._stack import Stack
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    fit_with_selection,
    get_job_group,
    pl,
)

TWO_SUBSETS = lb.Subsets(3, always=[0, 2])
RATES = lb.Grid(lr=[0.01, 0.05])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def compare_executors(space, create_module, train=None, rtol=2e-4, **options):
    """Assert that the default executor's scores match those of Trainer jobs, and return its `JobGroup`."""
    train = create_loader(shuffle=True) if train is None else train
    automatic = fit_with_selection(space, build_seeded(create_module), train, **options)
    reference = fit_with_selection(space, build_seeded(create_module), train, stacked=False, **options)
    assert get_job_group(reference)[:3] == ("trainer", None, "")
    assert not reference.result.errors
    np.testing.assert_allclose(automatic.result.fold_risks, reference.result.fold_risks, rtol=rtol)
    return get_job_group(automatic)


@pytest.fixture
def speed_check_enabled(monkeypatch):
    monkeypatch.setattr(equivalence_check, "_TOLERATED_SECONDS", 0.25)


@pytest.fixture
def stack_sizes(monkeypatch):
    sizes = []
    monkeypatch.setattr(Stack, "prepare_data", lambda self: sizes.append(len(self.jobs)))
    return sizes


@pytest.mark.parametrize("optimizer_class", JOINT_OPTIMIZER_TYPES)
@pytest.mark.slow
def test_each_optimizer(optimizer_class):
    class WithOptimizer(Regressor):
        def configure_optimizers(self):
            return optimizer_class(self.parameters(), lr=self.hparams.lr)

    assert compare_executors(RATES, WithOptimizer, cv=2).executor == "stacked"


@pytest.mark.skipif(
    "initial_accumulator_value" not in inspect.getsource(optim.Adagrad._init_group),
    reason="this torch cannot add a group to Adagrad",
)
def test_optimizers_with_different_defaults_are_stacked_together():
    class AdagradRegressor(Regressor):
        def __init__(self, lr=0.1, start=0.0):
            super().__init__(lr=lr)
            self.start = start

        def configure_optimizers(self):
            # Adagrad initializes a group added later from the optimizer's defaults, not from the group's options.
            optimizer = optim.Adagrad(
                self.net[0].parameters(), self.hparams.lr, initial_accumulator_value=self.start
            )
            optimizer.add_param_group({"params": self.net[2].parameters()})
            return optimizer

    assert compare_executors(lb.Grid(lr=[0.01, 0.1], start=[0.0, 5.0]), AdagradRegressor, cv=2) == (
        "stacked",
        None,
        "",
        8,
    )


class FullFeaturedRegressor(Regressor):
    """Regressor with parameter groups, a per-step scheduler, a frozen bias, BatchNorm and a step-dependent loss."""

    def __init__(self, lr=0.03):
        super().__init__(lr=lr)
        self.net.insert(2, nn.BatchNorm1d(8))
        self.net[0].bias.requires_grad_(False)
        self.validation_error = torchmetrics.MeanSquaredError()

    def training_step(self, batch, batch_idx):
        penalty = self.net[0].weight.abs().sum() * 0.01 * (self.current_epoch + self.global_step % 2)
        return super().training_step(batch, batch_idx) + penalty

    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.ndim == n], "weight_decay": n - 1} for n in (1, 2)
        ]
        optimizer = optim.AdamW(groups)
        steps = self.trainer.estimated_stepping_batches
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class MomentumRegressor(Regressor):
    def configure_optimizers(self):
        optimizer = optim.SGD(self.parameters(), self.hparams.lr * 3, momentum=0.9)
        return [optimizer], [optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_random_settings(seed):
    rng = random.Random(seed)
    trainer = {
        "max_epochs": 3,
        "max_steps": rng.choice([-1, 7]),
        "accumulate_grad_batches": rng.choice([1, 2]),
        "gradient_clip_val": rng.choice([None, 0.1]),
        "gradient_clip_algorithm": rng.choice(["norm", "value"]),
        "precision": rng.choice(["32-true", "64-true"]),
    }
    space = [TWO_SUBSETS, lb.Partitions(3, together=[(0, 1)]), RATES][seed % 3]
    train = create_loader(
        rng.randrange(60, 80), seed, batch_size=12, shuffle=True, drop_last=rng.random() < 0.3
    )
    options = {"trainer": trainer, "seed": seed, "cv": 3}
    assert compare_executors(
        space, [FullFeaturedRegressor, MomentumRegressor][seed % 2], train, **options
    ) == ("stacked", None, "", 6)


def test_jobs_are_stacked_by_shape(stack_sizes):
    fit_with_selection(lb.Grid(width=[2, 4], lr=[0.01, 0.02, 0.03]), build_seeded(Regressor))
    assert stack_sizes == [2, 2, 9, 9], "an equivalence check of two jobs for each shape, then one stack"


def test_metrics_and_dropout_rates_do_not_split_stack(stack_sizes):
    class OrdinaryRegressor(Regressor):
        def __init__(self, lr=0.1, p=0.1):
            super().__init__(lr=lr)
            self.save_hyperparameters()
            self.net.insert(2, nn.Dropout(p))
            self.error = torchmetrics.MeanSquaredError()

    compare_executors(lb.Grid(lr=[0.01, 0.02], p=[0.1, 0.3]), OrdinaryRegressor, cv=2)
    assert stack_sizes == [2, 8]


def test_jobs_are_stacked_by_batch_count(stack_sizes):
    assert compare_executors(TWO_SUBSETS, Regressor, create_loader(49, shuffle=True)).executor == "stacked"
    assert stack_sizes == [2, 2, 4]


def test_stacks_are_split_to_fit_memory(stack_sizes, monkeypatch):
    unsplit = fit_with_selection(lb.Subsets(3)).result
    stack_sizes.clear()
    monkeypatch.setattr(vectorized_executor, "_CPU_STACK_BYTES", 60_000)
    np.testing.assert_allclose(
        fit_with_selection(lb.Subsets(3), stacked=True).result.fold_risks, unsplit.fold_risks, rtol=1e-5
    )
    assert sum(stack_sizes[1:]) == 24
    assert 1 < max(stack_sizes) <= 12
    monkeypatch.setattr(vectorized_executor, "_CPU_STACK_BYTES", 6_000)
    assert get_job_group(fit_with_selection(TWO_SUBSETS)).fallback_reason == "too_large"


def test_diverged_job_does_not_affect_its_stack():
    selection = fit_with_selection(
        lb.Grid(lr=[0.01, 1e20]), build_seeded(MomentumRegressor), trainer={"max_epochs": 3}
    )
    assert get_job_group(selection).executor == "stacked"
    assert {error.node["lr"] for error in selection.result.errors} == {1e20}
    reference = fit_with_selection(
        lb.Grid(lr=[0.01]), build_seeded(MomentumRegressor), trainer={"max_epochs": 3}, stacked=False
    )
    assert selection.result.risk == pytest.approx(reference.result.risk, rel=1e-4)


class MetricAsLoss(Regressor):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()

    def training_step(self, batch, batch_idx):
        return self.error(self(batch[0]), batch[1])


class HookedOptimizer(Regressor):
    def configure_optimizers(self):
        def normalise_late(optimizer, *_):
            for weight in optimizer.param_groups[0]["params"] if self.current_epoch else ():
                weight.grad /= weight.grad.norm()

        optimizer = super().configure_optimizers()
        optimizer.register_step_pre_hook(normalise_late)
        return optimizer


class WrappedOptimizer(MomentumRegressor):
    def configure_optimizers(self):
        (optimizer,), schedules = super().configure_optimizers()
        step = optimizer.step
        optimizer.step = wraps(step)(lambda closure: closure() if self.current_epoch else step(closure))
        return [optimizer], schedules


class StoresWeightReference(Regressor):
    """Module with a second reference to a weight, which a stack does not swap along with the parameters."""

    def __init__(self):
        super().__init__()
        self.penalised = [self.net[0].weight]

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.penalised[0].square().sum()


class StoresWeightView(StoresWeightReference):
    def __init__(self):
        super().__init__()
        self.penalised = [self.net[0].weight.detach()]


@pytest.mark.parametrize(
    ("create_module", "reason"),
    [
        (MetricAsLoss, "metric_read"),
        (HookedOptimizer, "optimizer"),
        (WrappedOptimizer, "optimizer"),
        (StoresWeightView, "shared_memory"),
        (StoresWeightReference, "aliased_weight"),
    ],
)
@pytest.mark.slow
def test_unsupported_module_falls_back(create_module, reason):
    assert compare_executors(TWO_SUBSETS, create_module, rtol=0, cv=2).fallback_reason == reason
    with pytest.raises(
        ValueError, match=f"stacked=True, but.*{FallbackReason[reason.upper()].value.format('')}"
    ):
        fit_with_selection(TWO_SUBSETS, build_seeded(create_module), stacked=True)


class PenalizedRegressor(Regressor):
    def __init__(self, penalty=0.0, from_epoch=0):
        super().__init__()
        self.penalty, self.from_epoch = penalty, from_epoch
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        extra = (
            self.penalty * self.net[0].weight.square().sum() if self.current_epoch >= self.from_epoch else 0
        )
        return F.mse_loss(self(batch[0]), batch[1]) + extra


@pytest.mark.slow
@pytest.mark.parametrize(
    ("from_epoch", "executor", "last_sizes"), [(0, "stacked", [3, 3]), (1, "trainer", [2, 6])]
)
def test_hyperparameter_used_in_step_is_not_shared(stack_sizes, from_epoch, executor, last_sizes):
    space = lb.Grid(penalty=[0.0, 1.0], from_epoch=[from_epoch])
    assert compare_executors(space, PenalizedRegressor).executor == executor
    assert stack_sizes[-2:] == last_sizes


class SmoothL1Regressor(PenalizedRegressor):
    def training_step(self, batch, batch_idx):
        return F.smooth_l1_loss(self(batch[0]), batch[1], beta=self.penalty)


@pytest.mark.slow
def test_scalar_only_hyperparameter_splits_stack(stack_sizes):
    assert compare_executors(lb.Grid(penalty=[0.1, 1.0], lr=[0.01, 0.1]), SmoothL1Regressor) == (
        "stacked",
        None,
        "",
        12,
    )
    assert stack_sizes[-2:] == [6, 6]


class CountsBatches(Regressor):
    def setup(self, stage):
        self.planned = (
            len(self.trainer.datamodule.train_dataloader()) + self.trainer.estimated_stepping_batches
        )

    def training_step(self, batch, batch_idx):
        late = self.current_epoch * len(self.trainer.train_dataloader) / self.planned
        return super().training_step(batch, batch_idx) + late * self.net[0].weight.abs().sum()


def test_stacked_module_sees_its_fold_length():
    datamodule = pl.LightningDataModule.from_datasets(create_dataset(), batch_size=16)
    assert compare_executors(TWO_SUBSETS, CountsBatches, datamodule).executor == "stacked"


def test_progress_bar_advances_during_stack(monkeypatch):
    progress_updates = []
    monkeypatch.setattr(
        tqdm, "display", lambda bar, *args, **kwargs: progress_updates.append((bar.n, bar.total))
    )
    monkeypatch.setattr(progress_bar, "tqdm", partial(tqdm, mininterval=0))
    fit_with_selection(TWO_SUBSETS, trainer={"enable_progress_bar": True})
    assert sorted({n for n, total in progress_updates if total == 6}) == list(range(7))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "create_module"),
    [(TWO_SUBSETS, Regressor), (RATES, FullFeaturedRegressor), (RATES, MomentumRegressor)],
)
def test_mixed_precision(space, create_module):
    assert (
        compare_executors(space, create_module, rtol=0.05, trainer={"precision": "bf16-mixed"}).executor
        == "stacked"
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_equivalence_check_mismatch_falls_back(precision):
    class DetectsVmap(Regressor):
        def training_step(self, batch, batch_idx):
            is_stacked = torch._C._functorch.is_batchedtensor(batch[0])
            return super().training_step(batch, batch_idx) * (1.1 if is_stacked else 1)

    assert (
        compare_executors(TWO_SUBSETS, DetectsVmap, rtol=0, trainer={"precision": precision}).fallback_reason
        == "mismatch"
    )


@needs_gpu
@pytest.mark.parametrize("space", [lb.Subsets(3), lb.Partitions(3), RATES])
def test_stacks_on_gpu(space):
    assert (
        compare_executors(
            space, FullFeaturedRegressor, rtol=1e-3, trainer={"accelerator": "cuda", "devices": 1}
        ).executor
        == "stacked"
    )


@needs_gpu
def test_16_mixed_on_gpu_falls_back():
    trainer = {"accelerator": "cuda", "devices": 1, "precision": "16-mixed"}
    selection = fit_with_selection(lb.Subsets(3), trainer=trainer)
    assert get_job_group(selection).fallback_reason == "gradient_scaling"
    assert not selection.module.net[0].weight[:, 1].any()


class MeanPoolingRegressor(Regressor):
    def forward(self, x):
        return super().forward(x.mean(1))


def collate_padded(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.stack([row.mean() for row in rows])


class BatchCenteringRegressor(Regressor):
    def forward(self, x):
        return super().forward(x - x.mean(0))


@pytest.mark.slow
def test_batch_dependent_loss_is_scored_with_original_batches():
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randn(2 + row * 7 % 29, 3, generator=generator) + 1 for row in range(36)]
    assert (
        compare_executors(
            TWO_SUBSETS, MeanPoolingRegressor, data.DataLoader(rows, 4, collate_fn=collate_padded)
        ).executor
        == "stacked"
    )
    assert (
        compare_executors(
            lb.Subsets(3, max_size=1), BatchCenteringRegressor, create_loader(batch_size=7)
        ).executor
        == "stacked"
    )


class SetsLearningRateInStep(Regressor):
    def training_step(self, batch, batch_idx):
        if self.current_epoch == 2:
            self.optimizers().param_groups[0]["lr"] = 1e-4
        return super().training_step(batch, batch_idx)


@pytest.mark.slow
def test_step_setting_learning_rate_falls_back():
    assert compare_executors(RATES, SetsLearningRateInStep, trainer={"max_epochs": 4}).executor == "trainer"


class MutatesWeightInStep(Regressor):
    def training_step(self, batch, batch_idx):
        if self.current_epoch == 1:
            with torch.no_grad():
                self.net[2].weight.mul_(0.8)
        return super().training_step(batch, batch_idx)


class ReplacesBufferInStep(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, x):
        if self.training and self.current_epoch == 1:
            self.centre = (self.centre + x.mean(0)) / 2
        return super().forward(x - self.centre)


@pytest.mark.parametrize(
    ("create_module", "reason"),
    [(MutatesWeightInStep, "changes a weight"), (ReplacesBufferInStep, "replaces a buffer")],
)
@pytest.mark.slow
def test_step_mutating_tensors_after_equivalence_check_falls_back(create_module, reason):
    group = compare_executors(TWO_SUBSETS, create_module, create_loader(batch_size=8))
    assert group.fallback_reason == "side_effect"
    assert reason in group.detail


@pytest.mark.slow
def test_stack_shuts_down_persistent_workers():
    before, new_children = set(multiprocessing.active_children()), []

    class ChildProcessRecorder(pl.Callback):
        def on_fit_start(self, trainer, module):
            new_children.append(set(multiprocessing.active_children()) - before)

    train = create_loader(num_workers=1, persistent_workers=True)
    assert (
        get_job_group(
            fit_with_selection(
                TWO_SUBSETS,
                None,
                train,
                cv=2,
                callbacks=[ChildProcessRecorder()],
                exclude_callbacks=[ChildProcessRecorder],
            )
        ).executor
        == "stacked"
    )
    assert new_children == [set()]


def create_late_penalty_class(coefficient):
    """Return a module class that adds `coefficient(self)` times a weight norm to the loss from epoch 1 on.

    The term therefore first appears after the steps that `EquivalenceCheck` compares.
    """

    class LatePenaltyRegressor(Regressor):
        def __init__(self, lr=0.1, config=None):
            super().__init__(lr=lr)
            self.save_hyperparameters()
            self.references = {"weights": list(self.parameters())}
            self.accumulator = SimpleNamespace(total=0)

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss + coefficient(self) * self.net[0].weight.norm() if self.current_epoch else loss

    return LatePenaltyRegressor


def clamp_through_data(module):
    module.net[2].weight.data.clamp_(-0.1, 0.1)
    return 0


def accumulate_weight_norm(module):
    module.accumulator.total += module.net[0].weight.detach().norm()
    return module.accumulator.total / 10


@pytest.mark.parametrize("space", [TWO_SUBSETS, RATES], ids=["masks", "rates"])
@pytest.mark.parametrize(
    ("coefficient", "stacked_spaces"),
    [
        (lambda self: self.references["weights"][0].abs().sum(), []),
        (lambda self: self.optimizers().param_groups[0]["params"][0].abs().sum(), []),
        (lambda self: self.optimizers().param_groups[0]["lr"] * 10, []),
        (lambda self: sum(len(state) for state in self.optimizers().state.values()) / 10, []),
        (
            lambda self: sum(weight.abs().sum() for weight in self.trainer.model.parameters()) / 10,
            [TWO_SUBSETS, RATES],
        ),
        (lambda self: self.trainer.callback_metrics["train_loss"], []),
        (lambda self: 1 / (len(self.trainer.train_dataloader.dataset) - 39), [TWO_SUBSETS, RATES]),
        (lambda self: float(isinstance(self.hparams.lr, float)), [TWO_SUBSETS, RATES]),
        (lambda self: float(type(self.hparams.lr) is float), [TWO_SUBSETS, RATES]),
        (lambda self: float(f"{self.hparams.lr}") * 10, [TWO_SUBSETS]),
        (clamp_through_data, []),
        (accumulate_weight_norm, []),
    ],
)
@pytest.mark.slow
def test_late_state_access_matches_trainer_jobs(space, coefficient, stacked_spaces):
    group = compare_executors(space, create_late_penalty_class(coefficient), create_loader(batch_size=8))
    assert (group.executor == "stacked") == any(space is stacked for stacked in stacked_spaces)


@pytest.mark.slow
def test_scheduler_mutating_layer_falls_back():
    class DropoutSchedule(optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer, layer):
            self.layer = layer
            super().__init__(optimizer)

        def get_lr(self):
            self.layer.p = 0.1 + 0.6 * (self.last_epoch > 0)
            return self.base_lrs

    class ScheduledDropoutRegressor(Regressor):
        def __init__(self, lr=0.1):
            super().__init__(lr=lr)
            self.net.insert(2, nn.Dropout(0.1))

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [DropoutSchedule(optimizer, self.net[2])]

    assert (
        compare_executors(RATES, ScheduledDropoutRegressor, create_loader(batch_size=8)).executor == "trainer"
    )


def test_nested_hyperparameter_is_not_shared():
    create_module = partial(
        create_late_penalty_class(lambda self: self.hparams.config["penalty"]), config={"penalty": 0.0}
    )
    assert compare_executors(lb.Grid(penalty=[0.0, 1.0]), create_module).fallback_reason == "setting_differs"


class ReadsFoldInSetup(Regressor):
    def setup(self, stage):
        self.shift = self.trainer.datamodule.train_dataloader().dataset[0][0].sum()

    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0] + self.shift * self.current_epoch, batch[1]), batch_idx)


def test_module_reading_fold_in_setup_falls_back():
    class TrainOnlyDataModule(pl.LightningDataModule):
        def train_dataloader(self):
            return create_loader()

    assert compare_executors(TWO_SUBSETS, ReadsFoldInSetup, TrainOnlyDataModule())[:3] == (
        "trainer",
        "per_job_state",
        "its fold in setup",
    )


def test_long_error_is_truncated_at_word_boundary():
    class RaisesLongError(Regressor):
        def training_step(self, batch, batch_idx):
            try:
                self.net[0].bias.tolist()
            except RuntimeError:
                raise ValueError("unabridged " * 40) from None
            return super().training_step(batch, batch_idx)

    notes = fit_with_selection(TWO_SUBSETS, build_seeded(RaisesLongError)).result.notes
    assert notes[-1].endswith(" unabridged (and more).")


def test_padding_index_after_equivalence_check_matches_trainer_jobs():
    class EmbeddingRegressor(Regressor):
        def __init__(self, lr=0.1):
            super().__init__(lr=lr)
            self.table = nn.Embedding(2, 3, padding_idx=0)

        def forward(self, x):
            tokens = (x[:, 0] > 0) | (self.training and self.current_epoch == 0)
            return super().forward(x + self.table(tokens.long()))

    assert compare_executors(RATES, EmbeddingRegressor, create_loader(batch_size=8)).executor == "stacked"


@pytest.mark.slow
def test_slower_stack_falls_back(stack_sizes, speed_check_enabled):
    class SlowInStacks(Regressor):
        def training_step(self, batch, batch_idx):
            time.sleep(0.3 * torch._C._functorch.is_batchedtensor(self.net[0].weight))
            return super().training_step(batch, batch_idx)

    assert compare_executors(RATES, SlowInStacks, create_loader(60), rtol=0, cv=2).fallback_reason == "slower"
    assert stack_sizes == [2]


def test_estimate_runtime_interpolates_stack_size(speed_check_enabled):
    check = EquivalenceCheck(
        RequiredFeatures(),
        False,
        0,
        max_batch_count=1000,
        trainer_batch_seconds=0.001,
        stack_batch_seconds={2: 0.004},
    )
    assert [check.is_stack_slower(job_count) for job_count in (2, 3, 4, 50)] == [True, True, False, False]
    check.stack_batch_seconds[12] = 0.009  # 3 ms of overhead plus 0.5 ms per job.
    assert [check.is_stack_slower(job_count) for job_count in (4, 5, 6, 50)] == [True, True, False, False]
    check.stack_batch_seconds[12] = 0.024
    assert check.is_stack_slower(500)
