"""Evaluation mode for modules, in which a sample's output does not depend on the rest of its batch."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from lightning_bounds._errors import LightningBoundsError

BATCH_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
)


@contextmanager
def use_eval_mode(models: Iterable[object]) -> Iterator[None]:
    """Put ``models`` in evaluation mode without gradients, then restore each layer's own ``training`` flag.

    A model that is a function may call other modules. Each of those is switched when it is first called.
    """
    training_flags: dict[nn.Module, bool] = {}
    thread_id = threading.get_ident()

    def switch_to_eval(module: nn.Module, *_: object) -> None:
        """Save the ``training`` flags of ``module``'s layers and call ``eval()``, once and only in this thread."""
        if module not in training_flags and threading.get_ident() == thread_id:
            training_flags.update(
                {layer: layer.training for layer in module.modules() if layer not in training_flags}
            )
            module.eval()

    with ExitStack() as stack, torch.no_grad():
        stack.callback(_restore_modes, training_flags)
        for model in models:
            if (module := get_owning_module(model)) is not None:
                switch_to_eval(module)
            elif callable(model):
                stack.enter_context(register_module_forward_pre_hook(switch_to_eval))
        yield


def _restore_modes(training_flags: Mapping[nn.Module, bool]) -> None:
    """Set each layer in ``training_flags`` back to its saved training or evaluation mode."""
    for layer, is_training in training_flags.items():
        if layer.training != is_training:
            layer.train(is_training)
    # train() on a parent that was recorded later overwrote these flags.
    for layer, is_training in training_flags.items():
        layer.training = is_training


def get_owning_module(model: object) -> nn.Module | None:
    """Return ``model`` if it is a module, the module that it is a method of, or None."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, nn.Module) else None


def check_batch_norm_statistics(model: nn.Module) -> None:
    """Raise for BatchNorm without running statistics, whose output depends on the batch even in evaluation mode."""
    for name, layer in model.named_modules():
        if isinstance(layer, BATCH_NORMS) and layer.running_mean is None:
            raise LightningBoundsError(
                f"The layer {name!r} normalises with the statistics of each batch, so the losses of a batch "
                "are not independent and a bound could be false. Use track_running_stats=True, or GroupNorm."
            )
