"""Scoring of trained modules on a fold's held-out rows: by mean loss, by a bound, or by a logged metric."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds._metric_names import infer_mode
from lightning_bounds._process_state import restrict_to_thread
from lightning_bounds._randomness import derive_seed, isolate_rng, seed_generators
from lightning_bounds._signatures import is_overridden
from lightning_bounds.bounds import evaluate
from lightning_bounds.bounds._settings import BoundSettings
from lightning_bounds.data._batches import Batch, clone_batch, infer_batch_size, iter_arrays
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._monitors import is_bounds_key
from lightning_bounds.integration._namespaces import get_callbacks
from lightning_bounds.scoring._call_selection import StepRunner, append_error_hint, find_matching_forward
from lightning_bounds.scoring._calls import FORWARD_CALL
from lightning_bounds.scoring._losses import Loss, LossOptions
from lightning_bounds.scoring._module_state import preserve_module_state
from lightning_bounds.scoring._ranges import validate_losses
from lightning_bounds.scoring._scorer import ScoredBatch, Scorer
from lightning_bounds.scoring._steps import bind_step
from lightning_bounds.selection._selection_rules import MODE_SIGNS
from lightning_bounds.theory.local import logged_keys
from lightning_bounds.tuning.executors._executor import InvalidSearchError
from lightning_bounds.tuning.folds._fold_validation import BATCH_HOOKS, START_HOOKS, ScoringContext

#: Returns a trained module. The jobs of a stack share one module, into which each call loads its job's weights.
ModuleGetter = Callable[[], pl.LightningModule]

_EXCLUDED_BOUND_KEYS = ("bound/lower", "bound/local_lower", "estimate/train_loss", "estimate/uncertainty")
_SCORE_HINT = "Folds can also be scored by a key that the module logs in validation: pass it as score=."
_RELATIVE_TOLERANCE = 1e-5
_UNBOUNDED_RANGE = (-math.inf, math.inf)


class ScoringMethod(ABC):
    """Base class of the methods that compute a job's score.

    Attributes:
        loss: The loss whose mean is the score, set by ``observe_module``. None for any other kind of score.
        mixes_samples: Whether a row's loss was observed to depend on the other rows of its batch.
    """

    loss: Loss | None = None
    mixes_samples = False

    def __init__(self, key: str, mode: str | None, options: LossOptions) -> None:
        self.key, self.mode, self.options = key, mode, options

    @abstractmethod
    def copy_for_fit(self, trainer: pl.Trainer) -> "ScoringMethod":
        """Return a copy that may hold the state of one fit."""

    @abstractmethod
    def observe_module(self, module: pl.LightningModule, context: ScoringContext) -> None:
        """Score one batch with the module of ``context`` to initialize this method, and raise if that fails."""

    @abstractmethod
    def compute_outputs(self, module: pl.LightningModule, batch: Batch) -> Batch:
        """Run ``module`` on ``batch`` as in scoring, and return its outputs, or None if they are not accessible.

        ``module`` must have the same steps as the first observed module.
        """

    @abstractmethod
    def _compute_scores(
        self,
        module_getters: Sequence[ModuleGetter],
        prototype_keys: Sequence[object],
        context: ScoringContext,
    ) -> list[float | str]:
        """Return a score or an error message for each module. The caller has excluded those with NaN weights."""

    def compute_scores(
        self,
        module_getters: Sequence[ModuleGetter],
        prototype_keys: Sequence[object],
        context: ScoringContext,
    ) -> list[float | str]:
        """Return a score or an error message for each module. Modules with one prototype key differ only in weights."""
        # A 0-1 loss would turn NaN outputs into an ordinary risk.
        diverged = torch.stack([_has_nan_weights(get_module()) for get_module in module_getters]).tolist()
        valid_indices = [index for index, has_nan in enumerate(diverged) if not has_nan]
        with (
            torch.no_grad(),
            compat.use_validation_stage(context.trainer),
            isolate_rng(
                context.seed,
                context.data.rows.clean_loader.dataset,
                device=context.trainer.strategy.root_device,
            ),
        ):
            scores = (
                self._compute_scores(
                    [module_getters[index] for index in valid_indices],
                    [prototype_keys[index] for index in valid_indices],
                    context,
                )
                if valid_indices
                else []
            )
        scores_by_index = dict(zip(valid_indices, scores, strict=True))
        return [
            scores_by_index.get(index, "training diverged: the weights are NaN")
            for index in range(len(module_getters))
        ]

    def compute_sensitive_outputs(self, module: pl.LightningModule, batch: Batch) -> list[Tensor]:
        """Return float outputs of ``module`` that are sensitive to any change of the inputs or weights.

        The last layer's output is included if the outputs are not accessible, or come from ``step``, which may return a
        0-1 loss.
        """
        layer_outputs: list[Any] = []

        def record_output(layer: torch.nn.Module, inputs: object, output: object) -> None:
            """Append ``output`` to ``layer_outputs`` if ``layer`` has parameters."""
            if next(layer.parameters(), None) is not None:  # Not a loss or a metric.
                layer_outputs.append(output)

        with register_module_forward_hook(restrict_to_thread(record_output)):
            outputs = self.compute_outputs(module, batch)
        outputs = (
            [outputs, layer_outputs[-1:]] if self.options.step is not None or outputs is None else outputs
        )
        return [torch.as_tensor(leaf).float() for leaf in iter_arrays(outputs)]

    def to_risk(self, score: float | None) -> float:
        """Return ``score`` signed so that lower is better, or infinity if it is None."""
        return math.inf if score is None else MODE_SIGNS[self.mode or "min"] * score

    def compute_fingerprint(self) -> list[object]:
        """Return the scoring settings that the journal compares, apart from code."""
        return [self.key]

    def create_scorer(
        self,
        module: pl.LightningModule,
        batch: Batch,
        batch_size: int,
        trainer: pl.Trainer,
        checks_mixing: bool = False,
    ) -> Scorer:
        """Return a `Scorer` for the loss call traced in the steps of ``module``. ``batch`` must be on the device."""
        # Under manual optimization, training_step would update the weights.
        steps = ["validation_step", "test_step"]
        if module.automatic_optimization:
            steps.append("training_step")
        scorer = Scorer(self.options, steps)
        with preserve_module_state([module]), trainer.precision_plugin.val_step_context():
            scorer.inspect_model(module, clone_batch(batch), batch_size, checks_mixing=checks_mixing)
        return scorer


class MeanLossScoring(ScoringMethod):
    """Scoring by the mean of the loss that a `Scorer` traces in the module's steps."""

    # The first observed module's scorer, whose loss all others must match, and whether it scores ``module(inputs)``.
    _reference_scorer: Scorer | None = None
    _scores_forward_output = True

    def __init__(self, key: str, mode: str | None, options: LossOptions) -> None:
        super().__init__(key, mode, options)
        self._original_options = options
        self._scorers: dict[object, Scorer] = {}

    def copy_for_fit(self, trainer: pl.Trainer) -> ScoringMethod:
        """Return a shallow copy with an empty cache of scorers."""
        scoring = copy.copy(self)
        scoring._scorers = {}
        return scoring

    def observe_module(self, module: pl.LightningModule, context: ScoringContext) -> None:
        """Trace the loss of ``module`` on one batch, and update ``mixes_samples``.

        The first call sets ``loss``. A later call raises if its module computes another loss.
        """
        context.call_in_validation(module, self._observe_loss)

    def _observe_loss(self, module: pl.LightningModule, context: ScoringContext) -> None:
        trainer = context.trainer
        batch, batch_size = context.data.rows.sample_batch()
        with torch.no_grad(), compat.use_validation_stage(trainer):
            batch = compat.prepare_batch(trainer, batch)
            with append_error_hint(_SCORE_HINT) if self.options.step is None else nullcontext():
                scorer = self.create_scorer(module, batch, batch_size, trainer, checks_mixing=True)
                losses = _score_batch(scorer, module, batch, batch_size, trainer).losses
            if self._reference_scorer is None:
                if _is_step_without_range(self.options) and not ((losses == 0) | (losses == 1)).all():
                    self.options = replace(self.options, loss_range=_UNBOUNDED_RANGE)
                    scorer = self.create_scorer(module, batch, batch_size, trainer, checks_mixing=True)
                self._reference_scorer, self._scores_forward_output = (
                    scorer,
                    _is_scoring_forward_output(scorer, module, batch, trainer),
                )
                self.loss = scorer.loss if self.options.step is None else replace(scorer.loss, name="step")
        self.mixes_samples |= scorer.mixes_samples
        self._require_same_loss(scorer)

    def compute_outputs(self, module: pl.LightningModule, batch: Batch) -> Batch:
        """Return the result of ``options.step``, or else the model outputs that the step passes to its scored call."""
        if self.options.step is not None:
            return self.options.step(module, batch)
        assert self._reference_scorer is not None
        assert self._reference_scorer.scoring_spec is not None
        return (
            StepRunner(module, 0)
            .capture_call(
                self._reference_scorer.scoring_spec.step, self._reference_scorer.scoring_spec.call_key, batch
            )
            .outputs
        )

    def compute_fingerprint(self) -> list[object]:
        """Return the loss, step function and key that the journal compares. ``observe_module`` must have run."""
        assert self._reference_scorer is not None
        # Compatible with version 1 journals, which always scored ``module(inputs)``.
        loss = (
            replace(self._original_options, loss_range=_UNBOUNDED_RANGE).build_loss()
            if _is_step_without_range(self._original_options)
            else self._reference_scorer.loss
        )
        parts: list[object] = [vars(loss), self.options.step, self.key, {}]
        return parts if self._scores_forward_output else [*parts, "observed"]

    def _compute_scores(
        self,
        module_getters: Sequence[ModuleGetter],
        prototype_keys: Sequence[object],
        context: ScoringContext,
    ) -> list[float | str]:
        """Score each module inside its validation hooks. If there are none, score all modules in one pass."""
        if not context.has_hooks(module_getters[0](), *START_HOOKS, *BATCH_HOOKS):
            return self._score_modules(module_getters, prototype_keys, context)
        return [
            self._score_in_validation(get_module(), prototype_key, context)
            for get_module, prototype_key in zip(module_getters, prototype_keys, strict=True)
        ]

    def _score_in_validation(
        self, module: pl.LightningModule, prototype_key: object, context: ScoringContext
    ) -> float | str:
        """Return the score of ``module`` in ``Trainer.validate``, which reads every batch if a hook needs that."""
        assert self._reference_scorer is not None
        spec = self._reference_scorer.scoring_spec
        # Any other validation_step may be unable to take the training rows.
        is_step_scored = spec is not None and spec.step == "validation_step"
        if self.loss is None or not context.has_hooks(module, *BATCH_HOOKS[: 1 + is_step_scored]):
            return context.call_in_validation(
                module,
                lambda module, context: self._score_modules([lambda: module], [prototype_key], context),
            )[0]
        context, scored_batches = context.isolate_module(module), list[ScoredBatch]()
        module = context.trainer.lightning_module

        def score_batch(batch: Batch, loader_index: int) -> None:
            if loader_index == 0:
                scorer = self._get_scorer(prototype_key, lambda: module, context)
                seed_generators(derive_seed(context.seed, len(scored_batches)))
                with preserve_module_state([module]):
                    scored_batches.append(
                        _score_batch(scorer, module, batch, infer_batch_size(batch), context.trainer)
                    )

        context.validate(context.data.create_scoring_loader(context.fold), score_batch)
        return _compute_mean_loss(concatenate_counted_losses(scored_batches), self._reference_scorer.loss)

    def _score_modules(
        self,
        module_getters: Sequence[ModuleGetter],
        prototype_keys: Sequence[object],
        context: ScoringContext,
    ) -> list[float | str]:
        """Return each module's mean loss on the fold's held-out rows, or an error message if that is invalid."""
        models = [
            (get_module, self._get_scorer(prototype_key, get_module, context))
            for get_module, prototype_key in zip(module_getters, prototype_keys, strict=True)
        ]
        # A stack has just trained one batch per module at once, so that many batches fit in memory.
        batch_multiplier = 1 if context.data.rows.is_augmented else len(models)
        losses = _compute_fold_losses(models, context, batch_multiplier)
        if batch_multiplier > 1:
            # Padding, batch statistics or random layers make a loss depend on its batch, in which case the user's batch
            # size must be used. Check two modules, because a candidate that ignores its inputs would show nothing.
            reference_losses = _compute_fold_losses([models[0], models[-1]], context)
            if (
                not (reference_losses - losses[[0, -1]]).abs().sum()
                <= _RELATIVE_TOLERANCE * reference_losses.abs().sum()
            ):
                losses = _compute_fold_losses(models, context)
        return [
            _compute_mean_loss(module_losses, scorer.loss)
            for module_losses, (_, scorer) in zip(losses, models, strict=True)
        ]

    def _get_scorer(self, prototype_key: object, get_module: ModuleGetter, context: ScoringContext) -> Scorer:
        """Return the cached scorer for ``prototype_key``, tracing the module on first use.

        The key None, which masked candidates have, gives the scorer of the first observed module.
        """
        if prototype_key is None and self._reference_scorer is not None:
            return self._reference_scorer
        if prototype_key not in self._scorers:
            batch, batch_size = context.data.rows.sample_batch()
            # Isolate the fold's random numbers, which must not depend on which job ran first.
            with isolate_rng(0, context.data.rows.clean_loader.dataset):
                scorer = self.create_scorer(
                    get_module(), compat.prepare_batch(context.trainer, batch), batch_size, context.trainer
                )
            self._scorers[prototype_key] = self._require_same_loss(scorer)
        return self._scorers[prototype_key]

    def _require_same_loss(self, scorer: Scorer) -> Scorer:
        """Return ``scorer``. Raise `InvalidSearchError` if its loss differs from that of the first observed module."""
        assert self._reference_scorer is not None
        expected_loss, actual_loss = (
            _format_loss(compared_scorer) for compared_scorer in (self._reference_scorer, scorer)
        )
        if expected_loss != actual_loss:
            raise InvalidSearchError(
                f"One candidate's step computes {expected_loss} and another's {actual_loss}, so their "
                "risks cannot be compared. Pass loss= to score all candidates by the same loss."
            )
        return scorer


