"""Libraries that may not be installed."""

import importlib
from typing import Any

from conformance.api import Unavailable


def require(module: str, remedy: str) -> Any:
    """The module, or `Unavailable` with the cause and `remedy`."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"{module} cannot be imported ({error}); {remedy}") from None


def extra(name: str) -> str:
    return f"install quant-conformance[{name}]"
