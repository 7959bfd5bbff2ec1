"""What a partly supported cell lacks. A restriction that only some of its methods have says where it holds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from conformance.files.results import SIZE_CHECK, SKIPPED, CaseResult
from conformance.op.signature import LAYOUT_CLAIMS
from conformance.reports.markup import one_line
from conformance.reports.matrix.declarations import Declared, declared_for
from conformance.reports.matrix.refusals import Refusal, refusals

_MOST_VALUES = 4
_PHRASES = {"layout": "no {} input", "argument": "no {} argument", "where": "only where {}", "other": "{}"}


def lacking(cases: Sequence[CaseResult], declared: Declared) -> list[str]:
    """Departures from the op's specification, then unclaimed values, then the rest from the commonest on."""
    passed = [case for case in cases if case.status == "passed"]
    passed_ids, ran = {case.id for case in passed}, {case.method for case in passed}
    # A missing download or library reference, or a small machine, takes nothing from a method that passed other cases.
    missing = [
        case
        for case in cases
        if case.status in SKIPPED
        and case.id not in passed_ids
        and not ((case.status == "unavailable" or case.check == SIZE_CHECK) and case.method in ran)
    ]
    claimed = [case for case in cases if case.status != "unsupported"]
    unclaimed = [case for case in missing if case.status == "unsupported"]
    parts = [*_conventions(passed), *_restrictions(unclaimed, claimed, declared)]
    parts += [f"some cases {case.status}" for case in missing if case.status != "unsupported"]
    return list(dict.fromkeys(map(one_line, parts)))


def _conventions(passed: Sequence[CaseResult]) -> Iterator[str]:
    for convention in dict.fromkeys(each for case in passed for each in case.conventions):
        bound = [case for case in passed if convention in case.conventions]
        free = [case for case in passed if convention not in case.conventions]
        yield convention + _scope(bound, free, {case.method for case in bound})


def _restrictions(unclaimed: Sequence[CaseResult], claimed: Sequence[CaseResult], declared: Declared) -> Iterator[str]:
    refused: dict[Refusal, list[CaseResult]] = defaultdict(list)
    for case in unclaimed:
        for refusal in refusals(case, declared_for(case, declared)):
            refused[refusal].append(case)
    absent: dict[str, list[str]] = defaultdict(list)
    others = []
    for stated, bound in sorted(refused.items(), key=lambda pair: -len(pair[1])):
        refusal = _without_shared_values(stated, claimed)
        free: list[CaseResult] = []
        held: list[CaseResult] = []
        for case in claimed:
            (free if _is_free(case, refusal, declared) else held).append(case)
        if len(refusal.values) == 1 and not free:
            absent[refusal.values[0][0]].append(refusal.values[0][1])
            continue
        nearest = (each for case in bound for each in declared_for(case, declared) if each.admits(case.params))
        methods = {each.method for each in nearest if refusal.binds(each)}
        others.append(_phrase(refusal) + _scope([*bound, *(() if refusal.values else held)], free, methods))
    yield from (_absent_values(name, list(dict.fromkeys(values)), claimed) for name, values in absent.items())
    yield from others


def _without_shared_values(refusal: Refusal, claimed: Sequence[CaseResult]) -> Refusal:
    """What all the cell's claimed cases have, such as its format, goes without saying."""
    own = tuple((name, value) for name, value in refusal.values if _values(claimed, name) != {value})
    return replace(refusal, values=own or refusal.values)


def _is_free(case: CaseResult, refusal: Refusal, declared: Declared) -> bool:
    """Whether a claimed case shows that the restriction does not hold of the whole cell."""
    if refusal.kind == "values":
        return all(str(case.params.get(name)) == value for name, value in refusal.values)
    if declarations := declared_for(case, declared):
        return not all(map(refusal.binds, declarations))
    if refusal.kind == "layout":
        return LAYOUT_CLAIMS.get(str(case.params.get("layout"))) == refusal.subject
    return refusal.kind == "argument" and bool(case.params.get(refusal.subject))


def _phrase(refusal: Refusal) -> str:
    if refusal.kind == "values":
        return "no " + " with ".join(f"{name} {value}" for name, value in refusal.values)
    return _PHRASES[refusal.kind].format(refusal.subject) or "some cases not claimed"


def _scope(bound: Sequence[CaseResult], free: Sequence[CaseResult], methods: set[str]) -> str:
    """What tells the cases under a restriction from those that are free of it: a parameter, or else the method."""
    if not free:
        return ""
    for name in bound[0].params:
        named = all(isinstance(case.params.get(name), str) for case in (*bound, *free))
        if named and (own := _values(bound, name)).isdisjoint(_values(free, name)):
            return f" with {name} {_listed(sorted(own))}"
    if methods and methods.isdisjoint(case.method for case in free):
        return f" in {_listed(sorted(methods))}"
    return " in some cases"


def _absent_values(name: str, absent: Sequence[str], claimed: Sequence[CaseResult]) -> str:
    present = _values(claimed, name)
    if present == {"None"} and absent != ["False"]:
        return f"no {name}"
    if "None" not in present and len(present) < len(absent):
        return f"only {name} {_listed(sorted(present))}"
    return f"no {name} {_listed(sorted(absent))}"


def _values(cases: Sequence[CaseResult], name: str) -> set[str]:
    return {str(case.params.get(name)) for case in cases}


def _listed(values: Sequence[str]) -> str:
    more = f" and {len(values) - _MOST_VALUES} more" if len(values) > _MOST_VALUES else ""
    return ", ".join(values[:_MOST_VALUES]) + more
