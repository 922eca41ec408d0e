"""Serialization of versioned documents to JSON text and to atomically replaced files."""

import base64
import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._paths import StoragePath


class DocumentError(LightningBoundsError):
    """A stored document cannot be read. ``cause`` gives the reason, and ``fix`` overrides the default advice."""

    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        fix = self.fix or "It is damaged or was edited. Restore it from a backup, or write it again."
        return f"{self.cause} {fix}"


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise a :class:`DocumentError` for any error that malformed content causes while it is decoded."""
    try:
        yield
    except DocumentError:
        raise
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise DocumentError(f"The document is truncated or is not JSON ({error}).") from error
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, zlib.error) as error:
        raise DocumentError(f"The document is malformed ({type(error).__name__}: {error}).") from error


def add_header(document_type: str, version: int, content: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``content`` with the header keys ``format`` and ``version``."""
    return {"format": f"lightning_bounds.{document_type}", "version": version, **content}


class _DocumentContent(dict[str, Any]):
    """A dict that raises :class:`DocumentError` for a missing key."""

    def __missing__(self, key: str) -> NoReturn:
        """Raise :class:`DocumentError` instead of ``KeyError``."""
        raise DocumentError(f"The document lacks {key!r}.")


def strip_header(document_type: str, version: int, document: object) -> dict[str, Any]:
    """Validate the header of ``document``, and return its content without the header.

    A lookup of a missing key in the result raises :class:`DocumentError`.

    Raises:
        DocumentError: If the format is not ``document_type``, or the version is invalid or above ``version``.
    """
    stored_format = document.get("format") if isinstance(document, Mapping) else None
    if not isinstance(document, Mapping) or stored_format != f"lightning_bounds.{document_type}":
        raise DocumentError(
            f"Expected a document whose 'format' is 'lightning_bounds.{document_type}', but got {stored_format!r}.",
            "Check that it is the right file, and read it with the class that wrote it.",
        )
    content = _DocumentContent(document)
    if type(content["version"]) is not int or content["version"] < 1:
        raise DocumentError(f"'version' must be a positive integer, but is {content['version']!r}.")
    if content["version"] > version:
        raise DocumentError(
            f"This {document_type} has format version {document['version']}, "
            f"but this release reads up to version {version}.",
            "Upgrade lightning_bounds.",
        )
    del content["format"], content["version"]
    return content


def require_keys(section: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Return the entries of ``section`` under ``keys``, or raise :class:`DocumentError` if one is missing."""
    content = _DocumentContent(section)
    return {key: content[key] for key in keys}


def dump_json(document: Mapping[str, Any], path: str | os.PathLike[str] | None = None) -> str:
    """Return ``document`` as strict JSON, and write it to ``path`` unless that is None. NaN is not allowed."""
    text = json.dumps(document, allow_nan=False)
    if path is not None:
        StoragePath.from_url(path).write_atomically(text)
    return text


def load_json[T](source: str | os.PathLike[str], decode: Callable[[Any], T] = lambda document: document) -> T:
    """Parse JSON text, or the file at that path or URL, and return ``decode(document)``.

    Raises:
        DocumentError: If the content cannot be parsed or decoded. The message names the file.
    """
    is_text = isinstance(source, str) and (source.lstrip().startswith("{") or not source.strip())
    path = None if is_text else StoragePath.from_url(source)
    data = str(source) if path is None else path.read_bytes()
    try:
        with translate_errors():
            return decode(json.loads(data))
    except DocumentError as error:
        raise DocumentError(f"Cannot read {path or 'the JSON text'}: {error.cause}", error.fix) from error


def encode_non_finite(values: Mapping[str, float]) -> dict[str, float | str]:
    """Return a copy of ``values`` with strings such as ``"inf"`` for the non-finite numbers, which JSON lacks."""
    return {key: value if math.isfinite(value) else str(value) for key, value in values.items()}


def decode_non_finite(values: Mapping[str, float | str]) -> dict[str, float]:
    """Return a copy of ``values`` in which the strings from :func:`encode_non_finite` are floats again."""
    return {key: float(value) if isinstance(value, str) else value for key, value in values.items()}


def compress_columns(columns: Mapping[str, Any]) -> dict[str, list[str]]:
    """Compress arrays and JSON lists to base64 text for a checkpoint, losslessly and without pickle."""

    def compress_column(column: Any) -> list[str]:
        """Return ``[dtype or "json", base64 text]`` of the zlib-compressed array or list ``column``."""
        is_array = isinstance(column, np.ndarray)
        data = column.tobytes() if is_array else json.dumps(column).encode()
        return [column.dtype.str if is_array else "json", base64.b64encode(zlib.compress(data, 3)).decode()]

    return {name: compress_column(column) for name, column in columns.items()}


def decompress_columns(columns: Mapping[str, list[str]]) -> dict[str, Any]:
    """Return the arrays and lists that :func:`compress_columns` encoded as ``columns``."""

    def decompress_column(dtype: str, text: str) -> Any:
        """Decode the zlib-compressed base64 ``text`` as an array of ``dtype``, or as a list if that is ``"json"``."""
        data = zlib.decompress(base64.b64decode(text))
        return json.loads(data) if dtype == "json" else np.frombuffer(data, dtype).copy()

    return {name: decompress_column(*column) for name, column in columns.items()}
