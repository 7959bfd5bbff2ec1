"""Reads outside a tensor: calls against unmapped pages and, where one crashes, the search for the tensor."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from conformance.cases import Case, Task, is_shipped
from conformance.engine.session import Session
from conformance.executors.process import WorkerLost
from conformance.op import Fence, Problem, Refuted

_MOST_BYTES = 1 << 23


@dataclass
class Strays:
    """For one method.

    Attributes:
        soft: The backend runs in this process, which a crash would end.
        exact: Tensors end at the very fence, however that aligns them. It is given up if the method needs alignment.
    """

    soft: bool
    exact: bool

    def check(self, task: Task, problem: Problem, session: Session, restart: Callable[[], None]) -> None:
        """Raises `Refuted`. `restart` gives the session a new worker."""
        arrays = {name: value for name, value in problem.arguments.items() if isinstance(value, np.ndarray)}
        is_plain = not (problem.driver or problem.examiner or problem.params.layout == "far" or task.backend.staged)
        if not (
            is_plain and task.backend.device == "cpu" and 0 < sum(a.nbytes for a in arrays.values()) <= _MOST_BYTES
        ):
            return

        def fault(fence: Fence) -> Refuted | WorkerLost | None:
            try:
                faults = session.call(replace(problem.call, driver=fence)).faults
            except Refuted as refuted:
                return refuted
            except WorkerLost as lost:
                restart()
                return lost
            if faults:
                raise _stray(faults[0])
            return None

        def try_side(fence: Fence) -> None:
            if (first := fault(fence)) is None:
                return None
            if isinstance(first, WorkerLost) and not fault(replace(fence, only="")):
                for name in (*arrays, Fence.BUFFER):
                    if isinstance(fault(replace(fence, only=name)), WorkerLost):
                        raise _stray(fence.fault(name))
            elif fence.exact:
                self.exact = False
                return try_side(replace(fence, exact=False))
            raise first

        for side in _sides(task.case):
            try_side(Fence(side, self.exact and side == "end", self.soft))


def _sides(case: Case) -> list[Literal["start", "end"]]:
    """A shipped suite has many cases of each shape, so some go without. Reads before a tensor hang less on it."""
    turn = zlib.crc32(case.id.encode()) // 2 % 8
    if not (case.fitted or (case.file and is_shipped(Path(case.file)))) or turn == 0:
        return ["start", "end"]
    return ["end"] if case.fitted or turn == 1 else []


def _stray(cause: str) -> Refuted:
    return Refuted("memory", cause, "its results are right, but it crashes where unmapped pages lie there")
