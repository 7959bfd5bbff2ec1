"""The requests of one case to a backend's worker."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from conformance.api import Unavailable
from conformance.executors.executor import Started
from conformance.executors.process import Worker, WorkerLost
from conformance.op import Call, Fence, Refuted, Reply

_T = TypeVar("_T")


class Session:
    """Requests to a worker that share one case's allowance of time. The harness's own work is not counted.

    Attributes:
        overran: The backend wrote outside a tensor, and may have reached more than the guard.
        kernels: If it is `traced`, those that its first call launched.
        restart: Gives it a new worker. Without that, no call is made ahead.
    """

    def __init__(self, started: Started, key: int, seconds: float, traced: bool = False) -> None:
        self._started, self._key, self._seconds, self._left = started, key, seconds, seconds
        self.overran = False
        self.kernels: tuple[str, ...] | None = None if traced else ()
        self.restart: Callable[[], None] | None = None
        self._ahead = deque[Call]()
        started.worker.forget_output()

    @property
    def spent(self) -> float:
        return self._seconds - self._left

    def move_to(self, started: Started) -> None:
        """Go on in a new worker."""
        self._started = started
        self._ahead.clear()
        self.hook("before_case")

    def hook(self, name: str) -> None:
        if name in self._started.hooks:
            self.request("hook", name)

    @property
    def can_call_ahead(self) -> bool:
        return self.restart is not None and self.kernels is not None and isinstance(self._started.worker, Worker)

    def call_ahead(self, calls: Sequence[Call]) -> None:
        """Have the worker start on the calls that are expected next. `call` then gives their replies."""
        self.settle()
        worker = self._started.worker
        assert isinstance(worker, Worker)
        with self._timed():
            worker.post("call", [(self._key, call) for call in calls], max(self._left, 0.0))
        self._ahead.extend(calls)

    def call(self, call: Call) -> Reply:
        if self._ahead and _is_same(call, self._ahead[0]):
            return self._collect()
        reply: Reply = self.request("call", self._key, replace(call, traced=self.kernels is None))
        self.kernels = reply.kernels if self.kernels is None else self.kernels
        self.overran |= reply.overran
        return reply

    def _collect(self) -> Reply:
        """Its time counts as it would have if the harness had waited for it."""
        worker, left = self._started.worker, self._left
        assert isinstance(worker, Worker)
        rest, self._ahead = self._ahead, deque()
        with self._timed():
            reply, seconds = worker.collect(max(left, 0.0))
            if seconds > left:
                raise WorkerLost("timeout", "", worker.output())
        self._left = left - seconds
        rest.popleft()
        self._ahead = rest if worker.busy else deque()
        self.overran |= reply.overran
        return reply

    def settle(self) -> None:
        """Drop the calls that were made ahead and not needed. How they ended is no part of the verdict."""
        left, overran = self._left, self.overran
        try:
            while self._ahead:
                with contextlib.suppress(Refuted, Unavailable):
                    self._collect()
            is_sound = self.overran == overran
        except WorkerLost:
            is_sound = False
        self._left, self.overran = left, overran
        if not is_sound and self.restart:
            self.restart()

    def apply(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """`function(host, *arguments)`, next to the device."""
        return self.request("apply", function, *arguments)

    def request(self, name: str, *arguments: Any) -> Any:
        self.settle()
        with self._timed():
            return self._started.worker.request(name, *arguments, timeout=max(self._left, 0.0))

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except WorkerLost as lost:
            if lost.status == "timeout":
                lost.cause = f"gave no answer within {self._seconds:g} s"
            raise
        finally:
            self._left -= time.monotonic() - started


def _is_same(call: Call, other: Call) -> bool:
    is_driven_alike = call.driver is other.driver or (isinstance(call.driver, Fence) and call.driver == other.driver)
    manners = [(each.poison, each.layouts, each.contended) for each in (call, other)]
    return call.arguments is other.arguments and is_driven_alike and manners[0] == manners[1]
