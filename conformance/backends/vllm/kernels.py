"""vLLM's kernel libraries. Each op of theirs that the adapter knows is an attribute of this module."""

import importlib.util
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

import torch

from conformance.backends.vllm import schemas

FOLDER_VARIABLE = "CONFORMANCE_VLLM_LIBS"
RELEASES = ("0.22", "0.36")
_LIBRARIES = ("_C_stable_libtorch", "_C", "_moe_C", "_moe_C_stable_libtorch", "_vllm_fa3_C")
_NAMESPACES = ("_C", "_moe_C", "_C_cache_ops", "_vllm_fa3_C")


def needs(*ops: str, hardware: str = "sm>=75") -> str:
    """A `requires` expression for these ops, which makes a method unavailable if their library is left out."""
    return " and ".join([hardware, *(f'has("{__name__}:{op}")' for op in ops)])


def home() -> Path:
    """The folder `vllm` of the wheel, or one that holds a part of it."""
    if named := os.environ.get(FOLDER_VARIABLE):
        if not (folder := Path(named).expanduser()).is_dir():
            raise ImportError(f"{FOLDER_VARIABLE} is {named}, which is no folder")
        return folder
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise ImportError(f"vLLM is not installed; install it, or set {FOLDER_VARIABLE} to a folder of its libraries")
    return Path(spec.origin).parent


def load_library(path: Path) -> None:
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        cause = error.__cause__ or error
        raise ImportError(f"{path.name} does not load under torch {torch.__version__}: {cause}") from None


@cache
def load() -> tuple[str, ...]:
    """Load the libraries that are there, and give their names."""
    folder, loaded = home(), []
    for name in _LIBRARIES:
        paths = (place / f"{name}.abi3.so" for place in (folder, folder / "vllm_flash_attn"))
        if path := next(filter(Path.is_file, paths), None):
            load_library(path)
            loaded.append(name)
    if not loaded:
        raise ImportError(f"{folder} holds none of {', '.join(f'{name}.abi3.so' for name in _LIBRARIES)}")
    return tuple(loaded)


def version() -> str:
    """What `_version.py` beside the libraries says."""
    path = home() / "_version.py"
    found = re.search(r"""version = ['"](.+?)['"]""", path.read_text()) if path.is_file() else None
    return found[1] if found else "of unknown version"


def _registered(op: str) -> Any:
    load()
    return next(filter(None, (getattr(getattr(torch.ops, space), op, None) for space in _NAMESPACES)), None)


def has(op: str) -> bool:
    return _registered(op) is not None


def check() -> None:
    """Raise `ImportError` unless the libraries load, and each op in them takes what the adapter will give it."""
    misfits = []
    for op in filter(has, schemas.ARGUMENTS):
        try:
            schemas.fitted(op, _registered(op))
        except TypeError as error:
            misfits.append(str(error))
    if misfits:
        known = " and ".join(RELEASES)
        raise ImportError(f"vLLM {version()} has other schemas than {known}, which are known: {'; '.join(misfits)}")


def __getattr__(op: str) -> Any:
    if op not in schemas.ARGUMENTS:
        raise AttributeError(op)
    if not has(op):
        raise AttributeError(f"{op} is in none of the libraries found of vLLM {version()} ({', '.join(load())})")
    globals()[op] = schemas.fitted(op, _registered(op))
    return globals()[op]
