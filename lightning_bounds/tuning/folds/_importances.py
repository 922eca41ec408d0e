"""Importances of a trained module's input variables, measured by masking one variable at a time."""

import torch
from torch import Tensor

from lightning_bounds._randomness import isolate_rng, sample_subset
from lightning_bounds.data._batches import Batch, clone_batch
from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.candidates._masks import WeightMask
from lightning_bounds.tuning.folds._fold_scoring import ModuleGetter, ScoringMethod
from lightning_bounds.tuning.folds._fold_validation import ScoringContext

_MAX_ROWS, _BATCH_MULTIPLIER = 256, 4


@torch.no_grad()
def compute_column_importances(
    get_module: ModuleGetter, mask: WeightMask, scoring: ScoringMethod, context: ScoringContext
) -> list[float]:
    """Return, for each input column of the masked weight, the variance of the output change when it is zeroed.

    The variance is not normalized, and is taken over a sample of the fold's training rows. It ignores the constant
    shift that an input's mean causes.
    """
    module, rows = get_module(), context.data.rows
    weight = module.get_parameter(mask.weight_name).data

    def compute_outputs(batch: Batch) -> list[Tensor]:
        """Return the module's float outputs on a copy of ``batch``, at the Trainer's precision."""
        with context.trainer.precision_plugin.val_step_context():
            return scoring.compute_sensitive_outputs(module, clone_batch(batch))

    totals = torch.zeros(weight.shape[1], device=weight.device)
    with compat.use_validation_stage(context.trainer), isolate_rng(context.seed, rows.clean_loader.dataset):
        for batch in rows.create_scoring_loader(
            sample_subset(context.data.folds[context.fold][0], _MAX_ROWS, 0), _BATCH_MULTIPLIER
        ):
            batch = compat.prepare_batch(context.trainer, batch)
            reference_outputs = compute_outputs(batch)
            for column in mask.get_unmasked_columns():
                original_column = weight[:, column].clone()
                weight[:, column] = 0
                for before, after in zip(reference_outputs, compute_outputs(batch), strict=True):
                    change = torch.atleast_1d(after - before)
                    totals[column] += (change - change.mean(dim=0)).square().sum().to(totals.device)
                weight[:, column] = original_column
    return totals.nan_to_num().tolist()
