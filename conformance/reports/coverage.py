"""What each method claims that none of its cases has met."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from conformance.files.results import SKIPPED, CaseResult
from conformance.op.signature import LAYOUT_CLAIMS
from conformance.ops import all_ops
from conformance.reports.records import items, table

Row: TypeAlias = tuple[str, str, str]  # a backend, an op and a method


class Coverage:
    """A value is met by a case that came to a verdict."""

    def __init__(self, results: Iterable[CaseResult] = ()) -> None:
        self._met: defaultdict[Row, set[tuple[str, object]]] = defaultdict(set)
        self._kernels: defaultdict[Row, set[str]] = defaultdict(set)
        for result in results:
            self.add(result)

    def add(self, result: CaseResult) -> None:
        if result.status not in (*SKIPPED, "not_run", "error"):
            row = result.backend, result.op, result.method
            self._met[row] |= {pair for pair in result.params.items() if not isinstance(pair[1], list | tuple | dict)}
            self._met[row].add(("layouts", LAYOUT_CLAIMS.get(str(result.params.get("layout")), "contiguous")))
            self._kernels[row].update(result.kernels)

    def kernels(self, row: Row) -> int:
        return len(self._kernels[row])

    def unmet(self, row: Row, declarations: list[Mapping[str, Any]]) -> str:
        """Empty for a method that came to no verdict, as its counts say that."""
        met, missing = self._met[row], defaultdict[str, list[str]](list)
        for name, value in dict.fromkeys(pair for each in declarations for pair in _claimed(each) if met):
            if (name, value) not in met:
                missing[name].append("" if value is True else str(value))
        return "; ".join(f"{name} {', '.join(values)}".strip() for name, values in missing.items())


def declared_methods(backends: Mapping[str, Mapping[str, Any]]) -> dict[Row, list[Mapping[str, Any]]]:
    """Each method's declarations, as a results file records them."""
    found = defaultdict(list)
    for backend, described in backends.items():
        for method in map(table, items(described.get("methods"))):
            found[backend, str(method.get("op")), str(method.get("name"))].append(method)
    return found


def _claimed(method: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """The values that it names, the choices that it leaves open, and its layouts."""
    op, claims = all_ops().get(str(method.get("op"))), table(method.get("claims"))
    left_out = (op.optional.keys() if op else set()) - set(map(str, items(method.get("accepts"))))
    for name, param in op.parameters.items() if op else ():
        is_open = param.claimable and name not in left_out
        values = items(claims[name]) if name in claims else param.choices if is_open else ()
        yield from ((name, value) for value in values if isinstance(value, str | int | float))
    if op and op.common:
        yield from (
            ("layouts", str(name)) for name in items(method.get("layouts")) or sorted(set(LAYOUT_CLAIMS.values()))
        )
