"""Identification of the weights that a report describes, and of their checkpoint file."""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn

from lightning_bounds.callbacks.bounds._bound_logging import round_for_logging
from lightning_bounds.callbacks.bounds._state import LoaderReports
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import get_callbacks


def compute_weights_checksum(module: nn.Module) -> int:
    """Return a checksum of the module's state dict.

    The tensors' bits are summed as integers, so the result is the same on any device. For a sharded tensor, only this
    rank's shard is used.
    """
    integer_dtype_by_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    tensors = [
        tensor.to_local() if hasattr(tensor, "to_local") else tensor
        for tensor in module.state_dict().values()
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    ]
    sums = [
        tensor.detach()
        .contiguous()
        .view(-1)
        .view(integer_dtype_by_size.get(tensor.element_size(), torch.int32))
        .sum(dtype=torch.int32)
        for tensor in tensors
        if tensor.numel() and not tensor.is_quantized
    ]
    return (
        zlib.crc32(
            torch.stack([tensor_sum.to(sums[0].device) for tensor_sum in sums]).cpu().numpy().tobytes()
        )
        if sums
        else 0
    )


def has_weight_averaging(trainer: pl.Trainer) -> bool:
    """Return whether the Trainer has Lightning's `WeightAveraging`, which checkpoints the validated weights."""
    return any(
        base_class.__name__ == "WeightAveraging"
        for callback in get_callbacks(trainer)
        for base_class in type(callback).__mro__
    )


def find_monitored_key(trainer: pl.Trainer, report_keys: Mapping[str, str]) -> str:
    """Return the report key of the first bound that a ModelCheckpoint monitors, by default `risk_bound`.

    `report_keys` maps logged keys to report keys.
    """
    monitors = (getattr(checkpoint, "monitor", "") for checkpoint in trainer.checkpoint_callbacks)
    return next((report_keys[monitor] for monitor in monitors if monitor in report_keys), "risk_bound")


def find_best_checkpoint(
    trainer: pl.Trainer, key: str, logged_key: str, reports: LoaderReports
) -> str | None:
    """Return the checkpoint path of `reports.best`, or None unless a ModelCheckpoint selected it by `logged_key`."""
    bounds = [round_for_logging(reports.best, key, row.get(key, math.nan)) for row in reports.history]
    checkpoints: list[Any] = trainer.checkpoint_callbacks
    for checkpoint in checkpoints:
        if getattr(checkpoint, "monitor", None) == logged_key and checkpoint.every_n_epochs == 1:
            # Among equal scores, ModelCheckpoint keeps the first.
            best_rows = [
                row
                for row, bound in zip(reports.history, bounds, strict=True)
                if bound == checkpoint.best_model_score
            ]
            if best_rows and best_rows[0]["step"] == reports.best.step:
                return checkpoint.best_model_path
    return None


@contextmanager
def prepare_final_evaluation(trainer: pl.Trainer, ranks: RankGroup) -> Iterator[None]:
    """After a fit, temporarily move the module back to the training device.

    Its buffers are first overwritten with those of rank 0, as DDP does before a forward pass.
    """
    module = trainer.lightning_module
    if ranks.world_size > 1:
        rank_zero_buffers = ranks.run_and_broadcast(lambda: [buffer.cpu() for buffer in module.buffers()])
        for buffer, values in zip(module.buffers(), rank_zero_buffers, strict=True):
            buffer.data = values.to(buffer.device)
    original_device = module.device
    try:
        with compat.use_validation_stage(trainer):
            module.to(trainer.strategy.root_device)
            yield
    finally:
        module.to(original_device)
