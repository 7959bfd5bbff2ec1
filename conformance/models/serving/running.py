"""Choose the way in which a backend serves a step, and run its calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from conformance.cases import BackendInfo, Case, Task, tasks_of
from conformance.cases.fitting.costs import cost
from conformance.executors.gate import Gate
from conformance.files.results import BACKEND_FAULTS, CaseResult
from conformance.models.serving.steps import Call, Uncovered, Way

State = Literal["passed", "wrong", "not claimed", "not run"]
# A case's reference may take this share of the timeout. The judge gets through about so much `cost` in a second.
_REFERENCE_SHARE, _COST_A_SECOND = 1 / 60, 1e7
_BY_SHAPE = "claimed only where"


class Engine(Protocol):
    """The `Runner`, which lies in a layer above this one."""

    case_timeout: float
    gate: Gate
    backend_facts: dict[str, dict[str, Any]]

    def run(self, task: Task) -> CaseResult: ...


@dataclass(frozen=True)
class Result:
    """What came of one call. `case` is None if the harness has none for it.

    Attributes:
        failures: One for each method that is at fault.
        lacks_hardware: Its methods need another machine, so an engine would take the next way.
    """

    call: Call
    case: Case | None
    state: State
    reason: str = ""
    failures: tuple[CaseResult, ...] = ()
    lacks_hardware: bool = False


class Trial:
    """One backend on one model. Steps that share a case run it once."""

    def __init__(self, engine: Engine, backend: BackendInfo, dtype: str) -> None:
        self._engine, self._backend, self._dtype = engine, backend, dtype
        self._results: dict[str, Result] = {}

    def serve(self, ways: Sequence[Way], *, dense: bool) -> list[Result]:
        """The results of the first way that the backend claims and that can run here; or else why there is none.

        With `dense` the data is like a model's, and otherwise such that one wrong or missing term shows.
        """
        obstacles = [[each for each in map(self._obstacle, way) if each and not each.call.optional] for way in ways]
        pairs, elsewhere = list(zip(ways, obstacles, strict=True)), list[Result]()
        for way in (way for way, found in pairs if not found):
            results = [self._run(call, dense) for call in way]
            if _is_wrong(results) or not any(each.lacks_hardware and not each.call.optional for each in results):
                return _in_place_of(ways[0], results)
            elsewhere = elsewhere or results
        if elsewhere:
            return elsewhere
        # The backend might claim a call that the harness cannot state, so it is not blamed for lacking that way.
        unstated = (way for way, found in pairs if all(each.state == "not run" for each in found))
        nearest = (way for way, found in pairs if all(_BY_SHAPE in each.reason for each in found))
        shown = next(unstated, None) or next(nearest, ways[0])
        others = {each.call.op for found in obstacles for each in found} - {call.op for call in shown}
        return [_with_others(self._run(call, dense), sorted(others)) for call in shown]

    def _choose(self, call: Call) -> Case | Result:
        """The first of its cases that the backend claims, or else why there is none."""
        methods, refusals = [method for method in self._backend.methods if method.op == call.op], []
        try:
            cases = call.cases(self._dtype, methods)
        except Uncovered as reason:
            lacking = Result(call, None, "not claimed", f"{call.op} is not implemented")
            return Result(call, None, "not run", str(reason)) if methods else lacking
        for case in cases:
            claiming, refusal = self._backend.claiming(call.op, case.params)
            if claiming:
                return case
            refusals.append(Result(call, case, "not claimed", refusal))
        # A refusal of the shape says more than one of a type or a layout, for which there are others.
        return next((result for result in refusals if _BY_SHAPE in result.reason), refusals[0])

    def _obstacle(self, call: Call) -> Result | None:
        return chosen if isinstance(chosen := self._choose(call), Result) else None

    def _run(self, call: Call, dense: bool) -> Result:
        if isinstance(case := self._choose(call), Result):
            return case
        usual = replace(case, pattern="normal")
        for each in (usual, case) if dense else (case, usual):  # a declared arithmetic may leave one without a verdict
            if each.id not in self._results:
                self._results[each.id] = self._examine(call, each)
            if (result := self._results[each.id]).state != "not run":
                break
        return replace(result, call=call)

    def _examine(self, call: Call, case: Case) -> Result:
        if cost(case) / _COST_A_SECOND > (seconds := self._engine.case_timeout * _REFERENCE_SHARE):
            reason = f"its reference would take over {seconds:.3g} s; a greater --timeout admits more"
            return Result(call, case, "not run", reason)
        tasks = list(tasks_of(case, [self._backend]))
        results = [self._engine.run(task) for task in tasks]
        if failures := tuple(result for result in results if result.status in BACKEND_FAULTS):
            return Result(call, case, "wrong", failures=failures)
        if any(result.status == "passed" for result in results) and all(r.status != "error" for r in results):
            return Result(call, case, "passed")
        reason = next(result.message for result in results if result.status != "passed")
        facts, needs = (
            self._engine.backend_facts.get(self._backend.name, {}),
            [t.method.requires for t in tasks if t.method],
        )
        is_lacking = all(need and not self._engine.gate.holds(need, facts) for need in needs)
        return Result(call, case, "not run", reason.replace("--case-timeout", "--timeout"), lacks_hardware=is_lacking)


def _is_wrong(results: Sequence[Result]) -> bool:
    return any(result.state == "wrong" for result in results)


def _in_place_of(usual: Way, results: list[Result]) -> list[Result]:
    """The last result says which of the usual ops these have stood in for."""
    ran = {result.call.op for result in results}
    replaced = dict.fromkeys(call.op for call in usual if not call.optional and call.op not in ran)
    if replaced and results[-1].state == "passed":
        return [*results[:-1], replace(results[-1], reason=f"this way was run in place of {' and '.join(replaced)}")]
    return results


def _with_others(result: Result, others: Sequence[str]) -> Result:
    if result.state != "not claimed" or result.call.optional or not others:
        return result
    return replace(result, reason=f"{result.reason}; no way through {' or '.join(others)} is claimed either")
