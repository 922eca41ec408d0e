"""For many kinds of step, the user's weights, state and logged values are bit for bit those without the callback."""

import csv
import random
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import TRAIN, VAL, Net, have_equal_weights, make_loader, make_trainer

GLOBAL_METRIC = torchmetrics.MeanMetric()
GLOBAL_SUMS, GLOBAL_COUNT, GLOBAL_RNG = [], 0, np.random.RandomState(0)
DEFAULT_SIZES, THIS_MODULE = [], sys.modules[__name__]


@dataclass(slots=True)
class SlottedCounter:
    count: int = 0


class Meter:
    def __init__(self):
        self.history = {"sums": [0.0]}


def update_global_metric(self, logits):
    GLOBAL_METRIC.update(logits.mean())
    return GLOBAL_METRIC.compute()


def append_to_global(self, logits):
    GLOBAL_SUMS.append(logits.sum().item())
    return sum(GLOBAL_SUMS)


def count_in_global(self, logits):
    global GLOBAL_COUNT
    GLOBAL_COUNT += len(logits)
    return GLOBAL_COUNT


def count_in_class(self, logits):
    type(self).class_count += len(logits)
    return self.class_count


def update_large_metric(self, logits):
    self.confusion.update(logits.argmax(1), logits.argmin(1))
    return self.confusion.confmat.sum()


def write_large_array(self, logits):
    self.array[-1] += len(logits)
    return self.array[-1]


def fill_large_dict(self, logits):
    self.results[len(self.results)] = len(logits)
    return len(self.results)


def update_nested_object(self, logits):
    self.state.meters[0].history["sums"][0] += logits.sum().item()
    return self.state.meters[0].history["sums"][0]


def draw_random_numbers(self, logits):
    return random.random() + np.random.rand() + GLOBAL_RNG.rand() + torch.rand(()).item()


def compute_weighted_l1(self, logits):
    return F.l1_loss(
        logits.detach().exp(), torch.ones_like(logits), weight=torch.arange(3.0).expand_as(logits)
    )


def count_in_closure(self, logits):
    return self.add_to_counter(len(logits))


def append_through_closure(self, logits):
    return self.record_size(len(logits))


def read_hooked_features(self, logits):
    return self.hook_count + self.features.sum()


def append_to_default_argument(self, logits, sizes=DEFAULT_SIZES):
    sizes.append(len(logits))
    return sum(sizes)


def count_in_imported_module(self, logits):
    THIS_MODULE.GLOBAL_COUNT += 1
    return THIS_MODULE.GLOBAL_COUNT


def count_through_trainer(self, logits):
    self.trainer.lightning_module.results[0] = (self.results[0] or 0) + len(logits)
    return self.results[0]


def write_under_lock(self, logits):
    with self.lock:
        self.file.write("step\n")
        self.csv_writer.writerow(["row"])
        self.file.flush()
    return Path(self.file.name).stat().st_size


def count_in_slots(self, logits):
    self.slotted.count += len(logits)
    return self.slotted.count


EFFECTS = [
    *(count_in_closure, append_through_closure, read_hooked_features, append_to_default_argument),
    *(count_in_imported_module, count_through_trainer, write_under_lock, count_in_slots),
    *(update_global_metric, append_to_global, count_in_global, count_in_class, update_large_metric),
    *(write_large_array, fill_large_dict, update_nested_object, draw_random_numbers, compute_weighted_l1),
]
LOSSES = {
    "traced": F.cross_entropy,
    "hand-written": lambda logits, y: -logits.log_softmax(1)[range(len(y)), y].mean(),
    "masked": lambda logits, y: (F.cross_entropy(logits, y, reduction="none") * (y > 0)).mean(),
}


class StatefulNet(Net):
    class_count = 0

    def __init__(self, effects, compute_loss):
        super().__init__()
        self.effects, self.compute_loss = effects, compute_loss
        self.confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=300)
        self.array, self.results = np.zeros(100_000), dict.fromkeys(range(2000))
        self.register_buffer("strided_scalar", torch.zeros(1, 3)[:, -1])
        self.state, self.slotted, self.lock = (
            SimpleNamespace(meters=[Meter()]),
            SlottedCounter(),
            threading.Lock(),
        )
        self.file = open("steps.txt", "w")  # noqa: SIM115
        self.csv_writer, self.sizes, self.hook_count, total = csv.writer(self.file), [], 0, 0

        def add_to_counter(amount):
            nonlocal total
            total += amount
            return total

        def store_features(layer, inputs, output):
            self.features, self.hook_count = output.detach(), self.hook_count + 1

        self.add_to_counter = add_to_counter
        self.record_size = lambda size: self.sizes.append(size) or sum(self.sizes)
        self.net[0].register_forward_hook(store_features)

    def __del__(self):
        self.file.close()

    def on_validation_epoch_start(self):
        self.slotted.count += 1000
        GLOBAL_SUMS.append(1.0)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.hook_count += 1
        return batch

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        for effect in self.effects:
            self.log(effect.__name__, float(effect(self, logits)))
        self.log("val_loss", self.compute_loss(logits, batch[1]))


@pytest.mark.parametrize("seed", range(18))
def test_results_are_identical_with_the_callback(seed, monkeypatch):
    rng = random.Random(seed)
    effects, loss_name = rng.sample(EFFECTS, 9), rng.choice(list(LOSSES))
    options = {"score": "val_loss", "train_samples": 33} if seed % 3 == 0 else {}
    if compute_weighted_l1 in effects and not options:
        loss_name = "traced"
    if not options and loss_name == "hand-written":
        effects = [effect for effect in effects if effect is not update_large_metric]
    trainer_options = {"num_sanity_val_steps": rng.choice([0, 2]), "max_steps": rng.choice([10, 14])}

    def run_fit(*callbacks):
        GLOBAL_METRIC.reset(), GLOBAL_SUMS.clear(), DEFAULT_SIZES.clear()
        monkeypatch.setattr(sys.modules[__name__], "GLOBAL_COUNT", 0)
        monkeypatch.setattr(StatefulNet, "class_count", 0)
        random.seed(0), np.random.seed(0), GLOBAL_RNG.seed(0)
        model, trainer = StatefulNet(effects, LOSSES[loss_name]), make_trainer(*callbacks, **trainer_options)
        trainer.fit(model, make_loader(TRAIN, shuffle=True), make_loader(VAL))
        if callbacks:
            lb.evaluate(model, None, VAL, progress=False, **options)
        logged = {
            key: trainer.callback_metrics[key].item() for key in ["val_loss", *(e.__name__ for e in effects)]
        }
        with torch.inference_mode():
            return model, logged, [float(effect(model, VAL.tensors[0][:, :3])) for effect in effects]

    (expected_model, *expected), (model, *actual) = run_fit(), run_fit(lb.GeneralizationBounds(**options))
    assert actual == expected
    assert have_equal_weights(model, expected_model)
