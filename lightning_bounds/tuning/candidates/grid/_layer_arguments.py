"""Detection of the changes that a constructor makes to layers passed as arguments, such as a backbone.

The module holds those layers only in their modified state, so a candidate that is built from them would inherit the
effects of the original arguments.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_bounds._process_state import patch_method
from lightning_bounds.tuning.candidates._cloning import deep_copy
from lightning_bounds.tuning.introspection._descriptions import describe_value, get_named_tensors

Arguments = Mapping[str, Any]
ConstructFunction = Callable[[dict[str, Any]], object]


def copy_unfrozen_layers(
    arguments: Arguments, names: list[str], construct: ConstructFunction
) -> dict[str, nn.Module]:
    """Return copies of the layer arguments ``names``, without the freezing and eval mode that ``construct`` applies.

    Return an empty dict if it applies neither.
    """
    probe_arguments = deep_copy(dict(arguments))
    probe_root = nn.ModuleList(probe_arguments[name] for name in names).train()
    for weight in probe_root.parameters():
        weight.requires_grad = weight.is_floating_point() or weight.is_complex()
    probe_weights, probe_layers = list(probe_root.parameters()), list(probe_root.modules())
    construct(probe_arguments)
    if all(weight.requires_grad for weight in probe_weights) and all(
        layer.training for layer in probe_layers
    ):
        return {}
    layer_copies = deep_copy({name: arguments[name] for name in names})
    copy_root = nn.ModuleList(layer_copies.values())
    for weight, probe_weight in zip(copy_root.parameters(), probe_weights, strict=True):
        weight.requires_grad |= not probe_weight.requires_grad and weight.is_floating_point()
    for layer, probe_layer in zip(copy_root.modules(), probe_layers, strict=True):
        layer.training |= not probe_layer.training
    return layer_copies


def find_overwritten_paths(arguments: Arguments, names: list[str], construct: ConstructFunction) -> set[str]:
    """Return the paths of the attributes and tensors that ``construct`` writes in the layer arguments ``names``.

    A write counts even if it does not change the value.
    """
    probe_arguments = deep_copy(dict(arguments))
    layer_paths = {
        id(layer): path for name in names for path, layer in probe_arguments[name].named_modules(prefix=name)
    }
    tensors = {
        f"{name}.{key}": tensor
        for name in names
        for key, tensor in get_named_tensors(probe_arguments[name]).items()
        if not nn.parameter.is_lazy(tensor)
    }
    # The tensors already hold what the constructor writes, so give them other values first.
    for tensor in tensors.values():
        if tensor.is_floating_point():
            tensor.data.add_(1 + torch.rand(tensor.shape, generator=torch.Generator()).to(tensor))
    descriptions = {path: describe_value(tensor) for path, tensor in tensors.items()}
    assigned_paths, original_setattr = set(), nn.Module.__setattr__

    def record_assignment(layer: nn.Module, key: str, value: Any) -> None:
        """Replace ``nn.Module.__setattr__``: assign, and record the path if ``layer`` is in a layer argument."""
        if id(layer) in layer_paths and key != "training":
            assigned_paths.add(f"{layer_paths[id(layer)]}.{key}")
        original_setattr(layer, key, value)

    with patch_method(nn.Module, "__setattr__", record_assignment):
        construct(probe_arguments)
    return assigned_paths | {
        path for path, tensor in tensors.items() if describe_value(tensor) != descriptions[path]
    }
