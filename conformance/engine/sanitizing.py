"""`--sanitize`: cases that have passed are called once more, under compute-sanitizer."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from conformance.bounds import Measure
from conformance.cases import BackendInfo, Declined, Task
from conformance.engine.outcome import Outcome
from conformance.engine.session import Session
from conformance.errors import InputError
from conformance.executors.pool import Pool
from conformance.executors.process import WorkerLost
from conformance.executors.sanitizer import Report, SanitizedPool, find_program
from conformance.op import Finding, Problem, Refuted, Sequel, Verdict

# Each class of size has this many times the elements of the last. Larger cases than the last serve only new kernels.
_SIZE_STEP, _LAST_CLASS = 16, 5


def check_sanitizable(backends: Iterable[BackendInfo]) -> None:
    find_program()
    if not any(backend.device.startswith("cuda") for backend in backends):
        raise InputError("--sanitize watches CUDA kernels, and none of these backends has the device cuda")


@contextlib.contextmanager
def sanitizers(
    tools: Iterable[str], pool: Pool, seconds: float, *, every_case: bool = False
) -> Iterator[list["Sanitizing"]]:
    """One for each tool, with workers like those of the `pool`."""
    with contextlib.ExitStack() as pools:
        yield [
            Sanitizing(pools.enter_context(SanitizedPool(tool, pool)), seconds, every_case)
            for tool in dict.fromkeys(tools)
        ]


@dataclass
class Sanitizing:
    """For each kernel of a method, its first case in each class of size: a race may need a loop's second turn.

    Attributes:
        every_case: Or else all cases.
    """

    pool: SanitizedPool
    seconds: float
    every_case: bool = False
    _done: set[object] = field(default_factory=set)

    def check(self, passed: Outcome) -> Outcome:
        task, problem, tool = passed.task, passed.problem, self.pool.tool
        if problem is None or not self.is_due(passed):
            return passed
        reports, fault = self._watch(task, problem)
        if reports:
            findings = [Finding(f"{tool}: {each.what} in {each.where}", cause=True) for each in reports[:3]]
            verdict = Verdict(Measure(tool, math.inf, reports[0].text), findings)
        elif isinstance(fault, WorkerLost) and fault.status == "timeout":
            raise Declined("gated", f"it takes over {self.seconds:g} s under {tool}; raise --case-timeout")
        elif isinstance(fault, WorkerLost):
            verdict = Verdict.refuted(tool, f"the worker {fault.cause} under {tool}", fault.output)
        elif fault:
            verdict = Verdict.refuted(tool, f"{fault.cause} under {tool}", fault.detail)
        else:
            return replace(passed, sanitized=(*passed.sanitized, tool))
        return replace(passed, status="failed", verdict=verdict, sanitized=(*passed.sanitized, tool))

    def is_due(self, passed: Outcome) -> bool:
        """Once it has said so, the case's kernels count as watched."""
        case, method, problem = passed.task.case, passed.task.key[1:], passed.problem
        if problem is None or problem.examiner or isinstance(problem.driver, Sequel) or case.params.layout == "far":
            return False
        size = int(math.log(max(case.op.elements(case.params), 1), _SIZE_STEP))
        kernels = {(method, name) for name in passed.kernels}
        wanted = kernels | {(kernel, size) for kernel in kernels if size <= _LAST_CLASS}
        is_due = not wanted <= self._done or (self.every_case and bool(kernels))
        self._done |= wanted
        return is_due

    def _watch(self, task: Task, problem: Problem) -> tuple[list[Report], Refuted | WorkerLost | None]:
        assert task.method is not None
        spec, fault = task.backend.spec, None
        try:
            session = Session(self.pool.start(spec), task.method.key, self.seconds)
            session.request("mark", self.pool.tool)
            self.pool.reports(marked=True)  # those of the backend's `setup` are no case's
            session.hook("before_case")
            session.request("call_exactly", task.method.key, problem.call)
            session.hook("after_case")
        except (Refuted, WorkerLost) as error:
            fault = error
        if not isinstance(fault, WorkerLost):
            self.pool.start(spec).worker.request("mark", self.pool.tool, timeout=self.seconds)
        reports = self.pool.reports(marked=not isinstance(fault, WorkerLost))
        if reports or fault:
            self.pool.stop(spec, gently=False)
        return reports, fault
