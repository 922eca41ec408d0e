"""Every path argument accepts an fsspec URL, and journals stay consistent in an object store."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest

import lightning_bounds as lb
from lightning_bounds.tuning.executors._executor import JobResult
from lightning_bounds.tuning.storage._fingerprint import Fingerprint
from lightning_bounds.tuning.storage._journal import Journal
from tests.tuning.helpers.models import count_journal_jobs, fit_with_selection, get_fold_risks

SPACE = lb.Grid(lr=[0.01, 0.1])


class UnreachableStoreError(Exception):
    """Like the connection errors of botocore, it is not an OSError."""


class ObjectStore(fsspec.AbstractFileSystem):
    """Flat keys, atomic and conditional uploads, no rename, and a listing cache in each client, as in s3fs."""

    protocol = "objects"
    objects: dict[str, bytes] = {}
    is_reachable = True

    def pipe_file(self, path, value, mode="overwrite", **kwargs):
        if not self.is_reachable:
            raise UnreachableStoreError("no connection")
        content = bytearray(value)
        if mode != "create":
            self.objects[path] = content
        elif self.objects.setdefault(path, content) is not content:
            raise FileExistsError(path)

    def ls(self, path, detail=True, **kwargs):
        if path not in self.dircache:
            keys = [key for key in list(self.objects) if key.rpartition("/")[0] == path]
            self.dircache[path] = [
                {"name": key, "type": "file", "size": len(self.objects[key])} for key in keys
            ]
        if not self.dircache[path]:
            raise FileNotFoundError(path)
        return [entry if detail else entry["name"] for entry in self.dircache[path]]

    def invalidate_cache(self, path=None):
        self.dircache.pop(path, None)

    def _open(self, path, mode="rb", **kwargs):
        assert mode == "rb"
        return self.OpenObject(self.objects[path])

    class OpenObject(io.BytesIO):
        @property
        def size(self):
            return len(self.getvalue())


@pytest.fixture(autouse=True)
def empty_stores(monkeypatch):
    fsspec.register_implementation("objects", ObjectStore, clobber=True)
    monkeypatch.setattr(ObjectStore, "objects", {})
    yield
    fsspec.filesystem("memory").store.clear()


@pytest.fixture(params=["memory://bucket/run[1]", "objects://bucket/run[1]", "file://"])
def base_url(request, tmp_path_factory):
    """A directory's URL. The test fails if it writes to the working directory instead."""
    is_local = request.param == "file://"
    yield f"file://{tmp_path_factory.mktemp('remote')}/run[1]" if is_local else request.param
    assert list(Path().iterdir()) == []


def read_url(url):
    filesystem, path = fsspec.url_to_fs(url)
    return filesystem.cat_file(path).decode()


def create_report():
    metric = lb.LocalBounds(num_cells=2, loss_range=(0, 1), binary=True)
    metric.update([0] * 90 + [1] * 10, [0] * 80 + [1] * 20, train=False)
    return metric.report()


def create_job_result(key):
    return JobResult(key=key, fold=0, risk=0.5, error=None, crashed=False, engine="trainer", reason="")


def test_json_round_trip(base_url):
    report = create_report()
    result = lb.selection.run_selection(
        SPACE, "exhaustive", lambda candidates: [candidate["lr"] for candidate in candidates]
    )
    for name, value in {"report": report, "result": result}.items():
        url = f"{base_url}/{name}.json"
        assert value.to_json(url) == read_url(url) == type(value).from_json(url).to_json()


@pytest.mark.slow
def test_html_pages(base_url):
    inputs = np.linspace(-1, 1, 200)[:, None]
    labels = (inputs[:, 0] > 0).astype(int)
    models = {"right": lambda x: (x[:, 0] > 0) * 1, "wrong": lambda x: (x[:, 0] > 0.5) * 1}
    comparison = lb.compare(models, None, (inputs, labels), loss="zero_one")
    result = lb.selection.run_selection(
        SPACE, "exhaustive", lambda candidates: [candidate["lr"] for candidate in candidates]
    )
    for value in (create_report(), comparison, result):
        assert value.to_html(f"{base_url}/page.html") == read_url(f"{base_url}/page.html")


def test_journal_resumes(base_url):
    first, second = (fit_with_selection(SPACE, journal=base_url, stacked=False) for _ in range(2))
    assert count_journal_jobs(second.result) == 6
    assert get_fold_risks(second) == get_fold_risks(first)
    with pytest.raises(ValueError, match=r"bucket/run\[1\]|remote./run\[1\]") as error:
        fit_with_selection(SPACE, journal=base_url, cv=2)
    assert "belongs to another search" in str(error.value)


@pytest.mark.parametrize("name", ["run::1/report.json", "data:2027/report.json", "a*[b]/report.json"])
def test_local_path_with_special_characters(name):
    assert create_report().to_json(name) == Path(name).read_text()
    assert lb.BoundReport.from_json(Path(name)) == create_report()


def test_url_in_pathlib_path_is_rejected():
    with pytest.raises(ValueError, match="Pass the string 'memory://bucket/report.json'"):
        create_report().to_json(Path("memory://bucket/report.json"))


def test_one_concurrent_search_claims_object_store_journal():
    barrier = threading.Barrier(4)

    def claim_journal(url, search_id):
        barrier.wait(60)
        try:
            return Journal(url).open(Fingerprint({"space": str(search_id)}), 3, None)
        except ValueError as error:
            return "belongs to another search" in str(error)

    with ThreadPoolExecutor(4) as executor:
        for index in range(20):
            results = list(executor.map(claim_journal, [f"objects://bucket/{index}"] * 4, range(4)))
            assert (results.count([]), results.count(True)) == (1, 3)


def test_journal_lists_jobs_that_were_uploaded_after_its_first_listing():
    journal = Journal("objects://bucket/journal")
    assert journal.open(Fingerprint({"space": "0"}), 3, None) == []
    Journal("objects://bucket/journal").record_results([create_job_result("a")])
    assert journal.read_results() == [create_job_result("a")]


def test_search_stops_recording_after_another_replaces_the_header():
    journal = Journal("objects://bucket/journal")
    journal.open(Fingerprint({"space": "0"}), 3, None)
    Journal("objects://bucket/other").open(Fingerprint({"space": "1"}), 3, None)
    ObjectStore.objects["bucket/journal/search.json"] = ObjectStore.objects["bucket/other/search.json"]
    with pytest.warns(UserWarning, match="another search has replaced"):
        journal.record_results([create_job_result("a")])
    assert Journal("objects://bucket/journal").open(Fingerprint({"space": "1"}), 3, None) == []


def test_journal_retries_after_a_connection_error(monkeypatch):
    journal = Journal("objects://bucket/journal")
    journal.open(Fingerprint({"space": "0"}), 3, None)
    monkeypatch.setattr(ObjectStore, "is_reachable", False)
    with pytest.warns(UserWarning, match="objects://bucket/journal: no connection"):
        journal.record_results([create_job_result("a")])
    monkeypatch.setattr(ObjectStore, "is_reachable", True)
    journal.record_results([create_job_result("b")])
    assert {outcome.key for outcome in journal.read_results()} == {"a", "b"}
