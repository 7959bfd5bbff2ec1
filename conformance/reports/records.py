"""Read the open parts of a results file, which another program may have written in any shape."""

from collections.abc import Mapping
from typing import Any

from conformance.api import Numerics
from conformance.cases import LAYOUTS, Method
from conformance.cases.precision import precision_class
from conformance.gating import requires, where
from conformance.ops import get_op


def table(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def methods(described: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Those of an entry of `Results.backends`."""
    return [table(method) for method in items(described.get("methods"))]


def recorded_method(key: int, described: Mapping[str, Any]) -> Method:
    """Unlike the other readers here, it raises for a record that this release did not write so."""
    method = Method(
        key,
        str(described["name"]),
        str(described["op"]),
        {name: tuple(values) for name, values in described["claims"].items()},
        frozenset(map(str, described["accepts"])),
        Numerics(**described["numerics"]),
        described.get("requires"),
        described.get("where"),
        tuple(map(str, described.get("layouts", LAYOUTS))),
        tuple(sorted((str(name), int(size)) for name, size in described.get("padding", {}).items())),
        bool(described.get("returns_workspace")),
    )
    op = get_op(method.op)
    where.check(method.where or "1", op.dimensions(op.bind()))
    if method.requires:
        requires.parse(method.requires)
    for name in method.claims.keys() - op.parameters.keys():
        raise KeyError(name)
    return method


def recorded_class(numerics: Any, op: str) -> str | None:
    """The precision class of a method's `numerics`; None also for fields that this release does not know."""
    try:
        return precision_class(Numerics(**table(numerics)), op)
    except (TypeError, ValueError):
        return None


def pairs(value: Any, between: str = " ") -> str:
    """A mapping on one line."""
    return ", ".join(f"{name}{between}{item}" for name, item in table(value).items())
