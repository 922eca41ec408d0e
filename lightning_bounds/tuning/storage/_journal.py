"""Storage of job results on disk or in an object store, so that an interrupted search repeats no job.

A journal is a directory: ``search.json`` identifies its search, and each ``jobs-*.json`` holds jobs that finished
together. Files are written atomically, so any number of processes can write concurrently.
"""

import json
import math
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import torch

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._paths import StoragePath
from lightning_bounds._storage import DocumentError, add_header, dump_json, strip_header, translate_errors
from lightning_bounds.scoring._ranges import Range
from lightning_bounds.tuning.executors._executor import JobResult
from lightning_bounds.tuning.introspection._descriptions import compute_digest
from lightning_bounds.tuning.storage._fingerprint import Fingerprint

if TYPE_CHECKING:
    from lightning_bounds.tuning.storage._replay import JobReplay

_DOCUMENT_KIND, _FORMAT_VERSION = "journal", 3
_VERSION_1_PARTS = ("space", "folds", "hyperparameters", "settings", "data")
# Version 1 lacks the first two, and the last is stored only if it is set.
_OPTIONAL_FIELDS = ("early", "importances", "metrics")
_STORED_FIELDS = [field.name for field in fields(JobResult) if field.compare]
#: The fix for a corrupt file, by the top-level key of its content.
_CORRUPTION_HINTS = {
    "search": "Restore that file from a backup, or give another path to start a new journal.",
    "jobs": "Delete that file, and its jobs will run again.",
}
_RUNTIME_VERSIONS = "Python {}.{}, torch {}.{}".format(
    *sys.version_info[:2], *torch.__version__.split(".")[:2]
)
_MISMATCH_HINTS = {
    "starting weights": " Seed before you create the module, so that each run has the same initial weights."
}


class Journal:
    """The job results of one search, stored in the directory or at the fsspec URL ``path``."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.directory = StoragePath.from_url(path)
        self._header_path = self.directory / "search.json"
        #: The content of search.json when this search opened the journal.
        self._opened_header: bytes | None = None
        self._opened_job_files: set[str] = set()
        self._pending_files: dict[str, list[dict[str, Any]]] = {}

    def open(
        self,
        fingerprint: Fingerprint,
        fold_count: int,
        risk_range: Range | None,
        replay: "JobReplay | None" = None,
    ) -> list[JobResult]:
        """Create the journal, or check that it belongs to this search. Return its recorded results.

        Args:
            fingerprint: The identity of this search.
            fold_count: The number of folds, to validate the records.
            risk_range: The range in which recorded risks must lie.
            replay: Compares the first steps of jobs, and runs recorded jobs again where a part cannot be compared.
        """
        digests, has_source = fingerprint.digests, fingerprint.has_source
        steps = {} if replay is None else replay.encode_steps()
        search = {**digests, "runtime": _RUNTIME_VERSIONS, "has_source": has_source, "steps": steps}
        header = dump_json(add_header(_DOCUMENT_KIND, _FORMAT_VERSION, {"search": search}))
        if self.directory.is_file():
            raise LightningBoundsError(
                f"journal= must name a directory, but {self.directory} is a file. Pass another path."
            )
        if self._list_job_files() and not self._header_path.is_file():
            raise LightningBoundsError(
                f"The journal {self.directory} has job files but no search.json. Pass another path."
            )
        self._header_path.write_if_absent(header)
        stored_header = self._header_path.read_bytes()
        version, recorded = _parse_file(self._header_path, stored_header, "search", dict)
        if version < _FORMAT_VERSION and recorded.get("settings") in list(fingerprint.earlier_settings):
            recorded["settings"] = digests["settings"]
        parts = {1: _VERSION_1_PARTS, 2: [part for part in digests if part != "code"]}.get(version, digests)
        mismatched_parts = [part for part in parts if recorded.get(part) != digests[part]]
        incomparable_parts = _find_incomparable_parts(recorded, has_source) if replay else set()
        if not incomparable_parts.issuperset(mismatched_parts):
            raise self._create_mismatch_error(mismatched_parts[0])
        results = self.read_results(fold_count, risk_range)
        is_outdated = version < _FORMAT_VERSION or bool(mismatched_parts)
        if replay is not None:
            part = mismatched_parts[0] if mismatched_parts else "code, or in what that imports or reads"
            difference = replay.find_step_difference(recorded.get("steps", {}))
            if not difference and (is_outdated or not has_source):
                difference = replay.find_score_difference(results, allows_noise=not mismatched_parts)
            if difference:
                raise self._create_mismatch_error(part, f" For example, {difference}.")
        if is_outdated:  # Later runs can then compare every part.
            self._header_path.write_atomically(header)
            stored_header = header.encode()
        self._opened_header, self._opened_job_files = stored_header, set(self._list_job_files())
        return results

    def discard_new_results(self) -> None:
        """Delete the job files that any process has written since :meth:`open`, and the header if none is left."""
        self._pending_files = {}
        if self._opened_header is None or not self._header_path.is_file():
            return
        if self._header_path.read_bytes() == self._opened_header:
            names = sorted(set(self._list_job_files()) - self._opened_job_files)
            for name in names if self._opened_job_files else [*names, "search.json"]:
                (self.directory / name).delete_file()

    def read_results(self, fold_count: float = math.inf, risk_range: Range | None = None) -> list[JobResult]:
        """Return the recorded job results. Raise if a file was edited or has an invalid record."""
        results = []
        for name in self._list_job_files():
            path = self.directory / name
            _, records = _parse_file(path, path.read_bytes(), "jobs", list)
            record_error = next(
                filter(None, (_find_record_error(record, fold_count, risk_range) for record in records)), None
            )
            if record_error or name != _get_file_name(records):
                raise LightningBoundsError(
                    f"The journal's file {path} is damaged: {record_error or 'it has been edited'}. "
                    + _CORRUPTION_HINTS["jobs"]
                )
            results += [JobResult(**record) for record in records]
        return results

    def record_results(self, results: Sequence[JobResult]) -> None:
        """Write ``results`` if this machine has the journal. If a write fails, warn once and retry on the next call."""
        field_values = [{name: getattr(result, name) for name in _STORED_FIELDS} for result in results]
        for values in field_values:
            if values["metrics"] is None:
                del values["metrics"]
        # Round-trip through JSON, because the file name is a digest of the content as it will be read.
        records, has_warned = json.loads(json.dumps(field_values)), bool(self._pending_files)
        self._pending_files[_get_file_name(records)] = records
        try:
            for name in list(self._pending_files):
                if not (path := self.directory / name).is_file() and self._header_path.is_file():
                    self._check_ownership()
                    path.write_atomically(
                        dump_json(
                            add_header(_DOCUMENT_KIND, _FORMAT_VERSION, {"jobs": self._pending_files[name]})
                        )
                    )
                del self._pending_files[name]
        except Exception as error:  # The clients of object stores raise exceptions that are not OSErrors.
            if not has_warned:
                warnings.warn(
                    f"Cannot write to the journal {self.directory}: {error}. The search continues, and "
                    "retries with each later write.",
                    stacklevel=1,
                )

    def _create_mismatch_error(self, part: str, evidence: str = "") -> LightningBoundsError:
        """Return the error for a journal whose ``part`` differs from that of this search."""
        return LightningBoundsError(
            f"The journal {self.directory} belongs to another search: it differs in its {part}.{evidence} "
            f"Undo that change, or pass another path to start a new journal.{_MISMATCH_HINTS.get(part, '')}"
        )

    def _check_ownership(self) -> None:
        """Raise if another search has replaced the header, as it can in a store without conditional uploads."""
        if self._opened_header is not None and self._header_path.read_bytes() != self._opened_header:
            raise FileExistsError(
                "another search has replaced its search.json, so give each search its own path"
            )

    def _list_job_files(self) -> list[str]:
        """Return the names of the ``jobs-*.json`` files in the journal's directory."""
        return [name for name in self.directory.list_names() if fnmatchcase(name, "jobs-*.json")]


