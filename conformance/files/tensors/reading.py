"""Read single tensors out of safetensors, GGUF and npz files. Nothing here unpickles."""

import fnmatch
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np

from conformance.errors import InputError, suggest
from conformance.files.tensors import Stored, Tensor
from conformance.files.tensors.headers import gguf_headers, npz_headers, safetensors_headers

_READERS = {".safetensors": safetensors_headers, ".gguf": gguf_headers, ".npz": npz_headers}
_DAMAGED = "damaged or truncated: "


class Damaged(InputError):
    """A file is truncated, or not what its own header says."""


@contextmanager
def naming(path: Path, verdict: str = "") -> Iterator[None]:
    """Turn a complaint about the file into an error that names it. zipfile and numpy raise a dozen kinds."""
    try:
        yield
    except PermissionError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except MemoryError:
        raise
    except Exception as error:
        raise Damaged(f"{path}: {verdict}{error}"[:600]) from None


def tensor_headers(path: Path) -> Mapping[str, Tensor]:
    if path.suffix.lower() not in _READERS:
        raise InputError(f"{path}: tensors are read from {', '.join(_READERS)} files")
    if not os.path.isfile(path):
        raise InputError(f"{path}: there is no such file")
    stat = path.stat()
    return _headers(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns))


@lru_cache(maxsize=8)
def _headers(path: Path, version: object) -> Mapping[str, Tensor]:
    with naming(path, _DAMAGED):
        return _READERS[path.suffix.lower()](path)


def tensor_names(path: Path) -> list[str]:
    return list(tensor_headers(path))


def matching_names(path: Path, pattern: str) -> list[str]:
    names = tensor_names(path)
    matches = [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    if not matches:
        raise InputError(f"{path} has no tensor {pattern!r}; {suggest(pattern, names[:2000])}"[:600])
    return matches


def read_tensor(path: Path, name: str) -> Stored:
    header = tensor_headers(path)[name]
    if not header.readable:
        raise InputError(f"{path}: {name} is not of a type of numbers that can be read; pickled objects never are")
    with naming(path, _DAMAGED):
        if path.suffix.lower() != ".npz":
            return Stored(name, header.read(), header.qtype)
        with np.load(path, allow_pickle=False) as archive:
            return Stored(name, np.asarray(archive[name], header.dtype, order="C"))
