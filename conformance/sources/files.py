"""Read single tensors out of safetensors, GGUF and npz files. Nothing here unpickles."""

import fnmatch
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np
import safetensors

from conformance.errors import InputError, suggest
from conformance.formats.dtypes import numpy_dtype
from conformance.ops.base import Stored

_SUFFIXES = (".safetensors", ".gguf", ".npz")


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    """Gives the file's kind, and turns a library's complaint about it into an error that names it."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: tensors are read from {', '.join(_SUFFIXES)} files")
    if not path.is_file():
        raise InputError(f"{path}: there is no such file")
    try:
        yield path.suffix.lower()
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        IndexError,
        KeyError,
        EOFError,
        zipfile.BadZipFile,
        safetensors.SafetensorError,
    ) as error:
        raise InputError(f"{path}: damaged or truncated ({error})") from None


def tensor_names(path: Path) -> list[str]:
    with _reading(path) as kind:
        if kind == ".gguf":
            return [tensor.name for tensor in gguf.GGUFReader(path).tensors]
        if kind == ".npz":
            with np.load(path, allow_pickle=False) as archive:
                return list(archive.files)
        with safetensors.safe_open(path, "numpy") as file:
            return list(file.keys())


def matching_names(path: Path, pattern: str) -> list[str]:
    names = tensor_names(path)
    matches = [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    if not matches:
        raise InputError(f"{path} has no tensor {pattern!r}; {suggest(pattern, names[:2000])}"[:600])
    return matches


def read_tensor(path: Path, name: str) -> Stored:
    with _reading(path) as kind:
        if kind == ".gguf":
            tensor = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)
            array, qtype = np.array(tensor.data), tensor.tensor_type.name
            if qtype == "BF16":
                return Stored(name, array.view(numpy_dtype("bfloat16")))
            return Stored(name, array, qtype if array.dtype == np.uint8 else None)
        if kind == ".npz":
            with np.load(path, allow_pickle=False) as archive:
                return Stored(name, archive[name])
        with safetensors.safe_open(path, "numpy") as file:
            return Stored(name, file.get_tensor(name))
