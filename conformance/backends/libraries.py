"""What the adapters of optional libraries share."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from conformance.api import Unavailable, implements

_Method = TypeVar("_Method", bound=Callable[..., Any])


def require(module: str, remedy: str) -> Any:
    """The module, or `Unavailable` with the cause and `remedy`."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"{module} cannot be imported ({error}); {remedy}") from None


def extra(name: str) -> str:
    return f"install quant-conformance[{name}]"


def implements_each(op: str, declarations: Iterable[Mapping[str, Any]]) -> Callable[[_Method], _Method]:
    """`implements`, stacked once for each set of keywords."""

    def mark(method: _Method) -> _Method:
        for keywords in declarations:
            method = implements(op, **keywords)(method)
        return method

    return mark
