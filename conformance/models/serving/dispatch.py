"""Choose the way in which a backend serves a step, from its claims and from what comes of its calls."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

from conformance.cases import BackendInfo, Case
from conformance.files.results import CaseResult
from conformance.models.serving.steps import Call, Uncovered, Way

State = Literal["passed", "wrong", "not claimed", "not run"]
_BY_SHAPE = "claimed only where"


@dataclass(frozen=True)
class Result:
    """What came of one call. `case` is None if the harness has none for it.

    Attributes:
        failures: One for each method that is at fault.
        lacks_hardware: Its methods need another machine, so an engine would take the next way.
        replaces: The ops of the usual way that this one's way has stood in for.
    """

    call: Call
    case: Case | None
    state: State
    reason: str = ""
    failures: tuple[CaseResult, ...] = ()
    lacks_hardware: bool = False
    replaces: tuple[str, ...] = ()

    @property
    def is_refused_by_shape(self) -> bool:
        return self.state == "not claimed" and _BY_SHAPE in self.reason


# Says what comes of a call, given the case of it that the backend claims.
Examine = Callable[[Call, Case], Result]


class Dispatcher:
    """One backend on a model whose floating-point type is `dtype`."""

    def __init__(self, backend: BackendInfo, dtype: str) -> None:
        self._backend, self._dtype = backend, dtype

    def serve(self, ways: Sequence[Way], examine: Examine) -> list[Result]:
        """The results of the first way that the backend claims and that can run here; or else why there is none."""
        pairs, elsewhere = list[tuple[Way, list[Result]]](), list[Result]()
        for way in ways:
            obstacles = [self._obstacle(call) for call in way]
            if found := [each for each in obstacles if each and not each.call.optional]:
                pairs.append((way, found))
                continue
            results = [each or self._run(call, examine) for call, each in zip(way, obstacles, strict=True)]
            if _is_wrong(results) or not any(each.lacks_hardware and not each.call.optional for each in results):
                return _in_place_of(ways[0], results)
            elsewhere = elsewhere or results
        if elsewhere:
            return elsewhere
        # The backend might claim a call that the harness cannot state, so it is not blamed for lacking that way.
        unstated = (way for way, found in pairs if all(each.state == "not run" for each in found))
        nearest = (way for way, found in pairs if all(each.is_refused_by_shape for each in found))
        shown = next(unstated, None) or next(nearest, ways[0])
        others = {each.call.op for _, found in pairs for each in found} - {call.op for call in shown}
        return [_with_others(self._obstacle(call) or self._run(call, examine), sorted(others)) for call in shown]

    def _cases(self, call: Call) -> Iterator[tuple[Case, str]]:
        """Each with the reason that it is not claimed, if it is not."""
        for case in call.cases(self._dtype, [method for method in self._backend.methods if method.op == call.op]):
            yield case, self._backend.claiming(call.op, case.params)[1]

    def _obstacle(self, call: Call) -> Result | None:
        """Why the backend claims none of its cases, if that is so."""
        if all(method.op != call.op for method in self._backend.methods):
            return Result(call, None, "not claimed", f"{call.op} is not implemented")
        refusals = []
        try:
            for case, refusal in self._cases(call):
                if not refusal:
                    return None
                refusals.append(Result(call, case, "not claimed", refusal))
        except Uncovered as reason:
            return Result(call, None, "not run", str(reason))
        # A refusal of the shape says more than one of a type or a layout, for which there are others.
        return next((result for result in refusals if result.is_refused_by_shape), refusals[0])

    def _run(self, call: Call, examine: Examine) -> Result:
        """What comes of the first claimed case that this hardware allows."""
        results = (examine(call, case) for case, refusal in self._cases(call) if not refusal)
        first = next(results)
        return next((each for each in chain([first], results) if not each.lacks_hardware), first)


def _is_wrong(results: Sequence[Result]) -> bool:
    return any(result.state == "wrong" for result in results)


def _in_place_of(usual: Way, results: list[Result]) -> list[Result]:
    """The last result says which of the usual ops these have stood in for."""
    ran = {result.call.op for result in results}
    replaced = tuple(dict.fromkeys(call.op for call in usual if not call.optional and call.op not in ran))
    if replaced and results[-1].state == "passed":
        reason = f"this way was run in place of {' and '.join(replaced)}"
        return [*results[:-1], replace(results[-1], reason=reason, replaces=replaced)]
    return results


def _with_others(result: Result, others: Sequence[str]) -> Result:
    if result.state != "not claimed" or result.call.optional or not others:
        return result
    return replace(result, reason=f"{result.reason}; no way through {' or '.join(others)} is claimed either")
