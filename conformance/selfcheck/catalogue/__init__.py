"""Faulty and legal kernels. Each `Shelf` in a module of these packages is found without being named.

Every kernel is an ordinary backend: `--backend conformance.selfcheck.catalogue:NAME`.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from conformance.api import Backend
from conformance.selfcheck.shelf import Kernel, Shelf

_MODULES = [found.name for found in pkgutil.iter_modules(__path__)]


@cache
def all_kernels() -> Mapping[str, Kernel]:
    """The whole catalogue, by name. This imports torch."""
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(__path__, f"{__name__}.")]
    shelves = [value for module in modules for value in vars(module).values() if isinstance(value, Shelf)]
    return {name: kernel for shelf in shelves for name, kernel in shelf.kernels.items()}


def __getattr__(name: str) -> type[Backend]:
    if name.startswith("_") or name in _MODULES or name not in all_kernels():
        raise AttributeError(name)
    return all_kernels()[name].backend()
