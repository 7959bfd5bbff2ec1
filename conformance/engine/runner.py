"""Run one task: gate it, build its inputs, examine the backend on an executor, and say what came of it."""

import math
import time
import traceback
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from conformance.api import Unavailable
from conformance.bounds import Measure
from conformance.cases import BackendInfo, Case, Declined, Task, build_problems
from conformance.cases.earlier import sequel_of
from conformance.cases.fitting.costs import cost
from conformance.cases.precision import precision_class
from conformance.diagnosis.examine import examine
from conformance.engine.advice import Adviser
from conformance.engine.ahead import Ahead
from conformance.engine.outcome import Outcome
from conformance.engine.patience import Patience
from conformance.engine.sanitizing import Sanitizing
from conformance.engine.scheduler import BATCH_CASES, BATCH_ELEMENTS, weight
from conformance.engine.session import Session
from conformance.engine.strays import Strays
from conformance.engine.workbench import Workbench
from conformance.errors import InputError
from conformance.executors.discovery import REFERENCE_PREFIX
from conformance.executors.executor import START_SECONDS, Executor, Started
from conformance.executors.gate import Gate
from conformance.executors.process import WorkerLost
from conformance.files.known_failures.matching import KnownFailures
from conformance.files.results import SETUP_CHECK, SIZE_CHECK, CaseResult
from conformance.judging.invariance import check_invariance
from conformance.judging.standard import Standard, checked_outputs
from conformance.measuring import Measured, measure
from conformance.op import POISONS, Call, Finding, Outputs, Problem, Refuted, TooLarge, Verdict
from conformance.op.signature import CALL_SEQUENCES
from conformance.ops.models import ModelOp
from conformance.references import JUDGE

CASE_TIMEOUT = 300.0
# A sampled case that fails is built whole, to show where, if that takes a few seconds.
_MOST_COST_TO_DIAGNOSE = 1 << 25
# A diagnosis in depth takes some hundred references.
_MOST_COST_IN_DEPTH = 1 << 18

_T = TypeVar("_T")
# How a failure is diagnosed; None for not at all.
_Depth = Literal["usual", "deep"] | None


class NoSetup(Unavailable):
    """It is the whole backend that is missing, and not what one case needs."""


