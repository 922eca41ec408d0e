"""The ModelSelection callback."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Any

import lightning.pytorch as pl

from lightning_bounds._errors import LightningBoundsError, SelectionError
from lightning_bounds._process_state import hold_search_lock
from lightning_bounds._randomness import get_cpu_rng_state, isolate_rng
from lightning_bounds._storage import add_header, strip_header
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import get_datamodule
from lightning_bounds.reporting._candidate_format import is_plain_data
from lightning_bounds.scoring._call_selection import append_error_hint
from lightning_bounds.scoring._losses import LossOptions
from lightning_bounds.selection import Search, SearchSpace, SelectionResult, Space
from lightning_bounds.selection.spaces._extended_grid import BaselineNode, extend_with_baseline
from lightning_bounds.tuning._coordinator import run_search
from lightning_bounds.tuning._experiment import Experiment, create_experiment
from lightning_bounds.tuning._options import SearchOptions
from lightning_bounds.tuning._parallel import open_ranks
from lightning_bounds.tuning._search_checks import check_trainer
from lightning_bounds.tuning._search_logging import log_selection_result
from lightning_bounds.tuning.candidates._baseline import restore_baseline_objects
from lightning_bounds.tuning.candidates._candidate_modules import CandidateModules, create_rebuilt_modules
from lightning_bounds.tuning.candidates._cloning import clone_module
from lightning_bounds.tuning.candidates._masks import MaskCallback
from lightning_bounds.tuning.candidates.grid._axes import get_values_by_path
from lightning_bounds.tuning.candidates.grid._datamodules import rebuild_datamodule
from lightning_bounds.tuning.executors._executor import Job
from lightning_bounds.tuning.folds._fold_data import FoldData, get_training_rows
from lightning_bounds.tuning.folds._fold_scoring import create_scoring
from lightning_bounds.tuning.folds._fold_trainer import require_optimized_parameters, suppress_job_output
from lightning_bounds.tuning.folds._job_callbacks import list_module_callbacks, replace_module_callbacks
from lightning_bounds.tuning.introspection._descriptions import get_tensor_shapes

_DOCUMENT_KIND, _FORMAT_VERSION = "model_selection_state", 1
_COMBINED_LOADER_HINT = (
    "validation_step takes a batch of every loader of a CombinedLoader, but a fold has only training rows. Pass "
    "step=(module, a training batch) -> one loss per sample, and stop early on no validation metric."
)


class ModelSelection(MaskCallback):
    """Cross-validate a space of models on the training data, then train the best one in the current fit.

    The search runs when ``trainer.fit`` starts. It never reads the validation set, and it installs the winner in the
    module passed to ``fit``. A *node* is one candidate of the space, and a *job* is one candidate trained on one fold.

    Args:
        space: The candidates. ``Subsets`` masks the input columns of one weight, and ``Partitions`` ties them.
            ``Grid`` and ``SearchSpace`` vary arguments of the module, the data module or the optimizer.
            ``Candidates`` lists dicts of such arguments, modules, or inputs for ``build``.
        loss: The loss that scores a fold: a name, or ``(preds, target) -> one loss per sample``. It receives the
            outputs and targets that the module's own step computes. ``"auto"`` is the error rate of a classifier,
            and the step's own loss for regression.
        loss_range: ``(low, high)``. A job with a loss outside this range fails, unless ``clip`` is set.
        clip: Whether to clip the loss to ``loss_range``.
        from_logits: Whether a classifier's outputs are logits, if that cannot be inferred from its steps.
        step: ``(module, batch) -> one loss per sample``, for a step whose loss call cannot be traced.
        score: ``"loss"``, or another key to score each fold by: a key that the module logs in validation, such
            as ``"val_acc"``, or the key of a bound, such as ``"risk_bound"``.
        mode: ``"min"`` or ``"max"``: whether to minimize or maximize a logged ``score``. The default is the mode of
            a callback that monitors the key, or ``"min"`` for a key named as a loss or an error.
        score_arguments: Additional arguments for :func:`evaluate` when ``score`` is a bound, such as ``cells``.
        cv: A number of shuffled folds, a hold-out fraction, a scikit-learn splitter, or a list of
            ``(training rows, validation rows)`` of the training dataset.
        groups: A group label for each training row. No group is on both sides of a split.
        natural_repeats: Whether equal rows are not duplicates, because new data will repeat them as often.
        independent: The fraction of the training rows to exclude from the search. The winner is then refitted on
            those rows only. By default the search and the refit both use all rows.
        search: ``"exhaustive"``, ``"halving"``, ``"descent"``, ``"ranked"``, ``"optuna"``, ``"ucurve"``,
            ``"forward"``, ``"backward"`` or a ``Search``. ``"auto"`` is exhaustive if the budget covers the space.
            Otherwise it is halving for a grid or a list, Optuna for a ``SearchSpace``, ranked for more than 16
            variables, and descent for any other space. For a grid or for variables it then scores the unchanged
            module first, as an extra candidate if a grid lacks its values.
        max_nodes: The maximum number of candidates. The default amounts to 500 jobs, or 500 candidates under halving.
        max_seconds: The time budget of the search, in seconds.
        rule: ``"min"`` selects the lowest risk, and ``"one_se"`` the simplest candidate within one standard error.
        delta: The probability that ``result.interval`` does not contain the expected risk.
        build: ``candidate -> LightningModule``. It replaces the space's default way to build a candidate's module.
        weight: The name of the layer or parameter to mask or tie. The default is the first Linear or Conv layer.
        train_data: The training dataset without augmentation, in the same row order, on which folds are scored.
        fold_trainer: Trainer arguments for the jobs, which override inherited ones. ``"callbacks"`` adds callbacks.
        exclude_callbacks: The Trainer's callbacks that jobs do not run, as instances, classes or class names. Jobs
            run copies of all others, except those of Lightning and of trackers that only save or report.
        stacked: True trains jobs as vectorized stacks, and False in one Trainer each. By default they are
            stacked if that gives the same scores faster. ``result.notes`` reports the choice and its reason.
        n_jobs: The number of joblib workers.
        journal: A directory that records each finished job, so that a second run repeats none.
        seed: The seed of the folds, the search and the jobs.

    Attributes:
        result: The :class:`SelectionResult`, or None before the search. After an interrupted search, it has the
            candidates that had finished.

    Raises:
        ValueError: Before any job runs, if an argument, the module or the dataset would make the result invalid.
        RuntimeError: From ``fit``, if every candidate fails.

    Example:
        >>> import lightning as L, lightning_bounds as lb, torch
        >>> class Regressor(L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(3, 1)
        ...     def forward(self, x):
        ...         return self.layer(x)[:, 0]
        ...     def training_step(self, batch):
        ...         return torch.nn.functional.mse_loss(self(batch[0]), batch[1])
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.2)
        >>> x = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
        >>> data = torch.utils.data.TensorDataset(x, x[:, 0] - x[:, 2])
        >>> selection = lb.ModelSelection(lb.Subsets(3, max_size=2))
        >>> trainer = L.Trainer(max_epochs=5, callbacks=[selection], barebones=True)
        >>> trainer.fit(Regressor(), torch.utils.data.DataLoader(data, batch_size=50))
        >>> selection.result.best
        (0, 2)
    """

    def __init__(
        self,
        space: Space,
        *,
        loss: str | Callable[[Any, Any], Any] = "auto",
        loss_range: Sequence[float] | None = None,
        clip: bool = False,
        from_logits: bool | None = None,
        step: Callable[[Any, Any], Any] | None = None,
        score: str = "loss",
        mode: str | None = None,
        score_arguments: dict[str, Any] | None = None,
        cv: Any = 5,
        groups: Any = None,
        natural_repeats: bool = False,
        independent: float | None = None,
        search: str | Search = "auto",
        max_nodes: int | None = None,
        max_seconds: float | None = None,
        rule: str = "min",
        delta: float = 0.05,
        build: Callable[[Any], Any] | None = None,
        weight: str | None = None,
        train_data: Any = None,
        fold_trainer: dict[str, Any] | None = None,
        exclude_callbacks: Sequence[Any] = (),
        stacked: bool | None = None,
        n_jobs: int | None = None,
        journal: str | os.PathLike | None = None,
        seed: int = 0,
    ) -> None:
        arguments = locals()
        super().__init__()
        loss_options = LossOptions(loss, loss_range, clip, from_logits, step=step)
        scoring = create_scoring(score, mode, score_arguments or {}, loss_options)
        self._options = SearchOptions(
            scoring,
            **{field.name: arguments[field.name] for field in fields(SearchOptions)[1:] if not field.kw_only},
        )
        self.result: SelectionResult | None = None
        self._state: dict[str, Any] = {}
        self._winner_module: pl.LightningModule | None = None  # The module in which the winner is installed.
        self._winner_shapes: dict[str, tuple[int, ...]] = {}
        self._rows_fingerprint: str | None = None
        self._has_unlogged_result = False

    @hold_search_lock()
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Run the search, or restore its result from a checkpoint, and install the winner in ``pl_module``."""
        resumed_state = compat.read_resumed_callback_state(trainer, self.state_key)
        if stage != "fit":
            if resumed_state and (resumed_state != self._state or pl_module is not self._winner_module):
                self._restore_winner(trainer, resumed_state, stage)
            return
        options = self._options
        check_trainer(trainer, self, options)
        if resumed_state and resumed_state != self._state:
            self._set_state(resumed_state)
            if self.result is not None and isinstance(self.result.best, BaselineNode):
                # The baseline candidate trains on the current data module, whose arguments may have changed.
                self._restore_winner(trainer, resumed_state, stage)
                self._winner_module = None
        elif not resumed_state and pl_module is not self._winner_module:
            self.result, self._state, self._winner_module = None, {}, None

        rng_state = get_cpu_rng_state()
        with (
            isolate_rng(options.seed, device=trainer.strategy.root_device),
            open_ranks(trainer) as ranks,
        ):
            experiment = create_experiment(options, trainer, ranks, rng_state)
            if self.result is None:
                try:
                    with (
                        append_error_hint(_COMBINED_LOADER_HINT)
                        if experiment.data.rows.has_parallel_validation
                        else nullcontext()
                    ):
                        result = run_search(
                            options, trainer, experiment, ranks, partial(setattr, self, "result")
                        )
                finally:
                    experiment.restore_state()
                self._set_state(ranks.gather(result and _serialize_result(result, options.space))[0] or {})
                if result is not None:
                    # Freeze the labels: the user's module may be a candidate, and installing the winner mutates it.
                    self.result = replace(result, labels=self._state["result"]["labels"])
                    self._has_unlogged_result = True
            self._install_winner(trainer, experiment)
            experiment.release_state()  # The refit may need the memory.
        if compat.runs_in_child_process(trainer):
            compat.call_in_main_process(trainer, self, "_restore_winner", self._state)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Raise if the module's ``setup`` or ``configure_model`` changed the winner's shapes or training data."""
        current_shapes = get_tensor_shapes(pl_module)
        if changed_names := [
            name for name, shape in self._winner_shapes.items() if current_shapes.get(name, shape) != shape
        ]:
            raise SelectionError(
                f"{changed_names[0]} was replaced after the winner was installed, so this fit would train another "
                "model. Create the module's layers in its __init__, setup or configure_model only."
            )
        require_optimized_parameters(trainer, pl_module)
        if self._rows_fingerprint is not None:
            with isolate_rng(0):
                fingerprint = get_training_rows(pl_module, self._options.train_data).compute_fingerprint()
            if fingerprint != self._rows_fingerprint:
                raise SelectionError(
                    "The module's setup created other training data for this fit than for the search, so the "
                    "folds may contain validation rows. Give its random split a seeded generator."
                )
        super().on_fit_start(trainer, pl_module)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Not in setup: a logger that saves before Lightning passes it the hyperparameters never writes them.
        if self._has_unlogged_result and self.result is not None:
            self._has_unlogged_result = False
            with isolate_rng(0):
                log_selection_result(trainer, self.result)
        super().on_train_start(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict != self._state:
            self._set_state(state_dict)

    def _set_state(self, state: dict[str, Any]) -> None:
        """Adopt a serialized result, and mark its winner as not yet installed."""
        self.result = _deserialize_result(state, self._options.space)
        self._state, self._winner_module = state, None

    @suppress_job_output()
    def _install_winner(self, trainer: pl.Trainer, experiment: Experiment) -> None:
        """Install the winner's module, mask and training data in the user's fit."""
        module, winner = trainer.lightning_module, self._get_winner_job(trainer, experiment.candidates)
        self._mask = experiment.candidates.create_mask(winner)
        experiment.prepare_jobs([winner])

        def inspect_winner() -> tuple[dict[str, tuple[int, ...]], FoldData]:
            """Return the winner's shapes and data, and record the fingerprint of data that its setup creates."""
            shapes = get_tensor_shapes(experiment.prepare_module(winner))
            experiment.restore_state()
            data = experiment.get_fold_data(winner)
            self._rows_fingerprint = data.rows.compute_fingerprint() if data.from_module else None
            return shapes, data

        shapes, data = experiment.program_state.keep_initialization(inspect_winner)
        experiment.restore_state()
        if (axes := experiment.candidates.axes) is not None:
            experiment.retain_data([axes.get_data_key(winner)])
        if module is not self._winner_module:
            previous_callbacks = list_module_callbacks(experiment.candidates.template)
            experiment.candidates.install_candidate(winner, module)
            self._winner_module, self._winner_shapes = module, shapes
            if not self._options.uses_masks:
                replace_module_callbacks(trainer, self, previous_callbacks)
        if axes is not None and axes.datamodule_paths:
            _replace_datamodule(trainer, data.datamodule)
        if data.folds.independent:
            compat.replace_train_data(trainer, data.create_refit_loader())
        elif axes is not None and axes.sets_batch_size:
            compat.replace_train_data(trainer, data.rows.loader)

    @hold_search_lock()
    def _restore_winner(self, trainer: pl.Trainer, state: dict[str, Any], stage: str | None = None) -> None:
        """Rebuild the module as the winner in ``state``, to load weights from a checkpoint or a spawned fit."""
        options, module = self._options, trainer.lightning_module
        self._set_state(state)
        if not options.uses_masks:
            with isolate_rng(options.seed):
                candidates = create_rebuilt_modules(options, trainer, clone_module(module), strict=False)
                winner = self._get_winner_job(trainer, candidates)
                candidates.install_candidate(winner, module)
            if (
                (axes := candidates.axes)
                and axes.datamodule_paths
                and (datamodule := get_datamodule(trainer))
            ):
                values = get_values_by_path(axes.datamodule_paths, winner.candidate)
                _replace_datamodule(trainer, rebuild_datamodule(datamodule, values, trainer, stage))
        self._winner_module = module

    def _get_winner_job(self, trainer: pl.Trainer, candidates: CandidateModules) -> Job:
        """Return a job for the winner. If it is the baseline, first restore its values that were stored as text."""
        assert self.result is not None
        if isinstance(self.result.best, BaselineNode) and not self._state["winner_is_plain"]:
            restore_baseline_objects(self.result.best, candidates, get_datamodule(trainer))
        return Job(self.result.best, self._state["winner"])