class BoundScoring(MeanLossScoring):
    """Scoring by a bound that :func:`evaluate` computes from the fold's training and held-out rows."""

    def __init__(self, key: str, options: LossOptions, arguments: Mapping[str, Any]) -> None:
        BoundSettings.from_arguments(**{**vars(options), **arguments})
        checks.validate_choice(
            "score",
            key,
            [
                "loss",
                *(
                    bound_key
                    for bound_key in logged_keys(True, True)
                    if bound_key not in _EXCLUDED_BOUND_KEYS
                ),
            ],
        )
        super().__init__(key, None, replace(options, binary=arguments.get("binary")))
        self._arguments = dict(arguments)
        self._require_range(options.build_loss())

    def observe_module(self, module: pl.LightningModule, context: ScoringContext) -> None:
        """Trace the loss of ``module``, and raise if it lacks a range that the bound needs. ``loss`` stays None."""
        super().observe_module(module, context)
        assert self._reference_scorer is not None
        self._require_range(self._reference_scorer.loss)
        self.loss = None

    def compute_fingerprint(self) -> list[object]:
        """Return the loss, step function, key and bound arguments that the journal compares."""
        loss, step, key, _, *remaining_parts = super().compute_fingerprint()
        return [loss, step, key, self._arguments, *remaining_parts]

    def _require_range(self, loss: Loss) -> None:
        """Raise if the bound needs a finite loss range and ``loss`` has none."""
        if self.key not in logged_keys(loss.range is not None, True):
            raise LightningBoundsError(
                f"score={self.key!r} needs a finite loss_range=(low, high), perhaps with clip=True."
            )

    def _score_modules(
        self,
        module_getters: Sequence[ModuleGetter],
        prototype_keys: Sequence[object],
        context: ScoringContext,
    ) -> list[float | str]:
        """Return each module's bound on the fold, or an error message if its held-out losses are invalid."""
        means = zip(
            module_getters,
            prototype_keys,
            super()._score_modules(module_getters, prototype_keys, context),
            strict=True,
        )
        return [
            mean
            if isinstance(mean, str)
            else self._compute_bound(
                get_module, self._get_scorer(prototype_key, get_module, context), context
            )
            for get_module, prototype_key, mean in means
        ]

    def _compute_bound(self, get_module: ModuleGetter, scorer: Scorer, context: ScoringContext) -> float:
        """Run :func:`evaluate` on the fold's training and held-out rows, and return the report's entry ``key``."""

        def compute_losses(module: pl.LightningModule, batch: Batch) -> Tensor:
            """Move ``batch`` to the device, and return the loss of each sample."""
            device_batch = compat.prepare_batch(context.trainer, batch)
            return _score_batch(scorer, module, device_batch, infer_batch_size(batch), context.trainer).losses

        report = evaluate(
            get_module(),
            context.data.rows.create_scoring_loader(context.data.folds[context.fold][0]),
            context.data.create_scoring_loader(context.fold),
            progress=False,
            step=compute_losses,
            loss_range=scorer.loss.range or _UNBOUNDED_RANGE,
            # Duplicates were already handled when the folds were created.
            **{**self._arguments, "binary": scorer.loss.binary, "natural_repeats": True},
        )
        return report[self.key]


