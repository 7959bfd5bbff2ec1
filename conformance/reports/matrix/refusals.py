"""Why a backend does not claim a case. Its message runs several methods' reasons together; here they are told apart."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from conformance.files.results import CaseResult
from conformance.ops import all_ops
from conformance.reports.matrix.declarations import Declaration

Kind: TypeAlias = Literal["layout", "values", "argument", "where", "other"]
_CLAUSES: dict[Kind, re.Pattern[str]] = {
    "layout": re.compile(r"(\w+) input is not claimed"),
    "values": re.compile(r"(\w+) (\S+) is not claimed"),
    "argument": re.compile(r"\S+ takes no argument (\w+)"),
    "where": re.compile(r"claimed only where (.+)"),
}


@dataclass(frozen=True)
class Refusal:
    """One reason.

    Attributes:
        subject: The layout, the argument or the condition; or all the text, if its kind is "other".
        values: The parameters that are not claimed together, each with its value.
    """

    kind: Kind
    text: str = field(compare=False)
    subject: str = ""
    values: tuple[tuple[str, str], ...] = ()

    def binds(self, declaration: Declaration) -> bool:
        """Whether a method that declares this has the same restriction."""
        match self.kind:
            case "layout":
                return self.subject not in declaration.layouts
            case "argument":
                return self.subject not in declaration.accepts
            case "where":
                return _terms(self.subject) <= _terms(declaration.where)
            case _:
                return self.kind == "other" or not declaration.admits(dict(self.values))


def refusals(case: CaseResult, of_op: Sequence[Declaration]) -> list[Refusal]:
    """The reasons of the methods that are for the case's values; or, if none is, the values that no method claims."""
    stated = [_read(clause) for clause in case.message.split("; ")]
    if all(each.kind == "other" for each in stated):
        return [Refusal("other", case.message, case.message)]
    if not of_op:
        return stated
    values = {name: str(value) for name, value in case.params.items() if value is not None}
    values |= {name: value for each in stated for name, value in each.values}
    if nearest := [each for each in of_op if each.admits(values)]:
        return [each for each in stated if each.kind != "values" and any(map(each.binds, nearest))] or stated
    least = _least_unclaimed(case.op, values, of_op)
    first, *others = (f"{name} {value}" for name, value in least)
    text = f"{first} is not claimed" + (f" with {' and '.join(others)}" if others else "")
    return [Refusal("values", text, values=least)]


def reason(case: CaseResult, of_op: Sequence[Declaration]) -> str:
    """A case's message. If it is unclaimed and several methods are for it, each reason names those that give it."""
    if case.status != "unsupported" or case.method:
        return case.message
    found = refusals(case, of_op)
    nearest = [each for each in of_op if each.admits(case.params)]

    def attributed(refusal: Refusal) -> str:
        methods = ", ".join(dict.fromkeys(each.method for each in nearest if refusal.binds(each)))
        named = len(found) > 1 and methods and refusal.kind in ("layout", "where")
        return f"{methods}: {refusal.text}" if named else refusal.text

    return "; ".join(map(attributed, found))


def _read(clause: str) -> Refusal:
    for kind, pattern in _CLAUSES.items():
        if found := pattern.fullmatch(clause):
            if kind == "values":
                return Refusal(kind, clause, values=((found[1], found[2]),))
            return Refusal(kind, clause, found[1])
    return Refusal("other", clause, clause)


def _terms(condition: str) -> set[str]:
    return {condition} if " or " in condition or "not " in condition else set(condition.split(" and "))


def _least_unclaimed(op: str, values: Mapping[str, str], of_op: Sequence[Declaration]) -> tuple[tuple[str, str], ...]:
    """Values that no method claims together, none of which can be left out. The format is the last to go."""
    variant = known.variant if (known := all_ops().get(op)) else ""
    names = sorted((name for name in values if any(name in each.claims for each in of_op)), key=variant.__eq__)
    kept = {name: values[name] for name in names}
    for name in names:
        fewer = {other: value for other, value in kept.items() if other != name}
        if not any(each.admits(fewer) for each in of_op):
            kept = fewer
    return tuple(kept.items())
