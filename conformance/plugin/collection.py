"""Suite files as pytest collectors, and tasks as pytest items."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

from conformance.cases.shipped import SUFFIXES, data_root, is_shipped, suite_files
from conformance.plugin.items import RUN, TaskItem

_SUITE_KEY = re.compile(rb"""^[^\w\s#]*(suite|cases)["']?\s*:""", re.MULTILINE)
_OTHER_KEY = re.compile(rb"""^\W*known_failures["']?\s*:""", re.MULTILINE)


def is_suite_file(path: Path, *, named: bool) -> bool:
    """A YAML file that was named, lies in a folder `suites`, or reads like a suite. Others are left alone."""
    if path.suffix.lower() not in SUFFIXES:
        return False
    if named:
        return True
    try:
        with path.open("rb") as file:
            start = file.read(1 << 16).replace(b"\0", b"")
    except OSError:
        start = b""
    return not _OTHER_KEY.search(start) and (path.parent.name == "suites" or bool(_SUITE_KEY.search(start)))


class SuiteFile(pytest.Collector):
    """Not a `pytest.File`: `--lf` skips those by their paths under the root, and shipped suites lie outside it."""

    @classmethod
    def of(cls, parent: pytest.Collector, path: Path) -> "SuiteFile":
        """Its node id is the same on every machine of a run."""
        config = parent.config
        if is_shipped(path):
            name = path.resolve().relative_to(data_root()).as_posix()
        else:
            name = path.name if config.stash[RUN].briefing.machine else os.path.relpath(path, config.rootpath)
        return cls.from_parent(parent, name=path.name, path=path, nodeid=name)

    def collect(self) -> Iterator[pytest.Item]:
        run = self.config.stash[RUN]
        for task in (task for file in suite_files([self.path]) for task in run.tasks(file)):
            yield TaskItem.of(self, task)