def _find_incomparable_parts(recorded: Mapping[str, Any], has_source: bool) -> set[str]:
    """Return the parts of the header ``recorded`` that can differ from this run's although the scores are the same."""
    # These parts include the class names and defaults of libraries.
    if recorded.get("runtime") != _RUNTIME_VERSIONS:
        return {"code", "optimizer"}
    return set() if has_source and recorded.get("has_source") else {"code"}


def _get_file_name(records: list[dict[str, Any]]) -> str:
    """Return the name of the file that stores ``records``, which contains their digest."""
    return f"jobs-{compute_digest(records)}.json"


def _parse_file(path: StoragePath, data: bytes, key: str, expected_type: type) -> tuple[int, Any]:
    """Parse ``data``, the content of ``path``, and return its format version and its entry ``key``.

    Raise ``DocumentError`` if it is not a journal file, or the entry is not of ``expected_type``.
    """
    try:
        with translate_errors():
            document = json.loads(data)
            content = strip_header(_DOCUMENT_KIND, _FORMAT_VERSION, document)[key]
            if not isinstance(content, expected_type):
                raise DocumentError(f"It has no {expected_type.__name__} named {key!r}.")
            for values in document[key].get("steps", {}).values() if key == "search" else ():
                list(map(float, values.values()))  # Raises unless the observations are numbers.
    except DocumentError as error:
        cause = f"Cannot read {path} as part of a journal: {error.cause}"
        raise DocumentError(cause, error.fix or _CORRUPTION_HINTS[key]) from error
    return document["version"], content


def _is_early_score(pair: Any) -> bool:
    """Return whether ``pair`` is a stored ``[training fraction, score or None]``."""
    return (
        isinstance(pair, list)
        and len(pair) == 2
        and type(pair[0]) is float
        and isinstance(pair[1], float | None)
    )


def _find_record_error(job: Any, fold_count: float, risk_range: Range | None) -> str | None:
    """Return why ``job`` is not a valid stored job result, or None if it is valid."""
    if not isinstance(job, dict) or {*job, *_OPTIONAL_FIELDS} != set(_STORED_FIELDS):
        return "a job lacks a field, or has one too many"
    if type(job["fold"]) is not int or not 0 <= job["fold"] < fold_count:
        return f"this search has no fold {job['fold']!r}"
    importances = job.get("importances") or []
    if not isinstance(importances, list) or not all(isinstance(value, float) for value in importances):
        return "a job's importances are not numbers"
    metrics = job.get("metrics", {})
    if not isinstance(metrics, dict) or not all(
        isinstance(value, float) or value in ("nan", "inf", "-inf") for value in metrics.values()
    ):
        return "a job's metrics are not numbers"
    early_scores = job.get("early", [])
    if not isinstance(early_scores, list) or not all(map(_is_early_score, early_scores)):
        return f"{early_scores!r} are not possible early scores"
    if (risk := job["risk"]) is None:
        return (
            None if isinstance(job["error"], str) or early_scores else "a job has neither a risk nor an error"
        )
    low, high = risk_range or (-math.inf, math.inf)
    is_valid_number = type(risk) in (int, float) and math.isfinite(risk) and job["error"] is None
    # A mean of losses at one end of the range may be rounded past it.
    is_in_range = is_valid_number and (
        low <= risk <= high or any(math.isclose(risk, end) for end in (low, high))
    )
    return None if is_in_range else f"{risk!r} is not a possible risk"
