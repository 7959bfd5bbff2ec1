"""The requests of one case to a backend's worker."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from conformance.executors.executor import Started
from conformance.executors.process import WorkerLost
from conformance.op import Call, Reply

_T = TypeVar("_T")


class Session:
    """Requests to a worker that share one case's allowance of time. The harness's own work is not counted.

    Attributes:
        overran: The backend wrote outside a tensor, and may have reached more than the guard.
        kernels: If it is `traced`, those that its first call launched.
    """

    def __init__(self, started: Started, key: int, seconds: float, traced: bool = False) -> None:
        self._started, self._key, self._seconds, self._left = started, key, seconds, seconds
        self.overran = False
        self.kernels: tuple[str, ...] | None = None if traced else ()
        started.worker.forget_output()

    @property
    def spent(self) -> float:
        return self._seconds - self._left

    def move_to(self, started: Started) -> None:
        """Go on in a new worker."""
        self._started = started
        self.hook("before_case")

    def hook(self, name: str) -> None:
        if name in self._started.hooks:
            self.request("hook", name)

    def call(self, call: Call) -> Reply:
        reply: Reply = self.request("call", self._key, replace(call, traced=self.kernels is None))
        self.kernels = reply.kernels if self.kernels is None else self.kernels
        self.overran |= reply.overran
        return reply

    def apply(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """`function(host, *arguments)`, next to the device."""
        return self.request("apply", function, *arguments)

    def request(self, name: str, *arguments: Any) -> Any:
        started = time.monotonic()
        try:
            return self._started.worker.request(name, *arguments, timeout=max(self._left, 0.0))
        except WorkerLost as lost:
            if lost.status == "timeout":
                lost.cause = f"gave no answer within {self._seconds:g} s"
            raise
        finally:
            self._left -= time.monotonic() - started
