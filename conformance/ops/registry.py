"""Every op and block format by name: those that ship, and those of extensions."""

import importlib
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib import metadata
from typing import Any

from conformance.errors import InputError, suggest
from conformance.files.modules import absolute, explain_failure, import_place
from conformance.formats import FORMATS, BlockFormat
from conformance.op import Op

ENTRY_POINT_GROUP = "conformance.extensions"

_FAMILIES = ("quantize", "dequantize", "matmul", "moe", "attention")  # the order of lists and tables
_NAME = re.compile(r"[a-z][a-z0-9_]*")
_loaded: dict[str, list[Op]] = {}


def get_op(name: object) -> Op:
    try:
        return all_ops()[str(name)]
    except KeyError:
        advice = suggest(name, all_ops(), "`conformance list` shows them, and one of your own needs --extend")
        raise InputError(f"there is no op {name!r}; {advice}") from None


@cache
def all_ops() -> Mapping[str, Op]:
    """Every op, by name."""
    own = importlib.import_module(__package__)
    names = [found.name for found in pkgutil.walk_packages(own.__path__, f"{__package__}.")]
    names.sort(key=lambda name: (*_FAMILIES, family := name.split(".")[2]).index(family))
    ops = {op.name: op for name in names for op in getattr(importlib.import_module(name), "OPS", ())}
    for place, added in (*_installed().items(), *_loaded.items()):
        for op in added:
            if ops.setdefault(op.name, op) is not op:
                raise InputError(f"extension {place}: there is already an op named {op.name}")
    for op in ops.values():
        for fmt in FORMATS.values():
            op.parameters |= {name: param.offering(fmt) for name, param in op.parameters.items()}
    return ops


def added_ops() -> list[Op]:
    """Those of extensions."""
    return [op for added in (*_installed().values(), *_loaded.values()) for op in added]


def load(*places: str) -> None:
    """Add the `OPS` and `FORMATS` of each file or module. Workers that start later load them too."""
    for place in map(absolute, map(str, places)):
        if place not in _loaded:
            _loaded[place] = _read(place)
            all_ops.cache_clear()
            try:
                all_ops()
            except InputError:
                del _loaded[place]
                raise


def loaded() -> tuple[str, ...]:
    """What `load` was given, for another process to load."""
    return tuple(_loaded)


@cache
def _installed() -> Mapping[str, list[Op]]:
    return {entry.value: _read(entry.module) for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def _read(place: str) -> list[Op]:
    """A module's ops. Its formats are entered on the way."""
    try:
        module = import_place(place)
        ops, formats = list(getattr(module, "OPS", ())), list(getattr(module, "FORMATS", ()))
        for mistake in _mistakes(ops, formats):
            raise InputError(mistake)
    except Exception as error:
        raise InputError(f"extension {place}: {explain_failure(error)}") from None
    FORMATS.update({fmt.name: fmt for fmt in formats})
    return ops


def _mistakes(ops: list[Any], formats: list[Any]) -> Iterator[str]:
    if not (ops or formats):
        yield "it adds nothing; list its ops in OPS, or its block formats in FORMATS"
    yield from _misnamed(ops, Op, "OPS")
    yield from _misnamed(formats, BlockFormat, "FORMATS")
    for fmt in formats:
        if FORMATS.get(fmt.name, fmt) != fmt:
            yield f"there is already a format named {fmt.name}"
    for op in ops:
        if not getattr(op, "patterns", None):
            yield f"{op.name} has no input patterns"
        for name in (*op.laid_out, *op.signature.in_place):
            if name not in (*op.arguments, *op.optional):
                yield f"{op.name} has no argument {name!r}; {suggest(name, [*op.arguments, *op.optional])}"


def _misnamed(items: Iterable[Any], kind: type, listing: str) -> Iterator[str]:
    for item in items:
        if not isinstance(item, kind):
            yield f"{listing} holds instances of {kind.__name__}, not {item!r}"
        elif not _NAME.fullmatch(str(name := getattr(item, "name", None) or "")):
            yield f"a name in {listing} has small letters, digits and _, since it stands in ids; not {name!r}"
