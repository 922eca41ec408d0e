"""Tests that a copied module's closures refer to the copy's layers, wherever the module stores them."""

import weakref
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_bounds.tuning.candidates._cloning import deep_copy

Pair = namedtuple("Pair", "function size")


@dataclass(frozen=True, slots=True)
class SlottedContainer:
    function: object


def call_function(function):
    return function()


# How to store a function, and how to call it from the stored value.
CONTAINERS = {
    "attribute": (lambda function: function, call_function),
    "list": (lambda function: [1, function], lambda container: container[1]()),
    "nested tuple": (lambda function: (1, (function,)), lambda container: container[1][0]()),
    "named tuple": (lambda function: Pair(function, 1), lambda container: container.function()),
    "dict": (
        lambda function: OrderedDict(key={"key": function}),
        lambda container: container["key"]["key"](),
    ),
    "deque": (lambda function: deque([function]), lambda container: container[0]()),
    "set": (lambda function: {function}, lambda container: next(iter(container))()),
    "frozenset": (lambda function: frozenset([function]), lambda container: next(iter(container))()),
    "object": (lambda function: SimpleNamespace(function=function), lambda container: container.function()),
    "slots": (SlottedContainer, lambda container: container.function()),
    "partial": (partial, call_function),
    "partial argument": (lambda function: partial(call_function, function), call_function),
    "partial keyword": (lambda function: partial(call_function, function=function), call_function),
    "method": (lambda function: [MethodType(lambda _: function(), 1)], lambda container: container[0]()),
    "closure": (lambda function: lambda: function(), call_function),
    "default": (lambda function: lambda inner=function: inner(), call_function),
    "keyword default": (lambda function: lambda *, inner=function: inner(), call_function),
}


@pytest.mark.parametrize("is_parametrized", [False, True])
@pytest.mark.parametrize("name", CONTAINERS)
def test_stored_closure_refers_to_copy(name, is_parametrized):
    store, call = CONTAINERS[name]
    module = nn.Linear(2, 2)
    if is_parametrized:  # Such a module copies itself with copy.deepcopy.
        nn.utils.parametrizations.weight_norm(module)
    module.holder = store(lambda: module.bias)
    duplicate = deep_copy(module)
    assert call(duplicate.holder) is duplicate.bias
    assert call(module.holder) is module.bias


def create_local_layer(module):
    class Shift(nn.Module):
        def forward(self):
            return module.bias

    return Shift()


def create_weak_closure(module):
    reference = weakref.ref(module)
    return lambda: reference().bias


@pytest.mark.parametrize("create_holder", [create_local_layer, create_weak_closure])
def test_local_classes_and_weak_references_refer_to_copy(create_holder):
    modules = [nn.Linear(2, 2)]
    modules[0].holder = create_holder(modules[0])
    for _ in range(2):
        modules.append(deep_copy(modules[-1]))
    assert [module.holder() is module.bias for module in modules] == [True] * 3


def test_hooks_refer_to_copy():
    module = nn.Linear(1, 1, bias=False)
    module.factor = torch.tensor(2.0)
    module.register_forward_hook(lambda layer, inputs, output: output * module.factor)
    module.weight.register_hook(lambda gradient: gradient * module.factor)
    duplicate = deep_copy(module)
    duplicate.factor = torch.tensor(3.0)
    for layer, expected in ((duplicate, 9.0), (module, 4.0)):
        layer(torch.ones(1)).backward()
        assert layer.weight.grad.item() == expected