class LoggedMetricScoring(ScoringMethod):
    """Scoring by the metric that the module logs under ``key`` in ``Trainer.validate``."""

    def copy_for_fit(self, trainer: pl.Trainer) -> ScoringMethod:
        """Return a copy with a resolved ``mode``: the user's, a monitoring callback's, or "min" for a loss-like key.

        Raise if these do not determine exactly one mode.
        """
        monitors = [
            vars(callback) for callback in get_callbacks(trainer) if vars(callback).get("monitor") == self.key
        ]
        modes = {self.mode} if self.mode else {monitor["mode"] for monitor in monitors if "mode" in monitor}
        if len(modes := modes or ({"min"} if infer_mode(self.key) == "min" else set())) != 1:
            raise LightningBoundsError(
                f"Cannot infer whether a larger {self.key} is better. Pass mode='max' if so, and mode='min' if not."
            )
        return LoggedMetricScoring(self.key, modes.pop(), self.options)

    def observe_module(self, module: pl.LightningModule, context: ScoringContext) -> None:
        """Validate ``module`` on one batch, and raise unless it has a ``validation_step`` and logs ``key``."""
        if not is_overridden(module, "validation_step"):
            raise LightningBoundsError(
                f"score={self.key!r} is read from validation, but the module has no validation_step."
            )
        self._get_logged_score(
            context.validate(context.data.truncate_fold(context.fold).create_scoring_loader(0))
        )

    def _compute_scores(
        self,
        module_getters: Sequence[ModuleGetter],
        prototype_keys: Sequence[object],
        context: ScoringContext,
    ) -> list[float | str]:
        """Validate each module on the held-out rows. Return its logged ``key``, or an error message if not finite."""
        values = []
        for get_module in module_getters:
            with isolate_rng(context.seed, context.data.rows.clean_loader.dataset):
                loader = context.data.create_scoring_loader(context.fold)
                values.append(self._get_logged_score(context.isolate_module(get_module()).validate(loader)))
        return [value if math.isfinite(value) else f"{self.key} is {value}" for value in values]

    def compute_outputs(self, module: pl.LightningModule, batch: Batch) -> None:
        """Run ``validation_step`` on ``batch`` so that forward hooks fire, and return None: no outputs are traced."""
        bind_step(module, "validation_step")(batch)

    def _get_logged_score(self, metrics: Mapping[str, Tensor]) -> float:
        """Return ``metrics[key]`` as a number. Raise if the module did not log it."""
        if self.key not in metrics:
            raise LightningBoundsError(
                f"score={self.key!r} is not logged in validation, where the module logs {list(metrics)}. "
                "Name one of those, or log it with self.log."
            )
        return metrics[self.key].item()


