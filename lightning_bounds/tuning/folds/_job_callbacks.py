"""The callbacks of a job: copies of the user's callbacks, except those that only save or report."""

import traceback
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

import lightning.pytorch as pl

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._installations import get_package_name
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import Callback, get_callbacks, get_namespace
from lightning_bounds.tuning.candidates._cloning import deep_copy
from lightning_bounds.tuning.folds._callback_copies import (
    copy_callbacks,
    find_shared_parts,
    match_module_parts,
    match_trainer_parts,
)
from lightning_bounds.tuning.folds._job_outputs import (
    NullObject,
)
from lightning_bounds.tuning.folds._reporting_callbacks import has_only_reporting_code, is_known_reporter
from lightning_bounds.tuning.introspection._object_graph import (
    SHARED_DATA_TYPES,
    get_referenced_names,
)
from lightning_bounds.tuning.introspection._snapshot import Snapshot, list_shared_objects

#: A callback, its class, or the name of that class.
CallbackSelector = Callback | type | str

_LOADING_NAMES = {"load", "load_checkpoint", "load_file", "load_from_checkpoint"}


class JobCallbacks:
    """A factory of the callbacks of jobs.

    Args:
        outer_trainer: The user's Trainer.
        template: The copy of the user's module. A callback's references to that module or its parts are redirected to
            ``template``, and from there to each job's module.
        added: The callbacks in ``fold_trainer``. They replace other callbacks of their classes.
        excluded: The ``exclude_callbacks`` argument of ``ModelSelection``.

    Attributes:
        inherited: The copies of the Trainer's callbacks that every job runs.
        checkpoints: The copies of its ``ModelCheckpoint`` callbacks, for jobs that read their own checkpoints.
        shared_parts: The objects that callbacks share with the user's other code or data. They are not copied.
        loads_files: Whether the code of the module or a callback may load a file that a job has saved.
    """

    def __init__(
        self,
        outer_trainer: pl.Trainer,
        template: pl.LightningModule,
        added: Sequence[Callback],
        excluded: Sequence[CallbackSelector],
    ) -> None:
        outer_callbacks, classes = get_callbacks(outer_trainer), get_namespace(outer_trainer).callbacks
        self.template = template
        self._excluded_names = [_get_selected_name(selector) for selector in excluded]
        for name in self._excluded_names:
            if not any(name in _list_class_names(callback) for callback in outer_callbacks):
                raise LightningBoundsError(
                    f"exclude_callbacks names {name}, but the Trainer's callbacks are "
                    f"{', '.join(type(callback).__name__ for callback in outer_callbacks)}."
                )
        # Lightning has appended the callbacks of configure_callbacks, which each candidate creates for itself.
        module_classes = tuple(map(type, list_module_callbacks(template)))
        trainer_callbacks = [
            callback
            for callback in outer_callbacks
            if type(callback) not in module_classes and not _is_replaced(callback, added)
        ]
        user_callbacks = [callback for callback in trainer_callbacks if self._is_run_by_jobs(callback)]
        code = Snapshot(
            list_shared_objects(template)
            + [type(callback) for callback in [*outer_callbacks, *added]]
            + [
                part
                for callback in user_callbacks
                for part in vars(callback).values()
                if isinstance(part, FunctionType)
            ],
            (*SHARED_DATA_TYPES, Callback),
            package=get_package_name(template),
            user_objects_only=True,
        )
        self.loads_files = any(
            _LOADING_NAMES & get_referenced_names(function.__code__) for function in code.functions
        )
        inherited, shared_ids = self._select_callbacks(outer_trainer, user_callbacks, added)
        replacements: dict[int, object] = {
            id(callback): NullObject()
            for callback in outer_callbacks
            if not any(callback is inherited_callback for inherited_callback in inherited)
        }
        replacements |= match_trainer_parts(outer_trainer, template)
        replacements |= match_module_parts(
            [*inherited, *added], outer_trainer.lightning_module, template, shared_ids
        )
        self.shared_parts = find_shared_parts([*inherited, *added], shared_ids, replacements)
        copies = copy_callbacks([*inherited, *added], replacements | self._map_shared_parts())
        self.inherited, self.added = copies[: len(inherited)], copies[len(inherited) :]
        for callback in self.inherited:
            # Pruning ends a fit with an exception, which is no failure to report.
            vars(callback)["on_exception"] = NullObject()
            if isinstance(callback, classes.GradientAccumulationScheduler):
                # A job's single device processes as many batches as all ranks together.
                callback.scheduling = {
                    epoch: count * outer_trainer.world_size for epoch, count in callback.scheduling.items()
                }
        self.checkpoints = [
            compat.reset_checkpoint(callback, keeps_class=self.loads_files)
            for callback in outer_callbacks
            if isinstance(callback, classes.ModelCheckpoint)
        ]

    def _select_callbacks(
        self, outer_trainer: pl.Trainer, callbacks: list[Callback], added: Sequence[Callback]
    ) -> tuple[list[Callback], set[int]]:
        """Return the ``callbacks`` that do more than report, and the ids of the objects that jobs share."""
        early_stopping_class = get_namespace(outer_trainer).callbacks.EarlyStopping
        if all(type(callback) is early_stopping_class for callback in [*callbacks, *added]):
            return callbacks, set()
        package = get_package_name(self.template)

        def find_reachable_ids(*roots: object) -> set[int]:
            return set(map(id, Snapshot(roots, (Callback,), package=package).objects))

        module_ids = find_reachable_ids(
            *list_shared_objects(self.template), *compat.list_data_sources(outer_trainer)
        )
        used_ids = module_ids | find_reachable_ids(outer_trainer.lightning_module)
        selected = [
            callback
            for callback in callbacks
            if not has_only_reporting_code(
                callback,
                used_ids
                | find_reachable_ids(*(other for other in [*callbacks, *added] if other is not callback)),
                may_save=not self.loads_files,
            )
        ]
        return selected, module_ids | find_reachable_ids(*map(type, [*selected, *added]))

    def _map_shared_parts(self) -> dict[int, object]:
        """Return the replacements that keep ``shared_parts`` from being copied."""
        return {id(part): part for part in self.shared_parts}

    def omit_classes(self, classes: Sequence[type]) -> None:
        """Remove the instances of ``classes`` from ``inherited``."""
        self.inherited = [callback for callback in self.inherited if type(callback) not in classes]

    def _is_run_by_jobs(self, callback: Callback) -> bool:
        """Return whether ``callback`` may affect training or scoring, and is not excluded by the user."""
        return not is_known_reporter(callback) and _list_class_names(callback).isdisjoint(
            self._excluded_names
        )

    def create_callbacks(self, module: pl.LightningModule) -> list[Callback]:
        """Return new callbacks for a fit of ``module``. As in Lightning, the module's replace the Trainer's."""
        module_callbacks = [
            callback
            for callback in list_module_callbacks(module)
            if self._is_run_by_jobs(callback) and not _is_replaced(callback, self.added)
        ]
        inherited = [callback for callback in self.inherited if not _is_replaced(callback, module_callbacks)]
        if originals := [*inherited, *self.added]:
            replacements = self._map_shared_parts()
            if any(type(callback).__name__ != "EarlyStopping" for callback in originals):
                replacements |= match_module_parts(originals, self.template, module, replacements)
            return [*deep_copy(originals, replacements), *module_callbacks]
        return module_callbacks

    def copy_running_callbacks(self, trainer: pl.Trainer, module: pl.LightningModule) -> list[Callback]:
        """Return copies of the user's callbacks in a job's running fit, for ``module``, a copy of that fit's module."""
        callbacks = [callback for callback in get_callbacks(trainer) if not is_known_reporter(callback)]
        replacements = self._map_shared_parts() | match_trainer_parts(trainer, module)
        replacements |= match_module_parts(callbacks, trainer.lightning_module, module, replacements)
        return copy_callbacks(callbacks, replacements)

    def find_raising_callback(self, error: BaseException) -> str | None:
        """Return the class name of the inherited callback in whose hook ``error`` was raised, or None."""
        inherited_names = {type(callback).__name__ for callback in self.inherited}
        owners = (frame.f_locals.get("callback") for frame, _ in traceback.walk_tb(error.__traceback__))
        return next((name for owner in owners if (name := type(owner).__name__) in inherited_names), None)


