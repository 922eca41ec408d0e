"""Validation of the `perturbations` argument."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from torch import nn

from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds._signatures import get_parameters

PerturbationsArgument = Mapping[str, Callable[..., Any]] | None
_POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
SIGNATURES = "one sample's inputs -> perturbed inputs, or (module, batch) -> perturbed inputs or batch"


@dataclass(frozen=True)
class Perturbation:
    """A named `function`. It takes the model and a batch if `is_attack`, and otherwise one sample's inputs."""

    name: str
    function: Callable[..., Any]
    is_attack: bool


def parse_perturbations(argument: PerturbationsArgument) -> tuple[Perturbation, ...]:
    """Validate the user's `argument`, and return its perturbations in order."""
    if argument is None:
        return ()
    if not isinstance(argument, Mapping | nn.ModuleDict):
        raise ArgumentTypeError(
            "perturbations must be a dict from names to callables, such as {'blur': v2.GaussianBlur(5)}, "
            f"but got a {type(argument).__name__}."
        )
    return tuple(_parse_perturbation(name, function) for name, function in argument.items())


def _parse_perturbation(name: str, function: Callable[..., Any]) -> Perturbation:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise LightningBoundsError(
            "A perturbation's name is part of logged keys, so it must be a string of letters, digits, '_', '.' and "
            f"'-', but got {name!r}."
        )
    if isinstance(function, type) or not callable(function):
        raise ArgumentTypeError(
            f"perturbations[{name!r}] must be a function or an instance of a transform, but got {function!r}."
        )
    required_names = []
    with suppress(ValueError):  # A function that is written in C, such as torch.neg, may have no signature.
        parameters = get_parameters(function.forward if isinstance(function, nn.Module) else function)
        required_names = [
            parameter.name
            for parameter in parameters.values()
            if parameter.kind in _POSITIONAL_KINDS and parameter.default is Parameter.empty
        ]
    if len(required_names) > 2:
        raise ArgumentTypeError(
            f"perturbations[{name!r}] requires the arguments {required_names}, but must be {SIGNATURES}. "
            "Bind the others with functools.partial or a lambda."
        )
    return Perturbation(name, function, is_attack=len(required_names) == 2)
