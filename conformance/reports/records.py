"""Read the open parts of a results file, which another program may have written in any shape."""

from collections.abc import Mapping
from typing import Any


def table(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def methods(described: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Those of an entry of `Results.backends`."""
    return [table(method) for method in items(described.get("methods"))]


def pairs(value: Any, between: str = " ") -> str:
    """A mapping on one line."""
    return ", ".join(f"{name}{between}{item}" for name, item in table(value).items())
