"""From what `--backend` was given to a class. This runs in a worker: the harness never imports a backend."""

import hashlib
import importlib
import importlib.util
import os
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType

from conformance.api import Backend, implements
from conformance.backends import BUILT_IN
from conformance.errors import InputError, suggest
from conformance.ops import all_ops
from conformance.references import LIBRARIES

ENTRY_POINT_GROUP = "conformance.backends"
REFERENCE_PREFIX = "reference="


def named_backends() -> dict[str, str]:
    """`module:Class` for each built-in and each installed backend."""
    return {**{entry.name: entry.value for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}, **BUILT_IN}


def find_backend(spec: str) -> type[Backend]:
    """The class that a name, `module:Class` or `path/to/file.py:Class` stands for."""
    if spec.startswith(REFERENCE_PREFIX):
        return _reference_as_backend(spec.removeprefix(REFERENCE_PREFIX))
    if ":" not in spec and not spec.endswith(".py"):
        named = BUILT_IN if spec in BUILT_IN else named_backends()
        if spec not in named:
            raise InputError(f"there is no backend {spec!r}; {suggest(spec, named)} (or give path/to/file.py:Class)")
        spec = named[spec]
    place, _, name = spec.rpartition(":") if ":" in spec else (spec, "", "")
    module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Backend) and value is not Backend
    }
    if not name and len(classes) == 1:
        return next(iter(classes.values()))
    if not name:
        raise InputError(f"say which class of {place} is meant, as in {place}:Class; {suggest('', classes)}")
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise InputError(f"{place} has no subclass of Backend named {name!r}; {suggest(name, classes)}")
    return found


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"there is no module {name!r}") from None
        raise


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    name = f"conformance_backend_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.path.append(str(path.parent))  # so that it can import the files beside it
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@cache
def _reference_as_backend(name: str) -> type[Backend]:
    """A library reference, dressed so that a worker can call it."""
    module = importlib.import_module(LIBRARIES[name])
    functions = {op: getattr(module, op) for op in all_ops() if hasattr(module, op)}
    # A function that declares no claims of its own claims everything.
    methods = {
        op: staticmethod(function if hasattr(function, "conformance_declarations") else implements(op)(function))
        for op, function in functions.items()
    }
    hooks = {"setup": staticmethod(module.setup)} if hasattr(module, "setup") else {}
    return type("Reference", (Backend,), {"name": f"the {name} reference", **methods, **hooks})
