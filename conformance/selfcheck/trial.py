"""Try the catalogue's kernels for one op. They are called in this process.

Each case's inputs and references are built once for all kernels, which are called and judged as in any run.
"""

import itertools
import re
import time
from collections.abc import Iterator, Sequence

from conformance.api import Unavailable
from conformance.cases import PROFILES, Case, Declined, Method, fitted_tasks
from conformance.engine import Runner
from conformance.engine.foreground import Foreground
from conformance.engine.workbench import shipped_suites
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

    def wants(self, case: Case) -> bool:
        finished = self.outcome.named or len(self.outcome.failures) >= MOST_FAILURES
        # One that needs huge tensors spends no time on the small ones.
        below = PROFILES.index(case.profile) < PROFILES.index(self.kernel.profile)
        return not (finished or below)

    def methods(self, case: Case) -> list[Method]:
        return self.backend.info.claiming(case.op_name, case.params)[0]

    def run(self, case: Case, method: Method, problems: Sequence[Problem]) -> None:
        outcome, started = self.outcome, time.process_time()
        try:
            result = self.backend.examine(case, method, problems)
        except Declined as declined:
            outcome.declined = declined.reason
            return
        outcome.cases += 1
        outcome.seconds += time.process_time() - started
        if result.passed:
            outcome.share = max(outcome.share, result.verdict.measure.share)
            return
        outcome.failures.append((case.id, "; ".join(result.message.splitlines()[:2])))
        self.findings += result.verdict.shown
        outcome.named, outcome.misnamed, outcome.against_record = grade(self.kernel, self.findings)


_Turn = tuple[_Contestant, Method]


def _rounds(op: str, profile: str, contestants: Sequence[_Contestant]) -> Iterator[tuple[Case, list[_Turn]]]:
    """The cases that every machine can run, each with who is to meet it. Fitted ones come last, for the unbeaten."""
    for case in shipped_suites().cases:
        if case.op_name == op and case.in_profile(profile) and case.requires is None:
            yield case, [(each, method) for each in contestants if each.wants(case) for method in each.methods(case)]
    unbeaten = {each.backend.info.name: each for each in contestants if not each.outcome.failures}
    backends = [each.backend.info for each in unbeaten.values()]
    for fit in (fit for fit in shipped_suites().fits if fit.like.op_name == op):
        for _, group in itertools.groupby(fitted_tasks(fit, backends, profile), lambda task: task.case.id):
            tasks = list(group)
            turns = [(unbeaten[task.backend.name], task.method) for task in tasks if task.method]
            yield tasks[0].case, [turn for turn in turns if turn[0].wants(tasks[0].case)]


def ops_to_try(selection: Selection) -> list[str]:
    """The ops that have kernels, those with the most first."""
    ops = [kernel.op for kernel in _selected(selection)]
    return sorted(dict.fromkeys(ops), key=ops.count, reverse=True)


def try_op(selection: Selection, op: str, seed: int, with_upstream: bool, on: Executor | None = None) -> list[Outcome]:
    runner = Runner(on or InProcess(), seed, keep=1)
    contestants = [_Contestant(kernel, runner) for kernel in _selected(selection) if kernel.op == op]
    # No case of a model op is in quick.
    profile = "standard" if isinstance(all_ops()[op], ModelOp) and selection.profile == "quick" else selection.profile
    for case, turns in _rounds(op, profile, contestants):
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
