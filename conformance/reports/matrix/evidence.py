"""What a column's results say of a kernel call that a model makes, at a shape that they may not have."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from conformance.cases import BackendInfo, Case, Method
from conformance.errors import InputError
from conformance.files.results import CaseResult
from conformance.models.serving.dispatch import Result, State
from conformance.models.serving.steps import Call
from conformance.op.signature import Param
from conformance.op.signature.params import COMMON
from conformance.ops import all_ops, get_op
from conformance.reports.matrix.cells import Cell, make_cell
from conformance.reports.matrix.model import Column
from conformance.reports.records import recorded_method

Words: TypeAlias = tuple[str, ...]
_IDLE = ("gated", "unavailable")
_STATES: Mapping[str, State] = {"passed": "passed", "failed": "wrong", "known_failure": "wrong"}


def claims_of(column: Column) -> BackendInfo | None:
    """None unless its runs recorded claims, and this release can read all that are on its ops."""
    known = [each for each in column.recorded if str(each.get("op")) in all_ops()]
    try:
        methods = tuple(recorded_method(key, each) for key, each in enumerate(known))
    except (InputError, LookupError, TypeError, ValueError, AttributeError):
        return None
    return BackendInfo(column.backend, column.backend, methods) if column.recorded else None


class Evidence:
    """A call is judged by the cases in its format, on the methods that claim it.

    Any failure among them counts, whatever its shape, type or options, since the kernel is the same. A pass takes
    one method that has passed a case with each of the call's types and options.
    """

    def __init__(self, column: Column, backend: BackendInfo) -> None:
        self._column, self._backend = column, backend
        self._cases: dict[tuple[str, str, Words], list[CaseResult]] = defaultdict(list)
        by_method = defaultdict(list)
        for result in column.results.values():
            if result.method and result.status != "unsupported" and result.op in all_ops():
                self._cases[result.op, result.method, _format(result.op, result.params)].append(result)
                by_method[result.op, result.method].append(result)
        self._idle = {key: cases for key, cases in by_method.items() if _are_idle(cases)}
        self._weighed = cache(self._weigh)

    def examine(self, call: Call, case: Case) -> Result:
        cell = self.of(case)
        lacks_hardware = _are_idle(cell.cases) and all(each.requires for each in self._claiming(case))
        return Result(call, case, _STATES.get(cell.state, "not run"), lacks_hardware=lacks_hardware)

    def of(self, case: Case) -> Cell:
        """It is passed, or else says why not; it is never `partial`."""
        op, methods = case.op_name, self._claiming(case)
        return self._weighed(
            op, tuple(each.name for each in methods), _format(op, case.values), _options(op, case.values)
        )

    def _claiming(self, case: Case) -> list[Method]:
        return self._backend.claiming(case.op_name, case.params)[0]

    def _weigh(self, op: str, methods: Words, format: Words, options: Words) -> Cell:
        by_method = [self._cases[op, method, format] or self._idle.get((op, method), []) for method in methods]
        cases = [case for own in by_method for case in own]
        ran = [case for case in cases if case.status not in _IDLE]
        cell = make_cell(ran or cases, declared=self._column.declared)
        if cell.state not in ("passed", "partial"):
            return cell
        if op in self._column.unfinished:
            return replace(cell, state="not_run", note="the run is incomplete")
        if unmet := min((_unmet(op, options, own) for own in by_method), key=len):
            return replace(cell, state="not_run", note=f"no passed case has {', '.join(unmet)}")
        return replace(cell, state="passed")


def _are_idle(cases: Sequence[CaseResult]) -> bool:
    return bool(cases) and all(case.status in _IDLE for case in cases)


def _unmet(op: str, options: Words, cases: Sequence[CaseResult]) -> Words:
    met = {word for case in cases if case.status == "passed" for word in _options(op, case.params)}
    return tuple(word for word in options if word not in met)


@cache
def _parameters(op: str) -> tuple[list[Param], list[Param]]:
    """Those that name its format, and its other options. Sizes are neither."""
    own = [param for param in get_op(op).params if param not in COMMON]
    naming = [param for param in own if param.kind == "choice" and not param.name.endswith("dtype")]
    sizes = [param for param in own if param.kind == "lengths" or (param.kind == "count" and param.from_source)]
    return naming, [param for param in own if param not in (*naming, *sizes)]


def _format(op: str, values: Mapping[str, Any]) -> Words:
    return tuple(str(values.get(param.name)) for param in _parameters(op)[0])


def _options(op: str, values: Mapping[str, Any]) -> Words:
    """Of a number other than a group's size, it matters only that it is set."""

    def word(param: Param) -> str:
        if (value := values.get(param.name)) is None:
            return f"{param.name} unset"
        return f"{param.name} {value}" if param.kind == "choice" or param.name == "group_size" else param.name

    return tuple(map(word, _parameters(op)[1]))
