"""Keeping the user's code from effects that a replica does not isolate: output to files, trackers and other ranks."""

import builtins
import io
import os
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch

from lightning_bounds.scoring._steps import override_attributes

#: The built-in functions that start an output to a file, and those that continue one.
OPENING_CALLS = frozenset({"open", "imwrite"})
WRITING_CALLS = OPENING_CALLS | {"print", "write", "writelines", "writerow", "writerows", "tofile"}
_SYSTEM_CALLS = frozenset(
    {
        "remove",
        "unlink",
        "rename",
        "replace",
        "rmdir",
        "truncate",
        "system",
        "fork_exec",
        "posix_spawn",
        "connect",
    }
)
_SYSTEM_MODULES = ("posix", "nt", "_posixsubprocess", "_sqlite3")
# Packages that write through native code, a server or a global figure.
_OUTPUT_PACKAGES = frozenset(
    {"h5py", "tables", "netCDF4", "zarr", "lmdb", "pyarrow", "soundfile", "safetensors", "matplotlib"}
    | {"wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "socket", "http"}
)
_CONSOLE_MODULES = ("tokenize", "warnings", "_py_warnings", "logging", "tqdm", "rich")
_COLLECTIVE_PREFIXES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")


class ExternalEffect(BaseException):
    """A signal that a step was about to write output or to wait for other ranks. ``except Exception`` misses it."""


class NullWriter:
    """A substitute for the file or tracker ``writer`` that discards all calls, and has its scalar attributes."""

    def __init__(self, writer: object = None) -> None:
        self._writer = writer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        # Reading a logger's experiment would create it.
        value = self if name == "experiment" else getattr(self._writer, name, self)
        return value if isinstance(value, str | int | os.PathLike | None) else NullWriter()

    def __call__(self, *args: object, **kwargs: object) -> "NullWriter":
        return self

    __getitem__ = __setitem__ = __enter__ = __call__

    def __exit__(self, *exception: object) -> None:
        pass

    def __iter__(self) -> Iterator[object]:
        return iter(())


def is_writer(value: object) -> bool:
    """Return whether ``value`` is a write-only file, a CSV writer, a Lightning logger or a TensorBoard writer."""
    if isinstance(value, io.IOBase):
        return not (value.closed or value.readable() or value in (sys.stdout, sys.stderr))
    return any(hasattr(type(value), name) for name in ("writerow", "log_hyperparams", "add_scalar"))


@contextmanager
def stop_at_external_effects(builtin_names: Collection[str], is_strict: bool = False) -> Iterator[None]:
    """Raise :class:`ExternalEffect` before this thread calls a collective, or one of ``builtin_names`` on a file.

    Unless ``builtin_names`` is empty, ``torch.save`` is stopped too. With ``is_strict``, so are changes to the file
    system, subprocesses, and the packages in ``_OUTPUT_PACKAGES``. Writes to the console and to logs are not, since
    they are made under a lock that an exception could leave held.
    """

    def check_call(frame: FrameType, event: str, function: Any) -> None:
        if os.getpid() != process_id:  # A forked loader worker has inherited the profiler.
            sys.setprofile(None)
        elif event == "call":
            module_name, name = frame.f_globals.get("__name__") or "", frame.f_code.co_name
            if module_name == "torch.distributed.distributed_c10d" and name.startswith(_COLLECTIVE_PREFIXES):
                raise ExternalEffect(f"torch.distributed.{name}")
            if builtin_names and (
                (module_name, name) == ("torch.serialization", "save")
                or (
                    is_strict
                    and module_name.partition(".")[0] in _OUTPUT_PACKAGES
                    and not _is_unstoppable(frame)
                )
            ):
                raise ExternalEffect(f"{module_name}.{name}")
        elif event == "c_call" and builtin_names:
            name, owner = function.__name__, getattr(function, "__self__", None)
            if name in builtin_names:
                if isinstance(owner, io.StringIO | io.BytesIO) or owner is sys.stdout or owner is sys.stderr:
                    return
            elif not (is_strict and name in _SYSTEM_CALLS and function.__module__ in _SYSTEM_MODULES):
                return
            # Formatting a warning opens its source file.
            if not (
                frame.f_globals.get("__name__", "").startswith(_CONSOLE_MODULES) or _is_unstoppable(frame)
            ):
                raise ExternalEffect(name)

    previous_profiler, process_id = sys.getprofile(), os.getpid()
    sys.setprofile(check_call)
    try:
        yield
    finally:
        sys.setprofile(previous_profiler)


@contextmanager
def discard_output() -> Iterator[None]:
    """Discard what this thread prints, saves with torch or NumPy, or writes to a file that it opens, for a block.

    Any other external effect raises :class:`ExternalEffect`, as does reading a file whose new content was discarded.
    """
    discarded_paths: set[str | None] = set()

    def discard_save(save: object, obj: object, f: object, *args: object, **kwargs: object) -> None:
        discarded_paths.add(_resolve_path(f))

    def open_in_memory(
        open_file: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        if set(mode) & set("wax+"):
            discarded_paths.add(_resolve_path(file))
            return io.BytesIO() if "b" in mode else io.StringIO()
        if _resolve_path(file) in discarded_paths - {None}:
            raise ExternalEffect(f"save and then load on {file}")
        return partial(open_file, file, mode)(
            *args, **kwargs
        )  # A partial's call is hidden from the profiler.

    with ExitStack() as stack:
        for module in (builtins, io):
            stack.enter_context(redirect_function(module, "open", open_in_memory))
        stack.enter_context(redirect_function(torch, "save", discard_save))
        for module, name in ((builtins, "print"), (np, "savetxt")):
            stack.enter_context(redirect_function(module, name, NullWriter()))
        stack.enter_context(stop_at_external_effects(WRITING_CALLS, is_strict=True))
        yield


@contextmanager
def redirect_function(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make this thread's calls of the function ``name`` of ``module`` call ``wrapper(function, ...)`` in a block."""
    function, thread_id, process_id = getattr(module, name), threading.get_ident(), os.getpid()

    def call_function(*args: Any, **kwargs: Any) -> Any:
        is_redirected = thread_id == threading.get_ident() and process_id == os.getpid()
        return wrapper(function, *args, **kwargs) if is_redirected else function(*args, **kwargs)

    try:
        with override_attributes(module, **{name: call_function}):
            yield
    finally:
        thread_id = 0  # A module that was imported in the block may have kept the function.


def _resolve_path(file: object) -> str | None:
    """Return the absolute path of ``file``, or None if it is a file object or a descriptor."""
    return os.path.abspath(os.fsdecode(file)) if isinstance(file, str | bytes | os.PathLike) else None


def _is_unstoppable(frame: FrameType) -> bool:
    """Return whether ``frame`` runs inside an import, which must not be left half done, or inside a read.

    That is the iteration of a DataLoader, whose workers need sockets, or a package's function named as a load or read.
    """
    for caller, _ in traceback.walk_stack(frame):
        name, module_name = caller.f_code.co_name, caller.f_globals.get("__name__") or ""
        if name == "_find_and_load" or module_name == "torch.utils.data.dataloader":
            return True
        if name.startswith(("load", "read")) and module_name.partition(".")[0] in _OUTPUT_PACKAGES:
            return True
    return False
