"""Bounds for trained models, without a Trainer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from lightning_bounds import _argument_checks as checks
from lightning_bounds._signatures import is_overridden
from lightning_bounds.bounds._comparison import Comparison
from lightning_bounds.bounds._evaluator import BoundEvaluator
from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.bounds._report_builder import GuaranteeSpec
from lightning_bounds.bounds._runtime import ModelRuntime
from lightning_bounds.bounds._settings import BoundSettings
from lightning_bounds.bounds._start_hooks import enter_start_hooks
from lightning_bounds.data._arrays import get_column_names, select_columns
from lightning_bounds.data._batches import Batch, Data, get_first_item, is_pair, move_to_module
from lightning_bounds.data._id_columns import find_id_column_names
from lightning_bounds.data._loaders import as_loader, build_sample_set, choose_batch_size
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._samples import (
    TrainingData,
    count_loader_rows,
    resolve_training_sample_size,
)
from lightning_bounds.data._training_registry import check_earlier_training
from lightning_bounds.scoring._call_selection import append_error_hint
from lightning_bounds.scoring._eval_mode import check_batch_norm_statistics, get_owning_module, use_eval_mode
from lightning_bounds.scoring._hooks import HookError
from lightning_bounds.scoring._steps import Model

_MIN_TRAINING_SAMPLES, _MAX_TRAINING_SAMPLES = 2000, 100_000
_HOOK_HINT = (
    "This error was raised in a transfer hook of the module. If the hook needs a Trainer, call trainer.test with "
    "GeneralizationBounds among the callbacks."
)
_START_HOOK_HINT = (
    "The module's hooks run before its step, because they may change its predictions. Call trainer.test with "
    "GeneralizationBounds among the callbacks or, to skip the hooks, pass the module's forward method or step=."
)


def evaluate(
    model: Model,
    train_data: Data,
    test_data: Data,
    *,
    num_models: int = 1,
    batch_size: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> BoundReport:
    """Bound the risk of one model that was chosen without ``test_data``.

    Args:
        model: An ``nn.Module`` (run on the device of its weights), a scikit-learn estimator, or any callable.
            A LightningModule is scored through its ``validation_step``, after the hooks that precede that step.
        train_data: A dataset, a loader, arrays ``(X, y)``, or None to compute only the hold-out bounds.
        test_data: The i.i.d. held-out samples, as a dataset, a loader or arrays ``(X, y)``.
        num_models: The number of models among which this one was selected on ``test_data``.
        batch_size: The batch size for data that is not a loader. By default 256, and up to 4,096 for a table
            with few columns.
        progress: Whether to show a progress bar.
        settings: ``loss``, ``loss_range``, ``clip``, ``binary``, ``from_logits``, ``step``, ``score``,
            ``mode``, ``inputs``, ``groups``, ``natural_repeats``, ``metrics``, ``positive``, ``max_targets``,
            ``perturbations``, ``columns``, ``class_names``, ``delta``, ``cells``, ``train_samples``, ``uncertainty``
            and ``bins``, as in the callback.

    Returns:
        A report whose upper bounds all hold with probability 1 - ``delta``.

    Raises:
        ValueError: If the two sets share samples or groups, or the model, the data and the loss are incompatible.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.model_selection import train_test_split
        >>> from sklearn.naive_bayes import GaussianNB
        >>> X, X_test, y, y_test = train_test_split(*load_iris(return_X_y=True), random_state=0)
        >>> report = evaluate(GaussianNB().fit(X, y), (X, y), (X_test, y_test), progress=False)
        >>> round(report.risk_bound, 3)
        0.076
    """
    bound_settings = BoundSettings.from_arguments(**settings)
    guarantee = GuaranteeSpec.for_models(
        bound_settings.delta, checks.validate_count("num_models", num_models)
    )
    evaluator = score_models([model], train_data, test_data, bound_settings, batch_size, progress)
    return evaluator.build_report(guarantee)


def compare(
    models: Mapping[Any, Model] | Sequence[Model],
    train_data: Data,
    test_data: Data,
    *,
    batch_size: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Bound the risks of several models, with ``delta`` split equally among them.

    The data is read and the cells are assigned only once.

    Args:
        models: A dict or a list of models, all on one device.
        train_data: A dataset, a loader, arrays ``(X, y)``, or None to compute only the hold-out bounds.
        test_data: The i.i.d. held-out samples, as a dataset, a loader or arrays ``(X, y)``.
        batch_size: The batch size for data that is not a loader, as in :func:`evaluate`.
        progress: Whether to show a progress bar.
        settings: The same keyword arguments as in :func:`evaluate`.

    Returns:
        A report for each model, each at ``delta / len(models)``.

    Raises:
        ValueError: In the same cases as :func:`evaluate`.

    Example:
        >>> X = torch.randn(500, 1)
        >>> compare([torch.neg, torch.clone], None, (X, X > 0), progress=False).best
        1
    """
    models_by_name = dict(models if isinstance(models, Mapping) else enumerate(models))
    checks.validate_count("The number of models", len(models_by_name))
    bound_settings = BoundSettings.from_arguments(**settings)
    evaluator = score_models(
        list(models_by_name.values()), train_data, test_data, bound_settings, batch_size, progress
    )
    guarantee, accumulators = (
        GuaranteeSpec.for_models(bound_settings.delta, len(models_by_name)),
        evaluator.accumulators,
    )
    reports = [evaluator.build_report(guarantee, model_index) for model_index in range(len(models_by_name))]
    family_lower_bound = accumulators[-1].compute_lower_bound(bound_settings.delta)
    outcomes = {
        name: accumulator.outcomes for name, accumulator in zip(models_by_name, accumulators, strict=False)
    }
    return Comparison(dict(zip(models_by_name, reports, strict=True)), family_lower_bound, outcomes)


