"""Observation of a Trainer's validation or test loop, batch by batch."""

import inspect
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial, update_wrapper
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_bounds._signatures import get_parameters
from lightning_bounds.bounds._evaluator import BoundEvaluator
from lightning_bounds.bounds._runtime import ModelRuntime
from lightning_bounds.bounds._settings import BoundSettings
from lightning_bounds.bounds._start_hooks import check_batch_unchanged
from lightning_bounds.callbacks.bounds._trainer_checks import is_sharded, list_user_callbacks
from lightning_bounds.callbacks.bounds._validated_weights import compute_weights_checksum
from lightning_bounds.data._batches import Batch, Loader, clone_batch
from lightning_bounds.data._loaders import count_first_batch_samples
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import get_namespace
from lightning_bounds.scoring._calls import LossCallTracer
from lightning_bounds.scoring._hooks import find_hook
from lightning_bounds.scoring._steps import Model, disable_module_logging, override_attributes
from lightning_bounds.scoring._untraced_layers import find_untraced_layers


class _StepWrapper:
    """A callable that runs `wrapper` instead of `step`. Pickling or copying it yields the original `step`."""

    def __init__(self, wrapper: Callable[..., object], step: Callable[..., object]) -> None:
        update_wrapper(self, inspect.unwrap(step), updated=())
        self._wrapper, self._step = wrapper, step

    def __call__(self, *arguments: object) -> object:
        return self._wrapper(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._step,), 0)


class BatchObserver:
    """Traces the Trainer's steps, and passes their batches to the evaluators, which read the other samples themselves.

    In the sanity check there are no evaluators, and the runtimes only determine what the step scores.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        loaders: list[Loader],
        runtimes: dict[int, ModelRuntime],
        evaluators: dict[int, BoundEvaluator],
    ) -> None:
        self.module, self.loaders, self.runtimes, self.evaluators = (
            trainer.lightning_module,
            loaders,
            runtimes,
            evaluators,
        )
        self._step_name = "test_step" if trainer.testing else "validation_step"
        self._can_use_loop = (
            compat.is_evaluation_sequential(trainer)
            and not compat.is_evaluation_resumed(trainer)
            and "dataloader_iter" not in get_parameters(getattr(self.module, self._step_name))
        )
        # Tracing would make torch recompile the step.
        self._can_trace = not is_compiled(self.module)
        self._has_batch_hooks = any(
            find_hook(owner, self._step_name, "batch_start")
            for owner in (self.module, *list_user_callbacks(trainer))
        )
        self._has_batch_end_hooks = bool(list_user_callbacks(trainer, ("batch_end",)))
        # A replica lasts for the whole loop, unless a hook may change the module before each batch.
        self._renews_replicas = is_sharded(trainer) or self._has_batch_hooks
        for evaluator in evaluators.values():
            evaluator.reset(self._can_use_loop)
        self.weights_checksum: int | None = None
        #: The number of samples in each loader's first batch.
        self.batch_sizes: dict[int, int] = {}
        self._started_loaders: set[int] = set()
        self._observed_loaders: set[int] = set()
        # For each loader, the layers in which its first batch, which is traced in full, made no counted call.
        self._untraced_layers: dict[int, list[torch.nn.Module]] = {}
        self._batch: Batch = None
        self._trace: LossCallTracer | None = None
        self._step_override = ExitStack()

    def on_batch_start(self, batch: Batch, loader_index: int) -> None:
        """Copy `batch` and trace the next step, if it is the loader's first batch or its evaluator uses the loop."""
        self._batch = self._trace = None
        is_first, evaluator = loader_index not in self._started_loaders, self.evaluators.get(loader_index)
        self._started_loaders.add(loader_index)
        if not self._can_use_loop or loader_index not in self.runtimes:
            return
        if is_first or (evaluator is not None and evaluator.uses_external_loop):
            self._batch = clone_batch(batch)
            if self._can_trace and (
                tracer := self.runtimes[loader_index].scorers[0].create_tracer(for_inspection=is_first)
            ):
                tracer.untraced_layers = self._untraced_layers.get(loader_index, [])
                self._trace_next_step(tracer, checks_batch=is_first and self._has_batch_hooks)

    def on_batch_end(self, loader_index: int) -> None:
        """Pass the copied batch and its trace to the loader's evaluator, and the first one to its runtime too."""
        batch, trace, self._batch, self._trace = self._batch, self._trace, None, None
        # All ranks of a sharded model must observe the same batch, which the evaluator broadcasts.
        if (
            batch is not None
            and loader_index not in self._observed_loaders
            and not self.runtimes[loader_index].is_sharded
        ):
            self._observed_loaders.add(loader_index)
            if trace is not None and trace.calling_layer_ids:
                self._untraced_layers[loader_index] = find_untraced_layers(
                    self.module, trace.calling_layer_ids
                )
            self.batch_sizes[loader_index] = count_first_batch_samples(self.loaders[loader_index], batch)
            self.runtimes[loader_index].observe_batch(batch, self.batch_sizes[loader_index], trace)
        self.score_remaining_samples(loader_index if self._can_use_loop else math.inf)
        if (
            batch is not None
            and loader_index in self.evaluators
            and self.evaluators[loader_index].uses_external_loop
        ):
            self.evaluators[loader_index].add_external_batch(batch, trace)
            if self._renews_replicas:
                self.evaluators[loader_index].release_replica()

    def score_remaining_samples(self, last_loader_index: float = math.inf) -> None:
        """Let the evaluators up to `last_loader_index` score the samples that the loop does not supply.

        It is called after a batch, because by then averaged weights are swapped in and DDP has synchronized.
        """
        if self.weights_checksum is None and self.evaluators:
            self.weights_checksum = compute_weights_checksum(self.module)
        for loader_index, evaluator in self.evaluators.items():
            if loader_index <= last_loader_index:
                evaluator.score_remaining_samples(is_observed=loader_index in self._observed_loaders)

    def finish_loop(self) -> None:
        """Score the samples that the loop has not supplied, and drop the replicas."""
        self.score_remaining_samples()
        for evaluator in self.evaluators.values():
            evaluator.flush_external_batches()
            evaluator.release_replica()

    def _trace_next_step(self, tracer: LossCallTracer, checks_batch: bool) -> None:
        """Wrap the module's step so that `tracer` records its next call.

        The tracers of several callbacks nest, and an exception closes all of them. With `checks_batch`, the step
        raises if a later hook has changed its batch.
        """
        step = getattr(self.module, self._step_name)

        def run_traced_step(batch: Batch, *args: object) -> object:
            self.restore_step()
            if checks_batch:
                check_batch_unchanged(self._batch, batch)
            with closing(tracer.start(self.module, batch)):
                outputs = step(batch, *args)
            tracer.logged_values.add_returned(outputs)
            if self._has_batch_end_hooks:  # An earlier callback may change the step's tensors in place.
                for call in tracer.calls:
                    call.clone_operands()
            self._trace = tracer
            return outputs

        self._step_override.enter_context(
            override_attributes(self.module, **{self._step_name: _StepWrapper(run_traced_step, step)})
        )

    def restore_step(self) -> None:
        """Remove the tracing wrapper from the module's step, if one is installed."""
        self._step_override.close()


