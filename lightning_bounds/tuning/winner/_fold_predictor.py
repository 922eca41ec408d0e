"""A fold model's predictions for its held-out rows, in the order of those rows."""

from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._signatures import count_step_arguments, is_overridden
from lightning_bounds.data._batches import Batch, clone_batch
from lightning_bounds.data._loaders import clone_loader
from lightning_bounds.integration import _compat as compat
from lightning_bounds.scoring._call_selection import StepRunner, append_error_hint
from lightning_bounds.scoring._scoring_spec import ScoringSpec
from lightning_bounds.scoring._steps import disable_module_logging
from lightning_bounds.selection._fold_fits import concatenate_predictions
from lightning_bounds.tuning.folds._fold_scoring import ScoringMethod
from lightning_bounds.tuning.folds._fold_validation import ScoringContext

_HINT = (
    "oof_predictions needs a predict_step that takes a training batch and returns a row for each sample. It is called "
    "without the other prediction hooks."
)
_TOLERANCE = 1e-3


class FoldPredictor:
    """Gets predictions from the ``predict_step`` of ``module``, or else from the call that ``scoring`` traces."""

    def __init__(self, module: pl.LightningModule, context: ScoringContext, scoring: ScoringMethod) -> None:
        self._module, self._context, self._scoring = module, context, scoring
        self._spec: ScoringSpec | None = None

    def predict_held_out_rows(self) -> Any:
        """Return an array, or a container of arrays, with a row for each held-out row of the fold.

        A collate function or a step may sort a batch, as by length. So the rows are also predicted in reverse order,
        and one at a time unless that gives the same result.
        """
        positions = self._context.data.folds[self._context.fold][1]
        with append_error_hint(_HINT):
            predictions, reversed_predictions = (
                self._predict_rows(rows) for rows in (positions, positions[::-1])
            )
            pairs = zip(tree_leaves(predictions), tree_leaves(reversed_predictions), strict=True)
            if all(_is_reversal(*pair) for pair in pairs):
                return predictions
            return self._predict_rows(positions, batch_size=1)

    def _predict_rows(self, positions: np.ndarray, batch_size: int | None = None) -> Any:
        rows = self._context.data.rows
        if batch_size is not None:
            rows = replace(
                rows,
                clean_loader=clone_loader(rows.clean_loader, batch_size=batch_size),
                resizes_singleton_batch=False,
            )
        batches = rows.iterate_scoring_batches(positions, seed=self._context.seed)
        parts = [self._predict_batch(batch, size, index) for index, (batch, size) in enumerate(batches)]
        return tree_map(lambda *items: concatenate_predictions(items), *parts)

    def _predict_batch(self, batch: Batch, size: int, index: int) -> Any:
        module, trainer = self._module, self._context.trainer
        batch = clone_batch(compat.prepare_batch(trainer, batch))
        with compat.use_validation_stage(trainer):
            if self._spec is None and not is_overridden(module, "predict_step"):
                self._spec = self._scoring.create_scorer(module, batch, size, trainer).scoring_spec
            with trainer.precision_plugin.val_step_context(), disable_module_logging(module):
                if (spec := self._spec) is None:
                    outputs = module.predict_step(
                        *(batch, index, 0)[: count_step_arguments(module.predict_step)]
                    )
                elif spec.time_first:
                    raise LightningBoundsError(
                        "The outputs that the step scores have the time on their first axis."
                    )
                else:
                    call = StepRunner(module, 0).capture_call(spec.step, spec.call_key, batch)
                    outputs = (
                        call.swap_operands() if spec.is_swapped and not call.is_swapped else call
                    ).outputs
        return tree_map(lambda item: _to_cpu_rows(item, size), outputs, is_leaf=_is_plain_list)


def _is_plain_list(value: object) -> bool:
    """Return whether ``value`` is a list of numbers or texts, which may be nested."""
    return isinstance(value, list | tuple) and all(
        isinstance(item, int | float | str) for item in tree_leaves(value)
    )


def _to_cpu_rows(values: Any, size: int) -> Any:
    """Return ``values`` on the CPU, with at least single precision. Raise unless they have ``size`` rows."""
    values = values if isinstance(values, Tensor) else np.asarray(values)
    if size == 1 and values.shape[:1] != (1,):  # The step has squeezed the batch axis.
        values = values[None]
    if values.shape[:1] != (size,):
        raise LightningBoundsError(
            f"The predictions for {size} samples have the shape {tuple(values.shape)}."
        )
    if isinstance(values, np.ndarray):
        return values
    is_half = values.is_floating_point() and values.element_size() < 4
    return values.detach().to("cpu", torch.float32 if is_half else values.dtype, copy=True)


def _is_reversal(first: Any, second: Any) -> bool:
    """Return whether ``second`` has the rows of ``first`` in reverse order, apart from rounding."""
    first, second = np.asarray(first), np.asarray(second)[::-1]
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    return np.allclose(first, second, _TOLERANCE, _TOLERANCE * np.nanstd(first), equal_nan=True)
