"""The hooks that Lightning runs before a validation's first step, for evaluations outside its loop."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn

from lightning_bounds._signatures import is_overridden
from lightning_bounds.bounds._evaluator import BoundEvaluator
from lightning_bounds.data._batches import Batch, clone_batch, have_equal_values
from lightning_bounds.scoring._eval_mode import use_eval_mode
from lightning_bounds.scoring._hooks import HookError, call_hook, find_hook
from lightning_bounds.scoring._weight_backup import WeightBackup

START_EVENTS = ("model_eval", "start", "epoch_start", "batch_start")


def has_start_hooks(owner: object, step: str = "validation_step") -> bool:
    """Return whether the module or callback `owner` overrides a hook that runs before the first `step`."""
    return any(find_hook(owner, step, event) for event in START_EVENTS)


@contextmanager
def enter_start_hooks(evaluator: BoundEvaluator, callbacks: Sequence[object] = ()) -> Iterator[None]:
    """Make `evaluator` use replicas on which the start hooks have run, as in a validation loop, for a block.

    All ranks must call this.

    Args:
        evaluator: The evaluator, whose models must still have the modes that the user gave them.
        callbacks: The Trainer's callbacks whose hooks precede those of the module.

    Raises:
        HookError: On every rank, if a hook on any fails, or has an effect that cannot be discarded.
    """
    runtime, hook_error = evaluator.runtime, None
    with ExitStack() as stack:
        hooked_models = {
            index: step
            for index, model in enumerate(runtime.models)
            if (step := _find_step(model)) and (callbacks or has_start_hooks(model, step))
        }
        if hooked_models:
            replica = stack.enter_context(runtime.use_replica())
            modules = runtime.replicas
            modes = {layer: layer.training for index in hooked_models for layer in modules[index].modules()}
            stack.enter_context(use_eval_mode(modules))
            # A hook may swap in averaged weights, which writes to the tensors that the replica shares.
            weights = WeightBackup(replica.shared_tensors)
            weights.save_tensor_subclasses()
            stack.callback(weights.restore_weights)
            for index, step in hooked_models.items():
                if find_hook(modules[index], step, "model_eval"):  # It replaces the call of eval().
                    for layer in modules[index].modules():
                        layer.training = modes[layer]
                try:
                    with runtime.isolate_rng(0), weights.activate(modules[index]):
                        _call_start_hooks(evaluator, modules[index], step, callbacks)
                except HookError as error:
                    hook_error = error
            if messages := list(filter(None, evaluator.ranks.gather(hook_error and str(hook_error)))):
                raise hook_error or HookError(messages[0])
        stack.enter_context(use_eval_mode(runtime.models))
        yield


def check_batch_unchanged(batch: Batch, hooked_batch: Batch) -> None:
    """Raise `HookError` unless `hooked_batch`, which a hook got at the start of a batch, still equals `batch`."""
    if not have_equal_values(batch, hooked_batch):
        raise HookError(
            "A hook at the start of a validation or test batch changes that batch, but the bounds also score batches "
            "without that hook. Make the change in on_after_batch_transfer or in the step."
        )


def _find_step(model: object) -> str | None:
    """Return the name of the step whose hooks apply to `model`, or None if it has none."""
    if not isinstance(model, nn.Module):
        return None
    return next((step for step in ("validation_step", "test_step") if is_overridden(model, step)), None)


def _call_start_hooks(
    evaluator: BoundEvaluator, module: nn.Module, step: str, callbacks: Sequence[object]
) -> None:
    runtime = evaluator.runtime
    for event in START_EVENTS:
        for owner in (*map(runtime.replicate, callbacks), module):
            if hook := find_hook(owner, step, event):
                arguments = () if owner is module else (module.trainer, module)
                if event != "batch_start":
                    call_hook(module, hook, *arguments)
                elif (batch := evaluator.read_first_batch()) is not None:
                    batch = runtime.transfer_batch(batch)
                    call_hook(module, hook, *arguments, hooked_batch := clone_batch(batch), 0, 0)
                    check_batch_unchanged(batch, hooked_batch)