def is_compiled(module: pl.LightningModule) -> bool:
    """Return whether `module` or one of its submodules is wrapped by `torch.compile`."""
    return compat.is_compiled(module) or any(
        type(layer).__name__ == "OptimizedModule" for layer in module.modules()
    )


def create_trainer_runtime(trainer: pl.Trainer, settings: BoundSettings, loader_index: int) -> ModelRuntime:
    """Create a runtime that scores the Trainer's module on batches of loader `loader_index`."""
    module = trainer.lightning_module
    observer_names = [name for name, layer in module.named_modules() if hasattr(layer, "observer_enabled")]
    transfer_batch = partial(compat.prepare_batch, trainer, dataloader_idx=loader_index)
    step_names = ["test_step", "validation_step"] if trainer.testing else ["validation_step"]
    sharded = is_sharded(trainer)
    # Interrupting a step inside a sharded layer would skip the hooks that reshard its weights.
    scorer = settings.create_scorer(step_names, loader_index, exits_steps_early=not sharded)
    context = partial(_scoring_context, trainer, observer_names)
    return ModelRuntime([module], [scorer], trainer.strategy.root_device, transfer_batch, context, sharded)


@contextmanager
def _scoring_context(trainer: pl.Trainer, observer_names: list[str], replicas: list[Model]) -> Iterator[None]:
    """Enter the context of a validation step, with logging, compilation and the named observers disabled."""
    (module,) = replicas
    # The observers of quantization-aware training update their statistics even in evaluation mode.
    quantization_observers = list(map(module.get_submodule, observer_names))
    enabled_flags, loggers = [layer.observer_enabled for layer in quantization_observers], trainer.loggers
    for layer, enabled_flag in zip(quantization_observers, enabled_flags, strict=True):
        layer.observer_enabled = torch.zeros_like(enabled_flag)
    trainer.loggers = [get_namespace(trainer).loggers.logger.DummyLogger() for _ in loggers]
    try:
        # Eager mode avoids compiling for the extra batches, and runs hooks that were added after compilation.
        with (
            disable_module_logging(trainer.lightning_module),
            disable_module_logging(module),
            trainer.precision_plugin.val_step_context(),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        trainer.loggers = loggers
        for layer, enabled_flag in zip(quantization_observers, enabled_flags, strict=True):
            layer.observer_enabled = enabled_flag
