"""Calling the user's evaluation hooks on a replica, without their external effects."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from torch import nn

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._signatures import count_step_arguments, is_overridden
from lightning_bounds.scoring._external_effects import ExternalEffect, discard_output
from lightning_bounds.scoring._steps import LoggedValues, override_attributes


class HookError(LightningBoundsError):
    """A hook failed on a replica, or was stopped before an effect that cannot be discarded."""


def find_hook(owner: object, step: str, event: str) -> Callable[..., object] | None:
    """Return the user's hook for ``event`` in the loop of ``step``, such as ``on_validation_epoch_end``, or None."""
    name = f"on_{step.removesuffix('_step')}_{event}"
    return getattr(owner, name) if is_overridden(owner, name) else None


def call_hook(
    module: nn.Module, hook: Callable[..., object], *arguments: object, values: LoggedValues | None = None
) -> None:
    """Call ``hook`` with as many ``arguments`` as it takes, and add what the replica ``module`` logs to ``values``.

    Raises:
        HookError: If the hook does not run to its end.
    """
    values, arguments = LoggedValues() if values is None else values, arguments[: count_step_arguments(hook)]
    try:
        with (
            override_attributes(module, log=values.log, log_dict=values.log_dict),
            _provide_trainer(module),
            discard_output(),
        ):
            hook(*arguments)
    except ExternalEffect as effect:
        raise HookError(f"{_get_name(hook)} calls {effect}, whose effect must not be repeated.") from None
    except Exception as error:
        raise HookError(f"{_get_name(hook)} raised {error!r}.") from error


def _get_name(hook: object) -> str:
    return getattr(hook, "__name__", "A hook")


@contextmanager
def _provide_trainer(module: Any) -> Iterator[None]:
    """Give ``module`` the state of a Trainer that validates, and a minimal Trainer if it has none."""
    with ExitStack() as stack:
        if vars(module).get("_trainer") is None:
            trainer = SimpleNamespace(
                model=module, lightning_module=module, is_global_zero=True, global_rank=0, local_rank=0,
                world_size=1, current_epoch=0, global_step=0, logger=None, loggers=[], progress_bar_callback=None,
            )  # fmt: skip
            stack.enter_context(override_attributes(module, _trainer=trainer))
        # Hooks often return early in the sanity check.
        stack.enter_context(override_attributes(module._trainer, sanity_checking=False))
        yield
