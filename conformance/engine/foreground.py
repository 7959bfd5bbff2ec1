"""A backend in this very process, where a debugger or compute-sanitizer can follow it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from conformance.bounds.limits import Measure
from conformance.cases.case import Case
from conformance.cases.claims import Declined, Method
from conformance.diagnosis.examine import examine
from conformance.errors import InputError
from conformance.executors.discovery import REFERENCE_PREFIX
from conformance.executors.host import Host
from conformance.executors.tensors import to_numpy, to_torch
from conformance.files import hub
from conformance.formats.dtypes import numpy_dtype
from conformance.gating import hardware, requires
from conformance.judging.standard import Standard, checked_outputs
from conformance.op.base import Problem
from conformance.op.calls import Call, Outputs, Refuted, TooLarge
from conformance.op.verdict import Verdict
from conformance.references import JUDGE


@dataclass(frozen=True)
class Examined:
    """The verdict on a case, and which of its problems decided it."""

    case: Case
    problem: Problem
    verdict: Verdict

    @property
    def passed(self) -> bool:
        return self.verdict.measure.passed

    @property
    def message(self) -> str:
        lines = ["; ".join(map(str, self.verdict.findings)), self.verdict.measure.message]
        return "\n".join(filter(None, lines))


class Foreground:
    """It is set up when it is first needed."""

    def __init__(self, spec: str) -> None:
        self.host = Host()
        try:
            self.info = self.host.inspect(spec)
        except InputError as error:
            raise InputError(f"backend {spec}: {error}") from None
        self._facts: Mapping[str, Any] | None = None

    def start(self) -> Mapping[str, Any]:
        """Gives the backend's own hardware facts."""
        if self._facts is None:
            self._facts = self.host.start(self.info.spec)[0]
        return self._facts

    def close(self) -> None:
        if self._facts is not None:
            self.host.hook("teardown")

    def missing_symbol(self, name: str) -> str | None:
        return self.host.missing_symbol(name)

    def missing_repo(self, repo: str) -> str | None:
        return None if hub.is_cached(repo) else hub.missing_repo(repo)

    def admit(self, case: Case, method: Method) -> None:
        """Raises `Declined` if this machine cannot run the case."""
        gpus = self.host.gpus() if hardware.gpu_driver() else []
        facts = hardware.this_host(tuple(map(hardware.gpu_from_torch, gpus))).facts()
        if self.info.device.startswith("cuda") and not gpus:
            raise Declined("gated", f"{self.info.name} needs a GPU, and torch finds none")
        examines_itself = not case.source and case.op.patterns[case.pattern].examiner
        if not examines_itself and (reason := hardware.lacking_memory(case.op.elements(case.params), facts["memory"])):
            raise Declined("gated", reason)
        facts |= self.start() if self.info.has_facts else {}
        for text in filter(None, (case.requires, method.requires)):
            if unmet := requires.parse(text).unmet(facts, self):
                raise Declined(unmet.status, unmet.reason)

    def examine(self, case: Case, method: Method, problems: Sequence[Problem], *, explain: bool = True) -> Examined:
        """The first failure, or else the pass that came nearest to its limit."""
        claimed = [problem for problem in problems if not method.refusal(problem.params)]
        if not claimed:
            raise Declined("unsupported", str(method.refusal(problems[0].params)))
        caller, results = functools.partial(self.host.call, method.key), list[Examined]()
        try:
            self.start()
            self.host.hook("before_case")
            for problem in claimed:
                standard = Standard(method.numerics, case.tolerances, _library_outputs(case, problem))
                verdict = examine(problem, caller, standard, relations=not results, explain=explain)
                results.append(Examined(case, problem, verdict))
                if not results[-1].passed:
                    break
            self.host.hook("after_case")
        except TooLarge as reason:
            raise Declined("gated", str(reason)) from None
        except Refuted as refuted:
            return Examined(
                case, claimed[0], Verdict(Measure(refuted.check, np.inf, f"{refuted.cause}\n{refuted.detail}"))
            )
        return max(results, key=lambda result: result.verdict.measure.share)

    def method(self, op: str, name: str) -> Method:
        for method in self.info.methods:
            if (method.op, method.name) == (op, name):
                return method
        raise InputError(f"{self.info.name} has no method {name} for {op}")

    def call(self, op: str, name: str, arguments: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        """One plain call on the caller's tensors."""
        self.start()
        given = _as_numpy(arguments) if self.host.backend.arrays == "numpy" else arguments
        if self.host.backend.arrays == "numpy" and "out_dtype" in given:
            given = {**given, "out_dtype": numpy_dtype(given["out_dtype"])}
        self.host.hook("before_case")
        result = self.host.prepared(self.method(op, name).key, given)()
        self.host.synchronize()
        return tuple(map(to_torch, self.host.outputs(result)))

    def judge(self, case: Case, name: str, arguments: Mapping[str, Any], *, dense: bool) -> str:
        methods = [method for method in self.info.claiming(case.op_name, case.params)[0] if method.name == name]
        problem = Problem(case.op, case.params, _as_numpy(arguments), dense)
        result = self.examine(case, methods[0] if methods else self.method(case.op_name, name), [problem])
        return "" if result.passed else result.message


def _as_numpy(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays for tensors, and names for dtypes."""
    return {
        name: to_numpy(value)
        if torch.is_tensor(value)
        else str(value).removeprefix("torch.")
        if isinstance(value, torch.dtype)
        else value
        for name, value in arguments.items()
    }


_library = functools.cache(Foreground)


def _library_outputs(case: Case, problem: Problem) -> Outputs | None:
    """What the library that the case names gives."""
    if case.reference == JUDGE:
        return None
    spec = REFERENCE_PREFIX + case.reference

    def compute() -> Outputs:
        library = _library(spec)
        try:
            library.start()
            keys = [key for key, (_, declared) in enumerate(library.host.methods) if declared.op == case.op_name]
            if not keys:
                raise InputError(f"the {case.reference} reference has no {case.op_name}")
            return checked_outputs(problem, library.host.call(keys[0], Call(problem.arguments)))
        except Refuted as fault:
            raise InputError(f"the {case.reference} reference failed: {fault.cause}: {fault.detail}") from None

    return problem.once(spec, compute)
