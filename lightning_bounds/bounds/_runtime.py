"""Execution of the user's models for an evaluation, on replicas that keep their state unchanged."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, reduce

import torch

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import find_generators, isolate_rng, reseed_generators
from lightning_bounds.data._batches import Batch, clone_batch
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.scoring._calls import LossCallTracer
from lightning_bounds.scoring._eval_mode import get_owning_module
from lightning_bounds.scoring._independence import MIXES_SAMPLES_MESSAGE
from lightning_bounds.scoring._replica import Replica
from lightning_bounds.scoring._scorer import ScoredBatch, Scorer
from lightning_bounds.scoring._steps import Model


@dataclass(frozen=True)
class ModelRuntime:
    """The models of an evaluation, with one scorer each.

    Attributes:
        prepare_batch: Moves a loaded batch to the device and applies the transfer hooks. It is a partial function
            whose arguments are replicated.
        context: Creates the context in which the given replicas of the models run.
        is_sharded: Whether the weights are sharded. All ranks must then make the same sequence of model calls.
    """

    models: list[Model]
    scorers: list[Scorer]
    device: torch.device
    prepare_batch: Callable[[Batch], Batch]
    context: Callable[[list[Model]], AbstractContextManager[object]] = nullcontext
    is_sharded: bool = False
    # Each active replica is a copy of the one before it.
    _active_replicas: list[Replica] = field(default_factory=list)

    @cached_property
    def generators(self) -> list[object]:
        """The random generators that the models hold."""
        return find_generators(*self.models)

    @property
    def replicas(self) -> list[Model]:
        """The models of the innermost active replica. A model that is not a module, or a method of one, has no copy."""
        return [model if get_owning_module(model) is None else self.replicate(model) for model in self.models]

    def replicate[T](self, value: T) -> T:
        """Return the copy of `value` in the innermost active replica, or `value` if none is active."""
        return reduce(lambda original, replica: replica.replicate(original), self._active_replicas, value)

    def create_replica(self, detaches_weights: bool = False) -> Replica:
        """Copy the current state of the models. `detaches_weights` is passed to `Replica`."""
        modules = [module for model in self.replicas if (module := get_owning_module(model)) is not None]
        return Replica(modules, in_place=self.is_sharded, detaches_weights=detaches_weights)

    @contextmanager
    def use_replica(self, replica: Replica | None = None) -> Iterator[Replica]:
        """Run the models on `replica`, by default a new one, for a block."""
        with ExitStack() as stack:
            replica = replica or stack.enter_context(closing(self.create_replica()))
            stack.enter_context(replica.activate())
            self._active_replicas.append(replica)
            stack.callback(self._active_replicas.pop)
            yield replica

    def isolate_rng(self, seed: int, *generator_owners: object) -> AbstractContextManager[None]:
        """Return a context that uses `seed`, and then restores the generators, also those of `generator_owners`."""
        return isolate_rng(seed, *generator_owners, *self.generators, device=self.device)

    @contextmanager
    def isolate_state(
        self, seed: int, *generator_owners: object, replica: Replica | None = None
    ) -> Iterator[None]:
        """Run a block inside :meth:`isolate_rng` and :meth:`use_replica`."""
        with self.isolate_rng(seed, *generator_owners), self.use_replica(replica) as active_replica:
            reseed_generators(active_replica.generators, seed)
            yield

    def transfer_batch(self, batch: Batch) -> Batch:
        """Move a loaded `batch` to the device, and apply the transfer hooks of the active replica."""
        return self.replicate(self.prepare_batch)(batch)

    def observe_batch(self, batch: Batch, size: int, trace: LossCallTracer | None = None) -> None:
        """Let each scorer determine from `batch` what to score.

        Raises:
            LightningBoundsError: If a sample's loss depends on the other samples of the batch.
        """
        with self.isolate_state(0), self.context(models := self.replicas):
            for model, scorer in zip(models, self.scorers, strict=True):
                scorer.inspect_model(model, batch, size, trace)
                if scorer.mixes_samples:
                    raise LightningBoundsError(MIXES_SAMPLES_MESSAGE)

    def synchronize_scorers(self, ranks: RankGroup) -> None:
        """Give all ranks the scoring specs of the first rank that has observed a batch.

        Raises:
            LightningBoundsError: If the models have different losses.
        """
        for scorer in self.scorers:
            scorer.set_spec(next(filter(None, ranks.gather(scorer.scoring_spec))))
        if len(loss_names := {scorer.loss.name for scorer in self.scorers}) > 1:
            raise LightningBoundsError(
                f"The models have different losses, {' and '.join(sorted(loss_names))}. Name one with loss=."
            )

    def score_batch(
        self, batch: Batch, size: int, trace: LossCallTracer | None = None, is_training_data: bool = False
    ) -> list[ScoredBatch]:
        """Return each model's per-sample losses on `batch`, which has `size` samples."""
        with self.context(models := self.replicas):
            pairs = zip(models, self.scorers, strict=True)
            # A model may change its input in place.
            return [
                scorer(
                    model,
                    clone_batch(batch) if len(self.models) > 1 else batch,
                    size,
                    trace,
                    is_training_data,
                )
                for model, scorer in pairs
            ]
