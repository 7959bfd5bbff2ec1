from concurrent.futures import ThreadPoolExecutor

import pytest

from conformance.models.cache import cached_folder


def counting(builds):
    def build(folder):
        builds.append(folder)
        (folder / "data").write_text("whole")

    return build


def test_concurrent_runs_build_an_entry_once():
    builds = []
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: cached_folder("tests", "shared", counting(builds)), range(4)))
    assert len(builds) == len(folders) == 1


def test_a_damaged_entry_is_built_again():
    builds = []
    (cached_folder("tests", "damaged", counting(builds)) / "data").write_text("wh0le")
    assert (cached_folder("tests", "damaged", counting(builds)) / "data").read_text() == "whole"
    assert len(builds) == 2


def test_a_failed_build_leaves_nothing_behind():
    def fail(folder):
        (folder / "half").write_text("")
        raise RuntimeError

    with pytest.raises(RuntimeError):
        cached_folder("tests", "failed", fail)
    assert not (cached_folder("tests", "failed", counting([])) / "half").exists()
