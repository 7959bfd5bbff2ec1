"""What one pytest process holds while it collects and runs cases."""

import contextlib
from collections.abc import Generator
from functools import cached_property
from typing import Any

import pytest
from threadpoolctl import threadpool_limits

from conformance.errors import InputError
from conformance.gating.hardware import usable_cores
from conformance.loading.claims import BackendInfo
from conformance.ops import get_op
from conformance.running.plan import BATCH_CASES, Task, default_backends, in_turns
from conformance.running.runner import Runner
from conformance.worker.pool import Pool

RUN = pytest.StashKey["Run"]()
TASK = pytest.StashKey[Task]()


class Run:
    """Nothing is started until a suite file is met, so the plugin costs other tests nothing.

    Attributes:
        mistakes: What is wrong with the backends, until it has been shown.
        reported: What has been sent to the reporting process about each backend.
        seen: The ids collected so far; a case that two files declare runs once.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.mistakes: list[str] = []
        self.seen: set[str] = set()
        self.reported: dict[str, dict[str, Any]] = {}
        try:
            self.ops = {get_op(name).name for name in config.getoption("op")}
        except InputError as error:
            raise pytest.UsageError(f"--op: {error}") from None

    @cached_property
    def pool(self) -> Pool:
        processes = getattr(self.config, "workerinput", {}).get("workercount", 1)
        threads = max(usable_cores() // processes, 1)
        threadpool_limits(threads)
        pool = Pool(threads)
        self.config.add_cleanup(pool.close)
        return pool

    @cached_property
    def backends(self) -> list[BackendInfo]:
        try:
            return self.pool.inspect(self.config.getoption("backend") or default_backends())
        except InputError as error:
            self.mistakes.append(str(error))
            return []

    @cached_property
    def runner(self) -> Runner:
        keep = BATCH_CASES if len(self.backends) >= self.pool.max_alive else 1
        return Runner(self.pool, self.config.getoption("seed"), self.config.getoption("case_timeout"), keep)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        ours = [item for item in items if TASK in item.stash]
        if ours and len(self.backends) >= self.pool.max_alive:
            others = [item for item in items if TASK not in item.stash]
            # One place in the pool is left for a library reference.
            items[:] = others + in_turns(ours, lambda item: item.stash[TASK], self.pool.max_alive - 1)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Under `--forked`, start the worker here, so that it outlives the child that uses it."""
        task = item.stash.get(TASK, None)
        if task and task.method and self.config.getoption("forked", False):
            with contextlib.suppress(Exception):  # the child meets the same obstacle, and reports it
                if self.runner.gate.before_start(task) is None:
                    self.pool.start(task.backend.spec)
        return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from conformance.plugin.scheduling import CaseScheduling

        return CaseScheduling(config, log) if config.getoption("dist") == "load" else None
