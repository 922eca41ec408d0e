"""Temporary changes to process-wide state that are safe while other threads run."""

import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

_search_lock, _patch_lock = threading.RLock(), threading.RLock()


def _reset_locks() -> None:
    """Replace the locks in a forked process, where the threads that held them do not exist."""
    global _search_lock, _patch_lock
    _search_lock, _patch_lock = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)


@contextmanager
def hold_search_lock() -> Iterator[None]:
    """Run one search at a time in a process, because jobs seed the global generators and patch torch."""
    with _search_lock:
        yield


def restrict_to_thread(
    function: Callable[..., Any], fallback: Callable[..., Any] = lambda *_: None
) -> Callable[..., Any]:
    """Return a function that calls ``function`` in the current thread, and ``fallback`` in any other."""
    thread_id = threading.get_ident()
    return lambda *args, **kwargs: (function if threading.get_ident() == thread_id else fallback)(
        *args, **kwargs
    )


@contextmanager
def patch_method(owner: type, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace the method ``name`` of the class ``owner`` for calls from the current thread."""
    with _patch_lock, patch.object(owner, name, restrict_to_thread(replacement, getattr(owner, name))):
        yield


class _ThreadState(threading.local):
    ignores_warnings = False


_thread_state = _ThreadState()


class _MatchInSuppressingThread(type):
    """A metaclass for which ``issubclass`` is true exactly when the current thread suppresses warnings."""

    def __subclasscheck__(cls, category: type) -> bool:
        """Return whether the current thread is inside :func:`suppress_warnings`, whatever ``category`` is."""
        return _thread_state.ignores_warnings


class _SuppressedWarning(Warning, metaclass=_MatchInSuppressingThread):
    """A filter category that matches every warning of a thread inside :func:`suppress_warnings`, and no other."""


_WARNING_FILTER = ("ignore", None, _SuppressedWarning, None, 0)


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Ignore the current thread's warnings within the block.

    The caller must be inside :func:`hold_search_lock`, since all threads share one filter. ``warnings.catch_warnings``
    would silence every thread, and permanently if another thread saved the filters inside the block and restored them
    after it. In that case this filter remains too, but matches nothing.
    """
    is_nested = _thread_state.ignores_warnings
    warnings.simplefilter("ignore", _SuppressedWarning)
    _thread_state.ignores_warnings = True
    try:
        yield
    finally:
        _thread_state.ignores_warnings = is_nested
        if not is_nested:
            with suppress(ValueError):
                warnings.filters.remove(_WARNING_FILTER)  # type: ignore[attr-defined]


@contextmanager
def suppress_logging(*packages: str, below: int) -> Iterator[None]:
    """Drop the current thread's records with a level under ``below``, in the loggers of ``packages``."""
    accept_record = restrict_to_thread(lambda record: record.levelno >= below, lambda _: True)
    prefixes = tuple(f"{package}." for package in packages)
    with ExitStack() as stack:
        # A logger's filters do not apply to the records of its descendants.
        for name, logger in logging.root.manager.loggerDict.copy().items():
            if isinstance(logger, logging.Logger) and f"{name}.".startswith(prefixes):
                logger.addFilter(accept_record)
                stack.callback(logger.removeFilter, accept_record)
        yield
