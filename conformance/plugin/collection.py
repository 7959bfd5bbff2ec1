"""Suite files as pytest collectors, and tasks as pytest items."""

import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

from conformance.cases.shipped import SUFFIXES, data_root, is_shipped, suite_files
from conformance.ops import all_ops
from conformance.plugin.items import RUN, TaskItem

_SUITE_KEY = re.compile(rb"""^[^\w\s#]*(suite|cases)["']?\s*:""", re.MULTILINE)
_OP = re.compile(rb"""\bop["']?\s*:(.*)""")
_CASE_KEY = re.compile(rb"""\b(suite|cases?|grid)["']?\s*:""")
_OTHER_KEY = re.compile(rb"""^\W*known_failures["']?\s*:""", re.MULTILINE)


def is_suite_file(path: Path, *, named: bool, alone: bool = False) -> bool:
    """A YAML file that was named, or that has cases of some op. Others may be any program's, and are left alone.

    Where suites are collected `alone`, it is enough to lie in a folder `suites` or to have a suite's keys.
    """
    if path.suffix.lower() not in SUFFIXES:
        return False
    if named:
        return True
    try:
        with path.open("rb") as file:
            start = file.read(1 << 16).replace(b"\0", b"")
    except OSError:
        start = b""
    if _OTHER_KEY.search(start) or not (path.parent.name == "suites" or _SUITE_KEY.search(start)):
        return False
    if alone or is_shipped(path) or path.resolve() == data_root() / "suites.yaml":
        return True
    words = {word.decode().lower() for word in re.findall(rb"\w+", b" ".join(_OP.findall(start)))}
    return bool(_CASE_KEY.search(start)) and any(difflib.get_close_matches(word, all_ops(), 1, 0.85) for word in words)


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
