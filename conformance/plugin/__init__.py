"""The pytest plugin: suite files become items, one for each case and method.

Name it in a `conftest.py` (`pytest_plugins = ["conformance.plugin"]`) or with `-p`.
"""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from conformance.cases import data_root
from conformance.errors import InputError
from conformance.plugin.collection import SuiteFile, is_suite_file
from conformance.plugin.distribution import Distributor, join_as_worker
from conformance.plugin.items import RUN
from conformance.plugin.options import option, register
from conformance.plugin.reporting import Reporter
from conformance.plugin.session import Run


def pytest_addoption(parser: pytest.Parser) -> None:
    register(parser)


def pytest_configure(config: pytest.Config) -> None:
    if option(config, "shipped_suites") and not config.getoption("file_or_dir"):
        config.args[:] = [str(data_root() / "suites")]
    try:
        if hasattr(config, "workerinput"):
            run = Run(config, *join_as_worker(config))
        else:
            reporter = Reporter(config)
            config.pluginmanager.register(reporter, "conformance-reporter")
            config.pluginmanager.register(Distributor(config, reporter), "conformance-distributor")
            run = Run(config, reporter.briefing, reporter.accept)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    config.stash[RUN] = run
    config.pluginmanager.register(run, "conformance-run")


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(parent: pytest.Collector, file_path: Path) -> Generator[None, list[Any], list[Any]]:
    others = yield
    is_named = parent.session.isinitpath(file_path) and not others
    if is_suite_file(file_path, named=is_named, alone=option(parent.config, "shipped_suites")):
        return [*others, SuiteFile.of(parent, file_path)]
    return others
