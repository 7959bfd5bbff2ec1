"""Run a step's calls on a backend."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from conformance.cases import BackendInfo, Case, Task, tasks_of
from conformance.cases.fitting.costs import cost
from conformance.executors.gate import Gate
from conformance.files.results import BACKEND_FAULTS, CaseResult
from conformance.models.serving.dispatch import Dispatcher, Result
from conformance.models.serving.steps import Call, Way

# A case's reference may take this share of the timeout. The judge gets through about so much `cost` in a second.
_REFERENCE_SHARE, _COST_A_SECOND = 1 / 60, 1e7


class Engine(Protocol):
    """The `Runner`, which lies in a layer above this one."""

    case_timeout: float
    gate: Gate
    backend_facts: dict[str, dict[str, Any]]

    def run(self, task: Task) -> CaseResult: ...


class Trial:
    """One backend on one model. Steps that share a case run it once."""

    def __init__(self, engine: Engine, backend: BackendInfo, dtype: str) -> None:
        self._engine, self._backend, self._dispatcher = engine, backend, Dispatcher(backend, dtype)
        self._results: dict[str, Result] = {}

    def serve(self, ways: Sequence[Way], *, dense: bool) -> list[Result]:
        """With `dense` the data is like a model's, and otherwise such that one wrong or missing term shows."""
        return self._dispatcher.serve(ways, partial(self._run, dense=dense))

    def _run(self, call: Call, case: Case, *, dense: bool) -> Result:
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
