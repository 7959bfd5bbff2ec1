"""Modules of earlier releases, under their old names. Nothing in the package itself imports them."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from conformance._released.homes import EXTENDED, HOMES


def _homes(name: str) -> list[str] | None:
    """Where a module's names are now. One that is not listed has moved with its package."""
    package, _, leaf = name.rpartition(".")
    if name in HOMES:
        return HOMES[name].split()
    return [f"{HOMES[package]}.{leaf}"] if HOMES.get(package) else None


def _modules(homes: Sequence[str]) -> Iterator[ModuleType]:
    for home in homes:
        yield (module := importlib.import_module(f"conformance.{home.removesuffix('.*')}"))
        inside = pkgutil.walk_packages(module.__path__, f"{module.__name__}.") if home.endswith(".*") else ()
        yield from (importlib.import_module(found.name) for found in inside)


def _forward(module: str, homes: Sequence[str]) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        for home in _modules(() if name.startswith("__") else homes):
            if hasattr(home, name):
                return getattr(home, name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _Extended(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = _forward(self.name, [EXTENDED[self.name.removeprefix("conformance.")]])


class Finder:
    """A module that moved whole is the new module itself. One that was split forwards to its parts."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        root, _, old = name.partition(".")
        if root != "conformance":
            return None
        if old in EXTENDED and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _Extended(name, str(spec.origin))
            return spec
        homes = _homes(old)
        return None if homes is None else ModuleSpec(name, self, loader_state=homes, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = vars(module)["__spec__"].loader_state
        if len(homes) == 1:
            sys.modules[module.__name__] = importlib.import_module(f"conformance.{homes[0]}")
        else:
            vars(module)["__getattr__"] = _forward(module.__name__, homes)