def _replace_datamodule(trainer: pl.Trainer, replacement: pl.LightningDataModule | None) -> None:
    """Overwrite the attributes of the Trainer's data module with those of ``replacement``, in place."""
    vars(get_datamodule(trainer)).update(vars(replacement), trainer=trainer)


def _serialize_result(result: SelectionResult, space: Space) -> dict[str, Any]:
    """Return ``result`` as JSON-compatible values, for a checkpoint or for another process."""
    content = {
        "space": repr(space),
        "winner": (result.space or space).key(result.best),
        "winner_is_plain": is_plain_data(result.best),
        "result": result.to_dict(),
    }
    return add_header(_DOCUMENT_KIND, _FORMAT_VERSION, content)


def _deserialize_result(state: Mapping[str, Any], space: Space) -> SelectionResult:
    """Return the result stored in ``state``. Raise if it belongs to a space other than ``space``."""
    stored = strip_header(_DOCUMENT_KIND, _FORMAT_VERSION, state)
    if stored["space"] != repr(space):
        raise LightningBoundsError(
            f"The checkpoint holds the winner of {stored['space']}, but this callback searches {space!r}. "
            "Use the same space to resume, or fit without ckpt_path to search again."
        )
    result = SelectionResult.from_dict(stored["result"])
    result.space = extend_with_baseline(space, result.nodes)
    if isinstance(space, SearchSpace):
        if not (candidates := space.find_candidates([stored["winner"]])):
            raise LightningBoundsError(
                f"{space!r} no longer gives the checkpoint's winner, {result.label(result.chosen_rows[0])}. "
                "Undo the change to the space to resume, or fit without ckpt_path to search again."
            )
        result.nodes[result.chosen_rows[0]] = candidates[stored["winner"]]
    elif not stored["winner_is_plain"] and not isinstance(result.best, BaselineNode):
        # Objects are stored as text, so look up the winner in the space by its key.
        result.nodes[result.chosen_rows[0]] = next(
            candidate for candidate in space if space.key(candidate) == stored["winner"]
        )
    return result
