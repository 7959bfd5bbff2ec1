"""Faults that show only after a case has its result: a worker that dies between cases, or in its teardown."""

from conformance.engine.outcome import Outcome
from conformance.executors.executor import Executor
from conformance.executors.process import WorkerLost
from conformance.files.results import CaseResult
from conformance.op import Verdict


def late_results(executor: Executor) -> list[CaseResult]:
    """What takes the place of the results of the cases that those workers served last."""
    results = []
    while executor.late_faults:
        (task, seed), fault = executor.late_faults.pop(0)
        if isinstance(fault, WorkerLost):
            verdict = Verdict.refuted("", f"the worker {fault.cause} after this case, its last", fault.output)
            results.append(Outcome(task, fault.status, verdict).result(seed))
        else:
            verdict = Verdict.refuted(fault.check, f"{fault.cause} after this case, its last", fault.detail)
            results.append(Outcome(task, "failed", verdict).result(seed))
    return results