def create_scoring(
    key: str, mode: str | None, arguments: Mapping[str, Any], options: LossOptions
) -> ScoringMethod:
    """Validate the ``score``, ``mode`` and ``score_arguments`` arguments, and return their scoring method."""
    if not isinstance(key, str):
        raise ArgumentTypeError(
            "score must be a key, such as 'val_acc'. To score by a function, pass it as loss= or step=."
        )
    if mode is not None:
        checks.validate_choice("mode", mode, ["min", "max"])
    is_bound = is_bounds_key(key)
    if arguments and not is_bound:
        raise LightningBoundsError(
            "score_arguments only apply when score= names a bound. Remove the argument."
        )
    if key != "loss" and not is_bound:
        if options.step is not None:
            raise LightningBoundsError(
                f"score={key!r} is what the module logs, so step= would be ignored. Pass only one."
            )
        return LoggedMetricScoring(key, mode, options)
    if mode == "max":
        raise LightningBoundsError(
            f"score={key!r} is always minimized. mode='max' is for a score= that the module logs."
        )
    return BoundScoring(key, options, arguments) if is_bound else MeanLossScoring(key, None, options)


def _has_nan_weights(module: pl.LightningModule) -> Tensor:
    """Return whether any parameter of ``module`` contains NaN, as a boolean tensor on its device."""
    flags = [weight.isnan().any() for weight in module.parameters()]
    return torch.stack(flags).any() if flags else torch.tensor(False)


