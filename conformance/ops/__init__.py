"""The op families. Each module or package here that has a list `OPS` is found without being named."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from conformance.errors import InputError, suggest
from conformance.op.base import Op


@cache
def all_ops() -> Mapping[str, Op]:
    """Every op, by name."""
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {op.name: op for module in modules for op in getattr(module, "OPS", ())}


def get_op(name: object) -> Op:
    try:
        return all_ops()[str(name)]
    except KeyError:
        raise InputError(f"there is no op {name!r}; {suggest(name, all_ops())}") from None
