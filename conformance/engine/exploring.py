"""Random cases inside a method's claims for a time, with what fails made smaller."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from conformance.cases import Case, Task
from conformance.cases.fitting.costs import LARGEST, SMALL
from conformance.cases.fitting.drawing import Drawing, smaller_cases
from conformance.cases.fitting.goals import RACE_CALLS
from conformance.files.results import BACKEND_FAULTS, FAILING, CaseResult, Key

# What the judge gets through in a second, in the units of a case's cost.
_COST_A_SECOND = 5e6
_MOST_FAILURES, _MOST_MISSES, _SHRINK_SECONDS = 3, 200, 10.0


def explore(
    like: Task, seconds: float, seed: int, run: Callable[[Task], CaseResult], taken: set[Key]
) -> Iterator[CaseResult]:
    """Results of cases on the method of `like` whose keys are not yet `taken`. After a failure comes a smaller one."""
    assert like.method is not None
    deadline, failures, misses = time.monotonic() + seconds, 0, 0
    drawing = Drawing(like.method, like.backend.is_given_cuda, seed)

    def on(case: Case) -> Task:
        return replace(like, case=replace(case, suite=like.case.suite, fitted=True))

    is_first = True
    while failures < _MOST_FAILURES and misses < _MOST_MISSES and (is_first or time.monotonic() < deadline):
        case = drawing.draw(min(max((deadline - time.monotonic()) * _COST_A_SECOND, SMALL / 4 * (1 + misses)), LARGEST))
        if case is None or on(case).key in taken:
            misses += 1
            continue
        taken.add(on(case).key)
        result, is_first, misses = run(on(case)), False, 0
        yield result
        drawing.fruitful += [case] * bool(result.kernels and result.status == "passed")
        if result.status in ("unavailable", "gated") and not (case.values["layout"] or case.values["sampled"]):
            return  # it is the method that cannot run here
        failures += result.status in FAILING
        if result.status in BACKEND_FAULTS and result.status != "timeout":
            smallest = shrunk(on(case), result, run, _SHRINK_SECONDS)
            if smallest.key not in taken:
                taken.add(smallest.key)
                yield smallest


def shrunk(task: Task, failure: CaseResult, run: Callable[[Task], CaseResult], seconds: float) -> CaseResult:
    """The smallest case found that fails too. One that fails only at times is given enough calls to show it."""
    assert task.method is not None
    deadline, case, tried = time.monotonic() + seconds, task.case, {task.case.id}
    candidates: Iterator[Case] = smaller_cases(case, task.method)
    if run(task).status not in BACKEND_FAULTS or failure.check == "repeat" or case.values["repeat"]:
        once = case.changed(repeat=None)
        is_steady = all(run(replace(task, case=once)).status in BACKEND_FAULTS for _ in range(3))
        case = once if is_steady else case.changed(repeat=RACE_CALLS)
        candidates = iter([case, *smaller_cases(case, task.method)])
    while time.monotonic() < deadline and (candidate := next(candidates, None)):
        if candidate.id not in tried:
            tried.add(candidate.id)
            result = run(replace(task, case=replace(candidate, suite=task.case.suite, fitted=True)))
            if result.status in BACKEND_FAULTS:
                failure, candidates = result, smaller_cases(candidate, task.method)
    return failure
