"""One diagnosis for each method that fails, across all its cases."""

import contextlib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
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
_Said = tuple[CaseResult, str]
# A place or a description stands if this share of the failures has it, and outvotes a mechanism that is so much rarer.
_RECURRING, _OUTVOTED = 0.4, 8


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
    failing = _cases(each.id for each in failures)
    named = [each for each in failures if each.mechanism]
    if 2 * len(named) < len(failures):
        unnamed = {each.id for each in failures if each.status == "failed" and not each.mechanism}
        chosen = sorted((case for case in failing if case.id in unnamed), key=_aptness)[:_IN_DEPTH]
        deeper = filter(None, (caller.run(case, explain=True) for case in chosen))
        named += [each for each in deeper if each.mechanism] * max(len(unnamed) // _IN_DEPTH, 1)
    example, cause = _headline(failures, named)
    conditions = []
    if len(failing) == len(failures) and not any(each.sanitized for each in failures):  # a sanitizer sees few cases
        triggers = Triggers(failing, _cases(passed), lambda case: bool(caller.task(case)), caller.fails)
        conditions = list(map(str, triggers.find()))
    advice = next((each.advice for each in failures if each.advice), "")
    fit = [each for each in failures if each.advice] if advice else []
    if 2 * len(fit) > len(failures) > 2 * len([each for each in fit if each.mechanism]):
        example, cause = _headline([each for each in fit if not each.mechanism], [])
    return Diagnosis(
        backend=example.backend,
        method=example.method,
        op=example.op,
        cause=cause,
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


def _headline(failures: Sequence[CaseResult], named: Sequence[CaseResult]) -> tuple[CaseResult, str]:
    """A mechanism; or else what many failures say; or else the commonest symptom. Each with a case that shows it."""
    mechanisms = [(each, each.mechanism) for each in named]
    descriptions = [(each, text) for each in failures if not each.mechanism for text in each.diagnosis[:1]]
    (mechanism, votes), (description, count) = _commonest(mechanisms, _kind), _commonest(descriptions, _place)
    if description and count >= _RECURRING * len(failures) and count > _OUTVOTED * votes:
        return description
    symptoms = [(each, each.symptom or each.message.partition("\n")[0]) for each in failures]
    return mechanism or _commonest(symptoms, str)[0] or symptoms[0]


def _commonest(said: Sequence[_Said], kind: Callable[[str], str]) -> tuple[_Said | None, int]:
    kinds, exact = Counter(kind(text) for _, text in said), Counter(text for _, text in said)
    best = max(said, key=lambda pair: (kinds[kind(pair[1])], exact[pair[1]]), default=None)
    return best, kinds[kind(best[1])] if best else 0


def _kind(text: str) -> str:
    return "".join(letter for letter in text.partition(":")[0] if letter.isalpha())


def _place(text: str) -> str:
    """A range must recur with its ends, since any scatter lies in some range."""
    return text if re.search(r"\d to \d", text) else _kind(text)
