"""What `conformance replay` does for one backend, and what it says."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from conformance.cases import Case, Task, tasks_of
from conformance.engine import Outcome, Runner
from conformance.engine.exploring import shrunk
from conformance.errors import InputError, suggest
from conformance.executors.pool import Pool
from conformance.files.results import BACKEND_FAULTS, Status
from conformance.formats import load
from conformance.op import Problem
from conformance.ops.models import ModelOp
from conformance.replay.script import write_script
from conformance.replay.shrink import shrink

_MOST_SHOWN = 8


@dataclass
class Replay:
    """One case. Only its first failure is shrunk and written to `script`.

    Attributes:
        shrink_seconds: How long to search for a smaller failure; None not to.
        statuses: What has come of each method so far.
    """

    runner: Runner
    case: Case
    method: str | None
    shrink_seconds: float | None
    script: Path | None
    statuses: tuple[Status, ...] = ()

    @property
    def failed(self) -> bool:
        return any(status in BACKEND_FAULTS for status in self.statuses)

    def run(self, spec: str) -> Iterator[str]:
        case, (backend,) = self.case, self.runner.pool.inspect([spec])
        held = not isinstance(case.op, ModelOp) and (case.source or not case.op.patterns[case.pattern].examiner)
        if not held and (self.script or self.shrink_seconds):
            raise InputError(f"{case.id} does not hold its input as tensors, so it cannot be shrunk or written")
        names = [method.name for method in backend.methods if method.op == case.op_name]
        if self.method is not None and self.method not in names:
            wanted = f"{backend.name} has no method {self.method!r} for {case.op_name}"
            raise InputError(f"{wanted}; {suggest(self.method, names)}")
        chosen = tuple(method for method in backend.methods if self.method in (None, method.name))
        for task in tasks_of(case, [replace(backend, methods=chosen)]):
            yield from self._run_task(task)
        self.runner.pool.stop(spec)

    def _inputs(self, task: Task) -> list[Problem]:
        """None if the task cannot run, which running it will say."""

        def build() -> list[Problem]:
            self.runner.admit(task)
            return self.runner.problems(task.case)

        problems = self.runner.attempt(task, build)
        return [] if isinstance(problems, Outcome) else problems

    def _run_task(self, task: Task) -> Iterator[str]:
        runner, first = self.runner, not self.failed
        script = self.script if first else None
        problems = self._inputs(task) if first and (script or self.shrink_seconds) else []
        if script and problems:  # now, so that the script is there even if the kernel takes this process down
            pending = Outcome.undecided(task, "crashed", "Written before the kernel was called.")
            write_script(script, pending, problems[0])
        outcome = runner.examine(task, deep=True)
        if outcome.passed and task.backend.is_given_cuda and not runner.pool.is_isolated:
            with Pool() as pool:  # on a GPU, only a worker has fences
                outcome = Runner(pool, runner.seed).examine(task, deep=True)
        if outcome.status == "error":
            raise InputError(outcome.message)
        self.statuses += (outcome.status,)
        message = outcome.message or f"the worst error is {outcome.verdict.measure.share:.0%} of its limit"
        yield f"{'.'.join(filter(None, task.key[1:]))}: {outcome.status}\n{textwrap.indent(message, '  ')}"
        if not problems:
            return
        problem = outcome.problem or problems[0]
        shrinks = self.shrink_seconds and outcome.status in BACKEND_FAULTS
        if shrinks and (problem.params.sampled or problem.params.call_sequence):
            yield from self._shrink_by_id(task)
        elif self.shrink_seconds and shrinks:
            found = shrink(runner, outcome, problem, self.shrink_seconds)
            outcome, problem = found.smallest, found.problem
            yield f"smallest case that fails: {found.case.id}"
            yield "smallest input" + ("" if found.finished else f" found in {self.shrink_seconds:g} s") + ":"
            yield textwrap.indent("\n".join([*_describe_tensors(problem), outcome.message]), "  ")
        if script and problem.driver is not None:
            script.unlink()
            script.with_suffix(".npz").unlink()
            raise InputError(f"{task.case.id} is more than one call on stored tensors, so no script can hold it")
        if script:
            write_script(script, outcome, problem)
            yield f"wrote {script} and {script.with_suffix('.npz')}"

    def _shrink_by_id(self, task: Task) -> Iterator[str]:
        run = partial(self.runner.run, patient=True)
        smallest = shrunk(task, run(task), run, self.shrink_seconds or 0)
        yield f"smallest case that fails: {smallest.id}\n{textwrap.indent(smallest.message, '  ')}"


def _describe_tensors(problem: Problem) -> Iterator[str]:
    for name, array in problem.arguments.items():
        if isinstance(array, np.ndarray):
            values = load(array)
            places = np.argwhere(values != 0)
            listed = ", ".join(f"{place.tolist()} = {values[tuple(place)]:.9g}" for place in places[:_MOST_SHOWN])
            held = f"{len(places)} elements are not zero" if len(places) > _MOST_SHOWN else listed or "all zero"
            rest = ", the rest zero" if 0 < len(places) <= _MOST_SHOWN and len(places) < values.size else ""
            yield f"{name}: {array.dtype.name}{list(array.shape)}, {held}{rest}"
