"""Local paths and fsspec URLs, with atomic writes."""

import os
import posixpath
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_bounds._errors import LightningBoundsError

_CREATION_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class StoragePath:
    """A path on an fsspec filesystem. It is never expanded as a glob pattern."""

    filesystem: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def from_url(cls, url: str | os.PathLike[str]) -> "StoragePath":
        """Resolve a URL such as ``s3://bucket/key``, or a local path."""
        text = os.fspath(url)
        if "://" in text:
            return cls(*fsspec.url_to_fs(text))
        protocol, separator, remainder = text.partition(":/")
        if separator and protocol in fsspec.available_protocols():
            raise LightningBoundsError(
                f"The path {text!r} looks like a URL from which pathlib.Path has removed a slash. "
                f"Pass the string '{protocol}://{remainder}'."
            )
        # url_to_fs would split a local path at "::".
        return cls(LocalFileSystem(), Path(text).expanduser().absolute().as_posix())

    def __str__(self) -> str:
        """Return the plain path if it is local, and otherwise the URL."""
        return self.path if self._is_local else self.filesystem.unstrip_protocol(self.path)

    def __truediv__(self, name: str) -> "StoragePath":
        """Return the path of ``name`` within this directory."""
        return StoragePath(self.filesystem, posixpath.join(self.path, name))

    def is_file(self) -> bool:
        """Return whether the file exists now, discarding fsspec's cached directory listing first."""
        self._invalidate_listing()
        return self.filesystem.isfile(self.path)

    def list_names(self) -> list[str]:
        """Return the sorted names in this directory, or an empty list if it does not exist."""
        self.filesystem.invalidate_cache(self.path)
        try:
            return sorted(map(posixpath.basename, self.filesystem.ls(self.path, detail=False)))
        except FileNotFoundError:
            return []

    def read_bytes(self) -> bytes:
        """Return the file's content, discarding fsspec's cached directory listing first."""
        self._invalidate_listing()
        return self.filesystem.cat_file(self.path)

    def delete_file(self) -> None:
        """Delete the file."""
        self.filesystem.rm_file(self.path)

    def write_atomically(self, text: str) -> None:
        """Write ``text`` to the file, so that a killed process or a full disk leaves the old content or the new.

        Missing parent directories are created.
        """
        self._create_parent()
        if not self._is_local:
            # An object store publishes an upload atomically, whereas its rename is a copy and a deletion.
            self.filesystem.pipe_file(self.path, text.encode())
            return
        # fsspec's local transactions stage files in the system's temporary directory, often on another device.
        target = Path(self.path)
        temporary_file = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
        try:
            with temporary_file.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            temporary_file.replace(target)
        finally:
            temporary_file.unlink(missing_ok=True)

    def write_if_absent(self, text: str) -> None:
        """Create the file with ``text``, and any missing parent directories, unless it exists.

        Exactly one of several concurrent callers writes it, on a local disk or a store with conditional uploads. The
        others wait up to ``_CREATION_TIMEOUT_SECONDS`` for it to be non-empty.
        """
        self._create_parent()
        try:
            if self._is_local:
                self._create_local_file(text)
            elif not self.is_file():
                self.filesystem.pipe_file(self.path, text.encode(), mode="create")
        except FileExistsError:
            deadline = time.monotonic() + _CREATION_TIMEOUT_SECONDS
            while not self.read_bytes() and time.monotonic() < deadline:
                time.sleep(0.01)

    @property
    def _is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def _create_local_file(self, text: str) -> None:
        """Create the file with ``text``, or raise ``FileExistsError``. A failed write deletes the file.

        It uses O_EXCL, because fsspec's local ``mode="create"`` is not atomic.
        """
        file = open(self.path, "x", encoding="utf-8")  # noqa: SIM115
        try:
            with file:
                file.write(text)
        except OSError:
            os.unlink(self.path)
            raise

    def _create_parent(self) -> None:
        """Create the parent directory and its ancestors, unless they exist."""
        self.filesystem.makedirs(posixpath.dirname(self.path), exist_ok=True)

    def _invalidate_listing(self) -> None:
        """Discard the cached directory listing, which lacks the files that other processes have written."""
        self.filesystem.invalidate_cache(posixpath.dirname(self.path))
