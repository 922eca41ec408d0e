"""Support for Lightning's two packages, ``lightning.pytorch`` and ``pytorch_lightning``, whose classes differ."""

import inspect
import traceback
from multiprocessing.context import get_spawning_popen
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_utilities.core import rank_zero

# Importing either package redirects Lightning's messages to its logger, so restore the one that was in use.
_original_logger = rank_zero.log
import pytorch_lightning  # noqa: E402, I001
import lightning.pytorch  # noqa: E402

if _original_logger.name.startswith(("lightning.", "pytorch_lightning.")):
    rank_zero.log = _original_logger


# The two packages have the same API, so annotations name only ``lightning.pytorch``.
if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that the Trainers of both namespaces accept."""

        def __reduce_ex__(self, protocol: Any) -> Any:
            """Pickle as an empty callback for a DataLoader worker, which runs no hooks. Our state may not pickle.

            A worker receives the whole Trainer if its ``collate_fn`` is a method of a data module.
            """
            return (Callback, ()) if is_starting_loader_worker() else super().__reduce_ex__(protocol)


def is_starting_loader_worker() -> bool:
    """Return whether this thread is pickling for a DataLoader's worker, and not for a rank of ``ddp_spawn``."""
    frames = traceback.walk_stack(inspect.currentframe())
    return get_spawning_popen() is not None and any(
        frame.f_globals.get("__name__") == "torch.utils.data.dataloader" for frame, _ in frames
    )


def get_namespace(instance: object) -> ModuleType:
    """Return the Lightning package of ``instance``, a Trainer or a LightningModule."""
    is_legacy = isinstance(instance, pytorch_lightning.Trainer | pytorch_lightning.LightningModule)
    return pytorch_lightning if is_legacy else lightning.pytorch


def get_callbacks(trainer: lightning.pytorch.Trainer) -> list[Callback]:
    """Return ``trainer.callbacks``, a public attribute that the Trainer class does not declare."""
    return vars(trainer)["callbacks"]


def get_datamodule(trainer: lightning.pytorch.Trainer) -> lightning.pytorch.LightningDataModule | None:
    """Return ``trainer.datamodule``, a public attribute that the Trainer class does not declare."""
    return vars(trainer)["datamodule"]
