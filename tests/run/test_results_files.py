import errno
import gzip
import os

import pytest

from conformance.engine.selection import shard_of
from conformance.errors import InputError
from conformance.files.results import CaseResult, Results, files
from conformance.files.results.files import check_writable, dump_case, dump_results, read_results, write_results
from conformance.files.results.journal import Journal, read_to_resume
from conformance.files.results.outcome import objections

CASES = [CaseResult(id=f"op-é{n}", backend="b", op="op", status="passed", params={"m": n}) for n in range(3)]
STARTED, DONE = Results(complete=False, cases=[]), Results(complete=True, cases=CASES)


def add(journal, case):
    journal.add(case.key, dump_case(case))


@pytest.mark.parametrize("name", ["r.json", "new folder/é.json.gz"])
def test_the_file_is_valid_after_every_case(tmp_path, name):
    path = tmp_path / name
    write_results(path, DONE)
    journal = Journal(path)
    journal.rewrite(STARTED)
    for count, case in enumerate(CASES):
        assert read_results(path) == Results(complete=False, cases=CASES[:count])
        add(journal, case)
    journal.finish(DONE)
    assert read_results(path) == DONE
    assert path.read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["r.json", "r.json.gz"])
def test_a_full_disk_leaves_the_earlier_file_and_the_finished_cases(tmp_path, monkeypatch, name):
    path, pwrite = tmp_path / name, os.pwrite
    write_results(path, DONE)
    journal = Journal(path)
    journal.rewrite(STARTED)
    add(journal, CASES[0])
    room = path.stat().st_size + 9

    def nearly_full(descriptor, content, offset):
        if offset >= room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(descriptor, content[: room - offset], offset)

    monkeypatch.setattr(os, "pwrite", nearly_full)
    with pytest.raises(InputError, match="No space left on device; the earlier file is kept"):
        add(journal, CASES[1])
    journal.finish(STARTED)
    assert read_results(path) == DONE
    assert read_results(tmp_path / f"{name}.partial").cases == CASES[:1]


def test_only_resuming_accepts_a_torn_last_case(tmp_path):
    path = tmp_path / "r.json"
    path.write_bytes(dump_results(Results(complete=False, cases=CASES))[:-20])
    assert read_to_resume(path).cases == CASES[:2]
    with pytest.raises(InputError, match=r"r\.json: damaged or truncated"):
        read_results(path)
    path.write_bytes(dump_results(DONE)[:-20])
    with pytest.raises(InputError, match="damaged or truncated"):
        read_to_resume(path)


def test_fields_of_later_releases_are_kept(tmp_path):
    path = tmp_path / "r.json"
    path.write_bytes(dump_results(DONE).replace(b'"op": "op"', b'"op": "op", "joules": 3'))
    write_results(path, read_results(path))
    assert read_results(path).cases[0].joules == 3


REFUSED = {
    "truncated": gzip.compress(dump_results(DONE))[:-9],
    "damaged": b"[" * 100_000,
    "states no format": b"[]",
    "format 2 is not known": dump_results(DONE).replace(b'"format": 1', b'"format": 2'),
    r"cases\.0\.status": dump_results(DONE).replace(b"passed", b"fine"),
    "inconsistent: it holds 2 results": dump_results(Results(complete=True, cases=CASES * 2)),
    "limit of 1 MiB": gzip.compress(b" " * (2 << 20)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_file_is_refused_by_name(tmp_path, monkeypatch, message):
    monkeypatch.setattr(files, "MOST_BYTES", 1 << 20)
    (tmp_path / "r.json").write_bytes(REFUSED[message])
    with pytest.raises(InputError, match=rf"r\.json: .*{message}"):
        read_results(tmp_path / "r.json")


def test_paths_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for name, message in {".": "a folder", "file/r.json": "is not a folder", "pipe": "not a regular file"}.items():
        with pytest.raises(InputError, match=message):
            check_writable(tmp_path / name)


def test_a_run_without_a_failure_can_still_fail():
    skipped = CaseResult(id="op-x", backend="idle", op="op", status="unavailable")
    assert list(objections(CASES, ["b"], ["op-*"])) == []
    assert list(objections([skipped], [], [])) == ["no case passed"]
    assert list(objections([*CASES, skipped], ["b", "idle"], ["mla"])) == [
        "backend idle passed no case",
        "--require mla matches no case",
    ]


def test_shards_are_even_and_the_same_in_every_release():
    shards = [shard_of(f"case-{n}", 4) for n in range(4000)]
    assert shards[:8] == [4, 3, 4, 4, 4, 1, 2, 3]
    assert all(900 < shards.count(index) < 1100 for index in (1, 2, 3, 4))
