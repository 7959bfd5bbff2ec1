"""One run of `conformance bench`: first every check, side by side, then the timings on a quiet machine."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance.api import Unavailable
from conformance.bench import work
from conformance.bench.rows import BenchResults, Row, Untimed, name_peers
from conformance.bench.sample import Repetition, Sample, build_sample, shortened
from conformance.cases.case import Case
from conformance.cases.claims import BackendInfo, Declined, Method
from conformance.engine.environment import describe_environment
from conformance.engine.gate import Gate
from conformance.engine.plan import Task, tasks_of
from conformance.executors.pool import START_SECONDS, Pool
from conformance.executors.process import WorkerLost
from conformance.gating.hardware import GIB
from conformance.judging.standard import Standard, checked_outputs
from conformance.op.calls import Call, Refuted

# Backends take turns, so that a change in the machine's speed falls on all of them.
_ROUNDS, _ROUND_SECONDS = 3, 0.1
_MEMORY_PER_CHECK = 4 * GIB


@dataclass(frozen=True)
class _Passed:
    """A method that is right on a case."""

    task: Task
    method: Method
    call: Call
    repetitions: Sequence[Repetition]
    bytes: int


class Session:
    """`results` fills as it runs, and `progress` is told of each step."""

    def __init__(self, pool: Pool, backends: Sequence[BackendInfo], seed: int, progress: Callable[[str], None]) -> None:
        self._pool, self._gate, self._backends, self._seed, self._progress = pool, Gate(pool), backends, seed, progress
        self._pool_lock, self._turns = threading.Lock(), {backend.spec: threading.Lock() for backend in backends}
        self.results = BenchResults(environment=describe_environment(pool.machine))

    def run(self, cases: Sequence[Case]) -> None:
        admitted = [[task for task in tasks_of(case, self._backends) if self._admit(task)] for case in cases]
        jobs = min(os.cpu_count() or 1, max(int(self._gate.facts["memory"] // _MEMORY_PER_CHECK), 1))
        executor = ThreadPoolExecutor(jobs)
        try:
            checked = list(executor.map(self._check, filter(None, admitted)))
        finally:
            executor.shutdown(wait=False, cancel_futures=True)
        for passed in filter(None, checked):
            self._time(passed)
        self.results.complete = True

    def _admit(self, task: Task) -> bool:
        with self._attempt(task):
            if task.method is None:
                raise Declined("unsupported", task.unsupported)
            judged = replace(task, case=shortened(task.case)[0])
            unmet = self._gate.before_start(judged)
            if unmet := unmet or self._gate.after_start(judged, self._pool.start(task.backend.spec).facts):
                raise Declined(unmet.status, unmet.reason)
            return True
        return False

    def _check(self, tasks: Sequence[Task]) -> list[_Passed]:
        """One case's tasks, which share its inputs and its reference."""
        passed, sample = [], None
        for task in tasks:
            with self._attempt(task), np.errstate(all="ignore"):
                sample = sample or build_sample(task.case, self._seed)
                passed.append(self._judge(task, sample))
        self._progress(f"checked {tasks[0].case.id}")
        return passed

    def _judge(self, task: Task, sample: Sample) -> _Passed:
        problem, method = sample.problem, task.method
        assert method is not None
        if problem.examiner is not None or 0 in (getattr(problem.params, "m", 1), getattr(problem.params, "n", 1)):
            raise Declined("unsupported", "this case has no tensors to time")
        if task.case.source is not None and (refusal := method.refusal(problem.params)):
            raise Declined("unsupported", refusal)
        layout = problem.params.layout
        call = Call(problem.arguments, layouts=dict.fromkeys(problem.op.laid_out, layout) if layout else {})
        replies, size = self._ask(task, "run_once", method.key, call, sample.repetitions, problem.op.outputs(problem))
        standard = Standard(method.numerics, task.case.tolerances)
        for reply in replies:
            if not (worst := standard.judge(problem, checked_outputs(problem, reply)).worst).passed:
                raise Refuted(worst.check, f"fails the check of {worst.check}", worst.message)
        if task.case.source is not None:  # its tensors have decided its shape
            task = replace(task, case=replace(task.case, values=vars(problem.params)))
        return _Passed(task, method, call, sample.repetitions, size)

    def _time(self, passed: Sequence[_Passed]) -> None:
        timing: list[tuple[_Passed, str, list[float]]] = []
        for one in passed:
            with self._attempt(one.task):
                timing.append((one, self._ask(one.task, "start_clock", one.method.key, one.call, one.repetitions), []))
        for _ in range(_ROUNDS):
            still = []
            for one, clock, seconds in timing:
                with self._attempt(one.task):
                    still.append((one, clock, seconds + self._ask(one.task, "sample", one.method.key, _ROUND_SECONDS)))
            timing = still
        rows = []
        for one, clock, seconds in timing:
            with self._attempt(one.task):
                self._ask(one.task, "stop_clock", one.method.key)
                rows.append(self._row(one, clock, seconds))
        name_peers(rows)
        self.results.rows += rows
        self._progress(f"timed {passed[0].task.case.id}")

    def _row(self, passed: _Passed, clock: str, seconds: Sequence[float]) -> Row:
        task, machine = passed.task, self._pool.machine
        op, p, device = task.case.op_name, task.case.params, task.backend.device
        low, median, high = np.percentile(seconds, [25, 50, 75])
        flops = work.flops(op, p)
        hardware = machine.gpus[0].name if device.startswith("cuda") else machine.cpu
        return Row(
            **_entry(task),
            hardware=self._pool.start(task.backend.spec).description.get("device", hardware),
            threads=self._ask(task, "threads") if device == "cpu" else None,
            numerics=passed.method.numerics.declared(),
            clock=clock,
            samples=len(seconds),
            median_seconds=median,
            spread=(high - low) / median,
            bytes=passed.bytes,
            flops=flops,
            bandwidth_share=passed.bytes / median / self._ceiling(task, "copy"),
            flop_share=flops / median / self._ceiling(task, work.flop_ceiling(op, p)) if flops else None,
        )

    def _ceiling(self, task: Task, kind: str) -> float:
        known = self.results.ceilings.setdefault(task.backend.device, {})
        if kind not in known:
            known[kind] = self._ask(task, "ceiling", kind)
        return known[kind]

    def _ask(self, task: Task, function: str, *arguments: Any) -> Any:
        """Call a function of `conformance.bench.driver` in the backend's worker."""
        spec = task.backend.spec
        with self._turns[spec]:
            with self._pool_lock:
                worker = self._pool.start(spec).worker
            try:
                return worker.request(
                    "apply", f"conformance.bench.driver:{function}", *arguments, timeout=START_SECONDS
                )
            except WorkerLost:
                with self._pool_lock:
                    self._pool.stop(spec, gently=False)
                raise

    @contextlib.contextmanager
    def _attempt(self, task: Task) -> Iterator[None]:
        """Ends the block, and records why, if the task cannot go on."""
        status: str
        try:
            yield
            return
        except Declined as declined:
            status, message = declined.status, declined.reason
        except Unavailable as reason:
            status, message = "unavailable", str(reason)
        except Refuted as refuted:
            status, message = "failed", "\n".join(filter(None, [refuted.cause, refuted.detail]))
        except WorkerLost as lost:
            status, message = lost.status, f"the worker {lost.cause}\n{lost.output}".strip()
        except Exception as error:
            status, message = "error", f"{type(error).__name__}: {error}"
        self.results.untimed.append(Untimed(**_entry(task), status=status, message=message))


def _entry(task: Task) -> dict[str, Any]:
    case = task.case
    return {
        "id": case.id,
        "op": case.op_name,
        "params": {name: value for name, value in case.values.items() if value is not None},
        "backend": task.backend.name,
        "method": task.method.name if task.method else "",
    }