class Runner:
    """Keeps recent cases' inputs and references, so that they are computed once for all backends.

    Attributes:
        pool: Its executor.
        descriptions: What each backend that was started says of itself, and the hardware that it ran on.
        backend_facts: The hardware facts that each of those gave.
        in_depth: How many of a method's cheap failures without a known cause are diagnosed in depth.
        advises: A method that fails may be measured, on cases of its own, for a declaration.
        traces: The GPU kernels that a case launches are recorded.
        sanitizers: They see the cases that have passed.
    """

    in_depth: float = 2
    advises = traces = True
    sanitizers: Sequence[Sanitizing] = ()

    def __init__(
        self, pool: Executor, seed: int = 0, case_timeout: float = CASE_TIMEOUT, keep: int = BATCH_CASES
    ) -> None:
        self.pool, self.seed, self.case_timeout, self.keep = pool, seed, case_timeout, keep
        self.gate = Gate(pool, case_timeout)
        self.descriptions: dict[str, dict[str, Any]] = {}
        self.backend_facts: dict[str, dict[str, Any]] = {}
        self._patience, self._ahead = Patience(), Ahead()
        self._launched: defaultdict[object, set[str]] = defaultdict(set)
        self._adviser, self._unexplained = Adviser(self._measure_briefly), Counter[object]()
        self._strays: dict[object, Strays] = {}
        self._recent: dict[str, tuple[int, list[Problem]]] = {}

    def run(self, task: Task, *, patient: bool = False) -> CaseResult:
        """If `patient`, it runs even on a backend that was given up on, and its crash is not held against that."""
        started = time.perf_counter()
        if not patient and (reason := self._patience.exhausted(task)) and not self.gate.declines(task):
            outcome = Outcome.undecided(task, "not_run", reason, cause=reason)
        else:
            outcome = self.examine(task)
        if not patient:
            self._patience.note(task, outcome.status)
        if outcome.problem is not None and outcome.status not in ("crashed", "timeout"):
            self.pool.served[task.backend.spec] = task, self.seed
        result, launched = outcome.result(self.seed), self._launched[task.key[1:], task.case.op_name]
        result.kernels = [name for name in outcome.kernels if name not in launched or not outcome.passed]
        launched.update(outcome.kernels)
        result.seconds = round(time.perf_counter() - started, 4)
        return result

    def run_as_listed(self, task: Task, known: KnownFailures) -> CaseResult:
        return self.as_listed(self.run(task, patient=bool(known.listing(*task.key))), known, fitted=task.case.fitted)

    def as_listed(self, result: CaseResult, known: KnownFailures, *, fitted: bool = False) -> CaseResult:
        holds = partial(self.gate.holds, backend_facts=self.backend_facts.get(result.backend, {}))
        return known.apply(result, holds, fitted=fitted)

    def examine(
        self, task: Task, problems: Sequence[Problem] | None = None, *, explain: bool = True, deep: bool = False
    ) -> Outcome:
        """The first failure, or else the pass that came nearest to its limit; on `problems` if they are given.

        A `deep` one is diagnosed in depth, however many were before it.
        """
        method = (task.key[1:], task.case.op_name)
        is_due = self._unexplained[method] < self.in_depth and not task.unreachable
        is_due = is_due and cost(task.case) <= _MOST_COST_IN_DEPTH
        depth: _Depth = ("deep" if deep or is_due else "usual") if explain else None
        outcome = self.attempt(task, lambda: self._examine(task, problems, depth))
        for sanitizer in self.sanitizers:
            outcome = self.attempt(task, partial(sanitizer.check, outcome)) if outcome.passed else outcome
        self._ahead.note(outcome)
        is_explained = any(each.cause and each.keyed for each in outcome.verdict.findings)
        self._unexplained[method] += bool(depth == "deep" and outcome.verdict.call and not is_explained)
        return outcome

    def attempt(self, task: Task, step: Callable[[], _T]) -> _T | Outcome:
        """What `step` gives, or else why it could not. Never raises: the harness's own faults are outcomes too."""
        try:
            return step()
        except NoSetup as reason:
            return Outcome(task, "unavailable", Verdict(Measure(SETUP_CHECK, math.inf, str(reason))))
        except TooLarge as reason:
            return Outcome(task, "gated", Verdict(Measure(SIZE_CHECK, math.inf, str(reason))))
        except Unavailable as reason:
            return Outcome.undecided(task, "unavailable", str(reason))
        except Declined as declined:
            return Outcome.undecided(task, declined.status, declined.reason)
        except Refuted as refuted:
            return Outcome(task, "failed", Verdict.refuted(refuted.check, refuted.cause, refuted.detail))
        except WorkerLost as lost:
            self.pool.stop(task.backend.spec, gently=False)
            return Outcome(task, lost.status, Verdict.refuted("", f"the worker {lost.cause}", lost.output))
        except InputError as error:
            return Outcome.undecided(task, "error", str(error), cause=str(error))
        except Exception as error:
            self.pool.stop(task.backend.spec, gently=False)
            cause = f"the harness raised {type(error).__name__}"
            return Outcome.undecided(task, "error", f"{cause}; please report this\n{traceback.format_exc()}", cause)

    def workbench(self, task: Task) -> Workbench:
        """For the task's method and op."""
        return Workbench(task, self.seed, partial(self.session, task, traced=False))

    def _measure_briefly(self, task: Task) -> Measured:
        assert task.method is not None
        return measure(replace(self.workbench(task), is_brief=True), task.method.numerics)

    def admit(self, task: Task) -> int:
        """Start the task's backend, and give its method's key. Raises `Declined` or `TooLarge` if it is not to run."""
        if task.method is None:
            raise Declined("unsupported", task.unsupported)
        if reason := self.gate.unreachable(task):
            raise Declined("not_run", reason)
        if unmet := self.gate.before_start(task) or self.gate.after_start(task, self._start(task.backend).facts):
            raise TooLarge(unmet.reason) if unmet.is_by_size else Declined(unmet.status, unmet.reason)
        return task.method.key

    def session(self, task: Task, *, traced: bool = True) -> Session:
        key, traced = task.method.key if task.method else 0, traced and self.traces
        return Session(
            self._start(task.backend), key, self.case_timeout, traced and task.backend.device.startswith("cuda")
        )

    def _start(self, backend: BackendInfo) -> Started:
        try:
            started = self.pool.start(backend.spec)
        except Unavailable as reason:
            raise NoSetup(str(reason)) from None
        self.backend_facts[backend.name] = started.facts
        if backend.name not in self.descriptions:
            machine, description = self.pool.machine, started.description
            hardware = machine.gpus[0].name if backend.device.startswith("cuda") else machine.cpu
            self.descriptions[backend.name] = {
                "hardware": description.get("device", hardware),
                "description": description,
            }
        return started

    def _examine(self, task: Task, given: Sequence[Problem] | None, depth: _Depth) -> Outcome:
        self.admit(task)
        case, method, problems = task.case, task.method, self.problems(task.case) if given is None else given
        assert method is not None
        if isinstance(case.op, ModelOp):
            from conformance.models.examine import located  # it takes a while to import, and few runs need it

            problems = [located(problem, Path(case.file).parent) for problem in problems]
        # Real tensors bring their own shapes, and a checkpoint its own method.
        if not (claimed := [each for each in problems if case.params.sampled or not method.refusal(each.params)]):
            raise Declined("unsupported", str(method.refusal(problems[0].params)))
        claimed = [case.op.posed(problem, method.numerics) for problem in claimed]
        standard = Standard(
            method.numerics, case.tolerances, has_class=bool(precision_class(method.numerics, method.op))
        )
        standards = [replace(standard, library=self._library_outputs(case, each)) for each in claimed]
        if case.brief:  # half of such cases meet each poison
            claimed = [replace(problem, brief=list(POISONS)[zlib.crc32(case.id.encode()) % 2]) for problem in claimed]
        if case.params.call_sequence:
            claimed = [replace(problem, driver=sequel_of(case, method, self.seed)) for problem in claimed]
        outcome = self._examine_each(task, claimed, standards, depth)
        if outcome.status == "unsupported" and case.params.call_sequence:
            self.pool.stop(task.backend.spec, gently=False)  # a capture that fails may leave the device in any state
        if depth and outcome.status == "failed" and outcome.problem and outcome.problem.driver:
            return self._without_driver(outcome, outcome.problem, standards[0], depth)
        return outcome

    def _without_driver(self, failure: Outcome, problem: Problem, standard: Standard, depth: _Depth) -> Outcome:
        """The diagnosis of a plain call that fails too; or else what it takes to fail."""
        task, plain = failure.task, replace(problem, driver=None)
        sequence, whole = plain.params.call_sequence, task.case.changed(sampled=None)
        if sequence:
            self.pool.stop(task.backend.spec, gently=False)  # which forgets the earlier calls
        is_claimed = task.method is not None and not task.method.refusal(plain.params)
        if is_claimed and (alone := self._examine_each(task, [plain], [standard], depth)).status == "failed":
            return alone
        is_affordable = not sequence and cost(whole) <= _MOST_COST_TO_DIAGNOSE
        if (
            is_affordable
            and (unsampled := self.examine(replace(task, case=whole), deep=depth == "deep")).status == "failed"
        ):
            return replace(unsampled, task=task)
        if not is_claimed:
            return failure
        kind = f"wrong only {CALL_SEQUENCES[sequence] if sequence else 'at full size, and not on the sample'}"
        findings = [Finding(kind, cause=bool(sequence), between_calls=True), *failure.verdict.findings]
        if failure.verdict.measure.check == "exception":  # which has no place in the sample
            failure = replace(failure, problem=replace(problem, title=""))
        return replace(failure, verdict=replace(failure.verdict, findings=findings))

    def _examine_each(
        self, task: Task, problems: Sequence[Problem], standards: Sequence[Standard], depth: _Depth
    ) -> Outcome:
        session, outcomes = self.session(task), list[Outcome]()
        strays = self._strays_of(task)
        session.restart = restart = partial(self._restart, task, session)
        session.hook("before_case")
        for problem, standard in zip(problems, standards, strict=True):
            then = partial(strays.planned_calls, task, problems[0]) if problem is problems[-1] else list
            ahead = partial(self._ahead.start, task, problem, session, standard, not outcomes, then)
            check = partial(_verdict, task, problem, session, standard, not outcomes, depth, ahead)
            if isinstance(verdict := self.attempt(task, check), Outcome):
                return replace(verdict, problem=problem)
            outcomes.append(Outcome.of(task, verdict, problem))
            if outcomes[-1].status == "failed":
                break
        else:
            if not task.case.params.call_sequence:
                self.gate.pace.note(task, session.spent / len(outcomes))
            if stray := self.attempt(task, partial(strays.check, task, problems[0], session, restart)):
                if stray.status != "failed":
                    return replace(stray, problem=problems[0])
                outcomes.append(replace(stray, problem=problems[0]))
        session.settle()
        session.hook("after_case")
        if session.overran:
            self.pool.stop(task.backend.spec, gently=False)
        outcome = replace(_decisive(outcomes), kernels=session.kernels or ())
        return self._adviser.advised(outcome) if depth and self.advises and outcome.status == "failed" else outcome

    def _restart(self, task: Task, session: Session) -> None:
        self.pool.stop(task.backend.spec, gently=False)
        session.move_to(self._start(task.backend))

    def _strays_of(self, task: Task) -> Strays:
        if task.key[1:] not in self._strays:
            self._strays[task.key[1:]] = Strays.of(task, is_isolated=self.pool.is_isolated)
        return self._strays[task.key[1:]]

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


