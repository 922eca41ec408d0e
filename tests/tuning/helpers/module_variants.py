"""LightningModules that reference their weights in different ways, and edits applied to them after construction."""

import copy
import threading
import time
import uuid
import warnings
import weakref
from functools import partial
from types import MethodType, SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.tuning.helpers.models import pl


class BaseModule(pl.LightningModule):
    def __init__(self, width=4, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.body = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width))
        self.head = nn.Linear(width, 1)
        self.customize()

    def customize(self):
        pass

    def forward(self, x):
        return self.head(self.body(x))[:, 0]

    def compute_penalty(self):
        return 0

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1]) + self.compute_penalty()

    def get_parameter_groups(self):
        return self.parameters()

    def configure_optimizers(self):
        return torch.optim.SGD(self.get_parameter_groups(), self.hparams.lr)


class StoredParameterGroups(BaseModule):
    def customize(self):
        self.slow = list(self.body.parameters())
        self.by_name = {"fast": SimpleNamespace(weights=tuple(self.head.parameters()))}

    def get_parameter_groups(self):
        return [{"params": self.slow, "lr": self.hparams.lr / 2}, {"params": self.by_name["fast"].weights}]


class LatePenalty(BaseModule):
    def customize(self):
        self.penalised = list(self.body.parameters())

    def compute_penalty(self):
        return 0.05 * sum(weight.abs().sum() for weight in self.penalised) if self.current_epoch else 0


class SharedLayer(BaseModule):
    def customize(self):
        self.body.append(self.body[2])


class TiedWeight(BaseModule):
    def customize(self):
        self.body.append(nn.Linear(self.hparams.width, self.hparams.width))
        self.body[3].weight = self.body[2].weight


class SharedMemory(BaseModule):
    def customize(self):
        self.back = nn.Parameter(self.body[2].weight.detach().t())

    def compute_penalty(self):
        return self.back.square().sum()


class DetachedView(BaseModule):
    def customize(self):
        self.view = self.head.weight.detach()

    def compute_penalty(self):
        return (self.view * self.head.weight).sum() if self.current_epoch else 0


class ParameterContainers(BaseModule):
    def customize(self):
        self.listed = nn.ParameterList([torch.randn(self.hparams.width), torch.ones(1)])
        self.named = nn.ParameterDict({"shift": torch.zeros(1)})

    def forward(self, x):
        return self.head(self.body(x) * self.listed[0])[:, 0] * self.listed[1] + self.named["shift"]


class FrozenLayers(BaseModule):
    def customize(self):
        self.body.insert(1, nn.BatchNorm1d(self.hparams.width).eval())
        self.body[0].requires_grad_(False)


class ParametrizedWeights(BaseModule):
    def customize(self):
        parametrizations.weight_norm(self.body[0])
        parametrizations.spectral_norm(self.body[2])


class LegacyWeightNorm(BaseModule):
    def customize(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nn.utils.weight_norm(self.body[2])


class PrunedWeight(BaseModule):
    def customize(self):
        prune.l1_unstructured(self.body[2], "weight", 0.5)


class ClosureReferences(BaseModule):
    def customize(self):
        activations = self.activations = []
        self.body.register_forward_hook(lambda layer, inputs, output: activations.append(output))
        self.size = lambda head=self.head: head.weight.norm() + self.body[0].weight.norm()
        self.scaled = partial(torch.mul, self.head.bias)

    def forward(self, x):
        self.body(x)
        return self.head(self.activations.pop())[:, 0]

    def compute_penalty(self):
        return 0.1 * self.size() + self.scaled(0.1).sum()


class PatchedLayer(BaseModule):
    def customize(self):
        inner = self.head.forward
        self.head.forward = MethodType(lambda layer, x: 2 * inner(x), self.head)
        self.body.owner = weakref.ref(self.head)

    def compute_penalty(self):
        return self.body.owner().weight.abs().sum()


class AnnotatedWeights(BaseModule):
    def customize(self):
        self.head.weight.is_fast = True
        self.body[0].weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))

    def get_parameter_groups(self):
        rate = self.hparams.lr
        return [{"params": [p], "lr": rate * (1 + hasattr(p, "is_fast"))} for p in self.parameters()]


class FrozenTeacher(BaseModule):
    def customize(self):
        self.teacher = copy.deepcopy(self.body).requires_grad_(False)

    def compute_penalty(self):
        return (self.teacher[0].weight - self.body[0].weight).square().sum()


class UncopyableAttributes(BaseModule):
    def customize(self):
        self.lock, self.functions = threading.Lock(), F


class DerivedAttributes(BaseModule):
    def customize(self):
        self.floor, self.schedule = self.hparams.lr / 10, {"peak": self.hparams.lr * 2}

    def get_parameter_groups(self):
        return [{"params": self.body.parameters(), "lr": self.floor + self.schedule["peak"]}]


class TimestampedRun(BaseModule):
    def customize(self):
        self.run = SimpleNamespace(name=uuid.uuid4(), started=time.time())


class TracedLayer(BaseModule):
    def customize(self):
        self.head = torch.fx.symbolic_trace(self.head)


class KeyedByWeight(BaseModule):
    def customize(self):
        self.lr_divisors = {weight: weight.ndim for weight in self.parameters()}

    def get_parameter_groups(self):
        return [
            {"params": [weight], "lr": self.hparams.lr / divisor}
            for weight, divisor in self.lr_divisors.items()
        ]


MODULE_CLASSES = [BaseModule, *BaseModule.__subclasses__()]


def leave_unchanged(module):
    pass


def freeze_head_bias(module):
    module.head.bias.requires_grad_(False)


def replace_layer(module):
    module.body[-2] = nn.Softplus()


def add_forward_hook(module):
    module.head.register_forward_hook(lambda layer, inputs, output: output + module.head.bias)
