"""Read the open parts of a results file, which another program may have written in any shape."""

from collections.abc import Mapping
from typing import Any

from conformance.api import Numerics
from conformance.cases.precision import precision_class


def table(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def methods(described: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Those of an entry of `Results.backends`."""
    return [table(method) for method in items(described.get("methods"))]


def recorded_class(numerics: Any, op: str) -> str | None:
    """The precision class of a method's `numerics`; None also for fields that this release does not know."""
    try:
        return precision_class(Numerics(**table(numerics)), op)
    except (TypeError, ValueError):
        return None


def pairs(value: Any, between: str = " ") -> str:
    """A mapping on one line."""
    return ", ".join(f"{name}{between}{item}" for name, item in table(value).items())