def score_models(
    models: list[Model],
    train_data: Data,
    test_data: Data,
    settings: BoundSettings,
    batch_size: int | None,
    progress: bool,
) -> BoundEvaluator:
    """Score all `models` in one pass over the data, and return the evaluator that holds their losses."""
    runtime = _create_runtime(list(map(_unwrap_predict_method, models)), settings)
    batch_size = (
        choose_batch_size(test_data)
        if batch_size is None
        else checks.validate_count("batch_size", batch_size)
    )
    test_loader = as_loader(_align_test_columns(test_data, train_data), batch_size)
    train_loader = (
        None if train_data is None or settings.train_samples == 0 else as_loader(train_data, batch_size)
    )
    train_sample_size = resolve_training_sample_size(
        settings.train_samples,
        min(max(_MIN_TRAINING_SAMPLES, count_loader_rows(train_loader) / 10), _MAX_TRAINING_SAMPLES),
    )
    keeps_collate_fn = isinstance(train_data, DataLoader)
    training_data = TrainingData(
        build_sample_set(train_loader),
        settings.create_training_hashes(),
        train_loader,
        train_sample_size,
        keeps_collate_fn,
        use_cache=False,
    )
    training_data.training_hashes.id_columns = find_id_column_names(
        get_first_item(test_data), get_first_item(train_data)
    )
    held_out, training = samples = training_data.build_samples(test_loader, RankGroup())
    split = check_earlier_training(
        map(get_owning_module, runtime.models),
        test_loader,
        training_data.training_hashes,
        settings.list_row_aligners(),
    )
    training_ids = training.ids if training else ()
    total_samples = None if training_ids is None else held_out.size + len(training_ids)
    progress_bar = tqdm(total=total_samples, desc="Bounds", unit="sample", disable=not progress, leave=False)
    with progress_bar:
        with use_eval_mode(runtime.models):
            evaluator = BoundEvaluator(settings, runtime, training_data, samples, split)
        evaluator.on_progress = progress_bar.update
        with prepare_models(evaluator):
            evaluator.score_remaining_samples()
    return evaluator


@contextmanager
def prepare_models(evaluator: BoundEvaluator) -> Iterator[None]:
    """Put the models of `evaluator` in evaluation mode for a block, after their start hooks if those apply."""
    models = evaluator.runtime.models
    with ExitStack() as stack:
        if evaluator.settings.options.step is None and not any(map(_is_in_evaluation_loop, models)):
            try:
                stack.enter_context(enter_start_hooks(evaluator))
            except HookError as error:
                raise HookError(f"{error} {_START_HOOK_HINT}") from error
        else:
            stack.enter_context(use_eval_mode(models))
        yield


def _is_in_evaluation_loop(model: Model) -> bool:
    """Return whether a Trainer is validating or testing `model`, and so has run its start hooks already."""
    trainer = vars(model).get("_trainer") if isinstance(model, nn.Module) else None
    return getattr(trainer, "evaluating", False) or getattr(trainer, "sanity_checking", False)


def _create_runtime(models: list[Model], settings: BoundSettings) -> ModelRuntime:
    """Create a runtime for `models`, on the device of their first parameter."""
    modules = [module for model in models if (module := get_owning_module(model)) is not None]
    for module in modules:
        check_batch_norm_statistics(module)
    weight = next((weight for module in modules for weight in module.parameters()), torch.empty(0))
    # Only a module or its `forward` needs tensors. Any other method gets batches in their original type.
    tensor_models = [
        model
        for model in models
        if isinstance(model, nn.Module) or getattr(model, "__name__", "") == "forward"
    ]
    transfer_batch = partial(_transfer_batch, next(iter(tensor_models), None), settings.options.step is None)
    return ModelRuntime(
        models,
        [settings.create_scorer(["validation_step", "test_step"]) for _ in models],
        weight.device,
        transfer_batch,
    )


def _unwrap_predict_method(model: Model) -> Model:
    """Return the estimator if `model` is its bound `predict` method, and otherwise `model`.

    The estimator shows whether it is a classifier or a regressor, which the method does not.
    """
    owner = getattr(model, "__self__", None)
    return owner if hasattr(owner, "fit") and not callable(owner) and model == owner.predict else model  # type: ignore[union-attr]


def _align_test_columns(test_data: Data, train_data: Data) -> Data:
    """Reorder the test frame's columns to match the training frame's, because a module reads them by position."""
    names, inputs = (
        get_column_names(get_first_item(train_data)) if train_data is not None else None,
        get_first_item(test_data),
    )
    if names is None or set(get_column_names(inputs) or ()) != set(names):
        return test_data
    inputs = select_columns(inputs, names)
    return (inputs, *test_data[1:]) if isinstance(test_data, tuple | list) else inputs


def _transfer_batch(model: Model, run_hooks: bool, batch: Batch) -> Batch:
    """Move `batch` to the model's device. If `run_hooks`, also apply a LightningModule's batch transfer hooks."""
    if (module := get_owning_module(model)) is None:
        return batch
    if is_pair(batch):
        items = [move_to_module(batch[0], module), move_to_module(batch[1], module, cast=False)]
        batch = batch._make(items) if hasattr(batch, "_make") else items
    else:
        batch = move_to_module(batch, module)
    for hook_name in ("on_before_batch_transfer", "on_after_batch_transfer") if run_hooks else ():
        if is_overridden(model, hook_name):
            with append_error_hint(_HOOK_HINT):
                batch = getattr(model, hook_name)(batch, 0)
    return batch
