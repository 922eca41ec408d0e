"""Scoring of the perturbed copies of each held-out batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import derive_seed
from lightning_bounds.bounds._runtime import ModelRuntime
from lightning_bounds.bounds.perturbations._attacks import Attack
from lightning_bounds.bounds.perturbations._perturbed_losses import PerturbedLosses
from lightning_bounds.bounds.perturbations._spec import SIGNATURES, Perturbation
from lightning_bounds.bounds.perturbations._transforms import Transform, seed_replica
from lightning_bounds.data._arrays import Array
from lightning_bounds.data._batches import Batch, copy_batch, have_equal_values, take_samples
from lightning_bounds.data._model_inputs import InputGetter, infer_inputs
from lightning_bounds.data._sources import IndexedBatch
from lightning_bounds.scoring._call_selection import append_error_hint
from lightning_bounds.scoring._replica import get_active_replica
from lightning_bounds.scoring._scorer import ScoredBatch


class PerturbationRunner:
    """Scores each model of `runtime` on each of the `perturbations`, during one evaluation.

    Args:
        get_inputs: The user's `inputs` argument.
        shard: The index of this rank if its sample ids are its own, and None if they identify a sample on every rank.

    Attributes:
        losses: The perturbed losses of each model.
    """

    def __init__(
        self,
        perturbations: Sequence[Perturbation],
        runtime: ModelRuntime,
        get_inputs: Callable[[Batch], Array] | None,
        shard: int | None,
    ) -> None:
        self._perturbations, self._runtime, self._shard = perturbations, runtime, shard
        select_inputs: InputGetter = (
            infer_inputs if get_inputs is None else lambda batch, size: get_inputs(batch)
        )
        attack_names = [perturbation.name for perturbation in perturbations if perturbation.is_attack]
        if attack_names and runtime.is_sharded:
            raise LightningBoundsError(
                f"perturbations[{attack_names[0]!r}] takes the module, whose sharded weights cannot be replicated for "
                "a backward pass. Pass it to evaluate, with the full model."
            )
        self._runtimes = [
            replace(runtime, models=[model], scorers=[scorer])
            for model, scorer in zip(runtime.models, runtime.scorers, strict=True)
        ]
        self._attacks = {
            item.name: [
                Attack(item.function, model_runtime, select_inputs) for model_runtime in self._runtimes
            ]
            for item in perturbations
            if item.is_attack
        }
        self._transforms = {
            item.name: Transform(item.function, runtime, select_inputs)
            for item in perturbations
            if not item.is_attack
        }
        self.losses = [PerturbedLosses([item.name for item in perturbations]) for _ in runtime.models]

    def add_batch(self, numbered_batch: IndexedBatch, clean_scores: Sequence[ScoredBatch]) -> None:
        """Perturb and score a batch on the device, inside an active replica. The random state does not change."""
        sample_ids = np.full(numbered_batch.size, -1)
        sample_ids[numbered_batch.selection] = numbered_batch.ids
        with self._runtime.isolate_rng(0, *get_active_replica().generators):
            for name in (perturbation.name for perturbation in self._perturbations):
                seeds = [derive_seed(name, self._shard, sample_id) for sample_id in sample_ids.tolist()]
                with append_error_hint(
                    f"This error was raised for perturbations[{name!r}], which must be {SIGNATURES}."
                ):
                    for index, batches in enumerate(self._perturb_batch(name, numbered_batch.batch, seeds)):
                        # A random model must not repeat the draws of the perturbation.
                        seed_replica(derive_seed(seeds[0], "model"))
                        self._score_batches(name, index, batches, numbered_batch, clean_scores[index])

    def close(self) -> None:
        """Drop the replicas of the transforms."""
        for transform in self._transforms.values():
            transform.close()

    def _perturb_batch(self, name: str, batch: Batch, seeds: list[int]) -> list[list[tuple[Batch, int]]]:
        """Return for each model the perturbed batches, with their sizes, that hold the samples of `batch`."""
        if name in self._attacks:
            return [attack.perturb_batch(batch, seeds) for attack in self._attacks[name]]
        batch = self._transforms[name].perturb_batch(batch, seeds)
        copies = [*(copy_batch(batch) for _ in self._runtimes[1:]), batch]
        return [[(model_batch, len(seeds))] for model_batch in copies]

    def _score_batches(
        self,
        name: str,
        index: int,
        batches: list[tuple[Batch, int]],
        original: IndexedBatch,
        clean: ScoredBatch,
    ) -> None:
        """Add the losses of the model at `index` on the `batches` that the perturbation `name` made of `original`."""
        losses, attack = self.losses[index], self._attacks[name][index] if name in self._attacks else None
        # Comparing values synchronizes with the device, so it ends with the first batch that shows an effect.
        has_new_inputs = name not in losses.effective_names and not all(
            have_equal_values(
                take_samples(original.batch, original.size, np.array([row]))
                if size < original.size
                else original.batch,
                batch,
            )
            for row, (batch, size) in enumerate(batches)
        )
        scores = [self._runtimes[index].score_batch(*pair)[0] for pair in batches]
        values = torch.cat(list(map(_get_valid_losses, scores)))
        losses.add_batch(name, values[original.selection])
        if attack is not None and attack.mixes_samples:
            losses.mixing_names.add(name)
        if not has_new_inputs:
            return
        if not (attack and attack.has_returned_batch) and _differs(scores, clean, "target"):
            raise LightningBoundsError(
                "It changed the targets, so the step derives them from the perturbed item. Give the batch a separate "
                "item for them, or select the inputs with inputs=. To change the targets too, return a whole batch."
            )
        if _differs(scores, clean, "outputs") or not have_equal_values(
            values, _get_valid_losses(clean).to(values)
        ):
            losses.effective_names.add(name)


def _get_valid_losses(scored: ScoredBatch) -> Tensor:
    """Return the losses of `scored`, with NaN for each sample that has no target."""
    return scored.losses if scored.valid_mask is None else scored.losses.where(scored.valid_mask, math.nan)


def _differs(scores: Sequence[ScoredBatch], clean: ScoredBatch, attribute: str) -> bool:
    """Return whether the traced `attribute` of the elements differs between `scores` and `clean`, if it is known."""
    if clean.elements is None or any(scored.elements is None for scored in scores):
        return False
    old, parts = (
        getattr(clean.elements, attribute),
        [getattr(scored.elements, attribute) for scored in scores],
    )
    if len(parts) == 1:
        return not have_equal_values(old, parts[0])
    # Single samples may lack the batch's padding, or its time-first order.
    return attribute == "outputs" or (len(old) == len(parts) and not have_equal_values(old, torch.cat(parts)))
