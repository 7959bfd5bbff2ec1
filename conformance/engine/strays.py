"""Reads outside a tensor: calls against unmapped pages and, where one crashes, the search for the tensor."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np

from conformance.cases import Case, Task, is_shipped
from conformance.engine.session import Session
from conformance.executors.process import WorkerLost
from conformance.formats import Array
from conformance.op import Call, Fence, Problem, Refuted

_MOST_BYTES = 1 << 23
# What torch's allocator gives on a CPU. On a GPU, the widest load, and then what cudaMalloc gives.
_ALIGNMENTS = {"cpu": (64,), "cuda": (16, 256)}


@dataclass
class Strays:
    """For one method.

    Attributes:
        soft: The backend runs in this process, which a crash would end.
        alignments: Those to try, the least first. One is given up if the method needs more.
        suspect: The side and the tensor of its last stray read. Each crash costs a worker, so they are tried first.
    """

    soft: bool
    alignments: list[int]
    suspect: Fence | None = None

    @classmethod
    def of(cls, task: Task, *, is_isolated: bool) -> "Strays":
        """A crash on a tensor that is not aligned is told from a stray read in a worker, but would end this process."""
        device = task.backend.device.partition(":")[0]
        exact = is_isolated and task.method is not None and "unaligned" in task.method.layouts
        can_fence = not task.backend.staged and device in _ALIGNMENTS and (is_isolated or device == "cpu")
        return cls(not is_isolated, [*[1] * exact, *_ALIGNMENTS[device]] if can_fence else [])

    def check(self, task: Task, problem: Problem, session: Session, restart: Callable[[], None]) -> None:
        """Raises `Refuted`. `restart` gives the session a new worker."""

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

        def blame(fence: Fence) -> None:
            if fence.only and isinstance(fault(fence), WorkerLost) and not fault(replace(fence, only="")):
                self.suspect = fence
                raise _stray(fence.fault(fence.only))

        def try_side(fence: Fence) -> None:
            if self.suspect and self.suspect.side == fence.side:
                blame(replace(fence, only=self.suspect.only))
            if (first := fault(fence)) is None:
                return None
            if isinstance(first, WorkerLost) and not fault(replace(fence, only="")):
                for name in (*_arrays(problem), Fence.BUFFER):
                    blame(replace(fence, only=name))
            elif fence.alignment != self.alignments[-1]:
                self.alignments = [each for each in self.alignments if each > fence.alignment]
                return try_side(replace(fence, alignment=self.alignments[0]))
            raise first

        for fence in self._fences(task, problem):
            try_side(fence)

    def planned_calls(self, task: Task, problem: Problem) -> list[Call]:
        """What `check` calls if all goes well."""
        return [] if self.suspect else [replace(problem.call, driver=fence) for fence in self._fences(task, problem)]

    def _fences(self, task: Task, problem: Problem) -> Iterator[Fence]:
        is_plain = not (problem.driver or problem.examiner or problem.params.layout == "far")
        if not (self.alignments and is_plain and 0 < sum(a.nbytes for a in _arrays(problem).values()) <= _MOST_BYTES):
            return
        turn, on_gpu = zlib.crc32(task.case.id.encode()) // 2, task.backend.device != "cpu"
        for side in _sides(task.case, turn % 8, on_gpu):
            # A GPU kernel may take another path, or a copy, for a tensor that is not aligned, so half the cases are.
            place = -1 if side == "start" else int(on_gpu and self.alignments[0] == 1 and turn // 8 % 2)
            yield Fence(side, self.alignments[place], self.soft)


def _arrays(problem: Problem) -> dict[str, Array]:
    return {name: value for name, value in problem.arguments.items() if isinstance(value, np.ndarray)}


@cache
def _is_shipped(file: str) -> bool:
    return bool(file) and is_shipped(Path(file))


def _sides(case: Case, turn: int, on_gpu: bool) -> list[Literal["start", "end"]]:
    """A shipped suite has many cases of each shape, so some go without. Reads before a tensor hang less on it."""
    if not (case.fitted or _is_shipped(case.file)) or turn < 1 + on_gpu:
        return ["start", "end"]
    return ["end"] if case.fitted or on_gpu or turn == 1 else []


def _stray(cause: str) -> Refuted:
    return Refuted("memory", cause, "its results are right, but it crashes where unmapped pages lie there")
