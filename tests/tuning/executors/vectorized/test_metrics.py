"""Tests that a stack skips metrics that are never read, and updates the others per job."""

import numpy as np
import pytest
import torch.nn.functional as F
import torchmetrics

import lightning_bounds as lb
from tests.tuning.helpers.models import Regressor, build_seeded, fit_with_selection, get_job_group


class LogsMetrics(Regressor):
    def __init__(self, lr=0.1):
        super().__init__(lr=lr)
        self.train_error, self.val_error = torchmetrics.MeanSquaredError(), torchmetrics.MeanSquaredError()
        self.collection = torchmetrics.MetricCollection(
            [torchmetrics.R2Score(), torchmetrics.MeanAbsoluteError()]
        )

    def training_step(self, batch, batch_idx):
        outputs = self(batch[0])
        return self.update_metrics(F.mse_loss(outputs, batch[1]), outputs, batch[1])

    def update_metrics(self, loss, outputs, target):
        self.train_error.update(outputs, target)
        self.log("train_error", self.train_error, on_epoch=True)
        self.log_dict(self.collection(outputs, target))
        return loss

    def validation_step(self, batch, batch_idx):
        outputs = self(batch[0])
        self.log("val_loss", F.mse_loss(outputs, batch[1]))
        self.val_error(outputs, batch[1])
        self.log("val_error", self.val_error)


class SharesMetricAcrossStages(LogsMetrics):
    def update_metrics(self, loss, outputs, target):
        self.log("train_error", self.val_error(outputs, target))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_error", self.val_error(self(batch[0]), batch[1]))


class SharesMetricState(SharesMetricAcrossStages):
    """Module whose validation metric also accumulates all training batches."""

    validation_step = LogsMetrics.validation_step


class AddsMetricToLoss(LogsMetrics):
    def update_metrics(self, loss, outputs, target):
        return loss + self.train_error(outputs, target)


class ComputesMetricInStep(LogsMetrics):
    def update_metrics(self, loss, outputs, target):
        self.train_error.update(outputs.detach(), target)
        return loss / self.train_error.compute() if self.global_step > 4 else loss


class ReadsMetricStateInStep(LogsMetrics):
    def update_metrics(self, loss, outputs, target):
        self.train_error.update(outputs.detach(), target)
        return loss / self.train_error.total if self.global_step > 4 else loss


class ComputesMetricInForward(LogsMetrics):
    def update_metrics(self, loss, outputs, target):
        self.train_error.update(outputs.detach(), target)
        return loss

    def forward(self, x):
        has_metric_value = not self.training and self.global_step > 0
        return super().forward(x) + (self.train_error.compute() if has_metric_value else 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module_class", "score", "expected_route"),
    [
        (LogsMetrics, "loss", "stacked"),
        (LogsMetrics, "val_error", "stacked"),
        (SharesMetricAcrossStages, "val_error", "stacked"),
        (SharesMetricAcrossStages, "loss", "stacked"),
        (SharesMetricState, "val_error", "stacked"),
        (AddsMetricToLoss, "loss", "metric_read"),
        (ComputesMetricInStep, "loss", "metric_read"),
        (ReadsMetricStateInStep, "loss", "trainer"),
        (ComputesMetricInForward, "loss", "stacked"),
    ],
)
def test_metrics_match_trainer_jobs(module_class, score, expected_route):
    actual, expected = (
        fit_with_selection(
            lb.Grid(lr=[0.01, 0.05]),
            build_seeded(module_class),
            cv=2,
            score=score,
            stacked=stacked,
            trainer={"max_epochs": 4},
        )
        for stacked in (None, False)
    )
    group = get_job_group(actual)
    assert expected_route in (group.executor, group.fallback_reason)
    assert not expected.result.errors
    np.testing.assert_allclose(actual.result.fold_risks, expected.result.fold_risks, rtol=1e-4)
