"""One diagnosis for each method that fails, across all its cases."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from conformance.cases import BackendInfo, Case, Task
from conformance.cases.fitting.costs import LARGE, SMALL, cheapest, cost
from conformance.cases.ids import parse_id
from conformance.cases.limits import objections
from conformance.engine.runner import Runner
from conformance.engine.triggers import Triggers
from conformance.errors import InputError
from conformance.files.results import BACKEND_FAULTS, Brief, CaseResult, Diagnosis

# For further calls: on one method, and on all.
_METHOD_SECONDS, _SECONDS = 10.0, 60.0
_IN_DEPTH = 4


def sum_up(
    results: Iterable[CaseResult | Brief],
    failures: Sequence[CaseResult],
    backends: Sequence[BackendInfo],
    runner: Runner | None,
) -> Iterator[Diagnosis]:
    """Those with the most failures first. Without a `runner`, no further call is made."""
    rows: dict[tuple[str, str, str], list[CaseResult]] = defaultdict(list)
    for failure in failures:
        if failure.status in BACKEND_FAULTS and failure.method:
            rows[failure.backend, failure.method, failure.op].append(failure)
    passed = defaultdict(list)
    for result in results if rows else ():
        if result.status == "passed":
            passed[result.backend, result.method, result.op].append(result.id)
    deadline, by_name = time.monotonic() + _SECONDS, {backend.name: backend for backend in backends}
    for row, own in sorted(rows.items(), key=lambda item: (-len(item[1]), item[0])):
        can_call = runner if row[0] in by_name and all(each.status != "timeout" for each in own) else None
        caller = _Caller(can_call, by_name.get(row[0]), row[1], min(deadline, time.monotonic() + _METHOD_SECONDS))
        yield _diagnosis(sorted(own, key=lambda each: each.id), sorted(passed[row]), caller)


@dataclass(frozen=True)
class _Caller:
    runner: Runner | None
    backend: BackendInfo | None
    method: str
    deadline: float

    def task(self, case: Case) -> Task | None:
        if self.backend is None or objections(case.op, case.params, case.pattern):
            return None
        claiming = (each for each in self.backend.claiming(case.op_name, case.params)[0] if each.name == self.method)
        return next((Task(case, self.backend, method) for method in claiming), None)

    def run(self, case: Case, *, explain: bool) -> CaseResult | None:
        case = case if explain else cheapest(case, SMALL)
        if (
            self.runner is None
            or time.monotonic() > self.deadline
            or cost(case) > LARGE
            or not (task := self.task(case))
        ):
            return None
        return self.runner.examine(task, explain=explain, deep=explain).result(self.runner.seed)

    def fails(self, case: Case) -> bool | None:
        result = self.run(case, explain=False)
        return result.status != "passed" if result and result.status in ("passed", *BACKEND_FAULTS) else None


def _cases(ids: Iterable[str]) -> list[Case]:
    """Those that an id spells out, which one on real tensors is not."""
    cases = []
    for case_id in ids:
        with contextlib.suppress(InputError):
            cases.append(parse_id(case_id))
    return cases


def _diagnosis(failures: list[CaseResult], passed: list[str], caller: _Caller) -> Diagnosis:
    failing, first = _cases(each.id for each in failures), failures[0]
    named = [each for each in failures if each.mechanism]
    if 2 * len(named) < len(failures):
        unnamed = {each.id for each in failures if not each.mechanism}
        chosen = sorted((case for case in failing if case.id in unnamed), key=_aptness)[:_IN_DEPTH]
        deeper = filter(None, (caller.run(case, explain=True) for case in chosen))
        named += [each for each in deeper if each.mechanism] * max(len(unnamed) // _IN_DEPTH, 1)
    example = _most_telling(named) or _most_telling(failures) or first
    conditions = []
    if len(failing) == len(failures):
        triggers = Triggers(failing, _cases(passed), lambda case: bool(caller.task(case)), caller.fails)
        conditions = list(map(str, triggers.find()))
    advice = next((each.advice for each in failures if each.advice), "")
    fit = [each for each in failures if each.advice] if advice else []
    if 2 * len(fit) > len(failures) > 2 * len([each for each in fit if each.mechanism]):
        example = _most_telling([each for each in fit if not each.mechanism]) or example
    return Diagnosis(
        backend=first.backend,
        method=first.method,
        op=first.op,
        cause=example.mechanism or next(iter(example.diagnosis), "") or example.message.partition("\n")[0],
        trigger=" and ".join(conditions),
        advice=advice,
        failed=len(failures),
        passed=len(passed),
        replay=example.replay,
    )


def _aptness(case: Case) -> tuple[bool, int, float]:
    """Random data and several entries along each axis leave the fewest faults that look alike."""
    lengths = (length for tensor in case.params.input_tensors.values() for length in tensor.shape(case.params.size_of))
    is_plain = not (case.values["sampled"] or cost(case) > SMALL)
    return not (is_plain and case.op.patterns[case.pattern].dense), sum(length < 3 for length in lengths), cost(case)


def _most_telling(failures: Sequence[CaseResult]) -> CaseResult | None:
    """One of those whose first finding is the commonest, numbers aside."""
    texts = [(each.mechanism or each.diagnosis[0], each) for each in failures if each.diagnosis]
    kinds = Counter(_kind(text) for text, _ in texts)
    exact = Counter(text for text, _ in texts)
    return max(texts, key=lambda pair: (kinds[_kind(pair[0])], exact[pair[0]]), default=(None, None))[1]


def _kind(text: str) -> str:
    return "".join(letter for letter in text.partition(":")[0] if letter.isalpha())
