"""What came of one task, and its record in the results."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.bounds import Measure
from conformance.cases import Task, is_shipped
from conformance.diagnosis.symptom import symptom_of
from conformance.files.results import API_CHECK, BACKEND_FAULTS, CaseResult, Status
from conformance.op import Problem, Verdict
from conformance.ops import registry


@dataclass(frozen=True)
class Outcome:
    """`problem` is the one that decided the verdict, if the backend was called.

    Attributes:
        cause: Where the harness is at fault or gave up, what the tasks that share that have in common.
        kernels: The GPU kernels that the method launched.
        sanitized: The tools of compute-sanitizer that watched a call of it.
    """

    task: Task
    status: Status
    verdict: Verdict
    problem: Problem | None = None
    cause: str = ""
    kernels: tuple[str, ...] = ()
    sanitized: tuple[str, ...] = ()

    @classmethod
    def undecided(cls, task: Task, status: Status, reason: str, cause: str = "") -> "Outcome":
        """For a task that has no verdict."""
        return cls(task, status, Verdict(Measure("", math.inf, reason)), cause=cause)

    @classmethod
    def of(cls, task: Task, verdict: Verdict, problem: Problem) -> "Outcome":
        status: Status = "passed" if verdict.measure.passed else "unsupported" if verdict.inconclusive else "failed"
        return cls(task, status, verdict, problem)

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def message(self) -> str:
        """The diagnosis and then the evidence, or the reason that it did not run."""
        title, evidence = (
            self.problem.title if self.problem and self.status == "failed" else "",
            self.verdict.measure.message,
        )
        lines = ["; ".join(map(str, self.verdict.shown)), f"{title}: {evidence}" if title and evidence else evidence]
        return "" if self.passed else "\n".join(filter(None, lines))

    def result(self, seed: int) -> CaseResult:
        case, measure, findings = self.task.case, self.verdict.measure, self.verdict.findings
        details: dict[str, Any] = {"cause": self.cause, "sanitized": list(self.sanitized)}
        if self.problem is not None and self.status in ("passed", "failed"):
            details["share"] = float(f"{measure.share:.4g}") if math.isfinite(measure.share) else None
            if (error := self.verdict.relative_error) is not None:
                details["relative_error"] = float(f"{error:.3g}")
            details["not_observed"] = ["memory", "strides"] if self.task.backend.staged else []
            details["conventions"] = self.task.method.numerics.conventions() if self.task.method else []
        if self.status in BACKEND_FAULTS:
            keyed = [finding for finding in findings if finding.keyed]
            details["cause"] = keyed[0].kind if keyed else f"fails the check of {measure.check}"
            details["mechanism"] = next((str(each) for each in self.verdict.shown if each.cause), "")
            details["symptom"] = "no answer" if self.status == "timeout" else symptom_of(self.verdict)
            details["advice"] = next((str(each) for each in findings if each.advice), "")
            details["ambiguous"] = any(finding.ambiguous for finding in findings)
            details["diagnosis"] = list(map(str, self.verdict.shown))
            details["replay"] = _replay_command(self.task, seed, self.sanitized[-1:])
        return CaseResult(
            id=case.id,
            backend=self.task.backend.name,
            method=self.task.key[2],
            op=case.op_name,
            status=self.status,
            message=self.message,
            suite=case.suite,
            variant=str(case.values.get(case.op.variant) or ""),
            params={name: value for name, value in case.values.items() if value is not None},
            seed=seed,
            check=API_CHECK if self.task.is_after_its_api else measure.check,
            **details | dict(self.verdict.details),
        )


def _replay_command(task: Task, seed: int, tools: tuple[str, ...]) -> str:
    words = ["conformance", "replay", task.case.id, "--backend", task.backend.spec]
    if task.method and sum(method.op == task.method.op for method in task.backend.methods) > 1:
        words += ["--method", task.method.name]
    if task.case.file and not is_shipped(Path(task.case.file)):
        words += ["--suite", task.case.file]
    words += [word for place in registry.loaded() for word in ("--extend", place)]
    words += [word for tool in tools for word in ("--sanitize", tool)]
    return shlex.join(words + (["--seed", str(seed)] if seed else []))
