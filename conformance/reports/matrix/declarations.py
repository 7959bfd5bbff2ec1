"""What a run recorded of a backend's methods, and which of it bears on a case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from conformance.cases.claims import LAYOUTS
from conformance.files.results import CaseResult
from conformance.ops import all_ops
from conformance.ops.models import ModelOp
from conformance.reports.markup import one_line
from conformance.reports.matrix.arithmetic import Arithmetic
from conformance.reports.records import items, table


@dataclass(frozen=True)
class Declaration:
    """One use of `implements`. A method may have several, each with its own claims and arithmetic."""

    method: str
    op: str
    claims: Mapping[str, Sequence[str]]
    accepts: Sequence[str]
    layouts: Sequence[str]
    where: str
    requires: str
    arithmetic: Arithmetic | None

    @classmethod
    def read(cls, recorded: Mapping[str, Any]) -> "Declaration":
        def words(value: Any) -> list[str]:
            return [str(each) for each in items(value)]

        op, numerics = str(recorded.get("op")), recorded.get("numerics")
        # A whole model runs in its checkpoint's dtype, whatever its method declares, so it has no class.
        classed = isinstance(numerics, dict) and not isinstance(all_ops().get(op), ModelOp)
        return cls(
            method=str(recorded.get("name")),
            op=op,
            claims={name: words(values) for name, values in table(recorded.get("claims")).items()},
            accepts=words(recorded.get("accepts")),
            layouts=words(recorded.get("layouts")) or LAYOUTS,
            where=one_line(recorded.get("where") or ""),
            requires=one_line(recorded.get("requires") or ""),
            arithmetic=Arithmetic.read(table(numerics), op) if classed else None,
        )

    def admits(self, values: Mapping[str, Any]) -> bool:
        return all(values.get(name) is None or str(values[name]) in allowed for name, allowed in self.claims.items())

    def __str__(self) -> str:
        stated = {**self.claims, "layouts": self.layouts, "where": [self.where], "requires": [self.requires]}
        return "; ".join(f"{name} {', '.join(values)}" for name, values in stated.items() if any(values))


# By a case's id and method: the declarations that it may have run under or, if it has no method, all for its op.
Declared: TypeAlias = Mapping[tuple[str, str], Sequence[Declaration]]


def bearing_on(case: CaseResult, of_op: Sequence[Declaration]) -> Sequence[Declaration]:
    return [each for each in of_op if each.method == case.method and each.admits(case.params)] if case.method else of_op


def declared_for(case: CaseResult, declared: Declared) -> Sequence[Declaration]:
    return declared.get((case.id, case.method), ())
