"""From a case's id back to the case."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conformance.cases.case import Case
from conformance.cases.shipped import load_cases
from conformance.cases.suites import make_case
from conformance.errors import InputError
from conformance.op.signature import Param
from conformance.ops import get_op

_VALUES = {"count": r"-?\d+", "number": r"[\d.]+(?:e[-+]\d+)?", "flag": "", "lengths": r"\d[\dx+]*"}


def find_case(case_id: str, suites: Sequence[Path] = ()) -> Case:
    """The case with this id in the `suites`, or in the shipped ones; or else the one that the id spells out."""
    cases = {case.id: case for case in load_cases(suites)}
    if case_id in cases:
        return cases[case_id]
    try:
        return parse_id(case_id)
    except InputError as error:
        related = [known for known in cases if known.partition("-")[0] == case_id.partition("-")[0]]
        nearest = difflib.get_close_matches(case_id, related, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else "a case of your own suite needs --suite FILE"
        raise InputError(f"there is no case {case_id}: {error}\n{hint}") from None


def parse_id(case_id: str) -> Case:
    """The case of an id that ends in an input pattern, whether or not a suite holds it."""
    name, _, rest = case_id.partition("-")
    values = {}
    for param in get_op(name).parameters.values():
        value = "|".join(map(re.escape, param.choices)) if param.kind == "choice" else _VALUES.get(param.kind)
        if value is not None and (word := re.match(f"{re.escape(param.label)}({value})-", rest)):
            values[param.name], rest = _value(param, word[1]), rest[word.end() :]
    case = make_case(name, rest, **values)
    if case.id != case_id:
        raise InputError(f"in full it would be {case.id}")
    return case


def _value(param: Param, text: str) -> Any:
    if param.kind == "lengths":
        runs = (re.fullmatch(r"(?:(\d{1,6})x)?(\d+)", run) for run in text.split("+"))
        return [run[2] for run in runs if run for _ in range(int(run[1] or 1))]
    return True if param.kind == "flag" else text
