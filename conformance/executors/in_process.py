"""The executor that calls backends in this very process, where a debugger or compute-sanitizer can follow them."""

import sys
from collections.abc import Mapping
from typing import Any

from conformance.api import Backend
from conformance.executors.executor import Executor
from conformance.executors.host import Host


class Local:
    """A worker that is only an object. No timeout holds here."""

    alive, busy = True, False

    def __init__(self, adopted: Mapping[str, type[Backend]]) -> None:
        self.host = Host(adopted)

    def request(self, name: str, *arguments: Any, timeout: float | None = None) -> Any:
        return getattr(self.host, name)(*arguments)

    def output(self) -> str:
        return ""

    def forget_output(self) -> None:
        """What it prints goes to this process's own streams."""

    def close(self) -> None:
        """It holds no process."""


class InProcess(Executor):
    is_isolated = False

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(threads, max_alive=sys.maxsize)

    def _new_worker(self, spec: str = "", env: Mapping[str, str] = {}) -> Local:
        return Local(self._adopted)
