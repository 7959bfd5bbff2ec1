"""One run of `conformance bench`: first every check, side by side, then the timings on a quiet machine."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from conformance.bench.rows import BenchResults, Row, Untimed, name_peers
from conformance.cases import BackendInfo, Case, Method, Task, tasks_of
from conformance.engine import Outcome, Runner, Scheduler, describe_environment, spread
from conformance.executors.executor import START_SECONDS, Executor
from conformance.formats import FP8_DTYPES
from conformance.gating.hardware import GIB, usable_cores
from conformance.op import Call, Verdict
from conformance.op.signature import Signature
from conformance.ops.models import ModelOp

# Backends take turns, so that a change in the machine's speed falls on all of them.
_ROUNDS, _ROUND_SECONDS = 3, 0.1
# Each process that checks holds every backend, and on a GPU a context for each.
_MEMORY_PER_CHECK, _MOST_PROCESSES = 4 * GIB, 8
_NOTHING_TO_TIME = "this case has no tensors to time"


@dataclass(frozen=True)
class _Passed:
    """A method that is right on a case."""

    task: Task
    method: Method
    call: Call


def _in_worker(host: Any, request: str, *arguments: Any) -> Any:
    from conformance.bench import driver  # it imports torch, which only a worker may

    return getattr(driver, request)(host, *arguments)


def _check(runner: Runner, task: Task) -> _Passed | Outcome:
    """A large case is judged through a sample, which is then timed at full size."""
    case, method = task.case, task.method
    if isinstance(case.op, ModelOp) or (not case.source and case.op.patterns[case.pattern].examiner):
        return Outcome.undecided(task, "unsupported", _NOTHING_TO_TIME)
    sampled = case if case.source or case.params.layout else case.changed(sampled=True)
    outcome = runner.examine(replace(task, case=sampled), explain=False)
    if not outcome.passed or outcome.problem is None or method is None:
        return Outcome(task, outcome.status, Verdict(outcome.verdict.measure, outcome.verdict.findings))
    problem = outcome.problem
    if any(0 in output.shape for output in case.op.outputs(problem)):
        return Outcome.undecided(task, "unsupported", _NOTHING_TO_TIME)
    if case.source is not None:  # its tensors have decided its shape
        task = replace(task, case=replace(case, values=vars(problem.params)))
    return _Passed(task, method, problem.call)


def _checker(seed: int, executor: Executor) -> Callable[[Task], _Passed | Outcome]:
    return partial(_check, Runner(executor, seed, START_SECONDS, keep=1))


class Session:
    """`results` fills as it runs, and `progress` is told of each step."""

    def __init__(
        self, pool: Executor, backends: Sequence[BackendInfo], seed: int, progress: Callable[[str], None]
    ) -> None:
        self._runner, self._backends, self._progress = Runner(pool, seed, START_SECONDS), backends, progress
        self.results = BenchResults(environment=describe_environment(pool.machine))

    def run(self, cases: Sequence[Case]) -> None:
        runner, tasks = self._runner, [task for case in cases for task in tasks_of(case, self._backends)]
        processes = min(usable_cores(), max(runner.pool.machine.memory // _MEMORY_PER_CHECK, 1), _MOST_PROCESSES)
        scheduler = Scheduler.of(((task.case.id, task) for task in tasks), processes)
        checker, passed = partial(_checker, runner.seed), dict[int, _Passed]()
        for index, checked in spread(checker, tasks, scheduler, runner.pool, processes, share_cores=False):
            if isinstance(checked, Outcome):
                self._leave_out(checked)
            else:
                passed[index] = checked
                self._progress(f"checked {checked.task.case.id} on {checked.task.backend.name}")
        for _, indices in itertools.groupby(sorted(passed), lambda index: scheduler.units[index]):
            self._time([passed[index] for index in indices])
        self.results.complete = True

    def _time(self, passed: Sequence[_Passed]) -> None:
        clocks, seconds, rows = dict[int, tuple[str, int]](), [list[float]() for _ in passed], list[Row]()

        def start(index: int, one: _Passed) -> None:
            clocks[index] = self._ask(
                one.task, "start_clock", one.method.key, one.call, one.task.case.params.input_tensors
            )

        def sample(index: int, one: _Passed) -> None:
            seconds[index] += self._ask(one.task, "sample", one.method.key, _ROUND_SECONDS)

        def stop(index: int, one: _Passed) -> None:
            self._ask(one.task, "stop_clock", one.method.key)
            rows.append(self._row(one, *clocks[index], seconds[index]))

        timing = dict(enumerate(passed))
        for step in (start, *[sample] * _ROUNDS, stop):
            for index, one in list(timing.items()):
                if stopped := self._runner.attempt(one.task, partial(step, index, one)):
                    self._leave_out(stopped)
                    del timing[index]
        name_peers(rows)
        self.results.rows += rows
        self._progress(f"timed {passed[0].task.case.id}")

    def _row(self, passed: _Passed, clock: str, size: int, seconds: Sequence[float]) -> Row:
        task, p = passed.task, passed.task.case.params
        low, median, high = np.percentile(seconds, [25, 50, 75])
        return Row(
            **_entry(task),
            hardware=self._runner.descriptions[task.backend.name]["hardware"],
            threads=self._ask(task, "threads") if task.backend.device == "cpu" else None,
            numerics=passed.method.numerics.declared(),
            clock=clock,
            samples=len(seconds),
            median_seconds=median,
            spread=(high - low) / median,
            bytes=size,
            flops=p.flops(),
            bandwidth_share=size / median / self._ceiling(task, "copy"),
            flop_share=p.flops() / median / self._ceiling(task, _dense_product(p)) if p.flops() else None,
        )

    def _ceiling(self, task: Task, kind: str) -> float:
        known = self.results.ceilings.setdefault(task.backend.device, {})
        if kind not in known:
            known[kind] = self._ask(task, "ceiling", kind)
        return known[kind]

    def _ask(self, task: Task, request: str, *arguments: Any) -> Any:
        return self._runner.session(task).apply(_in_worker, request, *arguments)

    def _leave_out(self, outcome: Outcome) -> None:
        self.results.untimed.append(Untimed(**_entry(outcome.task), status=outcome.status, message=outcome.message))


def _dense_product(p: Signature) -> str:
    """The ceiling that its FLOPs are compared with, by the type of its activations."""
    return "matmul_8_bits" if p.tensors[0].dtype in (*FP8_DTYPES, "int8") else "matmul"


def _entry(task: Task) -> dict[str, Any]:
    params = {name: value for name, value in task.case.values.items() if value is not None}
    return {**dict(zip(("id", "backend", "method"), task.key, strict=True)), "op": task.case.op_name, "params": params}
