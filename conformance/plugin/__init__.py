"""The pytest plugin: suite files become items, one for each case and method.

Name it in a `conftest.py` (`pytest_plugins = ["conformance.plugin"]`) or with `-p`.
"""

from collections.abc import Generator
from pathlib import Path

import pytest

from conformance.plugin.collection import CaseItem, SuiteFile, is_suite_file
from conformance.plugin.options import add_options
from conformance.plugin.reporting import Reporter
from conformance.plugin.session import RUN, Run


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.stash[RUN] = run = Run(config)
    config.pluginmanager.register(run, "conformance-run")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(run), "conformance-reporter")


def pytest_collect_file(parent: pytest.Collector, file_path: Path) -> pytest.Collector | None:
    if is_suite_file(file_path, named=parent.session.isinitpath(file_path)):
        return SuiteFile.from_parent(parent, path=file_path)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if isinstance(item, CaseItem) and report.when == "call":
        item.complete(report)
    return report
