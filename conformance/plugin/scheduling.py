"""Under `-n`, all backends of one case go to one process, which computes its inputs and reference once."""

from xdist.scheduler import LoadScheduling
from xdist.workermanage import WorkerController

# Neighbouring cases cost about the same, so short runs of them keep the processes evenly busy.
_MOST_AT_ONCE = 64


class CaseScheduling(LoadScheduling):  # type: ignore[misc]
    def _send_tests(self, node: WorkerController, num: int) -> None:
        num = min(num, _MOST_AT_ONCE)
        while 0 < num < len(self.pending) and self._case(num) == self._case(num - 1):
            num += 1
        super()._send_tests(node, num)

    def _case(self, position: int) -> str:
        node_id: str = self.collection[self.pending[position]]
        return node_id.partition("[")[0] if ".y" in node_id.partition("::")[0].lower() else node_id
