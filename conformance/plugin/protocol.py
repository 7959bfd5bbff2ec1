"""Running an item without pytest's phases of setup and teardown, which cost as much as a tiny case does."""

import time
from collections.abc import Callable

import pytest

_PHASES = ("pytest_runtest_setup", "pytest_runtest_call", "pytest_runtest_teardown", "pytest_runtest_makereport")
# What these do in the phases concerns test functions only.
_INDIFFERENT = {"_pytest", "_hypothesis_pytestplugin", "anyio", "conformance", "huggingface_hub", "xdist"}


def phases_are_idle(config: pytest.Config) -> bool:
    """Whether no plugin, conftest or flag would act on a case in any phase."""
    functions = (hook.function for name in _PHASES for hook in getattr(config.hook, name).get_hookimpls())
    is_watched = any(function.__module__.partition(".")[0] not in _INDIFFERENT for function in functions)
    return not (is_watched or any(config.getoption(name, False) for name in ("usepdb", "trace", "setuponly")))


def run_plainly(item: pytest.Item, complete: Callable[[pytest.TestReport], None]) -> None:
    """Run the item, and log one report once `complete` has given it its outcome."""
    hook, place = item.config.hook, {"nodeid": item.nodeid, "location": item.location}
    hook.pytest_runtest_logstart(**place)
    start, started = time.time(), time.perf_counter()
    item.runtest()
    seconds = time.perf_counter() - started
    report = pytest.TestReport(
        item.nodeid, item.location, {}, "passed", None, "call", duration=seconds, start=start, stop=start + seconds
    )
    complete(report)
    hook.pytest_runtest_logreport(report=report)
    if item.config.getoption("xmlpath", None):  # it closes a test case on this report
        hook.pytest_runtest_logreport(
            report=pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "teardown")
        )
    hook.pytest_runtest_logfinish(**place)