def list_module_callbacks(module: pl.LightningModule) -> list[Any]:
    """Return the result of ``module.configure_callbacks`` as a list."""
    return to_callback_list(module.configure_callbacks())


def replace_module_callbacks(
    trainer: pl.Trainer, selection: Callback, previous_callbacks: Sequence[Callback]
) -> None:
    """Give ``trainer`` the callbacks that its module configures, now that the module has become the winner.

    ``previous_callbacks`` are of the classes that it configured before. Callbacks that only save or report are kept.
    Call this in the ``setup`` of ``selection``, while Lightning iterates over the Trainer's callbacks.
    """
    module, callbacks = trainer.lightning_module, get_callbacks(trainer)
    new_callbacks = [
        callback for callback in list_module_callbacks(module) if not is_known_reporter(callback)
    ]
    stale_classes = {type(callback) for callback in previous_callbacks if not is_known_reporter(callback)}
    kept_callbacks = [
        callback
        for callback in callbacks
        if type(callback) not in stale_classes and not _is_replaced(callback, new_callbacks)
    ]
    if new_callbacks or stale_classes:
        pending_callbacks = [
            callback for callback in callbacks[callbacks.index(selection) + 1 :] if callback in kept_callbacks
        ]
        # Lightning goes on iterating over the old list, and so sets up the callbacks that follow selection in it.
        callbacks[callbacks.index(selection) + 1 :] = [*pending_callbacks, *new_callbacks]
        compat.set_callbacks(trainer, [*kept_callbacks, *new_callbacks])


def to_callback_list(callbacks: Any) -> list[Any]:
    """Return ``callbacks``, which may be None, one callback or a sequence, as a list."""
    if isinstance(callbacks, Sequence) and not isinstance(callbacks, str):
        return list(callbacks)
    return [] if callbacks is None else [callbacks]


def _get_selected_name(selector: CallbackSelector) -> str:
    """Return the class name that ``selector`` stands for."""
    if isinstance(selector, str):
        return selector
    return (selector if isinstance(selector, type) else type(selector)).__name__


def _list_class_names(callback: Callback) -> set[str]:
    """Return the names of the class of ``callback`` and of its base classes."""
    return {base.__name__ for base in type(callback).__mro__}


def _is_replaced(callback: Callback, replacements: Iterable[Callback]) -> bool:
    """Return whether one of ``replacements`` is an instance of the class of ``callback``."""
    return type(callback).__name__ != "Callback" and any(
        isinstance(replacement, type(callback)) for replacement in replacements
    )
