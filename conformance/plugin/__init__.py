"""The pytest plugin: suite files become items, one for each case and method.

Name it in a `conftest.py` (`pytest_plugins = ["conformance.plugin"]`) or with `-p`.
"""

from pathlib import Path

import pytest

from conformance.cases import data_root
from conformance.errors import InputError
from conformance.plugin.collection import SuiteFile, is_suite_file
from conformance.plugin.distribution import Distributor, join_as_worker
from conformance.plugin.items import RUN
from conformance.plugin.options import add_options
from conformance.plugin.reporting import Reporter
from conformance.plugin.session import Run


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("conformance", "quant-conformance").addoption)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("shipped_suites") and not config.getoption("file_or_dir"):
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


def pytest_collect_file(parent: pytest.Collector, file_path: Path) -> pytest.Collector | None:
    if is_suite_file(file_path, named=parent.session.isinitpath(file_path)):
        return SuiteFile.of(parent, file_path)
    return None
