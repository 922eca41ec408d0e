"""Replacements for the outputs of the user's fit, so that a job writes to no logger, tracker or checkpoint."""

import inspect
import logging
from functools import wraps
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any

import pytorch_lightning.loggers.logger
import pytorch_lightning.plugins
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_bounds._installations import is_user_code
from lightning_bounds.integration._namespaces import get_namespace
from lightning_bounds.scoring._external_effects import is_writer
from lightning_bounds.tuning.introspection._object_graph import get_referenced_names

# Experiment trackers and tuners, whose callbacks and objects report on the user's own fit.
_TRACKER_PACKAGES = (
    *("aim.", "clearml.", "comet_ml.", "dvclive.", "mlflow.", "neptune.", "swanlab.", "wandb."),
    *("optuna.", "optuna_integration.", "ray.", "tensorboardX.", "torch.utils.tensorboard."),
)


class JobLogger(DummyLogger, pytorch_lightning.loggers.logger.DummyLogger):  # type: ignore[misc]
    """A logger that discards everything. Hooks that write files next to the logs get ``directory``."""

    def __init__(self, directory: str) -> None:
        super().__init__()
        self._directory = directory

    @property
    def save_dir(self) -> str:
        return self._directory

    log_dir = root_dir = save_dir


class JobCheckpointIO(TorchCheckpointIO, pytorch_lightning.plugins.TorchCheckpointIO):
    """A checkpoint plugin that saves and removes only checkpoints inside ``directory``.

    With ``saves_anywhere`` it saves any checkpoint, for code that may load it again.
    """

    def __init__(self, directory: str, saves_anywhere: bool) -> None:
        super().__init__()
        self._directory, self._saves_anywhere = Path(directory).resolve(), saves_anywhere

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if self._saves_anywhere or Path(path).resolve().is_relative_to(self._directory):
            super().save_checkpoint(checkpoint, path, storage_options)

    def remove_checkpoint(self, path: Any) -> None:
        if Path(path).resolve().is_relative_to(self._directory):
            super().remove_checkpoint(path)


class NullObject:
    """A placeholder for a logger, a tracker or an output file. Any call or attribute returns the placeholder."""

    def __getattr__(self, name: str) -> "NullObject":
        # A tracker's configuration may be read to control training, which must not go unnoticed.
        if name.startswith("__") or name in ("config", "params", "hparams"):
            raise AttributeError(f"A job has no access to the {name} of your loggers and trackers")
        return self

    def __call__(self, *args: object, **kwargs: object) -> "NullObject":
        return self


def is_from_tracker(value: object) -> bool:
    """Return whether ``value`` is a Python module of an experiment tracker or a tuner, or an instance of its class."""
    names = (
        [value.__name__]
        if isinstance(value, ModuleType)
        else [base.__module__ for base in type(value).__mro__]
    )
    return any(f"{name}.".startswith(_TRACKER_PACKAGES) for name in names)


def is_output(value: Any) -> bool:
    """Return whether ``value`` is an output of the user's fit: a Trainer, logger, tracker, progress bar or file."""
    return (
        is_writer(value)
        or hasattr(type(value), "set_postfix")
        or isinstance(value, (logging.Logger, get_namespace(value).Trainer))
        or is_from_tracker(value)
    )


def mute_output_variables(callback: object) -> None:
    """Make the code of ``callback``, a copy, see a `NullObject` for each output in a global or closure variable."""
    cls, muted_functions = type(callback), dict[int, Any]()
    methods = {name: inspect.getattr_static(cls, name, None) for name in dir(cls)}
    vars(callback).update(
        {name: _mute_function(value, muted_functions) for name, value in vars(callback).items()}
    )
    if overrides := {
        name: muted_method
        for name, method in methods.items()
        if (muted_method := _mute_function(method, muted_functions)) is not method
    }:
        names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        callback.__class__ = type(cls.__name__, (cls,), names | overrides)


def _mute_function(function: Any, muted_functions: dict[int, Any]) -> Any:
    """Return a copy of a user's ``function`` that reaches no output through variables, or else ``function`` itself."""
    if (
        not isinstance(function, FunctionType)
        or function.__globals__ is globals()
        or not (is_user_code(function.__globals__.get("__name__"), "") or hasattr(function, "__wrapped__"))
    ):
        return function
    if id(function) in muted_functions:
        return muted_functions[id(function)]
    muted_functions[id(function)] = function

    def mute_values(variables: dict[Any, Any]) -> dict[Any, Any]:
        """Return the replacements of those ``variables`` that are or reach outputs. A Trainer also controls the fit."""
        replacements = {
            key: NullObject()
            if is_output(value) and not hasattr(value, "fit_loop")
            else _mute_function(value, muted_functions)
            for key, value in variables.items()
        }
        return {key: value for key, value in replacements.items() if value is not variables[key]}

    namespace, cells = function.__globals__, function.__closure__ or ()
    muted_globals = mute_values(
        {name: namespace[name] for name in get_referenced_names(function.__code__) & namespace.keys()}
    )
    muted_cells = mute_values(
        {index: cell.cell_contents for index, cell in enumerate(cells) if cell != CellType()}
    )
    if muted_globals or muted_cells:
        closure = tuple(
            CellType(muted_cells[index]) if index in muted_cells else cell for index, cell in enumerate(cells)
        )

        def call_muted(*args: object, **kwargs: object) -> object:
            """Call ``function`` with a copy of its globals, and then assign what it has assigned to that copy."""
            variables = function.__globals__ | muted_globals
            initial_variables = dict(variables)
            muted_function = FunctionType(function.__code__, variables, None, function.__defaults__, closure)
            muted_function.__kwdefaults__ = function.__kwdefaults__
            try:
                return muted_function(*args, **kwargs)
            finally:
                function.__globals__.update(
                    {
                        name: value
                        for name, value in variables.items()
                        if initial_variables.get(name, ...) is not value
                    }
                )

        muted_functions[id(function)] = wraps(function)(call_muted)
    return muted_functions[id(function)]
