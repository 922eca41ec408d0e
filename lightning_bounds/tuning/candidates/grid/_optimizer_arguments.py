"""Overrides of the learning rate or weight decay, for a module whose constructor has no such argument."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import lightning.pytorch as pl
from torch.optim import Optimizer

from lightning_bounds._process_state import patch_method
from lightning_bounds.integration import _compat as compat

#: The optimizer argument that each axis name sets.
OPTIMIZER_AXES = {"lr": "lr", "learning_rate": "lr", "weight_decay": "weight_decay"}
_HOOK_NAME = "configure_optimizers"


def set_optimizer_arguments(module: pl.LightningModule, arguments: Mapping[str, float]) -> None:
    """Patch ``module`` so that ``configure_optimizers`` creates its optimizers with ``arguments``."""
    if not arguments or compat.rebind_cli_optimizer(module, **arguments):
        return
    arguments = {**pop_optimizer_arguments(module), **arguments}
    vars(module)[_HOOK_NAME] = partial(_configure, module, vars(module).get(_HOOK_NAME), **arguments)


def pop_optimizer_arguments(module: pl.LightningModule) -> dict[str, float]:
    """Remove the patch of :func:`set_optimizer_arguments` from ``module``, and return its arguments, if any."""
    configure = vars(module).get(_HOOK_NAME)
    if not isinstance(configure, partial) or configure.func is not _configure:
        return {}
    del vars(module)[_HOOK_NAME]
    if (instance_hook := configure.args[1]) is not None:
        vars(module)[_HOOK_NAME] = instance_hook
    return configure.keywords


def _configure(
    module: pl.LightningModule, instance_hook: Callable[[], Any] | None, **arguments: float
) -> Any:
    """Call ``instance_hook``, or the class's ``configure_optimizers``, with ``arguments`` as optimizer defaults."""
    # Override during construction, because a scheduler reads the learning rate as soon as it gets the optimizer.
    original_init = Optimizer.__init__

    def patched_init(optimizer: Optimizer, params: Any, defaults: dict[str, Any]) -> None:
        """Replace ``Optimizer.__init__``: override the entries of ``defaults`` that ``arguments`` names."""
        original_init(
            optimizer, params, {name: arguments.get(name, value) for name, value in defaults.items()}
        )

    with patch_method(Optimizer, "__init__", patched_init):
        return type(module).configure_optimizers(module) if instance_hook is None else instance_hook()
