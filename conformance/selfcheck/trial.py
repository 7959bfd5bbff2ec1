"""Try the catalogue's kernels for one op. This runs in a process of its own, with the kernels in it.

Each case's inputs and references are built once for all kernels, which are called through `Host` and judged by
`examine`, as in any run.
"""

import functools
import re
import time
from collections.abc import Iterator, Sequence

import torch
from threadpoolctl import threadpool_limits

from conformance.api import Unavailable
from conformance.checks.calls import Call, Outputs
from conformance.checks.verdict import Verdict
from conformance.loading.claims import BackendInfo, Method
from conformance.loading.discovery import REFERENCE_PREFIX
from conformance.ops import all_ops
from conformance.ops.base import Problem
from conformance.references import JUDGE
from conformance.selfcheck import catalogue, upstream
from conformance.selfcheck.score import Outcome, Selection
from conformance.selfcheck.shelf import Kernel
from conformance.suite.case import PROFILES, Case
from conformance.suite.problems import build_problems
from conformance.suite.shipped import load_cases
from conformance.verdict.examine import examine
from conformance.verdict.judge import Standard, checked_outputs
from conformance.worker.host import Host

# A faulty kernel is stopped once its cause is named, or after this many failures.
MOST_FAILURES = 3


def _selected(selection: Selection) -> Iterator[Kernel]:
    for kernel in catalogue.all_kernels().values():
        if (
            kernel.op in (selection.ops or all_ops())
            and re.search(selection.names, kernel.name)
            and selection.only in (None, "faulty" if kernel.kind else "legal")
            and PROFILES.index(kernel.profile) <= PROFILES.index(selection.profile)
        ):
            yield kernel


def _started(spec: str) -> tuple[Host, BackendInfo]:
    host = Host()
    info = host.inspect(spec)
    host.start(spec)
    return host, info


_library = functools.cache(_started)


class _Contestant:
    def __init__(self, kernel: Kernel, seed: int) -> None:
        self.kernel = kernel
        self.host, self.info = _started(f"{catalogue.__name__}:{kernel.name}")
        self.outcome = Outcome(kernel.name, kernel.op, kernel.kind, seed)

    def methods(self, case: Case) -> list[Method]:
        finished = self.outcome.named or len(self.outcome.failures) >= MOST_FAILURES
        # One that needs huge tensors spends no time on the small ones.
        below = PROFILES.index(case.profile) < PROFILES.index(self.kernel.profile)
        return [] if finished or below else self.info.claiming(case.op_name, case.params)[0]

    def run(self, case: Case, method: Method, problems: Sequence[Problem]) -> None:
        outcome, started = self.outcome, time.process_time()
        outcome.cases += 1
        self.host.hook("before_case")
        for index, problem in enumerate(problem for problem in problems if not method.refusal(problem.params)):
            standard = Standard(method.numerics, case.tolerances, _library_outputs(case, problem))
            verdict = examine(problem, functools.partial(self.host.call, method.key), standard, relations=index == 0)
            if not verdict.measure.passed:
                self._record(case, verdict)
                break
            outcome.share = max(outcome.share, verdict.measure.share)
        self.host.hook("after_case")
        outcome.seconds += time.process_time() - started

    def _record(self, case: Case, verdict: Verdict) -> None:
        outcome, findings = self.outcome, verdict.findings
        outcome.failures.append((case.id, "; ".join([*map(str, findings), verdict.measure.message])))
        for finding in findings if self.kernel.kind else ():
            if re.search(self.kernel.says, str(finding)):
                outcome.named = True
            elif finding.cause:
                outcome.misnamed.append(str(finding))


def _library_outputs(case: Case, problem: Problem) -> Outputs | None:
    if case.reference == JUDGE:
        return None
    spec = REFERENCE_PREFIX + case.reference

    def compute() -> Outputs:
        host = _library(spec)[0]
        key = next(key for key, (_, declaration) in enumerate(host.methods) if declaration.op == case.op_name)
        return checked_outputs(problem, host.call(key, Call(problem.arguments)))

    return problem.once(spec, compute)


@functools.cache
def _cases() -> list[Case]:
    """The shipped cases that every machine can run."""
    return [case for case in load_cases() if case.requires is None]


def ops_to_try(selection: Selection) -> list[str]:
    """The ops that have kernels, those with the most first."""
    ops = [kernel.op for kernel in _selected(selection)]
    return sorted(dict.fromkeys(ops), key=ops.count, reverse=True)


def try_op(selection: Selection, op: str, seed: int, with_upstream: bool) -> list[Outcome]:
    torch.set_num_threads(1)
    threadpool_limits(1)
    contestants = [_Contestant(kernel, seed) for kernel in _selected(selection) if kernel.op == op]
    for case in _cases():
        if case.op_name != op or not case.in_profile(selection.profile):
            continue
        turns = [(contestant, method) for contestant in contestants for method in contestant.methods(case)]
        try:
            problems = build_problems(case, seed) if turns else []
        except Unavailable:
            continue
        # Kernels with the same numerics go together, because they share their limits.
        for contestant, method in sorted(turns, key=lambda turn: repr(turn[1].numerics)):
            contestant.run(case, method, problems)
    faulty = [contestant for contestant in contestants if contestant.kernel.kind]
    if with_upstream and op in upstream.TESTS:
        failed = upstream.failing(op, {each.kernel.name: (each.host, each.info) for each in faulty}, seed)
        for contestant in faulty:
            contestant.outcome.upstream = contestant.kernel.name in failed
    for contestant in contestants:
        contestant.host.hook("teardown")
    return [contestant.outcome for contestant in contestants]
