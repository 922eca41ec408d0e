"""Training programs that are composed of usual hooks, callbacks and shared state, and their reference scores."""

import copy
from dataclasses import dataclass, field

import numpy as np
import torch
import torchmetrics
from sklearn.model_selection import KFold
from torch.utils.data import DataLoader, Subset

from tests.tuning.helpers.models import QUIET_TRAINER, Regressor, build_seeded, create_dataset, pl

EPOCH_COUNT = 3


@dataclass
class Program:
    """A user's script. Each feature function adds to it, with state that belongs to this instance alone."""

    module_class: type = Regressor
    callbacks: list = field(default_factory=list)
    dataset: object = field(default_factory=create_dataset)

    def extend(self, mixin):
        self.module_class = type(mixin.__name__, (mixin, self.module_class), {"__module__": __name__})


def add_nothing(program):
    pass


def add_logging_hook(program):
    class LogsAtEpochEnd(Regressor):
        def on_validation_epoch_end(self):
            self.log("epoch_number", float(self.current_epoch))

    program.extend(LogsAtEpochEnd)


def add_validation_start_hook(program):
    class ShrinksForValidation(Regressor):
        scale = 1.0

        def forward(self, x):
            return super().forward(x) * self.scale

        def on_validation_epoch_start(self):
            super().on_validation_epoch_start()
            self.scale = 0.5

    program.extend(ShrinksForValidation)


def add_module_ema(program):
    class SwapsInAverage(Regressor):
        def on_fit_start(self):
            super().on_fit_start()
            self.average = [copy.deepcopy(self.net)]

        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            for average, weight in zip(self.average[0].parameters(), self.net.parameters(), strict=True):
                average.data.lerp_(weight.data, 0.2)

        def on_validation_start(self):
            self.net, self.average[0] = self.average[0], self.net

        on_validation_end = on_validation_start

    program.extend(SwapsInAverage)


def add_batch_hook(program):
    class HalvesInputs(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, *indices):
            batch[0].mul_(0.5)

        on_validation_batch_start = on_train_batch_start

    program.callbacks.append(HalvesInputs())


def add_warmup_callback(program):
    class Warmup(pl.Callback):
        def __init__(self):
            self.step_count = 0

        def on_train_batch_start(self, trainer, module, *args):
            self.step_count += 1
            trainer.optimizers[0].param_groups[0]["lr"] = module.hparams.lr * min(self.step_count / 8, 1)

    program.callbacks.append(Warmup())


def add_lambda_callback(program):
    def shrink_weights(trainer, module):
        module.net[0].weight.data.mul_(0.8)

    program.callbacks.append(pl.callbacks.LambdaCallback(on_train_epoch_end=shrink_weights))


def add_weight_averaging(program):
    program.callbacks.append(pl.callbacks.EMAWeightAveraging(decay=0.7))


def add_stochastic_weight_averaging(program):
    program.callbacks.append(pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None))


def add_configured_callback(program):
    class ClampsWeights(pl.Callback):
        def __init__(self, limit):
            self.limit = limit

        def on_train_batch_end(self, trainer, module, *args):
            module.net[0].weight.data.clamp_(-self.limit, self.limit)

    class ConfiguresCallback(Regressor):
        def configure_callbacks(self):
            return ClampsWeights(limit=5 * self.hparams.lr)

    program.extend(ConfiguresCallback)


def add_counter_and_list(program):
    step_count, losses = 0, []

    class DecaysByCounter(Regressor):
        def training_step(self, batch, batch_idx):
            nonlocal step_count
            step_count += 1
            losses.append(loss := super().training_step(batch, batch_idx))
            return loss * (step_count < 7) * (len(losses) != 2)

    program.extend(DecaysByCounter)


def add_shared_tensor_and_generator(program):
    offset, rng = torch.zeros(()), np.random.default_rng(0)

    class DriftsTargets(Regressor):
        def training_step(self, batch, batch_idx):
            offset.data += rng.random() / 10
            return super().training_step((batch[0], batch[1] + offset), batch_idx)

    program.extend(DriftsTargets)


def add_shared_metric(program):
    mean_loss = torchmetrics.MeanMetric()

    class SkipsHardBatches(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            mean_loss.update(loss.detach())
            return loss * (loss.detach() <= mean_loss.compute())

    program.extend(SkipsHardBatches)


def add_relabeling_hook(program):
    targets = program.dataset.tensors[1]

    class SmoothsTargets(Regressor):
        def on_train_epoch_end(self):
            targets.numpy()[:] *= 0.7

    program.extend(SmoothsTargets)


FEATURES = [function for name, function in list(globals().items()) if name.startswith("add_")]


def create_program(features):
    program = Program()
    for add_feature in features:
        add_feature(program)
    return program


def fit_by_hand(features, candidate, rows=None):
    """Fit `candidate` on `rows` in a new instance of the program, as a new process would."""
    program = create_program(features)
    trainer = pl.Trainer(
        **QUIET_TRAINER, max_epochs=EPOCH_COUNT, callbacks=program.callbacks, limit_val_batches=0
    )
    dataset = program.dataset if rows is None else Subset(program.dataset, rows)
    trainer.fit(build_seeded(program.module_class, **candidate), DataLoader(dataset, 16))
    return program, trainer


def cross_validate_by_hand(features, candidate, fold_count):
    """Return the `val_loss` of each fold, from `Trainer.fit` and `Trainer.validate`."""
    scores = []
    for train, held_out in KFold(fold_count, shuffle=True, random_state=0).split(
        range(len(Program().dataset))
    ):
        program, trainer = fit_by_hand(features, candidate, train)
        trainer.limit_val_batches = 1.0
        loader = DataLoader(Subset(program.dataset, held_out), 16)
        scores.append(trainer.validate(trainer.lightning_module, loader, verbose=False)[0]["val_loss"])
    return scores
