"""Masks and ties on the input columns of one weight.

They are applied as projections of the weight and its gradient, so the format of the state dict does not change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.integration._namespaces import Callback, get_callbacks

_MASKABLE_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MASKED = -1


@dataclass(frozen=True)
class WeightMask:
    """A constraint that zeroes or ties input columns of the parameter ``weight_name``.

    ``representatives`` holds, for each input column, the first column of its block, or -1 if it is masked. In a stack,
    ``representatives`` and the weight both have a leading job axis.
    """

    weight_name: str
    representatives: Tensor
    tied: bool

    @classmethod
    def from_subset(cls, weight_name: str, column_count: int, active_columns: Sequence[int]) -> "WeightMask":
        """Return a mask that zeroes all of the ``column_count`` columns except ``active_columns``."""
        representatives = torch.full((column_count,), _MASKED)
        representatives[list(active_columns)] = torch.tensor(active_columns, dtype=torch.long)
        return cls(weight_name, representatives, tied=False)

    @classmethod
    def from_partition(
        cls, weight_name: str, column_count: int, blocks: Sequence[Sequence[int]]
    ) -> "WeightMask":
        """Return a mask that makes the columns within each of ``blocks`` equal."""
        representatives = torch.arange(column_count)
        for block in blocks:
            representatives[list(block)] = block[0]
        return cls(weight_name, representatives, tied=True)

    @classmethod
    def stack(cls, masks: Sequence["WeightMask"]) -> "WeightMask":
        """Return one mask for a stack of jobs, with ``masks`` along a leading axis."""
        return cls(masks[0].weight_name, torch.stack([mask.representatives for mask in masks]), masks[0].tied)

    def get_unmasked_columns(self) -> list[int]:
        """Return the indices of the columns that are not masked."""
        return (self.representatives != _MASKED).nonzero()[:, 0].tolist()

    def project(self, values: Tensor) -> Tensor:
        """Return a copy of ``values`` with masked columns zeroed and tied ones averaged. It is exactly idempotent."""
        return self.create_projection(values)(values.clone())

    def create_projection(self, reference: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that zeroes the masked columns of a tensor, or averages the tied ones, in place.

        It is precomputed for the shape and device of ``reference``.
        """
        axis = self.representatives.ndim
        representatives = self.representatives.to(reference.device).unsqueeze(-2)
        representatives = representatives.reshape(
            representatives.shape + (1,) * (reference.ndim - representatives.ndim)
        )
        if not self.tied:
            is_masked = representatives == _MASKED
            return lambda values: values.masked_fill_(is_masked, 0)
        block_sizes = (
            torch.zeros_like(representatives)
            .scatter_add(axis, representatives, torch.ones_like(representatives))
            .clamp(min=1)
        )
        representatives = representatives.expand_as(reference)

        def tie_columns(values: Tensor) -> Tensor:
            """Replace each column of ``values`` with the mean of its block, in place, and return ``values``."""
            offsets = values - values.gather(axis, representatives)
            means = (
                values + torch.zeros_like(values).scatter_add_(axis, representatives, offsets) / block_sizes
            )
            return values.copy_(means.gather(axis, representatives))

        return tie_columns

    def apply(self, module: nn.Module) -> None:
        """Zero the masked columns of the weight of ``module``, or average the tied ones, in place."""
        weight = module.get_parameter(self.weight_name).data
        self.create_projection(weight)(weight)


class MaskCallback(Callback):
    """Callback that enforces a mask throughout a fit, by projecting the gradient and the weight at every step."""

    def __init__(self, mask: WeightMask | None = None) -> None:
        self._mask = mask
        self._hook_handles: list[RemovableHandle] = []

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Apply the mask, if any, to the module's weight."""
        if self._mask is not None:
            self._mask.apply(pl_module)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Register hooks that apply the mask, if any, to each gradient and to the weight after each optimizer step."""
        if self._mask is None:
            return
        weight = pl_module.get_parameter(self._mask.weight_name)
        self._mask = replace(self._mask, representatives=self._mask.representatives.to(weight.device))
        project, requires_grad = self._mask.create_projection(weight), weight.requires_grad

        def project_weight(*_: object) -> None:
            """Apply the mask to the weight in place."""
            project(weight.data)

        def project_gradient(_: Tensor) -> None:
            """Apply the mask to the weight's gradient in place."""
            project(weight.grad.data)  # type: ignore[union-attr]

        self._hook_handles = [
            optimizer.register_step_post_hook(project_weight) for optimizer in trainer.optimizers
        ]
        # Gradient clipping and the optimizer's moments must see the constrained model's gradient, even if the
        # weight is unfrozen only later.
        self._hook_handles.append(
            weight.requires_grad_().register_post_accumulate_grad_hook(project_gradient)
        )
        weight.requires_grad_(requires_grad)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Apply the mask, if any, to the module's weight again."""
        # The module's hooks may have reinitialized the weight.
        if self._mask is not None:
            self._mask.apply(pl_module)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Remove the gradient and optimizer hooks that enforce the mask."""
        while self._hook_handles:
            self._hook_handles.pop().remove()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        """Remove the gradient and optimizer hooks that enforce the mask."""
        self.on_train_end(trainer, pl_module)


class JobMaskCallback(MaskCallback):
    """A mask callback that removes itself from the Trainer when training starts, because a job needs no cleanup."""

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Apply the mask again, and remove this callback from ``trainer``."""
        super().on_train_epoch_start(trainer, pl_module)
        # The projection hooks remain. Even an idle callback adds several percent to a small model's step time.
        vars(trainer)["callbacks"] = [callback for callback in get_callbacks(trainer) if callback is not self]


def find_weight_name(module: nn.Module, name: str | None, column_count: int) -> str:
    """Return the full name of the weight to mask. Raise unless it has ``column_count`` input columns.

    ``name`` is a layer or a parameter, or None for the first Linear or Conv layer.
    """
    weights = dict(module.named_parameters())
    layer_weight_names = [
        f"{path}.weight" for path, layer in module.named_modules() if isinstance(layer, _MASKABLE_LAYERS)
    ]
    if any(nn.parameter.is_lazy(weight) for weight in weights.values()):
        raise LightningBoundsError(
            "The module has lazy layers, with no columns yet. Call it on a batch before fit."
        )
    matching_names = [
        key for key, weight in weights.items() if weight.ndim > 1 and weight.shape[1] == column_count
    ]
    hint = (
        f"Pass weight= one of {matching_names}, or pass build=."
        if matching_names
        else f"No weight has {column_count} input columns: correct the space, or pass build=."
    )
    if name is None and not layer_weight_names:
        raise LightningBoundsError(f"The module has no Linear or Conv layer to mask or tie. {hint}")
    name = layer_weight_names[0] if name is None else name
    name = f"{name}.weight" if f"{name}.weight" in weights else name
    if name not in weights:
        raise LightningBoundsError(f"The module has no plain parameter named {name!r}. {hint}")
    if name not in matching_names:
        shape = tuple(weights[name].shape)
        raise LightningBoundsError(
            f"The space has {column_count} variables, but {name} has the shape {shape}. {hint}"
        )
    return name
