"""vLLM's kernel libraries. Each op that they register is an attribute of this module."""

import importlib.util
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

import torch

FOLDER_VARIABLE = "CONFORMANCE_VLLM_LIBS"
_LIBRARIES = ("_C_stable_libtorch", "_C", "_moe_C", "_vllm_fa3_C")
_NAMESPACES = ("_C", "_moe_C", "_C_cache_ops", "_vllm_fa3_C")


def needs(*ops: str, hardware: str = "sm>=75") -> str:
    """A `requires` expression for these ops, which makes a method unavailable if their library is left out."""
    return " and ".join([hardware, *(f'has("{__name__}:{op}")' for op in ops)])


def _folder() -> Path:
    if named := os.environ.get(FOLDER_VARIABLE):
        if not (folder := Path(named).expanduser()).is_dir():
            raise ImportError(f"{FOLDER_VARIABLE} is {named}, which is no folder")
        return folder
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise ImportError(f"vLLM is not installed; install it, or set {FOLDER_VARIABLE} to a folder of its libraries")
    return Path(spec.origin).parent


@cache
def load() -> tuple[str, ...]:
    """Load the libraries that are there, and give their names."""
    folder, loaded = _folder(), []
    for name in _LIBRARIES:
        paths = (place / f"{name}.abi3.so" for place in (folder, folder / "vllm_flash_attn"))
        if path := next(filter(Path.is_file, paths), None):
            try:
                torch.ops.load_library(str(path))
            except OSError as error:
                cause = error.__cause__ or error
                raise ImportError(f"{path.name} does not load under torch {torch.__version__}: {cause}") from None
            loaded.append(name)
    if not loaded:
        raise ImportError(f"{folder} holds none of {', '.join(f'{name}.abi3.so' for name in _LIBRARIES)}")
    return tuple(loaded)


def version() -> str:
    """What `_version.py` beside the libraries says."""
    path = _folder() / "_version.py"
    found = re.search(r"""version = ['"](.+?)['"]""", path.read_text()) if path.is_file() else None
    return found[1] if found else "of unknown version"


def has(op: str) -> bool:
    load()
    return any(hasattr(getattr(torch.ops, namespace), op) for namespace in _NAMESPACES)


def __getattr__(op: str) -> Any:
    if op.startswith("_"):
        raise AttributeError(op)
    if not has(op):
        raise AttributeError(f"vLLM's {op} is in none of the libraries found ({', '.join(load())})")
    globals()[op] = next(filter(None, (getattr(getattr(torch.ops, space), op, None) for space in _NAMESPACES)))
    return globals()[op]
