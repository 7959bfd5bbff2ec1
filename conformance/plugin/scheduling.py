"""Which process runs which item under `-n`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import pytest
from xdist.scheduler import LoadScheduling
from xdist.workermanage import WorkerController

from conformance.engine import Scheduler
from conformance.plugin.messages import Plan

# Neighbouring cases cost about the same, so short queues keep the processes evenly busy to the end.
_LONGEST_QUEUE = 32


class CaseScheduling(LoadScheduling):  # type: ignore[misc]
    """The engine's scheduler, in xdist's terms. Without a plan, as for other tests, it is xdist's own."""

    def __init__(
        self, config: pytest.Config, log: Any, plans: Sequence[Plan], machine: Callable[[WorkerController], str]
    ) -> None:
        super().__init__(config, log)
        self._plans, self._machine = plans, machine

    @cached_property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self._plans[0].units, self._plans[0].limited)

    def schedule(self) -> None:
        super().schedule()
        if self._plans and self.collection:
            for node in self.nodes:  # a worker starts an item only once it has the next, and some were given one
                self.check_schedule(node)

    def check_schedule(self, node: WorkerController, duration: float = 0) -> None:
        if not (self._plans and self.pending):
            super().check_schedule(node, duration)
        elif not node.shutting_down:
            wanted = min(max(len(self.pending) // len(self.nodes) // 4, 2), _LONGEST_QUEUE)
            if len(self.node2pending[node]) <= wanted // 2:
                self._send_tests(node, wanted - len(self.node2pending[node]))

    def remove_node(self, node: WorkerController) -> str | None:
        if self._plans:
            self._scheduler.release(node)
        return super().remove_node(node)

    def _send_tests(self, node: WorkerController, num: int) -> None:
        if not self._plans:
            super()._send_tests(node, num)
            return
        if node.shutting_down:
            return
        if taken := self._scheduler.take(self.pending, node, min(num, _LONGEST_QUEUE), self._machine(node)):
            self.node2pending[node].extend(taken)
            node.send_runtest_some(taken)
        if self.pending and not self._scheduler.has_work(self.pending, node, self._machine(node)):
            node.shutdown()  # nothing that is left is for it, and a worker holds back its last item until told so
