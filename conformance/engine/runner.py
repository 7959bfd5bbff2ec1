"""Run one task: gate it, build its inputs, examine the backend, and give the result."""

import math
import shlex
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conformance.api import Unavailable
from conformance.cases.case import Case
from conformance.cases.claims import Declined, Method
from conformance.cases.inputs import build_problems
from conformance.cases.shipped import is_shipped
from conformance.diagnosis.examine import examine
from conformance.engine.gate import Gate
from conformance.engine.patience import Patience
from conformance.engine.plan import BATCH_CASES, BATCH_ELEMENTS, Task, weight
from conformance.errors import InputError
from conformance.executors.discovery import REFERENCE_PREFIX
from conformance.executors.pool import START_SECONDS, Pool
from conformance.executors.process import Worker, WorkerLost
from conformance.files.results import CaseResult, Status
from conformance.judging.standard import Standard, checked_outputs
from conformance.op.base import Problem
from conformance.op.calls import Call, Outputs, Refuted, Reply, TooLarge
from conformance.op.verdict import Verdict
from conformance.references import JUDGE

CASE_TIMEOUT = 300.0


class Runner:
    """Keeps recent cases' inputs and references, so that they are computed once for all backends.

    Attributes:
        descriptions: What each backend that was started says of itself, and the hardware that it ran on.
        backend_facts: The hardware facts that each of those gave.
    """

    def __init__(self, pool: Pool, seed: int = 0, case_timeout: float = CASE_TIMEOUT, keep: int = BATCH_CASES) -> None:
        self.pool, self.seed, self.case_timeout, self.keep = pool, seed, case_timeout, keep
        self.gate = Gate(pool)
        self.descriptions: dict[str, dict[str, Any]] = {}
        self.backend_facts: dict[str, dict[str, Any]] = {}
        self._patience = Patience()
        self._recent: dict[str, tuple[int, list[Problem]]] = {}

    def run(self, task: Task, *, patient: bool = False) -> CaseResult:
        """Never raises: the harness's own faults are results too.

        If `patient`, the case runs even on a backend that was given up on, and its crash is not held against it.
        """
        started = time.perf_counter()
        try:
            result = self._run(task, patient)
        except TooLarge as reason:
            result = self.result(task, "gated", str(reason))
        except Unavailable as reason:
            result = self.result(task, "unavailable", str(reason))
        except Declined as declined:
            result = self.result(task, declined.status, declined.reason)
        except Refuted as refuted:
            result = self._failure(task, "failed", refuted.cause, refuted.detail, check=refuted.check)
        except WorkerLost as lost:
            self.pool.stop(task.backend.spec, gently=False)
            result = self._failure(task, lost.status, f"the worker {lost.cause}", lost.output)
        except InputError as error:
            result = self.result(task, "error", str(error), cause=str(error))
        except Exception as error:
            self.pool.stop(task.backend.spec, gently=False)
            cause = f"the harness raised {type(error).__name__}"
            result = self.result(task, "error", f"{cause}; please report this\n{traceback.format_exc()}", cause=cause)
        if not patient:
            self._patience.note(task, result.status)
        result.seconds = round(time.perf_counter() - started, 4)
        return result

    def _run(self, task: Task, patient: bool) -> CaseResult:
        backend, method = task.backend, task.method
        if method is None:
            return self.result(task, "unsupported", task.unsupported)
        if unmet := self.gate.before_start(task):
            return self.result(task, unmet.status, unmet.reason)
        if not patient and (reason := self._patience.exhausted(task)):
            return self.result(task, "not_run", reason, cause=reason)
        started = self.pool.start(backend.spec)
        self.backend_facts[backend.name] = started.facts
        if backend.name not in self.descriptions:
            machine = self.pool.machine
            hardware = machine.gpus[0].name if backend.device.startswith("cuda") else machine.cpu
            description = started.description
            self.descriptions[backend.name] = {
                "hardware": description.get("device", hardware),
                "description": description,
            }
        if unmet := self.gate.after_start(task, started.facts):
            return self.result(task, unmet.status, unmet.reason)
        problems = self.problems(task.case)
        # Real tensors bring their own shapes, and a checkpoint its own method.
        refusals = [method.refusal(problem.params) for problem in problems]
        if all(refusals):
            return self.result(task, "unsupported", str(refusals[0]))
        claimed = [problem for problem, refusal in zip(problems, refusals, strict=True) if not refusal]
        libraries = [self._library_outputs(task.case, problem) for problem in claimed]
        return self._examine(task, method, claimed, libraries)

    def _examine(
        self, task: Task, method: Method, problems: Sequence[Problem], libraries: Sequence[Outputs | None]
    ) -> CaseResult:
        started = self.pool.start(task.backend.spec)
        started.worker.forget_output()
        clock = _Clock(started.worker, method, self.case_timeout)
        if "before_case" in started.hooks:
            clock.request("hook", "before_case")
        verdicts: list[Verdict] = []
        for problem, library in zip(problems, libraries, strict=True):
            standard = Standard(method.numerics, task.case.tolerances, library)
            verdicts.append(examine(problem, clock.call, standard, relations=not verdicts))
            if not verdicts[-1].measure.passed:
                break
        if "after_case" in started.hooks:
            clock.request("hook", "after_case")
        verdict = max(verdicts, key=lambda verdict: verdict.measure.share)
        measure = verdict.measure
        details: dict[str, Any] = {
            "check": measure.check,
            "share": float(f"{measure.share:.4g}") if math.isfinite(measure.share) else None,
            "not_observed": ["memory", "strides"] if task.backend.staged else [],
            **verdict.details,
        }
        if measure.passed:
            return self.result(task, "passed", **details)
        details["ambiguous"] = any(finding.ambiguous for finding in verdict.findings)
        title = problems[len(verdicts) - 1].title
        findings = [str(finding) for finding in verdict.findings]
        cause = verdict.findings[0].kind if verdict.findings else f"fails the check of {measure.check}"
        if cause.startswith("wrote "):  # it may have reached more than the guard, so later cases get a new worker
            self.pool.stop(task.backend.spec, gently=False)
        evidence = f"{title}: {measure.message}" if title and measure.message else measure.message
        return self._failure(task, "failed", cause, evidence, findings, **details)

    def problems(self, case: Case) -> list[Problem]:
        if case.id not in self._recent:
            size = weight(case)
            while self._recent and (
                len(self._recent) >= self.keep or size + sum(held for held, _ in self._recent.values()) > BATCH_ELEMENTS
            ):
                del self._recent[next(iter(self._recent))]
            self._recent[case.id] = size, build_problems(case, self.seed)
        return self._recent[case.id][1]

    def _library_outputs(self, case: Case, problem: Problem) -> Outputs | None:
        """What the library that the case names gives. Its faults are not the backend's."""
        if case.reference == JUDGE:
            return None
        spec = REFERENCE_PREFIX + case.reference

        def compute() -> Outputs:
            try:
                worker = self.pool.start(spec).worker
                methods, reason = worker.request("inspect", spec).claiming(case.op_name, problem.params)
                if not methods:
                    raise InputError(f"the {case.reference} reference cannot run this case: {reason}")
                reply = worker.request("call", methods[0].key, Call(problem.arguments), timeout=START_SECONDS)
                return checked_outputs(problem, reply)
            except (Refuted, WorkerLost) as fault:
                self.pool.stop(spec, gently=False)
                raise InputError(f"the {case.reference} reference failed: {': '.join(fault.args[1:])}") from None

        return problem.once(spec, compute)

    def _failure(
        self,
        task: Task,
        status: Status,
        cause: str,
        evidence: str,
        findings: Sequence[str] | None = None,
        **details: Any,
    ) -> CaseResult:
        diagnosis = [cause] if findings is None else list(findings)
        message = "\n".join(filter(None, ["; ".join(diagnosis), evidence]))
        return self.result(
            task, status, message, cause=cause, diagnosis=diagnosis, replay=self._replay(task), **details
        )

    def result(self, task: Task, status: Status, message: str = "", **details: Any) -> CaseResult:
        case = task.case
        return CaseResult(
            id=case.id,
            backend=task.backend.name,
            method=task.method.name if task.method else "",
            op=case.op_name,
            status=status,
            message=message,
            suite=case.suite,
            variant=str(case.values.get(case.op.variant) or ""),
            params={name: value for name, value in case.values.items() if value is not None},
            seed=self.seed,
            **details,
        )

    def _replay(self, task: Task) -> str:
        words = ["conformance", "replay", task.case.id, "--backend", task.backend.spec]
        if task.method and sum(method.op == task.method.op for method in task.backend.methods) > 1:
            words += ["--method", task.method.name]
        if task.case.file and not is_shipped(Path(task.case.file)):
            words += ["--suite", task.case.file]
        return shlex.join(words + (["--seed", str(self.seed)] if self.seed else []))


class _Clock:
    """Requests to a worker that share one case's allowance of time. The harness's own work is not counted."""

    def __init__(self, worker: Worker, method: Method, seconds: float) -> None:
        self._worker, self._method, self._seconds, self._left = worker, method, seconds, seconds

    def request(self, name: str, *arguments: Any) -> Any:
        started = time.monotonic()
        try:
            return self._worker.request(name, *arguments, timeout=max(self._left, 0.0))
        except WorkerLost as lost:
            if lost.status == "timeout":
                lost.cause = f"gave no answer within {self._seconds:g} s"
            raise
        finally:
            self._left -= time.monotonic() - started

    def call(self, call: Call) -> Reply:
        reply: Reply = self.request("call", self._method.key, call)
        return reply
