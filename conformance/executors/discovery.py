"""From what `--backend` was given to a class. Only a worker imports one."""

import importlib
from functools import cache
from importlib import metadata

from conformance.api import Backend, implements
from conformance.backends import BUILT_IN
from conformance.errors import InputError, suggest
from conformance.files.modules import import_place
from conformance.gating.hardware import gpu_driver
from conformance.ops import all_ops
from conformance.references import LIBRARIES

ENTRY_POINT_GROUP = "conformance.backends"
REFERENCE_PREFIX = "reference="


def default_backends() -> list[str]:
    gpu = {"nvidia": ["native-cuda", "torch-cuda"], "amd": ["torch-cuda"]}.get(gpu_driver() or "", [])
    return ["native", "torch", *gpu]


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
    module = import_place(place)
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
