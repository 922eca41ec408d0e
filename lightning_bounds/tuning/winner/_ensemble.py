"""A module that averages the outputs of several modules."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._batches import clone_batch


class FoldEnsemble(nn.Module):
    """A module whose output is the mean of its members' outputs, such as their logits.

    Args:
        members: Modules whose ``forward`` methods take the same arguments, and return floating-point tensors or
            containers of them.

    Example:
        >>> ensemble = FoldEnsemble([nn.Identity(), nn.ReLU()])
        >>> ensemble(torch.tensor([-2.0, 2.0])).tolist()
        [-1.0, 2.0]
    """

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call each member on its own copy of the arguments, which it may modify in place, and return the mean."""
        return tree_map(
            _average, *(member(*clone_batch(args), **clone_batch(kwargs)) for member in self.members)
        )


def _average(*outputs: Any) -> Tensor | None:
    if outputs[0] is None:
        return None
    if not (isinstance(outputs[0], Tensor) and outputs[0].is_floating_point()):
        kind = getattr(outputs[0], "dtype", type(outputs[0]).__name__)
        raise LightningBoundsError(
            f"An ensemble averages floating-point tensors, but the members' forward returns {kind}. "
            "Return scores from forward, or combine the outputs of fold_models yourself."
        )
    return torch.stack(outputs).mean(0)
