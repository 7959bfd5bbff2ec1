"""Which process runs which item under `-n`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import pytest
from xdist.scheduler import LoadScheduling
from xdist.workermanage import WorkerController

from conformance.plugin.messages import Plan

# Neighbouring cases cost about the same, so short queues keep the processes evenly busy to the end.
_LONGEST_QUEUE = 32


class CaseScheduling(LoadScheduling):  # type: ignore[misc]
    """All backends of one case go to one process, which computes its inputs and reference once.

    A backend with `max_workers` goes only to that many processes of each machine: those that were first to get it.
    """

    def __init__(
        self, config: pytest.Config, log: Any, plans: Sequence[Plan], machine: Callable[[WorkerController], str]
    ) -> None:
        super().__init__(config, log)
        self._plans, self._machine = plans, machine
        self._holders: dict[tuple[str, str], set[WorkerController]] = defaultdict(set)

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
        for holders in self._holders.values():
            holders.discard(node)
        return super().remove_node(node)

    def _send_tests(self, node: WorkerController, num: int) -> None:
        if not self._plans:
            super()._send_tests(node, num)
            return
        if node.shutting_down:
            return
        units, taken, passed_over = self._plans[0].units, list[int](), list[int]()
        for index in self.pending:
            if len(taken) >= min(num, _LONGEST_QUEUE) and units[index] != units[taken[-1]]:
                break
            (taken if self._admit(node, index) else passed_over).append(index)
        self.pending[: len(taken) + len(passed_over)] = passed_over
        if taken:
            self.node2pending[node].extend(taken)
            node.send_runtest_some(taken)
        if passed_over and len(passed_over) == len(self.pending):
            node.shutdown()  # nothing that is left is for it, and a worker holds back its last item until told so

    def _admit(self, node: WorkerController, index: int) -> bool:
        if index not in self._plans[0].limited:
            return True
        backend, most = self._plans[0].limited[index]
        holders = self._holders[self._machine(node), backend]
        if len(holders) < most:
            holders.add(node)
        return node in holders
