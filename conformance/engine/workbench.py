"""One method, as a measurement reaches it: its `quick` cases, and calls on its worker."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance.cases import PROFILES, Case, Method, Task, build_problems, fitted_tasks, read_suites
from conformance.cases.fitting import Aim, Space, can_fit, nearest_case
from conformance.cases.fitting.costs import SMALL, cost
from conformance.engine.session import Session
from conformance.executors.process import WorkerLost
from conformance.judging.checks import outputs_of
from conformance.measuring import Sample
from conformance.op import Op, Outputs, Problem, Refuted

shipped_suites = functools.cache(read_suites)
_SPARSE_SIZES = {"k": 256, "m": 16, "n": 64}
_MOST_CRASHES, _BRIEFLY, _ENOUGH = 8, 2, 12


@dataclass
class Workbench:
    """A case on which the method raises or crashes says nothing of its arithmetic, and is `skipped`.

    Attributes:
        open: Gives a session on the method's worker, started afresh if need be.
        is_excused: Cases that are known to fail are left out.
        is_brief: It has only a few cases of each pattern and number format.
    """

    task: Task
    seed: int
    open: Callable[[], Session]
    is_excused: Callable[[Case], bool] = lambda case: False
    is_brief: bool = False
    skipped: list[str] = field(default_factory=list)
    _crashes: int = 0

    @property
    def op(self) -> Op:
        return self.task.case.op

    @property
    def method(self) -> Method:
        assert self.task.method is not None
        return self.task.method

    def call(self, problem: Problem) -> Outputs:
        if self._crashes >= _MOST_CRASHES:
            raise Refuted("exception", "crashes or hangs too often")
        try:
            session = self.open()
            session.hook("before_case")
            outputs = outputs_of(problem, session.call, problem.call)
            session.hook("after_case")
        except WorkerLost as lost:
            self._crashes += _MOST_CRASHES if lost.status == "timeout" else 1
            raise Refuted("exception", f"the worker {lost.cause}") from None
        return outputs

    def samples(self) -> Iterator[Sample]:
        rng = np.random.default_rng(0)
        exact = self.variants("exact", _SPARSE_SIZES) if "exact" in self.op.patterns else iter(())
        probes = ((problem.title, probe, "exact") for problem in exact for probe in self.op.sparse_probes(problem, rng))
        cases = (
            (case.id, problem, case.pattern) for case in self._cases() for problem in build_problems(case, self.seed)
        )
        for source in (probes, cases):
            for title, problem, pattern in source:
                sample = Sample(title, problem, self.call, pattern)
                try:
                    sample.outputs()
                except Refuted:
                    self.skipped.append(title)
                else:
                    yield sample

    def ordinary_cases(self) -> list[Case]:
        return [case for case in self._cases() if case.pattern == "normal"]

    def _cases(self) -> Iterator[Case]:
        suite, backend = shipped_suites(), self.task.backend
        fixed = (case for case in suite.cases if case.op_name == self.op.name and case.in_profile(PROFILES[0]))
        claimed = self._in_turn(case for case in fixed if self.method in backend.claiming(case.op_name, case.params)[0])
        yield from claimed
        is_enough = self.is_brief and len(claimed) >= _ENOUGH
        for fit in (fit for fit in suite.fits if fit.like.op_name == self.op.name and not is_enough):
            tasks = fitted_tasks(fit, [backend], PROFILES[0])
            yield from self._in_turn(task.case for task in tasks if task.method == self.method and not task.unreachable)

    def _in_turn(self, cases: Iterable[Case]) -> list[Case]:
        """One of each pattern, then another of each, so that a fault shows early."""
        met, kinds = Counter[str](), Counter[object]()
        turns: list[tuple[int, bool, int, Case]] = []
        for case in filter(self._is_plain, cases):
            kinds[kind := (case.pattern, case.values.get(self.op.variant), case.values.get("dtype"))] += 1
            if self.is_brief and kinds[kind] > _BRIEFLY:
                continue
            met[case.pattern] += 1
            turns.append((met[case.pattern], case.pattern not in self.op.exact_patterns, len(turns), case))
        return [turn[-1] for turn in sorted(turns)]

    def _is_plain(self, case: Case) -> bool:
        p = case.params
        is_special = case.source or case.requires or p.sampled or p.call_sequence or p.layout == "far"
        return not (is_special or self.op.patterns[case.pattern].examiner or self.is_excused(case)) and cost(case) <= (
            SMALL if self.is_brief else 2 * SMALL
        )

    def variants(self, pattern: str, sizes: Mapping[str, Any]) -> Iterator[Problem]:
        if not (can_fit(self.op) and pattern in self.op.patterns):
            return
        space, met = self._space, set()
        for index in np.flatnonzero(space.allowed[pattern]).tolist():
            values = space.values(index)
            if (variant := values.get(self.op.variant)) not in met:
                aim = Aim({name: size for name, size in sizes.items() if name in space.axes})
                if (case := nearest_case(self.method, values, pattern, aim)) and cost(case) <= 8 * SMALL:
                    met.add(variant)
                    problem = build_problems(case, self.seed)[0]
                    problem.title = case.id
                    yield problem

    @functools.cached_property
    def _space(self) -> Space:
        return Space(self.method)