def _is_step_without_range(options: LossOptions) -> bool:
    """Return whether ``step`` is set without a loss range. It counts as a 0-1 loss unless it returns other values."""
    return options.step is not None and options.loss_range is None and options.loss in ("auto", "zero_one")


def _format_loss(scorer: Scorer) -> str:
    """Return the name of the scorer's loss, with its scale if the loss was inferred and the scale is not 1."""
    assert scorer.scoring_spec is not None
    scale = scorer.scoring_spec.output_spec.scale
    return scorer.loss.name + (f" at {scale:g}" if scorer.options.is_auto and scale != 1 else "")


def _is_scoring_forward_output(
    scorer: Scorer, module: pl.LightningModule, batch: Batch, trainer: pl.Trainer
) -> bool:
    """Return whether ``scorer`` scores the output of ``module(inputs)``, with no other processing in the step."""
    scoring_spec = scorer.scoring_spec
    if scoring_spec is None or scoring_spec.step is None or scoring_spec.call_key[0] == FORWARD_CALL:
        return True
    with trainer.precision_plugin.val_step_context():
        return find_matching_forward(StepRunner(module, 0), scoring_spec.step, batch, None) is not None


def _score_batch(
    scorer: Scorer, module: pl.LightningModule, batch: Batch, batch_size: int, trainer: pl.Trainer
) -> ScoredBatch:
    """Score a copy of ``batch``, which must be on the device. The module's ``forward`` may mutate its input."""
    with trainer.precision_plugin.val_step_context():
        return scorer(module, clone_batch(batch), batch_size)


