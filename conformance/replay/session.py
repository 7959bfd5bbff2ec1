"""What `conformance replay` does for one backend, and what it says."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from conformance.api import Unavailable
from conformance.bounds.limits import Measure
from conformance.cases.case import Case
from conformance.cases.claims import Declined, Method
from conformance.cases.inputs import build_problems
from conformance.engine.foreground import Examined, Foreground
from conformance.errors import InputError, suggest
from conformance.formats.dtypes import load
from conformance.op.base import Problem
from conformance.op.calls import Refuted
from conformance.op.verdict import Verdict
from conformance.replay.script import write_script
from conformance.replay.shrink import shrink

_MOST_SHOWN = 8


@dataclass
class Replay:
    """One case. Only its first failure is shrunk and written to `script`.

    Attributes:
        shrink_seconds: How long to search for a smaller failure; None not to.
        statuses: What has come of each method so far.
    """

    case: Case
    seed: int
    method: str | None
    shrink_seconds: float | None
    script: Path | None
    statuses: tuple[str, ...] = ()

    def run(self, spec: str) -> Iterator[str]:
        backend = Foreground(spec)
        names = [method.name for method in backend.info.methods if method.op == self.case.op_name]
        if self.method is not None and self.method not in names:
            wanted = f"{backend.info.name} has no method {self.method!r} for {self.case.op_name}"
            raise InputError(f"{wanted}; {suggest(self.method, names)}")
        chosen = tuple(method for method in backend.info.methods if self.method in (None, method.name))
        methods, reason = replace(backend.info, methods=chosen).claiming(self.case.op_name, self.case.params)
        if not methods:
            yield self._note(backend.info.name, "unsupported", reason)
        for method in methods:
            who = f"{backend.info.name}.{method.name}"
            try:
                yield from self._run_method(backend, method, who)
            except Declined as declined:
                yield self._note(who, declined.status, declined.reason)
            except Unavailable as missing:
                yield self._note(who, "unavailable", str(missing))
            except Refuted as refuted:
                yield self._note(who, "failed", f"{refuted.cause}\n{refuted.detail}")
        backend.close()

    def _note(self, who: str, status: str, message: str) -> str:
        self.statuses += (status,)
        return f"{who}: {status}\n{textwrap.indent(message, '  ')}".rstrip()

    def _run_method(self, backend: Foreground, method: Method, who: str) -> Iterator[str]:
        backend.admit(self.case, method)
        problems = build_problems(self.case, self.seed)
        first, held = "failed" not in self.statuses, problems[0].examiner is None
        if not held and (self.script or self.shrink_seconds):
            raise InputError(f"{self.case.id} does not hold its input as tensors, so it cannot be shrunk or written")
        if self.script and first:  # now, so that the script is there even if the kernel takes this process down
            pending = Verdict(Measure("crash", np.inf, "Written before the kernel was called."))
            write_script(self.script, backend.info, method, Examined(self.case, problems[0], pending))
        result = backend.examine(self.case, method, problems)
        if result.passed:
            yield self._note(who, "passed", f"the worst error is {result.verdict.measure.share:.0%} of its limit")
        else:
            yield self._note(who, "failed", "\n".join(filter(None, [result.problem.title, result.message])))
        if self.shrink_seconds and first and not result.passed:
            shrunk = shrink(backend, method, result, self.seed, self.shrink_seconds)
            result = shrunk.smallest
            yield f"smallest case that fails: {shrunk.case.id}"
            yield "smallest input" + ("" if shrunk.finished else f" found in {self.shrink_seconds:g} s") + ":"
            yield textwrap.indent("\n".join([*_describe_tensors(result.problem), result.message]), "  ")
        if self.script and first:
            write_script(self.script, backend.info, method, result)
            yield f"wrote {self.script} and {self.script.with_suffix('.npz')}"


def _describe_tensors(problem: Problem) -> Iterator[str]:
    for name, array in problem.arguments.items():
        if isinstance(array, np.ndarray):
            values = load(array)
            places = np.argwhere(values != 0)
            listed = ", ".join(f"{place.tolist()} = {values[tuple(place)]:.9g}" for place in places[:_MOST_SHOWN])
            held = f"{len(places)} elements are not zero" if len(places) > _MOST_SHOWN else listed or "all zero"
            rest = ", the rest zero" if 0 < len(places) <= _MOST_SHOWN and len(places) < values.size else ""
            yield f"{name}: {array.dtype.name}{list(array.shape)}, {held}{rest}"
