"""Try the catalogue's kernels for one op. They are called in this process.

Each case's inputs and references are built once for all kernels, which are called and judged as in any run.
"""

import functools
import re
import time
from collections.abc import Iterator, Sequence

from conformance.api import Unavailable
from conformance.cases import PROFILES, Case, Declined, Method, load_cases
from conformance.engine import Runner
from conformance.engine.foreground import Foreground
from conformance.executors.executor import Executor
from conformance.executors.in_process import InProcess
from conformance.op import Finding, Problem
from conformance.ops import all_ops
from conformance.ops.models import ModelOp
from conformance.selfcheck import catalogue, upstream
from conformance.selfcheck.grading import grade
from conformance.selfcheck.score import Outcome, Selection
from conformance.selfcheck.shelf import Kernel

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


class _Contestant:
    def __init__(self, kernel: Kernel, runner: Runner) -> None:
        self.kernel, self.backend = kernel, Foreground(f"{catalogue.__name__}:{kernel.name}", runner)
        self.outcome = Outcome(kernel.name, kernel.op, kernel.kind, runner.seed)
        self.findings: list[Finding] = []

    def methods(self, case: Case) -> list[Method]:
        finished = self.outcome.named or len(self.outcome.failures) >= MOST_FAILURES
        # One that needs huge tensors spends no time on the small ones.
        below = PROFILES.index(case.profile) < PROFILES.index(self.kernel.profile)
        return [] if finished or below else self.backend.info.claiming(case.op_name, case.params)[0]

    def run(self, case: Case, method: Method, problems: Sequence[Problem]) -> None:
        outcome, started = self.outcome, time.process_time()
        try:
            result = self.backend.examine(case, method, problems)
        except Declined:
            return
        outcome.cases += 1
        outcome.seconds += time.process_time() - started
        if result.passed:
            outcome.share = max(outcome.share, result.verdict.measure.share)
            return
        outcome.failures.append((case.id, "; ".join(result.message.splitlines()[:2])))
        self.findings += result.verdict.findings
        outcome.named, outcome.misnamed, outcome.against_record = grade(self.kernel, self.findings)


@functools.cache
def _cases() -> list[Case]:
    """The shipped cases that every machine can run."""
    return [case for case in load_cases() if case.requires is None]


def ops_to_try(selection: Selection) -> list[str]:
    """The ops that have kernels, those with the most first."""
    ops = [kernel.op for kernel in _selected(selection)]
    return sorted(dict.fromkeys(ops), key=ops.count, reverse=True)


def try_op(selection: Selection, op: str, seed: int, with_upstream: bool, on: Executor | None = None) -> list[Outcome]:
    runner = Runner(on or InProcess(), seed, keep=1)
    contestants = [_Contestant(kernel, runner) for kernel in _selected(selection) if kernel.op == op]
    # No case of a model op is in quick.
    profile = "standard" if isinstance(all_ops()[op], ModelOp) and selection.profile == "quick" else selection.profile
    for case in _cases():
        if case.op_name != op or not case.in_profile(profile):
            continue
        turns = [(contestant, method) for contestant in contestants for method in contestant.methods(case)]
        try:
            problems = runner.problems(case) if turns else []
        except Unavailable:
            continue
        # Kernels with the same numerics go together, because they share their limits.
        for contestant, method in sorted(turns, key=lambda turn: repr(turn[1].numerics)):
            contestant.run(case, method, problems)
    faulty = [contestant for contestant in contestants if contestant.kernel.kind]
    if with_upstream and op in upstream.TESTS:
        failed = upstream.failing(op, {each.kernel.name: each.backend for each in faulty}, seed)
        for contestant in faulty:
            if upstream.applies(op, contestant.backend):
                contestant.outcome.upstream = contestant.kernel.name in failed
    for contestant in contestants:
        contestant.backend.close()
    return [contestant.outcome for contestant in contestants]