def _decisive(outcomes: Sequence[Outcome]) -> Outcome:
    """A case is inconclusive only if most of its calls are, since the others refute a wrong answer."""
    passes = [outcome for outcome in outcomes if outcome.passed]
    candidates = passes if 2 * len(passes) >= len(outcomes) else outcomes
    decisive = outcomes[-1] if outcomes[-1].status == "failed" else max(candidates, key=_share)
    errors = [each.verdict.relative_error for each in outcomes if each.verdict.relative_error is not None]
    return replace(decisive, verdict=replace(decisive.verdict, relative_error=max(errors, default=None)))


def _share(outcome: Outcome) -> float:
    return outcome.verdict.measure.share


def _verdict(
    task: Task,
    problem: Problem,
    session: Session,
    standard: Standard,
    first: bool,
    depth: _Depth,
    call_ahead: Callable[[], None],
) -> Verdict:
    """Relations and batch invariance are checked on a case's `first` problem."""
    call_ahead()
    verdict = examine(
        problem,
        session.call,
        standard,
        relations=first,
        explain=depth is not None and problem.driver is None,
        deep=depth == "deep",
    )
    if (method := task.method) and method.numerics.batch_invariant and first and verdict.measure.passed:
        return check_invariance(problem, session.call, lambda p: not method.refusal(p)) or verdict
    return verdict