def _compute_fold_losses(
    models: Sequence[tuple[ModuleGetter, Scorer]], context: ScoringContext, batch_multiplier: int = 1
) -> Tensor:
    """Return the held-out losses with shape ``(modules, samples)``, omitting samples that have no target."""
    scored_batches: list[ScoredBatch] = []
    for batch, batch_size in context.data.rows.iterate_scoring_batches(
        context.data.folds[context.fold][1], batch_multiplier, context.seed
    ):
        batch, module_results = compat.prepare_batch(context.trainer, batch), []
        for get_module, scorer in models:
            # Reseed, so that a random module, such as one with active dropout, gets the score that it would get alone.
            seed_generators(derive_seed(context.seed, len(scored_batches)))
            module_results.append(_score_batch(scorer, get_module(), batch, batch_size, context.trainer))
        scored_batches.append(
            ScoredBatch(
                torch.stack([result.losses for result in module_results]), module_results[0].valid_mask
            )
        )
    return concatenate_counted_losses(scored_batches)


def concatenate_counted_losses(batches: Sequence[ScoredBatch]) -> Tensor:
    """Return the losses of ``batches`` as one CPU tensor, omitting samples that have no target.

    Masking only after the concatenation avoids a device synchronization per batch.
    """
    losses = torch.cat([batch.losses for batch in batches], dim=-1).cpu()
    counted = [
        batch.losses.new_ones(batch.losses.shape[-1], dtype=torch.bool)
        if batch.valid_mask is None
        else batch.valid_mask
        for batch in batches
    ]
    return losses[..., torch.cat(counted).cpu()]


def _compute_mean_loss(losses: Tensor, loss: Loss) -> float | str:
    """Return the mean of ``losses``, or an error message if they are outside ``loss.range`` or it is not finite."""
    try:
        mean = validate_losses(losses, loss.range).mean().item()
    except ValueError as error:
        return str(error)
    return mean if math.isfinite(mean) else f"the mean loss is {mean}"
